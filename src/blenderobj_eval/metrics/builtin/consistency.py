"""Consistency: whether a prediction keeps the textures that the source shows."""

from typing import Any

from ...dataset import layout
from ..definition import (
    Column,
    FrameSeries,
    Metric,
    MetricSetup,
    create_accuracy_column,
    create_fraction_column,
)
from ..frame_context import PredictedFrame
from ..presentation import FrameCheck, MetricPresentation
from ..strictness import compute_accuracy
from ..values import ValuesByColumn, compute_mean

# A frame must reproduce these fractions of its patches to pass the three levels of strictness.
MIN_REPRODUCED_FRACTIONS = 0.25, 0.5, 0.75


def _measure_frame(prediction: PredictedFrame) -> dict[str, Any]:
    """Return the fraction of seen patches that `prediction` reproduces, and its color shift."""
    from ..estimation.color import measure_color_shift
    from ..estimation.consistency import compare_seen_surfaces

    comparison = compare_seen_surfaces(prediction)
    level_count = None
    if comparison:
        level_count = sum(comparison.worst_fraction >= limit for limit in MIN_REPRODUCED_FRACTIONS)
    return {
        "consistency": comparison.reproduced_fraction if comparison else None,
        "object_consistency": comparison.object_fraction if comparison else None,
        "consistency_correct": compute_accuracy(level_count),
        "consistency_levels": level_count,
        "consistency_measurable": comparison is not None,
        "color_shift": measure_color_shift(prediction),
    }


def _aggregate_series(series: FrameSeries) -> ValuesByColumn:
    return {
        "consistency": compute_mean(series["consistency"]),
        "object_consistency": compute_mean(series["object_consistency"]),
        "color_shift": compute_mean(series["color_shift"]),
        "consistency_measurable_share": compute_mean(series["consistency_measurable"]),
    }


METRIC = Metric(
    name="consistency",
    version=1,
    position=75,
    columns=[
        create_accuracy_column(
            "consistency",
            "Consistency",
            "The fraction of textured patches, among the surfaces that the source shows, that the "
            "prediction reproduces.",
        ),
        Column(
            "object_consistency",
            "Object consistency",
            "The consistency of the moving objects alone. They have few patches, so a loss of "
            "their texture changes the overall consistency little, but it fails the frame.",
            better="higher",
            decimals=3,
            bounds=(0, 1),
            table_name="errors",
        ),
        Column(
            "color_shift",
            "Color shift (ΔE)",
            "The mean CIE76 color difference caused by the prediction's overall exposure, tone "
            "curve, saturation and hue. The accuracies and success disregard this shift.",
            better="lower",
            decimals=1,
            bounds=(0, float("inf")),
            table_name="errors",
        ),
        create_fraction_column(
            "consistency_measurable_share",
            "Consistency measurable",
            "The fraction of sampled frames in which the source shows enough textured surfaces. "
            "Only these frames are scored.",
        ),
    ],
    measure_frame=_measure_frame,
    detail_keys=["consistency_correct", "consistency_levels", "consistency_measurable"],
    aggregate_series=_aggregate_series,
    create_setup=lambda options: MetricSetup({"min_fraction": MIN_REPRODUCED_FRACTIONS[1]}),
    describe_settings=lambda settings: "consistency (with the surfaces that the source shows)",
    required_files=[layout.DEPTH_FILE],
    optional_files=[layout.INSTANCES_FILE, layout.OBJECT_POSES_FILE],
    is_sampled=True,
    presentation=MetricPresentation(
        method=(
            "Each sampled frame is warped into the requested view through the estimated camera, so "
            "that a camera error is not counted twice. Each textured patch of the ground truth "
            "that the source shows at that scene time is then searched for nearby, by normalized "
            "cross-correlation. A frame is correct if it reproduces "
            "half of the background's patches and half of the objects'. Surfaces that the source "
            "does not show are not compared."
        ),
        frame_check=FrameCheck(
            title="Consistency",
            accuracy_key="consistency_correct",
            estimate_key="consistency",
            measurable_key="consistency_measurable",
            level_key="consistency_levels",
        ),
    ),
)
