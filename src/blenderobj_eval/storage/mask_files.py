"""Read the mask of a clip from any file format of a clip, or from one image.

Non-zero pixels are scored. Lossy compression turns zeros near an edge into small values, so a lossy
mask must be black and white, and is thresholded at mid-gray. A mask holds labels, so its color
metadata is ignored.
"""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import DataError
from ..image_types import Mask
from . import animated_webp, array_files, bounded_io, frame_files, image_files, video
from .array_files import ARRAY_SUFFIXES
from .clip_info import ClipInfo
from .image_files import IMAGE_SUFFIXES

MASK_SUFFIXES = (*frame_files.CLIP_SUFFIXES, *IMAGE_SUFFIXES)
LOSSY_THRESHOLD_LEVEL = 128  # an 8-bit gray level
LOSSY_MASK_HINT = (
    "save the mask with the values 0 and 255, or losslessly as PNG images or an .npy array"
)

# A lossy mask is rejected if an entire block is gray, which ringing artifacts do not cause.
_GRAY_BLOCK_SIDE_PX = 8
_GRAY_BLOCK_LEVEL_RANGE = 16, 224
# A lossy mask is also rejected if too many of its pixels are in this range around the threshold.
_AMBIGUOUS_LEVEL_RANGE = 64, 192
_MAX_AMBIGUOUS_TO_NON_DARK_RATIO = 0.25
_TOLERATED_AMBIGUOUS_PIXEL_COUNT = 16  # allows the last pixels of an object leaving the frame


def _check_mask_array(dtype: Any, shape: tuple[int, ...], path: object) -> None:
    """Raise a DataError that names `path` unless `dtype` and `shape` are those of a mask."""
    has_mask_shape = len(shape) in (2, 3) or (len(shape) == 4 and shape[3] in (1, 3))
    if dtype.kind not in "biuf" or not has_mask_shape or min(shape) < 1:
        raise DataError(
            path,
            f"has dtype {dtype} and shape {shape}, but a mask must be a bool or numeric array of "
            "non-empty shape (frames, height, width), (frames, height, width, 1 or 3), "
            "or (height, width) for the whole clip",
        )
    if max(shape) > video.MAX_FRAME_COUNT:
        raise DataError(
            path,
            f"has shape {shape}, whose longest axis is over the limit of {video.MAX_FRAME_COUNT} elements",
        )
    if (pixel_count := math.prod(shape[1:3])) > video.MAX_SIDE_PX**2:
        raise DataError(
            path,
            f"has shape {shape}, whose {pixel_count:,} pixels per frame are over the limit of "
            f"{video.MAX_SIDE_PX**2:,} ({video.MAX_SIDE_PX}×{video.MAX_SIDE_PX})",
        )


def probe_mask(path: Path) -> ClipInfo:
    """Read the size and the frame count of the mask at `path` from its file headers.

    A mask with a single frame applies to every frame of its clip.
    """
    if animated_webp.is_animated_webp(path):
        return frame_files.probe_clip(path, requires_srgb=False)
    if path.is_dir() or path.suffix.lower() in IMAGE_SUFFIXES:
        return image_files.probe_images(
            path, frame_files.list_clip_files(path), requires_srgb=False
        )
    if path.suffix.lower() not in ARRAY_SUFFIXES:
        return frame_files.probe_clip(path, requires_srgb=False)
    with (
        bounded_io.open_regular_file(path) as file,
        array_files.open_array(path, file, _check_mask_array) as (shape, _),
    ):
        frame_count, height, width = (1, *shape) if len(shape) == 2 else shape[:3]
        return ClipInfo((width, height), frame_count, fps=None, is_lossy=False)


def _compute_nonzero_mask(pixel_values: NDArray[Any], path: Path) -> Mask:
    """Return a mask of the pixels at which any channel of `pixel_values` is non-zero.

    `pixel_values` has the shape (height, width) or (height, width, channels). NaN or infinity raises a
    DataError that names `path`.
    """
    if pixel_values.dtype.kind == "f" and not np.isfinite(pixel_values).all():
        raise DataError(path, "contains NaN or infinity; save the mask as a bool array")
    return pixel_values != 0 if pixel_values.ndim == 2 else np.asarray(pixel_values.any(axis=2))


def _has_gray_block(gray_levels: NDArray[np.uint8]) -> bool:
    """Return whether any grid-aligned block of `gray_levels` contains only intermediate grays.

    Blocks have `_GRAY_BLOCK_SIDE_PX` pixels per side, and `_GRAY_BLOCK_LEVEL_RANGE` defines the
    intermediate levels.
    """
    side_px = _GRAY_BLOCK_SIDE_PX
    min_level, max_level = _GRAY_BLOCK_LEVEL_RANGE
    row_count, column_count = gray_levels.shape[0] // side_px, gray_levels.shape[1] // side_px
    blocks = gray_levels[: row_count * side_px, : column_count * side_px].reshape(
        row_count, side_px, column_count, side_px
    )
    return bool(((blocks >= min_level) & (blocks < max_level)).all(axis=(1, 3)).any())


