"""The `convert` command: arrange raw rendered clips as a dataset, without decoding a video."""

import os
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated

from ..arguments import OptionalFileArgument, describe_option
from ..dataset import commit, layout, writer
from ..dataset.captions import compute_caption_key
from ..dataset.cases import compute_view_change, create_case_record
from ..dataset.clip import Clip
from ..dataset.manifest import (
    CameraFormat,
    Captioning,
    DatasetProtocol,
    Manifest,
    RenderedCaseRecord,
    RenderedManifest,
)
from ..dataset.patterns import RoundingMode, detect_slowmo_rounding
from ..dataset.raw import RawScene
from ..dataset.reader import open_dataset
from ..dataset.schemas import Intrinsics
from ..dataset.selection import SceneSelection, Selection, read_selection
from ..dataset.staging import StagingDirectory
from ..dataset.suite import SuiteInfo, intersect_suites
from ..dataset.symlink_policy import SymlinkPolicy
from ..errors import DataError, collect_errors
from ..execution import executor
from ..execution.executor import ExecutionConfig, ResourceRequirements, Shard, Task
from ..formatting import format_list
from ..storage import json_io
from .caption_selection import select_captions
from .case_selection import PairOptions, ScenePlan, plan_scenes

_MANIFEST_ORIGIN = "convert"  # The value of the manifest's `origin` key.

PinholeParameters = tuple[float, float, float, float]  # The tuple is (fx, fy, cx, cy) in pixels.


@dataclass(frozen=True)
class ConvertOptions(writer.WriteOptions):
    """The options of the `convert` command that select the targets and captions."""

    patterns: Annotated[tuple[str, ...], describe_option("NAME [NAME ...]", "all")] = ()
    """The targets' time patterns."""
    keep_all_targets: bool = False
    """Keep targets that no case uses. --pair-selection implies it."""
    captions: OptionalFileArgument = None
    """Content captions by scene. Without it: the stored captions, or the scenes' descriptions."""
    motion_sentences: OptionalFileArgument = None
    """A custom motion sentence for each time pattern."""


@dataclass(frozen=True)
class ConversionResult(writer.WriteResult):
    unused_target_count: int
    uses_listed_cases: bool  # True if the cases of every scene come from the scene's case list.


def _plan_conversion(
    raw_directory: Path, options: ConvertOptions, pair_options: PairOptions, shard: Shard
) -> list[ScenePlan]:
    return plan_scenes(
        raw_directory, pair_options, options.patterns, options.keep_all_targets, shard
    )


def _detect_slowmo_rounding(plan: ScenePlan) -> RoundingMode:
    """Return how the first `slowmo` target of `plan` rounds times to scene frame indices."""
    for trajectory, pattern in plan.targets:
        if pattern == "slowmo":
            return detect_slowmo_rounding(
                plan.scene.get_clip(trajectory, pattern).scene_frames.tolist()
            )
    return detect_slowmo_rounding([])


def _resolve_captioning(
    plans: list[ScenePlan], options: ConvertOptions, previous_manifest: Manifest | None
) -> Captioning:
    """Return the caption texts of `plans`. The files in `options` override `previous_manifest`."""
    scenes_by_name = {plan.scene.name: plan.scene for plan in plans}
    stored_captioning = previous_manifest.captioning if previous_manifest else None
    patterns = list(dict.fromkeys(pattern for plan in plans for _, pattern in plan.targets))
    return select_captions(
        scenes_by_name, patterns, options.captions, options.motion_sentences, stored_captioning
    )


