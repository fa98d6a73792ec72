"""Locate the files of the CamXTime download, and of SpaceTimePilot's results on it."""

from dataclasses import dataclass
from pathlib import Path

from ...dataset import layout
from ...dataset.symlink_policy import SymlinkPolicy
from ...errors import DataError
from ...formatting import format_list
from ...runs.export_manifest import ExportedCase, ExportManifest
from ...storage import directory_listing

FRAME_SIZE = (832, 480)
FRAME_COUNT = 81
FPS = 30
TRAJECTORY_NAME = "traj000"  # each scene has a single camera trajectory

GRID_DIRECTORY = "full_grid_renders"
# These directories have one video per pattern. The published scores use the first.
PATTERN_VIDEO_DIRECTORIES = ("eval_gt_wan2.1_format", "eval_gt")
_INPUT_DIRECTORY = "eval_input"
_CAMERA_FILE = "camera_data.json"

# The keys are the names of result directories: SpaceTimePilot's time modes, and the names that
# its all_evaluation.sh uses.
_PATTERN_BY_TIME_MODE = {
    "normal": "forward",
    "reverse": "backward",
    "zigzag": "zigzag",
    "zigzag_0_10_0": "zigzag",
    "slowmo": "slowmo",
    "repeat_0to40_double": "slowmo",
    "fixed_10": "bullettime_40",
}
_RESULT_FILE_SUFFIX = "_cam_00.mp4"


@dataclass(frozen=True)
class CamXTimeDownload:
    """The unpacked CamXTime download, whose paths are checked against `symlink_policy`."""

    symlink_policy: SymlinkPolicy

    @classmethod
    def from_directory(cls, directory: Path, links_into: Path | None) -> "CamXTimeDownload":
        """Open the download in `directory` or in its subdirectory CamxTime_eval.

        `links_into` is an additional directory that symlinks may point into, or None.
        """
        for root in (directory, directory / "CamxTime_eval"):
            if (root / _INPUT_DIRECTORY).is_dir():
                return cls(SymlinkPolicy.from_root(root, links_into))
        entry_names_text = format_list(
            entry.name for entry in directory_listing.list_entries(directory)
        )
        raise DataError(
            directory,
            f"has no {_INPUT_DIRECTORY} directory, which contains the captions (found: {entry_names_text}); "
            f"unpack {_INPUT_DIRECTORY}.zip into this directory",
        )

    @property
    def root(self) -> Path:
        return self.symlink_policy.root

    @property
    def metadata_path(self) -> Path:
        return self._resolve_and_check_path(_INPUT_DIRECTORY, "metadata.csv")

    def _resolve_and_check_path(self, *parts: str) -> Path:
        return self.symlink_policy.check_path(self.root.joinpath(*parts))

    def _has_videos(self, directory: str, scene: str) -> bool:
        return any((self.root / directory / scene).glob("*.mp4"))

    def list_scenes(self, *directories: str) -> list[str]:
        """Return the scenes that have videos in any of the top-level `directories`."""
        scenes: set[str] = set()
        for directory in directories:
            if (self.root / directory).is_dir():
                scene_names = directory_listing.list_subdirectories(self.root / directory)
                scenes.update(
                    scene_name
                    for scene_name in scene_names
                    if self._has_videos(directory, scene_name)
                )
        return sorted(scenes, key=directory_listing.get_natural_sort_key)

    def list_camera_files(self, scene: str, use_grid: bool) -> list[Path]:
        """Return the existing camera files of `scene`, or the first candidate path if none exists.

        If `use_grid` is True, only `GRID_DIRECTORY` is searched.
        """
        directories = (
            [GRID_DIRECTORY]
            if use_grid
            else [f"{_INPUT_DIRECTORY}/src_cam", GRID_DIRECTORY, *PATTERN_VIDEO_DIRECTORIES]
        )
        paths = [
            self._resolve_and_check_path(directory, scene, _CAMERA_FILE)
            for directory in directories
        ]
        return [path for path in paths if path.exists()] or paths[:1]

    def get_grid_video_path(self, scene: str, camera_index: int) -> Path:
        return self._resolve_and_check_path(GRID_DIRECTORY, scene, f"camera_{camera_index:03d}.mp4")

    def get_pattern_video_path(self, scene: str, pattern_family: str) -> Path:
        """Return the path of the video of `pattern_family` in `scene`.

        All videos of `scene` come from one directory, so that they have the same compression.
        """
        directory = next(
            directory_name
            for directory_name in PATTERN_VIDEO_DIRECTORIES
            if self._has_videos(directory_name, scene)
        )
        return self._resolve_and_check_path(directory, scene, f"moving_{pattern_family}.mp4")

    def get_source_video_path(self, scene: str) -> Path:
        """Return the path of the input video of `scene`.

        If that file does not exist, return the path of the scene's `forward` pattern video.
        """
        path = self._resolve_and_check_path(_INPUT_DIRECTORY, "videos", f"{scene}.mp4")
        return path if path.exists() else self.get_pattern_video_path(scene, "forward")


def build_results_manifest(directory: Path) -> ExportManifest | None:
    """Return a manifest that maps SpaceTimePilot's results in `directory` to CamXTime case ids.

    The results are named `<time mode>/<scene>_cam_00.mp4`. Return None if there are none.
    """
    cases_by_id: dict[str, ExportedCase] = {}
    for time_mode, pattern in _PATTERN_BY_TIME_MODE.items():
        if not (directory / time_mode).is_dir():
            continue
        for entry in directory_listing.list_entries(directory / time_mode):
            # A name with "__" is a case id, so the file is the output of an export.
            if not entry.name.endswith(_RESULT_FILE_SUFFIX) or "__" in entry.name:
                continue
            scene = entry.name.removesuffix(_RESULT_FILE_SUFFIX)
            output_path = f"{time_mode}/{entry.name}"
            case_id = layout.format_case_id(scene, TRAJECTORY_NAME, TRAJECTORY_NAME, pattern)
            if case_id in cases_by_id:
                raise DataError(
                    directory,
                    f"{cases_by_id[case_id].output} and {output_path} are both outputs of "
                    f"the case {case_id}; delete one of the files",
                )
            adaptation = "slow motion rounded up" if pattern == "slowmo" else None
            cases_by_id[case_id] = ExportedCase(
                case_id=case_id, output=output_path, adaptation=adaptation
            )
    if not cases_by_id:
        return None
    width, height = FRAME_SIZE
    return ExportManifest(
        model="spacetimepilot",
        width=width,
        height=height,
        frames=FRAME_COUNT,
        cases=[*cases_by_id.values()],
    )
