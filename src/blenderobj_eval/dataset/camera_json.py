"""Read a user's JSON camera file, and convert its cameras to this project's conventions."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import DataError
from ..geometry import camera_arrays, intrinsics
from ..geometry.pose_convention import (
    ConventionAssumption,
    PoseConvention,
    PoseConventionName,
    convert_to_opencv_c2w,
)
from ..geometry.poses import FloatArray, Poses
from ..image_types import ImageSize
from ..storage import json_io
from . import camera_keys, nerfstudio
from .schemas import Intrinsics, Schema, SideLength

INTRINSICS_NAME = "the camera"  # the `key` of the intrinsics in the messages of `camera_arrays`
INTRINSICS_KEYS = ("fx", "fy", "cx", "cy")


class _SizedIntrinsics(Schema):
    width: SideLength
    height: SideLength
    frames: list[Intrinsics]


@dataclass(frozen=True)
class FileCameras:
    """The cameras of a file, in this project's conventions."""

    T_world_camera: Poses  # (frames, 4, 4)
    K: FloatArray  # (frames, 3, 3), for images of `size`
    size: ImageSize
    is_size_declared: bool
    assumption: ConventionAssumption


@dataclass(frozen=True)
class CameraDocument:
    """The content of a camera file. Its frames are sorted, and it has no unsupported key."""

    path: Path
    content: Any
    is_nerfstudio: bool  # if True, `content` has the keys of this project's format too
    image_size: ImageSize  # the size of the images, unless the file declares another

    @classmethod
    def from_file(cls, path: Path, image_size: ImageSize) -> "CameraDocument":
        content = json_io.read_json(path)
        camera_keys.check_camera_keys(path, content)
        content = camera_keys.sort_frames(path, content)
        if is_nerfstudio := nerfstudio.is_nerfstudio_document(content):
            content = nerfstudio.add_standard_keys(path, content, image_size)
        return cls(path, content, is_nerfstudio, image_size)

    def _assume_convention(
        self, convention_name: PoseConventionName | None, mapped_pose_key: str | None
    ) -> ConventionAssumption:
        if convention_name is not None:
            return ConventionAssumption.from_name(convention_name)
        if self.is_nerfstudio and mapped_pose_key is None:
            return ConventionAssumption(PoseConvention.C2W_BLENDER)
        suggested_convention = camera_keys.find_suggested_convention(
            self.content, mapped_pose_key or ""
        )
        if self.is_nerfstudio:
            suggested_convention = suggested_convention or PoseConvention.C2W_BLENDER
        return ConventionAssumption(suggested_convention=suggested_convention)

    def _parse_intrinsics(
        self, values_by_key: Mapping[str, Any], frame_count: int
    ) -> tuple[FloatArray, ImageSize]:
        """Return the intrinsics in `values_by_key`, and the image size that they are for."""
        frames: list[dict[str, Any]] = [{} for _ in range(frame_count)]
        for key in INTRINSICS_KEYS:
            value = values_by_key[key]
            column = value if isinstance(value, list) else [value] * frame_count
            if len(column) != frame_count:
                raise DataError(
                    self.path,
                    f"has {len(column)} values of {key} for {frame_count} frames; "
                    "expected one value per frame, or a scalar",
                )
            for frame, frame_value in zip(frames, column, strict=True):
                frame[key] = frame_value
        fields = {
            "width": values_by_key.get("width", self.image_size[0]),
            "height": values_by_key.get("height", self.image_size[1]),
            "frames": frames,
        }
        parsed = json_io.validate_model(fields, _SizedIntrinsics, self.path)
        matrices = np.array(
            [
                intrinsics.build_intrinsics(camera.fx, camera.fy, camera.cx, camera.cy)
                for camera in parsed.frames
            ]
        )
        K = camera_arrays.parse_intrinsics(self.path, INTRINSICS_NAME, matrices, frame_count)
        return K, (parsed.width, parsed.height)

    def parse_cameras(
        self,
        values_by_key: Mapping[str, Any],
        convention_name: PoseConventionName | None,
        mapped_pose_key: str | None = None,
    ) -> FileCameras:
        """Return the cameras whose values were extracted from `content`.

        Args:
            values_by_key: The matrices `c2w`; a scalar or a list for each of `INTRINSICS_KEYS`; and
                optionally `width` and `height`.
            convention_name: The convention that the user stated, or None for the format's default.
            mapped_pose_key: The JSON path that a key map gives for `c2w`, if any. The default
                convention is then this project's, whatever the format.
        """
        assumption = self._assume_convention(convention_name, mapped_pose_key)
        pose_key = mapped_pose_key or (nerfstudio.POSE_KEY if self.is_nerfstudio else "c2w")
        matrices = camera_arrays.parse_poses(self.path, pose_key, values_by_key["c2w"])
        T_world_camera = convert_to_opencv_c2w(matrices, assumption.convention)
        K, size = self._parse_intrinsics(values_by_key, len(matrices))
        if self.is_nerfstudio:
            T_world_camera = nerfstudio.restore_original_world(
                self.path, self.content, T_world_camera
            )
            if mapped_pose_key is None or assumption.convention.has_blender_axes:
                K = intrinsics.convert_from_corner_origin(K, size)
        is_size_declared = "width" in values_by_key and "height" in values_by_key
        return FileCameras(T_world_camera, K, size, is_size_declared, assumption)


class _StandardFrame(Intrinsics):
    c2w: Any


class _StandardDocument(Schema):
    frames: list[_StandardFrame]


def read_cameras(
    path: Path, image_size: ImageSize, convention_name: PoseConventionName | None
) -> FileCameras:
    """Read the file `path`, which is in this project's format or nerfstudio's, without a key map."""
    document = CameraDocument.from_file(path, image_size)
    frames = json_io.validate_model(document.content, _StandardDocument, path).frames
    values_by_key = document.content | {
        key: [getattr(frame, key) for frame in frames] for key in ("c2w", *INTRINSICS_KEYS)
    }
    return document.parse_cameras(values_by_key, convention_name)
