"""Test commands that are killed, interrupted, run concurrently, or out of disk space or memory."""

import os
import resource
import shutil
import signal
import subprocess
import sys

import psutil
import pytest

from blenderobj_eval import open_dataset
from blenderobj_eval.dataset import commit
from blenderobj_eval.dataset.validation import validate_dataset
from blenderobj_eval.score.baselines import write_baseline
from blenderobj_eval.storage import atomic_io
from tests.killing import (
    assert_processes_exited,
    hash_directory_files,
    kill_command_repeatedly,
    start_cli,
    wait_until,
)

pytestmark = pytest.mark.slow

METRIC_ARGUMENTS = ("--metrics", "psnr", "ssim", "regions")


@pytest.fixture(scope="module")
def run_directory(dataset_root, tmp_path_factory):
    """A run directory with the predictions of the `retime` baseline."""
    directory = tmp_path_factory.mktemp("retime")
    write_baseline(open_dataset(dataset_root), "retime", directory)
    return directory


def test_convert_resumed_after_sigkill_matches_uninterrupted_output(cli, raw_root, tmp_path):
    expected_directory, resumed_directory = tmp_path / "expected", tmp_path / "killed"
    options = "--traj-pairs traj002:traj001 --keep-all-targets --link-mode copy --no-validate"
    cli("convert", raw_root, "--output-root", expected_directory, *options.split())
    cli("convert", raw_root, "--output-root", resumed_directory, "--no-validate")
    arguments = "convert", raw_root, "--output-root", resumed_directory, *options.split()

    def assert_dataset_is_valid():
        # The kill may have interrupted the commit.
        commit.finish_interrupted_update(resumed_directory)
        assert validate_dataset(resumed_directory, "checksums").errors == []

    kill_count = kill_command_repeatedly(
        arguments,
        resumed_directory,
        attempt_count=4,
        max_new_files=300,
        after_each_kill=assert_dataset_is_valid,
    )
    assert kill_count >= 1
    cli(*arguments)
    assert hash_directory_files(resumed_directory) == hash_directory_files(expected_directory)


def test_select_pairs_resumed_after_sigkill_matches_uninterrupted_output(
    cli, raw_root, tmp_path, monkeypatch
):
    expected_directory, resumed_directory = tmp_path / "expected", tmp_path / "killed"
    large_raw_root = tmp_path / "raw"
    for scene_index in range(30):  # the command must still be running at every kill
        scene_directory = large_raw_root / f"scene_{scene_index:03d}"
        shutil.copytree(raw_root / "scene_000", scene_directory, copy_function=os.link)
    monkeypatch.setenv("BLENDEROBJ_CACHE", str(tmp_path / "expected_cache"))
    cli(
        "select-pairs",
        large_raw_root,
        "--stride",
        1,
        "--report",
        expected_directory / "report.json",
    )
    cache_directory = tmp_path / "killed_cache"
    monkeypatch.setenv("BLENDEROBJ_CACHE", str(cache_directory))
    arguments = (
        "select-pairs",
        large_raw_root,
        "--stride",
        1,
        "--report",
        resumed_directory / "report.json",
    )
    assert (
        kill_command_repeatedly(arguments, cache_directory, attempt_count=3, max_new_files=8) >= 2
    )
    cli(*arguments)
    assert hash_directory_files(resumed_directory) == hash_directory_files(expected_directory)


def test_score_resumed_after_sigkill_matches_uninterrupted_output(
    cli, dataset_root, run_directory, tmp_path
):
    expected_directory, resumed_directory = tmp_path / "expected", tmp_path / "killed"
    cli("score", dataset_root, run_directory, "--out", expected_directory, *METRIC_ARGUMENTS)
    arguments = "score", dataset_root, run_directory, "--out", resumed_directory, *METRIC_ARGUMENTS
    assert (
        kill_command_repeatedly(arguments, resumed_directory, attempt_count=3, max_new_files=10)
        >= 2
    )
    cli(*arguments)
    assert hash_directory_files(resumed_directory) == hash_directory_files(expected_directory)


def test_sigint_stops_the_workers_without_a_traceback(dataset_root, tmp_path):
    arguments = "baseline", dataset_root, "warp", "--out", tmp_path / "run"
    process = start_cli(*arguments, start_new_session=True)
    wait_until(lambda: any(tmp_path.glob("run/*.mkv")), "a prediction exists")
    worker_processes = psutil.Process(process.pid).children(recursive=True)
    os.killpg(process.pid, signal.SIGINT)
    stderr = process.communicate()[1].decode()
    assert process.returncode == 130 and "same command" in stderr and "Traceback" not in stderr
    assert_processes_exited(worker_processes)


