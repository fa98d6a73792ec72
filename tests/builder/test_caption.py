"""Test the `caption` command with a stub model. tests/networks tests the real models."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from blenderobj_eval.builder import caption
from blenderobj_eval.execution.executor import Shard
from blenderobj_eval.storage import atomic_io, json_io, video


def load_stub_captioner(weights, device):
    """Return a stub captioner that ignores `weights` and `device`.

    The stub returns (response, is_truncated). The response contains the frame count and the mean
    pixel value, and `is_truncated` is always True.
    """
    return lambda frames, *_: (f" {len(frames)} frames,\nlevel {frames.mean():.2f}. And", True)


@pytest.fixture(autouse=True)
def captioner_stub(monkeypatch):
    """A patch that replaces the captioning model with `load_stub_captioner`."""
    monkeypatch.setattr(caption, "_load_captioner", load_stub_captioner)
    monkeypatch.setattr(caption, "require_extra", lambda *module_names: None)


@pytest.mark.slow
def test_concurrent_caption_shards_share_one_file_and_rerun_generates_no_caption(
    cli, raw_root, tmp_path
):
    output_path = tmp_path / "captions.json"
    with ThreadPoolExecutor() as pool:
        list(
            pool.map(
                lambda shard_start: caption.generate_captions(
                    raw_root, output_path, shard=Shard(start=shard_start, stride=2)
                ),
                (1, 0),
            )
        )
    caption_entries_by_scene = json.loads(output_path.read_text())
    assert list(caption_entries_by_scene) == ["scene_000", "scene_001"]
    frames = video.read_video(
        raw_root / "scene_001/traj000/forward/rgb_video.mp4", [0, 1, 2, 3, 5, 6, 7, 8]
    )
    assert caption_entries_by_scene["scene_001"]["text"] == f"8 frames, level {frames.mean():.2f}."
    assert caption_entries_by_scene["scene_001"]["model"] == "Qwen/Qwen3-VL-8B-Instruct"
    assert "2 captions, 0 new" in cli("caption", raw_root, "--output", output_path).out
    assert (
        "2 new" in cli("caption", raw_root, "--output", output_path, "--model", "other/model").out
    )


@pytest.mark.slow
def test_caption_preserves_user_written_and_edited_entries(cli, raw_root, tmp_path):
    output_path = tmp_path / "captions.json"
    json_io.write_json(output_path, {"scene_000": "Typed.", "elsewhere": "Kept."})
    cli("caption", raw_root, "--output", output_path)
    edited_json = output_path.read_text().replace("8 frames", "Edited")
    output_path.write_text(edited_json)
    result = cli("caption", raw_root, "--output", output_path, "--prompt", "Anything else?")
    assert "kept the user-written captions of scene_000, scene_001" in result.err
    assert output_path.read_text() == edited_json and all(
        text in edited_json for text in ("Typed", "Kept", "Edited")
    )


def test_caption_does_not_overwrite_unrelated_json_file(cli, raw_root, dataset_copy):
    original_manifest_bytes = (dataset_copy / "manifest.json").read_bytes()
    cli("caption", raw_root, "--output", dataset_copy / "manifest.json", status=1)
    assert (dataset_copy / "manifest.json").read_bytes() == original_manifest_bytes


@pytest.mark.slow
def test_corrupt_video_is_reported_and_other_scenes_are_captioned(cli, raw_copy, tmp_path):
    atomic_io.write_bytes(raw_copy / "scene_000/traj000/forward/rgb_video.mp4", b"no video")
    stderr = cli("caption", raw_copy, "--output", tmp_path / "c.json", status=1).err
    assert "scene_000/traj000/forward/rgb_video.mp4" in stderr
    assert list(json.loads((tmp_path / "c.json").read_text())) == ["scene_001"]


@given(st.text("ab .!\n"), st.booleans())
def test_normalize_response_preserves_token_order_and_removes_newlines(response, is_truncated):
    normalized_response = caption.normalize_response(response, is_truncated)
    assert "\n" not in normalized_response and bool(normalized_response) == bool(response.strip())
    assert (
        normalized_response.split()
        == response.split()[: len(normalized_response.split()) if is_truncated else None]
    )


@pytest.mark.slow
def test_convert_rejects_captions_of_other_scenes_with_the_same_names(cli, raw_copy, tmp_path):
    captions_path = tmp_path / "captions.json"
    cli("caption", raw_copy, "--output", captions_path)
    convert_arguments = (
        "convert",
        raw_copy,
        "--output-root",
        tmp_path / "dataset",
        "--captions",
        captions_path,
    )
    cli(*convert_arguments, "--no-validate")
    first_entry, second_entry = json.loads(captions_path.read_text()).values()
    json_io.write_json(captions_path, {"scene_000": second_entry, "scene_001": first_entry})
    for extra_arguments in (["--overwrite"], ["--captions-only"]):
        assert (
            "scene_000 was written for another scene"
            in cli(*convert_arguments, *extra_arguments, status=1).err
        )
