"""Find, probe and read a clip in any of the supported file formats."""

import hashlib
import os
import unicodedata
from collections import defaultdict
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from ..errors import DataError
from ..image_types import ImageSize
from . import (
    animated_webp,
    array_files,
    bounded_io,
    directory_listing,
    hashing,
    image_files,
    value_hashing,
    video,
)
from .array_files import ARRAY_SUFFIXES
from .clip_info import ClipInfo

_NON_VIDEO_SUFFIXES = (animated_webp.SUFFIX, *ARRAY_SUFFIXES)
CLIP_SUFFIXES = (".mp4", ".mov", ".m4v", ".mkv", ".webm", ".avi", *_NON_VIDEO_SUFFIXES)
_MAX_PROBE_CACHE_ENTRIES = 8192  # each clip has one entry of about 1 kB


def normalize_name(name: str) -> str:
    """Convert `name` to Unicode NFC, which case ids use, because macOS writes file names in NFD."""
    return unicodedata.normalize("NFC", name)


def list_clip_paths(directory: Path) -> dict[str, list[Path]]:
    """Group the entries of `directory` by their stems, which are the candidate case ids.

    No file is opened. Entries of every type are listed, so that a caller can report an
    unsupported format; `is_clip_path` filters them. Hidden files and backups are skipped.

    Returns:
        The paths, keyed by NFC-normalized stem in natural order. The stem of a subdirectory is
        its whole name.

    Raises:
        DataError: `directory` is not a directory.
    """
    if not directory.is_dir():
        cause = "is not a directory" if directory.exists() else "no such directory"
        raise DataError(directory, f"{cause}; expected a directory with a clip for each case")
    paths_by_stem = defaultdict(list)
    for entry in directory_listing.list_entries(directory):
        stem = entry.name if os.path.isdir(entry) else os.path.splitext(entry.name)[0]
        paths_by_stem[normalize_name(stem)].append(Path(entry.path))
    return directory_listing.sort_by_natural_key(paths_by_stem)


def is_clip_path(path: Path) -> bool:
    """Return whether `path` has a clip's suffix or is a directory, without opening it."""
    return path.suffix.lower() in CLIP_SUFFIXES or os.path.isdir(path)


def _read_clip_info(path: Path, requires_srgb: bool) -> ClipInfo:
    """Read the headers of the clip at `path` as `probe_clip` does, without caching."""
    if path.is_dir():
        return image_files.probe_images(path, image_files.list_numbered_images(path), requires_srgb)
    if path.suffix.lower() == animated_webp.SUFFIX:
        return animated_webp.probe_animation(path, requires_srgb)
    if path.suffix.lower() in ARRAY_SUFFIXES:
        with (
            bounded_io.open_regular_file(path) as file,
            array_files.open_array(path, file) as (shape, _),
        ):
            return ClipInfo((shape[2], shape[1]), shape[0], fps=None, is_lossy=False)
    video_info = video.probe_video(path, requires_srgb=requires_srgb)
    return ClipInfo(
        (video_info.width, video_info.height),
        video_info.frames,
        video_info.fps or None,
        video_info.is_lossy,
    )


@lru_cache(maxsize=_MAX_PROBE_CACHE_ENTRIES)
def _read_cached_clip_info(path: Path, requires_srgb: bool, signature_digest: str) -> ClipInfo:
    """Cache `_read_clip_info`. `signature_digest` only serves as part of the cache key."""
    return _read_clip_info(path, requires_srgb)


def list_clip_files(path: Path) -> list[Path]:
    """Return the image files in frame order if `path` is a directory, or else `[path]`."""
    return image_files.list_numbered_images(path) if path.is_dir() else [path]


def probe_clip(path: Path, requires_srgb: bool = True) -> ClipInfo:
    """Read the headers of the clip at `path`. The result is cached until its files change.

    If `requires_srgb` is True, color metadata that does not describe sRGB raises a DataError.
    """
    stat_signatures = [
        hashing.get_stable_stat_signature(bounded_io.stat_regular_file(file_path))
        for file_path in list_clip_files(path)
    ]
    if None in stat_signatures:
        return _read_clip_info(path, requires_srgb)
    return _read_cached_clip_info(
        path, requires_srgb, value_hashing.compute_digest(stat_signatures)
    )


def probe_size_and_frame_count(path: Path) -> tuple[ImageSize, int]:
    """Return the frame size and frame count of the clip at `path`, without decoding all of it."""
    clip_info = probe_clip(path)
    return clip_info.size, clip_info.frame_count


def _iter_non_video_frames(path: Path, file: IO[bytes]) -> Iterator[video.Image]:
    """Yield all frames of the array or animated WebP `file`, which is the open file at `path`."""
    if path.suffix.lower() == animated_webp.SUFFIX:
        yield from animated_webp.iter_frames(path, file)
    else:
        with array_files.open_array(path, file) as (_, frames):
            yield from frames


