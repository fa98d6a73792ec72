"""Test the parsing of the `--cases` CSV file, including spreadsheet dialects."""

import pytest

from blenderobj_eval.errors import DataError
from blenderobj_eval.importers.case_table import CaseRow, assign_subset_names, read_case_table

EXPECTED_ROWS_BY_CASE_ID = {"001": CaseRow("s", "A, b", {"camera_move": "pan"}), "한글": CaseRow()}


@pytest.mark.parametrize(
    "csv_text",
    [
        'case_id,scene,caption,camera_move\n001,s,"A, b",pan\n한글\n',
        "\ufeffCase ID ; Scene;Caption;Camera Move\r\n\r\n001;s;A, b;pan\r\n;;;\r\n한글;;;\r\n",
        "My cases\ncase_id\tscene\tcaption\tcamera_move\t\n001\ts\tA, b\tpan\t\n한글\n",
        ',case_id,scene,caption,camera_move\n0,001,s,"A, b",pan\n1,한글,,,\n',
    ],
)
def test_read_case_table_returns_same_rows_for_each_csv_dialect(tmp_path, csv_text):
    (tmp_path / "cases.csv").write_bytes(csv_text.encode())
    assert read_case_table(tmp_path / "cases.csv") == EXPECTED_ROWS_BY_CASE_ID


@pytest.mark.parametrize(
    ("csv_bytes", "expected_message"),
    [
        (b"id,scene\na,s\n", "has no header with case_id"),
        (b"case_id,scene,Scene\na,s,t\n", "2 columns named scene"),
        (b"case_id,caption\na,one, two\n", "line 2: has 'two' in a column without a name"),
        (b"case_id,scene\na,s\na,t\n", "line 3: is a second row for a"),
        (b"case_id,scene\n,s\n", "line 2: has no case_id"),
        (b"case_id,scene\na,x/y\n", "without a slash"),
        (b'case_id,caption\na,"open\n', "double quotes"),
        ("case_id\n한글\n".encode("cp949"), "save the file as UTF-8"),
    ],
)
def test_read_case_table_rejects_invalid_header_rows_and_encoding(
    tmp_path, csv_bytes, expected_message
):
    (tmp_path / "cases.csv").write_bytes(csv_bytes)
    with pytest.raises(DataError, match=expected_message):
        read_case_table(tmp_path / "cases.csv")


def test_assign_subset_names_prefixes_reserved_value_all_with_column_name():
    assert assign_subset_names([CaseRow(groups={"lit": "all"})]) == {("lit", "all"): "lit=all"}
