"""Measure how the time and memory of each command scale from 50 to 500 scenes.

The inputs are real renders at a tiny size, where costs that grow faster than the pixel count dominate.
"""

from benchmarks import scene_copies
from benchmarks.harness import Harness, Timing
from benchmarks.scoring import PIXEL_METRIC_ARGUMENTS


def _time_commands(harness: Harness, template_directory, scene_count) -> dict[str, Timing]:
    """Run the pipeline on `scene_count` distinct copies of a scene, and time each command."""
    directory = harness.remove_subdirectory(f"scale_{scene_count}")
    raw_directory = scene_copies.create_distinct_scenes(
        template_directory, directory / "raw", scene_count
    )
    dataset_root = directory / "dataset"
    run_directory = directory / "retime"
    results_directory = directory / "results"
    pair_report_path, selection_path = directory / "report.json", directory / "selection.json"
    harness.clear_cache()
    arguments_by_command = {
        "select-pairs": (raw_directory, "--report", pair_report_path),
        "rank-pairs": ("--reports", pair_report_path, "--out", selection_path),
        "convert": (
            raw_directory,
            "--output-root",
            dataset_root,
            "--pair-selection",
            selection_path,
            "--no-validate",
        ),
        "validate": (dataset_root,),
        "poses": (dataset_root, "--latents", directory / "latents", "--estimator", "truth"),
        "export": (dataset_root, "--model", "neoverse", "--out", directory / "export"),
        "baseline": (dataset_root, "retime", "--out", run_directory),
        "score": (dataset_root, run_directory, "--out", results_directory, *PIXEL_METRIC_ARGUMENTS),
        "report": (results_directory, "--out", directory / "report"),
    }
    timings_by_command = {
        command: harness.time_cli(command, *arguments)
        for command, arguments in arguments_by_command.items()
    }
    harness.remove_subdirectory(directory.name)
    return timings_by_command


def run_benchmarks(harness: Harness):
    template_directory = harness.remove_subdirectory("tiny")
    render_options = "--scenes", 1, "--size", "64x36", "--frames", 9, "--quality", "draft"
    harness.time_cli("render", template_directory, *render_options)
    small_timings_by_command = _time_commands(harness, template_directory, scene_count=50)
    large_timings_by_command = _time_commands(harness, template_directory, scene_count=500)
    for command, small_timing in small_timings_by_command.items():
        large_timing = large_timings_by_command[command]
        ratios_text = f"time {large_timing.wall_time_s / small_timing.wall_time_s:.1f}×"
        if small_timing.worker_peak_rss_mb:
            rss_ratio = large_timing.worker_peak_rss_mb / small_timing.worker_peak_rss_mb
            ratios_text += f", a worker's memory {rss_ratio:.2f}×"
        harness.print_result(
            f"`{command}`: 500 / 50 scenes",
            ratios_text,
            "≤ 11×, ≤ 1.2×",
            f"{small_timing.wall_time_s:.1f} s, {large_timing.wall_time_s:.1f} s, "
            f"{small_timing.peak_rss_mb:.0f} and {large_timing.peak_rss_mb:.0f} MB",
        )
