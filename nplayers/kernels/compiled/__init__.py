"""The C engine's replacements for the NumPy kernels. Importing them builds nothing."""

from . import (
    channels,
    convolution,
    dense,
    indexing,
    pointwise,
    pooling,
    recurrent,
    spectra,
    strided,
)

__all__ = [
    "channels",
    "convolution",
    "dense",
    "indexing",
    "pointwise",
    "pooling",
    "recurrent",
    "spectra",
    "strided",
]
