"""Define the result of one call of `score` or `evaluate`."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from ..errors import DataError, ItemError
from ..formatting import format_error_list, format_list
from ..metrics.definition import Column
from ..metrics.registry import resolve_scored_columns
from ..metrics.values import ValuesByColumn
from ..results.aggregation import ScoreTable
from ..results.schema import ResultsHeader, ScoreSummary
from ..results.summary import ALL_CASES, SummaryRow, complete_header, summarize_runs


@dataclass(frozen=True)
class EvaluationResult:
    """The means of one call of `evaluate`, with its protocol and each case's values.

    Attributes:
        header: The protocol, the dataset, the runs and the cases of the call.
        rows: The means of each run on each subset, sorted from the best run to the worst.
        by_case: The values, as `by_case[run_name][case_id][column_name]`.
        errors: An error for each prediction or ground-truth clip that could not be scored.
        saved_as: A mapping from each run name in this call to its name in the results directory.
    """

    header: ResultsHeader
    rows: list[SummaryRow]
    by_case: dict[str, dict[str, ValuesByColumn]]
    errors: Sequence[ItemError] = ()
    saved_as: dict[str, str] = field(default_factory=dict)

    @classmethod
    def from_scores(
        cls, header: ResultsHeader, column_names: Sequence[str], scores: Sequence[ScoreSummary]
    ) -> "EvaluationResult":
        """Aggregate `scores` by run and subset.

        Args:
            header: The protocol, the runs and the cases of the call.
            column_names: The columns to aggregate.
            scores: The scores of the call. A case without a score counts as missing.

        Returns:
            The result, without errors.
        """
        values_by_run: dict[str, dict[str, ValuesByColumn]] = defaultdict(dict)
        hint_counts_by_run: dict[str, Counter[str]] = defaultdict(Counter)
        for score in scores:
            values_by_run[score.run][score.case_id] = score.values
            hint_counts_by_run[score.run].update(score.hints)
        case_ids = [case.case_id for case in header.cases]
        runs, by_case = [], {}
        for run in header.runs:
            values_by_case_id = values_by_run[run.name]
            scored_case_ids = [case_id for case_id in case_ids if case_id in values_by_case_id]
            missing_case_ids = [case_id for case_id in case_ids if case_id not in values_by_case_id]
            by_case[run.name] = {case_id: values_by_case_id[case_id] for case_id in scored_case_ids}
            runs.append(run.replace(missing=missing_case_ids))
        column_by_name = resolve_scored_columns(header.protocol.settings)
        columns = [column_by_name[name] for name in column_names]
        table = ScoreTable.from_values(columns, case_ids, list(by_case.values()))
        header = complete_header(header.replace(runs=runs), table, hint_counts_by_run)
        return cls(header, summarize_runs(header, table), by_case)

    @property
    def columns(self) -> list[Column]:
        """The definitions of the columns of `rows`."""
        # This is not a dataclass field, because a `Column` contains unpicklable functions.
        column_by_name = resolve_scored_columns(self.header.protocol.settings)
        return [column_by_name[name] for name in self.rows[0].values]

    @property
    def leaderboard(self) -> list[SummaryRow]:
        """The summary row of each run for the subset "all", sorted from the best run to the worst."""
        return [row for row in self.rows if row.subset == ALL_CASES]

    def means(self, run: str | None = None, subset: str = ALL_CASES) -> ValuesByColumn:
        """Return the mean of each column, over the cases that were scored for every run of this call.

        Args:
            run: The name of a run. The default is the first run of the call.
            subset: The name of a subset, or "all".

        Returns:
            The mean by column name. A column without values maps to None.

        Raises:
            DataError: This call has no such run or subset.
        """
        run_name = self.header.runs[0].name if run is None else run
        for row in self.rows:
            if (row.run.name, row.subset) == (run_name, subset):
                return row.values
        if run_name in self.by_case and any(subset in case.subsets for case in self.header.cases):
            return dict.fromkeys(self.rows[0].values)
        if run_name in self.by_case:
            subsets = dict.fromkeys(name for case in self.header.cases for name in case.subsets)
            alternatives = f"the subsets are {format_list([ALL_CASES, *subsets])}"
        else:
            alternatives = f"the scored runs are {format_list(self.by_case)}"
        raise DataError(
            None,
            f"this call has no scores for run={run_name!r} and subset={subset!r}; {alternatives}",
        )

    def raise_on_errors(self) -> None:
        """Raise if any prediction or ground-truth clip could not be scored.

        Raises:
            PartialResultError: `errors` is not empty.
        """
        if self.errors:
            raise PartialResultError(self)


Scored = EvaluationResult  # an alias that release 0.1.0 exports


class PartialResultError(DataError):
    """Some cases could not be scored.

    Attributes:
        scored: The result of the other cases.
    """

    def __init__(self, result: EvaluationResult) -> None:
        heading = "these files could not be scored, so their cases count as missing"
        super().__init__(None, format_error_list(heading, result.errors))
        self.scored = result

    def __reduce__(self) -> tuple[type, tuple[EvaluationResult]]:
        return PartialResultError, (self.scored,)
