"""Test a report's previews, viewer data and notices, without a browser."""

import json
import shutil
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from blenderobj_eval.builder.convert import ConvertOptions, convert_renders
from blenderobj_eval.dataset.manifest import VideoFormat
from blenderobj_eval.dataset.reader import open_dataset
from blenderobj_eval.errors import DataError
from blenderobj_eval.execution.executor import ExecutionConfig
from blenderobj_eval.report import mosaic
from blenderobj_eval.report.site import preview_selection
from blenderobj_eval.report.site.writer import write_report
from blenderobj_eval.runs.resize import ResizeSpec
from blenderobj_eval.storage import atomic_io, frame_files, json_io, video
from tests.clip_files import create_frames, write_clip
from tests.editing import remove_dataset_files, replace_video
from tests.report.synthetic_results import (
    ALL_METRIC_SETTINGS,
    add_predictions,
    create_document,
    write_document,
)

SINGLE_WORKER_CONFIG = ExecutionConfig(worker_count=1)
pytestmark = pytest.mark.usefixtures("disabled_plots")


@pytest.fixture
def site_directory(tmp_path):
    return tmp_path / "site"


def write_results(dataset_root, directory, predict=lambda case: case.target.frames(lossless=False)):
    """Write synthetic results of one run on the first three cases of `dataset_root`.

    `predict(case)` is saved in `directory`/run. Returns the results directory, `directory`/results.
    """
    dataset = open_dataset(dataset_root)[:3]
    document = create_document(["model"], dataset=dataset)
    add_predictions(
        document, run_index=0, directory=directory / "run", predict=predict, dataset=dataset
    )
    return write_document(document, directory / "results")


def read_previews_by_case_id(site_directory):
    """Return the preview records in data/index.js by case id, omitting cases without one."""
    script = (site_directory / "data/index.js").read_text()
    viewer_index = json.loads(json.loads(script[script.index('"') : script.rindex('"') + 1]))
    return {case["id"]: case["preview"] for case in viewer_index["cases"] if case["preview"]}


def read_tile(site_directory, preview, origin):
    """Return the frames of one tile in the video of the record `preview`.

    `origin` is the (x, y) position of the tile's top left corner in pixels. The result is an int
    array of shape (frames, height, width, 3).
    """
    (x, y), (width, height) = origin, preview["size"]
    return video.read_video(site_directory / preview["file"])[
        :, y : y + height, x : x + width
    ].astype(int)


def read_preview_mtimes(site_directory):
    return {path: path.stat().st_mtime_ns for path in site_directory.glob("previews/*")}


def test_tiles_show_source_ground_truth_prediction_and_error(
    dataset_root, tmp_path, site_directory
):
    def corrupt_right_half(case):
        frames = case.target.frames()
        frames[:, :, 32:] ^= 128
        return frames

    results_directory = write_results(dataset_root, tmp_path, corrupt_right_half)
    report = write_report([results_directory], site_directory, SINGLE_WORKER_CONFIG)
    assert (report.index, report.previews, report.notices) == (site_directory / "index.html", 3, [])
    case = open_dataset(dataset_root)[0]
    preview = read_previews_by_case_id(site_directory)[case.id]
    (run_origins,) = preview["runs"]
    tile_origins = preview["tiles"]["source"], preview["tiles"]["truth"], run_origins["prediction"]
    clips = case.source.frames(), case.target.frames(), corrupt_right_half(case)
    for expected_index, origin in enumerate(tile_origins):
        tile = read_tile(site_directory, preview, origin)
        assert np.argmin([np.abs(tile - clip).mean() for clip in clips]) == expected_index
    error_map = read_tile(site_directory, preview, run_origins["error"])
    assert error_map[:, :, :28].mean() < 8 and error_map[:, :, 36:].mean() > 200


