"""Give each moving thing an object of its own, so that it can have its own instance id.

Cycles writes the `pass_index` of the instanced object, so all instances of one object have the
same id, wherever they are and however they move.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import bpy
import numpy as np

from ...errors import DataError
from ...formatting import format_list
from .tracking import Track, TrackedScene

_CHECKSUM_TOLERANCE_BLENDER_UNITS = 1e-4


def iter_layer_collections(layer_collection: Any) -> Iterator[Any]:
    """Yield `layer_collection` and its descendants, each parent before its children."""
    yield layer_collection
    for child in layer_collection.children:
        yield from iter_layer_collections(child)


def _has_id_conflict(tracks_by_owner: dict[Any, Track]) -> bool:
    """Return whether the tracks of one source object cannot share an instance id.

    They can if all are static, or if all deform and therefore have no pose.
    """
    tracks = tracks_by_owner.values()
    return (
        len(tracks) > 1
        and any(track.is_moving for track in tracks)
        and any(track.is_rigid for track in tracks)
    )


def _copy_collection(collection: Any) -> Any:
    """Return a copy of `collection` with copies of its objects, children and nested instances.

    The copied objects share their data, and follow the same armatures and constraint targets.
    """
    copy_by_object = {original: original.copy() for original in collection.all_objects}
    for object_copy in copy_by_object.values():
        if object_copy.parent in copy_by_object:
            parent_inverse = object_copy.matrix_parent_inverse.copy()
            parent_type, parent_bone = object_copy.parent_type, object_copy.parent_bone
            object_copy.parent = copy_by_object[object_copy.parent]  # this resets those three
            object_copy.parent_type, object_copy.parent_bone = parent_type, parent_bone
            object_copy.matrix_parent_inverse = parent_inverse
        if object_copy.instance_collection:
            object_copy.instance_collection = _copy_collection(object_copy.instance_collection)

    def copy_hierarchy(original: Any) -> Any:
        collection_copy = bpy.data.collections.new(original.name)
        collection_copy.instance_offset = original.instance_offset
        collection_copy.hide_render = original.hide_render
        for blender_object in original.objects:
            collection_copy.objects.link(copy_by_object[blender_object])
        for child in original.children:
            collection_copy.children.link(copy_hierarchy(child))
        return collection_copy

    return copy_hierarchy(collection)


def _replace_with_copies(sources: list[Any]) -> None:
    """Render a copy of each of `sources` in its position, and the original only as instances.

    The collections of `sources` are excluded rather than edited, because they may be instanced.
    """
    scene_objects = bpy.context.scene.collection.objects
    root, *layer_collections = iter_layer_collections(bpy.context.view_layer.layer_collection)
    exclude_flags = []
    for layer_collection in layer_collections:
        members = list(layer_collection.collection.objects)
        is_replaced = not layer_collection.exclude and not set(members).isdisjoint(sources)
        exclude_flags.append(layer_collection.exclude or is_replaced)
        for member in members if is_replaced else ():
            if member.name not in scene_objects:
                scene_objects.link(member)
    for source in sources:
        scene_objects.link(source.copy())
        if source.name in scene_objects:
            scene_objects.unlink(source)
    # Setting `exclude` also sets it on the children, which are therefore set afterwards.
    _, *layer_collections = iter_layer_collections(root)
    for layer_collection, is_excluded in zip(layer_collections, exclude_flags, strict=True):
        if layer_collection.exclude != is_excluded:
            layer_collection.exclude = is_excluded


def separate_shared_objects(tracked_scene: TrackedScene) -> list[str]:
    """Copy the objects of `tracked_scene` that several things share, where that is possible.

    Return the names of the shared objects. If there are any, the scene must be tracked again.
    """
    collection_instancers: dict[Any, None] = {}  # an ordered set
    replaced_sources, shared_names = [], []
    for source, tracks_by_owner in tracked_scene.group_tracks_by_source().items():
        has_conflict = _has_id_conflict(tracks_by_owner)
        separable_owners = [
            owner
            for owner, track in tracks_by_owner.items()
            if owner.instance_type == "COLLECTION"
            and track.is_moving
            and (has_conflict or track.max_surface_count > 1)
        ]
        collection_instancers |= dict.fromkeys(separable_owners)
        remaining_tracks_by_owner = {
            owner: track
            for owner, track in tracks_by_owner.items()
            if owner not in separable_owners
        }
        if source in remaining_tracks_by_owner and _has_id_conflict(remaining_tracks_by_owner):
            replaced_sources.append(source)
        if has_conflict or separable_owners:
            shared_names.append(source.name)
    for instancer in collection_instancers:
        instancer.instance_collection = _copy_collection(instancer.instance_collection)
    _replace_with_copies(replaced_sources)
    return shared_names


def check_separation(
    path: Path, shared_names: list[str], original: TrackedScene, separated: TrackedScene
) -> None:
    """Raise DataError for `path` if `separated` has an id conflict or differs from `original`.

    `shared_names` is the result of the `separate_shared_objects` call between the two.
    """
    for source, tracks_by_owner in separated.group_tracks_by_source().items():
        if _has_id_conflict(tracks_by_owner):
            owner_names = format_list(sorted(owner.name for owner in tracks_by_owner))
            raise DataError(
                path,
                f"{owner_names} instance the same object {source.name} but move differently, so "
                f"they would share one instance id; give each its own copy of {source.name}",
            )
    if not np.allclose(
        original.checksums, separated.checksums, rtol=0, atol=_CHECKSUM_TOLERANCE_BLENDER_UNITS
    ):
        raise DataError(
            path,
            f"the instances of {format_list(shared_names)} need separate instance ids, but copies "
            "of the objects move differently, as rigid bodies do; bake the simulation to "
            "keyframes, or make the instances real",
        )
