"""Run the metrics' networks in an inference server: one process per device, for all workers.

Workers then load no torch, and a GPU holds one CUDA context and one batch for any worker count.
torch's precision settings are process-wide, so the server also isolates them from a user's model.
Each session is a connection to a Unix socket in a directory that only this user can open.
"""

import os
import pickle
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import UnavailableError
from ..execution.executor import notify_user
from ..execution.worker_process import make_outcome_picklable
from ..execution.worker_task import WorkerTask
from .inference import (
    FrameBatch,
    FrameValues,
    InferenceEngine,
    InferenceSession,
    LocalSession,
    NetworkLoader,
)

# A client queues up to this many bytes of frames, for example while the server imports torch.
MAX_PENDING_BYTES = 192 << 20

_SOCKET_FILE_NAME, _LOG_FILE_NAME = "socket", "log"
_MAX_TEMPORARY_PATH_BYTES = 70  # a Unix socket's full path may have 104 bytes on macOS
_HEADER_LENGTH_STRUCT = struct.Struct("<Q")
_BOOTSTRAP_CODE = (
    f"import sys; sys.path[0] = {str(Path(__file__).parents[2])!r}; "
    f"from {__name__} import main; main()"
)


@dataclass(frozen=True)
class _Reply:
    """The server's single reply on a connection: the values or an error, and user messages."""

    values: FrameValues
    error: BaseException | None
    notifications: list[str]


def _send_message(connection: socket.socket, message: object) -> None:
    """Send `message` on `connection`. Arrays are sent without a copy, as out-of-band buffers."""
    buffers: list[pickle.PickleBuffer] = []
    body = pickle.dumps(message, protocol=5, buffer_callback=buffers.append)
    header = pickle.dumps((body, [buffer.raw().nbytes for buffer in buffers]))
    connection.sendall(_HEADER_LENGTH_STRUCT.pack(len(header)) + header)
    for buffer in buffers:
        connection.sendall(buffer.raw())


def _receive_bytes(connection: socket.socket, byte_count: int) -> memoryview:
    """Read exactly `byte_count` bytes from `connection`, or raise ConnectionResetError at EOF."""
    buffer = unfilled_view = np.empty(byte_count, np.uint8).data
    while unfilled_view:
        received_byte_count = connection.recv_into(unfilled_view, 0, socket.MSG_WAITALL)
        if not received_byte_count:
            raise ConnectionResetError
        unfilled_view = unfilled_view[received_byte_count:]
    return buffer


def _receive_message(connection: socket.socket) -> Any:
    (header_length,) = _HEADER_LENGTH_STRUCT.unpack(
        _receive_bytes(connection, _HEADER_LENGTH_STRUCT.size)
    )
    body, buffer_sizes = pickle.loads(_receive_bytes(connection, header_length))
    return pickle.loads(body, buffers=[_receive_bytes(connection, size) for size in buffer_sizes])


class RemoteSession:
    """An `InferenceSession` that connects to the server whose socket is in `directory`.

    A background thread sends the batches, so that the caller can continue to decode frames.
    """

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._connection = socket.socket(socket.AF_UNIX)
        self._send_executor = ThreadPoolExecutor(1)
        self._pending_futures = deque(
            [
                self._send_executor.submit(
                    self._connection.connect, str(directory / _SOCKET_FILE_NAME)
                )
            ]
        )

    @contextmanager
    def _report_server_exit(self) -> Iterator[None]:
        """Convert a socket OSError to an UnavailableError with the last line of the server's log.

        The scoring pipeline would report an OSError as a data error of the prediction.
        """
        try:
            yield
        except OSError:
            log_text = (self._directory / _LOG_FILE_NAME).read_text(errors="replace")
            last_line = log_text.strip().rpartition("\n")[2][:300] or "no output"
            raise UnavailableError(
                f"the inference server process has exited ({last_line}). If it was out of memory, "
                "reduce --workers; --workers 1 runs the networks in the main process"
            ) from None

    def submit_batch(self, batch: FrameBatch) -> None:
        self._pending_futures.append(
            self._send_executor.submit(_send_message, self._connection, batch)
        )
        reference_byte_count = sum(frame.nbytes for frame in batch.reference)
        max_pending_count = max(
            1, MAX_PENDING_BYTES // (reference_byte_count * (1 + len(batch.predictions)))
        )
        with self._report_server_exit():
            while len(self._pending_futures) > max_pending_count:
                self._pending_futures.popleft().result()

    def collect_values(self) -> FrameValues:
        with self._report_server_exit():
            while self._pending_futures:
                self._pending_futures.popleft().result()
            _send_message(self._connection, None)
            reply: _Reply = _receive_message(self._connection)
        for notification in reply.notifications:
            notify_user(notification)
        if reply.error is not None:
            raise reply.error
        return reply.values

    def close(self) -> None:
        with suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)  # interrupts a blocked send
        self._send_executor.shutdown(cancel_futures=True)
        self._connection.close()


