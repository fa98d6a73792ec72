"""Test the packaged suites. A change to a pinned digest requires a new suite."""

import hashlib
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from blenderobj_eval.dataset import layout
from blenderobj_eval.dataset.suite import SuiteInfo, intersect_suites
from blenderobj_eval.execution.executor import Shard
from blenderobj_eval.geometry import poses
from blenderobj_eval.render import suite_data
from blenderobj_eval.render.compose import generate_environment
from blenderobj_eval.render.options import RenderOptions
from blenderobj_eval.render.plan import plan_scenes
from blenderobj_eval.render.suites import SUITES
from blenderobj_eval.storage import value_hashing

MISSING_DIRECTORY = Path("/no/such/directory")
EXPECTED_FINGERPRINT_BY_SUITE = {"orbit-v1": "641d51be", "moves-v1": "a9ae6686"}
# Each value has the digests of the scenes, of the cases and cameras, and of the thumbnails.
EXPECTED_DIGESTS_BY_SUITE = {
    "orbit-v1": ("a1b51af8b50b", "182e73da64a7", "ec5643d55b67"),
    "moves-v1": ("1b2e190d09d3", "131d07b9fae9", "65a14991adf1"),
}


@pytest.mark.slow
@pytest.mark.parametrize("suite_name", SUITES)
def test_suite_digests_match_pinned_values(suite_name):
    plans = plan_scenes(MISSING_DIRECTORY, RenderOptions(suite_name), Shard())
    trajectories = [trajectory for plan in plans for trajectory in plan.camera_rig.trajectories]
    packaged_scenes = [
        suite_data.load_scene(SUITES[suite_name].scene_set, plan.scene_index) for plan in plans
    ]
    digests = (
        value_hashing.compute_digest(
            [(scene.spec, scene.T_world_object) for scene in packaged_scenes]
        ),
        value_hashing.compute_digest(
            [plan.cases for plan in plans],
            [
                (
                    trajectory.name,
                    trajectory.caption,
                    trajectory.K,
                    list(map(vars, trajectory.patterns)),
                )
                for trajectory in trajectories
            ],
            [
                np.rint(trajectory.T_world_camera * 2**20).astype(np.int64)
                for trajectory in trajectories
            ],
        ),
        hashlib.sha256(
            (suite_data.DATA_DIRECTORY / f"{suite_name}.pictures.npz.xz").read_bytes()
        ).hexdigest(),
    )
    assert tuple(digest[:12] for digest in digests) == EXPECTED_DIGESTS_BY_SUITE[suite_name]
    scene_names_and_cases = [(plan.directory.name, case) for plan in plans for case in plan.cases]
    empty_digests_by_case_id = {
        layout.format_case_id(scene_name, case.source, case.target, case.pattern): ""
        for scene_name, case in scene_names_and_cases
    }
    suite_info = SuiteInfo(
        name=suite_name, size="832x480", frames=81, quality="standard"
    ).with_fingerprint(empty_digests_by_case_id)
    assert (len(empty_digests_by_case_id), suite_info.fingerprint) == (
        SUITES[suite_name].case_count,
        EXPECTED_FINGERPRINT_BY_SUITE[suite_name],
    )


@pytest.mark.parametrize("suite_name", SUITES)
def test_mini_subset_plans_cover_every_environment_and_motion_with_only_required_clips(suite_name):
    plans = plan_scenes(MISSING_DIRECTORY, RenderOptions(suite_name), Shard(), mini=True)
    assert [plan.scene_index for plan in plans] == list(range(0, SUITES[suite_name].scene_count, 5))
    assert (
        len(
            {
                generator_name
                for plan in plans
                for generator_name in plan.options.get_environment_and_motion(plan.scene_index)
            }
        )
        == 8
    )
    for plan in plans:
        required_clips = {
            (trajectory.name, pattern.name)
            for trajectory in plan.get_required_trajectories()
            for pattern in trajectory.patterns
        }
        target_clips = {(case.target, case.pattern) for case in plan.cases}
        assert required_clips == target_clips | {(case.source, "forward") for case in plan.cases}


@pytest.mark.parametrize(
    ("option_values", "is_packaged", "is_suite_render"),
    [
        ({"size": "64x36", "frames": 9, "quality": "high"}, True, True),
        ({"rig": "moves"}, True, False),
        ({"seed": 1}, False, False),
        ({"training": True}, False, False),
        ({"motion": ("thrown",)}, False, False),
    ],
)
def test_render_options_determine_is_packaged_and_is_suite_render(
    option_values, is_packaged, is_suite_render
):
    first_plan, *_, out_of_suite_plan = plan_scenes(
        MISSING_DIRECTORY, RenderOptions(**option_values), Shard(count=51)
    )
    assert (first_plan.is_packaged, first_plan.is_suite_render) == (is_packaged, is_suite_render)
    assert bool(first_plan.pairs) == is_suite_render and not out_of_suite_plan.is_packaged


def test_training_scene_differs_from_test_scene_with_same_seed():
    assert generate_environment(
        seed=0, scene_index=2, environment_name="landscape"
    ) != generate_environment(seed=0, scene_index=2, environment_name="landscape", is_training=True)


@given(st.integers(0, 2**32))
def test_pack_motion_round_trip_is_accurate_and_rigid(seed):
    rng = np.random.default_rng(seed)
    rotations = Rotation.from_rotvec(rng.normal(0, 2, (14, 3))).as_matrix().reshape(7, 2, 3, 3)
    original_poses = poses.build_pose(rotations, rng.uniform(-5, 5, (7, 2, 3)))
    decoded_poses = suite_data.unpack_motion(suite_data.pack_motion(original_poses))
    assert np.abs(decoded_poses - original_poses).max() < 2e-4
    assert np.allclose(
        poses.invert_pose(decoded_poses) @ decoded_poses, np.eye(4), rtol=0, atol=1e-13
    )


@given(st.integers(7, 200), st.integers(2, 200))
def test_thumbnail_is_centered_for_any_image_size(half_width_px, half_height_px):
    image = np.zeros((2 * half_height_px, 2 * half_width_px, 3), np.uint8)
    image[half_height_px:] = 200
    thumbnail = suite_data.compute_thumbnail(image).astype(int)
    assert thumbnail.shape in [(row_count, 13, 3) for row_count in (1, 3, 5, 7)]
    # The tolerance is two pixel rows of a tile.
    assert np.abs(thumbnail + thumbnail[::-1] - 200).max() <= 7


def test_fingerprint_depends_on_case_ids_for_suites_and_on_content_otherwise():
    suite = SuiteInfo(name="orbit-v1", size="832x480", frames=81, quality="standard", cases=2)
    first_digests, second_digests = {"a": "1", "b": "2"}, {"b": "3", "a": "4"}
    assert suite.with_fingerprint(first_digests) == suite.with_fingerprint(second_digests)
    suite_variants = [
        suite.replace(quality="draft"),
        suite.replace(frame_step=2),
        suite.as_custom(),
    ]
    suite_infos = [
        suite_info.with_fingerprint(first_digests) for suite_info in (suite, *suite_variants)
    ]
    suite_infos += [
        suite.with_fingerprint({"a": "1"}),
        suite.as_custom().with_fingerprint(second_digests),
    ]
    assert len({suite_info.fingerprint for suite_info in suite_infos}) == 6
    assert [intersect_suites([suite, variant]).name for variant in suite_variants] == ["custom"] * 3
    assert (suite.format_title(case_count=2), suite.format_title(case_count=1)) == (
        "orbit-v1",
        "part of orbit-v1",
    )
