"""Find the keys of a user's camera file that change what its poses and intrinsics mean."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import DataError
from ..geometry.pose_convention import PoseConvention
from ..storage.directory_listing import get_natural_sort_key

# Each pattern matches a lowercase key, with an optional `source_` or `target_` prefix removed.
_DISTORTION_COEFFICIENT_KEY_PATTERN = re.compile(r"k[1-6]|p[12]|skew|ftheta_p\d")
_DISTORTION_KEY_PATTERN = re.compile(r"(?!.*undist).*distortion.*|dist|dist_?(coef|param).*")
_NON_PINHOLE_FLAG_KEY_PATTERN = re.compile(r"(is_)?(fisheye|latlong|equirectangular|orthographic)")
_PROJECTION_KEY_PATTERN = re.compile(
    r"(camera_|lens_|projection_|distortion_)?(model|type)|projection"
)
_NON_PINHOLE_PATTERN = re.compile(
    r"fisheye|equirect|equidistant|^pano(rama|ramic)?$|^ortho|^omnidirectional|vr180|f.?theta", re.I
)
_PINHOLE_MODEL_PATTERN = re.compile(r"pinhole|persp|opencv|radial", re.I)
_CONVENTION_KEY_PATTERN = re.compile(r".*(convention|coordinate_?(system|frame)|axes)")
_NON_METER_UNIT_PATTERN = re.compile(r"[cm]m|(centi|milli)met(er|re)s?|inch(es)?|feet|ft", re.I)
_INTRINSIC_MATRIX_KEYS = ("k", "intrinsic", "intrinsics", "intrinsic_matrix", "camera_matrix")
_LENGTH_UNIT_KEYS = ("unit", "units", "length_unit")
_WORLD_TO_CAMERA_PATTERN = re.compile(
    r"w2c|world[-_ ]?(to|2)[-_ ]?cam|extrinsic|view_?matrix", re.I
)
_MAX_NEGLIGIBLE_COEFFICIENT = 1e-4  # displaces a corner of a 90° image by about 0.1 px
_FILE_NAME_KEYS = ("file_path", "file_name", "filename", "image_path", "image_name", "img_name")
_FRAME_INDEX_KEYS = ("frame_index", "frame_idx", "frame_id", "frame_number", "index")


def _iter_entries(value: Any, prefix: str = "") -> Iterator[tuple[str, str, Any]]:
    """Yield the JSON path, the normalized key and the value of each entry of an object in `value`."""
    if isinstance(value, dict):
        for key, item in value.items():
            normalized_key = key.strip().lower().removeprefix("source_").removeprefix("target_")
            yield f"{prefix}{key}", normalized_key, item
            yield from _iter_entries(item, f"{prefix}{key}.")
    elif isinstance(value, list) and value and isinstance(value[0], dict):
        for index, item in enumerate(value):
            yield from _iter_entries(item, f"{prefix.removesuffix('.')}[{index}].")


def _is_nonzero(value: Any) -> bool:
    """Return whether `value`, a number or an array of numbers, has a non-negligible element."""
    try:
        return bool((np.abs(np.asarray(value, np.float64)) > _MAX_NEGLIGIBLE_COEFFICIENT).any())
    except (TypeError, ValueError, OverflowError):
        return False


def _has_skew(value: Any) -> bool:
    """Return whether `value` is an upper triangular 3×3 JSON matrix whose skew is not negligible."""
    match value:
        case [[float(fx) | int(fx), float(skew) | int(skew), _], [0, _, _], [0, 0, 1]]:
            return abs(skew) > _MAX_NEGLIGIBLE_COEFFICIENT * abs(fx)
    return False


def _is_non_pinhole_entry(key: str, value: Any) -> bool:
    if _NON_PINHOLE_FLAG_KEY_PATTERN.fullmatch(key):
        return _is_nonzero(value)
    if not isinstance(value, str) or not _PROJECTION_KEY_PATTERN.fullmatch(key):
        return False
    is_unknown_model = key == "camera_model" and not _PINHOLE_MODEL_PATTERN.search(value)
    return is_unknown_model or bool(_NON_PINHOLE_PATTERN.search(value))


def _describe_unsupported_entry(key: str, value: Any) -> str | None:
    """Return why the entry `key` with `value` can't be honored, with a fix, or None if it can."""
    if _is_non_pinhole_entry(key, value):
        return "only pinhole cameras are supported; reproject the frames to a pinhole camera"
    # A list named p1 is a point, not a coefficient.
    is_coefficient = _DISTORTION_COEFFICIENT_KEY_PATTERN.fullmatch(key) and not isinstance(
        value, list
    )
    # A number named dist is a distance.
    is_coefficient_list = _DISTORTION_KEY_PATTERN.fullmatch(key) and not (
        key == "dist" and np.isscalar(value)
    )
    if (is_coefficient or is_coefficient_list) and _is_nonzero(value):
        return "lens distortion is not supported; undistort the frames, and remove the key"
    if key in _INTRINSIC_MATRIX_KEYS and _has_skew(value):
        return "its entry [0][1], the skew, is not supported; rectify the frames, and set it to 0"
    if key == "transform_matrix_end" or (key == "rolling_shutter" and _is_nonzero(value)):
        return "a frame must have one pose; provide global-shutter frames, and remove the key"
    if key == "normal_mts_args":
        return "Mitsuba's camera axes are not supported; convert the poses, and remove the key"
    return None


