"""The interface that the user manual of release 0.2.0 documents stays available.

Each test asserts that the released names are a subset of the current ones, so additions pass.
Never remove or rename an entry here: users' scripts and directories depend on it.

These tests must pass unchanged after any refactoring. They use only the command line, the public
names of `blenderobj_eval` and the files, and they never match the text of a message. The inputs are
the raw renders of `data/release_0_2.tar.xz` and the latents of `data/format_1.tar.xz`. The current
code writes every other file that they check.
"""

import csv
import json
import re
import shutil
import tarfile
from contextlib import chdir
from pathlib import Path

import numpy as np
import pytest

import blenderobj_eval as bo
from blenderobj_eval.cli import main

DATA_DIRECTORY = Path(__file__).parents[1] / "data"
PATTERNS = ("forward", "backward", "zigzag")
CASE_IDS = [f"scene_000__traj002__traj001__{pattern}" for pattern in PATTERNS]
FRAME_COUNT, HEIGHT, WIDTH = 9, 52, 80
VIDEO_SHAPE = (FRAME_COUNT, HEIGHT, WIDTH, 3)

# A flag's choices follow `=`.
COMMAND_FLAGS = {
    "demo": "--out --scenes --size --frames --workers --ray",
    "render": """
        --scenes --subset --save-blend --suite --seed --size --frames --quality=draft,standard,high
        --setting --motion --rig --assets --scene-files --training --device --scene-start
        --scene-stride --workers --ray
    """,
    "caption": """
        --output --scenes --model --prompt --device --scene-start --scene-stride --workers --ray
    """,
    "select-pairs": """
        --report --scenes --stride --lift=depth,worldmirror --device --worldmirror-checkout
        --worldmirror-checkpoint --worldmirror-python --worldmirror-size --priors=gt,none
        --scene-start --scene-stride --workers --ray
    """,
    "rank-pairs": "--reports --out --top",
    "convert": """
        --output-root --captions-only --validate-only --pair-selection --traj-pairs
        --link-mode=hardlink,copy,symlink --overwrite --no-validate --patterns --keep-all-targets
        --captions --motion-sentences --workers --ray
    """,
    "build": """
        --output-root --report --top --scenes --stride --lift=depth,worldmirror --device
        --worldmirror-checkout --worldmirror-checkpoint --worldmirror-python --worldmirror-size
        --priors=gt,none --link-mode=hardlink,copy,symlink --overwrite --no-validate --patterns
        --keep-all-targets --captions --motion-sentences --scene-start --scene-stride --workers
        --ray
    """,
    "validate": """
        --level=structure,checksums,decode --links-into --scene-start --scene-stride --workers --ray
    """,
    "encode": """
        --latents --check-tensors --links-into --model
        --vae-mode=untiled,tiled,recammaster,spacetimepilot,recammaster-training
        --text-precision=auto,bfloat16,float32 --device --scene-start --scene-stride --workers --ray
    """,
    "poses": """
        --latents --links-into --estimator=worldmirror,file,truth --estimates --inject-only --device
        --worldmirror-checkout --worldmirror-checkpoint --worldmirror-python --worldmirror-size
        --priors=gt,none --scene-start --scene-stride --workers --ray
    """,
    "pack": "--out --links-into --workers --keep-paths",
    "fetch": "--output-root --workers --subset --link-mode=hardlink,copy --overwrite",
    "export": """
        --model --out --links-into --subset --frame-step --caption=whole,content --latents
        --scene-start --scene-stride --workers --ray
    """,
    "baseline": """
        --out --subset --frame-step --links-into --scene-start --scene-stride --workers --ray
    """,
    "score": """
        --out --links-into --subset --frame-step --metrics --protocol=default,camxtime
        --fit=crop,stretch --crop --allow-missing --overwrite --ssim=box,gaussian --lpips=alex,vgg
        --lpips-weights --dino-weights --device --scene-start --scene-stride --workers --ray
    """,
    "drop": "",
    "report": "--out --previews --preview-cases --links-into --workers --ray",
    "figure": "--case --out --runs --frames --zoom --errors --links-into",
    "import raw": """
        --output-root --recover-depth --keys --links-into --link-mode=hardlink,copy,symlink
        --overwrite --scene-start --scene-stride --workers --ray
    """,
    "import dataset": """
        --output-root --link-mode=hardlink,copy,symlink --overwrite --no-validate --keys
        --links-into --workers --ray
    """,
    "import camxtime": """
        --output-root --link-mode=hardlink,copy,symlink --overwrite --no-validate --use=videos,grid
        --slowmo=floor,ceil --extrinsics=w2c,c2w --fov-deg --links-into --workers --ray
    """,
    "import run": "--out --export --overwrite --links-into --workers --ray",
}

