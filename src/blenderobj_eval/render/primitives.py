"""Construct materials and primitives, and draw random samples, for environments and motions.

Lengths are in meters and angles in degrees. A `rotation_deg` is a triple of Euler angles about x,
then y, then z.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from scipy.spatial.transform import Rotation

from .scene_spec import (
    Box,
    Color,
    Ellipsoid,
    Material,
    Primitive,
    SurfaceOfRevolution,
    Texture,
    Vector,
)

RandomGenerator = np.random.Generator
VectorLike = Any  # a sequence or an array of three numbers

ORIGIN = NO_ROTATION = (0, 0, 0)
# The side count of a cylinder increases at each of these radius thresholds.
_MIN_MEDIUM_CYLINDER_RADIUS_M, _MIN_LARGE_CYLINDER_RADIUS_M = 0.04, 0.6


def choose_item[Choice](rng: RandomGenerator, choices: Iterable[Choice]) -> Choice:
    """Return a uniformly random element of `choices`."""
    return shuffle_items(rng, choices)[0]


def shuffle_items[Choice](rng: RandomGenerator, choices: Iterable[Choice]) -> list[Choice]:
    """Return the elements of `choices` as a list in random order."""
    items = list(choices)
    return [items[i] for i in rng.permutation(len(items))]


def _round_values(values: Iterable[float], decimals: int = 4) -> Any:
    """Round `values`, so that a scene spec is compact and identical on every processor."""
    return tuple(round(float(value), decimals) + 0.0 for value in values)


def _make_rotation(rotation_deg: VectorLike) -> Rotation:
    """Return the rotation with the XYZ Euler angles `rotation_deg`."""
    return Rotation.from_euler("xyz", rotation_deg, degrees=True)


def _convert_to_rotation_vector_deg(rotation: Rotation) -> Vector:
    return _round_values(rotation.as_rotvec(degrees=True), decimals=2)


def make_material(
    rng: RandomGenerator,
    texture: Texture,
    colors: str,
    feature_size_m: float = 0.1,
    roughness: float = 0.8,
    metallic: float = 0.0,
    emission_strength: float = 0.0,
) -> Material:
    """Return a `texture` material with a random texture offset.

    `colors` is a space-separated list of hexadecimal sRGB colors. `feature_size_m` is the size of
    one stripe, spot or stone.
    """
    return Material(
        texture=texture,
        colours=tuple(colors.split()),
        feature_m=round(feature_size_m, 4),
        offset=_round_values(rng.uniform(-20, 20, 3), decimals=2),
        roughness=roughness,
        metallic=metallic,
        glow=emission_strength,
    )


def choose_texture(rng: RandomGenerator, *textures: Texture) -> Texture:
    """Return a uniformly random element of `textures`."""
    return choose_item(rng, textures)


def make_plain_material(
    rng: RandomGenerator, color: Color, roughness: float = 0.6, metallic: float = 0.0
) -> Material:
    """Return a material of the single `color`, with faint brightness noise."""
    return make_material(
        rng, "plain", color, feature_size_m=0.15, roughness=roughness, metallic=metallic
    )


def _make_primitive(
    shape: Box | SurfaceOfRevolution | Ellipsoid,
    position_m: VectorLike,
    material: Material,
    rotation_deg: VectorLike,
) -> Primitive:
    """Return `shape` at `position_m`, rotated by the XYZ Euler angles `rotation_deg`."""
    rotation_vector_deg = (
        _convert_to_rotation_vector_deg(_make_rotation(rotation_deg))
        if any(rotation_deg)
        else NO_ROTATION
    )
    return Primitive(
        shape=shape,
        surface=material,
        position_m=_round_values(position_m),
        turn_deg=rotation_vector_deg,
    )


def make_box(
    size_m: VectorLike,
    position_m: VectorLike,
    material: Material,
    edge_radius_m: float = 0.005,
    rotation_deg: VectorLike = NO_ROTATION,
) -> Primitive:
    """Return a box of `size_m`, with edges rounded by `edge_radius_m`.

    `position_m` is the center of its bottom face, and `rotation_deg` is XYZ Euler angles.
    """
    return _make_primitive(
        Box(size_m=_round_values(size_m), rounding_m=round(edge_radius_m, 4)),
        position_m,
        material,
        rotation_deg,
    )


def make_surface_of_revolution(
    profile_m: Sequence[tuple[float, float]],
    position_m: VectorLike,
    material: Material,
    edge_radius_m: float = 0.005,
    rotation_deg: VectorLike = NO_ROTATION,
    side_count: int = 32,
) -> Primitive:
    """Return `profile_m` revolved about z, with `side_count` sides.

    `profile_m` lists (radius, height) points, in ascending height on the outer surface. Its corners
    are rounded by `edge_radius_m`. The shape is rotated by the XYZ Euler angles `rotation_deg`, and
    its origin is at `position_m`.
    """
    shape = SurfaceOfRevolution(
        profile_m=tuple(map(_round_values, profile_m)),
        rounding_m=round(edge_radius_m, 4),
        sides=side_count,
    )
    return _make_primitive(shape, position_m, material, rotation_deg)


def make_cylinder(
    radius_m: float,
    height_m: float,
    position_m: VectorLike,
    material: Material,
    edge_radius_m: float = 0.005,
    rotation_deg: VectorLike = NO_ROTATION,
    top_radius_m: float | None = None,
) -> Primitive:
    """Return a cylinder of `radius_m` and `height_m`, with edges rounded by `edge_radius_m`.

    `position_m` is the center of its bottom face, and `rotation_deg` is XYZ Euler angles. If
    `top_radius_m` is given, the result is a conical frustum with that top radius.
    """
    profile_m = [
        (0, 0),
        (radius_m, 0),
        (radius_m if top_radius_m is None else top_radius_m, height_m),
        (0, height_m),
    ]
    side_count = (
        12
        if radius_m < _MIN_MEDIUM_CYLINDER_RADIUS_M
        else 32
        if radius_m < _MIN_LARGE_CYLINDER_RADIUS_M
        else 96
    )
    return make_surface_of_revolution(
        profile_m, position_m, material, edge_radius_m, rotation_deg, side_count
    )


def make_torus(
    radius_m: float,
    tube_radius_m: float,
    position_m: VectorLike,
    material: Material,
    rotation_deg: VectorLike = NO_ROTATION,
) -> Primitive:
    """Return a torus about z, with major radius `radius_m` and minor radius `tube_radius_m`."""
    cross_section_corners = [(0, -1), (1, -1), (1, 1), (-1, 1), (-1, -1), (0, -1)]
    profile_m = [
        (radius_m + tube_radius_m * radial_sign, tube_radius_m * axial_sign)
        for radial_sign, axial_sign in cross_section_corners
    ]
    return make_surface_of_revolution(profile_m, position_m, material, tube_radius_m, rotation_deg)


def make_ellipsoid(
    size_m: float | VectorLike,
    position_m: VectorLike,
    material: Material,
    rotation_deg: VectorLike = NO_ROTATION,
) -> Primitive:
    """Return an ellipsoid centered on `position_m`. `size_m` is one diameter, or one per axis."""
    return _make_primitive(
        Ellipsoid(size_m=_round_values(np.ones(3) * size_m), bumps=0, seed=0),
        position_m,
        material,
        rotation_deg,
    )


def make_bumpy_ellipsoid(
    rng: RandomGenerator,
    size_m: VectorLike,
    position_m: VectorLike,
    material: Material,
    relative_bump_amplitude: float = 0.09,
) -> Primitive:
    """Return an ellipsoid whose radius varies randomly, by about `relative_bump_amplitude`."""
    shape = Ellipsoid(
        size_m=_round_values(size_m), bumps=relative_bump_amplitude, seed=int(rng.integers(1000))
    )
    return _make_primitive(shape, position_m, material, NO_ROTATION)


def transform_primitives(
    primitives: Iterable[Primitive],
    translation_m: VectorLike = ORIGIN,
    rotation_deg: float | VectorLike = 0,
    scale: float = 1,
) -> list[Primitive]:
    """Scale and rotate `primitives` about the origin, then translate them by `translation_m`.

    A scalar `rotation_deg` is a rotation about z.
    """
    rotation = _make_rotation(rotation_deg if np.ndim(rotation_deg) else (0, 0, rotation_deg))
    primitives = list(primitives)
    positions_m = translation_m + scale * rotation.apply(
        [primitive.position_m for primitive in primitives]
    )
    rotations = rotation * Rotation.from_rotvec(
        [primitive.turn_deg for primitive in primitives], degrees=True
    )
    return [
        primitive.model_copy(
            update={
                "position_m": _round_values(position_m),
                "turn_deg": _round_values(rotation_vector_deg, decimals=2),
                "scale": round(primitive.scale * float(scale), 4),
            }
        )
        for primitive, position_m, rotation_vector_deg in zip(
            primitives, positions_m, rotations.as_rotvec(degrees=True), strict=True
        )
    ]


def convert_to_cartesian(radius_m: float, azimuth_deg: float, height_m: float = 0) -> Vector:
    """Convert the cylindrical coordinates `radius_m`, `azimuth_deg` and `height_m` to (x, y, z)."""
    azimuth_rad = np.radians(azimuth_deg)
    return radius_m * np.cos(azimuth_rad), radius_m * np.sin(azimuth_rad), height_m


def sample_stratified_values(
    rng: RandomGenerator, sample_count: int, start: float = 0, stop: float = 360
) -> list[float]:
    """Return one jittered value from each of `sample_count` equal intervals in [`start`, `stop`]."""
    fractions = (np.arange(sample_count) + rng.uniform(0.3, 0.7, sample_count)) / sample_count
    return (start + (stop - start) * fractions).tolist()
