from dataclasses import replace
from typing import get_args

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from blenderobj_eval.errors import DataError
from blenderobj_eval.geometry.epipolar import compute_epipolar_errors_rad
from blenderobj_eval.geometry.pose_convention import (
    ConventionAssumption,
    PoseConvention,
    PoseConventionName,
    check_cameras,
    check_cameras_against_images,
    check_convention_against_reference,
    convert_from_opencv_c2w,
    convert_to_opencv_c2w,
    detect_convention_mismatch,
    find_plausible_conventions,
)
from blenderobj_eval.geometry.poses import T_OPENCV_BLENDER, build_look_at_pose, build_pose
from blenderobj_eval.render.rig import compute_orbit_poses
from tests.posed_clips import T_Y_UP_WORLD, TRAJECTORIES, render_clip

AZIMUTHS_RAD = np.radians(np.arange(0, 90, 10))
CAMERA_POSITIONS_M = np.stack(
    [3 * np.cos(AZIMUTHS_RAD), 3 * np.sin(AZIMUTHS_RAD), np.full(9, 1.5)], axis=-1
)
ORBIT_POSES = build_look_at_pose(CAMERA_POSITIONS_M, np.array([0.4, -0.2, 0.3]))
ORBIT_POSES_BY_CONVENTION = {
    PoseConvention.C2W_OPENCV: ORBIT_POSES,
    PoseConvention.C2W_BLENDER: ORBIT_POSES @ T_OPENCV_BLENDER,
    PoseConvention.W2C_OPENCV: np.linalg.inv(ORBIT_POSES),
    PoseConvention.W2C_BLENDER: np.linalg.inv(ORBIT_POSES @ T_OPENCV_BLENDER),
}


@pytest.mark.parametrize("convention", PoseConvention)
def test_convention_of_an_orbit_is_detected_and_converted(convention):
    matrices = ORBIT_POSES_BY_CONVENTION[convention]
    np.testing.assert_allclose(convert_to_opencv_c2w(matrices, convention), ORBIT_POSES, atol=1e-12)
    assert find_plausible_conventions(matrices, PoseConvention) == [convention]
    assert detect_convention_mismatch(matrices, convention, PoseConvention) is None


def test_detect_convention_mismatch_returns_blender_for_blender_axes_declared_as_opencv():
    matrices = ORBIT_POSES_BY_CONVENTION[PoseConvention.C2W_BLENDER]
    detected_convention = detect_convention_mismatch(
        matrices, PoseConvention.C2W_OPENCV, PoseConvention
    )
    assert detected_convention is PoseConvention.C2W_BLENDER


def read_as_opencv_c2w(clip, true_convention, T_new_world=None):
    """Return `clip` as it is misread if its file has `true_convention`."""
    T_world_camera = (
        clip.T_world_camera if T_new_world is None else T_new_world @ clip.T_world_camera
    )
    return replace(clip, T_world_camera=convert_from_opencv_c2w(T_world_camera, true_convention))


def test_option_values_name_every_convention():
    assert get_args(PoseConventionName) == tuple(PoseConvention)


@given(st.integers(0, 10**6))
def test_epipolar_error_is_zero_only_for_points_in_front_of_the_first_camera(seed):
    rng = np.random.default_rng(seed)
    baseline, rays_a = rng.normal(size=3), Rotation.random(20, rng=rng).apply([0, 0, 1])
    depths = rng.uniform(0.5, 5, (20, 1))

    def compute_errors_rad(points):
        rays_b = points / np.linalg.norm(points, axis=-1, keepdims=True)
        return compute_epipolar_errors_rad(rays_a, rays_b, baseline)

    assert compute_errors_rad(baseline + depths * rays_a).max() < 1e-6
    assert compute_errors_rad(baseline - depths * rays_a).min() > 1e-4


@pytest.mark.parametrize("move", ["orbit", "dolly", "pan"])
@pytest.mark.parametrize("convention", list(PoseConvention)[1:])
def test_images_reveal_the_convention_in_a_y_up_world(move, convention):
    clip = read_as_opencv_c2w(render_clip(TRAJECTORIES[move]), convention, T_Y_UP_WORLD)
    with pytest.raises(DataError, match=f"feature matches.*--pose-convention .*{convention}"):
        check_cameras_against_images([clip], ConventionAssumption(is_stated=True))


