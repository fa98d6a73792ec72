"""Assign each model a color and a marker that are the same in every table, chart and figure."""

_MODEL_COLORS = (
    *("#2563eb", "#e8590c", "#0c9466", "#c026d3", "#b08900", "#0891b2"),
    *("#dc2626", "#57534e", "#6d28d9", "#65a30d", "#db7093", "#8a4b14"),
)
_MODEL_MARKERS = "osD^vPX"
# (gray level, blend weight) by seed index. The gray level is blended into the model's color.
_SEED_BLENDS = ((0, 0), (255, 0.45), (0, 0.45), (255, 0.22), (0, 0.22))


def get_color(model_index: int, seed_index: int = 0) -> str:
    """Return the color of the model at `model_index` as "#rrggbb".

    A positive `seed_index` selects a lighter or darker shade of that color.
    """
    gray_level, weight = _SEED_BLENDS[seed_index % len(_SEED_BLENDS)]
    channels = bytes.fromhex(_MODEL_COLORS[model_index % len(_MODEL_COLORS)][1:])
    blended_channels = bytes(
        round(channel + weight * (gray_level - channel)) for channel in channels
    )
    return f"#{blended_channels.hex()}"


def get_marker(model_index: int) -> str:
    """Return a model's matplotlib marker."""
    return _MODEL_MARKERS[model_index % len(_MODEL_MARKERS)]
