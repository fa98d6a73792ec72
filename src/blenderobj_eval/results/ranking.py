"""Decide which runs are ranked, which runs are averaged in one row, and the order of the rows."""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from ..geometry.poses import FloatArray
from ..metrics.definition import Column
from .aggregation import ScoreTable
from .schema import RunInfo

_TIE_ROUNDING_DECIMALS = 12  # means that are equal after rounding have the same rank


def compute_final_run_mask(runs: Sequence[RunInfo]) -> list[bool]:
    """Return, for each of `runs`, whether it has the highest training step of its model and seed.

    A run without a step is final. The best-scoring step is not selected, since that would be
    model selection on the test set.
    """
    steps = [math.inf if run.step is None else run.step for run in runs]
    last_step_by_model_and_seed: dict[tuple[str | None, int | None], float] = {}
    for run, step in zip(runs, steps, strict=True):
        last_step_by_model_and_seed[run.model, run.seed] = max(
            step, last_step_by_model_and_seed.get((run.model, run.seed), step)
        )
    return [
        not run.model or step == last_step_by_model_and_seed[run.model, run.seed]
        for run, step in zip(runs, steps, strict=True)
    ]


def group_by_model(runs: Sequence[RunInfo], by_step: bool = False) -> list[list[int]]:
    """Group the indices of `runs` by model, and also by step if `by_step` is true.

    Each run without a model forms a separate group. These groups are last.
    """
    indices_by_model, single_run_groups = defaultdict(list), []
    for index, run in enumerate(runs):
        if run.model:
            indices_by_model[run.model, run.step if by_step else None].append(index)
        else:
            single_run_groups.append([index])
    return [*indices_by_model.values(), *single_run_groups]


def select_ranking_columns(table: ScoreTable) -> list[Column]:
    """Return the columns whose mean ranks the runs of `table`.

    These columns have the lowest `Column.ranking_priority` among the columns computed for every score.
    """
    is_usable = table.is_scored.all(axis=0) & ~np.isnan(table.values).all(axis=0)
    candidate_columns = [
        column
        for column, is_column_usable in zip(table.columns, is_usable, strict=True)
        if is_column_usable and column.ranking_priority is not None
    ]
    lowest_priority = min(
        (column.ranking_priority or 0 for column in candidate_columns), default=None
    )
    return [column for column in candidate_columns if column.ranking_priority == lowest_priority]


def rank_groups(
    means: FloatArray,
    columns: Sequence[Column],
    ranking_columns: Sequence[Column],
    groups: Sequence[Sequence[int]],
) -> list[int]:
    """Return the rank of each group of runs, where 1 is the best. Tied groups share a rank.

    Args:
        means: The means over the common cases, of shape (run, column).
        columns: The columns of `means`.
        ranking_columns: The columns whose mean orders the groups. A group ranks last if one of its
            runs has no mean in a ranking column in which another run has a mean.
        groups: The run indices of each group.
    """
    column_indices = [columns.index(column) for column in ranking_columns]
    signed_means = means[:, column_indices] * [column.sign for column in ranking_columns]
    run_indices = [index for group in groups for index in group]
    signed_means = signed_means[run_indices]
    signed_means = signed_means[:, ~np.isnan(signed_means).all(axis=0)]
    if signed_means.size == 0:
        return [1] * len(groups)
    group_sizes = np.array([len(group) for group in groups])
    group_scores = (
        np.add.reduceat(signed_means.mean(axis=1), np.cumsum(group_sizes) - group_sizes)
        / group_sizes
    )
    group_scores = np.where(
        np.isnan(group_scores), -np.inf, group_scores.round(_TIE_ROUNDING_DECIMALS)
    )
    higher_scoring_group_counts = len(group_scores) - np.searchsorted(
        np.sort(group_scores), group_scores, side="right"
    )
    return (higher_scoring_group_counts + 1).tolist()
