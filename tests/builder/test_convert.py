import errno
import json
import os
import shutil
from collections import Counter
from pathlib import Path

import pytest

from blenderobj_eval import open_dataset
from blenderobj_eval.builder.case_selection import PairOptions
from blenderobj_eval.builder.convert import convert_renders
from blenderobj_eval.dataset import commit
from blenderobj_eval.dataset.validation import validate_dataset
from blenderobj_eval.storage import atomic_io, hashing, json_io, video
from tests.editing import edit_json, edit_video
from tests.killing import hash_directory_files

PAIR_SELECTION_PATH = Path(__file__).parents[1] / "data/pair_selection_top3.json"
TARGET_CLIP_DIRECTORY = "target/scene_000__traj001__slowmo"


@pytest.fixture
def output_root(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def run_convert(cli, raw_copy, output_root):
    """Return a function that runs `convert` from `raw_copy` to `output_root` with one worker."""
    return lambda *arguments, **options: cli(
        "convert", raw_copy, "--output-root", output_root, "--workers", 1, *arguments, **options
    )


def read_clip_inodes_and_mtimes(root):
    """Return the (inode, mtime in ns) of each clip file of the dataset at `root`, by path."""
    paths = (path for path in root.glob("*/scene_*/**/*") if path.is_file())
    return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in paths}


def write_input_json(directory, document):
    """Write `document` to a JSON file in `directory`, and return the file's path."""
    (directory / "input.json").write_text(json.dumps(document))
    return directory / "input.json"


@pytest.mark.slow
def test_convert_of_fifty_scenes_gives_published_case_and_clip_counts(
    raw_root, tmp_path, output_root
):
    for scene_number in range(50):
        shutil.copytree(
            raw_root / "scene_000",
            tmp_path / f"raw/scene_{scene_number:03d}",
            copy_function=os.link,
        )
    result = convert_renders(
        tmp_path / "raw", output_root, pair_options=PairOptions(PAIR_SELECTION_PATH)
    )
    validation_result = result.validation
    assert (
        validation_result.case_count,
        validation_result.source_count,
        validation_result.target_count,
        validation_result.unused_target_count,
    ) == (
        1050,
        118,
        847,
        203,
    )
    case_count_by_subset = Counter(
        subset for case in open_dataset(output_root) for subset in case.subsets
    )
    assert case_count_by_subset == {"view_only": 150, "view_time": 900, "mini": 210}
    assert open_dataset(output_root).filter("mini").scenes == [
        f"scene_{scene_index:03d}" for scene_index in range(0, 50, 5)
    ]
    assert (
        output_root / result.manifest.protocol.pair_selection
    ).read_bytes() == PAIR_SELECTION_PATH.read_bytes()


def test_convert_writes_expected_clip_files_manifest_and_caption(raw_root, dataset_root):
    clip_directory = dataset_root / TARGET_CLIP_DIRECTORY
    assert {str(path.relative_to(clip_directory)) for path in clip_directory.rglob("*.*")} == {
        "rgb_video.mp4", "transforms.json", "caption.txt", "extras/rgb_lossless.mkv", "extras/depth.mkv",
        "extras/instances.mkv", "extras/temporal_mapping.json", "extras/object_poses.npz",
        "extras/traj_caption.txt", "extras/blender_meta.json",
    }  # fmt: skip
    assert (dataset_root / TARGET_CLIP_DIRECTORY / "rgb_video.mp4").samefile(
        raw_root / "scene_000/traj001/slowmo/rgb_video.mp4"
    )
    manifest = json.loads((dataset_root / "manifest.json").read_text())
    assert manifest["video"] == {"width": 64, "height": 48, "frames": 9, "fps": 30}
    assert manifest["camera"]["intrinsics"] == {"fx": 32, "fy": 32, "cx": 31.5, "cy": 23.5}
    (case_record,) = [
        case_record
        for case_record in manifest["cases"]
        if case_record["target"] == TARGET_CLIP_DIRECTORY
    ]
    assert case_record["case_id"] == "scene_000__traj000__traj001__slowmo"
    assert case_record["caption_key"] == hashing.hash_file(
        dataset_root / TARGET_CLIP_DIRECTORY / "caption.txt"
    )
    assert case_record["metadata"]["wm_pose_key"] == "cam_wm_c2w__from_traj000"
    trajectory_caption = (
        (dataset_root / TARGET_CLIP_DIRECTORY / "extras/traj_caption.txt").read_text().strip()
    )
    motion_sentence = manifest["captioning"]["motion_sentences"]["slowmo"]
    assert (
        dataset_root / TARGET_CLIP_DIRECTORY / "caption.txt"
    ).read_text() == f"Three balls in scene 0. {trajectory_caption} {motion_sentence}"


