"""Implement `import videos`: build a dataset from clips, masks and cameras, matched by stem."""

import io
import os
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np

from ..arguments import OptionalDirectoryArgument, OptionalFileArgument, describe_option
from ..dataset import commit, layout, writer
from ..dataset.captions import compute_caption_key
from ..dataset.clip_directory import find_clips
from ..dataset.file_clip import check_mask_format, probe_video_format
from ..dataset.manifest import (
    CaseMetadata,
    CaseRecord,
    ClipRecord,
    Manifest,
    Preprocessing,
    ViewAngle,
)
from ..dataset.staging import StagingDirectory
from ..errors import DataError, ItemError, collect_errors, raise_if_errors
from ..execution import executor
from ..execution.executor import ExecutionConfig, ResourceRequirements, Task
from ..formatting import format_count, format_list
from ..storage import frame_files, hashing, mask_files
from .camera_file import CaseCameras, ClipCameras, check_case_cameras, read_camera_file
from .camera_options import CameraOptions
from .case_table import CaseRow, assign_subset_names, find_similar_values, read_case_table

MANIFEST_ORIGIN = "import videos"
_MAX_LISTED_CASE_ID_COUNT = 100


@dataclass(frozen=True)
class VideoInputs(CameraOptions):
    """The input paths of `import videos`. In each directory, a file's stem is its case id."""

    truth: Annotated[Path, describe_option("DIR")]
    """A ground-truth clip for each case: a video, an array or a directory of images."""
    source: OptionalDirectoryArgument = None
    """The model's input clip for each case."""
    masks: OptionalDirectoryArgument = None
    """A mask for each case, as a clip or as one image. Non-zero pixels are scored."""
    cameras: OptionalDirectoryArgument = None
    """<case>.npz with source_c2w, target_c2w, source_K, target_K and optionally source_frames."""
    cases: OptionalFileArgument = None
    """A CSV with case_id, and optionally scene, caption and columns to group by."""


@dataclass(frozen=True)
class _CaseInputs:
    case_id: str
    ground_truth_path: Path
    source_path: Path | None
    mask_path: Path | None
    camera_path: Path | None
    row: CaseRow
    subsets: list[str]


def _find_camera_files(directory: Path) -> dict[str, Path]:
    """Return the .npz files in `directory`, by stem. Raise DataError if two have the same stem."""
    camera_path_by_stem = {}
    for stem, paths in frame_files.list_clip_paths(directory).items():
        npz_paths = [path for path in paths if path.suffix.lower() == ".npz"]
        if len(npz_paths) > 1:
            file_names_text = format_list(path.name for path in npz_paths)
            raise DataError(directory, f"has {file_names_text} for the case {stem}; keep one")
        if npz_paths:
            camera_path_by_stem[stem] = npz_paths[0]
    return camera_path_by_stem


def _check_stems_match_case_ids(
    inputs: VideoInputs, case_ids: Collection[str], stems_by_option: Mapping[str, Collection[str]]
) -> None:
    """Raise a DataError unless each input has exactly the ids in `case_ids`.

    `stems_by_option` maps a field name of `inputs` to the case ids found in that input. The error
    message lists the missing and unexpected ids of each input.
    """
    errors = []
    for option_name, input_stems in stems_by_option.items():
        input_path = getattr(inputs, option_name)
        if input_path is None:
            continue
        missing_ids = [case_id for case_id in case_ids if case_id not in input_stems]
        unexpected_ids = [stem for stem in input_stems if stem not in case_ids]
        for cause, mismatched_ids in (
            ("is missing the case ids", missing_ids),
            ("has case ids that are not in --truth:", unexpected_ids),
        ):
            if mismatched_ids:
                errors.append(
                    f"--{option_name} {input_path}: {cause} {format_list(mismatched_ids, _MAX_LISTED_CASE_ID_COUNT)}"
                )
    raise_if_errors(
        f"each input must have exactly the case ids of --truth {inputs.truth}; "
        "add, rename or remove these entries",
        errors,
    )


