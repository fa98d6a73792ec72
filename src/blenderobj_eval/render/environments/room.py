"""Generate a furnished living room with a rug at its center."""

from dataclasses import dataclass

from .. import furniture
from ..furniture import Primitives
from ..palette import BLACK_COLOR, MUTED_COLORS, WHITE_COLOR, WOOD_COLORS, sample_indoor_light
from ..primitives import (
    RandomGenerator,
    choose_item,
    convert_to_cartesian,
    make_box,
    make_cylinder,
    make_ellipsoid,
    make_material,
    make_plain_material,
    make_surface_of_revolution,
    sample_stratified_values,
    shuffle_items,
    transform_primitives,
)
from ..scene_spec import Environment, Material

_ROOM_HALF_WIDTH_M = 3.3
_FLOOR_Z_M = -0.012  # the top of the rug is at z = 0
_WALL_COLOR_BY_NAME = {"cream": "ddd3bf", "sage": "aeb8a2", "pale blue": "b1c0c9", "clay": "cfb3a0"}
_RUG_PALETTES = (
    "cfc6b4 8d969c 6f7a84 b9a58c",
    "d8cfbd b09482 8f8577 c4b59b",
    "c9c9c0 7f8c80 a7ab9a 666c6b",
)


@dataclass(frozen=True)
class _FurnitureBuilder:
    """A builder of furniture from one set of materials. Each item has its back at y = 0."""

    rng: RandomGenerator
    wood_material: Material
    cloth_material: Material
    book_cover_materials: list[Material]

    def make_sofa(self, seat_count: int) -> Primitives:
        """Yield a sofa with `seat_count` seats, and a cushion on each seat except the second."""
        width_m = 0.62 * seat_count
        # base
        yield make_box(
            (width_m + 0.3, 0.8, 0.2), (0, -0.45, 0.1), self.cloth_material, edge_radius_m=0.04
        )
        # backrest
        yield make_box(
            (width_m + 0.3, 0.18, 0.72), (0, -0.13, 0.1), self.cloth_material, edge_radius_m=0.06
        )
        for side_sign in (-1, 1):
            x = side_sign * (width_m / 2 + 0.09)
            # armrest
            yield make_box(
                (0.18, 0.82, 0.5), (x, -0.45, 0.1), self.cloth_material, edge_radius_m=0.07
            )
            # legs
            yield from (
                make_cylinder(0.025, 0.1, (x, y, 0), self.wood_material) for y in (-0.12, -0.78)
            )
        for seat_index in range(seat_count):
            x = 0.62 * seat_index + 0.31 - width_m / 2
            # seat pad
            yield make_box(
                (0.61, 0.66, 0.15), (x, -0.54, 0.29), self.cloth_material, edge_radius_m=0.06
            )
            # back pad
            yield make_box(
                (0.6, 0.17, 0.46),
                (x, -0.33, 0.43),
                self.cloth_material,
                edge_radius_m=0.08,
                rotation_deg=(-12, 0, 0),
            )
            if seat_index != 1:
                material = make_material(
                    self.rng,
                    "striped",
                    f"{choose_item(self.rng, MUTED_COLORS)} d9d0bd",
                    feature_size_m=0.09,
                )
                cushion_rotation_deg = -24, self.rng.uniform(-10, 10), self.rng.uniform(-20, 20)
                # striped cushion
                yield make_box(
                    (0.38, 0.13, 0.36),
                    (x, -0.53, 0.44),
                    material,
                    edge_radius_m=0.065,
                    rotation_deg=cushion_rotation_deg,
                )

    def make_lamp(self, height_m: float) -> Primitives:
        """Yield a lamp of `height_m`: a base, a pole and an emissive shade."""
        metal_material = make_plain_material(self.rng, "3a3733", roughness=0.4)
        shade_material = make_material(self.rng, "plain", "ffe6bd", emission_strength=0.9)
        yield make_cylinder(0.06 + 0.05 * height_m, 0.03, (0, 0, 0), metal_material)
        yield make_cylinder(0.012, height_m - 0.1, (0, 0, 0), metal_material)
        yield make_cylinder(0.2, 0.28, (0, 0, height_m - 0.28), shade_material, top_radius_m=0.13)

    def make_bookshelf(self) -> Primitives:
        """Yield a bookshelf with five rows of books, and a vase in each row that has space."""
        rng = self.rng
        # back panel
        yield make_box((0.9, 0.02, 1.9), (0, -0.04, 0), self.wood_material)
        # side panels
        yield from (
            make_box((0.03, 0.32, 1.9), (x, -0.19, 0), self.wood_material) for x in (-0.45, 0.45)
        )
        # shelves
        yield from (
            make_box((0.9, 0.31, 0.03), (0, -0.19, 0.07 + 0.36 * i), self.wood_material)
            for i in range(6)
        )
        # rows of books
        for z in (0.1 + 0.36 * i for i in range(5)):
            x, row_end_x = -0.42, rng.uniform(0, 0.42)
            while (thickness_m := rng.uniform(0.035, 0.07)) < row_end_x - x:
                size_m = thickness_m - 0.003, 0.2, rng.uniform(0.19, 0.3)
                yield make_box(
                    size_m,
                    (x + thickness_m / 2, -0.22, z),
                    choose_item(rng, self.book_cover_materials),
                )
                x += thickness_m
            if x < 0.2:
                yield from transform_primitives(
                    furniture.make_vase(rng, height_m=0.24), (0.31, -0.22, z)
                )

    def make_sideboard(self, door_count: int) -> Primitives:
        """Yield a sideboard on four legs, with `door_count` doors."""
        front_material = choose_item(
            self.rng, [self.wood_material, make_plain_material(self.rng, WHITE_COLOR)]
        )
        # cabinet
        yield make_box(
            (0.45 * door_count + 0.04, 0.42, 0.46),
            (0, -0.24, 0.14),
            self.wood_material,
            edge_radius_m=0.01,
        )
        for door_index in range(door_count):
            x = 0.45 * (door_index + 0.5 - door_count / 2)
            # door and its knob
            yield make_box((0.43, 0.02, 0.4), (x, -0.455, 0.17), front_material)
            yield make_ellipsoid(
                0.035, (x, -0.475, 0.5), make_plain_material(self.rng, BLACK_COLOR)
            )
        # legs
        for x in (-0.2 * door_count, 0.2 * door_count):
            yield from (
                make_cylinder(0.02, 0.14, (x, y, 0), self.wood_material) for y in (-0.1, -0.38)
            )

    def make_sofa_wall(self) -> Primitives:
        """Yield a sofa, a lamp, a side table with a vase, and three paintings."""
        yield from self.make_sofa(seat_count=3)
        yield from transform_primitives(self.make_lamp(height_m=1.6), (1.55, -0.4, 0))
        # top and pedestal of the side table
        yield make_cylinder(0.27, 0.03, (-1.55, -0.45, 0.48), self.wood_material)
        yield make_surface_of_revolution(
            [(0.2, 0), (0.03, 0.06), (0.03, 0.48)],
            (-1.55, -0.45, 0),
            self.wood_material,
            edge_radius_m=0.04,
        )
        yield from transform_primitives(
            furniture.make_vase(self.rng, height_m=0.36), (-1.55, -0.45, 0.51)
        )
        for x in (-0.75, 0, 0.75):
            height_m = self.rng.uniform(0.5, 0.85)
            yield from transform_primitives(
                furniture.make_painting(self.rng, width_m=0.62, height_m=height_m),
                (x, 0, 1.55 - height_m / 2),
            )

    def make_bookshelf_wall(self) -> Primitives:
        """Yield three bookshelves, an armchair and a painting."""
        for x in (-1.45, -0.52, 0.41):
            yield from transform_primitives(self.make_bookshelf(), (x, 0, 0))
        yield from transform_primitives(
            self.make_sofa(seat_count=1), (1.75, -0.15, 0), rotation_deg=-18
        )
        yield from transform_primitives(
            furniture.make_painting(self.rng, width_m=0.8, height_m=0.6), (1.65, 0, 1.25)
        )

    def make_window_wall(self) -> Primitives:
        """Yield a window with curtains, a sideboard, books and two potted plants."""
        curtain_material = make_plain_material(
            self.rng, choose_item(self.rng, MUTED_COLORS), roughness=0.9
        )
        yield from transform_primitives(
            furniture.make_window(self.rng, width_m=2.2, height_m=1.4), (0, 0, 0.9)
        )
        # curtain rod
        yield make_cylinder(
            0.015,
            3.4,
            (-1.7, -0.17, 2.45),
            make_plain_material(self.rng, BLACK_COLOR),
            rotation_deg=(0, 90, 0),
        )
        # curtain folds
        for x in (
            side_sign * (1.12 + 0.085 * fold_index)
            for side_sign in (-1, 1)
            for fold_index in range(6)
        ):
            yield make_cylinder(
                0.05, 2.4, (x, -0.17 + self.rng.uniform(-0.02, 0.02), 0.04), curtain_material
            )
        yield from self.make_sideboard(door_count=4)
        yield from transform_primitives(
            furniture.make_potted_plant(self.rng, height_m=0.55), (-0.55, -0.28, 0.6)
        )
        yield from transform_primitives(
            furniture.make_book_pile(self.rng, self.book_cover_materials, book_count=4),
            (0.4, -0.26, 0.6),
        )
        yield from transform_primitives(
            furniture.make_potted_plant(self.rng, height_m=1.3), (2.05, -0.5, 0)
        )

    def make_door_wall(self) -> Primitives:
        """Yield a door, two sideboards, a television, a lamp and a painting, for the wall at −y.

        No furniture is in front of the door, because the camera aisle ends there.
        """
        white_material = make_plain_material(self.rng, WHITE_COLOR)
        # door frame
        yield make_box((1.04, 0.06, 2.12), (0, 0, 0), white_material)
        # door
        yield make_box((0.88, 0.08, 2.04), (0, 0, 0), self.wood_material)
        # door panels
        yield from (
            make_box((0.62, 0.1, 0.75), (0, 0, z), self.wood_material, edge_radius_m=0.02)
            for z in (0.17, 1.1)
        )
        # doorknob
        yield make_ellipsoid(
            0.06,
            (0.37, -0.065, 1.0),
            make_plain_material(self.rng, "b9a77c", roughness=0.3, metallic=0.8),
        )
        yield from transform_primitives(self.make_sideboard(door_count=3), (-1.6, 0, 0))
        # television screen
        yield make_box(
            (1.1, 0.04, 0.64),
            (-1.6, -0.2, 0.66),
            make_plain_material(self.rng, "15171c", roughness=0.15),
        )
        # television stand
        yield make_box(
            (0.4, 0.2, 0.07), (-1.6, -0.2, 0.6), make_plain_material(self.rng, BLACK_COLOR)
        )
        yield from transform_primitives(self.make_sideboard(door_count=2), (1.4, 0, 0))
        yield from transform_primitives(self.make_lamp(height_m=0.6), (1.55, -0.25, 0.6))
        yield from transform_primitives(
            furniture.make_painting(self.rng, width_m=0.6, height_m=0.8), (1.3, 0, 1.3)
        )

    def make_floor_clutter(self, clutter_type_index: int) -> Primitives:
        """Yield books, a cushion, a basket or blocks, for `clutter_type_index` 0, 1, 2 or 3.

        These objects are near the rug, and give visual features to cameras that look down.
        """
        rng = self.rng
        if clutter_type_index == 0:
            yield from transform_primitives(
                furniture.make_book_pile(rng, self.book_cover_materials, book_count=3), scale=1.3
            )
        elif clutter_type_index == 1:
            material = make_material(
                rng, "checked", f"{choose_item(rng, MUTED_COLORS)} d9d0bd", feature_size_m=0.07
            )
            yield make_box((0.46, 0.46, 0.13), (0, 0, 0), material, edge_radius_m=0.065)
        elif clutter_type_index == 2:
            basket_profile_m = [(0, 0), (0.16, 0), (0.2, 0.2), (0.18, 0.2), (0.15, 0.03), (0, 0.03)]
            yield make_surface_of_revolution(
                basket_profile_m,
                (0, 0, 0),
                make_material(rng, "bricks", "b39b76 93724c 57402e", feature_size_m=0.05),
            )
            # balls in the basket
            yield from (
                make_ellipsoid(
                    0.14,
                    convert_to_cartesian(0.08, azimuth_deg, 0.13),
                    choose_item(rng, self.book_cover_materials),
                )
                for azimuth_deg in sample_stratified_values(rng, sample_count=3)
            )
        else:
            for position_m in ((0, 0, 0), (0.12, 0.02, 0), (0.06, 0.01, 0.1), (-0.1, 0.18, 0)):
                material = choose_item(rng, [self.wood_material, *self.book_cover_materials])
                yield make_box(
                    (0.1, 0.1, 0.1), position_m, material, rotation_deg=(0, 0, rng.uniform(-12, 12))
                )


