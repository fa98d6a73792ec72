"""Serialize tables as LaTeX, Markdown and CSV, and format the sentence that states the protocol."""

import re
from collections import defaultdict
from dataclasses import replace

from ..formatting import format_count
from ..metrics.definition import Metric
from ..metrics.registry import resolve_scored_metrics
from ..metrics.values import is_lossless, list_estimated_depth_metrics
from ..results.csv_files import encode_csv
from .case_summary import CaseSummary
from .comparison import Comparison
from .leaderboard import Leaderboard
from .tables import Heading, Row, Section, Table
from .templating import TEXT_ENVIRONMENT

_LATEX_ESCAPES = str.maketrans(
    {
        **{character: f"\\{character}" for character in "&%$#_{}"},
        # Without braces, LaTeX would parse these characters as arguments of a preceding \\.
        **{character: f"{{{character}}}" for character in "[]*"},
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        '"': r"\texttt{\char34}",
        "`": r"\textasciigrave{}",
        "×": r"$\times$",
        "−": "$-$",
        "–": "--",
        "±": r"$\pm$",
        "Δ": r"$\Delta$",
        "°": r"$^\circ$",
        "↑": r"$\uparrow$",
        "↓": r"$\downarrow$",
    }
)
_MAX_PDFLATEX_CHARACTER = "\u017e"  # pdfLaTeX supports the Latin letters up to this code point
_MAX_SINGLE_LINE_TITLE_LENGTH = 36

# The heights of a LaTeX table's parts, in lines.
_PAGE_HEIGHT_LINES = 30  # leaves space for the caption on the smallest common page
_SECTION_HEADER_HEIGHT_LINES = 1.4
_TWO_LINE_ROW_HEIGHT_LINES = 1.8


def convert_to_single_line(text: str) -> str:
    """Return `text` with each non-printable character, such as a newline, replaced by a space."""
    return "".join(character if character.isprintable() else " " for character in text)


def escape_latex(text: str) -> str:
    # LaTeX would typeset "--" as an en dash. NUL is a placeholder for the separator "{}",
    # whose braces must not be escaped.
    separated_text = re.sub("-(?=-)", "-\0", convert_to_single_line(text))
    return separated_text.translate(_LATEX_ESCAPES).replace("\0", "{}")


def escape_markdown(text: str) -> str:
    return re.sub(
        r"[\\`*_\[\]<>|&~$#!@]|:(?=\S)|(?<=www)\.", r"\\\g<0>", convert_to_single_line(text)
    )


def _format_latex_cell(table: Table, row: Row, heading: Heading) -> str:
    """Return the LaTeX for the cell of `row` under `heading`.

    The margins of the confidence interval are a superscript and a subscript of the mean, because a
    bracketed interval would make `table` too wide for a page.
    """
    cell = row.cells[heading.key]
    text = escape_latex(heading.format_value(cell.mean, table.has_differences))
    if heading.key in row.bold_keys:
        text = rf"\textbf{{{text}}}"
    if cell.mean is not None and cell.interval:
        lower_margin, upper_margin = (
            heading.format_value(abs(bound - cell.mean)) for bound in cell.interval
        )
        text += f"$^{{+{upper_margin}}}_{{-{lower_margin}}}$"
    if cell.seed_std is None:
        return text
    return _stack_latex_lines("c", text, rf"\scriptsize$\pm${heading.format_value(cell.seed_std)}")


def _stack_latex_lines(alignment: str, upper_line: str, lower_line: str) -> str:
    """Return a two-line cell. `alignment` is a `tabular` column specifier."""
    return rf"\begin{{tabular}}[t]{{@{{}}{alignment}@{{}}}}{upper_line}\\[-4pt]{lower_line}\end{{tabular}}"


def _format_latex_heading(heading: Heading) -> str:
    """Return the LaTeX column header for `heading`.

    The first word of the title, the rest of the title and the variant are on separate lines.
    """
    first_word, _, remainder = heading.column.title.partition(" ")
    variant = f"({heading.variant})" if heading.variant else ""
    lines = [rf"\strut {escape_latex(line)}" for line in (first_word, remainder, variant) if line]
    return r"\shortstack{" + r"\\".join(lines) + escape_latex(f" {heading.arrow}".rstrip()) + "}"


def _format_latex_row_title(row: Row) -> str:
    """Return the LaTeX title of `row`: the name of each run group, with its tags in a small font.

    The title spans two lines if `_has_two_lines(row)` is true.
    """
    names = [escape_latex(group.name) for group in row.run_groups]
    tag_texts = [escape_latex(group.title.removeprefix(group.name)) for group in row.run_groups]
    titles = [
        rf"{name}{{\scriptsize{{}}{tag_text}}}" if tag_text else name
        for name, tag_text in zip(names, tag_texts, strict=True)
    ]
    if not _has_two_lines(row):
        return " $-$ ".join(titles)
    if len(titles) == 2:
        return _stack_latex_lines("l", titles[0], f"$-$ {titles[1]}")
    return _stack_latex_lines("l", names[0], rf"\scriptsize{{}}{tag_texts[0].strip()}")


