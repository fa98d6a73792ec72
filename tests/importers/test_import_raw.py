"""Test `import raw` on third-party RGB-only renders with nonstandard JSON keys."""

import json
import os
import shlex
import shutil

import pytest

from blenderobj_eval import open_dataset
from blenderobj_eval.storage import atomic_io, json_io
from tests import samples
from tests.editing import edit_video
from tests.killing import hash_directory_files

CLIP_DIRECTORY = "scene_001/traj002/zigzag"


@pytest.fixture
def external_root(raw_root, tmp_path):
    """A copy of the sample raw renders with nonstandard JSON keys, which `KEY_MAP` describes."""
    return samples.write_external_raw(raw_root, tmp_path / "external raw")


@pytest.fixture
def import_raw(cli, tmp_path):
    """A function that runs `import raw` on `source_root` into `tmp_path / "imported raw"`."""
    json_io.write_json(tmp_path / "keys.json", samples.KEY_MAP)

    def run_import_raw(source_root, *options, status=0):
        arguments = "--output-root", tmp_path / "imported raw", "--keys", tmp_path / "keys.json"
        return cli("import", "raw", source_root, *arguments, *options, status=status)

    return run_import_raw


def run_suggested_convert_command(cli, import_result, dataset_root):
    """Run the `convert` command on the last line of `import_result.out`, and open the dataset.

    The DATASET placeholder in the command is replaced by `dataset_root`.
    """
    arguments = shlex.split(import_result.out.splitlines()[-1])[1:]
    cli(
        *(dataset_root if argument == "DATASET" else argument for argument in arguments),
        "--workers",
        1,
    )
    return open_dataset(dataset_root)


def assert_same_cases(actual_dataset, expected_dataset):
    assert actual_dataset.records == expected_dataset.records
    for case, expected_case in zip(actual_dataset, expected_dataset, strict=True):
        assert case.caption == expected_case.caption
        assert (case.target.T_world_camera == expected_case.target.T_world_camera).all()
        assert case.target.temporal_mapping == expected_case.target.temporal_mapping
        assert case.target.get_video_path().samefile(expected_case.target.get_video_path())


@pytest.mark.parametrize("arguments", [("convert", "--output-root"), ("select-pairs", "--report")])
def test_convert_and_select_pairs_suggest_import_raw_for_nonstandard_keys(
    cli, external_root, tmp_path, arguments
):
    stderr = cli(arguments[0], external_root, arguments[1], tmp_path / "out", status=1).err
    assert f"blenderobj import raw '{external_root}' --output-root RAW" in stderr


def test_import_raw_then_convert_reproduces_original_dataset(
    cli, import_raw, dataset_root, external_root, tmp_path
):
    files_before = samples.read_tree(external_root)
    stderr = cli(
        "import", "raw", external_root, "--output-root", tmp_path / "imported raw", status=1
    ).err
    draft_key_map = json.loads(stderr[stderr.index("{\n") :])
    assert draft_key_map.items() <= samples.KEY_MAP.items() and "c2w" in draft_key_map
    assert not (tmp_path / "imported raw").exists()
    result = import_raw(external_root)
    assert "42 clips of 2 scenes" in result.out
    assert_same_cases(
        run_suggested_convert_command(cli, result, tmp_path / "converted"),
        open_dataset(dataset_root),
    )
    assert samples.read_tree(external_root) == files_before


@pytest.mark.slow
def test_import_raw_of_dataset_preserves_pairs_and_captions_and_convert_can_update_them(
    cli, import_raw, raw_root, tmp_path
):
    caption_by_scene = {"scene_000": "Three marbles.", "scene_001": "구슬 세 개."}
    pairs_by_scene = {
        "scene_000": ["traj002:traj000"],
        "scene_001": ["traj000:traj001", "traj002:traj001"],
    }
    json_io.write_json(tmp_path / "captions.json", caption_by_scene)
    json_io.write_json(
        tmp_path / "pairs.json",
        {
            "scenes": {
                scene: {"selected": pair_names} for scene, pair_names in pairs_by_scene.items()
            }
        },
    )
    selection_options = (
        "--captions",
        tmp_path / "captions.json",
        "--pair-selection",
        tmp_path / "pairs.json",
    )
    cli(
        "convert",
        raw_root,
        "--output-root",
        tmp_path / "original",
        *selection_options,
        "--no-validate",
    )
    result = import_raw(
        samples.write_external_dataset(tmp_path / "original", tmp_path / "external")
    )
    assert_same_cases(
        run_suggested_convert_command(cli, result, dataset_root := tmp_path / "converted"),
        open_dataset(tmp_path / "original"),
    )

    cli(
        "convert",
        tmp_path / "imported raw",
        "--output-root",
        dataset_root,
        "--traj-pairs",
        "traj001:traj002",
        "--keep-all-targets",
    )
    json_io.write_json(
        tmp_path / "imported raw/captions.json", caption_by_scene | {"scene_000": "Edited."}
    )
    caption_options = "--captions", tmp_path / "imported raw/captions.json", "--captions-only"
    cli("convert", tmp_path / "imported raw", "--output-root", dataset_root, *caption_options)
    assert (
        open_dataset(dataset_root)["scene_000__traj001__traj002__slowmo"].content_caption
        == "Edited."
    )
    assert "is valid" in cli("convert", "--output-root", dataset_root, "--validate-only").out
    assert (
        "the directory of raw renders is required"
        in cli("convert", "--output-root", dataset_root, status=2).err
    )

    assert "kept" in import_raw(tmp_path / "external").err  # the edited file is preserved
    assert json_io.read_json(tmp_path / "imported raw/captions.json")["scene_000"] == "Edited."


