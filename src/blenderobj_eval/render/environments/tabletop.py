"""Generate a breakfast table at four times life size, so that the moving objects appear as toys."""

from collections.abc import Callable
from functools import partial

import numpy as np

from .. import furniture
from ..furniture import Primitives
from ..palette import BLACK_COLOR, MUTED_COLORS, WHITE_COLOR, WOOD_COLORS, sample_indoor_light
from ..primitives import (
    ORIGIN,
    RandomGenerator,
    choose_item,
    choose_texture,
    convert_to_cartesian,
    make_box,
    make_bumpy_ellipsoid,
    make_cylinder,
    make_ellipsoid,
    make_material,
    make_plain_material,
    make_surface_of_revolution,
    make_torus,
    sample_stratified_values,
    shuffle_items,
    transform_primitives,
)
from ..scene_spec import Environment, Material

_MODEL_SCALE = 4  # the scale factor applied to the life-size lengths in this module
_TABLE_RADIUS_M, _TABLE_HEIGHT_M, _KITCHEN_HALF_WIDTH_M = 0.92, 0.74, 2.4

_ObjectFactory = Callable[[RandomGenerator], Primitives]


def _make_glaze_material(rng: RandomGenerator) -> Material:
    """Return a glossy ceramic material with a random texture and a random muted color."""
    texture = choose_texture(rng, "plain", "spotted", "striped")
    return make_material(
        rng,
        texture,
        f"{choose_item(rng, MUTED_COLORS)} {WHITE_COLOR}",
        feature_size_m=0.022,
        roughness=0.2,
    )


def _make_mug(rng: RandomGenerator) -> Primitives:
    """Yield a mug that is filled with coffee."""
    glaze_material = _make_glaze_material(rng)
    profile_m = [(0, 0), (0.038, 0), (0.043, 0.1), (0.038, 0.1), (0.036, 0.01), (0, 0.01)]
    # cup
    yield make_surface_of_revolution(profile_m, ORIGIN, glaze_material, edge_radius_m=0.004)
    # coffee
    yield make_cylinder(
        0.037,
        0.07,
        (0, 0, 0.012),
        make_plain_material(rng, "3b2618", roughness=0.1),
        edge_radius_m=0.001,
    )
    # handle
    yield make_torus(0.022, 0.006, (0.062, 0, 0.055), glaze_material, rotation_deg=(90, 0, 0))


def _make_teapot(rng: RandomGenerator) -> Primitives:
    """Yield a teapot with a random glaze."""
    glaze_material = _make_glaze_material(rng)
    profile_m = [(0, 0), (0.055, 0), (0.095, 0.06), (0.05, 0.13), (0, 0.135)]
    # body
    yield make_surface_of_revolution(profile_m, ORIGIN, glaze_material, edge_radius_m=0.04)
    # lid knob
    yield make_ellipsoid(0.025, (0, 0, 0.142), glaze_material)
    # spout
    yield make_cylinder(
        0.02, 0.095, (0.06, 0, 0.05), glaze_material, rotation_deg=(0, 48, 0), top_radius_m=0.008
    )
    # handle
    yield make_torus(0.034, 0.007, (-0.088, 0, 0.072), glaze_material, rotation_deg=(90, 0, 0))


def _make_bottle(rng: RandomGenerator) -> Primitives:
    """Yield a glass bottle with a label and a metal cap."""
    glass_material = make_plain_material(
        rng, choose_item(rng, ["2f4a35", "4a3220", "e8e6df"]), roughness=0.1
    )
    profile_m = [(0, 0), (0.036, 0), (0.036, 0.15), (0.013, 0.19), (0.013, 0.25), (0, 0.25)]
    yield make_surface_of_revolution(profile_m, ORIGIN, glass_material, edge_radius_m=0.015)
    label_material = make_material(
        rng, "woven", f"{WHITE_COLOR} {choose_item(rng, MUTED_COLORS)} d9d0bd", feature_size_m=0.05
    )
    yield make_cylinder(0.037, 0.08, (0, 0, 0.035), label_material, edge_radius_m=0.001)
    # cap
    yield make_cylinder(
        0.015,
        0.02,
        (0, 0, 0.24),
        make_plain_material(rng, "b9a77c", roughness=0.3, metallic=0.8),
        edge_radius_m=0.002,
    )


