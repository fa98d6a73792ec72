import pytest

from blenderobj_eval.report.figures import plotting
from tests.prerequisites import require_program
from tests.report import paired_videos


@pytest.fixture(scope="module")
def browser():
    playwright_api = pytest.importorskip("playwright.sync_api")
    chromium_path = require_program("chromium", "chromium-browser")
    with playwright_api.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium_path)


@pytest.fixture(scope="session")
def plain_project_directory(tmp_path_factory):
    return paired_videos.write_plain_project(tmp_path_factory.mktemp("plain"))


@pytest.fixture(scope="session")
def mixed_project_directory(tmp_path_factory):
    return paired_videos.write_mixed_project(tmp_path_factory.mktemp("mixed"))


@pytest.fixture
def disabled_plots(monkeypatch):
    """Patch `build_plots` to return no plots, since they dominate a small report's run time."""
    monkeypatch.setattr(plotting, "build_plots", lambda leaderboard: [])
