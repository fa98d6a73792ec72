"""Compare estimated depth and instance ids with the ground truth, and compare their scores.

Run `python -m benchmarks.estimates`. It reuses the renders in its work directory.
"""

import argparse
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np

import blenderobj_eval as bo
from benchmarks.harness import PROJECT_ROOT
from benchmarks.metric_validation.image_edits import displace_pixels
from benchmarks.recovery import copy_without_depth
from blenderobj_eval import cli
from blenderobj_eval.dataset.clip import Clip
from blenderobj_eval.dataset.raw import RawScene
from blenderobj_eval.execution.executor import ExecutionConfig
from blenderobj_eval.runs.metadata import RUN_FILE
from blenderobj_eval.score.baselines import write_baseline
from blenderobj_eval.storage import atomic_io, video

RUN_NAMES = "codec", "warp", "bent"
MAX_DEPTH_M = 5
RELATIVE_DEPTH_TOLERANCE = 0.03
MIN_INSTANCE_AREA_PX = 30
MAX_SUCCESS_DIFFERENCE = 0.05
RELATIVE_DISPLACEMENT_STD = 10 / 832  # of the image width, as in `benchmarks.metric_validation`


class EstimationAccuracy(NamedTuple):
    known_fraction: float  # the fraction of the pixels within `MAX_DEPTH_M` that have an estimate
    correct_fraction: float  # the fraction of estimates whose error is at most the tolerance
    mean_iou: float  # the mean intersection over union of the masks that are not tiny


def run_cli(*arguments):
    assert cli.main(list(map(str, arguments))) == 0


def measure_estimation_accuracy(ground_truth_directory, estimated_directory):
    """Compare the depth and instance ids of two raw scene directories, on every eighth frame."""
    in_range_pixel_count = known_count = correct_count = 0
    instance_ious = []
    for clip_directory in sorted(ground_truth_directory.glob("*/*/")):
        ground_truth_clip = Clip(clip_directory)
        estimated_clip = Clip(
            estimated_directory / clip_directory.relative_to(ground_truth_directory)
        )
        frame_indices = range(4, ground_truth_clip.frame_count, 8)
        frame_layers = zip(
            ground_truth_clip.depths_m(frame_indices),
            estimated_clip.depths_m(frame_indices),
            ground_truth_clip.instances(frame_indices),
            estimated_clip.instances(frame_indices),
            strict=True,
        )
        for depth_m, estimated_depth_m, instance_map, estimated_instance_map in frame_layers:
            is_in_range = (depth_m > 0) & (depth_m <= MAX_DEPTH_M)
            is_known = is_in_range & (estimated_depth_m > 0)
            is_correct = np.abs(estimated_depth_m - depth_m) <= RELATIVE_DEPTH_TOLERANCE * depth_m
            in_range_pixel_count += is_in_range.sum()
            known_count += is_known.sum()
            correct_count += (is_known & is_correct).sum()
            areas_px = np.bincount(instance_map[instance_map > 0])
            for instance_id in np.flatnonzero(areas_px >= MIN_INSTANCE_AREA_PX):
                mask = instance_map == instance_id
                estimated_mask = estimated_instance_map == instance_id
                instance_ious.append((mask & estimated_mask).sum() / (mask | estimated_mask).sum())
    return EstimationAccuracy(
        known_count / in_range_pixel_count, correct_count / known_count, np.mean(instance_ious)
    )


def select_case_ids(dataset, scene_name, case_count):
    """Return `case_count` cases of a scene, which cycle through its camera pairs and patterns."""
    cases = dataset.filter(scenes=scene_name)
    # A scene has 3 pairs of 7 patterns each, so a step of 9 changes both and visits 7 patterns.
    first_index = dataset.scenes.index(scene_name)
    return [cases[(first_index + 9 * index) % len(cases)].id for index in range(case_count)]


def write_runs(dataset, runs_directory, config):
    """Write `RUN_NAMES` for `dataset`. The run `bent` is the ground truth, smoothly displaced."""
    atomic_io.remove_path(runs_directory)
    for baseline_name in ("codec", "warp"):
        write_baseline(dataset, baseline_name, runs_directory / baseline_name, config)
        # This file binds the run to `dataset`, but the same videos are scored on two datasets.
        (runs_directory / baseline_name / RUN_FILE).unlink()
    for case in dataset:
        std_px = RELATIVE_DISPLACEMENT_STD * case.target.size[0]
        seed = list(case.id.encode())
        frames = (
            displace_pixels(image, np.random.default_rng(seed), std_px, grid_shape=(5, 8))
            for image in case.target.frames()
        )
        path = runs_directory / "bent" / f"{case.id}.mkv"
        video.write_lossless_video(path, frames, case.target.require_fps())


