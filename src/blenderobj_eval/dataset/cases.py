"""Derive a case's frame correspondence, identity and manifest record from its two clips."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from ..geometry import poses
from ..storage import value_hashing
from . import layout
from .captions import compute_caption_key
from .clip import Clip
from .manifest import (
    MINI_SCENE_STRIDE,
    CaseTier,
    RenderedCaseMetadata,
    RenderedCaseRecord,
    ViewChange,
)
from .patterns import FORWARD_PATTERN

# The built-in subsets, which any rendered dataset may have.
SUBSET_DESCRIPTIONS = {
    "view_only": "The camera changes, and time runs forward as in the source.",
    "view_time": "Both the camera and the timeline change.",
    "time_only": "The camera follows the source's trajectory.",
    "mini": f"All cases of one scene in {MINI_SCENE_STRIDE}, for a quick evaluation.",
}


def find_source_indices(source: Clip, target: Clip) -> NDArray[np.int64]:
    """Return, for each `target` frame, the index of the `source` frame at the same scene time."""
    return np.array(source.frames_showing(target.scene_frames.tolist()), np.int64)


def compute_case_identity(source_identity: str | None, target_identity: str) -> str:
    """Combine the content digests of a source clip and a target clip into the digest of a case.

    `source_identity` is None if the case has no source.
    """
    return value_hashing.compute_digest(source_identity, target_identity)


def compute_view_change(T_world_source: poses.Poses, T_world_target: poses.Poses) -> ViewChange:
    """Return the mean angle and the mean distance between the source and the target cameras.

    `T_world_source` and `T_world_target` are camera-to-world poses of shape (frames, 4, 4).
    """
    angles_deg = poses.compute_view_angle_deg(T_world_source, T_world_target)
    baselines_m = poses.compute_baseline_m(T_world_source, T_world_target)
    return ViewChange(
        view_direction_deg_mean=float(angles_deg.mean()), baseline_m_mean=float(baselines_m.mean())
    )


def _classify_tier(source_trajectory: str, target_trajectory: str, pattern: str) -> CaseTier:
    """Return whether a case changes only the view, only the time, or both.

    The arguments are the names of the two trajectories and of the target's time pattern.
    """
    if source_trajectory == target_trajectory:
        return "time_only"
    return "view_only" if pattern == FORWARD_PATTERN else "view_time"


def create_case_record(
    scene: str,
    scene_number: int,
    source_trajectory: str,
    target_trajectory: str,
    pattern: str,
    caption: str,
    view_change: ViewChange,
    groups: Mapping[str, str] = {},
) -> RenderedCaseRecord:
    """Create the manifest entry of a rendered case.

    The case is in the subset `mini` if `scene_number` is a multiple of `MINI_SCENE_STRIDE`.
    `groups` maps grouping keys to the names of further subsets that contain the case. Only the hash
    of `caption` is stored.
    """
    tier = _classify_tier(source_trajectory, target_trajectory, pattern)
    subsets: list[str] = [tier]
    if scene_number % MINI_SCENE_STRIDE == 0:
        subsets.append("mini")
    subsets += groups.values()
    case_id = layout.format_case_id(scene, source_trajectory, target_trajectory, pattern)
    return RenderedCaseRecord(
        case_id=case_id,
        pair_id=case_id,
        source=layout.get_source_directory(scene, source_trajectory),
        target=layout.get_target_directory(scene, target_trajectory, pattern),
        caption_key=compute_caption_key(caption),
        metadata=RenderedCaseMetadata(
            scene=scene,
            pattern=pattern,
            tier=tier,
            subsets=list(dict.fromkeys(subsets)),
            wm_pose_key=layout.format_pose_key(source_trajectory),
            view_change=view_change,
            groups=dict(groups),
        ),
    )
