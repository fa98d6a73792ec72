"""Test real renders of the moves suite, of a rig file and of scene files."""

import numpy as np
import pytest

import blenderobj_eval as bo
from blenderobj_eval.dataset.raw import find_raw_scenes
from blenderobj_eval.geometry import intrinsics, poses
from blenderobj_eval.storage import directory_listing, json_io
from tests import killing
from tests.render import blender_checks as checks
from tests.render.blender_checks import run_in_blender

pytestmark = pytest.mark.render
TINY_RENDER_FLAGS = "--size", "48x28", "--frames", 9, "--quality", "draft"
GLB_FILE_NAME = "8476c4170df24cf5bbe6967222d1a42d.glb"


def test_moves_suite_pipeline_gives_grouped_cases_report_tables_and_saved_blend_poses(
    cli, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    render_result = cli(
        "render", "raw", "--suite", "moves-v1", "--scenes", 1, *TINY_RENDER_FLAGS, "--save-blend"
    )
    assert "scene.blend" in render_result.err and "fill" not in render_result.err
    assert (
        "suite moves-v1 instead of orbit-v1"
        in cli("render", "raw", "--scene-start", 1, *TINY_RENDER_FLAGS, status=1).err
    )
    assert "lists its cases" in cli("build", "raw", "--output-root", "d", "--top", 1, status=2).err
    assert "20 cases" in cli("build", "raw", "--output-root", "d").out
    dataset = bo.open_dataset("d")
    assert dataset.manifest.protocol.slowmo_rounding == "ceil"
    assert len(dataset.filter("time_only")) == len(dataset.filter("same_path")) == 5
    for case in dataset.filter(patterns="forward"):
        assert np.array_equal(case.source.frames([0]), case.target.frames([0]))
        assert case.groups["setting"] == "room" and case.groups["move"] in case.subsets

    cli("baseline", "d", "copy", "--out", "copy")
    cli("score", "d", "copy", "--metrics", "psnr", "--out", "results")
    cli("report", "results", "--out", "report")
    tables_by_grouping = {
        name: (tmp_path / f"report/tables/by_{name}.md").read_text()
        for name in ("move", "size", "subset")
    }
    assert "arc" in tables_by_grouping["move"] and "arc" not in tables_by_grouping["subset"]
    assert (
        tables_by_grouping["size"].index("small")
        < tables_by_grouping["size"].index("medium")
        < tables_by_grouping["size"].index("large")
    )

    clip = find_raw_scenes(tmp_path / "raw")[0].get_clip("arc_left")
    saved_poses_by_instance_id = run_in_blender(
        checks.read_saved_poses, tmp_path / "raw/scene_000/scene.blend", 6
    )
    assert np.allclose(
        saved_poses_by_instance_id["arc_left"] @ poses.T_OPENCV_BLENDER,
        clip.T_world_camera[6],
        atol=1e-5,
    )
    saved_object_poses = [
        saved_poses_by_instance_id[instance_id] for instance_id in clip.object_poses.instance_ids
    ]
    assert np.allclose(saved_object_poses, clip.object_poses.T_world_object[6], atol=1e-5)


def test_zoom_only_rig_renders_and_occluded_camera_is_reported(cli, tmp_path):
    (rig_path := tmp_path / "rig.toml").write_text("""
        source = "wide"
        paths.wide.keyframes = [{eye = [0, -2, 1]}]
        paths.zoom.keyframes = [{eye = [0, -2, 1]}, {eye = [0, -2, 1], fov_deg = 25}]
        paths.wall.keyframes = [{eye = [0, -3.1, 2.3], look_at = [0, -4, 2.3]}]
    """)
    render_arguments = (
        "render",
        tmp_path / "raw",
        "--rig",
        rig_path,
        "--scenes",
        1,
        *TINY_RENDER_FLAGS,
    )
    assert "scene_000: something blocks the camera of wall\n" in cli(*render_arguments).err
    cli("build", tmp_path / "raw", "--output-root", tmp_path / "d")
    zoom_case = bo.open_dataset(tmp_path / "d")["scene_000__wide__zoom__forward"]
    wide_object_fraction, zoomed_object_fraction = (
        (next(clip.instances([8])) > 0).mean() for clip in (zoom_case.source, zoom_case.target)
    )
    assert zoomed_object_fraction > 1.5 * wide_object_fraction > 0.2
    rig_path.write_text(rig_path.read_text() + "# a comment")
    cli(*render_arguments)
    rig_path.write_text(rig_path.read_text().replace("25", "26"))
    assert "other settings (rig)" in cli(*render_arguments, status=1).err


@pytest.fixture(scope="module")
def scene_file_directory(tmp_path_factory):
    """A directory with the scene files that `write_animated_scene_files` writes."""
    directory = tmp_path_factory.mktemp("scene_files")
    run_in_blender(checks.write_animated_scene_files, directory)
    return directory


def unproject_object_pixels(clip, frame_index, object_index):
    """Return the 3D points of the object `object_index` that `clip` shows at `frame_index`.

    The points are in the object's coordinate frame, in meters.
    """
    object_mask = (
        next(clip.instances([frame_index])) == clip.object_poses.instance_ids[object_index]
    )
    points = intrinsics.unproject_pixels(
        clip.K[frame_index],
        np.argwhere(object_mask)[:, ::-1],
        next(clip.depths_m([frame_index]))[object_mask],
    )
    T_object_world = poses.invert_pose(clip.object_poses.T_world_object[frame_index, object_index])
    return poses.transform_points(T_object_world @ clip.T_world_camera[frame_index], points)


def test_scene_files_render_with_correct_ids_and_poses(cli, scene_file_directory, tmp_path):
    hashes_before = killing.hash_directory_files(scene_file_directory)
    raw_directory = tmp_path / "raw"
    scene_paths = [
        scene_file_directory / name for name in ("toy_shop_v2.blend", GLB_FILE_NAME, "jelly.blend")
    ]
    render_result = cli(
        "render", raw_directory, "--scene-files", *scene_paths, *TINY_RENDER_FLAGS, "--save-blend"
    )
    # The embedded script or driver would have created a file if it had run.
    assert killing.hash_directory_files(scene_file_directory) == hashes_before
    assert "scene_002 (jelly.blend): all that moves in it deforms" in render_result.err
    shop_scene, glb_scene, jelly_scene = find_raw_scenes(raw_directory)
    assert shop_scene.read_description() == "An animated toy shop."
    assert glb_scene.read_description().startswith(
        "An animated scene, in the middle of a town's street"
    )

    half_sizes_by_name = {"brick": (15, 9, 15), "crate.001": (10, 10, 10), "falling": (12, 12, 12)}
    for scene, rigid_object_names in (
        (shop_scene, list(half_sizes_by_name)),
        (glb_scene, ["brick"]),
        (jelly_scene, []),
    ):
        object_names = [
            object_record["name"]
            for object_record in json_io.read_json(scene.directory / "objects.json")["objects"]
        ]
        clip = scene.get_clip("traj002", "backward")
        assert object_names == [
            *rigid_object_names,
            "ball",
        ] and clip.object_poses.deforming_ids == (len(object_names),)
        assert set(np.unique(list(clip.instances()))) == set(range(len(object_names) + 1))
        units_per_m = json_io.read_json(scene.directory / "metadata.json")["S_file_world"][0][0]
        # Every pixel of a box unprojects onto one of its faces.
        for object_index, name in enumerate(rigid_object_names):
            points = np.vstack(
                [
                    unproject_object_pixels(clip, frame_index, object_index)
                    for frame_index in range(9)
                ]
            )
            face_distances_m = np.abs(points) - np.divide(half_sizes_by_name[name], units_per_m)
            assert np.abs(face_distances_m.max(1)).max() < 0.003
    fall_distance_m = -np.diff(
        shop_scene.get_clip("traj000").object_poses.T_world_object[[0, 8], 2, 2, 3]
    )
    units_per_m = json_io.read_json(shop_scene.directory / "metadata.json")["S_file_world"][0][0]
    assert fall_distance_m * units_per_m == pytest.approx(200 / 2 * (8 / 30) ** 2, rel=0.1)

    cli("build", raw_directory, "--output-root", tmp_path / "d")
    cases = bo.open_dataset(tmp_path / "d").filter(patterns="backward")
    metric_names = ["success", "regions", "flicker"]
    result = bo.evaluate(
        cases, lambda case: case.target.frames(), name="truth", metrics=metric_names
    )
    jelly_scores = result.by_case["truth"][cases.filter(scenes=["scene_002"])[0].id]
    assert (
        jelly_scores["flicker"] == 0
        and jelly_scores["time_accuracy"] is jelly_scores["object_accuracy"] is None
    )


def test_render_error_names_each_invalid_scene_file_and_writes_no_scene(
    cli, scene_file_directory, tmp_path
):
    (tmp_path / "truncated.blend").write_bytes(
        (scene_file_directory / "jelly.blend").read_bytes()[:5000]
    )
    (tmp_path / "truncated.glb").write_bytes(
        (scene_file_directory / GLB_FILE_NAME).read_bytes()[:500]
    )
    scene_paths = (
        scene_file_directory / "still.blend",
        tmp_path / "truncated.blend",
        tmp_path / "truncated.glb",
    )
    stderr = cli(
        "render", tmp_path / "raw", "--scene-files", *scene_paths, *TINY_RENDER_FLAGS, status=1
    ).err
    assert "still.blend: no object moves" in stderr
    assert (
        "truncated.blend: Blender" in stderr
        and "truncated.glb: Blender can't import the file" in stderr
    )
    assert directory_listing.list_subdirectories(tmp_path / "raw") == []
