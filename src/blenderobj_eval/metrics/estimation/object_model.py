"""Model a scene's objects from the ground truth, as surface points and Lab color histograms."""

from dataclasses import dataclass
from functools import cached_property, lru_cache

import cv2
import numpy as np
from numpy.typing import NDArray

from ...dataset.object_poses import ObjectPoses
from ...geometry import intrinsics, poses
from ..downsampling import (
    LOW_RESOLUTION_WIDTH_PX,
    MEDIUM_RESOLUTION_WIDTH_PX,
    GroundTruthView,
    get_downsampling_factor,
    get_low_resolution_view,
    get_medium_resolution_view,
)
from ..frame_context import (
    SAMPLED_FRAME_COUNT,
    GroundTruthContext,
    GroundTruthFrame,
    HashedClip,
    read_uncropped_frame,
    select_sampled_frames,
)
from .color_model import COLOR_BIN_COUNT, SparseHistograms, compute_color_bins

_AUGMENTATION_BLUR_SIGMA_PX = 0.75  # at an image width of `LOW_RESOLUTION_WIDTH_PX`
_DEFAULT_PIXEL_SIZE_M = 0.01  # applies if no frame has a visible object


@dataclass(frozen=True)
class _Observation:
    """The objects' surface points and colors in one or more ground-truth frames."""

    points: NDArray[np.float64]  # (n, 3), each in the coordinate frame of its object
    object_indices: NDArray[np.intp]  # (n,)
    # The length that one pixel covers on the objects, at an image width of `LOW_RESOLUTION_WIDTH_PX`. It is
    # 0 if no object is visible.
    pixel_size_m: float
    histograms: NDArray[np.float64]  # (1 + object, bin): pixel counts, with the background first


def _extract_observation(
    frame: GroundTruthFrame, object_poses: ObjectPoses, source_index: int
) -> _Observation:
    """Return the object points and color histograms of `frame`.

    The objects have the poses `object_poses.T_world_object[source_index]`.
    """
    view = get_medium_resolution_view(frame)
    downsampling_factor = get_downsampling_factor(frame, MEDIUM_RESOLUTION_WIDTH_PX)
    resolution_scale = get_downsampling_factor(frame, LOW_RESOLUTION_WIDTH_PX) / downsampling_factor
    labels = object_poses.labels_by_instance_id.take(view.instance_map).astype(np.intp)

    rows, columns = np.nonzero((labels > 0) & (view.depth_m > 0))
    depths_m = view.depth_m[rows, columns].astype(np.float64)
    object_indices = labels[rows, columns] - 1
    full_size_pixels = (
        np.stack([columns, rows], -1) * downsampling_factor + downsampling_factor // 2
    )
    points_camera = intrinsics.unproject_pixels(frame.K, full_size_pixels, depths_m)
    T_object_world = poses.invert_pose(object_poses.T_world_object[source_index])
    T_object_camera = T_object_world @ view.T_world_camera

    histograms = np.zeros((1 + len(object_poses.instance_ids)) * COLOR_BIN_COUNT)
    # A prediction may be blurrier than the ground truth, which mixes an object's colors.
    blurred_image = cv2.GaussianBlur(
        view.image, (0, 0), _AUGMENTATION_BLUR_SIGMA_PX * resolution_scale
    )
    for image in (view.image, blurred_image):
        flat_indices = (
            labels * COLOR_BIN_COUNT + compute_color_bins(image, resolution_scale)
        ).ravel()
        histograms += np.bincount(flat_indices, minlength=len(histograms))
    return _Observation(
        points=poses.transform_points(T_object_camera[object_indices], points_camera),
        object_indices=object_indices,
        pixel_size_m=float(np.median(depths_m)) * resolution_scale / view.K[0, 0]
        if len(depths_m)
        else 0,
        histograms=np.reshape(histograms, (-1, COLOR_BIN_COUNT)),
    )


