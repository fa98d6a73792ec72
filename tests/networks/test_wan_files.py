"""Test Wan's original .pth files, and the VAE modes of the models that use them.

The expected values were computed from the same tiny checkpoints with ReCamMaster (commit 39c0dc2),
in float32 and with transformers 4.46.2.
"""

import shutil
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from blenderobj_eval.dataset.reader import open_dataset
from blenderobj_eval.errors import UnavailableError
from blenderobj_eval.networks.wan_layouts import ORIGINAL_LAYOUT
from blenderobj_eval.networks.wan_modes import VAE_MODES, AxisTiling
from blenderobj_eval.networks.weights import Weights
from blenderobj_eval.runs.latents import open_latents

torch = pytest.importorskip("torch")
pytest.importorskip("diffusers")
wan = pytest.importorskip("blenderobj_eval.networks.wan")
tiny_checkpoints = pytest.importorskip("tests.networks.tiny_checkpoints")


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    return tiny_checkpoints.write_original_wan_checkpoint(tmp_path_factory.mktemp("wan"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mode_name", "expected_latents"),
    [
        ("untiled", [-0.3850, -0.3843, -0.3898, -0.3966]),
        ("recammaster", [-0.3862, -0.3845, -0.3856, -0.3968]),
        ("spacetimepilot", [-0.3862, -0.3845, -0.3856, -0.3968]),
        ("recammaster-training", [-0.3851, -0.3891, -0.3901, -0.3868]),
    ],
)
def test_tile_blending_matches_recammaster(model_directory, mode_name, expected_latents):
    frames = np.random.RandomState(0).randint(0, 256, (1, 296, 440, 3), np.uint8)
    vae_mode = replace(VAE_MODES[mode_name], precision="float32")  # bfloat16 differs between CPUs
    latents = wan.VideoEncoder(Weights.from_location(model_directory), "cpu", vae_mode)(frames)
    assert latents[5, 0, [16, 20, 29, 33], [27, 33, 51, 17]] == pytest.approx(
        expected_latents, abs=1e-4
    )


@given(
    st.integers(1, 200),
    st.sampled_from(
        [
            AxisTiling(size=30, stride=15),
            AxisTiling(size=34, stride=16),
            AxisTiling(size=34, stride=18),
        ]
    ),
)
def test_compute_spans_covers_every_cell_and_only_one_span_ends_at_last_cell(cell_count, tiling):
    tile_spans = tiling.compute_spans(cell_count)
    weight_sum = np.zeros(cell_count)
    for tile_span in tile_spans:
        weight_sum[tile_span.cells] += tile_span.weights
    assert weight_sum.min() >= 1
    assert [tile_span.cells.stop for tile_span in tile_spans].count(cell_count) == 1


def test_unknown_character_embedding_matches_wan(model_directory):
    encoder = wan.TextEncoder(Weights.from_location(model_directory), "cpu", "float32")
    assert encoder.tokenizer.encode("A ☃.").ids == [4, 32, 4, 3, 5, 1]
    expected_embedding = [0.3184, 0.528, 0.4197, 0.5199, 0.7769, 0.7469, 0]
    assert encoder("A ☃.")[:7, 0] == pytest.approx(expected_embedding, abs=1e-4)
    assert encoder.model.shared.weight is encoder.model.encoder.embed_tokens.weight


@pytest.mark.slow
def test_encode_command_reads_original_layout_and_computes_in_bfloat16(
    cli, raw_root, model_directory, tmp_path
):
    dataset_directory, latents_directory = tmp_path / "dataset", tmp_path / "latents"
    convert_options = "--patterns", "forward", "--traj-pairs", "traj000:traj001", "--no-validate"
    cli("convert", raw_root, "--output-root", dataset_directory, *convert_options)
    model_options = "--model", model_directory, "--vae-mode", "recammaster"
    cli("encode", dataset_directory, "--latents", latents_directory, *model_options)
    cli("poses", dataset_directory, "--latents", latents_directory, "--estimator", "truth")
    cli("encode", dataset_directory, "--latents", latents_directory, "--check-tensors")
    clip = open_dataset(dataset_directory)[0].target
    stored_latents = torch.tensor(open_latents(latents_directory).vae_latents(clip))
    assert torch.equal(stored_latents, stored_latents.bfloat16().float())
    weights = Weights.from_location(model_directory)
    float32_encoder = wan.VideoEncoder(weights, "cpu", VAE_MODES["untiled"])
    np.testing.assert_allclose(
        stored_latents, float32_encoder(clip.frames(lossless=False)), atol=0.1
    )


def test_float32_mode_ignores_autocast(model_directory):
    encoder = wan.VideoEncoder(Weights.from_location(model_directory), "cpu", VAE_MODES["untiled"])
    frames = np.random.default_rng(0).integers(0, 256, (1, 16, 16, 3), np.uint8)
    expected_latents = encoder(frames)
    with torch.autocast("cpu", torch.bfloat16):
        assert np.array_equal(encoder(frames), expected_latents)


@pytest.mark.parametrize(
    ("corrupt_state_dict", "expected_cause"),
    [
        (lambda state_dict: state_dict | {"extra": AxisTiling(2, 1)}, "objects other than tensors"),
        (lambda state_dict: list(state_dict.values()), "objects other than tensors"),
        (lambda state_dict: {"other": torch.zeros(1)}, "missing tensor"),
        (
            lambda state_dict: dict(sorted(state_dict.items())[1:]),
            "is missing",
        ),
    ],
)
def test_invalid_checkpoint_raises_one_line_error(
    model_directory, tmp_path, corrupt_state_dict, expected_cause
):
    corrupt_model_directory = shutil.copytree(model_directory, tmp_path / "wan")
    for file_name, encoder_class, mode_or_precision in (
        (ORIGINAL_LAYOUT.vae, wan.VideoEncoder, VAE_MODES["untiled"]),
        (ORIGINAL_LAYOUT.text_encoder, wan.TextEncoder, "float32"),
    ):
        torch.save(
            corrupt_state_dict(torch.load(model_directory / file_name)),
            corrupt_model_directory / file_name,
        )
        with pytest.raises(
            UnavailableError,
            match=f"^.*{file_name}: .*{expected_cause}.*download the file again.*$",
        ):
            encoder_class(Weights.from_location(corrupt_model_directory), "cpu", mode_or_precision)
