import pytest

from blenderobj_eval import open_dataset
from blenderobj_eval.builder.convert import ConvertOptions, PairOptions, convert_renders
from blenderobj_eval.execution.executor import ExecutionConfig
from tests import synthetic
from tests.export.moves_dataset import write_moves_dataset


@pytest.fixture(scope="session")
def long_dataset(tmp_path_factory):
    """A dataset of seven cases whose clips have the benchmark's 81 frames, at 26×16 pixels."""
    directory = tmp_path_factory.mktemp("long")
    raw_root = synthetic.write_raw_renders(
        directory / "raw", scene_count=1, size=(26, 16), frame_count=81
    )
    convert_and_pair_options = (
        ConvertOptions(no_validate=True),
        PairOptions(traj_pairs=("traj000:traj001",)),
    )
    convert_renders(
        raw_root,
        directory / "dataset",
        *convert_and_pair_options,
        execution_config=ExecutionConfig(worker_count=1),
    )
    return open_dataset(directory / "dataset")


@pytest.fixture(scope="session")
def moves_dataset(tmp_path_factory):
    """A two-scene dataset of retiming, pan and dolly cases.

    The source camera of scene 0 is static.
    """
    return write_moves_dataset(tmp_path_factory.mktemp("moves"))
