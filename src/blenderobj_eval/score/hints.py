"""Detect likely errors in a model's pipeline from thumbnails, such as swapped color channels.

A hint changes no score. The hint text is stored in `results.json`.
"""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from ..storage.video import Image

_MIN_THUMBNAIL_WIDTH_PX = 48
_MIN_THUMBNAIL_HEIGHT_PX = 8
_MAX_FRAME_OFFSET = 4  # the largest temporal shift that is tested, in frames
# A hint is reported only if the mean squared error (MSE) after the correction is below this
# fraction of the original MSE.
_MAX_MSE_RATIO = 0.5
# Subtracted from each MSE threshold, so that a near-zero MSE triggers no hint; in squared 8-bit levels.
_MSE_MARGIN = 1
# The following levels are 8-bit pixel values, from 0 to 255.
_MAX_BLACK_MEAN_LEVEL = 3
_MIN_NON_BLACK_MEAN_LEVEL = 20
_MIN_MID_GRAY_LEVEL = 110
_MAX_DARK_LEVEL = 100
_MIN_DARK_PIXEL_FRACTION = 0.02
_MAX_INVERTED_SIMILARITY = -0.35  # a lower cosine similarity indicates an inverted signal
_NOISE_VARIANCE = 9  # the assumed pixel noise variance, in squared 8-bit levels
_GRAYSCALE_WEIGHTS = np.full(3, 1 / 3, np.float32)

RgbPixels = NDArray[np.float32]  # shape (..., 3)


