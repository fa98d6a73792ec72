"""Implement `encode --check-tensors`: validate each file of a latents directory against a dataset."""

import os
import statistics
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from ..dataset import layout
from ..dataset.case import Case
from ..dataset.reader import Dataset
from ..errors import DataError, ItemError, collect_errors, raise_if_errors
from ..execution import executor
from ..execution.executor import ExecutionConfig, ResourceRequirements, Shard, Task
from ..formatting import format_list
from ..geometry import gauges
from ..networks.wan_modes import TEXT_TOKEN_COUNT, VAE_MODES, VaeModeName
from ..runs import latents
from ..runs.latents import ENCODING_TENSOR_NAMES, PoseInjectionRecord, TensorKind
from .store import LatentsStore, list_clip_directories

# If more than this many files have the same error cause, they are reported in a single line.
_MAX_LINES_PER_CAUSE = 5


@dataclass(frozen=True)
class TensorCheckResult:
    clip_count: int
    case_count: int
    vae_mode: str | None


@dataclass(frozen=True)
class _Producer:
    """The encoder or estimator that wrote a file. All files of a tensor kind must have one producer."""

    comparison_key: tuple[str, str]  # (encoder digest, precision) or (estimator name, digest)
    description: str = field(compare=False)


@dataclass(frozen=True)
class _TensorChecker:
    """A validator of the files in `store` against the clips and cases of `dataset`."""

    dataset: Dataset
    store: LatentsStore
    # `check_clip` records the producer of each file, by tensor kind and file path.
    producer_by_path_by_kind: dict[TensorKind, dict[str, _Producer]]

    def _check_encoding(self, clip_directory: str, kind: TensorKind) -> None:
        """Validate the `vae` or `text` file of `clip_directory`, and record its producer."""
        tensor, record = self.store.read_encoding(self.dataset.get_clip(clip_directory), kind)
        encoder, precision = record.encoder, record.precision
        encoder_settings = filter(None, (encoder.name, encoder.revision, encoder.mode, precision))
        producer = _Producer((encoder.identity, precision), ", ".join(encoder_settings))
        self.producer_by_path_by_kind[kind][str(self.store.get_path(clip_directory, kind))] = (
            producer
        )
        vae_latent_shape = latents.compute_vae_latent_shape(self.dataset.require_rendered().video)
        expected_shape = (
            vae_latent_shape if kind == "vae" else (TEXT_TOKEN_COUNT, *tensor.shape[-1:])
        )
        if tensor.shape != expected_shape:
            raise DataError(
                None,
                f"has the shape {tensor.shape}, expected {expected_shape}; "
                "run `encode` with a Wan 2.1 --model",
            )

    def _check_source_poses(self, clip_directory: str) -> None:
        """Validate the `poses` file of the source `clip_directory`, and record its producer."""
        path = self.store.get_path(clip_directory, "poses")
        tensors, record = latents.read_source_poses(path, self.dataset.get_clip(clip_directory))
        estimator = record.estimator
        producer = _Producer((estimator.name, estimator.identity), estimator.label)
        self.producer_by_path_by_kind["poses"][str(path)] = producer
        for tensor_name, tensor in tensors.items():
            if tensor.dtype != np.float64:
                raise DataError(
                    None,
                    f"the tensor {tensor_name} has the dtype {tensor.dtype}, expected float64; "
                    "run `poses` again",
                )
            if not np.isfinite(tensor).all():
                raise DataError(
                    None, f"the tensor {tensor_name} contains NaN or infinity; run `poses` again"
                )

    def _check_target_poses(self, clip_directory: str, cases: Sequence[Case]) -> None:
        """Raise a DataError if the `poses` file of the target `clip_directory` is incorrect.

        The expected poses are recomputed for `cases`, which are the cases that use this target.
        """
        tensors, _ = latents.read_tensors(
            self.store.get_path(clip_directory, "poses"), PoseInjectionRecord
        )
        pose_keys = [case.get_rendered_record().metadata.wm_pose_key for case in cases]
        expected_tensor_names = {
            latents.get_pose_tensor_name(pose_key, gauge)
            for pose_key in pose_keys
            for gauge in gauges.GAUGES
        }
        if missing_tensor_names := sorted(expected_tensor_names - set(tensors)):
            raise DataError(
                None,
                f"has no {missing_tensor_names[0]} (found: {format_list(tensors)}); run `poses --inject-only`",
            )
        if unused_tensor_names := sorted(set(tensors) - expected_tensor_names):
            raise DataError(
                None, f"no case uses the tensor {unused_tensor_names[0]}; run `poses --inject-only`"
            )
        for pose_key, case in zip(pose_keys, cases, strict=True):
            try:
                T_model_source = self.store.source_pose(case)
            except DataError:
                continue  # `_check_source_poses` reports this error
            self.store.pose(case)  # this call raises if the tensor of `pose_key` is stale
            expected_tensors = latents.compute_target_pose_tensors(
                T_model_source, case.source, case.target, pose_key
            )
            for tensor_name, expected_tensor in expected_tensors.items():
                stored_tensor = tensors[tensor_name]
                has_same_shape_and_dtype = (stored_tensor.shape, stored_tensor.dtype) == (
                    expected_tensor.shape,
                    expected_tensor.dtype,
                )
                if not has_same_shape_and_dtype:
                    raise DataError(
                        None,
                        f"{tensor_name} is {stored_tensor.dtype} of shape {stored_tensor.shape}, "
                        f"expected {expected_tensor.dtype} of shape {expected_tensor.shape}; "
                        "run `poses --inject-only`",
                    )
                if not np.allclose(stored_tensor, expected_tensor):
                    raise DataError(
                        None,
                        f"{tensor_name} differs from the poses computed from the source's "
                        "estimate; run `poses --inject-only`",
                    )

    def _list_cases_with_target(self, clip_directory: str) -> list[Case]:
        """Return the cases whose target is `clip_directory`."""
        records = (record for record in self.dataset.records if record.target == clip_directory)
        return [self.dataset[record.case_id] for record in records]

    def check_clip(self, clip_directory: str) -> list[ItemError]:
        """Validate the tensor files of `clip_directory`, and return the errors found."""
        errors: list[ItemError] = []
        for kind in latents.TENSOR_KINDS:
            path = str(self.store.get_path(clip_directory, kind))
            with collect_errors(errors, path):
                if kind in ENCODING_TENSOR_NAMES:
                    self._check_encoding(clip_directory, kind)
                elif clip_directory.startswith(f"{layout.SOURCE_DIRECTORY}/"):
                    self._check_source_poses(clip_directory)
                else:
                    self._check_target_poses(
                        clip_directory, self._list_cases_with_target(clip_directory)
                    )
            if kind in ENCODING_TENSOR_NAMES and errors and errors[-1].path == path:
                # Silent corruption changes no timestamp, so update the mtime to invalidate
                # the task cache entry of `encode`.
                with suppress(OSError):
                    os.utime(path)
        return errors

    def iter_producer_mismatches(self) -> Iterator[ItemError]:
        """Yield an error for each file whose producer differs from that of most files of its kind."""
        for kind, producer_by_path in self.producer_by_path_by_kind.items():
            if not producer_by_path:
                continue
            command = "poses" if kind == "poses" else "encode"
            expected_producer = statistics.mode(
                producer_by_path[path] for path in sorted(producer_by_path)
            )
            for path, producer in producer_by_path.items():
                if producer != expected_producer:
                    yield ItemError(
                        path,
                        f"was written with different weights or settings ({producer.description}) "
                        f"than most `{kind}` files ({expected_producer.description}); "
                        f"run `{command}` again",
                    )


