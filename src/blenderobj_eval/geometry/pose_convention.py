"""Convert between pose conventions, and check the convention in which poses were read.

This project's convention is camera-to-world, with OpenCV's camera axes. There are three sources of
evidence for another convention:

- Reference poses, if they exist (`check_convention_against_reference`).
- Feature matches between the frames (`check_cameras_against_images`).
- The cameras alone, which are usually upright or aimed at one point (`check_camera_layout`). This
  is a heuristic, so images and the user's statement override it.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from itertools import pairwise
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from ..errors import DataError
from . import gauges
from .posed_clip import PosedClip
from .poses import T_OPENCV_BLENDER, Poses, compute_position_spread_m, invert_pose

_MAX_OFF_AXIS_ANGLE_DEG = 10
_MIN_OPTICAL_AXIS_VARIANCE = 1e-3  # the optical axes must deviate about 2° from their mean
_MAX_ROLL_SINE = 0.02
_MAX_LEVEL_TILT_DEG = 45
# The minimum depth of the look-at point, as a fraction of 1 + the largest position coordinate.
_MIN_RELATIVE_LOOK_AT_DEPTH = 1e-3
_STRONG_CUE_SCORE = 2

# A pair of frames refutes a convention if another convention explains at least the first fraction
# of its matches, and this convention explains a fraction that is smaller by at least the second.
_MIN_SUPPORTING_INLIER_FRACTION = 0.7
_MIN_INLIER_FRACTION_GAP = 0.4
_MAX_MISMATCHED_INLIER_FRACTION = 0.25
# Matches between different scene frames may lie on moving objects, unless they cover this fraction
# of the image. The second threshold applies if no convention explains them.
_MIN_COVERAGE = 0.3
_MIN_MISMATCH_COVERAGE = 0.5
_IDENTITY_TOLERANCE = 1e-4  # for each entry of a pose matrix

# If a residual of the similarity fit to reference poses exceeds this angle, the other conventions
# are tested.
_MAX_PLAUSIBLE_RESIDUAL_DEG = 2
# Another convention is reported only if it reduces such a residual by more than this factor.
_MIN_RESIDUAL_REDUCTION_FACTOR = 4

PoseConventionName = Literal["c2w-opencv", "c2w-opengl", "w2c-opencv", "w2c-opengl"]


class PoseConvention(StrEnum):
    """The direction (camera-to-world or world-to-camera) and the camera axes of pose matrices.

    Blender and OpenGL use the same camera axes. Each value is a `PoseConventionName`.
    """

    C2W_OPENCV = "c2w-opencv"
    C2W_BLENDER = "c2w-opengl"
    W2C_OPENCV = "w2c-opencv"
    W2C_BLENDER = "w2c-opengl"

    @property
    def is_world_to_camera(self) -> bool:
        return self in (PoseConvention.W2C_OPENCV, PoseConvention.W2C_BLENDER)

    @property
    def has_blender_axes(self) -> bool:
        return self in (PoseConvention.C2W_BLENDER, PoseConvention.W2C_BLENDER)

    @property
    def description(self) -> str:
        direction = "world-to-camera" if self.is_world_to_camera else "camera-to-world"
        axes = "Blender's (OpenGL)" if self.has_blender_axes else "OpenCV's"
        return f"{direction} with {axes} axes"


@dataclass(frozen=True)
class ConventionAssumption:
    """The convention in which a file's matrices were read."""

    convention: PoseConvention = PoseConvention.C2W_OPENCV
    is_stated: bool = False  # whether the user stated `convention`, rather than a default
    # Another convention that the file's keys suggest, which the evidence must exclude.
    suggested_convention: PoseConvention | None = None
    fix_template: str = "pass --pose-convention {}"  # how the user states a convention

    @classmethod
    def from_name(cls, name: PoseConventionName | None) -> "ConventionAssumption":
        """Return the convention `name` as stated, or this project's convention if `name` is None."""
        return cls() if name is None else cls(PoseConvention(name), is_stated=True)

    def reinterpret_poses(self, T_world_camera: Poses, convention: PoseConvention) -> Poses:
        """Return the poses that the matrices behind `T_world_camera` have in `convention`."""
        matrices = convert_from_opencv_c2w(T_world_camera, self.convention)
        return convert_to_opencv_c2w(matrices, convention)

    def format_mismatch(self, conventions: Sequence[PoseConvention], evidence: str) -> str:
        """Return the error message for poses that are in one of `conventions`, given `evidence`."""
        descriptions = " or ".join(convention.description for convention in conventions)
        return (
            f"the poses appear to be {descriptions}, but were read as {self.convention}: "
            f"{evidence}. To convert them, {self.fix_template.format(' or '.join(conventions))}"
        )


