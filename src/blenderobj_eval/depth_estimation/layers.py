"""Render a trajectory's depth and instance ids from a reconstruction."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import cv2
import numpy as np
from numpy.typing import NDArray

from ..dataset.clip import MAX_DEPTH_MM, UNKNOWN_DEPTH_MM, Clip
from ..geometry.downsampling import downsample_nearest
from ..image_types import Mask
from . import stereo
from .meshes import InverseDepth, rasterize_meshes, rasterize_static_mesh
from .reconstruction import Reconstruction
from .stereo import StereoView
from .views import PinholeCamera, TrajectoryClips, Viewpoint

_MATCHING_WINDOW_SIZE_PX = 15
_MATCHING_WINDOW_KERNEL = np.ones((_MATCHING_WINDOW_SIZE_PX, _MATCHING_WINDOW_SIZE_PX), np.uint8)
_SKY_OPENING_KERNEL = np.ones((5, 5), np.uint8)
_NEIGHBOR_OFFSET_KEYFRAMES = 2
_MIN_SURFACE_SIMILARITY = 0.3
_MIN_SKY_SIMILARITY = 0.75
# The similarity must drop by these amounts when `_VERIFICATION_DISPARITY_OFFSET_PX` is added to the disparity.
_MIN_SURFACE_SIMILARITY_DROP = 0.05
_MIN_SKY_SIMILARITY_DROP = 0.2
_VERIFICATION_DISPARITY_OFFSET_PX = 3


def _compute_verified_background_mask(
    viewpoint: Viewpoint,
    neighbors_by_time: Sequence[stereo.Neighbors],
    reconstruction: Reconstruction,
    inverse_depth: InverseDepth,
) -> Mask:
    """Return the mask of the pixels of `viewpoint` at which `inverse_depth` is photo-consistent.

    `inverse_depth` is rendered from the background mesh or the ground plane. `neighbors_by_time`
    has the views to compare with, per bullet-time sample. `reconstruction` has the object meshes.

    A textureless surface is missing from the reconstruction, so the surface behind it is rendered.
    This check rejects the depth of that farther surface. A pixel without a surface must be
    photo-consistent at infinity. A surface that objects occlude in every time sample is accepted.
    """
    has_surface = inverse_depth > 0
    min_similarity = np.where(has_surface, _MIN_SURFACE_SIMILARITY, _MIN_SKY_SIMILARITY)
    min_similarity_drop = np.where(
        has_surface, _MIN_SURFACE_SIMILARITY_DROP, _MIN_SKY_SIMILARITY_DROP
    )
    is_consistent = np.zeros(inverse_depth.shape, np.bool_)
    is_always_occluded = np.ones(inverse_depth.shape, np.bool_)
    for time_index, neighbors in enumerate(neighbors_by_time):
        T_world_object = viewpoint.T_world_object[time_index]
        _, labels = rasterize_meshes(reconstruction.object_meshes, T_world_object, viewpoint.camera)
        is_always_occluded &= cv2.dilate(labels, _MATCHING_WINDOW_KERNEL) > 0
        view = StereoView.from_viewpoint(viewpoint, time_index)
        for neighbor_views in neighbors:
            inverse_depth_offsets = (
                0,
                _VERIFICATION_DISPARITY_OFFSET_PX
                * stereo.compute_inverse_depth_step(view, neighbor_views),
            )
            similarity, offset_similarity = stereo.iter_similarities(
                view, neighbor_views, inverse_depth, inverse_depth_offsets, _MATCHING_WINDOW_SIZE_PX
            )
            is_distinct = similarity - offset_similarity > min_similarity_drop
            is_consistent |= is_distinct & (similarity > min_similarity)
    # Morphological opening removes small regions of sky, which are false matches.
    sky_mask = (is_consistent & (inverse_depth == 0)).view(np.uint8)
    sky_mask = cv2.morphologyEx(sky_mask, cv2.MORPH_OPEN, _SKY_OPENING_KERNEL)
    return np.where(has_surface, is_consistent | is_always_occluded, sky_mask > 0)


def _render_background_depth_mm(
    camera: PinholeCamera,
    downsampling_factor: int,
    reconstruction: Reconstruction,
    verify_depth: Callable[[InverseDepth], Mask],
) -> NDArray[np.uint16]:
    """Render the background mesh, and the ground plane where the mesh has no verified depth.

    `verify_depth` returns the photo-consistent pixels of a map downsampled by `downsampling_factor`.
    """

    def upsample_mask(mask: NDArray[np.uint8]) -> Mask:
        return cv2.resize(mask, camera.size, interpolation=cv2.INTER_NEAREST) > 0

    inverse_depth = rasterize_static_mesh(reconstruction.background_mesh, camera)
    mesh_mask = verify_depth(downsample_nearest(inverse_depth, downsampling_factor)).view(np.uint8)
    is_known = upsample_mask(mesh_mask)
    if reconstruction.ground_plane is not None:
        # The plane needs far less texture than stereo, because it has no parameter per pixel.
        plane_inverse_depth = reconstruction.ground_plane.render_inverse_depth(camera)
        mask = mesh_mask | verify_depth(
            downsample_nearest(plane_inverse_depth, downsampling_factor)
        )
        # Closing fills the gaps in the texture. Erosion removes the margin by which the matching
        # windows extend the plane beyond its boundary.
        mask = cv2.morphologyEx(mask, cv2.MORPH_CLOSE, _MATCHING_WINDOW_KERNEL)
        mask = cv2.erode(mask, _MATCHING_WINDOW_KERNEL)
        is_ground = upsample_mask(mask) & ~is_known & (plane_inverse_depth > 0)
        inverse_depth[is_ground] = plane_inverse_depth[is_ground]
        is_known |= is_ground
    return np.where(is_known, _convert_to_depth_mm(inverse_depth), np.uint16(UNKNOWN_DEPTH_MM))


@dataclass(frozen=True)
class LayerRenderer:
    """A renderer of depth and instance ids for the clips of one trajectory."""

    trajectory: TrajectoryClips
    reconstruction: Reconstruction
    background_depths_mm: list[NDArray[np.uint16]]  # One depth map per frame, shared by all clips.

    @classmethod
    def from_reconstruction(
        cls, trajectory: TrajectoryClips, reconstruction: Reconstruction, object_distance_m: float
    ) -> "LayerRenderer":
        """Render and verify the background depth of every frame of `trajectory`.

        `object_distance_m`, the median camera-to-object distance, sets the spacing of the keyframes
        against which the depth is verified.
        """
        keyframe_indices = trajectory.select_keyframes(object_distance_m)
        keyframe_viewpoints = list(trajectory.read_viewpoints(keyframe_indices, lossless=False))
        views_by_time = stereo.build_bullet_time_views(keyframe_viewpoints)
        viewpoints = trajectory.read_viewpoints(
            range(trajectory.clips[0].frame_count), lossless=False
        )
        background_depths_mm = []
        for frame_index, viewpoint in enumerate(viewpoints):
            nearest_keyframe_index = int(
                np.abs(np.subtract(keyframe_indices, frame_index)).argmin()
            )
            neighbors_by_time = [
                stereo.select_neighbors(views, nearest_keyframe_index, [_NEIGHBOR_OFFSET_KEYFRAMES])
                for views in views_by_time
            ]
            verify_depth = partial(
                _compute_verified_background_mask, viewpoint, neighbors_by_time, reconstruction
            )
            depth_mm = _render_background_depth_mm(
                trajectory.get_camera(frame_index),
                trajectory.downsampling_factor,
                reconstruction,
                verify_depth,
            )
            background_depths_mm.append(depth_mm)
        return cls(trajectory, reconstruction, background_depths_mm)

    def render_frames(self, clip: Clip) -> Iterator[tuple[NDArray[np.uint16], NDArray[np.uint8]]]:
        """Yield the depth in millimeters and the instance ids of each frame of `clip`."""
        object_poses = clip.rigid_object_poses
        instance_id_by_label = np.array([0, *object_poses.instance_ids], np.uint8)
        for frame_index, background_depth_mm in enumerate(self.background_depths_mm):
            camera = self.trajectory.get_camera(frame_index)
            inverse_depth, labels = rasterize_meshes(
                self.reconstruction.object_meshes, object_poses.T_world_object[frame_index], camera
            )
            object_pixels = np.nonzero(labels)
            object_depths_mm = _convert_to_depth_mm(inverse_depth[object_pixels])
            background_samples_mm = background_depth_mm[object_pixels]
            is_occluded = (background_samples_mm > UNKNOWN_DEPTH_MM) & (
                background_samples_mm < object_depths_mm
            )
            depth_mm = background_depth_mm.copy()
            depth_mm[object_pixels] = np.where(is_occluded, background_samples_mm, object_depths_mm)
            labels[object_pixels] = np.where(
                is_occluded, 0, instance_id_by_label[labels[object_pixels]]
            )
            yield depth_mm, labels


def _convert_to_depth_mm(inverse_depth: InverseDepth) -> NDArray[np.uint16]:
    """Convert `inverse_depth` to millimeters. A depth of `MAX_DEPTH_MM` or more becomes 0 (sky)."""
    is_in_range = inverse_depth > 1000 / MAX_DEPTH_MM
    depth_mm = np.divide(1000, inverse_depth, out=np.zeros_like(inverse_depth), where=is_in_range)
    return np.rint(depth_mm).astype(np.uint16)
