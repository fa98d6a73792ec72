"""The checks that decode videos.

Each public function returns JSON data that depends only on file content, so callers cache it.
"""

import math
from functools import partial
from itertools import permutations, zip_longest
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from ...errors import DataError
from ...geometry import intrinsics, poses
from ...geometry.downsampling import downsample_area
from ...geometry.pose_convention import ConventionAssumption, check_cameras_against_images
from ...geometry.posed_clip import PosedClip
from ...storage import video
from .. import layout
from ..clip import Clip

_BLOCK_SIZE_PX = 8
_LUMA_WEIGHTS = [0.299, 0.587, 0.114]  # ITU-R BT.601
_MIN_SAMPLED_COLUMN_COUNT = 100  # depth maps are subsampled to at least this width
_MIN_DEPTH_M = 0.01
# A point is in free space if its depth < ratio × the observed surface's depth − margin.
_FREE_SPACE_DEPTH_RATIO = 0.98
_FREE_SPACE_MARGIN_M = 0.005
# The minimum denominator of the violation fraction, so that a small overlap can't fail the check.
_MIN_OVERLAP_POINT_COUNT = 100
# Object points are tracked from the first frame over this fraction of a clip, if at least this many
# pixels show the object in both frames.
_TRACKING_INTERVAL_FRACTION = 1 / 4
_MIN_TRACKED_PIXEL_COUNT = 50
# The limits of compression noise. Each is a base value in 8-bit levels, plus a dimensionless factor
# times the frame's contrast or high-frequency noise.
_RMS_ERROR_BASE_LEVELS = 4
_RMS_ERROR_CONTRAST_FACTOR = 0.6
_RMS_BLOCK_ERROR_BASE_LEVELS = 4
_RMS_BLOCK_ERROR_NOISE_FACTOR = 0.5
_MAX_BLOCK_ERROR_BASE_LEVELS = 24
_MAX_BLOCK_ERROR_NOISE_FACTOR = 1.25
# Two videos are offset if margin + ratio × the error at a one-frame offset < the aligned error.
_OFFSET_ERROR_MARGIN_LEVELS = 1
_OFFSET_ERROR_RATIO = 2


class _BlockMeans(NamedTuple):
    """The mean color of each pixel block of one frame, in the lossy and in the lossless video."""

    lossy_means: NDArray[np.float32]
    lossless_means: NDArray[np.float32]


def _summarize_video(path: Path, frame_count: int) -> list[float]:
    """Return [width, height, `frame_count`, frame rate] for the video at `path`.

    The caller obtains `frame_count` by decoding the video.
    """
    video_info = video.probe_video(path, count_frames=False)
    return [video_info.width, video_info.height, frame_count, video_info.fps]


def _compute_rms(values: Any) -> float:
    return float(np.sqrt(np.mean(np.square(values))))


def _compute_block_means(image: video.Image) -> NDArray[np.float32]:
    return downsample_area(image, _BLOCK_SIZE_PX).astype(np.float32)


def _exceeds_compression_noise(
    lossy_frame: video.Image, lossless_frame: video.Image, block_difference_levels: Any
) -> bool:
    """Return whether `lossy_frame` differs from `lossless_frame` by more than compression explains.

    `block_difference_levels` is the difference of the frames' block means, in which most compression noise
    cancels. The thresholds of `block_difference_levels` increase with the luma error within blocks. The
    threshold of the RMS luma error increases with the contrast (luma standard deviation) of
    `lossless_frame`. All thresholds are in 8-bit levels.
    """
    lossy_luma = cv2.cvtColor(lossy_frame, cv2.COLOR_RGB2GRAY)
    lossless_luma = cv2.cvtColor(lossless_frame, cv2.COLOR_RGB2GRAY)
    rms_luma_error = cv2.norm(lossy_luma, lossless_luma) / np.sqrt(lossy_luma.size)
    contrast = float(cv2.meanStdDev(lossless_luma)[1][0, 0])
    rms_block_luma_error = _compute_rms(block_difference_levels @ _LUMA_WEIGHTS)
    high_frequency_noise = np.sqrt(max(0.0, rms_luma_error**2 - rms_block_luma_error**2))
    return bool(
        rms_luma_error > _RMS_ERROR_BASE_LEVELS + _RMS_ERROR_CONTRAST_FACTOR * contrast
        or _compute_rms(block_difference_levels)
        > _RMS_BLOCK_ERROR_BASE_LEVELS + _RMS_BLOCK_ERROR_NOISE_FACTOR * high_frequency_noise
        or np.abs(block_difference_levels).max()
        > _MAX_BLOCK_ERROR_BASE_LEVELS + _MAX_BLOCK_ERROR_NOISE_FACTOR * high_frequency_noise
    )


