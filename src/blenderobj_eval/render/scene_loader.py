"""Import bpy, and load a prepared scene into Blender."""

from pathlib import Path
from typing import TYPE_CHECKING

from ..dataset import layout
from ..errors import UnavailableError
from ..storage import atomic_io, json_io, npz_io
from .plan import RenderPlan
from .scene_spec import SceneSpec

if TYPE_CHECKING:
    from .blender.world import LoadedScene

PREPARED_BLEND_NAME = "prepared.blend"  # the file name of the copy of the user's scene file
_INSPECTION_BLEND_NAME = "scene.blend"


def load_blender() -> str:
    """Import bpy and return Blender's version. Raise UnavailableError if the import fails."""
    try:
        import bpy
    except ImportError as error:
        raise UnavailableError(
            f"bpy does not load ({error}). On Debian or Ubuntu, run: apt-get install "
            "libx11-6 libxi6 libxrender1 libxfixes3 libxkbcommon0 libxxf86vm1 libsm6 libgl1"
        ) from None
    return bpy.app.version_string


def load_scene(plan: RenderPlan, scene_directory: Path) -> "LoadedScene":
    """Load the scene of `plan`, as prepared in `scene_directory`, into Blender."""
    from .blender import scene_file, world

    if plan.scene_file:
        return scene_file.load_prepared_scene(scene_directory / PREPARED_BLEND_NAME)
    T_world_object = npz_io.read_npz(scene_directory / layout.SIMULATION_FILE, "T_world_object")[
        "T_world_object"
    ]
    spec = json_io.read_model(scene_directory / layout.OBJECTS_FILE, SceneSpec)
    return world.build_scene(spec, T_world_object, plan.options.assets)


def save_blend(plan: RenderPlan) -> Path:
    """Save the scene of `plan`, with its animation and cameras, as a .blend file for inspection.

    Return the path of the file. An existing file is not overwritten.
    """
    blend_path = plan.directory / _INSPECTION_BLEND_NAME
    if not blend_path.exists():
        load_blender()
        from .blender.inspection import save_animated_scene

        loaded_scene = load_scene(plan, plan.directory)
        trajectories = [
            plan.convert_to_meters(trajectory, loaded_scene.units_per_m)
            for trajectory in plan.camera_rig.trajectories
        ]
        with atomic_io.write_atomically(blend_path) as temporary_path:
            save_animated_scene(
                temporary_path,
                loaded_scene,
                trajectories,
                plan.options.resolution,
                plan.options.frames,
            )
    return blend_path
