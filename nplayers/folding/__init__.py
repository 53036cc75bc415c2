"""From a program to a faster one: merging, the cost model, and building M and Q."""

from .checking import FoldError, check_fold
from .lowering import LoweringError
from .pipeline import STRATEGIES, fold

__all__ = ["STRATEGIES", "FoldError", "LoweringError", "check_fold", "fold"]
