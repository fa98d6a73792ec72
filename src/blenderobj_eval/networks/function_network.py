"""Adapt a user's function on batches of frames to the `PairNetwork` interface."""

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ..errors import UnavailableError, UsageError, format_user_exception
from ..storage.video import Image
from .device import report_out_of_memory, select_device
from .inference import upload_frames

if TYPE_CHECKING:
    from torch import Tensor


class FunctionNetwork:
    """A `PairNetwork` that calls `function(prediction, reference)`, which may modify both tensors."""

    max_batch_pixels = sys.maxsize  # a `FrameBatch` is never split

    def __init__(self, metric_name: str, function: Callable[..., Any], device_name: str) -> None:
        self._metric_name, self._function = metric_name, function
        self.device = select_device(device_name)

    def preprocess_frame(self, frame: Image) -> Image:
        return frame

    def extract_features(self, frames: "Tensor") -> "Tensor":
        return upload_frames(frames, self.device)

    def compare_frames(self, reference_features: "Tensor", frames: "Tensor") -> "Tensor":
        import torch

        try:
            with report_out_of_memory(f"the metric {self._metric_name}"):
                prediction = upload_frames(frames, self.device)
                values = self._function(prediction, reference_features.clone())
        except UnavailableError:
            raise
        except (Exception, SystemExit) as error:
            cause = format_user_exception(error)
            raise UsageError(f"the metric {self._metric_name} failed ({cause})") from error
        is_tensor = isinstance(values, torch.Tensor)
        if not is_tensor or values.numel() != len(frames):
            result_description = (
                f"shape {tuple(values.shape)}" if is_tensor else type(values).__name__
            )
            raise UsageError(
                f"the metric {self._metric_name} returned {result_description} for a batch of "
                f"{len(frames)}; with network=True, return a tensor with one number for each frame"
            )
        return values.flatten().to(self.device, copy=True)  # the function may reuse its buffer
