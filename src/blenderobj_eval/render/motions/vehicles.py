"""Animate toy vehicles that drive around a working digger. A vehicle's x axis points forward."""

from collections.abc import Callable, Iterator

import numpy as np

from ...geometry.poses import FloatArray, Poses
from ..caption_text import get_number_word
from ..furniture import Primitives
from ..joints import (
    FRAME_TIMES_S,
    compute_circular_path,
    make_rotation,
    make_translation,
    sample_sinusoid,
    scale_motion,
)
from ..palette import BLACK_COLOR, SATURATED_COLORS, WHITE_COLOR
from ..primitives import (
    ORIGIN,
    RandomGenerator,
    choose_item,
    make_box,
    make_cylinder,
    make_ellipsoid,
    make_plain_material,
    shuffle_items,
    transform_primitives,
)
from ..scene_spec import Material, Motion, Primitive, RigidBody

_MODEL_SCALE = 0.76  # the scale factor applied to all lengths in this module
_ROAD_RADIUS_M = 0.72
_VEHICLE_LENGTH_M, _VEHICLE_WIDTH_M, _AXLE_OFFSET_M, _WHEEL_RADIUS_M = 0.62, 0.29, 0.195, 0.085
_CHASSIS_TOP_Z_M = 0.2
_AXLE_ROTATION_DEG = 90, 0, 0  # these XYZ Euler angles align a cylinder with the y axis

AnimatedParts = Iterator[
    tuple[str, list[Primitive], Poses]
]  # (part name, primitives, T_world_part)


def _make_cabin(
    material: Material,
    glass_material: Material,
    length_m: float,
    height_m: float,
    center_x_m: float,
) -> Primitives:
    """Yield a cabin with windows, centered at `center_x_m` on top of the chassis.

    The cabin is `length_m` long and extends `height_m` above the chassis.
    """
    bottom_z_m, width_m = _CHASSIS_TOP_Z_M - 0.04, _VEHICLE_WIDTH_M - 0.02
    # shell
    yield make_box(
        (length_m, width_m, height_m + 0.04),
        (center_x_m, 0, bottom_z_m),
        material,
        edge_radius_m=0.035,
    )
    # front and rear windows
    yield make_box(
        (length_m + 0.008, width_m - 0.08, 0.085),
        (center_x_m, 0, bottom_z_m + height_m - 0.08),
        glass_material,
        edge_radius_m=0.012,
    )
    # side windows
    pane_count = max(1, round(length_m / 0.14))
    for pane_x_m in (np.arange(pane_count) + 0.5 - pane_count / 2) * (length_m - 0.05) / pane_count:
        size_m = (length_m - 0.05) / pane_count - 0.025, width_m + 0.008, 0.085
        yield make_box(
            size_m,
            (center_x_m + pane_x_m, 0, bottom_z_m + height_m - 0.08),
            glass_material,
            edge_radius_m=0.012,
        )


def _make_car_body(
    primary_material: Material, secondary_material: Material, glass_material: Material
) -> Primitives:
    """Yield the cabin and roof box of a car."""
    yield from _make_cabin(
        primary_material, glass_material, length_m=0.34, height_m=0.15, center_x_m=-0.04
    )
    # roof box
    yield make_box(
        (0.26, 0.2, 0.07),
        (-0.04, 0, _CHASSIS_TOP_Z_M + 0.15),
        secondary_material,
        edge_radius_m=0.03,
    )


def _make_bus_body(
    primary_material: Material, secondary_material: Material, glass_material: Material
) -> Primitives:
    """Yield the cabin and roof panel of a bus."""
    yield from _make_cabin(
        primary_material, glass_material, length_m=0.6, height_m=0.2, center_x_m=0
    )
    # roof panel
    yield make_box(
        (0.54, 0.22, 0.03),
        (0, 0, _CHASSIS_TOP_Z_M + 0.195),
        secondary_material,
        edge_radius_m=0.014,
    )


