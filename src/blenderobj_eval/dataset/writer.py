"""Write a dataset: stage all of it inside the root, validate it, and commit it.

Every command that writes a dataset calls `write_dataset`.
"""

import os
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Annotated

from ..arguments import describe_option
from ..errors import DataError, raise_if_errors
from ..execution.executor import ExecutionConfig
from ..formatting import format_list
from ..storage import backups, directory_listing, hashing, json_io, output_directory
from . import commit, layout
from .checksums import read_checksums, serialize_checksums
from .clip import Clip
from .manifest import (
    GENERATOR_NAME,
    MAX_REPORTED_NAME_ERRORS,
    LinkMode,
    Manifest,
    Pair,
    RenderedManifest,
    iter_name_errors,
    read_manifest,
)
from .output_types import DATASET_OUTPUT
from .staging import StagingDirectory, has_same_size_and_mtime
from .symlink_policy import SymlinkPolicy
from .validation import ValidationLevel, ValidationResult, validate_dataset

_REPAIR_HINT = (
    "restore the file, or use --overwrite, which may delete all other files in its directory"
)


@dataclass(frozen=True)
class WriteOptions:
    """The options of every command that writes a dataset."""

    link_mode: Annotated[
        LinkMode | None, describe_option(default_text="the dataset's, or hardlink")
    ] = None
    """How videos are added to the dataset. No mode re-encodes them."""
    overwrite: bool = False
    """Rebuild from scratch, keeping only the root's README.md, NOTES.md and hidden files."""
    no_validate: bool = False
    """Skip validation."""


@dataclass(frozen=True)
class DatasetBuilder:
    """The callbacks and settings with which one command customizes `write_dataset`."""

    origin: str  # the command's name
    source: Path | str | None  # the path or URL of the command's input
    build: Callable[[StagingDirectory], Manifest]  # stages the clips, and returns their manifest
    # Takes a dataset file's relative and absolute path, and returns whether `source` can restore it.
    is_recoverable: Callable[[str, Path], bool]
    validation_level: ValidationLevel = "decode"
    # The error cause if `is_recoverable` returns False. The default states that `source` changed.
    loss_cause: str | None = None


@dataclass(frozen=True)
class WriteResult:
    """The committed manifest, and the validation result unless validation was skipped."""

    manifest: Manifest
    validation: ValidationResult | None


def has_original(original_path: Path, dataset_file_path: Path) -> bool:
    """Return whether `dataset_file_path` can be restored from `original_path`.

    A video must have the same content. Any other file only has to exist, since it may be edited.
    """
    if not original_path.is_file():
        return False
    if original_path.resolve() == dataset_file_path.resolve():  # a symlink is not a second copy
        return dataset_file_path.is_symlink()
    if dataset_file_path.name not in layout.VIDEO_FILES:
        return True
    if has_same_size_and_mtime(dataset_file_path.stat(), original_path.stat()):
        return True
    return hashing.hash_file(original_path) == hashing.hash_file(dataset_file_path)


def check_paths_disjoint(root: Path, input_path: Path) -> None:
    """Raise a DataError if one of `root` and `input_path` contains the other."""
    if input_path.resolve().is_relative_to(root.resolve()):
        cause = f"contains its own input, {input_path}; choose another output directory"
        raise DataError(root, cause)
    output_directory.check_outside_inputs(root, [input_path])


def read_previous_manifest(
    root: Path, source: Path | str | None, origin: str, overwrite: bool
) -> Manifest | None:
    """Return the manifest of the dataset at `root`, or None if there is none.

    An interrupted update of `root` is finished first. `origin` is the name of the writing command,
    and `source` is the path or URL of its input.

    Raises:
        DataError: `root` overlaps `source` or contains something other than a dataset. Unless
            `overwrite` is True, a corrupt manifest or a different `origin` is also an error.
    """
    if source is not None and "://" not in str(source):
        check_paths_disjoint(root, Path(source))
    output_directory.check_output_directory(root, DATASET_OUTPUT)
    commit.finish_interrupted_update(root)
    if not root.exists():
        return None
    entry_names = {entry.name for entry in directory_listing.list_entries(root)}
    if entry_names.issubset(output_directory.USER_NOTE_FILE_NAMES):
        return None
    if not DATASET_OUTPUT.matches(root):
        # `.blenderobj/kind` marks a dataset, but its manifest is invalid.
        if overwrite:
            return None
        manifest_path = root / layout.MANIFEST_FILE
        cause = "is corrupt" if manifest_path.exists() else "is missing"
        raise DataError(manifest_path, f"{cause}; {_REPAIR_HINT}")
    manifest = read_manifest(root)
    if manifest.origin != origin and not overwrite:
        raise DataError(
            root,
            f"was written by `{manifest.origin}`, not by `{origin}`; choose another directory, or "
            "replace all its content with --overwrite",
        )
    return manifest


