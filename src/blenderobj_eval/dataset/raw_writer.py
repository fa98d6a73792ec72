"""Write one clip of raw renders, or a clip's estimated depth and instance videos."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from numpy.typing import NDArray

from ..geometry.poses import Poses
from ..storage import atomic_io, hashing, json_io, npz_io, video
from . import layout
from .checksums import serialize_checksums
from .clip import ESTIMATED_LAYER_TAGS, Clip
from .patterns import Pattern
from .schemas import TemporalMapping, Transforms

LayerName = Literal["rgb", "depth_mm", "instances"]


def write_clip(
    clip_directory: Path,
    pattern: Pattern,
    transforms: Transforms,
    iter_layer_frames: Callable[[LayerName], Iterable[NDArray[Any]]],
    T_world_object: Poses,
    trajectory_caption: str,
    metadata: Mapping[str, Any],
    deforming_ids: Sequence[int] = (),
) -> None:
    """Atomically write the videos, cameras, times and object poses of a raw clip to `clip_directory`.

    `iter_layer_frames(layer_name)` returns the frames of one layer. It is called twice for `"rgb"`,
    and once for each other layer. `T_world_object` has the shape (scene frames, objects, 4, 4), and
    `pattern` selects the scene frames to store. Object i has the instance id i + 1, and
    `deforming_ids` lists the instances without a rigid pose. `metadata` is written to `meta.json`.
    """
    fps = transforms.fps
    with atomic_io.write_atomically(clip_directory) as temporary_directory:
        temporary_directory.mkdir()
        video.write_h264(temporary_directory / layout.VIDEO_FILE, iter_layer_frames("rgb"), fps)
        video.write_lossless_video(
            temporary_directory / layout.LOSSLESS_VIDEO_FILE, iter_layer_frames("rgb"), fps
        )
        video.write_lossless_video(
            temporary_directory / layout.DEPTH_FILE, iter_layer_frames("depth_mm"), fps
        )
        video.write_lossless_video(
            temporary_directory / layout.INSTANCES_FILE, iter_layer_frames("instances"), fps
        )
        json_io.write_json(temporary_directory / layout.TRANSFORMS_FILE, transforms)
        temporal_mapping = TemporalMapping.from_scene_frames(
            pattern.scene_frames, fps, pattern.time_stride
        )
        json_io.write_json(temporary_directory / layout.TEMPORAL_MAPPING_FILE, temporal_mapping)
        pose_arrays = {
            "T_world_object": T_world_object[list(pattern.scene_frames)],
            "instance_ids": range(1, T_world_object.shape[1] + 1),
        }
        if deforming_ids:
            pose_arrays["deforming_ids"] = deforming_ids
        npz_io.write_npz(temporary_directory / layout.OBJECT_POSES_FILE, pose_arrays)
        atomic_io.write_bytes(
            temporary_directory / layout.TRAJECTORY_CAPTION_FILE, f"{trajectory_caption}\n".encode()
        )
        json_io.write_json(
            temporary_directory / layout.CLIP_METADATA_FILE, dict(metadata), indent=1
        )
        checksums_by_file_name = {
            file_name: hashing.hash_file(temporary_directory / file_name)
            for file_name in layout.VIDEO_FILES
        }
        atomic_io.write_bytes(
            temporary_directory / layout.CHECKSUMS_FILE, serialize_checksums(checksums_by_file_name)
        )


def write_estimated_layers(
    clip: Clip, output_directory: Path, frames_by_file_name: Mapping[str, Iterable[NDArray[Any]]]
) -> None:
    """Write the estimated depth or instance videos of `clip` to `output_directory`.

    `frames_by_file_name` maps the file name of each video to its frames. An updated
    `checksums.json` is written too. The caller then merges `output_directory` into the clip's
    directory.
    """
    for file_name, frames in frames_by_file_name.items():
        video.write_lossless_video(
            output_directory / file_name, frames, clip.require_fps(), ESTIMATED_LAYER_TAGS
        )
    checksums_by_file_name = clip.checksums | {
        file_name: hashing.hash_file(output_directory / file_name)
        for file_name in frames_by_file_name
    }
    atomic_io.write_bytes(
        output_directory / layout.CHECKSUMS_FILE, serialize_checksums(checksums_by_file_name)
    )
