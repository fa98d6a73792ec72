"""The files that models read and write: latents, export manifests and run metadata; and resizing."""
