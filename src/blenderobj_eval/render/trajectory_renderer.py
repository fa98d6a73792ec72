"""Render one trajectory of a prepared scene in all its patterns.

A grid cell is one (scene frame, camera index) pair. Each cell is rendered once and cached on disk,
so patterns share their common frames and interrupted rendering can resume.
"""

import shutil
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from ..dataset import layout
from ..dataset.clip import Clip
from ..dataset.patterns import Pattern
from ..dataset.raw import RenderManifest
from ..dataset.raw_writer import LayerName, write_clip
from ..dataset.schemas import Transforms
from ..errors import DataError
from ..execution import executor
from ..storage import atomic_io, json_io, npz_io, output_directory, value_hashing
from ..version import TASK_CACHE_VERSION
from .options import SAMPLING_CONFIG_BY_QUALITY
from .plan import RenderPlan
from .rig import Trajectory
from .scene_loader import load_blender, load_scene
from .scene_spec import FPS


def list_grid_cells(patterns: list[Pattern]) -> list[tuple[int, int]]:
    """Return the distinct (scene frame, camera index) pairs of `patterns`, sorted by scene frame."""
    return sorted(
        {
            (scene_frame, camera_index)
            for pattern in patterns
            for camera_index, scene_frame in enumerate(pattern.scene_frames)
        }
    )


def list_output_paths(scene_directory: Path, trajectory: Trajectory) -> list[Path]:
    """Return the files of every clip of `trajectory`, except for the editable captions."""
    file_names = [
        file_name
        for file_name in (*layout.DATASET_FILE_PATHS, layout.CHECKSUMS_FILE)
        if file_name != layout.CAPTION_FILE
    ]
    return [
        scene_directory / trajectory.name / pattern.name / file_name
        for pattern in trajectory.patterns
        for file_name in file_names
    ]


def _find_pending_patterns(scene_directory: Path, trajectory: Trajectory) -> list[Pattern]:
    """Return the patterns of `trajectory` that have no clip in `scene_directory` yet.

    Raise DataError if an existing clip is incomplete or corrupt, because clips are never rewritten.
    """
    for path in list_output_paths(scene_directory, trajectory):
        if path.parent.exists() and not path.exists():
            raise DataError(
                path,
                f"is missing; delete the clip directory {path.parent} to render the clip again",
            )
        if path.name in layout.VIDEO_FILES and path.exists():
            Clip(path.parent).verify_checksum(path.name)
    return [
        pattern
        for pattern in trajectory.patterns
        if not (scene_directory / trajectory.name / pattern.name).exists()
    ]


def _get_cell_cache_directory(
    scene_directory: Path, trajectory_name: str, *render_inputs: Any
) -> Path:
    """Return the directory that caches the rendered grid cells of `trajectory_name`.

    The directory name contains the digest of `render_inputs`, so changed inputs invalidate the
    cache.
    """
    digest = value_hashing.compute_digest(TASK_CACHE_VERSION, *render_inputs)[:16]
    directory_name = f"{scene_directory.name}__{trajectory_name}.{digest}.cells"
    return scene_directory.parent / output_directory.WORK_DIRECTORY_NAME / directory_name


def _remove_stale_cell_caches(
    scene_directory: Path, trajectory_name: str, retained_directory: Path | None = None
) -> None:
    """Remove the cell caches of `trajectory_name`, except `retained_directory`."""
    work_directory = scene_directory.parent / output_directory.WORK_DIRECTORY_NAME
    for cell_cache_directory in list(
        work_directory.glob(f"{scene_directory.name}__{trajectory_name}.*cells")
    ):
        if cell_cache_directory != retained_directory:
            atomic_io.remove_path(cell_cache_directory)