def test_failure_map_shows_flicker_and_incorrect_objects(dataset_root, tmp_path, site_directory):
    def add_flicker_to_bottom_rows(case):
        frames = case.target.frames()
        frames[::2, 32:] ^= 96
        return frames

    dataset = open_dataset(dataset_root).filter(patterns=["bullettime_4"])[:1]
    document = create_document(["model"], settings=ALL_METRIC_SETTINGS, dataset=dataset)
    add_predictions(
        document,
        run_index=0,
        directory=tmp_path / "run",
        predict=add_flicker_to_bottom_rows,
        dataset=dataset,
    )
    write_report(
        [write_document(document, tmp_path / "results")], site_directory, SINGLE_WORKER_CONFIG
    )
    (preview,) = read_previews_by_case_id(site_directory).values()
    red_channel, _, blue_channel = np.moveaxis(
        read_tile(site_directory, preview, preview["runs"][0]["failures"]), -1, 0
    )
    instance_maps = np.stack(list(dataset[0].target.instances()))
    background_tint = np.where(instance_maps == 0, blue_channel - red_channel, np.nan)[1:]
    assert np.nanmean(background_tint[:, 34:]) > 80
    assert abs(np.nanmean(background_tint[:, :30])) < 15

    def is_object_red(frame_index, instance_id):
        return (red_channel - blue_channel)[frame_index, :32][
            instance_maps[frame_index, :32] == instance_id
        ].mean() > 50

    assert [is_object_red(1, 1), is_object_red(1, 2)] == [False, False]
    assert [is_object_red(7, 1), is_object_red(7, 2)] == [False, True]


def test_worst_cases_of_each_run_get_previews_beyond_the_pixel_budget(
    dataset_root, tmp_path, site_directory, monkeypatch
):
    monkeypatch.setattr(preview_selection, "DEFAULT_MAX_DECODED_PIXEL_COUNT", 1)
    required_count_by_run = {"a": 2, "b": 2, "c": 2, "copy": 1}
    dataset = open_dataset(dataset_root)
    document = create_document(list(required_count_by_run), settings={"psnr": {}}, dataset=dataset)
    document["runs"][3]["baseline"] = "copy"
    report = write_report(
        [write_document(document, tmp_path / "results")], site_directory, SINGLE_WORKER_CONFIG
    )
    for run_name, required_count in required_count_by_run.items():
        scores = [score for score in document["scores"] if score["run"] == run_name]
        scores.sort(key=lambda score: score["values"]["psnr"])
        assert {score["case_id"] for score in scores[:required_count]} <= read_previews_by_case_id(
            site_directory
        ).keys()
    assert report.previews <= 11


def test_second_report_reuses_previews_and_deletes_only_report_files(
    dataset_root, tmp_path, site_directory
):
    results_directory = write_results(dataset_root, tmp_path)
    write_report([results_directory], site_directory, SINGLE_WORKER_CONFIG)
    (site_directory / "previews/user.mp4").write_text("user file")
    original_mtimes = read_preview_mtimes(site_directory)
    write_report([results_directory], site_directory, SINGLE_WORKER_CONFIG)
    assert read_preview_mtimes(site_directory) == original_mtimes
    case_id = open_dataset(dataset_root)[1].id
    write_report(
        [results_directory],
        site_directory,
        SINGLE_WORKER_CONFIG,
        previews=0,
        preview_cases=[case_id],
    )
    mtimes = read_preview_mtimes(site_directory)
    assert len(mtimes) == 2 and mtimes.items() <= original_mtimes.items()
    assert (site_directory / "previews/user.mp4").exists()


def test_unrelated_output_directories_are_rejected_unchanged(dataset_copy, tmp_path):
    results_directory, user_directory = write_results(dataset_copy, tmp_path), tmp_path / "user"
    atomic_io.write_bytes(user_directory / "index.html", b"user file")
    for output_directory, expected_message in (
        (user_directory, "not a report"),
        (dataset_copy / "site", "inside"),
    ):
        with pytest.raises(DataError, match=expected_message):
            write_report([results_directory], output_directory, SINGLE_WORKER_CONFIG)
    assert [path.read_bytes() for path in user_directory.iterdir()] == [b"user file"]
    assert not (dataset_copy / "site").exists()


def test_moved_dataset_gives_a_notice_until_its_path_is_passed(
    dataset_copy, tmp_path, site_directory
):
    results_directory = write_results(dataset_copy, tmp_path)
    new_root = dataset_copy.rename(tmp_path / "renamed")
    report = write_report([results_directory], site_directory, SINGLE_WORKER_CONFIG)
    assert report.previews == 0
    assert "dataset has moved" in report.notices[0] and "--dataset DIR" in report.notices[0]
    page_html = report.index.read_text()
    assert "dataset has moved" in page_html and str(tmp_path) not in page_html
    assert (
        write_report([results_directory, new_root], site_directory, SINGLE_WORKER_CONFIG).previews
        == 3
    )
    assert (
        write_report(
            [results_directory], site_directory, SINGLE_WORKER_CONFIG, dataset=str(new_root)
        ).previews
        == 3
    )


