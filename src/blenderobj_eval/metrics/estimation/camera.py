"""Estimate the camera of a predicted frame, in the ground-truth world frame.

Ground-truth depth gives every reference pixel a world position. So there is no reconstruction, no
trajectory alignment and no scale to fit. The result of `camera_search` is corrected with the
background alone, or with the objects' silhouettes if the background is uninformative.
"""

from dataclasses import replace

import numpy as np

from ...geometry import poses
from ..downsampling import (
    get_low_resolution_view,
)
from ..frame_context import (
    GroundTruthFrame,
    PredictedFrame,
)
from . import silhouette_pose
from .align import (
    PYRAMID_DOWNSAMPLING_FACTORS,
    CameraEstimate,
    ImagePyramid,
    align_camera,
    compute_pose_observability,
)
from .camera_search import (
    EARLY_STOP_MUTUAL_INFORMATION_NATS,
    EXACT_MATCH_MUTUAL_INFORMATION_NATS,
    MIN_MUTUAL_INFORMATION_NATS,
    create_predicted_pyramid,
    create_reference_points,
    find_best_alignment,
    generate_nearby_cameras,
)
from .silhouettes import create_prediction_matcher

_MIN_POSE_OBSERVABILITY_LAB = 0.3
_MIN_MEASURABLE_PIXEL_COUNT = 64 * 64  # a smaller image can match noise by chance
# Objects at an incorrect scene time bias the aligned rotation. These angles bound that bias.
_NEGLIGIBLE_BIAS_DEG, _MAX_BIAS_DEG = 1, 15
# These thresholds apply to the ratio of two alignments' background mutual information.
_MIN_CANDIDATE_SCORE_RATIO, _EARLY_ACCEPT_SCORE_RATIO = 0.8, 1.25
# The requested camera replaces the aligned camera if the requested camera's Dice score reaches this
# minimum, and exceeds the Dice score of the aligned camera by this margin.
_MIN_OVERRIDE_DICE_SCORE, _MIN_OVERRIDE_DICE_MARGIN = 0.5, 0.03
_FINEST_LEVEL_INDEX = len(PYRAMID_DOWNSAMPLING_FACTORS) - 1


def is_camera_measurable(frame: GroundTruthFrame, tolerance_deg: float, tolerance_m: float) -> bool:
    """Return whether the ground-truth `frame` determines its camera pose within the tolerances.

    Every rotation by `tolerance_deg` or translation by `tolerance_m` must cause an RMS color change
    of at least `_MIN_POSE_OBSERVABILITY_LAB`.
    """
    view = get_low_resolution_view(frame)
    if view.depth_m.size < _MIN_MEASURABLE_PIXEL_COUNT:
        return False
    observability = compute_pose_observability(
        ImagePyramid.from_image(view.image, view.K),
        frame.get_cached(create_reference_points),
        np.radians(tolerance_deg),
        tolerance_m,
    )
    return observability >= _MIN_POSE_OBSERVABILITY_LAB


def _estimate_camera_from_silhouettes(
    prediction: PredictedFrame, aligned_camera: CameraEstimate | None
) -> CameraEstimate | None:
    """Return the camera that best matches the silhouettes in `prediction`.

    If no camera matches them, return `aligned_camera`.

    `aligned_camera` is the result of direct alignment, or None if alignment failed. Its rotation
    error can be several degrees if only the objects constrained the alignment.
    """
    matcher = prediction.get_cached(create_prediction_matcher)
    requested_camera = CameraEstimate(prediction.ground_truth.T_world_camera)
    initial_cameras = [requested_camera]
    if aligned_camera:
        initial_cameras.append(aligned_camera)
    else:
        nearby_cameras = generate_nearby_cameras(get_low_resolution_view(prediction.ground_truth))
        source_index = prediction.context.source_index
        initial_cameras += silhouette_pose.select_best_cameras(
            matcher, nearby_cameras, source_index
        )
    refinements = [silhouette_pose.refine_camera(matcher, camera) for camera in initial_cameras]
    inlier_majority_fits = [
        refinement.final_fit
        for refinement in refinements
        if refinement.final_fit.has_inlier_majority
    ]
    if inlier_majority_fits:
        return max(inlier_majority_fits, key=lambda fit: fit.dice_score).camera
    if aligned_camera:
        # Objects at an incorrect scene time can bias the alignment away from the correct camera.
        requested_dice_score, aligned_dice_score = (
            refinement.initial_fit.dice_score for refinement in refinements
        )
        if requested_dice_score >= max(
            aligned_dice_score + _MIN_OVERRIDE_DICE_MARGIN, _MIN_OVERRIDE_DICE_SCORE
        ):
            return requested_camera
    return aligned_camera


