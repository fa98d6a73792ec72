"""Test the ranking of results, and their restriction to comparable metrics and common cases."""

from pathlib import Path

import numpy as np
import pytest

from blenderobj_eval.errors import DataError
from blenderobj_eval.report.comparison import compare_results
from blenderobj_eval.report.leaderboard import Leaderboard
from tests.report.synthetic_results import DEFAULT_METRIC_SETTINGS, create_document, parse_document

PSNR_SETTINGS = {"psnr": DEFAULT_METRIC_SETTINGS["psnr"]}


def compare_documents(*documents):
    """Return the comparison of `documents`, as if read from results_0, results_1 and so on."""
    results_by_directory = {
        Path(f"/home/results_{index}"): parse_document(document)
        for index, document in enumerate(documents)
    }
    return compare_results(results_by_directory)


def list_run_names(comparison):
    return [run.info.name for run in comparison.runs]


def test_runs_are_ranked_by_accuracy_with_psnr_as_fallback():
    document = create_document(scene_count=2)
    for score in document["scores"]:
        accuracy = float(score["run"] == "poor")
        score["values"] |= {"time_accuracy": accuracy, "camera_accuracy": accuracy}
    assert list_run_names(compare_documents(document)) == ["poor", "good"]
    document["protocol"]["settings"] = PSNR_SETTINGS
    assert list_run_names(compare_documents(document)) == ["good", "poor"]


def test_lower_lpips_ranks_first_and_tied_runs_have_equal_rank():
    document = create_document(
        ["a", "b", "c"], scene_count=1, settings={"lpips": {"backbone": "vgg"}}
    )
    for score in document["scores"]:
        score["values"]["lpips"] = 0.5 if score["run"] == "a" else 0.2
    rows = Leaderboard(compare_documents(document)).sections[0].rows
    assert [(row.title, row.rank, "lpips" in row.bold_keys) for row in rows] == [
        ("b", 1, True),
        ("c", 1, True),
        ("a", 3, False),
    ]


def test_metric_with_mismatched_settings_is_excluded_with_warning():
    vgg_settings = DEFAULT_METRIC_SETTINGS | {"lpips": {"backbone": "vgg"}}
    comparison = compare_documents(
        create_document(["a"], scene_count=1),
        create_document(["b"], scene_count=1, settings=vgg_settings),
    )
    assert "lpips" not in comparison.values and "psnr" in comparison.values
    assert comparison.warnings == [
        "Skipping lpips: backbone is alex in results_0, vgg in results_1."
    ]


@pytest.mark.parametrize(
    ("modify_document", "expected_pattern"),
    [
        (
            lambda document: document["protocol"].update(crop=[2, 0, 60, 48]),
            r"crop .* \(2, 0, 60, 48\)",
        ),
        (
            lambda document: document["cases"][1].update(identity="x"),
            "different ground truth.*scene_000__a__b__backward",
        ),
        (lambda document: document["dataset"]["video"].update(width=128), "frame size"),
        (
            lambda document: document["protocol"].update(settings={"psnr": {"reference": "mp4"}}),
            "reference is",
        ),
        (
            lambda document: document["protocol"].update(settings={"ssim": {}}),
            "not scored in results_1",
        ),
        (lambda document: document["scores"].clear(), "no case was scored for every run.*b has 0"),
    ],
)
def test_incomparable_results_are_rejected(modify_document, expected_pattern):
    second_document = create_document(["b"], scene_count=1, settings=PSNR_SETTINGS)
    modify_document(second_document)
    with pytest.raises(DataError, match=expected_pattern):
        compare_documents(
            create_document(["a"], scene_count=1, settings=PSNR_SETTINGS), second_document
        )


def test_runs_with_different_cases_are_compared_on_common_cases():
    full_document = create_document(["full"], scene_count=3)
    partial_document = create_document(["part"], scene_count=3)
    partial_document["scores"] = partial_document["scores"][:21]
    for case in partial_document["cases"][21:]:
        case["identity"] = ""  # cases outside a shard have an empty identity
    comparison = compare_documents(full_document, partial_document)
    assert "21 of 63 cases" in comparison.warnings[0] and "part has 21" in comparison.warnings[0]
    leaderboard = Leaderboard(comparison)
    rows_by_title = {row.title: row for row in leaderboard.sections[0].rows}
    common_case_psnr_values = [score["values"]["psnr"] for score in full_document["scores"][:21]]
    assert rows_by_title["full"].cells["psnr"].mean == pytest.approx(
        np.mean(common_case_psnr_values)
    )
    assert (rows_by_title["full"].missing_case_count, rows_by_title["part"].missing_case_count) == (
        0,
        42,
    )
    assert all(table.has_missing_values for table in leaderboard.paper_tables)


