"""Test that `figure` renders the scored pixels without modification."""

import shutil
import subprocess
from functools import partial

import numpy as np
import pytest
from PIL import Image

import blenderobj_eval as bo
from blenderobj_eval.report.figures.fonts import find_font
from blenderobj_eval.report.figures.image_grid import ImageGrid, Label, PositionedImage
from blenderobj_eval.score.baselines import write_baseline
from blenderobj_eval.storage import video
from tests.prerequisites import require_program
from tests.score.runs import predict_ground_truth, predict_source, write_run

CASE_ID = "scene_000__traj000__traj001__backward"
OTHER_CASE_ID = "scene_001__traj001__traj002__forward"


def open_two_case_dataset(dataset_root):
    """Open `dataset_root`, filtered to `CASE_ID` and `OTHER_CASE_ID`."""
    dataset = bo.open_dataset(dataset_root)
    return dataset.filter(where=lambda case: case.id in (CASE_ID, OTHER_CASE_ID))


@pytest.fixture(scope="module")
def results_directory(dataset_root, tmp_path_factory):
    project_directory = tmp_path_factory.mktemp("figure")
    dataset = open_two_case_dataset(dataset_root)
    baseline_directory = project_directory / "retime"
    dark_run_directory = project_directory / "_dark $x$"
    write_baseline(dataset, "retime", baseline_directory)
    dark_run_directory.mkdir()
    for case in dataset:
        np.save(dark_run_directory / f"{case.id}.npy", case.target.frames() // 2)
    bo.evaluate(
        dataset,
        [baseline_directory, dark_run_directory],
        metrics=["psnr"],
        out=project_directory / "results",
    )
    return project_directory / "results"


def find_occurrences(image, page_image):
    """Return the (top, left) of each exact occurrence of `image` in `page_image`."""
    windows = np.lib.stride_tricks.sliding_window_view(page_image, image.shape)[:, :, 0]
    candidate_positions = np.argwhere((windows[:, :, -1, :8] == image[-1, :8]).all((2, 3)))
    return [
        (top, left)
        for top, left in candidate_positions
        if np.array_equal(windows[top, left], image)
    ]


def extract_pdf_images(pdf_path):
    """Return the images that are embedded in `pdf_path`, in drawing order."""
    command = [require_program("pdfimages"), pdf_path.name, "extracted"]
    process = subprocess.run(command, cwd=pdf_path.parent, capture_output=True)
    assert (process.returncode, process.stderr) == (0, b"")
    return [np.array(Image.open(path)) for path in sorted(pdf_path.parent.glob("extracted-*"))]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("frame_indices", "is_transposed"), [((7, 2, 3), False), ((7, 2), True), ((3,), True)]
)
def test_page_has_one_column_per_frame_and_is_transposed_if_too_tall(
    cli, dataset_root, results_directory, tmp_path, frame_indices, is_transposed
):
    figure_arguments = "figure", results_directory, "--case", CASE_ID, "--out", tmp_path / "a.png"
    assert "1 case of _dark $x$\n" in cli(*figure_arguments).out
    cli(*figure_arguments, "--runs", "retime", "_dark $x$", "--frames", *frame_indices)
    page_image = np.array(Image.open(tmp_path / "a.png"))
    case = bo.open_dataset(dataset_root)[CASE_ID]
    source_frames, ground_truth_frames = case.source.frames(), case.target.frames()
    clips = source_frames, ground_truth_frames, source_frames[::-1], ground_truth_frames // 2
    positions = np.array(
        [
            [find_occurrences(clip[index], page_image) for index in sorted(frame_indices)]
            for clip in clips
        ]
    )
    top_offsets, left_offsets = positions[:, :, 0, 0], positions[:, :, 0, 1]
    clip_offsets, frame_offsets = (
        (left_offsets, top_offsets) if is_transposed else (top_offsets, left_offsets)
    )
    assert (np.diff(clip_offsets, axis=0) > 0).all()
    assert (np.diff(frame_offsets, axis=1) > 0).all()
    assert len(page_image) / page_image.shape[1] < 9 / 7


def test_figure_taller_than_page_prints_warning(cli, results_directory, tmp_path):
    figure_arguments = "figure", results_directory, "--case", CASE_ID, "--out", tmp_path / "a.png"
    assert "tall" not in cli(*figure_arguments, "--errors", "--runs", "retime").err
    cli_result = cli(*figure_arguments, "--errors", "--runs", *["retime"] * 4)
    assert "inches tall, which exceeds the page height of 9 inches" in cli_result.err


