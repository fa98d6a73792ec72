"""Import external files as datasets, raw renders or runs."""
