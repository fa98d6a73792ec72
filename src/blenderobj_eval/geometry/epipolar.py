"""Match features between frames, and measure how well given cameras explain the matches."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import cv2
import numpy as np
from scipy.spatial.transform import Rotation

from .features import Features, detect_features, match_features
from .intrinsics import unproject_pixels
from .posed_clip import PosedClip
from .poses import FloatArray, Points, Poses, build_pose

# The times of the sampled frames, as fractions of a clip. Consecutive samples are matched, so there
# is a short, a medium and a long baseline.
_SAMPLE_TIME_FRACTIONS = (0, 1 / 16, 3 / 16, 1)
_MIN_MATCH_COUNT = 20
_RANSAC_THRESHOLD_PX = 1.0  # in pixels of the downsampled image
_GRID_SHAPE = (8, 6)  # (columns, rows) of the grid on which the coverage of matches is measured
# A match is explained if its error is below the largest of these three tolerances, which admit the
# noise of poses from structure from motion.
_MIN_TOLERANCE_PX = 1.5
_TOLERANCE_WIDTH_FRACTION = 0.005
_TOLERANCE_DISPLACEMENT_FRACTION = 0.1
_MIN_BASELINE = 1e-6  # in the unit of the poses; closer cameras have the same position
_MIN_NORM = 1e-12


@dataclass(frozen=True)
class SampledFrame:
    clip_index: int
    frame_index: int
    scene_frame: int | None
    K: FloatArray
    size: tuple[int, int]
    features: Features


@dataclass(frozen=True)
class MatchedPair:
    """The feature matches of two frames that are consistent with one fundamental matrix."""

    frame_a: SampledFrame
    frame_b: SampledFrame
    rays_a: Points  # (n, 3), unit vectors in the camera frame of `frame_a`
    rays_b: Points
    tolerances_rad: FloatArray  # (n,)
    # (n,), with the same sum in each occupied grid cell, so that a small moving object with many
    # features has little weight.
    weights: FloatArray
    coverage: float  # the fraction of grid cells that have a match

    @property
    def is_simultaneous(self) -> bool:
        """Whether both frames show the same scene frame, so that no object has moved."""
        scene_frame = self.frame_a.scene_frame
        return scene_frame is not None and scene_frame == self.frame_b.scene_frame

    def compute_inlier_fraction(self, T_world_a: Poses, T_world_b: Poses) -> float:
        """Return the weighted fraction of the matches that a static point explains, given the poses."""
        errors_rad = compute_epipolar_errors_rad(
            self.rays_a @ T_world_a[:3, :3].T,
            self.rays_b @ T_world_b[:3, :3].T,
            T_world_a[:3, 3] - T_world_b[:3, 3],
        )
        return float(np.average(errors_rad < self.tolerances_rad, weights=self.weights))

    def compute_inlier_fraction_with_any_axes(self, T_world_camera: Poses) -> float:
        """Return the best inlier fraction of two poses over the 24 right-handed choices of camera axes."""
        return max(
            self.compute_inlier_fraction(*(T_world_camera @ T_camera_permuted))
            for T_camera_permuted in build_pose(Rotation.create_group("O").as_matrix(), np.zeros(3))
        )


def _normalize_vectors(vectors: Points) -> Points:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), _MIN_NORM)


def compute_epipolar_errors_rad(rays_a: Points, rays_b: Points, baseline: Points) -> FloatArray:
    """Return the angle from each of `rays_b` to the nearest point on the ray in `rays_a`.

    The rays are unit vectors in the world frame, and `baseline` is the position of camera a minus
    that of camera b. Only points in front of camera a count. Unlike the distance to the whole
    epipolar line, this error therefore detects a reversed translation, and is defined for a pure
    rotation.
    """
    errors_at_infinity_rad = np.arccos(np.clip((rays_a * rays_b).sum(-1), -1, 1))
    if np.linalg.norm(baseline) < _MIN_BASELINE:
        return errors_at_infinity_rad
    # Camera b sees the ray as the arc from the epipole, at depth 0, to `rays_a`, at infinity.
    epipole = _normalize_vectors(baseline)
    normals = _normalize_vectors(np.cross(epipole, rays_a))
    is_past_epipole = (np.cross(epipole, rays_b) * normals).sum(-1) > 0
    is_before_infinity = (np.cross(rays_b, rays_a) * normals).sum(-1) > 0
    plane_errors_rad = np.arcsin(np.minimum(np.abs((rays_b * normals).sum(-1)), 1))
    epipole_errors_rad = np.arccos(np.clip(rays_b @ epipole, -1, 1))
    return np.where(
        is_past_epipole & is_before_infinity,
        plane_errors_rad,
        np.minimum(errors_at_infinity_rad, epipole_errors_rad),
    )


def _sample_frames(clip_index: int, clip: PosedClip) -> list[SampledFrame]:
    """Decode the frames of `clip` at `_SAMPLE_TIME_FRACTIONS`, and detect their features."""
    last_index = len(clip.T_world_camera) - 1
    frame_indices = sorted(
        {math.ceil(fraction * last_index) for fraction in _SAMPLE_TIME_FRACTIONS}
    )
    return [
        SampledFrame(
            clip_index,
            frame_index,
            None if clip.scene_frames is None else int(clip.scene_frames[frame_index]),
            clip.K[frame_index],
            (image.shape[1], image.shape[0]),
            detect_features(image),
        )
        for frame_index, image in zip(frame_indices, clip.read_frames(frame_indices), strict=True)
    ]


def _match_frames(frame_a: SampledFrame, frame_b: SampledFrame) -> MatchedPair | None:
    """Return the verified matches of the frames, or None if there are fewer than `_MIN_MATCH_COUNT`."""
    indices_a, indices_b = match_features(frame_a.features, frame_b.features.descriptors)
    # SIFT repeats a keypoint for each of its orientations.
    pixels_a, unique_indices = np.unique(
        frame_a.features.pixels[indices_a], axis=0, return_index=True
    )
    pixels_b = frame_b.features.pixels[indices_b[unique_indices]]
    if len(pixels_a) < _MIN_MATCH_COUNT:
        return None
    threshold_px = _RANSAC_THRESHOLD_PX * frame_b.features.downsampling_factor
    _, inlier_mask = cv2.findFundamentalMat(pixels_a, pixels_b, cv2.FM_RANSAC, threshold_px)
    if inlier_mask is None or np.count_nonzero(inlier_mask) < _MIN_MATCH_COUNT:
        return None
    pixels_a, pixels_b = pixels_a[inlier_mask.ravel() > 0], pixels_b[inlier_mask.ravel() > 0]
    unit_depths = np.ones(len(pixels_a))
    rays_a = _normalize_vectors(unproject_pixels(frame_a.K, pixels_a, unit_depths))
    rays_b = _normalize_vectors(unproject_pixels(frame_b.K, pixels_b, unit_depths))
    tolerance_px = max(_MIN_TOLERANCE_PX, _TOLERANCE_WIDTH_FRACTION * frame_b.size[0])
    tolerances_rad = np.maximum(
        tolerance_px / frame_b.K[0, 0],
        _TOLERANCE_DISPLACEMENT_FRACTION * np.linalg.norm(rays_a - rays_b, axis=-1),
    )
    _, cell_indices, cell_match_counts = np.unique(
        np.floor((pixels_a + 0.5) / frame_a.size * _GRID_SHAPE),
        axis=0,
        return_inverse=True,
        return_counts=True,
    )
    return MatchedPair(
        frame_a,
        frame_b,
        rays_a,
        rays_b,
        tolerances_rad,
        weights=1 / cell_match_counts[cell_indices],
        coverage=len(cell_match_counts) / float(np.prod(_GRID_SHAPE)),
    )


def match_clips(clips: Sequence[PosedClip]) -> list[MatchedPair]:
    """Match sampled frames within each of `clips`, and the first frames of consecutive clips."""
    frames_per_clip = [_sample_frames(clip_index, clip) for clip_index, clip in enumerate(clips)]
    first_frames = [frames[0] for frames in frames_per_clip]
    matched_pairs = (
        _match_frames(frame_a, frame_b)
        for frames in (*frames_per_clip, first_frames)
        for frame_a, frame_b in pairwise(frames)
    )
    return [pair for pair in matched_pairs if pair is not None]
