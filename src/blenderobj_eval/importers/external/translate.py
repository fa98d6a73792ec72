"""Translate an external dataset's JSON files into this project's schemas."""

import re
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from ...dataset import layout
from ...dataset.camera_json import INTRINSICS_NAME, CameraDocument, FileCameras
from ...dataset.manifest import is_plain_name
from ...dataset.patterns import FORWARD_PATTERN, get_pattern_family
from ...dataset.schemas import Schema, TemporalMapping
from ...errors import DataError
from ...formatting import format_list
from ...geometry import camera_arrays
from ...storage import json_io
from ...storage.video import VideoInfo
from ..camera_options import CameraOptions
from . import json_paths
from .key_map import KeyMap

# The sign of the last scene frame minus the first, by pattern family.
_TIME_DIRECTION_BY_FAMILY = {FORWARD_PATTERN: 1, "slowmo": 1, "backward": -1, "bullettime": 0}
_VERB_BY_TIME_DIRECTION = {1: "increase", -1: "decrease", 0: "be unchanged"}


class ExternalCase(Schema):
    case_id: str
    pair_id: str | None = None
    source: str
    target: str
    subsets: list[str] | None = None
    caption_key: str | None = None
    record: dict[str, Any] = {}  # the case's complete entry in the external manifest


@dataclass(frozen=True)
class ExternalManifest:
    cases: list[ExternalCase]
    motion_sentences: dict[str, str]
    length_unit: str
    pair_selection: str | None  # a path relative to the external dataset's root


def _parse_clip_directory(value: Any, role: str, manifest_path: Path) -> str:
    """Return the relative clip directory `<role>/<name>` that `value` refers to.

    `value` is the name of a clip directory, its path, or the path of a file in it. `role` is the
    parent directory of the source or target clips. `manifest_path` is used only in the error
    message.
    """
    path_parts = [part for part in str(value).replace("\\", "/").split("/") if part]
    names_after_role = [name for parent, name in pairwise(path_parts) if parent == role]
    candidate_names = names_after_role[-1:] or path_parts
    if (
        not isinstance(value, str)
        or len(candidate_names) != 1
        or not is_plain_name(candidate_names[0])
    ):
        raise DataError(
            manifest_path, f"{value!r:.100} is not a directory in {role}/; map {role} with --keys"
        )
    return f"{role}/{candidate_names[0]}"


def _get_enclosing_list_path(key_map: KeyMap, key_name: str, document: Any) -> str:
    """Return the JSON path of the list in `document` that contains the values of `key_name`."""
    return str(key_map.resolve_key(key_name, document)[0]).partition("[]")[0]


def _read_case_entries(key_map: KeyMap, document: Any) -> dict[int, dict[str, Any]]:
    """Return the JSON object of each case in the manifest `document`, by case index."""
    prefix, wildcard, _ = str(key_map.resolve_key("case_id", document)[0]).partition("[]")
    entries = json_paths.resolve_path(document, prefix + wildcard) if wildcard else []
    return {index: entry for index, entry in enumerate(entries) if isinstance(entry, dict)}


def _join_pair_column(
    manifest_path: Path,
    key_name: str,
    pair_values: list[Any],
    pair_keys: Any,
    case_pair_ids: list[Any] | None,
) -> list[Any]:
    """Convert `pair_values`, which has one value per pair, to a list with one value per case.

    `pair_keys` has the id of each pair, and `case_pair_ids` has the pair id of each case.
    `key_name` is the name of the column; it and `manifest_path` are used only in error messages.
    """
    if not (case_pair_ids and isinstance(pair_keys, list) and len(pair_keys) == len(pair_values)):
        raise DataError(
            manifest_path,
            f"{key_name} is not in the list of cases, so the --keys file needs pair_id "
            "(a case's pair) and pair_key (the same id in the list of pairs)",
        )
    value_by_pair = dict(zip(map(str, pair_keys), pair_values, strict=True))
    if len(value_by_pair) < len(pair_keys):
        raise DataError(
            manifest_path,
            f"has {len(pair_keys)} pairs, but only {len(value_by_pair)} distinct ids; "
            "make each pair_key unique",
        )
    if unknown_pair_ids := [
        pair_id for pair_id in case_pair_ids if str(pair_id) not in value_by_pair
    ]:
        raise DataError(
            manifest_path,
            f"the cases refer to undefined pairs: {format_list(unknown_pair_ids)}; "
            "check the entries pair_id and pair_key in the --keys file",
        )
    return [value_by_pair[str(pair_id)] for pair_id in case_pair_ids]


def _parse_motion_sentences(value: Any) -> dict[str, str]:
    """Return the string entries of `value`, by pattern, or {} if `value` is not a JSON object."""
    if not isinstance(value, dict):
        return {}
    return {pattern: sentence for pattern, sentence in value.items() if isinstance(sentence, str)}


def _normalize_length_unit(value: Any) -> str:
    """Return "meters" if `value` is empty or a spelling of meters, else `value` as a string."""
    unit = str(value or "m").strip()
    return "meters" if re.fullmatch("(?i)m|met(er|re)s?", unit) else unit


