"""The interface for lifting source frames to Gaussians, and its depth-based implementation."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from ..dataset import layout
from ..dataset.clip import Clip
from ..dataset.raw import format_import_command
from ..errors import DataError
from ..execution.executor import ResourceRequirements
from ..geometry.poses import FloatArray, Poses
from ..storage.video import Image

if TYPE_CHECKING:
    from ..splat.gaussians import Gaussians

# (K, T_world_camera): the intrinsic matrix, and the pose in the coordinate frame of the Gaussians.
TargetView = tuple[FloatArray, Poses]
LiftSettings = dict[str, str | int | float]


class Lift(Protocol):
    """A strategy that lifts the frames of a source clip to 3D Gaussians."""

    def get_settings(self) -> LiftSettings:
        """Return every setting that affects the measurements.

        The settings are stored in pair reports, and are part of the task cache key. Reports can be
        merged only if their settings are equal.
        """

    def get_resource_requirements(self) -> ResourceRequirements:
        """Return the resources that the measurement of one scene requires."""

    def require_input_videos(self, source: Clip) -> list[str]:
        """Return the file names of the videos of `source` that `lift_frames` decodes.

        The list excludes `layout.LOSSLESS_VIDEO_FILE`, which the caller decodes. An implementation
        may raise `DataError` if a video is missing.
        """

    def resize_image(self, image: Image) -> Image:
        """Return `image` at the resolution at which views are rasterized and compared."""

    def lift_frames(
        self,
        source: Clip,
        images: Sequence[Image],
        targets: Sequence[Clip],
        frame_indices: Sequence[int],
    ) -> Iterator[tuple["Gaussians", list[TargetView]]]:
        """Yield the Gaussians of `source` and the views of `targets` at each of `frame_indices`.

        `images` holds the frames of `source` at `frame_indices`, after `resize_image`.
        """


@dataclass(frozen=True)
class DepthLift:
    """The `Lift` that unprojects each pixel with the depth video of its clip."""

    def get_settings(self) -> LiftSettings:
        return {"lift": "depth"}

    def get_resource_requirements(self) -> ResourceRequirements:
        return ResourceRequirements()

    def require_input_videos(self, source: Clip) -> list[str]:
        if not source.has_file(layout.DEPTH_FILE):
            raw_directory = source.directory.parents[2]
            if (raw_directory / layout.RAW_IMPORT_FILE).exists():
                command_hint = "run your `import raw` again with"
            else:
                command_hint = format_import_command(raw_directory)
            raise DataError(
                source.directory,
                f"has no {layout.DEPTH_FILE}, which --lift depth requires. Use --lift worldmirror, or "
                f"estimate depth without a neural network: {command_hint} --recover-depth",
            )
        return [layout.DEPTH_FILE]

    def resize_image(self, image: Image) -> Image:
        return image

    def lift_frames(
        self,
        source: Clip,
        images: Sequence[Image],
        targets: Sequence[Clip],
        frame_indices: Sequence[int],
    ) -> Iterator[tuple["Gaussians", list[TargetView]]]:
        from ..splat.lift import lift_by_depth

        depths_m = source.depths_m(frame_indices)
        for frame_index, image, depth_m in zip(frame_indices, images, depths_m, strict=True):
            gaussians = lift_by_depth(
                image, depth_m, source.K[frame_index], source.T_world_camera[frame_index]
            )
            yield (
                gaussians,
                [(target.K[frame_index], target.T_world_camera[frame_index]) for target in targets],
            )
