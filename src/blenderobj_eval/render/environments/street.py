"""Generate a street of town houses and shops, at about two thirds of life size."""

import numpy as np

from .. import furniture
from ..furniture import Primitives
from ..palette import BLACK_COLOR, MUTED_COLORS, STONES, WHITE_COLOR, WOOD_COLORS, sample_daylight
from ..primitives import (
    RandomGenerator,
    choose_item,
    convert_to_cartesian,
    make_box,
    make_bumpy_ellipsoid,
    make_cylinder,
    make_ellipsoid,
    make_material,
    make_plain_material,
    sample_stratified_values,
    transform_primitives,
)
from ..scene_spec import Environment, Material

_CURB_Y_M, _FACADE_Y_M, _STREET_HALF_LENGTH_M = 2.1, 3.7, 13.0
_STORY_HEIGHT_M = 1.9
_BRICK_PALETTES = "a3705c 85594b c4b9aa", "c2a67e a58a66 d5cdbd", "80706a 655853 b3ada3"
_ASPHALT_PALETTES = "707174 8d8d8f 7c7c7d a09f9b", "7a766f 948f86 827d76 a8a297"
_PLASTER_COLORS = "d9c9a6", "b7c2c4", "cfa895", "aab59c", "ddd8cd"


def _make_house(rng: RandomGenerator, width_m: float) -> Primitives:
    """Yield a house of `width_m` with a shop front. Its facade is at y = 0 and faces −y."""
    height_m = _STORY_HEIGHT_M * choose_item(rng, [2, 2, 3]) + 0.6
    wall_material = make_material(
        rng, "plain", choose_item(rng, _PLASTER_COLORS), feature_size_m=0.6
    )
    wall_material = choose_item(
        rng,
        [
            wall_material,
            make_material(rng, "bricks", choose_item(rng, _BRICK_PALETTES), feature_size_m=0.26),
        ],
    )
    trim_material = make_plain_material(rng, "e0dbcf")
    shop_color = choose_item(rng, MUTED_COLORS[:-1])
    glass_material = make_material(
        rng, "clouded", "1f2933 42566a", feature_size_m=1.2, roughness=0.12
    )
    shop_front_material = make_plain_material(rng, shop_color)
    # walls
    yield make_box((width_m, 3, height_m), (0, 1.5, 0), wall_material)
    # cornice
    yield make_box((width_m, 0.4, 0.18), (0, 0, height_m - 0.1), trim_material)
    # ledge above the ground floor
    yield make_box((width_m, 0.14, 0.1), (0, 0, _STORY_HEIGHT_M + 0.15), trim_material)
    window_column_count = round(width_m / 1.0)
    for x in (
        (np.arange(window_column_count) + 0.5 - window_column_count / 2)
        * width_m
        / window_column_count
    ):
        for z in np.arange(_STORY_HEIGHT_M + 0.6, height_m - 1, _STORY_HEIGHT_M):
            # window frame, pane and vertical bar
            yield make_box((0.64, 0.08, 1.14), (x, 0, z - 0.05), trim_material)
            yield make_box((0.52, 0.1, 1.02), (x, 0, z + 0.01), glass_material)
            yield make_box((0.04, 0.12, 1.04), (x, 0, z), trim_material)

    door_side_sign, window_width_m = choose_item(rng, [-1, 1]), width_m - 1.4
    door_x_m, window_x_m = door_side_sign * (width_m / 2 - 0.6), -door_side_sign * 0.42
    # shop front
    yield make_box((width_m - 0.2, 0.1, 1.9), (0, 0, 0), shop_front_material)
    # door
    yield make_box(
        (0.62, 0.14, 1.42),
        (door_x_m, 0, 0.1),
        make_material(rng, "wood", choose_item(rng, WOOD_COLORS.values())),
    )
    # door pane
    yield make_box((0.4, 0.16, 0.6), (door_x_m, 0, 0.8), glass_material)
    display_material = make_material(
        rng, "terrazzo", "2a3038 4d4a45 7a6c58 353c45 5d6870", feature_size_m=0.22, roughness=0.12
    )
    # display window and its vertical bars
    yield make_box((window_width_m, 0.12, 1.0), (window_x_m, 0, 0.5), display_material)
    yield from (
        make_box((0.05, 0.16, 1.04), (window_x_m + x * window_width_m, 0, 0.48), trim_material)
        for x in (-0.5, 0, 0.5)
    )
    # shop sign
    yield make_box((0.6 * width_m, 0.16, 0.17), (0, 0, 1.68), trim_material)
    if rng.random() < 0.65:  # add a striped awning
        for stripe_index, x in enumerate(
            np.arange(0.09 - window_width_m / 2, window_width_m / 2, 0.18)
        ):
            yield make_box(
                (0.18, 0.02, 0.7),
                (window_x_m + x, -0.05, 1.66),
                (shop_front_material, trim_material)[stripe_index % 2],
                rotation_deg=(115, 0, 0),
            )


