"""Test each validation check on a dataset that has only the corresponding defect."""

import os
import shutil

import numpy as np
import pytest

from blenderobj_eval.dataset.validation import decoding, validate_dataset
from blenderobj_eval.execution.executor import ExecutionConfig, Shard
from blenderobj_eval.geometry.poses import scale_translation
from blenderobj_eval.storage import atomic_io, json_io, video
from tests.editing import edit_json, edit_npz, edit_video
from tests.killing import hash_directory_files
from tests.posed_clips import T_Y_UP_WORLD

SOURCE_DIRECTORY = "source/scene_000__traj000"
FORWARD_TARGET_DIRECTORY = "target/scene_000__traj001__forward"
SLOWMO_TARGET_DIRECTORY = "target/scene_000__traj001__slowmo"
MAPPING_PATH = "extras/temporal_mapping.json"
LOSSLESS_VIDEO_PATH = "extras/rgb_lossless.mkv"


def list_validation_errors(root, level="decode"):
    result = validate_dataset(root, level, ExecutionConfig(worker_count=1))
    return [str(error) for error in result.errors]


def assert_has_error(root, path, cause, level="decode"):
    """Assert that validating `root` gives an error that starts with `path` and contains `cause`."""
    errors = list_validation_errors(root, level)
    assert any(message.startswith(path) and cause in message for message in errors), errors


def make_setter(*keys_and_value):
    """Return a function that sets one nested value of a document in place.

    `keys_and_value` is a sequence of keys followed by the value: `make_setter("a", 0, 5)` performs
    `document["a"][0] = 5`. If the value is callable, it receives the old value and returns the new
    one.
    """
    *keys, last_key, value = keys_and_value

    def set_value(document):
        for key in keys:
            document = document[key]
        document[last_key] = value(document[last_key]) if callable(value) else value

    return set_value


def mirror_pose(c2w):
    """Return the pose `c2w` with its x axis negated, which makes its determinant −1."""
    return (np.array(c2w) * [-1, 1, 1, 1]).tolist()


# Each entry is (file path, function that mutates its document, expected message fragment).
JSON_DEFECTS = [
    ("manifest.json", lambda manifest: manifest["cases"].append(manifest["cases"][0]),
        "__forward occurs 2 times"),
    ("manifest.json", lambda manifest: manifest["pairs"].append(manifest["pairs"][0]),
        "pair_id scene_000__traj000"),
    ("manifest.json", lambda manifest: manifest["pairs"].pop(), "is not in the list `pairs`"),
    ("manifest.json", lambda manifest: manifest["cases"].pop(), "has 0 cases"),
    ("manifest.json", make_setter("pairs", 0, "target", SLOWMO_TARGET_DIRECTORY),
        "differs from the entry in `pairs`"),
    ("manifest.json", make_setter("cases", 0, "target", "target/../../x"),
        "expected a subdirectory of target/"),
    ("manifest.json", make_setter("cases", 0, "source", "/etc"), "expected a subdirectory of source/"),
    ("manifest.json", make_setter("cases", 0, "case_id", "../x"), "not a plain file name"),
    (f"{SLOWMO_TARGET_DIRECTORY}/transforms.json", make_setter("frames", 2, "c2w", 0, 3, float("nan")),
        "frame 2 is not finite"),
    (f"{SLOWMO_TARGET_DIRECTORY}/transforms.json", make_setter("frames", 3, "c2w", 3, 0, 1e-4),
        "frame 3 has a last row"),
    (f"{SLOWMO_TARGET_DIRECTORY}/transforms.json", make_setter("frames", 1, "c2w", 0, 0, lambda x: x + 1e-4),
        "not orthonormal"),
    (f"{SLOWMO_TARGET_DIRECTORY}/transforms.json", make_setter("frames", 1, "c2w", mirror_pose), "determinant"),
    (f"{SLOWMO_TARGET_DIRECTORY}/transforms.json", make_setter("frames", 4, "cx", 32), "intrinsics of frame 4"),
    (f"{SLOWMO_TARGET_DIRECTORY}/transforms.json", lambda transforms: transforms["frames"].pop(), "has 8 frames"),
    (f"{SLOWMO_TARGET_DIRECTORY}/transforms.json", lambda transforms: transforms.pop("fps"),
        "key fps is missing (found: width, height, frames)"),
    (f"{SLOWMO_TARGET_DIRECTORY}/transforms.json", make_setter("frames", 4, "c2w", 0, 3, lambda x: x + 1e-12),
        "not identical"),
    (f"{SLOWMO_TARGET_DIRECTORY}/{MAPPING_PATH}", lambda mapping: mapping["source_motion_frame"].pop(),
        "source_motion_frame has 8"),
    (f"{SLOWMO_TARGET_DIRECTORY}/{MAPPING_PATH}", make_setter("timestamps_seconds", 3, 0.1),
        "source_motion_frame / fps at frame 3"),
    (f"{SLOWMO_TARGET_DIRECTORY}/{MAPPING_PATH}", make_setter("playback_timestamps_seconds", 3, 0.0),
        "i / fps at frame 3"),
    (f"{SLOWMO_TARGET_DIRECTORY}/{MAPPING_PATH}", make_setter("grid_camera_index", 0, 5),
        "grid_camera_index differs"),
]  # fmt: skip


