"""Move a complete staged dataset into its root, in steps that can resume after a SIGKILL.

The staging directory is renamed to its commit mode, and then serves as the journal. Before that
rename the previous dataset is untouched. After it, the next writer finishes the move, and readers
raise an error until then. Symlinks are never followed.
"""

import os
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from shlex import quote
from typing import Literal, get_args

from ..errors import DataError
from ..storage import atomic_io, bounded_io
from ..storage.output_directory import (
    USER_NOTE_FILE_NAMES,
    WORK_DIRECTORY_NAME,
    OutputDirectory,
    check_no_symlinks,
)
from . import layout
from .checksums import read_checksums
from .manifest import Manifest, RenderedManifest, read_manifest
from .output_types import IMPORTED_RAW_OUTPUT

# Selects the unstaged files that a commit deletes.
# "update" deletes the files of the dataset format, "replace" deletes all files except the root's
# `USER_NOTE_FILE_NAMES` and hidden entries, and "amend" deletes no files.
CommitMode = Literal["update", "replace", "amend"]
_COMMIT_MODES: tuple[CommitMode, ...] = get_args(CommitMode)
# These names are stored: a journal that an earlier release left behind must still be found.
_JOURNAL_NAME_BY_MODE = {"update": "update", "replace": "afresh", "amend": "amend"}
_MANAGED_DIRECTORIES = (layout.SOURCE_DIRECTORY, layout.TARGET_DIRECTORY, "extras")
_RENDERED_FILE_NAMES = {
    os.path.basename(path)
    for path in (*layout.DATASET_FILE_PATHS.values(), *layout.SCENE_FILES, layout.SELECTION_FILE)
}


def _is_rendered_file(relative_path: str) -> bool:
    return os.path.basename(relative_path) in _RENDERED_FILE_NAMES


def _is_imported_file(relative_path: str) -> bool:
    is_metadata_file = os.path.basename(relative_path) in (layout.CAMERAS_FILE, layout.CAPTION_FILE)
    return is_metadata_file or layout.is_imported_media(relative_path)


def _get_dataset_file_predicate(manifest: Manifest) -> Callable[[str], bool]:
    """Return a function that tests whether a relative path names a file of the dataset format.

    `manifest` determines whether that format is 1 (rendered) or 2 (imported videos).
    """
    return _is_rendered_file if isinstance(manifest, RenderedManifest) else _is_imported_file


def _get_journal_path(root: Path, mode: CommitMode) -> Path:
    return root / WORK_DIRECTORY_NAME / _JOURNAL_NAME_BY_MODE[mode]


@contextmanager
def lock_and_recover_dataset(root: Path) -> Iterator[None]:
    """Hold the write lock of the dataset at `root`, and first finish any interrupted commit.

    This modifies `root`, so code that only reads a dataset must not call it.
    """
    check_no_symlinks(root / WORK_DIRECTORY_NAME)
    with OutputDirectory(root).lock():
        for mode in _COMMIT_MODES:
            if _is_commit_pending(root, mode):
                _apply_journal(root, mode)
            else:
                _clear_invalid_journal(_get_journal_path(root, mode))
        yield


def iter_managed_files(root: Path, manifest: Manifest) -> Iterator[tuple[str, os.DirEntry[str]]]:
    """Yield the relative path and the `DirEntry` of each file in `root` that the writer manages.

    An update deletes such a file unless the new dataset also contains it. `manifest` is the
    manifest of the new dataset, and its format determines which file names are managed.
    """
    is_dataset_file = _get_dataset_file_predicate(manifest)
    directory_queue = [
        name
        for name in _MANAGED_DIRECTORIES
        if (root / name).is_dir() and not (root / name).is_symlink()
    ]
    for directory in directory_queue:
        for name, entry in _scan_directory(f"{root}/{directory}").items():
            relative_path = f"{directory}/{name}"
            if _is_directory(entry):
                directory_queue.append(relative_path)
            elif is_dataset_file(relative_path):
                yield relative_path, entry


