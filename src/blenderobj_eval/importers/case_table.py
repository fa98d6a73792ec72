"""Read the CSV file of `import videos --cases`: each case's scene, caption and groups."""

import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from ..dataset.manifest import is_plain_name
from ..errors import DataError, ItemError, collect_errors, raise_if_errors
from ..storage import json_io
from ..storage.csv_table import CsvRow, read_csv_table
from ..storage.frame_files import normalize_name

_CASE_ID_COLUMN = "case_id"
_SCENE_COLUMN = "scene"
_CAPTION_COLUMN = "caption"
_ALL_CASES_SUBSET = "all"  # the reserved name of the subset that contains every case
_MAX_LISTED_ERROR_COUNT = 20


@dataclass(frozen=True)
class CaseRow:
    """The values in one row of the case table.

    `scene` and `caption` are None if their cells are empty. `groups` maps the name of each other
    column to its cell, and omits empty cells.
    """

    scene: str | None = None
    caption: str | None = None
    groups: dict[str, str] = field(default_factory=dict)


def _parse_case_row(row: CsvRow, column_names: list[str]) -> tuple[str, CaseRow]:
    """Return the case id and the `CaseRow` of `row`, whose table has the header `column_names`."""
    first_named_column_index = next(
        column_index for column_index, column_name in enumerate(column_names) if column_name
    )
    cells_by_column = {}
    for column_index, cell in enumerate(row.cells):
        column_name = column_names[column_index] if column_index < len(column_names) else ""
        # pandas writes an unnamed index column before the named columns.
        if not cell or column_index < first_named_column_index:
            continue
        if not column_name:
            raise DataError(
                row.location,
                f"has {cell[:40]!r} in a column without a name; name that column, or enclose a cell "
                "that contains the delimiter in double quotes",
            )
        cells_by_column[normalize_name(column_name)] = (
            cell if column_name == _CAPTION_COLUMN else normalize_name(cell)
        )
    if _CASE_ID_COLUMN not in cells_by_column:
        raise DataError(
            row.location, f"has no {_CASE_ID_COLUMN}; fill in that cell or delete the row"
        )
    case_id = cells_by_column.pop(_CASE_ID_COLUMN)
    scene = cells_by_column.pop(_SCENE_COLUMN, None)
    if scene is not None and not is_plain_name(scene):
        raise DataError(
            row.location,
            f"has the scene {scene!r}; expected a printable name of at most 200 bytes, without a "
            "slash or a leading dot",
        )
    caption = cells_by_column.pop(_CAPTION_COLUMN, None)
    return case_id, CaseRow(scene, caption, cells_by_column)


def read_case_table(path: Path) -> dict[str, CaseRow]:
    """Read a CSV file with `case_id`, optionally `scene` and `caption`, and columns to group by.

    Returns:
        The rows, keyed by NFC-normalized case id.

    Raises:
        DataError: The header or a row is invalid. Each invalid row is listed with its line number.
    """
    table = read_csv_table(path, [_CASE_ID_COLUMN], json_io.MAX_JSON_BYTES)
    for column_name, occurrence_count in Counter(filter(None, table.columns)).items():
        if occurrence_count > 1:
            raise DataError(path, f"has {occurrence_count} columns named {column_name}; keep one")
    rows_by_case_id: dict[str, CaseRow] = {}
    errors: list[ItemError] = []
    for csv_row in table.rows:
        with collect_errors(errors):
            case_id, row = _parse_case_row(csv_row, table.columns)
            if rows_by_case_id.setdefault(case_id, row) != row:
                raise DataError(csv_row.location, f"is a second row for {case_id}; keep one")
    raise_if_errors(f"{path} has invalid rows", errors[:_MAX_LISTED_ERROR_COUNT])
    return rows_by_case_id


def assign_subset_names(rows: Iterable[CaseRow]) -> dict[tuple[str, str], str]:
    """Return the name of the subset for each (column, value) of the groups in `rows`.

    The name is the value, or `column=value` if the value is "all" or occurs in several columns.
    """
    columns_by_value = defaultdict(set)
    for row in rows:
        for column, value in row.groups.items():
            columns_by_value[value].add(column)
    subset_name_by_group = {}
    for value, columns in columns_by_value.items():
        is_ambiguous = len(columns) > 1 or value == _ALL_CASES_SUBSET
        for column in columns:
            subset_name_by_group[column, value] = f"{column}={value}" if is_ambiguous else value
    return subset_name_by_group


def find_similar_values(rows: Iterable[CaseRow]) -> list[list[str]]:
    """Return each set of values in one group column of `rows` that are probably the same value.

    Such values differ only in letter case, Unicode compatibility form or trailing periods.
    """
    spellings_by_group = defaultdict(set)
    for row in rows:
        for column, value in row.groups.items():
            normalized_value = unicodedata.normalize("NFKC", value).casefold().rstrip(".")
            spellings_by_group[column, normalized_value].add(value)
    return [sorted(values) for values in spellings_by_group.values() if len(values) > 1]
