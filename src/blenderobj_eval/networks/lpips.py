"""Compute LPIPS v0.1, extracting the features of a reference once for all of its predictions."""

import importlib.util
import os
import socket
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from ..errors import UnavailableError, require_extra
from ..execution.executor import notify_user
from ..storage import bounded_io
from ..storage.video import Image
from .device import report_out_of_memory, select_device
from .inference import PairNetwork, upload_frames
from .weights import fetch_hub_file, read_tensors, report_download_errors

if TYPE_CHECKING:
    import torch
    from torch import Tensor

Backbone = Literal["alex", "vgg"]
MIN_SIDE_PX = 32

ALEXNET_URL = "https://download.pytorch.org/models/alexnet-owt-7be5be79.pth"
_VGG_HUB_ID = "timm/vgg16.tv_in1k"
_WEIGHTS_OPTION_USAGE = "--lpips-weights FILE"
_DOWNLOAD_TIMEOUT_S = 10  # applies to connecting and to each read

_INPUT_SHIFT, _INPUT_SCALE = (-0.030, -0.088, -0.188), (0.458, 0.448, 0.450)
_NORM_EPSILON = 1e-10
_MAX_GPU_BATCH_PIXELS = {"alex": 9 * 832 * 480, "vgg": 3 * 832 * 480}

# Each of a backbone's five stages is (max pooling kernel size or 0, convolutions). Each convolution
# is (index in torchvision's `features`, kernel size, stride, padding).
_STAGE_SPECS_BY_BACKBONE = {
    "alex": [
        (0, [(0, 11, 4, 2)]),
        (3, [(3, 5, 1, 2)]),
        (3, [(6, 3, 1, 1)]),
        (0, [(8, 3, 1, 1)]),
        (0, [(10, 3, 1, 1)]),
    ],
    "vgg": [
        (2 if indices[0] else 0, [(index, 3, 1, 1) for index in indices])
        for indices in ((0, 2), (5, 7), (10, 12, 14), (17, 19, 21), (24, 26, 28))
    ],
}


def _fetch_alexnet_weights() -> Path:
    """Return the path of torchvision's AlexNet weights in torch's cache. Download on a cache miss.

    The path is torch.hub's default. It is derived here so that a cache hit does not import torch,
    which takes seconds.
    """
    default_torch_home = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache")) / "torch"
    torch_home = Path(os.environ.get("TORCH_HOME", default_torch_home)).expanduser()
    path = torch_home / "hub/checkpoints" / Path(ALEXNET_URL).name
    if path.exists():
        return path

    import torch.hub

    path.parent.mkdir(parents=True, exist_ok=True)
    sha256_prefix = path.stem.rpartition("-")[2]  # torchvision's files are <name>-<prefix>.pth
    # torch.hub has no timeout parameter, and would hang behind a firewall that drops packets.
    previous_timeout_s = socket.getdefaulttimeout()
    socket.setdefaulttimeout(_DOWNLOAD_TIMEOUT_S)
    try:
        torch.hub.download_url_to_file(ALEXNET_URL, str(path), sha256_prefix, progress=False)
    finally:
        socket.setdefaulttimeout(previous_timeout_s)
    return path


def find_weights(backbone: Backbone, user_path: Path | None) -> Path:
    """Return the absolute path of the weights file for `backbone`.

    If `user_path` is not None, it is that file. Otherwise the default weights are used, and are
    downloaded unless they are cached.
    """
    require_extra("models", "torch", "lpips", "huggingface_hub")
    if user_path is not None:
        bounded_io.stat_regular_file(user_path)
        return user_path.absolute()
    if backbone == "vgg":
        return fetch_hub_file(_VGG_HUB_ID, "model.safetensors", _WEIGHTS_OPTION_USAGE)
    with report_download_errors(ALEXNET_URL, _WEIGHTS_OPTION_USAGE):
        return _fetch_alexnet_weights()


