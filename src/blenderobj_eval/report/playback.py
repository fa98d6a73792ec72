"""Select the playback frame rate of a case, and align its source frames with its target frames."""

from collections.abc import Iterator, Sequence

import numpy as np

from ..dataset.case import Case
from ..dataset.clip import Clip
from ..image_types import ImageSize
from ..runs.resize import Crop, crop_image
from ..storage.video import Image

DEFAULT_FPS = 24.0  # the playback rate of arrays and images, which store no frame rate


def get_playback_fps(clip: Clip) -> float:
    return clip.fps or DEFAULT_FPS


def is_source_aligned(case: Case) -> bool:
    """Return whether the source and target clips of `case` have equal size and frame count."""
    return (case.source.size, case.source.frame_count) == (
        case.target.size,
        case.target.frame_count,
    )


def map_target_to_source_indices(
    target_indices: Sequence[int], target_frame_count: int, source_frame_count: int
) -> list[int]:
    """Return the source frame index at the same relative time as each of `target_indices`.

    `target_frame_count` and `source_frame_count` are the frame counts of the two clips.
    """
    index_scale = (source_frame_count - 1) / max(target_frame_count - 1, 1)
    return [int(index * index_scale + 0.5) for index in target_indices]


def letterbox_image(image: Image, size: ImageSize, background_gray_level: int) -> Image:
    """Scale `image` to fit `size`, preserving its aspect ratio, and center it on a gray canvas.

    `background_gray_level` is the 8-bit value of the padding.
    """
    import cv2

    scale = min(size[0] / image.shape[1], size[1] / image.shape[0])
    width, height = max(1, round(image.shape[1] * scale)), max(1, round(image.shape[0] * scale))
    interpolation = cv2.INTER_AREA if scale < 1 else cv2.INTER_NEAREST_EXACT
    canvas = np.full((size[1], size[0], 3), background_gray_level, np.uint8)
    left, top = (size[0] - width) // 2, (size[1] - height) // 2
    resized_image = cv2.resize(image, (width, height), interpolation=interpolation)
    canvas[top : top + height, left : left + width] = resized_image
    return canvas


def read_source_frames(
    case: Case, target_indices: Sequence[int], crop: Crop, lossless: bool
) -> Iterator[Image]:
    """Yield the source frame to display beside each target frame in `target_indices`.

    The frames are cropped to `crop` only if `is_source_aligned(case)`. If `lossless` is true, they
    are read from the lossless video.
    """
    source_indices = map_target_to_source_indices(
        target_indices, case.target.frame_count, case.source.frame_count
    )
    is_aligned = is_source_aligned(case)
    for frame in case.source.iter_images(source_indices, lossless):
        yield crop_image(frame, crop) if is_aligned else frame
