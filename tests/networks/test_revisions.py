"""Test the pinning of hub revisions with the real libraries, offline, on a prepopulated cache."""

import os
import shutil
import subprocess
import sys

import pytest

from blenderobj_eval.dataset.reader import open_dataset
from blenderobj_eval.runs.latents import open_latents
from blenderobj_eval.storage import atomic_io, json_io

pytest.importorskip("diffusers")
tiny_checkpoints = pytest.importorskip("tests.networks.tiny_checkpoints")

FIRST_COMMIT_HASH, SECOND_COMMIT_HASH = "a" * 40, "b" * 40

pytestmark = pytest.mark.slow


@pytest.fixture
def model_cache_directory(tmp_path):
    """The directory of the model owner/name in the hub's local cache."""
    return tmp_path / "hub/models--owner--name"


@pytest.fixture
def offline_cli(model_cache_directory):
    """A function that runs a CLI command with the hub offline, and returns its stdout and stderr.

    The command runs in a subprocess, since `huggingface_hub` reads its environment variables only
    on import.
    """

    def run_command(*arguments, model="owner/name", expected_status=0):
        command = sys.executable, "-m", "blenderobj_eval", *map(str, arguments), "--model", model
        environment = os.environ | {
            "HF_HUB_OFFLINE": "1",
            "HF_HUB_CACHE": str(model_cache_directory.parent),
        }
        process = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert process.returncode == expected_status, process.stderr
        return process.stdout + process.stderr

    return run_command


def test_encode_stores_model_revision_and_needs_no_hub_cache_for_complete_latents(
    offline_cli, model_cache_directory, dataset_root, tmp_path
):
    arguments = "encode", dataset_root, "--latents", tmp_path / "out", "--scene-stride", 2
    assert "pass --model DIR" in offline_cli(*arguments, expected_status=1)
    tiny_checkpoints.write_diffusers_wan_checkpoint(
        model_cache_directory / "snapshots" / FIRST_COMMIT_HASH
    )
    atomic_io.write_bytes(model_cache_directory / "refs/main", FIRST_COMMIT_HASH.encode())
    assert "encoded 21 videos" in offline_cli(*arguments)
    clip = open_dataset(dataset_root)[0].source
    encoding_record = open_latents(tmp_path / "out").read_encoding(clip, "vae")[1]
    assert (encoding_record.encoder.name, encoding_record.encoder.revision) == (
        "owner/name",
        FIRST_COMMIT_HASH,
    )
    shutil.rmtree(model_cache_directory)
    assert "encoded 0 videos and 0 captions" in offline_cli(*arguments)


def test_caption_reuses_stored_revision_unless_model_option_pins_a_commit(
    offline_cli, model_cache_directory, raw_root, tmp_path
):
    captions_path = tmp_path / "captions.json"
    snapshots_directory = model_cache_directory / "snapshots"
    arguments = "caption", raw_root, "--output", captions_path

    def read_revisions():
        return [
            caption_record["revision"]
            for caption_record in json_io.read_json(captions_path).values()
        ]

    tiny_checkpoints.write_qwen_checkpoint(snapshots_directory / FIRST_COMMIT_HASH)
    atomic_io.write_bytes(model_cache_directory / "refs/main", FIRST_COMMIT_HASH.encode())
    offline_cli(*arguments, "--scenes", 1)
    # SECOND_COMMIT_HASH has no snapshot yet, so loading that revision would fail.
    atomic_io.write_bytes(model_cache_directory / "refs/main", SECOND_COMMIT_HASH.encode())
    assert "1 new" in offline_cli(*arguments)
    assert read_revisions() == [FIRST_COMMIT_HASH, FIRST_COMMIT_HASH]
    assert "0 new" in offline_cli(*arguments, model=f"owner/name@{FIRST_COMMIT_HASH}")
    (snapshots_directory / FIRST_COMMIT_HASH).rename(snapshots_directory / SECOND_COMMIT_HASH)
    offline_cli(*arguments, "--scenes", 1, model=f"owner/name@{SECOND_COMMIT_HASH}")
    assert read_revisions() == [SECOND_COMMIT_HASH, FIRST_COMMIT_HASH]
