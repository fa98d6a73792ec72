"""Detect and match RootSIFT features."""

from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from ..storage.video import Image
from .downsampling import downsample_area
from .poses import FloatArray

_WORKING_WIDTH_PX = 420  # larger images are downsampled; SIFT doubles the size again
_MAX_FEATURE_COUNT = 1200
_SIFT_CONTRAST_THRESHOLD = 0.02  # a fraction of the intensity range
_LOWE_RATIO_THRESHOLD = 0.8


@dataclass(frozen=True)
class Features:
    """The keypoint positions and RootSIFT descriptors of one image."""

    pixels: FloatArray  # (n, 2), at the resolution of the input image
    descriptors: NDArray[np.float32]  # (n, 128), of unit length
    downsampling_factor: int  # the factor by which the image was downsampled for SIFT


def detect_features(image: Image) -> Features:
    """Return the RootSIFT features of `image`, in a deterministic order."""
    downsampling_factor = max(1, round(image.shape[1] / _WORKING_WIDTH_PX))
    gray_image = downsample_area(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), downsampling_factor)
    sift = cv2.SIFT_create(
        _MAX_FEATURE_COUNT, contrastThreshold=_SIFT_CONTRAST_THRESHOLD, enable_precise_upscale=True
    )
    keypoints, descriptors = sift.detectAndCompute(gray_image, None)
    if not len(keypoints):
        return Features(np.zeros((0, 2)), np.zeros((0, 128), np.float32), downsampling_factor)
    pixels = (cv2.KeyPoint_convert(keypoints).astype(np.float64) + 0.5) * downsampling_factor - 0.5
    # OpenCV's keypoint order depends on thread scheduling.
    sort_indices = np.lexsort((descriptors.sum(1), *pixels.T))
    root_descriptors = np.sqrt(descriptors / np.maximum(descriptors.sum(1, keepdims=True), 1))
    return Features(pixels[sort_indices], root_descriptors[sort_indices], downsampling_factor)


def match_features(features: Features, descriptors: NDArray[np.float32]) -> tuple[Any, Any]:
    """Return the indices of the `features` that pass Lowe's ratio test, and of their `descriptors`.

    A descriptor that several features match is assigned to the most similar feature.
    """
    if len(descriptors) < 2:
        return np.zeros(0, np.int64), np.zeros(0, np.int64)
    similarities = features.descriptors @ descriptors.T
    feature_indices, nearest_indices = np.arange(len(similarities)), similarities.argmax(1)
    best_similarities = similarities[feature_indices, nearest_indices]
    similarities[feature_indices, nearest_indices] = -1
    # For unit vectors, 1 - similarity is half the squared distance.
    matched_feature_indices = np.flatnonzero(
        1 - best_similarities < _LOWE_RATIO_THRESHOLD**2 * (1 - similarities.max(1))
    )
    matched_feature_indices = matched_feature_indices[
        np.argsort(-best_similarities[matched_feature_indices], kind="stable")
    ]
    _, first_occurrence_indices = np.unique(
        nearest_indices[matched_feature_indices], return_index=True
    )
    matched_feature_indices = matched_feature_indices[first_occurrence_indices]
    return matched_feature_indices, nearest_indices[matched_feature_indices]
