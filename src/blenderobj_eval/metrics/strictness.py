"""The three levels of strictness over which `success` is averaged.

Each test has a nominal tolerance, which its own accuracy column uses. The levels allow twice, once
and half that tolerance. A result's level count is the number of levels that it passes.
"""

TOLERANCE_FACTORS = 2.0, 1.0, 0.5
LEVEL_COUNT = len(TOLERANCE_FACTORS)
NOMINAL_LEVEL_COUNT = 2  # a result that passes this many levels is within the nominal tolerance


def count_passed_levels(error: float, tolerance: float) -> int:
    """Return the number of levels that `error` passes, given its nominal `tolerance`."""
    return sum(error <= factor * tolerance for factor in TOLERANCE_FACTORS)


def compute_accuracy(level_count: int | None) -> int | None:
    """Return 1 if `level_count` is within the nominal tolerance, 0 if not, and None for None."""
    return None if level_count is None else int(level_count >= NOMINAL_LEVEL_COUNT)
