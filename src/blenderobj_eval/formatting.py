"""Format lists and counts for messages."""

from collections.abc import Iterable


def format_error_list(heading: str, errors: Iterable[object]) -> str:
    """Return `heading`, followed by one indented line for each distinct item of `errors`."""
    return "\n  ".join([f"{heading}:", *dict.fromkeys(map(str, errors))])


def format_list(items: Iterable[object], max_items: int = 12) -> str:
    """Join `items` with commas, or return "none" if `items` is empty.

    Items after the first `max_items` are replaced by the suffix "and N more".
    """
    item_texts = [str(item) for item in items]
    suffix = f" and {len(item_texts) - max_items} more" if len(item_texts) > max_items else ""
    return (", ".join(item_texts[:max_items]) or "none") + suffix


def format_count(count: int, noun: str) -> str:
    """Return `count` and `noun` in singular or plural, such as "1 case" or "1,200 cases"."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"