def _threshold_lossy_frame(rgb_frame: video.Image, path: Path, frame_index: int) -> Mask:
    """Threshold the lossy `rgb_frame` at mid-gray, or raise a DataError unless it is black and white.

    `path` and `frame_index` identify the frame in the error message.
    """
    gray_levels = np.maximum(np.maximum(rgb_frame[..., 0], rgb_frame[..., 1]), rgb_frame[..., 2])
    min_level, max_level = _AMBIGUOUS_LEVEL_RANGE
    non_dark_pixel_count = np.count_nonzero(gray_levels >= min_level)
    ambiguous_pixel_count = non_dark_pixel_count - np.count_nonzero(gray_levels >= max_level)
    max_ambiguous_pixel_count = max(
        _TOLERATED_AMBIGUOUS_PIXEL_COUNT, _MAX_AMBIGUOUS_TO_NON_DARK_RATIO * non_dark_pixel_count
    )
    if ambiguous_pixel_count > max_ambiguous_pixel_count or _has_gray_block(gray_levels):
        raise DataError(
            path,
            f"is a lossy mask with gray values in frame {frame_index}, so zero and non-zero are "
            f"indistinguishable; {LOSSY_MASK_HINT}",
        )
    return gray_levels >= LOSSY_THRESHOLD_LEVEL


def _binarize_palette_image(image: Any, path: Path) -> Mask:
    """Convert the palette-mode PIL `image` to a mask.

    The background may be encoded as palette index 0 or as the color black. If the encoding is
    ambiguous, this raises a DataError that names `path`.
    """
    index_mask = np.array(image) != 0
    palette = np.reshape(image.getpalette("RGB") or [0, 0, 0], (-1, 3))
    if not palette.any():  # every palette entry is black
        return index_mask
    color_mask = _compute_nonzero_mask(np.array(image.convert("RGBA"))[..., :3], path)
    is_black_and_white = np.isin(palette.sum(axis=1), (0, 3 * 255)).all()
    if is_black_and_white or np.array_equal(index_mask, color_mask):
        return color_mask
    raise DataError(
        path,
        "has a palette in which index 0 and black select different pixels; "
        "save the mask as a grayscale image",
    )


def _read_image_mask(path: Path, frame_index: int) -> Mask:
    """Read and binarize the image at `path`. `frame_index` is used only in error messages."""
    with image_files.open_image(
        path, bounded_io.open_regular_file(path), requires_srgb=False
    ) as lazy_image:
        is_lossy = image_files.is_lossy_image(lazy_image)
    image = image_files.read_image(path, requires_srgb=False)
    return _binarize_image(image, is_lossy, path, frame_index)


def _binarize_image(image: Any, is_lossy: bool, path: Path, frame_index: int) -> Mask:
    """Convert the PIL `image` to a mask. `path` and `frame_index` identify it in error messages."""
    if image.mode == "P":
        return _binarize_palette_image(image, path)
    if is_lossy:
        mask = _threshold_lossy_frame(np.array(image.convert("RGB")), path, frame_index)
    else:
        mask_image = image if len(image.getbands()) == 1 else image.convert("RGB")
        mask = _compute_nonzero_mask(np.array(mask_image), path)
    if "A" in image.getbands():
        alpha_mask = np.array(image.getchannel("A")) != 0
        if not alpha_mask.all() and not np.array_equal(alpha_mask, mask):
            raise DataError(
                path,
                "has an alpha channel that selects different pixels than the color channels; "
                "save the mask as a grayscale image",
            )
    return mask


def _read_animation_masks(path: Path, indices: Sequence[int]) -> Iterator[Mask]:
    """Yield the masks at `indices` of the animated WebP file at `path`."""
    is_lossy = probe_mask(path).is_lossy
    with bounded_io.open_regular_file(path) as file:
        images = animated_webp.iter_images(path, file, requires_srgb=False)
        for index, image in zip(indices, video.select_frames(path, images, indices), strict=True):
            yield _binarize_image(image, is_lossy, path, index)


def _read_array_masks(path: Path, indices: Sequence[int]) -> Iterator[Mask]:
    """Yield the masks at `indices` of the array at `path`. A 2D array is a single frame."""
    with (
        bounded_io.open_regular_file(path) as file,
        array_files.open_array(path, file, _check_mask_array) as (shape, slices),
    ):
        frames = [np.array(list(slices))] if len(shape) == 2 else slices
        for pixel_values in video.select_frames(path, frames, indices):
            yield _compute_nonzero_mask(pixel_values, path)


def _read_video_masks(path: Path, indices: Sequence[int]) -> Iterator[Mask]:
    """Yield the masks at `indices` of the video at `path`, thresholding it if it is lossy."""
    video_info = video.probe_video(path, count_frames=False, requires_srgb=False)
    pixel_format: video.PixelFormat = "rgb24"
    if not video_info.is_lossy and video_info.pixel_format in ("gray", "gray16le"):
        # Conversion to RGB would round small labels to zero.
        pixel_format = "gray" if video_info.pixel_format == "gray" else "gray16le"
    frames = video.iter_video_frames(path, indices, pixel_format, requires_srgb=False)
    for index, frame in zip(indices, frames, strict=True):
        yield (
            _threshold_lossy_frame(frame, path, index)
            if video_info.is_lossy
            else _compute_nonzero_mask(frame, path)
        )


def read_masks(path: Path, indices: Sequence[int]) -> Iterator[Mask]:
    """Yield the masks at the frame `indices` of `path`, as bool arrays of shape (height, width).

    Raises:
        DataError: The file is corrupt, or it is ambiguous which of its pixels are zero.
    """
    if path.is_dir():
        return map(_read_image_mask, image_files.select_image_paths(path, indices), indices)
    if animated_webp.is_animated_webp(path):
        return _read_animation_masks(path, indices)
    if path.suffix.lower() in IMAGE_SUFFIXES:
        return (_read_image_mask(path, index) for index in indices)
    if path.suffix.lower() in ARRAY_SUFFIXES:
        return _read_array_masks(path, indices)
    return _read_video_masks(path, indices)
