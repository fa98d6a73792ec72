"""Datasets and raw renders: their paths and schemas, and reading, writing and validating them."""