def convert_to_opencv_c2w(matrices: Poses, convention: PoseConvention) -> Poses:
    """Return `T_world_camera` with OpenCV axes, given `matrices` in `convention`."""
    if convention.is_world_to_camera:
        matrices = invert_pose(matrices)
    return matrices @ T_OPENCV_BLENDER if convention.has_blender_axes else matrices


def convert_from_opencv_c2w(T_world_camera: Poses, convention: PoseConvention) -> Poses:
    """Return the matrices of `T_world_camera` in `convention`."""
    matrices = T_world_camera @ T_OPENCV_BLENDER if convention.has_blender_axes else T_world_camera
    return invert_pose(matrices) if convention.is_world_to_camera else matrices


def _has_common_look_at_point(T_world_camera: Poses) -> bool:
    """Return whether the optical axes nearly intersect at one point in front of every camera."""
    positions, optical_axes = T_world_camera[:, :3, 3], T_world_camera[:, :3, 2]
    # Each projector removes the component of a vector along one optical axis.
    projectors = np.eye(3) - optical_axes[:, :, None] * optical_axes[:, None, :]
    if np.linalg.eigvalsh(projectors.mean(0))[0] < _MIN_OPTICAL_AXIS_VARIANCE:
        return False
    # The look-at point minimizes the sum of squared distances to the optical axes.
    look_at_point = np.linalg.solve(projectors.sum(0), (projectors @ positions[..., None]).sum(0))
    rays = look_at_point[:, 0] - positions
    depths, distances = (rays * optical_axes).sum(-1), np.linalg.norm(rays, axis=-1)
    # Inverted poses of an orbit about the origin all have the same position, so their optical axes
    # intersect at depth 0.
    is_in_front = depths > _MIN_RELATIVE_LOOK_AT_DEPTH * (1 + np.abs(positions).max())
    is_near_axis = depths > np.cos(np.radians(_MAX_OFF_AXIS_ANGLE_DEG)) * distances
    return bool((is_in_front & is_near_axis).all())


def _is_upright(T_world_camera: Poses) -> bool:
    """Return whether every camera has no roll and is not upside down, in a world with z up."""
    right_z, down_z = T_world_camera[:, 2, 0], T_world_camera[:, 2, 1]
    return bool((np.abs(right_z) < _MAX_ROLL_SINE).all() and (down_z < -_MAX_ROLL_SINE).all())


def _is_level(T_world_camera: Poses) -> bool:
    """Return whether every camera's up axis is within `_MAX_LEVEL_TILT_DEG` of the world's z axis."""
    return bool((-T_world_camera[:, 2, 1] > np.cos(np.radians(_MAX_LEVEL_TILT_DEG))).all())


def _score_camera_layout(T_world_camera: Poses) -> int:
    """Return the plausibility of `T_world_camera`, which is 0 if no cue applies.

    `_is_upright` is a weak cue, because it also holds for a tilted camera in a world with y down.
    """
    strong_cue_count = _has_common_look_at_point(T_world_camera) + _is_level(T_world_camera)
    return _STRONG_CUE_SCORE * strong_cue_count + _is_upright(T_world_camera)


def find_plausible_conventions(
    matrices: Poses, candidates: Iterable[PoseConvention]
) -> list[PoseConvention]:
    """Return the `candidates` in which `matrices` are upright cameras aimed at one point."""
    plausible_conventions = []
    for convention in candidates:
        T_world_camera = convert_to_opencv_c2w(matrices, convention)
        if _has_common_look_at_point(T_world_camera) and _is_upright(T_world_camera):
            plausible_conventions.append(convention)
    return plausible_conventions


