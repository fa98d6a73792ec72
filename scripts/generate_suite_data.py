"""Generate the packaged data of a new suite: python scripts/generate_suite_data.py SUITE.

Existing files are never replaced.
"""

import json
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from blenderobj_eval.builder import rank, select
from blenderobj_eval.dataset.patterns import FORWARD_PATTERN, SUPPORTED_FRAME_COUNTS, Pattern
from blenderobj_eval.dataset.raw_writer import write_clip
from blenderobj_eval.dataset.schemas import Transforms
from blenderobj_eval.execution import executor
from blenderobj_eval.render import suite_data
from blenderobj_eval.render.compose import compose_scene
from blenderobj_eval.render.motions import MOTIONS
from blenderobj_eval.render.options import RenderOptions, SamplingConfig
from blenderobj_eval.render.plan import format_scene_name
from blenderobj_eval.render.rigs import RIGS
from blenderobj_eval.render.scene_spec import FPS
from blenderobj_eval.render.suites import SUITE_SEED, SUITES

IMAGE_SIZE_PX = 208, 120
SAMPLING_CONFIG = SamplingConfig(sample_count=2, max_bounce_count=4, denoiser=("FAST", "NONE"))
PAIR_SELECTION_FRAME_INDICES = range(
    0, suite_data.REFERENCE_FRAME_COUNT, select.PairMeasurementOptions().stride
)


def generate_scene(suite_name, scene_index):
    """Return the archive entries of `scene_index`. Exit if its motion has a quality warning."""
    environment_name, motion_name = RenderOptions(suite_name).get_environment_and_motion(
        scene_index
    )
    spec, motion = compose_scene(SUITE_SEED, scene_index, environment_name, MOTIONS[motion_name])
    if motion.warning:
        raise SystemExit(f"scene {scene_index}: {motion.warning}")
    T_world_object = motion.T_world_object[: max(SUPPORTED_FRAME_COUNTS)]
    scene = suite_data.AnimatedScene(spec, T_world_object, motion.gravity_m_s2)
    return suite_data.pack_scene(scene_index, scene)


def write_pair_selection_clip(scene_directory, trajectory, layers_by_frame, T_world_object):
    """Write the `PAIR_SELECTION_FRAME_INDICES` of `trajectory` as a raw `forward` clip."""
    trajectory_directory = scene_directory / trajectory.name
    trajectory_directory.mkdir(parents=True)
    T_world_camera = trajectory.T_world_camera[PAIR_SELECTION_FRAME_INDICES]
    write_clip(
        trajectory_directory / FORWARD_PATTERN,
        Pattern(FORWARD_PATTERN, tuple(PAIR_SELECTION_FRAME_INDICES), time_stride=None),
        Transforms.from_arrays(IMAGE_SIZE_PX, FPS, T_world_camera, trajectory.K),
        lambda layer: (layers_by_frame[i][layer] for i in PAIR_SELECTION_FRAME_INDICES),
        T_world_object,
        trajectory.caption,
        metadata={},
    )


def render_reference_thumbnails(suite_name, scene_index, raw_directory):
    """Return the reference thumbnails of `scene_index` in `suite_name`, by key.

    If the rig defines no cases, also write the clips for pair selection into `raw_directory`.
    """
    from blenderobj_eval.render.blender import camera, world

    suite, thumbnails = SUITES[suite_name], {}
    scene = suite_data.load_scene(suite.scene_set, scene_index)
    scene_directory = raw_directory / format_scene_name(scene_index, RenderOptions())
    camera_rig = RIGS[suite.rig](
        SUITE_SEED, scene_index, suite_data.REFERENCE_FRAME_COUNT, IMAGE_SIZE_PX
    )
    with tempfile.TemporaryDirectory() as temporary_directory:
        loaded_scene = world.build_scene(scene.spec, scene.T_world_object)
        renderer = camera.FrameRenderer(
            loaded_scene, IMAGE_SIZE_PX, SAMPLING_CONFIG, Path(temporary_directory)
        )
        for trajectory in camera_rig.trajectories:
            # Every pattern has one of these frames in common with `forward`.
            thumbnail_frame_indices = {0, 40} | {
                pattern.scene_frames[0]
                for pattern in trajectory.patterns
                if pattern.time_stride == 0
            }
            frame_indices = (
                thumbnail_frame_indices
                if camera_rig.cases
                else thumbnail_frame_indices | set(PAIR_SELECTION_FRAME_INDICES)
            )
            layers_by_frame = {
                i: renderer.render_frame(i, *trajectory.get_camera(i))
                for i in sorted(frame_indices)
            }
            for frame_index in sorted(thumbnail_frame_indices):
                key = suite_data.format_thumbnail_key(scene_index, trajectory.name, frame_index)
                thumbnails[key] = suite_data.compute_thumbnail(layers_by_frame[frame_index]["rgb"])
            if not camera_rig.cases:
                write_pair_selection_clip(
                    scene_directory, trajectory, layers_by_frame, scene.T_world_object
                )
    return thumbnails


def map_scenes(function, suite_name, *arguments):
    """Call `function` in a worker for each scene of `suite_name`, and merge the returned dicts."""
    from blenderobj_eval.cli.console import show_progress

    tasks = [
        executor.Task(str(scene_index), partial(function, suite_name, scene_index, *arguments))
        for scene_index in range(SUITES[suite_name].scene_count)
    ]
    requirements = executor.ResourceRequirements(use_subprocess=True)
    execution_config = executor.ExecutionConfig(progress=show_progress)
    results = executor.run_tasks(
        function.__name__, tasks, execution_config, requirements
    ).raise_on_error()
    return {key: value for result in results for key, value in result.items()}


def main(suite_name):
    """Write the scenes, pairs and thumbnails of `suite_name`. Exit if the thumbnails exist."""
    scene_set, data_directory = SUITES[suite_name].scene_set, suite_data.DATA_DIRECTORY
    if not (data_directory / f"{scene_set}.npz.xz").exists():
        suite_data.write_archive(scene_set, map_scenes(generate_scene, suite_name))
    if (data_directory / f"{suite_name}.pictures.npz.xz").exists():
        raise SystemExit(f"{suite_name} already has packaged data; define a new suite to change it")
    with tempfile.TemporaryDirectory() as temporary_directory:
        raw_directory = Path(temporary_directory)
        thumbnails = map_scenes(render_reference_thumbnails, suite_name, raw_directory)
        if any(raw_directory.iterdir()):
            pair_measurements = select.measure_pairs(
                raw_directory, None, select.PairMeasurementOptions(stride=1)
            )
            pairs_by_scene = rank.rank_pairs(pair_measurements).selected_pairs
            pairs_text = ",\n".join(json.dumps(pairs) for pairs in pairs_by_scene.values())
            (data_directory / f"{suite_name}.pairs.json").write_text(f"[\n{pairs_text}\n]\n")
    # The two least significant bits are noise.
    quantized_thumbnails = np.stack(list(thumbnails.values())) & 0xFC | 2
    arrays = {"keys": np.array(list(thumbnails)), "pictures": quantized_thumbnails}
    suite_data.write_archive(f"{suite_name}.pictures", arrays)


if __name__ == "__main__":
    import generate_suite_data  # Workers can import this module name, but not `__main__`.

    if len(sys.argv) != 2 or sys.argv[1] not in SUITES:
        raise SystemExit(f"expected one suite name ({', '.join(SUITES)}), not {sys.argv[1:]}")
    generate_suite_data.main(sys.argv[1])
