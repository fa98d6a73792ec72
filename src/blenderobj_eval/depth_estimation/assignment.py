"""Assign each vertex of a visual hull to the object whose motion explains its colors best."""

from collections.abc import Sequence
from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray
from scipy import sparse, spatial

from ..geometry import poses
from .hulls import VisualHull, select_time_samples
from .meshes import Mesh, rasterize_static_mesh
from .segmentation import SegmentedViewpoint

_CANDIDATE_COUNT = 10  # A vertex is tested with the objects that have the nearest origins.
_RELATIVE_VISIBILITY_TOLERANCE = 0.01  # The unit is the depth of the vertex.
_MAX_COLOR_DIFFERENCE_LEVELS = 120  # The cost saturates at 1 for this sum over the channels.
_BACKGROUND_COST = 1.0  # This cost is added if a vertex moves onto the background.
_OUT_OF_VIEW_COST = 0.5
# The cost of a distance from the object's origin that equals the camera-to-object distance.
_DISTANCE_COST = 1.3
_SMOOTHING_ITERATION_COUNT = 6
_COMPARISON_PSEUDOCOUNT = 10

f32 = np.float32


@numba.njit(cache=True, nogil=True, error_model="numpy", fastmath=True)
def _accumulate_costs(
    vertices: Any,
    visible_indices: Any,
    colors: Any,
    candidates: Any,
    projection_matrices: Any,
    image: Any,
    background_probability: Any,
    cost_sums: Any,
) -> None:
    """Compare the `colors` of the visible `vertices` with `image`, which shows another time.

    `candidates` has shape (vertex, candidate) and contains object indices. `projection_matrices`
    maps a vertex into `image` under the motion of each object. Each cost is added to `cost_sums`,
    which has the shape of `candidates`.
    """
    height, width = background_probability.shape
    for visible_index, i in enumerate(visible_indices):
        px, py, pz = vertices[i, 0], vertices[i, 1], vertices[i, 2]
        for j in range(candidates.shape[1]):
            P = projection_matrices[candidates[i, j]]
            z = max(P[2, 0] * px + P[2, 1] * py + P[2, 2] * pz + P[2, 3], f32(1e-6))
            x = (P[0, 0] * px + P[0, 1] * py + P[0, 2] * pz + P[0, 3]) / z + f32(0.5)
            y = (P[1, 0] * px + P[1, 1] * py + P[1, 2] * pz + P[1, 3]) / z + f32(0.5)
            if not (0 <= x < width and 0 <= y < height):
                cost_sums[i, j] += _OUT_OF_VIEW_COST
                continue
            row, column = int(y), int(x)
            difference = f32(0)
            for channel in range(3):
                difference += abs(f32(image[row, column, channel]) - colors[visible_index, channel])
            cost_sums[i, j] += min(difference / _MAX_COLOR_DIFFERENCE_LEVELS, 1)
            cost_sums[i, j] += _BACKGROUND_COST / 255 * background_probability[row, column]


def _compute_motion_costs(
    hull: VisualHull, viewpoints: Sequence[SegmentedViewpoint], candidates: NDArray[np.intp]
) -> NDArray[np.float32]:
    """Return the mean cost of moving each vertex of `hull` with each of its `candidates`.

    A vertex is compared between time samples of the same camera, which share their occlusions.
    """
    vertices = hull.mesh.vertices
    cost_sums = np.zeros(candidates.shape, np.float32)
    comparison_counts = np.full((len(vertices), 1), _COMPARISON_PSEUDOCOUNT, np.float32)
    for segmented, hull_time_index in select_time_samples(viewpoints, hull.scene_frame):
        viewpoint, camera = segmented.viewpoint, segmented.viewpoint.camera
        surface_inverse_depths, inverse_depths = camera.sample_image(
            rasterize_static_mesh(hull.mesh, camera), vertices
        )
        visible_indices = np.flatnonzero(
            inverse_depths > surface_inverse_depths * (1 - _RELATIVE_VISIBILITY_TOLERANCE)
        )
        colors, _ = camera.sample_image(
            viewpoint.images[hull_time_index], vertices[visible_indices]
        )
        motions = viewpoint.T_world_object @ poses.invert_pose(hull.T_world_object)
        for time_index, image in enumerate(viewpoint.images):
            if time_index != hull_time_index:
                _accumulate_costs(
                    vertices,
                    visible_indices,
                    colors,
                    candidates,
                    camera.compute_projection_matrix(motions[time_index]),
                    image,
                    segmented.background_probabilities[time_index],
                    cost_sums,
                )
        comparison_counts[visible_indices] += len(viewpoint.images) - 1
    return cost_sums / comparison_counts


def _smooth_vertex_values(mesh: Mesh, values: NDArray[np.float32]) -> NDArray[np.float32]:
    """Diffuse `values`, of shape (vertex, channel), along the edges of `mesh`."""
    edges = mesh.triangles.repeat(3, axis=1).ravel(), np.tile(mesh.triangles, 3).ravel()
    adjacency = sparse.csr_array((np.ones(len(edges[0]), np.float32), edges))
    degrees = adjacency.sum(1)[:, None]
    for _ in range(_SMOOTHING_ITERATION_COUNT):
        values = adjacency @ values / degrees
    return values


def assign_vertices(
    hull: VisualHull, viewpoints: Sequence[SegmentedViewpoint], object_distance_m: float
) -> NDArray[np.intp]:
    """Return the object index of each vertex of `hull`, which must have at least one vertex.

    Where several motions explain a vertex equally well, the nearest origin decides.
    """
    distances_m = spatial.distance.cdist(hull.mesh.vertices, hull.T_world_object[:, :3, 3])
    candidates = np.ascontiguousarray(distances_m.argsort(1)[:, :_CANDIDATE_COUNT])
    candidate_costs = _compute_motion_costs(hull, viewpoints, candidates)
    costs = candidate_costs.max(1, keepdims=True).repeat(distances_m.shape[1], axis=1)
    np.put_along_axis(costs, candidates, candidate_costs, axis=1)
    costs = _smooth_vertex_values(hull.mesh, costs)
    return (costs + _DISTANCE_COST * distances_m / object_distance_m).argmin(1)
