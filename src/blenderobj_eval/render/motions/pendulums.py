"""Animate a roundabout whose arms carry pendulums of different lengths, under Earth's gravity."""

import numpy as np
from scipy.integrate import solve_ivp

from ...geometry.poses import FloatArray
from .. import toys
from ..caption_text import get_number_word
from ..joints import FRAME_TIMES_S, make_rotation, make_translation
from ..palette import SATURATED_COLORS, WHITE_COLOR
from ..primitives import (
    ORIGIN,
    RandomGenerator,
    choose_item,
    make_box,
    make_cylinder,
    make_ellipsoid,
    make_plain_material,
    make_surface_of_revolution,
    shuffle_items,
    transform_primitives,
)
from ..scene_spec import EARTH_GRAVITY_M_S2, Motion, RigidBody

_ARM_COUNT = 6
_PIVOT_RADIUS_M, _PIVOT_HEIGHT_M = 0.48, 0.68
_SWING_AMPLITUDE_M = 0.13  # a larger radial amplitude would let adjacent bobs collide


def _integrate_swing_angle(
    length_m: float, angular_speed_rad_s: float, phase_rad: float
) -> FloatArray:
    """Return the outward angle in radians of a pendulum of `length_m`, over `FRAME_TIMES_S`.

    The pivot rotates at `angular_speed_rad_s`, and the swing starts at the phase `phase_rad`.
    """

    def compute_state_derivative(_: float, state: FloatArray) -> tuple[float, float]:
        angle_rad, swing_speed_rad_s = state
        centrifugal_acceleration_m_s2 = angular_speed_rad_s**2 * (
            _PIVOT_RADIUS_M + length_m * np.sin(angle_rad)
        )
        return swing_speed_rad_s, (
            centrifugal_acceleration_m_s2 * np.cos(angle_rad)
            - EARTH_GRAVITY_M_S2 * np.sin(angle_rad)
        ) / length_m

    equilibrium_angle_rad = angular_speed_rad_s**2 * _PIVOT_RADIUS_M / EARTH_GRAVITY_M_S2
    amplitude_rad = _SWING_AMPLITUDE_M / length_m
    initial_state = (
        equilibrium_angle_rad + amplitude_rad * np.cos(phase_rad),
        amplitude_rad * np.sqrt(EARTH_GRAVITY_M_S2 / length_m) * np.sin(phase_rad),
    )
    return solve_ivp(
        compute_state_derivative,
        (0, FRAME_TIMES_S[-1]),
        initial_state,
        t_eval=FRAME_TIMES_S,
        rtol=1e-8,
        atol=1e-10,
    ).y[0]


def action(rng: RandomGenerator) -> Motion:
    """Return the motion of a rotating roundabout with `_ARM_COUNT` swinging pendulums."""
    color_names = shuffle_items(rng, SATURATED_COLORS)
    angular_speed_rad_s = choose_item(rng, [-1, 1]) * rng.uniform(0.6, 0.9)
    main_material = make_plain_material(rng, SATURATED_COLORS[color_names.pop()], roughness=0.3)
    white_material = make_plain_material(rng, WHITE_COLOR, roughness=0.3)
    T_world_hub = make_rotation(
        "z", rng.uniform(0, 7) + angular_speed_rad_s * FRAME_TIMES_S
    ) @ make_translation(z=_PIVOT_HEIGHT_M)
    mast_profile_m = [
        (0, -0.6),
        (0.15, -0.6),
        (0.07, -0.4),
        (0.04, -0.1),
        (0.11, 0),
        (0.02, 0.1),
        (0, 0.1),
    ]
    roundabout_primitives = [
        # mast
        make_surface_of_revolution(mast_profile_m, ORIGIN, main_material, edge_radius_m=0.06),
        # finial
        make_ellipsoid(0.07, (0, 0, 0.12), white_material),
    ]
    arm_primitives = [
        # beam
        make_box(
            (_PIVOT_RADIUS_M, 0.044, 0.044),
            (_PIVOT_RADIUS_M / 2, 0, -0.022),
            main_material,
            edge_radius_m=0.02,
        )
    ]
    # pivot pin
    arm_primitives.append(
        make_cylinder(
            0.035,
            0.08,
            (_PIVOT_RADIUS_M, 0.04, 0),
            main_material,
            edge_radius_m=0.015,
            rotation_deg=(90, 0, 0),
        )
    )

    bodies, T_world_object = [], []
    pendulum_lengths_m = shuffle_items(rng, np.linspace(0.28, 0.48, _ARM_COUNT))
    shape_names = shuffle_items(rng, toys.SHAPE_FACTORIES)
    for arm_index, (length_m, shape_name) in enumerate(
        zip(pendulum_lengths_m, shape_names, strict=False)
    ):
        roundabout_primitives += transform_primitives(
            arm_primitives, rotation_deg=360 * arm_index / _ARM_COUNT
        )
        toy_name, toy_primitive = toys.make_toy(
            rng, shape_name, color_names[arm_index], radius_m=rng.uniform(0.165, 0.18)
        )
        tilt_deg = 90 if shape_name in ("ring", "prism") else 0
        bob_primitives = transform_primitives(
            [toy_primitive], (0, 0, -length_m), rotation_deg=(tilt_deg, 0, 90)
        )
        rod_primitive = make_cylinder(0.009, length_m - 0.1, (0, 0, 0.1 - length_m), white_material)
        bodies.append(RigidBody(name=toy_name, pieces=[*bob_primitives, rod_primitive]))
        T_world_pivot = (
            T_world_hub
            @ make_rotation("z", 2 * np.pi * arm_index / _ARM_COUNT)
            @ make_translation(_PIVOT_RADIUS_M)
        )
        T_world_object.append(
            T_world_pivot
            @ make_rotation(
                "y",
                -_integrate_swing_angle(length_m, angular_speed_rad_s, phase_rad=rng.uniform(0, 7)),
            )
        )
    return Motion(
        description=f"a roundabout turns, and {get_number_word(_ARM_COUNT)} pendulums "
        "swing from its arms",
        object_names=[body.name for body in bodies],
        bodies=[*bodies, RigidBody(name="roundabout", pieces=roundabout_primitives)],
        T_world_object=np.stack([*T_world_object, T_world_hub], 1),
        static_primitives=[
            # pedestal
            make_cylinder(
                0.2,
                0.08,
                ORIGIN,
                make_plain_material(rng, "6c6f75", roughness=0.4),
                edge_radius_m=0.02,
                top_radius_m=0.17,
            )
        ],
    )
