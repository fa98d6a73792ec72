"""Build and measure rigid transforms. They are named `T_to_from`: `T_a_b @ T_b_c` is `T_a_c`."""

import numpy as np
from numpy.typing import NDArray

Poses = NDArray[np.float64]  # (..., 4, 4)
Points = NDArray[np.float64]  # (..., 3)
FloatArray = NDArray[np.float64]

# The maximum deviation from rigidity of a pose matrix that was stored with few decimal digits.
ROUNDING_TOLERANCE = 1e-3
_DEFAULT_RIGIDITY_TOLERANCE = 1e-5  # dimensionless, like `ROUNDING_TOLERANCE`

# `T_world_camera @ T_OPENCV_BLENDER` converts between OpenCV and Blender camera axes, either way.
T_OPENCV_BLENDER = np.diag([1.0, -1.0, -1.0, 1.0])


def build_pose(rotation: FloatArray, translation: Points) -> Poses:
    """Return the 4×4 poses with `rotation` (..., 3, 3) and `translation` (..., 3)."""
    T = np.zeros((*rotation.shape[:-2], 4, 4))
    T[..., :3, :3], T[..., :3, 3], T[..., 3, 3] = rotation, translation, 1
    return T


def invert_pose(T_a_b: Poses) -> Poses:
    """Return `T_b_a`. `T_a_b` must be rigid."""
    R_b_a = np.swapaxes(T_a_b[..., :3, :3], -1, -2)
    return build_pose(R_b_a, -(R_b_a @ T_a_b[..., :3, 3:])[..., 0])


def scale_translation(T: Poses, scale: float) -> Poses:
    """Return `T` with its translations multiplied by `scale`, which changes the unit of length."""
    return build_pose(T[..., :3, :3], T[..., :3, 3] * scale)


def orthonormalize_pose(matrices: FloatArray) -> Poses:
    """Replace the 3×3 part of `matrices` by the nearest orthonormal matrix (polar decomposition).

    A reflection stays a reflection.
    """
    U, _, Vt = np.linalg.svd(matrices[..., :3, :3])
    return build_pose(U @ Vt, matrices[..., :3, 3])


def compute_position_spread_m(T_world_camera: Poses) -> float:
    """Return the RMS distance of the positions of `T_world_camera` from their mean."""
    return float(np.sqrt(T_world_camera[:, :3, 3].var(0).sum()))


def transform_points(T_a_b: Poses, points_b: Points) -> Points:
    """Return `points_b` in frame a. `T_a_b` is one pose, or one pose for each point."""
    if T_a_b.ndim == 2:
        return points_b @ T_a_b[:3, :3].T + T_a_b[:3, 3]
    return np.einsum("...ij,...j->...i", T_a_b[..., :3, :3], points_b) + T_a_b[..., :3, 3]


def build_look_at_pose(camera_position: Points, look_at_point: Points) -> Poses:
    """Return the upright (z up) `T_world_camera` at `camera_position`, aimed at `look_at_point`."""
    forward_axis = (look_at_point - camera_position) / np.linalg.norm(
        look_at_point - camera_position, axis=-1, keepdims=True
    )
    right_axis = np.cross(forward_axis, [0.0, 0.0, 1.0])
    right_axis /= np.linalg.norm(right_axis, axis=-1, keepdims=True)
    return build_pose(
        np.stack([right_axis, np.cross(forward_axis, right_axis), forward_axis], axis=-1),
        camera_position,
    )


def compute_view_angle_deg(T_world_source: Poses, T_world_target: Poses) -> FloatArray:
    """Return the angle between the optical axes of `T_world_source` and `T_world_target`."""
    source_axis, target_axis = T_world_source[..., :3, 2], T_world_target[..., :3, 2]
    sine = np.linalg.norm(np.cross(source_axis, target_axis), axis=-1)
    cosine = (source_axis * target_axis).sum(-1)
    return np.degrees(np.arctan2(sine, cosine))  # arctan2 is accurate near 0°, unlike arccos


def compute_rotation_angle_deg(T_world_a: Poses, T_world_b: Poses) -> FloatArray:
    """Return the geodesic angle between the rotations of `T_world_a` and `T_world_b`.

    Unlike the angle between the optical axes, this angle includes the roll.
    """
    R = np.swapaxes(T_world_a[..., :3, :3], -1, -2) @ T_world_b[..., :3, :3]
    twice_sine = np.linalg.norm(R - np.swapaxes(R, -1, -2), axis=(-2, -1)) / np.sqrt(2)
    return np.degrees(np.arctan2(twice_sine, np.trace(R, axis1=-2, axis2=-1) - 1))


def compute_baseline_m(T_world_a: Poses, T_world_b: Poses) -> FloatArray:
    """Return the distance between the positions of `T_world_a` and `T_world_b`."""
    return np.linalg.norm(T_world_a[..., :3, 3] - T_world_b[..., :3, 3], axis=-1)


def find_rigidity_violation(T: Poses, tolerance: float = _DEFAULT_RIGIDITY_TOLERANCE) -> str | None:
    """Return an error message if a pose of `T` (frames, 4, 4) is not rigid within `tolerance`.

    The message names the frame index and the violated condition. Return None if all are rigid.
    """
    is_finite = np.isfinite(T).all(axis=(-2, -1))
    if not is_finite.all():
        return f"frame {is_finite.argmin()} is not finite"
    R = T[:, :3, :3]
    gram_errors = np.abs(R @ R.swapaxes(1, 2) - np.eye(3))
    deviations_by_cause = {
        "has a last row other than [0, 0, 0, 1]": np.abs(T[:, 3] - [0, 0, 0, 1]).max(-1),
        "has a rotation that is not orthonormal": gram_errors.max((1, 2)),
        "has a rotation whose determinant is not +1": np.abs(np.linalg.det(R) - 1),
    }
    for cause, deviations in deviations_by_cause.items():
        if deviations.max() > tolerance:
            return (
                f"frame {deviations.argmax()} {cause} (maximum deviation: {deviations.max():.2g})"
            )
    return None
