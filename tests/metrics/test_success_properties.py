"""Test the properties that define `success`, with random parameters on analytic scenes."""

from collections import Counter
from unittest import mock

import cv2
import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from scipy.ndimage import distance_transform_edt
from scipy.spatial.transform import Rotation

import blenderobj_eval as bo
from benchmarks.metric_validation import image_edits
from blenderobj_eval.geometry import poses
from blenderobj_eval.geometry.visibility import compute_visibility_masks
from blenderobj_eval.metrics.frame_context import SAMPLED_FRAME_COUNT, select_sampled_frames
from tests import synthetic
from tests.metrics.synthetic_predictions import (
    FRAME_COUNT,
    build_synthetic_dataset,
    render_prediction,
    render_video,
)
from tests.score.runs import predict_ground_truth

ACCURACY_COLUMNS = "success", "camera_accuracy", "time_accuracy", "object_accuracy"
SPHERE_COLORS = np.array([[240, 50, 40], [250, 220, 30], [40, 90, 250]])

scoring_settings = settings(max_examples=5, phases=[Phase.generate])  # shrinking would take minutes
case_indices = st.integers(0, 2)
seeds = st.integers(0, 2**16)
color_adjustments = st.fixed_dictionaries(
    {name: st.floats(*bounds) for name, bounds in image_edits.COLOR_ADJUSTMENT_RANGES.items()}
)


def compute_striped_colors(sphere_index, points_object):
    """Return a striped texture with one hue per sphere, as the objects of the suites have."""
    stripes = np.sin(60 * points_object[:, :2]).sum(-1, keepdims=True)
    return SPHERE_COLORS[sphere_index] * (0.75 + 0.12 * stripes)


@pytest.fixture(scope="module")
def score_case(tmp_path_factory):
    """A function that returns the column means of `predict` on the case at `case_index`."""
    with mock.patch.object(synthetic, "compute_sphere_colors", compute_striped_colors):
        dataset = build_synthetic_dataset(tmp_path_factory.mktemp("striped_spheres"))

        def score(case_index, predict):
            cases = dataset.filter(patterns="backward")[case_index : case_index + 1]
            return bo.evaluate(cases, predict, metrics="success").means()

        yield score


def create_editing_predictor(edit_frame):
    """Return a predictor whose frames are `edit_frame(image, instance_map)` of the ground truth."""

    def predict(case):
        frame_layers = zip(predict_ground_truth(case), case.target.instances(), strict=True)
        return np.stack([edit_frame(*layers) for layers in frame_layers])

    return predict


def render_with_rotated_camera(case, angle_deg, seed):
    axis = np.random.default_rng(seed).normal(size=3)
    rotation = Rotation.from_rotvec(angle_deg * axis / np.linalg.norm(axis), degrees=True)
    T_requested_actual = poses.build_pose(rotation.as_matrix(), np.zeros(3))
    return render_prediction(case, T_requested_actual, case.target.scene_frames)


def compute_seen_masks(case):
    """Return whether the source shows each target pixel, as (frame, height, width, 1)."""
    source, target = case.source, case.target
    source_depths_m = list(source.depths_m())
    masks = [
        compute_visibility_masks(
            depth_m,
            target.K[index],
            target.T_world_camera[index],
            source_depths_m[source_index],
            source.K[source_index],
            source.T_world_camera[source_index],
        )[0]
        for index, (depth_m, source_index) in enumerate(
            zip(target.depths_m(), target.scene_frames, strict=True)
        )
    ]
    return np.stack(masks)[..., None]


@pytest.mark.slow
@scoring_settings
@given(case_index=case_indices, adjustments=color_adjustments)
def test_global_color_change_does_not_lower_any_accuracy(score_case, case_index, adjustments):
    predict = create_editing_predictor(
        lambda image, instance_map: image_edits.adjust_colors(image, **adjustments)
    )
    means = score_case(case_index, predict)
    for column_name in ACCURACY_COLUMNS:
        assert means[column_name] >= 0.95, column_name


@pytest.mark.slow
def test_color_shift_increases_with_the_exposure_error(score_case):
    def score_color_shift(exposure):
        means = score_case(0, lambda case: (predict_ground_truth(case) * exposure).astype(np.uint8))
        return means["color_shift"]

    color_shifts = [score_color_shift(exposure) for exposure in (1, 0.8, 0.5)]
    assert color_shifts[0] < 1 < 5 < color_shifts[1] < color_shifts[2] / 2


