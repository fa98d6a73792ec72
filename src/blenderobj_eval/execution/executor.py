"""Run tasks in this process, in worker processes or on Ray.

This module implements resuming, sharding, progress and per-task error handling for every command.
"""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import islice

from ..errors import DataError, ItemError, UsageError, is_data_error, raise_if_errors
from . import devices, local_backend, ray_backend
from .task_cache import TaskCacheEntry
from .worker_task import (
    EventCallback,
    OutcomeStream,
    ProgressCallback,
    ResourceRequirements,
    TaskEvent,
    WorkerOutcome,
    WorkerTask,
    advance_progress,
    discard_event,
    notify_user,
)

__all__ = [
    "ExecutionConfig",
    "ResourceRequirements",
    "Shard",
    "Task",
    "TaskResults",
    "advance_progress",
    "notify_user",
    "prefetch_items",
    "run_streaming_tasks",
    "run_tasks",
]

# A factory takes a label and the total number of steps, and opens a progress bar.
ProgressFactory = Callable[[str, int], AbstractContextManager[ProgressCallback]]


def _open_null_progress(label: str, step_count: int) -> AbstractContextManager[ProgressCallback]:
    return nullcontext(discard_event)


@dataclass(frozen=True)
class ExecutionConfig:
    """The backend and worker count for running tasks, and the callbacks that display progress."""

    worker_count: int | None = None  # None means one worker for each available core
    ray_address: str | None = None  # a Ray cluster's address, or "auto"
    progress: ProgressFactory = _open_null_progress
    notify: Callable[[str], None] = field(default=lambda message: None)  # prints one line

    def __post_init__(self) -> None:
        if self.worker_count is not None and self.worker_count < 1:
            raise UsageError(f"--workers must be at least 1, not {self.worker_count}")
        # For these addresses Ray would start a cluster, with its dashboard and its network probes.
        if self.ray_address in ("local", ""):
            raise UsageError(
                f"--ray must be the address of a running cluster, not {self.ray_address!r}; "
                "omit --ray to run on this machine"
            )
        if self.ray_address == "auto" and os.environ.get("RAY_ADDRESS") == "local":
            raise UsageError(
                "--ray without an address uses $RAY_ADDRESS, which must be the address of a running "
                "cluster, not 'local'; unset the variable, or pass --ray HOST:PORT"
            )

    def has_gpus(self) -> bool:
        """Return whether an NVIDIA GPU is available to the tasks.

        Query the Ray cluster if `ray_address` is set, and this machine otherwise.
        """
        if self.ray_address:
            return ray_backend.has_gpus(self.ray_address)
        return bool(devices.list_visible_gpus())


@dataclass(frozen=True)
class Shard:
    """The scenes that one job processes: `scenes[start::stride][:count]`."""

    start: int = 0
    stride: int = 1
    count: int | None = None

    def __post_init__(self) -> None:
        if self.start < 0:
            raise UsageError(f"--scene-start must be at least 0, not {self.start}")
        if self.stride < 1:
            raise UsageError(f"--scene-stride must be at least 1, not {self.stride}")
        if self.count is not None and self.count < 1:
            raise UsageError(f"--scenes must be at least 1, not {self.count}")

    def select_scenes[Item](self, scenes: Sequence[Item]) -> list[Item]:
        """Return this shard's items of `scenes`, or raise a DataError if the shard is empty."""
        selected_scenes = list(scenes[self.start :: self.stride][: self.count])
        if not selected_scenes:
            raise DataError(
                None, f"--scene-start {self.start} selects none of the {len(scenes)} scenes"
            )
        return selected_scenes

    @property
    def is_full_range(self) -> bool:
        """Whether this is the default shard, which selects every scene."""
        return self == Shard()


@dataclass(frozen=True)
class Task[Result]:
    """A function call to execute.

    Attributes:
        name: The path to report for a data error that has no path.
        call: A picklable function without parameters. Its bound paths must be absolute.
        cache_entry: If set, a cached result is reused, and a file lock prevents two commands from
            running the task concurrently. The result must then be JSON-serializable.
        step_count: The number of progress steps, which `call` may report with `advance_progress`.
    """

    name: str
    call: Callable[[], Result]
    cache_entry: TaskCacheEntry | None = None
    step_count: int = 1

    def to_worker_task(self, index: int) -> WorkerTask:
        """Return a `WorkerTask` with the batch index `index`, which uses `cache_entry` if set."""
        if self.cache_entry is None:
            return WorkerTask(index, self.call, self.step_count)
        cached_call = partial(self.cache_entry.get_or_compute, self.call)
        return WorkerTask(index, cached_call, self.step_count)

    def resolve_outcome(
        self, outcome: WorkerOutcome, on_result: Callable[[Result], Result]
    ) -> Result | ItemError:
        """Return `on_result(outcome.value)`, or an ItemError if the task failed with a data error.

        Any other `outcome.error` is raised.
        """
        if outcome.error is None:
            value = outcome.value
            return value if isinstance(value, ItemError) else on_result(value)
        if not is_data_error(outcome.error):
            raise outcome.error
        return ItemError.from_exception(outcome.error, self.name)


@dataclass(frozen=True)
class TaskResults[Result]:
    """The result or the data error of each task of a batch, in the order of the tasks."""

    label: str
    outcomes: list[Result | ItemError]

    def get_results_by_key[Key](self, keys: Iterable[Key]) -> dict[Key, Result]:
        """Return the results of the successful tasks, by key.

        `keys` has one key for every task, including the failed tasks, in the order of `outcomes`.
        """
        keyed_outcomes = zip(keys, self.outcomes, strict=True)
        return {
            key: outcome for key, outcome in keyed_outcomes if not isinstance(outcome, ItemError)
        }

    @property
    def results(self) -> list[Result]:
        return [outcome for outcome in self.outcomes if not isinstance(outcome, ItemError)]

    @property
    def errors(self) -> list[ItemError]:
        return [outcome for outcome in self.outcomes if isinstance(outcome, ItemError)]

    def raise_on_error(self) -> list[Result]:
        """Return every task's result, or raise one DataError that lists all errors."""
        heading = f"{self.label}: {len(self.errors)} of {len(self.outcomes)} failed"
        raise_if_errors(heading, self.errors)
        return self.results


