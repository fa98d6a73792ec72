import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file
from scipy.spatial.transform import Rotation

from blenderobj_eval.dataset.reader import open_dataset
from blenderobj_eval.errors import DataError, UsageError
from blenderobj_eval.geometry.gauges import GAUGES
from blenderobj_eval.geometry.poses import build_pose, scale_translation
from blenderobj_eval.render.rig import compute_intrinsics
from blenderobj_eval.runs.latents import open_latents
from blenderobj_eval.storage import json_io, npz_io
from tests.editing import edit_json

T_MODEL_WORLD = build_pose(Rotation.from_rotvec([0.3, -1, 2]).as_matrix(), np.array([4.0, 5, 6]))


def write_pose_estimates(dataset_root, estimates_directory, drift_coefficient=0.0):
    """Write a pose estimate for each source clip of `dataset_root`, and return its directory.

    Each estimate is an .npz file in `estimates_directory`. It contains the ground-truth poses, with
    translations scaled by 0.25, transformed by `T_MODEL_WORLD`. The z coordinate is then offset by
    `drift_coefficient` × the squared frame index.
    """
    for case in open_dataset(dataset_root):
        T_model_source = T_MODEL_WORLD @ scale_translation(case.source.T_world_camera, 0.25)
        T_model_source[:, 2, 3] += drift_coefficient * np.arange(len(T_model_source)) ** 2
        npz_io.write_npz(
            estimates_directory / f"{case.source.directory.name}.npz", {"c2w": T_model_source}
        )
    return estimates_directory


def test_truth_estimator_writes_poses_relative_to_first_camera_and_prints_label(
    cli, dataset_root, latents_directory
):
    assert (
        "not an estimate"
        in cli("poses", dataset_root, "--latents", latents_directory, "--estimator", "truth").out
    )
    latents = open_latents(latents_directory)
    for case in open_dataset(dataset_root)[::4]:
        expected_source_poses, expected_target_poses = case.cameras("first_source")
        assert latents.estimate(case).estimator.name == "truth"
        assert np.array_equal(latents.source_K(case), case.source.K)
        np.testing.assert_allclose(latents.source_pose(case), expected_source_poses, atol=1e-12)
        for gauge in GAUGES:
            np.testing.assert_allclose(latents.pose(case, gauge), expected_target_poses, atol=1e-6)
    with pytest.raises(UsageError, match="first_frame"):
        latents.pose(case, "world")


def test_file_estimates_are_stored_untransformed_under_public_keys(
    cli, dataset_root, latents_directory, tmp_path
):
    cli(
        "poses",
        dataset_root,
        "--latents",
        latents_directory,
        "--estimates",
        write_pose_estimates(dataset_root, tmp_path / "estimates"),
    )
    case = open_dataset(dataset_root)["scene_001__traj002__traj000__slowmo"]
    provided_poses = np.load(tmp_path / "estimates/scene_001__traj002.npz")["c2w"]
    assert np.array_equal(
        load_file(latents_directory / case.record.source / "poses.safetensors")["cam_wm_c2w"],
        provided_poses,
    )
    stored_tensors = load_file(latents_directory / case.record.target / "poses.safetensors")
    gauge_suffixes = "", "__relative_time", "__first_frame", "__sim3"
    assert set(stored_tensors) == {f"cam_wm_c2w__from_traj002{suffix}" for suffix in gauge_suffixes}
    for T_model_target in stored_tensors.values():
        np.testing.assert_allclose(
            T_model_target,
            T_MODEL_WORLD @ scale_translation(case.target.T_world_camera, 0.25),
            atol=1e-6,
        )
    assert open_latents(latents_directory).estimate(case).scale == pytest.approx(0.25)


def test_target_poses_of_retiming_case_equal_source_estimate(
    cli, dataset_copy, latents_directory, tmp_path
):
    """Simulate an imported dataset, which has only retiming cases and no depth or object poses."""
    manifest = json.loads((dataset_copy / "manifest.json").read_text())
    for case_record in manifest["cases"]:
        case_record["target"] = (
            f"target/{case_record['source'][7:]}__{case_record['metadata']['pattern']}"
        )
    json_io.write_json(dataset_copy / "manifest.json", manifest)
    for file_name in ("depth.mkv", "instances.mkv", "object_poses.npz"):
        for path in dataset_copy.rglob(file_name):
            path.unlink()
    cli(
        "poses",
        dataset_copy,
        "--latents",
        latents_directory,
        "--estimates",
        write_pose_estimates(dataset_copy, tmp_path / "estimates", drift_coefficient=0.001),
    )
    latents = open_latents(latents_directory)
    for case in open_dataset(dataset_copy)[:7]:
        np.testing.assert_allclose(latents.pose(case), latents.source_pose(case), atol=1e-6)
        are_gauges_equal = np.allclose(
            latents.pose(case, "relative_time"), latents.pose(case), atol=1e-6
        )
        assert are_gauges_equal == (case.pattern == "forward")


