"""The C engine's replacements for the NumPy kernels. Importing them builds nothing."""

from . import channels, convolution, flat, pooling

__all__ = ["channels", "convolution", "flat", "pooling"]
