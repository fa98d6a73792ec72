"""Files written by release 0.2.0 stay readable, keep their values and can be updated.

`data/release_0_2.tar.xz` was written by release 0.2.0 (commit fccfdd8, format version 1) with
Blender 5.3.1. Never regenerate it: it represents the directories that users already have.

| Path | Content |
|---|---|
| `raw` | One scene, 9 frames at 80×52, draft; trimmed to four clips, without `simulation.npz` |
| `pairs.json`, `selection.json` | `select-pairs` and `rank-pairs --top 1` |
| `dataset`, `pack`, `latents` | Three cases, their pack, and `poses --estimator truth` |
| `export`, `my_model.py` | An export with outputs, and its user model |
| `runs` | Two baselines, two seeds at two steps, a run that lacks a case, and an imported run |
| `results` | Every metric that needs no network |
| `results_memory`, `my_metrics.py` | Runs from memory, `retimed-2`, and a user metric without a version |
| `results_missing` | `--allow-missing` |
| `results_cropped` | A model of another size |
| `results_frame_step` | `--frame-step 2 --protocol camxtime --ssim gaussian` |
| `expected` | Each `results.json` with its report's tables, and CRC-32s of the cases' arrays |

These tests must pass unchanged after any refactoring. They use only the command line, the public
names of `blenderobj_eval` and the files, and they never match the text of a message.
"""

import csv
import json
import runpy
import shutil
import tarfile
import zlib
from pathlib import Path

import numpy as np
import pytest

import blenderobj_eval as bo

ARCHIVE_PATH = Path(__file__).parents[1] / "data/release_0_2.tar.xz"
PATTERNS = ("forward", "backward", "zigzag")
CASE_IDS = [f"scene_000__traj002__traj001__{pattern}" for pattern in PATTERNS]
ONE_WORKER = ("--workers", 1)
PIXEL_METRICS = ("--metrics", "psnr", "ssim")

# The `score` options that reproduce the protocol of each stored results directory, except for
# `REVISED_METRICS`.
SCORE_OPTIONS = {
    "results": (*PIXEL_METRICS, "regions", "flicker"),
    "results_memory": (*PIXEL_METRICS, "my_metrics.py:MAE"),
    "results_missing": (*PIXEL_METRICS, "--allow-missing"),
    "results_cropped": (*PIXEL_METRICS, "--crop", 8, 0, 64, 52),
    "results_frame_step": (
        *PIXEL_METRICS,
        *("--frame-step", 2, "--protocol", "camxtime", "--ssim", "gaussian"),
    ),
}
# These metrics have a new version. Their stored values still open, but are not reproduced.
REVISED_METRICS = ("success", "time", "camera", "objects")
REVISED_COLUMN_PREFIXES = (
    *("success", "time_", "camera_", "object_"),
    *("rotation_error_deg", "translation_error_m", "focal_ratio"),
)
SCORE_KEYS = ("sha256", "values", "frames", "samples")
RUN_KEYS = ("given_name", "model", "seed", "step", "size", "fit", "baseline", "label")


@pytest.fixture(autouse=True)
def extract_archive(tmp_path, monkeypatch):
    """Run each test in its own copy of the archive, with an empty cache."""
    with tarfile.open(ARCHIVE_PATH) as archive:
        archive.extractall(tmp_path / "project", filter="data")
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setenv("BLENDEROBJ_CACHE", str(tmp_path / "cache"))


def read_json(*path_parts):
    return json.loads(Path(*path_parts).read_bytes())


def read_csv(*path_parts):
    with open(Path(*path_parts), newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def compute_crc(array):
    return zlib.crc32(np.ascontiguousarray(array).tobytes())


def compute_file_crcs(directory):
    """Return the CRC-32 of each file outside `.blenderobj`, by relative path."""
    crcs = {
        path.relative_to(directory).as_posix(): zlib.crc32(path.read_bytes())
        for path in Path(directory).rglob("*")
        if path.is_file() and ".blenderobj" not in path.parts
    }
    assert crcs, f"{directory} has no files"
    return crcs


def assert_contains(actual, expected, path=""):
    """Assert that `actual` equals `expected`, except that its dicts may have additional keys."""
    if isinstance(expected, dict):
        assert expected.keys() <= actual.keys(), path
        for key, value in expected.items():
            assert_contains(actual[key], value, f"{path}/{key}")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), path
        for index, value in enumerate(expected):
            assert_contains(actual[index], value, f"{path}/{index}")
    else:
        assert actual == expected, path


