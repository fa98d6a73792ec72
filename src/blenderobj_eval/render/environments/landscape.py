"""Generate a paved circle in open terrain, among ruins, trees and boulders."""

from .. import furniture
from ..furniture import Primitives
from ..palette import STONES, WOOD_COLORS, sample_daylight
from ..primitives import (
    ORIGIN,
    RandomGenerator,
    choose_item,
    convert_to_cartesian,
    make_box,
    make_bumpy_ellipsoid,
    make_cylinder,
    make_material,
    make_surface_of_revolution,
    sample_stratified_values,
    transform_primitives,
)
from ..scene_spec import Environment, Material, Texture

_FEATURE_SIZE_M_BY_PAVING_TEXTURE: dict[Texture, float] = {
    "terrazzo": 0.085,
    "flagstone": 0.26,
    "cobble": 0.12,
}
_GRASS_COLORS_BY_TERRAIN = {
    "a green meadow": "55703f 6f854a 4a6339 8a9459",
    "dry grassland": "9c8f5e b3a572 7f7c4e 8e7f58",
}
_PAVED_RADIUS_M = 1.75


def _make_column(rng: RandomGenerator, stone_material: Material, is_intact: bool) -> Primitives:
    """Yield a stone column with a capital if `is_intact`, or else a column broken at a random height."""
    height_m = 1.7 if is_intact else rng.uniform(0.35, 1.1)
    # plinth
    yield make_box((0.5, 0.5, 0.14), (0, 0, -0.03), stone_material, edge_radius_m=0.015)
    # base
    yield make_cylinder(0.21, 0.07, (0, 0, 0.11), stone_material, edge_radius_m=0.03)
    # shaft
    yield make_cylinder(
        0.15,
        height_m,
        (0, 0, 0.18),
        stone_material,
        edge_radius_m=0.015,
        top_radius_m=0.15 - 0.015 * height_m,
    )
    if is_intact:
        # capital and its top slab
        yield make_cylinder(0.13, 0.1, (0, 0, 1.86), stone_material, top_radius_m=0.2)
        yield make_box((0.44, 0.44, 0.08), (0, 0, 1.96), stone_material, edge_radius_m=0.012)


def _make_landmark(
    rng: RandomGenerator,
    landmark_type: str,
    stone_material: Material,
    foliage_materials: list[Material],
) -> Primitives:
    """Yield a gate, column, tree, fir, boulder or bush, according to `landmark_type`."""
    bark_material = make_material(rng, "wood", WOOD_COLORS["walnut"], feature_size_m=0.04)
    if landmark_type == "gate":
        for x in (-0.6, 0.6):
            yield from transform_primitives(
                _make_column(rng, stone_material, is_intact=True), (x, 0, 0)
            )
        # lintel
        yield make_box((1.8, 0.4, 0.24), (0, 0, 2.04), stone_material, edge_radius_m=0.02)
    elif landmark_type == "column":
        yield from _make_column(rng, stone_material, is_intact=rng.random() < 0.3)
    elif landmark_type == "tree":
        yield from furniture.make_tree(
            rng, rng.uniform(1.9, 2.8), choose_item(rng, foliage_materials), bark_material
        )
    elif landmark_type == "fir":
        tier_profile_m = [(0.0, 0.25)]
        for tier_index in range(6):
            tier_profile_m += [
                (0.62 - 0.095 * tier_index, 0.25 + 0.3 * tier_index),
                (0.34 - 0.066 * tier_index, 0.62 + 0.3 * tier_index),
            ]
        # trunk
        yield make_cylinder(0.07, 0.4, (0, 0, -0.03), bark_material)
        # crown
        yield make_surface_of_revolution(
            tier_profile_m, ORIGIN, foliage_materials[0], edge_radius_m=0.015, side_count=14
        )
    else:
        # A boulder or a bush consists of a large and a small ellipsoid.
        size_m = rng.uniform(0.5, 0.85)
        material = (
            stone_material if landmark_type == "boulder" else choose_item(rng, foliage_materials)
        )
        yield make_bumpy_ellipsoid(
            rng, (1.2 * size_m, size_m, 0.9 * size_m), (0, 0, 0.22 * size_m), material
        )
        yield make_bumpy_ellipsoid(
            rng, (0.6 * size_m,) * 3, (0.55 * size_m, -0.2 * size_m, 0.1 * size_m), material
        )


