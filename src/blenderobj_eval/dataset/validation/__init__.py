"""Validate a dataset, and report every error with its path and cause."""

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Literal

from ...errors import ItemError, collect_errors, raise_if_errors
from ...execution import executor
from ...execution.executor import ExecutionConfig, ResourceRequirements, Shard, Task
from ...formatting import format_count
from ...storage import directory_listing
from .. import layout
from ..checksums import read_checksums
from ..manifest import RenderedCaseRecord, is_clip_directory, iter_name_errors
from ..reader import Dataset, load_unchecked_dataset
from . import file_clips, media, structure

ValidationLevel = Literal["structure", "checksums", "decode"]

# Starting worker processes takes as long as checking this number of scenes.
_MIN_SCENES_FOR_PROCESSES = 12


@dataclass(frozen=True)
class ValidationResult:
    """The numbers of validated cases and clips, and the validation errors."""

    level: ValidationLevel
    case_count: int
    source_count: int
    target_count: int  # excludes the targets that no case uses
    unused_target_count: int
    errors: list[ItemError]  # each path is relative to the dataset's root

    def raise_on_errors(self, heading: str) -> None:
        """Raise a DataError that lists `errors` under `heading`, unless there are none."""
        raise_if_errors(f"{heading} ({format_count(len(self.errors), 'error')})", self.errors)


def _normalize_errors(dataset: Dataset, errors: list[ItemError]) -> list[ItemError]:
    """Return `errors` sorted and deduplicated, with paths relative to the root of `dataset`."""
    root_prefix = f"{dataset.root}/"
    return sorted({replace(error, path=error.path.removeprefix(root_prefix)) for error in errors})


def _load_checksums(dataset: Dataset, errors: list[ItemError]) -> Dataset:
    """Return `dataset` with its `checksums` read from `checksums.json`.

    If the file is invalid, the error is appended to `errors` and `dataset` is returned unchanged.
    """
    with collect_errors(errors):
        dataset.symlink_policy.check_path(dataset.root / layout.CHECKSUMS_FILE)
        return replace(dataset, checksums=read_checksums(dataset.root))
    return dataset


def _validate_file_clips(
    dataset: Dataset,
    level: ValidationLevel,
    execution_config: ExecutionConfig,
    shard: Shard,
    is_staged: bool,
) -> ValidationResult:
    """Validate the cases of `shard` in a `dataset` that is in format 2 or is a plain directory.

    `level` selects the checks. `is_staged` is True if the caller holds the dataset's write lock. A
    plain directory is never modified.
    """
    errors: list[ItemError] = []
    if not dataset.is_plain_directory:
        causes = list(iter_name_errors(dataset.manifest)) if dataset else ["lists no cases"]
        errors += [ItemError(layout.MANIFEST_FILE, cause) for cause in causes]
        if errors:  # the manifest's clip paths are unsafe to open
            return ValidationResult(
                level,
                case_count=len(dataset),
                source_count=0,
                target_count=0,
                unused_target_count=0,
                errors=errors,
            )
        dataset = _load_checksums(dataset, errors)
    dataset = dataset.select_shard(shard)
    valid_directories = file_clips.check_structure(dataset, errors)
    if level != "structure":
        checksums_by_directory = file_clips.verify_clip_checksums(
            dataset, valid_directories, execution_config, errors
        )
        if level == "decode":
            errors += file_clips.validate_clip_media(
                dataset, checksums_by_directory, execution_config
            )
            if not errors and not dataset.is_plain_directory:
                checksums_by_path = file_clips.get_checksums_by_path(
                    dataset, checksums_by_directory
                )
                media.record_checksums(dataset, checksums_by_path, is_locked=is_staged)
    return ValidationResult(
        level,
        case_count=len(dataset),
        source_count=len({record.source for record in dataset.records if record.source}),
        target_count=len({record.target for record in dataset.records}),
        unused_target_count=0,
        errors=_normalize_errors(dataset, errors),
    )


