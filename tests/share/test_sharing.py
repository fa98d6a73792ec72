"""Test `pack`, and `fetch` from a directory and from an HTTP server on loopback."""

import hashlib
import subprocess
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

import blenderobj_eval as bo
from blenderobj_eval.builder.convert import ConvertOptions, convert_renders
from blenderobj_eval.share import download, sources
from blenderobj_eval.share.pack_index import ArchiveMember
from blenderobj_eval.storage import atomic_io, directory_listing, json_io
from tests import killing, synthetic
from tests.editing import edit_json, flip_bit
from tests.share.assertions import assert_same_dataset
from tests.share.http_server import serve_directory


def test_archives_extract_to_original_dataset_and_store_identical_videos_once(
    pack_directory, dataset_root, tmp_path
):
    for archive_path in pack_directory.glob("archives/*.tar"):
        subprocess.run(["tar", "xf", archive_path], cwd=tmp_path, check=True)
    assert killing.hash_directory_files(tmp_path) == killing.hash_directory_files(dataset_root)
    archive_bytes = b"".join(path.read_bytes() for path in pack_directory.glob("archives/*.tar"))
    assert (
        archive_bytes.count(
            (dataset_root / "source/scene_000__traj000/extras/rgb_lossless.mkv").read_bytes()
        )
        == 1
    )
    assert "| Cases | 42, from 2 scenes |" in (pack_directory / "README.md").read_text()


@pytest.mark.parametrize(
    ("command_text", "expected_status"),
    [
        ("C:/Users/ada/x.blend", 1),
        ("blender -b /home/ada/x.blend", 1),
        ("file:///home/ada/x", 1),
        ("from https://example.org/a/b, 1 / 2 of a/b/c", 0),
    ],
)
def test_pack_rejects_absolute_path_within_json_string(
    cli, dataset_copy, tmp_path, command_text, expected_status
):
    json_io.write_json(
        dataset_copy / "extras/scenes/scene_001/objects.json", {"command": command_text}
    )
    assert (
        "ada/x" in cli("pack", dataset_copy, "--out", tmp_path / "pack", status=expected_status).err
    ) == expected_status


def test_edited_captions_are_preserved_when_more_cases_are_fetched(
    cli, pack_directory, dataset_root, tmp_path
):
    output_root, captions_path = tmp_path / "dataset", tmp_path / "new.json"
    cli("fetch", pack_directory, "--output-root", output_root, "--subset", "view_only")
    json_io.write_json(captions_path, {"scene_001": "Two plums."})
    cli("convert", "--output-root", output_root, "--captions-only", "--captions", captions_path)
    assert bo.open_dataset(output_root)[-1].caption.startswith("Two plums.")
    assert (
        "preserved the edited captions"
        in cli("fetch", pack_directory, "--output-root", output_root).err
    )
    for fetched_case, original_case in zip(
        bo.open_dataset(output_root), bo.open_dataset(dataset_root), strict=True
    ):
        assert fetched_case.caption == original_case.caption.replace(
            "Three balls in scene 1.", "Two plums."
        )
    cli("fetch", pack_directory, "--output-root", output_root, "--overwrite")
    assert_same_dataset(output_root, dataset_root)


