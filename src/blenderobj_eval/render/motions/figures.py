"""Animate articulated figures: some walk in a circle, and one rotates and waves at the center.

A figure's x axis points forward and its y axis to the left. A limb extends from its origin along −z.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from ...geometry import poses
from ...geometry.poses import FloatArray, Poses
from ..caption_text import get_number_word
from ..joints import (
    FRAME_TIMES_S,
    apply_smoothstep,
    compute_circular_path,
    make_rotation,
    make_translation,
    sample_sinusoid,
    scale_motion,
)
from ..palette import BLACK_COLOR, SATURATED_COLORS, WHITE_COLOR
from ..primitives import (
    RandomGenerator,
    choose_item,
    choose_texture,
    make_box,
    make_cylinder,
    make_ellipsoid,
    make_material,
    make_plain_material,
    shuffle_items,
)
from ..scene_spec import Material, Motion, Primitive, RigidBody

_MODEL_SCALE = 0.74  # the scale factor applied to all lengths in this module
_WALKING_PATH_RADIUS_M = 0.72
_LEG_BONE_LENGTH_M, _ANKLE_HEIGHT_M, _HIP_HALF_WIDTH_M = 0.17, 0.05, 0.07
_ARM_BONE_LENGTH_M = 0.15
_STANCE_FRACTION = 0.6  # the fraction of a stride in which a foot is on the floor
_SKIN_COLORS = "e8b88f", "c68a5c", "8a5a3a"

PathFunction = Callable[[FloatArray], Poses]  # maps times in seconds to the figure's root poses


@dataclass(frozen=True)
class _FigureStyle:
    """The name and materials of one figure, from which its parts are built."""

    name: str
    top_material: Material
    leg_material: Material
    trim_material: Material
    skin_material: Material
    white_material: Material
    black_material: Material
    is_robot: bool

    def make_limb(self, width_m: float, length_m: float, material: Material) -> Primitive:
        """Return a rounded box of `width_m` that extends `length_m` along −z from its joint."""
        edge_radius_m = width_m / (4 if self.is_robot else 2)
        return make_box(
            (width_m, width_m, length_m + 0.8 * width_m),
            (0, 0, -length_m - 0.4 * width_m),
            material,
            edge_radius_m,
        )

    def make_torso(self) -> Iterator[Primitive]:
        """Yield the hips, chest, neck and backpack, and a robot's control panel."""
        # hips
        yield make_box((0.16, 0.25, 0.1), (0, 0, -0.03), self.leg_material, edge_radius_m=0.045)
        # chest
        yield make_box(
            (0.19, 0.28, 0.26),
            (0, 0, 0.05),
            self.top_material,
            edge_radius_m=0.04 if self.is_robot else 0.075,
        )
        # neck
        yield make_cylinder(0.038, 0.05, (0, 0, 0.3), self.skin_material)
        if self.is_robot:
            # control panel
            yield make_box(
                (0.02, 0.15, 0.09), (0.092, 0, 0.17), self.white_material, edge_radius_m=0.009
            )
            # buttons
            yield from (
                make_ellipsoid(0.03, (0.102, y, 0.215), self.trim_material)
                for y in (-0.04, 0, 0.04)
            )
        # backpack
        yield make_box(
            (0.09, 0.19, 0.19), (-0.115, 0, 0.09), self.trim_material, edge_radius_m=0.035
        )

    def make_head(self) -> Iterator[Primitive]:
        """Yield a robot's head with a visor and an antenna, or a doll's head with a cap."""
        if self.is_robot:
            # head
            yield make_box((0.19, 0.22, 0.17), (0, 0, 0), self.skin_material, edge_radius_m=0.04)
            # visor
            yield make_box(
                (0.03, 0.17, 0.075), (0.088, 0, 0.06), self.black_material, edge_radius_m=0.014
            )
            # eyes
            yield from (
                make_ellipsoid((0.02, 0.04, 0.04), (0.1, y, 0.098), self.white_material)
                for y in (-0.042, 0.042)
            )
            # ears
            yield make_cylinder(
                0.035,
                0.26,
                (0, 0.13, 0.085),
                self.top_material,
                edge_radius_m=0.01,
                rotation_deg=(90, 0, 0),
            )
            # antenna and its tip
            yield make_cylinder(0.007, 0.05, (0, 0, 0.17), self.white_material)
            yield make_ellipsoid(0.04, (0, 0, 0.225), self.top_material)
        else:
            # head
            yield make_ellipsoid((0.19, 0.19, 0.2), (0, 0, 0.09), self.skin_material)
            # cap
            yield make_ellipsoid(
                (0.205, 0.205, 0.17),
                (-0.012, 0, 0.13),
                self.trim_material,
                rotation_deg=(0, -20, 0),
            )
            # cap brim
            yield make_ellipsoid(
                (0.17, 0.16, 0.022), (0.085, 0, 0.15), self.trim_material, rotation_deg=(0, -8, 0)
            )
            # eyes
            yield from (
                make_ellipsoid((0.014, 0.02, 0.028), (0.086, y, 0.105), self.black_material)
                for y in (-0.036, 0.036)
            )
            # nose
            yield make_ellipsoid(0.03, (0.094, 0, 0.078), self.skin_material)
            # mouth
            yield make_ellipsoid((0.012, 0.05, 0.012), (0.083, 0, 0.048), self.black_material)

    def iter_parts(self) -> Iterator[tuple[str, list[Primitive]]]:
        """Yield each part's name and primitives, in the order of `_compute_part_poses`."""
        yield "torso", list(self.make_torso())
        yield "head", list(self.make_head())
        for side_name in ("left", "right"):
            hand_primitive = make_ellipsoid(
                0.085, (0, 0, -_ARM_BONE_LENGTH_M - 0.01), self.skin_material
            )
            yield (
                f"{side_name} upper arm",
                [self.make_limb(0.09, _ARM_BONE_LENGTH_M, self.top_material)],
            )
            yield (
                f"{side_name} forearm",
                [
                    self.make_limb(0.08, _ARM_BONE_LENGTH_M - 0.04, self.top_material),
                    hand_primitive,
                ],
            )
            yield (
                f"{side_name} thigh",
                [self.make_limb(0.115, _LEG_BONE_LENGTH_M, self.leg_material)],
            )
            yield (
                f"{side_name} shin",
                [self.make_limb(0.1, _LEG_BONE_LENGTH_M - 0.02, self.leg_material)],
            )
            yield (
                f"{side_name} foot",
                [
                    make_box(
                        (0.18, 0.11, 0.07),
                        (0.03, 0, -_ANKLE_HEIGHT_M),
                        self.trim_material,
                        edge_radius_m=0.028,
                    )
                ],
            )


