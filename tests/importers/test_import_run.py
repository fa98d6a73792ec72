import csv
import os

import numpy as np
import pytest

from blenderobj_eval import open_dataset
from blenderobj_eval.runs.export_manifest import read_export_manifest
from blenderobj_eval.runs.input_resize import resize_image
from blenderobj_eval.runs.metadata import read_run_metadata
from blenderobj_eval.storage import atomic_io, video
from tests import samples
from tests.editing import read_backups

pytestmark = pytest.mark.slow


def write_prediction(path, frames, fps=16):
    video.write_h264(path, frames, fps, crf=5, preset="ultrafast")


@pytest.fixture
def export_directory(cli, dataset_root, tmp_path):
    """The directory of a NeoVerse export with three cases.

    Its outputs/ subdirectory contains the ground truth, cropped and resized to 560×336.
    """
    directory = tmp_path / "export"
    options = "--subset", "view_only", "--scene-stride", 2, "--workers", 1
    cli("export", dataset_root, "--model", "neoverse", "--out", directory, *options)
    for case in read_export_manifest(directory).cases:
        ground_truth_frames = open_dataset(dataset_root)[case.case_id].target.frames()
        write_prediction(
            directory / "outputs" / case.output,
            (resize_image(frame, (560, 336)) for frame in ground_truth_frames),
        )
    return directory


@pytest.fixture
def import_run(cli, export_directory, tmp_path):
    """A function that imports the outputs of `export_directory` into `tmp_path / "run"`."""

    def run_import_command(*options, status=0):
        arguments = (
            export_directory / "outputs",
            "--export",
            export_directory,
            "--out",
            tmp_path / "run",
        )
        return cli("import", "run", *arguments, *options, status=status)

    return run_import_command


def test_score_of_imported_run_compares_only_model_crop_region(
    import_run, cli, dataset_root, tmp_path
):
    import_run()
    assert read_run_metadata(tmp_path / "run").label == "changed script in 3 of 3"
    options = "--metrics", "psnr", "--allow-missing", "--workers", 1
    cli("score", dataset_root, tmp_path / "run", "--out", tmp_path / "results", *options)
    rows = csv.DictReader((tmp_path / "results/cases.csv").read_text().splitlines())
    psnr_scores_db = [float(row["psnr"]) for row in rows if row["psnr"]]
    assert len(psnr_scores_db) == 3 and min(psnr_scores_db) > 25


def test_import_run_adds_new_outputs_and_replaces_predictions_only_with_overwrite(
    import_run, export_directory, tmp_path
):
    first_output_path, second_output_path, _ = sorted((export_directory / "outputs").iterdir())
    first_output_path.rename(tmp_path / "later.mp4")
    assert f"no output yet for {first_output_path.stem}" in import_run().err
    (tmp_path / "later.mp4").rename(first_output_path)
    assert import_run().err == ""
    files_before = samples.read_tree(tmp_path / "run")
    # Overwrite the output in place, as a model does, so that its inode is unchanged.
    second_output_path.write_bytes(first_output_path.read_bytes())
    assert "--overwrite" in import_run(status=1).err
    assert samples.read_tree(tmp_path / "run") == files_before
    first_output_path.unlink()
    import_run("--overwrite")
    assert not (tmp_path / "run" / first_output_path.name).exists()
    assert (
        tmp_path / "run" / second_output_path.name
    ).read_bytes() == second_output_path.read_bytes()


def test_import_run_reports_every_output_with_wrong_frame_count_or_size(
    import_run, export_directory, tmp_path
):
    video_shapes = [(8, 336, 560, 3), (10, 336, 560, 3), (9, 384, 672, 3)]
    for path, video_shape in zip(
        (export_directory / "outputs").iterdir(), video_shapes, strict=True
    ):
        write_prediction(path, np.zeros(video_shape, np.uint8), fps=29.97)
    stderr = import_run(status=1).err
    assert all(
        expected_message in stderr
        for expected_message in ("has 8 frames", "has 10 frames", "672×384")
    )
    assert not list((tmp_path / "run").glob("*.mp4"))


@pytest.mark.parametrize("field_name", ["case_id", "output"])
def test_import_run_rejects_path_traversal_in_export_manifest(
    import_run, export_directory, field_name
):
    samples.rewrite_json(
        export_directory / "export.json",
        lambda document: document | {"cases": [document["cases"][0] | {field_name: "../x.mp4"}]},
    )
    assert "could escape its directory" in import_run(status=1).err


