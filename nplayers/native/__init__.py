"""The C kernels as source, how their work is cut, and how they are built on the user's machine.

The headers here serve training and exported models alike. `training/` runs them over batches.
"""

from .compilers import BuildError

__all__ = ["BuildError"]
