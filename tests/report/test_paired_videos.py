"""Test `report` on plain directories and imported videos, whose metadata is incomplete."""

import csv
import json
import re
import shutil
import subprocess

import numpy as np
import pytest

import blenderobj_eval as bo
from blenderobj_eval.execution.executor import ExecutionConfig
from blenderobj_eval.report import groupings, statistics, table_formats
from blenderobj_eval.report.comparison import compare_results
from blenderobj_eval.report.leaderboard import Leaderboard
from blenderobj_eval.report.site.writer import write_report
from blenderobj_eval.storage import json_io, video
from tests.clip_files import create_frames, snapshot_tree, write_clip
from tests.prerequisites import require_program
from tests.report.paired_videos import (
    TARGET_SPECS,
    UNSAFE_COLUMN_NAME,
    UNSAFE_COLUMN_VALUE,
    get_gray_level,
)
from tests.report.synthetic_results import create_document, parse_document, write_document

SINGLE_WORKER_CONFIG = ExecutionConfig(worker_count=1)
pytestmark = pytest.mark.usefixtures("disabled_plots")


def read_viewer_index(site_directory):
    """Parse the JSON document that data/index.js embeds as a string literal."""
    script = (site_directory / "data/index.js").read_text()
    return json.loads(json.loads(script[script.index('"') : script.rindex('"') + 1]))


def read_previews_by_case_id(site_directory):
    """Return the preview records in `site_directory` by case id, with None for no preview."""
    return {case["id"]: case["preview"] for case in read_viewer_index(site_directory)["cases"]}


def read_tile(site_directory, preview, tile_name):
    """Return the frames of the tile `tile_name` in the video of the record `preview`.

    The result is an int array of shape (frames, height, width, 3).
    """
    (x, y), (width, height) = preview["tiles"][tile_name], preview["size"]
    return video.read_video(site_directory / preview["file"])[
        :, y : y + height, x : x + width
    ].astype(int)


