"""List the surfaces that Cycles renders in the current frame.

`bpy.context.evaluated_depsgraph_get()` evaluates the scene for the viewport, which has its own
visibility, subdivision levels, particle counts and geometry node branches. Blender passes the
dependency graph of a render only to a render engine, so this module registers one.
"""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any, ClassVar

import bpy
import numpy as np

from ...geometry.poses import FloatArray, Points
from . import shader_nodes

# The key in `object_name_by_type` of a volume that Cycles renders with its built-in shader.
VOLUME_WITHOUT_MATERIAL = "VOLUME_WITHOUT_MATERIAL"
# Blender lists the mesh of a curve, text or metaball object as an instance of that object.
_SURFACE_OBJECT_TYPES = "MESH", "CURVES", "POINTCLOUD"


@dataclass(eq=False)
class Geometry:
    """An evaluated mesh, hair or point cloud, with its materials."""

    data: Any
    materials: list[Any]
    is_mesh: bool
    hair_systems: list[Any]  # the particle systems that Cycles renders as strands

    @cached_property
    def vertices(self) -> Points:
        """The vertex positions in local coordinates, with the shape (vertex count, 3)."""
        positions = self.data.attributes["position"].data
        coordinates = np.empty(3 * len(positions), np.float32)
        positions.foreach_get("vector", coordinates)
        return coordinates.reshape(-1, 3).astype(np.float64)

    @cached_property
    def digest(self) -> bytes:
        """The digest of `vertices`."""
        return hashlib.sha256(self.vertices.tobytes()).digest()

    @cached_property
    def bounding_box_corners(self) -> Points:
        """The 8 corners of the bounding box of `vertices`."""
        return compute_bounding_box_corners(self.vertices)

    @cached_property
    def homogeneous_center(self) -> FloatArray:
        """The center of the bounding box, as (x, y, z, 1)."""
        return np.append(self.bounding_box_corners.mean(0), 1)

    @cached_property
    def displacement_materials(self) -> list[Any]:
        """The materials with which Cycles displaces `vertices`."""
        return list(filter(shader_nodes.has_displacement, self.materials))

    @cached_property
    def deforms_in_cycles(self) -> bool:
        """Whether the rendered shape is animated by something that `vertices` does not include."""
        return any(system.use_hair_dynamics for system in self.hair_systems) or any(
            shader_nodes.is_animated(material.original) for material in self.displacement_materials
        )


@dataclass(frozen=True)
class Surface:
    """One placement of a geometry that camera rays can hit."""

    source: Any  # the object whose `pass_index` Cycles writes as the instance id
    owner: Any  # the top-level object that instances `source`, or else `source` itself
    world_matrix: FloatArray
    geometry: Geometry
    is_visible: bool  # False if only the geometry's `hair_systems` are rendered


@dataclass
class EvaluatedFrame:
    """The content of one frame, as a render engine receives it."""

    surfaces: list[Surface] = field(default_factory=list)
    # One object of each type that is rendered, including lights and volumes.
    object_name_by_type: dict[str, str] = field(default_factory=dict)


def compute_bounding_box_corners(points: Points) -> Points:
    """Return the 8 corners of the axis-aligned bounding box of `points`."""
    is_upper_bound = np.indices((2, 2, 2)).reshape(3, 8).T
    return np.where(is_upper_bound, points.max(0), points.min(0))


def _read_geometry(instance: Any, view_layer: Any) -> Geometry | None:
    """Return the geometry of the dependency graph's `instance`, or None if it is empty."""
    blender_object, is_mesh = instance.object, instance.object.type == "MESH"
    if not len(blender_object.data.polygons if is_mesh else blender_object.data.points):
        return None
    materials = [slot.material for slot in blender_object.material_slots if slot.material]
    hair_systems = [
        modifier.particle_system
        for modifier in blender_object.original.modifiers
        if modifier.type == "PARTICLE_SYSTEM"
        and modifier.show_render
        and modifier.particle_system.settings.type == "HAIR"
        and modifier.particle_system.settings.render_type == "PATH"
    ]
    if view_layer.material_override:
        materials = [view_layer.material_override]
    return Geometry(blender_object.data, materials, is_mesh, hair_systems)


def _read_frame(depsgraph: Any) -> EvaluatedFrame:
    """Return the content of `depsgraph`. Its geometries are valid only as long as `depsgraph`."""
    frame, view_layer = EvaluatedFrame(), depsgraph.view_layer
    geometry_by_key: dict[tuple[Any, int], Geometry | None] = {}
    is_indirect_only = cache(lambda owner: owner.indirect_only_get(view_layer=view_layer))
    for instance in depsgraph.object_instances:
        blender_object = instance.object
        evaluated_owner = instance.parent if instance.is_instance else blender_object
        source, owner = blender_object.original, evaluated_owner.original
        if instance.show_self:
            frame.object_name_by_type.setdefault(blender_object.type, source.name)
            if blender_object.type == "VOLUME" and not any(blender_object.data.materials):
                frame.object_name_by_type.setdefault(VOLUME_WITHOUT_MATERIAL, source.name)
        if (
            blender_object.type not in _SURFACE_OBJECT_TYPES
            or not (blender_object.visible_camera and evaluated_owner.visible_camera)
            or is_indirect_only(owner)
        ):
            continue
        key = source, blender_object.data.as_pointer()
        if key not in geometry_by_key:
            geometry_by_key[key] = _read_geometry(instance, view_layer)
        geometry = geometry_by_key[key]
        if geometry and (instance.show_self or (instance.show_particles and geometry.hair_systems)):
            world_matrix = np.array(instance.matrix_world)
            frame.surfaces.append(
                Surface(source, owner, world_matrix, geometry, instance.show_self)
            )
    return frame


class _CallbackEngine(bpy.types.RenderEngine):  # type: ignore[misc]
    """A render engine that passes its dependency graph to `callbacks`, and renders nothing."""

    bl_idname = bl_label = "BLENDEROBJ_CALLBACK"
    callbacks: ClassVar[list[Callable[[Any], None]]] = []

    def render(self, depsgraph: Any) -> None:
        self.callbacks.pop()(depsgraph)


def visit_current_frame(visit: Callable[[EvaluatedFrame], None]) -> None:
    """Evaluate the current frame for rendering, and call `visit` with its content.

    The geometries are valid only during `visit`. The scene needs a camera.
    """
    errors: list[BaseException] = []

    def visit_depsgraph(depsgraph: Any) -> None:
        try:
            visit(_read_frame(depsgraph))
        except BaseException as error:  # Blender would print the exception and discard it
            errors.append(error)

    if not _CallbackEngine.is_registered:
        bpy.utils.register_class(_CallbackEngine)
    bpy.context.scene.render.engine = _CallbackEngine.bl_idname
    _CallbackEngine.callbacks.append(visit_depsgraph)
    bpy.ops.render.render()
    if errors:
        raise errors[0]
    assert not _CallbackEngine.callbacks, "Blender did not call the render engine"
