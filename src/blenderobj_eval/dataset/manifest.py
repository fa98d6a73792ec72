"""The schemas of a dataset's `manifest.json`.

Format 1 describes rendered clips, which all have one format, cameras, times and captions. Format 2
describes any paired videos, and omits what is unknown. `Manifest`, `CaseRecord` and `CaseMetadata`
are the schemas of both; their `Rendered` subclasses require what format 1 requires.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from ..errors import DataError
from ..storage import json_io
from ..storage.video import MAX_FRAME_COUNT
from . import layout
from .patterns import RoundingMode
from .schemas import FiniteFloat, Intrinsics, PositiveFloat, Schema, SideLength, omit_if_default
from .suite import SuiteInfo

RENDERED_FORMAT_VERSION = 1
FORMAT_VERSION = 2
GENERATOR_NAME = "blenderobj_eval"
MINI_SCENE_STRIDE = 5  # the subset `mini` has every fifth scene
MAX_NAME_BYTES = 200
PLAIN_NAME_RULE = (  # the conditions of `is_plain_name`, for error messages
    f"1 to {MAX_NAME_BYTES} bytes of printable UTF-8, with no slash, backslash or leading '.'"
)
MAX_REPORTED_NAME_ERRORS = 10

LinkMode = Literal["hardlink", "copy", "symlink"]
CaseTier = Literal[
    "view_only", "view_time", "time_only"
]  # in a time_only case, the source and the target have the same cameras


class VideoFormat(Schema):
    """The size, frame count and frame rate of a clip."""

    width: SideLength
    height: SideLength
    frames: Annotated[int, Field(ge=1, le=MAX_FRAME_COUNT)]
    fps: PositiveFloat | None  # None for arrays and images, which have no frame rate

    @property
    def size(self) -> tuple[int, int]:
        return self.width, self.height

    def require_fps(self) -> float:
        """Return `fps`, or raise a DataError if it is None."""
        if self.fps is None:
            raise DataError(
                None, f"a clip of {self} has no frame rate; provide the clip as a video file"
            )
        return self.fps

    def matches(self, other: "VideoFormat") -> bool:
        """Return whether `other` has the same size, frame count and frame rate.

        Unlike `==`, this comparison ignores extra JSON keys.
        """
        return (self.size, self.frames, self.fps) == (other.size, other.frames, other.fps)

    def __str__(self) -> str:
        fps_suffix = "" if self.fps is None else f" at {self.fps:g} fps"
        return f"{self.frames} frames of {self.width}×{self.height}{fps_suffix}"


class CameraFormat(Schema):
    """The length unit of the camera poses, and the intrinsics if all frames share them."""

    reconstruction_unit: str = "meters"
    intrinsics: Intrinsics | None = None


class Preprocessing(Schema):
    """The provenance of the dataset's videos."""

    # The path of the ground-truth video within a clip's directory. None in format 2.
    metric_reference: str | None = layout.DATASET_FILE_PATHS[layout.LOSSLESS_VIDEO_FILE]
    link_mode: LinkMode = "hardlink"
    reference_from_lossy_video: bool = False  # True if any target originates from a lossy video
    estimated_depth: bool = omit_if_default(False)  # True if any scene's depth is estimated


class DatasetProtocol(Schema):
    """The conventions by which the cases were built."""

    pair_selection: str | None = None  # the selection file's path, relative to the root
    output_frame_alignment: str = "Source and target output frames match one to one, by index."
    slowmo_rounding: RoundingMode = "floor"


class ContentCaption(Schema):
    """The description of a scene's content."""

    text: str
    model: str | None = None  # the captioning model that generated `text`, if known


class Captioning(Schema):
    """The parts from which the clips' captions are composed."""

    motion_sentences: dict[str, str] = {}  # the sentence of each time pattern
    content: dict[str, ContentCaption] = {}  # the caption of each scene
    from_description: list[str] = []  # the scenes that use the renderer's description as caption
    written_for: dict[str, str] = {}  # the digest of each scene's initial object poses


class Pair(Schema):
    """The directories of a source clip and a target clip, relative to the dataset root."""

    pair_id: str
    source: str
    target: str


class ViewAngle(Schema):
    """The mean angle between the optical axes of the source camera and the target camera."""

    view_direction_deg_mean: FiniteFloat


class ViewChange(ViewAngle):
    """The mean angle and the mean distance between the source camera and the target camera."""

    baseline_m_mean: FiniteFloat


