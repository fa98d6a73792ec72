"""Classify pixels as objects or background, by Bayes' rule on Lab color histograms.

The histograms come from the ground truth. They are moved by the color transform of the classified
image, so the result does not depend on that image's exposure, saturation or hue.
"""

import math
from dataclasses import dataclass
from functools import cache
from typing import Any

import cv2
import numba
import numpy as np
from numpy.typing import NDArray

from ...storage.video import Image
from .color_transform import Colors, ColorTransform, convert_to_lab

_BIN_COUNTS = 16, 32, 32  # the channels are L, a and b
COLOR_BIN_COUNT = math.prod(_BIN_COUNTS)
_BIN_WIDTHS = 256 / np.array(_BIN_COUNTS, np.float32)  # in OpenCV's 8-bit Lab units
_NEUTRAL_LAB = np.array([0, 128, 128], np.float32)  # black, in the same units
_LAB_TO_8_BIT_SCALES = np.array([2.55, 1, 1], np.float32)
_SIGMAS_IN_BINS = 1.0, 0.6, 0.6  # this smoothing tolerates small color errors
_KERNEL_RADIUS_IN_SIGMAS = 3.0
# These priors apply to a pixel near an object, and are relative to the prior of that object.
_BACKGROUND_PRIOR = 2.0
_OTHER_OBJECT_PRIOR = 0.3  # objects can share a color, such as that of white spots
# The weight of the background density's uniform component, so that colors absent from the ground
# truth have nonzero likelihood.
_UNIFORM_BACKGROUND_WEIGHT = 0.02
# Codecs blur the chroma channels, so the chroma of every image is blurred. The sigma applies at an
# image width of `LOW_RESOLUTION_WIDTH_PX`.
_CHROMA_BLUR_SIGMA_PX = 1.0
_CONTRAST_GAIN_RANGE = 0.5, 4.0


def compute_color_bins(
    image: Image, resolution_scale: float = 1, gains: Any = None
) -> NDArray[np.intp]:
    """Return the flat Lab histogram index of each pixel of `image`.

    `resolution_scale` multiplies the sigma of the chroma blur. It is the width of `image` divided
    by the width of the frames from `get_low_resolution_view`. `gains` multiplies L, a and b.
    """
    lab_image = cv2.cvtColor(image, cv2.COLOR_RGB2Lab)
    if gains is not None:
        offsets = _NEUTRAL_LAB * (1 - gains)
        lab_image = cv2.transform(lab_image, np.column_stack([np.diag(gains), offsets]))
    lightness, *chroma_channels = cv2.split(lab_image)
    color_bins = (lightness // np.uint8(_BIN_WIDTHS[0])).astype(np.uint16)
    for channel, bin_count in zip(chroma_channels, _BIN_COUNTS[1:], strict=True):
        blurred_channel = cv2.GaussianBlur(
            channel, (0, 0), _CHROMA_BLUR_SIGMA_PX * resolution_scale
        )
        color_bins = color_bins * np.uint16(bin_count) + blurred_channel // np.uint8(
            256 // bin_count
        )
    return color_bins.astype(np.intp)


@cache
def _compute_bin_centers() -> tuple[Colors, Colors]:
    """Return each bin's center in CIELAB, and the nearest sRGB color."""
    coordinates = np.indices(_BIN_COUNTS, np.float32).reshape(3, -1).T
    lab_colors = ((coordinates + 0.5) * _BIN_WIDTHS - 0.5 - _NEUTRAL_LAB) / _LAB_TO_8_BIT_SCALES
    lab_colors = np.ascontiguousarray(lab_colors)
    rgb_colors = cv2.cvtColor(lab_colors[None], cv2.COLOR_Lab2RGB)[0]
    return lab_colors.astype(np.float32), rgb_colors.clip(0, 1)


@dataclass(frozen=True)
class SparseHistograms:
    """The nonzero entries of one normalized histogram per label. Label 0 is the background."""

    label_count: int
    labels: NDArray[np.intp]  # (entry,)
    bins: NDArray[np.intp]  # (entry,)
    fractions: NDArray[np.float32]  # (entry,); those of one label sum to 1

    @classmethod
    def from_pixel_counts(cls, pixel_counts: NDArray[np.float64]) -> "SparseHistograms":
        """Normalize `pixel_counts`, which has shape (label, bin)."""
        labels, bins = np.divmod(np.flatnonzero(pixel_counts > 0), COLOR_BIN_COUNT)
        counts = pixel_counts[labels, bins]
        fractions = counts / np.bincount(labels, counts)[labels]
        return cls(len(pixel_counts), labels, bins, fractions.astype(np.float32))


