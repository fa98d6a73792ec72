// The canvases of a case: the source, the ground truth and the selected runs, each above an optional map.
"use strict";

const Tiles = (() => {
  const BOX_MARGIN_PX = 3;
  const BOX_STROKES = [
    { strokeStyle: "#000", lineWidth: 3.5 },
    { strokeStyle: "#ffd60a", lineWidth: 1.5 },
  ];
  let targetViewCanvases = []; // excludes the source's canvas, which has a different camera

  /** Create the color legend of `selectedMapType`. `availableOverlays` lists the overlays that the preview contains. */
  function createLegend(availableOverlays, selectedMapType, showsRegions) {
    const { maxPixelError, temporalError } = Report.data;
    const entries = [];
    const addEntry = (className, text) =>
      entries.push(createElement("span", {}, createElement("i", { class: className }), text));
    if (showsRegions) {
      if (availableOverlays.includes("unseen")) addEntry("unseen", "not visible in the source");
      if (availableOverlays.includes("objects")) addEntry("objects", "objects");
      if (availableOverlays.includes("mask")) addEntry("mask", "the mask of the masked metrics; other pixels are dimmed");
    }
    if (selectedMapType === "error") addEntry("pixel-error", `absolute error, 0–${maxPixelError} of 255`);
    if (selectedMapType === "failures" && availableOverlays.includes("temporalError")) {
      addEntry("temporal-error", `${temporalError.title}, 0–${temporalError.max}`);
    }
    if (selectedMapType === "failures" && availableOverlays.includes("objectCorrectness")) {
      addEntry("incorrect", "incorrect object, at its ground-truth position");
      addEntry("correct", "correct object; both as scored at the nearest sampled frame");
    }
    return createElement("div", { class: "legend" }, ...entries);
  }

  function getColumnCount(videoCount, hasSource) {
    if (videoCount === 3 && !hasSource) return 3;
    if (videoCount <= 4) return 2;
    return videoCount <= 9 ? 3 : 4;
  }

  /**
   * Create the canvases of `preview` for `runs`. `selectedMapType` is null, "regions", "error" or "failures".
   * Returns a {canvas, origin} for each canvas, where `origin` is its tile's [x, y] in the preview video.
   */
  function render(preview, runs, selectedMapType) {
    const [width, height] = preview.size;
    const tiles = [];

    function createPlaceholder(text) {
      return createElement("div", { class: "placeholder", style: `aspect-ratio: ${width / height}` }, text);
    }

    function createTile(origin, label) {
      if (!origin) return createPlaceholder("No map: this case lacks the required ground truth.");
      const canvas = createElement("canvas", { width, height, role: "img", "aria-label": label });
      tiles.push({ canvas, origin });
      return canvas;
    }

    function createFigure(title, ...children) {
      return createElement("figure", {}, createElement("figcaption", {}, title), ...children);
    }

    function createRunFigure(run) {
      const origins = preview.runs.find(({ name }) => name === run.key);
      if (!origins) return createFigure(createRunLabel(run), createPlaceholder(`Not shown: ${run.missingReason}.`));
      const predictionTile = createTile(origins.prediction, "prediction");
      const mapTile = selectedMapType && selectedMapType !== "regions" && createTile(origins[selectedMapType], selectedMapType);
      return createFigure(createRunLabel(run), predictionTile, mapTile);
    }

    // With one or two runs, the regions tile would only separate the predictions from the ground truth.
    const showsRegions = selectedMapType === "regions" || Boolean(selectedMapType && runs.length > 2 && preview.tiles.regions);
    const hasSource = Boolean(preview.tiles.source);
    const figures = [];
    if (hasSource) {
      figures.push(createFigure(createElement("b", {}, "Source"), createTile(preview.tiles.source, "source")));
    }
    const groundTruthTile = createTile(preview.tiles.truth, "ground truth");
    const regionsTile = showsRegions && createTile(preview.tiles.regions, "regions");
    figures.push(createFigure(createElement("b", {}, "Ground truth"), groundTruthTile, regionsTile));
    figures.push(...runs.map(createRunFigure));

    const container = getElement("tiles");
    container.dataset.columns = getColumnCount(figures.length, hasSource);
    container.dataset.rows = selectedMapType ? 3 : 2;
    container.replaceChildren(...figures);
    if (selectedMapType) container.append(createLegend(preview.overlays, selectedMapType, showsRegions));
    targetViewCanvases = tiles.slice(hasSource ? 1 : 0).map(({ canvas }) => canvas);
    return tiles;
  }

  /** Replace the canvases with a message that consists of `children`. */
  function renderMessage(children) {
    targetViewCanvases = [];
    getElement("tiles").replaceChildren(createElement("div", { class: "message", role: "status" }, ...children));
  }

  /** Draw an object's bounding box over the current frame. */
  function drawBoundingBox([left, top, width, height]) {
    const margin = BOX_MARGIN_PX;
    for (const canvas of targetViewCanvases) {
      const context = canvas.getContext("2d");
      for (const stroke of BOX_STROKES) {
        Object.assign(context, stroke);
        context.strokeRect(left - margin, top - margin, width + 2 * margin, height + 2 * margin);
      }
    }
  }

  return { render, renderMessage, drawBoundingBox };
})();
