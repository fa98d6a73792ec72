"""The registry of built-in metrics. Each module in `builtin/` defines one, as `METRIC`.

The commands, the results and the report all read this registry. A metric's module imports numba,
OpenCV or torch only inside its functions, since `--help` imports the module too.
"""

from collections.abc import Iterable, Mapping

from ..plugins import ModuleRegistry
from .definition import Column, Metric, TableName
from .user_metric import create_display_definition, is_user_metric
from .values import (
    ESTIMATED_DEPTH_SETTING,
    FRAME_STEP_KEY,
    SAMPLE_OFFSET_KEY,
    SAMPLED_FRAMES_KEY,
    MetricSettings,
)

SettingsByMetric = Mapping[str, MetricSettings]  # each scored metric's settings, by name


def _load_builtin_metrics() -> dict[str, Metric]:
    modules: ModuleRegistry[Metric] = ModuleRegistry(
        f"{__package__}.builtin", "METRIC", "--metrics"
    )
    metrics = sorted((modules[name] for name in modules.names), key=lambda metric: metric.position)
    return {metric.name: metric for metric in metrics}


METRICS = _load_builtin_metrics()
_METRIC_NAME_BY_COLUMN = {
    column.name: metric.name for metric in METRICS.values() for column in metric.columns
}
# The settings that a metric copies from its first dependency.
_INHERITED_SETTING_KEYS = (
    "reference",
    SAMPLED_FRAMES_KEY,
    SAMPLE_OFFSET_KEY,
    FRAME_STEP_KEY,
    *ESTIMATED_DEPTH_SETTING,
)
_NON_ACCURACY_SORT_KEY = 1000  # greater than every `Column.ranking_priority` of an accuracy


def get_metric_name(column_name: str) -> str:
    """Return the name of the metric that reports the column `column_name`.

    A user metric has the same name as its only column.
    """
    return _METRIC_NAME_BY_COLUMN.get(column_name, column_name)


def resolve_scored_metrics(settings: SettingsByMetric) -> dict[str, Metric]:
    """Return the built-in metrics in `settings`, sorted by `Metric.position`, then user metrics."""
    metrics_by_name = {
        metric_name: metric for metric_name, metric in METRICS.items() if metric_name in settings
    }
    user_metric_names = [
        metric_name for metric_name in settings if is_user_metric(settings[metric_name])
    ]
    for index, metric_name in enumerate(user_metric_names):
        metrics_by_name[metric_name] = create_display_definition(
            metric_name, settings[metric_name], index
        )
    return metrics_by_name


def list_unknown_metrics(settings: SettingsByMetric) -> list[str]:
    """Return the names in `settings` that are neither built-in nor user-defined metrics."""
    return [name for name in settings if name not in METRICS and not is_user_metric(settings[name])]


def resolve_scored_columns(settings: SettingsByMetric) -> dict[str, Column]:
    """Return the columns of the metrics in `settings`, by name."""
    metrics = resolve_scored_metrics(settings).values()
    return {column.name: column for metric in metrics for column in metric.columns}


def derive_dependent_settings(settings: SettingsByMetric) -> dict[str, MetricSettings]:
    """Return the settings of each metric whose dependencies are all in `settings`.

    A dependency that was scored with another `Metric.version` is treated as missing.
    """
    dependent_settings = {}
    for metric in METRICS.values():
        current_versions = {name: METRICS[name].version for name in metric.dependencies}
        scored_versions = {name: settings.get(name, {}).get("version") for name in current_versions}
        if not current_versions or scored_versions != current_versions:
            continue
        dependency_settings = settings[metric.dependencies[0]]
        inherited_settings = {
            key: dependency_settings[key]
            for key in _INHERITED_SETTING_KEYS
            if key in dependency_settings
        }
        version_settings = {
            f"{name}_version": version for name, version in current_versions.items()
        }
        dependent_settings[metric.name] = (
            inherited_settings | {"version": metric.version} | version_settings
        )
    return dependent_settings


def select_table_columns(table_name: TableName, columns: Iterable[Column]) -> list[Column]:
    """Return the `columns` that belong to the table `table_name`, with the accuracies first."""

    def get_sort_key(column: Column) -> int:
        return (column.ranking_priority or 0) if column.is_accuracy else _NON_ACCURACY_SORT_KEY

    return sorted(
        (column for column in columns if column.table_name == table_name), key=get_sort_key
    )


def format_column_variant(column: Column, settings: SettingsByMetric) -> str:
    """Return the qualifier of the title of `column`, such as "7×7 box", or "" if it has none."""
    if column.format_variant is None:
        return ""
    return column.format_variant(settings[get_metric_name(column.name)])
