"""Compare the current renderer with release 0.1.0: python -m benchmarks.rendering.

Both render the same scenes and cameras at full size, with their own lighting and sampling. The
current renderer uses `standard` quality. Each image is compared with a converged render under the
same lighting. Converged renders are slow, so they are cached.
"""

import argparse
import importlib
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

import blenderobj_eval as bo
from benchmarks.harness import PROJECT_ROOT
from blenderobj_eval.builder import convert
from blenderobj_eval.builder.case_selection import PairOptions
from blenderobj_eval.dataset.patterns import Pattern
from blenderobj_eval.dataset.raw_writer import write_clip
from blenderobj_eval.dataset.schemas import Transforms
from blenderobj_eval.render import suite_data
from blenderobj_eval.render.blender import camera, world
from blenderobj_eval.render.options import SAMPLING_CONFIG_BY_QUALITY, RenderOptions
from blenderobj_eval.render.rigs import RIGS
from blenderobj_eval.render.scene_spec import FPS
from blenderobj_eval.render.suites import SUITE_SEED
from blenderobj_eval.storage import json_io, npz_io

RELEASE_COMMIT = "48731e6"
IMAGE_SIZE_PX, FRAME_INDICES = (832, 480), (40, 41)
FRAME_COUNT = 81
CONVERGED_SAMPLE_COUNT = 128
# These are scenes of seed 0. The sampling was tuned on seed 7.
TRAJECTORY_INDEX_BY_SCENE_INDEX = {0: 0, 1: 2, 2: 1, 3: 2}


class Measurement(NamedTuple):
    seconds_per_image: float
    psnr_db: float
    object_psnr_db: float
    flicker: float


def install_release(work_directory):
    """Make the package of `RELEASE_COMMIT` importable under the name `released`."""
    package_directory = work_directory / "released"
    if not package_directory.exists():
        command = "git", "-C", PROJECT_ROOT, "archive", f"{RELEASE_COMMIT}:src/blenderobj_eval"
        archive_bytes = subprocess.check_output(command)
        package_directory.mkdir(parents=True)
        subprocess.run(["tar", "x", "-C", package_directory], input=archive_bytes, check=True)
    sys.path.insert(0, str(work_directory))


def create_current_renderer(loaded_scene, trajectory, temporary_directory):
    """Return a function that renders the layers of a frame index at `standard` quality."""
    renderer = camera.FrameRenderer(
        loaded_scene, IMAGE_SIZE_PX, SAMPLING_CONFIG_BY_QUALITY["standard"], temporary_directory
    )
    return lambda frame_index: renderer.render_frame(
        frame_index, *trajectory.get_camera(frame_index)
    )


def create_released_renderer(loaded_scene, trajectory, temporary_directory):
    """Return a function that renders the layers of a frame index with the release's settings.

    As a side effect, restore the release's lighting and minimum specular level in the Blender scene.
    """
    import bpy

    blender_world = bpy.context.scene.world
    blender_world.cycles.sampling_method, blender_world.cycles.sample_map_resolution = "MANUAL", 256
    node_tree = blender_world.node_tree
    unblurred_sky_socket = node_tree.nodes["Mix Shader"].inputs[2].links[0].from_socket
    node_tree.links.new(unblurred_sky_socket, node_tree.nodes["World Output"].inputs["Surface"])
    for material in bpy.data.materials:
        specular_socket = material.node_tree.nodes["Principled BSDF"].inputs["Specular IOR Level"]
        specular_socket.default_value = max(specular_socket.default_value, 0.15)
    # `Camera`, `Settings` and `photograph` are the names in that release.
    released_module = importlib.import_module("released.render.blender.camera")
    renderer = released_module.Camera(released_module.Settings(), temporary_directory)

    def render_frame(frame_index):
        loaded_scene.set_frame(frame_index)
        return renderer.photograph(trajectory.T_world_camera[frame_index], [], [])

    return render_frame


# The keys are part of the file names of the cached converged renders.
RENDERER_FACTORIES = {"today": create_current_renderer, "released": create_released_renderer}


def configure_cycles(**settings):
    """Apply `settings` to the current scene's Cycles settings, and return the settings object."""
    import bpy

    for name, value in settings.items():
        setattr(bpy.context.scene.cycles, name, value)
    bpy.context.scene.update_tag()  # Otherwise Cycles reuses its previous settings.
    return bpy.context.scene.cycles


def compute_psnr_db(image, reference_image):
    return 10 * np.log10(255**2 / np.mean(np.square(image.astype(float) - reference_image)))


def measure_flicker(frame_layers, trajectory, T_world_object, directory):
    """Return the `flicker` due to rendering noise, by scoring `frame_layers` against uniform gray.

    Args:
        frame_layers: One dictionary of rendered layers for each of `FRAME_INDICES`.
        trajectory: The camera trajectory on which `frame_layers` were rendered.
        T_world_object: The scene's object poses, by scene frame.
        directory: An empty directory for a temporary dataset.
    """
    gray_frame_layers = [
        layers | {"rgb": np.full_like(layers["rgb"], 128)} for layers in frame_layers
    ]

    def iter_layer_frames(layer_name):
        return (layers[layer_name] for layers in gray_frame_layers)

    T_world_camera = trajectory.T_world_camera[list(FRAME_INDICES)]
    transforms = Transforms.from_arrays(IMAGE_SIZE_PX, FPS, T_world_camera, trajectory.K)
    pattern = Pattern("forward", FRAME_INDICES, time_stride=1)
    raw_directory, dataset_root = directory / "raw", directory / "dataset"
    for trajectory_name in "ab":
        clip_directory = raw_directory / "scene" / trajectory_name / "forward"
        clip_directory.parent.mkdir(parents=True)
        write_clip(
            clip_directory,
            pattern,
            transforms,
            iter_layer_frames,
            T_world_object,
            "Moves.",
            metadata={},
        )
    json_io.write_json(raw_directory / "scene/metadata.json", {"description": "A scene."})
    options = convert.ConvertOptions(no_validate=True)
    convert.convert_renders(raw_directory, dataset_root, options, PairOptions(traj_pairs=("a:b",)))
    predicted_frames = np.stack([layers["rgb"] for layers in frame_layers])
    result = bo.evaluate(
        bo.open_dataset(dataset_root), lambda _: predicted_frames, metrics=["flicker"]
    )
    return result.means()["flicker"]


