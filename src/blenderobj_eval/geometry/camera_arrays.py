"""Validate the pose and intrinsic matrices of a user's file.

In each function, `path` is the file and `key` is the array's name in it. Both are used only in
error messages.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import DataError
from ..image_types import ImageSize
from . import intrinsics, poses
from .poses import FloatArray, Poses

_LOWER_TRIANGLE_TOLERANCE = 1e-6
_MAX_SKEW_FRACTION = 1e-4  # of the focal length
# Intrinsics that were divided by the image size have a principal point of about (0.5, 0.5).
_MAX_NORMALIZED_PRINCIPAL_POINT = 1.0
# The maximum offset of the principal point from the image center, as a fraction of the image size.
# It is smaller if the file doesn't declare the image size, which the offset is then evidence of.
_MAX_CENTER_OFFSET_WITH_DECLARED_SIZE = 0.2
_MAX_CENTER_OFFSET = 0.05
_MAX_FIELD_OF_VIEW_DEG = 160
_SIZE_ROUNDING_TOLERANCE_PX = 1


def _describe_nonrigid_matrices(T: Poses) -> str:
    """Return the probable reason why the finite matrices `T` are not rigid, with its fix."""
    tolerance = poses.ROUNDING_TOLERANCE
    if not poses.find_rigidity_violation(T.swapaxes(1, 2), tolerance):
        return "the matrices are transposed; put the translation in the last column"
    R = T[:, :3, :3]
    axis_lengths = np.linalg.norm(R, axis=1)
    if np.abs(axis_lengths - 1).max() > tolerance and axis_lengths.min() > 0:
        unit_R = R / axis_lengths[:, None]
        if np.allclose(unit_R.swapaxes(1, 2) @ unit_R, np.eye(3), atol=tolerance):
            scale = axis_lengths.flat[np.abs(axis_lengths - 1).argmax()]
            return f"the rotations include a scale of {scale:.4g}; normalize their columns"
    if (np.linalg.det(R) < 0).all():
        return "the matrices are left-handed; convert them to a right-handed world and camera"
    return "provide rigid poses with at least four decimals"


def parse_poses(
    path: Path, key: str, value: Any, tolerance: float = poses.ROUNDING_TOLERANCE
) -> Poses:
    """Return `value` as rigid matrices of the shape (frames, 4, 4), in an unchanged convention.

    Each item of `value` is a 4×4 or 3×4 matrix, which may be flattened in row-major order. A
    rotation whose rounding error is within `tolerance` is orthonormalized.
    """
    expectation = f"{key} must give a 4×4 or 3×4 matrix for each frame"
    try:
        array = np.array(value, np.float64)
    except (TypeError, ValueError, OverflowError):
        raise DataError(path, f"{expectation}, of numbers and with one shape") from None
    if array.shape[1:] not in ((4, 4), (3, 4), (16,), (12,)) or not len(array):
        raise DataError(path, f"{expectation}, but has the shape {array.shape}")
    rows = array.reshape(len(array), -1, 4)
    T = np.tile(np.eye(4), (len(array), 1, 1))
    T[:, : rows.shape[1]] = rows
    if violation := poses.find_rigidity_violation(T, tolerance):
        fix = _describe_nonrigid_matrices(T) if np.isfinite(T).all() else "provide finite poses"
        raise DataError(path, f"{key} of {violation}: {fix}")
    return poses.orthonormalize_pose(T) if poses.find_rigidity_violation(T) else T


def parse_intrinsics(path: Path, key: str, array: NDArray[Any], frame_count: int) -> FloatArray:
    """Return the validated intrinsics in `array`, with the shape (`frame_count`, 3, 3).

    `array` is a single 3×3 matrix in pixels, or one such matrix per frame.
    """
    if array.shape not in ((3, 3), (frame_count, 3, 3)):
        raise DataError(
            path, f"{key} has the shape {array.shape}; expected (3, 3) or ({frame_count}, 3, 3)"
        )
    if array.dtype.kind not in "iuf":
        raise DataError(path, f"{key} has the dtype {array.dtype}; expected integers or floats")
    K = np.ascontiguousarray(np.broadcast_to(array, (frame_count, 3, 3)), np.float64)
    if not np.isfinite(K).all():
        raise DataError(path, f"{key} contains NaN or infinity; provide finite intrinsics")
    if not np.allclose(np.tril(K, -1), 0, atol=_LOWER_TRIANGLE_TOLERANCE):
        raise DataError(
            path,
            f"{key} is not upper triangular; expected [[fx, 0, cx], [0, fy, cy], [0, 0, 1]]. "
            "Check whether the matrix is transposed",
        )
    if (min_focal_length := K[:, [0, 1], [0, 1]].min()) <= 0:
        raise DataError(
            path, f"{key} has the focal length {min_focal_length:g}; expected positive fx and fy"
        )
    if not np.allclose(K[:, 2, 2], 1):
        homogeneous_scale = K[np.abs(K[:, 2, 2] - 1).argmax(), 2, 2]
        raise DataError(
            path, f"{key} has the last row [0, 0, {homogeneous_scale:g}]; expected [0, 0, 1]"
        )
    if (np.abs(K[:, 0, 1]) > _MAX_SKEW_FRACTION * K[:, 0, 0]).any():
        raise DataError(
            path,
            f"{key} has the skew {np.abs(K[:, 0, 1]).max():g}; rectify the frames, and set it to 0",
        )
    if np.abs(K[:, :2, 2]).max() <= _MAX_NORMALIZED_PRINCIPAL_POINT:
        raise DataError(
            path,
            f"{key} has the principal point ({K[0, 0, 2]:g}, {K[0, 1, 2]:g}), so it is probably "
            "normalized; provide intrinsics in pixels, with the origin at the top left",
        )
    return K


def resize_intrinsics(
    path: Path, key: str, K: FloatArray, declared_size: ImageSize, video_size: ImageSize
) -> FloatArray:
    """Return the intrinsics `K`, which are for `declared_size`, at `video_size`.

    Raises:
        DataError: The aspect ratios differ, so the frames were either cropped or stretched.
    """
    if declared_size == video_size:
        return K
    scales = np.divide(video_size, declared_size)
    # The sides of the smaller image may be rounded.
    if (
        np.ptp(scales) / scales.max() * min(*declared_size, *video_size)
        > _SIZE_ROUNDING_TOLERANCE_PX
    ):
        raise DataError(
            path,
            "{} is for {}×{} frames, but the video is {}×{}, which has another aspect ratio; "
            "provide the intrinsics and the size of the video".format(
                key, *declared_size, *video_size
            ),
        )
    return intrinsics.CropWindow(0, 0, *declared_size).compute_resize_matrix(video_size) @ K


def parse_image_size(path: Path, key: str, array: NDArray[Any]) -> ImageSize:
    """Return the (width, height) in `array`."""
    is_numeric_pair = array.shape == (2,) and array.dtype.kind in "iuf"
    if not (is_numeric_pair and all(side >= 1 and side % 1 == 0 for side in array.tolist())):
        raise DataError(
            path, f"{key} is {array.tolist()!r:.60}; expected [width, height] in pixels"
        )
    return int(array[0]), int(array[1])


def check_intrinsics_fit_size(
    path: Path, key: str, K: FloatArray, size: ImageSize, missing_size_keys: str | None
) -> None:
    """Raise a DataError if the intrinsics `K` (frames, 3, 3) are implausible for frames of `size`.

    `missing_size_keys` names the keys that would declare the size of `K`, or is None if the file
    declares it.
    """
    width, height = size
    center_offsets = np.abs((K[:, :2, 2] + 0.5) / size - 0.5).max(1)
    max_offset = _MAX_CENTER_OFFSET if missing_size_keys else _MAX_CENTER_OFFSET_WITH_DECLARED_SIZE
    if center_offsets.max() > max_offset:
        cx, cy = K[center_offsets.argmax(), :2, 2]
        if missing_size_keys:
            fix = f"declare the resolution that it is for with {missing_size_keys}"
        else:
            fix = "correct the intrinsics or the declared size"
        raise DataError(
            path,
            f"{key} has the principal point ({cx:g}, {cy:g}), which is far from the center of a "
            f"{width}×{height} video, so it is probably for another resolution; {fix}",
        )
    focal_length_px = K[:, [0, 1], [0, 1]].min()
    fov_deg = np.degrees(2 * np.arctan(width / 2 / focal_length_px))
    if fov_deg > _MAX_FIELD_OF_VIEW_DEG:
        raise DataError(
            path,
            f"{key} has the focal length {focal_length_px:g}, which is a field of view of "
            f"{fov_deg:.0f}° in a {width}×{height} video; provide it in pixels",
        )


def read_intrinsics_for_video(
    path: Path,
    arrays: Mapping[str, NDArray[Any]],
    key: str,
    size_key: str,
    frame_count: int,
    video_size: ImageSize,
    checks_fit: bool = True,
) -> FloatArray:
    """Return the intrinsics `arrays[key]` for `frame_count` frames of `video_size`.

    They are resized from the optional `arrays[size_key]`. If `checks_fit` is True, they must be
    plausible for `video_size`.
    """
    K = parse_intrinsics(path, key, arrays[key], frame_count)
    if size_key in arrays:
        declared_size = parse_image_size(path, size_key, arrays[size_key])
        K = resize_intrinsics(path, key, K, declared_size, video_size)
    if checks_fit:
        missing_size_keys = None if size_key in arrays else f"{size_key} = [width, height]"
        check_intrinsics_fit_size(path, key, K, video_size, missing_size_keys)
    return K
