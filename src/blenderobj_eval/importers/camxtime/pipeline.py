"""Implement `import camxtime`: convert the download to a dataset of retiming cases."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path
from typing import Annotated, Literal

from tyro.conf import Suppress

from ...arguments import SymlinkRootArgument, describe_option
from ...dataset import layout, writer
from ...dataset.captions import compose_clip_caption
from ...dataset.cases import compute_view_change, create_case_record
from ...dataset.manifest import (
    Captioning,
    ContentCaption,
    DatasetProtocol,
    Manifest,
    Preprocessing,
    RenderedCaseRecord,
    RenderedManifest,
    VideoFormat,
)
from ...dataset.patterns import (
    Pattern,
    RoundingMode,
    create_patterns,
    get_motion_sentence,
    get_pattern_family,
)
from ...dataset.schemas import TemporalMapping, Transforms
from ...dataset.staging import StagingDirectory
from ...errors import DataError, UsageError
from ...execution import devices, executor
from ...execution.executor import ExecutionConfig, ResourceRequirements, Task
from ...execution.task_cache import TaskCacheEntry
from ...formatting import format_list
from ...geometry.intrinsics import compute_crop_window
from ...image_types import ImageSize
from ...storage import atomic_io, hashing, json_io, value_hashing, video
from ...storage.output_directory import WORK_DIRECTORY_NAME, OutputDirectory
from . import clips
from .cameras import CameraRig, PoseDirection, check_stated_direction, read_camera_rig
from .download import (
    FPS,
    FRAME_COUNT,
    FRAME_SIZE,
    GRID_DIRECTORY,
    PATTERN_VIDEO_DIRECTORIES,
    TRAJECTORY_NAME,
    CamXTimeDownload,
)
from .metadata import read_captions

_RGB_VIDEO_FILE_NAMES = (layout.VIDEO_FILE, layout.LOSSLESS_VIDEO_FILE)
_FRAME_RATE_TOLERANCE_FPS = 0.01  # a video is linked only if its frame rate is this close to `FPS`


@dataclass(frozen=True)
class CamXTimeImportOptions(writer.WriteOptions):
    use: Annotated[
        Literal["videos", "grid"] | None, describe_option(default_text="videos, if present")
    ] = None
    """Use the five pattern videos, or extract all seven patterns from the full grid."""
    slowmo: RoundingMode = "floor"
    """How slow motion rounds frame index / 2. CamXTime's dataset card says floor, and its model uses ceil."""
    extrinsics: Annotated[PoseDirection | None, describe_option(default_text="detected")] = None
    """The convention of the unlabeled matrices in src_cam."""
    fov_deg: Annotated[float | None, describe_option("DEGREES")] = None
    """The horizontal field of view, for a download without intrinsics."""
    links_into: SymlinkRootArgument = None
    size: Suppress[ImageSize] = FRAME_SIZE
    frames: Suppress[int] = FRAME_COUNT


@dataclass(frozen=True)
class _TranscodeJob:
    """Input videos to transcode, and the paths of the results relative to the dataset's root."""

    checksum_by_input_path: dict[Path, str]
    transcode: Callable[[Path], clips.ChecksumsByPath]  # the argument is the output directory
    destinations_by_file_name: dict[
        str, list[str]
    ]  # the keys are the files that `transcode` writes
    link_destinations: Sequence[str] = ()  # the paths at which the single input is linked unchanged


def _select_patterns(use_grid: bool, options: CamXTimeImportOptions) -> list[Pattern]:
    """Return the patterns that can be imported.

    If `use_grid` is False, the only bullet-time pattern is the one at the middle frame.
    """
    return [
        pattern
        for pattern in create_patterns(options.frames, options.slowmo)
        if use_grid
        or get_pattern_family(pattern.name) != "bullettime"
        or pattern.scene_frames[0] == options.frames // 2
    ]


def _read_scene_captions(
    download: CamXTimeDownload, use_grid: bool, execution_config: ExecutionConfig
) -> dict[str, str]:
    """Return the caption of each scene that has both a caption and videos."""
    video_directories = (GRID_DIRECTORY,) if use_grid else PATTERN_VIDEO_DIRECTORIES
    scenes = download.list_scenes(*video_directories)
    primary_directory = video_directories[0]
    if not scenes:
        raise DataError(
            download.root, f"has no scenes in {primary_directory}; unpack {primary_directory}.zip"
        )
    metadata_path = download.metadata_path
    caption_by_scene = read_captions(metadata_path)
    scenes_without_caption = [scene for scene in scenes if scene not in caption_by_scene]
    scenes_without_videos = [scene for scene in caption_by_scene if scene not in scenes]
    # If both lists are non-empty, a scene name is probably misspelled.
    if scenes_without_caption and (scenes_without_videos or not caption_by_scene):
        raise DataError(
            metadata_path,
            f"has no row for {format_list(scenes_without_caption)} "
            f"(rows that match no scene: {format_list(scenes_without_videos)}); "
            "add the missing rows, or correct their file_name",
        )
    if scenes_without_caption:
        execution_config.notify(
            f"skipped the scenes that have no row in {metadata_path.name}: "
            f"{format_list(scenes_without_caption)}"
        )
    if scenes_without_videos:
        execution_config.notify(
            f"skipped the scenes that have no videos in {primary_directory}: "
            f"{format_list(scenes_without_videos)}"
        )
    return {scene: caption_by_scene[scene] for scene in scenes if scene in caption_by_scene}


