"""Compute the PSNR and SSIM of one frame in one pass, over the full image and over each region.

SSIM follows scikit-image on 8-bit RGB: it is computed per channel, without the border where the
window does not fit. The box window uses the sample covariance and exact integer sums. The Gaussian
window (σ 1.5) uses the population covariance, as in Wang et al.

The kernels take rows of interleaved RGB values, so horizontal neighbors are 3 elements apart. As in
the SSIM paper, `x` and `y` are the two images.
"""

from dataclasses import dataclass
from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray

from ..storage.video import Image
from .frame_context import (
    GroundTruthContext,
    PredictedFrame,
    compute_never_seen_mask,
    compute_visibility_masks,
)
from .psnr_formula import compute_psnr_db
from .ssim_windows import WINDOW_SIDES_PX

f32, i32 = np.float32, np.int32
_SSIM_C1, _SSIM_C2 = (0.01 * 255) ** 2, (0.03 * 255) ** 2  # SSIM's stabilizing constants
_GAUSSIAN_TAPS = np.exp(-0.5 * (np.arange(-5, 6) / 1.5) ** 2)
_GAUSSIAN_TAPS /= _GAUSSIAN_TAPS.sum()
_NO_MASKS = np.zeros((0, 1, 1), np.bool_)

FULL_IMAGE_KEY = "all"  # the key of the full image among the regions

# The column indices in the result of `compute_error_sums`.
SQUARED_ERROR_SUM_COLUMN, PIXEL_COUNT_COLUMN, SSIM_SUM_COLUMN, SSIM_PIXEL_COUNT_COLUMN = range(4)

_compile_kernel = numba.njit(cache=True, nogil=True, error_model="numpy")


@_compile_kernel
def _update_column_sums(
    x_row: Any, y_row: Any, sign: int, packed_sums: Any, square_sums: Any, product_sums: Any
) -> None:
    """Add a row to the box window's column sums if `sign` is 1, or subtract it if `sign` is -1.

    `x_row` and `y_row` are that row of the two images. `packed_sums` holds the sum of x in its low
    16 bits, and the sum of y in its high 16 bits. `square_sums` holds the sum of x² + y², and
    `product_sums` holds the sum of xy.
    """
    for i in range(len(x_row)):
        x, y = i32(x_row[i]), i32(y_row[i])
        packed_sums[i] += i32(sign) * (x + (y << 16))
        square_sums[i] += i32(sign) * (x * x + y * y)
        product_sums[i] += i32(sign) * (x * y)


@numba.njit(inline="always")
def _sum_box_columns(column_sums: Any, i: Any) -> Any:
    """Return the sum of `column_sums` over one channel of 7 adjacent pixels, from index `i`."""
    return i32(
        column_sums[i]
        + column_sums[i + 3]
        + column_sums[i + 6]
        + column_sums[i + 9]
        + column_sums[i + 12]
        + column_sums[i + 15]
        + column_sums[i + 18]
    )


@_compile_kernel
def _compute_box_ssim_row(
    packed_sums: Any, square_sums: Any, product_sums: Any, ssim_row: Any
) -> None:
    """Fill `ssim_row` with one row of the SSIM map, from the column sums of the 7×7 window.

    For the two images x and y, `packed_sums` holds the sums of x (low 16 bits) and y (high 16
    bits), `square_sums` holds the sums of x² + y², and `product_sums` holds the sums of xy.

    To keep the terms integers, the luminance terms are scaled by 49 × 49, and the variance and
    covariance terms by 49 × 48. The factors cancel in the ratio.
    """
    c1, c2 = f32(_SSIM_C1 * 49 * 49), f32(_SSIM_C2 * 49 * 48)
    for i in range(len(ssim_row)):
        packed_sum = _sum_box_columns(packed_sums, i)
        sum_x, sum_y = i32(packed_sum & 0xFFFF), i32(packed_sum >> 16)
        cross_term, square_term = i32(2 * sum_x * sum_y), i32(sum_x * sum_x + sum_y * sum_y)
        covariance_term = i32(98 * _sum_box_columns(product_sums, i) - cross_term)
        variance_term = i32(49 * _sum_box_columns(square_sums, i) - square_term)
        numerator = (f32(cross_term) + c1) * (f32(covariance_term) + c2)
        ssim_row[i] = numerator / ((f32(square_term) + c1) * (f32(variance_term) + c2))


