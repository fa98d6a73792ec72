"""Test that a results directory retains valid scores and deletes stale scores."""

import os
import shutil
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import blenderobj_eval as bo
from blenderobj_eval.results.store import read_results
from blenderobj_eval.score import pipeline
from blenderobj_eval.storage import atomic_io, json_io
from tests import killing
from tests.editing import edit_json, replace_video
from tests.killing import hash_directory_files
from tests.report import synthetic_results
from tests.score.runs import (
    CASE_ID,
    PIXEL_METRIC_ARGUMENTS,
    predict_ground_truth,
    predict_source,
    read_csv,
    read_scores,
    save_images,
    write_run,
)

PSNR_ARGUMENTS = ("--metrics", "psnr")


def count_scores_by_run(results_directory):
    return Counter(row["run"] for row in read_csv(results_directory / "cases.csv"))


def make_shard_arguments(scene_start):
    """Return the CLI arguments that select every second scene, starting at `scene_start`."""
    return "--scene-start", scene_start, "--scene-stride", 2


def test_stored_runs_are_retained_until_drop_command(
    cli, score_command, view_only_cases, run_directory, results_directory
):
    bo.evaluate(
        view_only_cases,
        predict_ground_truth,
        name="memory",
        metrics=["psnr", "ssim"],
        out=results_directory,
    )
    score_command(run_directory, *PIXEL_METRIC_ARGUMENTS)
    scores_before = read_scores(results_directory)
    shutil.rmtree(run_directory)
    assert (
        "model"
        not in score_command(
            write_run(run_directory.with_name("rival"), view_only_cases), *PIXEL_METRIC_ARGUMENTS
        ).out
    )
    assert read_scores(results_directory)[:12] == scores_before
    assert count_scores_by_run(results_directory) == {"memory": 6, "model": 6, "rival": 6}
    assert (
        "found: memory, model, rival"
        in cli("drop", results_directory, "rival", "typo", status=1).err
    )
    assert (
        f"Remaining runs in {results_directory}: memory, model"
        in cli("drop", results_directory, "rival").out
    )
    assert (
        read_scores(results_directory) == scores_before
        and "rival" not in (results_directory / "summary.csv").read_text()
    )


def test_unnamed_evaluations_create_separate_runs(view_only_cases, results_directory, caplog):
    first_result = bo.evaluate(
        view_only_cases, predict_source, metrics="psnr", out=results_directory
    )
    second_result = bo.evaluate(
        view_only_cases, predict_ground_truth, metrics="psnr", out=results_directory
    )
    assert "this run is saved as model-2" in caplog.text
    assert (
        second_result.means()
        == second_result.means("model")
        == {"psnr": 100}
        != first_result.means()
    )
    bo.evaluate(
        view_only_cases, predict_source, metrics="psnr", name="other", out=results_directory
    )
    # An unnamed call always creates a new run.
    bo.evaluate(view_only_cases, predict_ground_truth, metrics="psnr", out=results_directory)
    rows = read_csv(results_directory / "summary.csv")
    mean_psnr_by_run = {row["run"]: float(row["psnr"]) for row in rows if row["subset"] == "all"}
    source_psnr = first_result.means()["psnr"]
    assert mean_psnr_by_run == {
        "model": source_psnr,
        "model-2": 100,
        "other": source_psnr,
        "model-3": 100,
    }


@pytest.mark.slow
def test_evaluations_of_different_subsets_merge_into_one_run_and_clear_subset(
    dataset_root, view_only_cases, results_directory
):
    bo.evaluate(
        dataset_root,
        predict_source,
        name="model",
        metrics="psnr",
        subset="mini",
        out=results_directory,
    )
    assert read_results(results_directory).dataset.subset == "mini"
    result = bo.evaluate(
        view_only_cases, predict_source, name="model", metrics="psnr", out=results_directory
    )
    assert len(result.by_case["model"]) == 6
    assert (
        count_scores_by_run(results_directory) == {"model": 21 + 3}
        and read_results(results_directory).dataset.subset is None
    )


