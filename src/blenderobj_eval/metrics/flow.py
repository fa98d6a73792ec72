"""Measure flicker as the warping error between consecutive frames, under the ground-truth flow.

The backward optical flow comes from the ground-truth depth, camera poses and object poses. All
frames are first downsampled to a width of about `MEDIUM_RESOLUTION_WIDTH_PX`.
"""

from typing import Any, NamedTuple

import numba
import numpy as np
from numpy.typing import NDArray

from ..geometry import intrinsics, poses
from ..geometry.downsampling import downsample_nearest
from ..geometry.poses import FloatArray
from ..storage.video import Image
from .downsampling import (
    MEDIUM_RESOLUTION_WIDTH_PX,
    downsample_prediction,
    get_downsampling_factor,
    get_medium_resolution_view,
)
from .frame_context import (
    GroundTruthContext,
    PredictedFrame,
    compute_body_labels,
    compute_rigid_mask,
)

_TILE_SIDE_PX = 8
_RELATIVE_DEPTH_TOLERANCE = 0.03
_NOISE_VARIANCE_GRAY_LEVELS_SQUARED = 2.0  # regularizes the division in untextured tiles
# This fraction of the ground-truth variance is added to each tile's error and variance, so that
# blurred tiles, whose variance is low, get a high normalized error.
_BLUR_PENALTY_FRACTION = 0.15

f32 = np.float32


class _TileStatistics(NamedTuple):
    """A comparison of a frame with the warped previous frame. Each array is (tile row, column)."""

    pixel_counts: FloatArray  # the number of pixels that are visible in both frames
    mean_squared_errors: FloatArray
    variance_sums: FloatArray  # the sum of the two frames' variances


class _NormalizedTileErrors(NamedTuple):
    """Each tile's warping error divided by its variance. Each array is (tile row, column)."""

    pixel_counts: FloatArray
    predicted_errors: FloatArray
    ground_truth_errors: FloatArray


@numba.njit(cache=True, nogil=True, error_model="numpy", fastmath=True)
def _reproject_pixels(
    inverse_depth: Any,
    labels: Any,
    previous_inverse_depth: Any,
    previous_labels: Any,
    reprojection_matrices: Any,
) -> Any:
    """Return each pixel's (x, y) in the previous frame, or -1 if it is occluded or outside it.

    `labels` and `previous_labels` hold the rigid body index of each pixel in the two frames.
    `reprojection_matrices[label]` reprojects that body's pixels to the previous frame.
    """
    height, width = inverse_depth.shape
    coordinates = np.full((height, width, 2), -1, np.float32)
    for row in range(height):
        for column in range(width):
            M = reprojection_matrices[labels[row, column]]
            u, v, pixel_inverse_depth = f32(column), f32(row), inverse_depth[row, column]
            z = M[2, 0] * u + M[2, 1] * v + M[2, 2] + M[2, 3] * pixel_inverse_depth
            x = (M[0, 0] * u + M[0, 1] * v + M[0, 2] + M[0, 3] * pixel_inverse_depth) / z
            y = (M[1, 0] * u + M[1, 1] * v + M[1, 2] + M[1, 3] * pixel_inverse_depth) / z
            if z > 0 and 0 <= x < width - 1 and 0 <= y < height - 1:
                i, j = int(y + 0.5), int(x + 0.5)
                inverse_depth_error = abs(previous_inverse_depth[i, j] * z - pixel_inverse_depth)
                is_unoccluded = (
                    inverse_depth_error <= _RELATIVE_DEPTH_TOLERANCE * pixel_inverse_depth
                )
                if is_unoccluded and previous_labels[i, j] == labels[row, column]:
                    coordinates[row, column, 0], coordinates[row, column, 1] = x, y
    return coordinates