def detect_convention_mismatch(
    matrices: Poses, declared_convention: PoseConvention, alternatives: Iterable[PoseConvention]
) -> PoseConvention | None:
    """Return the most plausible of `alternatives`, if `matrices` are implausible as declared.

    An alternative must score higher by a strong cue, or by more than that if a strong cue applies
    in `declared_convention` too. Return None if none does.
    """

    def score_convention(convention: PoseConvention) -> int:
        return _score_camera_layout(convert_to_opencv_c2w(matrices, convention))

    declared_score = score_convention(declared_convention)
    best_convention = max(alternatives, key=score_convention, default=declared_convention)
    min_margin = _STRONG_CUE_SCORE + (declared_score >= _STRONG_CUE_SCORE)
    return (
        best_convention
        if score_convention(best_convention) - declared_score >= min_margin
        else None
    )


def check_camera_layout(
    path: Path,
    trajectories: Sequence[Poses],
    assumption: ConventionAssumption,
    candidates: Collection[PoseConvention] = tuple(PoseConvention),
) -> None:
    """Raise a DataError if the layout of the cameras indicates that `assumption` is wrong.

    Args:
        path: The camera file that the error names.
        trajectories: The `T_world_camera` of clips in one world, as read with `assumption`.
        assumption: The convention in which the poses were read. A stated one is not checked.
        candidates: The conventions that the images have not refuted.
    """
    if assumption.is_stated:
        return
    T_world_camera = np.concatenate(trajectories)
    declared_convention = assumption.convention
    confirmation = (
        f"If they are correct as read, {assumption.fix_template.format(declared_convention)}"
    )
    declared_score = _score_camera_layout(T_world_camera)
    # A look-at point may be common to all cameras, or only to those of one trajectory.
    pose_sets = [T_world_camera, *trajectories] if declared_score <= _STRONG_CUE_SCORE else []
    for poses in pose_sets:
        matrices = convert_from_opencv_c2w(poses, declared_convention)
        if convention := detect_convention_mismatch(matrices, declared_convention, candidates):
            evidence = "only then are the cameras upright or aimed at one point"
            raise DataError(
                path, f"{assumption.format_mismatch([convention], evidence)}. {confirmation}"
            )
    convention = assumption.suggested_convention
    if convention is not None and convention in candidates:
        T_world_suggested = assumption.reinterpret_poses(T_world_camera, convention)
        if declared_score - _score_camera_layout(T_world_suggested) < _STRONG_CUE_SCORE:
            evidence = (
                "the file's keys suggest it, and neither the cameras nor the images exclude it"
            )
            raise DataError(
                path, f"{assumption.format_mismatch([convention], evidence)}. {confirmation}"
            )


class _PairEvidence(NamedTuple):
    """How well each convention explains the matches of one pair of frames."""

    clip_indices: tuple[int, int]
    frames_text: str
    inlier_fractions: dict[PoseConvention, float]
    best_fraction: float  # including other camera axes, such as those of PyTorch3D and LLFF
    can_show_mismatch: bool  # whether the matches are unlikely to lie on moving objects

    def list_refuted_conventions(self) -> list[PoseConvention]:
        if self.best_fraction < _MIN_SUPPORTING_INLIER_FRACTION:
            return []
        return [
            convention
            for convention, fraction in self.inlier_fractions.items()
            if fraction <= self.best_fraction - _MIN_INLIER_FRACTION_GAP
        ]


