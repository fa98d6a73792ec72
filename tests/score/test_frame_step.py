"""Read, score and report every Kth frame with --frame-step."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import blenderobj_eval as bo
from blenderobj_eval.errors import DataError, UsageError
from blenderobj_eval.execution.executor import ExecutionConfig
from blenderobj_eval.results.store import read_results
from blenderobj_eval.score.baselines import BASELINES, write_baseline
from blenderobj_eval.storage import video
from tests import killing
from tests.metrics.synthetic_predictions import build_synthetic_dataset, render_prediction
from tests.score.runs import (
    CASE_ID,
    PIXEL_METRIC_ARGUMENTS,
    predict_ground_truth,
    predict_source,
    read_csv,
    write_run,
)

FRAME_STEP_ARGUMENTS = "--frame-step", 2


@pytest.mark.slow
@given(st.integers(1, 8), st.integers(0, 6))
def test_subsampled_case_has_every_kth_frame_or_is_excluded(dataset_root, frame_step, case_index):
    dataset = bo.open_dataset(dataset_root)
    full_case, subsampled_dataset = dataset[case_index], dataset.subsample_frames(frame_step)
    is_included = not (full_case.target.scene_frames[::frame_step] % frame_step).any()
    assert (full_case.id in subsampled_dataset) == is_included
    if is_included:
        subsampled_case = subsampled_dataset[full_case.id]
        for key, value in full_case.arrays().items():
            expected_value = value if isinstance(value, str) else value[::frame_step]
            assert np.array_equal(subsampled_case.arrays()[key], expected_value), key
        subsampled_clip, full_clip = subsampled_case.target, full_case.target
        assert np.array_equal(
            list(subsampled_clip.depths_m()), list(full_clip.depths_m())[::frame_step]
        )
        T_world_object = full_clip.object_poses.T_world_object
        assert np.array_equal(
            subsampled_clip.object_poses.T_world_object, T_world_object[::frame_step]
        )
        assert subsampled_case.target.video_format == subsampled_dataset.video
        assert (subsampled_case.compute_identity() == full_case.compute_identity()) == (
            frame_step == 1
        )


def test_frame_step_warns_about_excluded_patterns_and_rejects_invalid_values(dataset_root, caplog):
    dataset = bo.open_dataset(dataset_root, frame_step=2)
    assert len(dataset) == 24
    (warning,) = caplog.messages
    assert all(
        fragment in warning for fragment in ("slowmo", "bullettime_1", "bullettime_7", "18 cases")
    )
    with pytest.raises(DataError, match="has only slowmo"):
        bo.open_dataset(dataset_root).filter(patterns="slowmo").subsample_frames(2)
    with pytest.raises(UsageError, match="opened with frame_step=2"):
        bo.evaluate(dataset, predict_ground_truth, frame_step=4)
    for frame_step in (0, 1.5, 9):
        with pytest.raises(bo.BlenderObjError, match="--frame-step"):
            bo.open_dataset(dataset_root, frame_step=frame_step)


@pytest.mark.parametrize(
    "baseline_name", [name for name, baseline in BASELINES.items() if not baseline.is_upper_bound]
)
def test_baseline_at_a_frame_step_equals_the_subsampled_baseline(
    dataset_root, tmp_path, baseline_name
):
    (case,) = dataset = bo.open_dataset(dataset_root).filter(patterns="backward")[:1]
    for frame_step in (1, 2):
        write_baseline(
            dataset.subsample_frames(frame_step),
            baseline_name,
            tmp_path / str(frame_step),
            ExecutionConfig(worker_count=1),
        )
    full_video, subsampled_video = (
        video.read_video(tmp_path / f"{frame_step}/{case.id}.mkv") for frame_step in (1, 2)
    )
    assert np.array_equal(subsampled_video, full_video[::2])


@pytest.mark.slow
def test_full_and_subsampled_runs_are_comparable_and_labeled_with_frame_counts(
    cli, score_command, dataset_root, results_directory, tmp_path
):
    common_arguments = "--subset", "view_only", "--workers", 1
    cli("baseline", dataset_root, "copy", "--out", tmp_path / "long", *common_arguments)
    cli(
        "baseline",
        dataset_root,
        "copy",
        "--out",
        tmp_path / "short",
        *common_arguments,
        *FRAME_STEP_ARGUMENTS,
    )
    assert (
        "use --frame-step 2"
        in score_command(tmp_path / "short", *PIXEL_METRIC_ARGUMENTS, status=1).err
    )
    run_directories = tmp_path / "long", tmp_path / "short"
    assert (
        "at --frame-step 2"
        in score_command(*run_directories, *PIXEL_METRIC_ARGUMENTS, *FRAME_STEP_ARGUMENTS).out
    )
    full_run_row, subsampled_run_row = (
        row for row in read_csv(results_directory / "summary.csv") if row["subset"] == "all"
    )
    assert (full_run_row["label"], subsampled_run_row["label"]) == (
        "saw all 9 frames",
        "saw 5 of 9 frames",
    )
    assert full_run_row["psnr"] == subsampled_run_row["psnr"]
    report = bo.write_report(
        [results_directory], tmp_path / "site", ExecutionConfig(worker_count=1), previews=1
    )
    assert "5 frames at 64×48, one in every 2 of each clip" in report.protocol
    assert (report.previews, report.notices) == (1, [])


def test_scores_at_different_frame_steps_are_incompatible(
    score_command, run_directory, results_directory, tmp_path
):
    score_command(run_directory, *PIXEL_METRIC_ARGUMENTS)
    json_bytes_before = (results_directory / "results.json").read_bytes()
    assert b"frame_step" not in json_bytes_before
    assert (
        "Pass --frame-step 1"
        in score_command(
            run_directory, *PIXEL_METRIC_ARGUMENTS, *FRAME_STEP_ARGUMENTS, status=1
        ).err
    )
    assert (results_directory / "results.json").read_bytes() == json_bytes_before
    (tmp_path / "step_1").mkdir()
    (tmp_path / "step_1/results.json").write_bytes(json_bytes_before)
    score_command(run_directory, *PIXEL_METRIC_ARGUMENTS, *FRAME_STEP_ARGUMENTS, "--overwrite")
    assert (
        read_results(results_directory).protocol.digest
        != read_results(tmp_path / "step_1").protocol.digest
    )
    with pytest.raises(DataError, match="the frame step is 1 in"):
        bo.write_report([tmp_path / "step_1", results_directory], tmp_path / "site")


def test_frame_step_gives_equal_means_from_memory_and_disk_and_rejects_mixed_steps(
    view_only_cases, run_directory, tmp_path
):
    def compute_means(predictions, frame_step=2):
        return bo.evaluate(
            view_only_cases, predictions, frame_step=frame_step, metrics="psnr", workers=1
        ).means()

    full_predictions = {case.id: predict_source(case) for case in view_only_cases}
    assert (
        compute_means(full_predictions)
        == compute_means(predict_source)
        == compute_means(run_directory)
        != compute_means(run_directory, frame_step=1)
    )
    assert compute_means(
        write_run(tmp_path / "half", view_only_cases.subsample_frames(2)), frame_step=4
    ) == compute_means(run_directory, frame_step=4)
    write_run(run_directory, view_only_cases.subsample_frames(2)[-1:])
    for predictions in (
        run_directory,
        full_predictions | {view_only_cases[-1].id: full_predictions[CASE_ID][::2]},
    ):
        with pytest.raises(DataError, match="has 5 frames, but the run's first prediction has 9"):
            compute_means(predictions)


@pytest.mark.slow
def test_delay_of_one_subsampled_frame_is_measured_in_scene_frames(tmp_path):
    forward_cases = (
        build_synthetic_dataset(tmp_path).filter(patterns="forward")[:1].subsample_frames(2)
    )

    def predict_delayed_frames(case):
        return render_prediction(case, np.eye(4), np.abs(case.target.scene_frames - 2))

    ground_truth_means = bo.evaluate(
        forward_cases, predict_ground_truth, metrics=["success", "flicker"]
    ).means()
    assert (
        ground_truth_means["success"],
        ground_truth_means["time_accuracy"],
        ground_truth_means["flicker"],
    ) == (
        1,
        1,
        0,
    )
    delayed_means = bo.evaluate(forward_cases, predict_delayed_frames, metrics="time").means()
    assert (delayed_means["time_accuracy"], delayed_means["time_error_frames"]) == (0, 2)


def test_baseline_at_another_frame_step_does_not_modify_the_run(cli, dataset_root, tmp_path):
    cli("baseline", dataset_root, "copy", "--out", tmp_path)
    hashes_before = killing.hash_directory_files(tmp_path)
    stderr = cli(
        "baseline", dataset_root, "copy", "--frame-step", 2, "--out", tmp_path, status=1
    ).err
    assert "was written with --frame-step 1" in stderr
    assert killing.hash_directory_files(tmp_path) == hashes_before
