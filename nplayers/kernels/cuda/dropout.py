"""Dropout's mask, in one launch."""

import numpy as np

from nplayers.autograd.backend import Array

from .. import random
from ..buffers import empty
from .checking import replaces
from .launching import by_value, launch


@replaces(random.dropout_factors)
def _dropout_factors(x: Array, p: float, first: int, keys: Array) -> Array:
    out, words = empty(x.shape, x), map(np.uint32, (first, p * 2**32))
    launch("dropout_factors", x.size, x, x.size, by_value(keys), *words, 1.0 - p, out)
    return out
