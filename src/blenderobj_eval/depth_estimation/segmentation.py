"""Segment each image into objects and background, by color and by comparing its time samples.

The color model is fitted to the scene: a color belongs to the objects if its pixels usually change.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray
from scipy import ndimage, special

from ..storage.video import Image
from .views import Viewpoint

_COLOR_BIN_WIDTH_LEVELS = 8
_HISTOGRAM_SHAPE = (256 // _COLOR_BIN_WIDTH_LEVELS,) * 3
_HISTOGRAM_SIGMA_BINS = 0.7
_HISTOGRAM_PSEUDOCOUNT = 0.1
_MAX_COLOR_LOG_ODDS = 4
# A pixel's log-odds rise by up to this amount if it differs from the other time samples that have
# a background color, and fall by up to this amount if it matches them.
_CHANGE_LOG_ODDS = 1.5
_SAMPLE_WEIGHT_REGULARIZER = 0.3
_LOG_ODDS_GAIN = 2  # Sharpening keeps uncertain pixels from adding up to a carved voxel.
# Morphological closing removes the mixed colors between two regions of an object.
_CLOSING_KERNEL = np.ones((3, 3), np.uint8)


@dataclass(frozen=True)
class SegmentedViewpoint:
    viewpoint: Viewpoint
    background_probabilities: NDArray[np.uint8]  # (time sample, height, width), scaled to 255


def _compute_color_bins(images: Sequence[Image]) -> NDArray[np.intp]:
    """Return the flat histogram index of each pixel, with shape (image, height, width)."""
    channel_bins = np.moveaxis(np.array(images) // _COLOR_BIN_WIDTH_LEVELS, -1, 0)
    return np.ravel_multi_index(tuple(channel_bins), _HISTOGRAM_SHAPE)


def fit_color_log_odds(
    viewpoints: Sequence[Viewpoint], match_bits_per_viewpoint: Sequence[NDArray[np.uint8]]
) -> NDArray[np.float32]:
    """Return, for each color bin, the log-odds that a pixel differs from most other time samples.

    Each of `match_bits_per_viewpoint` is a result of `compute_match_bits`.
    """
    bin_count = int(np.prod(_HISTOGRAM_SHAPE))
    histograms = np.zeros((2, bin_count))
    for viewpoint, match_bits in zip(viewpoints, match_bits_per_viewpoint, strict=True):
        color_bins = _compute_color_bins(viewpoint.images)
        has_changed = np.bitwise_count(match_bits) < (len(match_bits) - 1) / 2
        histograms[0] += np.bincount(color_bins[has_changed], minlength=bin_count)
        histograms[1] += np.bincount(color_bins[~has_changed], minlength=bin_count)
    changed_counts, static_counts = _HISTOGRAM_PSEUDOCOUNT + ndimage.gaussian_filter(
        histograms.reshape(2, *_HISTOGRAM_SHAPE), _HISTOGRAM_SIGMA_BINS, axes=(1, 2, 3)
    )
    log_odds = np.log(changed_counts / static_counts).astype(np.float32).ravel()
    return log_odds.clip(-_MAX_COLOR_LOG_ODDS, _MAX_COLOR_LOG_ODDS)


def segment_viewpoint(
    viewpoint: Viewpoint, match_bits: NDArray[np.uint8], color_log_odds: NDArray[np.float32]
) -> SegmentedViewpoint:
    """Segment the images of `viewpoint`. `color_log_odds` is the result of `fit_color_log_odds`."""
    object_log_odds = color_log_odds[_compute_color_bins(viewpoint.images)]
    sample_weights = special.expit(-_LOG_ODDS_GAIN * object_log_odds)
    total_weight = sample_weights.sum(0)
    probabilities = np.empty_like(match_bits)
    for time_index, log_odds in enumerate(object_log_odds):
        other_weight = total_weight - sample_weights[time_index]
        # The comparison is symmetric, so bit `time_index` of each sample marks a match with it.
        matching_weight = (sample_weights * (match_bits >> time_index & 1)).sum(0)
        change = (other_weight - 2 * matching_weight) / (other_weight + _SAMPLE_WEIGHT_REGULARIZER)
        closed_log_odds = cv2.morphologyEx(
            log_odds + _CHANGE_LOG_ODDS * change, cv2.MORPH_CLOSE, _CLOSING_KERNEL
        )
        probabilities[time_index] = np.rint(255 * special.expit(-_LOG_ODDS_GAIN * closed_log_odds))
    return SegmentedViewpoint(viewpoint, probabilities)