def translate_manifest(path: Path, document: Any, key_map: KeyMap) -> ExternalManifest:
    """Return the cases and metadata of the manifest `document` at `path`, read with `key_map`."""
    values_by_key = key_map.extract_values(layout.MANIFEST_FILE, path, document)
    column_by_key = {
        key_name: values_by_key[key_name]
        for key_name in ExternalCase.model_fields
        if key_name in values_by_key
    }
    for key_name, column in column_by_key.items():
        if not isinstance(column, list):
            raise DataError(
                path,
                f"{key_name} must give a value for each case, not {column!r:.100}; "
                "add [] to its JSON path in the --keys file",
            )
        if not column:
            raise DataError(
                path,
                f"{key_name} must give a value for each case, but its JSON path selects an empty list",
            )
    case_list_path = _get_enclosing_list_path(key_map, "case_id", document)
    for key_name in list(column_by_key):
        # A key whose JSON path is outside the list of cases is assumed to have one value per pair.
        if _get_enclosing_list_path(key_map, key_name, document) != case_list_path:
            column_by_key[key_name] = _join_pair_column(
                path,
                key_name,
                column_by_key[key_name],
                values_by_key.get("pair_key"),
                column_by_key.get("pair_id"),
            )
    cases = []
    case_entry_by_index = _read_case_entries(key_map, document)
    for case_index, row in enumerate(zip(*column_by_key.values(), strict=False)):
        fields = dict(zip(column_by_key, row, strict=True))
        for key_name in ("case_id", "pair_id"):
            if isinstance(fields.get(key_name), int):
                fields[key_name] = str(fields[key_name])
        for role in (layout.SOURCE_DIRECTORY, layout.TARGET_DIRECTORY):
            fields[role] = _parse_clip_directory(fields[role], role, path)
        fields["record"] = case_entry_by_index.get(case_index, {})
        cases.append(json_io.validate_model(fields, ExternalCase, f"{path}, case {case_index}"))
    selection_path = values_by_key.get("pair_selection")
    return ExternalManifest(
        cases,
        _parse_motion_sentences(values_by_key.get("motion_sentences")),
        _normalize_length_unit(values_by_key.get("reconstruction_unit")),
        selection_path if isinstance(selection_path, str) else None,
    )


def translate_cameras(
    path: Path, key_map: KeyMap, video_info: VideoInfo, options: CameraOptions
) -> FileCameras:
    """Return the cameras in the file `path`, whose JSON paths are given by `key_map`.

    There is one camera for each frame of the video that `video_info` describes, and the intrinsics
    are for its size.
    """
    size = video_info.width, video_info.height
    document = CameraDocument.from_file(path, size)
    values_by_key = key_map.extract_values(layout.TRANSFORMS_FILE, path, document.content)
    cameras = document.parse_cameras(
        values_by_key, options.pose_convention, key_map.overrides.get("c2w")
    )
    if len(cameras.T_world_camera) != video_info.frames:
        raise DataError(
            path,
            f"has {len(cameras.T_world_camera)} cameras, but {layout.VIDEO_FILE} has "
            f"{video_info.frames} frames; provide one camera for each frame",
        )
    K = camera_arrays.resize_intrinsics(path, INTRINSICS_NAME, cameras.K, cameras.size, size)
    if not options.no_camera_check:
        missing_size_keys = None if cameras.is_size_declared else "the keys width and height"
        camera_arrays.check_intrinsics_fit_size(path, INTRINSICS_NAME, K, size, missing_size_keys)
    return replace(cameras, K=K, size=size)


def _infer_time_stride(scene_frames: list[int]) -> float | None:
    """Return the increase of `scene_frames` per video frame, or None if it is not constant.

    Increments that alternate between 0 and 1 count as the constant stride 0.5.
    """
    frame_deltas = np.diff(scene_frames)
    if len(set(frame_deltas)) == 1:
        return float(frame_deltas[0])
    is_half_speed = set(frame_deltas[1:] + frame_deltas[:-1]) == {1} and set(frame_deltas) == {0, 1}
    return 0.5 if is_half_speed else None


def translate_temporal_mapping(
    path: Path, key_map: KeyMap, fps: float, pattern: str
) -> TemporalMapping:
    """Return the temporal mapping in the file `path`, whose JSON paths are given by `key_map`.

    The scene frames must run in the time direction of `pattern`. Recorded timestamps are preserved
    for validation, and missing timestamps are computed from `fps`.
    """
    values_by_key = key_map.extract_values(
        layout.TEMPORAL_MAPPING_FILE, path, json_io.read_json(path)
    )
    default_fields = TemporalMapping.from_scene_frames([], fps, None).model_dump()
    scene_frames = json_io.validate_model(
        default_fields | values_by_key, TemporalMapping, path
    ).source_motion_frame
    expected_time_direction = _TIME_DIRECTION_BY_FAMILY.get(get_pattern_family(pattern))
    if expected_time_direction is not None and scene_frames:
        first_scene_frame, last_scene_frame = scene_frames[0], scene_frames[-1]
        if np.sign(last_scene_frame - first_scene_frame) != expected_time_direction:
            raise DataError(
                path,
                f"a {pattern} clip can't run from scene frame {first_scene_frame} to {last_scene_frame}; "
                "check source_motion_frame in the --keys file. The scene frame must "
                f"{_VERB_BY_TIME_DIRECTION[expected_time_direction]} from the first frame to the last",
            )
    derived_fields = TemporalMapping.from_scene_frames(
        scene_frames, fps, _infer_time_stride(scene_frames)
    ).model_dump()
    return json_io.validate_model(derived_fields | values_by_key, TemporalMapping, path)
