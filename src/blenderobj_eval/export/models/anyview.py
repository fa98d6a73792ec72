"""Export cases to AnyView's `scripts/infer.py`.

AnyView takes both cameras in one world frame, and neither times nor a prompt. So its unmodified
script supports any camera, and a retimed case gets reordered source frames, each with its own pose.
"""

from collections.abc import Iterable, Iterator

import numpy as np

from ...geometry.poses import FloatArray, Poses, invert_pose
from ..bundle import OUTPUTS_RELATIVE_TO_JOB, Bundle, Job, Model, Task

_SOURCE_CAMERA_NAME, _TARGET_CAMERA_NAME = "cam1", "cam0"
# In training, AnyView divided translations by these radii, for close-range, driving and Kubric
# scenes respectively.
_SCENE_RADII_M = 8, 16, 32


def _select_translation_scale_factor(T_first_camera: Poses) -> float:
    """Return the factor by which AnyView multiplies the translations of `T_first_camera`.

    The factor is the reciprocal of the smallest radius in `_SCENE_RADII_M` that contains every
    camera, because AnyView clips the rays of a camera outside the unit ball. If no radius contains
    every camera, the largest radius is used.
    """
    max_distance_m = np.linalg.norm(T_first_camera[:, :3, 3], axis=1).max()
    sufficient_radii_m = (radius_m for radius_m in _SCENE_RADII_M if max_distance_m <= radius_m)
    return 1 / next(sufficient_radii_m, _SCENE_RADII_M[-1])


def _compute_input_intrinsics(bundle: Bundle, task: Task, K: FloatArray) -> FloatArray:
    """Return `K` fitted to the model's frame size, then scaled to the exported video's size.

    AnyView applies the inverse of that scaling when it loads the video.
    """
    size_ratios = np.divide(bundle.get_video_size(task.case.source), bundle.size)
    return np.diag([*size_ratios, 1]) @ bundle.fitted_K(task.case.source.size, K)


def _write_inputs(bundle: Bundle, tasks: Iterable[Task]) -> Iterator[Job]:
    """Write an AnyView episode directory for each of `tasks`, and yield one job per episode."""
    for task in tasks:
        case_id = task.name
        source = task.case.source
        target = task.case.target
        source_K = source.K[task.times]
        if not all(np.allclose(K, K[0]) for K in (source_K, target.K)):
            bundle.skip_task(task, "the intrinsics vary, but AnyView reads only the first frame's")
            continue
        T_first_world = invert_pose(target.T_world_camera[0])  # AnyView's origin is this camera
        cameras_by_name = {
            _SOURCE_CAMERA_NAME: (T_first_world @ source.T_world_camera[task.times], source_K),
            _TARGET_CAMERA_NAME: (T_first_world @ target.T_world_camera, target.K),
        }
        for camera_name, (T_first_camera, K) in cameras_by_name.items():
            arrays = {
                "extrinsics": T_first_camera,
                "intrinsics": _compute_input_intrinsics(bundle, task, K),
                "timestep": np.arange(len(T_first_camera)),
            }
            bundle.put_arrays(f"{case_id}/lowdim/{camera_name}.npz", arrays)
        bundle.put_video(f"{case_id}/rgb/{_SOURCE_CAMERA_NAME}.mp4", source, task.times)
        metadata = {
            "info": {"storage": "videos"},
            "cameras": list(cameras_by_name),
            "num_frames": target.frame_count,
            "resolution": bundle.get_video_size(source)[::-1],
            "extrinsics": {"transform": "cam2world"},
            "specific": {
                "roles": {"input": _SOURCE_CAMERA_NAME, "target": _TARGET_CAMERA_NAME},
                "scale_factor": min(
                    _select_translation_scale_factor(T) for T, _ in cameras_by_name.values()
                ),
            },
        }
        bundle.put_json(f"{case_id}/metadata.json", metadata)
        arguments = [
            *("--episode", ".", "--out", f"{OUTPUTS_RELATIVE_TO_JOB}/{case_id}"),
            *("--ckpt", "checkpoints/anyview_dvs_2b.pt"),
            *("--tokenizer", "checkpoints/tokenizer.pth"),
        ]
        yield Job(
            case_id, arguments, [task.create_case_with_reordered_source(f"{case_id}/pred.mp4")]
        )


MODEL = Model(
    name="anyview",
    title="AnyView",
    script="scripts/infer.py",
    weights="checkpoints",
    size=(576, 336),
    frames=range(5, 42, 4),
    write=_write_inputs,
    fit="stretch",
    takes_lenses=True,
)
