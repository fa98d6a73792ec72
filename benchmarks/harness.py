"""Time complete processes and measure their peak memory, for all benchmark areas."""

import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import psutil

from benchmarks import scene_copies

PROJECT_ROOT = Path(__file__).parents[1]
_MEMORY_POLL_INTERVAL_S = 0.2


@dataclass(frozen=True)
class Timing:
    """The wall-clock time, the peak resident memory and the output of a process."""

    wall_time_s: float
    peak_rss_mb: float  # the maximum over the process and its descendants
    worker_peak_rss_mb: float  # the maximum over the descendants; 0 if there are none
    output: str  # standard output and standard error


@dataclass
class Harness:
    """The inputs and the scratch directory of a benchmark run."""

    raw_directory: Path  # the raw renders of at least one full-size scene
    work_directory: Path  # the scratch directory, which each benchmark run empties first

    def remove_subdirectory(self, name) -> Path:
        """Delete the subdirectory `name` of `work_directory` if it exists, and return its path."""
        shutil.rmtree(self.work_directory / name, ignore_errors=True)
        return self.work_directory / name

    def clear_cache(self) -> None:
        """Delete the package's cache of hashes and decoded videos."""
        self.remove_subdirectory("cache")

    def time_process(self, *command) -> Timing:
        """Run `command` in `PROJECT_ROOT`, and return its wall time, peak memory and output.

        A nonzero exit status raises a RuntimeError.
        """
        environment = os.environ | {"BLENDEROBJ_CACHE": str(self.work_directory / "cache")}
        peak_rss_mb_by_pid: dict[int, float] = {}
        with tempfile.TemporaryFile("w+") as log_file:
            start_time = time.perf_counter()
            process = subprocess.Popen(
                list(map(str, command)),
                stdout=log_file,
                stderr=log_file,
                env=environment,
                cwd=PROJECT_ROOT,
            )
            monitor_arguments = process, peak_rss_mb_by_pid
            threading.Thread(target=_track_peak_rss, args=monitor_arguments, daemon=True).start()
            process.wait()
            wall_time_s = time.perf_counter() - start_time
            log_file.seek(0)
            output = log_file.read()
        if process.returncode:
            raise RuntimeError(f"{command} exited with status {process.returncode}:\n{output}")
        peak_rss_mb = max(peak_rss_mb_by_pid.values(), default=0)
        worker_peak_rss_values_mb = [
            rss_mb for pid, rss_mb in peak_rss_mb_by_pid.items() if pid != process.pid
        ]
        return Timing(wall_time_s, peak_rss_mb, max(worker_peak_rss_values_mb, default=0), output)

    def time_cli(self, *arguments) -> Timing:
        """Time `blenderobj` with `arguments`."""
        return self.time_process(sys.executable, "-m", "blenderobj_eval", *arguments)

    def time_function(self, function, *arguments) -> Timing:
        """Time `function(*arguments)` in a new process, with `arguments` converted to strings."""
        code = f"import sys, {function.__module__} as m; m.{function.__name__}(*sys.argv[1:])"
        return self.time_process(sys.executable, "-c", code, *arguments)

    def print_result(self, title, value, target="", detail="") -> None:
        """Print one row of the Markdown results table.

        `title` names the benchmark, `value` is its result, such as "1.1×", `target` is the required
        result, such as "≤ 1.2×", and `detail` has the underlying measurements.
        """
        print(f"| {title} | {value} | {target} | {detail} |", flush=True)

    def ensure_linked_scenes(self, scene_count) -> Path:
        """Return a raw directory of `scene_count` linked scenes, and create it if it is missing."""
        directory = self.work_directory / f"raw_{scene_count}"
        if not directory.exists():
            scene_copies.create_linked_scenes(self.raw_directory, directory, scene_count)
        return directory

    def _build_dataset(self, name, scene_count) -> Path:
        """Convert `scene_count` linked scenes into the subdirectory `name`, and return its path."""
        dataset_root = self.remove_subdirectory(name)
        raw_directory = self.ensure_linked_scenes(scene_count)
        self.time_cli("convert", raw_directory, "--output-root", dataset_root, "--no-validate")
        return dataset_root

    @cached_property
    def dataset_root(self) -> Path:
        """The root of a 21-case dataset that is converted from the first rendered scene."""
        return self._build_dataset("dataset", scene_count=1)

    @cached_property
    def large_dataset_root(self) -> Path:
        """The root of a 1,050-case dataset that is converted from 50 linked copies of one scene."""
        return self._build_dataset("dataset_50", scene_count=50)


def _track_peak_rss(process, peak_rss_mb_by_pid):
    """Update `peak_rss_mb_by_pid` for `process` and its descendants, until `process` exits.

    Linux maintains each process's peak RSS (VmHWM), so polling misses only the last interval.
    """
    while process.returncode is None:
        with suppress(psutil.Error, OSError):
            root_process = psutil.Process(process.pid)
            for tracked_process in (root_process, *root_process.children(recursive=True)):
                for line in Path(f"/proc/{tracked_process.pid}/status").read_text().splitlines():
                    if line.startswith("VmHWM"):
                        peak_rss_mb_by_pid[tracked_process.pid] = int(line.split()[1]) / 1024
        time.sleep(_MEMORY_POLL_INTERVAL_S)
