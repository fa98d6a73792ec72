"""Transcode CamXTime's videos into clips, and return the checksums of the written files."""

import tempfile
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from ...dataset import layout
from ...dataset.patterns import Pattern
from ...errors import DataError
from ...execution import executor
from ...execution.executor import ExecutionConfig, ResourceRequirements, Task
from ...image_types import ImageSize
from ...runs.input_resize import resize_image
from ...storage import hashing, video
from .download import FPS

ChecksumsByPath = dict[str, str]  # the keys are paths relative to the task's output directory


def _encode_and_hash_video(
    output_directory: Path, relative_path: str, frames: Iterable[video.Image]
) -> ChecksumsByPath:
    """Encode `frames` to `relative_path` in `output_directory`, and return the checksum by path.

    The codec is H.264 if `relative_path` ends with `layout.VIDEO_FILE`, and lossless otherwise.
    """
    write_video = (
        video.write_h264
        if relative_path.endswith(layout.VIDEO_FILE)
        else video.write_lossless_video
    )
    write_video(output_directory / relative_path, frames, FPS)
    return {relative_path: hashing.hash_file(output_directory / relative_path)}


def check_frame_size(
    path: Path, actual_size: ImageSize, native_size: ImageSize, output_size: ImageSize
) -> None:
    """Raise DataError if the video at `path` has a frame size that its intrinsics don't describe.

    `actual_size` must equal `output_size` or have the aspect ratio of `native_size`, which is the
    frame size of the intrinsics.
    """
    (width, height), (native_width, native_height) = actual_size, native_size
    if actual_size != output_size and width * native_height != height * native_width:
        raise DataError(
            path,
            f"is {width}×{height}, but its intrinsics are for "
            f"{native_width}×{native_height} frames; download the file again",
        )


def transcode_video(
    input_path: Path,
    file_names: Sequence[str],
    output_size: ImageSize,
    frame_count: int,
    output_directory: Path,
) -> ChecksumsByPath:
    """Transcode the first `frame_count` frames of `input_path`, and return the output checksums.

    The frames are decoded once, resized to `output_size`, and written to each of `file_names` in
    `output_directory`.
    """
    decoded_frames = video.iter_video_frames(input_path, range(frame_count))
    frames: Iterable[video.Image] = (resize_image(frame, output_size) for frame in decoded_frames)
    if len(file_names) > 1:
        frames = list(frames)
    checksum_by_path: ChecksumsByPath = {}
    for file_name in file_names:
        checksum_by_path |= _encode_and_hash_video(output_directory, file_name, frames)
    return checksum_by_path


def transcode_grid(
    camera_video_paths: Sequence[Path],
    patterns: Sequence[Pattern],
    native_size: ImageSize,
    output_size: ImageSize,
    thread_count: int,
    output_directory: Path,
) -> ChecksumsByPath:
    """Encode the videos of `patterns` into `output_directory`, and return their checksums.

    Frame i of a pattern comes from `camera_video_paths[i]`. Each of those videos is decoded once,
    and its frames are resized to `output_size` and buffered on disk. `native_size` is the frame
    size of the intrinsics, which the videos are checked against.
    """
    output_directory.mkdir(parents=True, exist_ok=True)
    frame_shape = output_size[1], output_size[0], 3

    with tempfile.TemporaryDirectory(dir=output_directory) as scratch_directory:

        def get_buffered_frame_path(camera_index: int, scene_frame: int) -> Path:
            return Path(scratch_directory, f"{camera_index}-{scene_frame}")

        def extract_frames(camera_index: int) -> None:
            path = camera_video_paths[camera_index]
            scene_frames = sorted({pattern.scene_frames[camera_index] for pattern in patterns})
            for scene_frame, frame in zip(
                scene_frames, video.iter_video_frames(path, scene_frames), strict=True
            ):
                check_frame_size(path, (frame.shape[1], frame.shape[0]), native_size, output_size)
                get_buffered_frame_path(camera_index, scene_frame).write_bytes(
                    resize_image(frame, output_size).data
                )

        def encode_pattern(pattern: Pattern, file_name: str) -> ChecksumsByPath:
            frames = (
                np.fromfile(get_buffered_frame_path(camera_index, scene_frame), np.uint8).reshape(
                    frame_shape
                )
                for camera_index, scene_frame in enumerate(pattern.scene_frames)
            )
            return _encode_and_hash_video(output_directory, f"{pattern.name}/{file_name}", frames)

        execution_config = ExecutionConfig(worker_count=thread_count)
        requirements = ResourceRequirements(use_threads=True)
        extraction_tasks = [
            Task(str(path), partial(extract_frames, camera_index))
            for camera_index, path in enumerate(camera_video_paths)
        ]
        executor.run_tasks("", extraction_tasks, execution_config, requirements).raise_on_error()
        encoding_tasks = [
            Task(pattern.name, partial(encode_pattern, pattern, file_name))
            for file_name in (layout.VIDEO_FILE, layout.LOSSLESS_VIDEO_FILE)
            for pattern in patterns
        ]
        checksum_by_path: ChecksumsByPath = {}
        for file_checksums in executor.run_tasks(
            "", encoding_tasks, execution_config, requirements
        ).raise_on_error():
            checksum_by_path |= file_checksums
        return checksum_by_path