def _sample_figure_style(
    rng: RandomGenerator,
    top_color_name: str,
    leg_color_name: str,
    trim_color_name: str,
    is_robot: bool,
) -> _FigureStyle:
    """Return the style of a robot or a doll. The color names are keys of `SATURATED_COLORS`."""
    robot_name = f"{top_color_name} robot with {leg_color_name} legs"
    doll_name = (
        f"doll in a {top_color_name} jumper, {leg_color_name} trousers and a {trim_color_name} cap"
    )
    texture = choose_texture(rng, "plain", "striped", "spotted")
    roughness = 0.35 if is_robot else 0.75
    return _FigureStyle(
        name=robot_name if is_robot else doll_name,
        top_material=make_material(
            rng,
            texture,
            f"{SATURATED_COLORS[top_color_name]} {WHITE_COLOR}",
            feature_size_m=0.075,
            roughness=roughness,
        ),
        leg_material=make_plain_material(rng, SATURATED_COLORS[leg_color_name], roughness),
        trim_material=make_plain_material(rng, SATURATED_COLORS[trim_color_name], roughness),
        skin_material=make_plain_material(
            rng,
            SATURATED_COLORS[trim_color_name] if is_robot else choose_item(rng, _SKIN_COLORS),
            roughness=0.5,
        ),
        white_material=make_plain_material(rng, WHITE_COLOR, roughness=0.3),
        black_material=make_plain_material(rng, BLACK_COLOR, roughness=0.2),
        is_robot=is_robot,
    )


