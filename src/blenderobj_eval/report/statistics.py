"""Estimate means over cases, with 95% confidence intervals from a cluster bootstrap-t over scenes.

The cases of a scene share its objects, lighting and motion, so only scenes are independent. A case
without a scene is its own cluster. The variance between a model's seeds widens the interval.
"""

import math
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..geometry.poses import FloatArray
from ..metrics.definition import FRACTION_BOUNDS
from ..metrics.values import compute_mean

MIN_SCENE_COUNT = 8  # a mean over fewer scenes has no confidence interval
RESAMPLE_COUNT = 4000
BOOTSTRAP_SEED = 0

Interval = tuple[float, float]
UNBOUNDED_INTERVAL: Interval = (-math.inf, math.inf)

_FRACTION_DIFFERENCE_BOUNDS: Interval = (-1, 1)
_Z_SCORE_95 = 1.959964  # the 97.5% quantile of the standard normal distribution
_RESAMPLES_PER_BATCH = 500  # must divide RESAMPLE_COUNT
_TAIL_PROBABILITY = 0.025  # the probability on each side of a 95% interval
# The bootstrap scales `_TAIL_PROBABILITY` by 1 - _TAIL_CORRECTION_SCENE_COUNT / scene_count.
_TAIL_CORRECTION_SCENE_COUNT = 3
# The minimum variance of a resample is this factor times (sample variance / scene count).
_MIN_RESAMPLE_VARIANCE_FACTOR = 0.25
# A lower bound on (resample variance / sample variance) that only prevents division by zero.
_NEGLIGIBLE_VARIANCE_RATIO = 1e-12
_RESIDUAL_TOLERANCE = 1e-9  # a residual of smaller magnitude is treated as rounding error


@dataclass(frozen=True)
class Estimate:
    """A mean over cases, with its 95% confidence interval."""

    mean: float | None  # None if no case has a value
    interval: Interval | None = None  # None if fewer than MIN_SCENE_COUNT scenes have a value
    case_count: int = 0  # counts only the cases that have a value
    scene_count: int = 0
    seed_std: float | None = None  # the standard deviation over seeds; None for a single seed


@dataclass(frozen=True)
class _ClusterSample:
    """The sufficient statistics of values that are clustered by scene."""

    mean: float
    residuals: FloatArray  # (scene,): the sum of the scene's deviations from `mean`
    cluster_sizes: FloatArray  # (scene,): the scene's number of cases

    @property
    def has_variance(self) -> bool:
        return bool(np.abs(self.residuals).max() > _RESIDUAL_TOLERANCE)

    @property
    def effective_scene_count(self) -> float:
        """Kish's effective sample size, with `cluster_sizes` as the weights."""
        return float(self.cluster_sizes.sum() ** 2 / (self.cluster_sizes @ self.cluster_sizes))

    @property
    def default_min_variance_ratio(self) -> float:
        """The default lower bound on the ratio of resample variance to sample variance."""
        return _MIN_RESAMPLE_VARIANCE_FACTOR / len(self.cluster_sizes)


class _SeedVariation(NamedTuple):
    std: float | None  # the standard deviation of the seeds' means; None for a single seed
    half_width: float  # half of the 95% Student's t interval of the mean over seeds


@lru_cache(maxsize=8)  # an entry is 34 MB for 1,050 cases without scenes
def _draw_resample_counts(scene_count: int) -> FloatArray:
    """Return how often each bootstrap resample draws each scene, with shape (scene, resample)."""
    # RandomState's stream is frozen, so an interval is the same with every version of numpy.
    rng, batch_size = np.random.RandomState(BOOTSTRAP_SEED), _RESAMPLES_PER_BATCH
    draw_counts = np.empty((scene_count, RESAMPLE_COUNT))
    for start in range(0, RESAMPLE_COUNT, batch_size):
        scene_indices = rng.randint(scene_count, size=(batch_size, scene_count))
        flat_indices = scene_indices * batch_size + np.arange(batch_size)[:, None]
        batch_counts = np.bincount(flat_indices.ravel(), minlength=scene_indices.size)
        draw_counts[:, start : start + batch_size] = batch_counts.reshape(scene_count, batch_size)
    return draw_counts


