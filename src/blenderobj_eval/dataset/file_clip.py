"""A clip whose frames are one video, one array or one directory of images, in the user's format.

These are the clips of plain directories and of format 2. Only the frames are required.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from ..errors import DataError
from ..geometry.poses import FloatArray, Poses, find_rigidity_violation
from ..storage import (
    bounded_io,
    frame_files,
    hashing,
    image_files,
    mask_files,
    npz_io,
    value_hashing,
    video,
)
from ..storage.clip_info import ClipInfo
from . import layout
from .checksums import CHECKSUM_MISMATCH_MESSAGE
from .clip import Clip
from .manifest import ClipRecord, VideoFormat
from .schemas import TemporalMapping
from .subsampling import subsample_video_format

# A `FileClip` resolves each of these `layout` names to its only RGB file.
_RGB_FILE_ALIASES = (layout.RGB_FILE_STEM, layout.VIDEO_FILE, layout.LOSSLESS_VIDEO_FILE)
_MISSING_FILE_MESSAGES_BY_NAME = {
    layout.MASK_FILE_STEM: "has no mask; add masks with `import videos --masks DIR`",
    layout.TRANSFORMS_FILE: "has no cameras; add them with `import videos --cameras DIR`",
    layout.TEMPORAL_MAPPING_FILE: (
        "has no times; add them as source_frames with `import videos --source DIR --cameras DIR`"
    ),
    layout.CAPTION_FILE: "has no caption; add one for its target with `import videos --cases FILE`",
}


def probe_video_format(path: Path) -> VideoFormat:
    """Read the size, frame count and frame rate of the clip at `path` from its file headers."""
    clip_info = frame_files.probe_clip(path)
    if not 1 <= clip_info.frame_count <= video.MAX_FRAME_COUNT:
        cause = f"has {clip_info.frame_count} frames; expected 1 to {video.MAX_FRAME_COUNT}"
        raise DataError(
            path, f"{cause}. Trim the clip if it is too long, or re-encode it if it is empty"
        )
    width, height = clip_info.size
    return VideoFormat(width=width, height=height, frames=clip_info.frame_count, fps=clip_info.fps)


def check_mask_format(path: Path, mask_info: ClipInfo, clip_format: VideoFormat) -> None:
    """Raise a DataError unless the mask at `path` is compatible with its clip.

    `mask_info` describes the mask. It must have the size of `clip_format`, and either the frame
    count of `clip_format` or a single frame.
    """
    if mask_info.size != clip_format.size or mask_info.frame_count not in (1, clip_format.frames):
        raise DataError(
            path,
            f"has {mask_info.frame_count} frames of {mask_info.size[0]}×{mask_info.size[1]}, but its target has "
            f"{clip_format.frames} frames of {clip_format.width}×{clip_format.height}; provide a mask of that size for "
            "each frame, or one for the whole clip",
        )


def _get_stat_signatures(path: Path) -> list[str]:
    """Return the stat signature of each file of the clip at `path`, to detect modifications."""
    return [
        hashing.format_stat_signature(bounded_io.stat_regular_file(file_path))
        for file_path in frame_files.list_clip_files(path)
    ]


@dataclass(frozen=True, kw_only=True)
class FileClip(Clip):
    """A `Clip` that reads its frames and its mask from the files that `record` lists.

    The files are in `directory`. `symlink_policy` is None for a clip in a plain directory, whose
    symlinks are trusted.
    """

    record: ClipRecord
    has_caption: bool = False

    def _get_file_name(self, file_name: str) -> str | None:
        """Return the file name on disk for the `layout` constant `file_name`, or None if absent."""
        if file_name in _RGB_FILE_ALIASES:
            return self.record.rgb
        return {
            layout.MASK_FILE_STEM: self.record.mask,
            layout.TRANSFORMS_FILE: layout.CAMERAS_FILE if self.record.has_cameras else None,
            layout.TEMPORAL_MAPPING_FILE: layout.CAMERAS_FILE if self.record.has_times else None,
            layout.CAPTION_FILE: layout.CAPTION_FILE if self.has_caption else None,
        }.get(file_name)

    def _raise_missing_file_error(self, file_name: str) -> NoReturn:
        cause = _MISSING_FILE_MESSAGES_BY_NAME.get(
            file_name, f"has no {file_name}; only rendered datasets have that file"
        )
        raise DataError(self.directory / self.record.rgb, cause)

    def has_file(self, file_name: str) -> bool:
        return self._get_file_name(file_name) is not None

    def get_path(self, file_name: str, copied_to_output: bool = False) -> Path:
        stored_file_name = self._get_file_name(file_name)
        if stored_file_name is None:
            self._raise_missing_file_error(file_name)
        path = self.directory / stored_file_name
        if self.symlink_policy is not None:
            self.symlink_policy.check_path(path, copied_to_output)
            if path.is_dir():
                for image_path in image_files.list_numbered_images(path):
                    self.symlink_policy.check_path(image_path, copied_to_output)
        return path

    @cached_property
    def checksums(self) -> dict[str, str]:
        """The recorded checksums, keyed by `layout.RGB_FILE_STEM` and `layout.MASK_FILE_STEM`."""
        return dict(self.recorded_checksums)

    def verify_checksum(self, video_file_name: str) -> str:
        video_file_name = (
            layout.RGB_FILE_STEM if video_file_name in _RGB_FILE_ALIASES else video_file_name
        )
        path = self.require_path(video_file_name)
        checksum = frame_files.compute_checksum(path)
        if self.checksums.get(video_file_name, checksum) != checksum:
            raise DataError(path, CHECKSUM_MISMATCH_MESSAGE)
        return checksum

    def compute_identity(self, verify_checksums: bool = True) -> str:
        """Return a digest of the frames, mask, cameras and times, regardless of their file names.

        If `verify_checksums` is False, the recorded checksums are used without hashing the files.
        """
        trusted_checksums = {} if verify_checksums else self.checksums
        digest_inputs: dict[str, Any] = {}
        for file_name in filter(self.has_file, (layout.RGB_FILE_STEM, layout.MASK_FILE_STEM)):
            digest_inputs[file_name] = trusted_checksums.get(file_name) or self.verify_checksum(
                file_name
            )
        if self.record.has_cameras:
            digest_inputs |= {"c2w": self.T_world_camera, "K": self.K}
        if self.record.has_times:
            digest_inputs["scene_frames"] = self.scene_frames
        return value_hashing.compute_digest(digest_inputs, self.frame_step)

    @cached_property
    def _stored_format(self) -> VideoFormat:
        return self.declared_format or probe_video_format(self.get_path(layout.RGB_FILE_STEM))

    @property
    def stored_frame_count(self) -> int:
        return self._stored_format.frames

    @cached_property
    def video_format(self) -> VideoFormat:
        return subsample_video_format(self._stored_format, self.frame_step, self.padded_to)

    @property
    def is_lossy(self) -> bool:
        if self.record.lossy is not None:
            return self.record.lossy
        return frame_files.probe_clip(self.get_path(layout.RGB_FILE_STEM)).is_lossy

    @cached_property
    def _camera_arrays(self) -> dict[str, NDArray[Any]]:
        """The arrays of `cameras.npz`, validated, read-only and subsampled by `frame_step`."""
        path = self.get_path(layout.TRANSFORMS_FILE)
        frame_count = self.stored_frame_count
        expected_shapes: dict[str, tuple[int, ...]] = {
            "c2w": (frame_count, 4, 4),
            "K": (frame_count, 3, 3),
        }
        if self.record.has_times:
            expected_shapes["scene_frames"] = (frame_count,)
        stored_arrays = npz_io.read_npz(path, *expected_shapes)
        subsampled_arrays = {}
        for key, expected_shape in expected_shapes.items():
            if stored_arrays[key].shape != expected_shape:
                cause = f"{key} has the shape {stored_arrays[key].shape}; expected {expected_shape}"
                raise DataError(path, f"{cause}; run `import videos` again")
            if not np.isfinite(stored_arrays[key]).all():
                cause = f"{key} must be finite, but contains NaN or infinity"
                raise DataError(path, f"{cause}; run `import videos` again")
            dtype = np.int64 if key == "scene_frames" else np.float64
            subsampled_arrays[key] = stored_arrays[key][self._stored_indices].astype(dtype)
            subsampled_arrays[key].flags.writeable = False
        if violation := find_rigidity_violation(stored_arrays["c2w"]):
            raise DataError(path, f"c2w of {violation}; run `import videos` again")
        return subsampled_arrays

    @property
    def T_world_camera(self) -> Poses:
        """The camera-to-world poses, with shape (frames, 4, 4) and OpenCV axes.

        Translations have the length unit of the imported camera file.
        """
        return self._camera_arrays["c2w"]

    @property
    def K(self) -> FloatArray:
        return self._camera_arrays["K"]

    @property
    def scene_frames(self) -> NDArray[np.int64]:
        """The scene time of each frame, expressed as a frame index into the source clip's file."""
        if not self.record.has_times:
            self._raise_missing_file_error(layout.TEMPORAL_MAPPING_FILE)
        return self._camera_arrays["scene_frames"].copy()

    @cached_property
    def temporal_mapping(self) -> TemporalMapping:
        if not self.record.has_times:
            self._raise_missing_file_error(layout.TEMPORAL_MAPPING_FILE)
        cause = "has times only as frame indices, not in seconds; use scene_frames"
        raise DataError(self.directory, cause)

    def _get_verified_path(self, file_name: str) -> Path:
        """Return the path of the file `file_name`, after verifying its checksum if one is recorded."""
        if file_name in self.checksums:
            self.verify_checksum(file_name)
        return self.get_path(file_name)

    def _check_frame_size(self, path: Path, frame: NDArray[Any]) -> NDArray[Any]:
        if frame.shape[1::-1] != self.size:
            cause = "has a frame of {}×{}; expected {}×{}".format(*frame.shape[1::-1], *self.size)
            raise DataError(path, f"{cause}. Restore the file")
        return frame

    def iter_video_frames(
        self, video_file_name: str, indices: Iterable[int] | None = None
    ) -> Iterator[NDArray[Any]]:
        if video_file_name not in _RGB_FILE_ALIASES:
            self._raise_missing_file_error(video_file_name)
        path = self._get_verified_path(layout.RGB_FILE_STEM)
        initial_stat_signatures = _get_stat_signatures(path)
        for frame in frame_files.read_frames(path, self.get_stored_indices(indices)):
            yield self._check_frame_size(path, frame)
        if _get_stat_signatures(path) != initial_stat_signatures:
            raise DataError(path, "changed while it was being read; run the command again")

    def frames(self, indices: Iterable[int] | None = None, *, lossless: bool = True) -> video.Video:
        """Return the frames at `indices`, or all frames, as uint8 of shape (frames, height, width, 3).

        `lossless` is ignored, because the clip has only one RGB file.
        """
        selected_indices = list(range(self.frame_count) if indices is None else indices)
        if not selected_indices:
            raise DataError(
                self.get_path(layout.RGB_FILE_STEM), "no frames to read: `indices` is empty"
            )
        frames = np.empty((len(selected_indices), *self.size[::-1], 3), np.uint8)
        for output_index, frame in enumerate(self.iter_images(selected_indices)):
            frames[output_index] = frame
        return frames

    def iter_masks(self, indices: Iterable[int] | None = None) -> Iterator[NDArray[np.bool_]]:
        path = self._get_verified_path(layout.MASK_FILE_STEM)
        stored_indices = self.get_stored_indices(indices)
        mask_info = mask_files.probe_mask(path)
        check_mask_format(path, mask_info, self._stored_format)
        if mask_info.frame_count == 1:
            mask = self._check_frame_size(path, next(mask_files.read_masks(path, [0])))
            return (mask.copy() for _ in stored_indices)
        masks = mask_files.read_masks(path, stored_indices)
        return (self._check_frame_size(path, mask) for mask in masks)
