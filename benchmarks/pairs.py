"""Time the Gaussian rasterizer, and the `select-pairs` command."""

import time
from itertools import permutations

from benchmarks import reference_implementations
from benchmarks.harness import Harness
from blenderobj_eval.dataset.raw import find_raw_scenes

SCENE_COUNT = 6


def _time_rasterizer(harness: Harness):
    from blenderobj_eval.splat.lift import lift_by_depth
    from blenderobj_eval.splat.raster import rasterize_gaussians

    scene = find_raw_scenes(harness.raw_directory)[0]
    clips = [scene.get_clip(trajectory) for trajectory in scene.list_patterns_by_trajectory()]
    durations_ms = []
    for source_clip, target_clip in permutations(clips, 2):
        frame_indices = range(0, source_clip.frame_count, source_clip.frame_count // 4)
        source_frame_layers = zip(
            frame_indices,
            source_clip.iter_images(frame_indices),
            source_clip.depths_m(frame_indices),
            strict=True,
        )
        for frame_index, image, depth_m in source_frame_layers:
            gaussians = lift_by_depth(
                image, depth_m, source_clip.K[frame_index], source_clip.T_world_camera[frame_index]
            )
            start_time = time.perf_counter()
            rasterize_gaussians(
                gaussians,
                target_clip.K[frame_index],
                target_clip.T_world_camera[frame_index],
                target_clip.size,
            )
            durations_ms.append(1000 * (time.perf_counter() - start_time))
    del durations_ms[0]  # The first call compiles or loads the kernels.
    harness.print_result(
        "Rasterizing one view, one core",
        f"{sum(durations_ms) / len(durations_ms):.0f} ms",
        "≤ 45 ms",
        f"slowest {max(durations_ms):.0f} ms",
    )


def _time_pair_selection(harness: Harness, scene_count, stride):
    raw_directory = harness.ensure_linked_scenes(scene_count)
    video_paths = [
        *raw_directory.glob("*/*/forward/rgb_lossless.mkv"),
        *raw_directory.glob("*/*/forward/depth.mkv"),
    ]
    decoding_timing = reference_implementations.time_decoding(harness, video_paths, stride)
    harness.clear_cache()
    options = "--report", harness.work_directory / "pairs.json", "--stride", stride
    selection_timing = harness.time_cli("select-pairs", raw_directory, *options)
    harness.print_result(
        f"`select-pairs --stride {stride}` / decoding its frames",
        f"{selection_timing.wall_time_s / decoding_timing.wall_time_s:.1f}×",
        "≤ 5×",
        f"{scene_count} scenes: {selection_timing.wall_time_s:.1f} s, {decoding_timing.wall_time_s:.1f} s; "
        f"{selection_timing.worker_peak_rss_mb:.0f} MB per worker",
    )


def run_benchmarks(harness: Harness):
    _time_rasterizer(harness)
    warmup_options = "--report", harness.work_directory / "warm.json", "--scenes", 1, "--stride", 99
    harness.time_cli("select-pairs", harness.ensure_linked_scenes(SCENE_COUNT), *warmup_options)
    _time_pair_selection(harness, SCENE_COUNT, stride=5)
    _time_pair_selection(harness, scene_count=2, stride=1)
