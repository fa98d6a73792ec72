"""Configure the Jinja environments that render the files in `templates/`."""

from pathlib import Path

import jinja2

from ..formatting import format_count
from ..version import __version__
from .statistics import MIN_SCENE_COUNT, RESAMPLE_COUNT

HTML_ENVIRONMENT = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
HTML_ENVIRONMENT.globals.update(
    format_count=format_count,
    version=__version__,
    resample_count=RESAMPLE_COUNT,
    min_scene_count=MIN_SCENE_COUNT,
)

# The environment for LaTeX, Markdown and plain text. It uses custom delimiters, because the default
# ones conflict with LaTeX syntax.
TEXT_ENVIRONMENT = HTML_ENVIRONMENT.overlay(
    block_start_string="<%",
    block_end_string="%>",
    variable_start_string="<<",
    variable_end_string=">>",
    comment_start_string="<#",
    comment_end_string="#>",
    autoescape=False,
    keep_trailing_newline=True,
)
