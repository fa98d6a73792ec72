import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from blenderobj_eval.depth_estimation.meshes import Mesh, rasterize_meshes, rasterize_static_mesh
from blenderobj_eval.depth_estimation.views import PinholeCamera
from blenderobj_eval.geometry import poses
from blenderobj_eval.render import rig
from tests import synthetic

IMAGE_SIZE_PX = 96, 64
GRID_AXES = [0.3 * np.sinh(np.linspace(-0.8, 0.8, sample_count)) for sample_count in (40, 44, 48)]
GRID_POINTS = np.stack(np.meshgrid(*GRID_AXES, indexing="ij"), -1)


def make_sphere_mesh(radius_m):
    return Mesh.from_zero_level_set(np.linalg.norm(GRID_POINTS, axis=-1) - radius_m, GRID_AXES)


@pytest.mark.slow
@given(st.integers(0, 99), st.integers(0, 2), st.integers(0, 8))
def test_rasterized_spheres_match_ray_tracing(scene_index, trajectory_index, frame_index):
    T_world_camera = synthetic.create_orbits(scene_index)[trajectory_index].T_world_camera[
        frame_index
    ]
    camera = PinholeCamera(rig.compute_intrinsics(*IMAGE_SIZE_PX), T_world_camera, IMAGE_SIZE_PX)
    T_world_object = synthetic.compute_object_poses(scene_index, frame_count=9)[frame_index]
    ground_truth_layers = synthetic.render_frame(
        scene_index=0,
        K=camera.K,
        T_world_camera=T_world_camera,
        T_world_object=T_world_object,
        size=IMAGE_SIZE_PX,
    )
    inverse_depth, instance_ids = rasterize_meshes(
        list(map(make_sphere_mesh, synthetic.SPHERE_RADII_M)), T_world_object, camera
    )
    assert (instance_ids != ground_truth_layers["instances"]).sum() <= 0.05 * (
        ground_truth_layers["instances"] > 0
    ).sum()
    is_same_object = (instance_ids > 0) & (instance_ids == ground_truth_layers["instances"])
    assert (
        np.percentile(
            np.abs(
                1000 / inverse_depth[is_same_object]
                - ground_truth_layers["depth_mm"][is_same_object]
            ),
            90,
        )
        < 3
    )


@given(st.tuples(*[st.floats(-0.6, 0.6)] * 3))
def test_plane_is_rasterized_without_gaps_and_nan_leaves_a_hole(rotation_vector):
    normal = Rotation.from_rotvec(rotation_vector).apply([0, 0, 1])
    signed_distances = GRID_POINTS @ normal
    T_world_camera = poses.build_pose(np.eye(3), np.array([0, 0, -1.0]))
    camera = PinholeCamera(
        np.array([[400, 0, 47.5], [0, 400, 31.5], [0, 0, 1]]), T_world_camera, IMAGE_SIZE_PX
    )
    expected_inverse_depth = (
        synthetic.compute_ray_directions(camera.K, T_world_camera, IMAGE_SIZE_PX)
        @ normal
        / normal[2]
    )
    np.testing.assert_allclose(
        rasterize_static_mesh(Mesh.from_zero_level_set(signed_distances, GRID_AXES), camera),
        expected_inverse_depth,
        atol=1e-3,
    )
    signed_distances[GRID_POINTS[..., 0] > 0] = np.nan
    inverse_depth = rasterize_static_mesh(
        Mesh.from_zero_level_set(signed_distances, GRID_AXES), camera
    )
    assert inverse_depth[:, :38].all() and not inverse_depth[:, 48:].any()


def test_scalar_field_without_zero_crossing_rasterizes_to_zero_inverse_depth():
    camera = PinholeCamera(rig.compute_intrinsics(*IMAGE_SIZE_PX), np.eye(4), IMAGE_SIZE_PX)
    assert not rasterize_static_mesh(
        Mesh.from_zero_level_set(np.ones(GRID_POINTS.shape[:3]), GRID_AXES), camera
    ).any()
