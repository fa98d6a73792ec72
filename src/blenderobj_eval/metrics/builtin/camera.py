"""Camera accuracy: compare the camera estimated from a predicted frame with the requested camera."""

import math
from itertools import compress
from typing import Any

from ...dataset import layout
from ...geometry import poses
from ..definition import (
    Column,
    FrameSeries,
    Metric,
    MetricOptions,
    MetricSetup,
    create_accuracy_column,
    create_error_column,
    create_fraction_column,
)
from ..frame_context import PredictedFrame
from ..presentation import FrameCheck, MetricPresentation
from ..strictness import compute_accuracy, count_passed_levels
from ..values import MetricSettings, ValuesByColumn, compute_mean

ROTATION_TOLERANCE_DEG = 5.0
TRANSLATION_TOLERANCE_M = 0.15
RELATIVE_FOCAL_LENGTH_TOLERANCE = 0.1

_AVERAGED_SERIES_KEYS = (
    "camera_accuracy",
    "rotation_error_deg",
    "translation_error_m",
    "focal_ratio",
)


def _create_setup(options: MetricOptions) -> MetricSetup:
    settings: MetricSettings = {
        "limit_deg": ROTATION_TOLERANCE_DEG,
        "limit_m": TRANSLATION_TOLERANCE_M,
        "limit_focal": RELATIVE_FOCAL_LENGTH_TOLERANCE,
    }
    return MetricSetup(settings)


def _get_focal_length_scale_range(settings: MetricSettings) -> tuple[float, float] | None:
    """Return the (min, max) ratio of estimated to requested focal length that counts as correct.

    Return None if `settings` has no focal length tolerance.
    """
    tolerance = float(settings.get("limit_focal", 0))
    return (1 - tolerance, 1 + tolerance) if tolerance else None


def _measure_frame(prediction: PredictedFrame) -> dict[str, Any]:
    """Estimate the camera of `prediction`, and return its errors against the requested camera."""
    from ..estimation.camera import estimate_camera, is_camera_measurable

    T_world_requested = prediction.ground_truth.T_world_camera
    is_measurable = prediction.ground_truth.get_cached(
        is_camera_measurable, ROTATION_TOLERANCE_DEG, TRANSLATION_TOLERANCE_M
    )
    estimate = prediction.get_cached(estimate_camera) if is_measurable else None
    rotation_error_deg = translation_error_m = focal_length_scale = estimated_position_m = None
    level_count = 0 if is_measurable else None
    if estimate is not None:
        T_world_estimated, focal_length_scale = estimate.T_world_camera, estimate.focal_length_scale
        rotation_error_deg = float(
            poses.compute_rotation_angle_deg(T_world_requested, T_world_estimated)
        )
        translation_error_m = float(poses.compute_baseline_m(T_world_requested, T_world_estimated))
        estimated_position_m = T_world_estimated[:3, 3].tolist()
        level_count = min(
            count_passed_levels(rotation_error_deg, ROTATION_TOLERANCE_DEG),
            count_passed_levels(translation_error_m, TRANSLATION_TOLERANCE_M),
            count_passed_levels(abs(focal_length_scale - 1), RELATIVE_FOCAL_LENGTH_TOLERANCE),
        )
    return {
        "camera_accuracy": compute_accuracy(level_count),
        "camera_levels": level_count,
        "camera_measurable": is_measurable,
        "rotation_error_deg": rotation_error_deg,
        "translation_error_m": translation_error_m,
        "focal_ratio": focal_length_scale,
        "position_asked_m": T_world_requested[:3, 3].tolist(),
        "position_shown_m": estimated_position_m,
    }


def _aggregate_series(series: FrameSeries) -> ValuesByColumn:
    """Average `series`. A failed estimate counts as incorrect, and is excluded from mean errors."""
    measurable_errors_deg = compress(series["rotation_error_deg"], series["camera_measurable"])
    return {
        **{key: compute_mean(series[key]) for key in _AVERAGED_SERIES_KEYS},
        "camera_fitted_share": compute_mean(
            error_deg is not None for error_deg in measurable_errors_deg
        ),
        "camera_measurable_share": compute_mean(series["camera_measurable"]),
    }


def _describe_settings(settings: MetricSettings) -> str:
    tolerance_text = (
        f"within {float(settings['limit_deg']):g}° and {float(settings['limit_m']):g} m"
    )
    focal_length_tolerance = settings.get("limit_focal")
    if focal_length_tolerance:
        tolerance_text += f", focal length within {float(focal_length_tolerance):.0%}"
    return f"camera accuracy ({tolerance_text}, without trajectory alignment)"


METRIC = Metric(
    name="camera",
    version=4,
    position=60,
    columns=[
        create_accuracy_column(
            "camera_accuracy",
            "Camera accuracy",
            "The fraction of measurable frames whose estimated camera pose and focal length are "
            "within tolerance of the requested ones.",
        ),
        create_error_column(
            "rotation_error_deg",
            "Rotation error (°)",
            "The rotation angle between the estimated and the requested camera pose.",
            tolerance_key="limit_deg",
        ),
        create_error_column(
            "translation_error_m",
            "Translation error (m)",
            "The distance between the estimated and the requested camera position.",
            tolerance_key="limit_m",
            decimals=3,
        ),
        Column(
            "focal_ratio",
            "Focal ratio",
            "The estimated focal length divided by the requested one. 1 is correct, and a higher "
            "value is zoomed in.",
            better=None,
            decimals=2,
            bounds=(0, math.inf),
            table_name="errors",
            get_tolerance_range=_get_focal_length_scale_range,
        ),
        create_fraction_column(
            "camera_fitted_share",
            "Camera fitted",
            "The fraction of measurable frames for which a camera pose could be estimated. The "
            "other frames count as incorrect, and are excluded from the mean errors.",
            table_name="errors",
        ),
        create_fraction_column(
            "camera_measurable_share",
            "Camera measurable",
            "The fraction of sampled frames whose ground-truth image determines the camera pose. "
            "Only these frames are scored.",
        ),
    ],
    measure_frame=_measure_frame,
    detail_keys=["camera_levels", "camera_measurable", "position_asked_m", "position_shown_m"],
    aggregate_series=_aggregate_series,
    create_setup=_create_setup,
    describe_settings=_describe_settings,
    required_files=[layout.DEPTH_FILE],
    optional_files=[layout.INSTANCES_FILE, layout.OBJECT_POSES_FILE],
    is_sampled=True,
    presentation=MetricPresentation(
        method=(
            "The camera pose and the focal length are estimated from each sampled frame by direct "
            "image alignment. Ground-truth depth lifts ground-truth pixels to 3D points, and the "
            "pose is optimized until their colors match the predicted frame. Both images are "
            "blurred, from coarse to fine, so that a hallucinated texture has little effect. The "
            "search starts at the requested camera, and then tries the source camera, nearby "
            "poses, and PnP on SIFT matches. If the background is uninformative, the object "
            "silhouettes determine the pose. The estimate is compared with the requested camera "
            "in world coordinates, with no trajectory alignment and no scale fit. A frame whose "
            "best alignment has too little mutual information is a miss."
        ),
        frame_check=FrameCheck(
            title="Camera",
            accuracy_key="camera_accuracy",
            estimate_key="rotation_error_deg",
            measurable_key="camera_measurable",
            level_key="camera_levels",
        ),
        camera_position_key="position_shown_m",
    ),
)
