"""Implement `figure`: show the source, the ground truth and the scored predictions side by side."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import numpy as np

from ...arguments import (
    SymlinkRootArgument,
    convert_to_path,
    convert_to_paths,
    describe_option,
    parse_keyword_options,
)
from ...dataset.case import Case
from ...dataset.reader import Dataset
from ...errors import DataError, UsageError
from ...execution.executor import ExecutionConfig, prefetch_items
from ...formatting import format_list
from ...runs.resize import Crop, is_crop_inside
from ...storage import output_directory, video
from .. import mosaic
from ..comparison import Comparison, compare_results
from ..input_resolution import (
    describe_missing_prediction,
    find_prediction,
    find_scored_dataset,
    get_scoring_config,
)
from ..inputs import InputLocationOptions, format_unused_dataset_notice, read_inputs
from ..playback import DEFAULT_FPS, get_playback_fps
from ..run_groups import ResultsByDirectory, RunGroup, format_title
from ..table_formats import convert_to_single_line
from .figure_case import MIN_ZOOM_SCALE, FigureCase, compute_max_zoom_scale
from .fonts import find_font
from .image_grid import PAGE_WIDTH_INCHES, ImageGrid
from .layout import MAX_PAGE_HEIGHT_INCHES, generate_video_frames, lay_out_page

_MAX_DEFAULT_RUN_COUNT = 4
_DEFAULT_TOTAL_FRAME_COUNT = 4  # divided among the cases, with a minimum of 2 frames per case
_OUTPUT_SUFFIXES = ".pdf", ".png", ".mp4"


@dataclass(frozen=True)
class FigureOptions(InputLocationOptions):
    """The options of the `figure` command."""

    runs: Annotated[
        tuple[str, ...], describe_option("NAME [NAME ...]", "the top four, models before baselines")
    ] = ()
    """The runs to show, in this order. A model's name selects its lowest seed."""
    frames: Annotated[tuple[int, ...], describe_option("I [I ...]", "four, evenly spaced")] = ()
    """Zero-based indices of the output frames to show. An .mp4 always has all frames."""
    zoom: Annotated[Crop | None, describe_option("LEFT TOP WIDTH HEIGHT")] = None
    """Enlarge this region, in ground-truth pixels, as an inset in every image."""
    errors: bool = False
    """Add a map of each run's absolute difference from the ground truth."""
    links_into: SymlinkRootArgument = None


def _write_figure_page(
    grid: ImageGrid, output_path: Path, execution_config: ExecutionConfig
) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # `write_figure` reports missing glyphs itself
        if output_path.suffix.lower() == ".pdf":
            grid.write_pdf(output_path)
        else:
            grid.write_png(output_path)
    height_inches = PAGE_WIDTH_INCHES * grid.height / grid.width
    if height_inches > MAX_PAGE_HEIGHT_INCHES:
        execution_config.notify(
            f"at a width of {PAGE_WIDTH_INCHES:g} inches the figure is {height_inches:.1f} inches "
            f"tall, which exceeds the page height of {MAX_PAGE_HEIGHT_INCHES} inches; "
            "pass more --frames or fewer --runs"
        )


def _write_figure_video(
    figure_cases: list[FigureCase],
    titles: list[str],
    output_path: Path,
    execution_config: ExecutionConfig,
) -> None:
    cases = [figure_case.case for figure_case in figure_cases]
    if ids_without_fps := [case.id for case in cases if case.target.fps is None]:
        execution_config.notify(
            f"the frame rate of {format_list(ids_without_fps)} is unknown; using {DEFAULT_FPS:g} fps"
        )
    fps = max(get_playback_fps(case.target) for case in cases)
    frames = generate_video_frames(figure_cases, titles, fps)
    video.write_h264(output_path, prefetch_items(frames), fps, preset="superfast")


def _index_groups_by_run_name(comparison: Comparison) -> dict[str, RunGroup]:
    """Return a single-run group for each run of `comparison`, by the run's name."""
    return {
        seed_group.runs[0].info.name: seed_group
        for run_group in comparison.run_groups
        for seed_group in run_group.split_by_seed()
    }


