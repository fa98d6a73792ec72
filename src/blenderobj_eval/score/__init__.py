"""Score runs against a dataset, and write baselines."""
