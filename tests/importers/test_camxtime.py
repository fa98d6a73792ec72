import csv
import io
import os
import shutil

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from blenderobj_eval import open_dataset
from blenderobj_eval.dataset.validation import validate_dataset
from blenderobj_eval.errors import DataError
from blenderobj_eval.execution.executor import ExecutionConfig
from blenderobj_eval.geometry import intrinsics, poses
from blenderobj_eval.importers.camxtime.cameras import check_stated_direction, read_camera_rig
from blenderobj_eval.importers.camxtime.metadata import read_captions
from blenderobj_eval.importers.camxtime.pipeline import CamXTimeImportOptions, import_camxtime
from blenderobj_eval.storage import json_io, video
from tests import posed_clips, samples
from tests.samples import T_OPENCV_BLENDER, create_arc_poses

SINGLE_WORKER_CONFIG = ExecutionConfig(worker_count=1)


def import_download(download_root, output_root, **options):
    """Import `download_root` at 84×48 and 9 frames into `output_root`, and open the dataset."""
    import_camxtime(
        download_root,
        output_root,
        CamXTimeImportOptions(size=(84, 48), frames=9, **options),
        SINGLE_WORKER_CONFIG,
    )
    return open_dataset(output_root)


@pytest.mark.slow
@pytest.mark.parametrize("input_variant", ["small", "native", "grid"])
def test_imported_frames_match_stored_cameras_and_scene_frames(
    download_copy, tmp_path, input_variant
):
    if input_variant == "native":
        shutil.rmtree(download_copy / "eval_gt_wan2.1_format")
    files_before = samples.read_tree(download_copy)
    dataset = import_download(
        download_copy, tmp_path / "out", use="grid" if input_variant == "grid" else None
    )
    assert len(dataset) == 2 * (7 if input_variant == "grid" else 5)
    assert validate_dataset(dataset.root, execution_config=SINGLE_WORKER_CONFIG).errors == []
    assert dataset.manifest.preprocessing.reference_from_lossy_video
    assert samples.read_tree(download_copy) == files_before
    for case in dataset.filter("time_only", scenes="scene_2"):
        assert case.content_caption == "A green spot, in scene_2."
        for clip in (case.source, case.target):
            marker_points_camera = poses.transform_points(
                poses.invert_pose(clip.T_world_camera), samples.MARKER_WORLD_POSITION_M
            )
            centroids = [samples.compute_centroid(frame) for frame in clip.frames()]
            assert (
                np.abs(centroids - intrinsics.project_points(clip.K[0], marker_points_camera)).max()
                < 0.25
            )
            assert [
                samples.decode_scene_frame(frame, frame_count=9) for frame in clip.frames()
            ] == list(clip.scene_frames)


@pytest.mark.slow
def test_pattern_videos_are_linked_and_a_second_import_encodes_nothing(
    download_root, tmp_path, monkeypatch
):
    case = import_download(download_root, tmp_path / "out")["scene_1__traj000__traj000__zigzag"]
    original_path = download_root / "eval_gt_wan2.1_format/scene_1/moving_zigzag.mp4"
    assert case.target.get_video_path(lossless=False).samefile(original_path)
    assert np.array_equal(case.target.frames(), video.read_video(original_path))
    monkeypatch.setattr(video.encoding, "_encode_video", None)
    assert len(import_download(download_root, tmp_path / "out")) == 10
    assert validate_dataset(tmp_path / "out", execution_config=SINGLE_WORKER_CONFIG).errors == []


def test_import_uses_full_grid_if_pattern_videos_are_missing(download_copy, tmp_path):
    for path in download_copy.glob("eval_gt*/*/*.mp4"):
        path.unlink()
    assert len(import_download(download_copy, tmp_path / "out")) == 14


@pytest.mark.slow
def test_import_with_slowmo_ceil_rounds_scene_frames_up(download_root, tmp_path):
    import_download(download_root, tmp_path / "out", use="grid")
    dataset = import_download(download_root, tmp_path / "out", use="grid", slowmo="ceil")
    clip = dataset.filter(patterns="slowmo")[0].target
    assert dataset.manifest.protocol.slowmo_rounding == "ceil"
    assert list(clip.scene_frames) == [0, 1, 1, 2, 2, 3, 3, 4, 4]
    assert [samples.decode_scene_frame(frame, frame_count=9) for frame in clip.frames()] == list(
        clip.scene_frames
    )


