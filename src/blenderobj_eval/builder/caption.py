"""The `caption` command: write one content caption per scene to a JSON file shared by all shards."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np

from ..arguments import DeviceArgument, ModelNameArgument, describe_option
from ..dataset import layout, output_types
from ..dataset.captions import compute_caption_key, read_content_captions
from ..dataset.clip import Clip
from ..dataset.manifest import ContentCaption
from ..dataset.raw import RawScene, find_raw_scenes
from ..errors import DataError, UsageError, require_extra
from ..execution import devices, executor
from ..execution.executor import ExecutionConfig, Shard, Task
from ..networks.weights import Weights, get_cached_model, get_large_model_requirements
from ..storage import directory_listing, json_io, value_hashing, video
from ..storage.output_directory import lock_output_file

_DEFAULT_PROMPT = (
    "Describe the objects in this video: their shapes, colours and materials, and the ground and "
    "background around them. Answer in two or three plain sentences. Describe only the content "
    "of the scene, and say nothing about the camera, its motion or the playback speed."
)
_SAMPLED_FRAME_COUNT = 8  # The count must be even: Qwen reads frames in pairs.
_MAX_NEW_TOKENS = 160
_HUB_CONFIG_FILE_NAME = "config.json"


@dataclass(frozen=True)
class CaptionOptions:
    model: ModelNameArgument = "Qwen/Qwen3-VL-8B-Instruct"
    """A Qwen3-VL or SmolVLM2 model: its hub id, optionally with @COMMIT, or a directory."""
    prompt: Annotated[str, describe_option("TEXT", "content only, no camera")] = _DEFAULT_PROMPT
    """The instruction for the model."""
    device: DeviceArgument = "auto"


class _GeneratedCaption(ContentCaption):
    """An entry that this command wrote. The field names are keys of the captions file."""

    made_from: str  # The digest of the input video and settings, to detect a stale entry.
    text_sha256: str  # The digest of the generated `text`, to detect edits by the user.
    revision: str | None = None  # The commit of a model from the hub.
    written_for: str | None = None  # A digest that identifies the scene at any resolution.


@dataclass(frozen=True)
class _CaptionRequest:
    """The requested captioning settings. An entry generated with other settings is stale."""

    settings_digest: str  # The digest covers the prompt and the model, without the revision.
    revision: str | None  # The COMMIT in --model. If None, an entry of any revision is current.


@dataclass(frozen=True)
class CaptionResult:
    captions: dict[str, ContentCaption]  # The shard's captions, by scene name.
    generated_scenes: list[str]  # The scenes that the model captioned in this call.
    user_captioned_scenes: list[str]  # The scenes whose caption the user wrote or edited.


@dataclass(frozen=True)
class _CaptionFile:
    """The output file: a JSON object with one entry per scene."""

    path: Path

    def read_entries(self) -> dict[str, object]:
        """Return the unparsed entries by scene name, or {} if `path` does not exist."""
        if not self.path.exists():
            return {}
        read_content_captions(self.path)  # This raises if `path` is not a captions file.
        return {
            scene_name.strip(): entry for scene_name, entry in json_io.read_json(self.path).items()
        }

    def write_entry(self, scene_name: str, caption: _GeneratedCaption) -> None:
        """Add or replace the entry of `scene_name`, under a lock that concurrent shards share."""
        with lock_output_file(self.path, output_types.CAPTIONS_OUTPUT):
            entries_by_scene = self.read_entries() | {
                scene_name: caption.model_dump(exclude_none=True)
            }
            json_io.write_json(
                self.path, directory_listing.sort_by_natural_key(entries_by_scene), indent=1
            )


def _parse_generated_caption(entry: object) -> _GeneratedCaption | None:
    """Return `entry` as a generated caption, or None if the user wrote or edited it."""
    try:
        caption = _GeneratedCaption.model_validate(entry)
    except ValueError:
        return None
    return caption if caption.text_sha256 == compute_caption_key(caption.text) else None


def _select_input_clip(scene: RawScene) -> Clip:
    """Return the clip of `scene` to caption, which has the `forward` time pattern.

    Its trajectory is the source trajectory of the scene's first listed case or, if the scene lists
    no cases, the scene's first trajectory.
    """
    first_trajectory = next(iter(scene.list_patterns_by_trajectory()))
    cases = scene.read_planned_cases().cases
    return scene.get_clip(cases[0].source if cases else first_trajectory)


def _hash_caption_inputs(scene: RawScene, settings_digest: str) -> str:
    """Return the digest of `settings_digest` and the checksum of the input video of `scene`."""
    return value_hashing.compute_digest(
        settings_digest, _select_input_clip(scene).verify_checksum(layout.VIDEO_FILE)
    )


def _is_entry_current(entry: object, scene: RawScene, caption_request: _CaptionRequest) -> bool:
    """Return whether `entry`, the value for `scene` in the captions file, is up to date.

    It must have been generated from the current video of `scene` with the settings in
    `caption_request`, and must not have been edited.
    """
    caption = _parse_generated_caption(entry)
    if not caption or caption_request.revision not in (None, caption.revision):
        return False
    try:
        return caption.made_from == _hash_caption_inputs(scene, caption_request.settings_digest)
    except DataError:
        return False  # The scene's task will report the error.


def normalize_response(response: str, is_truncated: bool) -> str:
    """Collapse the whitespace of `response`. If `is_truncated`, drop an incomplete last sentence."""
    text = " ".join(response.split())
    complete_sentences_match = re.match(r".*[.!?](?= |$)", text) if is_truncated else None
    return complete_sentences_match[0] if complete_sentences_match else text


def _load_captioner(weights: Weights, device: str) -> Any:
    """Return the `Captioner` for `weights` on `device`. Each worker caches the model."""
    from ..networks.captioner import Captioner

    return get_cached_model(Captioner, weights.pin_revision(_HUB_CONFIG_FILE_NAME), device)


def _caption_scene(
    scene: RawScene,
    caption_file: _CaptionFile,
    load_captioner: Callable[[], Any],
    weights: Weights,
    prompt: str,
    caption_request: _CaptionRequest,
) -> None:
    """Generate a caption for `scene` from `prompt`, and write it to `caption_file`.

    The scene is skipped if its existing entry is up to date for `caption_request`. `load_captioner`
    returns the model, and `weights` provides the model name and revision to store in the entry.
    """
    if _is_entry_current(caption_file.read_entries().get(scene.name), scene, caption_request):
        return  # A concurrent command has already written the entry.
    video_path = _select_input_clip(scene).get_video_path(lossless=False)
    input_digest = _hash_caption_inputs(scene, caption_request.settings_digest)
    video_info = video.probe_video(video_path)
    if not (video_info.frames and video_info.fps):
        raise DataError(
            video_path,
            f"has frames={video_info.frames} and fps={video_info.fps}, but both must be positive; "
            "re-encode the video",
        )
    fractional_frame_indices = np.linspace(0, video_info.frames - 1, _SAMPLED_FRAME_COUNT)
    frame_indices = fractional_frame_indices.round().astype(int).tolist()
    frames = video.read_video(video_path, frame_indices)
    captioner = load_captioner()
    response, is_truncated = captioner(frames, frame_indices, video_info, prompt, _MAX_NEW_TOKENS)
    text = normalize_response(response, is_truncated)
    if not text:
        raise DataError(
            video_path, f"{weights.name} returned an empty caption; try another --prompt"
        )
    caption = _GeneratedCaption(
        text=text,
        model=weights.name,
        made_from=input_digest,
        text_sha256=compute_caption_key(text),
        # Loading the model has stored its revision in the hub's local cache.
        revision=weights.pin_to_cached_revision(_HUB_CONFIG_FILE_NAME).revision,
        written_for=scene.compute_initial_state_digest(),
    )
    caption_file.write_entry(scene.name, caption)


def generate_captions(
    raw_directory: Path,
    output_path: Path,
    options: CaptionOptions = CaptionOptions(),
    shard: Shard = Shard(),
    execution_config: ExecutionConfig = ExecutionConfig(),
) -> CaptionResult:
    """Caption each scene whose entry in `output_path` is missing or stale.

    An entry is stale if it was generated from another video, model or prompt. An entry that the user
    wrote or edited is never replaced.
    """
    prompt, device = options.prompt, options.device
    if not prompt.strip():
        raise UsageError("--prompt is empty; pass an instruction, or omit it to use the default")
    devices.check_device(device)
    scenes = find_raw_scenes(raw_directory, shard)
    caption_file = _CaptionFile(output_path.resolve())
    requested_weights = Weights.from_location(options.model)
    entries_by_scene = caption_file.read_entries()
    model_digest = replace(requested_weights, revision=None).compute_identity()
    settings_digest = value_hashing.compute_digest(
        model_digest, prompt, _SAMPLED_FRAME_COUNT, _MAX_NEW_TOKENS
    )
    caption_request = _CaptionRequest(settings_digest, requested_weights.revision)
    generated_captions = filter(None, map(_parse_generated_caption, entries_by_scene.values()))
    weights = requested_weights.pin_to_stored_revision(
        (caption.model, caption.revision) for caption in generated_captions
    )
    load_captioner = partial(_load_captioner, weights, device)

    tasks, user_captioned_scenes = [], []
    for scene in scenes:
        entry = entries_by_scene.get(scene.name)
        if scene.name in entries_by_scene and not _parse_generated_caption(entry):
            user_captioned_scenes.append(scene.name)
        elif not _is_entry_current(entry, scene, caption_request):
            caption_scene = partial(
                _caption_scene,
                scene,
                caption_file,
                load_captioner,
                weights,
                prompt,
                caption_request,
            )
            tasks.append(Task(scene.name, caption_scene))
    if tasks:
        require_extra("models", "torch", "torchvision", "transformers")
        # Fail on an unwritable `output_path` before the model loads.
        with lock_output_file(caption_file.path, output_types.CAPTIONS_OUTPUT):
            execution_config.notify(weights.format_loading_message("the captioner"))
        executor.run_tasks(
            "Captioning", tasks, execution_config, get_large_model_requirements(device)
        ).raise_on_error()
    captions_by_scene = read_content_captions(caption_file.path)
    shard_captions_by_scene = {scene.name: captions_by_scene[scene.name] for scene in scenes}
    return CaptionResult(
        shard_captions_by_scene, [task.name for task in tasks], user_captioned_scenes
    )
