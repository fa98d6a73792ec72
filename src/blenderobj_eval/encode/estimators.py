"""Provide the estimated cameras of source clips: from WorldMirror, files or the ground truth."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

from ..arguments import DeviceArgument, OptionalDirectoryArgument, describe_option
from ..dataset import layout
from ..dataset.clip import Clip
from ..errors import DataError, ItemError, UsageError, collect_errors
from ..execution import executor
from ..execution.executor import ExecutionConfig, Task
from ..execution.task_cache import TaskCacheEntry
from ..geometry.pose_convention import PoseConventionName
from ..geometry.poses import FloatArray, Poses, invert_pose
from ..networks import worldmirror
from ..networks.weights import get_large_model_requirements
from ..networks.worldmirror import WorldMirrorOptions
from ..runs import latents
from ..runs.latents import SOURCE_INTRINSICS_KEY, SOURCE_POSE_KEY, EstimatorInfo
from ..storage import npz_io, value_hashing
from .store import LatentsStore

# These labels are stored in the header of each source's `poses` file.
_GROUND_TRUTH_ESTIMATOR_LABEL = "true poses in the first camera's frame, not an estimate"
_FILE_ESTIMATOR_LABEL = "estimates from the user's files"

# The tuple holds `T_model_source` of shape (frame, 4, 4), and K of shape (frame, 3, 3) or None.
type EstimatedCameras = tuple[Poses, FloatArray | None]
type CameraGetter = Callable[[Clip], EstimatedCameras]


@dataclass(frozen=True)
class EstimatorBackend:
    """A camera estimator that has not been run yet."""

    estimator_info: EstimatorInfo
    # This function runs inference on the source clips, if the estimator needs it. It returns a
    # function that maps a clip to its estimated cameras.
    prepare_estimates: Callable[[Sequence[Clip], LatentsStore, ExecutionConfig], CameraGetter]


def _get_ground_truth_cameras(clip: Clip) -> EstimatedCameras:
    """Return the poses of `clip` relative to its first camera, and its intrinsics."""
    return invert_pose(clip.T_world_camera[0]) @ clip.T_world_camera, clip.K


def _write_estimated_cameras(model: worldmirror.WorldMirror, clip: Clip, path: Path) -> None:
    """Run `model` on `clip`, and write the estimated poses and intrinsics to `path`."""
    reconstruction = model.reconstruct_clip(clip)
    npz_io.write_npz(
        path,
        {SOURCE_POSE_KEY: reconstruction.T_model_camera, SOURCE_INTRINSICS_KEY: reconstruction.K},
    )


def _run_worldmirror(
    model: worldmirror.WorldMirror,
    model_digest: str,
    source_clips: Sequence[Clip],
    store: LatentsStore,
    execution_config: ExecutionConfig,
) -> CameraGetter:
    """Run `model` on `source_clips`, and return a function that reads a clip's estimated cameras.

    Results are cached in `store`, keyed by `model_digest` and by the video and cameras of each
    clip, so that no source is estimated twice.
    """

    def compute_cache_path(clip: Clip) -> Path:
        cache_key = value_hashing.compute_digest(
            model_digest, clip.verify_checksum(layout.VIDEO_FILE), clip.T_world_camera, clip.K
        )
        return store.get_cache_path("worldmirror", cache_key, "npz")

    task_by_cache_path = {}
    for clip in source_clips:
        with collect_errors([]):  # `read_cameras` raises the same error for this clip
            cache_path = compute_cache_path(replace(clip))
            cache_entry = TaskCacheEntry.from_inputs(
                store.work_directory, cache_path.name, outputs=[cache_path]
            )
            write_estimated_cameras = partial(_write_estimated_cameras, model, clip, cache_path)
            task_by_cache_path[cache_path] = Task(
                str(clip.directory), write_estimated_cameras, cache_entry
            )
    tasks = list(task_by_cache_path.values())
    task_results = executor.run_tasks(
        "WorldMirror", tasks, execution_config, get_large_model_requirements(model.device)
    )
    outcome_by_cache_path = dict(zip(task_by_cache_path, task_results.outcomes, strict=True))

    def read_cameras(clip: Clip) -> EstimatedCameras:
        """Return the cached poses and intrinsics of `clip`, or raise the error of its task."""
        cache_path = compute_cache_path(clip)
        outcome = outcome_by_cache_path[cache_path]
        if isinstance(outcome, ItemError):
            raise DataError(outcome.path, outcome.cause)
        arrays = npz_io.read_npz(cache_path, SOURCE_POSE_KEY, SOURCE_INTRINSICS_KEY)
        return arrays[SOURCE_POSE_KEY], arrays[SOURCE_INTRINSICS_KEY]

    return read_cameras


@dataclass(frozen=True)
class PoseOptions:
    estimator: Annotated[
        Literal["worldmirror", "file", "truth"] | None,
        describe_option(default_text="worldmirror, or file with --estimates"),
    ] = None
    """The camera estimator. truth uses the ground-truth poses, relative to the first camera."""
    estimates: OptionalDirectoryArgument = None
    """A directory of another tool's estimates: <scene>__<traj>.npz for each trajectory, with c2w."""
    pose_convention: Annotated[
        PoseConventionName | None, describe_option(default_text="c2w-opencv")
    ] = None
    """The direction and the camera axes of the matrices in --estimates."""
    inject_only: bool = False
    """Run no estimator: recompute the targets' poses from the stored estimates."""
    worldmirror: WorldMirrorOptions = WorldMirrorOptions()
    device: DeviceArgument = "auto"

    def resolve_backend(self) -> EstimatorBackend:
        """Validate these options, and return the selected `EstimatorBackend`."""
        estimator_name = self.estimator or ("file" if self.estimates else "worldmirror")
        if estimator_name == "file" and self.estimates is None:
            raise UsageError("--estimator file needs --estimates DIR")
        if estimator_name != "file" and self.estimates is not None:
            raise UsageError(
                f"--estimates needs --estimator file, not {estimator_name}; omit either option"
            )
        if self.pose_convention and self.estimates is None:
            raise UsageError("--pose-convention applies only to --estimates DIR; omit it")
        if not (self.estimator or self.estimates or self.worldmirror.worldmirror_checkout):
            raise UsageError(
                "no estimator is selected; pass --worldmirror-checkout DIR for a NeoVerse "
                "checkout, --estimates DIR for another tool's files, or --estimator truth"
            )
        if estimator_name == "worldmirror":
            model = self.worldmirror.resolve_model(self.device)
            estimator_info = EstimatorInfo(
                name=estimator_name,
                label=model.label,
                identity=model.compute_identity(),
                size=model.size,
                priors=model.priors,
            )
            return EstimatorBackend(
                estimator_info, partial(_run_worldmirror, model, estimator_info.identity)
            )
        self.worldmirror.check_unused("--estimator worldmirror")
        if self.estimates is None:
            estimator_info = EstimatorInfo(name=estimator_name, label=_GROUND_TRUTH_ESTIMATOR_LABEL)
            return EstimatorBackend(estimator_info, lambda *_: _get_ground_truth_cameras)
        if not self.estimates.is_dir():
            raise DataError(
                self.estimates,
                "--estimates is not a directory; pass a directory with an .npz file per source",
            )
        read_cameras = partial(latents.read_external_poses, self.estimates)
        return EstimatorBackend(
            EstimatorInfo(name=estimator_name, label=_FILE_ESTIMATOR_LABEL), lambda *_: read_cameras
        )
