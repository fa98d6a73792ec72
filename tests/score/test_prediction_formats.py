"""Score predictions in every supported file format, and report corrupt files."""

import os
import subprocess

import imageio.v2 as imageio
import numpy as np
import pytest
from imageio_ffmpeg import get_ffmpeg_exe
from PIL import ExifTags, Image

import blenderobj_eval as bo
from blenderobj_eval.errors import DataError
from blenderobj_eval.score.baselines import write_baseline
from blenderobj_eval.storage import atomic_io, frame_files, npz_io, video
from tests.editing import flip_bit
from tests.score.runs import (
    CASE_ID,
    PIXEL_METRIC_ARGUMENTS,
    predict_ground_truth,
    predict_source,
    read_csv,
    save_images,
    write_run,
)


def run_ffmpeg(*arguments):
    subprocess.run([get_ffmpeg_exe(), "-v", "error", "-y", *map(str, arguments)], check=True)


def create_transcoding_writer(suffix, *ffmpeg_arguments):
    """Return a function that writes frames to a video file with the extension `suffix`.

    The function writes a lossless video first, and then transcodes it with `ffmpeg_arguments`.
    """

    def write_video(stem_path, frames):
        input_path = stem_path.parent.parent / "first.mkv"
        video.write_lossless_video(input_path, frames, fps=16)
        run_ffmpeg("-i", input_path, *ffmpeg_arguments, stem_path.with_suffix(suffix))

    return write_video


def save_rotated_images(stem_path, frames):
    """Save `frames` rotated by 90°, with the EXIF orientation that undoes the rotation."""
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # rotate by 90° clockwise for display
    save_images(stem_path, np.rot90(frames, k=1, axes=(1, 2)), "{}.png".format, exif=exif)


WRITER_BY_FORMAT = {
    "mkv": lambda stem_path, frames: video.write_lossless_video(
        stem_path.with_suffix(".MKV"), frames, fps=16
    ),
    "png": lambda stem_path, frames: save_images(stem_path, frames, lambda i: f"take2_{i + 5}.png"),
    "bmp": lambda stem_path, frames: save_images(stem_path, frames, lambda i: f"{i:05d}_rgb.bmp"),
    "exif": save_rotated_images,
    "fortran": lambda stem_path, frames: np.save(stem_path, np.asfortranarray(frames)),
    "npz": lambda stem_path, frames: np.savez_compressed(stem_path, video=frames),
    "mov": create_transcoding_writer(".mov", "-c:v", "png"),
    "avi": create_transcoding_writer(".avi", "-c:v", "copy"),
}


@pytest.mark.slow
@pytest.mark.parametrize("format_name", WRITER_BY_FORMAT)
def test_every_file_format_gives_the_same_score(view_only_cases, run_directory, format_name):
    expected_means = bo.evaluate(view_only_cases[:1], run_directory, metrics="ssim").means()
    (run_directory / f"{CASE_ID}.npy").unlink()
    (run_directory / f"{CASE_ID}.json").write_text("{}")
    WRITER_BY_FORMAT[format_name](run_directory / CASE_ID, predict_source(view_only_cases[CASE_ID]))
    assert bo.evaluate(view_only_cases[:1], run_directory, metrics="ssim").means() == expected_means


@pytest.mark.parametrize("suffix", [".gif", ".pt"])
def test_unsupported_format_error_names_the_extension(score_command, run_directory, suffix):
    for path in list(run_directory.iterdir()):
        path.rename(path.with_suffix(suffix))
    assert (
        f"{CASE_ID}{suffix}: {suffix} files are not supported"
        in score_command(run_directory, status=1).err
    )


def test_npz_with_several_arrays_is_rejected(score_command, run_directory):
    frames = np.load(run_directory / f"{CASE_ID}.npy")
    np.savez(run_directory / CASE_ID, source=frames, result=frames)
    (run_directory / f"{CASE_ID}.npy").unlink()
    assert (
        "one array (found: source.npy, result.npy)"
        in score_command(run_directory, *PIXEL_METRIC_ARGUMENTS, status=1).err
    )