@pytest.mark.slow
def test_convert_decodes_no_video_and_modifies_no_raw_file(raw_copy, run_convert, monkeypatch):
    hashes_before = hash_directory_files(raw_copy)
    with monkeypatch.context() as patch:
        patch.delattr(video.stream, "iter_packets")
        patch.delattr(video.decoding, "iter_packets")
        patch.delattr(hashing, "hash_open_file")
        run_convert("--no-validate")
    run_convert("--overwrite", "--link-mode", "copy")
    assert hash_directory_files(raw_copy) == hashes_before


@pytest.mark.slow
@pytest.mark.parametrize("link_mode", ["hardlink", "copy", "symlink"])
def test_convert_with_new_pairs_rewrites_no_video_or_caption(
    raw_copy, output_root, run_convert, link_mode
):
    run_convert("--link-mode", link_mode, "--keep-all-targets")
    video_path = output_root / TARGET_CLIP_DIRECTORY / "rgb_video.mp4"
    original_path = raw_copy / "scene_000/traj001/slowmo/rgb_video.mp4"
    assert (video_path.is_symlink(), video_path.samefile(original_path)) == (
        link_mode == "symlink",
        link_mode != "copy",
    )
    (output_root / "source/scene_000__traj001/mine.pth").write_text("the user's")
    file_stats_before = read_clip_inodes_and_mtimes(output_root)
    assert (
        "14 targets in use and 28 unused"
        in run_convert(
            "--link-mode", link_mode, "--keep-all-targets", "--traj-pairs", "traj000:traj001"
        ).out
    )
    assert read_clip_inodes_and_mtimes(output_root).items() < file_stats_before.items()
    assert os.listdir(output_root / "source/scene_000__traj001") == ["mine.pth"]
    assert not (output_root / "source/scene_000__traj002").exists()
    assert validate_dataset(output_root.rename(output_root.with_name("moved"))).errors == []


def test_patterns_option_filters_targets_but_not_sources(output_root, run_convert):
    run_convert("--patterns", "backward")
    assert {case.pattern for case in open_dataset(output_root)} == {"backward"}
    assert open_dataset(output_root)[0].source.scene_frames.tolist() == list(range(9))


@pytest.mark.slow
def test_stored_captions_persist_until_replaced(tmp_path, output_root, run_convert):
    run_convert(
        "--captions",
        write_input_json(
            tmp_path,
            {"scene_000": " All\u00a0mine.\n", "scene_001": {"text": "Its.", "model": "m"}},
        ),
    )
    run_convert("--keep-all-targets")
    assert open_dataset(output_root)[0].content_caption == "All mine."
    assert open_dataset(output_root).manifest.captioning.content["scene_001"].model == "m"
    hashes_before = hash_directory_files(output_root)
    motion_sentences = dict.fromkeys(
        ["forward", "backward", "zigzag", "slowmo", "bullettime"], "Time passes."
    )
    run_convert(
        "--captions-only", "--motion-sentences", write_input_json(tmp_path, motion_sentences)
    )
    assert {
        Path(relative_path).name
        for relative_path, _ in hash_directory_files(output_root).items() ^ hashes_before.items()
    } == {
        "caption.txt",
        "manifest.json",
    }
    assert all(case.caption.endswith("centre. Time passes.") for case in open_dataset(output_root))
    run_convert("--overwrite")
    assert open_dataset(output_root)[0].content_caption == "Three balls in scene 0."


