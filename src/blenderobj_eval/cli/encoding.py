"""Define the commands `caption`, `encode` and `poses`."""

import statistics
from collections import Counter
from pathlib import Path
from typing import Annotated

from tyro.conf import arg

from ..arguments import FileArgument, SymlinkRootArgument
from ..builder import caption as captioning
from ..dataset.reader import open_dataset
from ..encode import check
from ..encode.estimators import PoseOptions
from ..encode.poses import write_poses
from ..encode.tensors import EncodeOptions, encode_dataset
from ..formatting import format_count, format_list
from . import console
from .options import (
    DatasetRoot,
    ExecutionArguments,
    RawDirectory,
    SceneCount,
    ShardArguments,
    Ungrouped,
)

LatentsDirectory = Annotated[
    Path, arg(metavar="DIR", help="The latents directory, outside the dataset.")
]


def run_caption(
    raw: RawDirectory,
    /,
    output: FileArgument,
    options: Ungrouped[captioning.CaptionOptions] = captioning.CaptionOptions(),
    scenes: SceneCount = None,
    sharding: ShardArguments = ShardArguments(),
    execution: ExecutionArguments = ExecutionArguments(),
) -> None:
    """Caption each scene with a vision-language model. Run the command again to resume.

    Args:
        output: The JSON file of captions. Several shards may write to the same file.
    """
    result = captioning.generate_captions(
        raw, output, options, sharding.create_shard(scenes), execution.create_config()
    )
    for scene_name in result.generated_scenes:
        console.print_line(f"{scene_name}: {result.captions[scene_name].text}")
    if result.user_captioned_scenes:
        console.print_note(
            f"kept the user-written captions of {format_list(result.user_captioned_scenes)}; "
            f"delete a scene's entry from {output} to regenerate its caption"
        )
    console.print_line(
        f"{output}: {format_count(len(result.captions), 'caption')}, {len(result.generated_scenes):,} new. "
        "Pass the file to `convert` as --captions"
    )


def run_encode(
    root: DatasetRoot,
    /,
    latents: LatentsDirectory,
    check_tensors: bool = False,
    options: Ungrouped[EncodeOptions] = EncodeOptions(),
    links_into: SymlinkRootArgument = None,
    sharding: ShardArguments = ShardArguments(),
    execution: ExecutionArguments = ExecutionArguments(),
) -> None:
    """Write Wan VAE latents and umT5 embeddings. Only new videos and captions are encoded.

    Args:
        check_tensors: Encode nothing: rebuild the manifest, and validate every tensor and pose.
    """
    dataset = open_dataset(root, links_into=links_into)
    if check_tensors:
        check_result = check.check_tensors(
            dataset,
            latents,
            sharding.create_shard(),
            execution.create_config(),
            options.vae_mode,
        )
        summary = (
            f"{latents} matches {root}: "
            f"latents and embeddings of {format_count(check_result.clip_count, 'clip')}, "
            f"poses of {format_count(check_result.case_count, 'case')}"
        )
        if check_result.vae_mode:
            summary += f"; VAE mode {check_result.vae_mode}"
        console.print_line(summary)
        return
    result = encode_dataset(
        dataset, latents, options, sharding.create_shard(), execution.create_config()
    )
    console.print_line(
        f"{latents}: {format_count(result.clip_count, 'clip')} up to date; "
        f"encoded {format_count(result.encoded_video_count, 'video')} "
        f"and {format_count(result.encoded_caption_count, 'caption')}; VAE mode {result.vae_mode}"
    )


def run_poses(
    root: DatasetRoot,
    /,
    latents: LatentsDirectory,
    options: Ungrouped[PoseOptions] = PoseOptions(),
    links_into: SymlinkRootArgument = None,
    sharding: ShardArguments = ShardArguments(),
    execution: ExecutionArguments = ExecutionArguments(),
) -> None:
    """Estimate each source's cameras, and express its targets' ground-truth poses in that frame."""
    dataset = open_dataset(root, links_into=links_into)
    result = write_poses(
        dataset, latents, options, sharding.create_shard(), execution.create_config()
    )
    console.print_line(
        f"{latents}: poses of {format_count(result.case_count, 'case')} in four gauges"
    )
    estimates = result.estimates.values()
    for label, source_count in Counter(estimate.estimator.label for estimate in estimates).items():
        console.print_line(f"  {format_count(source_count, 'source')}: {label}")
    if result.unused_source_count:
        unused_count_text = format_count(result.unused_source_count, "other forward clip")
        console.print_line(f"  {unused_count_text}, estimated for other pair selections")
    max_residual_source = max(
        result.estimates, key=lambda source: result.estimates[source].position_rms_m
    )
    median_scale = statistics.median(estimate.scale for estimate in estimates)
    median_position_rms_m = statistics.median(estimate.position_rms_m for estimate in estimates)
    median_rotation_rms_deg = statistics.median(estimate.rotation_rms_deg for estimate in estimates)
    console.print_line(
        f"  median similarity fit: {median_scale:.4g} units per meter, "
        f"RMS residuals {median_position_rms_m:.3f} m and {median_rotation_rms_deg:.2f}°; "
        f"maximum {result.estimates[max_residual_source].position_rms_m:.3f} m, in {max_residual_source}"
    )
