"""Build a dataset from raw rendered clips: measure the pairs, rank them, and convert."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from ..errors import UsageError
from ..execution.executor import ExecutionConfig, Shard
from . import convert, rank, select
from .case_selection import PairOptions, has_listed_cases, has_suite_pairs


@dataclass(frozen=True)
class BuildOptions:
    report_path: Path | None = None  # An optional output file for the pair measurements.
    top_count: int | None = None  # The number of pairs to select in each scene.
    measurement: select.PairMeasurementOptions = select.PairMeasurementOptions()
    conversion: convert.ConvertOptions = convert.ConvertOptions()

    @property
    def is_measurement_requested(self) -> bool:
        """Whether any option explicitly requests a pair measurement.

        That is the case if `report_path` or `top_count` is set, or if a field of `measurement`
        other than `device` differs from its default.
        """
        has_default_measurement = (
            replace(self.measurement, device="auto") == select.PairMeasurementOptions()
        )
        return not (self.report_path is None and self.top_count is None and has_default_measurement)


def _needs_pair_measurement(raw_directory: Path, options: BuildOptions, shard: Shard) -> bool:
    """Return whether the pairs of the scenes in `shard` must be measured.

    Scenes that list their cases are never measured. Scenes whose suite defines their pairs are
    measured only if `options.is_measurement_requested`.
    """
    if not has_listed_cases(raw_directory, shard):
        return options.is_measurement_requested or not has_suite_pairs(raw_directory, shard)
    if options.is_measurement_requested:
        raise UsageError(
            f"{raw_directory} lists its cases, so no pairs are measured; "
            "omit --report, --top, --stride, --lift and the --worldmirror options"
        )
    return False


def build_dataset(
    raw_directory: Path,
    dataset_root: Path,
    options: BuildOptions = BuildOptions(),
    shard: Shard = Shard(),
    execution_config: ExecutionConfig = ExecutionConfig(),
    on_ranking: Callable[[rank.PairRanking], None] = lambda ranking: None,
) -> convert.ConversionResult:
    """Create or update the dataset at `dataset_root`, from the top-ranked pairs of `shard`.

    If the pairs are measured, `on_ranking` receives their ranking before the conversion starts.
    """

    def convert_with_pairs(pair_options: PairOptions) -> convert.ConversionResult:
        return convert.convert_renders(
            raw_directory, dataset_root, options.conversion, pair_options, shard, execution_config
        )

    if not _needs_pair_measurement(raw_directory, options, shard):
        return convert_with_pairs(PairOptions())
    convert.check_convert_options(raw_directory, dataset_root, options.conversion, shard)
    pair_report = select.measure_pairs(
        raw_directory, options.report_path, options.measurement, shard, execution_config
    )
    ranking = rank.rank_pairs(pair_report, options.top_count)
    on_ranking(ranking)
    with tempfile.TemporaryDirectory() as temporary_directory:
        selection_path = Path(temporary_directory) / "selection.json"
        rank.write_selection(ranking, selection_path)
        return convert_with_pairs(PairOptions(pair_selection=selection_path))
