"""Test that files written by release 0.1.0 are readable, keep their values and can be updated.

That release wrote `data/format_1.tar.xz` from one rendered scene of 9 frames at 48×32. The
archive's `values.json` has the CRC-32 of each array as that release read it. Never regenerate the
archive.
"""

import csv
import tarfile
import zlib
from pathlib import Path

import numpy as np
import pytest

import blenderobj_eval as bo
from blenderobj_eval.results.store import read_results
from blenderobj_eval.storage import json_io
from tests.killing import hash_directory_files
from tests.score.runs import read_scores

METRIC_ARGUMENTS = ("--metrics", "psnr", "ssim", "regions")  # these metrics kept their versions


@pytest.fixture(autouse=True)
def extracted_archive(tmp_path, monkeypatch):
    """The content of `format_1.tar.xz`, extracted into a temporary working directory."""
    with tarfile.open(Path(__file__).parent / "data/format_1.tar.xz") as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(tmp_path)
    monkeypatch.chdir(tmp_path)


def compute_crc32(value):
    """Return the CRC-32 of the array `value`, or `value` itself if it is a string."""
    return value if isinstance(value, str) else zlib.crc32(np.ascontiguousarray(value).tobytes())


def read_csv(path):
    with open(path, newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


@pytest.mark.slow
def test_format_1_dataset_and_latents_match_recorded_checksums(cli):
    dataset, latents = bo.open_dataset("dataset"), bo.open_latents("latents")
    expected_values_by_case = json_io.read_json(Path("values.json"))
    assert [case.id for case in dataset] == list(expected_values_by_case)
    for case in dataset:
        array_checksums = {
            key: compute_crc32(value)
            for key, value in case.arrays().items()
            if "cameras" not in key
        }
        assert expected_values_by_case[case.id] == {
            "identity": case.compute_identity(),
            "dataset": array_checksums,
            "poses": compute_crc32(case.target.T_world_camera),
            "depth": compute_crc32(np.stack(list(case.target.depths_m()))),
            "latents": {key: compute_crc32(value) for key, value in latents.arrays(case).items()},
        }
    cli("validate", "dataset")
    cli("poses", "dataset", "--latents", "latents", "--inject-only")
    cli("encode", "dataset", "--latents", "latents", "--check-tensors")


def test_raw_renders_and_pairs_reproduce_stored_dataset(cli):
    cli("select-pairs", "raw", "--report", "again.json")
    cli("rank-pairs", "--reports", "pairs.json", "again.json", "--out", "new.json", "--top", 2)
    stored_scenes, new_scenes = (
        json_io.read_json(Path(file_name))["scenes"] for file_name in ("selection.json", "new.json")
    )
    assert new_scenes["scene_000"]["selected"] == stored_scenes["scene_000"]["selected"]
    hashes_before = hash_directory_files(Path("dataset"))
    stored_manifest = json_io.read_json(Path("dataset/manifest.json"))
    manifest_hash_override = {"manifest.json": ""}
    for root in ("dataset", "fresh"):
        selection_arguments = (
            "--pair-selection",
            "selection.json",
            "--patterns",
            "forward",
            "backward",
        )
        cli("convert", "raw", "--output-root", root, *selection_arguments)
        assert (
            hash_directory_files(Path(root)) | manifest_hash_override
            == hashes_before | manifest_hash_override
        )
        suite_entry = {"suite": {"name": "custom", "seed": 0}}
        assert json_io.read_json(Path(root, "manifest.json")) == stored_manifest | suite_entry


@pytest.mark.render
@pytest.mark.parametrize("scene_start", [0, 1])
def test_render_rejects_output_directory_with_format_1_raw_renders(cli, scene_start):
    hashes_before = hash_directory_files(Path("raw"))
    arguments = "--scene-start", scene_start, "--size", "48x32", "--frames", 9, "--quality", "draft"
    assert "a seed gave different scenes" in cli("render", "raw", *arguments, status=1).err
    assert hash_directory_files(Path("raw")) == hashes_before


@pytest.mark.slow
def test_rescoring_format_1_runs_reproduces_stored_scores(cli):
    cli("score", "dataset", "codec", "--out", "a", *METRIC_ARGUMENTS)
    cli(
        "score", "dataset", "neoverse", "--out", "b", "--subset", "view_only", *METRIC_ARGUMENTS[:3]
    )

    def predict_retimed_frames(case):
        return case.source.frames(case.target.scene_frames)

    bo.evaluate(
        "dataset", predict_retimed_frames, name="retimed", metrics=METRIC_ARGUMENTS[1:], out="c"
    )
    for new_directory, stored_directory in (
        ("a", "results"),
        ("b", "results_cropped"),
        ("c", "results_memory"),
    ):
        new_results = read_results(Path(new_directory))
        stored_results = read_results(Path(stored_directory))
        assert new_results.protocol.settings.items() <= stored_results.protocol.settings.items()
        assert new_results.cases == stored_results.cases
        stored_values_by_case = {score.case_id: score.values for score in stored_results.scores}
        for score in new_results.scores:
            new_values = {
                key: value for key, value in score.values.items() if "never_seen" not in key
            }
            stored_values = stored_values_by_case.pop(score.case_id)
            assert new_values == pytest.approx(
                {key: stored_values[key] for key in new_values}, abs=1e-5
            )
        assert not stored_values_by_case


@pytest.mark.slow
def test_report_of_format_1_results_reproduces_stored_means():
    bo.write_report(["results", "results_memory"], "site", previews=1)
    means_by_key_per_report = [
        {(row["run"], row["group"], row["column"]): row["mean"] for row in read_csv(path)}
        for path in ("site/tables/all.csv", "report_means.csv")
    ]
    assert {
        key: mean for key, mean in means_by_key_per_report[0].items() if key[2] != "mean accuracy"
    } == means_by_key_per_report[1]


@pytest.mark.slow
@pytest.mark.parametrize("results_directory", ["results", "results_memory"])
def test_adding_run_preserves_stored_scores(cli, results_directory):
    scores_before = read_scores(Path(results_directory))
    cli("baseline", "dataset", "copy", "--out", "copy")
    cli("score", "dataset", "copy", "--out", results_directory, *METRIC_ARGUMENTS)
    scores_after = read_scores(Path(results_directory))
    assert [score for score in scores_after if score.run != "copy"] == sorted(
        scores_before,
        key=lambda score: [new_score.case_id for new_score in scores_after].index(score.case_id),
    )
    assert len(scores_after) == 8


@pytest.mark.slow
def test_older_metric_versions_are_not_ranked_with_current_ones(cli):
    cli("baseline", "dataset", "copy", "--out", "copy")
    arguments = "score", "dataset", "copy", *METRIC_ARGUMENTS, "success", "--out"
    assert "version=1, but this command has version=4" in cli(*arguments, "results", status=1).err
    cli(*arguments, "new")
    report = bo.write_report(["results", "new"], "site", previews=0)
    assert "time: version is 1 in results, 4 in new" in " ".join(report.notices)
    columns = {row["column"] for row in read_csv("site/tables/all.csv")}
    assert "psnr_seen" in columns
    assert not any(column.startswith(("time", "camera", "success")) for column in columns)


@pytest.mark.slow
def test_metric_is_not_added_to_scores_that_sampled_other_frames(cli):
    arguments = "score", "dataset", "codec", "--metrics", "objects", "--out", "results"
    results_before = read_results(Path("results"))
    assert "sample_offset=unset" in cli(*arguments, status=1).err
    assert read_results(Path("results")).protocol == results_before.protocol


@pytest.mark.slow
def test_format_1_export_and_runs_are_recognized(cli):
    hashes_before = (
        hash_directory_files(Path("export/inputs")),
        hash_directory_files(Path("export/outputs")),
    )
    cli("import", "run", "export/outputs", "--export", "export", "--out", "neoverse")
    arguments = (
        "export",
        "dataset",
        "--model",
        "neoverse",
        "--subset",
        "view_only",
        "--out",
        "export",
    )
    assert "use another --out" in cli(*arguments, status=1).err
    assert (
        hash_directory_files(Path("export/inputs")),
        hash_directory_files(Path("export/outputs")),
    ) == hashes_before
    cli("baseline", "dataset", "codec", "--out", "codec")
