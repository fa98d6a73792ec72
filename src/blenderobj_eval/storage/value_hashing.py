"""Compute the SHA-256 digest of in-memory values, for cache keys and identities."""

import hashlib
import json
from typing import Any

import numpy as np
import pydantic


def _convert_to_json_value(value: Any) -> Any:
    """Return the JSON data that represents a pydantic model or an array in a digest."""
    if isinstance(value, pydantic.BaseModel):
        return value.model_dump(mode="json")
    if isinstance(value, np.ndarray):
        return [value.dtype.str, value.shape, hashlib.sha256(value.tobytes()).hexdigest()]
    raise TypeError(f"can't compute the digest of a value of type {type(value).__name__}")


def compute_digest(*values: Any) -> str:
    """Return the SHA-256 of `values`, which are JSON data, pydantic models and arrays."""
    json_text = json.dumps(values, sort_keys=True, default=_convert_to_json_value)
    return hashlib.sha256(json_text.encode()).hexdigest()
