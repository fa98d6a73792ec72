"""Implement `export`: write a model's inputs, its calls, and the map from outputs to cases."""

import shutil
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np

from ..arguments import FrameStepArgument, OptionalDirectoryArgument, SubsetArgument
from ..dataset import layout
from ..dataset.reader import Dataset
from ..dataset.subsampling import count_subsampled_frames, suggest_frame_steps
from ..errors import DataError, raise_if_errors
from ..execution import executor
from ..execution.executor import ExecutionConfig, Shard
from ..formatting import format_count, format_list
from ..runs import export_manifest
from ..runs.export_manifest import (
    EXPORT_FILE,
    INPUTS_DIRECTORY,
    OUTPUTS_DIRECTORY,
    README_FILE,
    SCRIPT_FILE,
    ExportManifest,
    read_export_manifest,
)
from ..runs.latents import open_latents
from ..runs.metadata import format_depth_tag
from ..runs.output_types import EXPORT_OUTPUT
from ..storage import atomic_io, backups, json_io, output_directory, value_hashing
from . import instructions
from .bundle import Bundle, Job, Model, Task

_DIFFERENT_INTRINSICS_REASON = (
    "the target's intrinsics differ from the source's, and the model has takes_lenses=False"
)


@dataclass(frozen=True)
class ExportOptions:
    subset: SubsetArgument = None
    frame_step: FrameStepArgument = 1
    caption: Literal["whole", "content"] = "whole"
    """The prompt: the target's whole caption, or only the part that describes the scene's content."""
    latents: OptionalDirectoryArgument = None
    """For NeoVerse: the directory that `poses` wrote, which provides its scale."""


def _compute_padded_frame_count(dataset: Dataset, model: Model) -> int | None:
    """Return the frame count to pad the clips to, or None if `model` accepts their frame count."""
    stored_frame_count = dataset.require_rendered().video.frames
    frame_count = count_subsampled_frames(stored_frame_count, dataset.frame_step)
    max_accepted_frame_count = max(model.frames)
    if frame_count in model.frames:
        return None
    if frame_count < max_accepted_frame_count:
        return min(
            accepted_count for accepted_count in model.frames if accepted_count > frame_count
        )
    message = f"the clips have {frame_count} frames, but {model.title} takes at most {max_accepted_frame_count}"
    for frame_step in suggest_frame_steps(stored_frame_count):
        if count_subsampled_frames(stored_frame_count, frame_step) <= max_accepted_frame_count:
            message += (
                f"; use --frame-step {frame_step}, which leaves "
                f"{count_subsampled_frames(stored_frame_count, frame_step)} frames"
            )
            break
    raise DataError(dataset.root, message)


def _list_run_tags(dataset: Dataset, model: Model, padded_frame_count: int | None) -> list[str]:
    """Return the tags that record the depth input of `model` and any padding."""
    tags = []
    if layout.DEPTH_FILE in model.needs:
        tags.append(format_depth_tag(dataset.manifest.preprocessing.estimated_depth))
    if padded_frame_count:
        tags.append(f"padded to {padded_frame_count} frames")
    return tags


def _iter_tasks(
    dataset: Dataset, bundle: Bundle, options: ExportOptions, padded_frame_count: int | None
) -> Iterator[Task]:
    """Yield a task for each case of `dataset`, with clips padded to `padded_frame_count`, if set.

    If the model takes no intrinsics, a case whose source and target intrinsics differ is recorded
    in `bundle` as skipped instead.
    """
    latents = open_latents(options.latents) if options.latents else None
    for case in dataset:
        caption = case.caption if options.caption == "whole" else case.content_caption
        prompt = caption.replace("\0", "")
        if not prompt:
            raise DataError(case.id, "the caption is empty; run `validate`")
        source = replace(case.source, padded_to=padded_frame_count or 0)
        target = replace(case.target, padded_to=padded_frame_count or 0)
        task = Task(replace(case, source_clip=source, target=target), prompt, latents)
        if bundle.model.takes_lenses or np.allclose(case.source.K, case.target.K):
            yield task
        else:
            bundle.skip_task(task, _DIFFERENT_INTRINSICS_REASON)


def _report_skipped_cases(
    bundle: Bundle, jobs: list[Job], dataset_root: Path, execution_config: ExecutionConfig
) -> None:
    """Send a notice per reason in `bundle.skipped_cases`, or raise DataError if `jobs` is empty."""
    lines = [
        f"{format_count(len(case_ids), 'case')} ({format_list(case_ids, max_items=1)}): {reason}"
        for reason, case_ids in bundle.skipped_cases.items()
    ]
    if not jobs:
        heading = f"{bundle.model.title} supports none of the selected cases"
        raise DataError(dataset_root, "; ".join([heading, *lines]))
    for line in lines:
        execution_config.notify(f"Skipping {line}.")


def _check_no_stale_outputs(export_directory: Path, export_digest: str) -> None:
    """Raise DataError if `export_directory` has outputs and its digest is not `export_digest`."""
    has_outputs = any(path.is_file() for path in (export_directory / OUTPUTS_DIRECTORY).rglob("*"))
    if (
        has_outputs
        and (export_directory / EXPORT_FILE).exists()
        and read_export_manifest(export_directory).digest != export_digest
    ):
        raise DataError(
            export_directory,
            "contains an export with different inputs, and model outputs for that export; "
            "use another --out",
        )


