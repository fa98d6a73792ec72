"""Score user-defined metrics, and include them in the results and the report."""

import sys

import numpy as np
import pytest

import blenderobj_eval as bo
from blenderobj_eval.metrics.registry import METRICS
from tests.score.runs import (
    CASE_ID,
    predict_ground_truth,
    predict_source,
    read_csv,
    read_scores,
    write_run,
)

PLUGIN_SOURCE = """
import sys
import numpy as np
import blenderobj_eval as bo

def compute_mae(prediction, ground_truth):
    return np.abs(prediction.astype(int) - ground_truth).mean()

MAE = bo.Metric("mae", compute_mae, higher_is_better=False)
EXITING = bo.Metric("exiting", lambda prediction, ground_truth: sys.exit(), higher_is_better=True)
BROKEN = bo.Metric("broken", lambda prediction, ground_truth: 1 / 0, higher_is_better=True)
"""


def compute_mae(prediction, ground_truth):
    return np.abs(prediction.astype(int) - ground_truth).mean()


MAE_METRIC = bo.Metric("mae", compute_mae, higher_is_better=False)


@pytest.fixture
def plugin_module(tmp_path, monkeypatch):
    """The module `mine.py` with `PLUGIN_SOURCE`, in a temporary working directory."""
    (tmp_path / "mine.py").write_text(PLUGIN_SOURCE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


def test_frame_sampled_and_case_metrics_give_expected_values_from_memory_and_disk(
    view_only_cases, run_directory, results_directory
):
    metrics = [
        MAE_METRIC,
        bo.Metric("sampled", compute_mae, higher_is_better=False, per="sampled_frame"),
        bo.Metric(
            "per_case",
            lambda prediction, ground_truth, case: (
                compute_mae(prediction, ground_truth) + len(case.id)
            ),
            higher_is_better=False,
            per="case",
        ),
    ]
    expected_mae = compute_mae(
        predict_source(view_only_cases[CASE_ID]), predict_ground_truth(view_only_cases[CASE_ID])
    )
    for predictions in (predict_source, run_directory):
        values = bo.evaluate(
            view_only_cases, predictions, metrics=metrics, out=results_directory
        ).by_case["model"][CASE_ID]
        assert values == pytest.approx(
            {"mae": expected_mae, "sampled": expected_mae, "per_case": expected_mae + len(CASE_ID)}
        )
    first_score = read_scores(results_directory)[0]
    assert len(first_score.frames["mae"]) == len(first_score.samples["sampled"]) == 9


@pytest.mark.slow
@pytest.mark.parametrize("plugin_reference", ["mine:MAE", "mine.py:MAE"])
def test_plugin_metric_runs_in_workers_and_is_reported_after_plugin_is_deleted(
    cli,
    plugin_module,
    dataset_root,
    view_only_cases,
    run_directory,
    results_directory,
    tmp_path,
    plugin_reference,
):
    arguments = "--subset", "view_only", "--workers", 2, "--out", results_directory
    assert (
        "mae"
        in cli(
            "score", dataset_root, run_directory, "--metrics", "psnr", plugin_reference, *arguments
        ).out
    )
    row = read_csv(results_directory / "cases.csv")[0]
    assert float(row["mae"]) == pytest.approx(
        compute_mae(
            predict_source(view_only_cases[CASE_ID]), predict_ground_truth(view_only_cases[CASE_ID])
        )
    )
    (tmp_path / "mine.py").unlink()
    cli("report", results_directory, "--out", tmp_path / "site", "--previews", 0)
    assert "mae ↓" in (tmp_path / "site/tables/leaderboard.md").read_text()
    assert "PSNR and mae against" in (tmp_path / "site/tables/protocol.txt").read_text()


@pytest.mark.slow
def test_lower_is_better_user_metric_ranks_runs_in_ascending_order(
    view_only_cases, results_directory, tmp_path
):
    for name, predict in (("poor", predict_source), ("good", predict_ground_truth)):
        bo.evaluate(view_only_cases, predict, name=name, metrics=MAE_METRIC, out=results_directory)
    assert bo.write_report([results_directory], tmp_path / "site", previews=0).runs == [
        "good",
        "poor",
    ]


@pytest.mark.slow
def test_runs_are_ranked_by_first_user_metric_with_none_values_last(
    view_only_cases, run_directory, tmp_path
):
    error_metric = bo.Metric(
        "error",
        lambda prediction, ground_truth: (
            compute_mae(prediction, ground_truth) if prediction.any() else None
        ),
        higher_is_better=False,
    )
    large_metric = bo.Metric(
        "large",
        lambda prediction, ground_truth: 1e6 * compute_mae(prediction, ground_truth),
        higher_is_better=True,
    )
    black_run_directory = write_run(
        tmp_path / "black", view_only_cases[:1], lambda case: 0 * predict_ground_truth(case)
    )
    result = bo.evaluate(
        view_only_cases[:1],
        [black_run_directory, run_directory],
        metrics=[error_metric, large_metric],
        out=tmp_path / "r",
    )
    assert [row.run.name for row in result.leaderboard] == ["model", "black"]
    assert bo.write_report([tmp_path / "r"], tmp_path / "s", previews=0).runs == ["model", "black"]


def test_edited_plugin_file_is_reloaded(plugin_module, view_only_cases, tmp_path):
    result_before = bo.evaluate(view_only_cases[:1], predict_source, metrics="mine:MAE")
    (tmp_path / "mine.py").write_text(PLUGIN_SOURCE.replace("return np", "return 2 * np"))
    result_after = bo.evaluate(view_only_cases[:1], predict_source, metrics="mine:MAE")
    assert result_after.means()["mae"] == 2 * result_before.means()["mae"]
    assert result_after.header.protocol.digest != result_before.header.protocol.digest


def test_every_builtin_series_name_is_reserved(view_only_cases, results_directory):
    builtin_metrics = [metric for metric in METRICS.values() if not metric.uses_network]
    bo.evaluate(
        view_only_cases[:1],
        predict_source,
        metrics=[metric.name for metric in builtin_metrics],
        out=results_directory,
    )
    (score,) = read_scores(results_directory)
    detail_keys = {key for metric in builtin_metrics for key in metric.detail_keys}
    assert {*score.frames, *score.samples} - {*score.values, "frame"} == detail_keys


def test_default_keyword_selects_the_default_metrics(view_only_cases, monkeypatch, tmp_path):
    monkeypatch.setattr(
        "blenderobj_eval.networks.lpips.ALEXNET_URL", (tmp_path / "no.pth").as_uri()
    )
    means = bo.evaluate(
        view_only_cases[:1], predict_source, metrics=["default", MAE_METRIC]
    ).means()
    assert means.keys() >= {"mae", "psnr", "success", "flicker"} and "dino" not in means


def test_scores_are_reused_only_for_a_versioned_metric(
    view_only_cases, run_directory, results_directory
):
    metric_output = {}

    def evaluate_constant_metric(version, value):
        metric_output["value"] = value
        metric = bo.Metric(
            "constant",
            lambda prediction, ground_truth: metric_output["value"],
            higher_is_better=True,
            version=version,
        )
        result = bo.evaluate(
            view_only_cases[:1],
            run_directory,
            metrics=metric,
            out=results_directory,
            overwrite=True,
        )
        return result.means()["constant"]

    versions_and_values = [(None, 1), (None, 2), (1, 3), (1, 4), (2, 5)]
    assert [evaluate_constant_metric(version, value) for version, value in versions_and_values] == [
        1,
        2,
        3,
        3,
        5,
    ]


def test_edited_metric_function_is_incompatible_with_stored_scores(
    view_only_cases, results_directory
):
    def compute_double_mae(prediction, ground_truth):
        return 2 * compute_mae(prediction, ground_truth)

    bo.evaluate(
        view_only_cases[:1], predict_source, name="a", metrics=MAE_METRIC, out=results_directory
    )
    edited_metric = bo.Metric("mae", compute_double_mae, higher_is_better=False)
    with pytest.raises(bo.BlenderObjError, match="a different definition of the metric mae"):
        bo.evaluate(
            view_only_cases[:1],
            predict_source,
            name="b",
            metrics=edited_metric,
            out=results_directory,
        )


def test_metric_cannot_modify_shared_frames_and_may_return_none(view_only_cases):
    def overwrite_inputs(prediction, ground_truth):
        prediction[:] = ground_truth[:] = 0

    metrics = [bo.Metric("mutating", overwrite_inputs, higher_is_better=True), MAE_METRIC]
    expected_means = {
        "mutating": None,
        "mae": compute_mae(
            predict_source(view_only_cases[0]), predict_ground_truth(view_only_cases[0])
        ),
    }
    assert bo.evaluate(
        view_only_cases[:1], predict_source, metrics=metrics
    ).means() == pytest.approx(expected_means)


@pytest.mark.parametrize("return_value", [np.nan, 1.7e308, -np.inf, "1.5", [1, 2], np.ones(3)])
def test_invalid_metric_return_value_raises_error(view_only_cases, return_value):
    metric = bo.Metric("odd", lambda prediction, ground_truth: return_value, higher_is_better=True)
    with pytest.raises(
        bo.BlenderObjError, match=f"odd returned .* on frame 0 of {view_only_cases[0].id}"
    ):
        bo.evaluate(view_only_cases[:1], predict_source, metrics=metric)


@pytest.mark.parametrize(
    ("create_metrics", "expected_message"),
    [
        (lambda: [bo.Metric("psnr_seen", compute_mae, higher_is_better=True)], "is already used"),
        (
            lambda: [bo.Metric("object_overlaps", compute_mae, higher_is_better=True)],
            "is already used",
        ),
        (lambda: [MAE_METRIC, bo.Metric("mae", max, higher_is_better=True)], "is already used"),
        (lambda: [bo.Metric("=cmd", compute_mae, higher_is_better=True)], "a metric's name"),
        (lambda: [bo.Metric("a", compute_mae, higher_is_better="no")], "higher_is_better"),
        (
            lambda: [bo.Metric("a", compute_mae, higher_is_better=True, per="clip")],
            "per must be one of",
        ),
        (lambda: compute_mae, r"bo\.Metric\(name, function"),
    ],
)
def test_invalid_metric_is_rejected_before_any_prediction(
    view_only_cases, create_metrics, expected_message
):
    with pytest.raises(bo.BlenderObjError, match=expected_message):
        bo.evaluate(view_only_cases, lambda case: 1 / 0, metrics=create_metrics())


@pytest.mark.parametrize(
    ("plugin_reference", "expected_message"),
    [
        ("mine:compute_mae", "has no bo.Metric called compute_mae (found: MAE, EXITING, BROKEN)"),
        ("mine:EXITING", "the metric exiting failed on frame 0"),
        ("absent:MAE", "No module named 'absent'"),
        ("mine:BROKEN", "ZeroDivisionError: division by zero, at "),
    ],
)
def test_plugin_error_is_reported_in_one_line(
    score_command, plugin_module, run_directory, plugin_reference, expected_message
):
    stderr = score_command(run_directory, "--metrics", plugin_reference, status=2).err
    assert expected_message in stderr and stderr.count("\n") == 1
