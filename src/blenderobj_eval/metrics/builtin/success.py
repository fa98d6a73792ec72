"""The primary metric: how often the camera, the time, the textures and the object are correct."""

from dataclasses import replace

from ..definition import FrameSeries, Metric, create_accuracy_column
from ..strictness import LEVEL_COUNT
from ..values import MetricSettings, ValuesByColumn
from .objects import count_correct_objects, count_object_levels

_SUCCESS_COLUMN = create_accuracy_column(
    "success",
    "Success",
    "The fraction of measurable (frame, object) pairs in which the camera, the scene time, the "
    "consistency and the object are all correct, averaged over half, once and twice the tolerances.",
)


def _aggregate_series(samples: FrameSeries) -> ValuesByColumn:
    """Average over the levels, and the pairs whose camera, time and object are all measurable.

    A frame whose consistency is not measurable passes that test.
    """
    frame_results = zip(
        samples["camera_levels"],
        samples["time_levels"],
        samples["consistency_levels"],
        samples["object_overlaps"],
        samples["extra_objects"],
        strict=True,
    )
    correct_count = pair_count = 0
    for camera_levels, time_levels, consistency_levels, relative_ious, extra_count in frame_results:
        if camera_levels is None or time_levels is None:
            continue
        frame_level_count = min(camera_levels, time_levels)
        if consistency_levels is not None:
            frame_level_count = min(frame_level_count, consistency_levels)
        object_level_counts = count_object_levels(relative_ious)
        pair_count += len(object_level_counts)
        for level in range(1, frame_level_count + 1):
            correct_count += count_correct_objects(object_level_counts, extra_count, level)
    return {"success": correct_count / (LEVEL_COUNT * pair_count) if pair_count else None}


def _describe_settings(settings: MetricSettings) -> str:
    if "consistency_version" not in settings:
        return "success"
    return (
        "success (the fraction of pairs of a sampled frame and an object in which camera, time, "
        "consistency and object are all correct, averaged over half, once and twice the tolerances)"
    )


METRIC = Metric(
    name="success",
    version=2,
    position=80,
    columns=[replace(_SUCCESS_COLUMN, ranking_priority=0)],
    aggregate_series=_aggregate_series,
    describe_settings=_describe_settings,
    dependencies=["time", "camera", "objects", "consistency"],
)