def _commit_export(
    output: output_directory.OutputDirectory,
    staging_directory: Path,
    content_by_file_name: Mapping[str, bytes],
    notify: Callable[[str], None],
) -> None:
    """Move `staging_directory` to `inputs/`, and write `content_by_file_name` and the run script.

    Each replaced file that the user added or edited is backed up.
    """
    file_names = [*content_by_file_name, SCRIPT_FILE]
    modified_paths = backups.find_modified_files(output, [INPUTS_DIRECTORY, *file_names])
    with backups.back_up_files(output, modified_paths, notify):
        # The script is deleted first and written last, so an interrupted export can't be run.
        atomic_io.remove_path(output.root / SCRIPT_FILE)
        atomic_io.remove_path(output.root / INPUTS_DIRECTORY)
        staging_directory.rename(output.root / INPUTS_DIRECTORY)
        for file_name, content in content_by_file_name.items():
            atomic_io.write_bytes(output.root / file_name, content)
        atomic_io.write_bytes(output.root / SCRIPT_FILE, instructions.render_run_script().encode())
    backups.record_written_files(
        output, [*backups.list_files(output.root, INPUTS_DIRECTORY), *file_names]
    )


def export_dataset(
    dataset: Dataset,
    model: Model,
    export_directory: Path,
    options: ExportOptions = ExportOptions(),
    shard: Shard = Shard(),
    execution_config: ExecutionConfig = ExecutionConfig(),
) -> ExportManifest:
    """Write the inputs and run script of `model` for `shard` of `dataset` to `export_directory`.

    An existing export is replaced only if it has the same inputs, or has no model outputs yet.
    """
    dataset_manifest = dataset.require_rendered("`export`")
    if (length_unit := dataset_manifest.camera.reconstruction_unit) != "meters":
        raise DataError(dataset.root, f"the poses are in {length_unit}, but an export needs meters")
    dataset = dataset.filter(options.subset).subsample_frames(
        options.frame_step, execution_config.notify
    )
    dataset = dataset.select_shard(shard)
    frame_count = count_subsampled_frames(dataset_manifest.video.frames, dataset.frame_step)
    padded_frame_count = _compute_padded_frame_count(dataset, model)
    dataset.require_source_files(
        model.needs, model.title, "choose another model, or see --recover-depth"
    )
    # The checksum of each video is verified when the video is read.
    digest_by_case, errors = dataset.compute_identities(execution_config, verify_checksums=False)
    raise_if_errors(f"{dataset.root} is corrupt", errors)
    prepared_directory = output_directory.prepare_output_directory(
        export_directory, EXPORT_OUTPUT, [dataset.root]
    )
    export_directory = prepared_directory.root
    with (
        prepared_directory.lock(),
        prepared_directory.create_staging_directory() as staging_directory,
    ):
        bundle = Bundle(staging_directory, prepared_directory.work_directory, model)
        jobs = list(model.write(bundle, _iter_tasks(dataset, bundle, options, padded_frame_count)))
        _report_skipped_cases(bundle, jobs, dataset.root, execution_config)
        # The jobs that the unmodified script supports run first.
        jobs.sort(key=lambda job: any(case.needs_change for case in job.cases))
        call_plan = instructions.build_call_plan(model, jobs, padded_frame_count or frame_count)
        cases = [case for job in jobs for case in job.cases]
        manifest = ExportManifest(
            model=model.name,
            digest=value_hashing.compute_digest(bundle.digest, call_plan),
            width=model.size[0],
            height=model.size[1],
            frames=frame_count,
            frame_step=dataset.frame_step,
            padded_to=padded_frame_count,
            fit=model.fit,
            marks=_list_run_tags(dataset, model, padded_frame_count),
            caption=options.caption,
            cases=[case.replace(identity=digest_by_case[case.case_id]) for case in cases],
        )
        _check_no_stale_outputs(export_directory, manifest.digest)
        executor.run_tasks(
            "Encoding", list(bundle.encoding_tasks.values()), execution_config
        ).raise_on_error()
        for link_path, link_target_path in bundle.pending_links.items():
            atomic_io.link_or_copy_file(link_target_path, link_path)
        for copy_path, video_path in bundle.pending_copies.items():
            shutil.copyfile(video_path, copy_path)  # from Python 3.14, a reflink where possible
        for job in jobs:
            (staging_directory / job.folder).mkdir(exist_ok=True)
        content_by_file_name = {
            EXPORT_FILE: json_io.encode_json(manifest, indent=1),
            README_FILE: instructions.render_readme(model, manifest).encode(),
            export_manifest.CALLS_FILE: json_io.encode_json(call_plan, indent=1),
            export_manifest.RUNNER_FILE: instructions.read_runner_source(),
        }
        _commit_export(
            prepared_directory, staging_directory, content_by_file_name, execution_config.notify
        )
    return manifest
