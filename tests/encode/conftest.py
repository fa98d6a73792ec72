from collections import Counter

import pytest

from tests.encode import fake_networks


@pytest.fixture
def pop_call_counts(monkeypatch, tmp_path):
    """A function that returns and resets the call counts of the fake networks.

    The fixture installs the fakes. The counts are keyed by network kind, "vae" or "text".
    """
    call_log_path = tmp_path / "calls"
    call_log_path.touch()
    monkeypatch.setenv("CALLS", str(call_log_path))
    fake_networks.install_fakes(monkeypatch.setattr)

    def pop_counts():
        counts_by_kind = Counter(call_log_path.read_text().split())
        call_log_path.write_text("")
        return counts_by_kind

    return pop_counts


@pytest.fixture
def latents_directory(tmp_path):
    return tmp_path / "latents"


@pytest.fixture
def read_directory_files():
    """A function that maps the relative path of each file in a directory to the file's bytes.

    Files under `.blenderobj` are excluded.
    """
    return lambda directory: {
        str(path.relative_to(directory)): path.read_bytes()
        for path in directory.rglob("*")
        if path.is_file() and ".blenderobj" not in path.parts
    }