def _is_offset_by_one_frame(
    previous_block_means: _BlockMeans, current_block_means: _BlockMeans
) -> bool:
    """Return whether the lossy and the lossless video are offset by one frame.

    That is the case if the RMS error between `previous_block_means` of one video and `current_block_means` of
    the other is much smaller than the RMS error between the videos' frames of equal index.
    In slow motion, the error of such an offset is too small for `_exceeds_compression_noise`.
    """
    offset_rms_error = min(
        _compute_rms(current_block_means.lossy_means - previous_block_means.lossless_means),
        _compute_rms(previous_block_means.lossy_means - current_block_means.lossless_means),
    )
    aligned_rms_error = min(
        _compute_rms(current_block_means.lossy_means - current_block_means.lossless_means),
        _compute_rms(previous_block_means.lossy_means - previous_block_means.lossless_means),
    )
    return _OFFSET_ERROR_MARGIN_LEVELS + _OFFSET_ERROR_RATIO * offset_rms_error < aligned_rms_error


def decode_and_compare_rgb_videos(lossy_path: Path, lossless_path: Path) -> dict[str, Any]:
    """Decode a clip's two RGB videos in lockstep, and compare their frames.

    Returns:
        A dict in which `videos` holds [width, height, frame count, frame rate] for `lossy_path`
        and for `lossless_path`, and `differing` holds the indices of the mismatched frames.
    """
    paths = lossy_path, lossless_path
    frame_counts = np.zeros(2, int)
    mismatched_indices = []
    previous_block_means = None
    for frame_index, (lossy_frame, lossless_frame) in enumerate(
        zip_longest(*map(video.iter_video_frames, paths))
    ):
        frame_counts += [lossy_frame is not None, lossless_frame is not None]
        if (
            lossy_frame is None
            or lossless_frame is None
            or lossy_frame.shape != lossless_frame.shape
        ):
            continue
        current_block_means = _BlockMeans(
            _compute_block_means(lossy_frame), _compute_block_means(lossless_frame)
        )
        is_offset = previous_block_means is not None and _is_offset_by_one_frame(
            previous_block_means, current_block_means
        )
        block_difference_levels = (
            current_block_means.lossy_means - current_block_means.lossless_means
        )
        if is_offset or _exceeds_compression_noise(
            lossy_frame, lossless_frame, block_difference_levels
        ):
            mismatched_indices.append(frame_index)
        previous_block_means = current_block_means
    video_summaries = list(map(_summarize_video, paths, frame_counts.tolist()))
    return {"videos": video_summaries, "differing": mismatched_indices}


def decode_single_video(path: Path, pixel_format: video.PixelFormat) -> dict[str, Any]:
    """Decode every frame of the video at `path` in `pixel_format`, and return a summary dict.

    `videos` holds one list of [width, height, frame count, frame rate]. `differing` is always
    empty, and exists so that the result has the format of `decode_and_compare_rgb_videos`.
    """
    frame_count = sum(1 for _ in video.iter_video_frames(path, pixel_format=pixel_format))
    return {"videos": [_summarize_video(path, frame_count)], "differing": []}


def find_pose_convention_error(clips: list[Clip]) -> tuple[int, str] | None:
    """Test the pose convention of `clips`, which show one scene, on their images.

    Returns:
        An index into `clips` and an error message if another convention fits better, or else None.
    """
    posed_clips = [
        PosedClip(
            clip.get_path(layout.TRANSFORMS_FILE),
            "/".join(layout.parse_clip_directory(clip.relative_path)[1:]),
            clip.T_world_camera,
            clip.K,
            clip.scene_frames.tolist(),
            partial(clip.iter_images, lossless=False),
        )
        for clip in clips
    ]
    assumption = ConventionAssumption(fix_template="run `import raw` with --pose-convention {}")
    try:
        check_cameras_against_images(posed_clips, assumption, requires_match=False)
    except DataError as error:
        camera_paths = [str(clip.camera_path) for clip in posed_clips]
        if error.item_error.path in camera_paths:  # a corrupt video is reported by another check
            return camera_paths.index(error.item_error.path), error.item_error.cause
    return None