def _match_inputs_by_stem(inputs: VideoInputs) -> list[_CaseInputs]:
    """Return the files and table row of each case of `inputs`, without opening any clip."""
    errors: list[ItemError] = []
    ground_truth_path_by_case: dict[str, Path] = {}
    source_path_by_case: dict[str, Path] = {}
    mask_path_by_case: dict[str, Path] = {}
    camera_path_by_case: dict[str, Path] = {}
    rows_by_case_id: dict[str, CaseRow] = {}
    with collect_errors(errors):
        ground_truth_path_by_case = find_clips(inputs.truth)
    with collect_errors(errors):
        source_path_by_case = find_clips(inputs.source) if inputs.source else {}
    with collect_errors(errors):
        mask_path_by_case = (
            find_clips(inputs.masks, mask_files.MASK_SUFFIXES) if inputs.masks else {}
        )
    with collect_errors(errors):
        camera_path_by_case = _find_camera_files(inputs.cameras) if inputs.cameras else {}
    with collect_errors(errors):
        rows_by_case_id = read_case_table(inputs.cases) if inputs.cases else {}
    if errors:
        raise DataError(None, "\n".join(map(str, errors)))
    _check_stems_match_case_ids(
        inputs,
        ground_truth_path_by_case,
        {
            "source": source_path_by_case,
            "masks": mask_path_by_case,
            "cameras": camera_path_by_case,
            "cases": rows_by_case_id,
        },
    )
    subset_name_by_group = assign_subset_names(rows_by_case_id.values())
    cases = []
    for case_id, ground_truth_path in ground_truth_path_by_case.items():
        row = rows_by_case_id.get(case_id, CaseRow())
        subsets = [subset_name_by_group[group] for group in row.groups.items()]
        optional_paths = (
            source_path_by_case.get(case_id),
            mask_path_by_case.get(case_id),
            camera_path_by_case.get(case_id),
        )
        cases.append(_CaseInputs(case_id, ground_truth_path, *optional_paths, row, subsets))
    return cases


def _stage_media(staging: StagingDirectory, clip_directory: str, stem: str, path: Path) -> str:
    """Link or copy the clip or mask at `path` into `clip_directory`, and return its new name.

    The name is `stem` for a directory of images, and `stem` with the lowercase suffix of `path` for
    a single file.
    """
    original_paths = frame_files.list_clip_files(path)
    checksum = frame_files.compute_checksum(path)
    if not path.is_dir():
        file_name = stem + path.suffix.lower()
        staging.put_video(f"{clip_directory}/{file_name}", path, checksum)
        return file_name
    for frame_index, image_path in enumerate(original_paths):
        image_name = layout.get_image_name(frame_index, image_path.suffix)
        staging.put_video(f"{clip_directory}/{stem}/{image_name}", image_path, checksum)
    return stem


def _stage_clip(
    staging: StagingDirectory,
    clip_directory: str,
    clip_path: Path,
    cameras: ClipCameras | None,
    mask_path: Path | None = None,
) -> ClipRecord:
    """Stage `clip_path`, `cameras` and `mask_path` in `clip_directory`; return the clip's record."""
    video_format = probe_video_format(clip_path)
    if mask_path is not None:
        check_mask_format(mask_path, mask_files.probe_mask(mask_path), video_format)
    if cameras is not None:
        arrays: dict[str, Any] = cameras.to_arrays()
        buffer = io.BytesIO()
        np.savez(buffer, **arrays)
        staging.put_bytes(f"{clip_directory}/{layout.CAMERAS_FILE}", buffer.getvalue())
    return ClipRecord(
        rgb=_stage_media(staging, clip_directory, layout.RGB_FILE_STEM, clip_path),
        video=video_format,
        lossy=frame_files.probe_clip(clip_path).is_lossy,
        mask=None
        if mask_path is None
        else _stage_media(staging, clip_directory, layout.MASK_FILE_STEM, mask_path),
        has_cameras=cameras is not None,
        has_times=cameras is not None and cameras.scene_frames is not None,
    )


def _stage_case(
    staging: StagingDirectory, case: _CaseInputs, camera_options: CameraOptions
) -> CaseRecord:
    """Stage the clips, cameras, mask and caption of `case`, and return its record."""
    cameras = CaseCameras()
    if case.camera_path is not None:
        source_format = None if case.source_path is None else probe_video_format(case.source_path)
        cameras = read_camera_file(
            case.camera_path,
            source_format,
            probe_video_format(case.ground_truth_path),
            camera_options,
        )
        if not camera_options.no_camera_check:
            check_case_cameras(
                case.camera_path, cameras, case.source_path, case.ground_truth_path, camera_options
            )
    source_directory = None
    source_clip_record = None
    if case.source_path is not None:
        source_directory = f"{layout.SOURCE_DIRECTORY}/{case.case_id}"
        source_clip_record = _stage_clip(
            staging, source_directory, case.source_path, cameras.source
        )
    target_directory = f"{layout.TARGET_DIRECTORY}/{case.case_id}"
    target_clip_record = _stage_clip(
        staging, target_directory, case.ground_truth_path, cameras.target, case.mask_path
    )
    caption = case.row.caption
    if caption is not None:
        staging.put_bytes(f"{target_directory}/{layout.CAPTION_FILE}", caption.encode())
    view_angle_deg = cameras.compute_view_angle_deg()
    return CaseRecord(
        case_id=case.case_id,
        source=source_directory,
        target=target_directory,
        caption_key=None if caption is None else compute_caption_key(caption),
        metadata=CaseMetadata(
            scene=case.row.scene,
            subsets=case.subsets,
            view_change=None
            if view_angle_deg is None
            else ViewAngle(view_direction_deg_mean=view_angle_deg),
            groups=case.row.groups,
        ),
        source_clip=source_clip_record,
        target_clip=target_clip_record,
    )


