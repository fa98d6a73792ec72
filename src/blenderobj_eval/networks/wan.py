"""Run Wan 2.1's VAE and its text encoder, umT5.

This module imports torch: use it only in a worker.
"""

import html
from functools import partial
from importlib.metadata import version
from itertools import product
from typing import Any

import ftfy
import numpy as np
import torch
from numpy.typing import NDArray

from ..errors import UnavailableError
from ..storage.video import Video
from . import wan_checkpoints
from .device import report_out_of_memory, select_device, use_full_precision
from .wan_layouts import DIFFUSERS_LAYOUT, ORIGINAL_LAYOUT, detect_wan_layout
from .wan_modes import LATENT_CELL_SIZE_PX, TEXT_TOKEN_COUNT, AxisTiling, VaeMode
from .weights import Weights

# The numbers of latent channels, of stages and of temporal downsampling steps in Wan 2.1's VAE.
_EXPECTED_VAE_ARCHITECTURE = 16, 4, 2
_TEMPORAL_STRIDE_FRAMES = 4


def _load_vae(weights: Weights, vae_path: str, dtype: torch.dtype) -> Any:
    from diffusers import AutoencoderKLWan

    if vae_path == ORIGINAL_LAYOUT.vae:
        return wan_checkpoints.read_vae(weights.fetch_file(vae_path), dtype)
    vae = weights.load_model(AutoencoderKLWan, "the Wan VAE", subfolder=vae_path, torch_dtype=dtype)
    config = vae.config
    architecture = config.z_dim, len(config.dim_mult), sum(config.temperal_downsample)
    if architecture != _EXPECTED_VAE_ARCHITECTURE:
        raise UnavailableError(
            f"{weights.location}: the VAE has (latent channels, stages, temporal downsampling "
            f"steps) = {architecture}, expected {_EXPECTED_VAE_ARCHITECTURE}; "
            "pass a Wan 2.1 model as --model"
        )
    return vae


