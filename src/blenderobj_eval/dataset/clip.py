"""Read one clip's directory, in raw renders or in a dataset.

All readers use `Clip`, so it is the single point that rejects corrupt data. It verifies the
checksums and sizes of videos, that poses are finite, and that camera poses are rigid.
"""

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import DataError
from ..formatting import format_list
from ..geometry.poses import FloatArray, Poses, find_rigidity_violation
from ..image_types import ImageSize
from ..storage import bounded_io, hashing, json_io, npz_io, value_hashing, video
from . import layout
from .checksums import CHECKSUM_MISMATCH_MESSAGE, MISSING_FILE_MESSAGE, read_external_checksums
from .manifest import VideoFormat
from .object_poses import ObjectPoses, parse_object_poses
from .schemas import TemporalMapping, Transforms
from .subsampling import get_subsampled_indices, subsample_temporal_mapping, subsample_video_format
from .symlink_policy import SymlinkPolicy

DepthMap = NDArray[np.float32]  # z-depth in meters, (height, width); 0 is sky

MAX_DEPTH_MM = 65_000  # a greater depth is stored as 0
# A pixel without a depth estimate is `UNKNOWN_DEPTH_MM` in a file, and `UNKNOWN_DEPTH_M` in memory.
UNKNOWN_DEPTH_MM = 1
UNKNOWN_DEPTH_M = -1.0
# The container tags of a depth or instance video that `import raw` estimated.
ESTIMATED_LAYER_TAGS = {"ORIGIN": "estimated"}

PIXEL_FORMATS_BY_FILE_NAME: dict[str, video.PixelFormat] = {
    layout.VIDEO_FILE: "rgb24",
    layout.LOSSLESS_VIDEO_FILE: "rgb24",
    layout.DEPTH_FILE: "gray16le",
    layout.INSTANCES_FILE: "gray",
}


def convert_depth_to_meters(depth_mm: NDArray[np.uint16]) -> DepthMap:
    """Convert `depth_mm` to meters, mapping `UNKNOWN_DEPTH_MM` to `UNKNOWN_DEPTH_M`."""
    depth_m = np.multiply(depth_mm, np.float32(0.001))
    depth_m[depth_mm == UNKNOWN_DEPTH_MM] = UNKNOWN_DEPTH_M
    return depth_m


@dataclass(frozen=True)
class _ClipCameras:
    """The content of `transforms.json`, with read-only arrays."""

    video_format: VideoFormat
    T_world_camera: Poses
    K: FloatArray


# Both parsers are cached by file content, because many clips have identical files.
@lru_cache(maxsize=16)
def _parse_temporal_mapping(data: bytes) -> TemporalMapping:
    return json_io.validate_model(json_io.decode_json(data, None), TemporalMapping, None)


@lru_cache(maxsize=8)
def _parse_cameras(data: bytes) -> _ClipCameras:
    """Parse the bytes `data` of a `transforms.json`. A non-rigid pose raises a DataError."""
    transforms = json_io.validate_model(json_io.decode_json(data, None), Transforms, None)
    cameras = transforms.frames
    T_world_camera = np.array([camera.c2w for camera in cameras])
    if violation := find_rigidity_violation(T_world_camera):
        raise DataError(None, f"c2w of {violation}")
    K = np.array(
        [[[camera.fx, 0, camera.cx], [0, camera.fy, camera.cy], [0, 0, 1]] for camera in cameras]
    )
    T_world_camera.flags.writeable = K.flags.writeable = False
    video_format = VideoFormat(
        width=transforms.width, height=transforms.height, frames=len(cameras), fps=transforms.fps
    )
    return _ClipCameras(video_format, T_world_camera, K)