def _check_no_data_loss(
    staging_directory: StagingDirectory,
    builder: DatasetBuilder,
    manifest: Manifest,
    is_validated: bool,
) -> None:
    """Raise a DataError if committing `staging_directory` would lose a file's only copy.

    `manifest` is the new manifest, and `builder` decides which files are recoverable. A staged
    checksum proves the content of its video only if `is_validated` is True.
    """
    previous_files = list(commit.iter_managed_files(staging_directory.root, manifest))
    dataset_link_counts_by_inode = Counter(entry.inode() for _, entry in previous_files)
    staged_checksums = set(staging_directory.checksums.values()) if is_validated else set()
    unrecoverable_paths = []
    for relative_path, entry in previous_files:
        if relative_path in staging_directory.safely_replaced_paths or entry.is_symlink():
            continue
        checksum_key = layout.get_checksum_key(relative_path)
        if staging_directory.previous_checksums.get(checksum_key) in staged_checksums:
            continue
        is_derived = entry.name in (layout.CAPTION_FILE, os.path.basename(layout.SELECTION_FILE))
        if is_derived and isinstance(manifest, RenderedManifest):
            continue  # the manifest stores the caption parts, and `convert` keeps the old selection
        is_replaced = (staging_directory.path / relative_path).exists()
        if is_replaced and entry.stat().st_nlink > dataset_link_counts_by_inode[entry.inode()]:
            continue  # the file is replaced, but has a hard link outside the dataset
        if not builder.is_recoverable(relative_path, Path(entry.path)):
            unrecoverable_paths.append(relative_path)
    if unrecoverable_paths:
        cause = builder.loss_cause or f"{builder.source} has lost or replaced the originals"
        path_list = format_list(sorted(unrecoverable_paths, reverse=True), max_items=3)
        raise DataError(
            staging_directory.root,
            f"may hold the only copy of {path_list}, since {cause}; "
            "restore the originals, or delete the copies with --overwrite",
        )


def _commit_with_backups(
    staging_directory: StagingDirectory,
    manifest: Manifest,
    mode: commit.CommitMode,
    notify: Callable[[str], None],
) -> None:
    """Commit `staging_directory` in `mode`, and back up the modified files that this replaces.

    The mode "replace" makes no backup, because the user has requested the deletion.
    """
    output = output_directory.OutputDirectory(staging_directory.root)
    staged_paths = backups.list_files(staging_directory.path)
    replaced_paths = [] if mode == "replace" else [*staged_paths]
    if mode == "update":
        replaced_paths += (path for path, _ in commit.iter_managed_files(output.root, manifest))

    def matches_checksum(relative_path: str, path: Path) -> bool:
        """Return whether `path` is an unedited video, which `_check_no_data_loss` has covered."""
        checksum = staging_directory.previous_checksums.get(relative_path)
        return checksum is not None and hashing.hash_file(path) == checksum

    modified_paths = backups.find_modified_files(output, replaced_paths)
    with backups.back_up_files(output, modified_paths, notify, matches_checksum):
        commit.commit_staging_directory(output.root, staging_directory.path, mode)
    backups.record_written_files(output, staged_paths)


