"""Express a ground-truth target trajectory in the coordinate frame of a pose estimator.

The estimator's input is only the source video, so its coordinate frame has an arbitrary origin,
orientation and unit, and its poses drift over time. A gauge is one method of transforming the
target into that coordinate frame. All gauges give the same poses if the estimate is exact.
"""

from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np
from numpy.typing import NDArray

from ..errors import DataError
from .poses import (
    Poses,
    build_pose,
    compute_baseline_m,
    compute_position_spread_m,
    compute_rotation_angle_deg,
    invert_pose,
    scale_translation,
)

Gauge = Literal["relative", "relative_time", "first_frame", "sim3"]
GAUGES: tuple[Gauge, ...] = get_args(Gauge)
CANONICAL_GAUGE: Gauge = "relative"

MIN_POSITION_SPREAD_M = 0.001  # a camera with a smaller RMS position spread is static


@dataclass(frozen=True)
class Similarity:
    """A Sim(3) transform from the ground-truth world to an estimator's frame, with its residuals."""

    scale: float  # the estimator's units per meter
    T_model_world: Poses  # the rigid transform, which is applied after scaling
    position_rms_m: float
    rotation_rms_deg: float


def fit_similarity(T_world_source: Poses, T_model_source: Poses) -> Similarity:
    """Fit the similarity that maps the ground truth `T_world_source` to the estimated `T_model_source`.

    The rotation is the chordal mean of the per-frame rotations, because the camera positions alone
    leave the roll about a straight trajectory undetermined. The scale and the translation are
    fitted by least squares.

    Raises:
        DataError: The source camera is static, or the fitted scale is not positive.
    """
    ground_truth_positions_m = T_world_source[:, :3, 3]
    estimated_positions = T_model_source[:, :3, 3]
    ground_truth_offsets_m = ground_truth_positions_m - ground_truth_positions_m.mean(0)
    spread_m = compute_position_spread_m(T_world_source)
    if spread_m < MIN_POSITION_SPREAD_M:
        raise DataError(
            None,
            f"the source camera is static (its RMS position spread is {spread_m * 1000:.2g} mm, "
            f"under the minimum of {MIN_POSITION_SPREAD_M * 1000:g} mm), so no scale can be fitted; "
            "pair the target with a moving source",
        )
    frame_rotations = T_model_source[:, :3, :3] @ T_world_source[:, :3, :3].swapaxes(1, 2)
    U, _, Vt = np.linalg.svd(frame_rotations.sum(0))
    R = U @ np.diag([1, 1, np.sign(np.linalg.det(U @ Vt))]) @ Vt
    # The offsets are relative to the first position, so a static estimate has a scale of exactly 0.
    estimated_offsets = estimated_positions - estimated_positions[0]
    covariance = (estimated_offsets * (ground_truth_offsets_m @ R.T)).sum()
    scale = float(covariance / np.square(ground_truth_offsets_m).sum())
    if not scale > 0:
        raise DataError(
            None,
            "the estimated camera is static or moves opposite to the ground truth "
            f"(fitted scale {scale:.3g}); estimates must be camera-to-world, with OpenCV axes",
        )
    translation = estimated_positions.mean(0) - scale * R @ ground_truth_positions_m.mean(0)
    T_model_world = build_pose(R, translation)
    T_model_fitted = T_model_world @ scale_translation(T_world_source, scale)
    residuals_model_units = compute_baseline_m(T_model_fitted, T_model_source)
    rotation_residuals_deg = compute_rotation_angle_deg(T_model_fitted, T_model_source)
    return Similarity(
        scale,
        T_model_world,
        position_rms_m=float(np.sqrt(np.square(residuals_model_units).mean()) / scale),
        rotation_rms_deg=float(np.sqrt(np.square(rotation_residuals_deg).mean())),
    )


def anchor_target_poses(
    T_model_source: Poses, T_world_source: Poses, T_world_target: Poses, scale: float
) -> Poses:
    """Return `T_model_target`: `T_model_source` composed with the ground-truth relative pose.

    The translation of the source-to-target pose is multiplied by `scale`, the estimator's units per
    meter. The pose arrays are broadcast against each other.
    """
    T_source_target = invert_pose(T_world_source) @ T_world_target
    return T_model_source @ scale_translation(T_source_target, scale)


def compute_target_poses(
    T_model_source: Poses,
    T_world_source: Poses,
    T_world_target: Poses,
    source_frame_indices: NDArray[np.int64],
    similarity: Similarity,
) -> dict[Gauge, Poses]:
    """Return the target poses in the estimator's coordinate frame, `T_model_target`, by gauge.

    `T_model_source` holds the estimated source poses, and `T_world_source` and `T_world_target`
    hold the ground truth. `similarity` is the result of `fit_similarity` for the source. Target
    frame i has the scene time of source frame `source_frame_indices[i]`.
    """

    def anchor_at_source_frames(anchor_indices: slice | int | NDArray[np.int64]) -> Poses:
        return anchor_target_poses(
            T_model_source[anchor_indices],
            T_world_source[anchor_indices],
            T_world_target,
            similarity.scale,
        )

    return {
        "relative": anchor_at_source_frames(slice(None)),
        "relative_time": anchor_at_source_frames(source_frame_indices),
        "first_frame": anchor_at_source_frames(0),
        "sim3": similarity.T_model_world @ scale_translation(T_world_target, similarity.scale),
    }
