import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from blenderobj_eval.geometry import intrinsics, poses
from blenderobj_eval.render import rig
from blenderobj_eval.splat.gaussians import Gaussians
from blenderobj_eval.splat.lift import lift_by_depth
from blenderobj_eval.splat.raster import rasterize_gaussians
from blenderobj_eval.splat.views import inpaint_holes, sum_masked_squared_errors
from tests import synthetic

IMAGE_SIZE_PX = 38, 27  # Neither side is a multiple of the tile size.
K = intrinsics.build_intrinsics(fx=30, fy=34, cx=18.5, cy=12)
PIXEL_COORDINATES = np.stack(np.meshgrid(*map(np.arange, IMAGE_SIZE_PX)), -1)


def rasterize_gaussians_brute_force(means, quaternions, scales, opacities, colors, T_world_camera):
    """Return the color and alpha images, evaluating every Gaussian at every pixel in float64.

    `means`, `quaternions` (w, x, y, z), `scales`, `opacities` and `colors` have one row per
    Gaussian. The camera has the pose `T_world_camera` and the intrinsics `K`. Each pixel is sampled
    at its integer coordinates plus 0.5.
    """
    T_camera_world = poses.invert_pose(T_world_camera)
    focal_lengths = K.diagonal()[:2]
    principal_point = K[:2, 2] + 0.5
    color_image = np.zeros((*IMAGE_SIZE_PX[::-1], 3))
    transmittance = np.ones(IMAGE_SIZE_PX[::-1])
    is_saturated = np.zeros(IMAGE_SIZE_PX[::-1], bool)
    camera_means = poses.transform_points(T_camera_world, means)
    for gaussian_index in np.argsort(camera_means[:, 2]):
        depth_m = camera_means[gaussian_index, 2]
        if depth_m < 0.01:
            continue
        scaled_axes = (
            T_camera_world[:3, :3]
            @ Rotation.from_quat(np.roll(quaternions[gaussian_index], -1)).as_matrix()
            * scales[gaussian_index]
        )
        margin_px = 0.15 * np.array(IMAGE_SIZE_PX)
        clamped_direction = np.clip(
            camera_means[gaussian_index, :2] / depth_m,
            -(principal_point + margin_px) / focal_lengths,
            (IMAGE_SIZE_PX + margin_px - principal_point) / focal_lengths,
        )
        projection_jacobian = (
            np.column_stack([np.diag(focal_lengths), -focal_lengths * clamped_direction]) / depth_m
        )
        offsets_px = (
            PIXEL_COORDINATES
            + 0.5
            - (focal_lengths * camera_means[gaussian_index, :2] / depth_m + principal_point)
        )
        conic = np.linalg.inv(
            projection_jacobian @ scaled_axes @ scaled_axes.T @ projection_jacobian.T
            + 0.3 * np.eye(2)
        )
        alpha = np.minimum(
            0.99,
            opacities[gaussian_index]
            * np.exp(-np.einsum("...i,ij,...j", offsets_px, conic, offsets_px) / 2),
        )
        alpha[alpha < 1 / 255] = 0
        is_saturated |= transmittance * (1 - alpha) <= 1e-4
        alpha[is_saturated] = 0
        color_image += (alpha * transmittance)[..., None] * colors[gaussian_index]
        transmittance *= 1 - alpha
    return color_image, 1 - transmittance


@given(st.integers(0, 10**6), st.sampled_from([0, 1, 30, 300]))
def test_rasterizer_matches_brute_force(seed, gaussian_count):
    rng = np.random.default_rng(seed)
    gaussian_parameters = (
        rng.normal(0, 0.8, (gaussian_count, 3)),
        rng.normal(size=(gaussian_count, 4)),
        np.exp(rng.uniform(-5, -0.7, (gaussian_count, 3))),
        rng.uniform(0, 0.98, gaussian_count),
        rng.uniform(size=(gaussian_count, 3)),
    )
    T_world_camera = poses.build_look_at_pose(rng.uniform(0.5, 1.5, 3), np.zeros(3))
    rasterized_images = rasterize_gaussians(
        Gaussians.from_scales(*gaussian_parameters), K, T_world_camera, IMAGE_SIZE_PX
    )
    for actual_image, expected_image in zip(
        rasterized_images,
        rasterize_gaussians_brute_force(*gaussian_parameters, T_world_camera),
        strict=True,
    ):
        absolute_error = np.abs(actual_image - expected_image)
        # Rounding may move a few pixels across the alpha threshold of 1/255.
        assert np.quantile(absolute_error, 0.995) < 2e-4 and absolute_error.max() < 1 / 250


