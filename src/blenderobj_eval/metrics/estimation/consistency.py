"""Compare the surfaces that the source shows with a prediction, through its estimated camera.

The background is compared in band-pass patches. Objects are compared at twice the resolution and
without that filter, since its response to a silhouette would hide the object's own texture.
"""

from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from ...geometry import poses
from ..downsampling import (
    LOW_RESOLUTION_WIDTH_PX,
    MEDIUM_RESOLUTION_WIDTH_PX,
    downsample_prediction,
    downsample_seen_mask,
    get_downsampling_factor,
    get_low_resolution_view,
    get_medium_resolution_view,
)
from ..frame_context import GroundTruthContext, GroundTruthFrame, PredictedFrame
from . import patches
from .camera import resolve_camera
from .color import estimate_color_transform
from .comparison import align_images
from .objects import match_ground_truth_objects, match_objects
from .patches import PATCH_SIDE_PX, PatchCounts, Patches
from .time import resolve_source_index
from .warping import compute_view_reprojection, project_pixels, warp_image

# Background patches omit these margins, into which the band-pass filter spreads other surfaces.
_OBJECT_MARGIN_KERNEL, _UNSEEN_MARGIN_KERNEL = np.ones((5, 5), np.uint8), np.ones((3, 3), np.uint8)
_MIN_BACKGROUND_PATCH_COUNT = 4  # a background with fewer patches is not compared
# These values apply at a width of about `MEDIUM_RESOLUTION_WIDTH_PX`.
_SILHOUETTE_KERNEL = np.ones((3, 3), np.uint8)  # object patches omit this margin
_OBJECT_BLUR_SIGMA_PX = 0.7
_OBJECT_SEARCH_RADIUS_PX = 4
_MIN_OBJECT_PATCH_AREA_PX = 60
_MIN_OBJECT_TEXTURE_STD_LEVELS = 8


@dataclass(frozen=True)
class SurfaceComparison:
    """The fractions of a frame's patches that a prediction reproduces."""

    reproduced_fraction: float  # of all patches, weighted by their area
    # The lower of the background's fraction and the objects', since either may have few patches.
    worst_fraction: float
    object_fraction: float | None  # None if no object patch was compared


@dataclass(frozen=True)
class _ObjectPatches:
    """The textured patches on the seen surfaces of rigid objects, at medium resolution."""

    instance_ids: NDArray[np.uint8]  # (patch,)
    masks: NDArray[np.bool_]  # (patch, y, x)
    colors: NDArray[np.uint8]  # (patch, y, x, 3)
    # (patch, y, x, 4): the pixels of each search window, at the mean inverse depth of its patch
    homogeneous_pixels: NDArray[np.float32]


def _find_background_patches(context: GroundTruthContext) -> Patches:
    """Return the textured patches of the seen background, at low resolution."""
    view = get_low_resolution_view(context.ground_truth)
    seen_mask = context.get_cached(downsample_seen_mask, LOW_RESOLUTION_WIDTH_PX)
    mask = cv2.erode(seen_mask.view(np.uint8), _UNSEEN_MARGIN_KERNEL) > 0
    if view.instance_map is not None:
        mask &= cv2.dilate(view.instance_map, _OBJECT_MARGIN_KERNEL) == 0
    bandpass_image = patches.apply_bandpass_filter(patches.convert_to_gray(view.image))
    return patches.find_textured_patches(bandpass_image, mask)


def _blur_object_textures(image: Any) -> Any:
    return cv2.GaussianBlur(image, (0, 0), _OBJECT_BLUR_SIGMA_PX)


