"""Kernels with one number for each sample. Those numbers are float64, whatever the samples are.

`standardize`, for LayerNorm and GroupNorm, has its numbers for parts of samples, in their own type.
"""

import functools
import math
from typing import Any

import numpy as np

from nplayers.autograd.backend import (
    Array,
    Shape,
    array_module,
    fused,
    multiply,
    replaceable,
    total,
    ufuncs,
)

from .buffers import empty
from .layout import Rows
from .threads import serial_blas, stream_tiles, tiles

# For up to so many, Python's `min` and `max` are quicker than NumPy's.
_FEW_NUMBERS = 64


@replaceable
def norms(x: Array) -> Array:
    """The Euclidean norm of each sample, also where its square is out of the type's range."""
    rows = Rows(x).of(x)
    if array_module(x) is not np:
        return _scaled_norms(rows)
    with np.errstate(over="ignore", under="ignore"):
        squares = _row_dots(rows, rows)
    result = np.sqrt(squares)
    if not in_safe_range(squares, x.dtype):
        least, most = _safe_range(x.dtype)
        doubtful = (squares < least) | (squares > most)
        result[doubtful] = _scaled_norms(rows[doubtful])
    return result


@replaceable
def dots(a: Array, b: Array) -> Array:
    """The inner product of each sample of `a` with that of `b`."""
    rows = Rows(a)
    return _row_dots(rows.of(a), rows.of(b))


@replaceable
def scale(x: Array, factors: Array) -> Array:
    """Each sample times its factor."""
    xp, layout = array_module(x), Rows(x)
    rows = layout.of(x)
    if xp is np and in_safe_range(np.abs(factors), x.dtype):
        factors = factors.astype(x.dtype)  # Quicker, but the factors may not fit.
    out = empty(rows.shape, x)
    stream_tiles(
        lambda part: xp.multiply(rows[part], factors[part, None], out=out[part]),
        tiles(len(x), rows[:1].nbytes, x),
        x,
    )
    return layout.restore(out)


def standardize(x: Array, axes: Shape, eps: float) -> tuple[Array, Array]:
    """(x − mean) / √(variance + eps) over some axes, and one over that root."""
    size = float(math.prod(x.shape[axis] for axis in axes))
    centered, squares = _centered(x, total(x, axes), size)
    inverse_std = _inverse_std(total(squares, axes), size, eps)
    return multiply(centered, inverse_std), inverse_std


def standardize_gradient(y: Array, g: Array, inverse_std: Array, axes: Shape) -> Array:
    """The gradient of `standardize`, from its results."""
    sums = total(g, axes), total(multiply(g, y), axes)
    size = math.prod(y.shape[axis] for axis in axes)
    return _standardize_gradient(y, g, inverse_std, *sums, 1 / max(size, 1))


@fused
def _centered(x: Array, sums: Array, size: float) -> tuple[Array, Array]:
    centered = x - sums / size
    return centered, centered * centered


@fused
def _inverse_std(squares: Array, size: float, eps: float) -> Array:
    return 1.0 / ufuncs(squares).sqrt(squares / size + eps)


@fused
def _standardize_gradient(
    y: Array, g: Array, inverse_std: Array, sums: Array, dots: Array, share: float
) -> Array:
    return (g - (sums + y * dots) * share) * inverse_std


@fused
def reciprocal(values: Array) -> Array:
    """1 / values, and 0 where a value is 0."""
    return (values != 0.0) / (values + (values == 0.0))


@fused
def quotient(values: Array, divisors: Array) -> Array:
    """values / divisors, and 0 where a divisor is 0."""
    return values * reciprocal(divisors)


def _row_dots(a: Array, b: Array) -> Array:
    xp = array_module(a)
    if xp is not np:
        return (a * b).sum(axis=1, dtype=np.float64)
    with serial_blas:  # On one thread, since `vecdot` keeps the GIL.
        return np.vecdot(a, b).astype(np.float64)


def in_safe_range(magnitudes: Array, dtype: Any) -> bool:
    """Whether some numbers on the host all lie in a type's `_safe_range`."""
    least, most = _safe_range(dtype)
    if magnitudes.size > _FEW_NUMBERS:
        return bool(least <= magnitudes.min() and magnitudes.max() <= most)
    listed = magnitudes.ravel().tolist()
    return not listed or (least <= min(listed) and max(listed) <= most)


@functools.cache
def _safe_range(dtype: Any) -> tuple[float, float]:
    """The magnitudes at which a type is far from underflow, and short of overflow."""
    limits = np.finfo(dtype)
    return float(limits.tiny / limits.eps**2), float(limits.max)


def _scaled_norms(rows: Array) -> Array:
    xp = array_module(rows)
    if rows.dtype != np.float64 or not rows.size:  # float64 holds the square of any float32.
        return xp.sqrt(xp.square(rows.astype(np.float64)).sum(axis=1))
    largest = xp.abs(rows).max(axis=1)
    return largest * xp.sqrt(xp.square(rows / (largest + (largest == 0))[:, None]).sum(axis=1))
