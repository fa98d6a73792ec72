"""Define the options that determine the rendered images."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from ..arguments import OptionalDirectoryArgument, SizeArgument, describe_option, parse_size
from ..dataset.patterns import SUPPORTED_FRAME_COUNTS
from ..errors import UsageError, check_choice
from ..execution.devices import check_device
from ..formatting import format_list
from ..storage.video import MAX_SIDE_PX
from .environments import ENVIRONMENTS
from .motions import MOTIONS
from .rigs import RIGS
from .suites import DEFAULT_SUITE, SUITE_SEED, SUITES, get_suite, select_environment_and_motion

RenderQuality = Literal["draft", "standard", "high"]


@dataclass(frozen=True)
class SamplingConfig:
    """Cycles' samples per pixel, maximum light bounces and denoiser settings."""

    sample_count: int
    max_bounce_count: int
    denoiser: tuple[str, str] | None  # (quality, prefilter)


SAMPLING_CONFIG_BY_QUALITY = {
    "draft": SamplingConfig(sample_count=2, max_bounce_count=2, denoiser=("FAST", "NONE")),
    "standard": SamplingConfig(sample_count=11, max_bounce_count=4, denoiser=("BALANCED", "FAST")),
    "high": SamplingConfig(sample_count=256, max_bounce_count=8, denoiser=("HIGH", "ACCURATE")),
}
# The keys are --device names, and the values are Cycles' compute backends, fastest first.
GPU_BACKENDS = {
    "cuda": ("OPTIX", "CUDA"),
    "hip": ("HIP",),
    "metal": ("METAL",),
    "oneapi": ("ONEAPI",),
}
_NAMES_METAVAR, _SUITE_DEFAULT_TEXT = "NAME [NAME ...]", "the suite's"


@dataclass(frozen=True)
class RenderOptions:
    """Scene, camera, quality and device settings."""

    suite: Annotated[
        str, describe_option("NAME", help=f"Scenes, cameras and cases: {format_list(SUITES)}.")
    ] = DEFAULT_SUITE
    seed: int = SUITE_SEED
    """A non-default seed generates other scenes, which are no longer the suite's."""
    size: SizeArgument = "832x480"
    """Width and height, both even."""
    frames: int = 81
    """Frames per clip: 8k + 1, from 9 to 97."""
    quality: RenderQuality = "standard"
    """2, 11 or 256 samples per pixel, always denoised."""
    setting: Annotated[
        tuple[str, ...],
        describe_option(
            _NAMES_METAVAR, _SUITE_DEFAULT_TEXT, f"Only these: {format_list(ENVIRONMENTS.names)}."
        ),
    ] = ()
    motion: Annotated[
        tuple[str, ...],
        describe_option(
            _NAMES_METAVAR, _SUITE_DEFAULT_TEXT, f"Only these: {format_list(MOTIONS.names)}."
        ),
    ] = ()
    rig: Annotated[
        str | None,
        describe_option(
            "FILE",
            _SUITE_DEFAULT_TEXT,
            f"Your own cameras as a .toml file, or a built-in rig: {format_list(RIGS.names)}.",
        ),
    ] = None
    assets: OptionalDirectoryArgument = None
    """A directory of your own .glb or .obj meshes, to throw instead of the built-in toys."""
    scene_files: Annotated[
        tuple[Path, ...], describe_option("FILE [FILE ...]", "the built-in scenes")
    ] = ()
    """Your own animated .blend or .glb files. Each is a scene."""
    training: bool = False
    """Render training scenes, which differ from the scenes of every suite for any seed."""
    device: Annotated[str, describe_option("DEVICE", "every GPU, or else the CPU")] = "auto"
    """cpu, cuda, cuda:N, hip, metal or oneapi."""

    @property
    def resolution(self) -> tuple[int, int]:
        """The (width, height) in pixels, parsed from `size`."""
        return parse_size(self.size, "--size")

    def get_environment_and_motion(self, scene_index: int) -> tuple[str, str]:
        """Return the names of the environment and the motion for `scene_index`."""
        suite = get_suite(self.suite)
        motion_names = ("thrown",) if self.assets else self.motion or suite.motions
        return select_environment_and_motion(
            self.setting or suite.environments, motion_names, scene_index
        )

    def __post_init__(self) -> None:
        get_suite(self.suite)
        check_device(self.device, tuple(GPU_BACKENDS)[1:])
        for registry, names in ((ENVIRONMENTS, self.setting), (MOTIONS, self.motion)):
            for name in names:
                check_choice(registry.option_name, name, registry.names)
        if bool(self.assets) + bool(self.motion) + bool(self.scene_files) > 1:
            raise UsageError(
                "--motion, --assets and --scene-files are mutually exclusive; pass only one"
            )
        if any(side_px % 2 or not 4 <= side_px <= MAX_SIDE_PX for side_px in self.resolution):
            raise UsageError(
                f"--size must have an even width and height from 4 to {MAX_SIDE_PX}, not {self.size}"
            )
        if self.frames not in SUPPORTED_FRAME_COUNTS:
            raise UsageError(
                f"--frames must be 8k + 1 from 9 to 97 (9, 17, 25, …), not {self.frames}"
            )
        if self.seed < 0:
            raise UsageError(f"--seed must be at least 0, not {self.seed}")
