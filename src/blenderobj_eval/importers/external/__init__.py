"""Import raw renders or datasets that have this project's directory layout but other JSON keys."""