@dataclass(frozen=True)
class _Convolution:
    weight: "Tensor"
    bias: "Tensor"
    stride: int
    padding: int


@dataclass(frozen=True)
class _Stage:
    pool_size: int  # the kernel size of the max pooling before the convolutions; 0 for none
    convolutions: list[_Convolution]
    channel_weights: "Tensor"


def _read_stages(backbone: Backbone, weights_path: Path) -> list[_Stage]:
    """Read the stages of `backbone` from `weights_path`, in float32 on the CPU."""
    package_spec = importlib.util.find_spec("lpips")
    assert package_spec and package_spec.origin
    backbone_state_dict = read_tensors(
        weights_path, f"pass torchvision's {backbone} weights as {_WEIGHTS_OPTION_USAGE}"
    )
    linear_path = Path(package_spec.origin).parent / f"weights/v0.1/{backbone}.pth"
    linear_state_dict = read_tensors(linear_path, "reinstall the lpips package")
    stages = []
    for stage_index, (pool_size, layer_specs) in enumerate(_STAGE_SPECS_BY_BACKBONE[backbone]):
        convolutions = []
        for layer_index, kernel_size, stride, padding in layer_specs:
            weight = backbone_state_dict.get(f"features.{layer_index}.weight")
            bias = backbone_state_dict.get(f"features.{layer_index}.bias")
            if weight is None or bias is None or weight.shape[2:] != (kernel_size, kernel_size):
                if weight is None:
                    cause = "the weight tensor is missing"
                elif bias is None:
                    cause = "the bias tensor is missing"
                else:
                    cause = f"the weight tensor has shape {tuple(weight.shape)}"
                raise UnavailableError(
                    f"{weights_path}: features.{layer_index} does not match torchvision's "
                    f"{backbone}, which has a {kernel_size}×{kernel_size} convolution at that index "
                    f"({cause}); pass the file's backbone as --lpips alex or --lpips vgg"
                )
            convolutions.append(_Convolution(weight.float(), bias.float(), stride, padding))
        channel_weights = linear_state_dict[f"lin{stage_index}.model.1.weight"].flatten()
        stages.append(_Stage(pool_size, convolutions, channel_weights))
    return stages


def _move_stage(stage: _Stage, device: "torch.device") -> _Stage:
    """Return a copy of `stage` on `device`, with convolution weights in channels-last format."""
    import torch

    convolutions = []
    for convolution in stage.convolutions:
        weight = convolution.weight.to(device, memory_format=torch.channels_last)
        convolutions.append(replace(convolution, weight=weight, bias=convolution.bias.to(weight)))
    return _Stage(stage.pool_size, convolutions, stage.channel_weights.to(device))


def _compute_input_transform() -> tuple["Tensor", "Tensor"]:
    """Return the gain and offset that map 8-bit RGB to [−1, 1], and then normalize each channel."""
    import torch

    shift, scale = torch.tensor([_INPUT_SHIFT, _INPUT_SCALE], dtype=torch.float64, device="cpu")
    return 1 / 127.5 / scale, (-1 - shift) / scale


def _normalize_channels(activations: "Tensor") -> "Tensor":
    """Return `activations` in float32, with unit length along the last axis."""
    import torch

    norms = torch.linalg.vector_norm(activations, dim=-1, keepdim=True, dtype=torch.float32)
    return activations / (norms + _NORM_EPSILON)


def _compute_distances(
    normalized_reference: "Tensor", predicted_activations: "Tensor", channel_weights: "Tensor"
) -> "Tensor":
    """Return the LPIPS distance of one stage, for each frame.

    `normalized_reference` and `predicted_activations` have shape (batch, pixels, channels). Only
    `normalized_reference` already has unit length along the channel axis. `channel_weights` holds
    the learned weight of each channel.
    """
    squared_differences = (
        _normalize_channels(predicted_activations).sub_(normalized_reference).square_()
    )
    return (squared_differences.mean(1) * channel_weights).sum(1)


