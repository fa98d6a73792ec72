"""Combine several results directories, keeping only their comparable metrics and common cases."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, combinations, compress, pairwise
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ..dataset.suite import SuiteInfo, intersect_suites
from ..errors import DataError, raise_if_errors
from ..formatting import format_list
from ..geometry.poses import FloatArray
from ..metrics.definition import Column, Metric
from ..metrics.registry import list_unknown_metrics, resolve_scored_columns, resolve_scored_metrics
from ..metrics.values import MetricSettings
from ..results.aggregation import CommonCases, ScoreTable, restrict_to_common_cases
from ..results.compatibility import Mismatch, ScoringConditions, find_mismatches
from ..results.ranking import rank_groups, select_ranking_columns
from ..results.schema import CaseInfo, Results, ScoreSummary
from ..runs.metadata import compute_short_names
from ..score.plan import format_skipped_metric_warnings
from .case_summary import CaseSummary
from .run_groups import (
    ResultsByDirectory,
    Run,
    RunGroup,
    build_run_groups,
    collect_metadata_warnings,
    split_results_by_step,
)

MEAN_ACCURACY_KEY = "mean accuracy"  # unique, because metric column names contain no spaces

_INCOMPARABLE_MESSAGE = (
    "these results are not comparable; score the runs together, in one `score` command"
)


@dataclass(frozen=True)
class Comparison:
    """The runs of one or more results, restricted to their comparable metrics and common cases."""

    results_by_directory: dict[Path, Results]
    settings: dict[str, MetricSettings]  # metric name -> settings, for each comparable metric
    run_groups: list[RunGroup]
    cases: list[CaseInfo]  # the cases for which every run has a score
    listed_cases: list[CaseInfo]  # the cases that appear in any of the results
    warnings: list[str]
    # Metric name -> why scoring skipped the metric.
    # A reason may contain a path, so the site must not show it.
    skipped_metrics: dict[str, str]
    # The comparison of all training steps of the models that were scored at several steps.
    step_comparison: "Comparison | None" = None

    @property
    def first_results(self) -> Results:
        """The first value of `results_by_directory`.

        All values have the same protocol name and frame step.
        """
        return next(iter(self.results_by_directory.values()))

    @property
    def has_rendered_dataset(self) -> bool:
        return all(results.dataset.is_rendered for results in self.results_by_directory.values())

    @cached_property
    def summary(self) -> CaseSummary:
        return CaseSummary(self.cases)

    @cached_property
    def scored_cases(self) -> dict[str, CaseInfo]:
        """The cases that at least one run has a score for, by case id."""
        return {case.case_id: case for case in self.listed_cases if case.identity}

    @cached_property
    def runs(self) -> list[Run]:
        return [run for run_group in self.run_groups for run in run_group.runs]

    @cached_property
    def run_indices_by_group(self) -> list[range]:
        """For each of `run_groups`, the indices of its runs in `runs`."""
        offsets = accumulate((len(run_group.runs) for run_group in self.run_groups), initial=0)
        return [range(start, stop) for start, stop in pairwise(offsets)]

    @property
    def run_warnings(self) -> list[str]:
        """The likely pipeline errors that scoring detected, prefixed with the run's title."""
        return [f"{run.title}: {hint}" for run in self.runs for hint in run.info.hints]

    @property
    def model_run_indices(self) -> list[int]:
        """The indices of the non-baseline runs, or of all runs if all are baselines."""
        indices = [index for index, run in enumerate(self.runs) if not run.info.baseline]
        return indices or list(range(len(self.runs)))

    @cached_property
    def suite(self) -> SuiteInfo:
        """The suite that all results have in common, with the fingerprint of `cases`."""
        identities_by_case_id = {case.case_id: case.identity for case in self.cases}
        return _get_common_suite(self.results_by_directory).with_fingerprint(identities_by_case_id)

    @cached_property
    def _common_cases(self) -> CommonCases:
        return _tabulate_common_cases(self.runs, self.cases, self.settings)

    @cached_property
    def values(self) -> dict[str, FloatArray]:
        """A matrix of shape (run, case) for each column, keyed by column name.

        A missing value is NaN. A column is omitted unless every score contains it.
        """
        table, matrices_by_column = self._common_cases.table, {}
        for index, column in enumerate(table.columns):
            if not table.is_scored[:, index].all():
                continue  # an earlier release scored fewer columns of this metric
            matrix = table.values[:, index].reshape(len(self.runs), len(self.cases)).copy()
            if column.is_comparable:
                for run_indices in self.run_indices_by_group:
                    # If one seed has no value for any case, discard the values of all seeds in its
                    # group. Otherwise, the mean would silently omit that seed.
                    if np.isnan(matrix[run_indices]).all(axis=1).any():
                        matrix[run_indices] = np.nan
            matrices_by_column[column.name] = matrix
        return matrices_by_column

    def find_missing_cases(self, group_index: int, case_ids: set[str]) -> set[str]:
        """Return the `case_ids` that lack data for some run in `run_groups[group_index]`.

        A case lacks data for a run if the run has no score for it, or if the score lacks a value
        that another run has.
        """
        incomplete_rows = self._common_cases.incomplete_rows
        is_in_group = np.isin(incomplete_rows.run_indices, self.run_indices_by_group[group_index])
        case_indices = incomplete_rows.case_indices[is_in_group].tolist()
        incomplete_ids = {self.cases[index].case_id for index in case_indices}
        unscored_ids = self.run_groups[group_index].find_unscored_cases(case_ids)
        return unscored_ids | (incomplete_ids & case_ids)

    @property
    def has_missing_values(self) -> bool:
        """Whether any run lacks a score or a value that another run has."""
        if len(self.cases) < len(self.listed_cases):
            return True
        return len(self._common_cases.incomplete_rows.values) > 0

    @cached_property
    def ranking_columns(self) -> list[Column]:
        """The columns whose mean determines the rank of each run."""
        return select_ranking_columns(self._common_cases.table)

    @cached_property
    def columns(self) -> dict[str, Column]:
        """The scored columns, keyed by name.

        If there are several `ranking_columns`, the first entry is their mean, `MEAN_ACCURACY_KEY`.
        """
        scored_columns = resolve_scored_columns(self.settings)
        columns_by_name = {name: scored_columns[name] for name in self.values}
        if len(self.ranking_columns) < 2:
            return columns_by_name
        *first_titles, last_title = (column.title.lower() for column in self.ranking_columns)
        description = f"The mean of {format_list(first_titles)} and {last_title}."
        mean_accuracy = Column(
            MEAN_ACCURACY_KEY,
            "Mean accuracy",
            description,
            better="higher",
            table_name="leaderboard",
        )
        return {MEAN_ACCURACY_KEY: mean_accuracy} | columns_by_name

    @property
    def primary_column(self) -> Column | None:
        """The entry of `columns` that ranks the runs, or None if `ranking_columns` is empty."""
        return self.columns.get(MEAN_ACCURACY_KEY) or next(iter(self.ranking_columns), None)

    def stack_values(self, column_name: str, group_index: int | None = None) -> FloatArray:
        """Return a column's values with shape (run, component, case).

        Args:
            column_name: A key of `columns`. Only `MEAN_ACCURACY_KEY` has more than one component.
            group_index: The run group whose runs to include, or None for all runs.
        """
        component_names = [column_name]
        if column_name == MEAN_ACCURACY_KEY:
            component_names = [column.name for column in self.ranking_columns]
        run_indices = slice(None) if group_index is None else self.run_indices_by_group[group_index]
        return np.stack([self.values[name][run_indices] for name in component_names], axis=1)

    def compute_case_means(self, column_name: str, run_indices: Sequence[int]) -> FloatArray:
        """Return the mean of column `column_name` for each case, with shape (case,).

        The mean is over the runs at `run_indices` and over the components of the column. It is NaN
        for a case without any value.
        """
        values = self.stack_values(column_name)[list(run_indices)]
        with np.errstate(invalid="ignore"):
            return np.nansum(values, axis=(0, 1)) / np.isfinite(values).sum(axis=(0, 1))

    def find_model_index(self, run_group: RunGroup) -> int:
        """Return the index of the entry in `run_groups` that has the same model as `run_group`.

        Seeds and training steps are ignored. A run without a model is matched by its name.
        """
        run_info = run_group.runs[0].info
        candidate_infos = (group.runs[0].info for group in self.run_groups)
        return next(
            index
            for index, candidate_info in enumerate(candidate_infos)
            if candidate_info.model == run_info.model
            and (run_info.model or candidate_info.name == run_info.name)
        )

    @cached_property
    def scene_indices(self) -> NDArray[np.intp]:
        """Each case's scene index. A case without a scene gets a unique index."""
        scene_keys = [
            f"scene {case.scene}" if case.scene else f"case {case.case_id}" for case in self.cases
        ]
        return np.unique(scene_keys, return_inverse=True)[1]

    def compute_ranks(self, case_mask: NDArray[np.bool_]) -> list[int]:
        """Return each run group's 1-based rank on the cases in `case_mask`. Ties share a rank."""
        table = self._common_cases.table
        means = table.compute_means(case_mask)
        return rank_groups(means, table.columns, self.ranking_columns, self.run_indices_by_group)

    def sort_cases_worst_first(self, run_indices: Sequence[int]) -> list[int]:
        """Return the indices of `cases`, sorted from the worst score to the best.

        The sort key is `primary_column`, and PSNR breaks ties. Both are averaged over the runs at
        `run_indices`.
        """
        sort_keys = [np.zeros(len(self.cases))]
        for column in filter(None, [self.columns.get("psnr"), self.primary_column]):
            means = self.compute_case_means(column.name, run_indices)
            sort_keys.append(column.sign * means.round(9))
        return np.lexsort(sort_keys).tolist()  # the last key is the primary one; NaN sorts last


