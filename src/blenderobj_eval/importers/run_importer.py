"""Implement `import run`: copy a model's outputs into a run, named by case id."""

import filecmp
import os
import shutil
from collections import Counter, deque
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from pathlib import Path

from ..arguments import OptionalDirectoryArgument, SymlinkRootArgument
from ..dataset import layout
from ..dataset.symlink_policy import SymlinkPolicy
from ..errors import DataError, raise_if_errors
from ..execution import executor
from ..execution.executor import ExecutionConfig, ResourceRequirements, Task
from ..formatting import format_list
from ..runs.export_manifest import (
    OUTPUTS_DIRECTORY,
    ExportedCase,
    ExportManifest,
    read_export_manifest,
)
from ..runs.metadata import RUN_FILE, ImportedRunMetadata
from ..runs.output_types import IMPORTED_RUN_OUTPUT
from ..storage import (
    atomic_io,
    backups,
    directory_listing,
    frame_files,
    json_io,
    output_directory,
    video,
)
from .camxtime.download import build_results_manifest

_TRIMMED_VIDEO_FPS = 15  # the frame rate affects only playback; frames are matched by index


@dataclass(frozen=True)
class RunImportOptions:
    export: OptionalDirectoryArgument = None
    """The directory that `export` wrote. CamXTime results need none."""
    overwrite: bool = False
    """Delete the previously imported predictions."""
    links_into: SymlinkRootArgument = None


@dataclass(frozen=True)
class RunImportResult:
    metadata: ImportedRunMetadata
    imported_count: int
    missing_case_ids: list[str]  # the export's cases that have no output yet


def _locate_outputs_and_manifest(
    source_directory: Path, export_directory: Path | None
) -> tuple[Path, ExportManifest]:
    """Return the directory of the model's outputs, and the manifest that maps them to cases.

    The directory is `source_directory` or its `outputs/` subdirectory. The manifest is read from
    `export_directory`. If that is None or none of its outputs exists, the files are matched as
    SpaceTimePilot's results on CamXTime.
    """
    if not source_directory.exists():
        raise DataError(
            source_directory,
            "no such directory; run the model first, or pass the model's output directory",
        )
    entry_names_text = format_list(
        entry.name for entry in directory_listing.list_entries(source_directory)
    )
    if export_directory is None or (export_directory / layout.MANIFEST_FILE).exists():
        expected_description = (
            "normal/<scene>_cam_00.mp4; for an export's outputs, pass --export DIR"
        )
    else:
        export_manifest = read_export_manifest(export_directory)
        for directory in (source_directory, source_directory / OUTPUTS_DIRECTORY):
            if any((directory / case.output).exists() for case in export_manifest.cases):
                return directory, export_manifest
        expected_description = (
            f"{format_list((case.output for case in export_manifest.cases), max_items=1)} "
            f"from {export_directory}"
        )
    camxtime_manifest = build_results_manifest(source_directory)
    if camxtime_manifest is None:
        raise DataError(
            source_directory,
            f"has no outputs (found: {entry_names_text}). Expected {expected_description}",
        )
    return source_directory, camxtime_manifest


def _validate_and_copy_output(
    output_path: Path,
    symlink_policy: SymlinkPolicy,
    export_manifest: ExportManifest,
    destination_path: Path,
) -> None:
    """Copy `output_path` to `destination_path` without its padding frames.

    Raises:
        DataError: The frame size or frame count differs from that of `export_manifest`.
    """
    (width, height), frame_count = frame_files.probe_size_and_frame_count(
        symlink_policy.check_path(output_path)
    )
    if (width, height, frame_count) != (
        export_manifest.width,
        export_manifest.height,
        export_manifest.output_frame_count,
    ):
        raise DataError(
            output_path,
            f"has {frame_count} frames of {width}×{height}, but the export expects "
            f"{export_manifest.output_frame_count} frames of "
            f"{export_manifest.width}×{export_manifest.height}; delete the file and run the model again",
        )
    if export_manifest.padded_to:
        frames = frame_files.FrameFile(
            output_path, frame_files.compute_checksum(output_path)
        ).iter_frames()
        video.write_lossless_video(
            destination_path, islice(frames, export_manifest.frames), _TRIMMED_VIDEO_FPS
        )
        deque(frames, maxlen=0)  # a corrupt or modified file may raise only at the last frame
    else:
        # A hard link would let the model's next run overwrite the imported prediction too.
        shutil.copyfile(output_path, destination_path)


