"""Temporal subsampling: read every Kth frame of a clip, for models that generate shorter videos."""

from .manifest import VideoFormat
from .schemas import TemporalMapping


def count_subsampled_frames(frame_count: int, frame_step: int) -> int:
    """Return how many of `frame_count` frames remain if every `frame_step`th frame is selected."""
    return len(range(0, frame_count, frame_step))


def get_subsampled_indices(frame_count: int, frame_step: int, padded_to: int = 0) -> list[int]:
    """Return every `frame_step`th index in `range(frame_count)`.

    The last selected index is repeated until the list has at least `padded_to` entries.
    """
    indices = list(range(0, frame_count, frame_step))
    return indices + indices[-1:] * (padded_to - len(indices))


def subsample_video_format(
    video_format: VideoFormat, frame_step: int, padded_to: int = 0
) -> VideoFormat:
    """Return the format of a clip in `video_format` after selecting every `frame_step`th frame.

    The frame count is at least `padded_to`. The frame rate is divided by `frame_step`, which
    preserves the playback speed.
    """
    frame_count = max(count_subsampled_frames(video_format.frames, frame_step), padded_to)
    fps = None if video_format.fps is None else video_format.fps / frame_step
    return video_format.replace(frames=frame_count, fps=fps)


def subsample_temporal_mapping(
    mapping: TemporalMapping, frame_indices: list[int]
) -> TemporalMapping:
    """Select the entries of `mapping` at `frame_indices`. Scene frames and times are not renumbered."""
    frame_lists = {
        key: [values[index] for index in frame_indices]
        for key, values in mapping.get_frame_lists().items()
    }
    return mapping.replace(**frame_lists)


def get_frame_steps_by_frame_count(frame_count: int, frame_step: int) -> dict[int, int]:
    """Return a dict from subsampled frame count to step, for each step that divides `frame_step`.

    `frame_count` is the length before subsampling. A video that is subsampled by one of these steps
    contains every frame that `frame_step` selects.
    """
    divisors = [step for step in range(1, frame_step + 1) if frame_step % step == 0]
    return {count_subsampled_frames(frame_count, step): step for step in divisors}


def suggest_frame_steps(frame_count: int) -> list[int]:
    """Return the frame steps from 2 to `frame_count` − 1, in order of preference.

    Steps that retain the last frame come first, because they exclude fewer time patterns.
    """
    return sorted(range(2, frame_count), key=lambda step: (frame_count - 1) % step != 0)
