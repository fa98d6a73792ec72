"""Compare the Wan encoders with diffusers' Wan pipeline, on the same tiny weights."""

import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from blenderobj_eval.dataset.reader import open_dataset
from blenderobj_eval.errors import UnavailableError
from blenderobj_eval.networks.wan_modes import VAE_MODES
from blenderobj_eval.networks.weights import Weights
from blenderobj_eval.runs.latents import open_latents

torch = pytest.importorskip("torch")
diffusers = pytest.importorskip("diffusers")
transformers = pytest.importorskip("transformers")
wan = pytest.importorskip("blenderobj_eval.networks.wan")
tiny_checkpoints = pytest.importorskip("tests.networks.tiny_checkpoints")

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    return tiny_checkpoints.write_diffusers_wan_checkpoint(tmp_path_factory.mktemp("wan"))


@pytest.fixture(scope="module")
def pipeline(model_directory):
    """The reference implementation: diffusers' Wan pipeline, without transformer and scheduler."""
    return diffusers.WanVideoToVideoPipeline(
        tokenizer=transformers.AutoTokenizer.from_pretrained(model_directory / "tokenizer"),
        text_encoder=transformers.UMT5EncoderModel.from_pretrained(
            model_directory / "text_encoder"
        ),
        vae=diffusers.AutoencoderKLWan.from_pretrained(model_directory / "vae"),
        transformer=None,
        scheduler=None,
    )


@torch.no_grad()
def compute_expected_latents(pipeline, frames):
    """Return the normalized VAE latents of `frames` from `pipeline`, without added noise."""
    height, width = frames.shape[1:3]
    images = [Image.fromarray(frame) for frame in frames]
    video = pipeline.video_processor.preprocess_video(images, height=height, width=width)
    pipeline.scheduler = SimpleNamespace(add_noise=lambda latents, noise, timestep: latents)
    return pipeline.prepare_latents(
        video,
        batch_size=1,
        num_channels_latents=16,
        height=height,
        width=width,
        dtype=torch.float32,
        device="cpu",
    )[0].numpy()


@torch.no_grad()
def compute_expected_embedding(pipeline, caption):
    return pipeline.encode_prompt(
        caption, negative_prompt=None, do_classifier_free_guidance=False, max_sequence_length=512
    )[0][0].numpy()


def test_encode_command_latents_and_embeddings_match_diffusers_pipeline(
    cli, dataset_root, model_directory, pipeline, tmp_path
):
    options = "--scene-stride", 2, "--device", "cpu"
    cli("encode", dataset_root, "--latents", tmp_path, "--model", model_directory, *options)
    latent_store, case = open_latents(tmp_path), open_dataset(dataset_root)[3]
    for clip in (case.source, case.target):
        actual_latents = latent_store.vae_latents(clip)
        assert (actual_latents.shape, actual_latents.dtype) == ((16, 3, 6, 8), np.float32)
        expected_latents = compute_expected_latents(pipeline, clip.frames(lossless=False))
        np.testing.assert_allclose(actual_latents, expected_latents, atol=1e-5)
        expected_embedding = compute_expected_embedding(pipeline, clip.caption)
        np.testing.assert_allclose(latent_store.text_embedding(clip), expected_embedding, atol=1e-5)
    assert np.abs(latent_store.vae_latents(case.source) - actual_latents).max() > 1e-3


@pytest.mark.parametrize(
    "caption", ["A ball.", "  Tom &amp;amp; Jerry\n\tat the cafÃ©’s door ", "long " * 200]
)
def test_caption_cleaning_truncation_and_padding_match_pipeline(model_directory, pipeline, caption):
    actual_embedding = wan.TextEncoder(Weights.from_location(model_directory), "cpu", "float32")(
        caption
    )
    assert actual_embedding.shape == (512, 32)
    np.testing.assert_allclose(
        actual_embedding, compute_expected_embedding(pipeline, caption), atol=1e-5
    )


def test_text_encoder_in_bfloat16_returns_float32_embedding_close_to_pipeline(
    model_directory, pipeline
):
    actual_embedding = wan.TextEncoder(Weights.from_location(model_directory), "cpu", "bfloat16")(
        "A ball."
    )
    max_error = np.abs(actual_embedding - compute_expected_embedding(pipeline, "A ball.")).max()
    assert actual_embedding.dtype == np.float32 and 1e-4 < max_error < 0.2


def test_tiled_mode_matches_diffusers_tiling(model_directory, pipeline):
    frames = np.random.default_rng(0).integers(0, 256, (5, 16, 320, 3), np.uint8)
    untiled_latents = compute_expected_latents(pipeline, frames)
    pipeline.vae.enable_tiling()
    expected_latents = compute_expected_latents(pipeline, frames)
    pipeline.vae.disable_tiling()
    encoder = wan.VideoEncoder(Weights.from_location(model_directory), "cpu", VAE_MODES["tiled"])
    actual_latents = encoder(frames)
    np.testing.assert_allclose(actual_latents, expected_latents, atol=1e-5)
    assert np.abs(actual_latents - untiled_latents).max() > 1e-4


@pytest.mark.parametrize("defect", ["truncated", "incomplete", "missing"])
def test_text_encoder_raises_one_line_error_for_invalid_weights(model_directory, tmp_path, defect):
    from safetensors.numpy import load_file, save_file

    weights_path = (
        shutil.copytree(model_directory, tmp_path / "wan") / "text_encoder/model.safetensors"
    )
    if defect == "truncated":
        weights_path.write_bytes(weights_path.read_bytes()[:999])
    elif defect == "incomplete":
        tensors = load_file(weights_path)
        save_file({name: tensors[name] for name in tensors if "block.1" not in name}, weights_path)
    else:
        weights_path.unlink()
    with pytest.raises(UnavailableError, match=r"^[^\n]*can't load umT5[^\n]*$"):
        wan.TextEncoder(Weights.from_location(tmp_path / "wan"), "cpu", "float32")
