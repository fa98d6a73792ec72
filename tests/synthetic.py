"""Write raw renders without Blender, by ray tracing textured spheres over a textured floor."""

from functools import cache
from unittest import mock

import numpy as np
from scipy.ndimage import map_coordinates
from scipy.spatial.transform import Rotation

from blenderobj_eval.dataset.patterns import create_patterns
from blenderobj_eval.dataset.raw_writer import write_clip
from blenderobj_eval.dataset.schemas import Transforms
from blenderobj_eval.geometry import intrinsics, poses
from blenderobj_eval.render import rig
from blenderobj_eval.render.rigs import orbit
from blenderobj_eval.render.scene_spec import FPS
from blenderobj_eval.storage import json_io

FLOOR_RADIUS_M = 4.0
SPHERE_RADII_M = np.array([0.17, 0.14, 0.2])
SKY_RGB = (150, 190, 235)


def _sample_choice_as_in_release_0_1(choices, seed, scene_index):
    """Return the element of `choices` that release 0.1.0 assigned to the scene `scene_index`.

    Each block of `len(choices)` consecutive scenes uses one permutation, determined by `seed`.
    """
    block_index, index_in_block = divmod(scene_index, len(choices))
    permutation = np.random.default_rng([seed, len(choices), block_index]).permutation(len(choices))
    return choices[permutation[index_in_block]]


def create_orbits(scene_index=0, frame_count=9):
    """Return the orbit trajectories that release 0.1.0 generated for the scene `scene_index`.

    The expected metric values in the tests were computed with these trajectories.
    """
    with mock.patch.object(orbit, "sample_without_replacement", _sample_choice_as_in_release_0_1):
        return orbit.rig(
            seed=0, scene_index=scene_index, frame_count=frame_count, size=(64, 48)
        ).trajectories


def compute_object_poses(scene_index, frame_count):
    """Return the poses of three orbiting and spinning spheres, of shape (frame_count, 3, 4, 4).

    Each pose is a T_world_object matrix. `scene_index` determines the initial azimuths.
    """
    progress = np.linspace(0, 1, frame_count)[:, None]
    azimuths_rad = scene_index + 2.1 * np.arange(3) + 1.6 * progress
    heights_m = 0.24 + 0.2 * progress * np.arange(3)
    centers_m = np.stack([0.42 * np.cos(azimuths_rad), 0.42 * np.sin(azimuths_rad), heights_m], -1)
    rotations = Rotation.from_rotvec((progress[..., None] * np.eye(3) * 1.5).reshape(-1, 3))
    return poses.build_pose(rotations.as_matrix().reshape(frame_count, 3, 3, 3), centers_m)


def cast_rays(origin, directions, T_world_object):
    """Intersect the rays `origin + t * directions` with the floor and the spheres.

    `T_world_object` has the pose of each sphere. Returns the parameter t of each ray's first hit,
    which is inf for a miss, and the instance id of that hit, which is 0 unless it is a sphere.
    """
    with np.errstate(divide="ignore", invalid="ignore"):
        t_floor = np.where(directions[..., 2] < 0, -origin[2] / directions[..., 2], np.inf)
        floor_points = origin + t_floor[..., None] * directions
        is_on_floor = np.linalg.norm(floor_points[..., :2], axis=-1) < FLOOR_RADIUS_M
        t_nearest = np.where(is_on_floor, t_floor, np.inf)
        instance_ids = np.zeros(t_nearest.shape, np.uint8)
        for index, (pose, radius_m) in enumerate(zip(T_world_object, SPHERE_RADII_M, strict=True)):
            # The smaller root of a t² + 2 b t + c = 0 is where the ray enters the sphere.
            offset = origin - pose[:3, 3]
            a, b, c = (directions**2).sum(-1), directions @ offset, offset @ offset - radius_m**2
            t_sphere = (-b - np.sqrt(b**2 - a * c)) / a
            is_nearer = (t_sphere > 0) & (t_sphere < t_nearest)
            t_nearest = np.where(is_nearer, t_sphere, t_nearest)
            instance_ids = np.where(is_nearer, np.uint8(index + 1), instance_ids)
    return t_nearest, instance_ids


def compute_ray_directions(K, T_world_camera, size):
    """Return each pixel's ray direction in the world, scaled so that its parameter is z-depth."""
    pixel_coordinates = np.stack(np.meshgrid(np.arange(size[0]), np.arange(size[1])), -1)
    return (
        intrinsics.unproject_pixels(K, pixel_coordinates, np.ones(size[::-1]))
        @ T_world_camera[:3, :3].T
    )


@cache
def _generate_floor_texture(scene_index):
    """Return a random RGB texture of the shape (3, 72, 72), seeded by `scene_index`."""
    rng = np.random.default_rng(scene_index)
    return rng.uniform(20, 190, (72, 72)) + rng.uniform(0, 60, (3, 72, 72))


