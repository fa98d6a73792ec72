"""Define shared fixtures.

Tests must not modify the session-scoped directories. `raw_copy` and `dataset_copy` are writable
copies.
"""

import importlib.util
import os
import shutil
from dataclasses import dataclass

import pytest
from hypothesis import HealthCheck, settings

from blenderobj_eval import cli as cli_module
from blenderobj_eval.builder.convert import convert_renders
from blenderobj_eval.execution.executor import ExecutionConfig
from tests import synthetic

# Some Hub mirrors configure a timeout of years, but the Hub's client overflows beyond 24 days.
if int(os.environ.get("HF_HUB_ETAG_TIMEOUT", 0)) > 86_400:
    os.environ["HF_HUB_ETAG_TIMEOUT"] = "86400"

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=40,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)  # markers must be added before `-m` deselects tests
def pytest_collection_modifyitems(items):
    """Mark the `items` that use a browser, and skip those marked `render` if bpy is missing."""
    has_bpy = importlib.util.find_spec("bpy") is not None
    for item in items:
        if "browser" in item.fixturenames:
            item.add_marker(pytest.mark.browser)
        if item.get_closest_marker("render") and not has_bpy:
            item.add_marker(pytest.mark.skip(reason="needs the render extra"))


@pytest.fixture(scope="session", autouse=True)
def isolated_cache_directory(tmp_path_factory):
    """A temporary $BLENDEROBJ_CACHE, so that tests don't use the user's cache."""
    os.environ["BLENDEROBJ_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def raw_root(tmp_path_factory):
    """Raw renders of two synthetic scenes, with 9 frames at 64×48."""
    return synthetic.write_raw_renders(tmp_path_factory.mktemp("raw"))


@pytest.fixture(scope="session")
def dataset_root(raw_root, tmp_path_factory):
    """The root of a 42-case dataset, built from `raw_root` with the default trajectory pairs."""
    root = tmp_path_factory.mktemp("dataset")
    convert_renders(raw_root, root, execution_config=ExecutionConfig(worker_count=1))
    return root


@pytest.fixture
def raw_copy(raw_root, tmp_path):
    """A writable copy of `raw_root`."""
    return shutil.copytree(raw_root, tmp_path / "raw")


@pytest.fixture
def dataset_copy(dataset_root, tmp_path):
    """A writable copy of `dataset_root`."""
    return shutil.copytree(dataset_root, tmp_path / "dataset")


@dataclass
class CommandResult:
    """The exit status, stdout and stderr of a command."""

    exit_status: int
    out: str
    err: str


@pytest.fixture
def cli(capsys):
    """A function that runs a command in this process, and asserts that it exits with `status`."""

    def run_command(*arguments, status=0):
        actual_status = cli_module.main([str(argument) for argument in arguments])
        result = CommandResult(actual_status, *capsys.readouterr())
        assert result.exit_status == status, result.out + result.err
        return result

    return run_command
