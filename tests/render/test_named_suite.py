"""Test a real render of part of a suite, from its manifest to the protocol sentence."""

import shutil
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest

import blenderobj_eval as bo
from blenderobj_eval.builder.convert import convert_renders
from blenderobj_eval.execution.executor import Shard
from blenderobj_eval.render import suite_data
from blenderobj_eval.render.options import RenderOptions
from blenderobj_eval.render.pipeline import render_scenes
from blenderobj_eval.storage import json_io, npz_io, video
from tests.editing import edit_json

pytestmark = pytest.mark.render
TINY_RENDER_FLAGS = "--size", "52x30", "--frames", 9, "--quality", "draft"


@pytest.fixture(scope="module")
def mini_scene_directory(tmp_path_factory):
    """A directory with the raw render and the dataset of the second `mini` scene."""
    directory = tmp_path_factory.mktemp("named")
    options = RenderOptions(size="52x30", frames=9, quality="draft")
    render_scenes(directory / "raw", options, Shard(start=1, count=1), mini=True)
    convert_renders(directory / "raw", directory / "dataset")
    return directory


@pytest.fixture
def working_directory(mini_scene_directory, tmp_path, monkeypatch):
    """The process's working directory, changed to a copy of `mini_scene_directory`."""
    monkeypatch.chdir(shutil.copytree(mini_scene_directory, tmp_path / "alice"))


def rewrite_dataset_videos(transform_frames):
    """Apply `transform_frames` to every clip in ./dataset, to simulate a different renderer."""
    dataset = bo.open_dataset("dataset")
    for clip_directory in (
        *dataset.list_clip_directories("source"),
        *dataset.list_clip_directories("target"),
    ):
        clip = dataset.get_clip(clip_directory)
        frames = transform_frames(clip.frames())
        for is_lossless, write_video in (
            (True, video.write_lossless_video),
            (False, video.write_h264),
        ):
            video_path = clip.get_video_path(is_lossless)
            video_path.unlink()
            write_video(video_path, frames, fps=30)
    (dataset.root / "checksums.json").unlink(missing_ok=True)


def test_build_of_mini_scene_has_packaged_poses_and_pairs_and_prints_suite_name(
    cli, working_directory
):
    build_result = cli("build", "raw", "--output-root", "dataset")
    assert (
        "The dataset is part of orbit-v1 (9 frames at 52×30, draft quality, fingerprint"
        in build_result.out
    )
    assert "no longer" not in build_result.err
    reuse_flags = "--pair-selection", "dataset/extras/pair_selection.json", "--no-validate"
    assert "part of orbit-v1" in cli("convert", "raw", "--output-root", "again", *reuse_flags).out
    dataset = bo.open_dataset("dataset")
    assert dataset.scenes == ["scene_005"] and len(dataset.filter("mini")) == 21
    assert {":".join(case.id.split("__")[1:3]) for case in dataset} == {
        *suite_data.load_pairs("orbit-v1")[5]
    }
    T_world_object = dataset[0].source.object_poses.T_world_object
    assert (
        T_world_object.tobytes() == suite_data.load_motion("scenes-v1", scene_index=5)[:9].tobytes()
    )
    assert (
        "object poses are the suite's, and its frames are within" in cli("validate", "dataset").out
    )

    cli("pack", "dataset", "--out", "pack")
    cli("fetch", "pack", "--output-root", "fetched", "--subset", "view_only")
    assert (
        bo.open_dataset("fetched").manifest.suite.fingerprint != dataset.manifest.suite.fingerprint
    )
    assert "part of orbit-v1" in cli("validate", "fetched").out


def test_non_suite_pairs_give_custom_dataset_and_other_bpy_version_fails_render(
    cli, working_directory
):
    # Render the target clips that `mini` omits.
    cli("render", "raw", "--scene-start", 5, "--scenes", 1, *TINY_RENDER_FLAGS)
    all_pairs = [
        f"traj00{source_index}:traj00{target_index}"
        for source_index in range(3)
        for target_index in range(3)
        if source_index != target_index
    ]
    convert_result = cli(
        "convert", "raw", "--output-root", "all", "--traj-pairs", *all_pairs, "--no-validate"
    )
    assert "The dataset is a custom dataset with seed 0" in convert_result.out
    assert "Mean score" in cli("build", "raw", "--output-root", "two", "--top", 2).out
    edit_json(
        Path("raw/scene_005/render_manifest.json"),
        lambda manifest: manifest["settings"].update(bpy="4.2.0"),
    )
    shutil.copytree("raw/scene_005", "renamed/scene_001")
    assert "custom" in cli("convert", "renamed", "--output-root", "r", "--no-validate").out
    bpy_version = metadata.version("bpy")
    assert (
        f"other settings (bpy 4.2.0 instead of {bpy_version})"
        in cli("render", "raw", *TINY_RENDER_FLAGS, status=1).err
    )


