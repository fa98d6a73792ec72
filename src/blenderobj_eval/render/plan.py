"""Plan the scenes to render, and check that they are compatible with the output directory."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property
from importlib import metadata
from pathlib import Path
from typing import Any

from ..dataset import layout
from ..dataset.manifest import MINI_SCENE_STRIDE
from ..dataset.patterns import FORWARD_PATTERN
from ..dataset.raw import PlannedCase, RawScene
from ..dataset.selection import parse_pair
from ..errors import DataError, UsageError
from ..execution.executor import Shard
from ..formatting import format_list
from ..storage import bounded_io, directory_listing, hashing, value_hashing
from . import suite_data
from .options import RenderOptions
from .rig import CameraRig, Trajectory
from .rig_file import RigFile, read_rig
from .rigs import RIGS
from .scene_spec import Asset
from .suites import SUITE_SEED, get_suite

_SCENE_FILE_SUFFIXES = ".blend", ".glb"
# The keys of `RenderPlan.settings` in which the scenes of one output directory may differ.
_PER_SCENE_SETTING_KEYS = "setting", "motion", "scene_file"
# Increment `METHOD_VERSION` when the same scene and settings would give different pixels.
METHOD_VERSION = 3
# Increment this instead if only the renders of a user's scene files or assets would differ.
_USER_CONTENT_METHOD_OFFSET = 1


@cache
def _get_bpy_version() -> str | None:
    """Return the installed version of the bpy package, or None if it is not installed."""
    with suppress(metadata.PackageNotFoundError):
        return metadata.version("bpy")
    return None


def format_scene_name(scene_index: int, options: RenderOptions) -> str:
    """Return the directory name `scene_NNN` for `scene_index`, or `train_NNN` if `options.training`."""
    return f"{'train' if options.training else 'scene'}_{scene_index:03d}"


@dataclass(frozen=True)
class RenderPlan:
    """The inputs from which one scene is rendered into `directory`."""

    directory: Path
    scene_index: int
    options: RenderOptions
    rig: str | RigFile
    assets: tuple[Asset, ...] = ()
    scene_file: Asset | None = None

    @property
    def is_packaged(self) -> bool:
        """Whether the scene is one of the suite's packaged scenes, regardless of the rig."""
        options, scene_index = self.options, self.scene_index
        if options.seed != SUITE_SEED or options.training or self.assets or self.scene_file:
            return False
        suite_environment_and_motion = RenderOptions(options.suite).get_environment_and_motion(
            scene_index
        )
        return (
            options.get_environment_and_motion(scene_index) == suite_environment_and_motion
            and scene_index < get_suite(options.suite).scene_count
        )

    @property
    def is_suite_render(self) -> bool:
        """Whether the plan renders a packaged scene with the rig that the suite defines."""
        return self.is_packaged and self.rig == get_suite(self.options.suite).rig

    @property
    def pairs(self) -> list[str]:
        """The trajectory pairs that the suite preselects for this scene. The list may be empty."""
        pairs_by_scene = suite_data.load_pairs(self.options.suite) if self.is_suite_render else []
        return pairs_by_scene[self.scene_index] if pairs_by_scene else []

    @property
    def cases(self) -> list[PlannedCase]:
        """The scene's cases, or an empty list if `build` must select the trajectory pairs."""
        patterns = self.camera_rig.trajectories[0].patterns
        return self.camera_rig.cases or [
            PlannedCase(source=source, target=target, pattern=pattern.name)
            for source, target in map(parse_pair, self.pairs)
            for pattern in patterns
        ]

    def get_required_trajectories(self) -> list[Trajectory]:
        """Return the trajectories, without the patterns that no case requires.

        Every trajectory keeps its `forward` pattern. If `cases` is empty, all patterns are kept.
        """
        target_clip_keys = {(case.target, case.pattern) for case in self.cases}
        if not target_clip_keys:
            return self.camera_rig.trajectories
        trajectories = []
        for trajectory in self.camera_rig.trajectories:
            required_patterns = [
                pattern
                for pattern in trajectory.patterns
                if pattern.name == FORWARD_PATTERN
                or (trajectory.name, pattern.name) in target_clip_keys
            ]
            trajectories.append(replace(trajectory, patterns=required_patterns))
        return trajectories

    @cached_property
    def camera_rig(self) -> CameraRig:
        """The rig file's cameras, or the built-in rig's cameras for this scene."""
        if isinstance(self.rig, RigFile):
            return self.rig.camera_rig
        return RIGS[self.rig](
            self.options.seed, self.scene_index, self.options.frames, self.options.resolution
        )

    def convert_to_meters(self, trajectory: Trajectory, units_per_m: float) -> Trajectory:
        """Return `trajectory`, which is one of `camera_rig`, with its positions in meters.

        A rig file is in the units of the scene, which has `units_per_m`. A built-in rig is already
        in meters.
        """
        if not isinstance(self.rig, RigFile):
            return trajectory
        T_world_camera = trajectory.T_world_camera.copy()
        T_world_camera[:, :3, 3] /= units_per_m
        return replace(trajectory, T_world_camera=T_world_camera)

    @property
    def settings(self) -> dict[str, Any]:
        """The settings that determine the rendered images, keyed by name.

        The render manifest stores this dict and the task cache hashes it, so its keys are fixed.
        """
        options, (width, height) = self.options, self.options.resolution
        environment_name, motion_name = options.get_environment_and_motion(self.scene_index)
        method_offset = _USER_CONTENT_METHOD_OFFSET if self.scene_file or self.assets else 0
        return {
            "suite": options.suite,
            "seed": options.seed,
            "training": options.training,
            "width": width,
            "height": height,
            "frames": options.frames,
            "quality": options.quality,
            "bpy": _get_bpy_version(),
            "method": METHOD_VERSION + method_offset,
            "rig": self.rig if isinstance(self.rig, str) else self.rig.digest,
            "assets": [asset.model_dump() for asset in self.assets],
            "setting": environment_name,
            "motion": None if self.scene_file else motion_name,
            "scene_file": self.scene_file and self.scene_file.sha256,
        }

    def check_scene_directory(self, scene_directory: Path) -> None:
        """Raise DataError if the contents of `scene_directory` conflict with this plan.

        `self.directory` must be empty or have the same `settings`. The settings of any other
        scene directory may differ only in `_PER_SCENE_SETTING_KEYS`.
        """
        is_same_scene = scene_directory == self.directory
        if not (scene_directory / layout.RENDER_MANIFEST_FILE).exists():
            if not (
                is_same_scene
                and scene_directory.exists()
                and directory_listing.list_entries(scene_directory)
            ):
                return
            cause = f"is not empty and has no {layout.RENDER_MANIFEST_FILE}"
        elif (stored_settings := RawScene(scene_directory).read_render_settings()) is None:
            cause = (
                f"was written by another renderer ({layout.RENDER_MANIFEST_FILE} has no "
                "'settings' object)"
            )
        elif "suite" not in stored_settings:
            cause = "was rendered by an earlier release, in which a seed gave different scenes"
        else:
            difference_texts = [
                key
                if key in ("assets", "rig", "scene_file")  # digests are not printed
                else f"{key} {stored_settings.get(key)} instead of {requested_value}"
                for key, requested_value in self.settings.items()
                if stored_settings.get(key) != requested_value
                and (is_same_scene or key not in _PER_SCENE_SETTING_KEYS)
            ]
            if not difference_texts:
                return
            cause = f"was rendered with other settings ({', '.join(difference_texts)})"
        raise DataError(
            scene_directory,
            f"{cause}. Raw renders are never modified; render into another directory",
        )


