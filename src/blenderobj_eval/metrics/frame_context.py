"""The input of a metric: one predicted frame, with the ground truth of that frame and its case."""

import hashlib
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import repeat
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from ..dataset import layout
from ..dataset.cases import compute_case_identity, find_source_indices
from ..dataset.clip import Clip, convert_depth_to_meters
from ..dataset.object_poses import ObjectPoses
from ..errors import DataError
from ..formatting import format_list
from ..geometry.intrinsics import compute_reprojection_matrix
from ..geometry.poses import FloatArray, Poses, invert_pose
from ..runs.resize import Crop, crop_image
from ..storage.video import Image

SAMPLED_FRAME_COUNT = 12


def select_sampled_frames(frame_count: int, case_id: str | None = None) -> list[int]:
    """Return one frame index from each of `SAMPLED_FRAME_COUNT` equal intervals of a clip.

    The offset within the intervals is a hash of `case_id`. So it is the same for every run, and
    over many cases every frame is equally likely to be sampled. Without `case_id`, the indices
    are the midpoints.
    """
    offset_frames = frame_count // 2
    if case_id is not None:
        offset_frames = int.from_bytes(hashlib.sha256(case_id.encode()).digest()) % frame_count
    indices = {
        (interval_index * frame_count + offset_frames) // SAMPLED_FRAME_COUNT
        for interval_index in range(SAMPLED_FRAME_COUNT)
    }
    return sorted(indices)


@dataclass
class _FrameCache:
    """Memoizes functions of one frame, so that all metrics and runs reuse their results."""

    _results_by_call: dict[Any, Any] = field(default_factory=dict, init=False)

    def get_cached[Value](self, function: Callable[..., Value], *arguments: Any) -> Value:
        """Return `function(self, *arguments)`, and compute it only on the first call."""
        cache_key = function, *arguments
        if cache_key not in self._results_by_call:
            self._results_by_call[cache_key] = function(self, *arguments)
        return self._results_by_call[cache_key]


@dataclass
class GroundTruthFrame(_FrameCache):
    """A frame of a clip, cropped to `crop`.

    `depth_m`, `instance_map` and `mask` are None unless they were requested and exist in `clip`.
    """

    clip: Clip
    index: int
    crop: Crop
    image: Image
    depth_m: Any  # (height, width)
    instance_map: Any  # (height, width); each pixel's instance id, or 0 for the background
    mask: NDArray[np.bool_] | None = None  # (height, width); True where pixels are scored

    @property
    def K(self) -> FloatArray:
        """The intrinsics of the cropped image."""
        return self.clip.K[self.index] - [[0, 0, self.crop[0]], [0, 0, self.crop[1]], [0, 0, 0]]

    @property
    def T_world_camera(self) -> Poses:
        return self.clip.T_world_camera[self.index]

    @property
    def scene_frame(self) -> int:
        return int(self.clip.scene_frames[self.index])


def read_ground_truth_frames(
    clip: Clip,
    crop: Crop,
    indices: Sequence[int],
    layer_indices: Container[int],
    lossless: bool = True,
) -> Iterator[GroundTruthFrame]:
    """Yield the frames of `clip` at `indices`, cropped to `crop`.

    For the frame indices in `layer_indices`, also read the depth map, the instance map and the
    mask, if the clip has those files. If `lossless` is False, read the images from the mp4.
    """
    requested_layer_indices = [index for index in indices if index in layer_indices]
    depth_maps = (
        clip.depths_m(requested_layer_indices) if clip.has_file(layout.DEPTH_FILE) else repeat(None)
    )
    instance_maps = (
        clip.instances(requested_layer_indices)
        if clip.has_file(layout.INSTANCES_FILE)
        else repeat(None)
    )
    masks = (
        clip.iter_masks(requested_layer_indices)
        if clip.has_file(layout.MASK_FILE_STEM)
        else repeat(None)
    )
    for index, image in zip(indices, clip.iter_images(indices, lossless), strict=True):
        layers: tuple[Any, ...] = None, None, None
        if index in layer_indices:
            layers = next(depth_maps), next(instance_maps), next(masks)
        depth_m, instance_map, mask = (
            None if layer is None else crop_image(layer, crop) for layer in layers
        )
        cropped_image = crop_image(image, crop)
        yield GroundTruthFrame(clip, index, crop, cropped_image, depth_m, instance_map, mask)