def estimate_camera(prediction: PredictedFrame) -> CameraEstimate | None:
    """Return the estimated camera of `prediction`, or None if estimation fails.

    Call this function through `prediction.get_cached`, so that all metrics share the result.
    """
    ground_truth_frame, context = prediction.ground_truth, prediction.context
    best_alignment, reference_frame = prediction.get_cached(find_best_alignment)
    aligned_camera = (
        best_alignment.camera if best_alignment.score >= MIN_MUTUAL_INFORMATION_NATS else None
    )
    is_exact_match = best_alignment.mutual_information >= EXACT_MATCH_MUTUAL_INFORMATION_NATS
    if is_exact_match or context.clip_pair.object_poses is None:
        return aligned_camera

    matcher = prediction.get_cached(create_prediction_matcher)
    rotation_error_deg = float(
        poses.compute_rotation_angle_deg(
            best_alignment.camera.T_world_camera, ground_truth_frame.T_world_camera
        )
    )
    background_score = best_alignment.background_mutual_information
    if (
        rotation_error_deg < _NEGLIGIBLE_BIAS_DEG
        and background_score >= MIN_MUTUAL_INFORMATION_NATS
    ):
        if matcher.score_scene_times(best_alignment.camera).argmax() == context.source_index:
            return aligned_camera

    # Alignment partly compensates for a scene time error with a camera motion, and fully if all
    # objects move on one circle. To measure the time error, align to the background points only.
    pyramid = prediction.get_cached(create_predicted_pyramid)
    reference_points = reference_frame.get_cached(create_reference_points)
    background_reference_points = reference_points.copy_without_object_points()
    background_alignments = []
    if rotation_error_deg < _MAX_BIAS_DEG:
        requested_camera = replace(
            best_alignment.camera, T_world_camera=ground_truth_frame.T_world_camera
        )
        alignment = align_camera(
            pyramid,
            background_reference_points,
            [requested_camera],
            first_level_index=_FINEST_LEVEL_INDEX,
        )
        early_accept_score = max(
            EARLY_STOP_MUTUAL_INFORMATION_NATS, _EARLY_ACCEPT_SCORE_RATIO * background_score
        )
        if alignment.background_mutual_information >= early_accept_score:
            return alignment.camera
        background_alignments.append(alignment)
    if background_score < MIN_MUTUAL_INFORMATION_NATS:
        return _estimate_camera_from_silhouettes(prediction, aligned_camera)
    background_alignments.append(
        align_camera(
            pyramid,
            background_reference_points,
            [best_alignment.camera],
            first_level_index=_FINEST_LEVEL_INDEX,
        )
    )
    candidate_cameras = [best_alignment.camera] + [
        alignment.camera
        for alignment in background_alignments
        if alignment.background_mutual_information >= _MIN_CANDIDATE_SCORE_RATIO * background_score
    ]
    return max(candidate_cameras, key=lambda camera: matcher.score_scene_times(camera).max())


def resolve_camera(prediction: PredictedFrame) -> CameraEstimate:
    """Return the estimated camera of `prediction`, or the requested one if estimation fails."""
    requested_camera = CameraEstimate(prediction.ground_truth.T_world_camera)
    return prediction.get_cached(estimate_camera) or requested_camera
