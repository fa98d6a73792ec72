"""Bring a predicted frame and its ground truth into the same view and the same colors."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ...storage.video import Image
from ..downsampling import LOW_RESOLUTION_WIDTH_PX, downsample_prediction, get_low_resolution_view
from ..frame_context import PredictedFrame
from .camera import resolve_camera
from .color import estimate_color_transform
from .color_transform import Colors
from .warping import compute_view_reprojection, project_pixels, warp_image


@dataclass(frozen=True)
class AlignedImages:
    """Two images of the requested view at low resolution. A correct prediction makes them equal."""

    expected_colors: Colors  # the ground truth under the prediction's color transform, from 0 to 1
    predicted_image: Image  # warped through the estimated camera and the ground truth's depth
    in_view_mask: NDArray[np.bool_]  # the pixels that the prediction shows
    coordinates: NDArray[np.float32]  # the (column, row) of each pixel in the prediction


def align_images(prediction: PredictedFrame) -> AlignedImages:
    """Align `prediction` with its ground truth. Call it through `prediction.get_cached`."""
    view, camera = get_low_resolution_view(prediction.ground_truth), resolve_camera(prediction)
    reprojection_matrix = compute_view_reprojection(
        view, camera.compute_intrinsics(view.K), camera.T_world_camera
    )
    coordinates = project_pixels(view.homogeneous_pixels, reprojection_matrix)
    image = prediction.get_cached(downsample_prediction, LOW_RESOLUTION_WIDTH_PX)
    color_transform = prediction.get_cached(estimate_color_transform)
    expected_colors = color_transform.transform_colors(view.image * np.float32(1 / 255))
    return AlignedImages(expected_colors, *warp_image(image, coordinates), coordinates)