@pytest.mark.parametrize("flip_arguments", [(), ("-display_hflip",)])
@pytest.mark.parametrize("rotation_deg", [0, 90, 180, 270])
def test_video_display_rotation_is_applied(view_only_cases, tmp_path, rotation_deg, flip_arguments):
    upright_path, rotated_path = tmp_path / "upright.mp4", tmp_path / "rotated.mp4"
    video.write_h264(upright_path, predict_ground_truth(view_only_cases[0]), fps=30)
    run_ffmpeg(
        "-display_rotation",
        rotation_deg,
        *flip_arguments,
        "-i",
        upright_path,
        "-c",
        "copy",
        rotated_path,
    )
    expected_frames = np.stack(imageio.mimread(rotated_path))
    actual_frames, video_info = video.read_video(rotated_path), video.probe_video(rotated_path)
    assert (
        actual_frames.shape
        == expected_frames.shape
        == (video_info.frames, video_info.height, video_info.width, 3)
    )
    assert np.abs(actual_frames.astype(int) - expected_frames).mean() < 2
    assert np.array_equal(actual_frames, video.read_video(upright_path)) == (
        not rotation_deg and not flip_arguments
    )


def test_video_corruption_is_reported_despite_decoder_error_concealment(
    score_command, view_only_cases, run_directory, results_directory
):
    first_stem_path, second_stem_path = (run_directory / case.id for case in view_only_cases[:2])
    noise = np.random.default_rng(0).integers(0, 256, (9, 48, 64, 3), np.uint8)
    path = first_stem_path.with_suffix(".mp4")
    video.write_h264(path, noise, fps=30, crf=1)
    file_bytes = bytearray(path.read_bytes())
    start_offset = file_bytes.index(b"mdat") + 1500  # skips the SEI message to reach frame 0
    file_bytes[start_offset : start_offset + 2000] = bytes(2000)
    path.write_bytes(file_bytes)
    video.write_lossless_video(second_stem_path.with_suffix(".mkv"), noise, fps=30)
    flip_bit(second_stem_path.with_suffix(".mkv"))
    for stem_path in (first_stem_path, second_stem_path):
        stem_path.with_suffix(".npy").unlink()
    stderr = score_command(run_directory, *PIXEL_METRIC_ARGUMENTS, status=1).err
    assert (
        f"{first_stem_path}.mp4: is corrupt" in stderr
        and f"{second_stem_path}.mkv: is corrupt" in stderr
    )
    assert len(read_csv(results_directory / "cases.csv")) == 4


@pytest.mark.parametrize(
    "ffmpeg_arguments", [["-level", 1], ["-level", 3, "-slicecrc", 0], ["-g", 5]]
)
def test_valid_ffv1_variants_are_not_reported_as_corrupt(
    view_only_cases, tmp_path, ffmpeg_arguments
):
    frames = predict_ground_truth(view_only_cases[0])
    write_video = create_transcoding_writer(".mkv", "-c:v", "ffv1", *ffmpeg_arguments)
    write_video(tmp_path / "a", frames)
    assert np.array_equal(video.read_video(tmp_path / "a.mkv"), frames)


