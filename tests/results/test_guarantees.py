"""Test that no valid command sequence loses a score or ranks a run incorrectly."""

import errno
import hashlib
import json
import os
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest

import blenderobj_eval as bo
from blenderobj_eval import demo
from blenderobj_eval.results.store import read_results
from blenderobj_eval.results.writer import ResultsWriter
from blenderobj_eval.storage import atomic_io, json_io
from tests.editing import edit_json
from tests.killing import wait_until
from tests.results.clips import (
    CASE_IDS,
    compute_expected_psnr,
    evaluate_gray_clips,
    list_score_keys,
    make_gray_clip,
    make_gray_levels_by_case,
    read_csv,
    read_summary,
    write_gray_clips,
)
from tests.score.runs import read_scores

EASY_CASE_ID, MEDIUM_CASE_ID, HARD_CASE_ID = CASE_IDS


def write_report_and_read_leaderboard(results_directory):
    """Write a report of `results_directory`, and return its leaderboard rows keyed by run name."""
    bo.write_report(results_directory, results_directory.with_name("site"), previews=0)
    return {
        row["run"]: row
        for row in read_csv(results_directory.with_name("site") / "tables/leaderboard.csv")
    }


@pytest.mark.slow
def test_truncated_prediction_of_hardest_case_does_not_improve_rank(
    score_command, results_directory, tmp_path
):
    worse_run_directory = write_gray_clips(tmp_path / "worse", make_gray_levels_by_case(3, 5, 120))
    better_run_directory = write_gray_clips(
        tmp_path / "better", make_gray_levels_by_case(2, 4, 100)
    )
    (worse_run_directory / f"{HARD_CASE_ID}.npy").write_bytes(
        (worse_run_directory / f"{HARD_CASE_ID}.npy").read_bytes()[:-9]
    )
    stdout = score_command(worse_run_directory, better_run_directory, status=1).out
    summary = read_summary(results_directory)
    leaderboard = write_report_and_read_leaderboard(results_directory)
    assert stdout.index("better") < stdout.index("worse")
    assert list(summary) == list(leaderboard) == ["better", "worse"]
    assert [(row["run_rank"], row["cases"], row["missing"]) for row in summary.values()] == [
        ("1", "2", "0"),
        ("2", "2", "1"),
    ]
    for mean in (summary["better"]["psnr"], leaderboard["better"]["mean"]):
        assert float(mean) == pytest.approx(compute_expected_psnr(2, 4))
    assert f"{compute_expected_psnr(2, 4):.2f}" in stdout


def test_none_metric_values_count_as_missing_and_do_not_improve_rank(
    ground_truth_directory, results_directory
):
    def compute_mean_absolute_error(prediction, ground_truth):
        error = np.abs(prediction.astype(int) - ground_truth).mean()
        return None if error > 50 else error

    metric = bo.Metric("error", compute_mean_absolute_error, higher_is_better=False)
    for name, offsets in {"bad": (5, 90, 90), "good": (2, 20, 20)}.items():
        evaluate_gray_clips(
            ground_truth_directory,
            make_gray_levels_by_case(*offsets),
            name=name,
            metrics=metric,
            out=results_directory,
        )
    summary = read_summary(results_directory)
    leaderboard = write_report_and_read_leaderboard(results_directory)
    assert [(name, row["error"], row["missing"]) for name, row in summary.items()] == [
        ("good", "2.0", "0"),
        ("bad", "5.0", "2"),
    ]
    assert [(name, row["mean"], row["missing"]) for name, row in leaderboard.items()] == [
        ("good", "2.0", "0"),
        ("bad", "5.0", "2"),
    ]
    markdown = (results_directory.with_name("site") / "tables/leaderboard.md").read_text()
    assert "**2.0000**" in markdown and "**5.0000**" not in markdown


