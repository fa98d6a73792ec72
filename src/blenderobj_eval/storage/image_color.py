"""Check the color metadata of an image, wherever its file format stores that."""

import os
import struct
from typing import IO, Any

import numpy as np

from ..errors import DataError
from . import color_tags

_PNG_SIGNATURE_BYTES = 8
_PNG_CHUNK_HEADER = struct.Struct(">I4s")  # the size of the data, and the type
_PNG_CRC_BYTES = 4
_BMP_FILE_HEADER_BYTES = 14
# These fields of a BITMAPV5HEADER are its size, bV5CSType, bV5ProfileData and bV5ProfileSize.
_BMP_V5_HEADER = struct.Struct("<I52x4s52xII4x")
_BMP_EMBEDDED_PROFILE_TYPE = b"DEBM"
_MAX_BMP_PROFILE_BYTES = 1 << 24
_TIFF_WHITE_POINT_TAG, _TIFF_PRIMARIES_TAG = 318, 319
_EXIF_ADOBE_RGB_INDEX = "R03"  # cameras write this instead of an ICC profile


def _read_png_cicp_chunk(file: IO[bytes]) -> bytes | None:
    """Return the data of the cICP chunk of the PNG `file`, which Pillow skips."""
    file.seek(_PNG_SIGNATURE_BYTES)
    while len(header := file.read(_PNG_CHUNK_HEADER.size)) == _PNG_CHUNK_HEADER.size:
        size_bytes, chunk_type = _PNG_CHUNK_HEADER.unpack(header)
        if chunk_type == b"cICP":
            return file.read(size_bytes)
        if chunk_type == b"IDAT":
            break
        file.seek(size_bytes + _PNG_CRC_BYTES, os.SEEK_CUR)
    return None


def _read_bmp_icc_profile(file: IO[bytes]) -> bytes | None:
    """Return the ICC profile of the BMP `file`, which Pillow skips."""
    file.seek(_BMP_FILE_HEADER_BYTES)
    header = file.read(_BMP_V5_HEADER.size).ljust(_BMP_V5_HEADER.size, b"\0")
    header_bytes, color_space_type, profile_offset, profile_bytes = _BMP_V5_HEADER.unpack(header)
    if header_bytes != _BMP_V5_HEADER.size or color_space_type != _BMP_EMBEDDED_PROFILE_TYPE:
        return None
    file.seek(_BMP_FILE_HEADER_BYTES + profile_offset)
    return file.read(min(profile_bytes, _MAX_BMP_PROFILE_BYTES))


def _describe_png(image: Any, file: IO[bytes]) -> str | None:
    """Describe the color chunks of the PNG `image`, in the specification's order of precedence."""
    if cicp_data := _read_png_cicp_chunk(file):
        primaries_code, transfer_code, _, is_full_range = cicp_data
        description = color_tags.describe_code_points(primaries_code, transfer_code)
        return description or (None if is_full_range else "limited-range RGB")
    if icc_profile := image.info.get("icc_profile"):
        return color_tags.describe_icc_profile(icc_profile)
    if "srgb" in image.info:
        return None
    description = None
    if chromaticities := image.info.get("chromaticity"):
        description = color_tags.describe_chromaticities(chromaticities)
    if description is None and (encoding_exponent := image.info.get("gamma")):
        description = color_tags.describe_gamma(1 / encoding_exponent)
    return description


def _has_adobe_rgb_exif(image: Any) -> bool:
    """Return whether the EXIF data of `image` declares Adobe RGB, as a camera's does."""
    from PIL import ExifTags

    try:
        interoperability_tags = image.getexif().get_ifd(ExifTags.IFD.Interop)
    except LookupError:  # that directory of tags is missing or corrupt
        return False
    return interoperability_tags.get(ExifTags.Interop.InteropIndex) == _EXIF_ADOBE_RGB_INDEX


def _describe_image(image: Any, file: IO[bytes]) -> str | None:
    """Describe the color metadata of `image`, which was opened from `file`, unless it is sRGB."""
    if image.format == "PNG":
        return _describe_png(image, file)
    is_bmp = image.format == "BMP"
    if icc_profile := _read_bmp_icc_profile(file) if is_bmp else image.info.get("icc_profile"):
        return color_tags.describe_icc_profile(icc_profile)
    if image.format == "TIFF" and {_TIFF_WHITE_POINT_TAG, _TIFF_PRIMARIES_TAG} <= set(image.tag_v2):
        values = np.hstack([image.tag_v2[_TIFF_WHITE_POINT_TAG], image.tag_v2[_TIFF_PRIMARIES_TAG]])
        return color_tags.describe_chromaticities(values.astype(float).tolist())
    if "exif" in image.info and _has_adobe_rgb_exif(image):
        return "Adobe RGB in its EXIF data"
    return None


def check_srgb_image(image: Any, file: IO[bytes], path: object) -> None:
    """Raise a DataError that names `path` unless the PIL `image` is untagged or tagged as sRGB.

    `image` was opened from `file`, and has not been loaded.
    """
    position = file.tell()
    description = _describe_image(image, file)
    file.seek(position)
    if description:
        raise DataError(
            path,
            f"is tagged with {description}; expected sRGB or no tag. Convert the pixels to sRGB, for "
            "example with PIL.ImageCms, or save the image without the tag if they already are sRGB",
        )