@numba.njit(cache=True, nogil=True, fastmath=True)
def _estimate_densities(positions: Any, labels: Any, fractions: Any, label_count: int) -> Any:
    """Return the Gaussian kernel density estimate of each label, with shape (label, L, a, b).

    `positions` holds the bin coordinates of each entry, and `fractions` holds its mass.
    """
    densities = np.zeros((label_count, *_BIN_COUNTS), np.float32)
    starts, stops = np.empty(3, np.intp), np.empty(3, np.intp)
    weights = np.empty((3, max(_BIN_COUNTS)), np.float32)
    for entry_index in range(len(positions)):
        mass = fractions[entry_index]
        for axis in range(3):
            sigma = _SIGMAS_IN_BINS[axis]
            center = min(max(positions[entry_index, axis], 0), _BIN_COUNTS[axis] - 1)
            radius = _KERNEL_RADIUS_IN_SIGMAS * sigma
            starts[axis] = max(0, math.ceil(center - radius))
            stops[axis] = min(_BIN_COUNTS[axis], math.floor(center + radius) + 1)
            weight_sum = np.float32(0)
            for index in range(starts[axis], stops[axis]):
                weights[axis, index] = np.exp(np.float32(-0.5 * ((index - center) / sigma) ** 2))
                weight_sum += weights[axis, index]
            mass /= weight_sum
        density = densities[labels[entry_index]]
        for i in range(starts[0], stops[0]):
            for j in range(starts[1], stops[1]):
                row_weight = mass * weights[0, i] * weights[1, j]
                for k in range(starts[2], stops[2]):
                    density[i, j, k] += row_weight * weights[2, k]
    return densities


def _compute_posteriors(densities: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return the probability of each object given each color, from `densities` (label, color).

    The alternatives to an object are the background and the most probable other object.
    """
    background_density, object_densities = densities[0], densities[1:]
    padding = np.zeros((2, len(background_density)), np.float32)  # for fewer than two objects
    sorted_densities = np.sort(np.vstack([object_densities, padding]), axis=0)
    second_highest_density, highest_density = sorted_densities[-2:]
    other_object_densities = np.where(
        object_densities == highest_density, second_highest_density, highest_density
    )
    alternative_densities = (
        _BACKGROUND_PRIOR * (background_density + _UNIFORM_BACKGROUND_WEIGHT / COLOR_BIN_COUNT)
        + _OTHER_OBJECT_PRIOR * other_object_densities
    )
    return object_densities / (object_densities + alternative_densities)


def _compute_contrast_gains(original_lab: Colors, transformed_lab: Colors, weights: Any) -> Any:
    """Return the gains of L, a and b that restore the RMS lightness and chroma of `original_lab`."""
    energies = np.array([weights @ np.square(lab) for lab in (original_lab, transformed_lab)])
    energies[:, 1:] = energies[:, 1:].sum(1, keepdims=True)
    return np.sqrt((energies[0] + 1) / (energies[1] + 1)).clip(*_CONTRAST_GAIN_RANGE)


def compute_probability_maps(
    histograms: SparseHistograms, image: Image, color_transform: ColorTransform
) -> NDArray[np.float32]:
    """Return the probability of each object at each pixel, with shape (object, height, width).

    `color_transform` maps the colors of `histograms` to those of `image`. Both are then rescaled to
    the original contrast, so that a dark or pale image spans as many bins as the ground truth.
    """
    lab_colors, rgb_colors = (centers[histograms.bins] for centers in _compute_bin_centers())
    # A bin's center may be outside the sRGB gamut, so only the color difference is applied to it.
    transformed_colors = color_transform.transform_colors(rgb_colors)
    transformed_lab = lab_colors + convert_to_lab(transformed_colors) - convert_to_lab(rgb_colors)
    gains = _compute_contrast_gains(lab_colors, transformed_lab, histograms.fractions)
    positions = (transformed_lab * gains * _LAB_TO_8_BIT_SCALES + _NEUTRAL_LAB + 0.5) / _BIN_WIDTHS
    densities = _estimate_densities(
        positions - 0.5, histograms.labels, histograms.fractions, histograms.label_count
    ).reshape(histograms.label_count, -1)

    color_bins = compute_color_bins(image, gains=gains)
    is_occupied = np.bincount(color_bins.ravel(), minlength=COLOR_BIN_COUNT) > 0
    posteriors = _compute_posteriors(densities[:, is_occupied])
    return posteriors.take((np.cumsum(is_occupied) - 1)[color_bins], axis=1)
