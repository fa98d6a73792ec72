"""Arrange the cases of a qualitative figure on a page, or in the frames of a video."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from ...errors import UsageError
from ...image_types import ImageSize
from ...storage.video import Image
from ..playback import get_playback_fps
from ..table_formats import convert_to_single_line
from .figure_case import FigureCase
from .image_grid import PAGE_WIDTH_INCHES, ImageGrid, Label, PositionedImage

MAX_FIGURE_PIXEL_COUNT = 250_000_000
MAX_PAGE_HEIGHT_INCHES = 9  # the text height of a paper
_MAX_TRANSPOSED_FRAME_COUNT = 3
_LABEL_FONT_SIZE_POINTS = 8
_MIN_FONT_SIZE_PX = 9
_MAX_VIDEO_WIDTH_PX = 3840


def _compute_cell_and_image_sizes(
    figure_cases: Sequence[FigureCase],
) -> tuple[ImageSize, list[ImageSize]]:
    """Return the common cell size of `figure_cases`, and the displayed image size of each case.

    The cell size is the smallest size that contains every crop. Each crop is upscaled by the
    largest integer factor at which it fits a cell, so no pixel is interpolated.
    """
    crop_sizes = [figure_case.crop[2:] for figure_case in figure_cases]
    max_width, max_height = max(size[0] for size in crop_sizes), max(size[1] for size in crop_sizes)
    enlarged_sizes = []
    for width, height in crop_sizes:
        scale = min(max_width // width, max_height // height)
        enlarged_sizes.append((scale * width, scale * height))
    return (max_width, max_height), enlarged_sizes


def lay_out_page(figure_cases: Sequence[FigureCase], titles: list[str]) -> ImageGrid:
    """Return a grid with a row for each of `titles` and a column for each frame of each case.

    A grid that would be taller than a page is transposed if it has more `titles` than frames, and
    at most `_MAX_TRANSPOSED_FRAME_COUNT` frames.
    """
    cell_size, image_sizes = _compute_cell_and_image_sizes(figure_cases)
    frame_count = sum(len(figure_case.frame_indices) for figure_case in figure_cases)
    row_width = sum(
        width * len(figure_case.frame_indices)
        for figure_case, (width, _) in zip(figure_cases, image_sizes, strict=True)
    )
    column_height = len(titles) * cell_size[1]
    if row_width * column_height > MAX_FIGURE_PIXEL_COUNT:
        raise UsageError(
            f"a figure may have at most {MAX_FIGURE_PIXEL_COUNT:,} pixels, but this one would have "
            f"{row_width * column_height:,}; pass fewer --frames, --runs or --case values"
        )
    is_taller_than_page = column_height / row_width > MAX_PAGE_HEIGHT_INCHES / PAGE_WIDTH_INCHES
    is_transposed = is_taller_than_page and frame_count <= min(
        _MAX_TRANSPOSED_FRAME_COUNT, len(titles) - 1
    )

    def swap_axes(first_coordinate: Any, second_coordinate: Any) -> tuple[Any, Any]:
        """Return the two coordinates, swapped if `is_transposed`.

        This converts between (x, y) and (position along the frames, position along the titles).
        """
        return (
            (second_coordinate, first_coordinate)
            if is_transposed
            else (first_coordinate, second_coordinate)
        )

    title_extent = swap_axes(*cell_size)[1]
    content_width = len(titles) * cell_size[0] if is_transposed else row_width
    gap_px = max(1, cell_size[0] // 100)
    font_size_px = max(
        _MIN_FONT_SIZE_PX, round(content_width * _LABEL_FONT_SIZE_POINTS / 72 / PAGE_WIDTH_INCHES)
    )
    margin_px = round(1.6 * font_size_px)
    header_extent = margin_px * min(2, len(figure_cases))
    title_starts = [header_extent + index * (title_extent + gap_px) for index in range(len(titles))]
    labels, images = [], []

    def add_header(text: str, frame_start: int, extent: int, offset: float) -> None:
        center = swap_axes(frame_start + extent / 2, offset)
        labels.append(Label(text, center, extent, is_horizontal=not is_transposed))

    for title, title_start in zip(titles, title_starts, strict=True):
        center = swap_axes(0.48 * margin_px, title_start + title_extent / 2)
        labels.append(Label(title, center, title_extent, is_horizontal=is_transposed))
    case_start = case_end = margin_px
    for figure_case, image_size in zip(figure_cases, image_sizes, strict=True):
        frame_extent, image_extent = swap_axes(*image_size)
        padding_px = (title_extent - image_extent) // 2
        case_end = case_start + len(figure_case.frame_indices) * (frame_extent + gap_px) - gap_px
        if len(figure_cases) > 1:
            add_header(
                convert_to_single_line(figure_case.case.id),
                case_start,
                case_end - case_start,
                margin_px / 2,
            )
        for index, column_images in enumerate(figure_case.read_columns(image_size)):
            frame_start = case_start + index * (frame_extent + gap_px)
            header = f"Frame {figure_case.frame_indices[index]}"
            add_header(header, frame_start, frame_extent, header_extent - margin_px / 2)
            for title_start, image in zip(title_starts, column_images, strict=True):
                if image is not None:
                    images.append(
                        PositionedImage(*swap_axes(frame_start, title_start + padding_px), image)
                    )
        case_start = case_end + 4 * gap_px
    grid_size = swap_axes(case_end, title_starts[-1] + title_extent)
    return ImageGrid(*grid_size, font_size_px, images, labels)


def _compute_video_column_count(cell_count: int, cell_width: int, has_error_maps: bool) -> int:
    """Return the column count of a roughly square grid of `cell_count` cells.

    The count is limited so that cells of `cell_width` pixels fit in `_MAX_VIDEO_WIDTH_PX`.
    """
    column_count = math.ceil(math.sqrt(cell_count))
    if cell_count == 3:
        column_count = 3
    elif has_error_maps:
        column_count += column_count % 2  # keeps each run and its error map in one row
    return max(1, min(column_count, _MAX_VIDEO_WIDTH_PX // cell_width))


def _generate_case_video_frames(
    figure_case: FigureCase, titles: list[str], cell_size: ImageSize, image_size: ImageSize
) -> Iterator[Image]:
    """Yield a labeled grid for each frame of `figure_case`, with one cell for each of `titles`.

    Each image has `image_size`, and is centered in a cell of `cell_size`.
    """
    cell_width, cell_height = cell_size
    column_count = _compute_video_column_count(len(titles), cell_width, figure_case.has_error_maps)
    row_count = math.ceil(len(titles) / column_count)
    font_size_px = max(_MIN_FONT_SIZE_PX, cell_height // 16)
    label_height = 2 * font_size_px
    x_stride = cell_width + cell_width % 2 + 4
    y_stride = cell_height + cell_height % 2 + label_height
    grid = ImageGrid(column_count * x_stride, row_count * y_stride + label_height, font_size_px)
    footer = convert_to_single_line(figure_case.case.id)
    if figure_case.case.target.fps is None:
        footer += " (frame rate unknown)"
    grid.labels.append(Label(footer, (grid.width / 2, grid.height - font_size_px), grid.width))
    if figure_case.has_source_row:
        titles = [figure_case.source_title, *titles[1:]]
    x_padding, y_padding = (cell_width - image_size[0]) // 2, (cell_height - image_size[1]) // 2
    image_origins = []
    for index, title in enumerate(titles):
        left, top = index % column_count * x_stride + 2, index // column_count * y_stride
        grid.labels.append(Label(title, (left + cell_width / 2, top + font_size_px), cell_width))
        image_origins.append((left + x_padding, top + label_height + y_padding))
    background = grid.draw_labels()
    for images in figure_case.read_columns(image_size):
        grid.images = [
            PositionedImage(left, top, image)
            for (left, top), image in zip(image_origins, images, strict=True)
            if image is not None
        ]
        yield grid.draw_images(background.copy())


def generate_video_frames(
    figure_cases: Sequence[FigureCase], titles: list[str], fps: float
) -> Iterator[Image]:
    """Yield the video frames of each of `figure_cases` in turn, all with the same size.

    Each frame has a cell for each of `titles`. If the frame rate of a case is below `fps`, its
    frames are repeated to preserve its playback speed.
    """
    cell_size, image_sizes = _compute_cell_and_image_sizes(figure_cases)
    for figure_case, image_size in zip(figure_cases, image_sizes, strict=True):
        fps_ratio = fps / get_playback_fps(figure_case.case.target)
        for index, frame in enumerate(
            _generate_case_video_frames(figure_case, titles, cell_size, image_size)
        ):
            repeat_count = int((index + 1) * fps_ratio + 0.5) - int(index * fps_ratio + 0.5)
            for _ in range(repeat_count):
                yield frame