def test_minimal_raw_directory_with_unrelated_files_is_converted(
    raw_copy, output_root, run_convert, tmp_path
):
    for file_name in ("depth.mkv", "instances.mkv", "checksums.json"):
        for path in raw_copy.rglob(file_name):
            path.unlink()
    for directory in ("", "scene_000", "scene_000/traj000", "scene_000/traj000/forward"):
        (raw_copy / directory / ".DS_Store").touch()
        (raw_copy / directory / "transforms.json~").touch()
    shutil.copytree(raw_copy / "scene_000", raw_copy / "scene_000.bak")
    for directory in ("logs", "scene_000/previews/small", "scene_000/traj000/frames"):
        (raw_copy / directory).mkdir(parents=True)
    json_io.write_json(raw_copy / "scene_001/metadata.json", [1, 2])
    stderr = run_convert(status=1).err
    assert "no content caption for scene_001" in stderr and "--captions" in stderr
    run_convert("--captions", write_input_json(tmp_path, {"scene_001": "Given."}))
    assert (
        len(open_dataset(output_root)) == 42
        and len(json_io.read_json(output_root / "checksums.json")) == 96
    )


@pytest.mark.slow
def test_overwrite_preserves_markdown_files_and_rejects_non_dataset_directory(
    output_root, run_convert
):
    output_root.mkdir()
    (output_root / "manifest.json").write_text('{"cases": []}')
    assert "not one of our datasets" in run_convert("--overwrite", status=1).err
    assert os.listdir(output_root) == ["manifest.json"]
    (output_root / "manifest.json").rename(output_root / "README.md")
    run_convert()
    (output_root / "NOTES.md").write_text("notes")
    (output_root / "other.txt").write_text("other")
    run_convert("--overwrite")
    assert (
        (output_root / "README.md").exists()
        and (output_root / "NOTES.md").exists()
        and not (output_root / "other.txt").exists()
    )


@pytest.mark.slow
def test_overwrite_preserves_unrelated_files_if_output_root_has_no_manifest(
    output_root, run_convert
):
    atomic_io.write_bytes(output_root / "dataset.old/kept", b"kept")
    run_convert("--overwrite")
    (output_root / "manifest.json").unlink()
    run_convert("--overwrite")
    assert (output_root / "dataset.old/kept").exists()


@pytest.mark.slow
def test_update_preserves_scenes_pair_selection_and_motion_sentences(
    raw_copy, output_root, run_convert, tmp_path
):
    selection_by_scene = {
        f"scene_00{scene_index}": {"selected": ["traj002:traj001"]} for scene_index in (0, 1)
    }
    run_convert("--pair-selection", write_input_json(tmp_path, {"scenes": selection_by_scene}))
    motion_sentences = dict.fromkeys(
        ["forward", "backward", "zigzag", "slowmo", "bullettime"], "Mine."
    )
    assert (
        "no longer uses the previous pair selection"
        in run_convert("--motion-sentences", write_input_json(tmp_path, motion_sentences)).err
    )
    run_convert("--patterns", "forward")
    run_convert("--pair-selection", output_root / "extras/former_pair_selection.json")
    assert [case.caption[-5:] for case in open_dataset(output_root)] == ["Mine."] * 14
    shutil.rmtree(raw_copy / "scene_001")
    assert (
        "only copy of target/scene_001" in run_convert(status=1).err
        and len(open_dataset(output_root)) == 14
    )


@pytest.mark.slow
def test_stored_caption_is_rejected_after_its_scene_is_replaced(
    raw_copy, output_root, run_convert, tmp_path
):
    run_convert("--captions", write_input_json(tmp_path, {"scene_001": "Given."}))
    for old_suffix, new_suffix in (("000", "x"), ("001", "000"), ("x", "001")):
        (raw_copy / f"scene_{old_suffix}").rename(raw_copy / f"scene_{new_suffix}")
    assert "scene_001: differs from the scene that the stored caption" in run_convert(status=1).err
    run_convert("--captions", write_input_json(tmp_path, {"scene_001": "Given anew."}))
    assert open_dataset(output_root)[0].content_caption == "Three balls in scene 1."


def test_convert_rejects_output_root_that_overlaps_raw_directory(cli, raw_copy):
    for overlapping_root in (raw_copy, raw_copy / "inside", raw_copy.parent):
        assert (
            "its own input"
            in cli(
                "convert", raw_copy, "--output-root", overlapping_root, "--overwrite", status=1
            ).err
        )


