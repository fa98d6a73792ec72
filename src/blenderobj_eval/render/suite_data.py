"""Read and write the packaged suite data: scenes, trajectory pairs and reference thumbnails.

`scripts/generate_suite_data.py` generates the files. Decoding them uses only arithmetic that is bit-identical on
every processor. The keys inside the archives must not change.
"""

import io
import json
import lzma
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..geometry import poses
from ..geometry.poses import Poses
from ..storage.video import Image
from .scene_spec import SceneSpec

DATA_DIRECTORY = Path(__file__).parent / "data"
REFERENCE_FRAME_COUNT = 81  # the frame count of the clips of the reference thumbnails

_QUANTIZATION_STEPS_PER_M, _QUATERNION_QUANTIZATION_SCALE = 1 << 15, 1 << 14
_DELTA_ENCODING_ORDER = 2  # smooth motion has small second differences, which compress well
_THUMBNAIL_TILE_SIZE_PX, _THUMBNAIL_COLUMN_COUNT, _MAX_THUMBNAIL_ROW_COUNT = 64, 13, 7

ArraysByName = Mapping[str, NDArray[Any]]


@dataclass(frozen=True)
class AnimatedScene:
    """A scene's `spec`, with the pose of each moving object in each scene frame."""

    spec: SceneSpec
    T_world_object: Poses
    gravity_m_s2: float


def write_archive(archive_name: str, arrays_by_name: ArraysByName) -> None:
    """Write `arrays_by_name` to `<archive_name>.npz.xz` in `DATA_DIRECTORY`."""
    buffer = io.BytesIO()
    np.savez(buffer, **arrays_by_name)  # type: ignore[arg-type]
    (DATA_DIRECTORY / f"{archive_name}.npz.xz").write_bytes(
        lzma.compress(buffer.getvalue(), preset=9)
    )


@cache
def _read_archive(archive_name: str) -> ArraysByName:
    """Return the arrays of `<archive_name>.npz.xz` in `DATA_DIRECTORY`."""
    return dict(
        np.load(
            io.BytesIO(lzma.decompress((DATA_DIRECTORY / f"{archive_name}.npz.xz").read_bytes()))
        )
    )


def pack_motion(T_world_object: Poses) -> NDArray[np.int32]:
    """Return the quantized, delta-encoded positions and quaternions of `T_world_object`.

    The result has the shape (body, 7, scene frame).
    """
    from scipy.spatial.transform import Rotation

    quaternions = Rotation.from_matrix(T_world_object[..., :3, :3].reshape(-1, 3, 3)).as_quat()
    quaternions = quaternions.reshape(*T_world_object.shape[:2], 4)
    # A quaternion and its negation are the same rotation, so choose signs for continuity.
    quaternions[1:] *= np.cumprod(
        np.where((quaternions[1:] * quaternions[:-1]).sum(-1) < 0, -1, 1), 0
    )[..., None]
    positions_m = T_world_object[..., :3, 3]
    quantized_poses = np.rint(
        np.dstack(
            [positions_m * _QUANTIZATION_STEPS_PER_M, quaternions * _QUATERNION_QUANTIZATION_SCALE]
        )
    )
    for _ in range(_DELTA_ENCODING_ORDER):
        quantized_poses = np.diff(quantized_poses, axis=0, prepend=0)
    return np.ascontiguousarray(quantized_poses.transpose(1, 2, 0), np.int32)


def unpack_motion(packed_motion: NDArray[np.int32]) -> Poses:
    """Return `T_world_object` from `packed_motion`, which `pack_motion` returned.

    Each matrix element is one quotient of integers, so the result is bit-reproducible.
    """
    quantized_poses = packed_motion.astype(np.int64).transpose(1, 2, 0)
    for _ in range(_DELTA_ENCODING_ORDER):
        quantized_poses = quantized_poses.cumsum(1)
    x, y, z, w = quantized_poses[3:]
    rotations = [
        [w * w + x * x - y * y - z * z, 2 * (x * y - z * w), 2 * (x * z + y * w)],
        [2 * (x * y + z * w), w * w - x * x + y * y - z * z, 2 * (y * z - x * w)],
        [2 * (x * z - y * w), 2 * (y * z + x * w), w * w - x * x - y * y + z * z],
    ] / (w * w + x * x + y * y + z * z)
    return poses.build_pose(
        rotations.transpose(2, 3, 0, 1),
        quantized_poses[:3].transpose(1, 2, 0) / _QUANTIZATION_STEPS_PER_M,
    )


