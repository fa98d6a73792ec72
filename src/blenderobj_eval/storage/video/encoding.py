"""Encode frames as H.264, FFV1 or OpenEXR. Equal frames give identical files."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.video.reformatter import ColorRange, Colorspace, Interpolation, VideoReformatter
from numpy.typing import NDArray

from ...errors import DataError
from .. import atomic_io
from .decoding import iter_video_frames
from .frames import Image, PixelFormat
from .stream import iter_packets, open_video_stream

# The two flags are ACCURATE_RND and FULL_CHR_H_INP, for which av 17 has no names.
_ENCODE_INTERPOLATION = Interpolation.AREA | 0x40000 | 0x4000
_MAX_FRAME_RATE_DENOMINATOR = 1001  # as in NTSC's 30000/1001


def _convert_fps_to_fraction(fps: float) -> Fraction:
    return Fraction(fps).limit_denominator(_MAX_FRAME_RATE_DENOMINATOR)


@contextmanager
def _open_output_container(path: Path, container_format: str) -> Iterator[Any]:
    """Yield a writable container in `container_format` that atomically replaces `path` on success.

    The muxer runs in bit-exact mode, so that equal inputs produce identical files.
    """
    container_options = {"fflags": "+bitexact"}
    if container_format == "mp4":
        container_options["movflags"] = "+faststart"
    with atomic_io.write_atomically(path) as temporary_path:
        url = f"file:{temporary_path}"
        try:
            with av.open(
                url, "w", container_format, container_options=container_options
            ) as container:
                yield container
        except av.FFmpegError as error:
            # An error such as a full disk must not be attributed to an open input video.
            raise OSError(error.errno, error.strerror, str(path)) from None


def _get_pixel_format(frame: NDArray[Any]) -> PixelFormat:
    """Return FFmpeg's pixel format for the shape and dtype of `frame`."""
    if frame.ndim == 3:
        return "rgb24"
    return "gray16le" if frame.dtype == np.uint16 else "gray"


def _encode_video(
    path: Path,
    frames: Iterable[NDArray[Any]],
    fps: float,
    container_format: str,
    codec: str,
    codec_options: dict[str, str],
    tags: Mapping[str, str] | None = None,
    yuv_format: str = "yuv420p",
) -> None:
    """Encode `frames` with `codec` and `codec_options` into a `container_format` file at `path`.

    `tags` are stored as container metadata. `yuv_format` is the encoded pixel format if `codec` is
    libx264, and is otherwise ignored.
    """
    reformatter = VideoReformatter()
    stream = None
    with _open_output_container(path, container_format) as container:
        container.metadata.update(tags or {})
        for index, pixels in enumerate(frames):
            pixel_format = _get_pixel_format(pixels)
            frame: Any = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), pixel_format)
            if codec == "libx264":
                frame = reformatter.reformat(
                    frame,
                    format=yuv_format,
                    dst_colorspace=Colorspace.ITU601,
                    dst_color_range=ColorRange.MPEG,
                    interpolation=_ENCODE_INTERPOLATION,
                    threads=1,
                )
            elif pixel_format == "rgb24":
                frame = reformatter.reformat(frame, format="bgr0", threads=1)
            if stream is None:
                stream = container.add_stream(codec, _convert_fps_to_fraction(fps), codec_options)
                codec_context = stream.codec_context
                codec_context.width, codec_context.height = frame.width, frame.height
                codec_context.pix_fmt = frame.format.name
                codec_context.thread_count = 1  # the output is then independent of core count
            frame.pts = index
            container.mux(stream.encode(frame))
        if stream is None:
            raise DataError(path, "no frames to write: `frames` is empty")
        container.mux(stream.encode())


def write_h264(
    path: Path,
    frames: Iterable[Image],
    fps: float,
    crf: int = 17,
    yuv_format: str = "yuv420p",
    **extra_options: str,
) -> None:
    """Write the RGB `frames` to `path` as an H.264 mp4 with the pixel format `yuv_format`.

    `crf` is the constant rate factor, and `extra_options` are passed to libx264. The video is
    encoded and tagged as BT.601, so its colors are the same whether or not a decoder reads the
    tags.
    """
    codec_options = {
        "crf": str(crf),
        "colorspace": "smpte170m",
        "color_range": "tv",
        "color_primaries": "bt709",
        "color_trc": "iec61966-2-1",
        # Without this, x264's output depends on the processor and on uninitialized memory.
        "x264-params": "cpu-independent=1",
    }
    codec_options.update(extra_options)
    _encode_video(path, frames, fps, "mp4", "libx264", codec_options, yuv_format=yuv_format)


def write_lossless_video(
    path: Path, frames: Iterable[NDArray[Any]], fps: float, tags: Mapping[str, str] | None = None
) -> None:
    """Write RGB, uint8 gray or uint16 gray `frames` to `path` as intra-only FFV1 in Matroska.

    `tags` are stored as container metadata.
    """
    codec_options = {"level": "3", "g": "1", "context": "0", "slices": "4", "flags": "+bitexact"}
    _encode_video(path, frames, fps, "matroska", "ffv1", codec_options, tags)


def copy_lossless_video(
    source_path: Path, destination_path: Path, indices: Sequence[int], fps: float
) -> None:
    """Write the frames at `indices` of the RGB video `source_path` to `destination_path` as FFV1.

    If `source_path` is intra-only FFV1, its packets are remuxed without decoding.
    """
    with open_video_stream(source_path) as source_stream:
        is_ffv1 = source_stream.codec_context.name == "ffv1"
        packets = list(iter_packets(source_path, source_stream)) if is_ffv1 else []
        if max(indices) >= len(packets) or not all(packet.is_keyframe for packet in packets):
            write_lossless_video(destination_path, iter_video_frames(source_path, indices), fps)
            return
        with _open_output_container(destination_path, "matroska") as container:
            output_stream = container.add_stream_from_template(source_stream)
            for output_index, source_index in enumerate(indices):
                packet = av.Packet(bytes(packets[source_index]))
                packet.stream, packet.is_keyframe = output_stream, True
                packet.time_base = 1 / _convert_fps_to_fraction(fps)
                packet.pts = packet.dts = output_index
                packet.duration = 1
                container.mux(packet)


def write_exr(path: Path, values: NDArray[Any]) -> None:
    """Write the (height, width) array `values` to `path` as half-float OpenEXR channel Y."""
    encoder: Any = av.CodecContext.create("exr", "w")
    encoder.height, encoder.width = values.shape
    encoder.pix_fmt, encoder.time_base = "grayf32le", Fraction(1)
    encoder.thread_count = 1  # FFmpeg's default ignores a container's CPU quota
    encoder.options = {"format": "half", "compression": "zip16"}
    # Round to the nearest half-float here, because FFmpeg would round down.
    rounded_values = values.astype(np.float16).astype(np.float32, order="C")
    packets = (
        encoder.encode(av.VideoFrame.from_ndarray(rounded_values, "grayf32le")) + encoder.encode()
    )
    atomic_io.write_bytes(path, b"".join(map(bytes, packets)))