class CaseMetadata(Schema):
    """The labels by which cases are filtered and grouped."""

    scene: str | None = omit_if_default(None)
    pattern: str | None = omit_if_default(None)
    tier: CaseTier | None = omit_if_default(None)
    subsets: list[str] = []
    wm_pose_key: str | None = omit_if_default(None)  # the name of the target's pose tensor
    view_change: ViewAngle | None = omit_if_default(None)
    # The value of each grouping key, such as {"move": "pan_left"}. Each value is also in `subsets`.
    groups: dict[str, str] = omit_if_default({})


class RenderedCaseMetadata(CaseMetadata):
    """The labels of a case in format 1, in which only `groups` is optional."""

    scene: str
    pattern: str
    tier: CaseTier
    subsets: list[str]
    wm_pose_key: str
    view_change: ViewChange


class ClipRecord(Schema):
    """The manifest entry of one clip in format 2.

    `rgb` and `mask` are file names in the clip's directory.
    """

    rgb: str
    # `video` and `lossy` are None until the clip has been probed.
    video: VideoFormat | None = omit_if_default(None)
    lossy: bool | None = omit_if_default(None)
    mask: str | None = omit_if_default(None)
    has_cameras: bool = omit_if_default(False)
    has_times: bool = omit_if_default(False)


class CaseRecord(Schema):
    """The manifest entry of one case.

    `source` and `target` are clip directories, relative to the dataset root.
    """

    case_id: str
    pair_id: str | None = omit_if_default(None)
    source: str | None = omit_if_default(None)
    target: str
    caption_key: str | None = omit_if_default(None)
    metadata: CaseMetadata = CaseMetadata()
    source_clip: ClipRecord | None = omit_if_default(None)
    target_clip: ClipRecord | None = omit_if_default(None)

    @property
    def clip_directories(self) -> list[str]:
        """The directories of the source clip, if there is one, and the target clip, in that order."""
        return [self.target] if self.source is None else [self.source, self.target]

    @property
    def clip_records(self) -> dict[str, ClipRecord]:
        """The `ClipRecord` of each clip, keyed by clip directory. The dict is empty in format 1."""
        directories_and_records = (self.source, self.source_clip), (self.target, self.target_clip)
        return {
            directory: record
            for directory, record in directories_and_records
            if directory and record
        }

    @property
    def shard_key(self) -> str:
        """The key by which cases are assigned to shards: the scene, or else the case id."""
        return self.metadata.scene or self.case_id


class RenderedCaseRecord(CaseRecord):
    """The manifest entry of a case in format 1, which requires a source and a caption."""

    pair_id: str
    source: str
    caption_key: str
    metadata: RenderedCaseMetadata
    source_clip: None = omit_if_default(None)
    target_clip: None = omit_if_default(None)


class Manifest(Schema):
    """The content of a `manifest.json` in dataset format 1 or 2."""

    format_version: Literal[1, 2] = 2
    generator: str | None = None
    origin: str = "convert"  # the command that wrote the dataset
    suite: SuiteInfo = omit_if_default(SuiteInfo())
    video: VideoFormat | None = omit_if_default(None)
    camera: CameraFormat | None = omit_if_default(None)
    preprocessing: Preprocessing = Preprocessing(metric_reference=None)
    protocol: DatasetProtocol | None = omit_if_default(None)
    captioning: Captioning = omit_if_default(Captioning())
    pairs: list[Pair] = omit_if_default([])
    cases: Sequence[CaseRecord]


class RenderedManifest(Manifest):
    """The content of a `manifest.json` in dataset format 1.

    All keys are serialized, except that `suite` is omitted if it has its default value.
    """

    format_version: Literal[1] = 1
    video: VideoFormat
    camera: CameraFormat = Field(default_factory=CameraFormat)
    preprocessing: Preprocessing = Field(default_factory=Preprocessing)
    protocol: DatasetProtocol = Field(default_factory=DatasetProtocol)
    captioning: Captioning = Captioning()
    pairs: list[Pair] = []  # `write_dataset` creates one pair for each case
    cases: list[RenderedCaseRecord]

    @model_validator(mode="after")
    def _check_fps(self) -> Self:
        if self.video.fps is None:
            raise ValueError("video.fps must be a positive number, not null")
        return self


