"""Open a dataset, and select and read its cases."""

import logging
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import overload

from ..errors import DataError, ItemError, UsageError, collect_errors, raise_if_errors
from ..execution import executor
from ..execution.executor import ExecutionConfig, ResourceRequirements, Shard, Task
from ..formatting import format_count, format_list
from ..storage import directory_listing
from . import clip_directory, commit, layout
from .case import Case
from .cases import compute_case_identity
from .checksums import get_clip_checksums, read_checksums
from .clip import Clip
from .file_clip import FileClip
from .manifest import (
    MAX_REPORTED_NAME_ERRORS,
    CaseRecord,
    Manifest,
    RenderedCaseRecord,
    RenderedManifest,
    VideoFormat,
    iter_name_errors,
    read_manifest,
)
from .subsampling import subsample_video_format
from .symlink_policy import SymlinkPolicy

_MIN_CLIP_PIXEL_COUNT_FOR_THREADS = 10**6  # a clip's pixel count is width × height × frames


def _has_dropped_scene_frames(case: Case) -> bool:
    """Return whether subsampling removed a scene frame from the source that the target shows.

    If a file of `case` is corrupt, the result is False, and the error is reported when the case is
    read.
    """
    if not case.has_file(layout.TEMPORAL_MAPPING_FILE):
        return False
    with collect_errors([]):
        missing_scene_frames = set(case.target.scene_frames) - set(case.source.scene_frames)
        if missing_scene_frames:
            return missing_scene_frames <= set(replace(case.source, frame_step=1).scene_frames)
    return False


@dataclass(frozen=True)
class MappedDataset[Item]:
    """A lazy sequence of `function(case)` for each case of `dataset`."""

    dataset: "Dataset"
    function: Callable[[Case], Item]

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Item:
        return self.function(self.dataset[index])


