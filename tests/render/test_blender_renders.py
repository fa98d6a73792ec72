"""Test real Cycles renders, at the smallest sizes that can verify each property."""

import shutil

import numpy as np
import psutil
import pytest
from PIL import Image

import blenderobj_eval as bo
from blenderobj_eval.builder.convert import convert_renders
from blenderobj_eval.dataset.raw import find_raw_scenes
from blenderobj_eval.execution.executor import Shard
from blenderobj_eval.geometry import intrinsics, poses
from blenderobj_eval.render import rig
from blenderobj_eval.render.options import RenderOptions
from blenderobj_eval.render.pipeline import render_scenes
from blenderobj_eval.score.baselines import write_baseline
from blenderobj_eval.storage import json_io
from tests import killing
from tests.editing import edit_json, flip_bit
from tests.render import blender_checks as checks
from tests.render.blender_checks import run_in_blender

pytestmark = pytest.mark.render
TINY_RENDER_FLAGS = ("--size", "32x20", "--frames", 9, "--quality", "draft")


def test_rendered_layers_match_analytic_geometry(tmp_path):
    size = 416, 240
    pixel_coordinates = np.stack(np.meshgrid(*map(np.arange, size)), -1)
    intrinsics_matrices = (
        rig.compute_intrinsics(*size),
        intrinsics.build_intrinsics(fx=230, fy=250, cx=190, cy=131),
        intrinsics.build_intrinsics(fx=240, fy=225, cx=220, cy=112),
    )
    for T_world_camera, K, layers in run_in_blender(
        checks.render_marker_scene, size, intrinsics_matrices, tmp_path
    ):
        srgb_values = layers["rgb"][..., :1] / 255
        linear_values = np.where(
            srgb_values < 0.04045, srgb_values / 12.92, ((srgb_values + 0.055) / 1.055) ** 2.4
        )
        marker_position_m = poses.transform_points(
            poses.invert_pose(T_world_camera), checks.MARKER_POSITION_M
        )
        # A sphere projects to an ellipse, whose center is slightly further from the principal point
        # than the projection of the sphere's center.
        marker_position_m[2] -= checks.MARKER_RADIUS_M**2 / marker_position_m[2]
        assert np.abs(intrinsics.project_points(K, marker_position_m) - K[:2, 2]).max() > 30
        assert (
            np.abs(
                (linear_values * pixel_coordinates).sum((0, 1)) / linear_values.sum()
                - intrinsics.project_points(K, marker_position_m)
            ).max()
            < 0.1
        )

        world_points_m = poses.transform_points(
            T_world_camera,
            intrinsics.unproject_pixels(K, pixel_coordinates, layers["depth_mm"] / 1000),
        )
        surface_distances_m = [
            world_points_m[..., 2],
            np.linalg.norm(world_points_m - checks.MARKER_POSITION_M, axis=-1)
            - checks.MARKER_RADIUS_M,
            np.linalg.norm(world_points_m - checks.BALL_POSITION_M, axis=-1) - checks.BALL_RADIUS_M,
        ]
        assert set(np.unique(layers["instances"])) == {0, 1, 2}
        assert (
            np.abs(np.choose(layers["instances"], surface_distances_m))[
                layers["depth_mm"] > 0
            ].max()
            < 0.002
        )


@pytest.fixture(scope="module")
def rendered_directory(tmp_path_factory):
    """A directory with the `raw` render and the `dataset` of one draft-quality scene."""
    directory = tmp_path_factory.mktemp("real")
    render_scenes(
        directory / "raw", RenderOptions(size="208x120", frames=9, quality="draft"), Shard(count=1)
    )
    convert_renders(directory / "raw", directory / "dataset")
    return directory


def test_patterns_share_identical_frames_and_objects_are_visible(rendered_directory):
    (scene,) = find_raw_scenes(rendered_directory / "raw")
    forward_frames = scene.get_clip("traj001").frames()
    assert np.array_equal(scene.get_clip("traj001", "zigzag").frames()[:5], forward_frames[:5])
    assert np.array_equal(scene.get_clip("traj001", "bullettime_7").frames()[7], forward_frames[7])
    assert not np.array_equal(
        scene.get_clip("traj001", "bullettime_7").frames()[6], forward_frames[6]
    )
    assert json_io.read_json(scene.directory / "metadata.json")["shortfalls"] == []
    visible_instance_ids = {
        int(instance_id)
        for instance_map in scene.get_clip("traj001").instances()
        for instance_id in np.unique(instance_map)
    }
    all_instance_ids = {0, *scene.get_clip("traj001").object_poses.instance_ids}
    assert visible_instance_ids <= all_instance_ids and len(visible_instance_ids) > 0.9 * len(
        all_instance_ids
    )


