"""All code that uses bpy. Only worker processes import these modules."""