def test_named_run_accepts_more_cases_and_new_predictions(
    view_only_cases, results_directory, caplog
):
    bo.evaluate(
        view_only_cases[:3], predict_source, metrics="psnr", name="step-7", out=results_directory
    )
    for cases, predict in (
        (view_only_cases[:3], predict_source),
        (view_only_cases[:3], predict_ground_truth),
        (view_only_cases[3:], predict_ground_truth),
    ):
        result = bo.evaluate(cases, predict, metrics="psnr", name="step", out=results_directory)
    assert count_scores_by_run(results_directory) == {"step-7": 3, "step": 6}
    assert {
        row["psnr"] for row in read_csv(results_directory / "cases.csv") if row["run"] == "step"
    } == {"100.0"}
    assert result.saved_as == {"step": "step"} and "replace 3 scores" in caplog.text


@pytest.mark.slow
def test_moved_run_directory_updates_stored_run_and_name_collision_requires_name_flag(
    score_command, view_only_cases, run_directory, results_directory
):
    score_command(run_directory, *PSNR_ARGUMENTS)
    score_command(
        moved_directory := shutil.move(run_directory, run_directory.parent / "moved/model"),
        *PSNR_ARGUMENTS,
    )
    assert [
        (run_info.name, run_info.path) for run_info in read_results(results_directory).runs
    ] == [("model", str(moved_directory))]
    write_run(run_directory, view_only_cases, predict_ground_truth)
    score_command(run_directory, *PSNR_ARGUMENTS, "--name", "other")
    assert count_scores_by_run(results_directory) == {"model": 6, "other": 6}
    assert "--name model to replace" in score_command(run_directory, *PSNR_ARGUMENTS, status=1).err
    assert (
        "replace 6 scores" in score_command(run_directory, *PSNR_ARGUMENTS, "--name", "model").err
    )
    assert [row["psnr"] for row in read_csv(results_directory / "cases.csv")] == ["100.0"] * 12


def test_default_run_name_is_independent_of_other_runs_in_command(
    score_command, view_only_cases, tmp_path, results_directory
):
    first_run_directory, second_run_directory = (
        write_run(tmp_path / parent / "outputs", view_only_cases) for parent in "ab"
    )
    score_command(first_run_directory, *PSNR_ARGUMENTS)
    score_command(first_run_directory, second_run_directory, *PSNR_ARGUMENTS)
    score_command(second_run_directory, *PSNR_ARGUMENTS)
    assert count_scores_by_run(results_directory) == {"outputs": 6, "b/outputs": 6}


@pytest.mark.parametrize("invalid_case_index", [0, 5])
def test_invalid_prediction_from_function_is_reported_and_other_cases_are_scored(
    view_only_cases, results_directory, invalid_case_index
):
    def predict_case(case):
        return predict_source(case)[
            : -1 if case.id == view_only_cases[invalid_case_index].id else None
        ]

    with pytest.raises(
        bo.BlenderObjError, match=f"{view_only_cases[invalid_case_index].id}: has 8 frames"
    ) as error_info:
        bo.evaluate(view_only_cases, predict_case, metrics="psnr", out=results_directory)
    assert (
        count_scores_by_run(results_directory) == {"model": 5}
        and len(error_info.value.scored.by_case["model"]) == 5
    )
    assert read_results(results_directory).runs[0].missing == [
        view_only_cases[invalid_case_index].id
    ]


def test_scores_computed_before_model_exception_are_saved(view_only_cases, results_directory):
    def predict_case(case):
        return 1 / 0 if case.id == view_only_cases[4].id else predict_source(case)

    with pytest.raises(ZeroDivisionError):
        bo.evaluate(view_only_cases, predict_case, metrics="psnr", out=results_directory)
    assert count_scores_by_run(results_directory) == {"model": 4}


def test_evaluation_stops_after_three_initial_failures(dataset_root):
    predicted_cases = []
    with pytest.raises(bo.BlenderObjError, match="value_range"):
        bo.evaluate(
            dataset_root,
            lambda case: predicted_cases.append(case) or predict_source(case) / 255,
            metrics="psnr",
        )
    assert len(predicted_cases) == 3


