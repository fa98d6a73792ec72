"""Estimate the camera, the scene time and the objects of a predicted frame, without a network.

A generative model synthesizes its own textures and slightly distorts shapes, so no estimator here
depends on fine texture. Most estimators work on frames that are downsampled to a width of about
`LOW_RESOLUTION_WIDTH_PX`, and their lengths in pixels refer to the downsampled frames.
"""
