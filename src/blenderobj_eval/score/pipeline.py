"""Score runs and save the scores. Runs are scored together, so each target is decoded once."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from importlib import metadata
from itertools import product
from pathlib import Path

from ..dataset.case import Case
from ..dataset.reader import Dataset
from ..errors import DataError, ItemError, UsageError, raise_if_errors
from ..execution import devices, executor
from ..execution.executor import ExecutionConfig, ResourceRequirements, Shard, Task
from ..formatting import format_list
from ..image_types import ImageSize
from ..metrics.user_metric import receives_case
from ..results.conflicts import format_crop
from ..results.request import RunRequest, WriteRequest
from ..results.schema import CaseInfo, DatasetInfo, ResultsHeader, ScoreSummary
from ..results.store import RESULTS_OUTPUT_TYPE
from ..results.writer import ResultsWriter
from ..runs.metadata import RUN_FILE
from ..runs.resize import Crop, compute_common_crop, is_crop_inside
from ..storage import bounded_io, output_directory
from ..version import __version__
from . import references
from .evaluation_result import EvaluationResult
from .network_placement import NetworkPlacement, start_networks
from .options import ScoreOptions
from .plan import ScoringPlan, create_scoring_plan, format_skipped_metric_warnings
from .run import CaseScope, Run
from .target_scoring import ScoringTask, TargetScores, score_target
from .termination import unwind_on_sigterm

RunOpener = Callable[[CaseScope], Sequence[Run]]

# Ray workers run the networks in process, and one worker decodes too slowly to saturate a GPU.
_WORKERS_PER_GPU = 8
_MAX_THREAD_COUNT = 16  # further threads would block on the GIL, each with a clip in memory
_MAX_RUN_NAME_LENGTH = 1000
_CORE_PACKAGE_NAMES = "av", "numpy", "numba", "opencv-python-headless", "pillow"
_NETWORK_PACKAGE_NAMES = "torch", "lpips", "transformers"


@cache
def _get_library_versions(uses_networks: bool) -> dict[str, str]:
    version_by_package = {"blenderobj-eval": __version__}
    package_names = (
        (*_CORE_PACKAGE_NAMES, *_NETWORK_PACKAGE_NAMES) if uses_networks else _CORE_PACKAGE_NAMES
    )
    for package_name in package_names:
        with suppress(metadata.PackageNotFoundError):
            version_by_package[package_name] = metadata.version(package_name)
    return version_by_package


def _compute_scored_crop(
    runs: Sequence[Run], size: ImageSize, requested_crop: Crop | None
) -> Crop | None:
    """Return the scored region of a ground-truth frame of `size`.

    The region is `requested_crop` if given, and otherwise the region that all `runs` cover. Return
    None if no run has a prediction for a ground truth of `size` yet.
    """
    resize_specs = [run.prediction_format.get_resize_spec(size) for run in runs]
    if not any(resize_specs):
        return None
    common_crop = compute_common_crop([spec for spec in resize_specs if spec])
    if requested_crop and not is_crop_inside(requested_crop, common_crop):
        raise UsageError(
            f"--crop {format_crop(requested_crop)} must lie inside the region that all runs cover, "
            f"which is {format_crop(common_crop)}"
        )
    return requested_crop or common_crop


def _check_run_matches_dataset(
    run: Run, dataset: Dataset, identity_by_case_id: dict[str, str]
) -> None:
    """Raise if the case identities in the metadata of `run` differ from those of `dataset`."""
    recorded_identities = run.metadata.identities
    frame_step = run.prediction_format.frame_step
    if recorded_identities and frame_step != dataset.frame_step:
        dataset_at_run_step = replace(dataset, frame_step=frame_step)
        identity_by_case_id, _ = dataset_at_run_step.compute_identities(verify_checksums=False)
    mismatched_case_ids = [
        case_id
        for case_id, identity in identity_by_case_id.items()
        if recorded_identities.get(case_id, identity) != identity
    ]
    if mismatched_case_ids:
        raise DataError(
            run.directory,
            f"was generated for different inputs: the videos, poses or times that {RUN_FILE} records "
            f"for {format_list(mismatched_case_ids, max_items=3)} differ from those in {dataset.root}; "
            "score the run on its original dataset, or regenerate the predictions",
        )


def _check_storable_names(dataset: Dataset, runs: Sequence[Run]) -> None:
    """Raise if the path of `dataset`, or the path or name of a run, cannot be stored in results."""
    for path_or_name in map(str, [dataset.root, *(run.directory or run.name for run in runs)]):
        if not bounded_io.is_utf8(path_or_name):
            raise DataError(
                path_or_name,
                "this name is not UTF-8, and cannot be stored in results.json; use a UTF-8 name",
            )
    for run in runs:
        if not run.name.strip():
            raise UsageError(f"a run's name must not be blank, got {run.name!r:.60}")
        if len(run.name) > _MAX_RUN_NAME_LENGTH:
            raise UsageError(
                f"a run's name must have at most {_MAX_RUN_NAME_LENGTH} characters, "
                f"got {len(run.name)}: {run.name!r:.60}"
            )
        if not bounded_io.is_utf8(run.name):
            raise UsageError(f"a run's name must be valid UTF-8, got {run.name!r:.60}")


class _ScoringJob:
    """The state of one scoring command: its plan, cases, scores and errors."""

    def __init__(
        self,
        scope: CaseScope,
        runs: Sequence[Run],
        options: ScoreOptions,
        execution_config: ExecutionConfig,
    ) -> None:
        self.scope = scope
        self.runs = runs
        self.options = options
        self.execution_config = execution_config
        frame_sizes = {
            reference_format.video.size for reference_format in scope.references.values()
        }
        crop_by_frame_size = {
            size: _compute_scored_crop(runs, size, options.crop) for size in frame_sizes
        }
        crop_sizes = [crop[2:] if crop else size for size, crop in crop_by_frame_size.items()]
        self.plan: ScoringPlan = create_scoring_plan(
            scope.dataset, options, min(crop_sizes, key=min)
        )
        self.includes_annotations = any(map(receives_case, self.plan.protocol.settings.values()))
        self.cases = {case.id: CaseInfo.from_case(case) for case in scope.dataset}

        readable_cases = references.select_cases(scope.shard, scope.references)
        identity_by_case_id, self.reference_errors = readable_cases.compute_identities(
            execution_config
        )
        for run in runs:
            _check_run_matches_dataset(run, readable_cases, identity_by_case_id)
        for case_id, identity in identity_by_case_id.items():
            reference_format = scope.references[case_id]
            self.cases[case_id] = self.cases[case_id].replace(
                identity=identity,
                video=reference_format.video,
                crop=crop_by_frame_size[reference_format.video.size],
                is_reference_lossy=reference_format.is_lossy,
                annotation_digest=self._compute_annotation_digest(case_id),
            )
        self.writer: ResultsWriter | None = None
        self.scores: list[ScoreSummary] = []
        self.prediction_errors: list[ItemError] = []

    def _compute_annotation_digest(self, case_id: str) -> str | None:
        if not self.includes_annotations:
            return None
        return references.compute_annotation_digest(self.scope.shard[case_id])

    def build_header(self, dataset: Dataset) -> ResultsHeader:
        """Return the header of this command's runs, with the cases of `dataset`."""
        uses_networks = any(metric.uses_network for metric in self.plan.metrics)
        return ResultsHeader(
            protocol=self.plan.protocol,
            dataset=DatasetInfo(
                root=str(dataset.root),
                suite=dataset.manifest.suite.replace(frame_step=dataset.frame_step),
                video=dataset.video,
                subset=self.options.subset,
                is_rendered=dataset.is_rendered,
            ),
            versions=_get_library_versions(uses_networks),
            skipped=self.plan.skip_reasons,
            runs=[run.create_run_info(self.scope.references) for run in self.runs],
            cases=[self.cases[record.case_id] for record in dataset.records],
        )

    def open_results(self, directory: Path) -> None:
        """Create `writer` for `directory`. Raise if stored scores conflict with this command."""
        dataset = self.scope.dataset
        header = self.build_header(dataset)
        run_requests = [
            RunRequest(run_info, run.case_ids, run.read_checksum)
            for run, run_info in zip(self.runs, header.runs, strict=True)
        ]
        request = WriteRequest(
            header,
            run_requests,
            [record.case_id for record in dataset.manifest.cases],
            references.compute_dataset_stamp(dataset, self.includes_annotations),
            partial(
                references.update_case_inputs,
                dataset,
                self.includes_annotations,
                self.execution_config,
            ),
            self.options.overwrite,
        )
        self.writer = ResultsWriter(directory, request)

    def compare_with_suite(self) -> None:
        """Record for each case whether it matches the suite that the manifest names."""
        if not self.scope.dataset.manifest.suite.key:
            return
        unverified_case_ids = set()
        suite_match_by_case_id = {}
        for case in self.cases.values():
            if not case.identity:
                continue
            stored_case = self.writer.get_stored_case(case.case_id) if self.writer else None
            if stored_case and stored_case.identity == case.identity and stored_case.is_suite_case:
                suite_match_by_case_id[case.case_id] = True
            else:
                unverified_case_ids.add(case.case_id)
        if unverified_case_ids:
            unverified_cases = references.select_cases(self.scope.shard, unverified_case_ids)
            non_suite_case_ids = references.find_non_suite_case_ids(
                unverified_cases, self.execution_config
            )
            suite_match_by_case_id |= {
                case_id: case_id not in non_suite_case_ids for case_id in unverified_case_ids
            }
        for case_id, matches_suite in suite_match_by_case_id.items():
            self.cases[case_id] = self.cases[case_id].replace(is_suite_case=matches_suite)

    def _create_task(self, run: Run, case: Case) -> ScoringTask | None:
        """Return the task of `run` on `case`, or None if the prediction is invalid or already scored."""
        prediction = run.predict(case)
        if isinstance(prediction, ItemError):
            self.prediction_errors.append(prediction)
            if self.writer and not run.directory:  # a changed file is detected by its checksum
                self.writer.discard_score(run.name, case.id)
            return None
        reference_size = self.scope.references[case.id].video.size
        resize_spec = run.prediction_format.get_resize_spec(reference_size)
        crop = self.cases[case.id].crop or _compute_scored_crop(
            self.runs, reference_size, self.options.crop
        )
        assert resize_spec and crop  # the accepted prediction has determined both
        if min(crop[2:]) < self.plan.min_side_px:
            cause = (
                f"the scored size is {crop[2]}×{crop[3]}, but the metrics need at least "
                f"{self.plan.min_side_px} pixels on each side"
            )
            self.prediction_errors.append(ItemError(f"the prediction for {case.id}", cause))
            return None
        self.cases[case.id] = case_info = self.cases[case.id].replace(crop=crop)
        if self.writer and self.plan.is_cacheable:
            score_template = ScoreSummary(
                run=run.name,
                case_id=case.id,
                prediction=prediction.name,
                sha256=prediction.sha256,
                values=dict.fromkeys(self.plan.column_names),
                hints=[],
            )
            if score := self.writer.reuse_score(score_template, case_info, resize_spec.fit):
                self.scores.append(score)
                return None
        return ScoringTask(run.name, case, case_info.identity, prediction, resize_spec, crop)

    def _iter_target_tasks(
        self, network_placement: NetworkPlacement
    ) -> Iterator[Task[TargetScores]]:
        """Yield one executor task for each target clip that has unscored predictions."""
        cases_by_target = defaultdict(list)
        for case in self.scope.shard:
            if self.cases[case.id].identity:
                cases_by_target[case.record.target].append(case)
        for target_path, cases in cases_by_target.items():
            scoring_tasks = []
            for case, run in product(cases, self.runs):
                if case.id in run.case_ids and (task := self._create_task(run, case)):
                    scoring_tasks.append(task)
            if scoring_tasks:
                task_function = partial(
                    score_target,
                    scoring_tasks,
                    self.plan,
                    next(network_placement.session_factories),
                )
                yield Task(target_path, task_function, step_count=len(scoring_tasks))

    def _save_scores(self, target_scores: TargetScores) -> TargetScores:
        """Save `target_scores`, and return a copy without the scores, to bound memory use."""
        if self.writer and target_scores.scores:
            case_ids = dict.fromkeys(score.case_id for score in target_scores.scores)
            self.writer.add_scores(
                [self.cases[case_id] for case_id in case_ids], target_scores.scores
            )
        self.scores.extend([score.without_series() for score in target_scores.scores])
        return replace(target_scores, scores=[])

    def compute_scores(self) -> None:
        """Run all tasks, in threads if the predictions or a metric exist only in this process."""
        execution_config, device = self.execution_config, self.options.device
        uses_threads = not self.runs[0].directory or self.plan.has_in_process_metric
        with start_networks(self.plan, device, execution_config, uses_threads) as network_placement:
            tasks = self._iter_target_tasks(network_placement)
            if uses_threads:
                # A network in this process changes torch's global settings, so it must not run
                # concurrently with the user's model.
                worker_count = execution_config.worker_count or devices.get_core_count()
                thread_count = (
                    0 if network_placement.is_in_workers else min(worker_count, _MAX_THREAD_COUNT)
                )
                task_results = executor.run_streaming_tasks(
                    "Scoring", tasks, thread_count, self._save_scores
                )
            else:
                worker_device = device if network_placement.is_in_workers else "cpu"
                requirements = ResourceRequirements(worker_device, _WORKERS_PER_GPU)
                task_results = executor.run_tasks(
                    "Scoring", list(tasks), execution_config, requirements, self._save_scores
                )
        self.prediction_errors += task_results.errors
        self.prediction_errors += [
            error for result in task_results.results for error in result.errors
        ]


