"""Generate synthetic external inputs: a CamXTime download, and a dataset with other JSON keys."""

import json
import os
import shutil

import numpy as np
from PIL import Image

from blenderobj_eval.geometry import poses
from blenderobj_eval.runs.export_manifest import read_export_manifest
from blenderobj_eval.storage import atomic_io, json_io, video

MARKER_WORLD_POSITION_M = np.array([0.25, -0.1, 0.62])
T_OPENCV_BLENDER = np.diag([1.0, -1, -1, 1])


def create_arc_poses(pose_count, center=(0.1, 0.0, 0.5)):
    """Return `pose_count` upright poses with OpenCV axes, on an 80° arc around `center`."""
    angles_rad = np.radians(np.linspace(20, 100, pose_count))
    positions_m = np.stack(
        [3 * np.cos(angles_rad), 3 * np.sin(angles_rad), np.full(pose_count, 1.2)], -1
    )
    return poses.build_look_at_pose(positions_m, np.array(center))


def draw_gaussian_spot(size, center, sigma):
    """Return an RGB image of `size` with a white Gaussian at `center` on a black background.

    `center` and `sigma` are in pixels, and pixel centers have integer coordinates.
    """
    x_profile, y_profile = (
        np.exp(-((np.arange(side_px) - center_px) ** 2) / (2 * sigma**2))
        for side_px, center_px in zip(size, center, strict=True)
    )
    return np.rint(255 * np.outer(y_profile, x_profile)).astype(np.uint8)[..., None].repeat(3, -1)


def compute_centroid(image, threshold=40):
    """Return the (x, y) centroid of `image`, weighted by its green level above `threshold`."""
    weights = np.maximum(image[..., 1].astype(float) - threshold, 0)
    rows, columns = np.indices(weights.shape)
    return np.array([(weights * columns).sum(), (weights * rows).sum()]) / weights.sum()


def render_grid_frame(camera_index, scene_frame, side_px, frame_count):
    """Return the square frame of `camera_index` at `scene_frame`, with sides of `side_px` pixels.

    The green channel shows the marker, and the red channel encodes `scene_frame`. `frame_count` is
    the number of cameras on the arc, and also the number of scene frames.
    """
    point_camera = np.linalg.inv(create_arc_poses(frame_count)[camera_index]) @ [
        *MARKER_WORLD_POSITION_M,
        1,
    ]
    position_from_corner_px = (
        point_camera[:2] / point_camera[2] * side_px * 1090.909 / 1080 + side_px / 2
    )
    image = draw_gaussian_spot((side_px, side_px), position_from_corner_px - 0.5, side_px / 60)
    image[..., 0], image[..., 2] = 20 + 200 * scene_frame // (frame_count - 1), 0
    return image


def decode_scene_frame(image, frame_count):
    """Return the scene frame that `render_grid_frame` encoded in the red channel of `image`."""
    return round((np.median(image[..., 0]) - 20) * (frame_count - 1) / 200)