def _patch_rms_norm_layers(vae: Any) -> None:
    """Make the RMS normalization layers of `vae` compute in the input dtype, as in Wan's code.

    diffusers upcasts to float32 in these layers, which changes bfloat16 latents.
    """
    from diffusers.models.autoencoders.autoencoder_kl_wan import WanRMS_norm

    def normalize_features(layer: Any, features: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.normalize(features, dim=1) * layer.scale * layer.gamma

    for layer in vae.modules():
        if isinstance(layer, WanRMS_norm):
            layer.forward = partial(normalize_features, layer)


class VideoEncoder:
    """The encoder of Wan's VAE, with the precision and the tiling of `mode`.

    `vae_path` is the VAE's file or directory in `weights`. By default, the layout of the complete
    model determines it.
    """

    def __init__(
        self, weights: Weights, device: str, mode: VaeMode, vae_path: str | None = None
    ) -> None:
        if vae_path is None:
            vae_path = detect_wan_layout(weights).vae
        self.device, self.mode = select_device(device), mode
        self.dtype = getattr(torch, mode.precision)
        with report_out_of_memory("the Wan VAE"):
            self.vae = _load_vae(weights, vae_path, self.dtype).to(self.device)
        if self.dtype == torch.bfloat16:
            _patch_rms_norm_layers(self.vae)
        if mode.diffusers_tiles:
            self.vae.enable_tiling()
        mean = torch.tensor(self.vae.config.latents_mean).view(-1, 1, 1, 1)
        std = torch.tensor(self.vae.config.latents_std).view(-1, 1, 1, 1)
        self._latent_mean = mean.to(self.dtype)
        # Wan's code multiplies by 1 / std. In bfloat16, a division would round differently.
        self._inverse_latent_std = (1 / std).to(self.dtype)

    def _run_vae(self, video: Video) -> torch.Tensor:
        """Return the normalized latents of `video` on the CPU, from one call of the VAE."""
        frames = torch.from_numpy(video).to(self.device).permute(3, 0, 1, 2).contiguous()
        normalized_pixels = frames[None].float().div_(255).mul_(2).sub_(1).to(self.dtype)
        latents = self.vae.encode(normalized_pixels).latent_dist.mode()[0].cpu()
        return (latents - self._latent_mean) * self._inverse_latent_std

    def _encode_tiles(
        self, video: Video, row_tiling: AxisTiling, column_tiling: AxisTiling
    ) -> torch.Tensor:
        """Encode overlapping tiles of `video`, and return the weighted mean of their latents.

        `row_tiling` and `column_tiling` define the tiles along each axis. The weighted sums are
        accumulated in `mode.precision`, to match the rounding of DiffSynth.
        """
        height, width = (size_px // LATENT_CELL_SIZE_PX for size_px in video.shape[1:3])
        channel_count = len(self._latent_mean)
        frame_count = 1 + len(video) // _TEMPORAL_STRIDE_FRAMES
        latent_sum = torch.zeros(channel_count, frame_count, height, width, dtype=self.dtype)
        weight_sum = torch.zeros(height, width, dtype=self.dtype)
        tile_spans = product(row_tiling.compute_spans(height), column_tiling.compute_spans(width))
        for row_span, column_span in tile_spans:
            tile_latents = self._run_vae(video[:, row_span.pixels, column_span.pixels])
            cell_weights = np.minimum.outer(row_span.weights, column_span.weights)
            tile_weights = torch.from_numpy(cell_weights).to(self.dtype)
            latent_sum[..., row_span.cells, column_span.cells] += tile_latents * tile_weights
            weight_sum[row_span.cells, column_span.cells] += tile_weights
        return latent_sum / weight_sum

    def __call__(self, video: Video) -> NDArray[np.float32]:
        """Return the normalized posterior mean for `video`, as (channel, frame, height, width)."""
        network_description = "the Wan VAE"
        if not self.mode.is_tiled:
            network_description += " (--vae-mode tiled needs less memory)"
        tilings = self.mode.diffsynth_tiles
        with report_out_of_memory(network_description), use_full_precision(self.device):
            latents = self._encode_tiles(video, *tilings) if tilings else self._run_vae(video)
            return latents.float().numpy()


class VideoAutoencoder(VideoEncoder):
    """Wan's VAE with its decoder, which has the same precision and tiling as the encoder."""

    spatial_stride_px = LATENT_CELL_SIZE_PX
    temporal_stride_frames = _TEMPORAL_STRIDE_FRAMES

    def _run_decoder(self, normalized_latents: torch.Tensor) -> torch.Tensor:
        """Return the pixels of `normalized_latents` on the CPU, from one call of the VAE."""
        latents = normalized_latents / self._inverse_latent_std + self._latent_mean
        pixels: torch.Tensor = self.vae.decode(latents[None].to(self.device)).sample[0]
        return pixels.cpu()

    def _decode_tiles(
        self, latents: torch.Tensor, row_tiling: AxisTiling, column_tiling: AxisTiling
    ) -> torch.Tensor:
        """Decode overlapping tiles of `latents`, and return the weighted mean of their pixels."""
        _, latent_frame_count, row_count, column_count = latents.shape
        frame_count = 1 + (latent_frame_count - 1) * _TEMPORAL_STRIDE_FRAMES
        height, width = row_count * LATENT_CELL_SIZE_PX, column_count * LATENT_CELL_SIZE_PX
        pixel_sum = torch.zeros(3, frame_count, height, width, dtype=self.dtype)
        weight_sum = torch.zeros(height, width, dtype=self.dtype)
        tiles = zip(
            product(row_tiling.compute_spans(row_count), column_tiling.compute_spans(column_count)),
            product(
                row_tiling.compute_pixel_weights(row_count),
                column_tiling.compute_pixel_weights(column_count),
            ),
            strict=True,
        )
        for (row_span, column_span), axis_weights in tiles:
            tile_pixels = self._run_decoder(latents[..., row_span.cells, column_span.cells])
            tile_weights = torch.from_numpy(np.minimum.outer(*axis_weights)).to(self.dtype)
            pixel_sum[..., row_span.pixels, column_span.pixels] += tile_pixels * tile_weights
            weight_sum[row_span.pixels, column_span.pixels] += tile_weights
        return pixel_sum / weight_sum

    def reconstruct_pixels(self, video: Video) -> torch.Tensor:
        """Encode and decode `video`, and return pixels in [-1, 1], as (channel, frame, y, x)."""
        latents = torch.from_numpy(self(video)).to(self.dtype)
        tilings = self.mode.diffsynth_tiles
        return self._decode_tiles(latents, *tilings) if tilings else self._run_decoder(latents)


def _load_tokenizer(weights: Weights) -> Any:
    """Load the tokenizer.json of `weights` unmodified, to match Wan's code on transformers 4.

    transformers 5 rebuilds a T5 tokenizer and maps unknown characters to id 2; umT5 expects id 3.
    """
    from tokenizers import Tokenizer

    path = weights.fetch_file(f"{detect_wan_layout(weights).tokenizer}/tokenizer.json")
    with weights.report_load_errors("the umT5 tokenizer"):
        tokenizer = Tokenizer.from_file(str(path))
    tokenizer.no_padding()
    tokenizer.enable_truncation(TEXT_TOKEN_COUNT)
    return tokenizer


def _load_umt5(weights: Weights, dtype: torch.dtype) -> Any:
    from transformers import UMT5EncoderModel

    if detect_wan_layout(weights) == ORIGINAL_LAYOUT:
        return wan_checkpoints.read_umt5(weights.fetch_file(ORIGINAL_LAYOUT.text_encoder), dtype)
    model = weights.load_model(
        UMT5EncoderModel, "umT5", subfolder=DIFFUSERS_LAYOUT.text_encoder, dtype=dtype
    )
    # Early releases of transformers 5 left `embed_tokens` untied from `shared`, and all zero.
    if not torch.equal(model.encoder.embed_tokens.weight, model.shared.weight):
        raise UnavailableError(
            f"transformers {version('transformers')} loaded umT5 with encoder.embed_tokens.weight "
            "different from the token embedding shared.weight; install transformers 5.27 or later"
        )
    return model


class TextEncoder:
    """Wan's text encoder, umT5, with its tokenizer."""

    def __init__(self, weights: Weights, device: str, precision: str) -> None:
        self.device, self.tokenizer = select_device(device), _load_tokenizer(weights)
        with report_out_of_memory("umT5"):
            self.model = _load_umt5(weights, getattr(torch, precision)).to(self.device)

    def __call__(self, caption: str) -> NDArray[np.float32]:
        """Return the embedding of `caption`, zero-padded to the shape (512, channel).

        Wan pads the tokens and then zeroes the padding's embeddings. Attention masks the padding,
        so encoding the unpadded tokens gives the same result in less time.
        """
        cleaned_caption = " ".join(html.unescape(html.unescape(ftfy.fix_text(caption))).split())
        token_ids = torch.tensor([self.tokenizer.encode(cleaned_caption).ids], device=self.device)
        with report_out_of_memory("umT5"), use_full_precision(self.device):
            embedding = self.model(token_ids).last_hidden_state[0].float().cpu().numpy()
        return np.pad(embedding, ((0, TEXT_TOKEN_COUNT - len(embedding)), (0, 0)))
