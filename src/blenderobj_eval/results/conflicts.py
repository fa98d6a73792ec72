"""Find the stored scores that are incompatible with a command, and describe each conflict."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from ..errors import DataError
from ..formatting import format_count, format_list
from ..metrics.registry import METRICS
from ..metrics.values import SAMPLE_OFFSET_KEY
from ..runs.resize import Crop
from .compatibility import CASE_CONTENT_PARAMETERS, Mismatch
from .database import ScoreDatabase, ScoreKey
from .merging import get_scored_metric_names
from .schema import ScoreSummary

_FLAG_BY_PARAMETER = {
    "frame step": "--frame-step",
    "protocol": "--protocol",
    "crop": "--crop",
    "fit": "--fit",
}
_FLAG_BY_SETTING: dict[str | None, str] = {"window": "--ssim", "backbone": "--lpips"}


@dataclass(frozen=True)
class Conflict:
    """A stored score, and the mismatch that makes it incompatible with a command."""

    mismatch: Mismatch
    score: ScoreSummary

    @property
    def key(self) -> ScoreKey:
        """The run name and the case id of `score`."""
        return self.score.run, self.score.case_id

    @property
    def is_dataset_change(self) -> bool:
        """Whether the mismatch is in a case's ground truth or annotations."""
        return self.mismatch.parameter in (*CASE_CONTENT_PARAMETERS, "annotations")


def iter_conflicts(database: ScoreDatabase, mismatches: Iterable[Mismatch]) -> Iterator[Conflict]:
    """Yield each stored score that one of `mismatches` affects."""
    for mismatch in mismatches:
        field_filters = (
            [{}]
            if mismatch.case_ids is None
            else [{"case_id": case_id} for case_id in mismatch.case_ids]
        )
        for field_filter in field_filters:
            for summary_fields in database.iter_summaries(**field_filter):
                score = ScoreSummary(**summary_fields)
                if mismatch.metric is None or mismatch.metric in get_scored_metric_names(score):
                    yield Conflict(mismatch, score)


def format_crop(crop: Crop) -> str:
    """Return `crop` as the arguments of --crop."""
    return " ".join(map(str, crop))


def _describe_mismatch(mismatch: Mismatch, dataset_root: str) -> tuple[str, str]:
    """Return a description of `mismatch`, and advice on how to resolve it.

    `mismatch.first_value` is the stored value, and `mismatch.second_value` is the value that this
    command requests. `dataset_root` names the dataset in the description.
    """
    stored_value = mismatch.first_value
    requested_value = mismatch.second_value
    parameter = mismatch.parameter
    case_ids_text = format_list(mismatch.case_ids or (), max_items=3)
    rescore_advice = "Rescore these runs and cases in one command, with all their stored metrics"
    if parameter == "case id":
        return (
            f"the previous ids of renamed cases ({case_ids_text}), which would be counted twice",
            "Restore the previous case ids",
        )
    if parameter in _FLAG_BY_PARAMETER:
        option_value = (
            format_crop(stored_value) if isinstance(stored_value, tuple) else stored_value
        )
        cause = f"{parameter} {stored_value}, but this command has {parameter} {requested_value}"
        fix = f"Pass {_FLAG_BY_PARAMETER[parameter]} {option_value}"
        if parameter == "crop":
            fix += " if these runs cover that region, score all runs together with --overwrite"
        return cause, fix
    if parameter == "annotations":
        return (
            f"different captions or groups for {case_ids_text}, which are inputs of the metric "
            f"{mismatch.metric}",
            rescore_advice,
        )
    if parameter == "dataset":
        return (
            f"a different dataset ({dataset_root} does not contain {case_ids_text})",
            "Pass the original dataset",
        )
    if parameter != "setting":
        cause = (
            f"videos, poses or times for {case_ids_text} that differ from those in {dataset_root}"
        )
        if parameter != "ground truth":
            cause += f" (the {parameter} was {stored_value}, and is now {requested_value})"
        return cause, rescore_advice
    if mismatch.setting == "code":
        cause = f"a different definition of the metric {mismatch.metric}"
        return (
            cause,
            "Rename the new metric (a metric with `version=` is compared by version, not by code)",
        )
    cause = (
        f"{mismatch.metric} {mismatch.setting}={stored_value}, "
        f"but this command has {mismatch.setting}={requested_value}"
    )
    if flag := _FLAG_BY_SETTING.get(mismatch.setting):
        return cause, f"Pass {flag} {stored_value}"
    is_release_change = mismatch.setting == SAMPLE_OFFSET_KEY or (
        mismatch.setting == "version" and mismatch.metric in METRICS
    )
    if is_release_change:
        return cause, "Score with the release of blenderobj-eval that wrote these results"
    return cause, f"Score with {mismatch.setting}={stored_value}"


def make_conflict_error(
    directory: Path, conflicts: Collection[Conflict], dataset_root: str
) -> DataError:
    """Return an error that describes the first of `conflicts`, and the ways to resolve it."""
    cause, fix = _describe_mismatch(next(iter(conflicts)).mismatch, dataset_root)
    run_names_text = format_list(dict.fromkeys(conflict.score.run for conflict in conflicts))
    score_count_text = format_count(len({conflict.key for conflict in conflicts}), "score")
    metric_names = dict.fromkeys(conflict.mismatch.metric for conflict in conflicts)
    deletion_description = (
        f"the stored {score_count_text}"
        if None in metric_names
        else f"{format_list(metric_names)} from those scores"
    )
    return DataError(
        directory,
        f"incompatible scores: the directory contains {score_count_text} of {run_names_text}, computed with {cause}. "
        f"{fix}, use another --out, or pass --overwrite to delete {deletion_description}",
    )
