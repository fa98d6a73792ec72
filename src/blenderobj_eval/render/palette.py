"""Define the colors and lighting that environments and motions share.

Moving objects use saturated colors and static ones use muted colors, because the metrics identify
an object by its colors.
"""

from .primitives import RandomGenerator, choose_item
from .scene_spec import Light

SATURATED_COLORS = {
    "red": "d62828", "orange": "f77f00", "yellow": "f4c20d", "green": "1fa14a", "teal": "0aa6a6",
    "blue": "1d5fd1", "purple": "7b2cbf", "pink": "f15bb5", "lime": "9ccc1c",
    "turquoise": "30cfe8", "magenta": "b5127a", "indigo": "3a2fb0",
}  # fmt: skip
MUTED_COLORS = ("a8705c", "5f7d8c", "c2a873", "74876a", "87738a", "a8a29a", "55606e", "d9d0bd")
WHITE_COLOR, BLACK_COLOR = "f1eee6", "1f1f25"
# Each stone type maps to its space-separated sRGB colors.
STONES = {
    "sandy": "cdb791 b39c76 a08768 dbcdb0 8f7a62",
    "grey": "a9adb0 8a9095 70767d c3c6c4 958e83",
    "terracotta": "c9a288 ad8570 d8bfa8 94735f c2b09d",
    "blue-grey": "93a2ad 73858f b9c3c7 606d77 a39c8c",
    "pale": "d5cfc3 b8ae9c 9a958e c4ab92 858d89",
}
WOOD_COLORS = {"oak": "b8976c 93724c", "walnut": "7d5c42 57402e", "birch": "d2bd98 b39b76"}

# HDRI name -> (description, sun strength, sun color, maximum sun elevation in degrees)
_DAYLIGHT_PRESETS_BY_HDRI = {
    "city": ("on a bright day", 2.8, "fff4e6", 62),
    "courtyard": ("in soft daylight", 2.0, "fff0dc", 60),
    "sunrise": ("in the morning sun", 3.2, "ffe6c4", 48),
    "sunset": ("in the evening sun", 3.2, "ffd9ad", 48),
}


def sample_daylight(
    rng: RandomGenerator, sun_azimuth_deg: float, sky_strength: float = 0.62
) -> tuple[str, Light]:
    """Return a description and a random outdoor light with the sun at `sun_azimuth_deg`.

    An environment that occludes much of the sky needs a higher `sky_strength`.
    """
    hdri_name = choose_item(rng, _DAYLIGHT_PRESETS_BY_HDRI)
    description, sun_strength, sun_color, max_elevation_deg = _DAYLIGHT_PRESETS_BY_HDRI[hdri_name]
    return description, Light(
        hdri=hdri_name,
        rotation_deg=int(rng.integers(360)),
        sky_strength=sky_strength,
        sun_azimuth_deg=round(sun_azimuth_deg),
        sun_elevation_deg=int(rng.integers(42, max_elevation_deg)),
        sun_width_deg=3.5,
        sun_strength=sun_strength,
        sun_colour=sun_color,
    )


def sample_indoor_light(rng: RandomGenerator) -> Light:
    """Return a random light for a room whose ceiling and walls cast no shadow."""
    return Light(
        hdri=choose_item(rng, ["courtyard", "city"]),
        rotation_deg=int(rng.integers(360)),
        sky_strength=0.9,
        sun_azimuth_deg=int(rng.integers(200, 340)),
        sun_elevation_deg=int(rng.integers(45, 62)),
        sun_width_deg=20,
        sun_strength=2.0,
        sun_colour=choose_item(rng, ["fff1de", "ffe9cf", "fff8f0"]),
    )
