"""Test the time and camera metrics on analytic scenes.

tests/render/test_metric_validation.py repeats the main checks on Cycles renders.
"""

from dataclasses import replace

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

import blenderobj_eval as bo
from blenderobj_eval.geometry import poses
from blenderobj_eval.metrics.estimation import camera
from blenderobj_eval.metrics.frame_context import select_sampled_frames
from tests import synthetic
from tests.editing import edit_npz
from tests.metrics.synthetic_predictions import (
    FRAME_COUNT,
    IMAGE_SIZE,
    build_synthetic_dataset,
    render_prediction,
    render_video,
)
from tests.score.runs import predict_ground_truth

pytestmark = pytest.mark.slow


def score_time_and_camera(cases, predictions, **options):
    return bo.evaluate(cases, predictions, metrics=["time", "camera"], **options).means()


@pytest.mark.parametrize(
    ("rotation_deg", "translation_m", "expected_accuracy"),
    [(0, 0, 1), (3, 0.1, 1), (8, 0.05, 0), (1, 0.25, 0)],
)
def test_constant_camera_offset_is_measured_and_causes_no_time_error(
    backward_cases, rotation_deg, translation_m, expected_accuracy
):
    rotation = Rotation.from_rotvec(np.radians(rotation_deg) * np.array([0, 0.6, 0.8])).as_matrix()
    T_requested_actual = poses.build_pose(rotation, np.array([translation_m, 0, 0]))
    metric_means = score_time_and_camera(
        backward_cases,
        lambda case: render_prediction(case, T_requested_actual, case.target.scene_frames),
    )
    assert metric_means["rotation_error_deg"] == pytest.approx(rotation_deg, abs=0.3)
    assert metric_means["translation_error_m"] == pytest.approx(translation_m, abs=0.01)
    assert metric_means["camera_accuracy"] == expected_accuracy
    assert (metric_means["time_accuracy"], metric_means["time_error_frames"]) == (1, 0)


def test_camera_estimate_keeps_initial_alignment_if_background_alignments_score_lower(
    backward_cases, monkeypatch
):
    original_align_camera = camera.align_camera
    background_alignments = []

    def align_with_zero_background_score(*arguments, first_level_index=0, **options):
        alignment = original_align_camera(
            *arguments, first_level_index=first_level_index, **options
        )
        if first_level_index != camera._FINEST_LEVEL_INDEX:
            return alignment
        background_alignments.append(alignment)
        return replace(alignment, background_mutual_information=0)

    def predict_reversed_time(case):
        return render_prediction(case, np.eye(4), case.target.scene_frames[::-1])

    monkeypatch.setattr(camera, "align_camera", align_with_zero_background_score)
    metric_means = score_time_and_camera(backward_cases[:1], predict_reversed_time)
    assert background_alignments
    assert metric_means["camera_accuracy"] == 1


@pytest.mark.parametrize(
    ("focal_length_scale", "expected_accuracy"), [(0.75, 0), (1.05, 1), (1.15, 0), (1.5, 0)]
)
def test_focal_length_error_is_measured_and_causes_no_pose_or_time_error(
    backward_cases, focal_length_scale, expected_accuracy
):
    def predict_zoomed_frames(case):
        K = case.target.K[0] @ np.diag([focal_length_scale, focal_length_scale, 1])
        return render_video(K, case.target.T_world_camera, case.target.object_poses.T_world_object)

    metric_means = score_time_and_camera(backward_cases, predict_zoomed_frames)
    assert (metric_means["camera_accuracy"], metric_means["time_accuracy"]) == (
        expected_accuracy,
        1,
    )
    scale_tolerance = 0.06 if expected_accuracy else 0.02
    assert metric_means["focal_ratio"] == pytest.approx(focal_length_scale, abs=scale_tolerance)
    if not expected_accuracy:
        assert metric_means["rotation_error_deg"] < 0.5
        assert metric_means["translation_error_m"] < 0.03


@pytest.mark.parametrize(("orbit_deg", "expected_accuracy"), [(0, 1), (10, 0)])
def test_camera_is_estimated_from_object_silhouettes_if_floor_texture_differs(
    backward_cases, orbit_deg, expected_accuracy
):
    rotation = Rotation.from_rotvec([0, orbit_deg, 0], degrees=True).as_matrix()
    pivot_position_m = [0, 0, 1.5]
    T_requested_actual = poses.build_pose(rotation, pivot_position_m - rotation @ pivot_position_m)

    def predict_with_different_floor_texture(case):
        T_world_camera = case.target.T_world_camera @ T_requested_actual
        T_world_object = case.target.object_poses.T_world_object
        return render_video(case.target.K[0], T_world_camera, T_world_object, texture_scene_index=5)

    metric_means = score_time_and_camera(backward_cases[:1], predict_with_different_floor_texture)
    assert metric_means["camera_accuracy"] == pytest.approx(expected_accuracy, abs=0.12)
    assert metric_means["rotation_error_deg"] == pytest.approx(orbit_deg, abs=3)


