"""Simulate rigid bodies in a round dish with MuJoCo. Results are bit-identical in every process."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from scipy.spatial.transform import Rotation

from ..geometry import poses
from ..geometry.poses import FloatArray, Points, Poses
from .scene_spec import FPS

_SIMULATION_STEPS_PER_FRAME = 40
_DISH_SIDE_COUNT = 24
_HULL_DIRECTION_COUNT = 150
_MIN_HULL_HALF_EXTENT_M = 0.01  # every hull extends this far from its centroid along each axis
# MuJoCo interprets a negative `solref` as stiffness and damping. These values give high
# restitution.
_CONTACT_XML_ATTRIBUTES = 'solref="-30000 -10" solimp="0.95 0.95 0.001" friction="0.1"'


@dataclass(frozen=True)
class InitialState:
    """The initial pose and velocity of each body. Every array has the shape (body, 3)."""

    positions_m: Points
    rotations_rad: FloatArray  # rotation vectors
    velocities_m_s: FloatArray
    angular_velocities_rad_s: FloatArray


def _format_xml_floats(values: FloatArray) -> str:
    return " ".join(f"{value:.6f}" for value in np.ravel(values))


def _compute_approximate_hull_points(points: Points) -> Points:
    """Return the support points of `points` along the directions of a Fibonacci sphere.

    The convex hull of the result approximates the convex hull of `points` with fewer vertices.
    """
    direction_z = np.linspace(-1, 1, _HULL_DIRECTION_COUNT)
    azimuth_rad = np.arange(_HULL_DIRECTION_COUNT) * np.pi * (3 - np.sqrt(5))
    horizontal_radius = np.sqrt(1 - direction_z**2)
    directions = np.stack(
        [
            horizontal_radius * np.cos(azimuth_rad),
            horizontal_radius * np.sin(azimuth_rad),
            direction_z,
        ],
        -1,
    )
    hull_points = points[np.unique([(points @ direction).argmax() for direction in directions])]
    # A planar mesh, such as a leaf, has a degenerate hull, so add six points around its centroid.
    return np.vstack(
        [
            hull_points,
            hull_points.mean(0) + _MIN_HULL_HALF_EXTENT_M * np.vstack([np.eye(3), -np.eye(3)]),
        ]
    )


def _format_dish_xml(profile_m: Sequence[tuple[float, float]]) -> str:
    """Return the MJCF plane elements that approximate a concave dish.

    `profile_m` lists the (radius, height) points of the dish, from the center to the rim.
    """
    plane_elements = []
    for (radius_m, height_m), (next_radius_m, next_height_m) in pairwise(profile_m):
        for azimuth_rad in (
            2
            * np.pi
            * np.arange(_DISH_SIDE_COUNT if next_height_m > height_m else 1)
            / _DISH_SIDE_COUNT
        ):
            radial_axis = np.array([np.cos(azimuth_rad), np.sin(azimuth_rad), 0])
            up_axis = np.array([0, 0, 1])
            position_text = _format_xml_floats(radius_m * radial_axis + height_m * up_axis)
            normal_text = _format_xml_floats(
                (next_radius_m - radius_m) * up_axis - (next_height_m - height_m) * radial_axis
            )
            plane_elements.append(
                f'<geom type="plane" size="1 1 1" pos="{position_text}" zaxis="{normal_text}"/>'
            )
    return "".join(plane_elements)


class DishSimulator:
    """A MuJoCo model of rigid bodies in a round dish.

    Each body collides as the convex hull of one of `point_clouds`. `dish_profile_m` lists the
    (radius, height) points of the dish, from the center to the rim.
    """

    def __init__(
        self,
        point_clouds: Sequence[Points],
        dish_profile_m: Sequence[tuple[float, float]],
        gravity_m_s2: float,
    ) -> None:
        os.environ.setdefault("MUJOCO_GL", "disable")
        import mujoco

        mesh_elements = [
            f'<mesh name="{i}" vertex="{_format_xml_floats(_compute_approximate_hull_points(points))}"/>'
            for i, points in enumerate(point_clouds)
        ]
        body_elements = [
            f'<body><freejoint/><geom type="mesh" mesh="{i}"/></body>'
            for i in range(len(point_clouds))
        ]
        self.model = mujoco.MjModel.from_xml_string(
            f'<mujoco><option timestep="{1 / FPS / _SIMULATION_STEPS_PER_FRAME}" gravity="0 0 {-gravity_m_s2}"/>'
            f"<default><geom {_CONTACT_XML_ATTRIBUTES}/></default><asset>{''.join(mesh_elements)}</asset>"
            f"<worldbody>{_format_dish_xml(dish_profile_m)}{''.join(body_elements)}</worldbody></mujoco>"
        )

    def simulate_poses(self, initial_state: InitialState, frame_count: int) -> Poses:
        """Return `T_world_object` from `initial_state`, with the shape (`frame_count`, body, 4, 4)."""
        import mujoco

        simulation_data = mujoco.MjData(self.model)
        quaternions_wxyz = np.roll(
            Rotation.from_rotvec(initial_state.rotations_rad).as_quat(), 1, axis=1
        )
        simulation_data.qpos[:] = np.hstack([initial_state.positions_m, quaternions_wxyz]).ravel()
        simulation_data.qvel[:] = np.hstack(
            [initial_state.velocities_m_s, initial_state.angular_velocities_rad_s]
        ).ravel()
        qpos_by_frame = np.empty((frame_count, len(quaternions_wxyz), 7))
        for frame_qpos in qpos_by_frame:
            frame_qpos[:] = simulation_data.qpos.reshape(-1, 7)
            mujoco.mj_step(self.model, simulation_data, _SIMULATION_STEPS_PER_FRAME)
        rotations = Rotation.from_quat(np.roll(qpos_by_frame[..., 3:], -1, axis=-1).reshape(-1, 4))
        return poses.build_pose(
            rotations.as_matrix().reshape(frame_count, -1, 3, 3), qpos_by_frame[..., :3]
        )
