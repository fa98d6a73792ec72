"""Test that commands and readers reject corrupted data."""

import shutil

import numpy as np
import pytest

import blenderobj_eval as bo
from blenderobj_eval.export import bundle
from blenderobj_eval.storage import hashing, json_io
from tests import samples
from tests.editing import edit_json, edit_npz, flip_bit, replace_video
from tests.encode import fake_networks
from tests.killing import hash_directory_files

CASE_ID = "scene_000__traj000__traj001__forward"
CHECKSUM_ERROR_MESSAGE = "has changed since its checksum"


@pytest.mark.parametrize(
    ("name", "read_case"),
    [
        ("rgb_lossless.mkv", lambda case: case.source.frames()),
        ("rgb_lossless.mkv", lambda case: case.arrays()),
        ("rgb_video.mp4", lambda case: case.source.frames([0], lossless=False)),
        ("depth.mkv", lambda case: next(case.source.depths_m())),
        ("instances.mkv", lambda case: next(case.source.instances())),
    ],
)
def test_readers_reject_video_with_flipped_bit(dataset_copy, name, read_case):
    case = bo.open_dataset(dataset_copy)[CASE_ID]
    read_case(case)
    flip_bit(case.source.get_path(name))
    with pytest.raises(bo.BlenderObjError, match=f"{name}: {CHECKSUM_ERROR_MESSAGE}"):
        read_case(case)


@pytest.mark.parametrize("non_finite_value", [-np.inf, np.nan])
def test_readers_reject_non_finite_poses(dataset_copy, non_finite_value):
    target = bo.open_dataset(dataset_copy)[CASE_ID].target

    def set_translation(transforms):
        transforms["frames"][2]["c2w"][0][3] = non_finite_value

    edit_json(target.get_path("transforms.json"), set_translation)
    case = bo.open_dataset(dataset_copy)[CASE_ID]
    poses_path = case.source.get_path("object_poses.npz")
    edit_npz(poses_path, lambda arrays: arrays["T_world_object"].fill(non_finite_value))
    for read_case in (case.cameras, case.arrays, lambda: case.source.object_poses):
        with pytest.raises(bo.BlenderObjError, match="not finite"):
            read_case()


@pytest.mark.slow
def test_commands_reject_video_with_flipped_bit(cli, dataset_copy, tmp_path, monkeypatch):
    monkeypatch.setenv("CALLS", str(tmp_path / "calls"))
    fake_networks.install_fakes(monkeypatch.setattr)
    source = bo.open_dataset(dataset_copy)[CASE_ID].source
    for file_name in ("rgb_video.mp4", "rgb_lossless.mkv"):
        flip_bit(source.get_path(file_name))
    for arguments in (
        ("export", dataset_copy, "--model", "neoverse", "--out", tmp_path / "export"),
        ("encode", dataset_copy, "--latents", tmp_path / "latents"),
        ("poses", dataset_copy, "--estimator", "truth", "--latents", tmp_path / "latents"),
        ("baseline", dataset_copy, "copy", "--subset", "view_only", "--out", tmp_path / "copy"),
        ("import", "dataset", dataset_copy, "--output-root", tmp_path / "imported"),
    ):
        assert CHECKSUM_ERROR_MESSAGE in cli(*arguments, status=1).err, arguments
    assert not list(tmp_path.glob("export/inputs")) + list(tmp_path.glob(f"copy/{CASE_ID}*"))
    latent_paths = tmp_path.glob(f"latents/source/{source.directory.name}/*")
    assert [path.name for path in latent_paths] == ["text.safetensors"]


def test_export_verifies_mp4_that_it_links_without_decoding(
    cli, dataset_copy, tmp_path, monkeypatch
):
    monkeypatch.setattr(bundle, "_BENCHMARK_FRAME_SIZE", (64, 48))
    flip_bit(bo.open_dataset(dataset_copy)[CASE_ID].source.get_path("rgb_video.mp4"))
    arguments = "export", dataset_copy, "--model", "neoverse", "--out", tmp_path / "export"
    assert f"rgb_video.mp4: {CHECKSUM_ERROR_MESSAGE}" in cli(*arguments, status=1).err


