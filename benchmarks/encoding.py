"""Time `poses` and `encode` on 1,050 cases. The networks have tiny random weights."""

import importlib.util
import shutil
import struct
import sys

from benchmarks import scene_copies
from benchmarks.harness import Harness
from blenderobj_eval.storage import atomic_io, json_io
from tests import synthetic

CASES_PER_SCENE = 21


def _build_distinct_dataset(harness: Harness, scene_count):
    """Return the root of a dataset of `scene_count` scenes with distinct videos and captions.

    `encode` deduplicates by content, so it would encode linked scenes only once.
    """
    template_directory = synthetic.write_raw_renders(
        harness.remove_subdirectory("encoding_one"), scene_count=1
    )
    raw_directory = harness.remove_subdirectory("encoding_raw")
    scene_copies.create_linked_scenes(template_directory, raw_directory, scene_count)
    for scene_directory in sorted(raw_directory.iterdir()):
        json_io.write_json(
            scene_directory / "metadata.json", {"description": f"Balls in {scene_directory.name}."}
        )
        mp4_free_box = (
            struct.pack(">I4s", 8 + len(scene_directory.name), b"free")
            + scene_directory.name.encode()
        )
        for path in scene_directory.glob("*/*/rgb_video.mp4"):
            atomic_io.write_bytes(path, path.read_bytes() + mp4_free_box)
            path.with_name("checksums.json").unlink(missing_ok=True)
    dataset_root = harness.remove_subdirectory(f"encoding_{scene_count}")
    harness.time_cli("convert", raw_directory, "--output-root", dataset_root, "--no-validate")
    return dataset_root


def _time_pose_injection(harness: Harness):
    latents_directory = harness.remove_subdirectory("posed")
    command = "poses", harness.large_dataset_root, "--latents", latents_directory
    harness.time_cli(*command, "--estimator", "truth")
    up_to_date_timing = harness.time_cli(*command, "--inject-only")
    shutil.rmtree(latents_directory / "target")
    rewrite_timing = harness.time_cli(*command, "--inject-only")
    harness.print_result(
        "`poses --inject-only`, 1,050 cases",
        f"{rewrite_timing.wall_time_s:.1f} s",
        "≤ 3 s",
        f"writing every target; {up_to_date_timing.wall_time_s:.1f} s when none changes",
    )


def _time_encoding(harness: Harness):
    model_directory = harness.remove_subdirectory("wan")
    checkpoint_writer_script = (
        "import sys, pathlib, tests.networks.tiny_checkpoints as t; "
        "t.write_diffusers_wan_checkpoint(pathlib.Path(sys.argv[1]))"
    )
    harness.time_process(sys.executable, "-c", checkpoint_writer_script, model_directory)
    model_options = "--model", model_directory, "--device", "cpu"
    peak_rss_values_mb = []
    for scene_count in (5, 50):
        dataset_root = _build_distinct_dataset(harness, scene_count)
        latents_options = "--latents", harness.remove_subdirectory("latents")
        timing = harness.time_cli("encode", dataset_root, *latents_options, *model_options)
        assert f"encoded {CASES_PER_SCENE * scene_count:,} videos" in timing.output
        peak_rss_values_mb.append(timing.peak_rss_mb)
    small_dataset_rss_mb, large_dataset_rss_mb = peak_rss_values_mb
    harness.print_result(
        "`encode`: peak memory, 1,050 videos / 105",
        f"{large_dataset_rss_mb / small_dataset_rss_mb:.2f}×",
        "no growth",
        f"{large_dataset_rss_mb:.0f} MB / {small_dataset_rss_mb:.0f} MB; small clips and weights",
    )
    harness.time_cli("poses", dataset_root, *latents_options, "--estimator", "truth")
    up_to_date_timing = harness.time_cli("encode", dataset_root, *latents_options, *model_options)
    assert (
        "encoded 0 videos and 0 captions" in up_to_date_timing.output
        and not up_to_date_timing.worker_peak_rss_mb
    )
    harness.print_result(
        "`encode` with up-to-date outputs, 1,050 cases",
        f"{up_to_date_timing.wall_time_s:.1f} s",
        "≤ 3 s",
        f"{up_to_date_timing.peak_rss_mb:.0f} MB; no worker and no model",
    )


def run_benchmarks(harness: Harness):
    _time_pose_injection(harness)
    if importlib.util.find_spec("diffusers"):
        _time_encoding(harness)
    else:
        harness.print_result(
            "`encode`", "not run", detail="requires diffusers, from the `models` extra"
        )