def test_moved_project_is_found_without_options(dataset_root, tmp_path):
    write_results(shutil.copytree(dataset_root, tmp_path / "old/dataset"), tmp_path / "old")
    project_directory = (tmp_path / "old").rename(tmp_path / "new")
    report = write_report(
        [project_directory / "results"], project_directory / "site", SINGLE_WORKER_CONFIG
    )
    assert (report.previews, report.notices) == (3, [])


def test_inputs_outside_the_project_are_found_and_not_revealed(cli, tmp_path, site_directory):
    private_directory = tmp_path / "private_name"
    ground_truth_directory = write_clip(private_directory / "clips", "a", create_frames()).parent
    run_directories = [
        write_clip(private_directory / name / "outputs", "a", create_frames(seed)).parent
        for seed, name in enumerate(("x", "y"), 1)
    ]
    results_directory = tmp_path / "a/b/c/results"
    cli(
        "score",
        ground_truth_directory,
        *run_directories,
        "--out",
        results_directory,
        "--metrics",
        "psnr",
        "--workers",
        1,
    )
    report = write_report([results_directory], site_directory, SINGLE_WORKER_CONFIG)
    assert (report.previews, report.notices) == (1, [])
    assert len(read_previews_by_case_id(site_directory)["a"]["runs"]) == 2
    for path in (*results_directory.glob("*.*"), *site_directory.rglob("*")):
        assert not path.is_file() or b"private_name" not in path.read_bytes()


def test_results_file_alone_needs_the_location_options(cli, tmp_path, site_directory):
    ground_truth_directory = write_clip(tmp_path / "data/clips", "a", create_frames()).parent
    run_directory = write_clip(tmp_path / "data/outputs", "a", create_frames(1)).parent
    results_directory, copy_directory = tmp_path / "a/b/c/results", tmp_path / "a/b/c/copy"
    cli(
        "score",
        ground_truth_directory,
        run_directory,
        "--out",
        results_directory,
        "--metrics",
        "psnr",
        "--workers",
        1,
    )
    atomic_io.write_bytes(
        copy_directory / "results.json", (results_directory / "results.json").read_bytes()
    )
    report_arguments = "report", copy_directory, "--out", site_directory, "--workers", 1
    figure_arguments = "figure", copy_directory, "--case", "a", "--out", tmp_path / "figure.png"
    dataset_option = ("--dataset", ground_truth_directory)
    predictions_option = ("--predictions", run_directory)
    for command_arguments, expected_status in ((report_arguments, 0), (figure_arguments, 1)):
        assert "--dataset DIR" in cli(*command_arguments, status=expected_status).err
        assert (
            "--predictions DIR"
            in cli(*command_arguments, *dataset_option, status=expected_status).err
        )
        assert (
            "--predictions" not in cli(*command_arguments, *dataset_option, *predictions_option).err
        )
    assert len(read_previews_by_case_id(site_directory)["a"]["runs"]) == 1
    assert "--predictions data/outputs" in (site_directory / "data/index.js").read_text()
    assert (
        "is a results directory"
        in cli(*report_arguments, "--dataset", results_directory, status=2).err
    )
    assert (
        "no such directory"
        in cli(*report_arguments, "--predictions", tmp_path / "none", status=1).err
    )


@pytest.mark.slow
def test_inputs_changed_since_scoring_are_not_shown(dataset_copy, tmp_path, site_directory):
    results_directory = write_results(dataset_copy, tmp_path)
    write_report([results_directory], site_directory, SINGLE_WORKER_CONFIG)
    changed_case, incomplete_case, repredicted_case = open_dataset(dataset_copy)[:3]
    replace_video(changed_case.target, "rgb_lossless.mkv", changed_case.source.frames())
    incomplete_case.target.get_path("transforms.json").unlink()
    np.save(tmp_path / f"run/{repredicted_case.id}.npy", repredicted_case.source.frames())
    report = write_report([results_directory], site_directory, SINGLE_WORKER_CONFIG)
    runs_by_case = {
        case_id: preview["runs"]
        for case_id, preview in read_previews_by_case_id(site_directory).items()
    }
    assert (
        runs_by_case == {repredicted_case.id: []} and len(read_preview_mtimes(site_directory)) == 1
    )
    for expected_text in (
        "dataset has changed since scoring: 2 cases",
        "model is absent from 1 preview",
    ):
        assert expected_text in " ".join(report.notices)


