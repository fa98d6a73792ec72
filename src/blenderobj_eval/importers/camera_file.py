"""Read the `<case>.npz` files of `import videos --cameras`."""

from dataclasses import dataclass
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..dataset.camera_keys import check_camera_keys
from ..dataset.manifest import VideoFormat
from ..errors import DataError
from ..geometry import camera_arrays, poses
from ..geometry.pose_convention import ConventionAssumption, check_cameras, convert_to_opencv_c2w
from ..geometry.posed_clip import PosedClip
from ..geometry.poses import FloatArray, Poses
from ..storage import frame_files, npz_io
from .camera_options import CameraOptions

_SOURCE_FRAMES_KEY = "source_frames"
# A key with at least this difflib similarity ratio to `_SOURCE_FRAMES_KEY` counts as a misspelling.
_MIN_MISSPELLING_SIMILARITY = 0.85

ArraysByName = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class ClipCameras:
    """The per-frame poses, intrinsics and scene frames of one clip."""

    T_world_camera: Poses  # (frames, 4, 4)
    K: FloatArray  # (frames, 3, 3)
    scene_frames: NDArray[np.int64] | None  # (frames,): the source frame index at the same time

    def to_arrays(self) -> ArraysByName:
        """Return the content of the clip's `cameras.npz` in a dataset."""
        arrays: ArraysByName = {"c2w": self.T_world_camera, "K": self.K}
        if self.scene_frames is not None:
            arrays["scene_frames"] = self.scene_frames
        return arrays


@dataclass(frozen=True)
class CaseCameras:
    source: ClipCameras | None = None
    target: ClipCameras | None = None

    def compute_view_angle_deg(self) -> float | None:
        """Return the mean angle between the optical axes of `source` and `target`.

        Return None if `source` or `target` is None, or if their frame counts differ and
        `target.scene_frames` is None.
        """
        if self.source is None or self.target is None:
            return None
        T_world_source, T_world_target = self.source.T_world_camera, self.target.T_world_camera
        if len(T_world_source) != len(T_world_target):
            if self.target.scene_frames is None:
                return None
            T_world_source = T_world_source[self.target.scene_frames]
        return float(poses.compute_view_angle_deg(T_world_source, T_world_target).mean())


def _parse_clip_cameras(
    path: Path,
    arrays: ArraysByName,
    role: str,
    video_format: VideoFormat,
    scene_frames: NDArray[np.int64] | None,
    options: CameraOptions,
) -> ClipCameras:
    """Return the cameras of the clip `role` from `arrays`, the content of the file `path`."""
    pose_key, frame_count = f"{role}_c2w", video_format.frames
    matrices = camera_arrays.parse_poses(path, pose_key, arrays[pose_key])
    if len(matrices) != frame_count:
        raise DataError(
            path,
            f"{pose_key} has the shape {arrays[pose_key].shape}; expected ({frame_count}, 4, 4), "
            "with a pose for each frame of its clip",
        )
    K = camera_arrays.read_intrinsics_for_video(
        path,
        arrays,
        f"{role}_K",
        f"{role}_size",
        frame_count,
        video_format.size,
        checks_fit=not options.no_camera_check,
    )
    convention = ConventionAssumption.from_name(options.pose_convention).convention
    return ClipCameras(convert_to_opencv_c2w(matrices, convention), K, scene_frames)


def _parse_source_frame_indices(
    path: Path, arrays: ArraysByName, source_format: VideoFormat, target_format: VideoFormat
) -> NDArray[np.int64] | None:
    """Return the source frame index of each target frame, from the `source_frames` array.

    Return None if `arrays`, the content of the file `path`, has no such array. The indices are
    validated against the frame counts of `source_format` and `target_format`.
    """
    if _SOURCE_FRAMES_KEY not in arrays:
        for misspelled_key in get_close_matches(
            _SOURCE_FRAMES_KEY, arrays, n=1, cutoff=_MIN_MISSPELLING_SIMILARITY
        ):
            raise DataError(
                path, f"has the unknown key {misspelled_key}; rename it to {_SOURCE_FRAMES_KEY}"
            )
        return None
    source_indices = arrays[_SOURCE_FRAMES_KEY]
    if source_indices.shape != (target_format.frames,) or source_indices.dtype.kind not in "iuf":
        raise DataError(
            path,
            f"{_SOURCE_FRAMES_KEY} has the dtype {source_indices.dtype} and the shape "
            f"{source_indices.shape}; expected integers of the shape ({target_format.frames},), "
            "with an index for each target frame",
        )
    valid_mask = np.isin(source_indices, np.arange(source_format.frames))
    if not valid_mask.all():
        invalid_index = valid_mask.argmin()
        raise DataError(
            path,
            f"{_SOURCE_FRAMES_KEY}[{invalid_index}] is {source_indices[invalid_index]}; expected the index of a source "
            f"frame, from 0 to {source_format.frames - 1}",
        )
    return source_indices.astype(np.int64)


def read_camera_file(
    path: Path,
    source_format: VideoFormat | None,
    target_format: VideoFormat,
    options: CameraOptions,
) -> CaseCameras:
    """Read a case's cameras, and check them against the formats of its clips.

    Args:
        path: An .npz with `source_c2w` and `target_c2w` as (frames, 4, 4), `source_K` and
            `target_K` as (3, 3) or (frames, 3, 3), and optionally `source_frames`
            (target frames,), and `source_size` and `target_size`, the (width, height) of each K.
        source_format: The source's format, or None if there is no source. The `source_*` keys
            are then ignored.
        target_format: The target's format.
        options: The convention of the poses, and whether the intrinsics are checked.

    Raises:
        DataError: A key is missing, or an array has an invalid shape or invalid values.
    """
    roles = ["target"] if source_format is None else ["source", "target"]
    arrays = npz_io.read_npz(path, *(f"{role}_{name}" for role in roles for name in ("c2w", "K")))
    check_camera_keys(path, arrays)
    if source_format is None:
        return CaseCameras(
            target=_parse_clip_cameras(path, arrays, "target", target_format, None, options)
        )
    target_scene_frames = _parse_source_frame_indices(path, arrays, source_format, target_format)
    source_scene_frames = (
        None if target_scene_frames is None else np.arange(source_format.frames, dtype=np.int64)
    )
    return CaseCameras(
        _parse_clip_cameras(path, arrays, "source", source_format, source_scene_frames, options),
        _parse_clip_cameras(path, arrays, "target", target_format, target_scene_frames, options),
    )


def check_case_cameras(
    path: Path,
    cameras: CaseCameras,
    source_path: Path | None,
    target_path: Path,
    options: CameraOptions,
) -> None:
    """Raise a DataError if `cameras`, which were read from `path`, contradict the clips' frames."""
    posed_clips = [
        PosedClip(
            path,
            name,
            clip_cameras.T_world_camera,
            clip_cameras.K,
            None if clip_cameras.scene_frames is None else clip_cameras.scene_frames.tolist(),
            partial(frame_files.read_frames, clip_path),
        )
        for name, clip_cameras, clip_path in (
            ("the source", cameras.source, source_path),
            ("the target", cameras.target, target_path),
        )
        if clip_cameras and clip_path
    ]
    check_cameras(posed_clips, ConventionAssumption.from_name(options.pose_convention))