@pytest.mark.parametrize("move", TRAJECTORIES)
@pytest.mark.parametrize("has_uniform_floor", [False, True])
def test_correct_cameras_pass_with_noise_and_moving_objects(move, has_uniform_floor):
    clip = render_clip(TRAJECTORIES[move], has_uniform_floor)
    rng = np.random.default_rng(0)
    rotations = Rotation.from_rotvec(rng.normal(0, 0.2, (9, 3)), degrees=True).as_matrix()
    noisy_poses = clip.T_world_camera @ build_pose(rotations, rng.normal(0, 0.005, (9, 3)))
    clip = replace(clip, T_world_camera=T_Y_UP_WORLD @ noisy_poses)
    assert PoseConvention.C2W_OPENCV in check_cameras_against_images([clip], ConventionAssumption())
    check_cameras([clip], ConventionAssumption())


@pytest.mark.parametrize(
    "corrupt_poses",
    [
        pytest.param(lambda T: T @ np.diag([-1, -1, 1, 1]), id="pytorch3d_axes"),
        pytest.param(lambda T: T[:, :, [1, 0, 2, 3]] * [1, 1, -1, 1], id="llff_axes"),
        pytest.param(lambda T: T[[3, 8, 0, 5, 1, 7, 2, 6, 4]], id="shuffled"),
    ],
)
def test_cameras_that_contradict_the_images_are_rejected(corrupt_poses):
    clip = render_clip(TRAJECTORIES["orbit"])
    clip = replace(clip, T_world_camera=corrupt_poses(clip.T_world_camera))
    with pytest.raises(DataError, match="the cameras don't match the images"):
        check_cameras_against_images([clip], ConventionAssumption())


@pytest.mark.parametrize("first_azimuth_deg", [10, 150])
def test_clips_that_start_at_the_identity_pose_must_start_with_the_same_view(first_azimuth_deg):
    clips = []
    for azimuths_deg in (np.linspace(10, 30, 9), first_azimuth_deg - np.linspace(0, 20, 9)):
        clip = render_clip(compute_orbit_poses(np.zeros(3), 2, azimuths_deg, 40))
        relative_poses = np.linalg.inv(clip.T_world_camera[0]) @ clip.T_world_camera
        clips.append(replace(clip, T_world_camera=relative_poses))
    if first_azimuth_deg == 10:
        assert PoseConvention.C2W_OPENCV in check_cameras_against_images(
            clips, ConventionAssumption()
        )
    else:
        with pytest.raises(DataError, match=r"one (right-handed )?world frame"):
            check_cameras_against_images(clips, ConventionAssumption())


def test_images_reveal_the_axes_of_static_cameras_in_two_clips():
    clips = [render_clip(TRAJECTORIES["orbit"][[index] * 9]) for index in (0, 2)]
    assert check_cameras_against_images(clips, ConventionAssumption()) == [
        PoseConvention.C2W_OPENCV
    ]
    clips = [read_as_opencv_c2w(clip, PoseConvention.C2W_BLENDER, T_Y_UP_WORLD) for clip in clips]
    with pytest.raises(DataError, match=r"pass --pose-convention c2w-opengl$"):
        check_cameras(clips, ConventionAssumption())


@pytest.mark.parametrize(
    ("move", "T_new_world"), [("orbit", T_Y_UP_WORLD), ("truck", None), ("dolly", None)]
)
def test_layout_reveals_opengl_axes_without_texture_unless_the_convention_is_stated(
    move, T_new_world
):
    clip = render_clip(TRAJECTORIES[move], has_uniform_floor=True)
    clip = read_as_opencv_c2w(clip, PoseConvention.C2W_BLENDER, T_new_world)
    with pytest.raises(
        DataError,
        match=r"upright or aimed at one point\. To convert them, pass --pose-convention c2w-opengl",
    ):
        check_cameras([clip], ConventionAssumption())
    check_cameras([clip], ConventionAssumption.from_name("c2w-opencv"))


def test_suggested_convention_must_be_excluded_by_evidence():
    assumption = ConventionAssumption(suggested_convention=PoseConvention.C2W_BLENDER)
    truck_clip, dolly_clip = (
        read_as_opencv_c2w(render_clip(TRAJECTORIES[move]), PoseConvention.C2W_OPENCV, T_Y_UP_WORLD)
        for move in ("truck", "dolly")
    )
    check_cameras([dolly_clip], assumption)
    # A truck has the same relative poses with either camera axes.
    with pytest.raises(DataError, match="the file's keys suggest it"):
        check_cameras([truck_clip], assumption)


def test_reference_poses_reveal_opengl_axes_of_a_short_arc():
    T_world_camera = compute_orbit_poses(np.zeros(3), 2, np.linspace(0, 8, 9), 15)
    check_convention_against_reference(T_world_camera, T_world_camera, ConventionAssumption())
    with pytest.raises(DataError, match="--pose-convention c2w-opengl"):
        check_convention_against_reference(
            T_world_camera, T_world_camera @ T_OPENCV_BLENDER, ConventionAssumption()
        )