@pytest.mark.slow
def test_inject_only_writes_new_pairs_and_removes_stale_keys(
    cli, read_directory_files, raw_root, dataset_copy, latents_directory, tmp_path
):
    cli(
        "poses",
        dataset_copy,
        "--latents",
        latents_directory,
        "--estimates",
        write_pose_estimates(dataset_copy, tmp_path / "estimates", drift_coefficient=0.001),
    )
    shutil.rmtree(tmp_path / "estimates")
    initial_files = read_directory_files(latents_directory)
    convert_arguments = "convert", raw_root, "--output-root", dataset_copy, "--no-validate"
    cli(
        *convert_arguments,
        "--keep-all-targets",
        "--traj-pairs",
        "traj000:traj002",
        "traj001:traj002",
    )
    with pytest.raises(DataError, match=r"has no cam_wm_c2w__from_traj000 .*--inject-only"):
        open_latents(latents_directory).pose(open_dataset(dataset_copy)[0])
    cli("poses", dataset_copy, "--latents", latents_directory, "--inject-only")
    target_tensors = [
        load_file(
            latents_directory
            / f"target/scene_000__traj00{trajectory_digit}__zigzag/poses.safetensors"
        )
        for trajectory_digit in "012"
    ]
    assert list(map(len, target_tensors)) == [0, 0, 8]
    assert not (latents_directory / "source/scene_000__traj002").exists()
    cli(*convert_arguments)
    cli("poses", dataset_copy, "--latents", latents_directory, "--inject-only")
    assert read_directory_files(latents_directory) == initial_files


def test_inject_only_reports_sources_without_estimate(cli, dataset_root, latents_directory):
    cli("poses", dataset_root, "--latents", latents_directory, "--inject-only", status=1)
    cli(
        "poses",
        dataset_root,
        "--latents",
        latents_directory,
        "--estimator",
        "truth",
        "--scene-stride",
        2,
    )
    stderr = cli(
        "poses", dataset_root, "--latents", latents_directory, "--inject-only", status=1
    ).err
    assert stderr.count("scene_001") == stderr.count("no stored estimate") == 3


def test_merged_shards_equal_unsharded_output(
    cli, read_directory_files, dataset_root, latents_directory, tmp_path
):
    cli("poses", dataset_root, "--latents", tmp_path / "unsharded", "--estimator", "truth")
    for shard_start in (1, 0):
        cli(
            "poses",
            dataset_root,
            "--latents",
            latents_directory,
            "--estimator",
            "truth",
            "--scene-start",
            shard_start,
            "--scene-stride",
            2,
        )
    assert read_directory_files(latents_directory) == read_directory_files(tmp_path / "unsharded")


def test_reading_target_poses_from_replaced_source_estimate_raises_stale_error(
    cli, dataset_root, latents_directory, tmp_path
):
    """Simulate a process that is killed between writing the source files and the target files."""
    cli("poses", dataset_root, "--latents", latents_directory, "--estimator", "truth")
    cli(
        "poses",
        dataset_root,
        "--latents",
        tmp_path / "new",
        "--estimates",
        write_pose_estimates(dataset_root, tmp_path / "estimates"),
    )
    shutil.copytree(tmp_path / "new/source", latents_directory / "source", dirs_exist_ok=True)
    with pytest.raises(DataError, match="stale"):
        open_latents(latents_directory).pose(open_dataset(dataset_root)[0])


