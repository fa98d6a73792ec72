"""PSNR and SSIM by region: the seen, unseen and never-seen pixels, the objects, and the mask."""

from dataclasses import replace

from ...dataset import layout
from ..definition import Column, Metric, create_fraction_column
from ..frame_context import PredictedFrame
from ..ssim_windows import create_window_setup, format_window
from ..values import ValuesByColumn
from . import psnr, ssim

_DESCRIPTION_BY_REGION = {
    "seen": "the pixels that are visible in the source video at the same scene time",
    "unseen": "the pixels that are not visible in the source video at the same scene time",
    "never_seen": "the pixels that are not visible in any frame of the source video",
    "objects": "the moving objects",
    "masked": "the pixels that the dataset's mask selects",
}
_RANKING_PRIORITY_BY_COLUMN = {"psnr_seen": 5, "psnr_objects": 6}


def _get_required_file(region: str) -> str:
    return layout.MASK_FILE_STEM if region == "masked" else layout.DEPTH_FILE


def _create_coverage_column(region: str) -> Column:
    column = create_fraction_column(
        f"coverage_{region}",
        f"Coverage {region.replace('_', ' ')}",
        f"The fraction of the frame covered by {_DESCRIPTION_BY_REGION[region]}.",
    )
    return replace(column, required_file=_get_required_file(region))


def _create_region_column(full_image_column: Column, region: str) -> Column:
    """Return a copy of the PSNR or SSIM `full_image_column` that is restricted to `region`."""
    column_name = f"{full_image_column.name}_{region}"
    return replace(
        full_image_column,
        name=column_name,
        title=f"{full_image_column.title} {region.replace('_', ' ')}",
        description=f"{full_image_column.title} over {_DESCRIPTION_BY_REGION[region]}.",
        table_name="regions",
        ranking_priority=_RANKING_PRIORITY_BY_COLUMN.get(column_name),
        required_file=_get_required_file(region),
    )


def _measure_frame(prediction: PredictedFrame) -> ValuesByColumn:
    from ..pixels import compute_region_statistics

    statistics_by_region = prediction.get_cached(compute_region_statistics)
    values_by_column: ValuesByColumn = {}
    for region in _DESCRIPTION_BY_REGION:
        if region in statistics_by_region:
            values_by_column[f"psnr_{region}"] = statistics_by_region[region].psnr
            values_by_column[f"ssim_{region}"] = statistics_by_region[region].ssim
            values_by_column[f"coverage_{region}"] = statistics_by_region[region].coverage
    return values_by_column


METRIC = Metric(
    name="regions",
    version=1,
    position=40,
    columns=[
        *(
            _create_region_column(psnr.METRIC.columns[0], region)
            for region in _DESCRIPTION_BY_REGION
        ),
        *(
            _create_region_column(ssim.METRIC.columns[0], region)
            for region in _DESCRIPTION_BY_REGION
        ),
        *(_create_coverage_column(region) for region in _DESCRIPTION_BY_REGION),
    ],
    measure_frame=_measure_frame,
    list_hints=psnr.list_capped_psnr_hints,
    create_setup=lambda options: create_window_setup(options, uses_regions=True),
    describe_settings=lambda settings: f"region-wise PSNR and SSIM ({format_window(settings)})",
    alternative_files=[layout.DEPTH_FILE, layout.MASK_FILE_STEM],
    optional_files=[layout.INSTANCES_FILE, layout.OBJECT_POSES_FILE],
)
