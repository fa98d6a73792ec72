"""Define the options of `score` and `evaluate`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, get_args

from ..arguments import (
    DeviceArgument,
    FrameStepArgument,
    OptionalDirectoryArgument,
    OptionalFileArgument,
    SubsetArgument,
    describe_option,
)
from ..errors import UsageError, check_choice
from ..execution.devices import check_device
from ..formatting import format_list
from ..geometry.intrinsics import FitMode
from ..metrics.registry import METRICS
from ..metrics.user_metric import UserMetric
from ..networks.lpips import Backbone
from ..runs.resize import Crop
from .metric_selection import DEFAULT_METRICS_KEYWORD, check_metrics

ProtocolName = Literal["default", "camxtime"]
SsimWindow = Literal["box", "gaussian"]

_NON_DEFAULT_METRIC_LIST_TEXT = format_list(
    name for name, metric in METRICS.items() if not metric.is_default
)
_METRICS_HELP = (
    f"Any of {format_list(METRICS, max_items=99)}, or your own as module:NAME. "
    f"{DEFAULT_METRICS_KEYWORD} selects every available metric except {_NON_DEFAULT_METRIC_LIST_TEXT}."
)


@dataclass(frozen=True)
class ScoreOptions:
    """The cases, the metrics and their settings."""

    subset: SubsetArgument = None
    frame_step: FrameStepArgument = 1
    metrics: Annotated[
        tuple[str, ...], describe_option("NAME [NAME ...]", DEFAULT_METRICS_KEYWORD, _METRICS_HELP)
    ] = ()
    protocol: ProtocolName = "default"
    """camxtime uses rgb_video.mp4 as the ground truth, instead of the lossless video."""
    fit: Annotated[tuple[FitMode, ...], describe_option("{crop,stretch}")] = ()
    """How the frame was resized for a model of another size: one value, or one for each run."""
    crop: Annotated[
        Crop | None, describe_option("LEFT TOP W H", "the region that all runs cover")
    ] = None
    """Score this region of the ground truth, to compare with results that were scored on it."""
    allow_missing: bool = False
    """Score the cases that have a valid prediction, and show how many have none."""
    overwrite: bool = False
    """Delete the stored scores whose protocol or ground truth differs from this command's."""
    ssim: SsimWindow = "box"
    """The SSIM window: a 7×7 box, or an 11×11 Gaussian."""
    lpips: Backbone = "alex"
    """The LPIPS backbone."""
    lpips_weights: OptionalFileArgument = None
    """The LPIPS backbone's weights, instead of a download: .pth or .safetensors."""
    dino_weights: OptionalDirectoryArgument = None
    """A local copy of facebook/dinov2-small, for a machine without network access."""
    device: DeviceArgument = "auto"

    def __post_init__(self) -> None:
        """Validate the fields. Convert single values to tuples, and path strings to `Path`."""
        for field_name in ("metrics", "fit"):
            value = getattr(self, field_name) or ()
            is_single_value = isinstance(value, str | UserMetric) or callable(value)
            object.__setattr__(self, field_name, (value,) if is_single_value else tuple(value))
        if self.crop is not None:
            if len(self.crop) != 4:
                raise UsageError(f"crop must be (left, top, width, height), got {self.crop}")
            object.__setattr__(self, "crop", tuple(map(int, self.crop)))
        for field_name in ("lpips_weights", "dino_weights"):
            if path := getattr(self, field_name):
                object.__setattr__(self, field_name, Path(path))
        check_device(self.device)
        check_metrics(self.metrics)
        for fit in self.fit:
            check_choice("fit", fit, get_args(FitMode))
        check_choice("protocol", self.protocol, get_args(ProtocolName))
        check_choice("ssim", self.ssim, get_args(SsimWindow))
        check_choice("lpips", self.lpips, get_args(Backbone))
