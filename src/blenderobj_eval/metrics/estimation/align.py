"""Direct image alignment: find the camera that projects ground-truth points onto matching colors.

The alignment runs coarse to fine over a pyramid of band-pass filtered Lab images. The filter removes
the textures that a model may have synthesized, and retains objects, shadows and background edges.
Each level minimizes a Cauchy loss with BFGS, and mutual information scores the result.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import cv2
import numba
import numpy as np
from numpy.typing import NDArray

from ...geometry import intrinsics, poses
from ...geometry.downsampling import downsample_area, downsample_intrinsics
from ...geometry.poses import FloatArray, Poses
from ...storage.video import Image
from ..downsampling import GroundTruthView

# The factor of each level, relative to an input image with a width of about `LOW_RESOLUTION_WIDTH_PX`.
PYRAMID_DOWNSAMPLING_FACTORS = 8, 4, 2, 1
# The difference of Gaussians has these standard deviations, in the pixels of each level.
_FINE_SIGMA_PX, _COARSE_SIGMA_PX = 1.2, 5.0
# The standard deviation of quantization and codec noise, in Lab units. It regularizes variances.
_NOISE_STD_LAB = 0.5
_MIN_OVERLAP_FRACTION = 0.25
_MIN_POINT_COUNT = 8
# At least this fraction of the edge energy that contributes to a point must have a known depth.
_MIN_KNOWN_DEPTH_EDGE_ENERGY_FRACTION = 0.7
_CHANCE_MUTUAL_INFORMATION_NATS = 0.03  # the expected value for unrelated images
_SQUARED_CAUCHY_SCALE = 6.0  # the unit is the initial residual variance
_MAX_BFGS_ITERATIONS = 30
_RELATIVE_HESSIAN_DAMPING = 1e-4  # the unit is the Hessian's largest diagonal element
_MAX_STEP_PX = 2  # the approximate image motion of one BFGS step, in the pixels of each level
_CONVERGENCE_STEP_DIVISOR = 200  # BFGS stops at a step below the maximum step divided by this value
_BACKTRACKING_STEP_DIVISOR = 3  # shortens a step that did not reduce the loss
# The variance that regularizes the residuals' variance, in squared Lab units.
_RESIDUAL_VARIANCE_REGULARIZER = _NOISE_STD_LAB**2 / 25
# A point is projected only if its depth exceeds this fraction of its depth in the reference view.
_MIN_DEPTH_RATIO = 0.05
_OBJECT_DILATION_KERNEL_SIDE_PX = 13  # the kernel defines the points near an object
_MIN_KNOWN_DEPTH_FRACTION = 0.01  # clamps the known-depth fraction, to bound the chance bias

# The parameters are a rotation vector, a translation and the logarithm of the focal length.
_POSE_PARAMETER_COUNT, _PARAMETER_COUNT = 6, 7

# A row of correspondences holds a point's normalized x and y and its inverse depth in the camera,
# and then the reference color and the image color. The image's x gradients (9:12) and y gradients
# (12:15) follow.
_COLOR_COLUMNS = slice(3, 9)
_CORRESPONDENCE_COLUMN_COUNT = 15

Float32Array = NDArray[np.float32]


@dataclass(frozen=True)
class CameraEstimate:
    """A camera pose, and a focal length relative to that of the requested camera."""

    T_world_camera: Poses
    focal_length_scale: float = 1.0  # the estimated focal length divided by the requested one

    def compute_intrinsics(self, K_requested: FloatArray) -> FloatArray:
        """Return `K_requested` with both focal lengths multiplied by `focal_length_scale`."""
        return K_requested @ np.diag([self.focal_length_scale, self.focal_length_scale, 1])


@dataclass(frozen=True)
class Alignment:
    """A camera, and the mutual information in nats between the image and the projected points."""

    camera: CameraEstimate
    mutual_information: float  # 0 for unrelated images; above 3 for the compressed ground truth
    background_mutual_information: float  # excludes the points near an object

    @property
    def score(self) -> float:
        """The maximum of `mutual_information` and `background_mutual_information`.

        The maximum stays high if only the background matches (objects at an incorrect scene time),
        or if only the objects match (a background with different textures).
        """
        return max(self.mutual_information, self.background_mutual_information)


class _RelativeCamera(NamedTuple):
    """A camera in the coordinate frame of the reference view."""

    T_camera_reference: Poses
    focal_length_scale: float


def _convert_to_lab(image: Image) -> Float32Array:
    return cv2.cvtColor(image * np.float32(1 / 255), cv2.COLOR_RGB2Lab)


def _iter_bandpass_levels(image: Image) -> Iterable[tuple[int, Float32Array]]:
    """Yield each level's downsampling factor and its difference of Gaussians in Lab."""
    lab_image = _convert_to_lab(image)
    max_factor = min(lab_image.shape[:2]) // 4
    for nominal_factor in PYRAMID_DOWNSAMPLING_FACTORS:
        factor = max(1, min(nominal_factor, max_factor))
        downsampled_image = downsample_area(lab_image, factor)
        fine_image = cv2.GaussianBlur(downsampled_image, (0, 0), _FINE_SIGMA_PX)
        coarse_image = cv2.GaussianBlur(downsampled_image, (0, 0), _COARSE_SIGMA_PX)
        yield factor, fine_image - coarse_image


