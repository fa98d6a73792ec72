"""Test `import raw --recover-depth` against the ground-truth depth of synthetic scenes."""

import os
import re
import shutil

import numpy as np
import pytest

import blenderobj_eval as bo
from benchmarks.estimates import measure_estimation_accuracy
from blenderobj_eval.dataset.clip import Clip
from blenderobj_eval.dataset.layout import LAYER_FILES
from blenderobj_eval.results.store import read_results
from tests.depth_estimation.conftest import FRAME_COUNT
from tests.editing import edit_json, edit_npz, edit_video
from tests.killing import hash_directory_files

CLIP_DIRECTORY = "scene_000/traj002/zigzag"


@pytest.fixture
def scene_copy_and_importer(textured_scene_directory, tmp_path, cli):
    """A writable copy of `textured_scene_directory`, and a function that runs `import raw` on it."""
    directory = shutil.copytree(textured_scene_directory, tmp_path / "copy")

    def run_import(*options, source_name="external", status=0):
        arguments = (
            directory / source_name,
            "--output-root",
            directory / "raw",
            "--link-mode",
            "copy",
        )
        key_arguments = ("--keys", directory / "keys.json") if source_name == "external" else ()
        return cli(
            "import", "raw", *arguments, *key_arguments, "--recover-depth", *options, status=status
        )

    return directory, run_import


@pytest.mark.slow
def test_estimated_depth_and_instance_ids_match_ground_truth_within_tolerance(
    textured_scene_directory,
):
    known_depth_fraction, correct_depth_fraction, mean_mask_iou = measure_estimation_accuracy(
        textured_scene_directory / "ground_truth/scene_000",
        textured_scene_directory / "raw/scene_000",
    )
    assert known_depth_fraction > 0.9 and correct_depth_fraction > 0.9 and mean_mask_iou > 0.8


@pytest.mark.slow
def test_textureless_floor_gets_unknown_depth_instead_of_sky_depth(textureless_floor_directory):
    _, correct_depth_fraction, mean_mask_iou = measure_estimation_accuracy(
        textureless_floor_directory / "ground_truth/scene_000",
        textureless_floor_directory / "raw/scene_000",
    )
    assert correct_depth_fraction > 0.7 and mean_mask_iou > 0.75
    ground_truth_clip, estimated_clip = (
        Clip(textureless_floor_directory / variant / CLIP_DIRECTORY)
        for variant in ("ground_truth", "raw")
    )
    is_floor = (np.array(list(ground_truth_clip.depths_m())) > 0) & (
        np.array(list(ground_truth_clip.instances())) == 0
    )
    floor_depths_m = np.array(list(estimated_clip.depths_m()))[is_floor]
    assert (floor_depths_m == -1).mean() > 0.9 and (floor_depths_m == 0).mean() < 0.01


@pytest.mark.slow
def test_region_metrics_exclude_pixels_of_unknown_depth(cli, textureless_floor_directory, tmp_path):
    cli(
        "convert",
        textureless_floor_directory / "raw",
        "--output-root",
        tmp_path / "dataset",
        "--patterns",
        "zigzag",
    )
    dataset = bo.open_dataset(tmp_path / "dataset")
    case = dataset[0]
    is_unknown = np.array(list(case.target.depths_m())) < 0
    predicted_frames = np.where(is_unknown[..., None], np.uint8(0), case.target.frames())
    metric_means = bo.evaluate(
        dataset[:1], {case.id: predicted_frames}, metrics=["psnr", "regions"]
    ).means()
    assert metric_means["psnr"] < 10
    assert {metric_means[f"psnr_{region}"] for region in ("seen", "unseen", "objects")} == {100}
    assert (
        0 < metric_means["coverage_seen"] + metric_means["coverage_unseen"] <= 1 - is_unknown.mean()
    )


@pytest.mark.slow
def test_camera_metric_with_sparse_depth_fits_ground_truth_but_not_noise(
    cli, textureless_floor_directory, tmp_path
):
    cli(
        "convert",
        textureless_floor_directory / "raw",
        "--output-root",
        tmp_path / "dataset",
        "--patterns",
        "zigzag",
    )
    dataset = bo.open_dataset(tmp_path / "dataset")[:1]
    case = dataset[0]
    ground_truth_frames = case.target.frames()
    noise_frames = np.random.default_rng(0).integers(0, 256, ground_truth_frames.shape, np.uint8)
    means_per_run = [
        bo.evaluate(dataset, {case.id: frames}, metrics=["camera"]).means()
        for frames in (ground_truth_frames, noise_frames)
    ]
    assert [run_means["camera_fitted_share"] for run_means in means_per_run] == [1, 0]


