"""The `Metric` and `Column` types. Each module in `builtin/` defines one `Metric` instance."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Protocol

from ..dataset.case import Case
from ..networks.inference import PairNetwork
from ..networks.lpips import Backbone
from ..storage.video import Video
from .frame_context import PredictedFrame
from .presentation import MetricPresentation
from .values import MetricSettings, ValuesByColumn, compute_mean

FrameSeries = Mapping[str, list[Any]]  # each key has one entry per measured frame
TableName = Literal["leaderboard", "errors", "regions"]  # the terminal and report tables
FRACTION_BOUNDS = 0, 1


@dataclass(frozen=True)
class Column:
    """A number that a metric reports for each case.

    Attributes:
        name: The column's key in the results.
        title: The column's heading in tables and figures.
        description: One or two sentences that define the column in the report.
        better: The direction of improvement. None if the column describes the case, or qualifies
            another column's mean.
        decimals: The number of decimal digits to display.
        bounds: The lowest and the highest possible value.
        table_name: The table that displays the column, if any.
        ranking_priority: The column's precedence in the ranking. Among the scored columns, those
            with the lowest number are averaged to rank the runs.
        format_variant: Returns the qualifier of the title, such as the SSIM window,
            from the metric's settings.
        get_tolerance_range: Returns the range of values in which a frame counts as correct, from
            the metric's settings.
        required_file: The clip file without which the column is not scored.
    """

    name: str
    title: str
    description: str
    better: Literal["higher", "lower"] | None
    decimals: int = 3
    bounds: tuple[float, float] = FRACTION_BOUNDS
    table_name: TableName | None = None
    ranking_priority: int | None = None
    format_variant: Callable[[MetricSettings], str] | None = None
    get_tolerance_range: Callable[[MetricSettings], tuple[float, float] | None] = lambda settings: (
        None
    )
    required_file: str | None = None

    @property
    def is_accuracy(self) -> bool:
        """Whether the column is a fraction in [0, 1] for which a higher value is better."""
        return (self.bounds, self.better) == (FRACTION_BOUNDS, "higher")

    @property
    def is_comparable(self) -> bool:
        """Whether runs can be ranked by the column's mean.

        The value is False for the "errors" table, whose means exclude failed estimates.
        """
        return self.better is not None and self.table_name != "errors"

    @property
    def sign(self) -> int:
        """The factor, 1 or -1, that makes higher values better."""
        return -1 if self.better == "lower" else 1


def create_accuracy_column(name: str, title: str, description: str) -> Column:
    """Return a column for a fraction of correct items.

    Runs are ranked by the mean of all accuracy columns, unless a column with a `ranking_priority`
    of 0 is scored.
    """
    return Column(name, title, description, "higher", table_name="leaderboard", ranking_priority=1)


def create_error_column(
    name: str, title: str, description: str, tolerance_key: str, decimals: int = 2
) -> Column:
    """Return a column for a mean error.

    `tolerance_key` names the setting that holds the largest error that counts as correct.
    """
    return Column(
        name,
        title,
        description,
        better="lower",
        decimals=decimals,
        bounds=(0, math.inf),
        table_name="errors",
        get_tolerance_range=lambda settings: (0, float(settings[tolerance_key])),
    )


def create_fraction_column(
    name: str, title: str, description: str, table_name: TableName | None = None
) -> Column:
    """Return a column for a descriptive fraction, which has no direction of improvement."""
    return Column(name, title, description, better=None, table_name=table_name)


class MetricOptions(Protocol):
    """The options of `score` that configure a metric."""

    @property
    def ssim(self) -> str: ...
    @property
    def lpips(self) -> Backbone: ...
    @property
    def lpips_weights(self) -> Path | None: ...
    @property
    def dino_weights(self) -> Path | None: ...


@dataclass(frozen=True)
class MetricSetup:
    """A metric's configuration for one command.

    Attributes:
        settings: The parameters that affect the metric's values. They are stored in the results.
        min_side_px: The smallest image width and height that the metric can score.
        resources: Other inputs of the metric, such as the path of a weights file.
        ssim_window: The SSIM window that the metric requests from `pixels`, if any.
        uses_regions: Whether the metric requests per-region statistics from `pixels`.
    """

    settings: MetricSettings = field(default_factory=dict)
    min_side_px: int = 8
    resources: Any = None
    ssim_window: str | None = None
    uses_regions: bool = False


def average_series(series: FrameSeries) -> ValuesByColumn:
    """Return the mean of each list in `series`, ignoring None entries."""
    return {key: compute_mean(values) for key, values in series.items()}


@dataclass(frozen=True)
class Metric:
    """The definition of a metric: its columns, its input files and the functions that compute it.

    Attributes:
        name: The metric's name in `--metrics` and in the results.
        version: The implementation version. Increment it when equal inputs give a different value.
        position: The sort key of the metric wherever metrics are listed.
        columns: The values that the metric reports for each case.
        measure_frame: Returns the values of one frame of one prediction, by key.
        aggregate_series: Returns a case's column values, from the series of `measure_frame`.
        measure_case: Returns a case's column values from the predicted video, the ground-truth
            video and the case. If set, it replaces `measure_frame` and `aggregate_series`.
        detail_keys: The keys of `measure_frame` that are not columns.
        dependencies: Names of sampled metrics. This metric is scored whenever all of them are,
            and `aggregate_series` receives their series.
        list_hints: Returns warnings about potentially misleading values, to store in the results.
        create_setup: Applies the user's options. Raises `UnavailableError` if the metric cannot
            be scored on this machine.
        describe_settings: Returns the phrase that describes the metric in the summary of the
            scoring protocol. The default is the title of the first column.
        required_files: The clip files that the metric requires, by their names in `layout`.
        alternative_files: Clip files of which the metric requires at least one.
        optional_files: Clip files that the metric reads if they exist.
        is_sampled: Whether the metric measures only the sampled frames.
        load_network: Loads a network onto a device. If set, the network replaces `measure_frame`,
            and computes the column that has the metric's name.
        is_default: Whether the metric is scored when `--metrics` is omitted.
        is_cacheable: Whether `version` tracks every change, so that stored scores can be reused.
    """

    name: str
    version: int
    position: int

    columns: Sequence[Column]
    measure_frame: Callable[[PredictedFrame], Mapping[str, Any]] = lambda prediction: {}
    aggregate_series: Callable[[FrameSeries], ValuesByColumn] = average_series
    measure_case: Callable[[Video, Video, Case], ValuesByColumn] | None = None
    detail_keys: Sequence[str] = ()
    dependencies: Sequence[str] = ()
    list_hints: Callable[[FrameSeries], list[str]] = lambda series: []
    create_setup: Callable[[MetricOptions], MetricSetup] = lambda options: MetricSetup()
    describe_settings: Callable[[MetricSettings], str] | None = None
    required_files: Sequence[str] = ()
    alternative_files: Sequence[str] = ()
    optional_files: Sequence[str] = ()
    is_sampled: bool = False
    load_network: Callable[[MetricSetup, str], PairNetwork] | None = None
    is_default: bool = True
    is_cacheable: bool = True

    # The report takes the metric's guide text, charts and overlays from this field.
    presentation: MetricPresentation = field(default_factory=MetricPresentation)

    @property
    def uses_network(self) -> bool:
        """Whether the metric runs a torch network, on a GPU if there is one."""
        return self.load_network is not None