def stage_clip(
    staging: StagingDirectory, clip_directory: str, clip: Clip, captioning: Captioning
) -> str:
    """Add the files of `clip` to `staging`, and return the caption composed from `captioning`.

    `clip_directory` is the destination directory, relative to the dataset root.
    """
    file_names = {*os.listdir(clip.directory), *layout.REQUIRED_FILES} - {layout.CAPTION_FILE}
    for file_name in set(layout.VIDEO_FILES) - file_names:
        if file_name in clip.checksums and any(clip.directory.glob(f"../../*/*/{file_name}")):
            # Other clips of the scene have `file_name`, so raise an error for the missing video.
            clip.require_path(file_name)
    for file_name in file_names.intersection(layout.DATASET_FILE_PATHS):
        relative_path = layout.get_relative_path(clip_directory, file_name)
        if file_name in layout.VIDEO_FILES:
            staging.put_video(
                relative_path, clip.get_path(file_name), clip.checksums.get(file_name)
            )
        else:
            staging.put_copy(relative_path, clip.get_path(file_name))
    return staging.put_caption(clip_directory, clip, captioning)


def _stage_scene(
    staging: StagingDirectory, plan: ScenePlan, captioning: Captioning
) -> tuple[list[RenderedCaseRecord], set[PinholeParameters]]:
    """Add the files of `plan` to `staging`, with the caption texts in `captioning`.

    Return the case records, and the distinct (fx, fy, cx, cy) intrinsics of the clips in pixels.
    """
    scene = plan.scene
    for file_name in layout.SCENE_FILES:
        if (scene.directory / file_name).exists():
            staging.put_copy(
                f"{layout.SCENES_DIRECTORY}/{scene.name}/{file_name}", scene.directory / file_name
            )
    source_trajectories = dict.fromkeys(case.source for case in plan.cases)
    for source in source_trajectories:
        clip_directory = layout.get_source_directory(scene.name, source)
        stage_clip(staging, clip_directory, scene.get_clip(source), captioning)
    caption_by_target = {}
    for target, pattern in plan.targets:
        clip_directory = layout.get_target_directory(scene.name, target, pattern)
        clip = scene.get_clip(target, pattern)
        caption_by_target[target, pattern] = stage_clip(staging, clip_directory, clip, captioning)

    clip_by_trajectory = scene.load_forward_clips(
        [*source_trajectories, *(target for target, _ in plan.targets)]
    )
    view_change_by_pair = {
        (source, target): compute_view_change(
            clip_by_trajectory[source].T_world_camera, clip_by_trajectory[target].T_world_camera
        )
        for source, target in {(case.source, case.target) for case in plan.cases}
    }
    case_records = [
        create_case_record(
            scene.name,
            plan.scene_number,
            case.source,
            case.target,
            case.pattern,
            caption_by_target[case.target, case.pattern],
            view_change_by_pair[case.source, case.target],
            case.groups,
        )
        for case in plan.cases
    ]
    intrinsic_matrices = [K for clip in clip_by_trajectory.values() for K in clip.K.tolist()]
    return case_records, {(fx, fy, cx, cy) for (fx, _, cx), (_, fy, cy), _ in intrinsic_matrices}


def _stage_pair_selection(
    staging: StagingDirectory,
    plans: list[ScenePlan],
    selection_path: Path | None,
    execution_config: ExecutionConfig,
) -> bool:
    """Stage the pair selection from `selection_path` or the suite. Return whether one was staged.

    The previous dataset's selection is staged as a backup if it differs from the new selection.
    """
    suite_selections_by_scene = {
        plan.scene.name: SceneSelection(selected=plan.suite_pairs)
        for plan in plans
        if plan.suite_pairs
    }
    pairs_by_scene = {}
    if selection_path:
        staging.put_copy(layout.SELECTION_FILE, selection_path)
    elif suite_selections_by_scene:
        selection_json = json_io.encode_json(Selection(scenes=suite_selections_by_scene), indent=1)
        staging.put_bytes(layout.SELECTION_FILE, selection_json)
    if selection_path or suite_selections_by_scene:
        pairs_by_scene = read_selection(staging.path / layout.SELECTION_FILE)

    previous_selection_path = staging.root / layout.SELECTION_FILE
    if staging.previous_manifest and previous_selection_path.is_file():
        with collect_errors([]):  # An unreadable selection is backed up too.
            previous_pairs_by_scene = read_selection(
                SymlinkPolicy(staging.root).check_path(previous_selection_path)
            )
            is_unchanged = all(
                set(previous_pairs_by_scene.get(scene_name, pairs)) == set(pairs)
                for scene_name, pairs in pairs_by_scene.items()
            )
            if pairs_by_scene and is_unchanged:
                return True
        staging.put_copy(
            layout.PREVIOUS_SELECTION_FILE,
            SymlinkPolicy(staging.root).check_path(previous_selection_path),
        )
        execution_config.notify(
            f"{staging.root} no longer uses the previous pair selection; "
            f"to restore that selection, pass --pair-selection {staging.root / layout.PREVIOUS_SELECTION_FILE}"
        )
    return bool(pairs_by_scene)


