"""Triangulate primitives."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray
from scipy.spatial.transform import Rotation

from ..geometry.poses import FloatArray, Points
from .scene_spec import Asset, Box, Ellipsoid, Primitive, SurfaceOfRevolution

_MAX_FACETED_SIDE_COUNT = 8  # A surface of revolution with at most this many sides has sharp edges.
# Each threshold separates two levels of tessellation. Larger radii and diameters get more vertices.
_MIN_MEDIUM_EDGE_RADIUS_M, _MIN_LARGE_EDGE_RADIUS_M = 0.008, 0.03
_MIN_LARGE_CORNER_RADIUS_M = 0.02
_MIN_LARGE_ELLIPSOID_DIAMETER_M = 0.12
_MIN_NORMAL_LENGTH_M2 = 1e-30  # prevents a division by zero for an area-weighted normal of length 0


@dataclass(frozen=True)
class TriangleMesh:
    """An indexed mesh: each row of `triangles` has three indices into the per-vertex arrays."""

    points: Points
    normals: Points
    texture_coordinates: Points  # vertex positions without rotation and scale
    triangles: NDArray[np.intp]
    primitive_indices: NDArray[np.intp]  # the index of each triangle's primitive


def compute_direction_grid(azimuth_rad: FloatArray, elevation_rad: FloatArray) -> Points:
    """Return the unit vector for each combination of `elevation_rad` and `azimuth_rad`.

    The result has the shape (elevation count, azimuth count, 3).
    """
    horizontal_component = np.cos(elevation_rad)[:, None]
    vertical_component = np.sin(elevation_rad)[:, None]
    return np.stack(
        np.broadcast_arrays(
            horizontal_component * np.cos(azimuth_rad),
            horizontal_component * np.sin(azimuth_rad),
            vertical_component,
        ),
        -1,
    )


def _make_box_grid(box: Box) -> Points:
    """Return the vertex grid of `box`: a sphere whose octants are translated to the corners."""
    half_size_m = np.array(box.size_m) / 2
    edge_radius_m = min(box.rounding_m, 0.999 * half_size_m.min())
    quadrant_angles_rad = np.linspace(
        0,
        np.pi / 2,
        2
        if edge_radius_m < _MIN_MEDIUM_EDGE_RADIUS_M
        else 4
        if edge_radius_m < _MIN_LARGE_EDGE_RADIUS_M
        else 7,
    )
    azimuth_starts_rad, elevation_starts_rad = (
        np.pi / 2 * np.array(quadrant_indices)[:, None] for quadrant_indices in (range(4), (-1, 0))
    )
    sphere_grid = compute_direction_grid(
        (azimuth_starts_rad + quadrant_angles_rad).ravel(),
        (elevation_starts_rad + quadrant_angles_rad).ravel(),
    )
    octant_center_angles_rad = (
        np.repeat(start_angles_rad + np.pi / 4, len(quadrant_angles_rad))
        for start_angles_rad in (azimuth_starts_rad, elevation_starts_rad)
    )
    vertex_grid = edge_radius_m * sphere_grid + np.sign(
        compute_direction_grid(*octant_center_angles_rad)
    ) * (half_size_m - edge_radius_m)
    return np.vstack(
        [vertex_grid[:1] * [0, 0, 1], vertex_grid, vertex_grid[-1:] * [0, 0, 1]]
    ) + half_size_m * [0, 0, 1]


def _round_profile_corners(profile_m: FloatArray, corner_radius_m: float) -> FloatArray:
    """Replace each interior corner of `profile_m` with a quadratic Bézier curve.

    Each curve starts and ends at most `corner_radius_m` from its corner.
    """
    t = np.linspace(0, 1, 3 if corner_radius_m < _MIN_LARGE_CORNER_RADIUS_M else 5)[:, None]
    points = [profile_m[:1]]
    for previous_point, corner, next_point in zip(
        profile_m, profile_m[1:], profile_m[2:], strict=False
    ):
        incoming_offset, outgoing_offset = (
            edge * min(0.49, corner_radius_m / np.linalg.norm(edge))
            for edge in (previous_point - corner, next_point - corner)
        )
        points.append(corner + (1 - t) ** 2 * incoming_offset + t**2 * outgoing_offset)
    return np.vstack([*points, profile_m[-1:]])


def _make_revolved_grid(shape: SurfaceOfRevolution) -> Points:
    """Return the vertex grid of `shape`, with one row per profile point."""
    radius_m, height_m = _round_profile_corners(np.array(shape.profile_m), shape.rounding_m).T[
        ..., None
    ]
    azimuth_rad = 2 * np.pi * np.arange(shape.sides) / shape.sides
    if shape.sides <= _MAX_FACETED_SIDE_COUNT:
        azimuth_rad = (azimuth_rad[:, None] + [-0.04, 0.04]).ravel()
    x, y = radius_m * np.cos(azimuth_rad), radius_m * np.sin(azimuth_rad)
    return np.stack(np.broadcast_arrays(x, y, height_m), -1)


def _make_ellipsoid_grid(ellipsoid: Ellipsoid) -> Points:
    """Return the vertex grid of `ellipsoid`, displaced radially by a sum of random sine waves."""
    row_count = 9 if max(ellipsoid.size_m) < _MIN_LARGE_ELLIPSOID_DIAMETER_M else 19
    azimuth_rad = np.pi * np.arange(2 * row_count) / row_count
    sphere_grid = compute_direction_grid(azimuth_rad, np.linspace(-np.pi / 2, np.pi / 2, row_count))
    rng, frequencies = np.random.default_rng(ellipsoid.seed), np.geomspace(1.5, 9, 14)
    waves = np.sin(sphere_grid @ (rng.normal(size=(3, 14)) * frequencies) + rng.uniform(0, 7, 14))
    return (
        sphere_grid
        * (1 + ellipsoid.bumps * waves @ (1 / frequencies))[..., None]
        * ellipsoid.size_m
        / 2
    )


@lru_cache(maxsize=512)
def _triangulate_shape(
    shape: Box | SurfaceOfRevolution | Ellipsoid,
) -> tuple[Points, Points, NDArray[np.intp]]:
    """Return the vertices, normals and triangles of `shape`.

    The mesh is built from a vertex grid with one row per elevation and one column per azimuth.
    """
    if isinstance(shape, Box):
        vertex_grid = _make_box_grid(shape)
    elif isinstance(shape, SurfaceOfRevolution):
        vertex_grid = _make_revolved_grid(shape)
    else:
        vertex_grid = _make_ellipsoid_grid(shape)
    points, vertex_indices = np.unique(
        vertex_grid.reshape(-1, 3).round(7) + 0.0, axis=0, return_inverse=True
    )
    index_grid = vertex_indices.reshape(vertex_grid.shape[:2])
    next_column_indices = np.roll(index_grid, -1, 1)
    triangle_corners = [
        index_grid[:-1],
        next_column_indices[:-1],
        next_column_indices[1:],
        index_grid[:-1],
        next_column_indices[1:],
        index_grid[1:],
    ]
    triangles = np.stack(triangle_corners, -1).reshape(-1, 3)
    a, b, c = points[triangles.T]
    area_weighted_normals = np.cross(b - a, c - a)
    # Weight the normals by area, so that a flat face is shaded flat up to its rounded edge.
    normals = np.zeros_like(points)
    np.add.at(normals, triangles, area_weighted_normals[:, None])
    normals /= np.maximum(np.linalg.norm(normals, axis=1, keepdims=True), _MIN_NORMAL_LENGTH_M2)
    return points, normals, triangles[area_weighted_normals.any(1)]


def triangulate_primitives(primitives: Sequence[Primitive]) -> TriangleMesh:
    """Return `primitives` as one mesh. No primitive's shape may be an `Asset`."""
    rotations = Rotation.from_rotvec(
        [primitive.turn_deg for primitive in primitives], degrees=True
    ).as_matrix()
    mesh_parts, vertex_count = [], 0
    for primitive_index, (primitive, R) in enumerate(zip(primitives, rotations, strict=True)):
        assert not isinstance(primitive.shape, Asset)
        points, normals, triangles = _triangulate_shape(primitive.shape)
        transformed_points = primitive.scale * points @ R.T + primitive.position_m
        primitive_indices = np.full(len(triangles), primitive_index)
        mesh_parts.append(
            (
                transformed_points,
                normals @ R.T,
                points + primitive.position_m,
                triangles + vertex_count,
                primitive_indices,
            )
        )
        vertex_count += len(points)
    return TriangleMesh(*map(np.concatenate, zip(*mesh_parts, strict=True)))
