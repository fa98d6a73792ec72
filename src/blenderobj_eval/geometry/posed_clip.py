"""Define the input of the checks that compare cameras with images."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..storage.video import Image
from .poses import FloatArray, Poses


@dataclass(frozen=True)
class PosedClip:
    """The cameras of a clip, and a function that decodes its frames."""

    camera_path: Path  # the file that error messages name
    name: str  # the clip's name in error messages
    T_world_camera: Poses  # (frames, 4, 4)
    K: FloatArray  # (frames, 3, 3)
    scene_frames: Sequence[int] | None  # the scene time of each frame, or None if it is unknown
    read_frames: Callable[[Sequence[int]], Iterable[Image]]  # takes increasing frame indices
