"""Classify the input paths of `report` and `figure` as results, a dataset or predictions."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from ..arguments import convert_to_path, convert_to_paths, describe_option
from ..dataset import layout
from ..dataset.reader import Dataset, open_dataset
from ..errors import DataError, UsageError
from ..formatting import format_list
from ..results.json_file import RESULTS_FILE
from ..results.schema import Results
from ..results.store import has_results, read_results
from ..runs.metadata import RUN_FILE
from ..storage import bounded_io, frame_files

_USAGE_HINT = (
    "Pass only results; for a moved dataset, add --dataset DIR, and for moved runs, "
    "--predictions DIR."
)


@dataclass(frozen=True, kw_only=True)
class InputLocationOptions:
    """The options of `report` and `figure` for inputs that were moved after scoring."""

    dataset: Annotated[Path | None, describe_option("DIR", "its location at scoring")] = None
    """The directory of the scored dataset, if it was moved."""
    predictions: Annotated[
        tuple[Path, ...], describe_option("DIR [DIR ...]", "their locations at scoring")
    ] = ()
    """The directories of moved runs, in any order. Files are matched by checksum."""

    def append_dataset(self, input_paths: Sequence[Path]) -> list[Path]:
        """Return `input_paths` with `self.dataset` appended, unless `self.dataset` is None."""
        if self.dataset is None:
            return list(input_paths)
        dataset_path = convert_to_path(self.dataset, "dataset")
        if has_results(dataset_path):
            raise UsageError(
                f"--dataset expects a dataset, but {dataset_path} is a results directory"
            )
        return [*input_paths, dataset_path]

    def list_prediction_directories(self) -> list[Path]:
        """Return `predictions` as absolute paths. Raise a DataError if one is not a directory."""
        directories = convert_to_paths(self.predictions, "predictions")
        for directory in directories:
            if not directory.is_dir():
                cause = "is not a directory" if directory.exists() else "no such directory"
                raise DataError(directory, f"{cause}; --predictions expects a run directory")
        return [directory.resolve() for directory in directories]


def format_unused_dataset_notice(dataset: Dataset) -> str:
    return (
        f"Ignoring {dataset.root}: it has no case whose id and content match a scored case. "
        f"{_USAGE_HINT}"
    )


def format_plain_directory_notice(dataset: Dataset) -> str:
    return (
        f"{dataset.root} has no {RESULTS_FILE}, so its clips are shown as ground truth. If they "
        "are predictions, `score` them and report the results."
    )


def _read_scored_results(path: Path) -> Results:
    """Read the results at `path`, and check that they have scores and complete case records."""
    results = read_results(path)
    if not results.scores:
        raise DataError(path, "contains no scores; add some with `score DATASET RUN --out RESULTS`")
    scored_ids = {score.case_id for score in results.scores}
    for case in results.cases:
        required_fields = {"identity": case.identity, "video": case.video, "crop": case.crop}
        missing_keys = [f'"{key}"' for key, value in required_fields.items() if not value]
        if case.case_id in scored_ids and missing_keys:
            cause = f"case {case.case_id} has scores but lacks {format_list(missing_keys)}"
            raise DataError(path, f"{cause}; restore {RESULTS_FILE}, or score again")
    return results


def _is_run_directory(directory: Path, all_results: Sequence[Results]) -> bool:
    """Return whether `directory` contains the predictions of a run rather than a dataset.

    A run directory has a `run.json`, or is the stored path of a run in `all_results`.
    """
    dataset_roots = {Path(results.dataset.root).resolve() for results in all_results}
    if directory in dataset_roots or (directory / layout.MANIFEST_FILE).exists():
        return False
    runs = [run for results in all_results for run in results.runs]
    run_directories = {Path(run.path).resolve() for run in runs if run.path}
    return directory in run_directories or (directory / RUN_FILE).exists()


def _open_input_dataset(directory: Path, symlink_root: Path | None) -> Dataset:
    """Open `directory` as a dataset whose symlinks may point into `symlink_root`.

    Raises:
        DataError: `directory` is not a readable dataset. If it has no manifest, the message also
            states that `RESULTS_FILE` is missing.
    """
    try:
        return open_dataset(directory, links_into=symlink_root)
    except DataError as error:
        if (directory / layout.MANIFEST_FILE).exists():
            raise
        hint = f"It is not a results directory either, since it has no {RESULTS_FILE}"
        raise DataError(directory, f"{error.item_error.cause.rstrip('.')}. {hint}") from error


def read_inputs(
    input_paths: Sequence[Path], symlink_root: Path | None
) -> tuple[dict[Path, Results], Dataset | None, list[str]]:
    """Read `input_paths`, which are results directories and at most one dataset.

    `symlink_root` is the value of --links-into: a directory outside the dataset that the dataset's
    symlinks may point into.

    Returns:
        The results by directory, the dataset or None, and a notice for each ignored run directory.
    """
    results_by_directory, non_results_directories = {}, []
    for input_path in input_paths:
        path = input_path.resolve()
        directory = path.parent if input_path.name in (RESULTS_FILE, layout.MANIFEST_FILE) else path
        if not path.exists():
            raise DataError(
                input_path, "no such directory; pass a results directory from `score`, or a dataset"
            )
        if not bounded_io.is_utf8(str(path)):
            raise DataError(
                path,
                "the path is not UTF-8, so a report can't display it; "
                "use only UTF-8 file and directory names",
            )
        if path.is_file() and path.suffix.lower() in frame_files.CLIP_SUFFIXES:
            raise DataError(
                input_path,
                "is a single clip; pass its directory, or a results directory from `score`",
            )
        if directory.is_dir() and not has_results(directory):
            non_results_directories.append(directory)
        elif directory not in results_by_directory:
            results_by_directory[directory] = _read_scored_results(input_path)

    datasets_by_directory, notices = {}, []
    for directory in dict.fromkeys(non_results_directories):
        if not _is_run_directory(directory, list(results_by_directory.values())):
            datasets_by_directory[directory] = _open_input_dataset(directory, symlink_root)
        elif results_by_directory:
            notices.append(f"Ignoring {directory}: it contains a run's predictions. {_USAGE_HINT}")
        else:
            raise DataError(
                directory,
                f"contains a run's predictions and no {RESULTS_FILE}. Run `score DATASET RUN --out "
                "RESULTS`, and pass RESULTS",
            )
    if len(datasets_by_directory) > 1:
        raise UsageError(
            f"expected at most one dataset, got {format_list(datasets_by_directory)}. "
            "To compare predictions, run `score DATASET RUN… --out RESULTS`, and pass RESULTS"
        )
    if not results_by_directory and not datasets_by_directory:
        raise UsageError("expected at least one results directory or a dataset, got no input")
    return results_by_directory, next(iter(datasets_by_directory.values()), None), notices
