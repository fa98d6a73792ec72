"""Test the LaTeX, Markdown and CSV tables, and the protocol sentence."""

import codecs
import csv
import io
import re
import subprocess
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from blenderobj_eval.report.comparison import compare_results
from blenderobj_eval.report.leaderboard import Leaderboard
from blenderobj_eval.report.table_formats import (
    encode_csv_table,
    escape_latex,
    escape_markdown,
    format_latex_table,
    format_markdown_table,
    format_protocol_sentence,
)
from tests.prerequisites import require_program
from tests.report.synthetic_results import create_document, parse_document, set_checkpoint_info

UNSAFE_RUN_NAME = r"=1+[x]_*a* | 50% & \input{b} $c^#$ <i>~`d`--\"é"


def create_leaderboard(document):
    return Leaderboard(compare_results({Path("results"): parse_document(document)}))


@pytest.fixture(scope="module")
def leaderboard():
    document = create_document([UNSAFE_RUN_NAME, "[warp]"])
    document["runs"][1] |= {"baseline": "warp", "label": "uses true depth"}
    del document["scores"][0]
    return create_leaderboard(document)


@pytest.fixture(scope="module")
def large_leaderboard():
    """A leaderboard of 12 models, of which 4 have two seeds. "model 0" also has two steps."""
    checkpoints_by_run = {
        f"m{model_index}s{seed}": (f"model {model_index}", seed, 2000)
        for model_index in range(4)
        for seed in range(2)
    }
    document = create_document(
        [*checkpoints_by_run, "early", *"abcdefgh"],
        scene_count=8,
        settings={"psnr": {}, "ssim": {}},
    )
    set_checkpoint_info(document, **checkpoints_by_run, early=("model 0", 0, 1000))
    return create_leaderboard(document)


def test_every_format_includes_baseline_tags_labels_variants_and_missing_counts(leaderboard):
    for table in leaderboard.paper_tables:
        column_keys = " ".join(heading.key for heading in table.headings)
        csv_text = encode_csv_table(table).decode()
        for table_text in (format_latex_table(table), format_markdown_table(table), csv_text):
            assert "(baseline, uses true depth)" in table_text and "missing" in table_text.lower()
            assert ("AlexNet" in table_text) == ("lpips" in column_keys)
            assert ("7 box" in table_text) == ("ssim" in column_keys)
            assert ("fitted" in table_text) == ("error" in column_keys)


def test_csv_is_unrounded_and_escapes_formulas(leaderboard):
    csv_text = encode_csv_table(leaderboard.paper_tables[0]).decode("utf-8-sig")
    row = next(csv.DictReader(io.StringIO(csv_text)))
    cell = leaderboard.sections[0].rows[0].cells["mean accuracy"]
    assert (row["run"], row["missing"], row["cases"]) == (f"'{UNSAFE_RUN_NAME}", "1", "209")
    assert [float(row[key]) for key in ("mean", "low_95", "high_95")] == [cell.mean, *cell.interval]


@given(st.text(st.sampled_from("\\`*_[]()<>|&~$#!:;-+=a1 \n")) | st.just(UNSAFE_RUN_NAME))
def test_escaped_markdown_parses_as_literal_text(text):
    markdown_table = f"| a | b |\n|---|---|\n| x{escape_markdown(text)}x | y |"
    tokens = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(markdown_table)
    cells = [token.children for token in tokens if token.type == "inline"]
    body_cells = [[(child.type, child.content) for child in cell] for cell in cells[2:]]
    assert body_cells == [[("text", f"x{text}x".replace("\n", " "))], [("text", "y")]]


@pytest.mark.slow
@given(st.text())
def test_escaped_latex_has_no_special_character_outside_escape_sequences(text):
    escape_pattern = (
        r"\\[&%$#_{}]|\\text(backslash|asciitilde|asciicircum|less|greater|bar|asciigrave)\{\}"
        r"|\$(\\times|\\pm|-|\^\\circ|\\uparrow|\\downarrow)\$|\\texttt\{\\char34\}|\{[][*]?\}"
    )
    assert not set(re.sub(escape_pattern, "", escape_latex(text))) & set("\\{}$&%#_^~\n")


def test_long_table_is_paginated_with_each_row_once(large_leaderboard):
    for table in large_leaderboard.paper_tables:
        latex_text = format_latex_table(table)
        row_count = sum(len(section.rows) for section in table.sections)
        assert (
            len(re.findall(r"^(?!Run|\\multicolumn).* \\\\$", latex_text, re.MULTILINE))
            == row_count
        )
        assert (
            latex_text.count(r"\begin{table*}")
            == 1 + latex_text.count("continued")
            >= row_count / 30
        )


def test_latex_mentions_xelatex_only_for_non_latin_text(leaderboard):
    korean_leaderboard = create_leaderboard(create_document(["우리 모델"], scene_count=1))
    assert "XeLaTeX" in format_latex_table(korean_leaderboard.paper_tables[0])
    assert not any("XeLaTeX" in format_latex_table(table) for table in leaderboard.paper_tables)


def test_csv_has_byte_order_mark_only_for_non_ascii_text():
    korean_tables, ascii_tables = (
        create_leaderboard(
            create_document([name], scene_count=1, settings={"psnr": {}})
        ).paper_tables
        for name in ("모델", "a")
    )
    assert encode_csv_table(korean_tables[0]).startswith(codecs.BOM_UTF8)
    names_with_bom = {
        table.name for table in ascii_tables if encode_csv_table(table).startswith(codecs.BOM_UTF8)
    }
    assert names_with_bom == {"by_view_angle"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fixture_name", "column_layout"),
    [("leaderboard", "onecolumn"), ("large_leaderboard", "twocolumn")],
)
def test_latex_compiles_without_oversized_floats(request, fixture_name, column_layout, tmp_path):
    require_program("pdflatex")
    leaderboard = request.getfixturevalue(fixture_name)
    tables_latex = "".join(map(format_latex_table, leaderboard.paper_tables))
    sentence_latex = escape_latex(format_protocol_sentence(leaderboard))
    (tmp_path / "paper.tex").write_text(
        rf"\documentclass[{column_layout}]{{article}}\usepackage{{booktabs,graphicx}}"
        rf"\begin{{document}}{sentence_latex}{tables_latex}\end{{document}}"
    )
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "paper.tex"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, timeout=60)
    assert process.returncode == 0, process.stdout.decode(errors="replace")
    assert b"Float too large" not in process.stdout


def test_protocol_sentence_states_cases_metrics_and_ground_truth(leaderboard):
    sentence = format_protocol_sentence(leaderboard)
    for expected_text in (
        "209 cases from 10 scenes",
        "of 210",
        "LPIPS (AlexNet)",
        "lossless",
        "95%",
    ):
        assert expected_text in sentence
    document = create_document(["a"], scene_count=2, settings={"ssim": {"window": "gaussian"}})
    document["protocol"] |= {"name": "camxtime", "crop": [2, 0, 60, 48]}
    sentence = format_protocol_sentence(create_leaderboard(document))
    assert "report SSIM (11×11 Gaussian) against the H.264" in sentence
    assert "to 60×48" in sentence and "too few scenes" in sentence


def test_protocol_sentence_names_only_resampled_runs():
    document = create_document(["native", "small"], scene_count=1, settings={"psnr": {}})
    assert "resampled" not in format_protocol_sentence(create_leaderboard(document))
    document["runs"][1] |= {"size": [32, 24], "fit": "stretch"}
    sentence = format_protocol_sentence(create_leaderboard(document))
    assert "Predictions of small were resampled to the ground truth's resolution" in sentence
