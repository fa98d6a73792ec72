"""The checks of a rendered dataset that read no video."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import numpy as np

from ...errors import DataError, ItemError, collect_errors
from ...geometry.intrinsics import build_intrinsics
from ...storage import bounded_io, json_io
from .. import camera_keys, layout
from ..captions import compute_caption_key
from ..clip import Clip
from ..manifest import RenderedCaseRecord, RenderedManifest, iter_name_errors
from ..patterns import FORWARD_PATTERN
from ..schemas import Intrinsics
from ..symlink_policy import SymlinkPolicy

_TIMESTAMP_TOLERANCE_S = 1e-5
_INTRINSICS_TOLERANCE_PX = 1e-6
_POSE_ENTRY_TOLERANCE = 1e-6

ValidFiles = dict[str, set[str]]  # the names of the valid files in each clip directory


def check_manifest(manifest: RenderedManifest, symlink_policy: SymlinkPolicy) -> list[ItemError]:
    """Return the errors in the names, the pairs and the pair selection path of `manifest`.

    `symlink_policy` locates the pair selection file and restricts where it may resolve.
    """
    causes = list(iter_name_errors(manifest))
    if not manifest.cases:
        causes.append("lists no cases")
    directories_by_pair = {pair.pair_id: (pair.source, pair.target) for pair in manifest.pairs}
    case_counts_by_pair_id = Counter(case.pair_id for case in manifest.cases)
    for pair_id in directories_by_pair:
        if case_counts_by_pair_id[pair_id] != 1:
            causes.append(f"pair {pair_id} has {case_counts_by_pair_id[pair_id]} cases; expected 1")
    for case in manifest.cases:
        if case.pair_id not in directories_by_pair:
            causes.append(f"{case.case_id}: pair_id {case.pair_id} is not in the list `pairs`")
        elif directories_by_pair[case.pair_id] != (case.source, case.target):
            causes.append(
                f"{case.case_id}: (source, target) differs from the entry in `pairs`, which has "
                f"{directories_by_pair[case.pair_id]}"
            )
    errors = [ItemError(layout.MANIFEST_FILE, cause) for cause in causes]
    if manifest.protocol.pair_selection is not None:
        selection_path = symlink_policy.root / manifest.protocol.pair_selection.replace("\0", "")
        with collect_errors(errors):
            bounded_io.stat_regular_file(symlink_policy.check_path(selection_path))
    return errors


def _iter_intrinsics_errors(clip: Clip, declared_intrinsics: Intrinsics | None) -> Iterator[str]:
    """Yield a message if the intrinsics of any frame of `clip` differ from `declared_intrinsics`."""
    actual_K = clip.K  # reading it validates the file, even if no intrinsics are declared
    if declared_intrinsics is None:
        return
    expected_K = build_intrinsics(
        declared_intrinsics.fx,
        declared_intrinsics.fy,
        declared_intrinsics.cx,
        declared_intrinsics.cy,
    )
    is_mismatch = np.abs(actual_K - expected_K).max((1, 2)) > _INTRINSICS_TOLERANCE_PX
    if is_mismatch.any():
        frame_index = is_mismatch.argmax()
        yield (
            f"the intrinsics of frame {frame_index} differ from the manifest's: "
            f"K is {actual_K[frame_index].tolist()}; expected {expected_K.tolist()}"
        )


@lru_cache(maxsize=8)  # many clips have identical files
def _find_camera_key_error(data: bytes) -> str | None:
    """Return an error message if the `transforms.json` in `data` has a key that readers would ignore."""
    path, document = Path(layout.TRANSFORMS_FILE), json_io.decode_json(data, None)
    try:
        camera_keys.check_camera_keys(path, document)
        if camera_keys.sort_frames(path, document["frames"]) != document["frames"]:
            return "its frames are not in the order of their image names or indices; `import raw` sorts them"
    except DataError as error:
        return error.item_error.cause
    return None


def _iter_timestamp_errors(clip: Clip) -> Iterator[str]:
    """Yield an error message for each timestamp list of `clip` that differs from frame number / fps."""
    assert clip.declared_format
    for key, frame_numbers, formula in (
        ("timestamps_seconds", clip.scene_frames, "source_motion_frame / fps"),
        ("playback_timestamps_seconds", np.arange(clip.declared_format.frames), "i / fps"),
    ):
        expected_timestamps_s = frame_numbers / clip.declared_format.require_fps()
        actual_timestamps_s = getattr(clip.temporal_mapping, key)
        is_mismatch = np.abs(actual_timestamps_s - expected_timestamps_s) > _TIMESTAMP_TOLERANCE_S
        if is_mismatch.any():
            frame_index = is_mismatch.argmax()
            yield (
                f"{key} is not {formula} at frame {frame_index}: found {actual_timestamps_s[frame_index]:.6f}, "
                f"expected {expected_timestamps_s[frame_index]:.6f}"
            )


def _iter_file_errors(
    clip: Clip, file_name: str, declared_intrinsics: Intrinsics | None
) -> Iterator[str]:
    """Validate the file `file_name` of `clip`, and yield an error message for each inconsistent value.

    `declared_intrinsics` holds the camera intrinsics that the manifest declares, or is None if it
    declares none. An unreadable file raises a DataError.
    """
    bounded_io.stat_regular_file(clip.require_path(file_name))
    if file_name == layout.TRANSFORMS_FILE:
        yield from _iter_intrinsics_errors(clip, declared_intrinsics)
        data = bounded_io.read_bytes(clip.get_path(file_name), json_io.MAX_JSON_BYTES)
        if cause := _find_camera_key_error(data):
            yield cause
    elif file_name == layout.TEMPORAL_MAPPING_FILE:
        yield from _iter_timestamp_errors(clip)
    elif file_name == layout.OBJECT_POSES_FILE:
        _ = clip.object_poses
    elif file_name == layout.CAPTION_FILE and not clip.caption:
        yield "is empty"


def _validate_clip_files(
    clip: Clip, declared_intrinsics: Intrinsics | None, errors: list[ItemError]
) -> set[str]:
    """Return the names of the valid files of `clip`, and append each failure to `errors`.

    The cameras must match `declared_intrinsics` from the manifest, unless that argument is None.
    """
    valid_file_names: set[str] = set()
    for file_name in filter(clip.has_file, layout.DATASET_FILE_PATHS):
        has_cameras_and_times = {
            layout.TRANSFORMS_FILE,
            layout.TEMPORAL_MAPPING_FILE,
        } <= valid_file_names
        if file_name == layout.OBJECT_POSES_FILE and not has_cameras_and_times:
            continue
        with collect_errors(errors):
            if causes := list(_iter_file_errors(clip, file_name, declared_intrinsics)):
                errors += [ItemError(str(clip.get_path(file_name)), cause) for cause in causes]
            else:
                valid_file_names.add(file_name)
    return valid_file_names


def _iter_case_pose_errors(
    case: RenderedCaseRecord, source: Clip, target: Clip
) -> Iterator[ItemError]:
    """Yield an error if the cameras of `source` and `target` contradict the tier of `case`.

    A `time_only` case must have equal poses. Other tiers must differ in poses or intrinsics.
    """
    path = layout.get_relative_path(case.target, layout.TRANSFORMS_FILE)
    has_same_poses = np.allclose(
        source.T_world_camera, target.T_world_camera, rtol=0, atol=_POSE_ENTRY_TOLERANCE
    )
    is_time_only = case.metadata.tier == "time_only"
    # A zoom target also has the source's poses, so compare the intrinsics too.
    if has_same_poses and not is_time_only and np.allclose(source.K, target.K):
        yield ItemError(path, f"has the same poses as its source, {case.source}")
    elif is_time_only and not has_same_poses:
        cause = f"is a time_only case, but its poses differ from those of its source, {case.source}"
        yield ItemError(path, cause)


def _iter_case_time_errors(
    case: RenderedCaseRecord, source: Clip, target: Clip
) -> Iterator[ItemError]:
    """Yield an error for each inconsistency between the temporal mappings of `source` and `target`."""
    path = layout.get_relative_path(case.target, layout.TEMPORAL_MAPPING_FILE)
    if target.temporal_mapping.grid_camera_index != source.temporal_mapping.grid_camera_index:
        yield ItemError(path, f"grid_camera_index differs from that of its source, {case.source}")
    source_scene_frames = source.temporal_mapping.source_motion_frame
    target_scene_frames = target.temporal_mapping.source_motion_frame
    if missing_scene_frames := sorted(set(target_scene_frames) - set(source_scene_frames)):
        frame_range = f"{missing_scene_frames[0]}–{missing_scene_frames[-1]}"
        yield ItemError(
            path,
            f"source_motion_frame has scene frames {frame_range}, "
            f"which are missing from its source, {case.source}",
        )
    if case.metadata.pattern == FORWARD_PATTERN and target_scene_frames != source_scene_frames:
        yield ItemError(
            path,
            f"source_motion_frame differs from that of its source, {case.source}; "
            f"the pattern {FORWARD_PATTERN} requires equal values",
        )


def _iter_trajectory_errors(
    clips_by_directory: dict[str, Clip], valid_files: ValidFiles
) -> Iterator[ItemError]:
    """Yield an error for each of `clips_by_directory` whose cameras differ from an earlier clip on its trajectory.

    A clip is skipped unless `valid_files` lists its `transforms.json`.
    """
    first_directory_by_trajectory: dict[str, str] = {}
    for directory, clip in clips_by_directory.items():
        if layout.TRANSFORMS_FILE not in valid_files[directory]:
            continue
        _, trajectory, _ = layout.parse_clip_directory(directory)
        first_directory = first_directory_by_trajectory.setdefault(trajectory, directory)
        first_clip = clips_by_directory[first_directory]
        has_same_poses = np.array_equal(clip.T_world_camera, first_clip.T_world_camera)
        if not (has_same_poses and np.array_equal(clip.K, first_clip.K)):
            yield ItemError(
                layout.get_relative_path(directory, layout.TRANSFORMS_FILE),
                f"the cameras are not identical to those of {first_directory}, "
                "which has the same trajectory",
            )


def _iter_object_state_errors(
    clips_by_directory: dict[str, Clip], valid_files: ValidFiles
) -> Iterator[ItemError]:
    """Yield an error for each of `clips_by_directory` whose object poses differ from those of an earlier clip.

    All clips must have identical object poses at the same scene frame. A clip is skipped unless
    `valid_files` lists its `object_poses.npz`.
    """
    # Maps each scene frame to the first clip directory that has it, and that clip's object state.
    first_states_by_scene_frame: dict[int, tuple[str, bytes]] = {}
    for directory, clip in clips_by_directory.items():
        if layout.OBJECT_POSES_FILE not in valid_files[directory]:
            continue
        sort_indices = np.argsort(clip.object_poses.instance_ids)
        id_bytes = clip.object_poses.instance_ids[sort_indices].tobytes()
        # Adding zero turns −0.0 into 0.0, so that equal numbers have equal bytes.
        T_world_object = clip.object_poses.T_world_object[:, sort_indices] + 0.0
        for scene_frame, poses in zip(clip.scene_frames.tolist(), T_world_object, strict=True):
            state_bytes = id_bytes + poses.tobytes()
            first_directory, first_state_bytes = first_states_by_scene_frame.setdefault(
                scene_frame, (directory, state_bytes)
            )
            if state_bytes != first_state_bytes:
                yield ItemError(
                    layout.get_relative_path(directory, layout.OBJECT_POSES_FILE),
                    f"the object poses at scene frame {scene_frame} differ from those in "
                    f"{first_directory}; all clips of a scene must share a simulation and a world frame",
                )
                break


def check_scene(
    clips_by_directory: dict[str, Clip],
    cases: Sequence[RenderedCaseRecord],
    declared_intrinsics: Intrinsics | None,
) -> tuple[list[ItemError], ValidFiles]:
    """Check the clips and `cases` of one scene, and return the errors and the valid files.

    `declared_intrinsics` holds the camera intrinsics that the manifest declares for all frames, or is None
    if it declares none.
    """
    errors: list[ItemError] = []
    existing_clips_by_directory = {}
    valid_files = {}
    for directory, clip in clips_by_directory.items():
        if clip.directory.is_dir():
            existing_clips_by_directory[directory] = replace(
                clip
            )  # a copy, so that its cache is freed with this scene
            valid_files[directory] = _validate_clip_files(
                existing_clips_by_directory[directory], declared_intrinsics, errors
            )
        else:
            path_status = "not a directory" if clip.directory.exists() else "missing"
            errors.append(
                ItemError(directory, f"the manifest lists this directory, but it is {path_status}")
            )
    for case in cases:
        has_caption = layout.CAPTION_FILE in valid_files.get(case.target, ())
        if (
            has_caption
            and compute_caption_key(existing_clips_by_directory[case.target].caption)
            != case.caption_key
        ):
            cause = "does not match its caption_key; change captions with `convert --captions-only`"
            errors.append(
                ItemError(layout.get_relative_path(case.target, layout.CAPTION_FILE), cause)
            )
        if (
            case.source in existing_clips_by_directory
            and case.target in existing_clips_by_directory
        ):
            source = existing_clips_by_directory[case.source]
            target = existing_clips_by_directory[case.target]
            common_valid_names = valid_files[case.source] & valid_files[case.target]
            if layout.TRANSFORMS_FILE in common_valid_names:
                errors += _iter_case_pose_errors(case, source, target)
            if layout.TEMPORAL_MAPPING_FILE in common_valid_names:
                errors += _iter_case_time_errors(case, source, target)
    errors += _iter_trajectory_errors(existing_clips_by_directory, valid_files)
    errors += _iter_object_state_errors(existing_clips_by_directory, valid_files)
    return errors, valid_files
