"""Test that a new module registers a metric, and a new `BASELINES` entry registers a baseline."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import blenderobj_eval as bo
from blenderobj_eval.score.baselines import BASELINES, Baseline
from blenderobj_eval.storage import video
from tests.score.runs import CASE_ID, predict_ground_truth, predict_source, read_csv


@pytest.mark.slow
def test_documented_example_metric_module_is_available_in_score_and_report(
    dataset_root, view_only_cases, run_directory, results_directory, tmp_path
):
    contributing_text = (Path(__file__).parents[2] / "docs/contributing.md").read_text()
    (metric_source,) = re.findall(r"```python\n(.*?)```", contributing_text, re.S)
    package_directory = shutil.copytree(Path(bo.__file__).parent, tmp_path / "blenderobj_eval")
    (package_directory / "metrics/builtin/mae.py").write_text(metric_source)

    def run_cli(*arguments):
        command = [sys.executable, "-m", "blenderobj_eval", *map(str, arguments)]
        return subprocess.check_output(command, cwd=tmp_path, text=True)

    assert "psnr, mae, ssim" in run_cli("score", "--help")
    assert "MAE" in run_cli(
        "score",
        dataset_root,
        run_directory,
        "--subset",
        "view_only",
        "--metrics",
        "mae",
        "--out",
        results_directory,
    )
    case = view_only_cases[CASE_ID]
    expected_mae = np.abs(predict_source(case).astype(int) - predict_ground_truth(case)).mean()
    assert float(read_csv(results_directory / "cases.csv")[0]["mae"]) == pytest.approx(expected_mae)
    run_cli("report", results_directory, "--out", tmp_path / "site", "--previews", 0)
    assert "MAE ↓" in (tmp_path / "site/tables/leaderboard.md").read_text()
    assert "report MAE against" in (tmp_path / "site/tables/protocol.txt").read_text()


def test_baseline_registered_in_baselines_is_available_in_cli(
    cli, dataset_root, view_only_cases, tmp_path, monkeypatch
):
    def write_prediction(case, path):
        video.write_lossless_video(path, predict_ground_truth(case), fps=30)

    oracle_baseline = Baseline("the ground truth", write_prediction, is_io_bound=True)
    monkeypatch.setitem(BASELINES, "oracle", oracle_baseline)
    cli("baseline", dataset_root, "oracle", "--subset", "view_only", "--out", tmp_path / "run")
    result = bo.evaluate(view_only_cases, tmp_path / "run", metrics="psnr", workers=1)
    assert result.means() == {"psnr": 100} and result.header.runs[0].baseline == "oracle"
