"""Store the paths of a dataset and its runs without revealing the author's directories.

`results.json` has a path relative to the results directory if both are in one project, and
otherwise only the last component. A results directory may be sent for blind review with its hidden
files, so the absolute path of such an external directory is stored in the user's cache directory.
"""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from ..dataset.schemas import Schema
from ..errors import DataError
from ..storage import json_io, user_cache, value_hashing

MAX_PARENT_LEVELS = 2  # the maximum depth of the results directory below the project directory
# A directory such as / or /data is shared between projects, so it is never a project directory.
_MAX_SHARED_DIRECTORY_PART_COUNT = 2

_DATASET_CACHE_KEY = "dataset"
# Matches the directories of an absolute path at the start of a word or quotation, but not of a URL.
_PATH_DIRECTORIES_PATTERN = re.compile(r"(?<![^\s'\"(=])(?:/|[A-Za-z]:\\)(?:[^\s/\\]+[/\\])+")


class _ExternalPaths(Schema):
    """The cache file's content: the absolute path of each directory outside the project."""

    # Maps each cache key to a file URI, since JSON cannot encode a path that is not valid UTF-8.
    uris: dict[str, str]


def make_relative_path(path: Path, base_directory: Path) -> str:
    """Return `path` relative to `base_directory` if both are in one project, else `path.name`.

    They are in one project if they have a common ancestor at most `MAX_PARENT_LEVELS` above
    `base_directory`. A shared directory, such as / or /data, does not count as such an ancestor.
    """
    for ancestor_directory in (base_directory, *base_directory.parents[:MAX_PARENT_LEVELS]):
        is_shared_directory = (
            len(ancestor_directory.parts) <= _MAX_SHARED_DIRECTORY_PART_COUNT
            or ancestor_directory in Path.home().parents
        )
        if path.is_relative_to(ancestor_directory) and not is_shared_directory:
            return Path(os.path.relpath(path, base_directory)).as_posix()
    return path.name


def _make_run_cache_key(run_name: str) -> str:
    return f"runs/{run_name}"


class PathRedactor:
    """Converts between absolute paths and the paths that a results directory stores.

    The constructor reads the external paths from the user's cache. To redact or delete paths,
    create the instance while holding the lock of `results_directory`.
    """

    def __init__(self, results_directory: Path) -> None:
        self._results_directory = results_directory
        directory_digest = value_hashing.compute_digest(results_directory.resolve().as_uri())
        self._cache_path = (
            user_cache.get_cache_directory() / "external_paths" / f"{directory_digest}.json"
        )
        self._external_paths: dict[str, Path] = {}
        # If the cache file is unreadable, the user must pass the external paths to `report`.
        with suppress(DataError, OSError, ValueError):
            uri_by_cache_key = json_io.read_model(self._cache_path, _ExternalPaths).uris
            self._external_paths = {
                key: Path.from_uri(uri) for key, uri in uri_by_cache_key.items()
            }

    def redact_dataset_path(self, path: str) -> str:
        """Return the form of the dataset `path` to store in the results.

        If `path` is outside the project, it is also saved in the user's cache directory.
        """
        return self._redact_path(_DATASET_CACHE_KEY, Path(path))

    def redact_run_path(self, run_name: str, path: str) -> str:
        """Return the form of the prediction directory `path` to store for the run `run_name`.

        If `path` is outside the project, it is also saved in the user's cache directory.
        """
        return self._redact_path(_make_run_cache_key(run_name), Path(path))

    def restore_dataset_path(self, stored_path: str) -> Path:
        """Return the absolute path of the dataset that the results store as `stored_path`."""
        return self._restore_path(_DATASET_CACHE_KEY, stored_path)

    def restore_run_path(self, run_name: str, stored_path: str) -> Path:
        """Return the absolute form of `stored_path`, the prediction directory of the run `run_name`."""
        return self._restore_path(_make_run_cache_key(run_name), stored_path)

    def delete_run_paths(self, run_names: Iterable[str]) -> None:
        """Delete the external paths of `run_names` from the user's cache."""
        for run_name in run_names:
            self._set_external_path(_make_run_cache_key(run_name), None)

    def _make_absolute_path(self, stored_path: str) -> Path:
        return Path(os.path.normpath(self._results_directory / stored_path))

    def _redact_path(self, cache_key: str, path: Path) -> str:
        """Return the form of `path` to store in the results, and update the user's cache.

        If `path` is outside the project, its absolute path is written to the cache under
        `cache_key`. Otherwise that cache entry is deleted.
        """
        stored_path = make_relative_path(path, self._results_directory)
        is_external = self._make_absolute_path(stored_path) != path
        self._set_external_path(cache_key, path.absolute() if is_external else None)
        return stored_path

    def _restore_path(self, cache_key: str, stored_path: str) -> Path:
        """Return the cached path under `cache_key`, or else `stored_path` made absolute."""
        external_path = self._external_paths.get(cache_key)
        # The cache entry is stale if `results.json` was replaced, for example by a backup.
        if external_path and external_path.name == stored_path:
            return external_path
        return self._make_absolute_path(stored_path)

    def _set_external_path(self, cache_key: str, path: Path | None) -> None:
        """Cache `path` under `cache_key`, or delete that entry if `path` is None."""
        if self._external_paths.get(cache_key) == path:
            return
        if path:
            self._external_paths[cache_key] = path
        else:
            del self._external_paths[cache_key]
        uri_by_cache_key = {key: path.as_uri() for key, path in self._external_paths.items()}
        with suppress(OSError):  # a failed write must not abort the transaction of a score
            json_io.write_json(self._cache_path, _ExternalPaths(uris=uri_by_cache_key))


def redact_paths_in_text(text: str) -> str:
    """Return `text` with the directories of each absolute path replaced by an ellipsis."""
    return _PATH_DIRECTORIES_PATTERN.sub("…/", text)
