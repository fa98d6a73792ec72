"""Define camera rigs. Built-in rigs are in `rigs/`, and `rig_file.py` reads user-defined rigs."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..dataset.patterns import Pattern
from ..dataset.raw import PlannedCase
from ..geometry.intrinsics import build_intrinsics
from ..geometry.poses import FloatArray, Points, Poses, build_look_at_pose
from ..image_types import ImageSize


@dataclass(frozen=True)
class Trajectory:
    """A sequence of cameras, and the time patterns in which it is rendered."""

    name: str
    caption: str
    T_world_camera: Poses  # output frame i uses the pose of grid camera i
    K: FloatArray  # (3, 3), or one intrinsics matrix for each output frame
    patterns: list[Pattern]
    # The renderer writes `metadata` to camera_layout.json.
    metadata: dict[str, Any] = field(default_factory=dict)

    def get_camera(self, frame_index: int) -> tuple[Poses, FloatArray]:
        """Return `T_world_camera` and `K` for the output frame `frame_index`."""
        return self.T_world_camera[frame_index], self.K if self.K.ndim == 2 else self.K[frame_index]


@dataclass(frozen=True)
class CameraRig:
    """The trajectories of one scene, and the cases that they define."""

    trajectories: list[Trajectory]
    # `build` selects pairs if this list is empty.
    cases: list[PlannedCase] = field(default_factory=list)


# The arguments are the seed, the scene index, the frame count and the image size.
RigFactory = Callable[[int, int, int, ImageSize], CameraRig]


def compute_intrinsics(width: int, height: int, fov_deg: float = 90) -> FloatArray:
    """Return `K` for a centered principal point and the horizontal field of view `fov_deg`."""
    focal_length_px = round(width / 2 / float(np.tan(np.radians(fov_deg / 2))), 6)
    return build_intrinsics(focal_length_px, focal_length_px, (width - 1) / 2, (height - 1) / 2)


def sample_without_replacement[Choice](
    choices: Sequence[Choice], seed: int, scene_index: int, *salt: int
) -> Choice:
    """Return the element of `choices` for `scene_index`, from a permutation determined by `seed`.

    Each block of `len(choices)` consecutive scenes uses every element once, so any dataset is
    balanced. Different `salt` values give independent permutations. A permutation is computed from
    a hash, because numpy's random streams may change between versions.
    """
    block_index, index_in_block = divmod(scene_index, len(choices))

    def compute_sort_key(choice_index: int) -> bytes:
        # The released suites depend on the exact content and order of this tuple.
        hashed_values = (seed, len(choices), block_index, *salt, choice_index)
        return hashlib.sha256(repr(hashed_values).encode()).digest()

    permutation = sorted(range(len(choices)), key=compute_sort_key)
    return choices[permutation[index_in_block]]


def compute_orbit_poses(
    center: Points, distance_m: Any, azimuth_deg: Any, elevation_deg: Any
) -> Poses:
    """Return `T_world_camera` for upright cameras that face `center`.

    `distance_m`, `azimuth_deg` and `elevation_deg` are each a scalar or one value per camera.
    """
    azimuth_rad, elevation_rad = np.broadcast_arrays(
        np.radians(azimuth_deg), np.radians(elevation_deg)
    )
    horizontal_component = np.cos(elevation_rad)
    directions = np.stack(
        [
            horizontal_component * np.cos(azimuth_rad),
            horizontal_component * np.sin(azimuth_rad),
            np.sin(elevation_rad),
        ],
        -1,
    )
    return build_look_at_pose(center + np.asarray(distance_m)[..., None] * directions, center)
