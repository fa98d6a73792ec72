"""Carve the visual hull of all objects together, at one bullet-time scene frame."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from ..geometry.poses import FloatArray, Poses
from . import carving
from .fusion import DepthObservation
from .ground import Plane
from .meshes import Mesh
from .segmentation import SegmentedViewpoint

# These two lengths are in units of the distance from the cameras to the objects.
_MAX_RELATIVE_OBJECT_RADIUS = 0.45
_MIN_RELATIVE_VOXEL_SIZE = 0.009
_MAX_VOXEL_COUNT = 2e6
_MAX_EMPTY_FRACTION = 0.18  # A voxel is carved at this mean background probability.
_SURFACE_SMOOTHING_SIGMA_VOXELS = 0.5


@dataclass(frozen=True)
class VisualHull:
    """The space that any object occupies at one scene frame, in the world frame."""

    scene_frame: int
    T_world_object: Poses  # (object, 4, 4)
    origin: FloatArray  # The center of the voxel (0, 0, 0).
    voxel_size_m: float
    is_occupied: NDArray[np.bool_]  # (x, y, z)
    mesh: Mesh


def select_time_samples(
    viewpoints: Sequence[SegmentedViewpoint], scene_frame: int
) -> list[tuple[SegmentedViewpoint, int]]:
    """Return each of `viewpoints` with a bullet-time sample of `scene_frame`, and that index."""
    return [
        (segmented, segmented.viewpoint.bullet_time_frames.index(scene_frame))
        for segmented in viewpoints
        if scene_frame in segmented.viewpoint.bullet_time_frames
    ]


def carve_hull(
    scene_frame: int,
    viewpoints: Sequence[SegmentedViewpoint],
    observations: Sequence[DepthObservation],
    ground_plane: Plane | None,
    object_distance_m: float,
) -> VisualHull:
    """Carve the space around the objects' origins, with `observations` of `scene_frame`."""
    samples = select_time_samples(viewpoints, scene_frame)
    silhouettes = [
        carving.Silhouette(
            segmented.viewpoint.camera.compute_projection_matrix(np.eye(4)),
            segmented.background_probabilities[time_index],
        )
        for segmented, time_index in samples
    ]
    T_world_object = samples[0][0].viewpoint.T_world_object[samples[0][1]]
    origins = T_world_object[:, :3, 3]
    radius_m = _MAX_RELATIVE_OBJECT_RADIUS * object_distance_m
    lower_bound, upper_bound = origins.min(0) - radius_m, origins.max(0) + radius_m
    voxel_size_m = max(
        _MIN_RELATIVE_VOXEL_SIZE * object_distance_m,
        np.cbrt(np.prod(upper_bound - lower_bound) / _MAX_VOXEL_COUNT),
    )
    axes = carving.create_grid_axes(lower_bound, upper_bound, voxel_size_m)
    points = carving.list_grid_points(axes)
    is_candidate = np.ones(len(points), np.bool_)
    if ground_plane is not None:
        # A shadow that is segmented as an object leaves voxels at and below the ground.
        is_candidate = ground_plane.compute_heights_m(points) > voxel_size_m / 2
    fractions = np.full(len(points), 2 * _MAX_EMPTY_FRACTION, np.float32)
    fractions[is_candidate] = carving.compute_empty_fractions(
        points[is_candidate], silhouettes, 2 * _MAX_EMPTY_FRACTION
    )
    occupied_indices = np.flatnonzero(fractions < _MAX_EMPTY_FRACTION)
    is_empty = carving.find_stereo_empty_points(points[occupied_indices], observations)
    fractions[occupied_indices[is_empty]] = 2 * _MAX_EMPTY_FRACTION
    scalar_field = ndimage.gaussian_filter(
        fractions.reshape([len(axis) for axis in axes]) - np.float32(_MAX_EMPTY_FRACTION),
        _SURFACE_SMOOTHING_SIGMA_VOXELS,
    )
    mesh = Mesh.from_zero_level_set(scalar_field, axes)
    return VisualHull(
        scene_frame, T_world_object, lower_bound, voxel_size_m, scalar_field <= 0, mesh
    )
