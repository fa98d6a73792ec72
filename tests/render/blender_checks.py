"""Build scenes with analytic ground truth.

The functions run in a worker process, because the test process never imports bpy.
"""

from functools import partial

import numpy as np
import pytest

from blenderobj_eval.errors import DataError
from blenderobj_eval.execution import executor
from blenderobj_eval.geometry import poses
from blenderobj_eval.render.options import SamplingConfig
from tests import synthetic

MARKER_POSITION_M, MARKER_RADIUS_M = np.array([0.31, -0.22, 0.52]), 0.035
BALL_POSITION_M, BALL_RADIUS_M = np.array([-0.2, 0.15, 0.3]), 0.25


def run_in_blender(function, *arguments):
    """Return the result of `function(*arguments)`, called in an isolated worker."""
    tasks = [executor.Task("check", partial(function, *arguments))]
    return executor.run_tasks(
        "", tasks, executor.ExecutionConfig(), executor.ResourceRequirements(use_subprocess=True)
    ).raise_on_error()[0]


def render_marker_scene(size, intrinsics_matrices, temporary_directory):
    """Render an emissive marker and a black ball on a black floor, at `size` (width, height).

    Returns one (T_world_camera, K, layers) tuple for each K in `intrinsics_matrices`.
    """
    from blenderobj_eval.render.blender import camera, world

    bpy = world.bpy
    world.reset_scene()
    sphere_objects = []
    for instance_id, radius_m in ((1, MARKER_RADIUS_M), (2, BALL_RADIUS_M), (0, None)):
        if radius_m:
            bpy.ops.mesh.primitive_ico_sphere_add(subdivisions=7, radius=radius_m)
            sphere_objects.append(bpy.context.object)
        else:
            bpy.ops.mesh.primitive_plane_add(size=8)
        bpy.context.object.pass_index = instance_id
        material = bpy.data.materials.new("plain")
        bsdf_inputs = material.node_tree.nodes["Principled BSDF"].inputs
        bsdf_inputs["Base Color"].default_value = (0, 0, 0, 1)
        bsdf_inputs["Specular IOR Level"].default_value = 0
        bsdf_inputs["Emission Strength"].default_value = 0.5 * (instance_id == 1)
        bpy.context.object.data.materials.append(material)
    T_world_object = poses.build_pose(
        np.array([np.eye(3)] * 2), np.array([MARKER_POSITION_M, BALL_POSITION_M])
    )
    renderer = camera.FrameRenderer(
        world.bind_poses(sphere_objects, T_world_object[None]),
        size,
        SamplingConfig(sample_count=32, max_bounce_count=4, denoiser=None),
        temporary_directory,
    )
    camera_poses = [
        trajectory.T_world_camera[30]
        for trajectory in synthetic.create_orbits(scene_index=0, frame_count=81)
    ]
    return [
        (T_world_camera, K, renderer.render_frame(0, T_world_camera, K))
        for T_world_camera, K in zip(camera_poses, intrinsics_matrices, strict=False)
    ]


def write_two_cube_glb(path):
    """Write a GLB file with two large, off-center cubes to `path`."""
    from blenderobj_eval.render.blender import world

    world.reset_scene()
    for x in (0, 70):
        world.bpy.ops.mesh.primitive_cube_add(size=50, location=(x, 300, 0))
    world.bpy.ops.export_scene.gltf(filepath=str(path))


# This script creates a marker file, which shows that Blender ran a scene file's code.
TOUCH_SCRIPT_TEMPLATE = "import pathlib; pathlib.Path({!r}).touch()"