def _format_error_lines(errors: Sequence[ItemError], root: Path) -> list[str]:
    """Return one line for each of `errors`, with paths relative to `root`.

    More than `_MAX_LINES_PER_CAUSE` errors with the same cause are merged into one line.
    """
    paths_by_cause: dict[str, list[str]] = {}
    for error in sorted(set(errors)):
        paths_by_cause.setdefault(error.cause, []).append(error.path.removeprefix(f"{root}/"))
    lines = []
    for cause, paths in paths_by_cause.items():
        if len(paths) > _MAX_LINES_PER_CAUSE:
            lines.append(f"each of {format_list(paths, max_items=3)}: {cause}")
        else:
            lines.extend(f"{path}: {cause}" for path in paths)
    return lines


def _is_equivalent_vae_mode(stored_mode: str | None, expected_mode: VaeModeName) -> bool:
    """Return whether `stored_mode` is a known VAE mode with the settings of `expected_mode`."""
    equivalent_mode_names = [
        name for name in VAE_MODES if VAE_MODES[name] == VAE_MODES[expected_mode]
    ]
    return stored_mode in equivalent_mode_names


def check_tensors(
    dataset: Dataset,
    latents_directory: Path,
    shard: Shard = Shard(),
    execution_config: ExecutionConfig = ExecutionConfig(),
    expected_vae_mode: VaeModeName | None = None,
) -> TensorCheckResult:
    """Validate the tensor files in `latents_directory` for the clips in `shard` of `dataset`.

    The manifest of `latents_directory` is rebuilt first.

    Raises:
        DataError: Files are invalid, or were not encoded in `expected_vae_mode`. The message lists
            every error.
    """
    dataset.require_rendered("`encode`")
    if not latents_directory.is_dir():
        raise DataError(
            latents_directory,
            "--latents is not a directory; run `encode` and `poses` to create the directory",
        )
    store = LatentsStore.prepare_directory(latents_directory, dataset, remove_orphans=False)
    store.write_manifest(dataset)
    checker = _TensorChecker(
        dataset, store, producer_by_path_by_kind={kind: {} for kind in latents.TENSOR_KINDS}
    )
    clip_directories = list_clip_directories(dataset, shard)
    tasks = [
        Task(clip_directory, partial(checker.check_clip, clip_directory))
        for clip_directory in clip_directories
    ]
    errors: list[ItemError] = []
    for clip_errors in executor.run_tasks(
        "Checking", tasks, execution_config, ResourceRequirements(use_threads=True)
    ).raise_on_error():
        errors.extend(clip_errors)
    errors.extend(checker.iter_producer_mismatches())
    for clip_directory in store.find_orphan_directories(dataset):
        if any(store.get_path(clip_directory, kind).exists() for kind in latents.TENSOR_KINDS):
            cause = "is not in the dataset; run `encode` or `poses` to remove the directory"
            errors.append(ItemError(clip_directory, cause))
    stored_mode = store.read_vae_mode()
    if expected_vae_mode and not _is_equivalent_vae_mode(stored_mode, expected_vae_mode):
        cause = (
            f"the stored VAE mode is {stored_mode or 'not recorded'}, expected {expected_vae_mode}; "
            f"run `encode` with --vae-mode {expected_vae_mode}"
        )
        errors.append(ItemError(str(store.root), cause))
    heading = f"{latents_directory} does not match {dataset.root}"
    raise_if_errors(heading, _format_error_lines(errors, store.root))
    return TensorCheckResult(len(clip_directories), len(dataset.select_shard(shard)), stored_mode)
