"""Define the classes that a model adapter uses to describe its script and write its input files."""

import csv
import hashlib
import io
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..dataset import layout
from ..dataset.case import Case
from ..dataset.cases import find_source_indices
from ..dataset.clip import Clip
from ..errors import UsageError
from ..execution import executor
from ..execution.task_cache import TaskCacheEntry
from ..geometry.intrinsics import FitMode, compute_crop_window
from ..geometry.poses import FloatArray
from ..image_types import ImageSize
from ..runs.export_manifest import OUTPUTS_DIRECTORY, ExportedCase
from ..runs.input_resize import resize_image
from ..runs.latents import Latents
from ..storage import json_io, npz_io, value_hashing, video

# Values of `ExportedCase.needs_change`: inputs that an unmodified script may not accept.
NEEDS_OFFSET = "source offset"
NEEDS_TIMES = "times"
NEEDS_SCALE = "scale"
OUTPUTS_RELATIVE_TO_JOB = f"../../{OUTPUTS_DIRECTORY}"

# At this (width, height), most models' data loaders match `compute_crop_window`. At other sizes,
# they round the resized dimensions differently.
_BENCHMARK_FRAME_SIZE = (832, 480)
_IDENTITY_POSE_TOLERANCE = 1e-4  # stored poses have a rigidity error of up to 1e-5
_VIDEO_FRAMES_PER_LATENT_FRAME = 4


@dataclass(frozen=True)
class Task:
    """A case to export, subsampled and padded to a frame count that the model accepts.

    Attributes:
        case: The case, with its source and target clips.
        prompt: The caption that `--caption` selects.
        latents: The directory that `--latents` names, or None.
    """

    case: Case
    prompt: str
    latents: Latents | None

    @property
    def name(self) -> str:
        """The case id."""
        return self.case.id

    @cached_property
    def times(self) -> NDArray[np.int64]:
        """The index of the source frame at the scene time of each output frame, shape (frames,)."""
        source = replace(self.case.source, padded_to=0)
        target = replace(self.case.target, padded_to=0)
        source_indices = find_source_indices(source, target)
        padded_frame_count = self.case.target.frame_count
        if np.array_equal(source_indices, np.arange(len(source_indices))):
            return np.arange(padded_frame_count)  # the padding frames of both clips correspond too
        return np.pad(source_indices, (0, padded_frame_count - len(source_indices)), "edge")

    @property
    def is_retimed(self) -> bool:
        """Whether `times` differs from the identity mapping 0, 1, 2, ..."""
        return not np.array_equal(self.times, np.arange(len(self.times)))

    def create_case_with_reordered_source(
        self, output: str, needs_change: Sequence[str] = ()
    ) -> ExportedCase:
        """Return the export record of this task, for a source written in the order of `times`.

        Reordering the source emulates retiming for a model without a time input.

        Args:
            output: The path of the model's output, relative to the export's `outputs/`.
            needs_change: The inputs of the case that only the patched script accepts.
        """
        return ExportedCase(
            case_id=self.name,
            output=output,
            needs_change=list(needs_change),
            adaptation="source reordered" if self.is_retimed else None,
        )


@dataclass(frozen=True)
class Job:
    """A single call of a model's script.

    Attributes:
        folder: The name of the call's working directory, directly inside the export's `inputs/`.
        arguments: The script's command-line arguments.
        cases: The cases whose outputs the call writes.
        table: A CSV file in `folder` with a header and one row per case, which the script
            processes in order. A call with a `table` can be resumed and sharded by rows.
        written_as: A pattern for the file name under which the script writes an output, or None
            if the script uses the name in `ExportedCase.output`. `{row}` is replaced with the
            case's row index in `table`, and `*` is a wildcard.
        before: The commands to run before the model's script. Each is a script path followed by
            its arguments.
    """

    folder: str
    arguments: Sequence[str]
    cases: Sequence[ExportedCase]
    table: str | None = None
    written_as: str | None = None
    before: Sequence[Sequence[str]] = ()


@dataclass(frozen=True)
class Edit:
    """Lines to insert into one of a model's source files.

    Attributes:
        file: The file's path, relative to the model's checkout.
        after: The prefix of the line to insert after, or None to append to the file.
        lines: The code to insert.
    """

    file: str
    after: str | None
    lines: str