def test_validate_reports_frames_poses_and_fingerprint_that_differ_from_the_suite(
    cli, working_directory
):
    rewrite_dataset_videos(lambda frames: np.ascontiguousarray(frames[:, ::-1]))
    for path in bo.open_dataset("dataset").root.glob("*/*/extras/object_poses.npz"):
        pose_arrays = npz_io.read_npz(path)
        pose_arrays["T_world_object"][..., 0, 3] += 1e-9
        npz_io.write_npz(path, pose_arrays)
    stderr = cli("validate", "dataset", status=1).err
    assert "the frames differ from those of orbit-v1" in stderr
    assert "the object poses differ from those of orbit-v1" in stderr
    edit_json(
        Path("dataset/manifest.json"), lambda manifest: manifest["suite"].update(quality="high")
    )
    assert "fingerprint" in cli("validate", "dataset", "--level", "structure", status=1).err


def test_evaluate_records_custom_suite_for_cases_with_edited_cameras(working_directory):
    def evaluate_and_get_suite_names(cases):
        """Score `cases`; return the suite names in the returned result and in results.json."""
        evaluation_result = bo.evaluate(
            cases, lambda case: case.source.frames(), name="copy", metrics="psnr", out="results"
        )
        stored_suite = json_io.read_json(Path("results/results.json"))["dataset"]["suite"]
        return evaluation_result.header.dataset.suite.name, stored_suite["name"]

    def move_first_camera(transforms):
        transforms["frames"][0]["c2w"][0][3] += 0.5

    dataset = bo.open_dataset("dataset")
    assert evaluate_and_get_suite_names(dataset[:2]) == ("orbit-v1", "orbit-v1")
    edit_json(dataset[0].target.get_path("transforms.json"), move_first_camera)
    assert evaluate_and_get_suite_names(dataset[:2]) == ("custom", "custom")
    assert evaluate_and_get_suite_names(dataset[1:2]) == ("orbit-v1", "custom")
    assert "orbit-v1" not in bo.write_report("results", "report", previews=0).protocol


def test_report_combines_two_rendered_datasets_of_a_suite_and_stores_no_local_path(
    cli, working_directory, tmp_path
):
    for baseline_name in ("copy", "retime"):
        cli("baseline", "dataset", baseline_name, "--out", f"runs/{baseline_name}")
        stdout = cli(
            "score", "dataset", f"runs/{baseline_name}", "--metrics", "psnr", "--out", baseline_name
        ).out
        rewrite_dataset_videos(lambda frames: frames | 1)
    fingerprint = bo.open_dataset("dataset").manifest.suite.fingerprint
    assert (
        f"part of orbit-v1 (9 frames at 52×30, draft quality, fingerprint {fingerprint})" in stdout
    )
    report_result = cli("report", "copy", "retime", "--out", "report")
    assert "different renders of orbit-v1" in report_result.err
    protocol_text = (tmp_path / "alice/report/tables/protocol.txt").read_text()
    assert (
        f"of orbit-v1, which has 1,050 cases (fingerprint {fingerprint}; draft quality, 9 frames"
        in protocol_text
    )
    for path in filter(lambda path: path.is_file(), tmp_path.rglob("*")):
        assert b"alice" not in path.read_bytes(), path


def test_render_with_training_flag_gives_training_set_distinct_from_the_suite(cli, tmp_path):
    cli("render", tmp_path / "raw", "--training", "--scenes", 1, *TINY_RENDER_FLAGS)
    stdout = cli("build", tmp_path / "raw", "--output-root", tmp_path / "d").out
    assert "a custom training set with seed 0" in stdout
    (case, *_) = bo.open_dataset(tmp_path / "d")
    assert case.scene == "train_000"
    assert (
        case.content_caption != suite_data.load_scene("scenes-v1", scene_index=0).spec.description
    )
    assert (
        "training True instead of False"
        in cli("render", tmp_path / "raw", *TINY_RENDER_FLAGS, status=1).err
    )
