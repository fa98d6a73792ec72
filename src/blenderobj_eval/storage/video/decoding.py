"""Probe a video, and decode its frames to arrays."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from av.video.reformatter import Interpolation, VideoReformatter
from numpy.typing import NDArray

from ...errors import DataError
from .. import color_tags
from .frames import MAX_SIDE_PX, PixelFormat, select_frames
from .stream import (
    decode_all_frames,
    decode_packet,
    get_coded_size,
    iter_packets,
    open_video_stream,
)

_DECODE_INTERPOLATION = Interpolation.BICUBIC  # FFmpeg's default, so pixels equal imageio's
_HDR_REFERENCE_WHITE_NITS = 203  # ITU-R BT.2408
_ROTATION_TOLERANCE_DEG = 0.5
_LOSSLESS_CODECS = ("ffv1", "ffvhuff", "huffyuv", "magicyuv", "png", "qtrle", "rawvideo", "utvideo")


@dataclass(frozen=True)
class VideoInfo:
    """A video's properties. The first four fields are also the keys of a dataset's video format."""

    width: int
    height: int
    frames: int
    fps: float
    pixel_format: str | None = field(default=None, compare=False)  # FFmpeg's name
    is_lossy: bool = field(default=True, compare=False)


class _Orientation(NamedTuple):
    """The transform that displays a frame: an optional transposition, then optional flips."""

    is_transposed: bool = False
    row_step: int = 1  # -1 flips the frame vertically
    column_step: int = 1  # -1 flips the frame horizontally


def _is_lossy_codec(codec_context: Any) -> bool:
    """Return whether `codec_context` uses chroma subsampling or a codec that may be lossy."""
    if codec_context.name not in _LOSSLESS_CODECS or codec_context.format is None:
        return True
    return codec_context.format.chroma_width(MAX_SIDE_PX) < MAX_SIDE_PX


def _check_color_tags(path: Path, frame_or_codec_context: Any) -> None:
    """Raise a DataError unless the primaries and the transfer function of `path` are sRGB's."""
    transfer_code = frame_or_codec_context.color_trc
    description = color_tags.describe_code_points(
        frame_or_codec_context.color_primaries, transfer_code
    )
    if description is None:
        return
    zscale_options = "p=bt709:m=gbr:r=pc"
    if transfer_code not in color_tags.SRGB_TRANSFER_CODES:
        zscale_options += f":t=iec61966-2-1:npl={_HDR_REFERENCE_WHITE_NITS}"
    raise DataError(
        path,
        f"is tagged with {description}; expected sRGB, BT.709 or no tag. Convert it with `ffmpeg -i IN "
        f"-vf zscale={zscale_options},format=gbrp -c:v ffv1 OUT.mkv`. If only the tags are wrong, "
        "use `-vf setparams=color_primaries=bt709:color_trc=bt709` instead",
    )


def _check_icc_profile(path: Path, icc_profile: Any) -> None:
    """Raise a DataError unless the side data `icc_profile` of `path` is None or describes sRGB."""
    if icc_profile is not None and (
        description := color_tags.describe_icc_profile(bytes(icc_profile))
    ):
        raise DataError(
            path,
            f"is tagged with {description}; expected sRGB, BT.709 or no tag. Export the video as sRGB",
        )


def _parse_display_matrix(path: Path, display_matrix: Any) -> _Orientation:
    """Return the orientation in the side data `display_matrix` of `path`, which may be None."""
    if display_matrix is None:
        return _Orientation()
    m00, m01, _, m10, m11 = np.frombuffer(bytes(display_matrix), np.int32)[:5].tolist()
    is_transposed = abs(m01) > abs(m00)
    angle_deg = math.degrees(math.atan2(-m01, m00))
    if abs(math.remainder(angle_deg, 90)) > _ROTATION_TOLERANCE_DEG:
        raise DataError(
            path,
            f"has a display rotation of {angle_deg:.0f}°; expected a multiple of 90°. "
            "Re-encode the video with ffmpeg, which applies the rotation",
        )
    row_scale, column_scale = (m01, m10) if is_transposed else (m11, m00)
    return _Orientation(is_transposed, -1 if row_scale < 0 else 1, -1 if column_scale < 0 else 1)


def probe_video(path: Path, count_frames: bool = True, requires_srgb: bool = True) -> VideoInfo:
    """Return the displayed size, frame rate and frame count of the video at `path`.

    Packets are counted, since a header's frame count is an estimate. If `count_frames` is False,
    the frame count is 0. If `requires_srgb` is True, color metadata that does not describe sRGB
    raises a DataError.
    """
    with open_video_stream(path) as stream:
        frame_count = 0
        if count_frames:
            frame_count = sum(not packet.is_discard for packet in iter_packets(path, stream))
        width, height = get_coded_size(stream)
        fps = float(stream.average_rate or stream.guessed_rate or 0)
        codec_context = stream.codec_context
        container_side_data = codec_context.coded_side_data
        display_matrix = container_side_data.get("display_matrix")
        icc_profile = container_side_data.get("icc_profile")
        # A bitstream can override the container's metadata. FFV1's can't, and it decodes slowly.
        if codec_context.name != "ffv1":
            stream.container.seek(0)
            if first_frame := next(decode_all_frames(path, stream), None):
                display_matrix = first_frame.side_data.get("DISPLAYMATRIX")
                icc_profile = first_frame.side_data.get("ICC_PROFILE")
        if requires_srgb:
            _check_color_tags(path, codec_context)
            _check_icc_profile(path, icc_profile)
        if _parse_display_matrix(path, display_matrix).is_transposed:
            width, height = height, width
        is_lossy = _is_lossy_codec(codec_context)
        return VideoInfo(width, height, frame_count, fps, codec_context.pix_fmt, is_lossy)


