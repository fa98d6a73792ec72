"""The `select-pairs` command: measure the reprojection error of each trajectory pair."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

from ..arguments import DeviceArgument
from ..dataset import layout, output_types
from ..dataset.raw import RawScene, find_raw_scenes
from ..dataset.selection import PairMeasurements, PairReport, SceneReport, format_pair
from ..errors import DataError, UsageError, raise_if_errors
from ..execution import executor
from ..execution.devices import check_device
from ..execution.executor import ExecutionConfig, ResourceRequirements, Shard, Task
from ..execution.task_cache import TaskCacheEntry
from ..geometry import poses
from ..metrics.psnr_formula import compute_psnr_db
from ..networks import worldmirror as worldmirror_network
from ..storage import directory_listing, hashing, json_io, user_cache, value_hashing
from ..storage.output_directory import lock_output_file
from .lift import DepthLift, Lift

_MEASUREMENT_METHOD_VERSION = (
    1  # Increment this version when equal inputs would give different measurements.
)


@dataclass(frozen=True)
class PairMeasurementOptions:
    """The settings of the pair measurement."""

    stride: int = 5
    """Measure every Nth frame."""
    lift: Literal["depth", "worldmirror"] = "depth"
    """How a source frame is lifted to Gaussians: by its depth video, or by NeoVerse's WorldMirror."""
    worldmirror: worldmirror_network.WorldMirrorOptions = worldmirror_network.WorldMirrorOptions()
    device: DeviceArgument = "auto"

    def create_lift(self) -> Lift:
        """Validate these options, and return the `Lift` implementation that `self.lift` selects."""
        check_device(self.device)
        if self.lift == "depth":
            self.worldmirror.check_unused("--lift worldmirror")
            return DepthLift()

        from .worldmirror_lift import WorldMirrorLift

        model = self.worldmirror.resolve_model(self.device)
        return WorldMirrorLift(model, model.compute_identity())


def _measure_scene_pairs(scene: RawScene, lift: Lift, stride: int) -> dict[str, Any]:
    """Return the `PairMeasurements` of each directed pair in `scene` as JSON data, by pair name.

    `lift` converts every `stride`-th source frame to Gaussians, which are rendered from each target
    camera and compared with the target frame.
    """
    from ..splat.raster import rasterize_gaussians
    from ..splat.views import sum_masked_squared_errors

    clips_by_trajectory = scene.load_forward_clips(scene.list_patterns_by_trajectory())
    frame_count = next(iter(clips_by_trajectory.values())).frame_count
    frame_indices = list(range(0, frame_count, stride))
    images_by_trajectory, image_size_by_trajectory = {}, {}
    for trajectory, clip in clips_by_trajectory.items():
        images_by_trajectory[trajectory] = [
            lift.resize_image(image) for image in clip.iter_images(frame_indices)
        ]
        height, width = images_by_trajectory[trajectory][0].shape[:2]
        image_size_by_trajectory[trajectory] = width, height

    measurements_by_pair = {}
    for source_name, source_clip in clips_by_trajectory.items():
        target_clips_by_name = {
            trajectory: clip
            for trajectory, clip in clips_by_trajectory.items()
            if trajectory != source_name
        }
        # Each list holds (sum of squared errors, covered pixel count) for each frame.
        squared_error_stats_by_target: dict[str, list[tuple[float, int]]] = {
            trajectory: [] for trajectory in target_clips_by_name
        }
        lifted_frames = lift.lift_frames(
            source_clip,
            images_by_trajectory[source_name],
            list(target_clips_by_name.values()),
            frame_indices,
        )
        for sample_index, (gaussians, target_views) in enumerate(lifted_frames):
            for target_name, (K, T_world_camera) in zip(
                target_clips_by_name, target_views, strict=True
            ):
                color_image, alpha_image = rasterize_gaussians(
                    gaussians, K, T_world_camera, image_size_by_trajectory[target_name]
                )
                reference_image = images_by_trajectory[target_name][sample_index]
                squared_error_stats_by_target[target_name].append(
                    sum_masked_squared_errors(color_image, alpha_image, reference_image)
                )
        T_world_source = source_clip.T_world_camera[frame_indices]
        for target_name, target_clip in target_clips_by_name.items():
            T_world_target = target_clip.T_world_camera[frame_indices]
            width, height = image_size_by_trajectory[target_name]
            squared_error_stats = squared_error_stats_by_target[target_name]
            measurements_by_pair[format_pair((source_name, target_name))] = PairMeasurements(
                frame=frame_indices,
                mpsnr=[
                    compute_psnr_db(squared_error_sum, covered_pixel_count)
                    for squared_error_sum, covered_pixel_count in squared_error_stats
                ],
                coverage=[
                    covered_pixel_count / (width * height)
                    for _, covered_pixel_count in squared_error_stats
                ],
                view_angle_deg=poses.compute_view_angle_deg(
                    T_world_source, T_world_target
                ).tolist(),
                baseline_m=poses.compute_baseline_m(T_world_source, T_world_target).tolist(),
            ).model_dump()
        executor.advance_progress()
    return measurements_by_pair


