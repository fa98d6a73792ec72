"""Fit the ground plane: the largest planar surface that no object or camera is ever behind."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..geometry.poses import FloatArray
from .fusion import DepthObservation
from .meshes import InverseDepth
from .views import PinholeCamera

# These two lengths are in units of the distance from the cameras to the objects.
_MAX_RELATIVE_DEPTH = 3
_RELATIVE_INLIER_DISTANCE = 0.01
_MIN_INLIER_FRACTION = 0.25
_MIN_INLIER_COUNT = 100
_RANSAC_POINT_COUNT = 4000
_RANSAC_ITERATION_COUNT = 500
_REFINEMENT_ITERATION_COUNT = 3
_ORIGIN_TOLERANCE_FACTOR = 3  # An origin may be this many inlier distances below the plane.


@dataclass(frozen=True)
class Plane:
    normal: FloatArray  # A unit vector in the world frame, which points to the cameras' side.
    offset_m: float  # The signed distance of the world origin.

    def compute_heights_m(self, points_world: NDArray[Any]) -> FloatArray:
        """Return the signed distance of each of `points_world`, of shape (..., 3)."""
        return points_world @ self.normal + self.offset_m

    def render_inverse_depth(self, camera: PinholeCamera) -> InverseDepth:
        """Return the inverse depth of this plane, which is 0 above the horizon."""
        R_world_camera, position = camera.T_world_camera[:3, :3], camera.T_world_camera[:3, 3]
        coefficients = self.normal @ R_world_camera @ np.linalg.inv(camera.K)
        coefficients /= -self.compute_heights_m(position)
        rows, columns = np.indices(camera.size[::-1], sparse=True)
        inverse_depth = coefficients[0] * columns + coefficients[1] * rows + coefficients[2]
        return np.maximum(inverse_depth, 0).astype(np.float32)


def _fit_least_squares_plane(points: FloatArray, camera_position: FloatArray) -> Plane:
    centroid = points.mean(0)
    normal = np.linalg.svd(points - centroid, full_matrices=False).Vh[-1]
    normal *= np.copysign(1, (camera_position - centroid) @ normal)
    return Plane(normal, float(-centroid @ normal))


def fit_ground_plane(
    observations: Sequence[DepthObservation], object_origins: FloatArray, object_distance_m: float
) -> Plane | None:
    """Fit the plane to `observations` by RANSAC, or return None if too few points support it.

    `object_origins` has shape (..., 3), and contains the position of every object in every frame.
    """
    points = np.concatenate(
        [
            observation.sample_world_points(_MAX_RELATIVE_DEPTH * object_distance_m)
            for observation in observations
        ]
    )
    if len(points) < _MIN_INLIER_COUNT:
        return None
    camera_positions = np.array(
        [observation.camera.T_world_camera[:3, 3] for observation in observations]
    )
    tolerance_m = _RELATIVE_INLIER_DISTANCE * object_distance_m
    rng = np.random.default_rng(0)
    sampled_points = rng.choice(points, _RANSAC_POINT_COUNT)
    best_plane, best_inlier_fraction = None, _MIN_INLIER_FRACTION
    for triple in rng.choice(points, (_RANSAC_ITERATION_COUNT, 3)):
        plane = _fit_least_squares_plane(triple, camera_positions[0])
        inlier_fraction = np.mean(np.abs(plane.compute_heights_m(sampled_points)) < tolerance_m)
        if (
            inlier_fraction > best_inlier_fraction
            and plane.compute_heights_m(camera_positions).min() > tolerance_m
            and plane.compute_heights_m(object_origins).min()
            > -_ORIGIN_TOLERANCE_FACTOR * tolerance_m
        ):
            best_plane, best_inlier_fraction = plane, inlier_fraction
    if best_plane is None:
        return None
    for _ in range(_REFINEMENT_ITERATION_COUNT):
        inliers = points[np.abs(best_plane.compute_heights_m(points)) < tolerance_m]
        best_plane = _fit_least_squares_plane(inliers, camera_positions[0])
    return best_plane
