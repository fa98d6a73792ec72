"""Read CamXTime's `camera_data.json` in either of its schemas. Both have Blender's camera axes.

The labeled schema stores matrices at `cameras.<i>.c2w` and `cameras.<i>.w2c`. The unlabeled schema
stores them at `cameras.extrinsic.camera_<iii>`. SpaceTimePilot interprets the unlabeled matrices as
world-to-camera, and other programs interpret them as camera-to-world.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from ...dataset.camera_keys import check_camera_keys
from ...dataset.schemas import Intrinsics, SideLength
from ...errors import DataError
from ...formatting import format_list
from ...geometry import camera_arrays, intrinsics, poses
from ...geometry.pose_convention import (
    ConventionAssumption,
    PoseConvention,
    check_cameras_against_images,
    convert_to_opencv_c2w,
    detect_convention_mismatch,
    find_plausible_conventions,
)
from ...geometry.posed_clip import PosedClip
from ...geometry.poses import FloatArray, Poses
from ...image_types import ImageSize
from ...storage import json_io
from ...storage.video import Image

PoseDirection = Literal["w2c", "c2w"]

_CONVENTION_BY_DIRECTION = {"w2c": PoseConvention.W2C_BLENDER, "c2w": PoseConvention.C2W_BLENDER}
_NATIVE_SIDE_PX = 1080
# Poses whose matrix entries deviate from a rigid transform by more than this are orthonormalized.
_ORTHONORMALIZATION_THRESHOLD = 2e-6
# The absolute tolerance for comparing the entries of two poses (meters, for translations).
_POSE_ABSOLUTE_TOLERANCE = 10 * poses.ROUNDING_TOLERANCE
# Intrinsics that were divided by the image size have a principal point of about (0.5, 0.5).
_MAX_NORMALIZED_PRINCIPAL_POINT = 1


class _SizedIntrinsics(Intrinsics):
    """Intrinsics with the optional frame size that they describe."""

    width: SideLength | None = None
    height: SideLength | None = None


@dataclass(frozen=True)
class CameraRig:
    T_world_camera: Poses
    K: FloatArray  # intrinsics at `native_size`, with pixel centers at integers
    native_size: ImageSize


@dataclass(frozen=True)
class _LabeledPoses:
    """The poses from the camera file at `path`, which labels its matrices as c2w or w2c."""

    path: Path
    T_world_camera: Poses


def _get_nested_value(value: Any, *keys: str) -> Any:
    """Return `value[keys[0]][keys[1]]...`, or None if a key is missing."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _parse_rigid_matrices(path: Path, document: Any, key_paths: Sequence[tuple[str, ...]]) -> Poses:
    """Return the rigid 4×4 matrix at each of `key_paths` in `document`."""
    matrices = []
    for keys in key_paths:
        try:
            matrices.append(np.array(_get_nested_value(document, *keys), np.float64).reshape(4, 4))
        except (TypeError, ValueError, OverflowError):
            raise DataError(
                path,
                f"{'.'.join(keys)} is not a 4×4 matrix (found: {_get_nested_value(document, *keys)!r:.100}); "
                f"expected one matrix for each of {len(key_paths)} cameras",
            ) from None
    T = camera_arrays.parse_poses(path, "the camera", matrices)
    if poses.find_rigidity_violation(T, tolerance=_ORTHONORMALIZATION_THRESHOLD):
        return poses.orthonormalize_pose(T)
    return T


def _are_poses_close(T_actual: Poses, T_expected: Poses) -> bool:
    return np.allclose(
        T_actual, T_expected, rtol=poses.ROUNDING_TOLERANCE, atol=_POSE_ABSOLUTE_TOLERANCE
    )


