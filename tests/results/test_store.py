"""Test that the database and exported files match after edits, deletions and interruptions."""

import json
import os
import shutil

import pytest

import blenderobj_eval as bo
from blenderobj_eval.results import json_file, store
from blenderobj_eval.results.store import DATABASE_FILE, read_results
from tests.editing import edit_json
from tests.killing import hash_directory_files
from tests.results.clips import (
    CASE_IDS,
    evaluate_gray_clips,
    list_score_keys,
    make_gray_levels_by_case,
    read_csv,
)


@pytest.fixture
def evaluate_named_run(ground_truth_directory, results_directory):
    """A function that evaluates a named run into `results_directory`."""

    def evaluate_run(name, offsets=(1, 2, 3), **options):
        evaluate_gray_clips(
            ground_truth_directory,
            make_gray_levels_by_case(*offsets),
            name=name,
            out=results_directory,
            **options,
        )

    return evaluate_run


@pytest.fixture
def append_only_thresholds(monkeypatch):
    """Patch the store's size thresholds so that every export appends to its files in place."""
    monkeypatch.setattr(store, "_MIN_APPEND_FILE_BYTES", 1)
    monkeypatch.setattr(store, "_MAX_APPENDED_FRACTION", 1000)


def assert_scores_exported(results_directory, expected_keys):
    """Assert that `results.json` and `cases.csv` have equal PSNRs for exactly `expected_keys`."""
    scores = json.loads((results_directory / "results.json").read_bytes())["scores"]
    rows = read_csv(results_directory / "cases.csv")
    assert len(rows) == len(scores)
    assert {(row["run"], row["case_id"]): float(row["psnr"]) for row in rows} == {
        (score["run"], score["case_id"]): score["values"]["psnr"] for score in scores
    }
    assert list_score_keys(results_directory) == expected_keys


def make_expected_score_keys(*run_names):
    """Return the (run name, case id) pairs of `run_names` on all cases."""
    return {(run_name, case_id) for run_name in run_names for case_id in CASE_IDS}


def test_export_appends_only_the_new_scores(
    evaluate_named_run, results_directory, append_only_thresholds, monkeypatch
):
    evaluate_named_run("first", (None, 2, 3))
    evaluate_named_run("second")
    inodes_before = [
        (results_directory / name).stat().st_ino for name in ("results.json", "cases.csv")
    ]
    appended_score_counts = []
    append_to_json_file = json_file.append_to_json_file

    def append_and_count_documents(path, record, documents, header):
        documents = list(documents)
        appended_score_counts.append(len(documents))
        return append_to_json_file(path, record, documents, header)

    monkeypatch.setattr(json_file, "append_to_json_file", append_and_count_documents)
    for function_name in ("read_json_file", "compute_file_record", "write_json_file"):
        monkeypatch.delattr(json_file, function_name)
    evaluate_named_run("first", (1, None, None))
    assert appended_score_counts == [1]
    assert [
        (results_directory / name).stat().st_ino for name in ("results.json", "cases.csv")
    ] == inodes_before
    assert_scores_exported(results_directory, make_expected_score_keys("first", "second"))


def test_appending_non_ascii_text_adds_a_byte_order_mark(
    evaluate_named_run, results_directory, append_only_thresholds
):
    evaluate_named_run("first", (1, 2, None))
    assert (results_directory / "cases.csv").read_bytes().isascii()
    evaluate_named_run("first", (None, None, 3))
    assert (results_directory / "cases.csv").read_bytes().startswith(b"\xef\xbb\xbfrun,")
    assert_scores_exported(results_directory, make_expected_score_keys("first"))


def test_append_does_not_modify_a_hard_linked_backup(
    evaluate_named_run, results_directory, append_only_thresholds, tmp_path
):
    evaluate_named_run("first")
    ignore_database_directory = shutil.ignore_patterns(".blenderobj")
    backup_directory = shutil.copytree(
        results_directory,
        tmp_path / "backup",
        copy_function=os.link,
        ignore=ignore_database_directory,
    )
    hashes_before = hash_directory_files(backup_directory)
    evaluate_named_run("second")
    assert hash_directory_files(backup_directory) == hashes_before
    assert_scores_exported(results_directory, make_expected_score_keys("first", "second"))


