"""Render scenes. Camera rigs and scene specs are seeded data; only `blender/` requires bpy."""