def read_video_tags(path: Path) -> dict[str, str]:
    """Return the container metadata of the video at `path`."""
    with open_video_stream(path) as stream:
        return dict(stream.container.metadata)


def _decode_frames_at(path: Path, stream: Any, indices: Sequence[int]) -> Iterator[Any]:
    """Yield the decoded frames of `stream` at `indices`. `path` names the file in errors.

    If the stream is intra-only FFV1, only the requested frames are decoded.
    """
    if stream.codec_context.name == "ffv1":
        packets = list(islice(iter_packets(path, stream), max(indices, default=0) + 1))
        if all(packet.is_keyframe for packet in packets):
            for index in indices:
                is_in_range = index < len(packets)
                frames = decode_packet(path, stream, packets[index]) if is_in_range else []
                if not frames:
                    raise DataError(path, f"has no frame {index}; restore the file")
                yield frames[0]
            return
        stream.container.seek(0)
    yield from select_frames(path, decode_all_frames(path, stream), indices)


def iter_video_frames(
    path: Path,
    indices: Iterable[int] | None = None,
    pixel_format: PixelFormat = "rgb24",
    file: BinaryIO | None = None,
    requires_srgb: bool = True,
) -> Iterator[NDArray[Any]]:
    """Decode the video at `path`, and yield its frames as arrays in `pixel_format`.

    If `indices` is given, only those frames are yielded, in that order, and consecutive equal
    indices yield the same array object. If `file` is given, that open file is read instead of
    `path`.

    The color matrix, the range and the display matrix are applied. Untagged video is decoded as
    limited-range BT.601. If `requires_srgb` is True and `pixel_format` is `"rgb24"`, color metadata
    that does not describe sRGB raises a DataError.
    """
    reformatter = VideoReformatter()
    checks_color = requires_srgb and pixel_format == "rgb24"
    orientation: _Orientation | None = None  # the first frame's orientation applies to all
    with open_video_stream(path, file) as stream:
        width, height = get_coded_size(stream)

        def convert_frame(frame: Any) -> NDArray[Any]:
            nonlocal orientation
            if checks_color:
                _check_color_tags(path, frame)  # the tags can change in a concatenated video
            if orientation is None:
                orientation = _parse_display_matrix(path, frame.side_data.get("DISPLAYMATRIX"))
                if checks_color:
                    _check_icc_profile(path, frame.side_data.get("ICC_PROFILE"))
            if (frame.width, frame.height) != (width, height):
                raise DataError(
                    path,
                    f"the frame size changes from {width}×{height} to "
                    f"{frame.width}×{frame.height}; re-encode the video at a constant resolution",
                )
            if pixel_format != "rgb24" and frame.format.name != pixel_format:
                raise DataError(
                    path, f"has pixel format {frame.format.name}; expected {pixel_format}"
                )
            pixels = reformatter.reformat(
                frame, format=pixel_format, interpolation=_DECODE_INTERPOLATION, threads=1
            ).to_ndarray()
            if orientation.is_transposed:
                pixels = pixels.swapaxes(0, 1)
            return np.ascontiguousarray(pixels[:: orientation.row_step, :: orientation.column_step])

        if indices is None:
            yield from map(convert_frame, decode_all_frames(path, stream))
            return
        # Run-length encode the indices, so that a repeated frame is converted once.
        index_array = np.fromiter(indices, np.int64)
        run_starts = np.flatnonzero(np.diff(index_array, prepend=-1))
        run_lengths = np.diff(run_starts, append=len(index_array))
        frames = _decode_frames_at(path, stream, index_array[run_starts].tolist())
        for frame, run_length in zip(frames, run_lengths, strict=True):
            yield from [convert_frame(frame)] * run_length


def read_video(
    path: Path, indices: Iterable[int] | None = None, pixel_format: PixelFormat = "rgb24"
) -> NDArray[Any]:
    """Decode the frames at `indices`, or all frames, of the video `path` into one array.

    The shape is (frames, height, width, 3) for the `pixel_format` `"rgb24"`, and otherwise (frames,
    height, width).
    """
    index_list = list(range(probe_video(path).frames) if indices is None else indices)
    if not index_list:
        cause = "the video is empty" if indices is None else "`indices` is empty"
        raise DataError(path, f"no frames to read: {cause}")
    for output_index, frame in enumerate(iter_video_frames(path, index_list, pixel_format)):
        if output_index == 0:
            frames = np.empty((len(index_list), *frame.shape), frame.dtype)
        frames[output_index] = frame
    return frames
