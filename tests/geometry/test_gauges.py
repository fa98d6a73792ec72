import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from blenderobj_eval.errors import DataError
from blenderobj_eval.geometry import gauges
from blenderobj_eval.geometry.poses import build_pose, invert_pose

FRAME_COUNT = 9
rng_strategy = st.integers(0, 2**32 - 1).map(np.random.default_rng)
scale_strategy = st.floats(-3, 3).map(lambda exponent: 10**exponent)


def sample_poses(rng, pose_count=FRAME_COUNT, sigma=2.0):
    """Return `pose_count` random poses drawn with `rng`.

    The components of the rotation vectors and positions are normally distributed, with mean 0 and
    standard deviation `sigma`.
    """
    rotations = Rotation.from_rotvec(rng.normal(0, sigma, (pose_count, 3))).as_matrix()
    return build_pose(rotations, rng.normal(0, sigma, (pose_count, 3)))


def sample_straight_trajectory(rng):
    """Return poses with one orientation and collinear positions."""
    trajectory = np.repeat(sample_poses(rng, pose_count=1), FRAME_COUNT, 0)
    direction = sample_poses(rng, pose_count=1)[0, :3, 0]
    trajectory[:, :3, 3] += np.linspace(0, 1, FRAME_COUNT)[:, None] * direction
    return trajectory


def apply_similarity(T, rigid_transform, scale):
    """Return the poses `T` with positions multiplied by `scale`, then moved by `rigid_transform`.

    This reference implementation does not call `gauges`.
    """
    R, translation = rigid_transform[:3, :3], rigid_transform[:3, 3]
    return build_pose(R @ T[:, :3, :3], scale * T[:, :3, 3] @ R.T + translation)


def fit_target_poses(T_model_source, T_world_source, T_world_target, source_indices):
    """Return the target poses in the model's coordinate frame, by gauge name.

    The similarity transform is fitted from `T_world_source` to `T_model_source`. `source_indices`
    gives, for each target frame, the index of the source frame with the same scene time.
    """
    similarity = gauges.fit_similarity(T_world_source, T_model_source)
    return gauges.compute_target_poses(
        T_model_source, T_world_source, T_world_target, source_indices, similarity
    )


@given(rng_strategy, scale_strategy, st.sampled_from([sample_poses, sample_straight_trajectory]))
def test_exact_estimate_gives_the_exact_target_in_every_gauge(rng, scale, sample_trajectory):
    T_world_source = sample_trajectory(rng)
    T_world_target = sample_poses(rng)
    rigid_transform = sample_poses(rng, pose_count=1)[0]
    T_model_source = apply_similarity(T_world_source, rigid_transform, scale)
    source_indices = rng.integers(0, FRAME_COUNT, FRAME_COUNT)
    poses_by_gauge = fit_target_poses(
        T_model_source, T_world_source, T_world_target, source_indices
    )
    assert tuple(poses_by_gauge) == ("relative", "relative_time", "first_frame", "sim3")
    expected_poses = apply_similarity(T_world_target, rigid_transform, scale)
    for actual_poses in poses_by_gauge.values():
        np.testing.assert_allclose(actual_poses, expected_poses, atol=1e-9 * max(1, scale))
    similarity = gauges.fit_similarity(T_world_source, T_model_source)
    assert similarity.scale == pytest.approx(scale)
    assert similarity.position_rms_m < 1e-8 and similarity.rotation_rms_deg < 1e-8


@given(rng_strategy)
def test_relative_gauges_return_the_noisy_estimate_if_target_equals_source(rng):
    T_world_source = sample_poses(rng)
    T_model_source = T_world_source @ sample_poses(rng, sigma=0.05)
    poses_by_gauge = fit_target_poses(
        T_model_source, T_world_source, T_world_source, np.arange(FRAME_COUNT)
    )
    for gauge in ("relative", "relative_time"):
        np.testing.assert_allclose(poses_by_gauge[gauge], T_model_source, atol=1e-12)
    assert not np.allclose(poses_by_gauge["sim3"], T_model_source)


@given(rng_strategy, st.floats(0.1, 10))
def test_gauges_are_invariant_to_a_similarity_of_the_ground_truth(rng, scale):
    T_world_source = sample_poses(rng)
    T_world_target = sample_poses(rng)
    rigid_transform = sample_poses(rng, pose_count=1)[0]
    T_model_source = T_world_source @ sample_poses(rng, sigma=0.05)
    source_indices = rng.integers(0, FRAME_COUNT, FRAME_COUNT)
    T_transformed_source = apply_similarity(T_world_source, rigid_transform, scale)
    T_transformed_target = apply_similarity(T_world_target, rigid_transform, scale)
    actual_poses_by_gauge = fit_target_poses(
        T_model_source, T_transformed_source, T_transformed_target, source_indices
    )
    for gauge, expected_poses in fit_target_poses(
        T_model_source, T_world_source, T_world_target, source_indices
    ).items():
        np.testing.assert_allclose(actual_poses_by_gauge[gauge], expected_poses, atol=1e-9)


@given(rng_strategy)
def test_each_gauge_preserves_the_relative_pose_from_its_anchor(rng):
    T_world_source, T_world_target = sample_poses(rng), sample_poses(rng)
    T_model_source = T_world_source @ sample_poses(rng, sigma=0.05)
    source_indices = rng.integers(0, FRAME_COUNT, FRAME_COUNT)
    poses_by_gauge = fit_target_poses(
        T_model_source, T_world_source, T_world_target, source_indices
    )
    scale = gauges.fit_similarity(T_world_source, T_model_source).scale
    anchor_indices_by_gauge = {"relative": ..., "relative_time": source_indices, "first_frame": 0}
    for gauge, anchor_index in anchor_indices_by_gauge.items():
        expected_poses = apply_similarity(
            invert_pose(T_world_source[anchor_index]) @ T_world_target, np.eye(4), scale
        )
        actual_poses = invert_pose(T_model_source[anchor_index]) @ poses_by_gauge[gauge]
        np.testing.assert_allclose(actual_poses, expected_poses, atol=1e-10)


def test_fit_similarity_reports_residuals_in_meters_and_degrees():
    T_world_source = build_pose(np.array([np.eye(3)] * 4), np.arange(4)[:, None] * [1.0, 0, 0])
    signs = np.array([1, -1, -1, 1])[:, None]
    roll_rotations = Rotation.from_rotvec(signs * [0, 0, 2], degrees=True).as_matrix()
    T_model_source = build_pose(
        roll_rotations, 5 * (T_world_source[:, :3, 3] + signs * [0, 0.1, 0])
    )
    similarity = gauges.fit_similarity(T_world_source, T_model_source)
    scale_and_residuals = similarity.scale, similarity.position_rms_m, similarity.rotation_rms_deg
    assert scale_and_residuals == pytest.approx((5, 0.1, 2))


@given(rng_strategy)
def test_fit_similarity_rejects_rotating_source_with_static_position(rng):
    T_world_source = sample_poses(rng)
    T_world_source[:, :3, 3] = T_world_source[0, :3, 3] + rng.uniform(-4e-4, 4e-4, (FRAME_COUNT, 3))
    with pytest.raises(DataError, match="static"):
        gauges.fit_similarity(T_world_source, T_world_source)


@given(rng_strategy, st.sampled_from([0, -1]))
def test_fit_similarity_rejects_zero_or_negative_scale(rng, scale):
    T_world_source = sample_poses(rng)
    with pytest.raises(DataError, match="camera-to-world"):
        gauges.fit_similarity(
            T_world_source,
            apply_similarity(T_world_source, sample_poses(rng, pose_count=1)[0], scale),
        )
