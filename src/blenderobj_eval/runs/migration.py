"""Convert the `run.json` and the latents records of release 0.1.0 to the current schemas.

Each function takes an unvalidated JSON value, and returns it unchanged if it has the current schema.
"""

import re
from typing import Any

_WORLDMIRROR_LABEL_PATTERN = re.compile(
    r"WorldMirror \(.*, (?P<width>\d+)×(?P<height>\d+)\), (?P<priors>without|with .*) priors"
)


def migrate_imported_run_metadata(document: Any) -> Any:
    """Add `exported_for` to `document`. Release 0.1.0 stored the export's model as `model`."""
    if not isinstance(document, dict):
        return document
    return {"exported_for": document.get("model", "")} | document


def migrate_estimator_info(document: Any) -> Any:
    """Add WorldMirror's `size` and `priors` to `document`. Release 0.1.0 had them only in `label`."""
    if not isinstance(document, dict):
        return document
    match = _WORLDMIRROR_LABEL_PATTERN.fullmatch(str(document.get("label")))
    if match is None:
        return document
    size = int(match["width"]), int(match["height"])
    return {"size": size, "priors": "none" if match["priors"] == "without" else "gt"} | document
