"""Both pools over one or two axes in C."""

import ctypes
import functools
import math
from typing import Any

import numpy as np

from nplayers.autograd import tape
from nplayers.autograd.backend import Array, Shape
from nplayers.native import geometry
from nplayers.native.pointers import Pointer

from .. import pooling
from ..buffers import constant, empty
from ..layout import channels_first, channels_last
from ..window import Axes, Axis, counts, sizes
from .calling import FLOAT, dense, replaces, require, run

# C reads an input once for each window that holds it, and sums a window in one float32. Beyond
# these, NumPy's pairwise steps are quicker, and more exact.
_MOST_READS, _MOST_TAPS = 32, 4096


@replaces(pooling.maximum)
def _maximum(x: Array, axes: Axes) -> Array:
    return _pool(x, axes, None)


@replaces(pooling.average)
def _average(x: Array, axes: Axes, count_include_pad: bool) -> Array:
    return _pool(x, axes, _factors(axes, count_include_pad))


@replaces(pooling.maximum_gradient)
def _maximum_gradient(x: Array, y: Array, g: Array, axes: Axes) -> Array:
    return _spread(g, axes, dense(channels_last(x), (len(g), *sizes(axes), g.shape[1])), None)


@replaces(pooling.average_transpose)
def _average_transpose(g: Array, axes: Axes, count_include_pad: bool) -> Array:
    return _spread(g, axes, None, _factors(axes, count_include_pad))


@replaces(tape.total)
def _total(x: Array, axes: Shape) -> Array:
    """A sum over each whole image is a pooling."""
    require(x.ndim > 2 and axes == tuple(range(2, x.ndim)) and x.strides[1] == FLOAT.itemsize)
    whole = tuple(Axis(size, 1, size, 1, 1, 0) for size in x.shape[2:])
    return _pool(x, whole, dense(constant(1, 1, x), (1,)))


def _pool(x: Array, axes: Axes, factors: Pointer | None) -> Array:
    count, channels = x.shape[:2]
    window, out = _window(axes, count, channels), empty((count, *counts(axes), channels), x)
    inputs = dense(channels_last(x), (count, *sizes(axes), channels))
    run("pool", window, inputs, factors, dense(out, out.shape))
    return channels_first(out)


def _spread(g: Array, axes: Axes, x: Pointer | None, factors: Pointer | None) -> Array:
    count, channels = g.shape[:2]
    window, out = _window(axes, count, channels), empty((count, *sizes(axes), channels), g)
    outputs = dense(channels_last(g), (count, *counts(axes), channels))
    run("pool_gradient", window, x, outputs, factors, dense(out, out.shape))
    return channels_first(out)


@functools.lru_cache(maxsize=256)
def _window(axes: Axes, count: int, channels: int) -> Any:
    taps = math.prod(axis.taps for axis in axes)
    reads = taps * math.prod(counts(axes)) / math.prod(sizes(axes))
    require(len(axes) <= 2 and reads <= _MOST_READS and taps <= _MOST_TAPS)
    return ctypes.byref(geometry.plain(geometry.Geometry.over(axes, count, channels, channels)))


@functools.lru_cache(maxsize=64)
def _factors(axes: Axes, count_include_pad: bool) -> Pointer:
    return dense(1 / pooling.divisors(axes, count_include_pad, np, FLOAT), counts(axes))
