"""Compare frames by their DINOv2 embeddings."""

from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ..errors import UnavailableError, require_extra
from ..storage import hashing
from ..storage.video import Image
from .device import report_out_of_memory, select_device
from .inference import upload_frames
from .weights import Weights, fetch_hub_file

if TYPE_CHECKING:
    from torch import Tensor

HUB_ID = "facebook/dinov2-small"
_WEIGHTS_FILE_NAME = "model.safetensors"
_REQUIRED_FILE_NAMES = "config.json", _WEIGHTS_FILE_NAME
_INPUT_SHORT_SIDE_PX, _MAX_PATCHES_PER_SIDE = 224, 64
_IMAGENET_MEAN, _IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_MAX_GPU_BATCH_PIXELS = 12 * 392 * 224


def find_weights(directory: Path | None) -> tuple[Weights, str]:
    """Return the DINOv2 weights in `directory`, and the SHA-256 of the weights file.

    If `directory` is None, use the hub model `HUB_ID`, and download it unless it is cached.
    """
    require_extra("models", "torch", "transformers", "huggingface_hub")
    if directory is None:
        paths = [
            fetch_hub_file(HUB_ID, file_name, "--dino-weights DIR")
            for file_name in _REQUIRED_FILE_NAMES
        ]
        directory = paths[-1].parent
    for file_name in _REQUIRED_FILE_NAMES:
        if not (directory / file_name).is_file():
            raise UnavailableError(
                f"{directory}: has no {file_name}; pass a complete download of {HUB_ID} as --dino-weights"
            )
    return Weights(str(directory.absolute())), hashing.hash_file(directory / _WEIGHTS_FILE_NAME)


class Dino:
    """The cosine similarity of DINOv2's class tokens, as a `PairNetwork`."""

    def __init__(self, weights: Weights, device_name: str) -> None:
        import torch
        from transformers import Dinov2Model

        self.device = select_device(device_name)
        self.max_batch_pixels = 0 if self.device.type == "cpu" else _MAX_GPU_BATCH_PIXELS
        model = weights.load_model(Dinov2Model, "DINOv2", dtype=torch.float32)
        self._model = model.to(self.device)
        # A lookup table normalizes the 8-bit input. The table is computed on the CPU, because the
        # normalization uses float64, which Apple's GPUs do not support.
        normalization_table = (np.arange(256)[:, None] / 255 - _IMAGENET_MEAN) / _IMAGENET_STD
        self._normalization_table = torch.from_numpy(normalization_table.astype(np.float32)).to(
            self.device
        )

    def preprocess_frame(self, frame: Image) -> Image:
        """Resize `frame` to a multiple of the patch size, without cropping its borders."""
        from PIL.Image import Resampling, fromarray

        patch_size_px, frame_size_px = self._model.config.patch_size, np.array(frame.shape[1::-1])
        patch_counts = np.rint(
            frame_size_px / frame_size_px.min() * _INPUT_SHORT_SIDE_PX / patch_size_px
        )
        input_size_px = np.minimum(patch_counts, _MAX_PATCHES_PER_SIDE).astype(int) * patch_size_px
        return np.asarray(fromarray(frame).resize(input_size_px.tolist(), Resampling.BICUBIC))

    def extract_features(self, frames: "Tensor") -> "Tensor":
        """Return the L2-normalized class tokens of `frames`, with shape (batch, channels)."""
        channel_values = upload_frames(frames, self.device).reshape(-1, 3).long()
        normalized_pixels = self._normalization_table.gather(0, channel_values).view(frames.shape)
        class_tokens = self._model(normalized_pixels.permute(0, 3, 1, 2)).pooler_output
        if self.device.type != "mps":
            class_tokens = class_tokens.double()
        return class_tokens / class_tokens.norm(dim=1, keepdim=True)

    def compare_frames(self, reference_features: "Tensor", frames: "Tensor") -> "Tensor":
        return (reference_features * self.extract_features(frames)).sum(1)


@lru_cache(maxsize=1)
def load_network(weights: Weights, sha256: str, device_name: str) -> Dino:
    """Load DINOv2 from `weights` onto the device `device_name`, and cache the network.

    `sha256` is used only in the cache key, so that a changed weights file is reloaded.
    """
    with report_out_of_memory("DINOv2"):
        return Dino(weights, device_name)
