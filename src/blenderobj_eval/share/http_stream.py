"""Read a file or a byte range over HTTP, with as many requests as the server requires."""

import re
from collections.abc import Generator
from http import HTTPStatus

from ..errors import DataError
from .http_clients import HttpClient, HttpResponse, redact_url

_CONTENT_RANGE_PATTERN = re.compile(r"bytes (?P<start>\d{1,20})-")


class HttpStream:
    """A `ByteStream` of the file at `url`, from the start of `byte_range` or else from offset 0.

    A 206 response may contain only a part of the requested range (RFC 9110, section 15.3.7), and a
    connection may fail. In both cases the remainder is requested, while each request adds bytes.
    """

    def __init__(self, client: HttpClient, url: str, byte_range: range | None) -> None:
        self.is_ranged = True
        self._client = client
        self._url = url
        self._offset = byte_range.start if byte_range else 0  # that of the next byte to receive
        self._chunks = (
            self._iter_range_chunks(byte_range.stop) if byte_range else self._iter_body_chunks({})
        )
        self._buffer = memoryview(b"")

    def read(self, size: int, /) -> bytes:
        """Return at most `size` bytes, or b"" at the end of the stream."""
        if not self._buffer:
            self._buffer = memoryview(next(self._chunks, b""))
        data, self._buffer = self._buffer[:size], self._buffer[size:]
        return bytes(data)

    def close(self) -> None:
        self._chunks.close()

    def _get_body_offset(self, response: HttpResponse) -> int:
        """Return the file offset at which the body of `response` starts, or raise a DataError."""
        if response.status_code >= HTTPStatus.BAD_REQUEST:
            raise DataError(
                redact_url(self._url),
                f"the server returned HTTP {response.status_code} {response.reason}; "
                "check SOURCE, and that you have read permission",
            )
        if response.status_code != HTTPStatus.PARTIAL_CONTENT:
            return 0
        match = _CONTENT_RANGE_PATTERN.match(response.content_range)
        body_offset = int(match["start"]) if match else self._offset
        if body_offset > self._offset:
            raise DataError(
                redact_url(self._url),
                f"the server sent a range that starts at byte {body_offset:,}, not at byte "
                f"{self._offset:,}; download the pack with another tool, and fetch that directory",
            )
        return body_offset

    def _iter_body_chunks(self, headers: dict[str, str]) -> Generator[bytes]:
        """Send one request with `headers`, and yield the body's bytes from `_offset` on."""
        with self._client(self._url, headers | {"Accept-Encoding": "identity"}) as response:
            if response.status_code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                return  # the file ends before `_offset`
            chunk_offset = self._get_body_offset(response)
            self.is_ranged = response.status_code == HTTPStatus.PARTIAL_CONTENT
            for chunk in response.chunks:
                new_bytes = chunk[self._offset - chunk_offset :]
                chunk_offset += len(chunk)
                if new_bytes:
                    self._offset = chunk_offset
                    yield new_bytes

    def _iter_range_chunks(self, stop_offset: int) -> Generator[bytes]:
        """Yield the bytes from `_offset` to `stop_offset`, or fewer bytes if the file ends."""
        while self._offset < stop_offset:
            start_offset = self._offset
            try:
                yield from self._iter_body_chunks(
                    {"Range": f"bytes={start_offset}-{stop_offset - 1}"}
                )
            except DataError:
                if self._offset == start_offset or not self.is_ranged:
                    raise
            if self._offset == start_offset or not self.is_ranged:
                return
