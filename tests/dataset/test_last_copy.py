"""Test that no update of a dataset or of raw renders destroys the last copy of a file."""

import os
import shutil

import pytest

from blenderobj_eval.storage import atomic_io, json_io
from tests.editing import read_backups
from tests.killing import hash_directory_files

pytestmark = pytest.mark.slow

CLIP_DIRECTORY = "target/scene_000__traj001__slowmo"
RAW_CLIP_DIRECTORY = "scene_000/traj001/slowmo"


def test_convert_rejects_raw_renders_that_are_symlinks_into_its_output(cli, dataset_copy, tmp_path):
    raw_directory = tmp_path / "raw"
    cli("import", "raw", dataset_copy, "--output-root", raw_directory, "--link-mode", "symlink")
    hashes_before = hash_directory_files(dataset_copy)
    for options in (
        ("--link-mode", "symlink"),
        ("--link-mode", "symlink", "--overwrite"),
        ("--link-mode", "hardlink", "--patterns", "forward"),
    ):
        stderr = cli(
            "convert", raw_directory, "--output-root", dataset_copy, *options, status=1
        ).err
        assert "is a link into the output directory" in stderr
        assert hash_directory_files(dataset_copy) == hashes_before


def test_symlink_to_a_dataset_file_does_not_count_as_its_original(cli, raw_copy, dataset_copy):
    original_path = raw_copy / RAW_CLIP_DIRECTORY / "rgb_video.mp4"
    original_path.unlink()
    original_path.symlink_to(dataset_copy / CLIP_DIRECTORY / "rgb_video.mp4")
    options = "--output-root", dataset_copy, "--patterns", "forward"
    stderr = cli("convert", raw_copy, *options, status=1).err
    assert f"only copy of {CLIP_DIRECTORY}/rgb_video.mp4" in stderr


def test_unvalidated_convert_does_not_replace_intact_video_with_truncated_original(
    cli, raw_copy, dataset_copy
):
    os.truncate(raw_copy / RAW_CLIP_DIRECTORY / "rgb_video.mp4", 100)
    stderr = cli("convert", raw_copy, "--output-root", dataset_copy, "--no-validate", status=1).err
    assert f"only copy of {CLIP_DIRECTORY}/rgb_video.mp4" in stderr


@pytest.mark.parametrize("command", ["convert", "import dataset"])
def test_update_backs_up_only_edited_files(cli, raw_root, dataset_root, tmp_path, command):
    source_root = raw_root if command == "convert" else dataset_root
    arguments = *command.split(), source_root, "--output-root", tmp_path, "--workers", 1
    cli(*arguments, "--no-validate")
    edited_files = {
        f"{CLIP_DIRECTORY}/{name}": name.encode()
        for name in ("caption.txt", "transforms.json", "rgb_video.mp4")
    }
    edited_files["extras/drafts/caption.txt"] = b"A draft."
    for relative_path, content in edited_files.items():
        atomic_io.write_bytes(tmp_path / relative_path, content)
    assert ".blenderobj/backups" in cli(*arguments).err
    assert read_backups(tmp_path) == edited_files


def test_captions_only_backs_up_edited_caption(cli, dataset_copy, tmp_path):
    (dataset_copy / CLIP_DIRECTORY / "caption.txt").write_text("Edited.")
    json_io.write_json(tmp_path / "captions.json", {"scene_000": "New."})
    options = "--captions-only", "--captions", tmp_path / "captions.json", "--no-validate"
    assert ".blenderobj/backups" in cli("convert", "--output-root", dataset_copy, *options).err
    assert read_backups(dataset_copy) == {f"{CLIP_DIRECTORY}/caption.txt": b"Edited."}


def test_update_without_work_directory_backs_up_no_intact_video(cli, raw_root, dataset_copy):
    shutil.rmtree(dataset_copy / ".blenderobj")
    options = "--output-root", dataset_copy, "--no-validate", "--patterns", "forward"
    cli("convert", raw_root, *options)
    backup_paths = read_backups(dataset_copy)
    assert f"{CLIP_DIRECTORY}/caption.txt" in backup_paths
    assert not any(path.endswith((".mp4", ".mkv")) for path in backup_paths)


def test_import_raw_backs_up_edited_cameras(cli, raw_root, tmp_path):
    arguments = "import", "raw", raw_root, "--output-root", tmp_path
    cli(*arguments)
    (tmp_path / RAW_CLIP_DIRECTORY / "transforms.json").write_text("Edited.")
    cli(*arguments)
    assert read_backups(tmp_path) == {f"{RAW_CLIP_DIRECTORY}/transforms.json": b"Edited."}
