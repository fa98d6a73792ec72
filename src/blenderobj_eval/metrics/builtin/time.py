"""Time accuracy: compare the scene time estimated from a predicted frame with the requested time."""

from itertools import compress
from typing import Any

from ...dataset import layout
from ..definition import (
    FrameSeries,
    Metric,
    MetricSetup,
    create_accuracy_column,
    create_error_column,
    create_fraction_column,
)
from ..frame_context import PredictedFrame
from ..presentation import FrameCheck, MetricPresentation
from ..strictness import compute_accuracy, count_passed_levels
from ..values import FRAME_STEP_KEY, MetricSettings, ValuesByColumn, compute_mean

# The unit is scene frames. With a frame step, only the subsampled frames are candidates, so the
# estimate must be the requested frame.
TIME_TOLERANCE_FRAMES = 1


def _measure_frame(prediction: PredictedFrame) -> dict[str, Any]:
    """Estimate the scene frame of `prediction`, and compare it with the requested scene frame."""
    from ..estimation.time import estimate_source_index, is_time_measurable

    is_measurable = prediction.context.get_cached(is_time_measurable, TIME_TOLERANCE_FRAMES)
    requested_scene_frame = prediction.ground_truth.scene_frame
    source_index = prediction.get_cached(estimate_source_index) if is_measurable else None
    estimated_scene_frame = None
    level_count = 0 if is_measurable else None
    if source_index is not None:
        source_clip = prediction.context.clip_pair.source.clip
        estimated_scene_frame = int(source_clip.scene_frames[source_index])
        error_frames = abs(estimated_scene_frame - requested_scene_frame)
        level_count = count_passed_levels(error_frames, TIME_TOLERANCE_FRAMES)
    return {
        "time_accuracy": compute_accuracy(level_count),
        "time_levels": level_count,
        "scene_frame_asked": requested_scene_frame,
        "scene_frame_shown": estimated_scene_frame,
        "time_measurable": is_measurable,
    }


def compute_time_errors(series: FrameSeries) -> list[int | None]:
    """Return each sampled frame's absolute error in scene frames, or None if it has no estimate."""
    scene_frame_pairs = zip(series["scene_frame_asked"], series["scene_frame_shown"], strict=True)
    return [
        None
        if estimated_scene_frame is None
        else abs(estimated_scene_frame - requested_scene_frame)
        for requested_scene_frame, estimated_scene_frame in scene_frame_pairs
    ]


def _aggregate_series(series: FrameSeries) -> ValuesByColumn:
    """Return the column values of a case, as means over the frames in `series`.

    A failed estimate counts as incorrect, and is excluded from the mean error.
    """
    measurable_errors_frames = list(
        compress(compute_time_errors(series), series["time_measurable"])
    )
    return {
        "time_accuracy": compute_mean(series["time_accuracy"]),
        "time_error_frames": compute_mean(measurable_errors_frames),
        "time_fitted_share": compute_mean(
            error_frames is not None for error_frames in measurable_errors_frames
        ),
        "time_measurable_share": compute_mean(series["time_measurable"]),
    }


def _describe_settings(settings: MetricSettings) -> str:
    if FRAME_STEP_KEY in settings:
        return "time accuracy (to the nearest subsampled frame)"
    return f"time accuracy (within {settings['tolerance_frames']} frame)"


METRIC = Metric(
    name="time",
    version=4,
    position=50,
    columns=[
        create_accuracy_column(
            "time_accuracy",
            "Time accuracy",
            "The fraction of measurable frames whose estimated scene time is within tolerance of "
            "the requested one.",
        ),
        create_error_column(
            "time_error_frames",
            "Time error (frames)",
            "The absolute difference between the estimated and the requested scene time, in scene "
            "frames.",
            tolerance_key="tolerance_frames",
        ),
        create_fraction_column(
            "time_fitted_share",
            "Time fitted",
            "The fraction of measurable frames for which a scene time could be estimated. The "
            "other frames count as incorrect, and are excluded from the mean error.",
            table_name="errors",
        ),
        create_fraction_column(
            "time_measurable_share",
            "Time measurable",
            "The fraction of sampled frames whose ground-truth image determines the scene time. "
            "Only these frames are scored.",
        ),
    ],
    measure_frame=_measure_frame,
    detail_keys=["time_levels", "scene_frame_asked", "scene_frame_shown", "time_measurable"],
    aggregate_series=_aggregate_series,
    create_setup=lambda options: MetricSetup({"tolerance_frames": TIME_TOLERANCE_FRAMES}),
    describe_settings=_describe_settings,
    required_files=[layout.DEPTH_FILE, layout.INSTANCES_FILE, layout.OBJECT_POSES_FILE],
    is_sampled=True,
    presentation=MetricPresentation(
        method=(
            "The scene time is estimated from each sampled frame by silhouette matching. For "
            "every scene frame of the source, the objects are projected at their ground-truth "
            "poses through the estimated camera, so that a camera error is not counted as a time "
            "error. Their silhouettes are compared with the predicted pixels that have each "
            "object's colors. The scene frame with the greatest overlap is the estimate, and is "
            "compared with the requested one. A frame in which even that overlap is low, or "
            "which has no reliable camera estimate, is a miss."
        ),
        frame_check=FrameCheck(
            title="Time",
            accuracy_key="time_accuracy",
            estimate_key="scene_frame_shown",
            measurable_key="time_measurable",
            level_key="time_levels",
        ),
        derived_series={"time_error_frames": compute_time_errors},
        scene_frame_error_key="time_error_frames",
    ),
)
