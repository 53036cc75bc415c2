"""Products in C: of matrices, and of samples with samples or with factors."""

import numpy as np

from nplayers.autograd import backend
from nplayers.autograd.backend import Array, as_type, compute, reshaped
from nplayers.native.geometry import Size

from .. import dense, samples
from ..buffers import empty
from ..layout import contiguous
from .calling import (
    DOUBLE,
    FLOAT,
    in_one_order,
    is_array,
    pointer,
    replaces,
    require,
    run,
    steps,
    strided_pointer,
)

# For a single row, packing a matrix of more numbers than this costs more than BLAS's product.
_SMALL = 1 << 16


@replaces(dense.matmul)
def _matmul(a: Array, b: Array, bias: Array | None = None) -> Array:
    require(is_array(b) and b.ndim == 2)
    return _products(a[None], b[None], bias)[0]


@replaces(backend.matmul)
def _batched_matmul(a: Array, b: Array) -> Array:
    require(is_array(b) and b.dtype == FLOAT and a.ndim and b.ndim)
    if a.ndim == 1 or b.ndim == 1:
        y = _batched_matmul(a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b)
        return y[..., 0 if a.ndim == 1 else slice(None), 0 if b.ndim == 1 else slice(None)]
    if b.ndim == 2:
        return _matmul(reshaped(a, (-1, a.shape[-1])), b).reshape(*a.shape[:-1], b.shape[1])
    sizes = zip(a.shape[-3::-1], b.shape[-3::-1], strict=False)
    require(b.size and all(m == n or 1 in (m, n) for m, n in sizes))
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = (
        x if x.shape[:-2] == batch else np.broadcast_to(x, batch + x.shape[-2:]) for x in (a, b)
    )
    y = _products(reshaped(a, (-1, *a.shape[-2:])), reshaped(b, (-1, *b.shape[-2:])), None)
    return y.reshape(batch + y.shape[1:])


def _products(a: Array, b: Array, bias: Array | None) -> Array:
    """(count, height, depth) @ (count, depth, width) + bias."""
    (count, height, depth), width = a.shape, b.shape[2]
    require(height > 1 or depth * width < _SMALL)
    arrays = strided_pointer(a, a.shape), strided_pointer(b, (count, depth, width))
    added = None if bias is None else pointer(contiguous(bias), (width,))
    out = empty((count, height, width), a)
    sizes = (Size * 10)(count, height, depth, width, *steps(a), *steps(b))
    run("matmul", sizes, *arrays, added, pointer(out, out.shape))
    return out


@replaces(samples.dots)
def _dots(*arrays: Array) -> Array:
    """Those of two arrays, or of one with itself."""
    rows, given = in_one_order(*arrays)
    out = empty(rows.shape[:1], arrays[0], DOUBLE)
    sizes = Size(len(out)), Size(rows.width)
    run("sample_dots", *sizes, given[0], given[-1], pointer(out, out.shape, DOUBLE))
    return out


@replaces(samples.norms)
def _norms(x: Array) -> Array:
    return compute(np.sqrt, _dots(x))


@replaces(samples.scale)
def _scale(x: Array, factors: Array) -> Array:
    rows, (given,) = in_one_order(x)
    by = pointer(contiguous(as_type(factors, DOUBLE)), (len(x),), DOUBLE)
    out = empty(rows.shape, x)
    run("sample_scale", Size(len(x)), Size(rows.width), given, by, pointer(out, rows.shape))
    return out.transpose(rows.undo)