def test_evaluate_raises_if_instances_video_is_missing(dataset_copy):
    dataset = bo.open_dataset(dataset_copy).filter("view_only")
    dataset[CASE_ID].target.get_path("instances.mkv").unlink()
    with pytest.raises(bo.BlenderObjError, match=r"instances\.mkv: has a checksum, but is missing"):
        bo.evaluate(dataset, lambda case: case.source.frames(), metrics="regions")
    (dataset_copy / "checksums.json").unlink()
    with pytest.raises(bo.BlenderObjError, match=rf"lacks instances\.mkv for the case {CASE_ID}"):
        bo.evaluate(dataset_copy, lambda case: case.source.frames(), metrics="regions")


def test_second_read_uses_hash_cache(dataset_copy, monkeypatch):
    monkeypatch.setattr(hashing, "_MIN_CACHED_FILE_BYTES", 0)
    monkeypatch.setattr(hashing, "_has_stable_ctime", lambda file_stat: True)
    first_read_arrays = bo.open_dataset(dataset_copy)[CASE_ID].arrays()
    monkeypatch.setattr(hashing, "hashlib", None)
    frames = bo.open_dataset(dataset_copy)[CASE_ID].target.frames()
    assert np.array_equal(frames, first_read_arrays["target_frames"])


def test_baseline_rewrites_only_corrupted_prediction(cli, dataset_root, tmp_path):
    arguments = (
        "baseline",
        dataset_root,
        "retime",
        "--subset",
        "view_only",
        "--out",
        tmp_path / "run",
    )
    cli(*arguments)
    expected_hashes = hash_directory_files(tmp_path / "run")
    intact_paths = sorted(tmp_path.glob("run/*.mkv"))[1:]
    inodes_before = [path.stat().st_ino for path in intact_paths]
    flip_bit(tmp_path / f"run/{CASE_ID}.mkv")
    cli(*arguments)
    assert hash_directory_files(tmp_path / "run") == expected_hashes
    assert [path.stat().st_ino for path in intact_paths] == inodes_before


@pytest.mark.slow
def test_score_rejects_run_with_mismatched_case_digests(cli, dataset_root, dataset_copy, tmp_path):
    subset_arguments = "--subset", "view_only"
    export_directory = tmp_path / "export"
    cli("baseline", dataset_root, "copy", *subset_arguments, "--out", tmp_path / "copy")
    cli(
        "export",
        dataset_root,
        "--model",
        "neoverse",
        *subset_arguments,
        "--scene-stride",
        2,
        "--out",
        export_directory,
    )
    samples.write_gray_model_outputs(export_directory)
    cli(
        "import",
        "run",
        export_directory,
        "--export",
        export_directory,
        "--out",
        tmp_path / "imported",
    )
    case = bo.open_dataset(dataset_copy)[CASE_ID]
    replace_video(case.source, "rgb_lossless.mkv", case.target.frames())
    for run_name in ("copy", "imported"):
        option_arguments = (
            *subset_arguments,
            "--metrics",
            "psnr",
            "--allow-missing",
            "--out",
            tmp_path / "results",
        )
        arguments = tmp_path / run_name, *option_arguments
        stderr = cli("score", dataset_copy, *arguments, status=1).err
        assert "was generated for different inputs" in stderr and CASE_ID in stderr
        cli("score", dataset_root, *arguments)
        shutil.rmtree(tmp_path / "results")
    cli("baseline", dataset_copy, "copy", *subset_arguments, "--out", tmp_path / "copy")
    result = bo.evaluate(dataset_copy, tmp_path / "copy", subset="view_only", metrics="psnr")
    assert result.by_case["copy"][CASE_ID] == {"psnr": 100}


def test_invalid_checksums_file_is_reported(dataset_copy):
    json_io.write_json(dataset_copy / "checksums.json", [])
    with pytest.raises(bo.BlenderObjError, match=r"checksums\.json: must map"):
        bo.open_dataset(dataset_copy)
