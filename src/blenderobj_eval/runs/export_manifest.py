"""An export's file names, and its `export.json`, which maps a model's outputs back to cases."""

from pathlib import Path, PurePosixPath
from typing import Annotated, Literal

from pydantic import Field, field_validator

from ..dataset.manifest import is_plain_name
from ..dataset.schemas import Schema, SideLength, omit_if_default
from ..errors import DataError
from ..geometry.intrinsics import FitMode
from ..storage import json_io

EXPORT_FILE = "export.json"
SCRIPT_FILE = "run.sh"
RUNNER_FILE = "run.py"
CALLS_FILE = "calls.json"
README_FILE = "README.md"
INPUTS_DIRECTORY = "inputs"
OUTPUTS_DIRECTORY = "outputs"

# Names may exceed the length limit of `is_plain_name`, so only this prefix of each is checked.
_CHECKED_NAME_PREFIX_LENGTH = 100


class ExportedCase(Schema):
    """A case in an export, with the path at which the model writes its prediction.

    Attributes:
        case_id: The id of the case.
        output: The path of the model's output, relative to the export's `outputs` directory.
        needs_change: The features of the case that the model's unmodified script doesn't support.
        adaptation: A description of how the model's input was modified, or None if it was not.
        identity: The case's content digest when the inputs were written. `export` sets it.
    """

    case_id: str
    output: str
    needs_change: list[str] = []
    adaptation: str | None = None
    identity: str | None = None

    @field_validator("case_id", "output")
    @classmethod
    def _check_relative_path(cls, path: str) -> str:
        if not all(is_plain_name(name[:_CHECKED_NAME_PREFIX_LENGTH]) for name in path.split("/")):
            raise ValueError(
                f"{path!r} could escape its directory; expected a relative path of printable "
                "names that don't start with a dot"
            )
        return path


class ExportManifest(Schema):
    """An export's `export.json`."""

    format_version: Literal[1] = 1
    model: str
    digest: str = ""  # the digest of all inputs of the model
    caption: str | None = None  # the value of --caption: "whole" or "content"
    width: SideLength  # `width` and `height` are the size of the model's outputs in pixels
    height: SideLength
    frames: Annotated[int, Field(ge=1)]  # the frame count of the cases
    frame_step: int = omit_if_default(1)
    # The frame count of the model's outputs, if it exceeds `frames`.
    padded_to: int | None = omit_if_default(None)
    fit: FitMode = "crop"
    # Tags that apply to all cases, and that must be displayed with the export's runs.
    marks: list[str] = omit_if_default([])
    cases: list[ExportedCase]

    @property
    def output_frame_count(self) -> int:
        """The number of frames that the model writes, including padding."""
        return self.padded_to or self.frames

    def get_prediction_file_name(self, case: ExportedCase) -> str:
        """Return the file name under which an imported run stores the prediction for `case`.

        If `padded_to` is set, the suffix is `.mkv`, because the trimmed output is stored
        losslessly.
        """
        suffix = ".mkv" if self.padded_to else PurePosixPath(case.output).suffix
        return case.case_id.replace("/", "_") + suffix


def read_export_manifest(export_directory: Path) -> ExportManifest:
    """Return the manifest of `export_directory`, or raise a DataError if it is not an export."""
    path = export_directory / EXPORT_FILE
    if not path.exists():
        cause = f"has no {EXPORT_FILE}; pass the directory that `export` wrote"
        raise DataError(export_directory, cause)
    return json_io.read_model(path, ExportManifest)
