"""Read CamXTime's `metadata.csv`, as published or as saved by a spreadsheet program."""

import re
from pathlib import Path

from ...errors import DataError
from ...storage.csv_table import read_csv_table

_REQUIRED_COLUMNS = ("file_name", "text")


def read_captions(path: Path) -> dict[str, str]:
    """Return the captions in the CSV file `path`, by scene."""
    table = read_csv_table(path, _REQUIRED_COLUMNS)
    header = table.columns
    if duplicate_column_names := [name for name in _REQUIRED_COLUMNS if header.count(name) > 1]:
        column_name = duplicate_column_names[0]
        raise DataError(
            path, f"has {header.count(column_name)} columns named {column_name}; keep one"
        )
    caption_by_scene: dict[str, str] = {}
    for row in table.rows:
        cells = row.cells
        location = row.location
        file_name, caption = (cells[header.index(column)] for column in _REQUIRED_COLUMNS)
        scene = re.sub(r"(?i)\.mp4$", "", file_name)
        # An unquoted delimiter splits a caption across two cells.
        next_column_index = header.index("text") + 1
        has_unnamed_column = header[next_column_index : next_column_index + 1] == [""]
        if any(cells[len(header) :]) or (has_unnamed_column and cells[next_column_index]):
            raise DataError(
                location, "has more cells than the header; enclose the caption in double quotes"
            )
        if not (scene and caption):
            empty_column = "text" if scene else "file_name"
            raise DataError(location, f"has no {empty_column}; fill in that cell or delete the row")
        if caption_by_scene.setdefault(scene, caption) != caption:
            raise DataError(
                location,
                f"has a different caption for {file_name} than an earlier row; delete one row",
            )
    return caption_by_scene