@pytest.mark.slow
def test_scores_with_estimated_depth_match_rendered_depth_and_are_labeled(
    cli, textured_scene_directory, tmp_path
):
    values_by_variant = {}
    for variant in ("ground_truth", "raw"):
        dataset_directory, output_directory = tmp_path / variant / "dataset", tmp_path / variant
        cli(
            "convert",
            textured_scene_directory / variant,
            "--output-root",
            dataset_directory,
            "--patterns",
            "bullettime_8",
        )
        for baseline_name in ("codec", "retime", "warp"):
            cli(
                "baseline",
                dataset_directory,
                baseline_name,
                "--out",
                output_directory / baseline_name,
            )
        run_directories = (
            output_directory / "codec",
            output_directory / "retime",
            output_directory / "warp",
        )
        score_output = cli(
            "score",
            dataset_directory,
            *run_directories,
            "--metrics",
            "psnr",
            "regions",
            "success",
            "--out",
            output_directory / "results",
        )
        cli("report", output_directory / "results", "--out", output_directory / "report")
        results, is_estimated = read_results(output_directory / "results"), variant == "raw"
        assert (
            bo.open_dataset(dataset_directory).manifest.preprocessing.estimated_depth
            == is_estimated
        )
        assert ("Depth is estimated" in score_output.out) == is_estimated
        assert (
            "estimated" in (output_directory / "report/tables/protocol.txt").read_text()
        ) == is_estimated
        assert ("depth" in results.protocol.settings["success"]) == is_estimated
        assert (
            "computed from estimated depth"
            in (output_directory / "report/tables/leaderboard.tex").read_text()
        ) == is_estimated
        assert "depth" not in results.protocol.settings["psnr"]
        assert ("estimated" in results.runs[2].label) == is_estimated
        values_by_variant[variant] = [
            score.values for score in results.scores if score.run != "warp"
        ]
    for column, tolerance in {"psnr_seen": 1, "camera_accuracy": 0.1, "success": 0.1}.items():
        ground_truth_values, estimated_values = (
            [values[column] for values in values_by_variant[variant]]
            for variant in values_by_variant
        )
        assert estimated_values == pytest.approx(ground_truth_values, abs=tolerance)


@pytest.mark.slow
def test_rerun_uses_the_cache_and_restores_a_deleted_estimate_identically(scene_copy_and_importer):
    directory, run_import = scene_copy_and_importer
    hashes_before = hash_directory_files(directory / "raw")
    depth_path = directory / "raw" / CLIP_DIRECTORY / "depth.mkv"
    original_inode = os.stat(depth_path).st_ino
    assert "shapes for 3 of 3 objects" in run_import().out
    assert (
        os.stat(depth_path).st_ino == original_inode
        and hash_directory_files(directory / "raw") == hashes_before
    )
    depth_path.unlink()
    run_import("--workers", 1)
    assert hash_directory_files(directory / "raw") == hashes_before


@pytest.mark.slow
def test_recover_depth_skips_scene_with_rendered_depth(scene_copy_and_importer):
    directory, run_import = scene_copy_and_importer
    shutil.rmtree(directory / "raw")
    assert "already have rendered depth: scene_000" in run_import(source_name="ground_truth").err
    assert not Clip(directory / "raw" / CLIP_DIRECTORY).is_estimated("depth.mkv")


def remove_all_but_one_bullet_time_clip(scene_directory):
    """Delete all but one of the bullet-time clips of `traj001` in `scene_directory`."""
    for clip_directory in list(scene_directory.glob("traj001/bullettime_*"))[1:]:
        shutil.rmtree(clip_directory)


def increment_clip_focal_length(scene_directory):
    def increment_focal_length(transforms):
        transforms["camera"]["K"][0][0] += 1

    edit_json(scene_directory / "traj002/zigzag/transforms.json", increment_focal_length)


def set_out_of_range_instance_ids(scene_directory):
    for path in scene_directory.rglob("object_poses.npz"):
        edit_npz(path, lambda arrays: arrays.update(instance_ids=[1, 2, 300]))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("invalidate_scene", "expected_pattern"),
    [
        (
            remove_all_but_one_bullet_time_clip,
            "traj001: needs bullet-time clips of at least 2 scene frames",
        ),
        (
            lambda scene_directory: (scene_directory / "traj000/slowmo/object_poses.npz").unlink(),
            "has no object_poses",
        ),
        (
            increment_clip_focal_length,
            r"zigzag/transforms\.json: differs from \S+ in its intrinsics \(by up to ",
        ),
        (set_out_of_range_instance_ids, "instance_ids from 1 to 255"),
    ],
)
def test_unsupported_scene_is_rejected_before_estimation(
    scene_copy_and_importer, invalidate_scene, expected_pattern
):
    directory, run_import = scene_copy_and_importer
    shutil.rmtree(directory / "raw")
    invalidate_scene(directory / "external/scene_000")
    assert re.search(expected_pattern, run_import(status=1).err)
    assert not list((directory / "raw").rglob("depth.mkv"))


