"""Test the generated environments and motions, without Blender."""

from collections import Counter
from functools import partial

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from blenderobj_eval.execution import executor
from blenderobj_eval.geometry import poses
from blenderobj_eval.render import environments, primitives
from blenderobj_eval.render.caption_text import extract_descriptive_words
from blenderobj_eval.render.compose import compose_scene, generate_environment
from blenderobj_eval.render.motions import MOTIONS, thrown
from blenderobj_eval.render.options import RenderOptions
from blenderobj_eval.render.rigs import RIGS
from blenderobj_eval.render.scene_spec import FPS, SceneSpec
from blenderobj_eval.render.solids import triangulate_primitives

seed_strategy = st.integers(0, 10**6)
three_example_settings = settings(max_examples=3, phases=[Phase.generate])
MOTION_NAME_PARAMS = [
    pytest.param(name, marks=[pytest.mark.render] if name == "thrown" else [])
    for name in MOTIONS.names
]
GRAY_MATERIAL = primitives.make_plain_material(np.random.default_rng(0), "808080")


def compute_signed_volume(mesh):
    """Return the signed volume of `mesh`.

    It equals the enclosed volume only if the mesh is closed and its triangles face outward.
    """
    return np.linalg.det(mesh.points[mesh.triangles]).sum() / 6


@given(
    st.tuples(*[st.floats(0.05, 2)] * 3), st.tuples(*[st.floats(-180, 180)] * 3), st.floats(0.5, 3)
)
def test_primitive_meshes_are_closed_and_have_expected_volume(size_m, rotation_deg, scale):
    x, y, z = size_m
    for primitive, expected_volume_m3 in (
        (primitives.make_box(size_m, (1, 2, 3), GRAY_MATERIAL, edge_radius_m=0.001), x * y * z),
        (primitives.make_ellipsoid(size_m, (1, 2, 3), GRAY_MATERIAL), np.pi / 6 * x * y * z),
        (
            primitives.make_cylinder(x, z, (1, 2, 3), GRAY_MATERIAL, edge_radius_m=0.001),
            np.pi * x * x * z,
        ),
        (
            primitives.make_cylinder(
                x, z, (1, 2, 3), GRAY_MATERIAL, edge_radius_m=0.001, top_radius_m=0.0001
            ),
            np.pi / 3 * x * x * z,
        ),
    ):
        mesh = triangulate_primitives(
            primitives.transform_primitives([primitive], (-4, 0, 1), rotation_deg, scale)
        )
        assert compute_signed_volume(mesh) == pytest.approx(expected_volume_m3 * scale**3, rel=0.07)
        assert (((mesh.points - mesh.points.mean(0)) * mesh.normals).sum(1) > 0).all()


@pytest.mark.slow
@pytest.mark.parametrize("environment_name", environments.ENVIRONMENTS.names)
@three_example_settings
@given(seed=seed_strategy)
def test_environment_leaves_motion_and_camera_regions_empty(environment_name, seed):
    environment = generate_environment(seed, scene_index=0, environment_name=environment_name)
    assert (
        environment
        == generate_environment(seed, scene_index=0, environment_name=environment_name)
        != generate_environment(seed, scene_index=1, environment_name=environment_name)
    )
    x, y, z = triangulate_primitives(environment.primitives).points.T
    radius_m = np.hypot(x, y)
    is_at_camera_height = (z > environments.MIN_CAMERA_HEIGHT_M) & (
        z < environments.MAX_CAMERA_HEIGHT_M
    )
    is_in_aisle = (
        (np.abs(x) < environments.AISLE_WIDTH_M / 2) & (y < 0) & (y > -environments.AISLE_LENGTH_M)
    )
    assert not (
        is_at_camera_height & (is_in_aisle | (radius_m < environments.CAMERA_RADIUS_M))
    ).any()
    assert not (
        (radius_m < environments.MOTION_RADIUS_M)
        & (z > 0.01)
        & (z < environments.MAX_CAMERA_HEIGHT_M)
    ).any()


