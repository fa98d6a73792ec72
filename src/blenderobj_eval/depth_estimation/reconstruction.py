"""Reconstruct a scene from its images: a background mesh, and a rigid mesh for each object."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import cv2
import numpy as np

from ..execution import executor
from ..execution.executor import ExecutionConfig, ResourceRequirements, Task
from . import stereo
from .assignment import assign_vertices
from .fusion import DepthObservation, fuse_observations
from .ground import Plane, fit_ground_plane
from .hulls import carve_hull
from .meshes import Mesh, rasterize_meshes
from .object_shapes import LabeledHull, carve_object_mesh
from .segmentation import SegmentedViewpoint, fit_color_log_odds, segment_viewpoint
from .static_masks import compute_match_bits
from .views import SceneClips, TrajectoryClips, Viewpoint

# Object masks are dilated by this kernel, because stereo assigns object depth outside silhouettes.
_OBJECT_DILATION_KERNEL = np.ones((13, 13), np.uint8)
_CONSISTENCY_RADIUS_KEYFRAMES = 2  # Depths are cross-checked with this many keyframes per side.


@dataclass(frozen=True)
class Reconstruction:
    background_mesh: Mesh
    ground_plane: Plane | None
    # The meshes are ordered like `instance_ids`. Each is in its object's coordinate frame.
    object_meshes: list[Mesh]


@dataclass(frozen=True)
class _Keyframe:
    """The images and the stereo depth at one keyframe of a trajectory."""

    viewpoint: Viewpoint
    # The depth of one bullet-time sample. Consecutive keyframes cycle through the samples.
    depth_observation: DepthObservation
    depth_scene_frame: int


def map_in_threads[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item]
) -> list[Result]:
    """Apply `function` to each of `items`, in threads on this worker's cores."""
    tasks = [Task("", partial(function, item)) for item in items]
    return executor.run_tasks(
        "Recovering depth", tasks, ExecutionConfig(), ResourceRequirements(use_threads=True)
    ).raise_on_error()


def _measure_keyframes(trajectory: TrajectoryClips, object_distance_m: float) -> list[_Keyframe]:
    """Return the images and the stereo depth of each keyframe of `trajectory`."""
    viewpoints = list(trajectory.read_viewpoints(trajectory.select_keyframes(object_distance_m)))
    views_by_time = stereo.build_bullet_time_views(viewpoints)

    def measure_keyframe(keyframe_index: int) -> _Keyframe:
        viewpoint, time_index = viewpoints[keyframe_index], keyframe_index % len(views_by_time)
        inverse_depth = stereo.estimate_inverse_depth(
            views_by_time[time_index], keyframe_index, object_distance_m
        )
        depth_observation = DepthObservation(
            viewpoint.camera, viewpoint.T_world_object[time_index], inverse_depth
        )
        return _Keyframe(viewpoint, depth_observation, viewpoint.bullet_time_frames[time_index])

    return map_in_threads(measure_keyframe, range(len(viewpoints)))


def _segment_viewpoints(viewpoints: Sequence[Viewpoint]) -> list[SegmentedViewpoint]:
    match_bits = map_in_threads(compute_match_bits, [viewpoint.images for viewpoint in viewpoints])
    color_log_odds = fit_color_log_odds(viewpoints, match_bits)
    return map_in_threads(
        lambda index: segment_viewpoint(viewpoints[index], match_bits[index], color_log_odds),
        range(len(viewpoints)),
    )


def _reconstruct_objects(
    keyframes: Sequence[_Keyframe], ground_plane: Plane | None, object_distance_m: float
) -> list[Mesh]:
    """Carve the hull of all objects at each bullet time, and split the hulls into the objects."""
    viewpoints = _segment_viewpoints([keyframe.viewpoint for keyframe in keyframes])
    labeled_hulls = []
    for scene_frame in sorted({keyframe.depth_scene_frame for keyframe in keyframes}):
        observations = [
            keyframe.depth_observation
            for keyframe in keyframes
            if keyframe.depth_scene_frame == scene_frame
        ]
        hull = carve_hull(scene_frame, viewpoints, observations, ground_plane, object_distance_m)
        if len(hull.mesh.vertices):
            object_indices = assign_vertices(hull, viewpoints, object_distance_m)
            labeled_hulls.append(LabeledHull.from_vertex_assignment(hull, object_indices))
    first_observation = keyframes[0].depth_observation
    pixel_size_m = object_distance_m / first_observation.camera.K[0, 0]
    return map_in_threads(
        partial(carve_object_mesh, labeled_hulls, viewpoints, pixel_size_m),
        range(len(first_observation.T_world_object)),
    )


def _remove_objects(observation: DepthObservation, meshes: Sequence[Mesh]) -> DepthObservation:
    """Return a copy of `observation` whose depth is unknown on and near the objects' `meshes`."""
    _, labels = rasterize_meshes(meshes, observation.T_world_object, observation.camera)
    return observation.apply_mask(cv2.dilate(labels, _OBJECT_DILATION_KERNEL) == 0)


def _fuse_background(scene_clips: SceneClips, observations: Sequence[DepthObservation]) -> Mesh:
    """Fuse the depths of `observations` that are consistent with a neighboring keyframe."""
    consistent_observations = []
    for keyframe_index, observation in enumerate(observations):
        preceding_observations = observations[
            max(0, keyframe_index - _CONSISTENCY_RADIUS_KEYFRAMES) : keyframe_index
        ]
        following_observations = observations[
            keyframe_index + 1 : keyframe_index + 1 + _CONSISTENCY_RADIUS_KEYFRAMES
        ]
        consistent_observations.append(
            observation.filter_consistent_depths([*preceding_observations, *following_observations])
        )
    return fuse_observations(
        consistent_observations, scene_clips.object_center, scene_clips.object_distance_m
    )


def reconstruct_scene(scene_clips: SceneClips) -> Reconstruction:
    """Return the background mesh and the object meshes that are estimated from `scene_clips`.

    The progress of the current task advances once per trajectory, and once more at the end.
    """
    keyframes = []
    for trajectory in scene_clips.trajectories:
        keyframes += _measure_keyframes(trajectory, scene_clips.object_distance_m)
        executor.advance_progress()
    observations = [keyframe.depth_observation for keyframe in keyframes]
    object_distance_m = scene_clips.object_distance_m
    ground_plane = fit_ground_plane(observations, scene_clips.object_positions, object_distance_m)
    object_meshes = _reconstruct_objects(keyframes, ground_plane, object_distance_m)
    background_mesh = _fuse_background(
        scene_clips, [_remove_objects(observation, object_meshes) for observation in observations]
    )
    executor.advance_progress()
    return Reconstruction(background_mesh, ground_plane, object_meshes)
