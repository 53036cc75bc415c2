"""Both pools over one or two axes in C."""

import ctypes
import functools
import math
from typing import Any, NamedTuple

import numpy as np

from nplayers.autograd.backend import Array, Shape
from nplayers.native import geometry
from nplayers.native.pointers import Pointer

from .. import pooling
from ..buffers import empty
from ..layout import channels_first, channels_last
from ..window import Axes, counts, sizes
from .calling import FLOAT, NoKernel, allow_in_place, pointer, replaces, run

# C reads an input once for each window that holds it, and sums a window in one float32. Beyond
# these, NumPy's pairwise steps are quicker, and more exact.
_MOST_READS, _MOST_TAPS = 32, 4096


class _Call(NamedTuple):
    """A pooling's `window` struct, and the shapes of its channels-last arrays."""

    window: Any
    input: Shape
    output: Shape


@replaces(pooling.maximum)
def _maximum(x: Array, axes: Axes) -> Array:
    return _pool(x, axes, None)


@replaces(pooling.average)
def _average(x: Array, axes: Axes, count_include_pad: bool) -> Array:
    return _pool(x, axes, _factors(axes, count_include_pad))


@replaces(pooling.maximum_gradient)
def _maximum_gradient(x: Array, y: Array, g: Array, axes: Axes) -> Array:
    return _spread(g, axes, x, None)


@replaces(pooling.average_transpose)
def _average_transpose(g: Array, axes: Axes, count_include_pad: bool) -> Array:
    return _spread(g, axes, None, _factors(axes, count_include_pad))


def _pool(x: Array, axes: Axes, factors: Pointer | None) -> Array:
    if not (call := _call_for(axes, *x.shape[:2])):
        raise NoKernel
    inputs, out = pointer(channels_last(x), call.input), empty(call.output, x)
    run("pool", call.window, inputs, factors, pointer(out, call.output))
    return channels_first(out)


def _spread(g: Array, axes: Axes, x: Array | None, factors: Pointer | None) -> Array:
    if not (call := _call_for(axes, *g.shape[:2])):
        raise NoKernel
    inputs = None if x is None else pointer(channels_last(x), call.input)
    outputs, out = pointer(channels_last(g), call.output), empty(call.input, g)
    run("pool_gradient", call.window, inputs, outputs, factors, pointer(out, call.input))
    # Each window is read and then written. With fewer channels, a vector runs into the next one.
    if inputs and g.shape[1] >= geometry.PANEL and all(axis.is_tiled for axis in axes):
        allow_in_place(out, [inputs.array])
    return channels_first(out)


@functools.lru_cache(maxsize=256)
def _call_for(axes: Axes, images: int, channels: int) -> _Call | None:
    taps = math.prod(axis.taps for axis in axes)
    reads = taps * math.prod(counts(axes)) / math.prod(sizes(axes))
    if len(axes) > 2 or reads > _MOST_READS or taps > _MOST_TAPS:
        return None
    window = ctypes.byref(geometry.plain(geometry.Geometry.over(axes, images, channels, channels)))
    return _Call(window, (images, *sizes(axes), channels), (images, *counts(axes), channels))


@functools.lru_cache(maxsize=64)
def _factors(axes: Axes, count_include_pad: bool) -> Pointer:
    return pointer(1 / pooling.divisors(axes, count_include_pad, np, FLOAT), counts(axes))