def commit_staging_directory(root: Path, staging_directory: Path, mode: CommitMode) -> None:
    """Move the files of `staging_directory` into `root`. The caller must hold `lock_and_recover_dataset`.

    `mode` selects which of the other files in `root` are deleted.
    """
    staging_directory.rename(_get_journal_path(root, mode))
    _apply_journal(root, mode)


def _is_imported_raw_directory(root: Path) -> bool:
    """Return whether the output type recorded in `root` is `IMPORTED_RAW_OUTPUT`."""
    with suppress(DataError):
        return bounded_io.read_text(root / WORK_DIRECTORY_NAME / "kind") == IMPORTED_RAW_OUTPUT.name
    return False


def _iter_required_paths(journal_directory: Path, manifest: Manifest) -> Iterator[str]:
    """Yield the relative path of each file that the dataset in `journal_directory` requires."""
    yield layout.CHECKSUMS_FILE
    yield from read_checksums(journal_directory)
    for case in manifest.cases:
        if isinstance(manifest, RenderedManifest):
            for directory in case.clip_directories:
                for file_name in layout.REQUIRED_FILES:
                    yield layout.get_relative_path(directory, file_name)
        for directory, clip_record in case.clip_records.items():
            file_names = [
                clip_record.rgb,
                clip_record.mask,
                layout.CAMERAS_FILE if clip_record.has_cameras else None,
            ]
            yield from (f"{directory}/{file_name}" for file_name in file_names if file_name)


def _is_commit_pending(root: Path, mode: CommitMode) -> bool:
    """Return whether `root` has the journal directory of an unfinished commit in `mode`.

    Until the deletion step finishes, a valid journal contains the complete new dataset. After that
    step, it contains the files that remain to be moved, which include the manifest.
    """
    journal_directory = _get_journal_path(root, mode)
    if not journal_directory.is_dir() or journal_directory.is_symlink():
        return False
    with suppress(DataError, OSError):
        if mode == "amend" and _is_imported_raw_directory(root):  # raw renders have no manifest
            return any(file_names for _, _, file_names in os.walk(journal_directory))
        manifest = read_manifest(journal_directory)
        if mode == "amend":
            return True
        required_paths = (
            journal_directory / path for path in _iter_required_paths(journal_directory, manifest)
        )
        return bool(manifest.cases) and all(map(os.path.lexists, required_paths))
    return False


def _has_pending_update(root: Path) -> bool:
    return any(_is_commit_pending(root, mode) for mode in _COMMIT_MODES)


def _clear_invalid_journal(journal_directory: Path) -> None:
    """Delete `journal_directory` if it is empty, or else rename it, to allow a new journal."""
    if os.path.lexists(journal_directory):
        try:
            journal_directory.rmdir()
        except OSError:
            journal_directory.rename(
                journal_directory.with_name(
                    f"incomplete-{journal_directory.name}-{secrets.token_hex(4)}"
                )
            )


def _wait_for_writer(root: Path) -> None:
    """Block while a writer holds the lock of `root`, without creating or writing the lock file."""
    with suppress(ImportError, DataError, OSError):
        import fcntl

        with bounded_io.open_regular_file(root / WORK_DIRECTORY_NAME / "folder.lock") as lock_file:
            fcntl.flock(lock_file, fcntl.LOCK_SH)


def check_no_pending_update(root: Path) -> None:
    """Raise a DataError if an update of `root` was interrupted. Nothing is written."""
    if not _has_pending_update(root):
        return
    _wait_for_writer(root)
    if _has_pending_update(root):
        fix_hint = f"run `blenderobj validate {quote(str(root))} --finish-update`"
        if _is_imported_raw_directory(root):
            fix_hint = "run the same `blenderobj import raw` command again"
        raise DataError(
            root, f"an update was interrupted, so its files are inconsistent; {fix_hint}"
        )


