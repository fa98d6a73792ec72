import csv
import os
import re
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.linalg import inv
from safetensors.numpy import save
from scipy.spatial.transform import Rotation

from blenderobj_eval import open_dataset
from blenderobj_eval.encode import estimators
from blenderobj_eval.errors import DataError
from blenderobj_eval.execution.executor import ExecutionConfig
from blenderobj_eval.export import instructions, models
from blenderobj_eval.export.bundle import flatten_latent_poses
from blenderobj_eval.export.models import recammaster, spacetimepilot
from blenderobj_eval.export.pipeline import export_dataset
from blenderobj_eval.geometry import intrinsics, poses
from blenderobj_eval.networks.worldmirror_worker import MODEL_FILE
from blenderobj_eval.runs.input_resize import resize_image
from blenderobj_eval.runs.latents import (
    SOURCE_INTRINSICS_KEY,
    SOURCE_POSE_KEY,
    PoseEstimateRecord,
    open_latents,
    read_tensors,
)
from blenderobj_eval.runs.resize import ResizeSpec, compute_common_crop
from blenderobj_eval.storage import atomic_io, json_io, npz_io, video
from tests import samples
from tests.editing import read_backups
from tests.export.helpers import MANUAL_PATH, copy_dataset_with_edited_cameras, export_cases
from tests.killing import hash_directory_files


@pytest.fixture
def retiming_dataset(long_dataset, tmp_path):
    """A copy of `long_dataset` in which every clip has the cameras of the source clip."""
    source_cameras = json_io.read_json(long_dataset[0].source.get_path("transforms.json"))["frames"]
    return copy_dataset_with_edited_cameras(
        long_dataset, tmp_path / "retiming", lambda role, frames: source_cameras
    )


def compute_expected_pose_rows(T):
    """Return a (21, 12) array with the flattened top three rows of every fourth pose in `T`.

    `T` has shape (81, 4, 4).
    """
    return T[::4, :3].reshape(21, 12)


def parse_unreal_poses(document):
    """Return the poses in the ReCamMaster camera file `document`, relative to the first pose.

    Each frame stores a 4×4 matrix as text. Its rows are the forward axis, the right axis, the up
    axis and the position in centimeters.
    """
    camera_poses = []
    for frame_cameras in document.values():
        row_texts = frame_cameras["cam01"][1:-1].split("] [")
        forward_axis, right_axis, up_axis, position_cm = np.array(
            [row_text.split() for row_text in row_texts], float
        )
        camera_poses.append(
            np.stack([right_axis, -up_axis, forward_axis, position_cm / [100, 100, 100, 1]], axis=1)
        )
    return inv(camera_poses[0]) @ camera_poses


def test_build_camera_document_matches_analytic_matrices():
    """The camera is at (1, −2, 1.5) m, and its optical axis is +y."""
    T = poses.build_look_at_pose(np.array([[1.0, -2, 1.5]]), np.array([1.0, 0, 1.5]))
    matrix_text = recammaster.build_camera_document(T)["frame0"]["cam01"]
    assert [float(number) for number in re.findall(r"[-\d.]+", matrix_text)] == [
        *(0, -1, 0, 0), *(1, 0, 0, 0), *(0, 0, 1, 0), *(100, 200, 150, 1)
    ]  # fmt: skip
    assert spacetimepilot.build_camera_document(T)["cameras"]["extrinsic"]["camera_000"] == [
        [1, 0, 0, -1], [0, 0, 1, -1.5], [0, -1, 0, -2], [0, 0, 0, 1]
    ]  # fmt: skip


