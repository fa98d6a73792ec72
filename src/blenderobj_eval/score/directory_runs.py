"""Open runs on disk. All predictions are probed first, so that all errors are reported together."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ..dataset import layout
from ..errors import DataError, ItemError, UsageError, collect_errors, raise_if_errors
from ..execution import executor
from ..execution.executor import ExecutionConfig, ResourceRequirements, Task
from ..formatting import format_count, format_list
from ..geometry.intrinsics import FitMode
from ..image_types import ImageSize
from ..results.schema import NameOrigin
from ..runs import metadata
from ..storage import frame_files
from ..storage.frame_files import FrameFile, Prediction
from .baselines import BASELINES
from .options import ScoreOptions
from .references import probe_reference
from .run import CaseScope, PredictionFormat, Run


class _ProbedPrediction(NamedTuple):
    file: FrameFile
    size: ImageSize
    frame_count: int


def _probe_prediction(path: Path) -> _ProbedPrediction:
    """Return the checksum, the frame size and the frame count of the prediction at `path`."""
    size, frame_count = frame_files.probe_size_and_frame_count(path)
    return _ProbedPrediction(FrameFile(path, frame_files.compute_checksum(path)), size, frame_count)


def _select_prediction_path(paths: Sequence[Path]) -> Path | ItemError:
    """Return the supported file among one case's `paths`, or an error unless there is exactly one."""
    clip_paths = list(filter(frame_files.is_clip_path, paths))
    if len(clip_paths) == 1:
        return clip_paths[0]
    if clip_paths:
        file_names_text = format_list(path.name for path in clip_paths)
        return ItemError(
            str(paths[0].parent), f"{file_names_text} predict the same case; keep only one file"
        )
    fix = (
        f"save the prediction as {format_list(frame_files.CLIP_SUFFIXES)} or a directory of images"
    )
    return ItemError(str(paths[0]), f"{paths[0].suffix} files are not supported; {fix}")


def _find_prediction_paths(directory: Path, scope: CaseScope) -> dict[str, Path | ItemError]:
    """Return the path of each prediction in `directory`, keyed by case id.

    The result covers all cases of the manifest, including cases that `scope` excludes. A case with
    several files, or with an unsupported file, maps to an `ItemError`.
    """
    paths_by_stem = frame_files.list_clip_paths(directory)
    stem_by_case_id = {
        record.case_id: frame_files.normalize_name(record.case_id)
        for record in scope.dataset.manifest.cases
    }
    selected_stems = (stem_by_case_id[record.case_id] for record in scope.dataset.records)
    if not any(stem in paths_by_stem for stem in selected_stems):
        cause = (
            "no prediction is named after a case: expected names such as "
            f"{scope.dataset[0].id}.mp4, found {format_list(paths_by_stem, max_items=5)}"
        )
        if (directory / layout.MANIFEST_FILE).exists():
            cause += ". If this is the dataset, pass it before the runs"
        elif paths_by_stem and all(paths[0].is_dir() for paths in paths_by_stem.values()):
            cause += f". If these subdirectories are runs, pass {directory}/*"
        raise DataError(directory, cause)
    return {
        case_id: _select_prediction_path(paths_by_stem[stem])
        for case_id, stem in stem_by_case_id.items()
        if stem in paths_by_stem
    }


def _read_run_metadata(directory: Path) -> metadata.RunMetadata:
    """Read the `run.json` of `directory`, and raise if it names an unknown baseline."""
    run_metadata = metadata.read_run_metadata(directory)
    if run_metadata.baseline not in (None, *BASELINES):
        raise DataError(
            directory / metadata.RUN_FILE,
            f"baseline is {run_metadata.baseline!r}, expected one of {format_list(BASELINES)}. "
            "Only `blenderobj baseline` sets this key; remove it from a model's run",
        )
    return run_metadata


def _initialize_prediction_format(
    prediction_format: PredictionFormat,
    path_by_case_id: Mapping[str, Path | ItemError],
    scope: CaseScope,
    protocol: str,
) -> None:
    """Initialize `prediction_format` from the first valid prediction in `path_by_case_id`.

    The cases of all shards are searched in the same order, so every shard gets the same format.
    """
    for case in scope.dataset:
        if isinstance(path := path_by_case_id.get(case.id), Path):
            with collect_errors([]):  # the shard that contains `case` reports the error
                reference_format = probe_reference(scope.dataset, case, protocol)
                prediction_format.accept_prediction(
                    *_probe_prediction(path), case, reference_format
                )
                return


def _read_prediction_checksum(
    path_by_case_id: Mapping[str, Path | ItemError],
    prediction_by_case_id: Mapping[str, Prediction | ItemError],
    case_id: str,
) -> str | None:
    """Return the checksum of the prediction for `case_id`, or None if it is missing or unreadable.

    The checksum is taken from `prediction_by_case_id` if the file was already probed. Otherwise it is
    computed from the file in `path_by_case_id`.
    """
    if isinstance(prediction := prediction_by_case_id.get(case_id), FrameFile):
        return prediction.sha256
    if isinstance(path := path_by_case_id.get(case_id), Path):
        with collect_errors([]):
            # For a case that this command does not score, a corrupt file must not invalidate the
            # stored score. Probing raises for such a file.
            if case_id not in prediction_by_case_id:
                frame_files.probe_size_and_frame_count(path)
            return frame_files.compute_checksum(path)
    return None


