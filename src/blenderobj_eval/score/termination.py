"""Let cleanup code run when a scheduler such as Slurm terminates the process."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


class _TerminationRequest(BaseException):
    """Raised by the SIGTERM handler, to unwind the stack."""


@contextmanager
def unwind_on_sigterm() -> Iterator[None]:
    """Turn SIGTERM into an exception inside the block, and then terminate by that signal.

    A SIGTERM handler that the calling program has installed is not replaced.
    """
    is_main_thread = threading.current_thread() is threading.main_thread()
    if not is_main_thread or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    parent_process_id = os.getpid()
    is_terminated = False

    def handle_signal(signal_number: int, stack_frame: object) -> None:
        nonlocal is_terminated
        signal.signal(signal.SIGTERM, signal.SIG_DFL)  # a second signal terminates immediately
        if os.getpid() != parent_process_id:  # a child that the model forked, such as a data loader
            signal.raise_signal(signal.SIGTERM)
        is_terminated = True
        raise _TerminationRequest

    signal.signal(signal.SIGTERM, handle_signal)
    try:
        yield
    finally:
        if signal.getsignal(signal.SIGTERM) is handle_signal:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if is_terminated:
            signal.raise_signal(signal.SIGTERM)