def test_build_camera_document_matches_recorded_model_loader_outputs():
    """Compare the last pose of an arc with outputs recorded from each model's own data loader."""
    T = samples.create_arc_poses(81)
    expected_pose = [
        [0.153071, 0.223213, -0.962676, 2.983393],
        [-0.231405, 0.955168, 0.184677, -0.572326],
        [0.96074, 0.1945, 0.197861, 2.376161],
    ]
    assert np.allclose(
        parse_unreal_poses(recammaster.build_camera_document(T))[80, :3], expected_pose, atol=1e-5
    )
    assert np.allclose(flatten_latent_poses(inv(T[0]) @ T)[20], np.ravel(expected_pose), atol=1e-5)

    expected_pose = [
        [0.153078, 0.988213, 0.001752, -0.063585],
        [-0.988182, 0.153059, 0.008336, 0.00161],
        [0.00797, -0.003008, 0.999964, 0.025598],
    ]
    matrices = list(spacetimepilot.build_camera_document(T)["cameras"]["extrinsic"].values())
    T_mirrored = np.diag([-1, 1, 1, 1]) @ inv(matrices) @ samples.T_OPENCV_BLENDER
    assert np.allclose((T_mirrored[80] @ inv(T_mirrored[0]))[:3], expected_pose, atol=1e-5)


@pytest.mark.slow
@given(st.lists(st.floats(-3, 3), min_size=12, max_size=12))
def test_recammaster_camera_document_preserves_relative_poses(pose_parameters):
    rotation_vectors, positions = np.reshape(pose_parameters, (2, 2, 3))
    T = poses.build_pose(Rotation.from_rotvec(rotation_vectors).as_matrix(), positions)
    assert parse_unreal_poses(recammaster.build_camera_document(T)) == pytest.approx(
        inv(T[0]) @ T, abs=1e-9
    )


@pytest.mark.slow
def test_spacetimepilot_export_writes_offset_poses_and_timestamps_for_patched_script(
    long_dataset, tmp_path
):
    exported_cases = export_cases(long_dataset, "spacetimepilot", tmp_path)
    job_directory = tmp_path / "inputs/changed"
    assert json_io.read_json(job_directory / "config.yaml")["dataset"]["type"] == "blenderobj_set"
    inference_config = json_io.read_json(job_directory / "config.yaml")["inference"]
    assert (job_directory / "cameras" / inference_config["camera_file"]).is_file()
    for case in long_dataset:
        arrays = np.load(job_directory / f"arrays/{case.id}.npz")
        T_world_source = case.source.T_world_camera
        assert arrays["tgt_camera"] == pytest.approx(
            compute_expected_pose_rows(inv(T_world_source[0]) @ case.target.T_world_camera),
            abs=1e-6,
        )
        assert arrays["src_camera"] == pytest.approx(
            compute_expected_pose_rows(inv(T_world_source[0]) @ T_world_source), abs=1e-6
        )
        assert list(arrays["tgt_video_timestamp"]) == list(case.target.scene_frames)
        assert "source offset" in exported_cases[case.id].needs_change
        video_path = job_directory / f"videos/{case.id}.mp4"
        assert video_path.read_bytes() == case.source.get_video_path(lossless=False).read_bytes()
        assert video_path.stat().st_nlink == 1


def test_spacetimepilot_export_uses_time_mode_only_if_frame_indices_match_exactly(
    retiming_dataset, tmp_path
):
    exported_cases = export_cases(retiming_dataset, "spacetimepilot", tmp_path / "out")
    assert {
        case.pattern: exported_cases[case.id].output.split("/")[0] for case in retiming_dataset
    } == {
        "forward": "normal",
        "backward": "reverse",
        "zigzag": "zigzag_0_10_0",
        "bullettime_40": "fixed_10",
        "bullettime_10": "changed",  # fixed_10 is frame 40
        "bullettime_70": "changed",
        "slowmo": "changed",  # repeat_0to40_double rounds up; the dataset rounds down
    }


