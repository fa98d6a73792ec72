"""Score every prediction of one target, frame by frame, decoding the target once."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from ..dataset.case import Case
from ..dataset.clip import Clip
from ..errors import DataError, ItemError, collect_errors
from ..metrics.batching import FrameBatcher, SessionFactory
from ..metrics.definition import Metric
from ..metrics.frame_context import (
    ClipPair,
    GroundTruthContext,
    GroundTruthFrame,
    HashedClip,
    PredictedFrame,
    read_ground_truth_frames,
    select_sampled_frames,
)
from ..metrics.values import ValuesByColumn, is_lossless
from ..results.schema import Score
from ..runs.resize import Crop, ResizeSpec, crop_image
from ..storage.frame_files import FrameFile, Prediction
from ..storage.video import Image, Video
from . import hints
from .plan import ScoringPlan


@dataclass(frozen=True)
class ScoringTask:
    """The prediction of one run for one case."""

    run_name: str
    case: Case
    case_digest: str  # the content digest of the case, used to detect a concurrent modification
    prediction: Prediction
    resize_spec: ResizeSpec
    crop: Crop  # all tasks of a target have the same crop


@dataclass(frozen=True)
class TargetScores:
    """The outcome of all tasks that share a target clip."""

    scores: list[Score]
    errors: list[ItemError]  # one error for each invalid prediction


@lru_cache(maxsize=8)
def _read_source_thumbnail(source: HashedClip, frame_index: int, crop: Crop) -> Image:
    image = next(source.clip.iter_images([frame_index]))
    return hints.create_thumbnail(crop_image(image, crop))


def _read_comparable_source_thumbnail(clip_pair: ClipPair, crop: Crop) -> Image | None:
    """Return a thumbnail of the region `crop` of the source frame at `hints.get_probe_frame_index`.

    Return None if `clip_pair` has no source, or if its source and target differ in size or length.
    """
    if not clip_pair.has_source:
        return None
    source, target = clip_pair.source.clip, clip_pair.target.clip
    if (source.size, source.frame_count) != (target.size, target.frame_count):
        return None
    return _read_source_thumbnail(
        clip_pair.source, hints.get_probe_frame_index(source.frame_count), crop
    )


@dataclass
class _GroundTruthClip:
    """The data of a target clip that is needed after its last frame was scored."""

    clip: Clip
    crop: Crop
    is_lossless: bool
    thumbnails: list[Image] = field(default_factory=list)

    @cached_property
    def video(self) -> Video:
        """All cropped frames, decoded again for the metrics that take a complete clip."""
        images = self.clip.iter_images(None, self.is_lossless)
        return np.array([crop_image(image, self.crop) for image in images])


class _PredictionScorer:
    """Decodes the prediction of one task, and accumulates its per-frame metric values."""

    def __init__(
        self, task: ScoringTask, clip_pair: ClipPair, plan: ScoringPlan, metrics: list[Metric]
    ) -> None:
        self.task = task
        self.clip_pair = clip_pair
        self.plan = plan
        self.metrics = metrics
        self.frame_iterator = task.prediction.iter_frames()
        self.series_by_metric: dict[str, dict[str, list[Any]]] = {
            metric.name: defaultdict(list) for metric in metrics
        }
        self.thumbnails: list[Image] = []
        self.errors: list[ItemError] = []
        self.latest_frame: PredictedFrame | None = None
        self.sampled_indices: list[int] = []
        if any(metric.is_sampled for metric in metrics):
            frame_count = clip_pair.target.clip.frame_count
            self.sampled_indices = select_sampled_frames(frame_count, task.case.id)

    def _read_next_image(self, expect_end: bool = False) -> Image | None:
        """Return the next predicted frame, resampled to the crop, or None at the end.

        `expect_end` states whether the prediction should have no more frames. An unexpected frame
        count or frame size, or a decoding error, is recorded in `errors`, so that the other
        predictions of the target are still scored. After an error, every call returns None.
        """
        if self.errors:
            return None
        prediction = self.task.prediction
        resize_spec = self.task.resize_spec
        path = prediction.path if isinstance(prediction, FrameFile) else ""
        with collect_errors(self.errors, path):
            image = next(self.frame_iterator, None)
            if (image is None) != expect_end:
                frame_count = self.clip_pair.target.clip.frame_count
                comparison = "more" if expect_end else "fewer"
                raise DataError(
                    None,
                    f"decodes to {comparison} than the expected {frame_count} frames; re-encode the prediction",
                )
            if image is None:
                return None
            if image.shape[1::-1] != resize_spec.prediction_size:
                width, height = resize_spec.prediction_size
                raise DataError(
                    None,
                    f"the frame size changes from {width}×{height} to "
                    f"{image.shape[1]}×{image.shape[0]}; re-encode the prediction at a constant resolution",
                )
            return resize_spec.resample_frame(image, self.task.crop)
        return None

    def score_next_frame(self, context: GroundTruthContext) -> None:
        """Measure the next predicted frame against the ground truth in `context`, and store the values.

        Sampled metrics are skipped unless the frame is in `sampled_indices`.
        """
        image = self._read_next_image()
        if image is None:
            return
        self.thumbnails.append(hints.create_thumbnail(image))
        frame = PredictedFrame(
            image, context, self.plan.setups, self.latest_frame, self.task.case.id
        )
        self.latest_frame = frame
        is_sampled = context.ground_truth.index in self.sampled_indices
        for metric in self.metrics:
            if is_sampled or not metric.is_sampled:
                for key, value in metric.measure_frame(frame).items():
                    self.series_by_metric[metric.name][key].append(value)
        frame.previous = None  # otherwise the linked list retains every frame

    def _read_predicted_video(self) -> Video | None:
        """Decode the prediction again, so that only one run's video is in memory at a time."""
        self.frame_iterator = self.task.prediction.iter_frames()
        images = [self._read_next_image() for _ in range(self.clip_pair.target.clip.frame_count)]
        self._read_next_image(expect_end=True)
        return None if self.errors else np.array(images)

    def compute_score(self, ground_truth: _GroundTruthClip) -> Score | None:
        """Aggregate the per-frame values to a score. Return None if the prediction is invalid."""
        self._read_next_image(expect_end=True)
        needs_video = any(metric.measure_case for metric in self.metrics)
        predicted_video = self._read_predicted_video() if needs_video else None
        if self.errors:
            return None
        values: ValuesByColumn = {}
        frame_series: dict[str, list[Any]] = {}
        sample_series: dict[str, list[Any]] = {}
        if self.sampled_indices:
            sample_series["frame"] = self.sampled_indices
        source_thumbnail = _read_comparable_source_thumbnail(self.clip_pair, self.task.crop)
        case_hints = hints.collect_hints(self.thumbnails, ground_truth.thumbnails, source_thumbnail)
        for metric in self.metrics:
            metric_series = self.series_by_metric[metric.name]
            if metric.measure_case and predicted_video is not None:
                case = self.task.case.copy_without_cache()
                metric_values = metric.measure_case(predicted_video, ground_truth.video, case)
            else:
                metric_values = metric.aggregate_series(
                    sample_series if metric.dependencies else metric_series
                )
            values |= {column.name: metric_values.get(column.name) for column in metric.columns}
            (sample_series if metric.is_sampled else frame_series).update(metric_series)
            case_hints += [
                hint for hint in metric.list_hints(metric_series) if hint not in case_hints
            ]
        return Score(
            run=self.task.run_name,
            case_id=self.task.case.id,
            prediction=self.task.prediction.name,
            sha256=self.task.prediction.sha256,
            values={name: values[name] for name in self.plan.column_names},
            frames=frame_series,
            samples=sample_series,
            hints=case_hints,
        )


