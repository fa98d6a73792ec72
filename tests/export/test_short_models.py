"""Test AnyView and Vista4D, padding and trimming, and user-defined models."""

import shutil
from dataclasses import replace

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.linalg import inv
from PIL import Image

import blenderobj_eval as bo
from blenderobj_eval.dataset.clip import ESTIMATED_LAYER_TAGS, UNKNOWN_DEPTH_MM
from blenderobj_eval.errors import DataError
from blenderobj_eval.execution.executor import ExecutionConfig
from blenderobj_eval.export import models
from blenderobj_eval.export.pipeline import ExportOptions, export_dataset
from blenderobj_eval.geometry import intrinsics, poses
from blenderobj_eval.runs.export_manifest import read_export_manifest
from blenderobj_eval.runs.input_resize import resize_layer_nearest
from blenderobj_eval.storage import json_io, video
from tests import samples, synthetic
from tests.export.helpers import MANUAL_PATH, copy_dataset_with_edited_cameras, export_cases

MODEL_FRAME_SIZE = 56, 32  # this size has Vista4D's aspect ratio


def export_with_frame_step_2(dataset, model_name, export_directory):
    model = replace(models.load_model(model_name), size=MODEL_FRAME_SIZE)
    return export_dataset(
        dataset,
        model,
        export_directory,
        ExportOptions(frame_step=2),
        execution_config=ExecutionConfig(worker_count=1),
    )


def read_exr(path):
    """Return the first channel of the EXR image at `path`, as floats of shape (height, width)."""
    (frame,) = av.CodecContext.create("exr", "r").decode(av.Packet(path.read_bytes()))
    plane = frame.planes[0]
    pixel_values = np.frombuffer(plane, f"<f{frame.format.components[0].bits // 8}")
    return pixel_values.reshape(frame.height, -1)[:, : frame.width].astype(float)


@pytest.mark.slow
def test_anyview_export_writes_both_cameras_and_reordered_source(long_dataset, tmp_path):
    manifest = export_with_frame_step_2(long_dataset, "anyview", tmp_path)
    assert (len(manifest.cases), manifest.frames, manifest.padded_to, manifest.fit) == (
        6,
        41,
        None,
        "stretch",
    )
    for exported_case in manifest.cases:
        case = long_dataset[exported_case.case_id]
        job_directory = tmp_path / "inputs" / exported_case.case_id
        assert (exported_case.needs_change, bool(exported_case.adaptation)) == (
            [],
            case.pattern != "forward",
        )
        source_arrays, target_arrays = (
            np.load(job_directory / f"lowdim/cam{camera_index}.npz") for camera_index in (1, 0)
        )
        T_world_source, T_world_target = case.cameras()
        scene_frames = case.target.scene_frames[::2]
        assert target_arrays["extrinsics"] == pytest.approx(
            inv(T_world_target[0]) @ T_world_target[::2]
        )
        assert source_arrays["extrinsics"] == pytest.approx(
            inv(T_world_target[0]) @ T_world_source[scene_frames]
        )
        assert target_arrays["intrinsics"][0, :2, 2] == pytest.approx([27.5, 15.5])
        assert video.probe_video(job_directory / "rgb/cam1.mp4") == video.VideoInfo(
            *MODEL_FRAME_SIZE, frames=41, fps=15
        )
    assert json_io.read_json(job_directory / "metadata.json")["specific"]["scale_factor"] == 1 / 8


def test_vista4d_exported_depth_masks_and_cameras_unproject_to_scene_geometry(
    long_dataset, tmp_path
):
    (case,) = backward_dataset = long_dataset.filter(patterns="backward")
    manifest = export_with_frame_step_2(backward_dataset, "vista4d", tmp_path)
    assert manifest.marks == ["uses true depth", "padded to 49 frames"]
    job_directory = tmp_path / "inputs" / case.id
    source_arrays = np.load(job_directory / "source/cameras.npz")
    target_arrays = np.load(job_directory / "target.npz")
    T_world_source, T_world_target = case.cameras()
    padded_frame_indices = np.minimum(2 * np.arange(49), 80)
    assert source_arrays["cam_c2w"] == pytest.approx(
        inv(T_world_source[80]) @ T_world_source[80 - padded_frame_indices]
    )
    assert target_arrays["cam_c2w"] == pytest.approx(
        inv(T_world_source[80]) @ T_world_target[padded_frame_indices]
    )
    assert video.probe_video(job_directory / "source/video.mp4").frames == 49
    for frame_index in (0, 17, 48):
        depth_m = read_exr(job_directory / f"source/depths/{frame_index:05d}.exr")
        dynamic_mask, sky_mask = (
            np.array(Image.open(job_directory / f"source/{mask_type}_mask/{frame_index:05d}.png"))
            for mask_type in ("dynamic", "sky")
        )
        pixel_centers = np.stack(np.meshgrid(*map(np.arange, MODEL_FRAME_SIZE)), -1) + 0.5
        points = intrinsics.unproject_pixels(
            intrinsics.build_intrinsics(*source_arrays["intrinsics"][frame_index]),
            pixel_centers,
            depth_m,
        )
        points = poses.transform_points(
            T_world_source[80] @ source_arrays["cam_c2w"][frame_index], points.reshape(-1, 3)
        )
        object_centers = synthetic.compute_object_poses(0, 81)[
            80 - padded_frame_indices[frame_index], :, :3, 3
        ]
        surface_distances_m = (
            np.linalg.norm(points[dynamic_mask.ravel(), None] - object_centers, axis=2)
            - synthetic.SPHERE_RADII_M
        )
        assert np.abs(surface_distances_m).min(1).max() < 0.08
        # The floor is at z = 0.
        assert abs(np.median(points[~(dynamic_mask | sky_mask).ravel(), 2])) < 0.02
        assert np.array_equal(sky_mask, depth_m == 1000)


