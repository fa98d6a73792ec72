"""Add one command's scores to a results directory, each in its own transaction as it arrives."""

import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from ..geometry.intrinsics import FitMode
from ..metrics.registry import derive_dependent_settings
from .compatibility import CASE_CONTENT_PARAMETERS, Mismatch, ScoringConditions, find_mismatches
from .conflicts import Conflict, iter_conflicts, make_conflict_error
from .database import ScoreKey, StoreState
from .merging import get_scored_metric_names, merge_headers, merge_scores, remove_metrics
from .notices import WriteEffects
from .path_redaction import PathRedactor
from .request import RunRequest, WriteRequest
from .run_identity import assign_run_names, check_same_directory
from .schema import CaseInfo, RunInfo, Score, ScoreSummary
from .store import ResultsStore


class ResultsWriter:
    """A thread-safe writer. The results do not change until the first score is added.

    A `run_name` or `score.run` passed to a public method is the name that the command requested.
    `stored_names` maps each requested name to the run's name in the results.
    """

    def __init__(self, directory: Path, request: WriteRequest) -> None:
        """Open `directory`, and raise if it contains scores that conflict with `request`."""
        self._store = ResultsStore(directory)
        self._request = request
        self._database = self._store.database
        self._lock = threading.Lock()
        self.stored_names: dict[str, str] = {}
        self._state: StoreState | None = None
        self._path_redactor: PathRedactor  # assigned whenever `_begin_update` loads the state
        self._runs: dict[str, RunInfo] = {}
        self._cases: dict[str, CaseInfo] = {}
        self._conditions = ScoringConditions(request.header.protocol, [])
        self._is_registered = False  # True once the loaded state has this command's header and runs
        self._has_written = False
        self._has_scores = False  # True once this command has added, reused or discarded a score
        self._effects = WriteEffects()
        with self._begin_update():
            is_dataset_unchanged = (
                not self._state or self._state.dataset_stamp == request.dataset_stamp
            )
            stored_checksum_by_key = dict(self._iter_stored_checksums())
        # The following steps read many files, so they run without the lock.
        self._unselected_cases = [] if is_dataset_unchanged else self._read_unselected_case_inputs()
        request_by_run_name = dict(self._iter_run_requests())
        self._outdated_checksums = {
            (run_name, case_id): checksum
            for (run_name, case_id), checksum in stored_checksum_by_key.items()
            if request_by_run_name[run_name].read_checksum(case_id) not in (None, checksum)
        }
        self._check_directory_name_collisions()
        with self._begin_update():
            self._find_removable_scores()

    def get_stored_case(self, case_id: str) -> CaseInfo | None:
        """Return the stored record of `case_id`, or None if the case has no score."""
        return self._conditions.cases.get(case_id)

    @contextmanager
    def _begin_update(self) -> Iterator[None]:
        """Begin a transaction, and reload the state if another command has changed it."""
        with self._lock:
            try:
                with self._store.begin_update() as state:
                    if not (state and self._state and state.revision == self._state.revision):
                        self._path_redactor = PathRedactor(self._store.directory)
                        self._is_registered = False
                        self._load_runs_and_cases(state)
                        self._assign_run_names()
                    self._state = state
                    yield
            except BaseException:
                self._state = None  # the transaction was rolled back
                raise

    def _load_runs_and_cases(self, state: StoreState | None) -> None:
        """Load the runs, the cases and the scoring conditions of `state` from the database."""
        self._runs = {run.name: run for run in self._database.read_runs()}
        self._cases = {case.case_id: case for case in self._database.read_cases()}
        scored_cases = (self._cases[case_id] for case_id in self._database.read_scored_case_ids())
        protocol = (state or self._request).header.protocol
        self._conditions = ScoringConditions(protocol, scored_cases)

    def _assign_run_names(self) -> None:
        """Match this command's runs with the stored runs. Names are final after the first write."""
        if not self._has_written:
            requests = self._request.runs
            stored_names = assign_run_names(requests, self._runs.values(), self._path_redactor)
            self.stored_names = {
                request.info.name: stored_name
                for request, stored_name in zip(requests, stored_names, strict=True)
            }

    def _iter_run_requests(self) -> Iterator[tuple[str, RunRequest]]:
        """Yield the stored name and the request of each run of this command."""
        return ((self.stored_names[run.info.name], run) for run in self._request.runs)

    def _compare_cases(self, cases: Iterable[CaseInfo]) -> list[Mismatch]:
        """Return the mismatches between the stored conditions and the requested protocol and `cases`."""
        return find_mismatches(
            self._conditions, ScoringConditions(self._request.header.protocol, cases)
        )

    def _read_unselected_case_inputs(self) -> list[CaseInfo]:
        """Return copies of the scored cases outside this command, with their current inputs.

        The inputs, such as the content digest `identity`, are read from the dataset. Unreadable
        cases are omitted.
        """
        command_case_ids = {case.case_id for case in self._request.header.cases if case.identity}
        cases = [
            case
            for case_id, case in self._conditions.cases.items()
            if case_id not in command_case_ids
        ]
        return self._request.update_case_inputs(cases)

    def _is_same_dataset_root(self) -> bool:
        """Return whether this command uses the dataset directory that the results record."""
        dataset = (self._state or self._request).header.dataset
        stored_root = self._path_redactor.restore_dataset_path(dataset.root)
        return stored_root.resolve() == Path(self._request.header.dataset.root)

    def _list_absent_case_ids(self) -> list[str]:
        """Return the ids of the scored cases that are no longer in the dataset."""
        return sorted(self._conditions.cases.keys() - set(self._request.dataset_case_ids))

    def _compare_absent_cases(self, mismatches: Sequence[Mismatch]) -> list[Mismatch]:
        """Return a mismatch that lists the absent cases whose scores must be deleted.

        A case is absent if it has a score but is no longer in the dataset. Without --overwrite, the
        scores of a case that was deleted from the stored dataset, or from a copy of it, are
        retained. The dataset counts as a copy only if `mismatches` includes no change of case
        content. A renamed case is always listed, since it would be counted twice.
        """
        absent_case_ids = self._list_absent_case_ids()
        stored_cases = self._conditions.cases
        has_changed_case = any(
            mismatch.parameter in CASE_CONTENT_PARAMETERS for mismatch in mismatches
        )
        is_dataset_copy = len(absent_case_ids) < len(stored_cases) and not has_changed_case
        if self._request.overwrite or not (is_dataset_copy or self._is_same_dataset_root()):
            return [Mismatch("dataset", case_ids=tuple(absent_case_ids))]
        new_cases = (case for case in self._request.header.cases if case.case_id not in self._cases)
        new_identities = {case.identity for case in new_cases}
        renamed_case_ids = (
            case_id
            for case_id in absent_case_ids
            if stored_cases[case_id].identity in new_identities
        )
        return [Mismatch("case id", case_ids=tuple(renamed_case_ids))]

    def _check_directory_name_collisions(self) -> None:
        """Raise if a run named after its directory would replace another directory's scores."""
        if self._request.overwrite or not self._is_same_dataset_root():
            return
        replaced_run_names = {run_name for run_name, _ in self._outdated_checksums}
        for run_name, run_request in self._iter_run_requests():
            if run_name in replaced_run_names and run_request.info.name_origin == "directory":
                check_same_directory(self._runs[run_name], run_request.info, self._path_redactor)

    def _iter_stored_checksums(self) -> Iterator[tuple[ScoreKey, str]]:
        """Yield the key and the stored checksum of each scored file of this command's runs."""
        for run_name, run_request in self._iter_run_requests():
            for summary_fields in (
                self._database.iter_summaries(run=run_name) if run_request.info.path else ()
            ):
                if summary_fields["prediction"]:
                    yield (run_name, summary_fields["case_id"]), summary_fields["sha256"]

    def _iter_fit_conflicts(self) -> Iterator[Conflict]:
        """Yield a conflict for each score of a run whose stored fit differs from the requested fit."""
        for run_name, run_request in self._iter_run_requests():
            stored_fit = self._runs[run_name].fit if run_name in self._runs else None
            if stored_fit and run_request.info.fit not in (None, stored_fit):
                for summary_fields in self._database.iter_summaries(run=run_name):
                    yield Conflict(
                        Mismatch("fit", stored_fit, run_request.info.fit),
                        ScoreSummary(**summary_fields),
                    )

    def _will_recompute_values(self, conflict: Conflict) -> bool:
        """Return whether this command recomputes the values in `conflict` on the changed dataset."""
        score, metric_name = conflict.score, conflict.mismatch.metric
        metric_names = {metric_name} if metric_name else get_scored_metric_names(score)
        return (
            conflict.is_dataset_change
            and any(
                run_name == score.run and score.case_id in run_request.case_ids
                for run_name, run_request in self._iter_run_requests()
            )
            and metric_names <= self._request.header.protocol.settings.keys()
        )

    def _check_conflicts(self, conflicts: Iterable[Conflict]) -> list[Conflict]:
        """Return `conflicts` as a list.

        Without --overwrite, raise if this command does not recompute the values of every conflict.
        """
        conflicts = list(conflicts)
        blocking_conflicts = [
            conflict for conflict in conflicts if not self._will_recompute_values(conflict)
        ]
        if blocking_conflicts and not self._request.overwrite:
            dataset_root = self._request.header.dataset.root
            raise make_conflict_error(self._store.directory, blocking_conflicts, dataset_root)
        return conflicts

    def _find_removable_scores(self) -> tuple[set[ScoreKey], list[Conflict]]:
        """Return the keys of the scores whose prediction file changed, and the remaining conflicts.

        Raise if a conflict requires --overwrite and that option is not set.
        """
        mismatches = self._compare_cases([*self._request.header.cases, *self._unselected_cases])
        mismatches += self._compare_absent_cases(mismatches)
        outdated_keys = set()
        if self._outdated_checksums:  # a concurrent command may have scored the new files
            checksums = self._iter_stored_checksums()
            outdated_keys = {
                key for key, checksum in checksums if self._outdated_checksums.get(key) == checksum
            }
        conflicts = [*iter_conflicts(self._database, mismatches), *self._iter_fit_conflicts()]
        current_conflicts = (
            conflict for conflict in conflicts if conflict.key not in outdated_keys
        )
        return outdated_keys, self._check_conflicts(current_conflicts)

    def _delete_conflicting_values(self, conflicts: Sequence[Conflict]) -> None:
        """Delete the stored values that `conflicts` affect.

        If `mismatch.metric` of a conflict is None, its entire score is deleted. Otherwise only the
        values of that metric and its dependents are deleted.
        """
        metric_names_by_key: dict[ScoreKey, set[str]] = defaultdict(set)
        for conflict in conflicts:
            metric_name = conflict.mismatch.metric
            metric_names_by_key[conflict.key] |= (
                {metric_name} if metric_name else get_scored_metric_names(conflict.score)
            )
        for key, metric_names in metric_names_by_key.items():
            score = self._database.read_score(*key)
            self._database.delete_scores([key])
            if remaining_score := score and remove_metrics(score, metric_names):
                self._database.insert_score(remaining_score)
        overwritten_keys = {
            conflict.key for conflict in conflicts if not self._will_recompute_values(conflict)
        }
        self._effects.overwritten_score_counts.update(run_name for run_name, _ in overwritten_keys)

    def _write_run(self, stored_name: str, run: RunInfo) -> None:
        """Store `run` under `stored_name`, merged with the stored run of that name."""
        stored_run = self._runs.get(stored_name)
        stored_path = (
            self._path_redactor.redact_run_path(stored_name, run.path) if run.path else None
        )
        run = run.replace(
            name=stored_name, given_name=None if stored_name == run.name else run.name
        )
        if not stored_run and run.given_name:
            self._effects.requested_names[stored_name] = run.given_name
        if stored_run:
            run = run.replace(
                given_name=stored_run.given_name,
                name_origin=stored_run.name_origin or run.name_origin,
            )
            stored_path = stored_path or stored_run.path
        if stored_run and self._database.count_scores(stored_name):
            size = run.size if run.size == stored_run.size else None
            run = run.replace(size=size, fit=run.fit or stored_run.fit)
        run = run.replace(path=stored_path)
        are_cases_registered = stored_run is not None and self._has_written
        requested_case_ids = (
            [] if are_cases_registered else [case.case_id for case in self._request.header.cases]
        )
        self._database.write_run(run.replace(missing=requested_case_ids))
        self._runs[stored_name] = run

    def _write_cases(self, cases: Iterable[CaseInfo]) -> None:
        """Write each of `cases` that differs from its stored record."""
        changed_cases = [case for case in cases if case != self._cases.get(case.case_id)]
        self._database.write_cases(changed_cases)
        self._cases |= {case.case_id: case for case in changed_cases}

    def _register_command(self) -> StoreState:
        """Delete the outdated and conflicting scores, and store this command's runs and cases.

        Return the state with the merged header, which the caller must save.
        """
        request, state = self._request, self._state
        outdated_keys, conflicts = self._find_removable_scores()
        if outdated_keys or conflicts:
            # Delete in one transaction, so that an interruption leaves no incompatible values.
            self._database.delete_scores(outdated_keys)
            self._effects.replaced_score_counts.update(run_name for run_name, _ in outdated_keys)
            self._delete_conflicting_values(conflicts)
            affected_run_names = {conflict.score.run for conflict in conflicts} - {
                *self.stored_names.values()
            }
            self._database.delete_runs(
                run_name
                for run_name in affected_run_names
                if not self._database.count_scores(run_name)
            )
            self._load_runs_and_cases(state)
        stored_header = state.header if state and self._conditions.cases else None
        header = merge_headers(stored_header, request.header, self._path_redactor)
        self._conditions.protocol = header.protocol
        for stored_name, run_request in self._iter_run_requests():
            self._write_run(stored_name, run_request.info)
        previous_case_count = len(self._cases)
        self._write_cases(
            case.with_inputs(self._cases.get(case.case_id, case)) for case in request.header.cases
        )
        if (
            len(self._cases) > previous_case_count
            or not state
            or state.dataset_stamp != request.dataset_stamp
        ):
            self._database.sort_cases(request.dataset_case_ids)
        for case_id in self._cases.keys() - {
            *request.dataset_case_ids,
            *self._conditions.cases,
        }:
            self._database.delete_unscored_case(case_id)
            del self._cases[case_id]
        self._is_registered = self._has_written = True
        state_fields = {"header": header, "dataset_stamp": request.dataset_stamp}
        return (
            state.replace(**state_fields)
            if state
            else StoreState(header=header).replace(**state_fields)
        )

    def _update_cases(self, cases: Sequence[CaseInfo]) -> None:
        """Store the inputs of `cases`, and delete the scores computed from different inputs."""
        conflicts = iter_conflicts(self._database, self._compare_cases(cases))
        self._delete_conflicting_values(self._check_conflicts(conflicts))
        updated_cases = []
        for case in cases:
            stored_case = self.get_stored_case(case.case_id) or case
            annotation_digest = case.annotation_digest or stored_case.annotation_digest
            updated_cases.append(case.replace(annotation_digest=annotation_digest))
        self._write_cases(updated_cases)
        self._conditions.add_cases(updated_cases)

    def _write_score(self, score: Score) -> None:
        """Store `score`.

        A stored score of the same run and case is merged with `score` if both have the same
        prediction checksum, and is replaced otherwise.
        """
        stored_score = self._database.read_score(score.run, score.case_id)
        if stored_score and stored_score.sha256 == score.sha256:
            score = merge_scores(
                stored_score, score, derive_dependent_settings(self._conditions.protocol.settings)
            )
        elif stored_score:
            self._effects.replaced_score_counts[score.run] += 1
        if score != stored_score:
            self._database.delete_scores([(score.run, score.case_id)] if stored_score else [])
            self._database.insert_score(score)

    def add_scores(self, cases: Sequence[CaseInfo], scores: Sequence[Score]) -> None:
        """Save `scores` durably. `cases` are the scored cases, with their `CaseInputs`."""
        with self._begin_update():
            state = self._state if self._state and self._is_registered else self._register_command()
            self._update_cases(cases)
            for score in scores:
                self._write_score(score.replace(run=self.stored_names[score.run]))
            self._state = self._store.save_state(state)
            self._has_scores = True

    def discard_score(self, run_name: str, case_id: str) -> None:
        """Delete any stored score of `run_name` on `case_id`, because the new prediction is invalid."""
        with self._begin_update():
            key = self.stored_names[run_name], case_id
            if self._state and self._database.read_score(*key):
                self._database.delete_scores([key])
                self._state = self._store.save_state(self._state)
                self._effects.replaced_score_counts[key[0]] += 1
                self._has_scores = True

    def _find_equivalent_score(
        self, template: ScoreSummary, case: CaseInfo, fit: FitMode | None
    ) -> ScoreSummary | None:
        """Return a stored score with the prediction checksum and the columns of `template`, or None.

        The stored score must have been computed from the inputs in `case`, and with the fit mode
        `fit` unless that is None. A score of the same run is preferred.
        """
        if not self._conditions.cases.get(case.case_id) or self._compare_cases([case]):
            return None
        run_name = self.stored_names[template.run]
        equivalent_score = None
        for summary_fields in self._database.iter_summaries(
            case_id=case.case_id, sha256=template.sha256 or ""
        ):
            score = ScoreSummary(**summary_fields)
            if fit not in (None, self._runs[score.run].fit):
                continue
            if score.run == run_name and score.values.keys() >= template.values.keys():
                return score
            if score.values.keys() == template.values.keys():
                equivalent_score = score
        return equivalent_score

    def reuse_score(
        self, template: ScoreSummary, case: CaseInfo, fit: FitMode | None
    ) -> ScoreSummary | None:
        """Return `template` with the values of a stored score of the same inputs, and save it.

        Args:
            template: The score to be computed. The keys of its `values` are the required columns.
            case: The score's case, with the current inputs.
            fit: How the prediction is resized, or None if it has the ground truth's size.

        Returns:
            The reused score, or None if no stored score has the same inputs.
        """
        with self._begin_update():
            stored_score = self._find_equivalent_score(template, case, fit)
            if stored_score is None:
                return None
            is_other_run = stored_score.run != self.stored_names[template.run]
            is_saved = not is_other_run and stored_score.prediction == template.prediction
            is_saved = is_saved and self.get_stored_case(case.case_id) == case
            original_score = (
                None
                if is_saved
                else self._database.read_score(stored_score.run, stored_score.case_id)
            )
            self._has_scores = True
        if original_score:
            self.add_scores(
                [case], [original_score.replace(run=template.run, prediction=template.prediction)]
            )
        if is_other_run and template.prediction:
            self._effects.identical_run_names[self.stored_names[template.run]] = stored_score.run
        values = {column: stored_score.values[column] for column in template.values}
        return template.replace(values=values, hints=stored_score.hints)

    def finalize_results(self) -> None:
        """Export the files of the results directory, if this command processed any score."""
        if self._has_scores:
            if not self._has_written:  # all scores were reused, but a label or path may differ
                self.add_scores([], [])
            self._effects.coverage = self._store.export_files()

    def list_warnings(self) -> list[str]:
        """Return a warning for each effect of this command other than adding scores."""
        self._effects.absent_case_ids = self._list_absent_case_ids()
        return self._effects.list_warnings(self._runs.values(), self.stored_names.values())
