"""Detect the pixels of a viewpoint that are unchanged between two time samples."""

from collections.abc import Sequence
from itertools import combinations
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from ..storage.video import Image
from .stereo import apply_box_filter, normalize_contrast

_MAX_COLOR_DIFFERENCE_LEVELS = 4
_MIN_TEXTURE_SIMILARITY = 0.9
_MAX_CHROMATICITY_DIFFERENCE = 0.06
_CHROMATICITY_OFFSET_LEVELS = 10  # This offset to each 8-bit channel stabilizes dark pixels.
# This term, in units of squared normalized contrast, prevents untextured windows from matching.
_TEXTURE_ENERGY_REGULARIZER = 0.05


def _compute_chromaticity(image: Image) -> NDArray[np.float32]:
    """Return the channels of each pixel of `image` divided by their sum.

    `_CHROMATICITY_OFFSET_LEVELS` is first added to each channel.
    """
    offset_image = image + np.float32(_CHROMATICITY_OFFSET_LEVELS)
    return offset_image / cv2.transform(offset_image, np.ones((3, 3)))


def _compute_max_channel_difference(
    first_image: NDArray[Any], second_image: NDArray[Any]
) -> NDArray[Any]:
    return np.maximum.reduce(cv2.split(cv2.absdiff(first_image, second_image)))


def compute_match_bits(images: Sequence[Image]) -> NDArray[np.uint8]:
    """Compare each pair of `images` by color, texture and chromaticity.

    The result has shape (image, height, width). Bit j is set if the pixel matches that of image j.
    """
    textures = [normalize_contrast(image) for image in images]
    chromaticities = [_compute_chromaticity(image) for image in images]
    match_bits = np.zeros((len(images), *textures[0].shape), np.uint8)
    for i, j in combinations(range(len(images)), 2):
        color_difference = _compute_max_channel_difference(images[i], images[j])
        is_match = color_difference <= _MAX_COLOR_DIFFERENCE_LEVELS
        # A shadow changes the brightness, but preserves the texture and most of the chromaticity.
        correlation = apply_box_filter(2 * textures[i] * textures[j])
        energy = apply_box_filter(textures[i] ** 2 + textures[j] ** 2)
        has_same_texture = correlation > _MIN_TEXTURE_SIMILARITY * (
            energy + np.float32(_TEXTURE_ENERGY_REGULARIZER)
        )
        chromaticity_difference = _compute_max_channel_difference(
            chromaticities[i], chromaticities[j]
        )
        is_match |= has_same_texture & (chromaticity_difference < _MAX_CHROMATICITY_DIFFERENCE)
        match_bits[i] |= is_match.view(np.uint8) << j
        match_bits[j] |= is_match.view(np.uint8) << i
    return match_bits