@pytest.mark.slow
@scoring_settings
@given(case_index=case_indices, instance_id=st.integers(1, 3))
def test_one_recolored_object_is_incorrect(score_case, case_index, instance_id):
    def recolor_object(image, instance_map):
        return np.where((instance_map == instance_id)[..., None], 255 - image, image)

    means = score_case(case_index, create_editing_predictor(recolor_object))
    assert means["success"] <= 0.8
    assert means["camera_accuracy"] == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("min_angle_deg", "max_angle_deg", "expected_success"),
    [(0, 2.2, 1), (2.8, 4.7, 2 / 3), (5.3, 9.5, 1 / 3)],
)
@scoring_settings
@given(case_index=case_indices, seed=seeds, data=st.data())
def test_rotation_error_costs_one_level_per_doubling_and_is_charged_to_the_camera_only(
    score_case, min_angle_deg, max_angle_deg, expected_success, case_index, seed, data
):
    angle_deg = data.draw(st.floats(min_angle_deg, max_angle_deg))
    means = score_case(case_index, lambda case: render_with_rotated_camera(case, angle_deg, seed))
    assert means["success"] == pytest.approx(expected_success, abs=0.05)
    assert means["camera_accuracy"] == (angle_deg < 5)
    for column_name in ("time_accuracy", "object_accuracy", "consistency"):
        assert means[column_name] >= 0.9, column_name


@pytest.mark.slow
@scoring_settings
@given(case_index=case_indices, texture_scene_index=st.integers(1, 100))
def test_invented_texture_is_incorrect_only_where_the_source_shows_it(
    score_case, case_index, texture_scene_index
):
    def predict_invented_floor(case):
        target = case.target
        T_world_object = target.object_poses.T_world_object
        return render_video(target.K[0], target.T_world_camera, T_world_object, texture_scene_index)

    def predict_invented_unseen_floor(case):
        frames = predict_ground_truth(case)
        return np.where(compute_seen_masks(case), frames, predict_invented_floor(case))

    invented_means = score_case(case_index, predict_invented_floor)
    assert invented_means["success"] <= 0.35
    assert invented_means["object_accuracy"] >= 0.8
    assert score_case(case_index, predict_invented_unseen_floor)["success"] >= 0.9


@pytest.mark.slow
@scoring_settings
@given(case_index=case_indices, seed=seeds)
def test_objects_with_shuffled_pixels_are_inconsistent(score_case, case_index, seed):
    rng = np.random.default_rng(seed)
    predict = create_editing_predictor(
        lambda image, instance_map: image_edits.shuffle_object_pixels(image, instance_map, rng)
    )
    assert score_case(case_index, predict)["success"] <= 0.35


@pytest.mark.slow
@scoring_settings
@given(case_index=case_indices, instance_id=st.integers(1, 3))
def test_copy_of_one_object_costs_as_much_as_a_missing_object(score_case, case_index, instance_id):
    def add_copy(image, instance_map):
        return image_edits.add_object_copies(image, instance_map, 1, instance_ids=[instance_id])

    means = score_case(case_index, create_editing_predictor(add_copy))
    assert means["extra_objects"] == pytest.approx(1, abs=0.25)
    assert means["success"] == pytest.approx(2 / 3, abs=0.12)


@pytest.mark.slow
@scoring_settings
@given(case_index=case_indices, color=st.sampled_from([(0, 255, 0), (255, 0, 255), (0, 255, 255)]))
def test_foreign_object_on_the_seen_background_is_an_extra_object(score_case, case_index, color):
    def predict_with_disc(case):
        frames = predict_ground_truth(case).copy()
        frame_layers = zip(frames, compute_seen_masks(case), case.target.instances(), strict=True)
        for image, seen_mask, instance_map in frame_layers:
            is_free = seen_mask[..., 0] & (instance_map == 0)
            distances_px = distance_transform_edt(np.pad(is_free, 1))[1:-1, 1:-1]
            cv2.circle(image, cv2.minMaxLoc(distances_px)[3], 9, color, cv2.FILLED)
        return frames

    means = score_case(case_index, predict_with_disc)
    assert means["extra_objects"] == pytest.approx(1, abs=0.25)
    assert means["consistency"] >= 0.75


@given(frame_count=st.integers(1, 500), case_id=st.text())
def test_sampled_frames_are_evenly_spaced_and_depend_only_on_the_case_id(frame_count, case_id):
    indices = select_sampled_frames(frame_count, case_id)
    assert indices == select_sampled_frames(frame_count, case_id)
    assert len(indices) == min(frame_count, SAMPLED_FRAME_COUNT)
    assert indices[0] >= 0 and indices[-1] < frame_count
    cyclic_gaps = np.diff([*indices, indices[0] + frame_count])
    assert np.ptp(cyclic_gaps) <= 1


@pytest.mark.parametrize("frame_count", [FRAME_COUNT, 17, 49, 81, 120])
def test_every_frame_is_sampled_equally_often_over_many_cases(frame_count):
    case_count = 5000
    count_by_index = Counter(
        index
        for case_index in range(case_count)
        for index in select_sampled_frames(frame_count, f"case_{case_index}")
    )
    expected_count = case_count * min(1, SAMPLED_FRAME_COUNT / frame_count)
    counts = [count_by_index[index] for index in range(frame_count)]
    assert counts == pytest.approx([expected_count] * frame_count, rel=0.2)
