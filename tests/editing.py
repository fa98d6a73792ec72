"""Edit files of a dataset or of raw renders. Each file is replaced, never modified in place."""

import json
import os

import numpy as np

from blenderobj_eval.storage import atomic_io, hashing, json_io, npz_io, video


def edit_json(path, mutate_document):
    """Call `mutate_document` on the JSON document at `path`, and write the document back."""
    document = json.loads(path.read_text())
    mutate_document(document)
    json_io.write_json(path, document)


def edit_video(path, transform_frames, fps=30):
    """Replace the video at `path` with `transform_frames(frames)`. Its checksum is not updated."""
    pixel_format = {"depth.mkv": "gray16le", "instances.mkv": "gray"}.get(path.name, "rgb24")
    write_video = video.write_h264 if path.suffix == ".mp4" else video.write_lossless_video
    write_video(path, transform_frames(video.read_video(path, pixel_format=pixel_format)), fps)


def edit_npz(path, mutate_arrays):
    """Call `mutate_arrays` on the dict of the arrays at `path`, and write them back."""
    arrays = dict(np.load(path))
    mutate_arrays(arrays)
    npz_io.write_npz(path, arrays)


def remove_dataset_files(root, *names):
    """Delete the files named `names` from every clip under `root`, and from `checksums.json`."""
    for name in names:
        for path in list(root.rglob(name)):
            path.unlink()
    checksums = json_io.read_json(root / "checksums.json")
    remaining_checksums = {
        path: checksum for path, checksum in checksums.items() if not path.endswith(names)
    }
    json_io.write_json(root / "checksums.json", remaining_checksums)


def replace_video(clip, name, frames):
    """Replace the video `name` of `clip` with `frames`, and update its checksum."""
    dataset_root = clip.directory.parents[1]
    path = clip.get_path(name)
    edit_video(path, lambda _: frames)
    checksum_entry = {path.relative_to(dataset_root).as_posix(): hashing.hash_file(path)}
    edit_json(dataset_root / "checksums.json", lambda checksums: checksums.update(checksum_entry))


def flip_bit(path):
    """Replace the file at `path` with a copy that has one flipped bit and the same mtime."""
    original_stat = path.stat()
    file_bytes = bytearray(path.read_bytes())
    file_bytes[len(file_bytes) // 2] ^= 1
    atomic_io.write_bytes(path, file_bytes)
    os.utime(path, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))


def read_backups(root):
    """Return the content of each backup of the output directory `root`, by its original path."""
    return {
        path.relative_to(backup_directory).as_posix(): path.read_bytes()
        for backup_directory in root.glob(".blenderobj/backups/*")
        for path in backup_directory.rglob("*")
        if path.is_file()
    }
