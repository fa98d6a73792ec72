"""Write scored projects of paired videos that differ in size, frame count, frame rate and file format."""

import csv
from dataclasses import dataclass

import numpy as np

import blenderobj_eval as bo
from blenderobj_eval.cli import main
from tests.clip_files import create_masks, write_clip
from tests.importers.inputs import create_camera_file_arrays


@dataclass(frozen=True)
class ClipSpec:
    file_format: str
    frame_count: int
    size: tuple[int, int]  # (width, height) in pixels
    fps: int = 12


TARGET_SPECS = {
    "a 1.5": ClipSpec("mp4", frame_count=9, size=(96, 64)),
    "b#&%": ClipSpec("png", frame_count=4, size=(33, 47)),
    "한글": ClipSpec("npy", frame_count=6, size=(48, 32)),
    "d": ClipSpec("mkv", frame_count=12, size=(96, 64), fps=24),
}
# Only the target 한글 has the same size and frame count as the source.
SOURCE_SPEC = ClipSpec("mkv", frame_count=6, size=(48, 32))
UNSAFE_COLUMN_NAME = "../<b>난이도</b>\\input{x}100%"
UNSAFE_COLUMN_VALUE = "=1+1 </script><img src=x onerror=alert(1)> $_{a|b} & #"
CASE_TABLE_ROWS = [
    ["case_id", "scene", "caption", "motion", "sort", "sort?", UNSAFE_COLUMN_NAME],
    ["a 1.5", "kitchen", "A cup falls.", "mini", "yes", "yes", UNSAFE_COLUMN_VALUE],
    ["b#&%", "kitchen", "", "fast", "no", "yes", "easy"],
    ["한글", "", "고양이", "fast", "", "no", "easy"],
    ["d", "d", "", "fast", "no", "no", "easy"],
]


def get_gray_level(frame_index):
    """Return the gray level that encodes `frame_index` in `create_numbered_frames`."""
    return 20 + 18 * frame_index


def create_numbered_frames(spec):
    """Return frames of the size and count in `spec`, each of which encodes its frame index.

    The upper half of a frame is `get_gray_level(frame_index)`, and the lower half is fixed noise.
    """
    width, height = spec.size
    texture = np.random.default_rng(0).integers(0, 200, (height, width, 3), np.uint8)
    frames = np.tile(texture, (spec.frame_count, 1, 1, 1))
    frames[:, : height // 2] = get_gray_level(np.arange(spec.frame_count))[:, None, None, None]
    return frames


def _write_targets_and_runs(directory):
    """Write the clips of `TARGET_SPECS` to `directory`/truth, and two runs that predict them.

    The run good/ adds 1 to each pixel value, and the run poor/ halves each pixel value.
    """
    for case_id, spec in TARGET_SPECS.items():
        frames = create_numbered_frames(spec)
        write_clip(directory / "truth", case_id, frames, spec.file_format, spec.fps)
        write_clip(directory / "good", case_id, frames + 1)
        write_clip(directory / "poor", case_id, frames // 2)


def _score_runs(directory, dataset_name, metrics, **evaluate_options):
    """Score the runs good/ and poor/ with `metrics` against the dataset `dataset_name`.

    The runs, the dataset and the output results/ are subdirectories of `directory`.
    """
    dataset = bo.open_dataset(directory / dataset_name)
    run_directories = [directory / "good", directory / "poor"]
    bo.evaluate(
        dataset,
        run_directories,
        metrics=metrics,
        out=directory / "results",
        workers=1,
        **evaluate_options,
    )


def write_plain_project(directory):
    """Write and score two runs against a plain directory of clips, and return `directory`.

    The subdirectories of `directory` are truth/, the runs good/ and poor/, and results/.
    """
    _write_targets_and_runs(directory)
    _score_runs(directory, "truth", ["psnr", "ssim"])
    return directory


def write_mixed_project(directory):
    """Write and score two runs against an imported dataset, and return `directory`.

    `directory`/dataset has every optional input: sources, masks, cameras and a case table. Only a
    30×30 crop of each frame is scored.
    """
    _write_targets_and_runs(directory)
    (directory / "cameras").mkdir()
    for case_id, spec in TARGET_SPECS.items():
        write_clip(
            directory / "source",
            case_id,
            create_numbered_frames(SOURCE_SPEC),
            SOURCE_SPEC.file_format,
        )
        write_clip(directory / "masks", case_id, create_masks(spec.frame_count, spec.size))
        camera_arrays = create_camera_file_arrays(spec.frame_count, spec.size, SOURCE_SPEC.size)
        camera_arrays["source_frames"] = camera_arrays["source_frames"] % SOURCE_SPEC.frame_count
        np.savez(directory / "cameras" / f"{case_id}.npz", **camera_arrays)
    with (directory / "cases.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(CASE_TABLE_ROWS)
    import_arguments = [
        "import",
        "videos",
        "--workers",
        "1",
        f"--output-root={directory / 'dataset'}",
    ]
    import_arguments += [
        f"--{input_name}={directory / input_name}"
        for input_name in ("truth", "source", "masks", "cameras")
    ]
    assert not main([*import_arguments, f"--cases={directory / 'cases.csv'}"])
    _score_runs(directory, "dataset", ["psnr", "regions"], crop=(2, 0, 30, 30))
    return directory