@pytest.mark.parametrize("delete_ground_truth", [False, True])
def test_scores_are_retained_after_clip_files_are_deleted(
    score_command, ground_truth_directory, results_directory, tmp_path, delete_ground_truth
):
    run_directory = write_gray_clips(tmp_path / "ours", make_gray_levels_by_case(1, None, None))
    score_command(run_directory, "--allow-missing")
    for directory in (
        (run_directory, ground_truth_directory) if delete_ground_truth else (run_directory,)
    ):
        (directory / f"{EASY_CASE_ID}.npy").unlink()
    score_command(
        write_gray_clips(run_directory, make_gray_levels_by_case(None, 2, 3)), "--allow-missing"
    )
    assert float(read_summary(results_directory)["ours"]["psnr"]) == pytest.approx(
        compute_expected_psnr(1, 2, 3)
    )


def test_unreadable_ground_truth_does_not_delete_stored_scores(
    score_command, ground_truth_directory, results_directory, tmp_path
):
    run_directory = write_gray_clips(tmp_path / "ours", make_gray_levels_by_case(1, 2, 3))
    score_command(run_directory)
    (ground_truth_directory / f"{EASY_CASE_ID}.npy").write_bytes(b"")
    assert EASY_CASE_ID in score_command(run_directory, status=1).err
    assert list_score_keys(results_directory) == {("ours", case_id) for case_id in CASE_IDS}


def test_unnamed_evaluations_on_disjoint_cases_create_separate_runs(
    ground_truth_directory, results_directory
):
    evaluate_gray_clips(
        ground_truth_directory, make_gray_levels_by_case(1, None, None), out=results_directory
    )
    evaluate_gray_clips(
        ground_truth_directory, make_gray_levels_by_case(None, 50, 60), out=results_directory
    )
    summary = read_summary(results_directory)
    assert {name: float(row["psnr"]) for name, row in summary.items()} == pytest.approx(
        {"model": compute_expected_psnr(1), "model-2": compute_expected_psnr(50, 60)}
    )
    assert [row["run_rank"] for row in summary.values()] == ["", ""]


def test_named_run_does_not_replace_unnamed_run_with_same_default_name(
    ground_truth_directory, results_directory
):
    evaluate_gray_clips(
        ground_truth_directory, make_gray_levels_by_case(1, 1, 1), out=results_directory
    )
    for _ in range(2):
        result = evaluate_gray_clips(
            ground_truth_directory,
            make_gray_levels_by_case(9, 9, 9),
            name="model",
            out=results_directory,
        )
    assert result.saved_as == {"model": "model-2"}
    assert float(read_summary(results_directory)["model"]["psnr"]) == pytest.approx(
        compute_expected_psnr(1)
    )


def test_directory_scored_under_new_name_creates_second_run(
    ground_truth_directory, results_directory, tmp_path
):
    for name, offset in {"epoch1": 9, "epoch2": 3}.items():
        run_directory = write_gray_clips(
            tmp_path / "pred", make_gray_levels_by_case(offset, offset, offset)
        )
        bo.evaluate(
            ground_truth_directory,
            run_directory,
            name=name,
            metrics="psnr",
            out=results_directory,
            workers=1,
        )
    mean_psnr_by_run = {
        name: float(row["psnr"]) for name, row in read_summary(results_directory).items()
    }
    assert mean_psnr_by_run == pytest.approx(
        {"epoch1": compute_expected_psnr(9), "epoch2": compute_expected_psnr(3)}
    )


def test_evaluations_of_same_checkpoint_on_overlapping_cases_merge_into_one_run(
    ground_truth_directory, results_directory
):
    for offsets in ((1, 2, None), (7, None, 3)):
        evaluate_gray_clips(
            ground_truth_directory,
            make_gray_levels_by_case(*offsets),
            model="ours",
            step=5,
            out=results_directory,
        )
    (row,) = write_report_and_read_leaderboard(results_directory).values()
    assert float(row["mean"]) == pytest.approx(compute_expected_psnr(7, 2, 3))


def test_evaluate_rejects_metric_whose_lambda_differs_from_stored_definition(
    ground_truth_directory, results_directory
):
    def evaluate_metric_function(name, function):
        metric = bo.Metric("level", function, higher_is_better=True)
        evaluate_gray_clips(
            ground_truth_directory,
            make_gray_levels_by_case(1, 2, 3),
            name=name,
            metrics=metric,
            out=results_directory,
        )

    evaluate_metric_function("first", lambda prediction, ground_truth: prediction.mean())
    evaluate_metric_function("same definition", lambda prediction, ground_truth: prediction.mean())
    with pytest.raises(bo.BlenderObjError, match="a different definition of the metric level"):
        evaluate_metric_function("edited", lambda prediction, ground_truth: prediction.mean() / 2)
    assert list(read_summary(results_directory)) == ["first", "same definition"]


