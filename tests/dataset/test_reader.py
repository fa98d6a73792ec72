"""Test the time patterns, and the selection and reading of cases in a rendered dataset."""

import pickle
import re
import runpy
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import blenderobj_eval as bo
from blenderobj_eval.builder.convert import ConvertOptions, convert_renders
from blenderobj_eval.dataset.patterns import SUPPORTED_FRAME_COUNTS, create_patterns
from tests.editing import edit_json


@given(st.sampled_from(SUPPORTED_FRAME_COUNTS))
def test_forward_pattern_contains_the_scene_frames_of_every_pattern(frame_count):
    forward_pattern, *other_patterns = create_patterns(frame_count)
    assert len({pattern.name for pattern in other_patterns}) == 6
    for pattern in other_patterns:
        assert len(pattern.scene_frames) == frame_count
        assert set(pattern.scene_frames) <= set(forward_pattern.scene_frames)


def test_patterns_have_expected_scene_frames_at_81_frames():
    frames_and_stride_by_pattern = {
        pattern.name: (pattern.scene_frames[39:43], pattern.time_stride)
        for pattern in create_patterns(81)
    }
    assert frames_and_stride_by_pattern == {
        "forward": ((39, 40, 41, 42), 1),
        "backward": ((41, 40, 39, 38), -1),
        "zigzag": ((39, 40, 39, 38), None),
        "slowmo": ((19, 20, 20, 21), 0.5),
        **{f"bullettime_{frame}": ((frame,) * 4, 0) for frame in (10, 40, 70)},
    }


def test_cases_are_selected_by_filter_index_and_id(dataset_root):
    dataset = bo.open_dataset(str(dataset_root))
    filtered_dataset = dataset.filter(
        "view_time",
        scenes="scene_001",
        patterns=["zigzag", "forward"],
        where=lambda case: case.view_angle_deg > 0,
    )
    assert len(filtered_dataset) == 3 and filtered_dataset[0] in dataset
    assert filtered_dataset[-1].id == filtered_dataset[filtered_dataset[2].id].id
    assert filtered_dataset[0].target.scene_times_s[3:6] == pytest.approx(np.array([3, 4, 3]) / 30)
    assert filtered_dataset[0].caption.startswith(
        filtered_dataset[0].content_caption + " The camera"
    )
    unpickled_dataset = pickle.loads(pickle.dumps(filtered_dataset))
    assert np.array_equal(
        unpickled_dataset[0].source.frames([-1]), filtered_dataset[0].source.frames()[8:]
    )
    assert np.array_equal(*filtered_dataset[0].source.depths_m([8, -1]))
    with pytest.raises(bo.BlenderObjError, match="no case meets"):
        dataset.filter("view_only", patterns="zigzag")


def test_cameras_are_consistent_across_coordinate_frames(dataset_root):
    case = bo.open_dataset(dataset_root)[0]
    T_world_source, T_world_target = case.cameras()
    T_first_source, T_first_target = case.cameras("first_source")
    T_source_source, T_source_target = case.cameras("per_frame")
    assert np.allclose(T_world_source[0] @ T_first_target, T_world_target)
    assert np.allclose(T_world_source @ T_source_target, T_world_target)
    assert np.allclose(T_source_source, np.eye(4)) and np.allclose(T_first_source[0], np.eye(4))
    assert not np.allclose(T_first_source[1], np.eye(4))


@pytest.mark.slow
@pytest.mark.parametrize("start_method", ["fork", "spawn"])
@pytest.mark.filterwarnings("ignore")
def test_data_loader_batches_cases_in_worker_processes(dataset_root, start_method):
    torch = pytest.importorskip("torch")
    dataset = bo.open_dataset(dataset_root)[:4]
    loader = torch.utils.data.DataLoader(
        dataset.map(bo.Case.arrays),
        batch_size=2,
        num_workers=2,
        multiprocessing_context=start_method,
    )
    _, batch = loader
    assert batch["case_id"] == [dataset[2].id, dataset[3].id]
    assert np.array_equal(batch["target_frames"][1], dataset[3].target.frames())


@pytest.mark.slow
def test_readme_example_runs(dataset_root, tmp_path, monkeypatch, capsys):
    readme_text = (Path(__file__).parents[2] / "README.md").read_text()
    (example_code,) = re.findall(r"```python\n(.*?)```", readme_text, re.S)
    (tmp_path / "example.py").write_text(example_code)
    (tmp_path / "demo").mkdir()
    (tmp_path / "demo/dataset").symlink_to(dataset_root)
    monkeypatch.chdir(tmp_path)
    evaluation_result = runpy.run_path("example.py")["scored"]
    assert 5 < evaluation_result.means()["psnr"] < 30 and "psnr" in capsys.readouterr().out


def test_symlinks_and_case_ids_that_escape_the_root_are_rejected(dataset_copy, tmp_path):
    (tmp_path / "secret").write_text("secret")
    case = bo.open_dataset(dataset_copy)[0]
    (case.target.directory / "caption.txt").unlink()
    (case.target.directory / "caption.txt").symlink_to(tmp_path / "secret")
    with pytest.raises(bo.BlenderObjError, match="resolves outside the dataset"):
        _ = case.caption
    assert bo.open_dataset(dataset_copy, links_into=tmp_path)[0].caption == "secret"
    manifest_path = dataset_copy / "manifest.json"
    edit_json(manifest_path, lambda manifest: manifest["cases"][0].update(case_id="../../escape"))
    with pytest.raises(bo.BlenderObjError, match="not a plain file name"):
        bo.open_dataset(dataset_copy)


def test_symlinked_videos_are_readable_but_copying_requires_links_into(raw_root, tmp_path):
    options = ConvertOptions(link_mode="symlink", no_validate=True)
    convert_renders(raw_root, tmp_path / "linked", options)
    clip = bo.open_dataset(tmp_path / "linked")[0].source
    assert clip.frames().shape == (9, 48, 64, 3)
    with pytest.raises(bo.BlenderObjError, match="--links-into"):
        clip.get_video_path(copied_to_output=True)
    trusted_clip = bo.open_dataset(tmp_path / "linked", links_into=raw_root)[0].source
    assert trusted_clip.get_video_path(copied_to_output=True).exists()


def test_newer_format_version_is_rejected(dataset_copy):
    edit_json(dataset_copy / "manifest.json", lambda manifest: manifest.update(format_version=3))
    with pytest.raises(bo.BlenderObjError, match="newer than this release"):
        bo.open_dataset(dataset_copy)
