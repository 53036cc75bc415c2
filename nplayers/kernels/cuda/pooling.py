"""Pooling, in one launch for each pass."""

import math
from typing import Any

from nplayers.autograd.backend import Array, Shape, array_module

from .. import pooling
from ..buffers import empty
from ..layout import channels_first, channels_last
from ..window import Axes, counts, sizes
from .checking import replaces
from .launching import MOST_ELEMENTS, launch, window

# A thread reads a whole window. For longer ones, `sliding` takes more launches but far less work.
_MOST_TAPS = 64


@replaces(pooling.average)
def _average(x: Array, axes: Axes, count_include_pad: bool) -> Array:
    divisors = pooling.divisors(axes, count_include_pad, array_module(x), x.dtype)
    return _pool("average", axes, counts(axes), x, divisors)


@replaces(pooling.average_transpose)
def _average_transpose(g: Array, axes: Axes, count_include_pad: bool) -> Array:
    divisors = pooling.divisors(axes, count_include_pad, array_module(g), g.dtype)
    return _pool("average_transpose", axes, sizes(axes), g, divisors)


@replaces(pooling.maximum)
def _maximum(x: Array, axes: Axes) -> Array:
    return _pool("maximum", axes, counts(axes), x, -math.inf)


@replaces(pooling.maximum_gradient)
def _maximum_gradient(x: Array, y: Array, g: Array, axes: Axes) -> Array:
    if g.dtype != x.dtype or g.size >= MOST_ELEMENTS:
        return NotImplemented
    return _pool("maximum_gradient", axes, sizes(axes), x, channels_last(g))


def _pool(kernel: str, axes: Axes, size: Shape, x: Array, other: Any) -> Array:
    geometry, shape = window(axes, x.shape[1]), (len(x), *size, x.shape[1])
    is_long = math.prod(axis.taps for axis in axes) > _MOST_TAPS
    if geometry is None or is_long or not 0 < math.prod(shape) < MOST_ELEMENTS:
        return NotImplemented
    out = empty(shape, x)
    launch(kernel, out.size, x, geometry, out.size, channels_last(x), other, out)
    return channels_first(out)
