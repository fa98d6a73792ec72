"""Test the WorldMirror client and its real worker script, with a fake of NeoVerse's model."""

import io
import json
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as numpy_strategies

from blenderobj_eval.builder.worldmirror_lift import WorldMirrorLift
from blenderobj_eval.dataset.clip import Clip
from blenderobj_eval.dataset.reader import open_dataset
from blenderobj_eval.errors import UnavailableError
from blenderobj_eval.geometry.poses import invert_pose, scale_translation
from blenderobj_eval.networks import weights
from blenderobj_eval.networks import worldmirror_worker as worker
from blenderobj_eval.networks.worldmirror import WorldMirror, WorldMirrorOptions
from blenderobj_eval.runs.latents import open_latents
from blenderobj_eval.storage import atomic_io

pytestmark = pytest.mark.slow


@pytest.fixture
def checkout_directory(tmp_path, monkeypatch):
    """A fake NeoVerse checkout whose top-level package, `diffsynth`, raises an error on import."""
    torch = pytest.importorskip("torch")
    directory = tmp_path / "NeoVerse"
    fake_model_path = Path(__file__).with_name("fake_worldmirror.py")
    atomic_io.write_bytes(directory / worker.MODEL_FILE, fake_model_path.read_bytes())
    atomic_io.write_bytes(directory / "diffsynth/__init__.py", b"import missing_diffusion_library")
    with atomic_io.write_atomically(directory / "models/NeoVerse/reconstructor.ckpt") as path:
        torch.save({"visual_geometry_transformer.cam_token": torch.zeros(1, 2, 1, 8)}, path)
    monkeypatch.setenv("LOAD_LOG", str(tmp_path / "load_log"))
    yield directory
    weights._model_cache.clear()


@given(
    st.dictionaries(
        st.text(),
        numpy_strategies.arrays(
            st.sampled_from(["u1", "f4", "i8", "?"]), numpy_strategies.array_shapes(min_side=0)
        ),
    )
)
def test_message_round_trips_and_truncated_message_raises(message):
    pipe = io.BytesIO()
    worker.send_message(pipe, {array_name: array.T for array_name, array in message.items()})
    received_message = worker.receive_message(io.BytesIO(pipe.getvalue()))
    assert list(received_message) == list(message)
    for array_name, array in message.items():
        np.testing.assert_array_equal(received_message[array_name], array.T, strict=True)
    with pytest.raises(EOFError):
        worker.receive_message(io.BytesIO(pipe.getvalue()[:-1]))


@given(
    st.sampled_from([(832, 480), (208, 120), (200, 300)]),
    st.floats(0.42, 0.58),
    st.floats(0.42, 0.58),
)
def test_resize_matrix_matches_resized_image(size, x_fraction, y_fraction):
    model = WorldMirror(checkout=Path(), checkpoint=Path(), python="")
    blob_center = np.array([x_fraction, y_fraction]) * size

    def create_pixel_grid(size):
        return np.stack(np.meshgrid(*map(np.arange, size)), -1)

    blob_intensities = 255 * np.exp(-np.square(create_pixel_grid(size) - blob_center).sum(-1) / 50)
    image = np.repeat(blob_intensities.round().astype(np.uint8)[..., None], 3, -1)
    resized_image = model.resize_image(image)[..., :1]
    assert resized_image.shape == (336, 560, 1)
    centroid = (create_pixel_grid(model.size) * resized_image).sum((0, 1)) / resized_image.sum()
    resize_matrix = model.compute_resize_matrix(SimpleNamespace(size=size))
    np.testing.assert_allclose(centroid, (resize_matrix @ [*blob_center, 1])[:2], atol=0.1)


def test_poses_command_loads_model_once_and_caches_estimates(
    cli, checkout_directory, dataset_root, tmp_path
):
    command = "poses", dataset_root, "--latents", tmp_path / "out"
    model_options = "--worldmirror-checkout", checkout_directory, "--worldmirror-size", "70x42"
    cli(*command, *model_options)
    cli(*command, "--estimator", "truth")
    assert "6 sources: WorldMirror" in cli(*command, *model_options).out
    assert (tmp_path / "load_log").read_text() == "loaded\n"
    latent_store, case = open_latents(tmp_path / "out"), open_dataset(dataset_root)[9]
    assert latent_store.estimate(case).scale == pytest.approx(2)
    np.testing.assert_allclose(
        latent_store.pose(case), scale_translation(case.cameras("first_source")[1], 2), atol=1e-5
    )
    np.testing.assert_allclose(latent_store.source_K(case), case.source.K, atol=1e-4)
    assert not list(checkout_directory.rglob("__pycache__"))


