"""Create predictions with one known degradation each. Some degradations must not lower `success`."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import cv2
import numpy as np
from scipy.spatial.transform import Rotation

from benchmarks.metric_validation import image_edits
from benchmarks.metric_validation.rendering import ValidationScene
from blenderobj_eval.geometry import intrinsics, poses
from blenderobj_eval.geometry.visibility import compute_visibility_masks
from blenderobj_eval.splat.lift import lift_by_depth
from blenderobj_eval.splat.raster import rasterize_gaussians
from blenderobj_eval.splat.views import inpaint_holes

ROTATION_ANGLES_DEG = 2, 4, 8, 15
ZOOM_FACTOR = 1.3
_REFERENCE_WIDTH_PX = 832  # the frame width at which `pixel_scale` is 1


class Camera(NamedTuple):
    K: Any
    T_world_camera: Any


class _Disc(NamedTuple):
    center_camera: Any  # a point of shape (3,) in the requested camera's coordinate frame
    radius_m: float
    color: Any


@dataclass(frozen=True)
class FrameInputs:
    """A frame of a case, with the inputs from which a degradation creates its image."""

    scene: ValidationScene
    frame_index: int
    other_scene: ValidationScene

    def read_target_layer(self, layer="rgb"):
        return self.scene.read_layer(self.scene.target_spec, self.frame_index, layer)

    def read_variant(self, variant_name):
        image = self.scene.read_layer(self.scene.get_variant_spec(variant_name), self.frame_index)
        return cv2.resize(image, self.size, interpolation=cv2.INTER_CUBIC)

    def read_source_layer(self, layer="rgb"):
        """Return `layer` of the source frame at the scene time of the target frame."""
        return self.scene.read_layer(self.scene.source_spec, self.scene_frame, layer)

    def read_source_depth_m(self):
        return self.read_source_layer("depth_mm") / np.float32(1000)

    def create_rng(self):
        """Return a random generator whose seed is the same for every frame of the case."""
        return np.random.default_rng(
            [self.scene.scene_index, self.scene.target_spec.trajectory_index]
        )

    @property
    def scene_frame(self):
        return self.scene.get_pattern(self.scene.target_spec).scene_frames[self.frame_index]

    @property
    def size(self):
        return self.scene.options.resolution

    @property
    def pixel_scale(self):
        return self.size[0] / _REFERENCE_WIDTH_PX

    @property
    def requested_camera(self):
        trajectory = self.scene.get_trajectory(self.scene.target_spec)
        return Camera(trajectory.K, trajectory.T_world_camera[self.frame_index])

    @property
    def source_camera(self):
        """The source camera at the scene time of the target frame."""
        trajectory = self.scene.get_trajectory(self.scene.source_spec)
        return Camera(self.requested_camera.K, trajectory.T_world_camera[self.scene_frame])


def _compute_seen_mask(frame_inputs):
    depth_m = frame_inputs.read_target_layer("depth_mm") / np.float32(1000)
    seen_mask, _ = compute_visibility_masks(
        depth_m,
        *frame_inputs.requested_camera,
        frame_inputs.read_source_depth_m(),
        *frame_inputs.source_camera,
    )
    return seen_mask[..., None]


def _replace_unseen_textures(frame_inputs, variant_name="invented"):
    """Return the target frame, with the variant `variant_name` where the source shows nothing."""
    image, variant_image = frame_inputs.read_target_layer(), frame_inputs.read_variant(variant_name)
    return np.where(_compute_seen_mask(frame_inputs), image, variant_image)


def _bend_frame(frame_inputs):
    """Replace the unseen textures, and displace the pixels by a smooth field of about 10 pixels."""
    return image_edits.displace_pixels(
        _replace_unseen_textures(frame_inputs),
        frame_inputs.create_rng(),
        std_px=10 * frame_inputs.pixel_scale,
        grid_shape=(5, 8),
    )


def _blur_frame(frame_inputs):
    return cv2.GaussianBlur(
        frame_inputs.read_target_layer(), ksize=(0, 0), sigmaX=4 * frame_inputs.pixel_scale
    )


def _zoom_frame(frame_inputs):
    K = frame_inputs.requested_camera.K
    homography = K @ np.diag([ZOOM_FACTOR, ZOOM_FACTOR, 1]) @ np.linalg.inv(K)
    return image_edits.warp_perspective(frame_inputs.read_target_layer(), homography)


def _rotate_camera(frame_inputs, angle_deg):
    """Return the view of the requested camera after a rotation by `angle_deg` about its center."""
    K = frame_inputs.requested_camera.K
    axis = frame_inputs.create_rng().normal(size=3) * [0.5, 1, 0.2]  # mostly a pan
    rotation = Rotation.from_rotvec(angle_deg * axis / np.linalg.norm(axis), degrees=True)
    homography = K @ rotation.as_matrix() @ np.linalg.inv(K)
    return image_edits.warp_perspective(frame_inputs.read_target_layer(), homography)


def _adjust_colors(frame_inputs, **adjustments):
    return image_edits.adjust_colors(frame_inputs.read_target_layer(), **adjustments)


def _adjust_colors_randomly(frame_inputs, seed):
    """Apply all four color adjustments, with random values for each frame."""
    rng = np.random.default_rng([seed, frame_inputs.scene.scene_index, frame_inputs.frame_index])
    adjustments = {
        name: rng.uniform(*bounds) for name, bounds in image_edits.COLOR_ADJUSTMENT_RANGES.items()
    }
    return _adjust_colors(frame_inputs, **adjustments)


def _recolor_largest_object(frame_inputs):
    """Rotate the hue of the object with the most pixels by 180°."""
    image, instance_map = _read_image_and_instances(frame_inputs)
    largest_id = 1 + np.bincount(instance_map.ravel(), minlength=2)[1:].argmax()
    recolored_image = image_edits.adjust_colors(image, hue_deg=180)
    return np.where((instance_map == largest_id)[..., None], recolored_image, image)


def _read_image_and_instances(frame_inputs):
    return frame_inputs.read_target_layer(), frame_inputs.read_target_layer("instances")


def _remove_objects(frame_inputs):
    return image_edits.remove_objects(*_read_image_and_instances(frame_inputs))


def _replace_background(frame_inputs, create_background):
    """Draw the ground truth's objects over the image `create_background(frame_inputs)`."""
    image, instance_map = _read_image_and_instances(frame_inputs)
    return np.where(instance_map[..., None] > 0, image, create_background(frame_inputs))


