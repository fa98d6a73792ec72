"""Format warnings about a command's changes to the results, other than added scores."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from ..formatting import format_count, format_list
from .schema import RunInfo
from .summary import Coverage


@dataclass
class WriteEffects:
    """The side effects of one command on the results. Mappings are keyed by stored run name."""

    overwritten_score_counts: Counter[str] = field(default_factory=Counter)
    replaced_score_counts: Counter[str] = field(default_factory=Counter)
    requested_names: dict[str, str] = field(default_factory=dict)  # only renamed runs have an entry
    # Each value is the name of another run with identical predictions.
    identical_run_names: dict[str, str] = field(default_factory=dict)
    absent_case_ids: Sequence[str] = ()  # the scored cases that are no longer in the dataset
    coverage: Coverage | None = None

    def list_warnings(
        self, stored_runs: Iterable[RunInfo], command_run_names: Collection[str]
    ) -> list[str]:
        """Return one warning for each effect, and for each group of duplicate checkpoints.

        `stored_runs` are all runs in the results. `command_run_names` are the stored names of the
        runs that this command scored.
        """
        warnings = []
        for run_name, score_count in self.overwritten_score_counts.items():
            score_count_text = format_count(score_count, "score")
            warnings.append(
                f"--overwrite deleted the incompatible values of {score_count_text} of {run_name}"
            )
        for run_name, requested_name in self.requested_names.items():
            warnings.append(
                f"the run name {requested_name} is already in use, so this run is saved as {run_name}"
            )
        for run_name, score_count in self.replaced_score_counts.items():
            warnings.append(
                f"{run_name} has new predictions, which replace {format_count(score_count, 'score')}. To keep "
                "both versions, use a distinct name, seed or step for each version"
            )
        for run_name, identical_run_name in self.identical_run_names.items():
            warnings.append(
                f"{run_name} has predictions identical to those of {identical_run_name}. "
                f"If both are the same run, remove {identical_run_name} with `blenderobj drop`"
            )
        if self.absent_case_ids:
            warnings.append(
                f"the dataset no longer has {format_list(self.absent_case_ids, max_items=3)}, whose scores remain "
                "in the results and the means. Pass --overwrite to delete these scores"
            )
        coverage = self.coverage
        if coverage and coverage.run_count > 1 and coverage.common_case_count < coverage.case_count:
            warnings.append(
                f"the results rank {coverage.run_count} runs on the {coverage.common_case_count:,} of "
                f"{coverage.case_count:,} cases that are common to all runs"
            )
        return [*warnings, *_iter_duplicate_checkpoint_warnings(stored_runs, command_run_names)]


def _iter_duplicate_checkpoint_warnings(
    runs: Iterable[RunInfo], command_run_names: Collection[str]
) -> Iterator[str]:
    """Yield a warning for each model, seed and step that several `runs` share.

    Only groups that include one of `command_run_names` are reported.
    """
    run_names_by_checkpoint = defaultdict(list)
    for run in runs:
        if run.model:
            run_names_by_checkpoint[run.model, run.seed, run.step].append(run.name)
    for run_names in run_names_by_checkpoint.values():
        if len(run_names) > 1 and any(name in command_run_names for name in run_names):
            yield (
                f"{format_list(run_names)} have the same model, seed and step, so `report` rejects "
                "these runs. Use a distinct seed or step for each run, or remove the duplicates "
                "with `blenderobj drop`"
            )
