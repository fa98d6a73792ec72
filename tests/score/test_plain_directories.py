"""Score a plain directory of ground-truth clips that differ in format, size, length and frame rate."""

import unicodedata

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from scipy.ndimage import gaussian_filter

import blenderobj_eval as bo
from blenderobj_eval.results.store import read_results
from blenderobj_eval.storage import json_io, video
from tests.prerequisites import require_skimage_metrics
from tests.score.runs import PIXEL_METRIC_ARGUMENTS, read_csv, save_images

SHAPE_BY_CASE_ID = {"a dog v1.5": (5, 32, 48), "고양이": (3, 40, 24), "frames": (4, 32, 48)}


def create_texture(shape, seed):
    """Return smoothed uint8 RGB noise, whose (frames, height, width) is `shape`."""
    noise = np.random.default_rng(seed).normal(size=(*shape, 3))
    smoothed_noise = gaussian_filter(noise, (1, 2, 2, 0))
    return (128 + 50 * smoothed_noise / smoothed_noise.std()).clip(0, 255).astype(np.uint8)


def read_modification_times(directory):
    return {path: path.stat().st_mtime_ns for path in [directory, *directory.rglob("*")]}


@pytest.fixture
def ground_truth_directory(tmp_path):
    """A directory with one MP4, one .npy file and one image sequence."""
    directory = tmp_path / "ground truth"
    clips = [create_texture(shape, seed) for seed, shape in enumerate(SHAPE_BY_CASE_ID.values())]
    video.write_h264(directory / "a dog v1.5.mp4", clips[0], fps=24)
    np.save(directory / "고양이.npy", clips[1])
    save_images(directory / "frames", clips[2], "{}.png".format)
    return directory


def write_predictions(directory, ground_truth_directory, transform):
    """Save `transform(frames)` of each clip in `ground_truth_directory`, and return `directory`.

    The files are written to `directory`, with names in Unicode normalization form NFD.
    """
    directory.mkdir()
    for case in bo.open_dataset(ground_truth_directory):
        stem = unicodedata.normalize("NFD", case.id)  # as macOS writes names
        np.save(directory / f"{stem}.npy", transform(case.target.frames()))
    return directory