@pytest.mark.slow
def test_valid_dataset_has_no_errors(dataset_root):
    result = validate_dataset(dataset_root)
    assert result.errors == []
    assert (result.case_count, result.source_count, result.target_count) == (42, 6, 42)
    assert validate_dataset(dataset_root, shard=Shard(start=1, stride=2)).case_count == 21


@pytest.mark.parametrize(
    ("path", "mutate_document", "cause"), JSON_DEFECTS, ids=[defect[2] for defect in JSON_DEFECTS]
)
def test_json_defect_is_reported(dataset_copy, path, mutate_document, cause):
    edit_json(dataset_copy / path, mutate_document)
    assert_has_error(dataset_copy, path, cause, "structure")


def set_scene_frames(path, scene_frames):
    """Write `scene_frames` and their timestamps at 30 fps to the temporal mapping at `path`."""
    times_s = [scene_frame / 30 for scene_frame in scene_frames]
    new_entries = {"source_motion_frame": scene_frames, "timestamps_seconds": times_s}
    edit_json(path, lambda mapping: mapping.update(new_entries))


def test_scene_frames_missing_from_source_are_reported(dataset_copy):
    set_scene_frames(dataset_copy / SLOWMO_TARGET_DIRECTORY / MAPPING_PATH, list(range(3, 12)))
    assert_has_error(
        dataset_copy,
        SLOWMO_TARGET_DIRECTORY,
        "has scene frames 9–11, which are missing from its source",
        "structure",
    )


def test_forward_target_with_different_scene_frames_is_reported(dataset_copy):
    set_scene_frames(dataset_copy / FORWARD_TARGET_DIRECTORY / MAPPING_PATH, [0] * 9)
    assert_has_error(
        dataset_copy,
        FORWARD_TARGET_DIRECTORY,
        "the pattern forward requires equal values",
        "structure",
    )


def test_target_with_source_poses_is_reported(dataset_copy):
    shutil.copy(
        dataset_copy / SOURCE_DIRECTORY / "transforms.json", dataset_copy / SLOWMO_TARGET_DIRECTORY
    )
    assert_has_error(
        dataset_copy, SLOWMO_TARGET_DIRECTORY, "has the same poses as its source", "structure"
    )


def test_empty_and_edited_captions_are_reported(dataset_copy):
    atomic_io.write_bytes(
        dataset_copy / SLOWMO_TARGET_DIRECTORY / "caption.txt", b"Something else."
    )
    atomic_io.write_bytes(dataset_copy / SOURCE_DIRECTORY / "caption.txt", b" \n")
    assert list_validation_errors(dataset_copy, "structure") == [
        f"{SOURCE_DIRECTORY}/caption.txt: is empty",
        f"{SLOWMO_TARGET_DIRECTORY}/caption.txt: does not match its caption_key; "
        "change captions with `convert --captions-only`",
    ]


def test_missing_paths_and_escaping_symlinks_are_reported(dataset_copy, tmp_path):
    (dataset_copy / SLOWMO_TARGET_DIRECTORY / LOSSLESS_VIDEO_PATH).unlink()
    shutil.rmtree(dataset_copy / FORWARD_TARGET_DIRECTORY)
    (dataset_copy / SOURCE_DIRECTORY / "rgb_video.mp4").rename(tmp_path / "outside.mp4")
    (dataset_copy / SOURCE_DIRECTORY / "rgb_video.mp4").symlink_to(tmp_path / "outside.mp4")
    (dataset_copy / SOURCE_DIRECTORY / "extras/depth.mkv").unlink()
    edit_json(
        dataset_copy / "manifest.json", make_setter("protocol", "pair_selection", "../outside.mp4")
    )
    assert_has_error(dataset_copy, f"{SLOWMO_TARGET_DIRECTORY}/{LOSSLESS_VIDEO_PATH}", "is missing")
    assert_has_error(dataset_copy, FORWARD_TARGET_DIRECTORY, "is missing")
    assert_has_error(dataset_copy, f"{SOURCE_DIRECTORY}/rgb_video.mp4", "resolves outside")
    assert_has_error(
        dataset_copy, f"{SOURCE_DIRECTORY}/extras/depth.mkv", "has a checksum, but is missing"
    )
    assert_has_error(dataset_copy, "../outside.mp4", "resolves outside")


