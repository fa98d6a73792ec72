import pytest

import blenderobj_eval as bo
from tests.score.runs import write_run


@pytest.fixture(scope="module")
def view_only_cases(dataset_root):
    """The six cases of the subset view_only."""
    return bo.open_dataset(dataset_root).filter("view_only")


@pytest.fixture
def run_directory(view_only_cases, tmp_path):
    """A run directory whose predictions are copies of the sources."""
    return write_run(tmp_path / "model", view_only_cases)


@pytest.fixture
def results_directory(tmp_path):
    """The path of the results directory, which does not exist yet."""
    return tmp_path / "results"


@pytest.fixture
def score_command(cli, dataset_root, results_directory):
    """A function that runs `blenderobj score` on `view_only_cases`, into `results_directory`."""

    def run_score_command(*arguments, dataset=dataset_root, **options):
        common_arguments = "--out", results_directory, "--subset", "view_only", "--workers", 1
        return cli("score", dataset, *arguments, *common_arguments, **options)

    return run_score_command
