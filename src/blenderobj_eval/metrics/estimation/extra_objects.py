"""Count extra objects: foreign objects, and copies, which have an object's shape and colors.

An invented background often has one of an object's colors, so a copy must match in both respects.
Lengths and areas in pixels refer to frames downsampled to about `LOW_RESOLUTION_WIDTH_PX`.
"""

from collections.abc import Iterable
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from ...geometry.poses import FloatArray
from ..frame_context import GroundTruthContext, PredictedFrame
from .color_transform import convert_to_lab
from .foreign_objects import count_foreign_objects
from .objects import (
    OBJECT_LABEL,
    RING_LABEL,
    TemplateMatch,
    match_ground_truth_objects,
    match_objects,
    render_estimated_labels,
    render_requested_labels,
    segment_object,
)
from .silhouettes import SilhouetteMatcher, create_ground_truth_matcher, create_prediction_matcher

_MIN_RELATIVE_IOU = 0.68  # a copy has this fraction of the object's IoU in the ground truth
# An object's copies are not counted if the ground truth itself has one with this relative IoU.
_MIN_DISTRACTOR_RELATIVE_IOU = 0.5
# The limit on the distance between two regions' means and standard deviations in Lab. Lightness
# has a lower weight, since it depends on the lighting.
_MAX_COLOR_DISTANCE, _LAB_WEIGHTS = 12.0, np.array([0.6, 1, 1])
_COPY_SCALES = 1, 0.7, 1.4
_MIN_COPY_AREA_PX = 45
_MAX_COPY_COUNT = 8  # for each object and scale
_MARGIN_KERNEL = np.ones((5, 5), np.uint8)


class _CopyFinder:
    """Searches the image of `matcher` for copies of its objects. No pixel is used twice.

    The search omits the silhouettes in `label_map`, and the positions of `matches`.
    """

    def __init__(
        self,
        matcher: SilhouetteMatcher,
        label_map: NDArray[np.uint8],
        matches: Iterable[TemplateMatch | None],
    ) -> None:
        self._matcher = matcher
        self._padded_image = self._pad_image(matcher.image)
        is_explained = np.pad(label_map > 0, matcher.search_radius_px)
        for match in filter(None, matches):
            is_explained[match.padded_box] |= match.labels == OBJECT_LABEL
        self._search_mask = np.pad(np.ones(label_map.shape, bool), matcher.search_radius_px)
        self._search_mask &= cv2.dilate(is_explained.view(np.uint8), _MARGIN_KERNEL) == 0

    def _pad_image(self, image: Any) -> Any:
        padding_px = [self._matcher.search_radius_px] * 4
        return cv2.copyMakeBorder(image, *padding_px, cv2.BORDER_REPLICATE)

    def _compute_color_statistics(self, box: tuple[slice, slice], labels: Any) -> FloatArray:
        """Return the weighted Lab mean and standard deviation of the template `labels` at `box`."""
        colors = convert_to_lab(self._padded_image[box][labels == OBJECT_LABEL] / np.float32(255))
        return _LAB_WEIGHTS * np.array([colors.mean(0), colors.std(0)])

    def count_copies(self, original: TemplateMatch, min_iou: float) -> int:
        """Return the number of copies of `original` whose IoU is at least `min_iou`."""
        radius_px = self._matcher.search_radius_px
        probabilities = self._matcher.padded_probability_maps[original.object_index]
        segmentation = segment_object(probabilities[radius_px:-radius_px, radius_px:-radius_px])
        segmentation = self._pad_image(segmentation.view(np.uint8))
        copy_count = 0
        for scale in _COPY_SCALES:
            labels = cv2.resize(
                original.labels, None, fx=scale, fy=scale, interpolation=cv2.INTER_NEAREST
            )
            for _ in range(_MAX_COPY_COUNT):
                box = self._find_best_box(labels, segmentation, min_iou)
                if box is None:
                    break
                color_difference = self._compute_color_statistics(
                    box, labels
                ) - self._compute_color_statistics(original.padded_box, original.labels)
                if np.linalg.norm(color_difference) > _MAX_COLOR_DISTANCE:
                    break
                object_mask = (labels == OBJECT_LABEL).view(np.uint8)
                self._search_mask[box] &= cv2.dilate(object_mask, _MARGIN_KERNEL) == 0
                copy_count += 1
        return copy_count

    def _find_best_box(
        self, labels: Any, segmentation: Any, min_iou: float
    ) -> tuple[slice, slice] | None:
        """Return the position of the template `labels` with the best IoU, if it reaches `min_iou`."""
        object_mask, candidate_mask = labels == OBJECT_LABEL, segmentation & self._search_mask
        area_px, (height, width) = np.count_nonzero(object_mask), labels.shape
        is_possible = (
            area_px >= _MIN_COPY_AREA_PX
            and np.less_equal(labels.shape, segmentation.shape).all()
            and np.count_nonzero(candidate_mask) >= min_iou * area_px
        )
        if not is_possible:
            return None
        true_positive_counts = _count_overlaps(candidate_mask, object_mask)
        if true_positive_counts.max() < min_iou * area_px:
            return None
        false_positive_counts = _count_overlaps(segmentation, labels == RING_LABEL)
        ious = true_positive_counts / (area_px + false_positive_counts)
        _, best_iou, _, (left, top) = cv2.minMaxLoc(ious)
        return np.s_[top : top + height, left : left + width] if best_iou >= min_iou else None


