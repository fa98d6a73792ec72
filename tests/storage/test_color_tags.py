"""Test that color metadata either describes sRGB and changes no pixel, or is rejected by name."""

import re
import struct
import subprocess

import numpy as np
import pytest
from imageio_ffmpeg import get_ffmpeg_exe
from PIL import ExifTags, Image, ImageCms, PngImagePlugin

from blenderobj_eval.errors import DataError
from blenderobj_eval.storage import frame_files, mask_files, video
from tests.clip_files import create_frames, create_masks, read_clip, write_clip, write_images
from tests.storage.test_video import (
    COLOR_PATCH_VIDEO,
    compute_max_patch_color_error,
    encode_with_ffmpeg,
)

FRAMES = create_frames(frame_count=2)
# The XYZ coordinates of red, green and blue, adapted to D50.
SRGB_COLORANTS = (0.4360, 0.2225, 0.0139), (0.3851, 0.7169, 0.0971), (0.1431, 0.0606, 0.7139)
P3_COLORANTS = (0.5151, 0.2412, -0.0011), (0.2920, 0.6922, 0.0419), (0.1571, 0.0666, 0.7841)
ADOBE_COLORANTS = (0.6097, 0.3111, 0.0195), (0.2053, 0.6257, 0.0609), (0.1492, 0.0632, 0.7446)
SRGB_CHROMATICITIES = 31270, 32900, 64000, 33000, 30000, 60000, 15000, 6000
P3_CHROMATICITIES = 31270, 32900, 68000, 32000, 26500, 69000, 15000, 6000


def create_icc_profile(name, gamma, colorants=None):
    """Return a version 2 ICC profile with a power curve. It is gray if `colorants` is None."""

    def pack_xyz(values):
        return b"XYZ " + struct.pack(">4x3i", *(round(value * 65536) for value in values))

    curve = b"curv" + struct.pack(">4xIH2x", 1, round(gamma * 256))
    white_point = pack_xyz((0.9642, 1, 0.8249))
    description = b"desc" + struct.pack(">4xI32s80x", len(name) + 1, name.encode())
    data_by_tag = {b"desc": description, b"wtpt": white_point}
    if colorants is None:
        data_by_tag[b"kTRC"] = curve
    else:
        for channel, colorant in zip((b"r", b"g", b"b"), colorants, strict=True):
            data_by_tag |= {channel + b"XYZ": pack_xyz(colorant), channel + b"TRC": curve}
    tag_table, offset = struct.pack(">I", len(data_by_tag)), 132 + 12 * len(data_by_tag)
    for tag, data in data_by_tag.items():
        tag_table += struct.pack(">4sII", tag, offset, len(data))
        offset += len(data)
    color_space = b"RGB " if colorants else b"GRAY"
    fields = offset, 2, b"mntr", color_space, b"XYZ ", b"acsp", white_point[8:]
    header = struct.pack(">I4xB3x4s4s4s12x4s28x12s48x", *fields)
    return header + tag_table + b"".join(data_by_tag.values())


SRGB_PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
P3_PROFILE = create_icc_profile("Display P3", 2.2, P3_COLORANTS)


def create_png_options(icc_profile=None, **data_by_chunk_type):
    png_info = PngImagePlugin.PngInfo()
    for chunk_type, values in data_by_chunk_type.items():
        value_format = "I" if chunk_type in ("gAMA", "cHRM") else "B"
        png_info.add(chunk_type.encode(), struct.pack(f">{len(values)}{value_format}", *values))
    return {"pnginfo": png_info, "icc_profile": icc_profile}


def create_exif_options(interoperability_index):
    exif = Image.Exif()
    interoperability_tags = {ExifTags.Interop.InteropIndex: interoperability_index}
    exif[ExifTags.IFD.Exif] = {ExifTags.IFD.Interop: interoperability_tags}
    return {"exif": exif}


def create_tiff_options(chromaticities):
    values = tuple(value / 1e5 for value in chromaticities)
    return {"tiffinfo": {318: values[:2], 319: values[2:]}}


