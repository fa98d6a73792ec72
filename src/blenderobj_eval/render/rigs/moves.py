"""Generate a source trajectory and ReCamMaster's ten camera moves, with a 53° field of view.

Each move has one of three magnitudes, starts at the first camera of the source trajectory, and has
a constant speed.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...dataset.patterns import create_patterns
from ...dataset.raw import PlannedCase
from ...geometry import poses
from ...geometry.poses import FloatArray, Poses
from ...image_types import ImageSize
from ..joints import make_rotation, make_translation
from ..rig import (
    CameraRig,
    Trajectory,
    compute_intrinsics,
    compute_orbit_poses,
    sample_without_replacement,
)

HORIZONTAL_FOV_DEG = 53
INITIAL_CAMERA_DISTANCE_M = 2.2
LOOK_AT_POINT_M = np.array([0.0, 0.0, 0.33])
SOURCE_TRAJECTORY_NAME = "source"
MOVE_SIZE_NAMES = "small", "medium", "large"

_INITIAL_AZIMUTH_DEG = -90  # the direction of the camera aisle, where environments have no geometry
_INITIAL_ELEVATIONS_DEG = 17, 20, 23


def _rotate_pose_about_vertical_axis(
    T_world_first: Poses, pivot_point_m: FloatArray, angle_deg: FloatArray
) -> Poses:
    """Rotate `T_world_first` by each `angle_deg` about the vertical axis through `pivot_point_m`."""
    return (
        make_translation(*pivot_point_m)
        @ make_rotation("z", np.radians(angle_deg))
        @ make_translation(*-pivot_point_m)
        @ T_world_first
    )


def _compute_crane_poses(T_world_first: Poses, rise_m: FloatArray) -> Poses:
    """Raise `T_world_first` by each `rise_m`, and aim each pose at `LOOK_AT_POINT_M`."""
    return poses.build_look_at_pose(
        T_world_first[:3, 3] + np.outer(rise_m, [0, 0, 1]), LOOK_AT_POINT_M
    )


@dataclass(frozen=True)
class _CameraMove:
    """One type of camera move, which has two directions and three magnitudes."""

    direction_names: tuple[str, str]  # (positive direction, negative direction)
    magnitudes: tuple[float, float, float]  # one value for each of `MOVE_SIZE_NAMES`
    unit: str  # the unit of `magnitudes`: "deg" or "m"
    caption_template: str
    # `compute_poses` takes the first pose and one signed magnitude per frame.
    compute_poses: Callable[[Poses, FloatArray], Poses]


_CAMERA_MOVES_BY_NAME = {
    "pan": _CameraMove(
        ("left", "right"), (10, 18, 26), "deg", "The camera pans to the {}.",
        lambda T, angle_deg: _rotate_pose_about_vertical_axis(T, T[:3, 3], angle_deg),
    ),
    "tilt": _CameraMove(
        ("up", "down"), (6, 10, 15), "deg", "The camera tilts {}.",
        lambda T, angle_deg: T @ make_rotation("x", np.radians(angle_deg)),
    ),
    "dolly": _CameraMove(
        ("in", "out"), (0.4, 0.7, 1.0), "m", "The camera moves straight {}.",
        lambda T, distance_m: T @ make_translation(z=distance_m),
    ),
    "crane": _CameraMove(
        ("up", "down"), (0.35, 0.5, 0.65), "m", "The camera moves {}, and keeps facing the centre.",
        _compute_crane_poses,
    ),
    "arc": _CameraMove(
        ("right", "left"), (15, 30, 60), "deg",
        "The camera circles to the {}, and keeps facing the centre.",
        lambda T, angle_deg: _rotate_pose_about_vertical_axis(T, LOOK_AT_POINT_M, angle_deg),
    ),
}  # fmt: skip


def _compute_source_caption_and_poses(
    source_type: str, initial_elevation_deg: float, normalized_frame_times: FloatArray
) -> tuple[str, Poses]:
    """Return the caption and the camera poses of the source trajectory of type `source_type`.

    `normalized_frame_times` holds the time of each frame, from 0 to 1. The first camera has the elevation
    `initial_elevation_deg`. Every moving source trajectory differs from all `_CAMERA_MOVES_BY_NAME`.
    """
    phase_rad = 2 * np.pi * normalized_frame_times
    caption_and_offsets_by_source_type: dict[str, tuple[str, Any, Any, Any]] = {
        "still": ("The camera stands still.", 0 * normalized_frame_times, 0, 0),
        "rising": (
            "The camera circles to the right as it rises.",
            45 * normalized_frame_times,
            14 * normalized_frame_times,
            0,
        ),
        "nearing": (
            "The camera circles to the left as it moves in.",
            -45 * normalized_frame_times,
            0,
            0.4 * normalized_frame_times,
        ),
        "swaying": (
            "The camera sways from side to side.",
            14 * np.sin(phase_rad),
            4 * np.sin(2 * phase_rad),
            0,
        ),
    }
    caption, azimuth_offset_deg, elevation_offset_deg, approach_distance_m = (
        caption_and_offsets_by_source_type[source_type]
    )
    spherical_coordinates = (
        INITIAL_CAMERA_DISTANCE_M - approach_distance_m,
        _INITIAL_AZIMUTH_DEG + azimuth_offset_deg,
        initial_elevation_deg + elevation_offset_deg,
    )
    return caption, compute_orbit_poses(LOOK_AT_POINT_M, *spherical_coordinates)


def rig(seed: int, scene_index: int, frame_count: int, size: ImageSize) -> CameraRig:
    """Return the rig of `scene_index`, with `frame_count` cameras per trajectory and 20 cases.

    Ten cases combine a camera move with the `forward` pattern, five combine a move with another time
    pattern, and five combine the source trajectory with another time pattern.
    """
    normalized_frame_times = np.linspace(0, 1, frame_count)
    K = compute_intrinsics(*size, HORIZONTAL_FOV_DEG)
    # Use the patterns that SpaceTimePilot supports. That model rounds slowmo's scene frames up.
    forward_pattern, *retimed_patterns, _, bullet_time_pattern, _ = create_patterns(
        frame_count, slowmo_rounding="ceil"
    )
    retimed_patterns.append(bullet_time_pattern)

    source_type = sample_without_replacement(
        ("still", "still", "still", "rising", "nearing", "swaying"), seed, scene_index
    )
    caption, T_world_source = _compute_source_caption_and_poses(
        source_type,
        sample_without_replacement(_INITIAL_ELEVATIONS_DEG, seed, scene_index),
        normalized_frame_times,
    )
    source_groups = {"source": "static_source" if source_type == "still" else "moving_source"}
    trajectories_and_groups = [
        (
            Trajectory(
                SOURCE_TRAJECTORY_NAME,
                caption,
                T_world_source,
                K,
                [forward_pattern, *retimed_patterns],
            ),
            {"move": "same_path"},
        )
    ]

    directed_moves = [
        (move_name, move, direction_index)
        for move_name, move in _CAMERA_MOVES_BY_NAME.items()
        for direction_index in (0, 1)
    ]
    for move_index, (move_name, move, direction_index) in enumerate(directed_moves):
        size_index = sample_without_replacement(
            range(len(MOVE_SIZE_NAMES)), seed, scene_index, move_index + 1
        )
        direction_name = move.direction_names[direction_index]
        magnitude = move.magnitudes[size_index]
        T_world_camera = move.compute_poses(
            T_world_source[0], (1 - 2 * direction_index) * magnitude * normalized_frame_times
        )
        T_world_camera[0] = T_world_source[0]  # make the first poses bit-identical
        target_patterns = [forward_pattern]
        if direction_index == sample_without_replacement(
            (0, 1), seed, scene_index, move_index // 2
        ):
            target_patterns.append(
                sample_without_replacement(retimed_patterns, seed, scene_index, move_index // 2)
            )
        metadata = {f"amount_{move.unit}": magnitude}
        trajectory = Trajectory(
            f"{move_name}_{direction_name}",
            move.caption_template.format(direction_name),
            T_world_camera,
            K,
            target_patterns,
            metadata,
        )
        trajectories_and_groups.append(
            (trajectory, {"move": trajectory.name, "size": MOVE_SIZE_NAMES[size_index]})
        )
    cases = [
        PlannedCase(
            source=SOURCE_TRAJECTORY_NAME,
            target=trajectory.name,
            pattern=pattern.name,
            groups=target_groups | source_groups,
        )
        for trajectory, target_groups in trajectories_and_groups
        for pattern in trajectory.patterns
    ]
    return CameraRig([trajectory for trajectory, _ in trajectories_and_groups], cases)