@dataclass(frozen=True)
class HashedClip:
    """A clip as a cache key. It compares by content digest, so a changed clip is a cache miss."""

    content_digest: str
    clip: Clip = field(compare=False)

    @classmethod
    def from_clip(cls, clip: Clip) -> "HashedClip":
        return cls(clip.compute_identity(verify_checksums=False), clip)


@lru_cache(maxsize=32)
def read_uncropped_frame(hashed_clip: HashedClip, index: int) -> GroundTruthFrame:
    """Return frame `index` of `hashed_clip` with its depth, instance map and mask.

    The result is cached, since several target clips share one source clip.
    """
    clip = hashed_clip.clip
    return next(read_ground_truth_frames(clip, (0, 0, *clip.size), [index], [index]))


@lru_cache(maxsize=2)
def _read_depth_video_mm(hashed_clip: HashedClip) -> NDArray[np.uint16]:
    """Return the depth maps of `hashed_clip` as (frame, height, width), in millimeters.

    The result is cached, since several target clips share one source clip.
    """
    clip = hashed_clip.clip
    depths_mm = np.empty((clip.frame_count, *clip.size[::-1]), np.uint16)
    for index, depth_mm in enumerate(clip.iter_video_frames(layout.DEPTH_FILE)):
        depths_mm[index] = depth_mm
    return depths_mm


class ClipPair:
    """A case's target clip, and its source clip if it has one."""

    def __init__(self, source: Clip | None, target: Clip) -> None:
        self._source = None if source is None else HashedClip.from_clip(source)
        self.target = HashedClip.from_clip(target)
        self.has_source = source is not None
        self.has_source_depth = source is not None and source.has_file(layout.DEPTH_FILE)
        if self.has_source and target.has_file(layout.TEMPORAL_MAPPING_FILE):
            _ = self.source_indices  # validates the temporal mappings, even if no metric reads them

    @property
    def source(self) -> HashedClip:
        """The source clip. Access raises `DataError` unless `has_source`."""
        if self._source is None:
            cause = "has no source clip; add sources with `import videos --source DIR`"
            raise DataError(self.target.clip.directory, cause)
        return self._source

    @property
    def case_digest(self) -> str:
        """The content digest of both clips. Recorded checksums are used without verification."""
        source_digest = self.source.content_digest if self.has_source else None
        return compute_case_identity(source_digest, self.target.content_digest)

    @cached_property
    def source_indices(self) -> list[int]:
        """The index of the source frame with the same scene time, for each target frame.

        Both clips must have a temporal mapping.
        """
        return find_source_indices(self.source.clip, self.target.clip).tolist()

    @cached_property
    def source_depths_mm(self) -> NDArray[np.uint16]:
        return _read_depth_video_mm(self.source)

    @cached_property
    def object_poses(self) -> ObjectPoses | None:
        """The poses of the rigid objects in each source frame.

        The poses come from the source clip, which covers every scene time. The value is None unless
        both clips have instance ids and object poses.
        """
        if not self.has_source:
            return None
        source, target = self.source.clip, self.target.clip
        for clip in (source, target):
            if not (
                clip.has_file(layout.INSTANCES_FILE) and clip.has_file(layout.OBJECT_POSES_FILE)
            ):
                return None
        target_ids = target.object_poses.instance_ids
        missing_ids = target_ids[~np.isin(target_ids, source.object_poses.instance_ids)]
        if len(missing_ids):
            raise DataError(
                target.get_path(layout.OBJECT_POSES_FILE),
                "has objects that are missing from the source clip "
                f"(instance_ids {format_list(missing_ids)}); run `validate` on the dataset",
            )
        return source.rigid_object_poses


