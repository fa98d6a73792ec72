"""Score from Python: a function, arrays or tensors in memory, or runs on disk."""

import logging
import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..arguments import PathLike, convert_to_path, convert_to_paths, parse_keyword_options
from ..dataset.reader import Dataset, open_dataset
from ..errors import UsageError
from ..execution.executor import ExecutionConfig
from ..metrics.user_metric import UserMetric
from ..results.schema import NameOrigin
from ..runs.checkpoint_info import CheckpointInfo
from ..runs.metadata import RUN_FILE, RunMetadata
from ..storage import json_io
from .directory_runs import open_directory_runs
from .evaluation_result import EvaluationResult
from .memory_runs import PredictionSource, open_memory_run
from .options import ScoreOptions
from .pipeline import score_runs
from .run import CaseScope, Run

Metric = UserMetric  # the public name

_DEFAULT_RUN_NAME = "model"


def _compose_run_name(name: str | None, checkpoint: CheckpointInfo) -> tuple[str, CheckpointInfo]:
    """Return the run's name and its checkpoint information.

    If `checkpoint` has a seed or a step but no model, `name` is used as the model name, and the
    run is named `<name>/step<step>/seed<seed>`.
    """
    checkpoint_fields = checkpoint.checkpoint_fields
    name_suffixes = [
        f"{key}{checkpoint_fields[key]}" for key in ("step", "seed") if key in checkpoint_fields
    ]
    if name is not None and (checkpoint.model or not name_suffixes):
        return str(name), checkpoint
    model = checkpoint.model or (_DEFAULT_RUN_NAME if name is None else str(name))
    if name_suffixes and name is not None:
        checkpoint = json_io.validate_model(
            checkpoint_fields | {"model": model}, CheckpointInfo, "evaluate"
        )
    return "/".join([model, *name_suffixes]), checkpoint


def _resolve_dataset(dataset: object, links_into: PathLike | None) -> Dataset:
    """Return `dataset` if it is a `Dataset`, open it if it is a path, or raise a UsageError."""
    if isinstance(dataset, Dataset):
        return dataset
    if not isinstance(dataset, str | os.PathLike):
        raise UsageError(
            f"dataset must be a Dataset or a path, got {type(dataset).__name__}. To select cases, "
            "pass dataset[:10] or dataset.filter(where=…)"
        )
    return open_dataset(dataset, links_into=links_into)


def evaluate(
    dataset: Dataset | PathLike,
    predictions: PredictionSource | PathLike | Iterable[PathLike],
    *,
    name: str | None = None,
    model: str | None = None,
    seed: int | None = None,
    step: int | None = None,
    out: PathLike | None = None,
    value_range: tuple[float, float] | None = None,
    workers: int | None = None,
    links_into: PathLike | None = None,
    **options: Any,
) -> EvaluationResult:
    """Score predictions against a dataset's ground truth.

    A run is identified by `name`, `model`, `seed` and `step`: another call with the same values
    adds to that run, and replaces the scores of the cases that it predicts again.

    Args:
        dataset: A `Dataset`, its path, or a plain directory with one ground-truth clip per case.
        predictions: A function from `Case` to frames, a mapping from case id to frames, or the
            directories of runs. Frames are arrays or tensors of shape (frames, height, width, 3),
            or with the channels first or second; uint8, or floats in `value_range`.
        name: The run's name. A directory defaults to its own name. Without `name` or `model`,
            predictions from memory always form a new run.
        model: The model's name. A report averages its seeds, and plots its steps.
        seed: The random seed of this run.
        step: The training step of this run.
        out: The results directory, to which each score is saved as it is computed.
        value_range: The values of black and white in float frames, such as (0, 1) or (-1, 1).
        workers: The number of threads or processes. The default is one per core.
        links_into: A directory outside the dataset that its symbolic links may point into.
        **options: The options of `blenderobj score`:

            - metrics: Names, `Metric` objects or "module:NAME" references. The default, which is
              also the name "default", is every default metric that the dataset supports.
            - subset: The name of the subset to score. The default is all cases.
            - frame_step: Score every `frame_step`-th frame of each clip.
            - protocol: "default", or "camxtime" to use the lossy video as the ground truth.
            - fit: "crop" or "stretch": how the frame was resized for a model of another size.
            - crop: The scored region of the ground truth, as (left, top, width, height) in pixels.
            - allow_missing: Whether to count cases without a valid prediction as missing.
            - overwrite: Whether to delete stored scores that are incompatible with this call.
            - ssim: The SSIM window: "box" or "gaussian".
            - lpips: The LPIPS backbone: "alex" or "vgg".
            - lpips_weights: A file with the backbone's weights, instead of a download.
            - dino_weights: A directory with facebook/dinov2-small, instead of a download.
            - device: The device of the networks: "auto", "cpu", "cuda", "cuda:N" or "mps".

    Returns:
        The means and the per-case values of this call.

    Raises:
        BlenderObjError: An argument or an input is invalid, or `out` is not writable. If only some
            cases failed, the others were saved, and their result is the error's attribute `scored`.
    """
    score_options = parse_keyword_options(ScoreOptions, options, evaluate)
    checkpoint_arguments = {"model": model, "seed": seed, "step": step}
    checkpoint = json_io.validate_model(checkpoint_arguments, CheckpointInfo, "evaluate")
    run_name, named_checkpoint = _compose_run_name(name, checkpoint)
    is_named = name is not None or model is not None
    execution_config = ExecutionConfig(workers, notify=logging.getLogger("blenderobj_eval").warning)

    def open_runs(scope: CaseScope) -> list[Run]:
        if callable(predictions) or isinstance(predictions, Mapping):
            name_origin: NameOrigin = "user" if is_named else "default"
            metadata = RunMetadata(**named_checkpoint.checkpoint_fields)
            return [
                open_memory_run(
                    predictions, run_name, name_origin, metadata, value_range, score_options, scope
                )
            ]
        accepted_types_text = "a function, a mapping such as {case.id: frames}, or directories"
        run_directories: list[Path] = convert_to_paths(
            predictions, "predictions", accepted_types_text
        )
        if (is_named or checkpoint.checkpoint_fields) and len(run_directories) > 1:
            raise UsageError(
                f"name, model, seed and step describe one run, but predictions has "
                f"{len(run_directories)} directories; write a {RUN_FILE} in each directory instead"
            )
        run_names = [] if name is None else [run_name]
        checkpoint_fields = named_checkpoint.checkpoint_fields
        runs = open_directory_runs(
            run_directories, run_names, score_options, execution_config, scope
        )
        return [replace(run, metadata=run.metadata.replace(**checkpoint_fields)) for run in runs]

    results_directory = None if out is None else convert_to_path(out, "out")
    opened_dataset = _resolve_dataset(dataset, links_into)
    result = score_runs(
        opened_dataset,
        open_runs,
        results_directory,
        score_options,
        execution_config=execution_config,
    )
    result.raise_on_errors()
    return result