def _melt_background(frame_inputs):
    """Displace the background by a field that varies within a few pixels."""
    return image_edits.displace_pixels(
        _remove_objects(frame_inputs),
        frame_inputs.create_rng(),
        std_px=16 * frame_inputs.pixel_scale,
        grid_shape=(20, 34),
    )


def _read_source_background(frame_inputs):
    return image_edits.remove_objects(
        frame_inputs.read_source_layer(), frame_inputs.read_source_layer("instances")
    )


def _select_other_scene(frame_inputs):
    return replace(frame_inputs, scene=frame_inputs.other_scene)


def _read_foreign_background(frame_inputs):
    return _remove_objects(_select_other_scene(frame_inputs))


def _replace_unseen_background(frame_inputs):
    """Return the target frame, with another scene's background where the source shows nothing."""
    image, foreign_image = frame_inputs.read_target_layer(), _read_foreign_background(frame_inputs)
    return np.where(_compute_seen_mask(frame_inputs), image, foreign_image)


def _fill_with_gray(frame_inputs):
    return np.full_like(frame_inputs.read_target_layer(), 128)


def _shuffle_object_pixels(frame_inputs):
    image, instance_map = _read_image_and_instances(frame_inputs)
    return image_edits.shuffle_object_pixels(image, instance_map, frame_inputs.create_rng())


def _triplicate_objects(frame_inputs):
    return image_edits.add_object_copies(*_read_image_and_instances(frame_inputs), copy_count=2)


