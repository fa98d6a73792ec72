"""Read JSON within size and depth limits, validate it against a schema, and write it."""

import json
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pydantic

from ..errors import DataError, FormatError
from ..formatting import format_list
from . import atomic_io, bounded_io

MAX_JSON_BYTES = 32 << 20
MAX_JSON_DEPTH = 100
_SURROGATE_ESCAPE_PATTERN = re.compile(r"\\u[dD][89a-fA-F]")
_NON_STRUCTURAL_BYTES = bytes(set(range(256)) - set(b'[]{}"'))
_MAX_REPORTED_SCHEMA_ERRORS = 3


def _compute_nesting_depth(data: bytes) -> int:
    """Return the maximum depth of brackets outside strings in the JSON `data`, without parsing."""
    if b"\\" in data:
        data = re.sub(rb"\\.", b"", data)
    tokens = np.frombuffer(data.translate(None, _NON_STRUCTURAL_BYTES), np.uint8)
    is_quote = tokens == ord('"')
    brackets = tokens[~(np.logical_xor.accumulate(is_quote) | is_quote)]
    depth_changes = (brackets & 2).astype(np.int8) - 1  # bit 1 is set in [ and {, clear in ] and }
    return int(np.cumsum(depth_changes, dtype=np.int32).max(initial=0))


def _build_json_object(key_value_pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Return `key_value_pairs` as a dict, or raise a ValueError if a key occurs more than once."""
    json_object = dict(key_value_pairs)
    if len(json_object) < len(key_value_pairs):
        duplicate_key = Counter(key for key, _ in key_value_pairs).most_common(1)[0][0]
        raise ValueError(f"duplicate key {duplicate_key!r}; keep one entry")
    return json_object


def read_json(path: Path, max_bytes: int = MAX_JSON_BYTES) -> Any:
    return decode_json(bounded_io.read_bytes(path, max_bytes), path)


def _check_no_unpaired_surrogates(text: str, document: Any) -> None:
    """Raise a ValueError if `document`, which was parsed from `text`, can't be encoded as UTF-8."""
    if not _SURROGATE_ESCAPE_PATTERN.search(text):
        return
    try:
        json.dumps(document, ensure_ascii=False).encode()
    except UnicodeEncodeError as error:
        escape = f"\\u{ord(error.object[error.start]):04x}"
        raise ValueError(
            f"the escape {escape} is an unpaired surrogate, which UTF-8 can't encode; remove the escape"
        ) from None


def decode_json(data: bytes, path: Path | None) -> Any:
    """Parse `data`, rejecting duplicate keys and deep nesting. `path` names the file in errors."""
    if _compute_nesting_depth(data) > MAX_JSON_DEPTH:
        raise DataError(path, f"JSON is nested deeper than the limit of {MAX_JSON_DEPTH} levels")
    try:
        text = data.decode(json.detect_encoding(data))  # json.loads would accept surrogates
        document = json.loads(text, object_pairs_hook=_build_json_object)
        _check_no_unpaired_surrogates(text, document)
        return document
    except json.JSONDecodeError as error:
        excerpt = error.doc[error.pos : error.pos + 12]
        raise DataError(
            path,
            f"not valid JSON at line {error.lineno}, column {error.colno}: {error.msg}, "
            f"found {repr(excerpt) if excerpt else 'the end of the file'}. "
            "JSON needs straight double quotes, and allows no comments or trailing commas",
        ) from None
    except UnicodeDecodeError as error:
        raise DataError(path, f"byte {error.start} is not UTF-8; save the file as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise DataError(path, f"{error}") from None


def _format_schema_error(error_details: Mapping[str, Any]) -> str:
    """Format `error_details`, one item of `pydantic.ValidationError.errors()`, as a message."""
    key_path = ".".join(map(str, error_details["loc"])) or "top level"
    if error_details["type"] == "missing" and isinstance(error_details["input"], dict):
        return f"key {key_path} is missing (found: {format_list(error_details['input'], max_items=30)})"
    if error_details["type"] == "model_type":
        return f"{key_path}: expected a JSON object {{…}}"
    return f"{key_path}: {error_details['msg'].removeprefix('Value error, ')}"


def validate_model[Model: pydantic.BaseModel](
    value: Any, model_class: type[Model], source: object
) -> Model:
    """Convert the JSON `value` to `model_class`, or raise a FormatError that names `source`."""
    try:
        return model_class.model_validate(value)
    except pydantic.ValidationError as error:
        reported_errors = error.errors(include_url=False)[:_MAX_REPORTED_SCHEMA_ERRORS]
        messages = [_format_schema_error(error_details) for error_details in reported_errors]
        if omitted_count := error.error_count() - len(reported_errors):
            messages.append(f"and {omitted_count} more")
        raise FormatError(source, "; ".join(messages)) from None


def read_model[Model: pydantic.BaseModel](
    path: Path, model_class: type[Model], max_bytes: int = MAX_JSON_BYTES
) -> Model:
    """Read the JSON file at `path` as an instance of the pydantic class `model_class`."""
    return validate_model(read_json(path, max_bytes), model_class, path)


def encode_json(value: Any, indent: int | None = None) -> bytes:
    """Serialize `value`, a pydantic model or JSON data, as UTF-8 JSON with a trailing newline.

    `indent` is the number of spaces per nesting level, or None for a single line.
    """
    if isinstance(value, pydantic.BaseModel):
        return value.model_dump_json(indent=indent).encode() + b"\n"
    return json.dumps(value, indent=indent).encode() + b"\n"


def write_json(path: Path, value: Any, indent: int | None = None) -> None:
    atomic_io.write_bytes(path, encode_json(value, indent))
