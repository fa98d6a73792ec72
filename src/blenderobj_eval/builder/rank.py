"""The `rank-pairs` command: merge pair reports, and select each scene's top-scoring pairs."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, permutations
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import numpy as np

from ..dataset import output_types
from ..dataset.selection import (
    PairCandidate,
    PairMeasurements,
    PairReport,
    SceneReport,
    create_selection_document,
    format_pair,
    parse_pair,
)
from ..errors import DataError, UsageError
from ..metrics.values import compute_mean
from ..storage import directory_listing, json_io
from ..storage.output_directory import lock_output_file

DEFAULT_TOP_PAIR_COUNT = 3
MIN_WIDE_ANGLE_DEG = 45
# The absolute tolerance for mPSNR (masked PSNR, in dB) and for coverage (a fraction of the pixels).
# The rounding errors of both depend on the processor.
_MEASUREMENT_TOLERANCE = 1e-3
_MAX_PERMUTED_TRAJECTORY_COUNT = 7
_MIN_CORRELATION_SAMPLE_COUNT = 3


@dataclass(frozen=True)
class PairRanking:
    report: PairReport
    candidates: dict[str, dict[str, PairCandidate]]  # The keys are scene name, then pair name.
    selected_pairs: dict[str, list[str]]  # Each scene's pair names, in descending order of score.


def score_pair(measurements: PairMeasurements) -> PairCandidate:
    """Return the statistics and the score of the pair with `measurements`.

    The score is (mean − standard deviation of mPSNR) × the fraction of non-empty frames.
    A frame is empty if no pixel is covered, and the mPSNR of an empty frame is None.
    """
    frame_count = len(measurements.mpsnr)
    mpsnr_values = np.array([value for value in measurements.mpsnr if value is not None])
    mpsnr_mean = mpsnr_std = None
    if mpsnr_values.size:
        mpsnr_mean, mpsnr_std = float(mpsnr_values.mean()), float(mpsnr_values.std())
    return PairCandidate(
        score=((mpsnr_mean or 0) - (mpsnr_std or 0)) * mpsnr_values.size / frame_count,
        mpsnr_mean=mpsnr_mean,
        mpsnr_std=mpsnr_std,
        coverage_mean=fmean(measurements.coverage),
        empty_frames=frame_count - mpsnr_values.size,
        frames=frame_count,
        view_direction_deg_mean=fmean(measurements.view_angle_deg),
        baseline_m_mean=fmean(measurements.baseline_m),
    )


def _flatten_measurements(scene_report: SceneReport) -> list[float]:
    """Return the mPSNR and coverage values of `scene_report` in order of pair name, with 0 for None."""
    values: list[float] = []
    for _, measurements in sorted(scene_report.pairs.items()):
        values += [value or 0 for value in (*measurements.mpsnr, *measurements.coverage)]
    return values


def _has_same_measurements(first_report: SceneReport, second_report: SceneReport) -> bool:
    """Return whether `first_report` and `second_report` describe the same measurement.

    Their input digests and pair names must be equal, and their mPSNR and coverage values must agree
    within `_MEASUREMENT_TOLERANCE`.
    """
    if (
        first_report.inputs != second_report.inputs
        or first_report.pairs.keys() != second_report.pairs.keys()
    ):
        return False
    first_values = _flatten_measurements(first_report)
    second_values = _flatten_measurements(second_report)
    if len(first_values) != len(second_values):
        return False
    return np.allclose(first_values, second_values, rtol=0, atol=_MEASUREMENT_TOLERANCE)


def merge_reports(report_paths: Sequence[Path]) -> PairReport:
    """Merge the reports at `report_paths`, which must agree in settings and common scenes."""
    if not report_paths:
        raise UsageError("--reports needs at least one file")
    reports = [json_io.read_model(path, PairReport) for path in report_paths]
    settings = reports[0].settings
    first_occurrences_by_scene: dict[str, tuple[Path, SceneReport]] = {}
    for path, report in zip(report_paths, reports, strict=True):
        for setting_name in sorted({*settings, *report.settings}):
            if settings.get(setting_name) != report.settings.get(setting_name):
                raise DataError(
                    path,
                    f"was measured with {setting_name}={report.settings.get(setting_name)}, but {report_paths[0]} with "
                    f"{setting_name}={settings.get(setting_name)}; "
                    "run `select-pairs` with equal settings for all reports",
                )
        for scene_name, scene_report in report.scenes.items():
            first_path, first_scene_report = first_occurrences_by_scene.setdefault(
                scene_name, (path, scene_report)
            )
            if not _has_same_measurements(first_scene_report, scene_report):
                has_same_inputs = first_scene_report.inputs == scene_report.inputs
                differing_data = "measurements" if has_same_inputs else "input files"
                raise DataError(
                    path,
                    f"differs from {first_path} in the {differing_data} of {scene_name}; "
                    "remove the outdated file from --reports",
                )
    if not first_occurrences_by_scene:
        raise DataError(report_paths[0], "contains no scene; run `select-pairs` again")
    reports_by_scene = {
        scene_name: scene_report
        for scene_name, (_, scene_report) in first_occurrences_by_scene.items()
    }
    return PairReport(
        settings=settings, scenes=directory_listing.sort_by_natural_key(reports_by_scene)
    )


def rank_pairs(report: PairReport, top_count: int | None = None) -> PairRanking:
    """Select the `top_count` pairs with the highest scores in each scene of `report`.

    Ties are broken by pair name. `top_count` defaults to `DEFAULT_TOP_PAIR_COUNT`, capped at the
    smallest pair count of any scene.
    """
    candidates_by_scene = {}
    for scene_name, scene_report in report.scenes.items():
        sorted_pairs = sorted(scene_report.pairs.items())
        candidates_by_scene[scene_name] = {
            pair_name: score_pair(measurements) for pair_name, measurements in sorted_pairs
        }
    min_pair_count = min(map(len, candidates_by_scene.values()))
    if top_count is None:
        top_count = min(DEFAULT_TOP_PAIR_COUNT, min_pair_count)
    if not 1 <= top_count <= min_pair_count:
        raise UsageError(
            f"--top must be from 1 to {min_pair_count}, the smallest pair count of any scene, "
            f"not {top_count}"
        )
    selected_pairs_by_scene = {}
    for scene_name, scene_candidates in candidates_by_scene.items():
        ranked_pairs = sorted(
            (-candidate.score, pair_name) for pair_name, candidate in scene_candidates.items()
        )
        selected_pairs_by_scene[scene_name] = [
            pair_name for _, pair_name in ranked_pairs[:top_count]
        ]
    return PairRanking(report, candidates_by_scene, selected_pairs_by_scene)


def write_selection(ranking: PairRanking, path: Path) -> None:
    """Write the selected pairs, candidates and settings of `ranking` to the JSON file `path`."""
    document = create_selection_document(
        ranking.selected_pairs, ranking.candidates, ranking.report.settings
    )
    with lock_output_file(path, output_types.SELECTION_OUTPUT):
        json_io.write_json(path, document, indent=1)


@dataclass(frozen=True)
class PairSummary:
    """The statistics of one pair, over all scenes that have it."""

    selection_count: int
    mean_angle_deg: float | None
    mean_baseline_m: float | None


@dataclass(frozen=True)
class AngleBin:
    """The statistics of the frames whose view angle lies in one range."""

    frame_count: int
    mean_mpsnr: float | None
    mean_coverage: float | None


class FrameCounts(NamedTuple):
    empty_count: int  # The number of frames with no covered pixel.
    total_count: int


@dataclass(frozen=True)
class RankingSummary:
    fixed_cycle_score: float | None  # Each `*_score` field is a mean over scenes and pairs.
    best_cycle_score: float | None
    selected_score: float | None
    pairs: dict[str, PairSummary]
    all_frame_counts: FrameCounts
    selected_frame_counts: FrameCounts
    angle_mpsnr_correlation: float | None
    narrow_angle_bin: AngleBin  # The frames whose view angle is below MIN_WIDE_ANGLE_DEG.
    wide_angle_bin: AngleBin


class _FrameMeasurement(NamedTuple):
    angle_deg: float
    mpsnr: float | None
    coverage: float


def _compute_mean_cycle_scores(candidates_by_pair: dict[str, PairCandidate]) -> list[float]:
    """Return the mean score of each Hamiltonian cycle of the trajectories in `candidates_by_pair`.

    The first score is that of the fixed cycle, which visits the trajectories in natural sort order.
    Only that score is returned if more than `_MAX_PERMUTED_TRAJECTORY_COUNT` trajectories would
    have to be permuted.
    """
    trajectories = {trajectory for pair in candidates_by_pair for trajectory in parse_pair(pair)}
    first_trajectory, *other_trajectories = sorted(
        trajectories, key=directory_listing.get_natural_sort_key
    )
    can_enumerate_cycles = len(other_trajectories) <= _MAX_PERMUTED_TRAJECTORY_COUNT
    trajectory_orders = (
        permutations(other_trajectories) if can_enumerate_cycles else [tuple(other_trajectories)]
    )
    cycle_scores = []
    for trajectory_order in trajectory_orders:
        cycle = zip(
            (first_trajectory, *trajectory_order),
            (*trajectory_order, first_trajectory),
            strict=True,
        )
        cycle_scores.append(fmean(candidates_by_pair[format_pair(pair)].score for pair in cycle))
    return cycle_scores


def _count_frames(candidates: Sequence[PairCandidate]) -> FrameCounts:
    return FrameCounts(
        empty_count=sum(candidate.empty_frames for candidate in candidates),
        total_count=sum(candidate.frames for candidate in candidates),
    )


def _list_frame_measurements(report: PairReport) -> list[_FrameMeasurement]:
    frame_measurements: list[_FrameMeasurement] = []
    for scene_report in report.scenes.values():
        for pair_measurements in scene_report.pairs.values():
            rows = zip(
                pair_measurements.view_angle_deg,
                pair_measurements.mpsnr,
                pair_measurements.coverage,
                strict=True,
            )
            frame_measurements += map(_FrameMeasurement._make, rows)
    return frame_measurements


def _summarize_angle_bin(
    frame_measurements: Sequence[_FrameMeasurement], is_wide: bool
) -> AngleBin:
    """Summarize the `frame_measurements` in the wide or the narrow bin of view angles.

    If `is_wide` is true, the bin contains the angles of at least `MIN_WIDE_ANGLE_DEG`. Otherwise it
    contains the smaller angles.
    """
    bin_measurements = [
        measurement
        for measurement in frame_measurements
        if (measurement.angle_deg >= MIN_WIDE_ANGLE_DEG) == is_wide
    ]
    return AngleBin(
        len(bin_measurements),
        compute_mean(measurement.mpsnr for measurement in bin_measurements),
        compute_mean(measurement.coverage for measurement in bin_measurements),
    )


def _correlate_angle_and_mpsnr(frame_measurements: Sequence[_FrameMeasurement]) -> float | None:
    """Return Pearson's r between view angle and mPSNR over the non-empty `frame_measurements`.

    Return None if there are fewer than `_MIN_CORRELATION_SAMPLE_COUNT` samples, or if the angle or
    the mPSNR is constant.
    """
    samples = np.array(
        [
            (measurement.angle_deg, measurement.mpsnr)
            for measurement in frame_measurements
            if measurement.mpsnr is not None
        ]
    )
    if len(samples) >= _MIN_CORRELATION_SAMPLE_COUNT and np.ptp(samples, axis=0).min() > 0:
        return float(np.corrcoef(samples.T)[0, 1])
    return None


def _summarize_pairs(ranking: PairRanking) -> dict[str, PairSummary]:
    """Return the summary of each pair, in descending order of selection count, then by name."""
    candidates_per_scene = ranking.candidates.values()
    selection_counts = Counter(chain.from_iterable(ranking.selected_pairs.values()))
    pair_names = set(chain.from_iterable(candidates_per_scene))
    summaries_by_pair = {}
    for pair_name in sorted(pair_names, key=lambda name: (-selection_counts[name], name)):
        candidates = [
            scene_candidates[pair_name]
            for scene_candidates in candidates_per_scene
            if pair_name in scene_candidates
        ]
        summaries_by_pair[pair_name] = PairSummary(
            selection_counts[pair_name],
            compute_mean(candidate.view_direction_deg_mean for candidate in candidates),
            compute_mean(candidate.baseline_m_mean for candidate in candidates),
        )
    return summaries_by_pair


def summarize_ranking(ranking: PairRanking) -> RankingSummary:
    """Return the statistics of `ranking` that `rank-pairs` prints."""
    candidates_per_scene = ranking.candidates.values()
    cycle_scores_per_scene = [
        _compute_mean_cycle_scores(scene_candidates) for scene_candidates in candidates_per_scene
    ]
    all_candidates = [
        candidate
        for scene_candidates in candidates_per_scene
        for candidate in scene_candidates.values()
    ]
    selected_candidates = []
    for scene_name, pair_names in ranking.selected_pairs.items():
        selected_candidates += [
            ranking.candidates[scene_name][pair_name] for pair_name in pair_names
        ]
    frame_measurements = _list_frame_measurements(ranking.report)
    return RankingSummary(
        fixed_cycle_score=compute_mean(scores[0] for scores in cycle_scores_per_scene),
        best_cycle_score=compute_mean(map(max, cycle_scores_per_scene)),
        selected_score=compute_mean(candidate.score for candidate in selected_candidates),
        pairs=_summarize_pairs(ranking),
        all_frame_counts=_count_frames(all_candidates),
        selected_frame_counts=_count_frames(selected_candidates),
        angle_mpsnr_correlation=_correlate_angle_and_mpsnr(frame_measurements),
        narrow_angle_bin=_summarize_angle_bin(frame_measurements, is_wide=False),
        wide_angle_bin=_summarize_angle_bin(frame_measurements, is_wide=True),
    )
