"""Select the cases of each raw scene, from the scene's case list or from trajectory pairs."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Annotated

from ..arguments import OptionalFileArgument, describe_option
from ..dataset import layout
from ..dataset.patterns import FORWARD_PATTERN
from ..dataset.raw import PlannedCase, RawScene, find_raw_scenes
from ..dataset.selection import TrajectoryPair, format_pair, parse_pair, parse_pairs, read_selection
from ..dataset.suite import SuiteInfo
from ..errors import DataError, UsageError
from ..execution.executor import Shard
from ..formatting import format_list
from ..storage import directory_listing

PatternsByTrajectory = dict[str, list[str]]
ClipKey = tuple[str, str]  # The tuple is (trajectory name, pattern name).


@dataclass(frozen=True)
class PairOptions:
    """The trajectory pairs that form the cases."""

    pair_selection: OptionalFileArgument = None
    """Each scene's pairs, from rank-pairs or written manually."""
    traj_pairs: Annotated[
        tuple[str, ...], describe_option("SRC:TGT [SRC:TGT ...]", "the suite's, or the cycle")
    ] = ()
    """The same pairs for every scene."""


@dataclass(frozen=True)
class ScenePlan:
    """The cases and clips that one raw scene contributes to a dataset."""

    scene: RawScene
    scene_number: int
    cases: list[PlannedCase]
    targets: list[ClipKey]  # The clips to write to the dataset as targets.
    uses_listed_cases: bool  # True if `cases` come from the scene's case list.
    suite_pairs: list[str]  # The suite's pair names, or [] if the suite's pairs are not used.
    suite: SuiteInfo


def has_listed_cases(raw_directory: Path, shard: Shard = Shard()) -> bool:
    """Return whether every scene in `shard` lists its cases, so no pair selection is needed."""
    return all(scene.read_planned_cases().cases for scene in find_raw_scenes(raw_directory, shard))


def has_suite_pairs(raw_directory: Path, shard: Shard = Shard()) -> bool:
    """Return whether the suite has already selected the pairs of every scene in `shard`."""
    return all(scene.read_planned_cases().pairs for scene in find_raw_scenes(raw_directory, shard))


def _resolve_requested_pairs(
    scenes: list[RawScene], options: PairOptions
) -> dict[str, list[TrajectoryPair]]:
    """Return the pairs that `options` requests, by scene name, or {} if it requests none."""
    if options.pair_selection and options.traj_pairs:
        raise UsageError("pass either --pair-selection or --traj-pairs, not both")
    if options.traj_pairs:
        try:
            pairs = parse_pairs(list(options.traj_pairs))
        except ValueError as error:
            raise UsageError(f"--traj-pairs: {error}") from None
        return {scene.name: pairs for scene in scenes}
    if not options.pair_selection:
        return {}
    pairs_by_scene = read_selection(options.pair_selection)
    if missing_scenes := [scene.name for scene in scenes if scene.name not in pairs_by_scene]:
        raise DataError(
            options.pair_selection,
            f"has no pairs for {format_list(missing_scenes, max_items=1000)}; "
            "run `select-pairs` on those scenes and rank all reports together",
        )
    return pairs_by_scene


def _build_cycle_pairs(scene: RawScene, trajectories: list[str]) -> list[TrajectoryPair]:
    """Pair each of `trajectories` with the next one, and the last with the first."""
    if len(trajectories) < 2:
        raise DataError(
            scene.directory,
            f"a case needs two trajectories, but the scene has only {trajectories[0]}; "
            "render a second trajectory",
        )
    return list(zip(trajectories, [*trajectories[1:], trajectories[0]], strict=True))


def _check_clips_exist(
    scene: RawScene,
    patterns_by_trajectory: PatternsByTrajectory,
    cases: list[PlannedCase],
    targets: list[ClipKey],
) -> None:
    """Raise `DataError` if `cases` is empty, or if `cases` or `targets` need an unavailable clip."""
    if not cases:
        raise DataError(
            scene.directory / layout.CASES_FILE,
            "has no case with the requested --patterns; pass other patterns, or omit --patterns",
        )
    for case in cases:
        if missing_trajectories := sorted(
            {case.source, case.target} - patterns_by_trajectory.keys()
        ):
            raise DataError(
                scene.directory,
                f"has no trajectory {format_list(missing_trajectories)}, which the pair "
                f"{format_pair((case.source, case.target))} requires "
                f"(found: {format_list(patterns_by_trajectory)}); render the missing trajectories, "
                "or select other pairs",
            )
    for trajectory, available_patterns in patterns_by_trajectory.items():
        required_patterns = [pattern for target, pattern in targets if target == trajectory]
        if missing_patterns := [
            pattern for pattern in required_patterns if pattern not in available_patterns
        ]:
            raise DataError(
                scene.directory / trajectory,
                f"has no clip for {format_list(missing_patterns)}; run `render` without --subset, "
                "or pass other --patterns",
            )


