"""Test that each feature of a user's scene gives correct ground truth, or is rejected by name."""

import numpy as np
import pytest

from blenderobj_eval.dataset.raw import find_raw_scenes
from blenderobj_eval.storage import json_io
from tests.render import blender_checks as checks
from tests.render.blender_checks import run_in_blender

pytestmark = pytest.mark.render
SUBJECT_REGION = np.s_[0, 13:23, 28:36]  # pixels of the subject's front face in the first frame
RED_SRGB, GREEN_SRGB = [188, 39, 25], [25, 149, 39]


@pytest.fixture(scope="module")
def results_by_feature(tmp_path_factory):
    """The result of `feature_scenes.render_feature` for each feature."""
    return run_in_blender(checks.render_feature_scenes, tmp_path_factory.mktemp("features"))


def assert_equal_layers(result, expected_result, layer_names):
    assert "error" not in result, result["error"]
    for name in layer_names:
        np.testing.assert_allclose(result[name], expected_result[name], atol=1e-6, err_msg=name)


def get_red_mask(result):
    return result["rgb"][..., 0] > result["rgb"][..., 1]


def test_default_scene_has_analytic_colors_depths_ids_and_poses(results_by_feature):
    result = results_by_feature["keep_defaults"]
    is_subject = result["instances"] == 1
    assert is_subject[SUBJECT_REGION].all() and result["names"] == ["subject"]
    assert np.array_equal(result["depth_mm"], np.where(is_subject, 1800, 3000))
    assert np.array_equal(result["rgb"], np.where(is_subject[..., None], RED_SRGB, GREEN_SRGB))
    assert result["T_world_object"][[0, 8], 0, 0, 3] == pytest.approx([0, 0.1])
    assert result["light_count"] == 0  # the emissive materials are the scene's light


@pytest.mark.parametrize(
    "feature",
    [
        "add_cutout_layers",
        "add_unrendered_occluders",
        "animate_pass_index",
        "animate_viewport_visibility",
        "disable_first_view_layer",
        "hide_collection_in_viewport",
        "hide_in_viewport",
        "instance_with_geometry_nodes",
        "link_from_library",
        "move_to_background_scene",
        "name_view_layer_with_dot",
        "override_library",
        "parent_to_animated_empty",
        "render_single_view_layer",
        "use_acescg",
        "use_camera_and_output_effects",
        "use_centimeters",
        "use_exposure",
    ],
)
def test_feature_changes_no_layer_or_pose(results_by_feature, feature):
    layer_names = "rgb", "depth_mm", "instances", "T_world_object", "deforming_ids"
    assert_equal_layers(
        results_by_feature[feature], results_by_feature["keep_defaults"], layer_names
    )


@pytest.mark.parametrize(
    "feature",
    [
        "add_mesh_fog",
        "add_volume_object",
        "add_world_fog",
        "override_material",
        "use_glass",
        "use_low_alpha",
    ],
)
def test_material_or_medium_changes_only_the_color(results_by_feature, feature):
    result, default_result = results_by_feature[feature], results_by_feature["keep_defaults"]
    assert_equal_layers(result, default_result, ("depth_mm", "instances", "T_world_object"))
    assert (result["rgb"] != default_result["rgb"]).any(axis=(1, 2, 3)).all()


@pytest.mark.parametrize(
    ("feature", "expected_final_x_m", "expected_deforming_ids"),
    [
        ("add_hair", [0.1], []),
        ("add_text_and_curve", [0.1, -0.9, 0.1], []),
        ("animate_displacement", [], [1]),
        ("animate_render_visibility", [], [1]),
        ("deform_with_armature", [], [1]),
        ("deform_with_shape_key", [], [1]),
        ("displace_in_shader", [0.1], []),
        ("instance_animated_collection_twice", [0.1, -0.5], []),
        ("instance_nested_collections", [0.1, -0.4], []),
        ("replace_with_point_cloud", [0.1], []),
        ("simulate_cloth", [], [1]),
        ("simulate_with_geometry_nodes", [], [1]),
        ("subdivide_adaptively", [0.1], []),
        ("subdivide_in_render", [0.1], []),
    ],
)
def test_each_moving_object_has_its_own_id_where_its_color_is(
    results_by_feature, feature, expected_final_x_m, expected_deforming_ids
):
    result = results_by_feature[feature]
    assert "error" not in result, result["error"]
    assert np.array_equal(result["instances"] > 0, get_red_mask(result))
    assert np.array_equal(result["depth_mm"] < 3000, get_red_mask(result))
    object_count = len(expected_final_x_m) + len(expected_deforming_ids)
    assert np.unique(result["instances"]).tolist() == list(range(object_count + 1))
    assert result["T_world_object"][8, :, 0, 3] == pytest.approx(expected_final_x_m, abs=1e-6)
    assert result["deforming_ids"].tolist() == expected_deforming_ids


