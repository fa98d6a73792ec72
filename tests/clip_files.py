"""Write small clips and masks in each supported storage format."""

import numpy as np
from PIL import Image

from blenderobj_eval.storage import frame_files, video

LOSSLESS_FILE_FORMATS = ("mkv", "npy", "npz", "png", "webp")
LOSSY_FILE_FORMATS = ("mp4", "jpg")


def create_frames(seed=0, frame_count=5, size=(32, 24)):
    """Return uniform random uint8 frames of shape (frame_count, height, width, 3).

    `size` is (width, height) in pixels.
    """
    width, height = size
    return np.random.default_rng(seed).integers(0, 256, (frame_count, height, width, 3), np.uint8)


def create_masks(frame_count=5, size=(32, 24)):
    """Return boolean masks of a disk that moves to the right by one pixel per frame.

    `size` is (width, height) in pixels, and the result has the shape (frame_count, height, width).
    """
    width, height = size
    frame_index, y, x = np.ogrid[:frame_count, :height, :width]
    return np.hypot(x - width / 3 - frame_index, y - height / 2) < height / 3


def write_animation(path, frames, **options):
    """Save `frames` as one multi-frame image with Pillow's `options`, and return `path`."""
    first_image, *other_images = map(Image.fromarray, frames)
    first_image.save(path, save_all=True, append_images=other_images, **options)
    return path


def write_clip(directory, stem, frames, file_format="npy", fps=12):
    """Write `frames` to `directory` as the clip `stem` in `file_format`, and return its path.

    The formats "png" and "jpg" are written as a directory of images. `fps` applies only to videos
    and to "webp".
    """
    directory.mkdir(parents=True, exist_ok=True)
    path = directory / f"{stem}.{file_format}"
    if file_format in ("png", "jpg"):
        path = directory / stem
        path.mkdir()
        for index, frame in enumerate(frames):
            Image.fromarray(frame).save(path / f"frame_{index + 1}.{file_format}")
    elif file_format == "npy":
        np.save(path, frames)
    elif file_format == "npz":
        np.savez_compressed(path, frames)
    elif file_format == "webp":
        write_animation(path, frames, duration=1000 // fps, lossless=True)
    elif file_format == "mkv":
        video.write_lossless_video(path, frames, fps)
    else:
        video.write_h264(path, frames, fps, crf=23)
    return path


def write_images(directory, suffix, frames, **options):
    """Save `frames` as numbered images with Pillow's `options`, and return the new `directory`."""
    directory.mkdir()
    for index, frame in enumerate(frames):
        Image.fromarray(frame).save(directory / f"{index}.{suffix}", **options)
    return directory


def read_clip(path):
    """Return all frames of the clip at `path` as one array."""
    frame_count = frame_files.probe_clip(path).frame_count
    return np.stack(list(frame_files.read_frames(path, range(frame_count))))


def snapshot_tree(directory):
    """Return the bytes of each file under `directory`, keyed by relative path.

    Hidden files are included, and each subdirectory maps to None.
    """
    return {
        str(path.relative_to(directory)): path.read_bytes() if path.is_file() else None
        for path in directory.rglob("*")
    }
