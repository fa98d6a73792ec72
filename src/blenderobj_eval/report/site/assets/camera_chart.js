// An orthographic 3D view of camera trajectories, rotated by dragging. The world's z axis points up.
"use strict";

const CameraChart = (() => {
  const { WIDTH, HEIGHT } = Svg;
  const AXES = [0, 1, 2];
  const GRID_COLOR = "#e3e6eb";
  const DRAG_PX_PER_RADIAN = 80;
  const MIN_RADIUS_M = 0.5; // the minimum radius of the bounding sphere in a rendered dataset
  const MIN_GRID_SPACING_M = 0.1;
  const orbitAngles = { azimuth: -0.5, elevation: 0.6 }; // the angles are in radians, and persist across cases

  /** Return the [min, max] of `points` along `axis`. */
  function computeExtent(points, axis) {
    const coordinates = points.map((point) => point[axis]);
    return [Math.min(...coordinates), Math.max(...coordinates)];
  }

  /** Return the `center` and `radius` of a sphere around `poses`, and the z of the ground grid. */
  function computeBounds(poses) {
    const extents = AXES.map((axis) => computeExtent(poses, axis));
    const center = extents.map(([min, max]) => (min + max) / 2);
    const distances = poses.map((pose) => Math.hypot(...AXES.map((axis) => pose[axis] - center[axis])));
    const maxDistance = Math.max(...distances);
    const minZ = extents[2][0];
    // Only a rendered dataset is known to be in meters, with its ground at z = 0.
    if (Report.data.isRendered) return { center, radius: Math.max(MIN_RADIUS_M, maxDistance), groundZ: Math.min(0, minZ) };
    return { center, radius: maxDistance || 1, groundZ: minZ };
  }

  /** Return a function from world points to the view box that fits `poses` and the ground below them. */
  function createProjection(poses, { center, radius, groundZ }) {
    const { azimuth, elevation } = orbitAngles;

    function projectToViewPlane(point) {
      const [x, y, z] = AXES.map((axis) => (point[axis] - center[axis]) / radius);
      const depth = x * Math.sin(azimuth) + y * Math.cos(azimuth);
      return [x * Math.cos(azimuth) - y * Math.sin(azimuth), z * Math.cos(elevation) + depth * Math.sin(elevation)];
    }

    const points = poses.flatMap(([x, y, z]) => [projectToViewPlane([x, y, z]), projectToViewPlane([x, y, groundZ])]);
    const [minU, maxU] = computeExtent(points, 0);
    const [minV, maxV] = computeExtent(points, 1);
    const scale = Math.min((WIDTH - 60) / (maxU - minU), (HEIGHT - 44) / (maxV - minV), HEIGHT);
    return (point) => {
      const [u, v] = projectToViewPlane(point);
      return [WIDTH / 2 + (u - (minU + maxU) / 2) * scale, HEIGHT / 2 - (v - (minV + maxV) / 2) * scale];
    };
  }

  function drawGroundGrid(layer, projectPoint, { center, radius, groundZ }) {
    const { isRendered } = Report.data;
    const ticks = Svg.computeTicks(-radius, radius, isRendered ? MIN_GRID_SPACING_M : 0);
    const [min, max] = [ticks[0], ticks.at(-1)];
    const projectGroundPoint = (x, y) => projectPoint([center[0] + x, center[1] + y, groundZ]);
    for (const tick of ticks) {
      layer.append(Svg.createPolyline([projectGroundPoint(tick, min), projectGroundPoint(tick, max)], GRID_COLOR, 1));
      layer.append(Svg.createPolyline([projectGroundPoint(min, tick), projectGroundPoint(max, tick)], GRID_COLOR, 1));
    }
    const spacing = Number((ticks[1] - min).toPrecision(3));
    const label = isRendered ? `grid: ${spacing} m` : `xy grid: ${spacing} in the cameras' unit`;
    layer.append(Svg.createText(2, HEIGHT - 3, label, "start"));
  }

  /** Draw a camera's position, its viewing direction and a vertical line to the ground. */
  function drawCamera(layer, projectPoint, { radius, groundZ }, { name, color }, pose) {
    const position = projectPoint(pose);
    const directionTip = projectPoint(AXES.map((axis) => pose[axis] + 0.3 * radius * pose[axis + 3]));
    const verticalLine = Svg.createPolyline([position, projectPoint([pose[0], pose[1], groundZ])], color, 0.7);
    verticalLine.setAttribute("stroke-dasharray", "2 3");
    layer.append(
      verticalLine,
      Svg.createPolyline([position, directionTip], color),
      Svg.createMarker(position, { color }, 4),
      Svg.createText(position[0], position[1] - 8, name),
    );
  }

  /**
   * Draw the chart into `container`, and return a function that highlights a frame.
   *
   * `trajectories`: {name, color, poses}, where a pose is [x, y, z, forward x, forward y, forward z].
   * A trajectory whose length differs from `frameCount` is scaled in time, as its video is.
   * `estimates`: {run, positions}, the camera positions estimated from that run's frames.
   */
  function render(container, trajectories, estimates, frameCount) {
    const names = trajectories.map(({ name }) => name).join(" and ");
    const svg = Svg.createRoot(`Camera trajectory of the ${names}`);
    const staticLayer = svg.appendChild(createElement("g"));
    const frameLayer = svg.appendChild(createElement("g"));
    const allPoses = trajectories.flatMap(({ poses }) => poses);
    const bounds = computeBounds(allPoses);
    let projectPoint = null;
    let currentFrame = 0;

    function highlightFrame(frame) {
      currentFrame = frame;
      frameLayer.replaceChildren();
      for (const trajectory of trajectories) {
        const lastIndex = trajectory.poses.length - 1;
        const index = Math.min(Math.round((frame * lastIndex) / Math.max(frameCount - 1, 1)), lastIndex);
        drawCamera(frameLayer, projectPoint, bounds, trajectory, trajectory.poses[index]);
      }
    }

    function drawLayers() {
      projectPoint = createProjection(allPoses, bounds);
      staticLayer.replaceChildren();
      drawGroundGrid(staticLayer, projectPoint, bounds);
      if (estimates.some(({ positions }) => positions.length)) {
        staticLayer.append(Svg.createText(WIDTH - 2, HEIGHT - 3, "dots: estimated positions", "end"));
      }
      for (const { poses, color } of trajectories) staticLayer.append(Svg.createPolyline(poses.map(projectPoint), color, 1.8));
      for (const { run, positions } of [...estimates].reverse()) {
        staticLayer.append(...positions.map((position) => Svg.createMarker(projectPoint(position), run, 2)));
      }
      highlightFrame(currentFrame);
    }

    svg.onpointermove = (event) => {
      if (!event.buttons) return;
      orbitAngles.azimuth += event.movementX / DRAG_PX_PER_RADIAN;
      orbitAngles.elevation = Math.min(Math.PI / 2, Math.max(0, orbitAngles.elevation + event.movementY / DRAG_PX_PER_RADIAN));
      drawLayers();
    };
    drawLayers();
    container.replaceChildren(svg);
    return highlightFrame;
  }

  return { render };
})();