@pytest.mark.slow
def test_replaced_selection_is_backed_up_and_the_link_mode_persists(
    output_root, run_convert, tmp_path
):
    def write_pair_selection(pair):
        """Write a pair selection that selects `pair` in both scenes, and return its path."""
        return write_input_json(
            tmp_path,
            {"scenes": {f"scene_00{scene_index}": {"selected": [pair]} for scene_index in (0, 1)}},
        )

    run_convert("--pair-selection", write_pair_selection("traj002:traj001"), "--link-mode", "copy")
    assert (
        "no longer uses"
        not in run_convert("--pair-selection", write_pair_selection("traj002:traj001")).err
    )
    assert (
        "no longer uses"
        in run_convert("--pair-selection", write_pair_selection("traj000:traj001")).err
    )
    assert "traj002:traj001" in (output_root / "extras/former_pair_selection.json").read_text()
    assert {path.stat().st_nlink for path in output_root.rglob("*.mp4")} == {1}


@pytest.mark.slow
def test_build_accepts_scenes_with_two_trajectories(cli, raw_copy, output_root):
    for directory in raw_copy.glob("*/traj002"):
        shutil.rmtree(directory)
    assert (
        "top 2 per scene"
        in cli("build", raw_copy, "--output-root", output_root, "--workers", 1).out
    )
    assert len(open_dataset(output_root)) == 28


@pytest.mark.slow
def test_update_does_not_modify_files_in_symlinked_target_directory(
    output_root, run_convert, tmp_path
):
    run_convert()
    external_directory = Path(shutil.move(output_root / "target", tmp_path / "outside"))
    (output_root / "target").symlink_to(external_directory)
    hashes_before = hash_directory_files(external_directory)
    run_convert(
        "--patterns", "forward", "--captions", write_input_json(tmp_path, {"scene_000": "New."})
    )
    assert (
        hash_directory_files(external_directory) == hashes_before
        and validate_dataset(output_root).errors == []
    )


@pytest.mark.slow
def test_failed_conversion_preserves_the_previous_dataset(raw_copy, output_root, run_convert):
    run_convert()
    hashes_before = hash_directory_files(output_root)
    edit_video(raw_copy / "scene_001/traj002/zigzag/rgb_video.mp4", lambda frames: frames[:-1])
    assert "decodes to 8 frames" in run_convert("--overwrite", status=1).err
    assert hash_directory_files(output_root) == hashes_before


@pytest.mark.slow
@pytest.mark.parametrize("move_count", [0, 1, 7, 30])
def test_interrupted_commit_is_completed_by_validate_only_with_finish_update(
    cli, raw_copy, output_root, run_convert, monkeypatch, tmp_path, move_count
):
    run_convert()
    remaining_move_iterator, original_replace = iter(range(move_count)), os.replace

    def replace_or_interrupt(source, destination):
        """Call `os.replace`, or raise `KeyboardInterrupt` after `move_count` moves.

        Only calls whose `source` is an `os.DirEntry` are counted and interrupted, because the
        commit passes its staged entries in that form.
        """
        if isinstance(source, os.DirEntry) and next(remaining_move_iterator, None) is None:
            raise KeyboardInterrupt
        original_replace(source, destination)

    with monkeypatch.context() as patch:
        patch.setattr(commit.os, "replace", replace_or_interrupt)
        captions_path = write_input_json(tmp_path, {"scene_000": "New.", "scene_001": "New."})
        run_convert(
            "--captions",
            captions_path,
            "--traj-pairs",
            "traj000:traj001",
            "traj000:traj002",
            status=130,
        )
    hashes_after_interrupt = hash_directory_files(output_root)
    assert f"validate {output_root} --finish-update" in cli("validate", output_root, status=1).err
    assert hash_directory_files(output_root) == hashes_after_interrupt
    cli("validate", output_root, "--finish-update", "--workers", 1)
    assert validate_dataset(output_root).errors == []
    assert [case.content_caption for case in open_dataset(output_root)] == ["New."] * 28


@pytest.mark.slow
def test_cross_device_link_error_suggests_link_mode_copy(run_convert, monkeypatch):
    def raise_cross_device_error(*paths):
        raise OSError(errno.EXDEV, "Invalid cross-device link")

    monkeypatch.setattr(os, "link", raise_cross_device_error)
    assert run_convert(status=1).err.count("--link-mode copy") == 1
    run_convert("--link-mode", "copy")
    run_convert("--link-mode", "copy")


