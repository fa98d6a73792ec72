"""Pin each metric's values on fixed inputs. A changed value requires a new metric version.

Results with equal metric versions are ranked together, so an unversioned change invalidates ranks.
"""

import numpy as np
import pytest

import blenderobj_eval as bo
from blenderobj_eval.geometry import poses
from blenderobj_eval.metrics.registry import METRICS
from tests.metrics.synthetic_predictions import FRAME_COUNT, render_prediction

# This maps (metric name, version) to the (expected value, absolute tolerance) of each column.
# The tolerances allow for numerical differences between CPUs.
PINNED_VALUES = {
    ("psnr", 1): {"psnr": (14.05591, 1e-4)},
    ("ssim", 1): {"ssim": (0.153184, 1e-5)},
    ("regions", 1): {
        "psnr_seen": (13.4901, 1e-3),
        "ssim_unseen": (0.20532, 1e-4),
        "psnr_objects": (8.63168, 1e-4),
        "coverage_seen": (0.43362, 1e-4),
        "coverage_never_seen": (0.2964, 1e-4),
    },
    ("time", 4): {
        "time_accuracy": (24 / 27, 1e-9),
        "time_error_frames": (9 / 27, 1e-9),
        "time_fitted_share": (1, 0),
        "time_measurable_share": (1, 0),
    },
    ("camera", 4): {
        "camera_accuracy": (11 / 27, 1e-9),
        "rotation_error_deg": (4.010, 0.02),
        "translation_error_m": (0.0980, 1e-3),
        "camera_fitted_share": (1, 0),
        "camera_measurable_share": (1, 0),
        "focal_ratio": (1, 0),
    },
    ("objects", 2): {
        "object_accuracy": (0.974, 0.015),
        "extra_objects": (0, 0),
        "object_measurable_share": (1, 0),
    },
    ("consistency", 1): {
        "consistency": (0.9896, 0.003),
        "object_consistency": (1, 0.01),
        "color_shift": (0.777, 0.02),
        "consistency_measurable_share": (1, 0),
    },
    ("success", 2): {"success": (0.472, 0.015)},
    ("flicker", 1): {"flicker": (0.6323, 1e-4)},
}


def predict_degraded_frames(case):
    """Render the target of `case` with noise, a time error of up to 2 frames and camera drift.

    Over the clip, the rotation error increases from 0° to 8° and the translation error decreases
    from 0.2 m to 0 m.
    """
    angles_rad = np.radians(np.linspace(0, 8, FRAME_COUNT))
    directions = np.stack([np.sin(angles_rad), np.cos(angles_rad), 0 * angles_rad], -1)
    orientations = poses.build_look_at_pose(np.zeros(3), directions)
    T_requested_actual = poses.invert_pose(orientations[0]) @ orientations
    T_requested_actual[:, 0, 3] = np.linspace(0.2, 0, FRAME_COUNT)
    frames = render_prediction(case, T_requested_actual, np.maximum(case.target.scene_frames, 2))
    noise = np.random.RandomState(0).normal(0, 6, frames.shape)
    return (frames + noise).clip(0, 255).astype(np.uint8)


@pytest.fixture(scope="module")
def result(backward_cases):
    """The result of every pinned metric for `predict_degraded_frames`."""
    metric_names = [metric_name for metric_name, _ in PINNED_VALUES]
    return bo.evaluate(backward_cases, predict_degraded_frames, metrics=metric_names)


@pytest.mark.slow
@pytest.mark.parametrize(("metric_name", "version"), PINNED_VALUES)
def test_metric_means_match_pinned_values_of_current_version(result, metric_name, version):
    assert METRICS[metric_name].version == version, "add the new version's values to PINNED_VALUES"
    for column_name, (expected_value, tolerance) in PINNED_VALUES[metric_name, version].items():
        assert result.means()[column_name] == pytest.approx(expected_value, abs=tolerance), (
            column_name
        )


def test_pinned_values_cover_every_metric_without_a_network():
    expected_names = {
        metric_name for metric_name, metric in METRICS.items() if not metric.uses_network
    }
    assert {metric_name for metric_name, _ in PINNED_VALUES} == expected_names


def test_protocol_settings_record_time_and_camera_tolerances(result):
    settings = result.header.protocol.settings
    assert settings["time"]["tolerance_frames"] == 1
    assert (settings["camera"]["limit_deg"], settings["camera"]["limit_m"]) == (5, 0.15)
