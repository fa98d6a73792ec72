"""Poses, intrinsics and visibility, with OpenCV axes, meters and pixel centers at integers."""