def _make_truck_body(
    primary_material: Material, secondary_material: Material, glass_material: Material
) -> Primitives:
    """Yield the cabin and cargo box of a truck."""
    yield from _make_cabin(
        primary_material, glass_material, length_m=0.19, height_m=0.17, center_x_m=0.2
    )
    # cargo box
    yield make_box(
        (0.4, _VEHICLE_WIDTH_M, 0.23),
        (-0.11, 0, _CHASSIS_TOP_Z_M),
        secondary_material,
        edge_radius_m=0.015,
    )


def _make_tanker_body(
    primary_material: Material, secondary_material: Material, glass_material: Material
) -> Primitives:
    """Yield the cabin, tank and filler cap of a tanker."""
    yield from _make_cabin(
        primary_material, glass_material, length_m=0.19, height_m=0.17, center_x_m=0.2
    )
    # tank
    yield make_cylinder(
        0.125,
        0.4,
        (-0.31, 0, _CHASSIS_TOP_Z_M + 0.1),
        secondary_material,
        edge_radius_m=0.05,
        rotation_deg=(0, 90, 0),
    )
    # filler cap
    yield make_cylinder(0.04, 0.03, (-0.11, 0, _CHASSIS_TOP_Z_M + 0.215), primary_material)


def _make_steam_engine_body(
    primary_material: Material, secondary_material: Material, glass_material: Material
) -> Primitives:
    """Yield the cabin, boiler and chimney of a steam engine."""
    yield from _make_cabin(
        primary_material, glass_material, length_m=0.22, height_m=0.22, center_x_m=-0.19
    )
    # boiler
    yield make_cylinder(
        0.1,
        0.38,
        (-0.09, 0, _CHASSIS_TOP_Z_M + 0.06),
        secondary_material,
        edge_radius_m=0.03,
        rotation_deg=(0, 90, 0),
    )
    # chimney
    yield make_cylinder(
        0.03, 0.11, (0.2, 0, _CHASSIS_TOP_Z_M + 0.14), primary_material, top_radius_m=0.05
    )


_BODY_FACTORY_BY_VEHICLE_TYPE: dict[str, Callable[[Material, Material, Material], Primitives]] = {
    "car": _make_car_body,
    "bus": _make_bus_body,
    "lorry": _make_truck_body,
    "tanker": _make_tanker_body,
    "steam engine": _make_steam_engine_body,
}


def _iter_vehicle_parts(
    rng: RandomGenerator,
    vehicle_type: str,
    color_names: list[str],
    azimuth_rad: FloatArray,
    direction_sign: int,
) -> AnimatedParts:
    """Yield the name, primitives and poses of the body and the four wheels of `vehicle_type`.

    `color_names` holds the primary and secondary color names. `azimuth_rad` is the position on the
    circular road in each frame. `direction_sign` is 1 for counterclockwise and −1 for clockwise.
    """
    primary_material, secondary_material = (
        make_plain_material(rng, SATURATED_COLORS[color_name], roughness=0.3)
        for color_name in color_names
    )
    white_material = make_plain_material(rng, WHITE_COLOR, roughness=0.3)
    black_material = make_plain_material(rng, BLACK_COLOR, roughness=0.7)
    primitives = [
        # chassis
        make_box(
            (_VEHICLE_LENGTH_M, _VEHICLE_WIDTH_M, _CHASSIS_TOP_Z_M - 0.06),
            (0, 0, 0.06),
            primary_material,
            edge_radius_m=0.04,
        ),
        # bumpers
        make_box(
            (_VEHICLE_LENGTH_M + 0.03, _VEHICLE_WIDTH_M - 0.04, 0.035),
            (0, 0, 0.06),
            secondary_material,
            edge_radius_m=0.016,
        ),
        # headlights
        *(
            make_ellipsoid(
                (0.03, 0.05, 0.05), (_VEHICLE_LENGTH_M / 2 - 0.004, y, 0.145), white_material
            )
            for y in (-0.08, 0.08)
        ),
        *_BODY_FACTORY_BY_VEHICLE_TYPE[vehicle_type](
            primary_material, secondary_material, make_plain_material(rng, "bfe3f2", roughness=0.1)
        ),
    ]
    T_world_vehicle = compute_circular_path(_ROAD_RADIUS_M, azimuth_rad, direction_sign)
    yield "body", primitives, T_world_vehicle
    wheel_primitives = [
        # tire
        make_cylinder(
            _WHEEL_RADIUS_M,
            0.05,
            (0, 0.025, 0),
            black_material,
            edge_radius_m=0.018,
            rotation_deg=_AXLE_ROTATION_DEG,
        ),
        # hubcap
        make_cylinder(
            0.8 * _WHEEL_RADIUS_M,
            0.062,
            (0, 0.031, 0),
            secondary_material,
            edge_radius_m=0.01,
            rotation_deg=_AXLE_ROTATION_DEG,
        ),
        # a stripe that makes the rotation visible
        make_box((0.1, 0.068, 0.022), (0, 0, -0.011), white_material),
    ]
    for axle_name, x in (("front", _AXLE_OFFSET_M), ("rear", -_AXLE_OFFSET_M)):
        for side_name, y in (("left", _VEHICLE_WIDTH_M / 2), ("right", -_VEHICLE_WIDTH_M / 2)):
            # Each wheel is steered along its own circle, and rolls without slipping.
            radial_distance_m = _ROAD_RADIUS_M - direction_sign * y
            roll_angle_rad = (
                direction_sign * azimuth_rad * np.hypot(radial_distance_m, x) / _WHEEL_RADIUS_M
            )
            T_vehicle_hub = make_translation(x, y, _WHEEL_RADIUS_M) @ make_rotation(
                "z", direction_sign * np.arctan2(x, radial_distance_m)
            )
            yield (
                f"{axle_name} {side_name} wheel",
                wheel_primitives,
                T_world_vehicle @ T_vehicle_hub @ make_rotation("y", roll_angle_rad),
            )