def test_interrupted_append_is_repaired_by_next_export(
    evaluate_named_run, results_directory, append_only_thresholds, monkeypatch
):
    def truncate_file(path, record, documents, header):
        os.truncate(path, record.scores_end + 1)
        raise KeyboardInterrupt

    evaluate_named_run("first")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(json_file, "append_to_json_file", truncate_file)
        evaluate_named_run("second")
    assert len(read_results(results_directory).scores) == 6
    evaluate_named_run("third")
    assert_scores_exported(results_directory, make_expected_score_keys("first", "second", "third"))


@pytest.mark.parametrize(
    "deleted_name", [".blenderobj", "results.json", "cases.csv", "summary.csv"]
)
def test_deleted_database_or_exported_file_is_rebuilt(
    evaluate_named_run, results_directory, append_only_thresholds, deleted_name
):
    evaluate_named_run("first")
    shutil.rmtree(results_directory / deleted_name) if deleted_name == ".blenderobj" else (
        results_directory / deleted_name
    ).unlink()
    assert len(read_results(results_directory).scores) == 3
    evaluate_named_run("second")
    assert_scores_exported(results_directory, make_expected_score_keys("first", "second"))
    assert len(read_csv(results_directory / "summary.csv")) == 2


def test_restored_results_json_replaces_database_content(
    evaluate_named_run, results_directory, tmp_path
):
    evaluate_named_run("first")
    shutil.copy(results_directory / "results.json", tmp_path / "backup.json")
    evaluate_named_run("second")
    shutil.copy(tmp_path / "backup.json", results_directory / "results.json")
    assert [run.name for run in read_results(results_directory).runs] == ["first"]
    evaluate_named_run("third")
    assert_scores_exported(results_directory, make_expected_score_keys("first", "third"))


def test_external_edit_with_unexported_scores_is_rejected_without_data_loss(
    evaluate_named_run, results_directory, monkeypatch
):
    evaluate_named_run("first")
    with monkeypatch.context() as patch:
        patch.setattr(store.ResultsStore, "export_files", lambda self: None)
        evaluate_named_run("second")
    edit_json(
        results_directory / "results.json",
        lambda document: document["runs"][0].update(label="edited"),
    )
    with pytest.raises(bo.BlenderObjError, match="was changed by another program"):
        evaluate_named_run("third")
    (results_directory / "results.json").rename(results_directory.with_name("edited.json"))
    evaluate_named_run("third")
    assert_scores_exported(results_directory, make_expected_score_keys("first", "second", "third"))


def test_corrupt_database_raises_error_and_is_rebuilt_after_deletion(
    evaluate_named_run, results_directory
):
    evaluate_named_run("first")
    (results_directory / DATABASE_FILE).write_bytes(b"not a database" * 100)
    with pytest.raises(bo.BlenderObjError, match=r"scores\.sqlite: is corrupt .* Delete this file"):
        evaluate_named_run("second")
    (results_directory / DATABASE_FILE).unlink()
    evaluate_named_run("second")
    assert_scores_exported(results_directory, make_expected_score_keys("first", "second"))


def test_read_results_does_not_modify_any_file(evaluate_named_run, results_directory, tmp_path):
    def read_all_files():
        return {path: path.read_bytes() for path in copied_directory.rglob("*") if path.is_file()}

    evaluate_named_run("first")
    copied_directory = shutil.copytree(results_directory, tmp_path / "copy")
    contents_before = read_all_files()
    assert read_results(copied_directory).scores[0].load_series().frames["psnr"]
    assert read_all_files() == contents_before


@pytest.mark.parametrize(
    ("edit_document", "expected_message"),
    [
        (lambda document: document.update(format_version=3), "format_version 3.*upgrade"),
        (lambda document: document.pop("scores"), 'a list "scores"'),
        (
            lambda document: document["runs"].clear(),
            'scores for the run names first, which are not in "runs"',
        ),
        (lambda document: document["scores"].append(document["scores"][0]), "two scores of first"),
        (lambda document: document["cases"][0].update(crop=[4, 0, 8, 8]), "outside the frame"),
    ],
)
def test_invalid_results_json_raises_error_and_is_not_modified(
    evaluate_named_run, results_directory, edit_document, expected_message
):
    evaluate_named_run("first")
    edit_json(results_directory / "results.json", edit_document)
    hashes_before = hash_directory_files(results_directory)
    with pytest.raises(bo.BlenderObjError, match=expected_message):
        evaluate_named_run("second")
    assert hash_directory_files(results_directory) == hashes_before