def _list_adaptations(case: ExportedCase) -> list[str]:
    """Return the labels of the script patch and input adaptation that `case` needed, if any."""
    adaptations = ["changed script"] if case.needs_change else []
    if case.adaptation:
        adaptations.append(case.adaptation)
    return adaptations


def _format_default_label(adaptations_by_case: dict[str, list[str]]) -> str | None:
    """Return a label that counts the cases with each adaptation in `adaptations_by_case`.

    An example is "changed script in 2 of 3". Return None if no case has an adaptation.
    """
    case_count_by_adaptation = Counter(chain.from_iterable(adaptations_by_case.values()))
    case_count = len(adaptations_by_case)
    return (
        ", ".join(
            f"{adaptation} in {adapted_case_count} of {case_count}"
            for adaptation, adapted_case_count in case_count_by_adaptation.items()
        )
        or None
    )


def _format_frame_step_and_tags(record: ImportedRunMetadata | ExportManifest) -> str:
    """Return the frame step and tags of `record`, as in "--frame-step 2 (uses true depth)"."""
    frame_step_option = f"--frame-step {record.frame_step}"
    return (
        f"{frame_step_option} ({format_list(record.marks)})" if record.marks else frame_step_option
    )


def _load_or_create_run_metadata(
    run_directory: Path, export_manifest: ExportManifest, overwrite: bool
) -> ImportedRunMetadata:
    """Return the metadata in `run_directory`, or new metadata if the run is empty.

    Raises:
        DataError: The run has predictions but no metadata, or `overwrite` is false and its model,
            caption mode, frame step or tags differ from those of `export_manifest`.
    """
    if not (run_directory / RUN_FILE).exists():
        paths = (Path(entry.path) for entry in directory_listing.list_entries(run_directory))
        if any(map(frame_files.is_clip_path, paths)):
            raise DataError(
                run_directory,
                f"has predictions, but no {RUN_FILE} that identifies their model; use another --out",
            )
        return ImportedRunMetadata(
            model=export_manifest.model, exported_for=export_manifest.model, adaptations={}
        )
    stored_metadata = json_io.read_model(run_directory / RUN_FILE, ImportedRunMetadata)
    if overwrite:
        return stored_metadata
    stored_settings_text = _format_frame_step_and_tags(stored_metadata)
    new_settings_text = _format_frame_step_and_tags(export_manifest)
    if stored_metadata.exported_for != export_manifest.model:
        mismatch_description = (
            f"is a run of {stored_metadata.exported_for}, not {export_manifest.model}"
        )
    elif stored_metadata.caption not in (None, export_manifest.caption):
        mismatch_description = (
            f"was prompted with --caption {stored_metadata.caption}, not {export_manifest.caption}"
        )
    elif stored_metadata.adaptations and stored_settings_text != new_settings_text:
        mismatch_description = f"is a run with {stored_settings_text}, not {new_settings_text}"
    else:
        return stored_metadata
    raise DataError(run_directory, f"{mismatch_description}; use another --out")


def _update_run_metadata(
    stored_metadata: ImportedRunMetadata,
    export_manifest: ExportManifest,
    new_cases: list[ExportedCase],
    existing_case_ids: set[str],
) -> ImportedRunMetadata:
    """Return a copy of `stored_metadata` with `new_cases` and the settings of `export_manifest`.

    Stored cases are kept only if they are in `existing_case_ids`, the ids of the predictions in
    the run directory. A label, model name or extra key that the user has set is preserved.
    """
    adaptations_by_case = {
        case_id: adaptation_names
        for case_id, adaptation_names in stored_metadata.adaptations.items()
        if case_id in existing_case_ids
    }
    adaptations_by_case |= {case.case_id: _list_adaptations(case) for case in new_cases}
    digest_by_case = {
        case_id: digest
        for case_id, digest in stored_metadata.identities.items()
        if case_id in existing_case_ids
    }
    digest_by_case |= {case.case_id: case.identity for case in new_cases if case.identity}
    is_same_model = stored_metadata.exported_for == export_manifest.model
    has_custom_label = is_same_model and stored_metadata.label != _format_default_label(
        stored_metadata.adaptations
    )
    return stored_metadata.replace(
        fit=export_manifest.fit,
        label=stored_metadata.label
        if has_custom_label
        else _format_default_label(adaptations_by_case),
        model=stored_metadata.model if is_same_model else export_manifest.model,
        exported_for=export_manifest.model,
        caption=export_manifest.caption,
        frame_step=export_manifest.frame_step,
        marks=export_manifest.marks,
        adaptations=adaptations_by_case,
        identities=digest_by_case,
    )


