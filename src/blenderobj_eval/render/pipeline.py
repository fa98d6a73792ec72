"""Run the `render` command: prepare each scene once, then render its trajectories."""

import math
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from ..dataset import layout, output_types
from ..errors import require_extra
from ..execution import devices, executor
from ..execution.executor import ExecutionConfig, ResourceRequirements, Shard, Task
from ..execution.task_cache import TaskCacheEntry
from ..formatting import format_count
from ..storage import output_directory
from . import scene_loader, scene_preparation, trajectory_renderer
from .options import RenderOptions
from .plan import RenderPlan, plan_scenes

# With at least this many render tasks per core, idle time during the last tasks is negligible.
_MIN_TASKS_PER_CORE = 8


@dataclass(frozen=True)
class RenderResult:
    """The scenes of one `render_scenes` call, with their image count and render times."""

    scene_names: list[str]
    image_count: int  # the number of distinct (scene frame, camera) images in those scenes
    total_seconds: float  # the sum of the wall times of all render tasks
    cycles_seconds: float  # the part of `total_seconds` spent in Cycles


def _create_cache_entry(
    work_directory: Path, plan: RenderPlan, task_name: str, output_paths: list[Path]
) -> TaskCacheEntry:
    """Return the cache entry of `task_name`, keyed by `plan.settings` and the output count."""
    return TaskCacheEntry.from_inputs(
        work_directory, task_name, plan.settings, len(output_paths), outputs=output_paths
    )


def _create_preparation_task(work_directory: Path, plan: RenderPlan) -> Task[None]:
    """Return the task that writes the scene-level files of `plan`."""
    task_name, output_paths = plan.directory.name, [plan.directory / layout.SIMULATION_FILE]
    cache_entry = _create_cache_entry(work_directory, plan, task_name, output_paths)
    return Task(task_name, partial(scene_preparation.prepare_scene, plan), cache_entry)


def _create_render_tasks(
    work_directory: Path, plan: RenderPlan, is_mini_subset: bool
) -> list[Task[dict[str, float]]]:
    """Return one task for each trajectory of `plan`.

    With `is_mini_subset`, each task renders only the patterns that the plan's cases require.
    """
    trajectories = (
        plan.get_required_trajectories() if is_mini_subset else plan.camera_rig.trajectories
    )
    tasks = []
    for trajectory in trajectories:
        task_name = f"{plan.directory.name}__{trajectory.name}"
        output_paths = trajectory_renderer.list_output_paths(plan.directory, trajectory)
        cache_entry = _create_cache_entry(work_directory, plan, task_name, output_paths)
        image_count = len(trajectory_renderer.list_grid_cells(trajectory.patterns))
        render_function = partial(trajectory_renderer.render_trajectory, plan, trajectory)
        tasks.append(Task(task_name, render_function, cache_entry, image_count))
    return tasks


def render_scenes(
    raw_directory: Path,
    options: RenderOptions = RenderOptions(),
    shard: Shard = Shard(),
    execution_config: ExecutionConfig = ExecutionConfig(),
    save_blend: bool = False,
    mini: bool = False,
) -> RenderResult:
    """Render scenes into `raw_directory`, skipping work that is already complete.

    Args:
        raw_directory: The output directory, which gets one subdirectory per scene.
        options: The scene, camera, quality and device settings.
        shard: The scenes to render: `shard.count` scenes, or else the shard's part of the suite.
        execution_config: The executor's settings.
        save_blend: Whether to also save each scene as a .blend file before rendering.
        mini: Whether to render only the clips that the `mini` subset requires.

    Returns:
        The names of the scenes, their image count and the render times.
    """
    require_extra("render", "bpy", "mujoco")
    plans = plan_scenes(raw_directory, options, shard, mini)
    work_directory = output_directory.prepare_output_directory(
        raw_directory, output_types.RAW_OUTPUT
    ).work_directory
    preparation_tasks, render_tasks = [], []
    for plan in plans:
        preparation_tasks.append(_create_preparation_task(work_directory, plan))
        render_tasks += _create_render_tasks(work_directory, plan, mini)

    subprocess_requirements = ResourceRequirements(use_subprocess=True)
    executor.run_tasks(
        "Preparing", preparation_tasks, execution_config, subprocess_requirements
    ).raise_on_error()
    for plan in plans:
        for warning in scene_preparation.read_warnings(plan):
            execution_config.notify(warning)
    if save_blend:
        save_tasks = [
            Task(plan.directory.name, partial(scene_loader.save_blend, plan)) for plan in plans
        ]
        first_blend_path, *_ = executor.run_tasks(
            "Saving", save_tasks, execution_config, subprocess_requirements
        ).raise_on_error()
        execution_config.notify(
            f"saved {format_count(len(save_tasks), 'scene')} for Blender, the first as {first_blend_path}"
        )
    # One worker per core has the best throughput, unless workers would idle during the last tasks.
    core_count, task_count = devices.get_core_count(), len(render_tasks)
    worker_count = (
        core_count
        if task_count >= _MIN_TASKS_PER_CORE * core_count
        else math.gcd(core_count, task_count)
    )
    render_requirements = ResourceRequirements(
        options.device, cpu_worker_count=worker_count, use_subprocess=True
    )
    task_timings = executor.run_tasks(
        "Rendering", render_tasks, execution_config, render_requirements
    ).raise_on_error()
    return RenderResult(
        scene_names=[plan.directory.name for plan in plans],
        image_count=sum(task.step_count for task in render_tasks),
        total_seconds=sum(task_timing["seconds"] for task_timing in task_timings),
        cycles_seconds=sum(task_timing["in_cycles"] for task_timing in task_timings),
    )
