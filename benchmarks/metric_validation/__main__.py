"""Render and score the degradations, print their tables, and fail if one misses its target.

Run `python -m benchmarks.metric_validation`. It resumes from its work directory.
"""

import argparse
import sys
from pathlib import Path

from benchmarks.harness import PROJECT_ROOT
from benchmarks.metric_validation.rendering import ValidationScene, render_scenes
from benchmarks.metric_validation.scoring import score_degradations
from benchmarks.metric_validation.targets import list_missed_targets
from blenderobj_eval.cli import console
from blenderobj_eval.execution.executor import ExecutionConfig
from blenderobj_eval.render.options import RenderOptions
from blenderobj_eval.render.suites import SUITES

DECIMALS_BY_COLUMN = {
    "success": 2, "camera_accuracy": 2, "time_accuracy": 2, "object_accuracy": 2, "consistency": 2,
    "extra_objects": 2, "color_shift": 1, "psnr": 1, "flicker": 3, "time_error_frames": 2,
    "rotation_error_deg": 2, "focal_ratio": 2, "time_fitted_share": 2, "camera_fitted_share": 2,
}  # fmt: skip
MEASURABLE_COLUMNS = [
    f"{name}_measurable_share" for name in ("camera", "time", "object", "consistency")
]
FRAME_COUNT = 9


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=303, help="the metrics were tuned on seed 7")
    parser.add_argument("--scenes", type=int, default=4, help="the number of scenes")
    parser.add_argument("--scene-start", type=int, default=0, help="the index of the first scene")
    parser.add_argument("--size", default="832x480")
    parser.add_argument("--quality", default="standard")
    parser.add_argument("--vae", metavar="MODEL", help="also score the vae baseline of this model")
    default_work_directory = PROJECT_ROOT / "benchmarks/work/metric_validation"
    parser.add_argument("--work", type=Path, default=default_work_directory)
    return parser.parse_args()


def print_table(headings, rows):
    print("|", " | ".join(headings), "|")
    print("|" + "---|" * len(headings))
    for cells in rows:
        print("|", " | ".join(cells), "|")


def print_run_table(means_by_run):
    """Print a table of the column means of each run, sorted by descending `success`."""
    rows = []
    for run_name, means in sorted(means_by_run.items(), key=lambda item: -item[1]["success"]):
        cells = [
            console.format_number(means[column], decimal_count)
            for column, decimal_count in DECIMALS_BY_COLUMN.items()
        ]
        rows.append([run_name, *cells])
    print_table(["Prediction", *DECIMALS_BY_COLUMN], rows)


def validate_suite(suite_name, arguments):
    """Print the table of the rig of `suite_name`, and return a message for each missed target."""
    seed, size, quality = arguments.seed, arguments.size, arguments.quality
    work_directory = arguments.work.absolute() / f"{seed}_{size}_{quality}" / suite_name
    options = RenderOptions(suite_name, seed, size, FRAME_COUNT, quality)
    scene_indices = range(arguments.scene_start, arguments.scene_start + arguments.scenes)
    scenes = [
        ValidationScene(work_directory / "renders", options, scene_index)
        for scene_index in scene_indices
    ]
    render_scenes(scenes, ExecutionConfig(progress=console.show_progress))
    selection_directory = work_directory / f"scenes_{scene_indices[0]}_to_{scene_indices[-1]}"
    means_by_run = score_degradations(scenes, selection_directory, arguments.vae)
    print(
        f"\n{suite_name}:",
        *(f"{key} {means_by_run['codec'][key]:.2f}" for key in MEASURABLE_COLUMNS),
    )
    print_run_table(means_by_run)
    return [f"{suite_name}, {text}" for text in list_missed_targets(means_by_run, scenes[0].rig)]


def main():
    arguments = parse_arguments()
    failure_messages = [
        message for suite_name in SUITES for message in validate_suite(suite_name, arguments)
    ]
    if failure_messages:
        sys.exit("\n".join(failure_messages))


if __name__ == "__main__":
    main()
