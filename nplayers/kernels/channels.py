"""Kernels with one number for each channel of (N, C, ...): normalisation, PReLU and bias."""

import math
from collections.abc import Callable

import numpy as np

from nplayers.autograd.backend import Array, array_module, fused, ufuncs

from .buffers import empty, scratch
from .layout import Rows
from .threads import map_tiles, sum_tiles, tiles

# These kernels pass over a tile several times, so it has to stay in the second-level cache.
TILE_BYTES = 1 << 18

Reduce = Callable[[Array], Array]


class Channels:
    """An array as rows in its own memory order, and per-channel numbers laid out to match.

    With one channel a row is one element, so that tiles can have any size.
    """

    def __init__(self, x: Array, count: int) -> None:
        self.layout, self.count, self.xp = Rows(x), count, array_module(x)
        self.x = self.of(x)
        self.tiles = tiles(len(self.x), self.x[:1].nbytes, x, TILE_BYTES)
        place = self.layout.order.index(1) if count > 1 else x.ndim
        self.inner = math.prod(self.layout.shape[place + 1 :])

    def of(self, array: Array) -> Array:
        """Another array of the same shape, as rows."""
        rows = self.layout.of(array)
        return rows if self.count > 1 else rows.reshape(-1)

    def spread(self, values: Array) -> Array:
        """One number, or one for each channel, as a row."""
        values = values.astype(self.x.dtype, copy=False).reshape(-1)
        if values.size == 1:
            return values
        row = self.xp.empty(self.layout.width, self.x.dtype)
        row.reshape(-1, self.count, self.inner)[...] = values[:, None]
        return row

    def sums(self, rows: Array) -> Array:
        """The sum of each channel over some rows."""
        if self.count == 1:
            return rows.sum(keepdims=True)
        matrix = rows.reshape(-1, self.count * self.inner)
        totals = self.xp.ones(len(matrix), rows.dtype) @ matrix
        return totals if self.inner == 1 else totals.reshape(self.count, -1).sum(axis=1)

    def dots(self, a: Array, b: Array) -> Array:
        """The sum of a·b for each channel over some rows."""
        if self.count == 1 and self.xp is np:
            return np.dot(a, b)[None]
        return self.sums(self.xp.multiply(a, b, out=scratch("product", a.shape, a)))

    def total(self, work: Callable[[slice], list[Array]], rows: int) -> Array:
        """The float64 sum over all tiles of the `rows` per-channel results of `work`."""
        xp = self.xp
        if not self.tiles:
            return xp.zeros((rows, self.count))
        return sum_tiles(lambda part: xp.stack(work(part)).astype(np.float64), self.tiles, self.x)