def _count_overlaps(image_mask: Any, template_mask: Any) -> NDArray[np.float32]:
    """Return the area of the intersection for each position of `template_mask` in `image_mask`."""
    masks = image_mask.astype(np.float32), template_mask.astype(np.float32)
    return np.rint(cv2.matchTemplate(*masks, cv2.TM_CCORR))


def _has_distractor(context: GroundTruthContext, instance_id: int) -> bool:
    """Return whether the ground truth's background resembles the object `instance_id`."""
    match_by_instance_id = context.get_cached(match_ground_truth_objects)
    finder = _CopyFinder(
        context.get_cached(create_ground_truth_matcher),
        context.get_cached(render_requested_labels),
        match_by_instance_id.values(),
    )
    original = match_by_instance_id[instance_id]
    assert original
    return finder.count_copies(original, _MIN_DISTRACTOR_RELATIVE_IOU * original.iou) > 0


def _count_object_copies(prediction: PredictedFrame) -> int:
    """Return the number of copies in `prediction` of the objects that were found in it."""
    original_by_instance_id = {
        instance_id: match.template_match
        for instance_id, match in prediction.get_cached(match_objects).items()
        if match and match.template_match
    }
    finder = _CopyFinder(
        prediction.get_cached(create_prediction_matcher),
        prediction.get_cached(render_estimated_labels),
        original_by_instance_id.values(),
    )
    expected_matches = prediction.context.get_cached(match_ground_truth_objects)
    extra_count = 0
    for instance_id, original in original_by_instance_id.items():
        expected_match = expected_matches[instance_id]
        assert expected_match
        min_iou = _MIN_RELATIVE_IOU * expected_match.iou
        copy_count = finder.count_copies(original, min_iou) if original.iou >= min_iou else 0
        if copy_count and not prediction.context.get_cached(_has_distractor, instance_id):
            extra_count += copy_count
    return extra_count


def count_extra_objects(prediction: PredictedFrame) -> int:
    """Return the number of copies or of foreign objects in `prediction`, whichever is larger.

    A copy may also be a foreign object. A displaced object is not found, so it counts as missing
    and not also as an extra object.
    """
    matches = prediction.get_cached(match_objects).values()
    missing_count = sum(match is not None and not match.template_match for match in matches)
    return max(_count_object_copies(prediction), count_foreign_objects(prediction) - missing_count)
