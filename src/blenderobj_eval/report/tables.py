"""Define tables of means independently of their output format."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ..metrics.definition import Column
from .case_summary import CaseSummary
from .groupings import ALL_CASES_GROUPING, Grouping
from .run_groups import RunGroup
from .statistics import Estimate, Interval


@dataclass(frozen=True)
class Heading:
    """A table column's header and number format."""

    column: Column
    variant: str  # a setting that qualifies the title, such as SSIM's window; may be empty

    @property
    def key(self) -> str:
        return self.column.name

    @property
    def title(self) -> str:
        return f"{self.column.title} ({self.variant})" if self.variant else self.column.title

    @property
    def arrow(self) -> str:
        return {"higher": "↑", "lower": "↓", None: ""}[self.column.better]

    def format_value(self, value: float | None, show_plus_sign: bool = False) -> str:
        """Return `value` rounded to the column's decimals, or an en dash for None."""
        if value is None:
            return "–"
        sign_option = "+" if show_plus_sign and value else ""
        return f"{value:{sign_option}.{self.column.decimals}f}".replace("-", "−")

    def format_interval(self, interval: Interval, show_plus_sign: bool = False) -> str:
        lower_text, upper_text = (self.format_value(bound, show_plus_sign) for bound in interval)
        return f"[{lower_text}, {upper_text}]"


@dataclass(frozen=True)
class CaseGroup:
    """The cases in one group of a `Grouping`."""

    grouping: Grouping
    name: str
    case_mask: NDArray[np.bool_]  # selects the group's cases from `Comparison.cases`
    summary: CaseSummary  # summarizes the cases in `case_mask`
    listed_case_ids: set[str]  # the ids of all cases in the group, including unscored cases

    @property
    def case_count(self) -> int:
        return int(self.case_mask.sum())

    @property
    def counts_text(self) -> str:
        """The numbers of cases and scenes as text."""
        return self.summary.format_counts()

    @property
    def query_parameters(self) -> dict[str, str]:
        """The URL query parameters that select this group in the viewer."""
        return {} if self.grouping is ALL_CASES_GROUPING else {self.grouping.query_key: self.name}


@dataclass(frozen=True)
class Row:
    """One run group's means, or the paired differences between two run groups."""

    run_groups: tuple[RunGroup, ...]  # one, or two for differences
    rank: int | None
    missing_case_count: int  # the number of cases that lack a score or a value
    cells: dict[str, Estimate]  # `Heading.key` -> estimate
    bold_keys: frozenset[str] = frozenset()  # the keys of best means or significant differences

    @property
    def title(self) -> str:
        return " − ".join(run_group.title for run_group in self.run_groups)


@dataclass(frozen=True)
class Section:
    """The rows of a table for one group of cases."""

    group: CaseGroup
    rows: list[Row]

    def find_row(self, run_group: RunGroup) -> Row:
        return next(row for row in self.rows if row.run_groups[0] is run_group)


@dataclass(frozen=True)
class Table:
    """A captioned table with one section per group of cases."""

    name: str  # the stem of the exported file names
    title: str
    caption: str
    headings: list[Heading]
    sections: list[Section]
    has_missing_values: bool  # whether any run lacks a score or a value for any case

    @property
    def has_differences(self) -> bool:
        return len(self.sections[0].rows[0].run_groups) == 2

    @property
    def shows_group_names(self) -> bool:
        return [section.group.grouping for section in self.sections] != [ALL_CASES_GROUPING]