def approximate_floats(value, tolerance=1e-5):
    """Return the JSON `value` with each float wrapped in `pytest.approx`."""
    if isinstance(value, dict):
        return {key: approximate_floats(item, tolerance) for key, item in value.items()}
    if isinstance(value, list):
        return [approximate_floats(item, tolerance) for item in value]
    return pytest.approx(value, abs=tolerance) if isinstance(value, float) else value


def read_scores(results_directory):
    """Return the documented keys of each score, by (run name, case id)."""
    scores = read_json(results_directory, "results.json")["scores"]
    by_key = {(s["run"], s["case_id"]): {key: s[key] for key in SCORE_KEYS} for s in scores}
    assert len(by_key) == len(scores), "results.json has duplicate scores"
    return by_key


def read_expected_scores(results_name):
    return read_scores(Path("expected", results_name))


def remove_revised_metrics(score):
    """Return `score` without `REVISED_METRICS`, which are the only stored metrics with samples."""
    values = {
        column: value
        for column, value in score["values"].items()
        if not column.startswith(REVISED_COLUMN_PREFIXES)
    }
    return score | {"values": values, "samples": {}}


def read_runs(results_directory):
    runs = read_json(results_directory, "results.json")["runs"]
    return {run["name"]: {key: run.get(key) for key in RUN_KEYS} for run in runs}


def assert_stored_scores_preserved(results_name, added_runs=(), dropped_runs=()):
    """Compare `results.json` and both CSV files of `results_name` with what 0.2.0 stored."""
    expected_directory = Path("expected", results_name)
    expected_runs = read_runs(expected_directory)
    for run_name in dropped_runs:
        del expected_runs[run_name]
    expected_scores = {
        key: score
        for key, score in read_expected_scores(results_name).items()
        if key[0] in expected_runs
    }
    added_keys = {(run_name, case_id) for run_name in added_runs for case_id in CASE_IDS}

    runs, scores = read_runs(results_name), read_scores(results_name)
    assert runs.keys() == {*expected_runs, *added_runs}
    assert_contains(runs, expected_runs)
    assert scores.keys() == expected_scores.keys() | added_keys
    assert_contains(scores, expected_scores)

    actual = read_json(results_name, "results.json")
    expected = read_json(expected_directory, "results.json")
    assert_contains(actual["protocol"], expected["protocol"])
    assert_contains(actual["dataset"]["video"], expected["dataset"]["video"])
    assert_contains(
        {case["case_id"]: case for case in actual["cases"]},
        {case["case_id"]: case for case in expected["cases"]},
    )

    rows = {(row["run"], row["case_id"]): row for row in read_csv(results_name, "cases.csv")}
    assert rows.keys() == scores.keys()
    for key, score in expected_scores.items():
        assert {column: float(rows[key][column]) for column in score["values"]} == score["values"]
    assert {row["run"] for row in read_csv(results_name, "summary.csv")} == runs.keys()


def read_report_means(path):
    """Return the statistics in a report's CSV table, by (run name, split, group, column, step)."""

    def parse_number(text):
        return float(text) if text else None

    means = {}
    for row in read_csv(path):
        run_name = row["run"].partition(" (")[0]  # a label in parentheses follows the name
        group = "" if row["split"] == "all" else row["group"]
        means[run_name, row["split"], group, row["column"], row["step"]] = {
            column: parse_number(row[column])
            for column in ("mean", "cases", "scenes", "seeds", "seed_sd")
        }
    assert means, f"{path} has no rows"
    return means


def assert_report_means_preserved(results_name, report_directory):
    for table_name in ("all.csv", "steps.csv"):
        expected_path = Path("expected", results_name, table_name)
        if table_name == "all.csv" or expected_path.exists():
            actual = read_report_means(Path(report_directory, "tables", table_name))
            assert_contains(actual, approximate_floats(read_report_means(expected_path), 1e-9))


def summarize_clip(clip):
    return {
        "frames": compute_crc(clip.frames()),
        "depths_m": compute_crc(np.stack(list(clip.depths_m()))),
        "instances": compute_crc(np.stack(list(clip.instances()))),
        "K": compute_crc(clip.K),
        "T_world_camera": compute_crc(clip.T_world_camera),
        "scene_frames": np.asarray(clip.scene_frames).tolist(),
    }


