"""Define the scene description. All geometry consists of primitives: a shape with a material.

The field names of the pydantic models are keys in `objects.json` and in the packaged
`scenes-v1.npz.xz`, so they must not change.
"""

from dataclasses import dataclass, field
from typing import Literal

from pydantic import BaseModel

from ..geometry.poses import Poses

Vector = tuple[float, float, float]
Color = str  # sRGB, as six hex digits
Texture = Literal[
    "plain", "striped", "spotted", "marbled", "clouded", "terrazzo", "flagstone", "cobble", "wood",
    "planks", "bricks", "tiles", "checked", "woven",
]  # fmt: skip

FPS = 30
SIMULATED_FRAME_COUNT = 180
EARTH_GRAVITY_M_S2 = 9.81


class Material(BaseModel, frozen=True):
    """A procedural material, which is evaluated at a primitive's texture coordinates."""

    texture: Texture
    colours: tuple[Color, ...]
    feature_m: float  # the size of a stripe, spot or stone
    offset: Vector  # the translation of the texture coordinates
    roughness: float
    metallic: float = 0.0
    glow: float = 0.0  # the emission strength; emission does not illuminate other objects


class Box(BaseModel, frozen=True):
    """A rounded box whose origin is the center of its bottom face."""

    size_m: Vector
    rounding_m: float  # the edge radius


class SurfaceOfRevolution(BaseModel, frozen=True):
    """A profile that is revolved about the z axis."""

    profile_m: tuple[tuple[float, float], ...]  # (radius, height); the outer surface runs upward
    rounding_m: float  # the corner radius of the profile
    sides: int  # the number of azimuth steps


class Ellipsoid(BaseModel, frozen=True):
    """An ellipsoid centered on its origin. With `bumps` > 0 it models a rock or a tree crown."""

    size_m: Vector
    bumps: float  # the displacement amplitude, as a fraction of the radius
    seed: int  # the seed of the random displacement


class Asset(BaseModel, frozen=True):
    """A user-provided mesh, centered and scaled to fit the unit sphere."""

    file: str  # the path relative to the --assets directory
    sha256: str


class Primitive(BaseModel, frozen=True):
    """A shape with a material, a pose and a scale."""

    shape: Box | SurfaceOfRevolution | Ellipsoid | Asset
    surface: Material  # an asset keeps its own materials, if it has any
    position_m: Vector = (0, 0, 0)
    turn_deg: Vector = (0, 0, 0)  # a rotation vector
    scale: float = 1.0
    # A room's walls cast no shadow, so that exterior light passes through them.
    casts_shadow: bool = True


class RigidBody(BaseModel, frozen=True):
    """A moving rigid object, or one link of an articulated object.

    Its instance id is its 1-based index in `SceneSpec.objects`.
    """

    name: str
    pieces: list[Primitive]


class Light(BaseModel, frozen=True):
    """An HDRI sky and one sun lamp."""

    hdri: str  # the file stem of one of Blender's bundled HDRIs
    rotation_deg: float  # the HDRI's rotation about z
    sky_strength: float  # the mean radiance that the HDRI is scaled to
    sun_azimuth_deg: float  # the direction toward the sun: 0 is +x, and 90 is +y
    sun_elevation_deg: float
    sun_width_deg: float  # the sun's angular diameter
    sun_strength: float
    sun_colour: Color


class SceneSpec(BaseModel, frozen=True):
    """A scene's geometry, materials and lighting, without its motion."""

    description: str
    objects: list[RigidBody]
    scenery: list[Primitive]
    light: Light


@dataclass(frozen=True)
class Environment:
    """The static background of a scene.

    `environments/__init__.py` defines the regions that must stay free for objects and cameras.
    """

    description: str  # the end of a sentence: "in a living room"
    primitives: list[Primitive]
    light: Light


@dataclass(frozen=True)
class Motion:
    """The moving objects of a scene and their poses.

    `motions/__init__.py` defines the region within which the objects must stay.
    """

    description: str  # the start of a sentence: "Four robots walk"
    object_names: list[str]  # the scene description ends with these names
    bodies: list[RigidBody]
    T_world_object: Poses  # (scene frame, body, 4, 4)
    # Static geometry that belongs to the motion, such as the dish of `thrown`.
    static_primitives: list[Primitive] = field(default_factory=list)
    gravity_m_s2: float = EARTH_GRAVITY_M_S2
    warning: str | None = None  # None unless the motion fails its quality threshold
