"""Dropout's mask, in one launch."""

import numpy as np

from nplayers.autograd.backend import Array

from .. import dropout
from ..buffers import empty
from .launching import launch, replaces


@replaces(dropout.factors)
def _dropout_factors(x: Array, p: float, first: int, keys: list[int]) -> Array:
    out, words = empty(x.shape, x), map(np.uint32, (first, *keys, p * 2**32))
    launch("dropout_factors", x.size, x, x.size, *words, 1.0 - p, out)
    return out
