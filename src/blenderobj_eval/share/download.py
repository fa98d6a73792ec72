"""Download members of a pack's archives.

No archive is parsed. The index gives each member's byte range, and a member is stored only if its
SHA-256 matches the index. An untrusted archive therefore controls no output path or content.
"""

import hashlib
import threading
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from ..errors import DataError
from ..execution import executor
from ..execution.executor import ExecutionConfig, ResourceRequirements, Task
from ..storage import atomic_io
from .pack_index import ArchiveMember, get_archive_path
from .sources import ByteStream, PackSource

_CHUNK_SIZE_BYTES = 1 << 20
# If the gap between two members is at most this size, it is read and discarded to save a request.
_MAX_COALESCED_GAP_BYTES = 1 << 18
_PROGRESS_LABEL = "Fetching (MB)"


@dataclass
class _CancellableStream:
    """A `ByteStream` that reads from `stream` until `cancel_event` is set."""

    stream: ByteStream
    cancel_event: threading.Event

    @property
    def is_ranged(self) -> bool:
        return self.stream.is_ranged

    def read(self, size: int, /) -> bytes:
        if self.cancel_event.is_set():
            raise DataError(None, "the download was cancelled")
        return self.stream.read(size)


def _count_progress_steps(member: ArchiveMember) -> int:
    """Return the size of `member` in megabytes, the unit of the progress bar."""
    return round(member.size / 1e6)


def iter_chunks(stream: ByteStream, byte_count: int) -> Iterator[bytes]:
    """Yield the next `byte_count` bytes of `stream` in chunks, or fewer bytes if it ends."""
    while byte_count > 0 and (chunk := stream.read(min(byte_count, _CHUNK_SIZE_BYTES))):
        byte_count -= len(chunk)
        yield chunk


def _skip_bytes(stream: ByteStream, byte_count: int) -> None:
    for _ in iter_chunks(stream, byte_count):
        pass


def _coalesce_byte_range(members: Iterable[ArchiveMember]) -> range:
    """Return the byte range of one request, which starts at the first of `members`.

    `members` must be sorted by offset. The range extends over consecutive members until a gap
    exceeds `_MAX_COALESCED_GAP_BYTES`, and is never empty.
    """
    first_member, *later_members = members
    end_offset = first_member.offset + first_member.size
    for member in later_members:
        if member.offset - end_offset > _MAX_COALESCED_GAP_BYTES:
            break
        end_offset = max(end_offset, member.offset + member.size)
    return range(first_member.offset, max(end_offset, first_member.offset + 1))


def _verify_and_save_member(
    stream: ByteStream, member: ArchiveMember, path: Path, archive_location: str
) -> None:
    """Write the next `member.size` bytes of `stream` to `path`.

    If the bytes don't match `member.sha256`, leave `path` unchanged, and raise a DataError that
    names `archive_location`.
    """
    hasher = hashlib.sha256()
    with atomic_io.write_atomically(path) as temporary_path, open(temporary_path, "wb") as file:
        for chunk in iter_chunks(stream, member.size):
            hasher.update(chunk)
            file.write(chunk)
        if hasher.hexdigest() != member.sha256:
            if file.tell() < member.size:
                cause = (
                    f"ends within {member.place}, after {file.tell():,} of {member.size:,} bytes"
                )
            else:
                cause = (
                    f"has a corrupt {member.place}, with the SHA-256 {hasher.hexdigest()} "
                    f"instead of {member.sha256}"
                )
            raise DataError(
                archive_location,
                f"{cause}; run the command again, or get an intact copy of the pack",
            )
    executor.advance_progress(_count_progress_steps(member))


def download_members(
    source: PackSource,
    archive_name: str,
    members: Iterable[ArchiveMember],
    output_directory: Path,
    cancel_event: threading.Event,
) -> None:
    """Download `members` of the archive `archive_name` from `source` to `output_directory`.

    The name of each downloaded file is its SHA-256. Setting `cancel_event` causes a DataError.
    """
    archive_path = get_archive_path(archive_name)
    pending_members = deque(sorted(members, key=lambda member: member.offset))
    while pending_members:
        byte_range = _coalesce_byte_range(pending_members)
        with source.open_file(archive_path, byte_range) as source_stream:
            stream = _CancellableStream(source_stream, cancel_event)
            stream_offset = byte_range.start
            while pending_members and stream_offset <= pending_members[0].offset:
                if stream.is_ranged and pending_members[0].offset >= byte_range.stop:
                    break
                member = pending_members.popleft()
                _skip_bytes(stream, member.offset - stream_offset)
                archive_location = source.format_location(archive_path)
                _verify_and_save_member(
                    stream, member, output_directory / member.sha256, archive_location
                )
                stream_offset = member.offset + member.size


def download_archives(
    source: PackSource,
    members_by_archive: Mapping[str, Sequence[ArchiveMember]],
    output_directory: Path,
    execution_config: ExecutionConfig,
) -> None:
    """Call `download_members` for each entry of `members_by_archive`, in parallel.

    After a KeyboardInterrupt, `run_tasks` waits for its running tasks, and a task may be sleeping
    for a server's Retry-After. So `run_tasks` runs in a daemon thread that is not joined.
    """
    cancel_event = threading.Event()
    tasks = [
        Task(
            name,
            partial(download_members, source, name, members, output_directory, cancel_event),
            step_count=sum(map(_count_progress_steps, members)),
        )
        for name, members in members_by_archive.items()
    ]
    if not tasks:
        return
    completion: Future[None] = Future()

    def run_downloads(config: ExecutionConfig) -> None:
        try:
            requirements = ResourceRequirements(use_threads=True)
            executor.run_tasks(_PROGRESS_LABEL, tasks, config, requirements).raise_on_error()
            completion.set_result(None)
        except BaseException as error:
            completion.set_exception(error)

    step_count = sum(task.step_count for task in tasks)
    # This thread owns the progress bar, so that an interrupt restores the terminal.
    with execution_config.progress(_PROGRESS_LABEL, step_count) as on_progress:
        config = replace(execution_config, progress=lambda *_: nullcontext(on_progress))
        try:
            threading.Thread(target=run_downloads, args=(config,), daemon=True).start()
            completion.result()
        finally:
            cancel_event.set()