def _create_scorers(
    tasks: Sequence[ScoringTask], target: Clip, plan: ScoringPlan, metrics: list[Metric]
) -> list[_PredictionScorer]:
    """Return a scorer for each task. Tasks with the same source share a `ClipPair` and its cache."""
    clip_pair_by_source = {}
    scorers = []
    for task in tasks:
        source_directory = task.case.record.source
        if source_directory not in clip_pair_by_source:
            source = task.case.copy_without_cache().source_clip
            clip_pair_by_source[source_directory] = ClipPair(source, target)
        clip_pair = clip_pair_by_source[source_directory]
        if clip_pair.case_digest != task.case_digest:
            raise DataError(
                target.directory, "changed while it was being read; run the command again"
            )
        scorers.append(_PredictionScorer(task, clip_pair, plan, metrics))
    return scorers


def _select_layer_frame_indices(
    metrics: Sequence[Metric], frame_count: int, sampled_indices: Sequence[int]
) -> Sequence[int]:
    """Return the indices of the frames for which `metrics` need depth, instance or mask layers."""
    layer_metrics = [
        metric for metric in metrics if metric.required_files or metric.alternative_files
    ]
    if not layer_metrics:
        return []
    if all(metric.is_sampled for metric in layer_metrics):
        return sampled_indices
    return range(frame_count)


