"""Select the cases to preview: the worst-scoring cases of each run, and a stratified sample."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import chain

from ...dataset.case import Case
from ...dataset.manifest import VideoFormat
from ..comparison import Comparison

# The default limit on the pixels decoded for all previews, enough for 22 full-size cases of 5 runs.
DEFAULT_MAX_DECODED_PIXEL_COUNT = 5e9
MAX_DEFAULT_PREVIEW_COUNT = 48
# By default, a report previews this many of the worst-scoring cases of each model, even if they
# exceed `DEFAULT_MAX_DECODED_PIXEL_COUNT`. For a baseline, only the single worst case is required.
MIN_WORST_CASES_PER_MODEL = 2
# A default report has at least one sampled case for this many required cases.
_REQUIRED_CASES_PER_SAMPLED_CASE = 4


def compute_default_preview_count(video_formats: Sequence[VideoFormat], run_count: int) -> int:
    """Return the number of previews that fit in `DEFAULT_MAX_DECODED_PIXEL_COUNT`.

    Each preview decodes `run_count` predictions, the source and the ground truth, each with the
    mean pixel count of `video_formats`. The result is from 1 to `MAX_DEFAULT_PREVIEW_COUNT`.
    """
    pixels_per_clip = sum(
        video_format.width * video_format.height * video_format.frames
        for video_format in video_formats
    ) / len(video_formats)
    pixels_per_case = pixels_per_clip * (run_count + 2)  # 2 more clips: source and ground truth
    return max(
        1, min(MAX_DEFAULT_PREVIEW_COUNT, int(DEFAULT_MAX_DECODED_PIXEL_COUNT / pixels_per_case))
    )


def _sort_cases_worst_first(
    comparison: Comparison, cases_by_id: Mapping[str, Case]
) -> tuple[list[Case], int]:
    """Sort the cases in `cases_by_id` from the worst score in `comparison` to the best.

    The order interleaves one ranking by the mean over all models and one ranking per model.

    Returns:
        The sorted cases, and the length of the prefix that a default report must include.
    """

    def list_ids_worst_first(run_indices: Sequence[int]) -> list[str]:
        case_indices = comparison.sort_cases_worst_first(run_indices)
        case_ids = (comparison.cases[index].case_id for index in case_indices)
        return [case_id for case_id in case_ids if case_id in cases_by_id]

    case_id_rankings = [list_ids_worst_first(comparison.model_run_indices)]
    worst_baseline_case_ids = []
    for group, group_run_indices in zip(
        comparison.run_groups, comparison.run_indices_by_group, strict=True
    ):
        if group.baseline:
            worst_baseline_case_ids += list_ids_worst_first(group_run_indices)[:1]
        else:
            case_id_rankings.append(list_ids_worst_first(group_run_indices))
    interleaved_ids = list(chain.from_iterable(zip(*case_id_rankings, strict=True)))
    worst_model_case_ids = interleaved_ids[: MIN_WORST_CASES_PER_MODEL * len(case_id_rankings)]
    required_ids = dict.fromkeys([*worst_model_case_ids, *worst_baseline_case_ids])
    sorted_ids = required_ids | dict.fromkeys(interleaved_ids)
    return [cases_by_id[case_id] for case_id in sorted_ids], len(required_ids)


def sample_cases(cases: Sequence[Case], sample_size: int, prefix_count: int) -> list[Case]:
    """Select `sample_size` items of `cases`, always including the first `prefix_count` items.

    The remaining cases are divided into consecutive strata of equal size. Each stratum contributes
    the case whose time pattern is least frequent among the cases selected so far.
    """
    selected_cases, remaining_cases = list(cases[:prefix_count]), list(cases[prefix_count:])
    stratum_count = sample_size - len(selected_cases)
    if stratum_count >= len(remaining_cases):
        return list(cases)
    pattern_counts = Counter(case.pattern for case in selected_cases)
    for index in range(stratum_count):
        start = index * len(remaining_cases) // stratum_count
        stop = (index + 1) * len(remaining_cases) // stratum_count
        selected_cases.append(
            min(
                reversed(remaining_cases[start:stop]), key=lambda case: pattern_counts[case.pattern]
            )
        )
        pattern_counts[selected_cases[-1].pattern] += 1
    return selected_cases


def select_preview_cases(
    cases_by_id: Mapping[str, Case],
    video_formats: Sequence[VideoFormat],
    comparison: Comparison | None,
    preview_count: int | None,
) -> list[Case]:
    """Return up to `preview_count` of the cases in `cases_by_id`.

    With a `comparison`, at least half are the worst-scoring cases. If `preview_count` is None, the
    count is derived from `video_formats`, which describe the ground truth, and the number of runs.
    """
    sorted_cases, required_case_count, run_count = list(cases_by_id.values()), 0, 0
    if comparison:
        sorted_cases, required_case_count = _sort_cases_worst_first(comparison, cases_by_id)
        run_count = len(comparison.runs)
    if preview_count is None:
        min_preview_count = (
            required_case_count + required_case_count // _REQUIRED_CASES_PER_SAMPLED_CASE
        )
        preview_count = max(
            compute_default_preview_count(video_formats, run_count), min_preview_count
        )
    worst_scoring_case_count = (
        min(preview_count, max(required_case_count, (preview_count + 1) // 2))
        if required_case_count
        else 0
    )
    return sample_cases(sorted_cases, preview_count, worst_scoring_case_count)
