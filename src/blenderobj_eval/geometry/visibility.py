"""Compute which pixels of a target frame are visible in one source frame, or in any of them.

A depth of 0 denotes the sky. An unknown depth is a negative value in a depth map in meters, and the
value 1 in a stored depth map in millimeters.
"""

from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray

from ..image_types import Mask
from .intrinsics import compute_reprojection_matrix
from .poses import FloatArray, Poses, invert_pose

_RELATIVE_DEPTH_TOLERANCE = 0.004
_DEPTH_TOLERANCE_M = 0.002  # depth is stored in millimeters
_TILE_SIDE_PX = 16
_MIN_DEPTH_RATIO = 1e-6  # at a smaller source/target depth ratio, a point is behind the camera
# A point is hidden if its depth exceeds this multiple of all four neighboring source depths.
_MAX_NEIGHBOR_DEPTH_RATIO = 1.5
# The sentinel for an unset inverse depth gradient, and the upper bound of a valid gradient. The unit
# is 1/(m·px).
_UNSET_GRADIENT = 1e9
_MAX_VALID_GRADIENT = 1e8
_MIN_VALID_DEPTH_M = 0.0015  # a smaller depth, other than 0, is unknown
_FRAME_SEARCH_STRIDE = 10_007  # a prime above any frame count, so the search visits every frame
_HIDDEN_LABEL, _VISIBLE_LABEL, _UNKNOWN_LABEL = range(3)

# The row indices of `pending_pixels`, which has one column for each pending target pixel.
(
    _COLUMN_FIELD,
    _ROW_FIELD,
    _INVERSE_DEPTH_FIELD,
    _DEPTH_FIELD,
    _GRADIENT_X_FIELD,
    _GRADIENT_Y_FIELD,
) = range(6)
_PIXEL_FIELD_COUNT = 6

Depth = NDArray[np.float32]
f32 = np.float32


@numba.njit(inline="always", error_model="numpy")
def _classify_pixel(
    source_depth: Any, depth_unit_m: Any, x: Any, y: Any, depth_ratio: Any, target_depth_m: Any
) -> Any:
    """Depth-test a target pixel that reprojects to (`x`, `y`) in the image `source_depth`.

    `depth_unit_m` converts `source_depth` to meters. `depth_ratio` is the point's depth in the
    source camera, divided by `target_depth_m`.
    Returns `_HIDDEN_LABEL`, `_VISIBLE_LABEL` or `_UNKNOWN_LABEL`.
    """
    height, width = source_depth.shape
    if not (
        depth_ratio > _MIN_DEPTH_RATIO and -0.5 <= x < width - 0.5 and -0.5 <= y < height - 0.5
    ):
        return _HIDDEN_LABEL
    surface_depth_m = f32(source_depth[int(y + 0.5), int(x + 0.5)]) * depth_unit_m
    point_depth_m = depth_ratio * target_depth_m
    tolerance_m = _DEPTH_TOLERANCE_M + _RELATIVE_DEPTH_TOLERANCE * point_depth_m
    if surface_depth_m < _MIN_VALID_DEPTH_M:
        return _VISIBLE_LABEL if surface_depth_m == 0 else _UNKNOWN_LABEL
    if target_depth_m == 0:
        return _HIDDEN_LABEL
    if point_depth_m <= surface_depth_m + tolerance_m or width == 1 or height == 1:
        return _VISIBLE_LABEL if point_depth_m <= surface_depth_m + tolerance_m else _HIDDEN_LABEL
    # A slanted surface may be deeper between pixel centers. Inverse depth is linear on a plane,
    # so interpolate it bilinearly from the four neighboring depths.
    top, left = min(int(y), height - 2), min(int(x), width - 2)
    z00 = f32(source_depth[top, left]) * depth_unit_m
    z01 = f32(source_depth[top, left + 1]) * depth_unit_m
    z10 = f32(source_depth[top + 1, left]) * depth_unit_m
    z11 = f32(source_depth[top + 1, left + 1]) * depth_unit_m
    if (
        min(z00, z01, z10, z11) < _MIN_VALID_DEPTH_M
        or point_depth_m > max(z00, z01, z10, z11) * _MAX_NEIGHBOR_DEPTH_RATIO
    ):
        return _HIDDEN_LABEL
    u, v = x - left, y - top
    inverse_depth = (1 - v) * ((1 - u) / z00 + u / z01) + v * ((1 - u) / z10 + u / z11)
    is_on_surface = abs(point_depth_m * inverse_depth - 1) <= tolerance_m * inverse_depth
    return _VISIBLE_LABEL if is_on_surface else _HIDDEN_LABEL