def test_import_raw_splits_captions_if_manifest_has_no_motion_sentences(
    import_raw, dataset_root, tmp_path
):
    external_root = samples.write_external_dataset(dataset_root, tmp_path / "external")
    samples.rewrite_json(
        external_root / "manifest.json", lambda document: document | {"captioning": {}}
    )
    import_raw(external_root)
    captioning = open_dataset(dataset_root).manifest.captioning
    assert (
        json_io.read_json(tmp_path / "imported raw/motion_sentences.json")
        == captioning.motion_sentences
    )
    assert (
        json_io.read_json(tmp_path / "imported raw/captions.json")["scene_001"]
        == captioning.content["scene_001"].text
    )


@pytest.mark.parametrize("link_mode", ["hardlink", "copy", "symlink"])
def test_import_raw_merges_shards_and_is_idempotent(import_raw, external_root, tmp_path, link_mode):
    for scene_start in (1, 0):
        import_raw(
            external_root,
            "--link-mode",
            link_mode,
            "--scene-start",
            scene_start,
            "--scene-stride",
            2,
        )
    hashes_before = hash_directory_files(tmp_path / "imported raw")
    video_path = tmp_path / "imported raw" / CLIP_DIRECTORY / "rgb_video.mp4"
    inode_before = os.lstat(video_path).st_ino
    import_raw(external_root, "--link-mode", link_mode)
    assert (
        hash_directory_files(tmp_path / "imported raw") == hashes_before
        and os.lstat(video_path).st_ino == inode_before
    )


@pytest.mark.slow
def test_reimport_keeps_files_deleted_from_source_and_replaces_files_only_with_overwrite(
    import_raw, external_root, tmp_path
):
    import_raw(external_root)
    hashes_before = hash_directory_files(tmp_path / "imported raw")
    shutil.rmtree(external_root / "scene_000")
    edit_video(external_root / CLIP_DIRECTORY / "rgb_lossless.mkv", lambda frames: frames // 2)
    atomic_io.write_bytes(external_root / CLIP_DIRECTORY / "traj_caption.txt", b"Another.")
    replaced_paths = [f"{CLIP_DIRECTORY}/rgb_lossless.mkv", f"{CLIP_DIRECTORY}/traj_caption.txt"]
    assert f"only copy of {', '.join(replaced_paths)}" in import_raw(external_root, status=1).err
    assert hash_directory_files(tmp_path / "imported raw") == hashes_before
    import_raw(external_root, "--overwrite")
    changed_hashes = hash_directory_files(tmp_path / "imported raw").items() - hashes_before.items()
    assert sorted(relative_path for relative_path, _ in changed_hashes) == replaced_paths


def test_import_raw_writes_no_files_if_a_clip_has_invalid_json(import_raw, external_root, tmp_path):
    atomic_io.write_bytes(external_root / CLIP_DIRECTORY / "transforms.json", b"{")
    assert (
        f"{CLIP_DIRECTORY}/transforms.json: not valid JSON"
        in import_raw(external_root, status=1).err
    )
    assert hash_directory_files(tmp_path / "imported raw") == {}


@pytest.mark.slow
def test_import_raw_rejects_nonempty_output_root_and_output_root_inside_input(
    cli, raw_copy, external_root
):
    hashes_before = hash_directory_files(raw_copy), hash_directory_files(external_root)
    assert (
        "will not be overwritten"
        in cli("import", "raw", raw_copy, "--output-root", external_root, status=1).err
    )
    assert (
        "inside its own input"
        in cli("import", "raw", raw_copy, "--output-root", raw_copy / "x", status=1).err
    )
    assert (hash_directory_files(raw_copy), hash_directory_files(external_root)) == hashes_before


def test_import_raw_rejects_trajectory_without_forward_clip(import_raw, dataset_root, tmp_path):
    external_root = samples.write_external_dataset(dataset_root, tmp_path / "external")
    shutil.copytree(
        external_root / "target/scene_000__traj001__zigzag",
        external_root / "target/scene_000__traj009__zigzag",
    )
    assert "no forward clip of scene_000 on traj009" in import_raw(external_root, status=1).err


def test_import_raw_rejects_scene_frames_that_contradict_pattern_direction(
    import_raw, external_root, tmp_path
):
    key_overrides = {"source_motion_frame": samples.KEY_MAP["grid_camera_index"]}
    json_io.write_json(tmp_path / "keys.json", samples.KEY_MAP | key_overrides)
    stderr = import_raw(external_root, status=1).err
    assert "a backward clip can't run from scene frame 0 to 8; check source_motion_frame" in stderr
