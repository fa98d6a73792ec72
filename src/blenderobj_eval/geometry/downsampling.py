"""Downsample images and intrinsics by an integer factor."""

from typing import Any

import cv2
import numpy as np

from .intrinsics import build_intrinsics
from .poses import FloatArray


def downsample_area(image: Any, factor: int) -> Any:
    """Return the mean of each `factor`×`factor` block of `image`. Incomplete blocks are dropped."""
    height, width = (max(1, side_px // factor) for side_px in image.shape[:2])
    cropped_image = image[: height * factor, : width * factor]
    return cv2.resize(cropped_image, (width, height), interpolation=cv2.INTER_AREA)


def downsample_nearest(image: Any, factor: int) -> Any:
    """Return the center pixel of each `factor`×`factor` block of the (height, width) `image`.

    Use this for depth and instance ids, which must not be averaged across an edge.
    """
    height, width = (side_px // factor for side_px in image.shape)
    block_centers = image[factor // 2 :: factor, factor // 2 :: factor]
    return np.ascontiguousarray(block_centers[:height, :width])


def downsample_intrinsics(K: FloatArray, factor: int) -> FloatArray:
    """Return the intrinsics of an image with intrinsics `K` after `downsample_area`."""
    scale, offset_px = 1 / factor, 0.5 / factor - 0.5
    return build_intrinsics(scale, scale, offset_px, offset_px) @ K