@pytest.mark.slow
def test_videos_outside_the_dataset_need_links_into(raw_root, tmp_path, site_directory):
    options = ConvertOptions(link_mode="symlink", no_validate=True)
    convert_renders(raw_root, tmp_path / "linked", options, execution_config=SINGLE_WORKER_CONFIG)
    report = write_report([tmp_path / "linked"], site_directory, SINGLE_WORKER_CONFIG, previews=2)
    assert not read_preview_mtimes(site_directory) and "--links-into" in report.notices[0]
    report = write_report(
        [tmp_path / "linked"], site_directory, SINGLE_WORKER_CONFIG, previews=2, links_into=raw_root
    )
    assert (report.previews, report.notices, len(read_preview_mtimes(site_directory))) == (2, [], 4)


@pytest.mark.slow
def test_time_only_dataset_without_optional_files_is_shown(dataset_copy, tmp_path, site_directory):
    remove_dataset_files(
        dataset_copy, "depth.mkv", "instances.mkv", "object_poses.npz", "traj_caption.txt"
    )
    manifest = json_io.read_json(dataset_copy / "manifest.json")
    zero_view_change = {"view_direction_deg_mean": 0, "baseline_m_mean": 0}
    for case in manifest["cases"]:
        case["target"] = f"{case['source'].replace('source', 'target')}__zigzag"
        case["metadata"] |= {
            "tier": "time_only",
            "subsets": ["time_only"],
            "view_change": zero_view_change,
        }
    json_io.write_json(dataset_copy / "manifest.json", manifest)
    for input_path in (dataset_copy, write_results(dataset_copy, tmp_path)):
        report = write_report([input_path], site_directory, SINGLE_WORKER_CONFIG, previews=1)
        assert (report.previews, report.notices) == (1, [])
        assert "time_only" in report.index.read_text()
        (preview,) = read_previews_by_case_id(site_directory).values()
        assert "regions" not in preview["tiles"]


@pytest.mark.slow
def test_run_of_another_size_is_shown_on_the_scored_crop(dataset_root, tmp_path, site_directory):
    results_directory = write_results(
        dataset_root, tmp_path, lambda case: case.target.frames()[:, :, 8:56]
    )
    document = json_io.read_json(results_directory / "results.json")
    document["runs"][0] |= {"size": [48, 48], "fit": "crop"}
    document["protocol"]["crop"] = [8, 0, 48, 48]
    write_report(
        [write_document(document, results_directory)],
        site_directory,
        SINGLE_WORKER_CONFIG,
        previews=1,
    )
    (preview,) = read_previews_by_case_id(site_directory).values()
    assert preview["size"] == [48, 48]
    assert read_tile(site_directory, preview, preview["runs"][0]["error"]).mean() < 8