@pytest.mark.parametrize(
    ("corrupt_poses", "expected_cause"),
    [
        (lambda T: {"poses": T}, "found: poses"),
        (lambda T: {"c2w": T[:8]}, "not (9, 4, 4)"),
        (lambda T: {"c2w": T[:, :3, :3]}, "has the shape (9, 3, 3)"),
        (lambda T: {"c2w": T, "dist_coeffs": np.full(4, 0.1)}, "dist_coeffs is"),
        (lambda T: {"c2w": T, "intrinsics": compute_intrinsics(128, 96)}, "another resolution"),
        (lambda T: {"c2w": T * np.nan}, "not finite"),
        (lambda T: {"c2w": T * [1, -1, 1, 1]}, "determinant"),
        (lambda T: {"c2w": T[[0] * 9]}, "estimated camera is static"),
        (lambda T: {"c2w": T, "intrinsics": np.eye(4)}, "intrinsics has the shape (4, 4)"),
    ],
)
def test_invalid_estimate_is_reported_and_other_sources_are_written(
    cli, dataset_root, latents_directory, tmp_path, corrupt_poses, expected_cause
):
    estimate_path = (
        write_pose_estimates(dataset_root, tmp_path / "estimates") / "scene_000__traj000.npz"
    )
    npz_io.write_npz(estimate_path, corrupt_poses(np.load(estimate_path)["c2w"]))
    stderr = cli(
        "poses",
        dataset_root,
        "--latents",
        latents_directory,
        "--estimates",
        estimate_path.parent,
        status=1,
    ).err
    assert expected_cause in stderr and "scene_000__traj000" in stderr and stderr.count("\n") == 2
    assert open_latents(latents_directory).pose(open_dataset(dataset_root)[7]).shape == (9, 4, 4)


def test_poses_rejects_source_with_static_camera(cli, dataset_copy, latents_directory):
    transforms_path = dataset_copy / "source/scene_000__traj001/transforms.json"
    transforms = json.loads(transforms_path.read_text())
    json_io.write_json(transforms_path, transforms | {"frames": transforms["frames"][:1] * 9})
    stderr = cli(
        "poses", dataset_copy, "--latents", latents_directory, "--estimator", "truth", status=1
    ).err
    assert "scene_000__traj001: the source camera is static" in stderr


@pytest.mark.parametrize(
    "arguments",
    [
        [],
        ["--estimator", "file"],
        ["--estimator", "truth", "--estimates", "."],
        ["--estimator", "truth", "--worldmirror-checkout", "."],
        ["--worldmirror-checkout", ".", "--worldmirror-size", "832x480"],
    ],
)
def test_invalid_estimator_options_are_usage_errors(
    cli, dataset_root, latents_directory, arguments
):
    cli("poses", dataset_root, "--latents", latents_directory, *arguments, status=2)
    assert not latents_directory.exists()


@pytest.mark.parametrize("axis_signs", [[1, 1, 1, 1], [1, -1, -1, 1]])
def test_world_to_camera_estimate_is_rejected(
    cli, dataset_root, latents_directory, tmp_path, axis_signs
):
    dataset = open_dataset(dataset_root)
    estimates_directory = tmp_path / "estimates"
    for clip in (
        dataset.get_clip(clip_directory)
        for clip_directory in dataset.list_clip_directories("source")
    ):
        T_camera_world = np.linalg.inv(clip.T_world_camera * axis_signs)
        npz_io.write_npz(
            estimates_directory / f"{clip.directory.name}.npz", {"c2w": T_camera_world}
        )
    stderr = cli(
        "poses",
        dataset_root,
        "--latents",
        latents_directory,
        "--estimates",
        estimates_directory,
        status=1,
    ).err
    assert stderr.count("appear to be world-to-camera") == 6


@pytest.mark.parametrize("axis_signs", [[1, 1, 1, 1], [1, -1, -1, 1]])
def test_axis_convention_check_is_robust_to_position_noise(
    cli, dataset_root, latents_directory, tmp_path, axis_signs
):
    dataset = open_dataset(dataset_root)
    estimates_directory = tmp_path / "estimates"
    rng = np.random.default_rng(0)
    for clip in (
        dataset.get_clip(clip_directory)
        for clip_directory in dataset.list_clip_directories("source")
    ):
        T_world_camera = clip.T_world_camera * axis_signs
        T_world_camera[:, :3, 3] += rng.normal(
            0, 0.25 * T_world_camera[:, :3, 3].std(0).max(), (len(T_world_camera), 3)
        )
        npz_io.write_npz(
            estimates_directory / f"{clip.directory.name}.npz", {"c2w": T_world_camera}
        )
    has_blender_axes = min(axis_signs) < 0
    stderr = cli(
        "poses",
        dataset_root,
        "--latents",
        latents_directory,
        "--estimates",
        estimates_directory,
        status=has_blender_axes,
    ).err
    assert stderr.count("Blender's") == (6 if has_blender_axes else 0)


def test_estimate_with_blender_axes_is_rejected(cli, dataset_root, latents_directory, tmp_path):
    for path in write_pose_estimates(dataset_root, tmp_path / "estimates").iterdir():
        npz_io.write_npz(path, {"c2w": np.load(path)["c2w"] * [1, -1, -1, 1]})
    stderr = cli(
        "poses",
        dataset_root,
        "--latents",
        latents_directory,
        "--estimates",
        tmp_path / "estimates",
        status=1,
    ).err
    assert stderr.count("Blender's") == 6


