"""Decide whether two sets of scores are comparable. Scoring and the report both use this check."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

from ..image_types import ImageSize
from ..metrics.user_metric import receives_case
from ..metrics.values import SAMPLE_OFFSET_KEY, SAMPLED_FRAMES_KEY
from ..runs.resize import Crop
from .schema import CaseInfo, ScoringProtocol

MismatchParameter = Literal[
    "frame step",
    "protocol",
    "frame size",
    "clip length",
    "crop",
    "fit",  # the fit mode of one run
    "dataset",  # the cases belong to a different dataset
    "case id",  # the same case is present under a different id
    "ground truth",  # the videos, depth, poses or times of a case
    "annotations",  # the captions or groups of a case
    "setting",
]
CASE_CONTENT_PARAMETERS: tuple[MismatchParameter, ...] = "frame size", "clip length", "ground truth"


class ScoringConditions:
    """The protocol and the case inputs under which scores were computed."""

    def __init__(self, protocol: ScoringProtocol, cases: Iterable[CaseInfo]) -> None:
        self.protocol = protocol
        self.cases: dict[str, CaseInfo] = {}
        self.crop_by_size: dict[ImageSize, Crop] = {}  # all cases of one frame size have one crop
        self.add_cases(cases)

    def add_cases(self, cases: Iterable[CaseInfo]) -> None:
        """Record the inputs and the crop of each of `cases` that has an identity digest."""
        for case in cases:
            if case.identity:
                self.cases[case.case_id] = case
            if case.identity and case.video and case.crop:
                self.crop_by_size[case.video.size] = case.crop


@dataclass(frozen=True)
class Mismatch:
    """A difference between two `ScoringConditions`."""

    parameter: MismatchParameter
    first_value: object = None  # the value in the first `ScoringConditions`; None for a digest
    second_value: object = None
    case_ids: tuple[str, ...] | None = None  # the affected cases; None for all
    metric: str | None = None  # the affected metric; None for all
    setting: str | None = None  # the key in that metric's settings


def _find_first_case_difference(
    first_case: CaseInfo, second_case: CaseInfo
) -> tuple[MismatchParameter, object, object] | None:
    """Return the first differing parameter and its value in each case, or None if all match."""
    if first_case.video and second_case.video:
        if first_case.video.size != second_case.video.size:
            return "frame size", first_case.video.size, second_case.video.size
        if first_case.video.frames != second_case.video.frames:
            return "clip length", first_case.video.frames, second_case.video.frames
    if first_case.identity != second_case.identity:
        return "ground truth", None, None
    return None


def _iter_case_mismatches(
    first_conditions: ScoringConditions, second_conditions: ScoringConditions
) -> Iterator[Mismatch]:
    """Yield the ground-truth and annotation mismatches of the cases that both arguments contain."""
    case_ids_by_difference, reannotated_case_ids = defaultdict(list), []
    for case_id, case in second_conditions.cases.items():
        if case_id not in first_conditions.cases:
            continue
        if difference := _find_first_case_difference(first_conditions.cases[case_id], case):
            case_ids_by_difference[difference].append(case_id)
        annotation_digests = (
            first_conditions.cases[case_id].annotation_digest,
            case.annotation_digest,
        )
        if all(annotation_digests) and annotation_digests[0] != annotation_digests[1]:
            reannotated_case_ids.append(case_id)
    for (parameter, first_value, second_value), case_ids in case_ids_by_difference.items():
        yield Mismatch(parameter, first_value, second_value, tuple(case_ids))
    for metric_name, settings in first_conditions.protocol.settings.items():
        if reannotated_case_ids and receives_case(settings):
            yield Mismatch("annotations", case_ids=tuple(reannotated_case_ids), metric=metric_name)


def _iter_crop_mismatches(
    first_conditions: ScoringConditions, second_conditions: ScoringConditions
) -> Iterator[Mismatch]:
    """Yield a mismatch for each frame size whose crop differs between the two conditions."""
    for size, crop in second_conditions.crop_by_size.items():
        if first_conditions.crop_by_size.get(size, crop) != crop:
            cases = [case for case in first_conditions.cases.values() if case.video]
            case_ids = (case.case_id for case in cases if case.video and case.video.size == size)
            yield Mismatch("crop", first_conditions.crop_by_size[size], crop, tuple(case_ids))


def _iter_setting_mismatches(
    first_protocol: ScoringProtocol, second_protocol: ScoringProtocol
) -> Iterator[Mismatch]:
    """Yield a mismatch for each differing setting of a metric that both protocols contain."""
    for metric_name, second_settings in second_protocol.settings.items():
        first_settings = first_protocol.settings.get(metric_name, second_settings)
        for key in dict.fromkeys(["version", *first_settings, *second_settings]):
            if first_settings.get(key) != second_settings.get(key):
                setting_values = first_settings.get(key, "unset"), second_settings.get(key, "unset")
                yield Mismatch("setting", *setting_values, metric=metric_name, setting=key)


def _iter_sampling_mismatches(
    first_protocol: ScoringProtocol, second_protocol: ScoringProtocol
) -> Iterator[Mismatch]:
    """Yield a mismatch for each metric of `first_protocol` that sampled other frames.

    A score has one list of sampled frames, which all of its metrics share.
    """
    first_offsets, second_offsets = (
        {
            metric_name: settings.get(SAMPLE_OFFSET_KEY, "unset")
            for metric_name, settings in protocol.settings.items()
            if SAMPLED_FRAMES_KEY in settings
        }
        for protocol in (first_protocol, second_protocol)
    )
    for metric_name, first_offset in first_offsets.items():
        if metric_name not in second_offsets:
            for second_offset in set(second_offsets.values()) - {first_offset}:
                yield Mismatch(
                    "setting", first_offset, second_offset, None, metric_name, SAMPLE_OFFSET_KEY
                )


def find_mismatches(
    first_conditions: ScoringConditions, second_conditions: ScoringConditions
) -> list[Mismatch]:
    """Return the differences between `first_conditions` and `second_conditions`.

    They are ordered by category: frame step, protocol, case inputs, crop and metric settings.
    """
    frame_steps = first_conditions.protocol.frame_step, second_conditions.protocol.frame_step
    if frame_steps[0] != frame_steps[1]:  # all case identities and settings then differ too
        return [Mismatch("frame step", *frame_steps)]
    protocol_names = first_conditions.protocol.name, second_conditions.protocol.name
    return [
        *(
            [Mismatch("protocol", *protocol_names)]
            if protocol_names[0] != protocol_names[1]
            else []
        ),
        *_iter_case_mismatches(first_conditions, second_conditions),
        *_iter_crop_mismatches(first_conditions, second_conditions),
        *_iter_setting_mismatches(first_conditions.protocol, second_conditions.protocol),
        *_iter_sampling_mismatches(first_conditions.protocol, second_conditions.protocol),
    ]
