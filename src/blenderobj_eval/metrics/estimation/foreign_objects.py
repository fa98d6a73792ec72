"""Count foreign objects: regions that cover the seen background with colors it does not have.

Lengths and areas in pixels refer to frames downsampled to about `LOW_RESOLUTION_WIDTH_PX`.
"""

import cv2
import numpy as np

from ..downsampling import LOW_RESOLUTION_WIDTH_PX, downsample_seen_mask, get_low_resolution_view
from ..frame_context import PredictedFrame
from .comparison import align_images
from .consistency import compare_background_patches
from .objects import render_estimated_labels
from .patches import convert_to_gray

# A pixel is foreign if a color channel is this far outside the range of its neighborhood, after
# the pixel's brightness is corrected by at most this factor. Local lighting is thus not foreign.
_MIN_COLOR_EXCESS, _MAX_BRIGHTNESS_FACTOR = 0.1, 1.35
_NEIGHBORHOOD_KERNEL = np.ones((7, 7), np.uint8)
_OBJECT_MARGIN_KERNEL = np.ones((9, 9), np.uint8)
_CLOSING_KERNEL, _OPENING_KERNEL = np.ones((3, 3), np.uint8), np.ones((5, 5), np.uint8)
_MIN_AREA_PX = 80
# Beyond these limits the background itself is wrong, which the consistency metric counts.
_MAX_FOREIGN_FRACTION, _MIN_REPRODUCED_FRACTION = 0.2, 0.5


def count_foreign_objects(prediction: PredictedFrame) -> int:
    """Return the number of solid foreign regions on the seen background of `prediction`."""
    reproduced_count, compared_count = prediction.get_cached(compare_background_patches)
    if reproduced_count < _MIN_REPRODUCED_FRACTION * compared_count:
        return 0
    images = prediction.get_cached(align_images)
    estimated_labels = prediction.get_cached(render_estimated_labels)
    object_mask = get_low_resolution_view(prediction.ground_truth).instance_map | cv2.remap(
        estimated_labels, images.coordinates, None, cv2.INTER_NEAREST
    )
    search_mask = prediction.context.get_cached(downsample_seen_mask, LOW_RESOLUTION_WIDTH_PX)
    search_mask = search_mask & images.in_view_mask
    search_mask &= cv2.dilate(object_mask, _OBJECT_MARGIN_KERNEL) == 0

    colors = images.predicted_image * np.float32(1 / 255)
    gains = convert_to_gray(images.expected_colors) / np.maximum(convert_to_gray(colors), 1 / 255)
    colors *= gains.clip(1 / _MAX_BRIGHTNESS_FACTOR, _MAX_BRIGHTNESS_FACTOR)[..., None]
    lower_bounds = cv2.erode(images.expected_colors, _NEIGHBORHOOD_KERNEL) - _MIN_COLOR_EXCESS
    upper_bounds = cv2.dilate(images.expected_colors, _NEIGHBORHOOD_KERNEL) + _MIN_COLOR_EXCESS
    is_foreign = search_mask & (cv2.inRange(colors, lower_bounds, upper_bounds) == 0)
    if np.count_nonzero(is_foreign) > _MAX_FOREIGN_FRACTION * np.count_nonzero(search_mask):
        return 0
    region_mask = cv2.morphologyEx(is_foreign.view(np.uint8), cv2.MORPH_CLOSE, _CLOSING_KERNEL)
    region_mask = cv2.morphologyEx(region_mask, cv2.MORPH_OPEN, _OPENING_KERNEL)
    _, _, statistics, _ = cv2.connectedComponentsWithStats(region_mask)
    return int(np.count_nonzero(statistics[1:, cv2.CC_STAT_AREA] >= _MIN_AREA_PX))
