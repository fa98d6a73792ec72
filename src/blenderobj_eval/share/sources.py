"""Read the files of a pack from a local directory, an HTTP server or the Hugging Face hub."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Protocol
from urllib.parse import quote, urlsplit, urlunsplit

from ..errors import DataError, UsageError, require_extra
from ..storage import bounded_io
from . import http_clients
from .http_stream import HttpStream


class ByteStream(Protocol):
    """An open file of a pack, or a byte range of it."""

    @property
    def is_ranged(self) -> bool:
        """False if the stream continues beyond the requested range."""

    def read(self, size: int, /) -> bytes:
        """Return at most `size` bytes, or b"" at the end of the stream."""


class PackSource(Protocol):
    """The location of a pack. Each `relative_path` is relative to the pack's root."""

    def format_location(self, relative_path: str) -> str:
        """Return the path or URL of `relative_path`, for messages."""

    def open_file(
        self, relative_path: str, byte_range: range | None = None
    ) -> AbstractContextManager[ByteStream]:
        """Open the file at `relative_path` for reading, at `byte_range.start` or else at 0."""


@dataclass
class _FileStream:
    read: Callable[[int], bytes]
    is_ranged: bool = True


@dataclass(frozen=True)
class _DirectorySource:
    root: Path

    def format_location(self, relative_path: str) -> str:
        return str(self.root / relative_path)

    @contextmanager
    def open_file(
        self, relative_path: str, byte_range: range | None = None
    ) -> Iterator[ByteStream]:
        with bounded_io.open_regular_file(self.root / relative_path) as file:
            file.seek(min(byte_range.start, os.fstat(file.fileno()).st_size) if byte_range else 0)
            yield _FileStream(file.read)


@dataclass(frozen=True)
class _HttpSource:
    build_url: Callable[[str], str]  # this function maps a relative path to its URL
    client: http_clients.HttpClient

    def format_location(self, relative_path: str) -> str:
        return http_clients.redact_url(self.build_url(relative_path))

    def open_file(
        self, relative_path: str, byte_range: range | None = None
    ) -> AbstractContextManager[ByteStream]:
        return closing(HttpStream(self.client, self.build_url(relative_path), byte_range))


def _create_hub_source(url: str) -> _HttpSource:
    """Return the source for the `hf://` URL `url`, in which `datasets/` is optional."""
    require_extra("hub", "huggingface_hub")
    from huggingface_hub import hf_hub_url, parse_hf_uri

    try:
        hub_uri = parse_hf_uri(
            "hf://datasets/" + url.removeprefix("hf://").removeprefix("datasets/")
        )
    except ValueError as error:
        raise UsageError(
            f"a SOURCE on the hub must be hf://datasets/OWNER/NAME, not {url} ({error})"
        ) from None
    build_url = partial(
        hf_hub_url,
        hub_uri.id,
        subfolder=hub_uri.path_in_repo,
        repo_type="dataset",
        revision=hub_uri.revision,
    )
    return _HttpSource(build_url, http_clients.open_hub_response)


def resolve_source(
    location: str, index_file_name: str, notify: Callable[[str], None] = lambda message: None
) -> PackSource:
    """Return the `PackSource` for `location`, which is a local path or a URL.

    `location` refers to the pack's root directory, or to the file `index_file_name` in it. `notify`
    receives a message before a request to a web server is retried.
    """
    if location.startswith("hf://"):
        return _create_hub_source(location.removesuffix(f"/{index_file_name}").rstrip("/"))
    if "://" not in location:
        local_path = Path(location)
        directory = local_path.parent if local_path.name == index_file_name else local_path
        if not os.path.lexists(directory / index_file_name):
            raise DataError(
                directory,
                f"is not a pack, since it has no {index_file_name}; "
                "pass the output directory of `blenderobj pack`",
            )
        return _DirectorySource(directory)
    try:
        scheme, authority, url_path, query, _ = urlsplit(location)
    except ValueError:
        scheme = ""
    if scheme not in ("http", "https"):
        raise UsageError(
            f"SOURCE must be a directory, an http(s) URL or hf://datasets/OWNER/NAME, not {location}"
        )
    base_path = url_path.removesuffix(f"/{index_file_name}").rstrip("/")

    def build_url(relative_path: str) -> str:
        return urlunsplit((scheme, authority, f"{base_path}/{quote(relative_path)}", query, ""))

    return _HttpSource(build_url, partial(http_clients.open_web_response, notify))
