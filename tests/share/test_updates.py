"""Test a second `pack` or `fetch` into the same directory, and the size of the index."""

import shutil

import pytest

import blenderobj_eval as bo
from blenderobj_eval.share import fetch, output_types, pack, sources
from blenderobj_eval.storage import atomic_io, json_io
from tests.editing import flip_bit, read_backups
from tests.share.assertions import assert_same_dataset

pytestmark = pytest.mark.slow

CLIP_DIRECTORY = "target/scene_000__traj001__forward"


def test_second_fetch_backs_up_edited_files(cli, pack_directory, dataset_root, tmp_path):
    arguments = "fetch", pack_directory, "--output-root", tmp_path
    cli(*arguments)
    edited_files = {
        f"{CLIP_DIRECTORY}/{name}": name.encode()
        for name in ("caption.txt", "transforms.json", "rgb_video.mp4")
    }
    for relative_path, content in edited_files.items():
        atomic_io.write_bytes(tmp_path / relative_path, content)
    assert ".blenderobj/backups" in cli(*arguments).err
    assert read_backups(tmp_path) == edited_files
    assert_same_dataset(tmp_path, dataset_root)


def test_second_fetch_keeps_link_mode_and_repairs_corrupt_copy(
    cli, pack_directory, dataset_root, tmp_path
):
    arguments = "fetch", pack_directory, "--output-root", tmp_path
    cli(*arguments, "--link-mode", "copy")
    flip_bit(tmp_path / CLIP_DIRECTORY / "rgb_video.mp4")
    intact_path = tmp_path / CLIP_DIRECTORY / "extras/depth.mkv"
    inode_before = intact_path.stat().st_ino
    assert cli(*arguments).err == ""
    assert bo.open_dataset(tmp_path).manifest.preprocessing.link_mode == "copy"
    assert {path.stat().st_nlink for path in tmp_path.rglob("*.mp4")} == {1}
    assert intact_path.stat().st_ino == inode_before
    cli(*arguments, "--link-mode", "hardlink")
    assert_same_dataset(tmp_path, dataset_root)


def test_second_fetch_merges_corrected_captions_with_local_captions(
    cli, dataset_copy, pack_copy, tmp_path
):
    def replace_captions(root, caption_by_scene):
        json_io.write_json(tmp_path / "captions.json", caption_by_scene)
        options = "--captions-only", "--captions", tmp_path / "captions.json", "--no-validate"
        cli("convert", "--output-root", root, *options)

    fetched_root = tmp_path / "fetched"
    cli("fetch", pack_copy, "--output-root", fetched_root)
    replace_captions(fetched_root, {"scene_001": "Local."})
    replace_captions(dataset_copy, {"scene_000": "Corrected.", "scene_001": "Corrected too."})
    cli("pack", dataset_copy, "--out", pack_copy)
    cli("fetch", pack_copy, "--output-root", fetched_root)
    assert {(case.scene, case.caption.split(".")[0]) for case in bo.open_dataset(fetched_root)} == {
        ("scene_000", "Corrected"),
        ("scene_001", "Local"),
    }
    assert read_backups(fetched_root) == read_backups(pack_copy) == {}


def test_second_pack_keeps_user_files_and_backs_up_edited_archive(cli, dataset_root, pack_copy):
    for file_name in ("LICENSE", "weights.tar", "scene_000.tar"):
        atomic_io.write_bytes(pack_copy / "archives" / file_name, b"user data")
    cli("pack", dataset_root, "--out", pack_copy)
    assert (pack_copy / "archives/LICENSE").read_bytes() == b"user data"
    assert (pack_copy / "archives/weights.tar").read_bytes() == b"user data"
    assert read_backups(pack_copy) == {"archives/scene_000.tar": b"user data"}


def test_packing_a_subset_backs_up_archives_with_other_videos(cli, pack_copy, tmp_path):
    scene_archives = {
        f"archives/{path.name}": path.read_bytes() for path in pack_copy.glob("archives/scene_*")
    }
    cli("fetch", pack_copy, "--output-root", tmp_path / "subset", "--subset", "view_only")
    cli("pack", tmp_path / "subset", "--out", pack_copy)
    assert read_backups(pack_copy) == scene_archives


def test_index_with_the_size_of_1000_scenes_is_accepted_by_pack_and_fetch(pack_copy, dataset_root):
    document = json_io.read_json(pack_copy / "index.json")
    # One string has the size of the other scenes' entries, which are too slow to parse in a test.
    document["padding"] = "x" * 1000 * len(json_io.encode_json(document["archives"]["scene_000"]))
    json_io.write_json(pack_copy / "index.json", document)
    index = fetch._read_pack_index(sources.resolve_source(str(pack_copy), "index.json"))
    assert len(json_io.encode_json(index)) > json_io.MAX_JSON_BYTES
    pack._check_index_size_and_checksums(bo.open_dataset(dataset_root), index)
    shutil.rmtree(pack_copy / ".blenderobj")
    assert output_types.PACK_OUTPUT.matches(pack_copy)
