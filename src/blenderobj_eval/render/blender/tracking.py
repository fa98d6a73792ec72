"""Track the rendered surfaces of a scene over time, to find what moves and what is rigid."""

import hashlib
from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ...geometry import poses
from ...geometry.poses import FloatArray, Points, Poses
from . import evaluation
from .evaluation import EvaluatedFrame, Surface
from .world import LoadedScene

# An object is static between two frames if its world matrices are equal within these tolerances.
_MATRIX_RELATIVE_TOLERANCE, _MATRIX_ABSOLUTE_TOLERANCE = 1e-6, 1e-7
_SQUARED_SCALE_RELATIVE_TOLERANCE = 1e-4  # an object whose squared scale varies more is not rigid
# Placements move as one rigid body if their relative matrices vary by less than this fraction.
_RELATIVE_MATRIX_TOLERANCE = 1e-4


class TrackKey(NamedTuple):
    """The `owner` and `source` that the surfaces of one track share."""

    owner: Any
    source: Any


class _FrameState(NamedTuple):
    """The shape digest and the world matrices of a track's surfaces in one frame."""

    shape_digest: bytes
    world_matrices: FloatArray  # (surface, 4, 4)

    def compute_relative_matrices(self) -> FloatArray:
        """Return the matrices of the other surfaces, in the coordinates of the first surface."""
        return np.linalg.pinv(self.world_matrices[0]) @ self.world_matrices[1:]


@dataclass
class Track:
    """The motion of all surfaces that one object has, or that one instancer makes of it."""

    # Whether the pose, the shape or the visibility changes, for each pair of consecutive frames.
    change_flags: list[bool] = field(default_factory=list)
    # These two have an entry for each frame in which the track is rendered: the matrix of its
    # first surface, and 8 corners that enclose all surfaces. Both are in Blender's coordinates.
    world_matrices: list[FloatArray] = field(default_factory=list)
    bounding_box_corners: list[Points] = field(default_factory=list)
    max_surface_count: int = 0
    _has_constant_shape: bool = True
    _first_state: _FrameState | None = None
    _previous_state: _FrameState | None = None

    @property
    def is_moving(self) -> bool:
        """Whether the track changes between any two frames."""
        return any(self.change_flags)

    @property
    def is_rigid(self) -> bool:
        """Whether the track is rendered in every frame, with a constant shape and scale."""
        linear_parts = np.array(self.world_matrices)[:, :3, :3]
        gram_matrices = linear_parts.swapaxes(1, 2) @ linear_parts
        has_constant_scale = (
            np.abs(gram_matrices - gram_matrices[0]).max()
            < _SQUARED_SCALE_RELATIVE_TOLERANCE * gram_matrices[0].max()
        )
        return self._has_constant_shape and bool(has_constant_scale)

    def append_frame(self, scene_frame: int, surfaces: list[Surface]) -> None:
        """Record `surfaces`, which is empty if the track is not rendered in `scene_frame`."""
        state = self._record_surfaces(scene_frame, surfaces) if surfaces else None
        if scene_frame == 0:
            self._first_state = state
        else:
            # A track that first appears in `scene_frame` has no flags for the earlier frames.
            self.change_flags += [False] * (scene_frame - 1 - len(self.change_flags))
            self.change_flags.append(not _is_same_state(self._previous_state, state))
            self._has_constant_shape = self._has_constant_shape and (
                not self.change_flags[-1] or _is_same_shape(self._first_state, state)
            )
        self._previous_state = state

    def _record_surfaces(self, scene_frame: int, surfaces: list[Surface]) -> _FrameState:
        """Append the matrix and the corners of `surfaces`, and return their state."""
        world_matrices = np.array([surface.world_matrix for surface in surfaces])
        local_corners = np.array([surface.geometry.bounding_box_corners for surface in surfaces])
        corners = local_corners @ world_matrices[:, :3, :3].swapaxes(1, 2)
        corners = (corners + world_matrices[:, None, :3, 3]).reshape(-1, 3)
        self.world_matrices.append(world_matrices[0].copy())
        self.bounding_box_corners.append(
            corners if len(surfaces) == 1 else evaluation.compute_bounding_box_corners(corners)
        )
        self.max_surface_count = max(self.max_surface_count, len(surfaces))
        hasher = hashlib.sha256(b"".join(surface.geometry.digest for surface in surfaces))
        if any(surface.geometry.deforms_in_cycles for surface in surfaces):
            hasher.update(str(scene_frame).encode())
        return _FrameState(hasher.digest(), world_matrices)


