"""A case: a ground-truth target clip, and the inputs from which a model predicts it."""

from dataclasses import dataclass, replace
from typing import Any, Literal, get_args

import numpy as np

from ..errors import DataError, check_choice
from ..geometry.poses import Poses, invert_pose
from . import layout
from .cases import compute_case_identity
from .clip import Clip
from .manifest import CaseRecord, RenderedCaseRecord

CoordinateFrame = Literal["world", "first_source", "per_frame"]


@dataclass(frozen=True)
class Case:
    """A ground-truth target clip, with the source clip from which a model predicts it.

    Attributes:
        record: The case's entry in the manifest.
        source_clip: The model's input, or None if the dataset has no source for this case.
        target: The ground truth.
        stored_content_caption: The scene's content caption, or None if the manifest has none.
    """

    record: CaseRecord
    source_clip: Clip | None
    target: Clip
    stored_content_caption: str | None

    def __repr__(self) -> str:
        return f"Case({self.id!r})"

    def copy_without_cache(self) -> "Case":
        """Copy the case without the cameras and object poses that its clips have cached.

        Reading from a temporary copy bounds the memory use of a loop over many cases.

        Returns:
            An equal case whose clips have read no file yet.
        """
        source_clip = None if self.source_clip is None else replace(self.source_clip)
        return replace(self, source_clip=source_clip, target=replace(self.target))

    @property
    def has_source(self) -> bool:
        """Whether the case has a source clip."""
        return self.source_clip is not None

    @property
    def source(self) -> Clip:
        """The model's input clip.

        Raises:
            DataError: `has_source` is False.
        """
        if self.source_clip is None:
            raise DataError(
                self.target.directory,
                f"case {self.id} has no source; add sources with `import videos --source DIR`",
            )
        return self.source_clip

    @property
    def has_caption(self) -> bool:
        """Whether the target clip has a caption."""
        return self.record.caption_key is not None

    def has_file(self, file_name: str) -> bool:
        """Return whether the clips of the case have the file `file_name`, without opening a video.

        Args:
            file_name: A file name from `layout`. The frames, the mask and the caption must be in the
                target; any other file must be in both the source and the target.

        Returns:
            True if every clip that needs the file `file_name` has it.
        """
        if file_name in (
            layout.VIDEO_FILE,
            layout.LOSSLESS_VIDEO_FILE,
            layout.MASK_FILE_STEM,
            layout.CAPTION_FILE,
        ):
            return self.target.has_file(file_name)
        return (
            self.has_source and self.source.has_file(file_name) and self.target.has_file(file_name)
        )

    def get_rendered_record(self) -> RenderedCaseRecord:
        """Return `record` with the fields that a rendered dataset guarantees.

        Raises:
            DataError: The case does not belong to a rendered dataset.
        """
        if not isinstance(self.record, RenderedCaseRecord):
            cause = f"case {self.id} does not belong to a rendered dataset; `convert` writes one"
            raise DataError(self.target.directory, cause)
        return self.record

    @property
    def id(self) -> str:
        """The case id, which is also the stem of a prediction's file name."""
        return self.record.case_id

    @property
    def scene(self) -> str | None:
        """The name of the scene, or None if it is unknown."""
        return self.record.metadata.scene

    @property
    def pattern(self) -> str | None:
        """The name of the target's time pattern, or None if it is unknown."""
        return self.record.metadata.pattern

    @property
    def subsets(self) -> list[str]:
        """The names of the subsets that contain the case."""
        return list(self.record.metadata.subsets)

    @property
    def groups(self) -> dict[str, str]:
        """The name of the case's subset for each grouping key, such as {"move": "pan_left"}."""
        return dict(self.record.metadata.groups)

    @property
    def view_angle_deg(self) -> float | None:
        """The mean angle between the optical axes of the source and target cameras, if known."""
        view_change = self.record.metadata.view_change
        return None if view_change is None else view_change.view_direction_deg_mean

    @property
    def caption(self) -> str:
        """The target's full caption: the content, camera and motion sentences."""
        return self.target.caption

    @property
    def content_caption(self) -> str:
        """The description of the scene, without the camera and motion sentences.

        Raises:
            DataError: The manifest has no content caption for the scene.
        """
        if self.stored_content_caption is None:
            cause = "has no separate content caption; use the full caption"
            raise DataError(self.target.directory, cause)
        return self.stored_content_caption

    def cameras(self, relative_to: CoordinateFrame = "world") -> tuple[Poses, Poses]:
        """Return the camera poses of the source and of the target.

        Args:
            relative_to: The coordinate frame of the poses. `"world"` selects the world frame of
                the dataset, and `"first_source"` selects the frame of the first source camera.
                With `"per_frame"`, pose i is relative to source camera i, so the source poses are
                identity matrices.

        Returns:
            The source poses and the target poses, each of shape (frames, 4, 4). They transform
            camera coordinates to the frame that `relative_to` selects.

        Raises:
            DataError: The case has no source or no cameras, or `relative_to` is `"per_frame"` and
                the clips differ in length.
            UsageError: `relative_to` is not a `CoordinateFrame` value.
        """
        T_world_source, T_world_target = self.source.T_world_camera, self.target.T_world_camera
        T_world_reference_by_name = {
            "world": np.eye(4),
            "first_source": T_world_source[0],
            "per_frame": T_world_source,
        }
        check_choice("relative_to", relative_to, T_world_reference_by_name)
        if relative_to == "per_frame" and len(T_world_source) != len(T_world_target):
            raise DataError(
                self.target.directory,
                f"has {len(T_world_target)} frames and its source has {len(T_world_source)}, but "
                'relative_to="per_frame" requires equal lengths; use "first_source"',
            )
        T_reference_world = invert_pose(T_world_reference_by_name[relative_to])
        return T_reference_world @ T_world_source, T_reference_world @ T_world_target

    def compute_identity(self) -> str:
        """Compute the case's identity: the content digest that results and runs record.

        Returns:
            A hexadecimal SHA-256 of the case's videos, masks, poses and times.

        Raises:
            DataError: A file is missing, or does not match its checksum.
        """
        source_identity = self.source.compute_identity() if self.has_source else None
        return compute_case_identity(source_identity, self.target.compute_identity())

    def arrays(
        self, relative_to: CoordinateFrame = "world", *, lossless: bool = True
    ) -> dict[str, Any]:
        """Read the entire case as arrays and strings, which torch's default collation can batch.

        Args:
            relative_to: The coordinate frame of the cameras, as in `cameras`.
            lossless: If False, read a rendered clip from its mp4.

        Returns:
            A dict with the keys `case_id`, `caption` and `target_masks`, which is a bool array of
            shape (frames, height, width). Four more keys occur with each of the prefixes `source_`
            and `target_`: `frames` as uint8 (frames, height, width, 3), `cameras` (frames, 4, 4),
            `K` (frames, 3, 3) and `scene_frames` (frames,). A key is omitted if the case has no
            data for it.

        Raises:
            DataError: A file is corrupt, or `relative_to` needs a source that the case lacks.
        """
        check_choice("relative_to", relative_to, get_args(CoordinateFrame))
        sample: dict[str, Any] = {"case_id": self.id}
        if self.has_caption:
            sample["caption"] = self.caption
        clips_by_role = {"source": self.source_clip, "target": self.target}
        for role_index, (role, clip) in enumerate(clips_by_role.items()):
            if clip is None:
                continue
            sample[f"{role}_frames"] = clip.frames(lossless=lossless)
            if clip.has_file(layout.TRANSFORMS_FILE):
                if self.has_source or relative_to != "world":
                    sample[f"{role}_cameras"] = self.cameras(relative_to)[role_index]
                else:
                    sample[f"{role}_cameras"] = clip.T_world_camera.copy()
                sample[f"{role}_K"] = clip.K.copy()
            if clip.has_file(layout.TEMPORAL_MAPPING_FILE):
                sample[f"{role}_scene_frames"] = clip.scene_frames
            if clip.has_file(layout.MASK_FILE_STEM):
                sample[f"{role}_masks"] = np.array(list(clip.iter_masks()))
        return sample
