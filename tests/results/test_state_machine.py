"""Compare the results directory with a dictionary model after random command sequences."""

import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import blenderobj_eval as bo
from blenderobj_eval.report.comparison import compare_results
from blenderobj_eval.results import store
from tests.killing import wait_until
from tests.results.clips import CASE_IDS, make_gray_clip, read_csv, read_summary, write_gray_clips

NO_VALUE_GRAY_LEVEL = 0  # the error metric returns None for a prediction of this gray level
# Shrinking a failure takes minutes; remove `phases` to get a minimal sequence.
HYPOTHESIS_SETTINGS = settings(max_examples=20, stateful_step_count=25, phases=[Phase.generate])
case_id_strategy = st.sampled_from(CASE_IDS)
gray_levels_strategy = st.dictionaries(
    case_id_strategy, st.sampled_from([NO_VALUE_GRAY_LEVEL, 10, 20, 35]), min_size=1
)
name_and_step_strategy = st.tuples(st.sampled_from(["a", "b"]), st.sampled_from([None, 1, 2]))
overwrite_strategy = st.sampled_from([False, False, False, True])


def make_error_metric(scale):
    """Return a metric that is `scale` times the absolute gray-level error of the first pixel."""

    def compute_error(prediction, ground_truth):
        gray_level = int(prediction[0, 0, 0])
        return (
            None
            if gray_level == NO_VALUE_GRAY_LEVEL
            else scale * abs(gray_level - int(ground_truth[0, 0, 0]))
        )

    return bo.Metric("error", compute_error, higher_is_better=False)


