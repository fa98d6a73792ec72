"""The names of files and directories in raw renders and datasets."""

import re

from ..storage.frame_files import CLIP_SUFFIXES
from ..storage.image_files import IMAGE_SUFFIXES

VIDEO_FILE = "rgb_video.mp4"
LOSSLESS_VIDEO_FILE = "rgb_lossless.mkv"
DEPTH_FILE = "depth.mkv"
INSTANCES_FILE = "instances.mkv"
TRANSFORMS_FILE = "transforms.json"
TEMPORAL_MAPPING_FILE = "temporal_mapping.json"
OBJECT_POSES_FILE = "object_poses.npz"
TRAJECTORY_CAPTION_FILE = "traj_caption.txt"
CLIP_METADATA_FILE = "meta.json"
CAPTION_FILE = "caption.txt"

VIDEO_FILES = (VIDEO_FILE, LOSSLESS_VIDEO_FILE, DEPTH_FILE, INSTANCES_FILE)
LAYER_FILES = (DEPTH_FILE, INSTANCES_FILE)
# The files from which `import raw --recover-depth` estimates `LAYER_FILES`.
ESTIMATION_INPUT_FILES = (
    VIDEO_FILE,
    LOSSLESS_VIDEO_FILE,
    TRANSFORMS_FILE,
    TEMPORAL_MAPPING_FILE,
    OBJECT_POSES_FILE,
)
REQUIRED_FILES = (
    VIDEO_FILE,
    LOSSLESS_VIDEO_FILE,
    TRANSFORMS_FILE,
    TEMPORAL_MAPPING_FILE,
    CAPTION_FILE,
)

# Each file's path within a clip's directory in a dataset. Raw clips have no subdirectories.
DATASET_FILE_PATHS = {
    VIDEO_FILE: VIDEO_FILE,
    TRANSFORMS_FILE: TRANSFORMS_FILE,
    CAPTION_FILE: CAPTION_FILE,
    LOSSLESS_VIDEO_FILE: f"extras/{LOSSLESS_VIDEO_FILE}",
    DEPTH_FILE: f"extras/{DEPTH_FILE}",
    INSTANCES_FILE: f"extras/{INSTANCES_FILE}",
    TEMPORAL_MAPPING_FILE: f"extras/{TEMPORAL_MAPPING_FILE}",
    OBJECT_POSES_FILE: f"extras/{OBJECT_POSES_FILE}",
    TRAJECTORY_CAPTION_FILE: f"extras/{TRAJECTORY_CAPTION_FILE}",
    CLIP_METADATA_FILE: "extras/blender_meta.json",
}

# In format 2, a clip's frames and its mask keep the file format of the input: they are
# `<stem>.<suffix>`, or a directory `<stem>/` of images that are numbered from 000000.
RGB_FILE_STEM = "rgb"
MASK_FILE_STEM = "mask"
CAMERAS_FILE = "cameras.npz"  # replaces TRANSFORMS_FILE and TEMPORAL_MAPPING_FILE in format 2
_CLIP_SUFFIX_PATTERN = "|".join(map(re.escape, CLIP_SUFFIXES))
_IMAGE_SUFFIX_PATTERN = "|".join(map(re.escape, IMAGE_SUFFIXES))
RGB_NAME_PATTERN = f"{RGB_FILE_STEM}(?:{_CLIP_SUFFIX_PATTERN})?"
MASK_NAME_PATTERN = f"{MASK_FILE_STEM}(?:{_CLIP_SUFFIX_PATTERN}|{_IMAGE_SUFFIX_PATTERN})?"
_MEDIA_PATH_PATTERN = re.compile(
    rf"(?:source|target)/[^/]+/(?:(?:{RGB_NAME_PATTERN}|{MASK_NAME_PATTERN})"
    rf"|(?:{RGB_FILE_STEM}|{MASK_FILE_STEM})(?P<image>/[0-9]{{6}}(?:{_IMAGE_SUFFIX_PATTERN})))"
)

