"""Test the built-in rigs and rig files, without Blender."""

from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from blenderobj_eval.dataset.patterns import SUPPORTED_FRAME_COUNTS
from blenderobj_eval.dataset.schemas import Transforms
from blenderobj_eval.errors import DataError
from blenderobj_eval.geometry import intrinsics, poses
from blenderobj_eval.geometry.pose_convention import (
    PoseConvention,
    convert_from_opencv_c2w,
    detect_convention_mismatch,
)
from blenderobj_eval.render.rig_file import read_rig
from blenderobj_eval.render.rigs import moves, orbit
from blenderobj_eval.storage import json_io

seed_strategy, scene_index_strategy = st.integers(0, 10**6), st.integers(0, 500)
IMAGE_SIZE_PX = 832, 480


def make_orbit_trajectories(scene_index=0, frame_count=9, seed=0):
    return orbit.rig(seed, scene_index, frame_count, IMAGE_SIZE_PX).trajectories


@pytest.mark.parametrize("seed", [0, 1, 7])
def test_orbit_rig_mean_view_angles_and_baselines_match_expected_values(seed):
    T_world_camera = np.array(
        [
            [
                trajectory.T_world_camera[:81]
                for trajectory in make_orbit_trajectories(scene_index, frame_count=81, seed=seed)
            ]
            for scene_index in range(50)
        ]
    )
    for (first_index, second_index), (expected_angle_deg, expected_baseline_m) in {
        (0, 2): (54.6, 1.36),
        (1, 2): (74.8, 1.75),
        (0, 1): (88.5, 2.03),
    }.items():
        assert poses.compute_view_angle_deg(
            T_world_camera[:, first_index], T_world_camera[:, second_index]
        ).mean() == pytest.approx(expected_angle_deg, abs=8)
        assert poses.compute_baseline_m(
            T_world_camera[:, first_index], T_world_camera[:, second_index]
        ).mean() == pytest.approx(expected_baseline_m, abs=0.2)


@given(
    seed_strategy,
    scene_index_strategy,
    st.sampled_from([count for count in SUPPORTED_FRAME_COUNTS if count <= 81]),
)
def test_orbit_rig_with_fewer_frames_covers_the_same_arc(seed, scene_index, frame_count):
    for short_trajectory, full_trajectory in zip(
        make_orbit_trajectories(scene_index, frame_count, seed),
        make_orbit_trajectories(scene_index, frame_count=81, seed=seed),
        strict=True,
    ):
        assert (
            len(full_trajectory.T_world_camera) == 100
            and poses.find_rigidity_violation(short_trajectory.T_world_camera, tolerance=1e-12)
            is None
        )
        assert np.allclose(
            short_trajectory.T_world_camera[[0, frame_count - 1]],
            full_trajectory.T_world_camera[[0, 80]],
        )
        assert np.allclose(
            poses.transform_points(short_trajectory.T_world_camera[3], np.array([0, 0, 1.5])),
            orbit.LOOK_AT_POINT_M,
        )


def test_orbit_rig_captions_match_the_initial_camera_direction():
    for trajectory in make_orbit_trajectories(scene_index=0, frame_count=81):
        T_first_second = (
            poses.invert_pose(trajectory.T_world_camera[0]) @ trajectory.T_world_camera[1]
        )
        assert T_first_second[0, 3] > 0 and "right" in trajectory.caption


@given(seed_strategy, scene_index_strategy, st.sampled_from(SUPPORTED_FRAME_COUNTS))
def test_moves_rig_targets_start_at_the_source_pose_and_move_in_the_named_direction(
    seed, scene_index, frame_count
):
    source_trajectory, *target_trajectories = moves.rig(
        seed, scene_index, frame_count, IMAGE_SIZE_PX
    ).trajectories
    assert np.degrees(2 * np.arctan(416 / source_trajectory.K[0, 0])) == pytest.approx(53)
    for trajectory in target_trajectories:
        T_world_camera = trajectory.T_world_camera
        move_name, direction_name = trajectory.name.split("_")
        assert np.array_equal(
            T_world_camera[0], source_trajectory.T_world_camera[0]
        ) and not poses.find_rigidity_violation(T_world_camera, tolerance=1e-12)
        T_first_last = poses.invert_pose(T_world_camera[0]) @ T_world_camera[-1]
        motion_direction = (
            T_first_last[:3, 2] if move_name in ("pan", "tilt") else T_first_last[:3, 3]
        )
        signed_axis_number = {"left": -1, "right": 1, "up": -2, "down": 2, "out": -3, "in": 3}[
            direction_name
        ]
        assert (
            np.sign(signed_axis_number) * motion_direction[abs(signed_axis_number) - 1] > 0.1
            and direction_name in trajectory.caption
        )
        assert np.abs(T_world_camera[:, 2, 0]).max() < 1e-12  # the camera has no roll
        assert (poses.compute_baseline_m(T_world_camera[0], T_world_camera[-1]) < 1e-12) == (
            move_name in ("pan", "tilt")
        )
        if "amount_deg" in trajectory.metadata:
            assert poses.compute_rotation_angle_deg(
                T_world_camera[0], T_world_camera[-1]
            ) == pytest.approx(trajectory.metadata["amount_deg"])
        else:
            assert poses.compute_baseline_m(T_world_camera[0], T_world_camera[-1]) == pytest.approx(
                trajectory.metadata["amount_m"]
            )