def _open_bullet_time_frames(
    download: CamXTimeDownload, scene: str, use_grid: bool
) -> tuple[ImageSize, Callable[[Sequence[int]], Iterator[video.Image]]]:
    """Return a frame size, and a function that decodes one scene frame of `scene` by camera index."""

    def read_grid_frames(camera_indices: Sequence[int]) -> Iterator[video.Image]:
        for camera_index in camera_indices:
            grid_video_path = download.get_grid_video_path(scene, camera_index)
            yield from video.iter_video_frames(grid_video_path, [0])

    if use_grid:
        video_info = video.probe_video(download.get_grid_video_path(scene, 0))
        return (video_info.width, video_info.height), read_grid_frames
    path = download.get_pattern_video_path(scene, "bullettime")
    video_info = video.probe_video(path)
    return (video_info.width, video_info.height), partial(video.iter_video_frames, path)


def _plan_pattern_video_jobs(
    download: CamXTimeDownload,
    scene: str,
    rig: CameraRig,
    selected_patterns: list[Pattern],
    options: CamXTimeImportOptions,
) -> Iterator[_TranscodeJob]:
    """Check the source video and each pattern video of `scene`, and yield a job for each."""
    clip_directories_by_video_path = {
        download.get_source_video_path(scene): [layout.get_source_directory(scene, TRAJECTORY_NAME)]
    }
    for pattern in selected_patterns:
        video_path = download.get_pattern_video_path(scene, get_pattern_family(pattern.name))
        target_directory = layout.get_target_directory(scene, TRAJECTORY_NAME, pattern.name)
        clip_directories_by_video_path.setdefault(video_path, []).append(target_directory)
    for video_path, clip_directories in clip_directories_by_video_path.items():
        video_info = video.probe_video(video_path)
        clips.check_frame_size(
            video_path, (video_info.width, video_info.height), rig.native_size, options.size
        )
        # A source may be longer, because loaders read only its first frames.
        is_source_only = clip_directories[-1].startswith(layout.SOURCE_DIRECTORY)
        if video_info.frames < options.frames or (
            video_info.frames > options.frames and not is_source_only
        ):
            raise DataError(
                video_path,
                f"has {video_info.frames} frames; expected {options.frames}. Download the file again",
            )
        destinations_by_file_name = {
            file_name: [
                layout.get_relative_path(directory, file_name) for directory in clip_directories
            ]
            for file_name in _RGB_VIDEO_FILE_NAMES
        }
        has_output_shape = (video_info.width, video_info.height, video_info.frames) == (
            *options.size,
            options.frames,
        )
        can_link = has_output_shape and abs(video_info.fps - FPS) < _FRAME_RATE_TOLERANCE_FPS
        link_destinations = destinations_by_file_name.pop(layout.VIDEO_FILE) if can_link else []
        transcode = partial(
            clips.transcode_video,
            video_path,
            list(destinations_by_file_name),
            options.size,
            options.frames,
        )
        yield _TranscodeJob(
            {video_path: hashing.hash_file(video_path)},
            transcode,
            destinations_by_file_name,
            link_destinations,
        )


def _plan_grid_job(
    download: CamXTimeDownload,
    scene: str,
    rig: CameraRig,
    selected_patterns: list[Pattern],
    options: CamXTimeImportOptions,
    thread_count: int,
) -> _TranscodeJob:
    """Return the job that extracts `selected_patterns` from the per-camera videos of `scene`.

    The job uses `thread_count` threads, and checks the frame sizes against `rig.native_size`.
    """
    camera_video_paths = [
        download.get_grid_video_path(scene, index) for index in range(options.frames)
    ]
    destinations_by_file_name = {}
    for pattern, file_name in product(selected_patterns, _RGB_VIDEO_FILE_NAMES):
        clip_directories = [layout.get_target_directory(scene, TRAJECTORY_NAME, pattern.name)]
        if pattern == selected_patterns[0]:  # the first pattern, `forward`, is also the source
            clip_directories.append(layout.get_source_directory(scene, TRAJECTORY_NAME))
        destinations_by_file_name[f"{pattern.name}/{file_name}"] = [
            layout.get_relative_path(directory, file_name) for directory in clip_directories
        ]
    transcode = partial(
        clips.transcode_grid,
        camera_video_paths,
        selected_patterns,
        rig.native_size,
        options.size,
        thread_count,
    )
    return _TranscodeJob(
        {path: hashing.hash_file(path) for path in camera_video_paths},
        transcode,
        destinations_by_file_name,
    )