def _hash_asset(asset_path: Path) -> str:
    """Return the digest of `asset_path` and, for an OBJ file, of the MTL files in its directory."""
    if asset_path.suffix.lower() != ".obj":
        return hashing.hash_file(asset_path)
    material_paths = sorted(asset_path.parent.glob("[!.]*.[mM][tT][lL]"))
    return value_hashing.compute_digest(
        [hashing.hash_file(path) for path in (asset_path, *material_paths)]
    )


def _find_and_hash_assets(assets_directory: Path) -> tuple[Asset, ...]:
    """Return the .glb and .obj files under `assets_directory`, searched recursively."""
    if not assets_directory.is_dir():
        cause = "is not a directory" if assets_directory.exists() else "no such directory"
        raise DataError(
            assets_directory, f"{cause}; --assets takes a directory of .glb or .obj files"
        )

    def iter_mesh_paths(subdirectory: Path) -> Iterator[Path]:
        for entry in directory_listing.list_entries(subdirectory):
            if entry.is_dir(follow_symlinks=False):
                yield from iter_mesh_paths(Path(entry.path))
            elif entry.name.lower().endswith((".glb", ".obj")):
                yield Path(entry.path)

    assets = [
        Asset(file=path.relative_to(assets_directory).as_posix(), sha256=_hash_asset(path))
        for path in iter_mesh_paths(assets_directory)
    ]
    if not assets:
        raise DataError(
            assets_directory, "contains no .glb or .obj file; add a mesh file, or omit --assets"
        )
    return tuple(assets)


