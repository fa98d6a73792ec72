"""The types of output directory that hold a model's inputs or predictions.

Each `OutputType.name` is stored in `.blenderobj/kind`, so it must not change.
"""

from ..dataset import layout
from ..dataset.output_types import read_json_object
from ..storage import json_io
from ..storage.output_directory import OutputType
from .export_manifest import read_export_manifest
from .metadata import RUN_FILE, ImportedRunMetadata, read_run_metadata

LATENTS_OUTPUT = OutputType(
    "latents",
    lambda root: read_json_object(root / layout.MANIFEST_FILE).get("kind") == "latents",
    subdirectories=(layout.SOURCE_DIRECTORY, layout.TARGET_DIRECTORY),
)
EXPORT_OUTPUT = OutputType("an export", read_export_manifest, allowed_user_files=())
IMPORTED_RUN_OUTPUT = OutputType(
    "a run from `import run`",
    lambda directory: json_io.read_model(directory / RUN_FILE, ImportedRunMetadata),
)


def create_baseline_output_type(name: str) -> OutputType:
    """Return the output type of a run of the baseline `name`."""
    return OutputType(
        f"the {name} baseline", lambda directory: read_run_metadata(directory).baseline == name
    )
