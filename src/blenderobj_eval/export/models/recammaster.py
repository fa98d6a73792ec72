"""Export cases to ReCamMaster's `inference_recammaster.py`.

ReCamMaster was trained on target poses relative to the source's first camera, but its unmodified
script makes them relative to the target's first camera. It takes no times, so a retimed case gets
reordered source frames.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from ...geometry.poses import Poses, invert_pose
from ...storage import value_hashing
from ..bundle import (
    NEEDS_OFFSET,
    OUTPUTS_RELATIVE_TO_JOB,
    Bundle,
    Edit,
    Job,
    Model,
    Task,
    flatten_latent_poses,
    is_identity_pose,
)

_SCRIPT_PATH = "inference_recammaster.py"
# The script reads cameras from this directory, regardless of --dataset_path.
_DATA_DIRECTORY = "example_test_data"
_PATCHED_JOB_DIRECTORY = "changed"
# Trajectories share a job if their pose entries are equal after this scaling and rounding.
_POSE_QUANTIZATION_STEPS_PER_UNIT = 1e6

_ADD_OPTION_CODE = """
    parser.add_argument("--arrays")
"""
_LOAD_CAMERA_CODE = """
        if self.args.arrays:
            arrays = np.load(f"{self.args.arrays}/{os.path.basename(path)[:-4]}.npz")
            return data | {"camera": torch.from_numpy(arrays["camera"]).to(torch.bfloat16)}
"""


def build_camera_document(T_world_camera: Poses) -> dict[str, dict[str, str]]:
    """Return `T_world_camera` as the content of ReCamMaster's camera_extrinsics.json.

    Each pose is a string of four rows: the forward, right and up axes and the position in cm, in
    Unreal Engine's left-handed world frame.
    """
    right_axis, down_axis, forward_axis, position_m = np.moveaxis(
        np.diag([1, -1, 1, 1]) @ T_world_camera, -1, 0
    )
    matrices = np.stack(
        [forward_axis, right_axis, -down_axis, position_m * [100, 100, 100, 1]], axis=1
    )
    document = {}
    for frame_index, matrix in enumerate(matrices.tolist()):
        row_texts = [f"[{' '.join(map(repr, row))}]" for row in matrix]
        document[f"frame{frame_index}"] = {"cam01": " ".join(row_texts)}
    return document


def _create_job(bundle: Bundle, job_directory: str, tasks: list[Task]) -> Job:
    """Write the prompt table of `tasks` into `job_directory`, and return the job that processes it."""
    is_patched = job_directory == _PATCHED_JOB_DIRECTORY
    table_path = f"{_DATA_DIRECTORY}/metadata.csv"
    prompt_by_file_name = {f"{task.name}.mp4": task.prompt for task in tasks}
    bundle.put_prompts(f"{job_directory}/{table_path}", prompt_by_file_name)
    # Outputs are named by row index alone, so each list of cases needs its own output directory.
    output_directory = job_directory
    if is_patched or len(tasks) > 1:
        output_directory += f"-{value_hashing.compute_digest(list(prompt_by_file_name))[:8]}"
    patched_input_names = [NEEDS_OFFSET] if is_patched else []
    cases = [
        task.create_case_with_reordered_source(
            f"{output_directory}/cam_type1/video{row_index}.mp4", patched_input_names
        )
        for row_index, task in enumerate(tasks)
    ]
    arguments = ["--cam_type", "1", "--output_dir", f"{OUTPUTS_RELATIVE_TO_JOB}/{output_directory}"]
    if is_patched:
        arguments += ["--arrays", "arrays"]
    return Job(job_directory, arguments, cases, table_path, written_as="video{row}.mp4")


def _write_inputs(bundle: Bundle, tasks: Iterable[Task]) -> Iterator[Job]:
    """Write the inputs of `tasks`, and yield one job per target trajectory.

    The exception is a task whose first target pose differs from its first source pose. All such
    tasks share one job, which needs the patched script.
    """
    tasks_by_job_directory: dict[str, list[Task]] = defaultdict(list)
    # The unmodified script applies one trajectory to all videos of a call.
    job_directory_by_trajectory: dict[bytes, str] = {}
    for task in tasks:
        source = task.case.source
        T_world_target = task.case.target.T_world_camera
        T_first_target = invert_pose(source.T_world_camera[task.times[0]]) @ T_world_target
        job_directory = _PATCHED_JOB_DIRECTORY
        if is_identity_pose(T_first_target[0]):
            quantized_poses = np.rint(T_first_target * _POSE_QUANTIZATION_STEPS_PER_UNIT)
            trajectory_key = quantized_poses.astype(np.int64).tobytes()
            job_directory = job_directory_by_trajectory.setdefault(
                trajectory_key, f"stock-{task.name}"
            )
        bundle.put_video(
            f"{job_directory}/{_DATA_DIRECTORY}/videos/{task.name}.mp4", source, task.times
        )
        if job_directory == _PATCHED_JOB_DIRECTORY:
            arrays = {"camera": flatten_latent_poses(T_first_target)}
            bundle.put_arrays(f"{job_directory}/arrays/{task.name}.npz", arrays)
        elif job_directory not in tasks_by_job_directory:
            camera_document = build_camera_document(T_world_target)
            bundle.put_json(
                f"{job_directory}/{_DATA_DIRECTORY}/cameras/camera_extrinsics.json", camera_document
            )
        tasks_by_job_directory[job_directory].append(
            replace(task, case=task.case.copy_without_cache())
        )
    for job_directory, job_tasks in tasks_by_job_directory.items():
        yield _create_job(bundle, job_directory, job_tasks)


MODEL = Model(
    name="recammaster",
    title="ReCamMaster",
    script=_SCRIPT_PATH,
    weights="models",
    size=(832, 480),
    frames=range(81, 82),
    write=_write_inputs,
    change=[
        Edit(_SCRIPT_PATH, "parser = argparse.ArgumentParser(", _ADD_OPTION_CODE),
        Edit(_SCRIPT_PATH, 'data = {"text"', _LOAD_CAMERA_CODE),
    ],
)
