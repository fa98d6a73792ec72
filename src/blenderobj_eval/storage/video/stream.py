"""Open a video stream, and read its packets and FFmpeg frames. Corrupt data raises a DataError."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO

import av

from ...errors import DataError
from .. import bounded_io
from .frames import MAX_FRAME_COUNT, MAX_SIDE_PX

# A playlist named .mp4 could otherwise make FFmpeg read other files, or the network.
_DEMUXER_OPTIONS = {
    "format_whitelist": "mov,mp4,matroska,webm,avi",
    "protocol_whitelist": "file",
}
_DECODER_OPTIONS = {"max_pixels": str(MAX_SIDE_PX * MAX_SIDE_PX)}
_BIT_REVERSAL_TABLE = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))
_FFV1_SLICE_FOOTER_BYTES = 8  # 3 for the slice's size, 1 for its error status, 4 for its CRC


def get_coded_size(stream: Any) -> tuple[int, int]:
    """Return the (width, height) of `stream` before its display matrix is applied."""
    return stream.codec_context.width, stream.codec_context.height


@contextmanager
def open_video_stream(path: Path, file: BinaryIO | None = None) -> Iterator[Any]:
    """Open the video at `path`, and yield its first video stream.

    If `file` is given, that open file is read instead of `path`. An FFmpeg error in the `with`
    block is converted to a DataError.
    """
    if file is None:
        bounded_io.stat_regular_file(path)
    file_or_url = file or f"file:{path}"
    try:
        with av.open(
            file_or_url, "r", options=_DECODER_OPTIONS, container_options=_DEMUXER_OPTIONS
        ) as container:
            if not container.streams.video or container.streams.video[0].codec_context is None:
                raise DataError(
                    path, "has no video stream that FFmpeg can decode; re-encode the video"
                )
            stream = container.streams.video[0]
            codec_context = stream.codec_context
            if not all(0 < side_px <= MAX_SIDE_PX for side_px in get_coded_size(stream)):
                raise DataError(
                    path,
                    f"the header declares {codec_context.width}×{codec_context.height} pixels; expected "
                    f"1 to {MAX_SIDE_PX} pixels per side. The file is corrupt, or over the limit",
                )
            codec_context.thread_count = 1  # the callers already use every core
            codec_context.options = dict(_DECODER_OPTIONS)
            yield stream
    except (av.FFmpegError, UnicodeDecodeError) as error:  # corrupt tags fail UTF-8 decoding
        cause = getattr(error, "strerror", error)
        raise DataError(
            path,
            f"can't be decoded as MP4, MOV, Matroska, WebM or AVI ({cause}); "
            "restore the file or re-encode the video",
        ) from None


def iter_packets(path: Path, stream: Any) -> Iterator[Any]:
    """Yield the non-empty packets of `stream`. `path` names the file in errors."""
    packets = (packet for packet in stream.container.demux(stream) if packet.size)
    for index, packet in enumerate(packets):
        if index == MAX_FRAME_COUNT:
            raise DataError(
                path, f"is longer than the limit of {MAX_FRAME_COUNT} frames; trim the video"
            )
        yield packet


def _compute_ffv1_crc(data: bytes) -> int:
    """Return FFV1's CRC-32 of `data`, which is 0 if `data` ends with its own valid CRC.

    The bits of each byte are reversed, because zlib uses the opposite bit order.
    """
    return zlib.crc32(data.translate(_BIT_REVERSAL_TABLE), 0xFFFFFFFF) ^ 0xFFFFFFFF


def _has_ffv1_crc_mismatch(codec_context: Any, packet: Any) -> bool:
    """Return whether `packet` is an FFV1 packet with an invalid slice CRC.

    FFmpeg only logs such a mismatch. Slice CRCs are optional, and exist only in FFV1 version 3,
    which is detected by a valid CRC in the extradata of `codec_context`.
    """
    if codec_context.name != "ffv1":
        return False
    if not codec_context.extradata or _compute_ffv1_crc(codec_context.extradata):
        return False
    data = bytes(packet)
    slice_end = len(data)
    while slice_end >= _FFV1_SLICE_FOOTER_BYTES:
        footer_start = slice_end - _FFV1_SLICE_FOOTER_BYTES
        slice_end = footer_start - int.from_bytes(data[footer_start : footer_start + 3], "big")
    has_slice_crcs = slice_end == 0
    return has_slice_crcs and _compute_ffv1_crc(data) != 0


def decode_packet(path: Path, stream: Any, packet: Any) -> list[Any]:
    """Decode `packet` of `stream`, and return the output frames. None flushes the decoder.

    Raises:
        DataError: The video at `path` is corrupt, even if the decoder could conceal the errors.
    """
    frames = stream.codec_context.decode(packet)
    has_crc_mismatch = packet is not None and _has_ffv1_crc_mismatch(stream.codec_context, packet)
    if has_crc_mismatch or any(frame.is_corrupt for frame in frames):
        raise DataError(path, "is corrupt; restore the file or re-encode the video")
    return frames


def decode_all_frames(path: Path, stream: Any) -> Iterator[Any]:
    """Yield every frame of `stream`, flushing the decoder at the end."""
    for packet in chain(iter_packets(path, stream), [None]):
        yield from decode_packet(path, stream, packet)