def _make_fruit_bowl(rng: RandomGenerator) -> Primitives:
    """Yield a bowl with five apples."""
    profile_m = [(0, 0), (0.06, 0), (0.11, 0.065), (0.103, 0.065), (0.055, 0.01), (0, 0.01)]
    yield make_surface_of_revolution(
        profile_m, ORIGIN, _make_glaze_material(rng), edge_radius_m=0.02
    )
    for position_m in [
        # Four apples form a ring, and the fifth is on top.
        *(
            convert_to_cartesian(0.052, azimuth_deg, 0.062)
            for azimuth_deg in sample_stratified_values(rng, sample_count=4)
        ),
        (0, 0, 0.108),
    ]:
        peel_material = make_material(
            rng,
            "clouded",
            choose_item(rng, ["9aa55a b9b56c", "a55a48 c29a62"]),
            feature_size_m=0.06,
            roughness=0.35,
        )
        yield make_bumpy_ellipsoid(
            rng, (0.068, 0.068, 0.064), position_m, peel_material, relative_bump_amplitude=0.015
        )


def _make_small_book_pile(rng: RandomGenerator) -> Primitives:
    yield from transform_primitives(
        furniture.make_book_pile(
            rng, [make_plain_material(rng, color) for color in MUTED_COLORS], book_count=4
        ),
        scale=0.8,
    )


def _make_plate(rng: RandomGenerator) -> Primitives:
    """Yield a plate with three biscuits."""
    profile_m = [(0, 0), (0.05, 0), (0.082, 0.014), (0.08, 0.017), (0.05, 0.005), (0, 0.005)]
    yield make_surface_of_revolution(
        profile_m, ORIGIN, make_plain_material(rng, WHITE_COLOR, roughness=0.2), edge_radius_m=0.004
    )
    biscuit_material = make_material(rng, "spotted", "c2a06e 4f3625", feature_size_m=0.012)
    for biscuit_index, azimuth_deg in enumerate(sample_stratified_values(rng, sample_count=3)):
        yield make_cylinder(
            0.026,
            0.008,
            convert_to_cartesian(0.024, azimuth_deg, 0.005 + 0.005 * biscuit_index),
            biscuit_material,
            edge_radius_m=0.003,
        )


def _make_spoon(rng: RandomGenerator) -> Primitives:
    """Yield a steel spoon on a napkin."""
    steel_material = make_plain_material(rng, "c8c9cc", roughness=0.3, metallic=0.9)
    # napkin
    yield make_box(
        (0.1, 0.1, 0.002),
        ORIGIN,
        make_plain_material(rng, choose_item(rng, MUTED_COLORS), roughness=0.9),
        edge_radius_m=0.001,
        rotation_deg=(0, 0, 20),
    )
    # bowl of the spoon
    yield make_ellipsoid((0.042, 0.028, 0.007), (0.04, 0, 0.006), steel_material)
    # handle
    yield make_box((0.09, 0.009, 0.003), (-0.02, 0, 0.004), steel_material, edge_radius_m=0.001)


def _make_notepad(rng: RandomGenerator) -> Primitives:
    """Yield a notepad with a pencil on top."""
    paper_material = make_material(
        rng, "tiles", f"{WHITE_COLOR} e8e4d9 9fb0bf", feature_size_m=0.012
    )
    yield make_box((0.1, 0.14, 0.008), ORIGIN, paper_material, edge_radius_m=0.001)
    pencil_primitives = [
        # shaft
        make_cylinder(
            0.004,
            0.11,
            ORIGIN,
            make_plain_material(rng, choose_item(rng, MUTED_COLORS)),
            edge_radius_m=0.001,
        ),
        # tip
        make_cylinder(
            0.004,
            0.016,
            (0, 0, 0.11),
            make_plain_material(rng, "d2bd98"),
            edge_radius_m=0.001,
            top_radius_m=0.0005,
        ),
    ]
    yield from transform_primitives(
        pencil_primitives, (-0.02, 0.06, 0.012), rotation_deg=(90, 0, 20)
    )


