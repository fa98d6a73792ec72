"""Verify the checksums of a rendered dataset's videos, and decode each distinct video once."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from itertools import product
from statistics import median
from typing import Any

from ...errors import ItemError
from ...execution import executor
from ...execution.executor import ExecutionConfig, ResourceRequirements, Task
from ...execution.task_cache import TaskCacheEntry
from ...storage import atomic_io, hashing, output_directory, user_cache
from .. import layout
from ..checksums import CHECKSUM_MISMATCH_MESSAGE, read_checksums, serialize_checksums
from ..clip import PIXEL_FORMATS_BY_FILE_NAME
from ..patterns import FORWARD_PATTERN, select_most_static_pattern
from ..reader import Dataset
from .structure import ValidFiles

_DECODING_CACHE_VERSION = 3  # part of the cache key; increment it when `decoding.py` changes
# The videos that one task decodes. The slowest group is first, so that workers finish together.
_VIDEO_FILE_GROUPS = (
    (layout.VIDEO_FILE, layout.LOSSLESS_VIDEO_FILE),
    (layout.DEPTH_FILE,),
    (layout.INSTANCES_FILE,),
)
_MAX_FREE_SPACE_VIOLATION_FRACTION = 0.1
_MIN_MEDIAN_TRACKED_FRACTION = 0.25
_FPS_TOLERANCE = 0.01
_WRITE_PERMISSION_BITS = 0o222


@dataclass(frozen=True)
class _DecodingCheck:
    """A cacheable measurement of a clip, and the function that converts its result to errors."""

    clip_directory: str
    cache_key: Any  # identifies the content of all inputs of `measure_content`
    measure_content: Callable[[], Any]
    iter_errors: Callable[[Any], Iterator[ItemError]]


def _call_decoding_function(function_name: str, *arguments: Any) -> Any:
    """Import the `decoding` module, and call its function `function_name` with `arguments`."""
    from . import decoding  # importing OpenCV takes longer than a fully cached validation

    return getattr(decoding, function_name)(*arguments)


def verify_video_checksums(
    dataset: Dataset,
    valid_files: ValidFiles,
    execution_config: ExecutionConfig,
    errors: list[ItemError],
) -> dict[str, str]:
    """Return the SHA-256 of each video in `valid_files`, keyed by root-relative path.

    The hash cache is bypassed. An error is appended to `errors` for each video that is unreadable
    or differs from its recorded checksum.
    """
    paths_by_inode: dict[tuple[int, int], list[str]] = defaultdict(list)
    for directory, valid_file_names in valid_files.items():
        for video_file_name in layout.VIDEO_FILES:
            if video_file_name in valid_file_names:
                relative_path = layout.get_relative_path(directory, video_file_name)
                file_stat = os.stat(dataset.root / relative_path)
                paths_by_inode[file_stat.st_dev, file_stat.st_ino].append(relative_path)
    tasks = [
        Task(
            relative_path,
            partial(hashing.hash_file, dataset.root / relative_path, bypass_cache=True),
        )
        for relative_path, *_ in paths_by_inode.values()
    ]
    requirements = ResourceRequirements(use_threads=True)
    task_results = executor.run_tasks("Hashing", tasks, execution_config, requirements)
    errors += task_results.errors
    checksums_by_path = {}
    for inode, checksum in task_results.get_results_by_key(paths_by_inode).items():
        for relative_path in paths_by_inode[inode]:
            checksums_by_path[relative_path] = checksum
            if dataset.checksums.get(relative_path, checksum) != checksum:
                errors.append(ItemError(relative_path, CHECKSUM_MISMATCH_MESSAGE))
    return checksums_by_path


def record_checksums(dataset: Dataset, checksums_by_path: dict[str, str], is_locked: bool) -> None:
    """Add the new entries of `checksums_by_path` to the `checksums.json` of `dataset`, if it is writable.

    `is_locked` is True if the caller already holds the dataset's lock.
    """
    if checksums_by_path.keys() <= dataset.checksums.keys():
        return
    # Test the mode bits, because os.access allows the superuser to write anywhere.
    if not dataset.root.stat().st_mode & _WRITE_PERMISSION_BITS:
        return
    output_directory.check_no_symlinks(dataset.root / output_directory.WORK_DIRECTORY_NAME)
    dataset_directory = output_directory.OutputDirectory(dataset.root)
    with suppress(OSError), nullcontext() if is_locked else dataset_directory.lock():
        merged_checksums = checksums_by_path | read_checksums(dataset.root)
        atomic_io.write_bytes(
            dataset.root / layout.CHECKSUMS_FILE, serialize_checksums(merged_checksums)
        )


def _iter_video_errors(
    dataset: Dataset, relative_paths: list[str], decoding_result: dict[str, Any]
) -> Iterator[ItemError]:
    """Yield an error for each video whose size, frame count or frame rate contradicts the manifest.

    `decoding_result` is the result of `decode_and_compare_rgb_videos` or `decode_single_video` for the videos
    at `relative_paths`. Frames that differ between the two RGB videos are reported too.
    """
    expected_format = dataset.require_rendered().video
    for path, summary in zip(relative_paths, decoding_result["videos"], strict=True):
        width, height, frame_count, fps = summary
        if (width, height) != expected_format.size:
            yield ItemError(
                path,
                f"is {width}×{height}; expected {expected_format.width}×{expected_format.height}",
            )
        if frame_count != expected_format.frames:
            yield ItemError(
                path, f"decodes to {frame_count} frames; expected {expected_format.frames}"
            )
        if abs(fps - expected_format.require_fps()) > _FPS_TOLERANCE:
            yield ItemError(path, f"has {fps:g} fps; expected {expected_format.fps:g}")
    if mismatched_indices := decoding_result["differing"]:
        yield ItemError(
            relative_paths[0],
            f"differs from {layout.LOSSLESS_VIDEO_FILE} by more than compression noise in "
            f"{len(mismatched_indices)} frames, starting at frame {mismatched_indices[0]}",
        )


def _iter_world_frame_errors(
    directories: list[str], violations: list[tuple[int, int, float]]
) -> Iterator[ItemError]:
    """Yield an error for each pair of clips whose depth maps indicate different world frames.

    Each item of `violations` holds two indices into `directories`, and the fraction of the first
    clip's depth points that lie where the second clip observes free space.
    """
    for index_a, index_b, violation_fraction in violations:
        if violation_fraction > _MAX_FREE_SPACE_VIOLATION_FRACTION:
            yield ItemError(
                layout.get_relative_path(directories[index_a], layout.TRANSFORMS_FILE),
                f"has a different world frame than {directories[index_b]}, which observes free "
                f"space at {violation_fraction:.0%} of this clip's depth points",
            )


def _group_forward_clips(
    valid_files: ValidFiles, checksums_by_path: dict[str, str]
) -> list[list[str]]:
    """Return one list of clip directories per scene, with one `forward` clip per trajectory.

    A clip qualifies if its cameras are in `valid_files` and its depth video is in `checksums_by_path`.
    Scenes with fewer than two such clips are omitted.
    """
    directories_by_scene: dict[str, dict[str, str]] = defaultdict(dict)
    for directory, valid_file_names in valid_files.items():
        scene, trajectory, pattern = layout.parse_clip_directory(directory)
        has_depth = layout.get_relative_path(directory, layout.DEPTH_FILE) in checksums_by_path
        if pattern == FORWARD_PATTERN and layout.TRANSFORMS_FILE in valid_file_names and has_depth:
            directories_by_scene[scene].setdefault(trajectory, directory)
    return [
        list(directories_by_trajectory.values())
        for directories_by_trajectory in directories_by_scene.values()
        if len(directories_by_trajectory) > 1
    ]


def _plan_video_checks(
    dataset: Dataset, valid_files: ValidFiles, checksums_by_path: dict[str, str]
) -> Iterator[_DecodingCheck]:
    """Yield one decoding check for each clip in `valid_files` and each group in `_VIDEO_FILE_GROUPS`.

    Videos that have no entry in `checksums_by_path` are skipped.
    """
    for video_file_names, directory in product(_VIDEO_FILE_GROUPS, valid_files):
        candidate_paths = [
            layout.get_relative_path(directory, video_file_name)
            for video_file_name in video_file_names
        ]
        relative_paths = [path for path in candidate_paths if path in checksums_by_path]
        if not relative_paths:
            continue
        paths = [dataset.root / path for path in relative_paths]
        pixel_format = PIXEL_FORMATS_BY_FILE_NAME[video_file_names[0]]
        if len(paths) == 1:
            measure_content = partial(
                _call_decoding_function, "decode_single_video", *paths, pixel_format
            )
        else:
            measure_content = partial(
                _call_decoding_function, "decode_and_compare_rgb_videos", *paths
            )
        cache_key = pixel_format, [checksums_by_path[path] for path in relative_paths]
        iter_errors = partial(_iter_video_errors, dataset, relative_paths)
        yield _DecodingCheck(directory, cache_key, measure_content, iter_errors)


def _plan_world_frame_checks(
    dataset: Dataset, valid_files: ValidFiles, checksums_by_path: dict[str, str]
) -> Iterator[_DecodingCheck]:
    """Yield one check per scene, which tests that its forward clips have the same world frame."""
    for directories in _group_forward_clips(valid_files, checksums_by_path):
        clips = [dataset.get_clip(directory) for directory in directories]
        depth_checksums = [
            checksums_by_path[layout.get_relative_path(directory, layout.DEPTH_FILE)]
            for directory in directories
        ]
        camera_checksums = [
            hashing.hash_file(clip.get_path(layout.TRANSFORMS_FILE)) for clip in clips
        ]
        yield _DecodingCheck(
            directories[0],
            cache_key=(depth_checksums, camera_checksums),
            measure_content=partial(
                _call_decoding_function, "measure_free_space_violations", clips
            ),
            iter_errors=partial(_iter_world_frame_errors, directories),
        )


def _iter_object_tracking_errors(
    directory: str, tracked_fractions: list[float]
) -> Iterator[ItemError]:
    """Yield an error for `directory` if `tracked_fractions` show that objects aren't at their poses."""
    if tracked_fractions and median(tracked_fractions) < _MIN_MEDIAN_TRACKED_FRACTION:
        yield ItemError(
            layout.get_relative_path(directory, layout.TRANSFORMS_FILE),
            f"the cameras and {layout.OBJECT_POSES_FILE} contradict the depth and the instance ids: "
            f"they move only {median(tracked_fractions):.0%} of an object's points onto that object "
            "in a later frame. Express cameras and object poses in meters, and in one world frame",
        )


