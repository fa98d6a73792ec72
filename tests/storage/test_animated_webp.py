"""Test animated WebP files as predictions, ground truth and masks."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import blenderobj_eval as bo
from blenderobj_eval.errors import DataError
from blenderobj_eval.storage import frame_files, mask_files
from tests.clip_files import create_frames, create_masks, read_clip, write_animation, write_clip
from tests.storage.test_video import encode_with_ffmpeg

FRAMES = create_frames(frame_count=5, size=(16, 12))


@pytest.mark.parametrize("is_lossless", [True, False])
def test_comfyui_file_is_read_as_pillow_decodes_it(tmp_path, is_lossless):
    exif = Image.Exif()
    exif[0x0110] = 'prompt:{"1": {}}'
    path = write_animation(
        tmp_path / "a.webp", FRAMES, duration=62, exif=exif, lossless=is_lossless
    )
    clip_info = frame_files.probe_clip(path)
    assert (clip_info.size, clip_info.frame_count, clip_info.is_lossy) == (
        (16, 12),
        5,
        not is_lossless,
    )
    assert clip_info.fps == pytest.approx(1000 / 62)
    frame_file = frame_files.FrameFile(path, frame_files.compute_checksum(path), frame_step=2)
    with Image.open(path) as image:
        image.seek(4)
        assert np.array_equal(list(frame_file.iter_frames_at([2])), [image.convert("RGB")])
    assert np.array_equal(read_clip(path), FRAMES) == is_lossless


@given(
    repeat_counts=st.lists(st.integers(1, 9), min_size=3, max_size=3),
    duration_ms=st.sampled_from([8, 33, 62, 166, 1000 / 24, 1000 / 29.97, 1000 / 60]),
)
def test_merged_frames_are_restored(tmp_path, repeat_counts, duration_ms):
    frames = FRAMES.repeat([1, *repeat_counts, 1], axis=0)
    path = write_animation(tmp_path / "a.webp", frames, duration=duration_ms, lossless=True)
    assert np.array_equal(read_clip(path), frames)


def test_merged_frames_are_restored_if_every_frame_is_repeated(tmp_path):
    frames = FRAMES.repeat([2, 3, 2, 3, 2], axis=0)
    assert np.array_equal(read_clip(write_clip(tmp_path, "a", frames, "webp")), frames)


@pytest.mark.parametrize("fps", [16, 30])
def test_frames_that_ffmpeg_merged_are_restored(tmp_path, fps):
    frames = FRAMES.repeat([1, 20, 1, 1, 2], axis=0)
    options = "-c:v", "libwebp_anim", "-lossless", "1"
    path = encode_with_ffmpeg(tmp_path / "a.webp", frames, *options, fps=fps)
    assert np.array_equal(read_clip(path), frames)


def test_animation_without_durations_has_no_frame_rate(tmp_path):
    path = write_animation(tmp_path / "a.webp", FRAMES, lossless=True)
    assert frame_files.probe_clip(path).fps is None
    assert np.array_equal(read_clip(path), FRAMES)


@pytest.mark.parametrize(
    ("frames", "durations_ms", "expected_message"),
    [
        (FRAMES[[0, 0, 0]], 62, "is a still image"),
        (FRAMES[:3], [100, 130, 70], "frame durations of 70.*130 ms"),
        (FRAMES[:2], [20, 2_000_000], "longer than the limit"),
    ],
)
def test_ambiguous_or_excessive_frame_count_is_rejected(
    tmp_path, frames, durations_ms, expected_message
):
    path = write_animation(tmp_path / "a.webp", frames, duration=durations_ms, lossless=True)
    with pytest.raises(DataError, match=f"a.webp: .*{expected_message}"):
        frame_files.probe_clip(path)


def test_truncated_or_corrupt_animation_is_rejected(tmp_path):
    path = write_clip(tmp_path, "a", FRAMES, "webp")
    data = path.read_bytes()
    last_image_offset = data.rindex(b"VP8L") + 13  # after the chunk's and the bitstream's headers
    zeroed_data = data[:last_image_offset] + b"\xff" * (len(data) - last_image_offset)
    for invalid_data in (b"", data[:20], data[:-100], zeroed_data):
        path.write_bytes(invalid_data)
        with pytest.raises(DataError, match=r"a\.webp: is not a readable image"):
            read_clip(path)


@pytest.mark.parametrize("suffix", ["webp", "png", "tif"])
def test_multi_frame_image_is_not_read_as_its_first_frame(tmp_path, suffix):
    write_animation(tmp_path / f"ComfyUI_00001_.{suffix}", FRAMES)
    with pytest.raises(DataError, match=f"ComfyUI_00001_.{suffix}: holds several frames"):
        frame_files.probe_clip(tmp_path)


@pytest.mark.parametrize("is_lossless", [True, False])
def test_animated_mask_has_a_mask_for_each_frame(tmp_path, is_lossless):
    masks = create_masks()[[0, 1, 1, 4]]
    frames = masks.astype(np.uint8) * (1 if is_lossless else 255)
    path = write_animation(tmp_path / "a.webp", frames, duration=62, lossless=is_lossless)
    assert mask_files.probe_mask(path).frame_count == 4
    assert np.array_equal(list(mask_files.read_masks(path, [3, 0, 2])), masks[[3, 0, 2]])


def test_animated_prediction_and_ground_truth_score_as_arrays_do(tmp_path):
    means_by_format = {}
    for file_format in ("npy", "webp"):
        directory = tmp_path / file_format
        write_clip(directory / "truth", "a", FRAMES[[0, 1, 1, 2]], file_format)
        write_clip(directory / "run", "a", FRAMES[[0, 3, 4, 4]], file_format)
        result = bo.evaluate(directory / "truth", directory / "run", metrics="psnr")
        means_by_format[file_format] = result.means()
    assert means_by_format["webp"] == means_by_format["npy"]