@pytest.mark.slow
def test_score_matches_scikit_image_and_does_not_modify_ground_truth_directory(
    cli, ground_truth_directory, tmp_path, results_directory
):
    run_directory = write_predictions(
        tmp_path / "ours", ground_truth_directory, lambda frames: frames[:, ::-1] // 2
    )
    modification_times_before = read_modification_times(ground_truth_directory)
    stdout = cli(
        "score",
        ground_truth_directory,
        run_directory,
        *PIXEL_METRIC_ARGUMENTS,
        "--out",
        results_directory,
    ).out
    assert (
        read_modification_times(ground_truth_directory) == modification_times_before
        and "lossy in 1 of 3 cases" in stdout
    )
    rows = read_csv(results_directory / "cases.csv")
    assert {row["case_id"] for row in rows} == set(SHAPE_BY_CASE_ID)
    for row in rows:
        frames = bo.open_dataset(ground_truth_directory)[row["case_id"]].target.frames()
        frame_pairs = list(zip(frames, frames[:, ::-1] // 2, strict=True))
        expected_psnr = np.mean(
            [
                require_skimage_metrics().peak_signal_noise_ratio(*frame_pair)
                for frame_pair in frame_pairs
            ]
        )
        expected_ssim = np.mean(
            [
                require_skimage_metrics().structural_similarity(*frame_pair, channel_axis=-1)
                for frame_pair in frame_pairs
            ]
        )
        assert (float(row["psnr"]), float(row["ssim"])) == pytest.approx(
            (expected_psnr, expected_ssim), abs=1e-6
        )


def test_unknown_case_metadata_is_stored_as_null(ground_truth_directory, results_directory):
    bo.evaluate(
        ground_truth_directory,
        lambda case: case.target.frames(),
        metrics="psnr",
        out=results_directory,
    )
    document = json_io.read_json(results_directory / "results.json")
    assert document["protocol"]["crop"] is document["dataset"]["video"] is None
    case_by_id = {case["case_id"]: case for case in document["cases"]}
    for key in ("scene", "pattern", "view_angle_deg"):
        assert {case[key] for case in case_by_id.values()} == {None}
    fps_and_lossiness_by_case_id = {
        case_id: (case["video"]["fps"], case["is_reference_lossy"])
        for case_id, case in case_by_id.items()
    }
    assert fps_and_lossiness_by_case_id == {
        "a dog v1.5": (24, True),
        "고양이": (None, False),
        "frames": (None, False),
    }


@pytest.mark.parametrize("from_memory", [False, True])
def test_crop_is_computed_separately_for_each_frame_size(
    ground_truth_directory, tmp_path, results_directory, from_memory
):
    def crop_to_square(frames):
        side_px = min(frames.shape[1:3])
        top, left = ((length - side_px) // 2 for length in frames.shape[1:3])
        return frames[:, top : top + side_px, left : left + side_px]

    run_directory = write_predictions(tmp_path / "square", ground_truth_directory, crop_to_square)
    predictions = (
        (lambda case: crop_to_square(case.target.frames())) if from_memory else run_directory
    )
    result = bo.evaluate(
        ground_truth_directory,
        predictions,
        metrics="psnr",
        fit="crop",
        out=results_directory,
        workers=1,
    )
    assert result.means() == {"psnr": 100}
    crop_by_case_id = {case.case_id: case.crop for case in read_results(results_directory).cases}
    assert crop_by_case_id == {
        "a dog v1.5": (8, 0, 32, 32),
        "고양이": (0, 8, 24, 24),
        "frames": (8, 0, 32, 32),
    }
    with pytest.raises(bo.BlenderObjError, match=r"incompatible scores.*crop"):
        bo.evaluate(
            ground_truth_directory,
            lambda case: case.target.frames(),
            metrics="psnr",
            out=results_directory,
        )


def test_frame_step_subsamples_clips_of_different_lengths(ground_truth_directory, tmp_path):
    np.save(ground_truth_directory / "0 has one frame.npy", create_texture((1, 32, 48), seed=9))
    run_directories = [
        write_predictions(tmp_path / "short", ground_truth_directory, lambda frames: frames[::2]),
        write_predictions(tmp_path / "long", ground_truth_directory, lambda frames: frames),
    ]
    result = bo.evaluate(
        ground_truth_directory, run_directories, metrics="psnr", frame_step=2, workers=1
    )
    assert [(row.run.label, row.values) for row in result.leaderboard] == [
        ("saw 1 in 2 frames", {"psnr": 100}),
        ("saw all frames", {"psnr": 100}),
    ]


def test_corrupt_ground_truth_is_reported_and_other_cases_are_scored(
    cli, ground_truth_directory, tmp_path, results_directory
):
    run_directory = write_predictions(
        tmp_path / "ours", ground_truth_directory, lambda frames: frames
    )
    (ground_truth_directory / "a dog v1.5.mp4").write_bytes(b"not a video")
    stderr = cli(
        "score",
        ground_truth_directory,
        run_directory,
        *PIXEL_METRIC_ARGUMENTS,
        "--out",
        results_directory,
        "--workers",
        1,
        status=1,
    ).err
    assert "a dog v1.5.mp4: can't be decoded" in stderr
    assert len(read_csv(results_directory / "cases.csv")) == 2


def test_subdirectory_without_images_is_not_a_case(ground_truth_directory):
    video.write_h264(
        ground_truth_directory / "old/clip.mp4", create_texture((2, 16, 16), seed=0), fps=24
    )
    assert {case.id for case in bo.open_dataset(ground_truth_directory)} == set(SHAPE_BY_CASE_ID)


def test_explicit_metric_that_needs_depth_is_rejected(ground_truth_directory):
    with pytest.raises(bo.BlenderObjError, match=r"can't score success: .* lacks depth\.mkv"):
        bo.evaluate(ground_truth_directory, lambda case: case.target.frames(), metrics="success")


@pytest.mark.slow
def test_regions_metric_uses_imported_masks_without_depth(cli, ground_truth_directory, tmp_path):
    mask_directory = tmp_path / "masks"
    mask_directory.mkdir()
    for case_id, shape in SHAPE_BY_CASE_ID.items():
        is_left_half = np.arange(shape[2]) < shape[2] // 2
        np.save(mask_directory / f"{case_id}.npy", np.broadcast_to(is_left_half, shape))
    input_arguments = "--truth", ground_truth_directory, "--masks", mask_directory
    cli("import", "videos", *input_arguments, "--output-root", tmp_path / "dataset")

    def flip_lowest_bit_inside_mask(case):
        frames = case.target.frames()
        frames[:, :, : frames.shape[2] // 2] ^= 1
        frames[:, :, frames.shape[2] // 2 :] = 0
        return frames

    means = bo.evaluate(
        tmp_path / "dataset", flip_lowest_bit_inside_mask, metrics="regions"
    ).means()
    assert list(means) == ["psnr_masked", "ssim_masked", "coverage_masked"]
    assert (means["psnr_masked"], means["coverage_masked"]) == pytest.approx(
        (20 * np.log10(255), 0.5)
    )


@settings(max_examples=15)
@given(st.integers(0, 1000), st.sampled_from(["crop", "stretch"]))
def test_panel_detection_accepts_square_prediction_and_rejects_stacked_videos(tmp_path, seed, fit):
    frames = create_texture((2, 32, 64), seed)
    np.save(tmp_path / "wide.npy", frames)
    visible_frames = frames[:, :, 16:48] if fit == "crop" else frames
    square_frames = np.stack([Image.fromarray(frame).resize((64, 64)) for frame in visible_frames])
    assert (
        bo.evaluate(tmp_path, {"wide": square_frames}, metrics="psnr", fit=fit).means()["psnr"] > 35
    )
    stacked_frames = np.concatenate([create_texture((2, 32, 64), seed + 1), frames], axis=1)
    with pytest.raises(bo.BlenderObjError, match="twice as tall"):
        bo.evaluate(tmp_path, {"wide": stacked_frames}, metrics="psnr", fit=fit)
