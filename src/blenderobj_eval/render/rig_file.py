"""Read user-defined camera trajectories from a TOML file.

The field names of the pydantic models are the file's keys.
"""

import io
import tomllib
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, model_validator
from scipy.interpolate import CubicHermiteSpline, CubicSpline, PchipInterpolator

from ..dataset import camera_json
from ..dataset.manifest import MAX_NAME_BYTES
from ..dataset.patterns import FORWARD_PATTERN, Pattern, create_patterns
from ..dataset.raw import PlannedCase, is_valid_id_component
from ..dataset.schemas import FiniteFloat
from ..errors import DataError
from ..formatting import format_list
from ..geometry import camera_arrays, intrinsics, poses
from ..geometry.pose_convention import (
    ConventionAssumption,
    PoseConventionName,
    check_camera_layout,
    convert_to_opencv_c2w,
)
from ..geometry.poses import FloatArray, Poses
from ..image_types import ImageSize
from ..storage import bounded_io, json_io, npz_io, value_hashing
from .joints import make_rotation
from .rig import CameraRig, Trajectory, compute_intrinsics

MAX_CAMERA_PATH_COUNT = 1000
# The up direction is undefined if `eye` and `look_at` are horizontally closer than this distance.
_MIN_HORIZONTAL_DISTANCE_M = 1e-4
_MIN_CHORD_LENGTH_M = 1e-6  # closer keyframes have the same horizontal position
_POSE_MATRIX_TOLERANCE = 1e-6  # two poses are equal if no matrix element differs by more

_Point3d = Annotated[
    list[Annotated[FiniteFloat, Field(strict=True)]], Field(min_length=3, max_length=3)
]
_FieldOfViewDeg = Annotated[float, Field(ge=1, le=170)]


class _StrictModel(BaseModel):
    """A model that rejects unknown keys, so that a misspelled key is reported."""

    model_config = ConfigDict(defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, value: Any) -> Any:
        known_keys_text = format_list(cls.model_fields)
        if not isinstance(value, dict):
            raise ValueError(
                f"expected one table with keys from {known_keys_text}, not a {type(value).__name__}"
            )
        if unknown_keys := [key for key in value if key not in cls.model_fields]:
            raise ValueError(
                f"unknown key {format_list(unknown_keys)} (choose from: {known_keys_text})"
            )
        return value


class _Keyframe(_StrictModel):
    """The camera parameters at one point in a clip.

    `time` ranges from 0 at the first frame to 1 at the last frame. `eye` is the camera position and
    `look_at` is the point that the camera faces, both in world coordinates.
    """

    eye: _Point3d
    look_at: _Point3d = [0, 0, 0.3]
    roll_deg: FiniteFloat = 0
    fov_deg: _FieldOfViewDeg | None = None
    time: Annotated[float, Field(ge=0, le=1)] | None = None


class _PathConfig(_StrictModel):
    """One `[paths.NAME]` table of a rig file.

    The poses come either from `keyframes` or from the camera file whose path is `cameras`.
    """

    keyframes: list[_Keyframe] = []
    cameras: str | None = None
    pose_convention: PoseConventionName | None = None
    fov_deg: _FieldOfViewDeg | None = None
    patterns: list[str] | None = None
    caption: str = ""


class _RigConfig(_StrictModel):
    """The top-level table of a rig file.

    `source` is the key in `paths` of the source camera path. `fov_deg` and `patterns` are the
    defaults for camera paths that do not set them.
    """

    source: str | None = None
    fov_deg: _FieldOfViewDeg = 53
    patterns: list[str] = [FORWARD_PATTERN]
    paths: Annotated[dict[str, _PathConfig], Field(min_length=1, max_length=MAX_CAMERA_PATH_COUNT)]


@dataclass(frozen=True)
class RigFile:
    """A parsed rig file."""

    camera_rig: CameraRig

    @cached_property
    def digest(self) -> str:
        """The digest of the parsed content, which comments and formatting do not affect."""
        trajectory_records, pattern_name_lists = [], []
        for trajectory in self.camera_rig.trajectories:
            T_world_camera = trajectory.T_world_camera.round(9) + 0.0  # normalizes -0.0
            trajectory_records.append(
                (trajectory.name, trajectory.caption, T_world_camera, trajectory.K.round(6))
            )
            pattern_name_lists.append([pattern.name for pattern in trajectory.patterns])
        return value_hashing.compute_digest(
            trajectory_records, pattern_name_lists, self.camera_rig.cases
        )


def _compute_chord_lengths_m(positions_m: FloatArray) -> FloatArray:
    return np.linalg.norm(np.diff(positions_m, axis=0), axis=1)


