"""Compare the VAE round trip with direct calls of diffusers, on the same tiny weights."""

from itertools import product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from blenderobj_eval.errors import UnavailableError
from blenderobj_eval.networks.vae_spec import resolve_vae
from blenderobj_eval.networks.wan_modes import VAE_MODES, AxisTiling, VaeMode
from blenderobj_eval.networks.weights import Weights
from blenderobj_eval.storage import video
from tests.clip_files import create_frames

torch = pytest.importorskip("torch")
diffusers = pytest.importorskip("diffusers")
vae = pytest.importorskip("blenderobj_eval.networks.vae")
tiny_checkpoints = pytest.importorskip("tests.networks.tiny_checkpoints")

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def wan_directory(tmp_path_factory):
    return tiny_checkpoints.write_diffusers_wan_checkpoint(tmp_path_factory.mktemp("wan"))


@pytest.fixture(scope="module")
def image_vae_directory(tmp_path_factory):
    return tiny_checkpoints.write_image_vae_checkpoint(tmp_path_factory.mktemp("image_vae"))


def load_reconstructor(directory, mode_name="untiled"):
    return vae.VideoReconstructor(resolve_vae(Weights.from_location(directory), mode_name), "cpu")


def reconstruct_video(reconstructor, frames):
    return np.stack(list(reconstructor.iter_frames(frames)))


def compute_expected_levels(model, frames):
    """Return the unrounded 8-bit levels of the forward pass of the diffusers VAE `model`."""
    pixels = torch.from_numpy(frames).permute(0, 3, 1, 2) / 127.5 - 1
    with torch.no_grad():
        if isinstance(model, diffusers.AutoencoderKLWan):
            decoded = model(pixels.transpose(0, 1)[None]).sample[0].transpose(0, 1)
        else:
            decoded = model(pixels).sample
    return ((decoded.clamp(-1, 1) + 1) * 127.5).permute(0, 2, 3, 1).numpy()


def assert_equal_after_rounding(frames, expected_levels):
    assert frames.dtype == np.uint8 and frames.shape == expected_levels.shape
    assert np.abs(frames - expected_levels).max() < 0.51


@settings(max_examples=8)
@given(st.integers(1, 6), st.integers(9, 24), st.integers(9, 24))
def test_clip_of_any_shape_is_padded_reconstructed_and_cropped(
    wan_directory, image_vae_directory, frame_count, height, width
):
    frames = create_frames(frame_count=frame_count, size=(width, height))
    wan_model = diffusers.AutoencoderKLWan.from_pretrained(wan_directory / "vae")
    image_model = diffusers.AutoencoderKL.from_pretrained(image_vae_directory)
    for directory, model, stride_px in (
        (wan_directory, wan_model, 8),
        (image_vae_directory, image_model, 4),
    ):
        # Wan's VAE is causal, so frames beyond the next 4k + 1 do not affect the result.
        indices = [np.arange(9).clip(max=frame_count - 1)]
        for side_px in height, width:
            indices.append(np.arange(-(-side_px // stride_px) * stride_px).clip(max=side_px - 1))
        expected_levels = compute_expected_levels(model, frames[np.ix_(*indices)])
        assert_equal_after_rounding(
            reconstruct_video(load_reconstructor(directory), frames),
            expected_levels[:frame_count, :height, :width],
        )


def test_tiled_image_vae_matches_diffusers_tiling(image_vae_directory):
    frames = create_frames(frame_count=1, size=(52, 44))
    model = diffusers.AutoencoderKL.from_pretrained(image_vae_directory)
    untiled_levels = compute_expected_levels(model, frames)
    model.enable_tiling()
    tiled_frames = reconstruct_video(load_reconstructor(image_vae_directory, "tiled"), frames)
    assert_equal_after_rounding(tiled_frames, compute_expected_levels(model, frames))
    assert np.abs(tiled_frames - untiled_levels).max() > 1


def test_diffsynth_tiles_are_blended_with_linear_ramps_in_pixels(wan_directory, monkeypatch):
    tiling = AxisTiling(size=3, stride=2)
    monkeypatch.setitem(VAE_MODES, "tiled", VaeMode("float32", diffsynth_tiles=(tiling, tiling)))
    reconstructor = load_reconstructor(wan_directory, "tiled")
    frames = create_frames(frame_count=5, size=(40, 32))
    model = diffusers.AutoencoderKLWan.from_pretrained(wan_directory / "vae")
    std, mean = (
        torch.tensor(model.config[key]).view(-1, 1, 1, 1) for key in ("latents_std", "latents_mean")
    )
    latents = torch.from_numpy(reconstructor._vae(frames)) * std + mean
    ramp = np.arange(1, 9) / 8
    weights_by_start = {0: np.r_[np.ones(16), ramp[::-1]], 2: np.r_[ramp, np.ones(16)]}
    pixel_sum, weight_sum = np.zeros((3, 5, 32, 40)), np.zeros((32, 40))
    for row, column in product(weights_by_start, repeat=2):
        with torch.no_grad():
            tile = model.decode(latents[None, ..., row : row + 3, column : column + 3]).sample[0]
        weights = np.minimum.outer(weights_by_start[row], weights_by_start[column])[: tile.shape[2]]
        region = np.s_[..., row * 8 : row * 8 + 24, column * 8 : column * 8 + 24]
        pixel_sum[region] += tile.numpy() * weights
        weight_sum[region] += weights
    expected_levels = (pixel_sum / weight_sum + 1).transpose(1, 2, 3, 0) * 127.5
    assert_equal_after_rounding(reconstruct_video(reconstructor, frames), expected_levels)


def test_original_wan_file_alone_runs_in_float32_and_bfloat16(tmp_path):
    tiny_checkpoints.write_original_wan_checkpoint(tmp_path)
    (tmp_path / "models_t5_umt5-xxl-enc-bf16.pth").unlink()
    (tmp_path / "config.json").write_text('{"_class_name": "WanModel"}')
    frames = create_frames(frame_count=2, size=(16, 16))
    float32_frames, bfloat16_frames = (
        reconstruct_video(load_reconstructor(tmp_path, mode_name), frames).astype(float)
        for mode_name in ("untiled", "recammaster")
    )
    assert 0 < np.abs(float32_frames - bfloat16_frames).mean() < 0.2 * float32_frames.std()


def test_non_finite_output_is_an_error(image_vae_directory, tmp_path):
    model = diffusers.AutoencoderKL.from_pretrained(image_vae_directory)
    torch.nn.init.constant_(model.decoder.conv_out.bias, float("nan"))
    model.save_pretrained(tmp_path)
    with pytest.raises(UnavailableError, match="NaN or infinite"):
        reconstruct_video(load_reconstructor(tmp_path), create_frames(frame_count=1))


def test_command_writes_the_reconstruction_of_a_plain_directory(cli, wan_directory, tmp_path):
    frames = create_frames(frame_count=3, size=(21, 18))
    video.write_lossless_video(tmp_path / "clips/walk.mkv", frames, fps=12)
    options = "--model", wan_directory, "--device", "cpu", "--out", tmp_path / "run"
    assert "loading the VAE of" in cli("baseline", tmp_path / "clips", "vae", *options).err
    actual_frames = video.read_video(tmp_path / "run/walk.mkv").astype(int)
    expected_frames = reconstruct_video(load_reconstructor(wan_directory), frames)
    assert np.abs(actual_frames - expected_frames).max() <= 1  # the thread counts may differ
