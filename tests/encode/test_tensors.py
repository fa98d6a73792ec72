import json
import os
import shutil
import subprocess
import sys
import threading

import numpy as np
import pytest

from blenderobj_eval.dataset.reader import open_dataset
from blenderobj_eval.encode import tensors
from blenderobj_eval.encode.store import CachedEncoding, LatentsStore
from blenderobj_eval.errors import DataError
from blenderobj_eval.execution import devices
from blenderobj_eval.networks import weights
from blenderobj_eval.runs.latents import EncoderInfo, open_latents
from blenderobj_eval.storage import atomic_io, directory_listing, json_io
from tests import killing, synthetic
from tests.editing import read_backups, replace_video
from tests.encode import fake_networks

# The dataset has 2 scenes × 3 trajectories × 7 patterns = 42 targets. Each of the 6 sources equals
# its forward target, and the three bullet-time targets of a trajectory have the same caption.
UNCACHED_CALL_COUNTS = {"vae": 42, "text": 30}


@pytest.mark.slow
def test_equal_inputs_are_encoded_once_and_open_latents_returns_encodings(
    cli, pop_call_counts, dataset_root, latents_directory
):
    assert (
        "48 clips up to date; encoded 42 videos"
        in cli("encode", dataset_root, "--latents", latents_directory).out
    )
    assert pop_call_counts() == UNCACHED_CALL_COUNTS
    source_directory = "source/scene_000__traj000"
    target_directory = "target/scene_000__traj000__forward"
    assert os.path.samefile(
        latents_directory / source_directory / "vae.safetensors",
        latents_directory / target_directory / "vae.safetensors",
    )
    assert len(json.loads((latents_directory / "manifest.json").read_text())["clips"]) == 48
    cli("poses", dataset_root, "--latents", latents_directory, "--estimator", "truth")
    latents = open_latents(latents_directory)
    for case in open_dataset(dataset_root)[::5]:
        case_arrays = latents.arrays(case)
        for role, clip in (("source", case.source), ("target", case.target)):
            red_channel = clip.frames(lossless=False)[::4, ::8, ::8, 0]
            assert np.array_equal(case_arrays[f"{role}_latents"][0], red_channel)
        assert np.array_equal(
            case_arrays["text_embedding"], fake_networks.compute_embedding(case.caption)
        )


@pytest.mark.slow
def test_commands_on_up_to_date_latents_start_no_worker_and_do_not_import_torch(
    cli, pop_call_counts, dataset_root, latents_directory
):
    cli("encode", dataset_root, "--latents", latents_directory)
    script = (
        "import sys; from blenderobj_eval.cli import main; "
        "from blenderobj_eval.execution import local_backend; "
        "local_backend.run_in_processes = None; sys.exit(main() or 'torch' in sys.modules)"
    )
    for arguments in (["encode"], ["poses", "--estimator", "truth"], ["poses", "--inject-only"]):
        subprocess.run(
            [
                sys.executable,
                "-c",
                script,
                *arguments,
                dataset_root,
                "--latents",
                latents_directory,
            ],
            check=True,
        )


@pytest.mark.slow
def test_encode_after_new_pair_selection_calls_no_network(
    cli, pop_call_counts, raw_root, tmp_path, latents_directory
):
    output_root, selection_path = tmp_path / "dataset", tmp_path / "pairs.json"
    for selection_index, trajectory_pairs in enumerate(
        [["traj000:traj001"], ["traj001:traj002", "traj002:traj000"]]
    ):
        selection_by_scene = {
            scene: {"selected": trajectory_pairs} for scene in ("scene_000", "scene_001")
        }
        json_io.write_json(selection_path, {"scenes": selection_by_scene})
        cli(
            "convert",
            raw_root,
            "--output-root",
            output_root,
            "--pair-selection",
            selection_path,
            "--no-validate",
        )
        cli("encode", output_root, "--latents", latents_directory)
        assert pop_call_counts() == ({} if selection_index else UNCACHED_CALL_COUNTS)
        cli("poses", output_root, "--latents", latents_directory, "--estimator", "truth")
        cli("encode", output_root, "--latents", latents_directory, "--check-tensors")
        assert directory_listing.list_subdirectories(
            latents_directory / "source"
        ) == directory_listing.list_subdirectories(output_root / "source")


