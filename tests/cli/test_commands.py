"""Test command dispatch, and the reporting of usage errors and data errors."""

import subprocess
import sys

import numpy as np
import pytest

from blenderobj_eval import cli as cli_module

COMMAND_NAMES = list(cli_module._COMMAND_BY_NAME)


@pytest.mark.parametrize("command", COMMAND_NAMES)
def test_every_command_is_listed_and_has_help(cli, command):
    assert command in cli("--help").out
    assert f"usage: blenderobj {command}" in cli(*command.split(), "--help").out
    cli(*command.split(), "--no-such-option", status=2)


@pytest.mark.slow
def test_help_does_not_import_slow_loading_libraries():
    script = f"""
import sys
from blenderobj_eval.cli import main
main(["--help"])
assert "numpy" not in sys.modules
for command in {COMMAND_NAMES}:
    main([*command.split(), "--help"])
    assert not {{"bpy", "torch", "ray", "numba", "matplotlib"}} & set(sys.modules), command
"""
    subprocess.run([sys.executable, "-c", script], check=True, stdout=subprocess.DEVNULL)


def test_usage_errors_and_data_errors_have_distinct_exit_statuses(cli, tmp_path):
    assert "unknown command 'scroe'; did you mean 'score'?" in cli("scroe", "x", status=2).err
    assert "'import video'; did you mean 'import videos'?" in cli("import", "video", status=2).err
    assert "is not a pack" in cli("fetch", tmp_path, "--output-root", tmp_path / "a", status=1).err
    assert "running cluster" in cli("validate", tmp_path, "--ray", "local", status=2).err
    assert "--workers" in cli("validate", tmp_path, "--workers", 0, status=2).err
    assert cli("validate", tmp_path / "\x1b[31m", status=1).err.startswith(
        f"error: {tmp_path}/\ufffd[31m: is not a dataset"
    )


@pytest.mark.parametrize(
    ("arguments", "expected_arguments"),
    [
        (["--ray", "--top", "2"], ["--ray", "auto", "--top", "2"]),
        (["x", "--ray"], ["x", "--ray", "auto"]),
        (["--ray", "head:6379"], ["--ray", "head:6379"]),
    ],
)
def test_ray_flag_without_address_defaults_to_auto(arguments, expected_arguments):
    assert cli_module._insert_default_ray_address(arguments) == expected_arguments


def test_usage_error_explains_case_id_with_leading_hyphen(cli, tmp_path):
    clip_directory, figure_path = tmp_path / "clips", tmp_path / "figure.png"
    clip_directory.mkdir()
    np.save(clip_directory / "-dog.npy", np.zeros((2, 16, 16, 3), np.uint8))
    arguments = "figure", clip_directory, "--out", figure_path
    assert "must be passed as --case=-dog" in cli(*arguments, "--case", "-dog", status=2).err
    assert "must be passed as" not in cli(*arguments, "--case", "dog", "--typo", status=2).err
    cli(*arguments, "--case=-dog")
    assert figure_path.exists()
