"""Test run.sh with fake scripts that name their outputs as the real models do."""

import json
import os
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from blenderobj_eval import open_dataset
from blenderobj_eval.export import models, runner
from blenderobj_eval.runs.export_manifest import read_export_manifest
from blenderobj_eval.storage import atomic_io, video
from tests.export.helpers import export_cases
from tests.killing import wait_until

# The script logs each call. For the case whose id is $STALL, it writes half a video and blocks.
# For the case whose id is $FAIL, it writes a video with a missing frame.
FAKE_MODEL_CODE = """
import csv, json, os, pathlib, sys, time
import helper_in_the_checkout

directory, arguments = pathlib.Path(os.environ["TEST_WORKSPACE"]), sys.argv
get_option = lambda name: arguments[arguments.index(name) + 1]
complete_mp4 = (directory / "complete.mp4").read_bytes()
assert os.path.exists("models/weights") or os.path.exists("checkpoints/weights")
if "--recon_and_seg_folder" in arguments:
    sys.exit(os.mkdir(get_option("--output_folder")))
if "--cam_type" in arguments:
    rows = list(csv.DictReader(open("example_test_data/metadata.csv", newline="")))
    assert all(os.path.exists("example_test_data/videos/" + row["file_name"]) for row in rows)
    prefix = get_option("--output_dir") + "/cam_type1/video"
    output_paths = {row["file_name"][:-4]: f"{prefix}{index}.mp4" for index, row in enumerate(rows)}
else:
    rows = []
    assert os.path.isdir(get_option("--input_folder"))
    output_paths = {os.path.basename(os.getcwd()): get_option("--output_folder") + "/video_seed=7.mp4"}
    pathlib.Path(get_option("--output_folder"), "side.txt").write_text("more")
with open(directory / "log", "a") as log:
    gpu = os.environ["CUDA_VISIBLE_DEVICES"]
    print(json.dumps({"gpu": gpu, "arguments": arguments, "rows": rows, "cases": list(output_paths)}), file=log)
for name, path in output_paths.items():
    if name == os.environ.get("STALL"):
        pathlib.Path(path).write_bytes(complete_mp4[: len(complete_mp4) // 2])
        (directory / "stalled").touch()
        time.sleep(120)
    data = (directory / "short.mp4").read_bytes() if os.environ.get("FAIL") in (name, "all") else complete_mp4
    pathlib.Path(path).write_bytes(data + (8 + len(name)).to_bytes(4, "big") + b"free" + name.encode())
"""
SHELL_METACHARACTER_CAPTION = "-x 'a' \"b\", $(echo c) `echo d`\n; é"


