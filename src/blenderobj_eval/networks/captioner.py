"""Caption a video with a vision-language model.

This module imports torch: use it only in a worker.
"""

from collections.abc import Sequence

import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

from ..errors import UnavailableError
from ..storage.video import Video, VideoInfo
from .device import report_out_of_memory, select_device
from .weights import Weights


class Captioner:
    """A Qwen3-VL or SmolVLM2 model. Both have the same interface in transformers."""

    def __init__(self, weights: Weights, device: str) -> None:
        self.device = select_device(device)
        with weights.report_load_errors("the captioner's processor"):
            self.processor = AutoProcessor.from_pretrained(
                weights.location, revision=weights.revision, trust_remote_code=False
            )
        if not hasattr(self.processor, "video_processor"):
            raise UnavailableError(
                f"{weights.location}: this model does not accept video input; "
                "pass a Qwen3-VL or SmolVLM2 model as --model"
            )
        # Most CPUs emulate half precision, which is slower than float32.
        dtype = torch.float32 if self.device.type == "cpu" else "auto"
        with report_out_of_memory("the captioner"):
            self.model = weights.load_model(
                AutoModelForImageTextToText, "the captioner", dtype=dtype, trust_remote_code=False
            ).to(self.device)

    @torch.inference_mode()
    def __call__(
        self,
        frames: Video,
        frame_indices: Sequence[int],
        video_info: VideoInfo,
        prompt: str,
        max_new_tokens: int,
    ) -> tuple[str, bool]:
        """Generate a response to `prompt` about `frames`, by greedy decoding.

        Args:
            frames: The sampled frames, uint8 of shape (frame, height, width, 3).
            frame_indices: The index of each of `frames` in the video.
            video_info: The length and frame rate of the video, which give the timestamps.
            prompt: The instruction to the model.
            max_new_tokens: The maximum token count of the response.

        Returns:
            The response, and whether it was truncated at `max_new_tokens`.
        """
        message_content = [{"type": "video"}, {"type": "text", "text": prompt}]
        chat_text = self.processor.apply_chat_template(
            [{"role": "user", "content": message_content}],
            tokenize=False,
            add_generation_prompt=True,
        )
        video_metadata = {
            "total_num_frames": video_info.frames,
            "fps": video_info.fps,
            "duration": video_info.frames / video_info.fps,
            "frames_indices": list(frame_indices),
        }
        with report_out_of_memory("the captioner"):
            model_inputs = self.processor(
                text=[chat_text],
                videos=[[frames]],
                video_metadata=[video_metadata],
                do_sample_frames=False,
                return_tensors="pt",
            ).to(self.device, self.model.dtype)
            token_ids = self.model.generate(
                **model_inputs, do_sample=False, num_beams=1, max_new_tokens=max_new_tokens
            )
        prompt_token_count = model_inputs["input_ids"].shape[1]
        response_token_ids = token_ids[0, prompt_token_count:]
        is_truncated = len(response_token_ids) == max_new_tokens
        return self.processor.decode(response_token_ids, skip_special_tokens=True), is_truncated
