"""Build scene files that each use one feature of Blender, and render them.

Every scene starts as a green wall 3 m from the camera, and a red 0.4 m box named `subject` that
moves along x with its front face at 1.8 m. Both are emissive, so a pixel's color identifies its
object. Each function in `FEATURES` receives the subject and edits the scene.

The module is imported only in a worker process, because the test process never imports bpy.
"""

from pathlib import Path

import bpy
import numpy as np

from blenderobj_eval.dataset import layout
from blenderobj_eval.errors import DataError
from blenderobj_eval.execution.executor import Shard
from blenderobj_eval.render import plan, scene_loader, scene_preparation
from blenderobj_eval.render.blender import camera, world
from blenderobj_eval.render.options import RenderOptions, SamplingConfig
from blenderobj_eval.storage import json_io, npz_io

RED, GREEN = (0.5, 0.02, 0.01), (0.01, 0.3, 0.02)
RIG_TEMPLATE = """
source = "front"
patterns = ["forward", "backward"]
paths.front.keyframes = [{{eye = [0, {y}, 0], look_at = [0, 0, 0]}}]
"""
FEATURES = {}


def register_feature(function):
    FEATURES[function.__name__] = function
    return function


def add_box(name, location=(0, 0, 0), size=0.4, color=RED):
    bpy.ops.mesh.primitive_cube_add(size=size, location=location)
    box = bpy.context.object
    box.name = name
    box.data.materials.append(bpy.data.materials.new(name))
    inputs = get_bsdf_inputs(box)
    inputs["Base Color"].default_value = 0, 0, 0, 1
    inputs["Specular IOR Level"].default_value = 0
    inputs["Emission Color"].default_value = (*color, 1)
    inputs["Emission Strength"].default_value = 1
    return box


def get_bsdf_inputs(blender_object):
    return blender_object.active_material.node_tree.nodes["Principled BSDF"].inputs


def add_node(node_tree, node_type, target_socket, output_name=0):
    node = node_tree.nodes.new(node_type)
    node_tree.links.new(node.outputs[output_name], target_socket)
    return node


def add_output_shader(data_block, node_type, socket_name):
    """Add a node of `node_type` to a material or a world, linked to the output `socket_name`."""
    node_tree = data_block.node_tree
    return add_node(node_tree, node_type, node_tree.get_output_node("ALL").inputs[socket_name])


def animate_property(owner, property_name, first_value, last_value):
    for frame, value in ((9, last_value), (1, first_value)):
        setattr(owner, property_name, value)
        owner.keyframe_insert(property_name, frame=frame)


def animate_translation(blender_object, offset=(0.1, 0, 0)):
    start = np.array(blender_object.location)
    animate_property(blender_object, "location", start, start + offset)


def add_empty(name, location=(0, 0, 0), instance_collection=None):
    empty = bpy.data.objects.new(name, None)
    bpy.context.scene.collection.objects.link(empty)
    empty.location, empty.instance_collection = location, instance_collection
    empty.instance_type = "COLLECTION" if instance_collection else "NONE"
    return empty


def move_to_collection(blender_object, is_in_scene=True):
    collection = bpy.data.collections.new(f"{blender_object.name}_collection")
    blender_object.users_collection[0].objects.unlink(blender_object)
    collection.objects.link(blender_object)
    if is_in_scene:
        bpy.context.scene.collection.children.link(collection)
    return collection


def get_layer_collection(collection, view_layer=None):
    return (view_layer or bpy.context.view_layer).layer_collection.children[collection.name]


def add_geometry_nodes(blender_object, node_type, output_name=0):
    """Add a modifier whose result is the output of one node of `node_type`, and return the node."""
    node_tree = bpy.data.node_groups.new("nodes", "GeometryNodeTree")
    node_tree.interface.new_socket("Geometry", in_out="OUTPUT", socket_type="NodeSocketGeometry")
    blender_object.modifiers.new("nodes", "NODES").node_group = node_tree
    output_socket = node_tree.nodes.new("NodeGroupOutput").inputs[0]
    return add_node(node_tree, node_type, output_socket, output_name)