def _compute_wilson_interval(fraction: float, trial_count: float) -> Interval:
    """Return the 95% Wilson score interval of `fraction` over `trial_count` Bernoulli trials.

    With one trial per scene, this is an outer bound on the interval of any mean of values in
    [0, 1], because the variance is greatest when each scene's mean is exactly 0 or 1.
    """
    z_squared_per_trial = _Z_SCORE_95**2 / trial_count
    center = fraction + z_squared_per_trial / 2
    half_width = math.sqrt(
        max(0, z_squared_per_trial * fraction * (1 - fraction) + z_squared_per_trial**2 / 4)
    )
    return (center - half_width) / (1 + z_squared_per_trial), (center + half_width) / (
        1 + z_squared_per_trial
    )


def _compute_bootstrap_t_interval(sample: _ClusterSample, min_variance_ratio: float) -> Interval:
    """Return the 95% cluster bootstrap-t (studentized bootstrap) interval of `sample.mean`.

    Args:
        sample: The clusters to resample.
        min_variance_ratio: The lower bound on the ratio of resample variance to sample variance. A
            resample of identical scenes has zero variance, and its t statistic must stay finite.
    """
    residuals, cluster_sizes = sample.residuals, sample.cluster_sizes
    scene_count, sum_of_squares = len(cluster_sizes), float(residuals @ residuals)
    moments = np.stack(
        [residuals, cluster_sizes, residuals**2, residuals * cluster_sizes, cluster_sizes**2]
    )
    resampled_moments = moments @ _draw_resample_counts(scene_count)
    residual_sums, case_counts, squared_residual_sums, cross_product_sums, squared_size_sums = (
        resampled_moments
    )
    mean_shifts = residual_sums / case_counts
    centered_sums_of_squares = (
        squared_residual_sums
        - 2 * mean_shifts * cross_product_sums
        + mean_shifts**2 * squared_size_sums
    )
    centered_sums_of_squares = np.maximum(
        centered_sums_of_squares, min_variance_ratio * sum_of_squares
    )
    t_statistics = np.sort(residual_sums / np.sqrt(centered_sums_of_squares))
    # A sample of few scenes underestimates skewness. Two corrections, tuned by simulation, widen
    # the interval: each tail has less than 2.5% of the resamples, and each margin is at least that
    # of a normal-approximation interval.
    tail_scale = 1 - _TAIL_CORRECTION_SCENE_COUNT / scene_count
    tail_resample_count = round(RESAMPLE_COUNT * _TAIL_PROBABILITY * tail_scale)
    min_critical_value = _Z_SCORE_95 * math.sqrt(scene_count / (scene_count - 1))
    standard_error = math.sqrt(sum_of_squares) / cluster_sizes.sum()
    lower_margin = max(t_statistics[-tail_resample_count], min_critical_value) * standard_error
    upper_margin = max(-t_statistics[tail_resample_count - 1], min_critical_value) * standard_error
    return sample.mean - lower_margin, sample.mean + upper_margin


def _compute_fraction_difference_interval(sample: _ClusterSample) -> Interval:
    """Return the 95% interval of `sample.mean`, which is a difference between two fractions.

    The interval has a positive width even if all or nearly all scenes have the same difference.
    """
    # The Wilson upper bound on the fraction of outlier scenes in the population, assuming that
    # `sample` contains no outlier.
    max_outlier_fraction = _Z_SCORE_95**2 / (len(sample.cluster_sizes) + _Z_SCORE_95**2)
    wilson_lower_bound, wilson_upper_bound = (
        sample.mean + max_outlier_fraction * (bound - sample.mean)
        for bound in _FRACTION_DIFFERENCE_BOUNDS
    )
    if not sample.has_variance:
        return wilson_lower_bound, wilson_upper_bound
    inner_lower_bound, inner_upper_bound = _compute_bootstrap_t_interval(
        sample, sample.default_min_variance_ratio
    )
    outer_lower_bound, outer_upper_bound = _compute_bootstrap_t_interval(
        sample, _NEGLIGIBLE_VARIANCE_RATIO
    )
    return max(outer_lower_bound, min(inner_lower_bound, wilson_lower_bound)), min(
        outer_upper_bound, max(inner_upper_bound, wilson_upper_bound)
    )