def test_long_label_wraps_to_two_lines_before_shrinking_further():
    grid = ImageGrid(width=200, height=200, font_size_px=20)
    text = "ours (uses true depth, saw 9 of 17 frames)"
    assert grid._fit_label(Label(text, center=(0, 0), max_length_px=999)) == (text, 20)
    wrapped_text, font_size_px = grid._fit_label(Label(text, center=(0, 0), max_length_px=130))
    assert (
        wrapped_text.split() == text.split()
        and wrapped_text.count("\n") == 1
        and font_size_px >= 10
    )


def test_zoom_upscales_by_nearest_neighbor_and_errors_add_row(
    cli, dataset_root, results_directory, tmp_path
):
    output_path = tmp_path / "a.png"
    figure_arguments = (
        "figure",
        results_directory,
        "--case",
        CASE_ID,
        OTHER_CASE_ID,
        "--out",
        output_path,
    )
    cli(*figure_arguments)
    default_height = Image.open(output_path).height
    cli(*figure_arguments, "--zoom", 4, 30, 10, 8, "--errors")
    page_image = np.array(Image.open(output_path))
    zoom_region = bo.open_dataset(dataset_root)[OTHER_CASE_ID].target.frames([8])[0, 30:38, 4:14]
    assert len(find_occurrences(zoom_region.repeat(2, 0).repeat(2, 1)[1:-1, 1:-1], page_image)) == 1
    assert len(page_image) == default_height + 49


def test_pdf_embeds_full_resolution_images_and_video_has_every_frame(
    cli, results_directory, tmp_path
):
    cli("figure", results_directory, "--case", CASE_ID, "--out", tmp_path / "a.pdf")
    pdf_bytes = (tmp_path / "a.pdf").read_bytes()
    assert (
        pdf_bytes.count(b"/Width 64") >= 12
        and b"Type3" not in pdf_bytes
        and b"DCTDecode" not in pdf_bytes
    )
    cli("figure", results_directory, "--case", CASE_ID, OTHER_CASE_ID, "--out", tmp_path / "a.mp4")
    video_info = video.probe_video(tmp_path / "a.mp4")
    assert video_info.frames == 18 and video_info.width >= 3 * 64


@pytest.mark.slow
def test_pdf_images_are_lossless_and_positioned_as_in_png(
    dataset_root, results_directory, tmp_path
):
    bo.write_figure([results_directory], CASE_ID, tmp_path / "a.pdf", frames=[2, 7])
    case = bo.open_dataset(dataset_root)[CASE_ID]
    clips = predict_source(case), predict_ground_truth(case), predict_ground_truth(case) // 2
    expected_images = [clip[index] for index in (2, 7) for clip in clips]
    assert np.array_equal(extract_pdf_images(tmp_path / "a.pdf"), expected_images)
    subprocess.run(["pdftoppm", "-singlefile", "a.pdf", "page"], cwd=tmp_path, check=True)
    bo.write_figure([results_directory], CASE_ID, tmp_path / "a.png", frames=[2, 7])
    expected_page_image = Image.open(tmp_path / "a.png")
    page_image = Image.open(tmp_path / "page.ppm").resize(
        expected_page_image.size, Image.Resampling.BOX
    )
    assert np.abs(np.array(page_image, int) - expected_page_image).mean() < 8


@pytest.mark.slow
def test_pdf_images_are_lossless_with_and_without_indexed_color(tmp_path):
    """Check both PDF image encodings: Matplotlib uses a palette for at most 256 colors.

    Both test images extend to the border of the page.
    """
    rng = np.random.default_rng(0)
    true_color_image = rng.integers(0, 256, (481, 833, 3), np.uint8)
    indexed_image = true_color_image[0, :256][rng.integers(0, 256, (481, 833))]
    images = [
        PositionedImage(left=0, top=0, image=true_color_image),
        PositionedImage(left=833, top=0, image=indexed_image),
    ]
    ImageGrid(width=2 * 833, height=481, font_size_px=20, images=images).write_pdf(
        tmp_path / "a.pdf"
    )
    assert np.array_equal(extract_pdf_images(tmp_path / "a.pdf"), [true_color_image, indexed_image])


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        (["--case", "scene_9"], "a valid id is scene_000__"),
        (["--runs", "ours"], "there is no run or model named ours"),
        (["--frames", 9], "from 0 to 8"),
        (["--zoom", 60, 0, 10, 10], "inside 0 0 64 48"),
        (["--zoom", 20, 12, 24, 24], "12×9 pixels fits at any position"),
        (["--out", "a.gif"], ".pdf, .png or .mp4"),
    ],
)
def test_invalid_options_are_rejected(cli, results_directory, tmp_path, options, expected_message):
    figure_arguments = "figure", results_directory, "--case", CASE_ID, "--out", tmp_path / "a.png"
    cli_result = cli(*figure_arguments, *options, status=2)
    assert expected_message in cli_result.err and not list(tmp_path.iterdir())


