"""Test the reader of torch's legacy format on files that `torch.save` writes."""

import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from blenderobj_eval.errors import UnavailableError
from blenderobj_eval.networks.weights import read_tensors

torch = pytest.importorskip("torch")


def write_legacy_checkpoint(state_dict, directory):
    path = directory / "old.pth"
    torch.save(state_dict, path, _use_new_zipfile_serialization=False)
    return path


@given(
    st.lists(st.integers(1, 4), min_size=2, max_size=4),
    st.sampled_from(["float32", "float16", "bfloat16", "float64", "int64"]),
    st.floats(0, 1, exclude_max=True),
)
def test_tensors_round_trip_and_truncated_file_is_rejected(
    tmp_path, shape, dtype_name, truncated_size_fraction
):
    torch.manual_seed(0)
    tensor = (100 * torch.randn(shape)).to(getattr(torch, dtype_name))
    state_dict = torch.nn.Linear(2, 3).state_dict(keep_vars=True)
    state_dict |= {"tensor": tensor, "view": tensor[-1:].transpose(0, 1), "scalar": tensor.sum()}
    path = write_legacy_checkpoint(state_dict, tmp_path)
    torch.testing.assert_close(read_tensors(path, "fix"), dict(state_dict), rtol=0, atol=0)
    os.truncate(path, int(truncated_size_fraction * path.stat().st_size))
    with pytest.raises(UnavailableError, match=r"old\.pth: is corrupt"):
        read_tensors(path, "fix")


def test_read_tensors_rejects_checkpoint_with_pickled_call_without_executing_it(tmp_path):
    marker_directory = tmp_path / "marker"

    class DirectoryCreator:
        def __reduce__(self):
            return os.mkdir, (str(marker_directory),)

    with pytest.raises(UnavailableError, match="objects other than tensors"):
        read_tensors(write_legacy_checkpoint({"weight": DirectoryCreator()}, tmp_path), "fix")
    assert not marker_directory.exists()
