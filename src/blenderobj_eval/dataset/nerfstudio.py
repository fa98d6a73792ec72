"""Read the `transforms.json` of nerfstudio, Instant NGP and NeRF's synthetic scenes.

Their poses are camera-to-world with OpenGL's axes, and the origin of their pixel coordinates is the
corner of the image. `aabb_scale`, `scale`, `offset` and `orientation_override` only normalize the
scene for training, so they are ignored.
"""

import math
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import AliasChoices, Field

from ..errors import DataError
from ..geometry import camera_arrays, poses
from ..geometry.poses import Poses
from ..image_types import ImageSize
from ..storage import json_io
from .schemas import FiniteFloat, PositiveFloat, Schema, SideLength

POSE_KEY = "transform_matrix"

_AngleRad = Annotated[float, Field(gt=0, lt=math.pi)]
_AngleDeg = Annotated[float, Field(gt=0, lt=180)]


class _Intrinsics(Schema):
    """The keys that may be at the top level or in each frame."""

    w: SideLength | None = Field(None, validation_alias=AliasChoices("w", "width"))
    h: SideLength | None = Field(None, validation_alias=AliasChoices("h", "height"))
    fl_x: PositiveFloat | None = None
    fl_y: PositiveFloat | None = None
    cx: FiniteFloat | None = None
    cy: FiniteFloat | None = None
    camera_angle_x: _AngleRad | None = None
    camera_angle_y: _AngleRad | None = None
    x_fov: _AngleDeg | None = None
    y_fov: _AngleDeg | None = None


class _Document(_Intrinsics):
    frames: list[_Intrinsics]


class _AppliedTransform(Schema):
    """The similarity from the original world to the world of the saved poses."""

    applied_transform: Any = None
    applied_scale: PositiveFloat = 1


def is_nerfstudio_document(document: Any) -> bool:
    """Return whether `document` has `frames[].transform_matrix`, and not `frames[].c2w`."""
    frames = document.get("frames") if isinstance(document, dict) else None
    if not (isinstance(frames, list) and frames and isinstance(frames[0], dict)):
        return False
    return POSE_KEY in frames[0] and "c2w" not in frames[0]


def _merge_intrinsics(path: Path, shared: _Intrinsics, frame: _Intrinsics) -> _Intrinsics:
    """Return the values of `frame`, completed by the top-level values `shared`."""
    values = {}
    for key in _Intrinsics.model_fields:
        shared_value, frame_value = getattr(shared, key), getattr(frame, key)
        # nerfstudio would use the top-level value, and Instant NGP the frame's.
        if None not in (shared_value, frame_value) and not math.isclose(shared_value, frame_value):
            raise DataError(
                path,
                f"{key} is {shared_value:g} at the top level, but {frame_value:g} in a frame; "
                "remove one of the two",
            )
        values[key] = shared_value if frame_value is None else frame_value
    return frame.replace(**values)


def _compute_focal_length_px(
    side_px: int, angle_rad: float | None, angle_deg: float | None
) -> float | None:
    """Return the focal length for the field of view `angle_deg` or `angle_rad`, if one is given."""
    fov_rad = math.radians(angle_deg) if angle_deg else angle_rad
    return side_px / 2 / math.tan(fov_rad / 2) if fov_rad else None


def _translate_intrinsics(camera: _Intrinsics, image_size: ImageSize) -> dict[str, float]:
    """Return fx, fy, cx and cy of `camera`, or {} if it has no focal length."""
    width, height = camera.w or image_size[0], camera.h or image_size[1]
    fx = camera.fl_x or _compute_focal_length_px(width, camera.camera_angle_x, camera.x_fov)
    fy = camera.fl_y or _compute_focal_length_px(height, camera.camera_angle_y, camera.y_fov)
    if not (focal_length_px := fx or fy):
        return {}
    return {
        "fx": focal_length_px,
        "fy": fy or focal_length_px,
        "cx": width / 2 if camera.cx is None else camera.cx,
        "cy": height / 2 if camera.cy is None else camera.cy,
    }


def add_standard_keys(path: Path, document: Any, image_size: ImageSize) -> dict[str, Any]:
    """Return `document`, with its values repeated under the keys of this project's format.

    The values keep their conventions. `image_size` is the default for `w` and `h`.
    """
    parsed_document = json_io.validate_model(document, _Document, path)
    cameras = [_merge_intrinsics(path, parsed_document, frame) for frame in parsed_document.frames]
    if len(sizes := {(camera.w, camera.h) for camera in cameras}) > 1:
        raise DataError(path, f"w and h give {len(sizes)} frame sizes; a clip must have one size")
    frames = []
    for frame_index, (frame, camera) in enumerate(zip(document["frames"], cameras, strict=True)):
        if POSE_KEY not in frame:
            raise DataError(path, f"frame {frame_index} has no {POSE_KEY}; give each frame a pose")
        frames.append(_translate_intrinsics(camera, image_size) | frame | {"c2w": frame[POSE_KEY]})
    size_values = {"width": cameras[0].w, "height": cameras[0].h}
    declared_values = {key: value for key, value in size_values.items() if value}
    return document | declared_values | {"frames": frames}


def restore_original_world(path: Path, document: Any, T_saved_camera: Poses) -> Poses:
    """Return `T_saved_camera` in the world before `applied_transform` and `applied_scale`."""
    similarity = json_io.validate_model(document, _AppliedTransform, path)
    T_world_camera = poses.scale_translation(T_saved_camera, 1 / similarity.applied_scale)
    if similarity.applied_transform is None:
        return T_world_camera
    T_saved_world = camera_arrays.parse_poses(
        path, "applied_transform", [similarity.applied_transform]
    )
    return np.matmul(poses.invert_pose(T_saved_world), T_world_camera)
