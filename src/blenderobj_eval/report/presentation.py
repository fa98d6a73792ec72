"""Collect the display settings of the scored metrics, so that the report hard-codes no metric."""

from collections.abc import Mapping
from contextlib import suppress

from ..metrics.presentation import (
    FrameCheck,
    MetricPresentation,
    ObjectLevelCounts,
    SampledSeries,
)
from ..metrics.registry import resolve_scored_metrics
from ..metrics.values import MetricSettings


class MetricPresentations:
    """The `MetricPresentation` of each scored metric. `settings` is keyed by metric name."""

    def __init__(self, settings: Mapping[str, MetricSettings]) -> None:
        self._settings = settings
        self.presentations_by_metric: dict[str, MetricPresentation] = {
            name: metric.presentation for name, metric in resolve_scored_metrics(settings).items()
        }
        presentations = self.presentations_by_metric.values()
        self.frame_checks: list[FrameCheck] = sorted(
            (
                presentation.frame_check
                for presentation in presentations
                if presentation.frame_check
            ),
            key=lambda check: check.title,
        )
        temporal_error_titles = (
            presentation.temporal_error_title for presentation in presentations
        )
        self.temporal_error_title = next(filter(None, temporal_error_titles), None)
        camera_position_keys = (presentation.camera_position_key for presentation in presentations)
        self.camera_position_key = next(filter(None, camera_position_keys), None)
        self.has_object_check = any(presentation.classify_objects for presentation in presentations)

    def add_derived_series(self, samples: SampledSeries) -> SampledSeries:
        """Return a copy of `samples` that also contains the series derived from `samples`."""
        extended_samples = dict(samples)
        for presentation in self.presentations_by_metric.values():
            for key, compute_series in presentation.derived_series.items():
                with suppress(KeyError):  # a series whose inputs are missing has no chart
                    extended_samples[key] = compute_series(samples)
        return extended_samples

    def classify_objects(self, samples: SampledSeries) -> ObjectLevelCounts | None:
        """Return the number of strictness levels that each object in `samples` passes.

        The result is None if no scored metric classifies objects.
        """
        for name, presentation in self.presentations_by_metric.items():
            if presentation.classify_objects:
                return presentation.classify_objects(samples, self._settings[name])
        return None