@pytest.mark.slow
@given(seed_strategy)
def test_moves_rig_cases_of_twenty_scenes_are_balanced_by_move_size_and_source(seed):
    cases = [
        case
        for scene_index in range(20)
        for case in moves.rig(seed, scene_index, frame_count=81, size=IMAGE_SIZE_PX).cases
    ]
    forward_cases = [case for case in cases if case.pattern == "forward" and "size" in case.groups]
    counts_by_move_and_size = Counter((case.target, case.groups["size"]) for case in forward_cases)
    assert (
        len(cases) == 400
        and len(counts_by_move_and_size) == 30
        and set(counts_by_move_and_size.values()) == {6, 7}
    )
    assert {case.pattern for case in cases} == {
        "forward",
        "backward",
        "zigzag",
        "slowmo",
        "bullettime_40",
    }
    assert sum(case.target == case.source for case in cases) == 100
    assert 180 <= sum(case.groups["source"] == "static_source" for case in cases) <= 220


RIG_TOML = """
source = "still"
patterns = ["forward", "backward"]

[paths.still]
keyframes = [{eye = [0, -2, 1]}]  # a comment

[paths.swoop]
caption = "The camera swoops."
patterns = ["slowmo"]
keyframes = [
  {eye = [0, -2, 1]},
  {eye = [1.4, -1.4, 0.8], roll_deg = 10},
  {eye = [2, 0, 0.5], look_at = [0, 0, 0.5], fov_deg = 30},
]
"""


def load_rig_text(directory, rig_toml, frame_count=9):
    """Write `rig_toml` to rig.toml in `directory`, and return the parsed camera rig."""
    (directory / "rig.toml").write_text(rig_toml)
    return read_rig(directory / "rig.toml", frame_count, IMAGE_SIZE_PX).camera_rig


def test_read_rig_interpolates_keyframe_position_roll_and_field_of_view(tmp_path):
    camera_rig = load_rig_text(tmp_path, RIG_TOML)
    static_trajectory, moving_trajectory = camera_rig.trajectories
    assert [(case.target, case.pattern) for case in camera_rig.cases] == [
        ("still", "backward"), ("swoop", "forward"), ("swoop", "slowmo"),
    ]  # fmt: skip
    assert np.allclose(static_trajectory.T_world_camera, moving_trajectory.T_world_camera[0])
    assert np.allclose(
        moving_trajectory.T_world_camera[::4, :3, 3], [[0, -2, 1], [1.4, -1.4, 0.8], [2, 0, 0.5]]
    )
    assert np.allclose(moving_trajectory.T_world_camera[-1, :3, 2], [-1, 0, 0])
    assert np.allclose(
        np.degrees(2 * np.arctan(416 / moving_trajectory.K[:, 0, 0]))[[0, 2, 4, 8]],
        [53, 53, 53, 30],
    )
    T_world_upright_camera = poses.build_look_at_pose(
        np.array([1.4, -1.4, 0.8]), np.array([0, 0, 0.3])
    )
    roll_rotation = Rotation.from_matrix(
        (poses.invert_pose(T_world_upright_camera) @ moving_trajectory.T_world_camera[4])[:3, :3]
    )
    assert np.allclose(roll_rotation.as_rotvec(degrees=True), [0, 0, 10])


def test_read_rig_interpolation_does_not_overshoot_keyframe_heights(tmp_path):
    keyframes_toml = "{eye=[0,-2,1.5],time=0}, {eye=[0.3,-2,0.4],time=0.15}, {eye=[2,0,0.4],time=1}"
    (trajectory,) = load_rig_text(
        tmp_path, f"source='a'\npatterns=['all']\npaths.a.keyframes=[{keyframes_toml}]"
    ).trajectories
    assert trajectory.T_world_camera[:, 2, 3].min() == pytest.approx(0.4)


