"""Test the detection and the backup of files that a user made or edited."""

import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from blenderobj_eval.storage import atomic_io, backups
from blenderobj_eval.storage.output_directory import OutputDirectory
from tests.editing import read_backups

FILE_CONTENTS = st.dictionaries(
    st.sampled_from(["a", "b", "c/d", "c/e/f"]), st.sampled_from([b"", b"x", b"y"])
)


def write_files(root, content_by_path):
    for relative_path, content in content_by_path.items():
        atomic_io.write_bytes(root / relative_path, content)


@given(FILE_CONTENTS, FILE_CONTENTS, FILE_CONTENTS)
def test_backup_has_exactly_the_user_content_that_an_update_removes(
    tmp_path_factory, first_files, user_files, second_files
):
    output = OutputDirectory(tmp_path_factory.mktemp("output"))
    write_files(output.root, first_files)
    backups.record_written_files(output, first_files)
    write_files(output.root, user_files)
    for relative_path in user_files:
        os.utime(output.root / relative_path, (1, 1))  # independent of the clock's resolution
    notices = []
    modified_paths = backups.find_modified_files(output, ["a", "b", "c"])
    with backups.back_up_files(output, modified_paths, notices.append):
        for name in "abc":
            atomic_io.remove_path(output.root / name)
        write_files(output.root, second_files)
    assert read_backups(output.root) == dict(user_files.items() - second_files.items())
    assert len(notices) == bool(read_backups(output.root))


@pytest.mark.parametrize("record_bytes", [b"{", b"[]"])
def test_every_file_counts_as_modified_if_the_record_is_invalid(tmp_path, record_bytes):
    output = OutputDirectory(tmp_path)
    write_files(tmp_path, {"a": b"x"})
    backups.record_written_files(output, ["a"])
    (output.work_directory / "written_files.json").write_bytes(record_bytes)
    assert backups.find_modified_files(output, ["a", "missing"]) == {"a"}


def test_file_at_the_path_of_a_parent_directory_is_backed_up_if_the_command_fails(tmp_path):
    output = OutputDirectory(tmp_path)
    write_files(tmp_path, {"a": b"x"})
    modified_paths = backups.find_modified_files(output, ["a/b"])
    with pytest.raises(KeyboardInterrupt), backups.back_up_files(output, modified_paths, print):
        (tmp_path / "a").unlink()
        raise KeyboardInterrupt
    assert read_backups(tmp_path) == {"a": b"x"}
