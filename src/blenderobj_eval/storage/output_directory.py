"""Check, mark and lock a command's output, so that it never overwrites unrelated files."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from ..errors import DataError
from . import atomic_io, bounded_io, directory_listing, locking

# This subdirectory of an output holds its type marker, locks, task cache and staged files.
WORK_DIRECTORY_NAME = ".blenderobj"
USER_NOTE_FILE_NAMES = ("README.md", "NOTES.md")

_MARKER_FILE_NAME = "kind"


@dataclass(frozen=True)
class OutputType:
    """A type of output directory or output file.

    Attributes:
        name: The type's noun phrase in messages. It is also the content of a directory's marker
            file, so changing it would reject every existing directory of this type.
        detect: Returns a true value if the content at a path is of this type, and otherwise returns
            a false value or raises a DataError. It is needed because the marker file is hidden,
            so copies of a directory often omit it.
        subdirectories: The subdirectories that the command writes into.
        allowed_user_files: The files that a directory may contain and still count as empty.
    """

    name: str
    detect: Callable[[Path], object]
    subdirectories: Sequence[str] = ()
    allowed_user_files: Sequence[str] = USER_NOTE_FILE_NAMES

    def matches(self, path: Path) -> bool:
        """Return whether the content of `path` is of this type."""
        with suppress(DataError, OSError):
            return bool(self.detect(path))
        return False


@dataclass(frozen=True)
class OutputDirectory:
    """An output directory that has been validated and has a marker file with its output type.

    Concurrent shards share the directory, and lock it before they modify shared files.
    """

    root: Path

    @property
    def work_directory(self) -> Path:
        return self.root / WORK_DIRECTORY_NAME

    def lock(self, name: str = "folder") -> AbstractContextManager[None]:
        """Return a context manager that holds the lock file `<name>.lock` in `work_directory`.

        The default `name` must not change, because earlier releases lock the same file.
        """
        return locking.acquire_file_lock(self.work_directory / f"{name}.lock")

    @contextmanager
    def create_staging_directory(self, name: str = "staging") -> Iterator[Path]:
        """Yield the empty subdirectory `name` of `work_directory`, and delete it on exit.

        It collects files that are committed together. The caller must hold a lock that prevents
        other processes from using the same `name`.
        """
        staging_directory = self.work_directory / name
        atomic_io.remove_path(staging_directory)
        staging_directory.mkdir()
        try:
            yield staging_directory
        finally:
            atomic_io.remove_path(staging_directory)


def check_no_symlinks(directory: Path, depth: int = 1) -> None:
    """Raise a DataError if `directory`, or a subdirectory up to `depth` levels down, is a symlink."""
    if directory.is_symlink():
        raise DataError(
            directory,
            "is a symlink, which could redirect writes outside the output; delete the symlink",
        )
    if depth and directory.is_dir():
        with os.scandir(directory) as entries:
            subdirectory_names = [entry.name for entry in entries if entry.is_dir()]
        for name in subdirectory_names:
            check_no_symlinks(directory / name, depth - 1)


def check_outside_inputs(
    output_path: Path, input_paths: Iterable[Path], output_noun: str = "directory"
) -> None:
    """Raise a DataError if `output_path` is inside one of `input_paths`.

    The message refers to the output as `output_noun`.
    """
    for input_path in input_paths:
        if output_path.resolve().is_relative_to(input_path.resolve()):
            raise DataError(
                output_path,
                f"the output is inside its own input, {input_path}; "
                f"choose a {output_noun} outside the input",
            )


def _detect_output_type_name(directory: Path, expected_type: OutputType) -> str:
    """Return the name of the output type in `directory`, or "other files" if it is unknown.

    If `directory` has no marker file, and is empty or matches `expected_type`, the result is the
    name of `expected_type`.
    """
    marker_path = directory / WORK_DIRECTORY_NAME / _MARKER_FILE_NAME
    if marker_path.exists():
        return bounded_io.read_text(marker_path)
    entries = directory_listing.list_entries(directory)
    is_empty = all(entry.name in expected_type.allowed_user_files for entry in entries)
    return expected_type.name if is_empty or expected_type.matches(directory) else "other files"


def check_output_directory(
    directory: Path, output_type: OutputType, inputs: Iterable[Path] = ()
) -> None:
    """Raise a DataError unless an output of `output_type` may be written to `directory`.

    `directory` must be absent, empty or already of `output_type`. It must be outside all `inputs`,
    and have no symlink where the command writes. This function modifies no file.
    """
    check_outside_inputs(directory, inputs)
    if not directory.exists():
        return
    if not directory.is_dir():
        raise DataError(directory, "is a file; choose a new or empty output directory")
    check_no_symlinks(directory / WORK_DIRECTORY_NAME, depth=2)
    detected_type_name = _detect_output_type_name(directory, output_type)
    if detected_type_name != output_type.name:
        raise DataError(
            directory,
            f"contains {detected_type_name}, not {output_type.name}, so it will not be overwritten; "
            "choose a new or empty output directory",
        )
    for name in output_type.subdirectories:
        check_no_symlinks(directory / name)


def prepare_output_directory(
    directory: Path, output_type: OutputType, inputs: Iterable[Path] = ()
) -> OutputDirectory:
    """Create `directory` if necessary, and mark it as an output of `output_type`.

    Raises:
        DataError: `directory` has other content, is inside one of `inputs`, or has a symlink
            where the command writes.
    """
    check_output_directory(directory, output_type, inputs)
    output_directory = OutputDirectory(directory.resolve())
    marker_path = output_directory.work_directory / _MARKER_FILE_NAME
    with output_directory.lock(_MARKER_FILE_NAME):
        if marker_path.exists():  # a concurrent command may have written it since the check
            check_output_directory(directory, output_type)
        else:
            atomic_io.write_bytes(marker_path, output_type.name.encode())
    return output_directory


@contextmanager
def lock_output_file(path: Path, output_type: OutputType) -> Iterator[None]:
    """Lock the output file `path`, which must be absent, empty or already of `output_type`."""
    if path.is_dir():
        raise DataError(
            path, "is a directory, so it will not be overwritten; choose another file name"
        )
    if path.exists() and path.stat().st_size and not output_type.matches(path):
        raise DataError(
            path,
            f"does not contain {output_type.name}, so it will not be overwritten; "
            "choose another file name",
        )
    with locking.acquire_file_lock(path.with_name(f".{path.name}.lock")):
        atomic_io.remove_partial_files(path)
        yield