def _link_previous_outputs(dataset_root: Path, job: _TranscodeJob, job_directory: Path) -> None:
    """Link the outputs of `job` that exist in `dataset_root` into `job_directory`.

    The task cache then reuses these videos of an earlier import if they are still valid.
    """
    for file_name, relative_paths in job.destinations_by_file_name.items():
        with suppress(OSError):
            if not (job_directory / file_name).exists():
                atomic_io.link_or_copy_file(
                    dataset_root / relative_paths[0], job_directory / file_name
                )


def _transcode_and_stage_videos(
    staging: StagingDirectory,
    jobs: list[_TranscodeJob],
    options: CamXTimeImportOptions,
    execution_config: ExecutionConfig,
) -> None:
    """Run the `jobs` whose outputs are not cached, and stage each video at its destinations."""
    cache_directory = staging.root / WORK_DIRECTORY_NAME
    tasks = []
    for job in jobs:
        # Link first, so that a link that can't be created fails before the encoding.
        input_path, sha256 = next(iter(job.checksum_by_input_path.items()))
        for relative_path in job.link_destinations:
            staging.put_video(relative_path, input_path, sha256)
        is_grid_job = len(job.checksum_by_input_path) > 1
        # The frames of a pattern video do not depend on --slowmo.
        slowmo_rounding = options.slowmo if is_grid_job else None
        digest = value_hashing.compute_digest(
            [*job.checksum_by_input_path.values()],
            options.size,
            options.frames,
            slowmo_rounding,
            job.destinations_by_file_name,
        )
        job_directory = cache_directory / "videos" / digest
        if staging.previous_manifest:
            _link_previous_outputs(staging.root, job, job_directory)
        output_paths = [job_directory / file_name for file_name in job.destinations_by_file_name]
        cache_entry = TaskCacheEntry.from_inputs(cache_directory, digest, outputs=output_paths)
        tasks.append(Task(str(input_path), partial(job.transcode, job_directory), cache_entry))
    checksums_per_job = executor.run_tasks("Importing", tasks, execution_config).raise_on_error()
    for job, task, checksum_by_file_name in zip(jobs, tasks, checksums_per_job, strict=True):
        assert task.cache_entry
        for file_name, output_path in zip(
            job.destinations_by_file_name, task.cache_entry.outputs, strict=True
        ):
            for relative_path in job.destinations_by_file_name[file_name]:
                staging.put_video(
                    relative_path, output_path, checksum_by_file_name[file_name], "hardlink"
                )


def _stage_scene_metadata(
    staging: StagingDirectory,
    scene: str,
    scene_index: int,
    content_caption: str,
    rig: CameraRig,
    selected_patterns: list[Pattern],
    output_size: ImageSize,
) -> list[RenderedCaseRecord]:
    """Stage the JSON files and caption of each clip of `scene`, and return the case records.

    There is one case for each of `selected_patterns`. The intrinsics of `rig` are converted to
    `output_size`, and each caption is composed of `content_caption` and the pattern's motion
    sentence.
    """
    K = (
        compute_crop_window(rig.native_size, output_size, "crop").compute_resize_matrix(output_size)
        @ rig.K
    )
    transforms_json = json_io.encode_json(
        Transforms.from_arrays(output_size, FPS, rig.T_world_camera, K)
    )

    def stage_clip_metadata(clip_directory: str, pattern: Pattern) -> str:
        caption = compose_clip_caption(content_caption, "", get_motion_sentence(pattern.name) or "")
        temporal_mapping = TemporalMapping.from_scene_frames(
            pattern.scene_frames, FPS, pattern.time_stride
        )
        staging.put_bytes(
            layout.get_relative_path(clip_directory, layout.TRANSFORMS_FILE), transforms_json
        )
        staging.put_bytes(
            layout.get_relative_path(clip_directory, layout.TEMPORAL_MAPPING_FILE),
            json_io.encode_json(temporal_mapping),
        )
        staging.put_bytes(
            layout.get_relative_path(clip_directory, layout.CAPTION_FILE), caption.encode()
        )
        return caption

    stage_clip_metadata(layout.get_source_directory(scene, TRAJECTORY_NAME), selected_patterns[0])
    zero_view_change = compute_view_change(rig.T_world_camera, rig.T_world_camera)
    records = []
    for pattern in selected_patterns:
        caption = stage_clip_metadata(
            layout.get_target_directory(scene, TRAJECTORY_NAME, pattern.name), pattern
        )
        records.append(
            create_case_record(
                scene,
                scene_index,
                TRAJECTORY_NAME,
                TRAJECTORY_NAME,
                pattern.name,
                caption,
                zero_view_change,
            )
        )
    return records


