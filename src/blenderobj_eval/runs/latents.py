"""The format and the reader of a latents directory, which `encode` and `poses` write.

It mirrors a dataset's `source/` and `target/`. Each file's header records its inputs, so a file
that no longer matches the dataset is rejected even after it has been copied elsewhere.
"""

import os
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import model_validator

from ..dataset import layout
from ..dataset.camera_keys import check_camera_keys
from ..dataset.captions import compute_caption_key
from ..dataset.case import Case
from ..dataset.cases import find_source_indices
from ..dataset.clip import Clip
from ..dataset.manifest import VideoFormat
from ..dataset.patterns import FORWARD_PATTERN
from ..dataset.schemas import FiniteFloat, PositiveFloat, Schema
from ..errors import DataError, check_choice
from ..formatting import format_list
from ..geometry import camera_arrays, gauges
from ..geometry.gauges import CANONICAL_GAUGE, GAUGES, Gauge
from ..geometry.poses import FloatArray, Poses, find_rigidity_violation
from ..storage import bounded_io, directory_listing, json_io, npz_io, value_hashing
from .migration import migrate_estimator_info
from .output_types import LATENTS_OUTPUT

TensorKind = Literal["vae", "text", "poses"]
TENSOR_KINDS: tuple[TensorKind, ...] = ("vae", "text", "poses")
ENCODING_TENSOR_NAMES: dict[TensorKind, str] = {"vae": "vae_latents", "text": "text_embedding"}
SOURCE_POSE_KEY = "cam_wm_c2w"
SOURCE_INTRINSICS_KEY = "cam_wm_intrinsics"

TensorsByName = dict[str, NDArray[Any]]

_VAE_CHANNEL_COUNT = 16
_VAE_TEMPORAL_STRIDE = 4
_VAE_SPATIAL_STRIDE = 8
_ESTIMATED_POSE_TOLERANCE = 0.02  # covers the rounding of rotations from a bfloat16 network
# The record is a single header entry, because safetensors orders several entries randomly.
_RECORD_HEADER_KEY = "blenderobj"


class EncoderInfo(Schema):
    """The network that encoded a video or a caption."""

    name: str  # a Hugging Face Hub id, or a directory's name
    identity: str  # a digest of its weights and settings
    revision: str | None = None  # the commit of a model on the Hub
    mode: str | None = None  # the --vae-mode of the first request, for display only


class EncodingRecord(Schema):
    """The header record of a `vae` or `text` file."""

    encoder: EncoderInfo
    input_sha256: str  # the SHA-256 of rgb_video.mp4, or the caption key
    shape: list[int]
    crc32: int  # the CRC-32 of the tensor's bytes
    precision: str  # the dtype in which the network ran


class EstimatorInfo(Schema):
    """The method that estimated the camera poses of a source clip."""

    name: str  # "worldmirror", "file" or "truth"
    label: str  # a description for display
    identity: str = ""  # a digest of its weights and settings
    size: tuple[int, int] | None = None  # WorldMirror's input size
    priors: str | None = None  # WorldMirror's camera priors: "gt" or "none"

    @model_validator(mode="before")
    @classmethod
    def _migrate_document(cls, document: Any) -> Any:
        return migrate_estimator_info(document)


class PoseEstimateRecord(Schema):
    """The header record of a source clip's `poses` file, which holds its estimated camera poses."""

    estimator: EstimatorInfo
    video_sha256: str
    cameras_digest: str  # the digest of the source's ground-truth poses
    lenses_digest: str | None = None  # the digest of the source's ground-truth intrinsics
    scale: PositiveFloat  # the estimator's units per meter
    # The residuals of the similarity transform between the ground-truth and the estimated poses.
    position_rms_m: FiniteFloat
    rotation_rms_deg: FiniteFloat


class PoseInjectionRecord(Schema):
    """The header record of a target clip's `poses` file, which holds its aligned camera poses."""

    inputs: dict[str, str]  # the result of `compute_injection_digest` for each `wm_pose_key`


class LatentsManifest(Schema):
    """The `manifest.json` of a latents directory, which lists its files for external tools.

    If it disagrees with the header record of a tensor file, the header record takes precedence.
    """

    format_version: Literal[1] = 1
    kind: Literal["latents"]
    gauges: list[str] = list(GAUGES)
    canonical_gauge: str = CANONICAL_GAUGE
    clips: dict[str, dict[str, Any]] = {}  # the header records, by clip directory and tensor kind
    cases: list[dict[str, str]] = []


