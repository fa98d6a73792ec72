"""Collect the runs of several results, and group each model's seeds into one table row."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from pathlib import Path

from ..errors import DataError
from ..formatting import format_count, format_list
from ..results.ranking import compute_final_run_mask, group_by_model
from ..results.schema import Results, RunInfo, ScoreSummary
from ..runs.metadata import RUN_FILE, compute_short_names
from ..score.baselines import BASELINES

ResultsByDirectory = Mapping[Path, Results]


def format_title(name: str, tags: Sequence[str | None]) -> str:
    """Return `name` followed by the non-empty `tags` in parentheses."""
    tag_text = ", ".join(filter(None, tags))
    return f"{name} ({tag_text})" if tag_text else name


@dataclass(frozen=True)
class Run:
    """A run's metadata and scores."""

    info: RunInfo  # `info.name` is unique across all compared results
    results_directory: Path
    scores: dict[str, ScoreSummary]  # case id -> score

    @property
    def title(self) -> str:
        """The run's name, with its baseline tag and its label."""
        return format_title(self.info.name, [self.info.baseline and "baseline", self.info.label])


@dataclass(frozen=True)
class RunGroup:
    """The runs of one table row: a single run, or the seeds of one model."""

    name: str
    runs: tuple[Run, ...]  # sorted by seed

    @property
    def baseline(self) -> str | None:
        return self.runs[0].info.baseline

    @property
    def is_upper_bound(self) -> bool:
        """Whether this is a baseline that is computed from the ground truth."""
        return self.baseline in BASELINES and BASELINES[self.baseline].is_upper_bound

    @property
    def steps(self) -> set[int | None]:
        return {run.info.step for run in self.runs}

    @property
    def step(self) -> int | None:
        """The training step of all runs, or None if it is unknown or differs."""
        return self.runs[0].info.step if len(self.steps) == 1 else None

    @property
    def tags(self) -> list[str]:
        """The applicable tags: "baseline", the seed count and the training step."""
        tags = ["baseline"] if self.baseline else []
        if len(self.runs) > 1:
            tags.append(format_count(len(self.runs), "seed"))
        if len(self.steps) > 1:
            tags.append("steps differ")
        elif self.step is not None:
            tags.append(f"step {self.step:,}")
        return tags

    @property
    def label(self) -> str | None:
        """The distinct labels of `runs` joined by "; ", or None if no run has a label.

        A label states the privileged inputs that a run used.
        """
        labels = dict.fromkeys(run.info.label for run in self.runs)
        return "; ".join(filter(None, labels)) or None

    @property
    def title(self) -> str:
        return format_title(self.name, [*self.tags, self.label])

    def find_unscored_cases(self, case_ids: set[str]) -> set[str]:
        """Return the `case_ids` for which at least one run has no score."""
        return {case_id for run in self.runs for case_id in case_ids - run.scores.keys()}

    def split_by_seed(self) -> list["RunGroup"]:
        """Return a single-run group for each run."""
        if len(self.runs) == 1:
            return [self]
        seed_groups = []
        for run in self.runs:
            name = run.info.name if run.info.seed is None else f"{self.name}, seed {run.info.seed}"
            seed_groups.append(RunGroup(name, (run,)))
        return seed_groups


def _is_duplicate_run(first_run: Run, second_run: Run) -> bool:
    """Return whether `first_run` and `second_run` are the same run in different results.

    Their metadata must be equal, they must have at least one case in common, and their prediction
    checksums must be equal on every common case.
    """
    if first_run.title != second_run.title or first_run.info.fit != second_run.info.fit:
        return False
    if first_run.info.checkpoint_fields != second_run.info.checkpoint_fields:
        return False
    common_ids = first_run.scores.keys() & second_run.scores
    return bool(common_ids) and all(
        first_run.scores[case_id].sha256
        and first_run.scores[case_id].sha256 == second_run.scores[case_id].sha256
        for case_id in common_ids
    )


def _collect_runs(results_by_directory: ResultsByDirectory) -> list[Run]:
    """Return the runs of all results, with duplicates merged.

    If distinct runs have the same name, each name is prefixed with the name of the run's results
    directory.
    """
    runs: list[Run] = []
    for directory, results in results_by_directory.items():
        scores_by_run: dict[str, dict[str, ScoreSummary]] = defaultdict(dict)
        for score in results.scores:
            scores_by_run[score.run][score.case_id] = score
        for run_info in results.runs:
            run = Run(run_info, directory, scores_by_run[run_info.name])
            if duplicate_run := next(
                (other_run for other_run in runs if _is_duplicate_run(run, other_run)), None
            ):
                duplicate_run.scores.update(run.scores | duplicate_run.scores)
            else:
                runs.append(run)
    name_counts = Counter(run.info.name for run in runs)
    prefixes_by_directory = compute_short_names(results_by_directory)
    for index, run in enumerate(runs):
        if name_counts[run.info.name] > 1:
            name = f"{prefixes_by_directory[run.results_directory]}/{run.info.name}"
            runs[index] = replace(run, info=run.info.replace(name=name))
    return runs