def _make_house_row(rng: RandomGenerator, half_length_m: float) -> Primitives:
    """Yield adjacent houses along the x axis, from −`half_length_m` to `half_length_m`."""
    widths_m = rng.uniform(2.6, 3.8, round(half_length_m / 1.6))
    widths_m *= 2 * half_length_m / widths_m.sum()
    for width_m, end_x_m in zip(widths_m, np.cumsum(widths_m) - half_length_m, strict=True):
        yield from transform_primitives(
            _make_house(rng, width_m), (end_x_m - width_m / 2, rng.uniform(0, 0.12), 0)
        )


def _make_street_furniture(
    rng: RandomGenerator, furniture_type_index: int, iron_material: Material
) -> Primitives:
    """Yield a lamp, a tree, a bench or a planter, for `furniture_type_index` 0, 1, 2 or 3."""
    if furniture_type_index == 0:
        # lamp base, pole and globe
        yield make_cylinder(0.06, 0.5, (0, 0, 0), iron_material, top_radius_m=0.04)
        yield make_cylinder(0.028, 2.3, (0, 0, 0), iron_material)
        yield make_ellipsoid(
            0.26, (0, 0, 2.4), make_material(rng, "plain", WHITE_COLOR, emission_strength=0.5)
        )
    elif furniture_type_index == 1:
        bark_material = make_material(rng, "wood", WOOD_COLORS["walnut"])
        # soil around the tree
        yield make_box((0.6, 0.5, 0.02), (0, 0, 0), make_plain_material(rng, "4a3e33", roughness=1))
        yield from furniture.make_tree(
            rng,
            rng.uniform(2.1, 2.5),
            furniture.make_foliage_material(rng, feature_size_m=0.03),
            bark_material,
        )
    elif furniture_type_index == 2:
        wood_material = make_material(rng, "wood", WOOD_COLORS["oak"])
        # seat slats
        yield from (
            make_box((1.1, 0.085, 0.025), (0, y, 0.3), wood_material) for y in (-0.1, 0, 0.1)
        )
        # backrest slats
        yield from (make_box((1.1, 0.025, 0.085), (0, 0.17, z), wood_material) for z in (0.4, 0.51))
        # legs and backrest posts
        for x in (-0.45, 0.45):
            yield make_box((0.04, 0.3, 0.3), (x, 0, 0), iron_material)
            yield make_box((0.04, 0.04, 0.6), (x, 0.2, 0), iron_material)
    else:
        # planter
        yield make_box(
            (0.8, 0.36, 0.32),
            (0, 0, 0),
            make_material(rng, "terrazzo", STONES["grey"], feature_size_m=0.04),
        )
        # shrubs
        for x in (-0.22, 0, 0.22):
            yield make_bumpy_ellipsoid(
                rng,
                (0.36, 0.34, 0.36),
                (x, 0, 0.42),
                furniture.make_foliage_material(rng, feature_size_m=0.04),
            )


def _make_street_side(
    rng: RandomGenerator, paving_material: Material, iron_material: Material
) -> Primitives:
    """Yield the sidewalk and the houses on the +y side, along the x axis."""
    curb_material = make_material(rng, "bricks", "b9b6ae 9d9a93 5e5b56", feature_size_m=0.7)
    sidewalk_width_m = _FACADE_Y_M - _CURB_Y_M
    # sidewalk
    yield make_box(
        (2 * _STREET_HALF_LENGTH_M, sidewalk_width_m + 0.3, 0.085),
        (0, _CURB_Y_M + sidewalk_width_m / 2 + 0.2, 0),
        paving_material,
    )
    # curb
    yield make_box(
        (2 * _STREET_HALF_LENGTH_M, 0.14, 0.09),
        (0, _CURB_Y_M + 0.07, 0),
        curb_material,
        edge_radius_m=0.015,
    )
    yield from transform_primitives(
        _make_house_row(rng, _STREET_HALF_LENGTH_M), (0, _FACADE_Y_M, 0)
    )
    first_furniture_type_index = rng.integers(4)
    for item_index, x in enumerate(
        sample_stratified_values(
            rng, sample_count=13, start=1 - _STREET_HALF_LENGTH_M, stop=_STREET_HALF_LENGTH_M - 1
        )
    ):
        furniture_type_index = int(first_furniture_type_index + item_index) % 4
        yield from transform_primitives(
            _make_street_furniture(rng, furniture_type_index, iron_material),
            (x, 3.25 if furniture_type_index == 1 else 2.55, 0.085),
        )
    # storm drains
    for x in sample_stratified_values(rng, sample_count=5, start=-8, stop=8):
        yield make_box(
            (0.42, 0.26, 0.003),
            (x, _CURB_Y_M - 0.15, 0),
            make_material(rng, "striped", "4b4c4f 1f1f25", feature_size_m=0.04),
        )


