"""Resolve and list paths into JSON documents, such as `frames[].K[0][0]`.

`[]` selects every item of a list, or every value of an object in the natural order of its keys.
After `[]`, `@` is the item's key.
"""

import re
from collections.abc import Iterator
from typing import Any

from ...storage import directory_listing

_SEGMENT_PATTERN = re.compile(r"\[(\d{0,9})\]|\.?([^.\[\]]+)")
_MAX_RECORD_KEY_COUNT = 40  # an object with more keys is a collection, not a record


def is_valid_path(text: str) -> bool:
    """Return whether `text` is a non-empty JSON path with at most one `[]`."""
    return bool(text) and not _SEGMENT_PATTERN.sub("", text) and text.count("[]") <= 1


def _resolve_segments(value: Any, path: str, item_key: object = None) -> Any:
    """Return the element of `value` at `path`, a JSON path without `[]`.

    The segment `@` resolves to `item_key`, the key or index of `value` in its collection.
    """
    for index_text, key in _SEGMENT_PATTERN.findall(path):
        if key == "@" and item_key is not None:
            value = item_key
        elif key and isinstance(value, dict):
            value = value[key]
        elif index_text and isinstance(value, list):
            value = value[int(index_text)]
        else:
            raise LookupError(path)
    return value


def _list_items(collection: Any) -> list[tuple[object, Any]]:
    """Return the (index, item) pairs of a list, or the (key, value) pairs of a dict in natural order."""
    if isinstance(collection, dict):
        return [
            (key, collection[key])
            for key in sorted(collection, key=directory_listing.get_natural_sort_key)
        ]
    if isinstance(collection, list):
        return list(enumerate(collection))
    raise LookupError(f"expected a list or an object, not {type(collection).__name__}")


def resolve_path(document: Any, path: str) -> Any:
    """Return the value at `path` in `document`, as a list if `path` has `[]`.

    Raises:
        LookupError: `document` has no value at `path`.
    """
    prefix, wildcard, suffix = path.partition("[]")
    value = _resolve_segments(document, prefix)
    if not wildcard:
        return value
    return [_resolve_segments(item, suffix, key) for key, item in _list_items(value)]


def _is_collection(value: Any) -> bool:
    """Return whether `value` is a list of objects, or an object that is used as a list."""
    if isinstance(value, list):
        return bool(value) and isinstance(value[0], dict)
    if not isinstance(value, dict):
        return False
    item_schemas = {tuple(item) if isinstance(item, dict) else None for item in value.values()}
    has_numbered_keys = all(re.search(r"\d", key) for key in value)
    is_uniform = len(value) > 1 and len(item_schemas) == 1
    return len(value) > _MAX_RECORD_KEY_COUNT or (is_uniform and has_numbered_keys)


def iter_leaf_paths(value: Any, prefix: str = "") -> Iterator[str]:
    """Yield the JSON path of each leaf of `value`, whose own path is `prefix`.

    Only the first item of a collection is inspected.
    """
    if _is_collection(value) and "[]" not in prefix:
        _, first_item = _list_items(value)[0]
        yield from iter_leaf_paths(first_item, f"{prefix}[]")
        if isinstance(value, dict):
            yield f"{prefix}[].@"
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from iter_leaf_paths(item, f"{prefix}.{key}".removeprefix("."))
    else:
        yield prefix
