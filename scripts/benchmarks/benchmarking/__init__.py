"""What the benchmark scripts share: the peers, the processes that time them, and the reports."""
