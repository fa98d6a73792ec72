import shutil

import pytest

from tests import samples
from tests.importers.inputs import write_video_import_inputs


@pytest.fixture
def input_directory(tmp_path):
    """A directory with every input of `import videos` for three cases."""
    return write_video_import_inputs(tmp_path / "inputs")


@pytest.fixture
def run_import(cli, input_directory, tmp_path):
    """A function that runs `import videos` into `tmp_path / "dataset"`.

    The function always passes --truth. Its `input_names` select further inputs from
    `input_directory`, such as "source" or "masks".
    """

    def run_import_videos(*input_names, options=(), status=0):
        arguments = ["--output-root", tmp_path / "dataset", "--workers", 1, *options]
        for input_name in ("truth", *input_names):
            arguments += [
                f"--{input_name}",
                input_directory / ("cases.csv" if input_name == "cases" else input_name),
            ]
        return cli("import", "videos", *arguments, status=status)

    return run_import_videos


@pytest.fixture(scope="session")
def download_root(tmp_path_factory):
    """A synthetic CamXTime download. It is shared between tests and must not be modified."""
    return samples.write_camxtime_download(tmp_path_factory.mktemp("download") / "CamxTime_eval")


@pytest.fixture
def download_copy(download_root, tmp_path):
    """A copy of `download_root` that a test may modify."""
    return shutil.copytree(download_root, tmp_path / "download")