def test_baselines_on_cycles_render_have_expected_psnr_time_and_camera_errors(rendered_directory):
    dataset = bo.open_dataset(rendered_directory / "dataset").filter(
        patterns=["backward", "bullettime_4"]
    )
    run_directories = [rendered_directory / name for name in ("copy", "retime", "warp", "codec")]
    for run_directory in run_directories:
        write_baseline(dataset, run_directory.name, run_directory)
    result = bo.evaluate(dataset, run_directories, metrics=["psnr", "time", "camera"])
    codec_means = result.means("codec")
    assert min(codec_means["time_measurable_share"], codec_means["camera_measurable_share"]) >= 0.9
    assert min(codec_means["time_accuracy"], codec_means["camera_accuracy"]) >= 0.98
    assert (
        codec_means["time_error_frames"] < 0.25
        and codec_means["rotation_error_deg"] < 0.2
        and codec_means["translation_error_m"] < 0.01
    )
    assert result.means("warp")["psnr"] > result.means("retime")["psnr"] + 1
    for case in dataset:
        expected_rotation_error_deg = poses.compute_rotation_angle_deg(*case.cameras()).mean()
        assert result.by_case["copy"][case.id]["rotation_error_deg"] == pytest.approx(
            expected_rotation_error_deg, abs=1
        )


def test_ground_truth_of_another_pattern_gives_expected_time_error(rendered_directory):
    dataset = bo.open_dataset(rendered_directory / "dataset")
    cases = dataset.filter(patterns="forward")
    means = bo.evaluate(
        cases,
        lambda case: dataset[case.id.replace("forward", "backward")].target.frames(),
        metrics=["time"],
    ).means()
    assert means["time_error_frames"] == pytest.approx(40 / 9, abs=0.5)


def test_render_into_existing_raw_directory_modifies_no_file(cli, rendered_directory):
    hashes_before = killing.hash_directory_files(rendered_directory / "raw")
    assert (
        "other settings (width 208 instead of 32, height 120 instead of 20)"
        in cli("render", rendered_directory / "raw", *TINY_RENDER_FLAGS, status=1).err
    )
    cli(
        "render",
        rendered_directory / "raw",
        "--scenes",
        1,
        "--size",
        "208x120",
        "--frames",
        9,
        "--quality",
        "draft",
    )
    assert killing.hash_directory_files(rendered_directory / "raw") == hashes_before


def test_killed_render_resumes_to_identical_files(cli, tmp_path):
    cli("render", tmp_path / "uninterrupted", "--scenes", 2, *TINY_RENDER_FLAGS)
    shutil.rmtree(tmp_path / "uninterrupted/scene_000")
    cli_arguments = (
        "render",
        tmp_path / "resumed",
        "--scene-start",
        1,
        "--scenes",
        1,
        *TINY_RENDER_FLAGS,
    )
    assert (
        killing.kill_command_repeatedly(
            cli_arguments, tmp_path / "resumed", attempt_count=4, max_new_files=90
        )
        >= 3
    )
    cli(*cli_arguments)
    assert killing.hash_directory_files(tmp_path / "resumed") == killing.hash_directory_files(
        tmp_path / "uninterrupted"
    )
    (tmp_path / "resumed/scene_001/traj002/slowmo/depth.mkv").unlink()
    assert "delete the clip directory" in cli(*cli_arguments, status=1).err
    shutil.rmtree(tmp_path / "resumed/scene_001/traj002/slowmo")
    cli(*cli_arguments)
    assert killing.hash_directory_files(tmp_path / "resumed") == killing.hash_directory_files(
        tmp_path / "uninterrupted"
    )


def test_user_assets_are_simulated_and_scaled_to_fit(cli, tmp_path):
    assets_directory = tmp_path / "assets"
    assets_directory.mkdir()
    (assets_directory / "tiny_spike.obj").write_text(
        "v 0 0 0\nv .001 0 0\nv 0 .001 0\nv 0 0 .001\nf 1 3 2\nf 1 2 4\nf 2 3 4\nf 3 1 4\n"
    )
    run_in_blender(checks.write_two_cube_glb, assets_directory / "two-boxes.glb")
    shutil.copy(
        assets_directory / "two-boxes.glb",
        assets_directory / "8476c4170df24cf5bbe6967222d1a42d.glb",
    )
    (assets_directory / "broken.glb").write_bytes(b"not a mesh")
    cli_arguments = (
        "render",
        tmp_path / "raw",
        "--scenes",
        1,
        "--assets",
        assets_directory,
        "--size",
        "96x56",
        "--frames",
        9,
        "--quality",
        "draft",
    )
    assert "broken.glb" in cli(*cli_arguments, status=1).err
    (assets_directory / "broken.glb").unlink()
    cli(*cli_arguments)
    (scene,) = find_raw_scenes(tmp_path / "raw")
    assert "tiny spike" in scene.read_description() and "two boxes" in scene.read_description()
    assert "an object" in scene.read_description() and "8476" not in scene.read_description()
    area_fractions = np.bincount(np.ravel(list(scene.get_clip("traj001").instances()))) / (
        9 * 96 * 56
    )
    assert (
        len(area_fractions) > 5 and area_fractions[1:].min() > 0 and area_fractions[1:].max() < 0.05
    )


