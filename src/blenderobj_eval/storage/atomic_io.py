"""Write, link and delete files, so that no reader sees a partially written file."""

import glob
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ..errors import DataError
from . import bounded_io


def remove_path(path: Path) -> None:
    """Delete the file, symlink or directory tree at `path`, if it exists."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path for a new file or directory, and rename it to `path` on success.

    An existing file is never opened for writing, so its hard links keep their content.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        yield temporary_path
        os.replace(temporary_path, path)
    except OSError as error:
        if (error.errno and error.filename is None) or str(error.filename) == str(temporary_path):
            error.filename = str(path)
        raise
    finally:
        remove_path(temporary_path)


def remove_partial_files(path: Path) -> None:
    """Delete the temporary files left by processes that were killed while writing `path`.

    The caller must hold the lock that protects `path`.
    """
    for partial_path in path.parent.glob(f".{glob.escape(path.name)}.*.partial"):
        remove_path(partial_path)


def write_bytes(path: Path, data: bytes) -> None:
    """Atomically replace the content of `path` with `data`."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(data)


def write_bytes_if_changed(path: Path, data: bytes) -> None:
    """Atomically write `data` to the small file `path`, unless the file already contains `data`.

    The caller must hold the lock that protects `path`.
    """
    with suppress(DataError):
        if bounded_io.read_bytes(path, len(data)) == data:
            return
    remove_partial_files(path)
    write_bytes(path, data)


def link_or_copy_file(source_path: Path, destination_path: Path) -> None:
    """Create `destination_path` as a hard link to `source_path`, or as a copy if linking fails."""
    with write_atomically(destination_path) as temporary_path:
        try:
            os.link(source_path.resolve(), temporary_path)
        except OSError:
            shutil.copy2(source_path, temporary_path)
