"""Lock files across processes."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..errors import DataError


@contextmanager
def acquire_file_lock(path: Path) -> Iterator[None]:
    """Hold an exclusive lock on `path`, blocking until it is free. Process exit releases it."""
    from filelock import FileLock

    path.parent.mkdir(parents=True, exist_ok=True)
    if path.is_symlink():
        raise DataError(path, "a lock file must not be a symlink; delete the symlink")
    with FileLock(path):
        yield
