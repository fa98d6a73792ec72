"""Fit a smooth color transform, such as a change of exposure, gamma, saturation or hue.

The transform maps ground-truth colors to predicted colors. The inverse does not exist if the
prediction is clipped. It has few coefficients and a robust loss, so that it cannot explain the
color of a single object. Colors are sRGB, in [0, 1].
"""

from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

from ...geometry.poses import FloatArray

Colors = NDArray[np.float32]  # (..., 3)

# The indices of the features of a color. Each group is (R, G, B, maximum, minimum).
_LINEAR_FEATURES, _ROOT_FEATURES, _SQUARE_FEATURES = slice(0, 5), slice(5, 10), slice(10, 13)
_CONSTANT_FEATURE, _FEATURE_COUNT = 13, 14
# The Geman-McClure scale of each IRLS iteration, as a distance between colors.
_IRLS_SCALES = 0.12, 0.12, 0.1, 0.08, 0.06, 0.06
_RIDGE_WEIGHT = 1e-4  # relative to the sum of the sample weights
_CLIPPING_MARGIN = 0.01  # a predicted channel this near to 0 or 1 is treated as clipped


def _build_coefficient_basis() -> FloatArray:
    """Return the (coefficient, feature, channel) tensor that maps coefficients to a matrix.

    Each channel has its own gain and offset, for white balance. The channels share all other
    coefficients: those of the tone curve, and those that mix channels to change hue and saturation.
    """
    matrices = []

    def add_matrix(features: slice | int, values: FloatArray) -> None:
        matrices.append(np.zeros((_FEATURE_COUNT, 3)))
        matrices[-1][features] = values

    own_channel = np.eye(5, 3)
    for channel_mask in np.eye(3):
        add_matrix(_LINEAR_FEATURES, own_channel * channel_mask)
        add_matrix(_CONSTANT_FEATURE, channel_mask)
    add_matrix(_ROOT_FEATURES, own_channel)
    add_matrix(_SQUARE_FEATURES, np.eye(3))
    for features in (_LINEAR_FEATURES, _ROOT_FEATURES):
        # Each mixing term is a difference from the channel itself, so it is 0 for gray.
        for shift in (1, 2):
            add_matrix(features, np.roll(own_channel, shift, axis=1) - own_channel)
        for extremum_index in (3, 4):
            add_matrix(features, np.eye(5)[:, [extremum_index]] - own_channel)
    return np.array(matrices)


_COEFFICIENT_BASIS = _build_coefficient_basis()
_IDENTITY_MATRIX = np.eye(_FEATURE_COUNT, 3)


def _compute_features(colors: Colors) -> NDArray[np.float32]:
    """Return the (feature, color) matrix of `colors`, which has shape (n, 3)."""
    features = np.empty((_FEATURE_COUNT, len(colors)), np.float32)
    channels = features[:3]
    channels[:] = colors.T
    features[3], features[4] = channels.max(0), channels.min(0)
    features[_ROOT_FEATURES] = np.sqrt(features[_LINEAR_FEATURES])
    features[_SQUARE_FEATURES] = np.square(channels)
    features[_CONSTANT_FEATURE] = 1
    return features


def convert_to_lab(colors: Colors) -> Colors:
    """Return `colors` in CIELAB, with L from 0 to 100."""
    return cv2.cvtColor(colors.reshape(1, -1, 3), cv2.COLOR_RGB2Lab).reshape(colors.shape)


@dataclass(frozen=True)
class ColorTransform:
    """A map between colors that is linear in their features, and then clipped to [0, 1]."""

    matrix: FloatArray  # (feature, channel)

    def transform_colors(self, colors: Colors) -> Colors:
        features = _compute_features(colors.reshape(-1, 3))
        return np.clip(features.T @ self.matrix.astype(np.float32), 0, 1).reshape(colors.shape)

    def compute_mean_difference(self, colors: Colors) -> float:
        """Return the mean CIE76 difference (ΔE) between `colors` and their transformed values."""
        differences = convert_to_lab(self.transform_colors(colors)) - convert_to_lab(colors)
        return float(np.linalg.norm(differences, axis=-1).mean())


IDENTITY_TRANSFORM = ColorTransform(_IDENTITY_MATRIX)


def fit_color_transform(
    reference_colors: Colors,
    predicted_colors: Colors,
    weights: FloatArray,
    initial_weights: FloatArray,
) -> ColorTransform:
    """Fit the transform from `reference_colors` to `predicted_colors`, both of shape (n, 3).

    The method is ridge regression toward a change of exposure, with IRLS. The first fit weights
    the samples by `initial_weights`, which should select those that are least likely to be
    outliers. Later fits use `weights`.
    """
    features = _compute_features(reference_colors).T.astype(np.float64)
    exposure = (initial_weights @ predicted_colors).sum() / max(
        (initial_weights @ reference_colors).sum(), 1e-9
    )
    prior_matrix = exposure * _IDENTITY_MATRIX
    prior_colors = features @ prior_matrix
    basis = _COEFFICIENT_BASIS.reshape(len(_COEFFICIENT_BASIS), -1)
    ridge = _RIDGE_WEIGHT * np.eye(len(basis))

    def solve_least_squares(targets: FloatArray, sample_weights: FloatArray) -> FloatArray:
        weighted_features = features.T * (sample_weights / sample_weights.sum())
        gram_matrix = (weighted_features @ features @ _COEFFICIENT_BASIS).reshape(basis.shape)
        moments = weighted_features @ (targets - prior_colors)
        coefficients = np.linalg.solve(gram_matrix @ basis.T + ridge, basis @ moments.ravel())
        return prior_matrix + (coefficients @ basis).reshape(prior_matrix.shape)

    # A clipped channel only bounds its value, so the fit may exceed it at no cost.
    lower_bounds = np.where(predicted_colors < _CLIPPING_MARGIN, -np.inf, predicted_colors)
    upper_bounds = np.where(predicted_colors > 1 - _CLIPPING_MARGIN, np.inf, predicted_colors)
    matrix = solve_least_squares(np.clip(prior_colors, lower_bounds, upper_bounds), initial_weights)
    for scale in _IRLS_SCALES:
        fitted_colors = features @ matrix
        targets = np.clip(fitted_colors, lower_bounds, upper_bounds)
        squared_residuals = np.square(targets - fitted_colors) @ np.ones(3)
        matrix = solve_least_squares(targets, weights / (1 + squared_residuals / scale**2) ** 2)
    return ColorTransform(matrix)