def _is_same_state(state: _FrameState | None, next_state: _FrameState | None) -> bool:
    """Return whether both states have the same shapes and poses, or both are None."""
    if state is None or next_state is None:
        return state is next_state
    return state.shape_digest == next_state.shape_digest and np.allclose(
        state.world_matrices,
        next_state.world_matrices,
        rtol=_MATRIX_RELATIVE_TOLERANCE,
        atol=_MATRIX_ABSOLUTE_TOLERANCE,
    )


def _is_same_shape(state: _FrameState | None, next_state: _FrameState | None) -> bool:
    """Return whether both states have the same geometries in the same relative poses."""
    if state is None or next_state is None or state.shape_digest != next_state.shape_digest:
        return False
    relative_matrices = state.compute_relative_matrices()
    differences = np.abs(next_state.compute_relative_matrices() - relative_matrices)
    tolerance = _RELATIVE_MATRIX_TOLERANCE * np.abs(relative_matrices).max(initial=1)
    return bool((differences <= tolerance).all())


@dataclass
class TrackedScene:
    """Everything that a scene renders during a clip."""

    tracks: dict[TrackKey, Track] = field(default_factory=dict)
    # One object of each type that is rendered, including lights and volumes.
    object_name_by_type: dict[str, str] = field(default_factory=dict)
    object_name_by_material: dict[Any, str] = field(default_factory=dict)
    # For each frame, the sum of all surfaces' homogeneous centers. It is independent of which
    # objects the surfaces belong to.
    checksums: list[FloatArray] = field(default_factory=list)

    def append_frame(self, scene_frame: int, frame: EvaluatedFrame) -> None:
        """Record the content of `frame`. Frames must be appended in order, from 0."""
        surfaces_by_key = defaultdict(list)
        checksum = np.zeros(4)
        for surface in frame.surfaces:
            surfaces_by_key[TrackKey(surface.owner, surface.source)].append(surface)
            checksum += surface.world_matrix @ surface.geometry.homogeneous_center
            for material in surface.geometry.materials:
                self.object_name_by_material.setdefault(material.original, surface.source.name)
        for key in surfaces_by_key:
            self.tracks.setdefault(key, Track())
        for key, track in self.tracks.items():
            track.append_frame(scene_frame, surfaces_by_key.get(key, []))
        self.object_name_by_type |= frame.object_name_by_type
        self.checksums.append(checksum)

    def group_tracks_by_source(self) -> dict[Any, dict[Any, Track]]:
        """Return the tracks, keyed by source and then by owner."""
        tracks_by_source: dict[Any, dict[Any, Track]] = defaultdict(dict)
        for (owner, source), track in self.tracks.items():
            tracks_by_source[source][owner] = track
        return tracks_by_source


def track_scene(loaded_scene: LoadedScene, frame_count: int) -> TrackedScene:
    """Return what `loaded_scene` renders in its first `frame_count` frames."""
    tracked_scene = TrackedScene()
    for scene_frame in range(frame_count):
        loaded_scene.set_frame(scene_frame)
        evaluation.visit_current_frame(partial(tracked_scene.append_frame, scene_frame))
    return tracked_scene


def compute_rigid_poses(world_matrices: FloatArray, S_blender_world: FloatArray) -> Poses:
    """Return `T_world_object` for each of Blender's `world_matrices`, without scale or reflection."""
    rotations = poses.orthonormalize_pose(world_matrices)[:, :3, :3]
    positions_m = poses.transform_points(np.linalg.inv(S_blender_world), world_matrices[:, :3, 3])
    return poses.build_pose(
        rotations * np.sign(np.linalg.det(rotations))[:, None, None], positions_m
    )
