"""Load and run neural networks. Only this package imports torch, and only to run a network."""
