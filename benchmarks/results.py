"""Time scoring directories of mp4 files, and adding to results that already contain many scores."""

import json
import logging
import os
import statistics
import time
from pathlib import Path
from unittest import mock

import numpy as np

import blenderobj_eval as bo
from benchmarks.harness import Harness
from blenderobj_eval.metrics.registry import METRICS
from tests.report import synthetic_results

PIXEL_METRICS = ["psnr", "ssim"]
STORED_RUN_COUNT, CASE_COUNT, CHECKPOINT_COUNT = 10, 1050, 700
REPETITION_COUNT = 9


def run_reference_implementation(ground_truth_directory, run_directory):
    """Compute PSNR and SSIM with imageio and scikit-image, and print their means."""
    import imageio.v2 as imageio
    from skimage.metrics import peak_signal_noise_ratio, structural_similarity

    frame_scores = []
    for path in sorted(Path(ground_truth_directory).glob("*.mp4")):
        reference_frames = imageio.mimread(path, memtest=False)
        predicted_frames = imageio.mimread(Path(run_directory, path.name), memtest=False)
        frame_scores += [
            (peak_signal_noise_ratio(*pair), structural_similarity(*pair, channel_axis=-1))
            for pair in zip(reference_frames, predicted_frames, strict=True)
        ]
    print("means", *np.mean(frame_scores, axis=0))


def time_mp4_directories(harness: Harness):
    ground_truth_directory = harness.remove_subdirectory("plain_ground_truth")
    run_directory = harness.remove_subdirectory("plain_run")
    harness.time_cli("baseline", harness.dataset_root, "codec", "--out", run_directory)
    ground_truth_directory.mkdir()
    for case in bo.open_dataset(harness.dataset_root):
        os.link(
            case.target.get_video_path(lossless=False), ground_truth_directory / f"{case.id}.mp4"
        )
    (run_directory / "run.json").unlink()

    def time_score_command():
        harness.clear_cache()
        options = "--metrics", *PIXEL_METRICS, "--out", harness.remove_subdirectory("plain_results")
        return harness.time_cli("score", ground_truth_directory, run_directory, *options)

    time_score_command()  # compiles the kernels
    score_timing = time_score_command()
    reference_timing = harness.time_function(
        run_reference_implementation, ground_truth_directory, run_directory
    )
    harness.print_result(
        "Reference implementation / `score`: PSNR + SSIM on plain mp4 directories",
        f"{reference_timing.wall_time_s / score_timing.wall_time_s:.1f}×",
        "≥ 25×",
        f"{reference_timing.wall_time_s:.1f} s, {score_timing.wall_time_s:.1f} s",
    )