@pytest.mark.slow
def test_removed_and_restored_clips_are_not_encoded_again(
    cli, pop_call_counts, raw_root, dataset_copy, latents_directory
):
    cli("encode", dataset_copy, "--latents", latents_directory)
    pop_call_counts()
    shutil.rmtree(latents_directory / ".blenderobj")
    for pair_options in (["--traj-pairs", "traj000:traj001"], []):
        cli("convert", raw_root, "--output-root", dataset_copy, "--no-validate", *pair_options)
        cli("encode", dataset_copy, "--latents", latents_directory)
        assert directory_listing.list_subdirectories(
            latents_directory / "target"
        ) == directory_listing.list_subdirectories(dataset_copy / "target")
    assert not pop_call_counts()


@pytest.mark.slow
def test_only_changed_inputs_are_encoded_and_stale_tensors_are_rejected(
    cli, pop_call_counts, dataset_copy, latents_directory
):
    cli("encode", dataset_copy, "--latents", latents_directory)
    pop_call_counts()
    latents, clip = open_latents(latents_directory), open_dataset(dataset_copy)[1].target
    (clip.directory / "caption.txt").write_text("Something else.")
    replace_video(clip, "rgb_video.mp4", 255 - clip.frames())
    clip = open_dataset(dataset_copy)[1].target
    for read_tensor in (latents.vae_latents, latents.text_embedding):
        with pytest.raises(DataError, match="stale"):
            read_tensor(clip)
    cli("encode", dataset_copy, "--latents", latents_directory)
    assert pop_call_counts() == {"vae": 1, "text": 1}
    assert np.array_equal(
        latents.text_embedding(clip), fake_networks.compute_embedding("Something else.")
    )


@pytest.mark.slow
def test_local_model_cache_key_depends_on_content_and_not_on_path(
    cli, pop_call_counts, dataset_root, latents_directory, tmp_path
):
    for component in ("vae", "text_encoder", "tokenizer"):
        atomic_io.write_bytes(tmp_path / "a" / component / "weights", b"1")
    arguments = (
        "encode",
        dataset_root,
        "--latents",
        latents_directory,
        "--scene-stride",
        2,
        "--model",
    )
    cli(*arguments, tmp_path / "a")
    pop_call_counts()
    cli(*arguments, (tmp_path / "a").rename(tmp_path / "b"))
    assert not pop_call_counts()
    atomic_io.write_bytes(tmp_path / "b/vae/weights", b"2")
    cli(*arguments, tmp_path / "b")
    assert pop_call_counts() == {"vae": 21}
    assert "encoded with the local model directory b" in cli(*arguments[:-1], status=1).err


@pytest.mark.slow
def test_copied_directory_is_reused_and_corrupt_tensor_is_encoded_again(
    cli, pop_call_counts, read_directory_files, dataset_root, latents_directory, tmp_path
):
    cli("encode", dataset_root, "--latents", latents_directory)
    pop_call_counts()
    copied_directory = shutil.copytree(
        latents_directory, tmp_path / "copy", copy_function=shutil.copy
    )
    shutil.rmtree(copied_directory / ".blenderobj")
    cli("encode", dataset_root, "--latents", copied_directory)
    assert not pop_call_counts()
    with open(
        copied_directory / "target/scene_001__traj002__zigzag/vae.safetensors", "r+b"
    ) as file:
        file.seek(-3, os.SEEK_END)
        file.write(b"\1")
    cli("encode", dataset_root, "--latents", copied_directory)
    assert pop_call_counts() == {"vae": 1}
    assert read_directory_files(copied_directory) == read_directory_files(latents_directory)


@pytest.mark.slow
def test_invalid_clips_are_reported_and_other_clips_are_encoded(
    cli, pop_call_counts, dataset_copy, latents_directory
):
    corrupt_clip, overlong_clip, missing_video_clip, empty_caption_clip = (
        case.target for case in open_dataset(dataset_copy)[1:5]
    )
    atomic_io.write_bytes(corrupt_clip.directory / "rgb_video.mp4", b"not a video")
    replace_video(overlong_clip, "rgb_video.mp4", [*overlong_clip.frames()] * 2)
    (missing_video_clip.directory / "rgb_video.mp4").unlink()
    (empty_caption_clip.directory / "caption.txt").write_text(" ")
    stderr = cli("encode", dataset_copy, "--latents", latents_directory, status=1).err
    assert all(
        clip.directory.name in stderr
        for clip in (corrupt_clip, overlong_clip, missing_video_clip, empty_caption_clip)
    )
    assert "has 18 frames" in stderr
    assert pop_call_counts() == {"vae": 39, "text": 30}


