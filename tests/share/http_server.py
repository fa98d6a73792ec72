"""Serve a directory over HTTP on loopback, and count the bytes that are sent."""

import re
import ssl
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote


@dataclass
class ServerState:
    """The settings and request statistics of a running `serve_directory` server."""

    directory: Path
    supports_ranges: bool = True
    byte_limit: float = float("inf")  # Responses are truncated once `sent_bytes` reaches this.
    max_range_bytes: int | None = None  # A 206 response has at most this many bytes.
    max_body_bytes: float = float("inf")  # Each connection is closed after this many bytes.
    # The (status, headers) of the next responses for a file under `archives/`.
    archive_errors: list = field(default_factory=list)
    tls_context: ssl.SSLContext | None = None
    url: str = ""
    request_paths: list = field(default_factory=list)
    sent_bytes: int = 0
    request_headers: list = field(default_factory=list)


@contextmanager
def serve_directory(directory, **state_fields):
    """Serve `directory` over HTTP on loopback, and yield the server's mutable `ServerState`.

    `state_fields` sets initial fields of the state, such as `supports_ranges` or `byte_limit`.
    """
    state = ServerState(Path(directory), **state_fields)

    class RequestHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            """Send the requested file or byte range, truncated according to `state.byte_limit`."""
            state.request_headers.append(self.headers)
            state.request_paths.append(self.path)
            path = state.directory / unquote(self.path[1:])
            if not path.is_file():
                return self.send_error(404)
            if "/archives/" in self.path and state.archive_errors:
                status, headers = state.archive_errors.pop(0)
                self.send_response(status)
                for name, value in (headers | {"Content-Length": 0}).items():
                    self.send_header(name, value)
                return self.end_headers()
            range_match = None
            if state.supports_ranges:
                range_match = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")
            byte_range = range(path.stat().st_size)
            if range_match:
                byte_range = byte_range[int(range_match[1]) : int(range_match[2]) + 1]
                byte_range = byte_range[: state.max_range_bytes]
                if not byte_range:
                    return self.send_error(416)
            self.send_response(206 if range_match else 200)
            if range_match:
                content_range = f"bytes {byte_range[0]}-{byte_range[-1]}/{path.stat().st_size}"
                self.send_header("Content-Range", content_range)
            self.send_header("Content-Length", len(byte_range))
            self.end_headers()
            max_byte_count = min(state.max_body_bytes, state.byte_limit - state.sent_bytes)
            byte_count = int(max(0, min(len(byte_range), max_byte_count)))
            state.sent_bytes += byte_count
            with suppress(ConnectionError), open(path, "rb") as file:
                if byte_count:
                    self.connection.sendfile(file, byte_range.start, byte_count)

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), RequestHandler) as server:
        scheme = "https" if state.tls_context else "http"
        if state.tls_context:
            server.socket = state.tls_context.wrap_socket(server.socket, server_side=True)
        state.url = f"{scheme}://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield state
        finally:
            server.shutdown()
