"""Test `open_dataset` on a directory of ground-truth clips that has no manifest."""

import pickle
import shutil
import unicodedata

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import blenderobj_eval as bo
from blenderobj_eval.dataset import layout
from blenderobj_eval.errors import DataError
from blenderobj_eval.execution.executor import Shard
from blenderobj_eval.metrics.frame_context import (
    ClipPair,
    GroundTruthContext,
    PredictedFrame,
    read_ground_truth_frames,
)
from blenderobj_eval.metrics.registry import METRICS
from blenderobj_eval.storage import frame_files, hashing, video
from tests.clip_files import (
    LOSSLESS_FILE_FORMATS,
    LOSSY_FILE_FORMATS,
    create_frames,
    snapshot_tree,
    write_clip,
)


@given(
    file_format=st.sampled_from(LOSSLESS_FILE_FORMATS),
    frame_count=st.integers(1, 7),
    size=st.tuples(st.integers(8, 21), st.integers(8, 21)),
    frame_step=st.integers(1, 4),
    stem=st.text("aZ09 .-_한글é", min_size=1, max_size=8).filter(lambda stem: stem[0] != "."),
    normal_form=st.sampled_from(["NFC", "NFD"]),
    data=st.data(),
)
def test_lossless_clip_is_read_bit_exactly_in_every_file_format(
    tmp_path_factory, file_format, frame_count, size, frame_step, stem, normal_form, data
):
    directory = tmp_path_factory.mktemp("clips")
    frames = create_frames(seed=1, frame_count=frame_count, size=size)
    write_clip(directory, unicodedata.normalize(normal_form, stem), frames, file_format)
    snapshot_before = snapshot_tree(directory)
    dataset = pickle.loads(pickle.dumps(bo.open_dataset(directory, frame_step=frame_step)))
    clip = pickle.loads(pickle.dumps(dataset[stem])).target
    expected_frames = frames[::frame_step]
    assert (clip.size, clip.frame_count, clip.stored_frame_count) == (
        size,
        len(expected_frames),
        frame_count,
    )
    assert not clip.is_lossy
    frame_indices = data.draw(
        st.lists(st.integers(0, len(expected_frames) - 1), min_size=1, max_size=6)
    )
    assert np.array_equal(
        clip.frames(frame_indices, lossless=False), expected_frames[frame_indices]
    )
    assert np.array_equal(list(clip.iter_images()), expected_frames)
    assert dataset.compute_identities() == ({stem: dataset[stem].compute_identity()}, [])
    assert snapshot_tree(directory) == snapshot_before


@pytest.mark.parametrize("file_format", [*LOSSLESS_FILE_FORMATS, *LOSSY_FILE_FORMATS])
def test_fps_and_is_lossy_are_read_from_the_file(tmp_path, file_format):
    write_clip(tmp_path, "a", create_frames(), file_format, fps=12)
    clip = bo.open_dataset(tmp_path).subsample_frames(2)[0].target
    assert clip.is_lossy == (file_format in LOSSY_FILE_FORMATS)
    expected_fps = {"mp4": 6, "mkv": 6, "webp": 1000 / 166}.get(file_format)
    assert clip.fps == clip.video_format.fps == expected_fps


def test_plain_directory_case_has_no_metadata_and_accessors_raise(tmp_path):
    write_clip(tmp_path, "a", create_frames())
    dataset = bo.open_dataset(tmp_path)
    case = dataset[0]
    assert not dataset.is_rendered and dataset.video is None and dataset.manifest.video is None
    assert (case.scene, case.pattern, case.view_angle_deg) == (None, None, None)
    assert (dataset.scenes, case.subsets, case.groups) == ([], [], {})
    assert not case.has_source and not case.has_caption
    assert not any(
        map(case.has_file, [layout.DEPTH_FILE, layout.MASK_FILE_STEM, layout.TRANSFORMS_FILE])
    )
    assert set(case.arrays()) == {"case_id", "target_frames"}
    accessors_and_messages = [
        (lambda: case.source, "--source"),
        (lambda: case.caption, "--cases"),
        (lambda: case.target.K, "--cameras"),
        (lambda: case.target.scene_frames, "source_frames"),
        (lambda: case.target.iter_masks(), "--masks"),
        (lambda: next(case.target.depths_m()), "has no depth"),
    ]
    for accessor, expected_message in accessors_and_messages:
        with pytest.raises(DataError, match=expected_message):
            accessor()


def test_probe_is_lazy_and_cached_until_the_file_changes(tmp_path, monkeypatch):
    for stem in "abc":
        write_clip(tmp_path, stem, create_frames(), "mp4")
    probed_paths = []
    original_probe_video = video.probe_video
    monkeypatch.setattr(hashing, "_has_stable_ctime", lambda file_stat: True)
    monkeypatch.setattr(
        video,
        "probe_video",
        lambda path, **options: probed_paths.append(path) or original_probe_video(path, **options),
    )
    dataset = (
        bo.open_dataset(tmp_path, frame_step=2).filter("all").select_shard(Shard(start=1, stride=2))
    )
    assert [case.id for case in dataset] == ["b"] and not dataset[0].has_file(layout.DEPTH_FILE)
    assert probed_paths == []
    assert dataset[0].target.frame_count == dataset[0].target.frame_count == 3
    assert probed_paths == [tmp_path / "b.mp4"]
    write_clip(tmp_path, "b", create_frames(frame_count=8), "mp4")
    assert dataset[0].target.frame_count == 4


