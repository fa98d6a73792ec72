"""Test that other tools' camera files are either read correctly or rejected by name."""

import shutil

import numpy as np
import pytest

from blenderobj_eval import open_dataset
from blenderobj_eval.dataset.clip import Clip
from blenderobj_eval.geometry.pose_convention import PoseConvention, convert_from_opencv_c2w
from blenderobj_eval.geometry.poses import T_OPENCV_BLENDER, scale_translation
from blenderobj_eval.render.rig import compute_intrinsics
from blenderobj_eval.storage import json_io
from tests import posed_clips, samples, synthetic
from tests.clip_files import write_clip
from tests.posed_clips import T_Y_UP_WORLD

WIDTH, HEIGHT = SIZE = 128, 96
K = compute_intrinsics(WIDTH, HEIGHT)
FOCAL_LENGTH_PX = K[0, 0]
CORNER_INTRINSICS = {"fl_x": FOCAL_LENGTH_PX, "fl_y": FOCAL_LENGTH_PX, "cx": 64, "cy": 48}
NERFSTUDIO_KEYS = {
    "c2w": "frames[].transform_matrix",
    "fx": "fl_x",
    "fy": "fl_y",
    "cx": "cx",
    "cy": "cy",
}
SHUFFLED_INDICES = [4, 0, 8, 2, 6, 1, 7, 3, 5]
CLIP_DIRECTORY = "scene_000/traj001/forward"


@pytest.fixture(scope="module")
def scene_root(tmp_path_factory):
    """RGB-only raw renders of one scene, with the forward clips of three orbits."""
    root = tmp_path_factory.mktemp("scene")
    synthetic.write_scene(root, 0, SIZE, pattern_count=1)
    for file_name in ("depth.mkv", "instances.mkv", "checksums.json"):
        for path in list(root.rglob(file_name)):
            path.unlink()
    return root


@pytest.fixture
def import_cameras(cli, scene_root, tmp_path):
    """A function that imports `CLIP_DIRECTORY`, with `build_document(true poses)` as its cameras."""

    def run_import(build_document, *options, keys=None, status=0):
        clip_directory = tmp_path / "input" / CLIP_DIRECTORY
        shutil.copytree(scene_root / CLIP_DIRECTORY, clip_directory, dirs_exist_ok=True)
        document = build_document(Clip(scene_root / CLIP_DIRECTORY).T_world_camera)
        json_io.write_json(clip_directory / "transforms.json", document)
        json_io.write_json(tmp_path / "keys.json", keys or {})
        arguments = "--output-root", tmp_path / "raw", "--keys", tmp_path / "keys.json", *options
        return cli("import", "raw", tmp_path / "input", *arguments, status=status).err

    return run_import


@pytest.fixture
def assert_true_cameras(scene_root, tmp_path):
    """A function that asserts that the imported cameras are the true ones, in `T_new_world`."""

    def compare_cameras(T_new_world=None):
        actual_clip, expected_clip = (
            Clip(root / CLIP_DIRECTORY) for root in (tmp_path / "raw", scene_root)
        )
        expected_poses = expected_clip.T_world_camera
        if T_new_world is not None:
            expected_poses = T_new_world @ expected_poses
        np.testing.assert_allclose(actual_clip.T_world_camera, expected_poses, atol=1e-4)
        np.testing.assert_allclose(actual_clip.K, expected_clip.K, atol=1e-4)
        assert actual_clip.size == SIZE

    return compare_cameras


def build_frames(T_world_camera, name="images/frame_{:05d}.png", **frame_values):
    """Return nerfstudio's `frames`, in the arbitrary order of COLMAP's image ids."""
    matrices = T_world_camera @ T_OPENCV_BLENDER
    return [
        {"file_path": name.format(index + 5), "transform_matrix": matrices[index].tolist()}
        | frame_values
        for index in SHUFFLED_INDICES
    ]


