"""Write runs for the tests to score, and read their results."""

import csv

import numpy as np
from PIL import Image

from blenderobj_eval.results.store import read_results

CASE_ID = "scene_000__traj000__traj001__forward"
PIXEL_METRIC_ARGUMENTS = ("--metrics", "psnr", "ssim")


def predict_source(case):
    return case.source.frames()


def predict_ground_truth(case):
    return case.target.frames()


def write_run(directory, cases, predict=predict_source):
    """Save `predict(case)` for each case as a .npy file, and return `directory`."""
    directory.mkdir(parents=True, exist_ok=True)
    for case in cases:
        np.save(directory / f"{case.id}.npy", predict(case))
    return directory


def read_csv(path):
    with open(path, newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def read_scores(results_directory):
    """Return every stored score with its per-frame series."""
    return [score.load_series() for score in read_results(results_directory).scores]


def save_images(directory, frames, format_file_name, **save_options):
    """Save each of `frames` as an RGBA image named `format_file_name(index)` in `directory`.

    A `.DS_Store` file is also created, which the reader must ignore.
    """
    directory.mkdir()
    for index, frame in enumerate(frames):
        Image.fromarray(frame).convert("RGBA").save(
            directory / format_file_name(index), **save_options
        )
    (directory / ".DS_Store").touch()
