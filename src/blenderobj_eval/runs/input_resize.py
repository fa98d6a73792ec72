"""Resize frames to a model's input size, as CamXTime and the models' data loaders do."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..geometry.intrinsics import FitMode, compute_crop_window
from ..geometry.resampling import resample_window
from ..image_types import ImageSize
from ..storage import video


def resize_image(image: video.Image, size: ImageSize, fit: FitMode = "crop") -> video.Image:
    """Resize `image` to the (width, height) `size`, with an antialiased bilinear filter.

    `fit` selects whether a different aspect ratio is center-cropped or stretched.
    """
    original_size = image.shape[1], image.shape[0]
    if original_size == size:
        return image
    return resample_window(image, compute_crop_window(original_size, size, fit), size, "bilinear")


def resize_layer_nearest(layer: NDArray[Any], size: ImageSize) -> NDArray[Any]:
    """Center-crop and resize the depth or instance map `layer` to the (width, height) `size`.

    Nearest-neighbor sampling is used, because interpolation across an object boundary would produce
    invalid depths and instance ids.
    """
    window = compute_crop_window((layer.shape[1], layer.shape[0]), size, "crop")
    column_coordinates = window.left + (np.arange(size[0]) + 0.5) * window.width / size[0]
    row_coordinates = window.top + (np.arange(size[1]) + 0.5) * window.height / size[1]
    return layer[np.ix_(row_coordinates.astype(int), column_coordinates.astype(int))]