def _plan_object_tracking_checks(
    dataset: Dataset, valid_files: ValidFiles, checksums_by_path: dict[str, str]
) -> Iterator[_DecodingCheck]:
    """Yield one check per scene, which compares the object poses with the rendered layers."""
    pose_file_names = layout.TRANSFORMS_FILE, layout.OBJECT_POSES_FILE
    for directories in _group_forward_clips(valid_files, checksums_by_path):
        clips, cache_key = [], []
        for directory in directories:
            layer_checksums = [
                checksums_by_path.get(layout.get_relative_path(directory, file_name))
                for file_name in (layout.DEPTH_FILE, layout.INSTANCES_FILE)
            ]
            if all(layer_checksums) and valid_files[directory].issuperset(pose_file_names):
                clip = dataset.get_clip(directory)
                clips.append(clip)
                cache_key += layer_checksums
                cache_key += [hashing.hash_file(clip.get_path(name)) for name in pose_file_names]
        if clips:
            yield _DecodingCheck(
                clips[0].relative_path,
                cache_key,
                measure_content=partial(_call_decoding_function, "measure_object_tracking", clips),
                iter_errors=partial(_iter_object_tracking_errors, clips[0].relative_path),
            )


def _iter_pose_convention_errors(
    directories: list[str], error: tuple[int, str] | None
) -> Iterator[ItemError]:
    """Yield `error`, the result of `find_pose_convention_error` for the clips in `directories`."""
    if error is not None:
        clip_index, cause = error
        yield ItemError(
            layout.get_relative_path(directories[clip_index], layout.TRANSFORMS_FILE), cause
        )