def _compute_fraction_interval(sample: _ClusterSample) -> Interval:
    """Return the bootstrap-t interval of the fraction `sample.mean`.

    The interval is clipped to the Wilson score interval.
    """
    wilson_lower_bound, wilson_upper_bound = _compute_wilson_interval(
        sample.mean, sample.effective_scene_count
    )
    if not sample.has_variance:
        return wilson_lower_bound, wilson_upper_bound
    bootstrap_lower_bound, bootstrap_upper_bound = _compute_bootstrap_t_interval(
        sample, _NEGLIGIBLE_VARIANCE_RATIO
    )
    return max(bootstrap_lower_bound, wilson_lower_bound), min(
        bootstrap_upper_bound, wilson_upper_bound
    )


def estimate_mean(
    values: FloatArray,
    scene_indices: NDArray[np.intp],
    bounds: Interval = UNBOUNDED_INTERVAL,
    is_fraction_difference: bool = False,
) -> Estimate:
    """Return the mean of the finite `values`, with its 95% confidence interval.

    Args:
        values: Shape (case,), with NaN for a missing value.
        scene_indices: Shape (case,): the non-negative index of each case's scene.
        bounds: The range of possible values, to which the interval is clipped.
        is_fraction_difference: Whether each value is a difference between two fractions.
    """
    is_finite = np.isfinite(values)
    values, scene_indices = values[is_finite], scene_indices[is_finite]
    mean = compute_mean(values.tolist())
    if mean is None:
        return Estimate(mean=None)
    case_counts = np.bincount(scene_indices)
    cluster_sizes = case_counts[case_counts > 0].astype(np.float64)
    if len(cluster_sizes) < MIN_SCENE_COUNT:
        return Estimate(mean, interval=None, case_count=len(values), scene_count=len(cluster_sizes))
    residuals = np.bincount(scene_indices, values - mean)[case_counts > 0].astype(np.float64)
    sample = _ClusterSample(mean, residuals, cluster_sizes)
    if bounds == FRACTION_BOUNDS:
        lower_bound, upper_bound = _compute_fraction_interval(sample)
    elif is_fraction_difference:
        lower_bound, upper_bound = _compute_fraction_difference_interval(sample)
    elif sample.has_variance:
        lower_bound, upper_bound = _compute_bootstrap_t_interval(
            sample, sample.default_min_variance_ratio
        )
    else:
        lower_bound = upper_bound = mean
    lower_bound, upper_bound = max(lower_bound, bounds[0]), min(upper_bound, bounds[1])
    interval = float(min(lower_bound, mean)), float(max(upper_bound, mean))
    return Estimate(mean, interval, len(values), len(cluster_sizes))


def compute_mean_of_row_means(rows: FloatArray) -> float | None:
    """Return the mean of the row means of `rows`, which has shape (row, case). NaN is skipped."""
    return compute_mean(compute_mean(row[np.isfinite(row)].tolist()) for row in rows)


def _compute_case_pseudo_values(values: FloatArray) -> FloatArray:
    """Reduce `values` from shape (..., case) to one pseudo-value per case.

    The pseudo-values linearize the estimator `compute_mean_of_row_means`: their mean equals the
    estimate and, to first order, has the same sampling variance over scenes. If `values` has no
    NaN, each pseudo-value is the case's mean over the leading axes.
    """
    rows = values.reshape(-1, values.shape[-1])
    is_finite = np.isfinite(rows)
    if len(rows) == 1 or not is_finite.any():
        return rows[0]
    row_has_value = is_finite.any(axis=1)
    rows, is_finite = rows[row_has_value], is_finite[row_has_value]
    row_means, case_has_value = np.nanmean(rows, axis=1, keepdims=True), is_finite.any(axis=0)
    row_weights = case_has_value.sum() / is_finite.sum(axis=1, keepdims=True)
    deviations = np.where(is_finite, rows - row_means, 0) * row_weights
    return np.where(case_has_value, row_means.mean() + deviations.mean(axis=0), np.nan)


