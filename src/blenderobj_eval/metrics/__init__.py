"""Metric definitions, their registry, and the frame data that they measure."""
