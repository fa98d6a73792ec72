"""Convert a model's output to 8-bit frames, using only methods common to NumPy and torch."""

import math
from contextlib import suppress
from typing import Any

import numpy as np

from ..errors import DataError
from ..storage.array_files import check_frame_array
from ..storage.video import Video

# A value is an outlier if its distance from the center of `value_range` exceeds this fraction of
# the range's width. Decoders overshoot slightly, but many outliers indicate a wrong range.
_MAX_INLIER_DISTANCE_FRACTION = 0.75
_MAX_OUTLIER_FRACTION = 0.01


def _is_tensor(frames: Any) -> bool:
    return hasattr(frames, "detach")


def _quantize_frames(frames: Any, black_value: float, white_value: float) -> Video:
    """Map float `frames` linearly from [`black_value`, `white_value`] to uint8; clip and round.

    A tensor is converted on its own device, one frame at a time, to limit peak memory use.
    """
    video = np.empty(frames.shape, np.uint8)
    min_value, max_value, outlier_count = math.inf, -math.inf, 0
    for frame, output_frame in zip(frames, video, strict=True):
        frame = frame.float() if _is_tensor(frame) else frame.astype(np.float32, copy=False)
        frame_min, frame_max = float(frame.min()), float(frame.max())
        if not (math.isfinite(frame_min) and math.isfinite(frame_max)):
            raise DataError(None, "contains NaN or infinity; all pixel values must be finite")
        min_value, max_value = min(min_value, frame_min), max(max_value, frame_max)
        if not black_value < white_value:
            # The range is invalid. The error message below needs only `min_value` and `max_value`.
            continue
        if frame_min < black_value or frame_max > white_value:
            is_outlier = abs(
                frame - (black_value + white_value) / 2
            ) > _MAX_INLIER_DISTANCE_FRACTION * (white_value - black_value)
            outlier_count += int(is_outlier.sum())
        quantized_frame = (
            ((frame - black_value) * (255 / (white_value - black_value))).clip(0, 255).round()
        )
        output_frame[:] = (
            quantized_frame.byte().contiguous().cpu().numpy()
            if _is_tensor(frame)
            else quantized_frame
        )
    if not black_value < white_value:
        raise DataError(
            None,
            f"has values from {min_value:g} to {max_value:g}, but value_range="
            f"{(black_value, white_value)} is invalid; expected (black, white) with black < white",
        )
    if outlier_count > _MAX_OUTLIER_FRACTION * video.size:
        raise DataError(
            None,
            f"has values from {min_value:g} to {max_value:g}, which do not match "
            f"value_range={(black_value, white_value)}; set value_range to the values of black and white",
        )
    return video


def _move_channels_last(frames: Any) -> Any:
    """Transpose (frames, 3, height, width) or (3, frames, height, width) to channels-last order."""
    if frames.ndim != 4 or frames.shape[3] == 3 or 3 not in frames.shape[:2]:
        return frames
    if frames.shape[1] != 3:
        frames = frames.swapaxes(0, 1)
    return frames.swapaxes(1, 2).swapaxes(2, 3)


def _describe_shape_mismatch(frames: Any) -> str:
    """Return the error message for `frames` that NumPy cannot stack into one array."""
    with suppress(TypeError, ValueError):  # a frame is itself ragged
        shapes = [tuple(np.shape(frame)) for frame in frames]
        for index, shape in enumerate(shapes):
            if shape != shapes[0]:
                return f"frame {index} has shape {shape}; expected {shapes[0]}, as in frame 0"
    return "is a ragged array; expected the shape (frames, height, width, 3)"


def convert_to_video(frames: Any, value_range: tuple[float, float] | None) -> Video:
    """Return `frames` as a new uint8 array of shape (frames, height, width, 3).

    `value_range` is the pair of values of black and white, and is required for float `frames`. The
    result is always a copy, because a model may reuse its buffer during the scoring.
    """
    if frames is None:
        raise DataError(None, "is None; expected a uint8 array of shape (frames, height, width, 3)")
    try:
        frames = frames.detach() if _is_tensor(frames) else np.asarray(frames)
    except ValueError:
        raise DataError(None, _describe_shape_mismatch(frames)) from None
    frames = _move_channels_last(frames)
    is_float = frames.is_floating_point() if _is_tensor(frames) else frames.dtype.kind == "f"
    if is_float and frames.ndim == 4 and frames.shape[3] == 3 and all(frames.shape):
        if value_range is None:
            dtype_name = str(frames.dtype).removeprefix("torch.")
            fix = "convert it to uint8, or pass value_range=(0, 1) or (-1, 1)"
            raise DataError(None, f"has dtype {dtype_name}; {fix}")
        check_frame_array(np.dtype(np.uint8), tuple(frames.shape), None)
        return _quantize_frames(frames, *value_range)
    if _is_tensor(frames):
        frames = (frames.float() if is_float else frames).cpu().numpy()
    check_frame_array(frames.dtype, frames.shape, None)
    return np.array(frames, order="C")
