"""Register the environments: one module each, which defines `setting(rng) -> Environment`.

The floor within `MOTION_RADIUS_M` of the center is flat, at z = 0, and reserved for moving objects.
Heights from `MIN_CAMERA_HEIGHT_M` to `MAX_CAMERA_HEIGHT_M` are reserved for cameras, within
`CAMERA_RADIUS_M` of the center and in an aisle toward −y.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING

from ...plugins import ModuleRegistry

if TYPE_CHECKING:
    from ..primitives import RandomGenerator
    from ..scene_spec import Environment

MOTION_RADIUS_M, CAMERA_RADIUS_M = 1.1, 2.2
MIN_CAMERA_HEIGHT_M, MAX_CAMERA_HEIGHT_M = 0.3, 1.9
AISLE_WIDTH_M, AISLE_LENGTH_M = 1.0, 3.15

ENVIRONMENTS: "ModuleRegistry[Callable[[RandomGenerator], Environment]]" = ModuleRegistry(
    __name__, "setting", "--setting"
)
