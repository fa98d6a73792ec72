"""Match the objects' rendered silhouettes to an image, by cross-correlation with probability maps.

All images are downsampled to a width of about `LOW_RESOLUTION_WIDTH_PX`.
"""

import math
from dataclasses import dataclass
from typing import Any

import cv2
import numba
import numpy as np
from numpy.typing import NDArray

from ...geometry import poses
from ...geometry.poses import FloatArray, Poses
from ...storage.video import Image
from ..downsampling import (
    LOW_RESOLUTION_WIDTH_PX,
    downsample_prediction,
    get_downsampling_factor,
    get_low_resolution_view,
)
from ..frame_context import GroundTruthContext, GroundTruthFrame, PredictedFrame
from .align import CameraEstimate
from .color import estimate_color_transform
from .color_model import compute_probability_maps
from .color_transform import IDENTITY_TRANSFORM, ColorTransform
from .object_model import build_object_model

# The largest displacement of an object is this fraction of the clip's width.
_SEARCH_RADIUS_FRACTION = 24 / 832
# A displacement of one search radius is penalized by this fraction of the object's area.
_SHIFT_PENALTY_FRACTION = 0.2
# A point is drawn as a square whose half side is this fraction of the point spacing.
_SPLAT_RADIUS_FRACTION = 0.45
_HOLE_KERNEL = np.ones((3, 3), np.uint8)
_NEAR_PLANE_DISTANCE_IN_SPLAT_RADII = 10  # the unit is the half side of a point's square
_OCCLUDER_DEPTH_BIAS_IN_POINT_SPACINGS = 4  # the unit is the point spacing


def get_search_radius_px(frame: GroundTruthFrame) -> int:
    """Return the radius within which the silhouette search may shift an object in `frame`.

    The radius is in pixels of `frame` after downsampling to a width of about `LOW_RESOLUTION_WIDTH_PX`.
    """
    factor = get_downsampling_factor(frame, LOW_RESOLUTION_WIDTH_PX)
    return max(1, round(_SEARCH_RADIUS_FRACTION * frame.clip.size[0] / factor))


@numba.njit(cache=True, nogil=True, error_model="numpy", fastmath=True)
def _rasterize_points(
    points: Any,
    object_indices: Any,
    radius_m: float,
    T_camera_object: Any,
    K: Any,
    depth_buffer: Any,
    labels: Any,
    boxes: Any,
) -> None:
    """Draw `points` as squares of half side `radius_m`, with a depth test against `depth_buffer`.

    Point i is in the coordinate frame of object `object_indices[i]`, and is projected with that
    object's pose in `T_camera_object` and the intrinsics `K`. Each drawn pixel of `labels` is set
    to the object index + 1. `boxes` has one (left, top, right, bottom) row for each object, which
    is extended to enclose the object's squares.
    """
    height, width = labels.shape
    for point_index in range(len(points)):
        object_index = object_indices[point_index]
        point_x = points[point_index, 0]
        point_y = points[point_index, 1]
        point_z = points[point_index, 2]
        z = (
            T_camera_object[object_index, 2, 0] * point_x
            + T_camera_object[object_index, 2, 1] * point_y
            + T_camera_object[object_index, 2, 2] * point_z
            + T_camera_object[object_index, 2, 3]
        )
        if z < _NEAR_PLANE_DISTANCE_IN_SPLAT_RADII * radius_m:
            continue
        x = (
            T_camera_object[object_index, 0, 0] * point_x
            + T_camera_object[object_index, 0, 1] * point_y
            + T_camera_object[object_index, 0, 2] * point_z
            + T_camera_object[object_index, 0, 3]
        )
        y = (
            T_camera_object[object_index, 1, 0] * point_x
            + T_camera_object[object_index, 1, 1] * point_y
            + T_camera_object[object_index, 1, 2] * point_z
            + T_camera_object[object_index, 1, 3]
        )
        inverse_depth = np.float32(1) / z
        u, v = K[0, 2] + K[0, 0] * inverse_depth * x, K[1, 2] + K[1, 1] * inverse_depth * y
        radius_px = max(K[0, 0] * radius_m * inverse_depth, np.float32(0.5))  # at least one pixel
        left, right = max(0, math.ceil(u - radius_px)), min(width, math.floor(u + radius_px) + 1)
        top, bottom = max(0, math.ceil(v - radius_px)), min(height, math.floor(v + radius_px) + 1)
        if left >= right or top >= bottom:
            continue
        for row in range(top, bottom):
            for column in range(left, right):
                if z < depth_buffer[row, column]:
                    depth_buffer[row, column], labels[row, column] = z, object_index + 1
        boxes[object_index, 0] = min(boxes[object_index, 0], left)
        boxes[object_index, 1] = min(boxes[object_index, 1], top)
        boxes[object_index, 2] = max(boxes[object_index, 2], right)
        boxes[object_index, 3] = max(boxes[object_index, 3], bottom)