def _get_common_suite(results_by_directory: ResultsByDirectory) -> SuiteInfo:
    return intersect_suites(results.dataset.suite for results in results_by_directory.values())


def _tabulate_common_cases(
    runs: Sequence[Run], cases: Sequence[CaseInfo], settings: dict[str, MetricSettings]
) -> CommonCases:
    """Return the score table of `runs` for the metrics in `settings`.

    The table is restricted to the `cases` for which every run has a score.
    """
    values_by_run = [
        {case_id: score.values for case_id, score in run.scores.items()} for run in runs
    ]
    columns = list(resolve_scored_columns(settings).values())
    table = ScoreTable.from_values(columns, [case.case_id for case in cases], values_by_run)
    return restrict_to_common_cases(table, np.ones(len(runs), np.bool_))


def _iter_mismatches(
    results_by_directory: ResultsByDirectory,
) -> Iterator[tuple[Path, Path, Mismatch]]:
    """Yield the mismatches between each pair of results, with the pair's directories."""
    conditions_by_directory = {
        directory: ScoringConditions(results.protocol, results.cases)
        for directory, results in results_by_directory.items()
    }
    for first_directory, second_directory in combinations(results_by_directory, 2):
        for mismatch in find_mismatches(
            conditions_by_directory[first_directory], conditions_by_directory[second_directory]
        ):
            yield first_directory, second_directory, mismatch


