"""Warp a predicted image into a ground-truth view, through the prediction's estimated camera."""

from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from ...geometry import intrinsics, poses
from ...geometry.poses import FloatArray, Poses
from ..downsampling import GroundTruthView

_OUT_OF_VIEW_COORDINATE_PX = -1e4
_MIN_DEPTH_RATIO = 1e-3  # a point's depth in the camera, divided by its depth in the view


def compute_view_reprojection(
    view: GroundTruthView, K: FloatArray, T_world_camera: Poses
) -> NDArray[np.float32]:
    """Return the reprojection matrix from `view` to the camera with `K` and `T_world_camera`."""
    T_camera_view = poses.invert_pose(T_world_camera) @ view.T_world_camera
    return intrinsics.compute_reprojection_matrix(K, T_camera_view, view.K)


def project_pixels(
    homogeneous_pixels: NDArray[np.float32], reprojection_matrix: NDArray[np.float32]
) -> NDArray[np.float32]:
    """Return the (column, row) to which `reprojection_matrix` maps each of `homogeneous_pixels`.

    The input has shape (height, width, 4). A pixel that is behind the camera gets coordinates
    outside every image. Occlusion is not tested.
    """
    x, y, z = cv2.split(cv2.transform(homogeneous_pixels, reprojection_matrix))
    is_behind = z < _MIN_DEPTH_RATIO
    z[is_behind], x[is_behind] = 1, _OUT_OF_VIEW_COORDINATE_PX
    return cv2.merge([x / z, y / z])


def warp_image(image: Any, coordinates: NDArray[np.float32]) -> tuple[Any, NDArray[np.bool_]]:
    """Sample `image` at `coordinates`. Return the samples, and a mask of those inside `image`."""
    height, width = image.shape[:2]
    in_view_mask = cv2.inRange(coordinates, (-0.5, -0.5), (width - 0.5, height - 0.5)) > 0
    samples = cv2.remap(image, coordinates, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
    return samples, in_view_mask