def assert_clip_is_rejected(path, expected_description):
    """Assert that probing and both ways of reading `path` name the file and its color metadata."""
    frame_file = frame_files.FrameFile(path, frame_files.compute_checksum(path))
    pattern = f"{path.name}.*: is tagged with {re.escape(expected_description)}.*; expected sRGB"
    for read in (
        lambda: frame_files.probe_clip(path),
        lambda: list(frame_files.read_frames(path, [0])),
        lambda: list(frame_file.iter_frames()),
    ):
        with pytest.raises(DataError, match=pattern):
            read()


def encode_tagged_video(path, primaries, transfer, frames=FRAMES, codec="libx264"):
    """Encode `frames` with the tags `primaries` and `transfer`, without converting the pixels."""
    video_filter = f"format=yuv420p,setparams=color_primaries={primaries}:color_trc={transfer}"
    return encode_with_ffmpeg(path, frames, "-vf", video_filter, "-c:v", codec)


@pytest.mark.parametrize("transfer", ["bt709", "iec61966-2-1", "smpte170m", "bt2020-10"])
def test_srgb_and_bt709_video_tags_change_no_pixel(tmp_path, transfer):
    tagged_path = encode_tagged_video(tmp_path / "a.mp4", "bt709", transfer)
    untagged_path = encode_tagged_video(tmp_path / "b.mp4", "unknown", "unknown")
    assert np.array_equal(read_clip(tagged_path), read_clip(untagged_path))


@pytest.mark.parametrize(("name", "codec"), [("a.mp4", "libx264"), ("a.mkv", "ffv1")])
@pytest.mark.parametrize(
    ("primaries", "transfer", "expected_description"),
    [
        ("smpte432", "bt709", "Display P3 primaries"),
        ("smpte170m", "smpte170m", "BT.601 NTSC primaries"),
        ("2020", "smpte2084", "BT.2020 primaries and the PQ (HDR) transfer function"),
        ("2020", "arib-std-b67", "BT.2020 primaries and the HLG (HDR) transfer function"),
        ("bt709", "linear", "the linear transfer function"),
    ],
)
def test_other_color_space_is_rejected_and_suggested_command_restores_the_colors(
    tmp_path, name, codec, primaries, transfer, expected_description
):
    srgb_transfer = transfer if transfer in ("bt709", "smpte170m") else "iec61966-2-1"
    video_filter = (
        f"format=gbrp,zscale=tin={srgb_transfer}:pin=bt709:t={transfer}:p={primaries}"
        ":m=bt709:r=tv:npl=203,format=yuv444p10le"
    )
    frames = COLOR_PATCH_VIDEO // 2 + 64  # the error of a saturated color is clipped
    path = encode_with_ffmpeg(
        tmp_path / name, frames, "-vf", video_filter, "-c:v", codec, "-qp", "0"
    )
    assert_clip_is_rejected(path, expected_description)

    with pytest.raises(DataError) as error_info:
        video.probe_video(path)
    suggested_options = re.search(r"`ffmpeg -i IN (.*) OUT.mkv`", str(error_info.value))[1].split()
    output_path = tmp_path / "converted.mkv"
    subprocess.run(
        [get_ffmpeg_exe(), "-v", "error", "-i", path, *suggested_options, output_path], check=True
    )
    assert np.abs(read_clip(output_path).astype(int) - frames).max() <= 2


def test_suggested_filter_corrects_wrong_tags(tmp_path):
    path = encode_tagged_video(tmp_path / "a.mp4", "bt470bg", "bt470bg", COLOR_PATCH_VIDEO)
    with pytest.raises(DataError) as error_info:
        video.probe_video(path)
    video_filter = re.search(r"use `-vf (.*)` instead", str(error_info.value))[1]
    command = [get_ffmpeg_exe(), "-v", "error", "-i", path, "-vf", video_filter, "-c:v", "ffv1"]
    subprocess.run([*command, tmp_path / "b.mkv"], check=True)
    assert compute_max_patch_color_error(read_clip(tmp_path / "b.mkv")) <= 3


