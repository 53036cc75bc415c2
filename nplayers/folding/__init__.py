"""From a program to a faster one: merging, the cost model, and building M and Q."""

from .checking import FoldError, LoweringError, check_fold
from .pipeline import fold

__all__ = ["FoldError", "LoweringError", "check_fold", "fold"]