def build_scene_frames_by_pattern(frame_count):
    """Return the `frame_count` scene frame indices of each CamXTime time pattern."""
    frame_indices = np.arange(frame_count)
    last_index = frame_count - 1
    return {
        "forward": frame_indices,
        "backward": last_index - frame_indices,
        "zigzag": last_index // 2 - abs(last_index // 2 - frame_indices),
        "bullettime": np.full(frame_count, last_index // 2),
        "slowmo": frame_indices // 2,
    }


def build_labeled_cameras(T_world_camera, side_px):
    """Return a `camera_data.json` document with intrinsics, and poses labeled `c2w` and `w2c`.

    `T_world_camera` is converted to Blender's axes. `side_px` is the side of the square frames.
    """
    focal_length_px = side_px * 1090.909 / 1080
    return {
        "intrinsics": {
            "K": [[focal_length_px, 0, side_px / 2], [0, focal_length_px, side_px / 2], [0, 0, 1]]
        },
        "n_cameras": len(T_world_camera),
        "cameras": {
            str(i): {"c2w": pose.tolist(), "w2c": np.linalg.inv(pose).tolist()}
            for i, pose in enumerate(T_world_camera @ T_OPENCV_BLENDER)
        },
    }


def build_unlabeled_cameras(matrices):
    """Return a `camera_data.json` document that lists `matrices` without a c2w or w2c label."""
    return {
        "cameras": {
            "extrinsic": {f"camera_{i:03d}": matrix.tolist() for i, matrix in enumerate(matrices)}
        }
    }


def write_camxtime_metadata(root, scenes, side_px, frame_count):
    """Write the captions and camera files of a CamXTime download of `scenes` into `root`."""
    caption_rows = [f'{scene}.mp4,"A green spot, in {scene}."\n' for scene in scenes]
    atomic_io.write_bytes(
        root / "eval_input/metadata.csv", "".join(["file_name,text\n", *caption_rows]).encode()
    )
    for scene in scenes:
        json_io.write_json(
            root / f"eval_input/src_cam/{scene}/camera_data.json",
            build_unlabeled_cameras(
                np.linalg.inv(create_arc_poses(frame_count) @ T_OPENCV_BLENDER)
            ),
        )
        json_io.write_json(
            root / f"eval_gt/{scene}/camera_data.json",
            build_labeled_cameras(create_arc_poses(frame_count), side_px),
        )


def write_camxtime_download(
    root, scenes=("scene_1", "scene_2"), side_px=108, size=(84, 48), frame_count=9
):
    """Write a CamXTime download of `scenes` with a marker in each frame, and return `root`.

    `side_px` is the side length of the original square frames, and `size` is the (width, height) of
    the frames in eval_gt_wan2.1_format/.
    """
    write_camxtime_metadata(root, scenes, side_px, frame_count)
    grid_frames = [
        [
            render_grid_frame(camera_index, scene_frame, side_px, frame_count)
            for scene_frame in range(frame_count)
        ]
        for camera_index in range(frame_count)
    ]
    crop_top_px = (size[0] - size[1]) // 2
    for scene in scenes:
        grid_directory = root / "full_grid_renders" / scene
        json_io.write_json(
            grid_directory / "camera_data.json",
            build_labeled_cameras(create_arc_poses(frame_count), side_px),
        )
        for camera_index, camera_frames in enumerate(grid_frames):
            video.write_h264(
                grid_directory / f"camera_{camera_index:03d}.mp4", camera_frames, fps=30
            )
        for pattern, scene_frames in build_scene_frames_by_pattern(frame_count).items():
            native_frames = [
                grid_frames[camera_index][scene_frame]
                for camera_index, scene_frame in enumerate(scene_frames)
            ]
            resized_frames = (
                np.array(Image.fromarray(frame).resize((size[0], size[0])))
                for frame in native_frames
            )
            video.write_h264(root / f"eval_gt/{scene}/moving_{pattern}.mp4", native_frames, fps=30)
            video.write_h264(
                root / f"eval_gt_wan2.1_format/{scene}/moving_{pattern}.mp4",
                (frame[crop_top_px : crop_top_px + size[1]] for frame in resized_frames),
                fps=30,
            )
        atomic_io.link_or_copy_file(
            root / f"eval_gt/{scene}/moving_forward.mp4", root / f"eval_input/videos/{scene}.mp4"
        )
    return root


# The --keys mapping for the JSON files of `write_external_dataset` and `write_external_raw`.
KEY_MAP = {
    "case_id": "benchmark.items[].name",
    "pair_id": "benchmark.items[].pair",
    "pair_key": "benchmark.links[].@",
    "source": "benchmark.links[].input.video",
    "target": "benchmark.links[].output.video",
    "subsets": "benchmark.items[].info.splits",
    "c2w": "camera.poses[].transform_matrix",
    "fx": "camera.K[0][0]",
    "fy": "camera.K[1][1]",
    "cx": "camera.K[0][2]",
    "cy": "camera.K[1][2]",
    "source_motion_frame": "rows[].motion_frame",
    "grid_camera_index": "rows[].camera",
}


def rewrite_json(path, transform):
    """Replace the JSON at `path` by `transform(document)`, without modifying its hard links."""
    json_io.write_json(path, transform(json.loads(path.read_text())))


def write_external_raw(source_directory, destination_directory):
    """Copy the clips in `source_directory` to `destination_directory`, and return the latter.

    The copy has no depth, instance ids or checksums, and its JSON files use the keys of `KEY_MAP`.
    """
    ignore_files = shutil.ignore_patterns(
        "depth.mkv", "instances.mkv", "checksums.json", ".blenderobj"
    )
    shutil.copytree(
        source_directory, destination_directory, ignore=ignore_files, copy_function=os.link
    )

    def convert_transforms(document):
        first_frame = document["frames"][0]
        K = [
            [first_frame["fx"], 0, first_frame["cx"]],
            [0, first_frame["fy"], first_frame["cy"]],
            [0, 0, 1],
        ]
        poses_by_index = {
            str(i): {"transform_matrix": frame["c2w"]} for i, frame in enumerate(document["frames"])
        }
        return {"camera": {"K": K, "poses": dict(sorted(poses_by_index.items(), reverse=True))}}

    def convert_mapping(document):
        indexed_scene_frames = enumerate(document["source_motion_frame"])
        return {
            "rows": [
                {"camera": i, "motion_frame": scene_frame}
                for i, scene_frame in indexed_scene_frames
            ]
        }

    for path in destination_directory.rglob("transforms.json"):
        rewrite_json(path, convert_transforms)
    for path in destination_directory.rglob("temporal_mapping.json"):
        rewrite_json(path, convert_mapping)
    return destination_directory


def write_external_dataset(source_directory, destination_directory):
    """Copy a dataset with `write_external_raw`, and return `destination_directory`.

    The manifest is rewritten with new case ids and with the keys of `KEY_MAP`.
    """
    write_external_raw(source_directory, destination_directory)

    def convert_manifest(document):
        items, links = [], {}
        for index, case in enumerate(document["cases"]):
            splits = [*case["metadata"]["subsets"], "external"]
            items.append({"name": f"case-{index}", "pair": f"p{index}", "info": {"splits": splits}})
            links[f"p{index}"] = {
                "input": {"video": f"{case['source']}/rgb_video.mp4"},
                "output": {"video": f"/data/external root/{case['target']}/rgb_video.mp4"},
            }
        captioning = {"motion_sentences": document["captioning"]["motion_sentences"]}
        return {"benchmark": {"items": items[::-1], "links": links}, "captioning": captioning}

    rewrite_json(destination_directory / "manifest.json", convert_manifest)
    return destination_directory


def read_tree(directory):
    """Return the bytes of each file under `directory`, by path."""
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def write_gray_model_outputs(export_directory):
    """Simulate a model by writing a gray output video for each case in `export_directory`."""
    manifest = read_export_manifest(export_directory)
    frames = np.full((manifest.frames, manifest.height, manifest.width, 3), 90, np.uint8)
    for case in manifest.cases:
        video.write_h264(
            export_directory / "outputs" / case.output, frames, fps=16, preset="ultrafast"
        )
