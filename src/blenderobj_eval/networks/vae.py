"""Reconstruct videos with a VAE: encode them, take the posterior mode, and decode it.

This module imports torch: use it only in a worker.
"""

from collections.abc import Iterator

import numpy as np
import torch

from ..errors import UnavailableError
from ..execution.executor import notify_user
from ..storage.video import Image, Video
from . import wan
from .device import report_out_of_memory, select_device, use_full_precision
from .vae_spec import VaeSpec


class _ImageVae:
    """An `AutoencoderKL` of diffusers, which reconstructs each frame independently."""

    temporal_stride_frames = 1

    def __init__(self, spec: VaeSpec, device: str) -> None:
        from diffusers import AutoencoderKL

        self.device = select_device(device)
        with report_out_of_memory("the VAE"):
            self.vae = spec.weights.load_model(
                AutoencoderKL, "the VAE", subfolder=spec.path, torch_dtype=torch.float32
            ).to(self.device)
        if spec.mode.diffusers_tiles:
            self.vae.enable_tiling()
        self.spatial_stride_px = 2 ** (len(self.vae.config.block_out_channels) - 1)

    def _reconstruct_frame(self, frame: Image) -> torch.Tensor:
        pixels = torch.from_numpy(frame).to(self.device).permute(2, 0, 1).contiguous()
        latents = self.vae.encode(pixels[None].float() / 255 * 2 - 1).latent_dist.mode()
        return self.vae.decode(latents).sample[0].cpu()  # type: ignore[no-any-return]

    def reconstruct_pixels(self, video: Video) -> torch.Tensor:
        """Return the decoded `video` in about [-1, 1], as (channel, frame, height, width)."""
        return torch.stack([self._reconstruct_frame(frame) for frame in video], dim=1)


class VideoReconstructor:
    """The VAE of `spec` on `device`, for videos of any size and frame count."""

    def __init__(self, spec: VaeSpec, device: str) -> None:
        self.spec = spec
        notify_user(spec.weights.format_loading_message("the VAE"))
        self._vae: wan.VideoAutoencoder | _ImageVae = (
            wan.VideoAutoencoder(spec.weights, device, spec.mode, spec.path)
            if spec.is_wan
            else _ImageVae(spec, device)
        )

    def _pad_video(self, video: Video) -> Video:
        """Repeat the last frame, row and column of `video` until the VAE accepts its shape.

        Without padding, the VAE silently drops the remainder of each stride.
        """
        frame_count, height, width, _ = video.shape
        padding = (
            (0, (1 - frame_count) % self._vae.temporal_stride_frames),
            (0, -height % self._vae.spatial_stride_px),
            (0, -width % self._vae.spatial_stride_px),
            (0, 0),
        )
        return np.pad(video, padding, mode="edge")

    def iter_frames(self, video: Video) -> Iterator[Image]:
        """Yield the reconstruction of each frame of `video`, as uint8 RGB of the same size."""
        frame_count, height, width, _ = video.shape
        network_description = "the VAE"
        if not self.spec.mode.is_tiled:
            network_description += " (--vae-mode tiled needs less memory)"
        with report_out_of_memory(network_description), use_full_precision(self._vae.device):
            pixels = self._vae.reconstruct_pixels(self._pad_video(video))
        for frame_pixels in pixels[:, :frame_count, :height, :width].permute(1, 2, 3, 0):
            if not frame_pixels.isfinite().all():
                raise UnavailableError(
                    f"{self.spec.weights.location}: the VAE's output has NaN or infinite values; "
                    "check the model files, or pass another --model"
                )
            levels = (frame_pixels.float().clamp(-1, 1) + 1) / 2 * 255
            yield levels.round().to(torch.uint8).contiguous().numpy()
