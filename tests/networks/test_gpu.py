"""Compare the networks on an NVIDIA GPU with the same code on the CPU. Skipped without a GPU."""

import sys
from functools import partial

import numpy as np
import pytest

import blenderobj_eval as bo
from blenderobj_eval.errors import UnavailableError
from blenderobj_eval.networks import lpips
from blenderobj_eval.networks.device import report_out_of_memory
from blenderobj_eval.networks.inference import FrameBatch, open_local_session
from blenderobj_eval.networks.wan_modes import VAE_MODES
from blenderobj_eval.networks.weights import Weights
from blenderobj_eval.storage import video
from tests.prerequisites import skip_unless_ci

torch = pytest.importorskip("torch")
tiny_checkpoints = pytest.importorskip("tests.networks.tiny_checkpoints")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")

MAX_RELATIVE_ERROR_BY_PRECISION = {"float32": 1e-5, "bfloat16": 0.05}


def compute_relative_error(actual_values, expected_values):
    return np.linalg.norm(actual_values - expected_values) / np.linalg.norm(expected_values)


def read_source_frames(case):
    return case.source.frames()


@pytest.fixture(scope="module")
def wan_directory(tmp_path_factory):
    return tiny_checkpoints.write_original_wan_checkpoint(tmp_path_factory.mktemp("wan"))


@pytest.fixture(scope="module", params=["alex", "vgg"])
def metric_options(request, tmp_path_factory):
    """The keyword arguments of `evaluate` for LPIPS and DINO with random weights."""
    directory = tmp_path_factory.mktemp("networks")
    return {
        "metrics": ["lpips", "dino"],
        "lpips": request.param,
        "lpips_weights": tiny_checkpoints.write_backbone_checkpoint(
            directory / "backbone.pth", request.param
        ),
        "dino_weights": tiny_checkpoints.write_dino_checkpoint(directory / "dino"),
    }


def test_scores_match_cpu_and_ignore_global_precision_settings(dataset_root, metric_options):
    cases = bo.open_dataset(dataset_root)[:2]
    cpu_means = bo.evaluate(cases, read_source_frames, device="cpu", **metric_options).means()
    gpu_means = bo.evaluate(cases, read_source_frames, **metric_options).means()
    assert gpu_means == pytest.approx(cpu_means, abs=1e-6)

    def predict_cuda_tensor(case):
        return torch.from_numpy(read_source_frames(case)).cuda().permute(3, 0, 1, 2) / 127.5 - 1

    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast("cuda", torch.bfloat16):
            result = bo.evaluate(cases, predict_cuda_tensor, value_range=(-1, 1), **metric_options)
            assert result.means() == gpu_means
        assert torch.get_float32_matmul_precision() == "medium"
        assert torch.backends.cudnn.allow_tf32
    finally:
        torch.set_float32_matmul_precision("highest")


def test_scores_of_three_workers_on_one_gpu_match_single_worker(
    cli, dataset_root, metric_options, tmp_path, caplog
):
    run_directory = tmp_path / "run"
    cli("baseline", dataset_root, "retime", "--out", run_directory)
    expected_means = bo.evaluate(dataset_root, run_directory, workers=1, **metric_options).means()
    caplog.clear()
    assert (
        bo.evaluate(dataset_root, run_directory, workers=3, **metric_options).means()
        == expected_means
    )
    assert f"networks run on cuda ({torch.cuda.get_device_name()})" in caplog.text


