"""Implement `import raw`: convert external raw renders or datasets to this project's raw renders."""

import filecmp
import os
from collections.abc import Container
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from ...dataset import commit, layout, output_types, writer
from ...dataset.checksums import read_external_checksums, serialize_checksums
from ...dataset.clip import Clip
from ...dataset.manifest import GENERATOR_NAME, LinkMode, is_plain_name
from ...dataset.patterns import FORWARD_PATTERN
from ...dataset.raw import find_raw_scenes
from ...dataset.staging import StagingDirectory
from ...errors import DataError
from ...execution import executor
from ...execution.executor import ExecutionConfig, ResourceRequirements, Shard, Task
from ...formatting import format_list
from ...storage import backups, bounded_io, json_io, output_directory
from . import metadata
from .source_dataset import ClipTranslator, ExternalDataset, ExternalInputOptions

_CONVERT_FLAG_BY_FILE = {
    layout.RAW_CAPTIONS_FILE: "--captions",
    layout.RAW_SENTENCES_FILE: "--motion-sentences",
    layout.RAW_SELECTION_FILE: "--pair-selection",
}


@dataclass(frozen=True)
class RawImportOptions(ExternalInputOptions):
    link_mode: LinkMode = "hardlink"
    """How videos are added to the output directory. They are never re-encoded."""
    overwrite: bool = False
    """Replace existing files that differ from the imported ones."""


@dataclass(frozen=True)
class _InputScene:
    name: str
    clips: dict[tuple[str, str], Clip]  # the keys are (trajectory, pattern)
    scene_files: list[Path]


@dataclass(frozen=True)
class RawImportResult:
    scenes: list[str]
    clip_count: int
    convert_options: dict[str, Path]  # the `convert` flags that reproduce the captions and pairs


def _read_raw_scenes(source_root: Path) -> list[_InputScene]:
    scenes = []
    for scene in find_raw_scenes(source_root):
        clip_by_trajectory_and_pattern = {
            (trajectory, pattern): scene.get_clip(trajectory, pattern)
            for trajectory, patterns in scene.list_patterns_by_trajectory().items()
            for pattern in patterns
        }
        scene_file_paths = (scene.directory / file_name for file_name in layout.SCENE_FILES)
        scenes.append(
            _InputScene(
                scene.name,
                clip_by_trajectory_and_pattern,
                [path for path in scene_file_paths if path.exists()],
            )
        )
    return scenes


def _read_dataset_scenes(external_dataset: ExternalDataset) -> list[_InputScene]:
    """Return the scenes of `external_dataset`, with clips keyed by (trajectory, pattern).

    Raises:
        DataError: The poses are not in meters, a clip's name is invalid, or a trajectory has no
            forward clip.
    """
    if external_dataset.manifest.length_unit != "meters":
        raise DataError(
            external_dataset.root,
            f"the poses are in {external_dataset.manifest.length_unit}, but raw renders are in meters; "
            "use `import dataset`, which keeps the unit",
        )
    scenes = []
    for scene in external_dataset.scenes:
        # A source and the `forward` target of its trajectory have equal content, and share one key.
        clip_by_trajectory_and_pattern = {
            layout.parse_clip_directory(clip_directory)[1:]: clip
            for clip_directory, clip in scene.clips.items()
        }
        for trajectory, pattern in clip_by_trajectory_and_pattern:
            if not all(map(is_plain_name, (scene.name, trajectory, pattern))):
                cause = "is not named <scene>__<trajectory>__<pattern>; rename the directory"
                raise DataError(
                    clip_by_trajectory_and_pattern[trajectory, pattern].directory, cause
                )
            if (trajectory, FORWARD_PATTERN) not in clip_by_trajectory_and_pattern:
                raise DataError(
                    external_dataset.root,
                    f"has no {FORWARD_PATTERN} clip of {scene.name} on {trajectory}; convert the dataset with all "
                    "targets, or import it unchanged with `import dataset`",
                )
        scenes.append(_InputScene(scene.name, clip_by_trajectory_and_pattern, scene.scene_files))
    return scenes


def _build_convert_input_files(
    external_dataset: ExternalDataset, execution_config: ExecutionConfig
) -> dict[str, bytes]:
    """Return the `convert` input files that reproduce the captions and pairs of `external_dataset`."""
    captioning = metadata.infer_captioning(external_dataset)
    selection_json = metadata.serialize_selection(external_dataset)
    uncaptioned_scenes = [
        scene.name for scene in external_dataset.scenes if scene.name not in captioning.content
    ]
    if uncaptioned_scenes:
        execution_config.notify(
            f"the captions of {format_list(uncaptioned_scenes, max_items=3)} can't be split into "
            "content, camera and motion; run `caption` to generate new captions"
        )
    content_caption_by_scene = {
        scene: caption.text for scene, caption in captioning.content.items()
    }
    content_by_file_name = {}
    if content_caption_by_scene:
        content_by_file_name[layout.RAW_CAPTIONS_FILE] = json_io.encode_json(
            content_caption_by_scene, indent=1
        )
    if sentences := captioning.motion_sentences:
        content_by_file_name[layout.RAW_SENTENCES_FILE] = json_io.encode_json(sentences, indent=1)
    if selection_json:
        content_by_file_name[layout.RAW_SELECTION_FILE] = selection_json
    return content_by_file_name


