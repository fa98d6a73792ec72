"""Format the shell commands that the viewer displays.

The site may be published, so the commands contain no absolute path.
"""

import shlex
from collections.abc import Sequence
from pathlib import Path

from ..results.path_redaction import make_relative_path


def format_viewer_commands(
    input_paths: Sequence[Path],
    output_directory: Path,
    preview_count: int | None,
    preview_case_ids: Sequence[str],
    symlink_root: Path | None,
    prediction_directories: Sequence[Path] = (),
) -> dict[str, str]:
    """Return the prefixes of the `report` and `figure` commands; the viewer appends case ids.

    The parameters are the arguments of the current `report` command. Paths are made relative to
    the parent of `output_directory`.
    """
    output_directory = output_directory.resolve()

    def format_path(path: Path) -> str:
        relative_path = make_relative_path(path.resolve(), output_directory.parent)
        return f"./{relative_path}" if relative_path.startswith("-") else relative_path

    input_arguments = list(map(format_path, input_paths))
    location_arguments = ["--links-into", format_path(symlink_root)] if symlink_root else []
    if prediction_directories:
        location_arguments += ["--predictions", *map(format_path, prediction_directories)]
    report_arguments = [
        *input_arguments,
        "--out",
        format_path(output_directory),
        *location_arguments,
    ]
    if preview_count is not None:
        report_arguments += ["--previews", str(preview_count)]
    if preview_case_ids and preview_case_ids[0].startswith("-"):
        # Without "=", the case id would be parsed as an option.
        report_arguments += [f"--preview-cases={preview_case_ids[0]}", *preview_case_ids[1:]]
    else:
        report_arguments += ["--preview-cases", *preview_case_ids]
    return {
        "report": shlex.join(["blenderobj", "report", *report_arguments]),
        "figure": shlex.join(["blenderobj", "figure", *input_arguments, *location_arguments]),
    }
