"""Write the tables and figures of a leaderboard, and build the template context for its tabs."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any
from urllib.parse import urlencode

from ...execution import executor
from ...execution.executor import ExecutionConfig, ResourceRequirements
from ...formatting import format_list
from ...metrics.registry import resolve_scored_metrics
from ...score.baselines import BASELINES
from .. import palette, table_formats
from ..comparison import MEAN_ACCURACY_KEY
from ..directory import ReportDirectory
from ..figures import plotting
from ..figures.fonts import find_font
from ..leaderboard import Leaderboard
from ..presentation import MetricPresentations
from ..tables import CaseGroup, Heading, Row


@dataclass(frozen=True)
class GuideEntry:
    """The section of the Guide tab that describes one metric."""

    description: str  # the metric's name, followed by any settings in parentheses
    method: str  # how the metric is computed from a frame; may be empty
    headings: list[Heading]


def _write_tables(leaderboard: Leaderboard, directory: ReportDirectory) -> dict[str, Any]:
    """Write the files in `tables/`, and return their template context."""
    latex_by_table = {}
    for table in leaderboard.paper_tables:
        path_stem = f"tables/{table.name}"
        latex_by_table[table.name] = table_formats.format_latex_table(table)
        directory.write_file(f"{path_stem}.tex", latex_by_table[table.name])
        directory.write_file(f"{path_stem}.md", table_formats.format_markdown_table(table))
        directory.write_file(f"{path_stem}.csv", table_formats.encode_csv_table(table))
    directory.write_file("tables/all.csv", table_formats.encode_csv_table(leaderboard.full_table))
    protocol_sentence = table_formats.format_protocol_sentence(leaderboard)
    directory.write_file("tables/protocol.txt", protocol_sentence + "\n")
    directory.write_file(
        "tables/protocol.tex", table_formats.escape_latex(protocol_sentence) + "\n"
    )
    return {
        "latex_by_table": latex_by_table,
        "protocol_sentence": protocol_sentence,
        "needs_unicode": any(map(table_formats.needs_unicode, leaderboard.paper_tables)),
    }


def _write_figures(
    leaderboard: Leaderboard, directory: ReportDirectory, execution_config: ExecutionConfig
) -> dict[str, Any]:
    """Write the files in `figures/`, and return their template context."""
    plots = plotting.build_plots(leaderboard)
    tasks = [plotting.create_plot_task(plot, directory) for plot in plots]
    resources = ResourceRequirements(cpu_worker_count=1)
    executor.run_tasks("Figures", tasks, execution_config, resources).raise_on_error()
    texts = dict.fromkeys(text for plot in plots for text in plot.texts)
    unsupported_texts = [text for text in texts if not find_font(text).has_all_glyphs]
    font_notices = []
    if unsupported_texts:
        font_notices.append(
            f"The PDF figures have missing glyphs in {format_list(unsupported_texts, max_items=3)}. "
            "Install a TrueType font that has those characters, and write the report again."
        )
    return {"plots": {plot.name: plot for plot in plots}, "font_notices": font_notices}


def _format_cases_url(group: CaseGroup, row: Row, heading: Heading) -> str:
    """Return the URL of the Cases tab, filtered to `group`.

    The URL selects the run groups of `row`, and sorts the cases by the column of `heading`.
    """
    run_names = [run_group.name for run_group in row.run_groups]
    run_parameters = dict(zip(("run", "minus"), run_names, strict=False))
    parameters = group.query_parameters | run_parameters | {"sort": heading.key}
    return "#cases?" + urlencode(parameters)


def _list_guide_entries(leaderboard: Leaderboard) -> list[GuideEntry]:
    """Return a `GuideEntry` for each metric, ordered by `leaderboard.headings_by_importance`."""
    settings, all_headings = leaderboard.comparison.settings, leaderboard.headings_by_importance
    entries = []
    if MEAN_ACCURACY_KEY in leaderboard.headings:
        entries.append(
            GuideEntry(
                description="", method="", headings=[leaderboard.headings[MEAN_ACCURACY_KEY]]
            )
        )
    for name, metric in resolve_scored_metrics(settings).items():
        headings = [heading for heading in all_headings if heading.column in metric.columns]
        if headings:
            describe_settings = metric.describe_settings
            description = describe_settings(settings[name]) if describe_settings else ""
            entries.append(GuideEntry(description, metric.presentation.method, headings))
    return sorted(entries, key=lambda entry: all_headings.index(entry.headings[0]))


def _create_mean_normalizer(leaderboard: Leaderboard, heading: Heading) -> Callable[[float], float]:
    """Return a function that maps a mean of `heading` to [0, 1], where 1 is the best.

    An accuracy is unchanged. Any other column is min-max normalized over all groups and runs.
    """
    sign = heading.column.sign
    means = [
        row.cells[heading.key].mean for section in leaderboard.sections for row in section.rows
    ]
    signed_means = [sign * mean for mean in means if mean is not None] or [0]
    worst_signed_mean, best_signed_mean = (
        (0, 1) if heading.column.is_accuracy else (min(signed_means), max(signed_means))
    )
    return lambda mean: (
        (sign * mean - worst_signed_mean) / (best_signed_mean - worst_signed_mean)
        if best_signed_mean > worst_signed_mean
        else 1
    )


def write_results_files(
    leaderboard: Leaderboard, directory: ReportDirectory, execution_config: ExecutionConfig
) -> dict[str, Any]:
    """Write the tables and figures of `leaderboard` to `directory`. Return the template context."""
    comparison = leaderboard.comparison
    baseline_names = {run_group.baseline for run_group in comparison.run_groups}
    presentations = MetricPresentations(comparison.settings)
    has_temporal_error = presentations.temporal_error_title is not None
    return {
        **_write_tables(leaderboard, directory),
        **_write_figures(leaderboard, directory, execution_config),
        "get_color": lambda run_group: palette.get_color(comparison.find_model_index(run_group)),
        "format_cases_url": _format_cases_url,
        "create_normalizer": partial(_create_mean_normalizer, leaderboard),
        "guide_entries": _list_guide_entries(leaderboard),
        "has_frame_checks": bool(presentations.frame_checks),
        "has_failure_map": presentations.has_object_check or has_temporal_error,
        "has_estimated_time": any(
            presentation.scene_frame_error_key
            for presentation in presentations.presentations_by_metric.values()
        ),
        "baselines": {name: BASELINES[name] for name in BASELINES if name in baseline_names},
    }
