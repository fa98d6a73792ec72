// SVG primitives and axis ticks for the charts. A point is [x, y] in the view box.
"use strict";

const Svg = (() => {
  const WIDTH = 400;
  const HEIGHT = 220;
  const MAX_TICK_INTERVAL_COUNT = 5;

  function createRoot(label) {
    return createElement("svg", { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": label });
  }

  function createText(x, y, content, anchor = "middle") {
    return createElement("text", { x, y, "text-anchor": anchor }, String(content));
  }

  /** Return the path data of a polyline through `points`, with a gap at each null. */
  function formatPathData(points) {
    const commands = points.map((point, index) => {
      if (!point) return "";
      const coordinates = point.map((value) => value.toFixed(1)).join(" ");
      return points[index - 1] ? `L${coordinates}` : `M${coordinates}h0`; // h0 draws an isolated point
    });
    return commands.join("");
  }

  function createPolyline(points, stroke, width = 1.5) {
    return createElement("path", { d: formatPathData(points), stroke, "stroke-width": width });
  }

  /** Create a circular marker, which is hollow for a baseline. */
  function createMarker([cx, cy], { color, baseline }, radius) {
    const fill = baseline ? "#fff" : color;
    return createElement("circle", { cx, cy, r: radius, stroke: color, "stroke-width": 1.3, fill });
  }

  /** Return ticks that cover [`min`, `max`], at a step of 1, 2 or 5 × 10ⁿ that is at least `minStep`. */
  function computeTicks(min, max, minStep) {
    const unroundedStep = Math.max((max - min) / MAX_TICK_INTERVAL_COUNT, minStep);
    const magnitude = 10 ** Math.floor(Math.log10(unroundedStep));
    const step = magnitude * [1, 2, 5, 10].find((factor) => magnitude * factor >= unroundedStep);
    const firstMultiple = Math.floor(min / step);
    const tickCount = Math.max(Math.ceil(max / step) - firstMultiple + 1, 2);
    return Array.from({ length: tickCount }, (_, index) => Number(((firstMultiple + index) * step).toPrecision(10)));
  }

  return { WIDTH, HEIGHT, createRoot, createText, formatPathData, createPolyline, createMarker, computeTicks };
})();
