"""Test that the commands without a staging directory back up an edited file."""

import pytest

from blenderobj_eval.storage import atomic_io
from tests.editing import read_backups


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "options", "relative_path"),
    [
        (
            "baseline",
            ["copy", "--subset", "view_only", "--out"],
            "scene_000__traj000__traj001__forward.mkv",
        ),
        ("report", ["--previews", 0, "--out"], "index.html"),
        (
            "poses",
            ["--estimator", "truth", "--latents"],
            "source/scene_000__traj000/poses.safetensors",
        ),
    ],
)
def test_second_command_backs_up_only_the_edited_file(
    cli, dataset_root, tmp_path, command, options, relative_path
):
    arguments = command, dataset_root, *options, tmp_path, "--workers", 1
    cli(*arguments)
    generated_bytes = (tmp_path / relative_path).read_bytes()
    atomic_io.write_bytes(tmp_path / relative_path, b"edited")
    assert ".blenderobj/backups" in cli(*arguments).err
    assert read_backups(tmp_path) == {relative_path: b"edited"}
    assert (tmp_path / relative_path).stat().st_size == len(generated_bytes)
