"""Align a prediction with the pixel grid of a reference that has a different size."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..geometry.intrinsics import CropWindow, FitMode, compute_crop_window
from ..geometry.resampling import resample_window
from ..image_types import ImageSize
from ..storage import video

Crop = tuple[int, int, int, int]  # left, top, width, height, in the reference's pixels

_ROUNDING_TOLERANCE_PX = 1e-6


@dataclass(frozen=True)
class ResizeSpec:
    """The mapping between the pixels of a prediction and those of its reference."""

    reference_size: ImageSize
    prediction_size: ImageSize
    fit: FitMode | None = None  # required only if the sizes differ

    @property
    def window(self) -> CropWindow:
        """The region of the reference that the prediction shows."""
        return compute_crop_window(self.reference_size, self.prediction_size, self.fit or "stretch")

    def resample_frame(self, frame: video.Image, crop: Crop) -> video.Image:
        """Resample the predicted `frame` onto the reference's pixel grid with a bicubic filter.

        Only the region `crop` is returned. It is (left, top, width, height) in reference pixels.
        """
        if self.prediction_size == self.reference_size:
            return crop_image(frame, crop)
        window = self.window
        left, top, width, height = crop
        reference_corners = np.array([[left, top], [left + width, top + height]])
        window_corners = reference_corners - [window.left, window.top]
        normalized_corners = np.clip(window_corners / [window.width, window.height], 0, 1)
        top_left, bottom_right = normalized_corners * self.prediction_size
        prediction_window = CropWindow(*top_left, *(bottom_right - top_left))
        return resample_window(frame, prediction_window, (width, height), "bicubic")


def crop_image(image: Any, crop: Crop) -> Any:
    """Return the region `crop` (left, top, width, height) of `image` as a contiguous array."""
    left, top, width, height = crop
    return np.ascontiguousarray(image[top : top + height, left : left + width])


def is_crop_inside(inner_crop: Crop, outer_crop: Crop) -> bool:
    """Return whether `inner_crop` is not empty and is contained in `outer_crop`."""
    left, top, width, height = inner_crop
    outer_left, outer_top, outer_width, outer_height = outer_crop
    return (
        outer_left <= left < left + width <= outer_left + outer_width
        and outer_top <= top < top + height <= outer_top + outer_height
    )


def compute_common_crop(resize_specs: Iterable[ResizeSpec]) -> Crop:
    """Return the largest whole-pixel region of the reference that every prediction shows.

    `resize_specs` has one entry per prediction. The result is (left, top, width, height).
    """
    windows = [spec.window for spec in resize_specs]
    left = math.ceil(max(window.left for window in windows) - _ROUNDING_TOLERANCE_PX)
    top = math.ceil(max(window.top for window in windows) - _ROUNDING_TOLERANCE_PX)
    right = math.floor(
        min(window.left + window.width for window in windows) + _ROUNDING_TOLERANCE_PX
    )
    bottom = math.floor(
        min(window.top + window.height for window in windows) + _ROUNDING_TOLERANCE_PX
    )
    return left, top, right - left, bottom - top