def _has_two_lines(row: Row) -> bool:
    """Return whether `row` has a standard deviation over seeds, or a title too long for a line."""
    has_seed_std = any(cell.seed_std is not None for cell in row.cells.values())
    return has_seed_std or len(row.title) > _MAX_SINGLE_LINE_TITLE_LENGTH


def _paginate_table(table: Table) -> list[list[Section]]:
    """Split `table` into pages, and return the sections of each page.

    A section is split only if it is longer than a page.

    Each page becomes a separate float, because `longtable` fails in a two-column document.
    """
    pages, remaining_height_lines = [list[Section]()], float(_PAGE_HEIGHT_LINES)
    for section in table.sections:
        row_heights_lines = [
            _TWO_LINE_ROW_HEIGHT_LINES if _has_two_lines(row) else 1 for row in section.rows
        ]
        section_height_lines = _SECTION_HEADER_HEIGHT_LINES + sum(row_heights_lines)
        if remaining_height_lines < section_height_lines <= _PAGE_HEIGHT_LINES:
            remaining_height_lines = 0
        for index, (row, row_height_lines) in enumerate(
            zip(section.rows, row_heights_lines, strict=True)
        ):
            header_height_lines = _SECTION_HEADER_HEIGHT_LINES if index == 0 else 0
            starts_page = remaining_height_lines < row_height_lines + header_height_lines
            if starts_page:
                pages.append([])
                remaining_height_lines = _PAGE_HEIGHT_LINES
            if starts_page or index == 0:
                pages[-1].append(replace(section, rows=[]))
                remaining_height_lines -= _SECTION_HEADER_HEIGHT_LINES
            pages[-1][-1].rows.append(row)
            remaining_height_lines -= row_height_lines
    return pages


def needs_unicode(table: Table) -> bool:
    """Return whether `table` contains a character that pdfLaTeX doesn't support."""
    texts = [table.caption, *(heading.title for heading in table.headings)]
    for section in table.sections:
        texts += [section.group.name, *(row.title for row in section.rows)]
    return max(escape_latex("".join(texts))) > _MAX_PDFLATEX_CHARACTER


def _format_markdown_cell(table: Table, row: Row, heading: Heading) -> str:
    cell = row.cells[heading.key]
    text = heading.format_value(cell.mean, table.has_differences)
    if heading.key in row.bold_keys:
        text = f"**{text}**"
    if cell.seed_std is not None:
        text += f" ± {heading.format_value(cell.seed_std)}"
    if cell.interval:
        text += f" {heading.format_interval(cell.interval, table.has_differences)}"
    return text


def format_latex_table(table: Table) -> str:
    r"""Return one `table*` environment per page, for `\input`.

    The output requires booktabs and graphicx. A table wider than the line is scaled down.
    """
    return TEXT_ENVIRONMENT.get_template("table.tex").render(
        table=table,
        pages=_paginate_table(table),
        needs_unicode=needs_unicode(table),
        escape_text=escape_latex,
        format_heading=_format_latex_heading,
        format_row_title=_format_latex_row_title,
        format_cell=_format_latex_cell,
    )


def format_markdown_table(table: Table) -> str:
    return TEXT_ENVIRONMENT.get_template("table.md").render(
        table=table, escape_text=escape_markdown, format_cell=_format_markdown_cell
    )


def _build_csv_record(
    table: Table, section: Section, row: Row, heading: Heading
) -> dict[str, object]:
    """Return the CSV fields of the cell of `row` under `heading`, keyed by CSV column name."""
    group, run_group, cell = section.group, row.run_groups[0], row.cells[heading.key]
    lower_bound, upper_bound = cell.interval or (None, None)
    record: dict[str, object] = {"run": run_group.title}
    if table.has_differences:
        record["minus_run"] = row.run_groups[1].title
    record |= {
        "rank": row.rank,
        "split": group.grouping.user_column or group.grouping.key,
        "group": group.name,
        "cases": cell.case_count,
        "scenes": cell.scene_count if group.summary.scene_count else None,
        "missing": row.missing_case_count,
        "column": heading.key,
        "variant": heading.variant,
        "mean": cell.mean,
        "low_95": lower_bound,
        "high_95": upper_bound,
    }
    if not table.has_differences:
        record |= {"seeds": len(run_group.runs), "seed_sd": cell.seed_std, "step": run_group.step}
    return record