def _find_object_patches(context: GroundTruthContext) -> _ObjectPatches | None:
    """Return the patches of the objects, or None if there are none.

    Each patch covers the largest object in its grid cell.
    """
    object_poses = context.clip_pair.object_poses
    if object_poses is None:
        return None
    view = get_medium_resolution_view(context.ground_truth)
    is_interior = cv2.morphologyEx(view.instance_map, cv2.MORPH_GRADIENT, _SILHOUETTE_KERNEL) == 0
    is_rigid_object = cv2.LUT(view.instance_map, object_poses.labels_by_instance_id) > 0
    seen_mask = context.get_cached(downsample_seen_mask, MEDIUM_RESOLUTION_WIDTH_PX)
    cells = patches.create_patches(
        is_interior & is_rigid_object & seen_mask, _MIN_OBJECT_PATCH_AREA_PX
    )
    if not len(cells):
        return None
    instance_maps = cells.extract_windows(view.instance_map) * cells.masks
    instance_ids = np.array([np.bincount(ids[ids > 0]).argmax() for ids in instance_maps], np.uint8)
    masks = instance_maps == instance_ids[:, None, None]
    colors = cells.extract_windows(_blur_object_textures(view.image))
    stds = patches.compute_masked_stds(patches.convert_to_gray(colors), masks)
    is_textured = stds >= _MIN_OBJECT_TEXTURE_STD_LEVELS
    is_selected = is_textured & (masks.sum((1, 2)) >= _MIN_OBJECT_PATCH_AREA_PX)
    if not is_selected.any():
        return None

    offsets_px = np.arange(-_OBJECT_SEARCH_RADIUS_PX, PATCH_SIDE_PX + _OBJECT_SEARCH_RADIUS_PX)
    top, left = cells.corners.T[..., None, None]
    depths_m = np.mean(cells.extract_windows(view.depth_m), (1, 2), where=masks, keepdims=True)
    coordinates = left + offsets_px, top + offsets_px[:, None], 1, 1 / np.maximum(depths_m, 1e-3)
    homogeneous_pixels = np.stack(np.broadcast_arrays(*coordinates), -1, dtype=np.float32)
    arrays = instance_ids, masks, colors, homogeneous_pixels
    return _ObjectPatches(*(array[is_selected] for array in arrays))


def compare_background_patches(prediction: PredictedFrame) -> PatchCounts:
    """Count the background patches that `prediction` shows, and those that it reproduces.

    Call this function through `prediction.get_cached`.
    """
    images = prediction.get_cached(align_images)
    return patches.compare_images(
        patches.apply_bandpass_filter(255 * patches.convert_to_gray(images.expected_colors)),
        prediction.context.get_cached(_find_background_patches),
        patches.apply_bandpass_filter(patches.convert_to_gray(images.predicted_image)),
        images.in_view_mask,
    )


def _get_resolution_ratio(frame: GroundTruthFrame) -> float:
    """Return the width of the medium-resolution view divided by that of the low-resolution one."""
    low_resolution_factor = get_downsampling_factor(frame, LOW_RESOLUTION_WIDTH_PX)
    return low_resolution_factor / get_downsampling_factor(frame, MEDIUM_RESOLUTION_WIDTH_PX)


def _locate_object_windows(
    prediction: PredictedFrame, object_patches: _ObjectPatches, follows_silhouettes: bool
) -> Any:
    """Return the coordinates of each search window in `prediction`, as (patch, y, x, 2).

    If `follows_silhouettes`, each window is shifted like the silhouette of its object. The
    coordinates of an object that was not found are outside the image.
    """
    context, frame = prediction.context, prediction.ground_truth
    assert context.clip_pair.object_poses
    labels_by_instance_id = context.clip_pair.object_poses.labels_by_instance_id
    view, camera = get_medium_resolution_view(frame), resolve_camera(prediction)
    # Moving the camera by the inverse of an object's motion is equivalent to that motion.
    inverse_motions = poses.invert_pose(
        context.compute_body_motions(resolve_source_index(prediction))
    )
    reprojection_matrices = compute_view_reprojection(
        view, camera.compute_intrinsics(view.K), inverse_motions @ camera.T_world_camera
    )
    shift_scale = _get_resolution_ratio(frame) if follows_silhouettes else 0
    coordinates = np.full_like(object_patches.homogeneous_pixels[..., :2], -2 * PATCH_SIDE_PX)
    expected_matches = context.get_cached(match_ground_truth_objects)
    for instance_id, match in prediction.get_cached(match_objects).items():
        is_on_object = object_patches.instance_ids == instance_id
        expected_match = expected_matches[instance_id]
        if expected_match and match and match.template_match and is_on_object.any():
            # The silhouette of an occluded or elongated object is offset in the ground truth too.
            shift_px = match.template_match.shift_px - expected_match.shift_px
            pixels = object_patches.homogeneous_pixels[is_on_object]
            projected_pixels = project_pixels(
                pixels.reshape(len(pixels), -1, 4),
                reprojection_matrices[labels_by_instance_id[instance_id]],
            )
            coordinates[is_on_object] = (
                projected_pixels.reshape(*pixels.shape[:-1], 2) + shift_scale * shift_px
            )
    return coordinates


