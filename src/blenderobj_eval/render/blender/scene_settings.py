"""Normalize the settings of a user's scene, and reject features that have no ground truth."""

from pathlib import Path
from typing import Any

import bpy  # isort: skip  (it makes bpy_extras importable)
from bpy_extras import anim_utils

from ...errors import DataError
from ...formatting import format_list
from . import shader_nodes
from .evaluation import VOLUME_WITHOUT_MATERIAL
from .instancing import iter_layer_collections
from .tracking import TrackedScene

# These settings of Cycles describe the scene's content rather than the quality of its render.
_RETAINED_CYCLES_SETTINGS = "film_exposure", "dicing_rate", "max_subdivisions"
_DISABLED_RENDER_SETTINGS = (
    "use_auto_generate_texture_cache",  # it writes next to the user's textures
    "use_border",
    "use_compositing",
    "use_freestyle",  # it runs the file's scripts
    "use_motion_blur",
    "use_multiview",
    "use_render_cache",
    "use_sequencer",
    "use_stamp",
    "film_transparent",
)
_RENDER_SETTING_DATA_PATH_PREFIXES = "render.", "cycles."
_UNIT_SCALE_DIGITS = 7  # `scale_length` is a float32


def _describe_layer_content(view_layer: Any) -> list[Any]:
    """Return the settings of `view_layer` that determine what it renders."""
    collection_flags = [
        (collection.exclude, collection.holdout, collection.indirect_only)
        for collection in iter_layer_collections(view_layer.layer_collection)
    ]
    return [view_layer.material_override, view_layer.world_override, collection_flags]


def select_view_layer(path: Path, scene: Any) -> None:
    """Remove all view layers of `scene` except the one that Blender renders.

    Raise DataError for `path` if Blender renders several layers with different content.
    """
    active_layer = bpy.context.view_layer
    rendered_layers = [layer for layer in scene.view_layers if layer.use]
    if scene.render.use_single_layer or not rendered_layers:
        rendered_layers = [active_layer]
    selected_layer = active_layer if active_layer in rendered_layers else rendered_layers[0]
    selected_content = _describe_layer_content(selected_layer)
    if any(_describe_layer_content(layer) != selected_content for layer in rendered_layers):
        raise DataError(
            path,
            f"the view layers {format_list([layer.name for layer in rendered_layers])} have "
            "different content, but a clip shows one layer; enable Render Single Layer, or disable "
            "Use for Rendering on all but one",
        )
    bpy.context.window.view_layer = selected_layer
    for layer in [layer for layer in scene.view_layers if layer != selected_layer]:
        scene.view_layers.remove(layer)
    selected_layer.use, selected_layer.samples = True, 0
    selected_layer.use_grease_pencil = False  # it needs a GPU, and `check_features` rejects it
    if selected_layer.world_override:
        scene.world, selected_layer.world_override = selected_layer.world_override, None


def list_fcurves(data_block: Any) -> list[Any]:
    """Return the F-curves of the drivers and of the active action of `data_block`."""
    if not (animation := data_block.animation_data):
        return []
    channelbag = anim_utils.action_get_channelbag_for_slot(animation.action, animation.action_slot)
    return [*animation.drivers, *(channelbag.fcurves if channelbag else ())]


def _mute_animated_render_settings(scene: Any) -> None:
    """Mute the keyframes and drivers that would override the render settings of `scene`."""
    for fcurve in list_fcurves(scene):
        setting_name = fcurve.data_path.rpartition(".")[2]
        if (
            fcurve.data_path.startswith(_RENDER_SETTING_DATA_PATH_PREFIXES)
            and setting_name not in _RETAINED_CYCLES_SETTINGS
        ):
            fcurve.mute = True


