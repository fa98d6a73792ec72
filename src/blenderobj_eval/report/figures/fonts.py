"""Find an installed font that has the glyphs of a text in any script."""

import logging
from collections.abc import Iterator
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

# The subsetter logs a warning for each private table that it omits from an embedded font.
logging.getLogger("fontTools.subset").setLevel(logging.ERROR)


class FontMatch(NamedTuple):
    path: Path
    has_all_glyphs: bool


def _get_font_sort_key(path: Path) -> tuple[bool, int, str]:
    """Return a key that sorts sans-serif fonts first, and then by file name length.

    The regular style of a font family usually has the shortest file name.
    """
    is_sans_serif = any(word in path.name.lower() for word in ("sans", "gothic", "malgun"))
    return not is_sans_serif, len(path.name), str(path)


def _iter_font_paths() -> Iterator[Path]:
    """Yield the path of matplotlib's default font, followed by the paths of the system fonts.

    .otf files are skipped, because the PDFs embed only TrueType outlines.
    """
    matplotlib_spec = find_spec("matplotlib")
    assert matplotlib_spec and matplotlib_spec.origin
    yield Path(matplotlib_spec.origin).parent / "mpl-data/fonts/ttf/DejaVuSans.ttf"

    from matplotlib.font_manager import findSystemFonts

    system_font_paths = [
        path for path in map(Path, findSystemFonts()) if path.suffix.lower() != ".otf"
    ]
    yield from sorted(system_font_paths, key=_get_font_sort_key)


def _has_glyphs(font_path: Path, characters: set[str]) -> bool:
    """Return whether `font_path` has a TrueType outline for each of `characters`."""
    from fontTools.ttLib import TTFont

    try:
        with TTFont(font_path, fontNumber=0, lazy=True) as font:
            return "glyf" in font and set(map(ord, characters)) <= font.getBestCmap().keys()
    except Exception:  # a malformed font file can raise any exception
        return False


@cache
def find_font(text: str) -> FontMatch:
    """Return the first font that has all glyphs of `text`, or else matplotlib's default font."""
    if not text.isascii():
        for path in _iter_font_paths():
            if _has_glyphs(path, set(text)):
                return FontMatch(path, has_all_glyphs=True)
    return FontMatch(next(_iter_font_paths()), has_all_glyphs=text.isascii())