def create_thumbnail(image: Image) -> Image:
    """Downsample `image` by an integer stride, with nearest-neighbor sampling."""
    height, width = image.shape[:2]
    stride = max(1, min(height // _MIN_THUMBNAIL_HEIGHT_PX, width // _MIN_THUMBNAIL_WIDTH_PX))
    return image[stride // 2 :: stride, stride // 2 :: stride].copy()


def get_probe_frame_index(frame_count: int) -> int:
    """Return the index of the frame at which a prediction is compared with its source.

    At 3/4 of `frame_count`, the initial segment of every time pattern has ended.
    """
    return 3 * frame_count // 4


def _compute_mse(first_pixels: RgbPixels, second_pixels: RgbPixels) -> float:
    difference = (first_pixels - second_pixels).ravel()
    return float(difference @ difference) / difference.size


def _compute_cosine_similarity(first_pixels: RgbPixels, second_pixels: RgbPixels) -> float:
    """Return the regularized cosine similarity of `first_pixels` and `second_pixels`.

    The result is near 0 if the variance of either input is far below `_NOISE_VARIANCE`.
    """
    first_pixels, second_pixels = first_pixels.ravel(), second_pixels.ravel()
    first_energy = first_pixels @ first_pixels + _NOISE_VARIANCE * first_pixels.size
    second_energy = second_pixels @ second_pixels + _NOISE_VARIANCE * second_pixels.size
    return float(first_pixels @ second_pixels / np.sqrt(first_energy * second_energy))


def _compute_centered_luminance(pixels: RgbPixels) -> RgbPixels:
    """Return the grayscale values of `pixels` minus their mean."""
    return pixels @ _GRAYSCALE_WEIGHTS - pixels.mean()


def _compute_red_blue_difference(pixels: RgbPixels) -> RgbPixels:
    return pixels[..., 0] - pixels[..., 2]


def _detect_color_error(
    prediction: RgbPixels, ground_truth: RgbPixels, source_frame: RgbPixels | None
) -> str | None:
    """Return a hint if `prediction` has a wrong value range, polarity or channel order.

    Even an inaccurate prediction correlates with `ground_truth` or with its input `source_frame`,
    so both correlations are computed, and the sign of the stronger correlation is tested.
    """

    def is_inverted(compute_signal: Callable[[RgbPixels], RgbPixels]) -> bool:
        """Return whether the prediction anticorrelates with the ground truth or the source frame.

        `compute_signal` maps RGB pixels to the scalar signal that is compared.
        """
        similarity = _compute_cosine_similarity(
            compute_signal(prediction), compute_signal(ground_truth)
        )
        if source_frame is not None:
            predicted_frame = prediction[get_probe_frame_index(len(prediction))]
            source_similarity = _compute_cosine_similarity(
                compute_signal(predicted_frame), compute_signal(source_frame)
            )
            similarity = max(similarity, source_similarity, key=abs)
        return similarity < _MAX_INVERTED_SIMILARITY

    if (
        prediction.mean() < _MAX_BLACK_MEAN_LEVEL
        and ground_truth.mean() > _MIN_NON_BLACK_MEAN_LEVEL
    ):
        return "the frames are black: were floats in [0, 1] cast to uint8?"
    dark_pixel_fraction = (ground_truth < _MAX_DARK_LEVEL).mean()
    if prediction.min() > _MIN_MID_GRAY_LEVEL and dark_pixel_fraction > _MIN_DARK_PIXEL_FRACTION:
        return "no pixel is darker than mid-grey: were frames in [0, 1] taken to be in [-1, 1]?"
    if is_inverted(_compute_centered_luminance):
        return "the frames seem to be negatives: were uint8 frames saved as if they were floats?"
    if is_inverted(_compute_red_blue_difference):
        return "red and blue seem to be swapped (BGR for RGB)"
    return None


def _detect_frame_order_error(prediction: RgbPixels, ground_truth: RgbPixels) -> str | None:
    """Return a hint if reversing or shifting `prediction` in time at least halves its MSE."""
    mse_by_hint = {
        "the frames seem to be in reverse order": _compute_mse(prediction[::-1], ground_truth)
    }
    for offset in range(1, min(_MAX_FRAME_OFFSET, len(prediction) // 4) + 1):
        late_mse = _compute_mse(prediction[offset:], ground_truth[:-offset])
        early_mse = _compute_mse(prediction[:-offset], ground_truth[offset:])
        mse_by_hint[f"the frames seem to come {offset} late"] = late_mse
        mse_by_hint[f"the frames seem to come {offset} early"] = early_mse
    best_hint = min(mse_by_hint, key=mse_by_hint.__getitem__)
    max_mse = _MAX_MSE_RATIO * _compute_mse(prediction, ground_truth) - _MSE_MARGIN
    return best_hint if mse_by_hint[best_hint] < max_mse else None


def _detect_source_copy(
    prediction: RgbPixels, ground_truth: RgbPixels, source_frame: RgbPixels | None
) -> str | None:
    """Return a hint if `prediction` is much closer to `source_frame` than to `ground_truth`.

    At the frame index `get_probe_frame_index`, the MSE to `source_frame` must be below 1/4 of the MSE to
    `ground_truth`.
    """
    if source_frame is None:
        return None
    probe_index = get_probe_frame_index(len(prediction))
    max_mse = (
        _MAX_MSE_RATIO**2 * _compute_mse(prediction[probe_index], ground_truth[probe_index])
        - _MSE_MARGIN
    )
    is_copy = _compute_mse(prediction[probe_index], source_frame) < max_mse
    return "it seems to be a copy of the input" if is_copy else None


def collect_hints(
    predicted_thumbnails: Sequence[Image],
    ground_truth_thumbnails: Sequence[Image],
    source_thumbnail: Image | None,
) -> list[str]:
    """Return a hint for each likely error in one prediction.

    `predicted_thumbnails` and `ground_truth_thumbnails` have one entry per frame.
    `source_thumbnail` shows the source frame at `get_probe_frame_index`, or is None if that frame is
    unavailable.
    """
    prediction = np.array(predicted_thumbnails, np.float32)
    ground_truth = np.array(ground_truth_thumbnails, np.float32)
    source_frame = None if source_thumbnail is None else source_thumbnail.astype(np.float32)
    hints = [
        _detect_color_error(prediction, ground_truth, source_frame),
        _detect_frame_order_error(prediction, ground_truth),
        _detect_source_copy(prediction, ground_truth, source_frame),
    ]
    return [hint for hint in hints if hint]