def _create_scene_file_asset(path: Path) -> Asset:
    """Check that `path` is a .blend or .glb file, and return its absolute path and digest."""
    bounded_io.stat_regular_file(path)
    if path.suffix.lower() not in _SCENE_FILE_SUFFIXES:
        raise DataError(
            path,
            f"--scene-files expects a .blend or .glb file, not {path.suffix!r}; "
            "export the scene in one of those formats",
        )
    return Asset(file=str(path.absolute()), sha256=hashing.hash_file(path))


def _resolve_rig(options: RenderOptions) -> str | RigFile:
    """Return the rig that `options` selects: the name of a built-in rig, or a parsed rig file."""
    name_or_path = options.rig or get_suite(options.suite).rig
    if name_or_path in RIGS.names:
        return name_or_path
    if not Path(name_or_path).exists():
        raise UsageError(
            f"--rig must be a .toml file or one of {format_list(RIGS.names)}, but "
            f"{name_or_path} does not exist"
        )
    return read_rig(Path(name_or_path), options.frames, options.resolution)


def plan_scenes(
    raw_directory: Path, options: RenderOptions, shard: Shard, mini: bool = False
) -> Sequence[RenderPlan]:
    """Return the plans of `shard.count` scenes, or of the shard's part of the suite.

    If `mini` is true, only the scenes of the `mini` subset are planned.

    Raises:
        DataError: If `raw_directory` contains scenes that conflict with `options`.
    """
    options = replace(options, assets=options.assets and options.assets.absolute())
    assets = _find_and_hash_assets(options.assets) if options.assets else ()
    rig = _resolve_rig(options)
    scene_files = [_create_scene_file_asset(path) for path in options.scene_files]
    if scene_files:
        stop_index = len(scene_files)
    elif shard.count and not mini:
        stop_index = shard.start + shard.stride * shard.count
    else:
        stop_index = get_suite(options.suite).scene_count
    plans = []
    for scene_index in shard.select_scenes(range(0, stop_index, MINI_SCENE_STRIDE if mini else 1)):
        scene_directory = raw_directory.resolve() / format_scene_name(scene_index, options)
        scene_file = scene_files[scene_index] if scene_files else None
        plans.append(RenderPlan(scene_directory, scene_index, options, rig, assets, scene_file))
    for plan in plans:
        plan.check_scene_directory(plan.directory)
    for subdirectory_name in (
        directory_listing.list_subdirectories(raw_directory) if raw_directory.is_dir() else ()
    ):
        plans[0].check_scene_directory(raw_directory.resolve() / subdirectory_name)
    return plans