def test_fetch_from_url_into_current_directory_restores_dataset(
    cli, pack_directory, dataset_root, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    with serve_directory(pack_directory) as server:
        cli("fetch", server.url, "--output-root", ".")
    assert_same_dataset(tmp_path, dataset_root)


@pytest.mark.slow
def test_pack_is_reproducible_rejects_absolute_paths_and_preserves_edited_card(
    cli, pack_directory, dataset_copy, tmp_path
):
    cli("pack", dataset_copy, "--out", tmp_path / "again")
    assert killing.hash_directory_files(tmp_path / "again") == killing.hash_directory_files(
        pack_directory
    )
    (tmp_path / "again/README.md").write_text("Edited card")
    json_io.write_json(
        dataset_copy / "extras/scenes/scene_001/objects.json", {"file": "/home/ada/x.blend"}
    )
    stderr = cli("pack", dataset_copy, "--out", tmp_path / "again", status=1).err
    assert "objects.json: contains the absolute path /home/ada/x.blend" in stderr
    cli("fetch", tmp_path / "again", "--output-root", tmp_path / "still valid")
    cli("pack", dataset_copy, "--out", tmp_path / "again", "--keep-paths")
    assert (tmp_path / "again/README.md").read_text() == "Edited card"


def test_pack_rejects_corrupt_dataset(cli, dataset_copy, tmp_path):
    flip_bit(dataset_copy / "target/scene_001__traj001__zigzag/extras/depth.mkv")
    assert (
        "depth.mkv: has changed"
        in cli("pack", dataset_copy, "--out", tmp_path / "pack", status=1).err
    )
    assert not (tmp_path / "pack/index.json").exists()


@pytest.mark.slow
@pytest.mark.parametrize("supports_ranges", [True, False])
def test_fetch_adds_subsets_incrementally_and_repairs_corrupt_file(
    cli, pack_directory, dataset_root, tmp_path, monkeypatch, supports_ranges
):
    # The default gap limit exceeds the size of the synthetic videos.
    monkeypatch.setattr(download, "_MAX_COALESCED_GAP_BYTES", 2000)
    pack_size_bytes = sum(path.stat().st_size for path in pack_directory.glob("archives/*"))
    with serve_directory(pack_directory, supports_ranges=supports_ranges) as server:
        arguments = "fetch", server.url, "--output-root", tmp_path
        assert (
            "no subset tiny (found: view_only, mini"
            in cli(*arguments, "--subset", "tiny", status=1).err
        )
        server.sent_bytes = 0
        assert "6 of 42 cases" in cli(*arguments, "--subset", "view_only").out
        assert server.sent_bytes < pack_size_bytes / 4 or not supports_ranges
        assert "24 of 42 cases" in cli(*arguments, "--subset", "mini").out
        cli("validate", tmp_path, "--level", "checksums")
        cli(*arguments)
        assert_same_dataset(tmp_path, dataset_root)
        flip_bit(tmp_path / "target/scene_001__traj001__zigzag/extras/depth.mkv")
        server.sent_bytes = 0
        cli(*arguments)
        assert server.sent_bytes < pack_size_bytes / 20 or not supports_ranges
    assert_same_dataset(tmp_path, dataset_root)
    assert not list(tmp_path.glob(".blenderobj/fetched"))


@pytest.mark.slow
def test_full_fetch_includes_unused_targets(cli, raw_root, tmp_path):
    cli(
        "convert",
        raw_root,
        "--output-root",
        tmp_path / "dataset",
        "--traj-pairs",
        "traj000:traj001",
        "--keep-all-targets",
        "--no-validate",
    )
    cli("pack", tmp_path / "dataset", "--out", tmp_path / "pack")
    cli(
        "fetch",
        tmp_path / "pack/index.json",
        "--output-root",
        tmp_path / "fetched",
        "--link-mode",
        "copy",
    )
    assert (
        len(directory_listing.list_subdirectories(tmp_path / "fetched/target")) == 42
        and len(bo.open_dataset(tmp_path / "fetched")) == 14
    )


@pytest.mark.slow
def test_fetch_resumes_after_truncated_response_or_kill(
    cli, pack_directory, dataset_root, tmp_path
):
    pack_size_bytes = sum(path.stat().st_size for path in pack_directory.glob("archives/*"))
    with serve_directory(pack_directory, byte_limit=0.7 * pack_size_bytes) as server:
        stderr = cli("fetch", server.url, "--output-root", tmp_path / "truncated", status=1).err
        assert (
            "run the same command" in stderr and not (tmp_path / "truncated/manifest.json").exists()
        )
        server.byte_limit, server.sent_bytes = pack_size_bytes, 0
        cli("fetch", server.url, "--output-root", tmp_path / "truncated")
        assert server.sent_bytes < 0.5 * pack_size_bytes
        server.byte_limit = float("inf")
        arguments = "fetch", server.url, "--output-root", tmp_path / "killed"
        assert (
            killing.kill_command_repeatedly(arguments, tmp_path / "killed", max_new_files=120) >= 2
        )
        cli(*arguments)
    assert_same_dataset(tmp_path / "truncated", dataset_root)
    assert_same_dataset(tmp_path / "killed", dataset_root)


@pytest.mark.parametrize(
    ("member_overrides", "expected_message"),
    [
        ({"place": "../outside.txt"}, "is not the path of a dataset file"),
        ({"place": "source/../caption.txt"}, "is not the path of a dataset file"),
        ({"place": "/source/a/caption.txt"}, "is not the path of a dataset file"),
        ({"place": ".blenderobj/kind"}, "is not the path of a dataset file"),
        ({"place": "manifest.json"}, "lists manifest.json 2 times"),
        ({"sha256": "../../outside.txt"}, "sha256"),
        ({"size": 1 << 40}, "over the limit"),
        ({"size": 1 << 60, "place": "source/a/rgb_video.mp4"}, "GB free"),
        ({"size": 3}, "has a corrupt"),
        ({"offset": 1 << 70}, "ends within"),
    ],
)
def test_fetch_rejects_invalid_index_member_and_writes_no_file(
    cli, pack_copy, tmp_path, member_overrides, expected_message
):
    edit_json(
        pack_copy / "index.json",
        lambda index: index["archives"]["scene_001"][0].update(member_overrides),
    )
    assert (
        expected_message
        in cli("fetch", pack_copy, "--output-root", tmp_path / "out/dataset", status=1).err
    )
    assert killing.hash_directory_files(tmp_path / "out") == {}


@pytest.mark.slow
def test_fetch_rejects_other_datasets_and_invalid_urls(cli, pack_directory, dataset_copy, tmp_path):
    assert (
        "was written by `convert`"
        in cli("fetch", pack_directory, "--output-root", dataset_copy, status=1).err
    )
    convert_renders(
        synthetic.write_raw_renders(tmp_path / "raw", scene_count=1, size=(16, 12)),
        tmp_path / "other",
        ConvertOptions(no_validate=True),
    )
    cli("pack", tmp_path / "other", "--out", tmp_path / "pack")
    cli("fetch", tmp_path / "pack", "--output-root", tmp_path / "fetched")
    assert (
        "another dataset"
        in cli("fetch", pack_directory, "--output-root", tmp_path / "fetched", status=1).err
    )
    assert (
        "42 cases"
        in cli("fetch", pack_directory, "--output-root", tmp_path / "fetched", "--overwrite").out
    )
    for file_name in ("manifest.json", "checksums.json"):
        (tmp_path / "fetched" / file_name).write_text('{"cases": [')
        assert (
            "--overwrite"
            in cli("fetch", pack_directory, "--output-root", tmp_path / "fetched", status=1).err
        )
        assert (
            "42 cases"
            in cli(
                "fetch", pack_directory, "--output-root", tmp_path / "fetched", "--overwrite"
            ).out
        )

    atomic_io.write_bytes(tmp_path / "page/index.json", b"<html>")
    with serve_directory(tmp_path) as server:
        url_with_password = server.url.replace("//", "//me:secret@")
        for url, expected_message in (
            (f"{url_with_password}/missing", "404"),
            (f"{server.url}/page", "is not JSON"),
        ):
            stderr = cli("fetch", url, "--output-root", tmp_path / "new", status=1).err
            assert expected_message in stderr and "secret" not in stderr
    assert not (tmp_path / "new").exists()


@pytest.mark.slow
@given(
    st.lists(st.tuples(st.integers(0, 4000), st.integers(0, 300)), min_size=1, max_size=12),
    st.none() | st.integers(100, 400),
)
def test_download_members_writes_exact_content_of_arbitrary_byte_ranges(
    tmp_path_factory, monkeypatch, byte_ranges, max_range_bytes
):
    monkeypatch.setattr(download, "_MAX_COALESCED_GAP_BYTES", 200)
    directory = tmp_path_factory.mktemp("any")
    archive_bytes = hashlib.shake_128().digest(5000)
    atomic_io.write_bytes(directory / "archives/a.tar", archive_bytes)
    range_by_sha256 = {
        hashlib.sha256(archive_bytes[offset : offset + size]).hexdigest(): (offset, size)
        for offset, size in byte_ranges
    }
    members = [
        ArchiveMember(place="manifest.json", offset=offset, size=size, sha256=sha256)
        for sha256, (offset, size) in range_by_sha256.items()
    ]
    with serve_directory(
        directory, supports_ranges=len(byte_ranges) % 2, max_range_bytes=max_range_bytes
    ) as server:
        source = sources.resolve_source(server.url, "")
        download.download_members(source, "a", members, directory / "downloads", threading.Event())
    assert killing.hash_directory_files(directory / "downloads") == {
        sha256: sha256 for sha256 in range_by_sha256
    }