def test_compute_identities_reports_corrupt_clips_and_hashes_valid_clips(tmp_path):
    directory = tmp_path / "clips"
    write_clip(directory, "valid", create_frames())
    (directory / "linked.npy").symlink_to(write_clip(tmp_path, "outside", create_frames()))
    (directory / "corrupt.mp4").write_bytes(b"not a video")
    (directory / "dangling.mp4").symlink_to("nowhere")
    for file_name in ("README.md", "cases.csv", "valid.txt", "checksums.json"):
        (directory / file_name).write_text("notes")
    identities, errors = bo.open_dataset(directory).compute_identities()
    assert list(identities) == ["linked", "valid"] and len(set(identities.values())) == 1
    assert [error.path for error in errors] == [
        f"{directory}/corrupt.mp4",
        f"{directory}/dangling.mp4",
    ]


def test_open_dataset_reports_all_listing_errors_in_one_exception(tmp_path):
    write_clip(tmp_path, "한글", create_frames(), "npy")
    write_clip(tmp_path, unicodedata.normalize("NFD", "한글"), create_frames(), "npz")
    write_clip(tmp_path, "tab\tname", create_frames())
    (tmp_path / "b.gif").write_bytes(b"GIF89a")
    assert len(frame_files.list_clip_paths(tmp_path)["한글"]) == 2
    with pytest.raises(DataError) as exception_info:
        bo.open_dataset(tmp_path)
    for expected_cause in (
        "2 clips for the case 한글",
        "b.gif: unsupported file format",
        "rename the clip",
    ):
        assert expected_cause in str(exception_info.value)


@pytest.mark.parametrize(
    ("relative_paths", "expected_cause"),
    [
        ([], "contains no clips"),
        (["0.png", "1.png"], "contains no clips"),
        (["truth/a.mp4", "model/a.mp4"], "contains no clips"),
        (["results.json", "cases.csv"], "it contains results"),
        (["index.html", "assets/page.js"], "it contains a report"),
        (["index.json", "archives/a.tar"], "`fetch` unpacks"),
        (["manifest.json", "a.mp4"], "import videos --truth"),
    ],
)
def test_directories_without_clips_are_rejected(tmp_path, relative_paths, expected_cause):
    for relative_path in relative_paths:
        (tmp_path / relative_path).parent.mkdir(exist_ok=True)
        (tmp_path / relative_path).write_text("{}")
    with pytest.raises(DataError, match=expected_cause):
        bo.open_dataset(tmp_path)


def test_raw_renders_and_a_dataset_without_its_manifest_are_rejected(raw_root, dataset_copy):
    with pytest.raises(DataError, match="contains raw renders"):
        bo.open_dataset(raw_root)
    (dataset_copy / "manifest.json").unlink()
    shutil.rmtree(dataset_copy / ".blenderobj")
    with pytest.raises(DataError, match=r"but no manifest\.json"):
        bo.open_dataset(dataset_copy)


def test_frame_metric_is_computed_without_source_clip(tmp_path):
    frames = create_frames() // 2
    write_clip(tmp_path, "a", frames)
    case = bo.open_dataset(tmp_path)[0]
    clip_pair = ClipPair(case.source_clip, case.target)
    assert clip_pair.case_digest == case.compute_identity() and clip_pair.object_poses is None
    for ground_truth_frame in read_ground_truth_frames(
        case.target, (0, 0, 32, 24), range(5), range(5)
    ):
        context = GroundTruthContext(ground_truth_frame, clip_pair)
        predicted_frame = PredictedFrame(frames[ground_truth_frame.index] + 5, context, {})
        metric_values = METRICS["psnr"].measure_frame(predicted_frame)
        assert metric_values["psnr"] == pytest.approx(20 * np.log10(255 / 5))


def test_no_command_writes_into_a_plain_directory(cli, tmp_path):
    directory, output_directory = tmp_path / "clips", tmp_path / "output"
    write_clip(directory, "a", create_frames(size=(33, 25)))
    snapshot_before = snapshot_tree(directory)
    assert "is valid" in cli("validate", directory).out
    assert "import videos" in cli("pack", directory, "--out", output_directory, status=1).err
    assert (
        "no source for a"
        in cli("baseline", directory, "copy", "--out", output_directory, status=1).err
    )
    for arguments in (
        ["export", directory, "--model", "recammaster", "--out", output_directory],
        ["encode", directory, "--latents", output_directory],
        ["encode", directory, "--latents", output_directory, "--check-tensors"],
        ["poses", directory, "--latents", output_directory],
        ["convert", "--output-root", directory, "--captions-only"],
    ):
        assert "requires a rendered dataset" in cli(*arguments, status=1).err
    assert not output_directory.exists()
    cli("baseline", directory, "codec", "--out", output_directory)
    assert frame_files.probe_size_and_frame_count(output_directory / "a.mp4") == ((33, 25), 5)
    assert snapshot_tree(directory) == snapshot_before