def _select_point_pixels(level_image: Any, downsampling_factor: int) -> Any:
    """Return the pixels of `level_image` that are unprojected to points.

    `downsampling_factor` is that of the pyramid level. If it is 1, the result has every second row
    and column. Otherwise it has all pixels.
    """
    return level_image[::2, ::2] if downsampling_factor == 1 else level_image


@dataclass(frozen=True)
class _PyramidLevel:
    channels: Float32Array  # (height, width, 9): the Lab color, its x gradient and its y gradient
    K: FloatArray
    max_visible_point_count: int  # the pixel count after `_select_point_pixels`

    def compute_overlap_fraction(self, visible_point_count: int, points: Float32Array) -> float:
        """Return `visible_point_count` as a fraction of the `points` that could be in view.

        Return 0 if the fraction is below `_MIN_OVERLAP_FRACTION`, or if `visible_point_count` is
        below `_MIN_POINT_COUNT`.
        """
        overlap_fraction = min(
            1, visible_point_count / max(1, min(len(points), self.max_visible_point_count))
        )
        is_sufficient = (
            overlap_fraction >= _MIN_OVERLAP_FRACTION and visible_point_count >= _MIN_POINT_COUNT
        )
        return overlap_fraction if is_sufficient else 0


@dataclass(frozen=True)
class ImagePyramid:
    """The band-pass pyramid of an image whose camera is to be estimated, coarsest level first."""

    levels: list[_PyramidLevel]

    @classmethod
    def from_image(cls, image: Image, K: FloatArray) -> "ImagePyramid":
        levels = []
        for factor, bandpass_image in _iter_bandpass_levels(image):
            gradient_x = cv2.Sobel(bandpass_image, ddepth=-1, dx=1, dy=0, ksize=1, scale=0.5)
            gradient_y = cv2.Sobel(bandpass_image, ddepth=-1, dx=0, dy=1, ksize=1, scale=0.5)
            channels = cv2.merge([bandpass_image, gradient_x, gradient_y])
            max_visible_point_count = _select_point_pixels(bandpass_image, factor).size // 3
            levels.append(
                _PyramidLevel(channels, downsample_intrinsics(K, factor), max_visible_point_count)
            )
        return cls(levels)


