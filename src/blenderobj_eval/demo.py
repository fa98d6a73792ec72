"""Run every stage on a few small scenes: render, build, score the baselines, and report."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from .builder.convert import ConversionResult
from .builder.pipeline import build_dataset
from .builder.rank import PairRanking
from .dataset.reader import open_dataset
from .execution.executor import ExecutionConfig, Shard
from .formatting import format_count
from .metrics.registry import METRICS
from .metrics.user_metric import is_user_metric
from .render.options import RenderOptions
from .render.pipeline import render_scenes
from .report.site.writer import ReportResult, write_report
from .results.store import has_results, read_results
from .score.baselines import BASELINES, write_baseline
from .score.directory_runs import open_directory_runs
from .score.evaluation_result import EvaluationResult
from .score.options import ScoreOptions
from .score.pipeline import score_runs

STAGE_COUNT = 4
_PREVIEW_CASE_COUNT = 21  # previewing only half of the default demo's cases shortens the run


@dataclass(frozen=True)
class DemoCallbacks:
    """Functions that receive the demo's progress and intermediate results."""

    on_stage_start: Callable[[int, str], None]  # receives the 1-based stage number and its title
    on_ranking: Callable[[PairRanking], None]
    on_conversion: Callable[[ConversionResult, Path], None]  # also receives the dataset's root
    on_evaluation: Callable[[EvaluationResult, Path], None]  # also receives the results directory


def _list_run_directories(demo_directory: Path) -> list[Path]:
    """Return the run directory in `demo_directory` of each baseline that needs no network."""
    names = (name for name, baseline in BASELINES.items() if not baseline.uses_network)
    return [demo_directory / "runs" / name for name in names]


def _has_only_demo_scores(demo_directory: Path) -> bool:
    """Return whether `demo_directory` contains results that the demo can safely overwrite.

    That requires that the results cover only the demo's dataset, its baseline runs and built-in
    metrics, so that the demo can recompute every score.
    """
    if not has_results(demo_directory / "results"):
        return False
    results = read_results(demo_directory / "results")
    demo_root = demo_directory.resolve()
    is_demo_dataset = Path(results.dataset.root).resolve() == demo_root / "dataset"
    demo_run_paths = set(map(str, _list_run_directories(demo_root)))
    has_only_demo_runs = all(run.path in demo_run_paths for run in results.runs)
    has_user_metric = any(map(is_user_metric, results.protocol.settings.values()))
    return is_demo_dataset and has_only_demo_runs and not has_user_metric


def _score_baselines(demo_directory: Path, execution_config: ExecutionConfig) -> EvaluationResult:
    """Write the non-neural baselines into `demo_directory`, and score all non-neural metrics."""
    dataset = open_dataset(demo_directory / "dataset")
    run_directories = _list_run_directories(demo_directory)
    for run_directory in run_directories:
        write_baseline(dataset, run_directory.name, run_directory, execution_config)
    metric_names = tuple(name for name, metric in METRICS.items() if not metric.uses_network)
    options = ScoreOptions(metrics=metric_names, overwrite=_has_only_demo_scores(demo_directory))
    open_runs = partial(open_directory_runs, run_directories, (), options, execution_config)
    return score_runs(
        dataset, open_runs, demo_directory / "results", options, execution_config=execution_config
    )


def create_demo(
    demo_directory: Path,
    scene_count: int,
    size: str,
    frame_count: int,
    execution_config: ExecutionConfig,
    callbacks: DemoCallbacks,
) -> ReportResult:
    """Write `raw`, `dataset`, `runs`, `results` and `report` under `demo_directory`.

    The demo renders `scene_count` scenes, whose clips have `frame_count` frames of `size`, given as
    WIDTHxHEIGHT. `callbacks` receives the progress. Tasks that an earlier call completed are
    skipped.
    """
    raw_directory, dataset_root = demo_directory / "raw", demo_directory / "dataset"
    results_directory = demo_directory / "results"

    callbacks.on_stage_start(1, f"Rendering {format_count(scene_count, 'scene')} in Blender")
    render_options = RenderOptions(size=size, frames=frame_count, quality="draft")
    render_scenes(raw_directory, render_options, Shard(count=scene_count), execution_config)

    callbacks.on_stage_start(2, "Building the dataset")
    conversion_result = build_dataset(
        raw_directory,
        dataset_root,
        execution_config=execution_config,
        on_ranking=callbacks.on_ranking,
    )
    callbacks.on_conversion(conversion_result, dataset_root)

    callbacks.on_stage_start(3, "Scoring the baselines")
    evaluation_result = _score_baselines(demo_directory, execution_config)
    callbacks.on_evaluation(evaluation_result, results_directory)
    evaluation_result.raise_on_errors()

    callbacks.on_stage_start(4, "Writing the report")
    report_directory = demo_directory / "report"
    return write_report(
        [results_directory], report_directory, execution_config, previews=_PREVIEW_CASE_COUNT
    )