def instance_with_nodes(instancer, source):
    node = add_geometry_nodes(instancer, "GeometryNodeObjectInfo", "Geometry")
    node.inputs["Object"].default_value, node.inputs["As Instance"].default_value = source, True


def add_particles(emitter, **settings):
    particle_settings = emitter.modifiers.new(
        "particles", "PARTICLE_SYSTEM"
    ).particle_system.settings
    for name, value in settings.items():
        setattr(particle_settings, name, value)


def add_fog_box():
    material = add_box("fog", (0, -1, 0), size=1).active_material
    material.node_tree.links.clear()
    add_output_shader(material, "ShaderNodeVolumeScatter", "Volume")
    return material


@register_feature
def keep_defaults(subject):
    pass


@register_feature
def hide_in_viewport(subject):
    subject.hide_set(True)


@register_feature
def hide_collection_in_viewport(subject):
    get_layer_collection(move_to_collection(subject)).hide_viewport = True


@register_feature
def animate_viewport_visibility(subject):
    animate_property(subject, "hide_viewport", False, True)


@register_feature
def animate_pass_index(subject):
    animate_property(subject, "pass_index", 7, 3)


@register_feature
def add_unrendered_occluders(subject):
    occluders = [add_box(f"occluder_{index}", (0, -1, 0), color=GREEN) for index in range(5)]
    for occluder in occluders:
        animate_translation(occluder)
    occluders[0].hide_render, occluders[1].visible_camera = True, False
    move_to_collection(occluders[2]).hide_render = True
    get_layer_collection(move_to_collection(occluders[3])).exclude = True
    get_layer_collection(move_to_collection(occluders[4])).indirect_only = True


@register_feature
def disable_first_view_layer(subject):
    scene = bpy.context.scene
    get_layer_collection(move_to_collection(subject)).exclude = True
    scene.view_layers[0].use = False
    bpy.context.window.view_layer = scene.view_layers.new("final")


@register_feature
def render_single_view_layer(subject):
    disable_first_view_layer(subject)
    bpy.context.scene.view_layers[0].use = bpy.context.scene.render.use_single_layer = True


@register_feature
def enable_different_view_layers(subject):
    disable_first_view_layer(subject)
    bpy.context.scene.view_layers[0].use = True


@register_feature
def name_view_layer_with_dot(subject):
    bpy.context.view_layer.name = "Main.001"


@register_feature
def use_acescg(subject):
    bpy.ops.wm.set_working_color_space(working_space="ACEScg", convert_colors=True)


@register_feature
def use_exposure(subject):
    scene = bpy.context.scene
    scene.view_settings.exposure, scene.cycles.film_exposure = 5, 0.5
    for blender_object in scene.objects:
        get_bsdf_inputs(blender_object)["Emission Strength"].default_value = 1 / 16


@register_feature
def use_centimeters(subject):
    root = add_empty("root")
    root.scale = 100, 100, 100
    subject.parent = bpy.data.objects["wall"].parent = root
    bpy.context.scene.unit_settings.scale_length = 0.01


@register_feature
def use_centimeters_without_unit_scale(subject):
    use_centimeters(subject)
    bpy.context.scene.unit_settings.scale_length = 1


@register_feature
def use_camera_and_output_effects(subject):
    scene = bpy.context.scene
    bpy.ops.object.camera_add()
    scene.camera = bpy.context.object
    scene.camera.data.dof.use_dof, scene.camera.data.shift_x = True, 0.3
    scene.camera.data.clip_end = 1
    scene.timeline_markers.new("cut", frame=5).camera = scene.camera
    scene.render.use_border = scene.render.use_crop_to_border = True
    scene.render.border_max_x, scene.render.pixel_aspect_x = 0.3, 2
    scene.render.film_transparent = True
    scene.render.use_motion_blur, scene.render.resolution_percentage = True, 25
    animate_property(scene.cycles, "samples", 16, 16)
    scene.sequence_editor_create().strips.new_effect("color", "COLOR", 1, 1, length=20)
    scene.compositing_node_group = bpy.data.node_groups.new("empty", "CompositorNodeTree")