def _compute_seed_variation(values: FloatArray) -> _SeedVariation:
    """Return the variation of the per-seed means of `values`, of shape (seed, component, case)."""
    if len(values) < 2:
        return _SeedVariation(std=None, half_width=0)
    seed_means = [mean for mean in map(compute_mean_of_row_means, values) if mean is not None]
    if len(seed_means) < 2:
        return _SeedVariation(std=None, half_width=0)
    from scipy.special import stdtrit

    std = float(np.std(seed_means, ddof=1))
    critical_value = stdtrit(len(seed_means) - 1, 1 - _TAIL_PROBABILITY)
    return _SeedVariation(std, critical_value * std / math.sqrt(len(seed_means)))


def _widen_interval(estimate: Estimate, half_width: float, bounds: Interval) -> Estimate:
    """Return `estimate` with a wider confidence interval, clipped to `bounds`.

    Each margin becomes the root sum of squares of that margin and `half_width`.
    """
    mean = estimate.mean
    if not half_width or mean is None or estimate.interval is None:
        return estimate
    lower_margin, upper_margin = (math.hypot(end - mean, half_width) for end in estimate.interval)
    interval = max(mean - lower_margin, bounds[0]), min(mean + upper_margin, bounds[1])
    return replace(estimate, interval=interval)


def estimate_mean_over_seeds(
    values: FloatArray, scene_indices: NDArray[np.intp], bounds: Interval = UNBOUNDED_INTERVAL
) -> Estimate:
    """Return a model's mean, with an interval that includes the variance between its seeds.

    Args:
        values: Shape (seed, component, case), with NaN for a missing value. Every seed and every
            component of a composite score has equal weight.
        scene_indices: Shape (case,): the non-negative index of each case's scene.
        bounds: The range of possible values, to which the interval is clipped.
    """
    seed_variation = _compute_seed_variation(values)
    estimate = estimate_mean(_compute_case_pseudo_values(values), scene_indices, bounds)
    estimate = _widen_interval(estimate, seed_variation.half_width, bounds)
    return replace(estimate, seed_std=seed_variation.std)


def estimate_paired_difference(
    first_values: FloatArray,
    second_values: FloatArray,
    scene_indices: NDArray[np.intp],
    are_fractions: bool,
) -> Estimate:
    """Return the mean of `first_values` minus `second_values`, with its 95% confidence interval.

    A case is included only if every seed of both models has a value for it. Cases are treated as
    paired between the models, and seeds as independent.

    Args:
        first_values: One model's values, of shape (seed, component, case).
        second_values: The other model's values. The number of seeds may differ.
        scene_indices: Shape (case,): the non-negative index of each case's scene.
        are_fractions: Whether the values lie between 0 and 1, as accuracies do.
    """
    is_paired = np.isfinite(first_values).all(axis=0) & np.isfinite(second_values).all(axis=0)
    first_values = np.where(is_paired, first_values, np.nan)
    second_values = np.where(is_paired, second_values, np.nan)
    bounds = _FRACTION_DIFFERENCE_BOUNDS if are_fractions else UNBOUNDED_INTERVAL
    differences = _compute_case_pseudo_values(first_values) - _compute_case_pseudo_values(
        second_values
    )
    estimate = estimate_mean(differences, scene_indices, bounds, are_fractions)
    seed_half_width = math.hypot(
        _compute_seed_variation(first_values).half_width,
        _compute_seed_variation(second_values).half_width,
    )
    return _widen_interval(estimate, seed_half_width, bounds)
