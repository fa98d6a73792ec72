"""Read a plain directory that has one clip for each case, named by the case id."""

import os
from collections.abc import Collection
from pathlib import Path

from ..errors import DataError, raise_if_errors
from ..formatting import format_list
from ..storage import directory_listing, frame_files, image_files, output_directory
from . import layout
from .manifest import MAX_NAME_BYTES, CaseRecord, ClipRecord, Manifest, is_plain_name

_PLAIN_DIRECTORY_ORIGIN = "plain directory"

# Files with these suffixes are reported as errors, because ignoring one would silently drop a case.
_UNSUPPORTED_CLIP_SUFFIXES = (
    *(".gif", ".apng", ".wmv", ".flv", ".mpg", ".mpeg", ".ts", ".mts", ".m2ts", ".ogv", ".3gp"),
    *(".mxf", ".y4m", ".yuv", ".h264", ".h265", ".hevc", ".pt", ".pth", ".h5", ".hdf5"),
)
_CLIP_FORMATS_DESCRIPTION = (
    f"a directory of numbered images, or one of {', '.join(frame_files.CLIP_SUFFIXES)}"
)
_MAX_LISTED_ERRORS = 50
# The directory entries that identify each type of output that is not a dataset.
_MARKER_NAMES_BY_OUTPUT_DESCRIPTION = {
    "results": ("results.json", "cases.csv"),
    "a report": ("index.html", "assets"),
    "a packed dataset, which `fetch` unpacks": ("index.json", "archives"),
    "an export": ("export.json", "inputs"),
}


def _detect_non_dataset_output(directory: Path) -> str | None:
    """Return a description such as "a report" if `directory` is another command's output.

    The result is None if `directory` matches no entry of `_MARKER_NAMES_BY_OUTPUT_DESCRIPTION`.
    """
    for description, marker_names in _MARKER_NAMES_BY_OUTPUT_DESCRIPTION.items():
        if all((directory / name).exists() for name in marker_names):
            return description
    return None


def _is_raw_scene(directory: Path) -> bool:
    """Return whether `directory` contains a render manifest or a raw clip's `transforms.json`."""
    has_manifest = (directory / layout.RENDER_MANIFEST_FILE).exists()
    return has_manifest or any(directory.glob(f"*/*/{layout.TRANSFORMS_FILE}"))


def _is_clip_candidate(path: Path, suffixes: Collection[str]) -> bool:
    """Return whether `path` is a file with one of `suffixes`, or a directory with any image."""
    if not os.path.isdir(path):
        return path.suffix.lower() in suffixes
    with os.scandir(path) as entries:
        return any(entry.name.lower().endswith(image_files.IMAGE_SUFFIXES) for entry in entries)


def _check_has_clips(directory: Path, candidate_paths: list[Path]) -> None:
    """Raise a DataError unless one of `candidate_paths` is a file or a directory of numbered images.

    `candidate_paths` are the candidate clips that were found in `directory`.
    """
    if any(not path.is_dir() or image_files.has_numbered_images(path) for path in candidate_paths):
        return
    if any(
        _is_raw_scene(directory / name) for name in directory_listing.list_subdirectories(directory)
    ):
        cause = "is not a dataset: it contains raw renders. `convert` builds a dataset from them"
        raise DataError(directory, cause)
    entry_names = format_list(
        (entry.name for entry in directory_listing.list_entries(directory)), max_items=5
    )
    raise DataError(
        directory,
        f"is not a dataset, and contains no clips (found: {entry_names}). A clip is named by its case id, "
        f"and is {_CLIP_FORMATS_DESCRIPTION}. If a subdirectory contains the ground truth, pass that subdirectory",
    )


def find_clips(
    directory: Path, suffixes: Collection[str] = frame_files.CLIP_SUFFIXES
) -> dict[str, Path]:
    """Return the path of each clip in `directory`, keyed by its NFC-normalized case id.

    No file is opened.

    Args:
        directory: The directory to list. Each subdirectory with images is a clip, and so is each
            file with one of `suffixes`.
        suffixes: The file suffixes of clips, in lower case.

    Raises:
        DataError: `directory` holds no clips, two clips for one case, a clip in an unsupported file
            format, or a clip whose name is not a valid case id. The message lists all such errors.
    """
    paths_by_stem = frame_files.list_clip_paths(directory)
    if description := _detect_non_dataset_output(directory):
        raise DataError(
            directory, f"is not a dataset or a directory of clips: it contains {description}"
        )
    paths_by_case_id = {}
    error_messages = []
    for stem, paths in paths_by_stem.items():
        clip_paths = [path for path in paths if _is_clip_candidate(path, suffixes)]
        if len(clip_paths) > 1:
            name_list = format_list(path.name for path in clip_paths)
            error_messages.append(
                f"{name_list}: {len(clip_paths)} clips for the case {stem}; keep one clip"
            )
        elif clip_paths and not is_plain_name(stem):
            error_messages.append(
                f"{clip_paths[0].name!r}: a case id must be printable UTF-8 of at most "
                f"{MAX_NAME_BYTES} bytes, without a backslash; rename the clip"
            )
        elif clip_paths:
            paths_by_case_id[stem] = clip_paths[0]
        elif unsupported_names := [
            path.name for path in paths if path.suffix.lower() in _UNSUPPORTED_CLIP_SUFFIXES
        ]:
            name_list = format_list(unsupported_names)
            error_messages.append(
                f"{name_list}: unsupported file format; convert the clip to {_CLIP_FORMATS_DESCRIPTION}"
            )
        elif broken_symlink_names := [path.name for path in paths if not os.path.exists(path)]:
            name_list = format_list(broken_symlink_names)
            error_messages.append(
                f"{name_list}: broken symlink; restore its target, or delete the symlink"
            )
    if len(error_messages) > _MAX_LISTED_ERRORS:
        error_messages[_MAX_LISTED_ERRORS:] = [
            f"and {len(error_messages) - _MAX_LISTED_ERRORS:,} more"
        ]
    raise_if_errors(f"{directory} can't be read as one clip for each case", error_messages)
    _check_has_clips(directory, list(paths_by_case_id.values()))
    return paths_by_case_id


def _has_dataset_layout(root: Path) -> bool:
    """Return whether `root` has the clip directories of a dataset, with or without a manifest."""
    target_directory = root / layout.TARGET_DIRECTORY
    if not target_directory.is_dir() or image_files.has_numbered_images(target_directory):
        return False
    marker_names = layout.CHECKSUMS_FILE, output_directory.WORK_DIRECTORY_NAME
    has_markers = any((root / name).exists() for name in marker_names)
    return has_markers or any(target_directory.glob(f"*/{layout.RGB_FILE_STEM}*"))


def create_manifest(root: Path) -> Manifest:
    """Create a manifest for the plain directory `root` from its listing, without opening a file."""
    if not root.is_dir():
        cause = (
            "expected a directory, but the path is a file" if root.exists() else "no such directory"
        )
        raise DataError(root, f"is not a dataset: {cause}")
    if _has_dataset_layout(root):
        raise DataError(
            root,
            f"is not a dataset: it has {layout.TARGET_DIRECTORY}/ but no {layout.MANIFEST_FILE}. Restore that "
            "file, or run the command that wrote the dataset again with --overwrite",
        )
    cases = [
        CaseRecord(
            case_id=case_id,
            target=f"{layout.TARGET_DIRECTORY}/{case_id}",
            target_clip=ClipRecord(rgb=path.name),
        )
        for case_id, path in find_clips(root).items()
    ]
    return Manifest(origin=_PLAIN_DIRECTORY_ORIGIN, cases=cases)
