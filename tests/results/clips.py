"""Write and score clips of a constant gray level, whose scores are known in closed form."""

import csv
import math

import numpy as np

import blenderobj_eval as bo

CASE_IDS = "easy", "medium 1.5", "어려운"
GROUND_TRUTH_GRAY_LEVEL = 100


def make_gray_clip(gray_level, size=(8, 8)):
    """Return two frames of `size`, given as (width, height), filled with `gray_level`."""
    return np.full((2, size[1], size[0], 3), gray_level, np.uint8)


def write_gray_clips(directory, gray_levels):
    """Write a constant clip for each case id in `gray_levels`, and return `directory`."""
    directory.mkdir(parents=True, exist_ok=True)
    for case_id, gray_level in gray_levels.items():
        np.save(directory / f"{case_id}.npy", make_gray_clip(gray_level))
    return directory


def make_gray_levels_by_case(*offsets):
    """Return a gray level for each case id, equal to `GROUND_TRUTH_GRAY_LEVEL` plus its offset.

    `offsets` has one entry for each of `CASE_IDS`. A case whose offset is None is omitted.
    """
    case_offsets = zip(CASE_IDS, offsets, strict=True)
    return {
        case_id: GROUND_TRUTH_GRAY_LEVEL + offset
        for case_id, offset in case_offsets
        if offset is not None
    }


def compute_expected_psnr(*offsets):
    """Return the mean PSNR of cases whose gray levels differ from the ground truth by `offsets`."""
    return np.mean([20 * math.log10(255 / abs(offset)) if offset else 100 for offset in offsets])


def evaluate_gray_clips(ground_truth_directory, gray_levels, **options):
    """Score constant clips against `ground_truth_directory`, and return the evaluation result.

    `gray_levels` maps the id of each scored case to its predicted gray level. `options` are passed
    to `bo.evaluate`, and the default metric is PSNR.
    """
    dataset = bo.open_dataset(ground_truth_directory).filter(
        where=lambda case: case.id in gray_levels
    )
    predictions = {
        case_id: make_gray_clip(gray_level) for case_id, gray_level in gray_levels.items()
    }
    return bo.evaluate(dataset, predictions, **{"metrics": "psnr"} | options)


def read_csv(path):
    with open(path, newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def read_summary(results_directory):
    """Return the rows of `summary.csv` for the subset "all", keyed by run name, in file order."""
    rows = read_csv(results_directory / "summary.csv")
    return {row["run"]: row for row in rows if row["subset"] == "all"}


def list_score_keys(results_directory):
    """Return the (run name, case id) of every row of `cases.csv`."""
    return {(row["run"], row["case_id"]) for row in read_csv(results_directory / "cases.csv")}
