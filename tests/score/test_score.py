"""Score runs on a rendered dataset, from the command line and from Python."""

import json
import pickle
import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import blenderobj_eval as bo
from blenderobj_eval.networks import lpips
from blenderobj_eval.results.store import read_results
from blenderobj_eval.runs.resize import ResizeSpec, compute_common_crop
from blenderobj_eval.score import pipeline
from blenderobj_eval.storage import atomic_io, hashing, json_io, video
from tests.editing import edit_json, remove_dataset_files
from tests.killing import hash_directory_files
from tests.prerequisites import require_skimage_metrics
from tests.score.runs import (
    CASE_ID,
    PIXEL_METRIC_ARGUMENTS,
    read_csv,
    read_scores,
    save_images,
    write_run,
)

DEPTH_DEPENDENT_METRIC_NAMES = (
    "regions",
    "time",
    "camera",
    "objects",
    "consistency",
    "success",
    "flicker",
)


@pytest.mark.slow
@pytest.mark.parametrize("protocol", ["default", "camxtime"])
def test_stored_psnr_and_ssim_match_scikit_image(
    score_command, view_only_cases, run_directory, results_directory, protocol
):
    score_command(run_directory, *PIXEL_METRIC_ARGUMENTS, "--protocol", protocol)
    rows = read_csv(results_directory / "cases.csv")
    assert list(rows[0]) == ["run", "case_id", "psnr", "ssim"] and len(rows) == 6
    mean_psnr = np.mean([float(row["psnr"]) for row in rows])
    assert float(read_csv(results_directory / "summary.csv")[0]["psnr"]) == pytest.approx(mean_psnr)
    results = read_results(results_directory)
    assert results.scores[0].sha256 == hashing.hash_file(run_directory / f"{CASE_ID}.npy")
    assert len(results.scores[0].load_series().frames["psnr"]) == 9
    assert results.runs[0].path == str(run_directory)
    assert results.cases[0].identity == view_only_cases[CASE_ID].compute_identity()
    skimage_metrics = require_skimage_metrics()
    for row in rows:
        case = view_only_cases[row["case_id"]]
        ground_truth = case.target.frames(lossless=protocol == "default")
        frame_pairs = list(zip(ground_truth, case.source.frames(), strict=True))
        expected_psnr = np.mean(
            [skimage_metrics.peak_signal_noise_ratio(*frame_pair) for frame_pair in frame_pairs]
        )
        expected_ssim = np.mean(
            [
                skimage_metrics.structural_similarity(*frame_pair, channel_axis=-1)
                for frame_pair in frame_pairs
            ]
        )
        assert float(row["psnr"]) == pytest.approx(expected_psnr, abs=1e-9)
        assert float(row["ssim"]) == pytest.approx(expected_ssim, abs=1e-6)


@pytest.mark.slow
def test_results_round_trip_with_and_without_series_and_after_reformatting(
    score_command, run_directory, results_directory
):
    score_command(run_directory, "--metrics", "psnr", "time")
    scores = read_scores(results_directory)
    header = read_results(results_directory).replace(scores=[])
    summaries = [summary.model_dump() for summary in read_results(results_directory).scores]
    assert summaries == [stored_score.without_series().model_dump() for stored_score in scores]
    json_text = (results_directory / "results.json").read_text()
    assert json.loads(json_text)["scores"] == [stored_score.model_dump() for stored_score in scores]
    json_io.write_json(results_directory / "results.json", json.loads(json_text), indent=2)
    assert (read_scores(results_directory), read_results(results_directory).replace(scores=[])) == (
        scores,
        header,
    )
    atomic_io.write_bytes(results_directory / "results.json", json_text[:2000].encode())
    with pytest.raises(bo.BlenderObjError, match="is truncated"):
        read_results(results_directory)


def test_every_invalid_prediction_is_listed_before_scoring(
    score_command, view_only_cases, run_directory, results_directory
):
    (
        missing_stem_path,
        too_short_stem_path,
        wrong_size_stem_path,
        duplicate_stem_path,
        wrong_dtype_stem_path,
    ) = (run_directory / case.id for case in view_only_cases[:5])
    frames = view_only_cases[0].source.frames()
    missing_stem_path.with_suffix(".npy").unlink()
    np.save(too_short_stem_path, frames[:-1])
    np.save(wrong_size_stem_path, frames[:, :-2])
    video.write_h264(duplicate_stem_path.with_suffix(".mp4"), frames, fps=30)
    np.save(wrong_dtype_stem_path, frames / 255)
    stderr = score_command(run_directory, status=1).err
    for expected_message in (
        "is missing",
        "has 8 frames, not 9",
        "is 64×46, not 64×48",
        "predict the same case",
        "must be uint8",
    ):
        assert expected_message in stderr
    assert not results_directory.exists()


