"""Locate the VAE of a value of --model and identify it, without importing torch."""

from dataclasses import asdict, dataclass
from pathlib import Path, PurePosixPath

from ..errors import UnavailableError, UsageError, check_choice
from ..formatting import format_list
from ..storage import json_io, value_hashing
from .wan_layouts import HUB_CONFIG_FILE, ORIGINAL_LAYOUT
from .wan_modes import VAE_MODES, VaeMode, VaeModeName
from .weights import Weights

# The configuration of a VAE that is part of a diffusers pipeline, and of a standalone VAE.
_CONFIG_FILES = HUB_CONFIG_FILE, "config.json"
_WAN_CLASS_NAME = "AutoencoderKLWan"
_IMAGE_CLASS_NAME = "AutoencoderKL"


@dataclass(frozen=True)
class VaeSpec:
    """The weights and the settings that determine a VAE's output."""

    weights: Weights  # pinned to a revision
    path: str  # the VAE's file or directory, relative to the model's root; "" is the root
    is_wan: bool  # False for an image VAE
    mode_name: VaeModeName

    @property
    def mode(self) -> VaeMode:
        return VAE_MODES[self.mode_name]

    def compute_identity(self) -> str:
        """Return a digest of the weights and of the mode's settings."""
        weights_identity = self.weights.compute_identity([self.path])
        return value_hashing.compute_digest(weights_identity, asdict(self.mode))


def resolve_vae(weights: Weights, mode_name: VaeModeName) -> VaeSpec:
    """Return the spec of the VAE in `weights`. At most its configuration file is downloaded.

    Raises:
        UnavailableError: `weights` has neither a Wan VAE nor an image VAE.
        UsageError: The VAE does not support `mode_name`.
    """
    check_choice("--vae-mode", mode_name, VAE_MODES)
    # In Wan's original layout, config.json describes the transformer, so it must not be read.
    if weights.is_local and Path(weights.location, ORIGINAL_LAYOUT.vae).exists():
        return VaeSpec(weights, ORIGINAL_LAYOUT.vae, is_wan=True, mode_name=mode_name)
    config_file = weights.find_file(_CONFIG_FILES)
    weights = weights.pin_revision(config_file)
    config_path = weights.fetch_file(config_file)
    config = json_io.read_json(config_path)
    class_name = config.get("_class_name") if isinstance(config, dict) else None
    if class_name not in (_WAN_CLASS_NAME, _IMAGE_CLASS_NAME):
        raise UnavailableError(
            f"{config_path}: _class_name is {class_name!r}, expected {_WAN_CLASS_NAME} or "
            f"{_IMAGE_CLASS_NAME}; pass as --model a Wan 2.1 model or an image VAE of diffusers"
        )
    is_wan = class_name == _WAN_CLASS_NAME
    if not is_wan and VAE_MODES[mode_name].diffsynth_tiles:
        supported_names = [name for name, mode in VAE_MODES.items() if not mode.diffsynth_tiles]
        raise UsageError(
            f"--vae-mode {mode_name} needs Wan's VAE, but {weights.name} is an image VAE; "
            f"pass one of {format_list(supported_names)}"
        )
    return VaeSpec(weights, PurePosixPath(config_file).parent.name, is_wan, mode_name)
