"""Build the leaderboard and paired-difference tables, for both the site and the paper."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ..formatting import format_list
from ..metrics.definition import Column, TableName
from ..metrics.registry import format_column_variant, get_metric_name, select_table_columns
from ..metrics.values import list_estimated_depth_metrics
from .case_summary import CaseSummary
from .comparison import MEAN_ACCURACY_KEY, Comparison
from .groupings import (
    ALL_CASES_GROUPING,
    MAX_TABLE_GROUP_COUNT,
    SUBSET_GROUPING,
    Grouping,
    list_groupings,
)
from .run_groups import RunGroup
from .statistics import (
    MIN_SCENE_COUNT,
    Estimate,
    estimate_mean_over_seeds,
    estimate_paired_difference,
)
from .tables import CaseGroup, Heading, Row, Section, Table

_REGION_DESCRIPTIONS = {
    "seen": "the region visible in the source at the same scene time (seen)",
    "unseen": "its complement (unseen)",
    "never_seen": "the region visible in no source frame (never seen)",
    "objects": "the moving objects",
    "masked": "each case's mask (masked)",
}


def _describe_regions(headings: Sequence[Heading]) -> str:
    """Return a clause such as ", inside the moving objects" for the regions in `headings`.

    The result is "" if `headings` contains no PSNR column for a region.
    """
    heading_keys = {heading.key for heading in headings}
    descriptions = [
        description
        for region, description in _REGION_DESCRIPTIONS.items()
        if f"psnr_{region}" in heading_keys
    ]
    if len(descriptions) > 1:
        return f", inside {', '.join(descriptions[:-1])} and {descriptions[-1]}"
    return f", inside {descriptions[0]}" if descriptions else ""


def _find_best_cell_indices(
    column: Column, cells: Sequence[Estimate], run_groups: Sequence[RunGroup]
) -> list[int]:
    """Return the indices of the `cells` with the best rounded mean, or [] if all are tied.

    `cells` contains the estimate of `column` for each of `run_groups`. Upper-bound baselines are
    excluded.
    """
    if not column.is_comparable:
        return []
    signed_means_by_index = {
        index: round(column.sign * cell.mean, column.decimals)
        for index, cell in enumerate(cells)
        if cell.mean is not None and not run_groups[index].is_upper_bound
    }
    best_signed_mean = max(signed_means_by_index.values(), default=None)
    best_indices = [
        index for index, mean in signed_means_by_index.items() if mean == best_signed_mean
    ]
    return best_indices if len(best_indices) < len(signed_means_by_index) else []


def _is_significant(difference: Estimate) -> bool:
    """Return whether the confidence interval of `difference` excludes 0."""
    return difference.interval is not None and math.prod(difference.interval) > 0


@dataclass(frozen=True)
class Leaderboard:
    """The tables that summarize `comparison`. Each table is computed on first access."""

    comparison: Comparison

    @cached_property
    def headings(self) -> dict[str, Heading]:
        return {
            key: Heading(column, format_column_variant(column, self.comparison.settings))
            for key, column in self.comparison.columns.items()
        }

    def _select_headings(self, table_name: TableName) -> list[Heading]:
        columns = select_table_columns(table_name, self.comparison.columns.values())
        return [self.headings[column.name] for column in columns]

    @cached_property
    def main_headings(self) -> list[Heading]:
        """The headings of the main table.

        They are the first non-empty list among the headings of the "leaderboard" table, the
        headings of the "regions" table, and all headings.
        """
        return (
            self._select_headings("leaderboard")
            or self._select_headings("regions")
            or list(self.headings.values())
        )

    @property
    def headings_by_importance(self) -> list[Heading]:
        """All headings, starting with `main_headings` and the headings of the "errors" table."""
        leading_headings = [*self.main_headings, *self._select_headings("errors")]
        return leading_headings + [
            heading for heading in self.headings.values() if heading not in leading_headings
        ]

    def _build_case_groups(self, grouping: Grouping) -> list[CaseGroup]:
        """Return the groups of `grouping` that contain at least one of `comparison.cases`."""
        cases, listed_cases = self.comparison.cases, self.comparison.listed_cases
        group_names_by_case_id = {
            case.case_id: grouping.get_case_groups(case) for case in listed_cases
        }
        case_groups = []
        for group_name in grouping.list_group_names(listed_cases):
            listed_ids = {
                case_id
                for case_id, group_names in group_names_by_case_id.items()
                if group_name in group_names
            }
            case_mask = np.array([case.case_id in listed_ids for case in cases])
            if case_mask.any():
                summary = CaseSummary(list(itertools.compress(cases, case_mask)))
                case_groups.append(CaseGroup(grouping, group_name, case_mask, summary, listed_ids))
        return case_groups

    @cached_property
    def groupings(self) -> list[Grouping]:
        return list_groupings(self.comparison.listed_cases, self.comparison.has_rendered_dataset)

    @cached_property
    def _table_groupings(self) -> list[Grouping]:
        listed_cases = self.comparison.listed_cases
        return [grouping for grouping in self.groupings if grouping.has_table(listed_cases)]

    @property
    def warnings(self) -> list[str]:
        """The warnings of `comparison`, plus one for each grouping with too many groups."""
        return self.comparison.warnings + [
            f"The column {grouping.title} has more than {MAX_TABLE_GROUP_COUNT} values, so it has "
            "a filter in the Cases tab, and no table."
            for grouping in self.groupings
            if grouping not in self._table_groupings
        ]

    @cached_property
    def case_groups(self) -> list[CaseGroup]:
        groupings = ALL_CASES_GROUPING, *self._table_groupings
        return [group for grouping in groupings for group in self._build_case_groups(grouping)]

    def _build_unranked_section(self, group: CaseGroup, headings: Sequence[Heading]) -> Section:
        """Return a section with the means of `headings` over the cases of `group`.

        The section has one row per run group, without ranks or bold cells.
        """
        comparison, rows = self.comparison, []
        scene_indices = comparison.scene_indices[group.case_mask]
        for group_index, run_group in enumerate(comparison.run_groups):
            cells_by_key = {}
            for heading in headings:
                values = comparison.stack_values(heading.key, group_index)[..., group.case_mask]
                bounds = heading.column.bounds
                cells_by_key[heading.key] = estimate_mean_over_seeds(values, scene_indices, bounds)
            missing_ids = comparison.find_missing_cases(group_index, group.listed_case_ids)
            rows.append(
                Row(
                    (run_group,), rank=None, missing_case_count=len(missing_ids), cells=cells_by_key
                )
            )
        return Section(group, rows)

    def _build_ranked_section(self, group: CaseGroup) -> Section:
        """Return a section with the means of all columns over the cases of `group`.

        The rows are sorted by rank, and the best mean of each column is bold.
        """
        comparison = self.comparison
        rows = self._build_unranked_section(group, list(self.headings.values())).rows
        best_indices_by_key = {
            key: _find_best_cell_indices(
                column, [row.cells[key] for row in rows], comparison.run_groups
            )
            for key, column in comparison.columns.items()
        }
        ranks, ranked_rows = comparison.compute_ranks(group.case_mask), []
        for index, (row, rank) in enumerate(zip(rows, ranks, strict=True)):
            bold_keys = frozenset(
                key for key, indices in best_indices_by_key.items() if index in indices
            )
            ranked_rows.append(replace(row, rank=rank, bold_keys=bold_keys))
        return Section(group, sorted(ranked_rows, key=lambda row: row.rank or 0))

    def _build_difference_section(self, group: CaseGroup) -> Section:
        """Return a section with the differences of each pair of run groups on `group`."""
        comparison, rows = self.comparison, []
        scene_indices = comparison.scene_indices[group.case_mask]
        for first_index, second_index in itertools.combinations(
            range(len(comparison.run_groups)), 2
        ):
            cells_by_key = {}
            for heading in self.main_headings:
                cells_by_key[heading.key] = estimate_paired_difference(
                    comparison.stack_values(heading.key, first_index)[..., group.case_mask],
                    comparison.stack_values(heading.key, second_index)[..., group.case_mask],
                    scene_indices,
                    are_fractions=heading.column.is_accuracy,
                )
            bold_keys = frozenset(
                key for key, cell in cells_by_key.items() if _is_significant(cell)
            )
            missing_ids = comparison.find_missing_cases(first_index, group.listed_case_ids)
            missing_ids |= comparison.find_missing_cases(second_index, group.listed_case_ids)
            run_groups = comparison.run_groups[first_index], comparison.run_groups[second_index]
            rows.append(
                Row(
                    run_groups,
                    rank=None,
                    missing_case_count=len(missing_ids),
                    cells=cells_by_key,
                    bold_keys=bold_keys,
                )
            )
        return Section(group, rows)

    @cached_property
    def sections(self) -> list[Section]:
        """A ranked section for each of `case_groups`. The first covers all cases."""
        return [self._build_ranked_section(group) for group in self.case_groups]

    @property
    def ranking_sentence(self) -> str:
        column = self.comparison.primary_column
        if column is None:
            return "No metric has a value to rank by."
        if column.name == MEAN_ACCURACY_KEY:
            return f"Runs are ranked by {column.description.lower()}"
        return f"Runs are ranked by {self.headings[column.name].title}."

    @property
    def _bold_sentence(self) -> str:
        upper_bound_names = [
            group.name for group in self.comparison.run_groups if group.is_upper_bound
        ]
        if upper_bound_names:
            return f"Bold marks the best mean, excluding {format_list(upper_bound_names)}."
        return "Bold marks the best mean."

    def _iter_caption_notes(
        self, headings: Sequence[Heading], sections: Sequence[Section]
    ) -> Iterator[str]:
        """Yield the caption sentences that explain the cells under `headings` in `sections`."""
        cells, has_seeds, has_incomplete_means = [], False, False
        for section in sections:
            case_count = section.group.case_count
            for row in section.rows:
                row_cells = [row.cells[heading.key] for heading in headings]
                cells += row_cells
                has_seeds |= any(len(run_group.runs) > 1 for run_group in row.run_groups)
                has_incomplete_means |= any(0 < cell.case_count < case_count for cell in row_cells)
        estimated_depth_metrics = list_estimated_depth_metrics(self.comparison.settings)
        if any(get_metric_name(heading.key) in estimated_depth_metrics for heading in headings):
            yield "These scores are computed from estimated depth."
        if any(cell.seed_std is not None for cell in cells):
            yield "± is the standard deviation over a model's seeds."
        summary = self.comparison.summary
        resampling_unit = summary.resampling_unit
        if any(cell.interval for cell in cells):
            seed_clause = ", and include the variance between seeds" if has_seeds else ""
            yield (
                "95% confidence intervals are from a studentized bootstrap over "
                f"{resampling_unit}{seed_clause}."
            )
        if any(cell.mean is not None and not cell.interval for cell in cells):
            yield (
                f"Means over fewer than {MIN_SCENE_COUNT} {resampling_unit} have no "
                "confidence interval."
            )
        if summary.resampling_note:
            yield summary.resampling_note
        if has_incomplete_means:
            yield "Some means are over fewer cases, because the metric is undefined for the others."
        if self.comparison.has_missing_values:
            yield "A case for which any run lacks a score or a value is excluded for all runs."

    def _build_captioned_table(
        self,
        name: str,
        title: str,
        description: str,
        headings: list[Heading],
        sections: list[Section],
    ) -> Table:
        """Return a table whose caption is `description` followed by the applicable notes."""
        caption = " ".join([description, *self._iter_caption_notes(headings, sections)])
        return Table(name, title, caption, headings, sections, self.comparison.has_missing_values)

    def build_section_tables(self, section: Section) -> list[Table]:
        """Return the leaderboard, errors and regions tables of `section`.

        A table without columns is omitted.
        """
        caption_prefix, tables = f"Means over {section.group.counts_text}", []

        def add_table(name: str, title: str, description: str, headings: list[Heading]) -> None:
            if headings:
                tables.append(
                    self._build_captioned_table(name, title, description, headings, [section])
                )

        description = f"{caption_prefix}. {self.ranking_sentence} {self._bold_sentence}"
        add_table("leaderboard", "Leaderboard", description, self.main_headings)
        description = (
            f"{caption_prefix}. Time and camera errors are averaged only over the measurable frames "
            "to which a time or a camera pose was fitted; the fraction of such frames follows each."
        )
        add_table("errors", "Errors", description, self._select_headings("errors"))
        region_headings = self._select_headings("regions")
        description = f"{caption_prefix}{_describe_regions(region_headings)}. {self._bold_sentence}"
        add_table("regions", "Regions", description, region_headings)
        return tables

    @cached_property
    def grouping_tables(self) -> list[Table]:
        """A table for each grouping, with a section for each of its groups."""
        tables = []
        for grouping in self._table_groupings:
            sections = [section for section in self.sections if section.group.grouping is grouping]
            if not sections:
                continue
            name, title = f"by_{grouping.key}", f"By {grouping.inline_title}"
            description = (
                f"Means by {grouping.inline_title}. {self.ranking_sentence} {self._bold_sentence}"
            )
            section_names = {section.group.name for section in sections}
            listed_names = grouping.list_group_names(self.comparison.listed_cases)
            if omitted_names := [
                group_name for group_name in listed_names if group_name not in section_names
            ]:
                description += (
                    f" No case of {format_list(omitted_names)} has a score for every run."
                )
            tables.append(
                self._build_captioned_table(name, title, description, self.main_headings, sections)
            )
        return tables

    @cached_property
    def difference_table(self) -> Table | None:
        """The table of paired differences, on all cases and on each subset.

        It is None if there is only one run group.
        """
        if len(self.comparison.run_groups) < 2:
            return None
        sections = [
            self._build_difference_section(group)
            for group in self.case_groups
            if group.grouping.query_key in (ALL_CASES_GROUPING.key, SUBSET_GROUPING.key)
        ]
        description = (
            "Paired differences between runs on the same cases. Bold marks a confidence interval "
            "that excludes 0, with no correction for multiple comparisons."
        )
        return self._build_captioned_table(
            "pairs", "Paired differences", description, self.main_headings, sections
        )

    def _build_unranked_table(self, name: str, title: str, caption_subject: str) -> Table:
        """Return a table of each run group's means over all cases, without ranks or bold cells.

        `name` is the stem of its file names, and `caption_subject` is the start of its caption.
        """
        all_cases_group = self._build_case_groups(ALL_CASES_GROUPING)[0]
        section = self._build_unranked_section(all_cases_group, self.main_headings)
        description = f"{caption_subject} over {all_cases_group.counts_text}."
        return self._build_captioned_table(name, title, description, self.main_headings, [section])

    @cached_property
    def seed_table(self) -> Table | None:
        """The table with one row per seed, or None if no model has several seeds."""
        seed_groups = []
        for run_group in self.comparison.run_groups:
            if len(run_group.runs) > 1:
                seed_groups += run_group.split_by_seed()
        if not seed_groups:
            return None
        leaderboard = Leaderboard(replace(self.comparison, run_groups=seed_groups))
        return leaderboard._build_unranked_table("seeds", "Seed by seed", "Each seed's means")

    @cached_property
    def step_table(self) -> Table | None:
        """The table with one row per training step, or None if there is no step comparison."""
        if self.comparison.step_comparison is None:
            return None
        leaderboard = Leaderboard(self.comparison.step_comparison)
        return leaderboard._build_unranked_table("steps", "By training step", "Each step's means")

    @cached_property
    def paper_tables(self) -> list[Table]:
        """The tables that are exported as LaTeX, starting with the leaderboard."""
        overall_tables = self.build_section_tables(self.sections[0])
        optional_tables = filter(None, [self.difference_table, self.seed_table, self.step_table])
        return [*overall_tables, *self.grouping_tables, *optional_tables]

    @property
    def full_table(self) -> Table:
        """The table of all columns for all groups of cases. It is exported only as CSV."""
        headings = list(self.headings.values())
        return self._build_captioned_table("all", "All means", "", headings, self.sections)
