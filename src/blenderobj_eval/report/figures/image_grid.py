"""Draw images and labels on a white canvas, and write it as PNG or PDF."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...storage import atomic_io
from ...storage.video import Image
from .fonts import find_font

PAGE_WIDTH_INCHES = 7.0  # the text width of a two-column paper
_POINTS_PER_INCH = 72
_MAX_TWO_LINE_FONT_SCALE = 0.7
_MAX_LABEL_LENGTH_FRACTION = 0.96  # the fraction of `Label.max_length_px` that text may occupy
_LINE_BREAK_PATTERN = re.compile(" |(?<=[-_/])(?!_)")
_PDF_STYLE = {
    "pdf.fonttype": 42,  # TrueType; publishers reject Type 3 fonts
    "image.composite_image": False,  # compositing would resample the images
}


@dataclass(frozen=True)
class Label:
    text: str
    center: tuple[float, float]
    max_length_px: int  # longer text is scaled down, and may be wrapped onto two lines
    is_horizontal: bool = True  # if false, the text is rotated by 90° counterclockwise


class PositionedImage(NamedTuple):
    left: int
    top: int
    image: Image


@dataclass
class ImageGrid:
    """A canvas of images and labels. All coordinates are in pixels from its top left corner."""

    width: int
    height: int
    font_size_px: int
    images: list[PositionedImage] = field(default_factory=list)
    labels: list[Label] = field(default_factory=list)

    def _fit_label(self, label: Label) -> tuple[str, int]:
        """Return the text of `label`, and the font size at which it fits `label.max_length_px`.

        One line break is inserted if it allows a larger font. The font size is at most
        `self.font_size_px`.
        """
        from PIL import ImageFont

        text = label.text
        font = ImageFont.truetype(find_font(text).path, self.font_size_px)

        def compute_font_size_px(lines: list[str]) -> int:
            max_scale = _MAX_TWO_LINE_FONT_SCALE if len(lines) > 1 else 1
            length_px = max(1, *map(font.getlength, lines))
            scale = min(max_scale, _MAX_LABEL_LENGTH_FRACTION * label.max_length_px / length_px)
            return max(1, int(self.font_size_px * scale))

        break_matches = _LINE_BREAK_PATTERN.finditer(text)
        two_line_layouts = ([text[: match.start()], text[match.end() :]] for match in break_matches)
        lines = max([[text], *two_line_layouts], key=compute_font_size_px)
        return "\n".join(lines), compute_font_size_px(lines)

    def draw_labels(self) -> Image:
        """Return a new white canvas with only the labels drawn on it."""
        from PIL import Image as PillowImage
        from PIL import ImageDraw, ImageFont

        canvas = PillowImage.new("RGB", (self.width, self.height), "white")
        for label in self.labels:
            text, font_size_px = self._fit_label(label)
            text_mask = PillowImage.new("L", (label.max_length_px, 2 * self.font_size_px))
            ImageDraw.Draw(text_mask).text(
                (text_mask.width / 2, text_mask.height / 2),
                text,
                fill=255,
                font=ImageFont.truetype(find_font(label.text).path, font_size_px),
                anchor="mm",
                spacing=font_size_px / 8,
                align="center",
            )
            if not label.is_horizontal:
                text_mask = text_mask.rotate(90, expand=True)
            (x, y), (width, height) = label.center, text_mask.size
            canvas.paste("black", (round(x - width / 2), round(y - height / 2)), text_mask)
        return np.array(canvas)

    def draw_images(self, canvas: Image) -> Image:
        """Copy `self.images` onto `canvas` in place, and return `canvas`."""
        for left, top, image in self.images:
            height, width = image.shape[:2]
            canvas[top : top + height, left : left + width] = image
        return canvas

    def write_png(self, path: Path) -> None:
        import cv2

        canvas = self.draw_images(self.draw_labels())
        _, png_buffer = cv2.imencode(".png", cv2.cvtColor(canvas, cv2.COLOR_RGB2BGR))
        atomic_io.write_bytes(path, png_buffer.tobytes())

    def write_pdf(self, path: Path) -> None:
        """Write a PDF to `path`, embedding labels as text and images at their native resolution."""
        import matplotlib.style
        from matplotlib.figure import Figure
        from matplotlib.font_manager import FontProperties

        pixels_per_inch = self.width / PAGE_WIDTH_INCHES
        with matplotlib.style.context(["default", _PDF_STYLE]):
            figure = Figure((PAGE_WIDTH_INCHES, self.height / pixels_per_inch))
            axes = figure.add_axes((0, 0, 1, 1), frameon=False, xticks=[], yticks=[])
            for left, top, image in self.images:
                height, width = image.shape[:2]
                # With origin="upper", the PDF would store the image upside down and flip it on the
                # page, so an extracted image would be upside down.
                axes.imshow(
                    image[::-1],
                    origin="lower",
                    extent=(left, left + width, top + height, top),
                    interpolation="none",  # embeds the pixels without resampling
                    aspect="auto",
                    clip_on=False,
                )
            for label in self.labels:
                text, font_size_px = self._fit_label(label)
                font_size_points = _POINTS_PER_INCH * font_size_px / pixels_per_inch
                font = FontProperties(fname=find_font(label.text).path, size=font_size_points)
                axes.text(
                    *label.center,
                    text,
                    fontproperties=font,
                    rotation=0 if label.is_horizontal else 90,
                    ha="center",
                    va="center",
                    linespacing=1,
                    parse_math=False,
                )
            axes.set(xlim=(0, self.width), ylim=(self.height, 0))
            with atomic_io.write_atomically(path) as temporary_path:
                figure.savefig(temporary_path, format="pdf", metadata={"CreationDate": None})
