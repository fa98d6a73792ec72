"""Test `import videos`, and the commands that read its datasets."""

import json
import pickle
import shutil

import numpy as np
import pytest

import blenderobj_eval as bo
from blenderobj_eval.dataset import layout
from blenderobj_eval.errors import DataError
from blenderobj_eval.execution.executor import Shard
from blenderobj_eval.storage import video
from tests.clip_files import create_frames, create_masks, snapshot_tree, write_clip
from tests.editing import edit_json, flip_bit
from tests.importers.inputs import (
    CASE_TABLE_CSV,
    OPTIONAL_INPUT_NAMES,
    TARGET_SPECS,
    create_camera_file_arrays,
)
from tests.killing import hash_directory_files


@pytest.fixture
def dataset_root(tmp_path):
    """The output directory of `run_import`. This fixture overrides the shared sample dataset."""
    return tmp_path / "dataset"


@pytest.mark.parametrize("link_mode", ["hardlink", "copy", "symlink"])
def test_import_videos_with_all_inputs_is_idempotent_and_loads_every_field(
    cli, run_import, input_directory, dataset_root, link_mode
):
    input_files_before = snapshot_tree(input_directory)
    assert "lossy" in run_import(*OPTIONAL_INPUT_NAMES, options=["--link-mode", link_mode]).out
    hashes_before = hash_directory_files(dataset_root)
    run_import(*OPTIONAL_INPUT_NAMES)
    assert (
        hash_directory_files(dataset_root) == hashes_before
        and snapshot_tree(input_directory) == input_files_before
    )
    assert (dataset_root / "target/a 1.5/rgb.mp4").read_bytes() == input_files_before[
        "truth/a 1.5.mp4"
    ]
    assert "3 cases, 3 sources" in cli("validate", dataset_root, "--workers", 1).out

    dataset = pickle.loads(pickle.dumps(bo.open_dataset(dataset_root)))
    assert [case.id for case in dataset] == list(TARGET_SPECS)
    assert [case.target.is_lossy for case in dataset] == [True, False, False]
    assert [(case.source.fps, case.target.fps) for case in dataset] == [
        (None, 12),
        (24, None),
        (24, None),
    ]
    assert [case.has_caption for case in dataset] == [True, False, True]
    assert [case.scene for case in dataset] == ["kitchen", "kitchen", None]
    assert dataset[0].caption == "A cup, falling." and dataset[0].pattern is None
    assert dataset["b"].groups == {"move": "orbit", "indoor": "yes", "hard": "no"}
    assert dataset["b"].subsets == ["orbit", "indoor=yes", "no"]
    assert [case.id for case in dataset.filter("hard=yes")] == ["a 1.5"]
    assert [case.id for case in dataset.select_shard(Shard(start=0, stride=2))] == ["a 1.5", "b"]
    assert [case.view_angle_deg for case in dataset] == pytest.approx([90] * 3)
    arrays = dataset["b"].arrays("first_source")
    assert np.array_equal(
        arrays["target_frames"], create_frames(seed=1, frame_count=4, size=(21, 17))
    )
    assert np.array_equal(arrays["target_masks"], create_masks(frame_count=4, size=(21, 17)))
    assert arrays["target_scene_frames"].tolist() == [3, 2, 1, 0]
    assert np.allclose(arrays["source_cameras"], np.eye(4)) and "caption" not in arrays
    assert arrays["source_K"].shape == (6, 3, 3)
    with pytest.raises(DataError, match="requires equal lengths"):
        dataset["b"].cameras("per_frame")


def test_ground_truth_only_import_has_digests_of_plain_directory_and_omits_optional_keys(
    run_import, input_directory, dataset_root
):
    run_import()
    for frame_step in (1, 2):
        plain_dataset, imported_dataset = (
            bo.open_dataset(path, frame_step=frame_step)
            for path in (input_directory / "truth", dataset_root)
        )
        assert (
            imported_dataset.compute_identities()
            == imported_dataset.compute_identities(verify_checksums=False)
            == plain_dataset.compute_identities()
        )
    manifest = json.loads((dataset_root / "manifest.json").read_text(encoding="utf-8"))
    assert manifest["format_version"] == 2
    assert set(manifest) == {"format_version", "generator", "origin", "preprocessing", "cases"}
    assert manifest["cases"][2] == {
        "case_id": "한글",
        "target": "target/한글",
        "metadata": {"subsets": []},
        "target_clip": {
            "rgb": "rgb.npy",
            "video": {"width": 16, "height": 16, "frames": 6, "fps": None},
            "lossy": False,
        },
    }


