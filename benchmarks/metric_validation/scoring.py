"""Build a dataset from the rendered frames, write a run per degradation, and score the runs."""

from functools import partial

import blenderobj_eval as bo
from benchmarks.metric_validation.degradations import DEGRADATIONS, FrameInputs
from blenderobj_eval.builder import convert
from blenderobj_eval.builder.caption_selection import select_captions
from blenderobj_eval.dataset import layout, writer
from blenderobj_eval.dataset.cases import compute_view_change, create_case_record
from blenderobj_eval.dataset.clip import Clip
from blenderobj_eval.dataset.manifest import RenderedManifest
from blenderobj_eval.dataset.raw import RawScene
from blenderobj_eval.dataset.raw_writer import write_clip
from blenderobj_eval.dataset.schemas import Transforms
from blenderobj_eval.execution import executor
from blenderobj_eval.metrics.registry import METRICS
from blenderobj_eval.render.scene_spec import FPS
from blenderobj_eval.score.baselines import write_baseline
from blenderobj_eval.score.vae_baseline import VaeOptions
from blenderobj_eval.storage import atomic_io, video

NON_NETWORK_METRICS = [name for name, metric in METRICS.items() if not metric.uses_network]
RUN_NAMES = "codec", "warp", "retime", "copy", *DEGRADATIONS


def _ensure_raw_clip(scene, spec):
    """Write the clip `spec` of `scene` in the raw render layout if it is missing, and return it."""
    directory = scene.get_raw_clip_directory(spec)
    if not directory.exists():
        trajectory, frame_count = scene.get_trajectory(spec), scene.options.frames
        transforms = Transforms.from_arrays(
            scene.options.resolution, FPS, trajectory.T_world_camera[:frame_count], trajectory.K
        )

        def iter_layer_frames(layer):
            return (
                scene.read_layer(spec, frame_index, layer) for frame_index in range(frame_count)
            )

        pattern, object_poses = scene.get_pattern(spec), scene.read_object_poses()
        write_clip(
            directory,
            pattern,
            transforms,
            iter_layer_frames,
            object_poses,
            trajectory.caption,
            metadata={},
        )
    return Clip(directory)


def build_dataset(scenes, dataset_root):
    """Write and open a dataset with the case of each of `scenes`.

    `convert_renders` is not used, because it requires every pattern on every trajectory.
    """
    config = executor.ExecutionConfig()
    clip_keys = [
        (scene, spec) for scene in scenes for spec in (scene.source_spec, scene.target_spec)
    ]
    tasks = [
        executor.Task(scene.name, partial(_ensure_raw_clip, scene, spec))
        for scene, spec in clip_keys
    ]
    raw_clips = executor.run_tasks("", tasks, config).raise_on_error()
    clips_by_key = dict(zip(clip_keys, raw_clips, strict=True))
    pattern_names = [scene.get_pattern(spec).name for scene, spec in clip_keys]
    raw_scenes = {scene.name: RawScene(scene.directory) for scene in scenes}
    captioning = select_captions(
        raw_scenes,
        pattern_names,
        captions_path=None,
        motion_sentences_path=None,
        stored_captioning=None,
    )

    def stage_case(staging_directory, scene, spec):
        source_clip, target_clip = clips_by_key[scene, scene.source_spec], clips_by_key[scene, spec]
        source_trajectory_name = scene.get_trajectory(scene.source_spec).name
        target_trajectory_name = scene.get_trajectory(spec).name
        pattern_name = scene.get_pattern(spec).name
        target_directory = layout.get_target_directory(
            scene.name, target_trajectory_name, pattern_name
        )
        caption = convert.stage_clip(staging_directory, target_directory, target_clip, captioning)
        return create_case_record(
            scene.name,
            scene.scene_index,
            source_trajectory_name,
            target_trajectory_name,
            pattern_name,
            caption,
            compute_view_change(source_clip.T_world_camera, target_clip.T_world_camera),
            RawScene(scene.directory).read_planned_cases().groups,
        )

    def stage_dataset(staging_directory):
        for scene in scenes:
            source_trajectory_name = scene.get_trajectory(scene.source_spec).name
            source_directory = layout.get_source_directory(scene.name, source_trajectory_name)
            convert.stage_clip(
                staging_directory,
                source_directory,
                clips_by_key[scene, scene.source_spec],
                captioning,
            )
        cases = [stage_case(staging_directory, scene, scene.target_spec) for scene in scenes]
        return RenderedManifest(video=raw_clips[0].video_format, captioning=captioning, cases=cases)

    def has_original(relative_path, dataset_path):
        return True

    builder = writer.DatasetBuilder(
        "metric_validation", scenes[0].root, stage_dataset, has_original, "structure"
    )
    writer.write_dataset(dataset_root, builder, writer.WriteOptions(), config)
    return bo.open_dataset(dataset_root)


def write_prediction(degradation_name, scene, other_scene, path):
    """Write the prediction of `degradation_name` for the case of `scene`, as a lossless video."""
    frames = (
        DEGRADATIONS[degradation_name](FrameInputs(scene, frame_index, other_scene))
        for frame_index in range(scene.options.frames)
    )
    video.write_lossless_video(path, frames, FPS)


def write_runs(scenes, dataset, runs_directory, run_names):
    """Write each baseline and degradation in `run_names`. Skip the predictions that exist."""
    tasks = []
    for run_name in run_names:
        if run_name not in DEGRADATIONS:
            write_baseline(dataset, run_name, runs_directory / run_name)
            continue
        for index, (scene, case) in enumerate(zip(scenes, dataset, strict=True)):
            path = runs_directory / run_name / f"{case.id}.mkv"
            if not path.exists():
                task_function = partial(write_prediction, run_name, scene, scenes[index - 1], path)
                tasks.append(executor.Task(case.id, task_function))
    executor.run_tasks("Predicting", tasks, executor.ExecutionConfig()).raise_on_error()


def score_degradations(scenes, work_directory, vae_model=None):
    """Score the runs `RUN_NAMES` on `scenes`, and return the column means of each run by name.

    All files are written to `work_directory`. With `vae_model`, the vae baseline is scored too.
    """
    dataset = build_dataset(scenes, work_directory / "dataset")
    runs_directory, results_directory = work_directory / "runs", work_directory / "results"
    run_names = list(RUN_NAMES)
    write_runs(scenes, dataset, runs_directory, run_names)
    if vae_model:
        write_baseline(dataset, "vae", runs_directory / "vae", vae_options=VaeOptions(vae_model))
        run_names.append("vae")
    atomic_io.remove_path(results_directory)
    run_directories = [runs_directory / name for name in run_names]
    result = bo.evaluate(
        dataset, run_directories, metrics=["success", "psnr", "flicker"], out=results_directory
    )
    return {run_name: result.means(run_name) for run_name in run_names}