@pytest.mark.slow
def test_missing_case_count_appears_in_every_table(score_command, run_directory, results_directory):
    (run_directory / f"{CASE_ID}.npy").unlink()
    command_result = score_command(
        run_directory, "--allow-missing", "--metrics", "psnr", "time", "camera"
    )
    assert command_result.out.count("  missing  ") == 2
    assert read_csv(results_directory / "summary.csv")[0]["missing"] == "1"
    assert read_results(results_directory).runs[0].missing == [CASE_ID]


def write_oversized_npy_header(path):
    """Write a .npy header that declares 2**30 frames, without any data."""
    with open(path, "wb") as file:
        np.lib.format.write_array_header_1_0(
            file, {"descr": "|u1", "fortran_order": False, "shape": (1 << 30, 48, 64, 3)}
        )


def write_image_sequence_with_missing_index(path):
    """Replace the file at `path` with a directory of numbered images that lacks `4.png`."""
    path.unlink()
    save_images(
        path.with_suffix(""), np.zeros((9, 48, 64, 3), np.uint8), lambda i: f"{i + (i > 3)}.png"
    )


@pytest.mark.parametrize(
    ("corrupt_file", "expected_message"),
    [
        (lambda path: path.write_bytes(pickle.dumps([1])), "not a valid NumPy array"),
        (write_oversized_npy_header, "over the limit"),
        (lambda path: path.rename(path.with_suffix(".mp4")), "can't be decoded"),
        (write_image_sequence_with_missing_index, "no image numbered 4"),
    ],
)
def test_corrupt_prediction_is_reported_and_other_cases_are_scored(
    score_command, run_directory, results_directory, corrupt_file, expected_message
):
    corrupt_file(run_directory / f"{CASE_ID}.npy")
    stderr = score_command(run_directory, *PIXEL_METRIC_ARGUMENTS, status=1).err
    assert CASE_ID in stderr and expected_message in stderr
    assert len(read_csv(results_directory / "cases.csv")) == 5


def test_corrupt_ground_truth_is_reported_and_other_cases_are_scored(
    score_command, run_directory, dataset_copy, results_directory
):
    (dataset_copy / "checksums.json").unlink()
    atomic_io.write_bytes(
        dataset_copy / "target/scene_001__traj002__forward/extras/rgb_lossless.mkv", b"x"
    )
    stderr = score_command(
        run_directory, *PIXEL_METRIC_ARGUMENTS, dataset=dataset_copy, status=1
    ).err
    assert "scene_001__traj002__forward" in stderr
    assert len(read_csv(results_directory / "cases.csv")) == 5