def get_record_type(clip_directory: str, kind: TensorKind) -> type[Schema]:
    """Return the header record class for the tensor file of type `kind` in `clip_directory`."""
    if kind in ENCODING_TENSOR_NAMES:
        return EncodingRecord
    is_source = clip_directory.startswith(f"{layout.SOURCE_DIRECTORY}/")
    return PoseEstimateRecord if is_source else PoseInjectionRecord


def get_file_name(kind: TensorKind) -> str:
    """Return the name of the file that holds a clip's tensors of `kind`."""
    return f"{kind}.safetensors"


def get_pose_tensor_name(wm_pose_key: str, gauge: str) -> str:
    """Return the name under which the target poses for the alignment method `gauge` are stored.

    The name is `wm_pose_key`, with the suffix `__<gauge>` unless `gauge` is the canonical gauge.
    """
    check_choice("gauge", gauge, GAUGES)
    return wm_pose_key if gauge == CANONICAL_GAUGE else f"{wm_pose_key}__{gauge}"


def compute_injection_digest(T_model_source: Poses, source: Clip, target: Clip) -> str:
    """Return a digest of all inputs that determine the result of `compute_target_pose_tensors`.

    `T_model_source` holds the estimated camera poses of `source`, with shape (frames, 4, 4).
    """
    source_indices = find_source_indices(source, target)
    return value_hashing.compute_digest(
        T_model_source, source.T_world_camera, target.T_world_camera, source_indices
    )


def compute_target_pose_tensors(
    T_model_source: Poses, source: Clip, target: Clip, wm_pose_key: str
) -> TensorsByName:
    """Return the camera poses of `target` in the pose estimator's frame, with one tensor per gauge.

    `T_model_source` holds the estimated camera poses of `source`, with shape (frames, 4, 4). The
    tensor names are derived from `wm_pose_key` by `get_pose_tensor_name`.
    """
    T_world_source, T_world_target = source.T_world_camera, target.T_world_camera
    similarity = gauges.fit_similarity(T_world_source, T_model_source)
    source_indices = find_source_indices(source, target)
    poses_by_gauge = gauges.compute_target_poses(
        T_model_source, T_world_source, T_world_target, source_indices, similarity
    )
    return {
        get_pose_tensor_name(wm_pose_key, gauge): poses for gauge, poses in poses_by_gauge.items()
    }


def compute_crc32(tensor: NDArray[Any]) -> int:
    """Return the CRC-32 of the bytes of `tensor` in C order."""
    return zlib.crc32(np.ascontiguousarray(tensor).data)


def find_encoding_error(tensor: NDArray[Any], record: EncodingRecord) -> str | None:
    """Return an error message if `tensor` is invalid or contradicts its `record`, else None."""
    if list(tensor.shape) != record.shape:
        return f"has the shape {tensor.shape}, not {tuple(record.shape)}"
    if tensor.dtype != np.float32:
        return f"is {tensor.dtype}, not float32"
    if not np.isfinite(tensor).all():
        return "is not finite"
    return (
        None
        if compute_crc32(tensor) == record.crc32
        else f"has changed since it was written: its CRC-32 is not {record.crc32}"
    )


def compute_vae_latent_shape(video_format: VideoFormat) -> tuple[int, int, int, int]:
    """Return the (channels, frames, height, width) of the latents of a clip in `video_format`."""
    return (
        _VAE_CHANNEL_COUNT,
        1 + (video_format.frames - 1) // _VAE_TEMPORAL_STRIDE,
        video_format.height // _VAE_SPATIAL_STRIDE,
        video_format.width // _VAE_SPATIAL_STRIDE,
    )


def serialize_tensors(tensors: Mapping[str, NDArray[Any]], record: Schema) -> bytes:
    """Encode `tensors` as the bytes of a safetensors file that stores `record` in its header."""
    from safetensors.numpy import save

    contiguous_tensors = {name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}
    return save(contiguous_tensors, {_RECORD_HEADER_KEY: record.model_dump_json()})