def test_poses_command_reuses_estimate_when_unused_trajectory_becomes_source(
    cli, checkout_directory, raw_root, tmp_path
):
    dataset_directory = tmp_path / "dataset"
    model_options = "--worldmirror-checkout", checkout_directory
    for trajectory_pair in ("traj000:traj001", "traj002:traj000"):
        options = "--no-validate", "--keep-all-targets", "--traj-pairs", trajectory_pair
        cli("convert", raw_root, "--output-root", dataset_directory, *options)
        cli(
            "poses",
            dataset_directory,
            "--latents",
            tmp_path / "out",
            *model_options,
            "--worldmirror-size",
            "70x42",
        )
    assert (tmp_path / "load_log").read_text() == "loaded\n"
    estimate = open_latents(tmp_path / "out").estimate(open_dataset(dataset_directory)[0])
    assert (estimate.estimator.size, estimate.estimator.priors) == ((70, 42), "gt")


def test_lifted_gaussians_reproject_to_source_pixels_and_target_poses_are_relative(
    checkout_directory, raw_root
):
    from blenderobj_eval.splat.raster import rasterize_gaussians

    source_clip, target_clip = (
        Clip(raw_root / f"scene_000/traj00{index}/forward") for index in (0, 2)
    )
    model = WorldMirrorOptions(checkout_directory, worldmirror_size="280x210").resolve_model()
    lift = WorldMirrorLift(model, "")
    _, (gaussians, views) = lift.lift_frames(source_clip, [], [source_clip, target_clip], [0, 5])
    source_view, (_, T_model_target) = views
    color, alpha = rasterize_gaussians(gaussians, *source_view, (280, 210))
    rendered_image = (255 * color / alpha[..., None])[2:-2, 2:-2]
    expected_image = lift.resize_image(source_clip.frames([5], lossless=False)[0]).astype(float)
    # Averaging with a one-pixel roll shifts the image by half a pixel.
    shifted_images = [(expected_image + np.roll(expected_image, 1, axis)) / 2 for axis in (0, 1)]
    mean_errors = [
        np.abs(rendered_image - image[2:-2, 2:-2]).mean()
        for image in (expected_image, *shifted_images)
    ]
    assert mean_errors[0] < 1.5 and mean_errors[0] < 0.7 * min(mean_errors[1:])
    T_first_target = invert_pose(source_clip.T_world_camera[0]) @ target_clip.T_world_camera[5]
    np.testing.assert_allclose(T_model_target, scale_translation(T_first_target, 2), atol=1e-5)


def test_build_with_worldmirror_lift_selects_pairs_without_depth_files(
    cli, checkout_directory, raw_copy, tmp_path
):
    for path in raw_copy.rglob("depth.mkv"):
        path.unlink()
    shutil.rmtree(raw_copy / "scene_001")
    model_options = "--worldmirror-checkout", checkout_directory, "--worldmirror-size", "56x42"
    command = "build", raw_copy, "--output-root", tmp_path / "out", "--report", tmp_path / "r.json"
    cli(*command, *model_options, status=2)
    cli(*command, *model_options, "--lift", "worldmirror", "--no-validate")
    report = json.loads((tmp_path / "r.json").read_text())
    assert (report["settings"]["lift"], report["settings"]["priors"]) == ("worldmirror", "gt")
    pair_reports = report["scenes"]["scene_000"]["pairs"].values()
    assert max(max(pair_report["coverage"]) for pair_report in pair_reports) > 0
    assert len(open_dataset(tmp_path / "out")) == 21
    assert (tmp_path / "load_log").read_text() == "loaded\n"


def test_reconstruct_clip_with_priors_none_sends_no_cameras_to_model(checkout_directory, raw_root):
    model = WorldMirrorOptions(
        checkout_directory, worldmirror_size="28x28", priors="none"
    ).resolve_model()
    reconstruction = model.reconstruct_clip(Clip(raw_root / "scene_000/traj000/forward"))
    assert reconstruction.T_model_camera[:, 0, 3].tolist() == list(range(9))


def test_missing_path_out_of_memory_or_missing_module_raises_one_line_error(
    checkout_directory, raw_root, tmp_path, monkeypatch
):
    for option_paths, expected_message in [
        ([tmp_path], "a clone of"),
        ([checkout_directory, tmp_path / "x.ckpt"], "download reconstructor.ckpt"),
        ([checkout_directory, None, tmp_path / "python"], "not an executable"),
    ]:
        with pytest.raises(UnavailableError, match=expected_message):
            WorldMirrorOptions(*option_paths).resolve_model()
    model = WorldMirrorOptions(checkout_directory).resolve_model()
    clip = Clip(raw_root / "scene_000/traj000/forward")
    monkeypatch.setenv("ERROR_MESSAGE", "CUDA out of memory.\nTried to allocate")
    with pytest.raises(UnavailableError, match=r"^[^\n]*the process ran out of memory[^\n]*$"):
        model.reconstruct_clip(clip)
    (checkout_directory / worker.MODEL_FILE).write_text("import missing_library")
    with pytest.raises(UnavailableError, match=r"missing_library.*--worldmirror-python"):
        replace(model, priors="none").reconstruct_clip(clip)
