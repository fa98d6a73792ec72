"""Implement `fetch`: download a dataset, or a subset of its cases, from a pack."""

import shutil
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from ..arguments import SubsetArgument, describe_option
from ..dataset import layout, writer
from ..dataset.manifest import Captioning, CaseRecord, Manifest, parse_manifest
from ..dataset.staging import StagingDirectory
from ..errors import DataError, UnavailableError
from ..execution.executor import ExecutionConfig
from ..formatting import format_list
from ..storage import atomic_io, hashing, json_io, output_directory
from . import captions, pack_index
from .download import download_archives, iter_chunks
from .pack_index import ArchiveMember, PackIndex
from .sources import PackSource, resolve_source

_MANIFEST_ORIGIN = "fetch"
# This directory holds the downloaded files, named by SHA-256, until the dataset is committed.
_RELATIVE_DOWNLOAD_DIRECTORY = f"{output_directory.WORK_DIRECTORY_NAME}/fetched"


@dataclass(frozen=True)
class FetchOptions:
    subset: SubsetArgument = None
    link_mode: Annotated[
        Literal["hardlink", "copy"] | None,
        describe_option(default_text="the dataset's, or hardlink"),
    ] = None
    """How to duplicate a video that is both a source and a target."""
    overwrite: bool = False
    """Replace a different dataset in --output-root. Only README.md, NOTES.md and hidden files remain."""


@dataclass(frozen=True)
class FetchResult:
    case_count: int  # the number of cases in the local dataset
    pack_case_count: int
    downloaded_bytes: int  # the size of the files that this command downloaded


def _read_pack_index(source: PackSource) -> PackIndex:
    location = source.format_location(pack_index.INDEX_FILE)
    with source.open_file(pack_index.INDEX_FILE) as stream:
        index_bytes = b"".join(iter_chunks(stream, pack_index.MAX_INDEX_BYTES + 1))
    if len(index_bytes) > pack_index.MAX_INDEX_BYTES:
        raise DataError(
            location,
            f"is over the limit of {pack_index.MAX_INDEX_BYTES >> 20} MiB; "
            "check that SOURCE is a directory that `pack` wrote",
        )
    try:
        index_document = json_io.decode_json(index_bytes, None)
    except DataError as error:
        raise DataError(
            location,
            f"is not JSON that `fetch` can parse ({error}); "
            "SOURCE must be the directory that `pack` wrote, not an HTML page",
        ) from None
    return json_io.validate_model(index_document, PackIndex, location)


def _has_member_content(path: Path, member: ArchiveMember) -> bool:
    """Return whether `path` is a regular file with the size and SHA-256 of `member`."""
    if not path.is_file() or path.is_symlink() or path.stat().st_size != member.size:
        return False
    return hashing.hash_file(path) == member.sha256


