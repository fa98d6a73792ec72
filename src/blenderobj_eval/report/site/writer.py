"""Write a report: a static site that opens from disk, with tables and figures for a paper."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import jinja2

from ...arguments import (
    SymlinkRootArgument,
    convert_to_path,
    convert_to_paths,
    describe_option,
    parse_keyword_options,
)
from ...dataset import layout
from ...dataset.reader import Dataset
from ...errors import ItemError, UsageError
from ...execution.executor import ExecutionConfig
from ...formatting import format_count, format_list
from ...results.schema import CaseInfo
from ...score.plan import format_skipped_metric_warnings
from ...storage import directory_listing, output_directory
from ...version import __version__
from ..case_summary import CaseSummary
from ..commands import format_viewer_commands
from ..comparison import compare_results
from ..directory import INDEX_FILE, ReportDirectory, open_report_directory
from ..input_resolution import find_scored_dataset
from ..inputs import (
    InputLocationOptions,
    format_plain_directory_notice,
    format_unused_dataset_notice,
    read_inputs,
)
from ..leaderboard import Leaderboard
from ..output_types import REPORT_OUTPUT
from ..statistics import MIN_SCENE_COUNT
from ..templating import HTML_ENVIRONMENT
from .notices import NoticeLog
from .preview_selection import select_preview_cases
from .previews import PreviewWriter
from .rendered_overview import create_rendered_overview
from .results_page import write_results_files
from .video_overview import create_video_overview, probe_cases
from .viewer import ViewerData

_PACKAGE_DIRECTORY = Path(__file__).parent
_SITE_TEMPLATE_ENVIRONMENT = HTML_ENVIRONMENT.overlay(
    loader=jinja2.FileSystemLoader(_PACKAGE_DIRECTORY / "templates")
)


@dataclass(frozen=True)
class ReportOptions(InputLocationOptions):
    """The options of the `report` command."""

    previews: Annotated[int | None, describe_option("N", "up to 48, fewer if large")] = None
    """The number of cases that get a preview video: each run's worst, and a sample of the others."""
    preview_cases: Annotated[tuple[str, ...], describe_option("ID [ID ...]")] = ()
    """Additional cases that get a preview video."""
    links_into: SymlinkRootArgument = None


@dataclass(frozen=True)
class ReportResult:
    """The summary of a written report.

    Attributes:
        index: The path of the page to open.
        runs: The run names in order of rank. The seeds of a model are one entry, under its name.
        cases: The number of cases.
        previews: The number of cases with a preview video.
        protocol: The protocol sentence for a paper, or None for a report without results.
        notices: Warnings about the inputs and about what the report can't show.
    """

    index: Path
    runs: list[str]
    cases: int
    previews: int
    protocol: str | None
    notices: list[str]


def _check_preview_case_ids(case_ids: Sequence[str], cases: Sequence[CaseInfo]) -> None:
    """Raise a UsageError unless all of `case_ids` are among `cases`."""
    if unknown_ids := sorted(set(case_ids) - {case.case_id for case in cases}):
        raise UsageError(
            f"--preview-cases: the report has no case {format_list(unknown_ids)}; "
            f"expected an id such as {cases[0].case_id}"
        )


def _create_dataset_context(
    dataset: Dataset, cases: Sequence[CaseInfo], preview_writer: PreviewWriter
) -> dict[str, Any]:
    """Write the thumbnails of the Dataset tab, and return its template context."""
    overview = (
        create_rendered_overview(dataset, preview_writer)
        if dataset.is_rendered
        else create_video_overview(dataset, cases, preview_writer)
    )
    return {"dataset_name": dataset.root.name, "overview": overview}


def _write_page_and_assets(directory: ReportDirectory, context: dict[str, Any]) -> None:
    """Copy the scripts and style sheets to `directory`, and render its page with `context`."""
    for asset in directory_listing.list_entries(_PACKAGE_DIRECTORY / "assets"):
        directory.write_file(f"assets/{asset.name}", Path(asset.path).read_bytes())
    page = _SITE_TEMPLATE_ENVIRONMENT.get_template(INDEX_FILE).render(
        context, version=__version__, min_scene_count=MIN_SCENE_COUNT, format_count=format_count
    )
    directory.write_file(INDEX_FILE, page)


def _list_leaderboard_warnings(leaderboard: Leaderboard) -> list[str]:
    return [
        *format_skipped_metric_warnings(leaderboard.comparison.skipped_metrics),
        *leaderboard.warnings,
        *leaderboard.comparison.run_warnings,
    ]