def read_csv_rows(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def create_sceneless_document(scene_count):
    """Return synthetic results of 21 × `scene_count` cases that have no scene, pattern or angle."""
    document = create_document(scene_count=scene_count, settings={"psnr": {}})
    document["dataset"]["is_rendered"] = False
    for case in document["cases"]:
        case |= {"scene": None, "pattern": None, "view_angle_deg": None, "subsets": []}
    return document


def create_leaderboard(document, tmp_path):
    return Leaderboard(compare_results({tmp_path: parse_document(document)}))


def test_report_of_plain_directory_omits_unavailable_metadata(plain_project_directory, tmp_path):
    initial_tree = snapshot_tree(plain_project_directory / "truth")
    report = write_report([plain_project_directory / "results"], tmp_path, SINGLE_WORKER_CONFIG)
    assert (report.runs, report.previews, report.notices) == (["good", "poor"], 4, [])
    assert snapshot_tree(plain_project_directory / "truth") == initial_tree
    for expected_text in (
        "on 4 cases of a custom dataset",
        "4 to 12 frames at 3 sizes from 48×32 to 96×64)",
        "which is lossy in 1 of the 4 cases",
        "too few cases",
    ):
        assert expected_text in report.protocol
    assert "mask" not in report.protocol
    page_html = report.index.read_text()
    assert "lossy ground truth in 1 case" in page_html and "size: differs by case" in page_html
    for unexpected_text in (
        "Camera × time",
        "rendered",
        "timeline",
        "scenes",
        "lossless",
        "None</code>",
    ):
        assert unexpected_text not in page_html
    assert not list(tmp_path.glob("tables/by_*"))
    assert {row["scenes"] for row in read_csv_rows(tmp_path / "tables/all.csv")} == {""}


def test_each_preview_has_size_frame_count_and_frame_rate_of_its_case(
    plain_project_directory, tmp_path
):
    write_report([plain_project_directory / "results"], tmp_path, SINGLE_WORKER_CONFIG)
    previews_by_case_id = read_previews_by_case_id(tmp_path)
    assert [previews_by_case_id[case_id]["fps"] for case_id in TARGET_SPECS] == [12, 24, 24, 24]
    for case_id, spec in TARGET_SPECS.items():
        assert list(previews_by_case_id[case_id]["tiles"]) == ["truth"]
        assert np.allclose(previews_by_case_id[case_id]["size"], spec.size, atol=1)
        gray_levels = read_tile(tmp_path, previews_by_case_id[case_id], "truth")[:, :8].mean(
            axis=(1, 2, 3)
        )
        assert np.allclose(gray_levels, get_gray_level(np.arange(spec.frame_count)), atol=5)


def test_unaligned_source_is_letterboxed_and_mask_is_drawn(mixed_project_directory, tmp_path):
    report = write_report([mixed_project_directory / "results"], tmp_path, SINGLE_WORKER_CONFIG)
    assert "cropped to 30×30" in report.protocol
    assert "only over the pixels in each case's mask" in report.protocol
    assert "4 cases, 3 of them from 2 scenes," in report.protocol
    previews_by_case_id = read_previews_by_case_id(tmp_path)
    assert previews_by_case_id["한글"]["unalignedSource"] is None
    assert read_tile(tmp_path, previews_by_case_id["한글"], "source")[0, :3].mean() < 30
    source_tile = read_tile(tmp_path, previews_by_case_id["d"], "source")
    assert source_tile[:, :3].mean() > 230  # the letterbox
    gray_levels = source_tile[[0, -1], 7:12].mean(axis=(1, 2, 3))
    assert np.allclose(gray_levels, [get_gray_level(0), get_gray_level(5)], atol=6)
    regions_tile = read_tile(tmp_path, previews_by_case_id["d"], "regions")[-1]
    ground_truth_tile = read_tile(tmp_path, previews_by_case_id["d"], "truth")[-1]
    assert regions_tile[:6, :6].mean() < ground_truth_tile[:6, :6].mean() / 2
    assert abs(regions_tile[24:28, 25:].mean() - ground_truth_tile[24:28, 25:].mean()) < 12
    table_markdown = (tmp_path / "tables/regions.md").read_text()
    assert "inside each case's mask (masked)." in table_markdown and "seen" not in table_markdown


def test_user_columns_get_escaped_tables_without_suite_descriptions(
    mixed_project_directory, tmp_path
):
    report = write_report(
        [mixed_project_directory / "results"], tmp_path, SINGLE_WORKER_CONFIG, previews=0
    )
    rows_by_table = {path.stem: read_csv_rows(path) for path in tmp_path.glob("tables/by_*.csv")}
    assert all(re.fullmatch("[a-z0-9_]+", table_name) for table_name in rows_by_table)
    grouping_names = sorted(rows[0]["split"] for rows in rows_by_table.values())
    assert grouping_names == sorted(["view_angle", "motion", "sort", "sort?", UNSAFE_COLUMN_NAME])
    assert f"'{UNSAFE_COLUMN_VALUE}" in {
        row["group"] for rows in rows_by_table.values() for row in rows
    }
    page_html = report.index.read_text()
    for unexpected_text in ("type of object motion", "quick evaluation", "<img src=x", "<b>난이도"):
        assert unexpected_text not in page_html
    assert not any(r"\input{x}" in path.read_text() for path in tmp_path.glob("tables/*.tex"))


@pytest.mark.slow
def test_latex_of_a_user_column_compiles(tmp_path):
    require_program("pdflatex")
    document = create_sceneless_document(scene_count=1)
    for index, case in enumerate(document["cases"]):
        case["groups"] = {r"a_b \input{x} 100% #~": [UNSAFE_COLUMN_VALUE, "[x]"][index % 2]}
    (table,) = create_leaderboard(document, tmp_path).grouping_tables
    preamble = r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}"
    (tmp_path / "a.tex").write_text(
        f"{preamble}\n{table_formats.format_latex_table(table)}\\end{{document}}"
    )
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "a.tex"]
    assert subprocess.run(command, cwd=tmp_path, capture_output=True).returncode == 0


def test_column_with_many_values_is_only_a_filter(tmp_path):
    document = create_sceneless_document(scene_count=3)
    for case in document["cases"]:
        case["groups"] = {"url": case["case_id"]}
    assert len(document["cases"]) > groupings.MAX_TABLE_GROUP_COUNT
    site_directory = tmp_path / "site"
    report = write_report(
        [write_document(document, tmp_path / "results")], site_directory, SINGLE_WORKER_CONFIG
    )
    assert "The column url has more than 50 values" in report.notices[0]
    assert [grouping["key"] for grouping in read_viewer_index(site_directory)["groupings"]] == [
        "group_url"
    ]
    assert not list(site_directory.glob("tables/by_*"))


@pytest.mark.slow
def test_sceneless_cases_are_resampled_individually_and_share_data_files(tmp_path):
    document, site_directory = create_sceneless_document(scene_count=50), tmp_path / "site"
    report = write_report(
        [write_document(document, tmp_path / "results")], site_directory, SINGLE_WORKER_CONFIG
    )
    assert "bootstrap over cases" in report.protocol and "scene" not in report.protocol
    assert "bootstrap over cases" in (site_directory / "tables/leaderboard.md").read_text()
    assert len(list(site_directory.glob("data/chunk_*.js"))) == 42
    psnr_values = [
        score["values"]["psnr"] for score in document["scores"] if score["run"] == "good"
    ]
    row = read_csv_rows(site_directory / "tables/leaderboard.csv")[0]
    expected_interval_width = 2 * 1.96 * np.std(psnr_values) / np.sqrt(1050)
    assert float(row["high_95"]) - float(row["low_95"]) == pytest.approx(
        expected_interval_width, rel=0.06
    )


