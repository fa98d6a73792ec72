"""Write the scene-level files of a rendered scene: objects, motion, cameras, cases and manifest."""

import tempfile
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ..dataset import layout
from ..dataset.raw import PlannedCases, RenderManifest
from ..dataset.suite import SuiteInfo
from ..errors import DataError
from ..formatting import format_list
from ..geometry import intrinsics
from ..geometry.poses import Poses
from ..storage import atomic_io, json_io, npz_io
from . import suite_data
from .caption_text import extract_descriptive_words
from .compose import compose_scene, generate_environment
from .motions import MOTIONS, thrown
from .options import SamplingConfig
from .plan import RenderPlan
from .rig import Trajectory
from .rig_file import RigFile
from .scene_loader import PREPARED_BLEND_NAME, load_blender, load_scene
from .suites import get_suite

if TYPE_CHECKING:
    from .blender.camera import Preview
    from .blender.world import LoadedScene

# The width of the previews that `_render_previews` renders, and their count per trajectory.
_PREVIEW_WIDTH_PX, _PREVIEWS_PER_TRAJECTORY = 64, 5
_MIN_OBJECT_COVERAGE_FRACTION = 0.04
# A camera is occluded if surfaces nearer than `_MAX_OCCLUDER_DEPTH_M` cover more than
# `_MAX_OCCLUDED_FRACTION` of the image.
_MAX_OCCLUDER_DEPTH_M, _MAX_OCCLUDED_FRACTION = 0.25, 0.2


@dataclass(frozen=True)
class _PreparedSceneData:
    """The values that `prepare_scene` writes to a scene's metadata, object and motion files."""

    metadata: dict[str, Any]
    objects_document: Any
    T_world_object: Poses
    groups: dict[str, str]
    warning: str | None = None
    deforming_ids: tuple[int, ...] = ()


def _prepare_procedural_scene(plan: RenderPlan) -> _PreparedSceneData:
    """Load the packaged scene of `plan`, or generate it from the seed."""
    from .blender.world import load_asset_points

    options = plan.options
    environment_name, motion_name = options.get_environment_and_motion(plan.scene_index)
    generate_motion = MOTIONS[motion_name]
    if options.assets:
        load_points = partial(load_asset_points, options.assets)
        generate_motion = partial(
            thrown.simulate_assets, assets=plan.assets, load_points=load_points
        )
    if plan.is_packaged:
        scene = suite_data.load_scene(get_suite(options.suite).scene_set, plan.scene_index)
        warning = None
    else:
        spec, motion = compose_scene(
            options.seed, plan.scene_index, environment_name, generate_motion, options.training
        )
        scene = suite_data.AnimatedScene(spec, motion.T_world_object, motion.gravity_m_s2)
        warning = motion.warning
    metadata = {
        "description": scene.spec.description,
        "gravity_m_s2": scene.gravity_m_s2,
        "simulated_frames": len(scene.T_world_object),
    }
    groups = {"setting": environment_name, "motion": motion_name}
    return _PreparedSceneData(metadata, scene.spec, scene.T_world_object, groups, warning)


def _prepare_user_scene(plan: RenderPlan, scene_directory: Path) -> _PreparedSceneData:
    """Save a prepared copy of the user's scene file in `scene_directory`.

    Return the metadata, object names and object poses of the copy.
    """
    from .blender import scene_file

    assert plan.scene_file
    scene_path, options = Path(plan.scene_file.file), plan.options
    environment = generate_environment(
        options.seed,
        plan.scene_index,
        options.get_environment_and_motion(plan.scene_index)[0],
        options.training,
    )
    should_normalize = not isinstance(plan.rig, RigFile)
    prepared_scene = scene_file.prepare_scene_file(
        scene_path,
        scene_directory / PREPARED_BLEND_NAME,
        options.frames,
        environment,
        should_normalize,
    )
    description = f"An animated {extract_descriptive_words(scene_path.name) or 'scene'}"
    if prepared_scene.has_environment:
        description += f", {environment.description}"
    metadata = {
        "description": f"{description}.",
        "scene_file": scene_path.name,
        "simulated_frames": options.frames,
        "S_file_world": prepared_scene.S_blender_world.tolist(),
    }
    objects_document = {"objects": [{"name": name} for name in prepared_scene.object_names]}
    return _PreparedSceneData(
        metadata,
        objects_document,
        prepared_scene.T_world_object,
        groups={},
        warning=prepared_scene.warning,
        deforming_ids=prepared_scene.deforming_ids,
    )