@pytest.mark.slow
@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".npy"])
def test_truncated_prediction_is_reported_and_other_cases_are_scored(
    score_command, run_directory, results_directory, suffix
):
    frames = np.load(run_directory / f"{CASE_ID}.npy")
    path = run_directory / f"{CASE_ID}{suffix}"
    if suffix != ".npy":
        (run_directory / f"{CASE_ID}.npy").unlink()
        (video.write_h264 if suffix == ".mp4" else video.write_lossless_video)(path, frames, fps=30)
    os.truncate(path, path.stat().st_size // 2)
    command_result = score_command(
        run_directory, *PIXEL_METRIC_ARGUMENTS, "--allow-missing", status=1
    )
    assert str(path) in command_result.err and "Means over 5 cases" in command_result.out
    assert len(read_csv(results_directory / "cases.csv")) == 5


@pytest.mark.slow
def test_score_prints_number_of_cases_in_means(score_command, view_only_cases, run_directory):
    complete_run_directory = write_run(run_directory.with_name("complete"), view_only_cases)
    (run_directory / f"{CASE_ID}.npy").unlink()
    assert (
        "Means over 5 cases"
        in score_command(run_directory, *PIXEL_METRIC_ARGUMENTS, "--allow-missing").out
    )
    command_result = score_command(
        run_directory, complete_run_directory, *PIXEL_METRIC_ARGUMENTS, "--allow-missing"
    )
    assert "Means over 5 cases" in command_result.out


@pytest.mark.parametrize("fit_arguments", [(), ("--fit", "crop"), ("--fit", "stretch")])
def test_prediction_concatenated_with_source_is_rejected(
    score_command, view_only_cases, run_directory, results_directory, fit_arguments
):
    write_run(
        run_directory,
        view_only_cases,
        lambda case: np.concatenate([predict_source(case), predict_ground_truth(case)], axis=2),
    )
    stderr = score_command(run_directory, *PIXEL_METRIC_ARGUMENTS, *fit_arguments, status=1).err
    assert (
        "twice as wide" in stderr
        and "save only the prediction" in stderr
        and not results_directory.exists()
    )
    assert ("--fit" in stderr) == (not fit_arguments)


COLOR_ERROR_TRANSFORM_BY_HINT = {
    "red and blue": lambda frames: frames[..., ::-1],
    "negatives": lambda frames: frames * np.uint8(255),  # as in diffusers' export_to_video
    "black": lambda frames: frames // 255,
    "taken to be in [-1, 1]": lambda frames: frames / 255,
    None: lambda frames: frames,
}


@pytest.fixture(scope="module")
def predict_warp_baseline(view_only_cases, tmp_path_factory):
    """A function that returns the warp baseline's prediction for a case."""
    directory = tmp_path_factory.mktemp("warp")
    write_baseline(view_only_cases, "warp", directory)
    return lambda case: video.read_video(directory / f"{case.id}.mkv")


@pytest.mark.slow
@pytest.mark.parametrize("expected_hint", COLOR_ERROR_TRANSFORM_BY_HINT)
def test_color_errors_are_detected_in_imperfect_predictions(
    view_only_cases, predict_warp_baseline, expected_hint
):
    for predict in (predict_ground_truth, predict_warp_baseline):
        predictions = {
            case.id: COLOR_ERROR_TRANSFORM_BY_HINT[expected_hint](predict(case))
            for case in view_only_cases
        }
        result = bo.evaluate(view_only_cases, predictions, metrics="psnr", value_range=(-1, 1))
        hints = result.header.runs[0].hints
        assert [expected_hint in line for line in hints if "100 dB" not in line] == (
            [True] if expected_hint else []
        )


def test_non_utf8_directory_name_is_rejected(score_command, run_directory):
    renamed_directory = run_directory.rename(run_directory.with_name(os.fsdecode(b"caf\xe9")))
    assert "is not UTF-8" in score_command(renamed_directory, *PIXEL_METRIC_ARGUMENTS, status=1).err


def test_npy_version_2_is_accepted_and_empty_npz_is_rejected(run_directory):
    path = run_directory / "a.npy"
    with open(path, "wb") as file:
        np.lib.format.write_array(file, np.zeros((2, 4, 6, 3), np.uint8), version=(2, 0))
    assert frame_files.probe_size_and_frame_count(path) == ((6, 4), 2)
    atomic_io.write_bytes(path.with_suffix(".npz"), b"")
    with pytest.raises(DataError, match="not a valid NumPy array"):
        frame_files.probe_size_and_frame_count(path.with_suffix(".npz"))


@pytest.mark.parametrize("save_array", [np.save, np.savez])
@pytest.mark.parametrize(
    ("valid_bytes", "corrupt_bytes"), [(b"3), }", b"3), |"), (b"\x00v\x00{", b"\x00t\x00{")]
)
def test_array_with_corrupt_header_is_reported(
    score_command, view_only_cases, run_directory, save_array, valid_bytes, corrupt_bytes
):
    (run_directory / f"{CASE_ID}.npy").unlink()
    save_array(run_directory / CASE_ID, predict_source(view_only_cases[CASE_ID]))
    (path,) = run_directory.glob(f"{CASE_ID}.*")
    path.write_bytes(path.read_bytes().replace(valid_bytes, corrupt_bytes, 1))
    assert (
        "is not a valid NumPy array"
        in score_command(run_directory, *PIXEL_METRIC_ARGUMENTS, status=1).err
    )
    if save_array is np.savez:
        with pytest.raises(DataError, match="not a readable"):
            npz_io.read_npz(path)


def test_png_with_wrong_checksum_is_reported(score_command, view_only_cases, run_directory):
    (run_directory / f"{CASE_ID}.npy").unlink()
    save_images(run_directory / CASE_ID, predict_source(view_only_cases[CASE_ID]), "{}.png".format)
    path = run_directory / CASE_ID / "4.png"
    file_bytes = bytearray(path.read_bytes())
    file_bytes[file_bytes.rindex(b"IEND") - 5] ^= 1  # corrupts only the IDAT chunk's CRC
    path.write_bytes(file_bytes)
    assert (
        "4.png: is not a readable image"
        in score_command(run_directory, *PIXEL_METRIC_ARGUMENTS, status=1).err
    )
