"""Draw overlays on preview frames: regions, flicker, and the correctness of each object."""

from collections.abc import Mapping
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from ..image_types import ImageSize
from ..metrics.frame_context import PredictedFrame
from ..storage.video import Image

Color = tuple[int, int, int]  # RGB
LabelMap = NDArray[np.uint8]  # (height, width); 0 is the background

MAX_DISPLAYED_TEMPORAL_ERROR = 0.5  # the overlay reaches `_MAX_FLICKER_OPACITY` at this value
_MAX_FLICKER_OPACITY = 0.8
_INCORRECT_FILL_OPACITY = 0.45
_FLICKER_COLOR = (37, 99, 255)
_INCORRECT_COLOR = (255, 45, 45)
_CORRECT_COLOR = (40, 220, 130)


def convert_to_grayscale(image: Image) -> Image:
    """Return the luma of `image` in all three channels."""
    import cv2

    return cv2.cvtColor(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB)


def compute_label_boundaries(label_map: LabelMap) -> LabelMap:
    """Return the morphological gradient of `label_map`: nonzero where the label changes."""
    import cv2

    return cv2.morphologyEx(label_map, cv2.MORPH_GRADIENT, np.ones((2, 2)))


def blend_color(image: Image, color: Color, mask: LabelMap, opacity: float = 1) -> None:
    """Alpha-blend `color` into `image` in place, where `mask` is nonzero."""
    import cv2

    blend_matrix = np.column_stack([np.eye(3) * (1 - opacity), np.multiply(color, opacity)])
    cv2.copyTo(cv2.transform(image, blend_matrix), mask, image)


@lru_cache(maxsize=1)
def _create_flicker_color_image(width: int, height: int) -> Image:
    return np.full((height, width, 3), _FLICKER_COLOR, np.uint8)


def overlay_flicker(
    image: Image, predicted_frame: PredictedFrame, previous_frame: PredictedFrame
) -> Image:
    """Return `image` with each tile tinted in proportion to its flicker.

    The flicker is measured between `previous_frame` and `predicted_frame`. `image` is a rendering
    of `predicted_frame` at any resolution.
    """
    import cv2

    from ..metrics.flow import compute_flicker_map

    flicker_per_tile, tile_side_px = compute_flicker_map(predicted_frame, previous_frame)
    height, width = image.shape[:2]
    prediction_height, prediction_width = predicted_frame.image.shape[:2]
    scale_x = prediction_width / width / tile_side_px
    scale_y = prediction_height / height / tile_side_px
    # The offsets align pixel centers with tile centers.
    tile_from_pixel = np.array([[scale_x, 0, scale_x / 2 - 0.5], [0, scale_y, scale_y / 2 - 0.5]])
    tile_opacity = _MAX_FLICKER_OPACITY * np.minimum(
        flicker_per_tile / MAX_DISPLAYED_TEMPORAL_ERROR, 1
    )
    opacity = cv2.warpAffine(
        tile_opacity.astype(np.float32),
        tile_from_pixel,
        (width, height),
        flags=cv2.INTER_NEAREST | cv2.WARP_INVERSE_MAP,
        borderMode=cv2.BORDER_REPLICATE,
    )
    return cv2.blendLinear(_create_flicker_color_image(width, height), image, opacity, 1 - opacity)


def draw_object_correctness(
    image: Image, instance_map: LabelMap, is_correct_by_id: Mapping[int, bool]
) -> None:
    """Outline the correctly predicted objects in `image`, and fill the others, in place.

    `instance_map` contains the instance id of each pixel. An object whose id is not a key of
    `is_correct_by_id` is not drawn.
    """
    import cv2

    lookup_tables = np.zeros((2, 256), np.uint8)  # row 0: incorrect ids; row 1: correct ids
    for instance_id, is_correct in is_correct_by_id.items():
        lookup_tables[int(is_correct), instance_id] = instance_id
    incorrect_instance_map, correct_instance_map = (
        cv2.LUT(instance_map, table) for table in lookup_tables
    )
    blend_color(image, _CORRECT_COLOR, compute_label_boundaries(correct_instance_map))
    blend_color(image, _INCORRECT_COLOR, incorrect_instance_map, _INCORRECT_FILL_OPACITY)
    blend_color(image, _INCORRECT_COLOR, compute_label_boundaries(incorrect_instance_map))


def compute_bounding_boxes(instance_map: LabelMap, size: ImageSize) -> dict[str, list[int]]:
    """Return the bounding box of each object in `instance_map`, keyed by instance id.

    A box is [left, top, width, height] in the pixels of an image of the given `size`.
    """
    from scipy.ndimage import find_objects

    scale_x, scale_y = size[0] / instance_map.shape[1], size[1] / instance_map.shape[0]
    boxes_by_instance_id = {}
    for instance_id, slices in enumerate(find_objects(instance_map), start=1):
        if slices:
            rows, columns = slices
            left, top = int(columns.start * scale_x), int(rows.start * scale_y)
            right, bottom = round(columns.stop * scale_x), round(rows.stop * scale_y)
            boxes_by_instance_id[str(instance_id)] = [left, top, right - left, bottom - top]
    return boxes_by_instance_id