@numba.njit(cache=True, nogil=True, error_model="numpy", fastmath={"contract"})
def _compute_gaussian_ssim_row(
    x_rows: Any, y_rows: Any, column_means: Any, window_means: Any, ssim_row: Any
) -> None:
    """Fill `ssim_row` with one row of the SSIM map, using a separable 11×11 Gaussian window.

    `x_rows` and `y_rows` are the 11 rows of the two images that the window covers.

    `column_means` and `window_means` are buffers for the weighted means of x, y, x² + y² and xy.
    Both are float64, because the variances suffer catastrophic cancellation in float32.
    """
    column_means[:], window_means[:] = 0, 0
    mean_x, mean_y = column_means[0], column_means[1]
    mean_squares, mean_products = column_means[2], column_means[3]
    for tap_index in range(11):
        x, y, tap = x_rows[tap_index], y_rows[tap_index], _GAUSSIAN_TAPS[tap_index]
        for i in range(len(x)):
            mean_x[i] += tap * x[i]
            mean_y[i] += tap * y[i]
        for i in range(len(x)):
            mean_squares[i] += tap * i32(i32(x[i]) * x[i] + i32(y[i]) * y[i])
            mean_products[i] += tap * i32(i32(x[i]) * y[i])
    for statistic_index in range(4):
        filtered_row, column_mean_row = window_means[statistic_index], column_means[statistic_index]
        for i in range(len(ssim_row)):
            weighted_sum = 0.0
            for tap_index in range(11):
                weighted_sum += _GAUSSIAN_TAPS[tap_index] * column_mean_row[i + 3 * tap_index]
            filtered_row[i] = weighted_sum
    for i in range(len(ssim_row)):
        cross_term = 2 * window_means[0, i] * window_means[1, i]
        square_term = window_means[0, i] ** 2 + window_means[1, i] ** 2
        ssim_row[i] = (
            (cross_term + _SSIM_C1)
            * (2 * window_means[3, i] - cross_term + _SSIM_C2)
            / ((square_term + _SSIM_C1) * (window_means[2, i] - square_term + _SSIM_C2))
        )


