"""A results directory: a database that commits each score immediately, and its exported files.

`results.json` is self-contained, so it can be copied or restored alone. If the file differs from
the last export, it replaces the database's content. The database has newer scores only while a
command runs, or after a command was killed.
"""

import codecs
import errno
import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from pydantic import PrivateAttr

from ..errors import DataError, ItemError
from ..formatting import format_list
from ..storage import atomic_io, hashing, json_io, output_directory
from . import csv_files, json_file
from .aggregation import ScoreTable
from .database import ExportRecord, ScoreDatabase, StoreState
from .json_file import RESULTS_FILE
from .path_redaction import PathRedactor
from .schema import Results, ResultsHeader, Score, ScoreSummary
from .summary import Coverage, complete_header, compute_coverage

DATABASE_FILE = f"{output_directory.WORK_DIRECTORY_NAME}/scores.sqlite"

# An export appends in place if results.json has at least `_MIN_APPEND_FILE_BYTES`, and if the
# new scores are at most `_MAX_APPENDED_FRACTION` of the exported scores.
# Otherwise the file is sorted and replaced atomically.
_MIN_APPEND_FILE_BYTES = 1 << 20
_MAX_APPENDED_FRACTION = 0.1


class StoredScore(ScoreSummary):
    """A score whose per-frame series are loaded lazily from the database."""

    _database: ScoreDatabase = PrivateAttr()

    def load_series(self) -> Score:
        with self._database.begin_transaction():
            score = self._database.read_score(self.run, self.case_id)
        if score is None or not self.values.items() <= score.values.items():
            raise DataError(
                None,
                f"the score of {self.run} on {self.case_id} changed while the results were being "
                "read; run the command again",
            )
        return score


def has_results(directory: Path) -> bool:
    return (directory / RESULTS_FILE).exists() or (directory / DATABASE_FILE).exists()


def _is_database_current(state: StoreState | None, json_path: Path) -> bool:
    """Return whether the database with `state` contains all data of `json_path`."""
    if not json_path.exists() or (state and state.is_exporting):
        return True
    if state and state.export and json_file.is_file_unchanged(json_path, state.export.json_file):
        return True
    if state and state.has_unexported_changes:
        raise DataError(
            json_path,
            f"was changed by another program while {DATABASE_FILE} had newer scores. Rename "
            f"{RESULTS_FILE} to keep the newer scores, or delete the database to keep the changes",
        )
    return False


def _import_json_file(database: ScoreDatabase, path: Path, revision: int = 0) -> StoreState:
    """Replace the content of `database` with that of the `results.json` at `path`.

    Return the new state, whose change counter is `revision`.
    """
    score_keys = set[tuple[str, str]]()

    def add_score(score: Score) -> None:
        if (score.run, score.case_id) in score_keys:
            raise DataError(
                path, f"has two scores of {score.run} for {score.case_id}; delete the duplicate"
            )
        score_keys.add((score.run, score.case_id))
        database.insert_score(score)

    database.delete_all_rows()
    file_record = json_file.compute_file_record(path)
    header = json_file.read_json_file(path, add_score)
    run_names = {run.name for run in header.runs}
    case_ids = [case.case_id for case in header.cases]
    for key_description, list_name, unlisted_names in (
        ("run names", "runs", {key[0] for key in score_keys} - run_names),
        ("case ids", "cases", {key[1] for key in score_keys} - {*case_ids}),
    ):
        if unlisted_names:
            unlisted_names_text = format_list(sorted(unlisted_names), max_items=3)
            raise DataError(
                path,
                f'has scores for the {key_description} {unlisted_names_text}, which are not in "{list_name}"; '
                "restore these entries, or delete their scores",
            )
    for run in header.runs:
        database.write_run(run)
    database.write_cases(header.cases)
    database.sort_cases(case_ids)
    state = StoreState(
        header=header.replace(runs=[], cases=[]),
        revision=revision,
        export=ExportRecord(json_file=file_record),
    )
    database.write_state(state)
    return state


def _read_header_and_table(
    database: ScoreDatabase, state: StoreState
) -> tuple[ResultsHeader, ScoreTable, NDArray[np.int64]]:
    """Return the complete header, the score table, and the score id of each table row."""
    missing_ids_by_run = database.read_missing_case_ids_by_run()
    runs = [
        run.replace(missing=missing_ids_by_run[run.name]) if run.name in missing_ids_by_run else run
        for run in database.read_runs()
    ]
    header = state.header.replace(runs=runs, cases=database.read_cases())
    table, score_ids = database.read_table(header)
    return complete_header(header, table, database.count_hints()), table, score_ids


def _restore_absolute_paths(header: ResultsHeader, directory: Path) -> ResultsHeader:
    """Return `header` with absolute dataset and run paths, for the results in `directory`."""
    path_redactor = PathRedactor(directory)
    dataset_root = path_redactor.restore_dataset_path(header.dataset.root)
    runs = [
        run.replace(path=str(path_redactor.restore_run_path(run.name, run.path)))
        if run.path
        else run
        for run in header.runs
    ]
    return header.replace(dataset=header.dataset.replace(root=str(dataset_root)), runs=runs)


