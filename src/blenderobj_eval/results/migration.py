"""Convert the header of a format-1 `results.json` to the current format.

Scores have the same keys in both formats.
"""

from typing import Any, Literal

from ..dataset.manifest import VideoFormat
from ..errors import DataError
from ..metrics.values import is_lossless
from ..runs.resize import Crop, is_crop_inside
from ..storage import json_io
from .schema import FORMAT_VERSION, DatasetInfo, ResultsHeader, ScoringProtocol

_DEFAULT_RUN_NAME = "model"  # the run name that `evaluate` uses if `name` is None


class _ProtocolV1(ScoringProtocol):
    crop: Crop


class _DatasetV1(DatasetInfo):
    video: VideoFormat


class _HeaderV1(ResultsHeader):
    format_version: Literal[1] = 1  # type: ignore[assignment]
    protocol: _ProtocolV1
    dataset: _DatasetV1


def _migrate_header(header: _HeaderV1) -> ResultsHeader:
    """Convert the format-1 `header`: copy its video format and crop to each scored case."""
    settings = dict(header.protocol.settings)
    if "time" in settings:  # release 0.1.0 applied this tolerance without recording it
        settings["time"] = {"tolerance_frames": 1} | settings["time"]
    case_inputs = {
        "video": header.dataset.video,
        "crop": header.protocol.crop,
        "is_reference_lossy": not is_lossless(header.protocol.name),
    }
    # Format 1 does not record whether the user named a run. A run with the default name is
    # assumed to be unnamed.
    runs = [
        run.replace(name_origin="default")
        if (run.path, run.requested_name, run.checkpoint_fields) == (None, _DEFAULT_RUN_NAME, {})
        else run
        for run in header.runs
    ]
    migrated_fields = {
        "format_version": FORMAT_VERSION,
        "protocol": ScoringProtocol.model_validate(dict(header.protocol) | {"settings": settings}),
        "dataset": DatasetInfo(**dict(header.dataset)),
        "runs": runs,
        "cases": [case.replace(**case_inputs) if case.identity else case for case in header.cases],
    }
    return ResultsHeader.model_validate(dict(header) | migrated_fields)


def parse_header(document: Any, path: object) -> ResultsHeader:
    """Validate the JSON `document` of a header in any released format.

    Return the header in the current format. `path` names the file in error messages.
    """
    format_version = document.get("format_version", 1) if isinstance(document, dict) else 1
    if isinstance(format_version, int) and format_version > FORMAT_VERSION:
        raise DataError(
            path,
            f"has format_version {format_version}, but this release supports versions up to "
            f"{FORMAT_VERSION}; upgrade blenderobj-eval",
        )
    if format_version == 1:
        header = _migrate_header(json_io.validate_model(document, _HeaderV1, path))
    else:
        header = json_io.validate_model(document, ResultsHeader, path)
    for case in header.cases:
        if case.crop and case.video and not is_crop_inside(case.crop, (0, 0, *case.video.size)):
            raise DataError(
                path,
                f"the crop {case.crop} lies outside the frame of {case.case_id}, "
                f"whose size is {case.video.size}",
            )
    return header
