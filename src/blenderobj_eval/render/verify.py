"""Verify that a dataset matches the suite that its manifest names."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from ..dataset import layout
from ..dataset.clip import Clip
from ..dataset.manifest import RenderedCaseRecord
from ..dataset.patterns import Pattern
from ..dataset.reader import Dataset
from ..errors import DataError, ItemError, UsageError, collect_errors, raise_if_errors
from ..execution import executor
from ..execution.executor import ExecutionConfig, ResourceRequirements, Task
from ..formatting import format_list
from ..geometry.poses import Poses
from ..storage.video import Image
from . import suite_data
from .options import RenderOptions
from .plan import RenderPlan, format_scene_name
from .rig import Trajectory
from .suites import SUITES

_CAMERA_MATRIX_TOLERANCE = 1e-12  # `np.sin` differs in the last bit between processors
MAX_THUMBNAIL_ERROR_LEVELS = 10  # the mean absolute 8-bit difference from the reference
_MIN_COMPARABLE_WIDTH_PX = 48  # a narrower image has too few pixels per thumbnail tile


@dataclass(frozen=True)
class VerificationResult:
    """The differences between a dataset and the suite that its manifest names."""

    mismatches: list[ItemError]
    thumbnail_mae_levels: list[float]  # each frame's mean absolute error, in 8-bit levels


def _are_poses_close(expected_poses: Poses, actual_poses: Poses) -> bool:
    return len(expected_poses) == len(actual_poses) and np.allclose(
        expected_poses, actual_poses, rtol=0, atol=_CAMERA_MATRIX_TOLERANCE
    )


def _iter_mismatched_annotation_names(
    clip: Clip, trajectory: Trajectory, pattern: Pattern, T_world_object: Poses
) -> Iterator[str]:
    """Yield the name of each annotation of `clip` that differs from its expected value.

    The expected values come from `trajectory`, `pattern` and the object poses `T_world_object`.
    """
    scene_frames = list(pattern.scene_frames)
    if not _are_poses_close(trajectory.T_world_camera[: len(scene_frames)], clip.T_world_camera):
        yield "camera poses"
    if not np.allclose(trajectory.K, clip.K, rtol=0, atol=_CAMERA_MATRIX_TOLERANCE):
        yield "intrinsics"
    if clip.scene_frames.tolist() != scene_frames:
        yield "scene times"
    if not np.array_equal(T_world_object[scene_frames], clip.object_poses.T_world_object):
        yield "object poses"


def _iter_thumbnail_mae_levels(
    clip: Clip, thumbnails_by_frame_index: dict[int, Image]
) -> Iterator[float]:
    """Yield the mean absolute difference between each comparable frame and its reference thumbnail.

    `thumbnails_by_frame_index` holds thumbnails of the `forward` clip, keyed by frame index. A frame of
    `clip` is comparable if it shows the same scene frame as that clip. Only frame 0 is independent
    of the clip length, so only frame 0 is compared if `clip.frame_count` is not
    `suite_data.REFERENCE_FRAME_COUNT`.
    """
    stop_index = clip.frame_count if clip.frame_count == suite_data.REFERENCE_FRAME_COUNT else 1
    frame_indices = [
        i for i in range(stop_index) if i in thumbnails_by_frame_index and clip.scene_frames[i] == i
    ]
    images = clip.iter_images(frame_indices) if frame_indices else ()
    for frame_index, image in zip(frame_indices, images, strict=True):
        thumbnail = suite_data.compute_thumbnail(image)
        reference_thumbnail = thumbnails_by_frame_index[frame_index]
        top_row = (len(reference_thumbnail) - len(thumbnail)) // 2
        yield float(
            np.abs(
                reference_thumbnail[top_row : top_row + len(thumbnail)].astype(int) - thumbnail
            ).mean()
        )


def _verify_scene(
    dataset: Dataset,
    cases: list[RenderedCaseRecord],
    plan: RenderPlan,
    thumbnails_by_key: dict[str, Image],
) -> VerificationResult:
    """Compare `cases`, which belong to one scene, with `plan` and `thumbnails_by_key`."""
    suite_name = plan.options.suite
    result = VerificationResult(mismatches=[], thumbnail_mae_levels=[])
    expected_case_keys = {(case.source, case.target, case.pattern) for case in plan.cases}
    trajectories_by_name = {
        trajectory.name: trajectory for trajectory in plan.camera_rig.trajectories
    }
    T_world_object = suite_data.load_motion(SUITES[suite_name].scene_set, plan.scene_index)
    clip_keys_by_directory: dict[str, tuple[str, str]] = {}  # (trajectory, pattern) names
    for case in cases:
        source_clip_key, target_clip_key = (
            layout.parse_clip_directory(path)[1:] for path in (case.source, case.target)
        )
        has_expected_id = case.case_id == layout.format_case_id(
            plan.directory.name, source_clip_key[0], *target_clip_key
        )
        if has_expected_id and (source_clip_key[0], *target_clip_key) in expected_case_keys:
            clip_keys_by_directory |= {case.source: source_clip_key, case.target: target_clip_key}
        else:
            cause = f"{case.case_id} is not a case of {suite_name}"
            result.mismatches.append(ItemError(layout.MANIFEST_FILE, cause))
    for clip_directory, (trajectory_name, pattern_name) in clip_keys_by_directory.items():
        clip, trajectory = dataset.get_clip(clip_directory), trajectories_by_name[trajectory_name]
        pattern = next(pattern for pattern in trajectory.patterns if pattern.name == pattern_name)
        thumbnails_by_frame_index = {}
        for frame_index in range(clip.frame_count):
            thumbnail_key = suite_data.format_thumbnail_key(
                plan.scene_index, trajectory_name, frame_index
            )
            if thumbnail_key in thumbnails_by_key:
                thumbnails_by_frame_index[frame_index] = thumbnails_by_key[thumbnail_key]
        with collect_errors(result.mismatches):
            mismatched_annotation_names = list(
                _iter_mismatched_annotation_names(clip, trajectory, pattern, T_world_object)
            )
            thumbnail_mae_levels = list(_iter_thumbnail_mae_levels(clip, thumbnails_by_frame_index))
            result.thumbnail_mae_levels.extend(thumbnail_mae_levels)
            result.mismatches.extend(
                ItemError(
                    clip_directory, f"the {annotation_name} differ from those of {suite_name}"
                )
                for annotation_name in mismatched_annotation_names
            )
            if (
                max_mae_levels := max(thumbnail_mae_levels, default=0)
            ) > MAX_THUMBNAIL_ERROR_LEVELS:
                cause = (
                    f"the frames differ from those of {suite_name} (thumbnail error: "
                    f"{max_mae_levels:.1f} 8-bit levels, limit: {MAX_THUMBNAIL_ERROR_LEVELS})"
                )
                result.mismatches.append(ItemError(clip_directory, cause))
    return result


def _infer_render_options(dataset: Dataset) -> RenderOptions:
    """Return the render options that the manifest of `dataset` implies.

    Raise DataError if the manifest's suite is unknown, or does not match its cases or video format.
    """
    declared_suite, video_info = dataset.manifest.suite, dataset.require_rendered("a suite").video
    manifest_path = dataset.root / layout.MANIFEST_FILE
    if declared_suite.name not in SUITES:
        raise DataError(
            manifest_path,
            f"names the suite {declared_suite.name}, which this release does not define "
            f"(defined suites: {format_list(SUITES)}); upgrade blenderobj-eval",
        )
    empty_digests_by_case_id = dict.fromkeys((case.case_id for case in dataset.manifest.cases), "")
    actual_suite = declared_suite.replace(
        size=f"{video_info.width}x{video_info.height}", frames=video_info.frames
    )
    expected_suite = actual_suite.replace(
        cases=SUITES[declared_suite.name].case_count
    ).with_fingerprint(empty_digests_by_case_id)
    if expected_suite != declared_suite:
        difference_texts = [
            f"suite.{key} is {getattr(declared_suite, key)}, expected {expected_value}"
            for key, expected_value in expected_suite
            if getattr(declared_suite, key) != expected_value
        ]
        raise DataError(
            manifest_path,
            f"the suite record does not match the dataset ({'; '.join(difference_texts)}); "
            "run `convert` again",
        )
    try:
        return RenderOptions(
            declared_suite.name, size=str(actual_suite.size), frames=video_info.frames
        )
    except UsageError as error:
        raise DataError(
            manifest_path, f"{declared_suite.name} does not support this clip format: {error}"
        ) from None


def verify_suite(
    dataset: Dataset, compare_images: bool, execution_config: ExecutionConfig = ExecutionConfig()
) -> VerificationResult:
    """Compare `dataset` with the suite that its manifest names.

    Args:
        dataset: A valid dataset that names a suite. It may contain any subset of the cases.
        compare_images: Whether to also decode frames and compare them with the reference thumbnails.
        execution_config: The executor's settings.

    Returns:
        The mismatches, and the mean absolute error of each compared thumbnail.
    """
    options = _infer_render_options(dataset)
    tasks = []
    result = VerificationResult(mismatches=[], thumbnail_mae_levels=[])
    suite = SUITES[options.suite]
    scene_indices_by_name = {
        format_scene_name(scene_index, options): scene_index
        for scene_index in range(suite.scene_count)
    }
    thumbnails_by_key = {}
    if compare_images and dataset.require_rendered().video.width >= _MIN_COMPARABLE_WIDTH_PX:
        thumbnails_by_key = suite_data.load_thumbnails(options.suite)
    cases_by_scene = defaultdict(list)
    for case in dataset.get_rendered_records():
        cases_by_scene[case.metadata.scene].append(case)
    for scene_name in dataset.scenes:
        if scene_name not in scene_indices_by_name:
            cause = f"{scene_name} is not a scene of {options.suite}"
            result.mismatches.append(ItemError(layout.MANIFEST_FILE, cause))
            continue
        plan = RenderPlan(
            dataset.root / scene_name, scene_indices_by_name[scene_name], options, suite.rig
        )
        verify_function = partial(
            _verify_scene, dataset, cases_by_scene[scene_name], plan, thumbnails_by_key
        )
        tasks.append(Task(scene_name, verify_function))
    for scene_result in executor.run_tasks(
        "Comparing", tasks, execution_config, ResourceRequirements(use_threads=True)
    ).raise_on_error():
        result.mismatches.extend(scene_result.mismatches)
        result.thumbnail_mae_levels.extend(scene_result.thumbnail_mae_levels)
    return result


def check_suite(
    dataset: Dataset, compare_images: bool, execution_config: ExecutionConfig = ExecutionConfig()
) -> VerificationResult:
    """Run `verify_suite` on `dataset`, and return the result if it contains no mismatches.

    Otherwise, raise a DataError that lists the mismatches. With `compare_images`, frames are also
    compared with the reference thumbnails.
    """
    result = verify_suite(dataset, compare_images, execution_config)
    error_heading = f"{dataset.root} does not match the suite {dataset.manifest.suite.name} that its manifest names"
    raise_if_errors(error_heading, result.mismatches)
    return result