def _interpolate_ground_track(
    keyframe_times: FloatArray, positions_m: FloatArray, frame_times: FloatArray
) -> FloatArray:
    """Return the (x, y) at `frame_times` on a smooth curve through three or more `positions_m`.

    The curve is parameterized by chord length, so `keyframe_times` determine only the speed. Each
    segment stays within a quarter of its length of the bounding box of its two keyframes.
    """
    chord_lengths_m = _compute_chord_lengths_m(positions_m)
    distances_m = np.append(0, np.cumsum(chord_lengths_m))
    monotone_tangents = PchipInterpolator(distances_m, positions_m)(distances_m, 1)
    corrections = CubicSpline(distances_m, positions_m)(distances_m, 1) - monotone_tangents
    # The tangents move from PCHIP's towards the cubic spline's. The limit is lower where chord
    # lengths differ, because a short chord would otherwise deflect a long one.
    padded_lengths_m = np.pad(chord_lengths_m, 1, mode="reflect")
    length_ratios = padded_lengths_m[1:] / padded_lengths_m[:-1]
    max_norms = np.minimum(length_ratios, 1 / length_ratios)
    weights = max_norms / np.maximum(np.linalg.norm(corrections, axis=1), max_norms)
    curve = CubicHermiteSpline(
        distances_m, positions_m, monotone_tangents + weights[:, None] * corrections
    )
    return curve(PchipInterpolator(keyframe_times, distances_m)(frame_times))


def _interpolate_keyframes(
    keyframes: list[_Keyframe], default_fov_deg: float, frame_count: int, size: ImageSize
) -> tuple[Poses, FloatArray]:
    """Return `T_world_camera` and `K` for `frame_count` frames, interpolated from `keyframes`.

    `default_fov_deg` applies to keyframes without a field of view. `K` is computed for the image
    `size`.
    """
    provided_times = [keyframe.time for keyframe in keyframes]
    keyframe_times = (
        np.linspace(0, 1, len(keyframes))
        if set(provided_times) == {None}
        else np.array(provided_times, float)
    )
    if np.isnan(keyframe_times).any():
        raise ValueError(
            f"keyframes.{provided_times.index(None)} has no time key, but other keyframes have one; "
            "give every keyframe a time, or omit all time keys"
        )
    if (np.diff(keyframe_times) <= 0).any():
        raise ValueError(
            f"the keyframe times {provided_times} are not strictly increasing; "
            "set increasing times from 0 to 1, or omit all time keys"
        )
    keyframe_values = np.array(
        [
            [
                *keyframe.eye,
                *keyframe.look_at,
                keyframe.roll_deg,
                keyframe.fov_deg or default_fov_deg,
            ]
            for keyframe in keyframes
        ]
    )
    frame_times = np.clip(np.linspace(0, 1, frame_count), keyframe_times[0], keyframe_times[-1])
    frame_values = (
        PchipInterpolator(keyframe_times, keyframe_values)(frame_times)
        if len(keyframes) > 1
        else keyframe_values[[0] * frame_count]
    )
    # Monotone (PCHIP) interpolation never overshoots, but it would flatten an orbit.
    if (
        len(keyframes) > 2
        and _compute_chord_lengths_m(keyframe_values[:, :2]).min() > _MIN_CHORD_LENGTH_M
    ):
        frame_values[:, :2] = _interpolate_ground_track(
            keyframe_times, keyframe_values[:, :2], frame_times
        )
    eye_positions, look_at_points, (rolls_deg, fovs_deg) = (
        frame_values[:, :3],
        frame_values[:, 3:6],
        frame_values[:, 6:].T,
    )
    horizontal_offsets_m = (look_at_points - eye_positions)[:, :2]
    vertical_offset_m = (look_at_points - eye_positions)[:, 2]
    horizontal_distance_m = np.hypot(*horizontal_offsets_m.T)
    is_heading_reversed = np.append(
        False, (horizontal_offsets_m[1:] * horizontal_offsets_m[:-1]).sum(1) < 0
    )
    is_pole_crossing = is_heading_reversed & (np.abs(vertical_offset_m) > horizontal_distance_m)
    is_singular = (horizontal_distance_m < _MIN_HORIZONTAL_DISTANCE_M) | is_pole_crossing
    if is_singular.any():
        frame_index = is_singular.argmax()
        if is_pole_crossing[frame_index]:
            cause = "passes vertically above or below look_at, so the image flips"
        else:
            cause = (
                f"is horizontally within {_MIN_HORIZONTAL_DISTANCE_M} m of look_at, "
                "so the up direction is undefined"
            )
        raise ValueError(
            f"at frame {frame_index} the eye {cause}; "
            "increase the horizontal distance between eye and look_at"
        )
    K = np.array([compute_intrinsics(*size, frame_fov_deg) for frame_fov_deg in fovs_deg])
    return poses.build_look_at_pose(eye_positions, look_at_points) @ make_rotation(
        "z", np.radians(rolls_deg)
    ), K


