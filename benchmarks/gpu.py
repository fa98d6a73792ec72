"""Time the full-size networks on one NVIDIA GPU. All networks except VGG have random weights."""

import csv
import shutil
import subprocess
import time
from contextlib import contextmanager
from itertools import product

import numpy as np

import blenderobj_eval as bo
from benchmarks import lpips_precision, reference_implementations, scene_copies
from benchmarks.harness import Harness
from benchmarks.scoring import build_two_case_dataset, write_random_backbone_checkpoint
from blenderobj_eval.execution import devices
from blenderobj_eval.networks import lpips

SCENE_COUNT = 5
MODEL_DELAY_S = 1
REFERENCE_FILE_BY_PROTOCOL = {"default": "extras/rgb_lossless.mkv", "camxtime": "rgb_video.mp4"}
UMT5_XXL_CONFIG = {
    "vocab_size": 256384, "d_model": 4096, "d_kv": 64, "d_ff": 10240, "num_layers": 24,
    "num_heads": 64,
}  # fmt: skip


@contextmanager
def sample_gpu_memory():
    """Sample the GPU memory usage at 5 Hz while the context is active.

    The yielded list is filled with the samples, in GB, when the context exits.
    """
    query_arguments = "--query-gpu=memory.used", "--format=csv,noheader,nounits", "-lms", "200"
    command = ["nvidia-smi", "-i", devices.list_visible_gpus()[0], *query_arguments]
    memory_samples_gb = []
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as monitor_process:
        try:
            yield memory_samples_gb
        finally:
            monitor_process.terminate()
        memory_samples_gb += [int(line) * 2**20 / 1e9 for line in monitor_process.stdout]


def write_random_dino_checkpoint(directory):
    """Write a checkpoint with random weights and the dimensions of DINOv2-small to `directory`."""
    from tests.networks import tiny_checkpoints

    tiny_checkpoints.write_dino_checkpoint(
        directory, hidden_size=384, num_hidden_layers=12, num_attention_heads=6
    )


def write_random_wan_checkpoint(directory):
    """Write a Wan checkpoint with a full-size random VAE and text encoder to `directory`."""
    from pathlib import Path

    import torch
    import transformers
    from diffusers import AutoencoderKLWan

    from tests.networks import tiny_checkpoints

    tiny_checkpoints.write_diffusers_wan_checkpoint(Path(directory))
    AutoencoderKLWan().save_pretrained(f"{directory}/vae")
    with torch.device("cuda"):
        text_encoder = transformers.UMT5EncoderModel(transformers.UMT5Config(**UMT5_XXL_CONFIG))
    text_encoder.bfloat16().save_pretrained(f"{directory}/text_encoder")


def time_evaluate_function(dataset_root, weights_path, *metrics):
    """Print the seconds per case of `evaluate`, for a model that sleeps for `MODEL_DELAY_S`.

    The model returns a float tensor on the GPU, which is scored with `metrics` on the dataset at
    `dataset_root`. `weights_path` is the checkpoint of the LPIPS backbone.
    """
    import torch

    dataset = bo.open_dataset(dataset_root)
    frames = torch.from_numpy(dataset[0].source.frames()).cuda().permute(3, 0, 1, 2) / 127.5 - 1

    def run_model(case):
        time.sleep(MODEL_DELAY_S)
        return frames

    options = {"lpips_weights": weights_path, "value_range": (-1, 1)}
    bo.evaluate(dataset[:1], run_model, metrics=("psnr", "ssim"), **options)  # compiles the kernels
    start_time = time.perf_counter()
    bo.evaluate(dataset, run_model, metrics=metrics, **options)
    print((time.perf_counter() - start_time) / len(dataset))


