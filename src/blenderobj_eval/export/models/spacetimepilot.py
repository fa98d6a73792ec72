"""Export cases to SpaceTimePilot's `inference_batch.py`.

Its unmodified dataset classes make target poses relative to the target's first camera, and have a
fixed list of time modes. These classes therefore support only retiming cases whose times equal one
of those modes.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...geometry.poses import T_OPENCV_BLENDER, Poses, invert_pose
from ...runs.export_manifest import ExportedCase
from ..bundle import (
    NEEDS_OFFSET,
    NEEDS_TIMES,
    OUTPUTS_RELATIVE_TO_JOB,
    Bundle,
    Edit,
    Job,
    Model,
    Task,
    flatten_latent_poses,
    is_identity_pose,
)

_FRAME_INDICES = np.arange(81)
_SOURCE_INDICES_BY_TIME_MODE = {
    "normal": _FRAME_INDICES,
    "reverse": 80 - _FRAME_INDICES,
    "zigzag_0_10_0": 40 - abs(40 - _FRAME_INDICES),
    "repeat_0to40_double": (_FRAME_INDICES + 1) // 2,
    **{f"fixed_{latent_index}": np.full(81, 4 * latent_index) for latent_index in range(0, 21, 5)},
}
_PATCHED_JOB_DIRECTORY = "changed"

_DATASET_CLASS_CODE = """
@DATASETS.register_module(name="blenderobj_set")
class BlenderObjDataset(CamXTimeIdentityEvalDataset):
    def __getitem__(self, index):
        item = super().__getitem__(index)
        arrays = np.load(f"{self.base_path}/arrays/{item['file_name']}.npz")
        return item | {key: torch.from_numpy(arrays[key]).to(item[key].dtype) for key in arrays}
"""


def build_camera_document(T_world_camera: Poses) -> dict[str, Any]:
    """Return `T_world_camera` as the content of SpaceTimePilot's camera_data.json.

    The file stores world-to-camera matrices with Blender's camera axes.
    """
    matrices = invert_pose(T_world_camera @ T_OPENCV_BLENDER).tolist()
    return {
        "cameras": {
            "extrinsic": {f"camera_{frame_index:03d}": T for frame_index, T in enumerate(matrices)}
        }
    }


def _build_inference_config(job_directory: str) -> dict[str, Any]:
    """Return the content of config.yaml, with the settings of the published evaluation.

    `job_directory` is the name of a built-in time mode, or `_PATCHED_JOB_DIRECTORY` for the job
    that uses the patched script.
    """
    wan_directory = "checkpoints/wan2.1"
    return {
        "pipeline_version": "spacetimepilot_1dconv",
        "dataset": {
            "type": "blenderobj_set"
            if job_directory == _PATCHED_JOB_DIRECTORY
            else "camxtime_identity_set",
            "data_path": ".",
        },
        "inference": {
            "output_dir": f"{OUTPUTS_RELATIVE_TO_JOB}/{job_directory}",
            "ckpt_path": "checkpoints/SpacetimePilot_1.3B_v1.ckpt",
            "time_mode": "normal" if job_directory == _PATCHED_JOB_DIRECTORY else job_directory,
            "camera_file": "camera_extrinsics.json",
            "start_from_last": False,
            "normalize_pose": False,
            "cfg_scale": 5.0,
            "num_inference_steps": 50,
            "seed": 0,
            "tiled": True,
            "test_videos": [],  # the script requires both test_* keys, but only prints them
            "test_cameras": [0],
        },
        "dataloader": {"num_workers": 4},
        "models": {
            "dit_path": f"{wan_directory}/diffusion_pytorch_model.safetensors",
            "text_encoder_path": f"{wan_directory}/models_t5_umt5-xxl-enc-bf16.pth",
            "vae_path": f"{wan_directory}/Wan2.1_VAE.pth",
        },
    }


def _find_time_mode(source_indices: NDArray[np.int64]) -> str | None:
    """Return the built-in time mode that produces exactly `source_indices`, or None."""
    for time_mode, mode_source_indices in _SOURCE_INDICES_BY_TIME_MODE.items():
        if np.array_equal(mode_source_indices, source_indices):
            return time_mode
    return None


def _write_inputs(bundle: Bundle, tasks: Iterable[Task]) -> Iterator[Job]:
    """Write the inputs of `tasks`, and yield one job per time mode and one for the patched script."""
    cases_by_job_directory: dict[str, list[ExportedCase]] = defaultdict(list)
    prompts_by_job_directory: dict[str, dict[str, str]] = defaultdict(dict)
    for task in tasks:
        case_id = task.name
        source = task.case.source
        time_mode = _find_time_mode(task.times)
        has_source_offset = not is_identity_pose(task.case.cameras("per_frame")[1])
        patched_input_names = []
        if has_source_offset:
            patched_input_names.append(NEEDS_OFFSET)
        if time_mode is None:
            patched_input_names.append(NEEDS_TIMES)
        job_directory = _PATCHED_JOB_DIRECTORY if patched_input_names else str(time_mode)
        if patched_input_names:
            arrays = {"tgt_video_timestamp": task.times.astype(np.float32)}
            if has_source_offset:
                T_first_source, T_first_target = task.case.cameras("first_source")
                arrays["src_camera"] = flatten_latent_poses(T_first_source)
                arrays["tgt_camera"] = flatten_latent_poses(T_first_target)
            bundle.put_arrays(f"{job_directory}/arrays/{case_id}.npz", arrays)
        bundle.put_video(f"{job_directory}/videos/{case_id}.mp4", source)
        bundle.put_json(
            f"{job_directory}/src_cam/{case_id.replace('.mp4', '')}/camera_data.json",
            build_camera_document(source.T_world_camera),
        )
        prompts_by_job_directory[job_directory][f"{case_id}.mp4"] = task.prompt
        output_path = f"{job_directory}/{case_id}_cam_00.mp4"
        cases_by_job_directory[job_directory].append(
            ExportedCase(case_id=case_id, output=output_path, needs_change=patched_input_names)
        )
    for job_directory, cases in cases_by_job_directory.items():
        bundle.put_prompts(f"{job_directory}/metadata.csv", prompts_by_job_directory[job_directory])
        bundle.put_json(f"{job_directory}/cameras/camera_extrinsics.json", {})
        # JSON is valid YAML.
        bundle.put_json(
            f"{job_directory}/config.yaml", _build_inference_config(job_directory), indent=2
        )
        yield Job(job_directory, ["--config", "config.yaml"], cases, table="metadata.csv")


MODEL = Model(
    name="spacetimepilot",
    title="SpaceTimePilot",
    script="inference_batch.py",
    weights="checkpoints",
    size=(832, 480),
    frames=range(81, 82),
    write=_write_inputs,
    change=[Edit("spacetimepilot/dataset/camxtime.py", None, _DATASET_CLASS_CODE)],
)
