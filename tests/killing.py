"""Kill a command at reproducible random points, and check that all of its processes exit."""

import os
import random
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil

from blenderobj_eval.storage import hashing


def start_cli(*arguments, **popen_options):
    """Start `blenderobj *arguments` in a subprocess whose stdout and stderr are pipes."""
    command = [sys.executable, "-m", "blenderobj_eval", *map(str, arguments)]
    # pytest ignores SIGINT when it runs as a background job, so restore the default in the child.
    popen_options.setdefault("preexec_fn", lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    return subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **popen_options
    )


def wait_until(condition, description, timeout_s=120):
    """Poll `condition` until it is true, or fail with `description` after `timeout_s`."""
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline, f"timed out waiting until {description}"
        time.sleep(0.002)


def _is_running(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def assert_processes_exited(processes):
    """Assert that each of the psutil `processes` exits or becomes a zombie within 30 s."""
    wait_until(
        lambda: not any(map(_is_running, processes)), "the workers have exited", timeout_s=30
    )


def _list_file_paths(directory):
    return {os.path.join(parent, name) for parent, _, names in os.walk(directory) for name in names}


def _wait_for_new_files(process, directory, initial_paths, file_count):
    """Wait until `process` exits, or `file_count` files besides `initial_paths` have appeared."""
    new_paths = set()

    def has_exited_or_written_files():
        new_paths.update(_list_file_paths(directory) - initial_paths)
        return process.poll() is not None or len(new_paths) >= file_count

    wait_until(has_exited_or_written_files, f"the command has written {file_count} files")


def kill_command_repeatedly(
    arguments,
    watched_directory,
    attempt_count=3,
    max_new_files=6,
    seed=0,
    after_each_kill=lambda: None,
):
    """Run `blenderobj *arguments` and send it SIGKILL, `attempt_count` times.

    Each signal is sent after a random number of new files, at most `max_new_files`, have appeared
    under `watched_directory`. The numbers depend only on `seed`, so the kill points are independent
    of the machine's speed. `after_each_kill` is called after each attempt.

    Returns:
        The number of attempts that were killed before they finished.
    """
    rng = random.Random(seed)
    kill_count = 0
    for _ in range(attempt_count):
        initial_paths = _list_file_paths(watched_directory)
        file_count = rng.randint(1, max_new_files)
        process = start_cli(*arguments)
        _wait_for_new_files(process, watched_directory, initial_paths, file_count)
        process.send_signal(signal.SIGSTOP)  # suspend the process while its workers are listed
        worker_processes = []
        with suppress(psutil.NoSuchProcess):
            worker_processes = psutil.Process(process.pid).children(recursive=True)
        process.kill()
        _, stderr = process.communicate()
        assert process.returncode in (0, -signal.SIGKILL), stderr.decode()
        if process.returncode != 0:
            kill_count += 1
        assert_processes_exited(worker_processes)
        after_each_kill()
    return kill_count


def hash_directory_files(directory):
    """Return the SHA-256 of each file under `directory`, keyed by relative path.

    Lock files and the files in `.blenderobj/` are excluded.
    """
    relative_paths = (
        path.relative_to(directory) for path in sorted(directory.rglob("*")) if path.is_file()
    )
    return {
        str(path): hashing.hash_file(directory / path)
        for path in relative_paths
        if ".blenderobj" not in path.parts and path.suffix != ".lock"
    }