def test_case_id_equal_to_scene_name_is_separate_cluster(tmp_path):
    document = create_sceneless_document(scene_count=1)
    document["cases"][0]["scene"] = document["cases"][1]["case_id"]
    leaderboard = create_leaderboard(document, tmp_path)
    assert len(set(leaderboard.comparison.scene_indices)) == 21
    assert "A case without a scene counts as one scene." in leaderboard.paper_tables[0].caption


def test_resamples_do_not_depend_on_batching():
    rng = np.random.RandomState(statistics.BOOTSTRAP_SEED)
    resamples = rng.randint(11, size=(statistics.RESAMPLE_COUNT, 11))
    expected_counts = [np.bincount(resample, minlength=11) for resample in resamples]
    assert np.array_equal(statistics._draw_resample_counts(11).T, expected_counts)


def test_lossy_ground_truth_of_rendered_dataset_is_reported(dataset_copy, tmp_path):
    manifest = json_io.read_json(dataset_copy / "manifest.json")
    manifest["preprocessing"]["reference_from_lossy_video"] = True
    json_io.write_json(dataset_copy / "manifest.json", manifest)
    dataset, site_directory = bo.open_dataset(dataset_copy)[:1], tmp_path / "site"
    bo.evaluate(dataset, lambda case: case.source.frames(), metrics="psnr", out=tmp_path / "r")
    report = write_report([tmp_path / "r"], site_directory, SINGLE_WORKER_CONFIG, previews=0)
    assert "against the lossy ground truth" in report.protocol
    page_html = report.index.read_text()
    assert "· lossy ground truth" in page_html and "lossy in 1 of 1 case" in page_html
    assert "known exactly" not in page_html


def test_report_without_results_tolerates_unreadable_clip(plain_project_directory, tmp_path):
    clip_directory = shutil.copytree(plain_project_directory / "truth", tmp_path / "truth")
    (clip_directory / "broken.mp4").write_text("no video")
    report = write_report([clip_directory], tmp_path / "site", SINGLE_WORKER_CONFIG)
    assert (report.cases, report.previews) == (5, 4)
    assert "If they are predictions, `score` them" in report.notices[0]
    assert "broken.mp4" in report.notices[1]
    assert str(tmp_path) not in report.index.read_text()


@pytest.mark.parametrize("file_name", [None, "notes.txt", "broken.mp4", "run.json"])
def test_directory_without_results_or_clips_is_rejected(cli, tmp_path, file_name):
    (input_directory := tmp_path / "input").mkdir()
    if file_name:
        (input_directory / file_name).write_text("{}")
    assert (
        "no results.json"
        in cli("report", input_directory, "--out", tmp_path / "site", status=1).err
    )
    assert not (tmp_path / "site").exists()


def test_run_directories_passed_with_results_are_ignored(plain_project_directory, tmp_path):
    unrelated_directory = write_clip(tmp_path / "other", "d", create_frames()).parent
    input_directories = [plain_project_directory / name for name in ("results", "good", "poor")]
    report = write_report(
        [*input_directories, unrelated_directory],
        tmp_path / "site",
        SINGLE_WORKER_CONFIG,
        previews=1,
    )
    assert report.previews == 1
    assert [notice.count("a run's predictions") for notice in report.notices] == [1, 1, 0]
    assert "no case whose id and content match a scored case" in report.notices[2]


def test_moved_plain_directory_is_found_when_passed_explicitly(cli, tmp_path):
    clip_directory = write_clip(tmp_path / "truth", "a", create_frames()).parent
    run_directory = write_clip(tmp_path / "run", "a", create_frames(1)).parent
    results_directory, site_directory = tmp_path / "results", tmp_path / "site"
    bo.evaluate(
        bo.open_dataset(clip_directory), run_directory, metrics="psnr", out=results_directory
    )
    moved_directory = clip_directory.rename(tmp_path / "moved")
    report = write_report([results_directory], site_directory, SINGLE_WORKER_CONFIG)
    assert "without videos. If it has moved, pass --dataset DIR" in report.notices[0]
    assert "losslessly stored ground truth" in report.protocol
    report = write_report(
        [results_directory, moved_directory], site_directory, SINGLE_WORKER_CONFIG
    )
    assert (report.previews, report.notices) == (1, [])
    figure_arguments = "figure", results_directory, moved_directory, "--case", "a", "--out"
    cli(*figure_arguments, tmp_path / "a.png")
    assert (
        "inside its own input"
        in cli(*figure_arguments, moved_directory / "figure.mp4", status=1).err
    )


def test_scored_case_without_a_format_is_rejected(cli, plain_project_directory, tmp_path):
    document = json_io.read_json(plain_project_directory / "results/results.json")
    document["cases"][0]["video"] = None
    results_directory = write_document(document, tmp_path / "results")
    assert (
        "restore results.json"
        in cli("report", results_directory, "--out", tmp_path / "s", status=1).err
    )


def test_single_clip_is_rejected(cli, plain_project_directory, tmp_path):
    result = cli("report", plain_project_directory / "truth/d.mkv", "--out", tmp_path, status=1)
    assert "is a single clip; pass its directory" in result.err