def _iter_fatal_mismatch_messages(results_by_directory: ResultsByDirectory) -> Iterator[str]:
    """Yield a message for each mismatch that makes every metric incomparable.

    A ground-truth mismatch between two datasets rendered from one suite is not fatal.
    """
    for first_directory, second_directory, mismatch in _iter_mismatches(results_by_directory):
        if mismatch.parameter == "ground truth" and not _get_common_suite(results_by_directory).key:
            case_ids_text = format_list(mismatch.case_ids or (), max_items=3)
            yield (
                f"{first_directory} and {second_directory} were scored on different ground "
                f"truth (videos, depth, poses or times) for {case_ids_text}"
            )
        elif mismatch.parameter in ("frame size", "frame step", "clip length", "crop"):
            values_text = (
                f"{mismatch.first_value} in {first_directory} and "
                f"{mismatch.second_value} in {second_directory}"
            )
            yield f"the {mismatch.parameter} is {values_text}"


def _find_metric_exclusion_reason(
    metric: Metric, results_by_directory: ResultsByDirectory, scores: Sequence[ScoreSummary]
) -> str | None:
    """Return the reason why `metric` is not comparable across `scores`, or None if it is."""
    short_names_by_directory = compute_short_names(results_by_directory)
    directory_names_without_metric = [
        short_names_by_directory[directory]
        for directory, results in results_by_directory.items()
        if metric.name not in results.protocol.settings
    ]
    if directory_names_without_metric:
        return f"it was not scored in {format_list(directory_names_without_metric)}"
    column_names = {column.name for column in metric.columns}
    incomplete_run_names = [score.run for score in scores if column_names.isdisjoint(score.values)]
    if incomplete_run_names:
        return (
            "it was not scored for every case of "
            f"{format_list(dict.fromkeys(incomplete_run_names))}"
        )
    reasons = []
    for first_directory, second_directory, mismatch in _iter_mismatches(results_by_directory):
        if mismatch.metric == metric.name and mismatch.setting:
            values_text = (
                f"{mismatch.first_value} in {short_names_by_directory[first_directory]}, "
                f"{mismatch.second_value} in {short_names_by_directory[second_directory]}"
            )
            reasons.append(f"{mismatch.setting} is {values_text}")
        elif mismatch.metric == metric.name:
            reasons.append(
                f"{short_names_by_directory[first_directory]} and {short_names_by_directory[second_directory]} had "
                "different captions or groups"
            )
    return "; ".join(reasons) or None