@contextmanager
def _open_tensor_file(path: Path) -> Iterator[Any]:
    """Open the safetensors file at `path`. Parsing errors inside the block become a DataError."""
    from safetensors import SafetensorError, safe_open

    command = "poses" if path.name == get_file_name("poses") else "encode"
    if not os.path.lexists(path):
        raise DataError(path, f"is missing; run `{command}`")
    bounded_io.stat_regular_file(path)
    try:
        with safe_open(path, "np") as file:  # type: ignore[no-untyped-call]
            yield file
    except (SafetensorError, ValueError, TypeError, AttributeError, RecursionError) as error:
        raise DataError(path, f"is corrupt ({error}); run `{command}` again") from None


def _parse_header_record[Record: Schema](file: Any, record_type: type[Record]) -> Record:
    """Parse the record in the header of the open safetensors `file` as `record_type`."""
    try:
        return record_type.model_validate_json((file.metadata() or {})[_RECORD_HEADER_KEY])
    except (KeyError, ValueError):
        raise ValueError(f"its header has no valid {_RECORD_HEADER_KEY} record") from None


def read_record[Record: Schema](path: Path, record_type: type[Record]) -> Record:
    """Parse the header of the tensor file `path` as `record_type`, without loading tensors."""
    with _open_tensor_file(path) as file:
        return _parse_header_record(file, record_type)


def read_tensors[Record: Schema](
    path: Path, record_type: type[Record], *required_names: str
) -> tuple[TensorsByName, Record]:
    """Return all tensors in the safetensors file `path`, and its header record as `record_type`.

    Raises:
        DataError: The file is missing or corrupt, or lacks a tensor in `required_names`.
    """  # noqa: DOC501 (`_open_tensor_file` converts the ValueError to a DataError)
    with _open_tensor_file(path) as file:
        tensor_names = file.keys()
        if missing_names := [name for name in required_names if name not in tensor_names]:
            raise ValueError(
                f"the file has no tensor {format_list(missing_names)}; found: {format_list(tensor_names)}"
            )
        tensors = {name: file.get_tensor(name) for name in tensor_names}
        return tensors, _parse_header_record(file, record_type)


def _check_not_subsampled(path: Path, clip: Clip) -> None:
    """Raise a DataError that names the tensor file `path` if `clip` is subsampled or padded."""
    if not clip.has_original_frame_indices:
        raise DataError(
            path,
            f"was computed from all frames of the clip, not from these {clip.frame_count} frames; "
            "omit either the latents or the frame step",
        )


def read_source_poses(path: Path, source: Clip) -> tuple[TensorsByName, PoseEstimateRecord]:
    """Return the tensors and the header record of the pose estimate file at `path`.

    Raises:
        DataError: The file is missing or corrupt, or was not computed from the current video and
            cameras of `source`.
    """
    _check_not_subsampled(path, source)
    tensors, record = read_tensors(path, PoseEstimateRecord, SOURCE_POSE_KEY)
    stale_input = None
    if record.video_sha256 != source.verify_checksum(layout.VIDEO_FILE):
        stale_input = "another source video"
    elif record.cameras_digest != value_hashing.compute_digest(source.T_world_camera):
        stale_input = "other source camera poses"
    elif record.lenses_digest not in (None, value_hashing.compute_digest(source.K)):
        stale_input = "other source intrinsics"
    if stale_input:
        raise DataError(path, f"is stale, computed for {stale_input}; run `poses` again")
    if cause := _find_pose_validation_error(tensors[SOURCE_POSE_KEY], source.frame_count):
        raise DataError(path, f"{SOURCE_POSE_KEY} {cause}; run `poses` again")
    return tensors, record


def _find_pose_validation_error(T_model_source: NDArray[Any], frame_count: int) -> str | None:
    """Return None if `T_model_source` has `frame_count` rigid poses, or else an error message."""
    expected_shape = frame_count, 4, 4
    if T_model_source.shape != expected_shape:
        return f"has the shape {T_model_source.shape}, not {expected_shape}"
    poses = T_model_source.astype(np.float64)
    violation = find_rigidity_violation(poses, _ESTIMATED_POSE_TOLERANCE)
    return violation and f"of {violation}"


