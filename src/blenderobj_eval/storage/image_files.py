"""Read an image, or a clip that is stored as a directory of numbered images."""

import io
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from ..errors import DataError
from ..formatting import format_list
from ..image_types import ImageSize
from . import bounded_io, directory_listing, image_color, video
from .clip_info import ClipInfo

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".tif", ".tiff")
_NUMBERED_IMAGE_PATTERN = re.compile(r"(\d+)\D*\.(png|jpe?g|webp|bmp|tiff?)$", re.IGNORECASE)
_IMAGE_FORMATS = ("PNG", "JPEG", "WEBP", "BMP", "TIFF")
_RGB_COMPATIBLE_IMAGE_MODES = ("RGB", "RGBA", "L", "LA", "P")
_LOSSLESS_TIFF_COMPRESSIONS = ("raw", "packbits", "tiff_lzw", "tiff_deflate", "tiff_adobe_deflate")
_MULTI_FRAME_FORMATS = ("PNG", "WEBP", "TIFF")  # a JPEG's other images are previews or gain maps
_ORIENTATION_INFO_KEYS = {"exif", "Raw profile type exif", "xmp"}
_EXIF_ORIENTATION_TAG = 0x0112
_TRANSPOSED_EXIF_ORIENTATIONS = (5, 6, 7, 8)
MAX_IMAGE_FILE_BYTES = 1 << 30


def has_numbered_images(directory: Path) -> bool:
    return any(
        _NUMBERED_IMAGE_PATTERN.search(entry.name)
        for entry in directory_listing.list_entries(directory)
    )


def list_numbered_images(directory: Path) -> list[Path]:
    """Return the images in `directory`, sorted by the last number in each name.

    Raises:
        DataError: There is no numbered image, or the numbers are not unique and consecutive.
    """
    names_by_number = defaultdict(list)
    for entry in directory_listing.list_entries(directory):
        if match := _NUMBERED_IMAGE_PATTERN.search(entry.name):
            names_by_number[int(match[1])].append(entry.name)
    if not names_by_number:
        raise DataError(directory, "has no numbered images, such as 0.png or frame_0000.png")
    for image_names in names_by_number.values():
        if len(image_names) > 1:
            raise DataError(
                directory,
                f"{format_list(image_names)} have the same number; keep one image per frame",
            )
    first_number = min(names_by_number)
    expected_numbers = range(first_number, first_number + len(names_by_number))
    if missing_numbers := [number for number in expected_numbers if number not in names_by_number]:
        raise DataError(
            directory,
            f"has no image numbered {format_list(missing_numbers)}; number the images consecutively",
        )
    return [directory / names_by_number[number][0] for number in expected_numbers]


@contextmanager
def open_image(
    path: Path, file: IO[bytes], requires_srgb: bool = True, allows_animation: bool = False
) -> Iterator[Any]:
    """Open the binary stream `file` as a PIL image. `path` identifies it in error messages.

    If `requires_srgb` is True, the image's mode must convert to 8-bit RGB without loss, and any color
    metadata must describe sRGB. Unless `allows_animation` is True, the file must hold one image.
    """
    from PIL import Image

    try:
        with file, Image.open(file, formats=_IMAGE_FORMATS) as image:
            if max(image.size) > video.MAX_SIDE_PX:
                raise DataError(
                    path,
                    f"is {image.width}×{image.height}, which is over the limit of "
                    f"{video.MAX_SIDE_PX} pixels per side",
                )
            if requires_srgb and image.mode not in _RGB_COMPATIBLE_IMAGE_MODES:
                raise DataError(path, f"has {image.mode} pixels; save the image as 8-bit RGB")
            if not allows_animation and image.format in _MULTI_FRAME_FORMATS and image.is_animated:  # type: ignore[attr-defined]
                raise DataError(
                    path,
                    "holds several frames; expected one. Save each frame as an image, or "
                    "replace the directory of images with one video or animated WebP file",
                )
            if requires_srgb:
                image_color.check_srgb_image(image, file, path)
            yield image
    except (OSError, EOFError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise DataError(
            path, f"is not a readable image ({error}); restore or re-encode the image"
        ) from None


def decode_image(path: Path, data: bytes, requires_srgb: bool = True) -> Any:
    """Verify and decode the bytes `data` as a PIL image, and apply its EXIF orientation.

    `path` identifies the file in error messages. `requires_srgb` is passed to `open_image`.
    """
    from PIL import ImageOps

    with open_image(path, io.BytesIO(data), requires_srgb=False) as image:
        image.verify()  # decoding alone ignores a PNG's checksums
    with open_image(path, io.BytesIO(data), requires_srgb) as image:
        image.load()
        return ImageOps.exif_transpose(image)


def read_image(path: Path, requires_srgb: bool = True) -> Any:
    return decode_image(path, bounded_io.read_bytes(path, MAX_IMAGE_FILE_BYTES), requires_srgb)


def is_lossy_image(image: Any) -> bool:
    """Return whether an image from `open_image` is in a format that may be lossy."""
    if image.format == "TIFF":
        return image.info.get("compression") not in _LOSSLESS_TIFF_COMPRESSIONS
    return image.format not in ("PNG", "BMP")


def get_displayed_size(image: Any) -> ImageSize:
    """Return the size of an image from `open_image` after its EXIF or XMP orientation is applied."""
    # Pillow orients a TIFF itself. Without metadata, `getexif` would decode a PNG to look for some.
    if image.format == "TIFF" or _ORIENTATION_INFO_KEYS.isdisjoint(image.info):
        return image.size
    is_transposed = image.getexif().get(_EXIF_ORIENTATION_TAG) in _TRANSPOSED_EXIF_ORIENTATIONS
    return image.size[::-1] if is_transposed else image.size


def probe_images(path: Path, image_paths: Sequence[Path], requires_srgb: bool = True) -> ClipInfo:
    """Return the `ClipInfo` of the clip at `path`, from the headers of its frames `image_paths`.

    `requires_srgb` is passed to `open_image`.
    """
    image_sizes = set()
    is_lossy = False
    for image_path in image_paths[: video.MAX_FRAME_COUNT]:
        with open_image(
            image_path, bounded_io.open_regular_file(image_path), requires_srgb
        ) as image:
            image_sizes.add(get_displayed_size(image))
            is_lossy = is_lossy or is_lossy_image(image)
    if len(image_sizes) > 1:
        size_list = format_list(f"{width}×{height}" for width, height in sorted(image_sizes))
        raise DataError(
            path, f"its images differ in size: {size_list}; resize all images to the same size"
        )
    return ClipInfo(image_sizes.pop(), len(image_paths), fps=None, is_lossy=is_lossy)


def select_image_paths(path: Path, indices: Sequence[int]) -> Iterator[Path]:
    """Yield the path of the image for each of the frame `indices` in the image directory `path`."""
    image_paths = list_numbered_images(path)
    for index in indices:
        if index >= len(image_paths):
            raise DataError(
                path, f"has no frame {index}, only {len(image_paths)} images; restore the image"
            )
        yield image_paths[index]
