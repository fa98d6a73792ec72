"""Ray-trace short clips of typical camera moves, for the checks of cameras against images."""

from pathlib import Path

import numpy as np

from blenderobj_eval.geometry.posed_clip import PosedClip
from blenderobj_eval.geometry.poses import build_look_at_pose
from blenderobj_eval.render import rig
from tests import synthetic

SIZE = 128, 96
FRAME_COUNT = 9
K = rig.compute_intrinsics(*SIZE, fov_deg=70)
T_Y_UP_WORLD = np.array([[1.0, 0, 0, 0], [0, 0, 1, 0], [0, -1, 0, 0], [0, 0, 0, 1]])


def interpolate_poses(first_eye, last_eye, first_look_at, last_look_at):
    """Return `FRAME_COUNT` upright poses whose position and look-at point move linearly."""
    return build_look_at_pose(
        np.linspace(first_eye, last_eye, FRAME_COUNT),
        np.linspace(first_look_at, last_look_at, FRAME_COUNT),
    )


TRAJECTORIES = {
    "orbit": rig.compute_orbit_poses(np.zeros(3), 2, np.linspace(10, 50, FRAME_COUNT), 40),
    "truck": interpolate_poses([-0.3, -1.5, 1.3], [0.3, -1.5, 1.3], [-0.3, 0, 0], [0.3, 0, 0]),
    "dolly": interpolate_poses([1.2, -1.2, 1.4], [0.9, -0.9, 1.05], [0, 0, 0], [0, 0, 0]),
    "pan": interpolate_poses([1.5, 0.5, 1.3], [1.5, 0.5, 1.3], [0, -0.4, 0], [0, 0.6, 0]),
}


def render_clip(T_world_camera, has_uniform_floor=False):
    """Return a clip of moving spheres, whose frames are ray-traced when they are read."""
    T_world_object = synthetic.compute_object_poses(0, FRAME_COUNT)

    def read_frames(indices):
        for index in indices:
            poses = T_world_camera[index], T_world_object[index]
            yield synthetic.render_frame(0, K, *poses, SIZE, has_uniform_floor)["rgb"]

    K_by_frame = np.tile(K, (FRAME_COUNT, 1, 1))
    return PosedClip(
        Path("cameras.json"), "a", T_world_camera, K_by_frame, range(FRAME_COUNT), read_frames
    )