@pytest.mark.parametrize(
    ("video_shape", "expected_message"),
    [((8, 48, 84), "8 frames"), ((10, 48, 84), "10 frames"), ((9, 48, 64), "64×48")],
)
def test_video_of_another_frame_count_or_size_is_rejected(
    download_copy, tmp_path, video_shape, expected_message
):
    path = download_copy / "eval_gt_wan2.1_format/scene_1/moving_slowmo.mp4"
    video.write_h264(path, np.zeros((*video_shape, 3), np.uint8), fps=30)
    with pytest.raises(DataError, match=f"moving_slowmo.mp4.*{expected_message}"):
        import_download(download_copy, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_import_preserves_colors_of_bt709_video(download_copy, tmp_path):
    path = download_copy / "eval_input/videos/scene_1.mp4"
    path.unlink()
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", 25, {"colorspace": "bt709", "crf": "5"})
        stream.codec_context.width = stream.codec_context.height = 108
        red_frame = av.VideoFrame.from_ndarray(np.full((108, 108, 3), (255, 0, 0), np.uint8))
        for _ in range(12):  # The import reads only the first 9 of these 12 frames.
            container.mux(
                stream.encode(red_frame.reformat(format="yuv420p", dst_colorspace="ITU709"))
            )
        container.mux(stream.encode())
    source = import_download(download_copy, tmp_path / "out")[0].source
    for lossless in (True, False):
        assert np.abs(source.frames(lossless=lossless) - np.array([255, 0, 0])).max() <= 3


def test_symlink_outside_the_download_is_rejected(download_copy, tmp_path):
    path = download_copy / "eval_input/videos/scene_1.mp4"
    os.symlink(path.rename(tmp_path / "private.mp4"), path)
    with pytest.raises(DataError, match="resolves outside"):
        import_download(download_copy, tmp_path / "out")


def test_import_rejects_misspelled_scene_name_in_metadata_csv(download_copy, tmp_path, cli):
    (download_copy / "eval_input/metadata.csv").write_text("file_name,text\nscene_1,a\nscene2,b\n")
    result = cli("import", "camxtime", download_copy, "--output-root", tmp_path / "out", status=1)
    assert "no row for scene_2 (rows that match no scene: scene2)" in result.err


def read_rig_from_documents(tmp_path, *documents, **options):
    """Write each of `documents` as a camera file in `tmp_path`, and read a 9-camera rig from them."""
    paths = [tmp_path / f"{i}.json" for i in range(len(documents))]
    for path, document in zip(paths, documents, strict=True):
        json_io.write_json(path, document)
    return read_camera_rig(paths, frame_count=9, **options)


def test_published_intrinsics_convert_to_integer_pixel_centers(tmp_path):
    camera_rig = read_rig_from_documents(
        tmp_path, samples.build_labeled_cameras(create_arc_poses(9), side_px=1080)
    )
    K = (
        intrinsics.compute_crop_window(
            camera_rig.native_size, (832, 480), "crop"
        ).compute_resize_matrix((832, 480))
        @ camera_rig.K
    )
    assert pytest.approx(intrinsics.build_intrinsics(840.404, 840.404, 415.5, 239.5), abs=1e-3) == K


@given(st.tuples(*[st.floats(-0.5, 0.5)] * 3), st.booleans())
def test_convention_of_unlabeled_cameras_is_detected(tmp_path, arc_center, is_world_to_camera):
    T = create_arc_poses(9, arc_center)
    matrices = np.linalg.inv(T @ T_OPENCV_BLENDER) if is_world_to_camera else T @ T_OPENCV_BLENDER
    camera_rig = read_rig_from_documents(
        tmp_path, samples.build_unlabeled_cameras(matrices.round(5)), fov_deg=50
    )
    assert poses.find_rigidity_violation(camera_rig.T_world_camera) is None
    assert camera_rig.T_world_camera == pytest.approx(T, abs=1e-4)


def test_ambiguous_cameras_require_an_explicit_convention(tmp_path):
    T = np.tile(np.eye(4), (9, 1, 1))
    T[:, 0, 3] = np.arange(9)
    with pytest.raises(DataError, match="--extrinsics"):
        read_rig_from_documents(tmp_path, samples.build_unlabeled_cameras(T), fov_deg=50)
    camera_rig = read_rig_from_documents(
        tmp_path, samples.build_unlabeled_cameras(T), fov_deg=50, direction="w2c"
    )
    assert list(camera_rig.T_world_camera[:, 0, 3]) == list(-np.arange(9))


def test_distortion_in_a_camera_file_is_rejected(tmp_path):
    document = samples.build_labeled_cameras(create_arc_poses(9), side_px=1080)
    document["intrinsics"]["distortion"] = [0.1, 0, 0, 0]
    with pytest.raises(DataError, match=r"intrinsics\.distortion is .* undistort"):
        read_rig_from_documents(tmp_path, document)


def test_stated_direction_is_checked_on_the_images(tmp_path):
    clip = posed_clips.render_clip(posed_clips.TRAJECTORIES["truck"])
    document = samples.build_unlabeled_cameras(clip.T_world_camera @ T_OPENCV_BLENDER)
    (fx, _, cx), (_, fy, cy), _ = clip.K[0].tolist()
    document["intrinsics"] = {"fx": fx, "fy": fy, "cx": cx + 0.5, "cy": cy + 0.5}

    def check_direction(direction):
        rig = read_rig_from_documents(tmp_path, document, direction=direction)
        check_stated_direction(tmp_path, rig, direction, posed_clips.SIZE, clip.read_frames)

    check_direction("c2w")
    with pytest.raises(DataError, match=r"appear to be camera-to-world.*change --extrinsics w2c"):
        check_direction("w2c")


@pytest.mark.slow
@pytest.mark.parametrize("use", ["videos", "grid"])
def test_import_accepts_the_correct_stated_direction(download_root, tmp_path, use):
    dataset = import_download(download_root, tmp_path / "out", use=use, extrinsics="w2c")
    assert dataset[0].source.T_world_camera == pytest.approx(create_arc_poses(9))


def test_contradictory_camera_files_are_rejected(tmp_path):
    valid_document = samples.build_labeled_cameras(create_arc_poses(9), side_px=1080)
    with pytest.raises(DataError, match="do not match the poses in"):
        read_rig_from_documents(
            tmp_path,
            samples.build_unlabeled_cameras(create_arc_poses(9)[::-1] @ T_OPENCV_BLENDER),
            valid_document,
        )
    with pytest.raises(DataError, match="are not c2w: they match"):
        read_rig_from_documents(
            tmp_path,
            samples.build_unlabeled_cameras(np.linalg.inv(create_arc_poses(9) @ T_OPENCV_BLENDER)),
            valid_document,
            direction="c2w",
        )
    swapped_cameras = {
        camera_key: {"c2w": camera["w2c"], "w2c": camera["c2w"]}
        for camera_key, camera in valid_document["cameras"].items()
    }
    with pytest.raises(DataError, match="are probably world-to-camera"):
        read_rig_from_documents(tmp_path, valid_document | {"cameras": swapped_cameras})
    duplicated_cameras = {
        camera_key: {"c2w": camera["c2w"], "w2c": camera["c2w"]}
        for camera_key, camera in valid_document["cameras"].items()
    }
    with pytest.raises(DataError, match="not the inverses"):
        read_rig_from_documents(tmp_path, valid_document | {"cameras": duplicated_cameras})
    with pytest.raises(DataError, match="--fov-deg"):
        read_rig_from_documents(
            tmp_path, samples.build_unlabeled_cameras(create_arc_poses(9) @ T_OPENCV_BLENDER)
        )


@pytest.mark.parametrize(
    "csv_text",
    [
        '\ufefffile_name,text\r\na.mp4,"One, two"\r\n\r\n',
        "sep=;\nfile_name;text\na.mp4;One,\xa0two\0\n;\n",
        'Captions,,\n,,\n File Name ,Text,\n a.MP4 , "One, two",\n',
        "\ttext\tfile_name\r0\tOne, two\ta.mp4\r",
    ],
)
def test_read_captions_parses_spreadsheet_csv_dialects(tmp_path, csv_text):
    (tmp_path / "m.csv").write_bytes(csv_text.encode())
    assert read_captions(tmp_path / "m.csv") == {"a": "One, two"}


@given(st.text('ab ,;"\n\té=', min_size=1).map(str.strip).filter(bool), st.sampled_from(",;\t"))
def test_caption_round_trips_with_any_delimiter(tmp_path, caption, delimiter):
    csv.writer(buffer := io.StringIO(), delimiter=delimiter).writerows(
        [["file_name", "text"], ["a.mp4", caption]]
    )
    (tmp_path / "m.csv").write_bytes(buffer.getvalue().encode())
    assert read_captions(tmp_path / "m.csv") == {"a": caption}


@pytest.mark.parametrize(
    ("csv_rows", "expected_message"),
    [
        ("a.mp4,One, two", "line 2: has more cells"),
        ('a.mp4,"One\nb.mp4,Two', "double quotes"),
        ("a.mp4,One\na.mp4,Two", "line 3: has a different caption for a.mp4"),
        ("a.mp4,", "line 2: has no text"),
    ],
)
def test_read_captions_rejects_malformed_or_duplicate_rows(tmp_path, csv_rows, expected_message):
    (tmp_path / "m.csv").write_text(f"file_name,text\n{csv_rows}\n")
    with pytest.raises(DataError, match=expected_message):
        read_captions(tmp_path / "m.csv")