def _create_model_group(name: str, runs: list[Run]) -> RunGroup:
    """Return a group called `name` for `runs`, which belong to one model.

    Raise a DataError if two runs have the same seed.
    """
    for seed, run_count in Counter(run.info.seed for run in runs).items():
        if run_count > 1:
            conflicting_runs = [run for run in runs if run.info.seed == seed]
            run_names = format_list(run.info.name for run in conflicting_runs)
            checkpoint_fields = conflicting_runs[0].info.checkpoint_fields
            checkpoint_text = format_list(
                f"{key} {value}" for key, value in checkpoint_fields.items()
            )
            raise DataError(
                conflicting_runs[0].results_directory,
                f"the runs {run_names} declare the same checkpoint: {checkpoint_text}. Set a "
                f"distinct seed, step or model for each run, in {RUN_FILE} or in `evaluate`, and "
                "score the runs again; or remove the duplicates with `drop`",
            )
    return RunGroup(name, tuple(sorted(runs, key=lambda run: run.info.seed or 0)))


def build_run_groups(results_by_directory: ResultsByDirectory, by_step: bool) -> list[RunGroup]:
    """Return one run group per model or, if `by_step` is true, per model and training step.

    A run that declares no model forms its own group.
    """
    runs = _collect_runs(results_by_directory)
    standalone_run_names = {run.info.name for run in runs if not run.info.model}
    run_groups = []
    for run_indices in group_by_model([run.info for run in runs], by_step=by_step):
        group_runs = [runs[index] for index in run_indices]
        if model_name := group_runs[0].info.model:
            group_name = f"{model_name} model" if model_name in standalone_run_names else model_name
            run_groups.append(_create_model_group(group_name, group_runs))
        else:
            run_groups.append(RunGroup(group_runs[0].info.name, (group_runs[0],)))
    return run_groups


def _filter_runs(
    results_by_directory: ResultsByDirectory, predicate: Callable[[RunInfo], bool]
) -> dict[Path, Results]:
    """Return `results_by_directory` with only the runs that satisfy `predicate`.

    Results without any such run are omitted.
    """
    filtered_results = {}
    for directory, results in results_by_directory.items():
        if runs := list(filter(predicate, results.runs)):
            run_names = {run.name for run in runs}
            scores = [score for score in results.scores if score.run in run_names]
            filtered_results[directory] = results.replace(runs=runs, scores=scores)
    return filtered_results


def split_results_by_step(
    results_by_directory: ResultsByDirectory,
) -> tuple[dict[Path, Results], dict[Path, Results]]:
    """Filter `results_by_directory` by training step.

    Returns:
        Two filtered copies. The first contains only the final step of each seed. The second
        contains every step of each model for which some seed was scored at several steps.
    """
    runs = [run for results in results_by_directory.values() for run in results.runs]
    runs_with_final_flags = zip(runs, compute_final_run_mask(runs), strict=True)
    final_run_object_ids = {id(run) for run, is_final in runs_with_final_flags if is_final}
    steps_by_seed: dict[tuple[str, int | None], set[int]] = defaultdict(set)
    for run in runs:
        if run.model and run.step is not None:
            steps_by_seed[run.model, run.seed].add(run.step)
    multi_step_models = {model for (model, _), steps in steps_by_seed.items() if len(steps) > 1}

    def is_final_step(run: RunInfo) -> bool:
        return id(run) in final_run_object_ids

    def is_on_training_curve(run: RunInfo) -> bool:
        return run.step is not None and run.model in multi_step_models

    return (
        _filter_runs(results_by_directory, is_final_step),
        _filter_runs(results_by_directory, is_on_training_curve),
    )


def collect_metadata_warnings(run_groups: Sequence[RunGroup]) -> Iterator[str]:
    """Yield a warning for each likely error in the model names or steps of `run_groups`."""
    for run_group in run_groups:
        if len(run_group.steps) > 1:
            final_steps_text = format_list(
                f"{run.info.name} at {run.info.checkpoint_fields.get('step', 'none')}"
                for run in run_group.runs
            )
            yield f"The seeds of {run_group.name} end at different steps: {final_steps_text}."
    for first_group, second_group in combinations(run_groups, 2):
        if (
            first_group.runs[0].info.model
            and first_group.name.casefold() == second_group.name.casefold()
        ):
            yield (
                f"{first_group.name} and {second_group.name} are separate rows: "
                "names are case-sensitive."
            )
