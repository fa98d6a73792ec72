"""Skip a test that lacks a download or a system package, except in CI, where it fails."""

import os
import shutil

import pytest


def skip_unless_ci(reason):
    """Skip the test with `reason`, or fail it if $CI is set."""
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)


def require_program(*names):
    """Return the path of the first program in `names` that is on PATH.

    If none is found, the test is skipped, or fails in CI.
    """
    paths = filter(None, map(shutil.which, names))
    return next(paths, None) or skip_unless_ci(f"needs {names[0]} on PATH")


def require_skimage_metrics():
    """Return the module `skimage.metrics`, or skip the test if it is not installed.

    scikit-image has no wheel for the newest Python version.
    """
    return pytest.importorskip("skimage.metrics")
