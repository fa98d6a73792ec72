"""Read and annotate the images of one case for a qualitative figure."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import repeat
from typing import Any

from ...dataset.case import Case
from ...execution.executor import prefetch_items
from ...image_types import ImageSize
from ...runs.resize import Crop, crop_image
from ...storage.video import Image
from .. import mosaic
from ..playback import is_source_aligned, letterbox_image, read_source_frames

MIN_ZOOM_SCALE = 2
_IMAGE_WIDTH_PER_OUTLINE_PX = 280  # the outline is 1 px thick per this many pixels of image width
_ZOOM_OUTLINE_COLOR = 255, 214, 10
_LETTERBOX_GRAY_LEVEL = 255


def compute_max_zoom_scale(zoom_box: Crop, crop: Crop) -> int:
    """Return the largest integer magnification for an inset that shows `zoom_box`.

    The inset must fit inside `crop` without overlapping `zoom_box`. Both boxes are (left, top,
    width, height) in ground-truth pixels.
    """
    left, top, width, height = zoom_box
    crop_left, crop_top, crop_width, crop_height = crop
    horizontal_margin = max(left - crop_left, crop_left + crop_width - left - width)
    vertical_margin = max(top - crop_top, crop_top + crop_height - top - height)
    max_non_overlapping_scale = max(horizontal_margin // width, vertical_margin // height)
    return min(crop_width // width, crop_height // height, max_non_overlapping_scale)


def _upscale_nearest_neighbor(image: Image, scale: int) -> Image:
    return image if scale == 1 else image.repeat(scale, axis=0).repeat(scale, axis=1)


@dataclass(frozen=True)
class FigureCase:
    """One case of a figure, with the predictions, frames and annotations to display."""

    case: Case
    predictions: list[mosaic.PredictionVideo]
    scoring_config: mosaic.ScoringConfig
    frame_indices: Sequence[int]  # sorted in ascending order
    zoom_box: Crop | None
    has_error_maps: bool
    has_source_row: bool  # True if any case of the figure has a source

    @property
    def crop(self) -> Crop:
        return self.scoring_config.crop

    @property
    def source_title(self) -> str:
        if not self.case.has_source:
            return "No source"
        has_equal_length = self.case.source.frame_count == self.case.target.frame_count
        return "Source" if has_equal_length else "Source (time-scaled)"

    def _draw_zoom_inset(self, image: Image) -> Image:
        """Return `image` with an inset that magnifies `zoom_box` by an integer factor.

        The inset is in the corner farthest from `zoom_box`. If `zoom_box` is None, `image` is
        returned unchanged.
        """
        if self.zoom_box is None:
            return image
        import cv2

        image_height, image_width = image.shape[:2]
        left, top, width, height = self.zoom_box
        left, top = left - self.crop[0], top - self.crop[1]
        # If possible, the inset covers at most 2/5 of the image's width and half of its height.
        preferred_scale = min(2 * image_width // 5 // width, image_height // 2 // height)
        max_scale = compute_max_zoom_scale(self.zoom_box, self.crop)
        scale = max(MIN_ZOOM_SCALE, min(preferred_scale, max_scale))
        inset = _upscale_nearest_neighbor(crop_image(image, (left, top, width, height)), scale)
        inset_height, inset_width = inset.shape[:2]
        inset_left = 0 if 2 * left + width > image_width else image_width - inset_width
        inset_top = 0 if 2 * top + height > image_height else image_height - inset_height

        color, thickness = _ZOOM_OUTLINE_COLOR, max(1, image_width // _IMAGE_WIDTH_PER_OUTLINE_PX)
        output_image = cv2.rectangle(image.copy(), (left, top, width, height), color, thickness)
        output_image[
            inset_top : inset_top + inset_height, inset_left : inset_left + inset_width
        ] = inset
        inset_box = inset_left, inset_top, inset_width, inset_height
        return cv2.rectangle(output_image, inset_box, color, thickness)

    def _draw_cell(self, image: Image, size: ImageSize) -> Image:
        """Draw the zoom inset on the cropped frame `image`, and upscale the result to `size`."""
        return _upscale_nearest_neighbor(self._draw_zoom_inset(image), size[0] // self.crop[2])

    def _draw_source_cell(self, image: Image | None, size: ImageSize) -> Image | None:
        if image is None:
            return None
        if is_source_aligned(self.case):
            return self._draw_cell(image, size)
        return letterbox_image(image, size, _LETTERBOX_GRAY_LEVEL)

    def read_columns(self, image_size: ImageSize) -> Iterator[list[Image | None]]:
        """Yield one figure column for each of `frame_indices`, as a list with one image per row.

        The source image is None if the figure has a source row but this case has no source.

        Args:
            image_size: The size of each image, which is an integer multiple of the crop's size.
        """
        case, frame_indices = self.case, self.frame_indices
        is_lossless = self.scoring_config.lossless
        source_images: Iterator[Any] = repeat(None, len(frame_indices))
        if case.has_source:
            source_images = read_source_frames(case, frame_indices, self.crop, is_lossless)
        image_streams = [source_images, case.target.iter_images(frame_indices, is_lossless)]
        image_streams += [
            prediction.file.iter_frames_at(frame_indices) for prediction in self.predictions
        ]
        image_streams = list(map(prefetch_items, image_streams))
        for source_image, ground_truth, *predicted_images in zip(*image_streams, strict=False):
            ground_truth = crop_image(ground_truth, self.crop)
            images = [ground_truth]
            for prediction, image in zip(self.predictions, predicted_images, strict=True):
                resampled_image = prediction.resize_spec.resample_frame(image, self.crop)
                images.append(resampled_image)
                if self.has_error_maps:
                    images.append(mosaic.render_error_map(resampled_image, ground_truth))
            source_cells = (
                [self._draw_source_cell(source_image, image_size)] if self.has_source_row else []
            )
            yield [*source_cells, *(self._draw_cell(image, image_size) for image in images)]
        for stream in image_streams:
            # Exhaust the stream: a modified prediction file may be detected only at its end.
            deque(stream, maxlen=0)