@pytest.mark.parametrize(("opacity", "max_alpha"), [(0.6, 0.99), (1.0, 0.99), (1.0, 0.999)])
def test_rasterized_single_gaussian_matches_closed_form(opacity, max_alpha):
    gaussian = Gaussians.from_scales(
        means=[[0, 0, 2]],
        quaternions_wxyz=[[1, 0, 0, 0]],
        scales=[[0.5, 0.1, 0.3]],
        opacities=[opacity],
        colors=[[1, 0.5, 0]],
    )
    color, alpha = rasterize_gaussians(gaussian, K, np.eye(4), IMAGE_SIZE_PX, max_alpha)
    variances = np.array([30 * 0.5 / 2, 34 * 0.1 / 2]) ** 2 + 0.3
    expected_alpha = np.minimum(
        max_alpha, opacity * np.exp(-((PIXEL_COORDINATES - K[:2, 2]) ** 2 / variances).sum(-1) / 2)
    )
    expected_alpha[expected_alpha < 1 / 255] = 0
    assert np.allclose(alpha, expected_alpha, atol=1e-5)
    assert np.allclose(color, expected_alpha[..., None] * [1, 0.5, 0], atol=1e-5)


@pytest.mark.parametrize("slant_tangent", [0, 0.3, 1.5])
@pytest.mark.parametrize("marker_center_px", [(100.3, 70.6), (131, 80)])
def test_lifted_image_rasterized_from_source_camera_is_opaque_and_keeps_marker_centroid(
    slant_tangent, marker_center_px
):
    size = 208, 120
    K_frame = rig.compute_intrinsics(*size)
    pixel_coordinates = np.stack(np.meshgrid(*map(np.arange, size)), -1)
    depth_m = np.round(
        2 / (1 + slant_tangent * (pixel_coordinates[..., 1] - K_frame[1, 2]) / K_frame[1, 1]), 3
    ).astype(np.float32)
    marker_image = np.rint(
        255 * np.exp(-((pixel_coordinates - marker_center_px) ** 2).sum(-1) / 18)
    ).astype(np.uint8)
    T_world_camera = synthetic.create_orbits()[2].T_world_camera[3]
    color, alpha = rasterize_gaussians(
        lift_by_depth(np.dstack([marker_image] * 3), depth_m, K_frame, T_world_camera),
        K_frame,
        T_world_camera,
        size,
    )
    assert alpha.min() > 0.9
    marker_intensities = color[..., :1] / alpha[..., None]
    assert (
        np.abs(
            (marker_intensities * pixel_coordinates).sum((0, 1)) / marker_intensities.sum()
            - marker_center_px
        ).max()
        < 0.1
    )


def test_lift_by_depth_creates_no_gaussian_across_a_depth_discontinuity():
    depth_m = np.full(IMAGE_SIZE_PX[::-1], 3, np.float32)
    depth_m[8:18, 12:24] = 1
    gaussians = lift_by_depth(np.zeros((*IMAGE_SIZE_PX[::-1], 3), np.uint8), depth_m, K, np.eye(4))
    T_world_side_camera = poses.build_pose(
        Rotation.from_euler("y", -90, degrees=True).as_matrix(), np.array([4.0, 0, 2])
    )
    # Columns 15 to 20 show the gap between the foreground rectangle and the background plane.
    assert (
        rasterize_gaussians(gaussians, K, T_world_side_camera, IMAGE_SIZE_PX)[1][:, 15:21].max()
        == 0
    )


@pytest.mark.parametrize(
    ("source_index", "target_index"), [(0, 1), (1, 0), (2, 0), (0, 2), (1, 2), (2, 1)]
)
def test_rasterized_coverage_matches_ground_truth_visibility(source_index, target_index):
    size = 416, 240
    T_world_object = synthetic.compute_object_poses(scene_index=0, frame_count=9)[4]
    K_frame, trajectories = rig.compute_intrinsics(*size), synthetic.create_orbits()
    T_world_source = trajectories[source_index].T_world_camera[4]
    T_world_target = trajectories[target_index].T_world_camera[4]
    source_layers = synthetic.render_frame(0, K_frame, T_world_source, T_world_object, size)
    gaussians = lift_by_depth(
        source_layers["rgb"], source_layers["depth_mm"] / np.float32(1000), K_frame, T_world_source
    )
    is_covered = rasterize_gaussians(gaussians, K_frame, T_world_target, size)[1] > 0.5
    is_visible = synthetic.compute_visibility(
        K_frame, T_world_target, T_world_source, T_world_object, size
    )
    assert abs(is_covered.mean() - is_visible.mean()) < 0.05
    assert is_covered[is_visible].mean() > 0.98  # The slanted floor has no holes.


@pytest.mark.parametrize("width", [40, 801])
def test_masked_error_ignores_holes_and_inpainting_fills_them(width):
    alpha = np.full((30, width), 0.8, np.float32)
    alpha[:, :10] = 0.4
    color = np.where(alpha > 0.5, alpha * np.float32(100 / 255), 0)[..., None].repeat(3, -1)
    squared_error_sum, covered_pixel_count = sum_masked_squared_errors(
        color, alpha, np.full((30, width, 3), 90, np.uint8)
    )
    assert covered_pixel_count == 30 * (width - 10) and squared_error_sum == pytest.approx(
        300 * covered_pixel_count, rel=1e-4
    )
    assert np.abs(inpaint_holes(color, alpha).astype(int) - 100).max() <= 6