def sums(x: Array) -> Array:
    """The sum of each channel, in float64."""
    view = Channels(x, x.shape[1])
    parts = tiles(len(view.x), view.x[:1].nbytes // 2, x)  # One pass: no tile needs to stay.
    return sum_tiles(lambda part: view.sums(view.x[part]), parts, x) + view.xp.zeros(view.count)


def moments(x: Array) -> Array:
    """Σx and Σx² for each channel, as (2, C) float64.

    Each tile is centred before it is squared, so a large mean costs float32 no digits.
    """
    view = Channels(x, x.shape[1])

    def work(part: slice) -> list[Array]:
        rows = view.x[part]
        count = rows.size // view.count
        mean = view.sums(rows) / count
        centred = view.xp.subtract(rows, view.spread(mean), out=scratch("centred", rows.shape, x))
        mean = mean.astype(np.float64)
        return [count * mean, view.dots(centred, centred) + count * mean * mean]

    return view.total(work, 2)


def scale_shift(x: Array, scale: Array, shift: Array, slope: Array | None = None) -> Array:
    """scale·x + shift, then PReLU if there is a `slope`; each has one entry or one a channel."""
    view = Channels(x, max(scale.size, shift.size, 1 if slope is None else slope.size))
    out = empty(view.x.shape, x)
    scale, shift = view.spread(scale), view.spread(shift)
    bend = None if slope is None else _bender(view, slope)

    def work(part: slice) -> None:
        _scale_shift(view.x[part], scale, shift, out[part])
        if bend is not None:
            bend(out[part], out[part])

    map_tiles(work, view.tiles, x)
    return view.layout.restore(out)


def shift(x: Array, bias: Array | None) -> Array:
    """x plus a bias for each channel, if there is one."""
    return x if bias is None else scale_shift(x, array_module(x).ones(1), bias)


def prelu(x: Array, slope: Array) -> Array:
    """x where it is positive, and slope·x elsewhere."""
    view = Channels(x, slope.size)
    out, bend = empty(view.x.shape, x), _bender(view, slope)
    map_tiles(lambda part: bend(view.x[part], out[part]), view.tiles, x)
    return view.layout.restore(out)


def prelu_gradients(x: Array, g: Array, slope: Array) -> list[Array]:
    """The gradients of `prelu` for x and for the slope."""
    view = Channels(x, slope.size)
    g, out, drop = view.of(g), empty(view.x.shape, x), view.spread(slope - 1)
    (to_slope,) = view.total(lambda p: [_unbend(view, view.x[p], g[p], drop, out[p])], 1)
    return [view.layout.restore(out), to_slope]


def batch_norm_gradients(
    x: Array,
    g: Array,
    statistics: tuple[Array, Array],
    affine: tuple[Array, Array],
    slope: Array | None,
    average: Reduce | None,
) -> list[Array]:
    """The gradients of y = weight·(x − mean)·inverse_std + bias, then PReLU if there is a `slope`.

    `statistics` is (mean, inverse_std), and `affine` is (weight, bias). If the statistics are the
    batch's own, `average` turns this process's sums into means over that batch. Returns the
    gradients for x, the weight, the bias and each channel's slope. Only x was saved, so the
    PReLU's input is computed again.
    """
    (mean, inverse_std), (weight, bias) = statistics, affine
    view = Channels(x, x.shape[1])
    g, out = view.of(g), empty(view.x.shape, x)
    scale = weight * inverse_std
    centre, gain, offset = view.spread(mean), view.spread(scale), view.spread(bias)
    drop = None if slope is None else view.spread(slope - 1)

    def sums(part: slice) -> list[Array]:
        rows = view.x[part]
        centred = view.xp.subtract(rows, centre, out=scratch("centred", rows.shape, x))
        if drop is None:
            return [view.sums(g[part]), view.dots(g[part], centred)]
        normal, unbent = scratch("normal", rows.shape, x), out[part]
        _scale_shift(centred, gain, offset, normal)
        to_slope = _unbend(view, normal, g[part], drop, unbent)
        return [view.sums(unbent), view.dots(unbent, centred), to_slope]

    totals = view.total(sums, 2 if drop is None else 3)
    means = view.xp.zeros_like(totals[:2]) if average is None else average(totals[:2])
    tilt = -scale * inverse_std**2 * means[1]
    tilt, lift = view.spread(tilt), view.spread(-scale * means[0] - tilt * mean)
    upstream = g if drop is None else out

    def combine(part: slice) -> None:
        rows = view.x[part]
        _combine(
            upstream[part], gain, rows, tilt, lift, scratch("normal", rows.shape, x), out[part]
        )

    map_tiles(combine, view.tiles, x)
    return [view.layout.restore(out), totals[1] * inverse_std, totals[0], *totals[2:]]


def _bender(view: Channels, slope: Array) -> Callable[[Array, Array], None]:
    """A function that writes the PReLU of some rows."""
    row = view.spread(slope)
    if view.xp is np and (slope <= 1).all():  # The usual case needs no branch an element.
        return lambda x, out: np.maximum(
            x, np.multiply(x, row, out=scratch("product", x.shape, x)), out=out
        )
    return lambda x, out: _prelu(x, row, out)


def _unbend(view: Channels, x: Array, g: Array, drop: Array, out: Array) -> Array:
    """Write PReLU's gradient for x, where `drop` is slope − 1, and return the slope's."""
    negative = scratch("negative", x.shape, x)
    _prelu_gradient(x, g, drop, negative, out)
    return view.dots(negative, x)


@fused
def _scale_shift(x: Array, scale: Array, shift: Array, out: Array) -> None:
    ufuncs(x).multiply(x, scale, out)
    out += shift


@fused
def _prelu(x: Array, slope: Array, out: Array) -> None:
    out[...] = ufuncs(x).where(x > 0, x, slope * x)


@fused
def _prelu_gradient(x: Array, g: Array, drop: Array, negative: Array, out: Array) -> None:
    ufuncs(x).multiply(g, x <= 0, negative)
    ufuncs(x).multiply(negative, drop, out)
    out += g


@fused
def _combine(
    g: Array, gain: Array, x: Array, tilt: Array, lift: Array, t: Array, out: Array
) -> None:
    ufuncs(g).multiply(x, tilt, t)
    t += lift
    ufuncs(g).multiply(g, gain, out)
    out += t