def _collect_image_evidence(
    clips: Sequence[PosedClip], assumption: ConventionAssumption
) -> list[_PairEvidence]:
    """Return the evidence of each pair of sampled frames of `clips` that has enough matches."""
    from . import epipolar  # imports OpenCV

    evidence = []
    for pair in epipolar.match_clips(clips):
        if not pair.is_simultaneous and pair.coverage < _MIN_COVERAGE:
            continue
        frames = pair.frame_a, pair.frame_b
        T_world_camera = np.stack(
            [clips[frame.clip_index].T_world_camera[frame.frame_index] for frame in frames]
        )
        inlier_fractions = {
            convention: pair.compute_inlier_fraction(
                *assumption.reinterpret_poses(T_world_camera, convention)
            )
            for convention in PoseConvention
        }
        clip_indices = pair.frame_a.clip_index, pair.frame_b.clip_index
        # Between clips, a repeated texture may give matches that are consistent but wrong.
        is_static_scene = pair.is_simultaneous and clip_indices[0] == clip_indices[1]
        frames_text = " and ".join(
            f"frame {frame.frame_index} of {clips[frame.clip_index].name}" for frame in frames
        )
        can_show_mismatch = is_static_scene or pair.coverage >= _MIN_MISMATCH_COVERAGE
        best_fraction = max(
            *inlier_fractions.values(), pair.compute_inlier_fraction_with_any_axes(T_world_camera)
        )
        evidence.append(
            _PairEvidence(
                clip_indices, frames_text, inlier_fractions, best_fraction, can_show_mismatch
            )
        )
    return evidence


def _find_mismatched_pair(evidence: Iterable[_PairEvidence]) -> _PairEvidence | None:
    """Return a pair of frames that no convention explains, or None if there is none.

    Such a pair is an outlier, and is ignored, if it is in the minority among those of its clips.
    """
    pairs_by_clip_indices = defaultdict(list)
    for pair in evidence:
        if pair.can_show_mismatch:
            pairs_by_clip_indices[pair.clip_indices].append(pair)
    for pairs in pairs_by_clip_indices.values():
        mismatched_pairs = [
            pair
            for pair in pairs
            if max(pair.inlier_fractions.values()) < _MAX_MISMATCHED_INLIER_FRACTION
        ]
        if 2 * len(mismatched_pairs) > len(pairs):
            return mismatched_pairs[0]
    return None


def _check_common_world_frame(
    clips: Sequence[PosedClip], evidence: Sequence[_PairEvidence]
) -> None:
    """Raise a DataError if the poses of each of `clips` are relative to its own first frame.

    Two clips that start at the identity pose show the same background, so their first frames must
    match if the frames within each clip do.
    """
    matched_indices = {pair.clip_indices for pair in evidence}
    textured_indices = {index_a for index_a, index_b in matched_indices if index_a == index_b}
    for (index_a, clip_a), (index_b, clip_b) in pairwise(enumerate(clips)):
        first_poses = np.stack([clip_a.T_world_camera[0], clip_b.T_world_camera[0]])
        if (
            np.allclose(first_poses, np.eye(4), atol=_IDENTITY_TOLERANCE)
            and np.allclose(clip_a.K[0], clip_b.K[0])
            and {index_a, index_b} <= textured_indices
            and (index_a, index_b) not in matched_indices
        ):
            raise DataError(
                clip_b.camera_path,
                f"{clip_a.name} and {clip_b.name} both start at the identity pose, but their first "
                "frames show different views, so each clip appears to have its own world frame. "
                "Express all poses of a scene in one world frame. If the cameras are correct, pass "
                "--no-camera-check",
            )


