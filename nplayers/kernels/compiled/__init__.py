"""The C engine's replacements for the NumPy kernels. Importing them builds nothing."""

from . import (
    batches,
    channels,
    convolution,
    dense,
    indexing,
    pointwise,
    pooling,
    recurrent,
    spectra,
    strided,
    updates,
)

__all__ = [
    "batches",
    "channels",
    "convolution",
    "dense",
    "indexing",
    "pointwise",
    "pooling",
    "recurrent",
    "spectra",
    "strided",
    "updates",
]