def get_trajectory(scene_index):
    rig = RIGS["orbit"](SUITE_SEED, scene_index, FRAME_COUNT, IMAGE_SIZE_PX)
    return rig.trajectories[TRAJECTORY_INDEX_BY_SCENE_INDEX[scene_index]]


def load_renderer(renderer_name, scene_index, temporary_directory):
    """Build a scene of `scenes-v1` in Blender, and return the function that renders its frames."""
    scene = suite_data.load_scene("scenes-v1", scene_index)
    trajectory = get_trajectory(scene_index)
    loaded_scene = world.build_scene(scene.spec, scene.T_world_object)
    return RENDERER_FACTORIES[renderer_name](loaded_scene, trajectory, Path(temporary_directory))


def get_converged_layers_path(renderer_name, scene_index, work_directory):
    return (
        work_directory
        / f"{renderer_name}_{scene_index}_{TRAJECTORY_INDEX_BY_SCENE_INDEX[scene_index]}.npz"
    )


def ensure_converged_layers(renderer_name, scene_index, work_directory):
    """Render the first of `FRAME_INDICES` with `CONVERGED_SAMPLE_COUNT` samples, unless it is cached."""
    path = get_converged_layers_path(renderer_name, scene_index, work_directory)
    if path.exists():
        return
    with tempfile.TemporaryDirectory() as temporary_directory:
        render_frame = load_renderer(renderer_name, scene_index, temporary_directory)
        configure_cycles(
            samples=CONVERGED_SAMPLE_COUNT,
            seed=1,
            denoising_quality="HIGH",
            denoising_prefilter="ACCURATE",
        )
        npz_io.write_npz(path, render_frame(FRAME_INDICES[0]))


def measure_renderer(renderer_name, scene_index, work_directory) -> Measurement:
    """Return the render time, PSNR and flicker of `renderer_name` on the scene `scene_index`.

    The PSNR compares the first of `FRAME_INDICES` with the converged render in `work_directory`.
    """
    converged_layers_path = get_converged_layers_path(renderer_name, scene_index, work_directory)
    with tempfile.TemporaryDirectory() as temporary_directory:
        render_frame = load_renderer(renderer_name, scene_index, temporary_directory)
        sample_count = configure_cycles().samples
        configure_cycles(samples=1)
        render_frame(0)  # The first render loads the scene into Cycles.
        configure_cycles(samples=sample_count)
        start_time = time.perf_counter()
        frame_layers = [render_frame(frame_index) for frame_index in FRAME_INDICES]
        seconds_per_image = (time.perf_counter() - start_time) / len(frame_layers)
        npz_io.write_npz(converged_layers_path.with_suffix(".standard.npz"), frame_layers[0])
        T_world_object = suite_data.load_scene("scenes-v1", scene_index).T_world_object
        trajectory = get_trajectory(scene_index)
        flicker = measure_flicker(
            frame_layers, trajectory, T_world_object, Path(temporary_directory)
        )
    converged_layers, image = npz_io.read_npz(converged_layers_path), frame_layers[0]["rgb"]
    object_mask = converged_layers["instances"] > 0
    return Measurement(
        seconds_per_image,
        compute_psnr_db(image, converged_layers["rgb"]),
        compute_psnr_db(image[object_mask], converged_layers["rgb"][object_mask]),
        flicker,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default=PROJECT_ROOT / "benchmarks/work/rendering")
    parser.add_argument(
        "--only-converged", action="store_true", help="stop after the converged renders"
    )
    arguments = parser.parse_args()
    work_directory = arguments.work.absolute()
    install_release(work_directory)
    for renderer_name in RENDERER_FACTORIES:
        for scene_index in TRAJECTORY_INDEX_BY_SCENE_INDEX:
            ensure_converged_layers(renderer_name, scene_index, work_directory)
    if arguments.only_converged:
        return
    print("| Scene | Speedup | Seconds | PSNR | On objects | Flicker |\n|---|---|---|---|---|---|")
    for scene_index in TRAJECTORY_INDEX_BY_SCENE_INDEX:
        released_measurement = measure_renderer("released", scene_index, work_directory)
        current_measurement = measure_renderer("today", scene_index, work_directory)
        cells = (
            f"{released_value:.{decimal_count}f} → {current_value:.{decimal_count}f}"
            for released_value, current_value, decimal_count in zip(
                released_measurement, current_measurement, (1, 1, 1, 4), strict=True
            )
        )
        scene_type = ", ".join(RenderOptions().get_environment_and_motion(scene_index))
        speedup = released_measurement.seconds_per_image / current_measurement.seconds_per_image
        print(f"| {scene_type} | {speedup:.2f}× |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
