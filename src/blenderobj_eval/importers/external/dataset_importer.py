"""Implement `import dataset`: link an external dataset's videos, and translate its JSON files."""

import os
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from ...dataset import layout, writer
from ...dataset.cases import compute_view_change, create_case_record
from ...dataset.clip import Clip
from ...dataset.manifest import (
    CameraFormat,
    DatasetProtocol,
    Manifest,
    RenderedCaseRecord,
    RenderedManifest,
)
from ...dataset.patterns import detect_slowmo_rounding
from ...dataset.staging import StagingDirectory
from ...dataset.symlink_policy import SymlinkPolicy
from ...errors import DataError
from ...execution import executor
from ...execution.executor import ExecutionConfig, ResourceRequirements, Task
from ...storage import bounded_io, json_io, output_directory
from . import metadata
from .source_dataset import ClipTranslator, ExternalDataset, ExternalInputOptions, ExternalScene
from .translate import ExternalCase


@dataclass(frozen=True)
class DatasetImportOptions(ExternalInputOptions, writer.WriteOptions):
    pass


def _merge_extra_keys(record: dict[str, Any], external_record: dict[str, Any]) -> dict[str, Any]:
    """Return a copy of `record`, extended recursively with the keys that only `external_record` has."""
    merged_record = record | {
        key: value for key, value in external_record.items() if key not in record
    }
    for key, value in record.items():
        if isinstance(value, dict) and isinstance(external_record.get(key), dict):
            merged_record[key] = _merge_extra_keys(value, external_record[key])
    return merged_record


def _build_case_record(
    case: ExternalCase, scene_index: int, source: Clip, target: Clip
) -> RenderedCaseRecord:
    """Return the manifest record of the external `case`, whose clips are `source` and `target`.

    The ids, subsets and extra keys are copied from `case`. The other fields are computed from the
    clips.
    """
    if source.frame_count != target.frame_count:
        raise DataError(
            case.target,
            f"has {target.frame_count} cameras, but its source {case.source} has "
            f"{source.frame_count}; source and target must have the same frame count",
        )
    source_trajectory = layout.parse_clip_directory(case.source)[1]
    scene, target_trajectory, pattern = layout.parse_clip_directory(case.target)
    view_change = compute_view_change(source.T_world_camera, target.T_world_camera)
    record = create_case_record(
        scene,
        scene_index,
        source_trajectory,
        target_trajectory,
        pattern,
        target.caption,
        view_change,
    )
    if case.caption_key not in (None, record.caption_key):
        raise DataError(
            case.target,
            f"the caption_key of {case.case_id} is {case.caption_key!r:.100}, but the SHA-256 of "
            f"the stripped caption is {record.caption_key!r}. To recompute the keys, "
            'set "caption_key": null in the --keys file',
        )
    subsets = record.metadata.subsets if case.subsets is None else case.subsets
    external_fields = case.model_dump(exclude_none=True, exclude={"subsets", "record"})
    fields = {"pair_id": case.case_id} | external_fields
    record = record.replace(**fields, metadata=record.metadata.replace(subsets=subsets))
    document = _merge_extra_keys(record.model_dump(), case.record)
    groups = document["metadata"].get("groups", {})
    if not (isinstance(groups, dict) and all(isinstance(name, str) for name in groups.values())):
        # The external value doesn't match the schema of `groups`, so it moves to `their_groups`.
        document["metadata"]["their_groups"] = document["metadata"].pop("groups")
    return json_io.validate_model(document, RenderedCaseRecord, case.case_id)


def _open_staged_clip(staging: StagingDirectory, clip_directory: str) -> Clip:
    return Clip(staging.path / clip_directory, SymlinkPolicy(staging.path))


def _stage_scene(
    staging: StagingDirectory, translator: ClipTranslator, scene: ExternalScene, scene_index: int
) -> list[RenderedCaseRecord]:
    """Stage the files and clips of `scene`, and return its case records."""
    for path in scene.scene_files:
        staging.put_copy(f"{layout.SCENES_DIRECTORY}/{scene.name}/{path.name}", path)
    for clip_directory, clip in scene.clips.items():
        translator.stage_clip(staging, clip, partial(layout.get_relative_path, clip_directory))
    translator.check_scene_cameras(scene.clips.values())
    staged_clip_by_directory = {
        clip_directory: _open_staged_clip(staging, clip_directory) for clip_directory in scene.clips
    }
    return [
        _build_case_record(
            case,
            scene_index,
            staged_clip_by_directory[case.source],
            staged_clip_by_directory[case.target],
        )
        for case in scene.cases
    ]


