"""The records of `results.json`."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, InstanceOf

from ..dataset.case import Case
from ..dataset.manifest import VideoFormat
from ..dataset.schemas import FiniteFloat, Schema, omit_if_default
from ..dataset.suite import SuiteInfo
from ..geometry.intrinsics import FitMode
from ..image_types import ImageSize
from ..metrics.values import FRAME_STEP_KEY, MetricSettings, ValuesByColumn
from ..runs.checkpoint_info import CheckpointInfo
from ..runs.resize import Crop
from ..storage import value_hashing

FORMAT_VERSION = 2

# The source of a run's name: an argument ("user"), the run's directory ("directory"), or neither
# ("default"). A "default" run was scored from memory, and no later call can extend it.
NameOrigin = Literal["user", "directory", "default"]
# The type of the key `place`, which is always written as null. In format 1, `place` is the digest of
# an absolute path, which is discarded on reading because a guessed path could be checked against it.
_DiscardedPathDigest = Annotated[None, BeforeValidator(lambda digest: None)]


class ScoringProtocol(Schema):
    """The settings that, together with the frames, determine the metric values."""

    name: str  # "default" or "camxtime"
    crop: Crop | None  # None if the cases differ in their crop
    settings: dict[str, MetricSettings]  # keyed by metric name
    digest: str

    @classmethod
    def from_settings(
        cls, name: str, crop: Crop | None, settings: dict[str, MetricSettings]
    ) -> "ScoringProtocol":
        return cls(
            name=name,
            crop=crop,
            settings=settings,
            digest=value_hashing.compute_digest(crop, settings),
        )

    @property
    def frame_step(self) -> int:
        """The value of --frame-step, which is recorded in every metric's settings."""
        return int(next(iter(self.settings.values()), {}).get(FRAME_STEP_KEY, 1))


class DatasetInfo(Schema):
    """The dataset on which the scores were computed."""

    root: str
    place: _DiscardedPathDigest = None
    suite: SuiteInfo = SuiteInfo()  # `suite.fingerprint` covers the common cases
    video: VideoFormat | None  # the format after subsampling; None if the cases' formats differ
    subset: str | None
    is_rendered: bool = True  # False for a plain directory and for `import videos`


class RunInfo(CheckpointInfo):
    """The stored record of a run, which is identified by `requested_name`, model, seed and step."""

    name: str  # unique within the results
    given_name: str | None = None  # the requested name; None unless that name was already in use
    name_origin: NameOrigin | None = omit_if_default(None)  # None in a run from format 1
    path: str | None  # None if the predictions were in memory
    place: _DiscardedPathDigest = None
    size: ImageSize | None  # None if the predictions differ in size
    fit: FitMode | None
    baseline: str | None
    label: str | None  # a note that is displayed after the name
    missing: list[str] = []  # ids of the requested cases that have no score
    hints: list[str] = []  # likely errors in the model's pipeline; hints change no score

    @property
    def requested_name(self) -> str:
        """The name that the command requested, before it was made unique."""
        return self.given_name or self.name

    @property
    def title(self) -> str:
        """The display name: `name`, followed by `label` in parentheses."""
        return f"{self.name} ({self.label})" if self.label else self.name


class CaseInputs(Schema):
    """The inputs from which every score of a case was computed.

    For an unscored case, all fields have their default values.
    """

    identity: str = ""  # a digest of the case's videos, poses and times
    video: VideoFormat | None = None  # the ground truth's format after subsampling
    crop: Crop | None = None
    is_reference_lossy: bool = False
    annotation_digest: str | None = None  # None unless a metric can read captions and groups
    is_suite_case: bool | None = None  # None if the case was not compared with a suite


class CaseInfo(CaseInputs):
    """A case's metadata, and the inputs of its scores."""

    case_id: str
    scene: str | None
    pattern: str | None
    subsets: list[str]
    view_angle_deg: FiniteFloat | None
    groups: dict[str, str] = {}

    @classmethod
    def from_case(cls, case: Case) -> "CaseInfo":
        """Return the record of `case` before it is scored. No file is read."""
        return cls(
            case_id=case.id,
            scene=case.scene,
            pattern=case.pattern,
            subsets=case.subsets,
            view_angle_deg=case.view_angle_deg,
            groups=case.groups,
        )

    def with_inputs(self, inputs: CaseInputs) -> "CaseInfo":
        """Return a copy whose `CaseInputs` fields are those of `inputs`."""
        return self.replace(**{key: getattr(inputs, key) for key in CaseInputs.model_fields})


class ScoreSummary(Schema):
    """The values of one run on one case, without the per-frame series."""

    run: str
    case_id: str
    prediction: str | None  # file name in the run's directory; None if scored from memory
    sha256: str | None
    values: ValuesByColumn
    hints: list[str]

    def load_series(self) -> "Score":
        """Return this score with its per-frame series."""
        raise TypeError(f"the series of {self.run} on {self.case_id} were not retained")


class Score(ScoreSummary):
    """The values of one run on one case, with the series that they summarize."""

    frames: dict[str, list[float | None]]  # one entry per frame
    samples: dict[str, list[Any]]  # one entry per sampled frame; the key "frame" lists the indices

    def load_series(self) -> "Score":
        return self

    def without_series(self) -> ScoreSummary:
        """Return this score without `frames` and `samples`."""
        return ScoreSummary(**{key: getattr(self, key) for key in ScoreSummary.model_fields})


class ResultsHeader(Schema):
    """Everything in `results.json` except the scores."""

    format_version: Literal[2] = 2
    protocol: ScoringProtocol
    dataset: DatasetInfo
    versions: dict[str, str]  # keyed by package name
    skipped: dict[str, str]  # the reason for skipping each metric, keyed by its name
    runs: list[RunInfo]
    cases: list[CaseInfo]


class Results(ResultsHeader):
    """The header and the scores of a results directory."""

    scores: Sequence[InstanceOf[ScoreSummary]]

    @classmethod
    def from_header(cls, header: ResultsHeader, scores: Sequence[ScoreSummary]) -> "Results":
        return cls.model_construct(**dict(header), scores=scores)
