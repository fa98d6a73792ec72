"""Create Blender meshes from primitives or from the user's assets."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import bpy  # isort: skip  (it makes mathutils importable)
import numpy as np
from mathutils import Matrix

from ...errors import DataError
from ...geometry.poses import Points
from ..scene_spec import Material, Primitive
from ..solids import triangulate_primitives
from . import textures
from .materials import TEXTURE_COORDINATE_ATTRIBUTE


def get_vertices(mesh: Any) -> Points:
    """Return the vertex positions of the Blender `mesh`, with the shape (vertex count, 3)."""
    coordinates = np.empty(3 * len(mesh.vertices), np.float32)
    mesh.vertices.foreach_get("co", coordinates)
    return coordinates.reshape(-1, 3).astype(np.float64)


def set_vector_attribute(mesh: Any, name: str, vectors: Points) -> None:
    """Add the attribute `name` to `mesh`, with one of `vectors` for each vertex."""
    attribute = mesh.attributes.new(name, "FLOAT_VECTOR", "POINT")
    attribute.data.foreach_set("vector", vectors.astype(np.float32).ravel())


def create_mesh(
    name: str, primitives: Sequence[Primitive], get_blender_material: Callable[[Material], Any]
) -> Any:
    """Return one Blender mesh of `primitives`, with a slot for each distinct material.

    `get_blender_material` converts the material of a primitive to a Blender material.
    """
    triangle_mesh, mesh = triangulate_primitives(primitives), bpy.data.meshes.new(name)
    mesh.vertices.add(len(triangle_mesh.points))
    mesh.loops.add(triangle_mesh.triangles.size)
    mesh.polygons.add(len(triangle_mesh.triangles))
    mesh.vertices.foreach_set("co", triangle_mesh.points.astype(np.float32).ravel())
    mesh.loops.foreach_set("vertex_index", triangle_mesh.triangles.astype(np.int32).ravel())
    mesh.polygons.foreach_set(
        "loop_start", np.arange(0, triangle_mesh.triangles.size, 3, dtype=np.int32)
    )
    slot_index_by_material = {
        material: i
        for i, material in enumerate(dict.fromkeys(primitive.surface for primitive in primitives))
    }
    for material in slot_index_by_material:
        mesh.materials.append(get_blender_material(material))
    slot_index_by_primitive = np.array(
        [slot_index_by_material[primitive.surface] for primitive in primitives], np.int32
    )
    mesh.polygons.foreach_set(
        "material_index", slot_index_by_primitive[triangle_mesh.primitive_indices]
    )
    mesh.update(calc_edges=True)
    set_vector_attribute(mesh, TEXTURE_COORDINATE_ATTRIBUTE, triangle_mesh.texture_coordinates)
    set_vector_attribute(mesh, "custom_normal", triangle_mesh.normals)
    return mesh


def import_file(path: Path) -> None:
    """Add the objects of the GLB or OBJ file at `path` to the current scene."""
    import_operator = (
        bpy.ops.wm.obj_import if path.suffix.lower() == ".obj" else bpy.ops.import_scene.gltf
    )
    try:
        import_operator(filepath=str(path))
    except RuntimeError as error:
        cause = str(error).strip().splitlines()[-1]
        raise DataError(
            path, f"Blender can't import the file ({cause}); export the file again or remove it"
        ) from None
    textures.check_external_files(path, fix_hint="remove the reference from the materials")


def load_asset(path: Path) -> Any:
    """Import the GLB or OBJ file at `path`, and return its visible meshes joined into one mesh.

    The mesh keeps its materials, and is centered and scaled to fit the unit sphere.
    """
    existing_objects = set(bpy.data.objects)
    import_file(path)
    depsgraph, mesh_objects = bpy.context.evaluated_depsgraph_get(), []
    imported_objects = [
        blender_object
        for blender_object in bpy.data.objects
        if blender_object not in existing_objects
    ]
    for blender_object in imported_objects:
        if (
            blender_object.type == "MESH"
            and blender_object.data.polygons
            and blender_object.visible_get()
        ):
            mesh = bpy.data.meshes.new_from_object(blender_object.evaluated_get(depsgraph))
            mesh.transform(blender_object.matrix_world)
            mesh_objects.append(bpy.data.objects.new(path.stem, mesh))
    bpy.data.batch_remove(imported_objects)
    if not mesh_objects:
        raise DataError(
            path, "contains no visible mesh with faces; add a visible mesh or remove the file"
        )
    for mesh_object in mesh_objects:
        bpy.context.scene.collection.objects.link(mesh_object)
    if len(mesh_objects) > 1:
        with bpy.context.temp_override(
            active_object=mesh_objects[0], selected_editable_objects=mesh_objects
        ):
            bpy.ops.object.join()
    mesh = mesh_objects[0].data
    bpy.data.objects.remove(mesh_objects[0])
    points = get_vertices(mesh)
    if non_finite_vertex_count := np.count_nonzero(~np.isfinite(points).all(1)):
        raise DataError(
            path,
            f"the mesh has NaN or infinite coordinates in {non_finite_vertex_count} of {len(points)} "
            "vertices; repair the mesh or remove the file",
        )
    if np.ptp(points, axis=0).max() == 0:
        raise DataError(
            path,
            f"the mesh has zero extent, because all vertices are at {points[0].tolist()}; "
            "repair the mesh or remove the file",
        )
    center = (points.min(0) + points.max(0)) / 2
    scale = 1 / float(np.linalg.norm(points - center, axis=1).max())
    mesh.transform(Matrix.Scale(scale, 4) @ Matrix.Translation(-center))
    return mesh
