"""Render Blender's current scene with Cycles: color, depth and instance ids."""

import errno
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import bpy  # isort: skip  (it makes mathutils importable)
import numpy as np
from mathutils import Color, Matrix
from numpy.typing import NDArray

from ...dataset.clip import MAX_DEPTH_MM
from ...dataset.raw_writer import LayerName
from ...errors import UnavailableError
from ...execution import devices
from ...geometry.poses import T_OPENCV_BLENDER, FloatArray, Poses
from ...image_types import ImageSize
from ..options import SamplingConfig
from . import shader_nodes, volumes
from .device import configure_device
from .world import LoadedScene

bpy.utils.expose_bundled_modules()
import OpenImageIO  # noqa: E402

_SENSOR_WIDTH_MM = 36
NEAR_PLANE_M = 0.01
_MAX_LINEAR_RGB = 100  # linear color values are clipped to this value before tone mapping
# Cycles' upper limit. Behind more transparent surfaces than this, it renders black.
_MAX_TRANSPARENT_BOUNCE_COUNT = 1024


@dataclass(frozen=True)
class Preview:
    """The depth and instance ids of one low-resolution render, and its camera."""

    trajectory_name: str
    scene_frame: int
    T_world_camera: Poses
    K: FloatArray
    depth_mm: NDArray[np.uint16]
    instance_ids: NDArray[np.uint8]


def _build_tone_map_table() -> NDArray[np.uint8]:
    """Return a lookup table from the bits of a float16 to 8-bit sRGB.

    The curve is linear up to 0.6 and has a tanh shoulder above. The lookup takes a few milliseconds
    per frame, and is independent of Blender's color management.
    """
    float16_values = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    linear_values = np.clip(
        np.where(np.isnan(float16_values), 0, float16_values).astype(np.float64), 0, _MAX_LINEAR_RGB
    )
    linear_values = np.where(
        linear_values < 0.6, linear_values, 0.6 + 0.4 * np.tanh((linear_values - 0.6) / 0.4)
    )
    srgb_values = np.where(
        linear_values < 0.0031308, 12.92 * linear_values, 1.055 * linear_values ** (1 / 2.4) - 0.055
    )
    return np.rint(255 * srgb_values).astype(np.uint8)


def _convert_to_linear_srgb(working_space_rgb: FloatArray) -> FloatArray:
    """Convert `working_space_rgb` from the current file's working color space, such as ACEScg."""
    if bpy.data.colorspace.working_space == "Linear Rec.709":
        return working_space_rgb
    primaries = [Color(primary).from_scene_linear_to_rec709_linear() for primary in np.eye(3)]
    return working_space_rgb @ np.array(primaries)


def add_camera(name: str, loaded_scene: LoadedScene) -> Any:
    """Add a camera object named `name`, with clip planes in the units of `loaded_scene`."""
    camera = bpy.data.objects.new(name, bpy.data.cameras.new(name))
    bpy.context.scene.collection.objects.link(camera)
    camera.data.sensor_fit, camera.data.sensor_width = "HORIZONTAL", _SENSOR_WIDTH_MM
    camera.data.clip_start = NEAR_PLANE_M * loaded_scene.units_per_m
    camera.data.clip_end = loaded_scene.far_plane_m * loaded_scene.units_per_m
    return camera


def configure_camera(
    camera: Any, loaded_scene: LoadedScene, T_world_camera: Poses, K: FloatArray
) -> None:
    """Set the pose and intrinsics of the Blender object `camera` from `T_world_camera` and `K`."""
    T_blender_camera = loaded_scene.S_blender_world @ T_world_camera @ T_OPENCV_BLENDER
    T_blender_camera[:3, :3] /= loaded_scene.units_per_m
    camera.matrix_world = Matrix(T_blender_camera.tolist())
    render_settings = bpy.context.scene.render
    (fx, _, cx), (_, fy, cy), _ = K
    width, height = render_settings.resolution_x, render_settings.resolution_y
    render_settings.pixel_aspect_x = max(1, fy / fx)
    render_settings.pixel_aspect_y = max(1, fx / fy)
    camera.data.lens = _SENSOR_WIDTH_MM * fx / width
    camera.data.shift_x = ((width - 1) / 2 - cx) / width
    camera.data.shift_y = (cy - (height - 1) / 2) / width * fx / fy


