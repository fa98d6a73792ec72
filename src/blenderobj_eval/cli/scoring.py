"""Define the commands `baseline`, `score` and `drop`."""

from functools import partial
from pathlib import Path
from typing import Annotated, get_args

from tyro.conf import arg

from ..arguments import FrameStepArgument, SubsetArgument, SymlinkRootArgument, describe_option
from ..dataset.reader import open_dataset
from ..formatting import format_count, format_list
from ..metrics.definition import TableName
from ..metrics.registry import format_column_variant, select_table_columns
from ..metrics.values import list_estimated_depth_metrics
from ..results.conflicts import format_crop
from ..results.schema import ResultsHeader
from ..results.store import drop_runs
from ..score.baselines import BASELINES, write_baseline
from ..score.directory_runs import open_directory_runs
from ..score.evaluation_result import EvaluationResult
from ..score.options import ScoreOptions
from ..score.pipeline import score_runs
from ..score.vae_baseline import VaeOptions
from . import console
from .console import format_number
from .options import DatasetRoot, ExecutionArguments, ShardArguments, Ungrouped

ResultsDirectory = Annotated[Path, arg(metavar="RESULTS", help="The results directory.")]
_BASELINE_HELP = (
    "; ".join(f"{name} is {baseline.summary}" for name, baseline in BASELINES.items()) + "."
)


def run_baseline(
    root: DatasetRoot,
    name: Annotated[str, arg(metavar="NAME", help=_BASELINE_HELP)],
    /,
    out: Annotated[Path, arg(metavar="RUN", help="The run's directory.")],
    subset: SubsetArgument = None,
    frame_step: FrameStepArgument = 1,
    vae_options: Ungrouped[VaeOptions] = VaeOptions(),
    links_into: SymlinkRootArgument = None,
    sharding: ShardArguments = ShardArguments(),
    execution: ExecutionArguments = ExecutionArguments(),
) -> None:
    """Write a baseline's predictions as a run."""
    dataset = open_dataset(root, links_into=links_into).filter(subset)
    dataset = dataset.subsample_frames(frame_step, console.print_note)
    dataset = dataset.select_shard(sharding.create_shard())
    write_baseline(dataset, name, out, execution.create_config(), vae_options)
    console.print_line(f"{out}: the {name} baseline for {format_count(len(dataset), 'case')}")


def _print_metric_table(result: EvaluationResult, table_name: TableName) -> None:
    """Print the table `table_name`, with one row of means for each run of `result`.

    Nothing is printed if none of the columns of that table was scored.
    """
    columns = select_table_columns(table_name, result.columns)
    if not columns:
        return
    rows = result.leaderboard
    settings = result.header.protocol.settings
    column_titles = []
    for column in columns:
        variant = format_column_variant(column, settings) if table_name == "leaderboard" else ""
        column_titles.append(f"{column.title} {variant}".strip().replace(" ", "\n", 1))
    counts_by_column_title = {}  # shown only if a run is unranked or incomplete
    if len(rows) > 1 and any(row.rank is None for row in rows):
        counts_by_column_title["rank"] = [row.rank or "–" for row in rows]
        counts_by_column_title["cases"] = [row.case_count for row in rows]
    if any(row.missing_count for row in rows):
        counts_by_column_title["missing"] = [row.missing_count for row in rows]
    table_rows = []
    for row_index, row in enumerate(rows):
        run = row.run.replace(name=result.saved_as.get(row.run.name, row.run.name))
        counts = [values[row_index] for values in counts_by_column_title.values()]
        mean_texts = [format_number(row.values[column.name], column.decimals) for column in columns]
        table_rows.append([run.title, *counts, *mean_texts])
    console.print_table(
        table_name.capitalize(), ["run", *counts_by_column_title, *column_titles], table_rows
    )


def _format_protocol(header: ResultsHeader) -> str:
    """Return a description of the protocol of `header`.

    It has the name and the digest, and also the crop and the frame step unless they are defaults.
    """
    protocol = header.protocol
    description_parts = [f"protocol {protocol.name} ({protocol.digest[:8]})"]
    is_cropped = any(
        case.crop and case.video and case.crop[2:] != case.video.size for case in header.cases
    )
    if is_cropped and protocol.crop:
        description_parts.append(f"on --crop {format_crop(protocol.crop)}")
    elif is_cropped:
        description_parts.append("on the regions that all runs cover")
    if protocol.frame_step > 1:
        description_parts.append(f"at --frame-step {protocol.frame_step}")
    return ", ".join(description_parts)