@pytest.mark.slow
def test_changed_caption_invalidates_only_metrics_that_receive_the_case(
    dataset_copy, results_directory, tmp_path
):
    def evaluate_run(name, metrics):
        dataset = bo.open_dataset(dataset_copy)[:1]
        return bo.evaluate(
            dataset,
            lambda case: case.source.frames(),
            name=name,
            metrics=metrics,
            out=results_directory,
        )

    length_metric = bo.Metric(
        "length",
        lambda prediction, ground_truth, case: len(case.caption),
        higher_is_better=True,
        per="case",
        version=1,
    )
    evaluate_run("first", [length_metric, "psnr"])
    shutil.copytree(results_directory, tmp_path / "earlier")
    atomic_io.write_bytes(
        dataset_copy / bo.open_dataset(dataset_copy)[0].record.target / "caption.txt", b"New."
    )
    with pytest.raises(
        bo.BlenderObjError, match=r"different captions or groups .* inputs of the metric length"
    ):
        evaluate_run("second", [length_metric, "psnr"])
    evaluate_run("without the metric", "psnr")
    assert evaluate_run("first", [length_metric, "psnr"]).means()["length"] == 4
    evaluate_run("without the metric", length_metric)
    assert [row["length"] for row in read_csv(results_directory / "cases.csv")] == ["4.0", "4.0"]
    report = bo.write_report(
        [results_directory, tmp_path / "earlier"], tmp_path / "site", previews=0
    )
    assert "Skipping length: results and earlier had different captions" in " ".join(report.notices)


def test_changed_ground_truth_requires_rescoring_all_stored_metrics(
    ground_truth_directory, results_directory
):
    gray_levels = make_gray_levels_by_case(1, 2, 3)
    evaluate_gray_clips(
        ground_truth_directory,
        gray_levels,
        name="ours",
        metrics=["psnr", "ssim"],
        out=results_directory,
    )
    write_gray_clips(ground_truth_directory, make_gray_levels_by_case(2, None, None))
    with pytest.raises(
        bo.BlenderObjError, match=f"videos, poses or times for {EASY_CASE_ID}.* that differ from"
    ):
        evaluate_gray_clips(ground_truth_directory, gray_levels, name="ours", out=results_directory)
    evaluate_gray_clips(
        ground_truth_directory,
        gray_levels,
        name="ours",
        metrics=["psnr", "ssim"],
        out=results_directory,
    )
    assert float(read_summary(results_directory)["ours"]["psnr"]) == pytest.approx(
        compute_expected_psnr(-1, 2, 3)
    )


def test_scoring_in_copied_project_does_not_modify_original_results(
    cli, score_command, results_directory, tmp_path
):
    score_command(write_gray_clips(tmp_path / "project/ours", make_gray_levels_by_case(9, 9, 9)))
    project_copy_directory = shutil.copytree(tmp_path / "project", tmp_path / "copy")
    assert read_results(project_copy_directory / "results").runs[0].path == str(
        project_copy_directory / "ours"
    )
    write_gray_clips(project_copy_directory / "ours", make_gray_levels_by_case(1, 1, 1))
    arguments = "--out", project_copy_directory / "results", "--metrics", "psnr", "--workers", 1
    cli(
        "score",
        project_copy_directory / "ground_truth",
        project_copy_directory / "ours",
        *arguments,
    )
    for directory, offset in ((project_copy_directory / "results", 1), (results_directory, 9)):
        mean_psnr_by_run = {
            name: float(row["psnr"]) for name, row in read_summary(directory).items()
        }
        assert mean_psnr_by_run == pytest.approx({"ours": compute_expected_psnr(offset)})


BLOCKING_EVALUATION_SCRIPT = """
import sys, time
import blenderobj_eval as bo

def predict_case(case):
    if case.id == sys.argv[3]:
        time.sleep(600)
    return case.target.frames()

bo.evaluate(sys.argv[1], predict_case, name="ours", metrics="psnr", out=sys.argv[2], workers=2)
"""