def render_trajectory(plan: RenderPlan, trajectory: Trajectory) -> dict[str, float]:
    """Render and write the missing clips of `trajectory`.

    Return the total time under the key "seconds", and the seconds spent in Cycles under the key
    "in_cycles". The task cache stores this dict.
    """
    start_time, scene_directory, options = time.perf_counter(), plan.directory, plan.options
    pending_patterns = _find_pending_patterns(scene_directory, trajectory)
    if not pending_patterns:
        # A process that was killed after writing the last clip leaves its cell cache on disk.
        _remove_stale_cell_caches(scene_directory, trajectory.name)
        return {"seconds": 0, "in_cycles": 0}
    manifest = json_io.read_model(scene_directory / layout.RENDER_MANIFEST_FILE, RenderManifest)
    blender_version = load_blender()
    if blender_version != manifest.blender:
        raise DataError(
            scene_directory,
            f"was started with Blender {manifest.blender}, but the installed version is "
            f"{blender_version}, which would give different pixels; resume the render with "
            f"Blender {manifest.blender}, or delete the scene directory",
        )
    from .blender import textures
    from .blender.camera import FrameRenderer

    motion_arrays = npz_io.read_npz(
        scene_directory / layout.SIMULATION_FILE, "T_world_object", "deforming_ids"
    )
    scene_content = json_io.read_json(scene_directory / layout.OBJECTS_FILE), motion_arrays
    cell_cache_directory = _get_cell_cache_directory(
        scene_directory,
        trajectory.name,
        manifest,
        *scene_content,
        trajectory.T_world_camera,
        trajectory.K,
    )
    _remove_stale_cell_caches(
        scene_directory, trajectory.name, retained_directory=cell_cache_directory
    )
    with tempfile.TemporaryDirectory(prefix="blenderobj-") as temporary_directory:
        loaded_scene = load_scene(plan, scene_directory)
        trajectory = plan.convert_to_meters(trajectory, loaded_scene.units_per_m)
        sampling_config = SAMPLING_CONFIG_BY_QUALITY[options.quality]
        if (textures_digest := textures.hash_textures()) != manifest.textures:
            raise DataError(
                scene_directory,
                "a texture file has changed or was removed since the render started (the textures' "
                f"digest is {textures_digest}, expected {manifest.textures}), so new clips would not "
                "match the existing clips; restore the texture file, or delete the scene directory",
            )
        renderer = FrameRenderer(
            loaded_scene,
            options.resolution,
            sampling_config,
            Path(temporary_directory),
            options.device,
        )
        for scene_frame, camera_index in list_grid_cells(pending_patterns):
            cell_path = cell_cache_directory / f"{scene_frame}_{camera_index}.npz"
            if not cell_path.exists():
                layers = renderer.render_frame(scene_frame, *trajectory.get_camera(camera_index))
                npz_io.write_npz(cell_path, dict(layers.items()))
            executor.advance_progress()

    def iter_layer_frames(pattern: Pattern, layer_name: LayerName) -> Iterator[NDArray[Any]]:
        for camera_index, scene_frame in enumerate(pattern.scene_frames):
            yield npz_io.read_npz(
                cell_cache_directory / f"{scene_frame}_{camera_index}.npz", layer_name
            )[layer_name]

    transforms = Transforms.from_arrays(
        options.resolution, FPS, trajectory.T_world_camera[: options.frames], trajectory.K
    )
    for pattern in pending_patterns:
        clip_directory = scene_directory / trajectory.name / pattern.name
        atomic_io.remove_partial_files(clip_directory)
        clip_metadata = {
            "scene": scene_directory.name,
            "trajectory": trajectory.name,
            "pattern": pattern.name,
        }
        write_clip(
            clip_directory,
            pattern,
            transforms,
            partial(iter_layer_frames, pattern),
            motion_arrays["T_world_object"],
            trajectory.caption,
            clip_metadata | {"device": renderer.device},
            motion_arrays["deforming_ids"].tolist(),
        )
    shutil.rmtree(cell_cache_directory, ignore_errors=True)
    return {"seconds": time.perf_counter() - start_time, "in_cycles": renderer.cycles_seconds}