@dataclass(frozen=True)
class Model:
    """An adapter that describes the inputs and arguments of a model's inference script.

    Attributes:
        name: The identifier that exports and runs record.
        title: The display name.
        script: The inference script's path, relative to the model's checkout.
        weights: The directory of weights that the script expects in its working directory.
        size: The (width, height) of the model's outputs.
        frames: The frame counts that the model accepts.
        write: A function that writes the tasks' inputs into the bundle and yields the jobs.
        change: The source edits that add support for cases that the unmodified script can't run.
        fit: The model's resize mode for a frame of another aspect ratio: "crop" or "stretch".
        needs: The source files that the model needs besides the video, such as "depth.mkv".
        takes_lenses: Whether the model receives intrinsics. If not, a case is exported only if its
            source and target have the same intrinsics.
        fits_exactly: Whether the model's loader crops and resizes 832×480 frames with the same
            geometry as `Bundle.fitted_K`. If True, such frames are exported at their original
            size. The export resizes all other frames to `size`.
    """

    name: str
    title: str
    script: str
    weights: str
    size: ImageSize
    frames: range
    write: Callable[["Bundle", Iterable[Task]], Iterable[Job]]
    change: Sequence[Edit] = ()
    fit: FitMode = "crop"
    needs: Sequence[str] = ()
    takes_lenses: bool = False
    fits_exactly: bool = True


def is_identity_pose(T: NDArray[np.float64]) -> bool:
    """Return whether every 4×4 pose in `T` is the identity, within `_IDENTITY_POSE_TOLERANCE`."""
    return np.allclose(T, np.eye(4), rtol=0, atol=_IDENTITY_POSE_TOLERANCE)


def flatten_latent_poses(T: NDArray[np.float64]) -> NDArray[np.float32]:
    """Return one pose per latent frame, as the rows of 12 values that Wan-based models expect.

    Args:
        T: The pose of each video frame, shape (frames, 4, 4).

    Returns:
        The top three rows of every fourth pose in row-major order, shape (latent frames, 12).
    """
    return T[::_VIDEO_FRAMES_PER_LATENT_FRAME, :3].reshape(-1, 12).astype(np.float32)


def _encode_resized_video(
    output_path: Path,
    source: Clip,
    frame_indices: Sequence[int],
    output_size: ImageSize,
    fit_mode: FitMode,
) -> None:
    """Resize the frames of `source` at `frame_indices`, and write them to `output_path` as H.264."""
    frames = (
        resize_image(frame, output_size, fit_mode) for frame in source.iter_images(frame_indices)
    )
    video.write_h264(output_path, frames, source.require_fps())


