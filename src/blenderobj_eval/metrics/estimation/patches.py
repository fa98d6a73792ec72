"""Test which textured patches of a reference image a prediction reproduces.

A patch is reproduced if its best zero-mean normalized cross-correlation (ZNCC) over small shifts is
high enough, and the match has not faded. The images must be aligned, and lengths in pixels refer to
them.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import cv2
import numba
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

GrayImage = NDArray[np.float32]  # in gray levels from 0 to 255

PATCH_SIDE_PX = 16
_SEARCH_RADIUS_PX = 6
_MIN_CORRELATION = 0.7
_MIN_GAIN = 0.5  # a match keeps this fraction of the patch's contrast
# The difference of Gaussians removes noise and shading.
_FINE_SIGMA_PX, _COARSE_SIGMA_PX = 0.7, 3.0
_MIN_PATCH_AREA_PX = 100
_MIN_TEXTURE_STD_LEVELS = 1.5
# A patch is skipped if the prediction's color transform leaves less contrast than this.
_MIN_TRANSFORMED_STD_LEVELS = 0.5
_MIN_WINDOW_STD_LEVELS = 0.1  # regularizes the correlation with a uniform region
_MIN_IN_VIEW_FRACTION = 0.75  # of a patch's pixels


@dataclass(frozen=True)
class Patches:
    """Square cells of an image, each with a mask of the pixels that are compared."""

    corners: NDArray[np.intp]  # (patch, 2): the top row and the left column
    masks: NDArray[np.bool_]  # (patch, `PATCH_SIDE_PX`, `PATCH_SIDE_PX`)

    def __len__(self) -> int:
        return len(self.corners)

    def select_patches(self, is_selected: NDArray[np.bool_]) -> "Patches":
        return Patches(self.corners[is_selected], self.masks[is_selected])

    def extract_windows(self, image: Any, margin_px: int = 0) -> Any:
        """Return each patch's pixels of `image` with a zero-padded margin, as (patch, y, x, …)."""
        return _extract_windows(image, self.corners, margin_px)


class PatchCounts(NamedTuple):
    reproduced_count: int
    compared_count: int

    @property
    def reproduced_fraction(self) -> float:
        """The fraction of the compared patches that were reproduced, or 0 if there are none."""
        return self.reproduced_count / max(1, self.compared_count)


def _extract_windows(image: Any, corners: NDArray[np.intp], margin_px: int = 0) -> Any:
    side_px = PATCH_SIDE_PX + 2 * margin_px
    if not len(corners):
        return np.zeros((0, side_px, side_px, *image.shape[2:]), image.dtype)
    padded_image = np.pad(image, margin_px) if margin_px else image
    windows = sliding_window_view(padded_image, (side_px, side_px), axis=(0, 1))[*corners.T]
    return np.ascontiguousarray(np.moveaxis(windows, (-2, -1), (1, 2)))


def convert_to_gray(image: NDArray[Any]) -> GrayImage:
    """Return the luma of the RGB `image`, which has shape (…, 3)."""
    pixels = image.astype(np.float32, copy=False).reshape(1, -1, 3)
    return cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY).reshape(image.shape[:-1])


def apply_bandpass_filter(gray_image: GrayImage) -> GrayImage:
    fine_image = cv2.GaussianBlur(gray_image, (0, 0), _FINE_SIGMA_PX)
    return fine_image - cv2.GaussianBlur(gray_image, (0, 0), _COARSE_SIGMA_PX)


