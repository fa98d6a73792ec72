"""Convert the scores of a leaderboard to the JSON values that the case viewer's scripts read."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ...metrics.presentation import SampledSeries
from ...metrics.registry import get_metric_name
from ...results.schema import Score
from .. import palette
from ..input_resolution import describe_missing_prediction
from ..leaderboard import Leaderboard
from ..mosaic import MAX_DISPLAYED_PIXEL_ERROR
from ..overlays import MAX_DISPLAYED_TEMPORAL_ERROR
from ..presentation import MetricPresentations
from ..run_groups import RunGroup
from ..tables import Heading

JsonObject = dict[str, Any]

_VALUE_DECIMALS = 5
_POSITION_DECIMALS = 3


def _round_values(values: ArrayLike, decimals: int) -> Any:
    """Return `values` as nested lists of rounded floats. None becomes NaN."""
    return np.array(values, np.float64).round(decimals).tolist()


class ScoreSerializer:
    """Serializes the index entries of `leaderboard`, and the per-frame series of each case."""

    def __init__(self, leaderboard: Leaderboard) -> None:
        self._comparison = leaderboard.comparison
        self._headings = leaderboard.headings_by_importance
        self._presentations = MetricPresentations(self._comparison.settings)
        self._decimals_by_chart_key = self._collect_chart_decimals()
        self._unrounded_series_keys = ["frame"]
        for check in self._presentations.frame_checks:
            keys = check.accuracy_key, check.estimate_key, check.measurable_key, check.level_key
            self._unrounded_series_keys += [
                key for key in keys if key and key not in self._decimals_by_chart_key
            ]

    def _collect_chart_decimals(self) -> dict[str, int]:
        """Return the decimal count of each column that has a per-frame chart, by column key.

        Accuracies are excluded, because the viewer shows their binary per-frame values in a grid.
        """
        first_case_id = self._comparison.cases[0].case_id
        score = self._comparison.runs[0].scores[first_case_id].load_series()
        series_keys = {*score.frames, *self._presentations.add_derived_series(score.samples)}
        return {
            heading.key: heading.column.decimals
            for heading in self._headings
            if heading.key in series_keys
            and (heading.column.better or heading.column.table_name == "errors")
            and not heading.column.is_accuracy
        }

    def _round_chart_series(self, series: SampledSeries) -> JsonObject:
        return {
            key: _round_values(series[key], decimals)
            for key, decimals in self._decimals_by_chart_key.items()
            if key in series
        }

    def _serialize_score(self, score: Score) -> JsonObject:
        all_samples = self._presentations.add_derived_series(score.samples)
        samples = self._round_chart_series(all_samples)
        samples |= {
            key: all_samples[key] for key in self._unrounded_series_keys if key in all_samples
        }
        if self._presentations.has_object_check:
            samples["objectLevelCounts"] = self._presentations.classify_objects(score.samples)
        position_key = self._presentations.camera_position_key
        camera_positions = score.samples.get(position_key, []) if position_key else []
        return {
            "frames": self._round_chart_series(score.frames),
            "samples": samples,
            "cameraPositions": _round_values(
                list(filter(None, camera_positions)), _POSITION_DECIMALS
            ),
            "hints": score.hints,
        }

    def serialize_case_scores(self, case_id: str) -> list[JsonObject]:
        """Return the per-frame series of each run on `case_id`."""
        scores = (run.scores[case_id].load_series() for run in self._comparison.runs)
        return list(map(self._serialize_score, scores))

    def _serialize_column(self, heading: Heading) -> JsonObject:
        column = heading.column
        metric_name = get_metric_name(column.name)
        presentation = self._presentations.presentations_by_metric.get(metric_name)
        frame_check = presentation.frame_check if presentation else None
        return {
            "key": column.name,
            "name": column.title,
            "variant": heading.variant,
            "title": heading.title,
            "description": column.description,
            "arrow": heading.arrow,
            "better": column.better,
            "decimals": column.decimals,
            "toleranceBounds": column.get_tolerance_range(
                self._comparison.settings.get(metric_name, {})
            ),
            "measurableKey": frame_check.measurable_key if frame_check else None,
            "isCaseProperty": not (column.better or column.table_name),  # equal for all runs
        }

    def _serialize_scene_frame_chart(
        self, column_entries: Sequence[JsonObject]
    ) -> JsonObject | None:
        """Return the settings of the chart of estimated scene frames, or None if none were scored.

        The settings are the keys of the series and the tolerance in frames. The tolerance is read
        from `column_entries`, which are results of `_serialize_column`.
        """
        tolerance_bounds_by_key = {
            column["key"]: column["toleranceBounds"] for column in column_entries
        }
        for presentation in self._presentations.presentations_by_metric.values():
            if presentation.scene_frame_error_key and presentation.frame_check:
                _, max_error_frames = tolerance_bounds_by_key.get(
                    presentation.scene_frame_error_key
                ) or (None, None)
                return {
                    "key": presentation.frame_check.estimate_key,
                    "measurableKey": presentation.frame_check.measurable_key,
                    "toleranceFrames": max_error_frames,
                }
        return None

    def _serialize_run_indices(self, run_indices: Sequence[int]) -> JsonObject:
        return {
            "runIndices": list(run_indices),
            "caseIndicesWorstFirst": self._comparison.sort_cases_worst_first(run_indices),
        }

    def _serialize_run_group(self, group: RunGroup, run_indices: Sequence[int]) -> JsonObject:
        name_fields = {"name": group.name, "title": group.title, "baseline": group.baseline}
        return name_fields | self._serialize_run_indices(run_indices)

    def _serialize_runs(self) -> JsonObject:
        """Return the index entries that describe the runs.

        "runGroups" has an entry per leaderboard row, "seedGroups" per seed of a row with several
        seeds, and "runs" per run. "allModels" covers `Comparison.model_run_indices`.
        """
        comparison = self._comparison
        run_group_entries, seed_group_entries, run_entries = [], [], []
        for model_index, group in enumerate(comparison.run_groups):
            run_indices = comparison.run_indices_by_group[model_index]
            run_group_entries.append(self._serialize_run_group(group, run_indices))
            for seed_index, seed_group in enumerate(group.split_by_seed()):
                if len(run_indices) > 1:
                    seed_run_indices = [run_indices[seed_index]]
                    seed_group_entries.append(
                        self._serialize_run_group(seed_group, seed_run_indices)
                    )
                run = group.runs[seed_index]
                run_entries.append(
                    {
                        "key": run.info.name,
                        "name": seed_group.name,
                        "baseline": seed_group.baseline,
                        "label": seed_group.label,
                        "color": palette.get_color(model_index, seed_index),
                        "isOnDisk": bool(run.info.path),
                        "missingReason": describe_missing_prediction(run),
                    }
                )
        return {
            "runGroups": run_group_entries,
            "seedGroups": seed_group_entries,
            "runs": run_entries,
            "allModels": self._serialize_run_indices(comparison.model_run_indices),
        }

    def _serialize_column_values(self) -> Any:
        """Return all column values as nested lists, indexed by [case][run][column]."""
        run_indices = range(len(self._comparison.runs))
        values_by_column = [
            [self._comparison.compute_case_means(heading.key, [index]) for index in run_indices]
            for heading in self._headings
        ]
        return _round_values(np.transpose(values_by_column), _VALUE_DECIMALS)

    def serialize_index(self) -> JsonObject:
        """Return the entries of `data/index.js` that describe the runs, columns and values."""
        primary_column = self._comparison.primary_column
        column_entries = list(map(self._serialize_column, self._headings))
        frame_check_entries = [
            {
                "title": check.title,
                "accuracyKey": check.accuracy_key,
                "estimateKey": check.estimate_key,
                "levelKey": check.level_key,
            }
            for check in self._presentations.frame_checks
        ]
        return self._serialize_runs() | {
            "columns": column_entries,
            "primaryKey": primary_column.name if primary_column else None,
            "chartKeys": list(self._decimals_by_chart_key),
            "frameChecks": frame_check_entries,
            "sceneFrames": self._serialize_scene_frame_chart(column_entries),
            "maxPixelError": MAX_DISPLAYED_PIXEL_ERROR,
            "temporalError": {
                "title": self._presentations.temporal_error_title,
                "max": MAX_DISPLAYED_TEMPORAL_ERROR,
            },
            "values": self._serialize_column_values(),
        }