class _PackFetcher:
    """A builder of a dataset from the pack at `source`. It downloads only the missing files."""

    def __init__(
        self, source: PackSource, options: FetchOptions, execution_config: ExecutionConfig
    ) -> None:
        self.source = source
        self.options = options
        self.execution_config = execution_config
        self.index = _read_pack_index(source)
        self.member_by_path = self.index.members
        self.checksums = self.index.compute_checksums()
        self.downloaded_bytes = 0
        self.pack_case_count = 0
        self.pack_captioning = Captioning()

    def _find_reusable_local_files(self, staging: StagingDirectory) -> dict[str, Path]:
        """Return the paths of the files in `staging.root` that match a pack member, by SHA-256."""
        path_by_sha256: dict[str, Path] = {}
        if staging.previous_manifest:
            for member in self.member_by_path.values():
                path = staging.root / member.place
                if member.sha256 not in path_by_sha256 and _has_member_content(path, member):
                    path_by_sha256[member.sha256] = path
        return path_by_sha256

    def _fetch_files(
        self, relative_paths: Collection[str], staging: StagingDirectory
    ) -> dict[str, Path]:
        """Map each of `relative_paths` to a local file that has the content of that pack member.

        A member is downloaded only if neither the existing dataset in `staging.root` nor the
        download directory has its content.
        """
        download_directory = staging.root / _RELATIVE_DOWNLOAD_DIRECTORY
        path_by_sha256 = self._find_reusable_local_files(staging)
        missing_members_by_archive = {}
        required_bytes = 0
        for archive_name, members in self.index.archives.items():
            member_by_sha256 = {
                member.sha256: member
                for member in members
                if member.place in relative_paths and member.sha256 not in path_by_sha256
            }
            missing_members = []
            for sha256, member in member_by_sha256.items():
                path_by_sha256[sha256] = download_directory / sha256
                if not _has_member_content(path_by_sha256[sha256], member):
                    missing_members.append(member)
            if missing_members:
                missing_members_by_archive[archive_name] = missing_members
                required_bytes += sum(member.size for member in missing_members)
        free_bytes = shutil.disk_usage(staging.root).free
        if required_bytes > free_bytes:
            raise UnavailableError(
                f"{staging.root}: the download needs {required_bytes / 1e9:.1f} GB, but the disk has "
                f"{free_bytes / 1e9:.1f} GB free; free some disk space, or fetch a --subset"
            )
        download_archives(
            self.source, missing_members_by_archive, download_directory, self.execution_config
        )
        self.downloaded_bytes += required_bytes
        return {
            relative_path: path_by_sha256[self.member_by_path[relative_path].sha256]
            for relative_path in relative_paths
        }

    def _check_same_dataset(self, staging: StagingDirectory) -> None:
        """Raise a DataError if the existing dataset in `staging.root` does not match the pack.

        Each entry of `staging.previous_checksums` must equal the pack's checksum of the same file.
        """
        for relative_path, sha256 in staging.previous_checksums.items():
            if self.checksums.get(relative_path) != sha256:
                raise DataError(
                    staging.root,
                    f"was fetched from another dataset: the pack has no identical {relative_path}. "
                    "Pass another --output-root, or --overwrite to replace the existing dataset "
                    "without a backup",
                )

    def _fetch_manifest(self, staging: StagingDirectory) -> Manifest:
        path = self._fetch_files([layout.MANIFEST_FILE], staging)[layout.MANIFEST_FILE]
        return parse_manifest(
            json_io.read_json(path), self.source.format_location(layout.MANIFEST_FILE)
        )

    def _select_cases(self, manifest: Manifest, staging: StagingDirectory) -> list[CaseRecord]:
        """Return the cases of `manifest` that are in `options.subset` or in the existing dataset."""
        subset = self.options.subset
        if subset in (None, "all"):
            return list(manifest.cases)
        subset_names = dict.fromkeys(
            name for case in manifest.cases for name in case.metadata.subsets
        )
        if subset not in subset_names:
            raise DataError(
                self.source.format_location(pack_index.INDEX_FILE),
                f"has no subset {subset} (found: {format_list(subset_names, max_items=40)}); "
                "pass an existing subset name as --subset",
            )
        local_case_ids = (
            {case.case_id for case in staging.previous_manifest.cases}
            if staging.previous_manifest
            else set()
        )
        return [
            case
            for case in manifest.cases
            if subset in case.metadata.subsets or case.case_id in local_case_ids
        ]

    def _select_member_paths(self, cases: Collection[CaseRecord]) -> set[str]:
        """Return the relative paths of the pack members that are needed for `cases`."""
        if len(cases) == self.pack_case_count:
            return set(self.member_by_path)  # this includes the targets that no case uses
        owner_directories = {""}  # "" is the owner directory of `pack_index.COMMON_FILES`
        for case in cases:
            owner_directories.add(f"{layout.SCENES_DIRECTORY}/{case.metadata.scene}")
            owner_directories.update(case.clip_directories)
        return {
            path
            for path in self.member_by_path
            if pack_index.get_owner_directory(path) in owner_directories
        }

    def _stage_video(self, staging: StagingDirectory, relative_path: str, local_path: Path) -> None:
        """Stage the verified video `local_path` at `relative_path`.

        If the dataset already has an intact copy at `relative_path`, it is not copied again.
        """
        checksum = self.checksums[layout.get_checksum_key(relative_path)]
        previous_path = staging.root / relative_path
        if staging.retains_copies and _has_member_content(
            previous_path, self.member_by_path[relative_path]
        ):
            with suppress(UnavailableError):  # the file system has no hard links
                staging.link_or_copy_video(relative_path, previous_path, checksum, "hardlink")
                return
        staging.link_or_copy_video(relative_path, local_path, checksum, staging.link_mode)

    def build_dataset(self, staging: StagingDirectory) -> Manifest:
        """Write the files of the selected cases to `staging`, and return their manifest."""
        self._check_same_dataset(staging)
        for partial_download_path in (staging.root / _RELATIVE_DOWNLOAD_DIRECTORY).glob(
            ".*.partial"
        ):
            partial_download_path.unlink()
        manifest = self._fetch_manifest(staging)
        self.pack_case_count = len(manifest.cases)
        cases = self._select_cases(manifest, staging)
        selected_paths = self._select_member_paths(cases)
        self.pack_captioning = manifest.captioning
        captioning = captions.merge_captioning(staging, manifest.captioning)
        edited_caption_paths = captions.find_edited_caption_paths(
            selected_paths, manifest.captioning, captioning
        )
        paths_to_copy = selected_paths - {
            layout.MANIFEST_FILE,
            layout.CHECKSUMS_FILE,
            *edited_caption_paths,
        }
        for relative_path, local_path in self._fetch_files(paths_to_copy, staging).items():
            if pack_index.is_video(relative_path):
                self._stage_video(staging, relative_path, local_path)
            else:
                staging.put_copy(relative_path, local_path)
        if edited_caption_paths:
            self.execution_config.notify(
                f"preserved the edited captions in {staging.root}; to get the pack's captions, "
                "fetch into another --output-root"
            )
        return captions.stage_captions(
            staging, edited_caption_paths, manifest.replace(cases=cases, captioning=captioning)
        )


def fetch_dataset(
    location: str,
    output_root: Path,
    options: FetchOptions = FetchOptions(),
    execution_config: ExecutionConfig = ExecutionConfig(),
) -> FetchResult:
    """Download the pack at the path or URL `location` into the dataset `output_root`.

    The dataset is created or extended only after every missing file is downloaded and verified.
    """
    source = resolve_source(location, pack_index.INDEX_FILE, execution_config.notify)
    fetcher = _PackFetcher(source, options, execution_config)

    def is_in_pack(relative_path: str, _absolute_path: Path) -> bool:
        return relative_path in fetcher.member_by_path

    # Structural validation suffices: the videos are hashed during the download, and the
    # publisher's validation has already decoded every video.
    builder = writer.DatasetBuilder(
        _MANIFEST_ORIGIN,
        fetcher.source.format_location(""),
        fetcher.build_dataset,
        is_in_pack,
        validation_level="structure",
    )
    write_options = writer.WriteOptions(options.link_mode, options.overwrite)
    manifest = writer.write_dataset(output_root, builder, write_options, execution_config).manifest
    captions.write_base_captioning(output_root, fetcher.pack_captioning)
    atomic_io.remove_path(output_root / _RELATIVE_DOWNLOAD_DIRECTORY)
    return FetchResult(len(manifest.cases), fetcher.pack_case_count, fetcher.downloaded_bytes)
