"""Run a worker process, which reads pickled tasks from stdin and writes their outcomes to stdout.

Only the parent holds the write end of stdin, so the worker gets EOF and exits if the parent exits.
"""

import os
import pickle
import queue
import signal
import sys
import threading
import traceback
from typing import Any, BinaryIO

from ..errors import BlenderObjError
from .worker_task import TaskEvent, WorkerOutcome


def make_outcome_picklable(outcome: tuple[int, Any, BaseException | None]) -> WorkerOutcome:
    """Return the (task index, value, error) tuple `outcome` with a picklable error.

    An unexpected error becomes a RuntimeError whose message contains the original traceback.
    """
    task_index, value, error = outcome
    if isinstance(error, OSError):
        error = OSError(error.errno, error.strerror or str(error), error.filename)
    elif isinstance(error, MemoryError):
        error = MemoryError()
    elif error is not None and not isinstance(error, BlenderObjError):
        error = RuntimeError(
            "a worker process raised an exception:\n" + "".join(traceback.format_exception(error))
        )
    return WorkerOutcome(task_index, value, error)


def _receive_requests(pipe: BinaryIO, request_queue: "queue.SimpleQueue[bytes]") -> None:
    """Move messages from `pipe` to `request_queue`, and exit the process when `pipe` closes."""
    try:
        while True:
            request_queue.put(pickle.load(pipe))
    finally:
        os._exit(0)


def main() -> None:
    """Receive `sys.path`, and then run tasks from stdin until the pipe closes."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C, and kills its workers
    request_pipe, reply_pipe = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # redirect the standard output of Blender and of the models to the log
    request_queue: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(
        target=_receive_requests, args=(request_pipe, request_queue), daemon=True
    ).start()

    def send_reply(message: TaskEvent | WorkerOutcome) -> None:
        reply_pipe.write(pickle.dumps(message))
        reply_pipe.flush()

    sys.path[:] = pickle.loads(request_queue.get())
    while True:
        # No variable holds the task or its outcome, so both are freed before the next task.
        send_reply(make_outcome_picklable(pickle.loads(request_queue.get()).run(send_reply)))
