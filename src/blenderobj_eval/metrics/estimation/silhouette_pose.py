"""Estimate a camera from the objects' silhouettes, if the background does not constrain it.

In a top-down view, a floor that a model synthesized is uncorrelated with the ground truth. But each
silhouette still locates its object to within one pixel, which determines the camera and the scene
time. Lengths and areas in pixels refer to frames downsampled to about `LOW_RESOLUTION_WIDTH_PX`.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.spatial.transform import Rotation

from ...geometry import poses
from ...geometry.poses import FloatArray
from .align import CameraEstimate
from .silhouettes import SilhouetteMatch, SilhouetteMatcher

_MAX_MATCH_ITERATIONS = 6
_IRLS_ITERATION_COUNT = 5
_TIME_SEARCH_RADIUS_FRAMES = 3
_MIN_OBJECT_COUNT = 3
_MIN_OBJECT_AREA_PX = 25
_MIN_MATCHED_AREA_FRACTION = 0.5
_SHIFT_NOISE_STD_PX = 0.3
_MAX_INLIER_SHIFT_PX = 0.55
_POSE_STEP_PRIOR_STD = np.repeat([0.15, 0.25], 3)  # rotation in radians, and translation in meters


@dataclass(frozen=True)
class SilhouetteFit:
    """A camera, and the quality of the silhouette match from that camera."""

    camera: CameraEstimate
    dice_score: float  # the maximum over scene times
    has_inlier_majority: bool  # more than half of the visible objects are inliers


@dataclass(frozen=True)
class CameraRefinement:
    initial_fit: SilhouetteFit
    final_fit: SilhouetteFit


def _select_reliable_objects(match: SilhouetteMatch, frame_index: int) -> NDArray[np.intp]:
    """Return the indices of the objects in `match` that are usable for a pose update.

    An object is usable if its silhouette in frame `frame_index` has an area of at least
    `_MIN_OBJECT_AREA_PX`, and at least `_MIN_MATCHED_AREA_FRACTION` of that area is matched.
    """
    areas_px = match.areas_px[frame_index]
    is_matched = match.matched_areas_px[frame_index] >= _MIN_MATCHED_AREA_FRACTION * areas_px
    return np.flatnonzero((areas_px >= _MIN_OBJECT_AREA_PX) & is_matched)


def _update_pose(
    camera: CameraEstimate, K: FloatArray, centroids_world: FloatArray, shifts_px: FloatArray
) -> CameraEstimate:
    """Return `camera` after a step that moves the projections of `centroids_world` by `shifts_px`.

    The update is one Gauss-Newton step with a Gaussian prior. IRLS with Cauchy weights rejects
    outliers.
    """
    X, Y, Z = poses.transform_points(poses.invert_pose(camera.T_world_camera), centroids_world).T
    x, y, inverse_depth, zeros = X / Z, Y / Z, 1 / Z, 0 * Z
    jacobian_x = np.stack([-x * y, 1 + x * x, -y, inverse_depth, zeros, -x * inverse_depth], -1)
    jacobian_y = np.stack([-1 - y * y, x * y, x, zeros, inverse_depth, -y * inverse_depth], -1)
    jacobians = np.stack([K[0, 0] * jacobian_x, K[1, 1] * jacobian_y], 1)  # (object, 2, 6)
    prior_precision = np.diag(_POSE_STEP_PRIOR_STD**-2.0)
    residuals_px = np.zeros_like(shifts_px)
    for _ in range(_IRLS_ITERATION_COUNT):
        weights = 1 / (_SHIFT_NOISE_STD_PX**2 + np.square(residuals_px).sum(1))
        hessian = np.einsum("n,nip,niq->pq", weights, jacobians, jacobians) + prior_precision
        step = np.linalg.solve(hessian, np.einsum("n,nip,ni->p", weights, jacobians, shifts_px))
        residuals_px = shifts_px - jacobians @ step
    T_new_old = poses.build_pose(Rotation.from_rotvec(step[:3]).as_matrix(), step[3:])
    return CameraEstimate(
        camera.T_world_camera @ poses.invert_pose(T_new_old), camera.focal_length_scale
    )


def select_best_cameras(
    matcher: SilhouetteMatcher, cameras: Iterable[CameraEstimate], source_index: int
) -> list[CameraEstimate]:
    """Return the two `cameras` with the highest Dice score at the time of frame `source_index`."""

    def compute_dice_score(camera: CameraEstimate) -> float:
        match = matcher.match_silhouettes(camera, slice(source_index, source_index + 1))
        return float(match.compute_dice_scores(match.median_area_px)[0])

    return sorted(cameras, key=compute_dice_score)[-2:]


def refine_camera(matcher: SilhouetteMatcher, camera: CameraEstimate) -> CameraRefinement:
    """Refine `camera` by alternating pose updates with silhouette matching by `matcher`.

    Return the fits of the first and the last iteration.
    """
    match = matcher.match_silhouettes(camera)
    first_source_index = 0
    expected_area_px = match.median_area_px
    fits = []
    for _ in range(_MAX_MATCH_ITERATIONS):
        dice_scores = match.compute_dice_scores(expected_area_px)
        best_frame_index = int(dice_scores.argmax())
        reliable_object_indices = _select_reliable_objects(match, best_frame_index)
        has_enough_objects = len(reliable_object_indices) >= _MIN_OBJECT_COUNT
        shifts_px = match.shifts_px[best_frame_index, reliable_object_indices]
        inlier_count = (np.linalg.norm(shifts_px, axis=1) <= _MAX_INLIER_SHIFT_PX).sum()
        visible_object_count = (match.areas_px[best_frame_index] >= _MIN_OBJECT_AREA_PX).sum()
        has_inlier_majority = bool(has_enough_objects and inlier_count > visible_object_count / 2)
        fits.append(
            SilhouetteFit(camera, float(dice_scores[best_frame_index]), has_inlier_majority)
        )
        if not has_enough_objects:
            break
        source_index = first_source_index + best_frame_index
        centroids_world = poses.transform_points(
            matcher.T_world_object[source_index, reliable_object_indices],
            matcher.model.centroids[reliable_object_indices],
        )
        K = camera.compute_intrinsics(matcher.K_requested)
        camera = _update_pose(camera, K, centroids_world, shifts_px)
        first_source_index = max(0, source_index - _TIME_SEARCH_RADIUS_FRAMES)
        source_indices = slice(first_source_index, source_index + _TIME_SEARCH_RADIUS_FRAMES + 1)
        match = matcher.match_silhouettes(camera, source_indices)
    return CameraRefinement(initial_fit=fits[0], final_fit=fits[-1])
