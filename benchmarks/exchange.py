"""Time the import and export commands. Imports are compared with decoding and encoding alone."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.harness import Harness
from blenderobj_eval.dataset.patterns import create_patterns
from blenderobj_eval.dataset.raw import find_raw_scenes
from blenderobj_eval.execution import devices
from blenderobj_eval.storage import atomic_io, json_io, video

WAN_FRAME_SIZE_PX, FULL_FRAME_SIDE_PX = (832, 480), 1080
FRAME_COUNT, FPS = 81, 30
PATTERN_NAMES = ("forward", "backward", "zigzag", "bullettime", "slowmo")


def _write_camxtime_download(harness: Harness, subdirectory_name, scene_count):
    """Write a synthetic CamXTime download of `scene_count` scenes, and return its directory.

    Videos are written only to the subdirectory `subdirectory_name`. Each is a link to the same
    rendered clip, which is resized to the frame size that CamXTime uses in that subdirectory.
    """
    from tests import samples

    frame_size_px = (
        WAN_FRAME_SIZE_PX
        if subdirectory_name == "eval_gt_wan2.1_format"
        else (FULL_FRAME_SIDE_PX, FULL_FRAME_SIDE_PX)
    )
    video_path = harness.work_directory / f"clip_{frame_size_px[0]}.mp4"
    if not video_path.exists():
        clip = find_raw_scenes(harness.raw_directory)[0].get_clip("traj000")
        frames = clip.iter_images(np.linspace(0, clip.frame_count - 1, FRAME_COUNT, dtype=int))
        resized_frames = (
            np.array(Image.fromarray(frame).resize(frame_size_px)) for frame in frames
        )
        video.write_h264(video_path, resized_frames, FPS)
    download_directory = harness.remove_subdirectory(subdirectory_name)
    scene_names = [f"scene_{index}" for index in range(scene_count)]
    samples.write_camxtime_metadata(
        download_directory, scene_names, FULL_FRAME_SIDE_PX, FRAME_COUNT
    )
    if subdirectory_name == "full_grid_renders":
        video_stems = [f"camera_{index:03d}" for index in range(FRAME_COUNT)]
    else:
        video_stems = [f"moving_{pattern_name}" for pattern_name in PATTERN_NAMES]
    for scene_name in scene_names:
        poses = samples.create_arc_poses(FRAME_COUNT)
        cameras = samples.build_labeled_cameras(poses, FULL_FRAME_SIDE_PX)
        json_io.write_json(
            download_directory / subdirectory_name / scene_name / "camera_data.json", cameras
        )
        for stem in video_stems:
            atomic_io.link_or_copy_file(
                video_path, download_directory / subdirectory_name / scene_name / f"{stem}.mp4"
            )
    return download_directory


def run_codecs_only(download_directory, subdirectory_name, output_directory):
    """Decode and encode the same videos as `import camxtime`, with no other processing.

    The videos in `subdirectory_name` of `download_directory` are transcoded into `output_directory`
    on all cores. Frames are cropped to `WAN_FRAME_SIZE_PX`, not resampled.
    """
    video_paths = sorted(Path(download_directory, subdirectory_name).glob("*/*.mp4"))
    width, height = WAN_FRAME_SIZE_PX

    def decode_video(path, frame_indices=None):
        return [
            frame[:height, :width].copy() for frame in video.iter_video_frames(path, frame_indices)
        ]

    def transcode_video(video_index):
        frames = decode_video(video_paths[video_index])
        video.write_lossless_video(Path(output_directory, f"{video_index}.mkv"), frames, FPS)
        if subdirectory_name == "eval_gt":
            video.write_h264(Path(output_directory, f"{video_index}.mp4"), frames, FPS)

    def decode_grid_row(camera_index):
        """Decode the frames of `camera_index` that the patterns use, keyed by scene frame."""
        patterns = create_patterns(FRAME_COUNT)
        required_scene_frames = sorted({pattern.scene_frames[camera_index] for pattern in patterns})
        return dict(
            zip(
                required_scene_frames,
                decode_video(video_paths[camera_index], required_scene_frames),
                strict=True,
            )
        )

    with ThreadPoolExecutor(devices.get_core_count()) as pool:
        if subdirectory_name != "full_grid_renders":
            list(pool.map(transcode_video, range(len(video_paths))))
            return
        frame_grid = list(pool.map(decode_grid_row, range(FRAME_COUNT)))
        futures = []
        for write_video in (video.write_h264, video.write_lossless_video):
            for pattern in create_patterns(FRAME_COUNT):
                path = Path(output_directory, f"{pattern.name}.{write_video.__name__}")
                frames = [
                    row[scene_frame]
                    for row, scene_frame in zip(frame_grid, pattern.scene_frames, strict=True)
                ]
                futures.append(pool.submit(write_video, path, frames, FPS))
        for future in futures:
            future.result()


def _time_camxtime_import(harness: Harness, description, subdirectory_name, scene_count):
    download_directory = _write_camxtime_download(harness, subdirectory_name, scene_count)
    dataset_root = harness.remove_subdirectory("imported")
    codecs_directory = harness.remove_subdirectory("codecs_only")
    codecs_timing = harness.time_function(
        run_codecs_only, download_directory, subdirectory_name, codecs_directory
    )
    arguments = "import", "camxtime", download_directory, "--output-root", dataset_root
    first_timing, repeat_timing = harness.time_cli(*arguments), harness.time_cli(*arguments)
    harness.print_result(
        f"import camxtime, {description} / decoding and encoding",
        f"{first_timing.wall_time_s / codecs_timing.wall_time_s:.2f}×",
        "≤ 1.3×",
        f"{first_timing.wall_time_s:.1f} s and {codecs_timing.wall_time_s:.1f} s for {scene_count} of 32 scenes; "
        f"{repeat_timing.wall_time_s:.1f} s when run again; {first_timing.peak_rss_mb:.0f} MB",
    )


def _time_dataset_import(harness: Harness):
    from tests import samples

    source_root = harness.remove_subdirectory("external")
    samples.write_external_dataset(harness.large_dataset_root, source_root)
    keys_path = harness.work_directory / "keys.json"
    keys_path.write_text(json.dumps(samples.KEY_MAP))
    dataset_root = harness.remove_subdirectory("imported_external")
    options = "--output-root", dataset_root, "--keys", keys_path, "--no-validate"
    timing = harness.time_cli("import", "dataset", source_root, *options)
    harness.print_result(
        "import dataset, 1,050 cases, without validation",
        f"{timing.wall_time_s:.1f} s",
        detail=f"{timing.peak_rss_mb:.0f} MB",
    )
    shutil.rmtree(source_root)


def _time_export(harness: Harness, model_name):
    options = "--model", model_name, "--out", harness.remove_subdirectory("export")
    timing = harness.time_cli("export", harness.large_dataset_root, *options)
    harness.print_result(
        f"export to {model_name}, 1,050 cases",
        f"{timing.wall_time_s:.1f} s",
        detail=f"{timing.peak_rss_mb:.0f} MB",
    )


def run_benchmarks(harness: Harness):
    _time_camxtime_import(harness, "832×480 videos", "eval_gt_wan2.1_format", scene_count=4)
    _time_camxtime_import(harness, "1080×1080 videos", "eval_gt", scene_count=2)
    _time_camxtime_import(harness, "full grid", "full_grid_renders", scene_count=1)
    _time_dataset_import(harness)
    if find_raw_scenes(harness.raw_directory)[0].get_clip("traj000").frame_count == FRAME_COUNT:
        for model_name in ("spacetimepilot", "neoverse"):
            _time_export(harness, model_name)
