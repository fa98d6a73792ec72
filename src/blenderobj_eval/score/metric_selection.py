"""Validate the option `metrics`, and resolve it to metric definitions."""

from collections.abc import Iterable, Sequence

from .. import plugins
from ..errors import UsageError, check_choice
from ..metrics.definition import Metric
from ..metrics.registry import METRICS
from ..metrics.user_metric import UserMetric
from ..results.csv_files import RESERVED_COLUMNS

DEFAULT_METRICS_KEYWORD = "default"

# A built-in metric's name, a plugin reference (module:NAME), or a user's metric itself.
MetricSpec = str | UserMetric


def load_metric(spec: MetricSpec) -> Metric:
    """Return the definition of the metric `spec`. For a plugin reference, import its module."""
    if isinstance(spec, UserMetric):
        return spec.create_definition()
    if plugins.is_plugin_reference(spec):
        return plugins.load_plugin(spec, UserMetric, "bo.Metric").create_definition()
    return METRICS[spec]


def _is_user_defined(spec: MetricSpec) -> bool:
    """Return whether `spec` is a `UserMetric` or a plugin reference."""
    return isinstance(spec, UserMetric) or plugins.is_plugin_reference(spec)


def _select_user_metric_specs(specs: Iterable[MetricSpec]) -> list[MetricSpec]:
    """Return the user-defined metrics in `specs`, without duplicates.

    Plugin references are made absolute.
    """
    spec_by_identity: dict[str | int, MetricSpec] = {}
    for spec in filter(_is_user_defined, specs):
        if isinstance(spec, str):
            reference = plugins.make_plugin_reference_absolute(spec)
            spec_by_identity[reference] = reference
        else:
            spec_by_identity[id(spec)] = spec
    return list(spec_by_identity.values())


def _collect_reserved_names() -> set[str]:
    """Return the names that the results already use for metrics, columns and per-frame series."""
    reserved_names = {DEFAULT_METRICS_KEYWORD, "frame", *RESERVED_COLUMNS}
    for metric in METRICS.values():
        reserved_names |= {
            metric.name,
            *metric.detail_keys,
            *(column.name for column in metric.columns),
        }
    return reserved_names


def check_metrics(specs: Sequence[MetricSpec]) -> None:
    """Raise a UsageError if one of `specs` is unknown, or a user's metric has a name in use."""
    for spec in specs:
        if not isinstance(spec, str | UserMetric):
            raise UsageError(
                "metrics must contain names or bo.Metric(name, function, higher_is_better=…), "
                f"got {spec!r:.60}"
            )
        if not _is_user_defined(spec):
            check_choice("metrics", spec, [*METRICS, DEFAULT_METRICS_KEYWORD, "module:NAME"])
    used_names = _collect_reserved_names()
    for metric in map(load_metric, _select_user_metric_specs(specs)):
        if metric.name in used_names:
            raise UsageError(
                f"the metric name {metric.name} is already used by another metric or column; "
                "choose another name in bo.Metric"
            )
        used_names.add(metric.name)


def resolve_required_metrics(specs: Sequence[MetricSpec]) -> list[MetricSpec]:
    """Return the metrics that `specs` names explicitly, and their dependencies.

    Built-in metrics precede user-defined metrics.
    """
    required_names = {spec for spec in specs if isinstance(spec, str) and spec in METRICS}
    required_names.update(*(METRICS[name].dependencies for name in required_names))
    builtin_names = [name for name in METRICS if name in required_names]
    return [*builtin_names, *_select_user_metric_specs(specs)]


def resolve_requested_metrics(specs: Sequence[MetricSpec]) -> list[MetricSpec]:
    """Return the metrics that `specs` names, and their dependencies.

    The default metrics are included if `specs` is empty or contains "default".
    """
    if specs and DEFAULT_METRICS_KEYWORD not in specs:
        return resolve_required_metrics(specs)
    default_names = [name for name, metric in METRICS.items() if metric.is_default]
    return resolve_required_metrics([*specs, *default_names])