@numba.njit(cache=True, nogil=True, fastmath=True)
def _accumulate_correlation(
    labels: Any, label: int, box: Any, prefix_sums: Any, correlation: Any
) -> int:
    """Add the cross-correlation of the mask `labels == label` with an image to `correlation`.

    `prefix_sums` holds the row-wise prefix sums of the padded image, so that a run of mask pixels
    costs two lookups. `correlation[dy, dx]` receives the sum of the image under the mask shifted by
    (dx, dy). Only the pixels in `box`, which is (left, top, right, bottom), are read. Return the
    pixel count of the mask.
    """
    area_px, shift_count = 0, len(correlation)
    for row in range(box[1], box[3]):
        run_start = -1
        for column in range(box[0], box[2] + 1):
            is_inside = column < box[2] and labels[row, column] == label
            if is_inside and run_start < 0:
                run_start = column
            elif run_start >= 0 and not is_inside:
                for dy in range(shift_count):
                    end_sums = prefix_sums[row + dy, column:]
                    start_sums = prefix_sums[row + dy, run_start:]
                    correlation_row = correlation[dy]
                    for dx in range(shift_count):
                        correlation_row[dx] += end_sums[dx] - start_sums[dx]
                area_px, run_start = area_px + column - run_start, -1
    return area_px


@numba.njit(cache=True, nogil=True)
def _correlate_silhouettes(
    points: Any,
    object_indices: Any,
    radius_m: float,
    T_camera_object: Any,
    K: Any,
    occluder_depth_m: Any,
    prefix_sums: Any,
    shift_count: int,
) -> Any:
    """Render each object's silhouette in each frame, and correlate it with its probability map.

    `points`, `object_indices`, `radius_m` and `K` are passed to `_rasterize_points`.
    `T_camera_object` has shape (frame, object, 4, 4), and `occluder_depth_m` is the initial depth
    buffer. `prefix_sums` holds the row-wise prefix sums of each object's padded probability map.
    `shift_count` is the number of shifts along each axis.

    Return the correlations, with shape (frame, object, dy, dx), and the visible areas in pixels,
    with shape (frame, object).
    """
    frame_count, object_count = T_camera_object.shape[:2]
    correlations = np.zeros((frame_count, object_count, shift_count, shift_count), np.float32)
    areas_px = np.zeros((frame_count, object_count))
    depth_buffer, labels = occluder_depth_m.copy(), np.zeros(occluder_depth_m.shape, np.uint8)
    boxes = np.empty((object_count, 4), np.int64)
    for frame_index in range(frame_count):
        boxes[:, :2], boxes[:, 2:] = max(occluder_depth_m.shape), 0
        _rasterize_points(
            points,
            object_indices,
            radius_m,
            T_camera_object[frame_index],
            K,
            depth_buffer,
            labels,
            boxes,
        )
        for object_index in range(object_count):
            areas_px[frame_index, object_index] = _accumulate_correlation(
                labels,
                object_index + 1,
                boxes[object_index],
                prefix_sums[object_index],
                correlations[frame_index, object_index],
            )
        for left, top, right, bottom in boxes:
            depth_buffer[top:bottom, left:right] = occluder_depth_m[top:bottom, left:right]
            labels[top:bottom, left:right] = 0
    return correlations, areas_px


def _compute_prefix_sums(values: Any) -> NDArray[np.float32]:
    """Return the cumulative sums of `values` along the last axis, with a leading 0."""
    prefix_sums = np.zeros((*values.shape[:-1], values.shape[-1] + 1), np.float32)
    np.cumsum(values, axis=-1, out=prefix_sums[..., 1:])
    return prefix_sums