def compute_sphere_colors(sphere_index, points_object):
    """Return the RGB texture of a sphere at `points_object`. It has every hue."""
    return 128 + 110 * np.sin(np.roll(points_object, sphere_index, -1) * 22 + sphere_index)


def render_frame(scene_index, K, T_world_camera, T_world_object, size, has_uniform_floor=False):
    """Return the `rgb`, `depth_mm` and `instances` layers of one frame.

    `scene_index` seeds the floor texture, which `has_uniform_floor` replaces with a constant gray.
    `T_world_object` has the pose of each sphere, and `size` is (width, height) in pixels.
    """
    origin, directions = T_world_camera[:3, 3], compute_ray_directions(K, T_world_camera, size)
    depth_m, instance_ids = cast_rays(origin, directions, T_world_object)
    is_sky = ~np.isfinite(depth_m)
    depth_m = np.where(is_sky, 0, depth_m)
    points_world = origin + depth_m[..., None] * directions
    texture_coordinates = np.moveaxis(points_world[..., :2] * 8 + 36, -1, 0)
    texture = _generate_floor_texture(scene_index)
    rgb = np.stack(
        [map_coordinates(channel, texture_coordinates, order=1) for channel in texture], -1
    )
    if has_uniform_floor:
        rgb[:] = 150
    for index, pose in enumerate(T_world_object):
        sphere_mask = instance_ids == index + 1
        points_object = poses.transform_points(poses.invert_pose(pose), points_world[sphere_mask])
        rgb[sphere_mask] = compute_sphere_colors(index, points_object)
    rgb[is_sky] = SKY_RGB
    return {
        "rgb": np.rint(rgb).astype(np.uint8),
        "depth_mm": np.rint(depth_m * 1000).astype(np.uint16),
        "instances": instance_ids,
    }


def write_scene(
    raw_root, scene_index, size=(64, 48), frame_count=9, has_uniform_floor=False, pattern_count=None
):
    """Write the raw renders of the scene `scene_index` into `raw_root`.

    Only the first `pattern_count` time patterns are written, or all of them if it is None.
    """
    scene_directory = raw_root / f"scene_{scene_index:03d}"
    K = rig.compute_intrinsics(*size)
    metadata = {"description": f"Three balls in scene {scene_index}."}
    json_io.write_json(scene_directory / "metadata.json", metadata)
    for name in ("objects", "patterns", "render_manifest", "camera_layout"):
        json_io.write_json(scene_directory / f"{name}.json", {})
    T_world_object = compute_object_poses(scene_index, frame_count)
    for trajectory in create_orbits(scene_index, frame_count):
        T_world_camera = trajectory.T_world_camera[:frame_count]
        for pattern in create_patterns(frame_count)[:pattern_count]:
            frames = [
                render_frame(
                    scene_index, K, pose, T_world_object[scene_frame], size, has_uniform_floor
                )
                for pose, scene_frame in zip(T_world_camera, pattern.scene_frames, strict=True)
            ]
            write_clip(
                scene_directory / trajectory.name / pattern.name,
                pattern,
                Transforms.from_arrays(size, FPS, T_world_camera, K),
                lambda layer, frames=frames: (frame[layer] for frame in frames),
                T_world_object,
                trajectory.caption,
                metadata={},
            )


def write_raw_renders(raw_root, scene_count=2, size=(64, 48), frame_count=9):
    """Write raw renders of `scene_count` scenes into `raw_root`, and return it."""
    for scene_index in range(scene_count):
        write_scene(raw_root, scene_index, size, frame_count)
    return raw_root


def compute_visibility(K, T_world_target, T_world_source, T_world_object, size):
    """Return the mask of the target camera's pixels that are visible from the source camera.

    Occlusion is tested with shadow rays against the spheres at `T_world_object`. Both cameras have
    the intrinsics `K` and the image `size` (width, height).
    """
    origin, directions = T_world_target[:3, 3], compute_ray_directions(K, T_world_target, size)
    depth_m, _ = cast_rays(origin, directions, T_world_object)
    points_world = origin + np.where(np.isinf(depth_m), 1e9, depth_m)[..., None] * directions
    source_origin = T_world_source[:3, 3]
    t_first_hit, _ = cast_rays(source_origin, points_world - source_origin, T_world_object)
    is_unoccluded = t_first_hit > 1 - 1e-6  # the point itself is at t = 1
    points_source = poses.transform_points(poses.invert_pose(T_world_source), points_world)
    pixel_coordinates = intrinsics.project_points(K, points_source) + 0.5
    is_in_view = (points_source[..., 2] > 0) & (
        (pixel_coordinates >= 0) & (pixel_coordinates < size)
    ).all(-1)
    return is_unoccluded & is_in_view
