"""Read and serialize the `checksums.json` of a dataset's root or of a raw clip's directory."""

import re
from pathlib import Path

from ..errors import DataError
from ..storage import json_io
from . import layout

_RESTORE_HINT = (
    f"restore the file, or remove its entry from {layout.CHECKSUMS_FILE} to accept the change"
)
CHECKSUM_MISMATCH_MESSAGE = f"has changed since its checksum was recorded; {_RESTORE_HINT}"
MISSING_FILE_MESSAGE = f"has a checksum, but is missing; {_RESTORE_HINT}"


def read_checksums(directory: Path) -> dict[str, str]:
    """Return the SHA-256 hashes in the `checksums.json` of `directory`, keyed by relative path.

    The result is empty if the file does not exist.
    """
    path = directory / layout.CHECKSUMS_FILE
    checksums_by_path = json_io.read_json(path) if path.exists() else {}
    if not isinstance(checksums_by_path, dict) or not all(
        isinstance(value, str) for value in checksums_by_path.values()
    ):
        raise DataError(path, "must map each video's path to its SHA-256; restore the file")
    return checksums_by_path


def read_external_checksums(directory: Path) -> dict[str, str]:
    """Read the `checksums.json` in `directory`, skipping each value that is not a SHA-256 hash.

    Such values are not errors, because another program may have written the file.
    """
    path = directory / layout.CHECKSUMS_FILE
    document = json_io.read_json(path) if path.exists() else {}
    entries = document.items() if isinstance(document, dict) else ()
    return {
        file_name: value for file_name, value in entries if re.fullmatch("[0-9a-f]{64}", str(value))
    }


def get_clip_checksums(
    clip_directory: str, checksums_by_path: dict[str, str]
) -> tuple[tuple[str, str], ...]:
    """Return a (file name, SHA-256) pair for each video of `clip_directory` that has a checksum.

    `checksums_by_path` is the content of the dataset's `checksums.json`, which is keyed by relative path.
    """
    names_and_paths = (
        (file_name, layout.get_relative_path(clip_directory, file_name))
        for file_name in layout.VIDEO_FILES
    )
    return tuple(
        (file_name, checksums_by_path[path])
        for file_name, path in names_and_paths
        if path in checksums_by_path
    )


def serialize_checksums(checksums_by_path: dict[str, str]) -> bytes:
    """Encode `checksums_by_path` as the content of a `checksums.json`, with the entries sorted by path."""
    return json_io.encode_json(dict(sorted(checksums_by_path.items())), indent=1)