def test_next_clip_is_prefetched_while_network_runs(dataset_root, latents_directory):
    dataset = open_dataset(dataset_root)
    second_read_event = threading.Event()
    store = LatentsStore.prepare_directory(latents_directory, dataset)
    encoder_info = EncoderInfo(name="any", identity="any")
    clips = [case.target for case in dataset[:2]]
    batch = [
        (
            CachedEncoding(
                store, "text", encoder_info, "float32", clip.caption, (clip.relative_path,)
            ),
            clip,
        )
        for clip in clips
    ]

    def run_network(encoder_input):
        assert second_read_event.wait(timeout=10)
        return fake_networks.compute_embedding("")

    def read_input(encoding, clip):
        if clip is clips[1]:
            second_read_event.set()

    assert tensors._encode_batch(batch, read_input, lambda: run_network) == (2, [])


@pytest.mark.slow
def test_concurrent_sharded_and_unsharded_encodes_match_single_encode(
    cli, pop_call_counts, read_directory_files, dataset_root, latents_directory, tmp_path
):
    initial_mtimes = {
        path: path.lstat().st_mtime_ns for path in (dataset_root, *dataset_root.rglob("*"))
    }
    cli("encode", dataset_root, "--latents", tmp_path / "expected")
    pop_call_counts()
    arguments_per_shard = [
        ["--scene-start", shard_start, "--scene-stride", "2"] for shard_start in "01"
    ]
    processes = [
        subprocess.Popen(
            [
                *fake_networks.CLI_COMMAND,
                "encode",
                dataset_root,
                "--latents",
                latents_directory,
                *shard_arguments,
            ]
        )
        for shard_arguments in (*arguments_per_shard, [])
    ]
    assert [process.wait() for process in processes] == [0, 0, 0]
    assert pop_call_counts() == UNCACHED_CALL_COUNTS
    assert read_directory_files(latents_directory) == read_directory_files(tmp_path / "expected")
    assert initial_mtimes == {
        path: path.lstat().st_mtime_ns for path in (dataset_root, *dataset_root.rglob("*"))
    }


@pytest.mark.slow
def test_killed_encode_resumes_and_matches_uninterrupted_output(
    cli, pop_call_counts, dataset_root, latents_directory, tmp_path, monkeypatch
):
    cli("encode", dataset_root, "--latents", tmp_path / "expected")
    pop_call_counts()
    monkeypatch.setenv("NETWORK_DELAY_S", "0.01")
    pipe_options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    monkeypatch.setattr(
        killing,
        "start_cli",
        lambda *arguments: subprocess.Popen(
            [*fake_networks.CLI_COMMAND, *arguments], **pipe_options
        ),
    )
    expected_checksums = killing.hash_directory_files(tmp_path / "expected")

    def assert_no_partial_tensor_file():
        for relative_path, sha256 in killing.hash_directory_files(latents_directory).items():
            assert (
                not relative_path.endswith(".safetensors")
                or sha256 == expected_checksums[relative_path]
            )

    arguments = "encode", dataset_root, "--latents", latents_directory
    kill_count = killing.kill_command_repeatedly(
        arguments,
        latents_directory,
        attempt_count=7,
        max_new_files=70,
        seed=0,
        after_each_kill=assert_no_partial_tensor_file,
    )
    cli(*arguments)
    assert kill_count >= 4 and killing.hash_directory_files(latents_directory) == expected_checksums
    assert not list(latents_directory.rglob("*.partial"))
    # Each kill discards the encoding of at most one clip.
    assert pop_call_counts().total() <= sum(UNCACHED_CALL_COUNTS.values()) + kill_count


def test_size_unsupported_by_vae_is_rejected(cli, latents_directory, tmp_path):
    raw_directory = synthetic.write_raw_renders(tmp_path / "raw", scene_count=1, size=(20, 16))
    cli("convert", raw_directory, "--output-root", tmp_path / "dataset", "--no-validate")
    assert (
        "multiples of 8"
        in cli("encode", tmp_path / "dataset", "--latents", latents_directory, status=1).err
    )
    assert not latents_directory.exists()