@dataclass(frozen=True)
class ReferencePoints:
    """A ground-truth view as a colored point cloud for each pyramid level."""

    levels: list[Float32Array]  # (point, 6): normalized x and y, inverse depth, and band-pass color
    background_points: Float32Array  # the points of the finest level that are not near an object
    T_world_camera: Poses
    known_depth_fraction: float  # the fraction of the finest level's pixels with a known depth

    def copy_without_object_points(self) -> "ReferencePoints":
        """Return a copy whose finest level has only `background_points`."""
        return replace(self, levels=[*self.levels[:-1], self.background_points])

    @classmethod
    def from_view(cls, view: GroundTruthView) -> "ReferencePoints":
        """Unproject the pixels of known depth in each band-pass level of `view.image` to points."""
        # Edges dominate the band-pass response, and an occlusion edge moves with the nearer surface.
        # So a point's inverse depth is the maximum over a 3×3 window, averaged over the point's
        # neighborhood with the edge energy as the weight.
        lab_image = _convert_to_lab(view.image)
        gradients = (
            cv2.Sobel(lab_image, ddepth=-1, dx=0, dy=1),
            cv2.Sobel(lab_image, ddepth=-1, dx=1, dy=0),
        )
        edge_energy = sum(np.square(gradient).sum(-1) for gradient in gradients) + 1
        max_inverse_depth = cv2.dilate(view.inverse_depth, np.ones((3, 3), np.uint8))
        known_depth_energy = edge_energy * (max_inverse_depth >= 0)  # omits edges of unknown depth
        levels = []
        for factor, bandpass_image in _iter_bandpass_levels(view.image):
            weighted_inverse_depth_sum, known_depth_weight, total_weight = (
                cv2.GaussianBlur(downsample_area(layer, factor), (0, 0), _FINE_SIGMA_PX)
                for layer in (
                    known_depth_energy * max_inverse_depth,
                    known_depth_energy,
                    edge_energy,
                )
            )
            inverse_depth = weighted_inverse_depth_sum / np.maximum(known_depth_weight, 1e-6)
            pixels = np.indices(bandpass_image.shape[:2])[::-1].transpose(1, 2, 0)
            K = downsample_intrinsics(view.K, factor)
            rays = intrinsics.unproject_pixels(K, pixels, np.ones(bandpass_image.shape[:2]))
            points = np.dstack([rays[..., :2], inverse_depth, bandpass_image]).astype(np.float32)
            has_depth = known_depth_weight > _MIN_KNOWN_DEPTH_EDGE_ENERGY_FRACTION * total_weight
            has_depth = _select_point_pixels(has_depth, factor)
            levels.append(_select_point_pixels(points, factor)[has_depth])
        background_points = levels[-1]
        if view.instance_map is not None:
            dilated_instance_map = cv2.dilate(
                view.instance_map, np.ones((_OBJECT_DILATION_KERNEL_SIDE_PX,) * 2, np.uint8)
            )
            background_points = background_points[
                _select_point_pixels(dilated_instance_map, downsampling_factor=1)[has_depth] == 0
            ]
        return cls(levels, background_points, view.T_world_camera, float(has_depth.mean()))