class _VideoDatasetImporter:
    """The callbacks of `writer.DatasetBuilder` for one import."""

    staging: StagingDirectory
    manifest: Manifest

    def __init__(
        self,
        cases: list[_CaseInputs],
        camera_options: CameraOptions,
        execution_config: ExecutionConfig,
    ) -> None:
        self.cases = cases
        self.camera_options = camera_options
        self.execution_config = execution_config

    def build_manifest(self, staging: StagingDirectory) -> Manifest:
        tasks = [
            Task(case.case_id, partial(_stage_case, staging, case, self.camera_options))
            for case in self.cases
        ]
        records = executor.run_tasks(
            "Importing", tasks, self.execution_config, ResourceRequirements(use_threads=True)
        ).raise_on_error()
        is_lossy = any(record.target_clip and record.target_clip.lossy for record in records)
        preprocessing = Preprocessing(metric_reference=None, reference_from_lossy_video=is_lossy)
        self.staging = staging
        self.manifest = Manifest(preprocessing=preprocessing, cases=records)
        return self.manifest

    @cached_property
    def _link_count_by_inode(self) -> Counter[int]:
        """The number of hard links to each inode within the existing dataset."""
        entries = commit.iter_managed_files(self.staging.root, self.manifest)
        return Counter(entry.inode() for _, entry in entries)

    def has_other_copy(self, relative_path: str, path: Path) -> bool:
        """Return whether the content of the dataset file at `path` also exists at another path.

        This is the case if `path` has a hard link outside the dataset, or if an identical file is
        staged at `relative_path`.
        """
        file_stat = os.stat(path)
        if file_stat.st_nlink > self._link_count_by_inode[file_stat.st_ino]:
            return True
        replacement_path = self.staging.path / relative_path
        return replacement_path.is_file() and hashing.hash_file(
            replacement_path
        ) == hashing.hash_file(path)


def import_videos(
    inputs: VideoInputs,
    output_root: Path,
    options: writer.WriteOptions = writer.WriteOptions(),
    execution_config: ExecutionConfig = ExecutionConfig(),
) -> Manifest:
    """Write the dataset at `output_root`, or update it to `inputs`. No clip is transcoded.

    Args:
        inputs: The input directories and the case table, which are not modified.
        output_root: A new or empty directory, or the dataset of an earlier import.
        options: The link mode, and the flags for overwriting and validation.
        execution_config: The worker settings, and the callbacks for progress and notices.

    Returns:
        The manifest, with format_version 2.

    Raises:
        DataError: The inputs don't match by stem, a file is invalid, or the update would delete
            the only copy of a file. `output_root` is then unchanged.
    """
    cases = _match_inputs_by_stem(inputs)
    for path in filter(None, (inputs.source, inputs.masks, inputs.cameras, inputs.cases)):
        writer.check_paths_disjoint(output_root, path)
    importer = _VideoDatasetImporter(cases, inputs, execution_config)
    builder = writer.DatasetBuilder(
        MANIFEST_ORIGIN,
        inputs.truth,
        importer.build_manifest,
        importer.has_other_copy,
        loss_cause="this command's inputs lack or replace the originals",
    )
    manifest = writer.write_dataset(output_root, builder, options, execution_config).manifest
    lossy_mask_count = sum(
        mask_files.probe_mask(case.mask_path).is_lossy for case in cases if case.mask_path
    )
    if lossy_mask_count:
        execution_config.notify(
            f"imported {format_count(lossy_mask_count, 'mask')} in a lossy format: pixels with a "
            f"gray level of at least {mask_files.LOSSY_THRESHOLD_LEVEL} are scored. "
            "Use PNG images or arrays for exact edges"
        )
    for similar_values in find_similar_values(case.row for case in cases):
        execution_config.notify(
            f"{inputs.cases}: {format_list(map(repr, similar_values))} are separate groups; "
            "to merge them, use one spelling"
        )
    if inputs.cameras and not inputs.source:
        execution_config.notify(
            "without --source, only target_c2w and target_K are imported from --cameras"
        )
    return manifest