def _plan_pose_convention_checks(
    dataset: Dataset, valid_files: ValidFiles, checksums_by_path: dict[str, str]
) -> Iterator[_DecodingCheck]:
    """Yield one check per scene, which compares the cameras of each trajectory with its images."""
    metadata_file_names = layout.TRANSFORMS_FILE, layout.TEMPORAL_MAPPING_FILE
    # The nested keys are the scene, the trajectory and the pattern.
    directories_by_scene: dict[str, dict[str, dict[str, str]]] = defaultdict(dict)
    for directory, valid_file_names in valid_files.items():
        has_video = layout.get_relative_path(directory, layout.VIDEO_FILE) in checksums_by_path
        if has_video and valid_file_names.issuperset(metadata_file_names):
            scene, trajectory, pattern = layout.parse_clip_directory(directory)
            directories_by_scene[scene].setdefault(trajectory, {})[pattern] = directory
    for directories_by_trajectory in directories_by_scene.values():
        directories = [
            directory_by_pattern[select_most_static_pattern(directory_by_pattern)]
            for _, directory_by_pattern in sorted(directories_by_trajectory.items())
        ]
        clips = [dataset.get_clip(directory) for directory in directories]
        cache_key = [
            (
                layout.parse_clip_directory(directory)[1:],
                checksums_by_path[layout.get_relative_path(directory, layout.VIDEO_FILE)],
                [hashing.hash_file(clip.get_path(file_name)) for file_name in metadata_file_names],
            )
            for directory, clip in zip(directories, clips, strict=True)
        ]
        yield _DecodingCheck(
            directories[0],
            cache_key,
            measure_content=partial(_call_decoding_function, "find_pose_convention_error", clips),
            iter_errors=partial(_iter_pose_convention_errors, directories),
        )


def validate_video_content(
    dataset: Dataset,
    valid_files: ValidFiles,
    checksums_by_path: dict[str, str],
    execution_config: ExecutionConfig,
) -> list[ItemError]:
    """Decode the videos in `checksums_by_path`, and return the errors in their formats and content.

    Results are cached by content, so identical videos in several directories are decoded once.
    """
    checks = [
        *_plan_video_checks(dataset, valid_files, checksums_by_path),
        *_plan_world_frame_checks(dataset, valid_files, checksums_by_path),
        *_plan_object_tracking_checks(dataset, valid_files, checksums_by_path),
        *_plan_pose_convention_checks(dataset, valid_files, checksums_by_path),
    ]
    cache_directory = user_cache.get_cache_directory()
    tasks = []
    for check in checks:
        cache_entry = TaskCacheEntry.from_inputs(
            cache_directory, "decoded", _DECODING_CACHE_VERSION, check.cache_key
        )
        tasks.append(Task(check.clip_directory, check.measure_content, cache_entry))
    task_results = executor.run_tasks("Decoding", tasks, execution_config)
    errors: list[ItemError] = []
    for outcome, check in zip(task_results.outcomes, checks, strict=True):
        errors += [outcome] if isinstance(outcome, ItemError) else check.iter_errors(outcome)
    return errors
