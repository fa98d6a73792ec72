"""The Dataset tab of a rendered dataset: its scenes, pairs, trajectories and time patterns."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ...dataset import layout
from ...dataset.case import Case
from ...dataset.clip import Clip
from ...dataset.reader import Dataset
from ...geometry.poses import FloatArray
from .notices import UNREADABLE_METADATA_NOTICE
from .previews import PreviewWriter

_MIN_TOP_VIEW_EXTENT_M = 1e-6  # prevents division by zero if all cameras share an xy position


@dataclass(frozen=True)
class PatternSummary:
    name: str
    case_count: int
    caption: str
    svg_points: str  # SVG polyline points, with x = output frame and y = scene frame


@dataclass(frozen=True)
class TrajectorySummary:
    name: str
    caption: str | None
    length_m: float
    svg_points: str  # SVG polyline points of the camera path, viewed from above


@dataclass(frozen=True)
class RenderedOverview:
    subset_counts: dict[str, int]
    patterns: list[PatternSummary]
    trajectories: list[TrajectorySummary]
    cases_by_pair: dict[str, list[Case]]
    case_by_scene_and_pair: dict[str, dict[str, Case]]  # scene -> pair -> one of its cases
    thumbnail_paths: dict[str, str]  # scene -> relative path


def _group_cases(dataset: Dataset, get_key: Callable[[Case], str]) -> dict[str, list[Case]]:
    cases_by_key = defaultdict(list)
    for case in dataset:
        cases_by_key[get_key(case)].append(case)
    return cases_by_key


def _get_trajectory_name(clip_directory: str) -> str:
    return layout.parse_clip_directory(clip_directory)[1]


def _format_pair_name(case: Case) -> str:
    record = case.get_rendered_record()
    return f"{_get_trajectory_name(record.source)} → {_get_trajectory_name(record.target)}"


def _get_pattern_name(case: Case) -> str:
    return case.get_rendered_record().metadata.pattern


def _format_svg_points(normalized_x_values: FloatArray, normalized_y_values: FloatArray) -> str:
    """Format polyline points for a 100 × 100 view box.

    `normalized_x_values` and `normalized_y_values` are in [0, 1], with y up.
    """
    return " ".join(
        f"{100 * x:.1f},{100 - 100 * y:.1f}"
        for x, y in zip(normalized_x_values, normalized_y_values, strict=True)
    )


def _summarize_patterns(dataset: Dataset) -> list[PatternSummary]:
    last_frame_index = max(dataset.require_rendered().video.frames - 1, 1)
    summaries = []
    for pattern_name, cases in _group_cases(dataset, _get_pattern_name).items():
        scene_frames = cases[0].target.scene_frames
        normalized_frame_indices = np.arange(len(scene_frames)) / last_frame_index
        normalized_scene_times = scene_frames / max(last_frame_index, float(scene_frames.max()))
        motion_sentence = dataset.manifest.captioning.motion_sentences.get(pattern_name, "")
        summaries.append(
            PatternSummary(
                pattern_name,
                len(cases),
                motion_sentence,
                _format_svg_points(normalized_frame_indices, normalized_scene_times),
            )
        )
    return summaries


def _summarize_trajectories(dataset: Dataset) -> list[TrajectorySummary]:
    """Return a summary of each trajectory in `dataset`, using the first clip that has it.

    The top-view polylines of all trajectories use the same scale.
    """
    clips_by_trajectory: dict[str, Clip] = {}
    for record in dataset.get_rendered_records():
        for clip_directory in (record.source, record.target):
            clips_by_trajectory.setdefault(
                _get_trajectory_name(clip_directory), dataset.get_clip(clip_directory)
            )
    positions_by_trajectory = {
        trajectory_name: clips_by_trajectory[trajectory_name].T_world_camera[:, :3, 3]
        for trajectory_name in sorted(clips_by_trajectory)
    }
    all_positions_xy = np.concatenate(list(positions_by_trajectory.values()))[:, :2]
    center_xy = (all_positions_xy.min(axis=0) + all_positions_xy.max(axis=0)) / 2
    extent_m = max(np.ptp(all_positions_xy, axis=0).max(), _MIN_TOP_VIEW_EXTENT_M)
    summaries = []
    for trajectory_name, positions in positions_by_trajectory.items():
        length_m = np.linalg.norm(np.diff(positions, axis=0), axis=1).sum()
        normalized_x_positions, normalized_y_positions = (
            (positions[:, :2] - center_xy) / extent_m + 0.5
        ).T
        caption = clips_by_trajectory[trajectory_name].trajectory_caption
        summaries.append(
            TrajectorySummary(
                trajectory_name,
                caption,
                length_m,
                _format_svg_points(normalized_x_positions, normalized_y_positions),
            )
        )
    return summaries


def create_rendered_overview(dataset: Dataset, preview_writer: PreviewWriter) -> RenderedOverview:
    """Summarize `dataset`, and write a thumbnail of each scene with `preview_writer`."""
    thumbnail_paths_by_scene = preview_writer.write_scene_thumbnails(dataset)
    pattern_summaries, trajectory_summaries = [], []
    with preview_writer.notices.catch_data_errors(UNREADABLE_METADATA_NOTICE):
        pattern_summaries = _summarize_patterns(dataset)
    with preview_writer.notices.catch_data_errors(UNREADABLE_METADATA_NOTICE):
        trajectory_summaries = _summarize_trajectories(dataset)
    case_counts_by_subset = Counter(subset for case in dataset for subset in case.subsets)
    case_by_scene_and_pair: dict[str, dict[str, Case]] = {scene: {} for scene in dataset.scenes}
    for case in dataset:
        case_by_scene_and_pair[case.get_rendered_record().metadata.scene][
            _format_pair_name(case)
        ] = case
    return RenderedOverview(
        subset_counts=dict(case_counts_by_subset.most_common()),
        patterns=pattern_summaries,
        trajectories=trajectory_summaries,
        cases_by_pair=dict(sorted(_group_cases(dataset, _format_pair_name).items())),
        case_by_scene_and_pair=case_by_scene_and_pair,
        thumbnail_paths=thumbnail_paths_by_scene,
    )