def _is_staged_file_changed(staging: StagingDirectory, relative_path: Path) -> bool:
    """Return whether `staging` adds a file at `relative_path`, or changes the existing file."""
    staged_path = staging.path / relative_path
    stored_path = staging.root / relative_path
    return staged_path.exists() and not (
        stored_path.is_file() and filecmp.cmp(stored_path, staged_path, shallow=False)
    )


def _find_stale_estimated_layers(staging: StagingDirectory, scene: _InputScene) -> list[Path]:
    """Return the paths of the estimated layer files of `scene` that the import makes stale.

    If `staging` adds or changes any estimation input or layer file of `scene`, all stored estimated
    layers of the scene are stale. Otherwise none is.
    """
    clip_directories = [Path(scene.name, *clip_key) for clip_key in scene.clips]
    file_names = (*layout.ESTIMATION_INPUT_FILES, *layout.LAYER_FILES)
    relative_paths = (
        directory / file_name for directory in clip_directories for file_name in file_names
    )
    if not any(_is_staged_file_changed(staging, path) for path in relative_paths):
        return []
    stored_clips = map(Clip, (staging.root / scene.name).glob("*/*"))
    return [
        clip.get_path(file_name)
        for clip in stored_clips
        for file_name in layout.LAYER_FILES
        if clip.is_estimated(file_name)
    ]


def _list_unchanged_video_names(clip: Clip, stored_directory: Path) -> list[str]:
    """Return the names of the videos of `clip` that have an identical copy in `stored_directory`."""
    return [
        file_name
        for file_name in layout.VIDEO_FILES
        if clip.has_file(file_name)
        and (stored_directory / file_name).exists()
        and (
            clip.require_path(file_name).samefile(stored_directory / file_name)
            or writer.has_original(clip.require_path(file_name), stored_directory / file_name)
        )
    ]


def _stage_checksums(
    staging: StagingDirectory, clip: Clip, clip_directory: Path, stale_paths: Container[Path]
) -> None:
    """Stage the checksums of `clip`, merged with those of the retained files in `clip_directory`.

    A stored file is retained if `clip` has no replacement for it and it is not in `stale_paths`.
    """
    stored_directory = staging.root / clip_directory
    if not (clip.checksums or (stored_directory / layout.CHECKSUMS_FILE).exists()):
        return
    retained_checksums = {
        file_name: sha256
        for file_name, sha256 in read_external_checksums(stored_directory).items()
        if not clip.has_file(file_name) and stored_directory / file_name not in stale_paths
    }
    checksums_json = serialize_checksums(retained_checksums | clip.checksums)
    staging.put_bytes(str(clip_directory / layout.CHECKSUMS_FILE), checksums_json)


def _stage_scene(
    staging: StagingDirectory, translator: ClipTranslator, scene: _InputScene
) -> list[Path]:
    """Stage the files and clips of `scene`, and return the paths of its stale estimated layers."""
    for path in scene.scene_files:
        staging.put_copy(f"{scene.name}/{path.name}", path)
    for clip_key, clip in scene.clips.items():
        directory = Path(scene.name, *clip_key)
        excluded_file_names = {
            layout.CAPTION_FILE,
            *_list_unchanged_video_names(clip, staging.root / directory),
        }
        translator.stage_clip(staging, clip, partial(os.path.join, directory), excluded_file_names)
    translator.check_scene_cameras(scene.clips.values())
    stale_paths = _find_stale_estimated_layers(staging, scene)
    for clip_key, clip in scene.clips.items():
        _stage_checksums(staging, clip, Path(scene.name, *clip_key), stale_paths)
    return stale_paths