@numba.njit(cache=True, nogil=True, error_model="numpy", fastmath=True)
def _sample_projected_points(
    points: Any,
    level_channels: Any,
    K: Any,
    T_camera_reference: Any,
    focal_length_scale: float,
    correspondences: Any,
) -> int:
    """Project `points` into a camera, and sample `level_channels` bilinearly at the projections.

    Each row of `points` holds the normalized x and y and the inverse depth in the reference view,
    and a Lab color. The 9 channels of `level_channels` are the Lab color and its x and y gradients.
    The camera has the pose `T_camera_reference` and the intrinsics `K`, whose focal lengths are
    multiplied by `focal_length_scale`.

    Write one row of `correspondences` for each point in view, and return the number of rows. A row
    holds the normalized x and y and the inverse depth in the camera (0:3), the point's color (3:6),
    and the sampled channels (6:15).
    """
    height, width = level_channels.shape[:2]
    row_index = 0
    for point_index in range(len(points)):
        ray_x, ray_y = points[point_index, 0], points[point_index, 1]
        inverse_depth = points[point_index, 2]
        z = (
            T_camera_reference[2, 0] * ray_x
            + T_camera_reference[2, 1] * ray_y
            + T_camera_reference[2, 2]
            + T_camera_reference[2, 3] * inverse_depth
        )
        x = (
            T_camera_reference[0, 0] * ray_x
            + T_camera_reference[0, 1] * ray_y
            + T_camera_reference[0, 2]
            + T_camera_reference[0, 3] * inverse_depth
        ) / z
        y = (
            T_camera_reference[1, 0] * ray_x
            + T_camera_reference[1, 1] * ray_y
            + T_camera_reference[1, 2]
            + T_camera_reference[1, 3] * inverse_depth
        ) / z
        u = focal_length_scale * K[0, 0] * x + K[0, 2]
        v = focal_length_scale * K[1, 1] * y + K[1, 2]
        if not (z > _MIN_DEPTH_RATIO and 0 <= u < width - 1 and 0 <= v < height - 1):
            continue
        i, j = int(v), int(u)
        weight_x, weight_y = np.float32(u - j), np.float32(v - i)
        correspondences[row_index, 0], correspondences[row_index, 1] = x, y
        correspondences[row_index, 2] = inverse_depth / z
        for channel in range(3):
            correspondences[row_index, 3 + channel] = points[point_index, 3 + channel]
        for channel in range(9):
            upper_value = level_channels[i, j, channel] + weight_x * (
                level_channels[i, j + 1, channel] - level_channels[i, j, channel]
            )
            lower_value = level_channels[i + 1, j, channel] + weight_x * (
                level_channels[i + 1, j + 1, channel] - level_channels[i + 1, j, channel]
            )
            correspondences[row_index, 6 + channel] = upper_value + weight_y * (
                lower_value - upper_value
            )
        row_index += 1
    return row_index


@numba.njit(cache=True, nogil=True, error_model="numpy", fastmath=True)
def _compute_cauchy_loss(
    correspondences: Any, fx: float, fy: float, channel_weights: Any, gradient: Any, hessian: Any
) -> float:
    """Return the mean Cauchy loss of the color residuals in `correspondences`.

    Each row of `correspondences` holds the normalized x and y and the inverse depth (0:3), the
    reference color (3:6), the image color (6:9), and the image's x and y gradients (9:15). `fx` and
    `fy` are the focal lengths in pixels. `channel_weights` scales the squared residual of each Lab
    channel.

    Fill `gradient`, of shape (7,), with the loss gradient, and `hessian` with the Gauss-Newton
    approximation for the first `len(hessian)` parameters. `hessian` may be empty.
    """
    loss_sum, jacobian_x, jacobian_y = 0.0, np.empty(7), np.empty(7)
    gradient[:], hessian[:] = 0, 0
    for row_index in range(len(correspondences)):
        x, y = correspondences[row_index, 0], correspondences[row_index, 1]
        inverse_depth = correspondences[row_index, 2]
        # Accumulate the loss gradient in the image plane, and the structure tensor.
        squared_residual = loss_gradient_x = loss_gradient_y = 0.0
        tensor_xx = tensor_xy = tensor_yy = 0.0
        for channel in range(3):
            residual = (
                correspondences[row_index, 6 + channel] - correspondences[row_index, 3 + channel]
            )
            image_gradient_x = correspondences[row_index, 9 + channel]
            image_gradient_y = correspondences[row_index, 12 + channel]
            squared_residual += channel_weights[channel] * residual * residual
            loss_gradient_x += channel_weights[channel] * residual * image_gradient_x
            loss_gradient_y += channel_weights[channel] * residual * image_gradient_y
            tensor_xx += channel_weights[channel] * image_gradient_x * image_gradient_x
            tensor_xy += channel_weights[channel] * image_gradient_x * image_gradient_y
            tensor_yy += channel_weights[channel] * image_gradient_y * image_gradient_y
        loss_sum += np.log(np.float32(1 + squared_residual))
        robust_weight = 2 / (1 + squared_residual) / len(correspondences)
        # The derivatives of the normalized x and y by rotation, translation and log focal length.
        jacobian_x[0], jacobian_x[1], jacobian_x[2] = -x * y, 1 + x * x, -y
        jacobian_x[3], jacobian_x[4], jacobian_x[5] = inverse_depth, 0, -x * inverse_depth
        jacobian_x[6] = x
        jacobian_y[0], jacobian_y[1], jacobian_y[2] = -1 - y * y, x * y, x
        jacobian_y[3], jacobian_y[4], jacobian_y[5] = 0, inverse_depth, -y * inverse_depth
        jacobian_y[6] = y
        for i in range(7):
            gradient[i] += robust_weight * (
                loss_gradient_x * fx * jacobian_x[i] + loss_gradient_y * fy * jacobian_y[i]
            )
        for i in range(len(hessian)):
            factor_x = (
                robust_weight
                * fx
                * (tensor_xx * fx * jacobian_x[i] + tensor_xy * fy * jacobian_y[i])
            )
            factor_y = (
                robust_weight
                * fy
                * (tensor_xy * fx * jacobian_x[i] + tensor_yy * fy * jacobian_y[i])
            )
            for j in range(len(hessian)):
                hessian[i, j] += factor_x * jacobian_x[j] + factor_y * jacobian_y[j]
    return loss_sum / len(correspondences)


