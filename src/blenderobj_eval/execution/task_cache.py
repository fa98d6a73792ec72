"""Record finished tasks in a content-addressed cache, so that every command can resume."""

import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import DataError
from ..storage import atomic_io, hashing, json_io, locking, value_hashing
from ..version import TASK_CACHE_VERSION


def _is_output_unchanged(path: Path, stat_signature: str, sha256: str) -> bool:
    """Return whether `path` has the recorded `stat_signature`, or else the recorded `sha256`.

    The hash is checked too because copying a file changes its stat signature, but not its content.
    """
    has_same_signature = hashing.format_stat_signature(os.stat(path)) == stat_signature
    return has_same_signature or hashing.hash_file(path) == sha256


@dataclass(frozen=True)
class TaskCacheEntry:
    """The record of one finished task: its result, and the hashes of its output files.

    The cache key is `digest`, which covers all dependencies of the task. So a task with other
    inputs, settings or code can neither reuse nor overwrite the entry.
    """

    cache_directory: Path  # the work directory of an output, or the user's cache directory
    digest: str
    outputs: tuple[Path, ...]  # the entry is valid only while these files are unchanged

    @classmethod
    def from_inputs(
        cls, cache_directory: Path, *inputs: Any, outputs: Iterable[Path] = ()
    ) -> "TaskCacheEntry":
        """Return the entry for a task that depends on `inputs` and writes `outputs`."""
        input_digest = value_hashing.compute_digest(TASK_CACHE_VERSION, *inputs)
        return cls(cache_directory, input_digest, tuple(outputs))

    @property
    def _path(self) -> Path:
        return self.cache_directory / f"receipts/{self.digest}.json"

    def load_record(self) -> dict[str, Any] | None:
        """Return `{"result": …}` if the entry is stored and still valid, else None."""
        with suppress(DataError, OSError, KeyError, TypeError, ValueError):
            record = json_io.read_json(self._path)
            for path, (stat_signature, sha256) in zip(self.outputs, record["outputs"], strict=True):
                if not _is_output_unchanged(path, stat_signature, sha256):
                    return None
            return {"result": record["result"]}
        return None

    def store_result(self, result: Any) -> None:
        """Store `result`, which must be JSON data, with the current state of the output files."""
        output_states = [
            (hashing.format_stat_signature(os.stat(path)), hashing.hash_file(path))
            for path in self.outputs
        ]
        json_io.write_json(self._path, {"outputs": output_states, "result": result})

    def get_or_compute(self, compute_result: Callable[[], Any]) -> Any:
        """Return the cached result, or else call `compute_result` and cache its result.

        A file lock prevents two commands from running the task concurrently.
        """
        # Tasks with other inputs may write the same outputs, so the lock key is the first output.
        lock_key = [os.path.relpath(path, self.cache_directory) for path in self.outputs[:1]]
        lock_path = (
            self.cache_directory / "locks" / value_hashing.compute_digest(lock_key or self.digest)
        )
        with locking.acquire_file_lock(lock_path):
            if cached_record := self.load_record():
                return cached_record["result"]
            # `remove_partial_files` lists directories that may be large, so call it only if the
            # marker file shows that an earlier attempt failed.
            unfinished_marker_path = lock_path.with_suffix(".unfinished")
            if unfinished_marker_path.exists():
                for path in (self._path, *self.outputs):
                    atomic_io.remove_partial_files(path)
            unfinished_marker_path.unlink(missing_ok=True)
            unfinished_marker_path.touch()
            result = compute_result()
            self.store_result(result)
            unfinished_marker_path.unlink()
            return result