def score_runs(
    dataset: Dataset,
    open_runs: RunOpener,
    results_directory: Path | None,
    options: ScoreOptions = ScoreOptions(),
    shard: Shard = Shard(),
    execution_config: ExecutionConfig = ExecutionConfig(),
) -> EvaluationResult:
    """Score the runs that `open_runs` returns, and save each score to `results_directory`.

    Only the cases in `shard` are scored. If `results_directory` is None, nothing is saved. Per-case
    errors are not raised, but returned in the `errors` field of the result.
    """
    dataset = dataset.filter(options.subset).subsample_frames(
        options.frame_step, execution_config.notify
    )
    shard_cases = dataset.select_shard(shard)
    if results_directory:
        output_directory.check_output_directory(
            results_directory, RESULTS_OUTPUT_TYPE, [dataset.root]
        )
    reference_format_by_case_id, probe_errors = references.probe_references(
        shard_cases, options.protocol, execution_config
    )
    if not reference_format_by_case_id:
        raise_if_errors("nothing was scored, because no ground truth is readable", probe_errors)
    case_scope = CaseScope(dataset, shard_cases, reference_format_by_case_id)
    runs = open_runs(case_scope)
    _check_storable_names(dataset, runs)

    job = _ScoringJob(case_scope, runs, options, execution_config)
    reference_errors = [*probe_errors, *job.reference_errors]
    for run in runs:
        for warning in run.metadata.collect_warnings():
            execution_config.notify(f"run {run.name}: {warning}")
    for warning in format_skipped_metric_warnings(job.plan.skip_reasons):
        execution_config.notify(warning)
    for error in reference_errors:
        execution_config.notify(f"skipping {error}")
    if results_directory:
        job.open_results(results_directory)
    job.compare_with_suite()
    writer = job.writer
    with unwind_on_sigterm():
        try:
            job.compute_scores()
        finally:
            if writer:
                writer.finalize_results()
    if writer:
        for warning in writer.list_warnings():
            execution_config.notify(warning)

    header = job.build_header(shard_cases)
    result = EvaluationResult.from_scores(header, job.plan.column_names, job.scores)
    errors = [*reference_errors, *job.prediction_errors]
    return replace(result, errors=errors, saved_as=writer.stored_names if writer else {})