def _open_run(
    directory: Path,
    name: str,
    name_origin: NameOrigin,
    fit: FitMode | None,
    options: ScoreOptions,
    scope: CaseScope,
    execution_config: ExecutionConfig,
) -> tuple[Run, list[ItemError]]:
    """Return the run in `directory`, and the errors that must abort the command.

    `name` is the name of the run, and `name_origin` states how that name was chosen. `fit` is the
    value of --fit, which applies only if `run.json` records no fit mode.
    """
    path_by_case_id = _find_prediction_paths(directory, scope)
    run_metadata = _read_run_metadata(directory)
    prediction_format = PredictionFormat(run_metadata.fit or fit, scope.dataset.frame_step)
    if prediction_format.fit or prediction_format.scoring_step > 1:
        _initialize_prediction_format(prediction_format, path_by_case_id, scope, options.protocol)

    shard_path_by_case_id = {
        case_id: path_by_case_id[case_id]
        for case_id in scope.references
        if case_id in path_by_case_id
    }
    clip_path_by_case_id: dict[str, Path] = {}
    prediction_by_case_id: dict[str, Prediction | ItemError] = {}
    for case_id, path_or_error in shard_path_by_case_id.items():
        if isinstance(path_or_error, ItemError):
            prediction_by_case_id[case_id] = path_or_error
        else:
            clip_path_by_case_id[case_id] = path_or_error
    tasks = [
        Task(str(path), partial(_probe_prediction, path)) for path in clip_path_by_case_id.values()
    ]
    requirements = ResourceRequirements(use_threads=True)
    probe_outcomes = executor.run_tasks("Reading", tasks, execution_config, requirements).outcomes
    # A corrupt file fails only its own case. Any other error indicates a bug in the user's pipeline.
    has_pipeline_error = len(clip_path_by_case_id) < len(scope.references)
    for case_id, outcome in zip(clip_path_by_case_id, probe_outcomes, strict=True):
        if isinstance(outcome, ItemError):
            prediction_by_case_id[case_id] = outcome
            continue
        try:
            prediction_by_case_id[case_id] = prediction_format.accept_prediction(
                *outcome, scope.shard[case_id], scope.references[case_id]
            )
        except DataError as error:
            prediction_by_case_id[case_id] = ItemError.from_exception(
                error, clip_path_by_case_id[case_id]
            )
            has_pipeline_error = has_pipeline_error or not error.item_error.path

    if name_origin == "directory" and "/" not in name:  # "/" separates parent directory names
        name = metadata.prefix_name_with_model(name, run_metadata.checkpoint_fields.get("model"))
    run = Run(
        name,
        name_origin,
        directory,
        run_metadata,
        prediction_format,
        case_ids=shard_path_by_case_id.keys(),
        predict=lambda case: prediction_by_case_id[case.id],
        read_checksum=partial(_read_prediction_checksum, path_by_case_id, prediction_by_case_id),
    )
    errors = [
        error
        for error in map(prediction_by_case_id.get, shard_path_by_case_id)
        if isinstance(error, ItemError)
    ]
    if has_pipeline_error and not options.allow_missing:
        missing_message = f"is missing for a case of {scope.dataset.root}; add the prediction, or pass --allow-missing"
        missing_case_ids = [
            case_id for case_id in scope.references if case_id not in path_by_case_id
        ]
        missing_errors = [
            ItemError(str(directory / case_id), missing_message) for case_id in missing_case_ids
        ]
        return run, missing_errors + errors
    has_valid_prediction = len(errors) < len(shard_path_by_case_id)
    return run, [] if has_valid_prediction else errors


def _check_run_arguments(
    directories: Sequence[Path], names: Sequence[str], fit_modes: Sequence[FitMode]
) -> None:
    """Raise a UsageError unless `directories` are distinct, and `names` and `fit_modes` match them."""
    run_count = len(directories)
    if len(fit_modes) not in (0, 1, run_count):
        raise UsageError(
            f"--fit takes one value, or one for each of the {run_count} runs; got {len(fit_modes)}"
        )
    if not directories:
        raise UsageError("expected at least one run directory, got none")
    if len({directory.resolve() for directory in directories}) < run_count:
        raise UsageError(
            f"expected distinct run directories, but {format_list(directories)} include the same "
            "directory more than once"
        )
    if names and len(names) != run_count:
        raise UsageError(
            f"expected one --name for each of the {run_count} runs, "
            f"got {format_count(len(names), 'name')}: {format_list(names)}"
        )
    if len(set(names)) < len(names):
        raise UsageError(f"expected distinct run names, but {format_list(names)} has duplicates")


def open_directory_runs(
    directories: Sequence[Path],
    names: Sequence[str],
    options: ScoreOptions,
    execution_config: ExecutionConfig,
    scope: CaseScope,
) -> list[Run]:
    """Return the run of each directory, or raise one error that lists every invalid prediction.

    Without `names`, each run is named after its directory.
    """
    directories = [Path(os.path.abspath(path)) for path in directories]
    fit_modes = options.fit
    _check_run_arguments(directories, names, fit_modes)
    name_origin: NameOrigin = "user" if names else "directory"
    names = names or list(metadata.compute_short_names(directories).values())
    runs, blocking_errors = list[Run](), []
    for index, (directory, name) in enumerate(zip(directories, names, strict=True)):
        fit = fit_modes[index % len(fit_modes)] if fit_modes else None
        run, errors = _open_run(directory, name, name_origin, fit, options, scope, execution_config)
        if len(fit_modes) == len(directories) and run.metadata.fit not in (None, fit):
            raise UsageError(
                f"{directory / metadata.RUN_FILE} records the fit {run.metadata.fit}, but --fit is "
                f"{fit}; omit --fit"
            )
        blocking_errors += errors
        unique_name = metadata.make_unique_name(run.name, [other_run.name for other_run in runs])
        runs.append(replace(run, name=unique_name))
    error_count_text = format_count(len(blocking_errors), "missing or invalid prediction")
    raise_if_errors(f"nothing was scored, because of {error_count_text}", blocking_errors)
    return runs
