"""Generate a dataset of retiming, pan and dolly cases.

Each target camera either follows the source trajectory or starts at its first pose.
"""

import numpy as np
from scipy.spatial.transform import Rotation

from blenderobj_eval import open_dataset
from blenderobj_eval.builder.convert import convert_renders
from blenderobj_eval.dataset.patterns import create_patterns
from blenderobj_eval.dataset.raw_writer import write_clip
from blenderobj_eval.dataset.schemas import Transforms
from blenderobj_eval.execution.executor import ExecutionConfig
from blenderobj_eval.geometry import intrinsics, poses
from blenderobj_eval.storage import json_io
from tests import synthetic

FRAME_COUNT = 81
FPS = 30
PATTERNS_BY_NAME = {
    pattern.name: pattern
    for pattern in create_patterns(FRAME_COUNT, "ceil")
    if pattern.name[-2:] not in ("10", "70")
}


def _interpolate_camera_motion(rotation_deg=(0, 0, 0), translation_m=(0, 0, 0)):
    """Return poses that interpolate from the identity to `rotation_deg` and `translation_m`.

    `rotation_deg` is a rotation vector.
    """
    interpolation_weights = np.linspace(0, 1, FRAME_COUNT)[:, None]
    return poses.build_pose(
        Rotation.from_rotvec(interpolation_weights * rotation_deg, degrees=True).as_matrix(),
        interpolation_weights * translation_m,
    )


def _create_trajectories(scene_index):
    """Return the source, pan and dolly trajectories by name. The source is static in scene 0."""
    T_world_start = poses.build_look_at_pose(
        np.array([[1.1 + scene_index, -2.0, 1.2]]), np.array([0, 0, 0.3])
    )
    source_motion = _interpolate_camera_motion(
        rotation_deg=(0, -20 * scene_index, 0), translation_m=(0.8 * scene_index, 0, 0)
    )
    camera_motions = (
        source_motion,
        _interpolate_camera_motion(rotation_deg=(0, 15, 0)),
        _interpolate_camera_motion(translation_m=(0, 0, 0.6)),
    )
    return {
        f"traj00{trajectory_index}": T_world_start @ camera_motion
        for trajectory_index, camera_motion in enumerate(camera_motions)
    }


def _write_synthetic_clip(directory, scene_index, T_world_camera, pattern, size):
    # The horizontal field of view is 53°.
    """Render scene `scene_index` from the poses `T_world_camera` into the clip `directory`.

    `pattern` selects the scene frame for each pose, and `size` is (width, height) in pixels.
    """
    K = intrinsics.build_intrinsics(size[0], size[0], (size[0] - 1) / 2, (size[1] - 1) / 2)
    object_poses = synthetic.compute_object_poses(scene_index, FRAME_COUNT)
    poses_and_frames = zip(T_world_camera, pattern.scene_frames, strict=True)
    rendered_frames = [
        synthetic.render_frame(scene_index, K, T, object_poses[scene_frame], size)
        for T, scene_frame in poses_and_frames
    ]
    transforms = Transforms.from_arrays(size, FPS, T_world_camera, K)
    write_clip(
        directory,
        pattern,
        transforms,
        lambda layer: (layers[layer] for layers in rendered_frames),
        object_poses,
        "Move.",
        {},
    )


def write_moves_dataset(directory, size=(26, 16)):
    """Write a two-scene dataset under `directory`, and return the opened dataset.

    Each scene has five retiming cases on the source trajectory, one pan case and one dolly case.
    `size` is the (width, height) of the frames in pixels.
    """
    target_clips = [("traj000", pattern_name) for pattern_name in PATTERNS_BY_NAME]
    target_clips += [("traj001", "forward"), ("traj002", "forward")]
    for scene_index in range(2):
        scene_directory = directory / f"raw/scene_00{scene_index}"
        trajectories_by_name = _create_trajectories(scene_index)
        case_entries = [
            {"source": "traj000", "target": trajectory_name, "pattern": pattern_name}
            for trajectory_name, pattern_name in target_clips
        ]
        json_io.write_json(scene_directory / "metadata.json", {"description": "Three balls."})
        json_io.write_json(scene_directory / "cases.json", {"cases": case_entries})
        for trajectory_name, pattern_name in target_clips:
            _write_synthetic_clip(
                scene_directory / trajectory_name / pattern_name,
                scene_index,
                trajectories_by_name[trajectory_name],
                PATTERNS_BY_NAME[pattern_name],
                size,
            )
    convert_renders(
        directory / "raw", directory / "dataset", execution_config=ExecutionConfig(worker_count=1)
    )
    return open_dataset(directory / "dataset")
