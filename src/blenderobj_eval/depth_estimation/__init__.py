"""Estimate depth and instance ids for raw renders that have only color, cameras and poses."""
