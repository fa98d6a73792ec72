"""Implement `pack`: write a dataset as tar archives, an index and a dataset card, for a static host."""

import filecmp
import hashlib
import io
import re
import tarfile
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from importlib import resources
from itertools import batched
from pathlib import Path
from typing import Any, BinaryIO

import jinja2

from ..dataset import layout, validation
from ..dataset.checksums import CHECKSUM_MISMATCH_MESSAGE
from ..dataset.manifest import GENERATOR_NAME, VideoFormat
from ..dataset.reader import Dataset
from ..errors import DataError
from ..execution import executor
from ..execution.executor import ExecutionConfig, ResourceRequirements, Task
from ..formatting import format_count, format_list
from ..storage import atomic_io, backups, bounded_io, hashing, json_io, npz_io, output_directory
from ..storage.frame_files import list_clip_files
from ..version import __version__
from . import output_types, pack_index
from .pack_index import ArchiveMember, PackIndex

_COPY_BUFFER_SIZE_BYTES = 1 << 20
_MAX_CASES_PER_ARCHIVE = 50  # the limit applies to format 2; format 1 has one archive per scene
# The pattern matches only at the start of a JSON string or of a word in it, which excludes the path
# of an http(s) URL.
_ABSOLUTE_PATH_PATTERN = re.compile(
    rb"""(?:["'\s=(]|file://)((?:/[^/"\s]+){2,}|[A-Za-z]:(?:\\\\|/(?!/))[^"]+)"""
)


@dataclass(frozen=True)
class PackOptions:
    keep_paths: bool = False
    """Pack JSON files even if they contain absolute paths, which can reveal your identity."""


@dataclass(frozen=True)
class PackResult:
    archive_count: int
    size_bytes: int  # the total size of all archives


class _HashingReader:
    """A wrapper of `file` that computes the SHA-256 of the bytes that are read."""

    def __init__(self, file: BinaryIO) -> None:
        self.file = file
        self.hasher = hashlib.sha256()

    def read(self, size: int = -1, /) -> bytes:
        data = self.file.read(size)
        self.hasher.update(data)
        return data


def _list_imported_files(dataset: Dataset, clip_directory: str) -> list[str]:
    """Return the files of the format 2 `clip_directory`, relative to the root of `dataset`."""
    clip = dataset.get_clip(clip_directory)
    paths = []
    for file_name in filter(
        clip.has_file,
        (layout.RGB_FILE_STEM, layout.MASK_FILE_STEM, layout.TRANSFORMS_FILE, layout.CAPTION_FILE),
    ):
        paths += list_clip_files(clip.get_path(file_name))
    relative_paths = [path.relative_to(dataset.root).as_posix() for path in paths]
    for relative_path in relative_paths:
        try:
            pack_index.get_owner_directory(relative_path)
        except ValueError:
            cause = "was not written by `import videos`; delete the file, or rerun the import"
            raise DataError(dataset.root / relative_path, cause) from None
    return relative_paths


def _list_existing_files(dataset: Dataset, relative_paths: Iterable[str]) -> list[str]:
    return [path for path in relative_paths if (dataset.root / path).exists()]


def _group_imported_files_by_archive(dataset: Dataset) -> dict[str, list[str]]:
    """Return the relative paths of the files of the format 2 `dataset`, by archive name."""
    paths_by_archive = {
        pack_index.COMMON_ARCHIVE_NAME: _list_existing_files(dataset, pack_index.COMMON_FILES)
    }
    for archive_index, cases in enumerate(
        batched(dataset.records, _MAX_CASES_PER_ARCHIVE, strict=False)
    ):
        relative_paths = paths_by_archive[f"cases_{archive_index:03d}"] = []
        for case in cases:
            for directory in case.clip_directories:
                relative_paths += _list_imported_files(dataset, directory)
    return paths_by_archive


def _group_files_by_archive(dataset: Dataset) -> dict[str, list[str]]:
    """Return the relative paths of the files of `dataset`, by archive name.

    The files of one clip are adjacent, so that fetching a subset needs few range requests.
    """
    if not dataset.is_rendered:
        return _group_imported_files_by_archive(dataset)
    scene_by_directory = {}
    for case in dataset.get_rendered_records():
        scene_by_directory[case.source] = case.metadata.scene
        scene_by_directory[case.target] = case.metadata.scene
    paths_by_archive = defaultdict(
        list, {pack_index.COMMON_ARCHIVE_NAME: list(pack_index.COMMON_FILES)}
    )
    for scene in dataset.scenes:
        paths_by_archive[scene] += [
            f"{layout.SCENES_DIRECTORY}/{scene}/{name}" for name in layout.SCENE_FILES
        ]
    for directory in (
        *dataset.list_clip_directories(layout.SOURCE_DIRECTORY),
        *dataset.list_clip_directories(layout.TARGET_DIRECTORY),
    ):
        scene = scene_by_directory.get(directory) or layout.parse_clip_directory(directory)[0]
        paths_by_archive[scene] += [
            layout.get_relative_path(directory, name) for name in layout.DATASET_FILE_PATHS
        ]
    return {
        name: _list_existing_files(dataset, relative_paths)
        for name, relative_paths in paths_by_archive.items()
    }


