"""Time scoring against a typical evaluation script, and against decoding alone."""

import os
import shutil
import time

import blenderobj_eval as bo
from benchmarks import reference_implementations
from benchmarks.harness import Harness, Timing
from benchmarks.metric_validation.scoring import NON_NETWORK_METRICS
from blenderobj_eval.formatting import format_count
from blenderobj_eval.storage import video

PIXEL_METRIC_ARGUMENTS = ("--metrics", "psnr", "ssim")
GROUND_TRUTH_VIDEO_FILES = "rgb_lossless.mkv", "depth.mkv", "instances.mkv"


def write_random_backbone_checkpoint(path, backbone):
    """Write random weights for the LPIPS `backbone`. Speed does not depend on their values."""
    from tests.networks import tiny_checkpoints

    tiny_checkpoints.write_backbone_checkpoint(path, backbone)


def build_two_case_dataset(harness: Harness):
    """Build a two-case dataset for the slowest benchmarks, and return its root."""
    options = "--traj-pairs", "traj000:traj001", "traj001:traj002", "--patterns", "forward"
    raw_directory = harness.ensure_linked_scenes(1)
    dataset_root = harness.remove_subdirectory("two")
    harness.time_cli(
        "convert", raw_directory, "--output-root", dataset_root, *options, "--no-validate"
    )
    return dataset_root


def _write_flipped_run(dataset, run_directory):
    """Write the vertically flipped targets of `dataset` to `run_directory`, and return that path.

    Flipped frames are the worst case for pose estimation, because it tries every initial pose.
    """
    for case in dataset:
        frames = case.target.frames(lossless=False)[:, ::-1]
        video.write_h264(
            run_directory / f"{case.id}.mp4", frames, fps=30, crf=25, preset="veryfast"
        )
    return run_directory


def _time_score_command(harness: Harness, dataset_root, *arguments) -> Timing:
    return harness.time_cli(
        "score", dataset_root, *arguments, "--out", harness.remove_subdirectory("results")
    )


def _print_wall_time_ratio(
    harness: Harness, title, numerator_timing, denominator_timing, target_text, score_timing
):
    """Print a table row with the wall time ratio of `numerator_timing` to `denominator_timing`.

    The row also has the required ratio `target_text`, and the peak worker memory of `score_timing`.
    """
    harness.print_result(
        title,
        f"{numerator_timing.wall_time_s / denominator_timing.wall_time_s:.2f}×",
        target_text,
        f"{numerator_timing.wall_time_s:.1f} s, {denominator_timing.wall_time_s:.1f} s; "
        f"{score_timing.worker_peak_rss_mb:.0f} MB per worker",
    )


def _time_pixel_metrics(harness: Harness, dataset, run_directory) -> Timing:
    """Time PSNR and SSIM under both protocols, and return the timing of the default protocol."""
    arguments = dataset.root, run_directory, *PIXEL_METRIC_ARGUMENTS
    harness.clear_cache()
    score_timing = _time_score_command(harness, *arguments, "--protocol", "camxtime")
    reference_timing = harness.time_function(
        reference_implementations.run_reference_implementation,
        dataset.root,
        "mini",
        "",
        run_directory,
    )
    _print_wall_time_ratio(
        harness,
        "Reference implementation / `score`: PSNR + SSIM on mp4",
        reference_timing,
        score_timing,
        "≥ 25×",
        score_timing,
    )

    harness.clear_cache()
    score_timing = _time_score_command(harness, *arguments)
    title = "Reference implementation / `score`: PSNR + SSIM, default protocol"
    _print_wall_time_ratio(harness, title, reference_timing, score_timing, "≥ 2×", score_timing)

    reference_paths = [case.target.get_video_path() for case in dataset]
    decoding_timing = reference_implementations.time_decoding(
        harness, [*reference_paths, *run_directory.glob("*.mp4")]
    )
    title = "`score`: PSNR + SSIM, lossless / decoding only"
    _print_wall_time_ratio(harness, title, score_timing, decoding_timing, "≤ 1.3×", score_timing)
    return score_timing


def _time_non_network_metrics(harness: Harness, dataset, run_directory):
    target_paths = [
        case.target.get_path(file_name)
        for case in dataset
        for file_name in GROUND_TRUTH_VIDEO_FILES
    ]
    source_paths = {case.source.get_path("depth.mkv") for case in dataset}
    video_paths = [*target_paths, *source_paths, *run_directory.glob("*.mp4")]
    decoding_timing = reference_implementations.time_decoding(harness, video_paths)
    score_timing = _time_score_command(
        harness, dataset.root, run_directory, "--metrics", *NON_NETWORK_METRICS
    )
    title = f"Every metric without a network, {run_directory.name} / decoding only"
    _print_wall_time_ratio(harness, title, score_timing, decoding_timing, "≤ 3×", score_timing)


def _time_evaluate_function(harness: Harness, dataset, score_timing: Timing):
    start_time = time.perf_counter()
    bo.evaluate(dataset, lambda case: case.target.frames(lossless=False), metrics=["psnr", "ssim"])
    wall_time_s = time.perf_counter() - start_time
    harness.print_result(
        "`evaluate` on a function / `score`",
        f"{wall_time_s / score_timing.wall_time_s:.2f}×",
        detail=f"{wall_time_s:.1f} s",
    )


def _time_lpips(harness: Harness, run_directory):
    weights_path = harness.work_directory / "alexnet.pth"
    harness.time_function(write_random_backbone_checkpoint, weights_path, "alex")
    dataset_root = build_two_case_dataset(harness)  # one case for each core
    copy_directories = [harness.remove_subdirectory(f"run{index}") for index in range(4)]
    for copy_directory in copy_directories:
        shutil.copytree(run_directory, copy_directory, copy_function=os.link)
    metric_options = *PIXEL_METRIC_ARGUMENTS, "lpips", "--lpips-weights", weights_path
    for run_count, target_text in ((1, "≥ 2.5×"), (4, "≥ 4×")):
        run_directories = copy_directories[:run_count]
        score_timing = _time_score_command(
            harness, dataset_root, *run_directories, *metric_options, "--protocol", "camxtime"
        )
        reference_timing = harness.time_function(
            reference_implementations.run_reference_implementation,
            dataset_root,
            "mini",
            weights_path,
            *run_directories,
        )
        title = f"Reference implementation / `score`: with LPIPS, {format_count(run_count, 'run')}"
        _print_wall_time_ratio(
            harness, title, reference_timing, score_timing, target_text, score_timing
        )


def run_benchmarks(harness: Harness):
    dataset = bo.open_dataset(harness.dataset_root)
    codec_directory = harness.remove_subdirectory("codec")
    harness.time_cli("baseline", dataset.root, "codec", "--out", codec_directory)
    warmup_options = "--subset", "view_only", "--metrics", *NON_NETWORK_METRICS
    _time_score_command(
        harness, dataset.root, codec_directory, *warmup_options
    )  # compiles the kernels
    pixel_timing = _time_pixel_metrics(harness, dataset, codec_directory)
    flipped_directory = _write_flipped_run(dataset, harness.remove_subdirectory("flipped"))
    for run_directory in (codec_directory, flipped_directory):
        _time_non_network_metrics(harness, dataset, run_directory)
    _time_evaluate_function(harness, dataset, pixel_timing)
    _time_lpips(harness, codec_directory)
