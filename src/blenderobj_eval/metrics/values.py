"""The values that metrics produce, and the settings that results record for them."""

import math
from collections.abc import Iterable, Mapping

MetricSettings = dict[str, str | int | float]  # one metric's settings
ValuesByColumn = dict[str, float | None]  # keys are column names; None is a missing value

# A metric has this setting if it was computed from estimated depth.
ESTIMATED_DEPTH_SETTING: MetricSettings = {"depth": "estimated"}
MAX_ABSOLUTE_VALUE = 1e30  # the limit on a metric value, so that sums of squares stay finite
SAMPLED_FRAMES_KEY = "sampled_frames"  # the number of frames that a sampled metric measures
SAMPLE_OFFSET_KEY = "sample_offset"  # unset if those frames were the midpoints of their intervals
FRAME_STEP_KEY = "frame_step"  # every metric has this setting, unless the frame step is 1


def list_estimated_depth_metrics(settings: Mapping[str, MetricSettings]) -> list[str]:
    """Return the names of the metrics in `settings` that were computed from estimated depth."""
    return [name for name in settings if ESTIMATED_DEPTH_SETTING.items() <= settings[name].items()]


def is_lossless(protocol: str) -> bool:
    """Return whether `protocol` scores against a clip's lossless video instead of its mp4."""
    return protocol != "camxtime"


def compute_mean(values: Iterable[float | None]) -> float | None:
    """Return the mean of the `values` that are not None, or None if there are no such values.

    The summation is exactly rounded, so the result does not depend on the order of `values`.
    """
    present_values = [value for value in values if value is not None]
    return math.fsum(present_values) / len(present_values) if present_values else None
