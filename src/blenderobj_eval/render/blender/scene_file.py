"""Prepare and load the user's animated scene file.

The file is prepared once, as a copy that contains its baked simulations and instance ids. Every
worker renders that copy, so the motion is identical in all workers. The original is never modified.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import bpy  # isort: skip  (it makes mathutils importable)
import numpy as np
from mathutils import Matrix

from ...errors import DataError
from ...geometry import poses
from ...geometry.poses import FloatArray, Points, Poses
from ..scene_spec import FPS, Environment
from . import instancing, materials, meshes, scene_settings, shader_nodes, textures, tracking
from .tracking import TrackedScene
from .world import LoadedScene, add_scenery, reset_scene

MAX_INSTANCE_COUNT = 255  # instance ids are stored as uint8, and 0 is the static world
# The name of the custom scene property that stores `S_blender_world`.
_NORMALIZATION_TRANSFORM_KEY = "blenderobj_fit"
_NORMALIZED_EXTENT_M = 0.75  # the moving objects are scaled to fit this radius and this height
_MIN_EXTENT_BLENDER_UNITS = 1e-6  # keeps `S_blender_world` invertible if the extent is 0
_FAR_PLANE_M = 1e5  # normalization enlarges the whole scene if its motion is small
_MIN_LIGHT_RADIANCE = 0.1  # strength × color; a dimmer shader is not a light source
# A warning is reported if objects move in less than this fraction of the frames.
_MIN_MOVING_FRAME_FRACTION = 0.9
_TRACKING_IMAGE_SIZE_PX = 4, 4  # Blender allocates an image for each tracked frame


@dataclass(frozen=True)
class PreparedScene:
    """The moving objects of a prepared scene file, and the transform to its coordinates."""

    object_names: list[str]  # index i has the instance id i + 1; rigid objects come first
    T_world_object: Poses  # (scene frame, rigid object, 4, 4)
    S_blender_world: FloatArray
    has_environment: bool
    warning: str | None

    @property
    def deforming_ids(self) -> tuple[int, ...]:
        """The instance ids of the non-rigid objects, which are numbered after the rigid objects."""
        return tuple(range(self.T_world_object.shape[1] + 1, len(self.object_names) + 1))


def _open_blend_file(path: Path) -> None:
    """Open the .blend file at `path`, without running its scripts."""
    bpy.context.preferences.filepaths.use_scripts_auto_execute = False
    try:
        # The active view layer is stored in the file's window, which `load_ui` restores.
        bpy.ops.wm.open_mainfile(filepath=str(path), load_ui=True, use_scripts=False)
    except RuntimeError as error:
        cause = str(error).strip().splitlines()[-1].replace(str(path), path.name)
        raise DataError(
            path,
            f"Blender {bpy.app.version_string} can't open the file ({cause}); "
            "save the file again in Blender",
        ) from None


def _make_scene_portable(path: Path) -> None:
    """Make linked objects local and paths absolute, and check the external files of `path`.

    Objects must be local, because Blender does not save the instance id of a linked object.
    """
    bpy.ops.object.make_local(type="ALL")
    bpy.ops.file.make_paths_absolute()
    textures.check_external_files(path, fix_hint="pack the resource into the .blend file")
    for blender_object in bpy.context.scene.objects:
        fluid_domains = (
            modifier.domain_settings
            for modifier in blender_object.modifiers
            if modifier.type == "FLUID"
        )
        if any(domain and domain.cache_type == "REPLAY" for domain in fluid_domains):
            raise DataError(
                path,
                f"the fluid {blender_object.name} is not baked, so rendering would modify its "
                "cache; bake the fluid simulation in Blender",
            )


def _import_glb(path: Path) -> None:
    """Import the GLB file at `path`, and activate every object's animation.

    Blender exports one animation per object, but on import activates only the first.
    """
    meshes.import_file(path)
    start_frames = (action.frame_range[0] for action in bpy.data.actions)
    # Start the timeline at the earliest keyframe.
    bpy.context.scene.frame_start = max(0, int(min(start_frames, default=0)))
    for owner in (*bpy.data.objects, *bpy.data.shape_keys):
        if (
            (animation_data := owner.animation_data)
            and not animation_data.action
            and animation_data.nla_tracks
        ):
            strip = animation_data.nla_tracks[-1].strips[0]
            animation_data.action, animation_data.action_slot = strip.action, strip.action_slot


def _save_blend_file(path: Path) -> None:
    """Save the current scene to `path`, compressed and without a backup file."""
    bpy.context.preferences.filepaths.save_version = 0
    bpy.ops.wm.save_as_mainfile(filepath=str(path), compress=True, relative_remap=False)


def _iter_point_caches(scene: Any) -> Iterator[Any]:
    """Return the point caches of the rigid body world, modifiers and particles of `scene`."""
    owners = [scene.rigidbody_world]
    for blender_object in bpy.data.objects:  # instanced objects need not be in `scene`
        owners += [*blender_object.modifiers, *blender_object.particle_systems]
    return (owner.point_cache for owner in owners if getattr(owner, "point_cache", None))


def _bake_simulations(scene: Any) -> None:
    """Bake all point caches into memory, so that they are saved in the prepared copy.

    A disk cache is stored next to the user's file, where the copy would not find it.
    """
    caches = list(_iter_point_caches(scene))
    if any(cache.use_disk_cache for cache in caches):
        bpy.ops.ptcache.free_bake_all()
        for cache in caches:
            cache.use_disk_cache = False
    if not all(cache.is_baked for cache in caches):
        bpy.ops.ptcache.bake_all(bake=True)


def _bind_timeline(S_blender_world: FloatArray) -> LoadedScene:
    """Return a handle that plays the current scene at its original speed, resampled to `FPS`.

    `S_blender_world` is the transform from world coordinates to Blender coordinates.
    """
    scene = bpy.context.scene
    start_frame = scene.frame_start
    frame_rate_ratio = scene.render.fps / scene.render.fps_base / FPS
    current_blender_frame = math.inf

    def convert_to_blender_frame(scene_frame: int) -> float:
        return start_frame + scene_frame * frame_rate_ratio

    def set_frame(scene_frame: int) -> None:
        nonlocal current_blender_frame
        target_blender_frame, subframe = divmod(convert_to_blender_frame(scene_frame), 1)
        # A geometry nodes simulation advances only from the previous frame, so visit every frame.
        resume_frame = (
            start_frame
            if target_blender_frame < current_blender_frame
            else int(current_blender_frame) + 1
        )
        for intermediate_frame in range(resume_frame, int(target_blender_frame) + 1):
            scene.frame_set(intermediate_frame)
        scene.frame_set(int(target_blender_frame), subframe=subframe)
        current_blender_frame = target_blender_frame

    return LoadedScene(
        set_frame, S_blender_world, convert_to_blender_frame, far_plane_m=_FAR_PLANE_M
    )


def _track_scene(frame_count: int) -> TrackedScene:
    """Bake the simulations of the current scene, and track its first `frame_count` frames."""
    scene = bpy.context.scene
    _bake_simulations(scene)
    scene.render.resolution_x, scene.render.resolution_y = _TRACKING_IMAGE_SIZE_PX
    camera = bpy.data.objects.new("tracking", bpy.data.cameras.new("tracking"))
    scene.collection.objects.link(camera)
    scene.camera = camera
    tracked_scene = tracking.track_scene(_bind_timeline(np.eye(4)), frame_count)
    bpy.data.objects.remove(camera)
    scene.render.engine = "CYCLES"
    return tracked_scene


def _track_separate_objects(path: Path, frame_count: int) -> TrackedScene:
    """Track the current scene, after giving each moving thing an object of its own.

    Raise DataError for `path` if the scene can have no correct ground truth.
    """
    tracked_scene = _track_scene(frame_count)
    scene_settings.check_features(path, tracked_scene)
    if not (shared_names := instancing.separate_shared_objects(tracked_scene)):
        return tracked_scene
    separated_scene = _track_scene(frame_count)
    instancing.check_separation(path, shared_names, tracked_scene, separated_scene)
    return separated_scene


def _assign_instance_ids(path: Path, tracked_scene: TrackedScene) -> dict[str, tracking.Track]:
    """Number the moving objects of `tracked_scene`, the rigid ones first, in their `pass_index`.

    Return a track for the name of each moving object, in the order of the instance ids. Raise
    DataError for `path` if there are more than `MAX_INSTANCE_COUNT`.
    """
    # Tracks with the same source are either all static or all non-rigid.
    track_by_source = {
        key.source: track for key, track in tracked_scene.tracks.items() if track.is_moving
    }
    if len(track_by_source) > MAX_INSTANCE_COUNT:
        raise DataError(
            path,
            f"{len(track_by_source)} objects move, over the limit of {MAX_INSTANCE_COUNT}; "
            "join objects that move together",
        )
    sources = sorted(
        track_by_source, key=lambda source: (not track_by_source[source].is_rigid, source.name_full)
    )
    for blender_object in bpy.data.objects:
        blender_object.pass_index = 0
        for fcurve in scene_settings.list_fcurves(blender_object):
            fcurve.mute |= fcurve.data_path == "pass_index"
    for instance_id, source in enumerate(sources, 1):
        source.pass_index = instance_id
    return {source.name: track_by_source[source] for source in sources}


def _compute_normalization_transform(corners: Points) -> FloatArray:
    """Return the `S_blender_world` that centers `corners` on the floor and scales them.

    In world coordinates, the radius and height of `corners` are at most `_NORMALIZED_EXTENT_M`.
    """
    lower_bound, upper_bound = corners.min(0), corners.max(0)
    origin = np.append((lower_bound + upper_bound)[:2] / 2, lower_bound[2])
    extent = max(
        np.linalg.norm((corners - origin)[:, :2], axis=1).max(), upper_bound[2] - lower_bound[2]
    )
    return poses.build_pose(
        np.eye(3) * max(extent, _MIN_EXTENT_BLENDER_UNITS) / _NORMALIZED_EXTENT_M, origin
    )


def _has_light_source(path: Path, tracked_scene: TrackedScene) -> bool:
    """Return whether the current scene, from the file `path`, has a light or a bright background.

    An emissive material counts only in a .blend file. A GLB file relies on its viewer's lights.
    """
    world = bpy.context.scene.world
    emitters = [world] if world else []
    if path.suffix.lower() == ".blend":
        emitters += tracked_scene.object_name_by_material
    world_nodes = shader_nodes.iter_nodes(world and world.node_tree)
    return (
        "LIGHT" in tracked_scene.object_name_by_type
        or any(node.type in ("TEX_ENVIRONMENT", "TEX_SKY") for node in world_nodes)
        or any(
            shader_nodes.has_emission(emitter.node_tree, _MIN_LIGHT_RADIANCE)
            for emitter in emitters
        )
    )


def prepare_scene_file(
    path: Path,
    prepared_path: Path,
    frame_count: int,
    environment: Environment,
    should_normalize: bool,
) -> PreparedScene:
    """Save a baked copy of the scene file `path`, with instance ids, at `prepared_path`.

    Objects are tracked over the first `frame_count` frames. If the file has no static geometry, the
    geometry and light of `environment` are added. If it has static geometry but no light source,
    only `environment.light` is added. With `should_normalize`, world coordinates are scaled and
    centered on the moving objects. Otherwise they are the file's coordinates, converted to meters.
    """
    reset_scene()
    if path.suffix.lower() == ".blend":
        _open_blend_file(path)
        _make_scene_portable(path)
    else:
        _import_glb(path)
    scene = bpy.context.scene
    scene_settings.select_view_layer(path, scene)
    scene_settings.reset_render_settings(scene)
    _save_blend_file(prepared_path)  # saving first keeps bakes out of the user's directory
    tracked_scene = _track_separate_objects(path, frame_count)
    moving_tracks = [track for track in tracked_scene.tracks.values() if track.is_moving]
    if not moving_tracks:
        raise DataError(
            path,
            f"no object moves in the first {frame_count / FPS:.1f} s, the duration of a clip; "
            "animate an object, or start its animation earlier",
        )
    track_by_name = _assign_instance_ids(path, tracked_scene)

    if should_normalize:
        S_blender_world = _compute_normalization_transform(
            np.concatenate(
                [corners for track in moving_tracks for corners in track.bounding_box_corners]
            )
        )
    else:
        units_per_m = 1 / scene_settings.get_unit_length_m(scene)
        S_blender_world = poses.build_pose(units_per_m * np.eye(3), np.zeros(3))
    scene[_NORMALIZATION_TRANSFORM_KEY] = S_blender_world.ravel().tolist()
    has_environment = len(moving_tracks) == len(tracked_scene.tracks)
    if has_environment:
        for blender_object in add_scenery(environment.primitives):
            blender_object.matrix_world = Matrix(S_blender_world.tolist())
    if has_environment or not _has_light_source(path, tracked_scene):
        materials.add_lighting(scene, environment.light)
    _save_blend_file(prepared_path)

    rigid_poses = [
        tracking.compute_rigid_poses(np.array(track.world_matrices), S_blender_world)
        for track in track_by_name.values()
        if track.is_rigid
    ]
    moving_frame_fraction = np.any([track.change_flags for track in moving_tracks], axis=0).mean()
    warnings = []
    if moving_frame_fraction < _MIN_MOVING_FRAME_FRACTION:
        warnings.append(f"something moves in only {moving_frame_fraction:.0%} of its frames")
    if not rigid_poses:
        warnings.append(
            "all that moves in it deforms, so time, objects and success will have no value"
        )
    warning = "; ".join(warnings) or None
    T_world_object = np.reshape(rigid_poses, (-1, frame_count, 4, 4)).swapaxes(0, 1)
    return PreparedScene(
        list(track_by_name),
        T_world_object,
        S_blender_world,
        has_environment,
        warning,
    )


def load_prepared_scene(prepared_path: Path) -> LoadedScene:
    """Load the copy that `prepare_scene_file` saved at `prepared_path`."""
    _open_blend_file(prepared_path)
    return _bind_timeline(np.reshape(bpy.context.scene[_NORMALIZATION_TRANSFORM_KEY], (4, 4)))
