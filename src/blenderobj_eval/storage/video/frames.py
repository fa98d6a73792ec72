"""Define the types and the size limits of frames, and select frames by index."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from ...errors import DataError

MAX_SIDE_PX = 8192
MAX_FRAME_COUNT = 10_000

Image = NDArray[np.uint8]  # (height, width, 3), RGB
Video = NDArray[np.uint8]  # (frame, height, width, 3), RGB
PixelFormat = Literal["rgb24", "gray16le", "gray"]


def select_frames[Frame](
    path: Path, all_frames: Iterable[Frame], indices: Sequence[int]
) -> Iterator[Frame]:
    """Yield the frames at `indices`, in that order, from one pass over `all_frames`.

    A frame stays in memory only until its last use. `path` names the clip in errors.
    """
    last_position_by_index = {index: position for position, index in enumerate(indices)}
    buffered_frames: dict[int, Frame] = {}
    frame_iterator = enumerate(all_frames)
    for position, index in enumerate(indices):
        while index not in buffered_frames:
            next_index, frame = next(frame_iterator, (-1, None))
            if frame is None:
                raise DataError(path, f"has no frame {index}; restore the file")
            if next_index in last_position_by_index:
                buffered_frames[next_index] = frame
        is_last_use = last_position_by_index[index] == position
        yield buffered_frames.pop(index) if is_last_use else buffered_frames[index]
