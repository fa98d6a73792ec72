"""Register the built-in rigs.

Each is one module, which defines `rig(seed, scene_index, frame_count, size) -> CameraRig`.
"""

from typing import TYPE_CHECKING

from ...plugins import ModuleRegistry

if TYPE_CHECKING:
    from ..rig import RigFactory

RIGS: "ModuleRegistry[RigFactory]" = ModuleRegistry(__name__, "rig", "--rig")
