"""Measure the coverage of the report's confidence intervals: python -m benchmarks.coverage [SEED].

Coverage is estimated by Monte Carlo simulation. SEED determines each simulated population's
distributions and sizes.
"""

import math
import sys
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from blenderobj_eval.report.statistics import (
    FRACTION_BOUNDS,
    UNBOUNDED_INTERVAL,
    estimate_mean_over_seeds,
    estimate_paired_difference,
)

POPULATIONS_PER_SCENARIO = 20
TRIALS_PER_POPULATION = 500
FRAMES_PER_CASE = 12

# The distributions of scene effects. Each has a mean of 0 and a variance of 1.
SCENE_EFFECT_SAMPLERS = (
    lambda rng, size: rng.normal(size=size),
    lambda rng, size: rng.standard_t(5, size) / math.sqrt(5 / 3),
    lambda rng, size: (rng.gamma(3, size=size) - 3) / math.sqrt(3),
    lambda rng, size: rng.uniform(-math.sqrt(3), math.sqrt(3), size),
    lambda rng, size: 0.9 * rng.choice([-1, 1], size) + 0.436 * rng.normal(size=size),
)


class Population:
    """A random-effects model of the latent quality of one or two models, on the same scenes.

    The quality of a case is the mean quality of its model plus four random effects: the scene, the
    model-scene interaction, the training seed and the case.

    Args:
        rng: The random generator that draws the population's parameters and all samples.
        seed_count: The number of training seeds of each model.
        mean_ranges: For each model, the range from which its mean quality is drawn.
    """

    def __init__(self, rng, seed_count, mean_ranges):
        self.rng, self.seed_count = rng, seed_count
        self.sample_scene_effects = SCENE_EFFECT_SAMPLERS[rng.integers(len(SCENE_EFFECT_SAMPLERS))]
        self.scene_count = rng.choice([8, 10, 20, 50])
        self.cases_per_scene = rng.choice([3, 7, 20])
        self.model_means = [rng.uniform(*mean_range) for mean_range in mean_ranges]
        self.scene_std, self.interaction_std, self.case_std = rng.uniform(0.2, 1.2, 3)
        seed_std = rng.uniform(0, 0.5)
        self.seed_std = seed_std if seed_count > 1 else 0.0
        self.missing_fraction = rng.choice([0, 0.3])

    def sample_qualities(self, scene_count, seed_count):
        """Yield an array of shape (seed_count, 1, case count) with the qualities of each model.

        All models share the same `scene_count` random scenes. Missing cases are NaN.
        """
        rng, case_shape = self.rng, (scene_count, self.cases_per_scene)
        scene_effects = self.scene_std * self.sample_scene_effects(rng, (scene_count, 1))
        is_missing = rng.random(case_shape) < self.missing_fraction
        for model_mean in self.model_means:
            interactions = self.interaction_std * self.sample_scene_effects(rng, (scene_count, 1))
            seed_effects = self.seed_std * rng.normal(size=(seed_count, 1, 1))
            case_effects = self.case_std * rng.normal(size=(seed_count, *case_shape))
            qualities = model_mean + scene_effects + interactions + seed_effects + case_effects
            yield np.where(is_missing, np.nan, qualities).reshape(seed_count, 1, -1)


def convert_to_psnr(population, qualities):
    return 20 + 2 * qualities


def convert_to_angle(population, qualities):
    """Return right-skewed angles in degrees, clipped to 180 so that their mean is finite."""
    return np.minimum(np.exp(qualities / 2), 180)


def sample_success_fraction(population, qualities):
    """Return the fraction of each case's frames that succeed, with `qualities` as the logits."""
    success_counts = population.rng.binomial(FRAMES_PER_CASE, expit(np.nan_to_num(qualities)))
    return np.where(np.isnan(qualities), np.nan, success_counts / FRAMES_PER_CASE)


class Scenario(NamedTuple):
    """The distribution of one type of metric, for which interval coverage is measured.

    `mean_ranges` has the range of the mean quality of each model. With two models, the measured
    confidence interval is the interval of their paired difference.
    """

    mean_ranges: list[tuple[float, float]]
    compute_metric_values: Callable  # (population, qualities) -> metric values
    bounds: tuple[float, float]  # the metric's minimum and maximum


