"""Compute means over the common cases, for the terminal, the CSV files and the report."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from ..geometry.poses import FloatArray
from ..image_types import Mask
from ..metrics.definition import Column
from ..metrics.values import ValuesByColumn

IndexArray = NDArray[np.intp]


def convert_to_nullable_rows(values: FloatArray) -> list[list[float | None]]:
    """Return the rows of the matrix `values` as lists, with None in place of NaN."""
    cells = values.astype(object)
    cells[np.isnan(values)] = None
    return cells.tolist()


@dataclass(frozen=True)
class ScoreTable:
    """The values of several runs, with one row per score, sorted by run and then by case."""

    columns: list[Column]
    run_count: int
    case_count: int
    run_indices: IndexArray  # shape (row,)
    case_indices: IndexArray  # shape (row,)
    values: FloatArray  # shape (row, column); NaN where there is no value
    is_scored: Mask  # shape (row, column); True if the metric was computed, with or without a value

    @classmethod
    def from_values(
        cls,
        columns: list[Column],
        case_ids: Sequence[str],
        values_by_run: Sequence[Mapping[str, ValuesByColumn]],
    ) -> "ScoreTable":
        """Build the table from `values_by_run`, in which each run's values are keyed by case id."""
        rows = [
            (run_index, case_index, values_by_case_id[case_id])
            for run_index, values_by_case_id in enumerate(values_by_run)
            for case_index, case_id in enumerate(case_ids)
            if case_id in values_by_case_id
        ]
        column_names, shape = [column.name for column in columns], (len(rows), len(columns))
        values = [[row[2].get(name) for name in column_names] for row in rows]
        is_scored = [[name in row[2] for name in column_names] for row in rows]
        return cls(
            columns,
            len(values_by_run),
            len(case_ids),
            np.array([row[0] for row in rows], np.intp),
            np.array([row[1] for row in rows], np.intp),
            np.array(values, np.float64).reshape(shape),
            np.array(is_scored, np.bool_).reshape(shape),
        )

    def select_rows(self, row_selector: Mask | IndexArray) -> "ScoreTable":
        """Return a table with only the rows that `row_selector`, a mask or indices, selects."""
        return replace(
            self,
            run_indices=self.run_indices[row_selector],
            case_indices=self.case_indices[row_selector],
            values=self.values[row_selector],
            is_scored=self.is_scored[row_selector],
        )

    def count_rows_by_run(self, case_mask: Mask) -> IndexArray:
        """Return the number of rows of each run, counting only the cases that `case_mask` selects."""
        run_indices = self.run_indices[case_mask[self.case_indices]]
        return np.bincount(run_indices, minlength=self.run_count)

    def count_rows_by_case(self, row_mask: Mask) -> IndexArray:
        """Return the number of rows of each case, counting only the rows that `row_mask` selects."""
        return np.bincount(self.case_indices[row_mask], minlength=self.case_count)

    def compute_means(self, case_mask: Mask) -> FloatArray:
        """Return the means over the cases in `case_mask`, as an array of shape (run, column).

        A mean is NaN if no case has a value, or if the metric was not computed for some case.
        """
        table = self.select_rows(case_mask[self.case_indices])
        means = np.full((self.run_count, len(self.columns)), np.nan)
        run_indices, start_indices = np.unique(table.run_indices, return_index=True)
        if len(run_indices):
            has_value = ~np.isnan(table.values)
            value_sums = np.add.reduceat(np.where(has_value, table.values, 0), start_indices)
            value_counts = np.add.reduceat(has_value, start_indices, dtype=np.intp)
            has_mean = np.logical_and.reduceat(table.is_scored, start_indices) & (value_counts > 0)
            means[run_indices] = np.where(
                has_mean, value_sums / np.maximum(value_counts, 1), np.nan
            )
        return means


@dataclass(frozen=True)
class CommonCases:
    """A table in which the compared runs are restricted to the cases scored for all of them."""

    table: ScoreTable  # runs that are not compared retain all their rows
    case_mask: Mask  # shape (case,); True if every compared run has a score
    incomplete_rows: ScoreTable  # the scores that lack a value which another compared run has


def restrict_to_common_cases(table: ScoreTable, is_compared: Mask) -> CommonCases:
    """Remove each score or value of a compared run that another compared run lacks.

    A missing score on a difficult case therefore cannot improve a run's rank. `is_compared` is a
    mask over the runs of `table`. A run with no value in a column has no mean in that column, and
    does not affect the other runs.
    """
    is_compared_row = is_compared[table.run_indices]
    case_mask = table.count_rows_by_case(is_compared_row) == max(1, is_compared.sum())
    table = table.select_rows(~is_compared_row | case_mask[table.case_indices])
    is_compared_row = is_compared[table.run_indices]

    values, is_incomplete = table.values.copy(), np.zeros(len(table.values), np.bool_)
    has_missing_values = np.isnan(values[is_compared_row]).any(axis=0)
    for column_index, column in enumerate(table.columns):
        if not (column.is_comparable and has_missing_values[column_index]):
            continue
        has_value = is_compared_row & ~np.isnan(values[:, column_index])
        value_counts = table.count_rows_by_case(has_value)[table.case_indices]
        run_count = len(np.unique(table.run_indices[has_value]))
        lacks_value = is_compared_row & table.is_scored[:, column_index] & ~has_value
        is_incomplete |= lacks_value & (value_counts > 0)
        values[has_value & (value_counts < run_count), column_index] = np.nan
    return CommonCases(replace(table, values=values), case_mask, table.select_rows(is_incomplete))
