"""Represent a run, from a directory or from memory, and validate its predictions' format."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from ..dataset.case import Case
from ..dataset.reader import Dataset
from ..dataset.subsampling import (
    count_subsampled_frames,
    get_frame_steps_by_frame_count,
    suggest_frame_steps,
)
from ..errors import DataError, ItemError
from ..geometry.intrinsics import FitMode
from ..image_types import ImageSize
from ..results.schema import NameOrigin, RunInfo
from ..results.summary import get_common_value
from ..runs.metadata import RunMetadata
from ..runs.resize import ResizeSpec
from ..storage.frame_files import FrameFile, Prediction
from .references import ReferenceFormat
from .stacking import PanelLayout, find_panel_layout, has_panels


def _format_size(size: ImageSize) -> str:
    return f"{size[0]}×{size[1]}"


@dataclass
class PredictionFormat:
    """The size and length of a run's predictions. The first valid prediction sets both."""

    fit: FitMode | None
    scoring_step: int  # the value of --frame-step
    # The divisors of `scoring_step` that may be the run's frame step. For a short clip, several
    # steps can yield the same frame count.
    possible_steps: set[int] | None = None
    size_by_reference_size: dict[ImageSize, ImageSize] = field(default_factory=dict)

    @property
    def is_determined(self) -> bool:
        """Whether a prediction has been accepted."""
        return bool(self.size_by_reference_size)

    @property
    def frame_step(self) -> int:
        """The frame step at which the run was predicted."""
        return max(self.possible_steps or [1])

    def get_resize_spec(self, reference_size: ImageSize) -> ResizeSpec | None:
        """Return how predictions are resized to a ground truth of `reference_size`.

        Return None if no prediction has been accepted for that size yet.
        """
        size = self.size_by_reference_size.get(reference_size)
        if size is None:
            return None
        return ResizeSpec(reference_size, size, None if size == reference_size else self.fit)

    def _check_frame_count(self, frame_count: int, reference_frame_count: int) -> None:
        """Raise unless `frame_count` is a valid subsampling of `reference_frame_count`."""
        steps_by_frame_count = get_frame_steps_by_frame_count(
            reference_frame_count, self.scoring_step
        )
        if frame_count in steps_by_frame_count:
            return
        expected_counts_text = " or ".join(map(str, sorted(steps_by_frame_count)))
        cause = f"has {frame_count} frames, not {expected_counts_text}; predictions are not truncated or padded"
        for step in suggest_frame_steps(reference_frame_count):
            if count_subsampled_frames(reference_frame_count, step) == frame_count:
                index_description = f"0, {step}, {2 * step} and so on"
                cause += f". If the prediction contains the frames {index_description}, use --frame-step {step}"
                break
        raise DataError(None, cause)

    def _find_possible_steps(self, frame_count: int, reference_frame_count: int) -> set[int]:
        """Return the frame steps that match both `frame_count` and the accepted predictions."""
        candidate_steps = self.possible_steps or {
            step for step in range(1, self.scoring_step + 1) if self.scoring_step % step == 0
        }
        possible_steps = {
            step
            for step in candidate_steps
            if count_subsampled_frames(reference_frame_count, step) == frame_count
        }
        if not possible_steps:
            expected_frame_count = count_subsampled_frames(reference_frame_count, self.frame_step)
            raise DataError(
                None,
                f"has {frame_count} frames, but the run's first prediction has {expected_frame_count} "
                f"for a ground truth of {reference_frame_count} frames; use the same frame step for all cases",
            )
        return possible_steps

    def _detect_panels(
        self, prediction: Prediction, size: ImageSize, case: Case, reference_size: ImageSize
    ) -> PanelLayout | None:
        """Return the panel layout if `prediction` tiles several videos, and None otherwise.

        `size` is the frame size of `prediction`, and `reference_size` is that of the ground truth.
        """
        panel_layout = find_panel_layout(size, reference_size)
        if not (panel_layout and self.fit):
            return panel_layout
        # With --fit, another aspect ratio is expected, so the first frame's content is tested.
        first_frame = next(prediction.iter_frames())
        resize_spec = ResizeSpec(reference_size, size, self.fit)
        if has_panels(first_frame, panel_layout, resize_spec, case.copy_without_cache()):
            return panel_layout
        return None

    def _check_size(
        self, prediction: Prediction, size: ImageSize, case: Case, reference_size: ImageSize
    ) -> None:
        """Raise unless the frame `size` of `prediction` can be mapped to `reference_size`.

        `size` must also equal the size of the predictions already accepted for `reference_size`.
        """
        size_text, reference_size_text = _format_size(size), _format_size(reference_size)
        fit_advice = (
            "pass --fit crop or --fit stretch (`fit=` in Python) to specify how the model's input "
            "was resized"
        )
        if panel_layout := self._detect_panels(prediction, size, case, reference_size):
            cause = (
                f"is {size_text}, an aspect ratio {panel_layout.description} as that of the "
                f"{reference_size_text} ground truth. If each frame concatenates the source and the "
                "prediction, save only the prediction"
            )
            raise DataError(None, cause if self.fit else f"{cause}; otherwise {fit_advice}")
        if size != reference_size and self.fit is None:
            raise DataError(None, f"is {size_text}, not {reference_size_text}; {fit_advice}")
        first_size = self.size_by_reference_size.get(reference_size, size)
        if first_size != size:
            raise DataError(
                None,
                f"is {size_text}, but the run's first prediction is {_format_size(first_size)}; "
                "use the same resolution for all cases",
            )

    def accept_prediction(
        self,
        prediction: Prediction,
        size: ImageSize,
        frame_count: int,
        case: Case,
        reference_format: ReferenceFormat,
    ) -> Prediction:
        """Validate `size` and `frame_count`, and return `prediction` subsampled to `scoring_step`.

        `size` and `frame_count` describe `prediction`, and `reference_format` describes the ground
        truth of `case`. The size and the possible frame steps are recorded, and later predictions
        must match them.
        """
        self._check_frame_count(frame_count, reference_format.stored_frame_count)
        possible_steps = self._find_possible_steps(frame_count, reference_format.stored_frame_count)
        self._check_size(prediction, size, case, reference_format.video.size)
        self.possible_steps = possible_steps
        self.size_by_reference_size[reference_format.video.size] = size
        stride = self.scoring_step // self.frame_step
        if isinstance(prediction, FrameFile):
            return replace(prediction, frame_step=stride)
        return replace(prediction, array=prediction.array[::stride])


