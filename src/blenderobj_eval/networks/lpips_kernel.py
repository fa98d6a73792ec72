"""Fuse LPIPS's normalization and distance into one Triton kernel. This module imports Triton."""

import torch
import triton
import triton.language as tl

_TILE_ELEMENT_COUNT = 4096
_TILES_PER_PROGRAM = 4


@triton.jit
def _sum_distances(  # type: ignore[no-untyped-def]
    reference_pointer,
    prediction_pointer,
    weight_pointer,
    output_pointer,
    pixel_count,
    channel_count,
    epsilon,
    TILE_PIXELS: tl.constexpr,
    TILE_CHANNELS: tl.constexpr,
    TILE_COUNT: tl.constexpr,
):
    """Sum the LPIPS distances over one block of TILE_COUNT × TILE_PIXELS pixels of one frame.

    `reference_pointer` and `prediction_pointer` address unnormalized activations of shape (frame,
    `pixel_count`, `channel_count`), and `weight_pointer` addresses the channel weights. `epsilon`
    is added to each pixel's norm. The sum is stored in the (frame, block) array at
    `output_pointer`.
    """
    block_index, frame_index = tl.program_id(0), tl.program_id(1)
    channel_indices = tl.arange(0, TILE_CHANNELS)[None, :]
    weights = tl.load(weight_pointer + channel_indices, channel_indices < channel_count, other=0)
    squared_difference_sums = tl.zeros((TILE_PIXELS, TILE_CHANNELS), tl.float32)
    for tile_index in tl.static_range(TILE_COUNT):
        first_pixel_index = (block_index * TILE_COUNT + tile_index) * TILE_PIXELS
        pixel_indices = first_pixel_index + tl.arange(0, TILE_PIXELS)[:, None]
        offsets = (
            frame_index.to(tl.int64) * pixel_count + pixel_indices
        ) * channel_count + channel_indices
        mask = (pixel_indices < pixel_count) & (channel_indices < channel_count)
        reference = tl.load(reference_pointer + offsets, mask, other=0).to(tl.float32)
        prediction = tl.load(prediction_pointer + offsets, mask, other=0).to(tl.float32)
        reference *= 1 / (tl.sqrt(tl.sum(reference * reference, 1, keep_dims=True)) + epsilon)
        prediction *= 1 / (tl.sqrt(tl.sum(prediction * prediction, 1, keep_dims=True)) + epsilon)
        squared_difference_sums += (reference - prediction) * (reference - prediction)
    tl.store(
        output_pointer + frame_index * tl.num_programs(0) + block_index,
        tl.sum(squared_difference_sums * weights),
    )


def compute_distances(
    reference: torch.Tensor, prediction: torch.Tensor, channel_weights: torch.Tensor, epsilon: float
) -> torch.Tensor:
    """Return one stage's distance for each frame, in float32, reading each activation once.

    Args:
        reference: The reference frames' unnormalized activations, as a contiguous tensor of shape
            (batch, pixels, channels).
        prediction: The predicted frames' activations, with the same shape and layout.
        channel_weights: LPIPS's linear weights, (channels,).
        epsilon: Added to each pixel's norm.
    """
    frame_count, pixel_count, channel_count = reference.shape
    tile_channel_count = triton.next_power_of_2(channel_count)
    tile_pixel_count = max(1, _TILE_ELEMENT_COUNT // tile_channel_count)
    block_count = triton.cdiv(pixel_count, tile_pixel_count * _TILES_PER_PROGRAM)
    block_sums = reference.new_empty((frame_count, block_count), dtype=torch.float32)
    with torch.cuda.device(reference.get_device()):  # a no-op for a CPU tensor (device −1)
        _sum_distances[block_count, frame_count](
            reference,
            prediction,
            channel_weights,
            block_sums,
            pixel_count,
            channel_count,
            epsilon,
            TILE_PIXELS=tile_pixel_count,
            TILE_CHANNELS=tile_channel_count,
            TILE_COUNT=_TILES_PER_PROGRAM,
            enable_fp_fusion=False,  # a fused multiply-add would give equal frames a distance above 0
        )
    return block_sums.sum(1) / pixel_count
