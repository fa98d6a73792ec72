"""Manage the output directory of a report, deleting only files that an earlier report wrote."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..dataset.schemas import Schema
from ..execution.task_cache import TaskCacheEntry
from ..storage import atomic_io, backups, json_io, output_directory
from .output_types import REPORT_FILE_LIST_PATH, REPORT_OUTPUT

INDEX_FILE = "index.html"


class _FileList(Schema):
    files: list[str]


@dataclass
class ReportDirectory:
    """Tracks the files of the previous and the current report, by their paths relative to `root`."""

    root: Path
    previous_files: set[str]
    current_files: set[str] = field(default_factory=set)

    def register_file(self, relative_path: str) -> Path:
        """Add `relative_path` to the current report's files, and return its absolute path."""
        self.current_files.add(relative_path)
        return self.root / relative_path

    def write_file(self, relative_path: str, content: str | bytes) -> None:
        content_bytes = content.encode() if isinstance(content, str) else content
        atomic_io.write_bytes(self.register_file(relative_path), content_bytes)

    def create_cache_entry(self, relative_paths: list[str], *inputs: Any) -> TaskCacheEntry:
        """Return the cache entry of a task that writes `relative_paths` from `inputs`."""
        return TaskCacheEntry.from_inputs(
            self.root / output_directory.WORK_DIRECTORY_NAME,
            relative_paths,
            *inputs,
            outputs=map(self.register_file, relative_paths),
        )

    def save_file_list(self) -> None:
        """Record the paths of the previous and current files, so a later report can delete them."""
        file_list = _FileList(files=sorted(self.previous_files | self.current_files))
        json_io.write_json(self.root / REPORT_FILE_LIST_PATH, file_list)

    def remove_stale_files(self) -> None:
        """Delete the files that are in `previous_files` but not in `current_files`."""
        stale_files = self.previous_files - self.current_files
        for subdirectory in REPORT_OUTPUT.subdirectories:
            for path in (self.root / subdirectory).glob("*"):
                if f"{subdirectory}/{path.name}" in stale_files and not path.is_dir():
                    path.unlink()
        self.previous_files = set()


@contextmanager
def open_report_directory(
    path: Path, dataset_roots: Iterable[Path], notify: Callable[[str], None]
) -> Iterator[ReportDirectory]:
    """Lock the report directory at `path`, and remove its stale files if the block succeeds.

    An edited file is backed up if the block replaces it, and `notify` receives the backup's path.

    Raises:
        DataError: `path` is inside one of `dataset_roots`, or has content other than a report.
    """
    prepared_directory = output_directory.prepare_output_directory(
        path, REPORT_OUTPUT, dataset_roots
    )

    def list_report_paths() -> Iterator[str]:
        yield INDEX_FILE
        for subdirectory in REPORT_OUTPUT.subdirectories:
            yield from backups.list_files(prepared_directory.root, subdirectory)

    with (
        prepared_directory.lock(),
        backups.protect_modified_files(prepared_directory, list_report_paths, notify),
    ):
        file_list_path = prepared_directory.root / REPORT_FILE_LIST_PATH
        previous_files = (
            json_io.read_model(file_list_path, _FileList).files if file_list_path.exists() else []
        )
        report_directory = ReportDirectory(prepared_directory.root, set(previous_files))
        try:
            yield report_directory
            report_directory.remove_stale_files()
        finally:
            report_directory.save_file_list()