def _read_npy_array(path: Path) -> FloatArray:
    try:
        npy_buffer = io.BytesIO(bounded_io.read_bytes(path, npz_io.MAX_NPZ_BYTES))
        return np.lib.format.read_array(npy_buffer).astype(np.float64)
    except (ValueError, TypeError, MemoryError, *npz_io.ARRAY_DECODE_ERRORS) as error:
        raise DataError(
            path, f"is not a numeric .npy array ({error}); write the poses with np.save"
        ) from None


def _read_poses_and_intrinsics(
    path: Path,
    path_config: _PathConfig,
    fov_deg: float,
    frame_count: int,
    size: ImageSize,
) -> tuple[Poses, FloatArray]:
    """Return `T_world_camera` and `K` from `path`, the JSON or .npy file of `path_config`.

    The file must contain `frame_count` poses, and `K` is computed for the image `size`. A .npy file
    has no intrinsics, so the horizontal field of view `fov_deg` is used for it.
    """
    if path.suffix.lower() == ".json":
        if path_config.fov_deg is not None:
            raise ValueError(f"has fov_deg, but {path.name} gives the intrinsics; remove fov_deg")
        cameras = camera_json.read_cameras(path, size, path_config.pose_convention)
        T_world_camera, assumption = cameras.T_world_camera, cameras.assumption
        if not cameras.is_size_declared:
            camera_arrays.check_intrinsics_fit_size(
                path, camera_json.INTRINSICS_NAME, cameras.K, size, "the keys width and height"
            )
        crop_window = intrinsics.compute_crop_window(cameras.size, size, "crop")
        K = crop_window.compute_resize_matrix(size) @ cameras.K
    else:
        assumption = ConventionAssumption.from_name(path_config.pose_convention)
        matrices = camera_arrays.parse_poses(path, "the array", _read_npy_array(path))
        T_world_camera = convert_to_opencv_c2w(matrices, assumption.convention)
        K = compute_intrinsics(*size, fov_deg)
    if len(T_world_camera) != frame_count:
        raise DataError(
            path,
            f"contains matrices of shape {T_world_camera.shape}, but --frames {frame_count} "
            f"requires ({frame_count}, 4, 4)",
        )
    fix_template = 'set pose_convention = "{}" in the rig file'
    check_camera_layout(path, [T_world_camera], replace(assumption, fix_template=fix_template))
    return T_world_camera, K


def _resolve_patterns(pattern_names: list[str], frame_count: int) -> list[Pattern]:
    """Return the patterns in `pattern_names`, plus `forward`, which every trajectory has."""
    patterns_by_name = {pattern.name: pattern for pattern in create_patterns(frame_count)}
    if unknown_names := set(pattern_names) - {"all", *patterns_by_name}:
        raise ValueError(
            f"unknown pattern {format_list(sorted(unknown_names))} (choose from: all, {format_list(patterns_by_name)})"
        )
    return [
        patterns_by_name[name]
        for name in patterns_by_name
        if name == FORWARD_PATTERN or {name, "all"} & set(pattern_names)
    ]


def _build_trajectory(
    path_name: str,
    config: _RigConfig,
    base_directory: Path,
    frame_count: int,
    size: ImageSize,
) -> Trajectory:
    """Build the trajectory `path_name` of `config`. Camera files are relative to `base_directory`."""
    path_config = config.paths[path_name]
    if reserved_substrings := [text for text in ("__", ":", ".", "/", "\\") if text in path_name]:
        raise ValueError(
            f"the name {path_name!r} can't be part of a case id, because it contains "
            f"{format_list(map(repr, reserved_substrings))}; rename the path"
        )
    if not is_valid_id_component(path_name):
        raise ValueError(
            f"the name {path_name!r} can't be part of a case id; expected printable characters "
            f"with a total length of 1 to {MAX_NAME_BYTES} bytes"
        )
    if (
        sum(other_path_name.casefold() == path_name.casefold() for other_path_name in config.paths)
        > 1
    ):
        raise ValueError(
            f"another path's name differs from {path_name!r} only in letter case; "
            "rename one of the two paths"
        )
    if bool(path_config.keyframes) == bool(path_config.cameras):
        found_keys_text = "both" if path_config.cameras else "neither"
        raise ValueError(
            "expected a non-empty value for exactly one of the keys 'keyframes' and 'cameras', "
            f"but found {found_keys_text}"
        )
    camera_arguments = path_config.fov_deg or config.fov_deg, frame_count, size
    if path_config.cameras:
        T_world_camera, K = _read_poses_and_intrinsics(
            base_directory / path_config.cameras, path_config, *camera_arguments
        )
    elif path_config.pose_convention:
        raise ValueError("has pose_convention, which applies only to 'cameras'; remove it")
    else:
        T_world_camera, K = _interpolate_keyframes(path_config.keyframes, *camera_arguments)
    selected_patterns = _resolve_patterns(
        config.patterns if path_config.patterns is None else path_config.patterns, frame_count
    )
    return Trajectory(
        path_name, " ".join(path_config.caption.split()), T_world_camera, K, selected_patterns
    )