def _make_sugar_cubes(rng: RandomGenerator) -> Primitives:
    sugar_material = make_plain_material(rng, WHITE_COLOR, roughness=0.9)
    for position_m in ((0, 0, 0), (0.022, 0.004, 0), (0.011, 0.002, 0.018), (-0.02, 0.03, 0)):
        yield make_box(
            (0.018,) * 3,
            position_m,
            sugar_material,
            edge_radius_m=0.002,
            rotation_deg=(0, 0, rng.uniform(-15, 15)),
        )


def _make_chair(wood_material: Material) -> Primitives:
    """Yield a chair of `wood_material` that faces −y."""
    # seat
    yield make_box((0.42, 0.42, 0.035), (0, 0, 0.42), wood_material, edge_radius_m=0.012)
    # front legs, and rear legs that extend into the backrest
    for x in (-0.18, 0.18):
        yield make_cylinder(0.019, 0.42, (x, -0.18, 0), wood_material)
        yield make_cylinder(0.019, 0.98, (x, 0.18, 0), wood_material)
    # backrest slats
    yield from (
        make_box((0.38, 0.02, 0.07), (0, 0.18, z), wood_material) for z in (0.64, 0.76, 0.88)
    )


def _make_kitchen_wall(
    rng: RandomGenerator, cabinet_door_material: Material, has_window: bool
) -> Primitives:
    """Yield a row of kitchen cabinets of `cabinet_door_material`, for a wall at y = 0.

    If `has_window` is true, a window replaces the central upper cabinets.
    """
    black_material = make_plain_material(rng, BLACK_COLOR)
    # countertop
    yield make_box(
        (3.6, 0.6, 0.04),
        (0, -0.3, 0.86),
        make_material(rng, "terrazzo", "d5cfc3 b8ae9c 9a958e", feature_size_m=0.03),
    )
    # backsplash
    yield make_box(
        (3.6, 0.02, 0.55),
        (0, 0, 0.9),
        make_material(
            rng, "bricks", f"{WHITE_COLOR} d5dadb 8d8f8e", feature_size_m=0.2, roughness=0.25
        ),
    )
    for x in np.arange(-1.5, 1.6, 0.6):
        # lower cabinet and drawer
        yield from (
            make_box((0.59, 0.56, height_m), (x, -0.28, z), cabinet_door_material)
            for z, height_m in ((0.05, 0.62), (0.68, 0.17))
        )
        # drawer handle
        yield make_box((0.2, 0.03, 0.015), (x, -0.575, 0.76), black_material)
        if not (has_window and abs(x) < 1):
            # upper cabinet and its handle
            yield make_box((0.59, 0.34, 0.75), (x, -0.17, 1.45), cabinet_door_material)
            yield make_box((0.015, 0.03, 0.16), (x + 0.23, -0.355, 1.5), black_material)
    if has_window:
        yield from transform_primitives(
            furniture.make_window(rng, width_m=1.7, height_m=1.1), (0, -0.02, 1.15)
        )
    # objects on the countertop
    for x in sample_stratified_values(rng, sample_count=6, start=-1.7, stop=1.7):
        object_factories: list[_ObjectFactory] = [
            _make_teapot,
            _make_bottle,
            _make_fruit_bowl,
            _make_mug,
            partial(furniture.make_vase, height_m=0.22),
        ]
        make_object = choose_item(rng, object_factories)
        yield from transform_primitives(
            make_object(rng), (x, -0.3, 0.9), rotation_deg=rng.uniform(0, 360), scale=1.3
        )