def format_success(results, run_name, case_ids):
    """Return the mean `success` of `case_ids` in each of `results`, separated by commas."""
    means = (
        np.mean([result.by_case[run_name][case_id]["success"] for case_id in case_ids])
        for result in results
    )
    return ", ".join(f"{mean:.2f}" for mean in means)


def print_table(raw_directories, results, case_ids_by_scene):
    """Print a row per scene. `raw_directories` and `results` have the ground truth first."""
    print("| Scene | Pixels with depth | Of those, within 3% | IoU |", " | ".join(RUN_NAMES), "|")
    print("|---|---|---|---|" + "---|" * len(RUN_NAMES))
    for scene_name, case_ids in case_ids_by_scene.items():
        scene_directories = [directory / scene_name for directory in raw_directories]
        groups = RawScene(scene_directories[0]).read_planned_cases().groups
        accuracy = measure_estimation_accuracy(*scene_directories)
        print(
            f"| {', '.join(groups.values())} | {accuracy.known_fraction:.0%} "
            f"| {accuracy.correct_fraction:.0%} | {accuracy.mean_iou:.2f} |",
            *(f"{format_success(results, run_name, case_ids)} |" for run_name in RUN_NAMES),
        )
    case_ids = list(chain.from_iterable(case_ids_by_scene.values()))
    cells = (f"{format_success(results, run_name, case_ids)} |" for run_name in RUN_NAMES)
    print("| Mean | | | |", *cells)


def compare_depths(work_directory, case_count, worker_count):
    """Estimate the depth of the renders in `work_directory`, and score the same runs on both depths.

    Return the largest difference between the two values of a run's mean `success`.
    """
    variant_directories = [work_directory / "ground_truth", work_directory / "estimated"]
    raw_directories = [directory / "raw" for directory in variant_directories]
    worker_arguments = ("--workers", worker_count) if worker_count else ()
    rgb_only_directory = work_directory / "without_depth"
    atomic_io.remove_path(rgb_only_directory)
    copy_without_depth(raw_directories[0], rgb_only_directory)
    import_arguments = rgb_only_directory, "--output-root", raw_directories[1], "--recover-depth"
    run_cli("import", "raw", *import_arguments, *worker_arguments)

    datasets = []
    for directory in variant_directories:
        convert_arguments = directory / "raw", "--output-root", directory / "dataset"
        run_cli("convert", *convert_arguments, "--no-validate", *worker_arguments)
        datasets.append(bo.open_dataset(directory / "dataset"))
    case_ids_by_scene = {
        scene_name: select_case_ids(datasets[0], scene_name, case_count)
        for scene_name in datasets[0].scenes
    }
    datasets = [
        dataset.filter(where=lambda case: case.id in case_ids_by_scene[case.scene])
        for dataset in datasets
    ]
    write_runs(datasets[0], work_directory / "runs", ExecutionConfig(worker_count))
    results = [
        bo.evaluate(
            dataset,
            [work_directory / "runs" / run_name for run_name in RUN_NAMES],
            metrics=["success"],
            out=directory / "results",
            overwrite=True,
            workers=worker_count,
        )
        for dataset, directory in zip(datasets, variant_directories, strict=True)
    ]
    print_table(raw_directories, results, case_ids_by_scene)
    return max(
        abs(results[0].means(run_name)["success"] - results[1].means(run_name)["success"])
        for run_name in RUN_NAMES
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scenes", type=int, default=4, help="4 have every setting and motion")
    parser.add_argument("--cases", type=int, default=3, help="the number of cases per scene")
    parser.add_argument("--size", default="208x120")
    parser.add_argument("--frames", type=int, default=17)
    parser.add_argument("--workers", type=int)
    parser.add_argument("--work", type=Path, default=PROJECT_ROOT / "benchmarks/work/estimates")
    arguments = parser.parse_args()
    work_directory = arguments.work.absolute() / f"{arguments.size}x{arguments.frames}"
    run_cli(
        "render",
        work_directory / "ground_truth/raw",
        *("--scenes", arguments.scenes, "--size", arguments.size, "--frames", arguments.frames),
        *("--quality", "draft"),
        *(("--workers", arguments.workers) if arguments.workers else ()),
    )
    difference = compare_depths(work_directory, arguments.cases, arguments.workers)
    if difference > MAX_SUCCESS_DIFFERENCE:
        raise SystemExit(f"success differs by {difference:.3f} > {MAX_SUCCESS_DIFFERENCE}")


if __name__ == "__main__":
    main()
