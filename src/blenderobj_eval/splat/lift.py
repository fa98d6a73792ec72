"""Lift an RGB-D image to one Gaussian per pixel."""

from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray

from ..geometry.poses import FloatArray, Poses
from ..storage.video import Image
from .gaussians import (
    ATTRIBUTE_ROW_COUNT,
    COLOR_ROW,
    COVARIANCE_ROW,
    CUTOFF_ROW,
    OPACITY_ROW,
    SORT_BIAS_ROW,
    Gaussians,
    compute_cutoff_sigmas,
)

f32 = np.float32
SKY_DEPTH_M = f32(1000)
# The smallest sigma that keeps alpha > 0.5 between four adjacent Gaussians, at any magnification.
GAUSSIAN_SIGMA_PX = 0.42
_GAUSSIAN_OPACITY = 0.95
_MAX_SLANT_TANGENT = f32(25)  # A steeper gradient is treated as a depth discontinuity.
# The second difference of depth that a smooth surface may have because of depth quantization.
_DEPTH_QUANTIZATION_TOLERANCE_M = f32(0.001)
# Strict depth order makes each Gaussian occlude its farther neighbor, which shifts a slanted surface
# by half a pixel. These sort biases, indexed by (row % 2, column % 2), give a pixel's two opposite
# neighbors the same bias, so that both sort in front of the pixel or both behind it.
_SORT_BIASES = np.array([[-4.5, 1.5], [4.5, -1.5]], np.float32)


@numba.njit(inline="always", error_model="numpy")
def _compute_relative_gradient(
    previous_inverse_depth: Any,
    center_inverse_depth: Any,
    next_inverse_depth: Any,
    max_relative_gradient: Any,
) -> Any:
    """Return the gradient of inverse depth per pixel, divided by the inverse depth `center_inverse_depth`.

    `previous_inverse_depth`, `center_inverse_depth` and `next_inverse_depth` are the inverse depths of three adjacent
    pixels. The central difference is used on a smooth surface, and the smaller one-sided difference
    at a discontinuity. Return 0 if the magnitude of the relative gradient is at least
    `max_relative_gradient`.
    """
    backward_difference = center_inverse_depth - previous_inverse_depth
    forward_difference = next_inverse_depth - center_inverse_depth
    one_sided_difference = (
        backward_difference
        if abs(backward_difference) < abs(forward_difference)
        else forward_difference
    )
    gradient = (
        (backward_difference + forward_difference) * f32(0.5)
        if abs(backward_difference - forward_difference)
        <= abs(one_sided_difference)
        + center_inverse_depth * center_inverse_depth * _DEPTH_QUANTIZATION_TOLERANCE_M
        else one_sided_difference
    )
    return (
        gradient / center_inverse_depth
        if abs(gradient) < max_relative_gradient * center_inverse_depth
        else f32(0)
    )


