"""Measure the suites' documented properties: python -m benchmarks.suites [scenes] [baselines].

An interrupted run resumes from its work directory.
"""

import argparse
from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np

import blenderobj_eval as bo
from benchmarks.harness import PROJECT_ROOT
from blenderobj_eval.builder.convert import convert_renders
from blenderobj_eval.cli import console
from blenderobj_eval.dataset import layout
from blenderobj_eval.execution import executor
from blenderobj_eval.execution.executor import ExecutionConfig, ResourceRequirements, Shard, Task
from blenderobj_eval.metrics.values import compute_mean
from blenderobj_eval.render import plan, scene_preparation
from blenderobj_eval.render.options import RenderOptions
from blenderobj_eval.render.pipeline import render_scenes
from blenderobj_eval.render.suites import SUITES
from blenderobj_eval.score.baselines import write_baseline
from blenderobj_eval.storage import json_io, npz_io

BASELINE_NAMES = "codec", "warp", "retime", "copy"
DEFAULT_FRAME_COUNT_BY_SUITE = {"orbit-v1": 9, "moves-v1": 17}


def _prepare_scenes(raw_directory, options, worker_count):
    """Prepare the scenes of `options` without rendering them, and return their plans."""
    scene_plans = plan.plan_scenes(raw_directory, options, Shard())
    tasks = [
        Task(scene_plan.directory.name, partial(scene_preparation.prepare_scene, scene_plan))
        for scene_plan in scene_plans
    ]
    config, requirements = ExecutionConfig(worker_count), ResourceRequirements(use_subprocess=True)
    executor.run_tasks("Preparing", tasks, config, requirements).raise_on_error()
    return scene_plans


def _print_object_coverage(work_directory, suite_name):
    """Print the mean image fraction that moving objects cover in `suite_name`, for each motion.

    The warnings from preparing the scenes in `work_directory` are also printed.
    """
    fractions_by_group, warnings = defaultdict(list), []
    for scene_plan in _prepare_scenes(
        work_directory / suite_name, RenderOptions(suite_name), worker_count=None
    ):
        object_fraction = json_io.read_json(scene_plan.directory / layout.SCENE_METADATA_FILE)[
            "share_of_picture"
        ]
        _, motion = scene_plan.options.get_environment_and_motion(scene_plan.scene_index)
        for group in ("all", motion):
            fractions_by_group[group].append(object_fraction)
        warnings += scene_preparation.read_warnings(scene_plan)
    means_text = ", ".join(
        f"{group} {np.mean(fractions):.1%}" for group, fractions in fractions_by_group.items()
    )
    print(
        f"{suite_name}: moving objects cover {means_text}; minimum {min(fractions_by_group['all']):.1%}"
    )
    print("  warnings:", warnings)


def _simulate_object_poses(work_directory, worker_count):
    """Simulate the scenes of seed 1 with `worker_count` workers, and return their object poses.

    Seed 1 is used because the poses of the suite seed are loaded from package data, not simulated.
    """
    options = RenderOptions("moves-v1", seed=1, rig="orbit")
    scene_plans = _prepare_scenes(work_directory / f"workers_{worker_count}", options, worker_count)
    simulation_paths = [scene_plan.directory / layout.SIMULATION_FILE for scene_plan in scene_plans]
    return [npz_io.read_npz(path)["T_world_object"] for path in simulation_paths]


def measure_scenes(work_directory, arguments):
    """Print each suite's object coverage, and whether simulation depends on the worker count."""
    for suite_name in arguments.suites:
        _print_object_coverage(work_directory, suite_name)
    serial_poses = _simulate_object_poses(work_directory, worker_count=1)
    parallel_poses = _simulate_object_poses(work_directory, worker_count=2)
    identical_scene_count = sum(
        serial_scene_poses.tobytes() == parallel_scene_poses.tobytes()
        for serial_scene_poses, parallel_scene_poses in zip(
            serial_poses, parallel_poses, strict=True
        )
    )
    print(
        f"{identical_scene_count} of {len(serial_poses)} scenes have bit-identical poses with 1 and 2 workers"
    )


def _print_success_by_subset(dataset, result):
    """Print a Markdown table of each baseline's mean `success` on the subsets of `moves-v1`."""
    move_cases = [case for case in dataset if "size" in case.groups]
    cases_by_subset = {"moves": move_cases}
    for subset in ("small", "medium", "large", "static_source", "moving_source"):
        cases_by_subset[subset] = [case for case in move_cases if subset in case.subsets]
    cases_by_subset["same_path"] = list(dataset.filter("same_path"))
    print(
        "| Success | Cases |",
        " | ".join(BASELINE_NAMES),
        "|\n|---|---|" + "---|" * len(BASELINE_NAMES),
    )
    for subset, cases in cases_by_subset.items():
        cells = []
        for baseline_name in BASELINE_NAMES:
            mean = compute_mean(result.by_case[baseline_name][case.id]["success"] for case in cases)
            cells.append(console.format_number(mean, 2))
        print(f"| {subset} | {len(cases)} |", " | ".join(cells), "|")


def measure_baselines(work_directory, arguments):
    """Score the baselines on each suite's `mini` subset."""
    config = ExecutionConfig(progress=console.show_progress)
    for suite_name in arguments.suites:
        frame_count = arguments.frames or DEFAULT_FRAME_COUNT_BY_SUITE[suite_name]
        directory = work_directory / f"{suite_name}_{arguments.size}_{frame_count}"
        options = RenderOptions(
            suite_name, size=arguments.size, frames=frame_count, quality="draft"
        )
        render_scenes(directory / "raw", options, execution_config=config, mini=True)
        convert_renders(directory / "raw", directory / "dataset", execution_config=config)
        dataset = bo.open_dataset(directory / "dataset")
        for baseline_name in BASELINE_NAMES:
            write_baseline(dataset, baseline_name, directory / baseline_name, config)
        run_directories = [directory / baseline_name for baseline_name in BASELINE_NAMES]
        metrics = ["success", "psnr", "ssim"]
        result = bo.evaluate(dataset, run_directories, metrics=metrics, out=directory / "results")
        print(dataset.manifest.suite.format_description(len(dataset)))
        for baseline_name in BASELINE_NAMES:
            means = result.means(baseline_name).items()
            print(baseline_name, {key: round(mean, 3) for key, mean in means if mean is not None})
        if suite_name == "moves-v1":
            _print_success_by_subset(dataset, result)


def main():
    function_by_measurement = {"scenes": measure_scenes, "baselines": measure_baselines}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measurements", nargs="*", default=list(function_by_measurement))
    parser.add_argument("--suites", nargs="+", default=list(SUITES))
    parser.add_argument("--size", default="208x120")
    parser.add_argument("--frames", type=int)
    parser.add_argument("--work", type=Path, default=PROJECT_ROOT / "benchmarks/work/suites")
    arguments = parser.parse_args()
    for measurement_name in arguments.measurements:
        function_by_measurement[measurement_name](arguments.work.absolute(), arguments)


if __name__ == "__main__":
    main()
