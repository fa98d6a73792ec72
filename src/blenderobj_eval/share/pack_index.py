"""A packed dataset's `index.json`, which has the archive offset and the SHA-256 of each file."""

from collections import Counter, defaultdict
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from ..dataset import layout
from ..dataset.manifest import is_plain_name
from ..dataset.schemas import Schema
from ..storage import npz_io, value_hashing

INDEX_FILE = "index.json"
CARD_FILE = "README.md"
ARCHIVES_DIRECTORY = "archives"
COMMON_ARCHIVE_NAME = "_dataset"  # the archive of `COMMON_FILES`
MAX_INDEX_BYTES = 256 << 20  # a rendered scene needs about 45 kB

# The files that belong to no scene.
COMMON_FILES = (
    layout.MANIFEST_FILE,
    layout.CHECKSUMS_FILE,
    layout.SELECTION_FILE,
    layout.PREVIOUS_SELECTION_FILE,
    layout.IMPORTED_SELECTION_FILE,
)
# For each parent directory, the file paths that format 1 allows in a scene or clip directory.
_RENDERED_FILES_BY_PARENT = {
    layout.SCENES_DIRECTORY: layout.SCENE_FILES,
    layout.SOURCE_DIRECTORY: tuple(layout.DATASET_FILE_PATHS.values()),
    layout.TARGET_DIRECTORY: tuple(layout.DATASET_FILE_PATHS.values()),
}


def get_archive_path(archive_name: str) -> str:
    """Return the path of the tar file of `archive_name`, relative to the pack's root."""
    return f"{ARCHIVES_DIRECTORY}/{archive_name}.tar"


def get_owner_directory(relative_path: str) -> str:
    """Return the clip or scene directory of the file at `relative_path`, or "" for a common file.

    Raises:
        ValueError: No dataset format allows `relative_path`. This prevents an index from referring
            to a path outside the dataset.
    """
    if relative_path in COMMON_FILES:
        return ""
    role, _, path_in_role = relative_path.partition("/")
    clip_name, _, file_name = path_in_role.partition("/")
    is_cameras_file = (
        role in (layout.SOURCE_DIRECTORY, layout.TARGET_DIRECTORY)
        and file_name == layout.CAMERAS_FILE
    )
    if (is_cameras_file or layout.is_imported_media(relative_path)) and is_plain_name(clip_name):
        return f"{role}/{clip_name}"
    for parent_directory, allowed_paths in _RENDERED_FILES_BY_PARENT.items():
        if relative_path.startswith(f"{parent_directory}/"):
            owner_name, _, path_in_owner = relative_path.removeprefix(
                f"{parent_directory}/"
            ).partition("/")
            if is_plain_name(owner_name) and path_in_owner in allowed_paths:
                return f"{parent_directory}/{owner_name}"
    raise ValueError(f"{relative_path!r} is not the path of a dataset file")


def is_video(relative_path: str) -> bool:
    """Return whether `relative_path` is a video of format 1, or a clip or mask of format 2."""
    file_name = relative_path.rpartition("/")[2]
    return file_name in layout.VIDEO_FILES or layout.is_imported_media(relative_path)


def _check_archive_name(name: str) -> str:
    """Return `name`, or raise ValueError if it is not a plain file name."""
    if not is_plain_name(name):
        raise ValueError(
            f"the archive name {name!r} is not a plain file name; "
            "expected a printable name without a slash or a leading dot"
        )
    return name


class ArchiveMember(Schema):
    """A file in an archive. Videos with the same content have the same offset."""

    place: str  # the path relative to the dataset's root
    offset: Annotated[int, Field(ge=0)]  # the position of the file's first byte in the archive
    size: Annotated[int, Field(ge=0)]  # the file's size in bytes
    sha256: Annotated[str, Field(pattern="^[0-9a-f]{64}$")]

    @model_validator(mode="after")
    def _check_path_and_size(self) -> Self:
        get_owner_directory(self.place)
        if not is_video(self.place) and self.size > npz_io.MAX_NPZ_BYTES:
            raise ValueError(
                f"{self.place} has {self.size:,} bytes, which is over the limit of "
                f"{npz_io.MAX_NPZ_BYTES >> 20} MiB for a file that is not a video"
            )
        return self


class PackIndex(Schema):
    """A pack's `index.json`."""

    format_version: Literal[1] = 1
    generator: str
    archives: dict[Annotated[str, AfterValidator(_check_archive_name)], list[ArchiveMember]]

    @property
    def members(self) -> dict[str, ArchiveMember]:
        """The members of all archives, by relative path."""
        return {member.place: member for members in self.archives.values() for member in members}

    def compute_checksums(self) -> dict[str, str]:
        """Return the entries of `checksums.json`, computed from the SHA-256 of each member.

        The images of one clip or mask directory have a single combined entry.
        """
        checksums, image_checksums_by_directory = {}, defaultdict(list)
        for relative_path, member in sorted(self.members.items()):
            checksum_key = layout.get_checksum_key(relative_path)
            if checksum_key == relative_path:
                checksums[checksum_key] = member.sha256
            else:
                image_checksums_by_directory[checksum_key].append(member.sha256)
        for directory, directory_checksums in image_checksums_by_directory.items():
            checksums[directory] = value_hashing.compute_digest(*directory_checksums)
        return checksums

    @model_validator(mode="after")
    def _check_unique_paths_and_manifest(self) -> Self:
        if len(self.members) < sum(map(len, self.archives.values())):
            occurrence_count_by_path = Counter(
                member.place for members in self.archives.values() for member in members
            )
            duplicate_path, occurrence_count = occurrence_count_by_path.most_common(1)[0]
            raise ValueError(
                f"`archives` lists {duplicate_path} {occurrence_count} times; each `place` must be unique"
            )
        if layout.MANIFEST_FILE not in self.members:
            raise ValueError(
                f"`archives` lists no {layout.MANIFEST_FILE}, which every pack requires"
            )
        return self
