"""Decide whether the color metadata of a video or an image describes sRGB pixels.

Other color spaces are rejected rather than converted. HDR has no unique mapping to sRGB. And a model
reads its source clip with its own decoder, which usually ignores the tags, so converting only the
ground truth would penalize a correct prediction.

BT.709 counts as sRGB: it has the same primaries, and encoders put either tag on the same pixels.
Each `describe_…` function returns None for sRGB, and otherwise a phrase for an error message.
"""

import io
from collections.abc import Sequence
from functools import lru_cache
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

# These are the code points of ITU-T H.273, which FFmpeg and PNG's cICP chunk use.
_UNSPECIFIED_CODES = {0, 2, 3}  # 0 and 3 are reserved
_SRGB_PRIMARIES_CODES = {1} | _UNSPECIFIED_CODES
# 13 is sRGB. The others name the curve of BT.709, apart from 7, which is within 1% of it.
SRGB_TRANSFER_CODES = {1, 6, 7, 11, 12, 13, 14, 15} | _UNSPECIFIED_CODES
_PRIMARIES_NAMES_BY_CODE = {
    4: "BT.470 M",
    5: "BT.601 PAL",
    6: "BT.601 NTSC",
    7: "SMPTE 240M",
    8: "generic film",
    9: "BT.2020",
    10: "CIE XYZ",
    11: "DCI-P3",
    12: "Display P3",
    22: "EBU 3213",
}
_TRANSFER_NAMES_BY_CODE = {
    4: "gamma 2.2",
    5: "gamma 2.8",
    8: "linear",
    9: "logarithmic",
    10: "logarithmic",
    16: "PQ (HDR)",
    17: "SMPTE 428",
    18: "HLG (HDR)",
}

_SRGB_CHROMATICITIES = 0.3127, 0.329, 0.64, 0.33, 0.3, 0.6, 0.15, 0.06  # x, y of white, R, G and B
_CHROMATICITY_TOLERANCE = 0.002
# Files approximate the curves of BT.709 and sRGB with exponents from 1.95 to 2.4.
_SRGB_GAMMA_RANGE = 1.9, 2.45
_SRGB_MID_GRAY_RANGE = 119, 142  # the sRGB levels of the level 128 with those exponents
_PROBE_LEVELS = 96, 128, 224  # saturated colors are unsuitable, because a wide gamut is clipped
_PROBE_TOLERANCE_LEVELS = 2


def describe_code_points(primaries_code: int, transfer_code: int) -> str | None:
    """Describe those of the H.273 `primaries_code` and `transfer_code` that are not sRGB."""
    descriptions = []
    if primaries_code not in _SRGB_PRIMARIES_CODES:
        name = _PRIMARIES_NAMES_BY_CODE.get(primaries_code, f"code {primaries_code}")
        descriptions.append(f"{name} primaries")
    if transfer_code not in SRGB_TRANSFER_CODES:
        name = _TRANSFER_NAMES_BY_CODE.get(transfer_code, f"code {transfer_code}")
        descriptions.append(f"the {name} transfer function")
    return " and ".join(descriptions) or None


def describe_chromaticities(chromaticities: Sequence[float]) -> str | None:
    """Describe `chromaticities`, the x and y of white, red, green and blue, unless they are sRGB's."""
    if len(chromaticities) == len(_SRGB_CHROMATICITIES) and np.allclose(
        chromaticities, _SRGB_CHROMATICITIES, rtol=0, atol=_CHROMATICITY_TOLERANCE
    ):
        return None
    return f"the chromaticities {' '.join(f'{value:.3f}' for value in chromaticities)}"


def describe_gamma(gamma: float) -> str | None:
    """Describe the decoding exponent `gamma`, unless it approximates sRGB or BT.709."""
    min_gamma, max_gamma = _SRGB_GAMMA_RANGE
    return None if min_gamma <= gamma <= max_gamma else f"a gamma of {gamma:.2f}"


def _is_srgb_profile(profile: Any, mode: str) -> bool:
    """Return whether the ICC `profile`, for the PIL image `mode`, has sRGB's primaries and curve.

    Colors are converted with LittleCMS, because the names and the encodings of sRGB profiles vary.
    """
    from PIL import Image, ImageCms

    transform = ImageCms.buildTransform(
        profile, ImageCms.createProfile("sRGB"), mode, "RGB", ImageCms.Intent.RELATIVE_COLORIMETRIC
    )

    def convert_to_srgb(colors: NDArray[np.int64]) -> NDArray[np.int64]:
        image = Image.fromarray(colors[None].astype(np.uint8)).convert(mode)
        return np.array(transform.apply(image), np.int64)[0]

    levels = np.array(_PROBE_LEVELS)
    tone_curve = convert_to_srgb(levels[:, None].repeat(3, axis=1))[:, 1]
    min_level, max_level = _SRGB_MID_GRAY_RANGE
    if not min_level <= tone_curve[1] <= max_level:
        return False
    if mode == "L":
        return True
    # With sRGB's primaries, the conversion applies `tone_curve` to each channel independently.
    level_indices = np.array(list(product(range(len(levels)), repeat=3)))
    errors = convert_to_srgb(levels[level_indices]) - tone_curve[level_indices]
    return bool(np.abs(errors).max() <= _PROBE_TOLERANCE_LEVELS)


@lru_cache(maxsize=8)  # every image of a clip has the same profile
def describe_icc_profile(data: bytes) -> str | None:
    """Describe the ICC profile `data`, unless it is equivalent to sRGB or BT.709."""
    from PIL import ImageCms

    try:
        profile = ImageCms.ImageCmsProfile(io.BytesIO(data))
        mode = {"RGB ": "RGB", "GRAY": "L"}.get(profile.profile.xcolor_space)
        # A CMYK profile that remains after a conversion to RGB does not apply to the pixels.
        if mode is None or _is_srgb_profile(profile, mode):
            return None
        return f"the ICC profile {profile.profile.profile_description!r}"
    except (OSError, ValueError, ImageCms.PyCMSError):
        return "a corrupt ICC profile"
