"""Locate the user's cache directory."""

import os
import tempfile
from contextlib import suppress
from pathlib import Path


def get_cache_directory() -> Path:
    """Return a writable directory for recomputable results. It is outside every dataset."""
    from platformdirs import user_cache_path

    directory = Path(os.environ.get("BLENDEROBJ_CACHE") or user_cache_path("blenderobj_eval"))
    with suppress(OSError):
        directory.mkdir(parents=True, exist_ok=True)
    if not os.access(directory, os.W_OK):  # compute nodes often mount $HOME read-only
        directory = Path(tempfile.mkdtemp(prefix="blenderobj-cache-"))
        os.environ["BLENDEROBJ_CACHE"] = str(directory)
        os.environ.setdefault("NUMBA_CACHE_DIR", str(directory))
    return directory.absolute()