def assert_dataset_preserved(dataset_directory, case_ids=CASE_IDS):
    dataset, expected_cases = bo.open_dataset(dataset_directory), read_json("expected/cases.json")
    assert [case.id for case in dataset] == case_ids
    for case in dataset:
        actual = {
            "caption": case.caption,
            "content_caption": case.content_caption,
            "scene": case.scene,
            "pattern": case.pattern,
            "subsets": list(case.subsets),
            "groups": dict(case.groups),
            "view_angle_deg": pytest.approx(case.view_angle_deg),
            "source": summarize_clip(case.source),
            "target": summarize_clip(case.target),
        }
        assert actual == {key: expected_cases[case.id][key] for key in actual}


def predict_retimed(case):
    return case.source.frames(case.source.frames_showing(case.target.scene_frames))


@pytest.mark.slow
def test_dataset_validates_and_returns_stored_arrays(cli):
    expected_crcs = compute_file_crcs("dataset")
    cli("validate", "dataset", *ONE_WORKER)
    assert_dataset_preserved("dataset")
    assert compute_file_crcs("dataset") == expected_crcs


@pytest.mark.parametrize("output_directory", ["dataset", "new_dataset"])
def test_convert_reproduces_stored_dataset(cli, output_directory):
    expected_crcs, expected_raw_crcs = compute_file_crcs("dataset"), compute_file_crcs("raw")
    expected_json = {
        name: read_json("dataset", name) for name in ("manifest.json", "checksums.json")
    }
    options = "--traj-pairs", "traj002:traj001", "--patterns", *PATTERNS, *ONE_WORKER
    cli("convert", "raw", "--output-root", output_directory, *options)

    for name, expected in expected_json.items():
        del expected_crcs[name]
        assert_contains(read_json(output_directory, name), approximate_floats(expected, 1e-9))
    assert_contains(compute_file_crcs(output_directory), expected_crcs)
    assert_dataset_preserved(output_directory)
    assert compute_file_crcs("raw") == expected_raw_crcs


def test_pair_report_and_selection_are_accepted(cli):
    expected = read_json("selection.json")
    cli("rank-pairs", "--reports", "pairs.json", "--out", "selection.json", "--top", 1)
    assert_contains(read_json("selection.json"), approximate_floats(expected))

    expected_pairs = read_json("pairs.json")["scenes"]["scene_000"]["pairs"]
    cli("select-pairs", "raw", "--report", "new_pairs.json", *ONE_WORKER)
    pairs = read_json("new_pairs.json")["scenes"]["scene_000"]["pairs"]
    assert_contains(pairs, approximate_floats(expected_pairs, 1e-2))

    options = "--pair-selection", "selection.json", "--patterns", "forward", *ONE_WORKER
    cli("convert", "raw", "--output-root", "new_dataset", *options)
    assert_dataset_preserved("new_dataset", CASE_IDS[:1])


def test_latents_return_stored_poses_and_accept_update(cli):
    expected_cases, dataset = read_json("expected/cases.json"), bo.open_dataset("dataset")
    latents, poses = bo.open_latents("latents"), {}
    for case in dataset:
        poses[case.id] = latents.pose(case)
        assert compute_crc(poses[case.id]) == expected_cases[case.id]["pose"]
        assert compute_crc(latents.source_pose(case)) == expected_cases[case.id]["source_pose"]

    Path("latents/target/scene_000__traj001__zigzag/poses.safetensors").unlink()
    cli("poses", "dataset", "--latents", "latents", "--inject-only", *ONE_WORKER)
    latents = bo.open_latents("latents")
    for case in dataset:
        np.testing.assert_allclose(latents.pose(case), poses[case.id], atol=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("results_name", "run_names"),
    [
        ("results", ["codec", "ours/step100_seed0"]),
        ("results_memory", ["codec"]),
        ("results_missing", ["codec", "partial"]),
        ("results_cropped", ["codec", "narrow"]),
        ("results_frame_step", ["codec"]),
    ],
)
def test_stored_runs_get_stored_scores(cli, results_name, run_names):
    run_directories = [Path("runs", name) for name in run_names]
    options = *SCORE_OPTIONS[results_name], *ONE_WORKER
    cli("score", "dataset", *run_directories, "--out", "new_results", *options)

    expected_scores = {
        key: remove_revised_metrics(score)
        for key, score in read_expected_scores(results_name).items()
        if key[0] in run_names
    }
    scores = read_scores("new_results")
    assert scores.keys() == expected_scores.keys()
    assert_contains(scores, approximate_floats(expected_scores))
    expected_runs = read_runs(Path("expected", results_name))
    assert read_runs("new_results") == {name: expected_runs[name] for name in run_names}

    actual = read_json("new_results/results.json")
    expected = read_json("expected", results_name, "results.json")
    for metric_name in expected["protocol"]["settings"].keys() & REVISED_METRICS:
        del expected["protocol"]["settings"][metric_name]
        expected["protocol"].pop("digest", None)  # it depends on the settings
    assert_contains(actual["protocol"], expected["protocol"])
    assert_contains(actual["dataset"]["suite"], expected["dataset"]["suite"])
    assert {case["case_id"]: case["identity"] for case in actual["cases"]} == {
        case["case_id"]: case["identity"] for case in expected["cases"]
    }


