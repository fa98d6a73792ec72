"""Create large raw directories from one rendered scene."""

import os
import shutil

from blenderobj_eval.dataset import layout
from blenderobj_eval.dataset.raw import find_raw_scenes
from blenderobj_eval.storage import atomic_io

# The headers of elements that decoders skip, each with a payload of 4 bytes.
_EBML_VOID_HEADER = b"\xec\x84"
_MP4_FREE_BOX_HEADER = b"\0\0\0\x0cfree"


def create_linked_scenes(raw_directory, output_directory, scene_count):
    """Create `scene_count` hard-linked copies of the first scene in `raw_directory`.

    The copies are written to `output_directory`, which is returned.
    """
    scene_directory = find_raw_scenes(raw_directory)[0].directory
    for scene_index in range(scene_count):
        destination_directory = output_directory / f"scene_{scene_index:03d}"
        shutil.copytree(scene_directory, destination_directory, copy_function=os.link)
    return output_directory


def create_distinct_scenes(raw_directory, output_directory, scene_count):
    """Call `create_linked_scenes`, and append different padding bytes to each scene's videos.

    The padding gives each scene distinct checksums, so that content-keyed caches miss.
    """
    create_linked_scenes(raw_directory, output_directory, scene_count)
    for scene_index, scene in enumerate(find_raw_scenes(output_directory)):
        for path in scene.directory.rglob("*.m[kp][v4]"):
            padding_header = _EBML_VOID_HEADER if path.suffix == ".mkv" else _MP4_FREE_BOX_HEADER
            atomic_io.write_bytes(
                path, path.read_bytes() + padding_header + scene_index.to_bytes(4, "big")
            )
        for path in scene.directory.rglob(layout.CHECKSUMS_FILE):
            path.unlink()
    return output_directory
