"""Define the messages that `executor.run_tasks` exchanges with a worker."""

from collections.abc import Callable, Generator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

ProgressCallback = Callable[[int], None]  # the argument is a number of finished steps
TaskEvent = int | str  # a number of finished steps, or a message for the user
EventCallback = Callable[[TaskEvent], None]

MAX_ATTEMPT_COUNT = 3  # a task is retried only if the worker process crashes


class WorkerOutcome(NamedTuple):
    """The return value of a task, or the exception that it raised."""

    task_index: int
    value: Any
    error: BaseException | None


# The stream yields outcomes in order of completion. Closing it stops the workers.
OutcomeStream = Generator[WorkerOutcome]


def discard_event(event: TaskEvent) -> None:
    """Do nothing. This is the callback for tasks whose progress is not displayed."""


_event_callback: ContextVar[EventCallback] = ContextVar("event_callback", default=discard_event)


@dataclass(frozen=True)
class ResourceRequirements:
    """The resources that each task of a batch requires."""

    device: str = "cpu"  # a value of --device
    workers_per_gpu: int = 1
    cpu_worker_count: int | None = None  # the default number of workers without a GPU
    use_subprocess: bool = False  # True isolates Blender or a large model from the caller
    use_threads: bool = False  # True runs tasks in threads, for calls that release the GIL


def advance_progress(step_count: int = 1) -> None:
    """Report `step_count` finished steps of the running task."""
    _event_callback.get()(step_count)


def notify_user(message: str) -> None:
    """Send the user a one-line `message` from the running task. Duplicates are not printed."""
    _event_callback.get()(message)


@dataclass(frozen=True)
class WorkerTask:
    """A picklable call and its progress step count, which a backend sends to a worker."""

    index: int  # the task's index in its batch
    call: Callable[[], Any]
    step_count: int

    def run(self, on_event: EventCallback) -> WorkerOutcome:
        """Run `call`, and return its value or exception. Pass its progress events to `on_event`.

        When `call` ends, `on_event` receives the part of `step_count` that was not yet reported.
        """
        remaining_step_count = self.step_count

        def forward_event(event: TaskEvent) -> None:
            nonlocal remaining_step_count
            if isinstance(event, int):
                remaining_step_count -= event
            on_event(event)

        token = _event_callback.set(forward_event)
        try:
            return WorkerOutcome(self.index, self.call(), None)
        except Exception as error:
            return WorkerOutcome(self.index, None, error)
        finally:
            _event_callback.reset(token)
            on_event(remaining_step_count)