def _make_kitchen(rng: RandomGenerator, wood_material: Material) -> Primitives:
    """Yield the kitchen, with the chairs and the table's pedestal in `wood_material`."""
    tile_material = make_material(
        rng, "tiles", "c9c2b4 8f8a82 5e5b56", feature_size_m=0.3, roughness=0.4
    )
    yield from furniture.make_room_shell(
        rng,
        _KITCHEN_HALF_WIDTH_M,
        tile_material,
        [make_plain_material(rng, "ddd8cd")] * 4,
        height_m=2.4,
    )
    cabinet_door_material = make_plain_material(
        rng, choose_item(rng, ["8c9c8a", "7d8fa0", "d9d0bd"])
    )
    window_parity = rng.integers(2)
    for wall_index in range(4):
        wall_primitives = _make_kitchen_wall(
            rng, cabinet_door_material, has_window=(window_parity + wall_index) % 2 == 0
        )
        yield from transform_primitives(
            wall_primitives,
            convert_to_cartesian(_KITCHEN_HALF_WIDTH_M, 90 + 90 * wall_index),
            rotation_deg=90 * wall_index,
        )
    for azimuth_deg in sample_stratified_values(rng, sample_count=5, start=-60, stop=240):
        yield from transform_primitives(
            _make_chair(wood_material),
            convert_to_cartesian(_TABLE_RADIUS_M, azimuth_deg),
            rotation_deg=azimuth_deg - 90,
        )
    # table pedestal
    yield make_surface_of_revolution(
        [(0.4, 0), (0.08, 0.1), (0.08, _TABLE_HEIGHT_M - 0.02)],
        ORIGIN,
        wood_material,
        edge_radius_m=0.06,
    )


def setting(rng: RandomGenerator) -> Environment:
    """Return a random environment on top of a kitchen table."""
    wood_name = choose_item(rng, WOOD_COLORS)
    wood_material = make_material(
        rng, "wood", WOOD_COLORS[wood_name], feature_size_m=0.05, roughness=0.45
    )
    table_materials_by_description = {
        f"a kitchen table of {wood_name}": make_material(
            rng, "planks", f"{WOOD_COLORS[wood_name]} 3d2f24", feature_size_m=0.11, roughness=0.4
        ),
        "a kitchen table with a spotted cloth": make_material(
            rng,
            "spotted",
            f"{choose_item(rng, MUTED_COLORS[:2] + MUTED_COLORS[3:5])} e2dccd",
            feature_size_m=0.03,
            roughness=0.95,
        ),
    }
    table_description = choose_item(rng, table_materials_by_description)
    primitives = [
        # tabletop
        make_cylinder(
            _TABLE_RADIUS_M,
            0.04,
            (0, 0, -0.04),
            table_materials_by_description[table_description],
            edge_radius_m=0.01,
        )
    ]
    primitives += transform_primitives(
        _make_kitchen(rng, wood_material), (0, 0, -_TABLE_HEIGHT_M), rotation_deg=rng.uniform(0, 90)
    )
    tall_object_factories: list[_ObjectFactory] = [
        _make_mug,
        _make_mug,
        _make_mug,
        _make_teapot,
        _make_bottle,
        _make_bottle,
        _make_fruit_bowl,
        _make_small_book_pile,
        partial(furniture.make_potted_plant, height_m=0.3),
    ]
    low_object_factories: list[_ObjectFactory] = [
        _make_plate,
        _make_plate,
        _make_spoon,
        _make_spoon,
        _make_notepad,
        _make_sugar_cubes,
        _make_sugar_cubes,
        _make_plate,
    ]
    for object_factories, radius_m, azimuth_range_deg in (
        (tall_object_factories + tall_object_factories[:5], 0.68, (-64, 244)),
        (low_object_factories + low_object_factories[:3], 0.39, (0, 360)),
    ):
        azimuths_deg = sample_stratified_values(rng, len(object_factories), *azimuth_range_deg)
        for make_object, azimuth_deg in zip(
            shuffle_items(rng, object_factories), azimuths_deg, strict=True
        ):
            position_m = convert_to_cartesian(radius_m + rng.uniform(0, 0.05), azimuth_deg)
            primitives += transform_primitives(
                make_object(rng), position_m, rotation_deg=rng.uniform(0, 360)
            )
    description = f"on {table_description}, among mugs, a teapot, bottles and plates of biscuits"
    return Environment(
        description, transform_primitives(primitives, scale=_MODEL_SCALE), sample_indoor_light(rng)
    )
