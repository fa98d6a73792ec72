"""Compute PSNR from a squared error, for the metrics and for pair selection."""

import math

MAX_PSNR_DB = 100.0


def compute_psnr_db(squared_error_sum: float, pixel_count: float) -> float | None:
    """Return the PSNR of `pixel_count` 8-bit RGB pixels, from their `squared_error_sum`.

    The result is capped at `MAX_PSNR_DB`, and is None if `pixel_count` is 0.
    """
    if not pixel_count:
        return None
    return min(
        MAX_PSNR_DB, 10 * math.log10(255**2 * 3 * pixel_count / max(squared_error_sum, 1e-30))
    )