def _parse_labeled_poses(path: Path, document: Any, frame_count: int) -> _LabeledPoses:
    """Return the first `frame_count` poses of `document`, the labeled camera file at `path`.

    Raise DataError if the `c2w` matrices appear to be world-to-camera, or if `w2c` matrices are
    present and are not their inverses.
    """

    def parse_labeled_matrices(label: PoseDirection) -> Poses:
        key_paths = [("cameras", str(index), label) for index in range(frame_count)]
        return _parse_rigid_matrices(path, document, key_paths)

    c2w_matrices = parse_labeled_matrices("c2w")
    T_world_camera = convert_to_opencv_c2w(c2w_matrices, PoseConvention.C2W_BLENDER)
    if _get_nested_value(document, "cameras", "0", "w2c") is not None:
        w2c_matrices = parse_labeled_matrices("w2c")
        if not _are_poses_close(
            T_world_camera, convert_to_opencv_c2w(w2c_matrices, PoseConvention.W2C_BLENDER)
        ):
            raise DataError(
                path,
                "the w2c matrices are not the inverses of the c2w matrices; download the file again",
            )
    if detect_convention_mismatch(
        c2w_matrices, PoseConvention.C2W_BLENDER, [PoseConvention.W2C_BLENDER]
    ):
        raise DataError(
            path,
            "the c2w matrices are probably world-to-camera: only their inverses are upright "
            "and aimed at one point. Swap the c2w and w2c labels, or download the file again",
        )
    return _LabeledPoses(path, T_world_camera)


def _parse_unlabeled_poses(
    path: Path,
    document: Any,
    frame_count: int,
    direction: PoseDirection | None,
    labeled_poses: _LabeledPoses | None,
) -> Poses:
    """Return `T_world_camera` from the matrices in `document`, which have no convention label.

    If the matrices or their inverses match `labeled_poses`, those poses are returned. Otherwise
    `direction` specifies the convention. If both arguments are None, the convention is the only one
    in which the cameras are upright and aimed at one point.
    """
    key_paths = [("cameras", "extrinsic", f"camera_{index:03d}") for index in range(frame_count)]
    matrices = _parse_rigid_matrices(path, document, key_paths)
    poses_by_direction = {
        label: convert_to_opencv_c2w(matrices, convention)
        for label, convention in _CONVENTION_BY_DIRECTION.items()
    }
    if labeled_poses and any(
        _are_poses_close(T, labeled_poses.T_world_camera) for T in poses_by_direction.values()
    ):
        if direction and not _are_poses_close(
            poses_by_direction[direction], labeled_poses.T_world_camera
        ):
            raise DataError(
                path,
                f"the matrices are not {direction}: they match the labeled poses in "
                f"{labeled_poses.path} only when inverted; omit --extrinsics {direction}",
            )
        return labeled_poses.T_world_camera
    if direction:
        return poses_by_direction[direction]
    fix_hint = "Specify the convention with --extrinsics w2c or --extrinsics c2w"
    if labeled_poses:
        raise DataError(
            path,
            f"the matrices do not match the poses in {labeled_poses.path}, either as "
            f"world-to-camera or as camera-to-world. {fix_hint}",
        )
    plausible_conventions = find_plausible_conventions(matrices, _CONVENTION_BY_DIRECTION.values())
    if len(plausible_conventions) != 1:
        raise DataError(
            path,
            "can't determine whether the matrices are world-to-camera (SpaceTimePilot's "
            f"convention) or camera-to-world. {fix_hint}",
        )
    return convert_to_opencv_c2w(matrices, plausible_conventions[0])


def _parse_intrinsics_and_frame_size(path: Path, value: Any) -> tuple[FloatArray, ImageSize]:
    """Return the intrinsic matrix and the frame size from `value`, a JSON value in the file `path`.

    `value` is a 3×3 matrix, an object with the key `K`, or an object with the keys `fx`, `fy`, `cx`
    and `cy`. A missing width or height is inferred from the principal point.
    """
    if isinstance(value, list):
        value = {"K": value}
    if isinstance(value, dict) and "K" in value:
        try:
            (fx, _, cx), (_, fy, cy), _ = value["K"]
        except (TypeError, ValueError):
            raise DataError(
                path, f"intrinsics.K is {value['K']!r:.100}; expected a 3×3 matrix"
            ) from None
        value = value | {"fx": fx, "fy": fy, "cx": cx, "cy": cy}
    parsed_intrinsics = json_io.validate_model(value, _SizedIntrinsics, f"{path}, intrinsics")
    if min(parsed_intrinsics.cx, parsed_intrinsics.cy) <= _MAX_NORMALIZED_PRINCIPAL_POINT:
        raise DataError(
            path,
            "the intrinsics have the principal point "
            f"({parsed_intrinsics.cx:g}, {parsed_intrinsics.cy:g}); expected a value in pixels",
        )
    frame_size = (
        parsed_intrinsics.width or 2 * math.ceil(parsed_intrinsics.cx),
        parsed_intrinsics.height or 2 * math.ceil(parsed_intrinsics.cy),
    )
    # CamXTime's origin is the image corner, so a centered cx is width / 2, not (width − 1) / 2.
    K = intrinsics.build_intrinsics(
        parsed_intrinsics.fx, parsed_intrinsics.fy, parsed_intrinsics.cx, parsed_intrinsics.cy
    )
    return intrinsics.convert_from_corner_origin(K, frame_size), frame_size


