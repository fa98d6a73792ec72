"""Write to a latents directory.

Each encoding is stored once in a content-addressed cache, under the digest of its input and its
encoder, and the clips' files are hard links to the cached file. Equal inputs are therefore encoded
once, and a clip that is removed from the dataset retains its cached encodings.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..dataset import layout
from ..dataset.reader import Dataset
from ..dataset.staging import has_same_size_and_mtime
from ..errors import DataError
from ..execution.executor import Shard
from ..execution.task_cache import TaskCacheEntry
from ..runs import latents, output_types
from ..runs.latents import (
    ENCODING_TENSOR_NAMES,
    TENSOR_KINDS,
    EncoderInfo,
    EncodingRecord,
    Latents,
    LatentsManifest,
    TensorKind,
)
from ..storage import atomic_io, directory_listing, json_io, output_directory, value_hashing

# The name of the lock file must not change, because commands from different releases may run
# concurrently.
_LINK_LOCK_FILE_NAME = "places"

type TensorFactory = Callable[[], NDArray[np.float32]]


def group_clip_directories(dataset: Dataset, shard: Shard = Shard()) -> dict[str, list[str]]:
    """Return the clip directories of each scene in `shard`, including targets that no case uses."""
    scenes = dataset.scenes
    scene_by_directory = {}
    for case in dataset.get_rendered_records():
        scene_by_directory[case.source] = case.metadata.scene
        scene_by_directory[case.target] = case.metadata.scene
    for directory in dataset.list_clip_directories(layout.TARGET_DIRECTORY):
        if directory not in scene_by_directory:
            scene = layout.parse_clip_directory(directory)[0]
            scene_by_directory[directory] = scene if scene in scenes else scenes[0]
    directories_by_scene: dict[str, list[str]] = {scene: [] for scene in scenes}
    for directory, scene in scene_by_directory.items():
        directories_by_scene[scene].append(directory)
    return {scene: directories_by_scene[scene] for scene in shard.select_scenes(scenes)}


def list_clip_directories(dataset: Dataset, shard: Shard = Shard()) -> list[str]:
    """Return the clip directories of all scenes in `shard`, in scene order."""
    scene_directory_lists = group_clip_directories(dataset, shard).values()
    return [
        directory for scene_directories in scene_directory_lists for directory in scene_directories
    ]


def _compute_cache_key(
    kind: TensorKind, encoder: EncoderInfo, precision: str, input_sha256: str
) -> str:
    """Return the key of an encoding, which is the stem of its cache file.

    The key identifies the tensor `kind`, the `encoder`, its `precision`, and the video or caption
    whose digest is `input_sha256`. Changing the formula invalidates every stored encoding.
    """
    digest = value_hashing.compute_digest(kind, encoder.identity, input_sha256)
    return (
        digest
        if precision == "float32"
        else f"{digest}-{value_hashing.compute_digest(precision)[:8]}"
    )


def _compute_record_cache_key(kind: TensorKind, record: EncodingRecord) -> str:
    return _compute_cache_key(kind, record.encoder, record.precision, record.input_sha256)


class LatentsStore(Latents, output_directory.OutputDirectory):
    """A latents directory that is open for writing."""

    @classmethod
    def prepare_directory(
        cls, root: Path, dataset: Dataset, remove_orphans: bool = True
    ) -> "LatentsStore":
        """Create or reuse the latents directory `root` for `dataset`.

        With `remove_orphans`, also remove the files of clips that are no longer in `dataset`.
        """
        store = cls(
            output_directory.prepare_output_directory(
                root, output_types.LATENTS_OUTPUT, [dataset.root]
            ).root
        )
        if remove_orphans:
            store._remove_orphan_clip_directories(dataset)
        if not (root / layout.MANIFEST_FILE).exists():
            store.write_manifest(dataset)
        return store

    def iter_clip_directories(self) -> Iterator[str]:
        """Yield the path of each stored clip directory, relative to `root`."""
        for role in (layout.SOURCE_DIRECTORY, layout.TARGET_DIRECTORY):
            if (self.root / role).is_dir():
                yield from (
                    f"{role}/{name}"
                    for name in directory_listing.list_subdirectories(self.root / role)
                )

    def iter_tensor_paths(self) -> Iterator[str]:
        """Yield the relative path of each tensor file that the stored clip directories may have."""
        for directory in self.iter_clip_directories():
            for kind in TENSOR_KINDS:
                yield f"{directory}/{latents.get_file_name(kind)}"

    def iter_vae_encoders(self) -> Iterator[EncoderInfo]:
        """Yield the encoder that each readable `vae` file records."""
        for directory in self.iter_clip_directories():
            with suppress(DataError):
                yield latents.read_record(self.get_path(directory, "vae"), EncodingRecord).encoder

    def read_vae_mode(self) -> str | None:
        """Return the VAE mode of the stored latents, or None if they record none."""
        return next((encoder.mode for encoder in self.iter_vae_encoders()), None)

    def find_orphan_directories(self, dataset: Dataset) -> set[str]:
        """Return the stored clip directories that are not in `dataset`."""
        return set(self.iter_clip_directories()).difference(list_clip_directories(dataset))

    def get_cache_path(self, category: str, key: str, suffix: str = "safetensors") -> Path:
        """Return the path of the cached file `key` in the cache subdirectory `category`."""
        return (
            self.root / f"{output_directory.WORK_DIRECTORY_NAME}/latents/{category}/{key}.{suffix}"
        )

    def get_unused_estimate_path(self, source_directory: str) -> Path:
        """Return the cache path for the pose estimate of `source_directory`.

        The estimate is stored at this path while no camera pair uses that source.
        """
        return self.get_cache_path("poses", os.path.basename(source_directory))

    def _remove_orphan_clip_directories(self, dataset: Dataset) -> None:
        """Remove the clip directories that are not in `dataset`.

        Their encodings and pose estimates are moved to the cache.
        """
        with self.lock():
            for directory in self.find_orphan_directories(dataset):
                for kind in TENSOR_KINDS:
                    with suppress(DataError):  # a file that another program wrote is not removed
                        self._move_file_to_cache(directory, kind)
                    atomic_io.remove_partial_files(self.get_path(directory, kind))
                with suppress(OSError):
                    (self.root / directory).rmdir()

    def _move_file_to_cache(self, directory: str, kind: TensorKind) -> None:
        """Move the `kind` file of `directory` to the cache. Target poses are deleted instead."""
        path = self.get_path(directory, kind)
        record = latents.read_record(path, latents.get_record_type(directory, kind))
        if isinstance(record, EncodingRecord):
            cache_path = self.get_cache_path(kind, _compute_record_cache_key(kind, record))
            if not cache_path.exists():
                atomic_io.link_or_copy_file(path, cache_path)
        elif isinstance(record, latents.PoseEstimateRecord):
            atomic_io.link_or_copy_file(path, self.get_unused_estimate_path(directory))
        path.unlink()

    def write_manifest(self, dataset: Dataset) -> None:
        """Write the manifest with the record of each stored file and the cases of `dataset`.

        Each shard calls this method after writing its files, so the last call records the files of
        all shards.
        """
        with self.lock():
            records_by_directory: dict[str, dict[str, Any]] = {}
            for directory in self.iter_clip_directories():
                file_names = os.listdir(self.root / directory)
                for kind in TENSOR_KINDS:
                    if latents.get_file_name(kind) not in file_names:
                        continue
                    with suppress(DataError):
                        record_type = latents.get_record_type(directory, kind)
                        record = latents.read_record(self.get_path(directory, kind), record_type)
                        records_by_directory.setdefault(directory, {})[kind] = record
            cases = [
                case.model_dump(include={"case_id", "source", "target"})
                | {"wm_pose_key": case.metadata.wm_pose_key}
                for case in dataset.get_rendered_records()
            ]
            manifest = LatentsManifest(kind="latents", clips=records_by_directory, cases=cases)
            atomic_io.write_bytes_if_changed(
                self.root / layout.MANIFEST_FILE, json_io.encode_json(manifest, indent=1)
            )


@dataclass(frozen=True)
class CachedEncoding:
    """One encoding in the content-addressed cache, and the clip directories that link to it.

    `_task_cache_entry` records that the cached file is complete and valid.
    """

    store: LatentsStore
    kind: TensorKind
    encoder: EncoderInfo
    precision: str
    input_sha256: str
    clip_directories: tuple[str, ...]

    @cached_property
    def _cache_key(self) -> str:
        return _compute_cache_key(self.kind, self.encoder, self.precision, self.input_sha256)

    @cached_property
    def _cache_path(self) -> Path:
        return self.store.get_cache_path(self.kind, self._cache_key)

    @cached_property
    def _link_paths(self) -> list[Path]:
        return [self.store.get_path(directory, self.kind) for directory in self.clip_directories]

    @property
    def _task_cache_entry(self) -> TaskCacheEntry:
        return TaskCacheEntry.from_inputs(
            self.store.work_directory, self._cache_key, outputs=[self._cache_path]
        )

    def _has_same_cache_key(self, path: Path) -> bool:
        record = latents.read_record(path, EncodingRecord)
        return _compute_record_cache_key(self.kind, record) == self._cache_key

    def _is_link_current(self, link_path: Path) -> bool:
        """Return whether `link_path` is a hard link to the cached file, or a copy of it."""
        with suppress(OSError, DataError):
            link_stat, cache_stat = link_path.stat(), self._cache_path.stat()
            if os.path.samestat(link_stat, cache_stat):
                return True
            return has_same_size_and_mtime(link_stat, cache_stat) and self._has_same_cache_key(
                link_path
            )
        return False

    def _is_valid_encoding_file(self, path: Path) -> bool:
        """Return whether `path` holds this encoding, with the recorded shape and checksum."""
        with suppress(DataError):
            if self._has_same_cache_key(path):
                tensor_name = ENCODING_TENSOR_NAMES[self.kind]
                tensors, record = latents.read_tensors(path, EncodingRecord, tensor_name)
                return latents.find_encoding_error(tensors[tensor_name], record) is None
        return False

    def _find_valid_encoding_file(self) -> Path | None:
        """Return the first valid path among the cached file and the clip files, or None."""
        return next(
            filter(self._is_valid_encoding_file, (self._cache_path, *self._link_paths)), None
        )

    def _update_clip_links(self) -> None:
        """Replace each missing or stale clip file with a hard link to the cached file, or a copy."""
        for link_path in self._link_paths:
            if not self._is_link_current(link_path):
                with self.store.lock(_LINK_LOCK_FILE_NAME):
                    atomic_io.remove_partial_files(link_path)
                    atomic_io.link_or_copy_file(self._cache_path, link_path)

    def _write_tensor_to_cache(self, tensor: NDArray[np.float32]) -> None:
        """Validate `tensor`, and write it to the cache with its record."""
        record = EncodingRecord(
            encoder=self.encoder,
            input_sha256=self.input_sha256,
            shape=list(tensor.shape),
            crc32=latents.compute_crc32(tensor),
            precision=self.precision,
        )
        error_cause = latents.find_encoding_error(tensor, record)
        if error_cause:
            raise DataError(
                None,
                f"the output of {self.encoder.name} {error_cause}; check the weights of --model",
            )
        file_bytes = latents.serialize_tensors({ENCODING_TENSOR_NAMES[self.kind]: tensor}, record)
        atomic_io.write_bytes(self._cache_path, file_bytes)

    def _populate_cache_and_link_clips(self, compute_tensor: TensorFactory | None) -> None:
        """Create the cached file, and link the clip files to it.

        An existing valid file is reused. If there is none, `compute_tensor` is called.
        """
        valid_path = self._find_valid_encoding_file()
        if valid_path is None:
            if compute_tensor:
                self._write_tensor_to_cache(compute_tensor())
        elif valid_path != self._cache_path:
            atomic_io.link_or_copy_file(valid_path, self._cache_path)
        # Link before the task cache entry is stored, since a new link changes the file's ctime.
        self._update_clip_links()

    def ensure_clip_files(self, compute_tensor: TensorFactory | None = None) -> bool:
        """Link each clip to this encoding, calling `compute_tensor` only if no valid file exists.

        Returns:
            False if there is neither a valid file nor a `compute_tensor`, and otherwise True.
        """
        if self._task_cache_entry.load_record() is None:
            if compute_tensor is None and self._find_valid_encoding_file() is None:
                return False
            self._task_cache_entry.get_or_compute(
                partial(self._populate_cache_and_link_clips, compute_tensor)
            )
        self._update_clip_links()
        return True