def _read_and_check_metadata_file(path: Path, options: PackOptions) -> bytes:
    """Return the content of the non-video file `path`.

    Raise a DataError if it is a JSON file that contains an absolute path, unless
    `options.keep_paths` is True.
    """
    file_bytes = bounded_io.read_bytes(path, npz_io.MAX_NPZ_BYTES)
    if path.suffix == ".json" and not options.keep_paths:
        if match := _ABSOLUTE_PATH_PATTERN.search(file_bytes):
            absolute_path = match[1].decode(errors="replace")
            raise DataError(
                path,
                f"contains the absolute path {absolute_path}; remove the path, or pass --keep-paths",
            )
    return file_bytes


def _add_member(
    archive: tarfile.TarFile, relative_path: str, file: BinaryIO, size_bytes: int
) -> ArchiveMember:
    """Append `file` to `archive` as `relative_path`, and return its index entry.

    The header has no owner or timestamp, so the archive is reproducible.
    """
    header = tarfile.TarInfo(relative_path)
    header.size = size_bytes
    reader = _HashingReader(file)
    archive.addfile(header, reader)
    padding_size_bytes = -size_bytes % tarfile.BLOCKSIZE
    offset = archive.offset - size_bytes - padding_size_bytes
    sha256 = reader.hasher.hexdigest()
    return ArchiveMember(place=relative_path, offset=offset, size=size_bytes, sha256=sha256)


def _add_hard_link(
    archive: tarfile.TarFile, relative_path: str, link_target: ArchiveMember
) -> ArchiveMember:
    """Append `relative_path` to `archive` as a hard link to `link_target`, and return its index entry."""
    header = tarfile.TarInfo(relative_path)
    header.type = tarfile.LNKTYPE
    header.linkname = link_target.place
    archive.addfile(header)
    return link_target.replace(place=relative_path)


def _write_archive(
    dataset: Dataset, relative_paths: list[str], options: PackOptions, output_path: Path
) -> list[ArchiveMember]:
    """Write `relative_paths` of `dataset` to the tar file `output_path`, storing equal videos once."""
    members = []
    video_member_by_sha256: dict[str, ArchiveMember] = {}
    tar_options: dict[str, Any] = {"copybufsize": _COPY_BUFFER_SIZE_BYTES}
    with tarfile.open(output_path, "w", **tar_options) as archive:
        for relative_path in relative_paths:
            path = dataset.symlink_policy.check_path(
                dataset.root / relative_path, copied_to_output=True
            )
            if not pack_index.is_video(relative_path):
                file_bytes = _read_and_check_metadata_file(path, options)
                members.append(
                    _add_member(archive, relative_path, io.BytesIO(file_bytes), len(file_bytes))
                )
                continue
            expected_sha256 = dataset.checksums.get(relative_path) or hashing.hash_file(path)
            if expected_sha256 in video_member_by_sha256:
                member = _add_hard_link(
                    archive, relative_path, video_member_by_sha256[expected_sha256]
                )
            else:
                with bounded_io.open_regular_file(path) as file:
                    member = _add_member(archive, relative_path, file, path.stat().st_size)
                if member.sha256 != expected_sha256:
                    raise DataError(path, CHECKSUM_MISMATCH_MESSAGE)
                video_member_by_sha256[expected_sha256] = member
            members.append(member)
    return members


def _sanitize_markdown(text: str) -> str:
    """Replace the markup characters in `text` with "?", since an imported dataset is untrusted."""
    return re.sub(r"[^\w .,+×()=-]", "?", text)


def _describe_value_range(values: Collection[float], unit: str) -> str:
    """Format the minimum and maximum of `values` as "MIN to MAX unit", or one value if equal."""
    if min(values) == max(values):
        return f"{min(values):g} {unit}"
    return f"{min(values):g} to {max(values):g} {unit}"