@numba.njit(cache=True, nogil=True, error_model="numpy", fastmath=True)
def _compute_tile_statistics_array(
    current_image: Any, previous_image: Any, coordinates: Any
) -> Any:
    """Compare `current_image` with `previous_image` sampled bilinearly at `coordinates`.

    `coordinates` holds each pixel's (x, y) in `previous_image`, or -1 to exclude the pixel. Return
    the fields of `_TileStatistics` as one array of shape (3, tile row, tile column).
    """
    height, width = coordinates.shape[:2]
    tile_statistics = np.zeros((3, -(-height // _TILE_SIDE_PX), -(-width // _TILE_SIDE_PX)))
    channel_sums = np.empty((2, 3))
    for tile_row in range(tile_statistics.shape[1]):
        for tile_column in range(tile_statistics.shape[2]):
            channel_sums[:], pixel_count, squared_error_sum, square_sum = 0, 0, 0.0, 0.0
            top, left = tile_row * _TILE_SIDE_PX, tile_column * _TILE_SIDE_PX
            for row in range(top, min(height, top + _TILE_SIDE_PX)):
                for column in range(left, min(width, left + _TILE_SIDE_PX)):
                    x, y = coordinates[row, column, 0], coordinates[row, column, 1]
                    if x < 0:
                        continue
                    i, j = int(y), int(x)
                    pixel_count = pixel_count + 1
                    weight_x, weight_y = x - f32(j), y - f32(i)
                    for channel in range(3):
                        upper_value = (1 - weight_x) * f32(
                            previous_image[i, j, channel]
                        ) + weight_x * f32(previous_image[i, j + 1, channel])
                        lower_left_term = (1 - weight_x) * f32(previous_image[i + 1, j, channel])
                        lower_value = lower_left_term + weight_x * f32(
                            previous_image[i + 1, j + 1, channel]
                        )
                        value = f32(current_image[row, column, channel])
                        warped_value = upper_value + weight_y * (lower_value - upper_value)
                        squared_error_sum = squared_error_sum + (value - warped_value) ** 2
                        square_sum = square_sum + value * value + warped_value * warped_value
                        channel_sums[0, channel] += value
                        channel_sums[1, channel] += warped_value
            if pixel_count:
                centered_square_sum = max(
                    0.0, square_sum - np.square(channel_sums).sum() / pixel_count
                )
                tile_statistics[0, tile_row, tile_column] = pixel_count
                tile_statistics[1, tile_row, tile_column] = squared_error_sum / (3 * pixel_count)
                tile_statistics[2, tile_row, tile_column] = centered_square_sum / (3 * pixel_count)
    return tile_statistics


def _downsample_body_labels(context: GroundTruthContext) -> NDArray[np.uint8]:
    downsampling_factor = get_downsampling_factor(context.ground_truth, MEDIUM_RESOLUTION_WIDTH_PX)
    return downsample_nearest(context.get_cached(compute_body_labels), downsampling_factor)


def _compute_previous_coordinates(context: GroundTruthContext) -> NDArray[np.float32]:
    """Return each pixel's (x, y) in the previous frame, or -1 if it cannot be tracked there."""
    assert context.previous
    view = get_medium_resolution_view(context.ground_truth)
    previous_view = get_medium_resolution_view(context.previous.ground_truth)
    body_motions = context.compute_body_motions(context.previous.source_index)
    T_previous_world = poses.invert_pose(previous_view.T_world_camera)
    T_previous_current = T_previous_world @ body_motions @ view.T_world_camera
    coordinates = _reproject_pixels(
        view.inverse_depth,
        context.get_cached(_downsample_body_labels),
        previous_view.inverse_depth,
        context.previous.get_cached(_downsample_body_labels),
        intrinsics.compute_reprojection_matrix(previous_view.K, T_previous_current, view.K),
    )
    rigid_mask = context.get_cached(compute_rigid_mask)
    if rigid_mask is not True:
        downsampling_factor = get_downsampling_factor(
            context.ground_truth, MEDIUM_RESOLUTION_WIDTH_PX
        )
        coordinates[~downsample_nearest(rigid_mask, downsampling_factor)] = -1
    return coordinates


def _compute_tile_statistics(
    context: GroundTruthContext, image: Image, previous_image: Image
) -> _TileStatistics:
    """Compare `image` with `previous_image` warped by the ground-truth flow of `context`."""
    coordinates = context.get_cached(_compute_previous_coordinates)
    return _TileStatistics(*_compute_tile_statistics_array(image, previous_image, coordinates))


def _compute_ground_truth_statistics(context: GroundTruthContext) -> _TileStatistics:
    assert context.previous
    image = get_medium_resolution_view(context.ground_truth).image
    previous_image = get_medium_resolution_view(context.previous.ground_truth).image
    return _compute_tile_statistics(context, image, previous_image)


def _compute_normalized_errors(
    prediction: PredictedFrame, previous_prediction: PredictedFrame
) -> _NormalizedTileErrors:
    """Return the variance-normalized warping errors of `prediction` and of the ground truth."""
    ground_truth_statistics = prediction.context.get_cached(_compute_ground_truth_statistics)
    predicted_statistics = _compute_tile_statistics(
        prediction.context,
        prediction.get_cached(downsample_prediction, MEDIUM_RESOLUTION_WIDTH_PX),
        previous_prediction.get_cached(downsample_prediction, MEDIUM_RESOLUTION_WIDTH_PX),
    )
    blur_penalty = _BLUR_PENALTY_FRACTION * ground_truth_statistics.variance_sums

    def normalize_errors(statistics: _TileStatistics) -> FloatArray:
        penalized_squared_errors = statistics.mean_squared_errors + blur_penalty
        return np.minimum(
            penalized_squared_errors
            / (statistics.variance_sums + blur_penalty + _NOISE_VARIANCE_GRAY_LEVELS_SQUARED),
            1,
        )

    return _NormalizedTileErrors(
        ground_truth_statistics.pixel_counts,
        normalize_errors(predicted_statistics),
        normalize_errors(ground_truth_statistics),
    )


def compute_flicker(prediction: PredictedFrame) -> float | None:
    """Return the excess warping error of `prediction` over the ground truth, clamped to at least 0.

    Both errors are means over tiles, normalized by each tile's variance. Return None for the first
    frame, or if no pixel is visible in the previous frame.
    """
    if prediction.previous is None:
        return None
    normalized_errors = _compute_normalized_errors(prediction, prediction.previous)
    if not normalized_errors.pixel_counts.any():
        return None
    predicted_mean = np.average(
        normalized_errors.predicted_errors, weights=normalized_errors.pixel_counts
    )
    ground_truth_mean = np.average(
        normalized_errors.ground_truth_errors, weights=normalized_errors.pixel_counts
    )
    return max(0.0, float(predicted_mean - ground_truth_mean))


def compute_flicker_map(
    prediction: PredictedFrame, previous_prediction: PredictedFrame
) -> tuple[FloatArray, int]:
    """Return the per-tile flicker from `previous_prediction` to `prediction`, and the tile size.

    The tile size is the side length in pixels of `prediction.image`.
    """
    normalized_errors = _compute_normalized_errors(prediction, previous_prediction)
    tile_side_px = _TILE_SIDE_PX * get_downsampling_factor(
        prediction.ground_truth, MEDIUM_RESOLUTION_WIDTH_PX
    )
    return np.maximum(
        normalized_errors.predicted_errors - normalized_errors.ground_truth_errors, 0
    ), tile_side_px
