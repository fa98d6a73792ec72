"""Define the groupings of cases that the tables and the viewer's filters use."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from ..dataset.cases import SUBSET_DESCRIPTIONS
from ..dataset.patterns import get_motion_sentence
from ..results.schema import CaseInfo
from ..storage import directory_listing, value_hashing

ANGLE_BIN_WIDTH_DEG = 30
MAX_TABLE_GROUP_COUNT = 50  # a user-defined column with more distinct values gets no table
_MAX_COLUMN_SLUG_LENGTH = 40

# The columns by which the built-in suites group their cases.
_SUITE_COLUMN_DESCRIPTIONS = {
    "move": "The target camera's motion. With same_path it follows the source camera.",
    "size": "The magnitude of the target camera's motion.",
    "source": "Whether the source camera is static or moving.",
    "setting": "The scene's environment.",
    "motion": "The type of object motion in the scene.",
}
_MOVE_SIZE_SORT_ORDER = {"small": 0, "medium": 1, "large": 2}


@dataclass(frozen=True)
class Grouping:
    """An assignment of cases to named groups. A case may be in several groups, or in none."""

    key: str  # a unique slug of a-z, 0-9 and _, used in file names and LaTeX labels
    description: str
    get_case_groups: Callable[[CaseInfo], list[str]]
    sort_key: Callable[[str], Any] = lambda name: 0  # the default keeps the order of occurrence
    describe_group: Callable[[str], str | None] = lambda name: None
    user_column: str | None = None  # the name of a user-defined column, which is arbitrary text

    @property
    def title(self) -> str:
        if self.user_column is not None:
            return self.user_column
        return self.key.replace("_", " ").capitalize()

    @property
    def inline_title(self) -> str:
        """The form of `title` for use inside a sentence: lowercase unless it is user-defined."""
        return self.title.lower() if self.user_column is None else self.title

    @property
    def query_key(self) -> str:
        """The name of the URL query parameter that filters the viewer by this grouping.

        User-defined groupings have the prefix "group_", to avoid collisions with built-in
        parameters such as `sort`.
        """
        return self.key if self.user_column is None else f"group_{self.key}"

    def list_group_names(self, cases: Sequence[CaseInfo]) -> list[str]:
        """Return the names of the groups that contain any of `cases`, sorted by `sort_key`."""
        names = dict.fromkeys(name for case in cases for name in self.get_case_groups(case))
        return sorted(names, key=self.sort_key)

    def has_table(self, cases: Sequence[CaseInfo]) -> bool:
        """Return whether this grouping is built in, or has at most `MAX_TABLE_GROUP_COUNT` groups."""
        return (
            self.user_column is None or len(self.list_group_names(cases)) <= MAX_TABLE_GROUP_COUNT
        )


def _get_view_angle_bin_names(case: CaseInfo) -> list[str]:
    """Return the name of the bin that contains `case.view_angle_deg`, or [] if that is unknown."""
    if case.view_angle_deg is None:
        return []
    bin_index = int(case.view_angle_deg // ANGLE_BIN_WIDTH_DEG)
    start_deg = min(bin_index * ANGLE_BIN_WIDTH_DEG, 180 - ANGLE_BIN_WIDTH_DEG)
    return [f"{start_deg}–{start_deg + ANGLE_BIN_WIDTH_DEG}°"]


def _get_column_values(column: str, case: CaseInfo) -> list[str]:
    return [case.groups[column]] if case.groups.get(column) else []


def _list_non_group_subsets(case: CaseInfo) -> list[str]:
    """Return the names in `case.subsets` that do not duplicate an entry of `case.groups`.

    For an entry `{column: value}`, the duplicate subset names are `value` and `column=value`.
    """
    qualified_names = (f"{column}={value}" for column, value in case.groups.items())
    group_subsets = {*case.groups.values(), *qualified_names}
    return [name for name in case.subsets if name not in group_subsets]


def _create_suite_grouping(column: str) -> Grouping:
    return Grouping(
        column,
        _SUITE_COLUMN_DESCRIPTIONS[column],
        partial(_get_column_values, column),
        sort_key=lambda name: _MOVE_SIZE_SORT_ORDER.get(name, len(_MOVE_SIZE_SORT_ORDER)),
    )


ALL_CASES_GROUPING = Grouping(key="all", description="", get_case_groups=lambda case: ["All cases"])
SUBSET_GROUPING = Grouping(
    "subset",
    "A named subset of the dataset. A case may belong to several.",
    _list_non_group_subsets,
    sort_key=lambda name: (name == "mini", name),
    describe_group=SUBSET_DESCRIPTIONS.get,
)
_PATTERN_GROUPING = Grouping(
    "pattern",
    "The requested time pattern. A number in its name is the scene frame at which time is frozen.",
    lambda case: [case.pattern] if case.pattern else [],
    describe_group=get_motion_sentence,
)
_VIEW_ANGLE_GROUPING = Grouping(
    "view_angle",
    "The mean angle between the viewing directions of the source and target cameras.",
    _get_view_angle_bin_names,
    sort_key=lambda name: int(name.partition("–")[0]),
)


def _create_user_groupings(
    columns: Collection[str], reserved_keys: Collection[str]
) -> list[Grouping]:
    """Return a grouping for each of `columns`, with keys that differ from `reserved_keys`."""
    slugs_by_column = {}
    for column in columns:
        slugs_by_column[column] = re.sub("[^a-z0-9]+", "_", column.lower())[
            :_MAX_COLUMN_SLUG_LENGTH
        ].strip("_")
    slug_counts = Counter([*slugs_by_column.values(), *reserved_keys])
    groupings = []
    for column, slug in slugs_by_column.items():
        is_unique = bool(slug) and slug_counts[slug] == 1
        grouping = Grouping(
            slug if is_unique else f"{slug or 'column'}_{value_hashing.compute_digest(column)[:8]}",
            "A column of the dataset's case table.",
            partial(_get_column_values, column),
            sort_key=directory_listing.get_natural_sort_key,
            user_column=column,
        )
        groupings.append(grouping)
    return groupings


def list_groupings(cases: Sequence[CaseInfo], is_rendered: bool) -> list[Grouping]:
    """Return each grouping that assigns at least one of `cases` to a group.

    `ALL_CASES_GROUPING` is excluded. If `is_rendered` is false, all columns and subsets are treated
    as user-defined, even if their names match those of a built-in suite.
    """

    def drop_empty_groupings(groupings: list[Grouping]) -> list[Grouping]:
        return [grouping for grouping in groupings if grouping.list_group_names(cases)]

    suite_columns = list(_SUITE_COLUMN_DESCRIPTIONS) if is_rendered else []
    subset_grouping = SUBSET_GROUPING
    if not is_rendered:
        subset_grouping = replace(SUBSET_GROUPING, describe_group=lambda name: None)
    suite_groupings = map(_create_suite_grouping, suite_columns)
    builtin_groupings = drop_empty_groupings(
        [subset_grouping, _PATTERN_GROUPING, _VIEW_ANGLE_GROUPING, *suite_groupings]
    )
    columns = dict.fromkeys(column for case in cases for column in case.groups)
    user_columns = [column for column in columns if column not in suite_columns]
    reserved_keys = [grouping.key for grouping in (ALL_CASES_GROUPING, *builtin_groupings)]
    user_groupings = _create_user_groupings(user_columns, reserved_keys)
    return builtin_groupings + drop_empty_groupings(user_groupings)
