"""Peak signal-to-noise ratio."""

from ..definition import Column, FrameSeries, Metric, MetricSetup
from ..frame_context import PredictedFrame
from ..psnr_formula import MAX_PSNR_DB
from ..values import ValuesByColumn


def _measure_frame(prediction: PredictedFrame) -> ValuesByColumn:
    from ..pixels import FULL_IMAGE_KEY, compute_region_statistics

    return {"psnr": prediction.get_cached(compute_region_statistics)[FULL_IMAGE_KEY].psnr}


def list_capped_psnr_hints(series: FrameSeries) -> list[str]:
    """Return a hint if any PSNR in `series` is `MAX_PSNR_DB`, and otherwise an empty list."""
    if any(MAX_PSNR_DB in values for key, values in series.items() if key.startswith("psnr")):
        # Results store this text and merge hints by equality, so rewording it would list it twice.
        return [
            f"pixels equal the truth's exactly, and count as {MAX_PSNR_DB:g} dB, which inflates "
            "a mean PSNR: was a frame of the input pasted in?"
        ]
    return []


METRIC = Metric(
    name="psnr",
    version=1,
    position=10,
    columns=[
        Column(
            "psnr",
            "PSNR",
            "The peak signal-to-noise ratio against the ground truth, in dB.",
            better="higher",
            decimals=2,
            bounds=(0, MAX_PSNR_DB),
            table_name="leaderboard",
            ranking_priority=2,
        )
    ],
    measure_frame=_measure_frame,
    list_hints=list_capped_psnr_hints,
    create_setup=lambda options: MetricSetup(min_side_px=1),
)