@pytest.mark.parametrize("rig_name", RIGS.names)
@given(seed=seed_strategy, scene_index=st.integers(0, 99))
def test_built_in_rigs_stay_inside_the_camera_region(rig_name, seed, scene_index):
    trajectories = RIGS[rig_name](seed, scene_index, frame_count=81, size=(64, 48)).trajectories
    x, y, z = np.concatenate([trajectory.T_world_camera[:, :3, 3] for trajectory in trajectories]).T
    is_in_aisle = (np.abs(x) < 0.01) & (y > -environments.AISLE_LENGTH_M)
    assert (is_in_aisle | (np.hypot(x, y) < environments.CAMERA_RADIUS_M)).all()
    assert z.min() > environments.MIN_CAMERA_HEIGHT_M and z.max() < environments.MAX_CAMERA_HEIGHT_M


@pytest.mark.slow
@pytest.mark.parametrize("motion_name", MOTION_NAME_PARAMS)
@three_example_settings
@given(seed=seed_strategy)
def test_motion_is_rigid_smooth_and_within_bounds(motion_name, seed):
    spec, motion = compose_scene(seed, 0, "landscape", MOTIONS[motion_name])
    T_world_object = motion.T_world_object[:100]
    assert SceneSpec.model_validate_json(spec.model_dump_json()) == spec
    assert (
        all(name.split()[-1] in spec.description for name in motion.object_names)
        and motion.warning is None
    )
    assert T_world_object.shape[1] == len(spec.objects) and not poses.find_rigidity_violation(
        T_world_object.reshape(-1, 4, 4), tolerance=1e-9
    )
    for body, T_world_body in zip(spec.objects, T_world_object.swapaxes(0, 1), strict=True):
        points = poses.transform_points(
            T_world_body[:, None], triangulate_primitives(body.pieces).points[::7]
        )
        max_displacements_m = np.linalg.norm(np.diff(points, axis=0), axis=-1).max(1)
        assert max_displacements_m.mean() * FPS > 0.1 and max_displacements_m.max() * FPS < 4, (
            body.name
        )
        assert points[..., 2].min() > -0.01 and points[:81, :, 2].max() < 1.35, body.name
        assert np.hypot(*points[:81, :, :2].T).max() < environments.MOTION_RADIUS_M, body.name


def find_part_indices(motion, part_name):
    """Return the indices of the bodies of `motion` whose part name contains `part_name`."""
    return [i for i, body in enumerate(motion.bodies) if part_name in body.name.split(" of ")[0]]


@given(seed_strategy)
@three_example_settings
def test_figures_motion_foot_does_not_slide_or_detach_from_shin(seed):
    motion = MOTIONS["figures"](np.random.default_rng(seed))
    T_world_foot, T_world_shin = (
        motion.T_world_object[:, find_part_indices(motion, part_name)]
        for part_name in ("foot", "shin")
    )
    is_grounded = T_world_foot[..., 2, 3] < T_world_foot[..., 2, 3].min() + 1e-9
    slip_m = poses.compute_baseline_m(T_world_foot[1:], T_world_foot[:-1])[
        is_grounded[1:] & is_grounded[:-1]
    ]
    assert is_grounded.mean() > 0.55 and slip_m.max() < 1e-3
    ankle_positions = (poses.invert_pose(T_world_shin) @ T_world_foot)[..., :3, 3].reshape(-1, 3)
    assert np.ptp(ankle_positions, axis=0).max() < 0.01


