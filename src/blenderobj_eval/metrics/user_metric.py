"""User-defined metrics. A report reads only their stored settings, and runs no user code."""

import math
import re
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, Literal, get_args

from ..dataset.case import Case
from ..errors import UsageError, check_choice, format_user_exception
from ..networks.function_network import FunctionNetwork
from ..storage.video import Video
from .code_fingerprint import compute_fingerprint
from .definition import Column, FrameSeries, Metric, MetricSetup
from .frame_context import PredictedFrame
from .values import MAX_ABSOLUTE_VALUE, MetricSettings, ValuesByColumn

MetricGranularity = Literal["frame", "sampled_frame", "case"]

# Both values are greater than those of every built-in metric, so user metrics sort last.
_USER_METRIC_SORT_POSITION = 1000
_FIRST_RANKING_PRIORITY = 9

_FUNCTION_LOCK = threading.Lock()  # a user's function need not be thread-safe


def is_user_metric(settings: MetricSettings) -> bool:
    """Return whether the stored `settings` belong to a `bo.Metric`."""
    return "higher_is_better" in settings


def receives_case(settings: MetricSettings) -> bool:
    """Return whether the metric with `settings` is passed the `Case`, which includes captions."""
    return settings.get("per") == "case"


def create_display_definition(
    name: str, settings: MetricSettings, user_metric_index: int = 0
) -> Metric:
    """Return a display-only `Metric` for the user metric `name`, built from its stored `settings`.

    The result has a column, but no function that computes it. `user_metric_index` is the metric's
    index among the user metrics. Each index has a distinct ranking priority, because values in
    different units must not be averaged.
    """
    column = Column(
        name=name,
        title=name,
        description="A user-defined metric.",
        better="higher" if settings["higher_is_better"] == "yes" else "lower",
        decimals=4,
        bounds=(-math.inf, math.inf),
        table_name="leaderboard",
        ranking_priority=_FIRST_RANKING_PRIORITY + user_metric_index,
    )
    return Metric(name, version=0, position=_USER_METRIC_SORT_POSITION, columns=[column])


@dataclass(frozen=True)
class UserMetric:
    """A user-defined metric, for `evaluate(metrics=[…])` or `--metrics module:NAME`.

    Args:
        name: The name of the metric and of its column: a letter, followed by up to 39 letters,
            digits or underscores.
        function: Called as `function(prediction, ground_truth)` with copies of two uint8 frames of
            shape (height, width, 3). It returns a number within ±1e30, or None for no value.
        higher_is_better: Whether a higher value is a better prediction.
        per: "frame" calls `function` for every frame, and "sampled_frame" for 12 frames of each
            case. "case" calls `function(prediction, ground_truth, case)` once for each case, with
            two uint8 videos of shape (frames, height, width, 3) and the `Case`.
        version: Increment it whenever the values would change. With None, stored scores are never
            reused, and a fingerprint of the code of `function` identifies the metric.
        network: If True, `function` takes two uint8 tensors of shape (batch, height, width, 3) on
            the scoring device, and returns a tensor of shape (batch,).

    Raises:
        BlenderObjError: An argument is invalid, or `network=True` is combined with `per="case"`.
    """

    name: str
    function: Callable[..., Any]
    _: KW_ONLY
    higher_is_better: bool
    per: MetricGranularity = "frame"
    version: int | None = None
    network: bool = False
    _settings: MetricSettings = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        if not (isinstance(self.name, str) and re.fullmatch(r"[^\W\d_]\w{0,39}", self.name)):
            raise UsageError(
                "a metric's name must be a letter followed by up to 39 letters, digits or "
                f"underscores, but name={self.name!r}"
            )
        if not callable(self.function):
            raise UsageError(
                f"the metric {self.name} requires a callable, but function={self.function!r:.60}"
            )
        check_choice("higher_is_better", self.higher_is_better, (True, False))
        check_choice("per", self.per, get_args(MetricGranularity))
        check_choice("network", self.network, (True, False))
        if self.network and self.per == "case":
            raise UsageError('network=True needs per="frame" or per="sampled_frame", not "case"')
        if not isinstance(self.version, int | None):
            raise UsageError(f"version must be an integer or None, not {self.version!r}")
        # Fingerprint the function now, before its source file can be edited.
        object.__setattr__(self, "_settings", self._create_settings())

    def _create_settings(self) -> MetricSettings:
        higher_is_better = "yes" if self.higher_is_better else "no"
        settings: MetricSettings = {"higher_is_better": higher_is_better, "per": self.per}
        if self.version is None:
            settings["code"] = compute_fingerprint(self.function)
        return settings

    def _call_function(self, input_description: str, *arguments: Any) -> ValuesByColumn:
        """Call `function(*arguments)` and validate its result. Errors cite `input_description`."""
        try:
            with _FUNCTION_LOCK:
                result = self.function(*arguments)
        except (Exception, SystemExit) as error:
            cause = format_user_exception(error)
            message = f"the metric {self.name} failed on {input_description} ({cause})"
            raise UsageError(message) from error
        if result is None:
            return {self.name: None}
        with suppress(TypeError, ValueError, RuntimeError, OverflowError):
            if not isinstance(result, str | bytes) and abs(float(result)) <= MAX_ABSOLUTE_VALUE:
                return {self.name: float(result)}
        if shape := getattr(result, "shape", None):
            result_text = f"an array of shape {tuple(shape)}"
        else:
            result_text = " ".join(repr(result).split())
        raise UsageError(
            f"the metric {self.name} returned {result_text:.60} on {input_description}; "
            f"return one number within ±{MAX_ABSOLUTE_VALUE:g}, or None for no value"
        )

    def _measure_frame(self, prediction: PredictedFrame) -> ValuesByColumn:
        """Call `function` on copies of both images, because other metrics read the originals."""
        frame = prediction.ground_truth
        input_description = f"frame {frame.index} of {prediction.case_id}"
        return self._call_function(input_description, prediction.image.copy(), frame.image.copy())

    def _measure_case(self, prediction: Video, ground_truth: Video, case: Case) -> ValuesByColumn:
        """Call `function` on copies of both videos, because other metrics read the originals."""
        return self._call_function(case.id, prediction.copy(), ground_truth.copy(), case)

    def _load_network(self, setup: MetricSetup, device: str) -> FunctionNetwork:
        return FunctionNetwork(self.name, self.function, device)

    def _list_hints(self, series: FrameSeries) -> list[str]:
        """Return a hint if this metric's values in `series` are None for some frames, but not all."""
        frame_values = series.get(self.name, [])
        if 0 < frame_values.count(None) < len(frame_values):
            return [f"{self.name} is None for some frames, so its value covers only the others"]
        return []

    def create_definition(self) -> Metric:
        """Convert this metric for the scoring pipeline.

        Returns:
            A definition of the same type as those of the built-in metrics.
        """
        definition = replace(
            create_display_definition(self.name, self._settings),
            version=self.version or 0,
            create_setup=lambda options: MetricSetup(self._settings, min_side_px=1),
            is_sampled=self.per == "sampled_frame",
            is_cacheable=self.version is not None,
            list_hints=self._list_hints,
        )
        if self.network:
            return replace(definition, load_network=self._load_network)
        if self.per == "case":
            return replace(definition, measure_case=self._measure_case)
        return replace(definition, measure_frame=self._measure_frame)
