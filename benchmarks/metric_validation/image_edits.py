"""Edit RGB images of type uint8. The degradations and the metrics' tests use these functions."""

import cv2
import numpy as np

from blenderobj_eval.splat.views import inpaint_holes

# The metrics must be invariant to the arguments of `adjust_colors` in these ranges.
COLOR_ADJUSTMENT_RANGES = {
    "exposure": (0.5, 1.5),
    "saturation": (0.6, 1.6),
    "hue_deg": (-15, 15),
    "gamma": (0.6, 1.6),
}
_COPY_OFFSET_FRACTIONS = np.linspace(-0.45, 0.45, 19)  # of the image's width and height


def adjust_colors(image, exposure=1.0, saturation=1.0, hue_deg=0.0, gamma=1.0):
    """Change the hue and saturation of `image` in HSV, and then its gamma and exposure."""
    hsv_image = cv2.cvtColor(image * np.float32(1 / 255), cv2.COLOR_RGB2HSV)
    hsv_image[..., 0] = (hsv_image[..., 0] + hue_deg) % 360
    hsv_image[..., 1] = np.minimum(hsv_image[..., 1] * saturation, 1)
    colors = cv2.cvtColor(hsv_image, cv2.COLOR_HSV2RGB).clip(0, 1)
    return np.rint(255 * np.minimum(exposure * colors**gamma, 1)).astype(np.uint8)


def displace_pixels(image, rng, std_px, grid_shape):
    """Displace the pixels of `image` by a cubic interpolation of a grid of random vectors."""
    size = image.shape[1::-1]
    control_points = rng.normal(scale=std_px, size=(*grid_shape, 2)).astype(np.float32)
    displacements = cv2.resize(control_points, size, interpolation=cv2.INTER_CUBIC)
    pixels = np.stack(np.meshgrid(*map(np.arange, size)), -1).astype(np.float32)
    return cv2.remap(
        image, pixels + displacements, None, cv2.INTER_CUBIC, borderMode=cv2.BORDER_REFLECT
    )


def _inpaint_pixels(image, keep_mask):
    alpha = keep_mask.astype(np.float32)
    return inpaint_holes(image * alpha[..., None] / np.float32(255), alpha)


def warp_perspective(image, homography):
    """Apply `homography` to `image`, and inpaint the pixels that come from outside it."""
    size = image.shape[1::-1]
    warped_image = cv2.warpPerspective(
        image, homography, size, flags=cv2.INTER_CUBIC, borderMode=cv2.BORDER_REPLICATE
    )
    coverage = cv2.warpPerspective(np.ones(size[::-1], np.uint8), homography, size)
    return _inpaint_pixels(warped_image, coverage > 0)


def remove_objects(image, instance_map):
    """Inpaint the pixels of `image` that are on or near an object of `instance_map`."""
    return _inpaint_pixels(image, cv2.dilate(instance_map, np.ones((5, 5), np.uint8)) == 0)


def shuffle_object_pixels(image, instance_map, rng):
    """Permute the pixels of each object of `instance_map` in `image`."""
    shuffled_image = image.copy()
    for instance_id in np.unique(instance_map[instance_map > 0]):
        mask = instance_map == instance_id
        shuffled_image[mask] = rng.permutation(image[mask])
    return shuffled_image


def add_object_copies(image, instance_map, copy_count, instance_ids=None):
    """Draw `copy_count` shifted copies of `instance_ids`, or of all objects, behind the originals.

    Each copy has the shift at which the most of its pixels are visible.
    """
    edited_image, is_free = image.copy(), instance_map == 0
    height, width = instance_map.shape
    object_pixels = np.argwhere(np.isin(instance_map, instance_ids) if instance_ids else ~is_free)

    def find_visible_pixels(shift):
        """Return the object pixels that are visible after `shift`, at their original positions."""
        pixels = object_pixels + shift
        is_inside = ((pixels >= 0) & (pixels < (height, width))).all(1)
        return object_pixels[is_inside][is_free[*pixels[is_inside].T]]

    shifts = [
        (round(row_fraction * height), round(column_fraction * width))
        for row_fraction in _COPY_OFFSET_FRACTIONS[::3]
        for column_fraction in _COPY_OFFSET_FRACTIONS[::2]
    ]
    for _ in range(copy_count):
        shift = max(shifts, key=lambda shift: len(find_visible_pixels(shift)))
        pixels = find_visible_pixels(shift)
        edited_image[*(pixels + shift).T] = image[*pixels.T]
        is_free[*(pixels + shift).T] = False
    return edited_image
