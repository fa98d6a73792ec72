"""Render the manual's images: python -m benchmarks.manual_images [NAME ...]."""

import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from benchmarks.harness import PROJECT_ROOT
from blenderobj_eval.dataset.patterns import create_patterns
from blenderobj_eval.render import suite_data
from blenderobj_eval.render.blender import camera, world
from blenderobj_eval.render.options import RenderOptions, SamplingConfig
from blenderobj_eval.render.rigs import RIGS
from blenderobj_eval.render.suites import SUITE_SEED

IMAGE_SIZE_PX, GAP_PX = (440, 254), 6
FRAME_COUNT = 81
SAMPLING_CONFIG = SamplingConfig(sample_count=6, max_bounce_count=3, denoiser=("BALANCED", "FAST"))


class View(NamedTuple):
    """A camera of the orbit rig, and the scene frame that it renders."""

    trajectory_index: int
    camera_index: int
    scene_frame: int


def render_views(scene_index, views):
    """Render scene `scene_index` of `scenes-v1`, and return one RGB image for each of `views`."""
    scene = suite_data.load_scene("scenes-v1", scene_index)
    trajectories = RIGS["orbit"](SUITE_SEED, scene_index, FRAME_COUNT, IMAGE_SIZE_PX).trajectories
    images = []
    with tempfile.TemporaryDirectory() as temporary_directory:
        loaded_scene = world.build_scene(scene.spec, scene.T_world_object)
        renderer = camera.FrameRenderer(
            loaded_scene, IMAGE_SIZE_PX, SAMPLING_CONFIG, Path(temporary_directory)
        )
        for view in views:
            T_world_camera, K = trajectories[view.trajectory_index].get_camera(view.camera_index)
            images.append(renderer.render_frame(view.scene_frame, T_world_camera, K)["rgb"])
    return images


def add_label(image, text):
    """Return a copy of `image` with `text` on a white box in its top left corner."""
    labeled_image = Image.fromarray(image)
    drawing_context, font = ImageDraw.Draw(labeled_image), ImageFont.load_default(size=15)
    drawing_context.rectangle((0, 0, drawing_context.textlength(text, font) + 14, 25), "white")
    drawing_context.text((7, 4), text, "black", font)
    return np.asarray(labeled_image)


def render_overview_grid():
    """Return an image grid of one row, with one image of each of the first four scenes."""
    return [
        [
            render_views(scene_index, [View(trajectory_index=0, camera_index=40, scene_frame=40)])[
                0
            ]
            for scene_index in range(4)
        ]
    ]


def render_scene_grid():
    """Return a grid of labeled renders, with one row per environment and one column per motion."""
    get_scene_type, image_rows = RenderOptions().get_environment_and_motion, []
    for row_index in range(4):
        scene_indices = sorted(range(row_index, 16, 4), key=lambda index: get_scene_type(index)[1])
        row_images = []
        for column_index, scene_index in enumerate(scene_indices):
            view = View(
                trajectory_index=2 * (column_index % 2),
                camera_index=5 + 22 * column_index,
                scene_frame=30,
            )
            (image,) = render_views(scene_index, [view])
            row_images.append(add_label(image, ", ".join(get_scene_type(scene_index))))
        image_rows.append(row_images)
    return image_rows


def render_case_grid():
    """Return an image grid of one case, with a row of source frames and a row of target frames."""
    image_rows = []
    clip_specs = zip(("Source", "Target"), (1, 2), create_patterns(FRAME_COUNT), strict=False)
    for role, trajectory_index, pattern in clip_specs:
        views = [View(trajectory_index, i, pattern.scene_frames[i]) for i in (0, 27, 54, 80)]
        labels = [
            f"{role}, frame {view.camera_index}: scene frame {view.scene_frame}" for view in views
        ]
        image_rows.append(list(map(add_label, render_views(scene_index=0, views=views), labels)))
    return image_rows


GRID_RENDERERS = {
    "renders": render_overview_grid,
    "scenes": render_scene_grid,
    "case": render_case_grid,
}


def main():
    for image_name in sys.argv[1:] or GRID_RENDERERS:
        padding = (0, 0), (0, 0), (0, GAP_PX), (0, GAP_PX), (0, 0)
        padded_images = np.pad(GRID_RENDERERS[image_name](), padding, constant_values=255)
        grid_image = np.vstack([np.hstack(row) for row in padded_images])[:-GAP_PX, :-GAP_PX]
        path = PROJECT_ROOT / f"docs/images/{image_name}.jpg"
        Image.fromarray(grid_image).save(path, quality=86, subsampling=0)


if __name__ == "__main__":
    main()