def test_estimates_are_converted_from_the_stated_convention_and_size(
    cli, dataset_root, latents_directory, tmp_path
):
    case = open_dataset(dataset_root)[0]
    for path in write_pose_estimates(dataset_root, tmp_path / "estimates").iterdir():
        T_camera_model = np.linalg.inv(np.load(path)["c2w"])[:, :3]
        K = compute_intrinsics(128, 96)
        npz_io.write_npz(path, {"c2w": T_camera_model, "intrinsics": K, "size": [128, 96]})
    options = "--estimates", tmp_path / "estimates", "--pose-convention", "w2c-opencv"
    cli("poses", dataset_root, "--latents", latents_directory, *options)
    latents = open_latents(latents_directory)
    expected_poses = T_MODEL_WORLD @ scale_translation(case.target.T_world_camera, 0.25)
    np.testing.assert_allclose(latents.pose(case), expected_poses, atol=1e-5)
    np.testing.assert_allclose(latents.source_K(case), case.source.K, atol=1e-5)


def test_estimate_is_stale_after_intrinsics_change(cli, dataset_copy, latents_directory):
    cli("poses", dataset_copy, "--latents", latents_directory, "--estimator", "truth")
    edit_json(
        open_dataset(dataset_copy)[0].source.get_path("transforms.json"),
        lambda transforms: transforms["frames"][0].update(fx=9),
    )
    with pytest.raises(DataError, match="stale"):
        open_latents(latents_directory).source_K(open_dataset(dataset_copy)[0])


@pytest.fixture
def convert_with_pairs(cli, raw_root, tmp_path):
    """A function that converts `raw_root` with the given trajectory pairs.

    The function returns the root directory of the resulting dataset.
    """

    def convert_pairs(*trajectory_pairs):
        options = "--no-validate", "--keep-all-targets", "--traj-pairs", *trajectory_pairs
        cli("convert", raw_root, "--output-root", tmp_path / "paired", *options)
        return tmp_path / "paired"

    return convert_pairs


@pytest.mark.slow
def test_inject_only_uses_cached_estimates_for_newly_selected_sources(
    cli,
    pop_call_counts,
    read_directory_files,
    convert_with_pairs,
    dataset_root,
    latents_directory,
    tmp_path,
):
    estimate_arguments = (
        "--estimates",
        write_pose_estimates(dataset_root, tmp_path / "estimates", drift_coefficient=0.001),
    )
    paired_dataset_root = convert_with_pairs("traj000:traj001")
    for shard_start in (0, 1):
        shard_arguments = "--scene-start", shard_start, "--scene-stride", 2
        assert (
            "2 other forward"
            in cli(
                "poses",
                paired_dataset_root,
                "--latents",
                latents_directory,
                *estimate_arguments,
                *shard_arguments,
            ).out
        )
    for trajectory_pairs in (["traj000:traj001"], ["traj001:traj000", "traj002:traj000"]):
        cli(
            "poses",
            convert_with_pairs(*trajectory_pairs),
            "--latents",
            latents_directory,
            "--inject-only",
        )
        cli("encode", paired_dataset_root, "--latents", latents_directory)
        cli("encode", paired_dataset_root, "--latents", latents_directory, "--check-tensors")
    cli("poses", paired_dataset_root, "--latents", tmp_path / "from_scratch", *estimate_arguments)
    cli("encode", paired_dataset_root, "--latents", tmp_path / "from_scratch")
    assert read_directory_files(latents_directory) == read_directory_files(
        tmp_path / "from_scratch"
    )


@pytest.mark.slow
def test_missing_estimate_file_of_unused_source_warns_and_deletes_stale_estimate(
    cli, convert_with_pairs, latents_directory, tmp_path
):
    paired_dataset_root = convert_with_pairs("traj000:traj001")
    cli("poses", paired_dataset_root, "--latents", latents_directory, "--estimator", "truth")
    estimates_directory = write_pose_estimates(paired_dataset_root, tmp_path / "estimates")
    warning_text = cli(
        "poses",
        paired_dataset_root,
        "--latents",
        latents_directory,
        "--estimates",
        estimates_directory,
    ).err
    assert "4 forward clips" in warning_text and "scene_000__traj001.npz" in warning_text
    assert open_latents(latents_directory).estimate(
        open_dataset(paired_dataset_root)[0]
    ).scale == pytest.approx(0.25)
    stderr = cli(
        "poses",
        convert_with_pairs("traj002:traj000"),
        "--latents",
        latents_directory,
        "--inject-only",
        status=1,
    ).err
    assert stderr.count("no stored estimate") == 2