def test_evaluate_reproduces_scores_from_memory():
    metrics = ["psnr", "ssim", runpy.run_path("my_metrics.py")["MAE"]]
    bo.evaluate("dataset", predict_retimed, name="retimed", metrics=metrics, out="new_results")
    expected_scores = read_expected_scores("results_memory")
    expected = {("retimed", case_id): expected_scores["retimed", case_id] for case_id in CASE_IDS}
    assert_contains(read_scores("new_results"), approximate_floats(expected))


@pytest.mark.parametrize("results_name", SCORE_OPTIONS)
def test_adding_run_preserves_stored_scores(cli, results_name):
    shutil.copytree("runs/ours/step200_seed0", "runs/added", ignore=lambda *_: ["run.json"])
    options = *SCORE_OPTIONS[results_name], *ONE_WORKER
    cli("score", "dataset", "runs/added", "--out", results_name, *options)
    assert_stored_scores_preserved(results_name, added_runs=["added"])


def test_adding_run_with_a_revised_metric_is_refused_and_preserves_stored_scores(cli):
    shutil.copytree("runs/ours/step200_seed0", "runs/added", ignore=lambda *_: ["run.json"])
    options = "--metrics", "success", *ONE_WORKER
    cli("score", "dataset", "runs/added", "--out", "results", *options, status=1)
    assert read_scores("results") == read_expected_scores("results")


@pytest.mark.slow
@pytest.mark.parametrize("results_name", ["results", "results_memory"])
@pytest.mark.parametrize("has_hidden_directory", [True, False])
def test_adding_run_from_memory_preserves_stored_scores(results_name, has_hidden_directory):
    if not has_hidden_directory:
        shutil.rmtree(Path(results_name, ".blenderobj"))
    bo.evaluate("dataset", predict_retimed, name="added", metrics=["psnr"], out=results_name)
    assert_stored_scores_preserved(results_name, added_runs=["added"])


def test_scoring_stored_run_again_adds_no_duplicate(cli):
    options = *SCORE_OPTIONS["results_cropped"], *ONE_WORKER
    cli("score", "dataset", "runs/narrow", "--out", "results_cropped", *options)
    scores, expected = read_scores("results_cropped"), read_expected_scores("results_cropped")
    assert scores.keys() == expected.keys()
    assert_contains(scores, approximate_floats(expected))


def test_missing_case_can_be_scored_later(cli):
    shutil.copy(f"runs/codec/{CASE_IDS[0]}.mp4", "runs/partial")
    cli("score", "dataset", "runs/partial", "--out", "results_missing", *PIXEL_METRICS, *ONE_WORKER)
    expected = read_expected_scores("results_missing")
    expected["partial", CASE_IDS[0]] = expected["codec", CASE_IDS[0]]
    scores = read_scores("results_missing")
    assert scores.keys() == expected.keys()
    assert_contains(scores, approximate_floats(expected))
    assert not any(run["missing"] for run in read_json("results_missing/results.json")["runs"])


def test_protocol_mismatch_is_rejected_and_preserves_stored_scores(cli):
    options = "--out", "results_cropped", *PIXEL_METRICS, "--crop", 0, 0, 80, 52, *ONE_WORKER
    cli("score", "dataset", "runs/copy", *options, status=1)
    assert_stored_scores_preserved("results_cropped")