@numba.njit(cache=True, nogil=True, fastmath={"reassoc"})
def _accumulate_row_sums(
    values: Any, masks: Any, row_index: int, border_px: int, region_sums: Any
) -> None:
    """Add the sum and the pixel count of `values` in each region to `region_sums`.

    `values` holds the interleaved RGB values of image row `row_index`, from column `border_px`.
    Each row of `region_sums` is (value sum, pixel count): row 0 for the full image, and row i + 1
    for `masks[i]`.
    """
    value_sum = 0.0
    for i in range(len(values)):
        value_sum += values[i]
    region_sums[0, 0] += value_sum
    region_sums[0, 1] += len(values) // 3
    for mask_index in range(len(masks)):
        mask = masks[mask_index, row_index, border_px:]
        value_sum, pixel_count = 0.0, 0
        for i in range(len(values) // 3):
            value_sum += (values[3 * i] + values[3 * i + 1] + values[3 * i + 2]) * f32(mask[i])
            pixel_count += mask[i]
        region_sums[mask_index + 1, 0] += value_sum
        region_sums[mask_index + 1, 1] += pixel_count


@_compile_kernel
def _accumulate_image_sums(x: Any, y: Any, masks: Any, window_side_px: int) -> Any:
    """Sum the squared errors and the SSIM map of `x` and `y`, over all pixels and over each mask.

    Both images have shape (height, 3 × width), and `masks` has shape (mask, height, width).
    `window_side_px` is 7 for the box window, 11 for the Gaussian window, or 0 to skip SSIM. The
    result has the layout that `compute_error_sums` documents.
    """
    height, row_length = x.shape
    error_sums = np.zeros((len(masks) + 1, 4))
    border_px = window_side_px // 2
    squared_errors = np.empty(row_length, np.float32)
    ssim_row = np.empty(max(0, row_length - 6 * border_px), np.float32)
    packed_sums = np.zeros(row_length, i32)
    square_sums = np.zeros(row_length, i32)
    product_sums = np.zeros(row_length, i32)
    column_means, window_means = np.empty((4, row_length)), np.empty((4, row_length))
    for row_index in range(height):
        x_row, y_row = x[row_index], y[row_index]
        for i in range(row_length):
            squared_errors[i] = (f32(x_row[i]) - f32(y_row[i])) * (f32(x_row[i]) - f32(y_row[i]))
        _accumulate_row_sums(squared_errors, masks, row_index, 0, error_sums[:, :SSIM_SUM_COLUMN])
        top_row_index = row_index - window_side_px + 1
        if window_side_px == 7:
            _update_column_sums(x_row, y_row, 1, packed_sums, square_sums, product_sums)
        if window_side_px == 0 or top_row_index < 0:
            continue
        if window_side_px == 7:
            _compute_box_ssim_row(packed_sums, square_sums, product_sums, ssim_row)
            _update_column_sums(
                x[top_row_index], y[top_row_index], -1, packed_sums, square_sums, product_sums
            )
        else:
            x_rows, y_rows = x[top_row_index : row_index + 1], y[top_row_index : row_index + 1]
            _compute_gaussian_ssim_row(x_rows, y_rows, column_means, window_means, ssim_row)
        _accumulate_row_sums(
            ssim_row, masks, row_index - border_px, border_px, error_sums[:, SSIM_SUM_COLUMN:]
        )
    return error_sums


def compute_error_sums(
    reference: Image,
    prediction: Image,
    ssim_window: str | None,
    masks: NDArray[np.bool_] | None = None,
) -> NDArray[np.float64]:
    """Sum the squared errors and the SSIM map, over the full image and over each of `masks`.

    Args:
        reference: The ground-truth image, (height, width, 3).
        prediction: The predicted image, of the same shape.
        ssim_window: "box", "gaussian", or None to skip SSIM.
        masks: The regions, (mask, height, width).

    Returns:
        An array of shape (1 + mask, 4), with the full image first. Its columns are
        `SQUARED_ERROR_SUM_COLUMN`, `PIXEL_COUNT_COLUMN`, `SSIM_SUM_COLUMN` and
        `SSIM_PIXEL_COUNT_COLUMN`. The sums are over all three channels.
    """
    if prediction.shape != reference.shape:
        raise ValueError(f"prediction has shape {prediction.shape}, expected {reference.shape}")
    if masks is not None and masks.shape[1:] != reference.shape[:2]:
        raise ValueError(f"each mask has shape {masks.shape[1:]}, expected {reference.shape[:2]}")
    x = np.ascontiguousarray(reference).reshape(len(reference), -1)
    y = np.ascontiguousarray(prediction).reshape(len(prediction), -1)
    window_side_px = WINDOW_SIDES_PX[ssim_window] if ssim_window else 0
    return _accumulate_image_sums(x, y, _NO_MASKS if masks is None else masks, window_side_px)


@dataclass(frozen=True)
class RegionStatistics:
    """The scores of one region of one frame. An empty region has no PSNR and no SSIM."""

    psnr: float | None
    ssim: float | None
    coverage: float  # the region's fraction of the image


def _compute_region_masks(
    context: GroundTruthContext,
) -> tuple[list[str], NDArray[np.bool_] | None]:
    """Return the names of the regions that the ground truth defines, and their stacked masks."""
    frame = context.ground_truth
    masks_by_region = {}
    if frame.depth_m is not None and context.clip_pair.has_source_depth:
        masks_by_region["seen"], masks_by_region["unseen"] = context.get_cached(
            compute_visibility_masks
        )
        if context.clip_pair.object_poses is not None:
            masks_by_region["never_seen"] = compute_never_seen_mask(context)
        if frame.instance_map is not None:
            masks_by_region["objects"] = (frame.instance_map > 0) & (frame.depth_m >= 0)
    if frame.mask is not None:
        masks_by_region["masked"] = frame.mask
    return list(masks_by_region), np.stack(
        list(masks_by_region.values())
    ) if masks_by_region else None


def compute_region_statistics(prediction: PredictedFrame) -> dict[str, RegionStatistics]:
    """Return the PSNR, SSIM and coverage of `prediction`, by region name.

    The result always has the full image, under `FULL_IMAGE_KEY`. It has the other regions only if a
    setup in `prediction.setups` requests them. Call this function through `prediction.get_cached`,
    so that all metrics share one pass over the pixels.
    """
    setups = prediction.setups.values()
    ssim_window = next((setup.ssim_window for setup in setups if setup.ssim_window), None)
    region_names: list[str] = []
    region_masks = None
    if any(setup.uses_regions for setup in setups):
        region_names, region_masks = prediction.context.get_cached(_compute_region_masks)
    reference_image = prediction.ground_truth.image
    error_sums_per_region = compute_error_sums(
        reference_image, prediction.image, ssim_window, region_masks
    ).tolist()
    statistics_by_region = {}
    for region_name, region_error_sums in zip(
        [FULL_IMAGE_KEY, *region_names], error_sums_per_region, strict=True
    ):
        squared_error_sum, pixel_count, ssim_sum, ssim_pixel_count = region_error_sums
        statistics_by_region[region_name] = RegionStatistics(
            psnr=compute_psnr_db(squared_error_sum, pixel_count),
            ssim=ssim_sum / (3 * ssim_pixel_count) if ssim_pixel_count else None,
            coverage=pixel_count / error_sums_per_region[0][PIXEL_COUNT_COLUMN],
        )
    return statistics_by_region