def time_vae_modes(dataset_root, model_directory):
    """Print the time and peak GPU memory of encoding one clip in each VAE mode.

    The clip is the first source in `dataset_root`, and `model_directory` is a Wan checkpoint. The
    untiled mode is also measured in TF32, which is the default precision of diffusers.
    """
    import torch

    from blenderobj_eval.networks import wan
    from blenderobj_eval.networks.wan_modes import VAE_MODES
    from blenderobj_eval.networks.weights import Weights

    frames = bo.open_dataset(dataset_root)[0].source.frames(lossless=False)

    def time_encoder(mode_name, encode_frames):
        encode_frames(frames[:5])
        torch.cuda.reset_peak_memory_stats()
        start_time = time.perf_counter()
        latents = encode_frames(frames)
        wall_time_s = time.perf_counter() - start_time
        peak_memory_gb = torch.cuda.max_memory_allocated() / 1e9
        print(f"mode|{mode_name}|{wall_time_s:.1f} s|{peak_memory_gb:.1f} GB of tensors")
        return latents

    @torch.inference_mode()
    def encode_in_tf32(frames):
        return encoder._run_vae(frames).numpy()

    for mode_name in ("recammaster", "recammaster-training", "tiled", "untiled"):
        encoder = wan.VideoEncoder(
            Weights.from_location(model_directory), "cuda", VAE_MODES[mode_name]
        )
        float32_latents = time_encoder(mode_name, encoder)
    tf32_latents = time_encoder("untiled, in TF32", encode_in_tf32)
    relative_error = np.linalg.norm(tf32_latents - float32_latents) / np.linalg.norm(
        float32_latents
    )
    print(f"mode|TF32's relative error|{relative_error:.0e}|")


def create_scoring_inputs(harness: Harness):
    """Write a 105-case dataset and a run, and return (dataset root, run directory).

    The prediction of each case is a copy of its source mp4 file.
    """
    raw_directory = harness.remove_subdirectory("gpu_raw")
    scene_copies.create_distinct_scenes(harness.raw_directory, raw_directory, SCENE_COUNT)
    dataset_root = harness.remove_subdirectory("gpu_dataset")
    run_directory = harness.remove_subdirectory("gpu_run")
    harness.time_cli("convert", raw_directory, "--output-root", dataset_root, "--no-validate")
    run_directory.mkdir()
    for case in bo.open_dataset(dataset_root):
        shutil.copy(case.source.get_video_path(lossless=False), run_directory / f"{case.id}.mp4")
    return dataset_root, run_directory


def time_score_command(harness: Harness, dataset_root, run_directory, *arguments):
    """Run `score` with `arguments`, and return (wall time in seconds, peak GPU memory in GB)."""
    options = *arguments, "--out", harness.remove_subdirectory("results")
    with sample_gpu_memory() as samples_gb:
        timing = harness.time_cli("score", dataset_root, run_directory, *options)
    return timing.wall_time_s, max(samples_gb)


def read_mean_lpips(results_directory):
    with open(results_directory / "cases.csv") as file:
        return np.mean([float(row["lpips"]) for row in csv.DictReader(file)])


def measure_lpips(harness: Harness, dataset_root, run_directory, backbone, weights_path, protocol):
    """Print the LPIPS speedup of `score` over the `lpips` package on `run_directory`.

    Both use the network `backbone` with the checkpoint `weights_path`, and read the reference
    videos that `protocol` selects.
    """
    options = "--metrics", "lpips", "--lpips", backbone, "--lpips-weights", weights_path
    wall_time_s, gpu_memory_gb = time_score_command(
        harness, dataset_root, run_directory, *options, "--protocol", protocol
    )
    mean_lpips = read_mean_lpips(harness.work_directory / "results")
    package_arguments = (
        dataset_root,
        run_directory,
        REFERENCE_FILE_BY_PROTOCOL[protocol],
        backbone,
        weights_path,
    )
    with sample_gpu_memory() as samples_gb:
        package_timing = harness.time_function(
            reference_implementations.run_lpips_package, *package_arguments
        )
    detail = (
        f"{package_timing.wall_time_s:.1f} s, {wall_time_s:.1f} s; "
        f"{max(samples_gb):.1f} GB, {gpu_memory_gb:.1f} GB on the GPU; "
        f"means {float(package_timing.output.split()[-1]):.5f}, {mean_lpips:.5f}"
    )
    title = f"GPU: the `lpips` package / `score`, {backbone}, {protocol} protocol"
    harness.print_result(title, f"{package_timing.wall_time_s / wall_time_s:.2f}×", "≥ 2×", detail)


