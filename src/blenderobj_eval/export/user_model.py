"""Load a user-defined `Model`, and validate it and its jobs before an export is written."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial

from .. import plugins
from ..dataset import layout
from ..dataset.manifest import is_plain_name
from ..errors import BlenderObjError, UsageError, format_user_exception
from ..formatting import format_list
from ..runs.export_manifest import ExportedCase
from ..storage.video import MAX_FRAME_COUNT, MAX_SIDE_PX
from .bundle import Bundle, Job, Model, Task

# Only this many leading characters of `Job.folder` are passed to `is_plain_name`, so that a name
# derived from a long case id is not rejected for its length.
_MAX_VALIDATED_DIRECTORY_NAME_LENGTH = 100


def _is_bounded_positive_int_sequence(values: object, maximum: int) -> bool:
    """Return whether `values` is a non-empty range, tuple or list of ints from 1 to `maximum`."""
    if not isinstance(values, range | tuple | list):
        return False
    return bool(values) and all(isinstance(value, int) and 0 < value <= maximum for value in values)


def _iter_model_field_errors(model: Model) -> Iterator[str]:
    """Yield an error message for each invalid field of `model`."""
    if not all(isinstance(value, str) for value in (model.name, model.script, model.weights)):
        yield (
            "name, script and weights must be strings, "
            f"not {model.name!r}, {model.script!r} and {model.weights!r}"
        )
    if not (_is_bounded_positive_int_sequence(model.size, MAX_SIDE_PX) and len(model.size) == 2):
        yield (
            f"size must be (width, height), two integers from 1 to {MAX_SIDE_PX}, "
            f"not {model.size!r}"
        )
    elif any(side_px % 2 for side_px in model.size):
        yield f"size must have an even width and height for H.264, not {model.size!r}"
    if not _is_bounded_positive_int_sequence(model.frames, MAX_FRAME_COUNT):
        yield (
            f"frames must be the accepted frame counts, from 1 to {MAX_FRAME_COUNT}, "
            f"such as range(49, 50), not {model.frames!r}"
        )
    if model.fit not in ("crop", "stretch"):
        yield f"fit must be crop or stretch, not {model.fit!r}"
    if unknown_file_names := set(model.needs) - set(layout.DATASET_FILE_PATHS):
        yield f"needs must list file names such as {layout.DEPTH_FILE}, not {format_list(sorted(unknown_file_names))}"


def _iter_job_errors(bundle: Bundle, jobs: list[Job], task_names: set[str]) -> Iterator[str]:
    """Yield an error message for each invalid field of `jobs`, and each invalid case.

    A case is invalid if its id is not in `task_names`, or if its id or output path is not unique. A
    job's table must exist in `bundle.directory`.
    """
    for job in jobs:
        if not isinstance(job, Job):
            yield f"write must yield bo.Job objects, not {type(job).__name__}"
        for case in job.cases:
            if not isinstance(case, ExportedCase):
                yield f"Job.cases must contain bo.ExportedCase objects, not {type(case).__name__}"
        if (
            not is_plain_name(job.folder[:_MAX_VALIDATED_DIRECTORY_NAME_LENGTH])
            or "/" in job.folder
        ):
            yield f"Job.folder must be a single directory name, not {job.folder!r}"
        for arguments in (job.arguments, *job.before):
            if isinstance(arguments, str) or not all(
                isinstance(argument, str) for argument in arguments
            ):
                yield f"the arguments of job {job.folder} must be a list of strings, not {arguments!r}"
        if job.table and not (bundle.directory / job.folder / job.table).is_file():
            yield f"job {job.folder} has table={job.table!r}, but write did not create that file"
    cases = [case for job in jobs for case in job.cases]
    for case in cases:
        if case.case_id not in task_names:
            yield f"case_id {case.case_id} is not the name of a task"
    for field_name in ("case_id", "output"):
        for value, occurrence_count in Counter(getattr(case, field_name) for case in cases).items():
            if occurrence_count > 1:
                yield f"{field_name} {value} occurs {occurrence_count} times, but must be unique"


def _write_and_validate_jobs(
    model: Model, plugin_reference: str, bundle: Bundle, tasks: Iterable[Task]
) -> list[Job]:
    """Call `model.write` with `bundle` and `tasks`, and return the validated jobs.

    If the call fails or a job is invalid, raise a UsageError that names `plugin_reference`, the
    `module:NAME` of `model`.
    """
    task_names = set()

    def iter_and_record_tasks() -> Iterator[Task]:
        for task in tasks:
            task_names.add(task.name)
            yield task

    try:
        jobs = list(model.write(bundle, iter_and_record_tasks()))
        error_message = next(_iter_job_errors(bundle, jobs, task_names), None)
    except BlenderObjError:
        raise
    except Exception as error:
        raise UsageError(
            f"{plugin_reference} failed to write ({format_user_exception(error)})"
        ) from error
    if error_message:
        raise UsageError(f"{plugin_reference}: {error_message}")
    return jobs


def load_user_model(plugin_reference: str) -> Model:
    """Load the model at `plugin_reference` (`module:NAME`), and wrap `write` with validation."""
    model = plugins.load_plugin(plugin_reference, Model, "bo.Model")
    if error_message := next(_iter_model_field_errors(model), None):
        raise UsageError(f"{plugin_reference}: {error_message}")
    write_inputs = partial(_write_and_validate_jobs, model, plugin_reference)
    return replace(model, size=tuple(model.size), write=write_inputs)