@dataclass
class RunnerWorkspace:
    """A directory with an export, a fake model checkout and a symlink to Python's bin directory.

    run.sh is started in this directory, and receives all three as relative paths.
    """

    directory: Path

    @classmethod
    def from_dataset(cls, directory, dataset, model_name, **options):
        """Export `dataset` for `model_name` into `directory`, and create a fake model checkout there.

        The export is then renamed, to test that run.sh does not depend on its original path.
        """
        export_cases(dataset, model_name, directory / "first", **options)
        frame_count = read_export_manifest(
            (directory / "first").rename(directory / "moved export")
        ).output_frame_count
        for file_name, video_frame_count in (
            ("complete.mp4", frame_count),
            ("short.mp4", frame_count - 1),
        ):
            video.write_h264(
                directory / file_name, np.zeros((video_frame_count, 16, 26, 3), np.uint8), fps=30
            )
        model = models.load_model(model_name)
        checkout_directory = directory / "the model"
        for script in (model.script, "scripts/preprocess/render_single.py"):
            atomic_io.write_bytes(checkout_directory / script, FAKE_MODEL_CODE.encode())
        for file_name in (f"{model.weights}/weights", "helper_in_the_checkout.py"):
            atomic_io.write_bytes(checkout_directory / file_name, b"")
        (directory / "env").symlink_to(Path(sys.executable).parent)
        return cls(directory)

    def start_script(
        self, *options, visible_devices="0", checkout_directory="the model", **environment_overrides
    ):
        """Start run.sh with `checkout_directory` and `options`, and return its process.

        CUDA_VISIBLE_DEVICES is set to `visible_devices`, and `environment_overrides` sets further
        environment variables.
        """
        python_path = f"env/{Path(sys.executable).name}"
        environment = {
            "PYTHON": python_path,
            "CUDA_VISIBLE_DEVICES": visible_devices,
            "TEST_WORKSPACE": str(self.directory),
        }
        return subprocess.Popen(
            ["bash", "moved export/run.sh", checkout_directory, *options],
            cwd=self.directory,
            env=os.environ | environment | environment_overrides,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def run_script(self, *options, status=0, **start_options):
        """Run run.sh with `options`, assert that it exits with `status`, and return its stderr."""
        (self.directory / "log").write_text("")
        stderr = (process := self.start_script(*options, **start_options)).communicate()[1]
        assert process.returncode == status and "Traceback" not in stderr, stderr
        return stderr

    @property
    def logged_calls(self):
        """The calls that the fake model logged during the latest `run_script`."""
        return [json.loads(line) for line in (self.directory / "log").read_text().splitlines()]

    @property
    def output_paths(self):
        """The expected output path of each exported case, by case id."""
        export_directory = self.directory / "moved export"
        return {
            case.case_id: export_directory / "outputs" / case.output
            for case in read_export_manifest(export_directory).cases
        }

    @property
    def completed_case_ids(self):
        """The ids of the cases with an output. Each output is asserted to end with its case id."""
        existing_paths = {
            case_id: path for case_id, path in self.output_paths.items() if path.exists()
        }
        assert all(
            path.read_bytes().endswith(case_id.encode()) for case_id, path in existing_paths.items()
        )
        return list(existing_paths)


@pytest.fixture
def workspace(long_dataset, tmp_path):
    """A workspace with a ReCamMaster export of five cases.

    One model call processes all five, and names each output by its row index in metadata.csv.
    """
    return RunnerWorkspace.from_dataset(tmp_path, long_dataset[:5], "recammaster")


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGTERM])
def test_run_script_resumes_at_interrupted_case_after_signal(workspace, signal_number):
    case_ids = list(workspace.output_paths)
    process = workspace.start_script(STALL=case_ids[2])
    try:
        wait_until((workspace.directory / "stalled").exists, "the third case is half written")
        assert "locked by another run.sh" in workspace.run_script(status=1)
    finally:
        (os.killpg if signal_number == signal.SIGKILL else os.kill)(process.pid, signal_number)
        process.communicate()  # This blocks until the children of run.sh have also exited.
    assert case_ids[2] not in workspace.completed_case_ids
    workspace.run_script()
    assert [call["cases"] for call in workspace.logged_calls] == [case_ids[2:]]
    assert workspace.completed_case_ids == case_ids
    assert (workspace.directory / "the model/models/weights").exists()
    assert not (workspace.directory / "moved export/outputs" / runner.SCRATCH_DIRECTORY).exists()


@pytest.mark.slow
def test_run_script_shards_table_over_gpus_and_regenerates_only_truncated_outputs(workspace):
    case_ids = list(workspace.output_paths)
    workspace.run_script(visible_devices="3,GPU-ab")
    cases_by_gpu = {call["gpu"]: call["cases"] for call in workspace.logged_calls}
    assert len(workspace.logged_calls) == 2
    assert cases_by_gpu == {"3": case_ids[::2], "GPU-ab": case_ids[1::2]}
    os.truncate(workspace.output_paths[case_ids[3]], 900)
    assert (
        "4 of 5" in workspace.run_script(status=1, FAIL=case_ids[3])
        and len(workspace.logged_calls) == 1
    )
    workspace.run_script(visible_devices="3,GPU-ab")
    assert [call["cases"] for call in workspace.logged_calls] == [[case_ids[3]]]
    assert workspace.completed_case_ids == case_ids
    assert "5 of 5" in workspace.run_script() and workspace.logged_calls == []