def test_tags_that_change_within_a_video_are_rejected(tmp_path):
    first_part = encode_tagged_video(tmp_path / "a.h264", "bt709", "bt709")
    second_part = encode_tagged_video(tmp_path / "b.h264", "bt2020", "arib-std-b67")
    command = [
        get_ffmpeg_exe(),
        "-v",
        "error",
        "-f",
        "h264",
        "-i",
        "-",
        "-c",
        "copy",
        tmp_path / "c.avi",
    ]
    subprocess.run(command, input=first_part.read_bytes() + second_part.read_bytes(), check=True)
    with pytest.raises(DataError, match="HLG"):
        video.read_video(tmp_path / "c.avi")


def test_icc_profile_of_a_video_is_checked(tmp_path):
    for name, icc_profile in (("srgb", SRGB_PROFILE), ("p3", P3_PROFILE)):
        directory = write_images(tmp_path / name, "png", FRAMES, icc_profile=icc_profile)
        command = [get_ffmpeg_exe(), "-v", "error", "-i", directory / "%d.png", "-c", "copy"]
        subprocess.run([*command, tmp_path / f"{name}.mov"], check=True)
    assert np.array_equal(read_clip(tmp_path / "srgb.mov"), FRAMES)
    assert_clip_is_rejected(tmp_path / "p3.mov", "the ICC profile 'Display P3'")


@pytest.mark.parametrize(
    ("suffix", "options"),
    [
        *((suffix, {"icc_profile": SRGB_PROFILE}) for suffix in ("png", "jpg", "webp", "tif")),
        ("png", {"icc_profile": create_icc_profile("HDTV", 1.96, SRGB_COLORANTS)}),
        ("png", {"icc_profile": create_icc_profile("BT.1886", 2.4, SRGB_COLORANTS)}),
        ("png", {"icc_profile": create_icc_profile("Gray", 2.2)}),
        ("png", create_png_options(gAMA=[45455], cHRM=SRGB_CHROMATICITIES)),
        ("png", create_png_options(gAMA=[50994])),  # FFmpeg's value for BT.709
        ("png", create_png_options(sRGB=[0], gAMA=[100_000])),
        ("png", create_png_options(SRGB_PROFILE, cHRM=P3_CHROMATICITIES)),
        ("png", create_png_options(P3_PROFILE, cICP=[1, 13, 0, 1])),
        ("jpg", create_exif_options("R98")),
        ("tif", create_tiff_options(SRGB_CHROMATICITIES)),
    ],
)
def test_srgb_and_bt709_image_metadata_changes_no_pixel(tmp_path, suffix, options):
    tagged_directory = write_images(tmp_path / "tagged", suffix, FRAMES, **options)
    untagged_directory = write_images(tmp_path / "untagged", suffix, FRAMES)
    assert np.array_equal(read_clip(tagged_directory), read_clip(untagged_directory))


@pytest.mark.parametrize(
    ("suffix", "options", "expected_description"),
    [
        *(
            (suffix, {"icc_profile": P3_PROFILE}, "the ICC profile 'Display P3'")
            for suffix in ("png", "jpg", "webp", "tif")
        ),
        (
            "jpg",
            {"icc_profile": create_icc_profile("A", 2.2, ADOBE_COLORANTS)},
            "the ICC profile 'A'",
        ),
        ("png", {"icc_profile": create_icc_profile("B", 1, SRGB_COLORANTS)}, "the ICC profile 'B'"),
        ("png", {"icc_profile": create_icc_profile("C", 1.8)}, "the ICC profile 'C'"),
        ("png", {"icc_profile": P3_PROFILE[:200]}, "a corrupt ICC profile"),
        ("png", create_png_options(cICP=[12, 13, 0, 1]), "Display P3 primaries"),
        (
            "png",
            create_png_options(SRGB_PROFILE, cICP=[9, 16, 0, 1]),
            "BT.2020 primaries and the PQ",
        ),
        ("png", create_png_options(cICP=[1, 1, 0, 0]), "limited-range RGB"),
        ("png", create_png_options(gAMA=[100_000], cHRM=SRGB_CHROMATICITIES), "a gamma of 1.00"),
        ("png", create_png_options(cHRM=P3_CHROMATICITIES), "the chromaticities 0.313 0.329 0.680"),
        ("tif", create_tiff_options(P3_CHROMATICITIES), "the chromaticities 0.313 0.329 0.680"),
        ("jpg", create_exif_options("R03"), "Adobe RGB"),
    ],
)
def test_image_in_other_color_space_is_rejected(tmp_path, suffix, options, expected_description):
    assert_clip_is_rejected(
        write_images(tmp_path / "a", suffix, FRAMES, **options), expected_description
    )


