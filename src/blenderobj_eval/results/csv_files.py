"""Build the rows of `cases.csv` and `summary.csv`, and encode CSV files, also for the report."""

import csv
import io
from collections.abc import Iterable, Iterator, Sequence

from ..runs.checkpoint_info import CHECKPOINT_KEYS
from .aggregation import ScoreTable, convert_to_nullable_rows
from .schema import ResultsHeader
from .summary import summarize_runs

CASES_FILE = "cases.csv"
SUMMARY_FILE = "summary.csv"
CASE_KEY_COLUMNS = "run", "case_id"
SUMMARY_KEY_COLUMNS = "run", "subset", "cases", "missing"
RANK_COLUMN = "run_rank"
# No metric may have one of these names.
RESERVED_COLUMNS = (
    *CASE_KEY_COLUMNS,
    *SUMMARY_KEY_COLUMNS,
    "label",
    *CHECKPOINT_KEYS,
    RANK_COLUMN,
)

_FORMULA_PREFIXES = "=", "+", "-", "@"


def _escape_formula(cell: str) -> str:
    """Prefix `cell` with an apostrophe if a spreadsheet would evaluate it as a formula."""
    return f"'{cell}" if cell.lstrip().startswith(_FORMULA_PREFIXES) else cell


def format_csv(rows: Iterable[Sequence[object]]) -> str:
    """Return `rows` as CSV text, with unrounded numbers and escaped spreadsheet formulas."""
    buffer = io.StringIO()
    escaped_rows = (
        [_escape_formula(cell) if isinstance(cell, str) else cell for cell in row] for row in rows
    )
    csv.writer(buffer).writerows(escaped_rows)
    return buffer.getvalue()


def encode_csv(rows: Iterable[Sequence[object]]) -> bytes:
    """Return `rows` as UTF-8 CSV. Non-ASCII text gets a byte-order mark, which Excel requires."""
    text = format_csv(rows)
    return text.encode("ascii" if text.isascii() else "utf-8-sig", "replace")


def list_case_columns(table: ScoreTable) -> list[str]:
    """Return the column names of `cases.csv` for the scores in `table`."""
    return [*CASE_KEY_COLUMNS, *(column.name for column in table.columns)]


def iter_case_rows(header: ResultsHeader, table: ScoreTable) -> Iterator[list[object]]:
    """Yield the row of `cases.csv` for each score in `table`."""
    value_rows = convert_to_nullable_rows(table.values)
    rows = zip(table.run_indices.tolist(), table.case_indices.tolist(), value_rows, strict=True)
    for run_index, case_index, values in rows:
        yield [header.runs[run_index].name, header.cases[case_index].case_id, *values]


def iter_summary_rows(header: ResultsHeader, table: ScoreTable) -> Iterator[list[object]]:
    """Yield the rows of `summary.csv`, starting with the column names."""
    has_checkpoints = any(run.checkpoint_fields for run in header.runs)
    run_keys = ["label", *CHECKPOINT_KEYS] if has_checkpoints else ["label"]
    yield [*SUMMARY_KEY_COLUMNS, *(column.name for column in table.columns), *run_keys, RANK_COLUMN]
    for row in summarize_runs(header, table):
        run_cells = (getattr(row.run, key) for key in run_keys)
        key_cells = row.run.name, row.subset, row.case_count, row.missing_count
        yield [*key_cells, *row.values.values(), *run_cells, row.rank]