@numba.njit(cache=True, nogil=True, error_model="numpy", fastmath={"contract"})
def _fill_means_and_covariances(
    padded_inverse_depth: Any, intrinsics: Any, T_world_camera: Any, sigma_px: Any, attributes: Any
) -> None:
    """Write each pixel's mean and covariance, in the world frame, to `attributes`.

    `padded_inverse_depth` is padded by one pixel on every side. `intrinsics` is (fx, fy, cx, cy).
    `sigma_px` is the standard deviation of each Gaussian in the image. `attributes` has the layout
    of `Gaussians.attributes`.
    """
    height, width = padded_inverse_depth.shape[0] - 2, padded_inverse_depth.shape[1] - 2
    inverse_fx = f32(1) / intrinsics[0]
    inverse_fy = f32(1) / intrinsics[1]
    cx = intrinsics[2]
    cy = intrinsics[3]
    scratch_buffer = np.empty((9, width), np.float32)  # depth, 2 gradients and 2 tangent vectors
    for row in range(height):
        row_above = padded_inverse_depth[row]
        center_row = padded_inverse_depth[row + 1]
        row_below = padded_inverse_depth[row + 2]
        normalized_y = (f32(row) - cy) * inverse_fy
        row_slice = slice(row * width, (row + 1) * width)
        for axis in range(3):
            right_component = T_world_camera[axis, 0]
            down_component = T_world_camera[axis, 1]
            forward_component = T_world_camera[axis, 2]
            origin_component = T_world_camera[axis, 3]
            mean_components = attributes[axis, row_slice]
            tangent_x = scratch_buffer[3 + axis]
            tangent_y = scratch_buffer[6 + axis]
            depths = scratch_buffer[0]
            gradients_x = scratch_buffer[1]
            gradients_y = scratch_buffer[2]
            if axis == 0:
                for i in range(width):
                    depths[i] = f32(1) / center_row[i + 1]
                    gradients_x[i] = _compute_relative_gradient(
                        center_row[i],
                        center_row[i + 1],
                        center_row[i + 2],
                        _MAX_SLANT_TANGENT * inverse_fx,
                    )
                    gradients_y[i] = _compute_relative_gradient(
                        row_above[i + 1],
                        center_row[i + 1],
                        row_below[i + 1],
                        _MAX_SLANT_TANGENT * inverse_fy,
                    )
            for i in range(width):
                z = depths[i]
                ray_component = (
                    right_component * (f32(i) - cx) * inverse_fx
                    + down_component * normalized_y
                    + forward_component
                )
                mean_components[i] = origin_component + z * ray_component
                tangent_x[i] = (
                    sigma_px * z * (right_component * inverse_fx - gradients_x[i] * ray_component)
                )
                tangent_y[i] = (
                    sigma_px * z * (down_component * inverse_fy - gradients_y[i] * ray_component)
                )
        covariance_row = COVARIANCE_ROW
        for axis_a in range(3):
            for axis_b in range(axis_a, 3):
                covariance_entries = attributes[covariance_row, row_slice]
                tangent_x_a = scratch_buffer[3 + axis_a]
                tangent_x_b = scratch_buffer[3 + axis_b]
                tangent_y_a = scratch_buffer[6 + axis_a]
                tangent_y_b = scratch_buffer[6 + axis_b]
                for i in range(width):
                    covariance_entries[i] = (
                        tangent_x_a[i] * tangent_x_b[i] + tangent_y_a[i] * tangent_y_b[i]
                    )
                covariance_row += 1


def lift_by_depth(
    image: Image, depth_m: NDArray[np.float32], K: FloatArray, T_world_camera: Poses
) -> Gaussians:
    """Return one Gaussian per pixel of `image`: a flat disk tangent to the local surface.

    The camera has the intrinsics `K` and the pose `T_world_camera`. A pixel whose `depth_m` is 0
    shows the sky, and is placed at `SKY_DEPTH_M`. A pixel whose `depth_m` is negative has an
    unknown depth, and is omitted.
    """
    height, width = depth_m.shape
    inverse_depth = 1 / np.where(depth_m > 0, depth_m, SKY_DEPTH_M)
    inverse_depth = np.pad(inverse_depth, 1, "reflect", reflect_type="odd")
    attributes = np.empty((ATTRIBUTE_ROW_COUNT, height * width), np.float32)
    intrinsics = np.array([K[0, 0], K[1, 1], K[0, 2], K[1, 2]], np.float32)
    _fill_means_and_covariances(
        inverse_depth,
        intrinsics,
        T_world_camera.astype(np.float32),
        f32(GAUSSIAN_SIGMA_PX),
        attributes,
    )
    attributes[OPACITY_ROW], attributes[CUTOFF_ROW] = (
        _GAUSSIAN_OPACITY,
        compute_cutoff_sigmas(_GAUSSIAN_OPACITY),
    )
    for channel in range(3):
        np.multiply(
            image.reshape(-1, 3)[:, channel], f32(1 / 255), out=attributes[COLOR_ROW + channel]
        )
    sort_biases = attributes[SORT_BIAS_ROW].reshape(height, width)
    for row_parity in (0, 1):
        sort_biases[row_parity::2] = np.resize(_SORT_BIASES[row_parity], width)
    if depth_m.min() >= 0:
        return Gaussians(attributes)
    return Gaussians(attributes.compress(depth_m.ravel() >= 0, axis=1))
