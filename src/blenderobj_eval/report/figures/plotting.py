"""Plot tables as PDF for a paper and SVG for the site. A plot is redrawn only if its data change."""

import math
import warnings
from collections import defaultdict
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from ...execution.executor import Task
from ...metrics.registry import get_metric_name
from ...storage import atomic_io
from .. import palette
from ..directory import ReportDirectory
from ..leaderboard import Leaderboard
from ..run_groups import RunGroup, format_title
from ..statistics import Estimate
from ..table_formats import convert_to_single_line
from ..tables import Heading, Row, Table
from .fonts import find_font

_ACCURACY_AXIS_LIMITS = (-0.04, 1.04)
_MARKER_OVERLAP_DISTANCE_THRESHOLD = 0.035  # in data coordinates, where an accuracy spans 0 to 1
_PANEL_MARKER_SIZE_POINTS = 3.6
_MAX_GROUP_LABEL_LENGTH = 48
_MAX_LEGEND_COLUMN_COUNT = 4
# The legend's dimensions, in characters.
_MAX_LEGEND_TITLE_LENGTH = 200  # a longer title doesn't widen the figure further
_MAX_LEGEND_ROW_LENGTH = 150
_LEGEND_ENTRY_PADDING_LENGTH = 8  # the marker and the spacing of one entry
_MATPLOTLIB_STYLE = {
    "text.parse_math": False,  # dollar signs in a run's name are literal
    "font.size": 8,
    "axes.titlesize": 8.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#9ca3af",
    "axes.axisbelow": True,
    "grid.color": "#e8eaed",
    "xtick.color": "#9ca3af",
    "ytick.color": "#9ca3af",
    "xtick.labelcolor": "#1f2937",
    "ytick.labelcolor": "#1f2937",
    "pdf.fonttype": 42,  # TrueType; publishers reject Type 3 fonts
    "svg.fonttype": "none",  # the browser's fonts cover more scripts than matplotlib's
    "svg.hashsalt": "report",
}


@dataclass(frozen=True)
class Series:
    """One model's data in a plot."""

    title: str
    model_index: int  # selects the color and the marker from `palette`
    is_baseline: bool
    estimates: list[list[Estimate]]  # the indices are [panel][group of cases, or step]
    steps: tuple[int, ...] = ()

    def get_marker_style(self, size_points: float) -> dict[str, Any]:
        """Return the `Line2D` properties of this series' marker, which is hollow for a baseline."""
        color = palette.get_color(self.model_index)
        return {
            "linestyle": "",
            "marker": palette.get_marker(self.model_index),
            "markersize": size_points,
            "color": color,
            "markerfacecolor": "white" if self.is_baseline else color,
        }


@dataclass(frozen=True)
class Plot:
    """The data and the labels of one figure."""

    name: str  # the stem of the PDF and SVG file names
    title: str
    series: list[Series]  # sorted by rank
    panel_titles: list[str]  # the plot "accuracy" uses these as its x and y axis labels
    is_accuracy_panel: list[bool]  # for each panel, whether it shows an accuracy from 0 to 1
    group_names: list[str]

    def get_relative_path(self, extension: str) -> str:
        """Return the path of this plot's file, relative to the report directory."""
        return f"figures/{self.name}.{extension}"

    @property
    def texts(self) -> list[str]:
        """The series titles, panel titles and group names, which may need a non-Latin font."""
        return [*(series.title for series in self.series), *self.panel_titles, *self.group_names]


def _format_curve_title(step_groups: list[RunGroup]) -> str:
    """Return the legend entry of a model's training curve, given its run group at each step.

    The entry states the range of seed counts in `step_groups`, because a change of seeds between
    steps could be mistaken for training progress.
    """
    seed_counts = [len(run_group.runs) for run_group in step_groups]
    min_seed_count, max_seed_count = min(seed_counts), max(seed_counts)
    seed_tag = None
    if min_seed_count < max_seed_count:
        seed_tag = f"{min_seed_count} to {max_seed_count} seeds per step"
    elif max_seed_count > 1:
        seed_tag = f"{max_seed_count} seeds"
    labels = dict.fromkeys(run_group.label for run_group in step_groups)
    return format_title(step_groups[0].name, [seed_tag, *labels])


