"""Combine a stored header or score with a new one, and remove metrics from a score."""

from collections.abc import Collection, Iterable

from ..metrics.registry import METRICS, derive_dependent_settings, get_metric_name
from .path_redaction import PathRedactor, redact_paths_in_text
from .schema import ResultsHeader, Score, ScoreSummary

_SAMPLE_INDEX_KEY = "frame"


def merge_headers(
    stored_header: ResultsHeader | None, new_header: ResultsHeader, path_redactor: PathRedactor
) -> ResultsHeader:
    """Return `stored_header` updated with `new_header`, without runs and cases.

    Paths are redacted by `path_redactor`. The subset is None if the two headers' subsets differ.
    """
    dataset = new_header.dataset.replace(
        root=path_redactor.redact_dataset_path(new_header.dataset.root)
    )
    skip_reasons = (stored_header.skipped if stored_header else {}) | new_header.skipped
    redacted_reasons = {
        metric_name: redact_paths_in_text(reason) for metric_name, reason in skip_reasons.items()
    }
    if stored_header is None:
        return new_header.replace(dataset=dataset, skipped=redacted_reasons, runs=[], cases=[])
    settings = stored_header.protocol.settings | new_header.protocol.settings
    is_same_subset = stored_header.dataset.subset == dataset.subset
    return stored_header.replace(
        protocol=new_header.protocol.replace(
            settings=settings | derive_dependent_settings(settings)
        ),
        dataset=dataset if is_same_subset else dataset.replace(subset=None),
        versions=stored_header.versions | new_header.versions,
        skipped=redacted_reasons,
    )


def get_scored_metric_names(score: ScoreSummary) -> set[str]:
    """Return the names of the metrics whose columns are in `score.values`."""
    return set(map(get_metric_name, score.values))


def merge_scores(
    stored_score: Score, new_score: Score, derived_metric_names: Iterable[str]
) -> Score:
    """Return `stored_score` updated with the values, series and hints of `new_score`.

    Each metric named in `derived_metric_names` is recomputed if all its dependencies are present.
    """
    merged_score = new_score.replace(
        values=stored_score.values | new_score.values,
        frames=stored_score.frames | new_score.frames,
        samples=stored_score.samples | new_score.samples,
        hints=list(dict.fromkeys([*stored_score.hints, *new_score.hints])),
    )
    for metric in (METRICS[name] for name in derived_metric_names):
        if get_scored_metric_names(merged_score) >= set(metric.dependencies):
            merged_score = merged_score.replace(
                values=merged_score.values | metric.aggregate_series(merged_score.samples)
            )
    return merged_score


def remove_metrics(score: Score, metric_names: Collection[str]) -> Score | None:
    """Return `score` without `metric_names` and their dependents, or None if no value remains."""
    removed_metric_names = {
        *metric_names,
        *(metric.name for metric in METRICS.values() if {*metric.dependencies} & {*metric_names}),
    }
    detail_keys = {
        key for name in removed_metric_names & METRICS.keys() for key in METRICS[name].detail_keys
    }

    def select_remaining_entries[Value](values_by_key: dict[str, Value]) -> dict[str, Value]:
        return {
            key: value
            for key, value in values_by_key.items()
            if get_metric_name(key) not in removed_metric_names and key not in detail_keys
        }

    values = select_remaining_entries(score.values)
    samples = select_remaining_entries(score.samples)
    if samples.keys() == {_SAMPLE_INDEX_KEY}:
        samples = {}
    frames = select_remaining_entries(score.frames)
    return score.replace(values=values, frames=frames, samples=samples) if values else None