@pytest.mark.parametrize("model_name", ["recammaster", "vista4d"])
def test_run_script_passes_captions_verbatim_and_forwards_extra_options(
    dataset_copy, tmp_path, model_name
):
    dataset = open_dataset(dataset_copy)[:2]
    atomic_io.write_bytes(
        dataset[0].target.get_path("caption.txt"), SHELL_METACHARACTER_CAPTION.encode()
    )
    (workspace := RunnerWorkspace.from_dataset(tmp_path, dataset, model_name)).run_script(
        "--seed", "7", visible_devices="0,1"
    )
    (call,) = (call for call in workspace.logged_calls if call["cases"] == [dataset[0].id])
    assert call["arguments"][-2:] == ["--seed", "7"] and len(workspace.completed_case_ids) == 2
    if model_name == "recammaster":
        assert call["rows"][0]["text"].strip() == SHELL_METACHARACTER_CAPTION
    else:
        assert f"--prompt={SHELL_METACHARACTER_CAPTION}" in call["arguments"]
        assert workspace.output_paths[dataset[0].id].with_name("side.txt").exists()


@pytest.mark.slow
def test_run_script_continues_after_one_failure_and_stops_after_three_consecutive_failures(
    dataset_root, tmp_path
):
    workspace = RunnerWorkspace.from_dataset(tmp_path, open_dataset(dataset_root)[:5], "vista4d")
    assert (
        "0 of 5" in workspace.run_script(status=1, FAIL="all") and len(workspace.logged_calls) == 3
    )
    first_case_id, *other_case_ids = workspace.output_paths
    assert (
        first_case_id in workspace.run_script(status=1, FAIL=first_case_id)
        and workspace.completed_case_ids == other_case_ids
    )
    assert len(list(tmp_path.glob("*/outputs/.rejected/**/*.mp4"))) == 3
    assert "CHECKOUT contains scripts/inference" in workspace.run_script(
        status=2, checkout_directory="."
    )
    assert "set PYTHON" in workspace.run_script(status=2, PYTHON="no/python")


def test_list_visible_gpus_uses_nvidia_smi_if_cuda_visible_devices_is_unset(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert runner.list_visible_gpus() == [None]
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: A'\necho 'GPU 1: B'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    assert runner.list_visible_gpus() == ["0", "1"]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert runner.list_visible_gpus() == [None]


@given(st.integers(1, 9), st.floats(0, 1, exclude_max=True))
def test_is_complete_mp4_rejects_truncated_file_and_wrong_frame_count(
    tmp_path, frame_count, size_fraction
):
    video.write_h264(
        path := tmp_path / "a.mp4", np.zeros((frame_count, 16, 16, 3), np.uint8), fps=30
    )
    assert runner.is_complete_mp4(path, frame_count) and not runner.is_complete_mp4(
        path, frame_count + 1
    )
    os.truncate(path, int(size_fraction * path.stat().st_size))
    assert not runner.is_complete_mp4(path, frame_count)


@pytest.mark.slow
def test_invalid_output_is_kept_when_the_model_replaces_it(dataset_root, tmp_path):
    workspace = RunnerWorkspace.from_dataset(
        tmp_path, open_dataset(dataset_root)[:1], "recammaster"
    )
    export_directory = tmp_path / "moved export"
    (case,) = read_export_manifest(export_directory).cases
    atomic_io.write_bytes(export_directory / "outputs" / case.output, b"edited")
    assert "moved the invalid output" in workspace.run_script()
    assert (export_directory / "outputs/.rejected" / case.output).read_bytes() == b"edited"
