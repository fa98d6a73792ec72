"""Compare LPIPS values on a GPU and on the CPU, using pretrained VGG on photos and renders."""

import io
from pathlib import Path

import numpy as np
import PIL.Image
import skimage.data
from PIL import ImageFilter

from benchmarks.harness import PROJECT_ROOT
from blenderobj_eval.networks import lpips
from blenderobj_eval.networks.inference import FrameBatch, open_local_session

FRAME_SIZE_PX = 832, 480
PHOTO_FILES = "astronaut.png", "coffee.png", "motorcycle_left.png", "rocket.jpg", "brick.png"


def load_images():
    """Return scikit-image's photographs and the manual's renders, at `FRAME_SIZE_PX`."""
    images = [PIL.Image.open(Path(skimage.data.data_dir, name)) for name in PHOTO_FILES]
    scene_grid_image = PIL.Image.open(PROJECT_ROOT / "docs/images/scenes.jpg")
    width, height = scene_grid_image.width // 4, scene_grid_image.height // 4
    for index in range(4):
        left, top = index * width, index * height
        images.append(scene_grid_image.crop((left, top, left + width, top + height)))
    return [np.array(image.convert("RGB").resize(FRAME_SIZE_PX)) for image in images]


def create_predictions(frame, other_frame, rng):
    """Return degraded versions of `frame`, keyed by the name of the degradation.

    `other_frame` is used as the "unrelated" prediction, and `rng` generates the noise.
    """
    image, jpeg_buffer = PIL.Image.fromarray(frame), io.BytesIO()
    image.save(jpeg_buffer, "JPEG", quality=30)
    white_frame, row_count = np.full_like(frame, 255), len(frame) // 4

    def add_noise(std):
        noisy_frame = frame + rng.normal(0, std, frame.shape)
        return noisy_frame.round().clip(0, 255).astype(np.uint8)

    return {
        "equal": frame,
        "1 level brighter": np.minimum(frame, 254) + 1,
        "noise of 0.3 levels": add_noise(0.3),
        "noise of 20 levels": add_noise(20),
        "JPEG": np.array(PIL.Image.open(jpeg_buffer)),
        "blurred": np.array(image.filter(ImageFilter.GaussianBlur(radius=3))),
        "shifted": np.roll(frame, shift=5, axis=1),
        "unrelated": other_frame,
        "a quarter white": np.concatenate([white_frame[:row_count], frame[row_count:]]),
        "noisy white": white_frame - rng.integers(0, 3, frame.shape, np.uint8),
        "gradient": white_frame - np.linspace(0, 30, len(frame)).astype(np.uint8)[:, None, None],
        "gray": np.full_like(frame, 128),
        "black": np.zeros_like(frame),
        "white": white_frame,
    }


def create_batches():
    """Return the degradation names, and one `FrameBatch` for each test image.

    Each batch has the image as its reference, and one prediction for each degradation.
    """
    images, rng, batches = load_images(), np.random.default_rng(0), []
    for index, frame in enumerate(images):
        predictions = create_predictions(frame, images[index - 1], rng)
        predictions_by_index = {
            i: [prediction] for i, prediction in enumerate(predictions.values())
        }
        batches.append(FrameBatch("lpips", [frame], predictions_by_index))
    return list(predictions), batches


def compute_lpips_values(load_network, device, batches):
    """Return the LPIPS of `batches` on `device`, as an array of shape (degradation, image)."""
    session = open_local_session({"lpips": load_network}, device)
    for batch in batches:
        session.submit_batch(batch)
    return np.array(list(session.collect_values().values()))


def print_gpu_errors(weights_path):
    """Print the maximum absolute difference between GPU and CPU LPIPS for each degradation.

    `weights_path` is the VGG checkpoint. The last line has the number of frame pairs and the
    overall maximum. The LPIPS of a case is a mean over its frames, so this maximum also bounds the
    error of a case.
    """

    def load_network(device):
        return lpips.load_network("vgg", Path(weights_path), sha256="", device_name=device)

    degradation_names, batches = create_batches()
    cpu_values, gpu_values = (
        compute_lpips_values(load_network, device, batches) for device in ("cpu", "cuda")
    )
    absolute_errors = abs(gpu_values - cpu_values)
    for degradation_name, row_values, row_errors in zip(
        degradation_names, cpu_values, absolute_errors, strict=True
    ):
        print(
            f"{degradation_name}: LPIPS {row_values.min():.4f} to {row_values.max():.4f}, {row_errors.max():.1e}"
        )
    print(absolute_errors.size, absolute_errors.max())
