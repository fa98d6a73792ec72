"""Find the scenes, trajectories and clips in a directory of raw renders."""

import os
import shlex
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator

from ..errors import DataError, FormatError
from ..execution.executor import Shard
from ..formatting import format_list
from ..storage import directory_listing, json_io, npz_io, value_hashing
from . import commit, layout
from .clip import Clip
from .manifest import PLAIN_NAME_RULE, is_plain_name
from .patterns import FORWARD_PATTERN
from .schemas import Schema
from .selection import format_pair, parse_pairs
from .suite import SuiteInfo


def format_import_command(raw_directory: Path) -> str:
    """Return the `import raw` command that converts an external renderer's `raw_directory`."""
    return f"blenderobj import raw {shlex.quote(str(raw_directory))} --output-root RAW"


def is_valid_id_component(name: str) -> bool:
    """Return whether `name` can be the scene, a trajectory or the pattern in a case id."""
    return "__" not in name and ":" not in name and is_plain_name(name)


class PlannedCase(Schema):
    """A case in a scene's `cases.json`. `source` and `target` are trajectory names."""

    source: str
    target: str
    pattern: str
    groups: dict[str, str] = {}  # a subset name for each grouping key, such as {"move": "pan_left"}


def _normalize_pair_names(pair_names: list[str]) -> list[str]:
    """Validate `pair_names`, and return each as `SOURCE:TARGET` without surrounding whitespace."""
    return list(map(format_pair, parse_pairs(pair_names))) if pair_names else []


class PlannedCases(Schema):
    """A scene's `cases.json`."""

    groups: dict[str, str] = {}  # the groups that all cases of the scene have
    cases: list[PlannedCase] = []  # if empty, the cases are derived from a pair selection
    pairs: Annotated[list[str], AfterValidator(_normalize_pair_names)] = []  # selected by the suite

    def includes_case(self, case: PlannedCase) -> bool:
        """Return whether `case` is in `cases`, or its pair of trajectories is in `pairs`."""
        case_keys = (
            (planned_case.source, planned_case.target, planned_case.pattern)
            for planned_case in self.cases
        )
        pair = case.source, case.target
        return format_pair(pair) in self.pairs or (*pair, case.pattern) in case_keys


class RenderManifest(Schema):
    """A scene's `render_manifest.json`, as `render` writes it."""

    settings: dict[str, Any]
    blender: str  # the Blender version
    textures: str  # a digest of the external texture files
    suite: SuiteInfo


