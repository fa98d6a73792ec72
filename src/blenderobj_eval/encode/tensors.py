"""Implement `encode`: write Wan VAE latents of every video, and umT5 embeddings of every caption."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import batched
from pathlib import Path
from typing import Annotated, Any, Literal

from ..arguments import DeviceArgument, describe_option
from ..dataset import layout
from ..dataset.captions import compute_caption_key
from ..dataset.clip import Clip
from ..dataset.reader import Dataset
from ..errors import (
    DataError,
    ItemError,
    collect_errors,
    raise_if_errors,
    require_extra,
)
from ..execution import devices, executor
from ..execution.executor import ExecutionConfig, ResourceRequirements, Shard, Task
from ..formatting import format_list
from ..networks.wan_layouts import DEFAULT_MODEL_ID, HUB_CONFIG_FILE, detect_wan_layout
from ..networks.wan_modes import VAE_MODES, VaeModeName
from ..networks.weights import Weights, get_cached_model, get_large_model_requirements
from ..runs.latents import EncoderInfo, TensorKind
from ..storage import backups, value_hashing, video
from .store import CachedEncoding, LatentsStore, list_clip_directories

_ENCODER_VERSION = 2  # the version is an input of the digests of both encoders
_MAX_CLIPS_PER_TASK = 8  # a task decodes its next clip while the network runs
_PREFERRED_MIN_TASK_COUNT = 64  # small jobs use smaller batches, so that no GPU is idle
_VAE_SPATIAL_STRIDE_PX = 8
_VAE_TEMPORAL_STRIDE_FRAMES = 4


@dataclass(frozen=True)
class EncodeOptions:
    model: Annotated[
        str | None,
        describe_option("ID_OR_DIR", f"that of the stored latents, or {DEFAULT_MODEL_ID}"),
    ] = None
    """Wan 2.1: a hub id, optionally with @COMMIT, or a directory in diffusers' or Wan's layout."""
    vae_mode: Annotated[
        VaeModeName | None, describe_option(default_text="that of the stored latents, or untiled")
    ] = None
    """The VAE's tiling and precision. A model's name selects the bfloat16 tiling of that model."""
    text_precision: Literal["auto", "bfloat16", "float32"] = "auto"
    """The precision of umT5. auto is bfloat16 on CUDA and float32 elsewhere."""
    device: DeviceArgument = "auto"


@dataclass(frozen=True)
class EncodeResult:
    clip_count: int
    encoded_video_count: int  # both `encoded_*` counts exclude cache hits
    encoded_caption_count: int
    vae_mode: VaeModeName


def _read_validated_frames(clip: Clip) -> video.Video:
    """Decode `clip` after checking its frame count, since the VAE silently drops extra frames."""
    path = clip.get_video_path(lossless=False, copied_to_output=True)
    frame_count = video.probe_video(path).frames
    if frame_count != clip.frame_count:
        raise DataError(
            path,
            f"has {frame_count} frames, expected {clip.frame_count}; restore the original video",
        )
    return clip.frames(lossless=False)


def _read_nonempty_caption(clip: Clip) -> str:
    caption = clip.caption
    if not caption:
        raise DataError(clip.directory, "the caption is empty; run `convert --captions-only`")
    return caption


def _hash_encoder_input(kind: TensorKind, clip: Clip) -> str:
    """Return the digest of the video of `clip` if `kind` is "vae", or else of its caption."""
    return (
        clip.verify_checksum(layout.VIDEO_FILE)
        if kind == "vae"
        else compute_caption_key(_read_nonempty_caption(clip))
    )


def _read_verified_input(encoding: CachedEncoding, clip: Clip) -> video.Video | str:
    """Return the frames or the caption of `clip`, according to `encoding.kind`.

    Raise a DataError if the digest of that input is no longer `encoding.input_sha256`.
    """
    encoder_input = (
        _read_validated_frames(clip) if encoding.kind == "vae" else _read_nonempty_caption(clip)
    )
    sha256 = (
        compute_caption_key(encoder_input)
        if isinstance(encoder_input, str)
        else clip.verify_checksum(layout.VIDEO_FILE)
    )
    if sha256 != encoding.input_sha256:
        raise DataError(clip.directory, "changed while it was being read; run the command again")
    return encoder_input


def _load_encoder_network(
    kind: TensorKind, weights: Weights, options: EncodeOptions, precision: str
) -> Any:
    """Return the VAE or umT5, according to `kind`. Each worker process caches the network."""
    from ..networks import wan

    if kind == "vae":
        return get_cached_model(
            wan.VideoEncoder, weights, options.device, VAE_MODES[options.vae_mode or "untiled"]
        )
    return get_cached_model(wan.TextEncoder, weights, options.device, precision)


def _encode_batch(
    batch: Sequence[tuple[CachedEncoding, Clip]],
    read_input: Callable[[CachedEncoding, Clip], Any],
    load_network: Callable[[], Any],
) -> tuple[int, list[ItemError]]:
    """Encode the clips of `batch`, prefetching each input while the network runs.

    `read_input` returns the frames or the caption of a clip. `load_network` returns the encoder,
    which maps that input to a tensor.

    Returns:
        The number of inputs that were encoded, which excludes those that a concurrent command
        encoded first, and the errors of the clips that failed.
    """
    encoded_count = 0
    read_errors: list[ItemError] = []
    encode_errors: list[ItemError] = []

    def iter_inputs() -> Iterator[tuple[CachedEncoding, Clip, Any]]:
        for encoding, clip in batch:
            with collect_errors(read_errors, clip.directory):
                yield encoding, clip, read_input(encoding, clip)

    def encode_input(encoder_input: Any) -> Any:
        nonlocal encoded_count
        tensor = load_network()(encoder_input)
        encoded_count += 1
        return tensor

    for encoding, clip, encoder_input in executor.prefetch_items(iter_inputs()):
        with collect_errors(encode_errors, clip.directory):
            encoding.ensure_clip_files(partial(encode_input, encoder_input))
        executor.advance_progress()
    return encoded_count, [*read_errors, *encode_errors]


@dataclass(frozen=True)
class _EncodeJob:
    """The inputs of one `encode` command, and the errors that it has collected."""

    store: LatentsStore
    clips_by_directory: dict[str, Clip]
    weights: Weights
    options: EncodeOptions
    execution_config: ExecutionConfig
    errors: list[ItemError]

    def _group_directories_by_input_digest(self, kind: TensorKind) -> dict[str, list[str]]:
        """Group the clip directories by the digest of their video (`kind` "vae") or caption."""
        tasks = [
            Task(directory, partial(_hash_encoder_input, kind, clip))
            for directory, clip in self.clips_by_directory.items()
        ]
        task_results = executor.run_tasks(
            "Checking", tasks, self.execution_config, ResourceRequirements(use_threads=True)
        )
        self.errors.extend(task_results.errors)
        directories_by_sha256 = defaultdict(list)
        for directory, sha256 in task_results.get_results_by_key(self.clips_by_directory).items():
            directories_by_sha256[sha256].append(directory)
        return directories_by_sha256

    def _link_cached_encodings(
        self, kind: TensorKind, encoder: EncoderInfo, precision: str
    ) -> list[CachedEncoding]:
        """Link each clip to the cached encoding of its input, and return the cache misses."""
        encodings = [
            CachedEncoding(self.store, kind, encoder, precision, sha256, tuple(directories))
            for sha256, directories in self._group_directories_by_input_digest(kind).items()
        ]
        tasks = [
            Task(encoding.clip_directories[0], encoding.ensure_clip_files) for encoding in encodings
        ]
        cache_hit_flags = executor.run_tasks(
            "Looking up", tasks, self.execution_config, ResourceRequirements(use_threads=True)
        ).raise_on_error()
        return [
            encoding
            for encoding, is_hit in zip(encodings, cache_hit_flags, strict=True)
            if not is_hit
        ]

    def encode_missing_inputs(self, kind: TensorKind, encoder: EncoderInfo, precision: str) -> int:
        """Update the `kind` file of every clip, and return the number of inputs encoded."""
        pending_inputs = [
            (encoding, self.clips_by_directory[encoding.clip_directories[0]])
            for encoding in self._link_cached_encodings(kind, encoder, precision)
        ]
        if not pending_inputs:
            return 0
        progress_label, network_name = (
            ("Videos", "the VAE") if kind == "vae" else ("Captions", "umT5")
        )
        require_extra("models", "torch", "diffusers", "transformers", "ftfy")
        self.execution_config.notify(self.weights.format_loading_message(network_name))
        load_network = partial(_load_encoder_network, kind, self.weights, self.options, precision)
        batch_size = min(_MAX_CLIPS_PER_TASK, 1 + len(pending_inputs) // _PREFERRED_MIN_TASK_COUNT)
        tasks = []
        for batch in batched(pending_inputs, batch_size, strict=False):
            task_name = format_list(encoding.clip_directories[0] for encoding, _ in batch)
            encode_batch = partial(_encode_batch, batch, _read_verified_input, load_network)
            tasks.append(Task(task_name, encode_batch, step_count=len(batch)))
        task_results = executor.run_tasks(
            progress_label,
            tasks,
            self.execution_config,
            get_large_model_requirements(self.options.device),
        )
        self.errors.extend(task_results.errors)
        encoded_count = 0
        for batch_encoded_count, batch_errors in task_results.results:
            encoded_count += batch_encoded_count
            self.errors.extend(batch_errors)
        return encoded_count


def _resolve_text_precision(options: EncodeOptions, execution_config: ExecutionConfig) -> str:
    """Return `options.text_precision`, with "auto" resolved for `options.device`.

    The precision is part of the cache key, so it must be known before any worker starts.
    """
    if options.text_precision != "auto":
        return options.text_precision
    device = options.device
    uses_cuda = execution_config.has_gpus() if device == "auto" else device.startswith("cuda")
    return "bfloat16" if uses_cuda else "float32"


def _resolve_default_model_name(store: LatentsStore) -> str:
    """Return the name of the model that encoded the latents in `store`, or `DEFAULT_MODEL_ID`.

    With this default, omitting --model does not cause the clips to be encoded again.
    """
    model_name = (
        next((encoder.name for encoder in store.iter_vae_encoders()), None) or DEFAULT_MODEL_ID
    )
    if "/" not in model_name:
        raise DataError(
            store.root,
            f"was encoded with the local model directory {model_name}; pass that directory's path, "
            "or another model, as --model",
        )
    return model_name


def _resolve_default_vae_mode(store: LatentsStore) -> VaeModeName:
    """Return the VAE mode of the latents in `store`, or "untiled" if they record no known mode."""
    stored_mode = store.read_vae_mode()
    return next((mode_name for mode_name in VAE_MODES if mode_name == stored_mode), "untiled")


def _pin_weights_revision(weights: Weights, store: LatentsStore) -> Weights:
    """Return `weights` at a fixed commit.

    The hub is queried only if neither `store` nor the hub's local cache has a commit of the model.
    """
    stored_revisions = ((encoder.name, encoder.revision) for encoder in store.iter_vae_encoders())
    weights = weights.pin_to_stored_revision(stored_revisions)
    if not weights.is_pinned:
        require_extra("models", "huggingface_hub")
    return weights.pin_revision(HUB_CONFIG_FILE)


def _create_encoder_info(
    weights: Weights, components: Sequence[str], vae_mode: VaeModeName | None = None
) -> EncoderInfo:
    """Return the `EncoderInfo` of the encoder that consists of `components` of `weights`.

    The encoder's digest includes the settings of `vae_mode` but not its name, so modes with equal
    settings share their cached latents.
    """
    vae_settings = asdict(VAE_MODES[vae_mode]) if vae_mode else None
    encoder_digest = value_hashing.compute_digest(
        _ENCODER_VERSION, weights.compute_identity(components), vae_settings
    )
    return EncoderInfo(
        name=weights.name, identity=encoder_digest, revision=weights.revision, mode=vae_mode
    )


def _check_video_format(dataset: Dataset) -> None:
    """Raise a DataError unless the Wan VAE accepts the size and length of the clips of `dataset`."""
    video_format = dataset.require_rendered("`encode`").video
    if (
        video_format.width % _VAE_SPATIAL_STRIDE_PX
        or video_format.height % _VAE_SPATIAL_STRIDE_PX
        or video_format.frames % _VAE_TEMPORAL_STRIDE_FRAMES != 1
    ):
        raise DataError(
            dataset.root,
            f"the clips are {video_format}, but the Wan VAE needs {_VAE_TEMPORAL_STRIDE_FRAMES}k + 1 "
            f"frames whose width and height are multiples of {_VAE_SPATIAL_STRIDE_PX}; render or "
            "import the clips with a supported size and length",
        )


def encode_dataset(
    dataset: Dataset,
    latents_directory: Path,
    options: EncodeOptions = EncodeOptions(),
    shard: Shard = Shard(),
    execution_config: ExecutionConfig = ExecutionConfig(),
) -> EncodeResult:
    """Encode the videos and captions of `shard` that are missing or stale in `latents_directory`.

    Raises:
        DataError: Some clips could not be encoded. The other clips are written first.
    """
    _check_video_format(dataset)
    devices.check_device(options.device)
    model_name = options.model or _resolve_default_model_name(LatentsStore(latents_directory))
    weights = Weights.from_location(model_name)
    model_layout = detect_wan_layout(weights)
    clips_by_directory = {
        directory: dataset.get_clip(directory)
        for directory in list_clip_directories(dataset, shard)
    }
    # A video can be reconstructed from its latents, so encoding it must satisfy the same symlink
    # policy as copying it to an output directory.
    for clip in clips_by_directory.values():
        clip.get_path(layout.VIDEO_FILE, copied_to_output=True)
    store = LatentsStore.prepare_directory(latents_directory, dataset)
    vae_mode = options.vae_mode or _resolve_default_vae_mode(store)
    weights = _pin_weights_revision(weights, store)
    options = replace(options, vae_mode=vae_mode)
    video_encoder_info = _create_encoder_info(weights, [model_layout.vae], vae_mode)
    text_components = [model_layout.text_encoder, model_layout.tokenizer]
    text_encoder_info = _create_encoder_info(weights, text_components)
    job = _EncodeJob(store, clips_by_directory, weights, options, execution_config, errors=[])
    with backups.protect_modified_files(store, store.iter_tensor_paths, execution_config.notify):
        try:
            encoded_video_count = job.encode_missing_inputs(
                "vae", video_encoder_info, VAE_MODES[vae_mode].precision
            )
            text_precision = _resolve_text_precision(options, execution_config)
            encoded_caption_count = job.encode_missing_inputs(
                "text", text_encoder_info, text_precision
            )
        finally:
            store.write_manifest(dataset)
    raise_if_errors("these clips could not be encoded", job.errors)
    return EncodeResult(
        len(clips_by_directory), encoded_video_count, encoded_caption_count, vae_mode
    )
