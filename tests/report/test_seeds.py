"""Test that a model's seeds form one table row, and its training steps one curve."""

from pathlib import Path

import numpy as np
import pytest

from blenderobj_eval.errors import DataError
from blenderobj_eval.report import table_formats
from blenderobj_eval.report.comparison import compare_results
from blenderobj_eval.report.figures import plotting
from blenderobj_eval.report.leaderboard import Leaderboard
from tests.report.synthetic_results import create_document, parse_document, set_checkpoint_info

PSNR_SETTINGS = {"psnr": {}}


def create_leaderboard(document):
    return Leaderboard(compare_results({Path("results"): parse_document(document)}))


def compute_mean_psnr(document, run_name):
    scores = [score for score in document["scores"] if score["run"] == run_name]
    return np.mean([score["values"]["psnr"] for score in scores])


def build_step_plot(leaderboard):
    (plot,) = (plot for plot in plotting.build_plots(leaderboard) if plot.name == "steps")
    return plot


def test_seeds_are_averaged_in_one_row_and_best_seed_is_not_bold():
    document = create_document(["best", "other", "median", "worst"], settings=PSNR_SETTINGS)
    set_checkpoint_info(document, best=("ours", 2), median=("ours", 0), worst=("ours", 1))
    leaderboard = create_leaderboard(document)
    seed_means = [compute_mean_psnr(document, run_name) for run_name in ("median", "worst", "best")]
    other_row, model_row = leaderboard.sections[0].rows
    assert (other_row.title, other_row.bold_keys) == ("other", {"psnr"})
    assert (model_row.title, model_row.bold_keys) == ("ours (3 seeds)", set())
    cell = model_row.cells["psnr"]
    assert cell.mean == pytest.approx(np.mean(seed_means))
    assert cell.seed_std == pytest.approx(np.std(seed_means, ddof=1))
    assert cell.interval[0] < min(seed_means) and max(seed_means) < cell.interval[1]
    assert not leaderboard.difference_table.sections[0].rows[0].bold_keys
    seed_rows = leaderboard.seed_table.sections[0].rows
    assert [row.title for row in seed_rows] == [f"ours, seed {seed}" for seed in range(3)]
    assert [row.cells["psnr"].mean for row in seed_rows] == pytest.approx(seed_means)
    assert not any(row.bold_keys for row in seed_rows)
    table, std_text = leaderboard.paper_tables[0], f"{cell.seed_std:.2f}"
    assert f"± {std_text}" in table_formats.format_markdown_table(table)
    assert rf"\pm${std_text}" in table_formats.format_latex_table(table)
    assert f",3,{cell.seed_std}," in table_formats.encode_csv_table(table).decode()


def test_final_step_is_ranked_on_cases_and_metrics_that_earlier_steps_lack():
    settings = PSNR_SETTINGS | {"ssim": {}}
    document = create_document(["best", "last", "other", "first"], settings=settings)
    set_checkpoint_info(
        document, first=("ours", 0, 900), best=("ours", 0, 2000), last=("ours", 0, 10_000)
    )
    document["scores"] = [
        score
        for score in document["scores"]
        if score["run"] != "first" or "forward" in score["case_id"]
    ]
    for score in document["scores"]:
        if score["run"] == "first":
            del score["values"]["ssim"]
    leaderboard = create_leaderboard(document)
    row = leaderboard.sections[0].rows[0]
    assert row.title == "ours (step 10,000)" and row.cells["ssim"].case_count == 210
    assert row.cells["psnr"].mean == pytest.approx(compute_mean_psnr(document, "last"))
    step_plot = build_step_plot(leaderboard)
    (curve,) = step_plot.series
    assert (curve.steps, step_plot.panel_titles) == ((900, 2000, 10_000), ["PSNR ↑"])
    assert [estimate.case_count for estimate in curve.estimates[0]] == [30] * 3
    assert curve.estimates[0][0].mean == pytest.approx(compute_mean_psnr(document, "first"))