def test_recammaster_export_reorders_source_and_writes_poses_relative_to_its_first_frame(
    long_dataset, tmp_path
):
    exported_cases = export_cases(long_dataset, "recammaster", tmp_path)
    job_directory = tmp_path / "inputs/changed"
    table_lines = (job_directory / "example_test_data/metadata.csv").read_text().splitlines()
    for row_index, row in enumerate(csv.DictReader(table_lines)):
        case = long_dataset[row["file_name"].removesuffix(".mp4")]
        assert row["text"] == case.caption
        assert exported_cases[case.id].output.endswith(f"/cam_type1/video{row_index}.mp4")
        assert (exported_cases[case.id].adaptation is None) == (case.pattern == "forward")
        scene_frames = case.target.scene_frames
        source_frames = case.source.frames().astype(int)
        expected_pose_rows = compute_expected_pose_rows(
            inv(case.source.T_world_camera[scene_frames[0]]) @ case.target.T_world_camera
        )
        assert np.load(job_directory / f"arrays/{case.id}.npz")["camera"] == pytest.approx(
            expected_pose_rows, abs=1e-6
        )
        exported_frames = video.read_video(
            job_directory / "example_test_data/videos" / row["file_name"]
        )
        matched_indices = [
            np.abs(source_frames - frame).sum((1, 2, 3)).argmin() for frame in exported_frames
        ]
        assert np.abs(matched_indices - scene_frames).max() <= 1
    assert row_index == 6


def test_target_on_source_trajectory_has_identity_poses_for_neoverse_but_not_recammaster(
    retiming_dataset, tmp_path
):
    (case,) = forward_dataset = retiming_dataset.filter(patterns="forward")
    assert export_cases(forward_dataset, "neoverse", tmp_path / "n")[case.id].needs_change == []
    document = json_io.read_json(tmp_path / f"n/inputs/{case.id}/trajectory.json")
    assert np.allclose(document["trajectory"]["frame_matrices"], np.eye(4))
    assert export_cases(forward_dataset, "recammaster", tmp_path / "r")[case.id].needs_change == []
    (path,) = (tmp_path / "r").glob("inputs/*/example_test_data/cameras/camera_extrinsics.json")
    assert parse_unreal_poses(json_io.read_json(path)) == pytest.approx(
        case.cameras("first_source")[1]
    )


def create_estimated_poses(clip):
    """Return the poses of `clip` in another world frame and at 0.37 units per meter."""
    return samples.create_arc_poses(2)[0] @ poses.scale_translation(clip.T_world_camera, 0.37)


def write_stub_reconstruction(model, clip, path):
    npz_io.write_npz(
        path, {SOURCE_POSE_KEY: create_estimated_poses(clip), SOURCE_INTRINSICS_KEY: clip.K}
    )


@pytest.fixture
def run_poses(long_dataset, cli, tmp_path, monkeypatch):
    """A function that runs `poses` with a stub of WorldMirror, and returns the opened latents."""
    monkeypatch.setattr(estimators, "_write_estimated_cameras", write_stub_reconstruction)
    for relative_path in (MODEL_FILE, "models/NeoVerse/reconstructor.ckpt"):
        atomic_io.write_bytes(tmp_path / "NeoVerse" / relative_path, b"")

    def run_poses_command(*options):
        path_arguments = (
            "--latents",
            tmp_path / "latents",
            "--worldmirror-checkout",
            tmp_path / "NeoVerse",
        )
        cli("poses", long_dataset.root, *path_arguments, *options)
        return open_latents(tmp_path / "latents")

    return run_poses_command


def convert_to_legacy_estimate(path):
    """Rewrite the pose estimate at `path` in the format of release 0.1.0.

    That release did not write the estimator fields `size` and `priors`.
    """
    tensors, record = read_tensors(path, PoseEstimateRecord)
    header = record.model_dump_json(exclude={"estimator": {"size", "priors"}})
    atomic_io.write_bytes(path, save(tensors, {"blenderobj": header}))


