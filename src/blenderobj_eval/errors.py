"""Define the errors that a user can fix. Each message names the file, the cause and the fix."""

import importlib.util
import os
import sys
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from errno import EDQUOT, EFBIG, ENOSPC, EROFS

from .formatting import format_error_list, format_list

# A traceback frame whose file name has none of these prefixes is in the user's code.
_INTERNAL_FRAME_PREFIXES = os.path.dirname(__file__), "<frozen", os.path.dirname(importlib.__file__)
_MAX_USER_EXCEPTION_MESSAGE_LENGTH = 300
_UNWRITABLE_STORAGE_ERRNOS = ENOSPC, EDQUOT, EROFS, EFBIG
# These extras have builds only for the listed Python versions.
_PYTHON_VERSIONS_BY_EXTRA = {"render": ("3.13",), "ray": ("3.13", "3.14")}


class BlenderObjError(Exception):
    """The base class of every expected error. The command line prints it without a traceback.

    Attributes:
        exit_status: The exit status of a command that fails with this error.
    """

    exit_status = 1


class DataError(BlenderObjError):
    """A file is missing, corrupt or inconsistent.

    `path` identifies the file, or is None if the file is unknown. `cause` describes the error.
    """

    def __init__(self, path: object, cause: str) -> None:
        self.item_error = ItemError("" if path is None else str(path), cause)
        super().__init__(self.item_error.path, cause)

    def __str__(self) -> str:
        return str(self.item_error)


class FormatError(DataError):
    """A file is valid JSON, but does not match the expected schema."""


class UsageError(BlenderObjError):
    """The options contradict each other or are out of range."""

    exit_status = 2


class UnavailableError(BlenderObjError):
    """A required resource is unavailable, which aborts the command.

    The resource is an optional dependency, model weights, a compute device or memory.
    """


@dataclass(frozen=True, order=True)
class ItemError:
    """A data error in one item of a batch, recorded so that the other items can be processed.

    `raise_if_errors` raises the recorded errors together.
    """

    path: str  # "" if the path is unknown
    cause: str

    def __str__(self) -> str:
        return f"{self.path}: {self.cause}" if self.path else self.cause

    @classmethod
    def from_exception(cls, error: BaseException, default_path: object = "") -> "ItemError":
        """Convert `error` to an ItemError, using `default_path` if `error` has no path."""
        if isinstance(error, DataError):
            return cls(error.item_error.path or str(default_path), error.item_error.cause)
        if isinstance(error, OSError) and error.strerror:
            return cls(str(error.filename or default_path), error.strerror)
        return cls(str(default_path), str(error))


def is_data_error(error: BaseException) -> bool:
    """Return whether `error` concerns a single item, so that a batch can continue after it.

    This is True for a DataError, and for an OSError unless the storage is full or read-only.
    """
    if isinstance(error, OSError):
        return error.errno not in _UNWRITABLE_STORAGE_ERRNOS
    return isinstance(error, DataError)


@contextmanager
def collect_errors(errors: list[ItemError], default_path: object = "") -> Iterator[None]:
    """Suppress a data error in the block, and append it to `errors`.

    An error that has no path is recorded under `default_path`.
    """
    try:
        yield
    except Exception as error:
        if not is_data_error(error):
            raise
        errors.append(ItemError.from_exception(error, default_path))


def raise_if_errors(heading: str, errors: Iterable[object]) -> None:
    """Raise one DataError that lists `errors` under `heading`, unless `errors` is empty."""
    if error_list := list(errors):
        raise DataError(None, format_error_list(heading, error_list))


def format_user_exception(error: BaseException) -> str:
    """Format `error` as one line, with the location of its outermost stack frame in user code."""
    message = " ".join(str(error).split())[:_MAX_USER_EXCEPTION_MESSAGE_LENGTH]
    summary = f"{type(error).__name__}: {message}"
    for frame in traceback.extract_tb(error.__traceback__):
        if not frame.filename.startswith(_INTERNAL_FRAME_PREFIXES):
            return f"{summary}, at {frame.filename}, line {frame.lineno}"
    return summary


def require_extra(extra_name: str, *module_names: str) -> None:
    """Check that all `module_names` are installed.

    Raises:
        UnavailableError: A module is missing. The message tells the user to install the package
            extra `extra_name`.
    """
    missing_module_names = [name for name in module_names if importlib.util.find_spec(name) is None]
    if not missing_module_names:
        return
    verb = "is" if len(missing_module_names) == 1 else "are"
    message = (
        f"{', '.join(missing_module_names)} {verb} not installed: in the project's directory, "
        f'run pip install ".[{extra_name}]"'
    )
    current_version = "{}.{}".format(*sys.version_info)
    supported_versions = _PYTHON_VERSIONS_BY_EXTRA.get(extra_name)
    if supported_versions and current_version not in supported_versions:
        message += (
            f" in a venv of Python {' or '.join(supported_versions)}, "
            f"since the current interpreter is Python {current_version}"
        )
    raise UnavailableError(message)


def check_choice(parameter_name: str, value: object, choices: Iterable[object]) -> None:
    """Raise a UsageError that names `parameter_name` unless `value` is one of `choices`."""
    choice_list = list(choices)
    if value not in choice_list:
        raise UsageError(
            f"{parameter_name} must be one of {format_list(choice_list)}, not {value!r}"
        )
