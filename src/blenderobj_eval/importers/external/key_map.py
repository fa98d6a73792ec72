"""Define the key map: the JSON path at which an external dataset stores each required value."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from ...dataset import layout
from ...errors import DataError
from ...formatting import format_list
from ...storage import json_io
from . import json_paths

UNRESOLVED_PATH = "?"

# The JSON path of a "required" key must exist in the external file. The path of a "nullable" key
# must exist unless the key map sets it to null. An "optional" key is read only if its path exists.
KeyRequirement = Literal["required", "nullable", "optional"]


@dataclass(frozen=True)
class KeySpec:
    """The file, the default JSON paths and the requirement level of one key of the key map."""

    file_name: str
    default_paths: tuple[str, ...]  # the paths to try in order if the key map has no entry
    requirement: KeyRequirement = "required"
    guess_pattern: str = "$^"  # the regex for a path's last segment in `_guess_json_path`


def _create_intrinsics_key_spec(key_name: str, guess_pattern: str) -> KeySpec:
    default_paths = f"frames[].{key_name}", f"frames[].intrinsics.{key_name}"
    return KeySpec(layout.TRANSFORMS_FILE, default_paths, guess_pattern=guess_pattern)


def _create_time_key_spec(
    key_name: str, requirement: KeyRequirement, guess_pattern: str = "$^"
) -> KeySpec:
    return KeySpec(
        layout.TEMPORAL_MAPPING_FILE, (key_name, f"frames[].{key_name}"), requirement, guess_pattern
    )


KEY_SPECS = {
    "case_id": KeySpec(
        layout.MANIFEST_FILE, ("cases[].case_id",), guess_pattern="case_?id|id|name|@"
    ),
    "pair_id": KeySpec(layout.MANIFEST_FILE, ("cases[].pair_id",), "nullable", "pair(_?id)?"),
    "source": KeySpec(
        layout.MANIFEST_FILE, ("cases[].source", "pairs[].source"), guess_pattern="(source|src).*"
    ),
    "target": KeySpec(
        layout.MANIFEST_FILE, ("cases[].target", "pairs[].target"), guess_pattern="(target|tgt).*"
    ),
    "pair_key": KeySpec(layout.MANIFEST_FILE, ("pairs[].pair_id",), "optional"),
    "subsets": KeySpec(
        layout.MANIFEST_FILE, ("cases[].metadata.subsets",), "nullable", "subsets|splits|tags"
    ),
    "caption_key": KeySpec(layout.MANIFEST_FILE, ("cases[].caption_key",), "optional"),
    "motion_sentences": KeySpec(layout.MANIFEST_FILE, ("captioning.motion_sentences",), "optional"),
    "pair_selection": KeySpec(layout.MANIFEST_FILE, ("protocol.pair_selection",), "optional"),
    "reconstruction_unit": KeySpec(
        layout.MANIFEST_FILE, ("camera.reconstruction_unit",), "optional"
    ),
    "c2w": KeySpec(
        layout.TRANSFORMS_FILE,
        ("frames[].c2w",),
        guess_pattern="c2w.*|transform_matrix|cam.*world|pose",
    ),
    "fx": _create_intrinsics_key_spec("fx", "fl?_?x|focal_?x"),
    "fy": _create_intrinsics_key_spec("fy", "fl?_?y|focal_?y"),
    "cx": _create_intrinsics_key_spec("cx", "c_?x"),
    "cy": _create_intrinsics_key_spec("cy", "c_?y"),
    "width": KeySpec(layout.TRANSFORMS_FILE, ("width", "w"), "optional"),
    "height": KeySpec(layout.TRANSFORMS_FILE, ("height", "h"), "optional"),
    "source_motion_frame": _create_time_key_spec(
        "source_motion_frame", "required", ".*(motion|scene)_frame.*"
    ),
    "grid_camera_index": _create_time_key_spec("grid_camera_index", "nullable", ".*cam.*"),
    "timestamps_seconds": _create_time_key_spec("timestamps_seconds", "optional"),
    "playback_timestamps_seconds": _create_time_key_spec("playback_timestamps_seconds", "optional"),
}
_K_SUBSCRIPT_BY_KEY = {"fx": "[0][0]", "fy": "[1][1]", "cx": "[0][2]", "cy": "[1][2]"}


def _list_key_names(file_name: str) -> list[str]:
    return [name for name, spec in KEY_SPECS.items() if spec.file_name == file_name]


def _guess_json_path(key_name: str, available_json_paths: list[str]) -> str:
    """Return the path in `available_json_paths` that most likely holds the value of `key_name`.

    The last segment of the path must match `key_name` or its `guess_pattern`. For fx, fy, cx and
    cy, an entry of an intrinsic matrix is the fallback. Return `UNRESOLVED_PATH` if no path
    matches.
    """

    def find_matching_paths(pattern: str) -> list[str]:
        return [
            path
            for path in available_json_paths
            if re.fullmatch(pattern, path.split(".")[-1], re.I)
        ]

    candidate_paths = find_matching_paths(key_name) + find_matching_paths(
        KEY_SPECS[key_name].guess_pattern
    )
    if key_name in _K_SUBSCRIPT_BY_KEY:
        candidate_paths += [
            path + _K_SUBSCRIPT_BY_KEY[key_name] for path in find_matching_paths("K|intrinsics?")
        ]
    return candidate_paths[0] if candidate_paths else UNRESOLVED_PATH


def _format_draft_key_map(draft_key_map: Mapping[str, str | None]) -> str:
    """Return instructions for completing `draft_key_map`, followed by the map as JSON."""
    unresolved_key_names = [name for name, path in draft_key_map.items() if path == UNRESOLVED_PATH]
    nullable_key_names = [
        name for name in unresolved_key_names if KEY_SPECS[name].requirement == "nullable"
    ]
    instruction = "Check these inferred paths"
    if unresolved_key_names:
        instruction += f" and replace each {UNRESOLVED_PATH}"
    if nullable_key_names:
        instruction += f" (null is allowed for {format_list(nullable_key_names)})"
    return (
        f"{instruction}. Then pass the map with --keys FILE:\n{json.dumps(draft_key_map, indent=2)}"
    )


@dataclass(frozen=True)
class KeyMap:
    """The `--keys` file. `overrides` maps a key name to the JSON path that replaces its defaults."""

    overrides: Mapping[str, str | None] = field(default_factory=dict)

    def resolve_key(self, key_name: str, document: Any) -> tuple[str | None, Any]:
        """Return the JSON path and the value of `key_name` in `document`.

        If `document` has no such value, the value is None. The path is then None if the key may be
        absent, and `UNRESOLVED_PATH` otherwise.
        """
        spec = KEY_SPECS[key_name]
        is_overridden = key_name in self.overrides
        json_path_candidates = (self.overrides[key_name],) if is_overridden else spec.default_paths
        for json_path in json_path_candidates:
            if json_path is None:
                return None, None
            try:
                return json_path, json_paths.resolve_path(document, json_path)
            except LookupError:
                continue
        if spec.requirement == "optional" and not is_overridden:
            return None, None
        return UNRESOLVED_PATH, None

    def extract_values(self, file_name: str, path: Path, document: Any) -> dict[str, Any]:
        """Return the values in `document` of the keys that `KEY_SPECS` assigns to `file_name`.

        The result is keyed by key name. `path` is the file that `document` was read from, and is
        used only in error messages.
        """
        json_path_and_value_by_key = {
            name: self.resolve_key(name, document) for name in _list_key_names(file_name)
        }
        if any(
            json_path == UNRESOLVED_PATH for json_path, _ in json_path_and_value_by_key.values()
        ):
            self.check_keys({file_name: (path, document)})
        return {
            name: value
            for name, (json_path, value) in json_path_and_value_by_key.items()
            if json_path is not None
        }

    def check_keys(self, path_and_document_by_file_name: Mapping[str, tuple[Path, Any]]) -> None:
        """Raise DataError if a key's JSON path does not resolve in `path_and_document_by_file_name`.

        `path_and_document_by_file_name` maps each file name to the path and parsed content of that
        file. The error message lists the available JSON paths and a draft key map.
        """
        message_lines = []
        draft_key_map = dict(self.overrides)
        for file_name, (path, document) in path_and_document_by_file_name.items():
            missing_key_names = [
                name
                for name in _list_key_names(file_name)
                if self.resolve_key(name, document)[0] == UNRESOLVED_PATH
            ]
            if not missing_key_names:
                continue
            available_json_paths = list(json_paths.iter_leaf_paths(document))
            draft_key_map |= {
                name: _guess_json_path(name, available_json_paths) for name in missing_key_names
            }
            key_descriptions = [
                f"{name} at {self.overrides[name]}" if name in self.overrides else name
                for name in missing_key_names
            ]
            message_lines.append(f"{path}: can't find {format_list(key_descriptions)}")
            message_lines.append(f"  found: {format_list(available_json_paths, max_items=80)}")
        if message_lines:
            raise DataError(None, "\n".join([*message_lines, _format_draft_key_map(draft_key_map)]))


def read_key_map(path: Path) -> KeyMap:
    """Read and validate the `--keys` file at `path`."""
    document = json_io.read_json(path)
    if not isinstance(document, dict):
        raise DataError(path, 'expected a JSON object such as {"c2w": "frames[].pose"}')
    overrides: dict[str, str | None] = {}
    for raw_key_name, json_path in document.items():
        key_name = raw_key_name.strip().lower()
        if key_name not in KEY_SPECS:
            raise DataError(
                path,
                f"unknown key {raw_key_name!r}; expected one of {format_list(KEY_SPECS, max_items=30)}",
            )
        if key_name in overrides:
            raise DataError(path, f"the key {key_name} occurs twice; remove the duplicate")
        is_valid_json_path = isinstance(json_path, str) and json_paths.is_valid_path(
            json_path.strip()
        )
        if json_path is None and KEY_SPECS[key_name].requirement != "required":
            overrides[key_name] = None
        elif is_valid_json_path and json_path != UNRESOLVED_PATH:
            overrides[key_name] = json_path.strip()
        else:
            example_path = KEY_SPECS[key_name].default_paths[0]
            raise DataError(
                path, f"{key_name} needs a path such as {example_path}, not {json.dumps(json_path)}"
            )
    return KeyMap(overrides)
