"""Locate the dataset and the predictions of scored results, even if they were moved.

A directory is accepted only if its files match the checksums that are stored in the results.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from ..dataset.case import Case
from ..dataset.manifest import is_plain_name
from ..dataset.reader import Dataset, open_dataset
from ..dataset.subsampling import get_frame_steps_by_frame_count
from ..errors import DataError, ItemError, collect_errors
from ..execution.executor import ExecutionConfig
from ..metrics.values import is_lossless
from ..results.path_redaction import MAX_PARENT_LEVELS
from ..runs.resize import ResizeSpec
from ..storage.frame_files import FrameFile, probe_size_and_frame_count
from . import mosaic
from .comparison import Comparison
from .presentation import MetricPresentations
from .run_groups import Run


def _iter_candidate_directories(path: Path, results_directory: Path) -> Iterator[Path]:
    """Yield the possible current locations of the directory that was at `path` during scoring.

    The first candidate is `path`. The others join the last one or two components of `path` to each
    of the `MAX_PARENT_LEVELS` nearest ancestors of `results_directory`.
    """
    yield path
    for project_directory in results_directory.parents[:MAX_PARENT_LEVELS]:
        for component_count in (1, 2):
            yield project_directory.joinpath(*path.parts[-component_count:])


def _create_prediction_video(run: Run, case: Case, frame_file: FrameFile) -> mosaic.PredictionVideo:
    """Return a `PredictionVideo` for `frame_file`, the prediction of `run` for `case`.

    It has the frame step and the resize settings that were used for scoring.
    """
    target_clip = case.target
    prediction_size, frame_count = probe_size_and_frame_count(frame_file.path)
    steps_by_length = get_frame_steps_by_frame_count(
        target_clip.stored_frame_count, target_clip.frame_step
    )
    # Set the frame step so that only the scored frames of the prediction are read.
    frame_file = replace(
        frame_file, frame_step=target_clip.frame_step // steps_by_length[frame_count]
    )
    resize_spec = ResizeSpec(
        target_clip.size,
        prediction_size,
        None if prediction_size == target_clip.size else run.info.fit,
    )
    return mosaic.PredictionVideo(run.info.name, frame_file, resize_spec)


def find_prediction(
    run: Run, case: Case, prediction_directories: Sequence[Path]
) -> mosaic.PredictionVideo | None:
    """Return the prediction of `run` for `case`, or None if no file matches its stored checksum.

    The run's stored location is searched first, and then each of `prediction_directories`.
    """
    score, run_path = run.scores[case.id], run.info.path
    if not (run_path and score.sha256 and score.prediction and is_plain_name(score.prediction)):
        return None
    candidate_directories = _iter_candidate_directories(Path(run_path), run.results_directory)
    for directory in (*candidate_directories, *prediction_directories):
        frame_file = FrameFile(directory.absolute() / score.prediction, score.sha256)
        if frame_file.is_unchanged():
            return _create_prediction_video(run, case, frame_file)
    return None


def describe_missing_prediction(run: Run) -> str:
    """Return a clause that explains why a prediction of `run` is unavailable.

    The clause contains no file path, so it can appear in a published report.
    """
    if run.info.path:
        return (
            "its prediction was moved, modified or deleted after scoring "
            "(if it was moved, pass --predictions DIR)"
        )
    return "it was scored in memory, so it has no prediction files"


def get_scoring_config(comparison: Comparison, case: Case) -> mosaic.ScoringConfig:
    """Return the crop, lossless flag and flicker flag that `comparison` used to score `case`."""
    crop = comparison.scored_cases[case.id].crop or (0, 0, *case.target.size)
    is_ground_truth_lossless = is_lossless(comparison.first_results.protocol.name)
    has_temporal_error = MetricPresentations(comparison.settings).temporal_error_title is not None
    return mosaic.ScoringConfig(crop, is_ground_truth_lossless, has_temporal_error)


def _select_unchanged_cases(
    dataset: Dataset, comparison: Comparison, execution_config: ExecutionConfig
) -> Dataset:
    """Return `dataset` restricted to the cases that match their content digest in `comparison`.

    Raises:
        DataError: No case of `dataset` has the id and the content digest of a scored case.
    """
    scored_identities_by_case_id = {case.case_id: case.identity for case in comparison.cases}
    records = tuple(
        record for record in dataset.records if record.case_id in scored_identities_by_case_id
    )
    dataset = replace(dataset, records=records)
    if records:
        dataset = dataset.subsample_frames(comparison.first_results.protocol.frame_step)
    current_identities_by_case_id, _ = dataset.compute_identities(
        execution_config, verify_checksums=False
    )
    unchanged_records = tuple(
        record
        for record in dataset.records
        if current_identities_by_case_id.get(record.case_id)
        == scored_identities_by_case_id[record.case_id]
    )
    if not unchanged_records:
        raise DataError(
            dataset.root,
            "has no case whose id and content match a scored case; "
            "pass the scored dataset as --dataset DIR",
        )
    return replace(dataset, records=unchanged_records)


def find_scored_dataset(
    comparison: Comparison,
    provided_dataset: Dataset | None,
    symlink_root: Path | None,
    execution_config: ExecutionConfig,
) -> tuple[Dataset | None, list[ItemError]]:
    """Find the dataset in which the most cases of `comparison` are unchanged since scoring.

    `symlink_root` is a directory outside the dataset that the dataset's symlinks may point into.

    `provided_dataset` takes precedence over the stored locations if it has an unchanged case.

    Returns:
        The dataset restricted to its unchanged cases, or None if no directory has any; and the
        errors of the rejected directories.
    """
    candidate_roots = [provided_dataset.root] if provided_dataset else []
    for results_directory, results in comparison.results_by_directory.items():
        candidate_directories = _iter_candidate_directories(
            Path(results.dataset.root), results_directory
        )
        candidate_roots += [candidate.resolve() for candidate in candidate_directories]
    scored_case_count = len({case.case_id for case in comparison.cases})
    best_dataset, errors = None, list[ItemError]()
    for root in dict.fromkeys(candidate_roots):
        with collect_errors(errors):
            if provided_dataset and root == provided_dataset.root:
                return _select_unchanged_cases(
                    provided_dataset, comparison, execution_config
                ), errors
            dataset = open_dataset(root, links_into=symlink_root)
            matching_dataset = _select_unchanged_cases(dataset, comparison, execution_config)
            if len(matching_dataset) == scored_case_count:
                return matching_dataset, errors
            if best_dataset is None or len(matching_dataset) > len(best_dataset):
                best_dataset = matching_dataset
    return best_dataset, errors
