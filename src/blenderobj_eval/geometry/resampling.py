"""Crop an image to a subpixel window and resize it, in one resampling step."""

from typing import Literal

import numpy as np
from numpy.typing import NDArray

from ..image_types import ImageSize
from .intrinsics import CropWindow

ResamplingFilter = Literal["bilinear", "bicubic", "lanczos"]


def resample_window(
    image: NDArray[np.uint8],
    window: CropWindow,
    size: ImageSize,
    resampling_filter: ResamplingFilter,
) -> NDArray[np.uint8]:
    """Return `window` of `image`, resized to `size` with the antialiased `resampling_filter`."""
    from PIL import Image

    # Rounding errors can move the right or bottom edge outside the image, which Pillow rejects.
    right = min(window.left + window.width, image.shape[1])
    bottom = min(window.top + window.height, image.shape[0])
    crop_box = window.left, window.top, right, bottom
    pillow_filter = Image.Resampling[resampling_filter.upper()]
    return np.array(Image.fromarray(image).resize(size, pillow_filter, crop_box))