def _merge_case_lists(results_by_directory: ResultsByDirectory) -> list[CaseInfo]:
    """Return the cases of all results, without duplicates.

    If a case id has both a scored and an unscored record, the scored record is used.
    """
    all_cases = [case for results in results_by_directory.values() for case in results.cases]
    cases_by_id = {case.case_id: case for case in all_cases}
    cases_by_id |= {case.case_id: case for case in all_cases if case.identity}
    return list(cases_by_id.values())


def _format_incomplete_runs(runs: Sequence[Run], case_count: int) -> str:
    """Return text that lists the score count of each run with fewer than `case_count` scores."""
    return format_list(
        f"{run.title} has {len(run.scores):,}" for run in runs if len(run.scores) < case_count
    )


def _select_common_cases(listed_cases: Sequence[CaseInfo], runs: Sequence[Run]) -> list[CaseInfo]:
    """Return the `listed_cases` for which all `runs` have a score.

    Raise a DataError if there is no such case.
    """
    case_mask = _tabulate_common_cases(runs, listed_cases, settings={}).case_mask
    if not case_mask.any():
        raise DataError(
            None,
            f"no case was scored for every run: of {len(listed_cases):,} cases, "
            f"{_format_incomplete_runs(runs, len(listed_cases))}. "
            "Score the runs on the same cases, or write a separate report for each",
        )
    return list(compress(listed_cases, case_mask))


def _iter_suite_rendering_warnings(results_by_directory: ResultsByDirectory) -> Iterator[str]:
    """Yield a warning if the results were scored on different datasets rendered from one suite."""
    mismatches = _iter_mismatches(results_by_directory)
    if any(mismatch.parameter == "ground truth" for *_, mismatch in mismatches):
        suites = (results.dataset.suite for results in results_by_directory.values())
        blender_versions = dict.fromkeys(str(suite.blender) for suite in suites)
        suite_name = _get_common_suite(results_by_directory).name
        yield (
            f"These runs were scored on different renders of {suite_name}, by Blender "
            f"{format_list(blender_versions)}. The pixel values of such renders differ slightly."
        )