def write_dataset(
    root: Path,
    builder: DatasetBuilder,
    options: WriteOptions,
    execution_config: ExecutionConfig,
    amend: bool = False,
) -> WriteResult:
    """Build or update the dataset at `root` from the files that `builder` stages.

    `root` keeps its previous dataset until the new one has been validated. If `amend` is True, only
    the staged files are replaced, and validation is skipped.
    """
    # Check before marking the directory, and again under the lock.
    read_previous_manifest(root, builder.source, builder.origin, options.overwrite)
    prepared_directory = output_directory.prepare_output_directory(root, DATASET_OUTPUT)
    with (
        commit.lock_and_recover_dataset(prepared_directory.root),
        prepared_directory.create_staging_directory() as staging_path,
    ):
        previous_manifest = read_previous_manifest(
            root, builder.source, builder.origin, options.overwrite
        )
        commit_mode: commit.CommitMode = "update"
        if options.overwrite and previous_manifest:
            # Only a manifest from this package proves that everything in `root` may be deleted.
            commit_mode, previous_manifest = "replace", None
        try:
            previous_checksums = (
                read_checksums(prepared_directory.root) if previous_manifest else {}
            )
        except DataError as error:
            cause = f"is corrupt ({error.item_error.cause}); {_REPAIR_HINT}"
            raise DataError(root / layout.CHECKSUMS_FILE, cause) from None
        default_link_mode: LinkMode = (
            previous_manifest.preprocessing.link_mode if previous_manifest else "hardlink"
        )
        link_mode = options.link_mode or default_link_mode
        staging_directory = StagingDirectory(
            prepared_directory.root, staging_path, link_mode, previous_manifest, previous_checksums
        )

        manifest = builder.build(staging_directory)
        if not amend:
            manifest = _complete_manifest(manifest, builder.origin, staging_directory)
        error_heading = (
            f"{builder.source or 'the input'} does not give a valid dataset, "
            f"so {root} was left unchanged"
        )
        raise_if_errors(error_heading, islice(iter_name_errors(manifest), MAX_REPORTED_NAME_ERRORS))
        staging_directory.put_bytes(layout.MANIFEST_FILE, json_io.encode_json(manifest, indent=1))

        validation_result = None
        if not amend:
            if previous_manifest:
                _check_no_data_loss(
                    staging_directory, builder, manifest, is_validated=not options.no_validate
                )
            staging_directory.put_bytes(
                layout.CHECKSUMS_FILE, serialize_checksums(staging_directory.checksums)
            )
            if not options.no_validate:
                validation_result = validate_dataset(
                    staging_path, builder.validation_level, execution_config, is_staged=True
                )
                validation_result.raise_on_errors(error_heading)
        _commit_with_backups(
            staging_directory, manifest, "amend" if amend else commit_mode, execution_config.notify
        )
    return WriteResult(manifest, validation_result)


def _has_estimated_depth(staging_directory: StagingDirectory, manifest: RenderedManifest) -> bool:
    """Return whether any source clip of `manifest` has estimated depth in `staging_directory`.

    Targets are not checked, because the depth of all clips of a scene is estimated together.
    """
    symlink_policy = SymlinkPolicy(staging_directory.path.resolve(), allows_external_videos=True)
    for clip_directory in {case.source for case in manifest.cases}:
        with suppress(DataError):  # validation reports a corrupt video
            if Clip(symlink_policy.root / clip_directory, symlink_policy).is_estimated(
                layout.DEPTH_FILE
            ):
                return True
    return False


def _complete_manifest(
    manifest: Manifest, origin: str, staging_directory: StagingDirectory
) -> Manifest:
    """Return `manifest` with the fields that the writer sets, such as `origin` and `pairs`."""
    preprocessing = manifest.preprocessing.replace(link_mode=staging_directory.link_mode)
    manifest = manifest.replace(
        generator=GENERATOR_NAME, origin=origin, preprocessing=preprocessing
    )
    if not isinstance(manifest, RenderedManifest):
        return manifest
    pairs = [
        Pair(pair_id=case.pair_id, source=case.source, target=case.target)
        for case in manifest.cases
    ]
    has_estimated_depth = _has_estimated_depth(staging_directory, manifest)
    suite = manifest.suite.as_custom() if has_estimated_depth else manifest.suite
    return manifest.replace(
        preprocessing=preprocessing.replace(estimated_depth=has_estimated_depth),
        pairs=pairs,
        suite=suite.with_fingerprint({case.case_id: "" for case in manifest.cases}),
    )