def _iter_digger_parts(
    rng: RandomGenerator, color_names: list[str], direction_sign: int
) -> AnimatedParts:
    """Yield the name, primitives and poses of each moving part of the digger.

    `color_names` holds the primary and secondary color names. The digger rotates opposite to the
    vehicles, whose `direction_sign` is 1 for counterclockwise and −1 for clockwise.
    """
    primary_material, secondary_material = (
        make_plain_material(rng, SATURATED_COLORS[color_name], roughness=0.3)
        for color_name in color_names
    )
    slew_angle_rad = (
        rng.uniform(0, 7)
        - direction_sign * FRAME_TIMES_S * rng.uniform(0.7, 1)
        + 0.2 * sample_sinusoid(rng, period_s=3)
    )
    T_world_upper_structure = make_translation(z=0.16) @ make_rotation("z", slew_angle_rad)
    cabin_primitives = transform_primitives(
        _make_cabin(
            primary_material,
            make_plain_material(rng, "bfe3f2", roughness=0.1),
            length_m=0.22,
            height_m=0.24,
            center_x_m=0,
        ),
        (0, 0.06, -0.04),
    )
    counterweight_primitive = make_box(
        (0.14, 0.36, 0.2), (-0.19, 0, 0.02), secondary_material, edge_radius_m=0.05
    )
    yield (
        "house",
        [
            # deck
            make_box((0.44, 0.38, 0.16), (-0.02, 0, 0), primary_material, edge_radius_m=0.04),
            counterweight_primitive,
            *cabin_primitives,
        ],
        T_world_upper_structure,
    )

    def make_beam(length_m: float, material: Material) -> list[Primitive]:
        pin_primitive = make_cylinder(
            0.05,
            0.125,
            (0, 0.0625, 0),
            secondary_material,
            edge_radius_m=0.01,
            rotation_deg=_AXLE_ROTATION_DEG,
        )
        return [
            make_box((0.11, 0.1, length_m + 0.08), (0, 0, -0.04), material, edge_radius_m=0.035),
            pin_primitive,
        ]

    T_world_boom = (
        T_world_upper_structure
        @ make_translation(0.1, -0.13, 0.2)
        @ make_rotation("y", 0.3 + 0.14 * sample_sinusoid(rng, period_s=2.2))
    )
    T_world_stick = (
        T_world_boom
        @ make_translation(z=0.5)
        @ make_rotation("y", 1.05 + 0.2 * sample_sinusoid(rng, period_s=1.7))
    )
    T_world_bucket = (
        T_world_stick
        @ make_translation(z=0.3)
        @ make_rotation("y", 0.8 + 0.55 * sample_sinusoid(rng, period_s=1.3))
    )
    bucket_primitives = [
        # bottom plate
        make_box((0.025, 0.2, 0.19), (-0.05, 0, 0), secondary_material, edge_radius_m=0.01),
        # back plate
        make_box((0.14, 0.2, 0.04), (0.01, 0, -0.01), secondary_material, edge_radius_m=0.01),
        # side plates
        *(
            make_box((0.13, 0.018, 0.16), (0, y, 0), secondary_material, edge_radius_m=0.008)
            for y in (-0.092, 0.092)
        ),
    ]
    yield "boom", make_beam(0.5, primary_material), T_world_boom
    yield "stick", make_beam(0.3, primary_material), T_world_stick
    yield "bucket", bucket_primitives, T_world_bucket