@pytest.mark.slow
@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGKILL])
def test_saved_scores_persist_after_sigterm_or_sigkill(
    ground_truth_directory, results_directory, signal_number
):
    def count_scores():
        try:
            return len(read_results(results_directory).scores)
        except bo.BlenderObjError:
            return 0

    with subprocess.Popen(
        [
            sys.executable,
            "-c",
            BLOCKING_EVALUATION_SCRIPT,
            ground_truth_directory,
            results_directory,
            HARD_CASE_ID,
        ]
    ) as process:
        try:
            wait_until(lambda: count_scores() == 2, "two scores are saved")
        finally:
            process.send_signal(signal_number)
    assert process.returncode == -signal_number
    assert float(write_report_and_read_leaderboard(results_directory)["ours"]["mean"]) == 100
    if signal_number == signal.SIGKILL:  # the next command exports the files
        evaluate_gray_clips(
            ground_truth_directory,
            make_gray_levels_by_case(0, None, None),
            name="ours",
            out=results_directory,
        )
    assert list_score_keys(results_directory) == {("ours", EASY_CASE_ID), ("ours", MEDIUM_CASE_ID)}


def test_scores_are_saved_when_cache_disk_is_full(
    ground_truth_directory, results_directory, tmp_path, monkeypatch
):
    cache_directory = tmp_path / "cache"
    original_write_bytes = atomic_io.write_bytes

    def write_bytes_or_raise(path, data):
        if path.is_relative_to(cache_directory):
            raise OSError(errno.ENOSPC, "No space left on device")
        original_write_bytes(path, data)

    monkeypatch.setenv("BLENDEROBJ_CACHE", str(cache_directory))
    monkeypatch.setattr(atomic_io, "write_bytes", write_bytes_or_raise)
    evaluate_gray_clips(
        ground_truth_directory,
        make_gray_levels_by_case(1, 2, 3),
        name="ours",
        out=results_directory,
    )
    assert list_score_keys(results_directory) == {("ours", case_id) for case_id in CASE_IDS}
    assert read_results(results_directory).dataset.root == str(ground_truth_directory)


@pytest.mark.slow
def test_stored_size_of_a_single_case_run_is_independent_of_the_case_count(
    results_directory, tmp_path
):
    gray_levels = {f"case {index}": 100 for index in range(200)}
    ground_truth_directory = write_gray_clips(tmp_path / "many", gray_levels)
    evaluate_gray_clips(ground_truth_directory, gray_levels, name="complete", out=results_directory)
    size_before_bytes = (results_directory / "results.json").stat().st_size
    dataset = bo.open_dataset(ground_truth_directory)[:1]
    for step in range(20):
        bo.evaluate(
            dataset,
            lambda case: make_gray_clip(9),
            model="m",
            step=step,
            metrics="psnr",
            out=results_directory,
        )
    assert (results_directory / "results.json").stat().st_size - size_before_bytes < 20 * 1000
    assert (
        len(
            read_results(
                shutil.copy(results_directory / "results.json", tmp_path / "alone.json")
            ).runs
        )
        == 21
    )


@pytest.mark.slow
def test_read_results_accepts_header_larger_than_max_json_bytes(
    ground_truth_directory, results_directory, tmp_path, monkeypatch
):
    for index in range(8):
        evaluate_gray_clips(
            ground_truth_directory,
            make_gray_levels_by_case(1, 2, 3),
            name=f"run {index}",
            out=results_directory,
        )
    monkeypatch.setattr(json_io, "MAX_JSON_BYTES", 1000)
    assert (
        len(
            read_results(
                shutil.copy(results_directory / "results.json", tmp_path / "alone.json")
            ).scores
        )
        == 24
    )