def test_ground_truth_with_a_flipped_bit_is_not_scored(
    score_command, run_directory, dataset_copy, results_directory
):
    path = dataset_copy / "target/scene_001__traj002__forward/extras/rgb_lossless.mkv"
    file_bytes = bytearray(path.read_bytes())
    file_bytes[len(file_bytes) // 2] ^= 1
    path.write_bytes(file_bytes)
    stderr = score_command(
        run_directory, *PIXEL_METRIC_ARGUMENTS, dataset=dataset_copy, status=1
    ).err
    assert "has changed since its checksum" in stderr
    assert len(read_csv(results_directory / "cases.csv")) == 5


@pytest.mark.slow
def test_invalid_temporal_mapping_is_reported_and_other_cases_are_processed(
    cli, score_command, run_directory, dataset_copy, results_directory, tmp_path
):
    mapping_path = dataset_copy / "target/scene_001__traj002__forward/extras/temporal_mapping.json"
    edit_json(mapping_path, lambda document: document["source_motion_frame"].pop())
    stderr = score_command(
        run_directory, "--metrics", "regions", dataset=dataset_copy, status=1
    ).err
    assert "source_motion_frame has 8" in stderr
    stderr = cli("baseline", dataset_copy, "retime", "--out", tmp_path / "b", status=1).err
    assert "source_motion_frame has 8" in stderr
    assert (
        len(read_csv(results_directory / "cases.csv")) == 5
        and len(list(tmp_path.glob("b/*.mkv"))) == 41
    )


@pytest.mark.slow
def test_only_changed_cases_are_rescored_with_one_task_per_target(
    score_command, view_only_cases, run_directory, results_directory, dataset_copy, monkeypatch
):
    task_counts = []
    score_target = pipeline.score_target

    def record_task_count(tasks, *arguments):
        task_counts.append(len(tasks))
        return score_target(tasks, *arguments)

    def count_tasks_per_target(*arguments):
        task_counts.clear()
        score_command(
            run_directory,
            run_directory.with_name("twin"),
            *PIXEL_METRIC_ARGUMENTS,
            *arguments,
            dataset=dataset_copy,
        )
        return task_counts

    monkeypatch.setattr(pipeline, "score_target", record_task_count)
    shutil.copytree(run_directory, run_directory.with_name("twin"))
    assert count_tasks_per_target() == [2] * 6
    (dataset_copy / "checksums.json").unlink()
    atomic_io.write_bytes(dataset_copy / view_only_cases[0].record.target / "caption.txt", b"New.")
    assert count_tasks_per_target() == []
    np.save(run_directory / f"{CASE_ID}.npy", view_only_cases[CASE_ID].target.frames())
    assert (
        count_tasks_per_target() == [1]
        and read_csv(results_directory / "cases.csv")[0]["psnr"] == "100.0"
    )
    edit_json(
        dataset_copy / view_only_cases[1].record.target / "transforms.json",
        lambda document: document["frames"][0].update(fx=33),
    )
    assert count_tasks_per_target() == [2]
    assert count_tasks_per_target("--ssim", "gaussian", "--overwrite") == [2] * 6


def test_sharded_and_unsharded_scoring_write_identical_files(
    score_command, run_directory, results_directory
):
    score_command(run_directory, *PIXEL_METRIC_ARGUMENTS)
    unsharded_hashes = hash_directory_files(results_directory)
    shutil.rmtree(results_directory)
    score_command(run_directory, *PIXEL_METRIC_ARGUMENTS, "--scene-start", 1, "--scene-stride", 2)
    assert len(read_results(results_directory).runs[0].missing) == 3
    score_command(run_directory, *PIXEL_METRIC_ARGUMENTS, "--scene-start", 0, "--scene-stride", 2)
    assert hash_directory_files(results_directory) == unsharded_hashes


def test_unavailable_metric_is_skipped_unless_explicitly_requested(
    score_command, run_directory, dataset_copy, results_directory, monkeypatch, tmp_path
):
    monkeypatch.setattr(lpips, "ALEXNET_URL", (tmp_path / "absent.pth").as_uri())
    remove_dataset_files(dataset_copy, "depth.mkv")
    stderr_lines = score_command(run_directory, dataset=dataset_copy).err.splitlines()
    assert sum("Skipping" in line for line in stderr_lines) == 2
    assert (
        f"Skipping {', '.join(DEPTH_DEPENDENT_METRIC_NAMES)}: the dataset lacks depth.mkv"
        in stderr_lines[1]
    )
    assert "--lpips-weights" in stderr_lines[0] or ".[models]" in stderr_lines[0]
    assert set(read_results(results_directory).skipped) == {"lpips", *DEPTH_DEPENDENT_METRIC_NAMES}
    assert (
        "can't score time"
        in score_command(run_directory, "--metrics", "time", dataset=dataset_copy, status=1).err
    )
    assert (
        "can't score lpips"
        in score_command(run_directory, "--metrics", "lpips", dataset=dataset_copy, status=1).err
    )


@pytest.mark.parametrize(
    ("predict", "expected_hint"),
    [
        (lambda case: case.target.frames()[::-1], "reverse order"),
        (lambda case: case.target.frames()[..., ::-1], "red and blue"),
        (lambda case: case.target.frames([0, *range(8)]), "come 1 late"),
        (lambda case: case.target.frames([*range(2, 9), 8, 8]), "come 2 early"),
        (lambda case: case.source.frames(), "copy of the input"),
        (lambda case: case.target.frames(lossless=False), None),
        (lambda case: case.target.frames() // 2, None),
    ],
)
def test_pipeline_errors_produce_hints(view_only_cases, predict, expected_hint):
    hints = bo.evaluate(view_only_cases, predict, metrics=["psnr"]).header.runs[0].hints
    hints = [line for line in hints if "100 dB" not in line]
    assert [expected_hint in line and "6 of 6" in line for line in hints] == (
        [True] if expected_hint else []
    )


@pytest.mark.parametrize(
    ("size", "fit"), [((560, 336), "crop"), ((672, 384), "stretch"), ((1280, 704), "crop")]
)
def test_resample_frame_restores_marker_position_after_model_resize(size, fit):
    pixel_coordinates = np.stack(np.meshgrid(np.arange(832), np.arange(480)), -1)
    marker_position = (790.3, 40.7)
    marker_image = np.rint(255 * np.exp(-((pixel_coordinates - marker_position) ** 2).sum(-1) / 30))
    ground_truth = marker_image.astype(np.uint8)[..., None].repeat(3, -1)
    size_before_crop = {(560, 336): (582, 336), (1280, 704): (1280, 738)}.get(size, size)
    left, top = (size_before_crop[0] - size[0]) // 2, (size_before_crop[1] - size[1]) // 2
    model_frame = (
        Image.fromarray(ground_truth)
        .resize(size_before_crop, Image.LANCZOS)
        .crop((left, top, left + size[0], top + size[1]))
    )
    resize_spec = ResizeSpec((832, 480), size, fit)
    crop = compute_common_crop([resize_spec, ResizeSpec((832, 480), (832, 480))])
    weights = resize_spec.resample_frame(np.array(model_frame), crop)[..., :1].astype(float)
    centroid = (weights * pixel_coordinates[: crop[3], : crop[2]]).sum(
        (0, 1)
    ) / weights.sum() + crop[:2]
    assert np.abs(centroid - marker_position).max() < 0.05
    assert size != (560, 336) or crop == (16, 0, 800, 480)


def test_runs_of_different_sizes_are_scored_on_common_crop(
    score_command, view_only_cases, run_directory, results_directory, tmp_path
):
    narrow_run_directory = write_run(
        tmp_path / "narrow", view_only_cases, lambda case: case.source.frames()[:, :, 8:-8]
    )
    assert (
        "--fit crop"
        in score_command(run_directory, narrow_run_directory, *PIXEL_METRIC_ARGUMENTS, status=1).err
    )
    assert (
        "on --crop 8 0 48 48"
        in score_command(
            run_directory, narrow_run_directory, *PIXEL_METRIC_ARGUMENTS, "--fit", "crop"
        ).out
    )
    joint_results = read_results(results_directory)
    assert joint_results.scores[0].values == joint_results.scores[6].values
    score_command(run_directory, *PIXEL_METRIC_ARGUMENTS, "--crop", 8, 0, 48, 48)
    assert read_results(results_directory).protocol == joint_results.protocol
    stderr = score_command(
        narrow_run_directory, "--fit", "crop", "--crop", 0, 0, 64, 48, status=2
    ).err
    assert "must lie inside" in stderr


def test_run_name_is_not_interpreted_as_formula_or_markup(
    score_command, run_directory, results_directory
):
    assert (
        "=1+[red]1"
        in score_command(
            run_directory.rename(run_directory.with_name("=1+[red]1")), *PIXEL_METRIC_ARGUMENTS
        ).out
    )
    for file_name in ("cases.csv", "summary.csv"):
        assert {row["run"] for row in read_csv(results_directory / file_name)} == {"'=1+[red]1"}


def test_unrelated_output_directories_and_unknown_subsets_are_rejected(
    cli, score_command, dataset_root, run_directory, results_directory
):
    atomic_io.write_bytes(results_directory / "cases.csv", b"user data")
    assert "will not be overwritten" in score_command(run_directory, status=1).err
    stderr = cli(
        "score", dataset_root, run_directory, "--out", dataset_root / "results", status=1
    ).err
    assert "inside its own input" in stderr
    assert (
        "will not be overwritten"
        in cli("baseline", dataset_root, "copy", "--out", run_directory, status=1).err
    )
    stderr = cli(
        "score", dataset_root, run_directory, "--out", results_directory, "--subset", "x", status=1
    ).err
    assert "found: view_only, mini, view_time" in stderr


@pytest.mark.slow
def test_baselines_have_expected_frames_and_ranking(cli, dataset_root, tmp_path):
    dataset = bo.open_dataset(dataset_root).filter("mini")
    run_directories = [tmp_path / name for name in ("copy", "retime", "warp", "codec")]
    for run_directory in run_directories:
        cli(
            "baseline",
            dataset_root,
            run_directory.name,
            "--out",
            run_directory,
            "--subset",
            "mini",
            "--workers",
            1,
        )
    for case in dataset:
        assert np.array_equal(
            video.read_video(tmp_path / f"copy/{case.id}.mkv"), case.source.frames()
        )
        assert np.array_equal(
            video.read_video(tmp_path / f"retime/{case.id}.mkv"),
            case.source.frames(case.target.scene_frames),
        )
        assert (tmp_path / f"copy/{case.id}.mkv").stat().st_nlink == 1
    result = bo.evaluate(dataset, run_directories, metrics=["psnr", "regions"], workers=1)
    assert (
        result.means("codec")["psnr"]
        > result.means("warp")["psnr"]
        > result.means("retime")["psnr"] + 1
    )
    assert result.means("warp")["psnr_seen"] > result.means("warp")["psnr_unseen"] + 5
    assert result.means()["coverage_seen"] + result.means()["coverage_unseen"] == pytest.approx(1)
    assert result.header.runs[2].title == "warp (uses true depth)"


@pytest.mark.slow
def test_api_and_command_line_give_equal_values(
    score_command, view_only_cases, run_directory, results_directory, tmp_path
):
    metric_names = ["psnr", "ssim", "regions", "time", "camera"]
    score_command(run_directory, "--metrics", *metric_names)
    expected_values_by_case = {
        stored_score.case_id: stored_score.values
        for stored_score in read_results(results_directory).scores
    }
    frame_buffer = np.empty((9, 48, 64, 3), np.uint8)

    def predict_into_buffer(case):
        frame_buffer[:] = case.source.frames()
        return frame_buffer

    float_predictions = {
        case.id: case.source.frames().transpose(3, 0, 1, 2) / 127.5 - 1 for case in view_only_cases
    }
    for predictions in (predict_into_buffer, float_predictions, run_directory):
        shutil.rmtree(tmp_path / "api", ignore_errors=True)
        result = bo.evaluate(
            view_only_cases,
            predictions,
            metrics=metric_names,
            value_range=(-1, 1),
            out=tmp_path / "api",
        )
        assert result.by_case["model"] == expected_values_by_case
        assert (tmp_path / "api/cases.csv").read_text() == (
            results_directory / "cases.csv"
        ).read_text()
    with pytest.raises(bo.BlenderObjError, match="value_range"):
        bo.evaluate(view_only_cases, float_predictions, metrics=["psnr"])
    with pytest.raises(bo.BlenderObjError, match=r"do not match value_range=\(0, 1\)"):
        bo.evaluate(view_only_cases, float_predictions, metrics=["psnr"], value_range=(0, 1))
    with pytest.raises(bo.BlenderObjError, match="predictions has no entry for scene_001"):
        bo.evaluate(view_only_cases, {case.id: None for case in view_only_cases[:3]})
    with pytest.raises(bo.BlenderObjError, match="has 8 frames"):
        bo.evaluate(view_only_cases, lambda case: case.source.frames()[1:], metrics=["psnr"])


def test_tensor_predictions_are_scored(view_only_cases):
    torch = pytest.importorskip("torch")
    tensors_by_case_id = {
        case.id: torch.from_numpy(case.target.frames())
        .permute(0, 3, 1, 2)
        .div(255)
        .requires_grad_()
        for case in view_only_cases
    }
    assert bo.evaluate(
        view_only_cases, tensors_by_case_id, metrics=["psnr"], value_range=(0, 1)
    ).means() == {"psnr": 100}


@pytest.mark.slow
def test_open_dataset_does_not_import_slow_loading_libraries(dataset_root):
    script = (
        "import sys, json, blenderobj_eval as bo; cases = bo.open_dataset(sys.argv[1])[:1]; cases[0].arrays();"
        "print(json.dumps(sorted({'torch', 'bpy', 'ray', 'numba', 'matplotlib', 'cv2'} & set(sys.modules))))"
    )
    assert json.loads(subprocess.check_output([sys.executable, "-c", script, dataset_root])) == []


def test_misplaced_directory_argument_error_gives_the_fix(
    cli, dataset_root, run_directory, results_directory, tmp_path
):
    options = "--metrics", "psnr", "--out", results_directory
    parent_directory = shutil.copytree(run_directory, tmp_path / "parent/ours").parent
    stderr = cli("score", dataset_root, parent_directory, *options, status=1).err
    assert f"pass {parent_directory}/*" in stderr
    stderr = cli("score", run_directory, dataset_root, *options, status=1).err
    assert "pass it before the runs" in stderr


def test_api_errors_name_the_case_and_the_expected_value(view_only_cases):
    with pytest.raises(bo.BlenderObjError, match=f"{view_only_cases[0].id}: is None; expected"):
        bo.evaluate(view_only_cases[:1], lambda case: None, metrics="psnr")
    with pytest.raises(bo.BlenderObjError, match=r"unknown option output .* out, "):
        bo.evaluate(view_only_cases[:1], {}, output="results")
    with pytest.raises(KeyError, match=f"has no case 'absent' .found: {view_only_cases[0].id}"):
        view_only_cases["absent"]