def _make_digger_undercarriage(rng: RandomGenerator) -> list[Primitive]:
    """Return the digger's static base and two tracks, at a random heading."""
    steel_material = make_plain_material(rng, "6c6f75", roughness=0.5)
    rubber_material = make_plain_material(rng, "33343a", roughness=0.8)
    # turntable
    primitives = [make_cylinder(0.13, 0.165, ORIGIN, steel_material)]
    for y in (-0.15, 0.15):
        # track
        primitives.append(
            make_box((0.52, 0.1, 0.15), (0, y, 0), rubber_material, edge_radius_m=0.05)
        )
        # track rollers
        primitives += [
            make_cylinder(
                0.045, 0.11, (x, y + 0.055, 0.075), steel_material, rotation_deg=_AXLE_ROTATION_DEG
            )
            for x in (-0.17, 0, 0.17)
        ]
    return transform_primitives(primitives, rotation_deg=rng.uniform(0, 180))


def action(rng: RandomGenerator) -> Motion:
    """Return the motion of four vehicles that drive around a digger."""
    direction_sign = choose_item(rng, [-1, 1])
    vehicle_count = 4
    color_names = shuffle_items(rng, SATURATED_COLORS)
    speed_m_s, start_azimuth_rad = rng.uniform(0.6, 0.8), rng.uniform(0, 2 * np.pi)
    parts_by_vehicle = {
        f"{color_names[0]} digger": _iter_digger_parts(rng, color_names[:2], direction_sign)
    }
    for vehicle_number, vehicle_type in enumerate(
        shuffle_items(rng, _BODY_FACTORY_BY_VEHICLE_TYPE)[:vehicle_count], 1
    ):
        vehicle_color_names = color_names[2 * vehicle_number : 2 * vehicle_number + 2]
        distance_m = speed_m_s * FRAME_TIMES_S + 0.09 * sample_sinusoid(rng, period_s=3)
        azimuth_rad = (
            start_azimuth_rad
            + 2 * np.pi * vehicle_number / vehicle_count
            + direction_sign * distance_m / _ROAD_RADIUS_M
        )
        parts_by_vehicle[
            f"{vehicle_color_names[0]} and {vehicle_color_names[1]} {vehicle_type}"
        ] = _iter_vehicle_parts(rng, vehicle_type, vehicle_color_names, azimuth_rad, direction_sign)
    bodies, T_world_object = [], []
    for vehicle_name, parts in parts_by_vehicle.items():
        for part_name, primitives, T_world_part in parts:
            bodies.append(RigidBody(name=f"{part_name} of the {vehicle_name}", pieces=primitives))
            T_world_object.append(T_world_part)
    motion = Motion(
        description=f"{get_number_word(vehicle_count)} toy vehicles drive in a circle "
        "around a digger that swings its arm",
        object_names=list(parts_by_vehicle),
        bodies=bodies,
        T_world_object=np.stack(T_world_object, 1),
        static_primitives=_make_digger_undercarriage(rng),
    )
    return scale_motion(motion, _MODEL_SCALE)
