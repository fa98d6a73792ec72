"""Detect whether a Wan 2.1 model has the original directory layout or the diffusers layout."""

from dataclasses import dataclass
from pathlib import Path

from ..errors import UnavailableError
from ..formatting import format_list
from ..storage import directory_listing
from .weights import Weights

DEFAULT_MODEL_ID = "Wan-AI/Wan2.1-T2V-1.3B-Diffusers"


@dataclass(frozen=True)
class WanLayout:
    """The file or directory of each component, relative to the model's root."""

    vae: str
    text_encoder: str
    tokenizer: str

    @property
    def component_paths(self) -> tuple[str, str, str]:
        return self.vae, self.text_encoder, self.tokenizer


DIFFUSERS_LAYOUT = WanLayout("vae", "text_encoder", "tokenizer")
ORIGINAL_LAYOUT = WanLayout("Wan2.1_VAE.pth", "models_t5_umt5-xxl-enc-bf16.pth", "google/umt5-xxl")
HUB_CONFIG_FILE = "vae/config.json"  # a small file that every model in DIFFUSERS_LAYOUT has


def detect_wan_layout(weights: Weights) -> WanLayout:
    """Return the layout of `weights`. A model on the hub is assumed to be in diffusers' layout.

    Raises:
        UnavailableError: A local directory is incomplete in both layouts.
    """
    if not weights.is_local:
        return DIFFUSERS_LAYOUT
    root = Path(weights.location)

    def list_missing_paths(layout: WanLayout) -> list[str]:
        return [path for path in layout.component_paths if not (root / path).exists()]

    closest_layout = min(
        DIFFUSERS_LAYOUT, ORIGINAL_LAYOUT, key=lambda layout: len(list_missing_paths(layout))
    )
    if missing_paths := list_missing_paths(closest_layout):
        entry_names = sorted(entry.name for entry in directory_listing.list_entries(root))
        raise UnavailableError(
            f"{root}: has no {format_list(missing_paths)} (found: {format_list(entry_names, 6)}); "
            f"pass as --model a Wan 2.1 directory with either "
            f"{format_list(DIFFUSERS_LAYOUT.component_paths)} or "
            f"{format_list(ORIGINAL_LAYOUT.component_paths)}"
        )
    return closest_layout
