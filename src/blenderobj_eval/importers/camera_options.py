"""Define the options of every import command that reads a user's cameras."""

from dataclasses import dataclass
from typing import Annotated

from ..arguments import describe_option
from ..geometry.pose_convention import PoseConventionName


@dataclass(frozen=True, kw_only=True)
class CameraOptions:
    pose_convention: Annotated[
        PoseConventionName | None,
        describe_option(default_text="c2w-opencv, or c2w-opengl for nerfstudio's format"),
    ] = None
    """The direction and the camera axes of your pose matrices. Blender has OpenGL's axes."""
    no_camera_check: bool = False
    """Accept cameras that appear to contradict their videos."""