def _select_single_run_groups(
    comparison: Comparison, requested_names: Sequence[str], case_ids: Sequence[str]
) -> list[RunGroup]:
    """Return a single-run group for each of `requested_names`.

    If `requested_names` is empty, the top-ranked runs are selected, preferring runs that have
    prediction files and a score for all `case_ids`.

    A model is represented by its lowest seed rather than its best, to avoid cherry-picking.

    Raises:
        UsageError: A requested name is neither a run nor a model.
    """
    first_seed_groups = [replace(group, runs=group.runs[:1]) for group in comparison.run_groups]
    groups_by_name = _index_groups_by_run_name(comparison.step_comparison or comparison)
    groups_by_name |= {group.name: group for group in first_seed_groups}
    groups_by_name |= _index_groups_by_run_name(comparison)
    if unknown_names := [name for name in requested_names if name not in groups_by_name]:
        raise UsageError(
            f"--runs: there is no run or model named {format_list(unknown_names)}; "
            f"choose from {format_list(groups_by_name, max_items=99)}"
        )
    if requested_names:
        return [groups_by_name[name] for name in requested_names]
    groups_with_files = [
        group
        for group in first_seed_groups
        if group.runs[0].info.path and not group.find_unscored_cases(set(case_ids))
    ]
    candidate_groups = groups_with_files or first_seed_groups
    model_groups = [group for group in candidate_groups if not group.baseline]
    return (model_groups or candidate_groups)[:_MAX_DEFAULT_RUN_COUNT]


def _format_run_title(
    run_group: RunGroup, selected_groups: list[RunGroup], comparison: Comparison
) -> str:
    """Return the row title of the single run in `run_group`.

    The title includes the seed or the step only if it is needed to distinguish the run from another
    run in `selected_groups`, or from the leaderboard row of the same model.
    """
    run_info = run_group.runs[0].info
    selected_infos = [group.runs[0].info for group in selected_groups]
    checkpoints = [
        other_info.checkpoint_fields
        for other_info in selected_infos
        if run_info.model and other_info.model == run_info.model
    ]
    ranked_group = comparison.run_groups[comparison.find_model_index(run_group)]
    if run_info.step not in ranked_group.steps:
        checkpoints.append({**run_info.checkpoint_fields, "step": None})
    checkpoint_tags = [
        f"{key} {value}"
        for key, value in run_info.checkpoint_fields.items()
        if any(checkpoint.get(key) != value for checkpoint in checkpoints)
    ]
    # A label and the baseline tag together would make the title too long.
    label = run_info.label or (run_info.baseline and "baseline")
    return convert_to_single_line(
        format_title(run_info.model or run_info.name, [*checkpoint_tags, label])
    )


def _require_prediction(
    run_group: RunGroup, case: Case, prediction_directories: Sequence[Path]
) -> mosaic.PredictionVideo:
    """Return the prediction for `case` of the single run in `run_group`.

    The run's stored location and `prediction_directories` are searched.

    Raises:
        DataError: The run has no score for `case`, or the prediction is not found.
    """
    (run,) = run_group.runs
    if case.id not in run.scores:
        cause = "it has no score for that case"
    elif prediction := find_prediction(run, case, prediction_directories):
        return prediction
    else:
        cause = describe_missing_prediction(run)
    raise DataError(
        run.results_directory,
        f"can't show run {run.info.name} on case {case.id}: {cause}. "
        "Score the run from a directory of predictions, or pass other --runs",
    )


def _check_frames_and_zoom(options: FigureOptions, case: Case, crop: Crop) -> None:
    """Raise a UsageError unless `options.frames` and `options.zoom` are valid for `case`."""
    frame_count = case.target.frame_count
    if invalid_indices := [index for index in options.frames if not 0 <= index < frame_count]:
        raise UsageError(
            f"--frames must be from 0 to {frame_count - 1} in case {case.id}, "
            f"not {format_list(invalid_indices)}"
        )
    if not options.zoom:
        return
    zoom_text, crop_text = (" ".join(map(str, box)) for box in (options.zoom, crop))
    if not is_crop_inside(options.zoom, crop):
        raise UsageError(
            f"--zoom {zoom_text} must lie inside {crop_text} in case {case.id} "
            "(left, top, width and height of the scored crop)"
        )
    if compute_max_zoom_scale(options.zoom, crop) < MIN_ZOOM_SCALE:
        raise UsageError(
            f"--zoom {zoom_text} is too large: a {MIN_ZOOM_SCALE}× inset does not fit beside that "
            f"region in the {crop[2]}×{crop[3]} crop of case {case.id}; a region of at most "
            f"{crop[2] // 5}×{crop[3] // 5} pixels fits at any position"
        )


