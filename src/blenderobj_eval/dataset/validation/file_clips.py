"""The checks of a plain directory, or of a dataset in format 2."""

from functools import partial
from pathlib import Path

from ...errors import DataError, ItemError, collect_errors
from ...execution import executor
from ...execution.executor import ExecutionConfig, ResourceRequirements, Task
from ...execution.task_cache import TaskCacheEntry
from ...storage import bounded_io, frame_files, hashing, mask_files, user_cache
from .. import layout
from ..captions import compute_caption_key
from ..case import Case
from ..checksums import CHECKSUM_MISMATCH_MESSAGE
from ..clip import Clip
from ..file_clip import probe_video_format
from ..reader import Dataset

# Part of the cache key. Increment it when `_validate_frames_and_masks` changes.
_DECODING_CACHE_VERSION = 2


def _list_media_stems(clip: Clip) -> list[str]:
    """Return `layout.RGB_FILE_STEM`, followed by `layout.MASK_FILE_STEM` if `clip` has a mask."""
    return [
        file_stem
        for file_stem in (layout.RGB_FILE_STEM, layout.MASK_FILE_STEM)
        if clip.has_file(file_stem)
    ]


def _check_clip_structure(clip: Clip) -> None:
    """Raise a DataError if a media file of `clip` is missing or its cameras are invalid."""
    for file_stem in _list_media_stems(clip):
        for path in frame_files.list_clip_files(clip.require_path(file_stem)):
            bounded_io.stat_regular_file(path)
    if clip.has_file(layout.TRANSFORMS_FILE):
        _ = clip.T_world_camera


def _check_case_structure(case: Case) -> None:
    """Raise a DataError if the caption or the times of `case` are inconsistent.

    The caption must match its `caption_key`, and the source must contain every scene frame that the
    target shows.
    """
    if case.has_caption and compute_caption_key(case.caption) != case.record.caption_key:
        cause = (
            f"does not match its caption_key {case.record.caption_key} in the manifest; "
            "change captions with `import videos --cases FILE`"
        )
        raise DataError(case.target.get_path(layout.CAPTION_FILE), cause)
    if case.target.has_file(layout.TEMPORAL_MAPPING_FILE):
        case.source.frames_showing(case.target.scene_frames.tolist())


def check_structure(dataset: Dataset, errors: list[ItemError]) -> list[str]:
    """Run the checks that need no decoding, and append their failures to `errors`.

    Returns:
        The directories of the clips that passed.
    """
    valid_directories: dict[str, None] = {}
    for case in dataset:
        for directory in case.record.clip_directories:
            with collect_errors(errors, directory):
                _check_clip_structure(dataset.get_clip(directory))
                valid_directories[directory] = None
        with collect_errors(errors, case.record.target):
            _check_case_structure(case)
    return list(valid_directories)


def _compute_uncached_checksum(path: Path) -> str:
    """Hash `path` without the hash cache, which can't detect corruption on the disk."""
    if path.is_dir():  # the checksum of a directory is never cached
        return frame_files.compute_checksum(path)
    return hashing.hash_file(path, bypass_cache=True)


def _verify_media_checksums(clip: Clip) -> dict[str, str]:
    """Verify the frames and the mask of `clip`, and return their checksums by `layout` name."""
    checksums_by_stem = {}
    for file_stem in _list_media_stems(clip):
        checksums_by_stem[file_stem] = _compute_uncached_checksum(clip.get_path(file_stem))
        if (
            clip.checksums.get(file_stem, checksums_by_stem[file_stem])
            != checksums_by_stem[file_stem]
        ):
            raise DataError(clip.get_path(file_stem), CHECKSUM_MISMATCH_MESSAGE)
    return checksums_by_stem


def verify_clip_checksums(
    dataset: Dataset,
    directories: list[str],
    execution_config: ExecutionConfig,
    errors: list[ItemError],
) -> dict[str, dict[str, str]]:
    """Hash the clips of `dataset` in `directories`, and append each failure to `errors`.

    The result maps the directory of each valid clip to its checksums, which are keyed by `layout`
    name.
    """
    tasks = [
        Task(directory, partial(_verify_media_checksums, dataset.get_clip(directory)))
        for directory in directories
    ]
    requirements = ResourceRequirements(use_threads=True)
    task_results = executor.run_tasks("Hashing", tasks, execution_config, requirements)
    errors += task_results.errors
    return task_results.get_results_by_key(directories)


def get_checksums_by_path(
    dataset: Dataset, checksums_by_directory: dict[str, dict[str, str]]
) -> dict[str, str]:
    """Return the checksums in `checksums_by_directory`, keyed by root-relative path."""
    checksums_by_path = {}
    for directory, clip_checksums in checksums_by_directory.items():
        for file_stem, checksum in clip_checksums.items():
            file_name = dataset.get_clip(directory).get_path(file_stem).name
            checksums_by_path[f"{directory}/{file_name}"] = checksum
    return checksums_by_path


def _check_masks(clip: Clip, mask_path: Path) -> None:
    """Decode the masks of `clip` from `mask_path`, and raise a DataError if they are lossy and all empty."""
    selected_pixel_count = sum(int(mask.sum()) for mask in clip.iter_masks())
    if selected_pixel_count == 0 and mask_files.probe_mask(mask_path).is_lossy:
        raise DataError(
            mask_path,
            f"is a lossy mask with no gray level of at least {mask_files.LOSSY_THRESHOLD_LEVEL}, so it "
            f"selects nothing; {mask_files.LOSSY_MASK_HINT}",
        )


def _validate_frames_and_masks(clip: Clip) -> None:
    """Decode every frame and mask of `clip`, and check that the clip has its declared video format."""
    path = clip.get_path(layout.RGB_FILE_STEM)
    actual_format, expected_format = probe_video_format(path), clip.video_format
    if not actual_format.matches(expected_format):
        raise DataError(path, f"has {actual_format}, but the manifest declares {expected_format}")
    for _ in clip.iter_images():
        pass
    if clip.has_file(layout.MASK_FILE_STEM):
        _check_masks(clip, clip.get_path(layout.MASK_FILE_STEM))


def validate_clip_media(
    dataset: Dataset,
    checksums_by_directory: dict[str, dict[str, str]],
    execution_config: ExecutionConfig,
) -> list[ItemError]:
    """Decode the frames and masks of the clips in `checksums_by_directory`, and return the errors.

    `checksums_by_directory` is the result of `verify_clip_checksums`. Decoding results are cached
    by these checksums.
    """
    tasks = []
    for directory, clip_checksums in checksums_by_directory.items():
        clip = dataset.get_clip(directory)
        cache_key_parts = (
            "decoded clip",
            _DECODING_CACHE_VERSION,
            clip_checksums,
            clip.declared_format,
        )
        cache_entry = TaskCacheEntry.from_inputs(user_cache.get_cache_directory(), *cache_key_parts)
        tasks.append(Task(directory, partial(_validate_frames_and_masks, clip), cache_entry))
    return executor.run_tasks("Decoding", tasks, execution_config).errors