def _check_no_file_replaced(
    staging: StagingDirectory, source_root: Path, stale_paths: Container[Path]
) -> None:
    """Raise DataError if a file in `staging` would replace a stored file with different content.

    `stale_paths` are exempt. The derived JSON files are exempt too, so that an import can be
    repeated with another key map. `source_root` is used only in the error message.
    """
    derived_file_names = layout.TRANSFORMS_FILE, layout.TEMPORAL_MAPPING_FILE, layout.CHECKSUMS_FILE
    replaced_paths = []
    for staged_path in staging.path.rglob("*.*"):
        relative_path = staged_path.relative_to(staging.path)
        stored_path = staging.root / relative_path
        if relative_path.name in derived_file_names or stored_path in stale_paths:
            continue
        if stored_path.is_file() and _is_staged_file_changed(staging, relative_path):
            replaced_paths.append(relative_path)
    if replaced_paths:
        raise DataError(
            staging.root,
            f"may contain the only copy of {format_list(sorted(replaced_paths), max_items=3)}, "
            f"since {source_root} has different content at those paths; "
            "use another --output-root, or pass --overwrite to replace those files",
        )


def _commit_with_backups(
    staging: StagingDirectory, overwrite: bool, execution_config: ExecutionConfig
) -> None:
    """Commit `staging`. Unless `overwrite` is True, back up the edited files that this replaces."""
    output = output_directory.OutputDirectory(staging.root)
    staged_paths = backups.list_files(staging.path)
    # Depth estimation also writes the checksums, and `_stage_checksums` has merged its entries.
    protected_paths = [path for path in staged_paths if not path.endswith(layout.CHECKSUMS_FILE)]
    modified_paths = set() if overwrite else backups.find_modified_files(output, protected_paths)
    with backups.back_up_files(output, modified_paths, execution_config.notify):
        commit.commit_staging_directory(staging.root, staging.path, "amend")
    backups.record_written_files(output, staged_paths)


def import_raw(
    source_root: Path,
    output_root: Path,
    options: RawImportOptions = RawImportOptions(),
    shard: Shard = Shard(),
    execution_config: ExecutionConfig = ExecutionConfig(),
) -> RawImportResult:
    """Add the scenes of `source_root` to `output_root` atomically.

    No video is transcoded, and only stale estimated layers are deleted.
    """
    convert_input_by_file_name: dict[str, bytes] = {}
    if (source_root / layout.MANIFEST_FILE).exists() and (
        source_root / layout.TARGET_DIRECTORY
    ).is_dir():
        external_dataset = ExternalDataset.from_directory(source_root, options)
        translator = external_dataset.translator
        scenes = _read_dataset_scenes(external_dataset)
        convert_input_by_file_name = _build_convert_input_files(external_dataset, execution_config)
    else:
        scenes = _read_raw_scenes(source_root)
        sample_clip = next(iter(scenes[0].clips.values()))
        translator = ClipTranslator.from_sample_clip(sample_clip, options)
    scenes = shard.select_scenes(scenes)
    scene_names = [scene.name for scene in scenes]
    prepared_directory = output_directory.prepare_output_directory(
        output_root, output_types.IMPORTED_RAW_OUTPUT, [source_root]
    )
    with (
        commit.lock_and_recover_dataset(prepared_directory.root),
        prepared_directory.create_staging_directory() as staging_directory,
    ):
        staging = StagingDirectory(
            prepared_directory.root,
            staging_directory,
            options.link_mode,
            previous_manifest=None,
            previous_checksums={},
        )
        tasks = [
            Task(scene.name, partial(_stage_scene, staging, translator, scene)) for scene in scenes
        ]
        stale_paths_per_scene = executor.run_tasks(
            "Importing", tasks, execution_config, ResourceRequirements(use_threads=True)
        ).raise_on_error()
        stale_paths = {path for paths in stale_paths_per_scene for path in paths}
        if not options.overwrite:
            _check_no_file_replaced(staging, source_root, stale_paths)
        for file_name, content in convert_input_by_file_name.items():
            if options.overwrite or not (output_root / file_name).exists():
                staging.put_bytes(file_name, content)
            elif bounded_io.read_bytes(output_root / file_name, json_io.MAX_JSON_BYTES) != content:
                execution_config.notify(
                    f"kept {output_root / file_name}, which differs from the imported file; "
                    "pass --overwrite to replace it"
                )
        staging.put_bytes(
            layout.RAW_IMPORT_FILE, json_io.encode_json({"generator": GENERATOR_NAME})
        )
        for path in stale_paths:
            path.unlink()
        scenes_with_stale_layers = [
            scene_name
            for scene_name, paths in zip(scene_names, stale_paths_per_scene, strict=True)
            if paths
        ]
        if scenes_with_stale_layers:
            execution_config.notify(
                f"deleted the estimated depth of {format_list(scenes_with_stale_layers, max_items=3)}, "
                "because the import changed its input or layer files"
            )
        _commit_with_backups(staging, options.overwrite, execution_config)
    clip_count = sum(len(scene.clips) for scene in scenes)
    convert_options = {
        _CONVERT_FLAG_BY_FILE[file_name]: output_root / file_name
        for file_name in convert_input_by_file_name
    }
    return RawImportResult(scene_names, clip_count, convert_options)