def _draw_object_discs(frame_inputs):
    """Reproject the source's background, and draw each object as a disc of its median color.

    This degradation is the simplest known method that increases `success`. Its inputs include the
    source's ground-truth depth and instance ids.
    """
    source_image, depth_m = frame_inputs.read_source_layer(), frame_inputs.read_source_depth_m()
    instance_map = frame_inputs.read_source_layer("instances")
    K, T_world_source = frame_inputs.source_camera
    gaussians = lift_by_depth(source_image, depth_m, K, T_world_source)
    background_attributes = gaussians.attributes[:, instance_map.ravel() == 0]
    background_gaussians = replace(
        gaussians, attributes=np.ascontiguousarray(background_attributes)
    )
    image = inpaint_holes(
        *rasterize_gaussians(
            background_gaussians, *frame_inputs.requested_camera, frame_inputs.size
        )
    )

    T_target_source = (
        poses.invert_pose(frame_inputs.requested_camera.T_world_camera) @ T_world_source
    )
    discs = []
    for instance_id in np.unique(instance_map[instance_map > 0]):
        mask = instance_map == instance_id
        centroid_px, surface_depth_m = np.argwhere(mask).mean(0)[::-1], np.median(depth_m[mask])
        radius_m = np.sqrt(mask.sum() / np.pi) * surface_depth_m / K[0, 0]
        center_depth_m = np.array(surface_depth_m + 0.6 * radius_m)
        center_in_source_frame = intrinsics.unproject_pixels(K, centroid_px, center_depth_m)
        center_camera = poses.transform_points(T_target_source, center_in_source_frame)
        discs.append(_Disc(center_camera, radius_m, np.median(source_image[mask], axis=0)))
    for disc in sorted(discs, key=lambda disc: -disc.center_camera[2]):  # painter's algorithm
        center_px = np.rint(intrinsics.project_points(K, disc.center_camera)).astype(int).tolist()
        radius_px = round(1.05 * disc.radius_m * K[0, 0] / disc.center_camera[2])
        cv2.circle(image, center_px, radius_px, disc.color.tolist(), thickness=cv2.FILLED)
    return image


def _generate_noise(frame_inputs):
    image_shape = frame_inputs.read_target_layer().shape
    return np.random.default_rng(frame_inputs.frame_index).integers(0, 256, image_shape, np.uint8)


def _alternate_unseen_textures(frame_inputs):
    variant_name = "reinvented" if frame_inputs.frame_index % 2 else "invented"
    return _replace_unseen_textures(frame_inputs, variant_name)


_BACKGROUND_FUNCTIONS = {
    "melted": _melt_background,
    "mirrored": lambda frame_inputs: _remove_objects(frame_inputs)[:, ::-1],
    "foreign": _read_foreign_background,
    "foreign_unseen": _replace_unseen_background,
    "source": _read_source_background,
    "frozen": lambda frame_inputs: _remove_objects(replace(frame_inputs, frame_index=0)),
    "flat": _fill_with_gray,
}
# Each run name maps to a function from `FrameInputs` to the predicted image.
COLOR_DEGRADATIONS = {
    **{
        f"{name}_{value}": partial(_adjust_colors, **{name: value})
        for name, bounds in image_edits.COLOR_ADJUSTMENT_RANGES.items()
        for value in bounds
    },
    **{f"colors_{seed}": partial(_adjust_colors_randomly, seed=seed) for seed in (1, 2)},
}
DEGRADATIONS = {
    **COLOR_DEGRADATIONS,
    **{
        f"rotated_{angle_deg}": partial(_rotate_camera, angle_deg=angle_deg)
        for angle_deg in ROTATION_ANGLES_DEG
    },
    **{
        f"{name}_background": partial(_replace_background, create_background=function)
        for name, function in _BACKGROUND_FUNCTIONS.items()
    },
    **{
        variant_name: partial(FrameInputs.read_variant, variant_name=variant_name)
        for variant_name in ("invented", "orbited", "late", "far_and_late")
    },
    "stable": _replace_unseen_textures,
    "flickering": _alternate_unseen_textures,
    "bent": _bend_frame,
    "blurred": _blur_frame,
    "zoomed": _zoom_frame,
    "blobs": _draw_object_discs,
    "object_recolored": _recolor_largest_object,
    "objects_shuffled": _shuffle_object_pixels,
    "objects_tripled": _triplicate_objects,
    "objects_removed": _remove_objects,
    "other_scene": lambda frame_inputs: _select_other_scene(frame_inputs).read_target_layer(),
    "noise": _generate_noise,
    "gray": _fill_with_gray,
}