def _add_frame_to_batches(
    batcher: FrameBatcher, frame: GroundTruthFrame, scorers: Sequence[_PredictionScorer]
) -> None:
    """Pass `frame` and the latest frame of each valid prediction in `scorers` to `batcher`."""
    predicted_images = {}
    sampled_images_by_case_id: dict[str, dict[int, Image]] = defaultdict(dict)
    for scorer_index, scorer in enumerate(scorers):
        if scorer.latest_frame and not scorer.errors:
            predicted_images[scorer_index] = image = scorer.latest_frame.image
            if frame.index in scorer.sampled_indices:
                sampled_images_by_case_id[scorer.task.case.id][scorer_index] = image
    batcher.add_frame(frame.image, predicted_images, sampled_images_by_case_id)


def score_target(
    tasks: Sequence[ScoringTask], plan: ScoringPlan, open_session: SessionFactory
) -> TargetScores:
    """Score `tasks`, which all have the same target clip, in one pass over its frames.

    `open_session` opens the inference session that runs the networks of the metrics in `plan`.
    """
    target = tasks[0].case.copy_without_cache().target
    crop = tasks[0].crop
    metrics = plan.metrics
    scorers = _create_scorers(tasks, target, plan, metrics)
    clip_pairs = list(dict.fromkeys(scorer.clip_pair for scorer in scorers))

    sampled_indices = sorted({index for scorer in scorers for index in scorer.sampled_indices})
    layer_frame_indices = _select_layer_frame_indices(metrics, target.frame_count, sampled_indices)
    ground_truth = _GroundTruthClip(target, crop, is_lossless(plan.protocol.name))
    context_by_clip_pair: dict[ClipPair, GroundTruthContext] = {}
    with closing(FrameBatcher(metrics, open_session)) as batcher:
        for frame in read_ground_truth_frames(
            target, crop, range(target.frame_count), layer_frame_indices, ground_truth.is_lossless
        ):
            ground_truth.thumbnails.append(hints.create_thumbnail(frame.image))
            context_by_clip_pair = {
                clip_pair: GroundTruthContext(frame, clip_pair, context_by_clip_pair.get(clip_pair))
                for clip_pair in clip_pairs
            }
            for scorer in scorers:
                scorer.score_next_frame(context_by_clip_pair[scorer.clip_pair])
            for context in context_by_clip_pair.values():
                context.previous = None  # otherwise the linked list retains every frame
            _add_frame_to_batches(batcher, frame, scorers)
        for (metric_name, scorer_index), frame_values in batcher.collect_values().items():
            scorers[scorer_index].series_by_metric[metric_name][metric_name] = frame_values
    scores = [scorer.compute_score(ground_truth) for scorer in scorers]
    errors = [error for scorer in scorers for error in scorer.errors]
    return TargetScores([score for score in scores if score], errors)