def _list_imported_predictions(run_directory: Path, metadata: ImportedRunMetadata) -> list[str]:
    """Return the names of the clips in `run_directory` whose cases `metadata` records as imported."""
    return [
        path.name
        for case_id, paths in frame_files.list_clip_paths(run_directory).items()
        if case_id in metadata.adaptations
        for path in filter(frame_files.is_clip_path, paths)
    ]


def _check_no_conflicting_predictions(
    run_directory: Path, staging_directory: Path, file_names: list[str]
) -> None:
    """Raise DataError if one of `file_names` differs between `run_directory` and `staging_directory`."""
    conflicting_file_names = [
        file_name
        for file_name in file_names
        if (run_directory / file_name).exists()
        and not filecmp.cmp(run_directory / file_name, staging_directory / file_name, shallow=False)
    ]
    if conflicting_file_names:
        raise DataError(
            run_directory,
            f"already has different predictions named {format_list(sorted(conflicting_file_names), max_items=3)}; "
            "use another --out, or pass --overwrite to delete the run's predictions",
        )


def import_run(
    source_directory: Path,
    run_directory: Path,
    options: RunImportOptions = RunImportOptions(),
    execution_config: ExecutionConfig = ExecutionConfig(),
) -> RunImportResult:
    """Copy the valid outputs in `source_directory` into `run_directory`.

    Existing predictions are replaced only with `options.overwrite`.
    """
    model_output_directory, export_manifest = _locate_outputs_and_manifest(
        source_directory, options.export
    )
    symlink_policy = SymlinkPolicy.from_root(model_output_directory, options.links_into)
    prepared_directory = output_directory.prepare_output_directory(
        run_directory, IMPORTED_RUN_OUTPUT
    )
    cases_with_output = [
        case
        for case in export_manifest.cases
        if os.path.lexists(model_output_directory / case.output)
    ]
    with (
        prepared_directory.lock(),
        prepared_directory.create_staging_directory() as staging_directory,
    ):
        metadata = _load_or_create_run_metadata(run_directory, export_manifest, options.overwrite)
        tasks = []
        for case in cases_with_output:
            staged_path = staging_directory / export_manifest.get_prediction_file_name(case)
            validate_and_copy_output = partial(
                _validate_and_copy_output,
                model_output_directory / case.output,
                symlink_policy,
                export_manifest,
                staged_path,
            )
            tasks.append(Task(case.output, validate_and_copy_output))
        task_results = executor.run_tasks(
            "Importing", tasks, execution_config, ResourceRequirements(use_threads=True)
        )
        valid_cases = [
            cases_with_output[case_index]
            for case_index in task_results.get_results_by_key(range(len(cases_with_output)))
        ]
        file_names = [export_manifest.get_prediction_file_name(case) for case in valid_cases]
        deleted_names = []
        if options.overwrite:
            task_results.raise_on_error()  # nothing is deleted unless every output is valid
            deleted_names = _list_imported_predictions(run_directory, metadata)
        else:
            _check_no_conflicting_predictions(run_directory, staging_directory, file_names)
        modified_paths = backups.find_modified_files(prepared_directory, deleted_names + file_names)
        with backups.back_up_files(prepared_directory, modified_paths, execution_config.notify):
            for name in deleted_names:
                atomic_io.remove_path(run_directory / name)
            existing_case_ids = set(frame_files.list_clip_paths(run_directory))
            metadata = _update_run_metadata(
                metadata, export_manifest, valid_cases, existing_case_ids
            )
            json_io.write_json(run_directory / RUN_FILE, metadata, indent=1)
            for file_name in file_names:
                os.replace(staging_directory / file_name, run_directory / file_name)
        backups.record_written_files(prepared_directory, file_names)
    raise_if_errors(f"these outputs were not imported into {run_directory}", task_results.errors)
    missing_case_ids = [
        case.case_id for case in export_manifest.cases if case.case_id not in metadata.adaptations
    ]
    return RunImportResult(metadata, len(valid_cases), missing_case_ids)