# Values of arguments that `--help` lists in their description.
ARGUMENT_VALUES = {
    "render": """
        orbit-v1 moves-v1 mini landscape room street tabletop figures pendulums thrown vehicles
        orbit moves
    """,
    "export": "spacetimepilot recammaster neoverse anyview vista4d",
    "baseline": "copy retime warp codec",
    "score": "default success camera time objects flicker psnr ssim regions lpips dino",
}

PUBLIC_NAMES = """
    BlenderObjError Case Clip Dataset Edit ExportedCase Job Latents Metric Model Scored
    evaluate open_dataset open_latents write_figure write_report
"""

# The content of `.blenderobj/kind`, by output directory. A command refuses a directory whose
# string differs from its own, so a change would reject every existing directory of that type.
KIND_STRINGS = {
    "imported_raw": "imported raw renders",
    "dataset": "one of our datasets",
    "imported_dataset": "one of our datasets",
    "fetched": "one of our datasets",
    "latents": "latents",
    "pack": "a packed dataset",
    "export": "an export",
    "runs/imported": "a run from `import run`",
    "runs/copy": "the copy baseline",
    "runs/retime": "the retime baseline",
    "runs/warp": "the warp baseline",
    "runs/codec": "the codec baseline",
    "results": "results",
    "results_frame_step": "results",
    "report": "a report",
}

# Key paths, by file. `a.b` is key `b` of `a`, `*` is every item of a list or value of an object,
# and `{a,b}` is both keys.
TRANSFORMS_KEYS = "width height fps frames.*.{c2w,fx,fy,cx,cy}"
TEMPORAL_MAPPING_KEYS = """
    grid_camera_index source_motion_frame timestamps_seconds playback_timestamps_seconds time_stride
"""
JSON_KEYS = {
    "imported_raw/scene_000/traj001/forward/transforms.json": TRANSFORMS_KEYS,
    "imported_raw/scene_000/traj001/forward/temporal_mapping.json": TEMPORAL_MAPPING_KEYS,
    "dataset/source/scene_000__traj002/transforms.json": TRANSFORMS_KEYS,
    "dataset/source/scene_000__traj002/extras/temporal_mapping.json": TEMPORAL_MAPPING_KEYS,
    "dataset/manifest.json": """
        format_version generator origin
        suite.{name,seed,size,frames,quality,blender,cases,fingerprint}
        video.{width,height,frames,fps}
        camera.{reconstruction_unit,intrinsics}
        preprocessing.{metric_reference,link_mode,reference_from_lossy_video}
        protocol.{pair_selection,output_frame_alignment,slowmo_rounding}
        captioning.{from_description,written_for}
        captioning.motion_sentences.{forward,backward,zigzag}
        captioning.content.scene_000.{text,model}
        pairs.*.{pair_id,source,target}
        cases.*.{case_id,pair_id,source,target,caption_key}
        cases.*.metadata.{scene,pattern,tier,subsets,wm_pose_key}
        cases.*.metadata.groups.{setting,motion}
        cases.*.metadata.view_change.{view_direction_deg_mean,baseline_m_mean}
    """,
    "pack/index.json": """
        format_version archives.{scene_000,_dataset} archives.*.*.{place,offset,size,sha256}
    """,
    "pairs.json": "settings scenes.*.pairs.*.{frame,mpsnr,coverage,view_angle_deg,baseline_m}",
    "selection.json": """
        scenes.scene_000.selected
        scenes.*.candidates.*.{score,mpsnr_mean,mpsnr_std,coverage_mean,empty_frames,frames}
        scenes.*.candidates.*.{view_direction_deg_mean,baseline_m_mean}
    """,
    "latents/manifest.json": "clips.*.poses cases.*.{case_id,source,target,wm_pose_key}",
    "export/export.json": """
        model width height frames fit cases.*.{case_id,output,needs_change,adaptation,identity}
    """,
    "export/calls.json": """
        script weights inputs outputs frames calls.*.{folder,commands,outputs,table,written_as}
    """,
    "runs/imported/run.json": "model fit label identities",
    "runs/codec/run.json": "baseline label identities",
    "results/results.json": """
        format_version versions skipped
        protocol.{name,crop,digest}
        protocol.settings.{psnr,ssim,regions,time,camera,objects,success,flicker}.version
        dataset.{root,place,subset}
        dataset.suite.{name,fingerprint}
        dataset.video.{width,height,frames,fps}
        runs.*.{name,given_name,path,place,size,fit,label,model,seed,step,missing,hints}
        cases.*.{case_id,identity,scene,pattern,subsets,groups,view_angle_deg}
        scores.*.{run,case_id,sha256,values}
        scores.*.frames.{psnr,ssim,flicker}
        scores.*.samples.{frame,object_ids,object_overlaps,scene_frame_asked,scene_frame_shown}
        scores.*.samples.{position_asked_m,position_shown_m}
    """,
    "results_frame_step/results.json": """
        protocol.settings.*.frame_step protocol.settings.mae.higher_is_better
        dataset.suite.frame_step scores.*.values.mae
    """,
}