@register_feature
def parent_to_animated_empty(subject):
    subject.animation_data_clear()
    subject.parent = add_empty("parent")
    animate_translation(subject.parent)


@register_feature
def link_from_library(subject):
    library_path = str(Path(bpy.data.filepath).with_name("library.blend"))
    collection = move_to_collection(subject, is_in_scene=False)
    bpy.data.libraries.write(library_path, {collection})
    bpy.data.batch_remove([collection, subject])
    with bpy.data.libraries.load(library_path, link=True) as (available, linked):
        linked.collections = available.collections
    return add_empty("instancer", instance_collection=linked.collections[0])


@register_feature
def override_library(subject):
    instancer = link_from_library(subject)
    instancer.instance_collection.override_hierarchy_create(
        bpy.context.scene, bpy.context.view_layer
    )
    bpy.data.objects.remove(instancer)


@register_feature
def move_to_background_scene(subject):
    background_scene = bpy.context.scene.background_set = bpy.data.scenes.new("background")
    background_scene.collection.children.link(move_to_collection(subject, is_in_scene=False))


@register_feature
def instance_with_geometry_nodes(subject):
    source = add_box("source")
    source.hide_render = True
    instance_with_nodes(subject, source)


@register_feature
def add_cutout_layers(subject):
    for index in range(12):
        get_bsdf_inputs(add_box("cutout", (0, -1, 0), 0.5 + index / 50))["Alpha"].default_value = 0


@register_feature
def override_material(subject):
    get_bsdf_inputs(subject)["Alpha"].default_value = 0
    bpy.context.view_layer.material_override = bpy.data.objects["wall"].active_material


@register_feature
def use_low_alpha(subject):
    get_bsdf_inputs(subject)["Alpha"].default_value = 0.1


@register_feature
def use_glass(subject):
    add_output_shader(subject.active_material, "ShaderNodeBsdfGlass", "Surface")


@register_feature
def use_holdout(subject):
    subject.is_holdout = True


@register_feature
def use_holdout_collection(subject):
    get_layer_collection(move_to_collection(subject)).holdout = True


@register_feature
def use_holdout_shader(subject):
    add_output_shader(subject.active_material, "ShaderNodeHoldout", "Surface")


@register_feature
def add_world_fog(subject):
    bpy.context.scene.world = bpy.data.worlds.new("fog")
    add_output_shader(bpy.context.scene.world, "ShaderNodeVolumeScatter", "Volume")


@register_feature
def add_mesh_fog(subject):
    add_fog_box()


@register_feature
def add_volume_object(subject):
    material = add_fog_box()
    add_output_shader(material, "ShaderNodeVolumePrincipled", "Volume")
    node = add_geometry_nodes(bpy.data.objects["fog"], "GeometryNodeSetMaterial")
    node.inputs["Material"].default_value = material
    add_node(node.id_data, "GeometryNodeVolumeCube", node.inputs["Geometry"])


@register_feature
def add_volume_without_material(subject):
    add_geometry_nodes(add_box("fog"), "GeometryNodeVolumeCube")


@register_feature
def deform_with_armature(subject):
    subject.animation_data_clear()
    bpy.ops.object.armature_add()
    subject.vertex_groups.new(name="Bone").add(range(8), 1, "REPLACE")
    subject.modifiers.new("armature", "ARMATURE").object = bpy.context.object
    animate_translation(bpy.context.object.pose.bones["Bone"])


@register_feature
def deform_with_shape_key(subject):
    subject.animation_data_clear()
    subject.shape_key_add()
    shape_key = subject.shape_key_add()
    for point in shape_key.data:
        point.co.x += 0.1
    animate_property(shape_key, "value", 0, 1)


@register_feature
def simulate_cloth(subject):
    subject.animation_data_clear()
    subject.modifiers.new("cloth", "CLOTH").point_cache.frame_end = 9


