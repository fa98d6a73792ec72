import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from blenderobj_eval.geometry import intrinsics, poses
from blenderobj_eval.geometry.visibility import compute_visibility_masks
from blenderobj_eval.render import rig
from tests import synthetic

vector_strategy = st.lists(st.floats(-3, 3), min_size=3, max_size=3).map(np.array)
pose_strategy = st.builds(
    lambda rotation_vector, translation: poses.build_pose(
        Rotation.from_rotvec(rotation_vector).as_matrix(), translation
    ),
    vector_strategy,
    vector_strategy,
)
image_size_strategy = st.tuples(st.integers(8, 2000), st.integers(8, 2000))


@given(pose_strategy, pose_strategy, vector_strategy)
def test_transform_points_is_consistent_with_pose_composition_and_inversion(T_a_b, T_b_c, point_c):
    point_a = poses.transform_points(T_a_b @ T_b_c, point_c)
    assert np.allclose(
        point_a, poses.transform_points(T_a_b, poses.transform_points(T_b_c, point_c))
    )
    assert np.allclose(poses.transform_points(poses.invert_pose(T_a_b @ T_b_c), point_a), point_c)


@given(pose_strategy, st.floats(0, 180))
def test_rotation_angle_includes_roll_and_view_angle_does_not(T, roll_deg):
    T_rolled = T @ poses.build_pose(
        Rotation.from_euler("z", roll_deg, degrees=True).as_matrix(), np.zeros(3)
    )
    assert poses.compute_rotation_angle_deg(T, T_rolled) == pytest.approx(roll_deg, abs=1e-6)
    assert poses.compute_view_angle_deg(T, T_rolled) == pytest.approx(0, abs=1e-6)


@given(image_size_strategy, image_size_strategy, st.sampled_from(["crop", "stretch"]))
def test_crop_window_is_inside_the_image_and_centered(original_size, output_size, fit_mode):
    crop_window = intrinsics.compute_crop_window(original_size, output_size, fit_mode)
    assert 0 <= crop_window.left <= original_size[0] - crop_window.width + 1e-6
    assert 0 <= crop_window.top <= original_size[1] - crop_window.height + 1e-6
    center_px = crop_window.compute_resize_matrix(output_size) @ [
        *(np.subtract(original_size, 1) / 2),
        1,
    ]
    assert np.abs(center_px[:2] - np.subtract(output_size, 1) / 2).max() <= 0.5 + 1e-6


@pytest.mark.parametrize(("source_index", "target_index"), [(0, 1), (1, 0), (2, 0), (0, 2), (1, 2)])
def test_visibility_mask_matches_ray_tracing(source_index, target_index):
    size = 416, 240
    T_world_object = synthetic.compute_object_poses(scene_index=0, frame_count=9)[4]
    K, trajectories = rig.compute_intrinsics(*size), synthetic.create_orbits()
    camera_poses = (
        trajectories[target_index].T_world_camera[4],
        trajectories[source_index].T_world_camera[4],
    )
    depth_maps_m = [
        synthetic.render_frame(0, K, T, T_world_object, size)["depth_mm"] / np.float32(1000)
        for T in camera_poses
    ]
    visible_mask, _ = compute_visibility_masks(
        depth_maps_m[0], K, camera_poses[0], depth_maps_m[1], K, camera_poses[1]
    )
    expected_mask = synthetic.compute_visibility(K, *camera_poses, T_world_object, size)
    assert 0.1 < expected_mask.mean() < 0.95
    assert (visible_mask == expected_mask).mean() >= 0.99
