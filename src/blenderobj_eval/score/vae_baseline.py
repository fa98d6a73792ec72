"""Select the VAE of the `vae` baseline, and keep the outputs of different VAEs apart."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from ..arguments import DeviceArgument, describe_option
from ..errors import DataError, require_extra
from ..execution import devices
from ..networks.vae_spec import VaeSpec, resolve_vae
from ..networks.wan_layouts import DEFAULT_MODEL_ID
from ..networks.wan_modes import VaeModeName
from ..networks.weights import Weights, get_cached_model
from ..runs.metadata import RUN_FILE, BaselineVae, read_run_metadata
from ..storage.output_directory import OutputDirectory
from ..storage.video import Image, Video


@dataclass(frozen=True)
class VaeOptions:
    model: Annotated[str, describe_option("ID_OR_DIR", DEFAULT_MODEL_ID)] = DEFAULT_MODEL_ID
    """For vae: Wan 2.1 or an image VAE of diffusers, as a hub id[@COMMIT] or a directory."""
    vae_mode: VaeModeName = "untiled"
    """For vae: the tiling and precision, as in `encode`. An image VAE is untiled or tiled."""
    device: DeviceArgument = "auto"


@dataclass(frozen=True)
class SelectedVae:
    """A VAE, the device on which it runs, and its record for `run.json`."""

    spec: VaeSpec
    device: str
    record: BaselineVae

    def iter_reconstructed_frames(self, frames: Video) -> Iterator[Image]:
        """Yield the reconstruction of `frames`. Each worker process caches the network."""
        from ..networks.vae import VideoReconstructor

        return get_cached_model(VideoReconstructor, self.spec, self.device).iter_frames(frames)

    def format_tag(self) -> str:
        """Return the VAE's name for the run's label, with its mode unless that is the default."""
        name, mode = self.record.name, self.record.mode
        return name if mode == VaeOptions.vae_mode else f"{name}, {mode}"

    def is_recorded_in(self, run_directory: Path) -> bool:
        """Return whether the `run.json` of `run_directory` records this VAE."""
        stored_record = read_run_metadata(run_directory).baseline_vae
        return stored_record is not None and stored_record.identity == self.record.identity

    def check_existing_predictions(self, run_directory: Path, suffix: str) -> None:
        """Raise a DataError if `run_directory` has predictions, named *`suffix`, of another VAE."""
        stored_record = read_run_metadata(run_directory).baseline_vae
        if self.is_recorded_in(run_directory) or not any(run_directory.glob(f"[!.]*{suffix}")):
            return
        stored_text = (
            _format_record(stored_record) if stored_record else f"a VAE that {RUN_FILE} omits"
        )
        raise DataError(
            run_directory,
            f"was written with {stored_text}, but this command has {_format_record(self.record)}; "
            "pass the same --model and --vae-mode, or use another --out",
        )

    def check_written_prediction(self, directory: OutputDirectory, path: Path) -> None:
        """Delete `path` and raise a DataError if `directory` no longer records this VAE.

        A concurrent command may record another VAE as long as `directory` has no prediction.
        """
        with directory.lock():
            if not self.is_recorded_in(directory.root):
                path.unlink()
                raise DataError(
                    directory.root,
                    "is being written by a command with another --model or --vae-mode; "
                    "use another --out",
                )


def _format_record(record: BaselineVae) -> str:
    return f"--model {record.name} --vae-mode {record.mode} (digest {record.identity[:8]})"


def select_vae(options: VaeOptions, run_directory: Path) -> SelectedVae:
    """Return the VAE of `options`. A hub id without a commit gets the one of `run_directory`."""
    devices.check_device(options.device)
    weights = Weights.from_location(options.model)
    require_extra("models", "torch", "diffusers", "ftfy")
    if stored_record := read_run_metadata(run_directory).baseline_vae:
        weights = weights.pin_to_stored_revision([(stored_record.name, stored_record.revision)])
    spec = resolve_vae(weights, options.vae_mode)
    record = BaselineVae(
        name=spec.weights.name,
        revision=spec.weights.revision,
        mode=spec.mode_name,
        identity=spec.compute_identity(),
    )
    return SelectedVae(spec, options.device, record)