@pytest.mark.slow
@pytest.mark.parametrize("is_legacy", [False, True])
@pytest.mark.parametrize(
    ("options", "expected_message"),
    [([], "as priors"), (["--priors", "none", "--worldmirror-size", "280x168"], "280×168")],
)
def test_neoverse_rejects_a_scale_estimated_with_priors_or_at_another_size(
    long_dataset, run_poses, tmp_path, options, expected_message, is_legacy
):
    latents = run_poses(*options)
    if is_legacy:
        convert_to_legacy_estimate(latents.get_path(long_dataset[0].record.source, "poses"))
    with pytest.raises(DataError, match=f"poses.safetensors: .*{expected_message}.*--priors none"):
        export_cases(long_dataset, "neoverse", tmp_path / "out", latents=latents.root)


def test_neoverse_rejects_a_scale_from_estimate_files(long_dataset, cli, tmp_path):
    source = long_dataset[0].source
    latents_directory = tmp_path / "latents"
    npz_io.write_npz(
        tmp_path / f"estimates/{source.directory.name}.npz", {"c2w": create_estimated_poses(source)}
    )
    cli(
        "poses",
        long_dataset.root,
        "--latents",
        latents_directory,
        "--estimates",
        tmp_path / "estimates",
    )
    with pytest.raises(DataError, match=r"the user's files.*omit --latents"):
        export_cases(long_dataset, "neoverse", tmp_path / "out", latents=latents_directory)


@pytest.mark.slow
@pytest.mark.parametrize("is_legacy", [False, True])
def test_neoverse_export_writes_relative_poses_in_estimator_scale(
    long_dataset, run_poses, tmp_path, is_legacy
):
    latents = run_poses("--priors", "none")
    T_estimated_source = create_estimated_poses(long_dataset[0].source)
    if is_legacy:
        convert_to_legacy_estimate(latents.get_path(long_dataset[0].record.source, "poses"))
    exported_cases = export_cases(long_dataset, "neoverse", tmp_path / "out", latents=latents.root)
    for case in long_dataset:
        document = json_io.read_json(tmp_path / f"out/inputs/{case.id}/trajectory.json")
        assert (document["mode"], document["use_first_frame"]) == ("relative", False)
        assert T_estimated_source @ document["trajectory"]["frame_matrices"] == pytest.approx(
            latents.pose(case), abs=1e-6
        )
        assert exported_cases[case.id].needs_change == (
            [] if case.pattern == "forward" else ["times"]
        )


def test_neoverse_export_without_estimated_scale_requires_patch_and_writes_source_spread(
    long_dataset, cli, tmp_path
):
    cli("poses", long_dataset.root, "--latents", tmp_path / "latents", "--estimator", "truth")
    for latents_directory in (None, tmp_path / "latents"):
        exported_cases = export_cases(
            long_dataset, "neoverse", tmp_path / "out", latents=latents_directory
        )
        assert all("scale" in case.needs_change for case in exported_cases.values())
    case = long_dataset.filter(patterns="zigzag")[0]
    arrays = np.load(tmp_path / f"out/inputs/{case.id}/arrays.npz")
    camera_positions = case.source.T_world_camera[:, :3, 3]
    assert arrays["source_spread_m"] == pytest.approx(
        np.linalg.norm(camera_positions - camera_positions.mean(0)) / 9
    )
    assert list(arrays["times"]) == list(case.target.scene_frames)


@pytest.mark.parametrize(
    ("edit_cameras", "expected_message"),
    [
        (lambda frames: frames[:1] * 81, "static, so the scale"),
        (lambda frames: [frame | {"fx": 99} for frame in frames], "intrinsics differ"),
    ],
)
def test_export_fails_if_no_case_is_supported(
    long_dataset, tmp_path, edit_cameras, expected_message
):
    dataset = copy_dataset_with_edited_cameras(
        long_dataset,
        tmp_path / "d",
        lambda role, frames: edit_cameras(frames) if role == "source" else frames,
    )
    with pytest.raises(DataError, match=expected_message):
        export_cases(dataset, "neoverse", tmp_path / "out")