def _truncate_group_label(text: str) -> str:
    """Return `text` on one line, with its middle elided if it exceeds `_MAX_GROUP_LABEL_LENGTH`."""
    text, half_length = convert_to_single_line(text), _MAX_GROUP_LABEL_LENGTH // 2
    if len(text) <= _MAX_GROUP_LABEL_LENGTH:
        return text
    return f"{text[:half_length]}…{text[1 - half_length :]}"


def _build_plot(leaderboard: Leaderboard, table: Table, headings: list[Heading]) -> Plot:
    """Return a plot of `table` with a panel for each of `headings` and a series for each model."""
    rows_by_model: dict[int, list[Row]] = defaultdict(list)
    for section in table.sections:
        for row in section.rows:
            rows_by_model[leaderboard.comparison.find_model_index(row.run_groups[0])].append(row)
    series_list = []
    for model_index, rows in sorted(rows_by_model.items()):
        run_groups = [row.run_groups[0] for row in rows]
        title, steps = run_groups[0].title, tuple[int, ...]()
        if table is leaderboard.step_table:
            title = _format_curve_title(run_groups)
            steps = tuple(run_group.step or 0 for run_group in run_groups)
        elif missing_case_count := leaderboard.sections[0].rows[model_index].missing_case_count:
            title += f", {missing_case_count:,} missing"
        estimates = [[row.cells[heading.key] for row in rows] for heading in headings]
        is_baseline = bool(run_groups[0].baseline)
        series_list.append(
            Series(convert_to_single_line(title), model_index, is_baseline, estimates, steps)
        )
    return Plot(
        table.name,
        table.title,
        series_list,
        panel_titles=[
            convert_to_single_line(f"{heading.title} {heading.arrow}") for heading in headings
        ],
        is_accuracy_panel=[heading.column.is_accuracy for heading in headings],
        group_names=[_truncate_group_label(section.group.name) for section in table.sections],
    )


def build_plots(leaderboard: Leaderboard) -> list[Plot]:
    """Return the plots for which `leaderboard` has data.

    They are a scatter plot of two accuracies, the training curves, and a plot for each grouping.
    """
    tables = filter(None, [leaderboard.step_table, *leaderboard.grouping_tables])
    plots = [_build_plot(leaderboard, table, table.headings) for table in tables]
    main_table = leaderboard.paper_tables[0]
    # The component accuracies of the `success` metric have `ranking_priority` 1. If time accuracy
    # and camera accuracy were scored, they are the first two.
    accuracy_headings = [
        heading for heading in main_table.headings if heading.column.ranking_priority == 1
    ]
    if len(accuracy_headings) >= 2:
        axis_headings = accuracy_headings[:2]
        title = " against ".join(get_metric_name(heading.key) for heading in axis_headings)
        plot = _build_plot(leaderboard, main_table, axis_headings)
        plots.insert(0, replace(plot, name="accuracy", title=title.capitalize()))
    return plots


def _get_means(estimates: list[Estimate]) -> list[float]:
    return [math.nan if estimate.mean is None else estimate.mean for estimate in estimates]


def _draw_points_with_error_bars(
    axes: Any,
    series: Series,
    x_estimates: list[Estimate],
    y_estimates: list[Estimate],
    marker_size_points: float,
    zorder: float = 3,
) -> None:
    """Draw a marker of `series` on `axes` for each pair of `x_estimates` and `y_estimates`.

    The means are the coordinates, and the confidence intervals are drawn as error bars.
    """
    error_bar_x_values, error_bar_y_values = (
        [],
        [],
    )  # all error bars form one polyline, with NaN as the separator
    for x_estimate, y_estimate in zip(x_estimates, y_estimates, strict=True):
        if x_estimate.interval and y_estimate.mean is not None:
            error_bar_x_values += [*x_estimate.interval, math.nan]
            error_bar_y_values += [y_estimate.mean] * 3
        if y_estimate.interval and x_estimate.mean is not None:
            error_bar_x_values += [x_estimate.mean] * 3
            error_bar_y_values += [*y_estimate.interval, math.nan]
    axes.plot(
        error_bar_x_values,
        error_bar_y_values,
        color=palette.get_color(series.model_index),
        linewidth=1,
    )
    marker_style = series.get_marker_style(marker_size_points)
    x_means, y_means = _get_means(x_estimates), _get_means(y_estimates)
    axes.plot(x_means, y_means, clip_on=False, zorder=zorder, **marker_style)