def finish_interrupted_update(root: Path) -> None:
    """Finish the interrupted update of `root`, if there is one.

    This modifies `root`, so code that only reads a dataset must not call it.
    """
    if _has_pending_update(root):
        if not os.access(root, os.W_OK):
            raise DataError(
                root,
                "an update was interrupted, and finishing it requires write access to this directory",
            )
        with lock_and_recover_dataset(root):
            pass


def _scan_directory(directory: str) -> dict[str, os.DirEntry[str]]:
    """Return all entries of `directory` by name, including hidden ones."""
    with os.scandir(directory) as entries:
        return {entry.name: entry for entry in entries}


def _is_directory(entry: os.DirEntry[str] | None) -> bool:
    return entry is not None and entry.is_dir(follow_symlinks=False)


def _delete_unstaged_files(
    existing_entry: os.DirEntry[str],
    staged_entry: os.DirEntry[str] | None,
    relative_path: str,
    may_delete: Callable[[str], bool],
) -> None:
    """Recursively delete the files at `existing_entry` that have no counterpart in `staged_entry`.

    `relative_path` is the path of `existing_entry` relative to the dataset root, and `staged_entry`
    is the journal entry at the same path, or None. A file is deleted only if `may_delete` returns
    True for its relative path. Unstaged directories that become empty are deleted too.
    """
    if not _is_directory(existing_entry):
        if staged_entry is None and may_delete(relative_path):
            os.unlink(existing_entry)
        return
    staged_entries = (
        _scan_directory(staged_entry.path) if staged_entry and _is_directory(staged_entry) else {}
    )
    for name, entry in _scan_directory(existing_entry.path).items():
        child_path = f"{relative_path}/{name}"
        _delete_unstaged_files(entry, staged_entries.get(name), child_path, may_delete)
    if staged_entry is None and not os.listdir(existing_entry):
        os.rmdir(existing_entry)


def _merge_directory(source_directory: str, destination_directory: str) -> None:
    """Move the tree at `source_directory` into `destination_directory`, replacing its files."""
    existing_entries = _scan_directory(destination_directory)
    # The manifest moves last, so that it never refers to a file that has not been moved yet.
    staged_entries = sorted(
        _scan_directory(source_directory).values(),
        key=lambda entry: entry.name == layout.MANIFEST_FILE,
    )
    for staged_entry in staged_entries:
        existing_entry = existing_entries.get(staged_entry.name)
        if existing_entry and _is_directory(existing_entry) and _is_directory(staged_entry):
            _merge_directory(staged_entry.path, existing_entry.path)
        elif existing_entry and existing_entry.inode() == staged_entry.inode():
            os.unlink(staged_entry)
        else:
            if existing_entry and (_is_directory(existing_entry) or _is_directory(staged_entry)):
                atomic_io.remove_path(Path(existing_entry.path))
            os.replace(staged_entry, os.path.join(destination_directory, staged_entry.name))
    os.rmdir(source_directory)


def _apply_journal(root: Path, mode: CommitMode) -> None:
    """Delete the unstaged files that `mode` selects, then move the journal's files into `root`."""
    journal_directory = _get_journal_path(root, mode)
    amend_journal_directory = _get_journal_path(root, "amend")
    if mode != "amend":
        is_dataset_file = _get_dataset_file_predicate(read_manifest(journal_directory))
        may_delete = is_dataset_file if mode == "update" else lambda relative_path: True
        staged_entries = _scan_directory(str(journal_directory))
        for name, entry in _scan_directory(str(root)).items():
            is_protected = name in USER_NOTE_FILE_NAMES or name.startswith(".")
            if name in _MANAGED_DIRECTORIES or (mode == "replace" and not is_protected):
                _delete_unstaged_files(entry, staged_entries.get(name), name, may_delete)
        _clear_invalid_journal(amend_journal_directory)
        journal_directory.rename(amend_journal_directory)
    _merge_directory(str(amend_journal_directory), str(root))
