import pytest

from tests.results.clips import make_gray_levels_by_case, write_gray_clips


@pytest.fixture
def ground_truth_directory(tmp_path):
    return write_gray_clips(tmp_path / "project/ground_truth", make_gray_levels_by_case(0, 0, 0))


@pytest.fixture
def results_directory(tmp_path):
    return tmp_path / "project/results"


@pytest.fixture
def score_command(cli, ground_truth_directory, results_directory):
    """A function that runs `blenderobj score` with PSNR, into `results_directory`."""

    def run_score_command(*arguments, status=0):
        options = "--out", results_directory, "--metrics", "psnr", "--workers", 1
        return cli("score", ground_truth_directory, *arguments, *options, status=status)

    return run_score_command
