"""Reductions over axes, global pools, and softmax."""

import functools
import operator
from collections.abc import Callable, Sequence

import numpy as np

from nplayers import functional as F
from nplayers.autograd import Tensor
from nplayers.autograd.backend import Array

from ..builder import Builder, Value
from .elementwise import Converter
from .shaping import flatten

Function = Callable[[Tensor], Tensor]


def reduce(b: Builder, x: Value, method: str, axes: Sequence[int], keepdims: bool = True) -> Value:
    """The "sum", "mean", "max" or "min" over some axes."""
    axes = b.axes(axes, x.ndim)
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    if long := [axis for axis in axes if b.file_shape(x)[axis] > 1]:
        x, places = b.along(x, long)
        x = b.apply(operator.methodcaller(method, tuple(places), keepdims=True), x)
    return x.reshape([size for axis, size in enumerate(shape) if keepdims or axis not in axes])


def reduction(
    method: str, first: Function | None = None, last: Function | None = None
) -> Callable[..., Value]:
    """The converter of a reduction, with element-wise functions before and after it."""

    def convert(
        b: Builder,
        x: Value,
        /,
        axes: Array = None,
        *,
        keepdims: int = 1,
        noop_with_empty_axes: int = 0,
    ) -> Value:
        if axes is None or np.size(axes) == 0:
            axes = [] if noop_with_empty_axes else range(x.ndim)
        x = x if first is None else b.broadcast(first, x)
        y = reduce(b, x, method, np.ravel(axes).tolist(), bool(keepdims))
        return y if last is None else b.broadcast(last, y)

    return convert


def log_sum_exp(
    b: Builder, x: Value, /, axes: Array = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Value:
    """log Σ eˣ, with the largest x taken out first so that nothing overflows."""
    over = {"axes": axes, "noop_with_empty_axes": noop_with_empty_axes}
    top = reduction("max")(b, x, **over)
    rest = reduction("sum", operator.methodcaller("exp"), operator.methodcaller("log"))
    y = rest(b, b.broadcast(operator.sub, x, top), **over, keepdims=keepdims)
    return b.broadcast(operator.add, y, top.reshape(y.shape))


def global_pool(method: str) -> Converter:
    """The converter of a pool over all the axes after the channels."""

    def convert(b: Builder, x: Value, /) -> Value:
        return reduce(b, x, method, range(2, x.ndim))

    return convert


def softmax(log: bool) -> Converter:
    """The converter of a softmax. Up to opset 12, that runs over all the axes from `axis` on."""

    def convert(b: Builder, x: Value, /, *, axis: int | None = None) -> Value:
        shape, last = x.shape, -1 if axis is None else axis
        if b.opset < 13:
            x, last = flatten(b, x, axis=1 if axis is None else axis), -1
        x, (place,) = b.along(x, [last])
        function = functools.partial(F.log_softmax if log else F.softmax, dim=place)
        return b.apply(function, x).reshape(shape)

    return convert


def square(x: Tensor) -> Tensor:
    """x²."""
    return x * x