def read_external_poses(directory: Path, source: Clip) -> tuple[Poses, FloatArray | None]:
    """Read the cameras that an external tool estimated for `source` from an .npz in `directory`.

    Returns:
        The poses of shape (frames, 4, 4) in the file's convention, and the intrinsics of shape
        (frames, 3, 3). The intrinsics are None if the file has none.

    Raises:
        DataError: The file is missing, or its poses or intrinsics are invalid.
    """
    clip_name = source.directory.name
    if source.directory.parent.name == layout.TARGET_DIRECTORY:
        # `source` is a forward target clip, whose trajectory no case uses as a source yet.
        clip_name = clip_name.removesuffix(f"__{FORWARD_PATTERN}")
    path = directory / f"{clip_name}.npz"
    if not path.exists():
        entry_names = format_list(
            (entry.name for entry in directory_listing.list_entries(directory)), max_items=4
        )
        raise DataError(path, f"no such file (found: {entry_names})")
    arrays_by_key = npz_io.read_npz(path, "c2w")
    check_camera_keys(path, arrays_by_key)
    matrices = camera_arrays.parse_poses(
        path, "c2w", arrays_by_key["c2w"], _ESTIMATED_POSE_TOLERANCE
    )
    if cause := _find_pose_validation_error(matrices, source.frame_count):
        raise DataError(path, f"c2w {cause}; provide one pose per frame")
    if "intrinsics" not in arrays_by_key:
        return matrices, None
    return matrices, camera_arrays.read_intrinsics_for_video(
        path, arrays_by_key, "intrinsics", "size", source.frame_count, source.size
    )


