"""Define the values of --vae-mode: the precision and the tiling with which Wan's VAE runs.

Each mode gives different latents, so a model needs the mode that it was trained with. The field
names of `VaeMode` and `AxisTiling` are hashed into the identity of stored latents: don't rename them.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

LATENT_CELL_SIZE_PX = 8  # the VAE's spatial stride
TEXT_TOKEN_COUNT = 512  # a text embedding is padded or truncated to this length


@dataclass(frozen=True)
class TileSpan:
    """The latent cells that a tile covers along one axis, and the blend weight of each."""

    cells: slice
    weights: NDArray[np.float32]

    @property
    def pixels(self) -> slice:
        return slice(self.cells.start * LATENT_CELL_SIZE_PX, self.cells.stop * LATENT_CELL_SIZE_PX)


@dataclass(frozen=True)
class AxisTiling:
    """DiffSynth's tiling along one axis, in latent cells. Weights ramp linearly in the overlaps."""

    size: int
    stride: int

    def compute_pixel_weights(self, cell_count: int) -> list[NDArray[np.float32]]:
        """Return the blend weight of each decoded pixel, for each of `compute_spans(cell_count)`."""
        pixel_tiling = AxisTiling(
            self.size * LATENT_CELL_SIZE_PX, self.stride * LATENT_CELL_SIZE_PX
        )
        return [
            span.weights for span in pixel_tiling.compute_spans(cell_count * LATENT_CELL_SIZE_PX)
        ]

    def compute_spans(self, cell_count: int) -> list[TileSpan]:
        """Return the tiles that cover `cell_count` cells. The last tile is clipped to fit."""
        overlap_cell_count = self.size - self.stride
        ramp_weights = np.arange(1, overlap_cell_count + 1, dtype=np.float32) / overlap_cell_count
        spans = []
        for start in range(0, max(1, cell_count - overlap_cell_count), self.stride):
            stop = min(start + self.size, cell_count)
            weights = np.ones(stop - start, np.float32)
            if start > 0:
                weights[:overlap_cell_count] = ramp_weights
            if stop < cell_count:
                weights[-overlap_cell_count:] = ramp_weights[::-1]
            spans.append(TileSpan(slice(start, stop), weights))
        return spans


@dataclass(frozen=True)
class VaeMode:
    """The precision and the tiling of Wan's VAE for one value of --vae-mode."""

    precision: Literal["float32", "bfloat16"]
    diffusers_tiles: bool = False  # whether to enable diffusers' built-in tiling
    diffsynth_tiles: tuple[AxisTiling, AxisTiling] | None = None  # (row tiling, column tiling)

    @property
    def is_tiled(self) -> bool:
        return self.diffusers_tiles or self.diffsynth_tiles is not None


VaeModeName = Literal["untiled", "tiled", "recammaster", "spacetimepilot", "recammaster-training"]

_INFERENCE_MODE = VaeMode(
    "bfloat16", diffsynth_tiles=(AxisTiling(size=30, stride=15), AxisTiling(size=52, stride=26))
)
_TRAINING_MODE = VaeMode(
    "bfloat16", diffsynth_tiles=(AxisTiling(size=34, stride=18), AxisTiling(size=34, stride=16))
)
VAE_MODES: dict[VaeModeName, VaeMode] = {
    "untiled": VaeMode("float32"),
    "tiled": VaeMode("float32", diffusers_tiles=True),
    "recammaster": _INFERENCE_MODE,
    "spacetimepilot": _INFERENCE_MODE,
    "recammaster-training": _TRAINING_MODE,
}
