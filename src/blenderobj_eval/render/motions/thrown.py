"""Simulate objects that are thrown into a wide dish, where they bounce and collide."""

from collections.abc import Callable, Sequence
from itertools import cycle

import numpy as np

from ...dataset.patterns import SUPPORTED_FRAME_COUNTS
from ...geometry import poses
from ...geometry.poses import FloatArray, Points, Poses
from .. import toys
from ..caption_text import extract_descriptive_words, get_number_word
from ..palette import SATURATED_COLORS, STONES, WOOD_COLORS
from ..physics import DishSimulator, InitialState
from ..primitives import (
    ORIGIN,
    RandomGenerator,
    choose_item,
    make_material,
    make_surface_of_revolution,
    shuffle_items,
)
from ..scene_spec import FPS, SIMULATED_FRAME_COUNT, Asset, Motion, Primitive, RigidBody
from ..solids import triangulate_primitives

# Earth's gravity would bring any motion that fits in the image to rest within a second.
GRAVITY_M_S2 = 1.2
# Each point is (radius, height).
_DISH_PROFILE_M = (0, 0.02), (0.3, 0.02), (0.55, 0.05), (0.78, 0.12), (1.0, 0.24)
_VIEW_CENTER_M = np.array([0, 0, 0.35])
_VIEW_RADIUS_M = 0.78
_MIN_MOVING_SPEED_M_S = (
    0.1  # about one pixel per frame at full resolution; a slower object is at rest
)
_EVALUATED_FRAME_COUNT = 81  # `compute_active_fraction` ignores later frames
_EARLY_STOP_ACTIVE_FRACTION, _MIN_ACTIVE_FRACTION = 0.99, 0.95
_MAX_THROW_ATTEMPTS = 40


def sample_initial_state(rng: RandomGenerator, radii_m: FloatArray) -> InitialState:
    """Return a random initial state in which the objects are airborne and move toward the center.

    `radii_m` holds the bounding radius of each object. Rejection sampling gives positions at which
    the objects do not overlap.
    """
    positions_m, sampling_radius_m = np.empty((0, 3)), 0.5
    while len(positions_m) < len(radii_m):
        sampling_radius_m += 5e-5  # grow the sampling region until all objects fit
        candidate_position_m = _VIEW_CENTER_M + rng.uniform(
            -sampling_radius_m, sampling_radius_m, 3
        )
        radius_m = radii_m[len(positions_m)]
        min_height_m = (
            np.interp(np.hypot(*candidate_position_m[:2]), *np.transpose(_DISH_PROFILE_M))
            + 1.15 * radius_m
        )
        gaps_m = (
            np.linalg.norm(positions_m - candidate_position_m, axis=1)
            - radii_m[: len(positions_m)]
            - radius_m
        )
        if (
            (gaps_m > 0.01).all()
            and candidate_position_m[2] > min_height_m
            and np.linalg.norm(candidate_position_m - _VIEW_CENTER_M) < sampling_radius_m
        ):
            positions_m = np.vstack([positions_m, candidate_position_m])
    velocity_coefficients = rng.uniform([0.3, 0, -0.2], [0.8, 0.8, 0.6], positions_m.shape)
    inward_coefficients, tangential_coefficients, upward_coefficients = velocity_coefficients.T[
        ..., None
    ]
    tangents = np.cross([0, 0, choose_item(rng, [-1, 1])], positions_m)
    velocities_m_s = (
        tangential_coefficients * tangents
        - inward_coefficients * positions_m * [1, 1, 0]
        + upward_coefficients * (1 - positions_m) * [0, 0, 1]
    )
    rotations_rad, angular_velocities_rad_s = (
        rng.uniform(-max_magnitude, max_magnitude, positions_m.shape)
        for max_magnitude in (np.pi, 3.5)
    )
    return InitialState(positions_m, rotations_rad, velocities_m_s, angular_velocities_rad_s)


def compute_active_fraction(T_world_object: Poses, radii_m: FloatArray) -> float:
    """Return the fraction of (frame, object) pairs in which the object is in view and moving.

    `T_world_object` has the shape (frame, object, 4, 4). `radii_m` holds the bounding radius of
    each object, which converts the object's rotation to a surface speed.
    """
    T_world_evaluated = T_world_object[: _EVALUATED_FRAME_COUNT + 1]
    arc_length_m = (
        np.radians(poses.compute_rotation_angle_deg(T_world_evaluated[:-1], T_world_evaluated[1:]))
        * radii_m
    )
    is_moving = (
        poses.compute_baseline_m(T_world_evaluated[:-1], T_world_evaluated[1:]) + arc_length_m
    ) * FPS > _MIN_MOVING_SPEED_M_S
    is_in_view = (
        np.linalg.norm(T_world_evaluated[:-1, :, :3, 3] - _VIEW_CENTER_M, axis=-1) < _VIEW_RADIUS_M
    )
    return float((is_moving & is_in_view).mean())