@dataclass(frozen=True)
class Clip:
    """A video with its cameras and times. Each file is read on first use.

    Frame indices count the frames that remain after `frame_step` and `padded_to` are applied.
    A `file_name` or `video_file_name` parameter takes one of the file names in `layout`.

    Attributes:
        directory: The directory that contains the clip's files.
        symlink_policy: Restricts where symlinks may point. It is None for raw renders, whose
            symlinks are trusted.
        declared_format: The format that the dataset's manifest declares.
        recorded_checksums: The (name, SHA-256) of each video in the dataset's `checksums.json`.
        frame_step: With a value of K, the clip has every Kth frame of its files.
        padded_to: The last frame is repeated until the clip has this many frames.
        from_lossy_video: Whether the lossless file was decoded from a lossy video.
    """

    directory: Path
    symlink_policy: SymlinkPolicy | None = None
    declared_format: VideoFormat | None = None
    recorded_checksums: tuple[tuple[str, str], ...] = ()
    frame_step: int = 1
    padded_to: int = 0
    from_lossy_video: bool = False

    @property
    def has_original_frame_indices(self) -> bool:
        """Whether the clip has exactly the frames of its files, without subsampling or padding."""
        return self.frame_step == 1 and not self.padded_to

    def get_path(self, file_name: str, copied_to_output: bool = False) -> Path:
        """Return the path of the file `file_name`.

        Args:
            file_name: The file's name in `layout`.
            copied_to_output: Whether the caller copies the file's content into an output.

        Raises:
            DataError: The path is a symlink that `symlink_policy` forbids.
        """
        if self.symlink_policy is None:
            return self.directory / file_name
        path = self.directory / layout.DATASET_FILE_PATHS[file_name]
        return self.symlink_policy.check_path(path, copied_to_output)

    @cached_property
    def checksums(self) -> dict[str, str]:
        """The recorded SHA-256 of each video, by name."""
        if self.symlink_policy:
            return dict(self.recorded_checksums)
        return read_external_checksums(self.directory)

    def has_file(self, file_name: str) -> bool:
        """Return whether the clip has the file `file_name`.

        The result is also True for a missing file that is required or has a checksum in the
        dataset, so that the caller reads the file and receives an error.

        Args:
            file_name: The file's name in `layout`.
        """
        if file_name == layout.MASK_FILE_STEM:
            return False
        relative_path = layout.DATASET_FILE_PATHS[file_name] if self.symlink_policy else file_name
        return (
            file_name in layout.REQUIRED_FILES
            or os.path.lexists(os.path.join(self.directory, relative_path))
            or file_name in dict(self.recorded_checksums)
        )

    def require_path(self, file_name: str) -> Path:
        """Return the path of the file `file_name`, after checking that a checksummed file still exists.

        Args:
            file_name: The file's name in `layout`.

        Raises:
            DataError: The file has a checksum but is missing.
        """
        path = self.get_path(file_name)
        if file_name in self.checksums and not os.path.lexists(path):
            raise DataError(path, MISSING_FILE_MESSAGE)
        return path

    def verify_checksum(self, video_file_name: str) -> str:
        """Hash the video `video_file_name`, and compare the hash with the recorded checksum, if any.

        Decoding is not a sufficient check, since a corrupt video may decode without an error.

        Args:
            video_file_name: The video's name in `layout`.

        Returns:
            The video's SHA-256.

        Raises:
            DataError: The video is missing, or does not match its checksum.
        """
        path = self.require_path(video_file_name)
        checksum = hashing.hash_file(path)
        if self.checksums.get(video_file_name, checksum) != checksum:
            raise DataError(path, CHECKSUM_MISMATCH_MESSAGE)
        return checksum

    def get_video_path(self, lossless: bool = True, copied_to_output: bool = False) -> Path:
        """Verify an RGB video and return its path.

        The file contains all frames, regardless of `frame_step`. `get_stored_indices` converts
        frame indices of the clip to frame indices of the file.

        Args:
            lossless: If False, return the path of the lossy mp4 instead of the lossless video.
            copied_to_output: Whether the caller copies the video's content into an output.

        Returns:
            The path of the video file.

        Raises:
            DataError: The video is missing, changed, or a symlink that `symlink_policy` forbids.
        """
        video_file_name = layout.LOSSLESS_VIDEO_FILE if lossless else layout.VIDEO_FILE
        self.verify_checksum(video_file_name)
        return self.get_path(video_file_name, copied_to_output)

    def compute_identity(self, verify_checksums: bool = True) -> str:
        """Return a digest of the clip's videos, poses and times.

        Args:
            verify_checksums: If False, use the recorded checksums without hashing those videos.

        Raises:
            DataError: A file is missing or corrupt.
        """
        trusted_checksums = {} if verify_checksums else self.checksums
        video_checksums = {
            video_file_name: trusted_checksums.get(video_file_name)
            or self.verify_checksum(video_file_name)
            for video_file_name in layout.VIDEO_FILES
            if self.has_file(video_file_name)
        }
        object_pose_arrays = (
            self.object_poses.to_npz_arrays() if self.has_file(layout.OBJECT_POSES_FILE) else None
        )
        digest_inputs: list[Any] = [
            video_checksums,
            self.T_world_camera,
            self.K,
            self.scene_frames,
            object_pose_arrays,
        ]
        if self.frame_step != 1:
            digest_inputs.append(self.frame_step)
        return value_hashing.compute_digest(*digest_inputs)

    def _parse_file[Parsed](
        self,
        file_name: str,
        parse: Callable[[bytes], Parsed],
        max_bytes: int = json_io.MAX_JSON_BYTES,
    ) -> tuple[Path, Parsed]:
        """Read the file `file_name`, and pass its bytes to `parse`.

        A file larger than `max_bytes` raises a DataError. The path is added to any DataError that
        `parse` raises.

        Returns:
            The path of the file, and its parsed content.
        """
        path = self.get_path(file_name)
        try:
            return path, parse(bounded_io.read_bytes(path, max_bytes))
        except DataError as error:
            raise type(error)(path, error.item_error.cause) from None

    @cached_property
    def _stored_cameras(self) -> _ClipCameras:
        path, cameras = self._parse_file(layout.TRANSFORMS_FILE, _parse_cameras)
        if self.declared_format and not cameras.video_format.matches(self.declared_format):
            cause = f"has {cameras.video_format}, but the manifest declares {self.declared_format}"
            raise DataError(path, cause)
        return cameras

    @property
    def stored_frame_count(self) -> int:
        """The number of frames in the clip's files, regardless of `frame_step`."""
        return (self.declared_format or self._stored_cameras.video_format).frames

    @property
    def is_lossy(self) -> bool:
        """Whether the frames that `frames()` returns were decoded from lossy compression."""
        return self.from_lossy_video

    @cached_property
    def _stored_indices(self) -> list[int]:
        return get_subsampled_indices(self.stored_frame_count, self.frame_step, self.padded_to)

    def _subsample_array(self, array: FloatArray) -> FloatArray:
        """Apply `frame_step` and `padded_to` to the first axis of the read-only `array`."""
        if self.has_original_frame_indices:
            return array
        subsampled_array = array[self._stored_indices]
        subsampled_array.flags.writeable = False
        return subsampled_array

    @cached_property
    def _cameras(self) -> _ClipCameras:
        stored_cameras = self._stored_cameras
        if self.has_original_frame_indices:
            return stored_cameras
        return _ClipCameras(
            subsample_video_format(stored_cameras.video_format, self.frame_step, self.padded_to),
            self._subsample_array(stored_cameras.T_world_camera),
            self._subsample_array(stored_cameras.K),
        )

    @property
    def video_format(self) -> VideoFormat:
        """The size, frame count and frame rate of the clip after subsampling by `frame_step`."""
        return self._cameras.video_format

    @property
    def fps(self) -> float | None:
        """The frame rate after subsampling, or None if the clip is stored as an array or images."""
        return self.video_format.fps

    def require_fps(self) -> float:
        """Return the frame rate of the clip after subsampling by `frame_step`.

        Raises:
            DataError: The clip has no frame rate.
        """
        return self.video_format.require_fps()

    @cached_property
    def temporal_mapping(self) -> TemporalMapping:
        """The content of `temporal_mapping.json`, subsampled by `frame_step`."""
        path, mapping = self._parse_file(layout.TEMPORAL_MAPPING_FILE, _parse_temporal_mapping)
        frame_count = self.stored_frame_count
        length_mismatch_messages = [
            f"{key} has {len(values)}"
            for key, values in mapping.get_frame_lists().items()
            if len(values) != frame_count
        ]
        if length_mismatch_messages:
            cause = f"each list must have {frame_count} entries, but {format_list(length_mismatch_messages)}"
            raise DataError(path, cause)
        if self.has_original_frame_indices:
            return mapping
        return subsample_temporal_mapping(mapping, self._stored_indices)

    @property
    def size(self) -> ImageSize:
        """The (width, height) in pixels."""
        return self.video_format.size

    @property
    def frame_count(self) -> int:
        """The number of frames after subsampling by `frame_step` and padding to `padded_to`."""
        return self.video_format.frames

    @property
    def T_world_camera(self) -> Poses:
        """The read-only camera-to-world poses, (frames, 4, 4), with OpenCV axes and in meters."""
        return self._cameras.T_world_camera

    @property
    def K(self) -> FloatArray:
        """The read-only intrinsics, (frames, 3, 3), with pixel centers at integer coordinates."""
        return self._cameras.K

    @property
    def scene_frames(self) -> NDArray[np.int64]:
        """The simulation frame number that each video frame shows, with shape (frames,)."""
        return np.array(self.temporal_mapping.source_motion_frame, np.int64)

    @property
    def scene_times_s(self) -> FloatArray:
        """The scene time of each frame in seconds, (frames,)."""
        return np.array(self.temporal_mapping.timestamps_seconds)

    @property
    def caption(self) -> str:
        """The full caption: the content, camera and motion sentences."""
        return bounded_io.read_text(self.get_path(layout.CAPTION_FILE)).strip()

    @property
    def trajectory_caption(self) -> str:
        """The description of the camera's trajectory, or "" if the clip has none."""
        if not self.has_file(layout.TRAJECTORY_CAPTION_FILE):
            return ""
        return bounded_io.read_text(self.get_path(layout.TRAJECTORY_CAPTION_FILE)).strip()

    @cached_property
    def object_poses(self) -> ObjectPoses:
        """The content of `object_poses.npz`, subsampled by `frame_step`."""
        path, poses = self._parse_file(
            layout.OBJECT_POSES_FILE, parse_object_poses, npz_io.MAX_NPZ_BYTES
        )
        T_world_object, instance_ids = poses.T_world_object, poses.instance_ids
        frame_count = self._stored_cameras.video_format.frames
        if instance_ids.ndim != 1 or T_world_object.shape != (frame_count, len(instance_ids), 4, 4):
            raise DataError(
                path,
                f"T_world_object has shape {T_world_object.shape} and instance_ids has shape "
                f"{instance_ids.shape}; expected ({frame_count}, N, 4, 4) and (N,)",
            )
        if self.has_original_frame_indices:
            return poses
        return replace(poses, T_world_object=self._subsample_array(T_world_object))

    @cached_property
    def rigid_object_poses(self) -> ObjectPoses:
        """The `object_poses` as rigid transforms, with any object scale from Blender removed."""
        return self.object_poses.remove_scale(self.get_path(layout.OBJECT_POSES_FILE))

    def _check_frame_size(self, path: Path, frame: NDArray[Any]) -> NDArray[Any]:
        """Return `frame`, or raise a DataError naming `path` if its size is not `self.size`."""
        if (actual_size := frame.shape[1::-1]) != self.size:
            cause = "is {}×{}, but its cameras are for {}×{}".format(*actual_size, *self.size)
            raise DataError(path, f"{cause}; restore the file")
        return frame

    def get_stored_indices(self, indices: Iterable[int] | None = None) -> list[int]:
        """Map frame indices of the clip to frame indices of its files.

        Args:
            indices: The clip's frame indices. The default is all of them.

        Returns:
            One index into the files for each of `indices`.
        """
        if indices is None:
            indices = range(self.frame_count)
        return [self._stored_indices[index] for index in indices]

    def frames(self, indices: Iterable[int] | None = None, *, lossless: bool = True) -> video.Video:
        """Read RGB frames into one array.

        Args:
            indices: The frame indices, in any order. The default is all frames.
            lossless: If False, read the mp4, which is about ten times faster.

        Returns:
            A uint8 array of shape (frames, height, width, 3).

        Raises:
            DataError: The video is missing or corrupt, or its frame size differs from `size`.
        """
        path = self.get_video_path(lossless)
        frames = video.read_video(path, self.get_stored_indices(indices))
        self._check_frame_size(path, frames[0])
        return frames

    def iter_video_frames(
        self, video_file_name: str, indices: Iterable[int] | None = None
    ) -> Iterator[NDArray[Any]]:
        """Decode one of the clip's videos frame by frame.

        Args:
            video_file_name: One of `layout.VIDEO_FILES`.
            indices: The frame indices. The default is all frames.

        Yields:
            An array of shape (height, width) or (height, width, 3) for each frame, in the pixel
            format `PIXEL_FORMATS_BY_FILE_NAME[video_file_name]`.

        Raises:
            DataError: The video is missing or corrupt, or its frame size differs from `size`.
        """
        self.verify_checksum(video_file_name)
        path, stored_indices = self.get_path(video_file_name), self.get_stored_indices(indices)
        for frame in video.iter_video_frames(
            path, stored_indices, PIXEL_FORMATS_BY_FILE_NAME[video_file_name]
        ):
            yield self._check_frame_size(path, frame)

    def iter_images(
        self, indices: Iterable[int] | None = None, lossless: bool = True
    ) -> Iterator[video.Image]:
        """Decode RGB frames one at a time.

        Args:
            indices: The frame indices. The default is all frames.
            lossless: If False, read the mp4.

        Returns:
            An iterator of uint8 arrays of shape (height, width, 3).
        """
        return self.iter_video_frames(
            layout.LOSSLESS_VIDEO_FILE if lossless else layout.VIDEO_FILE, indices
        )

    def depths_m(self, indices: Iterable[int] | None = None) -> Iterator[DepthMap]:
        """Decode depth maps one at a time.

        Args:
            indices: The frame indices. The default is all frames.

        Returns:
            An iterator of float32 arrays of shape (height, width), in meters along the optical
            axis. The value 0 marks the sky, and −1 marks a pixel where depth estimation failed.

        Raises:
            DataError: The depth video is missing or corrupt.
        """
        return map(convert_depth_to_meters, self.iter_video_frames(layout.DEPTH_FILE, indices))

    def is_estimated(self, video_file_name: str) -> bool:
        """Return whether the video `video_file_name` exists and is tagged as estimated rather than rendered.

        `ESTIMATED_LAYER_TAGS` are stored in the video container, so that even a copy of the file
        can't be mistaken for rendered ground truth.

        Args:
            video_file_name: `layout.DEPTH_FILE` or `layout.INSTANCES_FILE`.
        """
        if not self.has_file(video_file_name):
            return False
        return (
            ESTIMATED_LAYER_TAGS.items()
            <= video.read_video_tags(self.require_path(video_file_name)).items()
        )

    def instances(self, indices: Iterable[int] | None = None) -> Iterator[NDArray[np.uint8]]:
        """Decode instance id maps one at a time.

        Args:
            indices: The frame indices. The default is all frames.

        Returns:
            An iterator of uint8 arrays of shape (height, width), with each pixel's instance id.

        Raises:
            DataError: The instance video is missing or corrupt.
        """
        return self.iter_video_frames(layout.INSTANCES_FILE, indices)

    def iter_masks(self, indices: Iterable[int] | None = None) -> Iterator[NDArray[np.bool_]]:
        """Decode masks one at a time.

        Args:
            indices: The frame indices. The default is all frames.

        Returns:
            An iterator of bool arrays of shape (height, width), in which scored pixels are True.

        Raises:
            DataError: The clip has no mask, or its mask file is corrupt.
        """  # noqa: DOC202 (`FileClip` returns the masks)
        raise DataError(self.directory, "has no mask; only `import videos --masks DIR` adds masks")

    @property
    def relative_path(self) -> str:
        """The clip's directory relative to its dataset's root."""
        return "/".join(self.directory.parts[-2:])

    def frames_showing(self, scene_frames: Iterable[int]) -> list[int]:
        """Map `scene_frames` to frame indices of this clip.

        Args:
            scene_frames: The scene frames to look up.

        Returns:
            For each of `scene_frames`, the index of the last frame that shows it.

        Raises:
            DataError: No frame shows one of `scene_frames`.
        """
        index_by_scene_frame = {
            scene_frame: index for index, scene_frame in enumerate(self.scene_frames.tolist())
        }
        try:
            return [index_by_scene_frame[scene_frame] for scene_frame in scene_frames]
        except KeyError as error:
            cause = f"has no frame with scene frame number {error}; run `validate`"
            raise DataError(self.directory, cause) from None