def _load_fused_distance_kernel(device: "torch.device") -> Callable[..., "Tensor"] | None:
    """Return the Triton kernel for a CUDA `device`, or None for any other device.

    Also return None if the kernel fails a self-test, for example without a C compiler.
    """
    import torch

    if device.type != "cuda":
        return None
    try:
        from .lpips_kernel import compute_distances

        activations = np.random.default_rng(0).random((2, 2, 48, 64))
        reference, prediction = torch.from_numpy(activations).to(device, torch.float32)
        channel_weights = reference[0, 0].float()
        fused_distances = compute_distances(reference, prediction, channel_weights, _NORM_EPSILON)
        expected_distances = _compute_distances(
            _normalize_channels(reference), prediction, channel_weights
        )
        if torch.allclose(fused_distances, expected_distances):
            return compute_distances
        cause = "the kernel's self-test distances differ from torch's"
    except Exception as error:  # Triton, its compilers and its cache raise different exceptions
        cause = type(error).__name__
    notify_user(f"LPIPS runs without its fused Triton kernel ({cause}); this affects only speed")
    return None


class Lpips:
    """LPIPS in float32, as a `PairNetwork`."""

    def __init__(self, stages: list[_Stage], device: "torch.device", max_batch_pixels: int) -> None:
        import torch

        self.device = device
        self.max_batch_pixels = max_batch_pixels
        self._stages = [_move_stage(stage, device) for stage in stages]
        gain, offset = _compute_input_transform()
        self._input_gain = gain.to(device, torch.float32)
        self._input_offset = offset.to(device, torch.float32)
        self._compute_fused_distances = _load_fused_distance_kernel(device)

    def preprocess_frame(self, frame: Image) -> Image:
        return frame

    def _run_stages(self, frames: "Tensor") -> Iterator["Tensor"]:
        """Yield each stage's activations for `frames`, with shape (batch, pixels, channels)."""
        from torch.nn.functional import conv2d, max_pool2d

        activations = (
            upload_frames(frames, self.device)
            .float()
            .mul_(self._input_gain)
            .add_(self._input_offset)
        )
        activations = activations.permute(0, 3, 1, 2)
        for stage in self._stages:
            if stage.pool_size:
                activations = max_pool2d(activations, stage.pool_size, stride=2)
            for layer in stage.convolutions:
                activations = conv2d(
                    activations, layer.weight, layer.bias, layer.stride, layer.padding
                ).relu_()
            yield activations.permute(0, 2, 3, 1).flatten(1, 2).contiguous()

    def extract_features(self, frames: "Tensor") -> list["Tensor"]:
        if self._compute_fused_distances:  # the kernel normalizes both of its inputs
            return list(self._run_stages(frames))
        return [_normalize_channels(activations) for activations in self._run_stages(frames)]

    def compare_frames(self, reference_features: list["Tensor"], frames: "Tensor") -> "Tensor":
        distances: Any = 0
        for stage, reference, prediction in zip(
            self._stages, reference_features, self._run_stages(frames), strict=True
        ):
            channel_weights = stage.channel_weights
            if self._compute_fused_distances:
                distances += self._compute_fused_distances(
                    reference, prediction, channel_weights, _NORM_EPSILON
                )
            else:
                distances += _compute_distances(reference, prediction, channel_weights)
        return distances


@lru_cache(maxsize=1)
def load_network(
    backbone: Backbone, weights_path: Path, sha256: str, device_name: str
) -> PairNetwork:
    """Load LPIPS with `backbone` from `weights_path` onto `device_name`, and cache the network.

    `sha256` is used only in the cache key, so that a changed weights file is reloaded.
    """
    with report_out_of_memory("LPIPS"):
        device = select_device(device_name)
        stages = _read_stages(backbone, weights_path)
        max_batch_pixels = 0 if device.type == "cpu" else _MAX_GPU_BATCH_PIXELS[backbone]
        return Lpips(stages, device, max_batch_pixels)