def test_runs_with_equal_names_are_prefixed_unless_checksums_match():
    first_document = create_document(["model"], scene_count=1)
    second_document = create_document(["model"], scene_count=1, seed=1)
    run_names = list_run_names(compare_documents(first_document, second_document))
    assert sorted(run_names) == ["results_0/model", "results_1/model"]
    for score in first_document["scores"] + second_document["scores"]:
        score["sha256"] = score["case_id"]
    assert list_run_names(compare_documents(first_document, second_document)) == ["model"]


def test_paired_difference_is_significant_despite_overlapping_intervals():
    document = create_document()
    first_run_scores, second_run_scores = document["scores"][:210], document["scores"][210:]
    for index, (first_run_score, second_run_score) in enumerate(
        zip(first_run_scores, second_run_scores, strict=True)
    ):
        second_run_score["values"]["psnr"] = (
            first_run_score["values"]["psnr"] - 0.1 + 0.05 * np.sin(index)
        )
        second_run_score["values"]["ssim"] = first_run_score["values"]["ssim"]
    leaderboard = Leaderboard(compare_documents(document))
    higher_psnr_cell, lower_psnr_cell = (row.cells["psnr"] for row in leaderboard.sections[0].rows)
    assert higher_psnr_cell.interval[0] < lower_psnr_cell.mean
    (row,) = leaderboard.difference_table.sections[0].rows
    assert row.title == "good − poor" and "psnr" in row.bold_keys and "ssim" not in row.bold_keys
    assert row.cells["psnr"].interval == pytest.approx((0.1, 0.1), abs=0.01)


def test_group_means_include_only_cases_of_that_group():
    document = create_document(["a"])
    leaderboard = Leaderboard(compare_documents(document))
    sections_by_group = {section.group.name: section for section in leaderboard.sections}
    for group_name, id_substring, expected_case_count in (
        ("zigzag", "zigzag", 30),
        ("60–90°", "b__c", 70),
    ):
        scores = [score for score in document["scores"] if id_substring in score["case_id"]]
        expected_mean = np.mean([score["values"]["ssim"] for score in scores])
        assert sections_by_group[group_name].group.case_count == expected_case_count
        assert sections_by_group[group_name].rows[0].cells["ssim"].mean == pytest.approx(
            expected_mean
        )
    assert sections_by_group["mini"].rows[0].cells["ssim"].interval is None


def test_run_in_overlapping_results_is_merged():
    full_document = create_document(["model"], scene_count=2)
    partial_document = create_document(["model"], scene_count=2)
    for score in full_document["scores"] + partial_document["scores"]:
        score["sha256"] = score["case_id"]
    partial_document["scores"] = partial_document["scores"][:21]
    comparison = compare_documents(partial_document, full_document)
    assert list_run_names(comparison) == ["model"] and len(comparison.cases) == 42


def test_captions_report_excluded_cases_and_groups():
    document = create_document()
    document["scores"] = [
        score
        for score in document["scores"]
        if score["run"] == "good" or "backward" not in score["case_id"]
    ]
    for score in document["scores"]:
        if score["case_id"] > "scene_002":
            score["values"]["time_accuracy"] = None
    leaderboard = Leaderboard(compare_documents(document))
    cell = leaderboard.sections[0].rows[0].cells["time_accuracy"]
    assert (cell.case_count, cell.scene_count) == (36, 2)
    assert "fewer cases" in leaderboard.paper_tables[0].caption
    (table,) = (table for table in leaderboard.grouping_tables if table.name == "by_pattern")
    assert table.has_missing_values and "No case of backward" in table.caption


def test_difference_of_saturated_accuracies_has_nonzero_interval_width():
    document = create_document(scene_count=9)
    for score in document["scores"]:
        score["values"] |= {"time_accuracy": float(score["run"] == "good"), "camera_accuracy": 1}
    cells = Leaderboard(compare_documents(document)).difference_table.sections[0].rows[0].cells
    assert cells["time_accuracy"].interval == pytest.approx((0.402, 1), abs=1e-3)
    assert cells["camera_accuracy"].interval == pytest.approx((-0.299, 0.299), abs=1e-3)