@dataclass(frozen=True)
class RawScene:
    """A scene's directory, with a `<trajectory>/<pattern>/` subdirectory for each clip."""

    directory: Path

    @property
    def name(self) -> str:
        return self.directory.name

    def _list_patterns(self, trajectory: str) -> list[str]:
        """Return the names of the time patterns for which `trajectory` has a clip.

        A subdirectory counts as a clip if it contains any of `layout.REQUIRED_FILES`.

        Raises:
            DataError: The name of the scene, `trajectory` or a pattern is invalid in a case id.
        """
        directory = self.directory / trajectory
        patterns = [
            pattern
            for pattern in directory_listing.list_subdirectories(directory)
            if any(os.path.lexists(directory / pattern / name) for name in layout.REQUIRED_FILES)
        ]
        if not patterns:
            return []
        for name in (self.name, trajectory, *patterns):
            if not is_valid_id_component(name):
                raise DataError(
                    directory,
                    f"the directory name {name!r} can't be part of a case id; rename the directory. "
                    f"The name must not contain '__' or ':', and must be {PLAIN_NAME_RULE}",
                )
        return patterns

    def list_patterns_by_trajectory(self) -> dict[str, list[str]]:
        """Return the patterns of each trajectory. Directories without a clip are ignored.

        Raises:
            DataError: The scene has no trajectory, or a trajectory lacks its forward clip although
                it has other clips or is listed in `camera_layout.json`.
        """
        expected_trajectories = set()
        patterns_by_trajectory = {}
        for trajectory in directory_listing.list_subdirectories(self.directory):
            patterns = self._list_patterns(trajectory)
            if patterns:
                expected_trajectories.add(trajectory)
            if FORWARD_PATTERN in patterns:
                patterns_by_trajectory[trajectory] = patterns
        if (self.directory / layout.SIMULATION_FILE).exists():  # only `render` writes that file
            expected_trajectories.update(self._read_optional_json(layout.CAMERA_LAYOUT_FILE))
        incomplete_trajectories = sorted(expected_trajectories - set(patterns_by_trajectory))
        if not patterns_by_trajectory or incomplete_trajectories:
            trajectory_list = format_list(incomplete_trajectories or ["any trajectory"])
            raise DataError(
                self.directory,
                f"has no {FORWARD_PATTERN} clip for {trajectory_list} "
                f"(trajectories with a {FORWARD_PATTERN} clip: {format_list(patterns_by_trajectory)}). "
                "Run `render` again to complete the scene, or move its directory out of the raw renders",
            )
        return patterns_by_trajectory

    def get_clip(self, trajectory: str, pattern: str = FORWARD_PATTERN) -> Clip:
        return Clip(self.directory / trajectory / pattern)

    def load_forward_clips(self, trajectories: Iterable[str]) -> dict[str, Clip]:
        """Return the `forward` clip of each of `trajectories`, keyed by trajectory name.

        Invalid cameras or timestamps, and unequal frame counts, raise a DataError.
        """
        clips_by_trajectory = {trajectory: self.get_clip(trajectory) for trajectory in trajectories}
        try:
            frame_counts = {len(clip.scene_frames) for clip in clips_by_trajectory.values()}
        except FormatError as error:
            raise DataError(
                error.item_error.path,
                f"{error.item_error.cause}. If an external renderer wrote the file, import it first: "
                f"{format_import_command(self.directory.parent)}",
            ) from None
        if len(frame_counts) > 1:
            raise DataError(
                self.directory,
                f"its trajectories differ in length ({format_list(sorted(frame_counts))} frames); "
                "render all trajectories with the same --frames",
            )
        return clips_by_trajectory

    def _read_optional_json(self, file_name: str) -> dict[str, object]:
        """Return the JSON object in the scene's file `file_name`, or {} if there is no such object."""
        path = self.directory / file_name
        document = json_io.read_json(path) if path.exists() else {}
        return document if isinstance(document, dict) else {}

    def compute_initial_state_digest(self) -> str | None:
        """Return a digest of the object poses in the first frame, or None if the scene has no poses.

        The digest does not depend on the size, frame count or quality of the rendered clips.
        """
        object_pose_paths = sorted(
            self.directory.glob(f"*/{FORWARD_PATTERN}/{layout.OBJECT_POSES_FILE}")
        )
        if not object_pose_paths:
            return None
        T_world_object = npz_io.read_npz(object_pose_paths[0], "T_world_object")["T_world_object"]
        return value_hashing.compute_digest(T_world_object[:1])

    def read_planned_cases(self) -> PlannedCases:
        """Read the scene's `cases.json`, or return the defaults if there is none."""
        path = self.directory / layout.CASES_FILE
        return json_io.read_model(path, PlannedCases) if path.exists() else PlannedCases()

    def read_scene_number(self) -> int | None:
        """Return the `scene_number` in the scene's `metadata.json`.

        The result is None if the key is missing, or if the directory name does not end with that
        number.
        """
        scene_number = self._read_optional_json(layout.SCENE_METADATA_FILE).get("scene_number")
        return (
            scene_number
            if isinstance(scene_number, int) and self.name.endswith(f"_{scene_number:03d}")
            else None
        )

    def read_render_settings(self) -> dict[str, Any] | None:
        """Return the settings that `render` recorded, or None if another renderer wrote the scene."""
        render_settings = self._read_optional_json(layout.RENDER_MANIFEST_FILE).get("settings")
        return render_settings if isinstance(render_settings, dict) else None

    def read_suite_info(self) -> SuiteInfo:
        """Return the benchmark suite that the renderer recorded for the scene.

        If the scene directory has been renamed, the suite is returned as a custom suite.
        """
        render_manifest = self._read_optional_json(layout.RENDER_MANIFEST_FILE)
        if "blender" in render_manifest and isinstance(render_manifest.get("suite"), dict):
            manifest_path = self.directory / layout.RENDER_MANIFEST_FILE
            suite = json_io.validate_model(render_manifest["suite"], SuiteInfo, manifest_path)
            return suite.as_custom() if self.read_scene_number() is None else suite
        seed = self._read_optional_json(layout.SCENE_METADATA_FILE).get("seed")
        return SuiteInfo(seed=seed if isinstance(seed, int) else None)

    def read_description(self) -> str | None:
        """Return the renderer's description of the scene, or None if it is absent or empty."""
        description = self._read_optional_json(layout.SCENE_METADATA_FILE).get("description")
        if not isinstance(description, str):
            return None
        return description.strip() or None


def _is_scene_directory(directory: Path) -> bool:
    """Return whether `directory` has a `metadata.json`, or the `transforms.json` of any clip."""
    has_metadata = (directory / layout.SCENE_METADATA_FILE).exists()
    return has_metadata or any(directory.glob(f"*/*/{layout.TRANSFORMS_FILE}"))


def find_raw_scenes(raw_directory: Path, shard: Shard = Shard()) -> list[RawScene]:
    """Return the scenes in `raw_directory` that belong to `shard`, in natural order.

    A scene is a subdirectory that contains a `metadata.json` or a clip.
    """
    if not raw_directory.is_dir():
        cause = "is not a directory" if raw_directory.exists() else "no such directory"
        raise DataError(raw_directory, f"{cause}; `render` writes raw renders")
    commit.check_no_pending_update(raw_directory)
    directories = [
        raw_directory.absolute() / name
        for name in directory_listing.list_subdirectories(raw_directory)
    ]
    scenes = [RawScene(directory) for directory in directories if _is_scene_directory(directory)]
    if not scenes:
        raise DataError(
            raw_directory,
            "contains no raw renders; expected <scene>/<trajectory>/<pattern>/ directories",
        )
    return shard.select_scenes(scenes)
