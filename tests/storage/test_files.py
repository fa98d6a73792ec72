import hashlib
import json
import os
import zipfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from blenderobj_eval.errors import DataError
from blenderobj_eval.storage import atomic_io, directory_listing, hashing, json_io, npz_io

json_value_strategy = st.recursive(
    st.none() | st.integers() | st.text('[]{}"\\ aé'),
    lambda children: st.lists(children) | st.dictionaries(st.text('[]{}"\\k'), children),
)


def compute_expected_nesting_depth(value):
    """Return the nesting depth of the lists and dicts in `value`, by recursion."""
    children = value.values() if isinstance(value, dict) else value
    return (
        1 + max(map(compute_expected_nesting_depth, children), default=0)
        if isinstance(value, list | dict)
        else 0
    )


@given(json_value_strategy)
def test_nesting_depth_ignores_brackets_in_strings(value):
    assert json_io._compute_nesting_depth(
        json.dumps(value).encode()
    ) == compute_expected_nesting_depth(value)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_is_read_in_common_encodings(tmp_path, encoding):
    (tmp_path / "a.json").write_text('{\r\n "a": "é"\r\n}', encoding)
    assert json_io.read_json(tmp_path / "a.json") == {"a": "é"}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[" * 100_000, "nested deeper"),
        ('{"a": 1, "a": 2}', "duplicate key 'a'"),
        ('{"a": 1,\n}', "line [12]"),
        ("", "not valid JSON"),
    ],
    ids=["deep", "duplicate", "comma", "empty"],
)
def test_invalid_json_error_names_the_file_and_the_cause(tmp_path, text, cause):
    (tmp_path / "a.json").write_text(text)
    with pytest.raises(DataError, match=f"a.json: .*{cause}"):
        json_io.read_json(tmp_path / "a.json")


def test_oversized_files_and_pipes_are_rejected_without_reading(tmp_path):
    with open(tmp_path / "huge.json", "wb") as file:
        file.truncate(1 << 40)
    os.mkfifo(tmp_path / "pipe.json")
    with pytest.raises(DataError, match="over the limit"):
        json_io.read_json(tmp_path / "huge.json")
    with pytest.raises(DataError, match="special file"):
        json_io.read_json(tmp_path / "pipe.json")


def test_read_npz_skips_pickled_and_oversized_arrays(tmp_path):
    np.savez(tmp_path / "a.npz", poses=np.array([{}], object), ids=np.arange(2))
    with pytest.raises(DataError, match="array 'poses' is pickled or corrupt"):
        npz_io.read_npz(tmp_path / "a.npz", "poses")
    with pytest.raises(DataError, match=r"array 'absent' is missing \(found: ids\)"):
        npz_io.read_npz(tmp_path / "a.npz", "absent")
    with (
        zipfile.ZipFile(tmp_path / "b.npz", "w") as archive,
        archive.open("poses.npy", "w") as file,
    ):
        header = {"descr": "<f8", "fortran_order": False, "shape": (1 << 45,)}
        np.lib.format.write_array_header_1_0(file, header)
    with pytest.raises(DataError, match="array 'poses' is pickled or corrupt"):
        npz_io.read_npz(tmp_path / "b.npz", "poses")


def test_atomic_write_preserves_the_old_file_on_failure_and_its_hard_links(tmp_path):
    (tmp_path / "a").write_text("old")
    os.link(tmp_path / "a", tmp_path / "link")
    with (
        pytest.raises(ZeroDivisionError),
        atomic_io.write_atomically(tmp_path / "a") as temporary_path,
    ):
        temporary_path.write_text(str(1 / 0))
    assert sorted(os.listdir(tmp_path)) == ["a", "link"]
    atomic_io.write_bytes(tmp_path / "a", b"new")
    assert (tmp_path / "link").read_text() == "old"


@given(st.lists(st.integers(0, 10**6)))
def test_natural_sort_key_orders_numbers_by_value(numbers):
    sorted_scene_names = sorted(
        (f"scene_{number}" for number in numbers), key=directory_listing.get_natural_sort_key
    )
    assert sorted_scene_names == [f"scene_{number}" for number in sorted(numbers)]


def test_hash_cache_detects_a_change_with_the_same_size_and_mtime(tmp_path, monkeypatch):
    monkeypatch.setattr(hashing, "_has_stable_ctime", lambda file_stat: True)
    path = tmp_path / "a"
    old_data, new_data = b"1" * (1 << 20), b"2" * (1 << 20)
    path.write_bytes(old_data)
    old_hash, old_stat = hashing.hash_file(path), path.stat()
    while path.stat().st_ctime_ns == old_stat.st_ctime_ns:
        path.write_bytes(new_data)
    os.utime(path, ns=(old_stat.st_atime_ns, old_stat.st_mtime_ns))
    new_hash = hashing.hash_file(path)
    assert old_hash == hashlib.sha256(old_data).hexdigest()
    assert new_hash == hashlib.sha256(new_data).hexdigest()
    monkeypatch.setattr(hashing, "hashlib", None)  # only the cache can provide the hash now
    assert hashing.hash_file(path) == new_hash