def _stage_pair_selection(
    staging: StagingDirectory, external_dataset: ExternalDataset, execution_config: ExecutionConfig
) -> str | None:
    """Stage the pair selection of `external_dataset`, and return its path in the new dataset.

    Return None if the external manifest names no selection file, or if the selection format can't
    express the pairs.
    """
    if external_dataset.manifest.pair_selection is None:
        return None
    selection_json = metadata.serialize_selection(external_dataset)
    original_path = metadata.find_selection_file(external_dataset)
    if selection_json:
        staging.put_bytes(layout.SELECTION_FILE, selection_json)
    if original_path is None:
        execution_config.notify(
            f"{external_dataset.manifest.pair_selection} is missing or outside the dataset, so "
            "only the cases' pairs are imported; to import the file too, "
            "pass its parent directory as --links-into DIR"
        )
    elif selection_json != bounded_io.read_bytes(original_path, json_io.MAX_JSON_BYTES):
        staging.put_copy(layout.IMPORTED_SELECTION_FILE, original_path)
    return layout.SELECTION_FILE if selection_json else None


def _read_slowmo_scene_frames(
    staging: StagingDirectory, external_dataset: ExternalDataset
) -> list[int]:
    """Return the scene frames of the first staged slow-motion clip, or [] if there is none."""
    for scene in external_dataset.scenes:
        for clip_directory in scene.clips:
            if layout.parse_clip_directory(clip_directory)[2] == "slowmo":
                return _open_staged_clip(staging, clip_directory).scene_frames.tolist()
    return []


def import_dataset(
    source_root: Path,
    output_root: Path,
    options: DatasetImportOptions = DatasetImportOptions(),
    execution_config: ExecutionConfig = ExecutionConfig(),
) -> Manifest:
    """Create or update the dataset in `output_root` from `source_root`, which is only read.

    No video is transcoded.
    """
    external_dataset = ExternalDataset.from_directory(source_root, options)

    def build_manifest(staging: StagingDirectory) -> Manifest:
        tasks = [
            Task(
                scene.name,
                partial(_stage_scene, staging, external_dataset.translator, scene, scene_index),
            )
            for scene_index, scene in enumerate(external_dataset.scenes)
        ]
        case_records_per_scene = executor.run_tasks(
            "Importing", tasks, execution_config, ResourceRequirements(use_threads=True)
        ).raise_on_error()
        record_iterator_by_scene = {
            scene.name: iter(records)
            for scene, records in zip(external_dataset.scenes, case_records_per_scene, strict=True)
        }
        # A note file that exists in `output_root` belongs to the user, so it is not replaced.
        for file_name in output_directory.USER_NOTE_FILE_NAMES:
            if (source_root / file_name).exists() and not os.path.lexists(output_root / file_name):
                staging.put_copy(
                    file_name,
                    external_dataset.symlink_policy.check_path(external_dataset.root / file_name),
                )
        # Restore the order of the external manifest.
        case_scene_names = [
            layout.parse_clip_directory(case.target)[0] for case in external_dataset.manifest.cases
        ]
        return RenderedManifest(
            video=external_dataset.translator.video_format,
            camera=CameraFormat(reconstruction_unit=external_dataset.manifest.length_unit),
            protocol=DatasetProtocol(
                pair_selection=_stage_pair_selection(staging, external_dataset, execution_config),
                slowmo_rounding=detect_slowmo_rounding(
                    _read_slowmo_scene_frames(staging, external_dataset)
                ),
            ),
            captioning=metadata.infer_captioning(external_dataset),
            cases=[next(record_iterator_by_scene[scene_name]) for scene_name in case_scene_names],
        )

    def is_restorable(relative_path: str, imported_path: Path) -> bool:
        """Return whether `imported_path` can be restored from its original in `source_root`."""
        return writer.has_original(source_root / relative_path, imported_path)

    builder = writer.DatasetBuilder("import dataset", source_root, build_manifest, is_restorable)
    return writer.write_dataset(output_root, builder, options, execution_config).manifest