def _compute_foot_poses(
    path_function: PathFunction,
    elapsed_stride_counts: FloatArray,
    stride_duration_s: float,
    side_sign: int,
) -> Poses:
    """Return the pose of one foot in each frame, for a figure that follows `path_function`.

    `elapsed_stride_counts` is the fractional number of elapsed strides in each frame, and a stride lasts
    `stride_duration_s`. `side_sign` is 1 for the left foot and −1 for the right foot. During the
    stance phase the foot is fixed, below the figure's position at mid-stance.
    """
    stride_phase: FloatArray = np.mod(elapsed_stride_counts, 1)
    swing_fraction = apply_smoothstep((stride_phase - _STANCE_FRACTION) / (1 - _STANCE_FRACTION))
    path_times_s = (
        FRAME_TIMES_S + (_STANCE_FRACTION / 2 - stride_phase + swing_fraction) * stride_duration_s
    )
    lift_fraction = np.sin(np.pi * swing_fraction)
    return (
        path_function(path_times_s)
        @ make_translation(
            0, side_sign * _HIP_HALF_WIDTH_M, _ANKLE_HEIGHT_M + 0.045 * lift_fraction
        )
        @ make_rotation("y", 0.25 * lift_fraction)
    )


def _solve_leg_ik(hip_positions_m: FloatArray, T_world_foot: Poses) -> tuple[Poses, Poses]:
    """Return the thigh and shin poses that connect `hip_positions_m` to the foot `T_world_foot`.

    The poses are solved by two-bone inverse kinematics, with the knee bent toward the toes.
    """
    ankle_positions_m = T_world_foot[:, :3, 3]
    hip_ankle_distance_m = np.linalg.norm(
        hip_positions_m - ankle_positions_m, axis=1, keepdims=True
    )
    up_axes = (hip_positions_m - ankle_positions_m) / hip_ankle_distance_m
    left_axes = np.cross(up_axes, T_world_foot[:, :3, 0])
    left_axes /= np.linalg.norm(left_axes, axis=1, keepdims=True)
    T_world_straight_leg = poses.build_pose(
        np.stack([np.cross(left_axes, up_axes), left_axes, up_axes], -1), hip_positions_m
    )
    bend_angle_rad = np.arccos(np.minimum(hip_ankle_distance_m[:, 0] / (2 * _LEG_BONE_LENGTH_M), 1))
    T_world_thigh = T_world_straight_leg @ make_rotation("y", -bend_angle_rad)
    return T_world_thigh, T_world_thigh @ make_translation(z=-_LEG_BONE_LENGTH_M) @ make_rotation(
        "y", 2 * bend_angle_rad
    )


def _compute_part_poses(
    rng: RandomGenerator,
    path_function: PathFunction,
    waving_side_sign: int,
    raise_fraction: FloatArray,
) -> list[Poses]:
    """Return the poses of each part of a figure that follows `path_function`.

    `waving_side_sign` is 1 for the left arm and −1 for the right. `raise_fraction` is that arm's
    elevation in each frame, from 0 to 1.
    """
    stride_duration_s = rng.uniform(0.72, 0.86)
    elapsed_stride_counts = FRAME_TIMES_S / stride_duration_s + rng.random()
    gait_phase_rad = 2 * np.pi * elapsed_stride_counts
    T_world_hips = path_function(FRAME_TIMES_S) @ make_translation(
        z=0.362 - 0.012 * np.cos(2 * gait_phase_rad - 0.6)
    )
    T_world_torso = (
        T_world_hips @ make_rotation("z", -0.1 * np.cos(gait_phase_rad)) @ make_rotation("y", 0.05)
    )
    T_world_head = (
        T_world_torso
        @ make_translation(z=0.33)
        @ make_rotation("z", 0.5 * sample_sinusoid(rng, period_s=2.3))
    )
    part_poses = [T_world_torso, T_world_head]
    for side_sign in (1, -1):
        arm_raise_fraction = raise_fraction * (side_sign == waving_side_sign)
        arm_swing_fraction = side_sign * np.cos(gait_phase_rad)
        T_world_shoulder = T_world_torso @ make_translation(0, side_sign * 0.18, 0.25)
        T_world_upper_arm = (
            T_world_shoulder
            @ make_rotation("x", side_sign * (0.12 + 1.95 * arm_raise_fraction))
            @ make_rotation("y", 0.6 * arm_swing_fraction * (1 - arm_raise_fraction))
        )
        elbow_rotation = make_rotation(
            "x", side_sign * arm_raise_fraction * (0.75 + 0.5 * sample_sinusoid(rng, period_s=0.6))
        )
        T_world_forearm = (
            T_world_upper_arm
            @ make_translation(z=-_ARM_BONE_LENGTH_M)
            @ elbow_rotation
            @ make_rotation("y", (0.25 * arm_swing_fraction - 0.55) * (1 - arm_raise_fraction))
        )
        T_world_foot = _compute_foot_poses(
            path_function,
            elapsed_stride_counts + (0.5 if side_sign < 0 else 0),
            stride_duration_s,
            side_sign,
        )
        hip_positions_m = poses.transform_points(
            T_world_hips, np.array([0, side_sign * _HIP_HALF_WIDTH_M, 0])
        )
        part_poses += [
            T_world_upper_arm,
            T_world_forearm,
            *_solve_leg_ik(hip_positions_m, T_world_foot),
            T_world_foot,
        ]
    return part_poses


