"""Time `report` on 10 runs × 1,050 cases, the loading of its page, its previews, and `figure`."""

import shutil
import statistics

from benchmarks.harness import Harness
from blenderobj_eval.dataset.reader import open_dataset
from tests.report import synthetic_results

RUN_NAMES = tuple("abcdefghij")
# Each value is a JavaScript expression that is true when its view has rendered.
_READY_CONDITION_BY_VIEW = {
    "leaderboard": "Report.data !== null",
    "cases": "document.querySelector('#cameras svg') !== null",
}
_NEXT_PAINT_PROMISE = "new Promise(resolve => requestAnimationFrame(() => setTimeout(resolve)))"


def _measure_page_load_s(index_path, view):
    """Return the median time from the start of navigation to the first paint of the complete `view`."""
    from playwright.sync_api import sync_playwright

    durations_s = []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        for _ in range(3):
            page = browser.new_page()
            page.goto(f"{index_path.as_uri()}#{view}")
            page.wait_for_function(_READY_CONDITION_BY_VIEW[view])
            duration_ms = page.evaluate(f"{_NEXT_PAINT_PROMISE}.then(() => performance.now())")
            durations_s.append(duration_ms / 1000)
            page.close()
    return statistics.median(durations_s)


def _compute_size_mb(directory):
    return sum(path.stat().st_size for path in directory.rglob("*")) / 1e6


def _time_large_report(harness: Harness):
    dataset = open_dataset(harness.large_dataset_root)
    document = synthetic_results.create_document(
        RUN_NAMES, settings=synthetic_results.ALL_METRIC_SETTINGS, dataset=dataset
    )
    results_directory = synthetic_results.write_document(
        document, harness.remove_subdirectory("results_50")
    )
    del document
    site_directory = harness.remove_subdirectory("site")
    timing = harness.time_cli("report", results_directory, "--out", site_directory, "--previews", 0)
    harness.print_result(
        f"Report, {len(RUN_NAMES)} runs × {len(dataset):,} cases, without previews",
        f"{timing.wall_time_s:.1f} s",
        "≤ 30 s",
        f"synthetic scores: {_compute_size_mb(results_directory):.0f} MB in, "
        f"{_compute_size_mb(site_directory):.0f} MB out, peak {timing.peak_rss_mb:.0f} MB",
    )
    leaderboard_load_s = _measure_page_load_s(site_directory / "index.html", "leaderboard")
    viewer_load_s = _measure_page_load_s(site_directory / "index.html", "cases")
    harness.print_result(
        "Opening that report in Chromium",
        f"{max(leaderboard_load_s, viewer_load_s):.2f} s",
        "≤ 1 s",
        f"leaderboard {leaderboard_load_s:.2f} s, case viewer {viewer_load_s:.2f} s; medians of 3",
    )


def _score_four_runs(harness: Harness):
    """Score four copies of the `codec` baseline on `view_only`, and return the results directory."""
    dataset_root, subset_options = harness.dataset_root, ("--subset", "view_only")
    run_directories = [harness.remove_subdirectory(f"model_{index}") for index in range(4)]
    harness.time_cli(
        "baseline", dataset_root, "codec", "--out", run_directories[0], *subset_options
    )
    for run_directory in run_directories[1:]:
        shutil.copytree(run_directories[0], run_directory)
    results_directory = harness.remove_subdirectory("results_1")
    metric_options = "--metrics", "psnr", "objects", "flicker"
    harness.time_cli(
        "score",
        dataset_root,
        *run_directories,
        "--out",
        results_directory,
        *subset_options,
        *metric_options,
    )
    return results_directory


def _time_previews(harness: Harness, results_directory):
    site_directory = harness.remove_subdirectory("site_1")
    arguments = "report", results_directory, "--out", site_directory
    harness.time_cli(*arguments, "--previews", 0)
    first_timing = harness.time_cli(*arguments, "--workers", 1)
    repeat_timing = harness.time_cli(*arguments, "--workers", 1)
    preview_count = len(list(site_directory.glob("previews/*.mp4")))
    harness.print_result(
        "A preview of four runs, on one core",
        f"{(first_timing.wall_time_s - repeat_timing.wall_time_s) / preview_count:.1f} s",
        detail=f"{_compute_size_mb(site_directory / 'previews') / preview_count:.1f} MB each; "
        f"an up-to-date report takes {repeat_timing.wall_time_s:.1f} s",
    )


def _time_figures(harness: Harness, results_directory):
    case_id = open_dataset(harness.dataset_root).filter("view_only")[0].id
    for extension in ("pdf", "png", "mp4"):
        path = harness.work_directory / f"figure.{extension}"
        timing = harness.time_cli("figure", results_directory, "--case", case_id, "--out", path)
        harness.print_result(
            f"`figure` of four runs, as {extension}",
            f"{timing.wall_time_s:.1f} s",
            "≤ 3 s",
            f"{path.stat().st_size / 1e6:.1f} MB",
        )


def run_benchmarks(harness: Harness):
    _time_large_report(harness)
    results_directory = _score_four_runs(harness)
    _time_previews(harness, results_directory)
    _time_figures(harness, results_directory)
