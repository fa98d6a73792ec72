"""Compute poses over time for objects whose motion is scripted rather than simulated."""

from dataclasses import replace
from typing import Any

import numpy as np
from scipy.spatial.transform import Rotation

from ..geometry import poses
from ..geometry.poses import FloatArray, Poses
from .primitives import RandomGenerator, transform_primitives
from .scene_spec import FPS, SIMULATED_FRAME_COUNT, Motion, RigidBody

FRAME_TIMES_S = np.arange(SIMULATED_FRAME_COUNT) / FPS


def make_translation(x: Any = 0, y: Any = 0, z: Any = 0) -> Poses:
    """Return translation matrices. `x`, `y` and `z` are each a scalar or one value per frame."""
    translation = np.stack(np.broadcast_arrays(x, y, z), -1)
    return poses.build_pose(np.broadcast_to(np.eye(3), (*translation.shape, 3)), translation)


def make_rotation(axis: str, angle_rad: Any) -> Poses:
    """Return 4×4 matrices that rotate by `angle_rad` about `axis` ("x", "y" or "z")."""
    rotation_vector = np.multiply.outer(angle_rad, np.eye(3)["xyz".index(axis)])
    return poses.build_pose(Rotation.from_rotvec(rotation_vector).as_matrix(), np.zeros(3))


def sample_sinusoid(rng: RandomGenerator, period_s: float) -> FloatArray:
    """Return a unit sinusoid over `FRAME_TIMES_S`, with a random phase and a period near `period_s`."""
    return np.sin(2 * np.pi * (FRAME_TIMES_S / (period_s * rng.uniform(0.85, 1.15)) + rng.random()))


def apply_smoothstep(fraction: FloatArray) -> FloatArray:
    """Clip `fraction` to [0, 1] and apply the cubic smoothstep function."""
    fraction = np.clip(fraction, 0, 1)
    return fraction * fraction * (3 - 2 * fraction)


def compute_circular_path(radius_m: float, azimuth_rad: FloatArray, direction_sign: int) -> Poses:
    """Return the poses at `azimuth_rad` on a circle of `radius_m` at z = 0, with x forward.

    `direction_sign` is 1 for counterclockwise and −1 for clockwise.
    """
    return (
        make_rotation("z", azimuth_rad)
        @ make_translation(radius_m)
        @ make_rotation("z", direction_sign * np.pi / 2)
    )


def scale_motion(motion: Motion, scale: float) -> Motion:
    """Return `motion` with its geometry and translations multiplied by `scale`."""
    return replace(
        motion,
        bodies=[
            RigidBody(name=body.name, pieces=transform_primitives(body.pieces, scale=scale))
            for body in motion.bodies
        ],
        T_world_object=poses.scale_translation(motion.T_world_object, scale),
        static_primitives=motion.static_primitives
        and transform_primitives(motion.static_primitives, scale=scale),
    )
