"""A set of 3D Gaussians, stored as a structure of arrays."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

# The first row of each attribute in `Gaussians.attributes`.
MEAN_ROW = 0
COVARIANCE_ROW = 3
OPACITY_ROW = 9
CUTOFF_ROW = 10
COLOR_ROW = 11
SORT_BIAS_ROW = 14
ATTRIBUTE_ROW_COUNT = 15

MIN_ALPHA = 1 / 255  # a Gaussian does not contribute to a pixel where its alpha is below this value


def compute_cutoff_sigmas(opacity: Any) -> Any:
    """Return the radius, in standard deviations, at which `opacity` decays to `MIN_ALPHA`."""
    return np.sqrt(2 * np.log(np.maximum(opacity / MIN_ALPHA, 1)))


@dataclass(frozen=True)
class Gaussians:
    """3D Gaussians, one per column of `attributes`, so that the rasterizer's loops vectorize.

    The covariance rows are xx, xy, xz, yy, yz and zz. Colors range from 0 to 1. The sort bias
    offsets a Gaussian's sort depth, in units of the Gaussian's standard deviation along the optical
    axis (its depth extent). A bias of 0 gives gsplat's order.
    """

    attributes: NDArray[np.float32]  # (ATTRIBUTE_ROW_COUNT, Gaussian count)

    @classmethod
    def from_scales(
        cls, means: Any, quaternions_wxyz: Any, scales: Any, opacities: Any, colors: Any
    ) -> "Gaussians":
        """Create Gaussians from gsplat's parameters, after their activation functions.

        Args:
            means: The centers, of shape (N, 3).
            quaternions_wxyz: The orientations, of shape (N, 4).
            scales: Standard deviations along the principal axes, of shape (N, 3).
            opacities: The alpha values at the centers, of shape (N,).
            colors: The RGB values from 0 to 1, of shape (N, 3).
        """
        from scipy.spatial.transform import Rotation

        attributes = np.zeros((ATTRIBUTE_ROW_COUNT, len(means)), np.float32)
        if len(means):
            rotations = Rotation.from_quat(np.roll(quaternions_wxyz, -1, 1)).as_matrix()
            scaled_axes = rotations * np.asarray(scales)[:, None]
            upper_triangle_indices = zip(*np.triu_indices(3), strict=True)
            attributes[MEAN_ROW:COVARIANCE_ROW] = np.transpose(means)
            attributes[COVARIANCE_ROW:OPACITY_ROW] = [
                (scaled_axes[:, i] * scaled_axes[:, j]).sum(1) for i, j in upper_triangle_indices
            ]
            attributes[OPACITY_ROW] = opacities
            attributes[CUTOFF_ROW] = compute_cutoff_sigmas(np.asarray(opacities))
            attributes[COLOR_ROW:SORT_BIAS_ROW] = np.transpose(colors)
        return cls(attributes)
