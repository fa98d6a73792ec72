"""Define the commands `render`, `convert` and `validate`."""

from pathlib import Path
from typing import Annotated, Literal

from ..arguments import DirectoryArgument, SymlinkRootArgument, describe_option
from ..builder.case_selection import PairOptions
from ..builder.convert import ConversionResult, ConvertOptions, convert_renders, refresh_captions
from ..dataset import commit, validation
from ..dataset.reader import open_dataset
from ..errors import UsageError
from ..formatting import format_count
from ..render.options import RenderOptions
from . import console
from .options import DatasetRoot, ExecutionArguments, RawDirectory, ShardArguments


def run_render(
    raw: RawDirectory,
    /,
    scenes: Annotated[
        int | None, describe_option("N", "all of the shard", "The number of scenes to render.")
    ] = None,
    subset: Annotated[
        Literal["all", "mini"],
        describe_option("mini", "all", "Render only the clips that this subset needs."),
    ] = "all",
    save_blend: bool = False,
    scene: RenderOptions = RenderOptions(),
    sharding: ShardArguments = ShardArguments(),
    execution: ExecutionArguments = ExecutionArguments(),
) -> None:
    """Render a suite in Blender, on every GPU that Cycles finds. Run the command again to resume.

    Args:
        save_blend: Before rendering, write each scene with its cameras as RAW/<scene>/scene.blend.
    """
    from ..render import pipeline

    shard = sharding.create_shard(scenes)
    config = execution.create_config()
    result = pipeline.render_scenes(raw, scene, shard, config, save_blend, mini=subset == "mini")
    scene_count_text = format_count(len(result.scene_names), "scene")
    console.print_line(f"Rendered {scene_count_text}, {result.image_count:,} images, in {raw}")


def _format_clip_counts(source_count: int, target_count: int, unused_target_count: int) -> str:
    source_count_text = format_count(source_count, "source")
    target_count_text = format_count(target_count, "target")
    return f"{source_count_text}, {target_count_text} in use and {unused_target_count:,} unused"


def print_conversion_summary(result: ConversionResult, root: Path) -> None:
    """Print the numbers of cases and clips of the dataset at `root`, and its suite."""
    manifest, cases = result.manifest, result.manifest.cases
    if result.uses_listed_cases:
        case_origin = "the scenes' case lists"
    elif manifest.protocol is not None and manifest.protocol.pair_selection:
        case_origin = "selected pairs"
    else:
        case_origin = "the same pairs in every scene"
    source_paths, target_paths = {case.source for case in cases}, {case.target for case in cases}
    summary_parts = [
        f"{format_count(len(cases), 'case')} from {case_origin}",
        _format_clip_counts(len(source_paths), len(target_paths), result.unused_target_count),
    ]
    if manifest.preprocessing.estimated_depth:
        summary_parts.append("estimated depth")
    summary_parts.append("valid" if result.validation else "not validated")
    console.print_line(f"{root}: {'; '.join(summary_parts)}")
    console.print_line(f"The dataset is {manifest.suite.format_description(len(cases))}")


def run_convert(
    raw: Annotated[
        Path | None, describe_option("RAW", help="The directory of raw renders.")
    ] = None,
    /,
    *,
    output_root: DirectoryArgument,
    pairs: PairOptions = PairOptions(),
    captions_only: bool = False,
    validate_only: bool = False,
    conversion: ConvertOptions = ConvertOptions(),
    execution: ExecutionArguments = ExecutionArguments(),
) -> None:
    """Convert raw renders to a dataset, or update one in place, and validate it.

    Args:
        output_root: The dataset's root directory.
        captions_only: Rewrite only the captions and their keys. RAW is not required.
        validate_only: Only validate the existing dataset. RAW is not required.
    """
    has_pair_options = pairs != PairOptions()
    if validate_only and (captions_only or has_pair_options or conversion != ConvertOptions()):
        raise UsageError("--validate-only cannot be combined with any other conversion option")
    if captions_only and (has_pair_options or conversion.overwrite or conversion.patterns):
        raise UsageError(
            "--captions-only cannot be combined with --overwrite, --pair-selection, --traj-pairs "
            "or --patterns"
        )
    if validate_only:
        run_validate(output_root, execution=execution)
    elif captions_only:
        manifest = refresh_captions(raw, output_root, conversion, execution.create_config())
        console.print_line(
            f"{output_root}: rewrote the captions of {format_count(len(manifest.cases), 'case')}"
        )
        if not conversion.no_validate:
            run_validate(output_root, level="structure", execution=execution)
    elif raw is None:
        raise UsageError("the directory of raw renders is required: convert RAW --output-root DIR")
    else:
        result = convert_renders(
            raw, output_root, conversion, pairs, execution_config=execution.create_config()
        )
        print_conversion_summary(result, output_root)


def run_validate(
    root: DatasetRoot,
    /,
    level: validation.ValidationLevel = "decode",
    finish_update: bool = False,
    links_into: SymlinkRootArgument = None,
    sharding: ShardArguments = ShardArguments(),
    execution: ExecutionArguments = ExecutionArguments(),
) -> None:
    """Validate a dataset, and compare it with the suite that it names. Every error is listed.

    Args:
        level: structure reads no video, checksums hashes the videos, and decode also decodes them.
        finish_update: First finish an update that was interrupted while it committed its files.
    """
    if finish_update:
        commit.finish_interrupted_update(root)
    shard = sharding.create_shard()
    config = execution.create_config()
    result = validation.validate_dataset(root, level, config, shard, links_into)
    result.raise_on_errors(f"{root} is not valid")
    case_count_text = format_count(result.case_count, "case")
    clip_counts_text = _format_clip_counts(
        result.source_count, result.target_count, result.unused_target_count
    )
    console.print_line(f"{root} is valid at level {level}: {case_count_text}, {clip_counts_text}")

    dataset = open_dataset(root, links_into=links_into)
    summary = f"The dataset is {dataset.manifest.suite.format_description(len(dataset))}"
    if dataset.manifest.suite.key:
        from ..render.verify import check_suite

        verification = check_suite(
            dataset.select_shard(shard), compare_images=level == "decode", execution_config=config
        )
        summary += ": its cameras, times and object poses are the suite's"
        if verification.thumbnail_mae_levels:
            max_thumbnail_error_levels = max(verification.thumbnail_mae_levels)
            summary += (
                f", and its frames are within {max_thumbnail_error_levels:.1f} gray levels "
                "(of 255) of the suite's thumbnails"
            )
    console.print_line(summary)