@pytest.mark.parametrize(
    ("results_name", "run_name"),
    [
        ("results", "ours/step100_seed1"),
        ("results_memory", "retimed"),
        ("results_memory", "retimed-2"),
        ("results_missing", "partial"),
    ],
)
def test_drop_removes_only_named_run(cli, results_name, run_name):
    expected_crcs = compute_file_crcs("runs")
    cli("drop", results_name, run_name)
    assert_stored_scores_preserved(results_name, dropped_runs=[run_name])
    assert compute_file_crcs("runs") == expected_crcs


@pytest.mark.slow
@pytest.mark.parametrize("results_name", SCORE_OPTIONS)
def test_report_has_stored_means(cli, results_name):
    cli("report", results_name, "--out", "report", "--previews", 0, *ONE_WORKER)
    assert_report_means_preserved(results_name, "report")
    assert_stored_scores_preserved(results_name)


@pytest.mark.slow
def test_report_has_stored_means_after_results_are_rewritten(cli):
    bo.evaluate("dataset", predict_retimed, name="added", metrics=["psnr"], out="results_missing")
    cli("drop", "results_missing", "added")
    cli("report", "results_missing", "--out", "report", "--previews", 0, *ONE_WORKER)
    assert_report_means_preserved("results_missing", "report")


def test_figure_resolves_stored_dataset_and_run_paths(cli):
    options = "--case", CASE_IDS[1], "--runs", "narrow", "codec", "--out", "figure.png"
    cli("figure", "results_cropped", *options)
    assert Path("figure.png").read_bytes().startswith(b"\x89PNG")


def test_fetch_restores_stored_dataset(cli):
    cli("fetch", "pack", "--output-root", "fetched", "--subset", "view_only", *ONE_WORKER)
    assert_dataset_preserved("fetched", CASE_IDS[:1])
    cli("fetch", "pack", "--output-root", "fetched", *ONE_WORKER)
    assert_dataset_preserved("fetched")
    cli("validate", "fetched", *ONE_WORKER)


def test_pack_can_be_updated(cli):
    expected_files = read_json("pack/index.json")["archives"]["scene_000"]
    cli("pack", "dataset", "--out", "pack", *ONE_WORKER)
    assert_contains(read_json("pack/index.json")["archives"]["scene_000"], expected_files)


@pytest.mark.parametrize("run_directory", ["runs/narrow", "runs/new"])
def test_import_run_reproduces_stored_run(cli, run_directory):
    expected_crcs = compute_file_crcs("runs/narrow")
    expected_metadata = read_json("runs/narrow/run.json")
    del expected_crcs["run.json"]
    cli(
        "import", "run", "export/outputs", "--export", "export", "--out", run_directory, *ONE_WORKER
    )
    assert_contains(compute_file_crcs(run_directory), expected_crcs)
    assert_contains(read_json(run_directory, "run.json"), expected_metadata)


def test_export_can_be_updated_and_preserves_outputs(cli):
    expected_crcs = compute_file_crcs("export/outputs")
    expected_json = {name: read_json("export", name) for name in ("export.json", "calls.json")}
    cli("export", "dataset", "--model", "my_model.py:MODEL", "--out", "export", *ONE_WORKER)
    assert compute_file_crcs("export/outputs") == expected_crcs
    for name, expected in expected_json.items():
        assert_contains(read_json("export", name), expected)


def test_baseline_restores_deleted_prediction(cli):
    expected_crcs, expected_metadata = (
        compute_file_crcs("runs/copy"),
        read_json("runs/copy/run.json"),
    )
    next(Path("runs/copy").glob(f"{CASE_IDS[0]}.*")).unlink()
    cli("baseline", "dataset", "copy", "--out", "runs/copy", *ONE_WORKER)
    assert compute_file_crcs("runs/copy").keys() == expected_crcs.keys()
    assert_contains(read_json("runs/copy/run.json"), expected_metadata)

    options = {"metrics": ["psnr"], "workers": 1}
    by_case = bo.evaluate("dataset", "runs/copy", **options).by_case["copy"]
    expected_scores = read_expected_scores("results")
    for case_id in CASE_IDS:
        expected_psnr = expected_scores["copy", case_id]["values"]["psnr"]
        assert by_case[case_id]["psnr"] == pytest.approx(expected_psnr, abs=1e-5)