@register_feature
def simulate_with_geometry_nodes(subject):
    subject.animation_data_clear()
    zone_output = add_geometry_nodes(subject, "GeometryNodeSimulationOutput")
    node_tree = zone_output.id_data
    transform = add_node(node_tree, "GeometryNodeTransform", zone_output.inputs["Geometry"])
    transform.inputs["Translation"].default_value = 0, 0.01, 0
    zone_input = node_tree.nodes.new("GeometryNodeSimulationInput")
    zone_input.pair_with_output(zone_output)
    node_tree.links.new(zone_input.outputs["Geometry"], transform.inputs["Geometry"])
    node_tree.interface.new_socket("Geometry", socket_type="NodeSocketGeometry")
    add_node(node_tree, "NodeGroupInput", zone_input.inputs["Geometry"])


@register_feature
def animate_render_visibility(subject):
    animate_property(subject, "hide_render", False, True)


@register_feature
def add_text_and_curve(subject):
    bpy.ops.object.text_add(location=(-1, 0, 0.3), rotation=(np.pi / 2, 0, 0))
    text = bpy.context.object
    text.data.size = 0.4
    bpy.ops.curve.primitive_bezier_curve_add(location=(0, 0, -0.4), radius=0.5)
    curve = bpy.context.object
    text.name, curve.name, curve.data.bevel_depth = "text", "tube", 0.05
    for blender_object in (text, curve):
        blender_object.data.materials.append(subject.active_material)
        animate_translation(blender_object)


@register_feature
def add_hair(subject):
    add_particles(subject, type="HAIR", count=100, hair_length=0.2, radius_scale=0.02)


@register_feature
def replace_with_point_cloud(subject):
    node = add_geometry_nodes(subject, "GeometryNodeSetMaterial")
    node.inputs["Material"].default_value = subject.active_material
    points_node = add_node(node.id_data, "GeometryNodePoints", node.inputs["Geometry"])
    points_node.inputs["Radius"].default_value = 0.2


@register_feature
def subdivide_in_render(subject):
    modifier = subject.modifiers.new("subdivision", "SUBSURF")
    modifier.levels, modifier.render_levels = 0, 2


@register_feature
def subdivide_adaptively(subject):
    subject.modifiers.new("subdivision", "SUBSURF").use_adaptive_subdivision = True


@register_feature
def displace_in_shader(subject):
    subject.active_material.displacement_method = "DISPLACEMENT"
    node = add_output_shader(subject.active_material, "ShaderNodeDisplacement", "Displacement")
    node.inputs["Height"].default_value = 0.6
    return node


@register_feature
def animate_displacement(subject):
    animate_property(displace_in_shader(subject).inputs["Height"], "default_value", 0.6, 0.7)


@register_feature
def instance_animated_collection_twice(subject):
    collection = move_to_collection(subject, is_in_scene=False)
    for x in (0, -0.6):
        add_empty("instancer", (x, 0, 0), collection)


@register_feature
def instance_nested_collections(subject):
    subject.animation_data_clear()
    inner_collection = move_to_collection(subject, is_in_scene=False)
    outer_collection = move_to_collection(add_empty("first", (0, 0, 0), inner_collection), False)
    second = add_empty("second", (-0.6, 0, 0), inner_collection)
    bpy.context.scene.collection.objects.unlink(second)
    outer_collection.objects.link(second)
    animate_translation(second)
    animate_translation(add_empty("instancer", instance_collection=outer_collection))


@register_feature
def emit_particles_of_visible_object(subject):
    subject.animation_data_clear()
    emitter = add_box("emitter", (-0.6, 0, 0.3), 0.1, GREEN)
    emitter.show_instancer_for_render = False
    add_particles(
        emitter,
        count=5,
        frame_end=2,
        render_type="COLLECTION",
        instance_collection=move_to_collection(subject),
        particle_size=0.4,
    )


@register_feature
def share_source_between_instancers(subject):
    source = add_box("source")
    source.hide_render = True
    for instancer in (subject, add_box("other", (-0.6, 0, 0))):
        instance_with_nodes(instancer, source)


