"""Open a run whose predictions come from a function or a mapping."""

import hashlib
from collections.abc import Callable, Mapping
from typing import Any

from ..dataset.case import Case
from ..errors import DataError, ItemError, collect_errors
from ..formatting import format_error_list, format_list
from ..results.schema import NameOrigin
from ..runs.metadata import RunMetadata
from ..storage.frame_files import FrameArray, Prediction
from .arrays import convert_to_video
from .options import ScoreOptions
from .run import CaseScope, PredictionFormat, Run

PredictionSource = Callable[[Case], Any] | Mapping[str, Any]

# Scoring aborts if this number of predictions are invalid before the first valid prediction.
_MAX_INITIAL_FAILURE_COUNT = 3


def _select_predicted_case_ids(
    prediction_source: PredictionSource, options: ScoreOptions, scope: CaseScope
) -> set[str]:
    """Return the ids of the cases in `scope` that `prediction_source` predicts.

    A missing case raises a DataError, unless `options.allow_missing` is set and at least one case
    has a prediction.
    """
    if callable(prediction_source):
        return set(scope.references)
    missing_case_ids = [case_id for case_id in scope.references if case_id not in prediction_source]
    if len(missing_case_ids) == len(scope.references) or (
        missing_case_ids and not options.allow_missing
    ):
        if len(missing_case_ids) == len(scope.references):
            fix = "none of its keys is the id of a selected case, so pass {case.id: frames}"
        else:
            fix = "filter the dataset, or pass allow_missing=True"
        raise DataError(
            None, f"predictions has no entry for {format_list(missing_case_ids)}; {fix}"
        )
    return set(scope.references) - set(missing_case_ids)


def open_memory_run(
    prediction_source: PredictionSource,
    name: str,
    name_origin: NameOrigin,
    run_metadata: RunMetadata,
    value_range: tuple[float, float] | None,
    options: ScoreOptions,
    scope: CaseScope,
) -> Run:
    """Return the run whose predictions come from `prediction_source`.

    `value_range` is the pair of values of black and white in float frames. The first valid
    prediction is computed eagerly, to determine the frame size and the frame step.
    """
    case_ids = _select_predicted_case_ids(prediction_source, options, scope)
    fit = options.fit[0] if options.fit else None
    prediction_format = PredictionFormat(fit, scope.dataset.frame_step)
    initial_prediction_by_case_id: dict[str, Prediction | ItemError] = {}

    def predict_case(case: Case) -> Prediction | ItemError:
        """Return the validated uint8 prediction for `case`, or the validation error."""
        if case.id in initial_prediction_by_case_id:
            return initial_prediction_by_case_id.pop(case.id)
        frames = (
            prediction_source(case.copy_without_cache())
            if callable(prediction_source)
            else prediction_source[case.id]
        )
        errors: list[ItemError] = []
        with collect_errors(errors, f"the prediction for {case.id}"):
            video = convert_to_video(frames, value_range)
            frame_count, height, width, _ = video.shape
            prediction = FrameArray(video, hashlib.sha256(video.data).hexdigest())
            return prediction_format.accept_prediction(
                prediction, (width, height), frame_count, case, scope.references[case.id]
            )
        return errors[0]

    case_errors: list[ItemError] = []
    for case in scope.shard:
        if case.id not in case_ids:
            continue
        previous_error_count = len(case_errors)
        with collect_errors(case_errors):
            case.compute_identity()  # verifies checksums, before the model reads the input
        if len(case_errors) == previous_error_count:
            initial_prediction_by_case_id[case.id] = predict_case(case)
        if (
            prediction_format.is_determined
            or len(initial_prediction_by_case_id) == _MAX_INITIAL_FAILURE_COUNT
        ):
            break
    if not prediction_format.is_determined:
        errors = [*initial_prediction_by_case_id.values(), *case_errors]
        raise DataError(
            None, format_error_list("nothing was scored, because of these errors", errors)
        )
    return Run(name, name_origin, None, run_metadata, prediction_format, case_ids, predict_case)