@dataclass(frozen=True)
class Latents:
    """The tensors that `encode` and `poses` wrote for a dataset.

    It is picklable, and holds no open file. `open_latents` creates one.

    Attributes:
        root: The latents directory.
    """

    root: Path

    def get_path(self, clip_directory: str, kind: TensorKind) -> Path:
        """Return the path of a tensor file, which need not exist.

        Args:
            clip_directory: The clip's directory, relative to the dataset's root.
            kind: `"vae"`, `"text"` or `"poses"`.
        """
        return self.root / clip_directory / get_file_name(kind)

    def read_encoding(
        self, clip: Clip, kind: TensorKind
    ) -> tuple[NDArray[np.float32], EncodingRecord]:
        """Read and verify the encoding of a clip's video or caption.

        Args:
            clip: `case.source` or `case.target`.
            kind: `"vae"` or `"text"`.

        Returns:
            The float32 tensor, and the header record that describes its encoder and input.

        Raises:
            DataError: The file is missing, corrupt or stale, or `kind` is `"vae"` and `clip` has a
                frame step.
        """
        path = self.get_path(clip.relative_path, kind)
        tensor_name = ENCODING_TENSOR_NAMES[kind]
        tensors, record = read_tensors(path, EncodingRecord, tensor_name)
        if kind == "vae":
            _check_not_subsampled(path, clip)
            input_type, input_sha256 = "video", clip.verify_checksum(layout.VIDEO_FILE)
        else:
            input_type, input_sha256 = "caption", compute_caption_key(clip.caption)
        if record.input_sha256 != input_sha256:
            cause = f"is stale, computed from another {input_type}; run `encode` again"
            raise DataError(path, cause)
        if tensor_error := find_encoding_error(tensors[tensor_name], record):
            raise DataError(path, f"{tensor_name} {tensor_error}; run `encode` again")
        return tensors[tensor_name], record

    def vae_latents(self, clip: Clip) -> NDArray[np.float32]:
        """Read the VAE latents of a clip's video.

        Args:
            clip: `case.source` or `case.target`.

        Returns:
            A float32 array of shape (16, 1 + (frames − 1) / 4, height / 8, width / 8).

        Raises:
            DataError: The file is missing, corrupt or stale, or `clip` has a frame step.
        """
        return self.read_encoding(clip, "vae")[0]

    def text_embedding(self, clip: Clip) -> NDArray[np.float32]:
        """Read the text embedding of a clip's caption.

        Args:
            clip: `case.source` or `case.target`.

        Returns:
            A float32 array of shape (512, 4096), padded with zeros after the caption's last token.

        Raises:
            DataError: The file is missing, corrupt or stale.
        """
        return self.read_encoding(clip, "text")[0]

    def _read_source_pose_estimate(self, case: Case) -> tuple[TensorsByName, PoseEstimateRecord]:
        path = self.get_path(case.get_rendered_record().source, "poses")
        return read_source_poses(path, case.source)

    def estimate(self, case: Case) -> PoseEstimateRecord:
        """Read the header record of the source's pose estimate.

        Args:
            case: A case of the dataset.

        Returns:
            The fitted `scale`, the residuals `position_rms_m` and `rotation_rms_deg`, and the
            `estimator` with its `name` and `label`.

        Raises:
            DataError: The file is missing, corrupt or stale, or `case` has a frame step.
        """
        return self._read_source_pose_estimate(case)[1]

    def source_pose(self, case: Case) -> Poses:
        """Read the source's estimated camera poses.

        Args:
            case: A case of the dataset.

        Returns:
            Camera-to-world poses (frames, 4, 4), in the estimator's coordinate frame and unit.

        Raises:
            DataError: The file is missing, corrupt or stale, or `case` has a frame step.
        """
        return self._read_source_pose_estimate(case)[0][SOURCE_POSE_KEY]

    def source_K(self, case: Case) -> FloatArray | None:
        """Read the source's estimated intrinsics.

        Args:
            case: A case of the dataset.

        Returns:
            Intrinsics (frames, 3, 3), or None if the estimator provided none.

        Raises:
            DataError: The file is missing, corrupt or stale, or `case` has a frame step.
        """
        return self._read_source_pose_estimate(case)[0].get(SOURCE_INTRINSICS_KEY)

    def pose(self, case: Case, gauge: Gauge = CANONICAL_GAUGE) -> Poses:
        """Read the target's camera poses.

        Args:
            case: A case of the dataset.
            gauge: The method that aligns the poses with the estimated source poses: `"relative"`,
                `"relative_time"`, `"first_frame"` or `"sim3"`.

        Returns:
            Camera-to-world poses (frames, 4, 4), in the coordinate frame of `source_pose`.

        Raises:
            DataError: A file is missing, corrupt or stale, or `case` has a frame step.
            UsageError: `gauge` is not one of `GAUGES`.
        """
        pose_key = case.get_rendered_record().metadata.wm_pose_key
        path = self.get_path(case.record.target, "poses")
        tensor_name = get_pose_tensor_name(pose_key, gauge)
        expected_digest = compute_injection_digest(self.source_pose(case), case.source, case.target)
        tensors, record = read_tensors(path, PoseInjectionRecord)
        if tensor_name not in tensors:
            raise DataError(
                path,
                f"has no {tensor_name} (found: {format_list(tensors)}); run `poses --inject-only`",
            )
        if record.inputs.get(pose_key) != expected_digest:
            raise DataError(path, f"{pose_key} is stale; run `poses --inject-only`")
        return tensors[tensor_name]

    def arrays(self, case: Case, gauge: Gauge = CANONICAL_GAUGE) -> dict[str, Any]:
        """Read all tensors of a case into a dict, which torch's default collation can batch.

        Args:
            case: A case of the dataset.
            gauge: The gauge of the target's poses, as in `pose`.

        Returns:
            A dict with the keys `case_id`, `text_embedding` (512, 4096) for the target caption,
            `source_latents` and `target_latents` as returned by `vae_latents`, and
            `source_cameras` and `target_cameras`, each of shape (frames, 4, 4).

        Raises:
            DataError: A file is missing, corrupt or stale, or `case` has a frame step.
        """
        return {
            "case_id": case.id,
            "source_latents": self.vae_latents(case.source),
            "target_latents": self.vae_latents(case.target),
            "text_embedding": self.text_embedding(case.target),
            "source_cameras": self.source_pose(case),
            "target_cameras": self.pose(case, gauge),
        }


def open_latents(root: str | os.PathLike[str]) -> Latents:
    """Open a latents directory.

    Args:
        root: The directory that `encode` or `poses` wrote.

    Returns:
        A reader of its tensors. Each file is read and verified when it is requested.

    Raises:
        DataError: `root` is not a latents directory, or its manifest is invalid.
    """
    if not LATENTS_OUTPUT.matches(Path(root)):
        raise DataError(root, "is not a latents directory; `encode` and `poses` write one")
    json_io.read_model(Path(root, layout.MANIFEST_FILE), LatentsManifest)
    return Latents(Path(root).resolve())
