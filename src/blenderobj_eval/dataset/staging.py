"""Assemble a dataset in a staging directory, beside the dataset that it will replace."""

import errno
import os
import shutil
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from ..errors import DataError, UnavailableError
from ..storage import bounded_io
from ..storage.output_directory import WORK_DIRECTORY_NAME
from . import layout
from .captions import compose_clip_caption
from .clip import Clip
from .manifest import Captioning, LinkMode, Manifest

_MAX_COPIED_FILE_BYTES = 1 << 30
_HARD_LINK_UNSUPPORTED_ERRNOS = errno.EXDEV, errno.EPERM, errno.EMLINK, errno.EOPNOTSUPP


def has_same_size_and_mtime(file_stat: os.stat_result, original_stat: os.stat_result) -> bool:
    """Return whether two stat results have equal sizes and mtimes, as after a link or `copy2`."""
    has_same_size = file_stat.st_size == original_stat.st_size
    return has_same_size and file_stat.st_mtime_ns == original_stat.st_mtime_ns


@dataclass
class StagingDirectory:
    """A partially written dataset at `path`, which will be committed into `root`.

    A file that is unchanged from the previous dataset is staged as a hard link to the previous
    file, so it keeps its inode and mtime. Each `relative_path` parameter is relative to the dataset
    root.
    """

    root: Path
    path: Path
    link_mode: LinkMode
    previous_manifest: Manifest | None
    previous_checksums: dict[str, str]
    checksums: dict[str, str] = field(default_factory=dict)
    # The relative paths at which the commit can overwrite the previous file without data loss.
    safely_replaced_paths: set[str] = field(default_factory=set)
    _created_directories: set[str] = field(default_factory=set)

    @property
    def retains_copies(self) -> bool:
        """Whether the link mode of both the previous and the new dataset is "copy"."""
        return (
            self.previous_manifest is not None
            and self.previous_manifest.preprocessing.link_mode == self.link_mode == "copy"
        )

    def _prepare_paths(self, relative_path: str) -> tuple[str, str]:
        """Return the paths of `relative_path` in the staging directory and in the previous dataset.

        The parent directory of the staged path is created if it is missing.
        """
        staged_path = f"{self.path}/{relative_path}"
        parent_directory = os.path.dirname(staged_path)
        if parent_directory not in self._created_directories:
            os.makedirs(parent_directory, exist_ok=True)
            self._created_directories.add(parent_directory)
        return staged_path, f"{self.root}/{relative_path}"

    def put_bytes(self, relative_path: str, data: bytes) -> None:
        """Stage a file with the content `data` at `relative_path`."""
        staged_path, previous_path = self._prepare_paths(relative_path)
        self.safely_replaced_paths.add(relative_path)
        if self.previous_manifest:
            with suppress(OSError):
                if _file_content_equals(previous_path, data):
                    os.link(previous_path, staged_path)
                    return
        with open(staged_path, "xb") as file:
            file.write(data)

    def put_copy(self, relative_path: str, source_path: Path) -> None:
        """Stage a copy of the small file `source_path` at `relative_path`.

        The copy is not linked to `source_path`, so editing it does not change the original.
        """
        self.put_bytes(relative_path, bounded_io.read_bytes(source_path, _MAX_COPIED_FILE_BYTES))

    def put_caption(self, clip_directory: str, clip: Clip, captioning: Captioning) -> str:
        """Compose the caption of `clip` from `captioning`, and return its text.

        The caption is also staged as the `caption.txt` of `clip_directory`.
        """
        scene, _, pattern = layout.parse_clip_directory(clip_directory)
        content_sentence = captioning.content[scene].text
        motion_sentence = captioning.motion_sentences[pattern]
        caption = compose_clip_caption(content_sentence, clip.trajectory_caption, motion_sentence)
        self.put_bytes(f"{clip_directory}/{layout.CAPTION_FILE}", caption.encode())
        return caption

    def put_video(
        self,
        relative_path: str,
        source_path: Path,
        sha256: str | None = None,
        mode: LinkMode | None = None,
    ) -> None:
        """Stage the video `source_path` at `relative_path`, as a link or a copy.

        `mode` overrides `self.link_mode`. `sha256` is recorded in `self.checksums`. If
        `source_path` is one image of a clip, `sha256` is the checksum of the image directory. If
        `sha256` is None, an unchanged video keeps its previous checksum.

        Raises:
            DataError: `source_path` resolves to a file that the commit may replace or delete.
        """
        staged_path, previous_path = self._prepare_paths(relative_path)
        source_stat = bounded_io.stat_regular_file(source_path)
        self._check_outside_root(source_path)
        mode = mode or self.link_mode
        previous_checksum = self.previous_checksums.get(layout.get_checksum_key(relative_path))
        checksum = sha256
        if self.previous_manifest and sha256 in (None, previous_checksum):
            with suppress(OSError):
                if has_same_size_and_mtime(os.stat(previous_path), source_stat):
                    checksum = previous_checksum
                    self.safely_replaced_paths.add(relative_path)
                    if mode == "copy" and self.retains_copies:
                        os.link(previous_path, staged_path)
        self.link_or_copy_video(relative_path, source_path, checksum, mode)

    def _check_outside_root(self, source_path: Path) -> None:
        """Raise a DataError if `source_path` resolves into `root`, outside its work directory."""
        resolved_path = os.path.realpath(source_path)
        if resolved_path.startswith(os.path.join(self.root, "")) and not resolved_path.startswith(
            os.path.join(self.root, WORK_DIRECTORY_NAME, "")
        ):
            raise DataError(
                source_path,
                f"is a link into the output directory {self.root}, so this command could destroy "
                "its only copy; choose another --output-root",
            )

    def link_or_copy_video(
        self, relative_path: str, source_path: Path, checksum: str | None, mode: LinkMode
    ) -> None:
        """Stage `source_path` at `relative_path` in `mode`, and record `checksum` if it is set.

        Unlike in `put_video`, `source_path` may be in `root`, and `mode` must then not be "symlink".
        """
        staged_path, _ = self._prepare_paths(relative_path)
        if mode == "symlink":
            os.symlink(os.path.realpath(source_path), staged_path)
        elif mode == "hardlink":
            self._create_hard_link(source_path, staged_path)
        elif not os.path.exists(staged_path):
            shutil.copy2(source_path, staged_path)
        if checksum:
            self.checksums[layout.get_checksum_key(relative_path)] = checksum

    def _create_hard_link(self, source_path: Path, staged_path: str) -> None:
        """Create `staged_path` as a hard link to `source_path`.

        If the file system can't create the link, this raises an UnavailableError.
        """
        try:
            os.link(
                os.path.realpath(source_path) if os.path.islink(source_path) else source_path,
                staged_path,
            )
        except OSError as error:
            if error.errno not in _HARD_LINK_UNSUPPORTED_ERRNOS:
                raise
            raise UnavailableError(
                f"{source_path}: can't be hard-linked into {self.root} ({error.strerror}); "
                "use --link-mode copy or --link-mode symlink"
            ) from None


def _file_content_equals(path: str, data: bytes) -> bool:
    """Return whether `path` is not a symlink and contains exactly `data`."""
    if os.lstat(path).st_size != len(data) or os.path.islink(path):
        return False
    with open(path, "rb", buffering=0) as file:
        return file.read() == data
