"""Build single-primitive toys. Each shape fits the unit sphere about its origin."""

from collections.abc import Callable

from .palette import BLACK_COLOR, SATURATED_COLORS, WHITE_COLOR
from .primitives import (
    ORIGIN,
    RandomGenerator,
    choose_item,
    choose_texture,
    make_box,
    make_cylinder,
    make_ellipsoid,
    make_material,
    make_surface_of_revolution,
    make_torus,
    transform_primitives,
)
from .scene_spec import Material, Primitive

# Finish name -> (roughness, metallic)
_ROUGHNESS_AND_METALLIC_BY_FINISH = {
    "glossy": (0.25, 0.0),
    "matte": (0.8, 0.0),
    "metallic": (0.42, 0.5),
}
_PRISM_PROFILE_M = (0, -0.45), (0.88, -0.45), (0.88, 0.45), (0, 0.45)

SHAPE_FACTORIES: dict[str, Callable[[Material], Primitive]] = {
    "ball": lambda material: make_ellipsoid(1.65, ORIGIN, material),
    "egg": lambda material: make_ellipsoid((1.45, 1.45, 2), ORIGIN, material),
    "cube": lambda material: make_box(
        (1.28, 1.28, 1.28), (0, 0, -0.64), material, edge_radius_m=0.14
    ),
    "brick": lambda material: make_box(
        (1.65, 1.05, 0.8), (0, 0, -0.4), material, edge_radius_m=0.1
    ),
    "capsule": lambda material: make_box((1.1, 1.1, 2), (0, 0, -1), material, edge_radius_m=0.55),
    "drum": lambda material: make_cylinder(0.66, 1.5, (0, 0, -0.75), material, edge_radius_m=0.1),
    "cone": lambda material: make_cylinder(
        0.86, 1.55, (0, 0, -0.55), material, edge_radius_m=0.1, top_radius_m=0.1
    ),
    "ring": lambda material: make_torus(0.66, 0.33, ORIGIN, material),
    "prism": lambda material: make_surface_of_revolution(
        _PRISM_PROFILE_M, ORIGIN, material, edge_radius_m=0.06, side_count=6
    ),
    "diamond": lambda material: make_surface_of_revolution(
        [(0, -1), (1, 0), (0, 1)], ORIGIN, material, edge_radius_m=0.08, side_count=6
    ),
}


def sample_toy_material(rng: RandomGenerator, color_name: str) -> tuple[str, Material]:
    """Return a description and a random material whose main color is named `color_name`."""
    finish_name = choose_item(rng, _ROUGHNESS_AND_METALLIC_BY_FINISH)
    texture = choose_texture(rng, "striped", "spotted", "marbled")
    colors = f"{SATURATED_COLORS[color_name]} {WHITE_COLOR if rng.random() < 0.7 else BLACK_COLOR}"
    roughness, metallic = _ROUGHNESS_AND_METALLIC_BY_FINISH[finish_name]
    return f"{finish_name} {texture} {color_name}", make_material(
        rng, texture, colors, feature_size_m=0.5, roughness=roughness, metallic=metallic
    )


def make_toy(
    rng: RandomGenerator, shape_name: str, color_name: str, radius_m: float
) -> tuple[str, Primitive]:
    """Return the name and the primitive of a toy with the bounding radius `radius_m`."""
    material_description, material = sample_toy_material(rng, color_name)
    return f"{material_description} {shape_name}", transform_primitives(
        [SHAPE_FACTORIES[shape_name](material)], scale=radius_m
    )[0]
