"""Define the fixtures of the sharing tests."""

import shutil

import pytest

import blenderobj_eval as bo
from blenderobj_eval.share.pack import pack_dataset


@pytest.fixture(autouse=True)
def disable_proxy_for_loopback(monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")


@pytest.fixture(scope="session")
def pack_directory(dataset_root, tmp_path_factory):
    directory = tmp_path_factory.mktemp("pack")
    pack_dataset(bo.open_dataset(dataset_root), directory)
    return directory


@pytest.fixture
def pack_copy(pack_directory, tmp_path):
    return shutil.copytree(pack_directory, tmp_path / "pack")
