"""Build a dataset from raw rendered clips: captioning, pair measurement, ranking and conversion."""