@dataclass
class GroundTruthContext(_FrameCache):
    """The ground truth of one frame of one case. All runs use the same instance."""

    ground_truth: GroundTruthFrame
    clip_pair: ClipPair
    previous: "GroundTruthContext | None" = None  # set only while this frame is being measured
    case_id: str | None = None  # identifies the frame's case in error messages

    @property
    def source_index(self) -> int:
        """The index of the source frame that has this frame's scene time."""
        return self.clip_pair.source_indices[self.ground_truth.index]

    def compute_body_motions(self, source_indices: int | slice) -> Poses:
        """Return each rigid body's world motion from this frame to the frames `source_indices`.

        The shape is (…, body, 4, 4). Body 0 is the static background.
        """
        object_poses = self.clip_pair.object_poses
        if object_poses is None:
            return np.eye(4)[None]
        T_object_world = invert_pose(object_poses.T_world_object[self.source_index])
        object_motions = object_poses.T_world_object[source_indices] @ T_object_world
        return np.insert(object_motions, 0, np.eye(4), axis=-3)


def compute_body_labels(context: GroundTruthContext) -> NDArray[np.uint8]:
    """Return each pixel's rigid body index: 0 for the static background, or 1 + object index."""
    object_poses = context.clip_pair.object_poses
    if object_poses is None:
        return np.zeros(context.ground_truth.image.shape[:2], np.uint8)
    return object_poses.labels_by_instance_id.take(context.ground_truth.instance_map)


def compute_rigid_mask(context: GroundTruthContext) -> NDArray[np.bool_] | bool:
    """Return a mask that is False on deforming meshes, whose pixels cannot be tracked over time.

    Return True instead of a mask if no object deforms.
    """
    object_poses = context.clip_pair.object_poses
    if object_poses is None or not object_poses.deforming_ids:
        return True
    return ~np.isin(context.ground_truth.instance_map, object_poses.deforming_ids)


class VisibilityMasks(NamedTuple):
    """The (height, width) masks of the target pixels that are, and are not, visible in the source.

    A pixel of unknown depth is in neither mask.
    """

    visible_mask: NDArray[np.bool_]  # visible in the source frame with the same scene time
    disoccluded_mask: NDArray[np.bool_]  # occluded or out of view in that one source frame


def compute_visibility_masks(context: GroundTruthContext) -> VisibilityMasks:
    """Return the masks of target pixels visible and hidden in the source frame `source_index`."""
    from ..geometry import visibility

    frame = context.ground_truth
    source_clip = context.clip_pair.source.clip
    source_index = context.source_index
    source_depth_m = convert_depth_to_meters(context.clip_pair.source_depths_mm[source_index])
    target_view = frame.depth_m, frame.K, frame.T_world_camera
    source_view = (
        source_depth_m,
        source_clip.K[source_index],
        source_clip.T_world_camera[source_index],
    )
    return VisibilityMasks(*visibility.compute_visibility_masks(*target_view, *source_view))


def compute_never_seen_mask(context: GroundTruthContext) -> NDArray[np.bool_]:
    """Return the mask of the target pixels whose surface is visible in no source frame.

    `context.clip_pair.object_poses` must not be None.
    """
    from ..geometry import visibility

    frame, source_clip = context.ground_truth, context.clip_pair.source.clip
    T_source_world = invert_pose(source_clip.T_world_camera)[:, None]
    body_motions = context.compute_body_motions(slice(None))
    T_source_target = T_source_world @ body_motions @ frame.T_world_camera
    reprojection_matrices = compute_reprojection_matrix(
        source_clip.K[:, None], T_source_target, frame.K
    )
    disoccluded_mask = context.get_cached(compute_visibility_masks).disoccluded_mask
    return visibility.compute_never_seen_mask(
        disoccluded_mask & context.get_cached(compute_rigid_mask),
        frame.depth_m,
        context.get_cached(compute_body_labels),
        context.clip_pair.source_depths_mm,
        reprojection_matrices,
    )


class PixelStatisticsRequest(Protocol):
    """The fields of a `MetricSetup` that select which statistics the `pixels` module computes."""

    @property
    def ssim_window(self) -> str | None: ...
    @property
    def uses_regions(self) -> bool: ...


@dataclass
class PredictedFrame(_FrameCache):
    """A frame of a prediction, resampled onto the pixel grid of the ground truth."""

    image: Image
    context: GroundTruthContext
    setups: Mapping[str, PixelStatisticsRequest]  # each scored metric's setup, by name
    previous: "PredictedFrame | None" = None  # set only while this frame is being measured
    case_id: str | None = None  # identifies the frame's case in error messages

    @property
    def ground_truth(self) -> GroundTruthFrame:
        return self.context.ground_truth