def test_unused_targets_are_checked_and_unused_source_is_an_error(dataset_copy):
    def remove_source_cases(manifest):
        for key in ("cases", "pairs"):
            manifest[key] = [
                entry for entry in manifest[key] if entry["source"] != SOURCE_DIRECTORY
            ]

    edit_json(dataset_copy / "manifest.json", remove_source_cases)
    atomic_io.write_bytes(dataset_copy / SLOWMO_TARGET_DIRECTORY / "caption.txt", b"")
    assert validate_dataset(dataset_copy, "structure").unused_target_count == 7
    assert list_validation_errors(dataset_copy) == [
        f"{SOURCE_DIRECTORY}: no case uses this source",
        f"{SLOWMO_TARGET_DIRECTORY}/caption.txt: is empty",
    ]


def test_inconsistent_object_pose_is_reported(dataset_copy):
    edit_npz(
        dataset_copy / SLOWMO_TARGET_DIRECTORY / "extras/object_poses.npz",
        make_setter("T_world_object", (4, 1, 0, 3), 7),
    )
    assert_has_error(
        dataset_copy, SLOWMO_TARGET_DIRECTORY, "object poses at scene frame 2 differ", "structure"
    )


def test_trajectory_in_another_world_frame_is_reported(dataset_copy):
    def translate_cameras_upward(transforms):
        for frame in transforms["frames"]:
            frame["c2w"][2][3] += 0.15

    for path in dataset_copy.glob("*/scene_000__traj001*/transforms.json"):
        edit_json(path, translate_cameras_upward)
    assert list_validation_errors(dataset_copy, "checksums") == []
    assert_has_error(dataset_copy, "source/scene_000__traj001", "has a different world frame")


@pytest.mark.parametrize(
    "convert_pose",
    [
        pytest.param(lambda T: scale_translation(T, 100), id="centimeters"),
        pytest.param(lambda T: T_Y_UP_WORLD @ T, id="y_up"),
    ],
)
def test_cameras_in_another_world_than_the_object_poses_are_reported(dataset_copy, convert_pose):
    def convert_cameras(transforms):
        for frame in transforms["frames"]:
            frame["c2w"] = convert_pose(np.array(frame["c2w"])).tolist()

    for path in dataset_copy.glob("*/scene_000__*/transforms.json"):
        edit_json(path, convert_cameras)
    assert_has_error(dataset_copy, SOURCE_DIRECTORY, "contradict the depth and the instance ids")


@pytest.mark.slow
@pytest.mark.parametrize("video_path", ["rgb_video.mp4", LOSSLESS_VIDEO_PATH, "extras/depth.mkv"])
@pytest.mark.parametrize(
    ("transform_frames", "fps", "cause"),
    [
        (lambda frames: frames[:-1], 30, "decodes to 8 frames"),
        (lambda frames: frames[:, :-2], 30, "is 64×46"),
        (lambda frames: frames, 29.97, "29.97 fps"),
    ],
)
def test_wrong_frame_count_size_or_fps_is_reported(
    dataset_copy, video_path, transform_frames, fps, cause
):
    edit_video(dataset_copy / SLOWMO_TARGET_DIRECTORY / video_path, transform_frames, fps)
    assert_has_error(dataset_copy, f"{SLOWMO_TARGET_DIRECTORY}/{video_path}", cause)


def test_undecodable_video_is_reported_with_other_errors(dataset_copy):
    atomic_io.write_bytes(
        dataset_copy / SLOWMO_TARGET_DIRECTORY / LOSSLESS_VIDEO_PATH, b"not a video"
    )
    edit_video(dataset_copy / SOURCE_DIRECTORY / "rgb_video.mp4", lambda frames: frames[:-1])
    assert_has_error(
        dataset_copy, f"{SLOWMO_TARGET_DIRECTORY}/{LOSSLESS_VIDEO_PATH}", "can't be decoded"
    )
    assert_has_error(dataset_copy, SOURCE_DIRECTORY, "decodes to 8 frames")


