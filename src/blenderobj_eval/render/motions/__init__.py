"""Register the motions: one module each, which defines `action(rng) -> Motion`.

Every object stays within about 0.8 m of the center and of the floor, so that it is visible from
every suite camera. Objects move continuously, so that all scene frames are distinguishable.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING

from ...plugins import ModuleRegistry

if TYPE_CHECKING:
    from ..primitives import RandomGenerator
    from ..scene_spec import Motion

MOTIONS: "ModuleRegistry[Callable[[RandomGenerator], Motion]]" = ModuleRegistry(
    __name__, "action", "--motion"
)