# The ranges of a model's mean quality.
MEDIUM_MEAN_RANGE, HIGH_MEAN_RANGE, LOW_MEAN_RANGE = (-1.5, 1.5), (3, 7), (-7, -3)
SCENARIOS = {
    "Unbounded, as PSNR": Scenario([MEDIUM_MEAN_RANGE], convert_to_psnr, UNBOUNDED_INTERVAL),
    "Skewed, as an angle": Scenario([MEDIUM_MEAN_RANGE], convert_to_angle, (0, math.inf)),
    "A fraction": Scenario([MEDIUM_MEAN_RANGE], sample_success_fraction, FRACTION_BOUNDS),
    "A fraction near 1": Scenario([HIGH_MEAN_RANGE], sample_success_fraction, FRACTION_BOUNDS),
    "A difference in PSNR": Scenario(
        [MEDIUM_MEAN_RANGE, MEDIUM_MEAN_RANGE], convert_to_psnr, UNBOUNDED_INTERVAL
    ),
    "A difference of fractions": Scenario(
        [MEDIUM_MEAN_RANGE, MEDIUM_MEAN_RANGE], sample_success_fraction, FRACTION_BOUNDS
    ),
    "The same, near 1 and near 0": Scenario(
        [HIGH_MEAN_RANGE, LOW_MEAN_RANGE], sample_success_fraction, FRACTION_BOUNDS
    ),
    "The same, both near 1": Scenario(
        [HIGH_MEAN_RANGE, HIGH_MEAN_RANGE], sample_success_fraction, FRACTION_BOUNDS
    ),
}


def measure_coverage(population, compute_metric_values, bounds, trial_count=TRIALS_PER_POPULATION):
    """Return the fraction of `trial_count` samples whose interval contains the population value.

    The population value is the mean of one model, or the difference between the means of two
    models, estimated from 120,000 scenes. `compute_metric_values` maps the qualities of
    `population` to metric values, whose (minimum, maximum) is `bounds`.
    """

    def sample_metric_tables(scene_count, seed_count):
        model_qualities = population.sample_qualities(scene_count, seed_count)
        return [compute_metric_values(population, qualities) for qualities in model_qualities]

    sample_means = [
        [np.nanmean(table) for table in sample_metric_tables(scene_count=30, seed_count=1)]
        for _ in range(4000)
    ]
    model_means = np.mean(sample_means, axis=0)
    population_value = model_means[0] - model_means[1:].sum()
    scene_indices = np.repeat(np.arange(population.scene_count), population.cases_per_scene)
    coverage_flags = []
    for _ in range(trial_count):
        metric_tables = sample_metric_tables(population.scene_count, population.seed_count)
        if len(metric_tables) == 1:
            estimate = estimate_mean_over_seeds(metric_tables[0], scene_indices, bounds)
        else:
            is_fraction = bounds == FRACTION_BOUNDS
            estimate = estimate_paired_difference(
                metric_tables[0], metric_tables[1], scene_indices, is_fraction
            )
        if estimate.interval:
            lower_bound, upper_bound = estimate.interval
            coverage_flags.append(lower_bound <= population_value <= upper_bound)
    return np.mean(coverage_flags)


def main(seed):
    rng = np.random.default_rng(seed)
    print("| Values | One seed: mean, lowest | 2 to 5 seeds: mean, lowest |\n|---|---|---|")
    for scenario_name, scenario in SCENARIOS.items():
        single_seed_coverages, multi_seed_coverages = [], []
        for population_index in range(POPULATIONS_PER_SCENARIO):
            seed_count = rng.choice([2, 3, 5]) if population_index % 2 else 1
            population = Population(rng, seed_count, scenario.mean_ranges)
            coverages = multi_seed_coverages if seed_count > 1 else single_seed_coverages
            coverages.append(
                measure_coverage(population, scenario.compute_metric_values, scenario.bounds)
            )
        cells = (
            f"{np.mean(coverages):.1%}, {min(coverages):.1%}"
            for coverages in (single_seed_coverages, multi_seed_coverages)
        )
        print(f"| {scenario_name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 3)