def _resolve_suite(plans: list[ScenePlan], execution_config: ExecutionConfig) -> SuiteInfo:
    """Return the suite that all `plans` have in common.

    If the scenes were rendered with different Blender versions, return a custom suite and report
    that through `execution_config.notify`.
    """
    suite = intersect_suites(plan.suite for plan in plans)
    if suite.key and not suite.blender:
        blender_versions = sorted({str(plan.suite.blender) for plan in plans})
        execution_config.notify(
            "the scenes were rendered with different Blender versions "
            f"({format_list(blender_versions)}), so the dataset is a custom suite, not {suite.name}"
        )
        return suite.as_custom()
    return suite


def _has_original_raw_file(
    raw_directory: Path, relative_path: str, dataset_file_path: Path
) -> bool:
    """Return whether `raw_directory` has the file that `dataset_file_path` was converted from.

    `relative_path` is `dataset_file_path` relative to the dataset root.
    """
    if relative_path.startswith(layout.SCENES_DIRECTORY):
        original_path = raw_directory / relative_path.removeprefix(f"{layout.SCENES_DIRECTORY}/")
        return writer.has_original(original_path, dataset_file_path)
    role, clip_name, *_ = relative_path.split("/")
    clip_directory = raw_directory.joinpath(*layout.parse_clip_directory(f"{role}/{clip_name}"))
    is_metadata = relative_path.endswith(layout.DATASET_FILE_PATHS[layout.CLIP_METADATA_FILE])
    file_name = layout.CLIP_METADATA_FILE if is_metadata else dataset_file_path.name
    return writer.has_original(clip_directory / file_name, dataset_file_path)


def check_convert_options(
    raw_directory: Path, dataset_root: Path, options: ConvertOptions, shard: Shard
) -> None:
    """Validate `options` as `convert_renders` does, without converting any scene.

    `build_dataset` calls this function to report invalid options before the slow pair measurement.
    """
    plans = _plan_conversion(raw_directory, options, PairOptions(), shard)
    previous_manifest = writer.read_previous_manifest(
        dataset_root, raw_directory, _MANIFEST_ORIGIN, options.overwrite
    )
    _resolve_captioning(plans, options, None if options.overwrite else previous_manifest)


