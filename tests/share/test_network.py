"""Test `fetch` against a web server and a fake hub on loopback: TLS, credentials and retries."""

import base64
import os
import shutil
import signal
import ssl
import subprocess
import time

import pytest

from tests import killing
from tests.prerequisites import require_program
from tests.share.assertions import assert_same_dataset
from tests.share.http_server import serve_directory

pytestmark = pytest.mark.slow

CERTIFICATE_VARIABLES = ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE", "SSL_CERT_DIR")
HUB_URL = "hf://datasets/lab/bench@release%2Fv1/packs/small"


@pytest.fixture
def certificate_path(tmp_path, monkeypatch):
    """A PEM file with a key and a self-signed certificate for 127.0.0.1, which is not trusted."""
    for name in CERTIFICATE_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    path = tmp_path / "certificate.pem"
    options = (
        "req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -subj /CN=test "
        "-addext subjectAltName=IP:127.0.0.1 -keyout - -out -"
    )
    command = [require_program("openssl"), *options.split()]
    path.write_bytes(subprocess.run(command, capture_output=True, check=True).stdout)
    return path


@pytest.fixture
def tls_context(certificate_path):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate_path)
    return context


@pytest.fixture
def default_netrc(tmp_path, monkeypatch):
    """Set $NETRC to a file whose `default` entry matches every host."""
    (tmp_path / "netrc").write_text("default login anonymous password me@example.org\n")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))


@pytest.fixture
def hub_directory(pack_directory, tmp_path):
    """A directory that has the pack at the URL path of `HUB_URL`."""
    pytest.importorskip("huggingface_hub")
    pack_path = "datasets/lab/bench/resolve/release/v1/packs/small"
    shutil.copytree(pack_directory, tmp_path / "hub" / pack_path)
    return tmp_path / "hub"


def start_fetch(source, server, tmp_path):
    """Start `fetch` from `source` into `tmp_path / "dataset"`, with `server` as the hub."""
    environment = os.environ | {
        "HF_ENDPOINT": server.url,
        "HF_HOME": str(tmp_path / "hf_home"),
        "HF_TOKEN": "hf_fake_token",
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }
    return killing.start_cli(
        "fetch", source, "--output-root", tmp_path / "dataset", env=environment
    )


@pytest.mark.usefixtures("default_netrc")
def test_hub_fetch_uses_certificate_file_token_revision_and_rate_limit(
    hub_directory, certificate_path, tls_context, dataset_root, tmp_path, monkeypatch
):
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate_path))
    rate_limit_response = 429, {"RateLimit": '"resolvers";r=0;t=0'}
    with serve_directory(
        hub_directory,
        tls_context=tls_context,
        archive_errors=[rate_limit_response],
        max_range_bytes=200_000,
    ) as server:
        stdout, stderr = start_fetch(HUB_URL, server, tmp_path).communicate()
    assert b"42 cases" in stdout, stderr
    assert b"Rate limited. Waiting" in stderr
    assert all("/resolve/release%2Fv1/packs/small/" in path for path in server.request_paths)
    assert {headers["Authorization"] for headers in server.request_headers} == {
        "Bearer hf_fake_token"
    }
    assert_same_dataset(tmp_path / "dataset", dataset_root)


def test_hub_url_without_owner_is_a_usage_error(cli, tmp_path):
    pytest.importorskip("huggingface_hub")
    stderr = cli("fetch", "hf://bench", "--output-root", tmp_path / "new", status=2).err
    assert "hf://datasets/OWNER/NAME" in stderr and not (tmp_path / "new").exists()


@pytest.mark.parametrize("uses_hub", [False, True])
def test_long_retry_after_is_reported_and_can_be_interrupted(
    request, pack_directory, tmp_path, uses_hub
):
    directory = request.getfixturevalue("hub_directory") if uses_hub else pack_directory
    with (
        serve_directory(directory, archive_errors=[(429, {"Retry-After": 3600})]) as server,
        start_fetch(HUB_URL if uses_hub else server.url, server, tmp_path) as process,
    ):
        try:
            assert any(b"in 3600 s" in line or b"Waiting 3601" in line for line in process.stderr)
            process.send_signal(signal.SIGINT)
            assert process.wait(timeout=60) == 130
        finally:
            process.kill()


def test_web_fetch_waits_for_each_retry_after(cli, pack_directory, tmp_path, monkeypatch):
    delays_s = []
    monkeypatch.setattr(time, "sleep", delays_s.append)
    errors = [(429, {"Retry-After": 30})] * 5
    with serve_directory(pack_directory, archive_errors=errors) as server:
        result = cli("fetch", server.url, "--output-root", tmp_path, "--subset", "view_only")
    assert delays_s == [30] * 5 and "HTTP 429; retrying in 30 s" in result.err


def test_web_fetch_trusts_only_certificates_in_ssl_cert_file(
    cli, pack_directory, certificate_path, tls_context, tmp_path, monkeypatch
):
    with serve_directory(pack_directory, tls_context=tls_context) as server:
        arguments = "fetch", server.url, "--output-root", tmp_path / "out", "--subset", "view_only"
        assert "set SSL_CERT_FILE" in cli(*arguments, status=1).err
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate_path))
        assert "6 of 42 cases" in cli(*arguments).out


@pytest.mark.usefixtures("default_netrc")
def test_url_credentials_take_precedence_over_netrc(cli, pack_directory, tmp_path):
    with serve_directory(pack_directory) as server:
        url = server.url.replace("//", "//me:secret@")
        cli("fetch", url, "--output-root", tmp_path / "dataset", "--subset", "view_only")
    assert {headers["Authorization"] for headers in server.request_headers} == {
        f"Basic {base64.b64encode(b'me:secret').decode()}"
    }


@pytest.mark.parametrize("limit_name", ["max_range_bytes", "max_body_bytes"])
def test_fetch_requests_remainder_of_short_or_interrupted_range(
    cli, pack_directory, dataset_root, tmp_path, limit_name
):
    with serve_directory(pack_directory, **{limit_name: 100_000}) as server:
        cli("fetch", server.url, "--output-root", tmp_path)
    assert server.request_paths.count("/archives/scene_000.tar") > 1
    assert_same_dataset(tmp_path, dataset_root)


def test_fetch_reports_truncated_archive_on_server(cli, pack_copy, tmp_path):
    os.truncate(pack_copy / "archives/scene_001.tar", 50_000)
    with serve_directory(pack_copy) as server:
        stderr = cli("fetch", server.url, "--output-root", tmp_path / "dataset", status=1).err
    assert "scene_001.tar: ends within" in stderr
