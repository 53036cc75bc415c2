"""The kernels with one float64 number for each sample, in C."""

import numpy as np

from nplayers.autograd.backend import Array
from nplayers.native.geometry import Size

from .. import samples
from ..buffers import empty
from .calling import DOUBLE, in_one_order, pointer, replaces, run


@replaces(samples.dots)
def _dots(*arrays: Array) -> Array:
    """Those of two arrays, or of one with itself."""
    rows, given = in_one_order(*arrays)
    out = np.empty(rows.shape[0])
    sizes = Size(len(out)), Size(rows.width)
    run("sample_dots", *sizes, given[0], given[-1], pointer(out, out.shape, DOUBLE))
    return out


@replaces(samples.norms)
def _norms(x: Array) -> Array:
    return np.sqrt(_dots(x))


@replaces(samples.scale)
def _scale(x: Array, factors: Array) -> Array:
    rows, (given,) = in_one_order(x)
    by = pointer(np.ascontiguousarray(factors, DOUBLE), (len(x),), DOUBLE)
    out = empty(rows.shape, x)
    run("sample_scale", Size(len(x)), Size(rows.width), given, by, pointer(out, rows.shape))
    return out.transpose(rows.undo)
