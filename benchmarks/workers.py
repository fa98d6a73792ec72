"""Measure the speedup of two workers over one, for the commands that are bound by decoding."""

from benchmarks.harness import Harness
from benchmarks.scoring import PIXEL_METRIC_ARGUMENTS


def run_benchmarks(harness: Harness):
    dataset_root, run_directory = harness.dataset_root, harness.remove_subdirectory("retime")
    harness.time_cli("baseline", dataset_root, "retime", "--out", run_directory)
    results_directory = harness.work_directory / "results"
    report_path = harness.work_directory / "pairs.json"
    arguments_by_command = {
        "validate": (dataset_root,),
        "score": (dataset_root, run_directory, "--out", results_directory, *PIXEL_METRIC_ARGUMENTS),
        "select-pairs": (harness.ensure_linked_scenes(6), "--report", report_path),
    }
    for command, arguments in arguments_by_command.items():
        wall_times_s = []
        for worker_count in (1, 2):
            harness.clear_cache()
            harness.remove_subdirectory(results_directory.name)
            wall_times_s.append(
                harness.time_cli(command, *arguments, "--workers", worker_count).wall_time_s
            )
        one_worker_time_s, two_worker_time_s = wall_times_s
        harness.print_result(
            f"`{command}`: one worker / two",
            f"{one_worker_time_s / two_worker_time_s:.2f}×",
            "≥ 1.8×",
            f"{one_worker_time_s:.1f} s, {two_worker_time_s:.1f} s",
        )
