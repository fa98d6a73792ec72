"""Define the commands `report` and `figure`."""

from pathlib import Path
from typing import Annotated

from ..arguments import DirectoryArgument, FileArgument, describe_option
from ..formatting import format_count, format_list
from ..report.figures import qualitative
from ..report.site.writer import ReportOptions, ReportResult, write_report
from . import console
from .options import ExecutionArguments, Ungrouped


def print_report_summary(report: ReportResult) -> None:
    for notice in report.notices:
        console.print_note(notice)
    run_count_text = f"{format_count(len(report.runs), 'run')} on " if report.runs else ""
    console.print_line(
        f"Reported {run_count_text}{format_count(report.cases, 'case')}, {report.previews:,} with video"
    )
    console.print_line(f"Open {report.index}")


def run_report(
    results: Annotated[tuple[Path, ...], describe_option("RESULTS [RESULTS ...]")],
    /,
    out: DirectoryArgument,
    options: Ungrouped[ReportOptions] = ReportOptions(),
    execution: ExecutionArguments = ExecutionArguments(),
) -> None:
    """Write a static site that needs no server, with tables and figures for a paper.

    Args:
        results: Directories that `score` wrote, or a dataset or a directory of ground-truth clips.
        out: A new directory, or an earlier report to update.
    """
    print_report_summary(write_report(results, out, execution.create_config(), **vars(options)))


def run_figure(
    results: Annotated[tuple[Path, ...], describe_option("RESULTS [RESULTS ...]")],
    /,
    case: Annotated[tuple[str, ...], describe_option("ID [ID ...]")],
    out: FileArgument,
    options: Ungrouped[qualitative.FigureOptions] = qualitative.FigureOptions(),
) -> None:
    """Show source, ground truth and runs side by side, from the pixels that were scored.

    Args:
        results: Directories that `score` wrote, or a dataset alone.
        case: The cases to show.
        out: A .pdf or .png for a paper, or an .mp4. An existing file is overwritten.
    """
    run_names = qualitative.write_figure(
        results, case, out, ExecutionArguments().create_config(), **vars(options)
    )
    run_list_text = f" of {format_list(run_names, max_items=99)}" if run_names else ""
    console.print_line(f"{out}: {format_count(len(case), 'case')}{run_list_text}")
