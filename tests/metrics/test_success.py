"""Test the objects, success and flicker metrics on analytic scenes.

tests/render/test_metric_validation.py checks them on Cycles renders.
"""

import cv2
import numpy as np
import pytest

import blenderobj_eval as bo
from blenderobj_eval.metrics.registry import METRICS
from blenderobj_eval.results.store import read_results
from tests.metrics.synthetic_predictions import render_video
from tests.score.runs import predict_ground_truth, read_csv, read_scores

SUCCESS_DEPENDENCIES = ["time", "camera", "objects", "consistency"]


@pytest.fixture
def results_directory(tmp_path):
    return tmp_path / "results"


def predict_without_second_object(case):
    T_world_object = case.target.object_poses.T_world_object.copy()
    T_world_object[:, 1, 2, 3] = -5  # moves the second object below the floor
    return render_video(case.target.K[0], case.target.T_world_camera, T_world_object)


@pytest.mark.slow
def test_objects_metric_marks_only_instance_id_of_missing_object_as_incorrect(
    backward_cases, results_directory
):
    metric_means = bo.evaluate(
        backward_cases, predict_without_second_object, metrics="success", out=results_directory
    ).means()
    correctness_by_instance_id = {1: [], 2: [], 3: []}
    for case_score in read_scores(results_directory):
        frame_samples = zip(
            case_score.samples["object_ids"], case_score.samples["object_overlaps"], strict=True
        )
        for instance_ids, relative_ious in frame_samples:
            for instance_id, relative_iou in zip(instance_ids, relative_ious, strict=True):
                correctness_by_instance_id[instance_id].append(relative_iou >= 0.75)
    assert np.mean(correctness_by_instance_id[2]) < 0.15
    assert all(correctness_by_instance_id[1] + correctness_by_instance_id[3])
    assert metric_means["success"] == pytest.approx(2 / 3, abs=0.1)
    assert metric_means["camera_accuracy"] == 1


@pytest.mark.parametrize(
    ("changed_samples", "expected_success"),
    [
        ({}, 1),
        ({"camera_levels": [2]}, 2 / 3),
        ({"time_levels": [1], "camera_levels": [2]}, 1 / 3),
        ({"consistency_levels": [0]}, 0),
        ({"consistency_levels": [None]}, 1),
        ({"object_overlaps": [[0.875, 0.75, 0.5, 0.49, None]]}, (3 + 2 + 1) / 12),
        ({"extra_objects": [1]}, 1 / 2),
        ({"extra_objects": [3]}, 0),
        ({"camera_levels": [None]}, None),
        ({"time_levels": [None]}, None),
    ],
)
def test_success_averages_over_objects_and_levels_and_requires_every_test(
    changed_samples, expected_success
):
    samples = {
        "camera_levels": [3],
        "time_levels": [3],
        "consistency_levels": [3],
        "object_overlaps": [[1.0, 1.0]],
        "extra_objects": [0],
    }
    actual_values = METRICS["success"].aggregate_series(samples | changed_samples)
    assert actual_values == {"success": expected_success}


@pytest.mark.slow
def test_success_is_derived_when_separate_evaluations_complete_its_dependencies(
    backward_cases, results_directory
):
    predict = predict_without_second_object
    expected_result = bo.evaluate(backward_cases, predict, metrics=SUCCESS_DEPENDENCIES)
    options = {"name": "model", "out": results_directory}
    bo.evaluate(backward_cases, predict, metrics=SUCCESS_DEPENDENCIES[:2], **options)
    assert "success" not in read_csv(results_directory / "cases.csv")[0]
    bo.evaluate(backward_cases, predict, metrics=SUCCESS_DEPENDENCIES[2:], **options)
    summary_row = read_csv(results_directory / "summary.csv")[0]
    assert float(summary_row["success"]) == expected_result.means()["success"]
    assert read_results(results_directory).protocol == expected_result.header.protocol


@pytest.mark.slow
def test_success_ranks_the_runs_and_is_the_first_column(
    backward_cases, results_directory, tmp_path
):
    predictors_by_run = {
        "missing_object": predict_without_second_object,
        "darkened": lambda case: predict_ground_truth(case) // 5 * 4,
    }
    options = {"metrics": ["psnr", "success"], "out": results_directory}
    for run_name, predict in predictors_by_run.items():
        bo.evaluate(backward_cases, predict, name=run_name, **options)
    psnr_by_run = {
        row["run"]: float(row["psnr"]) for row in read_csv(results_directory / "summary.csv")
    }
    assert psnr_by_run["missing_object"] > psnr_by_run["darkened"]
    report = bo.write_report([results_directory], tmp_path / "site", previews=0)
    assert report.runs == ["darkened", "missing_object"]
    leaderboard_markdown = (tmp_path / "site/tables/leaderboard.md").read_text()
    assert leaderboard_markdown.startswith("| Run | Success ↑ |")
    assert "ranked by Success" in leaderboard_markdown


def test_flicker_is_zero_for_ground_truth_and_high_for_modulated_blurred_or_uniform_frames(
    backward_cases,
):
    def score_flicker(transform_frames):
        def predict(case):
            return transform_frames(predict_ground_truth(case))

        return bo.evaluate(backward_cases[:1], predict, metrics="flicker").means()["flicker"]

    def modulate_brightness(frames):
        brightness_gains = np.resize([1, 0.85], len(frames))
        return (frames * brightness_gains[:, None, None, None]).astype(np.uint8)

    def modulate_brightness_and_blur(frames):
        modulated_frames = modulate_brightness(frames)
        return np.stack([cv2.GaussianBlur(frame, (0, 0), 3) for frame in modulated_frames])

    assert score_flicker(lambda frames: frames) == 0
    assert score_flicker(lambda frames: 255 - frames) < 1e-3
    modulated_flicker_score = score_flicker(modulate_brightness)
    assert modulated_flicker_score > 0.2
    assert score_flicker(modulate_brightness_and_blur) > modulated_flicker_score
    assert score_flicker(lambda frames: np.full_like(frames, 128)) > modulated_flicker_score
    assert score_flicker(lambda frames: frames[[0] * len(frames)]) > 0.2


def test_frame_equal_to_ground_truth_produces_one_capped_psnr_hint(dataset_root):
    def predict_exact_first_frame(case):
        frames = predict_ground_truth(case)
        return np.concatenate([frames[:1], frames[1:] ^ 1])

    cases = bo.open_dataset(dataset_root).filter("view_only")
    result = bo.evaluate(cases, predict_exact_first_frame, metrics=["psnr", "regions"])
    (hint,) = result.header.runs[0].hints
    assert "100 dB" in hint
    assert "in 6 of 6 cases" in hint
