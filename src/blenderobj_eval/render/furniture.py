"""Build objects that several environments share. Each has its base at the origin and faces −y."""

from collections.abc import Iterator

import numpy as np

from .palette import MUTED_COLORS, WHITE_COLOR
from .primitives import (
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
    sample_stratified_values,
    transform_primitives,
)
from .scene_spec import Material, Primitive

Primitives = Iterator[Primitive]


def make_room_shell(
    rng: RandomGenerator,
    half_width_m: float,
    floor_material: Material,
    wall_materials: list[Material],
    height_m: float = 2.7,
) -> Primitives:
    """Yield the floor (top at z = 0), ceiling and walls of a square room of `half_width_m`.

    `wall_materials` has one material per wall, counterclockwise from +y.
    """
    side_length_m = 2 * half_width_m + 0.2
    white_material = make_plain_material(rng, WHITE_COLOR)
    # floor
    yield make_box((2 * side_length_m, 2 * side_length_m, 0.1), (0, 0, -0.1), floor_material)
    ceiling_material = make_material(
        rng, "plain", "d8d4cb", feature_size_m=0.6, emission_strength=0.55
    )
    enclosure_primitives = [
        make_box((side_length_m, side_length_m, 0.1), (0, 0, height_m), ceiling_material)
    ]
    for wall_index, material in enumerate(wall_materials):
        wall_primitives = [
            # wall
            make_box((side_length_m, 0.1, height_m), (0, half_width_m + 0.05, 0), material),
            # baseboard
            make_box((side_length_m, 0.04, 0.12), (0, half_width_m, 0), white_material),
            # cornice
            make_box(
                (side_length_m, 0.1, 0.07), (0, half_width_m, height_m - 0.07), white_material
            ),
        ]
        enclosure_primitives += transform_primitives(wall_primitives, rotation_deg=90 * wall_index)
    yield from (
        primitive.model_copy(update={"casts_shadow": False}) for primitive in enclosure_primitives
    )


def make_window(rng: RandomGenerator, width_m: float, height_m: float) -> Primitives:
    """Yield the interior side of a `width_m`×`height_m` window, for a wall at y = 0."""
    white_material = make_plain_material(rng, WHITE_COLOR)
    exterior_material = make_material(
        rng, "clouded", "8fae86 c3d6bb dcebf5 f4f8fb", feature_size_m=0.7, emission_strength=1.2
    )
    # pane
    yield make_box((width_m, 0.02, height_m), (0, 0, 0), exterior_material)
    # sill
    yield make_box((width_m + 0.2, 0.24, 0.04), (0, 0, -0.04), white_material)
    # vertical bars
    for x in np.linspace(-width_m / 2, width_m / 2, round(width_m / 0.55) + 1):
        yield make_box((0.05, 0.09, height_m), (x, 0, 0), white_material)
    # horizontal bars
    for z in (0, 0.68 * height_m, height_m):
        yield make_box((width_m + 0.05, 0.08, 0.05), (0, 0, z), white_material)


def make_painting(rng: RandomGenerator, width_m: float, height_m: float) -> Primitives:
    """Yield a framed painting of `width_m`×`height_m`, for a wall at y = 0."""
    colors = " ".join(rng.choice([*MUTED_COLORS, WHITE_COLOR], 5, replace=False))
    texture = choose_texture(rng, "clouded", "terrazzo", "woven")
    # frame
    yield make_box(
        (width_m, 0.06, height_m),
        (0, 0, 0),
        make_plain_material(rng, choose_item(rng, ["2c2a28", "8a6c48"])),
    )
    # mat
    yield make_box(
        (width_m - 0.05, 0.07, height_m - 0.05),
        (0, 0, 0.025),
        make_plain_material(rng, WHITE_COLOR),
    )
    canvas_material = make_material(rng, texture, colors, feature_size_m=0.3 * width_m)
    # canvas
    yield make_box((width_m - 0.16, 0.08, height_m - 0.16), (0, 0, 0.08), canvas_material)


def make_foliage_material(rng: RandomGenerator, feature_size_m: float) -> Material:
    """Return a random green material whose patches have the size `feature_size_m`."""
    green_palettes = "47693c 34522f 67874a 2b4429", "5a7342 42592f 7d9154 34472a"
    return make_material(rng, "terrazzo", choose_item(rng, green_palettes), feature_size_m)


