"""The output type of a packed dataset. Its name is stored in `.blenderobj/kind`."""

from pathlib import Path

from ..dataset.manifest import GENERATOR_NAME
from ..storage import json_io
from ..storage.output_directory import OutputType
from .pack_index import ARCHIVES_DIRECTORY, INDEX_FILE, MAX_INDEX_BYTES


def _has_pack_index(directory: Path) -> bool:
    """Return whether the index in `directory` names this package as its `generator`."""
    document = json_io.read_json(directory / INDEX_FILE, MAX_INDEX_BYTES)
    return isinstance(document, dict) and document.get("generator") == GENERATOR_NAME


PACK_OUTPUT = OutputType(
    "a packed dataset",
    _has_pack_index,
    subdirectories=(ARCHIVES_DIRECTORY,),
)