def _compute_max_series_title_length(plot: Plot) -> int:
    """Return the length of the longest series title, capped at `_MAX_LEGEND_TITLE_LENGTH`."""
    return min(_MAX_LEGEND_TITLE_LENGTH, max(len(series.title) for series in plot.series))


def _compute_legend_column_count(plot: Plot) -> int:
    if plot.name == "accuracy":
        return 1
    entry_length = _compute_max_series_title_length(plot) + _LEGEND_ENTRY_PADDING_LENGTH
    return max(1, min(_MAX_LEGEND_COLUMN_COUNT, _MAX_LEGEND_ROW_LENGTH // entry_length))


def _compute_legend_height_inches(plot: Plot) -> float:
    return 0.17 * math.ceil(len(plot.series) / _compute_legend_column_count(plot))


def _set_text_and_font(text_artist: Any, text: str) -> None:
    """Set the content of `text_artist` to `text`, in a font that has its glyphs."""
    text_artist.set_text(text)
    if not text.isascii():
        text_artist.get_fontproperties().set_file(find_font(convert_to_single_line(text)).path)


def _draw_accuracy_scatter(figure: Any, plot: Plot) -> None:
    """Draw a scatter plot of two accuracies on `figure`, with better-ranked models in front.

    A marker that would be occluded is enlarged, so that its border stays visible.
    """
    width_inches = max(4.2, 0.6 + 0.062 * _compute_max_series_title_length(plot))
    figure.set_size_inches(width_inches, 2.9 + _compute_legend_height_inches(plot))
    axes, marker_positions = figure.subplots(), list[list[float]]()
    for series in plot.series:
        x_estimates, y_estimates = series.estimates
        position = _get_means([*x_estimates, *y_estimates])
        occluder_count = sum(
            math.dist(position, other_position) < _MARKER_OVERLAP_DISTANCE_THRESHOLD
            for other_position in marker_positions
        )
        marker_size_points, zorder = 6 + 5.5 * occluder_count, 3 + 1 / (1 + len(marker_positions))
        _draw_points_with_error_bars(
            axes, series, x_estimates, y_estimates, marker_size_points, zorder
        )
        marker_positions.append(position)
    x_label, y_label = plot.panel_titles
    axes.set(xlabel=x_label, ylabel=y_label, xlim=(-0.08, 1.08), ylim=(-0.1, 1.1))
    axes.grid()


def _draw_group_panels(figure: Any, plot: Plot) -> None:
    """Draw a dot plot for each metric, with a horizontal band for each group of cases."""
    series_count, group_indices = len(plot.series), range(len(plot.group_names))
    bands_height_inches = len(group_indices) * (0.14 + 0.075 * series_count)
    figure.set_size_inches(9.5, 0.75 + bands_height_inches + _compute_legend_height_inches(plot))
    panels = figure.subplots(1, len(plot.panel_titles), sharey=True, squeeze=False)[0]
    figure.get_layout_engine().set(wspace=0.06)
    for panel_index, axes in enumerate(panels):
        for group_index in group_indices[::2]:
            axes.axhspan(
                group_index - 0.5, group_index + 0.5, color="#f4f5f7", linewidth=0, zorder=0
            )
        for series_index, series in enumerate(plot.series):
            y_offset = 0.8 * ((series_index + 0.5) / series_count - 0.5)
            y_positions = [Estimate(group_index + y_offset) for group_index in group_indices]
            estimates = series.estimates[panel_index]
            _draw_points_with_error_bars(
                axes, series, estimates, y_positions, _PANEL_MARKER_SIZE_POINTS
            )
        _set_text_and_font(axes.title, plot.panel_titles[panel_index].replace(" (", "\n("))
        if plot.is_accuracy_panel[panel_index]:
            axes.set_xlim(_ACCURACY_AXIS_LIMITS)
        axes.grid(axis="x")
        axes.tick_params(axis="y", length=0)
        axes.locator_params(axis="x", nbins=3)
        axes.spines["left"].set_visible(False)
    panels[0].set_yticks(group_indices, plot.group_names)
    for tick_label, group_name in zip(panels[0].get_yticklabels(), plot.group_names, strict=True):
        _set_text_and_font(tick_label, group_name)
    panels[0].set_ylim(len(group_indices) - 0.5, -0.5)


def _draw_training_curves(figure: Any, plot: Plot) -> None:
    """Draw a panel for each metric, with a line and a confidence band for each model."""
    from matplotlib.ticker import EngFormatter, MaxNLocator

    row_count = math.ceil(len(plot.panel_titles) / 4)
    column_count = math.ceil(len(plot.panel_titles) / row_count)
    height_inches = 0.1 + 2 * row_count + _compute_legend_height_inches(plot)
    figure.set_size_inches(max(4.2, 2.375 * column_count), height_inches)
    for panel_index, title in enumerate(plot.panel_titles):
        axes = figure.add_subplot(row_count, column_count, panel_index + 1)
        for series in reversed(plot.series):
            estimates, color = series.estimates[panel_index], palette.get_color(series.model_index)
            intervals = [estimate.interval or (math.nan, math.nan) for estimate in estimates]
            lower_bounds, upper_bounds = zip(*intervals, strict=True)
            axes.fill_between(
                series.steps, lower_bounds, upper_bounds, color=color, alpha=0.13, linewidth=0
            )
            style = series.get_marker_style(_PANEL_MARKER_SIZE_POINTS) | {"linestyle": "-"}
            axes.plot(series.steps, _get_means(estimates), **style)
        _set_text_and_font(axes.title, title)
        axes.set_xlabel("Training step")
        axes.xaxis.set_major_locator(MaxNLocator(nbins=4, integer=True, steps=[1, 2, 5, 10]))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        if plot.is_accuracy_panel[panel_index]:
            axes.set_ylim(_ACCURACY_AXIS_LIMITS)
        axes.grid()


# Plot name -> draw function. All other plots are drawn by `_draw_group_panels`.
_DRAW_FUNCTIONS_BY_PLOT_NAME: dict[str, Callable[[Any, Plot], None]] = {
    "accuracy": _draw_accuracy_scatter,
    "steps": _draw_training_curves,
}


def _write_plot(plot: Plot, pdf_path: Path, svg_path: Path) -> None:
    import matplotlib.style
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

    with matplotlib.style.context(["default", _MATPLOTLIB_STYLE]), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the report has its own warning about missing glyphs
        figure = Figure(layout="constrained")
        _DRAW_FUNCTIONS_BY_PLOT_NAME.get(plot.name, _draw_group_panels)(figure, plot)
        legend = figure.legend(
            [Line2D([], [], **series.get_marker_style(size_points=5)) for series in plot.series],
            ["run"] * len(plot.series),  # placeholders: matplotlib drops labels that start with _
            loc="outside lower center",
            ncols=_compute_legend_column_count(plot),
            frameon=False,
        )
        for legend_text, series in zip(legend.get_texts(), plot.series, strict=True):
            _set_text_and_font(legend_text, series.title)
        for path, timestamp_key in ((pdf_path, "CreationDate"), (svg_path, "Date")):
            metadata = {timestamp_key: None}  # makes the output reproducible
            with atomic_io.write_atomically(path) as temporary_path:
                figure.savefig(temporary_path, format=path.suffix[1:], metadata=metadata)
            figure.set_layout_engine("none")  # the SVG reuses the PDF's layout


def create_plot_task(plot: Plot, directory: ReportDirectory) -> Task[None]:
    """Return a cached task that writes `plot` into `directory` as PDF and SVG."""
    font_names = [find_font(text).path.name for text in plot.texts]
    relative_paths = [plot.get_relative_path("pdf"), plot.get_relative_path("svg")]
    cache_entry = directory.create_cache_entry(relative_paths, asdict(plot), font_names)
    return Task(plot.name, partial(_write_plot, plot, *cache_entry.outputs), cache_entry)
