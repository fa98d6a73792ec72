"""The output types of raw renders, datasets and a dataset's inputs, and how each is detected.

Each `OutputType.name` is stored in `.blenderobj/kind`, so it must not change.
"""

from pathlib import Path
from typing import Any

from ..storage import json_io
from ..storage.output_directory import OutputType
from . import layout
from .captions import read_content_captions
from .manifest import GENERATOR_NAME


def read_json_object(path: Path) -> dict[str, Any]:
    """Return the JSON object at `path`, or {} if the top-level value is not an object."""
    document = json_io.read_json(path)
    return document if isinstance(document, dict) else {}


def has_own_generator(path: Path) -> bool:
    """Return whether the JSON file at `path` names this package as its `generator`."""
    return read_json_object(path).get("generator") == GENERATOR_NAME


def _has_render_settings(directory: Path) -> bool:
    """Return whether the render manifest of any scene in `directory` has the key `settings`."""
    manifest_paths = directory.glob(f"*/{layout.RENDER_MANIFEST_FILE}")
    return any("settings" in read_json_object(path) for path in manifest_paths)


def _has_keys(path: Path, *keys: str) -> bool:
    """Return whether the JSON object at `path` has all `keys`."""
    return read_json_object(path).keys() >= set(keys)


RAW_OUTPUT = OutputType("raw renders", _has_render_settings)
IMPORTED_RAW_OUTPUT = OutputType(
    "imported raw renders", lambda root: has_own_generator(root / layout.RAW_IMPORT_FILE)
)
DATASET_OUTPUT = OutputType(
    "one of our datasets", lambda root: has_own_generator(root / layout.MANIFEST_FILE)
)

PAIR_REPORT_OUTPUT = OutputType("a pair report", lambda path: _has_keys(path, "settings", "scenes"))
SELECTION_OUTPUT = OutputType("ranked pairs", lambda path: _has_keys(path, "selected_by", "scenes"))
CAPTIONS_OUTPUT = OutputType("captions", lambda path: read_content_captions(path) is not None)