def check_cameras_against_images(
    clips: Sequence[PosedClip], assumption: ConventionAssumption, requires_match: bool = True
) -> list[PoseConvention]:
    """Test the cameras of `clips`, which show one scene, by the epipolar error of feature matches.

    Args:
        clips: The clips, whose poses were read with `assumption`.
        assumption: The convention in which the poses were read.
        requires_match: Whether it is an error that no convention explains the matches.

    Returns:
        The conventions that the images do not refute. Textureless images refute none.

    Raises:
        DataError: The images refute `assumption`.
    """
    evidence = _collect_image_evidence(clips, assumption)
    refuting_pair_by_convention = {
        convention: pair for pair in evidence for convention in pair.list_refuted_conventions()
    }
    candidates = [
        convention for convention in PoseConvention if convention not in refuting_pair_by_convention
    ]
    refuting_pair = refuting_pair_by_convention.get(assumption.convention)
    mismatched_pair = _find_mismatched_pair(evidence)
    if refuting_pair and candidates and not mismatched_pair:
        fractions = refuting_pair.inlier_fractions
        evidence_text = (
            f"they then explain {max(fractions[convention] for convention in candidates):.0%} of the "
            f"feature matches between {refuting_pair.frames_text}, rather than "
            f"{fractions[assumption.convention]:.0%}"
        )
        raise DataError(
            clips[refuting_pair.clip_indices[0]].camera_path,
            assumption.format_mismatch(candidates, evidence_text),
        )
    if requires_match and (pair := mismatched_pair or refuting_pair):
        raise DataError(
            clips[pair.clip_indices[0]].camera_path,
            f"the cameras don't match the images: they explain "
            f"{pair.inlier_fractions[assumption.convention]:.0%} of the feature matches between "
            f"{pair.frames_text}, and no other pose convention fits. Check the order of the frames, "
            "the camera axes, the intrinsics, and that all clips of a scene have one right-handed "
            "world frame. If the cameras are correct, pass --no-camera-check",
        )
    if requires_match:
        _check_common_world_frame(clips, evidence)
    return candidates


def check_cameras(clips: Sequence[PosedClip], assumption: ConventionAssumption) -> None:
    """Raise a DataError if the images or the camera layout of `clips` contradict `assumption`."""
    candidates = check_cameras_against_images(clips, assumption)
    trajectories = [clip.T_world_camera for clip in clips]
    check_camera_layout(clips[0].camera_path, trajectories, assumption, candidates)


class _SimilarityFitResiduals(NamedTuple):
    """The RMS residuals of a similarity fit, both as angles so that they are comparable."""

    rotation_deg: float
    position_deg: float  # the arctangent of the position residual divided by the position spread


def _compute_similarity_fit_residuals(
    T_world_source: Poses, T_model_source: Poses
) -> _SimilarityFitResiduals:
    """Return the residuals of the similarity fit between true and estimated source poses.

    `T_world_source` holds the true poses, and `T_model_source` holds the estimated poses. Both
    residuals are 180° if the fit fails.
    """
    try:
        similarity = gauges.fit_similarity(T_world_source, T_model_source)
    except DataError:
        return _SimilarityFitResiduals(rotation_deg=180, position_deg=180)
    position_residual_rad = math.atan2(
        similarity.position_rms_m, compute_position_spread_m(T_world_source)
    )
    return _SimilarityFitResiduals(similarity.rotation_rms_deg, math.degrees(position_residual_rad))


def check_convention_against_reference(
    T_world_source: Poses, T_model_source: Poses, assumption: ConventionAssumption
) -> None:
    """Raise a DataError if the estimate `T_model_source` was read in the wrong convention.

    Another convention is detected if a residual of the fit to the true poses `T_world_source`
    exceeds `_MAX_PLAUSIBLE_RESIDUAL_DEG`, and that convention reduces the residual by more than
    `_MIN_RESIDUAL_REDUCTION_FACTOR` and also reduces the sum of both residuals. Without this check,
    the fit could succeed and yield incorrect target poses.
    """
    residuals = _compute_similarity_fit_residuals(T_world_source, T_model_source)
    if not max(residuals) > _MAX_PLAUSIBLE_RESIDUAL_DEG:
        return
    residuals_by_convention = {
        convention: _compute_similarity_fit_residuals(
            T_world_source, assumption.reinterpret_poses(T_model_source, convention)
        )
        for convention in PoseConvention
    }
    best_convention = min(
        PoseConvention, key=lambda convention: sum(residuals_by_convention[convention])
    )
    best_residuals = residuals_by_convention[best_convention]
    if any(
        residual_deg
        > max(_MAX_PLAUSIBLE_RESIDUAL_DEG, _MIN_RESIDUAL_REDUCTION_FACTOR * best_residual_deg)
        for residual_deg, best_residual_deg in zip(residuals, best_residuals, strict=True)
    ):
        evidence = (
            f"the residual of their fit to the true poses is then {max(best_residuals):.1f}°, "
            f"rather than {max(residuals):.1f}°"
        )
        raise DataError(None, assumption.format_mismatch([best_convention], evidence))