def test_demo_does_not_delete_scores_of_another_dataset(cli, raw_root, tmp_path, monkeypatch):
    demo_directory = tmp_path / "demo"
    other_dataset_directory = write_gray_clips(
        tmp_path / "other", make_gray_levels_by_case(0, 0, 0)
    )
    evaluate_gray_clips(
        other_dataset_directory,
        make_gray_levels_by_case(1, 2, 3),
        name="ours",
        out=demo_directory / "results",
    )
    shutil.copytree(raw_root / "scene_000", demo_directory / "raw/scene_000")
    monkeypatch.setattr(demo, "render_scenes", lambda *arguments: None)
    monkeypatch.setattr(demo, "BASELINES", {"copy": demo.BASELINES["copy"]})
    assert (
        "incompatible scores" in cli("demo", "--out", demo_directory, "--workers", 1, status=1).err
    )
    assert list_score_keys(demo_directory / "results") == {
        ("ours", case_id) for case_id in CASE_IDS
    }


def test_api_accepts_string_path_and_rejects_invalid_argument_types(
    ground_truth_directory, results_directory, tmp_path
):
    evaluate_gray_clips(
        ground_truth_directory,
        make_gray_levels_by_case(1, 2, 3),
        name="ours",
        out=str(results_directory),
    )
    assert bo.write_report(str(results_directory), str(tmp_path / "site"), previews=0).runs == [
        "ours"
    ]
    with pytest.raises(bo.BlenderObjError, match="dataset must be a Dataset or a path, got list"):
        bo.evaluate(list(bo.open_dataset(ground_truth_directory)), lambda case: make_gray_clip(1))
    with pytest.raises(
        bo.BlenderObjError, match=r"predictions must be a function, .* not NoneType"
    ):
        bo.evaluate(ground_truth_directory, None)
    with pytest.raises(
        bo.BlenderObjError, match="inputs must be a path or a list of paths, not int"
    ):
        bo.write_report(5, tmp_path / "site")


ERROR_PRINTING_EVALUATION_SCRIPT = """
import sys
import blenderobj_eval as bo

try:
    bo.evaluate(sys.argv[1], lambda case: case.target.frames(), metrics="psnr", out=sys.argv[2])
except bo.BlenderObjError as error:
    print(error)
"""


@pytest.mark.slow
@pytest.mark.parametrize("read_only_scope", ["empty directory", "top directory", "all files"])
def test_read_only_results_directory_raises_blenderobj_error(
    ground_truth_directory, results_directory, read_only_scope
):
    command = [
        sys.executable,
        "-c",
        ERROR_PRINTING_EVALUATION_SCRIPT,
        ground_truth_directory,
        results_directory,
    ]
    if os.geteuid() == 0:  # root ignores file permissions, unless it drops this capability
        if not shutil.which("setpriv"):
            pytest.skip("needs setpriv, or a user other than root")
        command = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-all", *command]
    results_directory.mkdir()
    if read_only_scope != "empty directory":
        evaluate_gray_clips(
            ground_truth_directory,
            make_gray_levels_by_case(1, 2, 3),
            name="earlier",
            out=results_directory,
        )
    paths = (
        [results_directory, *results_directory.rglob("*")]
        if read_only_scope == "all files"
        else [results_directory]
    )
    for path in paths:
        path.chmod(path.stat().st_mode & ~0o222)
    try:
        error_message = subprocess.check_output(command, text=True)
    finally:
        for path in paths:
            path.chmod(path.stat().st_mode | 0o200)
    assert (
        error_message.startswith(f"{results_directory}: cannot write results")
        and "writable" in error_message
    )


def test_largest_metric_values_have_finite_means_and_intervals(results_directory, tmp_path):
    gray_levels = {f"case {index}": index for index in range(9)}
    ground_truth_directory = write_gray_clips(tmp_path / "many", gray_levels)
    metric = bo.Metric(
        "large",
        lambda prediction, ground_truth: 1e30 / (1 + int(prediction[0, 0, 0])),
        higher_is_better=True,
    )
    evaluate_gray_clips(
        ground_truth_directory, gray_levels, name="ours", metrics=metric, out=results_directory
    )
    row = write_report_and_read_leaderboard(results_directory)["ours"]
    assert float(row["mean"]) == pytest.approx(1e30 * np.mean(1 / np.arange(1, 10)))
    assert float(row["low_95"]) < float(row["mean"]) < float(row["high_95"]) < np.inf


