"""Kernels with one number for each channel of (N, C, ...): scale and shift, PReLU, sums."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from nplayers.autograd.backend import Array, array_module, fused, replaceable, ufuncs

from . import pointwise
from .buffers import constant, empty, scratch
from .layout import Rows
from .threads import map_tiles, tiles

# These kernels pass over a tile several times, so theirs are smaller than the usual.
_CHANNEL_TILE_BYTES = 1 << 19


class Limits(NamedTuple):
    """An activation that clips, as ReLU and ReLU6 do. A limit may be infinite."""

    low: float
    high: float


Activation = Array | Limits | None
"""What follows a scale and a shift in the same pass: a PReLU's slopes, a clip, or nothing."""


class Channels:
    """An array as rows in its own memory order, and per-channel numbers laid out to match.

    With one channel a row is one element, so that tiles can have any size.
    """

    def __init__(self, x: Array, count: int, tile_bytes: int = 0) -> None:
        self.layout, self.count, self.xp = Rows(x), count, array_module(x)
        self.x = self.layout.of(x) if count > 1 else self.layout.flat(x)
        row_bytes = x.itemsize * (self.layout.width if count > 1 else 1)
        self.tiles = tiles(len(self.x), row_bytes, x, tile_bytes or _CHANNEL_TILE_BYTES)
        place = self.layout.order.index(1) if count > 1 else x.ndim
        self.inner = math.prod(self.layout.shape[place + 1 :])

    def of(self, array: Array) -> Array:
        """Another array of the same shape, as rows."""
        return self.layout.of(array) if self.count > 1 else self.layout.flat(array)

    def spread(self, values: Array) -> Array:
        """One number, or one for each channel, as a row."""
        if values.size == 1:
            return values if values.dtype == self.x.dtype else values.astype(self.x.dtype)
        row = self.xp.empty(self.layout.width, self.x.dtype)
        row.reshape(-1, self.count, self.inner)[...] = values[:, None]
        return row

    def sums(self, rows: Array) -> Array:
        """The sum of each channel over some rows, by BLAS where that is the quicker."""
        if self.count == 1:
            if self.xp is np:
                return np.dot(rows, constant(1, len(rows), rows))[None]
            return rows.sum(keepdims=True)
        matrix = rows.reshape(-1, self.count * self.inner)
        totals = self.xp.dot(constant(1, len(matrix), rows), matrix)
        return totals if self.inner == 1 else totals.reshape(self.count, -1).sum(axis=1)

    def dots(self, a: Array, b: Array) -> Array:
        """The sum of a·b for each channel over some rows."""
        if self.count == 1 and self.xp is np:
            return np.dot(a, b)[None]
        return self.sums(self.xp.multiply(a, b, out=scratch("product", a.shape, a)))

    def totals(self, work: Callable[[slice], list[Array]]) -> list[Array]:
        """The sums over all tiles of the per-channel results of `work`."""
        found = map_tiles(work, self.tiles or [slice(0, 0)], self.x)
        if len(found) == 1:
            return found[0]
        stacked = np.array(found) if self.xp is np else self.xp.stack([*map(self.xp.stack, found)])
        return list(stacked.sum(axis=0, dtype=np.float64))


@replaceable
def sums(x: Array) -> Array:
    """The sum of each channel."""
    # In one pass, no tile has to stay in a cache.
    view = Channels(x, x.shape[1], 8 * _CHANNEL_TILE_BYTES)
    return view.totals(lambda part: [view.sums(view.x[part])])[0]


@replaceable
def scale_shift(x: Array, scale: Array, shift: Array, activation: Activation = None) -> Array:
    """scale·x + shift, then the activation. Each array has one entry, or one for each channel."""
    slope = None if isinstance(activation, Limits) else activation
    view = Channels(x, max(scale.size, shift.size, 1 if slope is None else slope.size))
    out = empty(view.x.shape, x)
    scale, shift = view.spread(scale), view.spread(shift)
    rectify = None if slope is None else _rectifier(view, slope)

    def work(part: slice) -> None:
        result = out[part]
        _scale_shift(view.x[part], scale, shift, result)
        if rectify is not None:
            rectify(result, result)
        elif activation is not None:
            view.xp.clip(result, *activation, out=result)

    map_tiles(work, view.tiles, x)
    return view.layout.restore(out)


@replaceable
def scale_shift_add(
    x: Array, scale: Array, shift: Array, addend: Array, limits: Limits | None
) -> Array:
    """scale·x + shift + addend, for an addend of the shape of x, and then perhaps a clip."""
    y = pointwise.add(scale_shift(x, scale, shift), addend)
    if limits == (0, math.inf):
        return pointwise.relu(y)
    return y if limits is None else pointwise.hardtanh(y, *limits)


def shift(x: Array, bias: Array | None) -> Array:
    """x plus a bias for each channel, if there is one."""
    return x if bias is None else scale_shift(x, constant(1, 1, x), bias)


@replaceable
def prelu(x: Array, slope: Array) -> Array:
    """x where it is positive, and slope·x elsewhere."""
    view = Channels(x, slope.size)
    out, rectify = empty(view.x.shape, x), _rectifier(view, slope)
    map_tiles(lambda part: rectify(view.x[part], out[part]), view.tiles, x)
    return view.layout.restore(out)


@replaceable
def prelu_gradients(x: Array, g: Array, slope: Array) -> list[Array]:
    """The gradients of `prelu` for x and for the slope."""
    view = Channels(x, slope.size)
    g, out, row = view.of(g), empty(view.x.shape, x), view.spread(slope)
    totals = view.totals(
        lambda part: [prelu_rows_gradient(view, view.x[part], g[part], row, out[part])]
    )
    return [view.layout.restore(out), *totals]


def prelu_rows_gradient(view: Channels, x: Array, g: Array, slope: Array, out: Array) -> Array:
    """For some rows, write PReLU's gradient for x, and return that for each channel's slope."""
    negative = scratch("negative", x.shape, x)
    _prelu_gradient(x, g, slope, negative, out)
    return view.dots(negative, x)


def _rectifier(view: Channels, slope: Array) -> Callable[[Array, Array], None]:
    """A function that writes the PReLU of some rows."""
    row = view.spread(slope)
    if view.xp is np and (slope <= 1).all():  # The usual case needs no branch an element.
        return lambda x, out: np.maximum(
            x, np.multiply(x, row, out=scratch("product", x.shape, x)), out=out
        )
    return lambda x, out: _prelu(x, row, out)


@fused
def _scale_shift(x: Array, scale: Array, shift: Array, out: Array) -> None:
    ufuncs(x).multiply(x, scale, out)
    out += shift


@fused
def _prelu(x: Array, slope: Array, out: Array) -> None:
    out[...] = ufuncs(x).where(x > 0.0, x, slope * x)


@fused
def _prelu_gradient(x: Array, g: Array, slope: Array, negative: Array, out: Array) -> None:
    ufuncs(x).multiply(g, x <= 0.0, negative)
    ufuncs(x).multiply(negative, slope - 1.0, out)
    out += g
