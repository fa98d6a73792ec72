"""Test the PSNR and SSIM kernels, with scikit-image as the reference implementation."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from blenderobj_eval.metrics import pixels
from blenderobj_eval.metrics.psnr_formula import compute_psnr_db
from blenderobj_eval.metrics.ssim_windows import WINDOW_SIDES_PX
from tests.prerequisites import require_skimage_metrics

SKIMAGE_OPTIONS_BY_WINDOW = {
    "box": {},
    "gaussian": {"gaussian_weights": True, "sigma": 1.5, "use_sample_covariance": False},
}


def create_image_pair(seed, height, width, pattern_name):
    """Return a reference image with the pattern `pattern_name`, and a copy with Gaussian noise."""
    rng = np.random.default_rng(seed)
    shape = height, width, 3
    reference = {
        "noise": rng.integers(0, 256, shape),
        "binary": rng.integers(0, 2, shape) * 255,
        "white": np.full(shape, 255),
        "ramp": np.linspace(0, 255, np.prod(shape)).reshape(shape),
    }[pattern_name]
    prediction = reference + rng.normal(0, rng.choice([1, 10, 200]), shape)
    return reference.astype(np.uint8), prediction.clip(0, 255).astype(np.uint8)


IMAGE_PAIR_STRATEGY = st.builds(
    create_image_pair,
    seed=st.integers(0, 10**6),
    height=st.integers(11, 60),
    width=st.integers(11, 90),
    pattern_name=st.sampled_from(["noise", "binary", "white", "ramp"]),
)
WINDOW_STRATEGY = st.sampled_from(["box", "gaussian"])


def compute_psnr_from_sums(error_sums):
    """Return the PSNR in dB for `error_sums`, which is one row of `pixels.compute_error_sums`."""
    return compute_psnr_db(
        error_sums[pixels.SQUARED_ERROR_SUM_COLUMN], error_sums[pixels.PIXEL_COUNT_COLUMN]
    )


def compute_ssim_from_sums(error_sums):
    """Return the mean SSIM over the 3 channels for a row of `pixels.compute_error_sums`."""
    return error_sums[pixels.SSIM_SUM_COLUMN] / error_sums[pixels.SSIM_PIXEL_COUNT_COLUMN] / 3


@given(IMAGE_PAIR_STRATEGY, WINDOW_STRATEGY)
def test_psnr_and_ssim_match_scikit_image_on_the_full_image_and_in_a_region(
    image_pair, ssim_window
):
    reference, prediction = image_pair
    mask = np.random.default_rng(0).random(reference.shape[:2]) < 0.4
    image_error_sums, region_error_sums = pixels.compute_error_sums(
        reference, prediction, ssim_window, mask[None]
    )

    expected_psnr = require_skimage_metrics().peak_signal_noise_ratio(reference, prediction)
    assert compute_psnr_from_sums(image_error_sums) == pytest.approx(expected_psnr, abs=1e-9)
    expected_region_psnr = require_skimage_metrics().peak_signal_noise_ratio(
        reference[mask], prediction[mask]
    )
    assert compute_psnr_from_sums(region_error_sums) == pytest.approx(
        expected_region_psnr, abs=1e-9
    )

    skimage_options = SKIMAGE_OPTIONS_BY_WINDOW[ssim_window]
    expected_ssim, ssim_map = require_skimage_metrics().structural_similarity(
        reference, prediction, channel_axis=-1, data_range=255, full=True, **skimage_options
    )
    assert compute_ssim_from_sums(image_error_sums) == pytest.approx(expected_ssim, abs=1e-6)
    border_px = WINDOW_SIDES_PX[ssim_window] // 2
    interior_slices = np.s_[border_px:-border_px, border_px:-border_px]
    expected_region_sum = ssim_map[interior_slices][mask[interior_slices]].sum()
    assert region_error_sums[pixels.SSIM_SUM_COLUMN] == pytest.approx(
        expected_region_sum, rel=1e-5, abs=1e-4
    )


@given(IMAGE_PAIR_STRATEGY, WINDOW_STRATEGY)
def test_identical_images_have_maximum_psnr_and_ssim(image_pair, ssim_window):
    reference, _ = image_pair
    (error_sums,) = pixels.compute_error_sums(reference, reference, ssim_window)
    assert compute_psnr_from_sums(error_sums) == 100
    assert error_sums[pixels.SSIM_SUM_COLUMN] == 3 * error_sums[pixels.SSIM_PIXEL_COUNT_COLUMN]


def test_region_scores_of_noise_are_independent_of_the_region_area():
    reference, prediction = np.random.default_rng(0).integers(0, 256, (2, 200, 400, 3), np.uint8)
    masks = np.zeros((4, 200, 400), bool)
    for mask, region_width_px in zip(masks, (400, 200, 40, 0), strict=True):
        mask[:, :region_width_px] = True
    image_error_sums, *error_sums_by_region, empty_region_error_sums = pixels.compute_error_sums(
        reference, prediction, "box", masks
    )
    for region_error_sums in error_sums_by_region:
        assert compute_psnr_from_sums(region_error_sums) == pytest.approx(
            compute_psnr_from_sums(image_error_sums), abs=0.1
        )
        assert abs(compute_ssim_from_sums(region_error_sums)) < 0.02
    assert compute_psnr_from_sums(empty_region_error_sums) is None
    assert empty_region_error_sums[pixels.SSIM_PIXEL_COUNT_COLUMN] == 0
