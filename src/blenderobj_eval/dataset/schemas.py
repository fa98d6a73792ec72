"""The base class of all JSON schemas, and the schemas of a clip's JSON files."""

from collections.abc import Sequence
from typing import Annotated, Any, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from ..geometry.poses import FloatArray, Poses
from ..storage.video import MAX_FRAME_COUNT, MAX_SIDE_PX

SideLength = Annotated[int, Field(ge=1, le=MAX_SIDE_PX)]
PositiveFloat = Annotated[float, Field(gt=0, allow_inf_nan=False)]
FiniteFloat = Annotated[float, Field(allow_inf_nan=False)]
FrameNumber = Annotated[int, Field(ge=0, lt=1_000_000)]
_MatrixRow = Annotated[list[float], Field(min_length=4, max_length=4)]


class Schema(BaseModel):
    """An immutable JSON object. Unknown keys are allowed and preserved."""

    model_config = ConfigDict(extra="allow", frozen=True, defer_build=True)

    def replace(self, **values: Any) -> Self:
        """Return a copy with the fields in `values` replaced, without validation."""
        return self.model_copy(update=values)


def omit_if_default(default: Any) -> Any:
    """Return a pydantic field that is omitted from serialization if its value equals `default`."""
    return Field(default, exclude_if=lambda value: value == default)


class Intrinsics(Schema):
    """Pinhole intrinsics in pixels."""

    fx: PositiveFloat
    fy: PositiveFloat
    cx: FiniteFloat
    cy: FiniteFloat


class FrameCamera(Intrinsics):
    """The intrinsics and the 4×4 camera-to-world pose of one frame."""

    c2w: Annotated[list[_MatrixRow], Field(min_length=4, max_length=4)]


class Transforms(Schema):
    """A clip's `transforms.json`."""

    width: SideLength
    height: SideLength
    fps: PositiveFloat
    frames: Annotated[list[FrameCamera], Field(min_length=1, max_length=MAX_FRAME_COUNT)]

    @classmethod
    def from_arrays(
        cls, size: tuple[int, int], fps: float, T_world_camera: Poses, K: FloatArray
    ) -> "Transforms":
        """Create a `Transforms` from camera arrays and the (width, height) `size` of the frames.

        `T_world_camera` has the shape (frames, 4, 4). The intrinsics `K` have the shape (3, 3) or
        (frames, 3, 3).
        """
        K_by_frame = np.broadcast_to(K, (len(T_world_camera), 3, 3)).tolist()
        cameras = [
            FrameCamera(
                c2w=pose, fx=frame_K[0][0], fy=frame_K[1][1], cx=frame_K[0][2], cy=frame_K[1][2]
            )
            for pose, frame_K in zip(T_world_camera.tolist(), K_by_frame, strict=True)
        ]
        return cls(width=size[0], height=size[1], fps=fps, frames=cameras)


class TemporalMapping(Schema):
    """A clip's `temporal_mapping.json`. Each list has one entry for each frame."""

    grid_camera_index: list[FrameNumber]
    source_motion_frame: list[FrameNumber]
    timestamps_seconds: list[FiniteFloat]
    playback_timestamps_seconds: list[FiniteFloat]
    time_stride: float | None

    @classmethod
    def from_scene_frames(
        cls, scene_frames: Sequence[int], fps: float, time_stride: float | None
    ) -> "TemporalMapping":
        """Create the mapping of a clip whose frame i shows `scene_frames[i]` from camera i.

        `fps` converts frame numbers to timestamps. `time_stride` is the number of scene frames per
        output frame, or None if that number varies.
        """
        frame_indices = range(len(scene_frames))
        return cls(
            grid_camera_index=list(frame_indices),
            source_motion_frame=list(scene_frames),
            timestamps_seconds=[scene_frame / fps for scene_frame in scene_frames],
            playback_timestamps_seconds=[index / fps for index in frame_indices],
            time_stride=time_stride,
        )

    def get_frame_lists(self) -> dict[str, list[Any]]:
        """Return the list-valued fields, which have one entry for each frame, by field name."""
        return {key: value for key, value in vars(self).items() if isinstance(value, list)}