@pytest.mark.slow
def test_shard_deletes_stale_scores_and_retains_current_scores(
    score_command, view_only_cases, run_directory, results_directory
):
    for scene_start in (0, 1):
        score_command(run_directory, *PSNR_ARGUMENTS, *make_shard_arguments(scene_start))
    write_run(run_directory, view_only_cases, predict_ground_truth)
    assert (
        "model has new predictions, which replace 6 scores"
        in score_command(run_directory, *PSNR_ARGUMENTS, *make_shard_arguments(0)).err
    )
    assert [row["psnr"] for row in read_csv(results_directory / "cases.csv")] == ["100.0"] * 3
    score_command(run_directory, *PSNR_ARGUMENTS)
    unsharded_hashes = hash_directory_files(results_directory)
    score_command(run_directory, *PSNR_ARGUMENTS, *make_shard_arguments(1))
    assert hash_directory_files(results_directory) == unsharded_hashes
    assert count_scores_by_run(results_directory) == {"model": 6}


@pytest.mark.slow
@settings(max_examples=12)
@given(st.lists(st.sampled_from([0, 1, "unsharded", "predict", "delete"]), max_size=6))
def test_any_command_sequence_leaves_only_scores_of_current_predictions(
    score_command, view_only_cases, run_directory, results_directory, actions
):
    shutil.rmtree(results_directory, ignore_errors=True)
    write_run(run_directory, view_only_cases)
    for index, action in enumerate([*actions, 0]):
        case = view_only_cases[index % len(view_only_cases)]
        if action == "predict":
            np.save(run_directory / f"{case.id}.npy", predict_source(case) // (index + 2))
        elif action == "delete" and case.id != CASE_ID:
            (run_directory / f"{case.id}.npy").unlink()
        elif action != "delete":
            score_command(
                run_directory,
                *PSNR_ARGUMENTS,
                "--allow-missing",
                *(() if action == "unsharded" else make_shard_arguments(action)),
            )
    result = bo.evaluate(
        view_only_cases, run_directory, metrics="psnr", allow_missing=True, workers=1
    )
    current_values_by_case = result.by_case["model"]
    stored_values_by_case = {
        stored_score.case_id: stored_score.values
        for stored_score in read_results(results_directory).scores
    }
    assert all(
        current_values_by_case[case_id] == stored_values_by_case[case_id]
        for case_id in stored_values_by_case.keys() & current_values_by_case.keys()
    )
    assert stored_values_by_case.keys() >= {
        case_id for case_id in current_values_by_case if case_id.startswith("scene_000")
    }


@pytest.mark.slow
def test_added_metric_is_merged_and_has_no_mean_while_incomplete(
    score_command, view_only_cases, run_directory, results_directory
):
    score_command(run_directory, *PSNR_ARGUMENTS)
    score_command(run_directory, "--metrics", "ssim", *make_shard_arguments(0))
    assert [len(stored_score.frames) for stored_score in read_scores(results_directory)] == [
        2,
        2,
        2,
        1,
        1,
        1,
    ]
    assert read_csv(results_directory / "summary.csv")[0]["ssim"] == ""
    report = bo.write_report([results_directory], results_directory.with_name("site"), previews=0)
    assert report.notices[0] == "Skipping ssim: it was not scored for every case of model."


@pytest.mark.parametrize(
    ("other_arguments", "expected_message"),
    [
        (("--ssim", "gaussian"), "ssim window=box"),
        (("--protocol", "camxtime"), "--protocol default"),
        (("--crop", 0, 0, 32, 32), "--crop 0 0 64 48"),
    ],
)
def test_incompatible_scores_are_rejected_without_overwrite(
    score_command, run_directory, results_directory, other_arguments, expected_message
):
    score_command(run_directory, *PIXEL_METRIC_ARGUMENTS)
    hashes_before = hash_directory_files(results_directory)
    other_run_directory = shutil.copytree(run_directory, run_directory.with_name("rival"))
    assert (
        expected_message
        in score_command(
            other_run_directory, *PIXEL_METRIC_ARGUMENTS, *other_arguments, status=1
        ).err
    )
    assert hash_directory_files(results_directory) == hashes_before
    score_command(other_run_directory, *PIXEL_METRIC_ARGUMENTS, *other_arguments, "--overwrite")
    rows = read_csv(results_directory / "cases.csv")
    assert [row["run"] for row in rows if row["ssim"]] == ["rival"] * 6
    assert count_scores_by_run(results_directory) == (
        {"model": 6, "rival": 6} if "--ssim" in other_arguments else {"rival": 6}
    )


@pytest.mark.slow
def test_changed_dataset_deletes_other_runs_scores_only_with_overwrite(
    score_command, run_directory, dataset_copy, results_directory
):
    view_only_cases = bo.open_dataset(dataset_copy).filter("view_only")
    bo.evaluate(
        view_only_cases, predict_ground_truth, name="memory", metrics="psnr", out=results_directory
    )
    replace_video(
        view_only_cases[CASE_ID].target,
        "rgb_lossless.mkv",
        predict_source(view_only_cases[CASE_ID]),
    )
    assert (
        "1 score of memory"
        in score_command(run_directory, *PSNR_ARGUMENTS, dataset=dataset_copy, status=1).err
    )
    score_command(run_directory, *PSNR_ARGUMENTS, "--overwrite", dataset=dataset_copy)
    assert count_scores_by_run(results_directory) == {"memory": 5, "model": 6}


def test_concurrent_evaluations_are_both_stored(view_only_cases, results_directory):
    barrier = Barrier(2, timeout=60)

    def evaluate_run(predict):
        def predict_case(case):
            if case.id == CASE_ID:
                barrier.wait()
            return predict(case)

        bo.evaluate(view_only_cases, predict_case, metrics="psnr", out=results_directory)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(evaluate_run, (predict_source, predict_ground_truth)))
    assert count_scores_by_run(results_directory) == {"model": 6, "model-2": 6}


