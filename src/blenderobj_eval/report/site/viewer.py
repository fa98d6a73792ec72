"""Write the case viewer's data as scripts, since a page that is opened from disk can't fetch JSON.

`data/index.js` lists all cases. Each `data/chunk_N.js` has the details of some cases, and is loaded
when one of them is opened.
"""

import hashlib
import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import batched
from pathlib import Path

import numpy as np
import pydantic_core

from ...dataset import layout
from ...dataset.case import Case
from ...dataset.clip import Clip
from ...results.schema import CaseInfo
from ..directory import ReportDirectory
from ..groupings import Grouping, list_groupings
from ..leaderboard import Leaderboard
from .notices import UNREADABLE_METADATA_NOTICE, NoticeLog
from .previews import Preview
from .viewer_scores import JsonObject, ScoreSerializer

_CASES_PER_CHUNK = 25  # a rendered dataset has one chunk per scene instead
_RENDERED_POSE_DECIMALS = 3
_IMPORTED_POSE_DECIMALS = 6  # the length unit of imported poses is unknown
_BOUNDING_BOXES_KEY = "boxes"  # the key of a large `Preview` entry that only the chunks store


def _encode_call_script(function_name: str, argument: JsonObject) -> bytes:
    """Return a script that calls `function_name` with `argument`.

    The script uses JSON.parse, which is faster than an object literal and has no special
    `__proto__` key.
    """
    argument_json = pydantic_core.to_json(argument, inf_nan_mode="null").decode()
    return f"{function_name}(JSON.parse({json.dumps(argument_json)}));\n".encode()


@dataclass
class _TrajectoryTable:
    """The distinct camera trajectories of one chunk.

    A trajectory has one pose per frame. A pose is six numbers, rounded to `decimals`: the camera
    position (x, y, z), followed by the forward axis (x, y, z), in world coordinates.
    """

    decimals: int
    trajectories: list[list[list[float]]] = field(default_factory=list)
    _indices_by_directory: dict[Path, int] = field(default_factory=dict)

    def add_clip(self, clip: Clip) -> int:
        """Add the trajectory of `clip` unless an equal one is present, and return its index."""
        if clip.directory not in self._indices_by_directory:
            positions, forward_axes = clip.T_world_camera[:, :3, 3], clip.T_world_camera[:, :3, 2]
            poses = np.concatenate([positions, forward_axes], axis=1).round(self.decimals).tolist()
            if poses not in self.trajectories:
                self.trajectories.append(poses)
            self._indices_by_directory[clip.directory] = self.trajectories.index(poses)
        return self._indices_by_directory[clip.directory]


def _read_case_metadata(case: Case, trajectory_table: _TrajectoryTable) -> JsonObject:
    """Return the caption, requested scene frames and trajectory indices of `case`, if available.

    The camera trajectories are added to `trajectory_table`, to which the indices refer.
    """
    case = case.copy_without_cache()
    metadata: JsonObject = {}
    if case.has_caption:
        metadata["caption"] = case.caption
    if case.target.has_file(layout.TEMPORAL_MAPPING_FILE):
        metadata["requestedSceneFrames"] = case.target.scene_frames.tolist()
    metadata["trajectoryIndices"] = {
        role: trajectory_table.add_clip(clip)
        for role, clip in (("source", case.source_clip), ("target", case.target))
        if clip is not None and clip.has_file(layout.TRANSFORMS_FILE)
    }
    return metadata