METRIC_COLUMNS = """
    success psnr ssim flicker
    camera_accuracy rotation_error_deg translation_error_m focal_ratio camera_fitted_share
    time_accuracy time_error_frames time_fitted_share object_accuracy
    camera_measurable_share time_measurable_share object_measurable_share
    psnr_seen psnr_unseen psnr_never_seen psnr_objects
    ssim_seen ssim_unseen ssim_never_seen ssim_objects
    coverage_seen coverage_unseen coverage_never_seen coverage_objects
"""
REPORT_COLUMNS = "run rank split group cases scenes missing column variant mean low_95 high_95"
MEAN_TABLE_NAMES = """
    leaderboard errors regions seeds steps by_subset by_pattern by_view_angle by_setting by_motion
"""
CSV_COLUMNS = {
    "results/cases.csv": f"run case_id {METRIC_COLUMNS}",
    "results/summary.csv": f"run subset cases missing label model seed step {METRIC_COLUMNS}",
    "results_frame_step/cases.csv": "run case_id psnr mae",
    "report/tables/pairs.csv": f"{REPORT_COLUMNS} minus_run",
    **{
        f"report/tables/{name}.csv": f"{REPORT_COLUMNS} seeds seed_sd step"
        for name in ["all", *MEAN_TABLE_NAMES.split()]
    },
}

CLIP_FILES = """
    rgb_video.mp4 transforms.json caption.txt extras/rgb_lossless.mkv extras/temporal_mapping.json
    extras/object_poses.npz extras/traj_caption.txt extras/blender_meta.json extras/depth.mkv
    extras/instances.mkv
"""
OUTPUT_FILES = {
    "dataset": "manifest.json checksums.json extras/scenes/scene_000/metadata.json",
    "dataset/source/scene_000__traj002": CLIP_FILES,
    "dataset/target/scene_000__traj001__backward": CLIP_FILES,
    "pack": "README.md index.json archives/scene_000.tar archives/_dataset.tar",
    "latents": """
        manifest.json source/scene_000__traj002/poses.safetensors
        target/scene_000__traj001__backward/poses.safetensors
    """,
    "export": "README.md run.sh run.py calls.json export.json",
    f"export/inputs/{CASE_IDS[0]}": "case.npz source.mp4 prompts.csv",
    "report": "index.html tables/all.csv tables/protocol.txt tables/protocol.tex",
    "report/figures": "accuracy.pdf steps.pdf by_subset.pdf by_pattern.pdf by_view_angle.pdf",
    "report/tables": " ".join(
        f"{name}.{suffix}"
        for name in ["pairs", *MEAN_TABLE_NAMES.split()]
        for suffix in ("tex", "md", "csv")
    ),
}