def _find_best_initial_state(
    rng: RandomGenerator, simulator: DishSimulator, radii_m: FloatArray
) -> tuple[float, InitialState]:
    """Simulate random throws, and return the active fraction and initial state of the best throw.

    The active fraction is the result of `compute_active_fraction` for objects of `radii_m`. Throws
    that stay inside the dish take precedence, because the collision planes extend beyond the
    visible rim. The search ends after `_MAX_THROW_ATTEMPTS` throws, or when a throw inside the dish
    reaches `_EARLY_STOP_ACTIVE_FRACTION`.
    """
    candidates = []
    for _ in range(_MAX_THROW_ATTEMPTS):
        initial_state = sample_initial_state(rng, radii_m)
        T_world_object = simulator.simulate_poses(initial_state, max(SUPPORTED_FRAME_COUNTS))
        max_radial_extent_m = (
            np.hypot(T_world_object[..., 0, 3], T_world_object[..., 1, 3]) + radii_m / 2
        ).max()
        is_inside_dish = max_radial_extent_m < _DISH_PROFILE_M[-1][0]
        active_fraction = compute_active_fraction(T_world_object, radii_m)
        candidates.append((is_inside_dish, active_fraction, initial_state))
        if is_inside_dish and active_fraction >= _EARLY_STOP_ACTIVE_FRACTION:
            break
    return max(candidates, key=lambda candidate: candidate[:2])[1:]


def _simulate_throw(
    rng: RandomGenerator, bodies: list[RigidBody], point_clouds: Sequence[Points]
) -> Motion:
    """Simulate `bodies`, which collide as the convex hulls of `point_clouds`."""
    radii_m = np.array([np.linalg.norm(points, axis=1).max() for points in point_clouds])
    simulator = DishSimulator(point_clouds, _DISH_PROFILE_M, GRAVITY_M_S2)
    active_fraction, initial_state = _find_best_initial_state(rng, simulator, radii_m)
    dish_materials_by_name = {
        "wooden": make_material(
            rng, "wood", choose_item(rng, WOOD_COLORS.values()), feature_size_m=0.12, roughness=0.45
        ),
        "stone": make_material(
            rng, "terrazzo", choose_item(rng, STONES.values()), feature_size_m=0.085, roughness=0.6
        ),
    }
    dish_material_name = choose_item(rng, dish_materials_by_name)
    rim_radius_m, rim_height_m = _DISH_PROFILE_M[-1]
    # The underside and the rim of the dish.
    outer_profile_m = [
        (0, 0),
        (0.7, 0),
        (rim_radius_m + 0.05, rim_height_m - 0.03),
        (rim_radius_m + 0.04, rim_height_m),
    ]
    warning = f"its objects are in view and moving only {active_fraction:.0%} of the time"
    return Motion(
        description=f"{get_number_word(len(bodies))} objects tumble and collide in low gravity "
        f"in a wide {dish_material_name} dish",
        object_names=[body.name for body in bodies],
        bodies=bodies,
        T_world_object=simulator.simulate_poses(initial_state, SIMULATED_FRAME_COUNT),
        static_primitives=[
            make_surface_of_revolution(
                [*outer_profile_m, *_DISH_PROFILE_M[::-1]],
                ORIGIN,
                dish_materials_by_name[dish_material_name],
                edge_radius_m=0.12,
                side_count=96,
            )
        ],
        gravity_m_s2=GRAVITY_M_S2,
        warning=warning if active_fraction < _MIN_ACTIVE_FRACTION else None,
    )


def _sample_object_styles(rng: RandomGenerator) -> list[tuple[str, float]]:
    """Return a random (color name, radius in meters) pair for each of six to eight objects.

    The radii decrease as the object count increases.
    """
    object_count = rng.integers(6, 9)
    radii_m = rng.uniform(0.9, 1.1, object_count) * (0.262 - 0.008 * object_count)
    return list(zip(shuffle_items(rng, SATURATED_COLORS), radii_m.round(3), strict=False))


def action(rng: RandomGenerator) -> Motion:
    """Return the simulated motion of six to eight toys that are thrown into a dish."""
    shapes_and_styles = zip(
        shuffle_items(rng, toys.SHAPE_FACTORIES), _sample_object_styles(rng), strict=False
    )
    named_toys = [toys.make_toy(rng, shape_name, *style) for shape_name, style in shapes_and_styles]
    bodies = [RigidBody(name=name, pieces=[primitive]) for name, primitive in named_toys]
    return _simulate_throw(
        rng, bodies, [triangulate_primitives(body.pieces).points for body in bodies]
    )


def simulate_assets(
    rng: RandomGenerator, assets: Sequence[Asset], load_points: Callable[[Asset], Points]
) -> Motion:
    """Return the simulated motion of the user's `assets`, thrown into a dish.

    `load_points` returns the vertices of an asset, scaled to fit the unit sphere.
    """
    bodies, point_clouds = [], []
    for asset, (color_name, radius_m) in zip(
        cycle(shuffle_items(rng, assets)), _sample_object_styles(rng)
    ):
        primitive = Primitive(
            shape=asset, surface=toys.sample_toy_material(rng, color_name)[1], scale=radius_m
        )
        bodies.append(
            RigidBody(name=extract_descriptive_words(asset.file) or "object", pieces=[primitive])
        )
        point_clouds.append(radius_m * load_points(asset))
    return _simulate_throw(rng, bodies, point_clouds)
