"""Build the Dataset tab for a dataset of paired videos: formats, optional inputs and groups."""

from collections import Counter
from collections.abc import Container, Sequence
from dataclasses import dataclass
from functools import partial

from ...dataset import layout
from ...dataset.case import Case
from ...dataset.manifest import VideoFormat
from ...dataset.reader import Dataset
from ...errors import ItemError, raise_if_errors
from ...execution import executor
from ...execution.executor import ExecutionConfig, ResourceRequirements, Task
from ...results.schema import CaseInfo
from ..groupings import Grouping, list_groupings
from .previews import PreviewWriter

MAX_THUMBNAIL_COUNT = 48
_MAX_LISTED_ERROR_COUNT = 10


@dataclass(frozen=True)
class FormatCount:
    video_format: VideoFormat
    is_lossy: bool
    case_count: int


@dataclass(frozen=True)
class VideoOverview:
    format_counts: list[FormatCount]  # sorted by descending case count
    input_counts: dict[str, int]  # optional input -> the number of cases that have it
    group_counts: list[tuple[Grouping, dict[str, int]]]  # each dict is group name -> case count
    thumbnails: list[tuple[Case, str]]  # each is (case, the image's relative path)


def _probe_case_video_format(case: Case) -> CaseInfo:
    target_clip = case.copy_without_cache().target
    video_format = target_clip.declared_format or target_clip.video_format
    return CaseInfo.from_case(case).replace(
        video=video_format, is_reference_lossy=target_clip.is_lossy
    )


def probe_cases(
    dataset: Dataset, execution_config: ExecutionConfig
) -> tuple[list[CaseInfo], list[ItemError]]:
    """Probe the ground-truth video format of each case of `dataset`.

    Returns:
        A `CaseInfo` for each case, whose `video` is None if its clip is unreadable; and the errors
        of the unreadable clips.

    Raises:
        DataError: No clip is readable.
    """
    if not dataset.is_plain_directory:  # the manifest declares the video formats
        return list(map(_probe_case_video_format, dataset)), []
    tasks = [Task(case.id, partial(_probe_case_video_format, case)) for case in dataset]
    resources = ResourceRequirements(use_threads=True)
    results = executor.run_tasks("Checking", tasks, execution_config, resources)
    probed_cases_by_id = results.get_results_by_key(case.id for case in dataset)
    if not probed_cases_by_id:
        error_heading = (
            f"{dataset.root} is neither a results directory (no results.json) "
            "nor a dataset (no readable clip)"
        )
        raise_if_errors(error_heading, results.errors[:_MAX_LISTED_ERROR_COUNT])
    cases = [probed_cases_by_id.get(case.id) or CaseInfo.from_case(case) for case in dataset]
    return cases, results.errors


def _count_cases_by_format(cases: Sequence[CaseInfo]) -> list[FormatCount]:
    case_counts_by_format, formats_by_text = Counter[tuple[str, bool]](), {}
    for case in cases:
        if case.video:
            formats_by_text[str(case.video)] = case.video
            case_counts_by_format[str(case.video), case.is_reference_lossy] += 1
    return [
        FormatCount(formats_by_text[format_text], is_lossy, case_count)
        for (format_text, is_lossy), case_count in case_counts_by_format.most_common()
    ]


def _count_cases_by_optional_input(dataset: Dataset) -> dict[str, int]:
    cases = list(dataset)
    return {
        "Source": sum(case.has_source for case in cases),
        "Mask": sum(case.has_file(layout.MASK_FILE_STEM) for case in cases),
        "Cameras": sum(case.target.has_file(layout.TRANSFORMS_FILE) for case in cases),
        "Times": sum(case.target.has_file(layout.TEMPORAL_MAPPING_FILE) for case in cases),
        "Caption": sum(case.has_caption for case in cases),
        "Scene": sum(case.scene is not None for case in cases),
    }


def _count_cases_by_group(cases: Sequence[CaseInfo]) -> list[tuple[Grouping, dict[str, int]]]:
    group_counts = []
    for grouping in list_groupings(cases, is_rendered=False):
        if grouping.has_table(cases):
            case_counts_by_group = Counter(
                group_name for case in cases for group_name in grouping.get_case_groups(case)
            )
            sorted_case_counts = {
                group_name: case_counts_by_group[group_name]
                for group_name in grouping.list_group_names(cases)
            }
            group_counts.append((grouping, sorted_case_counts))
    return group_counts


def _select_thumbnail_cases(dataset: Dataset, excluded_ids: Container[str]) -> list[Case]:
    """Return up to `MAX_THUMBNAIL_COUNT` evenly spaced cases, at most one of each scene."""
    first_case_by_scene: dict[tuple[str | None, str | None], Case] = {}
    for case in dataset:
        if case.id not in excluded_ids:
            first_case_by_scene.setdefault((case.scene, None if case.scene else case.id), case)
    cases = list(first_case_by_scene.values())
    thumbnail_count = min(MAX_THUMBNAIL_COUNT, len(cases))
    return [cases[index * len(cases) // thumbnail_count] for index in range(thumbnail_count)]


def create_video_overview(
    dataset: Dataset, cases: Sequence[CaseInfo], preview_writer: PreviewWriter
) -> VideoOverview:
    """Summarize `dataset`, and write its thumbnails with `preview_writer`.

    `cases` is the case list that `probe_cases` returns for `dataset`.
    """
    thumbnail_cases = _select_thumbnail_cases(dataset, preview_writer.exclusion_reasons)
    thumbnail_paths_by_case_id = preview_writer.write_case_thumbnails(thumbnail_cases)
    thumbnails = [(dataset[case_id], path) for case_id, path in thumbnail_paths_by_case_id.items()]
    return VideoOverview(
        _count_cases_by_format(cases),
        _count_cases_by_optional_input(dataset),
        _count_cases_by_group(cases),
        thumbnails,
    )
