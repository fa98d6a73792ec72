"""Object accuracy: whether each moving object is present, complete and at its correct position."""

import math
from itertools import compress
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
from ..strictness import NOMINAL_LEVEL_COUNT, count_passed_levels
from ..values import MetricSettings, ValuesByColumn, compute_mean

# An object is correct if its IoU is at least this fraction of its IoU in the ground-truth image.
MIN_RELATIVE_IOU = 0.75


def _measure_frame(prediction: PredictedFrame) -> dict[str, Any]:
    """Return each visible object's id and relative IoU in `prediction`, and the extra objects."""
    from ..estimation.extra_objects import count_extra_objects
    from ..estimation.objects import match_objects

    match_by_instance_id = prediction.get_cached(match_objects)
    relative_ious = [
        None if match is None else round(match.relative_iou, 3)
        for match in match_by_instance_id.values()
    ]
    level_counts = count_object_levels(relative_ious)
    extra_count = count_extra_objects(prediction)
    correct_count = count_correct_objects(level_counts, extra_count, NOMINAL_LEVEL_COUNT)
    return {
        "object_accuracy": correct_count / len(level_counts) if level_counts else None,
        "object_ids": list(match_by_instance_id),
        "object_overlaps": relative_ious,
        "extra_objects": extra_count if level_counts else None,
        "no_extra_objects": int(extra_count == 0) if level_counts else None,
        "objects_measurable": bool(level_counts),
    }


def count_object_levels(
    relative_ious: list[float | None], min_relative_iou: float = MIN_RELATIVE_IOU
) -> list[int]:
    """Return the number of strictness levels that each IoU in `relative_ious` passes.

    `min_relative_iou` defines the nominal level. Entries of None, which denote unmeasurable
    objects, are omitted from the result.
    """
    tolerance = 1 - min_relative_iou
    return [count_passed_levels(1 - iou, tolerance) for iou in relative_ious if iou is not None]


def count_correct_objects(
    level_counts: list[int], extra_count: int | None, min_level_count: int
) -> int:
    """Return how many of a frame's objects pass `min_level_count` levels, minus `extra_count`.

    An extra object thus costs as much as a missing one. The result is at least 0.
    """
    passed_count = sum(level_count >= min_level_count for level_count in level_counts)
    return max(0, passed_count - (extra_count or 0))


def classify_sampled_objects(
    samples: FrameSeries, settings: MetricSettings
) -> list[dict[int, int]]:
    """Return one dict for each frame in `samples`, with each object's level count by instance id.

    `settings["least_overlap"]` is the nominal minimum of the relative IoU. Unmeasurable objects
    are omitted.
    """
    min_relative_iou = float(settings["least_overlap"])
    level_counts_by_frame = []
    for instance_ids, relative_ious in zip(
        samples["object_ids"], samples["object_overlaps"], strict=True
    ):
        measurable_ids = compress(instance_ids, (iou is not None for iou in relative_ious))
        level_counts = count_object_levels(relative_ious, min_relative_iou)
        level_counts_by_frame.append(dict(zip(measurable_ids, level_counts, strict=True)))
    return level_counts_by_frame


def _aggregate_series(series: FrameSeries) -> ValuesByColumn:
    """Average over all (frame, object) pairs, so that each visible object has the same weight."""
    correct_count = measurable_count = 0
    for relative_ious, extra_count in zip(
        series["object_overlaps"], series["extra_objects"], strict=True
    ):
        level_counts = count_object_levels(relative_ious)
        correct_count += count_correct_objects(level_counts, extra_count, NOMINAL_LEVEL_COUNT)
        measurable_count += len(level_counts)
    all_ious = [iou for frame_ious in series["object_overlaps"] for iou in frame_ious]
    return {
        "object_accuracy": correct_count / measurable_count if measurable_count else None,
        "extra_objects": compute_mean(series["extra_objects"]),
        "object_measurable_share": compute_mean(iou is not None for iou in all_ious),
    }


def _describe_settings(settings: MetricSettings) -> str:
    return f"object accuracy (at least {settings['least_overlap']} of the ground truth's IoU)"


METRIC = Metric(
    name="objects",
    version=2,
    position=70,
    columns=[
        create_accuracy_column(
            "object_accuracy",
            "Object accuracy",
            "The fraction of measurable moving objects that are complete and correctly positioned, "
            "by the IoU of their color segmentation with their silhouette. Each extra object "
            "cancels a correct one.",
        ),
        Column(
            "extra_objects",
            "Extra objects",
            "The mean number of copies of the objects, or of foreign objects, in a frame.",
            better="lower",
            decimals=2,
            bounds=(0, math.inf),
            table_name="errors",
        ),
        create_fraction_column(
            "object_measurable_share",
            "Objects measurable",
            "The fraction of visible objects that can be segmented by color in the ground-truth "
            "image. Only these objects are scored.",
        ),
    ],
    measure_frame=_measure_frame,
    detail_keys=["object_ids", "object_overlaps", "no_extra_objects", "objects_measurable"],
    aggregate_series=_aggregate_series,
    create_setup=lambda options: MetricSetup({"least_overlap": MIN_RELATIVE_IOU}),
    describe_settings=_describe_settings,
    required_files=[layout.DEPTH_FILE, layout.INSTANCES_FILE, layout.OBJECT_POSES_FILE],
    is_sampled=True,
    presentation=MetricPresentation(
        method=(
            "Each object is segmented in each sampled frame by color: a pixel belongs to it if "
            "its color is more likely under the object's histogram than under that of its "
            "surroundings. The histograms come from the ground truth and the source. The segment "
            "is compared with the object's silhouette, rendered through the estimated camera at "
            "the estimated time, by the best IoU over small translations. That IoU is divided by "
            "the IoU of the ground-truth frame's segment. This tests the object's presence, shape "
            "and position, and not its texture. A segment of the same shape elsewhere in the "
            "frame is an extra object, and so is a solid region of foreign colors on the "
            "background that the source shows."
        ),
        frame_check=FrameCheck(
            title="No extras",
            accuracy_key="no_extra_objects",
            estimate_key="extra_objects",
            measurable_key="objects_measurable",
        ),
        classify_objects=classify_sampled_objects,
    ),
)