@pytest.mark.slow
def test_estimates_are_removed_when_inputs_change_or_rendered_depth_is_imported(
    cli, scene_copy_and_importer
):
    directory, run_import = scene_copy_and_importer
    increment_clip_focal_length(directory / "external/scene_000")
    output_arguments = "--output-root", directory / "raw", "--link-mode", "copy"
    shutil.copytree(directory / "raw", directory / "before")
    result = cli(
        "import",
        "raw",
        directory / "external",
        *output_arguments,
        "--keys",
        directory / "keys.json",
    )
    assert "deleted the estimated depth of scene_000" in result.err
    assert not [
        path
        for layer_file_name in LAYER_FILES
        for path in (directory / "raw").rglob(layer_file_name)
    ]
    assert Clip(directory / "raw" / CLIP_DIRECTORY).checksums == {}
    stderr = cli(
        "select-pairs", directory / "raw", "--report", directory / "pairs.json", status=1
    ).err
    assert "run your `import raw` again with --recover-depth" in stderr

    shutil.rmtree(directory / "raw")
    (directory / "before").rename(directory / "raw")
    run_import(source_name="ground_truth")
    assert not any(map(Clip(directory / "raw" / CLIP_DIRECTORY).is_estimated, LAYER_FILES))


@pytest.mark.slow
def test_recover_depth_writes_no_depth_for_scene_with_truncated_video(scene_copy_and_importer):
    directory, run_import = scene_copy_and_importer
    shutil.rmtree(directory / "raw")
    edit_video(directory / "external" / CLIP_DIRECTORY / "rgb_video.mp4", lambda frames: frames[:3])
    expected_message = "transforms.json: has 17 cameras, but rgb_video.mp4 has 3 frames"
    assert f"{CLIP_DIRECTORY}/{expected_message}" in run_import(status=1).err
    assert not list((directory / "raw").rglob("depth.mkv"))


@pytest.mark.slow
def test_recover_depth_rejects_scene_with_depth_in_only_some_clips(scene_copy_and_importer):
    directory, run_import = scene_copy_and_importer
    shutil.rmtree(directory / "raw")
    shutil.copy(
        directory / "ground_truth" / CLIP_DIRECTORY / "depth.mkv",
        directory / "external" / CLIP_DIRECTORY,
    )
    assert "has no rendered depth.mkv, but other clips" in run_import(status=1).err


def test_select_pairs_without_depth_suggests_the_import_command(cli, raw_copy, tmp_path):
    for path in list(raw_copy.glob("scene_000/*/*/depth.mkv")):
        path.unlink()
    for trajectory_name in ("traj001", "traj002"):
        shutil.rmtree(raw_copy / "scene_001" / trajectory_name)
    stderr = cli("select-pairs", raw_copy, "--report", tmp_path / "pairs.json", status=1).err
    assert f"import raw {raw_copy} --output-root RAW --recover-depth" in stderr
    assert "scene_001: a pair needs two trajectories" in stderr


@pytest.mark.slow
def test_constant_object_scale_preserves_scores_and_varying_scale_is_rejected(
    cli, scene_copy_and_importer
):
    directory, _ = scene_copy_and_importer

    def score_with_scale(directory_name, scale):
        """Return the metric means for a copy of the scene with scaled object poses.

        The scene is copied to `directory_name`, and each `T_world_object` is multiplied elementwise
        by `scale`.
        """
        raw_directory = shutil.copytree(directory / "ground_truth", directory / directory_name)
        for path in raw_directory.rglob("*.npz"):
            edit_npz(
                path, lambda arrays: arrays.update(T_world_object=arrays["T_world_object"] * scale)
            )
        dataset_directory = directory / f"{directory_name}.d"
        cli(
            "convert",
            raw_directory,
            "--output-root",
            dataset_directory,
            "--patterns",
            "zigzag",
            "--no-validate",
        )
        dataset = bo.open_dataset(dataset_directory)[:1]
        return bo.evaluate(
            dataset, lambda case: case.target.frames(lossless=False), metrics=["regions", "success"]
        ).means()

    assert score_with_scale("scaled", [0.5, 2, 0.1, 1]) == pytest.approx(
        score_with_scale("rigid", 1), abs=1e-3
    )
    varying_scale = np.linspace([1, 1, 1, 1], [2, 2, 2, 1], FRAME_COUNT)[:, None, None]
    with pytest.raises(bo.BlenderObjError, match="object 1 changes its scale"):
        score_with_scale("growing", varying_scale)