def _build_results(database: ScoreDatabase, state: StoreState, directory: Path) -> Results:
    """Return the results in `database`, with absolute paths and scores sorted by run and case."""
    header = _restore_absolute_paths(_read_header_and_table(database, state)[0], directory)
    run_index_by_name = {run.name: index for index, run in enumerate(header.runs)}
    case_index_by_id = {case.case_id: index for index, case in enumerate(header.cases)}
    scores = [StoredScore(**fields) for fields in database.iter_summaries()]
    for score in scores:
        score._database = database
    scores.sort(key=lambda score: (run_index_by_name[score.run], case_index_by_id[score.case_id]))
    return Results.from_header(header, scores)


def _make_no_results_error(directory: Path) -> DataError:
    return DataError(directory, f"contains no {RESULTS_FILE}; create results with `score --out`")


def read_results(path: Path) -> Results:
    """Read a results directory, or a `results.json` alone. Nothing is written.

    Paths in the returned results are absolute, and `load_series` gives a score's per-frame values.
    """
    json_path = path / RESULTS_FILE if path.is_dir() else path
    directory = json_path.parent.resolve()
    if json_path.name == RESULTS_FILE and (directory / DATABASE_FILE).exists():
        database = ScoreDatabase(directory / DATABASE_FILE)
        with database.begin_transaction():  # the read lock also blocks exports
            state = database.read_state()
            if _is_database_current(state, json_path) and state:
                return _build_results(database, state, directory)
    if not json_path.exists():
        raise _make_no_results_error(json_path.parent)
    database = ScoreDatabase(None)
    with database.begin_transaction(write=True):
        return _build_results(database, _import_json_file(database, json_path), directory)


RESULTS_OUTPUT_TYPE = output_directory.OutputType("results", read_results)


@contextmanager
def _translate_permission_errors(directory: Path) -> Iterator[None]:
    """Raise a DataError that names `directory` if the block is not permitted to write a file."""
    try:
        yield
    except OSError as error:
        if not (isinstance(error, PermissionError) or error.errno == errno.EROFS):
            raise
        raise DataError(
            directory,
            f"cannot write results ({ItemError.from_exception(error)}); make this directory and "
            "its contents writable, or use another results directory",
        ) from None