def _render_previews(
    plan: RenderPlan, loaded_scene: "LoadedScene", trajectories: list[Trajectory]
) -> list["Preview"]:
    """Render a few small frames of each of `trajectories`, sorted by scene frame."""
    from .blender.camera import FrameRenderer, Preview

    width, height = plan.options.resolution
    preview_size = _PREVIEW_WIDTH_PX, max(4, round(_PREVIEW_WIDTH_PX * height / width))
    resize_matrix = intrinsics.CropWindow(0, 0, width, height).compute_resize_matrix(preview_size)
    frame_indices = np.linspace(0, plan.options.frames - 1, _PREVIEWS_PER_TRAJECTORY).round()
    previews = []
    with tempfile.TemporaryDirectory(prefix="blenderobj-") as temporary_directory:
        sampling_config = SamplingConfig(sample_count=1, max_bounce_count=0, denoiser=None)
        renderer = FrameRenderer(
            loaded_scene, preview_size, sampling_config, Path(temporary_directory)
        )
        for frame_index in frame_indices.astype(int).tolist():
            for trajectory in trajectories:
                T_world_camera, K = trajectory.get_camera(frame_index)
                camera = T_world_camera, resize_matrix @ K
                layers = renderer.render_frame(frame_index, *camera)
                geometry_layers = layers["depth_mm"], layers["instances"]
                previews.append(Preview(trajectory.name, frame_index, *camera, *geometry_layers))
    return previews


def _measure_object_visibility(
    plan: RenderPlan, previews: list["Preview"]
) -> tuple[float, list[str]]:
    """Measure the visibility of moving objects in the `previews` of `plan`.

    Return the mean fraction of the image that moving objects cover, and a list of warnings about
    low coverage and occluded cameras.
    """
    coverage_fractions_by_trajectory, occluded_trajectory_names = defaultdict(list), []
    for preview in previews:
        trajectory_name, depth_mm = preview.trajectory_name, preview.depth_mm
        coverage_fractions_by_trajectory[trajectory_name].append((preview.instance_ids > 0).mean())
        occluder_mask = (depth_mm > 0) & (depth_mm < 1000 * _MAX_OCCLUDER_DEPTH_M)
        is_occluded = occluder_mask.mean() > _MAX_OCCLUDED_FRACTION
        if is_occluded and trajectory_name not in occluded_trajectory_names:
            occluded_trajectory_names.append(trajectory_name)

    mean_coverage_fraction = float(np.mean(list(coverage_fractions_by_trajectory.values())))
    warnings = []
    if mean_coverage_fraction < _MIN_OBJECT_COVERAGE_FRACTION:
        warning = f"moving things fill only {mean_coverage_fraction:.1%} of the picture"
        if plan.scene_file and isinstance(plan.rig, RigFile):
            warning += "; a --rig file is in the scene's own coordinates, so aim it at them"
        warnings.append(warning)
    objectless_trajectory_names = [
        name
        for name, coverage_fractions in coverage_fractions_by_trajectory.items()
        if not any(coverage_fractions)
    ]
    if objectless_trajectory_names:
        warnings.append(
            f"nothing that moves is in view of {format_list(objectless_trajectory_names)}; is it aimed at the "
            "scene, and are its matrices in OpenCV's axes?"
        )
    if occluded_trajectory_names:
        warnings.append(f"something blocks the camera of {format_list(occluded_trajectory_names)}")
    return mean_coverage_fraction, warnings