def time_evaluation(dataset, metrics, results_directory, **checkpoint_arguments):
    """Score synthetic predictions into `results_directory`, and return the wall time in seconds.

    `checkpoint_arguments` are the `model` and `step` arguments of `evaluate`.
    """
    predictions = {case.id: case.target.frames() // 2 for case in dataset}
    # Encode the step in one pixel, because a stored score of identical frames would be reused.
    for frames in predictions.values():
        frames[0, 0, 0] = tuple(checkpoint_arguments["step"].to_bytes(3))
    # The runs intentionally cover different cases, so `evaluate` would log a warning on every call.
    with mock.patch.object(logging.getLogger("blenderobj_eval"), "disabled", True):
        start_time = time.perf_counter()
        bo.evaluate(
            dataset, predictions, metrics=metrics, out=results_directory, **checkpoint_arguments
        )
        return time.perf_counter() - start_time


def compare_with_empty_results(harness: Harness, description, dataset, metrics, results_directory):
    """Print the time of `evaluate` into `results_directory` relative to an empty directory.

    `description` describes `dataset` and the stored scores in the title of the printed row.
    """
    empty_durations_s, populated_durations_s = [], []
    for step in range(10_000, 10_000 + REPETITION_COUNT):
        checkpoint_arguments = {"model": "new", "step": step}
        empty_directory = harness.remove_subdirectory("empty")
        empty_durations_s.append(
            time_evaluation(dataset, metrics, empty_directory, **checkpoint_arguments)
        )
        populated_durations_s.append(
            time_evaluation(dataset, metrics, results_directory, **checkpoint_arguments)
        )
    empty_median_s = statistics.median(empty_durations_s)
    populated_median_s = statistics.median(populated_durations_s)
    size_mb = (results_directory / "results.json").stat().st_size / 1e6
    harness.print_result(
        f"`evaluate` of {description} / into empty results",
        f"{populated_median_s / empty_median_s:.2f}×",
        "≤ 3×",
        f"{populated_median_s:.3f} s, {empty_median_s:.3f} s; "
        f"results.json has {size_mb:.0f} MB; medians of {REPETITION_COUNT}",
    )


def time_small_clips(harness: Harness):
    """Time `evaluate` on clips so small that updating the results dominates the time."""
    ground_truth_directory = harness.remove_subdirectory("small_ground_truth")
    rng = np.random.default_rng(0)
    ground_truth_directory.mkdir()
    for index in range(CASE_COUNT):
        np.save(
            ground_truth_directory / f"case_{index}.npy",
            rng.integers(0, 256, (9, 48, 64, 3), np.uint8),
        )
    dataset = bo.open_dataset(ground_truth_directory)
    run_results_directory = harness.remove_subdirectory("small_runs")
    checkpoint_results_directory = harness.remove_subdirectory("small_checkpoints")
    for index in range(STORED_RUN_COUNT):
        time_evaluation(
            dataset, PIXEL_METRICS, run_results_directory, model=f"model {index}", step=index
        )
    description = f"two 64×48 cases into {STORED_RUN_COUNT} × {CASE_COUNT:,} scores"
    compare_with_empty_results(
        harness, description, dataset[:2], PIXEL_METRICS, run_results_directory
    )

    time_evaluation(dataset, PIXEL_METRICS, checkpoint_results_directory, model="complete", step=0)
    for step in range(CHECKPOINT_COUNT):
        time_evaluation(
            dataset[:1], PIXEL_METRICS, checkpoint_results_directory, model="new", step=step
        )
    description = f"one 64×48 case into {CHECKPOINT_COUNT} checkpoints and a complete run"
    compare_with_empty_results(
        harness, description, dataset[:1], PIXEL_METRICS, checkpoint_results_directory
    )


def time_full_size_clips(harness: Harness):
    """Time `evaluate` on full-size clips, into a large results directory.

    The stored scores are copies of one computed score that has every non-network metric.
    """
    dataset = bo.open_dataset(harness.large_dataset_root)
    results_directory = harness.remove_subdirectory("full_size_results")
    metrics = [name for name, metric in METRICS.items() if not metric.uses_network]
    time_evaluation(dataset[:1], metrics, results_directory, model="template", step=0)
    document = json.loads((results_directory / "results.json").read_bytes())
    (run_template,), (case_template,) = document["runs"], document["cases"]
    (score_template,) = document["scores"]
    identity_by_case_id = dataset.compute_identities(verify_checksums=False)[0]
    run_names = [str(index) for index in range(STORED_RUN_COUNT)]
    document["runs"] = [run_template | {"name": name, "model": name} for name in run_names]
    document["cases"] = [
        case_template
        | {"case_id": case.id, "identity": identity_by_case_id[case.id], "subsets": case.subsets}
        for case in dataset
    ]
    document["scores"] = [
        score_template | {"run": run_name, "case_id": case_id, "sha256": None}
        for run_name in run_names
        for case_id in identity_by_case_id
    ]
    synthetic_results.write_document(document, results_directory)
    description = f"two full-size cases into {STORED_RUN_COUNT} × {len(dataset):,} scores"
    compare_with_empty_results(harness, description, dataset[:2], PIXEL_METRICS, results_directory)


def run_benchmarks(harness: Harness):
    time_mp4_directories(harness)
    time_small_clips(harness)
    time_full_size_clips(harness)