def _compare_object_patches(prediction: PredictedFrame) -> PatchCounts:
    """Count the object patches that `prediction` shows, and those that it reproduces.

    An object that was not found is omitted, since the objects metric counts that error.
    """
    object_patches = prediction.context.get_cached(_find_object_patches)
    if object_patches is None:
        return PatchCounts(0, 0)
    counts = _compare_object_windows(prediction, object_patches, follows_silhouettes=True)
    if counts.reproduced_count < counts.compared_count:
        # A change of color can shift the silhouette of an object that has not moved.
        unshifted_counts = _compare_object_windows(
            prediction, object_patches, follows_silhouettes=False
        )
        if unshifted_counts.reproduced_count > counts.reproduced_count:
            return unshifted_counts
    return counts


def _compare_object_windows(
    prediction: PredictedFrame, object_patches: _ObjectPatches, follows_silhouettes: bool
) -> PatchCounts:
    """Compare `object_patches` with their search windows from `_locate_object_windows`."""
    coordinates = _locate_object_windows(prediction, object_patches, follows_silhouettes)
    image = prediction.get_cached(downsample_prediction, MEDIUM_RESOLUTION_WIDTH_PX)
    samples, in_view_mask = warp_image(
        _blur_object_textures(patches.convert_to_gray(image)),
        coordinates.reshape(len(coordinates), -1, 2),
    )
    windows = samples.reshape(coordinates.shape[:-1])
    in_view_masks = in_view_mask.reshape(windows.shape)
    center = slice(_OBJECT_SEARCH_RADIUS_PX, -_OBJECT_SEARCH_RADIUS_PX)
    color_transform = prediction.get_cached(estimate_color_transform)
    expected_colors = color_transform.transform_colors(object_patches.colors * np.float32(1 / 255))
    references = 255 * patches.convert_to_gray(expected_colors)
    return patches.compare_windows(
        references, object_patches.masks, windows, in_view_masks[:, center, center]
    )


def compare_seen_surfaces(prediction: PredictedFrame) -> SurfaceComparison | None:
    """Compare `prediction` with the seen patches, or return None if the frame has too few.

    If the prediction shows none of the patches, the fractions are 0.
    """
    context = prediction.context
    background_patches = context.get_cached(_find_background_patches)
    has_background = len(background_patches) >= _MIN_BACKGROUND_PATCH_COUNT
    if not has_background and context.get_cached(_find_object_patches) is None:
        return None
    counts_per_group, patch_areas = [], []
    if has_background:
        counts_per_group.append(prediction.get_cached(compare_background_patches))
        patch_areas.append(1.0)
    object_counts = _compare_object_patches(prediction)
    if object_counts.compared_count or not has_background:
        counts_per_group.append(object_counts)
        patch_areas.append(_get_resolution_ratio(prediction.ground_truth) ** -2)
    reproduced_area, compared_area = np.dot(patch_areas, counts_per_group)
    return SurfaceComparison(
        reproduced_fraction=float(reproduced_area / compared_area) if compared_area else 0.0,
        worst_fraction=min(counts.reproduced_fraction for counts in counts_per_group),
        object_fraction=object_counts.reproduced_fraction if object_counts.compared_count else None,
    )
