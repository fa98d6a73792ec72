"""List directories and sort names in natural order."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

_IGNORED_NAME_PATTERN = re.compile(
    r"^[.#@]|~$|\.(bak|orig|old|swp|tmp)$|^(__MACOSX|Thumbs\.db|desktop\.ini)$"
)


def get_natural_sort_key(name: str) -> list[int | str]:
    """Return a sort key that compares digits numerically, so that scene_2 precedes scene_10."""
    parts = re.split(r"(\d+)", name)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


def sort_by_natural_key[Value](values_by_name: Mapping[str, Value]) -> dict[str, Value]:
    """Return a copy of `values_by_name` with its keys in natural order."""
    names = sorted(values_by_name, key=get_natural_sort_key)
    return {name: values_by_name[name] for name in names}


def list_entries(directory: Path) -> list[os.DirEntry[str]]:
    """Return the entries of `directory` in natural order, without hidden files and backups."""
    with os.scandir(directory) as all_entries:
        entries = [entry for entry in all_entries if not _IGNORED_NAME_PATTERN.search(entry.name)]
    return sorted(entries, key=lambda entry: (get_natural_sort_key(entry.name), entry.name))


def list_subdirectories(directory: Path) -> list[str]:
    """Return the names of the directories among `list_entries(directory)`."""
    return [entry.name for entry in list_entries(directory) if entry.is_dir()]