def _select_frame_indices(options: FigureOptions, frame_count: int, case_count: int) -> list[int]:
    """Return the sorted indices of the frames to show for a case with `frame_count` frames.

    The indices are `options.frames`, if set. Otherwise they are evenly spaced, and their number is
    `_DEFAULT_TOTAL_FRAME_COUNT` divided by the figure's `case_count`, but at least 2.
    """
    default_count = max(2, _DEFAULT_TOTAL_FRAME_COUNT // case_count)
    default_indices = np.linspace(0, frame_count - 1, default_count).round().astype(int)
    return sorted(set(options.frames or default_indices.tolist()))


def _check_dataset_figure_arguments(
    dataset: Dataset, case_ids: Sequence[str], options: FigureOptions
) -> None:
    """Validate `options` and `case_ids` for a figure of `dataset` without scored results.

    Raises:
        UsageError: An option requires results, or `dataset` lacks one of `case_ids`.
    """
    if options.runs or options.errors:
        option_name = "--runs" if options.runs else "--errors"
        raise UsageError(
            f"{option_name} requires results from `score`, but {dataset.root} has no results.json"
        )
    known_ids = {record.case_id for record in dataset.records}
    if unknown_ids := [case_id for case_id in case_ids if case_id not in known_ids]:
        raise UsageError(
            f"--case: the dataset has no case {format_list(unknown_ids)}; "
            f"an example of a valid id is {dataset[0].id}"
        )


def _require_scored_dataset(
    comparison: Comparison,
    case_ids: Sequence[str],
    provided_dataset: Dataset | None,
    symlink_root: Path | None,
    execution_config: ExecutionConfig,
) -> Dataset:
    """Return a dataset in which all `case_ids` are unchanged since scoring.

    `provided_dataset` is tried before the locations stored in `comparison`.

    Raises:
        UsageError: No run has a score for one of `case_ids`.
        DataError: No dataset contains all `case_ids` unchanged.
    """
    if unknown_ids := [case_id for case_id in case_ids if case_id not in comparison.scored_cases]:
        raise UsageError(
            f"--case: no run has a score for {format_list(unknown_ids)}; "
            f"an example of a valid id is {comparison.cases[0].case_id}"
        )
    selected_cases = [comparison.scored_cases[case_id] for case_id in case_ids]
    comparison = replace(comparison, cases=selected_cases)
    dataset, _ = find_scored_dataset(comparison, provided_dataset, symlink_root, execution_config)
    if dataset is None or len(dataset) < len(set(case_ids)):
        available_ids = {case.id for case in dataset or ()}
        missing_ids = [case_id for case_id in case_ids if case_id not in available_ids]
        raise DataError(
            next(iter(comparison.results_by_directory)),
            f"can't find the scored ground truth of {format_list(missing_ids)}: "
            "the dataset of these results was moved, modified or deleted after scoring; "
            "if it was moved, pass --dataset DIR",
        )
    if provided_dataset and provided_dataset.root != dataset.root:
        execution_config.notify(format_unused_dataset_notice(provided_dataset))
    return dataset


def _list_input_directories(
    dataset: Dataset, results_by_directory: ResultsByDirectory
) -> list[Path]:
    """Return the dataset and run directories, inside which the figure must not be written."""
    all_results = results_by_directory.values()
    dataset_roots = [results.dataset.root for results in all_results]
    run_directories = [run.path for results in all_results for run in results.runs if run.path]
    return [dataset.root, *map(Path, dataset_roots), *map(Path, run_directories)]


def _build_figure_cases(
    cases: Sequence[Case],
    comparison: Comparison | None,
    run_groups: Sequence[RunGroup],
    options: FigureOptions,
    is_video: bool,
) -> list[FigureCase]:
    """Return a `FigureCase` for each of `cases`, with one prediction for each of `run_groups`.

    `options` is validated against each case. If `is_video` is true, all frames are selected.
    """
    has_source_row = any(case.has_source for case in cases)
    prediction_directories = options.list_prediction_directories()
    figure_cases = []
    for case in cases:
        if comparison:
            scoring_config = get_scoring_config(comparison, case)
        else:
            scoring_config = mosaic.ScoringConfig((0, 0, *case.target.size), lossless=True)
        predictions = [
            _require_prediction(group, case, prediction_directories) for group in run_groups
        ]
        _check_frames_and_zoom(options, case, scoring_config.crop)
        frame_indices: Sequence[int] = range(case.target.frame_count)
        if not is_video:
            frame_indices = _select_frame_indices(options, case.target.frame_count, len(cases))
        figure_case = FigureCase(
            case,
            predictions,
            scoring_config,
            frame_indices,
            options.zoom,
            options.errors,
            has_source_row,
        )
        figure_cases.append(figure_case)
    return figure_cases


def _list_row_titles(figure_cases: list[FigureCase], run_titles: list[str]) -> list[str]:
    """Return the titles of the source row, the ground-truth row and the rows of each run.

    Each of `run_titles` is followed by the title of its error map, if the figure has error maps.
    """
    source_titles = {
        figure_case.source_title for figure_case in figure_cases if figure_case.case.has_source
    }
    if len(source_titles) > 1:
        source_titles = {"Source (some time-scaled)"}
    titles = [*source_titles, "Ground truth"]
    for title in run_titles:
        titles.append(title)
        if figure_cases[0].has_error_maps:
            titles.append(f"Abs. error, 0–{mosaic.MAX_DISPLAYED_PIXEL_ERROR}")
    return titles


def write_figure(
    inputs: Sequence[Path],
    cases: Sequence[str],
    out: Path,
    execution_config: ExecutionConfig = ExecutionConfig(),
    **options: Any,
) -> list[str]:
    """Write a figure that shows the source, the ground truth and predictions side by side.

    Args:
        inputs: Results directories, or only a dataset.
        cases: The ids of the cases to show.
        out: The output file, which is replaced. Its suffix must be .pdf, .png or .mp4.
        execution_config: The execution settings. Warnings are passed to its `notify` callback.
        **options: The options of `blenderobj figure`: `runs`, `frames`, `zoom`, `errors`,
            `dataset`, `predictions` and `links_into`.

    Returns:
        The names of the runs in the figure, in order.

    Raises:
        UsageError: An option is invalid, or names an unknown run, case or frame.
        DataError: The results are not comparable, or the dataset or a prediction is missing or
            was modified after scoring.
    """
    figure_options = parse_keyword_options(FigureOptions, options, write_figure)
    input_paths, output_path = convert_to_paths(inputs, "inputs"), convert_to_path(out, "out")
    case_ids, run_names = (
        [value] if isinstance(value, str) else value for value in (cases, figure_options.runs)
    )
    symlink_root = figure_options.links_into and Path(figure_options.links_into)
    suffix = output_path.suffix.lower()
    if suffix not in _OUTPUT_SUFFIXES:
        raise UsageError(f"--out must end in .pdf, .png or .mp4, not {output_path.name}")
    is_video = suffix == ".mp4"
    if is_video and figure_options.frames:
        raise UsageError(
            f"--frames can't be used with --out {output_path.name}, because a video has every "
            "frame; omit --frames, or write a .pdf or .png"
        )
    results_by_directory, dataset, input_warnings = read_inputs(
        figure_options.append_dataset(input_paths), symlink_root
    )
    for warning in input_warnings:
        execution_config.notify(warning)
    if not case_ids:
        raise UsageError("--case needs at least one case id, but none was given")

    comparison = compare_results(results_by_directory) if results_by_directory else None
    run_groups, run_titles = [], []
    if comparison:
        dataset = _require_scored_dataset(
            comparison, case_ids, dataset, symlink_root, execution_config
        )
        run_groups = _select_single_run_groups(comparison, run_names, case_ids)
        run_titles = [_format_run_title(group, run_groups, comparison) for group in run_groups]
    else:
        assert dataset is not None
        _check_dataset_figure_arguments(dataset, case_ids, figure_options)
    input_directories = _list_input_directories(dataset, results_by_directory)
    input_directories += figure_options.list_prediction_directories()
    output_directory.check_outside_inputs(output_path, input_directories, "file")

    selected_cases = [dataset[case_id] for case_id in case_ids]
    figure_cases = _build_figure_cases(
        selected_cases, comparison, run_groups, figure_options, is_video
    )
    row_titles = _list_row_titles(figure_cases, run_titles)
    labels = [*row_titles, *case_ids] if is_video or len(case_ids) > 1 else row_titles
    if unsupported_labels := [label for label in labels if not find_font(label).has_all_glyphs]:
        execution_config.notify(
            f"no installed TrueType font has all glyphs of {format_list(unsupported_labels)}; "
            "install a TrueType font that has those characters"
        )
    if is_video:
        _write_figure_video(figure_cases, row_titles, output_path, execution_config)
    else:
        _write_figure_page(lay_out_page(figure_cases, row_titles), output_path, execution_config)
    return [run_group.runs[0].info.name for run_group in run_groups]
