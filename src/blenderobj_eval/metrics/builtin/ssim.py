"""The structural similarity index."""

from ..definition import Column, Metric
from ..frame_context import PredictedFrame
from ..ssim_windows import create_window_setup, format_window
from ..values import ValuesByColumn


def _measure_frame(prediction: PredictedFrame) -> ValuesByColumn:
    from ..pixels import FULL_IMAGE_KEY, compute_region_statistics

    return {"ssim": prediction.get_cached(compute_region_statistics)[FULL_IMAGE_KEY].ssim}


METRIC = Metric(
    name="ssim",
    version=1,
    position=20,
    columns=[
        Column(
            "ssim",
            "SSIM",
            "The structural similarity to the ground truth.",
            better="higher",
            bounds=(-1, 1),
            table_name="leaderboard",
            ranking_priority=4,
            format_variant=format_window,
        )
    ],
    measure_frame=_measure_frame,
    create_setup=create_window_setup,
)