def test_steps_without_common_cases_omit_only_the_curve():
    document = create_document(["last", "a", "b"], scene_count=2, settings=PSNR_SETTINGS)
    set_checkpoint_info(document, a=("ours", 0, 1), b=("ours", 0, 2), last=("ours", 0, 3))
    unscored_scene_by_run = {"a": "scene_000", "b": "scene_001", "last": "nonexistent"}
    document["scores"] = [
        score
        for score in document["scores"]
        if unscored_scene_by_run[score["run"]] not in score["case_id"]
    ]
    leaderboard = create_leaderboard(document)
    assert leaderboard.step_table is None and leaderboard.sections[0].group.case_count == 42
    warning = leaderboard.comparison.warnings[0]
    assert "no curves over steps: no case was scored for every run" in warning


def test_curve_title_reports_seed_counts_and_labels_that_vary_by_step():
    document = create_document(["a", "b", "c"], scene_count=1, settings=PSNR_SETTINGS)
    set_checkpoint_info(document, a=("m", 0, 1), b=("m", 1, 1), c=("m", 0, 2))
    document["runs"][2]["label"] = "uses true depth"
    step_plot = build_step_plot(create_leaderboard(document))
    assert step_plot.series[0].title == "m (1 to 2 seeds per step, uses true depth)"


def test_seeds_with_different_final_steps_are_averaged_with_warning():
    document = create_document(["best", "a", "b"], scene_count=1, settings=PSNR_SETTINGS)
    set_checkpoint_info(document, best=("ours", 2, 101), a=("ours", 0, 100), b=("ours", 1))
    leaderboard = create_leaderboard(document)
    assert [row.title for row in leaderboard.sections[0].rows] == ["ours (3 seeds, steps differ)"]
    assert "a at 100, b at none, best at 101" in leaderboard.comparison.warnings[0]


def test_runs_with_duplicate_seed_are_rejected():
    document = create_document(["a", "b"], scene_count=1, settings=PSNR_SETTINGS)
    set_checkpoint_info(document, a=("ours", 0), b=("ours", 0))
    with pytest.raises(DataError, match="a, b declare the same checkpoint: model ours, seed 0"):
        create_leaderboard(document)


def test_runs_are_grouped_only_by_their_model_field():
    document = create_document(["ours", "a", "b", "c"], scene_count=1, settings=PSNR_SETTINGS)
    set_checkpoint_info(document, a=("ours", 0), b=(None, 1), c=(None, 2))
    run_groups = create_leaderboard(document).comparison.run_groups
    assert [run_group.name for run_group in run_groups] == ["ours", "ours model", "b", "c"]


def test_mean_accuracy_has_column_interval_and_paired_difference():
    document = create_document()
    for score in document["scores"]:
        score["values"]["time_accuracy"] = None if "a__b" in score["case_id"] else 0.9
    leaderboard = create_leaderboard(document)
    assert leaderboard.main_headings[0].title == "Mean accuracy"
    first_row_cells, second_row_cells = (row.cells for row in leaderboard.sections[0].rows)
    mean_accuracy_cell = first_row_cells["mean accuracy"]
    camera_cell = first_row_cells["camera_accuracy"]
    assert mean_accuracy_cell.mean == pytest.approx((0.9 + camera_cell.mean) / 2)
    assert np.ptp(mean_accuracy_cell.interval) == pytest.approx(
        np.ptp(camera_cell.interval) / 2, rel=0.1
    )
    (difference_row,) = leaderboard.difference_table.sections[0].rows
    expected_difference = mean_accuracy_cell.mean - second_row_cells["mean accuracy"].mean
    assert difference_row.cells["mean accuracy"].mean == pytest.approx(expected_difference)
    assert "mean accuracy" in difference_row.bold_keys


def test_upper_bound_baseline_is_never_bold():
    document = create_document(["codec", "ours", "other"], scene_count=1, settings=PSNR_SETTINGS)
    document["runs"][0]["baseline"] = "codec"
    rows = create_leaderboard(document).sections[0].rows
    assert [bool(row.bold_keys) for row in rows] == [False, True, False]