def test_encode_rejects_unrelated_nested_and_symlinked_output_directories(
    cli, pop_call_counts, read_directory_files, dataset_root, latents_directory, tmp_path
):
    atomic_io.write_bytes(tmp_path / "foreign/manifest.json", b"{}")
    assert (
        "will not be overwritten"
        in cli("encode", dataset_root, "--latents", tmp_path / "foreign", status=1).err
    )
    assert os.listdir(tmp_path / "foreign") == ["manifest.json"]
    assert (
        "inside its own input"
        in cli("encode", dataset_root, "--latents", dataset_root / "x", status=1).err
    )
    cli("poses", dataset_root, "--latents", latents_directory, "--estimator", "truth")
    (latents_directory / "target/linked").symlink_to(tmp_path / "foreign")
    assert (
        "is a symlink" in cli("encode", dataset_root, "--latents", latents_directory, status=1).err
    )


@pytest.mark.slow
def test_symlinked_video_outside_dataset_requires_links_into(
    cli, pop_call_counts, raw_root, latents_directory, tmp_path
):
    output_root = tmp_path / "linked"
    cli(
        "convert", raw_root, "--output-root", output_root, "--link-mode", "symlink", "--no-validate"
    )
    stderr = cli("encode", output_root, "--latents", latents_directory, status=1).err
    assert stderr.count("--links-into") == 1 and not pop_call_counts()
    cli("encode", output_root, "--latents", latents_directory, "--links-into", raw_root)


@pytest.mark.parametrize(
    ("model_location", "expected_cause"),
    [
        ("./typo", "neither a directory"),
        (".", "has no vae"),
        ("owner/name@abc123", "all 40 digits"),
    ],
)
def test_invalid_model_gives_one_line_error(
    cli, dataset_root, latents_directory, model_location, expected_cause
):
    stderr = cli(
        "encode", dataset_root, "--latents", latents_directory, "--model", model_location, status=1
    ).err
    assert expected_cause in stderr and stderr.count("\n") == 1


@pytest.mark.slow
def test_automatic_precision_has_separate_cache_keys_for_gpu_and_cpu(
    cli, pop_call_counts, dataset_root, latents_directory, monkeypatch
):
    clip = open_dataset(dataset_root)[0].target
    arguments = "encode", dataset_root, "--latents", latents_directory
    for gpu_ids, expected_precision, expected_call_count in (
        ([], "float32", 30),
        (["0"], "bfloat16", 30),
        ([], "float32", 0),
    ):
        monkeypatch.setattr(devices, "list_visible_gpus", lambda gpu_ids=gpu_ids: gpu_ids)
        cli(*arguments)
        assert pop_call_counts()["text"] == expected_call_count
        assert (
            open_latents(latents_directory).read_encoding(clip, "text")[1].precision
            == expected_precision
        )


@pytest.mark.slow
def test_check_tensors_accepts_renamed_model_directory(
    cli, pop_call_counts, dataset_copy, latents_directory, tmp_path
):
    for component in ("vae", "text_encoder", "tokenizer"):
        atomic_io.write_bytes(tmp_path / "a" / component / "weights", b"1")
    arguments = "encode", dataset_copy, "--latents", latents_directory
    cli(*arguments, "--model", tmp_path / "a", "--scene-stride", 2)
    cli(*arguments, "--model", (tmp_path / "a").rename(tmp_path / "b"))
    cli("poses", dataset_copy, "--latents", latents_directory, "--estimator", "truth")
    assert " matches " in cli(*arguments, "--check-tensors").out


@pytest.mark.slow
def test_caption_edited_during_encoding_is_not_cached_under_old_key(
    cli, pop_call_counts, dataset_copy, latents_directory, monkeypatch
):
    clip = open_dataset(dataset_copy)[1].target
    original_caption = clip.caption

    def edit_caption_after_hashing(*module_names):
        if pop_call_counts()["vae"]:
            (clip.directory / "caption.txt").write_text("Something else.")

    monkeypatch.setattr(tensors, "require_extra", edit_caption_after_hashing)
    assert (
        "changed while" in cli("encode", dataset_copy, "--latents", latents_directory, status=1).err
    )
    (clip.directory / "caption.txt").write_text(original_caption)
    cli("encode", dataset_copy, "--latents", latents_directory)
    assert np.array_equal(
        open_latents(latents_directory).text_embedding(clip),
        fake_networks.compute_embedding(original_caption),
    )