def _build_suite_info(plan: RenderPlan, blender_version: str) -> SuiteInfo:
    """Return the suite record of `plan`, marked as custom unless `plan.is_suite_render`."""
    options = plan.options
    suite_info = SuiteInfo(
        name=options.suite,
        seed=options.seed,
        training=options.training,
        size="{}x{}".format(*options.resolution),
        frames=options.frames,
        quality=options.quality,
        blender=blender_version,
        cases=get_suite(options.suite).case_count,
    )
    return suite_info if plan.is_suite_render else suite_info.as_custom()


def prepare_scene(plan: RenderPlan) -> None:
    """Write the scene-level files of `plan` atomically, unless they already exist."""
    plan.check_scene_directory(plan.directory)
    if (plan.directory / layout.RENDER_MANIFEST_FILE).exists():
        return
    blender_version = load_blender()
    from .blender import ray_casting, textures

    atomic_io.remove_partial_files(plan.directory)
    with atomic_io.write_atomically(plan.directory) as staging_directory:
        staging_directory.mkdir()
        content = (
            _prepare_user_scene(plan, staging_directory)
            if plan.scene_file
            else _prepare_procedural_scene(plan)
        )
        motion_arrays = {
            "T_world_object": content.T_world_object,
            "deforming_ids": content.deforming_ids,
        }
        npz_io.write_npz(staging_directory / layout.SIMULATION_FILE, motion_arrays)
        json_io.write_json(staging_directory / layout.OBJECTS_FILE, content.objects_document)
        loaded_scene = load_scene(plan, staging_directory)
        trajectories = [
            plan.convert_to_meters(trajectory, loaded_scene.units_per_m)
            for trajectory in plan.camera_rig.trajectories
        ]
        previews = _render_previews(plan, loaded_scene, trajectories)
        if plan.scene_file:
            object_names = [record["name"] for record in content.objects_document["objects"]]
            ray_casting.GroundTruthCheck(
                Path(plan.scene_file.file), loaded_scene, object_names, content.T_world_object
            ).check_previews(previews)
        object_coverage_fraction, visibility_warnings = _measure_object_visibility(plan, previews)
        common_metadata = {
            "seed": plan.options.seed,
            "scene_number": plan.scene_index,
            "share_of_picture": round(object_coverage_fraction, 4),
            "shortfalls": [*filter(None, [content.warning]), *visibility_warnings],
        }
        documents_by_file_name = {
            layout.SCENE_METADATA_FILE: content.metadata | common_metadata,
            layout.CASES_FILE: PlannedCases(
                groups=content.groups, cases=plan.camera_rig.cases, pairs=plan.pairs
            ),
            layout.PATTERNS_FILE: {
                pattern.name: pattern.scene_frames
                for trajectory in trajectories
                for pattern in trajectory.patterns
            },
            layout.CAMERA_LAYOUT_FILE: {
                trajectory.name: trajectory.metadata | {"c2w": trajectory.T_world_camera.tolist()}
                for trajectory in trajectories
            },
            layout.RENDER_MANIFEST_FILE: RenderManifest(
                settings=plan.settings,
                blender=blender_version,
                textures=textures.hash_textures(),  # the scene is still loaded
                suite=_build_suite_info(plan, blender_version),
            ),
        }
        for file_name, document in documents_by_file_name.items():
            json_io.write_json(staging_directory / file_name, document)


def read_warnings(plan: RenderPlan) -> list[str]:
    """Return the stored quality warnings of the scene of `plan`, prefixed with the scene name."""
    metadata = json_io.read_json(plan.directory / layout.SCENE_METADATA_FILE)
    if not isinstance(metadata, dict):
        raise DataError(
            plan.directory / layout.SCENE_METADATA_FILE,
            f"contains a {type(metadata).__name__}, not a JSON object; restore the file",
        )
    scene_label = plan.directory.name + (
        f" ({Path(plan.scene_file.file).name})" if plan.scene_file else ""
    )
    return [f"{scene_label}: {warning}" for warning in metadata.get("shortfalls", [])]
