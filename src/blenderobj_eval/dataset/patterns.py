"""Time patterns, which map each output frame to a scene frame."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal

# Frame i of the `slowmo` pattern shows scene frame i / 2, rounded in this direction.
RoundingMode = Literal["floor", "ceil"]

FORWARD_PATTERN = "forward"
SUPPORTED_FRAME_COUNTS = range(9, 98, 8)  # the clip lengths that `render --frames` accepts

_MOTION_SENTENCES_BY_PATTERN_FAMILY = {
    FORWARD_PATTERN: "Time runs forward at normal speed.",
    "backward": "Time runs backward at normal speed, so all motion is reversed.",
    "zigzag": "Time runs forward for the first half, then backward to the start.",
    "slowmo": "Time runs forward in slow motion, at half speed.",
    "bullettime": "Time is frozen at one instant, and only the camera moves.",
}


@dataclass(frozen=True)
class Pattern:
    """A time pattern, which assigns a scene frame to each frame of a clip."""

    name: str
    scene_frames: tuple[int, ...]  # the scene frame of each output frame
    time_stride: float | None  # scene frames per output frame; None if that is not constant


def create_patterns(frame_count: int, slowmo_rounding: RoundingMode = "floor") -> list[Pattern]:
    """Return the seven built-in time patterns for clips of `frame_count` frames.

    Frame i of `slowmo` shows scene frame i / 2, rounded in the direction `slowmo_rounding`.
    """
    frame_indices = range(frame_count)
    last_index = frame_count - 1
    middle_index = last_index // 2
    rounding_offset = 1 if slowmo_rounding == "ceil" else 0
    bullet_time_scene_frames = last_index // 8, middle_index, 7 * last_index // 8
    return [
        Pattern(FORWARD_PATTERN, tuple(frame_indices), time_stride=1),
        Pattern("backward", tuple(reversed(frame_indices)), time_stride=-1),
        Pattern(
            "zigzag",
            tuple(middle_index - abs(middle_index - i) for i in frame_indices),
            time_stride=None,
        ),
        Pattern(
            "slowmo", tuple((i + rounding_offset) // 2 for i in frame_indices), time_stride=0.5
        ),
        *(
            Pattern(f"bullettime_{frame}", (frame,) * frame_count, time_stride=0)
            for frame in bullet_time_scene_frames
        ),
    ]


def detect_slowmo_rounding(scene_frames: Sequence[int]) -> RoundingMode:
    """Infer whether the `scene_frames` of a `slowmo` clip were rounded up or down."""
    return "ceil" if list(scene_frames[:3]) == [0, 1, 1] else "floor"


def get_pattern_family(pattern: str) -> str:
    """Return `pattern` without its frame number, such as `bullettime` for `bullettime_40`."""
    stem, _, suffix = pattern.rpartition("_")
    return stem if suffix.isdigit() else pattern


def select_most_static_pattern(patterns: Collection[str]) -> str:
    """Return a bullet-time pattern among `patterns`, or else `forward`, or else the first by name."""
    return min(
        patterns,
        key=lambda name: (get_pattern_family(name) != "bullettime", name != FORWARD_PATTERN, name),
    )


def get_motion_sentence(pattern: str) -> str | None:
    """Return the caption sentence of a built-in `pattern`, or None for a user-defined one."""
    return _MOTION_SENTENCES_BY_PATTERN_FAMILY.get(get_pattern_family(pattern))
