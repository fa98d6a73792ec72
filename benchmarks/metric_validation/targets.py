"""Define the range in which each degradation's scores must lie if the metrics are valid."""

import math
from dataclasses import dataclass

from benchmarks.metric_validation.degradations import COLOR_DEGRADATIONS, ZOOM_FACTOR
from benchmarks.metric_validation.rendering import ORBIT_OFFSET_DEG, TIME_OFFSET_FRAMES


@dataclass(frozen=True)
class TargetRange:
    min: float = -math.inf
    max: float = math.inf

    @classmethod
    def from_tolerance(cls, expected_value, tolerance):
        return cls(expected_value - tolerance, expected_value + tolerance)


_HIGH, _LOW, _VERY_LOW = TargetRange(min=0.9), TargetRange(max=0.35), TargetRange(max=0.15)
_ZERO = TargetRange(max=0.05)
_SUCCESS_RANGE_BY_RUN = {
    **dict.fromkeys(["codec", "stable", "rotated_2", *COLOR_DEGRADATIONS], _HIGH),
    "foreign_unseen_background": TargetRange(min=0.85),
    "bent": TargetRange(min=0.6),
    "rotated_4": TargetRange(0.55, 0.75),
    "rotated_8": TargetRange(0.2, 0.45),
    "orbited": TargetRange(0.2, 0.45),
    **dict.fromkeys(["invented", "objects_shuffled", "objects_tripled"], _LOW),
    **dict.fromkeys(["melted_background", "mirrored_background"], _LOW),
    **dict.fromkeys(["foreign_background", "flat_background", "frozen_background"], _VERY_LOW),
    **dict.fromkeys(["rotated_15", "late", "far_and_late", "zoomed"], _ZERO),
    **dict.fromkeys(["objects_removed", "other_scene", "noise", "gray"], _ZERO),
}


def _create_diagnostic_ranges(means_by_run):
    """Return the `TargetRange` of each checked column other than `success`, keyed by run name.

    These targets check that an error is attributed to its own column, and measured correctly.
    """
    flicker_by_run = {run_name: means["flicker"] for run_name, means in means_by_run.items()}
    no_estimate_ranges = {
        "camera_fitted_share": TargetRange(max=0.02),
        "time_fitted_share": TargetRange(max=0.02),
    }
    return {
        "codec": {"time_measurable_share": _HIGH, "camera_measurable_share": _HIGH},
        **{f"rotated_{angle_deg}": {"object_accuracy": _HIGH} for angle_deg in (2, 4, 8)},
        "invented": {
            "camera_accuracy": TargetRange(min=0.95),
            "time_accuracy": TargetRange(min=0.95),
        },
        "bent": {"time_accuracy": _HIGH},
        "blurred": {"flicker": TargetRange(min=flicker_by_run["invented"])},
        "zoomed": {
            "time_accuracy": TargetRange(min=0.95),
            "rotation_error_deg": TargetRange(max=1),
            "focal_ratio": TargetRange.from_tolerance(ZOOM_FACTOR, tolerance=0.03),
            "camera_accuracy": _ZERO,
        },
        "orbited": {
            "camera_accuracy": _ZERO,
            "rotation_error_deg": TargetRange.from_tolerance(ORBIT_OFFSET_DEG, tolerance=0.5),
            "time_accuracy": _HIGH,
        },
        "late": {
            "time_accuracy": _ZERO,
            "time_error_frames": TargetRange.from_tolerance(TIME_OFFSET_FRAMES, tolerance=0.5),
            "camera_accuracy": _HIGH,
        },
        "far_and_late": {"time_accuracy": _ZERO},
        "other_scene": no_estimate_ranges,
        "noise": no_estimate_ranges,
        "flickering": {
            "flicker": TargetRange(
                min=3 * max(flicker_by_run["invented"], flicker_by_run["stable"])
            )
        },
        "gray": {"flicker": TargetRange(min=flicker_by_run["flickering"])},
    }


def create_target_ranges(means_by_run, rig):
    """Return the `TargetRange` of each checked mean on `rig`, keyed by run name and then column.

    Some bounds are relative to the measured mean of another run, which is read from `means_by_run`.
    """
    success_range_by_run = dict(_SUCCESS_RANGE_BY_RUN)
    below_bent = TargetRange(max=means_by_run["bent"]["success"])
    success_range_by_run["blobs"] = below_bent
    if rig == "orbit":  # a target of the other rig starts at the source's camera
        success_range_by_run |= {"warp": below_bent, "source_background": _VERY_LOW}
        success_range_by_run |= {"retime": _ZERO, "copy": _ZERO}
    if "vae" in means_by_run:
        success_range_by_run["vae"] = _HIGH
    ranges_by_run = {name: {"success": bounds} for name, bounds in success_range_by_run.items()}
    for run_name, ranges_by_column in _create_diagnostic_ranges(means_by_run).items():
        ranges_by_run[run_name] = ranges_by_run.get(run_name, {}) | ranges_by_column
    return ranges_by_run


def list_missed_targets(means_by_run, rig):
    """Return a message for each mean in `means_by_run` that is None or outside its target range."""
    messages = []
    for run_name, ranges_by_column in create_target_ranges(means_by_run, rig).items():
        for column, expected_range in ranges_by_column.items():
            actual_mean = means_by_run[run_name][column]
            if actual_mean is None or not expected_range.min <= actual_mean <= expected_range.max:
                messages.append(
                    f"{run_name}: {column} is {actual_mean}, expected {expected_range.min:g} to {expected_range.max:g}"
                )
    return messages