def test_results_of_a_project_contain_no_absolute_path_or_path_digest(
    score_command, results_directory, tmp_path
):
    score_command(write_gray_clips(tmp_path / "project/ours", make_gray_levels_by_case(1, 2, 3)))
    document = json_io.read_json(results_directory / "results.json")
    assert [document["dataset"]["place"], document["runs"][0]["place"]] == [None, None]
    for path in (path for path in results_directory.rglob("*") if path.is_file()):
        assert str(tmp_path).encode() not in path.read_bytes()


def test_external_paths_are_stored_only_in_user_cache(
    cli, ground_truth_directory, tmp_path, monkeypatch
):
    monkeypatch.setenv("BLENDEROBJ_CACHE", str(tmp_path / "cache"))
    run_directories = [
        write_gray_clips(tmp_path / name, make_gray_levels_by_case(1, 2, 3))
        for name in ("ours", "dropped")
    ]
    results_directory = tmp_path / "a/b/c/results"
    cli(
        "score",
        ground_truth_directory,
        *run_directories,
        "--out",
        results_directory,
        "--metrics",
        "psnr",
        "--workers",
        1,
    )
    cli("drop", results_directory, "dropped")
    restored_results = read_results(results_directory)
    assert (restored_results.dataset.root, restored_results.runs[0].path) == (
        str(ground_truth_directory),
        str(run_directories[0]),
    )
    result_file_paths = [path for path in results_directory.rglob("*") if path.is_file()]
    absolute_prefix = str(tmp_path).encode()
    assert [path for path in result_file_paths if absolute_prefix in path.read_bytes()] == []
    (external_paths_file,) = (tmp_path / "cache/external_paths").iterdir()
    assert "dropped" not in external_paths_file.read_text()
    external_paths_file.write_text("corrupt")
    assert len(read_results(results_directory).scores) == 3


def test_path_digests_of_format_1_are_discarded(cli, score_command, results_directory, tmp_path):
    run_directories = [
        write_gray_clips(tmp_path / name, make_gray_levels_by_case(1, 2, 3))
        for name in ("kept", "dropped")
    ]
    score_command(*run_directories)
    unsalted_digest = hashlib.sha256(json.dumps([str(run_directories[0])]).encode()).hexdigest()[
        :12
    ]
    edit_json(
        results_directory / "results.json",
        lambda document: document["runs"][0].update(place=unsalted_digest),
    )
    cli("drop", results_directory, "dropped")
    assert unsalted_digest not in (results_directory / "results.json").read_text()


@pytest.mark.slow
def test_overwrite_deletes_only_the_incompatible_metric(dataset_root, results_directory):
    dataset = bo.open_dataset(dataset_root)[:1]
    options = {"out": results_directory, "metrics": ["psnr", "ssim", "success"]}
    bo.evaluate(dataset, lambda case: case.source.frames(), name="earlier", **options)
    (score_before,) = read_scores(results_directory)
    edit_json(
        results_directory / "results.json",
        lambda document: document["protocol"]["settings"]["time"].update(version=0),
    )
    bo.evaluate(dataset, lambda case: case.target.frames(), name="later", overwrite=True, **options)
    score_after, _ = read_scores(results_directory)
    removed_prefixes = "time_", "success", "scene_frame"
    for field_name in ("values", "frames", "samples"):
        expected_entries = {
            key: value
            for key, value in getattr(score_before, field_name).items()
            if not key.startswith(removed_prefixes)
        }
        assert getattr(score_after, field_name) == expected_entries
    assert "success" in score_before.values and "camera_accuracy" in score_after.values


def test_concurrent_shards_with_overwrite_retain_scores_of_both_shards(
    ground_truth_directory, results_directory
):
    options = {"name": "ours", "metrics": "psnr", "out": results_directory, "overwrite": True}
    evaluate_gray_clips(ground_truth_directory, make_gray_levels_by_case(1, 1, 1), **options)
    write_gray_clips(ground_truth_directory, make_gray_levels_by_case(5, 5, 5))
    original_init = ResultsWriter.__init__

    def init_writer_and_score_other_shard(writer, directory, request):
        original_init(writer, directory, request)
        if len(request.header.cases) == 1:
            evaluate_gray_clips(
                ground_truth_directory, make_gray_levels_by_case(None, 1, 1), **options
            )

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ResultsWriter, "__init__", init_writer_and_score_other_shard)
        evaluate_gray_clips(
            ground_truth_directory, make_gray_levels_by_case(1, None, None), **options
        )
    psnr_values = [float(row["psnr"]) for row in read_csv(results_directory / "cases.csv")]
    assert psnr_values == pytest.approx([compute_expected_psnr(4)] * 3)