def test_static_source_of_particles_does_not_get_their_id(results_by_feature):
    result = results_by_feature["emit_particles_of_visible_object"]
    assert get_red_mask(result)[SUBJECT_REGION].all()
    assert not result["instances"][SUBJECT_REGION].any()
    particle_region = np.s_[:, :, :22]
    assert np.array_equal(
        result["instances"][particle_region], get_red_mask(result)[particle_region]
    )
    assert result["instances"].any() and result["deforming_ids"].tolist() == [1]


@pytest.mark.parametrize(
    ("feature", "expected_message"),
    [
        ("add_grease_pencil", "drawing is a Grease Pencil object"),
        ("add_volume_without_material", "the volume fog has no material"),
        ("color_by_object_index", "of subject uses Object Index"),
        ("enable_different_view_layers", "the view layers ViewLayer, final have different"),
        ("follow_active_camera", "of billboard use the Active Camera node"),
        ("reference_missing_cache", "smoke.vdb; restore the files"),
        ("share_source_between_instancers", "other, subject instance the same object source"),
        ("use_centimeters_without_unit_scale", "subject and all else that moves is beyond"),
        ("use_holdout", "subject is a holdout"),
        ("use_holdout_collection", "subject is a holdout"),
        ("use_shader_to_rgb", "of subject uses Shader to RGB"),
        ("use_shadow_catcher", "wall is a shadow catcher"),
    ],
)
def test_unsupported_feature_is_rejected_by_name(results_by_feature, feature, expected_message):
    assert expected_message in results_by_feature[feature]["error"]


@pytest.mark.parametrize(
    ("feature", "expected_rendered_values"),
    [
        ("animate_pass_index_in_nla_strip", "(instance id 7, depth 1.800 m)"),
        ("use_holdout_shader", "(instance id 0, depth inf m)"),
        ("use_ray_portal", "(instance id 0, depth 3.000 m)"),
    ],
)
def test_ray_casts_reject_wrong_depth_or_id(results_by_feature, feature, expected_rendered_values):
    message = results_by_feature[feature]["error"]
    assert "a ray cast hits subject (instance id 1, depth 1.800 m)" in message
    assert expected_rendered_values in message


def test_ground_truth_check_rejects_wrong_poses(tmp_path):
    message = run_in_blender(checks.check_shifted_poses, tmp_path / "scene")
    assert "the pose of subject in frame 4 differs" in message


def test_rig_in_centimeters_gives_cameras_and_depths_in_meters(cli, tmp_path):
    scene_path, rig_path = run_in_blender(
        checks.write_feature_scene, "use_centimeters", tmp_path / "scene"
    )
    render_flags = "--size", "32x18", "--frames", 9, "--quality", "draft", "--save-blend"
    cli("render", tmp_path / "raw", "--scene-files", scene_path, "--rig", rig_path, *render_flags)
    (scene,) = find_raw_scenes(tmp_path / "raw")
    clip = scene.get_clip("front")
    assert np.unique(next(clip.depths_m([0]))) == pytest.approx([1.8, 3])
    assert clip.T_world_camera[0, :3, 3] == pytest.approx([0, -2, 0])
    camera_layout = json_io.read_json(scene.directory / "camera_layout.json")
    assert np.allclose(camera_layout["front"]["c2w"], clip.T_world_camera)
    saved_poses = run_in_blender(checks.read_saved_poses, scene.directory / "scene.blend", 1)
    assert saved_poses["front"][:3, 3] == pytest.approx([0, -200, 0])
