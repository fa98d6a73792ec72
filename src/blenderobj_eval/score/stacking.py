"""Detect a prediction that tiles several videos, such as the source and the model's output."""

from dataclasses import dataclass

import numpy as np

from ..dataset.case import Case
from ..geometry.poses import FloatArray
from ..image_types import ImageSize
from ..runs.resize import ResizeSpec, compute_common_crop, crop_image
from ..storage.video import Image

_ASPECT_RATIO_RELATIVE_TOLERANCE = 0.06
_THUMBNAIL_SIZE_PX = 32, 32
_MIN_PANEL_CORRELATION = 0.6
_MIN_CORRELATION_GAIN = 0.2  # the correlation of a panel minus the correlation of the whole frame
_MIN_NORM_PRODUCT = 1e-9  # in squared 8-bit levels; avoids division by zero for a uniform image


@dataclass(frozen=True)
class PanelLayout:
    """A grid of videos within one frame."""

    description: str  # the grid's aspect ratio relative to one panel, for error messages
    row_count: int
    column_count: int


_PANEL_LAYOUTS = (
    PanelLayout("twice as wide", row_count=1, column_count=2),
    PanelLayout("three times as wide", row_count=1, column_count=3),
    PanelLayout("twice as tall", row_count=2, column_count=1),
)


def find_panel_layout(size: ImageSize, reference_size: ImageSize) -> PanelLayout | None:
    """Return the panel layout that has the aspect ratio of `size`, or None if there is none.

    Each panel is assumed to have the aspect ratio of `reference_size`.
    """
    relative_aspect_ratio = (size[0] / size[1]) / (reference_size[0] / reference_size[1])
    for panel_layout in _PANEL_LAYOUTS:
        if (
            abs(relative_aspect_ratio * panel_layout.row_count / panel_layout.column_count - 1)
            < _ASPECT_RATIO_RELATIVE_TOLERANCE
        ):
            return panel_layout
    return None


def _correlate_images(first_image: Image, second_image: Image) -> float:
    """Return the zero-mean normalized cross-correlation of the two images' thumbnails."""
    from PIL import Image as PillowImage

    centered_vectors: list[FloatArray] = []
    for image in (first_image, second_image):
        thumbnail = PillowImage.fromarray(image).resize(
            _THUMBNAIL_SIZE_PX, PillowImage.Resampling.BOX
        )
        pixels = np.asarray(thumbnail, np.float64)
        centered_vectors.append((pixels - pixels.mean(axis=(0, 1))).ravel())
    first_vector, second_vector = centered_vectors
    norm_product = float(np.linalg.norm(first_vector) * np.linalg.norm(second_vector))
    return float(first_vector @ second_vector) / max(norm_product, _MIN_NORM_PRODUCT)


def has_panels(
    frame: Image, panel_layout: PanelLayout, resize_spec: ResizeSpec, case: Case
) -> bool:
    """Return whether the prediction's first `frame` consists of the panels in `panel_layout`.

    Each panel is correlated with frame 0 of the source and the target of `case`. The highest
    correlation must exceed `_MIN_PANEL_CORRELATION`. It must also exceed the correlation of the
    whole frame, resized by `resize_spec`, by `_MIN_CORRELATION_GAIN`.
    """
    crop = compute_common_crop([resize_spec])
    ground_truth_frame = next(case.target.iter_images([0]))
    reference_frames = [ground_truth_frame]
    if case.has_source:
        reference_frames.append(next(case.source.iter_images([0])))
    panel_images = [
        panel
        for row in np.array_split(frame, panel_layout.row_count, axis=0)
        for panel in np.array_split(row, panel_layout.column_count, axis=1)
    ]
    panel_correlation = max(
        _correlate_images(panel, reference_frame)
        for panel in panel_images
        for reference_frame in reference_frames
    )
    resized_frame = resize_spec.resample_frame(frame, crop)
    frame_correlation = max(
        _correlate_images(resized_frame, crop_image(reference_frame, crop))
        for reference_frame in reference_frames
        if reference_frame.shape == ground_truth_frame.shape
    )
    correlation_threshold = max(_MIN_PANEL_CORRELATION, frame_correlation + _MIN_CORRELATION_GAIN)
    return panel_correlation > correlation_threshold
