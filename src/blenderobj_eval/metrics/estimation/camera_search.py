"""Search for the camera with which a ground-truth frame aligns best to a predicted frame.

The cheapest methods run first: direct alignment from likely cameras, and then feature matching.
"""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from ...geometry import poses
from ..downsampling import (
    LOW_RESOLUTION_WIDTH_PX,
    GroundTruthView,
    downsample_prediction,
    get_low_resolution_view,
)
from ..frame_context import (
    GroundTruthContext,
    GroundTruthFrame,
    PredictedFrame,
    read_uncropped_frame,
    select_sampled_frames,
)
from . import features
from .align import (
    PYRAMID_DOWNSAMPLING_FACTORS,
    Alignment,
    CameraEstimate,
    ImagePyramid,
    ReferencePoints,
    align_camera,
)

# These thresholds apply to the scores of an `Alignment`.
MIN_MUTUAL_INFORMATION_NATS = 0.12  # unrelated images score about 0.03
EARLY_STOP_MUTUAL_INFORMATION_NATS = 0.3  # ends the search, if the background matches too
_CONFIDENT_MUTUAL_INFORMATION_NATS = 1.0  # of the background; no other initial camera is tried
EXACT_MATCH_MUTUAL_INFORMATION_NATS = 3.5  # also skips the focal length optimization

# An optimized focal length must increase the score by this fraction, or else by this many nats.
_MIN_SCORE_GAIN_FRACTION, _SUFFICIENT_SCORE_GAIN_NATS = 0.4, 0.25
_INITIAL_FOCAL_LENGTH_SCALES = 1 / 1.3, 1.3
_ORBIT_ANGLES_DEG = 16, 32
_MIN_ORBIT_CENTER_INVERSE_DEPTH = 0.01  # the unit is 1/m, so the center is at most 100 m away
_SECOND_FINEST_LEVEL_INDEX = len(PYRAMID_DOWNSAMPLING_FACTORS) - 2


class AlignmentAttempt(NamedTuple):
    alignment: Alignment
    reference_frame: GroundTruthFrame  # the frame to which the image was aligned


def create_reference_points(frame: GroundTruthFrame) -> ReferencePoints:
    """Return the points of `frame`. Call this function through `frame.get_cached`."""
    return ReferencePoints.from_view(get_low_resolution_view(frame))


def create_predicted_pyramid(prediction: PredictedFrame) -> ImagePyramid:
    """Return the pyramid of `prediction`. Call this function through `prediction.get_cached`."""
    image = prediction.get_cached(downsample_prediction, LOW_RESOLUTION_WIDTH_PX)
    return ImagePyramid.from_image(image, get_low_resolution_view(prediction.ground_truth).K)