@contextmanager
def start_server(
    loaders: Mapping[str, NetworkLoader], device: str, environment: Mapping[str, str]
) -> Iterator[Callable[[], InferenceSession]]:
    """Start a server process asynchronously. Kill it when the context exits, to free GPU memory.

    Args:
        loaders: Maps each metric name to a picklable function that loads the metric's network.
        device: A value of --device.
        environment: Environment variables that the server gets in addition to `os.environ`.

    Yields:
        A picklable function that opens a session, in any process on this machine.
    """
    pickled_configuration = pickle.dumps(sys.path) + pickle.dumps((dict(loaders), device))
    is_path_short = len(os.fsencode(tempfile.gettempdir())) <= _MAX_TEMPORARY_PATH_BYTES
    with tempfile.TemporaryDirectory(
        prefix="blenderobj-", dir=None if is_path_short else "/tmp"
    ) as directory_path:
        directory = Path(directory_path)
        with (
            socket.socket(socket.AF_UNIX) as listener,
            open(directory / _LOG_FILE_NAME, "wb") as log_file,
        ):
            listener.bind(str(directory / _SOCKET_FILE_NAME))
            listener.listen(socket.SOMAXCONN)
            process = subprocess.Popen(
                [sys.executable, "-c", _BOOTSTRAP_CODE, str(listener.fileno())],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=log_file,
                stderr=log_file,
                pass_fds=[listener.fileno()],
                env={**os.environ, **environment},
            )
        with process:
            try:
                assert process.stdin
                with suppress(
                    BrokenPipeError
                ):  # if the server exited, the first session reports it
                    process.stdin.write(pickled_configuration)
                yield partial(RemoteSession, directory)
            finally:
                process.kill()


class _Server:
    """The inference server, which receives batches in one thread for each connection.

    A single device thread runs every batch, because torch caches cuDNN handles and plans per
    thread.
    """

    def __init__(self, loaders: Mapping[str, NetworkLoader], device: str) -> None:
        self._notifications: list[str] = []
        self._device_executor = ThreadPoolExecutor(1)
        self._engine_future: Future[InferenceEngine] = self._device_executor.submit(
            self._load_engine, loaders, device
        )

    def _load_engine(self, loaders: Mapping[str, NetworkLoader], device: str) -> InferenceEngine:
        """Load the networks of `loaders` onto `device`, and record user messages for the replies."""

        def record_notification(progress_event: int | str) -> None:
            if isinstance(progress_event, str):
                self._notifications.append(progress_event)

        task = WorkerTask(index=0, call=partial(InferenceEngine, loaders, device), step_count=0)
        _, engine, error = task.run(record_notification)
        if error is not None:
            raise error
        return engine

    def _run_in_device_thread(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return self._device_executor.submit(function, *arguments).result()

    def serve_connection(self, connection: socket.socket) -> None:
        """Run batches until the client sends None, then reply. A client may disconnect earlier."""
        batches = iter(partial(_receive_message, connection), None)
        with connection, suppress(ConnectionError):
            try:
                session = LocalSession(self._engine_future.result(), self._run_in_device_thread)
                for batch in batches:
                    session.submit_batch(batch)
                reply = _Reply(session.collect_values(), None, self._notifications)
            except Exception as error:
                deque(batches, maxlen=0)  # the client reads only after it has sent all batches
                _, _, picklable_error = make_outcome_picklable((0, None, error))
                reply = _Reply({}, picklable_error, self._notifications)
            _send_message(connection, reply)


def _exit_when_parent_exits() -> None:
    """Exit this process at EOF on standard input, which occurs when the parent process exits."""
    while os.read(0, 1):
        pass
    os._exit(0)


def main() -> None:
    """Serve on the listening socket whose descriptor is `sys.argv[1]`, until the parent exits."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles SIGINT and kills the server
    listener = socket.socket(fileno=int(sys.argv[1]))
    listener.set_inheritable(False)
    sys.path[:] = pickle.load(sys.stdin.buffer)
    loaders, device = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_exit_when_parent_exits, daemon=True).start()
    server = _Server(loaders, device)
    while True:
        connection, _ = listener.accept()
        threading.Thread(target=server.serve_connection, args=[connection], daemon=True).start()
