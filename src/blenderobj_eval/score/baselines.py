"""Write baselines: runs that need no model, as points of comparison for a model's scores.

Each baseline is one entry of `BASELINES`.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from ..dataset import layout
from ..dataset.case import Case
from ..dataset.cases import find_source_indices
from ..dataset.clip import Clip
from ..dataset.reader import Dataset
from ..errors import DataError, UsageError, check_choice, raise_if_errors
from ..execution import executor
from ..execution.executor import ExecutionConfig, ResourceRequirements, Task
from ..execution.task_cache import TaskCacheEntry
from ..formatting import format_list
from ..networks.weights import get_large_model_requirements
from ..runs import metadata, output_types
from ..storage import atomic_io, backups, json_io, output_directory, video
from .vae_baseline import SelectedVae, VaeOptions, select_vae

# The frame rate of a video whose input, an array or images, has no frame rate. No metric uses it.
_FALLBACK_FPS = 30.0
_CODEC_BASELINE_CRF = 25
_GROUND_TRUTH_LABEL = "uses the truth"  # stored in run.json and in the results


@dataclass(frozen=True)
class Baseline:
    """A method that computes a case's prediction from the dataset alone."""

    summary: str  # a noun phrase, for the help text and the report
    # The output must not be a link into the dataset: overwriting a link would corrupt the dataset.
    # The arguments are the case and the output path, and a `SelectedVae` if `uses_network` is set.
    write_prediction: Callable[..., None]
    suffix: str = ".mkv"
    label: str | None = None  # names any input, other than depth, that models do not receive
    required_files: Sequence[str] = ()  # the source clip's files, as named in `layout`
    needs_source: bool = True
    needs_times: bool = False
    is_io_bound: bool = False  # True if the baseline only copies frames, and can run in threads
    is_upper_bound: bool = False  # True if the baseline reads the ground truth, unlike a model
    uses_network: bool = False  # True if the baseline needs the models extra and a VAE's weights
    version: int = 1  # part of the task cache key; increment it when the output frames change

    def format_label(self, dataset: Dataset, vae: SelectedVae | None = None) -> str | None:
        """Return the label that is displayed after the run name.

        If this baseline reads depth, the label states whether the depth of `dataset` is estimated.
        """
        if layout.DEPTH_FILE in self.required_files:
            return metadata.format_depth_tag(dataset.manifest.preprocessing.estimated_depth)
        return f"{self.label}, {vae.format_tag()}" if vae else self.label


def _write_source_frames(source: Clip, frame_indices: Sequence[int], path: Path) -> None:
    """Write the frames of `source` at `frame_indices` to `path` as a lossless video."""
    fps = source.fps or _FALLBACK_FPS
    if source.get_video_path().name == layout.LOSSLESS_VIDEO_FILE:
        # FFV1 packets are copied without decoding.
        video.copy_lossless_video(
            source.get_video_path(), path, source.get_stored_indices(frame_indices), fps
        )
    else:
        video.write_lossless_video(path, source.iter_images(frame_indices), fps)


def _write_copy_prediction(case: Case, path: Path) -> None:
    source, target = case.source, case.target
    if source.frame_count != target.frame_count:
        raise DataError(
            source.get_video_path(),
            f"has {source.frame_count} frames, but the target has {target.frame_count}, and the "
            "copy baseline requires equal frame counts; use the retime baseline",
        )
    _write_source_frames(source, range(source.frame_count), path)


def _write_retime_prediction(case: Case, path: Path) -> None:
    _write_source_frames(case.source, find_source_indices(case.source, case.target).tolist(), path)


