"""Define annotated types for command options, and convert the arguments of the Python API.

A command declares its options once, as a dataclass that the command line and the API both use.
"""

import inspect
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any

from tyro.conf import arg

from .errors import UsageError
from .formatting import format_list

PathLike = str | os.PathLike[str]


def describe_option(
    metavar: str | None = None, default_text: str = "", help: str | None = None
) -> Any:
    """Return the tyro annotation that sets an option's `metavar` and `help` text.

    `--help` prints `default_text` as the option's default, unless `default_text` is empty.
    """
    default_hint = f"(default: {default_text})" if default_text else ""
    return arg(metavar=metavar, help=help, help_behavior_hint=default_hint)


def parse_keyword_options[Options: Any](
    options_class: type[Options], keyword_arguments: Mapping[str, Any], function: Callable[..., Any]
) -> Options:
    """Construct the dataclass `options_class` from the extra `keyword_arguments` of `function`.

    The error for an unknown name also lists the optional parameters that `function` declares.
    """
    option_names = [field.name for field in fields(options_class)]
    if unknown_names := [name for name in keyword_arguments if name not in option_names]:
        parameters = inspect.signature(function).parameters.values()
        declared_names = [
            parameter.name for parameter in parameters if parameter.default is not parameter.empty
        ]
        valid_names_text = ", ".join([*declared_names, *option_names])
        raise UsageError(
            f"unknown option {format_list(unknown_names)} (valid options: {valid_names_text})"
        )
    return options_class(**keyword_arguments)


def convert_to_path(value: object, parameter_name: str, type_description: str = "a path") -> Path:
    """Convert the Python API argument `value` to a Path, or raise a UsageError.

    The error message reads "<parameter_name> must be <type_description>".
    """
    if not isinstance(value, str | os.PathLike):
        raise UsageError(f"{parameter_name} must be {type_description}, not {type(value).__name__}")
    return Path(value)


def convert_to_paths(
    value: object, parameter_name: str, type_description: str = "a path or a list of paths"
) -> list[Path]:
    """Convert `value`, which is one path or an iterable of paths, to a list of Paths.

    Any other value raises the UsageError "<parameter_name> must be <type_description>".
    """
    if isinstance(value, str | os.PathLike) or not isinstance(value, Iterable):
        return [convert_to_path(value, parameter_name, type_description)]
    return [convert_to_path(item, parameter_name, type_description) for item in value]


def parse_size(text: str, option_name: str) -> tuple[int, int]:
    """Parse `text` as WIDTHxHEIGHT, and return (width, height).

    A malformed `text` raises a UsageError that names the option `option_name`.
    """
    match = re.fullmatch(r"(\d{1,6})[xX×](\d{1,6})", text.strip())
    if not match:
        raise UsageError(f"{option_name} must be WIDTHxHEIGHT, such as 560x336, not {text!r}")
    return int(match[1]), int(match[2])


FileArgument = Annotated[Path, arg(metavar="FILE")]
DirectoryArgument = Annotated[Path, arg(metavar="DIR")]
OptionalFileArgument = Annotated[Path | None, describe_option("FILE")]
OptionalDirectoryArgument = Annotated[Path | None, describe_option("DIR")]
SizeArgument = Annotated[str, arg(metavar="WxH")]
ModelNameArgument = Annotated[str, arg(metavar="ID_OR_DIR")]
SubsetArgument = Annotated[
    str | None,
    describe_option(
        "NAME", "all cases", "Use only this subset, such as mini, view_only, street or pan_left."
    ),
]
FrameStepArgument = Annotated[
    int,
    describe_option(
        "K", help="Use every Kth frame of source and target, for models that output fewer frames."
    ),
]
SymlinkRootArgument = Annotated[
    Path | None,
    describe_option(
        "DIR", help="A directory outside the dataset that its symlinks may point into."
    ),
]
DeviceArgument = Annotated[
    str, describe_option("DEVICE", "every GPU, or else the CPU", "cpu, cuda, cuda:N or mps.")
]