def _build_comparison(
    results_by_directory: dict[Path, Results], by_step: bool = False
) -> Comparison:
    """Return the comparison of `results_by_directory`, with run groups not yet sorted by rank.

    If `by_step` is true, each training step of a model is a separate run group.
    """
    all_results = list(results_by_directory.values())
    all_settings: dict[str, MetricSettings] = {}
    for results in all_results:
        all_settings |= results.protocol.settings
    metrics_by_name = resolve_scored_metrics(all_settings)
    run_groups = build_run_groups(results_by_directory, by_step)
    runs = [run for run_group in run_groups for run in run_group.runs]
    listed_cases = _merge_case_lists(results_by_directory)
    common_cases = _select_common_cases(listed_cases, runs)
    scores = [run.scores[case.case_id] for run in runs for case in common_cases]

    comparable_settings, exclusion_reasons_by_metric = {}, {}
    for metric_name, metric in metrics_by_name.items():
        if reason := _find_metric_exclusion_reason(metric, results_by_directory, scores):
            exclusion_reasons_by_metric[metric_name] = reason
        else:
            comparable_settings[metric_name] = all_results[0].protocol.settings[metric_name]
    for metric_name in list_unknown_metrics(all_settings):
        exclusion_reasons_by_metric[metric_name] = "this installation has no such metric"
    if not comparable_settings:
        causes = [
            f"{metric_name}: {reason}"
            for metric_name, reason in exclusion_reasons_by_metric.items()
        ]
        raise_if_errors(_INCOMPARABLE_MESSAGE, causes or ["no metric was scored"])
    skip_reasons_by_metric = {
        metric_name: reason
        for results in all_results
        for metric_name, reason in results.skipped.items()
        if metric_name not in metrics_by_name
    }

    warnings = format_skipped_metric_warnings(exclusion_reasons_by_metric)
    warnings += _iter_suite_rendering_warnings(results_by_directory)
    if len(common_cases) < len(listed_cases):
        warnings.append(
            f"All means are over the {len(common_cases):,} of {len(listed_cases):,} cases that every run "
            f"has a score for: {_format_incomplete_runs(runs, len(listed_cases))}."
        )
    warnings += collect_metadata_warnings(run_groups)
    return Comparison(
        results_by_directory,
        comparable_settings,
        run_groups,
        common_cases,
        listed_cases,
        warnings,
        skip_reasons_by_metric,
    )


def _add_step_comparison(comparison: Comparison, step_results: dict[Path, Results]) -> Comparison:
    """Return `comparison` with a comparison of the training steps in `step_results`.

    If the steps are not comparable, only a warning is added.
    """
    try:
        step_comparison = _build_comparison(step_results, by_step=True)
    except DataError as error:
        cause = " ".join(error.item_error.cause.split())
        warning = f"There are no curves over steps: {cause}."
        return replace(comparison, warnings=[*comparison.warnings, warning])
    sorted_groups = sorted(
        step_comparison.run_groups,
        key=lambda run_group: (comparison.find_model_index(run_group), run_group.step),
    )
    step_comparison = replace(step_comparison, run_groups=sorted_groups)
    warnings = list(comparison.warnings)
    excluded_metric_names = [
        name for name in comparison.settings if name not in step_comparison.settings
    ]
    if excluded_metric_names:
        warnings.append(
            f"The training curves omit {format_list(excluded_metric_names)}: a curve requires that its "
            "metric is scored at every training step, with the same settings."
        )
    return replace(comparison, step_comparison=step_comparison, warnings=warnings)


def compare_results(results_by_directory: dict[Path, Results]) -> Comparison:
    """Compare the models at their final training steps, and sort the run groups by rank.

    Earlier steps are often scored on fewer cases or metrics, so they are compared separately.

    Raises:
        DataError: The results differ in ground truth, frame size, frame step, clip length or crop,
            or have no comparable metric or no common case.
    """
    raise_if_errors(_INCOMPARABLE_MESSAGE, _iter_fatal_mismatch_messages(results_by_directory))
    final_results, step_results = split_results_by_step(results_by_directory)
    unranked_comparison = _build_comparison(final_results)
    ranks = unranked_comparison.compute_ranks(np.ones(len(unranked_comparison.cases), np.bool_))
    sorted_groups = [
        unranked_comparison.run_groups[index] for index in np.argsort(ranks, kind="stable")
    ]
    comparison = replace(unranked_comparison, run_groups=sorted_groups)
    return _add_step_comparison(comparison, step_results) if step_results else comparison
