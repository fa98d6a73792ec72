"""Test `figure` on cases that differ in size, frame count and frame rate."""

import numpy as np
import pytest
from PIL import Image

import blenderobj_eval as bo
from blenderobj_eval.storage import video
from tests.report.paired_videos import TARGET_SPECS, create_numbered_frames, get_gray_level


def count_occurrences(image, page_image):
    """Return the number of exact occurrences of `image` in `page_image`."""
    windows = np.lib.stride_tricks.sliding_window_view(page_image, image.shape)[:, :, 0]
    candidate_positions = np.argwhere((windows[:, :, -1, :8] == image[-1, :8]).all((2, 3)))
    return sum(np.array_equal(windows[top, left], image) for top, left in candidate_positions)


@pytest.mark.slow
def test_page_has_the_first_and_last_frame_of_each_case(plain_project_directory, tmp_path):
    scale_by_case_id = {"d": 1, "b#&%": 1, "한글": 2}
    bo.write_figure(plain_project_directory / "results", list(scale_by_case_id), tmp_path / "a.png")
    page_image = np.array(Image.open(tmp_path / "a.png"))
    for case_id, scale in scale_by_case_id.items():
        for frame in create_numbered_frames(TARGET_SPECS[case_id])[[0, -1]]:
            ground_truth_frame = frame.repeat(scale, 0).repeat(scale, 1)
            expected_images = ground_truth_frame, ground_truth_frame + 1, ground_truth_frame // 2
            assert [count_occurrences(image, page_image) for image in expected_images] == [1, 1, 1]
    assert len(page_image) < 4 * 64  # there is no source row
    bo.write_figure(plain_project_directory / "results", list(scale_by_case_id), tmp_path / "a.pdf")
    assert (tmp_path / "a.pdf").read_bytes().count(b"/Subtype /Image") == 18


def test_only_an_aligned_source_is_cropped(mixed_project_directory, tmp_path):
    bo.write_figure(
        mixed_project_directory / "results", ["한글", "d"], tmp_path / "a.png", runs="poor"
    )
    page_image = np.array(Image.open(tmp_path / "a.png"))
    assert (
        count_occurrences(create_numbered_frames(TARGET_SPECS["한글"])[-1, :30, 2:32], page_image)
        == 2
    )
    letterbox_top_rows = np.full((9, 30, 3), get_gray_level(5), np.uint8)
    letterbox_top_rows[:5] = 255
    assert count_occurrences(letterbox_top_rows[1:], page_image[len(page_image) // 4 - 8 :]) >= 1


def test_video_uses_max_frame_rate_and_preserves_case_durations(
    cli, plain_project_directory, tmp_path
):
    figure_arguments = (
        "figure",
        plain_project_directory / "results",
        "--out",
        tmp_path / "a.mp4",
        "--errors",
    )
    cli_result = cli(*figure_arguments, "--case", *TARGET_SPECS)
    assert "the frame rate of b#&%, 한글 is unknown; using 24 fps" in cli_result.err
    video_info = video.probe_video(tmp_path / "a.mp4")
    assert (video_info.fps, video_info.frames) == (24, 2 * 9 + 4 + 6 + 12)


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        (["--frames", 7], "from 0 to 5 in case 한글, not 7"),
        (["--zoom", 60, 0, 8, 8], "inside 0 0 48 32 in case 한글"),
        (["--zoom", 10, 4, 24, 24], "of case 한글; a region of at most 9×6 pixels fits"),
    ],
)
def test_options_are_checked_for_each_case(
    cli, plain_project_directory, tmp_path, options, expected_message
):
    figure_arguments = (
        "figure",
        plain_project_directory / "results",
        "--out",
        tmp_path / "a.png",
        *options,
    )
    cli(*figure_arguments, "--case", "d")
    assert expected_message in cli(*figure_arguments, "--case", "d", "한글", status=2).err


def test_dataset_without_results_gives_figure_without_runs(
    cli, plain_project_directory, dataset_root, tmp_path
):
    figure_arguments = (
        "figure",
        plain_project_directory / "truth",
        "--out",
        tmp_path / "a.png",
        "--case",
    )
    assert cli(*figure_arguments, "d").out.endswith("a.png: 1 case\n")
    page_image = np.array(Image.open(tmp_path / "a.png"))
    assert count_occurrences(create_numbered_frames(TARGET_SPECS["d"])[-1], page_image) == 1
    assert "has no case x" in cli(*figure_arguments, "x", status=2).err
    assert "--runs requires results" in cli(*figure_arguments, "d", "--runs", "good", status=2).err
    assert (
        bo.write_figure(dataset_root, bo.open_dataset(dataset_root)[0].id, tmp_path / "a.mp4") == []
    )