def interpolate_positions(directory, positions_m, times, frame_count=81):
    """Return the camera positions of a rig whose keyframes have `positions_m` and `times`."""
    keyframes_toml = ", ".join(
        f"{{eye = {list(position)}, look_at = [0, 100, 0], time = {time}}}"
        for position, time in zip(positions_m, times, strict=True)
    )
    rig_toml = f"source='a'\npatterns=['backward']\npaths.a.keyframes=[{keyframes_toml}]"
    return load_rig_text(directory, rig_toml, frame_count).trajectories[0].T_world_camera[:, :3, 3]


@pytest.mark.parametrize("middle_time", [0.025, 0.1, 0.5, 0.9])
def test_swoop_stays_within_its_keyframes_radius_for_any_timing(tmp_path, middle_time):
    keyframe_positions_m = [(0, -2, 1), (1.4, -1.4, 0.9), (2, 0, 0.6)]
    positions_m = interpolate_positions(tmp_path, keyframe_positions_m, [0, middle_time, 1])
    radii_m = np.hypot(*positions_m[:, :2].T)
    assert radii_m.min() > 1.95 and radii_m.max() < 2.02
    assert np.allclose(positions_m[[0, round(80 * middle_time), 80]], keyframe_positions_m)


@given(
    st.lists(st.tuples(*[st.integers(-300, 300)] * 3), min_size=3, max_size=6),
    st.lists(st.integers(1, 79), min_size=4, max_size=4, unique=True),
)
def test_each_segment_stays_near_the_bounding_box_of_its_keyframes(
    tmp_path, positions_cm, inner_frame_indices
):
    keyframe_positions_m = np.array(positions_cm) / 100
    frame_indices = np.array([0, *sorted(inner_frame_indices[: len(positions_cm) - 2]), 80])
    positions_m = interpolate_positions(tmp_path, keyframe_positions_m.tolist(), frame_indices / 80)
    assert np.allclose(positions_m[frame_indices], keyframe_positions_m)
    for start_index, end_index in pairwise(frame_indices):
        segment_m = positions_m[start_index : end_index + 1]
        ends_m = segment_m[[0, -1]]
        excess_m = np.linalg.norm(segment_m - segment_m.clip(ends_m.min(0), ends_m.max(0)), axis=1)
        assert excess_m.max() <= 0.25 * np.linalg.norm(ends_m[1] - ends_m[0]) + 1e-9


def test_unevenly_spaced_collinear_keyframes_give_a_straight_monotone_path(tmp_path):
    positions_m = interpolate_positions(
        tmp_path, [(0, 0, 1), (0.02, 0.01, 1.005), (2, 1, 1.5)], [0, 0.5, 1]
    )
    assert (np.diff(positions_m[:, 0]) >= 0).all()
    assert np.allclose(positions_m, [0, 0, 1] + positions_m[:, :1] * [1, 0.5, 0.25])


CAMERA_FILE_RIG_TOML = "source = 'a'\npatterns = ['backward']\n[paths.a]\ncameras = '{}'\n"


@pytest.mark.parametrize("convention", ["c2w-opengl", "w2c-opencv", "w2c-opengl"])
def test_rig_poses_in_another_convention_are_rejected_unless_it_is_stated(tmp_path, convention):
    T_world_camera = make_orbit_trajectories()[0].T_world_camera[:9]
    matrices = convert_from_opencv_c2w(T_world_camera, PoseConvention(convention))
    np.save(tmp_path / "a.npy", matrices[:, :3].round(5))
    rig_toml, statement = CAMERA_FILE_RIG_TOML.format("a.npy"), f'pose_convention = "{convention}"'
    with pytest.raises(DataError, match=f"a.npy: .*To convert them, set {statement}"):
        load_rig_text(tmp_path, rig_toml)
    (trajectory,) = load_rig_text(tmp_path, rig_toml + statement).trajectories
    assert np.allclose(trajectory.T_world_camera, T_world_camera, atol=1e-4)


