// For each selected run, a grid with a row per frame check and per object, and a column per sampled frame.
"use strict";

const CorrectnessGrid = (() => {
  // A cell's status is also its CSS class.
  const STATUS_SYMBOLS = { correct: "✓", marginal: "⅔", close: "⅓", incorrect: "✕", miss: "?", unmeasurable: "" };
  const STATUS_DESCRIPTIONS = {
    correct: "correct",
    marginal: "correct, but not within half the tolerance",
    close: "incorrect, but within twice the tolerance",
    incorrect: "incorrect",
    miss: "miss (no estimate)",
    unmeasurable: "not measurable",
  };
  const STATUS_BY_LEVEL_COUNT = ["incorrect", "close", "marginal", "correct"];
  const MAX_INITIAL_OBJECT_ROWS = 6;
  let renderedSamples = [];

  const isFailure = (status) => ["close", "incorrect", "miss"].includes(status);
  const countFailures = (row) => row.statuses.filter(isFailure).length;
  const countMeasurableFrames = (row) => row.statuses.filter((status) => status !== "unmeasurable").length;

  /** Return a {name, statuses} for each frame check whose series are in `samples`. */
  function buildFrameRows(samples) {
    const checks = Report.data.frameChecks.filter((check) => samples[check.accuracyKey] && samples[check.estimateKey]);
    return checks.map(({ title, accuracyKey, estimateKey, levelKey }) => {
      const statuses = samples[accuracyKey].map((isCorrect, index) => {
        if (isCorrect == null) return "unmeasurable";
        if (samples[estimateKey][index] == null) return "miss";
        if (samples[levelKey]) return STATUS_BY_LEVEL_COUNT[samples[levelKey][index]];
        return isCorrect ? "correct" : "incorrect";
      });
      return { name: title, statuses };
    });
  }

  /** Return a {name, objectId, statuses} for each object in `samples`, with the most failures first. */
  function buildObjectRows({ objectLevelCounts = [] }) {
    const objectIds = [...new Set(objectLevelCounts.flatMap(Object.keys))];
    const rows = objectIds.map((objectId) => {
      const statuses = objectLevelCounts.map(
        (levelCountById) => STATUS_BY_LEVEL_COUNT[levelCountById[objectId]] ?? "unmeasurable",
      );
      return { name: `Object ${objectId}`, objectId, statuses };
    });
    return rows.sort((a, b) => countFailures(b) - countFailures(a) || a.objectId - b.objectId);
  }

  function navigateToFrame(frame, objectId = null) {
    UrlState.replaceState({ frame, object: objectId });
    getElement("tiles").scrollIntoView({ block: "nearest" });
  }

  function createRow(row, frames) {
    const cells = row.statuses.map((status, index) => {
      const onclick = () => navigateToFrame(frames[index], row.objectId);
      const title = `${row.name}, frame ${frames[index]}: ${STATUS_DESCRIPTIONS[status]}`;
      return createElement("td", { class: status, title, onclick }, STATUS_SYMBOLS[status]);
    });
    const firstFailureIndex = Math.max(0, row.statuses.findIndex(isFailure));
    const onclick = () => navigateToFrame(frames[firstFailureIndex], row.objectId);
    const button = createElement("button", { onclick, title: "Go to the first failure" }, row.name);
    return createElement(
      "tr",
      { "data-object": row.objectId ?? "" },
      createElement("th", { scope: "row" }, button),
      ...cells,
      createElement("td", { class: "count" }, `${countFailures(row)}/${countMeasurableFrames(row)}`),
    );
  }

  /** Create the grid of `run`, or return null if `samples` has neither frame checks nor objects. */
  function createGrid(run, samples) {
    const frameRows = buildFrameRows(samples);
    const objectRows = buildObjectRows(samples);
    if (!frameRows.length && !objectRows.length) return null;
    const selectedObjectId = UrlState.parseFragment().query.get("object");
    const failedRows = objectRows.filter(countFailures);
    const initialRows = failedRows.filter(
      ({ objectId }, index) => index < MAX_INITIAL_OBJECT_ROWS || objectId === selectedObjectId,
    );
    const collapsedRows = failedRows.filter((row) => !initialRows.includes(row));

    const createRows = (rows) => rows.map((row) => createRow(row, samples.frame));
    const headings = ["frame", ...samples.frame.map(String), "failed"].map((text) => createElement("th", {}, text));
    const head = createElement("thead", {}, createElement("tr", {}, ...headings));
    const body = createElement("tbody", {}, ...createRows([...frameRows, ...initialRows]));
    const expandRows = ({ target }) => {
      body.append(...createRows(collapsedRows));
      target.remove();
    };
    const summary = `${failedRows.length} of ${formatCount(objectRows.length, "object")} failed in at least one frame. `;
    return createElement(
      "div",
      {},
      createRunLabel(run),
      createElement("table", { class: "correctness-grid" }, head, body),
      createNote(
        objectRows.length > 0 && summary,
        collapsedRows.length > 0 && createElement("button", { class: "link", onclick: expandRows }, "Show all"),
      ),
    );
  }

  /** Render a grid for each {run, samples} in `scores`. Returns a function that highlights a frame and an object. */
  function render(scores) {
    const container = getElement("correctness");
    const isUpToDate =
      scores.length === renderedSamples.length &&
      scores.every(({ samples }, index) => samples === renderedSamples[index]);
    if (!isUpToDate) {
      renderedSamples = scores.map(({ samples }) => samples);
      container.replaceChildren(...scores.map(({ run, samples }) => createGrid(run, samples)).filter(Boolean));
    }
    container.closest("section").hidden = !container.children.length;
    return (frame, objectId) => {
      if (!container.children.length) return;
      const cellIndex = 1 + findNearestIndex(scores[0].samples.frame, frame);
      for (const cell of container.querySelectorAll("thead th")) {
        cell.classList.toggle("current", cell.cellIndex === cellIndex);
      }
      for (const row of container.querySelectorAll("tbody tr")) {
        row.classList.toggle("current", row.dataset.object === objectId);
      }
    };
  }

  return { render };
})();
