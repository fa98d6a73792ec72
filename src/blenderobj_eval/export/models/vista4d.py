"""Export cases to Vista4D's `render_single.py` and `inference.py`.

The first script renders the source's point cloud from the target's cameras, and the second inpaints
that video. The dataset's depth and masks replace Vista4D's reconstruction, so any camera in meters
is supported. Vista4D takes no times, so a retimed case gets reordered source frames.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from ...dataset import layout
from ...dataset.clip import Clip
from ...geometry.poses import FloatArray, Poses, invert_pose
from ...image_types import ImageSize
from ...runs.input_resize import resize_layer_nearest
from ...storage import atomic_io, video
from ..bundle import OUTPUTS_RELATIVE_TO_JOB, Bundle, Job, Model, Task

_FRAME_COUNT = 49
_SKY_DEPTH_M = 1000  # the depth that Vista4D assigns to the sky
# Increment this version when the output of `_write_depth_maps_and_masks` changes.
_LAYER_CACHE_VERSION = 1
_WAN_MODEL_ID = "Wan2.1-T2V-14B"
_CHECKPOINT_DIRECTORY = "checkpoints/vista4d/384p49_step=30000"
_WAN_FILE_NAMES = (
    "diffusion_pytorch_model*.safetensors",
    "models_t5_umt5-xxl-enc-bf16.pth",
    "Wan2.1_VAE.pth",
)
_WEIGHT_ARGUMENTS = [
    *(
        "--model_id_with_origin_paths",
        ",".join(f"{_WAN_MODEL_ID}:{name}" for name in _WAN_FILE_NAMES),
    ),
    *("--tokenizer_id_with_origin_path", f"{_WAN_MODEL_ID}:google/*"),
    *("--local_model_folder", "checkpoints/wan"),
    *("--vista4d_checkpoint", f"{_CHECKPOINT_DIRECTORY}/dit.pth"),
    *("--vista4d_config_path", f"{_CHECKPOINT_DIRECTORY}/config.yaml"),
]


def _format_layer_path(layer_name: str, frame_index: int) -> str:
    extension = "exr" if layer_name == "depths" else "png"
    return f"{layer_name}/{frame_index:05d}.{extension}"


def _write_depth_maps_and_masks(
    source: Clip, output_size: ImageSize, layer_names: list[str], output_directory: Path
) -> None:
    """Write the depth map and masks of each frame of `source` to `output_directory`.

    Only the masks named in `layer_names` are written, and all images are resized to `output_size`.
    A pixel of unknown depth belongs to no mask, so Vista4D omits it from the point cloud.
    """
    frame_layers = zip(
        source.get_stored_indices(), source.depths_m(), source.instances(), strict=True
    )
    for frame_index, original_depth_m, original_instance_ids in frame_layers:
        depth_m = resize_layer_nearest(original_depth_m, output_size)
        instance_ids = resize_layer_nearest(original_instance_ids, output_size)
        depth_path = output_directory / _format_layer_path("depths", frame_index)
        video.write_exr(depth_path, np.where(depth_m > 0, depth_m, _SKY_DEPTH_M))
        dynamic_mask = (instance_ids > 0) & (depth_m > 0)
        masks_by_layer = {
            "dynamic_mask": dynamic_mask,
            "sky_mask": depth_m == 0,
            "static_mask": ~dynamic_mask & (depth_m >= 0),
        }
        for layer_name in masks_by_layer.keys() & layer_names:
            with atomic_io.write_atomically(
                output_directory / _format_layer_path(layer_name, frame_index)
            ) as temporary_path:
                Image.fromarray(masks_by_layer[layer_name]).save(temporary_path, "PNG")


def _add_depth_maps_and_masks(bundle: Bundle, link_directory: str, task: Task) -> None:
    """Add the depth maps and masks of the source of `task` to `link_directory` in `bundle`.

    The files are generated once per source clip, and are linked in the frame order of `task.times`.
    """
    source = replace(task.case.source, padded_to=0)
    for file_name in layout.LAYER_FILES:
        # `get_path` raises DataError if the symlink policy forbids copying the file.
        source.get_path(file_name, copied_to_output=True)
    layer_names = ["depths", "dynamic_mask", "sky_mask"]
    # With rendered depth, every non-dynamic pixel is static, so no static mask is needed.
    if source.is_estimated(layout.DEPTH_FILE):
        layer_names.append("static_mask")
    stored_indices = task.case.source.get_stored_indices(task.times)
    file_name_by_link = {}
    file_names = []
    for layer_name in layer_names:
        file_names += [
            _format_layer_path(layer_name, stored_index)
            for stored_index in source.get_stored_indices()
        ]
        for output_index, stored_index in enumerate(stored_indices):
            link_path = f"{link_directory}/{_format_layer_path(layer_name, output_index)}"
            file_name_by_link[link_path] = _format_layer_path(layer_name, stored_index)
    bundle.link_generated_files(
        file_name_by_link,
        file_names,
        generate_files=partial(_write_depth_maps_and_masks, source, bundle.size, layer_names),
        digest_inputs=[
            _LAYER_CACHE_VERSION,
            *map(source.verify_checksum, layout.LAYER_FILES),
            source.frame_step,
            bundle.size,
        ],
    )


def _build_camera_arrays(T_first_camera: Poses, K: FloatArray) -> dict[str, FloatArray]:
    """Return the arrays of a Vista4D camera file for the poses `T_first_camera` and intrinsics `K`.

    Each row of `intrinsics` is (fx, fy, cx, cy) for one frame. The principal point is shifted by
    0.5 px, because Vista4D has pixel centers at half-integer coordinates.
    """
    intrinsics = np.stack([K[:, 0, 0], K[:, 1, 1], K[:, 0, 2] + 0.5, K[:, 1, 2] + 0.5], axis=1)
    return {"cam_c2w": T_first_camera, "intrinsics": intrinsics}


def _write_inputs(bundle: Bundle, tasks: Iterable[Task]) -> Iterator[Job]:
    """Write the video, layers and cameras of each of `tasks`, and yield one job per task."""
    width, height = map(str, bundle.size)
    video_shape_arguments = "--width", width, "--height", height, "--num_frames", str(_FRAME_COUNT)
    render_command = [
        "scripts/preprocess/render_single.py",
        *("--recon_and_seg_folder", "source", "--cam_path", "target.npz"),
        *("--output_folder", "render", "--render_only_necessary", *video_shape_arguments),
    ]
    for task in tasks:
        case_id = task.name
        source = task.case.source
        target = task.case.target
        # Vista4D's output depends on the world frame, which must be the first source camera's frame.
        T_first_world = invert_pose(source.T_world_camera[task.times[0]])
        for stem, clip, frame_indices in (
            ("source/cameras", source, task.times),
            ("target", target, ...),
        ):
            T_first_camera = T_first_world @ clip.T_world_camera[frame_indices]
            K = bundle.fitted_K(clip.size, clip.K[frame_indices])
            bundle.put_arrays(f"{case_id}/{stem}.npz", _build_camera_arrays(T_first_camera, K))
        bundle.put_video(f"{case_id}/source/video.mp4", source, task.times)
        _add_depth_maps_and_masks(bundle, f"{case_id}/source", task)
        arguments = [
            *(
                "--input_folder",
                "render",
                "--output_folder",
                f"{OUTPUTS_RELATIVE_TO_JOB}/{case_id}",
            ),
            *(*_WEIGHT_ARGUMENTS, *video_shape_arguments, f"--prompt={task.prompt}"),
        ]
        exported_case = task.create_case_with_reordered_source(f"{case_id}/video.mp4")
        yield Job(
            case_id,
            arguments,
            [exported_case],
            before=[render_command],
            written_as="video_seed=*.mp4",
        )


MODEL = Model(
    name="vista4d",
    title="Vista4D",
    script="scripts/inference/inference.py",
    weights="checkpoints",
    size=(672, 384),
    frames=range(_FRAME_COUNT, _FRAME_COUNT + 1),
    write=_write_inputs,
    needs=layout.LAYER_FILES,
    takes_lenses=True,
    fits_exactly=False,  # Vista4D's crop of 832×480 frames is offset by 0.5 px from its intrinsics
)