def check_camera_keys(path: Path, document: Any) -> None:
    """Raise a DataError if `document` describes anything but pinhole cameras without distortion.

    `document` is the content of the JSON or .npz file `path`.
    """
    for json_path, key, value in _iter_entries(document):
        if isinstance(value, np.ndarray) and value.ndim == 0:
            value = value.item()
        cause = _describe_unsupported_entry(key, value)
        if json_path in _LENGTH_UNIT_KEYS and _NON_METER_UNIT_PATTERN.fullmatch(str(value)):
            cause = "poses must be in meters; scale the translations, and remove the key"
        if cause:
            value_text = " ".join(str(value).split())
            raise DataError(path, f"{json_path} is {value_text:.60}, but {cause}")


def find_suggested_convention(document: Any, pose_key: str = "") -> PoseConvention | None:
    """Return the pose convention that `document` or `pose_key`, the poses' JSON path, mentions.

    Return None if they mention neither world-to-camera matrices nor OpenGL's axes.
    """
    descriptions = [
        str(value).lower()
        for _, key, value in _iter_entries(document)
        if _CONVENTION_KEY_PATTERN.fullmatch(key)
    ]
    text = " ".join([*descriptions, pose_key.rpartition(".")[2]])
    has_blender_axes = "opencv" not in text and re.search("opengl|blender|nerf", text)
    if _WORLD_TO_CAMERA_PATTERN.search(text):
        return PoseConvention.W2C_BLENDER if has_blender_axes else PoseConvention.W2C_OPENCV
    return PoseConvention.C2W_BLENDER if has_blender_axes else None


def _compute_frame_sort_keys(path: Path, frames: list[dict[str, Any]]) -> list[Any] | None:
    """Return a sort key for each of `frames`, or None if only their position gives their order."""
    for key in _FILE_NAME_KEYS:
        values = [frame[key] for frame in frames if isinstance(frame.get(key), str)]
        if len(set(values)) < 2:  # every frame may name the same video
            continue
        if len(set(values)) < len(frames):
            raise DataError(
                path,
                f"has {len(frames)} frames, but {len(set(values))} distinct values of {key}; "
                "give each frame its own image name, which determines the order of the frames",
            )
        file_names = [value.replace("\\", "/").rpartition("/")[2] for value in values]
        has_unique_names = len(set(file_names)) == len(frames)
        return list(map(get_natural_sort_key, file_names if has_unique_names else values))
    for key in _FRAME_INDEX_KEYS:
        indices = [frame[key] for frame in frames if isinstance(frame.get(key), int)]
        # Repeated or decreasing values are the scene frames of a time pattern.
        if len(set(indices)) == len(frames) and indices != sorted(indices, reverse=True):
            return indices
    return None


def sort_frames(path: Path, value: Any) -> Any:
    """Return the JSON `value` of the file `path`, with each list of frames in the video's order.

    That is the natural order of the frames' image names, or else the order of their indices.
    """
    if isinstance(value, dict):
        return {key: sort_frames(path, item) for key, item in value.items()}
    is_object_list = isinstance(value, list) and all(isinstance(item, dict) for item in value)
    if is_object_list and (sort_keys := _compute_frame_sort_keys(path, value)):
        return [value[index] for index in sorted(range(len(value)), key=sort_keys.__getitem__)]
    return value
