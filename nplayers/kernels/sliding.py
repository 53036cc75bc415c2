"""Sums and maxima of long windows along one axis, in a few whole-array steps.

Neighboring taps are combined in pairs, those in pairs again, and so on: log₂(taps) steps, which
overlapping windows share. Unlike a difference of running totals, this loses no digits, and a NaN
or an infinity stays in the windows that hold it.
"""

import math
from collections.abc import Callable

from nplayers.autograd.backend import Array, array_module

from .window import Axes, Axis

# Arrays of one shape that are reduced together, such as values and their places.
_Planes = tuple[Array, ...]
_Combine = Callable[[_Planes, _Planes], _Planes]


def sums(x: Array, place: int, axis: Axis) -> Array:
    """The sum of each window along the axis `place` of `x`. It may be a view of `x`."""
    return _reduce((x,), (0,), place, axis, lambda a, b: (a[0] + b[0],))[0]


def spread(g: Array, place: int, axis: Axis) -> Array:
    """The transpose of `sums`, for a window without dilation.

    An input lies in the last `whole` windows that start at or before it, or in one more.
    """
    xp, (whole, rest) = array_module(g), divmod(axis.taps, axis.stride)
    first, last = -axis.start // axis.stride, (axis.size - 1 - axis.start) // axis.stride
    count = last - first + 1
    fewer, more = (
        sums(g, place, Axis(axis.count, count, windows, 1, 1, first - windows + 1))
        for windows in (whole, whole + 1)
    )
    offsets = xp.arange(axis.size) - axis.start
    index = offsets // axis.stride - first + count * (offsets % axis.stride < rest)
    return xp.concatenate([fewer, more], axis=place).take(index, axis=place)


def maxima(x: Array, axes: Axes) -> Array:
    """The largest value of each window of the channels-last `x`."""
    xp = array_module(x)
    for place, axis in enumerate(axes, 1):
        (x,) = _reduce((x,), (-math.inf,), place, axis, lambda a, b: (xp.maximum(a[0], b[0]),))
    return x


def places_of_maxima(x: Array, axes: Axes) -> Array:
    """Where `maxima` lie in the flattened `x`: the first of equal values, or the last NaN.

    A window that holds only padding gets -1.
    """
    xp = array_module(x)

    def larger(earlier: _Planes, later: _Planes) -> _Planes:
        wins = (later[0] > earlier[0]) | xp.isnan(later[0]) | (earlier[1] < 0)
        return xp.maximum(earlier[0], later[0]), earlier[1] + wins * (later[1] - earlier[1])

    index = xp.arange(x.size, dtype=xp.int32 if x.size < 2**31 else xp.int64)
    planes: _Planes = (x, index.reshape(x.shape))
    for place, axis in reversed(list(enumerate(axes, 1))):  # So that ties fall in C order.
        planes = _reduce(planes, (-math.inf, -1), place, axis, larger)
    return planes[1]


def window_view(x: Array, place: int, length: int, stride: int) -> Array:
    """A view with the windows along the axis `place`, and their elements along a new last axis.

    CuPy's `sliding_window_view` would upload its arguments, and wait for the device to test them.
    """
    shape, strides = [*x.shape, length], [*x.strides, x.strides[place]]
    shape[place], strides[place] = (shape[place] - length) // stride + 1, strides[place] * stride
    return array_module(x).lib.stride_tricks.as_strided(x, tuple(shape), tuple(strides))


def _reduce(
    planes: _Planes, paddings: tuple[float, ...], place: int, axis: Axis, combine: _Combine
) -> _Planes:
    """`combine(earlier, later)` over the taps of each window."""
    axis = _trimmed(axis)
    planes = tuple(
        _padded(x, value, place, axis) for x, value in zip(planes, paddings, strict=True)
    )
    if axis.count * axis.taps > 2 * axis.extent:
        return _in_pairs(planes, place, axis, combine)
    # Windows that hardly overlap have little to share, so each gets an axis of its own.
    single = axis._replace(count=1, stride=0)
    windows = tuple(window_view(x, place, single.extent, axis.stride) for x in planes)
    return tuple(x[..., 0] for x in _in_pairs(windows, planes[0].ndim, single, combine))


def _in_pairs(blocks: _Planes, place: int, axis: Axis, combine: _Combine) -> _Planes:
    """Each window takes one block of 2ⁿ taps for each binary digit n of its length."""

    def cut(start: int, stop: int | None = None, step: int = 1) -> _Planes:
        return tuple(x[(*(slice(None),) * place, slice(start, stop, step))] for x in blocks)

    total: _Planes = ()
    left, stride, gap = axis.taps, axis.stride, axis.dilation
    while True:
        reach = (axis.count - 1) * stride + 1
        if left % 2:
            first = cut(0, reach, stride or 1)
            total, blocks = combine(total, first) if total else first, cut(gap)
        left //= 2
        if not left:
            return total
        # Only the blocks that some window will use are made.
        step, stop = math.gcd(stride, 2 * gap), reach + (left - 1) * 2 * gap
        blocks = combine(cut(0, stop, step), cut(gap, gap + stop, step))
        stride, gap = stride // step, 2 * gap // step


def _trimmed(axis: Axis) -> Axis:
    """Without the taps at either end that read only padding; one of them, if all do."""
    last_start = axis.start + (axis.count - 1) * axis.stride
    first = max(0, -(last_start // axis.dilation))
    stop = min(axis.taps, (axis.size - 1 - axis.start) // axis.dilation + 1)
    if stop <= first:
        return axis._replace(taps=1, start=axis.size)
    return axis._replace(taps=stop - first, start=axis.start + first * axis.dilation)


def _padded(x: Array, value: float, place: int, axis: Axis) -> Array:
    """Everything from the first tap of the first window to the last of the last."""
    before, (inputs, target) = (slice(None),) * place, axis.overlap
    inside = x[(*before, inputs)]
    if inside.shape[place] == axis.extent:
        return inside
    shape = (*x.shape[:place], axis.extent, *x.shape[place + 1 :])
    padded = array_module(x).full(shape, value, x.dtype)
    padded[(*before, target)] = inside
    return padded