def test_interrupted_rescoring_deletes_all_scores_of_previous_ground_truth(
    ground_truth_directory, results_directory
):
    evaluate_gray_clips(
        ground_truth_directory,
        make_gray_levels_by_case(1, 1, 1),
        name="ours",
        out=results_directory,
    )
    write_gray_clips(ground_truth_directory, make_gray_levels_by_case(5, 5, 5))
    with pytest.raises(KeyError):
        predictions = {EASY_CASE_ID: make_gray_clip(101)}
        bo.evaluate(
            ground_truth_directory,
            lambda case: predictions[case.id],
            name="ours",
            metrics="psnr",
            out=results_directory,
        )
    row = read_summary(results_directory)["ours"]
    assert (float(row["psnr"]), row["missing"]) == (pytest.approx(compute_expected_psnr(4)), "2")


def test_invalid_new_prediction_counts_as_missing(ground_truth_directory, results_directory):
    evaluate_gray_clips(
        ground_truth_directory,
        make_gray_levels_by_case(1, 1, 1),
        name="ours",
        out=results_directory,
    )
    predictions = {
        EASY_CASE_ID: make_gray_clip(109),
        MEDIUM_CASE_ID: make_gray_clip(109),
        HARD_CASE_ID: make_gray_clip(109)[:1],
    }
    with pytest.raises(bo.BlenderObjError, match="count as missing"):
        bo.evaluate(
            ground_truth_directory, predictions, name="ours", metrics="psnr", out=results_directory
        )
    row = read_summary(results_directory)["ours"]
    assert (float(row["psnr"]), row["missing"]) == (pytest.approx(compute_expected_psnr(9)), "1")


def test_truncated_prediction_of_unselected_case_does_not_delete_stored_score(
    ground_truth_directory, results_directory, tmp_path
):
    run_directory = write_gray_clips(tmp_path / "ours", make_gray_levels_by_case(1, 2, 3))
    dataset = bo.open_dataset(ground_truth_directory)
    bo.evaluate(dataset, run_directory, metrics="psnr", out=results_directory, workers=1)
    (run_directory / f"{HARD_CASE_ID}.npy").write_bytes(b"")
    bo.evaluate(dataset[:1], run_directory, metrics="psnr", out=results_directory, workers=1)
    assert list_score_keys(results_directory) == {("ours", case_id) for case_id in CASE_IDS}


def test_unnamed_evaluations_with_seeds_are_not_grouped_in_leaderboard(
    ground_truth_directory, results_directory
):
    for seed, offset in enumerate((1, 50)):
        evaluate_gray_clips(
            ground_truth_directory,
            make_gray_levels_by_case(offset, offset, offset),
            seed=seed,
            out=results_directory,
        )
    assert list(write_report_and_read_leaderboard(results_directory)) == [
        "model/seed0",
        "model/seed1",
    ]


def test_run_named_after_directory_does_not_replace_explicitly_named_run(
    ground_truth_directory, results_directory, tmp_path
):
    for name, offset in (("epoch1/pred", 9), (None, 3)):
        run_directory = write_gray_clips(
            tmp_path / "pred", make_gray_levels_by_case(offset, offset, offset)
        )
        bo.evaluate(
            ground_truth_directory,
            run_directory,
            name=name,
            metrics="psnr",
            out=results_directory,
            workers=1,
        )
    assert list(read_summary(results_directory)) == ["pred", "epoch1/pred"]


