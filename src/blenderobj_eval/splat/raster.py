"""Rasterize 3D Gaussians as gsplat does: EWA projection, then front-to-back alpha compositing.

gsplat samples pixels at +0.5. This package has integer pixel centers, so gsplat's principal point
is (cx + 0.5, cy + 0.5), where (cx, cy) is the principal point of `K`.
"""

from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray

from ..geometry.poses import FloatArray, Poses, invert_pose
from ..image_types import ImageSize
from .gaussians import COLOR_ROW, COVARIANCE_ROW, CUTOFF_ROW, OPACITY_ROW, SORT_BIAS_ROW, Gaussians
from .tile import LANE_COUNT, TILE_SIDE_PX, blend_tile

MAX_ALPHA = 0.99  # The value in gsplat's main branch. gsplat 1.5.3 uses 0.999.

f32 = np.float32
_NEAR_PLANE_M = f32(0.01)
_FAR_PLANE_M = f32(1e10)
_LOW_PASS_VARIANCE_PX2 = f32(0.3)
# The projection's Jacobian is clamped beyond this margin, which is a fraction of the image size.
_RELATIVE_FRUSTUM_MARGIN = f32(0.15)
# This fraction of the depth is added to each depth extent, so that the sort bias also applies to a
# fronto-parallel surface, whose extent is 0.
_MIN_RELATIVE_DEPTH_EXTENT = f32(3e-4)
_GAUSSIANS_PER_CHUNK = 1024
_FLOATS_PER_TILE = 4 * LANE_COUNT


@numba.njit(cache=True, nogil=True, error_model="numpy", fastmath={"contract"})
def _project_chunk(
    attributes: Any,
    start_index: int,
    chunk_length: int,
    T_camera_world: Any,
    intrinsics: Any,
    projections: Any,
) -> None:
    """Project `chunk_length` Gaussians, from `start_index`, into `projections`.

    `projections` has 8 rows of length `_GAUSSIANS_PER_CHUNK`: the center's x and y in pixels, the
    exponent coefficients `a`, `b` and `c` of `blend_tile`, the x and y radii in pixels, and the
    sort depth. The radii of a culled Gaussian are 0.
    `attributes` is `Gaussians.attributes`, and `intrinsics` is (fx, fy, cx, cy, width, height).
    """
    fx = intrinsics[0]
    fy = intrinsics[1]
    cx = intrinsics[2]
    cy = intrinsics[3]
    width = intrinsics[4]
    height = intrinsics[5]
    min_u = -(cx + f32(0.5) + _RELATIVE_FRUSTUM_MARGIN * width) / fx
    max_u = (width + _RELATIVE_FRUSTUM_MARGIN * width - cx - f32(0.5)) / fx
    min_v = -(cy + f32(0.5) + _RELATIVE_FRUSTUM_MARGIN * height) / fy
    max_v = (height + _RELATIVE_FRUSTUM_MARGIN * height - cy - f32(0.5)) / fy
    r00 = T_camera_world[0, 0]
    r01 = T_camera_world[0, 1]
    r02 = T_camera_world[0, 2]
    tx = T_camera_world[0, 3]
    r10 = T_camera_world[1, 0]
    r11 = T_camera_world[1, 1]
    r12 = T_camera_world[1, 2]
    ty = T_camera_world[1, 3]
    r20 = T_camera_world[2, 0]
    r21 = T_camera_world[2, 1]
    r22 = T_camera_world[2, 2]
    tz = T_camera_world[2, 3]
    for i in range(chunk_length):
        gaussian_index = np.uint64(start_index + i)
        mean_x = attributes[0, gaussian_index]
        mean_y = attributes[1, gaussian_index]
        mean_z = attributes[2, gaussian_index]
        xx = attributes[COVARIANCE_ROW, gaussian_index]
        xy = attributes[COVARIANCE_ROW + 1, gaussian_index]
        xz = attributes[COVARIANCE_ROW + 2, gaussian_index]
        yy = attributes[COVARIANCE_ROW + 3, gaussian_index]
        yz = attributes[COVARIANCE_ROW + 4, gaussian_index]
        zz = attributes[COVARIANCE_ROW + 5, gaussian_index]
        z = r20 * mean_x + r21 * mean_y + r22 * mean_z + tz
        inverse_z = f32(1) / z
        x = (r00 * mean_x + r01 * mean_y + r02 * mean_z + tx) * inverse_z
        y = (r10 * mean_x + r11 * mean_y + r12 * mean_z + ty) * inverse_z
        u, v = min(max(x, min_u), max_u), min(max(y, min_v), max_v)
        # (j0, j1, j2) and (k0, k1, k2) are the projection Jacobian's rows in the world frame.
        j0 = (r00 - u * r20) * fx * inverse_z
        j1 = (r01 - u * r21) * fx * inverse_z
        j2 = (r02 - u * r22) * fx * inverse_z
        k0 = (r10 - v * r20) * fy * inverse_z
        k1 = (r11 - v * r21) * fy * inverse_z
        k2 = (r12 - v * r22) * fy * inverse_z
        # The covariance in the image is [[a, b], [b, c]].
        s0 = xx * j0 + xy * j1 + xz * j2
        s1 = xy * j0 + yy * j1 + yz * j2
        s2 = xz * j0 + yz * j1 + zz * j2
        a, b = s0 * j0 + s1 * j1 + s2 * j2 + _LOW_PASS_VARIANCE_PX2, s0 * k0 + s1 * k1 + s2 * k2
        c = (
            xx * k0 * k0
            + yy * k1 * k1
            + zz * k2 * k2
            + f32(2) * (xy * k0 * k1 + xz * k0 * k2 + yz * k1 * k2)
            + _LOW_PASS_VARIANCE_PX2
        )
        depth_variance = (
            xx * r20 * r20
            + yy * r21 * r21
            + zz * r22 * r22
            + f32(2) * (xy * r20 * r21 + xz * r20 * r22 + yz * r21 * r22)
        )
        determinant = a * c - b * b
        cutoff_sigmas = (
            attributes[CUTOFF_ROW, gaussian_index]
            if (z >= _NEAR_PLANE_M) & (z <= _FAR_PLANE_M) & (determinant > 0)
            else f32(0)
        )
        half_inverse_determinant = f32(0.5) / determinant
        projections[i], projections[_GAUSSIANS_PER_CHUNK + i] = fx * x + cx, fy * y + cy
        projections[2 * _GAUSSIANS_PER_CHUNK + i] = c * half_inverse_determinant
        projections[3 * _GAUSSIANS_PER_CHUNK + i] = f32(-2) * b * half_inverse_determinant
        projections[4 * _GAUSSIANS_PER_CHUNK + i] = a * half_inverse_determinant
        projections[5 * _GAUSSIANS_PER_CHUNK + i], projections[6 * _GAUSSIANS_PER_CHUNK + i] = (
            cutoff_sigmas * np.sqrt(a),
            cutoff_sigmas * np.sqrt(c),
        )
        depth_extent = np.sqrt(max(depth_variance, f32(0))) + _MIN_RELATIVE_DEPTH_EXTENT * z
        projections[7 * _GAUSSIANS_PER_CHUNK + i] = max(
            z + attributes[SORT_BIAS_ROW, gaussian_index] * depth_extent, _NEAR_PLANE_M
        )