class ResultsStateMachine(RuleBasedStateMachine):
    """A state machine that runs commands on a results directory and tracks the expected scores."""

    def __init__(self):
        super().__init__()
        self.temporary_directory = Path(tempfile.mkdtemp())
        self.project_directory = self.temporary_directory / "project"
        self.ground_truth_gray_levels = dict.fromkeys(CASE_IDS, 1)
        self.metric_scale = 1
        self.file_gray_levels = {}
        write_gray_clips(self.project_directory / "ground_truth", self.ground_truth_gray_levels)
        # Each key is (run name, case id). Each value is (predicted gray level, ground-truth gray
        # level, metric scale, whether the prediction was read from a file).
        self.scores = {}
        self.step_by_run = {}

    def teardown(self):
        shutil.rmtree(self.temporary_directory)

    @property
    def results_directory(self):
        return self.project_directory / "results"

    def compute_expected_values(self):
        return {
            key: None if level == NO_VALUE_GRAY_LEVEL else scale * abs(level - ground_truth_level)
            for key, (level, ground_truth_level, scale, _) in self.scores.items()
        }

    def run_evaluation(
        self,
        run_name,
        gray_levels,
        prediction_source,
        overwrite,
        failing_case_id=None,
        **run_arguments,
    ):
        """Call `evaluate`, and apply the expected deletions and insertions to `self.scores`.

        `prediction_source` is passed to `evaluate`, and predicts the gray level that `gray_levels`
        has for each case id. It must raise a ZeroDivisionError on `failing_case_id`, if one is
        given. `run_name` is the name under which the scores are expected to be stored.
        """
        is_directory = isinstance(prediction_source, Path)
        outdated_keys = {
            key
            for key, (level, *_, is_from_file) in self.scores.items()
            if is_directory and is_from_file and key[0] == run_name
            if self.file_gray_levels.get(key[1], level) != level
        }
        conflicting_keys = {
            key
            for key, (_, ground_truth_level, scale, _) in self.scores.items()
            if scale != self.metric_scale
            or (
                ground_truth_level != self.ground_truth_gray_levels[key[1]]
                and not (key[0] == run_name and key[1] in gray_levels)
            )
        } - outdated_keys
        dataset = bo.open_dataset(self.project_directory / "ground_truth").filter(
            where=lambda case: case.id in gray_levels
        )
        options = {
            "metrics": make_error_metric(self.metric_scale),
            "out": self.results_directory,
            "overwrite": overwrite,
        }
        if conflicting_keys and not overwrite:
            with pytest.raises(bo.BlenderObjError, match="incompatible scores"):
                bo.evaluate(dataset, prediction_source, **run_arguments, **options)
            return
        if failing_case_id:
            with pytest.raises(ZeroDivisionError):
                bo.evaluate(dataset, prediction_source, **run_arguments, **options)
        else:
            bo.evaluate(dataset, prediction_source, **run_arguments, **options)
        self.scores = {
            key: score
            for key, score in self.scores.items()
            if key not in outdated_keys | conflicting_keys
            and score[1] == self.ground_truth_gray_levels[key[1]]
        }
        for case_id, level in gray_levels.items():
            if case_id != failing_case_id:
                self.scores[run_name, case_id] = (
                    level,
                    self.ground_truth_gray_levels[case_id],
                    self.metric_scale,
                    is_directory,
                )
        self.step_by_run[run_name] = run_arguments.get("step")

    @staticmethod
    def make_run_name_and_arguments(name_and_step):
        name, step = name_and_step
        return (name if step is None else f"{name}/step{step}"), {"name": name, "step": step}

    @rule(
        name_and_step=name_and_step_strategy,
        gray_levels=gray_levels_strategy,
        overwrite=overwrite_strategy,
    )
    def evaluate_named_run(self, name_and_step, gray_levels, overwrite):
        run_name, run_arguments = self.make_run_name_and_arguments(name_and_step)
        prediction_source = {
            case_id: make_gray_clip(level) for case_id, level in gray_levels.items()
        }
        self.run_evaluation(run_name, gray_levels, prediction_source, overwrite, **run_arguments)

    @rule(gray_levels=gray_levels_strategy, overwrite=overwrite_strategy)
    def evaluate_unnamed_run(self, gray_levels, overwrite):
        candidate_names = ("model", *(f"model-{index}" for index in range(2, 99)))
        run_name = next(
            name for name in candidate_names if name not in {key[0] for key in self.scores}
        )
        self.run_evaluation(
            run_name, gray_levels, lambda case: make_gray_clip(gray_levels[case.id]), overwrite
        )

    @rule(name_and_step=name_and_step_strategy, level=st.sampled_from([11, 12]))
    def evaluate_model_that_fails_on_second_case(self, name_and_step, level):
        run_name, run_arguments = self.make_run_name_and_arguments(name_and_step)
        expected_value = self.metric_scale * abs(level - self.ground_truth_gray_levels[CASE_IDS[0]])

        def is_first_score_saved():
            try:
                scores = store.read_results(self.results_directory).scores
            except bo.BlenderObjError:
                return False
            values = {(score.run, score.case_id): score.values["error"] for score in scores}
            return values.get((run_name, CASE_IDS[0])) == expected_value

        def predict_case(case):
            if case.id == CASE_IDS[0]:
                return make_gray_clip(level)
            wait_until(is_first_score_saved, "the first score is saved", timeout_s=20)
            raise ZeroDivisionError

        gray_levels = dict.fromkeys(CASE_IDS[:2], level)
        self.run_evaluation(
            run_name,
            gray_levels,
            predict_case,
            overwrite=False,
            failing_case_id=CASE_IDS[1],
            **run_arguments,
        )

    @rule(
        name_and_step=name_and_step_strategy,
        gray_levels=gray_levels_strategy,
        overwrite=overwrite_strategy,
    )
    def score_directory(self, name_and_step, gray_levels, overwrite):
        run_name, run_arguments = self.make_run_name_and_arguments(name_and_step)
        self.file_gray_levels |= gray_levels
        directory = write_gray_clips(self.project_directory / "predictions", gray_levels)
        self.run_evaluation(run_name, gray_levels, directory, overwrite, **run_arguments)

    @precondition(lambda self: self.file_gray_levels)
    @rule()
    def delete_predictions(self):
        shutil.rmtree(self.project_directory / "predictions")
        self.file_gray_levels = {}

    @precondition(lambda self: self.scores)
    @rule(data=st.data())
    def drop_run(self, data):
        run_name = data.draw(st.sampled_from(sorted({key[0] for key in self.scores})))
        store.drop_runs(self.results_directory, [run_name])
        self.scores = {key: value for key, value in self.scores.items() if key[0] != run_name}

    @precondition(lambda self: len(self.scores) > 3)
    @rule()
    def toggle_metric_scale(self):
        self.metric_scale = 3 - self.metric_scale

    @precondition(lambda self: len(self.scores) > 3)
    @rule(case_id=case_id_strategy)
    def toggle_ground_truth_gray_level(self, case_id):
        self.ground_truth_gray_levels[case_id] = 3 - self.ground_truth_gray_levels[case_id]
        write_gray_clips(
            self.project_directory / "ground_truth",
            {case_id: self.ground_truth_gray_levels[case_id]},
        )

    @precondition(lambda self: self.scores)
    @rule(with_hidden_files=st.booleans())
    def copy_project(self, with_hidden_files):
        ignore_function = None if with_hidden_files else shutil.ignore_patterns(".*")
        destination = Path(tempfile.mkdtemp(dir=self.temporary_directory)) / "project"
        self.project_directory = shutil.copytree(
            self.project_directory, destination, ignore=ignore_function
        )

    @precondition(lambda self: self.step_by_run)
    @invariant()
    def check_database_and_exported_files_have_expected_scores(self):
        expected_values = self.compute_expected_values()
        json_path = self.results_directory / "results.json"
        json_copy_path = shutil.copy(json_path, self.temporary_directory / "alone.json")
        for path in (self.results_directory, json_copy_path):
            scores = store.read_results(path).scores
            assert {
                (score.run, score.case_id): score.values["error"] for score in scores
            } == expected_values
        score_records = json.loads(json_path.read_bytes())["scores"]
        assert {
            (record["run"], record["case_id"]): record["values"]["error"]
            for record in score_records
        } == expected_values
        rows = read_csv(self.results_directory / "cases.csv")
        assert len(rows) == len(score_records) == len(expected_values)
        assert {
            (row["run"], row["case_id"]): float(row["error"]) if row["error"] else None
            for row in rows
        } == expected_values
        assert len({scale for _, _, scale, _ in self.scores.values()}) <= 1

    def list_final_run_names(self):
        """Return the names of the scored runs, except step 1 of a model that also has step 2."""
        run_names = {run_name for run_name, _ in self.scores}
        return {
            run_name
            for run_name in run_names
            if not (self.step_by_run[run_name] == 1 and f"{run_name[:-1]}2" in run_names)
        }

    @precondition(lambda self: self.scores)
    @invariant()
    def check_ranking_uses_common_cases(self):
        expected_values = self.compute_expected_values()
        run_names = self.list_final_run_names()
        summary = read_summary(self.results_directory)
        common_case_ids = [
            case_id
            for case_id in CASE_IDS
            if all((run_name, case_id) in expected_values for run_name in run_names)
        ]
        run_names_with_values = [
            run_name
            for run_name in run_names
            if any(expected_values[run_name, case_id] is not None for case_id in common_case_ids)
        ]
        common_case_ids = [
            case_id
            for case_id in common_case_ids
            if all(
                expected_values[run_name, case_id] is not None for run_name in run_names_with_values
            )
        ]
        if not (common_case_ids and run_names_with_values):
            assert not any(row["run_rank"] for row in summary.values())
            return
        expected_mean_by_run = dict.fromkeys(run_names, np.inf)
        expected_mean_by_run |= {
            run_name: np.mean([expected_values[run_name, case_id] for case_id in common_case_ids])
            for run_name in run_names_with_values
        }
        expected_rank_by_run = {
            run_name: 1 + sum(other_mean < mean for other_mean in expected_mean_by_run.values())
            for run_name, mean in expected_mean_by_run.items()
        }
        assert {
            run_name: int(row["run_rank"]) for run_name, row in summary.items() if row["run_rank"]
        } == expected_rank_by_run
        assert {
            run_name: float(summary[run_name]["error"] or "inf") for run_name in run_names
        } == pytest.approx(expected_mean_by_run)
        comparison = compare_results(
            {self.results_directory: store.read_results(self.results_directory)}
        )
        report_ranks = comparison.compute_ranks(np.ones(len(comparison.cases), np.bool_))
        assert (
            dict(zip((run.info.name for run in comparison.runs), report_ranks, strict=True))
            == expected_rank_by_run
        )


@pytest.mark.slow
@pytest.mark.parametrize("min_append_bytes", [1, 1 << 20])
def test_results_match_reference_model_for_any_command_sequence(monkeypatch, min_append_bytes):
    monkeypatch.setattr(store, "_MIN_APPEND_FILE_BYTES", min_append_bytes)
    monkeypatch.setattr(store, "_MAX_APPENDED_FRACTION", 1000)
    run_state_machine_as_test(ResultsStateMachine, settings=HYPOTHESIS_SETTINGS)