@pytest.mark.parametrize("crop", [None, (54, 31, 100, 58)])
def test_retimed_source_has_correct_time_and_rotation_error_of_source_camera(backward_cases, crop):
    (case,) = cases = backward_cases[:1]
    predictions = {case.id: case.source.frames(case.target.scene_frames)}
    metric_means = score_time_and_camera(cases, predictions, crop=crop)
    T_world_source = case.source.T_world_camera[case.target.scene_frames]
    expected_rotation_errors_deg = poses.compute_rotation_angle_deg(
        T_world_source, case.target.T_world_camera
    )
    assert (metric_means["camera_accuracy"], metric_means["time_accuracy"]) == (0, 1)
    assert metric_means["rotation_error_deg"] == pytest.approx(
        expected_rotation_errors_deg.mean(), abs=0.5
    )


def test_camera_is_not_measurable_in_a_crop_below_the_minimum_pixel_count(large_dataset):
    cases, crop = large_dataset[:1], (80, 40, 48, 48)
    metric_means = bo.evaluate(cases, predict_ground_truth, metrics="camera", crop=crop).means()
    assert (metric_means["camera_measurable_share"], metric_means["camera_accuracy"]) == (0, None)


@pytest.mark.parametrize("frame_count", [9, 17, 49, 81, 97])
def test_mean_over_sampled_frames_approximates_mean_over_all_frames(frame_count):
    reversed_time_errors = np.abs(frame_count - 1 - 2 * np.arange(frame_count))
    sampled_errors = reversed_time_errors[select_sampled_frames(frame_count)]
    assert sampled_errors.mean() == pytest.approx(reversed_time_errors.mean(), abs=0.5)


def test_time_error_is_measured_and_causes_no_camera_error(large_dataset):
    metric_means = score_time_and_camera(
        large_dataset.filter(patterns="forward"),
        lambda case: render_prediction(case, np.eye(4), [4] * FRAME_COUNT),
    )
    assert metric_means["time_error_frames"] == pytest.approx(20 / 9)
    assert metric_means["time_accuracy"] == pytest.approx(3 / 9)
    assert metric_means["camera_accuracy"] == 1


@pytest.mark.parametrize("gray_level", [0, 128, None], ids=["black", "gray", "noise"])
def test_uniform_and_noise_frames_are_incorrect_and_have_no_mean_error(large_dataset, gray_level):
    shape = FRAME_COUNT, *IMAGE_SIZE[::-1], 3
    if gray_level is None:
        frames = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    else:
        frames = np.full(shape, gray_level, np.uint8)
    metric_means = score_time_and_camera(
        large_dataset.filter(patterns="zigzag"), lambda case: frames
    )
    for metric_name in ("time", "camera"):
        assert metric_means[f"{metric_name}_accuracy"] == 0
        assert metric_means[f"{metric_name}_fitted_share"] == 0
        assert metric_means[f"{metric_name}_measurable_share"] == 1
    for column_name in ("time_error_frames", "rotation_error_deg", "translation_error_m"):
        assert metric_means[column_name] is None


def test_time_is_not_measurable_if_the_objects_are_static(tmp_path, monkeypatch):
    static_poses = synthetic.compute_object_poses(0, FRAME_COUNT)[[0] * FRAME_COUNT]
    monkeypatch.setattr(synthetic, "compute_object_poses", lambda *arguments: static_poses)
    cases = build_synthetic_dataset(tmp_path).filter(patterns="forward")
    metric_means = score_time_and_camera(cases, predict_ground_truth)
    assert (metric_means["time_measurable_share"], metric_means["time_accuracy"]) == (0, None)


def test_camera_and_objects_are_not_measurable_on_untextured_floor_without_objects(
    tmp_path, monkeypatch
):
    poses_below_floor = synthetic.compute_object_poses(0, FRAME_COUNT)
    poses_below_floor[..., 2, 3] = -5
    monkeypatch.setattr(synthetic, "compute_object_poses", lambda *arguments: poses_below_floor)
    monkeypatch.setattr(
        synthetic, "_generate_floor_texture", lambda scene_index: np.full((3, 72, 72), 90.0)
    )
    cases = build_synthetic_dataset(tmp_path).filter(patterns="forward")
    metric_means = bo.evaluate(cases, predict_ground_truth, metrics="success").means()
    assert (metric_means["object_accuracy"], metric_means["success"]) == (None, None)
    assert (metric_means["camera_measurable_share"], metric_means["camera_accuracy"]) == (0, None)


def test_evaluate_fails_case_whose_target_instance_ids_are_missing_from_source(dataset_copy):
    cases = bo.open_dataset(dataset_copy).filter("view_only")
    object_poses_path = cases[0].target.get_path("object_poses.npz")
    edit_npz(
        object_poses_path, lambda arrays: arrays.update(instance_ids=arrays["instance_ids"] + 50)
    )
    expected_message = r"objects that are missing from the source clip \(instance_ids 51, 52, 53\)"
    with pytest.raises(bo.BlenderObjError, match=expected_message) as error_info:
        bo.evaluate(cases[:2], predict_ground_truth, metrics="time")
    assert list(error_info.value.scored.by_case["model"]) == [cases[1].id]
