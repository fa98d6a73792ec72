"""Match each object's silhouette with a color segmentation of an image.

The silhouettes are rendered through the estimated camera at the estimated scene time. The
segmentation uses color histograms, so it is independent of the object's texture. Lengths and areas
in pixels refer to frames that are downsampled to a width of about `LOW_RESOLUTION_WIDTH_PX`.
"""

from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from ..downsampling import get_low_resolution_view
from ..frame_context import GroundTruthContext, PredictedFrame
from .align import CameraEstimate
from .camera import resolve_camera
from .silhouettes import (
    SilhouetteMatcher,
    correlate_mask,
    create_ground_truth_matcher,
    create_prediction_matcher,
)
from .time import resolve_source_index

_MIN_VISIBLE_AREA_PX = 30
OBJECT_LABEL, RING_LABEL = 1, 2
# An object is out of the estimated view if less than this fraction of its area remains.
_MIN_REMAINING_AREA_FRACTION = 0.4
_MIN_GROUND_TRUTH_IOU = 0.5  # an object with a lower IoU is not measurable
_MIN_FOUND_RELATIVE_IOU = 0.5  # an object with a lower relative IoU has no reliable position
_SMOOTHING_SIGMA_PX = 0.5
_MIN_OBJECT_PROBABILITY = 0.5  # a pixel with a higher probability is in the segmentation


@dataclass(frozen=True)
class TemplateMatch:
    """An object's silhouette, and its best position in an image within the search radius."""

    object_index: int  # the index into `ObjectModel.instance_ids`
    labels: Any  # `OBJECT_LABEL` on the object, `RING_LABEL` on the background around it, else 0
    area_px: int
    iou: float
    shift_px: NDArray[np.intp]  # (x, y), from the rendered position
    padded_box: tuple[slice, slice]  # the position in the image, after padding by the search radius


@dataclass(frozen=True)
class ObjectMatch:
    """The result for one measurable object of a prediction."""

    relative_iou: float  # the IoU in the prediction divided by the IoU in the ground truth
    template_match: TemplateMatch | None  # None if the object was not found


def segment_object(probabilities: NDArray[np.float32]) -> NDArray[np.bool_]:
    """Return the pixels that have an object's colors, from its probability map."""
    return cv2.GaussianBlur(probabilities, (0, 0), _SMOOTHING_SIGMA_PX) > _MIN_OBJECT_PROBABILITY


def _match_template(
    matcher: SilhouetteMatcher, label_map: NDArray[np.uint8], object_index: int
) -> TemplateMatch | None:
    """Match the object's silhouette in `label_map` with the image of `matcher`, if it has one."""
    mask, radius_px = (label_map == object_index + 1).view(np.uint8), matcher.search_radius_px
    x, y, width, height = cv2.boundingRect(mask)
    if not width:
        return None
    left, top = max(0, x - radius_px), max(0, y - radius_px)
    box = np.s_[top : y + height + radius_px, left : x + width + radius_px]
    kernel = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (2 * radius_px + 1, 2 * radius_px + 1))
    ring_mask = cv2.dilate(mask[box], kernel) & (label_map[box] == 0)
    labels = OBJECT_LABEL * mask[box] + RING_LABEL * ring_mask

    height, width = labels.shape
    search_box = np.s_[top : top + height + 2 * radius_px, left : left + width + 2 * radius_px]
    segmentation = segment_object(matcher.padded_probability_maps[object_index][search_box])
    true_positive_counts, area_px = correlate_mask(labels, OBJECT_LABEL, segmentation)
    false_positive_counts, _ = correlate_mask(labels, RING_LABEL, segmentation)
    ious = true_positive_counts / (area_px + false_positive_counts)
    row, column = np.unravel_index(ious.argmax(), ious.shape)
    return TemplateMatch(
        object_index,
        labels,
        area_px,
        iou=float(ious[row, column]),
        shift_px=np.array([column, row]) - radius_px,
        padded_box=np.s_[top + row : top + row + height, left + column : left + column + width],
    )


def render_requested_labels(context: GroundTruthContext) -> NDArray[np.uint8]:
    """Return the silhouettes in the requested view. Call it through `context.get_cached`."""
    camera = CameraEstimate(context.ground_truth.T_world_camera)
    matcher = context.get_cached(create_ground_truth_matcher)
    return matcher.render_labels(camera, context.source_index)


def render_estimated_labels(prediction: PredictedFrame) -> NDArray[np.uint8]:
    """Return the silhouettes in the estimated view. Call it through `prediction.get_cached`."""
    matcher = prediction.get_cached(create_prediction_matcher)
    return matcher.render_labels(resolve_camera(prediction), resolve_source_index(prediction))


def match_ground_truth_objects(context: GroundTruthContext) -> dict[int, TemplateMatch | None]:
    """Return the match of each visible object in the ground-truth image, by instance id.

    The value is None if the object is not measurable, because its colors do not separate it from
    its surroundings. Call this function through `context.get_cached`.
    """
    matcher = context.get_cached(create_ground_truth_matcher)
    label_map = context.get_cached(render_requested_labels)
    areas_px = np.bincount(get_low_resolution_view(context.ground_truth).instance_map.ravel())
    match_by_instance_id = {}
    for object_index, instance_id in enumerate(matcher.model.instance_ids):
        if 0 < instance_id < len(areas_px) and areas_px[instance_id] >= _MIN_VISIBLE_AREA_PX:
            match = _match_template(matcher, label_map, object_index)
            is_measurable = match is not None and match.iou >= _MIN_GROUND_TRUTH_IOU
            match_by_instance_id[instance_id] = match if is_measurable else None
    return match_by_instance_id


def match_objects(prediction: PredictedFrame) -> dict[int, ObjectMatch | None]:
    """Return the match in `prediction` for each key of `match_ground_truth_objects`.

    An object that the estimated camera does not see gets the median relative IoU of the others,
    since the camera metric counts that error. Call this function through `prediction.get_cached`.
    """
    matcher = prediction.get_cached(create_prediction_matcher)
    label_map = prediction.get_cached(render_estimated_labels)
    expected_matches = prediction.context.get_cached(match_ground_truth_objects)
    match_by_instance_id: dict[int, ObjectMatch | None] = dict.fromkeys(expected_matches)
    out_of_view_ids = []
    for instance_id, expected_match in expected_matches.items():
        if expected_match is None:
            continue
        match = _match_template(matcher, label_map, expected_match.object_index)
        if match is None or match.area_px < _MIN_REMAINING_AREA_FRACTION * expected_match.area_px:
            out_of_view_ids.append(instance_id)
            continue
        relative_iou = match.iou / expected_match.iou
        is_found = relative_iou >= _MIN_FOUND_RELATIVE_IOU
        match_by_instance_id[instance_id] = ObjectMatch(relative_iou, match if is_found else None)
    relative_ious = [match.relative_iou for match in match_by_instance_id.values() if match]
    for instance_id in out_of_view_ids:
        match_by_instance_id[instance_id] = ObjectMatch(float(np.median(relative_ious or 0)), None)
    return match_by_instance_id
