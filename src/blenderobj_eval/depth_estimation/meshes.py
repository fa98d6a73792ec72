"""Extract triangle meshes from scalar fields, and rasterize their depth."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray

from ..geometry.poses import Poses
from .views import PinholeCamera

InverseDepth = NDArray[np.float32]  # A (height, width) map in 1/m, with 0 for no surface.
GridAxes = Sequence[NDArray[Any]]  # The x, y and z coordinates of a rectilinear grid.

_NEAR_PLANE_DISTANCE_M = 0.02
_BARYCENTRIC_TOLERANCE = 1e-4  # This dimensionless margin prevents gaps between adjacent triangles.


@dataclass(frozen=True)
class Mesh:
    vertices: NDArray[np.float32]  # (vertex, 3)
    triangles: NDArray[np.int32]  # (triangle, 3)

    @classmethod
    def create_empty(cls) -> "Mesh":
        return cls(np.zeros((0, 3), np.float32), np.zeros((0, 3), np.int32))

    @classmethod
    def from_zero_level_set(cls, scalar_field: NDArray[np.float32], axes: GridAxes) -> "Mesh":
        """Mesh the zero level set of `scalar_field`, sampled at `axes`, with Gibson's surface nets.

        NaN values leave holes in the mesh.
        """
        cell_indices, zero_crossings = [], []
        is_positive, is_non_positive = scalar_field > 0, scalar_field <= 0
        for axis_step in np.eye(3, dtype=np.intp):
            start_slices = tuple(slice(1 - step, -1) for step in axis_step)
            end_slices = tuple(slice(1, None if step else -1) for step in axis_step)
            has_sign_change = (
                is_positive[start_slices] & is_non_positive[end_slices]
                | is_non_positive[start_slices] & is_positive[end_slices]
            )
            edge_starts = np.argwhere(has_sign_change) + 1 - axis_step
            start_values = scalar_field[tuple(edge_starts.T)]
            end_values = scalar_field[tuple((edge_starts + axis_step).T)]
            zero_crossings.append(
                edge_starts + axis_step * (start_values / (start_values - end_values))[:, None]
            )
            first_orthogonal_step = np.roll(axis_step, 1)
            second_orthogonal_step = np.roll(axis_step, 2)
            adjacent_cells = edge_starts[:, None] - [
                0 * first_orthogonal_step,
                first_orthogonal_step,
                first_orthogonal_step + second_orthogonal_step,
                second_orthogonal_step,
            ]
            cell_indices.append(
                np.ravel_multi_index(tuple(np.moveaxis(adjacent_cells, -1, 0)), scalar_field.shape)
            )
        # A cell's vertex is the mean of its edges' zero crossings. Each edge with a crossing
        # produces a quad that joins the vertices of the four cells adjacent to that edge.
        _, vertex_indices, crossing_counts = np.unique(
            np.concatenate(cell_indices).ravel(), return_inverse=True, return_counts=True
        )
        vertex_coordinates_per_axis = []
        for coordinates, axis in zip(np.concatenate(zero_crossings).T, axes, strict=True):
            grid_coordinates = np.bincount(vertex_indices, coordinates.repeat(4)) / crossing_counts
            vertex_coordinates_per_axis.append(np.interp(grid_coordinates, range(len(axis)), axis))
        triangles = vertex_indices.reshape(-1, 4)[:, [0, 1, 2, 0, 2, 3]].reshape(-1, 3)
        return cls(
            np.stack(vertex_coordinates_per_axis, -1).astype(np.float32), triangles.astype(np.int32)
        )


@numba.njit(cache=True, nogil=True, error_model="numpy")
def _rasterize_triangles(
    vertices: Any, triangles: Any, P: Any, label: int, inverse_depth: Any, labels: Any
) -> None:
    """Rasterize a mesh into the z-buffer `inverse_depth`, which is updated in place.

    `vertices` has shape (vertex, 3), and each row of `triangles` has three vertex indices. `P` is
    the 3×4 projection matrix. `labels` is set to `label` wherever the mesh passes the depth test.
    """
    height, width = inverse_depth.shape
    projected_vertices = np.empty((len(vertices), 3), np.float32)  # (column, row, 1 / z)
    for i in range(len(vertices)):
        x, y, z = vertices[i, 0], vertices[i, 1], vertices[i, 2]
        depth = P[2, 0] * x + P[2, 1] * y + P[2, 2] * z + P[2, 3]
        projected_vertices[i, 2] = inverse_z = (
            np.float32(1) / depth if depth > _NEAR_PLANE_DISTANCE_M else np.float32(0)
        )
        projected_vertices[i, 0] = (P[0, 0] * x + P[0, 1] * y + P[0, 2] * z + P[0, 3]) * inverse_z
        projected_vertices[i, 1] = (P[1, 0] * x + P[1, 1] * y + P[1, 2] * z + P[1, 3]) * inverse_z
    for i in range(len(triangles)):
        a, b, c = triangles[i, 0], triangles[i, 1], triangles[i, 2]
        ax, bx, cx = projected_vertices[a, 0], projected_vertices[b, 0], projected_vertices[c, 0]
        min_column = max(0, math.ceil(min(ax, bx, cx)))
        max_column = min(width - 1, math.floor(max(ax, bx, cx)))
        if (
            min_column > max_column
            or min(projected_vertices[a, 2], projected_vertices[b, 2], projected_vertices[c, 2])
            == 0
        ):
            continue
        ay, by, cy = projected_vertices[a, 1], projected_vertices[b, 1], projected_vertices[c, 1]
        min_row = max(0, math.ceil(min(ay, by, cy)))
        max_row = min(height - 1, math.floor(max(ay, by, cy)))
        inverse_area = 1 / (np.float64(bx - ax) * (cy - ay) - np.float64(cx - ax) * (by - ay))
        for row in range(min_row, max_row + 1):
            for column in range(min_column, max_column + 1):
                # Compute the barycentric weights of the vertices b and c.
                weight_b = ((column - ax) * (cy - ay) - (cx - ax) * (row - ay)) * inverse_area
                weight_c = ((bx - ax) * (row - ay) - (column - ax) * (by - ay)) * inverse_area
                if (
                    weight_b >= -_BARYCENTRIC_TOLERANCE
                    and weight_c >= -_BARYCENTRIC_TOLERANCE
                    and weight_b + weight_c <= 1 + _BARYCENTRIC_TOLERANCE
                ):
                    inverse_z = (
                        (1 - weight_b - weight_c) * projected_vertices[a, 2]
                        + weight_b * projected_vertices[b, 2]
                        + weight_c * projected_vertices[c, 2]
                    )
                    if inverse_z > inverse_depth[row, column]:
                        inverse_depth[row, column], labels[row, column] = inverse_z, label


def rasterize_meshes(
    meshes: Sequence[Mesh],
    T_world_mesh: Poses,
    camera: PinholeCamera,
    background_inverse_depth: InverseDepth | None = None,
) -> tuple[InverseDepth, NDArray[np.uint8]]:
    """Render `meshes` from `camera`, and return the inverse depth map and the label map.

    A label is 1 + the index of the visible mesh, or 0 where no mesh is visible. `T_world_mesh`
    contains the pose of each mesh. `background_inverse_depth` is the initial content of the
    z-buffer.
    """
    inverse_depth = (
        np.zeros(camera.size[::-1], np.float32)
        if background_inverse_depth is None
        else background_inverse_depth.copy()
    )
    labels = np.zeros(inverse_depth.shape, np.uint8)
    projection_matrices = camera.compute_projection_matrix(T_world_mesh)
    for label, (mesh, P) in enumerate(zip(meshes, projection_matrices, strict=True), start=1):
        _rasterize_triangles(mesh.vertices, mesh.triangles, P, label, inverse_depth, labels)
    return inverse_depth, labels


def rasterize_static_mesh(mesh: Mesh, camera: PinholeCamera) -> InverseDepth:
    """Return the inverse depth of `mesh`, whose vertices are in the world frame."""
    return rasterize_meshes([mesh], np.eye(4)[None], camera)[0]
