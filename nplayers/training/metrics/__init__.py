"""Metrics: each task's `scores` and their `accumulators`, and a detector's, in `anomalies`."""
