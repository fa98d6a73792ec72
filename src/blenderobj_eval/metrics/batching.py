"""Group the frames of a reference video and of its predictions into batches for the networks."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from ..errors import UsageError
from ..networks.inference import FrameBatch, FrameValues, InferenceSession
from ..storage.video import Image
from .definition import Metric
from .values import MAX_ABSOLUTE_VALUE

# The maximum pixel count of each video in a batch. It is independent of the prediction count and of
# free memory, since a GPU's floating-point rounding depends on the batch size.
MAX_BATCH_PIXELS = 9 * 832 * 480

SessionFactory = Callable[[], InferenceSession]


@dataclass(frozen=True)
class _BufferedFrame:
    reference: Image
    predictions: Mapping[int, Image]


class FrameBatcher:
    """Submits frame batches for the `metrics` that use a network, and ignores other metrics."""

    def __init__(self, metrics: Sequence[Metric], open_session: SessionFactory) -> None:
        self._metrics = [metric for metric in metrics if metric.uses_network]
        self._session = open_session() if self._metrics else None
        # The key is (metric name, case id), where the case id is None unless the metric is sampled.
        self._buffers: dict[tuple[str, str | None], list[_BufferedFrame]] = defaultdict(list)

    def add_frame(
        self,
        reference: Image,
        predictions: Mapping[int, Image],
        sampled_predictions_by_case_id: Mapping[str, Mapping[int, Image]],
    ) -> None:
        """Buffer the next frame for each metric, and submit each buffer that reaches the batch size.

        `predictions` maps prediction indices to frames, and omits the predictions that have failed.
        A sampled metric receives only `sampled_predictions_by_case_id`, since each case samples
        its own frames.
        """
        height, width, _ = reference.shape
        batch_size = max(1, MAX_BATCH_PIXELS // (height * width))
        for metric in self._metrics:
            groups = sampled_predictions_by_case_id if metric.is_sampled else {None: predictions}
            for case_id, group_predictions in groups.items():
                buffer = self._buffers[metric.name, case_id]
                buffer.append(_BufferedFrame(reference, group_predictions))
                if len(buffer) == batch_size:
                    self._submit_buffer(metric.name, case_id)

    def _submit_buffer(self, metric_name: str, case_id: str | None) -> None:
        """Submit the buffered frames of `metric_name` as one batch, without the failed predictions."""
        assert self._session
        buffered_frames = self._buffers.pop((metric_name, case_id))
        predictions = {}
        for prediction_index in buffered_frames[-1].predictions:
            predictions[prediction_index] = [
                frame.predictions[prediction_index] for frame in buffered_frames
            ]
        if predictions:
            reference_frames = [frame.reference for frame in buffered_frames]
            self._session.submit_batch(FrameBatch(metric_name, reference_frames, predictions))

    def collect_values(self) -> FrameValues:
        """Submit the partial batches, and return the frame values by (metric name, prediction index).

        Raise a UsageError if a value is NaN, or if its magnitude exceeds `MAX_ABSOLUTE_VALUE`.
        """
        if self._session is None:
            return {}
        for metric_name, case_id in list(self._buffers):
            self._submit_buffer(metric_name, case_id)
        frame_values = self._session.collect_values()
        for (metric_name, _), values in frame_values.items():
            for value in values:
                if not abs(value) <= MAX_ABSOLUTE_VALUE:
                    value_text = "NaN" if math.isnan(value) else f"{value:g}"
                    raise UsageError(
                        f"the metric {metric_name} returned {value_text}, expected a number within "
                        f"±{MAX_ABSOLUTE_VALUE:g}; check the metric's network and weights"
                    )
        return frame_values

    def close(self) -> None:
        if self._session is not None:
            self._session.close()