@numba.njit(cache=True, nogil=True, error_model="numpy", fastmath=True)
def _classify_pixels(target_depth_m: Any, source_depth_m: Any, M: Any) -> Any:
    """Return the visibility label from `_classify_pixel` for every pixel of `target_depth_m`.

    `M` is the 3×4 matrix that reprojects (column, row, 1, inverse depth) in the target to a pixel
    of `source_depth_m`.
    """
    labels = np.empty(target_depth_m.shape, np.uint8)
    source_columns, source_rows, depth_ratios = np.empty((3, target_depth_m.shape[1]), np.float32)
    for row in range(target_depth_m.shape[0]):
        row_offset = M[:, 1] * f32(row) + M[:, 2]
        for column in range(target_depth_m.shape[1]):
            depth_m, u = target_depth_m[row, column], f32(column)
            inverse_depth = f32(1) / depth_m if depth_m > 0 else f32(0)  # sky is infinitely far
            depth_ratios[column] = z = M[2, 0] * u + row_offset[2] + M[2, 3] * inverse_depth
            source_columns[column] = (M[0, 0] * u + row_offset[0] + M[0, 3] * inverse_depth) / z
            source_rows[column] = (M[1, 0] * u + row_offset[1] + M[1, 3] * inverse_depth) / z
        for column in range(target_depth_m.shape[1]):
            x, y, depth_m = source_columns[column], source_rows[column], target_depth_m[row, column]
            labels[row, column] = (
                _UNKNOWN_LABEL
                if depth_m < 0
                else _classify_pixel(source_depth_m, f32(1), x, y, depth_ratios[column], depth_m)
            )
    return labels


def compute_visibility_masks(
    target_depth_m: Depth,
    K_target: FloatArray,
    T_world_target: Poses,
    source_depth_m: Depth,
    K_source: FloatArray,
    T_world_source: Poses,
) -> tuple[Mask, Mask]:
    """Return the masks of the target pixels that are visible, and hidden, in the source frame.

    Both depth maps must show the same scene frame. A pixel whose test needs an unknown depth is in
    neither mask. Sky is visible if the source has sky in the same direction.
    """
    T_source_target = invert_pose(T_world_source) @ T_world_target
    reprojection_matrix = compute_reprojection_matrix(K_source, T_source_target, K_target)
    labels = _classify_pixels(target_depth_m, source_depth_m, reprojection_matrix)
    return labels == _VISIBLE_LABEL, labels == _HIDDEN_LABEL


@numba.njit(inline="always")
def _is_outside_frustum(
    M: Any, box_center: Any, box_half_extent: Any, width: int, height: int
) -> bool:
    """Return whether a box reprojects entirely beyond one edge of a `width`×`height` image.

    The box is axis-aligned, and `box_center` and `box_half_extent` are in the coordinates (column,
    row, 1, inverse depth). `M` is the 3×4 reprojection matrix from these coordinates to the image.
    """
    for edge_index in range(4):
        axis, sign = edge_index // 2, f32(1 - 2 * (edge_index % 2))
        edge_px = f32(-1) if sign > 0 else f32(height if axis else width)
        max_signed_distance = f32(0)
        for component_index in range(4):
            normal_component = sign * (M[axis, component_index] - edge_px * M[2, component_index])
            max_signed_distance += (
                normal_component * box_center[component_index]
                + abs(normal_component) * box_half_extent[component_index]
            )
        if max_signed_distance < 0:
            return True
    return False


@numba.njit(inline="always", error_model="numpy")
def _compute_inverse_depth_gradient(
    depth_m: Any, row: int, column: int, row_step: int, column_step: int
) -> Any:
    """Return the derivative of inverse depth at a pixel, in the direction (`row_step`, `column_step`).

    The result is the mean of the two one-sided differences of 1 / `depth_m` if they are equal
    within the depth tolerance. Otherwise the result is the difference of smaller magnitude, because
    the larger difference may cross a silhouette.
    """
    gradient = f32(_UNSET_GRADIENT)
    inverse_depth = f32(1) / depth_m[row, column]
    for direction in (-1, 1):
        y, x = row + direction * row_step, column + direction * column_step
        if 0 <= y < depth_m.shape[0] and 0 <= x < depth_m.shape[1] and depth_m[y, x] > 0:
            difference = (f32(1) / depth_m[y, x] - inverse_depth) * f32(direction)
            if abs(difference - gradient) < _DEPTH_TOLERANCE_M * inverse_depth * inverse_depth:
                return (difference + gradient) / f32(2)
            gradient = difference if abs(difference) < abs(gradient) else gradient
    return gradient if gradient < _MAX_VALID_GRADIENT else f32(0)


