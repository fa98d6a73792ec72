"""Test the coverage and the edge cases of the report's confidence intervals."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from scipy.special import expit

from benchmarks import coverage
from blenderobj_eval.metrics.definition import FRACTION_BOUNDS
from blenderobj_eval.report.statistics import (
    MIN_SCENE_COUNT,
    UNBOUNDED_INTERVAL,
    Estimate,
    estimate_mean,
    estimate_mean_over_seeds,
    estimate_paired_difference,
)

CASES_PER_SCENE = 21
TRIAL_COUNT = 1500

# Each entry is (a function that computes case values from random effects, the values' bounds).
DISTRIBUTIONS_BY_NAME = {
    "normal": (
        lambda scene_effect, case_effect, rng: 20 + 2 * scene_effect + case_effect,
        UNBOUNDED_INTERVAL,
    ),
    "skewed": (
        lambda scene_effect, case_effect, rng: np.exp(0.7 * scene_effect + 0.7 * case_effect),
        (0, math.inf),
    ),
    "fraction": (
        lambda scene_effect, case_effect, rng: (
            rng.binomial(11, expit(scene_effect + case_effect)) / 11
        ),
        FRACTION_BOUNDS,
    ),
    "fraction near 1": (
        lambda scene_effect, case_effect, rng: (
            rng.binomial(11, expit(3 + 1.2 * scene_effect + case_effect)) / 11
        ),
        FRACTION_BOUNDS,
    ),
    "difference": (
        lambda scene_effect, case_effect, rng: (
            expit(2 + scene_effect + case_effect) - expit(1 + scene_effect)
        ),
        (-1, 1),
    ),
    "sparse": (
        lambda scene_effect, case_effect, rng: np.where(
            case_effect < scene_effect + 1, scene_effect + case_effect, np.nan
        ),
        UNBOUNDED_INTERVAL,
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("scene_count", [10, 50])
@pytest.mark.parametrize("distribution_name", DISTRIBUTIONS_BY_NAME)
def test_intervals_cover_population_mean(distribution_name, scene_count):
    compute_values, bounds = DISTRIBUTIONS_BY_NAME[distribution_name]
    rng = np.random.default_rng(1)

    def sample_scenes(sampled_scene_count):
        scene_effects = rng.normal(size=(sampled_scene_count, 1))
        case_effects = rng.normal(size=(sampled_scene_count, CASES_PER_SCENE))
        return compute_values(scene_effects, case_effects, rng).ravel()

    population_mean = np.nanmean(sample_scenes(50_000))
    scene_indices = np.repeat(np.arange(scene_count), CASES_PER_SCENE)
    intervals = [
        estimate_mean(sample_scenes(scene_count), scene_indices, bounds).interval
        for _ in range(TRIAL_COUNT)
    ]
    is_covered = [
        lower_bound <= population_mean <= upper_bound
        for lower_bound, upper_bound in filter(None, intervals)
    ]
    assert len(is_covered) > 0.99 * TRIAL_COUNT
    assert 0.92 <= np.mean(is_covered) <= 0.98


@pytest.mark.slow
@pytest.mark.parametrize("seed_count", [2, 3, 5])
@pytest.mark.parametrize("scenario_name", ["Unbounded, as PSNR", "A difference of fractions"])
def test_intervals_cover_population_mean_when_seed_variance_dominates(scenario_name, seed_count):
    mean_ranges, compute_values, bounds = coverage.SCENARIOS[scenario_name]
    population = coverage.Population(np.random.default_rng(seed_count), seed_count, mean_ranges)
    population.scene_count, population.cases_per_scene, population.seed_std = 50, 3, 1
    coverage_rate = coverage.measure_coverage(population, compute_values, bounds, trial_count=300)
    # Two seeds give Student's t one degree of freedom, so the coverage rate can reach 1.
    assert 0.92 <= coverage_rate <= (1 if seed_count == 2 else 0.995)


def test_interval_equals_student_t_interval_when_only_seeds_vary():
    seed_means = np.array([20.0, 21.5, 23.5])
    estimate = estimate_mean_over_seeds(np.tile(seed_means[:, None, None], 10), np.arange(10))
    expected_interval = stats.t.interval(0.95, 2, seed_means.mean(), stats.sem(seed_means))
    assert estimate.interval == pytest.approx(expected_interval)
    assert estimate.seed_std == pytest.approx(seed_means.std(ddof=1))


@given(st.integers(1, 3), st.integers(1, 3), st.integers(0, 99))
def test_seeds_and_components_have_equal_weight_despite_missing_values(
    seed_count, component_count, rng_seed
):
    rng, shape = np.random.default_rng(rng_seed), (seed_count, component_count)
    values = rng.random((*shape, 40))
    is_missing = rng.random((*shape, 39)) < rng.random((*shape, 1))
    values[..., 1:][is_missing] = np.nan
    estimate = estimate_mean_over_seeds(values, np.arange(40) // 4, FRACTION_BOUNDS)
    assert estimate.mean == pytest.approx(np.nanmean(values, axis=2).mean())


def test_missing_values_of_one_seed_do_not_bias_paired_difference():
    one_seed_values = np.arange(20.0).reshape(1, 1, 20)
    two_seed_values = np.concatenate(
        [one_seed_values, np.where(one_seed_values < 10, one_seed_values, np.nan)]
    )
    difference = estimate_paired_difference(
        two_seed_values, one_seed_values, np.arange(20), are_fractions=False
    )
    assert difference.mean == 0


def test_nearly_saturated_difference_has_wide_interval():
    near_one_fractions, zero_fractions = np.ones((1, 1, 9)), np.zeros((1, 1, 9))
    near_one_fractions[..., 0] = 0.999
    difference = estimate_paired_difference(
        near_one_fractions, zero_fractions, np.arange(9), are_fractions=True
    )
    assert difference.interval[0] < 0.5


def test_interval_of_large_normal_sample_matches_student_t_interval():
    values = np.random.default_rng(0).normal(size=200)
    expected_interval = stats.t.interval(0.95, 199, values.mean(), stats.sem(values))
    assert estimate_mean(values, np.arange(200)).interval == pytest.approx(
        expected_interval, abs=0.01
    )


def test_duplicating_cases_within_scenes_does_not_narrow_interval():
    values, scene_indices = np.random.default_rng(0).normal(size=20), np.arange(20)
    duplicated_estimate = estimate_mean(np.repeat(values, 21), np.repeat(scene_indices, 21))
    assert duplicated_estimate.interval == pytest.approx(
        estimate_mean(values, scene_indices).interval
    )


def test_fewer_than_min_scenes_give_no_interval():
    scene_indices = np.arange(MIN_SCENE_COUNT)
    values = scene_indices.astype(float)
    assert estimate_mean(values, scene_indices).interval is not None
    values[0] = np.nan
    expected_estimate = Estimate(MIN_SCENE_COUNT / 2, None, case_count=7, scene_count=7)
    assert estimate_mean(values, scene_indices) == expected_estimate
    assert estimate_mean(values * np.nan, scene_indices) == Estimate(None)


def test_saturated_fraction_has_wilson_interval():
    expected_interval = stats.binomtest(50, 50).proportion_ci(method="wilson")
    estimate = estimate_mean(np.ones(50), np.arange(50), FRACTION_BOUNDS)
    assert estimate.interval == pytest.approx(expected_interval)


@given(
    st.lists(st.tuples(st.floats(0, 1), st.integers(0, 3)), min_size=MIN_SCENE_COUNT, max_size=30)
)
def test_interval_is_deterministic_within_bounds_and_contains_mean(scene_specs):
    fractions, extra_case_counts = np.array(scene_specs).T
    scene_indices = np.repeat(np.arange(len(scene_specs)), extra_case_counts.astype(int) + 1)
    estimate = estimate_mean(fractions[scene_indices], scene_indices, FRACTION_BOUNDS)
    assert 0 <= estimate.interval[0] <= estimate.mean <= estimate.interval[1] <= 1
    assert estimate == estimate_mean(fractions[scene_indices], scene_indices, FRACTION_BOUNDS)
