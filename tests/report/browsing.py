"""Open a report in Chromium, from disk or from Python's HTTP server."""

import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

BROWSER_TIMEOUT_MS = 20_000
GROUND_TRUTH_CANVAS_SELECTOR = "canvas[aria-label='ground truth']"


class _SilentRequestHandler(SimpleHTTPRequestHandler):
    def log_message(self, *arguments):
        pass


@contextmanager
def serve_directory(directory):
    """Serve `directory` over HTTP on the loopback interface, and yield its URL.

    Like `python -m http.server`, the server ignores Range headers.
    """
    handler_factory = partial(_SilentRequestHandler, directory=directory)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler_factory) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@contextmanager
def open_page(browser, base_url, fragment="", viewport_width=1280, is_strict=True):
    """Open the report at `base_url` with the URL fragment `fragment`, and yield the page.

    On exit, the test fails if there was a script error, a dialog or a request outside `base_url`.
    If `is_strict` is true, a console message or a failed request also fails the test.
    """
    page, errors = browser.new_page(viewport={"width": viewport_width, "height": 900}), []

    def check_request_url(request):
        if not request.url.removeprefix("blob:").startswith(base_url):
            errors.append(request.url)

    def record_failed_request(request):
        if "ABORTED" not in request.failure:
            errors.append(request.url)

    page.set_default_timeout(BROWSER_TIMEOUT_MS)
    page.on("pageerror", lambda error: errors.append(error))
    page.on("dialog", lambda dialog: errors.append(dialog))
    page.on("request", check_request_url)
    if is_strict:
        page.on("console", lambda message: errors.append(message))
        page.on("requestfailed", record_failed_request)
    page.goto(f"{base_url}/index.html#{fragment}")
    yield page
    page.close()
    assert not errors


def list_case_ids(page):
    """Return the case ids in the case list of the Cases tab, in display order."""
    return page.eval_on_selector_all("#case-list a", "links => links.map(link => link.title)")
