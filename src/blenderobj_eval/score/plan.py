"""Decide which metrics are scored. The protocol records every setting that affects a value."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from ..dataset import layout
from ..dataset.reader import Dataset
from ..errors import DataError, UnavailableError, UsageError
from ..formatting import format_list
from ..image_types import ImageSize
from ..metrics.definition import Metric, MetricSetup
from ..metrics.frame_context import SAMPLED_FRAME_COUNT
from ..metrics.registry import derive_dependent_settings, resolve_scored_columns
from ..metrics.values import (
    ESTIMATED_DEPTH_SETTING,
    FRAME_STEP_KEY,
    SAMPLE_OFFSET_KEY,
    SAMPLED_FRAMES_KEY,
    MetricSettings,
    is_lossless,
)
from ..results.schema import ScoringProtocol
from .metric_selection import (
    MetricSpec,
    load_metric,
    resolve_requested_metrics,
    resolve_required_metrics,
)

if TYPE_CHECKING:  # workers load this module, and need not load tyro
    from .options import ScoreOptions


@dataclass(frozen=True)
class ScoringPlan:
    """The metrics and settings of one command, as they are sent to the workers."""

    protocol: ScoringProtocol
    metric_specs: list[MetricSpec]  # specs, because `Metric` objects cannot be pickled
    setups: dict[str, MetricSetup]  # keyed by metric name
    skip_reasons: dict[str, str]  # keyed by metric name
    column_names: list[str]  # excludes each column that requires a file missing from the dataset

    @property
    def min_side_px(self) -> int:
        """The minimum crop width and height that all metrics support."""
        return max((setup.min_side_px for setup in self.setups.values()), default=1)

    @cached_property
    def is_cacheable(self) -> bool:
        """Whether a stored score of the same inputs may be reused."""
        return all(metric.is_cacheable for metric in self.metrics)

    @property
    def metrics(self) -> list[Metric]:
        return list(map(load_metric, self.metric_specs))

    @property
    def has_in_process_metric(self) -> bool:
        """Whether a metric was passed as an object, which other processes cannot import."""
        return not all(isinstance(spec, str) for spec in self.metric_specs)


def format_skipped_metric_warnings(skip_reason_by_metric: Mapping[str, str]) -> list[str]:
    """Return one warning for each distinct reason in `skip_reason_by_metric`."""
    metric_names_by_reason = defaultdict(list)
    for metric_name, reason in skip_reason_by_metric.items():
        metric_names_by_reason[reason].append(metric_name)
    return [
        f"Skipping {format_list(metric_names)}: {reason.rstrip('.')}."
        for reason, metric_names in metric_names_by_reason.items()
    ]


def _group_case_ids_by_missing_file(
    dataset: Dataset, metrics: Iterable[Metric]
) -> dict[str, list[str]]:
    """Map each file name that `metrics` can read to the ids of the cases that lack the file."""
    file_names = set[str]()
    for metric in metrics:
        file_names.update(metric.required_files, metric.alternative_files, metric.optional_files)
    return {name: [case.id for case in dataset if not case.has_file(name)] for name in file_names}


def _require_input_file_names(
    metric: Metric, case_ids_by_missing_file: Mapping[str, list[str]], dataset: Dataset
) -> list[str]:
    """Return the names of the files that `metric` reads, or raise if a case lacks one of them.

    `case_ids_by_missing_file` maps each file name to the ids of the cases of `dataset` that lack
    it.
    """
    # An optional or alternative file is ignored if no case has it. If any case has the file, all
    # cases must have it, so that their values are comparable.
    present_file_names = [
        file_name
        for file_name in (*metric.alternative_files, *metric.optional_files)
        if len(case_ids_by_missing_file[file_name]) < len(dataset)
    ]
    file_names = list(metric.required_files)
    if not any(file_name in present_file_names for file_name in metric.alternative_files):
        file_names += metric.alternative_files[:1]  # the error names the preferred alternative
    file_names += present_file_names
    for file_name in file_names:
        case_ids_without_file = case_ids_by_missing_file[file_name]
        if not case_ids_without_file:
            continue
        if dataset.is_rendered:
            raise UnavailableError(
                f"the dataset lacks {file_name} for the case {case_ids_without_file[0]}; "
                "every clip of a rendered dataset must have this file"
            )
        message = f"the dataset lacks {file_name}, which only a rendered dataset has"
        if metric.alternative_files:
            message += "; `import videos --masks` adds masks instead"
        raise UnavailableError(message)
    return file_names


def _create_metric_setup(
    metric: Metric, options: "ScoreOptions", crop_size: ImageSize
) -> MetricSetup:
    """Return the setup of `metric`, or raise if `crop_size` is below its `min_side_px`."""
    setup = metric.create_setup(options)
    if min(crop_size) < setup.min_side_px:
        raise UnavailableError(
            f"the scored size {crop_size[0]}×{crop_size[1]} is too small; "
            f"each side must be at least {setup.min_side_px} pixels"
        )
    return setup


def _resolve_reference_video_name(dataset: Dataset, protocol: str) -> str:
    """Return the name of the ground-truth video that `protocol` uses, for the setting "reference"."""
    if dataset.is_rendered:
        return layout.DATASET_FILE_PATHS[
            layout.LOSSLESS_VIDEO_FILE if is_lossless(protocol) else layout.VIDEO_FILE
        ]
    if not is_lossless(protocol):
        raise UsageError(
            f"--protocol {protocol} selects the lossy ground-truth video of a rendered dataset, "
            f"but {dataset.root} has only one ground-truth clip per case; omit --protocol"
        )
    return "ground truth"


def _build_metric_settings(
    metric: Metric,
    setup: MetricSetup,
    reference_video_name: str,
    file_names: list[str],
    dataset: Dataset,
) -> MetricSettings:
    """Return the settings that determine the values of `metric`. The protocol records them.

    `reference_video_name` names the ground-truth video, and `file_names` are the dataset files that
    `metric` reads.
    """
    settings: MetricSettings = {"reference": reference_video_name, "version": metric.version}
    if metric.is_sampled:
        settings |= {SAMPLED_FRAMES_KEY: SAMPLED_FRAME_COUNT, SAMPLE_OFFSET_KEY: "case_id"}
    settings.update(setup.settings)
    if layout.DEPTH_FILE in file_names and dataset.manifest.preprocessing.estimated_depth:
        settings |= ESTIMATED_DEPTH_SETTING
    if dataset.frame_step > 1:
        settings[FRAME_STEP_KEY] = dataset.frame_step
    return settings


def _find_requesting_metric_name(
    dependency_name: str, metrics: Iterable[Metric], options: "ScoreOptions"
) -> str:
    """Return the name of a metric in `options.metrics` that depends on `dependency_name`.

    If `metrics` contains no such metric, return `dependency_name`.
    """
    for metric in metrics:
        if dependency_name in metric.dependencies and metric.name in options.metrics:
            return metric.name
    return dependency_name


def create_scoring_plan(
    dataset: Dataset, options: "ScoreOptions", min_crop_size: ImageSize
) -> ScoringPlan:
    """Select the metrics that can be scored on `dataset`, and record their settings.

    `min_crop_size` is the size of the smallest scored region. An unavailable metric raises a
    DataError if it is in `options.metrics`, and is otherwise skipped.
    """
    requested_specs = resolve_requested_metrics(options.metrics)
    requested_metrics = list(map(load_metric, requested_specs))
    required_specs = resolve_required_metrics(options.metrics)
    case_ids_by_missing_file = _group_case_ids_by_missing_file(dataset, requested_metrics)
    reference_video_name = _resolve_reference_video_name(dataset, options.protocol)

    scored_specs: list[MetricSpec] = []
    setup_by_metric: dict[str, MetricSetup] = {}
    skip_reason_by_metric: dict[str, str] = {}
    settings_by_metric: dict[str, MetricSettings] = {}
    for spec, metric in zip(requested_specs, requested_metrics, strict=True):
        if metric.dependencies:  # `derive_dependent_settings` handles derived metrics
            skipped_dependencies = [
                name for name in metric.dependencies if name in skip_reason_by_metric
            ]
            if skipped_dependencies:
                skip_reason_by_metric[metric.name] = skip_reason_by_metric[skipped_dependencies[0]]
            continue
        try:
            file_names = _require_input_file_names(metric, case_ids_by_missing_file, dataset)
            setup = _create_metric_setup(metric, options, min_crop_size)
        except UnavailableError as error:
            if spec in required_specs:
                requesting_metric_name = _find_requesting_metric_name(
                    metric.name, requested_metrics, options
                )
                raise DataError(None, f"can't score {requesting_metric_name}: {error}") from None
            skip_reason_by_metric[metric.name] = str(error)
            continue
        scored_specs.append(spec)
        setup_by_metric[metric.name] = setup
        settings_by_metric[metric.name] = _build_metric_settings(
            metric, setup, reference_video_name, file_names, dataset
        )

    dependent_settings = derive_dependent_settings(settings_by_metric)
    scored_specs.extend(dependent_settings.keys())
    protocol = ScoringProtocol.from_settings(
        options.protocol, None, settings_by_metric | dependent_settings
    )
    column_names = [
        column.name
        for column in resolve_scored_columns(protocol.settings).values()
        if not (column.required_file and case_ids_by_missing_file[column.required_file])
    ]
    return ScoringPlan(protocol, scored_specs, setup_by_metric, skip_reason_by_metric, column_names)
