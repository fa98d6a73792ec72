import csv
import json
import os

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from blenderobj_eval import open_dataset
from blenderobj_eval.importers.external import json_paths
from blenderobj_eval.storage import atomic_io, json_io
from tests import samples
from tests.samples import KEY_MAP, T_OPENCV_BLENDER


@pytest.fixture
def external_root(dataset_root, tmp_path):
    """A copy of the sample dataset with nonstandard JSON keys, which `KEY_MAP` describes."""
    return samples.write_external_dataset(dataset_root, tmp_path / "external")


@pytest.fixture
def import_dataset(cli, external_root, tmp_path):
    """A function that imports `external_root` with `key_map` into `tmp_path / "imported"`."""

    def run_import_dataset(key_map=KEY_MAP, *options, status=0):
        json_io.write_json(tmp_path / "keys.json", key_map)
        arguments = "--output-root", tmp_path / "imported", "--keys", tmp_path / "keys.json"
        return cli(
            "import", "dataset", external_root, *arguments, "--workers", 1, *options, status=status
        )

    return run_import_dataset


def test_import_dataset_with_key_map_reproduces_original_cases(
    import_dataset, dataset_root, external_root, tmp_path
):
    files_before = samples.read_tree(external_root)
    assert "42 cases of 2 scenes; valid" in import_dataset().out
    assert samples.read_tree(external_root) == files_before
    imported_dataset = open_dataset(tmp_path / "imported")
    original_dataset = open_dataset(dataset_root)
    assert [case.id for case in imported_dataset] == [
        f"case-{index}" for index in reversed(range(42))
    ]
    for index, expected_case in enumerate(original_dataset):
        case = imported_dataset[f"case-{index}"]
        assert case.record.pair_id == f"p{index}"
        assert case.subsets == [*expected_case.subsets, "external"]
        assert (case.caption, case.content_caption) == (
            expected_case.caption,
            expected_case.content_caption,
        )
        actual_transforms = case.target.get_path("transforms.json").read_text()
        assert actual_transforms == expected_case.target.get_path("transforms.json").read_text()
        assert case.target.temporal_mapping == expected_case.target.temporal_mapping
        assert case.source.get_video_path().samefile(expected_case.source.get_video_path())
        assert not case.target.has_file("depth.mkv")


def test_imported_dataset_can_be_scored(import_dataset, cli, tmp_path):
    import_dataset(KEY_MAP, "--no-validate")
    for case in open_dataset(tmp_path / "imported").filter("view_only"):
        atomic_io.link_or_copy_file(case.target.get_video_path(), tmp_path / f"run/{case.id}.mkv")
    options = "--subset", "view_only", "--metrics", "psnr", "--workers", 1
    cli("score", tmp_path / "imported", tmp_path / "run", "--out", tmp_path / "results", *options)
    rows = list(csv.DictReader((tmp_path / "results/cases.csv").read_text().splitlines()))
    assert [float(row["psnr"]) for row in rows] == [100] * 6


def test_import_dataset_with_standard_keys_succeeds_without_key_map(cli, dataset_root, tmp_path):
    cli("import", "dataset", dataset_root, "--output-root", tmp_path / "imported", "--no-validate")
    assert open_dataset(tmp_path / "imported").records == open_dataset(dataset_root).records


def test_missing_key_error_lists_available_paths_and_a_draft_map(import_dataset, tmp_path):
    stderr = import_dataset({}, status=1).err
    assert "benchmark.links[].input.video" in stderr and "rows[].motion_frame" in stderr
    draft_key_map = json.loads(stderr[stderr.index("{\n") :])
    assert draft_key_map["source"] == "?"
    for key in ("case_id", "pair_id", "subsets", "c2w", "fy", "source_motion_frame"):
        assert draft_key_map[key] == KEY_MAP[key]
    assert "source needs a path" in import_dataset(draft_key_map, status=1).err
    assert not (tmp_path / "imported").exists()


@pytest.mark.parametrize(
    ("key_overrides", "expected_message"),
    [
        ({"c2v": "x"}, "unknown key 'c2v'; expected one of"),
        ({"fx": "camera.focal"}, "can't find fx at camera.focal"),
        ({"c2w": "camera.K"}, "4×4 or 3×4"),
        ({"cx": "camera.K[2][2]"}, "far from the center"),
        ({"caption_key": "benchmark.items[].name"}, '"caption_key": null'),
        ({"pair_key": None}, "needs pair_id"),
        ({"case_id": "benchmark.items[].info.splits[0]"}, "occurs 36 times"),
        (
            {"source_motion_frame": "rows[].camera", "grid_camera_index": "rows[].motion_frame"},
            "check source_motion_frame",
        ),
    ],
)
def test_invalid_key_map_is_rejected(import_dataset, key_overrides, expected_message):
    assert expected_message in import_dataset(KEY_MAP | key_overrides, status=1).err


@pytest.mark.parametrize(
    ("convert_pose", "expected_message"),
    [
        (np.linalg.inv, "appear to be world-to-camera with OpenCV's axes"),
        (
            lambda T: T @ T_OPENCV_BLENDER,
            "appear to be camera-to-world with Blender's (OpenGL) axes",
        ),
    ],
)
def test_poses_in_another_convention_are_rejected(
    import_dataset, external_root, convert_pose, expected_message
):
    def convert_poses(document):
        for pose in document["camera"]["poses"].values():
            pose["transform_matrix"] = convert_pose(np.array(pose["transform_matrix"])).tolist()
        return document

    for path in external_root.glob("*/*/transforms.json"):
        samples.rewrite_json(path, convert_poses)
    assert expected_message in import_dataset(status=1).err