def test_import_run_rejects_output_directory_with_unrelated_files(import_run, tmp_path):
    atomic_io.write_bytes(tmp_path / "run/user_file.mp4", b"")
    assert "will not be overwritten" in import_run("--overwrite", status=1).err


def test_import_run_maps_camxtime_results_to_case_ids_without_export(cli, tmp_path):
    results_directory = tmp_path / "results"
    write_prediction(
        results_directory / "normal/scene_1_cam_00.mp4", [np.zeros((480, 832, 3), np.uint8)] * 81
    )
    for time_mode in ("reverse", "fixed_10", "slowmo", "zigzag_0_10_0"):
        atomic_io.link_or_copy_file(
            results_directory / "normal/scene_1_cam_00.mp4",
            results_directory / time_mode / "scene_1_cam_00.mp4",
        )
    cli("import", "run", results_directory, "--out", tmp_path / "run")
    assert {path.stem for path in (tmp_path / "run").glob("*.mp4")} == {
        f"scene_1__traj000__traj000__{pattern}"
        for pattern in ("forward", "backward", "bullettime_40", "slowmo", "zigzag")
    }
    os.rename(results_directory / "normal", results_directory / "zigzag")
    assert (
        "delete one of the files"
        in cli("import", "run", results_directory, "--out", tmp_path / "other", status=1).err
    )


def test_import_run_imports_valid_outputs_if_one_is_truncated(
    import_run, export_directory, tmp_path
):
    first_output_path = sorted((export_directory / "outputs").iterdir())[0]
    os.truncate(first_output_path, 100)
    assert first_output_path.name in import_run(status=1).err
    assert len(list(tmp_path.glob("run/*.mp4"))) == 2


def test_reimport_preserves_user_metadata_and_reports_deleted_prediction_as_missing(
    import_run, export_directory, tmp_path
):
    import_run()
    samples.rewrite_json(
        tmp_path / "run/run.json", lambda document: document | {"label": "uses depth", "seed": 3}
    )
    first_output_path = sorted((export_directory / "outputs").iterdir())[0]
    first_output_path.unlink()
    (tmp_path / "run" / first_output_path.name).unlink()
    assert f"no output yet for {first_output_path.stem}" in import_run().err
    metadata = read_run_metadata(tmp_path / "run")
    assert (metadata.label, metadata.seed, len(metadata.identities)) == ("uses depth", 3, 2)


def test_import_run_sets_no_checkpoint_fields_and_preserves_user_values(import_run, tmp_path):
    import_run()
    assert read_run_metadata(tmp_path / "run").checkpoint_fields == {}
    samples.rewrite_json(
        tmp_path / "run/run.json", lambda document: document | {"model": "tuned", "seed": 1}
    )
    import_run()
    assert read_run_metadata(tmp_path / "run").checkpoint_fields == {"model": "tuned", "seed": 1}


def test_import_run_rejects_export_with_different_caption_mode(import_run, export_directory):
    import_run()
    samples.rewrite_json(
        export_directory / "export.json", lambda document: document | {"caption": "content"}
    )
    assert "was prompted with --caption whole" in import_run(status=1).err


@pytest.mark.parametrize("metadata_bytes", [b"{", None], ids=["corrupt", "deleted"])
def test_predictions_without_valid_metadata_are_not_overwritten(
    import_run, export_directory, tmp_path, metadata_bytes
):
    import_run()
    (tmp_path / "run/run.json").unlink()
    if metadata_bytes:
        (tmp_path / "run/run.json").write_bytes(metadata_bytes)
    sorted((export_directory / "outputs").iterdir())[0].unlink()
    assert "run.json" in import_run("--overwrite", status=1).err
    assert len(list(tmp_path.glob("run/*.mp4"))) == 3


def test_overwrite_backs_up_predictions_that_the_user_made_or_edited(import_run, tmp_path):
    import_run()
    first_path, second_path, _ = sorted(tmp_path.glob("run/*.mp4"))
    user_files = {first_path.name: b"edited", second_path.with_suffix(".mkv").name: b"upscaled"}
    for file_name, content in user_files.items():
        (tmp_path / "run" / file_name).write_bytes(content)
    assert ".blenderobj/backups" in import_run("--overwrite").err
    assert read_backups(tmp_path / "run") == user_files
