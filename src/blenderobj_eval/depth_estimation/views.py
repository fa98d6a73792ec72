"""Group a scene's clips by camera. The time patterns give each camera several scene frames."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from ..dataset import layout
from ..dataset.clip import Clip
from ..dataset.raw import RawScene
from ..errors import DataError
from ..formatting import format_list
from ..geometry import intrinsics, poses
from ..geometry.downsampling import downsample_area, downsample_intrinsics
from ..geometry.poses import FloatArray, Poses
from ..image_types import ImageSize
from ..storage.video import Image

_MAX_TIME_SAMPLES_PER_VIEWPOINT = 8  # Each sample takes one bit of a uint8 mask.
_WORKING_WIDTH_PX = 416
_RELATIVE_KEYFRAME_SPACING = 0.06  # The unit is the distance from the cameras to the objects.
_MAX_KEYFRAME_INTERVALS_PER_TRAJECTORY = 40
_MIN_KEYFRAME_COUNT = 3
_MIN_BULLET_TIME_FRAME_COUNT = 2
_MAX_INSTANCE_ID = 255
_CAMERA_MATRIX_TOLERANCE = 1e-4
_OMIT_RECOVER_DEPTH_HINT = "or omit --recover-depth"


@dataclass(frozen=True)
class PinholeCamera:
    K: FloatArray
    T_world_camera: Poses
    size: ImageSize

    def compute_reprojection_matrix(self, target_camera: "PinholeCamera") -> NDArray[np.float32]:
        """Return the 3×4 matrix that maps (x, y, 1, 1 / z) to a homogeneous pixel of `target_camera`.

        (x, y) is a pixel of this camera, and z is its depth.
        """
        T_target_source = poses.invert_pose(target_camera.T_world_camera) @ self.T_world_camera
        return intrinsics.compute_reprojection_matrix(target_camera.K, T_target_source, self.K)

    def compute_projection_matrix(self, T_world_body: Poses) -> NDArray[np.float32]:
        """Return the 3×4 projection matrix for each rigid-body pose in `T_world_body`.

        A matrix maps a homogeneous point in the frame of the body to (x × depth, y × depth, depth),
        where x and y are pixel coordinates.
        """
        T_camera_body = poses.invert_pose(self.T_world_camera) @ T_world_body
        return (self.K @ T_camera_body[..., :3, :]).astype(np.float32)

    def sample_image(
        self, image: NDArray[np.float32] | Image, points_world: NDArray[np.float32]
    ) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """Return the nearest pixel of `image` and the inverse depth, for each of `points_world`.

        The sample of a point outside the image is NaN.
        """
        P = self.compute_projection_matrix(np.eye(4))
        x, y, depths_m = P[:, :3] @ points_world.T + P[:, 3:]
        inverse_depths = 1 / np.maximum(depths_m, np.float32(1e-6))
        columns, rows = np.rint(x * inverse_depths), np.rint(y * inverse_depths)
        is_inside = (columns >= 0) & (columns < self.size[0]) & (rows >= 0) & (rows < self.size[1])
        samples = np.full((len(points_world), *image.shape[2:]), np.nan, np.float32)
        samples[is_inside] = image[rows[is_inside].astype(int), columns[is_inside].astype(int)]
        return samples, inverse_depths


@dataclass(frozen=True)
class Viewpoint:
    """The images of several scene frames, seen from one camera pose. Each image is a time sample.

    The images are downsampled to a width of about `_WORKING_WIDTH_PX`.
    """

    camera: PinholeCamera
    images: list[Image]  # The time samples from bullet-time clips come first.
    T_world_object: Poses  # The shape is (time sample, object, 4, 4).
    bullet_time_frames: list[int]  # The scene frames of the time samples from bullet-time clips.

    @property
    def bullet_time_count(self) -> int:
        return len(self.bullet_time_frames)


@dataclass(frozen=True)
class TrajectoryClips:
    """The clips of one camera trajectory: one per time pattern."""

    clips: list[Clip]

    def get_camera(self, frame_index: int, downsampling_factor: int = 1) -> PinholeCamera:
        """Return the camera at `frame_index`, for images downsampled by `downsampling_factor`."""
        clip = self.clips[0]
        size = clip.size[0] // downsampling_factor, clip.size[1] // downsampling_factor
        K = downsample_intrinsics(clip.K[frame_index], downsampling_factor)
        return PinholeCamera(K, clip.T_world_camera[frame_index], size)

    @cached_property
    def bullet_time_frames(self) -> list[int]:
        """The scene frames of the bullet-time clips, in ascending order."""
        frame_sets = (set(clip.temporal_mapping.source_motion_frame) for clip in self.clips)
        scene_frames = {min(frame_set) for frame_set in frame_sets if len(frame_set) == 1}
        return sorted(scene_frames)[:_MAX_TIME_SAMPLES_PER_VIEWPOINT]

    @property
    def downsampling_factor(self) -> int:
        """The integer factor that reduces the width of the clips to about `_WORKING_WIDTH_PX`."""
        width, height = self.clips[0].size
        return max(1, min(round(width / _WORKING_WIDTH_PX), width, height))

    def select_keyframes(self, object_distance_m: float) -> list[int]:
        """Return the indices of frames that are evenly spaced along the camera path.

        The spacing, which is the stereo baseline, scales with `object_distance_m`.
        """
        T_world_camera = self.clips[0].T_world_camera
        arc_lengths_m = np.cumsum(
            [0, *poses.compute_baseline_m(T_world_camera[:-1], T_world_camera[1:])]
        )
        path_length_m = arc_lengths_m[-1]
        spacing_m = max(
            _RELATIVE_KEYFRAME_SPACING * object_distance_m,
            path_length_m / _MAX_KEYFRAME_INTERVALS_PER_TRAJECTORY,
        )
        keyframe_arc_lengths_m = np.linspace(0, path_length_m, 1 + round(path_length_m / spacing_m))
        return np.unique(np.abs(arc_lengths_m - keyframe_arc_lengths_m[:, None]).argmin(1)).tolist()

    def read_viewpoints(
        self, frame_indices: Sequence[int], lossless: bool = True
    ) -> Iterator[Viewpoint]:
        """Decode every clip at `frame_indices`, and yield the viewpoint of each index.

        If `lossless` is false, the lossy video of each clip is decoded.
        """
        image_iterators = [clip.iter_images(frame_indices, lossless) for clip in self.clips]
        for frame_index, *images in zip(frame_indices, *image_iterators, strict=True):
            samples_by_scene_frame = {
                clip.temporal_mapping.source_motion_frame[frame_index]: (clip, image)
                for clip, image in zip(self.clips, images, strict=True)
            }
            scene_frames = list(dict.fromkeys([*self.bullet_time_frames, *samples_by_scene_frame]))
            samples = [
                samples_by_scene_frame[scene_frame]
                for scene_frame in scene_frames[:_MAX_TIME_SAMPLES_PER_VIEWPOINT]
            ]
            yield Viewpoint(
                self.get_camera(frame_index, self.downsampling_factor),
                [downsample_area(image, self.downsampling_factor) for _, image in samples],
                np.array(
                    [clip.rigid_object_poses.T_world_object[frame_index] for clip, _ in samples]
                ),
                self.bullet_time_frames,
            )


@dataclass(frozen=True)
class SceneClips:
    """All clips of one scene, grouped by trajectory."""

    trajectories: list[TrajectoryClips]

    @classmethod
    def from_scene(cls, scene: RawScene) -> "SceneClips":
        """Open `scene` without decoding it. Raise `DataError` if its depth cannot be estimated."""
        trajectories = []
        for trajectory_name, patterns in scene.list_patterns_by_trajectory().items():
            trajectories.append(
                TrajectoryClips([scene.get_clip(trajectory_name, pattern) for pattern in patterns])
            )
        scene_clips = cls(trajectories)
        for trajectory in trajectories:
            for clip in trajectory.clips:
                _check_instance_ids(clip, scene_clips.clips[0])
                _check_video_format_and_cameras(clip, trajectory.clips[0])
        for trajectory in trajectories:
            trajectory_directory = trajectory.clips[0].directory.parent
            if len(trajectory.bullet_time_frames) < _MIN_BULLET_TIME_FRAME_COUNT:
                raise DataError(
                    trajectory_directory,
                    f"needs bullet-time clips of at least {_MIN_BULLET_TIME_FRAME_COUNT} scene frames to "
                    f"separate objects from the background, but has "
                    f"{len(trajectory.bullet_time_frames)}; add bullet-time clips, "
                    f"{_OMIT_RECOVER_DEPTH_HINT}",
                )
            keyframe_count = len(trajectory.select_keyframes(scene_clips.object_distance_m))
            if keyframe_count < _MIN_KEYFRAME_COUNT:
                raise DataError(
                    trajectory_directory,
                    f"the camera path is too short for stereo: {_MIN_KEYFRAME_COUNT} keyframes are "
                    f"required, but the path has {keyframe_count}; remove this trajectory, "
                    f"{_OMIT_RECOVER_DEPTH_HINT}",
                )
        return scene_clips

    @property
    def clips(self) -> list[Clip]:
        return [clip for trajectory in self.trajectories for clip in trajectory.clips]

    @cached_property
    def object_positions(self) -> FloatArray:
        """The world positions of the objects in all clips, of shape (frame, object, 3)."""
        return np.concatenate(
            [clip.rigid_object_poses.T_world_object[..., :3, 3] for clip in self.clips]
        )

    @cached_property
    def object_center(self) -> FloatArray:
        """The median world position of the objects, over all frames."""
        return np.median(self.object_positions, axis=(0, 1))

    @cached_property
    def object_distance_m(self) -> float:
        """The median distance from a camera to an object. All search ranges scale with this value."""
        camera_positions = np.concatenate(
            [clip.T_world_camera[:, None, :3, 3] for clip in self.clips]
        )
        return float(np.median(np.linalg.norm(self.object_positions - camera_positions, axis=-1)))


def _check_instance_ids(clip: Clip, reference_clip: Clip) -> None:
    """Raise `DataError` unless `clip` has valid instance ids that equal those of `reference_clip`."""
    if not clip.has_file(layout.OBJECT_POSES_FILE):
        raise DataError(
            clip.directory,
            f"has no {layout.OBJECT_POSES_FILE}; add the file, {_OMIT_RECOVER_DEPTH_HINT}",
        )
    object_poses_path = clip.get_path(layout.OBJECT_POSES_FILE)
    instance_ids = clip.rigid_object_poses.instance_ids
    if not len(instance_ids):
        raise DataError(
            object_poses_path,
            f"has no rigid objects; add the pose of at least one, {_OMIT_RECOVER_DEPTH_HINT}",
        )
    if instance_ids.min() < 1 or instance_ids.max() > _MAX_INSTANCE_ID:
        raise DataError(
            object_poses_path,
            f"needs instance_ids from 1 to {_MAX_INSTANCE_ID}, but has ids from "
            f"{instance_ids.min()} to {instance_ids.max()}; renumber the objects, "
            f"{_OMIT_RECOVER_DEPTH_HINT}",
        )
    if len(set(instance_ids)) < len(instance_ids):
        raise DataError(
            object_poses_path,
            f"has duplicate instance_ids (found: {format_list(instance_ids)}); "
            f"renumber the objects, {_OMIT_RECOVER_DEPTH_HINT}",
        )
    reference_ids = reference_clip.rigid_object_poses.instance_ids
    if not np.array_equal(instance_ids, reference_ids):
        raise DataError(
            object_poses_path,
            f"has instance_ids {format_list(instance_ids)}, but {reference_clip.directory} has "
            f"{format_list(reference_ids)}; use the same instance_ids in every clip, "
            f"{_OMIT_RECOVER_DEPTH_HINT}",
        )


def _check_video_format_and_cameras(clip: Clip, reference_clip: Clip) -> None:
    """Raise `DataError` unless `clip` has the video format and the cameras of `reference_clip`."""
    if not clip.video_format.matches(reference_clip.video_format):
        difference = f"video format ({clip.video_format}, expected {reference_clip.video_format})"
    elif not np.allclose(
        clip.T_world_camera, reference_clip.T_world_camera, atol=_CAMERA_MATRIX_TOLERANCE
    ):
        max_error = np.abs(clip.T_world_camera - reference_clip.T_world_camera).max()
        difference = f"camera poses (by up to {max_error:.3g} in a matrix element)"
    elif not np.allclose(clip.K, reference_clip.K, atol=_CAMERA_MATRIX_TOLERANCE):
        max_error = np.abs(clip.K - reference_clip.K).max()
        difference = f"intrinsics (by up to {max_error:.3g} px)"
    else:
        return
    raise DataError(
        clip.get_path(layout.TRANSFORMS_FILE),
        f"differs from {reference_clip.directory} in its {difference}; "
        f"remove this clip, {_OMIT_RECOVER_DEPTH_HINT}",
    )
