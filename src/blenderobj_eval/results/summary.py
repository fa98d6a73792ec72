"""Summarize scores as a ranked row per run and subset, for the terminal and `summary.csv`."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ..image_types import Mask
from ..metrics.registry import get_metric_name, list_unknown_metrics, resolve_scored_metrics
from ..metrics.values import ValuesByColumn
from .aggregation import (
    CommonCases,
    ScoreTable,
    convert_to_nullable_rows,
    restrict_to_common_cases,
)
from .ranking import compute_final_run_mask, group_by_model, rank_groups, select_ranking_columns
from .schema import CaseInfo, CaseInputs, ResultsHeader, RunInfo, ScoringProtocol

ALL_CASES = "all"


@dataclass(frozen=True)
class SummaryRow:
    """The means of one run over one subset, or over all cases."""

    run: RunInfo
    subset: str
    case_count: int  # the number of cases in the means
    # The number of cases for which this run has no score, or lacks a value that another run has.
    missing_count: int
    values: ValuesByColumn
    rank: int | None  # None for an unranked run; its means are over all its scored cases


@dataclass(frozen=True)
class Coverage:
    """The number of cases on which the runs of a results directory are ranked."""

    run_count: int  # the number of ranked runs
    common_case_count: int  # the number of cases for which every ranked run has a score
    case_count: int


def compute_coverage(runs: Sequence[RunInfo], table: ScoreTable) -> Coverage:
    """Count the ranked `runs`, their common cases, and all cases of `table`."""
    is_compared, common_cases = select_compared_runs(runs, table)
    return Coverage(int(is_compared.sum()), int(common_cases.case_mask.sum()), table.case_count)


def select_compared_runs(runs: Sequence[RunInfo], table: ScoreTable) -> tuple[Mask, CommonCases]:
    """Return the mask of the ranked `runs`, and their common cases in `table`.

    If the runs have no common case, no run is ranked.
    """
    has_scores = np.bincount(table.run_indices, minlength=len(runs)) > 0
    is_compared = np.array(compute_final_run_mask(runs), np.bool_) & has_scores
    common_cases = restrict_to_common_cases(table, is_compared)
    if common_cases.case_mask.any():
        return is_compared, common_cases
    is_compared = np.zeros(len(runs), np.bool_)
    return is_compared, restrict_to_common_cases(table, is_compared)


def _group_compared_runs(runs: Sequence[RunInfo], is_compared: Mask) -> list[list[int]]:
    """Group the indices of the `runs` that the mask `is_compared` selects, by model.

    If two runs of a model have the same seed, each run of that model forms a separate group.
    """
    compared_indices = np.flatnonzero(is_compared).tolist()
    groups = []
    for member_indices in group_by_model([runs[index] for index in compared_indices]):
        group = [compared_indices[member_index] for member_index in member_indices]
        has_distinct_seeds = len({runs[index].seed for index in group}) == len(group)
        groups += [group] if has_distinct_seeds else [[index] for index in group]
    return groups


def _build_subset_masks(cases: Sequence[CaseInfo]) -> dict[str, Mask]:
    """Return a boolean mask over `cases` for `ALL_CASES` and for each subset, keyed by name."""
    indices_by_subset = defaultdict(list)
    for index, case in enumerate(cases):
        for subset in case.subsets:
            indices_by_subset[subset].append(index)
    mask_by_subset = {ALL_CASES: np.ones(len(cases), np.bool_)}
    for subset, case_indices in indices_by_subset.items():
        mask_by_subset.setdefault(subset, np.zeros(len(cases), np.bool_))[case_indices] = True
    return mask_by_subset


def summarize_runs(header: ResultsHeader, table: ScoreTable) -> list[SummaryRow]:
    """Return the summary rows of the runs in `header`, sorted from the best run to the worst.

    Each run has one row for all cases, and one row for each subset in which it has a score.
    """
    is_compared, common_cases = select_compared_runs(header.runs, table)
    groups = _group_compared_runs(header.runs, is_compared)
    ranking_columns = select_ranking_columns(
        common_cases.table.select_rows(is_compared[common_cases.table.run_indices])
    )
    column_names = [column.name for column in table.columns]
    rows_by_run: list[list[SummaryRow]] = [[] for _ in header.runs]
    for subset, case_mask in _build_subset_masks(header.cases).items():
        means = common_cases.table.compute_means(case_mask)
        rank_by_run_index: dict[int, int] = {}
        if ranking_columns and common_cases.case_mask[case_mask].any():
            group_ranks = rank_groups(means, table.columns, ranking_columns, groups)
            for group, rank in zip(groups, group_ranks, strict=True):
                rank_by_run_index |= dict.fromkeys(group, rank)
        score_counts = table.count_rows_by_run(case_mask)
        incomplete_counts = common_cases.incomplete_rows.count_rows_by_run(case_mask)
        missing_counts = (case_mask.sum() - score_counts + incomplete_counts).tolist()
        case_counts = common_cases.table.count_rows_by_run(case_mask).tolist()
        run_indices = np.flatnonzero((score_counts > 0) | (subset == ALL_CASES))
        mean_rows = convert_to_nullable_rows(means[run_indices])
        for run_index, run_means in zip(run_indices.tolist(), mean_rows, strict=True):
            means_by_column = dict(zip(column_names, run_means, strict=True))
            rows_by_run[run_index].append(
                SummaryRow(
                    header.runs[run_index],
                    subset,
                    case_counts[run_index],
                    missing_counts[run_index],
                    means_by_column,
                    rank_by_run_index.get(run_index),
                )
            )
    rows_by_run.sort(key=lambda rows: rows[0].rank or len(rows_by_run) + 1)
    return [row for rows in rows_by_run for row in rows]


def get_common_value[Value: Hashable](values: Iterable[Value]) -> Value | None:
    """Return the value that all `values` equal, or None if they differ or there are none."""
    distinct_values = set(values)
    return distinct_values.pop() if len(distinct_values) == 1 else None


def _derive_protocol(
    protocol: ScoringProtocol, cases: Sequence[CaseInfo], table: ScoreTable
) -> ScoringProtocol:
    """Return `protocol` with the common crop of `cases`, and without the metrics absent from `table`.

    The settings of metrics that this release does not define are retained.
    """
    crop = get_common_value(case.crop for case in cases) if cases else protocol.crop
    scored_metric_names = {get_metric_name(column.name) for column in table.columns}
    metric_names = [
        name for name in resolve_scored_metrics(protocol.settings) if name in scored_metric_names
    ]
    settings = {
        name: protocol.settings[name]
        for name in [*metric_names, *list_unknown_metrics(protocol.settings)]
    }
    return ScoringProtocol.from_settings(protocol.name, crop, settings)


def complete_header(
    header: ResultsHeader, table: ScoreTable, hint_counts_by_run: Mapping[str, Counter[str]]
) -> ResultsHeader:
    """Return `header` with the fields that derive from the scores in `table`.

    Args:
        header: A header with the runs and cases of `table`, in the same order.
        table: The scores.
        hint_counts_by_run: The number of cases with each hint, keyed by run name.
    """
    is_case_scored = np.bincount(table.case_indices, minlength=len(header.cases)) > 0
    cases = [
        case.with_inputs(CaseInputs()) if case.identity and not is_scored else case
        for case, is_scored in zip(header.cases, is_case_scored.tolist(), strict=True)
    ]
    scored_cases = [case for case in cases if case.identity]
    protocol = _derive_protocol(header.protocol, scored_cases, table)

    runs = []
    score_counts = np.bincount(table.run_indices, minlength=len(header.runs)).tolist()
    for run, score_count in zip(header.runs, score_counts, strict=True):
        run_hint_counts: Mapping[str, int] = (
            {} if run.baseline else hint_counts_by_run.get(run.name, {})
        )
        sorted_hints = sorted(run_hint_counts, key=lambda hint: (-run_hint_counts[hint], hint))
        hints = [
            f"in {run_hint_counts[hint]} of {score_count} cases, {hint}" for hint in sorted_hints
        ]
        runs.append(run if hints == run.hints else run.replace(hints=hints))

    suite = header.dataset.suite
    if any(case.is_suite_case is False for case in scored_cases):
        suite = suite.as_custom()
    common_case_indices = np.flatnonzero(select_compared_runs(runs, table)[1].case_mask).tolist()
    suite = suite.with_fingerprint(
        {cases[i].case_id: cases[i].identity for i in common_case_indices}
    )
    video_formats = [case.video for case in scored_cases if case.video]
    common_format = get_common_value(
        (video_format.size, video_format.frames, video_format.fps) for video_format in video_formats
    )
    dataset_video_format = (
        (video_formats[0] if common_format else None) if video_formats else header.dataset.video
    )
    return header.replace(
        protocol=protocol,
        dataset=header.dataset.replace(suite=suite, video=dataset_video_format),
        skipped={
            name: reason for name, reason in header.skipped.items() if name not in protocol.settings
        },
        runs=runs,
        cases=cases,
    )
