"""Estimate the color transform of a predicted frame, from corresponding pixels after alignment."""

from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

from ...geometry.poses import FloatArray
from ...storage.video import Image
from ..downsampling import (
    LOW_RESOLUTION_WIDTH_PX,
    downsample_prediction,
    downsample_seen_mask,
    get_low_resolution_view,
)
from ..frame_context import GroundTruthFrame, PredictedFrame
from .align import CameraEstimate
from .camera_search import MIN_MUTUAL_INFORMATION_NATS, find_best_alignment
from .color_transform import IDENTITY_TRANSFORM, Colors, ColorTransform, fit_color_transform
from .warping import compute_view_reprojection, project_pixels, warp_image

_BLUR_SIGMA_PX = 0.8
_BACKGROUND_STRIDE_PX = 4
_MAX_OBJECT_SAMPLE_COUNT = 1000
_MIN_SAMPLE_COUNT = 16
# This factor applies to surfaces that the source does not show, and to an unaligned background.
_UNRELIABLE_WEIGHT_FACTOR = 0.03
# A sample's weight is the reciprocal of its noise variance plus the variance of its neighborhood,
# since a small misalignment changes its color by the latter.
_NOISE_VARIANCE, _NEIGHBORHOOD_SIDE_PX = 0.03**2, 5


@dataclass(frozen=True)
class _ColorSamples:
    """The pixels of a ground-truth view on which a color transform is fitted."""

    pixel_indices: NDArray[np.intp]  # (n,), into the flattened view
    homogeneous_pixels: NDArray[np.float32]  # (1, n, 4)
    colors: Colors  # (n, 3)
    weights: FloatArray  # (n,); those of the background sum to 1, and so do those of the objects
    is_background: NDArray[np.bool_]  # (n,)


def _blur_colors(image: Image) -> Colors:
    return cv2.GaussianBlur(image * np.float32(1 / 255), (0, 0), _BLUR_SIGMA_PX)


def _select_color_samples(frame: GroundTruthFrame) -> _ColorSamples:
    """Sample the background of `frame` on a sparse grid, and its objects densely."""
    view = get_low_resolution_view(frame)
    colors = _blur_colors(view.image)
    kernel_size = _NEIGHBORHOOD_SIDE_PX, _NEIGHBORHOOD_SIDE_PX
    variances = cv2.blur(colors * colors, kernel_size) - np.square(cv2.blur(colors, kernel_size))

    has_depth = view.depth_m >= 0
    object_mask = np.zeros_like(has_depth) if view.instance_map is None else view.instance_map > 0
    grid_mask = np.zeros_like(has_depth)
    grid_mask[1::_BACKGROUND_STRIDE_PX, 1::_BACKGROUND_STRIDE_PX] = True
    background_indices = np.flatnonzero(has_depth & grid_mask & ~object_mask)
    object_indices = np.flatnonzero(has_depth & object_mask)
    object_indices = object_indices[:: 1 + len(object_indices) // _MAX_OBJECT_SAMPLE_COUNT]

    pixel_indices = np.concatenate([background_indices, object_indices])
    is_background = np.arange(len(pixel_indices)) < len(background_indices)
    weights = 1 / (_NOISE_VARIANCE + variances.reshape(-1, 3)[pixel_indices].sum(1, np.float64))
    for group_mask in (is_background, ~is_background):
        weights[group_mask] /= weights[group_mask].sum()
    colors = colors.reshape(-1, 3)[pixel_indices]
    homogeneous_pixels = view.homogeneous_pixels.reshape(1, -1, 4)[:, pixel_indices]
    return _ColorSamples(pixel_indices, homogeneous_pixels, colors, weights, is_background)


def estimate_color_transform(prediction: PredictedFrame) -> ColorTransform:
    """Return the transform from the ground truth's colors to those of `prediction`.

    Call this function through `prediction.get_cached`, so that all metrics share the result.
    """
    alignment, reference_frame = prediction.get_cached(find_best_alignment)
    camera = alignment.camera
    if alignment.score < MIN_MUTUAL_INFORMATION_NATS:
        reference_frame = prediction.ground_truth
        camera = CameraEstimate(reference_frame.T_world_camera)
    K = camera.compute_intrinsics(get_low_resolution_view(prediction.ground_truth).K)
    reprojection_matrix = compute_view_reprojection(
        get_low_resolution_view(reference_frame), K, camera.T_world_camera
    )
    samples = reference_frame.get_cached(_select_color_samples)
    if len(samples.colors) < _MIN_SAMPLE_COUNT:
        return IDENTITY_TRANSFORM
    predicted_colors, is_in_view = warp_image(
        _blur_colors(prediction.get_cached(downsample_prediction, LOW_RESOLUTION_WIDTH_PX)),
        project_pixels(samples.homogeneous_pixels, reprojection_matrix),
    )
    weights = samples.weights * is_in_view[0]
    if reference_frame is prediction.ground_truth:
        seen_mask = prediction.context.get_cached(downsample_seen_mask, LOW_RESOLUTION_WIDTH_PX)
        weights[~seen_mask.ravel()[samples.pixel_indices]] *= _UNRELIABLE_WEIGHT_FACTOR
    has_foreign_background = alignment.background_mutual_information < MIN_MUTUAL_INFORMATION_NATS
    if has_foreign_background and not samples.is_background.all():
        weights[samples.is_background] *= _UNRELIABLE_WEIGHT_FACTOR
        initial_weights = weights * ~samples.is_background
    else:  # an object may be missing, displaced or recolored, but the background is aligned
        initial_weights = weights * samples.is_background
    if np.count_nonzero(initial_weights) < _MIN_SAMPLE_COUNT:
        return IDENTITY_TRANSFORM
    return fit_color_transform(samples.colors, predicted_colors[0], weights, initial_weights)


def measure_color_shift(prediction: PredictedFrame) -> float:
    """Return the mean ΔE by which the color transform of `prediction` moves the ground truth."""
    image = get_low_resolution_view(prediction.ground_truth).image
    colors = image[::_BACKGROUND_STRIDE_PX, ::_BACKGROUND_STRIDE_PX] * np.float32(1 / 255)
    return prediction.get_cached(estimate_color_transform).compute_mean_difference(colors)