@pytest.mark.slow
def test_output_inside_run_and_modified_prediction_are_rejected(
    cli, dataset_root, results_directory, tmp_path
):
    run_directory = shutil.copytree(results_directory.parent / "_dark $x$", tmp_path / "run")
    dataset = bo.open_dataset(dataset_root)
    bo.evaluate(dataset, run_directory, metrics=["psnr"], allow_missing=True, out=tmp_path / "r")
    figure_arguments = "figure", tmp_path / "r", "--case", CASE_ID, "--out"
    assert (
        "inside its own input"
        in cli(*figure_arguments, run_directory / f"{CASE_ID}.mp4", status=1).err
    )
    np.save(run_directory / f"{CASE_ID}.npy", np.zeros((9, 48, 64, 3), np.uint8))
    assert (
        "was moved, modified or deleted" in cli(*figure_arguments, tmp_path / "a.png", status=1).err
    )


@pytest.mark.parametrize(
    "zoom_box", [(24, 18, 12, 10), (0, 0, 21, 24), (40, 4, 8, 8), (30, 20, 4, 4)]
)
def test_inset_does_not_occlude_zoomed_region(dataset_root, results_directory, tmp_path, zoom_box):
    bo.write_figure([results_directory], CASE_ID, tmp_path / "a.png", frames=[3], zoom=zoom_box)
    left, top, width, height = zoom_box
    ground_truth_frame = bo.open_dataset(dataset_root)[CASE_ID].target.frames([3])[0]
    zoom_region = ground_truth_frame[top + 1 : top + height - 1, left + 1 : left + width - 1]
    assert find_occurrences(zoom_region, np.array(Image.open(tmp_path / "a.png")))


@pytest.mark.slow
def test_model_name_selects_lowest_seed_and_run_name_selects_any_step(dataset_root, tmp_path):
    require_program("pdftotext")
    dataset = bo.open_dataset(dataset_root).filter(where=lambda case: case.id == CASE_ID)
    for directory_name, seed, step, predict in (
        ("s1_9", 1, 9, predict_ground_truth),
        ("s0_9", 0, 9, predict_source),
        ("s0_7", 0, 7, predict_source),
        ("ours", 0, 5, predict_source),
    ):
        run_directory = write_run(tmp_path / directory_name, dataset, predict)
        checkpoint = {"model": "ours", "seed": seed, "step": step}
        bo.evaluate(dataset, run_directory, metrics="psnr", out=tmp_path / "r", **checkpoint)
    write_png = partial(bo.write_figure, [tmp_path / "r"], [CASE_ID], tmp_path / "a.png")
    assert write_png() == write_png(runs="ours") == ["s0_9"]
    assert write_png(runs=["s0_7", "s1_9"]) == ["s0_7", "s1_9"]
    for run_name, expected_label in (("s0_7", "ours (step 7)"), ("s0_9", "ours")):
        bo.write_figure([tmp_path / "r"], [CASE_ID], tmp_path / "a.pdf", runs=run_name)
        pdf_text = subprocess.check_output(["pdftotext", tmp_path / "a.pdf", "-"], text=True)
        assert expected_label in " ".join(pdf_text.split())
        assert ("step" in pdf_text) == ("step" in expected_label)


@pytest.mark.slow
def test_run_without_score_for_case_is_skipped_unless_requested(dataset_root, tmp_path):
    dataset = open_two_case_dataset(dataset_root)
    run_directories = (
        write_run(tmp_path / "both", dataset),
        write_run(tmp_path / "one", dataset[1:], predict_ground_truth),
    )
    bo.evaluate(dataset, run_directories, metrics="psnr", allow_missing=True, out=tmp_path / "r")
    assert bo.write_figure([tmp_path / "r"], CASE_ID, tmp_path / "a.png") == ["both"]
    expected_message = f"can't show run one on case {CASE_ID}: it has no score"
    with pytest.raises(bo.BlenderObjError, match=expected_message):
        bo.write_figure([tmp_path / "r"], CASE_ID, tmp_path / "a.png", runs=["one"])


@pytest.mark.slow
def test_find_font_reports_missing_glyphs():
    assert find_font("Größe") == find_font("ours")
    assert not find_font("\U0010fffd").has_all_glyphs
