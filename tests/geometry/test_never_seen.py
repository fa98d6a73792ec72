import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import blenderobj_eval as bo
from blenderobj_eval.geometry import intrinsics, poses, visibility
from blenderobj_eval.metrics import frame_context
from blenderobj_eval.metrics.frame_context import ClipPair, GroundTruthContext, read_uncropped_frame
from tests import synthetic


@pytest.fixture(scope="module")
def dataset(dataset_root):
    return bo.open_dataset(dataset_root)


def create_ground_truth_context(case, frame_index):
    clip_pair = ClipPair(case.source, case.target)
    return GroundTruthContext(read_uncropped_frame(clip_pair.target, frame_index), clip_pair)


@settings(max_examples=15)
@given(st.integers(0, 41), st.integers(0, 8))
def test_never_seen_mask_equals_pixels_hidden_in_every_source_frame_with_object_motion(
    dataset, case_index, frame_index
):
    context = create_ground_truth_context(dataset[case_index], frame_index)
    source_clip = dataset[case_index].source
    target_frame = context.ground_truth
    T_object_world = poses.invert_pose(target_frame.clip.object_poses.T_world_object[frame_index])
    ever_seen_mask = np.zeros(source_clip.size[::-1], bool)
    for source_frame_index, source_depth_m in enumerate(source_clip.depths_m()):
        source_view = (
            source_depth_m,
            source_clip.K[source_frame_index],
            source_clip.T_world_camera[source_frame_index],
        )
        object_motions = [
            np.eye(4),
            *source_clip.object_poses.T_world_object[source_frame_index] @ T_object_world,
        ]
        for instance_id, object_motion in enumerate(object_motions):
            target_view = (
                target_frame.depth_m,
                target_frame.K,
                object_motion @ target_frame.T_world_camera,
            )
            visible_mask, _ = visibility.compute_visibility_masks(*target_view, *source_view)
            ever_seen_mask |= visible_mask & (target_frame.instance_map == instance_id)
    never_seen_mask = frame_context.compute_never_seen_mask(context)
    mismatch_mask = never_seen_mask != ~ever_seen_mask
    assert (mismatch_mask & ~ever_seen_mask).sum() <= 2  # The two kernels round differently.
    # The floor is never back-facing.
    assert mismatch_mask[target_frame.instance_map == 0].sum() <= 2
    assert not (never_seen_mask & frame_context.compute_visibility_masks(context)[0]).any()


def test_never_seen_mask_of_the_floor_matches_ray_tracing(dataset):
    case = dataset["scene_000__traj001__traj002__bullettime_4"]
    context, source_clip = create_ground_truth_context(case, frame_index=4), case.source
    target_frame = context.ground_truth
    floor_mask = (target_frame.instance_map == 0) & (target_frame.depth_m > 0)
    ever_seen_mask = np.zeros_like(floor_mask)
    source_states = zip(
        source_clip.T_world_camera, source_clip.object_poses.T_world_object, strict=True
    )
    for T_world_source, T_world_object in source_states:
        ever_seen_mask |= synthetic.compute_visibility(
            target_frame.K,
            target_frame.T_world_camera,
            T_world_source,
            T_world_object,
            source_clip.size,
        )
    never_seen_mask = frame_context.compute_never_seen_mask(context)
    hidden_mask = frame_context.compute_visibility_masks(context)[1]
    assert 0.02 < never_seen_mask[floor_mask].mean() < 0.8 * hidden_mask[floor_mask].mean()
    assert (never_seen_mask == ever_seen_mask)[floor_mask].mean() < 0.03


@pytest.mark.parametrize("scene_index", [0, 1, 2])
def test_never_seen_mask_includes_back_faces_near_sphere_silhouette(scene_index):
    size, K = (208, 120), intrinsics.build_intrinsics(fx=300, fy=300, cx=103.5, cy=59.5)
    azimuths_rad = np.radians([130, *range(0, 42, 2)])
    camera_positions_m = np.stack(
        [2 * np.cos(azimuths_rad), 2 * np.sin(azimuths_rad), np.ones_like(azimuths_rad)], -1
    )
    camera_poses = poses.build_look_at_pose(camera_positions_m, np.array([0, 0, 0.25]))
    T_world_target, T_world_sources = camera_poses[0], camera_poses[1:]
    T_world_object = synthetic.compute_object_poses(scene_index, frame_count=9)[0]

    def render_depth_and_ids(T_world_camera):
        """Return the uint16 depth in mm and the instance ids seen from `T_world_camera`."""
        directions = synthetic.compute_ray_directions(K, T_world_camera, size)
        depth_m, hit_ids = synthetic.cast_rays(T_world_camera[:3, 3], directions, T_world_object)
        return np.where(np.isinf(depth_m), 0, 1000 * depth_m).round().astype(np.uint16), hit_ids

    target_depth_mm, instance_ids = render_depth_and_ids(T_world_target)
    T_source_target = poses.invert_pose(T_world_sources) @ T_world_target
    never_seen_mask = visibility.compute_never_seen_mask(
        candidate_mask=instance_ids > 0,
        target_depth_m=target_depth_mm * np.float32(0.001),
        body_ids=np.zeros_like(instance_ids),
        source_depths_mm=np.stack(
            [render_depth_and_ids(T_world_camera)[0] for T_world_camera in T_world_sources]
        ),
        reprojections=intrinsics.compute_reprojection_matrix(K, T_source_target, K)[:, None],
    )
    seen_masks = [
        synthetic.compute_visibility(K, T_world_target, T_world_camera, T_world_object, size)
        for T_world_camera in T_world_sources
    ]
    expected_mask = (instance_ids > 0) & ~np.any(seen_masks, 0)
    assert expected_mask.sum() > 2000
    # The mismatch ratio is 0.22 without back-face culling.
    assert (never_seen_mask != expected_mask).sum() < 0.08 * expected_mask.sum()
