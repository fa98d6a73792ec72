"""Write preview videos and thumbnails, and record the reason for each case that is excluded."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from ...dataset import layout
from ...dataset.case import Case
from ...dataset.clip import Clip
from ...dataset.reader import Dataset
from ...errors import ItemError
from ...execution import executor
from ...execution.executor import ExecutionConfig, ResourceRequirements, Task
from ...formatting import format_count
from ...metrics.strictness import NOMINAL_LEVEL_COUNT
from ...storage import value_hashing
from .. import mosaic
from ..comparison import Comparison
from ..directory import ReportDirectory
from ..input_resolution import describe_missing_prediction, find_prediction, get_scoring_config
from ..presentation import MetricPresentations
from .notices import NoticeLog

# The return value of `mosaic.write_mosaic_video`, with the video's relative path as "file".
Preview = dict[str, Any]

# The task cache stores the dict from `mosaic.write_mosaic_video`.
# Increment this version when the keys of that dict change.
_PREVIEW_CACHE_VERSION = 2

_UNREADABLE_CASES_NOTICE = "Some cases have changed or can't be read, and have no video."
_EXTERNAL_SYMLINKS_NOTICE = (
    "Videos that are links to files outside the dataset are not shown. "
    "To allow them, pass their directory as --links-into."
)
_MISSING_DATASET_NOTICE = (
    "The dataset has moved, changed or been deleted, so cases are shown without {content}. "
    "If it has moved, pass --dataset DIR."
)
_CHANGED_CASE_NOTICE = "This case has changed in the dataset since it was scored. Score it again."


def _get_preview_path(preview_name: str, suffix: str) -> str:
    """Return the relative path of the preview file for `preview_name`, with the extension `suffix`.

    The file name is a digest of `preview_name`, which may be invalid in a URL or a zip file.
    """
    return f"previews/{value_hashing.compute_digest(preview_name)[:16]}.{suffix}"


def _check_symlink_targets(case: Case) -> None:
    """Raise a DataError if a video or a mask of `case` is a symlink to a disallowed location.

    The allowed locations are the dataset and the directory given as --links-into.
    """
    for clip in filter(None, (case.source_clip, case.target)):
        for file_name in filter(clip.has_file, (*layout.VIDEO_FILES, layout.MASK_FILE_STEM)):
            clip.get_path(file_name, copied_to_output=True)


@dataclass
class PreviewWriter:
    """Writes preview videos and thumbnails to the `previews/` subdirectory of `directory`.

    An unreadable case is skipped, and reported in `notices`.
    """

    directory: ReportDirectory
    execution_config: ExecutionConfig
    notices: NoticeLog
    prediction_directories: Sequence[Path]  # the values of --predictions
    # Case id -> the reason why the case has no preview video.
    exclusion_reasons: dict[str, str] = field(default_factory=dict)

    def exclude_unreadable_cases(
        self, case_ids: Iterable[str], errors: Iterable[ItemError]
    ) -> None:
        """Record that `case_ids` can't have a video because of `errors`."""
        self.exclusion_reasons |= dict.fromkeys(case_ids, _UNREADABLE_CASES_NOTICE)
        for error in errors:
            self.notices.add_notice(_UNREADABLE_CASES_NOTICE, error)

    def exclude_missing_cases(
        self, comparison: Comparison, dataset: Dataset | None, errors: Sequence[ItemError]
    ) -> None:
        """Exclude the cases of `comparison` that `dataset` lacks.

        `dataset` and `errors` are the return values of `find_scored_dataset`.
        """
        available_ids = {case.id for case in dataset or ()}
        missing_ids = {case.case_id for case in comparison.cases} - available_ids
        missing_content = (
            "videos, captions or cameras" if comparison.has_rendered_dataset else "videos"
        )
        if not dataset:
            notice = _MISSING_DATASET_NOTICE.format(content=missing_content)
            self.exclusion_reasons |= dict.fromkeys(missing_ids, notice)
            self.notices.add_notice(notice, errors[0])
        elif missing_ids:
            self.exclusion_reasons |= dict.fromkeys(missing_ids, _CHANGED_CASE_NOTICE)
            self.notices.add_notice(
                f"The dataset has changed since scoring: {format_count(len(missing_ids), 'case')} "
                f"can't be shown with {missing_content}."
            )

    def _run_case_tasks(
        self,
        progress_label: str,
        cases: Iterable[Case],
        create_task: Callable[[Case], Task[Any]],
        resources: ResourceRequirements,
    ) -> dict[str, Any]:
        """Run `create_task(case)` for each of `cases`, and return the results by task name.

        A case that fails `_check_symlink_targets` is skipped, and reported in `self.notices`.
        """
        tasks = []
        for case in cases:
            with self.notices.catch_data_errors(_EXTERNAL_SYMLINKS_NOTICE) as symlink_errors:
                _check_symlink_targets(case)
            if symlink_errors:
                self.exclusion_reasons[case.id] = _EXTERNAL_SYMLINKS_NOTICE
                continue
            with self.notices.catch_data_errors(_UNREADABLE_CASES_NOTICE):
                tasks.append(create_task(case.copy_without_cache()))
        self.directory.save_file_list()  # the outputs must be listed even after a SIGKILL
        results = executor.run_tasks(progress_label, tasks, self.execution_config, resources)
        for error in results.errors:
            self.notices.add_notice(_UNREADABLE_CASES_NOTICE, error)
        return results.get_results_by_key(task.name for task in tasks)

    def _find_predictions(self, comparison: Comparison, case: Case) -> list[mosaic.PredictionVideo]:
        """Return the predictions for `case` that are still on disk, sorted by run name."""
        presentations = MetricPresentations(comparison.settings)
        predictions = []
        for run in comparison.runs:
            prediction = find_prediction(run, case, self.prediction_directories)
            if prediction is None:
                continue
            if presentations.has_object_check:
                samples = run.scores[case.id].load_series().samples
                level_counts = presentations.classify_objects(samples) or []
                correctness_by_frame = {
                    frame_index: {
                        instance_id: level_count >= NOMINAL_LEVEL_COUNT
                        for instance_id, level_count in level_count_by_id.items()
                    }
                    for frame_index, level_count_by_id in zip(
                        samples["frame"], level_counts, strict=True
                    )
                }
                prediction = replace(prediction, object_correctness=correctness_by_frame)
            predictions.append(prediction)
        return sorted(predictions, key=lambda prediction: prediction.run_name)

    def _create_video_task(self, comparison: Comparison | None, case: Case) -> Task[Any]:
        """Return a cached task that writes the preview video of `case`.

        Unless `comparison` is None, the video includes the predictions of its runs.
        """
        if comparison:
            predictions = self._find_predictions(comparison, case)
            scoring_config = get_scoring_config(comparison, case)
        else:
            predictions = []
            scoring_config = mosaic.ScoringConfig((0, 0, *case.target.size), lossless=False)
        prediction_cache_keys = [
            (
                prediction.run_name,
                prediction.file.sha256,
                prediction.resize_spec.fit,
                str(prediction.object_correctness),
            )
            for prediction in predictions
        ]
        cache_entry = self.directory.create_cache_entry(
            [_get_preview_path(case.id, "mp4")],
            _PREVIEW_CACHE_VERSION,
            case.compute_identity(),
            asdict(scoring_config),
            prediction_cache_keys,
        )
        arguments = cache_entry.outputs[0], case.copy_without_cache(), scoring_config, predictions
        return Task(case.id, partial(mosaic.write_mosaic_video, *arguments), cache_entry)

    def write_videos(
        self, cases: Sequence[Case], comparison: Comparison | None
    ) -> dict[str, Preview]:
        """Write a preview video of each of `cases`, and return the previews by case id."""
        cases_by_id = {case.id: case for case in cases}
        create_task = partial(self._create_video_task, comparison)
        metadata_by_case_id = self._run_case_tasks(
            "Previews", cases_by_id.values(), create_task, ResourceRequirements()
        )
        for case_id in cases_by_id.keys() - metadata_by_case_id.keys():
            self.exclusion_reasons.setdefault(case_id, _UNREADABLE_CASES_NOTICE)
        previews_by_case_id = {
            case_id: mosaic_metadata | {"file": _get_preview_path(case_id, "mp4")}
            for case_id, mosaic_metadata in metadata_by_case_id.items()
        }
        if comparison:
            self._add_missing_run_notices(comparison, list(previews_by_case_id.values()))
        return previews_by_case_id

    def _add_missing_run_notices(self, comparison: Comparison, previews: list[Preview]) -> None:
        """Add a notice for each run of `comparison` that is absent from some of `previews`."""
        preview_counts_by_run = Counter(
            run["name"] for preview in previews for run in preview["runs"]
        )
        for run in comparison.runs:
            if missing_preview_count := len(previews) - preview_counts_by_run[run.info.name]:
                self.notices.add_notice(
                    f"{run.title} is absent from {format_count(missing_preview_count, 'preview')}: "
                    f"{describe_missing_prediction(run)}."
                )

    def _create_thumbnail_task(self, name: str, clip: Clip) -> Task[None]:
        cache_entry = self.directory.create_cache_entry(
            [_get_preview_path(name, "jpg")], clip.verify_checksum(layout.VIDEO_FILE)
        )
        write_thumbnail = partial(mosaic.write_thumbnail, cache_entry.outputs[0], clip)
        return Task(name, write_thumbnail, cache_entry)

    def _write_thumbnails(
        self, progress_label: str, cases: Iterable[Case], create_task: Callable[[Case], Task[None]]
    ) -> dict[str, str]:
        resources = ResourceRequirements(use_threads=True)
        results_by_name = self._run_case_tasks(progress_label, cases, create_task, resources)
        return {name: _get_preview_path(name, "jpg") for name in results_by_name}

    def write_scene_thumbnails(self, dataset: Dataset) -> dict[str, str]:
        """Write a thumbnail of each scene of a rendered `dataset`. Return their paths by scene."""

        def create_task(case: Case) -> Task[None]:
            scene_name = case.get_rendered_record().metadata.scene
            return self._create_thumbnail_task(scene_name, case.source)

        cases_by_scene = {case.scene: case for case in dataset}
        return self._write_thumbnails("Scenes", cases_by_scene.values(), create_task)

    def write_case_thumbnails(self, cases: Iterable[Case]) -> dict[str, str]:
        """Write a thumbnail of the ground truth of each of `cases`. Return their paths by case id."""

        def create_task(case: Case) -> Task[None]:
            return self._create_thumbnail_task(case.id, case.target)

        return self._write_thumbnails("Thumbnails", cases, create_task)
