// A chart of one value per run against the output frame.
"use strict";

const FrameChart = (() => {
  const PLOT_LEFT_X = 42;
  const PLOT_RIGHT_X = Svg.WIDTH - 10;
  const PLOT_BOTTOM_Y = Svg.HEIGHT - 32;
  const X_PADDING = 8;
  const Y_TOLERANCE = 1e-6; // in view box units; a value that clamping moves by less is in range
  const DENSE_ARROW_STRIDE = 4; // a series of all frames gets an out-of-range arrow at every 4th frame
  const UP_ARROW_PATH = "m-3 2l3-5l3 5";
  const DOWN_ARROW_PATH = "m-3-2l3 5l3-5";
  const CROSS_PATH = "m-3-3l6 6m0-6l-6 6";

  const listValues = (seriesList) => seriesList.flatMap(({ values }) => values).filter((value) => value != null);
  const listFrames = (frameCount) => Array.from({ length: frameCount }, (_, frame) => frame);
  const listSeriesWithMisses = (seriesList) => seriesList.filter(({ missFrames }) => missFrames?.length);

  function computeYTicks({ seriesList, decimals, getToleranceBounds, requestedValues, frameCount }) {
    // Baselines are excluded if possible: their errors are often large enough to flatten the models' curves.
    const modelValues = listValues(seriesList.filter(({ run }) => !run.baseline));
    const values = [...(modelValues.length ? modelValues : listValues(seriesList)), ...(requestedValues ?? [])];
    if (getToleranceBounds) values.push(...listFrames(frameCount).flatMap(getToleranceBounds));
    if (requestedValues) {
      values.push(0, Report.data.isRendered ? frameCount - 1 : 0);
    } else if (getToleranceBounds) {
      const [lowerBound, upperBound] = getToleranceBounds(0);
      values.push(upperBound + (upperBound - lowerBound) / 6); // keeps the upper edge of the tolerance band visible
    }
    const min = values.reduce((a, b) => Math.min(a, b), values[0] ?? 0);
    const max = values.reduce((a, b) => Math.max(a, b), values[0] ?? 0);
    return Svg.computeTicks(requestedValues ? Math.max(min, 0) : min, max, 10 ** -decimals);
  }

  /** Return the geometry of `chart`. Above the plot area is a row for each series with misses. */
  function computeLayout(chart) {
    const yTicks = computeYTicks(chart);
    const missRows = listSeriesWithMisses(chart.seriesList);
    const missRowHeight = Math.min(11, 60 / missRows.length);
    const top = missRows.length ? 14 + missRows.length * missRowHeight : 10;
    const lastFrame = Math.max(chart.frameCount - 1, 1);
    const xExtent = PLOT_RIGHT_X - PLOT_LEFT_X - 2 * X_PADDING;
    const yRange = yTicks.at(-1) - yTicks[0];
    const toUnclampedY = (value) => PLOT_BOTTOM_Y - ((value - yTicks[0]) / yRange) * (PLOT_BOTTOM_Y - top);
    return {
      yTicks,
      missRows,
      missRowHeight,
      top,
      lastFrame,
      toUnclampedY,
      toY: (value) => Math.max(top, Math.min(PLOT_BOTTOM_Y, toUnclampedY(value))),
      toX: (frame) => PLOT_LEFT_X + X_PADDING + (frame / lastFrame) * xExtent,
      toFrame: (x) => ((x - PLOT_LEFT_X - X_PADDING) / xExtent) * lastFrame,
    };
  }

  function drawToleranceBand(svg, { getToleranceBounds, frameCount }, { toX, toY }) {
    const frames = listFrames(frameCount);
    const lowerEdge = frames.map((frame) => [toX(frame), toY(getToleranceBounds(frame)[0])]);
    const upperEdge = frames.map((frame) => [toX(frame), toY(getToleranceBounds(frame)[1])]);
    const outline = Svg.formatPathData([...lowerEdge, ...upperEdge.reverse()]);
    svg.append(createElement("path", { class: "tolerance", d: `${outline}Z` }));
  }

  function drawAxes(svg, { yTicks, missRows, top, lastFrame, toX, toY }) {
    for (const tick of yTicks) {
      svg.append(createElement("path", { class: "grid", d: `M${PLOT_LEFT_X} ${toY(tick)}H${PLOT_RIGHT_X}` }));
      svg.append(Svg.createText(PLOT_LEFT_X - 6, toY(tick) + 3.5, tick, "end"));
    }
    for (const frame of Svg.computeTicks(0, lastFrame, 1)) {
      if (frame <= lastFrame) svg.append(Svg.createText(toX(frame), PLOT_BOTTOM_Y + 15, frame));
    }
    svg.append(Svg.createText((PLOT_LEFT_X + PLOT_RIGHT_X) / 2, Svg.HEIGHT - 3, "output frame"));
    if (missRows.length) svg.append(Svg.createText(PLOT_LEFT_X - 6, top / 2 + 2, "miss", "end"));
  }

  /** Draw `series` as markers if it is sampled, and else as a line. `xOffset` is a horizontal shift in view box units. */
  function drawSeries(svg, series, layout, xOffset, markerRadius) {
    const { run, frames, values, isSampled, missFrames = [] } = series;
    const { toX, toY, toUnclampedY } = layout;

    function drawSymbol(className, frame, y, shape) {
      const pathData = `M${toX(frame) + xOffset} ${y}${shape}`;
      svg.append(createElement("path", { class: className, d: pathData, stroke: run.color, "stroke-width": 1.6 }));
    }

    const isInRange = (value) => value != null && Math.abs(toUnclampedY(value) - toY(value)) < Y_TOLERANCE;
    const points = values.map((value, index) => (isInRange(value) ? [toX(frames[index]) + xOffset, toY(value)] : null));
    if (isSampled) svg.append(...points.filter(Boolean).map((point) => Svg.createMarker(point, run, markerRadius)));
    else svg.append(Svg.createPolyline(points, run.color));
    values.forEach((value, index) => {
      if (value == null || isInRange(value)) return;
      if (!isSampled && index % DENSE_ARROW_STRIDE !== 0) return;
      drawSymbol("out-of-range", frames[index], toY(value), toUnclampedY(value) < layout.top ? UP_ARROW_PATH : DOWN_ARROW_PATH);
    });
    const missY = 8 + layout.missRowHeight * layout.missRows.indexOf(series);
    for (const frame of missFrames) drawSymbol("miss", frame, missY, CROSS_PATH);
  }

  /** Draw `seriesList` with the first on top. Markers are offset horizontally so that none is hidden. */
  function drawSeriesList(svg, seriesList, layout) {
    const markerCount = (seriesList[0]?.frames.length || 1) * seriesList.length;
    const spacing = Math.min(6.5, (0.85 * (PLOT_RIGHT_X - PLOT_LEFT_X)) / markerCount);
    const markerRadius = Math.max(1.5, Math.min(2.6, spacing / 2));
    for (const [index, series] of [...seriesList.entries()].reverse()) {
      const xOffset = series.isSampled ? spacing * (index - (seriesList.length - 1) / 2) : 0;
      drawSeries(svg, series, layout, xOffset, markerRadius);
    }
  }

  /** Return the value of `series` at `frame` as text, or else its value at the nearest sampled frame. */
  function formatValueAtFrame({ frames, values, missFrames = [] }, frame, decimals) {
    const index = findNearestIndex(frames, frame);
    const text = missFrames.includes(frames[index]) ? "miss" : formatNumber(values[index], decimals);
    return index < 0 || frames[index] === frame ? text : `${text} at frame ${frames[index]}`;
  }

  /**
   * Draw `chart` into `container`, and return a function that highlights a frame.
   *
   * `chart.seriesList`: {run, frames, values}, with `isSampled` and `missFrames` for a sampled metric.
   * `chart.getToleranceBounds`: optional; maps a frame to the [lower, upper] bounds of a correct value.
   * `chart.requestedValues`: optional; the requested value at each frame.
   */
  function render(container, chart) {
    const { seriesList, getToleranceBounds, requestedValues } = chart;
    if (!listValues(seriesList).length && !listSeriesWithMisses(seriesList).length && !requestedValues) {
      const message = seriesList.length ? "No frame of this case has a value." : "Select a run above.";
      container.replaceChildren(createNote(message));
      return () => {};
    }
    const layout = computeLayout(chart);
    const svg = Svg.createRoot(chart.label);
    if (getToleranceBounds) drawToleranceBand(svg, chart, layout);
    drawAxes(svg, layout);
    if (requestedValues) {
      const points = requestedValues.map((value, frame) => [layout.toX(frame), layout.toY(value)]);
      svg.append(Svg.createPolyline(points, "#161b26", 1));
    }
    drawSeriesList(svg, seriesList, layout);
    const cursor = svg.appendChild(Svg.createPolyline([[0, 2], [0, PLOT_BOTTOM_Y]], "#161b2680", 1));
    svg.onpointerdown = svg.onpointermove = (event) => {
      if (!event.buttons) return;
      const point = new DOMPoint(event.clientX, event.clientY).matrixTransform(svg.getScreenCTM().inverse());
      Player.pauseAtFrame(layout.toFrame(point.x));
    };

    const outputs = seriesList.map(() => createElement("output"));
    const legendItems = seriesList.map(({ run }, index) => createElement("li", {}, createRunLabel(run), outputs[index]));
    const captionSentences = [
      requestedValues && "The line is the requested value.",
      getToleranceBounds && "The green band is the tolerance.",
      layout.missRows.length > 0 && "× is a miss: there is no estimate, so the frame counts as incorrect.",
      svg.querySelector(".out-of-range") && "An arrow is a value outside the axis range.",
    ];
    container.replaceChildren(
      svg,
      createElement("ul", { class: "chart-legend" }, ...legendItems),
      createNote(captionSentences.filter(Boolean).join(" ")),
    );
    return (frame) => {
      cursor.setAttribute("transform", `translate(${layout.toX(frame)})`);
      seriesList.forEach((series, index) => {
        outputs[index].textContent = formatValueAtFrame(series, frame, chart.decimals);
      });
    };
  }

  return { render };
})();
