"""Read a CSV file with a header, including the dialects that spreadsheet programs write."""

import csv
import io
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..errors import DataError
from ..formatting import format_list
from . import bounded_io

_DELIMITERS = ",;\t|"


@dataclass(frozen=True)
class CsvRow:
    """A data row of a CSV file."""

    location: str  # the path and line number, for error messages
    cells: list[str]  # whitespace-stripped values, at least one for each column


@dataclass(frozen=True)
class CsvTable:
    """The header and data rows of a CSV file."""

    columns: list[str]  # snake_case names; "" for an unnamed column
    rows: list[CsvRow]  # data rows, excluding empty rows and repeated headers


def _normalize_column_names(cells: Sequence[str]) -> list[str]:
    """Convert the header `cells` to snake_case."""
    return [re.sub(r"[\s_-]+", "_", cell.strip().lower()) for cell in cells]


def _split_header(line: str, delimiter: str) -> list[str]:
    """Split `line` at `delimiter` into snake_case column names, or return [] if parsing fails."""
    try:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error:  # a field exceeds csv's size limit, so `line` is not a header
        return []
    return _normalize_column_names(cells)


def _read_rows(
    path: Path, lines: list[str], header_line_number: int, delimiter: str, column_names: list[str]
) -> list[CsvRow]:
    """Parse the `lines` after the 1-based `header_line_number` as CSV rows with `delimiter`.

    Short rows are padded to the length of `column_names`. Empty rows and repeated headers are
    skipped. `path` identifies the file in error messages.
    """
    reader = csv.reader(
        lines[header_line_number:], delimiter=delimiter, skipinitialspace=True, strict=True
    )
    rows = []
    try:
        for row in reader:
            cells = [cell.strip() for cell in row] + [""] * (len(column_names) - len(row))
            if any(cells) and _normalize_column_names(cells[: len(column_names)]) != column_names:
                rows.append(CsvRow(f"{path}, line {header_line_number + reader.line_num}", cells))
    except csv.Error as error:
        raise DataError(
            f"{path}, line {header_line_number + reader.line_num}",
            f"{error}; enclose each caption in double quotes, and escape embedded quotes by doubling them",
        ) from None
    return rows


def read_csv_table(
    path: Path, required_columns: Sequence[str], max_bytes: int = bounded_io.MAX_TEXT_BYTES
) -> CsvTable:
    """Read the CSV file at `path`, whose header is the first line with all `required_columns`.

    The file must be UTF-8 of at most `max_bytes`. Its delimiter is a comma, a semicolon, a tab or a
    vertical bar.

    Raises:
        DataError: The file has no such header, is not UTF-8, or has unbalanced quotes.
    """
    text = (
        bounded_io.read_text(path, max_bytes).replace("\N{NO-BREAK SPACE}", " ").replace("\0", "")
    )
    lines = io.StringIO(text, newline=None).readlines()
    for line_number, line in enumerate(lines, 1):
        for delimiter in _DELIMITERS:
            column_names = _split_header(line, delimiter)
            if set(required_columns) <= set(column_names):
                return CsvTable(
                    column_names, _read_rows(path, lines, line_number, delimiter, column_names)
                )
    first_line = next((line.strip() for line in lines if line.strip()), "")
    raise DataError(
        path,
        f"has no header with {format_list(required_columns)} (its first line is {first_line[:80]!r})",
    )