def _iter_warped_frames(
    source: Clip, target: Clip, source_indices: list[int]
) -> Iterator[video.Image]:
    """Yield each frame of `target`, rendered by Gaussian splatting from one frame of `source`.

    `source_indices[i]` is the index of the source frame from which target frame i is rendered.
    """
    from ..splat.lift import lift_by_depth
    from ..splat.raster import rasterize_gaussians
    from ..splat.views import inpaint_holes

    source_frames = zip(
        source_indices,
        source.iter_images(source_indices),
        source.depths_m(source_indices),
        strict=True,
    )
    for target_index, (source_index, image, depth_m) in enumerate(source_frames):
        if target_index == 0 or source_index != source_indices[target_index - 1]:
            K_source, T_world_source = source.K[source_index], source.T_world_camera[source_index]
            gaussians = lift_by_depth(image, depth_m, K_source, T_world_source)
        K_target, T_world_target = target.K[target_index], target.T_world_camera[target_index]
        yield inpaint_holes(*rasterize_gaussians(gaussians, K_target, T_world_target, target.size))


def _write_warp_prediction(case: Case, path: Path) -> None:
    source, target = case.source, case.target
    frames = _iter_warped_frames(source, target, find_source_indices(source, target).tolist())
    video.write_lossless_video(path, frames, target.require_fps())


def _write_codec_prediction(case: Case, path: Path) -> None:
    target = case.target
    # 4:2:0 chroma subsampling needs even dimensions.
    has_odd_dimension = any(side % 2 for side in target.size)
    pixel_format = "yuv444p" if has_odd_dimension else "yuv420p"
    fps = target.fps or _FALLBACK_FPS
    video.write_h264(path, target.iter_images(), fps, _CODEC_BASELINE_CRF, pixel_format)


def _write_vae_prediction(case: Case, path: Path, vae: SelectedVae) -> None:
    frames = vae.iter_reconstructed_frames(case.target.frames())
    video.write_lossless_video(path, frames, case.target.fps or _FALLBACK_FPS)


BASELINES = {
    "copy": Baseline("the unchanged source", _write_copy_prediction, is_io_bound=True),
    "retime": Baseline(
        "the source frames at the requested times",
        _write_retime_prediction,
        needs_times=True,
        is_io_bound=True,
    ),
    "warp": Baseline(
        "the source frames at the requested times, reprojected to the target camera with the "
        "dataset's depth",
        _write_warp_prediction,
        required_files=[layout.DEPTH_FILE],
        needs_times=True,
    ),
    "codec": Baseline(
        f"the ground truth, compressed with H.264 at CRF {_CODEC_BASELINE_CRF}",
        _write_codec_prediction,
        suffix=".mp4",
        label=_GROUND_TRUTH_LABEL,
        needs_source=False,
        is_upper_bound=True,
    ),
    "vae": Baseline(
        "the ground truth, encoded and decoded by a latent model's VAE",
        _write_vae_prediction,
        label=_GROUND_TRUTH_LABEL,
        needs_source=False,
        is_upper_bound=True,
        uses_network=True,
    ),
}


def _write_prediction(
    baseline_name: str,
    case: Case,
    path: Path,
    directory: output_directory.OutputDirectory,
    vae: SelectedVae | None,
) -> None:
    write_prediction = BASELINES[baseline_name].write_prediction
    if vae is None:
        write_prediction(case.copy_without_cache(), path)
    else:
        write_prediction(case.copy_without_cache(), path, vae)
        vae.check_written_prediction(directory, path)


def _check_baseline_inputs(dataset: Dataset, baseline_name: str) -> None:
    """Raise a DataError if `dataset` lacks an input that the baseline `baseline_name` needs."""
    baseline = BASELINES[baseline_name]
    ids_without_source = [case.id for case in dataset if not case.has_source]
    if baseline.needs_source and ids_without_source:
        raise DataError(
            dataset.root,
            f"has no source for {format_list(ids_without_source, max_items=3)}, which the {baseline_name} baseline "
            "needs; add sources with `import videos --source DIR`, or use the codec baseline",
        )
    dataset.require_source_files(baseline.required_files, baseline_name, "choose another baseline")
    ids_without_times = [
        case.id for case in dataset if not case.has_file(layout.TEMPORAL_MAPPING_FILE)
    ]
    if baseline.needs_times and ids_without_times:
        raise DataError(
            dataset.root,
            f"has no temporal mapping for {format_list(ids_without_times, max_items=3)}, which the {baseline_name} "
            "baseline needs; add source_frames to the files of `import videos --cameras DIR`, or "
            "use the copy baseline",
        )


