"""Generate a synthetic dataset and ray-traced predictions for the metric tests.

The frames are large enough for the camera and object estimators.
"""

import numpy as np

import blenderobj_eval as bo
from blenderobj_eval.builder.convert import ConvertOptions, convert_renders
from blenderobj_eval.execution.executor import ExecutionConfig
from tests import synthetic

IMAGE_SIZE = 208, 120
FRAME_COUNT = 9


def build_synthetic_dataset(directory):
    """Write a one-scene dataset with frames of `IMAGE_SIZE` under `directory`, and open it."""
    raw_root, dataset_root = directory / "raw", directory / "dataset"
    synthetic.write_raw_renders(raw_root, 1, IMAGE_SIZE)
    options = ConvertOptions(no_validate=True)
    convert_renders(raw_root, dataset_root, options, execution_config=ExecutionConfig(1))
    return bo.open_dataset(dataset_root)


def render_video(K, T_world_camera, T_world_object, texture_scene_index=0):
    """Return the RGB frames of the synthetic scene, rendered with the intrinsics `K`.

    `T_world_camera` and `T_world_object` contain the camera pose and the object poses of each
    frame. The textures are those of scene `texture_scene_index`.
    """
    frames = [
        synthetic.render_frame(
            texture_scene_index, K, frame_camera_pose, frame_object_poses, IMAGE_SIZE
        )["rgb"]
        for frame_camera_pose, frame_object_poses in zip(
            T_world_camera, T_world_object, strict=True
        )
    ]
    return np.stack(frames)


def render_prediction(case, T_requested_actual, scene_frames):
    """Return a prediction for `case` that is rendered with a given camera and time error.

    `T_requested_actual` is the pose of the rendering camera relative to the target camera.
    `scene_frames` gives the scene frame to render for each output frame.
    """
    T_world_camera = case.target.T_world_camera @ T_requested_actual
    T_world_object = synthetic.compute_object_poses(0, FRAME_COUNT)[scene_frames]
    return render_video(case.target.K[0], T_world_camera, T_world_object)
