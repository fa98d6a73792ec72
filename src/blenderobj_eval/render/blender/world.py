"""Build a `SceneSpec` in Blender."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any

import bpy  # isort: skip  (it makes mathutils importable)
import numpy as np
from mathutils import Matrix

from ...geometry.poses import FloatArray, Points, Poses
from ..scene_spec import FPS, Asset, Material, Primitive, RigidBody, SceneSpec
from . import materials, meshes


@dataclass(frozen=True)
class LoadedScene:
    """A handle on the scene that is currently loaded in Blender."""

    set_frame: Callable[[int], None]  # this function poses all objects for a scene frame
    # The transform from world to Blender coordinates: a translation and a uniform scale.
    S_blender_world: FloatArray = field(default_factory=lambda: np.eye(4))
    # `convert_to_blender_frame` converts a scene frame to a frame of Blender's timeline.
    convert_to_blender_frame: Callable[[int], float] = float
    # The objects that `set_frame` moves, which have no keyframes.
    posed_objects: Sequence[Any] = ()
    far_plane_m: float = 1000

    @property
    def units_per_m(self) -> float:
        """The number of Blender length units in one world meter."""
        return float(self.S_blender_world[0, 0])


def reset_scene() -> Any:
    """Reset Blender to an empty scene, and return it."""
    bpy.ops.wm.read_factory_settings(use_empty=True)
    bpy.context.scene.render.fps = FPS
    return bpy.context.scene


def add_object(mesh: Any, instance_id: int = 0) -> Any:
    """Add an object with `mesh` and `instance_id` to the current scene, and return it."""
    blender_object = bpy.data.objects.new(mesh.name, mesh)
    blender_object.pass_index = instance_id
    bpy.context.scene.collection.objects.link(blender_object)
    return blender_object


def add_scenery(primitives: Sequence[Primitive]) -> list[Any]:
    """Add the static `primitives` to the current scene, and return the new Blender objects.

    The primitives that cast shadows are merged into one object, and the others into a second
    object.
    """
    get_blender_material = cache(partial(materials.create_material, is_moving=False))
    scenery_objects = []
    for casts_shadow in (True, False):
        primitive_group = [
            primitive for primitive in primitives if primitive.casts_shadow == casts_shadow
        ]
        if primitive_group:
            blender_object = add_object(
                meshes.create_mesh("scenery", primitive_group, get_blender_material)
            )
            scenery_objects.append(blender_object)
            blender_object.visible_shadow = blender_object.visible_diffuse = casts_shadow
    return scenery_objects


def _create_body_mesh(
    body: RigidBody, assets_directory: Path | None, get_blender_material: Callable[[Material], Any]
) -> Any:
    """Return the Blender mesh of `body`, from its primitives or from its asset file."""
    first_primitive = body.pieces[0]
    if not isinstance(first_primitive.shape, Asset):
        return meshes.create_mesh(body.name, body.pieces, get_blender_material)
    assert assets_directory is not None
    mesh = meshes.load_asset(assets_directory / first_primitive.shape.file)
    if not any(mesh.materials):
        mesh.materials.clear()
        mesh.materials.append(get_blender_material(first_primitive.surface))
        meshes.set_vector_attribute(
            mesh, materials.TEXTURE_COORDINATE_ATTRIBUTE, meshes.get_vertices(mesh)
        )
    # Scale the mesh rather than the object, so that the object's poses stay rigid.
    mesh.transform(Matrix.Scale(first_primitive.scale, 4))
    return mesh


def bind_poses(blender_objects: Sequence[Any], T_world_object: Poses) -> LoadedScene:
    """Return a scene whose `set_frame` moves `blender_objects` to their poses in `T_world_object`.

    `T_world_object` has the shape (scene frame, object, 4, 4).
    """

    def set_frame(scene_frame: int) -> None:
        for blender_object, pose in zip(blender_objects, T_world_object[scene_frame], strict=True):
            blender_object.matrix_world = Matrix(pose.tolist())

    return LoadedScene(set_frame, posed_objects=blender_objects)


def build_scene(
    spec: SceneSpec, T_world_object: Poses, assets_directory: Path | None = None
) -> LoadedScene:
    """Replace Blender's current scene with `spec`, animated by `T_world_object`."""
    materials.add_lighting(reset_scene(), spec.light)
    add_scenery(spec.scenery)
    get_blender_material = cache(partial(materials.create_material, is_moving=True))
    blender_objects = [
        add_object(_create_body_mesh(body, assets_directory, get_blender_material), instance_id)
        for instance_id, body in enumerate(spec.objects, 1)
    ]
    return bind_poses(blender_objects, T_world_object)


def load_asset_points(assets_directory: Path, asset: Asset) -> Points:
    """Return the vertices of `asset` in `assets_directory`, scaled to fit the unit sphere.

    This function resets Blender's current scene.
    """
    reset_scene()
    return meshes.get_vertices(meshes.load_asset(assets_directory / asset.file))
