"""The built-in metrics. Each module defines one `METRIC`, which `registry` discovers."""
