"""Test that model, seed and step identify runs, even if their directories have the same name."""

import pickle
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import blenderobj_eval as bo
from blenderobj_eval.results.store import read_results
from blenderobj_eval.runs.metadata import compute_short_names
from blenderobj_eval.storage import json_io
from tests.score.runs import predict_ground_truth, predict_source, read_csv, write_run

PSNR_ARGUMENTS = "--metrics", "psnr"


def read_checkpoint_fields_by_run(results_directory):
    """Return the (model, seed, step) of each run by run name, omitting the fields that are None."""
    runs = read_results(results_directory).runs
    return {run.name: tuple(run.checkpoint_fields.values()) for run in runs}


def write_run_with_metadata(directory, cases, **metadata):
    json_io.write_json(write_run(directory, cases) / "run.json", metadata)
    return directory


@pytest.mark.slow
def test_run_directories_with_same_name_are_stored_as_distinct_runs(
    score_command, view_only_cases, tmp_path, results_directory
):
    first_run_directory, second_run_directory, third_run_directory = (
        write_run_with_metadata(tmp_path / name / "seed0", view_only_cases, model=name, seed=0)
        for name in ("ours", "rival", "third")
    )
    assert (
        "rival/seed0"
        in score_command(first_run_directory, second_run_directory, *PSNR_ARGUMENTS).out
    )
    score_command(second_run_directory, *PSNR_ARGUMENTS)
    score_command(third_run_directory, *PSNR_ARGUMENTS)
    score_command(
        write_run_with_metadata(tmp_path / "b/seed0", view_only_cases, model="fourth", seed=0),
        *PSNR_ARGUMENTS,
    )
    assert read_checkpoint_fields_by_run(results_directory) == {
        "ours/seed0": ("ours", 0),
        "rival/seed0": ("rival", 0),
        "third/seed0": ("third", 0),
        "fourth/seed0": ("fourth", 0),
    }
    first_row = read_csv(results_directory / "summary.csv")[0]
    assert [first_row[key] for key in ("model", "seed", "step")] == ["ours", "0", ""]
    assert (
        "distinct run directories"
        in score_command(first_run_directory, first_run_directory, *PSNR_ARGUMENTS, status=2).err
    )


def test_edited_run_metadata_is_normalized_and_creates_new_run(
    score_command, view_only_cases, run_directory, results_directory
):
    json_io.write_json(run_directory / "run.json", {"seed": 3, "Steps": 5, "speed_kmh": 1})
    stderr = score_command(run_directory, *PSNR_ARGUMENTS).err
    assert 'needs a "model"' in stderr and 'did you mean "step"' in stderr and "speed" not in stderr
    json_io.write_json(
        run_directory / "run.json", {"model": " ours\u00a0", "seed": "3", "step": 1e4}
    )
    stderr = score_command(run_directory, *PSNR_ARGUMENTS).err
    assert "ours/model has predictions identical to those of model" in stderr
    assert "remove model with `blenderobj drop`" in stderr
    assert read_checkpoint_fields_by_run(results_directory) == {
        "model": (3,),
        "ours/model": ("ours", 3, 10_000),
    }


@pytest.mark.parametrize(
    ("metadata_json", "expected_message"),
    [
        ('{"model": "ours", "step": "10k"}', "step: expected an integer"),
        ('{"model": "ours", "step": "30.000"}', "step: expected an integer without separators"),
        ('{"model": "ours", "step": 30.000}', "step: expected an integer without separators"),
        ('{"model": "ours", "step": "30,000"}', "step: expected an integer without separators"),
        ('{"model": "ours", "seed": true}', "seed: expected an integer"),
        ('{"baseline": "no"}', "baseline is 'no'"),
        ('{"baseline": false}', "baseline: Input should be a valid string"),
    ],
)
def test_ambiguous_run_metadata_is_rejected(
    score_command, run_directory, results_directory, metadata_json, expected_message
):
    (run_directory / "run.json").write_text(metadata_json)
    assert (
        f"run.json: {expected_message}"
        in score_command(run_directory, *PSNR_ARGUMENTS, status=1).err
    )
    assert not results_directory.exists()


@pytest.mark.slow
def test_directory_reused_for_another_step_creates_separate_run(
    score_command, view_only_cases, run_directory, results_directory
):
    for step, predict in (
        (1, predict_source),
        (2, predict_ground_truth),
        (2, predict_ground_truth),
    ):
        bo.evaluate(
            view_only_cases,
            write_run(run_directory, view_only_cases, predict),
            metrics="psnr",
            out=results_directory,
            model="x",
            step=step,
        )
    assert list(read_checkpoint_fields_by_run(results_directory).values()) == [("x", 1), ("x", 2)]
    exact_match_flags = [
        float(row["psnr"]) == 100 for row in read_csv(results_directory / "cases.csv")
    ]
    assert exact_match_flags == [False] * 6 + [True] * 6
    score_command(run_directory, *PSNR_ARGUMENTS)
    moved_directory = shutil.move(run_directory, run_directory.parent / "b/model")
    json_io.write_json(moved_directory / "run.json", {"model": "y"})
    score_command(moved_directory, *PSNR_ARGUMENTS)
    assert list(read_checkpoint_fields_by_run(results_directory).values()) == [
        ("x", 1),
        ("x", 2),
        (),
        ("y",),
    ]


@pytest.mark.slow
def test_evaluate_accepts_iterator_returns_picklable_result_and_rejects_unknown_option(
    view_only_cases, run_directory
):
    result = bo.evaluate(view_only_cases, iter([run_directory]), metrics=["psnr", "ssim"])
    assert pickle.loads(pickle.dumps(result)).means() == result.means()
    with pytest.raises(bo.BlenderObjError, match=r"unknown option metric .*metrics"):
        bo.evaluate(view_only_cases, run_directory, metric="psnr")


@pytest.mark.slow
def test_evaluate_separates_seeds_and_steps_with_identical_predictions(
    view_only_cases, results_directory
):
    for seed in np.arange(2):
        bo.evaluate(
            view_only_cases,
            predict_source,
            metrics="psnr",
            out=results_directory,
            model="ours",
            seed=seed,
            step=50,
        )
    bo.evaluate(
        view_only_cases[:3],
        predict_ground_truth,
        metrics="psnr",
        out=results_directory,
        name="rival",
        seed=0,
    )
    for cases, step in ((view_only_cases[:3], 1), (view_only_cases[3:], 2)):
        bo.evaluate(
            cases,
            predict_ground_truth,
            metrics="psnr",
            out=results_directory,
            name="own",
            model="third",
            step=step,
        )
    assert read_checkpoint_fields_by_run(results_directory) == {
        "ours/step50/seed0": ("ours", 0, 50),
        "ours/step50/seed1": ("ours", 1, 50),
        "rival/seed0": ("rival", 0),
        "own": ("third", 1),
        "third/own": ("third", 2),
    }
    with pytest.raises(bo.BlenderObjError, match="step"):
        bo.evaluate(view_only_cases, predict_source, model="ours", step=-1)


@given(st.sets(st.lists(st.sampled_from("abc"), min_size=1, max_size=4).map(tuple), min_size=1))
def test_compute_short_names_returns_unique_names(relative_paths):
    roots = Path.home(), Path("/scratch"), Path("/mnt")
    short_names = compute_short_names(
        [root.joinpath(*components) for components in relative_paths for root in roots]
    )
    assert len(set(short_names.values())) == 3 * len(relative_paths)
    assert all(re.fullmatch(r"[abc](/[abc])*(-\d+)?", name) for name in short_names.values())
