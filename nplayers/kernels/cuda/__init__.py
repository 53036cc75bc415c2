"""CUDA replacements for the kernels that would take CuPy many launches.

CuPy compiles the `.cu` files on first use, and caches the result. No kernel's threads cooperate, so
sums have a fixed order, and the tests can run the same source on a CPU.
"""

from . import (
    batches,
    channels,
    convolution,
    copies,
    dropout,
    losses,
    muon,
    pointwise,
    pooling,
    reductions,
    samples,
    updates,
)

__all__ = [
    "batches",
    "channels",
    "convolution",
    "copies",
    "dropout",
    "losses",
    "muon",
    "pointwise",
    "pooling",
    "reductions",
    "samples",
    "updates",
]