@dataclass(frozen=True)
class Run:
    """The predictions of one model or baseline."""

    name: str
    name_origin: NameOrigin
    directory: Path | None  # None if the predictions are in memory
    metadata: RunMetadata
    prediction_format: PredictionFormat
    case_ids: Collection[str]  # the cases of this command for which the run has a prediction
    predict: Callable[[Case], Prediction | ItemError]  # called once for each of `case_ids`
    # Maps a case id to the checksum of its file in `directory`, or to None if there is none.
    read_checksum: Callable[[str], str | None] = lambda case_id: None

    def _format_label(
        self, reference_format_by_case_id: Mapping[str, ReferenceFormat]
    ) -> str | None:
        """Return the run's label. With --frame-step, the label includes the input frame count.

        The count distinguishes runs with different numbers of input frames in one table.
        """
        if self.prediction_format.scoring_step == 1:
            return self.metadata.format_label()
        frame_step = self.prediction_format.frame_step
        frame_counts = (
            reference.stored_frame_count for reference in reference_format_by_case_id.values()
        )
        frame_count = get_common_value(frame_counts)
        if frame_count is None:
            frame_count_text = "all" if frame_step == 1 else f"1 in {frame_step}"
        elif frame_step == 1:
            frame_count_text = f"all {frame_count}"
        else:
            frame_count_text = (
                f"{count_subsampled_frames(frame_count, frame_step)} of {frame_count}"
            )
        return self.metadata.format_label(f"saw {frame_count_text} frames")

    def create_run_info(
        self, reference_format_by_case_id: Mapping[str, ReferenceFormat]
    ) -> RunInfo:
        """Return the record that describes this run in the results.

        `reference_format_by_case_id` maps the id of each case of the command to the format of its ground truth.
        """
        prediction_size_by_reference_size = self.prediction_format.size_by_reference_size
        reference_sizes = {
            reference_format_by_case_id[case_id].video.size
            for case_id in self.case_ids
            if case_id in reference_format_by_case_id
        }
        is_resized = any(
            prediction_size_by_reference_size.get(size) != size for size in reference_sizes
        )
        return RunInfo(
            name=self.name,
            name_origin=self.name_origin,
            path=str(self.directory) if self.directory else None,
            size=get_common_value(
                prediction_size_by_reference_size.get(size) for size in reference_sizes
            ),
            fit=self.prediction_format.fit if is_resized else None,
            baseline=self.metadata.baseline,
            label=self._format_label(reference_format_by_case_id),
            **self.metadata.checkpoint_fields,
        )


@dataclass(frozen=True)
class CaseScope:
    """The cases that one command scores, and the formats of their ground truth."""

    dataset: Dataset  # the selected cases of all shards
    shard: Dataset  # the selected cases of this shard
    references: Mapping[str, ReferenceFormat]  # keyed by the ids of the readable cases of `shard`