@dataclass(frozen=True, repr=False)
class Dataset(Sequence[Case]):
    """A sequence of cases, indexed by integer, slice or case id.

    It is picklable, and holds no open file. `open_dataset` creates one.

    Attributes:
        symlink_policy: The root, and the directories into which symlinks may point.
        manifest: The manifest of the entire dataset, regardless of any filter.
        records: The manifest entries of the selected cases.
        checksums: The recorded SHA-256 of each video, by its path relative to the root.
        frame_step: With a value of K, each clip has every Kth frame of its files.
        is_plain_directory: Whether the root is a directory of clips without a manifest file, in
            which case `manifest` is derived from the directory listing.
    """

    symlink_policy: SymlinkPolicy
    manifest: Manifest
    records: tuple[CaseRecord, ...]
    checksums: dict[str, str]
    frame_step: int = 1
    is_plain_directory: bool = False

    def __repr__(self) -> str:
        return f"Dataset({str(self.root)!r}, {len(self)} cases)"

    @property
    def root(self) -> Path:
        """The dataset's directory, as a resolved path."""
        return self.symlink_policy.root

    @property
    def is_rendered(self) -> bool:
        """Whether the dataset is in format 1, unlike a plain directory or imported videos."""
        return isinstance(self.manifest, RenderedManifest)

    @property
    def video(self) -> VideoFormat | None:
        """The video format that all clips share after subsampling, or None unless `is_rendered`."""
        stored_format = self.manifest.video if self.is_rendered else None
        if stored_format is None:
            return None
        return subsample_video_format(stored_format, self.frame_step)

    def require_rendered(self, command: str = "this command") -> RenderedManifest:
        """Return the manifest of a rendered dataset.

        Args:
            command: The operation that needs a rendered dataset, for the error message.

        Raises:
            DataError: `is_rendered` is False.
        """
        if not isinstance(self.manifest, RenderedManifest):
            raise DataError(
                self.root,
                f"contains paired videos, but {command} requires a rendered dataset: clips of one "
                "format with cameras in meters, times and captions. `convert` and "
                "`import dataset` write one",
            )
        return self.manifest

    def get_rendered_records(self) -> list[RenderedCaseRecord]:
        """Return `records` with the fields that a rendered dataset guarantees.

        Raises:
            DataError: `is_rendered` is False.
        """
        self.require_rendered()
        return [record for record in self.records if isinstance(record, RenderedCaseRecord)]

    def _create_case(self, record: CaseRecord) -> Case:
        scene = record.metadata.scene
        content_caption = None if scene is None else self.manifest.captioning.content.get(scene)
        source_clip = None if record.source is None else self.get_clip(record.source)
        return Case(
            record,
            source_clip,
            self.get_clip(record.target),
            content_caption.text if content_caption else None,
        )

    @cached_property
    def _records_by_clip_directory(self) -> dict[str, CaseRecord]:
        return {
            directory: record for record in self.manifest.cases for directory in record.clip_records
        }

    @cached_property
    def _records_by_id(self) -> dict[str, CaseRecord]:
        return {record.case_id: record for record in self.records}

    def __len__(self) -> int:
        return len(self.records)

    def __iter__(self) -> Iterator[Case]:
        return map(self._create_case, self.records)

    def __contains__(self, case: object) -> bool:
        return (case.id if isinstance(case, Case) else case) in self._records_by_id

    @overload
    def __getitem__(self, key: int | str) -> Case: ...
    @overload
    def __getitem__(self, key: slice) -> "Dataset": ...
    def __getitem__(self, key: int | str | slice) -> "Case | Dataset":
        """Return the case with the index or case id `key`, or a dataset if `key` is a slice."""
        if isinstance(key, slice):
            return replace(self, records=self.records[key])
        if isinstance(key, str) and key not in self._records_by_id:
            case_ids_text = format_list(self._records_by_id, max_items=3)
            raise KeyError(f"{self.root} has no case {key!r} (found: {case_ids_text})")
        record = self._records_by_id[key] if isinstance(key, str) else self.records[key]
        return self._create_case(record)

    @property
    def scenes(self) -> list[str]:
        """The names of the cases' scenes, in natural order. Cases without a scene are skipped."""
        scenes = {record.metadata.scene for record in self.records}
        return sorted(filter(None, scenes), key=directory_listing.get_natural_sort_key)

    def _filter_cases_by_label(
        self,
        cases: list[Case],
        label_type: str,
        labels: str | Collection[str] | None,
        get_labels: Callable[[Case], list[str]],
    ) -> list[Case]:
        """Return the `cases` that have at least one of `labels`, or all `cases` if `labels` is None.

        `get_labels` returns the labels of a case, and `label_type` describes them, such as "scene".

        Raises:
            DataError: One of `labels` does not occur in any case of the dataset.
        """
        if labels is None:
            return cases
        requested_labels = {labels} if isinstance(labels, str) else set(labels)
        available_labels = dict.fromkeys(label for case in self for label in get_labels(case))
        if unknown_labels := sorted(requested_labels - set(available_labels)):
            raise DataError(
                self.root,
                f"no case is in {label_type} {format_list(unknown_labels)} "
                f"(found: {format_list(available_labels)})",
            )
        return [case for case in cases if requested_labels.intersection(get_labels(case))]

    def filter(
        self,
        subset: str | None = None,
        *,
        scenes: str | Collection[str] | None = None,
        patterns: str | Collection[str] | None = None,
        where: Callable[[Case], bool] | None = None,
    ) -> "Dataset":
        """Select the cases that meet every condition.

        Args:
            subset: The name of a subset. None and `"all"` select every case.
            scenes: One or several scene names.
            patterns: One or several names of time patterns.
            where: A predicate that returns True for each case to select.

        Returns:
            A dataset with the selected cases, in their original order.

        Raises:
            DataError: A subset, scene or pattern has no case, or no case meets all conditions.
        """
        cases = self._filter_cases_by_label(
            list(self), "subset", None if subset == "all" else subset, lambda case: case.subsets
        )
        cases = self._filter_cases_by_label(
            cases, "scene", scenes, lambda case: [case.scene] if case.scene else []
        )
        cases = self._filter_cases_by_label(
            cases, "pattern", patterns, lambda case: [case.pattern] if case.pattern else []
        )
        if where is not None:
            cases = [case for case in cases if where(case)]
        if not cases:
            raise DataError(
                self.root,
                f"no case meets all conditions: {subset=}, {scenes=}, {patterns=}, {where=}",
            )
        return replace(self, records=tuple(case.record for case in cases))

    def subsample_frames(
        self, frame_step: int, notify: Callable[[str], None] = lambda message: None
    ) -> "Dataset":
        """Select every `frame_step`th frame of each clip.

        Args:
            frame_step: A positive integer. 1 changes nothing.
            notify: Receives a message if any cases are excluded.

        Returns:
            The subsampled dataset. A case is excluded if its target shows a scene frame that
            subsampling removed from its source.

        Raises:
            DataError: `frame_step` is not less than the clips' frame count, or excludes all cases.
            UsageError: `frame_step` is invalid, or the dataset already has another frame step.
        """
        if not isinstance(frame_step, int) or frame_step < 1:
            raise UsageError(f"--frame-step must be a positive integer, not {frame_step!r}")
        if frame_step in (1, self.frame_step):
            return self
        if self.frame_step > 1:
            raise UsageError(
                f"the dataset was opened with frame_step={self.frame_step}, not {frame_step}; "
                "pass the same frame_step, or open it without one"
            )
        if self.video is not None and frame_step >= self.video.frames:
            raise DataError(
                self.root,
                f"its clips have {self.video.frames} frames, so --frame-step {frame_step} selects only "
                f"the first frame; use a --frame-step smaller than {self.video.frames}",
            )
        subsampled_dataset = replace(self, frame_step=frame_step)
        excluded_labels_by_id = {
            case.id: case.pattern or case.id
            for case in subsampled_dataset
            if _has_dropped_scene_frames(case)
        }
        if excluded_labels_by_id:
            label_list = format_list(dict.fromkeys(excluded_labels_by_id.values()))
            exclusion_summary = f"{label_list} ({format_count(len(excluded_labels_by_id), 'case')})"
            reason = (
                f"at --frame-step {frame_step}, the subsampled source lacks scene frames "
                "that the target shows"
            )
            if len(excluded_labels_by_id) == len(self):
                raise DataError(
                    self.root,
                    f"has only {exclusion_summary}, and {reason}; choose another --frame-step",
                )
            notify(f"Skipping {exclusion_summary}: {reason}.")
        records = [record for record in self.records if record.case_id not in excluded_labels_by_id]
        return replace(subsampled_dataset, records=tuple(records))

    def select_shard(self, shard: Shard) -> "Dataset":
        """Select the cases whose scenes belong to `shard`.

        A case without a scene is treated as a scene of its own.

        Args:
            shard: The start and stride over the scenes in natural order.

        Returns:
            A dataset with the cases of `shard`.
        """
        if shard.is_full_range:
            return self
        all_shard_keys = {record.shard_key for record in self.records}
        selected_shard_keys = set(
            shard.select_scenes(sorted(all_shard_keys, key=directory_listing.get_natural_sort_key))
        )
        records = [record for record in self.records if record.shard_key in selected_shard_keys]
        return replace(self, records=tuple(records))

    def require_source_files(self, names: Sequence[str], required_by: str, fix: str) -> None:
        """Check that every source clip has each file in `names`.

        Args:
            names: The files' names in `layout`.
            required_by: The feature that needs the files, for the error message.
            fix: The remedy that the error message suggests.

        Raises:
            DataError: A source lacks one of the files.
        """
        for file_name in names:
            for case in self:
                if not case.source.has_file(file_name):
                    cause = f"has no {file_name}, which {required_by} needs; {fix}"
                    raise DataError(case.source.directory, cause)

    def map[Item](self, function: Callable[[Case], Item]) -> MappedDataset[Item]:
        """Apply a function to each case lazily, as in `DataLoader(dataset.map(Case.arrays))`.

        Args:
            function: Takes a `Case`. It must be picklable if worker processes are spawned.

        Returns:
            A sequence that calls `function` each time that it is indexed.
        """
        return MappedDataset(self, function)

    def get_clip(self, directory: str) -> Clip:
        """Return the clip in `directory` without reading any file.

        Args:
            directory: The clip's directory relative to the root, such as a case's `record.target`.
        """
        if not self.is_rendered:
            return self._create_file_clip(directory)
        return Clip(
            self.root / directory,
            self.symlink_policy,
            self.manifest.video,
            get_clip_checksums(directory, self.checksums),
            self.frame_step,
            from_lossy_video=self.manifest.preprocessing.reference_from_lossy_video,
        )

    def _create_file_clip(self, directory: str) -> FileClip:
        """Create the `FileClip` for the root-relative `directory`, with its recorded checksums."""
        case_record = self._records_by_clip_directory[directory]
        clip_record = case_record.clip_records[directory]
        if self.is_plain_directory:
            return FileClip(self.root, frame_step=self.frame_step, record=clip_record)
        stem_checksum_pairs = []
        for file_stem, file_name in (
            (layout.RGB_FILE_STEM, clip_record.rgb),
            (layout.MASK_FILE_STEM, clip_record.mask),
        ):
            if f"{directory}/{file_name}" in self.checksums:
                stem_checksum_pairs.append((file_stem, self.checksums[f"{directory}/{file_name}"]))
        return FileClip(
            self.root / directory,
            self.symlink_policy,
            clip_record.video,
            tuple(stem_checksum_pairs),
            self.frame_step,
            record=clip_record,
            has_caption=directory == case_record.target and case_record.caption_key is not None,
        )

    def list_clip_directories(self, role: str) -> list[str]:
        """List the clip directories on disk, including those that no case uses.

        Args:
            role: `"source"` or `"target"`.

        Returns:
            The directories relative to the root, in natural order.
        """
        if not (self.root / role).is_dir():
            return []
        directories = [
            f"{role}/{name}" for name in directory_listing.list_subdirectories(self.root / role)
        ]
        return [directory for directory in directories if self._has_clip_files(directory)]

    def _has_clip_files(self, directory: str) -> bool:
        return any(
            os.path.lexists(self.root / layout.get_relative_path(directory, file_name))
            for file_name in layout.DATASET_FILE_PATHS
        )

    def compute_identities(
        self, execution_config: ExecutionConfig = ExecutionConfig(), verify_checksums: bool = True
    ) -> tuple[dict[str, str], list[ItemError]]:
        """Compute `Case.compute_identity` for all cases, reading each clip only once.

        Args:
            execution_config: The workers that hash the clips.
            verify_checksums: If False, use the recorded checksums without hashing those videos.

        Returns:
            The identities of the valid cases by case id, and the errors of the invalid clips.
        """
        clip_directories = list(
            dict.fromkeys(
                directory for record in self.records for directory in record.clip_directories
            )
        )
        tasks = [
            Task(directory, partial(self._compute_clip_identity, directory, verify_checksums))
            for directory in clip_directories
        ]
        video_format = self.manifest.video
        has_small_clips = (
            video_format
            and video_format.width * video_format.height * video_format.frames
            < _MIN_CLIP_PIXEL_COUNT_FOR_THREADS
        )
        if not verify_checksums or has_small_clips:
            # Threads would only contend for the GIL, since little data is hashed.
            execution_config = replace(execution_config, worker_count=1)
        requirements = ResourceRequirements(use_threads=True)
        task_results = executor.run_tasks("Checking", tasks, execution_config, requirements)
        identities_by_clip_directory = task_results.get_results_by_key(clip_directories)
        identities_by_case_id = {}
        for record in self.records:
            if all(
                directory in identities_by_clip_directory for directory in record.clip_directories
            ):
                source_identity = (
                    None if record.source is None else identities_by_clip_directory[record.source]
                )
                target_identity = identities_by_clip_directory[record.target]
                identities_by_case_id[record.case_id] = compute_case_identity(
                    source_identity, target_identity
                )
        return identities_by_case_id, task_results.errors

    def _compute_clip_identity(self, directory: str, verify_checksums: bool) -> str:
        """Return the content digest of the clip in `directory`."""
        clip = self.get_clip(directory)
        if verify_checksums:
            _ = clip.video_format  # probe the clip, so that an unreadable file raises here
        return clip.compute_identity(verify_checksums)