def convert_renders(
    raw_directory: Path,
    dataset_root: Path,
    options: ConvertOptions = ConvertOptions(),
    pair_options: PairOptions = PairOptions(),
    shard: Shard = Shard(),
    execution_config: ExecutionConfig = ExecutionConfig(),
) -> ConversionResult:
    """Create or update the dataset at `dataset_root` from the rendered clips in `raw_directory`.

    The previous dataset is replaced only after the new one is complete and valid.
    """
    plans = _plan_conversion(raw_directory, options, pair_options, shard)

    def stage_dataset(staging: StagingDirectory) -> Manifest:
        captioning = _resolve_captioning(plans, options, staging.previous_manifest)
        tasks = [
            Task(plan.scene.name, partial(_stage_scene, staging, plan, captioning))
            for plan in plans
        ]
        scene_results = executor.run_tasks(
            "Converting", tasks, execution_config, ResourceRequirements(use_threads=True)
        ).raise_on_error()
        has_selection = _stage_pair_selection(
            staging, plans, pair_options.pair_selection, execution_config
        )
        distinct_intrinsics = set().union(*(intrinsics for _, intrinsics in scene_results))
        (fx, fy, cx, cy), *other_intrinsics = distinct_intrinsics
        common_intrinsics = None if other_intrinsics else Intrinsics(fx=fx, fy=fy, cx=cx, cy=cy)
        first_plan = plans[0]
        first_trajectory, _ = first_plan.targets[0]
        return RenderedManifest(
            suite=_resolve_suite(plans, execution_config),
            video=first_plan.scene.get_clip(first_trajectory).video_format,
            camera=CameraFormat(intrinsics=common_intrinsics),
            protocol=DatasetProtocol(
                pair_selection=layout.SELECTION_FILE if has_selection else None,
                slowmo_rounding=_detect_slowmo_rounding(first_plan),
            ),
            captioning=captioning,
            cases=[record for case_records, _ in scene_results for record in case_records],
        )

    has_original = partial(_has_original_raw_file, raw_directory)
    builder = writer.DatasetBuilder(_MANIFEST_ORIGIN, raw_directory, stage_dataset, has_original)
    write_result = writer.write_dataset(dataset_root, builder, options, execution_config)
    target_count = sum(len(plan.targets) for plan in plans)
    used_target_count = len({case.target for case in write_result.manifest.cases})
    return ConversionResult(
        write_result.manifest,
        write_result.validation,
        unused_target_count=target_count - used_target_count,
        uses_listed_cases=all(plan.uses_listed_cases for plan in plans),
    )


def refresh_captions(
    raw_directory: Path | None,
    dataset_root: Path,
    options: ConvertOptions,
    execution_config: ExecutionConfig = ExecutionConfig(),
) -> Manifest:
    """Rewrite only the captions and caption keys in `dataset_root`, and return the new manifest.

    The scene descriptions are read from `raw_directory`, unless `raw_directory` is None.
    """
    commit.finish_interrupted_update(dataset_root)
    origin = open_dataset(dataset_root).require_rendered("--captions-only").origin
    if origin not in (_MANIFEST_ORIGIN, "fetch"):
        raise DataError(
            dataset_root,
            f"was written by `{origin}`, so --captions-only cannot rewrite the captions; "
            f"edit the captions in the input files, and run `{origin}` again",
        )

    def stage_captions(staging: StagingDirectory) -> Manifest:
        dataset = open_dataset(dataset_root)
        clip_directories = [
            *dataset.list_clip_directories(layout.SOURCE_DIRECTORY),
            *dataset.list_clip_directories(layout.TARGET_DIRECTORY),
        ]
        scenes_by_name, patterns = {}, []
        for scene_name, _, pattern in map(layout.parse_clip_directory, clip_directories):
            scenes_by_name[scene_name] = (
                RawScene(raw_directory / scene_name) if raw_directory else None
            )
            patterns.append(pattern)
        captioning = select_captions(
            scenes_by_name,
            patterns,
            options.captions,
            options.motion_sentences,
            dataset.manifest.captioning,
        )
        caption_key_by_directory = {}
        for clip_directory in clip_directories:
            caption = staging.put_caption(
                clip_directory, dataset.get_clip(clip_directory), captioning
            )
            caption_key_by_directory[clip_directory] = compute_caption_key(caption)
        if missing_targets := [
            case.target for case in dataset.records if case.target not in caption_key_by_directory
        ]:
            raise DataError(
                dataset_root / missing_targets[0],
                "is missing; run `convert` without --captions-only",
            )
        cases = [
            case.replace(caption_key=caption_key_by_directory[case.target])
            for case in dataset.records
        ]
        return dataset.manifest.replace(captioning=captioning, cases=cases)

    # This update deletes no file, so no original has to be checked.
    builder = writer.DatasetBuilder(origin, raw_directory, stage_captions, lambda *_: True)
    return writer.write_dataset(
        dataset_root, builder, options, execution_config, amend=True
    ).manifest