def make_potted_plant(rng: RandomGenerator, height_m: float) -> Primitives:
    """Yield a pot, a stem and 22 leaves, scaled to a total height of about `height_m`."""
    clay_material = make_plain_material(rng, choose_item(rng, ["a8705c", "d9d0bd", "55606e"]))
    pot_profile_m = [(0, 0), (0.11, 0), (0.16, 0.28), (0.14, 0.28), (0.135, 0.24), (0, 0.24)]
    primitives = [
        # pot
        make_surface_of_revolution(pot_profile_m, (0, 0, 0), clay_material),
        # stem
        make_cylinder(0.012, 0.6, (0, 0, 0.2), make_foliage_material(rng, feature_size_m=1)),
    ]
    leaf_material = make_material(
        rng, "clouded", "2f5230 4d7540 6b8f4c", feature_size_m=0.2, roughness=0.45
    )
    for leaf_index in range(22):
        leaf_primitive = make_ellipsoid((0.1, 0.012, 0.36), (0, 0, 0.19), leaf_material)
        tilt_deg = 72 - 2.7 * leaf_index + rng.uniform(-8, 8)
        primitives += transform_primitives(
            [leaf_primitive],
            (0, 0, 0.3 + 0.02 * leaf_index),
            rotation_deg=(tilt_deg, 0, 137.5 * leaf_index),
        )
    yield from transform_primitives(primitives, scale=height_m / 1.1)


def make_vase(rng: RandomGenerator, height_m: float) -> Primitives:
    """Yield a glazed vase of `height_m`, with random body and neck radii."""
    relative_body_radius, relative_neck_radius = rng.uniform(0.2, 0.36), rng.uniform(0.06, 0.14)
    unit_height_profile = [
        (0, 0),
        (0.6 * relative_body_radius, 0),
        (1.3 * relative_body_radius, 0.4),
        (relative_neck_radius, 0.75),
        (1.3 * relative_neck_radius, 1),
        (0, 1),
    ]
    glaze_material = make_material(
        rng,
        "marbled",
        f"{choose_item(rng, MUTED_COLORS)} d9d0bd",
        feature_size_m=0.5,
        roughness=0.25,
    )
    yield from transform_primitives(
        [
            make_surface_of_revolution(
                unit_height_profile, (0, 0, 0), glaze_material, edge_radius_m=0.2
            )
        ],
        scale=height_m,
    )


def make_book_pile(
    rng: RandomGenerator, cover_materials: list[Material], book_count: int
) -> Primitives:
    """Yield `book_count` stacked books, whose covers are chosen randomly from `cover_materials`."""
    pile_height_m = 0.0
    paper_material = make_plain_material(rng, "e4ddcb", roughness=0.9)
    for _ in range(book_count):
        width_m = rng.uniform(0.15, 0.2)
        thickness_m = rng.uniform(0.02, 0.04)
        cover_material = choose_item(rng, cover_materials)
        book_primitives = [
            # pages
            make_box(
                (width_m - 0.008, 1.35 * width_m - 0.01, thickness_m - 0.006),
                (0, 0, 0.003),
                paper_material,
                edge_radius_m=0.001,
            ),
            # spine
            make_box(
                (0.006, 1.35 * width_m, thickness_m),
                (-width_m / 2, 0, 0),
                cover_material,
                edge_radius_m=0.002,
            ),
            # back and front covers
            *(
                make_box(
                    (width_m, 1.35 * width_m, 0.003),
                    (0, 0, cover_z_m),
                    cover_material,
                    edge_radius_m=0.001,
                )
                for cover_z_m in (0, thickness_m - 0.003)
            ),
        ]
        yield from transform_primitives(
            book_primitives, (0, 0, pile_height_m), rotation_deg=rng.uniform(-20, 20)
        )
        pile_height_m += thickness_m


def make_tree(
    rng: RandomGenerator, height_m: float, crown_material: Material, bark_material: Material
) -> Primitives:
    """Yield a trunk and a crown of six bumpy ellipsoids, scaled to about `height_m`."""
    # trunk
    primitives = [make_cylinder(0.045, 0.62, (0, 0, -0.02), bark_material, top_radius_m=0.025)]
    # crown: one central ellipsoid, and five around it
    primitives.append(make_bumpy_ellipsoid(rng, (0.46, 0.46, 0.42), (0, 0, 0.78), crown_material))
    for azimuth_deg in sample_stratified_values(rng, sample_count=5):
        position_m = convert_to_cartesian(
            rng.uniform(0.13, 0.2), azimuth_deg, rng.uniform(0.52, 0.72)
        )
        primitives.append(
            make_bumpy_ellipsoid(
                rng, np.ones(3) * rng.uniform(0.24, 0.36), position_m, crown_material
            )
        )
    yield from transform_primitives(primitives, rotation_deg=rng.uniform(0, 360), scale=height_m)
