"""Print messages, tables and progress. Text is never interpreted as markup or terminal codes."""

import re
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Literal

_CONTROL_CHARACTER_PATTERN = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_PROGRESS_LOG_INTERVAL_S = 15


def _sanitize_text(text: object) -> str:
    """Replace the control characters and lone surrogates in `text` with U+FFFD."""
    return _CONTROL_CHARACTER_PATTERN.sub("\ufffd", str(text))


def print_line(text: str = "") -> None:
    print(_sanitize_text(text), flush=True)


def print_note(text: str) -> None:
    print(f"note: {_sanitize_text(text)}", file=sys.stderr, flush=True)


def print_error(text: str) -> None:
    print(f"error: {_sanitize_text(text)}", file=sys.stderr)


def format_number(value: float | None, decimals: int) -> str:
    """Return `value` with `decimals` decimal places, or an en dash if it is None."""
    return "–" if value is None else f"{value:.{decimals}f}"


def print_table(title: str, column_titles: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """Print `rows` without truncation. All columns except the first are right-aligned."""
    if not rows:
        return
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for column_index, column_title in enumerate(column_titles):
        alignment: Literal["left", "right"] = "right" if column_index else "left"
        table.add_column(Text(_sanitize_text(column_title)), justify=alignment, no_wrap=True)
    for row in rows:
        table.add_row(*(Text(_sanitize_text(cell)) for cell in row))
    console = Console(width=1000)
    console.print(Text(f"\n{_sanitize_text(title)}", style="bold"))
    console.print(table)


@contextmanager
def show_progress(label: str, total_step_count: int) -> Iterator[Callable[[int], None]]:
    """Yield a function that advances the progress of `label` by a number of steps.

    If stderr is a terminal, show a progress bar. Otherwise log one line at most every
    `_PROGRESS_LOG_INTERVAL_S` seconds.
    """
    if not sys.stderr.isatty():
        completed_step_count = 0
        last_log_time_s = time.monotonic()

        def log_progress(step_count: int) -> None:
            nonlocal completed_step_count, last_log_time_s
            completed_step_count += step_count
            if time.monotonic() - last_log_time_s > _PROGRESS_LOG_INTERVAL_S:
                last_log_time_s = time.monotonic()
                line = f"{label}: {min(completed_step_count, total_step_count):,} of {total_step_count:,}"
                print(line, file=sys.stderr, flush=True)

        yield log_progress
        return

    from rich import progress
    from rich.console import Console

    progress_columns = (
        progress.TextColumn("{task.description:<12}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
    )
    with progress.Progress(
        *progress_columns, console=Console(stderr=True), refresh_per_second=4
    ) as progress_bar:
        task_id = progress_bar.add_task(_sanitize_text(label), total=total_step_count)
        yield lambda step_count: progress_bar.advance(task_id, step_count)