def test_export_rejects_unsupported_frame_count_and_unknown_model(cli, long_dataset, tmp_path):
    result = cli("export", long_dataset.root, "--model", "vista4d", "--out", tmp_path, status=1)
    assert "81 frames, but Vista4D takes at most 49; use --frame-step 2" in result.err
    assert "neoverse" in cli("export", tmp_path, "--model", "x", "--out", tmp_path, status=2).err


@pytest.mark.parametrize("model_name", models.MODEL_NAMES)
@pytest.mark.parametrize("reference_size", [(832, 480), (208, 120), (320, 242)])
def test_marker_position_round_trips_through_model_resize_and_crop(model_name, reference_size):
    model = models.load_model(model_name)
    resize_spec = ResizeSpec(reference_size, model.size, model.fit)
    crop = compute_common_crop([resize_spec])
    for marker_position_px in np.array([[0.08, 0.2], [0.5, 0.5], [0.91, 0.77]]) * reference_size:
        model_input = resize_image(
            samples.draw_gaussian_spot(reference_size, marker_position_px, sigma=3),
            resize_spec.prediction_size,
            model.fit,
        )
        assert (
            np.abs(
                samples.compute_centroid(resize_spec.resample_frame(model_input, crop))
                + crop[:2]
                - marker_position_px
            ).max()
            < 0.1
        )


def test_neoverse_crop_window_trims_both_sides_of_832x480_frame():
    crop_window = intrinsics.compute_crop_window(
        (832, 480), models.load_model("neoverse").size, "crop"
    )
    assert (crop_window.left, crop_window.left + crop_window.width) == pytest.approx(
        (15.7, 816.3), abs=0.05
    )


@pytest.mark.slow
def test_export_with_outputs_is_replaced_only_by_identical_inputs(dataset_copy, tmp_path):
    dataset = open_dataset(dataset_copy)[:2]
    exported_cases = export_cases(dataset, "neoverse", export_directory := tmp_path / "out")
    atomic_io.write_bytes(
        export_directory / "outputs" / exported_cases[dataset[0].id].output, b"output"
    )
    assert export_cases(dataset, "neoverse", export_directory) == exported_cases
    for options in ({"caption": "content"}, {"frame_step": 2}):
        with pytest.raises(DataError, match="contains an export with different inputs"):
            export_cases(dataset, "neoverse", export_directory, **options)


def test_export_escapes_prompt_with_formula_prefix_in_csv(retiming_dataset, tmp_path):
    forward_dataset = retiming_dataset.filter(patterns="forward")
    atomic_io.write_bytes(forward_dataset[0].target.get_path("caption.txt"), b"=1 + 1")
    export_cases(forward_dataset, "spacetimepilot", tmp_path / "out")
    assert (tmp_path / "out/inputs/normal/metadata.csv").read_text().endswith(".mp4, =1 + 1\n")


def test_export_rejects_nonempty_output_directory_and_symlink_outside_dataset(
    dataset_copy, tmp_path
):
    dataset = open_dataset(dataset_copy)[:1]
    atomic_io.write_bytes(tmp_path / "nonempty/inputs/thesis.txt", b"user data")
    with pytest.raises(DataError, match="will not be overwritten"):
        export_cases(dataset, "neoverse", tmp_path / "nonempty")
    assert os.listdir(tmp_path / "nonempty") == ["inputs"]
    video_path = dataset[0].source.get_video_path(lossless=False)
    os.symlink(video_path.rename(tmp_path / "private.mp4"), video_path)
    with pytest.raises(DataError, match="resolves outside"):
        export_cases(dataset, "neoverse", tmp_path / "out")


@pytest.mark.parametrize("model_name", models.MODEL_NAMES)
def test_manual_contains_the_edits_of_each_model(model_name):
    assert instructions.format_edits(models.load_model(model_name)) in MANUAL_PATH.read_text()