class FrameRenderer:
    """A Cycles renderer of `loaded_scene` at the image `size`.

    Each frame is written to, and read back from, one EXR file in `temporary_directory`. `device` is
    a value of the --device option.
    """

    def __init__(
        self,
        loaded_scene: LoadedScene,
        size: ImageSize,
        sampling_config: SamplingConfig,
        temporary_directory: Path,
        device: str = "cpu",
    ) -> None:
        scene = bpy.context.scene
        self.loaded_scene, self.scene = loaded_scene, scene
        self.exr_path = temporary_directory / "frame.exr"
        self.tone_map_table = _build_tone_map_table()
        self.cycles_seconds = 0.0
        scene.camera = add_camera("camera", loaded_scene)

        render_settings, cycles_settings = scene.render, scene.cycles
        render_settings.engine, render_settings.use_persistent_data = "CYCLES", True
        render_settings.resolution_x, render_settings.resolution_y = size
        render_settings.threads_mode, render_settings.threads = "FIXED", devices.get_core_count()
        render_settings.use_compositing = render_settings.use_sequencer = False
        render_settings.filepath = str(self.exr_path)
        image_settings = render_settings.image_settings
        image_settings.media_type = "MULTI_LAYER_IMAGE"
        image_settings.color_depth = "32"
        image_settings.exr_codec = "NONE"
        image_settings.use_exr_interleave = True
        self.device = configure_device(device)
        cycles_settings.device = "CPU" if self.device == "CPU" else "GPU"
        cycles_settings.samples = sampling_config.sample_count
        cycles_settings.max_bounces = sampling_config.max_bounce_count
        cycles_settings.use_adaptive_sampling = cycles_settings.use_light_tree = False
        cycles_settings.caustics_reflective = cycles_settings.caustics_refractive = False
        cycles_settings.sample_clamp_indirect, cycles_settings.sampling_pattern = 3, "BLUE_NOISE"
        cycles_settings.use_denoising = bool(sampling_config.denoiser)
        cycles_settings.denoiser = "OPENIMAGEDENOISE"
        if sampling_config.denoiser:
            cycles_settings.denoising_use_gpu = self.device != "CPU"
            cycles_settings.denoising_quality, cycles_settings.denoising_prefilter = (
                sampling_config.denoiser
            )
        view_layer = bpy.context.view_layer
        view_layer.use_pass_z = view_layer.use_pass_object_index = True
        # A sample passes a surface below this alpha at random, and takes its depth from the next.
        view_layer.pass_alpha_threshold = shader_nodes.MIN_SURFACE_ALPHA
        cycles_settings.transparent_max_bounces = _MAX_TRANSPARENT_BOUNCE_COUNT
        self.has_volumes = bool(volumes.list_volume_outputs())
        # The default algorithm rebuilds an octree, for seconds, whenever volumes are enabled again.
        cycles_settings.volume_biased = self.has_volumes

    def render_frame(
        self, scene_frame: int, T_world_camera: Poses, K: FloatArray
    ) -> dict[LayerName, NDArray[Any]]:
        """Render `scene_frame` from the camera with the pose `T_world_camera` and intrinsics `K`.

        Return the layers `rgb`, `depth_mm` and `instances`. A depth beyond `MAX_DEPTH_MM` is 0.
        """
        self.loaded_scene.set_frame(scene_frame)
        configure_camera(self.scene.camera, self.loaded_scene, T_world_camera, K)
        channels = self._render_channels()
        linear_rgb = _convert_to_linear_srgb(
            np.stack([channels[f"Combined.{channel}"] for channel in "RGB"], -1)
            * 2**self.scene.view_settings.exposure
        )
        if self.has_volumes:
            channels = self._render_channels_without_volumes()
        depth_mm = np.rint(channels["Depth.Z"] * (1000 / self.loaded_scene.units_per_m))
        return {
            "rgb": self.tone_map_table[
                np.minimum(linear_rgb, _MAX_LINEAR_RGB).astype(np.float16).view(np.uint16)
            ],
            "depth_mm": np.where(depth_mm <= MAX_DEPTH_MM, depth_mm, 0).astype(np.uint16),
            "instances": np.rint(channels["Object Index.X"]).astype(np.uint8),
        }

    def _render_channels_without_volumes(self) -> dict[str, FloatArray]:
        """Return the result of `_render_channels` with one sample, no denoiser and no volumes."""
        cycles_settings = self.scene.cycles
        color_settings = cycles_settings.samples, cycles_settings.use_denoising
        cycles_settings.samples, cycles_settings.use_denoising = 1, False
        with volumes.disable_volumes():
            channels = self._render_channels()
        cycles_settings.samples, cycles_settings.use_denoising = color_settings
        return channels

    def _render_channels(self) -> dict[str, FloatArray]:
        """Render the current frame, and return its channels by name, such as "Depth.Z"."""
        start_time = time.perf_counter()
        try:
            bpy.ops.render.render()
        except RuntimeError as error:
            cause = " ".join(str(error).split())
            fix_hint = (
                "reduce --workers"
                if self.device == "CPU"
                else "update the GPU driver, or use --device cpu"
            )
            raise UnavailableError(
                f"Cycles failed on {self.device} ({cause}); {fix_hint}"
            ) from None
        self.cycles_seconds += time.perf_counter() - start_time
        try:
            bpy.data.images["Render Result"].save_render(str(self.exr_path))
        except RuntimeError as error:
            cause = " ".join(str(error).split())
            raise OSError(
                errno.ENOSPC,
                f"Blender cannot write the rendered frame ({cause}); check the free disk space",
                str(self.exr_path),
            ) from None

        exr_file = OpenImageIO.ImageInput.open(str(self.exr_path))
        # A name is "<view layer>.<pass>.<channel>", and a view layer's name may contain dots.
        channel_names = [".".join(name.split(".")[-2:]) for name in exr_file.spec().channelnames]
        pixels = exr_file.read_image("float")
        exr_file.close()
        return {name: pixels[..., index] for index, name in enumerate(channel_names)}
