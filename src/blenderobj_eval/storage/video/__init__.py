"""Decode and encode video with FFmpeg, in process. Frames are addressed by index, never by time."""

from .decoding import VideoInfo, iter_video_frames, probe_video, read_video, read_video_tags
from .encoding import copy_lossless_video, write_exr, write_h264, write_lossless_video
from .frames import MAX_FRAME_COUNT, MAX_SIDE_PX, Image, PixelFormat, Video, select_frames

__all__ = [
    "MAX_FRAME_COUNT",
    "MAX_SIDE_PX",
    "Image",
    "PixelFormat",
    "Video",
    "VideoInfo",
    "copy_lossless_video",
    "iter_video_frames",
    "probe_video",
    "read_video",
    "read_video_tags",
    "select_frames",
    "write_exr",
    "write_h264",
    "write_lossless_video",
]
