"""Run the benchmarks: python -m benchmarks [--raw DIR] [AREA …]. Use an otherwise idle machine."""

import argparse
import os
import shutil
from importlib import import_module
from pathlib import Path

from benchmarks.harness import PROJECT_ROOT, Harness

AREA_NAMES = (
    "building",
    "pairs",
    "scoring",
    "results",
    "encoding",
    "exchange",
    "sharing",
    "recovery",
    "reporting",
    "workers",
    "scaling",
    "gpu",
)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("areas", nargs="*", metavar="AREA", help=", ".join(AREA_NAMES))
    parser.add_argument(
        "--raw", type=Path, help="raw renders; by default one scene is rendered once"
    )
    parser.add_argument("--work", type=Path, default=PROJECT_ROOT / "benchmarks/work")
    arguments = parser.parse_args()

    raw_directory = (arguments.raw or arguments.work / "raw").absolute()
    work_directory = arguments.work.absolute() / "scratch"
    harness = Harness(raw_directory, work_directory)
    shutil.rmtree(work_directory, ignore_errors=True)
    work_directory.mkdir(parents=True)
    # Code that is timed in this process uses the same cache as the subprocesses.
    os.environ["BLENDEROBJ_CACHE"] = str(work_directory / "cache")
    if arguments.raw is None:
        print("Rendering one full-size scene, unless it already exists", flush=True)
        harness.time_cli("render", raw_directory, "--scenes", 1, "--quality", "draft")
    print("| Benchmark | Result | Target | Details |\n|---|---|---|---|")
    for area_name in arguments.areas or AREA_NAMES:
        import_module(f"benchmarks.{area_name}").run_benchmarks(harness)
    shutil.rmtree(work_directory)


if __name__ == "__main__":
    main()
