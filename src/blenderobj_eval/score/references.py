"""Probe the format of each case's ground truth, and detect changes to the dataset."""

import os
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from ..dataset.case import Case
from ..dataset.manifest import VideoFormat
from ..dataset.reader import Dataset
from ..errors import DataError, ItemError, collect_errors
from ..execution import executor
from ..execution.executor import ExecutionConfig, ResourceRequirements, Task
from ..metrics.values import is_lossless
from ..results.schema import CaseInfo
from ..storage import hashing, output_directory, value_hashing

_ANNOTATION_DIGEST_LENGTH = 16  # in hexadecimal digits


@dataclass(frozen=True)
class ReferenceFormat:
    """The format of one case's ground truth."""

    video: VideoFormat  # the format after subsampling
    stored_frame_count: int  # the file's frame count before subsampling
    is_lossy: bool


def probe_reference(dataset: Dataset, case: Case, protocol: str) -> ReferenceFormat:
    """Return the format of the ground-truth video that `protocol` selects for `case`."""
    if dataset.video and dataset.manifest.video:  # all clips have the manifest's format
        is_from_lossy_video = dataset.manifest.preprocessing.reference_from_lossy_video
        is_lossy = is_from_lossy_video or not is_lossless(protocol)
        return ReferenceFormat(dataset.video, dataset.manifest.video.frames, is_lossy)
    target = case.copy_without_cache().target
    return ReferenceFormat(target.video_format, target.stored_frame_count, target.is_lossy)


def probe_references(
    dataset: Dataset, protocol: str, execution_config: ExecutionConfig
) -> tuple[dict[str, ReferenceFormat], list[ItemError]]:
    """Return the format of each readable case by id, and the errors of the other cases."""
    if dataset.is_rendered:
        reference_format = probe_reference(dataset, dataset[0], protocol)
        return {record.case_id: reference_format for record in dataset.records}, []
    tasks = [Task(case.id, partial(probe_reference, dataset, case, protocol)) for case in dataset]
    task_results = executor.run_tasks(
        "Reading", tasks, execution_config, ResourceRequirements(use_threads=True)
    )
    return task_results.get_results_by_key(case.id for case in dataset), task_results.errors


def select_cases(dataset: Dataset, case_ids: Collection[str]) -> Dataset:
    """Return a dataset of the cases with `case_ids`, ignoring any filter applied to `dataset`."""
    records = (record for record in dataset.manifest.cases if record.case_id in case_ids)
    return replace(dataset, records=tuple(records))


def compute_annotation_digest(case: Case) -> str:
    """Return a digest of the captions, scene, pattern, subsets and groups of `case`."""
    clips = [case.target, case.source] if case.has_source else [case.target]
    captions = []
    for clip in clips:
        with collect_errors([]):  # a missing caption changes the digest, and is not an error
            captions.append(clip.caption)
    labels = case.scene, case.pattern, case.subsets, case.groups
    digest = value_hashing.compute_digest(captions, case.stored_content_caption, labels)
    return digest[:_ANNOTATION_DIGEST_LENGTH]


def compute_dataset_stamp(dataset: Dataset, includes_annotations: bool) -> str:
    """Return a digest that changes when `dataset` is updated or copied. No file is read.

    The digest covers the stat signatures of the entries of `dataset.root`: the manifest and the
    checksum file, or the clips of a plain directory. It also covers `includes_annotations`, which
    is true if a metric can read captions and groups.
    """
    stat_signatures = []
    with os.scandir(dataset.root) as entries:
        for entry in entries:
            if entry.name == output_directory.WORK_DIRECTORY_NAME:
                stat_signatures.append("")
                continue
            with suppress(OSError):  # a dangling symbolic link
                stat_signatures.append(hashing.format_stat_signature(entry.stat()))
    return value_hashing.compute_digest(sorted(stat_signatures), includes_annotations)


def update_case_inputs(
    dataset: Dataset,
    includes_annotations: bool,
    execution_config: ExecutionConfig,
    cases: Sequence[CaseInfo],
) -> list[CaseInfo]:
    """Return copies of `cases` with the identity and annotation digests read from `dataset`.

    Unreadable cases are omitted. The annotation digest is None unless `includes_annotations` is
    true.
    """
    dataset = select_cases(dataset, {case.case_id for case in cases})
    identity_by_case_id, _ = dataset.compute_identities(execution_config, verify_checksums=False)
    updated_cases = []
    for case in cases:
        if case.case_id not in identity_by_case_id:
            continue
        annotation_digest = (
            compute_annotation_digest(dataset[case.case_id]) if includes_annotations else None
        )
        identity = identity_by_case_id[case.case_id]
        updated_cases.append(case.replace(identity=identity, annotation_digest=annotation_digest))
    return updated_cases


def find_non_suite_case_ids(dataset: Dataset, execution_config: ExecutionConfig) -> set[str]:
    """Return the ids of the cases of `dataset` that differ from the suite named in its manifest."""
    # A lazy import: `render.verify` loads the suite data, which custom datasets do not need.
    from ..render.verify import verify_suite

    try:
        mismatches = verify_suite(
            replace(dataset, frame_step=1), compare_images=True, execution_config=execution_config
        ).mismatches
    except DataError as error:
        mismatches = [error.item_error]
    if not mismatches:
        return set()
    execution_config.notify(
        f"{mismatches[0]}. The results therefore record a custom dataset; "
        "`blenderobj validate` lists the differences"
    )
    mismatched_paths = {mismatch.path for mismatch in mismatches}
    records = dataset.records
    clip_paths = {path for record in records for path in (record.source, record.target)}
    if not mismatched_paths <= clip_paths:  # the manifest differs, or a file is unreadable
        return {record.case_id for record in records}
    return {
        record.case_id for record in records if mismatched_paths & {record.source, record.target}
    }