def setting(rng: RandomGenerator) -> Environment:
    """Return a random landscape environment."""
    stone_name = choose_item(rng, STONES)
    paving_texture = choose_item(rng, _FEATURE_SIZE_M_BY_PAVING_TEXTURE)
    terrain_description = choose_item(rng, _GRASS_COLORS_BY_TERRAIN)
    grass_material = make_material(
        rng,
        "clouded",
        _GRASS_COLORS_BY_TERRAIN[terrain_description],
        feature_size_m=0.45,
        roughness=1,
    )
    rock_material = make_material(
        rng,
        "clouded",
        STONES[choose_item(rng, ["pale", "sandy", "grey"])],
        feature_size_m=0.25,
        roughness=0.9,
    )
    foliage_materials = [
        furniture.make_foliage_material(rng, feature_size_m=0.035) for _ in range(2)
    ]
    floor_material = make_material(
        rng,
        paving_texture,
        STONES[stone_name],
        feature_size_m=_FEATURE_SIZE_M_BY_PAVING_TEXTURE[paving_texture] * rng.uniform(0.85, 1.15),
    )
    primitives = [
        # paved circle
        make_cylinder(_PAVED_RADIUS_M, 0.1, (0, 0, -0.1), floor_material),
        # terrain
        make_cylinder(55, 0.1, (0, 0, -0.12), grass_material),
    ]
    # edging stones around the paved circle
    for azimuth_deg in sample_stratified_values(rng, sample_count=26):
        size_m = rng.uniform(0.26, 0.36), 0.17, rng.uniform(0.05, 0.11)
        primitives.append(
            make_box(
                size_m,
                convert_to_cartesian(_PAVED_RADIUS_M, azimuth_deg, -0.03),
                rock_material,
                edge_radius_m=0.025,
                rotation_deg=(0, 0, azimuth_deg + 90),
            )
        )
    # scattered pebbles
    for _ in range(40):
        diameter_m = rng.uniform(0.05, 0.15)
        position_m = convert_to_cartesian(rng.uniform(1.3, 3), rng.uniform(0, 360))
        primitives.append(
            make_bumpy_ellipsoid(
                rng, (1.3 * diameter_m, diameter_m, 0.8 * diameter_m), position_m, rock_material
            )
        )
    landmark_rings = (  # (radius_m, azimuth_range_deg, landmark_count, scale, landmark_types)
        (2.9, (-58, 238), 11, 1.0, ["column", "column", "gate", "boulder", "bush"]),
        (4.8, (0, 360), 13, 1.15, ["tree", "fir", "gate", "boulder", "bush", "tree"]),
        (9.0, (0, 360), 22, 1.6, ["tree", "fir"]),
    )
    for radius_m, azimuth_range_deg, landmark_count, scale, landmark_types in landmark_rings:
        for azimuth_deg in sample_stratified_values(rng, landmark_count, *azimuth_range_deg):
            landmark_primitives = _make_landmark(
                rng, choose_item(rng, landmark_types), rock_material, foliage_materials
            )
            position_m = convert_to_cartesian(radius_m * rng.uniform(1, 1.25), azimuth_deg, -0.02)
            primitives += transform_primitives(
                landmark_primitives,
                position_m,
                rotation_deg=azimuth_deg + 90,
                scale=scale * rng.uniform(0.85, 1.1),
            )
    hill_material = make_material(
        rng, "clouded", _GRASS_COLORS_BY_TERRAIN[terrain_description], feature_size_m=3, roughness=1
    )
    # distant hills
    for azimuth_deg in sample_stratified_values(rng, sample_count=14):
        size_m = 24, 24, rng.uniform(6, 13)
        primitives.append(
            make_bumpy_ellipsoid(
                rng,
                size_m,
                convert_to_cartesian(rng.uniform(30, 38), azimuth_deg),
                hill_material,
                relative_bump_amplitude=0.05,
            )
        )
    light_description, light = sample_daylight(rng, rng.uniform(170, 370))
    description = (
        f"on a circle of {stone_name} {paving_texture} in {terrain_description}, "
        f"among ruined columns and trees, {light_description}"
    )
    return Environment(description, primitives, light)
