"""Test the captioner with a tiny random Qwen3-VL, and with SmolVLM2's real weights."""

import json

import numpy as np
import pytest

from blenderobj_eval.dataset.reader import open_dataset
from blenderobj_eval.networks.weights import Weights
from blenderobj_eval.storage import video
from tests.prerequisites import skip_unless_ci

captioner = pytest.importorskip("blenderobj_eval.networks.captioner")
tiny_checkpoints = pytest.importorskip("tests.networks.tiny_checkpoints")

SMOLVLM_HUB_ID = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def qwen_directory(tmp_path_factory):
    return tiny_checkpoints.write_qwen_checkpoint(tmp_path_factory.mktemp("models") / "tiny-qwen")


def test_qwen_receives_each_frame_with_its_timestamp_and_decodes_greedily(qwen_directory, raw_root):
    network = captioner.Captioner(Weights.from_location(qwen_directory), "cpu")
    assert type(network.model).__name__ == "Qwen3VLForConditionalGeneration"
    original_generate = network.model.generate
    recorded_inputs = []

    def record_inputs_and_generate(**inputs):
        recorded_inputs.append(inputs)
        return original_generate(**inputs)

    network.model.generate = record_inputs_and_generate
    video_info = video.VideoInfo(width=64, height=48, frames=81, fps=30)
    frame_indices = [0, 12, 60, 78]
    first_video, second_video = (
        video.read_video(raw_root / scene_name / "traj000/forward/rgb_video.mp4", range(4))
        for scene_name in ("scene_000", "scene_001")
    )
    caption_results = [
        network(frames, frame_indices, video_info, "Say.", max_new_tokens=12)
        for frames in (first_video, first_video, second_video)
    ]
    assert caption_results[0] == caption_results[1] != caption_results[2]
    response, is_truncated = caption_results[0]
    assert "Say." not in response and is_truncated
    prompt = network.processor.decode(recorded_inputs[0]["input_ids"][0])
    assert "<0.2 seconds>" in prompt and "<2.3 seconds>" in prompt
    assert recorded_inputs[0]["video_grid_thw"][0, 0] == 2  # Qwen groups frames in pairs.


def test_captions_only_conversion_records_model_and_modifies_no_video(
    cli, qwen_directory, raw_root, dataset_copy, tmp_path
):
    captions_path = tmp_path / "captions.json"
    cli("caption", raw_root, "--output", captions_path, "--model", qwen_directory)
    ctimes_ns = {path: path.stat().st_ctime_ns for path in dataset_copy.rglob("*.m[pk][4v]")}
    caption_options = "--captions", captions_path, "--captions-only"
    cli("convert", raw_root, "--output-root", dataset_copy, *caption_options)
    assert ctimes_ns and ctimes_ns == {path: path.stat().st_ctime_ns for path in ctimes_ns}
    dataset = open_dataset(dataset_copy)
    assert dataset.manifest.captioning.content["scene_000"].model == "tiny-qwen"
    assert dataset[0].caption.startswith(json.loads(captions_path.read_text())["scene_000"]["text"])


@pytest.mark.network
def test_smolvlm_with_real_weights_identifies_color():
    from huggingface_hub import snapshot_download

    pytest.importorskip("num2words")
    try:
        model_directory = snapshot_download(
            SMOLVLM_HUB_ID, allow_patterns=["*.json", "*.safetensors"], etag_timeout=10
        )
    except Exception as error:
        skip_unless_ci(f"{SMOLVLM_HUB_ID} can't be downloaded: {type(error).__name__}")
    frames = np.full((2, 96, 96, 3), 255, np.uint8)
    frames[:, 24:72, 24:72] = 220, 0, 0  # The square is red in RGB order, and blue in BGR order.
    response, _ = captioner.Captioner(Weights.from_location(model_directory), "cpu")(
        frames,
        [0, 8],
        video.VideoInfo(width=96, height=96, frames=9, fps=30),
        "What colour is the square?",
        max_new_tokens=10,
    )
    assert "red" in response.lower().split() or "red." in response.lower()