def test_dataset_copy_with_deleted_clip_is_compatible_with_stored_scores(
    ground_truth_directory, results_directory, tmp_path
):
    evaluate_gray_clips(
        ground_truth_directory,
        make_gray_levels_by_case(1, 2, 3),
        name="ours",
        out=results_directory,
    )
    dataset_copy_directory = shutil.copytree(
        ground_truth_directory,
        tmp_path / "copy",
        ignore=shutil.ignore_patterns(f"{EASY_CASE_ID}.*"),
    )
    evaluate_gray_clips(
        dataset_copy_directory,
        make_gray_levels_by_case(None, 4, 5),
        name="rival",
        out=results_directory,
    )
    assert len(list_score_keys(results_directory)) == 5
    with pytest.raises(bo.BlenderObjError, match=r"a different dataset .* does not contain"):
        evaluate_gray_clips(
            write_gray_clips(tmp_path / "other", {"new": 1}), {"new": 2}, out=results_directory
        )


def test_metric_scored_on_all_common_cases_is_used_for_ranking(
    ground_truth_directory, results_directory
):
    evaluate_gray_clips(
        ground_truth_directory,
        make_gray_levels_by_case(1, 1, 1),
        name="a",
        metrics="ssim",
        out=results_directory,
    )
    for name, offset in (("a", 1), ("b", 9)):
        gray_levels = make_gray_levels_by_case(offset, offset, None)
        evaluate_gray_clips(
            ground_truth_directory,
            gray_levels,
            name=name,
            metrics=["psnr", "ssim"],
            out=results_directory,
        )
    report = bo.write_report(results_directory, results_directory.with_name("site"), previews=0)
    assert "PSNR" in report.protocol and report.runs == list(read_summary(results_directory)) == [
        "a",
        "b",
    ]


def test_metric_that_returns_none_for_some_frames_produces_hint(ground_truth_directory):
    frames = make_gray_clip(101)
    frames[1] = 0
    metric = bo.Metric(
        "partial",
        lambda prediction, ground_truth: 1.0 if prediction.any() else None,
        higher_is_better=False,
    )
    result = bo.evaluate(
        bo.open_dataset(ground_truth_directory)[:1], {EASY_CASE_ID: frames}, metrics=metric
    )
    assert any("partial is None for some frames" in hint for hint in result.header.runs[0].hints)


def test_renamed_clip_is_rejected_without_overwrite_and_counted_once(tmp_path, results_directory):
    ground_truth_directory = write_gray_clips(tmp_path / "clips", {"dog": 10, "cat": 20})
    evaluate_gray_clips(
        ground_truth_directory, {"dog": 11, "cat": 29}, name="ours", out=results_directory
    )
    (ground_truth_directory / "dog.npy").rename(ground_truth_directory / "puppy.npy")
    with pytest.raises(bo.BlenderObjError, match=r"renamed cases \(dog\)"):
        evaluate_gray_clips(
            ground_truth_directory, {"puppy": 11}, name="ours", out=results_directory
        )
    evaluate_gray_clips(
        ground_truth_directory, {"puppy": 11}, name="ours", out=results_directory, overwrite=True
    )
    row = read_summary(results_directory)["ours"]
    assert (float(row["psnr"]), row["missing"]) == (pytest.approx(compute_expected_psnr(1, 9)), "0")


def test_deleted_case_is_retained_with_warning_only_if_scored(
    score_command, ground_truth_directory, results_directory, tmp_path
):
    run_directory = write_gray_clips(tmp_path / "ours", make_gray_levels_by_case(1, 2, None))
    score_command(run_directory, "--allow-missing")
    for case_id in (MEDIUM_CASE_ID, HARD_CASE_ID):
        (ground_truth_directory / f"{case_id}.npy").unlink()
    assert (
        f"no longer has {MEDIUM_CASE_ID}, whose scores remain" in score_command(run_directory).err
    )
    assert [read_summary(results_directory)["ours"][key] for key in ("cases", "missing")] == [
        "2",
        "0",
    ]
    score_command(run_directory, "--overwrite")
    assert [read_summary(results_directory)["ours"][key] for key in ("cases", "missing")] == [
        "1",
        "0",
    ]


def test_partial_run_warns_about_the_reduced_common_case_count(score_command, tmp_path):
    score_command(write_gray_clips(tmp_path / "complete", make_gray_levels_by_case(1, 2, 3)))
    partial_run_directory = write_gray_clips(
        tmp_path / "partial", make_gray_levels_by_case(4, None, None)
    )
    assert (
        "rank 2 runs on the 1 of 3 cases"
        in score_command(partial_run_directory, "--allow-missing").err
    )