def setting(rng: RandomGenerator) -> Environment:
    """Return a random living room environment."""
    floor_wood_name, furniture_wood_name = shuffle_items(rng, WOOD_COLORS)[:2]
    wall_color_name = choose_item(rng, _WALL_COLOR_BY_NAME)
    builder = _FurnitureBuilder(
        rng,
        wood_material=make_material(
            rng, "wood", WOOD_COLORS[furniture_wood_name], feature_size_m=0.1, roughness=0.5
        ),
        cloth_material=make_material(
            rng, "plain", choose_item(rng, MUTED_COLORS), feature_size_m=0.03, roughness=0.95
        ),
        book_cover_materials=[
            make_plain_material(rng, cover_color) for cover_color in MUTED_COLORS
        ],
    )
    plaster_material = make_material(
        rng, "plain", _WALL_COLOR_BY_NAME[wall_color_name], feature_size_m=0.5
    )
    brick_material = make_material(rng, "bricks", "a98470 8c6d5e cfc6b8", feature_size_m=0.24)
    wall_materials = shuffle_items(
        rng, [plaster_material, plaster_material, plaster_material, brick_material]
    )
    plank_material = make_material(
        rng, "planks", f"{WOOD_COLORS[floor_wood_name]} 3d2f24", feature_size_m=0.15, roughness=0.45
    )
    primitives = list(
        furniture.make_room_shell(rng, _ROOM_HALF_WIDTH_M, plank_material, wall_materials)
    )
    make_first_wall, make_second_wall, make_third_wall = shuffle_items(
        rng, [builder.make_sofa_wall, builder.make_bookshelf_wall, builder.make_window_wall]
    )
    for wall_index, make_wall in enumerate(
        [make_first_wall, make_second_wall, builder.make_door_wall, make_third_wall]
    ):
        primitives += transform_primitives(
            make_wall(),
            convert_to_cartesian(_ROOM_HALF_WIDTH_M, 90 + 90 * wall_index),
            rotation_deg=90 * wall_index,
        )
    for azimuth_deg in shuffle_items(rng, [45.0, 135.0, 225.0, 315.0])[:3]:
        primitives += transform_primitives(
            furniture.make_potted_plant(rng, height_m=rng.uniform(1.2, 1.7)),
            convert_to_cartesian(3.85, azimuth_deg),
        )
    for clutter_index, azimuth_deg in enumerate(
        shuffle_items(rng, sample_stratified_values(rng, sample_count=9))
    ):
        position_m = convert_to_cartesian(rng.uniform(1.65, 1.95), azimuth_deg)
        primitives += transform_primitives(
            builder.make_floor_clutter(clutter_index % 4),
            position_m,
            rotation_deg=rng.uniform(0, 360),
        )
    rug_colors = choose_item(rng, _RUG_PALETTES)
    rug_primitives = [
        # border
        make_cylinder(
            1.36,
            0.009,
            (0, 0, 0),
            make_plain_material(rng, rug_colors.split()[2], roughness=0.95),
            edge_radius_m=0.003,
        ),
        # patterned center
        make_cylinder(
            1.27,
            -_FLOOR_Z_M,
            (0, 0, 0),
            make_material(rng, "woven", rug_colors, feature_size_m=0.3, roughness=0.95),
            edge_radius_m=0.003,
        ),
    ]
    description = (
        f"on a round rug in a living room with {wall_color_name} walls, a sofa, bookshelves and a "
        f"floor of {floor_wood_name}"
    )
    return Environment(
        description,
        transform_primitives(primitives + rug_primitives, (0, 0, _FLOOR_Z_M)),
        sample_indoor_light(rng),
    )