@pytest.mark.slow
@pytest.mark.parametrize(
    "other_arguments", [("--metrics", "psnr"), (*PIXEL_METRIC_ARGUMENTS, "--ssim", "gaussian")]
)
def test_concurrent_commands_are_both_stored_unless_incompatible(
    dataset_root, run_directory, results_directory, other_arguments
):
    other_run_directory = shutil.copytree(run_directory, run_directory.with_name("rival"))
    common_arguments = "--out", results_directory, "--subset", "view_only", "--workers", 1
    processes_by_run = {
        run_directory.name: killing.start_cli(
            "score", dataset_root, run_directory, *PIXEL_METRIC_ARGUMENTS, *common_arguments
        ),
        other_run_directory.name: killing.start_cli(
            "score", dataset_root, other_run_directory, *other_arguments, *common_arguments
        ),
    }
    stderr_by_run = {
        name: process.communicate()[1].decode() for name, process in processes_by_run.items()
    }
    expected_score_count_by_run = {
        name: 6 for name, process in processes_by_run.items() if process.returncode == 0
    }
    assert count_scores_by_run(results_directory) == expected_score_count_by_run
    assert len(expected_score_count_by_run) == (1 if "gaussian" in other_arguments else 2)
    assert all(
        "incompatible scores" in stderr_by_run[name]
        for name in processes_by_run.keys() - expected_score_count_by_run
    )


@pytest.mark.slow
def test_one_of_two_concurrent_baselines_with_same_output_directory_is_rejected(
    dataset_root, results_directory
):
    arguments = "--out", results_directory, "--subset", "view_only"
    processes = [
        killing.start_cli("baseline", dataset_root, name, *arguments) for name in ("copy", "retime")
    ]
    stderr = "".join(process.communicate()[1].decode() for process in processes)
    assert (
        sorted(process.returncode for process in processes) == [0, 1]
        and "will not be overwritten" in stderr
    )