@numba.njit(cache=True, nogil=True)
def _apply_pose_step(T_camera_reference: Any, step: Any) -> Any:
    """Return `T_camera_reference` after the rotation `step[:3]` and the translation `step[3:6]`.

    The Cayley transform keeps the rotation orthonormal.
    """
    x, y, z = step[0] / 2, step[1] / 2, step[2] / 2
    skew_matrix = np.array([[0, -z, y], [z, 0, -x], [-y, x, 0]])
    T_new_old = np.eye(4)
    T_new_old[:3, :3] += 2 * (skew_matrix + skew_matrix @ skew_matrix) / (1 + x * x + y * y + z * z)
    T_new_old[:3, 3] = step[3:6]
    return T_new_old @ T_camera_reference


def _find_correspondences(
    points: Float32Array, level: _PyramidLevel, camera: _RelativeCamera
) -> Float32Array:
    """Pair each of `points` that `camera` has in view with the values of `level` at its projection.

    The result has one row for each such point, in the layout of `_sample_projected_points`.
    """
    correspondence_buffer = np.empty((len(points), _CORRESPONDENCE_COLUMN_COUNT), np.float32)
    visible_point_count = _sample_projected_points(
        points, level.channels, level.K, *camera, correspondence_buffer
    )
    return correspondence_buffer[:visible_point_count]


def _compute_color_covariance(correspondences: Float32Array) -> FloatArray:
    """Return the 6×6 covariance of the reference colors and image colors in `correspondences`."""
    colors = correspondences[:, _COLOR_COLUMNS].astype(np.float64)
    means = np.ones(len(colors)) @ colors / len(colors)
    return colors.T @ colors / len(colors) - np.outer(means, means)


def _update_inverse_hessian(
    inverse_hessian: FloatArray, step: FloatArray, gradient_change: FloatArray
) -> FloatArray:
    """Return the BFGS update of `inverse_hessian` for `step` and its `gradient_change`.

    Return `inverse_hessian` unchanged if the curvature along `step` is not positive.
    """
    curvature = step @ gradient_change
    if curvature > 0:
        projection = np.eye(_PARAMETER_COUNT) - np.outer(step, gradient_change) / curvature
        return projection @ inverse_hessian @ projection.T + np.outer(step, step) / curvature
    return inverse_hessian


