"""Save the loaded scene, with its motion and cameras as keyframes, for inspection in Blender."""

from collections.abc import Sequence
from pathlib import Path

import bpy

from ...image_types import ImageSize
from ..rig import Trajectory
from .camera import add_camera, configure_camera
from .world import LoadedScene


def save_animated_scene(
    path: Path,
    loaded_scene: LoadedScene,
    trajectories: Sequence[Trajectory],
    size: ImageSize,
    frame_count: int,
) -> None:
    """Add one camera per trajectory, keyframe `frame_count` frames, and save a copy to `path`."""
    scene = bpy.context.scene
    scene.render.engine, scene.view_settings.view_transform = "CYCLES", "Standard"
    scene.render.resolution_x, scene.render.resolution_y = size
    cameras = [add_camera(trajectory.name, loaded_scene) for trajectory in trajectories]
    for blender_object in (*cameras, *loaded_scene.posed_objects):
        blender_object.rotation_mode = "QUATERNION"
    for scene_frame in range(frame_count):
        loaded_scene.set_frame(scene_frame)
        blender_frame = loaded_scene.convert_to_blender_frame(scene_frame)
        for camera, trajectory in zip(cameras, trajectories, strict=True):
            configure_camera(camera, loaded_scene, *trajectory.get_camera(scene_frame))
            for data_path in ("lens", "shift_x", "shift_y"):
                camera.data.keyframe_insert(data_path, frame=blender_frame)
        for blender_object in (*cameras, *loaded_scene.posed_objects):
            for data_path in ("location", "rotation_quaternion"):
                blender_object.keyframe_insert(data_path, frame=blender_frame)
    scene.frame_start, scene.frame_end = (
        int(loaded_scene.convert_to_blender_frame(scene_frame))
        for scene_frame in (0, frame_count - 1)
    )
    scene.camera = cameras[0]
    scene.frame_set(scene.frame_start)
    for image in bpy.data.images:
        if image.source == "FILE" and image.has_data and not image.packed_file:
            image.pack()
    bpy.ops.wm.save_as_mainfile(filepath=str(path), copy=True, compress=True)
