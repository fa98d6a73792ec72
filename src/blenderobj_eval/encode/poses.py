"""Implement `poses`: estimate the source cameras, and convert target poses to the estimate's frame.

Trajectories that no camera pair uses as its source ("unused sources") are estimated too, so that the
pair selection can be changed without running the estimator again.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from ..dataset import layout
from ..dataset.clip import Clip
from ..dataset.manifest import RenderedCaseRecord
from ..dataset.patterns import FORWARD_PATTERN
from ..dataset.reader import Dataset
from ..errors import DataError, ItemError, collect_errors, raise_if_errors
from ..execution import executor
from ..execution.executor import ExecutionConfig, ResourceRequirements, Shard, Task
from ..formatting import format_count
from ..geometry import gauges
from ..geometry.pose_convention import (
    ConventionAssumption,
    check_convention_against_reference,
    convert_to_opencv_c2w,
)
from ..geometry.poses import Poses
from ..runs import latents
from ..runs.latents import (
    SOURCE_INTRINSICS_KEY,
    SOURCE_POSE_KEY,
    EstimatorInfo,
    PoseEstimateRecord,
    PoseInjectionRecord,
    TensorsByName,
)
from ..storage import atomic_io, backups, json_io, value_hashing
from .estimators import CameraGetter, PoseOptions
from .store import LatentsStore, group_clip_directories


@dataclass(frozen=True)
class PosesResult:
    estimates: dict[str, PoseEstimateRecord]  # the keys are source directories
    case_count: int
    unused_source_count: int  # the number of estimated trajectories that no case uses as a source


@dataclass(frozen=True)
class _ScenePosesResult:
    estimates: dict[str, PoseEstimateRecord]  # the keys are source directories
    errors: list[ItemError]
    unused_source_errors: list[ItemError]  # these errors affect no case


@dataclass(frozen=True)
class _SourcePoseEstimate:
    """A source clip with its stored pose estimate."""

    clip: Clip
    record: PoseEstimateRecord
    T_model_source: Poses


@dataclass(frozen=True)
class _PreparedEstimator:
    """An estimator whose inference has finished, so `get_cameras` only reads results."""

    estimator_info: EstimatorInfo
    get_cameras: CameraGetter
    assumption: ConventionAssumption  # the convention of the poses that `get_cameras` returns


def _find_unused_source_clips(dataset: Dataset) -> dict[str, dict[str, Clip]]:
    """Return the forward clips of `dataset` whose trajectory no case uses as its source.

    The outer key is the scene name. The inner key is the directory that the clip would have if it
    were a source.
    """
    used_source_directories = {case.source for case in dataset.records}
    clips_by_scene: dict[str, dict[str, Clip]] = {scene: {} for scene in dataset.scenes}
    for directory in (
        *dataset.list_clip_directories(layout.TARGET_DIRECTORY),
        *dataset.list_clip_directories(layout.SOURCE_DIRECTORY),
    ):
        scene, trajectory, pattern = layout.parse_clip_directory(directory)
        source_directory = layout.get_source_directory(scene, trajectory)
        if (
            pattern == FORWARD_PATTERN
            and scene in clips_by_scene
            and source_directory not in used_source_directories
        ):
            clips_by_scene[scene][source_directory] = dataset.get_clip(directory)
    return clips_by_scene


def _write_pose_estimate(path: Path, clip: Clip, estimator: _PreparedEstimator) -> None:
    """Write the cameras that `estimator` returns for `clip` to `path`.

    The file also records the scale and residuals of the similarity fit to the true poses.
    """
    matrices, K = estimator.get_cameras(clip)
    T_model_source = convert_to_opencv_c2w(matrices, estimator.assumption.convention)
    check_convention_against_reference(clip.T_world_camera, T_model_source, estimator.assumption)
    similarity = gauges.fit_similarity(clip.T_world_camera, T_model_source)
    record_fields = {
        "estimator": estimator.estimator_info,
        "video_sha256": clip.verify_checksum(layout.VIDEO_FILE),
        "cameras_digest": value_hashing.compute_digest(clip.T_world_camera),
        "lenses_digest": value_hashing.compute_digest(clip.K),
        "scale": similarity.scale,
        "position_rms_m": similarity.position_rms_m,
        "rotation_rms_deg": similarity.rotation_rms_deg,
    }
    tensors = {SOURCE_POSE_KEY: T_model_source}
    if K is not None:
        tensors[SOURCE_INTRINSICS_KEY] = K
    atomic_io.write_bytes_if_changed(
        path,
        latents.serialize_tensors(
            tensors, json_io.validate_model(record_fields, PoseEstimateRecord, None)
        ),
    )


@dataclass(frozen=True)
class _PoseWriter:
    """A writer of the `poses` files of `dataset` to `store`."""

    dataset: Dataset
    store: LatentsStore
    estimator: _PreparedEstimator | None  # None means that only the stored estimates are used

    def _update_unused_source_pose_estimate(
        self, source_directory: str, clip: Clip, errors: list[ItemError]
    ) -> None:
        """Write the pose estimate of `clip` to the cache file of the unused `source_directory`.

        A cached estimate from another estimator is deleted first, so that pairs selected later
        never mix estimators. A failure is appended to `errors`.
        """
        assert self.estimator
        path = self.store.get_unused_estimate_path(source_directory)
        with suppress(DataError):
            stored_estimator_info = latents.read_record(path, PoseEstimateRecord).estimator
            current_estimator_info = self.estimator.estimator_info
            if (stored_estimator_info.name, stored_estimator_info.identity) != (
                current_estimator_info.name,
                current_estimator_info.identity,
            ):
                path.unlink()
        with collect_errors(errors, clip.relative_path):
            _write_pose_estimate(path, clip, self.estimator)

    def _load_source_pose_estimate(self, source_directory: str, clip: Clip) -> _SourcePoseEstimate:
        """Return the stored pose estimate of `clip`, the source clip in `source_directory`.

        If the estimate exists only in the cache of unused sources, it is moved to
        `source_directory` first.
        """
        path = self.store.get_path(source_directory, "poses")
        if not path.exists():
            cache_path = self.store.get_unused_estimate_path(source_directory)
            if not cache_path.exists():
                raise DataError(None, "has no stored estimate; run `poses` without --inject-only")
            path.parent.mkdir(parents=True, exist_ok=True)
            cache_path.replace(path)
        tensors, record = latents.read_source_poses(path, clip)
        return _SourcePoseEstimate(clip, record, tensors[SOURCE_POSE_KEY])

    def _update_source_pose_estimate(
        self, source_directory: str, errors: list[ItemError]
    ) -> _SourcePoseEstimate | None:
        """Update the pose estimate of `source_directory`, and return it, or None if it is unreadable.

        If estimation fails, the previously stored estimate is returned, so that the target poses
        stay consistent with the stored file. Only the first error is appended to `errors`.
        """
        clip = self.dataset.get_clip(source_directory)
        source_errors: list[ItemError] = []
        source_estimate = None
        if self.estimator:
            with collect_errors(source_errors, source_directory):
                _write_pose_estimate(
                    self.store.get_path(source_directory, "poses"), clip, self.estimator
                )
                self.store.get_unused_estimate_path(source_directory).unlink(missing_ok=True)
        with collect_errors(source_errors, source_directory):
            source_estimate = self._load_source_pose_estimate(source_directory, clip)
        errors.extend(source_errors[:1])
        return source_estimate

    def _write_target_poses(
        self,
        target_directory: str,
        estimate_by_pose_key: dict[str, _SourcePoseEstimate],
        errors: list[ItemError],
    ) -> None:
        """Rewrite the `poses` file of `target_directory` with one entry per pose key.

        Keys that are not in `estimate_by_pose_key` are dropped. Failures are appended to `errors`.
        """
        clip = self.dataset.get_clip(target_directory)
        tensors: TensorsByName = {}
        input_digest_by_pose_key = {}
        for pose_key, source_estimate in estimate_by_pose_key.items():
            with collect_errors(errors, target_directory):
                tensors |= latents.compute_target_pose_tensors(
                    source_estimate.T_model_source, source_estimate.clip, clip, pose_key
                )
                digest = latents.compute_injection_digest(
                    source_estimate.T_model_source, source_estimate.clip, clip
                )
                input_digest_by_pose_key[pose_key] = digest
        file_bytes = latents.serialize_tensors(
            tensors, PoseInjectionRecord(inputs=input_digest_by_pose_key)
        )
        atomic_io.write_bytes_if_changed(self.store.get_path(target_directory, "poses"), file_bytes)

    def write_scene_poses(
        self,
        scene: str,
        clip_directories: Sequence[str],
        cases: Sequence[RenderedCaseRecord],
        unused_clips_by_directory: Mapping[str, Clip],
    ) -> _ScenePosesResult:
        """Write the `poses` file of each of `clip_directories`, while holding the lock of `scene`.

        `cases` are the cases of `scene`. `unused_clips_by_directory` maps source directories
        that no case uses to their clips, whose estimates are written to the cache.
        """
        errors: list[ItemError] = []
        unused_source_errors: list[ItemError] = []
        source_directories = dict.fromkeys(case.source for case in cases)
        estimate_by_directory: dict[str, _SourcePoseEstimate] = {}
        with self.store.lock(f"locks/{scene}"):
            for directory in source_directories:
                if source_estimate := self._update_source_pose_estimate(directory, errors):
                    estimate_by_directory[directory] = source_estimate
            for directory in clip_directories:
                if directory in source_directories:
                    continue
                estimate_by_pose_key = {
                    case.metadata.wm_pose_key: estimate_by_directory[case.source]
                    for case in cases
                    if case.target == directory and case.source in estimate_by_directory
                }
                self._write_target_poses(directory, estimate_by_pose_key, errors)
            for directory, clip in unused_clips_by_directory.items():
                self._update_unused_source_pose_estimate(directory, clip, unused_source_errors)
        estimate_record_by_directory = {
            directory: source_estimate.record
            for directory, source_estimate in estimate_by_directory.items()
        }
        return _ScenePosesResult(estimate_record_by_directory, errors, unused_source_errors)


def _check_unique_pose_keys(dataset: Dataset) -> None:
    """Raise a DataError if two sources of one target in `dataset` have the same `wm_pose_key`."""
    source_directory_by_target_and_key: dict[tuple[str, str], str] = {}
    for case in dataset.get_rendered_records():
        pose_key = case.metadata.wm_pose_key
        first_source_directory = source_directory_by_target_and_key.setdefault(
            (case.target, pose_key), case.source
        )
        if first_source_directory != case.source:
            raise DataError(
                dataset.root / layout.MANIFEST_FILE,
                f"the sources {first_source_directory} and {case.source} of {case.target} both have the "
                f"wm_pose_key {pose_key}; give each source a unique key",
            )


def write_poses(
    dataset: Dataset,
    latents_directory: Path,
    options: PoseOptions,
    shard: Shard = Shard(),
    execution_config: ExecutionConfig = ExecutionConfig(),
) -> PosesResult:
    """Write the `poses` file of every clip in `shard` of `dataset` to `latents_directory`.

    Raises:
        DataError: The poses of some clips could not be computed. The other clips are written first.
    """
    dataset.require_rendered("`poses`")
    backend = None if options.inject_only else options.resolve_backend()
    if options.inject_only and replace(options, device="auto") != PoseOptions(inject_only=True):
        execution_config.notify(
            "--inject-only uses the stored estimates, so estimator options are ignored"
        )
    if options.inject_only and not latents_directory.is_dir():
        raise DataError(
            latents_directory,
            "--latents is not a directory; run `poses` without --inject-only first",
        )
    _check_unique_pose_keys(dataset)
    shard_dataset = dataset.select_shard(shard)
    cases_by_scene = defaultdict(list)
    for case in shard_dataset.get_rendered_records():
        cases_by_scene[case.metadata.scene].append(case)
    store = LatentsStore.prepare_directory(latents_directory, dataset)

    unused_clips_by_scene = _find_unused_source_clips(dataset) if backend else {}
    unused_clips: list[Clip] = []
    for scene in shard_dataset.scenes:
        unused_clips.extend(unused_clips_by_scene.get(scene, {}).values())
    estimator = None
    if backend:
        used_source_directories = dict.fromkeys(
            case.source for case in shard_dataset.get_rendered_records()
        )
        clips = [*map(dataset.get_clip, used_source_directories), *unused_clips]
        get_cameras = backend.prepare_estimates(clips, store, execution_config)
        assumption = ConventionAssumption.from_name(options.pose_convention)
        estimator = _PreparedEstimator(backend.estimator_info, get_cameras, assumption)

    writer = _PoseWriter(dataset, store, estimator)
    tasks = []
    for scene, directories in group_clip_directories(dataset, shard).items():
        cases = cases_by_scene[scene]
        unused_clips_by_directory = unused_clips_by_scene.get(scene, {})
        write_scene_poses = partial(
            writer.write_scene_poses, scene, directories, cases, unused_clips_by_directory
        )
        tasks.append(Task(scene, write_scene_poses))
    # The tasks operate on small arrays and hold the GIL, so additional threads only add overhead.
    single_threaded_config = replace(execution_config, worker_count=1)
    with backups.protect_modified_files(store, store.iter_tensor_paths, execution_config.notify):
        try:
            scene_results = executor.run_tasks(
                "Poses", tasks, single_threaded_config, ResourceRequirements(use_threads=True)
            ).raise_on_error()
        finally:
            store.write_manifest(dataset)

    estimate_record_by_directory: dict[str, PoseEstimateRecord] = {}
    errors: list[ItemError] = []
    unused_source_errors: list[ItemError] = []
    for scene_result in scene_results:
        estimate_record_by_directory |= scene_result.estimates
        errors += scene_result.errors
        unused_source_errors += scene_result.unused_source_errors
    if unused_source_errors:
        execution_config.notify(
            f"pose estimation failed for {format_count(len(unused_source_errors), 'forward clip')} "
            f"that no current pair uses as a source. The first error is {unused_source_errors[0]}"
        )
    raise_if_errors("the poses of these clips could not be updated", errors)
    unused_source_count = len(unused_clips) - len(unused_source_errors)
    return PosesResult(estimate_record_by_directory, len(shard_dataset), unused_source_count)
