"""Estimate the depth of a bullet-time frame by plane-sweep stereo against neighboring frames."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import cv2
import numba
import numpy as np
from numpy.typing import NDArray

from ..geometry import poses
from ..storage.video import Image
from .meshes import InverseDepth
from .views import PinholeCamera, Viewpoint

FloatImage = NDArray[np.float32]  # (height, width)

_MATCHING_WINDOW_SIZE_PX = 7
_NOISE_GRAY_LEVELS = 1.5  # Texture whose contrast is below this many 8-bit levels is attenuated.
_MIN_RELATIVE_DEPTH = 0.2  # The unit is the distance from the cameras to the objects.
_MIN_MATCH_SCORE = 0.55
_MIN_MATCH_SCORE_RANGE = 0.15  # A sweep's maximum score must exceed its minimum by this amount.
_MAX_REFINEMENT_SCORE_LOSS = 0.15
# The band-pass filter is a difference of Gaussians. The local contrast uses the coarse sigma.
_FINE_SIGMA_PX, _COARSE_SIGMA_PX = 0.6, 2
_TEXTURE_ENERGY_REGULARIZER = 0.1  # The unit is squared normalized contrast.
# A match score is a weighted mean of the similarities to the preceding and the following views.
_HIGHER_SIMILARITY_WEIGHT, _LOWER_SIMILARITY_WEIGHT = 0.7, 0.3
_MIN_SIMILARITY_RATIO = 0.4  # The lower similarity is clamped to this fraction of the higher one.
_MIN_BASELINE_M = 1e-3  # The baseline can be 0 where a trajectory reverses.
_INITIAL_SWEEP_STEP_PX = 1.5  # The disparity between consecutive planes of the initial sweep.
_REFINEMENT_RADIUS_PX = 2  # A refinement pass searches within this disparity of the estimate.
_REFINEMENT_PLANE_COUNT = 7
# The neighbors of each refinement pass, as offsets in keyframes. The baseline grows with each pass.
_NEIGHBOR_OFFSETS_BY_PASS = (1, 2), (2, 4), (3, 6)

f32 = np.float32


def apply_box_filter(image: Any, window_size_px: int = _MATCHING_WINDOW_SIZE_PX) -> FloatImage:
    return cv2.blur(image, (window_size_px, window_size_px))


def normalize_contrast(image: Image) -> FloatImage:
    """Return the band-passed luminance of `image` divided by its local contrast.

    The normalization makes matching insensitive to shadows.
    """
    gray_image = cv2.cvtColor(image.astype(np.float32), cv2.COLOR_RGB2GRAY)
    band_pass_image = cv2.GaussianBlur(
        gray_image, (0, 0), sigmaX=_FINE_SIGMA_PX
    ) - cv2.GaussianBlur(gray_image, (0, 0), sigmaX=_COARSE_SIGMA_PX)
    return band_pass_image / np.sqrt(
        cv2.GaussianBlur(band_pass_image * band_pass_image, (0, 0), sigmaX=_COARSE_SIGMA_PX)
        + _NOISE_GRAY_LEVELS**2
    )


@dataclass(frozen=True)
class StereoView:
    """The contrast-normalized image of one camera at one scene frame."""

    camera: PinholeCamera
    texture: FloatImage

    @classmethod
    def from_viewpoint(cls, viewpoint: Viewpoint, time_index: int) -> "StereoView":
        return cls(viewpoint.camera, normalize_contrast(viewpoint.images[time_index]))


Neighbors = tuple[list[StereoView], list[StereoView]]  # The preceding and the following views.


def build_bullet_time_views(viewpoints: Sequence[Viewpoint]) -> list[list[StereoView]]:
    """Return one view of each of `viewpoints` per bullet-time sample, indexed [sample][viewpoint]."""
    return [
        [StereoView.from_viewpoint(viewpoint, time_index) for viewpoint in viewpoints]
        for time_index in range(viewpoints[0].bullet_time_count)
    ]


@numba.njit(cache=True, nogil=True, error_model="numpy", fastmath=True)
def _accumulate_similarity_terms(
    texture: Any,
    neighbor_texture: Any,
    M: Any,
    inverse_depth: Any,
    inverse_depth_offset: Any,
    similarity_terms: Any,
) -> None:
    """Warp `neighbor_texture`, and add each pixel's terms to `similarity_terms`.

    The warp applies the 3×4 reprojection matrix `M` at `inverse_depth + inverse_depth_offset`. Let
    a be a pixel of `texture`, and b the corresponding bilinear sample of `neighbor_texture`.
    `similarity_terms[0]` accumulates 2ab, and `similarity_terms[1]` accumulates a² + b².
    """
    height, width = neighbor_texture.shape
    warped_x, warped_y = np.empty((2, texture.shape[1]), np.float32)
    for row in range(len(texture)):
        x0, y0 = M[0, 1] * f32(row) + M[0, 2], M[1, 1] * f32(row) + M[1, 2]
        z0 = M[2, 1] * f32(row) + M[2, 2]
        for column in range(len(warped_x)):
            column_x = f32(column)
            candidate_inverse_depth = inverse_depth[row, column] + inverse_depth_offset
            inverse_z = f32(1) / max(
                M[2, 0] * column_x + z0 + M[2, 3] * candidate_inverse_depth, f32(1e-6)
            )
            warped_x[column] = (
                M[0, 0] * column_x + x0 + M[0, 3] * candidate_inverse_depth
            ) * inverse_z
            warped_y[column] = (
                M[1, 0] * column_x + y0 + M[1, 3] * candidate_inverse_depth
            ) * inverse_z
        for column in range(len(warped_x)):
            x, y = warped_x[column], warped_y[column]
            if 0 <= x < width - 1 and 0 <= y < height - 1:
                top_row, left_column = np.uint32(y), np.uint32(x)
                bottom_row, right_column = top_row + np.uint32(1), left_column + np.uint32(1)
                fraction_x = x - f32(left_column)
                top_intensity = neighbor_texture[top_row, left_column] + fraction_x * (
                    neighbor_texture[top_row, right_column] - neighbor_texture[top_row, left_column]
                )
                bottom_intensity = neighbor_texture[bottom_row, left_column] + fraction_x * (
                    neighbor_texture[bottom_row, right_column]
                    - neighbor_texture[bottom_row, left_column]
                )
                intensity = texture[row, column]
                neighbor_intensity = top_intensity + (y - f32(top_row)) * (
                    bottom_intensity - top_intensity
                )
                similarity_terms[0, row, column] += f32(2) * intensity * neighbor_intensity
                similarity_terms[1, row, column] += (
                    intensity * intensity + neighbor_intensity * neighbor_intensity
                )


def iter_similarities(
    view: StereoView,
    neighbors: Sequence[StereoView],
    inverse_depth: InverseDepth,
    inverse_depth_offsets: Iterable[float],
    window_size_px: int = _MATCHING_WINDOW_SIZE_PX,
) -> Iterator[FloatImage]:
    """Yield the similarity of `view` and `neighbors` at `inverse_depth` plus each of `inverse_depth_offsets`.

    The similarity is mean(2ab) / (mean(a² + b²) + `_TEXTURE_ENERGY_REGULARIZER`), where a is a
    pixel of `view.texture` and b is the corresponding pixel of a neighbor's warped texture. Each term
    is summed over `neighbors`, and averaged over a square window of side `window_size_px`. The
    similarity approaches 1 where the textures match, and is near 0 where there is no texture.
    """
    reprojection_matrices = [
        view.camera.compute_reprojection_matrix(neighbor.camera) for neighbor in neighbors
    ]
    similarity_terms = np.empty((2, *inverse_depth.shape), np.float32)
    for offset in inverse_depth_offsets:
        similarity_terms[:] = 0
        for neighbor, reprojection_matrix in zip(neighbors, reprojection_matrices, strict=True):
            _accumulate_similarity_terms(
                view.texture,
                neighbor.texture,
                reprojection_matrix,
                inverse_depth,
                f32(offset),
                similarity_terms,
            )
        yield apply_box_filter(similarity_terms[0], window_size_px) / (
            apply_box_filter(similarity_terms[1], window_size_px) + f32(_TEXTURE_ENERGY_REGULARIZER)
        )


@numba.njit(cache=True, nogil=True, error_model="numpy", fastmath=True)
def _update_score_peak(
    preceding_similarity: Any, following_similarity: Any, offset_index: int, peak_state: Any
) -> None:
    """Update the best match score of each pixel in `peak_state` with one plane of a depth sweep.

    `preceding_similarity` and `following_similarity` are the per-pixel similarities to the
    preceding and the following views, at the plane `offset_index`. A surface may be occluded in one
    of these groups of views, so the higher similarity has more weight in the score.

    `peak_state` has shape (6, pixel). Its rows are: 0, the offset index of the peak; 1, the peak
    score; 2 and 3, the scores at the offsets before and after the peak; 4, the latest score; 5, the
    minimum score.
    """
    for pixel_index in range(len(preceding_similarity)):
        max_similarity = max(preceding_similarity[pixel_index], following_similarity[pixel_index])
        min_similarity = min(preceding_similarity[pixel_index], following_similarity[pixel_index])
        score = f32(_HIGHER_SIMILARITY_WEIGHT) * max_similarity + f32(
            _LOWER_SIMILARITY_WEIGHT
        ) * max(min_similarity, f32(_MIN_SIMILARITY_RATIO) * max_similarity)
        if score > peak_state[1, pixel_index]:
            (
                peak_state[0, pixel_index],
                peak_state[1, pixel_index],
                peak_state[2, pixel_index],
                peak_state[3, pixel_index],
            ) = (
                offset_index,
                score,
                peak_state[4, pixel_index],
                score,
            )
        elif peak_state[0, pixel_index] == offset_index - 1:
            peak_state[3, pixel_index] = score
        peak_state[4, pixel_index], peak_state[5, pixel_index] = (
            score,
            min(score, peak_state[5, pixel_index]) if offset_index else score,
        )


def _sweep_depths(
    view: StereoView, neighbors: Neighbors, inverse_depth: InverseDepth, inverse_depth_offsets: Any
) -> tuple[InverseDepth, FloatImage, FloatImage]:
    """Search `inverse_depth + inverse_depth_offsets` for each pixel's best match.

    `inverse_depth_offsets` are evenly spaced.

    Returns:
        The inverse depth of the peak, refined by parabolic interpolation; the peak score; and the
        difference between the maximum and the minimum score.
    """
    peak_state = np.full((6, inverse_depth.size), -1, np.float32)
    similarities = (
        iter_similarities(view, views, inverse_depth, inverse_depth_offsets) for views in neighbors
    )
    for offset_index, (preceding_similarity, following_similarity) in enumerate(
        zip(*similarities, strict=True)
    ):
        _update_score_peak(
            preceding_similarity.ravel(), following_similarity.ravel(), offset_index, peak_state
        )
    peak_index, peak_score, previous_offset_score, next_offset_score, _, min_score = (
        peak_state.reshape(6, *inverse_depth.shape)
    )
    curvature = 2 * peak_score - previous_offset_score - next_offset_score
    fractional_index_offset = (next_offset_score - previous_offset_score) / np.maximum(
        2 * curvature, 1e-6
    )
    fractional_index_offset[(peak_index == 0) | (peak_index == len(inverse_depth_offsets) - 1)] = 0
    offset_spacing = f32(inverse_depth_offsets[1] - inverse_depth_offsets[0])
    best_inverse_depth = (
        inverse_depth
        + f32(inverse_depth_offsets[0])
        + (peak_index + fractional_index_offset) * offset_spacing
    )
    return best_inverse_depth, peak_score, peak_score - min_score


def compute_inverse_depth_step(view: StereoView, neighbors: Sequence[StereoView]) -> float:
    """Return the change of inverse depth that corresponds to one pixel of disparity.

    The disparity is measured between `view` and the view in `neighbors` with the largest baseline.
    """
    T_world_neighbor = np.array([neighbor.camera.T_world_camera for neighbor in neighbors])
    baseline_m = poses.compute_baseline_m(view.camera.T_world_camera, T_world_neighbor).max()
    return float(1 / view.camera.K[0, 0] / max(baseline_m, _MIN_BASELINE_M))


def select_neighbors(
    views: Sequence[StereoView], view_index: int, index_offsets: Sequence[int]
) -> Neighbors:
    """Return the `views` that lie `index_offsets` before `view_index`, and those that lie after it.

    Indices are clamped to the range of `views`. The first and the last view have neighbors in only
    one direction, so those neighbors are returned in both lists.
    """
    preceding_indices = {max(view_index - offset, 0) for offset in index_offsets} - {view_index}
    following_indices = {min(view_index + offset, len(views) - 1) for offset in index_offsets} - {
        view_index
    }
    preceding_views = [views[i] for i in sorted(preceding_indices)]
    following_views = [views[i] for i in sorted(following_indices)]
    return preceding_views or following_views, following_views or preceding_views


def estimate_inverse_depth(
    views: Sequence[StereoView], view_index: int, object_distance_m: float
) -> InverseDepth:
    """Return the inverse depth of `views[view_index]`, or NaN where there is no reliable match.

    `views` are the keyframes of one trajectory, at one scene frame. The search covers depths from
    `_MIN_RELATIVE_DEPTH * object_distance_m` to infinity.
    """
    view = views[view_index]
    neighbors = select_neighbors(views, view_index, _NEIGHBOR_OFFSETS_BY_PASS[0])
    inverse_depth_step = _INITIAL_SWEEP_STEP_PX * compute_inverse_depth_step(
        view, neighbors[0] + neighbors[1]
    )
    inverse_depth_offsets = np.arange(
        -inverse_depth_step,
        1 / (_MIN_RELATIVE_DEPTH * object_distance_m) + inverse_depth_step,
        inverse_depth_step,
    )
    inverse_depth, score, _ = _sweep_depths(
        view, neighbors, np.zeros_like(view.texture), inverse_depth_offsets
    )
    has_distinct_peak = np.zeros(inverse_depth.shape, np.bool_)
    # Each pass searches around the smoothed estimate, so its windows follow the surface's slant.
    for neighbor_offsets in _NEIGHBOR_OFFSETS_BY_PASS:
        neighbors = select_neighbors(views, view_index, neighbor_offsets)
        inverse_depth_step = compute_inverse_depth_step(view, neighbors[0] + neighbors[1])
        smoothed_inverse_depth = cv2.medianBlur(cv2.medianBlur(inverse_depth, ksize=5), ksize=5)
        smoothed_inverse_depth = cv2.bilateralFilter(
            smoothed_inverse_depth, d=7, sigmaColor=3 * inverse_depth_step, sigmaSpace=3
        )
        inverse_depth_offsets = (
            np.linspace(-_REFINEMENT_RADIUS_PX, _REFINEMENT_RADIUS_PX, _REFINEMENT_PLANE_COUNT)
            * inverse_depth_step
        )
        refined_inverse_depth, refined_score, score_range = _sweep_depths(
            view, neighbors, smoothed_inverse_depth, inverse_depth_offsets
        )
        is_accepted = refined_score > score - _MAX_REFINEMENT_SCORE_LOSS
        inverse_depth = np.where(is_accepted, refined_inverse_depth, inverse_depth)
        score = np.where(is_accepted, refined_score, score)
        # An edge that is parallel to the epipolar lines matches at every depth, and has no peak.
        has_distinct_peak |= is_accepted & (score_range > _MIN_MATCH_SCORE_RANGE)
    return np.where(has_distinct_peak & (score >= _MIN_MATCH_SCORE), inverse_depth, f32(np.nan))