def _list_grid_corners(shape: tuple[int, ...]) -> NDArray[np.intp]:
    """Return the (row, column) corners of the patch grid that is centered in an image of `shape`."""
    rows, columns = (
        np.arange(side_px % PATCH_SIDE_PX // 2, side_px - PATCH_SIDE_PX + 1, PATCH_SIDE_PX)
        for side_px in shape
    )
    return np.stack(np.meshgrid(rows, columns, indexing="ij"), -1).reshape(-1, 2)


def create_patches(mask: NDArray[np.bool_], min_area_px: int) -> Patches:
    """Return the grid cells that contain at least `min_area_px` pixels of `mask`."""
    corners = _list_grid_corners(mask.shape)
    patches = Patches(corners, _extract_windows(mask, corners))
    return patches.select_patches(patches.masks.sum((1, 2)) >= min_area_px)


def compute_masked_stds(windows: GrayImage, masks: NDArray[np.bool_]) -> NDArray[np.float32]:
    """Return the standard deviation of each of `windows` within its entry of `masks`."""
    return np.std(windows, axis=(1, 2), where=masks)


def find_textured_patches(bandpass_image: GrayImage, mask: NDArray[np.bool_]) -> Patches:
    """Return the grid cells of `bandpass_image` that have enough textured pixels in `mask`."""
    patches = create_patches(mask, _MIN_PATCH_AREA_PX)
    stds = compute_masked_stds(patches.extract_windows(bandpass_image), patches.masks)
    return patches.select_patches(stds >= _MIN_TEXTURE_STD_LEVELS)


@numba.njit(cache=True, nogil=True, error_model="numpy", fastmath=True)
def _has_correlation_peak(template: Any, weights: Any, window: Any, min_product: float) -> bool:
    """Return whether `template` reaches `_MIN_CORRELATION` at any position in `window`.

    `weights` is 1 on the compared pixels and 0 elsewhere. On those pixels `template` has zero mean
    and unit norm, and elsewhere it is 0. Its inner product with the match must also reach
    `min_product`. The search starts at the center of `window`.
    """
    pixel_count = weights.sum()
    shift_count = len(window) - PATCH_SIDE_PX + 1
    for iteration in range(shift_count**2):
        top, left = divmod((shift_count**2 // 2 + iteration) % shift_count**2, shift_count)
        product_sum = value_sum = squared_value_sum = np.float32(0)
        for row in range(PATCH_SIDE_PX):
            values = window[top + row, left:]
            for column in range(PATCH_SIDE_PX):
                value = values[column] * weights[row, column]
                product_sum += value * template[row, column]
                value_sum += value
                squared_value_sum += value * value
        energy = squared_value_sum - value_sum**2 / pixel_count
        min_energy = _MIN_WINDOW_STD_LEVELS**2 * pixel_count
        if product_sum >= max(min_product, _MIN_CORRELATION * np.sqrt(max(energy, min_energy))):
            return True
    return False


def compare_windows(
    references: GrayImage, masks: NDArray[np.bool_], windows: GrayImage, in_view_masks: Any
) -> PatchCounts:
    """Count the patches `references` that occur in `windows`, their surroundings in a prediction.

    `masks` marks the pixels to compare, and `in_view_masks` those that the prediction shows. A patch
    is not counted if too little of it is in view, or if it has no contrast.
    """
    visible_masks = masks & in_view_masks
    is_in_view = visible_masks.sum((1, 2)) >= _MIN_IN_VIEW_FRACTION * masks.sum((1, 2))
    weights = visible_masks[is_in_view].astype(np.float32)
    references, areas_px = references[is_in_view], weights.sum((1, 2), keepdims=True)
    means = (references * weights).sum((1, 2), keepdims=True) / areas_px
    templates = (references - means) * weights
    norms = np.sqrt(np.square(templates).sum((1, 2)))
    has_contrast = norms >= _MIN_TRANSFORMED_STD_LEVELS * np.sqrt(areas_px.ravel())
    windows = windows[is_in_view]
    reproduced_count = sum(
        _has_correlation_peak(
            templates[index] / norms[index],
            weights[index],
            windows[index],
            _MIN_GAIN * norms[index],
        )
        for index in np.flatnonzero(has_contrast)
    )
    return PatchCounts(reproduced_count, int(has_contrast.sum()))


def compare_images(
    reference: GrayImage, patches: Patches, prediction: GrayImage, in_view_mask: NDArray[np.bool_]
) -> PatchCounts:
    """Count the `patches` of `reference` that `prediction` has within `_SEARCH_RADIUS_PX`.

    Both images are band-pass filtered. `in_view_mask` marks the valid pixels of `prediction`.
    """
    return compare_windows(
        patches.extract_windows(reference),
        patches.masks,
        patches.extract_windows(prediction, _SEARCH_RADIUS_PX),
        patches.extract_windows(in_view_mask),
    )