@numba.njit(cache=True, nogil=True, error_model="numpy", fastmath=True)
def _search_source_frames(
    pending_pixels: Any,
    pending_pixel_count: int,
    source_depths_mm: Any,
    reprojections: Any,
    epipoles: Any,
    first_frame_index: int,
    never_seen_mask: Any,
    scratch_buffer: Any,
) -> int:
    """Set `never_seen_mask` to False at each pending pixel that may be visible in a source frame.

    The first `pending_pixel_count` columns of `pending_pixels` are target pixels of one rigid body.
    Its rows are the pixel column, the pixel row, the inverse depth, the depth, and the x and y
    gradients of the inverse depth. For each frame of `source_depths_mm`, `reprojections` holds the
    3×4 reprojection matrix, and `epipoles` holds the source camera's center in homogeneous target
    pixel coordinates. `pending_pixels` and `scratch_buffer` are overwritten.

    The search starts at `first_frame_index`. Return the index of the last frame that changed the
    mask, or `first_frame_index` if no frame did.
    """
    columns, rows = pending_pixels[_COLUMN_FIELD], pending_pixels[_ROW_FIELD]
    inverse_depths, depths_m = pending_pixels[_INVERSE_DEPTH_FIELD], pending_pixels[_DEPTH_FIELD]
    gradients_x, gradients_y = pending_pixels[_GRADIENT_X_FIELD], pending_pixels[_GRADIENT_Y_FIELD]
    source_columns = scratch_buffer[0]
    source_rows = scratch_buffer[1]
    depth_ratios = scratch_buffer[2]
    frame_count, height, width = source_depths_mm.shape
    last_hit_frame_index = first_frame_index
    box_center, box_half_extent = scratch_buffer[3, :4], scratch_buffer[3, 4:8]
    box_center[2], box_half_extent[2] = 1, 0
    for field_index, axis in enumerate((0, 1, 3)):  # the column, row and inverse depth fields
        field_values = pending_pixels[field_index, :pending_pixel_count]
        min_value, max_value = field_values.min(), field_values.max()
        box_center[axis], box_half_extent[axis] = (
            (max_value + min_value) / 2,
            (max_value - min_value) / 2,
        )
    for iteration in range(frame_count):
        frame_index = (first_frame_index + iteration * _FRAME_SEARCH_STRIDE) % frame_count
        M, source_depth_mm = reprojections[frame_index], source_depths_mm[frame_index]
        if _is_outside_frustum(M, box_center, box_half_extent, width, height):
            continue
        (m00, m01, m02, m03), (m10, m11, m12, m13), (m20, m21, m22, m23) = M[0], M[1], M[2]
        epipole_x, epipole_y, epipole_z = epipoles[frame_index]
        # The depth test is in a separate loop, so that this loop vectorizes.
        for pixel_index in range(pending_pixel_count):
            u = columns[pixel_index]
            v = rows[pixel_index]
            inverse_depth = inverse_depths[pixel_index]
            z = m20 * u + m21 * v + m22 + m23 * inverse_depth
            source_columns[pixel_index] = (m00 * u + m01 * v + m02 + m03 * inverse_depth) / z
            source_rows[pixel_index] = (m10 * u + m11 * v + m12 + m13 * inverse_depth) / z
            # Cull back faces: near a silhouette, they pass the depth test in some frames.
            is_back_facing = (
                gradients_x[pixel_index] * (epipole_x - u * epipole_z)
                + gradients_y[pixel_index] * (epipole_y - v * epipole_z)
                + inverse_depth * epipole_z
                > 1
            )
            depth_ratios[pixel_index] = f32(0) if is_back_facing else z
        for pixel_index in range(pending_pixel_count - 1, -1, -1):
            x = source_columns[pixel_index]
            y = source_rows[pixel_index]
            depth_ratio = depth_ratios[pixel_index]
            label = _classify_pixel(
                source_depth_mm, f32(0.001), x, y, depth_ratio, depths_m[pixel_index]
            )
            if label != _HIDDEN_LABEL:
                never_seen_mask[int(rows[pixel_index]), int(columns[pixel_index])] = False
                last_hit_frame_index = frame_index
                pending_pixel_count -= 1
                # Replace this pixel with the last pending pixel.
                for field_index in range(_PIXEL_FIELD_COUNT):
                    pending_pixels[field_index, pixel_index] = pending_pixels[
                        field_index, pending_pixel_count
                    ]
        if pending_pixel_count == 0:
            break
    return last_hit_frame_index