def _print_protocol(result: EvaluationResult) -> None:
    """Print the protocol of `result`, and a description of the cases that its means cover."""
    rows = result.leaderboard
    protocol_text = _format_protocol(result.header)
    if rows[0].rank is None and len(rows) > 1:
        console.print_line(f"\nMeans over each run's scored cases, {protocol_text}")
        console.print_line(
            "The runs are not ranked, since no case has a metric value for every run"
        )
        return
    case_count = rows[0].case_count
    suite = result.header.dataset.suite
    console.print_line(f"\nMeans over {format_count(case_count, 'case')}, {protocol_text}")
    has_missing_cases = any(row.missing_count for row in rows)
    subject = "The common cases" if has_missing_cases else "The cases"
    console.print_line(f"{subject} are {suite.format_description(case_count)}")


def _print_ground_truth_summary(header: ResultsHeader) -> None:
    """Print the dataset's path, and whether its videos are lossy or its depth is estimated."""
    scored_cases = [case for case in header.cases if case.identity]
    lossy_case_count = sum(case.is_reference_lossy for case in scored_cases)
    line = f"Ground truth: {header.dataset.root}"
    if lossy_case_count:
        line += f", lossy in {lossy_case_count:,} of {format_count(len(scored_cases), 'case')}"
    console.print_line(line)
    if metric_names := list_estimated_depth_metrics(header.protocol.settings):
        console.print_line(f"Depth is estimated, for {format_list(metric_names)}")


def _print_unmeasured_columns_and_hints(result: EvaluationResult) -> None:
    """Print a note for the accuracy columns of `result` that have no value, and print all run hints."""
    unmeasured_column_titles = [
        column.title
        for column in select_table_columns("leaderboard", result.columns)
        if column.is_accuracy and all(row.values[column.name] is None for row in result.leaderboard)
    ]
    if unmeasured_column_titles:
        cause = "the ground truth of the scored cases has no measurable frame or object"
        console.print_note(f"{format_list(unmeasured_column_titles)}: {cause}")
    for run in result.header.runs:
        for hint in run.hints:
            console.print_note(f"{result.saved_as.get(run.name, run.name)}: {hint}")


def print_evaluation(result: EvaluationResult, results_directory: Path) -> None:
    """Print the tables, the protocol and the warnings of `result`."""
    for table_name in get_args(TableName):
        _print_metric_table(result, table_name)
    _print_protocol(result)
    _print_ground_truth_summary(result.header)
    _print_unmeasured_columns_and_hints(result)
    console.print_line(f"Results: {results_directory}")


def run_score(
    root: Annotated[
        Path, arg(metavar="DIR", help="A dataset, or a directory of ground-truth clips.")
    ],
    runs: Annotated[
        tuple[Path, ...],
        describe_option("RUN [RUN ...]", help="Directories with a prediction for each case."),
    ],
    /,
    out: ResultsDirectory,
    name: Annotated[
        tuple[str, ...],
        describe_option(
            "NAME [NAME ...]", "its directory's name", "Each run's name in the results."
        ),
    ] = (),
    options: Ungrouped[ScoreOptions] = ScoreOptions(),
    links_into: SymlinkRootArgument = None,
    sharding: ShardArguments = ShardArguments(),
    execution: ExecutionArguments = ExecutionArguments(),
) -> None:
    """Score runs, and add them to a results directory. Unchanged predictions are not scored again."""
    dataset = open_dataset(root, links_into=links_into)
    config = execution.create_config()
    open_runs = partial(open_directory_runs, runs, name, options, config)
    result = score_runs(dataset, open_runs, out, options, sharding.create_shard(), config)
    print_evaluation(result, out)
    result.raise_on_errors()


def run_drop(
    results: ResultsDirectory,
    runs: Annotated[
        tuple[str, ...], describe_option("NAME [NAME ...]", help="The runs' names in the results.")
    ],
    /,
) -> None:
    """Delete runs from a results directory. Their prediction files are not modified."""
    console.print_line(
        f"Remaining runs in {results}: {format_list(drop_runs(results, runs), max_items=99)}"
    )
