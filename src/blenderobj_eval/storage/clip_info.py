"""Describe a clip independently of its file format."""

from dataclasses import dataclass

from ..image_types import ImageSize


@dataclass(frozen=True)
class ClipInfo:
    """The properties of a clip, according to the headers of its files."""

    size: ImageSize
    frame_count: int
    fps: float | None  # None for arrays and images
    is_lossy: bool
