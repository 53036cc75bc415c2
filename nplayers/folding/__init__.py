"""From a program to a faster one: merging, the cost model, and building M and Q."""

from .checking import FoldError, LoweringError, check_fold
from .matrices import BlockMatrices, respro_blocks
from .pipeline import fold

__all__ = ["BlockMatrices", "FoldError", "LoweringError", "check_fold", "fold", "respro_blocks"]
