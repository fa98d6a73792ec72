"""Test the reading of masks in every file format, and the scores of the `masked` region."""

import numpy as np
import pytest
from PIL import Image

import blenderobj_eval as bo
from blenderobj_eval.dataset import layout
from blenderobj_eval.errors import DataError
from blenderobj_eval.metrics.definition import MetricSetup
from blenderobj_eval.metrics.frame_context import (
    ClipPair,
    GroundTruthContext,
    PredictedFrame,
    read_ground_truth_frames,
)
from blenderobj_eval.metrics.registry import METRICS
from blenderobj_eval.storage import video
from blenderobj_eval.storage.mask_files import probe_mask, read_masks
from tests.clip_files import create_frames, create_masks, write_clip
from tests.prerequisites import require_skimage_metrics

DISK_MASKS = create_masks(frame_count=5, size=(64, 48))


def convert_gray_to_rgb(gray_levels):
    return np.repeat(gray_levels.astype(np.uint8)[..., None], 3, axis=-1)


def write_palette_image(path, palette_indices, palette):
    image = Image.fromarray(palette_indices.astype(np.uint8))
    image.putpalette(palette)
    image.save(path)
    return path


@pytest.mark.parametrize(
    ("file_format", "mask_values"),
    [
        ("npy", DISK_MASKS),
        ("npy", np.asfortranarray(DISK_MASKS * 0.25)),
        ("npz", DISK_MASKS.astype(np.int64)[..., None]),
        ("npy", convert_gray_to_rgb(DISK_MASKS)),
        ("png", DISK_MASKS),
        ("png", DISK_MASKS.astype(np.uint8)),
        ("png", DISK_MASKS.astype(np.uint16)),
        ("png", convert_gray_to_rgb(DISK_MASKS) * np.uint8([0, 0, 1])),
        ("mkv", DISK_MASKS.astype(np.uint8)),
        ("mkv", DISK_MASKS.astype(np.uint16)),
        ("mkv", convert_gray_to_rgb(DISK_MASKS)),
    ],
)
def test_read_masks_selects_nonzero_pixels_of_lossless_formats(tmp_path, file_format, mask_values):
    path = write_clip(tmp_path, "a", mask_values, file_format)
    mask_info = probe_mask(path)
    assert (mask_info.size, mask_info.frame_count, mask_info.is_lossy) == ((64, 48), 5, False)
    assert np.array_equal(list(read_masks(path, [4, 0, 0, 2])), DISK_MASKS[[4, 0, 0, 2]])


def test_two_dimensional_array_is_read_as_single_frame_mask(tmp_path):
    path = write_clip(tmp_path, "a", DISK_MASKS[0])
    assert probe_mask(path).frame_count == 1
    assert np.array_equal(next(read_masks(path, [0])), DISK_MASKS[0])


def test_read_masks_decodes_palette_images_and_rejects_ambiguous_palette_or_alpha(tmp_path):
    path = tmp_path / "a.png"
    mask = DISK_MASKS[0]
    for palette_indices, palette in (
        (mask, [0, 0, 0, 128, 0, 0]),
        (~mask, [255, 255, 255, 0, 0, 0]),
        (mask, [0] * 6),
    ):
        write_palette_image(path, palette_indices, palette)
        assert np.array_equal(next(read_masks(path, [0])), mask)
    write_palette_image(path, mask, [68, 1, 84, 253, 231, 37])
    with pytest.raises(DataError, match="palette"):
        next(read_masks(path, [0]))
    Image.fromarray(np.dstack([convert_gray_to_rgb(mask * 0), mask * 255]).astype(np.uint8)).save(
        path
    )
    with pytest.raises(DataError, match="alpha channel"):
        next(read_masks(path, [0]))


@pytest.mark.parametrize("file_format", ["mp4", "jpg"])
def test_read_masks_removes_ringing_artifacts_of_lossy_formats(tmp_path, file_format):
    path = write_clip(tmp_path, "a", convert_gray_to_rgb(DISK_MASKS * 255), file_format)
    if file_format == "mp4":
        assert (video.read_video(path).any(axis=-1) & ~DISK_MASKS).sum() > 100
    assert np.array_equal(list(read_masks(path, range(5))), DISK_MASKS)


@pytest.mark.parametrize(
    ("gray_levels", "expected_message"),
    [
        (DISK_MASKS * 1, "selects nothing"),
        (DISK_MASKS * 128, "gray values"),
        (np.where(DISK_MASKS, 255, 40), "gray values"),
        (DISK_MASKS[:4] * 255, "its target has 5 frames of 64×48"),
        (DISK_MASKS[:, :24] * 255, "5 frames of 64×24"),
    ],
)
def test_empty_nonbinary_or_mismatched_mask_is_rejected(
    cli, tmp_path, gray_levels, expected_message
):
    write_clip(tmp_path / "truth", "a", create_frames(size=(64, 48)))
    write_clip(tmp_path / "masks", "a", convert_gray_to_rgb(gray_levels), "mp4")
    arguments = "--truth", tmp_path / "truth", "--masks", tmp_path / "masks"
    assert (
        expected_message
        in cli("import", "videos", *arguments, "--output-root", tmp_path / "out", status=1).err
    )


def test_masked_region_scores_match_scikit_image(run_import, tmp_path):
    run_import("masks")
    case = bo.open_dataset(tmp_path / "dataset")["b"]
    assert case.has_file(layout.MASK_FILE_STEM) and not case.has_file(layout.DEPTH_FILE)
    clip_pair = ClipPair(None, case.target)
    predictions = create_frames(seed=9, frame_count=4, size=(18, 15))
    metric_setups = {"regions": MetricSetup(ssim_window="box", uses_regions=True)}
    for ground_truth_frame in read_ground_truth_frames(
        case.target, crop=(2, 1, 18, 15), indices=range(4), layer_indices=range(4)
    ):
        prediction = predictions[ground_truth_frame.index] // 4 + ground_truth_frame.image // 2
        mask = create_masks(frame_count=4, size=(21, 17))[ground_truth_frame.index, 1:16, 2:20]
        skimage_metrics = require_skimage_metrics()
        _, ssim_map = skimage_metrics.structural_similarity(
            ground_truth_frame.image, prediction, channel_axis=2, full=True
        )
        expected_scores = {
            "psnr_masked": skimage_metrics.peak_signal_noise_ratio(
                ground_truth_frame.image[mask], prediction[mask]
            ),
            "ssim_masked": ssim_map[3:-3, 3:-3][mask[3:-3, 3:-3]].mean(),
            "coverage_masked": mask.mean(),
        }
        actual_scores = METRICS["regions"].measure_frame(
            PredictedFrame(
                prediction, GroundTruthContext(ground_truth_frame, clip_pair), metric_setups
            )
        )
        assert actual_scores == pytest.approx(expected_scores, abs=1e-6)
