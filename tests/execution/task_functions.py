"""Define the functions of test tasks, in a module that worker processes can import."""

import errno
import os
import signal
import time

from blenderobj_eval.errors import DataError
from blenderobj_eval.execution import executor


def compute_square(number):
    """Report one progress step and return `number` squared. Raise a DataError if it is negative."""
    executor.advance_progress()
    if number < 0:
        raise DataError(None, "negative")
    return number**2


def raise_disk_full_error():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), "output.bin")


def kill_worker_once(marker_path):
    """Create `marker_path` and SIGKILL this process, unless `marker_path` exists."""
    if not marker_path.exists():
        marker_path.touch()
        os.kill(os.getpid(), signal.SIGKILL)
    return "survived"


def get_gpu_and_thread_count(barrier_directory, worker_count):
    """Wait for `worker_count` workers, and return "$CUDA_VISIBLE_DEVICES $OMP_NUM_THREADS".

    Each worker registers by creating a file in `barrier_directory`. The timeout is 60 s.
    """
    (barrier_directory / str(os.getpid())).touch()
    deadline = time.monotonic() + 60
    while len(os.listdir(barrier_directory)) < worker_count and time.monotonic() < deadline:
        time.sleep(0.01)
    return f"{os.environ['CUDA_VISIBLE_DEVICES']} {os.environ['OMP_NUM_THREADS']}"
