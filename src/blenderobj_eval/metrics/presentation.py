"""Declare how the report displays a metric, so that the report has no metric-specific code."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from .values import MetricSettings

SampledSeries = Mapping[str, list[Any]]  # each key has one entry per sampled frame
# One dict per sampled frame, from instance id to the number of strictness levels passed.
ObjectLevelCounts = list[dict[int, int]]


@dataclass(frozen=True)
class FrameCheck:
    """A pass/fail result for each sampled frame, which is one row of the viewer's grid.

    Attributes:
        title: The row's title.
        accuracy_key: The series that is 1 if the frame is correct, and None if it is unmeasurable.
        estimate_key: A series that is None where there is no estimate.
        measurable_key: The series that is true where the frame is measurable.
        level_key: The series of the number of strictness levels that each frame passes, if any.
    """

    title: str
    accuracy_key: str
    estimate_key: str
    measurable_key: str
    level_key: str | None = None


@dataclass(frozen=True)
class MetricPresentation:
    """The guide text, charts and overlays that the report displays for a metric.

    Each attribute that ends in `_key` names a series with one entry per sampled frame.

    Attributes:
        method: The paragraph in the report's guide that explains how the metric is computed.
        frame_check: The metric's row in the viewer's grid.
        derived_series: Maps a column name to a function that computes its series from the samples.
        scene_frame_error_key: The column that holds the absolute scene time error. If it is set,
            the estimates of `frame_check` are scene frames, and the scene time chart shows them.
        camera_position_key: The series of estimated camera positions, for the camera chart.
        classify_objects: Returns the level count of each measurable object, from the samples and
            the metric's settings.
        temporal_error_title: If set, previews have an overlay of the error between consecutive
            frames, with this title in the legend.
    """

    method: str = ""
    frame_check: FrameCheck | None = None
    derived_series: Mapping[str, Callable[[SampledSeries], list[Any]]] = field(default_factory=dict)
    scene_frame_error_key: str | None = None
    camera_position_key: str | None = None
    classify_objects: Callable[[SampledSeries, MetricSettings], ObjectLevelCounts] | None = None
    temporal_error_title: str | None = None
