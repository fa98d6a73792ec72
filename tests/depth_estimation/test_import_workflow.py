"""Test every command on imported RGB-only data: captions, pairs, conversion, latents and scores."""

import shutil

import pytest

import blenderobj_eval as bo
from blenderobj_eval.builder import caption
from blenderobj_eval.runs.latents import open_latents
from blenderobj_eval.storage import json_io
from tests import samples
from tests.encode import fake_networks

pytestmark = pytest.mark.slow


def load_stub_captioner(weights, device):
    return lambda *_: ("Three balls roll.", False)


@pytest.fixture
def pop_encoder_calls(monkeypatch, tmp_path):
    """A function that returns the names of the stub networks that ran since its last call."""
    monkeypatch.setattr(caption, "_load_captioner", load_stub_captioner)
    monkeypatch.setattr(caption, "require_extra", lambda *names: None)
    call_log_path = tmp_path / "calls"
    monkeypatch.setenv("CALLS", str(call_log_path))
    fake_networks.install_fakes(monkeypatch.setattr)

    def pop_calls():
        encoder_names = set(call_log_path.read_text().split())
        call_log_path.write_text("")
        return encoder_names

    return pop_calls


def run_workflow(cli, raw_directory, output_directory, pop_encoder_calls):
    """Run every step from `caption` to `evaluate` on `raw_directory`, and assert the results.

    All outputs are written to `output_directory`. `pop_encoder_calls` is used to assert which
    encoders each step runs.
    """
    dataset_directory = output_directory / "dataset"
    latents_arguments = ("--latents", output_directory / "latents")
    single_worker_arguments = ("--workers", 1)
    cli("caption", raw_directory, "--output", output_directory / "captions.json")
    cli("select-pairs", raw_directory, "--stride", 5, "--report", output_directory / "report.json")
    cli(
        "rank-pairs",
        "--reports",
        output_directory / "report.json",
        "--top",
        1,
        "--out",
        output_directory / "pairs.json",
    )
    convert_arguments = (
        "convert",
        raw_directory,
        "--output-root",
        dataset_directory,
        "--captions",
        output_directory / "captions.json",
    )
    cli(*convert_arguments, "--pair-selection", output_directory / "pairs.json")
    cli("convert", "--output-root", dataset_directory, "--validate-only")
    cli("encode", dataset_directory, *latents_arguments, *single_worker_arguments)
    cli("poses", dataset_directory, *latents_arguments, "--estimator", "truth")
    cli("encode", dataset_directory, *latents_arguments, "--check-tensors")
    assert pop_encoder_calls() == {"vae", "text"}

    (selected_pair,) = json_io.read_json(output_directory / "pairs.json")["scenes"]["scene_000"][
        "selected"
    ]
    reversed_pair = ":".join(selected_pair.split(":")[::-1])
    json_io.write_json(
        output_directory / "pairs.json", {"scenes": {"scene_000": {"selected": [reversed_pair]}}}
    )
    cli(*convert_arguments, "--pair-selection", output_directory / "pairs.json")
    cli("poses", dataset_directory, *latents_arguments, "--inject-only")
    cli("encode", dataset_directory, *latents_arguments, *single_worker_arguments)
    cli("encode", dataset_directory, *latents_arguments, "--check-tensors")
    assert pop_encoder_calls() == set()

    json_io.write_json(output_directory / "captions.json", {"scene_000": "Three marbles."})
    cli(*convert_arguments, "--captions-only")
    cli("encode", dataset_directory, *latents_arguments, *single_worker_arguments)
    assert pop_encoder_calls() == {"text"}

    dataset = bo.open_dataset(dataset_directory)
    case = dataset[0]
    assert reversed_pair.replace(":", "__") in case.id and case.caption.startswith("Three marbles.")
    assert open_latents(output_directory / "latents").pose(case).shape == (
        case.target.frame_count,
        4,
        4,
    )
    predictions = {case.id: case.target.frames()}
    metric_names = ["success"]
    assert bo.evaluate(dataset[:1], predictions, metrics=metric_names).means()["success"] == 1


def test_caption_to_evaluate_workflow_succeeds_on_imported_raw_renders(
    cli, textured_scene_directory, tmp_path, pop_encoder_calls
):
    run_workflow(cli, textured_scene_directory / "raw", tmp_path, pop_encoder_calls)


def test_caption_to_evaluate_workflow_succeeds_on_imported_dataset(
    cli, textured_scene_directory, tmp_path, pop_encoder_calls
):
    output_arguments = (
        "--output-root",
        tmp_path / "converted",
        "--keep-all-targets",
        "--no-validate",
    )
    cli("convert", textured_scene_directory / "ground_truth", *output_arguments)
    samples.write_external_dataset(tmp_path / "converted", tmp_path / "external")
    shutil.rmtree(tmp_path / "converted")
    import_arguments = (
        "--output-root",
        tmp_path / "raw",
        "--keys",
        textured_scene_directory / "keys.json",
    )
    cli("import", "raw", tmp_path / "external", *import_arguments, "--recover-depth")
    run_workflow(cli, tmp_path / "raw", tmp_path, pop_encoder_calls)