def _run_on_backend(
    tasks: list[WorkerTask],
    config: ExecutionConfig,
    requirements: ResourceRequirements,
    on_event: EventCallback,
) -> OutcomeStream:
    """Yield the outcomes of `tasks` from the backend that `config` and `requirements` select."""
    core_count = devices.get_core_count()
    if requirements.use_threads:
        return local_backend.run_in_threads(tasks, config.worker_count or core_count, on_event)
    if config.ray_address is not None:
        return ray_backend.run_on_ray(
            tasks, config.ray_address, config.worker_count, requirements, on_event
        )
    gpu_ids = devices.list_worker_gpus(requirements.device)
    gpu_worker_count = len(gpu_ids) * requirements.workers_per_gpu
    default_worker_count = gpu_worker_count or requirements.cpu_worker_count or core_count
    worker_count = min(config.worker_count or default_worker_count, core_count, len(tasks))
    if gpu_ids:
        worker_count = min(worker_count, default_worker_count)
    if worker_count == 1 and not requirements.use_subprocess:
        return (task.run(on_event) for task in tasks)
    environments = devices.build_worker_environments(worker_count, gpu_ids)
    return local_backend.run_in_processes(tasks, environments, on_event)


@contextmanager
def _open_event_handler(
    label: str, tasks: list[WorkerTask], config: ExecutionConfig
) -> Iterator[EventCallback]:
    """Yield a callback that advances the progress bar, and prints each distinct message once."""
    first_token_by_message: dict[str, object] = {}
    with config.progress(label, sum(task.step_count for task in tasks)) as on_progress:

        def handle_event(event: TaskEvent) -> None:
            if isinstance(event, int):
                on_progress(event)
                return
            token = object()
            # Several threads call `handle_event` concurrently, and `setdefault` is atomic.
            if first_token_by_message.setdefault(event, token) is token:
                config.notify(event)

        yield handle_event


def _load_cached_results[Result](tasks: Sequence[Task[Result]]) -> dict[int, Result]:
    """Return the cached results of `tasks` by index. Output files are verified in parallel."""
    lookup_tasks = [
        WorkerTask(index, task.cache_entry.load_record, step_count=0)
        for index, task in enumerate(tasks)
        if task.cache_entry
    ]
    lookup_outcomes = local_backend.run_in_threads(
        lookup_tasks, devices.get_core_count(), discard_event
    )
    return {
        outcome.task_index: outcome.value["result"] for outcome in lookup_outcomes if outcome.value
    }


def run_tasks[Result](
    label: str,
    tasks: Sequence[Task[Result]],
    config: ExecutionConfig,
    requirements: ResourceRequirements = ResourceRequirements(),
    on_result: Callable[[Result], Result] = lambda result: result,
) -> TaskResults[Result]:
    """Run the `tasks` that have no cached result. A data error fails only its own task.

    `label` is the title of the progress bar. `on_result` is called with each newly computed result,
    and its return value replaces that result.
    """
    outcomes_by_index: dict[int, Result | ItemError] = dict(_load_cached_results(tasks))
    pending_tasks = [
        task.to_worker_task(index)
        for index, task in enumerate(tasks)
        if index not in outcomes_by_index
    ]
    if pending_tasks:
        with (
            _open_event_handler(label, pending_tasks, config) as on_event,
            # Closing the stream stops the workers.
            closing(_run_on_backend(pending_tasks, config, requirements, on_event)) as outcomes,
        ):
            for outcome in outcomes:
                index = outcome.task_index
                outcomes_by_index[index] = tasks[index].resolve_outcome(outcome, on_result)
    return TaskResults(label, [outcomes_by_index[index] for index in range(len(tasks))])


def run_streaming_tasks[Result](
    label: str,
    tasks: Iterable[Task[Result]],
    thread_count: int,
    on_result: Callable[[Result], Result] = lambda result: result,
) -> TaskResults[Result]:
    """Run `tasks` in `thread_count` threads while the caller's thread produces the next task.

    At most `thread_count + 1` tasks are in memory, so with 0 threads each task ends before the
    next is produced. `on_result` is called with each result in the task's thread, and its return
    value replaces that result. `label` is the heading of the error summary.
    """
    outcomes: list[Result | ItemError] = []
    futures: deque[Future[Result | ItemError]] = deque()

    def run_task(task: Task[Result]) -> Result | ItemError:
        return task.resolve_outcome(task.to_worker_task(0).run(discard_event), on_result)

    with ThreadPoolExecutor(max(1, thread_count)) as pool:
        for task in tasks:
            futures.append(pool.submit(run_task, task))
            if len(futures) > thread_count:
                outcomes.append(futures.popleft().result())
    return TaskResults(label, outcomes + [future.result() for future in futures])


def prefetch_items[Item](items: Iterable[Item]) -> Iterator[Item]:
    """Yield `items`. A background thread produces the next item while the caller processes one."""
    iterator = iter(items)
    with ThreadPoolExecutor(1) as pool:
        next_batch_future = pool.submit(
            list, islice(iterator, 1)
        )  # empty once `iterator` is exhausted
        while batch := next_batch_future.result():
            next_batch_future = pool.submit(list, islice(iterator, 1))
            yield from batch
