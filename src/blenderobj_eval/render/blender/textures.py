"""Check and hash the external files of a scene, which Blender reads only at render time."""

import glob
import re
from pathlib import Path
from typing import Any

import bpy

from ...errors import DataError
from ...formatting import format_list
from ...storage import hashing, value_hashing

_EXTERNAL_IMAGE_SOURCES = "FILE", "SEQUENCE", "MOVIE", "TILED"


def _get_absolute_path(data_block: Any) -> Path:
    return Path(bpy.path.abspath(data_block.filepath, library=data_block.library))


def _list_external_image_paths() -> list[Path]:
    """Return the absolute paths of the images that are in use and not packed in the file."""
    used_images = (image for image in bpy.data.images if image.users and image.filepath)
    return [
        _get_absolute_path(image)
        for image in used_images
        if image.source in _EXTERNAL_IMAGE_SOURCES and not image.packed_files
    ]


def _expand_tile_paths(path: Path) -> list[Path]:
    """Return the existing files that match `path`, in which <UDIM> and <UVTILE> are wildcards."""
    return sorted(path.parent.glob(re.sub("<UDIM>|<UVTILE>", "*", glob.escape(path.name))))


def check_external_files(scene_path: Path, fix_hint: str) -> None:
    """Raise DataError for `scene_path` if an image, library or cache of the current scene is missing.

    `fix_hint` is appended to the error message. Without this check, Blender would render a missing
    texture in magenta, omit the objects of a missing library or OpenVDB file, and freeze those of
    a missing Alembic or USD cache.
    """
    used_caches = (cache for cache in (*bpy.data.cache_files, *bpy.data.volumes) if cache.users)
    data_paths = [
        _get_absolute_path(data_block)
        for data_block in (*bpy.data.libraries, *used_caches)
        if data_block.filepath and not getattr(data_block, "packed_file", None)
    ]
    missing_paths = [
        path
        for path in (*_list_external_image_paths(), *data_paths)
        if not _expand_tile_paths(path)
    ]
    if missing_paths:
        raise DataError(
            scene_path,
            f"references missing files: {format_list(missing_paths, max_items=3)}; "
            f"restore the files, or {fix_hint}",
        )


def hash_textures() -> str:
    """Return the digest of the external texture files of the current scene.

    For an image sequence, only the first file is hashed.
    """
    return value_hashing.compute_digest(
        sorted(
            hashing.hash_file(tile_path)
            for path in _list_external_image_paths()
            for tile_path in _expand_tile_paths(path)
        )
    )