@given(st.tuples(*[st.integers(8, 70)] * 4))
def test_nearest_neighbor_resize_agrees_with_resized_intrinsics(sides_px):
    original_size, output_size = sides_px[:2], sides_px[2:]
    inverse_resize_matrix = inv(
        intrinsics.compute_crop_window(original_size, output_size, "crop").compute_resize_matrix(
            output_size
        )
    )
    pixel_grids = [
        np.stack(np.meshgrid(*map(np.arange, size)), -1) for size in (original_size, output_size)
    ]
    expected_pixels = (
        pixel_grids[1] * inverse_resize_matrix.diagonal()[:2] + inverse_resize_matrix[:2, 2]
    )
    assert (
        np.abs(resize_layer_nearest(pixel_grids[0], output_size) - expected_pixels).max()
        <= 0.5 + 1e-9
    )


def test_vista4d_accepts_varying_intrinsics_but_anyview_does_not(long_dataset, tmp_path):
    def add_target_zoom(role, frames):
        return [
            frame | {"fx": 20 + (i if role == "target" else 0)} for i, frame in enumerate(frames)
        ]

    (case,) = dataset = copy_dataset_with_edited_cameras(
        long_dataset, tmp_path / "d", add_target_zoom
    ).filter(patterns="forward")
    export_cases(dataset, "vista4d", tmp_path / "v", frame_step=2)
    exported_intrinsics = np.load(tmp_path / f"v/inputs/{case.id}/target.npz")["intrinsics"]
    assert exported_intrinsics[:41, 0] == pytest.approx(range(20, 101, 2))
    with pytest.raises(DataError, match="intrinsics vary"):
        export_cases(dataset, "anyview", tmp_path / "a", frame_step=2)


def test_vista4d_export_rejects_dataset_without_depth(long_dataset, tmp_path):
    root = shutil.copytree(long_dataset.root, tmp_path / "d")
    for path in (*root.rglob("depth.mkv"), root / "checksums.json"):
        path.unlink()
    with pytest.raises(DataError, match=r"has no depth\.mkv, which Vista4D needs"):
        export_with_frame_step_2(bo.open_dataset(root), "vista4d", tmp_path / "out")


def test_import_run_trims_padding_and_keeps_depth_tag_in_label(cli, long_dataset, tmp_path):
    (case,) = forward_dataset = long_dataset.filter(patterns="forward")
    (exported_case,) = export_cases(
        forward_dataset, "vista4d", export_directory := tmp_path / "out", frame_step=2
    ).values()
    output_frames = np.concatenate([case.target.frames()[::2], np.zeros((8, 16, 26, 3), np.uint8)])
    video.write_h264(export_directory / "outputs" / exported_case.output, output_frames, fps=15)
    import_arguments = (
        "import",
        "run",
        export_directory / "outputs",
        "--export",
        export_directory,
        "--out",
        tmp_path / "run",
    )
    assert "--frame-step 2" in cli(*import_arguments).out
    imported_frames = video.read_video(tmp_path / f"run/{case.id}.mkv")
    assert np.array_equal(
        imported_frames, video.read_video(export_directory / "outputs" / exported_case.output)[:41]
    )
    samples.rewrite_json(tmp_path / "run/run.json", lambda document: document | {"label": "seed 3"})
    cli(*import_arguments)
    result = bo.evaluate(forward_dataset, tmp_path / "run", frame_step=2, metrics="psnr", workers=1)
    expected_label = "uses true depth, padded to 49 frames, seed 3, saw 41 of 81 frames"
    assert result.header.runs[0].label == expected_label
    samples.rewrite_json(
        export_directory / "export.json", lambda document: document | {"frame_step": 4}
    )
    assert "is a run with --frame-step 2" in cli(*import_arguments, status=1).err