@numba.njit(cache=True, nogil=True, error_model="numpy", fastmath=True)
def _search_tiles(
    target_depth_m: Any,
    body_ids: Any,
    candidate_mask: Any,
    source_depths_mm: Any,
    reprojections: Any,
    epipoles: Any,
) -> Any:
    """Return the mask of the `candidate_mask` pixels that are hidden in every source frame.

    Pixels are grouped by tile and body, so that one frustum test rejects a frame for a whole group.
    `body_ids` holds the rigid body index of each target pixel. `reprojections` holds 3×4
    reprojection matrices, and `epipoles` holds the source camera centers in homogeneous target
    pixel coordinates. Both arrays are indexed by body, and then by source frame.
    """
    height, width = target_depth_m.shape
    body_count = len(reprojections)
    never_seen_mask = candidate_mask.copy()
    scratch_buffer = np.empty((4, _TILE_SIDE_PX**2), np.float32)
    pending_pixels = np.empty((body_count, _PIXEL_FIELD_COUNT, _TILE_SIDE_PX**2), np.float32)
    pending_pixel_counts, last_hit_frame_indices = np.zeros((2, body_count), np.int64)
    for top in range(0, height, _TILE_SIDE_PX):
        for left in range(0, width, _TILE_SIDE_PX):
            pending_pixel_counts[:] = 0
            for row in range(top, min(top + _TILE_SIDE_PX, height)):
                for column in range(left, min(left + _TILE_SIDE_PX, width)):
                    if not candidate_mask[row, column]:
                        continue
                    body_id, depth_m = body_ids[row, column], target_depth_m[row, column]
                    pixel_index = pending_pixel_counts[body_id]
                    (
                        pending_pixels[body_id, _COLUMN_FIELD, pixel_index],
                        pending_pixels[body_id, _ROW_FIELD, pixel_index],
                    ) = column, row
                    pending_pixels[body_id, _INVERSE_DEPTH_FIELD, pixel_index] = (
                        f32(1) / depth_m if depth_m > 0 else 0
                    )
                    pending_pixels[body_id, _DEPTH_FIELD, pixel_index] = depth_m
                    pending_pixels[body_id, _GRADIENT_X_FIELD, pixel_index] = (
                        _compute_inverse_depth_gradient(target_depth_m, row, column, 0, 1)
                        if depth_m > 0
                        else 0
                    )
                    pending_pixels[body_id, _GRADIENT_Y_FIELD, pixel_index] = (
                        _compute_inverse_depth_gradient(target_depth_m, row, column, 1, 0)
                        if depth_m > 0
                        else 0
                    )
                    pending_pixel_counts[body_id] += 1
            for body_id in range(body_count):
                if pending_pixel_counts[body_id]:
                    last_hit_frame_indices[body_id] = _search_source_frames(
                        pending_pixels[body_id],
                        pending_pixel_counts[body_id],
                        source_depths_mm,
                        reprojections[body_id],
                        epipoles[body_id],
                        last_hit_frame_indices[body_id],
                        never_seen_mask,
                        scratch_buffer,
                    )
    return never_seen_mask


def compute_never_seen_mask(
    candidate_mask: Mask,
    target_depth_m: Depth,
    body_ids: NDArray[np.uint8],
    source_depths_mm: NDArray[np.uint16],
    reprojections: NDArray[np.float32],
) -> Mask:
    """Return the mask of `candidate_mask` pixels whose surface is hidden in every source frame.

    Args:
        candidate_mask: The target pixels to test, (height, width).
        target_depth_m: The target's depth, (height, width).
        body_ids: The rigid body of each target pixel, with 0 for the static world.
        source_depths_mm: The source's depth, (frames, height, width). A point that reprojects onto
            an unknown depth may be visible, and is excluded from the result.
        reprojections: The matrices of `compute_reprojection_matrix` from each body's target pixels
            to each source frame, (frames, bodies, 3, 4).
    """
    reprojections_by_body = np.ascontiguousarray(reprojections.swapaxes(0, 1))
    # An epipole is a source camera's center in the target's homogeneous pixel coordinates:
    # depth × (column, row, 1).
    epipoles = np.linalg.solve(reprojections_by_body[..., :3], -reprojections_by_body[..., 3:])[
        ..., 0
    ]
    return _search_tiles(
        target_depth_m, body_ids, candidate_mask, source_depths_mm, reprojections_by_body, epipoles
    )