@dataclass
class Bundle:
    """The writer of an export's input files. Each `relative_path` is relative to `inputs/`.

    Attributes:
        directory: The staging directory that becomes `inputs/`.
        cache_directory: The export's directory of encoded files, which persists between exports.
        model: The model that the inputs are for.
        encoding_tasks: The pending tasks that write into `cache_directory`, by output path.
        pending_links: A mapping from link path to target path. The links are created after
            `encoding_tasks` have run.
        pending_copies: A mapping from the path of each video to the file that is copied there
            after `encoding_tasks` have run. A model may write to its input, so none is a link.
        skipped_cases: The ids of the cases that are not exported, by reason.
    """

    directory: Path
    cache_directory: Path
    model: Model
    encoding_tasks: dict[Path, executor.Task[None]] = field(default_factory=dict)
    pending_links: dict[Path, Path] = field(default_factory=dict)
    pending_copies: dict[Path, Path] = field(default_factory=dict)
    skipped_cases: dict[str, list[str]] = field(default_factory=dict)
    _hasher: Any = field(default_factory=hashlib.sha256)

    @property
    def size(self) -> ImageSize:
        """The model's (width, height)."""
        return self.model.size

    @property
    def digest(self) -> str:
        """The SHA-256 of the paths and contents of all files added so far."""
        return self._hasher.hexdigest()

    def _register_file(self, relative_path: str, content: Any) -> Path:
        """Add `relative_path` and `content` to the digest, and return the path to write to."""
        if relative_path.startswith("/") or ".." in relative_path.split("/"):
            raise UsageError(
                f"{self.model.title} writes a file at {relative_path!r}; "
                "use a relative path without '..', so that the file stays inside inputs/"
            )
        self._hasher.update(value_hashing.compute_digest(relative_path, content).encode())
        path = self.directory / relative_path
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def _write_bytes(self, relative_path: str, data: bytes) -> None:
        self._register_file(relative_path, hashlib.sha256(data).hexdigest()).write_bytes(data)

    def put_json(self, relative_path: str, value: Any, indent: int | None = None) -> None:
        """Write `value` as a JSON file at `relative_path`."""
        self._write_bytes(relative_path, json_io.encode_json(value, indent))

    def put_arrays(self, relative_path: str, arrays: Mapping[str, Any]) -> None:
        """Write `arrays`, keyed by array name, as an .npz file at `relative_path`."""
        npz_io.write_npz(self._register_file(relative_path, dict(arrays)), arrays)

    def put_prompts(self, relative_path: str, prompts: Mapping[str, str]) -> None:
        """Write a CSV file with the columns `file_name` and `text`.

        Cells are escaped so that none is parsed as a spreadsheet formula or as a missing value.

        Args:
            relative_path: The CSV file's path, relative to `inputs/`.
            prompts: The prompts, by video file name.
        """
        buffer = io.StringIO(newline="")
        writer = csv.writer(buffer)
        writer.writerow(["file_name", "text"])
        for file_name, prompt in prompts.items():
            # Models strip whitespace from `text` and join `file_name` to a directory, so they
            # ignore the " " and "./" prefixes.
            is_safe_prompt = prompt[0] not in "=+-@#" and " " in prompt
            file_name_cell = f"./{file_name}" if file_name[0] in "=+-@" else file_name
            writer.writerow([file_name_cell, prompt if is_safe_prompt else f" {prompt}"])
        self._write_bytes(relative_path, buffer.getvalue().encode())

    def get_video_size(self, source: Clip) -> ImageSize:
        """Return the (width, height) at which `put_video` writes `source`."""
        is_resized_by_model = source.size == _BENCHMARK_FRAME_SIZE and self.model.fits_exactly
        return source.size if is_resized_by_model else self.size

    def fitted_K(self, size: ImageSize, K: FloatArray) -> FloatArray:
        """Convert intrinsics to the model's frame size.

        Args:
            size: The (width, height) of the frames that `K` describes.
            K: Intrinsic matrices, shape (..., 3, 3).

        Returns:
            The intrinsics of those frames after the model's resize and crop, shape (..., 3, 3).
        """
        return (
            compute_crop_window(size, self.size, self.model.fit).compute_resize_matrix(self.size)
            @ K
        )

    def put_video(
        self, relative_path: str, source: Clip, source_indices: Iterable[int] | None = None
    ) -> None:
        """Add an mp4 of the frames of `source` at `relative_path`.

        The stored mp4 is copied if it already has the required frames and size. Otherwise, a task
        that encodes the frames is added to `encoding_tasks`.

        Args:
            relative_path: The mp4's path, relative to `inputs/`.
            source: The clip that provides the frames.
            source_indices: The indices of the frames to write, or None for all frames.
        """
        video_size = self.get_video_size(source)
        all_frame_indices = list(range(source.frame_count))
        frame_indices = (
            all_frame_indices
            if source_indices is None
            else [int(index) for index in source_indices]
        )
        can_copy = source.has_original_frame_indices and (frame_indices, video_size) == (
            all_frame_indices,
            source.size,
        )
        file_name = layout.VIDEO_FILE if can_copy else layout.LOSSLESS_VIDEO_FILE
        video_path = source.get_path(file_name, copied_to_output=True)
        digest_inputs: list[Any] = [
            source.verify_checksum(file_name),
            source.get_stored_indices(frame_indices),
            video_size,
        ]
        if (source.frame_step, self.model.fit) != (1, "crop"):
            digest_inputs += [source.frame_step, self.model.fit]
        digest = value_hashing.compute_digest(*digest_inputs)
        if not can_copy:
            video_path = self.cache_directory / "videos" / f"{digest}.mp4"
            encode_video = partial(
                _encode_resized_video,
                video_path,
                replace(source),
                frame_indices,
                video_size,
                self.model.fit,
            )
            cache_entry = TaskCacheEntry.from_inputs(
                self.cache_directory, digest, outputs=[video_path]
            )
            self.encoding_tasks.setdefault(
                video_path, executor.Task(relative_path, encode_video, cache_entry)
            )
        self.pending_copies[self._register_file(relative_path, digest)] = video_path

    def link_generated_files(
        self,
        file_name_by_link: Mapping[str, str],
        file_names: Sequence[str],
        generate_files: Callable[[Path], None],
        digest_inputs: Sequence[Any],
    ) -> None:
        """Add links to files that are generated once for each value of `digest_inputs`.

        Args:
            file_name_by_link: A mapping from the relative path of each link to its target, which
                is one of `file_names`.
            file_names: The files that `generate_files` writes.
            generate_files: A function that writes `file_names` into its directory argument.
            digest_inputs: The values that determine the files' contents.
        """
        digest = value_hashing.compute_digest(self.model.name, *digest_inputs)
        output_directory = self.cache_directory / "files" / digest
        if output_directory not in self.encoding_tasks:
            output_paths = [output_directory / file_name for file_name in file_names]
            cache_entry = TaskCacheEntry.from_inputs(
                self.cache_directory, digest, outputs=output_paths
            )
            task_label = next(iter(file_name_by_link))
            self.encoding_tasks[output_directory] = executor.Task(
                task_label, partial(generate_files, output_directory), cache_entry
            )
        for relative_path, file_name in file_name_by_link.items():
            self.pending_links[self._register_file(relative_path, [digest, file_name])] = (
                output_directory / file_name
            )

    def skip_task(self, task: Task, reason: str) -> None:
        """Record that `task` is not exported. `reason` states why the model does not support it."""
        self.skipped_cases.setdefault(reason, []).append(task.name)