@pytest.mark.parametrize("file_name", ["caption.txt", "rgb_video.mp4", "extras/blender_meta.json"])
def test_symlink_outside_the_dataset_requires_links_into(
    import_dataset, external_root, tmp_path, file_name
):
    path = external_root / "target/scene_001__traj001__zigzag" / file_name
    (tmp_path / "private").mkdir()
    os.symlink(path.rename(tmp_path / "private/file"), path)
    assert "resolves outside" in import_dataset(status=1).err
    import_dataset(KEY_MAP, "--links-into", tmp_path / "private", "--no-validate")


JSON_VALUE_STRATEGY = st.recursive(
    st.integers(),
    lambda child_strategy: (
        st.dictionaries(st.sampled_from("abc"), child_strategy)
        | child_strategy.map(lambda item: [{"a": item}] * 2)
    ),
)


@given(st.dictionaries(st.sampled_from("xyz"), JSON_VALUE_STRATEGY))
def test_resolve_path_resolves_every_path_from_iter_leaf_paths(document):
    for path in json_paths.iter_leaf_paths(document):
        assert json_paths.is_valid_path(path)
        assert json_paths.resolve_path(document, path) is not None


@pytest.mark.slow
def test_reimport_deletes_unrestorable_files_only_with_overwrite(import_dataset, external_root):
    import_dataset(KEY_MAP, "--no-validate")
    for path in list(external_root.rglob("traj_caption.txt")):
        path.unlink()
    assert "may hold the only copy" in import_dataset(KEY_MAP, "--no-validate", status=1).err
    import_dataset(KEY_MAP, "--no-validate", "--overwrite")


def test_import_dataset_rejects_missing_video_that_has_a_checksum(cli, dataset_copy, tmp_path):
    (dataset_copy / "target/scene_000__traj001__slowmo/extras/instances.mkv").unlink()
    arguments = (
        "import",
        "dataset",
        dataset_copy,
        "--output-root",
        tmp_path / "imported",
        "--workers",
        1,
    )
    assert "instances.mkv: has a checksum, but is missing" in cli(*arguments, status=1).err


@pytest.mark.slow
def test_import_dataset_preserves_readme_and_extra_manifest_keys(cli, dataset_copy, tmp_path):
    def add_extra_keys(document):
        for case in document["cases"]:
            case["metadata"]["difficulty"] = "hard"
            case["metadata"]["view_change"]["baseline_m_max"] = 2.5
        return document

    samples.rewrite_json(dataset_copy / "manifest.json", add_extra_keys)
    (dataset_copy / "README.md").write_text("Original.")
    arguments = (
        "import",
        "dataset",
        dataset_copy,
        "--output-root",
        tmp_path / "imported",
        "--no-validate",
    )
    cli(*arguments)
    metadata = json_io.read_json(tmp_path / "imported/manifest.json")["cases"][5]["metadata"]
    assert (metadata["difficulty"], metadata["view_change"]["baseline_m_max"]) == ("hard", 2.5)
    assert (tmp_path / "imported/README.md").read_text() == "Original."
    (tmp_path / "imported/README.md").write_text("Edited.")
    cli(*arguments)
    assert (tmp_path / "imported/README.md").read_text() == "Edited."


def test_import_dataset_accepts_nonstandard_groups_and_poses_rounded_to_five_decimals(
    cli, dataset_copy, tmp_path
):
    def add_groups(manifest):
        for case in manifest["cases"]:
            case["metadata"]["groups"] = ["easy"]
        return manifest

    def round_poses(document):
        return document | {
            "frames": [
                frame | {"c2w": np.round(frame["c2w"], 5).tolist()} for frame in document["frames"]
            ]
        }

    samples.rewrite_json(dataset_copy / "manifest.json", add_groups)
    for path in dataset_copy.rglob("transforms.json"):
        samples.rewrite_json(path, round_poses)
    cli("import", "dataset", dataset_copy, "--output-root", tmp_path / "imported", "--workers", 1)
    assert open_dataset(tmp_path / "imported").records[0].metadata.their_groups == ["easy"]


def test_pair_selection_outside_the_dataset_is_copied_only_with_links_into(
    cli, dataset_copy, tmp_path
):
    json_io.write_json(tmp_path / "near/top3.json", selection := {"scene_000": {"best": [0, 1]}})
    protocol = {"pair_selection": "../near/top3.json"}
    samples.rewrite_json(
        dataset_copy / "manifest.json", lambda document: document | {"protocol": protocol}
    )
    arguments = (
        "import",
        "dataset",
        dataset_copy,
        "--output-root",
        tmp_path / "imported",
        "--workers",
        1,
    )
    assert "--links-into" in cli(*arguments).err
    selection_path = (
        tmp_path / "imported" / open_dataset(tmp_path / "imported").manifest.protocol.pair_selection
    )
    expected_pairs = ["traj000:traj001", "traj001:traj002", "traj002:traj000"]
    assert json_io.read_json(selection_path)["scenes"]["scene_001"]["selected"] == expected_pairs
    assert not selection_path.with_name("imported_pair_selection.json").exists()
    cli(*arguments, "--links-into", tmp_path / "near")
    assert json_io.read_json(selection_path.with_name("imported_pair_selection.json")) == selection
