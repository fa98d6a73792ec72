"""Render the ground-truth clips, and variants with other textures, cameras and scene times."""

import tempfile
from dataclasses import astuple, dataclass, replace
from functools import cache, cached_property, partial
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

from blenderobj_eval.dataset import layout
from blenderobj_eval.dataset.patterns import create_patterns
from blenderobj_eval.execution import executor
from blenderobj_eval.geometry import poses
from blenderobj_eval.geometry.downsampling import downsample_intrinsics
from blenderobj_eval.render import scene_preparation
from blenderobj_eval.render.options import SAMPLING_CONFIG_BY_QUALITY, RenderOptions
from blenderobj_eval.render.plan import RenderPlan
from blenderobj_eval.render.rigs import orbit
from blenderobj_eval.render.scene_spec import SceneSpec
from blenderobj_eval.render.suites import get_suite
from blenderobj_eval.storage import json_io, npz_io

ORBIT_OFFSET_DEG, FAR_ORBIT_OFFSET_DEG = 6, 21
TIME_OFFSET_FRAMES = 3

# Each variant of a target clip is defined by the `ClipSpec` fields in which it differs.
VARIANTS = {
    "invented": {"texture_seed": 1},
    "reinvented": {"texture_seed": 2},
    "orbited": {"camera_offset_deg": ORBIT_OFFSET_DEG},
    "late": {"time_offset_frames": TIME_OFFSET_FRAMES},
    "far_and_late": {
        "texture_seed": 1,
        "camera_offset_deg": FAR_ORBIT_OFFSET_DEG,
        "time_offset_frames": TIME_OFFSET_FRAMES,
    },
}
# A variant is a prediction, so it may be noisier and less sharp than the ground truth.
_VARIANT_QUALITY, _VARIANT_WIDTH_PX = "draft", 416

# Consecutive scenes cycle through these indices into the list of `create_patterns`.
_PATTERN_INDICES = 2, 5, 0, 1, 3  # zigzag, bullet time, forward, backward and slowmo
# The same for the trajectories of the `moves` rig.
_MOVE_TRAJECTORY_INDICES = 9, 1, 7, 5, 10, 3, 6  # arc, pan, crane, dolly, arc, tilt and dolly


@dataclass(frozen=True)
class ClipSpec:
    """The parameters of one clip of a scene. The default field values select the ground truth."""

    trajectory_index: int
    pattern_index: int
    texture_seed: int = 0  # 0 selects the ground-truth textures
    camera_offset_deg: float = 0  # the camera's rotation around its look-at point
    time_offset_frames: int = 0