def build_nerfstudio(T_world_camera, **values):
    header = {"w": WIDTH, "h": HEIGHT, "camera_model": "OPENCV", "k1": 0.0, "p1": 0.0}
    return header | CORNER_INTRINSICS | {"frames": build_frames(T_world_camera)} | values


def build_standard(matrices, **frame_values):
    """Return a document with this project's keys, and without a size."""
    intrinsics = {"fx": K[0, 0], "fy": K[1, 1], "cx": K[0, 2], "cy": K[1, 2]}
    return {"frames": [{"c2w": matrix.tolist()} | intrinsics | frame_values for matrix in matrices]}


def build_indexed(T_world_camera):
    frames = build_standard(T_world_camera)["frames"]
    return {"frames": [frames[index] | {"frame_index": index} for index in SHUFFLED_INDICES]}


FOV_X_RAD, FOV_Y_RAD = 2 * np.arctan(np.array(SIZE) / 2 / FOCAL_LENGTH_PX)
READABLE_FILES = {
    "nerfstudio": build_nerfstudio,
    "per_frame_intrinsics": lambda T: {
        "frames": build_frames(T, w=WIDTH, h=HEIGHT, **CORNER_INTRINSICS)
    },
    "applied_transform": lambda T: build_nerfstudio(
        scale_translation(T_Y_UP_WORLD @ T, 0.3),
        applied_transform=T_Y_UP_WORLD[:3].tolist(),
        applied_scale=0.3,
    ),
    "instant_ngp": lambda T: build_nerfstudio(
        T,
        w=128.0,
        h=96.0,
        camera_angle_x=FOV_X_RAD,
        camera_angle_y=FOV_Y_RAD,
        is_fisheye=False,
        aabb_scale=16,
        scale=0.33,
        offset=[0.5] * 3,
    ),
    "nerf_synthetic_with_unpadded_numbers": lambda T: {
        "camera_angle_x": FOV_X_RAD,
        "frames": build_frames(T, "./train/r_{}", rotation=0.01),
    },
    "vertical_fov_in_degrees": lambda T: {
        "y_fov": np.degrees(FOV_Y_RAD),
        "frames": build_frames(T),
    },
    "windows_paths": lambda T: build_nerfstudio(T, frames=build_frames(T, "C:\\shot 2\\{}.png")),
    "downscaled_video": lambda T: build_nerfstudio(
        T, w=4 * WIDTH, h=4 * HEIGHT, **{key: 4 * value for key, value in CORNER_INTRINSICS.items()}
    ),
    "field_of_view_with_width_and_height": lambda T: {
        "camera_angle_x": FOV_X_RAD,
        "width": 256,
        "height": 192,
        "frames": build_frames(T),
    },
    "focal_length_overrides_field_of_view": lambda T: {
        "camera_angle_x": 1,
        "frames": build_frames(T, fx=FOCAL_LENGTH_PX, fy=FOCAL_LENGTH_PX),
    },
    "negligible_distortion": lambda T: build_nerfstudio(T, k1=1e-7, distortion_params=[0] * 6),
    "rounded_3x4": lambda T: build_standard(T[:, :3].round(5)),
    "flat_rows": lambda T: build_standard(T.reshape(-1, 16)),
    "shuffled_frame_indices": build_indexed,
    "one_video_name": lambda T: build_standard(T, file_path="rgb_video.mp4"),
    "unrelated_keys": lambda T: build_standard(T, dist=1.5, p1=[0, 1, 2], type="orbit"),
}
UNREADABLE_FILES = {
    "k1 is 0.03, but lens distortion": lambda T: build_nerfstudio(T, k1=0.03),
    "frames[0].p2 is 0.01, but lens": lambda T: build_standard(T, p2=0.01),
    "distortion_params is [0, 0.2]": lambda T: build_nerfstudio(T, distortion_params=[0, 0.2]),
    "camera_model is OPENCV_FISHEYE, but only pinhole": lambda T: build_nerfstudio(
        T, camera_model="OPENCV_FISHEYE"
    ),
    "camera_model is EQUIRECTANGULAR": lambda T: build_nerfstudio(
        T, camera_model="EQUIRECTANGULAR"
    ),
    "is_fisheye is True": lambda T: build_nerfstudio(T, is_fisheye=True),
    "frames[0].type is ORTHO": lambda T: build_standard(T, type="ORTHO"),
    "rolling_shutter is [0, 0, 1]": lambda T: build_nerfstudio(T, rolling_shutter=[0, 0, 1]),
    "units is cm, but poses must be in meters": lambda T: build_standard(T) | {"units": "cm"},
    "fl_x is 64 at the top level, but 80 in a frame": lambda T: build_nerfstudio(
        T, frames=build_frames(T, fl_x=80)
    ),
    "has 8 cameras, but rgb_video.mp4 has 9 frames": lambda T: build_nerfstudio(
        T, frames=build_frames(T)[1:]
    ),
    "has 10 frames, but 9 distinct values of file_path": lambda T: build_nerfstudio(
        T, frames=build_frames(T) + build_frames(T)[:1]
    ),
    "for 128×128 frames, but the video is 128×96": lambda T: build_nerfstudio(T, h=128, cy=64),
    "probably for another resolution": lambda T: build_standard(T, fx=80, fy=80, cx=80, cy=60),
    "probably normalized": lambda T: build_standard(T, fx=0.5, fy=0.67, cx=0.5, cy=0.5),
    "has the focal length 0.5": lambda T: build_standard(T, fx=0.5, fy=0.67),
    "the matrices are transposed": lambda T: build_standard(T.swapaxes(1, 2)),
    "has the shape (9, 4, 3)": lambda T: build_standard(T[:, :3].swapaxes(1, 2)),
    "include a scale of 0.01": lambda T: build_standard(T * [0.01, 0.01, 0.01, 1]),
    "the skew, is not supported": lambda T: build_standard(
        T, K=[[64, 2, 63.5], [0, 64, 47.5], [0, 0, 1]]
    ),
    "left-handed": lambda T: build_standard(T * [1, -1, 1, 1]),
    "--pose-convention c2w-opencv": lambda T: build_nerfstudio(T @ T_OPENCV_BLENDER),
    "the cameras don't match the images": lambda T: build_standard(T @ np.diag([-1, -1, 1, 1])),
}


