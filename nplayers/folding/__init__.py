"""From a program to a faster one: merging, the cost model, and building M and Q."""

from .pipeline import STRATEGIES, fold

__all__ = ["STRATEGIES", "fold"]
