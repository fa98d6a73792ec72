"""Open external raw renders or an external dataset read-only, and stage translated clips."""

from collections import defaultdict
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from ...arguments import OptionalFileArgument, SymlinkRootArgument
from ...dataset import commit, layout
from ...dataset.camera_json import CameraDocument, FileCameras
from ...dataset.checksums import get_clip_checksums, read_external_checksums
from ...dataset.clip import Clip
from ...dataset.manifest import VideoFormat, is_plain_name
from ...dataset.patterns import select_most_static_pattern
from ...dataset.schemas import TemporalMapping, Transforms
from ...dataset.staging import StagingDirectory
from ...dataset.symlink_policy import SymlinkPolicy
from ...errors import DataError
from ...geometry.pose_convention import check_cameras
from ...geometry.posed_clip import PosedClip
from ...storage import directory_listing, json_io, video
from ..camera_options import CameraOptions
from .key_map import KeyMap, read_key_map
from .translate import (
    ExternalCase,
    ExternalManifest,
    translate_cameras,
    translate_manifest,
    translate_temporal_mapping,
)


@dataclass(frozen=True)
class ExternalInputOptions(CameraOptions):
    """Options of every command that reads an external directory."""

    keys: OptionalFileArgument = None
    """A JSON file that maps the standard keys to your JSON paths. A missing-key error prints a draft."""
    links_into: SymlinkRootArgument = None


def _parse_trajectory_and_pattern(clip: Clip) -> tuple[str, str]:
    if clip.symlink_policy is None:  # raw renders
        return clip.directory.parent.name, clip.directory.name
    _, trajectory, pattern = layout.parse_clip_directory(clip.relative_path)
    return trajectory, pattern


@dataclass(frozen=True)
class ClipTranslator:
    """A converter of external clips to this project's JSON schemas."""

    key_map: KeyMap
    video_format: VideoFormat
    camera_options: CameraOptions

    @classmethod
    def from_sample_clip(
        cls, clip: Clip, options: ExternalInputOptions, manifest_path: Path | None = None
    ) -> "ClipTranslator":
        """Return a translator with the key map `options.keys` and the video format of `clip`.

        The key map is checked on the JSON files of `clip` and on `manifest_path` together, so that
        one error lists all missing keys.
        """
        key_map = read_key_map(options.keys) if options.keys else KeyMap()
        video_path = clip.get_video_path(lossless=False)
        video_format = json_io.validate_model(
            vars(video.probe_video(video_path)), VideoFormat, video_path
        )
        camera_path = clip.get_path(layout.TRANSFORMS_FILE)
        mapping_path = clip.get_path(layout.TEMPORAL_MAPPING_FILE)
        path_and_document_by_file_name = {}
        if manifest_path:
            manifest_document = json_io.read_json(manifest_path)
            path_and_document_by_file_name[layout.MANIFEST_FILE] = manifest_path, manifest_document
        camera_document = CameraDocument.from_file(camera_path, video_format.size).content
        path_and_document_by_file_name |= {
            layout.TRANSFORMS_FILE: (camera_path, camera_document),
            layout.TEMPORAL_MAPPING_FILE: (mapping_path, json_io.read_json(mapping_path)),
        }
        key_map.check_keys(path_and_document_by_file_name)
        return cls(key_map, video_format, options)

    def _translate_cameras(self, clip: Clip) -> FileCameras:
        path = clip.get_path(layout.TRANSFORMS_FILE, copied_to_output=True)
        video_info = video.probe_video(clip.require_path(layout.VIDEO_FILE))
        return translate_cameras(path, self.key_map, video_info, self.camera_options)

    def _translate_temporal_mapping(self, clip: Clip) -> TemporalMapping:
        path = clip.get_path(layout.TEMPORAL_MAPPING_FILE, copied_to_output=True)
        _, pattern = _parse_trajectory_and_pattern(clip)
        return translate_temporal_mapping(
            path, self.key_map, self.video_format.require_fps(), pattern
        )

    def check_scene_cameras(self, clips: Iterable[Clip]) -> None:
        """Raise a DataError if the cameras of `clips`, which show one scene, appear to be misread.

        One clip of each trajectory is tested, since its other clips must have the same cameras.
        """
        if self.camera_options.no_camera_check:
            return
        clips_by_trajectory: dict[str, dict[str, Clip]] = defaultdict(dict)
        for clip in clips:
            trajectory, pattern = _parse_trajectory_and_pattern(clip)
            clips_by_trajectory[trajectory][pattern] = clip
        posed_clips_by_assumption = defaultdict(list)
        for trajectory, clip_by_pattern in clips_by_trajectory.items():
            pattern = select_most_static_pattern(clip_by_pattern)
            clip = clip_by_pattern[pattern]
            cameras = self._translate_cameras(clip)
            scene_frames = self._translate_temporal_mapping(clip).source_motion_frame
            posed_clip = PosedClip(
                clip.get_path(layout.TRANSFORMS_FILE),
                f"{trajectory}/{pattern}",
                cameras.T_world_camera,
                cameras.K,
                scene_frames if len(scene_frames) == len(cameras.K) else None,
                partial(video.iter_video_frames, clip.require_path(layout.VIDEO_FILE)),
            )
            posed_clips_by_assumption[cameras.assumption].append(posed_clip)
        for assumption, posed_clips in posed_clips_by_assumption.items():
            check_cameras(posed_clips, assumption)

    def stage_clip(
        self,
        staging: StagingDirectory,
        clip: Clip,
        get_relative_path: Callable[[str], str],
        excluded_file_names: Container[str] = (),
    ) -> None:
        """Stage the files of `clip`, except those in `excluded_file_names`.

        `get_relative_path` maps a file name to its destination path in `staging`. Videos are
        linked, cameras and temporal mappings are translated, and other files are copied.
        """
        for file_name in layout.DATASET_FILE_PATHS:
            if file_name in excluded_file_names or not clip.has_file(file_name):
                continue
            path = clip.get_path(file_name, copied_to_output=True)
            relative_path = get_relative_path(file_name)
            if file_name in layout.VIDEO_FILES:
                staging.put_video(
                    relative_path, clip.require_path(file_name), clip.checksums.get(file_name)
                )
            elif file_name == layout.TRANSFORMS_FILE:
                cameras = self._translate_cameras(clip)
                transforms = Transforms.from_arrays(
                    cameras.size, self.video_format.require_fps(), cameras.T_world_camera, cameras.K
                )
                staging.put_bytes(relative_path, json_io.encode_json(transforms))
            elif file_name == layout.TEMPORAL_MAPPING_FILE:
                temporal_mapping = self._translate_temporal_mapping(clip)
                staging.put_bytes(relative_path, json_io.encode_json(temporal_mapping))
            else:
                staging.put_copy(relative_path, path)


