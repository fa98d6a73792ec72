"""Define the commands `select-pairs`, `rank-pairs` and `build`."""

from pathlib import Path
from typing import Annotated

from tyro.conf import arg

from ..arguments import DirectoryArgument, FileArgument, OptionalFileArgument, describe_option
from ..builder import convert, rank, select
from ..builder.pipeline import BuildOptions, build_dataset
from ..formatting import format_count
from . import console
from .building import print_conversion_summary
from .console import format_number
from .options import ExecutionArguments, RawDirectory, SceneCount, ShardArguments

TopPairCount = Annotated[
    int | None,
    describe_option(
        "N", str(rank.DEFAULT_TOP_PAIR_COUNT), "The number of pairs to select per scene."
    ),
]


def run_select_pairs(
    raw: RawDirectory,
    /,
    report: FileArgument,
    scenes: SceneCount = None,
    measurement: select.PairMeasurementOptions = select.PairMeasurementOptions(),
    sharding: ShardArguments = ShardArguments(),
    execution: ExecutionArguments = ExecutionArguments(),
) -> None:
    """Measure each directed pair of trajectories, by splatting source frames into the target view.

    Args:
        report: The output file of the measurements, for rank-pairs.
    """
    shard = sharding.create_shard(scenes)
    result = select.measure_pairs(raw, report, measurement, shard, execution.create_config())
    pairs = [pair for scene in result.scenes.values() for pair in scene.pairs.values()]
    view_count = sum(len(pair.frame) for pair in pairs)
    console.print_line(
        f"{report}: {format_count(view_count, 'view')} of {format_count(len(result.scenes), 'scene')}"
    )


def _print_score_table(ranking: rank.PairRanking, summary: rank.RankingSummary) -> None:
    """Print the mean pair score of the fixed cycle, the best cycle and the selected pairs."""
    top_pair_count = len(next(iter(ranking.selected_pairs.values())))
    score_by_label = {
        "fixed cycle": summary.fixed_cycle_score,
        "best cycle per scene": summary.best_cycle_score,
        f"top {top_pair_count} per scene": summary.selected_score,
    }
    fixed_cycle_score = summary.fixed_cycle_score or 0
    rows = [
        [label, format_number(score, decimals=2), f"{(score or 0) - fixed_cycle_score:+.2f}"]
        for label, score in score_by_label.items()
    ]
    title = f"Mean score over {format_count(len(ranking.selected_pairs), 'scene')}"
    console.print_table(title, ["pairs", "score", "vs. fixed cycle"], rows)


def _print_pair_table(summary: rank.RankingSummary) -> None:
    """Print each pair's selection count, mean view angle and mean camera baseline."""
    rows = []
    for pair_name, pair_summary in summary.pairs.items():
        angle_text = format_number(pair_summary.mean_angle_deg, decimals=1)
        baseline_text = format_number(pair_summary.mean_baseline_m, decimals=2)
        rows.append([pair_name, str(pair_summary.selection_count), angle_text, baseline_text])
    console.print_table("Pairs", ["source:target", "selected", "angle (°)", "baseline (m)"], rows)


def _print_angle_table(summary: rank.RankingSummary) -> None:
    """Print the frame count, mean masked PSNR and mean coverage of each view-angle bin."""
    angle_bin_by_label = {
        f"below {rank.MIN_WIDE_ANGLE_DEG}°": summary.narrow_angle_bin,
        f"{rank.MIN_WIDE_ANGLE_DEG}° and above": summary.wide_angle_bin,
    }
    rows = []
    for label, angle_bin in angle_bin_by_label.items():
        mpsnr_text = format_number(angle_bin.mean_mpsnr, decimals=2)
        coverage_text = format_number(angle_bin.mean_coverage, decimals=3)
        rows.append([label, str(angle_bin.frame_count), mpsnr_text, coverage_text])
    console.print_table("Frames by view angle", ["angle", "frames", "mPSNR", "coverage"], rows)


def print_ranking(ranking: rank.PairRanking) -> None:
    """Print the score, pair and view-angle tables of `ranking`, and its empty-frame counts."""
    summary = rank.summarize_ranking(ranking)
    _print_score_table(ranking, summary)
    _print_pair_table(summary)
    _print_angle_table(summary)
    console.print_line(
        f"\nCorrelation of angle and mPSNR: {format_number(summary.angle_mpsnr_correlation, decimals=2)}"
    )
    all_frame_counts = summary.all_frame_counts
    selected_frame_counts = summary.selected_frame_counts
    console.print_line(
        f"Empty frames: {all_frame_counts.empty_count:,} of all {all_frame_counts.total_count:,}; "
        f"{selected_frame_counts.empty_count:,} of the selected {selected_frame_counts.total_count:,}"
    )


def run_rank_pairs(
    reports: Annotated[tuple[Path, ...], arg(metavar="FILE [FILE ...]")],
    out: FileArgument,
    top: TopPairCount = None,
) -> None:
    """Select each scene's best pairs.

    Args:
        reports: The output of select-pairs: one file, or one for each shard.
        out: The output file of the selection, for convert --pair-selection.
    """
    ranking = rank.rank_pairs(rank.merge_reports(reports), top)
    rank.write_selection(ranking, out)
    print_ranking(ranking)
    console.print_line(f"Selection: {out}")


def run_build(
    raw: RawDirectory,
    /,
    output_root: DirectoryArgument,
    report: OptionalFileArgument = None,
    top: TopPairCount = None,
    scenes: SceneCount = None,
    measurement: select.PairMeasurementOptions = select.PairMeasurementOptions(),
    conversion: convert.ConvertOptions = convert.ConvertOptions(),
    scene_selection: ShardArguments = ShardArguments(),
    execution: ExecutionArguments = ExecutionArguments(),
) -> None:
    """Measure the pairs, select the best, and convert. The dataset has only the selected scenes.

    A suite's scenes have predefined cases, and are only converted. To measure the pairs of orbit-v1
    anyway, pass --report, --top, or a non-default --stride or --lift.

    Args:
        output_root: The dataset directory.
        report: Also write the measurements to this file.
    """
    options = BuildOptions(report, top, measurement, conversion)
    shard = scene_selection.create_shard(scenes)
    config = execution.create_config()
    result = build_dataset(raw, output_root, options, shard, config, print_ranking)
    print_conversion_summary(result, output_root)
