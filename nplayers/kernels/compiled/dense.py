"""Products in C: of matrices with a short side, and of samples with samples or with factors."""

import numpy as np

from nplayers.autograd.backend import Array
from nplayers.native.geometry import Size

from .. import dense, samples
from ..buffers import empty
from .calling import DOUBLE, in_one_order, pointer, replaces, require, run, steps, strided_pointer

# Matrices whose sides are all longer than this are left to BLAS, which blocks for every cache.
_SHORT_SIDE = 256


@replaces(dense.matmul)
def _matmul(a: Array, b: Array) -> Array:
    (height, depth), width = a.shape, b.shape[-1]
    require(height > 1 and min(height, depth, width) <= _SHORT_SIDE)
    arrays = strided_pointer(a, a.shape), strided_pointer(b, (depth, width))
    sizes, out = (Size * 7)(height, depth, width, *steps(a), *steps(b)), empty((height, width), a)
    run("matmul", sizes, *arrays, pointer(out, out.shape))
    return out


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