def generate_nearby_cameras(view: GroundTruthView) -> Iterator[CameraEstimate]:
    """Yield 24 cameras that orbit the surface at the center of `view`, or rotate without moving."""
    height, width = view.depth_m.shape
    rows, columns = slice(height // 3, height - height // 3), slice(width // 3, width - width // 3)
    inverse_depths = view.inverse_depth[rows, columns]
    known_inverse_depths = inverse_depths[inverse_depths >= 0] if inverse_depths.max() >= 0 else 0
    orbit_center = np.array(
        [0, 0, 1 / max(np.median(known_inverse_depths), _MIN_ORBIT_CENTER_INVERSE_DEPTH)]
    )
    angles_and_pivots = [(angle_deg, orbit_center) for angle_deg in _ORBIT_ANGLES_DEG]
    angles_and_pivots.append((_ORBIT_ANGLES_DEG[0], np.zeros(3)))
    axes = [axis for axis in product((-1, 0, 1), (-1, 0, 1), [0]) if any(axis)]
    for axis, (angle_deg, pivot) in product(axes, angles_and_pivots):
        rotation_vector_deg = angle_deg * np.array(axis) / np.linalg.norm(axis)
        rotation = Rotation.from_rotvec(rotation_vector_deg, degrees=True).as_matrix()
        T_view_camera = poses.build_pose(rotation, pivot - rotation @ pivot)
        yield CameraEstimate(view.T_world_camera @ T_view_camera)


def _iter_reference_frames(context: GroundTruthContext) -> Iterator[GroundTruthFrame]:
    """Yield ground-truth frames for feature matching, by descending prior probability of a match.

    The order is: the requested frame, the source frame of the same index, sampled source frames,
    and sampled target frames.
    """
    ground_truth_frame = context.ground_truth
    sampled_indices = select_sampled_frames(ground_truth_frame.clip.frame_count)
    yield ground_truth_frame
    for index in dict.fromkeys([ground_truth_frame.index, *sampled_indices[::2]]):
        yield read_uncropped_frame(context.clip_pair.source, index)
    middle_index = sampled_indices[len(sampled_indices) // 2]
    for index in (sampled_indices[0], middle_index, sampled_indices[-1]):
        if index != ground_truth_frame.index:
            yield read_uncropped_frame(context.clip_pair.target, index)


def _iter_alignment_attempts(
    prediction: PredictedFrame, pyramid: ImagePyramid
) -> Iterator[AlignmentAttempt]:
    """Yield alignments of `pyramid`, the pyramid of `prediction`, from different initial cameras.

    The focal length is fixed at the requested value. The cheapest attempts are first, so that the
    caller can stop early.
    """
    ground_truth_frame, context = prediction.ground_truth, prediction.context

    def align_to_frame(
        frame: GroundTruthFrame, initial_cameras: list[CameraEstimate], first_level_index: int = 0
    ) -> AlignmentAttempt:
        reference_points = frame.get_cached(create_reference_points)
        alignment = align_camera(
            pyramid, reference_points, initial_cameras, first_level_index=first_level_index
        )
        return AlignmentAttempt(alignment, frame)

    yield align_to_frame(ground_truth_frame, [CameraEstimate(ground_truth_frame.T_world_camera)])
    for index in dict.fromkeys([ground_truth_frame.index, context.source_index]):
        source_frame = read_uncropped_frame(context.clip_pair.source, index)
        yield align_to_frame(
            source_frame, [CameraEstimate(source_frame.T_world_camera)], _SECOND_FINEST_LEVEL_INDEX
        )
    yield align_to_frame(
        ground_truth_frame,
        list(generate_nearby_cameras(get_low_resolution_view(ground_truth_frame))),
    )
    landmark_sets = (
        frame.get_cached(features.extract_landmarks) for frame in _iter_reference_frames(context)
    )
    T_world_camera = features.estimate_pose(prediction.image, ground_truth_frame.K, landmark_sets)
    if T_world_camera is not None:
        nearest_frame = min(
            _iter_reference_frames(context),
            key=lambda frame: poses.compute_view_angle_deg(frame.T_world_camera, T_world_camera),
        )
        yield align_to_frame(
            nearest_frame, [CameraEstimate(T_world_camera)], _SECOND_FINEST_LEVEL_INDEX
        )


def find_best_alignment(prediction: PredictedFrame) -> AlignmentAttempt:
    """Return the highest-scoring direct alignment of `prediction`.

    The result has an optimized focal length only if that increases the score sufficiently. Call
    this function through `prediction.get_cached`.
    """
    pyramid = prediction.get_cached(create_predicted_pyramid)
    attempts = []
    for attempt in _iter_alignment_attempts(prediction, pyramid):
        attempts.append(attempt)
        best_alignment, reference_frame = max(
            attempts, key=lambda candidate: candidate.alignment.score
        )
        can_stop_early = (
            len(attempts) > 1
            and best_alignment.score >= EARLY_STOP_MUTUAL_INFORMATION_NATS
            and best_alignment.background_mutual_information >= MIN_MUTUAL_INFORMATION_NATS
        )
        is_confident = (
            best_alignment.background_mutual_information >= _CONFIDENT_MUTUAL_INFORMATION_NATS
        )
        if (
            can_stop_early
            or is_confident
            or best_alignment.score >= EXACT_MATCH_MUTUAL_INFORMATION_NATS
        ):
            break
    if best_alignment.score < EXACT_MATCH_MUTUAL_INFORMATION_NATS:
        # A longer focal length resembles a forward translation, so optimize the focal length last.
        initial_cameras = [best_alignment.camera]
        focal_reference_frame = reference_frame
        if not is_confident:
            # A zoomed frame can match another frame of the target better than the requested one.
            if reference_frame.clip.directory == prediction.ground_truth.clip.directory:
                focal_reference_frame = prediction.ground_truth
            initial_cameras += [
                CameraEstimate(focal_reference_frame.T_world_camera, focal_length_scale)
                for focal_length_scale in _INITIAL_FOCAL_LENGTH_SCALES
            ]
        free_focal_length_alignment = align_camera(
            pyramid,
            focal_reference_frame.get_cached(create_reference_points),
            initial_cameras,
            optimize_focal_length=True,
            first_level_index=1,
        )
        base_score = max(best_alignment.score, MIN_MUTUAL_INFORMATION_NATS)
        min_gain_nats = min(_MIN_SCORE_GAIN_FRACTION * base_score, _SUFFICIENT_SCORE_GAIN_NATS)
        if free_focal_length_alignment.score >= base_score + min_gain_nats:
            return AlignmentAttempt(free_focal_length_alignment, focal_reference_frame)
    return AlignmentAttempt(best_alignment, reference_frame)