def _hash_scene_inputs(scene: RawScene, lift: Lift) -> tuple[str, int]:
    """Return the digest of the input files of `scene`, and the number of its trajectories.

    The digest covers the lossless videos, the camera files and the other videos that `lift` reads.
    """
    trajectories = list(scene.list_patterns_by_trajectory())
    if len(trajectories) < 2:
        raise DataError(
            scene.directory,
            f"a pair needs two trajectories, but the scene has {len(trajectories)}; "
            "add a trajectory, or move the scene out of the raw directory",
        )
    file_hashes = []
    for clip in scene.load_forward_clips(trajectories).values():
        file_hashes += [
            clip.verify_checksum(layout.LOSSLESS_VIDEO_FILE),
            hashing.hash_file(clip.get_path(layout.TRANSFORMS_FILE)),
        ]
        file_hashes += map(clip.verify_checksum, lift.require_input_videos(clip))
    return value_hashing.compute_digest(trajectories, file_hashes), len(trajectories)


def _write_pair_report(path: Path, report: PairReport, should_merge: bool) -> None:
    """Write `report` to `path`.

    If `should_merge`, the other scenes in `path` are preserved, so that shards can share one file.
    """
    with lock_output_file(path, output_types.PAIR_REPORT_OUTPUT):
        if should_merge and path.exists() and path.stat().st_size:
            stored_report = json_io.read_model(path, PairReport)
            if stored_report.settings != report.settings:
                raise DataError(
                    path,
                    f"was measured with the settings {stored_report.settings}, but this command uses "
                    f"{report.settings}; pass another --report",
                )
            scene_reports = stored_report.scenes | report.scenes
            report = PairReport(
                settings=stored_report.settings,
                scenes=directory_listing.sort_by_natural_key(scene_reports),
            )
        json_io.write_json(path, report)


def measure_pairs(
    raw_directory: Path,
    report_path: Path | None,
    options: PairMeasurementOptions = PairMeasurementOptions(),
    shard: Shard = Shard(),
    execution_config: ExecutionConfig = ExecutionConfig(),
) -> PairReport:
    """Measure every directed pair of each scene in `shard`, unless the task cache has the result.

    Unless `report_path` is None, the report is also written there, even if some scenes fail.
    """
    stride = options.stride
    if stride < 1:
        raise UsageError(f"--stride must be at least 1, not {stride}")
    scenes = find_raw_scenes(raw_directory, shard)
    lift = options.create_lift()
    if report_path is not None:
        with lock_output_file(report_path, output_types.PAIR_REPORT_OUTPUT):
            pass  # Reject an existing file of another type before the measurement starts.
    settings = lift.get_settings() | {
        "stride": stride,
        "method_version": _MEASUREMENT_METHOD_VERSION,
    }
    hash_tasks = [Task(scene.name, partial(_hash_scene_inputs, scene, lift)) for scene in scenes]
    hash_results = executor.run_tasks(
        "Checking", hash_tasks, execution_config, ResourceRequirements(use_threads=True)
    )

    measurement_tasks, input_digest_by_scene = [], {}
    cache_directory = user_cache.get_cache_directory()
    for scene, (input_digest, trajectory_count) in hash_results.get_results_by_key(scenes).items():
        input_digest_by_scene[scene.name] = input_digest
        cache_entry = TaskCacheEntry.from_inputs(
            cache_directory, "pairs", scene.name, settings, input_digest
        )
        measure_scene = partial(_measure_scene_pairs, scene, lift, stride)
        measurement_tasks.append(Task(scene.name, measure_scene, cache_entry, trajectory_count))
    measurement_results = executor.run_tasks(
        "Splatting", measurement_tasks, execution_config, lift.get_resource_requirements()
    )

    reports_by_scene = {
        scene_name: SceneReport(
            inputs=input_digest_by_scene[scene_name], pairs=measurements_by_pair
        )
        for scene_name, measurements_by_pair in measurement_results.get_results_by_key(
            input_digest_by_scene
        ).items()
    }
    report = PairReport(settings=settings, scenes=reports_by_scene)
    if report_path is not None and reports_by_scene:
        _write_pair_report(report_path, report, should_merge=not shard.is_full_range)
    raise_if_errors(
        "these scenes could not be measured", [*hash_results.errors, *measurement_results.errors]
    )
    return report