@numba.njit(cache=True, nogil=True, error_model="numpy")
def _project_and_cull_gaussians(attributes: Any, T_camera_world: Any, intrinsics: Any) -> Any:
    """Return a record and a sort key for each Gaussian that overlaps the image.

    `attributes` is `Gaussians.attributes`, and `intrinsics` is (fx, fy, cx, cy, width, height).

    A record holds 9 floats (x, y, three exponent coefficients, opacity and RGB), then 4 uint16 values
    (the first and last tile column, and the first and last tile row). A key holds the sort depth in
    its high 32 bits, and the record's index in its low 32 bits.
    """
    gaussian_count = attributes.shape[1]
    max_x, max_y = intrinsics[4] - f32(1), intrinsics[5] - f32(1)
    records = np.empty((gaussian_count, 11), np.float32)
    sort_keys = np.empty(gaussian_count, np.uint64)
    tile_bounds = records.view(np.uint16)  # columns 18 to 21 alias the last 2 floats of a record
    projections = np.empty(8 * _GAUSSIANS_PER_CHUNK, np.float32)
    visible_gaussian_count = 0
    projection_bits = projections.view(np.uint32)  # Positive floats sort like their bit patterns.
    for start_index in range(0, gaussian_count, _GAUSSIANS_PER_CHUNK):
        chunk_length = min(_GAUSSIANS_PER_CHUNK, gaussian_count - start_index)
        _project_chunk(
            attributes, start_index, chunk_length, T_camera_world, intrinsics, projections
        )
        for i in range(chunk_length):
            x = projections[i]
            y = projections[_GAUSSIANS_PER_CHUNK + i]
            radius_x = projections[5 * _GAUSSIANS_PER_CHUNK + i]
            radius_y = projections[6 * _GAUSSIANS_PER_CHUNK + i]
            if not (
                radius_x > 0
                and x + radius_x >= 0
                and x - radius_x <= max_x
                and y + radius_y >= 0
                and y - radius_y <= max_y
            ):
                continue
            for j in range(5):
                records[visible_gaussian_count, j] = projections[j * _GAUSSIANS_PER_CHUNK + i]
            records[visible_gaussian_count, 5] = attributes[OPACITY_ROW, start_index + i]
            for j in range(3):
                records[visible_gaussian_count, 6 + j] = attributes[COLOR_ROW + j, start_index + i]
            tile_bounds[visible_gaussian_count, 18] = (
                int(np.ceil(max(x - radius_x, f32(0)))) // TILE_SIDE_PX
            )
            tile_bounds[visible_gaussian_count, 19] = int(min(x + radius_x, max_x)) // TILE_SIDE_PX
            tile_bounds[visible_gaussian_count, 20] = (
                int(np.ceil(max(y - radius_y, f32(0)))) // TILE_SIDE_PX
            )
            tile_bounds[visible_gaussian_count, 21] = int(min(y + radius_y, max_y)) // TILE_SIDE_PX
            sort_keys[visible_gaussian_count] = (
                np.uint64(projection_bits[7 * _GAUSSIANS_PER_CHUNK + i]) << np.uint64(32)
            ) | np.uint64(visible_gaussian_count)
            visible_gaussian_count += 1
    return records, sort_keys[:visible_gaussian_count]


