"""Test frame batching on the CPU, in the caller's process. The clips have 9 frames of 64×48."""

import os
import subprocess
import sys

import numpy as np
import pytest

import blenderobj_eval as bo
from blenderobj_eval.errors import DataError, UsageError
from blenderobj_eval.metrics import batching, frame_context
from blenderobj_eval.networks import dino, lpips
from blenderobj_eval.networks.inference import FrameBatch, open_local_session
from blenderobj_eval.networks.weights import Weights

torch = pytest.importorskip("torch")
tiny_checkpoints = pytest.importorskip("tests.networks.tiny_checkpoints")
example_metrics = pytest.importorskip("tests.networks.example_metrics")

FRAME_PIXEL_COUNT = 64 * 48


@pytest.fixture(scope="module")
def cases(dataset_root):
    return bo.open_dataset(dataset_root)[:2]


@pytest.fixture(scope="module")
def alexnet_weights_path(tmp_path_factory):
    return tiny_checkpoints.write_backbone_checkpoint(
        tmp_path_factory.mktemp("weights") / "alex.pth", "alex"
    )


@pytest.fixture(autouse=True)
def four_frame_batch_limit(monkeypatch):
    monkeypatch.setattr(batching, "MAX_BATCH_PIXELS", 4 * FRAME_PIXEL_COUNT)


def read_source_frames(case):
    return case.source.frames()


def write_shifted_runs(cases, directory, run_count):
    """Write `run_count` run directories into `directory`, and return their paths.

    Run i predicts the source frames of each of `cases`, shifted horizontally by 5 × i pixels.
    """
    for run_index in range(run_count):
        (directory / f"run{run_index}").mkdir()
        for case in cases:
            frames = np.roll(read_source_frames(case), 5 * run_index, axis=2)
            np.save(directory / f"run{run_index}/{case.id}.npy", frames)
    return sorted(directory.glob("run*"))


def compute_frame_values(network, case):
    """Return the score that `network` computes for each (source, target) frame pair of `case`."""
    session = open_local_session({"metric": lambda device: network}, "cpu")
    session.submit_batch(FrameBatch("metric", case.target.frames(), {0: read_source_frames(case)}))
    return session.collect_values()["metric", 0]


@pytest.mark.slow
@pytest.mark.parametrize("metric_name", ["lpips", "dino"])
def test_batched_values_equal_per_frame_values(
    cases, alexnet_weights_path, tmp_path, monkeypatch, metric_name
):
    if metric_name == "lpips":
        network = lpips.load_network("alex", alexnet_weights_path, sha256="", device_name="cpu")
        network_input_pixel_count = FRAME_PIXEL_COUNT
    else:
        network = dino.Dino(
            Weights.from_location(tiny_checkpoints.write_dino_checkpoint(tmp_path)), "cpu"
        )
        network_input_pixel_count = 294 * 224
    expected_values = compute_frame_values(network, cases[0])
    monkeypatch.setattr(network, "max_batch_pixels", 4 * network_input_pixel_count)
    assert compute_frame_values(network, cases[0]) == pytest.approx(expected_values, abs=1e-6)
    assert len(set(expected_values)) == 9


@pytest.mark.parametrize(
    ("per", "max_batch_pixels", "expected_batch_sizes"),
    [
        ("frame", 4 * FRAME_PIXEL_COUNT, [4, 4, 1]),
        ("frame", 3 * FRAME_PIXEL_COUNT, [3, 3, 3]),
        ("frame", FRAME_PIXEL_COUNT - 1, [1] * 9),
        ("sampled_frame", 4 * FRAME_PIXEL_COUNT, [4, 1]),
    ],
)
def test_batch_size_is_bounded_and_values_match_per_frame_metric(
    cases, monkeypatch, per, max_batch_pixels, expected_batch_sizes
):
    monkeypatch.setattr(batching, "MAX_BATCH_PIXELS", max_batch_pixels)
    monkeypatch.setattr(frame_context, "SAMPLED_FRAME_COUNT", 5)
    batch_sizes = []

    def compute_mae_in_place(prediction, reference):
        batch_sizes.append(len(prediction))
        mae_values = example_metrics.compute_mae(prediction, reference)
        prediction.zero_()
        reference.zero_()
        return mae_values

    def compute_frame_mae(prediction, reference):
        return abs(prediction.astype(float) - reference).mean()

    metrics = [
        example_metrics.create_metric("batched", compute_mae_in_place, per=per),
        bo.Metric("single", compute_frame_mae, higher_is_better=False, per=per),
    ]
    metric_means = bo.evaluate(cases[:1], read_source_frames, metrics=metrics).means()
    assert batch_sizes == expected_batch_sizes
    assert (
        metric_means["batched"] == pytest.approx(metric_means["single"])
        and metric_means["single"] > 0
    )


