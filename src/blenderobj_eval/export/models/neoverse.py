"""Export cases to NeoVerse's `inference.py`.

NeoVerse's `relative` mode is the `relative` gauge: each target pose is relative to the estimated
source pose of the same frame. The translation must be in the length unit of NeoVerse's
reconstruction, which only a pose estimate provides. The unmodified script does not support
retiming.
"""

from collections.abc import Iterable, Iterator

import numpy as np

from ...errors import DataError
from ...geometry import gauges, poses
from ...networks.worldmirror import NEOVERSE_INPUT_SIZE
from ...runs.export_manifest import ExportedCase
from ..bundle import (
    NEEDS_SCALE,
    NEEDS_TIMES,
    OUTPUTS_RELATIVE_TO_JOB,
    Bundle,
    Edit,
    Job,
    Model,
    Task,
)

_SCRIPT_PATH = "inference.py"
_MIN_TRANSLATION_M = 1e-6  # a target with a smaller translation counts as a pure rotation
_STATIC_SOURCE_REASON = (
    "the source camera is static, so the scale of NeoVerse's reconstruction is unknown. "
    "Pair the target with a moving source"
)

_ADD_OPTION_CODE = """
    parser.add_argument("--arrays")
"""
_LOAD_ARRAYS_CODE = """
    cam_traj.arrays = np.load(args.arrays) if args.arrays else {}
"""
_APPLY_ARRAYS_CODE = """
    if "times" in cam_traj.arrays:
        timestamps = timestamps[cam_traj.arrays["times"].tolist()]
    if "source_spread_m" in cam_traj.arrays:
        spread = input_cam2world[:, :3, 3].float().var(0, correction=0).sum().sqrt()
        target_cam2world = target_cam2world.clone()
        target_cam2world[:, :3, 3] *= spread / float(cam_traj.arrays["source_spread_m"])
"""


def _read_units_per_meter(task: Task) -> float | None:
    """Return the scale of NeoVerse's reconstruction of the source of `task`, in units per meter.

    The scale is read from the pose estimate in `task.latents`. Return None if `task.latents` is
    None or its estimator is `truth`.

    Raises:
        DataError: The estimate did not use NeoVerse's input size and priors, which determine the unit.
    """
    if task.latents is None:
        return None
    estimate = task.latents.estimate(task.case)
    estimator = estimate.estimator
    if estimator.name == "truth":
        return None
    if (estimator.size, estimator.priors) != (NEOVERSE_INPUT_SIZE, "none"):
        raise DataError(
            task.latents.get_path(task.case.get_rendered_record().source, "poses"),
            f"the scale was estimated by {estimator.label}, but NeoVerse runs WorldMirror at "
            f"{NEOVERSE_INPUT_SIZE[0]}×{NEOVERSE_INPUT_SIZE[1]} without priors; "
            "omit --latents, or pass a directory from "
            "`poses --worldmirror-checkout DIR --priors none`",
        )
    return estimate.scale


def _write_inputs(bundle: Bundle, tasks: Iterable[Task]) -> Iterator[Job]:
    """Write the source video and target trajectory of each of `tasks`, and yield one job per task."""
    for task in tasks:
        case_id = task.name
        T_source_target = task.case.cameras("per_frame")[1]
        frame_count = len(T_source_target)
        needs_scale = np.abs(T_source_target[:, :3, 3]).max() > _MIN_TRANSLATION_M
        if (
            needs_scale
            and poses.compute_position_spread_m(task.case.source.T_world_camera)
            < gauges.MIN_POSITION_SPREAD_M
        ):
            bundle.skip_task(task, _STATIC_SOURCE_REASON)
            continue
        units_per_meter = _read_units_per_meter(task) if needs_scale else 1
        arrays = {"times": task.times} if task.is_retimed else {}
        if units_per_meter is None:
            arrays["source_spread_m"] = np.array(
                poses.compute_position_spread_m(task.case.source.T_world_camera)
            )
        trajectory = {
            "mode": "relative",
            "num_frames": frame_count,
            "use_first_frame": False,  # True would copy the first source frame to the output
            "trajectory": {
                "frame_indices": list(range(frame_count)),
                "frame_matrices": poses.scale_translation(
                    T_source_target, units_per_meter or 1
                ).tolist(),
            },
        }
        bundle.put_json(f"{case_id}/trajectory.json", trajectory)
        bundle.put_video(f"{case_id}/source.mp4", task.case.source)
        arguments = [
            *("--input_path", "source.mp4", "--trajectory_file", "trajectory.json"),
            *(
                "--num_frames",
                str(frame_count),
                "--output_path",
                f"{OUTPUTS_RELATIVE_TO_JOB}/{case_id}.mp4",
            ),
            f"--prompt={task.prompt}",
        ]
        if arrays:
            bundle.put_arrays(f"{case_id}/arrays.npz", arrays)
            arguments += ["--arrays", "arrays.npz"]
        patched_input_names = []
        if units_per_meter is None:
            patched_input_names.append(NEEDS_SCALE)
        if task.is_retimed:
            patched_input_names.append(NEEDS_TIMES)
        exported_case = ExportedCase(
            case_id=case_id, output=f"{case_id}.mp4", needs_change=patched_input_names
        )
        yield Job(case_id, arguments, [exported_case])


MODEL = Model(
    name="neoverse",
    title="NeoVerse",
    script=_SCRIPT_PATH,
    weights="models",
    size=NEOVERSE_INPUT_SIZE,
    frames=range(5, 98, 4),
    write=_write_inputs,
    change=[
        Edit(_SCRIPT_PATH, "# Input/output", _ADD_OPTION_CODE),
        Edit(_SCRIPT_PATH, "# Load model", _LOAD_ARRAYS_CODE),
        Edit(_SCRIPT_PATH, "target_cam2world = cam_traj.c2w", _APPLY_ARRAYS_CODE),
    ],
)
