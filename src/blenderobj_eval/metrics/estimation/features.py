"""Estimate a camera pose by feature matching, which needs no initial pose.

The image's RootSIFT features are matched to static features of ground-truth frames, whose depth is
known. PnP with RANSAC then gives the pose.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from ...geometry import intrinsics, poses
from ...geometry.features import detect_features, match_features
from ...geometry.poses import FloatArray, Points, Poses
from ...storage.video import Image
from ..frame_context import GroundTruthFrame

_MAX_RANSAC_ITERATIONS, _RANSAC_CONFIDENCE = 400, 0.999
_MAX_PLANARITY_ERROR = 0.02  # the relative deviation of the inverse depth from a plane
_INLIER_THRESHOLD_PX = 1.5  # the maximum reprojection error, in pixels of the downsampled image
_MIN_INLIER_COUNT = 12
_EARLY_STOP_INLIER_COUNT = 60  # a pose with this many inliers ends the search
_EARLY_STOP_INLIER_FRACTION = 0.25  # the same threshold, as a fraction of the feature count


@dataclass(frozen=True)
class Landmarks:
    """Features of a ground-truth frame, with their world positions."""

    points_world: Points  # (n, 3)
    descriptors: NDArray[np.float32]  # (n, 128)


class _PnpResult(NamedTuple):
    inlier_count: int  # the number of distinct image points that are inliers
    T_world_camera: Poses | None


_FAILED_PNP_RESULT = _PnpResult(inlier_count=0, T_world_camera=None)


def extract_landmarks(frame: GroundTruthFrame) -> Landmarks:
    """Return the features of `frame` that lie on static, locally planar surfaces."""
    features = detect_features(frame.image)
    height, width = frame.depth_m.shape
    top_left_pixels = np.floor(features.pixels).astype(np.int64)
    margin_px = 2 * features.downsampling_factor
    offsets_px = np.array([0, 1, -margin_px, 1 + margin_px])
    columns = np.clip(top_left_pixels[:, :1] + offsets_px, 0, width - 1)[:, None, :]
    rows = np.clip(top_left_pixels[:, 1:] + offsets_px, 0, height - 1)[:, :, None]
    # (n, 4, 4): [:2, :2] are the four nearest pixels, and [2:, 2:] the corners of a larger square.
    neighbor_depths_m = frame.depth_m[rows, columns].astype(np.float64)
    inverse_depths = 1 / np.maximum(neighbor_depths_m, 1e-3)
    inner_inverse_depths = inverse_depths[:, :2, :2]
    outer_inverse_depths = inverse_depths[:, 2:, 2:]
    # On a plane, the inverse depth at the center is the mean of the corners' inverse depths.
    planarity_errors = np.abs(
        outer_inverse_depths.mean((1, 2)) / inner_inverse_depths.mean((1, 2)) - 1
    )
    is_static_and_planar = (neighbor_depths_m.min((1, 2)) > 0) & (
        planarity_errors < _MAX_PLANARITY_ERROR
    )
    if frame.instance_map is not None:
        is_static_and_planar &= ~frame.instance_map[rows, columns].any((1, 2))
    u, v = (features.pixels - top_left_pixels).T
    # Interpolate the inverse depth bilinearly.
    depths_m = 1 / np.einsum("in,nij,jn->n", [1 - v, v], inner_inverse_depths, [1 - u, u])
    pixels = features.pixels[is_static_and_planar]
    points_camera = intrinsics.unproject_pixels(frame.K, pixels, depths_m[is_static_and_planar])
    points_world = poses.transform_points(frame.T_world_camera, points_camera)
    return Landmarks(points_world, features.descriptors[is_static_and_planar])


def _solve_pnp(
    points: Points, pixels: FloatArray, K: FloatArray, threshold_px: float
) -> _PnpResult:
    """Fit a pose to world `points` and their `pixels`, with RANSAC and then Levenberg-Marquardt.

    `K` holds the intrinsics, and `threshold_px` is the maximum reprojection error of an inlier.
    Return `_FAILED_PNP_RESULT` if there are fewer than `_MIN_INLIER_COUNT` inliers.
    """
    if len(points) < _MIN_INLIER_COUNT:
        return _FAILED_PNP_RESULT
    try:
        is_solved, _, _, ransac_inlier_indices = cv2.solvePnPRansac(
            points,
            pixels,
            K,
            None,
            iterationsCount=_MAX_RANSAC_ITERATIONS,
            reprojectionError=threshold_px,
            confidence=_RANSAC_CONFIDENCE,
            flags=cv2.SOLVEPNP_AP3P,
        )
        if not is_solved or ransac_inlier_indices is None:
            return _FAILED_PNP_RESULT
        inlier_indices = ransac_inlier_indices.ravel()
        # RANSAC's final fit is EPnP, which is unstable for coplanar points such as those on a floor.
        is_solved, rotation_vector, translation = cv2.solvePnP(
            points[inlier_indices], pixels[inlier_indices], K, None, flags=cv2.SOLVEPNP_SQPNP
        )
    except cv2.error:  # the points are degenerate
        return _FAILED_PNP_RESULT
    for max_error_px in (threshold_px, threshold_px / 2, threshold_px):
        if not is_solved or len(inlier_indices) < _MIN_INLIER_COUNT // 2:
            return _FAILED_PNP_RESULT
        rotation_vector, translation = cv2.solvePnPRefineLM(
            points[inlier_indices], pixels[inlier_indices], K, None, rotation_vector, translation
        )
        T_camera_world = poses.build_pose(cv2.Rodrigues(rotation_vector)[0], translation.ravel())
        points_camera = poses.transform_points(T_camera_world, points)
        errors_px = np.linalg.norm(intrinsics.project_points(K, points_camera) - pixels, axis=1)
        inlier_indices = np.flatnonzero((errors_px < max_error_px) & (points_camera[:, 2] > 0))
    inlier_count = len(np.unique(np.rint(pixels[inlier_indices] / threshold_px), axis=0))
    if inlier_count < _MIN_INLIER_COUNT:
        return _FAILED_PNP_RESULT
    return _PnpResult(inlier_count, poses.invert_pose(T_camera_world))


def estimate_pose(image: Image, K: FloatArray, landmark_sets: Iterable[Landmarks]) -> Poses | None:
    """Return `T_world_camera` of `image`, or None if no pose has enough inliers.

    `landmark_sets` is consumed lazily, until a pose reaches the early-stop inlier count. If no pose
    does, PnP also runs on the pooled matches of all sets.
    """
    features = detect_features(image)
    if len(features.pixels) < _MIN_INLIER_COUNT:
        return None
    threshold_px = _INLIER_THRESHOLD_PX * features.downsampling_factor
    pooled_points, pooled_pixels = np.zeros((0, 3)), np.zeros((0, 2))
    best_result = _FAILED_PNP_RESULT
    for landmarks in landmark_sets:
        feature_indices, landmark_indices = match_features(features, landmarks.descriptors)
        points, pixels = landmarks.points_world[landmark_indices], features.pixels[feature_indices]
        pooled_points = np.concatenate([pooled_points, points])
        pooled_pixels = np.concatenate([pooled_pixels, pixels])
        pnp_result = _solve_pnp(points, pixels, K, threshold_px)
        if pnp_result.inlier_count > best_result.inlier_count:
            best_result = pnp_result
        if best_result.inlier_count >= min(
            _EARLY_STOP_INLIER_COUNT, _EARLY_STOP_INLIER_FRACTION * len(features.pixels)
        ):
            return best_result.T_world_camera
    pooled_result = _solve_pnp(pooled_points, pooled_pixels, K, threshold_px)
    return (
        pooled_result if pooled_result.inlier_count > best_result.inlier_count else best_result
    ).T_world_camera