# A user model that uses every documented name of the export interface.
MODEL_SOURCE = """
import blenderobj_eval as bo


def write(bundle, tasks):
    for task in tasks:
        clip = task.case.source
        source, target = task.case.cameras("first_source")
        arrays = {"source": source, "target": target, "times": task.times}
        arrays["K"] = bundle.fitted_K(clip.size, clip.K)
        bundle.put_arrays(f"{task.name}/case.npz", arrays)
        bundle.put_video(f"{task.name}/source.mp4", clip)
        bundle.put_prompts(f"{task.name}/prompts.csv", {"source.mp4": task.prompt})
        case = bo.ExportedCase(case_id=task.name, output=f"{task.name}.mp4", needs_change=["times"])
        yield bo.Job(
            task.name,
            ["--out", "../../outputs"],
            [case],
            table="prompts.csv",
            written_as="video{row}.mp4",
            before=[["prepare.py", "--fast"]],
        )


MODEL = bo.Model(
    name="mine",
    title="My model",
    script="infer.py",
    weights="checkpoints",
    size=(80, 52),
    frames=range(9, 10),
    write=write,
    fit="stretch",
    needs=["depth.mkv"],
    takes_lenses=True,
    change=[bo.Edit(file="infer.py", after="import os", lines="import numpy")],
)
"""


def run_command(command_line):
    assert main(command_line.split()) == 0, command_line


def extract_directories(archive_name, directory_names, output_directory):
    with tarfile.open(DATA_DIRECTORY / archive_name) as archive:
        archive.extractall(output_directory / "archive", filter="data")
    for name in directory_names:
        (output_directory / "archive" / name).rename(output_directory / name)


def compute_mae(prediction, truth):
    return np.abs(prediction.astype(int) - truth).mean()


def predict_retimed(case):
    return case.source.frames(case.source.frames_showing(case.target.scene_frames))


@pytest.fixture(scope="module")
def project_directory(tmp_path_factory):
    """A directory with every type of output, written by the current code from stored renders."""
    directory = tmp_path_factory.mktemp("public_interface")
    extract_directories("release_0_2.tar.xz", ["raw"], directory)
    with chdir(directory):
        Path("released_model.py").write_text(MODEL_SOURCE)
        for command_line in (
            "import raw raw --output-root imported_raw",
            "select-pairs raw --report pairs.json",
            "convert raw --output-root dataset --traj-pairs traj002:traj001 "
            "--patterns forward backward zigzag",
            "import dataset dataset --output-root imported_dataset",
            "poses dataset --latents latents --estimator truth",
            "pack dataset --out pack",
            "fetch pack --output-root fetched",
            "export dataset --model released_model.py:MODEL --out export",
            "baseline dataset codec --out runs/codec",
            "baseline dataset copy --out runs/copy --subset view_only",
            "baseline dataset retime --out runs/retime --subset view_only",
            "baseline dataset warp --out runs/warp --subset view_only",
        ):
            run_command(f"{command_line} --workers 1")
        run_command("rank-pairs --reports pairs.json --out selection.json")

        ignore_metadata = shutil.ignore_patterns("run.json", ".blenderobj")
        shutil.copytree("runs/codec", "export/outputs", ignore=ignore_metadata, dirs_exist_ok=True)
        run_command("import run export/outputs --export export --out runs/imported --workers 1")

        run_directories = []
        for model, seed, step in (("ours", 0, 1), ("ours", 0, 2), ("ours", 1, 2), ("rival", 0, 2)):
            run_directories.append(f"runs/{model}_seed{seed}_step{step}")
            shutil.copytree("runs/codec", run_directories[-1], ignore=ignore_metadata)
            metadata = {"model": model, "seed": seed, "step": step}
            Path(run_directories[-1], "run.json").write_text(json.dumps(metadata))
        run_command(
            f"score dataset {' '.join(run_directories)} --out results --workers 1 "
            "--subset view_time --metrics success psnr ssim regions flicker"
        )
        run_command("report results --out report --previews 0 --workers 1")

        metrics = ["psnr", bo.Metric("mae", compute_mae, higher_is_better=False)]
        options = {"metrics": metrics, "frame_step": 2, "out": "results_frame_step"}
        bo.evaluate("dataset", predict_retimed, name="retimed", **options)
    return directory