def read_frames(path: Path, indices: Sequence[int]) -> Iterator[video.Image]:
    """Yield the frames of the clip `path` at `indices`, as uint8 RGB of shape (height, width, 3)."""
    if path.is_dir():
        for image_path in image_files.select_image_paths(path, indices):
            yield np.array(image_files.read_image(image_path).convert("RGB"))
    elif path.suffix.lower() in _NON_VIDEO_SUFFIXES:
        with bounded_io.open_regular_file(path) as file:
            yield from video.select_frames(path, _iter_non_video_frames(path, file), indices)
    else:
        yield from video.iter_video_frames(path, indices)


class _ImageFile(NamedTuple):
    path: Path
    data: bytes
    sha256: str


def _read_image_files(directory: Path) -> Iterator[_ImageFile]:
    """Yield the encoded images of `directory` in frame order."""
    for path in image_files.list_numbered_images(directory):
        data = bounded_io.read_bytes(path, image_files.MAX_IMAGE_FILE_BYTES)
        yield _ImageFile(path, data, hashlib.sha256(data).hexdigest())


def compute_checksum(path: Path) -> str:
    """Return the SHA-256 of the file `path`, or a digest of its images' hashes if it is a directory."""
    if path.is_dir():
        return value_hashing.compute_digest(
            *(image_file.sha256 for image_file in _read_image_files(path))
        )
    return hashing.hash_file(path)


@dataclass(frozen=True)
class FrameFile:
    """A clip on disk, whose content is verified against `sha256` while it is read."""

    path: Path
    sha256: str  # the result of `compute_checksum`
    frame_step: int = 1  # only every `frame_step`th frame is read

    @property
    def name(self) -> str:
        return self.path.name

    def is_unchanged(self) -> bool:
        """Return whether the clip is still readable and has the checksum `sha256`."""
        try:
            return compute_checksum(self.path) == self.sha256
        except (DataError, OSError):
            return False

    def iter_frames(self) -> Iterator[video.Image]:
        """Yield every `frame_step`th frame.

        Raises:
            DataError: The content doesn't match `sha256`. The error may follow the last frame.
        """
        return islice(self._iter_verified_frames(), 0, None, self.frame_step)

    def iter_frames_at(self, indices: Sequence[int]) -> Iterator[video.Image]:
        """Yield the frames at `indices`, which are ascending and refer to the subsampled clip.

        A video is decoded only up to the last index.
        """
        if self.path.is_dir() or self.path.suffix.lower() in _NON_VIDEO_SUFFIXES:
            return (frame for index, frame in enumerate(self.iter_frames()) if index in indices)
        return self._iter_verified_frames([index * self.frame_step for index in indices])

    def _iter_verified_frames(
        self, video_frame_indices: Sequence[int] | None = None
    ) -> Iterator[video.Image]:
        """Yield the stored frames, and raise a DataError if the content does not match `sha256`.

        If the clip is a video and `video_frame_indices` is not None, only those frames are yielded.
        """
        if self.path.is_dir():
            is_verified = yield from self._iter_directory_frames()
        else:
            is_verified = yield from self._iter_file_frames(video_frame_indices)
        if not is_verified:
            raise DataError(self.path, "changed while it was being read; run the command again")

    def _iter_directory_frames(self) -> Generator[video.Image, None, bool]:
        """Yield the frames of an image directory, and return whether they match `sha256`."""
        image_sha256s = []
        for image_file in _read_image_files(self.path):
            image_sha256s.append(image_file.sha256)
            yield np.array(
                image_files.decode_image(image_file.path, image_file.data).convert("RGB")
            )
        return value_hashing.compute_digest(*image_sha256s) == self.sha256

    def _iter_file_frames(
        self, video_frame_indices: Sequence[int] | None
    ) -> Generator[video.Image, None, bool]:
        """Yield the frames of a single file, and return whether the file matches `sha256`.

        If the file is a video and `video_frame_indices` is not None, only those frames are yielded.
        """
        # Hashing and decoding share a descriptor, so they read the same file even after a rename.
        with bounded_io.open_regular_file(self.path) as file:
            initial_signature = hashing.format_stat_signature(os.fstat(file.fileno()))
            if hashing.hash_open_file(file) != self.sha256:
                return False
            if self.path.suffix.lower() in _NON_VIDEO_SUFFIXES:
                yield from _iter_non_video_frames(self.path, file)
            else:
                yield from video.iter_video_frames(self.path, video_frame_indices, file=file)
            return hashing.format_stat_signature(os.fstat(file.fileno())) == initial_signature


@dataclass(frozen=True)
class FrameArray:
    """A clip in memory. It has no file, so its `name` is None."""

    array: video.Video
    sha256: str
    name = None

    def iter_frames(self) -> Iterator[video.Image]:
        return iter(self.array)


Prediction = FrameFile | FrameArray
