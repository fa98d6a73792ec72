"""The SQLite tables that store the scores of a results directory."""

import errno
import json
import math
import os
import sqlite3
import weakref
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import TypeAdapter

from ..dataset.schemas import Schema
from ..errors import DataError
from ..metrics.registry import resolve_scored_columns
from ..metrics.values import ValuesByColumn
from .aggregation import ScoreTable
from .json_file import FileRecord
from .schema import CaseInfo, ResultsHeader, RunInfo, Score

ScoreKey = tuple[str, str]  # (run name, case id)

_BUSY_TIMEOUT_S = 3600  # another command may be importing or exporting a large results.json
_SCHEMA_VERSION = 1
_VALUE_DTYPE = np.dtype("<f8")
_SCHEMA_STATEMENTS = (
    "CREATE TABLE state (document TEXT NOT NULL)",
    "CREATE TABLE runs (position INTEGER PRIMARY KEY, name TEXT UNIQUE, document TEXT)",
    "CREATE TABLE cases (case_id TEXT PRIMARY KEY, position INTEGER, document TEXT)",
    "CREATE TABLE missing (run TEXT, case_id TEXT, PRIMARY KEY (run, case_id)) WITHOUT ROWID",
    "CREATE TABLE column_sets (id INTEGER PRIMARY KEY, names TEXT UNIQUE)",
    # The values are packed, and the per-frame series have their own table, so that a summary
    # reads few bytes. Ids increase monotonically, so the scores that are not yet exported are
    # those with an id above `ExportRecord.last_score_id`.
    """CREATE TABLE scores (
        id INTEGER PRIMARY KEY AUTOINCREMENT, run TEXT, case_id TEXT, prediction TEXT, sha256 TEXT,
        column_set INTEGER, packed_values BLOB, hints TEXT, UNIQUE (run, case_id))""",
    "CREATE INDEX scores_by_case ON scores (case_id, sha256)",
    """CREATE TABLE documents (
        score INTEGER PRIMARY KEY REFERENCES scores ON DELETE CASCADE, document BLOB)""",
    f"PRAGMA user_version = {_SCHEMA_VERSION}",
)
_SUMMARY_SQL_COLUMNS = "run, case_id, prediction, sha256, column_set, packed_values, hints"


class ExportRecord(Schema):
    """The state of the results directory's files after the latest export."""

    json_file: FileRecord
    last_score_id: int = 0
    score_count: int = 0
    cases_stamp: str = ""  # the stat signature of cases.csv
    case_columns: list[str] = []


class StoreState(Schema):
    """The single row of the table `state`."""

    header: ResultsHeader  # `runs` and `cases` are empty, and paths are redacted
    revision: int = 0  # a change counter, from which a writer detects concurrent changes
    dataset_stamp: str = ""  # `WriteRequest.dataset_stamp` of the last command that wrote scores
    export: ExportRecord | None = None
    has_unexported_changes: bool = False
    is_exporting: bool = False  # True while results.json may be incomplete