@given(seed_strategy)
@three_example_settings
def test_vehicles_motion_wheels_roll_without_slipping(seed):
    motion = MOTIONS["vehicles"](np.random.default_rng(seed))
    T_world_wheel = motion.T_world_object[:, find_part_indices(motion, "wheel")]
    world_contact_points = T_world_wheel[1:-1, :, :3, 3] * [1, 1, 0]
    wheel_contact_points = poses.transform_points(
        poses.invert_pose(T_world_wheel[1:-1]), world_contact_points
    )
    slip_vectors = poses.transform_points(
        T_world_wheel[2:], wheel_contact_points
    ) - poses.transform_points(T_world_wheel[:-2], wheel_contact_points)
    assert (
        np.linalg.norm(slip_vectors, axis=-1)
        < 0.05 * poses.compute_baseline_m(T_world_wheel[2:], T_world_wheel[:-2])
    ).all()


@given(seed_strategy, st.integers(2, 10))
@three_example_settings
def test_thrown_objects_start_without_overlap(seed, object_count):
    radii_m = np.linspace(0.18, 0.22, object_count)
    positions_m = thrown.sample_initial_state(np.random.default_rng(seed), radii_m).positions_m
    gaps_m = (
        np.linalg.norm(positions_m[:, None] - positions_m, axis=-1) - radii_m[:, None] - radii_m
    )
    assert (gaps_m[np.triu_indices(object_count, 1)] > 0).all() and (
        positions_m[:, 2] > radii_m
    ).all()


def serialize_object_poses(scene_index):
    """Compose the scene `scene_index` with seed 0, and return the bytes of `T_world_object`."""
    environment_name, motion_name = RenderOptions().get_environment_and_motion(scene_index)
    return compose_scene(0, scene_index, environment_name, MOTIONS[motion_name])[
        1
    ].T_world_object.tobytes()


@pytest.mark.render
def test_compose_scene_poses_are_bit_identical_in_any_process_and_order():
    scene_indices = [0, 1, 2, 3, 5]
    tasks = [
        executor.Task("", partial(serialize_object_poses, scene_index))
        for scene_index in scene_indices[::-1]
    ]
    worker_results = executor.run_tasks(
        "",
        tasks,
        executor.ExecutionConfig(worker_count=2),
        executor.ResourceRequirements(use_subprocess=True),
    ).raise_on_error()
    assert worker_results[::-1] == list(map(serialize_object_poses, scene_indices))


def test_get_environment_and_motion_covers_every_combination():
    combinations = [
        RenderOptions().get_environment_and_motion(scene_index) for scene_index in range(16)
    ]
    assert len(set(combinations)) == 16 and max(Counter(sum(combinations[:4], ())).values()) == 1
    options = RenderOptions(setting=("room", "street"), motion=("thrown", "figures"))
    assert len({options.get_environment_and_motion(scene_index) for scene_index in range(4)}) == 4


@pytest.mark.parametrize(
    ("file_name", "expected_name"),
    [
        ("toys/Red_chair-02.glb", "Red chair"),
        ("teapot3.obj", "teapot"),
        ("의자.glb", "의자"),
        ("8476c4170df24cf5bbe6967222d1a42d.glb", ""),
        ("deadbeef-cafe-4bad-9abc-0123456789ab.glb", ""),
        ("fox_8476c417_v2_final.blend", "fox"),
        ("B07B4D499R.glb", ""),
        ("untitled.blend", ""),
    ],
)
def test_extract_name_removes_checksums_numbers_and_stop_words(file_name, expected_name):
    assert extract_descriptive_words(file_name) == expected_name


@pytest.mark.parametrize(
    "invalid_arguments",
    [
        ["--size", "33x20"], ["--size", "big"], ["--frames", "80"], ["--scenes", "0"],
        ["--suite", "moves"], ["--setting", "kitchen"], ["--motion", "thrown", "--assets", "."],
    ],
)  # fmt: skip
def test_render_rejects_invalid_options_before_creating_output_directory(
    cli, tmp_path, invalid_arguments
):
    assert invalid_arguments[0] in cli("render", tmp_path / "raw", *invalid_arguments, status=2).err
    assert not (tmp_path / "raw").exists()
