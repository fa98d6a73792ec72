"""Compare a fetched dataset with its original."""

from blenderobj_eval.storage import json_io
from tests import killing


def assert_same_dataset(fetched_root, expected_root):
    """Assert that `fetched_root` equals `expected_root`, except for the manifest's `origin`."""
    fetched_checksums = killing.hash_directory_files(fetched_root)
    expected_checksums = killing.hash_directory_files(expected_root)
    manifest_checksum_override = {"manifest.json": ""}
    assert (
        fetched_checksums | manifest_checksum_override
        == expected_checksums | manifest_checksum_override
    )
    manifest = json_io.read_json(fetched_root / "manifest.json")
    assert manifest | {"origin": "convert"} == json_io.read_json(expected_root / "manifest.json")