@pytest.mark.slow
def test_lpips_extracts_reference_features_once_for_all_runs(
    cases, alexnet_weights_path, tmp_path, monkeypatch
):
    run_directories = write_shifted_runs(cases, tmp_path, 3)
    options = {
        "metrics": "lpips",
        "lpips_weights": alexnet_weights_path,
        "workers": 1,
        "device": "cpu",
    }
    expected_scores = {
        run_directory.name: bo.evaluate(cases, run_directory, **options).by_case[run_directory.name]
        for run_directory in run_directories
    }
    frame_counts = []
    original_extract_features = lpips.Lpips.extract_features

    def count_frames_and_extract_features(network, frames):
        frame_counts.append(len(frames))
        return original_extract_features(network, frames)

    monkeypatch.setattr(lpips.Lpips, "extract_features", count_frames_and_extract_features)
    assert bo.evaluate(cases, run_directories, **options).by_case == expected_scores
    assert sum(frame_counts) == 2 * 9
    assert expected_scores["run0"] != expected_scores["run1"]


@pytest.mark.slow
@pytest.mark.parametrize("valid_frame_count", [0, 4, 6, 8])
def test_truncated_prediction_fails_one_case_and_leaves_other_scores_unchanged(
    cases, alexnet_weights_path, tmp_path, valid_frame_count
):
    run_directories = write_shifted_runs(cases, tmp_path, 2)
    options = {
        "metrics": "lpips",
        "lpips_weights": alexnet_weights_path,
        "workers": 1,
        "device": "cpu",
    }
    expected_scores = bo.evaluate(cases, run_directories, **options).by_case
    del expected_scores["run0"][cases[0].id]
    path = run_directories[0] / f"{cases[0].id}.npy"
    path.write_bytes(path.read_bytes()[: -(9 - valid_frame_count) * FRAME_PIXEL_COUNT * 3])
    with pytest.raises(DataError, match=path.name) as error_info:
        bo.evaluate(cases, run_directories, **options)
    assert error_info.value.scored.by_case == expected_scores


@pytest.mark.parametrize(
    ("function", "expected_message"),
    [
        (lambda prediction, reference: 0.5, "returned float for a batch of 4"),
        (lambda prediction, reference: torch.ones(()), r"returned shape \(\) for a batch of 4"),
        (lambda prediction, reference: torch.zeros(len(prediction)) / 0, "returned NaN"),
        (lambda prediction, reference: 1 / 0, "ZeroDivisionError.*test_batching.py"),
    ],
)
def test_network_metric_with_invalid_result_or_exception_raises_usage_error(
    cases, function, expected_message
):
    with pytest.raises(UsageError, match=f"the metric invalid .*{expected_message}"):
        bo.evaluate(
            cases, read_source_frames, metrics=example_metrics.create_metric("invalid", function)
        )


def test_network_metric_with_per_case_raises_usage_error():
    with pytest.raises(UsageError, match="network=True needs"):
        example_metrics.create_metric("mae", example_metrics.compute_mae, per="case")


@pytest.mark.slow
def test_fused_kernel_matches_torch_in_triton_interpreter():
    pytest.importorskip("triton")
    script = """
import torch
from blenderobj_eval.networks import lpips, lpips_kernel
torch.manual_seed(0)
for dtype, pixel_count, channel_count in (torch.half, 300, 64), (torch.float, 101, 192):
    reference, prediction = torch.rand(2, 3, pixel_count, channel_count).to(dtype)
    prediction[0], prediction[1, :9] = reference[0], 0
    weights = torch.rand(channel_count)
    actual_distances = lpips_kernel.compute_distances(reference, prediction, weights, 1e-10)
    expected_distances = lpips._compute_distances(
        lpips._normalize_channels(reference), prediction, weights
    )
    torch.testing.assert_close(actual_distances, expected_distances, atol=0, rtol=1e-5)
"""
    environment = os.environ | {"TRITON_INTERPRET": "1"}  # Triton reads the variable on import
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)


def test_fused_kernel_is_disabled_without_triton(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.delitem(sys.modules, "blenderobj_eval.networks.lpips_kernel", raising=False)
    assert lpips._load_fused_distance_kernel(torch.device("cuda")) is None
