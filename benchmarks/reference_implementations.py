"""Implement the speed baselines: a typical scoring script, and decoding alone as a lower bound."""

import json
import os
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from itertools import batched
from pathlib import Path

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from blenderobj_eval.execution import devices

PIXEL_FORMAT_BY_FILE_NAME = {"depth.mkv": "gray16le", "instances.mkv": "gray"}


def _decode_frames(path, stride=1):
    """Yield the frames of every `stride`-th packet of the video `path`, decoded on one thread."""
    reformatter = VideoReformatter()
    pixel_format = PIXEL_FORMAT_BY_FILE_NAME.get(Path(path).name, "rgb24")
    with av.open(path) as container:
        container.streams.video[0].codec_context.thread_count = 1
        for packet_index, packet in enumerate(container.demux(video=0)):
            for frame in packet.decode() if packet_index % stride == 0 else ():
                yield reformatter.reformat(frame, format=pixel_format, threads=1).to_ndarray()


def _decode_and_discard(path, stride):
    deque(_decode_frames(path, stride), maxlen=0)


def decode_videos(list_path, stride="1"):
    """Decode videos to arrays on all cores, and discard the arrays.

    `list_path` is a JSON file with a list of video paths. Every `stride`-th packet is decoded.
    """
    paths = sorted(json.loads(Path(list_path).read_text()), key=os.path.getsize, reverse=True)
    with ThreadPoolExecutor(devices.get_core_count()) as pool:
        list(pool.map(_decode_and_discard, paths, [int(stride)] * len(paths)))


def time_decoding(harness, paths, stride=1):
    """Time `decode_videos` on `paths` in a new process."""
    list_path = harness.work_directory / "videos.json"
    list_path.write_text(json.dumps([str(path) for path in paths]))
    return harness.time_function(decode_videos, list_path, stride)


def _load_lpips_package(weights_path, backbone="alex"):
    """Return the `lpips` package's network for `backbone`, with the weights in `weights_path`."""
    import lpips
    import torch
    from safetensors.torch import load_file

    # The `lpips` package's own weights do not load with `weights_only=True`.
    os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = "1"
    network = lpips.LPIPS(net=backbone, pnet_rand=True, verbose=False)
    state_dict = (
        load_file(weights_path)
        if str(weights_path).endswith(".safetensors")
        else torch.load(weights_path)
    )
    for key, tensor in network.net.state_dict().items():
        tensor.copy_(state_dict["features." + key.split(".", 1)[1]])
    return network


def _create_frame_loader(path_pairs, batch_size):
    """Return a DataLoader that yields (case index, reference frames, predicted frames).

    `path_pairs` has the (reference, prediction) video paths of each case. Frames are uint8 tensors
    in pinned memory, in batches of up to `batch_size`. The loader has one worker per core, and
    yields batches in completion order.
    """
    import torch
    from torch.utils.data import DataLoader, IterableDataset, get_worker_info

    class FramePairs(IterableDataset):
        def __iter__(self):
            worker_info = get_worker_info()
            for case_index in range(worker_info.id, len(path_pairs), worker_info.num_workers):
                frame_iterators = [_decode_frames(path) for path in path_pairs[case_index]]
                for frame_pairs in batched(
                    zip(*frame_iterators, strict=True), batch_size, strict=False
                ):
                    reference_frames, predicted_frames = map(
                        np.stack, zip(*frame_pairs, strict=True)
                    )
                    yield (
                        case_index,
                        torch.from_numpy(reference_frames),
                        torch.from_numpy(predicted_frames),
                    )

    return DataLoader(
        FramePairs(),
        batch_size=None,
        num_workers=devices.get_core_count(),
        multiprocessing_context="fork",
        pin_memory=True,
        prefetch_factor=4,
        in_order=False,
    )


def run_lpips_package(
    dataset_root, run_directory, reference_file_name, backbone, weights_path, batch_size="9"
):
    """Compute the mean LPIPS of `run_directory` with the `lpips` package on a GPU, and print it.

    `reference_file_name` is the path of the reference video relative to each target directory, and
    `weights_path` is the checkpoint of `backbone`. For speed, a DataLoader starts decoding before
    the network loads, tensors are channels-last, convolutions use TF32 (the default of torch), and
    the sums are accumulated on the GPU.
    """
    import torch

    path_pairs = []
    for case in json.loads(Path(dataset_root, "manifest.json").read_text())["cases"]:
        reference_path = Path(dataset_root, case["target"], reference_file_name)
        path_pairs.append((reference_path, Path(run_directory, case["case_id"] + ".mp4")))
    batches = iter(_create_frame_loader(path_pairs, int(batch_size)))
    network = _load_lpips_package(weights_path, backbone).to(
        "cuda", memory_format=torch.channels_last
    )

    def upload_frames(frames):
        return frames.cuda(non_blocking=True).permute(0, 3, 1, 2) / 127.5 - 1

    lpips_sums = torch.zeros(len(path_pairs), device="cuda")
    frame_counts = np.zeros(len(path_pairs))
    with torch.inference_mode():
        for case_index, reference_frames, predicted_frames in batches:
            lpips_sums[case_index] += network(
                upload_frames(reference_frames), upload_frames(predicted_frames)
            ).sum()
            frame_counts[case_index] += len(reference_frames)
    print("mean", np.mean(lpips_sums.cpu().numpy() / frame_counts))


def _compute_mean_lpips(network, reference_frames, predicted_frames):
    """Return the mean LPIPS that `network` computes for two uint8 videos, in CPU batches of 8."""
    import torch

    reference_batches, prediction_batches = (
        (torch.from_numpy(frames).permute(0, 3, 1, 2).float() / 127.5 - 1).split(8)
        for frames in (reference_frames, predicted_frames)
    )
    with torch.no_grad():
        batches = zip(reference_batches, prediction_batches, strict=True)
        return torch.cat([network(*batch) for batch in batches]).mean()


def run_reference_implementation(dataset_root, subset, weights_path, *run_directories):
    """Score each run serially with imageio and scikit-image, and print its mean scores.

    Args:
        dataset_root: The dataset's root.
        subset: The name of the subset to score.
        weights_path: The path of the AlexNet checkpoint, or an empty string to skip LPIPS.
        run_directories: The directories of the predicted mp4 files.
    """
    import imageio.v2 as imageio
    from skimage.metrics import peak_signal_noise_ratio, structural_similarity

    network = _load_lpips_package(weights_path) if weights_path else None
    all_cases = json.loads(Path(dataset_root, "manifest.json").read_text())["cases"]
    cases = [case for case in all_cases if subset in case["metadata"]["subsets"]]
    for run_directory in run_directories:
        case_mean_rows = []
        for case in cases:
            reference_path = Path(dataset_root, case["target"], "rgb_video.mp4")
            prediction_path = Path(run_directory, case["case_id"] + ".mp4")
            reference_frames = np.stack(imageio.mimread(reference_path, memtest=False))
            predicted_frames = np.stack(imageio.mimread(prediction_path, memtest=False))
            frame_pairs = list(zip(reference_frames, predicted_frames, strict=True))
            psnr_values = [peak_signal_noise_ratio(*pair, data_range=255) for pair in frame_pairs]
            ssim_values = [
                structural_similarity(*pair, data_range=255, channel_axis=-1)
                for pair in frame_pairs
            ]
            case_means = [np.mean(psnr_values), np.mean(ssim_values)]
            if network is not None:
                case_means.append(_compute_mean_lpips(network, reference_frames, predicted_frames))
            case_mean_rows.append(case_means)
        print("means", *np.mean(case_mean_rows, axis=0))
