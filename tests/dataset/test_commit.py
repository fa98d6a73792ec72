"""Test that readers never modify a dataset, and that writers apply only complete journals."""

import shutil
import threading

import pytest

import blenderobj_eval as bo
from blenderobj_eval.dataset import commit
from blenderobj_eval.errors import DataError
from blenderobj_eval.storage import output_directory
from tests.clip_files import snapshot_tree
from tests.killing import hash_directory_files

JOURNAL_NAMES = ["afresh", "update", "amend"]

pytestmark = pytest.mark.slow


def create_journal(source_root, root, journal_name):
    """Simulate an interrupted commit in the dataset at `root`, and return the journal directory.

    The dataset at `source_root` is copied to `root`/.blenderobj/`journal_name`.
    """
    ignore_work_directory = shutil.ignore_patterns(".blenderobj")
    return shutil.copytree(
        source_root, root / ".blenderobj" / journal_name, ignore=ignore_work_directory
    )


@pytest.mark.parametrize("journal_name", JOURNAL_NAMES)
def test_empty_journal_is_ignored_by_readers_and_writers(cli, dataset_copy, tmp_path, journal_name):
    (dataset_copy / ".blenderobj" / journal_name).mkdir()
    snapshot_before, hashes_before = snapshot_tree(dataset_copy), hash_directory_files(dataset_copy)
    assert len(bo.open_dataset(dataset_copy)) == 42
    cli("validate", dataset_copy, "--level", "checksums")
    cli("pack", dataset_copy, "--out", tmp_path / "pack")
    assert snapshot_tree(dataset_copy) == snapshot_before
    with commit.lock_and_recover_dataset(dataset_copy):
        assert hash_directory_files(dataset_copy) == hashes_before


@pytest.mark.parametrize("journal_name", ["afresh", "update"])
@pytest.mark.parametrize("missing_path", ["manifest.json", "target", "source/scene_000__traj000"])
def test_a_writer_does_not_apply_an_incomplete_journal(
    dataset_root, dataset_copy, journal_name, missing_path
):
    journal_directory = create_journal(dataset_root, dataset_copy, journal_name)
    (journal_directory / missing_path).rename(dataset_copy.parent / "removed")
    (dataset_copy / "notes.txt").write_text("user notes")
    hashes_before = hash_directory_files(dataset_copy)
    journal_snapshot = snapshot_tree(journal_directory)
    assert len(bo.open_dataset(dataset_copy)) == 42
    with commit.lock_and_recover_dataset(dataset_copy):
        assert hash_directory_files(dataset_copy) == hashes_before
    (renamed_journal_directory,) = journal_directory.parent.glob(f"incomplete-{journal_name}-*")
    assert (
        snapshot_tree(renamed_journal_directory) == journal_snapshot
        and not journal_directory.exists()
    )


@pytest.mark.parametrize("journal_name", JOURNAL_NAMES)
def test_readers_reject_interrupted_update_and_suggest_finish_update_flag(
    cli, dataset_root, dataset_copy, tmp_path, journal_name
):
    create_journal(dataset_root, dataset_copy, journal_name)
    snapshot_before = snapshot_tree(dataset_copy)
    with pytest.raises(DataError, match="--finish-update"):
        bo.open_dataset(dataset_copy)
    for arguments in (
        ["validate", dataset_copy],
        ["pack", dataset_copy, "--out", tmp_path / "output"],
        ["import", "dataset", dataset_copy, "--output-root", tmp_path / "output"],
    ):
        assert "--finish-update" in cli(*arguments, status=1).err
    assert snapshot_tree(dataset_copy) == snapshot_before
    cli("validate", dataset_copy, "--finish-update", "--level", "checksums")
    assert hash_directory_files(dataset_copy) == hash_directory_files(dataset_root)


def test_open_dataset_blocks_until_concurrent_commit_finishes(dataset_root, dataset_copy):
    case_counts = []
    reader_thread = threading.Thread(
        target=lambda: case_counts.append(len(bo.open_dataset(dataset_copy)))
    )
    with output_directory.OutputDirectory(dataset_copy).lock():
        journal_directory = create_journal(dataset_root, dataset_copy, "update")
        reader_thread.start()
        reader_thread.join(timeout=0.5)
        assert reader_thread.is_alive()
        commit.commit_staging_directory(dataset_copy, journal_directory, "update")
    reader_thread.join()
    assert case_counts == [42]