def test_resuming_with_changed_textures_or_materials_is_rejected(cli, tmp_path):
    (assets_directory := tmp_path / "assets").mkdir()
    (assets_directory / "spike.obj").write_text(
        "mtllib paint.mtl\nv 0 0 0\nv 1 0 0\nv 0 1 0\nv 0 0 1\nvt 0 0\nusemtl paint\n"
        "f 1/1 3/1 2/1\nf 1/1 2/1 4/1\nf 2/1 3/1 4/1\nf 3/1 1/1 4/1\n"
    )
    (assets_directory / "paint.mtl").write_text("newmtl paint\nmap_Kd paint.png\n")
    (rig_path := tmp_path / "rig.toml").write_text(
        'source = "a"\n[paths.a]\nkeyframes = [{eye = [0, -2, 1]}]\n'
        "[paths.b]\nkeyframes = [{eye = [1, -1, 1]}]\n"
    )
    cli_arguments = (
        "render",
        tmp_path / "raw",
        "--scenes",
        1,
        "--assets",
        assets_directory,
        "--rig",
        rig_path,
        *TINY_RENDER_FLAGS,
    )
    assert "paint.png; restore the files" in cli(*cli_arguments, status=1).err
    Image.new("RGB", (2, 2), "red").save(assets_directory / "paint.png")
    cli(*cli_arguments)
    expected_hashes = killing.hash_directory_files(tmp_path / "raw")
    shutil.rmtree(tmp_path / "raw/scene_000/b")
    Image.new("RGB", (2, 2), "blue").save(assets_directory / "paint.png")
    assert "texture file has changed" in cli(*cli_arguments, status=1).err
    Image.new("RGB", (2, 2), "red").save(assets_directory / "paint.png")
    cli(*cli_arguments)
    assert killing.hash_directory_files(tmp_path / "raw") == expected_hashes
    (assets_directory / "paint.mtl").write_text("newmtl paint\nKd 0 1 0\n")
    assert "other settings (assets)" in cli(*cli_arguments, status=1).err


def test_render_warning_names_only_the_trajectory_with_no_moving_object_in_view(cli, tmp_path):
    (rig_path := tmp_path / "rig.toml").write_text(
        'source = "good"\n[paths.good]\nkeyframes = [{eye = [0, -1.5, 1]}]\n'
        "[paths.reversed]\nkeyframes = [{eye = [0, -1.5, 1], look_at = [0, -3, 1]}]\n"
    )
    stderr = cli(
        "render", tmp_path / "raw", "--scenes", 1, "--rig", rig_path, *TINY_RENDER_FLAGS
    ).err
    assert "nothing that moves is in view of reversed;" in stderr


def test_cell_cache_of_a_killed_render_is_not_reused_for_another_seed(cli, tmp_path):
    cli_arguments = "render", tmp_path / "raw", "--scenes", 1, *TINY_RENDER_FLAGS
    process = killing.start_cli(*cli_arguments, "--seed", 1)
    killing.wait_until(
        lambda: len(list(tmp_path.glob("raw/.blenderobj/*.cells/*.npz"))) > 3, "cells"
    )
    worker_processes = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    process.communicate()
    killing.assert_processes_exited(worker_processes)

    manifest_path = tmp_path / "raw/scene_000/render_manifest.json"
    edit_json(manifest_path, lambda manifest: manifest.update(blender="4.2.0"))
    assert "was started with Blender 4.2.0" in cli(*cli_arguments, "--seed", 1, status=1).err
    shutil.rmtree(tmp_path / "raw/scene_000")
    cli(*cli_arguments, "--seed", 2)
    # Keep the simulation, and render every frame again.
    ignore_clips = shutil.ignore_patterns("traj*")
    shutil.copytree(tmp_path / "raw/scene_000", tmp_path / "fresh/scene_000", ignore=ignore_clips)
    cli("render", tmp_path / "fresh", "--scenes", 1, "--seed", 2, *TINY_RENDER_FLAGS)
    assert killing.hash_directory_files(tmp_path / "raw") == killing.hash_directory_files(
        tmp_path / "fresh"
    )
    assert not list(tmp_path.glob("raw/.blenderobj/*.cells"))
    flip_bit(tmp_path / "raw/scene_000/traj001/zigzag/depth.mkv")
    assert "has changed since its checksum" in cli(*cli_arguments, "--seed", 2, status=1).err


def test_demo_writes_a_report_and_is_idempotent(cli, tmp_path):
    cli_arguments = "demo", "--out", tmp_path, "--scenes", 1, "--size", "64x36", "--frames", 9
    assert "Reported 4 runs on 21 cases" in cli(*cli_arguments).out
    hashes_before = killing.hash_directory_files(tmp_path)
    cli(*cli_arguments)
    assert (
        killing.hash_directory_files(tmp_path) == hashes_before
        and "report/index.html" in hashes_before
    )
