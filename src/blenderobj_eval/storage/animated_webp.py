"""Read a clip that is stored as an animated WebP image.

libwebp stores a run of equal frames as one image with a longer duration. The frames of the clip are
restored by repeating each image once for each frame period in its duration.
"""

import io
import math
import os
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from ..errors import DataError
from ..formatting import format_list
from . import bounded_io, image_files, video
from .clip_info import ClipInfo

SUFFIX = ".webp"
_FILE_HEADER_BYTES = 12
_CHUNK_HEADER = struct.Struct("<4sI")  # the type, and the size of the data without its padding
# An ANMF chunk starts with the image's rectangle, duration and flags, and the type of its first chunk.
_IMAGE_HEADER = struct.Struct("<12x3sx4s")
_MIN_INFERRED_PERIOD_MS = 16  # 60 fps
_ROUNDING_TOLERANCE_MS = 1  # timestamps are whole milliseconds


class _StoredImage(NamedTuple):
    duration_ms: int
    is_lossy: bool


def _iter_stored_images(file: IO[bytes]) -> Iterator[_StoredImage]:
    """Yield the header of each ANMF chunk of the WebP `file`. A still image has none."""
    file.seek(0)
    _, riff_bytes = _CHUNK_HEADER.unpack(file.read(_CHUNK_HEADER.size).ljust(_CHUNK_HEADER.size))
    position = _FILE_HEADER_BYTES
    header_bytes = _CHUNK_HEADER.size + _IMAGE_HEADER.size
    while position < riff_bytes:
        file.seek(position)
        if len(header := file.read(header_bytes)) < header_bytes:
            return
        chunk_type, size_bytes = _CHUNK_HEADER.unpack_from(header)
        if chunk_type == b"ANMF":
            duration, first_chunk_type = _IMAGE_HEADER.unpack_from(header, _CHUNK_HEADER.size)
            yield _StoredImage(int.from_bytes(duration, "little"), first_chunk_type != b"VP8L")
        position += _CHUNK_HEADER.size + size_bytes + size_bytes % 2


def is_animated_webp(path: Path) -> bool:
    """Return whether `path` is a WebP file with an animation rather than a still image."""
    if path.suffix.lower() != SUFFIX or path.is_dir():
        return False
    with bounded_io.open_regular_file(path) as file:
        return next(_iter_stored_images(file), None) is not None


def _infer_repeat_counts(durations_ms: Sequence[int]) -> list[int] | None:
    """Return the number of frame periods in each of `durations_ms`, or None if they have no period."""
    if not any(durations_ms):  # Pillow's default duration is 0
        return [1] * len(durations_ms)
    if not all(durations_ms):
        return None
    # ComfyUI and Pillow give every frame the same duration.
    period_ms: float = math.gcd(*durations_ms)
    if period_ms < _MIN_INFERRED_PERIOD_MS:
        # FFmpeg rounds timestamps instead, so the period is refined from the shortest duration up.
        period_ms, total_ms, frame_count = min(durations_ms), 0, 0
        for duration_ms in sorted(durations_ms):
            total_ms += duration_ms
            frame_count += round(duration_ms / period_ms)
            period_ms = total_ms / frame_count
    repeat_counts = [round(duration_ms / period_ms) for duration_ms in durations_ms]
    errors_ms = np.subtract(durations_ms, np.multiply(repeat_counts, period_ms))
    return repeat_counts if np.abs(errors_ms).max() <= _ROUNDING_TOLERANCE_MS else None


def _count_repeats(path: Path, stored_images: Sequence[_StoredImage]) -> list[int]:
    """Return the number of frames that each of the `stored_images` of the file `path` represents."""
    if not stored_images:
        raise DataError(
            path,
            "is a still image; expected an animation. A WebP encoder also writes a still image if all "
            "frames are equal, so save such a clip in another format",
        )
    durations_ms = [stored_image.duration_ms for stored_image in stored_images]
    repeat_counts = _infer_repeat_counts(durations_ms)
    if repeat_counts is None:
        raise DataError(
            path,
            f"has frame durations of {format_list(sorted(set(durations_ms)))} ms, which are not multiples "
            "of one period, so its frame count is ambiguous; save it at a constant frame rate",
        )
    if sum(repeat_counts) > video.MAX_FRAME_COUNT:
        raise DataError(
            path, f"is longer than the limit of {video.MAX_FRAME_COUNT} frames; trim the clip"
        )
    return repeat_counts


def _read_into_memory(path: Path, file: IO[bytes]) -> io.BytesIO:
    """Return a copy of `file`, the open file at `path`, since Pillow decodes WebP from memory."""
    if os.fstat(file.fileno()).st_size > image_files.MAX_IMAGE_FILE_BYTES:
        limit_text = f"{image_files.MAX_IMAGE_FILE_BYTES >> 20} MiB"
        raise DataError(path, f"is over the limit of {limit_text}; save the clip as a video")
    return io.BytesIO(file.read())


def probe_animation(path: Path, requires_srgb: bool = True) -> ClipInfo:
    """Read the headers of the animation at `path`. `requires_srgb` is False for a mask."""
    with bounded_io.open_regular_file(path) as file:
        buffer = _read_into_memory(path, file)
    with image_files.open_image(path, buffer, requires_srgb, allows_animation=True) as image:
        size = image_files.get_displayed_size(image)
        stored_images = list(_iter_stored_images(buffer))
    frame_count = sum(_count_repeats(path, stored_images))
    total_ms = sum(stored_image.duration_ms for stored_image in stored_images)
    return ClipInfo(
        size,
        frame_count,
        fps=1000 * frame_count / total_ms if total_ms else None,
        is_lossy=any(stored_image.is_lossy for stored_image in stored_images),
    )


def iter_images(path: Path, file: IO[bytes], requires_srgb: bool = True) -> Iterator[Any]:
    """Yield a PIL image for each frame of the animation `file`, which is the open file at `path`.

    `requires_srgb` is False for a mask.
    """
    from PIL import ImageOps

    buffer = _read_into_memory(path, file)
    with image_files.open_image(path, buffer, requires_srgb, allows_animation=True) as image:
        repeat_counts = _count_repeats(path, list(_iter_stored_images(buffer)))
        for image_index, repeat_count in enumerate(repeat_counts):
            image.seek(image_index)
            yield from [ImageOps.exif_transpose(image)] * repeat_count


def iter_frames(path: Path, file: IO[bytes]) -> Iterator[video.Image]:
    """Yield the RGB frames of the animation `file`, which is the open file at `path`."""
    return (np.array(image.convert("RGB")) for image in iter_images(path, file))
