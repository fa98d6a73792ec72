"""Statistics, tables, figures and a static site for results or for a dataset."""