def _update_run_metadata(
    run_directory: Path,
    baseline_name: str,
    dataset: Dataset,
    identity_by_case_id: Mapping[str, str],
    prediction_path_by_case_id: Mapping[str, Path],
    vae: SelectedVae | None,
) -> None:
    """Record `identity_by_case_id` in `run.json`. The caller must hold the directory's lock.

    Each file in `prediction_path_by_case_id` whose recorded identity differs is deleted first, so that no
    file is ever recorded under a wrong identity.
    """
    stored_metadata = metadata.read_run_metadata(run_directory)
    if stored_metadata.identities and stored_metadata.frame_step != dataset.frame_step:
        raise DataError(
            run_directory,
            f"was written with --frame-step {stored_metadata.frame_step}, but this command has "
            f"--frame-step {dataset.frame_step}; use another --out",
        )
    if vae:
        vae.check_existing_predictions(run_directory, BASELINES[baseline_name].suffix)
    for case_id, path in prediction_path_by_case_id.items():
        if stored_metadata.identities.get(case_id) != identity_by_case_id[case_id]:
            path.unlink(missing_ok=True)
    updated_metadata = stored_metadata.replace(
        baseline=baseline_name,
        baseline_vae=vae.record if vae else None,
        label=BASELINES[baseline_name].format_label(dataset, vae),
        identities=dict(sorted({**stored_metadata.identities, **identity_by_case_id}.items())),
        frame_step=dataset.frame_step,
    )
    atomic_io.write_bytes_if_changed(
        run_directory / metadata.RUN_FILE, json_io.encode_json(updated_metadata, indent=1)
    )


def write_baseline(
    dataset: Dataset,
    name: str,
    run_directory: Path,
    execution_config: ExecutionConfig = ExecutionConfig(),
    vae_options: VaeOptions = VaeOptions(),
) -> None:
    """Write the predictions of the baseline `name` to `run_directory`, unless they are cached."""
    check_choice("the baseline", name, BASELINES)
    baseline = BASELINES[name]
    if not baseline.uses_network and vae_options != VaeOptions():
        raise UsageError(
            f"--model, --vae-mode and --device apply only to the vae baseline, not to {name}; "
            "omit them"
        )
    _check_baseline_inputs(dataset, name)
    vae = select_vae(vae_options, run_directory) if baseline.uses_network else None
    prepared_directory = output_directory.prepare_output_directory(
        run_directory, output_types.create_baseline_output_type(name), [dataset.root]
    )
    identity_by_case_id, identity_errors = dataset.compute_identities(execution_config)
    prediction_path_by_case_id = {
        case_id: prepared_directory.root / f"{case_id}{baseline.suffix}"
        for case_id in identity_by_case_id
    }
    file_names = [path.name for path in prediction_path_by_case_id.values()]
    with backups.protect_modified_files(
        prepared_directory, lambda: file_names, execution_config.notify
    ):
        with prepared_directory.lock():
            _update_run_metadata(
                prepared_directory.root,
                name,
                dataset,
                identity_by_case_id,
                prediction_path_by_case_id,
                vae,
            )
        vae_cache_inputs = [vae.record.identity] if vae else []
        tasks = []
        for case_id, path in prediction_path_by_case_id.items():
            cache_entry = TaskCacheEntry.from_inputs(
                prepared_directory.work_directory,
                baseline.version,
                case_id,
                identity_by_case_id[case_id],
                *vae_cache_inputs,
                outputs=[path],
            )
            task_function = partial(
                _write_prediction, name, dataset[case_id], path, prepared_directory, vae
            )
            tasks.append(Task(case_id, task_function, cache_entry))
        requirements = ResourceRequirements(use_threads=baseline.is_io_bound)
        if vae:
            requirements = get_large_model_requirements(vae.device)
        task_results = executor.run_tasks(name.capitalize(), tasks, execution_config, requirements)
    raise_if_errors(
        f"{run_directory} has no prediction for the cases with these errors",
        [*identity_errors, *task_results.errors],
    )
