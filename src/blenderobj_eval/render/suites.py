"""Define the suites. Each names a scene set and a rig, and the rig defines the cases."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ..errors import check_choice


@dataclass(frozen=True)
class Suite:
    """A suite definition. It is immutable once released: any change requires a new suite."""

    scene_count: int
    case_count: int
    rig: str
    # The name of the packaged scene archive, of which the first `scene_count` scenes are used.
    scene_set: str = "scenes-v1"
    environments: tuple[str, ...] = ("room", "street", "landscape", "tabletop")
    motions: tuple[str, ...] = ("figures", "vehicles", "thrown", "pendulums")


SUITES = {
    "orbit-v1": Suite(scene_count=50, case_count=1050, rig="orbit"),
    "moves-v1": Suite(scene_count=20, case_count=400, rig="moves"),
}
assert len({suite.scene_set for suite in SUITES.values()}) == len(
    {(suite.scene_set, suite.environments, suite.motions) for suite in SUITES.values()}
), "suites with different environments or motions must have different `scene_set` names"
DEFAULT_SUITE = "orbit-v1"
SUITE_SEED = 0


def get_suite(name: str) -> Suite:
    """Return the suite `name`. Raise UsageError if `name` is not in `SUITES`."""
    check_choice("--suite", name, SUITES)
    return SUITES[name]


def select_environment_and_motion(
    environment_names: Sequence[str], motion_names: Sequence[str], scene_index: int
) -> tuple[str, str]:
    """Return the names of the environment and the motion for `scene_index`.

    Both names change between consecutive scenes, and every combination of `environment_names` and
    `motion_names` occurs.
    """
    cycle_index = scene_index // math.lcm(len(environment_names), len(motion_names))
    motion_index = (scene_index + cycle_index) % len(motion_names)
    if len(environment_names) == len(motion_names) == 4:
        # Use a Latin square with distinct diagonal entries, so the subset `mini` has every motion.
        motion_index = (scene_index % 4) ^ (0, 2, 3, 1)[cycle_index % 4]
    return environment_names[scene_index % len(environment_names)], motion_names[motion_index]
