"""Implement the `blenderobj` command. Only the `cli` package prints or exits.

The command `select-pairs` is the function `run_select_pairs`, and so on. tyro derives the flags from
that function's parameter names, and the help text from its docstring. A command's module is imported
only when the command is run, so that `blenderobj --help` is fast.
"""

import difflib
import io
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import NamedTuple

from ..errors import BlenderObjError, ItemError
from ..execution import devices
from ..version import __version__
from . import console

_USAGE_ERROR_EXIT_STATUS = 2
_INTERRUPTED_EXIT_STATUS = 130
_CASE_ID_FLAGS = "--case", "--preview-cases"


class _Command(NamedTuple):
    module_name: str  # a module of this package
    summary: str


_COMMANDS_BY_HEADING = {
    "Try it": {
        "demo": _Command("demo", "render, build, score and report a small benchmark"),
    },
    "Build the benchmark": {
        "render": _Command("building", "render physics scenes in Blender"),
        "caption": _Command("encoding", "describe each scene with a vision-language model"),
        "select-pairs": _Command("pairs", "measure every camera pair by Gaussian splatting"),
        "rank-pairs": _Command("pairs", "select each scene's best pairs"),
        "convert": _Command("building", "convert raw renders to a dataset"),
        "build": _Command("pairs", "select-pairs, rank-pairs and convert in one step"),
        "validate": _Command("building", "check a dataset"),
        "encode": _Command("encoding", "write Wan latents and umT5 embeddings"),
        "poses": _Command("encoding", "express target cameras in an estimator's frame"),
    },
    "Share it": {
        "pack": _Command("sharing", "write a dataset as static files for any web server"),
        "fetch": _Command("sharing", "download a packed dataset, or a subset of it"),
    },
    "Evaluate a model": {
        "export": _Command("exchange", "write a model's inputs"),
        "baseline": _Command("scoring", "write a baseline's predictions"),
        "score": _Command("scoring", "score predictions"),
        "drop": _Command("scoring", "delete runs from a results directory"),
        "report": _Command("reporting", "write a site, tables and figures"),
        "figure": _Command("reporting", "show source, ground truth and runs side by side"),
    },
    "Import data": {
        "import videos": _Command("exchange", "create a dataset from any paired videos"),
        "import raw": _Command("exchange", "convert your own renders to raw renders"),
        "import dataset": _Command("exchange", "import a dataset that your scripts converted"),
        "import camxtime": _Command("exchange", "convert the CamXTime evaluation set"),
        "import run": _Command("exchange", "import a model's outputs into a run"),
    },
}
_COMMAND_BY_NAME = {
    name: command for group in _COMMANDS_BY_HEADING.values() for name, command in group.items()
}


def _format_overview() -> str:
    """Return the top-level help text, which lists the commands."""
    lines = [
        "usage: blenderobj COMMAND [OPTIONS]",
        "",
        "Build a camera × time benchmark for video re-rendering, and score models on it.",
    ]
    for heading, commands in _COMMANDS_BY_HEADING.items():
        lines += ["", f"{heading}:"]
        lines += [f"  {name:<17}{command.summary}" for name, command in commands.items()]
    return "\n".join([*lines, "", "blenderobj COMMAND --help lists a command's options."])


def _find_command_name(arguments: list[str]) -> str | None:
    """Return the command name that the first one or two `arguments` form, or None."""
    for command_name in _COMMAND_BY_NAME:
        name_parts = command_name.split()
        if arguments[: len(name_parts)] == name_parts:
            return command_name
    return None


def _insert_default_ray_address(arguments: list[str]) -> list[str]:
    """Return `arguments` with the address "auto" inserted after a `--ray` that has no value."""
    if "--ray" in arguments:
        value_index = arguments.index("--ray") + 1
        if value_index == len(arguments) or arguments[value_index].startswith("-"):
            return [*arguments[:value_index], "auto", *arguments[value_index:]]
    return arguments


def _format_hyphenated_case_id_hint(arguments: list[str]) -> str | None:
    """Return a hint if a case id in `arguments` starts with a hyphen, and was parsed as a flag."""
    current_flag = None
    for argument in arguments:
        if argument.startswith("--"):
            current_flag = argument
        elif argument.startswith("-") and current_flag in _CASE_ID_FLAGS:
            return f"a case id that starts with '-' must be passed as {current_flag}={argument}"
    return None


def _run_command(command_name: str, arguments: list[str]) -> None:
    """Parse `arguments`, which follow `command_name`, and call the command's function."""
    import tyro

    devices.limit_library_threads()  # the command's module imports NumPy
    module = import_module(f"{__name__}.{_COMMAND_BY_NAME[command_name].module_name}")
    function_name = "run_" + command_name.replace("-", "_").replace(" ", "_")
    tyro.cli(
        getattr(module, function_name),
        prog=f"blenderobj {command_name}",
        args=_insert_default_ray_address(arguments),
        config=(tyro.conf.OmitArgPrefixes, tyro.conf.FlagCreatePairsOff, tyro.conf.DisallowNone),
    )


def _print_overview(arguments: list[str]) -> int:
    """Print the list of commands, and return the exit status.

    `arguments` name no command, which is a usage error unless they request the help text.
    """
    if {"-h", "--help"} & set(arguments[:2]):
        print(_format_overview())
        return 0
    print(_format_overview(), file=sys.stderr)
    if arguments:
        has_subcommands = any(name.startswith(f"{arguments[0]} ") for name in _COMMAND_BY_NAME)
        command_name = " ".join(arguments[: 2 if has_subcommands else 1])
        message = f"unknown command {command_name!r}"
        if similar_names := difflib.get_close_matches(command_name, _COMMAND_BY_NAME, n=1):
            message += f"; did you mean {similar_names[0]!r}?"
        print(f"\nerror: {message}", file=sys.stderr)
    return _USAGE_ERROR_EXIT_STATUS


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command in `arguments`, which default to `sys.argv[1:]`, and return the exit status.

    The status is 0 on success, 1 for invalid data, 2 for invalid usage, and 130 after an interrupt.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a batch job's locale may lack × and °
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    if arguments == ["--version"]:
        print(__version__)
        return 0
    command_name = _find_command_name(arguments)
    if command_name is None:
        return _print_overview(arguments)
    try:
        _run_command(command_name, arguments[len(command_name.split()) :])
    except SystemExit as exit_request:  # raised by tyro, after the help text or a usage error
        if exit_request.code == _USAGE_ERROR_EXIT_STATUS and (
            hint := _format_hyphenated_case_id_hint(arguments)
        ):
            console.print_note(hint)
        return int(exit_request.code or 0)
    except KeyboardInterrupt:
        print("\nInterrupted. Run the same command to resume.", file=sys.stderr)
        return _INTERRUPTED_EXIT_STATUS
    except MemoryError:
        console.print_error("the command ran out of memory; reduce --workers")
        return 1
    except (BlenderObjError, OSError) as error:
        console.print_error(str(ItemError.from_exception(error)))
        return getattr(error, "exit_status", 1)
    return 0