def _interpolate_peaks(correlations: Any, peak_indices: NDArray[np.intp]) -> FloatArray:
    """Return the subpixel (column, row) of each peak, from a parabola along each axis.

    `correlations` is (frame, object, dy, dx). `peak_indices` is (frame, object), and holds flat
    indices into the last two axes.
    """
    shift_count = correlations.shape[-1]
    frame_indices, object_indices = np.indices(peak_indices.shape)
    rows, columns = np.clip(np.divmod(peak_indices, shift_count), 1, shift_count - 2)
    coordinates = []
    for integer_peaks, dy, dx in ((columns, 0, 1), (rows, 1, 0)):
        previous_value, peak_value, next_value = (
            correlations[frame_indices, object_indices, rows + i * dy, columns + i * dx]
            for i in (-1, 0, 1)
        )
        offsets = (
            (next_value - previous_value)
            / 2
            / np.maximum(2 * peak_value - previous_value - next_value, 1e-6)
        )
        coordinates.append(integer_peaks + np.clip(offsets, -1, 1))
    return np.stack(coordinates, -1)


def correlate_mask(labels: Any, label: int, values: Any) -> tuple[NDArray[np.float32], int]:
    """Return the cross-correlation of the mask `labels == label` with `values`, and the mask's area.

    `values` is a padded image. The correlation covers each shift that keeps `labels` inside it.
    """
    shift_count = len(values) - len(labels) + 1
    correlation = np.zeros((shift_count, shift_count), np.float32)
    box = np.array([0, 0, *labels.shape[::-1]])
    area_px = _accumulate_correlation(labels, label, box, _compute_prefix_sums(values), correlation)
    return correlation, area_px


@dataclass(frozen=True)
class SilhouetteMatch:
    """The match of an image with the silhouettes at several scene times, by (frame, object)."""

    # The probability mass inside the silhouette, minus the shift penalty.
    matched_areas_px: FloatArray
    areas_px: FloatArray
    shifts_px: FloatArray  # (frame, object, 2): the matched position minus the projected position

    @property
    def median_area_px(self) -> float:
        """The median over frames of the objects' total area."""
        return float(np.median(self.areas_px.sum(1)))

    def compute_dice_scores(self, expected_area_px: float) -> FloatArray:
        """Return the Dice coefficient of the silhouettes and the image's objects, for each frame.

        `expected_area_px` is the assumed total area of the objects in the image. It is the same for
        all frames, so that occluding an object does not raise a score.
        """
        total_areas_px = np.maximum(self.areas_px.sum(1) + expected_area_px, 1)
        return 2 * self.matched_areas_px.sum(1) / total_areas_px