def _merge_observations(observations: list[_Observation]) -> _Observation:
    """Merge `observations`: sum their histograms, and keep one point per object and voxel.

    The voxel side is the median `pixel_size_m` of the observations.
    """
    points = np.concatenate([observation.points for observation in observations])
    object_indices = np.concatenate([observation.object_indices for observation in observations])
    histograms = np.sum([observation.histograms for observation in observations], axis=0)
    pixel_sizes_m = [
        observation.pixel_size_m for observation in observations if observation.pixel_size_m
    ]
    pixel_size_m = float(np.median(pixel_sizes_m or [_DEFAULT_PIXEL_SIZE_M]))
    voxel_coordinates = np.floor(points / pixel_size_m).astype(np.int64) & 0xFFFF
    voxel_keys = (
        object_indices << 48
        | voxel_coordinates[:, 0] << 32
        | voxel_coordinates[:, 1] << 16
        | voxel_coordinates[:, 2]
    )
    _, point_indices = np.unique(voxel_keys, return_index=True)
    return _Observation(
        points[point_indices], object_indices[point_indices], pixel_size_m, histograms
    )


@lru_cache(maxsize=4)
def _extract_source_observation(source: HashedClip) -> _Observation:
    """Return the merged observations of the sampled frames of `source`."""
    object_poses = source.clip.rigid_object_poses
    observations = [
        _extract_observation(read_uncropped_frame(source, index), object_poses, index)
        for index in select_sampled_frames(source.clip.frame_count)
    ]
    return _merge_observations(observations)


@dataclass(frozen=True)
class ObjectModel:
    """The shapes and colors of the objects, in the order of the source's `instance_ids`."""

    instance_ids: tuple[int, ...]
    points: NDArray[np.float32]  # (n, 3) on the surfaces, each in the frame of its object
    object_indices: NDArray[np.intp]  # (n,)
    spacing_m: float  # the distance between neighboring points
    occluder_points_world: NDArray[np.float32]  # (m, 3): background that may occlude an object
    histograms: SparseHistograms

    @cached_property
    def centroids(self) -> NDArray[np.float64]:
        """The mean point of each object in its coordinate frame, with shape (object, 3)."""
        object_count = len(self.instance_ids)
        coordinate_sums = [
            np.bincount(self.object_indices, coordinates, object_count)
            for coordinates in self.points.T
        ]
        point_counts = np.bincount(self.object_indices, minlength=object_count)
        return np.transpose(coordinate_sums / np.maximum(point_counts, 1))


def _extract_occluder_points(view: GroundTruthView) -> NDArray[np.float32]:
    """Return the world points of the background that is nearer than the farthest object pixel."""
    max_depth_m = view.depth_m[view.instance_map > 0].max(initial=0)
    occluder_mask = (view.instance_map == 0) & (view.depth_m > 0) & (view.depth_m < max_depth_m)
    points = intrinsics.unproject_pixels(
        view.K, np.argwhere(occluder_mask)[:, ::-1], view.depth_m[occluder_mask]
    )
    return poses.transform_points(view.T_world_camera, points).astype(np.float32)


def build_object_model(context: GroundTruthContext) -> ObjectModel:
    """Build the `ObjectModel` from `context.ground_truth` and the sampled source frames.

    Call this function through `context.get_cached`, so that all metrics share the result.
    """
    object_poses = context.clip_pair.object_poses
    assert object_poses
    source_observation = _extract_source_observation(context.clip_pair.source)
    target_observation = _extract_observation(
        context.ground_truth, object_poses, context.source_index
    )
    merged_observation = _merge_observations([source_observation, target_observation])
    return ObjectModel(
        instance_ids=tuple(object_poses.instance_ids.tolist()),
        points=merged_observation.points.astype(np.float32),
        object_indices=merged_observation.object_indices,
        spacing_m=merged_observation.pixel_size_m,
        occluder_points_world=_extract_occluder_points(
            get_low_resolution_view(context.ground_truth)
        ),
        histograms=SparseHistograms.from_pixel_counts(
            source_observation.histograms / SAMPLED_FRAME_COUNT + target_observation.histograms
        ),
    )