def _list_clip_keys(patterns_by_trajectory: PatternsByTrajectory) -> list[ClipKey]:
    """Return the (trajectory, pattern) key of every clip in `patterns_by_trajectory`."""
    return [
        (trajectory, pattern)
        for trajectory, patterns in patterns_by_trajectory.items()
        for pattern in patterns
    ]


def _resolve_time_patterns(
    raw_directory: Path, requested_patterns: Sequence[str], known_patterns: set[str]
) -> list[str]:
    """Return the time patterns to convert, in natural order with `FORWARD_PATTERN` first.

    They are `requested_patterns`, or all `known_patterns` if none is requested. Raise a DataError
    for `raw_directory` if a requested pattern is unknown.
    """
    if unknown_patterns := [
        pattern for pattern in requested_patterns if pattern not in known_patterns
    ]:
        raise DataError(
            raw_directory,
            f"has no pattern {format_list(unknown_patterns)} (found: {format_list(sorted(known_patterns))}); "
            "correct --patterns",
        )
    patterns = set(requested_patterns) or known_patterns
    return sorted(
        patterns,
        key=lambda pattern: (
            pattern != FORWARD_PATTERN,
            directory_listing.get_natural_sort_key(pattern),
        ),
    )


def plan_scenes(
    raw_directory: Path,
    pair_options: PairOptions,
    requested_patterns: Sequence[str],
    keep_all_targets: bool,
    shard: Shard,
) -> list[ScenePlan]:
    """Return the plan of each scene in `shard`.

    The cases come from the first of these that exists: `pair_options`, the scene's case list, the
    suite's pairs, and the cycle through the trajectories. The targets have `requested_patterns`, or
    every pattern if `requested_patterns` is empty. If `keep_all_targets` is true, a scene without a
    case list also retains the targets that no case uses.
    """
    scenes = find_raw_scenes(raw_directory, shard)
    requested_pairs_by_scene = _resolve_requested_pairs(scenes, pair_options)
    patterns_per_scene = [scene.list_patterns_by_trajectory() for scene in scenes]
    case_lists = [scene.read_planned_cases() for scene in scenes]
    known_patterns: set[str] = set()
    for patterns_by_trajectory, case_list in zip(patterns_per_scene, case_lists, strict=True):
        known_patterns.update(pattern for _, pattern in _list_clip_keys(patterns_by_trajectory))
        known_patterns.update(case.pattern for case in case_list.cases)
    patterns = _resolve_time_patterns(raw_directory, requested_patterns, known_patterns)
    uses_suite_pairs = not requested_pairs_by_scene and all(
        case_list.pairs for case_list in case_lists
    )

    plans = []
    for scene_index, scene in enumerate(scenes):
        patterns_by_trajectory, case_list = patterns_per_scene[scene_index], case_lists[scene_index]
        suite_pair_names = case_list.pairs if uses_suite_pairs else []
        uses_listed_cases = bool(case_list.cases and not requested_pairs_by_scene)
        if uses_listed_cases:
            cases = [case for case in case_list.cases if case.pattern in patterns]
        else:
            pairs = (
                requested_pairs_by_scene.get(scene.name)
                or [parse_pair(pair_name) for pair_name in suite_pair_names]
                or _build_cycle_pairs(scene, list(patterns_by_trajectory))
            )
            cases = [
                PlannedCase(source=source, target=target, pattern=pattern)
                for (source, target), pattern in product(sorted(pairs), patterns)
            ]

        used_targets = {(case.target, case.pattern) for case in cases}
        keeps_unused_targets = (
            keep_all_targets or pair_options.pair_selection
        ) and not uses_listed_cases
        targets = list(product(patterns_by_trajectory, patterns))
        if case_list.pairs and (suite_pair_names or keeps_unused_targets):
            # Rendering the subset `mini` omits some unused targets, so an unused target is
            # retained only if its clip exists.
            retained_targets = used_targets.union(_list_clip_keys(patterns_by_trajectory))
            targets = [target for target in targets if target in retained_targets]
        elif not keeps_unused_targets:
            targets = [target for target in targets if target in used_targets]
        _check_clips_exist(scene, patterns_by_trajectory, cases, targets)

        cases = [case.replace(groups=case.groups | case_list.groups) for case in cases]
        scene_number = scene.read_scene_number()
        if scene_number is None:
            scene_number = scene_index
        suite = (
            scene.read_suite_info()
            if all(map(case_list.includes_case, cases))
            else scene.read_suite_info().as_custom()
        )
        plans.append(
            ScenePlan(
                scene, scene_number, cases, targets, uses_listed_cases, suite_pair_names, suite
            )
        )
    return plans
