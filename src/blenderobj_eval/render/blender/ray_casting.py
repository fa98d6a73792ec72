"""Check the rendered depth, instance ids and poses of a user's scene against ray casts.

The rays are cast against the evaluated meshes, independently of Cycles and of `pass_index`.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from itertools import groupby
from pathlib import Path
from typing import Any

import bpy  # noqa: F401  # isort: skip  (it makes mathutils importable)
import numpy as np
from mathutils.bvhtree import BVHTree
from numpy.typing import NDArray

from ...dataset.clip import MAX_DEPTH_MM
from ...errors import DataError
from ...geometry import intrinsics, poses
from ...geometry.poses import FloatArray, Points, Poses
from . import evaluation, shader_nodes, tracking
from .camera import NEAR_PLANE_M, Preview
from .evaluation import EvaluatedFrame, Geometry, Surface
from .world import LoadedScene

_MAX_RAYS_PER_FRAME = 4000
_DEPTH_ABSOLUTE_TOLERANCE_M, _DEPTH_RELATIVE_TOLERANCE = 0.002, 0.002
_POSE_TOLERANCE = 1e-3  # for each element of `T_world_object`
# Rounding decides what a ray hits at a silhouette, so an object fails only if it has more
# mismatches than both this count and this fraction of the rays that hit it.
_MAX_MISMATCH_COUNT, _MAX_MISMATCH_FRACTION = 2, 0.02
_MAX_DEPTH_M = MAX_DEPTH_MM / 1000


@dataclass(frozen=True)
class _Rays:
    """Rays through pixel centers, and the rendered values of those pixels."""

    origins: Points  # in Blender's coordinates
    directions: Points  # the offset along each ray for 1 m of depth
    depths_m: FloatArray  # inf for the sky
    instance_ids: NDArray[np.uint8]

    @classmethod
    def from_previews(cls, previews: Sequence[Preview], S_blender_world: FloatArray) -> "_Rays":
        """Return at most `_MAX_RAYS_PER_FRAME` rays, sampled uniformly from `previews`."""
        origins, directions = [], []
        for preview in previews:
            height, width = preview.depth_mm.shape
            pixels = np.stack(np.meshgrid(np.arange(width), np.arange(height)), -1).reshape(-1, 2)
            S_blender_camera = S_blender_world @ preview.T_world_camera
            points_camera = intrinsics.unproject_pixels(preview.K, pixels, np.ones(len(pixels)))
            directions.append(points_camera @ S_blender_camera[:3, :3].T)
            origins.append(np.tile(S_blender_camera[:3, 3], (len(pixels), 1)))
        depths_mm = np.concatenate([preview.depth_mm.ravel() for preview in previews])
        instance_ids = np.concatenate([preview.instance_ids.ravel() for preview in previews])
        indices = np.random.default_rng(0).permutation(len(depths_mm))[:_MAX_RAYS_PER_FRAME]
        return cls(
            np.concatenate(origins)[indices],
            np.concatenate(directions)[indices],
            np.where(depths_mm > 0, depths_mm / 1000, np.inf)[indices],
            instance_ids[indices],
        )

    @cached_property
    def _distance_coefficients(self) -> FloatArray:
        """The (ray, 13) coefficients of each line's squared distance from a point p.

        They multiply the elements of the outer product of p, then p, and then 1.
        """
        axes = self.directions / np.linalg.norm(self.directions, axis=1, keepdims=True)
        projections = np.eye(3) - axes[:, :, None] * axes[:, None, :]
        offsets = np.einsum("nij,nj->ni", projections, self.origins)
        return np.column_stack([projections.reshape(-1, 9), -2 * offsets, (offsets**2).sum(1)])

    def select_near_surface(self, surface: Surface) -> NDArray[np.intp]:
        """Return the indices of the rays whose lines cross the bounding sphere of `surface`."""
        corners = poses.transform_points(
            surface.world_matrix, surface.geometry.bounding_box_corners
        )
        center = corners.mean(0)
        monomials = np.concatenate([np.outer(center, center).ravel(), center, [1]])
        squared_radius = ((corners - center) ** 2).sum(1).max()
        return np.flatnonzero(self._distance_coefficients @ monomials <= squared_radius)


def _build_bvh_tree(geometry: Geometry, world_matrix: FloatArray | None = None) -> Any:
    """Return the BVH tree of the mesh `geometry`, transformed by `world_matrix` if provided."""
    triangles = np.empty(3 * len(geometry.data.loop_triangles), np.int32)
    geometry.data.loop_triangles.foreach_get("vertices", triangles)
    vertices = geometry.vertices
    if world_matrix is not None:
        vertices = poses.transform_points(world_matrix, vertices)
    return BVHTree.FromPolygons(
        vertices.tolist(), triangles.reshape(-1, 3).tolist(), all_triangles=True
    )


def _is_subdivided_by_cycles(blender_object: Any) -> bool:
    """Return whether `blender_object` has adaptive subdivision, which its evaluated mesh lacks."""
    return any(
        modifier.type == "SUBSURF" and modifier.show_render and modifier.use_adaptive_subdivision
        for modifier in blender_object.modifiers
    )


class _RayCaster:
    """Casts `rays` against the surfaces of one frame, and compares the hits with the render."""

    def __init__(self, rays: _Rays) -> None:
        self.rays, ray_count = rays, len(rays.depths_m)
        self.tolerances_m = _DEPTH_ABSOLUTE_TOLERANCE_M + _DEPTH_RELATIVE_TOLERANCE * np.minimum(
            rays.depths_m, _MAX_DEPTH_M
        )
        # The depth and the object of each ray's first opaque hit.
        self.opaque_depths_m = np.full(ray_count, np.inf)
        self.opaque_names = np.full(ray_count, "", object)
        # Whether a surface with the rendered instance id is at the rendered depth.
        self.is_confirmed = np.zeros(ray_count, bool)
        # The ids of hair, points and displaced meshes, whose shapes exist only in Cycles.
        self.unverifiable_ids: set[int] = set()
        self._get_local_bvh_tree = cache(_build_bvh_tree)
        self._may_be_transparent = cache(shader_nodes.may_be_transparent)

    def add_surface(self, surface: Surface, instance_id: int) -> None:
        """Cast the rays against `surface`, whose pixels must have `instance_id`."""
        geometry, rays = surface.geometry, self.rays
        is_exact_mesh = geometry.is_mesh and not (
            geometry.displacement_materials or _is_subdivided_by_cycles(surface.source)
        )
        if geometry.hair_systems or not is_exact_mesh:
            self.unverifiable_ids.add(instance_id)
        if not (is_exact_mesh and surface.is_visible):
            return
        if not len(indices := rays.select_near_surface(surface)):
            return
        if any(map(self._may_be_transparent, geometry.materials)):
            # A ray may pass through this surface, so search only near the rendered depth.
            indices = indices[np.isfinite(rays.depths_m[indices])]
            start_depths_m = rays.depths_m[indices] - self.tolerances_m[indices]
            depths_m = self._cast_rays(surface, indices, start_depths_m)
        else:
            depths_m = self._cast_rays(surface, indices, np.full(len(indices), NEAR_PLANE_M))
            is_nearer = depths_m < self.opaque_depths_m[indices]
            self.opaque_depths_m[indices[is_nearer]] = depths_m[is_nearer]
            self.opaque_names[indices[is_nearer]] = surface.source.name
        indices, depths_m = indices[np.isfinite(depths_m)], depths_m[np.isfinite(depths_m)]
        self.is_confirmed[indices] |= (rays.instance_ids[indices] == instance_id) & (
            np.abs(depths_m - rays.depths_m[indices]) <= self.tolerances_m[indices]
        )

    def _cast_rays(
        self, surface: Surface, indices: NDArray[np.intp], start_depths_m: FloatArray
    ) -> FloatArray:
        """Return the depth of the first hit beyond `start_depths_m`, or inf, for rays `indices`."""
        directions = self.rays.directions[indices]
        origins = self.rays.origins[indices] + start_depths_m[:, None] * directions
        if np.linalg.det(surface.world_matrix) == 0:  # it has a scale of 0
            bvh_tree = _build_bvh_tree(surface.geometry, surface.world_matrix)
        else:
            bvh_tree = self._get_local_bvh_tree(surface.geometry)
            inverse_matrix = np.linalg.inv(surface.world_matrix)
            origins = poses.transform_points(inverse_matrix, origins)
            directions = directions @ inverse_matrix[:3, :3].T
        hits = map(bvh_tree.ray_cast, origins.tolist(), directions.tolist())
        distances = [math.inf if distance is None else distance for *_, distance in hits]
        return start_depths_m + np.array(distances) / np.linalg.norm(directions, axis=1)

    def find_mismatches(self) -> NDArray[np.intp]:
        """Return the indices of the rays whose rendered depth or id contradicts the hits."""
        depths_m, tolerances_m = self.rays.depths_m, self.tolerances_m
        is_unverifiable = np.isin(self.rays.instance_ids, list(self.unverifiable_ids)) & (
            depths_m < self.opaque_depths_m
        )
        is_valid_surface = (self.is_confirmed | is_unverifiable) & (
            depths_m <= self.opaque_depths_m + tolerances_m
        )
        # Depths beyond the maximum are stored as the sky's, even those of unverifiable surfaces.
        is_valid_sky = self.opaque_depths_m > _MAX_DEPTH_M - tolerances_m
        return np.flatnonzero(~np.where(np.isfinite(depths_m), is_valid_surface, is_valid_sky))


@dataclass(frozen=True)
class GroundTruthCheck:
    """The instance ids and poses that were stored for the scene file `path`."""

    path: Path
    loaded_scene: LoadedScene
    object_names: list[str]  # index i has the instance id i + 1; rigid objects come first
    T_world_object: Poses  # (scene frame, rigid object, 4, 4)

    def check_previews(self, previews: Sequence[Preview]) -> None:
        """Raise DataError if `previews`, sorted by scene frame, contradict the scene's geometry."""
        self._check_depth_range(previews)
        for scene_frame, frame_previews in groupby(previews, lambda preview: preview.scene_frame):
            rays = _Rays.from_previews(list(frame_previews), self.loaded_scene.S_blender_world)
            self.loaded_scene.set_frame(scene_frame)
            evaluation.visit_current_frame(partial(self._check_frame, scene_frame, rays))

    def _check_depth_range(self, previews: Sequence[Preview]) -> None:
        """Raise DataError if moving objects are in view, but none has a depth in any preview."""
        instance_ids = np.array([preview.instance_ids for preview in previews])
        depths_mm = np.array([preview.depth_mm for preview in previews])
        if instance_ids.any() and not depths_mm[instance_ids > 0].any():
            raise DataError(
                self.path,
                f"{self.object_names[instance_ids.max() - 1]} and all else that moves is beyond "
                f"the maximum depth of {_MAX_DEPTH_M:g} m from every camera; move the cameras "
                "closer, or set the scene's Unit Scale to the length of one unit in meters",
            )

    def _check_frame(self, scene_frame: int, rays: _Rays, frame: EvaluatedFrame) -> None:
        """Raise DataError if the stored poses or `rays` contradict the surfaces of `frame`."""
        self._check_poses(scene_frame, frame)
        id_by_name = {name: index + 1 for index, name in enumerate(self.object_names)}
        caster = _RayCaster(rays)
        for surface in frame.surfaces:
            caster.add_surface(surface, id_by_name.get(surface.source.name, 0))
        hit_counts, mismatch_counts = Counter(caster.opaque_names), Counter[str]()
        for index in caster.find_mismatches():
            name, rendered_id = caster.opaque_names[index], int(rays.instance_ids[index])
            mismatch_counts[name] += 1
            if mismatch_counts[name] <= max(
                _MAX_MISMATCH_COUNT, _MAX_MISMATCH_FRACTION * hit_counts[name]
            ):
                continue
            names_by_id = dict(enumerate(self.object_names, 1))
            rendered_name = names_by_id.get(rendered_id, "the background")
            raise DataError(
                self.path,
                f"in frame {scene_frame}, a ray cast hits {name or 'no opaque surface'} (instance "
                f"id {id_by_name.get(name, 0)}, depth {caster.opaque_depths_m[index]:.3f} m) where "
                f"Cycles renders {rendered_name} (instance id {rendered_id}, depth "
                f"{rays.depths_m[index]:.3f} m), so the ground truth would be wrong; simplify "
                "the object's material, modifiers and animation, or disable it in renders",
            )

    def _check_poses(self, scene_frame: int, frame: EvaluatedFrame) -> None:
        """Raise DataError if a rigid object of `frame` is not at its stored pose."""
        # The first surface of an object defines its pose.
        matrix_by_name = {
            surface.source.name: surface.world_matrix for surface in reversed(frame.surfaces)
        }
        for name, stored_pose in zip(
            self.object_names, self.T_world_object[scene_frame], strict=False
        ):
            if name not in matrix_by_name or not np.allclose(
                tracking.compute_rigid_poses(
                    matrix_by_name[name][None], self.loaded_scene.S_blender_world
                ),
                stored_pose,
                rtol=0,
                atol=_POSE_TOLERANCE,
            ):
                raise DataError(
                    self.path,
                    f"the pose of {name} in frame {scene_frame} differs between two evaluations "
                    "of the scene, so the stored poses would be wrong; bake its motion to keyframes",
                )