@pytest.mark.parametrize("file_name", READABLE_FILES)
def test_camera_file_is_read_correctly(import_cameras, assert_true_cameras, file_name):
    import_cameras(READABLE_FILES[file_name])
    assert_true_cameras()


@pytest.mark.parametrize("expected_message", UNREADABLE_FILES)
def test_camera_file_is_rejected_by_name(import_cameras, tmp_path, expected_message):
    stderr = import_cameras(UNREADABLE_FILES[expected_message], status=1)
    assert expected_message in stderr and f"{CLIP_DIRECTORY}/transforms.json" in stderr
    assert not (tmp_path / "raw/scene_000").exists()


@pytest.mark.parametrize("convention", list(PoseConvention)[1:])
def test_another_convention_in_a_y_up_world_is_rejected_until_it_is_stated(
    import_cameras, assert_true_cameras, convention
):
    def build_document(T):
        return build_standard(convert_from_opencv_c2w(T_Y_UP_WORLD @ T, convention))

    assert f"pass --pose-convention {convention}" in import_cameras(build_document, status=1)
    import_cameras(build_document, "--pose-convention", convention)
    assert_true_cameras(T_Y_UP_WORLD)


def test_key_map_keeps_opencv_axes_as_the_default_and_sorts_frames(
    import_cameras, assert_true_cameras
):
    import_cameras(
        lambda T: build_nerfstudio(T @ T_OPENCV_BLENDER, cx=63.5, cy=47.5), keys=NERFSTUDIO_KEYS
    )
    assert_true_cameras()
    assert "c2w-opengl" in import_cameras(build_nerfstudio, keys=NERFSTUDIO_KEYS, status=1)
    import_cameras(build_nerfstudio, "--pose-convention", "c2w-opengl", keys=NERFSTUDIO_KEYS)
    assert_true_cameras()


