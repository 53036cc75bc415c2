"""Saved models on data files: the held-out samples, and what `evaluate` and `quantize` report."""
