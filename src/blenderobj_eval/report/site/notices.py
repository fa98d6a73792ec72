"""The notices about inputs that the site can't display."""

from collections.abc import Iterator
from contextlib import contextmanager

from ...errors import ItemError, collect_errors

UNREADABLE_METADATA_NOTICE = "Some captions and cameras can't be read."


class NoticeLog:
    """An ordered set of notices, each with the error that first caused it.

    The errors may contain file paths, so they are shown in the terminal but not on the page.
    """

    def __init__(self) -> None:
        self._causes: dict[str, ItemError | None] = {}  # notice text -> its first cause

    def add_notice(self, text: str, cause: ItemError | None = None) -> None:
        """Add `text`, which must contain no path, unless the log already contains it."""
        self._causes.setdefault(text, cause)

    @contextmanager
    def catch_data_errors(self, text: str) -> Iterator[list[ItemError]]:
        """Suppress a data error in the block, and add the notice `text` for it.

        The yielded list is initially empty. After the block, it contains any suppressed error.
        """
        errors: list[ItemError] = []
        with collect_errors(errors):
            yield errors
        for error in errors:
            self.add_notice(text, error)

    def list_page_notices(self) -> list[str]:
        return list(self._causes)

    def list_terminal_notices(self) -> list[str]:
        return [f"{text} {cause}" if cause else text for text, cause in self._causes.items()]
