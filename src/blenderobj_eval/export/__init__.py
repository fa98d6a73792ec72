"""Implement `export`: write a model's inputs, and the script that runs it."""