class SilhouetteMatcher:
    """Matches rendered silhouettes to the object probability maps of one image.

    `image` must have the size of `get_low_resolution_view(context.ground_truth).image`.
    `color_transform` maps the ground truth's colors to those of `image`.
    """

    def __init__(
        self, context: GroundTruthContext, image: Image, color_transform: ColorTransform
    ) -> None:
        view = get_low_resolution_view(context.ground_truth)
        self.model = context.get_cached(build_object_model)
        self.image, self.K_requested = image, view.K
        self.T_world_object = context.clip_pair.source.clip.rigid_object_poses.T_world_object
        self.search_radius_px = radius_px = get_search_radius_px(context.ground_truth)
        probability_maps = compute_probability_maps(self.model.histograms, image, color_transform)
        padding = (0, 0), (radius_px, radius_px), (radius_px, radius_px)
        self.padded_probability_maps = np.pad(probability_maps, padding)
        # Subtract the mean, so that a uniform probability map has zero correlation at every shift.
        centered_maps = probability_maps - probability_maps.mean((1, 2), keepdims=True)
        self._prefix_sums = _compute_prefix_sums(np.pad(centered_maps, padding))
        self._match_cache: dict[Any, SilhouetteMatch] = {}

    def _render_occluder_depth(self, K: Any, T_camera_world: Poses) -> NDArray[np.float32]:
        """Render the depth of the occluding background points for the camera `K`, `T_camera_world`.

        A bias is added to the depth, so that a surface does not occlude an object that touches it.
        """
        points, spacing_m = self.model.occluder_points_world, np.float32(self.model.spacing_m)
        depth_m = np.full(self.image.shape[:2], 1e9, np.float32)
        T_camera_object = T_camera_world[None].astype(np.float32)  # the background is one object
        object_indices = np.zeros(len(points), np.intp)
        labels, boxes = np.zeros(self.image.shape[:2], np.uint8), np.zeros((1, 4), np.int64)
        _rasterize_points(
            points, object_indices, spacing_m, T_camera_object, K, depth_m, labels, boxes
        )
        return depth_m + _OCCLUDER_DEPTH_BIAS_IN_POINT_SPACINGS * spacing_m

    def render_labels(self, camera: CameraEstimate, source_index: int) -> NDArray[np.uint8]:
        """Return each pixel's object index + 1, or 0, at the scene time of frame `source_index`."""
        K = camera.compute_intrinsics(self.K_requested).astype(np.float32)
        T_camera_world = poses.invert_pose(camera.T_world_camera)
        labels = np.zeros(self.image.shape[:2], np.uint8)
        _rasterize_points(
            self.model.points,
            self.model.object_indices,
            np.float32(_SPLAT_RADIUS_FRACTION * self.model.spacing_m),
            (T_camera_world @ self.T_world_object[source_index]).astype(np.float32),
            K,
            self._render_occluder_depth(K, T_camera_world),
            labels,
            np.zeros((len(self.model.instance_ids), 4), np.int64),
        )
        # The points are unevenly spaced, so their squares leave pinholes.
        return np.where(labels > 0, labels, cv2.morphologyEx(labels, cv2.MORPH_CLOSE, _HOLE_KERNEL))

    def match_silhouettes(
        self, camera: CameraEstimate, source_indices: slice = slice(None)
    ) -> SilhouetteMatch:
        """Match the image with the objects' silhouettes as rendered from `camera`.

        `source_indices` selects the source frames whose object poses are rendered. The result is
        cached.
        """
        frame_range = source_indices.start, source_indices.stop
        cache_key = camera.T_world_camera.tobytes(), camera.focal_length_scale, frame_range
        if cache_key not in self._match_cache:
            self._match_cache[cache_key] = self._compute_match(camera, source_indices)
        return self._match_cache[cache_key]

    def _compute_match(self, camera: CameraEstimate, source_indices: slice) -> SilhouetteMatch:
        """Compute the result of `match_silhouettes`, without the cache."""
        K = camera.compute_intrinsics(self.K_requested).astype(np.float32)
        T_camera_world = poses.invert_pose(camera.T_world_camera)
        shift_count = 2 * self.search_radius_px + 1
        correlations, areas_px = _correlate_silhouettes(
            self.model.points,
            self.model.object_indices,
            np.float32(_SPLAT_RADIUS_FRACTION * self.model.spacing_m),
            (T_camera_world @ self.T_world_object[source_indices]).astype(np.float32),
            K,
            self._render_occluder_depth(K, T_camera_world),
            self._prefix_sums,
            shift_count,
        )
        normalized_shifts = np.linspace(-1, 1, shift_count)
        shift_penalties = (
            _SHIFT_PENALTY_FRACTION
            * np.hypot(normalized_shifts[:, None], normalized_shifts).ravel()
        )
        flat_correlations = correlations.reshape(*areas_px.shape, shift_count**2)
        scores = flat_correlations - areas_px[..., None] * shift_penalties
        shifts_px = _interpolate_peaks(correlations, scores.argmax(-1)) - self.search_radius_px
        return SilhouetteMatch(scores.max(-1), areas_px, shifts_px)

    def score_scene_times(self, camera: CameraEstimate) -> FloatArray:
        """Return one Dice score for each source frame, with its objects rendered from `camera`."""
        match = self.match_silhouettes(camera)
        return match.compute_dice_scores(match.median_area_px)


def create_prediction_matcher(prediction: PredictedFrame) -> SilhouetteMatcher:
    """Return the matcher for the predicted image. Call it through `prediction.get_cached`."""
    image = prediction.get_cached(downsample_prediction, LOW_RESOLUTION_WIDTH_PX)
    color_transform = prediction.get_cached(estimate_color_transform)
    return SilhouetteMatcher(prediction.context, image, color_transform)


def create_ground_truth_matcher(context: GroundTruthContext) -> SilhouetteMatcher:
    """Return the matcher for the ground-truth image. Call it through `context.get_cached`."""
    image = get_low_resolution_view(context.ground_truth).image
    return SilhouetteMatcher(context, image, IDENTITY_TRANSFORM)