@pytest.mark.slow
def test_padded_forward_case_exports_without_patch_or_adaptation(moves_dataset, tmp_path):
    same_trajectory_dataset = moves_dataset.filter(
        "time_only", scenes="scene_001", patterns="forward"
    )
    for model_name in ("recammaster", "spacetimepilot"):
        (exported_case,) = export_cases(
            same_trajectory_dataset, model_name, tmp_path / model_name, frame_step=2
        ).values()
        assert (exported_case.needs_change, exported_case.adaptation) == ([], None)
        assert video.probe_video(next((tmp_path / model_name).glob("inputs/**/*.mp4"))).frames == 81


@pytest.fixture
def export_user_model(cli, long_dataset, tmp_path):
    """A function that runs `export` with the example model from docs/models.md.

    The function first replaces `old_code` with `new_code` in the source code of the example.
    """

    def run_export(old_code="", new_code="", status=0):
        code = MANUAL_PATH.read_text().rpartition("```python")[2].partition("```")[0]
        assert old_code in code
        (tmp_path / "user_model.py").write_text(
            code.replace(old_code, new_code).replace("832, 480", "26, 16")
        )
        options = "--out", tmp_path / "out", "--frame-step", 2, "--workers", 1
        model_arguments = "--model", f"{tmp_path}/user_model.py:MODEL"
        return cli("export", long_dataset.root, *model_arguments, *options, status=status)

    return run_export


def test_export_with_documented_user_model_writes_padded_arrays(
    export_user_model, long_dataset, tmp_path
):
    assert "6 cases for My model" in export_user_model().out
    assert read_export_manifest(tmp_path / "out").padded_to == 49
    case = long_dataset.filter(patterns="backward")[0]
    arrays = np.load(tmp_path / f"out/inputs/{case.id}/case.npz")
    assert list(arrays["times"]) == [*range(40, -1, -1), *[0] * 8]
    assert arrays["target"].shape == (49, 4, 4)


@pytest.mark.parametrize(
    ("old_code", "new_code", "expected_message"),
    [
        ("MODEL =", "OTHER =", "no bo.Model called MODEL (found: OTHER)"),
        ("range(49, 50)", "49", "frames must be the accepted frame counts"),
        ("task.times", "task.time", "user_model.py, line"),
        ('f"{task.name}.mp4"', '"video.mp4"', "output video.mp4 occurs 6 times"),
        ("bo.Job(task.name", 'bo.Job("a/b"', "must be a single directory name"),
        ("{task.name}/case.npz", "../case.npz", "stays inside inputs/"),
    ],
)
def test_export_with_invalid_user_model_raises_usage_error(
    export_user_model, old_code, new_code, expected_message
):
    assert expected_message in export_user_model(old_code, new_code, status=2).err


def test_vista4d_masks_exclude_unknown_estimated_depth(long_dataset, tmp_path):
    root = shutil.copytree(long_dataset.root, tmp_path / "d")
    (root / "checksums.json").unlink()
    samples.rewrite_json(
        root / "manifest.json",
        lambda document: document | {"preprocessing": {"estimated_depth": True}},
    )
    (case,) = forward_dataset = bo.open_dataset(root).filter(patterns="forward")
    depths_mm = video.read_video(
        depth_path := case.source.get_path("depth.mkv"), pixel_format="gray16le"
    )
    depths_mm[:, :, :13] = UNKNOWN_DEPTH_MM
    video.write_lossless_video(depth_path, depths_mm, fps=30, tags=ESTIMATED_LAYER_TAGS)
    assert (
        export_with_frame_step_2(forward_dataset, "vista4d", tmp_path / "out").marks[0]
        == "uses estimated depth"
    )
    source_directory = tmp_path / f"out/inputs/{case.id}/source"
    static_mask, dynamic_mask, sky_mask = (
        np.array(Image.open(source_directory / f"{mask_type}_mask/00003.png"))
        for mask_type in ("static", "dynamic", "sky")
    )
    assert (
        not (static_mask | dynamic_mask | sky_mask)[:, :28].any()
        and (static_mask ^ dynamic_mask)[:, 28:].all()
    )


def test_export_with_frame_step_rejects_latents_computed_from_all_frames(
    cli, long_dataset, tmp_path
):
    cli("poses", long_dataset.root, "--latents", tmp_path / "latents", "--estimator", "truth")
    with pytest.raises(DataError, match="computed from all frames of the clip"):
        export_cases(
            long_dataset, "neoverse", tmp_path / "out", latents=tmp_path / "latents", frame_step=2
        )
