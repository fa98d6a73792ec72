"""Downsampled frames, for the metrics that do not need the full resolution."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..dataset.clip import DepthMap
from ..geometry.downsampling import downsample_area, downsample_intrinsics, downsample_nearest
from ..geometry.poses import FloatArray, Poses
from ..storage.video import Image
from .frame_context import (
    GroundTruthContext,
    GroundTruthFrame,
    PredictedFrame,
    compute_visibility_masks,
)

# Frames are downsampled to about a half or a quarter of 832 pixels. A narrower image is not resized.
MEDIUM_RESOLUTION_WIDTH_PX, LOW_RESOLUTION_WIDTH_PX = 416, 208


@dataclass(frozen=True)
class GroundTruthView:
    """A downsampled ground-truth frame, with its camera."""

    image: Image
    depth_m: DepthMap
    instance_map: Any  # None if the clip has no instance ids
    K: FloatArray
    T_world_camera: Poses

    @cached_property
    def inverse_depth(self) -> DepthMap:
        """The reciprocal of `depth_m`: 0 for the sky, and negative where the depth is unknown."""
        return np.divide(1, self.depth_m, out=np.zeros_like(self.depth_m), where=self.depth_m != 0)

    @cached_property
    def homogeneous_pixels(self) -> NDArray[np.float32]:
        """Each pixel's (column, row, 1, inverse depth), the input of a reprojection matrix."""
        rows, columns = np.indices(self.depth_m.shape, np.float32)
        return np.dstack([columns, rows, np.ones_like(rows), self.inverse_depth])


def get_downsampling_factor(frame: GroundTruthFrame, width_px: int) -> int:
    """Return the integer factor that reduces the uncropped width of `frame` to about `width_px`."""
    return max(1, min(round(frame.clip.size[0] / width_px), *frame.image.shape[:2]))


def downsample_ground_truth(frame: GroundTruthFrame, width_px: int) -> GroundTruthView:
    """Return `frame` downsampled by an integer factor to a width of about `width_px`.

    Call this function through `frame.get_cached`, so that all metrics share the result.
    """
    downsampling_factor = get_downsampling_factor(frame, width_px)
    return GroundTruthView(
        downsample_area(frame.image, downsampling_factor),
        downsample_nearest(frame.depth_m, downsampling_factor),
        None
        if frame.instance_map is None
        else downsample_nearest(frame.instance_map, downsampling_factor),
        downsample_intrinsics(frame.K, downsampling_factor),
        frame.T_world_camera,
    )


def downsample_prediction(prediction: PredictedFrame, width_px: int) -> Image:
    """Return `prediction.image` downsampled by an integer factor to a width of about `width_px`.

    Call this function through `prediction.get_cached`, so that all metrics share the result.
    """
    downsampling_factor = get_downsampling_factor(prediction.ground_truth, width_px)
    return downsample_area(prediction.image, downsampling_factor)


def downsample_seen_mask(context: GroundTruthContext, width_px: int) -> NDArray[np.bool_]:
    """Return the mask of the pixels that the source shows, at a width of about `width_px`.

    Call this function through `context.get_cached`, so that all metrics share the result.
    """
    seen_mask = context.get_cached(compute_visibility_masks).visible_mask
    return downsample_nearest(seen_mask, get_downsampling_factor(context.ground_truth, width_px))


def get_low_resolution_view(frame: GroundTruthFrame) -> GroundTruthView:
    """Return `frame` downsampled to a width of about `LOW_RESOLUTION_WIDTH_PX`. The result is cached."""
    return frame.get_cached(downsample_ground_truth, LOW_RESOLUTION_WIDTH_PX)


def get_medium_resolution_view(frame: GroundTruthFrame) -> GroundTruthView:
    """Return `frame` downsampled to a width of about `MEDIUM_RESOLUTION_WIDTH_PX`. The result is cached."""
    return frame.get_cached(downsample_ground_truth, MEDIUM_RESOLUTION_WIDTH_PX)