@pytest.mark.slow
@given(st.integers(0, 50))
def test_case_sample_is_bounded_keeps_its_prefix_and_covers_the_patterns(dataset_root, sample_size):
    cases = list(open_dataset(dataset_root))
    sampled_cases = preview_selection.sample_cases(
        cases, sample_size, prefix_count=sample_size // 2
    )
    assert (
        len({case.id for case in sampled_cases})
        == len(sampled_cases)
        == min(sample_size, len(cases))
    )
    assert sampled_cases[: sample_size // 2] == cases[: sample_size // 2]
    assert sample_size < 14 or len(Counter(case.pattern for case in sampled_cases)) == 7


def test_large_videos_get_fewer_previews():
    video_formats = [VideoFormat(width=832, height=480, frames=81, fps=30)]
    assert preview_selection.compute_default_preview_count(video_formats, 5) == 22


def test_report_command_prints_counts_and_rejects_bad_arguments(
    dataset_root, tmp_path, site_directory, cli
):
    def run_report(*arguments, expected_status=0):
        return cli("report", *arguments, "--out", site_directory, status=expected_status)

    results_directory = write_results(dataset_root, tmp_path)
    stdout = run_report(results_directory, results_directory / "results.json", "--previews", 1).out
    assert stdout.endswith(
        f"1 run on 3 cases, 1 with video\nOpen {site_directory / 'index.html'}\n"
    )
    assert "no such directory" in run_report(tmp_path / "none", expected_status=1).err
    (tmp_path / "run/run.json").write_text("{}")  # run.json marks the clips as predictions
    assert "no results.json" in run_report(tmp_path / "run", expected_status=1).err
    assert "at least 0" in run_report(results_directory, "--previews", -1, expected_status=2).err
    assert "no case x" in run_report(dataset_root, "--preview-cases", "x", expected_status=2).err
    run_report(expected_status=2)


@pytest.mark.slow
def test_report_has_the_same_means_as_score(dataset_root, tmp_path, site_directory, cli):
    cli("baseline", dataset_root, "copy", "--out", tmp_path / "copy", "--workers", 1)
    score_options = "--subset", "view_only", "--metrics", "psnr", "ssim", "--workers", 1
    cli("score", dataset_root, tmp_path / "copy", "--out", tmp_path / "results", *score_options)
    report = write_report([tmp_path / "results"], site_directory, SINGLE_WORKER_CONFIG, previews=1)
    assert (report.previews, report.notices) == (1, []) and "SSIM (7×7 box)" in report.protocol
    mean_psnr_text = (tmp_path / "results/summary.csv").read_text().splitlines()[1].split(",")[4]
    assert f"psnr,,{mean_psnr_text}," in (site_directory / "tables/leaderboard.csv").read_text()


def test_page_omits_the_reason_for_a_skipped_metric(dataset_root, tmp_path, site_directory):
    dataset = open_dataset(dataset_root)[:3]
    document = create_document(["model"], settings={"psnr": {}}, dataset=dataset)
    document["skipped"] = {"lpips": "Permission denied: '/home/someone/.cache'"}
    results_directory = write_document(document, tmp_path / "results")
    report = write_report([results_directory], site_directory, SINGLE_WORKER_CONFIG, previews=0)
    page_html = report.index.read_text()
    assert (
        "denied" in report.notices[0]
        and "denied" not in page_html
        and "Not scored: lpips" in page_html
    )


@pytest.mark.slow
def test_copied_project_uses_its_own_run_and_detects_a_dataset_change(
    dataset_copy, tmp_path, site_directory
):
    write_results(dataset_copy, tmp_path / "work")
    archive_directory = shutil.copytree(tmp_path / "work", tmp_path / "archive")
    case = open_dataset(dataset_copy)[0]
    np.save(tmp_path / f"work/run/{case.id}.npy", case.source.frames())
    assert (
        write_report([archive_directory / "results"], site_directory, SINGLE_WORKER_CONFIG).notices
        == []
    )
    replace_video(case.target, "rgb_lossless.mkv", case.source.frames())
    report = write_report(
        [archive_directory / "results"], site_directory, SINGLE_WORKER_CONFIG, previews=0
    )
    assert "changed since scoring: 1 case" in report.notices[0]


def test_image_replaced_after_its_checksum_aborts_the_preview(dataset_root, tmp_path):
    case, image_directory = open_dataset(dataset_root)[0], tmp_path / "images"
    image_directory.mkdir()
    for index, frame in enumerate(case.target.frames()):
        Image.fromarray(frame).save(image_directory / f"{index}.png")
    frame_file = frame_files.FrameFile(
        image_directory, frame_files.compute_checksum(image_directory)
    )
    frame_size = case.target.size
    Image.new("RGB", frame_size).save(image_directory / "3.png")
    predictions = [mosaic.PredictionVideo("model", frame_file, ResizeSpec(frame_size, frame_size))]
    scoring_config = mosaic.ScoringConfig(crop=(0, 0, *frame_size), lossless=True)
    with pytest.raises(DataError, match="changed while"):
        mosaic.write_mosaic_video(tmp_path / "preview.mp4", case, scoring_config, predictions)
    assert not (tmp_path / "preview.mp4").exists()