def _make_road_markings(rng: RandomGenerator) -> Primitives:
    """Yield a crosswalk, center and edge lines, repair patches and a manhole cover."""
    white_material = make_material(rng, "clouded", "a9a8a2 dcdad2 e6e4dc", feature_size_m=0.12)
    crosswalk_x_m = choose_item(rng, [-1, 1]) * rng.uniform(1.9, 2.3)
    # crosswalk stripes
    for y in np.linspace(-1.65, 1.65, 7):
        yield make_box(
            (1.3, 0.3, 0.002), (crosswalk_x_m, y, 0), white_material, edge_radius_m=0.001
        )
    # dashed center line
    for x in np.arange(rng.uniform(0, 1.3) - _STREET_HALF_LENGTH_M, _STREET_HALF_LENGTH_M, 1.3):
        if abs(x - crosswalk_x_m) > 1.2:
            yield make_box((0.65, 0.08, 0.002), (x, 0, -0.001), white_material, edge_radius_m=0.001)
    yellow_material = make_material(rng, "clouded", "a39a7c cdbb7e", feature_size_m=0.12)
    # edge lines
    yield from (
        make_box(
            (2 * _STREET_HALF_LENGTH_M, 0.06, 0.002),
            (0, y, -0.001),
            yellow_material,
            edge_radius_m=0.001,
        )
        for y in (-1.75, 1.75)
    )
    for azimuth_deg in sample_stratified_values(rng, sample_count=5):  # road repair patches
        size_m = (*rng.uniform(0.3, 0.8, 2), 0.002)
        tar_material = make_material(rng, "clouded", "5d5e61 727275", feature_size_m=0.2)
        yield make_box(
            size_m,
            convert_to_cartesian(rng.uniform(1.1, 1.5), azimuth_deg, -0.0015),
            tar_material,
            edge_radius_m=0.001,
        )
    manhole_position_m = convert_to_cartesian(
        1.5, 90 + 90 * np.sign(crosswalk_x_m) + choose_item(rng, [-40, 40])
    )
    # manhole rim
    yield make_cylinder(
        0.3, 0.004, manhole_position_m, make_plain_material(rng, "55534f", roughness=0.5)
    )
    # manhole cover
    yield make_cylinder(
        0.25,
        0.007,
        manhole_position_m,
        make_material(rng, "tiles", "4b4945 5c5852 1f1f25", feature_size_m=0.06, roughness=0.5),
    )


def setting(rng: RandomGenerator) -> Environment:
    """Return a random street environment."""
    stone_name = choose_item(rng, STONES)
    asphalt_material = make_material(
        rng, "clouded", choose_item(rng, _ASPHALT_PALETTES), feature_size_m=0.5
    )
    iron_material = make_plain_material(rng, BLACK_COLOR, roughness=0.45)
    paving_material = make_material(rng, "flagstone", STONES[stone_name], feature_size_m=0.35)
    primitives = [
        # road surface
        make_box((2 * _STREET_HALF_LENGTH_M + 6, 14, 0.1), (0, 0, -0.1), asphalt_material),
        *_make_road_markings(rng),
    ]
    for rotation_deg in (0, 180):
        primitives += transform_primitives(
            _make_street_side(rng, paving_material, iron_material), rotation_deg=rotation_deg
        )
        # houses across the end of the street
        primitives += transform_primitives(
            _make_house_row(rng, _FACADE_Y_M + 1),
            convert_to_cartesian(_STREET_HALF_LENGTH_M, rotation_deg),
            rotation_deg=rotation_deg - 90,
        )
    heading_deg = 90 + choose_item(rng, [-1, 1]) * rng.uniform(26, 36)
    # Align the sun with the street, because the houses would otherwise shade it.
    light_description, light = sample_daylight(
        rng, heading_deg + choose_item(rng, [0, 180, 180]) + rng.uniform(-18, 18), sky_strength=1.15
    )
    description = f"in the middle of a town's street, between shops, trees and street lamps, {light_description}"
    return Environment(
        description, transform_primitives(primitives, rotation_deg=heading_deg), light
    )