def encode_csv_table(table: Table) -> bytes:
    """Encode `table` as CSV with one row per cell.

    Each row contains the unrounded mean and the numbers of cases and scenes that it covers.
    """
    records = [
        _build_csv_record(table, section, row, heading)
        for section in table.sections
        for row in section.rows
        for heading in table.headings
    ]
    run_columns = ["run", "minus_run"] if table.has_differences else ["run"]
    group_columns = ["split", "group", "cases", "scenes", "missing"]
    value_columns = ["column", "variant", "mean", "low_95", "high_95"]
    model_columns = [] if table.has_differences else ["seeds", "seed_sd", "step"]
    header = [*run_columns, "rank", *group_columns, *value_columns, *model_columns]
    return encode_csv([header, *([record[name] for name in header] for record in records)])


def _describe_ground_truth(comparison: Comparison) -> str:
    """Return a noun phrase that states whether the ground truth of `comparison` is lossy."""
    lossy_case_count, case_count = comparison.summary.lossy_case_count, len(comparison.cases)
    if comparison.has_rendered_dataset and not is_lossless(comparison.first_results.protocol.name):
        return "H.264 (lossy) ground truth"
    if lossy_case_count == case_count:
        return "lossy ground truth"
    if lossy_case_count:
        return f"ground truth, which is lossy in {lossy_case_count:,} of the {case_count:,} cases"
    # A user's lossless files may have been decoded from lossy ones.
    return (
        "lossless ground truth"
        if comparison.has_rendered_dataset
        else "losslessly stored ground truth"
    )


def _describe_sampled_frames(sample_count: int, summary: CaseSummary) -> str:
    """Return a phrase such as "8 sampled frames per case" for the cases in `summary`.

    The count is `sample_count`, limited to the length of each clip.
    """
    sampled_frame_counts = {
        min(sample_count, video_format.frames) for video_format in summary.video_formats
    }
    prefix = "up to " if len(sampled_frame_counts) > 1 else ""
    return f"{prefix}{format_count(max(sampled_frame_counts), 'sampled frame')} per case"


def _get_metric_title(metric: Metric, leaderboard: Leaderboard) -> str:
    """Return the title of the first column of `metric` in `leaderboard`, or else `metric.name`."""
    headings = (leaderboard.headings.get(column.name) for column in metric.columns)
    return next((heading.title for heading in headings if heading), metric.name)


def _describe_metrics(leaderboard: Leaderboard) -> list[str]:
    """Return a noun phrase for each metric of `leaderboard`.

    Metrics that are computed on sampled frames come last, grouped by the frames that they use.
    """
    comparison, descriptions = leaderboard.comparison, []
    descriptions_by_sampling: dict[str, list[str]] = defaultdict(list)
    for name, metric in resolve_scored_metrics(comparison.settings).items():
        settings = comparison.settings[name]
        if metric.describe_settings:
            description = metric.describe_settings(settings)
        else:
            description = _get_metric_title(metric, leaderboard)
        sample_count = settings.get("sampled_frames")
        if isinstance(sample_count, int):
            sampling_text = _describe_sampled_frames(sample_count, comparison.summary)
            if metric.columns[0].is_accuracy:
                sampling_text = f"the measurable frames among {sampling_text}"
            descriptions_by_sampling[sampling_text].append(description)
        else:
            descriptions.append(description)
    for sampling_text, sampled_descriptions in descriptions_by_sampling.items():
        descriptions += sampled_descriptions
        scope_text = (
            f"the last {len(sampled_descriptions)} " if len(sampled_descriptions) > 1 else ""
        )
        descriptions[-1] += f" ({scope_text}on {sampling_text})"
    return descriptions


def _describe_resampling(comparison: Comparison) -> str:
    """Return a sentence that names the runs with resampled predictions, or "" if there are none."""
    # A run has a `fit` if and only if one of its predictions differs from the ground truth in size.
    run_group_names = [
        run_group.name
        for run_group in comparison.run_groups
        if any(run.info.fit for run in run_group.runs)
    ]
    if not run_group_names:
        return ""
    return (
        f"Predictions of {', '.join(run_group_names)} were resampled to the ground truth's "
        "resolution (bicubic, antialiased)."
    )


def format_protocol_sentence(leaderboard: Leaderboard) -> str:
    """Return a description of the evaluation protocol of `leaderboard` as one line of text."""
    comparison = leaderboard.comparison
    all_results = comparison.results_by_directory.values()
    subsets = {results.dataset.subset for results in all_results}
    text = TEXT_ENVIRONMENT.get_template("protocol.txt").render(
        leaderboard=leaderboard,
        metric_descriptions=_describe_metrics(leaderboard),
        ground_truth_description=_describe_ground_truth(comparison),
        resampling_sentence=_describe_resampling(comparison),
        uses_masks="psnr_masked" in comparison.columns,
        is_depth_estimated=bool(list_estimated_depth_metrics(comparison.settings)),
        subset=subsets.pop() if len(subsets) == 1 else None,
        versions={results.versions.get("blenderobj-eval", "") for results in all_results},
    )
    return " ".join(text.split())
