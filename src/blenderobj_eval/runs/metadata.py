"""The metadata and the name of a run, which is a directory with one model's predictions."""

import re
from collections import defaultdict
from collections.abc import Collection
from difflib import get_close_matches
from itertools import chain, count, permutations
from pathlib import Path
from typing import Any

from pydantic import model_validator

from ..dataset.schemas import Schema, omit_if_default
from ..errors import DataError
from ..geometry.intrinsics import FitMode
from ..storage import bounded_io, json_io
from .checkpoint_info import CHECKPOINT_KEYS, CheckpointInfo, ModelName
from .migration import migrate_imported_run_metadata

RUN_FILE = "run.json"

# JSON reads 30.000 as 30, but in many locales it means 30000.
_THOUSANDS_SEPARATOR_PATTERN = re.compile(rb'"(seed|step)"\s*:\s*(\d{1,3}\.\d{3})(?![\deE])')
_MIN_TYPO_SIMILARITY = 0.8


class BaselineVae(Schema):
    """The VAE with which a run of the `vae` baseline was written."""

    name: str  # a hub id, or a directory's name
    revision: str | None  # the commit of a model on the hub
    mode: str  # the value of --vae-mode
    identity: str  # a digest of the weights and of the mode's settings


class RunMetadata(CheckpointInfo):
    """A run's optional `run.json`."""

    fit: FitMode | None = None
    baseline: str | None = None  # the name of a built-in baseline
    baseline_vae: BaselineVae | None = omit_if_default(None)
    label: str | None = None  # a text displayed with the run's name, such as "uses true depth"
    identities: dict[str, str] = {}  # the content digest of each predicted case, by case id
    marks: list[str] = omit_if_default([])  # the export's tags, displayed in addition to `label`
    frame_step: int = omit_if_default(1)  # the export's frame step

    def collect_warnings(self) -> list[str]:
        """Return a warning for each probably mistyped key, and for a seed or step without `model`."""
        warnings = []
        for unknown_key in self.model_extra or ():
            similar_keys = get_close_matches(
                unknown_key.lower(), CHECKPOINT_KEYS, n=1, cutoff=_MIN_TYPO_SIMILARITY
            )
            if similar_keys:
                warnings.append(f'"{unknown_key}" is ignored; did you mean "{similar_keys[0]}"?')
        if self.checkpoint_fields and not self.model:
            warnings.append(
                'a "seed" or "step" needs a "model" key; without that key, the run is not grouped'
            )
        return warnings

    def format_label(self, *extra_tags: str) -> str | None:
        """Join `marks`, `label` and `extra_tags` with commas, or return None if all are empty."""
        return ", ".join(filter(None, [*self.marks, self.label, *extra_tags])) or None


class ImportedRunMetadata(RunMetadata):
    """The `run.json` that `import run` writes."""

    model: ModelName  # equals `exported_for`, unless the user has changed it
    exported_for: str  # the name of the model for which the inputs were exported
    caption: str | None = None  # the value of --caption with which the inputs were exported
    adaptations: dict[str, list[str]]  # the adaptations of every imported case, by case id

    @model_validator(mode="before")
    @classmethod
    def _migrate_document(cls, document: Any) -> Any:
        return migrate_imported_run_metadata(document)

    @property
    def checkpoint_fields(self) -> dict[str, Any]:
        """The checkpoint fields, or {} if only `model` is set and it equals `exported_for`.

        Two runs must not be grouped merely because they were exported for the same model, since
        either run may come from a fine-tuned variant.
        """
        fields = super().checkpoint_fields
        return {} if fields == {"model": self.exported_for} else fields


def format_depth_tag(is_estimated: bool) -> str:
    """Return the tag for a run whose model received the dataset's depth as an input.

    `is_estimated` is True if that depth was estimated rather than rendered.
    """
    return "uses estimated depth" if is_estimated else "uses true depth"


def read_run_metadata(run_directory: Path) -> RunMetadata:
    """Read the `run.json` in `run_directory`, or return the defaults if there is none."""
    path = run_directory / RUN_FILE
    if not path.exists():
        return RunMetadata()
    data = bounded_io.read_bytes(path, json_io.MAX_JSON_BYTES)
    document = json_io.decode_json(data, path)
    if match := _THOUSANDS_SEPARATOR_PATTERN.search(data):
        key, number_text = match[1].decode(), match[2].decode()
        raise DataError(path, f"{key}: expected an integer without separators, found {number_text}")
    is_imported = isinstance(document, dict) and document.keys() >= {"model", "adaptations"}
    return json_io.validate_model(
        document, ImportedRunMetadata if is_imported else RunMetadata, path
    )


def make_unique_name(name: str, existing_names: Collection[str]) -> str:
    """Return the first of `name`, `name-2`, `name-3` and so on that is not in `existing_names`."""
    candidates = chain([name], (f"{name}-{number}" for number in count(2)))
    return next(candidate for candidate in candidates if candidate not in existing_names)


def prefix_name_with_model(name: str, model: str | None) -> str:
    """Return `<model>/<name>`, to disambiguate a run name such as `seed0`.

    `name` is returned unchanged if `model` is empty or None, or if `name` already contains it.
    """
    return f"{model}/{name}" if model and model not in name else name


def _get_public_path_parts(directory: Path) -> tuple[str, ...]:
    """Return the components of `directory` after the home directory or the top-level directory.

    The leading components are omitted because they may contain a user name.
    """
    is_in_home = directory.is_relative_to(Path.home())
    private_parts = Path.home().parts if is_in_home else directory.parts[:2]
    return directory.parts[len(private_parts) :] or (directory.name,)


def compute_short_names(directories: Collection[Path]) -> dict[Path, str]:
    """Map each of `directories` to the shortest path suffix that distinguishes it from the others.

    Sibling directories have suffixes with the same number of components. The home directory or
    top-level directory is never included, so paths that differ only there receive a numeric suffix.
    """
    parts_by_directory = {directory: _get_public_path_parts(directory) for directory in directories}
    suffix_lengths_by_parent: dict[Path, int] = defaultdict(
        lambda: 1
    )  # one length for each parent directory
    for directory, other_directory in permutations(directories, 2):
        parts, other_parts = parts_by_directory[directory], parts_by_directory[other_directory]
        suffix_length = suffix_lengths_by_parent[directory.parent]
        while suffix_length < len(parts) and parts[-suffix_length:] == other_parts[-suffix_length:]:
            suffix_length += 1
        suffix_lengths_by_parent[directory.parent] = suffix_length
    names_by_directory: dict[Path, str] = {}
    for directory in directories:
        suffix_parts = parts_by_directory[directory][-suffix_lengths_by_parent[directory.parent] :]
        names_by_directory[directory] = make_unique_name(
            "/".join(suffix_parts), names_by_directory.values()
        )
    return names_by_directory
