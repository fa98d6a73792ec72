"""Test that probing and decoding agree on the orientation of images and videos."""

import subprocess

import numpy as np
import pytest
from imageio_ffmpeg import get_ffmpeg_exe
from PIL import ExifTags, Image, PngImagePlugin

from blenderobj_eval.errors import DataError
from blenderobj_eval.storage import frame_files
from tests.clip_files import create_frames, read_clip, write_clip, write_images

FRAMES = create_frames(frame_count=2)


@pytest.mark.parametrize("suffix", ["png", "jpg", "webp", "tif"])
@pytest.mark.parametrize("metadata_format", ["exif", "xmp"])
def test_probed_image_size_follows_the_orientation(tmp_path, suffix, metadata_format):
    xmp_text = '<rdf:Description tiff:Orientation="6"/>'
    exif, png_info = Image.Exif(), PngImagePlugin.PngInfo()
    exif[ExifTags.Base.Orientation] = 6
    png_info.add_itxt("XML:com.adobe.xmp", xmp_text)
    xmp_options = {
        "xmp": xmp_text.encode(),
        "pnginfo": png_info,
        "tiffinfo": {700: xmp_text.encode()},
    }
    options = {"exif": exif} if metadata_format == "exif" else xmp_options
    directory = write_images(tmp_path / "a", suffix, FRAMES, **options)
    assert frame_files.probe_clip(directory).size == (24, 32)
    assert read_clip(directory).shape == (2, 32, 24, 3)


def test_ffv1_rotation_is_probed_and_oblique_rotation_is_rejected(tmp_path):
    upright_path = write_clip(tmp_path, "upright", FRAMES, "mkv")
    for angle_deg in ("90", "30"):
        command = [
            get_ffmpeg_exe(),
            "-v",
            "error",
            "-display_rotation",
            angle_deg,
            "-i",
            upright_path,
        ]
        subprocess.run([*command, "-c", "copy", tmp_path / f"{angle_deg}.mkv"], check=True)
    assert frame_files.probe_clip(tmp_path / "90.mkv").size == (24, 32)
    assert np.array_equal(read_clip(tmp_path / "90.mkv"), np.rot90(FRAMES, axes=(1, 2)))
    with pytest.raises(DataError, match="display rotation of 30°"):
        frame_files.probe_clip(tmp_path / "30.mkv")
