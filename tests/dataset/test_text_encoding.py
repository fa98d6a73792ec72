"""Test that JSON files and input paths are rejected if UTF-8 can't encode their text."""

import os

import pytest

from blenderobj_eval.dataset.captions import read_content_captions
from blenderobj_eval.dataset.manifest import is_plain_name
from blenderobj_eval.errors import DataError
from tests.clip_files import create_frames, write_clip


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (rb'{"scene": "A ball \ud83d"}', "unpaired surrogate"),
        (rb'{"scene\uDC00": "A ball"}', "unpaired surrogate"),
        (b'{"scene": "A ball \xed\xa0\xbd"}', "byte 18 is not UTF-8"),
    ],
)
def test_json_with_unpaired_surrogate_is_rejected(tmp_path, data, cause):
    (tmp_path / "captions.json").write_bytes(data)
    with pytest.raises(DataError, match=rf"captions\.json: .*{cause}"):
        read_content_captions(tmp_path / "captions.json")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_surrogate_pair_and_escaped_backslash_are_accepted(tmp_path, encoding):
    (tmp_path / "captions.json").write_text(r'{"scene": "\ud83d\ude00 \\ud83d"}', encoding)
    assert read_content_captions(tmp_path / "captions.json")["scene"].text == r"😀 \ud83d"


def test_is_plain_name_rejects_non_utf8_file_name():
    assert is_plain_name("café") and not is_plain_name(os.fsdecode(b"caf\xe9"))


def test_report_rejects_non_utf8_input_path(cli, tmp_path):
    directory = tmp_path / os.fsdecode(b"caf\xe9")
    write_clip(directory, "a", create_frames())
    assert "not UTF-8" in cli("report", directory, "--out", tmp_path / "report", status=1).err