@numba.njit(cache=True, nogil=True, error_model="numpy")
def _composite_gaussians(
    records: Any, sort_keys: Any, width: int, height: int, max_alpha: Any
) -> Any:
    """Composite `records` in the order of `sort_keys`, and return the color and alpha images.

    Each record holds 9 floats (x, y, three exponent coefficients, opacity and RGB), then 4 uint16
    values (the first and last tile column, and the first and last tile row). The low 32 bits of a
    sort key are an index into `records`. The alpha of each Gaussian is clamped to `max_alpha`.
    """
    tile_column_count, tile_row_count = -(-width // TILE_SIDE_PX), -(-height // TILE_SIDE_PX)
    unaligned_buffer = np.zeros(
        (tile_column_count * tile_row_count + 1) * _FLOATS_PER_TILE, np.float32
    )
    # Align the tiles to cache lines of 64 bytes.
    framebuffer = unaligned_buffer[-np.int64(unaligned_buffer.ctypes.data) % 64 // 4 :]
    for tile_index in range(tile_column_count * tile_row_count):
        framebuffer[
            (tile_index + 1) * _FLOATS_PER_TILE - LANE_COUNT : (tile_index + 1) * _FLOATS_PER_TILE
        ] = 1
    record_batch = np.empty((256, 11), np.float32)
    tile_bounds = record_batch.view(np.uint16)
    for start_index in range(0, len(sort_keys), len(record_batch)):
        batch_length = min(len(record_batch), len(sort_keys) - start_index)
        # Gather the records in a separate loop, so that their cache misses overlap.
        for i in range(batch_length):
            record_index = sort_keys[start_index + i] & np.uint64(0xFFFFFFFF)
            for j in range(11):
                record_batch[i, j] = records[record_index, j]
        for i in range(batch_length):
            x = record_batch[i, 0]
            y = record_batch[i, 1]
            a = record_batch[i, 2]
            b = record_batch[i, 3]
            c = record_batch[i, 4]
            opacity = record_batch[i, 5]
            red = record_batch[i, 6]
            green = record_batch[i, 7]
            blue = record_batch[i, 8]
            for row in range(tile_bounds[i, 20], tile_bounds[i, 21] + 1):
                for column in range(tile_bounds[i, 18], tile_bounds[i, 19] + 1):
                    dx, dy = f32(column * TILE_SIDE_PX) - x, f32(row * TILE_SIDE_PX) - y
                    tile_offset = (row * tile_column_count + column) * _FLOATS_PER_TILE
                    blend_tile(
                        framebuffer,
                        tile_offset,
                        dx,
                        dy,
                        a,
                        b,
                        c,
                        opacity,
                        max_alpha,
                        red,
                        green,
                        blue,
                    )

    color_image = np.empty((height, width, 3), np.float32)
    alpha_image = np.empty((height, width), np.float32)
    for row in range(height):
        for column in range(width):
            pixel_offset = np.uint64(
                (row // TILE_SIDE_PX * tile_column_count + column // TILE_SIDE_PX)
                * _FLOATS_PER_TILE
                + row % TILE_SIDE_PX * TILE_SIDE_PX
                + column % TILE_SIDE_PX
            )
            for channel in range(3):
                color_image[row, column, channel] = framebuffer[
                    pixel_offset + np.uint64(channel * LANE_COUNT)
                ]
            alpha_image[row, column] = 1 - abs(
                framebuffer[pixel_offset + np.uint64(3 * LANE_COUNT)]
            )
    return color_image, alpha_image


def rasterize_gaussians(
    gaussians: Gaussians,
    K: FloatArray,
    T_world_camera: Poses,
    size: ImageSize,
    max_alpha: float = MAX_ALPHA,
) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """Render `gaussians` at the image `size`, with intrinsics `K` and pose `T_world_camera`.

    Return the premultiplied color image (height, width, 3) and the alpha image (height, width).
    The alpha of each Gaussian is clamped to `max_alpha`.
    """
    intrinsics = np.array([K[0, 0], K[1, 1], K[0, 2], K[1, 2], *size], np.float32)
    records, sort_keys = _project_and_cull_gaussians(
        gaussians.attributes, invert_pose(T_world_camera).astype(np.float32), intrinsics
    )
    sort_keys.sort()
    return _composite_gaussians(records, sort_keys, size[0], size[1], f32(max_alpha))