@pytest.mark.parametrize(
    "transform_frames",
    [
        pytest.param(lambda frames: frames[::-1], id="reversed"),
        pytest.param(lambda frames: frames[..., ::-1], id="bgr"),
        pytest.param(lambda frames: frames[[0, *range(8)]], id="shifted"),
        pytest.param(lambda frames: frames // 2, id="dark"),
        pytest.param(None, id="another pattern"),
    ],
)
def test_mp4_that_differs_from_lossless_video_is_reported(dataset_copy, transform_frames):
    forward_pattern_frames = video.read_video(
        dataset_copy / FORWARD_TARGET_DIRECTORY / "rgb_video.mp4"
    )
    edit_video(
        dataset_copy / SLOWMO_TARGET_DIRECTORY / "rgb_video.mp4",
        transform_frames or (lambda frames: forward_pattern_frames),
    )
    assert_has_error(
        dataset_copy, f"{SLOWMO_TARGET_DIRECTORY}/rgb_video.mp4", "by more than compression noise"
    )


@pytest.mark.parametrize("size", [(8, 8), (16, 24), (48, 64)])
@pytest.mark.parametrize("content", ["noise", "flat", "bars"])
def test_decode_rgb_videos_accepts_compression_noise_and_rejects_unrelated_frames(
    tmp_path, size, content
):
    rng = np.random.default_rng(0)
    shape = {"noise": (9, *size, 3), "flat": (9, 1, 1, 3), "bars": (9, 1, size[1], 3)}[content]
    frames, unrelated_frames = (
        np.broadcast_to(rng.integers(0, 256, shape, np.uint8), (9, *size, 3)) for _ in range(2)
    )
    video.write_lossless_video(tmp_path / "a.mkv", frames, fps=30)
    video.write_h264(tmp_path / "a.mp4", frames, fps=30)
    video.write_h264(tmp_path / "b.mp4", unrelated_frames, fps=30)
    assert (
        decoding.decode_and_compare_rgb_videos(tmp_path / "a.mp4", tmp_path / "a.mkv")["differing"]
        == []
    )
    assert (
        decoding.decode_and_compare_rgb_videos(tmp_path / "b.mp4", tmp_path / "a.mkv")["differing"]
        != []
    )


def test_flipped_bit_is_detected_despite_unchanged_mtime(dataset_copy):
    path = dataset_copy / SLOWMO_TARGET_DIRECTORY / LOSSLESS_VIDEO_PATH
    assert list_validation_errors(dataset_copy) == []
    original_stat = path.stat()
    video_bytes = bytearray(path.read_bytes())
    video_bytes[len(video_bytes) // 2] ^= 1
    path.write_bytes(video_bytes)
    os.utime(path, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    assert list_validation_errors(dataset_copy, "structure") == []
    assert_has_error(
        dataset_copy,
        f"{SLOWMO_TARGET_DIRECTORY}/{LOSSLESS_VIDEO_PATH}",
        "has changed since",
        "checksums",
    )


def test_decode_level_records_checksums_only_in_writable_root(dataset_copy):
    expected_checksums = json_io.read_json(dataset_copy / "checksums.json")
    assert set(expected_checksums) == {
        relative_path
        for relative_path in hash_directory_files(dataset_copy)
        if relative_path.endswith((".mp4", ".mkv"))
    }
    (dataset_copy / "checksums.json").unlink()
    dataset_copy.chmod(0o555)
    assert (
        list_validation_errors(dataset_copy) == []
        and not (dataset_copy / "checksums.json").exists()
    )
    dataset_copy.chmod(0o755)
    assert list_validation_errors(dataset_copy) == []
    assert json_io.read_json(dataset_copy / "checksums.json") == expected_checksums


@pytest.mark.slow
def test_each_distinct_video_is_decoded_once_and_cached(dataset_root, tmp_path, monkeypatch):
    monkeypatch.setenv("BLENDEROBJ_CACHE", str(tmp_path))
    decoded_file_names = []
    original_iter_video_frames = video.iter_video_frames

    def record_path_and_decode(path, *args, **kwargs):
        decoded_file_names.append(path.name)
        return original_iter_video_frames(path, *args, **kwargs)

    monkeypatch.setattr(video, "iter_video_frames", record_path_and_decode)
    assert list_validation_errors(dataset_root) == []
    assert (
        decoded_file_names.count("rgb_lossless.mkv") == 42
    )  # the 48 clips have 42 distinct videos
    decoded_file_names.clear()
    assert list_validation_errors(dataset_root) == [] and decoded_file_names == []