def count_files(directory):
    return sum(len(file_names) for *_, file_names in os.walk(directory))


@pytest.mark.parametrize("copied_file_count", [1, 5, 40, 200])
def test_sigint_during_convert_exits_130_and_removes_staging_directory(
    raw_root, tmp_path, copied_file_count
):
    for scene_index in range(20):
        shutil.copytree(
            raw_root / "scene_000", tmp_path / f"raw/s{scene_index}", copy_function=os.link
        )
    output_root = tmp_path / "dataset"
    process = start_cli(
        "convert", tmp_path / "raw", "--output-root", output_root, "--link-mode", "copy"
    )
    wait_until(
        lambda: count_files(output_root) > 3 + copied_file_count,
        f"{copied_file_count} files are copied",
    )
    process.send_signal(signal.SIGINT)
    stderr = process.communicate()[1].decode()
    assert process.returncode == 130 and "error" not in stderr, stderr
    assert not (output_root / ".blenderobj/staging").exists()


def test_two_concurrent_commands_write_same_output_as_single_command(
    cli, raw_root, dataset_root, run_directory, tmp_path
):
    expected_directory, concurrent_directory = tmp_path / "expected", tmp_path / "concurrent"
    score_options = "--metrics", "psnr", "--workers", 1
    arguments_by_output_name = {
        "dataset": ("convert", raw_root, "--no-validate", "--output-root"),
        "results": ("score", dataset_root, run_directory, *score_options, "--out"),
        "run": ("baseline", dataset_root, "retime", "--out"),
    }
    for output_name, arguments in arguments_by_output_name.items():
        cli(*arguments, expected_directory / output_name)
        for process in [
            start_cli(*arguments, concurrent_directory / output_name) for _ in range(2)
        ]:
            assert not process.communicate()[1].startswith(b"error") and process.returncode == 0
    assert hash_directory_files(concurrent_directory) == hash_directory_files(expected_directory)


def run_with_resource_limit(resource_id, limit_bytes, *arguments):
    """Run `blenderobj *arguments` with the rlimit `resource_id` set to `limit_bytes`.

    Assert that it exits with status 1 and no traceback, and return its stderr.
    """
    process = start_cli(
        *arguments, preexec_fn=lambda: resource.setrlimit(resource_id, (limit_bytes, limit_bytes))
    )
    stderr = process.communicate()[1].decode()
    assert process.returncode == 1 and "Traceback" not in stderr, stderr
    return stderr


def test_baseline_leaves_no_partial_file_after_write_error(
    cli, dataset_root, run_directory, tmp_path
):
    """RLIMIT_FSIZE simulates a full disk: the write fails after part of the file is written."""
    arguments = "baseline", dataset_root, "retime", "--out", tmp_path / "run"
    assert "File too large" in run_with_resource_limit(resource.RLIMIT_FSIZE, 20_000, *arguments)
    assert set(hash_directory_files(tmp_path / "run")) == {"run.json"}
    cli(*arguments)
    assert hash_directory_files(tmp_path / "run") == hash_directory_files(run_directory)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces this limit")
@pytest.mark.parametrize(
    "manifest_bytes", [b"[" * 30_000_000, b" " * 40_000_000], ids=["deep", "large"]
)
def test_oversized_manifest_is_rejected_within_a_memory_limit(
    tmp_path, manifest_bytes, monkeypatch
):
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")
    atomic_io.write_bytes(tmp_path / "manifest.json", manifest_bytes)
    stderr = run_with_resource_limit(resource.RLIMIT_DATA, 800 << 20, "validate", tmp_path)
    assert "the limit of" in stderr


def read_modification_times(directory):
    return {path: path.stat().st_mtime_ns for path in directory.rglob("*")}


def test_read_only_dataset_is_validated_and_scored_without_modification(
    cli, dataset_copy, run_directory, tmp_path
):
    (dataset_copy / "checksums.json").unlink()
    subprocess.run(["chmod", "-R", "a-w", dataset_copy], check=True)
    original_modification_times = read_modification_times(dataset_copy)
    cli("validate", dataset_copy)
    options = "--out", tmp_path / "results", "--metrics", "psnr", "--workers", 1
    cli("score", dataset_copy, run_directory, *options)
    assert read_modification_times(dataset_copy) == original_modification_times
    subprocess.run(["chmod", "-R", "u+w", dataset_copy], check=True)