def _plan_cases(source_name: str, trajectories: list[Trajectory]) -> list[PlannedCase]:
    """Return one case for every clip except the `forward` clip of `source_name`."""
    trajectory_names = [trajectory.name for trajectory in trajectories]
    if source_name not in trajectory_names:
        raise ValueError(
            f"the source {source_name!r} is not among the paths ({format_list(trajectory_names)})"
        )
    target_clip_keys = [
        (trajectory.name, pattern.name)
        for trajectory in trajectories
        for pattern in trajectory.patterns
    ]
    target_clip_keys.remove((source_name, FORWARD_PATTERN))
    if not target_clip_keys:
        raise ValueError(f"the source {source_name!r} has no target; add a path or a pattern")
    return [
        PlannedCase(source=source_name, target=target_name, pattern=pattern_name)
        for target_name, pattern_name in target_clip_keys
    ]


def _read_toml(path: Path) -> Any:
    """Return the parsed TOML file at `path`. Raise DataError if its syntax is invalid."""
    try:
        return tomllib.loads(bounded_io.read_text(path))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise DataError(
            path,
            f"is not valid TOML: {error}. Write numbers as -0.5, points as [0, 1, 2], strings in "
            "ASCII quotes, file paths with '/' separators, and each keyframe's inline table on one line",
        ) from None


def _check_cameras_are_distinct(
    trajectory: Trajectory,
    previous_trajectories: list[Trajectory],
    previous_last_poses: list[Poses],
) -> None:
    """Raise ValueError if one of `previous_trajectories` has the same cameras as `trajectory`.

    `previous_last_poses` holds the last pose of each of `previous_trajectories`.
    """
    # Few trajectories have equal last poses, so `previous_last_poses` is a fast prefilter.
    pose_differences = np.reshape(previous_last_poses, (-1, 4, 4)) - trajectory.T_world_camera[-1]
    for trajectory_index in np.flatnonzero(
        np.abs(pose_differences).max((1, 2)) <= _POSE_MATRIX_TOLERANCE
    ):
        other_trajectory = previous_trajectories[trajectory_index]
        has_same_poses = np.allclose(
            other_trajectory.T_world_camera,
            trajectory.T_world_camera,
            rtol=0,
            atol=_POSE_MATRIX_TOLERANCE,
        )
        if has_same_poses and np.allclose(other_trajectory.K, trajectory.K):
            raise ValueError(
                f"duplicates the cameras of {other_trajectory.name}; merge the two paths into one "
                "that lists the patterns of both"
            )


def read_rig(path: Path, frame_count: int, size: ImageSize) -> RigFile:
    """Read the rig file at `path`, for clips of `frame_count` frames and the image `size`."""
    config = json_io.validate_model(_read_toml(path), _RigConfig, path)
    trajectories: list[Trajectory] = []
    last_poses: list[Poses] = []
    error_prefix = ""
    try:
        for path_name in config.paths:
            error_prefix = f"paths.{path_name}: "
            trajectory = _build_trajectory(path_name, config, path.parent, frame_count, size)
            _check_cameras_are_distinct(trajectory, trajectories, last_poses)
            trajectories.append(trajectory)
            last_poses.append(trajectory.T_world_camera[-1])
        error_prefix = ""
        if config.source is not None:
            return RigFile(CameraRig(trajectories, _plan_cases(config.source, trajectories)))
        distinct_pattern_lists = {tuple(trajectory.patterns) for trajectory in trajectories}
        if len(trajectories) < 2:
            raise ValueError(
                f"has no 'source' key and only one path, {trajectories[0].name}; "
                'name a source, as in source = "NAME", or add a path with the same patterns'
            )
        if len(distinct_pattern_lists) > 1:
            raise ValueError(
                f"has no 'source' key, and the paths have {len(distinct_pattern_lists)} different pattern "
                'lists; name a source, as in source = "NAME", or give all paths the same patterns'
            )
        return RigFile(CameraRig(trajectories))
    except ValueError as error:
        raise DataError(path, f"{error_prefix}{error}") from None