def _describe_video_formats(formats: Sequence[VideoFormat]) -> str:
    """Return a description of the frame counts, frame sizes and frame rates of `formats`.

    The frame rates are omitted if any format has an unknown frame rate.
    """
    frame_sizes = sorted({video_format.size for video_format in formats})
    frame_sizes_text = format_list(
        (f"{width}×{height}" for width, height in frame_sizes), max_items=4
    )
    frame_counts = {video_format.frames for video_format in formats}
    description = f"{_describe_value_range(frame_counts, 'frames')} of {frame_sizes_text}"
    frame_rates = [video_format.fps for video_format in formats if video_format.fps is not None]
    if len(frame_rates) == len(formats):
        description += f" at {_describe_value_range(frame_rates, 'fps')}"
    return description


def _describe_paired_videos(dataset: Dataset) -> dict[str, str]:
    """Return the rows of the dataset card's table for the format 2 `dataset`, by row title.

    The row of an optional input, such as masks, is omitted if no case has that input.
    """

    def describe_case_count(case_count: int) -> str:
        return (
            "all cases"
            if case_count == len(dataset)
            else f"{case_count:,} of {len(dataset):,} cases"
        )

    row_text_by_title = {
        "Targets": _describe_video_formats([case.target.video_format for case in dataset])
    }
    lossy_case_count = sum(case.target.is_lossy for case in dataset)
    row_text_by_title["Reference"] = (
        f"lossy in {describe_case_count(lossy_case_count)}" if lossy_case_count else "lossless"
    )
    source_formats = [case.source.video_format for case in dataset if case.has_source]
    if source_formats:
        row_text_by_title["Sources"] = _describe_video_formats(source_formats)
    optional_file_by_title = {
        "Masks": layout.MASK_FILE_STEM,
        "Cameras": layout.TRANSFORMS_FILE,
        "Times": layout.TEMPORAL_MAPPING_FILE,
        "Captions": layout.CAPTION_FILE,
    }
    for title, file_name in optional_file_by_title.items():
        case_count = sum(case.target.has_file(file_name) for case in dataset)
        if case_count:
            row_text_by_title[title] = describe_case_count(case_count)
    return row_text_by_title


def _check_index_size_and_checksums(dataset: Dataset, index: PackIndex) -> None:
    """Raise a DataError if `index` is too large for `fetch`, or contradicts `dataset.checksums`."""
    checksums = index.compute_checksums()
    for checksum_key, recorded_checksum in dataset.checksums.items():
        if checksums.get(checksum_key, recorded_checksum) != recorded_checksum:
            raise DataError(dataset.root / checksum_key, CHECKSUM_MISMATCH_MESSAGE)
    if len(json_io.encode_json(index)) > pack_index.MAX_INDEX_BYTES:
        raise DataError(
            dataset.root,
            f"has {len(index.members):,} files, whose index is over the limit of "
            f"{pack_index.MAX_INDEX_BYTES >> 20} MiB; split the dataset, or import its "
            "clips as videos or arrays instead of images",
        )


def _render_dataset_card(dataset: Dataset, size_bytes: int) -> bytes:
    """Return the Markdown dataset card of `dataset`, whose archives total `size_bytes`."""
    template_text = (resources.files(__package__) / "card.md.jinja").read_text(encoding="utf-8")
    case_count_by_subset = Counter(name for case in dataset for name in case.subsets)
    context = {
        "dataset": dataset,
        "benchmark": _sanitize_markdown(dataset.manifest.suite.format_description(len(dataset))),
        "subsets": {
            _sanitize_markdown(name): case_count
            for name, case_count in case_count_by_subset.items()
        },
        "scenes": format_count(len(dataset.scenes), "scene"),
        "paired_videos": {} if dataset.is_rendered else _describe_paired_videos(dataset),
        "megabytes": size_bytes / 1e6,
        "version": __version__,
    }
    template = jinja2.Template(template_text, trim_blocks=True, keep_trailing_newline=True)
    return template.render(context).encode()


def _write_card_unless_edited(
    pack_output: output_directory.OutputDirectory, card_bytes: bytes
) -> bool:
    """Write `card_bytes` to the dataset card of `pack_output`, unless the user edited the card.

    Edits are detected by comparison with a copy of the last generated card in the work directory.

    Returns:
        Whether the card was written.
    """
    card_path = pack_output.root / pack_index.CARD_FILE
    generated_card_path = pack_output.work_directory / pack_index.CARD_FILE
    if card_path.exists():
        if not generated_card_path.exists() or not filecmp.cmp(
            card_path, generated_card_path, shallow=False
        ):
            return False
    atomic_io.write_bytes(card_path, card_bytes)
    atomic_io.write_bytes(generated_card_path, card_bytes)
    return True