def measure_scoring(harness: Harness):
    dataset_root, run_directory = create_scoring_inputs(harness)
    weights_paths = {
        "alex": harness.work_directory / "alex.pth",
        "vgg": lpips.find_weights("vgg", None),
    }
    harness.time_function(write_random_backbone_checkpoint, weights_paths["alex"], "alex")
    dino_directory = harness.remove_subdirectory("dino")
    harness.time_function(write_random_dino_checkpoint, dino_directory)

    # Warm-up runs, which fill the checksum cache and Triton's kernel cache.
    for backbone, weights_path in weights_paths.items():
        options = "--lpips", backbone, "--lpips-weights", weights_path, "--protocol", "camxtime"
        time_score_command(harness, dataset_root, run_directory, "--metrics", "lpips", *options)
    for backbone, protocol in product(weights_paths, REFERENCE_FILE_BY_PROTOCOL):
        measure_lpips(
            harness, dataset_root, run_directory, backbone, weights_paths[backbone], protocol
        )

    video_paths = [case.target.get_video_path() for case in bo.open_dataset(dataset_root)]
    decoding_timing = reference_implementations.time_decoding(
        harness, [*video_paths, *run_directory.glob("*.mp4")]
    )
    harness.print_result(
        "GPU: decoding only, default protocol", f"{decoding_timing.wall_time_s:.1f} s"
    )
    options = "--metrics", "dino", "--dino-weights", dino_directory
    wall_time_s, gpu_memory_gb = time_score_command(harness, dataset_root, run_directory, *options)
    harness.print_result(
        "GPU: `score` with DINO", f"{wall_time_s:.1f} s", "", f"{gpu_memory_gb:.1f} GB on the GPU"
    )

    for metrics in (("psnr", "ssim"), ("psnr", "ssim", "lpips")):
        arguments = harness.dataset_root, weights_paths["alex"], *metrics
        output = harness.time_function(time_evaluate_function, *arguments).output
        title = f"GPU: `evaluate` / its model's {MODEL_DELAY_S} s a case, {' + '.join(metrics)}"
        harness.print_result(title, f"{float(output.split()[-1]) / MODEL_DELAY_S:.2f}×")

    output = harness.time_function(lpips_precision.print_gpu_errors, weights_paths["vgg"]).output
    pair_count, max_error = output.split()[-2:]
    title = "GPU: LPIPS with VGG, largest difference from the CPU"
    harness.print_result(
        title, f"{float(max_error):.1e}", "≤ 1e-4", f"{pair_count} pairs of frames"
    )


def measure_encoding(harness: Harness):
    model_directory = harness.remove_subdirectory("wan")
    harness.time_function(write_random_wan_checkpoint, model_directory)
    dataset_root = build_two_case_dataset(harness)
    options = "--latents", harness.remove_subdirectory("latents"), "--model", model_directory
    with sample_gpu_memory() as memory_samples_gb:
        timing = harness.time_cli("encode", dataset_root, *options)
    detail = f"{timing.output.splitlines()[-1]}; {max(memory_samples_gb):.1f} GB on the GPU"
    harness.print_result("GPU: `encode`, two cases", f"{timing.wall_time_s:.0f} s", "", detail)
    for line in harness.time_function(
        time_vae_modes, dataset_root, model_directory
    ).output.splitlines():
        if line.startswith("mode|"):
            _, mode_name, value_text, memory_text = line.split("|")
            harness.print_result(
                f"GPU: the VAE on one clip, {mode_name}", value_text, "", memory_text
            )


def run_benchmarks(harness: Harness):
    gpu_count = len(devices.list_visible_gpus())
    if gpu_count != 1:
        harness.print_result(
            "GPU", "not run", detail=f"requires exactly one visible NVIDIA GPU, found {gpu_count}"
        )
        return
    measure_scoring(harness)
    measure_encoding(harness)