def write_report(
    inputs: Sequence[Path],
    out: Path,
    execution_config: ExecutionConfig = ExecutionConfig(),
    **options: Any,
) -> ReportResult:
    """Write the report of one or more results directories, or of a dataset alone.

    Args:
        inputs: Results directories, or a dataset. A dataset that is passed with results is used as
            the new location of the scored dataset.
        out: A new or empty directory, or an earlier report to update.
        execution_config: The execution settings for rendering the previews and figures.
        **options: The options of `blenderobj report`: `previews`, `preview_cases`, `links_into`,
            `dataset` and `predictions`.

    Returns:
        The path of the page, with the report's counts and notices.

    Raises:
        UsageError: An option is invalid.
        DataError: An input is unreadable, the results are incompatible, or `out` has content
            other than a report.
    """
    report_options = parse_keyword_options(ReportOptions, options, write_report)
    inputs = report_options.append_dataset(convert_to_paths(inputs, "inputs"))
    out = convert_to_path(out, "out")
    prediction_directories = report_options.list_prediction_directories()
    symlink_root = Path(report_options.links_into) if report_options.links_into else None
    if report_options.previews is not None and report_options.previews < 0:
        raise UsageError(f"--previews must be at least 0, not {report_options.previews}")
    output_directory.check_output_directory(out, REPORT_OUTPUT)

    results_by_directory, provided_dataset, notices = read_inputs(inputs, symlink_root)
    comparison = compare_results(results_by_directory) if results_by_directory else None
    leaderboard = Leaderboard(comparison) if comparison else None
    probe_errors: list[ItemError] = []
    if comparison:
        cases, suite = comparison.cases, comparison.suite
        is_rendered = comparison.has_rendered_dataset
    else:
        assert provided_dataset is not None
        cases, probe_errors = probe_cases(provided_dataset, execution_config)
        suite, is_rendered = provided_dataset.manifest.suite, provided_dataset.is_rendered
        if provided_dataset.is_plain_directory:
            notices.append(format_plain_directory_notice(provided_dataset))
    _check_preview_case_ids(report_options.preview_cases, cases)
    summary = CaseSummary(cases)
    dataset_roots = [Path(results.dataset.root) for results in results_by_directory.values()]
    if provided_dataset:
        dataset_roots.append(provided_dataset.root)

    with open_report_directory(out, dataset_roots, execution_config.notify) as directory:
        notice_log = NoticeLog()
        preview_writer = PreviewWriter(
            directory, execution_config, notice_log, prediction_directories
        )
        unreadable_ids = [case.case_id for case in cases if not case.video]
        preview_writer.exclude_unreadable_cases(unreadable_ids, probe_errors)
        dataset = provided_dataset
        if comparison:
            dataset, dataset_errors = find_scored_dataset(
                comparison, provided_dataset, symlink_root, execution_config
            )
            preview_writer.exclude_missing_cases(comparison, dataset, dataset_errors)
            if provided_dataset and dataset and provided_dataset.root != dataset.root:
                notices.append(format_unused_dataset_notice(provided_dataset))
        exclusion_reasons = preview_writer.exclusion_reasons
        available_cases_by_id = {
            case.id: case for case in dataset or () if case.id not in exclusion_reasons
        }

        previews_by_case_id = {}
        if available_cases_by_id:
            selected_cases = select_preview_cases(
                available_cases_by_id, summary.video_formats, comparison, report_options.previews
            )
            selected_cases += [
                available_cases_by_id[case_id]
                for case_id in report_options.preview_cases
                if case_id in available_cases_by_id
            ]
            previews_by_case_id = preview_writer.write_videos(selected_cases, comparison)
        viewer_command_prefixes = format_viewer_commands(
            inputs,
            out,
            report_options.previews,
            report_options.preview_cases,
            symlink_root,
            prediction_directories,
        )
        viewer_data = ViewerData(
            cases,
            available_cases_by_id,
            previews_by_case_id,
            exclusion_reasons,
            leaderboard,
            is_rendered,
            viewer_command_prefixes,
        )
        content_hash = viewer_data.write_scripts(directory, notice_log)

        if leaderboard:
            template_context = write_results_files(leaderboard, directory, execution_config)
        else:
            assert dataset is not None
            template_context = _create_dataset_context(dataset, cases, preview_writer)
        template_context |= {
            "leaderboard": leaderboard,
            "suite": suite,
            "summary": summary,
            "is_rendered": is_rendered,
            "has_sources": is_rendered
            or any(case.has_source for case in available_cases_by_id.values()),
            "has_masks": any(
                case.has_file(layout.MASK_FILE_STEM) for case in available_cases_by_id.values()
            ),
            "video_notices": notice_log.list_page_notices(),
            "content_hash": content_hash,
        }
        _write_page_and_assets(directory, template_context)

    if leaderboard:
        notices += _list_leaderboard_warnings(leaderboard)
    return ReportResult(
        index=directory.root / INDEX_FILE,
        runs=[run_group.name for run_group in comparison.run_groups] if comparison else [],
        cases=len(cases),
        previews=len(previews_by_case_id),
        protocol=template_context.get("protocol_sentence"),
        notices=[
            *notices,
            *notice_log.list_terminal_notices(),
            *template_context.get("font_notices", ()),
        ],
    )
