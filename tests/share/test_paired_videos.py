"""Test `pack` and `fetch` on a dataset from `import videos`."""

import pytest

import blenderobj_eval as bo
from blenderobj_eval.execution.executor import ExecutionConfig
from blenderobj_eval.importers.videos import VideoInputs, import_videos
from tests.editing import flip_bit
from tests.importers.inputs import write_video_import_inputs
from tests.killing import hash_directory_files


@pytest.fixture
def video_inputs(tmp_path):
    directory = write_video_import_inputs(tmp_path / "inputs")
    input_names = "truth", "source", "masks", "cameras", "cases.csv"
    return VideoInputs(*(directory / input_name for input_name in input_names))


@pytest.mark.parametrize("link_mode", ["hardlink", "copy"])
def test_fetch_restores_dataset_incrementally_by_subset(cli, video_inputs, tmp_path, link_mode):
    original_root, pack_directory, fetched_root = (
        tmp_path / directory_name for directory_name in ("original", "pack", "fetched")
    )
    import_videos(video_inputs, original_root, execution_config=ExecutionConfig(worker_count=1))
    cli("pack", original_root, "--out", pack_directory)
    fetch_arguments = (
        "fetch",
        pack_directory,
        "--output-root",
        fetched_root,
        "--link-mode",
        link_mode,
    )
    cli(*fetch_arguments, "--subset", "orbit")
    assert [case.id for case in bo.open_dataset(fetched_root)] == ["b", "한글"]
    cli(*fetch_arguments)
    assert "fetched 0.0 MB" in cli(*fetch_arguments).out
    assert (
        bo.open_dataset(fetched_root).compute_identities()
        == bo.open_dataset(original_root).compute_identities()
    )
    assert hash_directory_files(fetched_root) | {"manifest.json": ""} == hash_directory_files(
        original_root
    ) | {"manifest.json": ""}
    cli("validate", fetched_root, "--workers", 1)
    card_text = (pack_directory / "README.md").read_text(encoding="utf-8")
    assert (
        "| Reference | lossy in 1 of 3 cases |" in card_text
        and "| Masks | all cases |" in card_text
    )
    assert "| Targets | 4 to 6 frames of 16×16, 21×17, 32×24 |" in card_text
    assert "<b>" not in card_text and "`indoor=yes`" in card_text


def test_dataset_card_omits_properties_that_the_import_lacks(cli, video_inputs, tmp_path):
    import_videos(
        VideoInputs(video_inputs.truth),
        tmp_path / "dataset",
        execution_config=ExecutionConfig(worker_count=1),
    )
    cli("pack", tmp_path / "dataset", "--out", tmp_path / "pack")
    card_text = (tmp_path / "pack/README.md").read_text(encoding="utf-8").lower()
    for absent_text in ("camera", "scene", "fps", "| source", "| subset", "lossless", "none"):
        assert absent_text not in card_text


def test_pack_rejects_image_with_checksum_mismatch(cli, video_inputs, tmp_path):
    import_videos(
        video_inputs, tmp_path / "dataset", execution_config=ExecutionConfig(worker_count=1)
    )
    flip_bit(tmp_path / "dataset/target/b/rgb/000001.png")
    stderr = cli("pack", tmp_path / "dataset", "--out", tmp_path / "pack", status=1).err
    assert "b/rgb: has changed" in stderr
