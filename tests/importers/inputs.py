"""Generate inputs of `import videos`: three cases of different file format, size and length."""

import unicodedata

import numpy as np
from PIL import Image

from blenderobj_eval.geometry import poses
from blenderobj_eval.render.rig import compute_intrinsics
from tests.clip_files import create_frames, create_masks, write_clip

OPTIONAL_INPUT_NAMES = ("source", "masks", "cameras", "cases")
# This maps each case id to the (file format, frame count, (width, height)) of its target clip.
TARGET_SPECS = {
    "a 1.5": ("mp4", 5, (32, 24)),
    "b": ("png", 4, (21, 17)),
    "한글": ("npy", 6, (16, 16)),
}
SOURCE_FRAME_COUNT = 6
CASE_TABLE_CSV = """case_id,scene,caption,move,indoor,hard
a 1.5,kitchen,"A cup, falling.",<b>pan</b>,yes,yes
b,kitchen,,orbit,yes,no
한글,,고양이,orbit,,
"""


def create_camera_file_arrays(target_frame_count, target_size=(21, 17), source_size=(40, 30)):
    """Return the arrays of a camera file whose source and target optical axes differ by 90°."""

    def create_static_poses(camera_position, frame_count):
        return poses.build_look_at_pose(np.tile(camera_position, (frame_count, 1)), np.zeros(3))

    return {
        "source_c2w": create_static_poses([2.0, 0, 0], SOURCE_FRAME_COUNT),
        "target_c2w": create_static_poses([0, 2.0, 0], target_frame_count).astype(np.float32),
        "source_K": compute_intrinsics(*source_size),
        "target_K": np.tile(compute_intrinsics(*target_size), (target_frame_count, 1, 1)),
        "source_frames": np.arange(target_frame_count)[::-1],
    }


def write_video_import_inputs(directory):
    """Write truth/, source/, masks/, cameras/ and cases.csv into `directory`, and return it."""
    for subdirectory_name in ("masks", "cameras"):
        (directory / subdirectory_name).mkdir(parents=True)
    for seed, (case_id, (file_format, frame_count, size)) in enumerate(TARGET_SPECS.items()):
        write_clip(
            directory / "truth", case_id, create_frames(seed, frame_count, size), file_format
        )
        nfd_stem = unicodedata.normalize("NFD", case_id)
        source_frames = create_frames(10 + seed, SOURCE_FRAME_COUNT, size=(40, 30))
        write_clip(directory / "source", nfd_stem, source_frames, "mkv" if seed else "npz", fps=24)
        np.savez(
            directory / "cameras" / f"{nfd_stem}.npz",
            **create_camera_file_arrays(frame_count, size),
        )
    write_clip(directory / "masks", "a 1.5", create_masks(frame_count=5, size=(32, 24)), "npy")
    write_clip(directory / "masks", "b", create_masks(frame_count=4, size=(21, 17)), "png")
    Image.fromarray(create_masks(frame_count=1, size=(16, 16))[0]).save(
        directory / "masks/한글.png"
    )
    (directory / "cases.csv").write_text(CASE_TABLE_CSV, encoding="utf-8")
    return directory
