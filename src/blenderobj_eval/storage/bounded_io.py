"""Read regular files within size limits."""

import os
import stat
from pathlib import Path
from typing import BinaryIO

from ..errors import DataError

MAX_TEXT_BYTES = 1 << 20


def stat_regular_file(path: Path) -> os.stat_result:
    """Stat `path`, and raise a DataError unless it is a regular file.

    Reading a pipe or a device could block, or never reach EOF.
    """
    try:
        file_stat = os.stat(path)
    except FileNotFoundError:
        raise DataError(path, "no such file") from None
    except OSError as error:
        raise DataError(path, str(error.strerror)) from None
    if not stat.S_ISREG(file_stat.st_mode):
        raise DataError(path, "expected a regular file, found a directory or a special file")
    return file_stat


def open_regular_file(path: Path) -> BinaryIO:
    """Open `path` for binary reading, or raise a DataError unless it is a regular file."""
    stat_regular_file(path)
    return open(path, "rb")


def read_bytes(path: Path, max_bytes: int) -> bytes:
    """Read the file at `path`, or raise a DataError if it is larger than `max_bytes`."""
    size_bytes = stat_regular_file(path).st_size
    if size_bytes > max_bytes:
        raise DataError(
            path, f"file size {size_bytes >> 20} MiB is over the limit of {max_bytes >> 20} MiB"
        )
    with open(path, "rb") as file:
        return file.read()


def read_text(path: Path, max_bytes: int = MAX_TEXT_BYTES) -> str:
    """Read the UTF-8 file at `path`, without its byte order mark."""
    try:
        return read_bytes(path, max_bytes).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise DataError(path, f"byte {error.start} is not UTF-8; save the file as UTF-8") from None


def is_utf8(text: str) -> bool:
    """Return whether `text` can be encoded as UTF-8, which means that it has no lone surrogate.

    Lone surrogates come from file names in other encodings, and from unpaired JSON escapes.
    """
    return text == text.encode(errors="replace").decode()
