import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save

from blenderobj_eval.dataset.reader import open_dataset
from blenderobj_eval.storage import atomic_io
from tests.editing import replace_video

POSE_KEY = "cam_wm_c2w__from_traj000"

pytestmark = pytest.mark.slow


def rewrite_tensors(path, transform):
    """Rewrite the safetensors file at `path` with `transform` applied to its dict of tensors.

    The metadata in the file's header is preserved.
    """
    with safe_open(path, "np") as file:
        header = file.metadata()
    atomic_io.write_bytes(path, save(transform(load_file(path)), header))


def make_per_tensor_transform(transform):
    """Return a function that applies `transform` to each value of a dict of tensors."""
    return lambda tensors: {name: transform(tensor).copy() for name, tensor in tensors.items()}


def test_check_tensors_lists_every_corrupt_file_and_passes_after_encode_and_poses(
    cli, pop_call_counts, read_directory_files, dataset_copy, latents_directory
):
    def run_command(command, *options, status=0):
        return cli(command, dataset_copy, "--latents", latents_directory, *options, status=status)

    run_command("encode")
    assert "run `poses`" in run_command("encode", "--check-tensors", status=1).err
    run_command("poses", "--estimator", "truth")
    valid_files = read_directory_files(latents_directory)
    (latents_directory / "manifest.json").unlink()
    pop_call_counts()
    assert "48 clips, poses of 42 cases" in run_command("encode", "--check-tensors").out
    assert read_directory_files(latents_directory) == valid_files

    corruptions_by_path_fragment = {
        "backward/vae": (make_per_tensor_transform(lambda tensor: tensor[:, :2]), "has the shape"),
        "zigzag/vae": (
            make_per_tensor_transform(lambda tensor: tensor.astype(np.float16)),
            "not float32",
        ),
        "slowmo/vae": (make_per_tensor_transform(lambda tensor: tensor + 1), "has changed"),
        "slowmo/text": (make_per_tensor_transform(lambda tensor: tensor * np.nan), "not finite"),
        "zigzag/text": (lambda tensors: {"context": tensors["text_embedding"]}, "found: context"),
        "backward/poses": (
            lambda tensors: {key: tensors[key] for key in tensors if key != POSE_KEY},
            f"has no {POSE_KEY}",
        ),
        "zigzag/poses": (
            lambda tensors: tensors | {"cam_wm_c2w__from_traj002": tensors[POSE_KEY]},
            "no case uses",
        ),
        "slowmo/poses": (
            lambda tensors: tensors | {f"{POSE_KEY}__sim3": tensors[POSE_KEY] + 1},
            "sim3 differs from the poses computed",
        ),
    }
    expected_causes_by_path_fragment = {}
    for path_fragment, (transform, expected_cause) in corruptions_by_path_fragment.items():
        rewrite_tensors(
            latents_directory / f"target/scene_000__traj001__{path_fragment}.safetensors", transform
        )
        expected_causes_by_path_fragment[f"scene_000__traj001__{path_fragment}"] = expected_cause
    (latents_directory / "source/scene_001__traj000/text.safetensors").unlink()
    atomic_io.write_bytes(
        latents_directory / "source/scene_001__traj001/poses.safetensors", b"12345"
    )
    clip = open_dataset(dataset_copy)["scene_001__traj000__traj001__zigzag"].target
    replace_video(clip, "rgb_video.mp4", 255 - clip.frames())
    expected_causes_by_path_fragment |= {
        "scene_001__traj000/text": "missing",
        "scene_001__traj001/poses": "corrupt",
        "scene_001__traj001__zigzag/vae": "stale",
    }
    error_lines = run_command("encode", "--check-tensors", status=1).err.splitlines()[1:]
    assert len(error_lines) == len(expected_causes_by_path_fragment) and not pop_call_counts()
    for path_fragment, expected_cause in expected_causes_by_path_fragment.items():
        assert any(path_fragment in line and expected_cause in line for line in error_lines), (
            path_fragment
        )

    run_command("encode")
    run_command("poses", "--estimator", "truth")
    run_command("encode", "--check-tensors")


def test_check_tensors_rejects_shards_encoded_with_different_vae_modes(
    cli, pop_call_counts, dataset_root, latents_directory
):
    cli("encode", dataset_root, "--latents", latents_directory)
    cli("poses", dataset_root, "--latents", latents_directory, "--estimator", "truth")
    cli(
        "encode",
        dataset_root,
        "--latents",
        latents_directory,
        "--scene-stride",
        2,
        "--vae-mode",
        "tiled",
    )
    stderr = cli(
        "encode", dataset_root, "--latents", latents_directory, "--check-tensors", status=1
    ).err
    assert "different weights or settings" in stderr
