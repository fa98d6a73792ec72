"""Test the options, the cache and the metadata of the `vae` baseline, with a fake network."""

import importlib.util
import shutil

import numpy as np
import pytest

import blenderobj_eval as bo
from blenderobj_eval import demo
from blenderobj_eval.errors import UnavailableError
from blenderobj_eval.execution.executor import ResourceRequirements
from blenderobj_eval.networks import weights
from blenderobj_eval.runs.metadata import read_run_metadata
from blenderobj_eval.score import baselines, vae_baseline
from blenderobj_eval.storage import json_io, video
from tests.clip_files import create_frames


def write_model(directory, class_name="AutoencoderKL"):
    """Write the configuration of a model that is unique to `directory`, and return `directory`."""
    json_io.write_json(directory / "config.json", {"_class_name": class_name, "id": str(directory)})
    return directory


@pytest.fixture
def clips_directory(tmp_path):
    for seed, name in enumerate(["first", "second"]):
        video.write_lossless_video(tmp_path / f"clips/{name}.mkv", create_frames(seed), fps=30)
    return tmp_path / "clips"


@pytest.fixture
def network_calls(monkeypatch):
    """The VAE of each call of a fake network, which inverts the frames in this process."""
    calls = []

    def invert_frames(vae, frames):
        calls.append(vae)
        return iter(255 - frames)

    monkeypatch.setattr(vae_baseline.SelectedVae, "iter_reconstructed_frames", invert_frames)
    monkeypatch.setattr(vae_baseline, "require_extra", lambda *names: None)
    monkeypatch.setattr(baselines, "get_large_model_requirements", lambda _: ResourceRequirements())
    return calls


@pytest.fixture
def run_baseline(cli, clips_directory, tmp_path):
    """A function that runs `blenderobj baseline` on `clips_directory`, into `tmp_path`/run."""

    def run_command(*options, name="vae", status=0):
        common_options = "--out", tmp_path / "run", "--workers", 1
        return cli("baseline", clips_directory, name, *options, *common_options, status=status)

    return run_command


def test_run_is_cached_and_its_label_names_the_vae(
    run_baseline, network_calls, clips_directory, tmp_path
):
    options = "--model", write_model(tmp_path / "my-vae"), "--vae-mode", "tiled"
    run_baseline(*options)
    run_baseline(*options, "--device", "cpu")
    assert len(network_calls) == 2
    assert np.array_equal(video.read_video(tmp_path / "run/first.mkv"), 255 - create_frames(0))
    result = bo.evaluate(clips_directory, tmp_path / "run", metrics="psnr", workers=1)
    (run,) = result.header.runs
    assert (run.baseline, run.label) == ("vae", "uses the truth, my-vae, tiled")


def test_other_weights_or_mode_are_refused_and_the_run_is_unchanged(
    run_baseline, network_calls, tmp_path
):
    def read_run_files():
        return {path: path.read_bytes() for path in (tmp_path / "run").glob("[!.]*")}

    model_directory = write_model(tmp_path / "a/vae")
    run_baseline("--model", model_directory)
    expected_files = read_run_files()
    for options in (
        ("--model", write_model(tmp_path / "b/vae")),
        ("--model", model_directory, "--vae-mode", "tiled"),
    ):
        assert (
            "was written with --model vae --vae-mode untiled"
            in run_baseline(*options, status=1).err
        )
    assert read_run_files() == expected_files and len(network_calls) == 2


def test_other_model_is_accepted_without_predictions_and_has_its_own_cache_entries(
    run_baseline, network_calls, tmp_path
):
    run_baseline("--model", write_model(tmp_path / "a"))
    moved_paths = [shutil.move(path, tmp_path) for path in (tmp_path / "run").glob("*.mkv")]
    run_baseline("--model", write_model(tmp_path / "b"), "--scene-stride", 2)
    for path in moved_paths:
        shutil.copy(path, tmp_path / "run")
    run_baseline("--model", tmp_path / "b")
    assert [vae.record.name for vae in network_calls] == ["a", "a", "b", "b"]


def test_prediction_is_deleted_if_a_concurrent_command_recorded_another_vae(
    run_baseline, network_calls, tmp_path, monkeypatch
):
    def record_other_vae(vae, frames):
        run_metadata = read_run_metadata(tmp_path / "run")
        other_record = vae.record.replace(identity="other")
        json_io.write_json(
            tmp_path / "run/run.json", run_metadata.replace(baseline_vae=other_record)
        )
        return iter(frames)

    monkeypatch.setattr(vae_baseline.SelectedVae, "iter_reconstructed_frames", record_other_vae)
    assert "another --model" in run_baseline("--model", write_model(tmp_path / "a"), status=1).err
    assert not list((tmp_path / "run").glob("*.mkv"))


@pytest.mark.parametrize(
    ("config_file", "expected_path"), [("vae/config.json", "vae"), ("config.json", "")]
)
def test_default_hub_model_keeps_the_revision_of_the_run(
    run_baseline, network_calls, tmp_path, monkeypatch, config_file, expected_path
):
    latest_revision = "a" * 40

    def fetch_hub_file(repository, file_name, local_option, revision=None):
        if file_name != config_file:
            raise UnavailableError(f"no {file_name}")
        path = tmp_path / "snapshots" / (revision or latest_revision) / file_name
        write_model(path.parent, "AutoencoderKLWan")
        return path

    monkeypatch.setattr(weights, "fetch_hub_file", fetch_hub_file)
    monkeypatch.setattr(weights, "_find_cached_hub_file", lambda *arguments: None)
    run_baseline("--scene-stride", 2)
    latest_revision = "b" * 40
    run_baseline()
    expected_weights = weights.Weights("Wan-AI/Wan2.1-T2V-1.3B-Diffusers", "a" * 40)
    actual_sources = [(vae.spec.weights, vae.spec.path) for vae in network_calls]
    assert actual_sources == [(expected_weights, expected_path)] * 2
    other_model = f"{expected_weights.location}@{latest_revision}"
    assert "use another --out" in run_baseline("--model", other_model, status=1).err


def test_invalid_options_fail_before_the_run_is_created(run_baseline, network_calls, tmp_path):
    image_vae_options = "--model", write_model(tmp_path / "image")
    for name, options, status, message in [
        ("codec", image_vae_options, 2, "apply only to the vae baseline"),
        ("vae", (*image_vae_options, "--vae-mode", "recammaster"), 2, "needs Wan's VAE"),
        ("vae", (*image_vae_options, "--device", "gpu"), 2, "--device must be one of"),
        ("vae", ("--model", write_model(tmp_path / "unet", "UNet")), 1, "_class_name is 'UNet'"),
        ("vae", ("--model", tmp_path / "clips"), 1, "config.json: no such file"),
    ]:
        assert message in run_baseline(*options, name=name, status=status).err
    assert not (tmp_path / "run").exists()


def test_missing_extra_is_reported_before_any_download(run_baseline, tmp_path, monkeypatch):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name: None if name == "torch" else find_spec(name)
    )
    assert 'pip install ".[models]"' in run_baseline(status=1).err
    assert not (tmp_path / "run").exists()


def test_demo_omits_the_vae_baseline(tmp_path):
    run_names = [directory.name for directory in demo._list_run_directories(tmp_path)]
    assert run_names == ["copy", "retime", "warp", "codec"]
