// The report's data, and the DOM, formatting and sorting functions that all other scripts use.
"use strict";

// The scripts in data/ call `setIndex` and `addChunk`. `data` is null unless data/index.js has loaded.
const Report = {
  data: null,
  chunks: new Map(), // chunk index -> the details of its cases, or null while it loads
  setIndex: (data) => (Report.data = data),
  addChunk: (chunk) => Report.chunks.set(chunk.chunkIndex, chunk),
};

const SVG_TAGS = new Set(["svg", "g", "path", "circle", "rect", "text"]);
const MISSING_VALUE_TEXT = "–";

const getElement = (id) => document.getElementById(id);

/**
 * Create an HTML or SVG element. A function in `attributes` becomes an event handler.
 * Strings in `children` become text nodes, never markup. Falsy children are skipped.
 */
function createElement(tag, attributes = {}, ...children) {
  const element = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element[name] = value;
    else element.setAttribute(name, value);
  }
  element.append(...children.filter(Boolean));
  return element;
}

const createNote = (...children) => createElement("p", { class: "note" }, ...children);

/** Create the color swatch, the name and the tags of `run`. */
function createRunLabel(run) {
  return createElement(
    "span",
    { class: "run" },
    createElement("i", { class: run.baseline ? "swatch hollow" : "swatch", style: `--color: ${run.color}` }),
    createElement("b", {}, run.name),
    run.baseline && createElement("span", { class: "tag" }, "baseline"),
    run.label && createElement("span", { class: "tag warning" }, run.label),
  );
}

function quoteShellArgument(argument) {
  return /^[\w@%+=:,./-]+$/.test(argument) ? argument : `'${argument.replaceAll("'", "'\\''")}'`;
}

/** Create a shell command with a Copy button. `quotedPrefix` is already quoted, and `commandArguments` are not. */
function createCommand(quotedPrefix, ...commandArguments) {
  const commandLine = [quotedPrefix, ...commandArguments.map(String).map(quoteShellArgument)].join(" ");
  return createElement(
    "div",
    { class: "command copyable" },
    createElement("code", { class: "copy-source" }, commandLine),
    createElement("button", { class: "button copy" }, "Copy"),
  );
}

/** Return the URL of `file` with the report's content hash, which bypasses a stale cached copy. */
const getVersionedUrl = (file) => `${file}?${document.body.dataset.contentHash}`;

/** Return the leaderboard row or the single seed called `name`, or undefined. */
function findRunGroup(name) {
  return [...Report.data.runGroups, ...Report.data.seedGroups].find((group) => group.name === name);
}

/** Return the run whose key is `name`, else the first run of the group called `name`, or undefined. */
function findRun(name) {
  const { runs } = Report.data;
  return runs.find(({ key }) => key === name) ?? runs[findRunGroup(name)?.runIndices[0]];
}

function formatNumber(value, decimals) {
  return value == null ? MISSING_VALUE_TEXT : value.toFixed(decimals).replace("-", "−");
}

const formatCount = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

/** Compare for a sort that ascends if `direction` is 1 and descends if it is -1. Non-finite values are last. */
function compareNumbers(a, b, direction) {
  const isAMissing = !Number.isFinite(a);
  const isBMissing = !Number.isFinite(b);
  return isAMissing || isBMissing ? isAMissing - isBMissing : direction * (a - b);
}

/** Return the index of the element of `values` that is nearest to `target`, or -1 if `values` is empty. */
function findNearestIndex(values, target) {
  const distances = values.map((value) => Math.abs(value - target));
  return distances.indexOf(Math.min(...distances));
}