@pytest.mark.network
@pytest.mark.parametrize("has_triton", [True, False])
def test_lpips_with_real_vgg_weights_matches_cpu(dataset_root, monkeypatch, has_triton):
    try:
        weights_path = lpips.find_weights("vgg", None)
    except UnavailableError as error:
        skip_unless_ci(str(error))
    if not has_triton:
        monkeypatch.setitem(sys.modules, "blenderobj_eval.networks.lpips_kernel", None)
    case = bo.open_dataset(dataset_root)[0]
    means_by_device = {}
    reference = case.target.frames()
    predictions_by_run = {
        0: read_source_frames(case),
        1: np.minimum(reference, 254) + 1,
        2: reference,
    }
    predictions_by_run[3] = np.full_like(reference, 255)
    for device in ("cpu", "cuda"):
        load_network = partial(lpips.load_network.__wrapped__, "vgg", weights_path, "")
        session = open_local_session({"lpips": load_network}, device)
        session.submit_batch(FrameBatch("lpips", reference, predictions_by_run))
        means_by_device[device] = np.mean(list(session.collect_values().values()), axis=1)
    assert means_by_device["cuda"] == pytest.approx(means_by_device["cpu"], abs=1e-5)
    assert means_by_device["cuda"][2] == 0


@pytest.mark.parametrize("mode_name", VAE_MODES)
def test_vae_latents_on_gpu_match_cpu_and_are_deterministic(wan_directory, mode_name):
    from blenderobj_eval.networks.wan import VideoEncoder

    weights, vae_mode = Weights.from_location(wan_directory), VAE_MODES[mode_name]
    frames = np.random.default_rng(0).integers(0, 256, (5, 32, 448, 3), np.uint8)
    gpu_encoder, cpu_encoder = (
        VideoEncoder(weights, device, vae_mode) for device in ("cuda", "cpu")
    )
    gpu_latents = gpu_encoder(frames)
    assert (
        compute_relative_error(gpu_latents, cpu_encoder(frames))
        < MAX_RELATIVE_ERROR_BY_PRECISION[vae_mode.precision]
    )
    np.testing.assert_array_equal(gpu_encoder(frames), gpu_latents)


@pytest.mark.parametrize("precision", MAX_RELATIVE_ERROR_BY_PRECISION)
def test_text_embeddings_on_gpu_match_cpu(wan_directory, precision):
    from blenderobj_eval.networks.wan import TextEncoder

    gpu_embedding, cpu_embedding = (
        TextEncoder(Weights.from_location(wan_directory), device, precision)("A ball rolls.")
        for device in ("cuda", "cpu")
    )
    assert (
        compute_relative_error(gpu_embedding, cpu_embedding)
        < MAX_RELATIVE_ERROR_BY_PRECISION[precision]
    )


def test_encode_uses_gpu_by_default(cli, dataset_root, wan_directory, tmp_path):
    cli_output = cli("encode", dataset_root, "--latents", tmp_path, "--model", wan_directory)
    assert "networks run on cuda" in cli_output.out + cli_output.err
    clip = bo.open_dataset(dataset_root)[0].source
    embedding = torch.tensor(bo.open_latents(tmp_path).text_embedding(clip))
    assert embedding.any() and torch.equal(embedding, embedding.bfloat16().float())


def test_captioner_response_on_gpu_matches_cpu(raw_root, tmp_path):
    from blenderobj_eval.networks.captioner import Captioner

    weights = Weights.from_location(tiny_checkpoints.write_qwen_checkpoint(tmp_path))
    frames = video.read_video(raw_root / "scene_000/traj000/forward/rgb_video.mp4", range(4))
    arguments = (
        frames,
        [0, 12, 60, 78],
        video.VideoInfo(width=64, height=48, frames=81, fps=30),
        "Say.",
        4,
    )
    assert Captioner(weights, "cuda")(*arguments) == Captioner(weights, "cpu")(*arguments)


def test_out_of_memory_and_invalid_gpu_index_raise_unavailable_error(dataset_root, metric_options):
    with (
        pytest.raises(UnavailableError, match="not enough memory for the network"),
        report_out_of_memory("the network"),
    ):
        torch.empty(2 * torch.cuda.mem_get_info()[1], dtype=torch.uint8, device="cuda")
    cases = bo.open_dataset(dataset_root)[:1]
    with pytest.raises(UnavailableError, match="cuda:99: torch finds"):
        bo.evaluate(cases, read_source_frames, device="cuda:99", **metric_options)
