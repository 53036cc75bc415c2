"""Norms and inner products of samples, in two launches."""

import numpy as np

from nplayers.autograd.backend import Array, array_module

from .. import samples
from ..layout import Rows
from .checking import replaces
from .launching import launch

# Threads that share a sample. With more, the one that adds up their parts takes longer.
_MOST_LANES = 512
_LEAST_ELEMENTS_A_LANE = 16


@replaces(samples.norms)
def _norms(x: Array) -> Array:
    if x.dtype != np.float32:  # float64 holds the square of any float32, but not of any float64.
        return NotImplemented
    rows = Rows(x).of(x)
    return _row_dots(rows, rows, root=True)


@replaces(samples.dots)
def _dots(a: Array, b: Array) -> Array:
    rows = Rows(a)
    return _row_dots(rows.of(a), rows.of(b), root=False) if a.dtype == b.dtype else NotImplemented


def _row_dots(a: Array, b: Array, root: bool) -> Array:
    xp, (count, width) = array_module(a), a.shape
    lanes = min(-(-width // _LEAST_ELEMENTS_A_LANE), _MOST_LANES)
    parts, out = xp.empty((lanes, count), np.float64), xp.empty(count, np.float64)
    launch("dot_parts", parts.size, a, count, width, lanes, a, b, parts)
    launch("sum_parts", count, a, count, lanes, root, parts, out)
    return out
