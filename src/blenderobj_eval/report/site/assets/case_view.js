// The selected case: the run selector, its videos, charts and scores, and its `figure` command.
"use strict";

const CaseView = (() => {
  const MAX_DEFAULT_SEED_COUNT = 4;
  const DEFAULT_RUN_COUNT = 2;
  const unplayableFiles = new Set();
  let currentCase = null; // an element of Report.data.cases
  let selectedRuns = [];
  let query = null;
  let listedCases = [];
  let highlighters = []; // each is a function of (frame, objectId)

  const getCaseDetails = () => Report.chunks.get(currentCase.chunkIndex)?.cases?.find(({ id }) => id === currentCase.id);
  const getFrameCount = () => currentCase.format?.frames ?? 1; // an unreadable clip has no format
  const findColumn = (key) => Report.data.columns.find((column) => column.key === key);
  const selectRuns = (runs) => UrlState.pushState({ show: runs.length ? runs.map(({ key }) => key) : "" });
  const prefersReducedMotion = () => matchMedia("(prefers-reduced-motion: reduce)").matches;

  /** Return the runs in the `show` parameter, else the runs that the list is sorted by, else the best models. */
  function resolveSelectedRuns() {
    const { runs, runGroups } = Report.data;
    if (query.has("show")) return [...new Set(query.getAll("show").map(findRun))].filter(Boolean);
    const sortGroups = ["run", "minus"].map((name) => findRunGroup(query.get(name))).filter(Boolean);
    if (sortGroups.length === 1) return sortGroups[0].runIndices.slice(0, MAX_DEFAULT_SEED_COUNT).map((index) => runs[index]);
    const models = runGroups.filter(({ baseline }) => !baseline);
    const baselines = runGroups.filter(({ baseline }) => baseline);
    const groups = sortGroups.length ? sortGroups : [...models, ...baselines].slice(0, DEFAULT_RUN_COUNT);
    return groups.map(({ runIndices }) => runs[runIndices[0]]);
  }

  /** Create the command that adds a preview. An id that starts with "-" needs "=", or it is parsed as an option. */
  function createPreviewCommand(prefix, caseId) {
    if (!caseId.startsWith("-")) return createCommand(prefix, caseId);
    return createCommand(prefix.replace(/ --preview-cases.*$/s, ""), `--preview-cases=${caseId}`);
  }

  /** Return the elements that explain why the current case has no video. */
  function createNoVideoMessage() {
    const { cases, commands, exclusionReasons } = Report.data;
    if (unplayableFiles.has(currentCase.preview?.file)) {
      const cause = `The video ${currentCase.preview.file} is missing, or this browser can't play H.264.`;
      return [createElement("p", {}, `${cause} Copy the whole report directory, or write the report again.`)];
    }
    if (currentCase.exclusionIndex != null) return [createElement("p", {}, exclusionReasons[currentCase.exclusionIndex])];
    const previewCount = cases.filter(({ preview }) => preview).length;
    const cause = `To keep the report small, only ${previewCount} of its ${formatCount(cases.length, "case")} have a video.`;
    const firstCaseWithPreview = listedCases.find(({ preview }) => preview);
    const href = firstCaseWithPreview && UrlState.buildFragment({ caseId: firstCaseWithPreview.id });
    return [
      createElement("p", {}, `${cause} To add this case, run the following in the report's parent directory:`),
      createPreviewCommand(commands.report, currentCase.id),
      href && createElement("a", { href }, "Go to the first listed case with a video"),
    ];
  }

  /** Return sentences that state how the playback of `preview` differs from the case's files. */
  function describePlayback(preview) {
    const sentences = [];
    const sourceFormat = preview.unalignedSource;
    if (currentCase.format.fps === null) sentences.push(`The frame rate is unknown; 1× plays at ${preview.fps} fps.`);
    if (sourceFormat) {
      const formatText = `${formatCount(sourceFormat.frames, "frame")} of ${sourceFormat.size.join("×")}`;
      const timingText = sourceFormat.frames === getFrameCount() ? "" : ", and scaled in time to the ground truth's length";
      sentences.push(`The source has ${formatText}. It is shown uncropped${timingText}.`);
    }
    return sentences.join(" ");
  }

  /** Return the texts of a case's heading: its view angle, scene, groups and format. */
  function listMetadata({ viewAngleDeg, scene, groups, format, isLossy }) {
    const { isRendered, groupings } = Report.data;
    const texts = viewAngleDeg === null ? [] : [`${viewAngleDeg}° view angle`];
    if (!isRendered && scene) texts.push(`scene: ${scene}`);
    for (const { key, title } of groupings) {
      if (["pattern", "view_angle"].includes(key)) continue;
      for (const name of groups[key] ?? []) texts.push(key.startsWith("group_") ? `${title}: ${name}` : name);
    }
    if (!isRendered && format) {
      texts.push(`${formatCount(format.frames, "frame")} at ${format.width}×${format.height}`);
      texts.push(format.fps === null ? "frame rate unknown" : `${Number(format.fps.toPrecision(4))} fps`);
    }
    if (isLossy) texts.push("lossy ground truth");
    return texts;
  }

  /** Return the frame to pause at, or null to play. */
  function getPausedFrame() {
    if (query.has("frame")) return Number(query.get("frame"));
    return prefersReducedMotion() && !query.has("playing") ? 0 : null;
  }

  function renderVideos() {
    const preview = unplayableFiles.has(currentCase.preview?.file) ? null : currentCase.preview;
    const tiles = preview ? Tiles.render(preview, selectedRuns, getElement("map").value || null) : [];
    if (!preview) Tiles.renderMessage(createNoVideoMessage());
    getElement("keyboard-help").hidden = !preview;
    getElement("playback").textContent = preview ? describePlayback(preview) : "";
    Player.setClipFormat(getFrameCount(), preview?.fps ?? currentCase.format?.fps ?? 1);
    Player.showPreview(preview, tiles, getPausedFrame());
  }

  function renderFigureCommand() {
    const runKeys = selectedRuns.filter(({ isOnDisk }) => isOnDisk).map(({ key }) => key);
    if (Report.data.runs.length && !runKeys.length) {
      getElement("figure").replaceChildren("Select a run that was scored from a directory.");
      return;
    }
    const commandArguments = currentCase.id.startsWith("-") ? [`--case=${currentCase.id}`] : ["--case", currentCase.id];
    if (runKeys.length) commandArguments.push("--runs", ...runKeys);
    if (query.has("frame")) commandArguments.push("--frames", Player.getFrame());
    if (getElement("map").value === "error") commandArguments.push("--errors");
    commandArguments.push("--out", "figure.pdf");
    getElement("figure").replaceChildren(createCommand(Report.data.commands.figure, ...commandArguments));
  }

  function renderScoreTable() {
    const { columns, runs, values, cases } = Report.data;
    const caseValues = values[cases.indexOf(currentCase)];
    const runColumns = columns.filter(({ isCaseProperty }) => !isCaseProperty);
    const caseColumns = columns.filter(({ isCaseProperty }) => isCaseProperty);

    function formatValue(run, column) {
      return formatNumber(caseValues[runs.indexOf(run)][columns.indexOf(column)], column.decimals);
    }

    function createHeading({ name, arrow, variant, description }) {
      const subtitle = variant && createElement("small", {}, variant);
      return createElement("th", { title: description }, `${name}\u00a0${arrow}`, subtitle);
    }

    function createRow(run) {
      const attributes = { title: "Show only this run", onclick: () => selectRuns([run]) };
      const button = createElement("button", attributes, createRunLabel(run));
      const cells = runColumns.map((column) => createElement("td", {}, formatValue(run, column)));
      return createElement("tr", {}, createElement("th", { class: "text", scope: "row" }, button), ...cells);
    }

    const headings = [createElement("th", { class: "text" }, "Run"), ...runColumns.map(createHeading)];
    getElement("scores").replaceChildren(
      createElement("thead", {}, createElement("tr", {}, ...headings)),
      createElement("tbody", {}, ...runs.map(createRow)),
    );
    const caseProperties = caseColumns.map((column) => `${column.name} ${formatValue(runs[0], column)}`);
    getElement("case-properties").textContent = caseProperties.join(" · ");
  }

  /** Return the chart series `key` of a score. A frame is a miss if it has no value and its `samples[measurableKey]` entry is true. */
  function buildSeries({ run, frames, samples }, key, measurableKey) {
    if (!(key in samples)) {
      const values = frames[key] ?? [];
      return { run, frames: [...values.keys()], values };
    }
    const values = samples[key];
    const missFrames = samples.frame.filter((_, index) => values[index] == null && samples[measurableKey]?.[index]);
    return { run, frames: samples.frame, values, isSampled: true, missFrames };
  }

  function renderMetricChart(container, scores) {
    const { key, title, measurableKey, decimals, toleranceBounds } = findColumn(getElement("metric").value);
    return FrameChart.render(container, {
      label: `${title} by frame`,
      seriesList: scores.map((score) => buildSeries(score, key, measurableKey)),
      decimals,
      frameCount: getFrameCount(),
      getToleranceBounds: toleranceBounds && (() => toleranceBounds),
    });
  }

  /** Return a chart series of estimated scene frames for each of `scores` that has them. */
  function buildSceneFrameSeries(scores) {
    if (!Report.data.sceneFrames) return [];
    const { key, measurableKey } = Report.data.sceneFrames;
    return scores.filter(({ samples }) => samples[key]).map((score) => buildSeries(score, key, measurableKey));
  }

  function renderSceneTimeChart(container, seriesList, requestedFrames) {
    const toleranceFrames = seriesList.length > 0 && requestedFrames && Report.data.sceneFrames.toleranceFrames;
    return FrameChart.render(container, {
      label: "Scene frame by output frame",
      seriesList,
      decimals: 0,
      frameCount: getFrameCount(),
      requestedValues: requestedFrames,
      getToleranceBounds:
        toleranceFrames && ((frame) => [requestedFrames[frame] - toleranceFrames, requestedFrames[frame] + toleranceFrames]),
    });
  }

  function renderCameraChart(container, scores, { trajectoryIndices }) {
    const { trajectories } = Report.chunks.get(currentCase.chunkIndex);
    const caseTrajectories = [
      { name: "source", color: "#98a1b0", poses: trajectories[trajectoryIndices.source] },
      { name: "target", color: "#161b26", poses: trajectories[trajectoryIndices.target] },
    ].filter(({ poses }) => poses);
    const estimates = scores.map(({ run, cameraPositions }) => ({ run, positions: cameraPositions }));
    return CameraChart.render(container, caseTrajectories, estimates, getFrameCount());
  }

  /** Call `drawChart` with the element `id` if `hasData`, and hide its section otherwise. */
  function renderChartSection(id, hasData, drawChart) {
    const container = getElement(id);
    container.closest("section").hidden = !hasData;
    if (hasData) highlighters.push(drawChart(container));
  }

  /** Render everything that comes from the case's data chunk, which may be loading or missing. */
  function renderCaseDetails() {
    const { runs } = Report.data;
    const details = getCaseDetails();
    const scores = details ? selectedRuns.map((run) => ({ run, ...details.runs[runs.indexOf(run)] })) : [];
    const modelScores = scores.filter(({ run }) => !run.baseline);
    const hints = modelScores.flatMap(({ run, hints }) => hints.map((hint) => `${run.name}: ${hint}`));
    getElement("caption").textContent = details?.caption ?? "";
    getElement("hints").replaceChildren(...hints.map((hint) => createElement("li", {}, hint)));
    const isLoading = Report.chunks.get(currentCase.chunkIndex) === null;
    getElement("chunk-error").hidden = Boolean(details) || isLoading;
    getElement("chunk-error").querySelector("code").textContent = getChunkFile(currentCase.chunkIndex);

    const requestedFrames = details?.requestedSceneFrames;
    const sceneFrameSeries = buildSceneFrameSeries(scores);
    highlighters = [CorrectnessGrid.render(scores)];
    renderChartSection("by-frame", details && getElement("metric").value, (container) =>
      renderMetricChart(container, scores),
    );
    renderChartSection("scene-time", requestedFrames || sceneFrameSeries.length, (container) =>
      renderSceneTimeChart(container, sceneFrameSeries, requestedFrames),
    );
    renderChartSection("cameras", details?.trajectoryIndices?.target !== undefined, (container) =>
      renderCameraChart(container, scores, details),
    );
    highlightFrame(Player.getFrame());
  }

  function highlightFrame(frame) {
    if (!currentCase) return;
    const details = getCaseDetails();
    const objectId = query.get("object");
    const requestedFrame = details?.requestedSceneFrames?.[frame];
    const timeline = Report.data.isRendered ? "scene" : "source";
    const suffix = requestedFrame === undefined ? "" : ` · ${timeline} frame ${requestedFrame}`;
    getElement("position").textContent = `frame ${frame}${suffix}`;
    const boundingBox = details?.boundingBoxes?.[frame]?.[objectId];
    if (boundingBox) Tiles.drawBoundingBox(boundingBox);
    for (const highlight of highlighters) highlight(frame, objectId);
  }

  const getChunkFile = (chunkIndex) => `data/chunk_${chunkIndex}.js`;

  function loadChunk(chunkIndex) {
    Report.chunks.set(chunkIndex, null);
    // A missing or truncated script doesn't call `Report.addChunk`, and results in an empty chunk.
    const onload = () => {
      Report.chunks.set(chunkIndex, Report.chunks.get(chunkIndex) ?? {});
      if (currentCase?.chunkIndex === chunkIndex) renderCaseDetails();
    };
    const src = getVersionedUrl(getChunkFile(chunkIndex));
    document.head.append(createElement("script", { src, onload, onerror: onload }));
  }

  /** Render `caseRecord`, or hide the view if it is null. `visibleCases` are the cases in the list. */
  function render(caseRecord, nextQuery, visibleCases) {
    const hasCaseChanged = caseRecord !== currentCase;
    currentCase = caseRecord;
    query = nextQuery;
    listedCases = visibleCases;
    getElement("case").hidden = !caseRecord;
    if (!caseRecord) {
      Player.showPreview(null, [], null);
      return;
    }
    selectedRuns = resolveSelectedRuns();
    for (const select of [getElement("map"), getElement("metric")]) {
      select.value = query.get(select.name) ?? "";
      if (select.selectedIndex < 0) select.selectedIndex = 0;
    }
    const runButtons = getElement("runs").children;
    Report.data.runs.forEach((run, index) => runButtons[index].setAttribute("aria-pressed", selectedRuns.includes(run)));
    getElement("case-name").textContent = caseRecord.id;
    getElement("case-metadata").textContent = listMetadata(caseRecord).join(" · ");
    if (!Report.chunks.has(caseRecord.chunkIndex)) loadChunk(caseRecord.chunkIndex);
    if (hasCaseChanged && Report.data.runs.length) renderScoreTable();
    highlighters = [];
    renderVideos();
    renderCaseDetails();
    renderFigureCommand();
  }

  function toggleRun(run) {
    selectRuns(selectedRuns.includes(run) ? selectedRuns.filter((otherRun) => otherRun !== run) : [...selectedRuns, run]);
  }

  /** Store in the URL that playback is paused at `frame`, or is running if `frame` is null. */
  function handleSeek(frame) {
    const overridesReducedMotion = frame === null && prefersReducedMotion();
    UrlState.replaceStateWithoutRendering({ frame, playing: overridesReducedMotion ? "yes" : null });
    query = UrlState.parseFragment().query;
    getElement("tab-cases").href = UrlState.getFragment();
    renderFigureCommand();
  }

  function handleVideoError(file) {
    unplayableFiles.add(file);
    renderVideos();
  }

  function initialize() {
    const { runs, chartKeys = [] } = Report.data;
    const runButtons = runs.map((run) => createElement("button", { onclick: () => toggleRun(run) }, createRunLabel(run)));
    getElement("runs").prepend(...runButtons);
    getElement("all-runs").onclick = () => selectRuns(runs);
    getElement("no-runs").onclick = () => selectRuns([]);
    getElement("metric").append(...chartKeys.map((key) => new Option(findColumn(key).title, key)));
    for (const select of [getElement("map"), getElement("metric")]) {
      select.onchange = () => UrlState.pushState({ [select.name]: select.value || null });
    }
    Player.initialize({ onFrame: highlightFrame, onSeek: handleSeek, onError: handleVideoError });
  }

  return { initialize, render };
})();