def test_rig_reads_a_nerf_synthetic_file_and_rejects_keys_that_it_cannot_honor(tmp_path):
    T_world_camera = make_orbit_trajectories()[0].T_world_camera[:9]
    frames = [
        {"file_path": f"./train/r_{index + 5}", "transform_matrix": matrix}
        for index, matrix in enumerate((T_world_camera @ poses.T_OPENCV_BLENDER).tolist())
    ]
    document = {"camera_angle_x": np.pi / 2, "frames": frames[::-1]}
    json_io.write_json(tmp_path / "a.json", document)
    rig_toml = CAMERA_FILE_RIG_TOML.format("a.json")
    (trajectory,) = load_rig_text(tmp_path, rig_toml).trajectories
    assert np.allclose(trajectory.T_world_camera, T_world_camera)
    assert np.allclose(trajectory.K, intrinsics.build_intrinsics(416, 416, 415.5, 239.5))
    with pytest.raises(DataError, match=r"has fov_deg, but a\.json gives the intrinsics"):
        load_rig_text(tmp_path, rig_toml + "fov_deg = 40")
    json_io.write_json(tmp_path / "a.json", document | {"k1": 0.1})
    with pytest.raises(DataError, match=r"k1 is 0\.1, but lens distortion is not supported"):
        load_rig_text(tmp_path, rig_toml)


@pytest.mark.parametrize("rig", [orbit.rig, moves.rig])
@pytest.mark.parametrize("scene_index", range(6))
def test_layout_check_accepts_built_in_trajectories(rig, scene_index):
    for trajectory in rig(0, scene_index, 9, IMAGE_SIZE_PX).trajectories:
        declared_convention = PoseConvention.C2W_OPENCV
        assert not detect_convention_mismatch(
            trajectory.T_world_camera, declared_convention, PoseConvention
        )


def test_read_rig_keeps_camera_file_poses_and_resizes_intrinsics(tmp_path):
    npy_poses, json_poses, _ = (
        trajectory.T_world_camera[:9] for trajectory in make_orbit_trajectories()
    )
    np.save(tmp_path / "a.npy", npy_poses)
    json_io.write_json(
        tmp_path / "b.json",
        Transforms.from_arrays(
            (416, 240), 30, json_poses, intrinsics.build_intrinsics(fx=300, fy=310, cx=200, cy=120)
        ),
    )
    camera_rig = load_rig_text(
        tmp_path, "fov_deg = 90\n[paths]\na.cameras = 'a.npy'\nb.cameras = 'b.json'"
    )
    npy_trajectory, json_trajectory = camera_rig.trajectories
    assert np.array_equal(npy_trajectory.T_world_camera, npy_poses) and np.array_equal(
        json_trajectory.T_world_camera, json_poses
    )
    assert npy_trajectory.K[0, 0] == 416 and np.allclose(
        json_trajectory.K, intrinsics.build_intrinsics(fx=600, fy=620, cx=400.5, cy=240.5)
    )
    assert camera_rig.cases == []
    with pytest.raises(
        DataError, match=r"a\.npy: contains matrices of shape \(9, 4, 4\), but --frames 17"
    ):
        load_rig_text(tmp_path, "[paths]\na.cameras = 'a.npy'", frame_count=17)


@pytest.mark.parametrize(
    ("original_text", "replacement_text", "expected_pattern"),
    [
        ('source = "still"', 'source = "stil"', "not among the paths"),
        ('source = "still"', "source = “still”", "line 2"),
        ("roll_deg", "roll", r"paths.swoop.keyframes.1: unknown key roll .*roll_deg"),
        ("[2, 0, 0.5]", "[2, 0]", "eye: List should have at least 3"),
        ("[2, 0, 0.5]", "[2, 0, true]", "eye.2: .*number"),
        ("[paths.swoop]", "[[paths.swoop]]", "expected one table"),
        ("paths.swoop", "paths.Still", "only in letter case"),
        ("{eye = [0, -2, 1]}]", "{eye = [0, -1, 1.5]}, {eye = [0, 1.1, 1.5]}]", "the image flips"),
        ("slowmo", "slow", "paths.swoop: unknown pattern slow"),
        ("[2, 0, 0.5]", "[0, 0, 2]", "paths.swoop: at frame 8 the eye"),
        ("roll_deg = 10", "time = 0.5", "every keyframe a time"),
        ("paths.swoop", "paths.a__b", "can't be part of a case id"),
        ("fov_deg = 30", "fov_deg = 0", "fov_deg"),
        ('source = "still"', "", "name a source"),
        (
            "[paths.swoop]",
            "[paths.twin]\nkeyframes = [{eye = [0, -2, 1]}]\n[paths.swoop]",
            "cameras of still",
        ),
    ],
)
def test_invalid_rig_file_error_names_the_cause(
    tmp_path, original_text, replacement_text, expected_pattern
):
    with pytest.raises(DataError, match=f"rig.toml: .*{expected_pattern}"):
        load_rig_text(tmp_path, RIG_TOML.replace(original_text, replacement_text))
