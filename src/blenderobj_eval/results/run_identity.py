"""Match the runs of a command with the stored runs, by name, model, seed and step."""

from collections.abc import Collection, Sequence
from pathlib import Path

from ..errors import DataError
from ..runs.metadata import make_unique_name, prefix_name_with_model
from .path_redaction import PathRedactor
from .request import RunRequest
from .schema import RunInfo


def _has_same_directory(
    stored_run: RunInfo, request: RunRequest, path_redactor: PathRedactor
) -> bool:
    """Return whether `stored_run` and `request` have the same prediction directory."""
    if not (stored_run.path and request.info.path):
        return False
    stored_directory = path_redactor.restore_run_path(stored_run.name, stored_run.path)
    return stored_directory.resolve() == Path(request.info.path).resolve()


def check_same_directory(
    stored_run: RunInfo, new_run: RunInfo, path_redactor: PathRedactor
) -> None:
    """Raise if the directory of `stored_run` still exists, and differs from that of `new_run`.

    Two models often write to directories with the same name, such as `a/outputs` and `b/outputs`.
    """
    stored_directory = path_redactor.restore_run_path(stored_run.name, stored_run.path or "")
    if (
        stored_directory.is_dir()
        and stored_directory.resolve() != Path(new_run.path or "").resolve()
    ):
        raise DataError(
            new_run.path,
            f"has different predictions from {stored_directory}, which was also scored as {stored_run.name}. "
            f"Pass --name NAME to keep both runs, or --name {stored_run.name} to replace the stored scores",
        )


def _find_run_name_by_directory(
    request: RunRequest, candidate_runs: Sequence[RunInfo], path_redactor: PathRedactor
) -> str | None:
    """Return the name of the run in `candidate_runs` that has the directory of `request`, or None.

    Only runs that are named after their directory are matched. Such a name includes the parent
    directories that distinguish the runs of one command, so without this lookup it would depend on
    the other runs of the command.
    """
    if request.info.name_origin != "directory":
        return None
    directory_name = Path(request.info.path or "").name
    for stored_run in candidate_runs:
        is_named_after_directory = stored_run.requested_name.rpartition("/")[2] == directory_name
        is_named_after_directory = is_named_after_directory and stored_run.name_origin != "user"
        if is_named_after_directory and _has_same_directory(stored_run, request, path_redactor):
            return stored_run.name
    return None


def _find_matching_run_name(request: RunRequest, candidate_runs: Sequence[RunInfo]) -> str | None:
    """Return the stored name of the run in `candidate_runs` that matches `request` by name, or None.

    A match of `RunInfo.name` takes precedence over a match of `RunInfo.requested_name`.
    """
    requested_name = request.info.name
    matching_names = [
        stored_run.name
        for stored_run in candidate_runs
        if requested_name in (stored_run.name, stored_run.requested_name)
    ]
    return requested_name if requested_name in matching_names else next(iter(matching_names), None)


def assign_run_names(
    requests: Sequence[RunRequest], stored_runs: Collection[RunInfo], path_redactor: PathRedactor
) -> list[str]:
    """Return a name for each of `requests`: that of the matching stored run, or an unused name."""
    name_by_index: dict[int, str] = {}

    def list_candidate_runs(run: RunInfo) -> list[RunInfo]:
        """Return the named, unassigned stored runs with the model, seed and step of `run`."""
        return [
            stored_run
            for stored_run in stored_runs
            if (stored_run.model, stored_run.seed, stored_run.step)
            == (run.model, run.seed, run.step)
            and "default" not in (stored_run.name_origin, run.name_origin)
            and stored_run.name not in name_by_index.values()
        ]

    for index, request in enumerate(requests):
        if name := _find_run_name_by_directory(
            request, list_candidate_runs(request.info), path_redactor
        ):
            name_by_index[index] = name
    for index, request in enumerate(requests):
        if index not in name_by_index and (
            name := _find_matching_run_name(request, list_candidate_runs(request.info))
        ):
            name_by_index[index] = name
    used_names = {stored_run.name for stored_run in stored_runs}
    for index, request in enumerate(requests):
        if index not in name_by_index:
            name = request.info.name
            name = prefix_name_with_model(name, request.info.model) if name in used_names else name
            name_by_index[index] = make_unique_name(name, used_names)
            used_names.add(name_by_index[index])
    return [name_by_index[index] for index in range(len(requests))]
