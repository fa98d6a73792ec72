"""Run tasks on this machine, in threads or in worker processes."""

import os
import pickle
import queue
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from ..errors import DataError
from .worker_task import MAX_ATTEMPT_COUNT, EventCallback, OutcomeStream, WorkerOutcome, WorkerTask

TaskRunner = Callable[[WorkerTask], WorkerOutcome]

# Workers run this script with `python -c`. multiprocessing would re-import the caller's main module
# or fork its threads and CUDA state, and can't assign a GPU to a worker before the libraries load.
_WORKER_SCRIPT = (
    f"import sys; sys.path[0] = {str(Path(__file__).parents[2])!r}; "
    "from blenderobj_eval.execution.worker_process import main; main()"
)
_MAX_LOG_TAIL_BYTES = 500


def _dispatch_tasks(
    tasks: Sequence[WorkerTask],
    runners: Sequence[TaskRunner],
    stop_runners: Callable[[], None] = lambda: None,
) -> OutcomeStream:
    """Run `tasks` with one thread for each of `runners`, and yield the outcomes as they complete.

    When the generator ends or is closed, it calls `stop_runners` and waits for the running tasks.
    """
    pending_tasks = list(reversed(tasks))
    outcome_queue: queue.SimpleQueue[WorkerOutcome] = queue.SimpleQueue()
    busy_locks = [threading.Lock() for _ in runners]

    def run_pending_tasks(runner: TaskRunner, busy_lock: threading.Lock) -> None:
        with busy_lock, suppress(IndexError):
            while task := pending_tasks.pop():
                try:
                    outcome_queue.put(runner(task))
                except Exception as error:
                    outcome_queue.put(WorkerOutcome(task.index, None, error))

    try:
        for thread_arguments in zip(runners, busy_locks, strict=True):
            threading.Thread(target=run_pending_tasks, args=thread_arguments, daemon=True).start()
        for _ in tasks:
            yield outcome_queue.get()
    finally:
        pending_tasks.clear()
        stop_runners()
        # `Thread.join` is unusable here, because Ctrl-C may have interrupted a thread's start.
        for busy_lock in busy_locks:
            busy_lock.acquire()
            busy_lock.release()


def run_in_threads(
    tasks: Sequence[WorkerTask], thread_count: int, on_event: EventCallback
) -> OutcomeStream:
    """Yield the outcomes of `tasks`, which run in up to `thread_count` threads of this process."""
    runner = partial(WorkerTask.run, on_event=on_event)
    return _dispatch_tasks(tasks, [runner] * min(thread_count, len(tasks)))


class _Worker:
    """A worker process that is started on the first task, and is restarted after a crash."""

    def __init__(self, environment: dict[str, str], on_event: EventCallback) -> None:
        self.environment = os.environ | environment
        self.on_event = on_event
        self.log_file = tempfile.TemporaryFile()  # noqa: SIM115
        self.process: subprocess.Popen[bytes] | None = None
        self.process_lock = threading.Lock()
        self.is_stopped = False

    def _send_request(self, request: object) -> None:
        """Write `request` to the standard input of the process.

        It is pickled twice, so that the worker's reader thread receives only bytes, and its main
        thread unpickles the request.
        """
        assert self.process and self.process.stdin
        pickle.dump(pickle.dumps(request), self.process.stdin)
        self.process.stdin.flush()

    def _run_task_once(self, task: WorkerTask) -> WorkerOutcome:
        """Send `task` to the process, forward its events, and return its outcome."""
        with self.process_lock:
            if self.is_stopped:
                raise DataError(None, "the worker was stopped")
            if self.process is None:
                self.process = subprocess.Popen(
                    [sys.executable, "-c", _WORKER_SCRIPT],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=self.log_file,
                    env=self.environment,
                )
                self._send_request(sys.path)
            self._send_request(task)
            reply_pipe = self.process.stdout
        assert reply_pipe
        while isinstance(reply := pickle.load(reply_pipe), int | str):
            self.on_event(reply)
        return reply  # type: ignore[no-any-return]

    def run_task(self, task: WorkerTask) -> WorkerOutcome:
        """Run `task`, or raise a DataError if the process crashes `MAX_ATTEMPT_COUNT` times."""
        for _ in range(MAX_ATTEMPT_COUNT):
            try:
                return self._run_task_once(task)
            except (EOFError, BrokenPipeError, pickle.UnpicklingError):
                exit_status = self._kill_process()
        self.log_file.seek(max(0, self.log_file.tell() - _MAX_LOG_TAIL_BYTES))
        log_lines = self.log_file.read().decode(errors="replace").strip().splitlines()
        if exit_status == -signal.SIGKILL:
            cause = "SIGKILL, probably from the out-of-memory killer; reduce --workers"
        else:
            cause = f"exit status {exit_status}"
        message = f"the worker process crashed {MAX_ATTEMPT_COUNT} times ({cause})"
        raise DataError(None, f"{message}: {log_lines[-1]}" if log_lines else message)

    def _kill_process(self) -> int | None:
        """Kill the process and return its exit status, or None if there is no process."""
        with self.process_lock:
            process, self.process = self.process, None
        if process is None:
            return None
        process.kill()
        with suppress(BrokenPipeError), process:
            pass  # exiting the block closes the pipes
        return process.wait()

    def stop_process(self) -> None:
        """Kill the process, prevent its restart, and close its log file."""
        self.is_stopped = True
        self._kill_process()
        self.log_file.close()


def run_in_processes(
    tasks: Sequence[WorkerTask], environments: Sequence[dict[str, str]], on_event: EventCallback
) -> OutcomeStream:
    """Yield the outcomes of `tasks`, which run in one worker process for each of `environments`."""
    # Workers are stopped with SIGKILL, so the parent deletes their temporary files.
    with tempfile.TemporaryDirectory(
        prefix="blenderobj-", ignore_cleanup_errors=True
    ) as temporary_directory:
        workers = [
            _Worker(environment | {"TMPDIR": temporary_directory}, on_event)
            for environment in environments
        ]

        def stop_workers() -> None:
            for worker in workers:
                worker.stop_process()

        yield from _dispatch_tasks(tasks, [worker.run_task for worker in workers], stop_workers)
