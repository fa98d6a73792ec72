"""The schemas of pair selections, and of the pair reports from which they are ranked."""

from collections.abc import Mapping
from itertools import permutations
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import model_validator

from ..errors import DataError
from ..storage import json_io
from .schemas import FiniteFloat, Schema

TrajectoryPair = tuple[str, str]  # the names of the source and the target trajectory


def format_pair(pair: TrajectoryPair) -> str:
    """Return `pair` as `SOURCE:TARGET`."""
    return ":".join(pair)


def parse_pair(text: str) -> TrajectoryPair:
    """Split `text` of the form `SOURCE:TARGET` into two trajectory names.

    A malformed `text` or two equal names raise a ValueError, to which the caller adds the file or
    option name.
    """
    parts = [part.strip() for part in text.split(":")]
    if len(parts) != 2 or not all(parts):
        raise ValueError(f"{text!r} is not a pair; expected SOURCE:TARGET, such as traj000:traj002")
    source, target = parts
    if source == target:
        raise ValueError(f"{text} pairs a trajectory with itself; choose a different target")
    return source, target


def parse_pairs(pair_texts: list[str]) -> list[TrajectoryPair]:
    """Parse each of `pair_texts` as `SOURCE:TARGET`. An empty list or a duplicate raises a ValueError."""
    pairs = [parse_pair(text) for text in pair_texts]
    if not pairs:
        raise ValueError("the list of pairs is empty; list at least one pair")
    if len(set(pairs)) < len(pairs):
        raise ValueError(f"{pair_texts} contains a duplicate pair; list each pair only once")
    return pairs


class PairCandidate(Schema):
    """The ranking score of one directed pair, and its statistics over the measured frames."""

    score: FiniteFloat
    mpsnr_mean: FiniteFloat | None
    mpsnr_std: FiniteFloat | None
    coverage_mean: FiniteFloat
    empty_frames: int  # the count of frames without covered pixels
    frames: int  # the count of measured frames
    view_direction_deg_mean: FiniteFloat
    baseline_m_mean: FiniteFloat


class SceneSelection(Schema):
    """The selected pairs of one scene, each as `SOURCE:TARGET`."""

    selected: list[str]


class Selection(Schema):
    """A pair selection file."""

    scenes: dict[str, SceneSelection]


def read_selection(path: Path) -> dict[str, list[TrajectoryPair]]:
    """Read the pair selection file at `path`, and return its pairs keyed by scene name."""
    pairs_by_scene = {}
    for scene, scene_selection in json_io.read_model(path, Selection).scenes.items():
        try:
            if scene.strip() in pairs_by_scene:
                raise ValueError("this scene is listed twice; delete one entry")
            pairs_by_scene[scene.strip()] = parse_pairs(scene_selection.selected)
        except ValueError as error:
            raise DataError(f"{path}, {scene}", str(error)) from None
    return pairs_by_scene


def create_selection_document(
    pairs_by_scene: Mapping[str, list[str]],
    candidates_by_scene: Mapping[str, Mapping[str, PairCandidate]] = {},
    settings: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Return the JSON document of a pair selection file that lists `pairs_by_scene`.

    If the pairs were selected by ranking, `settings` holds the ranking options and
    `candidates_by_scene` holds the score of every candidate pair. Both are added to the document.
    """
    scene_entries: dict[str, Any] = {
        scene: {"selected": pairs} for scene, pairs in pairs_by_scene.items()
    }
    for scene, scene_candidates in candidates_by_scene.items():
        scene_entries[scene]["candidates"] = {
            pair: candidate.model_dump() for pair, candidate in scene_candidates.items()
        }
    if settings is None:
        return {"scenes": scene_entries}
    return {"selected_by": settings, "scenes": scene_entries}


class PairMeasurements(Schema):
    """The measurements of one directed pair. Each list has one entry for each measured frame."""

    frame: list[int]  # the frame indices
    mpsnr: list[FiniteFloat | None]  # None for a frame without covered pixels
    coverage: list[FiniteFloat]
    view_angle_deg: list[FiniteFloat]
    baseline_m: list[FiniteFloat]

    @model_validator(mode="after")
    def _check_list_lengths(self) -> Self:
        lengths = {len(values) for values in vars(self).values()}
        if len(lengths) > 1 or not self.frame:
            raise ValueError(
                f"all measurement lists must have the same non-zero length; found lengths {sorted(lengths)}"
            )
        return self


class SceneReport(Schema):
    """The measurements of all trajectory pairs of one scene, keyed by `SOURCE:TARGET`."""

    inputs: str  # a digest of the videos and cameras that were measured
    pairs: dict[str, PairMeasurements]

    @model_validator(mode="after")
    def _check_has_all_pairs(self) -> Self:
        trajectories = {name for pair in parse_pairs(list(self.pairs)) for name in pair}
        if set(self.pairs) != set(map(format_pair, permutations(trajectories, 2))):
            raise ValueError(
                f"pairs must have every directed pair of {sorted(trajectories)}; run `select-pairs` again"
            )
        return self


class PairReport(Schema):
    """The file that `select-pairs` writes."""

    format_version: Literal[1] = 1
    settings: dict[str, str | int | float]
    scenes: dict[str, SceneReport]