def _refine_camera(
    points: Float32Array, level: _PyramidLevel, camera: _RelativeCamera, free_parameter_count: int
) -> _RelativeCamera:
    """Return `camera` optimized to minimize the Cauchy loss between `points` and `level`.

    `free_parameter_count` is 6 to optimize the pose, or 7 to also optimize the focal length. The
    Gauss-Newton Hessian only initializes BFGS. Synthesized texture increases that Hessian, so pure
    Gauss-Newton steps would be too short to converge.
    """
    correspondences = _find_correspondences(points, level, camera)
    if not level.compute_overlap_fraction(len(correspondences), points):
        return camera
    covariance_matrix = _compute_color_covariance(correspondences)
    variances = covariance_matrix.diagonal().reshape(2, 3).sum(0) - 2 * covariance_matrix.diagonal(
        3
    )
    channel_weights = 1 / (_SQUARED_CAUCHY_SCALE * (variances + _RESIDUAL_VARIANCE_REGULARIZER))
    fx, fy = camera.focal_length_scale * level.K[0, 0], camera.focal_length_scale * level.K[1, 1]
    gradient = np.empty(_PARAMETER_COUNT)
    hessian = np.empty((free_parameter_count, free_parameter_count))
    loss = _compute_cauchy_loss(correspondences, fx, fy, channel_weights, gradient, hessian)
    damping = _RELATIVE_HESSIAN_DAMPING * hessian.diagonal().max() + 1e-9
    damped_hessian = hessian + damping * np.eye(free_parameter_count)
    inverse_hessian = np.zeros((_PARAMETER_COUNT, _PARAMETER_COUNT))
    inverse_hessian[:free_parameter_count, :free_parameter_count] = np.linalg.inv(damped_hessian)
    max_step = _MAX_STEP_PX / level.K[0, 0]
    step_scale, empty_hessian = 1.0, np.empty((0, 0))
    for _ in range(_MAX_BFGS_ITERATIONS):
        step = -inverse_hessian @ gradient
        step *= step_scale * min(1, max_step / (np.abs(step).max() + 1e-12))
        if np.abs(step).max() < max_step / _CONVERGENCE_STEP_DIVISOR:
            break
        candidate_camera = _RelativeCamera(
            _apply_pose_step(camera.T_camera_reference, step),
            camera.focal_length_scale * np.exp(step[6]),
        )
        correspondences = _find_correspondences(points, level, candidate_camera)
        new_loss, new_gradient = np.inf, np.empty(_PARAMETER_COUNT)
        if level.compute_overlap_fraction(len(correspondences), points):
            fx = candidate_camera.focal_length_scale * level.K[0, 0]
            fy = candidate_camera.focal_length_scale * level.K[1, 1]
            new_loss = _compute_cauchy_loss(
                correspondences, fx, fy, channel_weights, new_gradient, empty_hessian
            )
        if new_loss >= loss:
            step_scale /= _BACKTRACKING_STEP_DIVISOR
            continue
        inverse_hessian = _update_inverse_hessian(inverse_hessian, step, new_gradient - gradient)
        camera, loss, gradient, step_scale = candidate_camera, new_loss, new_gradient, 1.0
    return camera


def _compute_mutual_information(
    points: Float32Array, level: _PyramidLevel, camera: _RelativeCamera
) -> float:
    """Return the mutual information, in nats, between the colors of `points` and of `level`.

    `level` is sampled where `camera` projects the points.

    Each channel is modeled as a bivariate Gaussian, and a negative correlation counts as 0. The
    sum over channels is weighted by the square root of the fraction of `points` in view.
    """
    correspondences = _find_correspondences(points, level, camera)
    overlap_fraction = level.compute_overlap_fraction(len(correspondences), points)
    if not overlap_fraction:
        return 0.0
    covariance_matrix = _compute_color_covariance(correspondences)
    variances = covariance_matrix.diagonal() + _NOISE_STD_LAB**2
    covariances = np.maximum(covariance_matrix.diagonal(3), 0)
    correlations = covariances / np.sqrt(variances[:3] * variances[3:])
    return float(-np.log(1 - correlations**2).sum() / 2 * np.sqrt(overlap_fraction))