def _project_into_view(
    clip: Clip, frame_index: int, points_camera: poses.Points
) -> tuple[poses.Points, NDArray[np.int64]]:
    """Return the `points_camera` that lie inside frame `frame_index` of `clip`, and their pixels."""
    points = points_camera[points_camera[:, 2] > _MIN_DEPTH_M]
    pixels = np.rint(intrinsics.project_points(clip.K[frame_index], points)).astype(np.int64)
    is_in_view = ((pixels > 0) & (pixels < np.subtract(clip.size, 1))).all(1)
    return points[is_in_view], pixels[is_in_view]


def measure_free_space_violations(clips: list[Clip]) -> list[tuple[int, int, float]]:
    """Reproject the first depth map of each of `clips` into every other clip.

    Returns:
        For each ordered pair, the two indices into `clips`, and the fraction of the first clip's
        points that lie where the second clip observes free space. If both clips have the same
        world frame, the fraction is approximately 0 regardless of occlusion.
    """
    depths_m = [next(clip.depths_m([0])) for clip in clips]
    violations = []
    for index_a, index_b in permutations(range(len(clips)), 2):
        clip_a, clip_b, depth_a_m = clips[index_a], clips[index_b], depths_m[index_a]
        stride = max(1, depth_a_m.shape[1] // _MIN_SAMPLED_COLUMN_COUNT)
        pixels_a = np.argwhere(depth_a_m[::stride, ::stride] > 0)[:, ::-1] * stride
        sampled_depths_m = depth_a_m[pixels_a[:, 1], pixels_a[:, 0]].astype(float)
        points_a = intrinsics.unproject_pixels(clip_a.K[0], pixels_a, sampled_depths_m)

        T_b_a = poses.invert_pose(clip_b.T_world_camera[0]) @ clip_a.T_world_camera[0]
        points_b, pixels_b = _project_into_view(clip_b, 0, poses.transform_points(T_b_a, points_a))

        min_depth_b_m = cv2.erode(depths_m[index_b], np.ones((3, 3), np.uint8))
        surface_depths_m = min_depth_b_m[pixels_b[:, 1], pixels_b[:, 0]]
        free_space_limits_m = _FREE_SPACE_DEPTH_RATIO * surface_depths_m - _FREE_SPACE_MARGIN_M
        is_in_free_space = points_b[:, 2] < free_space_limits_m
        violation_fraction = is_in_free_space.sum() / max(
            _MIN_OVERLAP_POINT_COUNT, is_in_free_space.size
        )
        violations.append((index_a, index_b, float(violation_fraction)))
    return violations


def _measure_object_tracking(clip: Clip) -> list[float]:
    """Move each object's depth points to a later frame of `clip`, by its poses and the cameras.

    Returns:
        For each object that is visible in both frames, the fraction of its points that project
        onto its instance id. The fraction is approximately 1 if cameras, depth and object poses
        have the same unit and world frame, and the object is not occluded.
    """
    frame_index = math.ceil(_TRACKING_INTERVAL_FRACTION * (clip.frame_count - 1))
    if frame_index == 0:
        return []
    depth_m = next(clip.depths_m([0]))
    first_instance_map, instance_map = clip.instances([0, frame_index])
    object_poses = clip.object_poses
    T_camera_object = (
        poses.invert_pose(clip.T_world_camera[[0, frame_index]])[:, None]
        @ object_poses.T_world_object[[0, frame_index]]
    )
    fractions: list[float] = []
    for object_index, instance_id in enumerate(object_poses.instance_ids):
        first_mask = (first_instance_map == instance_id) & (depth_m > 0)
        mask = instance_map == instance_id
        if min(np.count_nonzero(first_mask), np.count_nonzero(mask)) < _MIN_TRACKED_PIXEL_COUNT:
            continue
        first_pose, pose = T_camera_object[:, object_index]
        first_points = intrinsics.unproject_pixels(
            clip.K[0], np.argwhere(first_mask)[:, ::-1], depth_m[first_mask].astype(float)
        )
        # An object pose may have a scale, even of 0, so it has no rigid inverse.
        points = poses.transform_points(pose @ np.linalg.pinv(first_pose), first_points)
        _, pixels = _project_into_view(clip, frame_index, points)
        fractions.append(float(mask[pixels[:, 1], pixels[:, 0]].sum() / len(points)))
    return fractions


def measure_object_tracking(clips: list[Clip]) -> list[float]:
    """Return the results of `_measure_object_tracking` for all objects of all `clips`."""
    return [fraction for clip in clips for fraction in _measure_object_tracking(clip)]
