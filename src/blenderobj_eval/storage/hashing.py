"""Compute SHA-256 hashes. A file's hash is cached until its stat signature changes."""

import hashlib
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from . import atomic_io, bounded_io, user_cache

_MIN_CACHED_FILE_BYTES = 1 << 18  # a smaller file is hashed as fast as it is looked up
# The maximum ctime resolutions of file systems with whole-second and with subsecond timestamps.
_COARSE_CTIME_RESOLUTION_S = 2
_FINE_CTIME_RESOLUTION_S = 0.05


def format_stat_signature(file_stat: os.stat_result) -> str:
    """Return the inode, size, mtime and ctime in `file_stat`, as a key that any write changes.

    Every write updates the ctime, which, unlike the mtime, `os.utime` can't restore.
    """
    return f"{file_stat.st_ino} {file_stat.st_size} {file_stat.st_mtime_ns} {file_stat.st_ctime_ns}"


def _has_stable_ctime(file_stat: os.stat_result) -> bool:
    """Return whether the ctime in `file_stat` is old enough that any further write changes it.

    That requires its age to exceed the timestamp resolution of the file system.
    """
    has_whole_seconds = file_stat.st_ctime_ns % 10**9 == 0
    resolution_s = _COARSE_CTIME_RESOLUTION_S if has_whole_seconds else _FINE_CTIME_RESOLUTION_S
    return abs(time.time() - file_stat.st_ctime) > resolution_s


def get_stable_stat_signature(file_stat: os.stat_result) -> str | None:
    """Return `format_stat_signature(file_stat)` for use as a cache key.

    The result is None if the file changed so recently that another write might not change its
    ctime.
    """
    return format_stat_signature(file_stat) if _has_stable_ctime(file_stat) else None


def hash_open_file(file: BinaryIO, bypass_cache: bool = False) -> str:
    """Return the SHA-256 of the open `file`. Its offset must be 0, and is reset to 0 afterwards.

    The hash cache is on disk, so that processes such as data loader workers share it. If
    `bypass_cache` is True, the cache is updated but not read.
    """
    file_stat = os.fstat(file.fileno())
    cache_path = None
    if file_stat.st_size >= _MIN_CACHED_FILE_BYTES and _has_stable_ctime(file_stat):
        file_id = f"{file_stat.st_dev}-{file_stat.st_ino}"
        cache_path = user_cache.get_cache_directory() / "sha256" / file_id
    if cache_path and not bypass_cache:
        with suppress(OSError, ValueError):
            cached_signature, cached_sha256 = cache_path.read_text().split("\n")
            if cached_signature == format_stat_signature(file_stat) and len(cached_sha256) == 64:
                return cached_sha256
    sha256 = hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]
    file.seek(0)
    if cache_path:
        with suppress(OSError):  # a failed cache write only causes rehashing
            atomic_io.write_bytes(
                cache_path, f"{format_stat_signature(file_stat)}\n{sha256}".encode()
            )
    return sha256


def hash_file(path: Path, bypass_cache: bool = False) -> str:
    """Return the SHA-256 of the file at `path`.

    With `bypass_cache`, the file is always read, which also detects silent corruption on disk.
    """
    with bounded_io.open_regular_file(path) as file:
        return hash_open_file(file, bypass_cache)