@dataclass(frozen=True)
class ValidationScene:
    """A scene with one source clip and one target clip, stored as one npz file per frame."""

    root: Path
    options: RenderOptions
    scene_index: int

    @property
    def name(self):
        return f"scene_{self.scene_index:03d}"

    @property
    def directory(self):
        return self.root / self.name

    @property
    def rig(self):
        return get_suite(self.options.suite).rig

    @property
    def source_spec(self):
        trajectory_index = self.scene_index % 3 if self.rig == "orbit" else 0
        return ClipSpec(trajectory_index, pattern_index=0)

    @property
    def target_spec(self):
        if self.rig == "orbit":
            trajectory_index = (self.scene_index + 1 + self.scene_index // 3 % 2) % 3
        else:
            trajectory_index = self._cycle_by_scene(_MOVE_TRAJECTORY_INDICES)
        return ClipSpec(trajectory_index, self._cycle_by_scene(_PATTERN_INDICES))

    def _cycle_by_scene(self, choices):
        return choices[self.scene_index % len(choices)]

    def get_variant_spec(self, variant_name):
        return replace(self.target_spec, **VARIANTS[variant_name])

    @cached_property
    def plan(self):
        return RenderPlan(self.directory, self.scene_index, self.options, self.rig)

    def get_trajectory(self, spec):
        return self.plan.camera_rig.trajectories[spec.trajectory_index]

    def get_pattern(self, spec):
        return create_patterns(self.options.frames)[spec.pattern_index]

    def get_raw_clip_directory(self, spec):
        return self.directory / self.get_trajectory(spec).name / self.get_pattern(spec).name

    def get_frame_path(self, spec, frame_index):
        return self.directory / "_".join(map(str, astuple(spec))) / f"{frame_index}.npz"

    def read_object_poses(self):
        return npz_io.read_npz(self.directory / layout.SIMULATION_FILE)["T_world_object"]

    def read_layer(self, spec, frame_index, layer="rgb"):
        return npz_io.read_npz(self.get_frame_path(spec, frame_index), layer)[layer]

    def list_required_frame_indices(self):
        """Return the indices of the frames to render, keyed by `ClipSpec`."""
        specs = self.source_spec, self.target_spec, *map(self.get_variant_spec, VARIANTS)
        frame_indices_by_spec = dict.fromkeys(specs, range(self.options.frames))
        # The flickering degradation takes only its odd frames from this variant.
        frame_indices_by_spec[self.get_variant_spec("reinvented")] = range(
            1, self.options.frames, 2
        )
        return frame_indices_by_spec


def _randomize_textures(scene_spec, seed):
    """Return `scene_spec` with a random texture offset for each material.

    The materials' colors and texture scales are unchanged.
    """
    rng = np.random.default_rng(seed)

    @cache
    def offset_material_texture(material):
        return material.model_copy(update={"offset": tuple(rng.uniform(-20, 20, 3))})

    def offset_primitive_textures(primitives):
        return [
            primitive.model_copy(update={"surface": offset_material_texture(primitive.surface)})
            for primitive in primitives
        ]

    objects = [
        object_spec.model_copy(update={"pieces": offset_primitive_textures(object_spec.pieces)})
        for object_spec in scene_spec.objects
    ]
    background_primitives = offset_primitive_textures(scene_spec.scenery)
    return scene_spec.model_copy(update={"objects": objects, "scenery": background_primitives})


def _rotate_around_look_at(T_world_camera, angle_deg):
    """Return `T_world_camera` rotated by `angle_deg` around `orbit.LOOK_AT_POINT_M`.

    The rotation axis passes through that point and is parallel to the camera's y axis.
    """
    rotation = Rotation.from_rotvec(T_world_camera[:3, 1] * angle_deg, degrees=True).as_matrix()
    return (
        poses.build_pose(rotation, orbit.LOOK_AT_POINT_M - rotation @ orbit.LOOK_AT_POINT_M)
        @ T_world_camera
    )


def _render_frames(scene, spec, frame_indices):
    """Render `frame_indices` of the clip `spec` of `scene`, and write each frame's npz file."""
    from blenderobj_eval.render.blender import world
    from blenderobj_eval.render.blender.camera import FrameRenderer

    scene_spec = json_io.read_model(scene.directory / layout.OBJECTS_FILE, SceneSpec)
    if spec.texture_seed:
        scene_spec = _randomize_textures(scene_spec, spec.texture_seed)
    blender_scene = world.build_scene(scene_spec, scene.read_object_poses())
    trajectory, pattern = scene.get_trajectory(spec), scene.get_pattern(spec)
    size, quality, K = scene.options.resolution, scene.options.quality, trajectory.K
    if spec not in (scene.source_spec, scene.target_spec):
        factor = max(1, size[0] // _VARIANT_WIDTH_PX)
        size, quality = (size[0] // factor, size[1] // factor), _VARIANT_QUALITY
        K = downsample_intrinsics(K, factor)
    sampling_config = SAMPLING_CONFIG_BY_QUALITY[quality]
    with tempfile.TemporaryDirectory() as temporary_directory:
        renderer = FrameRenderer(
            blender_scene, size, sampling_config, Path(temporary_directory), "auto"
        )
        for frame_index in frame_indices:
            scene_frame = pattern.scene_frames[frame_index] + spec.time_offset_frames
            if (
                scene_frame >= scene.options.frames
            ):  # shift it backward instead, to stay in the clip
                scene_frame -= 2 * spec.time_offset_frames
            T_world_camera = _rotate_around_look_at(
                trajectory.T_world_camera[frame_index], spec.camera_offset_deg
            )
            layers = renderer.render_frame(scene_frame, T_world_camera, K)
            npz_io.write_npz(scene.get_frame_path(spec, frame_index), layers)
            executor.advance_progress()


def render_scenes(scenes, config=executor.ExecutionConfig()):
    """Simulate `scenes` and render their required frames. Skip the files that already exist."""
    requirements = executor.ResourceRequirements("auto", use_subprocess=True)
    simulation_tasks = [
        executor.Task(scene.name, partial(scene_preparation.prepare_scene, scene.plan))
        for scene in scenes
        if not (scene.directory / layout.SIMULATION_FILE).exists()
    ]
    executor.run_tasks("Preparing", simulation_tasks, config, requirements).raise_on_error()
    render_tasks = []
    for scene in scenes:
        for spec, frame_indices in scene.list_required_frame_indices().items():
            missing_indices = [
                frame_index
                for frame_index in frame_indices
                if not scene.get_frame_path(spec, frame_index).exists()
            ]
            if missing_indices:
                task_function = partial(_render_frames, scene, spec, missing_indices)
                render_tasks.append(
                    executor.Task(scene.name, task_function, step_count=len(missing_indices))
                )
    executor.run_tasks("Rendering", render_tasks, config, requirements).raise_on_error()
