"""Read, write and append to `results.json`.

The file is valid JSON with one score per line and the header last. It can therefore be parsed
one score at a time, and an append rewrites only the header.
"""

import os
import zlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from ..dataset.schemas import Schema
from ..errors import DataError
from ..storage import atomic_io, bounded_io, hashing, json_io
from .migration import parse_header
from .schema import ResultsHeader, Score

RESULTS_FILE = "results.json"

_FILE_PREFIX = b'{"scores":[\n'
_SCORES_END_MARKER = b"],"
_MAX_REFORMATTED_FILE_BYTES = 256 << 20  # the size limit for a file that is parsed at once
_READ_CHUNK_BYTES = 1 << 20


class FileRecord(Schema):
    """The recorded state of a `results.json`, used to detect later changes by other programs."""

    stamp: str  # the file's stat signature
    crc32: int
    scores_end: int | None = None  # the header's byte offset; None for an imported file
    scores_crc32: int = 0  # the CRC-32 of the bytes before `scores_end`


def compute_file_record(path: Path) -> FileRecord:
    """Return the stat signature and the CRC-32 of the file at `path`."""
    with bounded_io.open_regular_file(path) as file:
        stat_signature = hashing.format_stat_signature(os.fstat(file.fileno()))
        crc32 = 0
        while chunk := file.read(_READ_CHUNK_BYTES):
            crc32 = zlib.crc32(chunk, crc32)
    return FileRecord(stamp=stat_signature, crc32=crc32)


def is_file_unchanged(path: Path, record: FileRecord) -> bool:
    """Return whether the file at `path` matches `record`.

    The CRC-32 is computed only if the stat signature differs, for example after a copy.
    """
    if hashing.format_stat_signature(bounded_io.stat_regular_file(path)) == record.stamp:
        return True
    return compute_file_record(path).crc32 == record.crc32


def parse_score(document: bytes, path: Path) -> Score:
    """Parse the JSON `document` of one score. `path` names the file in error messages."""
    with suppress(ValueError):  # the fast path; the fallback produces the user-facing message
        return Score.model_validate_json(document)
    return json_io.validate_model(json_io.decode_json(document, path), Score, path)


def parse_document(
    document: Any, path: object, add_score: Callable[[Score], None]
) -> ResultsHeader:
    """Validate a decoded `results.json`. Pass each score to `add_score`, and return the header."""
    if not (isinstance(document, dict) and isinstance(document.get("scores"), list)):
        raise DataError(
            path, 'expected a JSON object with a list "scores", in the format of `blenderobj score`'
        )
    header = parse_header({key: value for key, value in document.items() if key != "scores"}, path)
    for score in document["scores"]:
        add_score(json_io.validate_model(score, Score, path))
    return header


def read_json_file(path: Path, add_score: Callable[[Score], None]) -> ResultsHeader:
    """Pass each score in `path` to `add_score`, and return the header."""
    with bounded_io.open_regular_file(path) as file:
        if file.read(len(_FILE_PREFIX)) != _FILE_PREFIX:
            return parse_document(
                json_io.read_json(path, _MAX_REFORMATTED_FILE_BYTES), path, add_score
            )
        while not (line := file.readline(json_io.MAX_JSON_BYTES)).startswith(_SCORES_END_MARKER):
            if not line.endswith(b"\n"):
                raise DataError(
                    path, "is truncated; restore a backup, or delete the file and rescore the runs"
                )
            add_score(parse_score(line.removeprefix(b","), path))
        header_json = b"{" + line.removeprefix(_SCORES_END_MARKER) + file.read()
    return parse_header(json_io.decode_json(header_json, path), path)


def _write_scores_and_header(
    file: BinaryIO, crc32: int, documents: Iterable[bytes], header_json: bytes
) -> dict[str, int]:
    """Write the score `documents` and `header_json` at the current offset of `file`, and truncate it.

    `crc32` is the CRC-32 of the bytes before that offset. Return the `FileRecord` fields
    `scores_end`, `scores_crc32` and `crc32`.
    """
    for document in documents:
        line = document + b"\n" if file.tell() == len(_FILE_PREFIX) else b"," + document + b"\n"
        file.write(line)
        crc32 = zlib.crc32(line, crc32)
    record_fields = {"scores_end": file.tell(), "scores_crc32": crc32}
    tail = _SCORES_END_MARKER + header_json.removeprefix(b"{")
    file.write(tail)
    file.truncate()
    return record_fields | {"crc32": zlib.crc32(tail, crc32)}


def write_json_file(path: Path, documents: Iterable[bytes], header_json: bytes) -> FileRecord:
    """Atomically replace `path` with the JSON-encoded score `documents` and `header_json`."""
    atomic_io.remove_partial_files(path)
    with atomic_io.write_atomically(path) as temporary_path, open(temporary_path, "wb") as file:
        file.write(_FILE_PREFIX)
        record_fields = _write_scores_and_header(
            file, zlib.crc32(_FILE_PREFIX), documents, header_json
        )
    return FileRecord(stamp=hashing.format_stat_signature(path.stat()), **record_fields)


def append_to_json_file(
    path: Path, record: FileRecord, documents: Iterable[bytes], header_json: bytes
) -> FileRecord:
    """Append the score `documents` to `path` in place, and replace the header with `header_json`.

    `record` describes the file before the change. Return the record of the changed file. If the
    write fails, the previous content is restored.
    """
    assert record.scores_end is not None
    with open(path, "rb") as file:
        file.seek(record.scores_end)
        previous_tail = file.read()
    try:
        with open(path, "r+b") as file:
            file.seek(record.scores_end)
            record_fields = _write_scores_and_header(
                file, record.scores_crc32, documents, header_json
            )
    except BaseException:  # for example, the disk is full
        with open(path, "r+b") as file:
            file.seek(record.scores_end)
            file.write(previous_tail)
            file.truncate()
        raise
    return FileRecord(stamp=hashing.format_stat_signature(path.stat()), **record_fields)
