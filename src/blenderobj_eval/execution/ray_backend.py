"""Run tasks on a Ray cluster whose nodes share a file system."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from ..errors import DataError, UnavailableError, require_extra
from . import devices
from .worker_process import make_outcome_picklable
from .worker_task import (
    MAX_ATTEMPT_COUNT,
    EventCallback,
    OutcomeStream,
    ResourceRequirements,
    TaskEvent,
    WorkerOutcome,
    WorkerTask,
)

NodeResources = dict[str, float]  # amounts by Ray's resource name, such as "CPU" and "GPU"


class _ResourceRequest(NamedTuple):
    cpu_count: int
    gpu_fraction: float


def _run_remote_task(task: WorkerTask) -> tuple[WorkerOutcome, set[str]]:
    """Run `task`, and return its outcome and the user messages that were buffered during the run."""
    events: list[TaskEvent] = []
    outcome = make_outcome_picklable(task.run(events.append))
    return outcome, {event for event in events if isinstance(event, str)}


def _compute_resource_request(
    nodes: list[NodeResources], requirements: ResourceRequirements
) -> _ResourceRequest:
    """Return the CPU count and the GPU fraction to request for a task with `requirements`.

    `nodes` holds the resources of each live node. The request is sized for the smallest node.
    """
    gpu_nodes = [node for node in nodes if node.get("GPU")]
    if requirements.device in devices.MULTI_GPU_DEVICES and gpu_nodes:
        cpus_per_gpu = min(node.get("CPU", 0) / node["GPU"] for node in gpu_nodes)
        cpu_count = max(1, int(cpus_per_gpu / requirements.workers_per_gpu))
        return _ResourceRequest(cpu_count, 1 / requirements.workers_per_gpu)
    node_cpu_counts = [node["CPU"] for node in nodes if node.get("CPU")]
    if not node_cpu_counts:
        raise UnavailableError("the Ray cluster has no CPUs; start a node with ray start --address")
    if not requirements.cpu_worker_count:
        return _ResourceRequest(cpu_count=1, gpu_fraction=0)
    return _ResourceRequest(
        cpu_count=max(1, int(min(node_cpu_counts) / requirements.cpu_worker_count)), gpu_fraction=0
    )


def _format_ray_error(error: BaseException) -> str:
    """Return the message of `error` as one line."""
    return " ".join(str(error).split()).rstrip(".")


def _initialize_ray(address: str) -> None:
    """Connect to the cluster at `address`, or raise an UnavailableError with the cause and the fix."""
    import ray

    try:
        ray.init(address, log_to_driver=False, logging_level="ERROR")
    except ray.exceptions.AuthenticationError as error:  # a subclass of ConnectionError
        # Ray's message says how to get the token, and where to store it.
        raise UnavailableError(
            f"can't authenticate to the Ray cluster at {address!r}: {_format_ray_error(error)}"
        ) from None
    except (ConnectionError, ValueError) as error:
        raise UnavailableError(
            f"can't connect to a Ray cluster at {address!r} "
            f"({_format_ray_error(error.__cause__ or error)}). Start a cluster with `ray get-auth-token "
            "--generate` and `ray start --head`, or pass a running cluster's address as --ray HOST:PORT"
        ) from None
    except RuntimeError as error:
        ray.shutdown()  # Ray compares the versions after it has connected
        message = f"can't use the Ray cluster at {address!r}: {_format_ray_error(error)}"
        if "Version mismatch" in message:
            message += ". Use the same versions of Python and Ray here and on every node"
        raise UnavailableError(message) from None


@contextmanager
def _connect_to_cluster(address: str) -> Iterator[list[NodeResources]]:
    """Yield the resources of each live node of the Ray cluster.

    If Ray is not yet initialized, connect to `address` first, and disconnect on exit.
    """
    require_extra("ray", "ray")
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    import ray

    owns_connection = not ray.is_initialized()
    if owns_connection:
        _initialize_ray(address)
    try:
        yield [node["Resources"] for node in ray.nodes() if node["Alive"]]
    finally:
        if owns_connection:
            ray.shutdown()  # ends this connection's workers, which frees their GPUs


def has_gpus(address: str) -> bool:
    """Return whether a live node of the cluster at `address` has a GPU."""
    with _connect_to_cluster(address) as nodes:
        return any(node.get("GPU") for node in nodes)


def run_on_ray(
    tasks: Sequence[WorkerTask],
    address: str,
    max_in_flight_count: int | None,
    requirements: ResourceRequirements,
    on_event: EventCallback,
) -> OutcomeStream:
    """Yield the outcomes of `tasks`, which run on the cluster at `address`.

    At most `max_in_flight_count` tasks are submitted at a time. If it is None, the limit is twice
    the CPU count of the cluster.
    """
    with _connect_to_cluster(address) as nodes:
        import ray

        resource_request = _compute_resource_request(nodes, requirements)
        remote_function = ray.remote(
            num_cpus=resource_request.cpu_count,
            num_gpus=resource_request.gpu_fraction,
            max_calls=0,  # reuse a GPU worker, and the model that it has loaded
            max_retries=MAX_ATTEMPT_COUNT - 1,
            runtime_env={
                "env_vars": devices.build_thread_and_malloc_environment(resource_request.cpu_count)
            },
        )(_run_remote_task)
        max_in_flight_count = max_in_flight_count or 2 * int(
            sum(node.get("CPU", 0) for node in nodes)
        )
        pending_tasks = list(reversed(tasks))
        tasks_by_object_ref: dict[Any, WorkerTask] = {}
        try:
            while pending_tasks or tasks_by_object_ref:
                while pending_tasks and len(tasks_by_object_ref) < max_in_flight_count:
                    task = pending_tasks.pop()
                    tasks_by_object_ref[remote_function.remote(task)] = task
                (finished_object_ref,), _ = ray.wait(list(tasks_by_object_ref))
                task = tasks_by_object_ref.pop(finished_object_ref)
                on_event(task.step_count)
                try:
                    outcome, messages = ray.get(finished_object_ref)
                    for message in sorted(messages):
                        on_event(message)
                except ray.exceptions.RayError as error:
                    cause = str(error).strip().splitlines()[-1]
                    task_error = DataError(None, f"the Ray task failed: {cause}")
                    outcome = WorkerOutcome(task.index, None, task_error)
                yield outcome
        finally:
            for object_ref in tasks_by_object_ref:
                ray.cancel(object_ref, force=True)