@dataclass(frozen=True)
class ExternalScene:
    name: str
    clips: dict[str, Clip]  # the keys are relative directories, including targets without a case
    cases: list[ExternalCase]
    scene_files: list[Path]


@dataclass(frozen=True)
class ExternalDataset:
    symlink_policy: SymlinkPolicy
    translator: ClipTranslator
    manifest: ExternalManifest
    scenes: list[ExternalScene]  # the scenes are in natural sort order

    @property
    def root(self) -> Path:
        return self.symlink_policy.root

    @classmethod
    def from_directory(cls, directory: Path, options: ExternalInputOptions) -> "ExternalDataset":
        """Open the external dataset in `directory`, and translate its manifest with `options.keys`."""
        symlink_policy = SymlinkPolicy.from_root(directory, options.links_into)
        root = symlink_policy.root
        commit.check_no_pending_update(root)
        manifest_path = symlink_policy.check_path(root / layout.MANIFEST_FILE)
        source_clips_directory = root / layout.SOURCE_DIRECTORY
        clip_names = (
            directory_listing.list_subdirectories(source_clips_directory)
            if source_clips_directory.is_dir()
            else []
        )
        if not clip_names:
            raise DataError(
                directory, f"has no clips in {layout.SOURCE_DIRECTORY}/; pass the dataset's root"
            )
        sample_clip = Clip(source_clips_directory / clip_names[0], symlink_policy)
        translator = ClipTranslator.from_sample_clip(sample_clip, options, manifest_path)
        document = json_io.read_json(manifest_path)
        manifest = translate_manifest(manifest_path, document, translator.key_map)
        if manifest.pair_selection is None and (root / layout.SELECTION_FILE).exists():
            manifest = replace(manifest, pair_selection=layout.SELECTION_FILE)
        return cls(symlink_policy, translator, manifest, _collect_scenes(symlink_policy, manifest))


def _list_scene_files(symlink_policy: SymlinkPolicy, scene_name: str) -> list[Path]:
    if not is_plain_name(scene_name):
        return []
    paths = (
        symlink_policy.root / layout.SCENES_DIRECTORY / scene_name / file_name
        for file_name in layout.SCENE_FILES
    )
    return [symlink_policy.check_path(path) for path in paths if path.exists()]


def _collect_scenes(
    symlink_policy: SymlinkPolicy, manifest: ExternalManifest
) -> list[ExternalScene]:
    """Return the scenes of the dataset at `symlink_policy.root`, in natural sort order.

    Each scene has its cases from `manifest`, the clips of those cases, and any target clips that no
    case uses.
    """
    root = symlink_policy.root
    symlink_policy.check_path(root / layout.CHECKSUMS_FILE)
    # The checksums are imported too, so that validation detects modified files.
    checksums = read_external_checksums(root)
    cases_by_scene: dict[str, list[ExternalCase]] = defaultdict(list)
    clip_directories = []
    for case in manifest.cases:
        scene = layout.parse_clip_directory(case.target)[0]
        if layout.parse_clip_directory(case.source)[0] != scene:
            raise DataError(
                root,
                f"{case.source} and {case.target} belong to different scenes; directories must be "
                "named <scene>__<trajectory> and <scene>__<trajectory>__<pattern>",
            )
        cases_by_scene[scene].append(case)
        clip_directories += [case.source, case.target]
    for clip_name in directory_listing.list_subdirectories(root / layout.TARGET_DIRECTORY):
        if (root / layout.TARGET_DIRECTORY / clip_name / layout.VIDEO_FILE).exists():
            clip_directories.append(f"{layout.TARGET_DIRECTORY}/{clip_name}")
    clips_by_scene: dict[str, dict[str, Clip]] = defaultdict(dict)
    for clip_directory in clip_directories:
        clip = Clip(
            root / clip_directory,
            symlink_policy,
            recorded_checksums=get_clip_checksums(clip_directory, checksums),
        )
        clips_by_scene[layout.parse_clip_directory(clip_directory)[0]][clip_directory] = clip
    return [
        ExternalScene(
            scene_name,
            clip_by_directory,
            cases_by_scene[scene_name],
            _list_scene_files(symlink_policy, scene_name),
        )
        for scene_name, clip_by_directory in directory_listing.sort_by_natural_key(
            clips_by_scene
        ).items()
    ]