def reset_render_settings(scene: Any) -> None:
    """Reset the render settings of `scene`, so that only its content determines the image.

    This also disables OSL, which would run the file's scripts.
    """
    _mute_animated_render_settings(scene)
    for property_name in scene.cycles.bl_rna.properties.keys():  # noqa: SIM118  (not a dict)
        if property_name not in _RETAINED_CYCLES_SETTINGS and scene.cycles.is_property_set(
            property_name
        ):
            scene.cycles.property_unset(property_name)
    for property_name in _DISABLED_RENDER_SETTINGS:
        setattr(scene.render, property_name, False)
    scene.render.resolution_percentage, scene.render.use_persistent_data = 100, True
    scene.timeline_markers.clear()  # markers can switch the active camera
    # Simulations run in the viewport's dependency graph, so it must include all that is rendered.
    for data_block in (*bpy.data.objects, *bpy.data.collections):
        data_block.hide_viewport = False
    for blender_object in bpy.data.objects:
        for modifier in blender_object.modifiers:
            modifier.show_viewport = modifier.show_render


def get_unit_length_m(scene: Any) -> float:
    """Return the length of one Blender unit of `scene`, in meters."""
    if scene.unit_settings.system == "NONE":
        return 1
    return float(f"{scene.unit_settings.scale_length:.{_UNIT_SCALE_DIGITS}g}")


def _find_unsupported_object(tracked_scene: TrackedScene) -> str | None:
    """Return the cause and the fix if an object of `tracked_scene` is unsupported, or else None."""
    if name := tracked_scene.object_name_by_type.get("GREASEPENCIL"):
        return (
            f"{name} is a Grease Pencil object, which has no depth in Cycles; convert it to a "
            "mesh, or disable it in renders"
        )
    if name := tracked_scene.object_name_by_type.get(VOLUME_WITHOUT_MATERIAL):
        return (
            f"the volume {name} has no material, so it can't be omitted from the depth; give it a "
            "material with a Principled Volume shader"
        )
    view_layer = bpy.context.view_layer
    rendered_objects = dict.fromkeys(member for key in tracked_scene.tracks for member in key)
    for blender_object in rendered_objects:
        if blender_object.is_holdout or blender_object.holdout_get(view_layer=view_layer):
            return (
                f"{blender_object.name} is a holdout, which hides other objects but has no depth; "
                "disable Holdout in its visibility settings and on its collection"
            )
        if blender_object.is_shadow_catcher:
            return (
                f"{blender_object.name} is a shadow catcher, which has a depth but shows the color "
                "of what is behind it; disable Shadow Catcher in its visibility settings"
            )
    # Nodes that cull by the camera can leave an object without geometry while it is tracked.
    scene_objects = (member for member in view_layer.objects if not member.hide_render)
    for blender_object in (*rendered_objects, *scene_objects):
        geometry_nodes = (
            node
            for modifier in blender_object.modifiers
            if modifier.type == "NODES" and modifier.show_render
            for node in shader_nodes.iter_nodes(modifier.node_group)
        )
        if any(
            node.bl_idname == "GeometryNodeInputActiveCamera" and node.outputs[0].is_linked
            for node in geometry_nodes
        ):
            return (
                f"the geometry nodes of {blender_object.name} use the Active Camera node, so each "
                "camera would see other geometry; replace the node with a fixed object"
            )
    return None


def _find_unsupported_material(tracked_scene: TrackedScene) -> str | None:
    """Return the cause and the fix if a material of `tracked_scene` is unsupported, or else None."""
    for material, object_name in tracked_scene.object_name_by_material.items():
        label = f"the material {material.name} of {object_name}"
        for node in shader_nodes.iter_nodes(material.node_tree):
            if node.type == "OBJECT_INFO" and node.outputs["Object Index"].is_linked:
                return (
                    f"{label} uses Object Index, which the instance ids replace; use a custom "
                    "property and an Attribute node instead"
                )
            if node.bl_idname == "ShaderNodeShaderToRGB" and node.outputs["Color"].is_linked:
                return f"{label} uses Shader to RGB, which Cycles can't render; remove the node"
    return None


def check_features(path: Path, tracked_scene: TrackedScene) -> None:
    """Raise DataError for `path` if `tracked_scene` would get wrong colors, depths or ids."""
    if bpy.data.colorspace.is_missing_opencolorio_config:
        raise DataError(
            path,
            "uses color spaces that Blender's OpenColorIO configuration lacks; set the OCIO "
            "environment variable to the configuration with which the file was saved",
        )
    if cause := _find_unsupported_object(tracked_scene) or _find_unsupported_material(
        tracked_scene
    ):
        raise DataError(path, cause)
