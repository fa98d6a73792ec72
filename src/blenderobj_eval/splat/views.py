"""Post-process a rasterized view: compute its masked error, or inpaint its holes."""

from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray

from ..storage.video import Image

COVERAGE_ALPHA_THRESHOLD = 0.5  # a pixel is covered if its alpha exceeds this value
_MIN_INPAINT_WIDTH_PX = 200  # an image is never downsampled below this width for inpainting
_INPAINT_RADIUS_PX = 3
_MIN_COVERAGE_FRACTION = 1e-6  # prevents a division by zero in a fully uncovered pixel


@numba.njit(cache=True, nogil=True, error_model="numpy", fastmath=True)
def sum_masked_squared_errors(color: Any, alpha: Any, reference_image: Any) -> Any:
    """Return the sum of squared errors over the covered pixels, and the count of those pixels.

    A pixel is covered if its `alpha` exceeds `COVERAGE_ALPHA_THRESHOLD`.
    The premultiplied `color` is divided by `alpha`, and compared with the 8-bit `reference_image`.
    """
    squared_error_sum, covered_pixel_count, max_level = 0.0, 0, np.float32(255)
    for row in range(alpha.shape[0]):
        color_row = color[row].ravel()
        alpha_row = alpha[row]
        reference_row = reference_image[row].ravel()
        row_squared_error = np.float32(0)
        for i in range(len(alpha_row)):
            unpremultiply_factor = max_level / max(
                alpha_row[i], np.float32(COVERAGE_ALPHA_THRESHOLD)
            )
            pixel_squared_error = np.float32(0)
            for channel in range(3):
                difference = min(
                    color_row[3 * i + channel] * unpremultiply_factor, max_level
                ) - np.float32(reference_row[3 * i + channel])
                pixel_squared_error += difference * difference
            row_squared_error += (
                pixel_squared_error if alpha_row[i] > COVERAGE_ALPHA_THRESHOLD else np.float32(0)
            )
            covered_pixel_count += alpha_row[i] > COVERAGE_ALPHA_THRESHOLD
        squared_error_sum += float(row_squared_error)
    return squared_error_sum, covered_pixel_count


def inpaint_holes(color: NDArray[np.float32], alpha: NDArray[np.float32]) -> Image:
    """Divide the premultiplied `color` by `alpha`, and fill uncovered pixels by Telea's method."""
    import cv2

    unpremultiply_factor = 255 / np.maximum(alpha, COVERAGE_ALPHA_THRESHOLD)
    image = np.rint(np.minimum(color * unpremultiply_factor[..., None], 255)).astype(np.uint8)
    hole_mask = (alpha <= COVERAGE_ALPHA_THRESHOLD).astype(np.uint8)
    # Inpainting is smooth and its cost grows with the hole area, so downsample large images first.
    downsampling_factor = max(1, alpha.shape[1] // _MIN_INPAINT_WIDTH_PX)
    if downsampling_factor == 1:
        return cv2.inpaint(image, hole_mask, _INPAINT_RADIUS_PX, cv2.INPAINT_TELEA)
    downsampled_size = (
        alpha.shape[1] // downsampling_factor,
        max(1, alpha.shape[0] // downsampling_factor),
    )
    covered_mask = (1 - hole_mask).astype(np.float32)
    coverage_fractions = cv2.resize(covered_mask, downsampled_size, interpolation=cv2.INTER_AREA)
    masked_image = np.where(hole_mask[..., None], np.float32(0), image)
    weighted_colors = cv2.resize(masked_image, downsampled_size, interpolation=cv2.INTER_AREA)
    downsampled_image = np.rint(
        weighted_colors / np.maximum(coverage_fractions, _MIN_COVERAGE_FRACTION)[..., None]
    ).astype(np.uint8)
    downsampled_hole_mask = (coverage_fractions == 0).astype(np.uint8)
    downsampled_inpainted_image = cv2.inpaint(
        downsampled_image, downsampled_hole_mask, _INPAINT_RADIUS_PX, cv2.INPAINT_TELEA
    )
    inpainted_image = cv2.resize(
        downsampled_inpainted_image, alpha.shape[::-1], interpolation=cv2.INTER_LINEAR
    )
    return cv2.copyTo(inpainted_image, hole_mask, image)
