"""Flicker: the change of surface appearance between consecutive frames."""

from ...dataset import layout
from ..definition import Column, Metric
from ..frame_context import PredictedFrame
from ..presentation import MetricPresentation
from ..values import ValuesByColumn


def _measure_frame(prediction: PredictedFrame) -> ValuesByColumn:
    from ..flow import compute_flicker

    return {"flicker": compute_flicker(prediction)}


METRIC = Metric(
    name="flicker",
    version=1,
    position=90,
    columns=[
        Column(
            "flicker",
            "Flicker",
            "The warping error between consecutive frames under the ground-truth optical flow, "
            "divided by the local variance, minus the same value for the ground truth.",
            better="lower",
            table_name="leaderboard",
            ranking_priority=8,
        )
    ],
    measure_frame=_measure_frame,
    describe_settings=lambda settings: "flicker",
    required_files=[layout.DEPTH_FILE],
    optional_files=[layout.INSTANCES_FILE, layout.OBJECT_POSES_FILE],
    presentation=MetricPresentation(
        method=(
            "Each predicted frame is compared with the previous one, warped by the optical flow "
            "from ground-truth depth and poses. The flow is that of the requested camera and "
            "time, so an error in either also raises the value."
        ),
        temporal_error_title="flicker",
    ),
)