def test_rounding_poses_to_six_decimals_does_not_change_required_patches(
    retiming_dataset, tmp_path
):
    def round_poses(role, frames):
        return [frame | {"c2w": np.round(frame["c2w"], 6).tolist()} for frame in frames]

    exact_cases = export_cases(retiming_dataset, "spacetimepilot", tmp_path / "a")
    rounded_cases = export_cases(
        copy_dataset_with_edited_cameras(retiming_dataset, tmp_path / "rounded", round_poses),
        "spacetimepilot",
        tmp_path / "b",
    )
    assert [case.needs_change for case in rounded_cases.values()] == [
        case.needs_change for case in exact_cases.values()
    ]


@pytest.mark.slow
def test_recammaster_export_of_forward_cases_has_one_unpatched_call_per_trajectory(
    moves_dataset, tmp_path
):
    forward_dataset = moves_dataset.filter(patterns="forward")
    exported_cases = export_cases(forward_dataset, "recammaster", tmp_path)
    calls = json_io.read_json(tmp_path / "calls.json")["calls"]
    assert sorted(len(call["outputs"]) for call in calls) == [1, 1, 2, 2]
    for case in forward_dataset:
        (call,) = (call for call in calls if exported_cases[case.id].output in call["outputs"])
        call_input_directory = tmp_path / "inputs" / call["folder"] / "example_test_data"
        T_first_target = parse_unreal_poses(
            json_io.read_json(call_input_directory / "cameras/camera_extrinsics.json")
        )
        assert T_first_target == pytest.approx(case.cameras("first_source")[1], abs=1e-6)
        assert exported_cases[case.id].needs_change == []


def test_unmodified_spacetimepilot_supports_every_case_on_the_source_trajectory(
    moves_dataset, tmp_path
):
    exported_cases = export_cases(moves_dataset, "spacetimepilot", tmp_path)
    for case in moves_dataset:
        assert (exported_cases[case.id].needs_change == []) == ("time_only" in case.subsets)
    slowmo_case = moves_dataset.filter(patterns="slowmo")[0]
    assert exported_cases[slowmo_case.id].output.startswith("repeat_0to40_double/")


def test_neoverse_export_skips_only_translated_targets_of_static_source(moves_dataset, tmp_path):
    model = replace(models.load_model("neoverse"), size=(26, 16))
    notices = []
    manifest = export_dataset(
        moves_dataset,
        model,
        tmp_path,
        execution_config=ExecutionConfig(worker_count=1, notify=notices.append),
    )
    dolly_case_id = "scene_000__traj000__traj002__forward"
    assert {case.id for case in moves_dataset} - {case.case_id for case in manifest.cases} == {
        dolly_case_id
    }
    assert len(notices) == 1 and dolly_case_id in notices[0]


def test_writing_to_an_exported_video_changes_no_other_file(dataset_copy, tmp_path):
    export_cases(open_dataset(dataset_copy)[:3], "neoverse", tmp_path / "out")
    hashes_before = hash_directory_files(tmp_path)
    video_path = min(tmp_path.glob("out/inputs/**/*.mp4"))
    video_path.write_bytes(b"written in place")
    changed_hashes = hash_directory_files(tmp_path).items() - hashes_before.items()
    assert [tmp_path / path for path, _ in changed_hashes] == [video_path]


def test_second_export_backs_up_only_added_and_edited_files(dataset_root, tmp_path):
    dataset = open_dataset(dataset_root)
    export_cases(dataset[:2], "neoverse", tmp_path)
    user_files = {"run.sh": b"sbatch", "README.md": b"Notes.", "inputs/masks/a.png": b"mask"}
    for relative_path, content in user_files.items():
        atomic_io.write_bytes(tmp_path / relative_path, content)
    export_cases(dataset[2:4], "neoverse", tmp_path)
    assert read_backups(tmp_path) == user_files
