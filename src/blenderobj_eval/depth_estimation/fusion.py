"""Fuse depth maps into one mesh, through a truncated signed distance function (TSDF)."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import cv2
import numba
import numpy as np
from numpy.typing import NDArray

from ..geometry import intrinsics, poses
from ..geometry.poses import FloatArray, Poses
from .meshes import GridAxes, InverseDepth, Mesh
from .views import PinholeCamera

# These two lengths are in units of the distance from the cameras to the objects.
_MAX_RELATIVE_DEPTH = 20
_MIN_RELATIVE_VOXEL_SIZE = 0.013  # The size at the grid center; outer voxels are larger.
_MAX_VOXEL_COUNT = 30e6
_TRUNCATION_DISTANCE_VOXELS = 1.5  # The TSDF is truncated at this distance on both sides.
_MIN_VOXEL_WEIGHT = 0.3
# Two views are consistent if their inverse depths differ by less than this fraction, plus the
# equivalent of half a pixel of disparity.
_RELATIVE_INVERSE_DEPTH_TOLERANCE = 0.015
# A larger change per pixel, as a fraction of the inverse depth, is a depth discontinuity.
_MAX_RELATIVE_INVERSE_DEPTH_GRADIENT = 0.06
_GRID_BOUND_PERCENTILES = 0.1, 99.9  # The grid excludes the outlying points along each axis.
# This offset is added to the cosine of the slant angle, so it is the weight of a grazing view.
_MIN_SLANT_WEIGHT = 0.2

f32 = np.float32


@dataclass(frozen=True)
class DepthObservation:
    """The stereo depth of one camera at one scene frame."""

    camera: PinholeCamera
    T_world_object: Poses  # The shape is (object, 4, 4).
    inverse_depth: InverseDepth  # NaN marks an unknown depth.

    def apply_mask(self, mask: NDArray[np.bool_]) -> "DepthObservation":
        """Return a copy whose depth is unknown outside `mask`."""
        return replace(self, inverse_depth=np.where(mask, self.inverse_depth, f32(np.nan)))

    @property
    def _pixel_grid(self) -> NDArray[np.float32]:
        """The (x, y) coordinates of every pixel, of shape (height, width, 2)."""
        return np.indices(self.inverse_depth.shape, np.float32)[::-1].transpose(1, 2, 0)

    def filter_consistent_depths(
        self, neighbors: Sequence["DepthObservation"]
    ) -> "DepthObservation":
        """Return a copy with only the depths that agree with one of `neighbors` after reprojection."""
        is_consistent = np.zeros(self.inverse_depth.shape, np.bool_)
        projective_points = np.dstack(
            [self._pixel_grid, np.ones_like(self.inverse_depth), np.nan_to_num(self.inverse_depth)]
        )
        for neighbor in neighbors:
            reprojection_matrix = self.camera.compute_reprojection_matrix(neighbor.camera)
            homogeneous_pixels = cv2.transform(projective_points, reprojection_matrix)
            depth_ratio = np.maximum(homogeneous_pixels[..., 2], 1e-6)
            neighbor_pixels = homogeneous_pixels[..., :2] / depth_ratio[..., None]
            neighbor_inverse_depth = cv2.remap(  # type: ignore[call-overload]
                neighbor.inverse_depth, neighbor_pixels, None, cv2.INTER_NEAREST, borderValue=np.nan
            )
            inverse_depth_step = 1 / (np.linalg.norm(reprojection_matrix[:2, 3]) + 1e-6)
            inverse_depth_tolerance = (
                _RELATIVE_INVERSE_DEPTH_TOLERANCE * self.inverse_depth + inverse_depth_step / 2
            )
            inverse_depth_error = np.abs(neighbor_inverse_depth * depth_ratio - self.inverse_depth)
            is_consistent |= inverse_depth_error < inverse_depth_tolerance
        return self.apply_mask(is_consistent)

    def sample_world_points(self, max_depth_m: float) -> FloatArray:
        """Unproject the pixels of every fourth row and column to world points, of shape (point, 3).

        Pixels whose depth is unknown or at least `max_depth_m` are omitted.
        """
        inverse_depth, pixels = self.inverse_depth[::4, ::4], self._pixel_grid[::4, ::4]
        is_in_range = inverse_depth > 1 / max_depth_m
        camera_points = intrinsics.unproject_pixels(
            self.camera.K, pixels[is_in_range], 1 / inverse_depth[is_in_range]
        )
        return poses.transform_points(self.camera.T_world_camera, camera_points)

    def fit_tangent_planes(self) -> NDArray[np.float32]:
        """Fit a plane around each pixel, and return an array of shape (height, width, 5).

        Channels 0 to 2 are the unit normal in the world frame, and channel 3 is the inverse depth.
        Channel 4 is the cosine of the angle between the normal and the viewing ray, multiplied by
        the length of that ray at unit depth.
        """
        gradients = []
        for axis in (1, 0):
            finite_differences = np.gradient(self.inverse_depth, axis=axis)
            # Exclude depth discontinuities and unknown depths.
            is_smooth = (
                np.abs(finite_differences)
                < _MAX_RELATIVE_INVERSE_DEPTH_GRADIENT * self.inverse_depth
            )
            masked_gradient_mean = cv2.blur(np.where(is_smooth, finite_differences, f32(0)), (5, 5))
            smooth_fraction = cv2.blur(f32(is_smooth), (5, 5))
            gradients.append(masked_gradient_mean / np.maximum(smooth_fraction, 1e-3))
        # On a plane, inverse depth is an affine function of the pixel coordinates.
        pixel_x, pixel_y = np.moveaxis(self._pixel_grid, -1, 0)
        inverse_depth = np.maximum(self.inverse_depth, f32(1e-4))
        plane_coefficients = np.dstack(
            [*gradients, inverse_depth - gradients[0] * pixel_x - gradients[1] * pixel_y]
        )
        normals = cv2.transform(
            plane_coefficients, self.camera.T_world_camera[:3, :3] @ self.camera.K.T
        )
        normal_lengths = np.linalg.norm(normals, axis=-1)
        return np.dstack(
            [normals / normal_lengths[..., None], inverse_depth, inverse_depth / normal_lengths]
        )


def _compute_grid_axes(
    observations: Sequence[DepthObservation], center: FloatArray, object_distance_m: float
) -> GridAxes | None:
    """Return the axes of a voxel grid that encloses the points of `observations`.

    The coordinates are sinh-spaced, so the voxels are smallest at `center`. Their size scales with
    `object_distance_m`. Return None if no depth is below `_MAX_RELATIVE_DEPTH * object_distance_m`.
    """
    points = np.concatenate(
        [
            observation.sample_world_points(_MAX_RELATIVE_DEPTH * object_distance_m)
            for observation in observations
        ]
    )
    if not len(points):
        return None
    lower_bound, upper_bound = np.arcsinh(
        (np.percentile(points, _GRID_BOUND_PERCENTILES, axis=0) - center) / object_distance_m
    )
    grid_step = max(
        _MIN_RELATIVE_VOXEL_SIZE, (np.prod(upper_bound - lower_bound) / _MAX_VOXEL_COUNT) ** (1 / 3)
    )
    axis_ranges = zip(lower_bound - 4 * grid_step, upper_bound + 4 * grid_step, center, strict=True)
    return [
        center_coordinate + object_distance_m * np.sinh(np.arange(start, stop, grid_step))
        for start, stop, center_coordinate in axis_ranges
    ]


@numba.njit(cache=True, nogil=True, error_model="numpy")
def _integrate_view(
    tangent_planes: Any, P: Any, x_voxels: Any, y_voxels: Any, z_voxels: Any, tsdf_volume: Any
) -> None:
    """Add the signed distances of one view to `tsdf_volume`, in place.

    `tsdf_volume` has shape (x, y, z, 2): the sum of the weighted signed distances, and the sum of the
    weights. `tangent_planes` is the result of `fit_tangent_planes`: per pixel, the normal (channels 0 to
    2), the inverse depth (3) and the scaled cosine of the slant angle (4). `P` is the 3×4
    projection matrix for world points. `x_voxels`, `y_voxels` and `z_voxels` have shape (voxel, 2): the coordinate
    and the size of each voxel along that axis.
    """
    height, width = tangent_planes.shape[:2]
    for i in range(len(x_voxels)):
        for j in range(len(y_voxels)):
            x0 = P[0, 0] * x_voxels[i, 0] + P[0, 1] * y_voxels[j, 0] + P[0, 3]
            y0 = P[1, 0] * x_voxels[i, 0] + P[1, 1] * y_voxels[j, 0] + P[1, 3]
            z0 = P[2, 0] * x_voxels[i, 0] + P[2, 1] * y_voxels[j, 0] + P[2, 3]
            for k in range(len(z_voxels)):
                x, y = x0 + P[0, 2] * z_voxels[k, 0], y0 + P[1, 2] * z_voxels[k, 0]
                z = z0 + P[2, 2] * z_voxels[k, 0]
                if not (z > 0 and 0 <= x < (width - 1) * z and 0 <= y < (height - 1) * z):
                    continue
                row, column = int(y / z + 0.5), int(x / z + 0.5)
                inverse_depth = tangent_planes[row, column, 3]
                slant_cosine = tangent_planes[row, column, 4]
                if not inverse_depth > 0:
                    continue
                truncation_distance_m = _TRUNCATION_DISTANCE_VOXELS * (
                    abs(tangent_planes[row, column, 0]) * x_voxels[i, 1]
                    + abs(tangent_planes[row, column, 1]) * y_voxels[j, 1]
                    + abs(tangent_planes[row, column, 2]) * z_voxels[k, 1]
                )
                signed_distance = (1 / inverse_depth - z) * slant_cosine / truncation_distance_m
                if signed_distance > -1:
                    # Space behind a surface is unobserved, so its weight falls with distance.
                    weight = min(slant_cosine + _MIN_SLANT_WEIGHT, 1) * (
                        1 + min(signed_distance, 0)
                    )
                    tsdf_volume[i, j, k, 0] += weight * min(signed_distance, 1)
                    tsdf_volume[i, j, k, 1] += weight


def fuse_observations(
    observations: Sequence[DepthObservation], center: FloatArray, object_distance_m: float
) -> Mesh:
    """Return the zero level set of the TSDF of `observations`, on a grid around `center`.

    The voxel size and the maximum depth scale with `object_distance_m`, the median camera-to-object
    distance.
    """
    axes = _compute_grid_axes(observations, center, object_distance_m)
    if axes is None:
        return Mesh.create_empty()
    x_voxels, y_voxels, z_voxels = (
        np.stack([axis, np.gradient(axis)], -1).astype(np.float32) for axis in axes
    )
    tsdf_volume = np.zeros((len(x_voxels), len(y_voxels), len(z_voxels), 2), np.float32)
    for observation in observations:
        P = observation.camera.compute_projection_matrix(np.eye(4))
        _integrate_view(
            observation.fit_tangent_planes(), P, x_voxels, y_voxels, z_voxels, tsdf_volume
        )
    voxel_weights = tsdf_volume[..., 1]
    voxel_weights[voxel_weights < _MIN_VOXEL_WEIGHT] = np.nan
    return Mesh.from_zero_level_set(tsdf_volume[..., 0] / voxel_weights, axes)