def read_camera_rig(
    paths: Sequence[Path],
    frame_count: int,
    direction: PoseDirection | None = None,
    fov_deg: float | None = None,
) -> CameraRig:
    """Return one scene's cameras from its camera files.

    Args:
        paths: The scene's camera_data.json files, whose poses must agree.
        frame_count: The number of cameras to read.
        direction: The convention of the unlabeled matrices, or None to detect it.
        fov_deg: The horizontal field of view, or None to read the intrinsics from `paths`.
    """
    document_by_path = {path: json_io.read_json(path) for path in paths}
    for path, document in document_by_path.items():
        check_camera_keys(path, document)

    def find_file_with_camera_key(key: str) -> Path | None:
        return next(
            (path for path in paths if _get_nested_value(document_by_path[path], "cameras", key)),
            None,
        )

    labeled_poses = None
    if labeled_path := find_file_with_camera_key("0"):
        labeled_poses = _parse_labeled_poses(
            labeled_path, document_by_path[labeled_path], frame_count
        )
    if unlabeled_path := find_file_with_camera_key("extrinsic"):
        T_world_camera = _parse_unlabeled_poses(
            unlabeled_path, document_by_path[unlabeled_path], frame_count, direction, labeled_poses
        )
    elif labeled_poses:
        T_world_camera = labeled_poses.T_world_camera
    else:
        top_level_keys = (
            document_by_path[paths[0]] if isinstance(document_by_path[paths[0]], dict) else ()
        )
        raise DataError(
            paths[0],
            f"has neither cameras.0.c2w nor cameras.extrinsic (found: {format_list(top_level_keys)})",
        )
    if fov_deg is not None:
        focal_length_px = _NATIVE_SIDE_PX / 2 / math.tan(math.radians(fov_deg) / 2)
        center_px = (_NATIVE_SIDE_PX - 1) / 2
        K = intrinsics.build_intrinsics(focal_length_px, focal_length_px, center_px, center_px)
        return CameraRig(T_world_camera, K, (_NATIVE_SIDE_PX, _NATIVE_SIDE_PX))
    for path, document in document_by_path.items():
        intrinsics_json = _get_nested_value(document, "intrinsics") or _get_nested_value(
            document, "cameras", "intrinsics"
        )
        if intrinsics_json:
            return CameraRig(
                T_world_camera, *_parse_intrinsics_and_frame_size(path, intrinsics_json)
            )
    raise DataError(
        paths[0],
        "has no intrinsics. Unpack eval_gt.zip or full_grid_renders.zip as well, "
        "or pass the horizontal field of view with --fov-deg",
    )


def check_stated_direction(
    path: Path,
    rig: CameraRig,
    direction: PoseDirection,
    frame_size: ImageSize,
    read_frames: Callable[[Sequence[int]], Iterable[Image]],
) -> None:
    """Raise a DataError if the images contradict `direction`, in which `rig` was read from `path`.

    `read_frames` returns an image of `frame_size` for each camera index, all at one scene frame.
    """
    crop_window = intrinsics.compute_crop_window(rig.native_size, frame_size, "crop")
    camera_count = len(rig.T_world_camera)
    K = np.broadcast_to(crop_window.compute_resize_matrix(frame_size) @ rig.K, (camera_count, 3, 3))
    clip = PosedClip(path, "the scene", rig.T_world_camera, K, [0] * camera_count, read_frames)
    assumption = ConventionAssumption(
        _CONVENTION_BY_DIRECTION[direction],
        is_stated=True,
        fix_template=f"change --extrinsics {direction}",
    )
    check_cameras_against_images([clip], assumption, requires_match=False)