@pytest.mark.slow
def test_stored_revision_is_used_unless_model_option_pins_a_commit(
    cli, pop_call_counts, dataset_root, latents_directory, monkeypatch
):
    arguments = "encode", dataset_root, "--latents", latents_directory
    clip = open_dataset(dataset_root)[0].target
    cli(*arguments, "--scene-stride", 2)
    monkeypatch.setattr(weights, "fetch_hub_file", lambda *_: pytest.fail("the hub was queried"))
    cli(*arguments)
    assert pop_call_counts() == UNCACHED_CALL_COUNTS
    assert (
        open_latents(latents_directory).read_encoding(clip, "text")[1].encoder.revision
        == fake_networks.HUB_COMMIT_HASH
    )
    cli(*arguments, "--scene-stride", 2, "--model", f"{tensors.DEFAULT_MODEL_ID}@{'b' * 40}")
    assert pop_call_counts()["vae"] == 21
    cli("poses", dataset_root, "--latents", latents_directory, "--estimator", "truth")
    stderr = cli(*arguments, "--check-tensors", status=1).err
    assert "b" * 40 in stderr and fake_networks.HUB_COMMIT_HASH in stderr


@pytest.mark.slow
def test_vae_modes_share_latents_only_with_equal_settings(
    cli, pop_call_counts, dataset_root, latents_directory
):
    arguments = "encode", dataset_root, "--latents", latents_directory, "--scene-stride", 2
    for options, expected_call_count in [
        (["--vae-mode", "tiled"], 21),
        (["--vae-mode", "tiled"], 0),
        (["--vae-mode", "recammaster"], 21),
        (["--vae-mode", "spacetimepilot"], 0),
        (["--vae-mode", "recammaster-training"], 21),
    ]:
        cli(*arguments, *options)
        assert pop_call_counts()["vae"] == expected_call_count
    encoding_record = open_latents(latents_directory).read_encoding(
        open_dataset(dataset_root)[0].source, "vae"
    )[1]
    assert (encoding_record.encoder.mode, encoding_record.precision) == (
        "recammaster-training",
        "bfloat16",
    )


def test_missing_file_of_original_wan_layout_is_reported(
    cli, dataset_root, latents_directory, tmp_path
):
    for relative_path in ("Wan2.1_VAE.pth", "google/umt5-xxl/tokenizer.json"):
        atomic_io.write_bytes(tmp_path / "wan" / relative_path, b"1")
    stderr = cli(
        "encode",
        dataset_root,
        "--latents",
        latents_directory,
        "--model",
        tmp_path / "wan",
        status=1,
    ).err
    assert "has no models_t5_umt5-xxl-enc-bf16.pth (" in stderr and not latents_directory.exists()


@pytest.mark.slow
def test_stored_vae_mode_is_default_and_check_tensors_rejects_different_mode(
    cli, dataset_root, latents_directory, pop_call_counts, read_directory_files
):
    arguments = "encode", dataset_root, "--latents", latents_directory, "--workers", 1
    cli(*arguments, "--vae-mode", "recammaster")
    cli("poses", dataset_root, "--latents", latents_directory, "--estimator", "truth")
    initial_files = read_directory_files(latents_directory)
    assert (
        "VAE mode recammaster" in cli(*arguments).out
        and read_directory_files(latents_directory) == initial_files
    )
    cli(*arguments, "--check-tensors", "--vae-mode", "spacetimepilot")
    stderr = cli(*arguments, "--check-tensors", "--vae-mode", "untiled", status=1).err
    assert "the stored VAE mode is recammaster" in stderr


@pytest.mark.slow
def test_encode_backs_up_latents_that_another_program_wrote(
    cli, pop_call_counts, dataset_root, latents_directory
):
    cli("encode", dataset_root, "--latents", latents_directory)
    relative_path = "source/scene_000__traj000/vae.safetensors"
    atomic_io.write_bytes(latents_directory / relative_path, b"other latents")
    cli("encode", dataset_root, "--latents", latents_directory)
    assert read_backups(latents_directory) == {relative_path: b"other latents"}