def test_no_camera_check_accepts_cameras_that_contradict_the_images(import_cameras, tmp_path):
    import_cameras(lambda T: build_standard(T[[0] * 9], cx=90), "--no-camera-check")
    assert Clip(tmp_path / "raw" / CLIP_DIRECTORY).K[0, 0, 2] == 90


def convert_to_opengl_in_y_up_world(frames):
    return [
        frame | {"c2w": (T_Y_UP_WORLD @ frame["c2w"] @ T_OPENCV_BLENDER).tolist()}
        for frame in frames
    ]


@pytest.mark.parametrize(
    ("convert_frames", "expected_message"),
    [
        (convert_to_opengl_in_y_up_world, "run `import raw` with --pose-convention c2w-opengl"),
        (lambda frames: [frame | {"k1": 0.1} for frame in frames], "frames[0].k1 is 0.1"),
        (
            lambda frames: [
                frames[index] | {"file_path": f"{index}.png"} for index in SHUFFLED_INDICES
            ],
            "its frames are not in the order of their image names",
        ),
    ],
)
def test_convert_rejects_misread_cameras_that_were_not_imported(
    cli, scene_root, tmp_path, convert_frames, expected_message
):
    raw_root = shutil.copytree(scene_root, tmp_path / "raw")
    for path in raw_root.rglob("transforms.json"):
        samples.rewrite_json(
            path, lambda document: document | {"frames": convert_frames(document["frames"])}
        )
    options = "--output-root", tmp_path / "dataset", "--patterns", "forward", "--workers", 1
    assert expected_message in cli("convert", raw_root, *options, status=1).err


@pytest.fixture
def import_video_cameras(cli, tmp_path):
    """A function that runs `import videos` on an orbit and a dolly, with `arrays` overridden."""
    (tmp_path / "cameras").mkdir()
    true_arrays = {}
    for role, directory_name, move in (("source", "source", "orbit"), ("target", "truth", "dolly")):
        clip = posed_clips.render_clip(posed_clips.TRAJECTORIES[move])
        write_clip(
            tmp_path / directory_name, "a", np.stack(list(clip.read_frames(range(9)))), "npy"
        )
        true_arrays |= {f"{role}_c2w": clip.T_world_camera, f"{role}_K": posed_clips.K}

    def run_import(arrays, *options, status=0):
        np.savez(tmp_path / "cameras/a.npz", **true_arrays | arrays)
        inputs = [f"--{name}={tmp_path / name}" for name in ("truth", "source", "cameras")]
        arguments = *inputs, "--output-root", tmp_path / "dataset", "--workers", 1, *options
        return cli("import", "videos", *arguments, status=status).err

    return run_import


def test_import_videos_checks_and_converts_the_convention_and_the_size(
    import_video_cameras, tmp_path
):
    T_world_source, T_world_target = (
        T_Y_UP_WORLD @ posed_clips.TRAJECTORIES[move] for move in ("orbit", "dolly")
    )
    arrays = {
        "source_c2w": T_world_source @ T_OPENCV_BLENDER,
        "target_c2w": T_world_target @ T_OPENCV_BLENDER,
    }
    assert "--pose-convention c2w-opengl" in import_video_cameras(arrays, status=1)
    assert "k1 is 0.2, but" in import_video_cameras({"source_k1": 0.2}, status=1)
    arrays["target_K"] = compute_intrinsics(256, 192, fov_deg=70)
    assert "target_size = [width, height]" in import_video_cameras(arrays, status=1)
    import_video_cameras(arrays | {"target_size": [256, 192]}, "--pose-convention", "c2w-opengl")
    target = open_dataset(tmp_path / "dataset")["a"].target
    np.testing.assert_allclose(target.T_world_camera, T_world_target, atol=1e-12)
    np.testing.assert_allclose(target.K[0], posed_clips.K, atol=1e-5)
