"""Prevent the symlinks in an untrusted dataset from exposing the user's other files."""

import os
from dataclasses import dataclass
from pathlib import Path

from ..errors import DataError
from . import layout


@dataclass(frozen=True)
class SymlinkPolicy:
    """The directories into which a dataset's paths may resolve."""

    root: Path  # the dataset's directory, as a resolved path
    links_into: Path | None = None  # the resolved path of a second directory that the user trusts
    # If True, a video's symlink may resolve to any path, unless the video is copied to an output.
    allows_external_videos: bool = False

    @classmethod
    def from_root(cls, root: Path, links_into: Path | None = None) -> "SymlinkPolicy":
        return cls(root.resolve(), links_into and links_into.resolve())

    def _is_under_root_without_symlinks(self, path: str) -> bool:
        """Return whether `path` is under `root` and has no symlink or `..` below `root`.

        This is several times faster than resolving the path.
        """
        root = str(self.root)
        while path.startswith(root + os.sep) and not (path.endswith("..") or os.path.islink(path)):
            path = path.rpartition(os.sep)[0]
        return path == root

    def check_path(self, path: Path, copied_to_output: bool = False) -> Path:
        """Return `path`, or raise a DataError if it resolves outside the allowed directories.

        `copied_to_output` is True if the caller copies the file's content into an output.
        """
        if self._is_under_root_without_symlinks(str(path)):
            return path
        resolved_path = os.path.realpath(path)
        allowed_prefixes = tuple(
            os.path.join(directory, "") for directory in (self.root, self.links_into) if directory
        )
        if resolved_path.startswith(allowed_prefixes):
            return path
        relative_path = str(path).removeprefix(os.path.join(self.root, ""))
        is_video = path.name in layout.VIDEO_FILES or layout.is_imported_media(relative_path)
        if self.allows_external_videos and is_video and not copied_to_output:
            return path
        raise DataError(
            path,
            f"resolves outside the dataset, to {resolved_path}. If you trust that file, "
            "pass the directory that symlinks may point into as --links-into DIR",
        )