def _validate_rendered_dataset(
    dataset: Dataset,
    level: ValidationLevel,
    execution_config: ExecutionConfig,
    shard: Shard,
    is_staged: bool,
) -> ValidationResult:
    """Validate the scenes of `shard` in a format-1 `dataset`, including clips that no case uses.

    `level` selects the checks. `is_staged` is True if the caller holds the dataset's write lock.
    """
    manifest = dataset.require_rendered()
    errors = structure.check_manifest(manifest, dataset.symlink_policy)
    dataset = _load_checksums(dataset, errors)

    cases_by_scene: dict[str, list[RenderedCaseRecord]] = defaultdict(list)
    directories_by_scene: dict[str, set[str]] = defaultdict(set)
    for case in manifest.cases:
        has_valid_source = is_clip_directory(case.source, layout.SOURCE_DIRECTORY)
        if has_valid_source and is_clip_directory(case.target, layout.TARGET_DIRECTORY):
            cases_by_scene[case.metadata.scene].append(case)
            directories_by_scene[case.metadata.scene].update(case.clip_directories)
    used_directories = set[str]().union(*directories_by_scene.values())
    for role in (layout.SOURCE_DIRECTORY, layout.TARGET_DIRECTORY):
        for directory in dataset.list_clip_directories(role):
            if directory not in used_directories:
                scene, _, _ = layout.parse_clip_directory(directory)
                directories_by_scene[scene].add(directory)
    all_scenes = sorted(directories_by_scene, key=directory_listing.get_natural_sort_key)
    scenes = shard.select_scenes(all_scenes) if all_scenes else []

    tasks = []
    intrinsics = manifest.camera.intrinsics
    for scene in scenes:
        directories = sorted(directories_by_scene[scene])
        clips = {directory: dataset.get_clip(directory) for directory in directories}
        check_scene = partial(structure.check_scene, clips, cases_by_scene[scene], intrinsics)
        tasks.append(Task(scene, check_scene))
    requirements = ResourceRequirements(use_threads=len(tasks) < _MIN_SCENES_FOR_PROCESSES)
    task_results = executor.run_tasks("Checking", tasks, execution_config, requirements)
    valid_files: structure.ValidFiles = {}
    for scene_errors, scene_valid_files in task_results.raise_on_error():
        errors += scene_errors
        valid_files |= scene_valid_files

    checked_directories = set[str]().union(*(directories_by_scene[scene] for scene in scenes))
    source_directories = {
        path for path in checked_directories if path.startswith(layout.SOURCE_DIRECTORY)
    }
    target_directories = checked_directories - source_directories
    errors += [
        ItemError(path, "no case uses this source")
        for path in source_directories - used_directories
    ]

    if level != "structure":
        checksums_by_path = media.verify_video_checksums(
            dataset, valid_files, execution_config, errors
        )
        if level == "decode":
            errors += media.validate_video_content(
                dataset, valid_files, checksums_by_path, execution_config
            )
            if not errors:
                media.record_checksums(dataset, checksums_by_path, is_locked=is_staged)
    return ValidationResult(
        level,
        case_count=sum(len(cases_by_scene[scene]) for scene in scenes),
        source_count=len(source_directories),
        target_count=len(target_directories & used_directories),
        unused_target_count=len(target_directories - used_directories),
        errors=_normalize_errors(dataset, errors),
    )


def validate_dataset(
    root: Path,
    level: ValidationLevel = "decode",
    execution_config: ExecutionConfig = ExecutionConfig(),
    shard: Shard = Shard(),
    links_into: Path | None = None,
    is_staged: bool = False,
) -> ValidationResult:
    """Validate the scenes of `shard` in the dataset or plain directory at `root`.

    The levels `"structure"`, `"checksums"` and `"decode"` each include the preceding ones. If the
    `level` `"decode"` finds no error, missing checksums are recorded. `links_into` is an outside
    directory that symlinks may point into. `is_staged` is True if `root` is a staging directory and
    the caller holds the write lock.
    """
    dataset = load_unchecked_dataset(root, links_into)
    validate_format = _validate_rendered_dataset if dataset.is_rendered else _validate_file_clips
    return validate_format(dataset, level, execution_config, shard, is_staged)
