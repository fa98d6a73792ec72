"""Plots and qualitative figures for a paper."""
