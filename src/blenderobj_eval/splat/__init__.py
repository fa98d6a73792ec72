"""Lift images to 3D Gaussians, and rasterize Gaussians from any camera."""