def test_corrupt_exif_directory_is_ignored(tmp_path):
    exif_data = create_exif_options("R98")["exif"].tobytes()
    entry = struct.pack(">HHI", ExifTags.IFD.Interop, 4, 1)  # the tag, its type and its count
    assert entry in exif_data
    exif_data = exif_data.replace(entry, entry[:-1] + b"\0")
    directory = write_images(tmp_path / "a", "webp", FRAMES, exif=exif_data, lossless=True)
    assert np.array_equal(read_clip(directory), FRAMES)


def test_icc_profile_of_a_bmp_is_checked(tmp_path):
    pixel_data = FRAMES[0, ::-1, :, ::-1].tobytes()
    for name, icc_profile in (("srgb", SRGB_PROFILE), ("p3", P3_PROFILE)):
        profile_fields = b"DEBM", 124 + len(pixel_data), len(icc_profile)
        header = struct.pack("<IiiHH40x4s52xII4x", 124, 32, 24, 1, 24, *profile_fields)
        body = header + pixel_data + icc_profile
        (tmp_path / name).mkdir()
        (tmp_path / name / "0.bmp").write_bytes(
            b"BM" + struct.pack("<I4xI", 14 + len(body), 138) + body
        )
    assert np.array_equal(read_clip(tmp_path / "srgb"), FRAMES[:1])
    assert_clip_is_rejected(tmp_path / "p3", "the ICC profile 'Display P3'")


def test_icc_profile_of_an_animated_webp_is_checked(tmp_path):
    first_image, *other_images = map(Image.fromarray, FRAMES)
    first_image.save(tmp_path / "a.webp", append_images=other_images, icc_profile=P3_PROFILE)
    assert_clip_is_rejected(tmp_path / "a.webp", "the ICC profile 'Display P3'")


def test_color_metadata_of_a_mask_is_ignored(tmp_path):
    masks = create_masks()
    frames = np.repeat(masks[..., None], 3, axis=3).astype(np.uint8) * 255
    for path in (
        write_images(tmp_path / "a", "png", frames, icc_profile=P3_PROFILE),
        encode_tagged_video(tmp_path / "a.mkv", "bt2020", "smpte2084", frames, codec="ffv1"),
    ):
        assert mask_files.probe_mask(path).frame_count == len(masks)
        assert np.array_equal(list(mask_files.read_masks(path, range(len(masks)))), masks)


@pytest.mark.parametrize("hdr_directory_name", ["truth", "run"])
def test_score_rejects_hdr_prediction_or_ground_truth(cli, tmp_path, hdr_directory_name):
    for directory_name in ("truth", "run"):
        write_clip(tmp_path / directory_name, "a", FRAMES, "mp4")
    hdr_path = tmp_path / hdr_directory_name / "a.mp4"
    hdr_path.unlink()
    encode_tagged_video(hdr_path, "bt2020", "smpte2084")
    options = "--out", tmp_path / "results", "--metrics", "psnr", "--workers", 1
    output = cli("score", tmp_path / "truth", tmp_path / "run", *options, status=1)
    assert f"{hdr_directory_name}/a.mp4: is tagged with BT.2020 primaries and the PQ" in output.err