def import_camxtime(
    download_directory: Path,
    output_root: Path,
    options: CamXTimeImportOptions = CamXTimeImportOptions(),
    execution_config: ExecutionConfig = ExecutionConfig(),
) -> Manifest:
    """Create or update the dataset in `output_root` from `download_directory`.

    Only the videos whose inputs changed are encoded.
    """
    if options.fov_deg is not None and not 0 < options.fov_deg < 180:
        raise UsageError(f"--fov-deg must be between 0 and 180, not {options.fov_deg:g}")
    download = CamXTimeDownload.from_directory(download_directory, options.links_into)
    pattern_video_scenes = download.list_scenes(*PATTERN_VIDEO_DIRECTORIES)
    grid_scenes = download.list_scenes(GRID_DIRECTORY)
    use_grid = options.use == "grid"
    if options.use is None and grid_scenes:
        use_grid = not pattern_video_scenes
        if pattern_video_scenes:
            execution_config.notify(
                "using the five pattern videos; --use grid extracts all seven patterns"
            )
    caption_by_scene = _read_scene_captions(download, use_grid, execution_config)
    selected_patterns = _select_patterns(use_grid, options)
    core_count = execution_config.worker_count or devices.get_core_count()
    # The last batch has fewer scenes than cores, so each of its scenes uses several threads.
    last_batch_scenes = list(caption_by_scene)[len(caption_by_scene) // core_count * core_count :]

    def plan_scene_jobs(scene: str) -> tuple[CameraRig, list[_TranscodeJob]]:
        camera_paths = download.list_camera_files(scene, use_grid)
        rig = read_camera_rig(camera_paths, options.frames, options.extrinsics, options.fov_deg)
        if options.extrinsics:
            frame_size, read_frames = _open_bullet_time_frames(download, scene, use_grid)
            check_stated_direction(
                camera_paths[0], rig, options.extrinsics, frame_size, read_frames
            )
        if use_grid:
            thread_count = (
                math.ceil(core_count / len(last_batch_scenes)) if scene in last_batch_scenes else 1
            )
            return rig, [
                _plan_grid_job(download, scene, rig, selected_patterns, options, thread_count)
            ]
        return rig, list(_plan_pattern_video_jobs(download, scene, rig, selected_patterns, options))

    tasks = [Task(scene, partial(plan_scene_jobs, scene)) for scene in caption_by_scene]
    scene_plans = executor.run_tasks(
        "Checking", tasks, execution_config, ResourceRequirements(use_threads=True)
    ).raise_on_error()

    def build_manifest(staging: StagingDirectory) -> Manifest:
        _transcode_and_stage_videos(
            staging, [job for _, jobs in scene_plans for job in jobs], options, execution_config
        )
        cases = []
        for scene_index, (scene, (rig, _)) in enumerate(
            zip(caption_by_scene, scene_plans, strict=True)
        ):
            cases += _stage_scene_metadata(
                staging,
                scene,
                scene_index,
                caption_by_scene[scene],
                rig,
                selected_patterns,
                options.size,
            )
        width, height = options.size
        pattern_names = [pattern.name for pattern in selected_patterns]
        return RenderedManifest(
            video=VideoFormat(width=width, height=height, frames=options.frames, fps=FPS),
            preprocessing=Preprocessing(reference_from_lossy_video=True),
            protocol=DatasetProtocol(slowmo_rounding=options.slowmo),
            captioning=Captioning(
                motion_sentences={
                    pattern_name: get_motion_sentence(pattern_name) or ""
                    for pattern_name in pattern_names
                },
                content={
                    scene: ContentCaption(text=text) for scene, text in caption_by_scene.items()
                },
            ),
            cases=cases,
        )

    def is_restorable(relative_path: str, imported_path: Path) -> bool:
        """Return whether the download still has the input videos of the file at `relative_path`."""
        clip_directory = "/".join(relative_path.split("/")[:2])
        scene, _, pattern_name = layout.parse_clip_directory(clip_directory)
        has_pattern_video = any(
            pattern.name == pattern_name
            for pattern in _select_patterns(use_grid=False, options=options)
        )
        return scene in grid_scenes or (scene in pattern_video_scenes and has_pattern_video)

    builder = writer.DatasetBuilder(
        "import camxtime",
        download.root,
        build_manifest,
        is_restorable,
        validation_level="structure",
    )
    manifest = writer.write_dataset(output_root, builder, options, execution_config).manifest
    with OutputDirectory(output_root).lock():
        atomic_io.remove_path(output_root / WORK_DIRECTORY_NAME / "videos")
    return manifest