@dataclass(frozen=True)
class ViewerData:
    """The data of the Cases tab. All mappings except `commands` are keyed by case id."""

    cases: Sequence[CaseInfo]
    available_cases: Mapping[str, Case]  # the `cases` that are unchanged in the dataset
    previews: Mapping[str, Preview]
    exclusion_reasons: Mapping[str, str]  # why a case can't have a preview
    leaderboard: Leaderboard | None
    is_rendered: bool
    commands: Mapping[str, str]  # the prefixes of the `report` and `figure` commands

    @cached_property
    def _groupings(self) -> list[Grouping]:
        """The groupings of `cases`.

        They are taken from `leaderboard`, if it is set, so that their query keys match its links.
        """
        if self.leaderboard:
            return self.leaderboard.groupings
        return list_groupings(self.cases, self.is_rendered)

    @cached_property
    def _score_serializer(self) -> ScoreSerializer | None:
        return ScoreSerializer(self.leaderboard) if self.leaderboard else None

    def _partition_case_ids(self) -> list[Sequence[str]]:
        """Return the case ids of each chunk."""
        if not self.is_rendered:
            case_ids = (case.case_id for case in self.cases)
            return list(batched(case_ids, _CASES_PER_CHUNK, strict=False))
        ids_by_scene = defaultdict(list)
        for case in self.cases:
            ids_by_scene[case.scene or ""].append(case.case_id)
        return [ids_by_scene[scene] for scene in sorted(ids_by_scene)]

    def _serialize_chunk(self, case_ids: Sequence[str], notices: NoticeLog) -> JsonObject:
        decimals = _RENDERED_POSE_DECIMALS if self.is_rendered else _IMPORTED_POSE_DECIMALS
        trajectory_table, serializer = _TrajectoryTable(decimals), self._score_serializer
        case_details = []
        for case_id in case_ids:
            details = {
                "id": case_id,
                "runs": serializer.serialize_case_scores(case_id) if serializer else [],
                "boundingBoxes": self.previews.get(case_id, {}).get(_BOUNDING_BOXES_KEY),
            }
            if case_id in self.available_cases:
                with notices.catch_data_errors(UNREADABLE_METADATA_NOTICE):
                    details |= _read_case_metadata(self.available_cases[case_id], trajectory_table)
            case_details.append(details)
        return {"trajectories": trajectory_table.trajectories, "cases": case_details}

    def _serialize_case_index_entry(
        self, case: CaseInfo, chunk_index: int, distinct_reasons: list[str]
    ) -> JsonObject:
        """Return the entry of `case` in `data/index.js`.

        `chunk_index` identifies the chunk with the details of the case. The reason why the case has
        no preview is stored as an index into `distinct_reasons`.
        """
        preview = self.previews.get(case.case_id)
        if preview:
            preview = {key: value for key, value in preview.items() if key != _BOUNDING_BOXES_KEY}
        exclusion_reason = self.exclusion_reasons.get(case.case_id)
        group_names_by_query_key = {
            grouping.query_key: grouping.get_case_groups(case) for grouping in self._groupings
        }
        return {
            "id": case.case_id,
            "scene": case.scene,
            "pattern": case.pattern,
            "groups": {key: names for key, names in group_names_by_query_key.items() if names},
            "viewAngleDeg": None if case.view_angle_deg is None else round(case.view_angle_deg, 1),
            "format": case.video.model_dump() if case.video else None,
            "isLossy": case.is_reference_lossy,
            "chunkIndex": chunk_index,
            "preview": preview,
            "exclusionIndex": distinct_reasons.index(exclusion_reason)
            if exclusion_reason
            else None,
        }

    def _serialize_index(self, chunk_indices_by_case_id: Mapping[str, int]) -> JsonObject:
        score_entries: JsonObject = {"columns": [], "runGroups": [], "seedGroups": [], "runs": []}
        if self._score_serializer:
            score_entries = self._score_serializer.serialize_index()
        grouping_entries = []
        for grouping in self._groupings:
            if group_names := grouping.list_group_names(self.cases):
                grouping_entries.append(
                    {"key": grouping.query_key, "title": grouping.title, "names": group_names}
                )
        distinct_reasons = sorted(set(self.exclusion_reasons.values()))
        return score_entries | {
            "isRendered": self.is_rendered,
            "commands": self.commands,
            "exclusionReasons": distinct_reasons,
            "groupings": grouping_entries,
            "cases": [
                self._serialize_case_index_entry(
                    case, chunk_indices_by_case_id[case.case_id], distinct_reasons
                )
                for case in self.cases
            ],
        }

    def write_scripts(self, directory: ReportDirectory, notices: NoticeLog) -> str:
        """Write the files in `data/` of `directory`. Unreadable metadata is reported to `notices`.

        Returns:
            A hash of the files' content. The page appends it to URLs for cache busting, so a
            browser never mixes the files of two reports.
        """
        content_hash = hashlib.sha256()

        def write_script(file_stem: str, function_name: str, argument: JsonObject) -> None:
            script = _encode_call_script(function_name, argument)
            directory.write_file(f"data/{file_stem}.js", script)
            content_hash.update(script)

        chunk_indices_by_case_id: dict[str, int] = {}
        for chunk_index, case_ids in enumerate(self._partition_case_ids()):
            chunk_indices_by_case_id |= dict.fromkeys(case_ids, chunk_index)
            chunk = {"chunkIndex": chunk_index} | self._serialize_chunk(case_ids, notices)
            write_script(f"chunk_{chunk_index}", "Report.addChunk", chunk)
        write_script("index", "Report.setIndex", self._serialize_index(chunk_indices_by_case_id))
        return content_hash.hexdigest()[:12]