SCENE_METADATA_FILE = "metadata.json"
OBJECTS_FILE = "objects.json"
PATTERNS_FILE = "patterns.json"
RENDER_MANIFEST_FILE = "render_manifest.json"
CAMERA_LAYOUT_FILE = "camera_layout.json"
CASES_FILE = "cases.json"
SCENE_FILES = (
    SCENE_METADATA_FILE,
    OBJECTS_FILE,
    PATTERNS_FILE,
    RENDER_MANIFEST_FILE,
    CAMERA_LAYOUT_FILE,
    CASES_FILE,
)
SIMULATION_FILE = "simulation.npz"

MANIFEST_FILE = "manifest.json"
CHECKSUMS_FILE = "checksums.json"
SOURCE_DIRECTORY = "source"
TARGET_DIRECTORY = "target"
SCENES_DIRECTORY = "extras/scenes"
SELECTION_FILE = "extras/pair_selection.json"
PREVIOUS_SELECTION_FILE = "extras/former_pair_selection.json"
IMPORTED_SELECTION_FILE = "extras/imported_pair_selection.json"  # in an external tool's format

# The files that `import raw` writes next to the scene directories.
RAW_IMPORT_FILE = "import.json"
RAW_CAPTIONS_FILE = "captions.json"
RAW_SENTENCES_FILE = "motion_sentences.json"
RAW_SELECTION_FILE = "pair_selection.json"


def get_relative_path(clip_directory: str, file_name: str) -> str:
    """Return the path of the file `file_name` in `clip_directory`, relative to the dataset root."""
    return f"{clip_directory}/{DATASET_FILE_PATHS[file_name]}"


def is_imported_media(relative_path: str) -> bool:
    """Return whether `relative_path` names the frames or the mask of a clip in dataset format 2.

    A single image inside a frame directory or a mask directory also matches.
    """
    return _MEDIA_PATH_PATTERN.fullmatch(relative_path) is not None


def get_checksum_key(relative_path: str) -> str:
    """Return the key under which `checksums.json` stores the checksum of `relative_path`.

    The key is the path itself, except that the images of a clip share the path of their directory.
    """
    match = _MEDIA_PATH_PATTERN.fullmatch(relative_path)
    return relative_path.removesuffix(match["image"] or "") if match else relative_path


def get_image_name(frame_index: int, suffix: str) -> str:
    """Return the file name of frame `frame_index` in a directory of images, such as `000007.png`."""
    return f"{frame_index:06d}{suffix.lower()}"


def get_source_directory(scene: str, trajectory: str) -> str:
    return f"{SOURCE_DIRECTORY}/{scene}__{trajectory}"


def get_target_directory(scene: str, trajectory: str, pattern: str) -> str:
    return f"{TARGET_DIRECTORY}/{scene}__{trajectory}__{pattern}"


def parse_clip_directory(clip_directory: str) -> tuple[str, str, str]:
    """Split a `clip_directory` such as `target/<scene>__<trajectory>__<pattern>` into its three names.

    The name of a source directory contains no pattern, so its pattern is returned as `forward`.
    """
    role, _, clip_name = clip_directory.partition("/")
    name_parts = (
        clip_name.rsplit("__", 2)
        if role == TARGET_DIRECTORY
        else [*clip_name.rsplit("__", 1), "forward"]
    )
    scene, trajectory, pattern = (
        name_parts if len(name_parts) == 3 else (name_parts[0], "", name_parts[-1])
    )
    return scene, trajectory, pattern


def format_case_id(scene: str, source_trajectory: str, target_trajectory: str, pattern: str) -> str:
    return f"{scene}__{source_trajectory}__{target_trajectory}__{pattern}"


def format_pose_key(source_trajectory: str) -> str:
    """Return the `wm_pose_key` of a target whose source follows `source_trajectory`."""
    return f"cam_wm_c2w__from_{source_trajectory}"