def load_unchecked_dataset(root: Path, links_into: Path | None = None) -> Dataset:
    """Open a dataset without reading its checksums or checking the names in its manifest.

    Returns:
        The dataset at `root`, whose symlinks may point into the directory `links_into`.
        `validate_dataset` performs the skipped checks, so that it can report all errors together.
    """
    symlink_policy = SymlinkPolicy.from_root(root, links_into)
    commit.check_no_pending_update(symlink_policy.root)
    if not os.path.lexists(symlink_policy.root / layout.MANIFEST_FILE):
        manifest = clip_directory.create_manifest(symlink_policy.root)
        return Dataset(symlink_policy, manifest, tuple(manifest.cases), {}, is_plain_directory=True)
    symlink_policy.check_path(symlink_policy.root / layout.MANIFEST_FILE)
    manifest = read_manifest(symlink_policy.root)
    symlink_policy = replace(
        symlink_policy, allows_external_videos=manifest.preprocessing.link_mode == "symlink"
    )
    return Dataset(symlink_policy, manifest, tuple(manifest.cases), {})


def open_dataset(
    root: str | os.PathLike[str],
    *,
    links_into: str | os.PathLike[str] | None = None,
    frame_step: int = 1,
) -> Dataset:
    """Open a dataset, or a plain directory of ground-truth clips. No file is modified.

    Args:
        root: A dataset, or a directory with one clip for each case: a video, an .npy or .npz
            array of uint8 (frames, height, width, 3), or a directory of numbered images. The
            clip's stem is the case id.
        links_into: A directory outside the dataset that its symlinks may point into. Symlinks in a
            plain directory are always followed.
        frame_step: With a value of K, each clip has every Kth frame of its file.

    Returns:
        The dataset, which reads a clip's files when its size, frames or cameras are first used.

    Raises:
        DataError: `root` is neither a dataset nor a directory of clips, or an update of the
            dataset was interrupted.
        UsageError: `frame_step` is not a positive integer.
    """
    dataset = load_unchecked_dataset(Path(root), Path(links_into) if links_into else None)
    if not dataset.is_plain_directory:
        manifest_path = dataset.root / layout.MANIFEST_FILE
        name_errors = islice(iter_name_errors(dataset.manifest), MAX_REPORTED_NAME_ERRORS)
        raise_if_errors(f"{manifest_path} is unusable", name_errors)
        if not dataset:
            raise DataError(manifest_path, "lists no cases")
        dataset.symlink_policy.check_path(dataset.root / layout.CHECKSUMS_FILE)
        dataset = replace(dataset, checksums=read_checksums(dataset.root))
    return dataset.subsample_frames(frame_step, logging.getLogger("blenderobj_eval").warning)