@pytest.mark.parametrize(
    ("selection_by_scene", "expected_message"),
    [
        ({"scene_000": {"selected": ["traj000:traj001"]}}, "has no pairs for scene_001"),
        ({"scene_000": {"selected": ["traj000:traj000"]}}, "with itself"),
        ({"scene_000": {"selected": ["traj000-traj001"]}}, "expected SOURCE:TARGET"),
        ({"scene_000": {"pairs": []}}, "selected is missing (found: pairs)"),
        (
            {f"scene_00{scene_index}": {"selected": ["traj000:traj007"]} for scene_index in (0, 1)},
            "has no trajectory traj007, which the pair traj000:traj007 requires (found: traj000,",
        ),
    ],
)
def test_convert_rejects_invalid_pair_selection_file(
    run_convert, tmp_path, output_root, selection_by_scene, expected_message
):
    assert (
        expected_message
        in run_convert(
            "--pair-selection", write_input_json(tmp_path, {"scenes": selection_by_scene}), status=1
        ).err
    )
    assert not output_root.exists()


def test_convert_rejects_invalid_options_and_raw_inputs(run_convert, raw_copy, tmp_path):
    assert "with itself" in run_convert("--traj-pairs", "traj001:traj001", status=2).err
    assert "(found: backward," in run_convert("--patterns", "reverse", status=1).err
    assert (
        "scene_000, scene_001 (keys that match no scene: scene_0)"
        in run_convert("--captions", write_input_json(tmp_path, {"scene_0": "a"}), status=1).err
    )
    assert "is not a dataset" in run_convert("--validate-only", status=1).err
    edit_json(
        raw_copy / "scene_000/traj000/forward/transforms.json",
        lambda transforms: transforms.pop("frames"),
    )
    assert "frames is missing (found: width, height, fps)" in run_convert(status=1).err
    shutil.rmtree(raw_copy / "scene_001/traj002/zigzag")
    assert "traj002: has no clip for zigzag" in run_convert(status=1).err


def _clear_scene_directory(raw_directory):
    shutil.rmtree(raw_directory / "scene_001")
    (raw_directory / "scene_001").mkdir()


def _make_file_remover(glob_pattern):
    """Return a function that deletes the paths in a raw directory that match `glob_pattern`."""
    return lambda raw_directory: [
        atomic_io.remove_path(path) for path in list(raw_directory.glob(glob_pattern))
    ]


def _rerender_clip(raw_directory):
    """Simulate a new render of one clip in `raw_directory` by changing its instance video."""
    (raw_directory / "scene_000/traj001/slowmo/checksums.json").unlink()
    edit_video(
        raw_directory / "scene_000/traj001/slowmo/instances.mkv",
        lambda instance_ids: instance_ids // 2,
    )


@pytest.mark.slow
@pytest.mark.parametrize("link_mode", ["hardlink", "copy"])
@pytest.mark.parametrize(
    "remove_original",
    [
        _clear_scene_directory,
        _make_file_remover("*/*/zigzag"),
        _make_file_remover("*/traj002"),
        _make_file_remover("*/*/*/depth.mkv"),
        _make_file_remover("*/objects.json"),
        _rerender_clip,
    ],
    ids=["scene", "pattern", "trajectory", "layer", "scene file", "replaced"],
)
def test_deleting_the_only_copy_of_a_file_requires_overwrite(
    raw_copy, output_root, run_convert, remove_original, link_mode
):
    convert_arguments = "--link-mode", link_mode, "--no-validate"
    run_convert(*convert_arguments)
    hashes_before = hash_directory_files(output_root)
    remove_original(raw_copy)
    assert (
        "may hold the only copy" in run_convert(*convert_arguments, status=1).err
        and hash_directory_files(output_root) == hashes_before
    )
    run_convert(*convert_arguments, "--overwrite")
    assert hash_directory_files(output_root) != hashes_before


def test_convert_from_another_raw_directory_overwrites_restorable_files(
    cli, raw_copy, output_root, run_convert
):
    run_convert("--no-validate")
    other_raw_directory = shutil.copytree(raw_copy, raw_copy.with_name("other"))
    _rerender_clip(other_raw_directory)
    cli("convert", other_raw_directory, "--output-root", output_root, "--no-validate")
    assert (output_root / TARGET_CLIP_DIRECTORY / "extras/instances.mkv").samefile(
        other_raw_directory / "scene_000/traj001/slowmo/instances.mkv"
    )


def test_convert_reports_instance_video_missing_from_one_raw_clip(raw_copy, run_convert):
    (raw_copy / "scene_000/traj001/slowmo/instances.mkv").unlink()
    assert "slowmo/instances.mkv: has a checksum, but is missing" in run_convert(status=1).err
