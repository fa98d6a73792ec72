"""Measure the time and memory of depth estimation. `benchmarks.estimates` measures its accuracy."""

import os
import shutil

from benchmarks.harness import Harness


def copy_without_depth(raw_directory, output_directory):
    """Hard-link the files of `raw_directory` into `output_directory`, and return the latter.

    The depth videos, instance videos and checksums are omitted, to simulate an RGB-only renderer.
    """
    ignore_non_rgb_files = shutil.ignore_patterns(
        "depth.mkv", "instances.mkv", "checksums.json", ".blenderobj"
    )
    return shutil.copytree(
        raw_directory, output_directory, ignore=ignore_non_rgb_files, copy_function=os.link
    )


def run_benchmarks(harness: Harness):
    source_directory = harness.remove_subdirectory("rgb_only")
    copy_without_depth(harness.ensure_linked_scenes(1), source_directory)
    options = "--output-root", harness.remove_subdirectory("recovered"), "--recover-depth"
    arguments = "import", "raw", source_directory, *options
    first_timing, repeat_timing = harness.time_cli(*arguments), harness.time_cli(*arguments)
    harness.print_result(
        "`import raw --recover-depth`, one scene",
        f"{first_timing.wall_time_s:.0f} s, {first_timing.peak_rss_mb:.0f} MB",
        "≤ 300 s, < 2,000 MB",
        f"repeated import: {repeat_timing.wall_time_s:.1f} s",
    )
