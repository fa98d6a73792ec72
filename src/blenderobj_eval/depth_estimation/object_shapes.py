"""Carve one object's shape in its own coordinate frame, from its region of each visual hull."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage, spatial

from ..geometry import poses
from . import carving
from .carving import Points, Silhouette
from .hulls import VisualHull
from .meshes import Mesh
from .segmentation import SegmentedViewpoint

_MAX_EMPTY_FRACTION = 0.12  # A voxel is carved at this mean background probability.
# A voxel must be in the object's region in more than this fraction of the hulls.
_MIN_OWNERSHIP = 0.4
_MAX_GRID_RESOLUTION_VOXELS = 56  # The limit on the number of voxels along a grid's longest side.
_SMOOTHING_SIGMA_VOXELS = 0.7
_MIN_COMPONENT_FRACTION = 0.25  # The unit is the volume of the largest connected component.


@dataclass(frozen=True)
class LabeledHull:
    """A visual hull that is partitioned into one region per object."""

    hull: VisualHull
    labels: NDArray[np.uint8]  # (x, y, z): 1 + the object index, or 0 outside the hull

    @classmethod
    def from_vertex_assignment(
        cls, hull: VisualHull, object_indices: NDArray[np.intp]
    ) -> "LabeledHull":
        """Give each voxel the object of its nearest vertex. `object_indices` has one per vertex."""
        points = hull.origin + hull.voxel_size_m * np.argwhere(hull.is_occupied)
        _, vertex_indices = spatial.KDTree(hull.mesh.vertices).query(points)
        labels = np.zeros(hull.is_occupied.shape, np.uint8)
        labels[hull.is_occupied] = 1 + object_indices[vertex_indices]
        return cls(hull, labels)

    def list_object_points(self, object_index: int) -> Points:
        """Return the voxel centers of an object's region, in the object's coordinate frame."""
        flat_indices = np.flatnonzero(self.labels == object_index + 1)
        voxel_indices = np.transpose(np.unravel_index(flat_indices, self.labels.shape))
        T_object_world = poses.invert_pose(self.hull.T_world_object[object_index])
        points_world = self.hull.origin + self.hull.voxel_size_m * voxel_indices
        return poses.transform_points(T_object_world, points_world).astype(np.float32)

    def contains_points(self, object_index: int, points_object: Points) -> NDArray[np.bool_]:
        """Return whether an object's region contains each of `points_object`."""
        T_world_object = self.hull.T_world_object[object_index]
        points_world = points_object @ T_world_object[:3, :3].T + T_world_object[:3, 3]
        voxel_coordinates = (points_world - self.hull.origin) / self.hull.voxel_size_m
        labels = ndimage.map_coordinates(self.labels, voxel_coordinates.T, order=0)
        return labels == object_index + 1


def _list_silhouettes(
    viewpoints: Sequence[SegmentedViewpoint], object_index: int
) -> list[Silhouette]:
    """Return every time sample of `viewpoints`, with the projection of an object's frame."""
    silhouettes: list[Silhouette] = []
    for segmented in viewpoints:
        viewpoint = segmented.viewpoint
        projection_matrices = viewpoint.camera.compute_projection_matrix(
            viewpoint.T_world_object[:, object_index]
        )
        silhouettes += map(Silhouette, projection_matrices, segmented.background_probabilities)
    return silhouettes


def _remove_small_components(scalar_field: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return `scalar_field` with the sign of its small negative components reversed."""
    component_labels, _ = ndimage.label(scalar_field <= 0)
    volumes = np.bincount(component_labels.ravel())
    is_small = volumes < _MIN_COMPONENT_FRACTION * volumes[1:].max(initial=0)
    return np.where(is_small[component_labels], np.abs(scalar_field), scalar_field)


def carve_object_mesh(
    labeled_hulls: Sequence[LabeledHull],
    viewpoints: Sequence[SegmentedViewpoint],
    pixel_size_m: float,
    object_index: int,
) -> Mesh:
    """Return an object's mesh in its coordinate frame, or an empty mesh if it has no region.

    The mesh lies inside the silhouettes of all time samples. `pixel_size_m`, the footprint of a
    pixel on the objects, is the minimum voxel size.
    """
    if not labeled_hulls:
        return Mesh.create_empty()
    silhouettes = _list_silhouettes(viewpoints, object_index)
    region_points = np.concatenate(
        [labeled_hull.list_object_points(object_index) for labeled_hull in labeled_hulls]
    )
    fractions = carving.compute_empty_fractions(region_points, silhouettes, _MAX_EMPTY_FRACTION)
    region_points = region_points[fractions < np.float32(_MAX_EMPTY_FRACTION)]
    if not len(region_points):
        return Mesh.create_empty()
    extent_m = float(np.ptp(region_points, axis=0).max())
    voxel_size_m = max(pixel_size_m, extent_m / _MAX_GRID_RESOLUTION_VOXELS)
    margin_m = 2 * voxel_size_m + labeled_hulls[0].hull.voxel_size_m
    axes = carving.create_grid_axes(
        region_points.min(0) - margin_m, region_points.max(0) + margin_m, voxel_size_m
    )
    points, grid_shape = carving.list_grid_points(axes), [len(axis) for axis in axes]
    ownership = np.mean(
        [labeled_hull.contains_points(object_index, points) for labeled_hull in labeled_hulls],
        axis=0,
        dtype=np.float32,
    )
    ownership = ndimage.gaussian_filter(ownership.reshape(grid_shape), _SMOOTHING_SIGMA_VOXELS)
    fractions = np.full(grid_shape, 2 * _MAX_EMPTY_FRACTION, np.float32)
    is_near_region = ownership > _MIN_OWNERSHIP / 4
    fractions[is_near_region] = carving.compute_empty_fractions(
        points[is_near_region.ravel()], silhouettes, 2 * _MAX_EMPTY_FRACTION
    )
    scalar_field = np.maximum(fractions - _MAX_EMPTY_FRACTION, _MIN_OWNERSHIP - ownership)
    return Mesh.from_zero_level_set(_remove_small_components(scalar_field), axes)
