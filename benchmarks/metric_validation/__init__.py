"""Validate the metrics on real renders, by scoring predictions that have known degradations."""
