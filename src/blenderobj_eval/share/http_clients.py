"""Send GET requests to a web server with `requests`, or to the hub with the hub's own client."""

import os
import ssl
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any
from urllib.parse import urlsplit, urlunsplit

from ..errors import DataError

_TIMEOUT_S = 60
_MAX_CHUNK_SIZE_BYTES = 1 << 20
_MAX_STATUS_RETRY_COUNT = 5
_MAX_CONNECTION_RETRY_COUNT = 2
_RETRY_BACKOFF_FACTOR_S = 1
_RETRYABLE_STATUS_CODES = (408, 429, 500, 502, 503, 504)
# The first of these variables that is set locates the trusted certificates of a web server.
_CERTIFICATE_VARIABLES = ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE", "SSL_CERT_DIR")


@dataclass(frozen=True)
class HttpResponse:
    status_code: int
    reason: str
    content_range: str  # the Content-Range header, or "" if there is none
    chunks: Iterator[bytes]  # the body


# A client takes a URL and the request headers. It raises a DataError if the transfer fails.
HttpClient = Callable[[str, Mapping[str, str]], AbstractContextManager[HttpResponse]]


def redact_url(url: str) -> str:
    """Return `url` without its user info and query, which may contain a password or signature."""
    scheme, authority, path, *_ = urlsplit(url)
    return urlunsplit((scheme, authority.rpartition("@")[2], path, "", ""))


def _create_transfer_error(url: str, error: BaseException) -> DataError:
    """Return the DataError for the client's exception `error`, whose text may contain secrets."""
    cause: BaseException | None = error
    while cause and not isinstance(cause, ssl.SSLCertVerificationError):
        cause = cause.__cause__ or cause.__context__
    if isinstance(cause, ssl.SSLCertVerificationError):
        return DataError(
            redact_url(url),
            f"the server's certificate is not trusted ({cause.verify_message}); "
            "set SSL_CERT_FILE to a PEM file with its certificate authority",
        )
    return DataError(
        redact_url(url),
        f"the download failed ({type(error).__name__}); check SOURCE and the network "
        "connection, and run the same command to resume",
    )


def _create_retry_policy(url: str, notify: Callable[[str], None]) -> Any:
    """Return a `urllib3.Retry` that passes a message to `notify` before it retries a status."""
    import urllib3

    class NotifyingRetry(urllib3.Retry):
        def sleep(self, response: urllib3.BaseHTTPResponse | None = None) -> None:
            if response is not None:
                delay_s = self.get_retry_after(response) or self.get_backoff_time()
                notify(
                    f"{redact_url(url)}: the server returned HTTP {response.status}; "
                    f"retrying in {delay_s:.0f} s"
                )
            super().sleep(response)

    return NotifyingRetry(
        total=_MAX_STATUS_RETRY_COUNT,
        connect=_MAX_CONNECTION_RETRY_COUNT,
        read=_MAX_CONNECTION_RETRY_COUNT,
        other=0,
        backoff_factor=_RETRY_BACKOFF_FACTOR_S,
        status_forcelist=_RETRYABLE_STATUS_CODES,
        raise_on_status=False,
    )


@contextmanager
def open_web_response(
    notify: Callable[[str], None], url: str, headers: Mapping[str, str]
) -> Iterator[HttpResponse]:
    """Request `url` from a web server. `notify` receives a message before each retry."""
    import requests
    import urllib3

    url_credentials = requests.utils.get_auth_from_url(url)
    certificates_path = next(filter(None, map(os.environ.get, _CERTIFICATE_VARIABLES)), None)
    adapter = requests.adapters.HTTPAdapter(max_retries=_create_retry_policy(url, notify))
    try:
        with requests.Session() as session:
            for scheme in ("http://", "https://"):
                session.mount(scheme, adapter)
            with session.get(
                url,
                headers=headers,
                # Without `auth`, an entry in .netrc takes precedence over the URL's credentials.
                auth=url_credentials if any(url_credentials) else None,
                verify=certificates_path or True,
                stream=True,
                timeout=_TIMEOUT_S,
            ) as response:
                read_chunk = partial(response.raw.read1, _MAX_CHUNK_SIZE_BYTES, decode_content=True)
                yield HttpResponse(
                    response.status_code,
                    response.reason,
                    response.headers.get("Content-Range", ""),
                    iter(read_chunk, b""),
                )
    except (requests.RequestException, urllib3.exceptions.HTTPError) as error:
        raise _create_transfer_error(url, error) from None


@contextmanager
def open_hub_response(url: str, headers: Mapping[str, str]) -> Iterator[HttpResponse]:
    """Request `url` with the hub's client, which handles tokens, certificates and rate limits."""
    import httpx2
    from huggingface_hub.errors import HfHubHTTPError
    from huggingface_hub.utils import build_hf_headers, http_stream_backoff  # type: ignore[attr-defined]

    try:
        with http_stream_backoff(
            "GET",
            url,
            headers=build_hf_headers() | dict(headers),
            timeout=_TIMEOUT_S,
            # Retrying a ConnectError would close the session that the other threads are using.
            retry_on_exceptions=(
                httpx2.TimeoutException,
                httpx2.ReadError,
                httpx2.RemoteProtocolError,
            ),
        ) as response:
            yield HttpResponse(
                response.status_code,
                response.reason_phrase,
                response.headers.get("Content-Range", ""),
                response.iter_bytes(),
            )
    except HfHubHTTPError as error:
        raise DataError(
            redact_url(url),
            f"the hub returned HTTP {error.response.status_code} after every retry; "
            "run the same command later to resume",
        ) from None
    except httpx2.HTTPError as error:
        raise _create_transfer_error(url, error) from None
