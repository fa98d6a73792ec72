"""Carve voxels by their projections into segmented images and stereo depth maps."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray

from ..geometry.poses import FloatArray
from .fusion import DepthObservation
from .meshes import GridAxes

Points = NDArray[np.float32]  # (point, 3)

_MIN_VISIBLE_VIEW_FRACTION = 0.25  # A point must be inside this fraction of the images.
_PRUNING_INTERVAL_VIEWS = 8
# Stereo overestimates the depth of glossy surfaces, so it carves a point only if more than this
# fraction of the views that observe the point see a surface behind it.
_STEREO_MAX_EMPTY_FRACTION = 0.6
_MIN_STEREO_EMPTY_VOTES = 3
_RELATIVE_SURFACE_THICKNESS = 0.05  # A stereo surface occludes the points farther behind it.
_SURFACE_MARGIN_PX = 1.0  # A point is empty if it is this many pixel footprints before the surface.

f32 = np.float32


@dataclass(frozen=True)
class Silhouette:
    """The segmentation of one image, and the projection of a voxel grid into that image."""

    P: NDArray[np.float32]  # (3, 4)
    background_probability: NDArray[np.uint8]  # (height, width), scaled to 255


def create_grid_axes(
    lower_bound: FloatArray, upper_bound: FloatArray, voxel_size_m: float
) -> GridAxes:
    return [
        np.arange(start, stop + voxel_size_m, voxel_size_m).astype(np.float32)
        for start, stop in zip(lower_bound, upper_bound, strict=True)
    ]


def list_grid_points(axes: GridAxes) -> Points:
    return np.stack(np.meshgrid(*axes, indexing="ij", copy=False), -1).reshape(-1, 3)


@numba.njit(cache=True, nogil=True, error_model="numpy", fastmath=True)
def _accumulate_votes(points: Any, P: Any, background_probability: Any, votes: Any) -> None:
    """Add one image's votes on `points` to `votes`, which has shape (point, 2).

    The columns are the number of images that contain the point, and the sum of the bilinear
    samples of `background_probability / 255`. `P` is the 3×4 projection matrix.
    """
    height, width = background_probability.shape
    for i in range(len(points)):
        px, py, pz = points[i, 0], points[i, 1], points[i, 2]
        inverse_z = f32(1) / max(P[2, 0] * px + P[2, 1] * py + P[2, 2] * pz + P[2, 3], f32(1e-6))
        x = (P[0, 0] * px + P[0, 1] * py + P[0, 2] * pz + P[0, 3]) * inverse_z
        y = (P[1, 0] * px + P[1, 1] * py + P[1, 2] * pz + P[1, 3]) * inverse_z
        if 0 <= x < width - 1 and 0 <= y < height - 1:
            row, column = int(y), int(x)
            right_weight, bottom_weight = x - f32(column), y - f32(row)
            top = f32(background_probability[row, column])
            top += right_weight * (f32(background_probability[row, column + 1]) - top)
            bottom = f32(background_probability[row + 1, column])
            bottom += right_weight * (f32(background_probability[row + 1, column + 1]) - bottom)
            votes[i, 0] += f32(1)
            votes[i, 1] += (top + bottom_weight * (bottom - top)) * f32(1 / 255)


def compute_empty_fractions(
    points: Points, silhouettes: Sequence[Silhouette], max_fraction: float
) -> NDArray[np.float32]:
    """Return the mean background probability of each point's projections, up to `max_fraction`.

    A point that too few of `silhouettes` contain gets `max_fraction`.
    """
    fractions = np.full(len(points), max_fraction, np.float32)
    point_indices = np.arange(len(points))
    votes = np.zeros((len(points), 2), np.float32)
    min_view_count = _MIN_VISIBLE_VIEW_FRACTION * len(silhouettes)
    for view_count, silhouette in enumerate(silhouettes, start=1):
        _accumulate_votes(points, silhouette.P, silhouette.background_probability, votes)
        remaining_count = len(silhouettes) - view_count
        if remaining_count % _PRUNING_INTERVAL_VIEWS == 0:
            # Drop the points that the remaining images cannot bring below `max_fraction`.
            max_view_counts = votes[:, 0] + remaining_count
            is_kept = (max_view_counts >= min_view_count) & (
                votes[:, 1] < max_fraction * max_view_counts
            )
            points, votes, point_indices = (
                array.compress(is_kept, axis=0) for array in (points, votes, point_indices)
            )
    fractions[point_indices] = votes[:, 1] / votes[:, 0]
    return fractions


def find_stereo_empty_points(
    points_world: Points, observations: Sequence[DepthObservation]
) -> NDArray[np.bool_]:
    """Return the mask of the points behind which most of `observations` see a surface."""
    view_counts, empty_counts = np.zeros((2, len(points_world)), np.int32)
    for observation in observations:
        camera = observation.camera
        surface_inverse_depths, inverse_depths = camera.sample_image(
            observation.inverse_depth, points_world
        )
        view_counts += inverse_depths > surface_inverse_depths * (1 - _RELATIVE_SURFACE_THICKNESS)
        empty_counts += inverse_depths > surface_inverse_depths * (
            1 + _SURFACE_MARGIN_PX / camera.K[0, 0]
        )
    return (empty_counts >= _MIN_STEREO_EMPTY_VOTES) & (
        empty_counts > _STEREO_MAX_EMPTY_FRACTION * view_counts
    )