def write_animated_scene_files(output_directory):
    """Write scene files into `output_directory`, at 100 times the scale, off-center and at 24 fps.

    In `toy_shop_v2.blend`, a brick is keyframed, a cube falls as a rigid body, a ball inflates, and
    one of two crate instances slides. It also contains a script and a driver, which must not run.
    The GLB file has the brick and the ball, `jelly.blend` renders only the ball, and `still.blend`
    has no animation.
    """
    from blenderobj_eval.render.blender import world

    bpy, scene = world.bpy, world.reset_scene()
    scene.render.fps, scene.render.resolution_percentage, scene.gravity = 24, 25, (0, 0, -200)

    def add_mesh_object(name, location, color, primitive_type="cube", **size_arguments):
        getattr(bpy.ops.mesh, f"primitive_{primitive_type}_add")(
            location=location, **size_arguments
        )
        blender_object, material = bpy.context.object, bpy.data.materials.new(name)
        material.node_tree.nodes["Principled BSDF"].inputs[0].default_value = (*color, 1)
        blender_object.name = name
        blender_object.data.materials.append(material)
        return blender_object

    brick = add_mesh_object("brick", (460, 0, 15), (0.8, 0, 0), size=30)
    brick.scale = 1, 0.6, 1
    ball = add_mesh_object("ball", (540, -30, 20), (0, 0.6, 0), "ico_sphere", radius=14)
    ball.shape_key_add()
    inflated_shape_key = ball.shape_key_add()
    for point in inflated_shape_key.data:
        point.co *= 1.6
    for blender_frame, animation_fraction in ((1, 0), (9, 1)):
        brick.location.y = 60 * animation_fraction - 30
        brick.rotation_euler.z = animation_fraction
        inflated_shape_key.value = animation_fraction
        brick.keyframe_insert("location", frame=blender_frame)
        brick.keyframe_insert("rotation_euler", frame=blender_frame)
        inflated_shape_key.keyframe_insert("value", frame=blender_frame)
    bpy.ops.export_scene.gltf(
        filepath=str(output_directory / "8476c4170df24cf5bbe6967222d1a42d.glb")
    )
    brick.hide_render = True
    bpy.ops.wm.save_as_mainfile(filepath=str(output_directory / "jelly.blend"))
    brick.hide_render = False

    add_mesh_object("falling", (520, 30, 60), (0, 0, 0.8), size=24)
    bpy.ops.rigidbody.object_add()
    crate = add_mesh_object("crate", (0, 0, 0), (0.8, 0.8, 0), size=20)
    crate_collection = bpy.data.collections.new("crates")
    crate_collection.objects.link(crate)
    scene.collection.objects.unlink(crate)
    for x, speed_per_frame in ((490, 3), (470, 0)):
        bpy.ops.object.collection_instance_add(collection="crates", location=(x, -50, 10))
        for blender_frame in (1, 9):
            bpy.context.object.location.x = x + speed_per_frame * blender_frame
            bpy.context.object.keyframe_insert("location", frame=blender_frame)
    add_mesh_object("floor", (500, 0, 0), (0.4, 0.4, 0.4), "plane", size=900).pass_index = 7
    script = bpy.data.texts.new("start.py")
    script.write(TOUCH_SCRIPT_TEMPLATE.format(str(output_directory / "a script ran")))
    script.use_module = True
    driver = brick.driver_add("color", 0).driver
    driver.expression = f"open({str(output_directory / 'a driver ran')!r}, 'w') and 1"
    bpy.ops.wm.save_as_mainfile(filepath=str(output_directory / "toy_shop_v2.blend"))
    world.reset_scene()
    add_mesh_object("still", (0, 0, 0), (1, 1, 1))
    bpy.ops.wm.save_as_mainfile(filepath=str(output_directory / "still.blend"))


def read_saved_poses(blend_path, blender_frame):
    """Return the world matrix of each object in the file `blend_path` at `blender_frame`.

    The key of an object is its instance id, or its name if it has no instance id.
    """
    import bpy

    bpy.ops.wm.open_mainfile(filepath=str(blend_path))
    bpy.context.scene.frame_set(blender_frame)
    return {
        blender_object.pass_index or blender_object.name: np.array(blender_object.matrix_world)
        for blender_object in bpy.data.objects
    }


def render_feature_scenes(directory):
    """Return the result of `render_feature` for each scene of `feature_scenes`, by its name."""
    from tests.render import feature_scenes

    return {
        name: feature_scenes.render_feature(name, directory / name)
        for name in feature_scenes.FEATURES
    }


def write_feature_scene(feature_name, directory):
    """Call `feature_scenes.write_feature_scene`, whose module imports bpy."""
    from tests.render import feature_scenes

    return feature_scenes.write_feature_scene(feature_name, directory)


def check_shifted_poses(directory):
    """Return the error of the ray-cast check if the stored poses of a scene are 1 cm off."""
    from blenderobj_eval.render.blender import camera, ray_casting, scene_file
    from tests.render import feature_scenes

    T_world_object = feature_scenes.render_feature("keep_defaults", directory)["T_world_object"]
    T_world_object[..., 0, 3] += 0.01
    loaded_scene = scene_file.load_prepared_scene(directory / "raw/scene_000/prepared.blend")
    feature_scenes.bpy.context.scene.camera = camera.add_camera("camera", loaded_scene)
    sky_layer = np.zeros((1, 1), np.uint8)
    preview = camera.Preview("front", 4, np.eye(4), np.eye(3), sky_layer, sky_layer)
    check = ray_casting.GroundTruthCheck(directory, loaded_scene, ["subject"], T_world_object)
    with pytest.raises(DataError) as error_info:
        check.check_previews([preview])
    return str(error_info.value)
