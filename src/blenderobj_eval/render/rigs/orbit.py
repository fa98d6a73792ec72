"""Generate three trajectories around the scene, in every time pattern, with a 90° field of view."""

import numpy as np

from ...dataset.patterns import create_patterns
from ...geometry.poses import FloatArray
from ...image_types import ImageSize
from ..rig import (
    CameraRig,
    Trajectory,
    compute_intrinsics,
    compute_orbit_poses,
    sample_without_replacement,
)

GRID_CAMERA_COUNT = 100  # the cameras per trajectory for clips of at least 81 frames
CAMERA_DISTANCE_M = 1.5
LOOK_AT_POINT_M = np.array([0.0, 0.0, 0.27])

_HIGH_ORBIT_AZIMUTH_OFFSETS_DEG = range(60, 191, 10)
_FIGURE_EIGHT_AZIMUTH_OFFSETS_DEG = range(-45, 36, 10)
_TRAJECTORY_CAPTIONS = (
    "The camera circles to the right, low above the ground, and keeps facing the centre.",
    "The camera circles to the right, high above the ground, looking down at the centre.",
    "The camera swings right and then left in a figure of eight, rising and dipping as it "
    "faces the centre.",
)


def rig(seed: int, scene_index: int, frame_count: int, size: ImageSize) -> CameraRig:
    """Return three orbit trajectories, whose azimuth offsets depend on `seed` and `scene_index`.

    The intrinsics are computed for the image `size`. If `frame_count` is less than 81, the cameras
    are spaced farther apart, so that a clip covers the same arc as a clip of 81 frames.
    """
    camera_spacing_factor = max(1.0, 80 / (frame_count - 1))
    path_fractions: FloatArray = (
        np.arange(np.ceil(GRID_CAMERA_COUNT / camera_spacing_factor))
        * camera_spacing_factor
        / GRID_CAMERA_COUNT
    )
    high_orbit_offset_deg = sample_without_replacement(
        _HIGH_ORBIT_AZIMUTH_OFFSETS_DEG, seed, scene_index
    )
    figure_eight_offset_deg = sample_without_replacement(
        _FIGURE_EIGHT_AZIMUTH_OFFSETS_DEG, seed, scene_index
    )
    angles_by_trajectory_deg = (  # (azimuth offset, azimuth, elevation)
        (0, 120 * path_fractions, 14),
        (high_orbit_offset_deg, 120 * path_fractions, 58),
        (
            figure_eight_offset_deg,
            60 * np.sin(2 * np.pi * path_fractions),
            32 + 12 * np.sin(4 * np.pi * path_fractions),
        ),
    )
    return CameraRig(
        [
            Trajectory(
                f"traj{trajectory_index:03d}",
                _TRAJECTORY_CAPTIONS[trajectory_index],
                compute_orbit_poses(
                    LOOK_AT_POINT_M,
                    CAMERA_DISTANCE_M,
                    azimuth_deg + azimuth_offset_deg,
                    elevation_deg,
                ),
                compute_intrinsics(*size),
                create_patterns(frame_count),
                {"azimuth_offset_deg": azimuth_offset_deg},
            )
            for trajectory_index, (azimuth_offset_deg, azimuth_deg, elevation_deg) in enumerate(
                angles_by_trajectory_deg
            )
        ]
    )