def pack_scene(scene_index: int, scene: AnimatedScene) -> ArraysByName:
    """Return the archive entries that store `scene` at `scene_index`."""
    spec_json = scene.spec.model_dump_json(exclude_defaults=True).encode()
    return {
        f"recipe_{scene_index}": np.frombuffer(spec_json, np.uint8),
        f"motion_{scene_index}": pack_motion(scene.T_world_object),
        f"gravity_{scene_index}": np.array(scene.gravity_m_s2),
    }


def load_motion(scene_set: str, scene_index: int) -> Poses:
    """Return `T_world_object` of the scene `scene_index` in `scene_set`."""
    return unpack_motion(_read_archive(scene_set)[f"motion_{scene_index}"])


def load_scene(scene_set: str, scene_index: int) -> AnimatedScene:
    """Return the scene `scene_index` of `scene_set`."""
    arrays_by_name = _read_archive(scene_set)
    spec = SceneSpec.model_validate_json(arrays_by_name[f"recipe_{scene_index}"].tobytes())
    return AnimatedScene(
        spec, load_motion(scene_set, scene_index), float(arrays_by_name[f"gravity_{scene_index}"])
    )


@cache
def load_pairs(suite_name: str) -> list[list[str]]:
    """Return the preselected trajectory pairs of `suite_name`, as one list per scene.

    The result is empty for a suite without a pairs file, whose rig defines the cases instead.
    """
    path = DATA_DIRECTORY / f"{suite_name}.pairs.json"
    return json.loads(path.read_bytes()) if path.exists() else []


def compute_thumbnail(image: Image) -> Image:
    """Divide `image` into square tiles, and return a thumbnail of their mean colors.

    The thumbnail has 13 columns and up to 7 rows, which are centered vertically in `image`.
    """
    import cv2

    height, width = image.shape[:2]
    resized_size = (
        _THUMBNAIL_TILE_SIZE_PX * _THUMBNAIL_COLUMN_COUNT,
        max(
            _THUMBNAIL_TILE_SIZE_PX,
            2 * round(_THUMBNAIL_TILE_SIZE_PX * _THUMBNAIL_COLUMN_COUNT * height / width / 2),
        ),
    )
    row_count = min(_MAX_THUMBNAIL_ROW_COUNT, (resized_size[1] // _THUMBNAIL_TILE_SIZE_PX - 1) | 1)
    top_row = (resized_size[1] - row_count * _THUMBNAIL_TILE_SIZE_PX) // 2
    center_crop = cv2.resize(image, resized_size, interpolation=cv2.INTER_AREA)[
        top_row : top_row + row_count * _THUMBNAIL_TILE_SIZE_PX
    ]
    return cv2.resize(
        center_crop, (_THUMBNAIL_COLUMN_COUNT, row_count), interpolation=cv2.INTER_AREA
    )


def format_thumbnail_key(scene_index: int, trajectory_name: str, frame_index: int) -> str:
    """Return the key of one reference thumbnail in the result of `load_thumbnails`."""
    return f"{scene_index}/{trajectory_name}/{frame_index}"


def load_thumbnails(suite_name: str) -> dict[str, Image]:
    """Return the reference thumbnails of the `forward` clips of the suite `suite_name`.

    The keys are those that `format_thumbnail_key` returns.
    """
    arrays_by_name = _read_archive(f"{suite_name}.pictures")
    return dict(zip(arrays_by_name["keys"].tolist(), arrays_by_name["pictures"], strict=True))
