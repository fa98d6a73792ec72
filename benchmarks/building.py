"""Time rendering, conversion, validation and reading."""

import time
from importlib.util import find_spec
from itertools import product
from unittest import mock

import av
import numpy as np

import blenderobj_eval as bo
from benchmarks import reference_implementations
from benchmarks.harness import Harness
from blenderobj_eval.execution.executor import Shard
from blenderobj_eval.render.options import RenderOptions
from blenderobj_eval.render.pipeline import render_scenes

EPOCH_COUNT = 5


def _deduplicate_by_inode(paths):
    """Return one of `paths` for each inode, so that hard-linked files are counted once."""
    return list({path.stat().st_ino: path for path in paths}.values())


def _time_help(harness: Harness):
    min_wall_time_s = min(harness.time_cli("--help").wall_time_s for _ in range(3))
    harness.print_result("`blenderobj --help`", f"{min_wall_time_s:.2f} s", "≤ 0.4 s")


def _time_validation(harness: Harness):
    harness.clear_cache()
    video_paths = _deduplicate_by_inode(harness.dataset_root.rglob("*.m[kp][v4]"))
    decoding_timing = reference_implementations.time_decoding(harness, video_paths)
    first_timing = harness.time_cli("validate", harness.dataset_root)
    repeat_timing = harness.time_cli("validate", harness.dataset_root)
    harness.print_result(
        "First validation / decoding only",
        f"{first_timing.wall_time_s / decoding_timing.wall_time_s:.2f}×",
        "≤ 1.2×",
        f"{first_timing.wall_time_s:.1f} s, {decoding_timing.wall_time_s:.1f} s; "
        f"{first_timing.worker_peak_rss_mb:.0f} MB per worker",
    )
    harness.print_result(
        "First validation / repeat",
        f"{first_timing.wall_time_s / repeat_timing.wall_time_s:.0f}×",
        "≥ 20×",
        f"{repeat_timing.wall_time_s:.2f} s",
    )


def _time_conversion(harness: Harness):
    raw_directory = harness.ensure_linked_scenes(50)
    dataset_root = harness.remove_subdirectory("converted")
    arguments = "convert", raw_directory, "--output-root", dataset_root, "--no-validate"
    first_timing, repeat_timing = harness.time_cli(*arguments), harness.time_cli(*arguments)
    harness.print_result(
        "Converting 50 scenes",
        f"{first_timing.wall_time_s:.2f} s",
        "≤ 2 s",
        f"updating in place: {repeat_timing.wall_time_s:.2f} s",
    )


def _decode_with_pyav(clip, lossless):
    with av.open(clip.get_video_path(lossless)) as container:
        container.streams.video[0].codec_context.thread_count = 1
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


def _time_frame_reading(harness: Harness):
    clips = [case.target for case in bo.open_dataset(harness.dataset_root).filter("view_only")]
    for lossless, format_name, repetition_count in ((True, "lossless", 1), (False, "mp4", 4)):
        durations_s = np.zeros(2)
        for _, clip in product(range(repetition_count), clips):
            for reader_index, read_frames in enumerate((bo.Clip.frames, _decode_with_pyav)):
                start_time = time.perf_counter()
                read_frames(clip, lossless=lossless)
                durations_s[reader_index] += time.perf_counter() - start_time
        clip_reader_duration_s, pyav_duration_s = durations_s
        harness.print_result(
            f"`frames()` / decoding only, {format_name}",
            f"{clip_reader_duration_s / pyav_duration_s:.2f}×",
            "≤ 1.1×",
            f"{clip_reader_duration_s:.1f} s, {pyav_duration_s:.1f} s",
        )


def _read_case(case):
    """Decode the arrays of `case` from its mp4 files, and return the number of arrays."""
    return len(case.arrays(lossless=False))


def _read_case_without_checksums(case):
    with mock.patch.object(bo.Clip, "verify_checksum", lambda clip, name: None):
        return _read_case(case)


def _time_checksum_overhead(harness: Harness):
    """Time DataLoader epochs with and without checksum verification.

    Each epoch starts new workers. It reads the mp4 files, which decode fastest, so the measured
    relative overhead is an upper bound.
    """
    import torch

    dataset = bo.open_dataset(harness.dataset_root)
    loaders = [
        torch.utils.data.DataLoader(dataset.map(read_case), batch_size=None, num_workers=2)
        for read_case in (_read_case, _read_case_without_checksums)
    ]
    list(loaders[0])  # The first epoch fills the hash cache.
    durations_s = np.zeros((EPOCH_COUNT, len(loaders)))
    for epoch_index, (loader_index, loader) in product(range(EPOCH_COUNT), enumerate(loaders)):
        start_time = time.perf_counter()
        list(loader)
        durations_s[epoch_index, loader_index] = time.perf_counter() - start_time
    verified_duration_s, unverified_duration_s = np.median(durations_s, axis=0)
    harness.print_result(
        "A later epoch, with / without checksums",
        f"{verified_duration_s / unverified_duration_s:.3f}×",
        "≤ 1.05×",
        f"{verified_duration_s:.2f} s, {unverified_duration_s:.2f} s; medians of {EPOCH_COUNT} epochs",
    )


def _time_rendering(harness: Harness):
    width, height = bo.open_dataset(harness.dataset_root).manifest.video.size
    options = RenderOptions(size=f"{width}x{height}", frames=9, quality="draft")
    render_result = render_scenes(harness.remove_subdirectory("render"), options, Shard(count=1))
    harness.print_result(
        "Rendering: time inside Cycles",
        f"{render_result.cycles_seconds / render_result.total_seconds:.0%}",
        "≥ 85%",
        f"draft, {render_result.total_seconds / render_result.image_count:.2f} s per image",
    )


def run_benchmarks(harness: Harness):
    _time_help(harness)
    _time_validation(harness)
    _time_conversion(harness)
    _time_frame_reading(harness)
    if find_spec("torch"):  # the render environment has no torch
        _time_checksum_overhead(harness)
    _time_rendering(harness)