class ScoreDatabase:
    """A SQLite connection. All methods except `begin_transaction` must be called in a transaction."""

    def __init__(self, path: Path | None) -> None:
        """Open or create the database at `path`. If `path` is None, use a temporary database."""
        if path and path.is_symlink():
            raise DataError(path, "expected a database file, found a symbolic link; delete it")
        self.path = path
        with self._translate_errors():
            self._connection = sqlite3.connect(
                path or "", timeout=_BUSY_TIMEOUT_S, autocommit=True, check_same_thread=False
            )
            weakref.finalize(self, self._connection.close)
            for pragma in ("foreign_keys = ON", "trusted_schema = OFF", "synchronous = NORMAL"):
                self._execute(f"PRAGMA {pragma}")
            if self._execute("PRAGMA page_count").fetchone() == (0,):
                self._execute("PRAGMA auto_vacuum = FULL")

    def _execute(self, statement: str, *parameters: object) -> sqlite3.Cursor:
        return self._connection.execute(statement, parameters)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        """Convert SQLite's disk-full, corruption and access errors to OSError or DataError."""
        try:
            yield
        except sqlite3.DatabaseError as error:
            error_code = getattr(error, "sqlite_errorcode", 0) & 0xFF  # the primary result code
            if error_code == sqlite3.SQLITE_FULL:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(self.path)) from None
            if error_code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
                raise DataError(
                    self.path,
                    f"is corrupt ({error}). Delete this file; the next command rebuilds the "
                    "database from results.json. If a command was killed before it updated "
                    "results.json, run that command again to recompute its scores",
                ) from None
            if isinstance(error, sqlite3.OperationalError):
                fix = "check the file's permissions and the free disk space"
                raise DataError(self.path, f"cannot be accessed ({error}); {fix}") from None
            raise

    @contextmanager
    def begin_transaction(self, write: bool = False) -> Iterator[None]:
        """Commit the block's changes atomically, or roll them back if the block raises.

        If `write` is true, acquire the write lock immediately, and create the tables if needed.
        """
        with self._translate_errors():
            try:
                self._execute("BEGIN IMMEDIATE" if write else "BEGIN")
                if write and not self._has_tables():
                    for statement in _SCHEMA_STATEMENTS:
                        self._execute(statement)
                yield
                self._execute("COMMIT")
            finally:
                if self._connection.in_transaction:
                    self._execute("ROLLBACK")

    def _has_tables(self) -> bool:
        """Return whether the tables exist. Raise a DataError if the schema version is too new."""
        (schema_version,) = self._execute("PRAGMA user_version").fetchone()
        if schema_version > _SCHEMA_VERSION:
            raise DataError(
                self.path,
                f"has schema version {schema_version}, but this release supports versions up to "
                f"{_SCHEMA_VERSION}; upgrade blenderobj-eval",
            )
        return schema_version > 0

    def delete_all_rows(self) -> None:
        for table_name in ("state", "runs", "cases", "missing", "scores"):
            self._execute(f"DELETE FROM {table_name}")

    def read_state(self) -> StoreState | None:
        """Return the stored state, or None if the database is empty."""
        row = self._execute("SELECT document FROM state").fetchone() if self._has_tables() else None
        return StoreState.model_validate_json(row[0]) if row else None

    def write_state(self, state: StoreState) -> None:
        self._execute("REPLACE INTO state (rowid, document) VALUES (1, ?)", state.model_dump_json())

    def _read_documents[Record](
        self, query: str, adapter: TypeAdapter[list[Record]]
    ) -> list[Record]:
        """Parse the JSON documents that `query` selects, in one call of `adapter`."""
        return adapter.validate_json(f"[{','.join(row[0] for row in self._execute(query))}]")

    def read_runs(self) -> list[RunInfo]:
        """Return the runs in the order in which they were added, without `missing` and `hints`."""
        return self._read_documents(
            "SELECT document FROM runs ORDER BY position", _RUN_LIST_ADAPTER
        )

    def write_run(self, run: RunInfo) -> None:
        """Insert or update `run`. The ids in `run.missing` are added to the table `missing`."""
        self._execute(
            "INSERT INTO runs (name, document) VALUES (?, ?) "
            "ON CONFLICT (name) DO UPDATE SET document = excluded.document",
            run.name,
            run.replace(missing=[], hints=[]).model_dump_json(),
        )
        self._connection.executemany(
            "INSERT OR IGNORE INTO missing SELECT :run, :case_id WHERE NOT EXISTS "
            "(SELECT 1 FROM scores WHERE run = :run AND case_id = :case_id)",
            ({"run": run.name, "case_id": case_id} for case_id in run.missing),
        )

    def delete_runs(self, run_names: Iterable[str]) -> None:
        """Delete the runs in `run_names`, their scores, and the cases that no other run refers to."""
        for run_name in run_names:
            self._execute("DELETE FROM runs WHERE name = ?", run_name)
            self._execute("DELETE FROM scores WHERE run = ?", run_name)
            self._execute("DELETE FROM missing WHERE run = ?", run_name)
        self._execute(
            "DELETE FROM cases WHERE case_id NOT IN "
            "(SELECT case_id FROM scores UNION SELECT case_id FROM missing)"
        )

    def read_missing_case_ids_by_run(self) -> dict[str, list[str]]:
        """Return the ids of the requested cases that have no score, keyed by run name."""
        missing_ids_by_run = defaultdict(list)
        query = "SELECT run, case_id FROM missing JOIN cases USING (case_id) ORDER BY position"
        for run_name, case_id in self._execute(query):
            missing_ids_by_run[run_name].append(case_id)
        return missing_ids_by_run

    def read_cases(self) -> list[CaseInfo]:
        query = "SELECT document FROM cases ORDER BY position, case_id"
        return self._read_documents(query, _CASE_LIST_ADAPTER)

    def write_cases(self, cases: Iterable[CaseInfo]) -> None:
        self._connection.executemany(
            "INSERT INTO cases (case_id, document) VALUES (?, ?) "
            "ON CONFLICT DO UPDATE SET document = excluded.document",
            ((case.case_id, case.model_dump_json()) for case in cases),
        )

    def delete_unscored_case(self, case_id: str) -> None:
        self._execute("DELETE FROM missing WHERE case_id = ?", case_id)
        self._execute("DELETE FROM cases WHERE case_id = ?", case_id)

    def sort_cases(self, case_ids: Sequence[str]) -> None:
        """Sort the stored cases in the order of `case_ids`. Unlisted cases sort first."""
        self._execute("UPDATE cases SET position = -1")
        self._connection.executemany(
            "UPDATE cases SET position = ? WHERE case_id = ?", enumerate(case_ids)
        )

    def read_column_sets(self) -> dict[int, list[str]]:
        """Return the column names of each layout of `packed_values`, keyed by column set id."""
        rows = self._execute("SELECT id, names FROM column_sets")
        return {column_set_id: json.loads(names_json) for column_set_id, names_json in rows}

    def insert_score(self, score: Score) -> None:
        """Insert `score`. No score with the same `run` and `case_id` may exist."""
        names_json = json.dumps(list(score.values))
        self._execute("INSERT OR IGNORE INTO column_sets (names) VALUES (?)", names_json)
        cursor = self._execute(
            f"INSERT INTO scores ({_SUMMARY_SQL_COLUMNS}) "
            "VALUES (?, ?, ?, ?, (SELECT id FROM column_sets WHERE names = ?), ?, ?)",
            *(score.run, score.case_id, score.prediction, score.sha256, names_json),
            np.array(list(score.values.values()), _VALUE_DTYPE).tobytes(),
            json.dumps(score.hints),
        )
        document = score.model_dump_json().encode()
        self._execute("INSERT INTO documents VALUES (?, ?)", cursor.lastrowid, document)
        self._execute("DELETE FROM missing WHERE run = ? AND case_id = ?", score.run, score.case_id)

    def delete_scores(self, keys: Iterable[ScoreKey]) -> None:
        """Delete the scores with `keys`, and record their cases as missing."""
        for key in keys:
            self._execute("DELETE FROM scores WHERE run = ? AND case_id = ?", *key)
            self._execute("INSERT OR IGNORE INTO missing VALUES (?, ?)", *key)

    def read_scored_case_ids(self) -> set[str]:
        query = "SELECT case_id FROM cases c WHERE EXISTS (SELECT 1 FROM scores WHERE case_id = c.case_id)"
        return {case_id for (case_id,) in self._execute(query)}

    def count_scores(self, run_name: str) -> int:
        return self._execute("SELECT count(*) FROM scores WHERE run = ?", run_name).fetchone()[0]

    def iter_summaries(self, **field_filter: str) -> Iterator[dict[str, Any]]:
        """Yield the fields of a `ScoreSummary` for each score that matches `field_filter`.

        `field_filter` maps columns of the table `scores` to the values that they must equal.
        """
        where_clause = " AND ".join(f"{field} = ?" for field in field_filter) or "TRUE"
        query = f"SELECT {_SUMMARY_SQL_COLUMNS} FROM scores WHERE {where_clause}"
        column_names_by_set_id = self.read_column_sets()
        for row in self._execute(query, *field_filter.values()).fetchall():
            run_name, case_id, prediction, sha256, column_set_id, packed_values, hints_json = row
            yield {
                "run": run_name,
                "case_id": case_id,
                "prediction": prediction,
                "sha256": sha256,
                "values": _unpack_values(column_names_by_set_id[column_set_id], packed_values),
                "hints": json.loads(hints_json),
            }

    def read_score(self, run_name: str, case_id: str) -> Score | None:
        query = (
            "SELECT document FROM scores JOIN documents ON score = id WHERE run = ? AND case_id = ?"
        )
        row = self._execute(query, run_name, case_id).fetchone()
        return Score.model_validate_json(row[0]) if row else None

    def iter_documents(self, score_ids: Iterable[int]) -> Iterator[bytes]:
        """Yield the JSON document of each score in `score_ids`."""
        for score_id in score_ids:
            yield self._execute(
                "SELECT document FROM documents WHERE score = ?", score_id
            ).fetchone()[0]

    def count_hints(self) -> dict[str, Counter[str]]:
        """Return the number of cases with each hint, keyed by run name."""
        hint_counts_by_run: dict[str, Counter[str]] = defaultdict(Counter)
        query = "SELECT run, hints, count(*) FROM scores NOT INDEXED WHERE hints != '[]' GROUP BY run, hints"
        for run_name, hints_json, case_count in self._execute(query):
            hint_counts_by_run[run_name].update(dict.fromkeys(json.loads(hints_json), case_count))
        return hint_counts_by_run

    def read_table(self, header: ResultsHeader) -> tuple[ScoreTable, NDArray[np.int64]]:
        """Return the table of all scores, and the database id of the score in each row.

        The run and case indices of the table refer to `header.runs` and `header.cases`.
        """
        rows = self._execute(
            "SELECT id, run, case_id, column_set, packed_values FROM scores"
        ).fetchall()
        score_ids, run_names, case_ids, column_set_ids, value_blobs = (
            zip(*rows, strict=True) if rows else [()] * 5
        )
        run_index_by_name = {run.name: index for index, run in enumerate(header.runs)}
        case_index_by_id = {case.case_id: index for index, case in enumerate(header.cases)}
        column_names_by_set_id = self.read_column_sets()
        column_names_by_used_set_id = {
            column_set_id: column_names_by_set_id[column_set_id]
            for column_set_id in set(column_set_ids)
        }
        scored_column_names = set().union(*column_names_by_used_set_id.values())
        columns = [
            column
            for column in resolve_scored_columns(header.protocol.settings).values()
            if column.name in scored_column_names
        ]

        values = np.full((len(rows), len(columns)), np.nan)
        is_scored = np.zeros(values.shape, np.bool_)
        for column_set_id, column_names in column_names_by_used_set_id.items():
            row_indices = np.flatnonzero(np.equal(column_set_ids, column_set_id))
            packed_values = b"".join([value_blobs[row_index] for row_index in row_indices.tolist()])
            column_set_values = np.frombuffer(packed_values, _VALUE_DTYPE).reshape(
                len(row_indices), len(column_names)
            )
            for column_index, column in enumerate(columns):
                if column.name in column_names:
                    values[row_indices, column_index] = column_set_values[
                        :, column_names.index(column.name)
                    ]
                    is_scored[row_indices, column_index] = True
        run_indices = np.array([run_index_by_name[run_name] for run_name in run_names], np.intp)
        case_indices = np.array([case_index_by_id[case_id] for case_id in case_ids], np.intp)
        table = ScoreTable(
            columns,
            len(run_index_by_name),
            len(case_index_by_id),
            run_indices,
            case_indices,
            values,
            is_scored,
        )
        row_order = np.lexsort((case_indices, run_indices))
        return table.select_rows(row_order), np.array(score_ids, np.int64)[row_order]


_RUN_LIST_ADAPTER = TypeAdapter(list[RunInfo])
_CASE_LIST_ADAPTER = TypeAdapter(list[CaseInfo])


def _unpack_values(column_names: Sequence[str], packed_values: bytes) -> ValuesByColumn:
    """Decode the float64 array `packed_values` to a value per column name. NaN becomes None."""
    values = np.frombuffer(packed_values, _VALUE_DTYPE).tolist()
    return {
        name: None if math.isnan(value) else value
        for name, value in zip(column_names, values, strict=True)
    }
