"""`import raw --recover-depth`: estimate depth and instance ids for the clips of each scene."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ..dataset import commit, layout, output_types
from ..dataset.clip import UNKNOWN_DEPTH_MM, Clip
from ..dataset.raw import RawScene
from ..dataset.raw_writer import write_estimated_layers
from ..errors import DataError, raise_if_errors
from ..execution import executor
from ..execution.executor import ExecutionConfig, ResourceRequirements, Task
from ..execution.task_cache import TaskCacheEntry
from ..formatting import format_count, format_list
from ..storage import hashing, output_directory
from ..storage.output_directory import OutputDirectory

if TYPE_CHECKING:
    from .layers import LayerRenderer

_METHOD_VERSION = 2  # Increment this version when a code change alters the estimates.


@dataclass(frozen=True)
class DepthEstimationResult:
    """A summary of the estimates for one scene."""

    known_depth_fraction: float  # The fraction of pixels whose depth is not `UNKNOWN_DEPTH_MM`.
    object_count: int
    unreconstructed_ids: list[int]  # The instance ids of the objects that have no mesh.

    @classmethod
    def from_json(cls, document: dict[str, Any]) -> "DepthEstimationResult":
        return cls(document["known_share"], document["objects"], document["without_shape"])

    def to_json(self) -> dict[str, Any]:
        """Return this result as a JSON object, with the key names that the task cache stores."""
        return {
            "known_share": self.known_depth_fraction,
            "objects": self.object_count,
            "without_shape": self.unreconstructed_ids,
        }

    def __str__(self) -> str:
        reconstructed_count = self.object_count - len(self.unreconstructed_ids)
        text = (
            f"depth for {self.known_depth_fraction:.0%} of the pixels, and shapes for "
            f"{reconstructed_count} of {format_count(self.object_count, 'object')}"
        )
        if not self.unreconstructed_ids:
            return text
        ids_text = format_list(self.unreconstructed_ids)
        return f"{text} (not reconstructed, and therefore not scored: id {ids_text})"


def _has_rendered_layer(layer_file_name: str, clips: Sequence[Clip]) -> bool:
    """Return whether the layer file `layer_file_name` of all `clips` is rendered rather than estimated.

    A rendered layer is never overwritten.

    Raises:
        DataError: Only some of `clips` have a rendered `layer_file_name`.
    """
    is_rendered_per_clip = [
        clip.has_file(layer_file_name) and not clip.is_estimated(layer_file_name) for clip in clips
    ]
    if any(is_rendered_per_clip) and not all(is_rendered_per_clip):
        raise DataError(
            clips[is_rendered_per_clip.index(False)].directory,
            f"has no rendered {layer_file_name}, but other clips of the scene have one. Add the file; "
            f"or, to estimate {layer_file_name} for all clips, import a copy of the scene without any "
            f"{layer_file_name} into another directory",
        )
    return all(is_rendered_per_clip)


def _write_layers(
    renderer: "LayerRenderer", layer_file_names: Sequence[str], staging_directory: Path, clip: Clip
) -> float:
    """Render the layer files `layer_file_names` of `clip`, and write them under `staging_directory`.

    Return the fraction of the pixels of `clip` whose depth is known.
    """
    instance_maps, known_depth_fractions = [], []

    def iter_depths_mm() -> Iterator[Any]:
        """Yield the depth maps, and fill `instance_maps` and `known_depth_fractions` as a side effect."""
        for depth_mm, instance_map in renderer.render_frames(clip):
            instance_maps.append(instance_map)
            known_depth_fractions.append(
                np.count_nonzero(depth_mm != UNKNOWN_DEPTH_MM) / depth_mm.size
            )
            yield depth_mm

    frames_by_file_name = {
        layout.DEPTH_FILE: iter_depths_mm(),
        layout.INSTANCES_FILE: instance_maps,
    }
    clip_directory = staging_directory.joinpath(*clip.directory.parts[-3:])
    write_estimated_layers(
        clip, clip_directory, {name: frames_by_file_name[name] for name in layer_file_names}
    )
    return float(np.mean(known_depth_fractions))


def _estimate_scene_layers(
    raw_output: OutputDirectory, scene: RawScene, layer_file_names: Sequence[str]
) -> dict[str, Any]:
    """Estimate `layer_file_names` for every clip of `scene`, and commit them in one transaction.

    `raw_output` is the directory that contains `scene`. Return a `DepthEstimationResult` as JSON.
    """
    from .layers import LayerRenderer
    from .reconstruction import map_in_threads, reconstruct_scene
    from .views import SceneClips

    scene_clips = SceneClips.from_scene(scene)
    reconstruction = reconstruct_scene(scene_clips)
    instance_ids = scene_clips.clips[0].rigid_object_poses.instance_ids.tolist()
    ids_and_meshes = zip(instance_ids, reconstruction.object_meshes, strict=True)
    unreconstructed_ids = [
        instance_id for instance_id, mesh in ids_and_meshes if not len(mesh.triangles)
    ]
    if unreconstructed_ids == instance_ids and not len(reconstruction.background_mesh.triangles):
        raise DataError(
            scene.directory,
            "no surface is consistent with the scene's images and cameras; check the camera entries "
            "in the --keys file, or omit --recover-depth",
        )
    known_depth_fractions = []
    with raw_output.create_staging_directory(f"{scene.name}.estimates") as staging_directory:
        for trajectory in scene_clips.trajectories:
            renderer = LayerRenderer.from_reconstruction(
                trajectory, reconstruction, scene_clips.object_distance_m
            )
            write_clip = partial(_write_layers, renderer, layer_file_names, staging_directory)
            known_depth_fractions += map_in_threads(write_clip, trajectory.clips)
            executor.advance_progress()
        with commit.lock_and_recover_dataset(raw_output.root):
            commit.commit_staging_directory(raw_output.root, staging_directory, "amend")
    known_depth_fraction = float(np.mean(known_depth_fractions))
    return DepthEstimationResult(
        known_depth_fraction, len(instance_ids), unreconstructed_ids
    ).to_json()


def _create_estimation_task(
    raw_output: OutputDirectory, scene_name: str
) -> Task[dict[str, Any]] | None:
    """Return the task that estimates the layers of `scene_name`, or None if depth was rendered."""
    from .views import SceneClips

    scene = RawScene(raw_output.root / scene_name)
    patterns_by_trajectory = scene.list_patterns_by_trajectory()
    clips = []
    for trajectory_name, patterns in patterns_by_trajectory.items():
        clips += [scene.get_clip(trajectory_name, pattern) for pattern in patterns]
    if _has_rendered_layer(layout.DEPTH_FILE, clips):
        return None
    layer_file_names = (
        [layout.DEPTH_FILE]
        if _has_rendered_layer(layout.INSTANCES_FILE, clips)
        else layout.LAYER_FILES
    )
    SceneClips.from_scene(scene)  # Validate the scene before any estimation starts.
    input_hashes = [
        clip.verify_checksum(file_name)
        if file_name in layout.VIDEO_FILES
        else hashing.hash_file(clip.get_path(file_name))
        for clip in clips
        for file_name in layout.ESTIMATION_INPUT_FILES
    ]
    digest_inputs = (
        _METHOD_VERSION,
        scene_name,
        patterns_by_trajectory,
        input_hashes,
        layer_file_names,
    )
    output_paths = [clip.get_path(file_name) for clip in clips for file_name in layer_file_names]
    cache_entry = TaskCacheEntry.from_inputs(
        raw_output.work_directory, *digest_inputs, outputs=output_paths
    )
    step_count = 2 * len(patterns_by_trajectory) + 1
    return Task(
        scene_name,
        partial(_estimate_scene_layers, raw_output, scene, layer_file_names),
        cache_entry,
        step_count,
    )


def estimate_depth(
    raw_directory: Path,
    scene_names: Sequence[str],
    execution_config: ExecutionConfig = ExecutionConfig(),
) -> dict[str, DepthEstimationResult]:
    """Estimate depth for each of `scene_names` that has no rendered depth, and return the summaries.

    `raw_directory` must be the output of `import raw`.
    """
    raw_output = output_directory.prepare_output_directory(
        raw_directory, output_types.IMPORTED_RAW_OUTPUT
    )
    validation_tasks = [
        Task(scene_name, partial(_create_estimation_task, raw_output, scene_name))
        for scene_name in scene_names
    ]
    optional_tasks = executor.run_tasks(
        "Checking", validation_tasks, execution_config, ResourceRequirements(use_threads=True)
    ).raise_on_error()
    named_tasks = zip(scene_names, optional_tasks, strict=True)
    if skipped_scene_names := [scene_name for scene_name, task in named_tasks if task is None]:
        execution_config.notify(
            f"skipped scenes that already have rendered depth: {format_list(skipped_scene_names, max_items=3)}"
        )
    tasks = [task for task in optional_tasks if task]
    task_results = executor.run_tasks(
        "Recovering depth", tasks, execution_config, ResourceRequirements(use_subprocess=True)
    )
    raise_if_errors("depth estimation failed for these scenes", task_results.errors)
    return {
        task.name: DepthEstimationResult.from_json(result)
        for task, result in zip(tasks, task_results.results, strict=True)
    }
