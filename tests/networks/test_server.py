"""Test the inference server on the CPU: which process runs the networks, and how errors propagate."""

import os
import socket
import tempfile
import threading
from contextlib import closing
from pathlib import Path

import numpy as np
import psutil
import pytest

import blenderobj_eval as bo
from blenderobj_eval.errors import UnavailableError, UsageError
from blenderobj_eval.execution import devices
from blenderobj_eval.networks import server
from blenderobj_eval.networks.inference import FrameBatch
from blenderobj_eval.score import network_placement

torch = pytest.importorskip("torch")
tiny_checkpoints = pytest.importorskip("tests.networks.tiny_checkpoints")

METRICS_MODULE_NAME = "tests.networks.example_metrics"
EVENT_TIMEOUT_S = 120


@pytest.fixture(scope="module")
def cases(dataset_root):
    return bo.open_dataset(dataset_root)[:4]


@pytest.fixture(autouse=True)
def assert_no_leaked_child_process():
    """Assert at teardown that the test left no child process running."""
    initial_child_processes = set(psutil.Process().children())
    yield
    assert set(psutil.Process().children()) <= initial_child_processes


def read_source_frames(case):
    return case.source.frames()


def get_process_ids(result, run_name):
    """Return the PIDs of the processes that computed `PROCESS_ID_METRIC` for `run_name`."""
    return {values["process_id"] for values in result.by_case[run_name].values()}


@pytest.mark.slow
def test_networks_run_concurrently_with_model_under_separate_precision_settings(cases, tmp_path):
    weights_path = tiny_checkpoints.write_backbone_checkpoint(tmp_path / "alex.pth", "alex")
    options = {"lpips_weights": weights_path, "device": "cpu"}
    expected_means = bo.evaluate(
        cases, read_source_frames, metrics="lpips", workers=1, **options
    ).means()
    model_running_event, scoring_event = threading.Event(), threading.Event()
    model_precisions = set()

    def wait_for_model(prediction, reference):
        scoring_event.set()
        assert model_running_event.wait(EVENT_TIMEOUT_S)

    def run_model(case):
        if case.id == cases[1].id:
            assert scoring_event.wait(EVENT_TIMEOUT_S)
            model_running_event.set()
        model_precisions.add(torch.backends.mkldnn.conv.fp32_precision)
        return read_source_frames(case)

    metrics = [
        "lpips",
        f"{METRICS_MODULE_NAME}:PROCESS_ID_METRIC",
        f"{METRICS_MODULE_NAME}:FULL_PRECISION_METRIC",
        bo.Metric("barrier", wait_for_model, higher_is_better=True),
    ]
    with torch.backends.flags(fp32_precision="bf16"):
        result = bo.evaluate(cases, run_model, metrics=metrics, workers=2, **options)
    assert model_precisions == {"bf16"} and result.means()["full_precision"] == 1
    assert result.means()["lpips"] == expected_means["lpips"]
    assert os.getpid() not in get_process_ids(result, "model")


def test_evaluate_with_one_worker_runs_networks_in_calling_process(cases):
    result = bo.evaluate(
        cases, read_source_frames, metrics=f"{METRICS_MODULE_NAME}:PROCESS_ID_METRIC", workers=1
    )
    assert get_process_ids(result, "model") == {os.getpid()}


@pytest.mark.slow
@pytest.mark.parametrize("gpu_count", [1, 2])
def test_workers_share_one_server_for_each_gpu(cases, tmp_path, monkeypatch, caplog, gpu_count):
    for case in cases:
        np.save(tmp_path / f"{case.id}.npy", read_source_frames(case))
    # With CUDA_VISIBLE_DEVICES=-1, the servers run on the CPU.
    simulated_gpu_ids = ["-1"] * gpu_count
    monkeypatch.setattr(devices, "list_visible_gpus", lambda: simulated_gpu_ids)
    monkeypatch.setattr(devices, "get_core_count", lambda: 3)
    result = bo.evaluate(
        cases,
        tmp_path,
        metrics=[f"{METRICS_MODULE_NAME}:PROCESS_ID_METRIC", f"{METRICS_MODULE_NAME}:MAE_METRIC"],
    )
    assert len(get_process_ids(result, tmp_path.name)) == gpu_count
    assert caplog.text.count("networks run on the CPU") == 1
    for case in cases:
        expected_mae = abs(read_source_frames(case).astype(float) - case.target.frames()).mean()
        assert result.by_case[tmp_path.name][case.id]["mae"] == pytest.approx(expected_mae)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("metric_attribute", "error_type", "expected_message"),
    [
        ("RAISING_METRIC", UsageError, "raising failed .*no such layer.*example_metrics.py"),
        ("CRASHING_METRIC", UnavailableError, r"has exited \(fatal driver error\)"),
    ],
)
def test_evaluate_raises_if_metric_raises_or_crashes_in_server(
    cases, tmp_path, monkeypatch, metric_attribute, error_type, expected_message
):
    long_path_directory = tmp_path / ("x" * 110)  # exceeds the length limit of a Unix socket's path
    long_path_directory.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(long_path_directory))
    with pytest.raises(error_type, match=expected_message):
        bo.evaluate(cases, read_source_frames, metrics=f"{METRICS_MODULE_NAME}:{metric_attribute}")


def test_submit_batch_blocks_when_max_pending_bytes_is_exceeded(monkeypatch):
    frame = np.zeros((1024, 1024, 3), np.uint8)  # larger than a socket's buffer
    batch = FrameBatch("metric", [frame], {0: [frame + 1]})
    monkeypatch.setattr(server, "MAX_PENDING_BYTES", 3 * 2 * frame.nbytes)
    submitted_batch_count, batch_count = 0, 8

    def submit_batches():
        nonlocal submitted_batch_count
        for _ in range(batch_count):
            session.submit_batch(batch)
            submitted_batch_count += 1

    with (
        tempfile.TemporaryDirectory(dir="/tmp") as socket_directory,
        socket.socket(socket.AF_UNIX) as listener,
    ):
        listener.bind(f"{socket_directory}/socket")
        listener.listen()
        with (
            closing(server.RemoteSession(Path(socket_directory))) as session,
            listener.accept()[0] as peer_socket,
        ):
            client_thread = threading.Thread(target=submit_batches)
            client_thread.start()
            for received_batch_count in range(batch_count):
                assert submitted_batch_count <= received_batch_count + 3
                np.testing.assert_array_equal(
                    server._receive_message(peer_socket).predictions[0], [frame + 1]
                )
            client_thread.join()


def test_process_with_cuda_context_starts_no_server(dataset_root, monkeypatch):
    monkeypatch.setattr(network_placement, "is_cuda_initialized", lambda: True)
    monkeypatch.delattr(network_placement, "start_server")
    metric_import_path = "tests.networks.example_metrics:MAE_METRIC"
    result = bo.evaluate(
        bo.open_dataset(dataset_root)[:2],
        lambda case: case.target.frames(),
        metrics=metric_import_path,
        workers=2,
    )
    assert list(result.means().values()) == [0]
