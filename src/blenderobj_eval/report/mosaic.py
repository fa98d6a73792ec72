"""Render a case's preview as one video with a tile per view, so the views stay synchronized."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import repeat
from pathlib import Path
from typing import Any

import numpy as np

from ..dataset import layout
from ..dataset.case import Case
from ..dataset.clip import Clip
from ..image_types import ImageSize
from ..metrics.frame_context import (
    ClipPair,
    GroundTruthContext,
    PredictedFrame,
    compute_visibility_masks,
    read_ground_truth_frames,
)
from ..runs.resize import Crop, ResizeSpec
from ..storage import atomic_io, video
from ..storage.frame_files import FrameFile
from ..storage.video import Image
from . import overlays
from .playback import get_playback_fps, is_source_aligned, letterbox_image, read_source_frames

MAX_TILE_SIDE_PX = 416
MAX_DISPLAYED_PIXEL_ERROR = 96  # the colormap saturates at this difference, in 8-bit levels
_SMALL_TILE_MAX_SIDE_PX = 3 * MAX_TILE_SIDE_PX // 4
_DEFAULT_CRF = 25  # H.264 constant rate factor; a lower value means a higher quality
_SMALL_TILE_CRF = 18
_MAX_MOSAIC_PIXEL_COUNT = 3840 * 2160  # the largest frame that hardware decoders support
_TILE_PADDING_PX = 2  # prevents color bleeding between adjacent tiles
_UNSEEN_COLOR = 217, 70, 239
_OBJECT_OUTLINE_COLOR = 250, 204, 21
_OUTSIDE_MASK_COLOR = 0, 0, 0
_MASK_OUTLINE_COLOR = 34, 211, 238
_LETTERBOX_GRAY_LEVEL = 244  # matches the page's background


@dataclass(frozen=True)
class PredictionVideo:
    """The prediction file of one run for one case, and how to resize it to the ground truth."""

    run_name: str
    file: FrameFile
    resize_spec: ResizeSpec
    # Sampled frame index -> instance id -> whether the object was predicted correctly.
    object_correctness: dict[int, dict[int, bool]] = field(default_factory=dict)


@dataclass(frozen=True)
class ScoringConfig:
    """The scoring settings that also determine how a case is displayed."""

    crop: Crop
    lossless: bool  # whether to read the ground truth from its lossless video
    flicker: bool = False  # whether the flicker metric was scored


@cache
def _build_error_colormap() -> Any:
    """Return a (256, 1, 3) RGB lookup table: inferno, saturating at `MAX_DISPLAYED_PIXEL_ERROR`."""
    import cv2

    ramp = np.minimum(np.arange(256) * 255 // MAX_DISPLAYED_PIXEL_ERROR, 255).astype(np.uint8)
    return np.ascontiguousarray(cv2.applyColorMap(ramp[:, None], cv2.COLORMAP_INFERNO)[..., ::-1])


def render_error_map(
    prediction: Image, ground_truth: Image, resize_image: Callable[[Any], Any] = np.asarray
) -> Image:
    """Return a heat map of the absolute difference between two images, averaged over RGB.

    `resize_image` is applied to the difference, so downscaling doesn't hide high-frequency errors.
    """
    import cv2

    difference = resize_image(cv2.absdiff(prediction, ground_truth))
    mean_difference = cv2.transform(difference, np.full((1, 3), 1 / 3))
    return cv2.applyColorMap(mean_difference, _build_error_colormap())


def _compute_tile_size(crop: Crop, tile_count: int) -> ImageSize:
    """Return the size of each tile in a mosaic of `tile_count` tiles.

    The size of `crop` is downscaled to satisfy `MAX_TILE_SIDE_PX` and `_MAX_MOSAIC_PIXEL_COUNT`,
    and each side is rounded to an even number.
    """
    _, _, width, height = crop
    max_mosaic_scale = math.sqrt(_MAX_MOSAIC_PIXEL_COUNT / tile_count / width / height)
    scale = min(1, MAX_TILE_SIDE_PX / max(width, height), max_mosaic_scale)
    return max(2, round(width * scale / 2) * 2), max(2, round(height * scale / 2) * 2)


class _MosaicRenderer:
    """Lays out and renders the tiles of one case. The viewer's scripts look up tiles by name."""

    def __init__(
        self, case: Case, scoring_config: ScoringConfig, predictions: list[PredictionVideo]
    ) -> None:
        self.case, self.scoring_config, self.predictions = case, scoring_config, predictions
        self.has_depth = case.has_file(layout.DEPTH_FILE)
        self.has_instances = case.target.has_file(layout.INSTANCES_FILE)
        self.has_mask = case.has_file(layout.MASK_FILE_STEM)
        self.has_flicker = scoring_config.flicker and self.has_depth
        self.object_frame_indices = set[int]()  # the frames at which objects were scored
        if self.has_instances:
            for prediction in predictions:
                self.object_frame_indices.update(prediction.object_correctness)

        self.case_tile_names = ["source", "truth"] if case.has_source else ["truth"]
        if self.has_depth or self.has_instances or self.has_mask:
            self.case_tile_names.append("regions")
        self.run_tile_names = ["prediction", "error"]
        if self.has_flicker or self.object_frame_indices:
            self.run_tile_names.append("failures")
        tile_count = len(self.case_tile_names) + len(self.run_tile_names) * len(predictions)
        self.tile_size = width, height = _compute_tile_size(scoring_config.crop, tile_count)
        cell_width, cell_height = width + 2 * _TILE_PADDING_PX, height + 2 * _TILE_PADDING_PX
        self.cell_size = cell_width, cell_height
        column_count = math.ceil(math.sqrt(tile_count))
        self.cell_origins = [
            (index % column_count * cell_width, index // column_count * cell_height)
            for index in range(tile_count)
        ]
        # Sampled frame index -> instance id -> bounding box. Populated by `render_frames`.
        self._bounding_boxes: dict[str, dict[str, list[int]]] = {}
        self._previous_frames_by_run: dict[str, PredictedFrame] = {}

    def _resize_to_tile(self, image: Any, is_label_map: bool = False) -> Any:
        import cv2

        interpolation = cv2.INTER_NEAREST_EXACT if is_label_map else cv2.INTER_AREA
        return cv2.resize(image, self.tile_size, interpolation=interpolation)

    def _render_regions_tile(
        self, ground_truth_tile: Image, context: GroundTruthContext, instance_tile: Any
    ) -> Image:
        """Return `ground_truth_tile` overlaid with the mask, the unseen region and object outlines.

        `context` provides the mask and the unseen region. `instance_tile` is the instance map at
        the tile size, or None if the case has no instance map.
        """
        tile = overlays.convert_to_grayscale(ground_truth_tile)
        if context.ground_truth.mask is not None:
            mask = context.ground_truth.mask.astype(np.uint8)
            mask = self._resize_to_tile(mask, is_label_map=True)
            overlays.blend_color(tile, _OUTSIDE_MASK_COLOR, 1 - mask, opacity=0.7)
            tile[mask > 0] = ground_truth_tile[mask > 0]
            overlays.blend_color(tile, _MASK_OUTLINE_COLOR, overlays.compute_label_boundaries(mask))
        if self.has_depth:
            unseen_mask = compute_visibility_masks(context)[1].view(np.uint8)
            unseen_mask = self._resize_to_tile(unseen_mask, is_label_map=True)
            overlays.blend_color(tile, _UNSEEN_COLOR, unseen_mask, opacity=0.5)
        if self.has_instances:
            boundaries = overlays.compute_label_boundaries(instance_tile)
            overlays.blend_color(tile, _OBJECT_OUTLINE_COLOR, boundaries)
        return tile

    def _render_failures_tile(
        self,
        prediction_tile: Image,
        predicted_frame: PredictedFrame,
        prediction: PredictionVideo,
        instance_tile: Any,
    ) -> Image:
        """Return `prediction_tile` overlaid with flicker and with the correctness of each object.

        Flicker is measured between `predicted_frame` and the previous frame of `prediction`, so
        frames must be passed in order. Correctness is taken from the nearest sampled frame, and
        drawn on the objects of `instance_tile`, which is the instance map at the tile size.
        """
        tile = overlays.convert_to_grayscale(prediction_tile)
        previous_frame = self._previous_frames_by_run.get(prediction.run_name)
        self._previous_frames_by_run[prediction.run_name] = predicted_frame
        if self.has_flicker and previous_frame:
            tile = overlays.overlay_flicker(tile, predicted_frame, previous_frame)
        correctness_by_frame = prediction.object_correctness
        frame_index = predicted_frame.ground_truth.index
        if self.object_frame_indices and correctness_by_frame:
            nearest_index = min(correctness_by_frame, key=lambda index: abs(index - frame_index))
            overlays.draw_object_correctness(
                tile, instance_tile, correctness_by_frame[nearest_index]
            )
        return tile

    def _render_tiles(
        self, source_image: Any, context: GroundTruthContext, predicted_images: Sequence[Image]
    ) -> Iterator[Image]:
        """Yield the tiles of one frame in the order of `cell_origins`.

        `context` holds the ground-truth frame, and `predicted_images` holds one image for each of
        `self.predictions`. The objects' bounding boxes are stored in `self._bounding_boxes`.
        """
        ground_truth, instance_tile = context.ground_truth, None
        if self.has_instances:
            instance_tile = self._resize_to_tile(ground_truth.instance_map, is_label_map=True)
        if ground_truth.index in self.object_frame_indices:
            boxes_by_instance_id = overlays.compute_bounding_boxes(
                ground_truth.instance_map, self.tile_size
            )
            self._bounding_boxes[str(ground_truth.index)] = boxes_by_instance_id
        if self.case.has_source and is_source_aligned(self.case):
            yield self._resize_to_tile(source_image)
        elif self.case.has_source:
            yield letterbox_image(source_image, self.tile_size, _LETTERBOX_GRAY_LEVEL)
        ground_truth_tile = self._resize_to_tile(ground_truth.image)
        yield ground_truth_tile
        if "regions" in self.case_tile_names:
            yield self._render_regions_tile(ground_truth_tile, context, instance_tile)
        for prediction, image in zip(self.predictions, predicted_images, strict=True):
            image = prediction.resize_spec.resample_frame(image, self.scoring_config.crop)
            prediction_tile = self._resize_to_tile(image)
            yield prediction_tile
            yield render_error_map(image, ground_truth.image, self._resize_to_tile)
            if "failures" in self.run_tile_names:
                predicted_frame = PredictedFrame(image, context, {})
                yield self._render_failures_tile(
                    prediction_tile, predicted_frame, prediction, instance_tile
                )

    def render_frames(self) -> Iterator[Image]:
        """Yield the mosaic for each frame of the target clip."""
        import cv2

        case, target_clip, crop = self.case, self.case.target, self.scoring_config.crop
        frame_indices = range(target_clip.frame_count)
        source_images: Iterator[Any] = repeat(None, target_clip.frame_count)
        if case.has_source:
            source_images = read_source_frames(case, frame_indices, crop, lossless=False)
        frame_streams: list[Any] = [
            source_images,
            read_ground_truth_frames(
                target_clip, crop, frame_indices, frame_indices, self.scoring_config.lossless
            ),
            *(prediction.file.iter_frames() for prediction in self.predictions),
        ]
        cell_width, cell_height = self.cell_size
        width, height = np.max(self.cell_origins, axis=0) + self.cell_size
        clip_pair, context = ClipPair(case.source_clip, target_clip), None
        for source_image, ground_truth, *predicted_images in zip(*frame_streams, strict=False):
            context = GroundTruthContext(ground_truth, clip_pair, context)
            tiles = self._render_tiles(source_image, context, predicted_images)
            mosaic = np.zeros((height, width, 3), np.uint8)
            for (left, top), tile in zip(self.cell_origins, tiles, strict=True):
                cell = cv2.copyMakeBorder(tile, *[_TILE_PADDING_PX] * 4, cv2.BORDER_REPLICATE)
                mosaic[top : top + cell_height, left : left + cell_width] = cell
            context.previous = None  # allows the earlier frames to be garbage-collected
            yield mosaic
        for stream in frame_streams:
            # Exhaust the stream: a modified prediction file may be detected only at its end.
            deque(stream, maxlen=0)

    def build_metadata(self) -> dict[str, Any]:
        """Return the mosaic's layout and bounding boxes as JSON data for the viewer.

        The bounding boxes are complete only after `render_frames` is exhausted.
        """
        tile_origins = (
            [left + _TILE_PADDING_PX, top + _TILE_PADDING_PX] for left, top in self.cell_origins
        )
        case_tile_origins = {name: next(tile_origins) for name in self.case_tile_names}
        run_entries = []
        for prediction in self.predictions:
            run_tile_origins = {name: next(tile_origins) for name in self.run_tile_names}
            run_entries.append({"name": prediction.run_name, **run_tile_origins})
        overlay_flags = {
            "unseen": self.has_depth,
            "objects": self.has_instances,
            "mask": self.has_mask,
            "temporalError": self.has_flicker,
            "objectCorrectness": bool(self.object_frame_indices),
        }
        unaligned_source_format = None
        if self.case.has_source and not is_source_aligned(self.case):
            source_clip = self.case.source
            unaligned_source_format = {"size": source_clip.size, "frames": source_clip.frame_count}
        return {
            "size": list(self.tile_size),
            "fps": get_playback_fps(self.case.target),
            "unalignedSource": unaligned_source_format,
            "overlays": [name for name, is_drawn in overlay_flags.items() if is_drawn],
            "tiles": case_tile_origins,
            "runs": run_entries,
            "boxes": self._bounding_boxes,
        }


def write_mosaic_video(
    path: Path, case: Case, scoring_config: ScoringConfig, predictions: list[PredictionVideo]
) -> dict[str, Any]:
    """Write an H.264 preview of `case` and its `predictions` to `path`.

    Return the metadata for the viewer, including the tile size, tile origins and bounding boxes.
    """
    renderer = _MosaicRenderer(case.copy_without_cache(), scoring_config, predictions)
    # The viewer enlarges small tiles, so they need a higher quality.
    crf = _DEFAULT_CRF if max(renderer.tile_size) > _SMALL_TILE_MAX_SIDE_PX else _SMALL_TILE_CRF
    fps = get_playback_fps(renderer.case.target)
    video.write_h264(path, renderer.render_frames(), fps, crf=crf, preset="veryfast", g="16")
    return renderer.build_metadata()


def write_thumbnail(path: Path, clip: Clip) -> None:
    """Write the middle frame of `clip` as a JPEG of at most `MAX_TILE_SIDE_PX` per side."""
    from PIL import Image as PillowImage

    frame = next(clip.iter_images([clip.frame_count // 2], lossless=False))
    image = PillowImage.fromarray(frame)
    image.thumbnail((MAX_TILE_SIDE_PX, MAX_TILE_SIDE_PX))
    with atomic_io.write_atomically(path) as temporary_path:
        image.save(temporary_path, "JPEG", quality=85)
