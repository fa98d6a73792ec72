import subprocess

import av
import imageio.v2 as imageio
import imageio_ffmpeg
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from blenderobj_eval.errors import DataError
from blenderobj_eval.storage import video

PATCH_COLORS = np.array([[255, 0, 0], [0, 255, 0], [0, 0, 255], [200, 120, 60]], np.uint8)
COLOR_PATCH_VIDEO = np.tile(PATCH_COLORS.repeat(32, 0), (3, 32, 1, 1))


def create_gray_ramp(frame_count):
    """Return `frame_count` uniform 16×16 RGB frames, where frame i has the gray level 3 × i."""
    gray_levels = np.arange(frame_count, dtype=np.uint8)[:, None, None, None] * 3
    return gray_levels + np.zeros((16, 16, 3), np.uint8)


def encode_with_ffmpeg(path, frames, *output_options, fps=30):
    """Encode the RGB `frames` to `path` with the ffmpeg executable, and return `path`."""
    size_text = f"{frames.shape[2]}x{frames.shape[1]}"
    input_options = [
        "-f",
        "rawvideo",
        "-pix_fmt",
        "rgb24",
        "-s",
        size_text,
        "-r",
        str(fps),
        "-i",
        "-",
    ]
    command = [
        imageio_ffmpeg.get_ffmpeg_exe(),
        "-v",
        "error",
        *input_options,
        *output_options,
        path,
    ]
    subprocess.run(command, input=frames.tobytes(), check=True)
    return path


def compute_max_patch_color_error(frames):
    """Return the largest difference from `PATCH_COLORS` at the patch centers of `frames`."""
    return np.abs(frames[1, 16, 16::32].astype(int) - PATCH_COLORS).max()


@pytest.mark.parametrize(
    ("shape", "dtype", "pixel_format"),
    [
        ((5, 18, 22, 3), np.uint8, "rgb24"),
        ((5, 18, 22), np.uint16, "gray16le"),
        ((5, 4, 6), np.uint8, "gray"),
    ],
)
def test_write_lossless_video_is_bit_exact_and_intra_only(tmp_path, shape, dtype, pixel_format):
    frames = np.random.default_rng(0).integers(0, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    video.write_lossless_video(tmp_path / "a.mkv", frames, fps=30)
    assert np.array_equal(video.read_video(tmp_path / "a.mkv", pixel_format=pixel_format), frames)
    with av.open(tmp_path / "a.mkv") as container:
        assert all(packet.is_keyframe for packet in container.demux() if packet.size)


def test_h264_output_is_bt601_and_tagged(tmp_path):
    video.write_h264(tmp_path / "a.mp4", COLOR_PATCH_VIDEO, fps=30)
    assert compute_max_patch_color_error(video.read_video(tmp_path / "a.mp4")) <= 3
    with av.open(tmp_path / "a.mp4") as container:
        frame = next(container.decode(video=0))
    assert (frame.format.name, frame.colorspace, frame.color_range) == ("yuv420p", 6, 1)
    assert abs(int(frame.to_ndarray()[16, 16]) - 81) <= 1  # red's luma is 63 in BT.709


@pytest.mark.parametrize(
    "options",
    [
        "-pix_fmt yuv420p",
        "-pix_fmt yuv444p",
        "-pix_fmt yuv422p10le",
        "-pix_fmt yuvj420p",
        "-pix_fmt yuv420p -vf scale=out_color_matrix=bt709 -colorspace bt709",
        "-pix_fmt yuv444p -vf scale=out_color_matrix=bt709:out_range=pc -colorspace bt709 -color_range pc",
        "-pix_fmt yuv420p -vf scale=out_range=pc -color_range pc -c:v libvpx-vp9",
        "-c:v libx264rgb",
    ],
)
def test_colors_are_decoded_for_every_tag_and_chroma_format(tmp_path, options):
    video_path = encode_with_ffmpeg(
        tmp_path / "a.mkv", COLOR_PATCH_VIDEO, *options.split(), "-crf", "4"
    )
    assert compute_max_patch_color_error(video.read_video(video_path)) <= 3


def test_decoded_pixels_equal_those_of_imageio(tmp_path):
    frames = np.random.default_rng(0).integers(0, 256, (4, 48, 64, 3), np.uint8)
    imageio.mimwrite(tmp_path / "a.mp4", frames, fps=30, quality=5)
    assert np.array_equal(video.read_video(tmp_path / "a.mp4"), imageio.mimread(tmp_path / "a.mp4"))


@pytest.mark.parametrize(
    ("suffix", "fps", "frame_count"),
    [
        (".mp4", 10, 80),
        (".mp4", 29.97, 81),
        (".mkv", 16, 82),
        (".mkv", 29.97, 81),
        (".webm", 24, 81),
    ],
)
def test_frame_count_and_order_are_exact_at_any_container_and_fps(
    tmp_path, suffix, fps, frame_count
):
    path = encode_with_ffmpeg(
        tmp_path / f"a{suffix}",
        create_gray_ramp(frame_count),
        "-pix_fmt",
        "yuv420p",
        "-crf",
        "1",
        fps=fps,
    )
    assert video.probe_video(path).frames == frame_count
    assert np.abs(video.read_video(path).astype(int) - create_gray_ramp(frame_count)).max() <= 2


@pytest.fixture(scope="module")
def encoded_video_paths(tmp_path_factory):
    """The paths of three encodings of one gray ramp.

    The encodings are intra-only FFV1, H.264, and FFV1 with a keyframe every 4 frames.
    """
    directory = tmp_path_factory.mktemp("videos")
    video.write_lossless_video(directory / "keyframes.mkv", create_gray_ramp(9), fps=30)
    video.write_h264(directory / "h264.mp4", create_gray_ramp(9), fps=30)
    encode_with_ffmpeg(directory / "gop.mkv", create_gray_ramp(9), "-c:v", "ffv1", "-g", "4")
    return sorted(directory.iterdir())


@pytest.mark.slow
@given(st.lists(st.integers(0, 8), min_size=1))
def test_frames_are_read_and_copied_at_arbitrary_indices(encoded_video_paths, tmp_path, indices):
    for path in encoded_video_paths:
        expected_frames = video.read_video(path)[indices]
        assert np.array_equal(video.read_video(path, indices), expected_frames)
        video.copy_lossless_video(path, tmp_path / "copy.mkv", indices, fps=30)
        assert np.array_equal(video.read_video(tmp_path / "copy.mkv"), expected_frames)


def test_read_video_rejects_ffconcat_playlist(tmp_path):
    video.write_h264(tmp_path / "other.mp4", create_gray_ramp(3), fps=30)
    (tmp_path / "a.mp4").write_text("ffconcat version 1.0\nfile other.mp4\n")
    with pytest.raises(DataError, match="can't be decoded"):
        video.read_video(tmp_path / "a.mp4")


def test_oversized_video_is_rejected_before_decoding(tmp_path):
    video.write_lossless_video(tmp_path / "a.mkv", np.zeros((1, 300, 260, 3), np.uint8), fps=30)
    video_bytes = (tmp_path / "a.mkv").read_bytes()
    for ebml_prefix, side_px in ((b"\xb0\x82", 260), (b"\xba\x82", 300)):
        video_bytes = video_bytes.replace(
            ebml_prefix + side_px.to_bytes(2, "big"), ebml_prefix + b"\x3e\x80", 1
        )
    (tmp_path / "a.mkv").write_bytes(video_bytes)
    with pytest.raises(DataError, match=r"a.mkv: (the header declares|can't be decoded)"):
        video.probe_video(tmp_path / "a.mkv")
