"""Estimate the scene time of an image: the time at which the objects' silhouettes match it best."""

import numpy as np

from ...geometry.poses import FloatArray, compute_rotation_angle_deg
from ..downsampling import LOW_RESOLUTION_WIDTH_PX, downsample_prediction
from ..frame_context import GroundTruthContext, PredictedFrame
from .align import CameraEstimate
from .camera import estimate_camera
from .camera_search import EARLY_STOP_MUTUAL_INFORMATION_NATS, find_best_alignment
from .color_transform import IDENTITY_TRANSFORM
from .silhouettes import SilhouetteMatcher, create_ground_truth_matcher, create_prediction_matcher

# An estimate is rejected if its Dice score is below this fraction of the ground-truth image's score.
_MIN_RELATIVE_DICE_SCORE = 0.4
_MIN_GROUND_TRUTH_DICE_SCORE = 0.4  # a frame with a lower score is not measurable
# The requested time's Dice score must exceed that of every incorrect time by this margin.
_MIN_DICE_MARGIN = 0.01
# A camera farther than this from the requested one must be confirmed by the background.
_MAX_UNCONFIRMED_ROTATION_DEG = 10


def _score_ground_truth_times(context: GroundTruthContext) -> FloatArray:
    """Return the Dice score of the ground-truth image for each source frame's scene time."""
    camera = CameraEstimate(context.ground_truth.T_world_camera)
    return context.get_cached(create_ground_truth_matcher).score_scene_times(camera)


def is_time_measurable(context: GroundTruthContext, tolerance_frames: int) -> bool:
    """Return whether the ground-truth image determines its scene time within `tolerance_frames`.

    The result is False unless a moving object is in view.
    """
    dice_scores = context.get_cached(_score_ground_truth_times)
    scene_frames = context.clip_pair.source.clip.scene_frames
    time_errors_frames = np.abs(scene_frames - context.ground_truth.scene_frame)
    dice_margin = dice_scores.max() - dice_scores[time_errors_frames > tolerance_frames].max(
        initial=0
    )
    is_unambiguous = (
        dice_scores.max() >= _MIN_GROUND_TRUTH_DICE_SCORE and dice_margin >= _MIN_DICE_MARGIN
    )
    return bool(is_unambiguous and time_errors_frames[dice_scores.argmax()] == 0)


def _is_camera_reliable(prediction: PredictedFrame, camera: CameraEstimate) -> bool:
    """Return whether `camera` is near the requested camera, or the background confirms it.

    A distant camera that only the objects determine absorbs part of their time error.
    """
    rotation_error_deg = compute_rotation_angle_deg(
        camera.T_world_camera, prediction.ground_truth.T_world_camera
    )
    alignment, _ = prediction.get_cached(find_best_alignment)
    return bool(
        rotation_error_deg <= _MAX_UNCONFIRMED_ROTATION_DEG
        or alignment.background_mutual_information >= EARLY_STOP_MUTUAL_INFORMATION_NATS
    )


def estimate_source_index(prediction: PredictedFrame) -> int | None:
    """Return the index of the source frame whose scene time matches `prediction` best.

    Silhouettes are rendered from the estimated camera, so a camera error causes no time error.
    Return None if there is no reliable camera, or if no time matches. Call this function through
    `prediction.get_cached`.
    """
    context = prediction.context
    camera = prediction.get_cached(estimate_camera)
    if camera is None or not _is_camera_reliable(prediction, camera):
        return None
    min_dice_score = _MIN_RELATIVE_DICE_SCORE * context.get_cached(_score_ground_truth_times).max()
    dice_scores = prediction.get_cached(create_prediction_matcher).score_scene_times(camera)
    if dice_scores.max() < min_dice_score:
        # Objects at a wrong time can bias the color transform, so try the original colors too.
        image = prediction.get_cached(downsample_prediction, LOW_RESOLUTION_WIDTH_PX)
        matcher = SilhouetteMatcher(context, image, IDENTITY_TRANSFORM)
        dice_scores = matcher.score_scene_times(camera)
    return int(dice_scores.argmax()) if dice_scores.max() >= min_dice_score else None


def resolve_source_index(prediction: PredictedFrame) -> int:
    """Return the result of `estimate_source_index`, or the requested index if there is none."""
    source_index = prediction.get_cached(estimate_source_index)
    return prediction.context.source_index if source_index is None else source_index