def test_case_digest_depends_on_every_input_except_case_table(
    run_import, input_directory, dataset_root
):
    def import_and_compute_case_digest(*input_names):
        run_import(*input_names, options=["--overwrite"])
        return bo.open_dataset(dataset_root)["b"].compute_identity()

    input_combinations = [(), ("source",), ("masks",), ("cameras",), ("source", "cameras")]
    case_digests = [
        import_and_compute_case_digest(*input_names) for input_names in input_combinations
    ]
    assert import_and_compute_case_digest("cases") == case_digests[0]
    np.savez(
        input_directory / "cameras/b.npz",
        **create_camera_file_arrays(target_frame_count=4) | {"source_frames": np.arange(4)},
    )
    case_digests.append(import_and_compute_case_digest("source", "cameras"))
    assert len(set(case_digests)) == len(case_digests)


def test_frame_step_subsamples_masks_cameras_and_scene_frames(run_import, dataset_root):
    run_import(*OPTIONAL_INPUT_NAMES)
    dataset = bo.open_dataset(dataset_root, frame_step=2)
    (case,) = dataset  # the other targets map to odd source frame indices
    assert case.target.scene_frames.tolist() == [4, 2, 0] and len(case.target.K) == 3
    assert np.array_equal(list(case.target.iter_masks()), create_masks(frame_count=5)[::2])


def test_import_videos_error_lists_every_missing_and_unexpected_case_id(
    run_import, input_directory, dataset_root
):
    (input_directory / "source/b.mkv").rename(input_directory / "source/B.mkv")
    (input_directory / "masks/a 1.5.npy").unlink()
    (input_directory / "cameras/b.npz").unlink()
    (input_directory / "cases.csv").write_text(CASE_TABLE_CSV + "extra\n", encoding="utf-8")
    stderr = run_import(*OPTIONAL_INPUT_NAMES, status=1).err
    for expected_message in (
        "source: is missing the case ids b",
        "source: has case ids that are not in --truth: B",
        "masks: is missing the case ids a 1.5",
        "cameras: is missing the case ids b",
        "cases.csv: has case ids that are not in --truth: extra",
    ):
        assert expected_message in stderr
    assert not dataset_root.exists()


@pytest.mark.parametrize(
    ("key", "corrupt_array", "expected_message"),
    [
        ("target_c2w", lambda T: T[:-1], "expected (4, 4, 4)"),
        ("source_c2w", lambda T: T * [2, 2, 2, 1], "not orthonormal"),
        ("source_c2w", lambda T: T * [-1, 1, 1, 1], "determinant"),
        ("source_c2w", lambda T: T * np.nan, "not finite"),
        ("source_K", lambda K: K.T, "transposed"),
        ("source_K", lambda K: K / [[40], [30], [1]], "normalized"),
        ("source_K", lambda K: K * np.nan, "NaN"),
        ("target_K", lambda K: K[:2], "expected (3, 3) or (4, 3, 3)"),
        (
            "target_K",
            lambda K: "text",
            "array 'target_K' has dtype <U4; expected integers or floats",
        ),
        ("source_frames", lambda frames: frames + 3, "source_frames[0] is 6"),
        ("source_frames", lambda frames: frames / 2, "source_frames[0] is 1.5"),
        ("source_frames", lambda frames: frames[1:], "shape (4,)"),
    ],
)
def test_import_videos_rejects_invalid_camera_arrays(
    run_import, input_directory, key, corrupt_array, expected_message
):
    arrays = create_camera_file_arrays(target_frame_count=4)
    np.savez(input_directory / "cameras/b.npz", **arrays | {key: corrupt_array(arrays[key])})
    stderr = run_import("source", "cameras", status=1).err
    assert expected_message in stderr and "cameras/b.npz" in stderr


def test_import_without_source_frames_orthonormalizes_poses_and_omits_view_angle(
    run_import, input_directory, dataset_root
):
    arrays = create_camera_file_arrays(target_frame_count=4)
    del arrays["source_frames"]
    arrays["target_c2w"] = arrays["target_c2w"][:, :3] * [1.0002, 1, 1, 1]
    np.savez(input_directory / "cameras/b.npz", **arrays)
    run_import("source", "cameras")
    case = bo.open_dataset(dataset_root)["b"]
    assert case.has_file(layout.TRANSFORMS_FILE) and not case.has_file(layout.TEMPORAL_MAPPING_FILE)
    assert case.view_angle_deg is None
    assert np.allclose(
        case.target.T_world_camera, create_camera_file_arrays(target_frame_count=4)["target_c2w"]
    )