def _make_circular_path_function(
    start_azimuth_rad: float, speed_m_s: float, direction_sign: int, phase_rad: float
) -> PathFunction:
    """Return a function that maps times to poses on a circle, starting near `start_azimuth_rad`.

    `direction_sign` is 1 for counterclockwise and −1 for clockwise. The speed oscillates about
    `speed_m_s`, with the phase `phase_rad`.
    """

    def compute_poses(times_s: FloatArray) -> Poses:
        distance_m = speed_m_s * times_s + 0.05 * np.sin(1.7 * times_s + phase_rad)
        return compute_circular_path(
            _WALKING_PATH_RADIUS_M,
            start_azimuth_rad + direction_sign * distance_m / _WALKING_PATH_RADIUS_M,
            direction_sign,
        )

    return compute_poses


def action(rng: RandomGenerator) -> Motion:
    """Return the motion of three or four figures that walk around a rotating figure."""
    walker_count, direction_sign = int(rng.integers(3, 5)), choose_item(rng, [-1, 1])
    speed_m_s, start_azimuth_rad = rng.uniform(0.46, 0.54), rng.uniform(0, 2 * np.pi)
    angular_speed_rad_s = -direction_sign * rng.uniform(1.1, 1.6)
    animations = [  # (path, waving side, raise fraction) of each figure
        (
            lambda times_s: make_rotation("z", start_azimuth_rad + angular_speed_rad_s * times_s),
            direction_sign,
            1 + 0 * FRAME_TIMES_S,
        )
    ]
    for walker_index in range(walker_count):
        path_function = _make_circular_path_function(
            start_azimuth_rad + 2 * np.pi * walker_index / walker_count,
            speed_m_s,
            direction_sign,
            phase_rad=rng.uniform(0, 7),
        )
        raise_fraction = apply_smoothstep(2.5 * sample_sinusoid(rng, period_s=4.5) - 0.6)
        animations.append((path_function, -direction_sign, raise_fraction))  # the outer arm waves

    color_names, are_robots = shuffle_items(rng, SATURATED_COLORS), rng.random() < 0.5
    bodies, T_world_object, object_names = [], [], []
    for figure_index, animation in enumerate(animations):
        top_color_name = color_names[figure_index]
        leg_color_name = color_names[figure_index + 6]
        trim_color_name = color_names[(figure_index + 3) % 12]
        style = _sample_figure_style(
            rng, top_color_name, leg_color_name, trim_color_name, are_robots
        )
        object_names.append(style.name)
        bodies += [
            RigidBody(name=f"{part_name} of the {style.name}", pieces=primitives)
            for part_name, primitives in style.iter_parts()
        ]
        T_world_object += _compute_part_poses(rng, *animation)
    figure_noun = "toy robots" if are_robots else "jointed dolls"
    description = f"{get_number_word(walker_count)} {figure_noun} walk in a ring around another that turns and waves"
    return scale_motion(
        Motion(description, object_names, bodies, np.stack(T_world_object, 1)), _MODEL_SCALE
    )
