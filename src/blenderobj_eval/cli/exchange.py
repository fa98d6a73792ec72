"""Define the `export` and `import` commands."""

import shlex
from pathlib import Path
from typing import Annotated

from tyro.conf import arg

from ..arguments import DirectoryArgument, SymlinkRootArgument
from ..dataset import writer
from ..dataset.manifest import Manifest
from ..dataset.reader import open_dataset
from ..depth_estimation.pipeline import estimate_depth
from ..export import instructions, models
from ..export.pipeline import ExportOptions, export_dataset
from ..formatting import format_count, format_list
from ..importers import run_importer
from ..importers import videos as video_importer
from ..importers.camxtime import pipeline as camxtime
from ..importers.external import dataset_importer, raw_importer
from ..runs import export_manifest
from . import console
from .options import DatasetRoot, ExecutionArguments, ShardArguments, Ungrouped

SourceArgument = Annotated[Path, arg(metavar="SRC")]
OutputRootArgument = Annotated[Path, arg(metavar="DIR", help="The new dataset's directory.")]
_MODEL_HELP = f"One of {format_list(models.MODEL_NAMES)}, or your own as module:NAME."


def run_export(
    root: DatasetRoot,
    /,
    model: Annotated[str, arg(metavar="NAME", help=_MODEL_HELP)],
    out: DirectoryArgument,
    options: Ungrouped[ExportOptions] = ExportOptions(),
    links_into: SymlinkRootArgument = None,
    sharding: ShardArguments = ShardArguments(),
    execution: ExecutionArguments = ExecutionArguments(),
) -> None:
    """Write a model's inputs, a script that runs it, and the map from its outputs to cases.

    Args:
        out: A new or empty directory, or an earlier export.
    """
    adapter = models.load_model(model)
    dataset = open_dataset(root, links_into=links_into)
    manifest = export_dataset(
        dataset, adapter, out, options, sharding.create_shard(), execution.create_config()
    )
    console.print_line(f"{out}: {format_count(len(manifest.cases), 'case')} for {adapter.title}")
    for line in instructions.summarize_cases(adapter, manifest):
        console.print_line(f"  {line}")
    if any(case.needs_change for case in manifest.cases):
        console.print_line(
            f"Apply the code change described in {out / export_manifest.README_FILE}, then:"
        )
    else:
        console.print_line("Next:")
    outputs_directory = out / export_manifest.OUTPUTS_DIRECTORY
    import_arguments = [
        "import",
        "run",
        str(outputs_directory),
        "--export",
        str(out),
        "--out",
        "RUN",
    ]
    console.print_line(f"  bash {shlex.quote(str(out / export_manifest.SCRIPT_FILE))} CHECKOUT")
    console.print_line(f"  blenderobj {shlex.join(import_arguments)}")


def _print_dataset_summary(root: Path, manifest: Manifest, status: str) -> None:
    scene_names = {case.metadata.scene for case in manifest.cases}
    console.print_line(
        f"{root}: {format_count(len(manifest.cases), 'case')} "
        f"of {format_count(len(scene_names), 'scene')}; {status}"
    )


def run_import_videos(
    inputs: Ungrouped[video_importer.VideoInputs],
    output_root: OutputRootArgument,
    options: Ungrouped[writer.WriteOptions] = writer.WriteOptions(),
    execution: ExecutionArguments = ExecutionArguments(),
) -> None:
    """Create a dataset from any paired videos, matched by stem. The inputs are not modified or transcoded."""
    manifest = video_importer.import_videos(inputs, output_root, options, execution.create_config())
    summary_parts = [format_count(len(manifest.cases), "case")]
    if manifest.preprocessing.reference_from_lossy_video:
        summary_parts.append("the ground truth is lossy")
    summary_parts.append("not validated" if options.no_validate else "valid")
    console.print_line(f"{output_root}: {'; '.join(summary_parts)}")


def run_import_raw(
    source: SourceArgument,
    /,
    output_root: Annotated[Path, arg(metavar="RAW", help="The directory for the raw renders.")],
    options: Ungrouped[raw_importer.RawImportOptions] = raw_importer.RawImportOptions(),
    recover_depth: bool = False,
    sharding: ShardArguments = ShardArguments(),
    execution: ExecutionArguments = ExecutionArguments(),
) -> None:
    """Convert your own renders to raw renders that every command accepts. SRC is not modified.

    Args:
        source: Your raw renders, or a dataset that your scripts converted, with all its targets.
        recover_depth: Estimate depth and instance ids where a scene has no depth. Run the command
            again to resume.
    """
    result = raw_importer.import_raw(
        source, output_root, options, sharding.create_shard(), execution.create_config()
    )
    scene_count_text = format_count(len(result.scenes), "scene")
    console.print_line(
        f"{output_root}: {format_count(result.clip_count, 'clip')} of {scene_count_text}"
    )
    if recover_depth:
        for scene_name, summary in estimate_depth(
            output_root, result.scenes, execution.create_config()
        ).items():
            console.print_line(f"{scene_name}: {summary}")
    convert_arguments = ["convert", str(output_root), "--output-root", "DATASET"]
    for flag, path in result.convert_options.items():
        convert_arguments += [flag, str(path)]
    console.print_line(f"Next:\n  blenderobj {shlex.join(convert_arguments)}")


def run_import_dataset(
    source: SourceArgument,
    /,
    output_root: OutputRootArgument,
    options: Ungrouped[
        dataset_importer.DatasetImportOptions
    ] = dataset_importer.DatasetImportOptions(),
    execution: ExecutionArguments = ExecutionArguments(),
) -> None:
    """Import a dataset that your own scripts converted, and validate it. SRC is not modified.

    Args:
        source: The dataset's root, with manifest.json, source/ and target/.
    """
    manifest = dataset_importer.import_dataset(
        source, output_root, options, execution.create_config()
    )
    _print_dataset_summary(
        output_root, manifest, "not validated" if options.no_validate else "valid"
    )


def run_import_camxtime(
    source: SourceArgument,
    /,
    output_root: OutputRootArgument,
    options: Ungrouped[camxtime.CamXTimeImportOptions] = camxtime.CamXTimeImportOptions(),
    execution: ExecutionArguments = ExecutionArguments(),
) -> None:
    """Convert the CamXTime evaluation download. Run the command again to resume.

    Args:
        source: The unpacked download, with eval_input/.
    """
    manifest = camxtime.import_camxtime(source, output_root, options, execution.create_config())
    status = f"the ground truth is lossy video, and slowmo is {options.slowmo}(i / 2)"
    _print_dataset_summary(output_root, manifest, status)


def run_import_run(
    source: SourceArgument,
    /,
    out: Annotated[Path, arg(metavar="RUN")],
    options: Ungrouped[run_importer.RunImportOptions] = run_importer.RunImportOptions(),
    execution: ExecutionArguments = ExecutionArguments(),
) -> None:
    """Import a model's outputs into a run, and record its crop.

    Args:
        source: The outputs of an export, or SpaceTimePilot's CamXTime results.
        out: The run's directory. Several exports of one model may be imported into it.
    """
    result = run_importer.import_run(source, out, options, execution.create_config())
    metadata = result.metadata
    summary = f"{out}: imported {format_count(result.imported_count, 'case')} from {metadata.model}"
    label = metadata.format_label()
    console.print_line(f"{summary} ({label})" if label else summary)
    if metadata.frame_step > 1:
        console.print_line(f"Score this run with --frame-step {metadata.frame_step}")
    if result.missing_case_ids:
        console.print_note(f"no output yet for {format_list(result.missing_case_ids, max_items=3)}")
