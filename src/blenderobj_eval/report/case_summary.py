"""Summarize a list of cases: their video formats, scenes, crops and lossy ground truth."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from ..dataset.manifest import VideoFormat
from ..formatting import format_count
from ..image_types import ImageSize
from ..results.schema import CaseInfo


def format_sizes(sizes: Iterable[ImageSize]) -> str:
    """Format the distinct `sizes` as "64×48" or as "3 sizes from 64×48 to 832×480".

    The range extends from the size with the smallest area to the size with the largest area.
    """
    sorted_sizes = sorted(set(sizes), key=lambda size: (size[0] * size[1], size))
    size_texts = [f"{width}×{height}" for width, height in sorted_sizes]
    if len(size_texts) == 1:
        return size_texts[0]
    return f"{len(size_texts)} sizes from {size_texts[0]} to {size_texts[-1]}"


@dataclass(frozen=True)
class CaseSummary:
    """Counts and descriptions of `cases`, for captions and the protocol sentence."""

    cases: Sequence[CaseInfo]

    @cached_property
    def video_formats(self) -> list[VideoFormat]:
        """The ground-truth video formats of `cases`. Unknown formats are omitted."""
        return [case.video for case in self.cases if case.video]

    @cached_property
    def scene_count(self) -> int:
        return len({case.scene for case in self.cases if case.scene})

    @cached_property
    def sceneless_case_count(self) -> int:
        return sum(not case.scene for case in self.cases)

    @cached_property
    def lossy_case_count(self) -> int:
        return sum(case.is_reference_lossy for case in self.cases)

    @property
    def resampling_unit(self) -> str:
        """The plural name of the unit that the bootstrap resamples."""
        return "scenes" if self.scene_count else "cases"

    @property
    def resampling_note(self) -> str:
        """A sentence on how cases without a scene are resampled.

        It is empty if all cases have a scene, or if none has.
        """
        if self.scene_count and self.sceneless_case_count:
            return "A case without a scene counts as one scene."
        return ""

    def format_counts(self, separator: str = ", ") -> str:
        """Return the case count and, if any case has a scene, the scene count as text.

        If every case has a scene, `separator` joins the two counts.
        """
        cases_text = format_count(len(self.cases), "case")
        scenes_text = format_count(self.scene_count, "scene")
        if not self.scene_count:
            return cases_text
        if self.sceneless_case_count:
            count_with_scene = len(self.cases) - self.sceneless_case_count
            return f"{cases_text}, {count_with_scene:,} of them from {scenes_text}"
        return f"{cases_text}{separator}{scenes_text}"

    def format_clip_dimensions(self) -> str:
        """Return the frame counts and frame sizes of `cases`, as in "9 to 49 frames at 832×480"."""
        frame_counts = [video_format.frames for video_format in self.video_formats]
        frame_count_text = format_count(max(frame_counts), "frame")
        if min(frame_counts) < max(frame_counts):
            frame_count_text = f"{min(frame_counts):,} to {frame_count_text}"
        size_text = format_sizes(video_format.size for video_format in self.video_formats)
        return f"{frame_count_text} at {size_text}"

    def format_cropping(self) -> str:
        """Return a phrase such as "cropped to 64×48", or "" if no case was cropped."""
        crop_sizes = []
        for case in self.cases:
            if case.crop and case.video and case.crop[2:] != case.video.size:
                crop_sizes.append(case.crop[2:])
        if not crop_sizes:
            return ""
        if len(crop_sizes) == len(self.cases):
            return f"cropped to {format_sizes(crop_sizes)}"
        return f"{format_count(len(crop_sizes), 'case')} cropped to {format_sizes(crop_sizes)}"

    def format_lossy_ground_truth(self) -> str:
        """Return a phrase that states `lossy_case_count`, or "" if no case is lossy."""
        if not self.lossy_case_count:
            return ""
        if self.lossy_case_count == len(self.cases):
            return "lossy ground truth"
        return f"lossy ground truth in {format_count(self.lossy_case_count, 'case')}"

    def list_crops(self) -> list[tuple[str, str]]:
        """Return each distinct pair of frame size and crop as text.

        An example is ("64×48", "0, 0, 32, 32"). The crop values are left, top, width and height.
        """
        crops = {(case.video.size, case.crop) for case in self.cases if case.video and case.crop}
        return [(format_sizes([size]), ", ".join(map(str, crop))) for size, crop in sorted(crops)]
