"""The C engine's replacements for the NumPy kernels. Importing them builds nothing."""

from . import channels, convolution, dense, layout, pointwise, pooling, samples, updates

__all__ = [
    "channels",
    "convolution",
    "dense",
    "layout",
    "pointwise",
    "pooling",
    "samples",
    "updates",
]
