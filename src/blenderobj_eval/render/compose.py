"""Compose a scene from a seed."""

from collections.abc import Callable

import numpy as np

from .caption_text import format_description
from .environments import ENVIRONMENTS
from .primitives import RandomGenerator
from .scene_spec import Environment, Motion, SceneSpec

# Separate random streams, so that a change to one generator does not affect the other.
_ENVIRONMENT_STREAM_INDEX, _MOTION_STREAM_INDEX = range(2)


def _create_rng(
    seed: int, scene_index: int, stream_index: int, is_training: bool
) -> RandomGenerator:
    """Return the random generator for `stream_index` of the scene `scene_index`.

    With `is_training`, the seed sequence has an extra element, so that a training scene differs
    from the test scenes for every `seed`.
    """
    entropy = [seed, scene_index, stream_index]
    if is_training:
        entropy.append(1)
    return np.random.default_rng(entropy)


def generate_environment(
    seed: int, scene_index: int, environment_name: str, is_training: bool = False
) -> Environment:
    """Generate the environment `environment_name` for `seed` and `scene_index`."""
    return ENVIRONMENTS[environment_name](
        _create_rng(seed, scene_index, _ENVIRONMENT_STREAM_INDEX, is_training)
    )


def compose_scene(
    seed: int,
    scene_index: int,
    environment_name: str,
    generate_motion: Callable[[RandomGenerator], Motion],
    is_training: bool = False,
) -> tuple[SceneSpec, Motion]:
    """Return the spec and the motion of the scene `scene_index`, generated from `seed`.

    The result depends only on the arguments, not on which other scenes are rendered.
    """
    environment = generate_environment(seed, scene_index, environment_name, is_training)
    motion = generate_motion(_create_rng(seed, scene_index, _MOTION_STREAM_INDEX, is_training))
    spec = SceneSpec(
        description=format_description(
            motion.description, environment.description, motion.object_names
        ),
        objects=motion.bodies,
        scenery=environment.primitives + motion.static_primitives,
        light=environment.light,
    )
    return spec, motion