class ResultsStore:
    """A results directory that is open for writing. Commands may open it concurrently."""

    def __init__(self, directory: Path) -> None:
        with _translate_permission_errors(directory):
            self._output_directory = output_directory.prepare_output_directory(
                directory, RESULTS_OUTPUT_TYPE
            )
        self.directory = self._output_directory.root
        self._json_path = self.directory / RESULTS_FILE
        self._cases_path = self.directory / csv_files.CASES_FILE
        with self._lock_directory():
            self.database = ScoreDatabase(self.directory / DATABASE_FILE)

    @contextmanager
    def _lock_directory(self) -> Iterator[None]:
        with _translate_permission_errors(self.directory), self._output_directory.lock():
            yield

    def _import_external_changes(self) -> StoreState | None:
        """Import `results.json` if another program changed it. Return None for an empty store."""
        state = self.database.read_state()
        if not _is_database_current(state, self._json_path):
            revision = state.revision + 1 if state else 0
            return _import_json_file(self.database, self._json_path, revision)
        if state and state.export and not state.is_exporting and self._json_path.exists():
            stat_signature = hashing.format_stat_signature(self._json_path.stat())
            if stat_signature != state.export.json_file.stamp:
                # The file was copied. Recording the new signature avoids another CRC-32 pass.
                file_record = state.export.json_file.replace(stamp=stat_signature)
                state = state.replace(export=state.export.replace(json_file=file_record))
                self.database.write_state(state)
        return state

    @contextmanager
    def begin_update(self) -> Iterator[StoreState | None]:
        """Lock the directory, and yield the current state inside one write transaction."""
        with self._lock_directory(), self.database.begin_transaction(write=True):
            yield self._import_external_changes()

    def save_state(self, state: StoreState) -> StoreState:
        """Increment the revision of `state`, mark it as unexported, then store and return it."""
        state = state.replace(revision=state.revision + 1, has_unexported_changes=True)
        self.database.write_state(state)
        return state

    def export_files(self) -> Coverage | None:
        """Export the database to `results.json`, `cases.csv` and `summary.csv`.

        Return the case coverage of the ranked runs, or None if the database is empty.
        """
        with self._lock_directory():
            with self.database.begin_transaction(write=True):
                state = self._import_external_changes()
                if state is None:
                    return None
                self.database.write_state(state.replace(is_exporting=True))
            with self.database.begin_transaction(write=True):
                header, table, score_ids = _read_header_and_table(self.database, state)
                export_record = self._write_files(state, header, table, score_ids)
                self.database.write_state(
                    state.replace(
                        export=export_record, has_unexported_changes=False, is_exporting=False
                    )
                )
        return compute_coverage(header.runs, table)

    def _can_append_scores(self, state: StoreState, score_ids: NDArray[np.int64]) -> bool:
        """Return whether the new scores can be appended to `results.json` instead of rewriting it.

        `score_ids` are the ids of all stored scores, and must include every score of the export
        that `state` records. The limits `_MIN_APPEND_FILE_BYTES` and `_MAX_APPENDED_FRACTION`
        apply.
        """
        export_record = state.export
        if state.is_exporting or export_record is None or not self._json_path.exists():
            return False
        exported_score_count = int(np.count_nonzero(score_ids <= export_record.last_score_id))
        return (
            (export_record.json_file.scores_end or 0) >= _MIN_APPEND_FILE_BYTES
            and exported_score_count == export_record.score_count
            and len(score_ids) - exported_score_count
            <= _MAX_APPENDED_FRACTION * exported_score_count
            and _has_single_hard_link(self._json_path)
        )

    def _append_case_rows(
        self, export_record: ExportRecord, header: ResultsHeader, new_rows: ScoreTable
    ) -> bool:
        """Append `new_rows` to `cases.csv`, and return True. Return False if `cases.csv` needs a rewrite.

        Appending requires that the file still matches `export_record`, has no other hard link, and
        has a byte-order mark if `new_rows` contains non-ASCII text.
        """
        path = self._cases_path
        if not (path.exists() and _has_single_hard_link(path)):
            return False
        has_same_columns = csv_files.list_case_columns(new_rows) == export_record.case_columns
        if (
            not has_same_columns
            or hashing.format_stat_signature(path.stat()) != export_record.cases_stamp
        ):
            return False
        csv_text = csv_files.format_csv(csv_files.iter_case_rows(header, new_rows))
        with open(path, "r+b") as file:
            if not (csv_text.isascii() or file.read(len(codecs.BOM_UTF8)) == codecs.BOM_UTF8):
                return False
            file.seek(0, os.SEEK_END)
            file.write(csv_text.encode())
        return True

    def _write_files(
        self,
        state: StoreState,
        header: ResultsHeader,
        table: ScoreTable,
        score_ids: NDArray[np.int64],
    ) -> ExportRecord:
        """Append to or rewrite the exported files, and return the record of this export.

        `score_ids` contains the database id of the score in each row of `table`.
        """
        header_json = json_io.encode_json(header)
        column_names = csv_files.list_case_columns(table)
        if state.export and self._can_append_scores(state, score_ids):
            is_new = score_ids > state.export.last_score_id
            documents = self.database.iter_documents(score_ids[is_new].tolist())
            file_record = json_file.append_to_json_file(
                self._json_path, state.export.json_file, documents, header_json
            )
            is_cases_file_current = self._append_case_rows(
                state.export, header, table.select_rows(is_new)
            )
        else:
            documents = self.database.iter_documents(score_ids.tolist())
            file_record = json_file.write_json_file(self._json_path, documents, header_json)
            is_cases_file_current = False
        if not is_cases_file_current:
            rows: list[Sequence[object]] = [column_names, *csv_files.iter_case_rows(header, table)]
            atomic_io.write_bytes_if_changed(self._cases_path, csv_files.encode_csv(rows))
        summary_csv = csv_files.encode_csv(csv_files.iter_summary_rows(header, table))
        atomic_io.write_bytes_if_changed(self.directory / csv_files.SUMMARY_FILE, summary_csv)
        return ExportRecord(
            json_file=file_record,
            last_score_id=int(score_ids.max(initial=0)),
            score_count=len(score_ids),
            cases_stamp=hashing.format_stat_signature(self._cases_path.stat()),
            case_columns=column_names,
        )


def _has_single_hard_link(path: Path) -> bool:
    """Return whether `path` is not a symlink and has one hard link, so no backup shares its data."""
    return not path.is_symlink() and path.stat().st_nlink == 1


def drop_runs(directory: Path, run_names: Collection[str]) -> list[str]:
    """Delete `run_names` from the results in `directory`, and return the remaining runs' names."""
    if not has_results(directory):
        raise _make_no_results_error(directory)
    store = ResultsStore(directory)
    with store.begin_update() as state:
        stored_names = [run.name for run in store.database.read_runs()]
        unknown_names = [name for name in run_names if name not in stored_names]
        if unknown_names or state is None:
            raise DataError(
                directory,
                f"has no run {format_list(unknown_names)} (found: {format_list(stored_names, max_items=99)})",
            )
        store.database.delete_runs(run_names)
        PathRedactor(store.directory).delete_run_paths(run_names)
        store.save_state(state)
    store.export_files()
    return [name for name in stored_names if name not in run_names]