@pytest.mark.parametrize("swapped_item", ["file", "directory", "images"])
def test_prediction_replaced_during_scoring_is_detected(
    score_command, view_only_cases, run_directory, results_directory, monkeypatch, swapped_item
):
    other_run_directory = write_run(
        run_directory.with_name("other"), view_only_cases, predict_ground_truth
    )
    prediction_name = f"{CASE_ID}.npy"
    if swapped_item == "images":
        prediction_name = CASE_ID
        for directory in (run_directory, other_run_directory):
            save_images(
                directory / prediction_name, np.load(directory / f"{CASE_ID}.npy"), "{}.png".format
            )
            (directory / f"{CASE_ID}.npy").unlink()
    first_path, second_path = (
        (run_directory, other_run_directory)
        if swapped_item == "directory"
        else (run_directory / prediction_name, other_run_directory / prediction_name)
    )
    temporary_path = results_directory.with_name("temporary")
    score_target = pipeline.score_target

    def swap_paths():
        for source_path, destination_path in (
            (first_path, temporary_path),
            (second_path, first_path),
            (temporary_path, second_path),
        ):
            os.rename(source_path, destination_path)

    def score_swapped_files(*arguments):
        swap_paths()
        result = score_target(*arguments)
        swap_paths()
        return result

    with monkeypatch.context() as patch:
        patch.setattr(pipeline, "score_target", score_swapped_files)
        assert (
            "changed while it was being read"
            in score_command(run_directory, *PSNR_ARGUMENTS, status=1).err
        )
    score_command(run_directory, *PSNR_ARGUMENTS)
    assert all(float(row["psnr"]) < 30 for row in read_csv(results_directory / "cases.csv"))
    assert count_scores_by_run(results_directory)["model"] == 6


def test_baseline_directory_is_rejected_as_results_directory(
    cli, score_command, dataset_root, run_directory, results_directory
):
    cli("baseline", dataset_root, "copy", "--out", results_directory, "--subset", "view_only")
    atomic_io.write_bytes(results_directory / "summary.csv", b"user data")
    assert "contains the copy baseline, not results" in score_command(run_directory, status=1).err
    shutil.rmtree(results_directory / ".blenderobj")
    assert "will not be overwritten" in score_command(run_directory, status=1).err
    assert (results_directory / "summary.csv").read_bytes() == b"user data"


def test_corrupt_results_are_not_overwritten(score_command, run_directory, results_directory):
    score_command(run_directory, *PSNR_ARGUMENTS)
    truncated_json = (results_directory / "results.json").read_bytes()[:900]
    atomic_io.write_bytes(results_directory / "results.json", truncated_json)
    assert "is truncated" in score_command(run_directory, *PSNR_ARGUMENTS, status=1).err
    assert (results_directory / "results.json").read_bytes() == truncated_json


def test_interruption_before_first_score_does_not_modify_results(
    score_command, run_directory, results_directory, monkeypatch
):
    def raise_interrupt(*arguments):
        raise KeyboardInterrupt

    score_command(run_directory, *PSNR_ARGUMENTS)
    hashes_before = hash_directory_files(results_directory)
    other_run_directory = shutil.copytree(run_directory, run_directory.with_name("rival"))
    monkeypatch.setattr(pipeline, "score_target", raise_interrupt)
    score_command(
        other_run_directory, *PSNR_ARGUMENTS, "--protocol", "camxtime", "--overwrite", status=130
    )
    assert hash_directory_files(results_directory) == hashes_before


