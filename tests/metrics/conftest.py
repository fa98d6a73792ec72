import pytest

from tests.metrics.synthetic_predictions import build_synthetic_dataset


@pytest.fixture(scope="session")
def large_dataset(tmp_path_factory):
    """A read-only synthetic dataset, with frames large enough to estimate cameras and objects."""
    return build_synthetic_dataset(tmp_path_factory.mktemp("large_dataset"))


@pytest.fixture(scope="session")
def backward_cases(large_dataset):
    """The cases of `large_dataset` with the `backward` temporal pattern."""
    return large_dataset.filter(patterns="backward")