@register_feature
def use_shadow_catcher(subject):
    bpy.data.objects["wall"].is_shadow_catcher = True


@register_feature
def add_grease_pencil(subject):
    bpy.ops.object.grease_pencil_add(type="MONKEY")
    bpy.context.object.name = "drawing"


@register_feature
def color_by_object_index(subject):
    color_socket = get_bsdf_inputs(subject)["Emission Color"]
    add_node(color_socket.id_data, "ShaderNodeObjectInfo", color_socket, "Object Index")


@register_feature
def use_shader_to_rgb(subject):
    color_socket = get_bsdf_inputs(subject)["Emission Color"]
    add_node(color_socket.id_data, "ShaderNodeShaderToRGB", color_socket)


@register_feature
def follow_active_camera(subject):
    instance_with_nodes(empty_mesh := add_box("billboard"), None)
    node_tree = empty_mesh.modifiers[0].node_group
    add_node(node_tree, "GeometryNodeInputActiveCamera", node_tree.nodes["Object Info"].inputs[0])


@register_feature
def use_ray_portal(subject):
    add_output_shader(subject.active_material, "ShaderNodeBsdfRayPortal", "Surface")


@register_feature
def animate_pass_index_in_nla_strip(subject):
    animate_property(subject, "pass_index", 7, 7)
    animation = subject.animation_data
    animation.nla_tracks.new().strips.new("strip", 1, animation.action)
    animation.action = None


@register_feature
def reference_missing_cache(subject):
    volume = bpy.data.volumes.new("smoke")
    volume.filepath = "//smoke.vdb"
    bpy.context.scene.collection.objects.link(bpy.data.objects.new("smoke", volume))


def write_feature_scene(feature_name, directory):
    """Write the scene of `feature_name` and its rig into `directory`, and return both paths."""
    directory.mkdir()
    world.reset_scene()
    add_box("wall", (0, 5, 0), size=8, color=GREEN)
    subject = add_box("subject")
    animate_translation(subject)
    scene_path, rig_path = directory / "scene.blend", directory / "rig.toml"
    bpy.ops.wm.save_as_mainfile(filepath=str(scene_path))  # this sets `bpy.data.filepath`
    FEATURES[feature_name](subject)
    bpy.ops.wm.save_as_mainfile(filepath=str(scene_path))
    rig_path.write_text(RIG_TEMPLATE.format(y=-200 if "centimeters" in feature_name else -2))
    return scene_path, rig_path


def render_feature(feature_name, directory):
    """Prepare the scene of `feature_name`, and render its first and last frame with one sample.

    Return the layers, object names and poses, or {"error": message} if the scene is rejected.
    """
    scene_path, rig_path = write_feature_scene(feature_name, directory)
    options = RenderOptions(
        size="64x36",
        frames=9,
        setting=("landscape",),  # it is unused, and the fastest to generate
        rig=str(rig_path),
        scene_files=(scene_path,),
    )
    (scene_plan,) = plan.plan_scenes(directory / "raw", options, Shard())
    try:
        scene_preparation.prepare_scene(scene_plan)
    except DataError as error:
        return {"error": str(error)}
    loaded_scene = scene_loader.load_scene(scene_plan, scene_plan.directory)
    sampling_config = SamplingConfig(sample_count=1, max_bounce_count=2, denoiser=None)
    renderer = camera.FrameRenderer(loaded_scene, options.resolution, sampling_config, directory)
    trajectory = scene_plan.convert_to_meters(
        scene_plan.camera_rig.trajectories[0], loaded_scene.units_per_m
    )
    frames = [renderer.render_frame(index, *trajectory.get_camera(index)) for index in (0, 8)]
    object_records = json_io.read_json(scene_plan.directory / "objects.json")["objects"]
    motion_path = scene_plan.directory / layout.SIMULATION_FILE
    return {
        **{name: np.array([frame[name] for frame in frames]) for name in frames[0]},
        **npz_io.read_npz(motion_path, "T_world_object", "deforming_ids"),
        "light_count": len(bpy.data.lights),
        "names": [record["name"] for record in object_records],
    }