def test_reimport_preserves_unrestorable_files_and_user_files(
    run_import, input_directory, dataset_root
):
    run_import("source", options=["--link-mode", "copy"])
    (dataset_root / "target/b/notes.txt").write_text("user data")
    hashes_before = hash_directory_files(dataset_root)
    assert "only copy of source/" in run_import(status=1).err
    (input_directory / "truth/b/frame_4.png").rename(input_directory / "frame_4.png")
    assert "only copy of target/b/rgb/000003.png" in run_import("source", status=1).err
    assert hash_directory_files(dataset_root) == hashes_before
    for frame_number in (4, 5):
        shutil.copy(
            input_directory / "frame_4.png", input_directory / f"truth/b/frame_{frame_number}.png"
        )
    run_import("source", options=["--link-mode", "hardlink"])
    run_import()  # This may delete the sources, since they are now hard links to the inputs.
    dataset = bo.open_dataset(dataset_root)
    assert dataset["b"].target.frame_count == 5 and not (dataset_root / "source").exists()
    assert (dataset_root / "target/b/notes.txt").read_text() == "user data"


def test_reimport_with_truncated_clip_leaves_dataset_unchanged(
    run_import, input_directory, dataset_root
):
    run_import()
    hashes_before = hash_directory_files(dataset_root)
    path = write_clip(input_directory / "truth", "truncated", create_frames())
    path.write_bytes(path.read_bytes()[:-100])
    assert "truncated" in run_import(status=1).err
    assert hash_directory_files(dataset_root) == hashes_before


def test_import_videos_rejects_overlapping_input_and_output_paths(
    cli, run_import, input_directory, dataset_root
):
    arguments = (
        "import",
        "videos",
        "--truth",
        input_directory / "truth",
        "--source",
        input_directory / "source",
    )
    assert (
        "inside its own input"
        in cli(*arguments, "--output-root", input_directory / "source/x", status=1).err
    )
    run_import()
    (input_directory / "truth/linked.mp4").symlink_to(dataset_root / "target/a 1.5/rgb.mp4")
    assert "is a link into" in run_import(options=["--link-mode", "symlink"], status=1).err


def test_validation_reports_modified_and_missing_files(cli, run_import, dataset_root):
    run_import(*OPTIONAL_INPUT_NAMES, options=["--link-mode", "copy"])
    flip_bit(dataset_root / "target/b/rgb/000002.png")
    (dataset_root / "target/한글/mask.png").unlink()
    (dataset_root / "target/a 1.5/caption.txt").write_text("Another caption.")
    stderr = cli("validate", dataset_root, "--workers", 1, status=1).err
    for expected_message in (
        "b/rgb: has changed",
        "mask.png: has a checksum, but is missing",
        "caption_key",
    ):
        assert expected_message in stderr
    case_digests, errors = bo.open_dataset(dataset_root).compute_identities()
    assert list(case_digests) == ["a 1.5"] and len(errors) == 2


def test_manifest_paths_and_symlinks_outside_the_dataset_are_rejected(
    run_import, input_directory, dataset_root
):
    run_import()
    (dataset_root / "target/b/rgb/000001.png").unlink()
    (dataset_root / "target/b/rgb/000001.png").symlink_to(input_directory / "truth/b/frame_2.png")
    with pytest.raises(DataError, match="--links-into"):
        bo.open_dataset(dataset_root)["b"].target.frames()
    path = dataset_root / "manifest.json"
    edit_json(path, lambda manifest: manifest["cases"][0]["target_clip"].update(rgb="../../x.mp4"))
    with pytest.raises(DataError, match="expected a name such as"):
        bo.open_dataset(dataset_root)
    path.unlink()
    with pytest.raises(DataError, match=r"but no manifest\.json"):
        bo.open_dataset(dataset_root)


def test_baseline_fails_without_required_inputs_and_succeeds_with_them(
    cli, run_import, dataset_root, tmp_path
):
    def run_baseline(baseline_name, status=0):
        return cli(
            "baseline",
            dataset_root,
            baseline_name,
            "--out",
            tmp_path / baseline_name,
            "--workers",
            1,
            status=status,
        )

    run_import("source")
    assert "add source_frames" in run_baseline("retime", status=1).err
    assert "has no depth" in run_baseline("warp", status=1).err
    assert "has 6 frames, but the target has 4" in run_baseline("copy", status=1).err
    dataset = bo.open_dataset(dataset_root)
    assert np.array_equal(
        video.read_video(tmp_path / "copy/한글.mkv"), dataset["한글"].source.frames()
    )
    run_import("source", "cameras")
    run_baseline("retime")
    for case in dataset:
        expected_frames = case.source.frames(reversed(range(case.target.frame_count)))
        assert np.array_equal(video.read_video(tmp_path / f"retime/{case.id}.mkv"), expected_frames)


def test_import_videos_warns_about_group_values_that_differ_only_in_letter_case(
    run_import, input_directory
):
    (input_directory / "cases.csv").write_text(
        CASE_TABLE_CSV.replace("orbit", "Orbit", 1), encoding="utf-8"
    )
    assert "'Orbit', 'orbit' are separate groups" in run_import("cases").err
