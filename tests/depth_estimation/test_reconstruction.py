"""Test the stages of the reconstruction on ray-traced images."""

from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from blenderobj_eval.dataset.clip import UNKNOWN_DEPTH_MM
from blenderobj_eval.depth_estimation import carving, layers, segmentation, stereo
from blenderobj_eval.depth_estimation.assignment import assign_vertices
from blenderobj_eval.depth_estimation.fusion import DepthObservation
from blenderobj_eval.depth_estimation.ground import Plane, fit_ground_plane
from blenderobj_eval.depth_estimation.hulls import carve_hull
from blenderobj_eval.depth_estimation.meshes import Mesh, rasterize_meshes
from blenderobj_eval.depth_estimation.object_shapes import LabeledHull, carve_object_mesh
from blenderobj_eval.depth_estimation.reconstruction import Reconstruction
from blenderobj_eval.depth_estimation.static_masks import compute_match_bits
from blenderobj_eval.depth_estimation.views import PinholeCamera, Viewpoint
from blenderobj_eval.geometry import poses
from blenderobj_eval.render import rig
from tests import synthetic

OBJECT_DISTANCE_M = 1.5
FLOOR_PLANE = Plane(np.array([0.0, 0, 1]), 0.0)


def render_viewpoint(T_world_camera, T_world_object, size):
    """Return a viewpoint with a bullet-time sample per entry of `T_world_object`, and its layers."""
    camera = PinholeCamera(rig.compute_intrinsics(*size), T_world_camera, size)
    frames = [
        synthetic.render_frame(0, camera.K, T_world_camera, object_poses, size)
        for object_poses in T_world_object
    ]
    images = [frame["rgb"] for frame in frames]
    return Viewpoint(camera, images, T_world_object, list(range(len(images)))), frames


@pytest.mark.parametrize(("origin_height_m", "has_ground"), [(0, True), (-0.5, False)])
def test_floor_is_the_ground_plane_unless_an_object_is_below_it(origin_height_m, has_ground):
    T_world_object = synthetic.compute_object_poses(0, 1)
    T_world_camera = synthetic.create_orbits()[0].T_world_camera[0]
    viewpoint, (frame,) = render_viewpoint(T_world_camera, T_world_object, (160, 96))
    inverse_depth = 1000 / np.where(frame["depth_mm"], frame["depth_mm"], np.nan)
    observation = DepthObservation(viewpoint.camera, T_world_object[0], inverse_depth)
    plane = fit_ground_plane([observation], np.array([[0, 0, origin_height_m]]), OBJECT_DISTANCE_M)
    assert (plane is not None) == has_ground
    if has_ground:
        assert [*plane.normal, plane.offset_m] == pytest.approx([0, 0, 1, 0], abs=1e-3)


@pytest.mark.slow
def test_smoothly_textured_floor_gets_the_depth_of_the_ground_plane():
    T_world_object = synthetic.compute_object_poses(0, 3)
    camera_poses = synthetic.create_orbits(frame_count=81)[0].T_world_camera[:21:3]
    viewpoints, frames = zip(
        *(render_viewpoint(pose, T_world_object, (416, 240)) for pose in camera_poses), strict=True
    )
    viewpoint, frame = viewpoints[3], frames[3][0]
    views_by_time = stereo.build_bullet_time_views(viewpoints)
    inverse_depth = stereo.estimate_inverse_depth(views_by_time[0], 3, OBJECT_DISTANCE_M)
    observation = DepthObservation(viewpoint.camera, T_world_object[0], inverse_depth)
    plane = fit_ground_plane([observation], T_world_object[..., :3, 3], OBJECT_DISTANCE_M)
    reconstruction = Reconstruction(Mesh.create_empty(), plane, [Mesh.create_empty()] * 3)
    neighbors_by_time = [stereo.select_neighbors(views, 3, [2]) for views in views_by_time]
    verify_depth = partial(
        layers._compute_verified_background_mask, viewpoint, neighbors_by_time, reconstruction
    )
    depth_mm = layers._render_background_depth_mm(viewpoint.camera, 1, reconstruction, verify_depth)

    is_sky = frame["depth_mm"] == 0
    is_floor = ~is_sky & (frame["instances"] == 0)
    is_correct = np.isclose(depth_mm, frame["depth_mm"], rtol=0.03)
    assert np.isfinite(inverse_depth)[is_floor].mean() < 0.5  # Stereo alone fails on this floor.
    assert is_correct[is_floor].mean() > 0.9
    assert (depth_mm[is_sky] > UNKNOWN_DEPTH_MM).mean() < 0.03


@pytest.mark.slow
def test_touching_objects_that_move_less_than_their_size_get_separate_shapes():
    T_world_object = synthetic.compute_object_poses(0, 9)[:5]
    T_world_object[..., :2, 3] *= 0.45
    camera_poses = np.concatenate([orbit.T_world_camera for orbit in synthetic.create_orbits()])
    viewpoints, frames = zip(
        *(render_viewpoint(pose, T_world_object, (128, 76)) for pose in camera_poses), strict=True
    )
    match_bits = [compute_match_bits(viewpoint.images) for viewpoint in viewpoints]
    color_log_odds = segmentation.fit_color_log_odds(viewpoints, match_bits)
    segmented_viewpoints = [
        segmentation.segment_viewpoint(viewpoint, bits, color_log_odds)
        for viewpoint, bits in zip(viewpoints, match_bits, strict=True)
    ]
    hull = carve_hull(2, segmented_viewpoints, [], FLOOR_PLANE, OBJECT_DISTANCE_M)
    object_indices = assign_vertices(hull, segmented_viewpoints, OBJECT_DISTANCE_M)
    labeled_hulls = [LabeledHull.from_vertex_assignment(hull, object_indices)]
    meshes = [carve_object_mesh(labeled_hulls, segmented_viewpoints, 0.015, i) for i in range(3)]

    labels = np.array(
        [rasterize_meshes(meshes, T_world_object[0], view.camera)[1] for view in viewpoints]
    )
    expected_labels = np.array([samples[0]["instances"] for samples in frames])
    for label in (1, 2, 3):
        mask, expected_mask = labels == label, expected_labels == label
        assert (mask & expected_mask).sum() / (mask | expected_mask).sum() > 0.7


def test_object_without_a_hull_has_an_empty_mesh():
    assert len(carve_object_mesh([], [], pixel_size_m=0.01, object_index=0).triangles) == 0


@settings(max_examples=20, deadline=None, derandomize=True)
@given(seed=st.integers(0, 1000), view_count=st.integers(1, 40), max_fraction=st.floats(0.2, 0.8))
def test_pruning_changes_no_empty_fraction_below_the_maximum(seed, view_count, max_fraction):
    rng = np.random.default_rng(seed)
    camera = PinholeCamera(rig.compute_intrinsics(16, 16), np.eye(4), (16, 16))
    silhouettes = [
        carving.Silhouette(
            camera.compute_projection_matrix(poses.build_pose(np.eye(3), offset)),
            rng.integers(0, 256, (16, 16), np.uint8),
        )
        for offset in rng.uniform([-1, -1, 2], [1, 1, 3], (view_count, 3))
    ]
    points = rng.uniform(-1.5, 1.5, (200, 3)).astype(np.float32)
    unpruned_fractions = carving.compute_empty_fractions(points, silhouettes, max_fraction=2)
    fractions = carving.compute_empty_fractions(points, silhouettes, max_fraction)
    assert fractions == pytest.approx(np.minimum(unpruned_fractions, max_fraction))
