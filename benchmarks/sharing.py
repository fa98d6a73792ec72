"""Time `pack` and `fetch` against copying and hashing the same bytes."""

import hashlib
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

from benchmarks import scene_copies
from blenderobj_eval.dataset import layout
from blenderobj_eval.execution import devices
from blenderobj_eval.storage import hashing, json_io
from tests.share.http_server import serve_directory

if TYPE_CHECKING:  # The timed process of `copy_and_hash_files` imports this module.
    from benchmarks.harness import Harness

SCENE_COUNT = 4
CHUNK_SIZE_BYTES = 1 << 20


def copy_and_hash_files(source_directory, output_directory):
    """Copy the files of `source_directory` to `output_directory` and hash them, on all cores.

    The time of this function is a lower bound on the time of `pack` and `fetch`.
    """

    def copy_file(path):
        hasher = hashlib.sha256()
        with (
            open(path, "rb") as source_file,
            open(Path(output_directory, path.name), "wb") as output_file,
        ):
            while chunk := source_file.read(CHUNK_SIZE_BYTES):
                hasher.update(chunk)
                output_file.write(chunk)

    os.makedirs(output_directory)
    with ThreadPoolExecutor(devices.get_core_count()) as pool:
        list(pool.map(copy_file, sorted(Path(source_directory).iterdir())))


def _build_distinct_dataset(harness: "Harness"):
    """Return the root of a dataset whose scenes have different videos, with checksums."""
    dataset_root = harness.remove_subdirectory("to_pack")
    raw_directory = harness.remove_subdirectory("distinct")
    scene_copies.create_distinct_scenes(harness.raw_directory, raw_directory, SCENE_COUNT)
    for video_path in raw_directory.rglob(layout.VIDEO_FILE):
        checksums = {
            file_name: hashing.hash_file(video_path.with_name(file_name))
            for file_name in layout.VIDEO_FILES
        }
        json_io.write_json(video_path.with_name(layout.CHECKSUMS_FILE), checksums)
    harness.time_cli("convert", raw_directory, "--output-root", dataset_root, "--no-validate")
    return dataset_root


def run_benchmarks(harness: "Harness"):
    dataset_root = _build_distinct_dataset(harness)
    pack_directory = harness.remove_subdirectory("pack")
    timings_by_label = {"`pack`": harness.time_cli("pack", dataset_root, "--out", pack_directory)}
    copy_directory = harness.remove_subdirectory("copy")
    copy_timing = harness.time_function(
        copy_and_hash_files, pack_directory / "archives", copy_directory
    )
    size_gb = sum(path.stat().st_size for path in copy_directory.iterdir()) / 1e9
    harness.remove_subdirectory("copy")
    with serve_directory(pack_directory) as server:
        for name, source_location in (("a directory", pack_directory), ("loopback", server.url)):
            options = "--output-root", harness.remove_subdirectory("fetched")
            timings_by_label[f"`fetch` from {name}"] = harness.time_cli(
                "fetch", source_location, *options
            )
    for name, timing in timings_by_label.items():
        harness.print_result(
            f"{name}: speed against copying and hashing",
            f"{copy_timing.wall_time_s / timing.wall_time_s:.0%}",
            "≥ 70%",
            f"{size_gb:.1f} GB: {timing.wall_time_s:.1f} s, {copy_timing.wall_time_s:.1f} s; "
            f"{timing.peak_rss_mb:.0f} MB",
        )
    for name in ("pack", "fetched", "to_pack", "distinct"):
        harness.remove_subdirectory(name)