def compute_pose_observability(
    pyramid: ImagePyramid,
    reference_points: ReferencePoints,
    rotation_rad: float,
    translation_m: float,
) -> float:
    """Return the smallest RMS color change, in Lab units, that a unit camera motion causes.

    `pyramid` and `reference_points` must come from the same ground-truth view. A unit motion is a
    rotation by `rotation_rad` or a translation by `translation_m`. The result is the square root of
    the smallest eigenvalue of the Gauss-Newton Hessian in these units.
    """
    level = pyramid.levels[-1]
    identity_camera = _RelativeCamera(np.eye(4), focal_length_scale=1.0)
    correspondences = _find_correspondences(reference_points.levels[-1], level, identity_camera)
    if not len(correspondences):
        return 0.0
    gradient = np.empty(_PARAMETER_COUNT)
    hessian = np.empty((_POSE_PARAMETER_COUNT, _POSE_PARAMETER_COUNT))
    fx, fy = level.K[0, 0], level.K[1, 1]
    _compute_cauchy_loss(correspondences, fx, fy, np.ones(3), gradient, hessian)
    parameter_units = np.repeat([rotation_rad, translation_m], 3)
    min_eigenvalue = np.linalg.eigvalsh(hessian / 2 * np.outer(parameter_units, parameter_units))[0]
    return float(np.sqrt(max(0, min_eigenvalue)))


def align_camera(
    pyramid: ImagePyramid,
    reference_points: ReferencePoints,
    initial_cameras: Sequence[CameraEstimate],
    optimize_focal_length: bool = False,
    first_level_index: int = 0,
) -> Alignment:
    """Align `reference_points` to `pyramid` from each of `initial_cameras`. Return the best result.

    The optimization runs from level `first_level_index` to the finest level, and changes the focal
    length only if `optimize_focal_length` is True. After each level, the cameras are ranked by
    mutual information, and the best third is retained.
    """
    T_world_reference = reference_points.T_world_camera
    free_parameter_count = _PARAMETER_COUNT if optimize_focal_length else _POSE_PARAMETER_COUNT
    candidate_cameras = []
    for initial_camera in initial_cameras:
        T_camera_reference = poses.invert_pose(initial_camera.T_world_camera) @ T_world_reference
        candidate_cameras.append(
            _RelativeCamera(T_camera_reference, initial_camera.focal_length_scale)
        )
    for level_index in range(first_level_index, len(PYRAMID_DOWNSAMPLING_FACTORS)):
        points, level = reference_points.levels[level_index], pyramid.levels[level_index]
        candidate_cameras = [
            _refine_camera(points, level, camera, free_parameter_count)
            for camera in candidate_cameras
        ]
        if len(candidate_cameras) > 1:
            candidate_cameras.sort(
                key=lambda camera: -_compute_mutual_information(points, level, camera)
            )
            candidate_cameras = candidate_cameras[: (len(candidate_cameras) + 2) // 3]
    best_camera, finest_level = candidate_cameras[0], pyramid.levels[-1]
    T_world_camera = T_world_reference @ poses.invert_pose(best_camera.T_camera_reference)
    # Chance mutual information is inversely proportional to the fraction of points with known depth.
    chance_bias = _CHANCE_MUTUAL_INFORMATION_NATS * (
        1 / max(reference_points.known_depth_fraction, _MIN_KNOWN_DEPTH_FRACTION) - 1
    )
    return Alignment(
        CameraEstimate(T_world_camera, float(best_camera.focal_length_scale)),
        _compute_mutual_information(reference_points.levels[-1], finest_level, best_camera)
        - chance_bias,
        _compute_mutual_information(reference_points.background_points, finest_level, best_camera)
        - chance_bias,
    )
