"""Define the SSIM windows separately from `pixels`, so that `--help` does not import numba."""

from .definition import MetricOptions, MetricSetup
from .values import MetricSettings

WINDOW_SIDES_PX = {"box": 7, "gaussian": 11}


def create_window_setup(options: MetricOptions, uses_regions: bool = False) -> MetricSetup:
    """Return the setup of a metric that computes SSIM with the window `options.ssim`."""
    return MetricSetup(
        settings={"window": options.ssim},
        min_side_px=WINDOW_SIDES_PX[options.ssim],
        ssim_window=options.ssim,
        uses_regions=uses_regions,
    )


def format_window(settings: MetricSettings) -> str:
    """Return the display name of the SSIM window in `settings`."""
    return "11×11 Gaussian" if settings.get("window") == "gaussian" else "7×7 box"