def parse_manifest(document: Any, path: object) -> Manifest:
    """Validate the parsed JSON `document` against the manifest schema of its `format_version`.

    `path` identifies the file in error messages.
    """
    format_version = document.get("format_version") if isinstance(document, dict) else None
    if format_version == RENDERED_FORMAT_VERSION:
        return json_io.validate_model(document, RenderedManifest, path)
    if format_version == FORMAT_VERSION and document.get("generator") == GENERATOR_NAME:
        return json_io.validate_model(document, Manifest, path)
    if isinstance(format_version, int) and format_version > FORMAT_VERSION:
        raise DataError(
            path,
            f"format_version {format_version} is newer than this release supports "
            f"(at most {FORMAT_VERSION}); upgrade blenderobj-eval",
        )
    generator = document.get("generator") if isinstance(document, dict) else None
    raise DataError(
        path,
        f"has format_version {format_version!r:.60} and generator {generator!r:.60}; expected format_version "
        f"{RENDERED_FORMAT_VERSION}, or {FORMAT_VERSION} with generator {GENERATOR_NAME!r}. "
        "`import dataset` imports a dataset that other scripts wrote, and "
        "`import videos --truth DIR` imports a directory of clips and ignores its other files",
    )


def read_manifest(root: Path) -> Manifest:
    """Read and validate the manifest of the dataset at `root`."""
    path = root / layout.MANIFEST_FILE
    if not path.exists():
        raise DataError(
            root,
            f"is not a dataset: it has no {layout.MANIFEST_FILE}. `convert` builds one from raw renders",
        )
    return parse_manifest(json_io.read_json(path), path)


def is_plain_name(name: str) -> bool:
    """Return whether `name` is one printable, non-hidden path component of a valid length."""
    return (
        name.isprintable()  # False for surrogates, which `encode` would reject
        and 0 < len(name.encode()) <= MAX_NAME_BYTES
        and not name.startswith(".")
        and not set(name) & set("/\\")
    )


def is_clip_directory(directory: str, role: str) -> bool:
    """Return whether `directory` is `<role>/<name>`, where `role` is `source` or `target`."""
    return directory.startswith(f"{role}/") and is_plain_name(directory.removeprefix(f"{role}/"))


def _iter_clip_record_errors(case: CaseRecord) -> Iterator[str]:
    """Yield a message for each missing clip record and invalid file name of a format-2 `case`."""
    if case.target_clip is None:
        yield f"{case.case_id}: target_clip is missing; format 2 requires it for every case"
    elif (case.source is None) != (case.source_clip is None):
        missing_key = "source" if case.source is None else "source_clip"
        yield f"{case.case_id}: {missing_key} is missing; format 2 requires both source and source_clip, or neither"
    for clip_record in case.clip_records.values():
        if not re.fullmatch(layout.RGB_NAME_PATTERN, clip_record.rgb):
            yield f"{case.case_id}: rgb is {clip_record.rgb!r}; expected a name such as rgb.mp4"
        if clip_record.mask is not None and not re.fullmatch(
            layout.MASK_NAME_PATTERN, clip_record.mask
        ):
            yield f"{case.case_id}: mask is {clip_record.mask!r}; expected a name such as mask.png"


def _iter_duplicate_errors(field_name: str, values: Iterable[str]) -> Iterator[str]:
    """Yield an error message for each duplicate in `values`. `field_name` names their manifest field."""
    for value, occurrence_count in Counter(values).items():
        if occurrence_count > 1:
            yield f"{field_name} {value} occurs {occurrence_count} times; make each {field_name} unique"


def iter_name_errors(manifest: Manifest) -> Iterator[str]:
    """Yield a message for each duplicate id, and for each name that could escape its directory.

    A `manifest` with any such error can't be read safely.
    """
    yield from _iter_duplicate_errors("case_id", (case.case_id for case in manifest.cases))
    yield from _iter_duplicate_errors("pair_id", (pair.pair_id for pair in manifest.pairs))
    for case in manifest.cases:
        for key, name in (
            ("case_id", case.case_id),
            ("scene", case.metadata.scene),
            ("pattern", case.metadata.pattern),
        ):
            if name is not None and not is_plain_name(name):
                yield f"{key} {name!r} is not a plain file name; expected {PLAIN_NAME_RULE}"
        for role, directory in (
            (layout.SOURCE_DIRECTORY, case.source),
            (layout.TARGET_DIRECTORY, case.target),
        ):
            if directory is not None and not is_clip_directory(directory, role):
                yield f"{case.case_id}: {role} is {directory!r}; expected a subdirectory of {role}/"
        if not isinstance(case, RenderedCaseRecord):
            yield from _iter_clip_record_errors(case)
