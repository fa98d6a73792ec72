"""Run the networks of metrics on batches of frames, without synchronizing with the device."""

from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from ..storage.video import Image
from .device import report_out_of_memory, use_full_precision

if TYPE_CHECKING:
    from torch import Tensor
    from torch import device as Device

# The host waits when this many batches are queued on a GPU, which bounds its pinned memory.
MAX_QUEUED_BATCH_COUNT = 4

FrameValues = dict[tuple[str, int], list[float]]  # keys are (metric name, prediction index)


class PairNetwork(Protocol):
    """A network that compares predicted frames with reference frames.

    Each `frames` argument is a uint8 host tensor of shape (batch, height, width, 3). The network
    copies it to `device` with `upload_frames`.
    """

    device: "Device"
    max_batch_pixels: int  # the pixel limit of one forward pass; a larger frame is run alone

    def preprocess_frame(self, frame: Image) -> Image:
        """Return `frame` at the size of the network's input. This runs on the CPU."""

    def extract_features(self, frames: "Tensor") -> Any:
        """Return the features of the reference `frames`, which all predictions share."""

    def compare_frames(self, reference_features: Any, frames: "Tensor") -> "Tensor":
        """Return one value for each of the predicted `frames`, as a tensor on `device`."""


NetworkLoader = Callable[[str], PairNetwork]  # the argument is a value of --device


@dataclass(frozen=True)
class FrameBatch:
    """Frames of one reference video, and the corresponding predicted frames by prediction index."""

    metric_name: str
    reference: Sequence[Image]
    predictions: Mapping[int, Sequence[Image]]


class InferenceSession(Protocol):
    """A queue that runs the networks on the batches of one reference video."""

    def submit_batch(self, batch: FrameBatch) -> None:
        """Queue `batch`. This blocks only while the queue is full."""

    def collect_values(self) -> FrameValues:
        """Wait for all batches, and return their values in the order of submission."""

    def close(self) -> None: ...


@dataclass(frozen=True)
class _StagedBatch:
    """A `FrameBatch` as host tensors, which are pinned if `network` is on a CUDA device."""

    metric_name: str
    network: PairNetwork
    reference: "Tensor"
    predictions: dict[int, "Tensor"]


def _stage_frames(network: PairNetwork, frames: Sequence[Image]) -> "Tensor":
    """Preprocess `frames` into one uint8 host tensor, which is pinned for a CUDA `network`."""
    import torch

    input_frames = [network.preprocess_frame(frame) for frame in frames]
    shape = len(input_frames), *input_frames[0].shape
    is_cuda = network.device.type == "cuda"
    host_tensor = torch.empty(shape, dtype=torch.uint8, device="cpu", pin_memory=is_cuda)
    np.stack(input_frames, out=host_tensor.numpy())
    return host_tensor


def upload_frames(frames: "Tensor", device: "Device") -> "Tensor":
    """Return `frames` on `device`. A copy to a CUDA device is asynchronous."""
    return frames.to(device, non_blocking=device.type == "cuda")


def _record_cuda_event(device: "Device") -> Any:
    """Record a CUDA event on `device`, whose `synchronize` blocks instead of busy-waiting."""
    import torch

    event: Any = torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call]
    event.record(torch.cuda.current_stream(device))
    return event


class InferenceEngine:
    """The networks on one device. Call its methods from one thread at a time."""

    def __init__(self, loaders: Mapping[str, NetworkLoader], device: str) -> None:
        self.networks = {name: load_network(device) for name, load_network in loaders.items()}
        self._queued_events: deque[Any] = deque()

    def run_batch(self, batch: _StagedBatch) -> dict[int, "Tensor"]:
        """Launch `batch`, and return each prediction's values as a tensor on the device."""
        import torch

        network, device = batch.network, batch.network.device
        frame_count, height, width, _ = batch.reference.shape
        batch_size = max(1, network.max_batch_pixels // (height * width))
        value_tensors_by_prediction = defaultdict(list)
        with report_out_of_memory(batch.metric_name), use_full_precision(device):
            for start_index in range(0, frame_count, batch_size):
                frame_slice = slice(start_index, start_index + batch_size)
                reference_features = network.extract_features(batch.reference[frame_slice])
                for prediction_index, predicted_frames in batch.predictions.items():
                    value_tensors_by_prediction[prediction_index].append(
                        network.compare_frames(reference_features, predicted_frames[frame_slice])
                    )
                del reference_features  # frees device memory before the next allocation
            if device.type == "cuda":
                self._queued_events.append(_record_cuda_event(device))
                if len(self._queued_events) > MAX_QUEUED_BATCH_COUNT:
                    self._queued_events.popleft().synchronize()
            return {
                prediction_index: torch.cat(value_tensors)
                for prediction_index, value_tensors in value_tensors_by_prediction.items()
            }


class LocalSession:
    """An `InferenceSession` that runs the networks in this process.

    The values stay on the device until `collect_values` is called.

    Args:
        engine: The loaded networks.
        dispatch: Called as `dispatch(engine.run_batch, batch)`. It must return the result of
            `engine.run_batch(batch)`, and may compute that result in another thread.
    """

    def __init__(
        self,
        engine: InferenceEngine,
        dispatch: Callable[..., Any] = lambda function, batch: function(batch),
    ) -> None:
        self._engine, self._dispatch = engine, dispatch
        self._value_tensors_by_key: dict[tuple[str, int], list[Tensor]] = defaultdict(list)

    def submit_batch(self, batch: FrameBatch) -> None:
        network = self._engine.networks[batch.metric_name]
        with report_out_of_memory(batch.metric_name):
            reference_tensor = _stage_frames(network, batch.reference)
            prediction_tensors = {
                prediction_index: _stage_frames(network, frames)
                for prediction_index, frames in batch.predictions.items()
            }
        staged_batch = _StagedBatch(
            batch.metric_name, network, reference_tensor, prediction_tensors
        )
        for prediction_index, values in self._dispatch(
            self._engine.run_batch, staged_batch
        ).items():
            self._value_tensors_by_key[batch.metric_name, prediction_index].append(values)

    def collect_values(self) -> FrameValues:
        import torch

        frame_values = {}
        for key, value_tensors in self._value_tensors_by_key.items():
            values = torch.cat(value_tensors)
            if values.is_cuda:
                device, values = values.device, values.to("cpu", non_blocking=True)
                _record_cuda_event(device).synchronize()
            frame_values[key] = values.tolist()
        return frame_values

    def close(self) -> None:
        self._value_tensors_by_key.clear()


def open_local_session(loaders: Mapping[str, NetworkLoader], device: str) -> InferenceSession:
    """Load the networks of `loaders` onto `device`, and return a session in this process.

    The session overrides torch's process-wide precision settings while it launches a batch.
    """
    return LocalSession(InferenceEngine(loaders, device))
