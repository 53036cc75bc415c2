"""Element-wise kernels that keep their input's memory order."""

from collections.abc import Callable
from typing import Any

import numpy as np

from nplayers.autograd.backend import Array, Shape, array_module, fused, replaceable, ufuncs
from nplayers.autograd.elementwise import Function

from .buffers import constant, empty
from .layout import Rows
from .threads import map_tiles, stream_tiles, tiles

# A function from the table makes several arrays of a tile's size, which should all stay in a cache.
_FUNCTION_TILE_BYTES = 1 << 18


@replaceable
def evaluate(x: Array, function: Function, parameter: float) -> Array:
    """A row of the table of element-wise functions."""
    xp = array_module(x)
    return _compute(lambda part: function.value(xp, part, parameter), x)


@replaceable
def gradient(x: Array, y: Array, g: Array, function: Function, parameter: float) -> Array:
    """The gradient of `y = evaluate(x, function, parameter)`."""
    xp = array_module(x)
    return _compute(lambda x, y, g: g * function.slope(xp, x, y, parameter), x, y, g)


@replaceable
def relu(x: Array) -> Array:
    """max(x, 0)."""
    xp = array_module(x)

    def work(part: Array, out: Array) -> None:
        # NumPy vectorizes `maximum` of two arrays, but not of an array and a number.
        xp.maximum(part, constant(0, len(part), x) if xp is np else 0, out=out)

    return _map(work, x)


@replaceable
def relu_gradient(y: Array, g: Array) -> Array:
    """The gradient of `y = relu(x)`."""
    return _map(_where_positive, y, g)


@replaceable
def add(a: Array, b: Array) -> Array:
    """a + b, for arrays of one shape."""
    return _map(array_module(a).add, a, b)


def sum_to(g: Array, sample_shape: Shape) -> Array:
    """The transpose of broadcasting samples of `sample_shape` to those of `g`."""
    axes = tuple(axis for axis, size in enumerate(sample_shape, 1) if size != g.shape[axis])
    return g.sum(axis=axes, keepdims=True) if axes else g


@replaceable
def hardtanh(x: Array, low: float, high: float) -> Array:
    """x clipped to [low, high]."""
    return _map(lambda part, out: array_module(x).clip(part, low, high, out=out), x)


@replaceable
def sign(x: Array) -> Array:
    """1 where x ≥ 0, and -1 elsewhere."""
    return _map(_sign, x)


@replaceable
def pass_between(x: Array, g: Array, low: float, high: float) -> Array:
    """g where low < x < high, and 0 elsewhere."""
    return _map(lambda part, gradient, out: where_between(part, gradient, low, high, out), x, g)


def _map(work: Callable[..., Any], x: Array, *others: Array) -> Array:
    """Call `work` on flat tiles of the inputs and of a new output."""
    if not x.ndim:
        return _map(work, *(each.reshape(1) for each in (x, *others))).reshape(())
    rows = Rows(x)
    out = empty((x.size,), x)
    flat = [*(rows.flat(each) for each in (x, *others)), out]
    stream_tiles(lambda part: work(*(each[part] for each in flat)), tiles(x.size, x.itemsize, x), x)
    return rows.restore(out)


def _compute(formula: Callable[..., Array], x: Array, *others: Array) -> Array:
    """As `_map`, for a formula that returns its result."""
    if not x.ndim:
        return formula(x, *others)
    rows = Rows(x)
    out, flat = empty((x.size,), x), [rows.flat(each) for each in (x, *others)]

    def work(part: slice) -> None:
        out[part] = formula(*(each[part] for each in flat))

    map_tiles(work, tiles(x.size, x.itemsize, x, _FUNCTION_TILE_BYTES), x)
    return rows.restore(out)


@fused
def _where_positive(y: Array, g: Array, out: Array) -> None:
    ufuncs(y).multiply(g, y > 0.0, out)


@fused
def where_between(x: Array, g: Array, low: float, high: float, out: Array) -> None:
    """`pass_between`, written into `out`."""
    ufuncs(x).multiply(g, (x > low) & (x < high), out)


@fused
def _sign(x: Array, out: Array) -> None:
    out[...] = x >= 0.0
    out *= 2
    out -= 1