@pytest.mark.slow
def test_absolute_paths_are_redacted_in_results_and_restored_on_read(
    cli, dataset_copy, tmp_path, tmp_path_factory, monkeypatch
):
    external_run_directory = tmp_path_factory.mktemp("alice") / "a/b/c/copy"
    cli("baseline", dataset_copy, "copy", "--out", external_run_directory)
    results_directory = tmp_path / "paper/results"
    cli(
        "score",
        dataset_copy,
        external_run_directory,
        "--metrics",
        "psnr",
        "--out",
        results_directory,
    )
    edit_json(
        results_directory / "results.json",
        lambda document: document.update(skipped={"lpips": "no /home/alice/w.pth"}),
    )
    cli(
        "score",
        dataset_copy,
        external_run_directory,
        "--metrics",
        "psnr",
        "--out",
        results_directory,
    )
    results_document = json_io.read_json(results_directory / "results.json")
    assert (results_document["dataset"]["root"], results_document["runs"][0]["path"]) == (
        "../../dataset",
        "copy",
    )
    assert results_document["skipped"] == {"lpips": "no …/w.pth"}

    def read_input_paths(directory):
        results = read_results(directory)
        return results.dataset.root, results.runs[0].path

    assert read_input_paths(results_directory) == (str(dataset_copy), str(external_run_directory))
    other_project_directory = tmp_path_factory.mktemp("copy")
    copied_directory = shutil.copytree(results_directory, other_project_directory / "paper/results")
    assert read_input_paths(copied_directory) == (
        str(other_project_directory / "dataset"),
        str(copied_directory / "copy"),
    )
    monkeypatch.setenv("BLENDEROBJ_CACHE", str(tmp_path / "other_cache"))
    assert read_input_paths(results_directory)[0] == str(dataset_copy)


@pytest.mark.slow
@given(st.text('",:{}[]\\framesthin\n') | st.sampled_from([',"frames":{},"hints":[', "\n],"]))
def test_strings_with_json_syntax_round_trip_through_results_file(tmp_path, text):
    document = synthetic_results.create_document([text], 1, {"psnr": {}})
    document["scores"] = [
        score | {"hints": [text], "prediction": text} for score in document["scores"][:2]
    ]
    score_summaries = read_results(synthetic_results.write_document(document, tmp_path)).scores
    expected_summaries = [
        (score["run"], score["hints"], score["values"]) for score in document["scores"]
    ]
    assert [
        (score.run, score.hints, score.values) for score in score_summaries
    ] == expected_summaries
    assert [score.load_series().model_dump() for score in score_summaries] == document["scores"]


def test_drop_with_another_cache_directory_preserves_the_external_dataset_path(
    view_only_cases, tmp_path_factory, monkeypatch, cli
):
    results_directory = tmp_path_factory.mktemp("external") / "a/b/c/results"
    for name in ("kept", "dropped"):
        bo.evaluate(
            view_only_cases, predict_source, metrics="psnr", name=name, out=results_directory
        )
    with monkeypatch.context() as patch:
        patch.setenv("BLENDEROBJ_CACHE", str(tmp_path_factory.mktemp("cache")))
        cli("drop", results_directory, "dropped")
    assert read_results(results_directory).dataset.root == str(view_only_cases.root)


def test_case_with_a_duplicate_subset_counts_once(dataset_copy):
    def duplicate_subsets(manifest):
        for case in manifest["cases"]:
            case["metadata"]["subsets"] += ["low", "low", "all"]

    edit_json(dataset_copy / "manifest.json", duplicate_subsets)
    result = bo.evaluate(bo.open_dataset(dataset_copy)[:2], predict_source, metrics="psnr")
    assert [row.case_count for row in result.rows if row.subset in ("all", "low")] == [2, 2]


@pytest.mark.slow
def test_unknown_stored_metric_is_preserved_and_reported(
    view_only_cases, results_directory, cli, tmp_path
):
    bo.evaluate(
        view_only_cases, predict_source, metrics="psnr", name="theirs", out=results_directory
    )

    def add_unknown_metric(document):
        document["protocol"]["settings"]["sharpness"] = {"version": 1}
        for score in document["scores"]:
            score["values"]["edge_width"] = 2.5

    edit_json(results_directory / "results.json", add_unknown_metric)
    bo.evaluate(
        view_only_cases, predict_ground_truth, metrics="psnr", name="ours", out=results_directory
    )
    cli("drop", results_directory, "ours")
    stored_results = read_results(results_directory)
    assert stored_results.protocol.settings["sharpness"] == {"version": 1}
    assert {score.values["edge_width"] for score in stored_results.scores} == {2.5}
    stderr = cli("report", results_directory, "--out", tmp_path / "site", "--previews", 0).err
    assert "Skipping sharpness: this installation has no such metric" in stderr