def _read_previous_archives(pack_root: Path) -> dict[str, list[ArchiveMember]]:
    """Return the members of each archive by relative path, or {} if there is no valid index."""
    with suppress(DataError):
        index = json_io.read_model(
            pack_root / pack_index.INDEX_FILE, PackIndex, pack_index.MAX_INDEX_BYTES
        )
        return {
            pack_index.get_archive_path(name): members for name, members in index.archives.items()
        }
    return {}


def _commit_pack(
    pack_output: output_directory.OutputDirectory,
    staging_directory: Path,
    index: PackIndex,
    notify: Callable[[str], None],
) -> None:
    """Replace the index and the archives in `pack_output` with `index` and its staged archives.

    Other files are left in place. An archive is backed up if it was modified, or if it has a video
    that `index` lacks, since that may be the video's last copy.
    """
    members_by_previous_path = _read_previous_archives(pack_output.root)
    archive_paths = [pack_index.get_archive_path(name) for name in index.archives]
    replaced_paths = [pack_index.INDEX_FILE, *members_by_previous_path, *archive_paths]
    backup_paths = backups.find_modified_files(pack_output, replaced_paths)
    packed_checksums = {member.sha256 for member in index.members.values()}
    for relative_path, members in members_by_previous_path.items():
        video_checksums = {member.sha256 for member in members if pack_index.is_video(member.place)}
        if video_checksums - packed_checksums and (pack_output.root / relative_path).is_file():
            backup_paths.add(relative_path)
    with backups.back_up_files(pack_output, backup_paths, notify):
        # The index is deleted first and written last, so a killed process leaves no stale index.
        for relative_path in replaced_paths:
            atomic_io.remove_path(pack_output.root / relative_path)
        (pack_output.root / pack_index.ARCHIVES_DIRECTORY).mkdir(exist_ok=True)
        for relative_path in archive_paths:
            (staging_directory / relative_path).rename(pack_output.root / relative_path)
        json_io.write_json(pack_output.root / pack_index.INDEX_FILE, index)
    backups.record_written_files(pack_output, [pack_index.INDEX_FILE, *archive_paths])


def pack_dataset(
    dataset: Dataset,
    pack_directory: Path,
    options: PackOptions = PackOptions(),
    execution_config: ExecutionConfig = ExecutionConfig(),
) -> PackResult:
    """Write `dataset` to `pack_directory` as tar archives, an index and a dataset card.

    An existing pack is replaced, but its dataset card is kept if the user has edited it.
    """
    if dataset.is_plain_directory:
        raise DataError(
            dataset.root,
            "is a plain directory of clips, without a manifest or checksums; run `import videos "
            "--truth DIR --output-root DATASET`, and pack that dataset",
        )
    output_directory.check_output_directory(
        pack_directory, output_types.PACK_OUTPUT, [dataset.root]
    )
    validation_result = validation.validate_dataset(
        dataset.root, "structure", execution_config, links_into=dataset.symlink_policy.links_into
    )
    validation_result.raise_on_errors(f"{dataset.root} is not valid")
    pack_output = output_directory.prepare_output_directory(
        pack_directory, output_types.PACK_OUTPUT
    )
    paths_by_archive = _group_files_by_archive(dataset)
    with pack_output.lock(), pack_output.create_staging_directory() as staging_directory:
        (staging_directory / pack_index.ARCHIVES_DIRECTORY).mkdir()
        archive_paths, tasks = [], []
        for archive_name, relative_paths in paths_by_archive.items():
            archive_path = staging_directory / pack_index.get_archive_path(archive_name)
            archive_paths.append(archive_path)
            write_archive = partial(_write_archive, dataset, relative_paths, options, archive_path)
            tasks.append(Task(archive_name, write_archive))
        member_lists = executor.run_tasks(
            "Packing", tasks, execution_config, ResourceRequirements(use_threads=True)
        ).raise_on_error()
        members_by_archive = dict(zip(paths_by_archive, member_lists, strict=True))
        index = PackIndex(generator=GENERATOR_NAME, archives=members_by_archive)
        _check_index_size_and_checksums(dataset, index)
        size_bytes = sum(path.stat().st_size for path in archive_paths)
        _commit_pack(pack_output, staging_directory, index, execution_config.notify)
        if not _write_card_unless_edited(pack_output, _render_dataset_card(dataset, size_bytes)):
            execution_config.notify(
                f"{pack_directory / pack_index.CARD_FILE} was edited and is not replaced. If the dataset "
                "has changed, update the file, or delete it so that `pack` generates a new card"
            )
    return PackResult(len(paths_by_archive), size_bytes)
