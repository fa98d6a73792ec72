"""Back up the files that a user made or edited in an output, before a command replaces them.

The work directory records the size and mtime of each file that a command wrote. Any other file
counts as modified, so a missing or outdated record can only cause an unnecessary backup.
"""

import filecmp
import os
import stat
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ..errors import DataError
from ..formatting import format_list
from . import atomic_io, json_io
from .output_directory import OutputDirectory

_BACKUPS_DIRECTORY_NAME = "backups"
_RECORD_FILE_NAME = "written_files.json"
_MAX_RECORD_BYTES = 256 << 20


def _read_signature(path: str) -> str | None:
    """Return the size and mtime of `path`, or None if it is not a regular file."""
    with suppress(FileNotFoundError, NotADirectoryError):
        file_stat = os.lstat(path)
        if stat.S_ISREG(file_stat.st_mode):
            return f"{file_stat.st_size} {file_stat.st_mtime_ns}"
    return None


def _read_recorded_signatures(output: OutputDirectory) -> dict[str, str]:
    """Return the signature of each written file by relative path, or {} without a valid record."""
    with suppress(DataError):
        document = json_io.read_json(output.work_directory / _RECORD_FILE_NAME, _MAX_RECORD_BYTES)
        if isinstance(document, dict):
            return document
    return {}


def record_written_files(output: OutputDirectory, relative_paths: Iterable[str]) -> None:
    """Record that a command wrote the current content of the files at `relative_paths`."""
    with output.lock(_RECORD_FILE_NAME):
        signature_by_path = _read_recorded_signatures(output)
        for relative_path in relative_paths:
            if signature := _read_signature(f"{output.root}/{relative_path}"):
                signature_by_path[relative_path] = signature
        atomic_io.write_bytes_if_changed(
            output.work_directory / _RECORD_FILE_NAME, json_io.encode_json(signature_by_path)
        )


def list_files(root: Path, relative_directory: str = "") -> list[str]:
    """Return the files under `root / relative_directory`, as paths relative to `root`."""
    prefix_length = len(os.path.join(root, ""))
    return [
        os.path.join(directory, file_name)[prefix_length:].replace(os.sep, "/")
        for directory, _, file_names in os.walk(root / relative_directory)
        for file_name in file_names
    ]


def find_modified_files(output: OutputDirectory, relative_paths: Iterable[str]) -> set[str]:
    """Return the regular files that no command wrote, or that have changed since one did.

    The candidates are `relative_paths`, their parents, and the files under those that are
    directories, because writing a file at one of `relative_paths` can replace each of these.
    """
    candidate_paths: set[str] = set()
    for relative_path in relative_paths:
        if os.path.isdir(path := f"{output.root}/{relative_path}") and not os.path.islink(path):
            candidate_paths.update(list_files(output.root, relative_path))
        while relative_path and relative_path not in candidate_paths:
            candidate_paths.add(relative_path)
            relative_path = os.path.dirname(relative_path)
    signature_by_path = _read_recorded_signatures(output)
    return {
        path
        for path in candidate_paths
        if _read_signature(f"{output.root}/{path}") not in (None, signature_by_path.get(path))
    }


def _has_same_content(path: Path, backup_path: Path) -> bool:
    return path.is_file() and (
        path.samefile(backup_path) or filecmp.cmp(path, backup_path, shallow=False)
    )


def _remove_empty_directories(root: Path) -> None:
    for directory, _, _ in os.walk(root, topdown=False):
        with suppress(OSError):
            os.rmdir(directory)


@contextmanager
def back_up_files(
    output: OutputDirectory,
    relative_paths: Iterable[str],
    notify: Callable[[str], None],
    is_restorable: Callable[[str, Path], bool] = lambda relative_path, backup_path: False,
) -> Iterator[None]:
    """Keep a backup of each file at `relative_paths` that the block deletes or changes.

    The backups are hard links that are created before the block runs, so the block must replace a
    file by renaming. A backup is discarded if `is_restorable(relative_path, backup_path)` is True.
    `notify` receives one message that names the remaining backups.
    """
    if not (sorted_paths := sorted(relative_paths)):
        yield
        return
    parent_directory = output.work_directory / _BACKUPS_DIRECTORY_NAME
    parent_directory.mkdir(parents=True, exist_ok=True)
    backup_directory = Path(
        tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=parent_directory)
    )
    for relative_path in sorted_paths:
        atomic_io.link_or_copy_file(output.root / relative_path, backup_directory / relative_path)
    try:
        yield
    finally:
        retained_paths = []
        for relative_path in sorted_paths:
            backup_path = backup_directory / relative_path
            if _has_same_content(output.root / relative_path, backup_path) or is_restorable(
                relative_path, backup_path
            ):
                backup_path.unlink()
            else:
                retained_paths.append(relative_path)
        _remove_empty_directories(backup_directory)
        if retained_paths:
            notify(
                f"moved {format_list(retained_paths, max_items=3)} to {backup_directory}, because "
                "this command can't restore that content; delete the backup if you don't need it"
            )


@contextmanager
def protect_modified_files(
    output: OutputDirectory,
    list_paths: Callable[[], Iterable[str]],
    notify: Callable[[str], None],
) -> Iterator[None]:
    """Back up the modified files that the block replaces, and record the files that it writes.

    This is for commands without a staging directory. `list_paths` returns the relative paths that
    the block may write or delete, and is called before and after the block.
    """
    signature_by_path = {path: _read_signature(f"{output.root}/{path}") for path in list_paths()}
    with back_up_files(output, find_modified_files(output, signature_by_path), notify):
        try:
            yield
        finally:
            written_paths = [
                path
                for path in list_paths()
                if _read_signature(f"{output.root}/{path}") != signature_by_path.get(path)
            ]
            record_written_files(output, written_paths)