@pytest.fixture
def dataset(project_directory):
    return bo.open_dataset(project_directory / "dataset")


def read_csv(path):
    with open(path, newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def has_key_path(value, keys):
    if not keys:
        return True
    key, *remaining_keys = keys
    if key == "*":
        items = list(value.values()) if isinstance(value, dict) else value
        return bool(items) and all(has_key_path(item, remaining_keys) for item in items)
    return all(
        isinstance(value, dict) and name in value and has_key_path(value[name], remaining_keys)
        for name in key.strip("{}").split(",")
    )


def find_missing_keys(path, key_paths):
    value = json.loads(path.read_bytes())
    return [keys for keys in key_paths.split() if not has_key_path(value, keys.split("."))]


def get_help_text(cli, monkeypatch, command):
    monkeypatch.setenv("COLUMNS", "200")
    return re.sub(r"\x1b\[[0-9;]*m", "", cli(*command.split(), "--help").out)


@pytest.mark.parametrize("command", COMMAND_FLAGS)
def test_command_has_released_flags(cli, monkeypatch, command):
    # A flag's definition starts its line. Descriptions, which mention flags too, are indented more.
    pattern = r"^[ │|]{1,3}(?:-\w(?: \S+)?, )?(--\w[\w-]*)(?: \[?\{(.*?)\})?"
    choices_by_flag = dict(re.findall(pattern, get_help_text(cli, monkeypatch, command), re.M))
    assert "--help" in choices_by_flag
    for entry in COMMAND_FLAGS[command].split():
        flag, _, choices = entry.partition("=")
        assert flag in choices_by_flag
        if choices:
            assert set(choices.split(",")) <= set(choices_by_flag[flag].split(",")), flag


@pytest.mark.parametrize("command", ARGUMENT_VALUES)
def test_command_lists_released_argument_values(cli, monkeypatch, command):
    tokens = re.findall(r"[\w-]+", get_help_text(cli, monkeypatch, command))
    assert set(ARGUMENT_VALUES[command].split()) <= set(tokens)


def test_exit_statuses(cli, tmp_path):
    assert cli("--version").out.strip() == bo.__version__
    cli("--help")
    cli("validate", tmp_path / "absent", status=1)
    cli("validate", tmp_path, "--unknown-flag", status=2)
    cli("unknown-command", status=2)


@pytest.mark.parametrize("name", PUBLIC_NAMES.split())
def test_package_exports_released_name(name):
    assert name in bo.__all__
    assert callable(getattr(bo, name))


@pytest.mark.slow
@pytest.mark.parametrize("directory", KIND_STRINGS)
def test_kind_file_has_released_string(project_directory, directory):
    path = project_directory / directory / ".blenderobj/kind"
    assert path.read_bytes() == KIND_STRINGS[directory].encode()


@pytest.mark.parametrize("directory", OUTPUT_FILES)
def test_output_directory_has_released_files(project_directory, directory):
    paths = [project_directory / directory / name for name in OUTPUT_FILES[directory].split()]
    assert [path for path in paths if not path.is_file()] == []


@pytest.mark.parametrize("relative_path", JSON_KEYS)
def test_json_file_has_released_keys(project_directory, relative_path):
    assert find_missing_keys(project_directory / relative_path, JSON_KEYS[relative_path]) == []


@pytest.mark.parametrize("relative_path", CSV_COLUMNS)
def test_csv_file_has_released_columns(project_directory, relative_path):
    first_row = read_csv(project_directory / relative_path)[0]
    assert set(CSV_COLUMNS[relative_path].split()) <= first_row.keys()


def test_results_and_report_have_released_metric_columns(project_directory):
    expected_columns = set(METRIC_COLUMNS.split())
    for score in json.loads((project_directory / "results/results.json").read_bytes())["scores"]:
        assert expected_columns <= score["values"].keys()
    rows = read_csv(project_directory / "report/tables/all.csv")
    assert expected_columns <= {row["column"] for row in rows}
    assert "all" in {row["subset"] for row in read_csv(project_directory / "results/summary.csv")}


def test_pose_files_have_released_tensor_names(project_directory):
    target_key = "cam_wm_c2w__from_traj002"
    for clip_directory, tensor_names in {
        "source/scene_000__traj002": ["cam_wm_c2w", "cam_wm_intrinsics"],
        "target/scene_000__traj001__backward": [
            target_key + suffix for suffix in ("", "__relative_time", "__first_frame", "__sim3")
        ],
    }.items():
        content = (
            project_directory / "latents" / clip_directory / "poses.safetensors"
        ).read_bytes()
        header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
        assert set(tensor_names) <= header.keys()
        assert "blenderobj" in header["__metadata__"]


@pytest.mark.render
def test_render_writes_released_kind_files_and_keys(cli, tmp_path):
    rig_path, raw_directory = tmp_path / "rig.toml", tmp_path / "raw"
    rig_path.write_text(
        'source = "still"\npatterns = ["forward", "backward"]\nfov_deg = 53\n'
        '[paths.still]\ncaption = "The camera is static."\n'
        "keyframes = [{eye = [0, -2, 1], look_at = [0, 0, 0.3], roll_deg = 0}]\n"
    )
    options = "--scenes", 1, "--size", "32x32", "--frames", 9, "--quality", "draft", "--workers", 1
    cli("render", raw_directory, "--rig", rig_path, *options)

    assert (raw_directory / ".blenderobj/kind").read_bytes() == b"raw renders"
    scene_directory = raw_directory / "scene_000"
    for name in ("objects", "patterns", "render_manifest", "camera_layout"):
        assert (scene_directory / f"{name}.json").is_file()
    assert (scene_directory / "simulation.npz").is_file()
    for relative_path, key_paths in {
        "metadata.json": "description scene_number share_of_picture shortfalls",
        "cases.json": "groups.{setting,motion} cases.*.{source,target,pattern}",
        "still/forward/transforms.json": TRANSFORMS_KEYS,
        "still/forward/temporal_mapping.json": TEMPORAL_MAPPING_KEYS,
    }.items():
        assert find_missing_keys(scene_directory / relative_path, key_paths) == []
    clip_directory = scene_directory / "still/forward"
    assert {path.name for path in clip_directory.iterdir()} >= {
        *("rgb_video.mp4", "rgb_lossless.mkv", "depth.mkv", "instances.mkv"),
        *("traj_caption.txt", "meta.json", "checksums.json"),
    }
    with np.load(clip_directory / "object_poses.npz") as arrays:
        assert {"T_world_object", "instance_ids"} <= set(arrays)


def test_dataset_interface(dataset, project_directory):
    def get_case_ids(cases):
        return [case.id for case in cases]

    assert isinstance(dataset, bo.Dataset)
    assert len(dataset) == 3
    assert dataset[1].id == dataset[CASE_IDS[1]].id == CASE_IDS[1]
    assert get_case_ids(dataset[1:]) == CASE_IDS[1:]
    assert get_case_ids(dataset.filter("view_only")) == CASE_IDS[:1]
    assert get_case_ids(dataset.filter(subset="view_time")) == CASE_IDS[1:]
    assert get_case_ids(dataset.filter(scenes=["scene_000"], patterns=["zigzag"])) == CASE_IDS[2:]
    assert (
        get_case_ids(dataset.filter(where=lambda case: case.pattern == "forward")) == CASE_IDS[:1]
    )
    samples = dataset.map(bo.Case.arrays)
    assert (len(samples), samples[2]["case_id"]) == (3, CASE_IDS[2])

    clip = bo.open_dataset(project_directory / "dataset", frame_step=2)[0].source
    assert (clip.fps, list(clip.scene_frames)) == (15, [0, 2, 4, 6, 8])
    assert list(clip.frames_showing([4])) == [2]
    with pytest.raises(bo.BlenderObjError):
        bo.open_dataset(project_directory / "absent")


def test_case_interface(dataset):
    case = dataset[1]
    assert isinstance(case, bo.Case)
    assert (case.id, case.scene, case.pattern) == (CASE_IDS[1], "scene_000", "backward")
    assert {"view_time", "mini"} <= set(case.subsets)
    assert (case.groups["setting"], case.groups["motion"]) == ("room", "figures")
    assert 0 < case.view_angle_deg < 180
    assert case.content_caption and case.caption.startswith(case.content_caption)

    source_poses, target_poses = case.source.T_world_camera, case.target.T_world_camera
    for relative_to, T_reference_world in {
        "world": np.eye(4),
        "first_source": np.linalg.inv(source_poses[0]),
        "per_frame": np.linalg.inv(source_poses),
    }.items():
        expected = [T_reference_world @ source_poses, T_reference_world @ target_poses]
        np.testing.assert_allclose(case.cameras(relative_to=relative_to), expected, atol=1e-9)

    assert case.arrays(relative_to="first_source", lossless=False).keys() >= {
        *("case_id", "caption"),
        *("source_frames", "source_cameras", "source_K", "source_scene_frames"),
        *("target_frames", "target_cameras", "target_K", "target_scene_frames"),
    }


def test_clip_interface(dataset):
    clip = dataset[1].target
    assert isinstance(clip, bo.Clip)
    frames = clip.frames()
    assert (frames.shape, frames.dtype) == (VIDEO_SHAPE, np.uint8)
    np.testing.assert_array_equal(clip.frames(indices=[3, 1], lossless=True), frames[[3, 1]])
    assert clip.frames(lossless=False).shape == VIDEO_SHAPE
    assert (tuple(clip.size), clip.fps) == ((WIDTH, HEIGHT), 30)
    assert clip.K.shape == (FRAME_COUNT, 3, 3)
    assert clip.T_world_camera.shape == (FRAME_COUNT, 4, 4)
    assert list(clip.scene_frames) == [8, 7, 6, 5, 4, 3, 2, 1, 0]
    np.testing.assert_allclose(clip.scene_times_s, np.asarray(clip.scene_frames) / 30, atol=1e-6)
    assert list(clip.frames_showing(scene_frames=[8, 0])) == [0, 8]
    assert next(clip.depths_m()).shape == next(clip.instances()).shape == (HEIGHT, WIDTH)


def test_latents_interface(tmp_path):
    extract_directories("format_1.tar.xz", ["dataset", "latents"], tmp_path)
    case, latents = bo.open_dataset(tmp_path / "dataset")[0], bo.open_latents(tmp_path / "latents")
    assert isinstance(latents, bo.Latents)
    assert latents.vae_latents(case.source).shape == (16, 3, 4, 6)
    assert len(latents.text_embedding(case.target)) == 512
    assert latents.source_pose(case).shape == (FRAME_COUNT, 4, 4)
    assert latents.source_K(case).shape == (FRAME_COUNT, 3, 3)
    np.testing.assert_array_equal(latents.pose(case), latents.pose(case, "relative"))
    for gauge in ("relative_time", "first_frame", "sim3"):
        assert latents.pose(case, gauge).shape == (FRAME_COUNT, 4, 4)
    estimate = latents.estimate(case)
    assert estimate.scale > 0
    assert estimate.position_rms_m >= 0 and estimate.rotation_rms_deg >= 0
    assert isinstance(estimate.estimator.label, str)
    assert latents.arrays(case).keys() >= {
        *("case_id", "text_embedding"),
        *("source_latents", "target_latents", "source_cameras", "target_cameras"),
    }


def test_evaluation_result_interface(dataset, tmp_path):
    options = {"model": "ours", "seed": 0, "step": 30000, "out": tmp_path / "results"}
    result = bo.evaluate(dataset, predict_retimed, metrics=["psnr"], **options)
    run_name = "ours/step30000/seed0"
    assert isinstance(result, bo.Scored)
    assert result.saved_as[run_name] == run_name
    psnrs = [result.by_case[run_name][case_id]["psnr"] for case_id in CASE_IDS]
    assert result.means()["psnr"] == pytest.approx(np.mean(psnrs))
    assert result.means(run=run_name, subset="view_only")["psnr"] == pytest.approx(psnrs[0])
    assert tuple(result.header.protocol.crop) == (0, 0, WIDTH, HEIGHT)
    assert "psnr" in result.header.protocol.settings
    assert list(result.header.runs[0].missing) == []
    assert result.header.runs[0].hints  # the prediction for `forward` is a copy of the source


def test_evaluate_accepts_released_keywords(dataset, tmp_path):
    result = bo.evaluate(
        dataset=dataset,
        predictions={CASE_IDS[1]: dataset[1].target.frames() / 255},
        name="mine",
        out=tmp_path / "results",
        value_range=(0, 1),
        subset="view_time",
        frame_step=2,
        metrics=["psnr", "ssim"],
        protocol="camxtime",
        fit="crop",
        crop=(8, 0, 64, 52),
        allow_missing=True,
        overwrite=True,
        ssim="gaussian",
        lpips="vgg",
        lpips_weights=None,
        dino_weights=None,
        device="cpu",
        workers=1,
        links_into=None,
    )
    assert list(result.by_case["mine"]) == [CASE_IDS[1]]
    assert list(result.header.runs[0].missing) == [CASE_IDS[2]]
    assert result.header.protocol.name == "camxtime"
    assert tuple(result.header.protocol.crop) == (8, 0, 64, 52)


def test_evaluate_accepts_run_directories(dataset, project_directory):
    run_directories = [project_directory / "runs/codec", project_directory / "runs/imported"]
    options = {"metrics": ["psnr"], "workers": 1}
    assert bo.evaluate(dataset, run_directories[0], **options).by_case.keys() == {"codec"}
    assert len(bo.evaluate(dataset, run_directories, **options).by_case) == 2


def test_evaluation_error_has_partial_result(dataset):
    predictions = {case.id: predict_retimed(case) for case in dataset}
    predictions[CASE_IDS[2]] = predictions[CASE_IDS[2]][:-1]
    with pytest.raises(bo.BlenderObjError) as error_info:
        bo.evaluate(dataset, predictions, name="mine", metrics=["psnr"])
    assert error_info.value.scored.by_case["mine"].keys() == set(CASE_IDS[:2])


def test_user_metric_interface(dataset):
    def count_frames(prediction, truth, case):
        assert isinstance(case, bo.Case)
        return len(prediction)

    metrics = [
        bo.Metric("by_frame", compute_mae, higher_is_better=False, per="frame", version=1),
        bo.Metric("by_sample", compute_mae, higher_is_better=False, per="sampled_frame"),
        bo.Metric("by_case", count_frames, higher_is_better=True, per="case"),
    ]
    case = dataset[0]
    means = bo.evaluate(dataset[:1], predict_retimed, name="mine", metrics=metrics).means()
    expected_mae = compute_mae(predict_retimed(case), case.target.frames())
    assert means["by_frame"] == pytest.approx(expected_mae)
    assert means["by_sample"] == pytest.approx(expected_mae)  # all 9 frames are sampled
    assert means["by_case"] == FRAME_COUNT


def test_user_model_fields_are_exported(project_directory):
    export = json.loads((project_directory / "export/export.json").read_bytes())
    assert (export["model"], export["fit"]) == ("mine", "stretch")
    assert export["cases"][0]["needs_change"] == ["times"]
    call = json.loads((project_directory / "export/calls.json").read_bytes())["calls"][0]
    assert (call["table"], call["written_as"]) == ("prompts.csv", "video{row}.mp4")
    assert call["commands"] == [["prepare.py", "--fast"], ["infer.py", "--out", "../../outputs"]]
    with np.load(project_directory / "export/inputs" / CASE_IDS[1] / "case.npz") as arrays:
        assert list(arrays["times"]) == [8, 7, 6, 5, 4, 3, 2, 1, 0]


def test_write_report_and_write_figure_interface(project_directory, tmp_path):
    report = bo.write_report([project_directory / "results_frame_step"], tmp_path / "report")
    assert Path(report.index).samefile(tmp_path / "report/index.html")
    figure_path = tmp_path / "figure.pdf"
    bo.write_figure([project_directory / "results"], [CASE_IDS[1]], figure_path, runs=["ours"])
    assert figure_path.read_bytes().startswith(b"%PDF")
