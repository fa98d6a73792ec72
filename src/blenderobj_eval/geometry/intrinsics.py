"""Build and apply 3×3 pinhole intrinsics `K`, and adjust them for resizing and cropping."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from ..image_types import ImageSize
from .poses import FloatArray, Points, Poses

FitMode = Literal["crop", "stretch"]


def build_intrinsics(fx: float, fy: float, cx: float, cy: float) -> FloatArray:
    """Return the 3×3 `K` with the focal lengths `fx`, `fy` and principal point (`cx`, `cy`)."""
    return np.array([[fx, 0, cx], [0, fy, cy], [0, 0, 1]], np.float64)


def convert_from_corner_origin(K: FloatArray, size: ImageSize) -> FloatArray:
    """Return `K`, whose origin is the corner of an image of `size`, with pixel centers at integers.

    A principal point of exactly ((width − 1) / 2, (height − 1) / 2) is already converted.
    """
    if (2 * K[..., :2, 2] + 1 == size).all():
        return K
    return build_intrinsics(1, 1, -0.5, -0.5) @ K


def project_points(K: FloatArray, points_camera: Points) -> FloatArray:
    """Return the (column, row) pixel coordinates of `points_camera`, with shape (..., 2)."""
    return points_camera[..., :2] / points_camera[..., 2:] * K.diagonal()[:2] + K[:2, 2]


def unproject_pixels(K: FloatArray, pixels: NDArray[Any], depth_m: NDArray[Any]) -> Points:
    """Return the camera-frame points of `pixels` (..., 2) at the z-depths `depth_m` (...)."""
    normalized_xy = (pixels - K[:2, 2]) / K.diagonal()[:2]
    return np.concatenate([normalized_xy * depth_m[..., None], depth_m[..., None]], axis=-1)


def compute_reprojection_matrix(
    K_b: FloatArray, T_b_a: Poses, K_a: FloatArray
) -> NDArray[np.float32]:
    """Return the (..., 3, 4) matrix that maps (column, row, 1, inverse depth) in image a to image b.

    `K_a` and `K_b` are the intrinsics of the two images, and `T_b_a` maps camera a to camera b.
    The mapped pixel is homogeneous, and its last coordinate is (depth in b) / (depth in a).
    """
    pixel_to_ray_b = T_b_a[..., :3, :3] @ np.linalg.inv(K_a)
    return (K_b @ np.concatenate([pixel_to_ray_b, T_b_a[..., :3, 3:]], axis=-1)).astype(np.float32)


@dataclass(frozen=True)
class CropWindow:
    """A rectangle of an image, in pixels from the outer corner of its top-left pixel."""

    left: float
    top: float
    width: float
    height: float

    def compute_resize_matrix(self, output_size: ImageSize) -> FloatArray:
        """Return the 3×3 map from image pixels to pixels of this window resized to `output_size`.

        If the image has the intrinsics `K`, the resized window has `resize_matrix @ K`.
        """
        scale_x, scale_y = output_size[0] / self.width, output_size[1] / self.height
        offset_x, offset_y = (0.5 - self.left) * scale_x - 0.5, (0.5 - self.top) * scale_y - 0.5
        return build_intrinsics(scale_x, scale_y, offset_x, offset_y)


def compute_cover_size(original_size: ImageSize, output_size: ImageSize) -> ImageSize:
    """Return `original_size` scaled by the smallest factor with which it covers `output_size`."""
    scale = max(output_size[0] / original_size[0], output_size[1] / original_size[1])
    return round(original_size[0] * scale), round(original_size[1] * scale)


def compute_crop_window(
    original_size: ImageSize, output_size: ImageSize, fit_mode: FitMode
) -> CropWindow:
    """Return the window of an image of `original_size` that remains after resizing to `output_size`.

    The `fit_mode` "stretch" keeps the entire image. "crop" scales it to cover `output_size`, and
    then crops the center.
    """
    if fit_mode == "stretch":
        return CropWindow(0, 0, *original_size)
    output_width, output_height = output_size
    cover_width, cover_height = compute_cover_size(original_size, output_size)
    scale_x, scale_y = original_size[0] / cover_width, original_size[1] / cover_height
    return CropWindow(
        left=(cover_width - output_width) // 2 * scale_x,
        top=(cover_height - output_height) // 2 * scale_y,
        width=output_width * scale_x,
        height=output_height * scale_y,
    )
